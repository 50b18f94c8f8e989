"""The container: a ZIP file with a JSON manifest, then NumPy arrays."""

import json
import os
import shutil
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from latentmundlak.errors import ModelError

FORMAT = 3
MANIFEST = "latentmundlak.json"
_FIRST_NAME = 30  # where a ZIP file spells the name of its first member

type Arrays = Callable[[int], np.ndarray]


def path_of(file: Any) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise ModelError(f"The file is given by its path, not by a {type(file).__name__}.")
    return Path(file).expanduser().resolve()


def is_saved_fit(path: Path) -> bool:
    """Whether the file begins as a saved fit does. It may yet be damaged, or too new."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_FIRST_NAME + len(MANIFEST))
    return start.startswith(b"PK\3\4") and start[_FIRST_NAME:] == MANIFEST.encode()


def check_destination(path: Path) -> None:
    if path.exists() and not is_saved_fit(path):
        raise ModelError(f"{path} exists and is not a saved fit, so it will not be overwritten. Choose another path.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ModelError(f"Cannot write in {path.parent}: {error.strerror}. Create it, or choose another.") from None


def write(path: Path, manifest: dict[str, Any], arrays: list[np.ndarray]) -> None:
    """Readers see the old file or the whole new one, never a part."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            with zipfile.ZipFile(file, "w") as archive:
                text = json.dumps({"format": FORMAT, **manifest}, allow_nan=False)
                archive.writestr(MANIFEST, text, zipfile.ZIP_DEFLATED)
                for index, array in enumerate(arrays):
                    with archive.open(f"arrays/{index}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def opened(path: Path) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """The manifest and a reader of arrays. Whatever fails while they are decoded is blamed on the file."""
    if not path.exists():
        raise ModelError(f"There is no file {path}.")
    if not is_saved_fit(path):
        raise ModelError(f"{path} is not a saved fit: Model.save() or fit(file=) did not write it, or it is truncated.")
    try:
        with zipfile.ZipFile(path) as archive:

            def array(index: int) -> np.ndarray:
                with archive.open(f"arrays/{index}.npy") as member:
                    values = np.lib.format.read_array(member, allow_pickle=False)
                    member.read()  # the checksum is tested at the end
                return np.asarray(values)

            manifest = json.loads(archive.read(MANIFEST))
            if manifest["format"] > FORMAT:
                raise ModelError(
                    f"{path} has format {manifest['format']}, from the newer latentmundlak {manifest.get('version')}. "
                    f"This version reads format {FORMAT}. Upgrade latentmundlak."
                )
            yield manifest, array
    except (ModelError, MemoryError):
        raise
    except Exception as error:
        raise ModelError(
            f"{path} is truncated or damaged ({type(error).__name__}: {error}). Copy it again, or delete it and refit."
        ) from error
