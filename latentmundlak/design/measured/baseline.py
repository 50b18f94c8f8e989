"""The periods in which a baseline hazard is constant, and the times that stand for a whole period."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc

_MOST_PERIODS, _LEAST_AT_ENDS = 30, 4
_HEAVY_TIES = 0.02  # of those at risk. Taken as exact, such events shrink a log hazard ratio by about a hundredth


@dataclass(frozen=True)
class Spells:
    """Times at risk. An event lies between `earliest` and the exit, which are equal if its time is known."""

    entries: np.ndarray
    earliest: np.ndarray
    exits: np.ndarray
    is_event: np.ndarray
    weights: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> Spells:
        return Spells(*(values[rows] for values in vars(self).values()))


@dataclass(frozen=True)
class Baseline:
    """`knots` run from the first entry to the end of follow-up. The first and last hazards also hold beyond them.

    An event at the second time of one of the `ties` happened at some point since the first.
    """

    knots: tuple[float, ...]
    ties: tuple[tuple[float, float], ...]

    @classmethod
    def of(cls, spells: Spells) -> Baseline:
        """Events that are known only by wide ranges cannot tell narrow periods apart, so they get fewer."""
        entries, exits, weights = spells.entries, spells.exits, spells.weights
        times, places = np.unique(exits[spells.is_event], return_inverse=True)
        counts = np.bincount(places, weights[spells.is_event])
        most = int(np.clip(math.ceil(2 * np.cbrt(counts.sum())), 2, _MOST_PERIODS))
        for wanted in range(most, min(max(most // 3, 3), most) - 1, -1):
            knots = (float(entries.min()), *_ends(times, counts, wanted).tolist(), float(exits.max()))
            if cls(knots, ()).is_told(spells).all():
                break
        tied = _heaped(spells, spells.is_event)
        # Losses may be dated more finely than events, so only a heap of them marks a step of the events' scale.
        recorded = np.unique(np.concatenate([[entries.min()], times, _heaped(spells, ~spells.is_event)]))
        before = recorded[np.searchsorted(recorded, tied) - 1]
        return cls(knots, tuple(zip(before.tolist(), tied.tolist(), strict=True)))

    def is_told(self, spells: Spells) -> np.ndarray:
        """Marks the periods in which some event is known to lie."""
        periods = np.searchsorted(self.ends, spells.exits)
        is_inside = spells.is_event & (spells.earliest >= self.starts[periods])
        return np.bincount(periods[is_inside], minlength=self.size) > 0

    @property
    def size(self) -> int:
        return len(self.knots) - 1

    @property
    def reference(self) -> int:
        """The period whose hazard the predictor gives. The others' are ratios to it."""
        return (self.size - 1) // 2

    @property
    def names(self) -> list[str]:
        digits = next(d for d in range(3, 18) if len({f"{knot:.{d}g}" for knot in self.knots}) == len(self.knots))
        ends = [np.format_float_positional(knot, digits, fractional=False, trim="-") for knot in self.knots]
        return [f"{start} to {end}" for start, end in itertools.pairwise(ends)]

    @property
    def labels(self) -> list[str]:
        """Of the periods that have a ratio."""
        return [name for index, name in enumerate(self.names) if index != self.reference]

    @property
    def starts(self) -> np.ndarray:
        return np.array([0, *self.knots[1:-1]])

    @property
    def ends(self) -> np.ndarray:
        return np.array([*self.knots[1:-1], np.inf])

    def spent(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """How much of each range lies in each period."""
        return np.maximum(np.minimum(high[:, None], self.ends) - np.maximum(low[:, None], self.starts), 0)

    def holding(self, times: np.ndarray) -> np.ndarray:
        """Marks the period of each time."""
        return np.searchsorted(self.ends, times)[:, None] == np.arange(self.size)

    def earliest(self, times: np.ndarray) -> np.ndarray:
        """When an event that was recorded at each time can have happened."""
        if not self.ties:
            return times
        before, tied = np.transpose(self.ties)
        places = np.minimum(np.searchsorted(tied, times), len(tied) - 1)
        return np.where(tied[places] == times, before[places], times)


def _ends(times: np.ndarray, counts: np.ndarray, wanted: int) -> np.ndarray:
    """Of all periods but the last, at events. They hold fewer events towards both ends, where a hazard changes most."""
    ranks = np.round(counts.sum() * betainc(3, 3, np.arange(1, wanted) / wanted), 6)
    least = min(_LEAST_AT_ENDS, counts.sum() / 2)
    ends = np.unique(times[np.searchsorted(np.cumsum(counts), np.clip(ranks, least, counts.sum() - least))])
    return ends[ends < times[-1]] if ends[0] < times[-1] else times[-2:-1]


def _heaped(spells: Spells, marks: np.ndarray) -> np.ndarray:
    """The times at which many of the marked spells end."""
    times, places = np.unique(spells.exits[marks], return_inverse=True)
    counts = np.bincount(places, spells.weights[marks])
    at_risk = _weight_below(spells.entries, spells.weights, times) - _weight_below(spells.exits, spells.weights, times)
    return np.asarray(times[(counts >= 2) & (counts >= _HEAVY_TIES * at_risk)])


def _weight_below(values: np.ndarray, weights: np.ndarray, limits: np.ndarray) -> np.ndarray:
    order = np.argsort(values)
    return np.append(0, np.cumsum(weights[order]))[np.searchsorted(values[order], limits)]
