"""Replications that a repeated run takes up where the last one stopped."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from latentmundlak.studies.journal import Journal


def replications(file: Path, count: int, rows_of: Callable[[int], list[dict]]) -> pd.DataFrame:
    """The rows of the seeds below `count`."""
    journal = Journal(file)
    for seed in range(count):
        if (file.stem, seed) not in journal.records:
            journal.add({"fingerprint": file.stem, "replication": seed, "rows": rows_of(seed)})
    return pd.DataFrame([row for seed in range(count) for row in journal.records[file.stem, seed]["rows"]])
