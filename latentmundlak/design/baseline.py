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
class Baseline:
    """`knots` run from the first entry to the end of follow-up. The first and last hazards also hold beyond them.

    An event at the second time of one of the `ties` happened at some point since the first.
    """

    knots: tuple[float, ...]
    ties: tuple[tuple[float, float], ...]

    @classmethod
    def of(cls, entries: np.ndarray, exits: np.ndarray, is_event: np.ndarray, weights: np.ndarray) -> Baseline:
        """Each period ends with an event. They hold fewer events towards both ends, where a hazard changes most."""
        times, places = np.unique(exits[is_event], return_inverse=True)
        counts = np.bincount(places, weights[is_event])
        wanted = min(math.ceil(2 * np.cbrt(counts.sum())), _MOST_PERIODS)
        ranks = np.round(counts.sum() * betainc(3, 3, np.arange(1, wanted) / wanted), 6)
        least = min(_LEAST_AT_ENDS, counts.sum() / 2)
        ends = np.unique(times[np.searchsorted(np.cumsum(counts), np.clip(ranks, least, counts.sum() - least))])
        ends = ends[ends < times[-1]] if ends[0] < times[-1] else times[-2:-1]
        at_risk = _weight_below(entries, weights, times) - _weight_below(exits, weights, times)
        tied = times[(counts >= 2) & (counts >= _HEAVY_TIES * at_risk)]
        recorded = np.unique(np.concatenate([[entries.min()], exits]))
        before = recorded[np.searchsorted(recorded, tied) - 1]
        knots = np.concatenate([[entries.min()], ends, [exits.max()]])
        return cls(tuple(knots.tolist()), tuple(zip(before.tolist(), tied.tolist(), strict=True)))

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


def _weight_below(values: np.ndarray, weights: np.ndarray, limits: np.ndarray) -> np.ndarray:
    order = np.argsort(values)
    return np.append(0, np.cumsum(weights[order]))[np.searchsorted(values[order], limits)]
