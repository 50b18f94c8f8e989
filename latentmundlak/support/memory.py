"""Refuses work that cannot fit in memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from latentmundlak.errors import ModelError

_MEMBERSHIPS, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: versions 2 and 1
_ALWAYS_FITS = 1e6  # less than importing the library takes


def require_memory(size: float, what: str, remedy: str) -> None:
    """Raise unless `size` bytes fit in the memory of this machine, container or batch job."""
    if size > _ALWAYS_FITS and size > (total := min([psutil.virtual_memory().total, *_group_limits()])):
        raise ModelError(f"{what} would take {size / 1e9:,.1f} GB of memory; there are {total / 1e9:.1f} GB. {remedy}")


def _group_limits() -> Iterator[int]:
    """The limits of this process's Linux control groups, and of the groups above them."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents) if controller in _LIMIT_FILES else ():
            with suppress(OSError, ValueError):  # a container hides the host's groups, and no limit reads "max"
                yield int((_CONTROL_GROUPS / controller / folder / _LIMIT_FILES[controller]).read_text())
