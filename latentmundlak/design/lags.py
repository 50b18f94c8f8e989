"""Finds each row's latest earlier value in its group."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Protocol, Self

import numpy as np
import pandas as pd

from latentmundlak.design.frame import as_numbers
from latentmundlak.design.names import error_at
from latentmundlak.errors import listing
from latentmundlak.formula.calls import Lazy, Special, column_names, exact_text


class Sample(Protocol):
    """What a lag needs of the sample that asks for it."""

    frame: pd.DataFrame
    uncut: pd.DataFrame
    size: int

    @property
    def training(self) -> Self: ...

    @property
    def is_new(self) -> bool: ...

    def cached[T](self, key: Hashable, compute: Callable[[], T]) -> T: ...

    def require(self, names: list[str]) -> None: ...

    def row_labels(self, rows: np.ndarray) -> str: ...

    def dummies(self, lazy: Lazy) -> np.ndarray: ...

    def of_frame(self, frame: pd.DataFrame, training: Self | None) -> Self: ...


def previous_values(sample: Sample, lag: Special, x: Lazy) -> tuple[np.ndarray, np.ndarray]:
    """New rows look at the training rows too."""
    sample.require(_keys(lag))
    histories = [history for part in dict.fromkeys([sample.training, sample]) if (history := _history(part, lag, x))]
    if not histories:
        raise error_at(lag, f"{x} is missing in every row that has a group and a time.")
    events = _events([sample, *histories], lag)
    now, past = events[: sample.size].dropna(), events[sample.size :].reset_index(drop=True)
    past = past.assign(source=past.index, since=past["time"]).sort_values("time", kind="stable")
    found = pd.merge_asof(
        now.reset_index().sort_values("time"), past, on="time", by="group", allow_exact_matches=False
    ).dropna()
    values = np.vstack([history.dummies(x) for history in histories])
    columns, gaps = np.zeros((sample.size, values.shape[1])), np.full(sample.size, np.inf)
    columns[found["index"]] = values[found["source"].astype(int)]
    gaps[found["index"]] = found["time"] - found["since"]
    return columns, gaps


def _keys(lag: Special) -> list[str]:
    assert lag.group is not None and lag.time is not None
    return [*lag.group, lag.time]


def _events(samples: list[Sample], lag: Special) -> pd.DataFrame:
    """The group and time of every row of the samples."""
    group = _keys(lag)[:-1]
    labels = pd.concat([sample.frame[group].astype(object) for sample in samples], ignore_index=True)
    codes = labels.groupby(group, sort=False, dropna=False).ngroup()
    return pd.DataFrame({"group": codes, "time": np.concatenate([_times(sample, lag) for sample in samples])})


def _history(sample: Sample, lag: Special, x: Lazy) -> Sample | None:
    """The rows in which `x` and its time are known."""
    names = [name for name in (*_keys(lag), *column_names(x)) if name in sample.training.frame.columns]

    def history() -> Sample | None:
        if not set(names) <= set(sample.uncut.columns) or (known := sample.uncut.dropna(subset=names)).empty:
            return None
        if not sample.is_new:
            _check_one_row_each(sample.uncut[_keys(lag)], lag)
        return sample.of_frame(known, _history(sample.training, lag, x) if sample.is_new else None)

    return sample.cached(("history", *_keys(lag), exact_text(x)), history)


def _check_one_row_each(occasions: pd.DataFrame, lag: Special) -> None:
    repeats = (occasions.duplicated(keep=False) & occasions.notna().all(axis=1)).to_numpy()
    if repeats.any():
        raise error_at(
            lag,
            f"{lag} needs one row per group and time, but rows {listing(occasions.index[repeats])} repeat "
            f"one, first {listing(occasions[repeats].iloc[0])}. Remove or average them.",
        )


def _times(sample: Sample, lag: Special) -> np.ndarray:
    column, what = sample.frame[lag.time], f"The time {lag.time!r} of {lag}"
    if column.dtype.kind in "mM":
        raise error_at(lag, f"{what} holds dates. Number the occasions, or name the step, as with .dt.to_period('M').")
    if (step := _period(column)) != _period(sample.training.frame[lag.time]):
        raise error_at(lag, f"{what} must count in the same steps as in the training data.")
    if step is not None:
        return np.append(column.cat.categories.asi8, np.nan)[column.cat.codes]
    times = as_numbers(column, what, sample.size)
    if (is_odd := times % 1 > 0).any():
        raise error_at(lag, f"{what} must count whole steps; it does not in rows {sample.row_labels(is_odd)}.")
    return times


def _period(column: pd.Series) -> str | None:
    levels = getattr(column.dtype, "categories", None)
    return levels.freqstr if isinstance(levels, pd.PeriodIndex) else None
