"""Gaussian variables that move together through time. docs/series.md has the model."""

from dataclasses import dataclass

import numpy as np

from latentmundlak.spec.terms import GroupKey, Written


@dataclass(frozen=True)
class Clock:
    """What orders a group's rows. With a `step`, times are rounded to whole steps from the group's first."""

    group: GroupKey
    time: str
    step: str | float | None = None


@dataclass(frozen=True, eq=False)
class SeriesMember:
    """The terms of its predictor that are not named here belong to its level, which the lags leave alone."""

    variable: str
    has_ar: bool  # its residuals are autoregressive
    same_time: tuple[tuple[Written, str], ...] = ()  # terms that are another member's present value, and that member
    inputs: tuple[Written, ...] = ()  # other terms whose effects carry over
    schedule: tuple[Written, ...] = ()  # its functions of time, where the inputs follow them
    trends: np.ndarray | None = None  # the inputs' regression on those
    moments: np.ndarray | None = (
        None  # of each input column, to find its true means; without them the level is adjusted
    )


@dataclass(frozen=True, eq=False)
class Series:
    clock: Clock
    members: tuple[SeriesMember, ...]  # each after those whose present values it uses
    horizon: int  # doublings of one step that count as the infinite past
    frees_start: bool  # the first occasion has a covariance of its own
    changes: tuple[np.ndarray, ...]  # half the mean products of all the inputs' changes over one step, and over two
    pace: int = 1  # steps to each of the clock's
