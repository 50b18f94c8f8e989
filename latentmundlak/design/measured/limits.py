"""The ranges that censoring and truncation leave to a response's true value."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latentmundlak.design.measured.recording import INTERVAL, LEFT, RIGHT, bare, recorded_column
from latentmundlak.design.measured.responses import Coding, Measurements
from latentmundlak.design.records import Variable
from latentmundlak.errors import ModelError


@dataclass(frozen=True)
class Range:
    """Per element, the values above `low`, up to and including `high`."""

    low: np.ndarray
    high: np.ndarray

    def __and__(self, other: Range) -> Range:
        return Range(np.maximum(self.low, other.low), np.minimum(self.high, other.high))

    def __getitem__(self, index: np.ndarray) -> Range:
        return Range(self.low[index], self.high[index])

    def holds(self, values: np.ndarray) -> np.ndarray:
        return (self.low < values) & (values <= self.high)

    def allows(self, values: np.ndarray, coding: Coding) -> np.ndarray:
        """As `holds`, but a continuous value may lie on its lower bound."""
        return self.holds(values) | ((values == self.low) & (not coding.is_discrete))

    def only(self, is_kept: np.ndarray) -> Range:
        """Unlimited in the other elements."""
        return Range(np.where(is_kept, self.low, -np.inf), np.where(is_kept, self.high, np.inf))

    def open_at(self, support: Range) -> Range:
        """Unlimited on each side on which it cuts nothing off the support."""
        low = np.where(self.low <= support.low, -np.inf, self.low)
        return Range(low, np.where(self.high >= support.high, np.inf, self.high))


UNLIMITED = Range(np.array(-np.inf), np.array(np.inf))


def support_of(coding: Coding, trials: np.ndarray | float) -> Range:
    """The values that the family can give. `trials` is read only if it has them."""
    lowest, highest = coding.support
    low = _below(coding, np.asarray(lowest)) if coding.has_mass_at_zero else np.asarray(lowest)
    return Range(low, np.asarray(trials if coding.shape == "trials" else highest))


def _below(coding: Coding, values: np.ndarray) -> np.ndarray:
    """The `low` of a range that starts at these values and includes them."""
    if coding.is_discrete:
        return np.ceil(values) - 1
    return np.nextafter(values, -np.inf) if coding.has_mass_at_zero else values


def _rounded(coding: Coding, values: np.ndarray) -> np.ndarray:
    return np.floor(values) if coding.is_discrete else values


def censored_range(coding: Coding, measured: Measurements) -> Range:
    """Unlimited where the value is not censored."""
    status, value = measured.column("status"), measured.primary
    start = _below(coding, value) if coding.recording.includes_limit else _rounded(coding, value)
    end = np.select([status == LEFT, status == INTERVAL], [value, measured.column("limit")], np.inf)
    return Range(np.where(status >= RIGHT, start, -np.inf), _rounded(coding, end)).only(measured.observed)


def bounds_of(variable: Variable, measured: Measurements, is_needed: np.ndarray) -> Range:
    """The truncation's range in the elements that need it, whether or not the response was observed there."""
    coding, rows = variable.coding, measured.rows
    bounds = {"lower": np.full(len(is_needed), -np.inf), "upper": np.full(len(is_needed), np.inf)}
    recorded = bare(variable.spec, rows.sample.env).additions.recorded
    for role, (_, lazy) in zip(coding.recording.roles, recorded, strict=True):
        if role in bounds:
            bounds[role] = measured.on_unit(recorded_column(role, lazy, rows))
            if (is_gap := np.isnan(bounds[role]) & is_needed).any():
                raise ModelError(
                    f"The {role} bound {lazy} of {variable.name} is missing in rows {measured.labels(is_gap)}. "
                    "Where there is no bound, make it infinite."
                )
    return Range(_below(coding, bounds["lower"]), _rounded(coding, bounds["upper"])).only(is_needed)
