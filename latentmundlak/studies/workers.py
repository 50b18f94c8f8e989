"""Runs tasks in this process, on joblib's workers or on a Dask cluster, and yields results as they finish."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import joblib


def results_of[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], workers: int, client: Any
) -> Generator[Result]:
    if client is not None:
        yield from _on_dask(function, tasks, client)
    else:
        # One task at a time, so that an interruption loses only the fits that are running.
        parallel = joblib.Parallel(workers, return_as="generator_unordered", batch_size=1)
        yield from parallel(joblib.delayed(function)(task) for task in tasks)


def _on_dask[Task, Result](function: Callable[[Task], Result], tasks: Sequence[Task], client: Any) -> Generator[Result]:
    from distributed import as_completed  # an optional extra

    futures = client.map(function, tasks, pure=False)
    try:
        for future in as_completed(futures, loop=client.loop):
            yield future.result()
    finally:
        client.cancel(futures)
