"""Machine code that is compiled once, then found again in this process or in Numba's cache on disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import bambi
import numba
import numpy as np
import pymc
import pytensor
import scipy
from filelock import FileLock
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCPUCodegen
from numba.core.registry import cpu_target
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS, NUMBA_CACHE_PATH


class Code(NamedTuple):
    address: int
    owner: Any  # keeps the machine code alive


_loaded: dict[str, Code] = {}


def code_of(
    function: Callable[..., Any], signature: Any, form: Any, complete: Callable[[], None] = lambda: None
) -> Code:
    """`function` as a C function. `form` is whatever else decides its code, or None if that cannot be told.

    `complete` defines what the function calls. It runs only if the function must be compiled.
    """
    if form is None or not pytensor.config.numba__cache:
        # With fast math, the rounding would depend on what else this process has compiled.
        with pytensor.config.change_flags(numba__fastmath=False):
            complete()
            compiled = numba.cfunc(signature)(function)
        return Code(compiled.address, compiled)
    key = hashlib.sha256(repr((_toolchain(), function.__name__, form)).encode()).hexdigest()[:40]
    if key not in _loaded:
        CACHED_SRC_FUNCTIONS[function] = key
        with FileLock(NUMBA_CACHE_PATH / f"latentmundlak-{key}.lock"):
            _loaded[key] = _from_disk_or_compiled(function, signature, key, complete)
    return _loaded[key]


@cache
def _toolchain() -> tuple[str, ...]:
    """The sources and libraries that generate code, so that a stale entry is never found."""
    package = Path(__file__).parents[1]
    names = [
        "adapter",
        "graph/families",
        "graph/symbolic",
        "sampling/compiler",
        "sampling/kernels",
        "sampling/operations",
        "sampling/program",
    ]
    sources = hashlib.sha256(b"".join((package / f"{name}.py").read_bytes() for name in names)).hexdigest()
    return (sources, *(module.__version__ for module in (bambi, numba, np, pymc, pytensor, scipy)))


def _from_disk_or_compiled(
    function: Callable[..., Any], signature: Any, key: str, complete: Callable[[], None]
) -> Code:
    """Numba does not notice a damaged entry, so each has a checksum beside it."""
    checksum = NUMBA_CACHE_PATH / f"latentmundlak-{key}.sha256"

    def entries() -> list[Path]:
        return sorted(NUMBA_CACHE_PATH.glob(f"*-{key}.*.nb?"))

    def digest() -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in entries())).digest()

    def compiled(reuses_operations: bool) -> Code:
        for path in entries():
            path.unlink()
        with pytensor.config.change_flags(numba__cache=reuses_operations):
            complete()
        numba.cfunc(signature, cache=True)(function)
        checksum.write_bytes(digest())
        code = _loaded_apart(function, signature, key)
        assert code is not None, "Numba did not cache the compiled density."
        return code

    if checksum.exists():
        is_intact = checksum.read_bytes() == digest()
        return (is_intact and _loaded_apart(function, signature, key)) or compiled(reuses_operations=is_intact)
    # PyTensor's entries for single operations have no checksums. Reading a damaged one raises.
    with suppress(Exception):
        return compiled(reuses_operations=True)
    return compiled(reuses_operations=False)


def _loaded_apart(function: Callable[..., Any], signature: Any, key: str) -> Code | None:
    """Load into an engine of its own, so that a fresh and a cached fit run the very same instructions.

    In Numba's shared engine, a helper compiled earlier would replace this entry's copy, and round differently.
    """
    context = cpu_target.target_context.subtarget(_internal_codegen=JITCPUCodegen(key))
    result = FunctionCache(function).load_overload(signature, context)
    if result is None:  # compiled for another processor
        return None
    return Code(result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name), result)
