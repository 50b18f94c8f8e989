"""Sampling weights as the data holds them: a column for each stage at which rows or groups were selected."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.design.reading.frame import as_numbers, cleaned
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.support.arguments import require

ROWS = "rows"

# Each is a level, "rows" or a grouping, and its column. A level without a column was sampled with equal chances.
type Stages = tuple[tuple[str, str | None], ...]


def stages_of(argument: Any) -> Stages:
    """Reads `sampling_weights=`."""
    named = {ROWS: argument} if isinstance(argument, str) else {} if argument is None else argument
    is_valid = isinstance(named, Mapping) and all(
        isinstance(level, str) and isinstance(column, str | None) for level, column in named.items()
    )
    wanted = "a column's name, or a dict of them by level, such as {'rows': 'w', 'school': 'W'}"
    require(is_valid, "sampling_weights", wanted, argument)
    return tuple(named.items())


def level_columns(level: str, frame: pd.DataFrame) -> tuple[str, ...]:
    return (level,) if level in frame.columns else tuple(level.split(":"))


def stage_columns(stages: Stages, frame: pd.DataFrame) -> list[str]:
    """The columns that hold the weights or form their levels."""
    names = [name for level, _ in stages if level != ROWS for name in level_columns(level, frame)]
    return [*names, *(column for _, column in stages if column is not None)]


def weight_column(frame: pd.DataFrame, name: str) -> np.ndarray:
    """Relative to the largest, so that no scale can overflow."""
    if name not in frame.columns:
        raise ModelError(f"sampling_weights= names {name!r}, which is not a column.{near_miss(name, frame.columns)}")
    values = as_numbers(cleaned(frame, [name])[name], f"The sampling weight {name!r}", len(frame))
    for fault, rows in {"missing": np.isnan(values), "infinite": np.isinf(values), "negative": values < 0}.items():
        if rows.any():
            raise ModelError(
                f"The sampling weight {name!r} is {fault} in rows {listing(frame.index[rows])}. "
                "Give them their weights, or leave them out of the data."
            )
    if not values.any():
        raise ModelError(f"The sampling weight {name!r} is zero in every row.")
    return values / values.max()


def total_weights(stages: Stages, frame: pd.DataFrame, is_new: bool) -> np.ndarray | None:
    """How many of the population each row stands for, with a mean of one. New rows need not have weights."""
    names = [name for _, name in stages if name is not None and (name in frame.columns or not is_new)]
    if not names:
        return None
    total = np.prod([weight_column(frame, name) for name in names], axis=0)
    if not total.any():
        raise ModelError(f"In every row, one of the sampling weights {listing(names)} is zero.")
    return np.asarray(total / total.mean())


def equal_if_none(weights: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """For means within groups: one that has no weight in the fit still has its own mean in a prediction."""
    return np.where(np.bincount(codes, weights)[codes] > 0, weights, 1.0)


def effective_counts(codes: np.ndarray, weights: np.ndarray | None, size: int) -> np.ndarray:
    """Kish's size of each group: so many equal weights would make its mean as precise."""
    totals = np.bincount(codes, weights, size)
    if weights is None:
        return totals
    return np.divide(totals**2, np.bincount(codes, weights**2, size), np.zeros(size), where=totals > 0)
