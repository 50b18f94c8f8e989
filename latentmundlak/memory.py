"""Refuses work that cannot fit in memory."""

import psutil

from latentmundlak.errors import ModelError


def require_memory(size: float, what: str, remedy: str) -> None:
    """Raise unless `size` bytes fit in this machine's memory."""
    total = psutil.virtual_memory().total
    if size > total:
        raise ModelError(f"{what} would take {size / 1e9:,.1f} GB of memory; there are {total / 1e9:.1f} GB. {remedy}")
