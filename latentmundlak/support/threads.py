"""How many threads the library's pools may use."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import joblib
from threadpoolctl import ThreadpoolController

_bound: ContextVar[int | None] = ContextVar("cores", default=None)


class SharedSetting:
    """A setting of the whole process. The first thread to enter makes it, and the last to leave undoes it.

    If each thread restored what it had found, one that entered second and left last would leave the setting in force.
    """

    def __init__(self) -> None:
        self._lock, self._holders, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def held(self, setting: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._undo.enter_context(setting())
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()


_native_pools = cache(ThreadpoolController)


def usable_cores() -> int:
    """The cores that this container or batch job may use, within any `bounded_cores`."""
    return min(filter(None, [_bound.get(), joblib.cpu_count()]))


@contextmanager
def bounded_cores(cores: int | None) -> Iterator[None]:
    """Keep the library's pools, and those of BLAS and OpenMP, to `cores` threads. None asks for no further bound."""
    token = _bound.set(min(cores or usable_cores(), usable_cores()))
    try:
        with _limit_native_pools():
            yield
    finally:
        _bound.reset(token)


def _limit_native_pools() -> AbstractContextManager[Any]:
    """A pool that is smaller already is left alone, so that overlapping threads never restore each other's bound."""
    pools, cores = _native_pools(), usable_cores()
    larger = [pool["filepath"] for pool in pools.info() if pool["num_threads"] > cores]
    return pools.select(filepath=larger).limit(limits=cores)


def in_parallel[T](work: Callable[[T], None], items: Iterable[T]) -> None:
    """A pool that `work` opens in turn gets one thread."""
    with ThreadPoolExecutor(usable_cores(), initializer=_bound.set, initargs=(1,)) as pool:
        list(pool.map(work, items))
