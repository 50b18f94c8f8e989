"""Proportional hazards with a baseline that is constant within periods. docs/survival.md has the likelihood."""

from dataclasses import dataclass

import numpy as np

from latentmundlak.design.measured.baseline import Baseline
from latentmundlak.design.measured.limits import Range
from latentmundlak.expression.nodes import (
    ZERO,
    Dot,
    Node,
    ParameterEntry,
    Unit,
    add_all,
    apply,
    data,
    indicator,
    log,
)


@dataclass(frozen=True)
class Hazards:
    """`ratios` are the hazards of the periods other than the reference, whose hazard is `rate`."""

    baseline: Baseline
    rate: Node
    ratios: list[Node]
    unit: Unit

    def _weighted(self, columns: np.ndarray) -> Node:
        """The sum of each period's column times its ratio."""
        reference = self.baseline.reference
        columns, unit = (columns[0], None) if (columns == columns[0]).all() else (columns, self.unit)
        own, others = data(columns[..., reference], unit), np.delete(columns, reference, axis=-1).astype(float)
        positions = [ratio.position for ratio in self.ratios if isinstance(ratio, ParameterEntry)]
        if unit and len(positions) == len(self.ratios):
            return own + Dot(others, np.array(positions), unit)
        return own + add_all(data(c, unit) * ratio for c, ratio in zip(others.T, self.ratios, strict=True))

    def cumulative(self, times: Range) -> Node:
        return self.rate * self._weighted(self.baseline.spent(times.low, times.high))

    def _log_chance(self, times: Range, rows: np.ndarray) -> Node:
        """Of an event in the range, for those who reach its start. Zero in the other rows."""
        if not rows.any():
            return ZERO
        mask, hazard = indicator(rows, self.unit), self.cumulative(_only(times, rows))
        return mask * log(-apply("expm1", -(hazard + (1 - mask))))

    def log_likelihood(self, eta: Node, times: np.ndarray, censored: Range, bounds: Range, rows: np.ndarray) -> Node:
        """Of the marked rows. `times` are those of events, and NaN where `censored` says what is known."""
        entries = np.maximum(bounds.low, 0)
        is_event = rows & ~np.isnan(times)
        earliest = np.maximum(self.baseline.earliest(times), entries)
        known = Range(np.where(is_event, earliest, censored.low), np.where(is_event, times, censored.high))
        is_exact, is_tied = is_event & (earliest >= times), is_event & (earliest < times)
        period = self.baseline.holding(np.where(is_exact, times, self.baseline.ends[self.baseline.reference]))
        events = indicator(is_exact, self.unit) * eta + log(self._weighted(period)) if is_exact.any() else ZERO
        # Over its length, the chance of a tied event is a density like the others'.
        lengths = data(np.log(np.where(is_tied, times - earliest, 1)), self.unit) if is_tied.any() else ZERO
        within = Range(np.maximum(known.low, entries), known.high)
        return (
            events
            - self.cumulative(_only(Range(entries, within.low), rows))
            + self._log_chance(within, rows & ~is_exact & np.isfinite(known.high))
            - lengths
            - self._log_chance(Range(entries, bounds.high), rows & np.isfinite(bounds.high))
        )


def _only(times: Range, rows: np.ndarray) -> Range:
    return Range(np.where(rows, times.low, 0), np.where(rows, times.high, 0))


def drawn_times(
    baseline: Baseline, rate: np.ndarray, ratios: list[np.ndarray], bounds: Range, generator: np.random.Generator
) -> np.ndarray:
    """Inverts the cumulative hazard, one period at a time."""
    entries = np.maximum(bounds.low, 0)
    ratios = [*ratios[: baseline.reference], np.ones(1), *ratios[baseline.reference :]]
    periods = list(zip(baseline.starts, baseline.ends, ratios, strict=True))

    def length(start: float, end: float) -> np.ndarray:
        return np.maximum(np.minimum(bounds.high, end) - np.maximum(entries, start), 0)

    total = rate * sum(ratio * length(start, end) for start, end, ratio in periods)
    left, times = -np.log1p(generator.random(len(rate)) * np.expm1(-total)) / rate, entries
    for start, end, ratio in periods:
        spent = np.minimum(left / ratio, length(start, end))
        left, times = np.maximum(left - spent * ratio, 0), times + spent
    return np.asarray(times)
