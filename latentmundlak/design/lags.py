"""Looks at other rows of a row's group: the latest earlier one, and the first."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Protocol, Self

import numpy as np
import pandas as pd

from latentmundlak.design.reading.names import error_at
from latentmundlak.design.reading.occasions import check_one_row_each, events_of
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import Lazy, Special, column_names, exact_text
from latentmundlak.spec.series import Clock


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
    values, past, now = _known_values(sample, lag, x)
    sources, gaps = latest_before(now, past)
    return np.where(sources[:, None] < 0, 0, values[sources]), gaps


def first_values(sample: Sample, first: Special) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group's earliest value, and whether it is the row's own. A fitted group keeps its fitted one."""
    values, past, now = _known_values(sample, first, first.x)
    earliest = past.sort_values(["part", "time"]).drop_duplicates("group").reset_index().set_index("group")
    found = earliest.reindex(now["group"])
    sources = found["index"].fillna(-1).to_numpy(int)
    return np.where(sources[:, None] < 0, np.nan, values[sources]), found["time"].to_numpy() == now["time"].to_numpy()


def occasions(sample: Sample, clock: Clock) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The group and step of the sample's rows, and of the training rows."""
    sample.require(_keys(clock))
    own, training = _events(sample, [sample, sample.training], clock)
    return own, training


def latest_before(now: pd.DataFrame, past: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The place of each row's latest earlier one (the last of equals) and the steps since, or else -1 and inf."""
    past = past[["group", "time"]].assign(source=np.arange(len(past)), since=past["time"])
    now = now[["group", "time"]].assign(place=np.arange(len(now)))
    sides = (side.dropna().sort_values("time", kind="stable") for side in (now, past))
    found = pd.merge_asof(*sides, on="time", by="group", allow_exact_matches=False).dropna()
    sources, gaps = np.full(len(now), -1), np.full(len(now), np.inf)
    sources[found["place"]], gaps[found["place"]] = found["source"], found["time"] - found["since"]
    return sources, gaps


def no_single_step(term: Special) -> ModelError:
    return term.place.error(
        f"No two rows of a group are one step apart in {term.time!r}. Number the occasions 1, 2, 3, ..., or give their "
        "usual distance as step=."
    )


def _keys(clock: Clock) -> list[str]:
    return [*clock.group, clock.time]


def _known_values(sample: Sample, term: Special, x: Lazy) -> tuple[np.ndarray, pd.DataFrame, pd.DataFrame]:
    """The values of `x`, their occasions, and the occasions of the sample's rows."""
    sample.require(_keys(term.clock))
    histories = [found for part in dict.fromkeys([sample.training, sample]) if (found := _history(part, term, x))]
    if not histories:
        raise error_at(term, f"{x} is missing in every row that has a group and a time.")
    try:
        now, *past = _events(sample, [sample, *histories], term.clock, only_orders=term.kind == "first")
    except ModelError as error:
        raise error_at(term, str(error)) from None
    past = [events.assign(part=part) for part, events in enumerate(past)]
    return np.vstack([history.dummies(x) for history in histories]), pd.concat(past, ignore_index=True), now


def _events(sample: Sample, parts: list[Sample], clock: Clock, only_orders: bool = False) -> list[pd.DataFrame]:
    whole = [own.uncut for own in dict.fromkeys([sample.training, sample])]
    events = events_of([*whole, *(part.frame for part in parts)], clock, only_orders)
    check_one_row_each(events[0], whole[0], clock)
    return events[len(whole) :]


def _history(sample: Sample, term: Special, x: Lazy) -> Sample | None:
    """The rows in which `x` and its time are known."""
    names = [name for name in (*_keys(term.clock), *column_names(x)) if name in sample.training.frame.columns]

    def history() -> Sample | None:
        if not set(names) <= set(sample.uncut.columns) or (known := sample.uncut.dropna(subset=names)).empty:
            return None
        return sample.of_frame(known, _history(sample.training, term, x) if sample.is_new else None)

    return sample.cached(("history", *_keys(term.clock), exact_text(x)), history)
