"""Compiles a program once, and finds it again in this process or in Numba's cache on disk."""

import hashlib
import itertools
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import bambi
import numba
import numpy as np
import pymc
import pytensor
import scipy
from filelock import FileLock
from pytensor.link.numba.cache import NUMBA_CACHE_PATH, compile_numba_function_src

from latentmundlak.sampling import kernels
from latentmundlak.sampling.program import Program

_loaded: dict[str, Any] = {}


class CompiledProgram:
    """A program's machine code, and the table that tells it where its arrays are."""

    def __init__(self, program: Program) -> None:
        inputs = [part for read in program.reads.values() for part in (read.places, read.columns) if part is not None]
        inputs = [np.transpose(array) for array in (*inputs, *program.arrays.values())]
        self.arrays = [np.asarray(a, np.float64 if a.dtype.kind == "f" else np.int64, order="C") for a in inputs]
        self.table = np.array([[array.ctypes.data, *array.shape, 0, 0][:3] for array in self.arrays], dtype=np.int64)
        source = _source(program, self.arrays)
        if program.form is None:
            self.code = _compiled(source, program, None)
            return
        key = hashlib.sha256(repr((_toolchain(), source, program.form)).encode()).hexdigest()[:40]
        if key not in _loaded:
            _loaded[key] = _from_disk_or_compiled(source, program, key)
        self.code = _loaded[key]

    @property
    def addresses(self) -> list[int]:
        return [self.code.address, self.table.ctypes.data]


@cache
def _toolchain() -> tuple[str, ...]:
    """Everything besides a program's form that decides its code, so that a stale entry is never found."""
    package = Path(__file__).parents[1]
    files = [package / "adapter.py", *(package / "graph").glob("[fs]*.py"), *(package / "sampling").glob("[ckp]*.py")]
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()
    return (sources, bambi.__version__, *(module.__version__ for module in (numba, np, pymc, pytensor, scipy)))


def _source(program: Program, arrays: list[np.ndarray]) -> str:
    """A C function that finds the program's inputs, calls it, and adds up its gradients."""
    lines = [
        f"table = carray(pointer(table_at), ({len(arrays)}, 3), np.int64)",
        "values = carray(pointer(values_at), size, np.float64)",
        "gradient = carray(pointer(gradient_at), size, np.float64)",
    ]
    for index, array in enumerate(arrays):
        shape = ", ".join(f"table[{index}, {axis + 1}]" for axis in range(array.ndim)) or "1"
        view = f"carray(pointer(table[{index}, 0]), ({shape},), np.{array.dtype})"
        lines.append(f"a{index} = {view}" + ("" if array.ndim else "[0]"))
    names, arguments, returns = (f"a{index}" for index in range(len(arrays))), [], []
    for index, read in enumerate(program.reads.values(), start=1):
        places = next(names)
        if read.columns is not None:
            places += f", {next(names)}"
            forward, back = f"project(values, {places})", f"project_back(gradient, {places}, result[{index}])"
        elif read.places.ndim:
            forward, back = f"gather(values, {places})", f"scatter(gradient, {places}, result[{index}])"
        else:
            forward, back = f"values[{places}]", f"gradient[{places}] += result[{index}]"
        arguments.append(forward)
        returns.append(back)
    # Numba cannot read the bytecode that Python makes for a longer list of arguments.
    batches = [f"({', '.join(batch)},)" for batch in itertools.batched([*arguments, *names], 20)]
    lines += [f"arguments = {' + '.join(batches) or '()'}", "try:", "    result = function(*arguments)"]
    lines += ["except Exception:", "    return np.nan", *returns, "return result[0]"]
    return "\n    ".join(["def density(values_at, gradient_at, size, table_at):", *lines])


def _compiled(source: str, program: Program | None, key: str | None) -> Any:
    """Without a program this can only load, since the function that the source calls is missing."""
    helpers = ("pointer", "gather", "scatter", "project", "project_back")
    names = {"np": np, "carray": numba.carray, **{name: getattr(kernels, name) for name in helpers}}
    with pytensor.config.change_flags(numba__fastmath=False):  # see the note in kernels
        if program is not None:
            names["function"] = program.function()
        function = compile_numba_function_src(source, "density", {**names, "__name__": __name__}, cache_key=key)
        is_cached = key is not None and pytensor.config.numba__cache
        return numba.cfunc("float64(int64, int64, int64, int64)", cache=is_cached)(function)


def _from_disk_or_compiled(source: str, program: Program, key: str) -> Any:
    """Numba does not notice a damaged entry, so each has a checksum beside it."""
    checksum = NUMBA_CACHE_PATH / f"latentmundlak-{key}.sha256"

    def entries() -> list[Path]:
        return sorted(NUMBA_CACHE_PATH.glob(f"*density-{key}*.nb?"))

    def digest() -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in entries())).digest()

    with FileLock(checksum.with_suffix(".lock")):
        if checksum.exists() and checksum.read_bytes() == digest():
            with suppress(numba.TypingError):  # compiled for another processor
                return _compiled(source, None, key)
        for path in entries():
            path.unlink()
        code = _compiled(source, program, key)
        checksum.write_bytes(digest())
        return code
