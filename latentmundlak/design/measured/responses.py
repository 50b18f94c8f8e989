"""A modelled variable's measurements in a sample, as the numbers that its family models."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from bambi import Family
from formulae.terms.call_resolver import LazyCall
from formulae.transforms import Proportion

from latentmundlak.compat import adapter
from latentmundlak.design.measured.baseline import Baseline, Spells
from latentmundlak.design.measured.recording import (
    EXACT,
    INTERVAL,
    LEFT,
    RIGHT,
    UNWRITTEN,
    Recording,
    bare,
    recorded_column,
)
from latentmundlak.design.measured.units import observed_rows, own_rows
from latentmundlak.design.reading.frame import as_numbers
from latentmundlak.design.reading.names import error_at, function_of
from latentmundlak.design.sample import Rows, Sample, codes_among
from latentmundlak.formula.calls import Lazy, column_names
from latentmundlak.formula.variables import VariableSpec

LEVELLED_SHAPES = ("categorical", "cumulative", "stopping")

# The continuous families whose true values can be imputed, and the range that each lives on.
SUPPORT = {
    **dict.fromkeys(["gaussian", "t", "laplace", "asymmetriclaplace", "exgaussian"], "real"),
    **dict.fromkeys(["gamma", "lognormal", "exponential", "wald", "weibull"], "positive"),
    "beta": "unit",
}


@dataclass(frozen=True)
class Coding:
    """How a variable's values become the numbers that its family models."""

    family: Family
    shape: str  # see adapter.shape_of
    levels: pd.Index | None = None
    success: Any = None  # the level that a binary variable codes as 1
    recording: Recording = field(default_factory=Recording)
    knots: tuple[float, ...] = ()  # of a baseline hazard; this and the next are the fields of `Baseline`
    ties: tuple[tuple[float, float], ...] = ()

    @property
    def baseline(self) -> Baseline:
        return Baseline(self.knots, self.ties)

    def entries_of(self, parameter: str) -> list[Any] | None:
        """The coordinates of a family's parameter that is a vector."""
        if parameter == "threshold" and self.levels is not None:
            return list(range(len(self.levels) - 1))
        return self.baseline.labels if parameter == "baseline" and self.knots else None

    @property
    def has_own_density(self) -> bool:
        """Neither Bambi nor PyMC has the family."""
        return self.builtin in ("cox", "fractional")

    @property
    def builtin(self) -> str | None:
        return adapter.builtin_name(self.family)

    @property
    def is_gaussian(self) -> bool:
        """Whether its log density is that of a normal, or a multiple of it."""
        return self.builtin == "gaussian" and not self.recording.has_limits

    @property
    def is_ordinal(self) -> bool:
        return self.shape in ("cumulative", "stopping")

    @property
    def predicts_mean(self) -> bool:
        """Whether the main parameter is the mean of the response."""
        others = ("cox", "hurdle", "zero_inflated", "lognormal", "exgaussian", "asymmetriclaplace")
        return not (self.is_ordinal or self.coefficient_levels or self.family.name.startswith(others))

    @property
    def is_count(self) -> bool:
        return (self.builtin or "").endswith(("poisson", "negativebinomial"))

    @property
    def is_integer(self) -> bool:
        return self.is_count or self.shape != "scalar"

    @cached_property
    def is_discrete(self) -> bool:
        """As `is_integer`, but it asks a family of the user's own too. That family must have one column."""
        return self.is_integer or (self.builtin is None and adapter.is_discrete(self.family))

    @property
    def has_mass_at_zero(self) -> bool:
        return self.builtin is not None and (self.is_integer or self.builtin.startswith("hurdle"))

    @property
    def support(self) -> tuple[float, float]:
        """The ends of the family's range, as far as they are known."""
        kind = "positive" if self.has_mass_at_zero or self.builtin == "cox" else SUPPORT.get(self.builtin or "", "real")
        return {"real": (-np.inf, np.inf), "positive": (0.0, np.inf), "unit": (0.0, 1.0)}[kind]

    @property
    def is_discrete_choice(self) -> bool:
        return self.shape == "binary" or self.shape in LEVELLED_SHAPES

    @property
    def is_zero_or_one(self) -> bool:
        return self.levels is not None and set(self.levels) <= {0, 1}

    def level_codes[T](self, values: T) -> T:
        """Maps a discrete variable's modelled values to its levels' places, and back."""
        is_reversed = self.shape == "binary" and self.levels is not None and self.success == self.levels[0]
        return 1 - values if is_reversed else values  # type: ignore[operator,return-value]

    @property
    def numeric_levels(self) -> np.ndarray | None:
        is_numeric = self.levels is not None and pd.api.types.is_numeric_dtype(self.levels)
        return np.asarray(self.levels, dtype=float) if is_numeric else None

    @property
    def coefficient_levels(self) -> list[str] | None:
        """The levels of the response that each get coefficients of their own."""
        if self.levels is None or self.shape not in ("categorical", "multinomial", "multivariate"):
            return None
        return [str(level) for level in self.levels[self.shape != "multivariate" :]]


@dataclass(frozen=True)
class Measurements:
    """One entry per element of the variable's unit. Where nothing was observed, `values` repeats an observed one."""

    rows: Rows  # where the variable's formulas are evaluated
    slots: np.ndarray | None  # the elements that those rows stand for, if not all
    values: np.ndarray
    observed: np.ndarray
    measurement_se: np.ndarray | None = None
    residual_se: np.ndarray | None = None
    roles: tuple[str | None, ...] = ()  # of the last columns of `values`; see Recording
    is_repeated: bool = False  # unobserved rows may only repeat their group's value, so none is a gap

    def labels(self, mask: np.ndarray) -> str:
        """The index labels of the marked elements' rows, for a message."""
        return self.rows.labels(mask if self.slots is None else mask[self.slots])

    def column(self, role: str) -> np.ndarray:
        if role not in self.roles:
            return np.full(len(self.observed), UNWRITTEN[role], dtype=float)
        return self.values[:, self.roles.index(role) - len(self.roles)]

    def on_unit(self, columns: np.ndarray) -> np.ndarray:
        """Columns over `rows`, padded to the whole unit."""
        return columns if self.slots is None else _padded(columns, self.slots, len(self.observed))

    @property
    def is_modelled(self) -> np.ndarray:
        """False outside a subset()."""
        if self.is_repeated:
            return self.observed
        return np.ones_like(self.observed) if self.slots is None else np.isin(np.arange(len(self.observed)), self.slots)

    @property
    def is_exact(self) -> np.ndarray:
        is_seen = self.observed & ~self.is_censored
        return is_seen if self.measurement_se is None else is_seen & (self.measurement_se == 0)

    @property
    def is_censored(self) -> np.ndarray:
        return self.observed & (self.column("status") != EXACT)

    @property
    def weights(self) -> np.ndarray:
        """One where nothing was observed."""
        return np.where(self.observed, self.column("weights"), 1.0)

    @property
    def response(self) -> np.ndarray:
        """What the family models: the values without any status, bounds or weights."""
        if not self.roles:
            return self.values
        own = self.values[:, : -len(self.roles)]
        return own[:, 0] if own.shape[1] == 1 else own

    @property
    def trials(self) -> np.ndarray:
        """Of a family that has them."""
        return self.response.reshape(len(self.observed), -1)[:, -1]

    @property
    def primary(self) -> np.ndarray:
        """The response itself, without trials, bounds or weights."""
        return self.values if self.values.ndim == 1 else self.values[:, 0]


def spells_of(measured: Measurements) -> Spells:
    """Of a time to an event. A row in which it was not observed has no weight."""
    status, entries = measured.column("status"), np.fmax(measured.column("lower"), 0)
    exits = np.where(status == INTERVAL, measured.column("limit"), measured.primary)
    is_open, earliest = (status == RIGHT) | np.isposinf(exits), np.where(status == LEFT, 0, measured.primary)
    exits = np.where(is_open, measured.primary, exits)
    return Spells(entries, np.maximum(earliest, entries), exits, ~is_open, measured.weights * measured.observed)


def _padded(values: np.ndarray, slots: np.ndarray, size: int) -> np.ndarray:
    result = np.repeat(values[:1], size, axis=0)
    result[slots] = values
    return result


def measurements_of(spec: VariableSpec, coding: Coding, sample: Sample, is_read: bool = True) -> Measurements:
    """The variable in this sample. Unless `is_read`, its values count as unobserved."""
    spec = bare(spec, sample.env)
    additions = spec.additions
    rows = own_rows(spec, sample)
    size = sample.size if spec.unit is None else rows.size
    slots = rows.selected if spec.unit is None else None
    measured = sample.rows(np.arange(0))
    if is_read:
        for lazy in filter(None, [spec.response.expression, additions.measurement_se]):
            sample.require(column_names(lazy), complete=False)
        measured = sample.rows(observed_rows(spec, rows))
    observed: np.ndarray = np.zeros(sample.size, dtype=bool)
    observed[slice(None) if measured.selected is None else measured.selected] = True
    observed = observed if spec.unit is None else rows.pick(observed)
    places = np.flatnonzero(observed)

    def on_unit(values: np.ndarray) -> np.ndarray:
        return values if len(values) == size else _padded(values, places, size)

    values, roles = np.zeros(size), coding.recording.roles if measured.size else ()
    if measured.size:
        values = _coded(spec, coding, measured)
        recorded = [recorded_column(role, lazy, measured) for role, lazy in additions.recorded]
        values = on_unit(np.column_stack([values, *recorded]) if recorded else values)
    measurement_se = residual_se = None
    if additions.measurement_se is not None and measured.size:
        measurement_se = on_unit(_standard_errors(additions.measurement_se, measured, may_be_zero=True))
    if additions.residual_se is not None:
        # Predicting the response needs its sd even where it was not observed.
        wanted = measured if is_read else rows
        sample.require(column_names(additions.residual_se), complete=False)
        errors = _standard_errors(additions.residual_se, wanted, may_be_zero=additions.keeps_sigma)
        residual_se = on_unit(errors) if is_read else errors if slots is None else _padded(errors, slots, size)
    return Measurements(
        rows, slots, values, observed, measurement_se, residual_se, roles, is_read and spec.counted_by is not None
    )


def _coded(spec: VariableSpec, coding: Coding, rows: Rows) -> np.ndarray:
    lazy = spec.response.expression
    if coding.is_discrete_choice:
        assert coding.levels is not None
        values = rows.labels_or_numbers(lazy)
        values = values.astype(int) if getattr(values, "categories", values).dtype == bool else values
        levels = coding.levels.astype(int) if coding.levels.dtype == bool else coding.levels
        codes = codes_among(values, levels, spec.name)
        return (codes == coding.levels.get_loc(coding.success) if coding.shape == "binary" else codes).astype(float)
    raw = rows.evaluate(lazy)
    if coding.shape == "trials":
        values = np.column_stack([_successes(spec, raw, rows), trials_of(spec, rows)])
        if (is_odd := (values % 1 != 0).any(axis=1) | (values[:, 0] < 0) | (values[:, 0] > values[:, 1])).any():
            raise error_at(lazy, f"{spec.name} must be a count from 0 to its trials; see rows {rows.labels(is_odd)}.")
        return values
    if isinstance(raw, Proportion) and coding.builtin is None:
        return np.asarray(raw.eval(), dtype=float)  # a family of the user's own gets both columns
    if isinstance(raw, Proportion) or spec.additions.trials is not None:
        raise error_at(lazy, f"{spec.name} has trials, so it needs a family such as 'binomial'.")
    is_matrix = np.ndim(raw) == 2 and (raw.shape[1] > 1)
    if is_matrix and coding.shape == "scalar" and coding.builtin is not None:
        raise error_at(lazy, f"The {coding.family.name} family takes one column. Join several as bf(...) + bf(...).")
    if is_matrix:
        values = np.asarray(raw, dtype=float)
    else:
        values = as_numbers(
            raw[:, 0] if np.ndim(raw) == 2 else raw, f"The {coding.family.name} {spec.name!r}", rows.size
        )
    if (is_odd := ~np.isfinite(values[:, 0] if is_matrix else values)).any():
        raise error_at(lazy, f"{spec.name} is not finite in rows {rows.labels(is_odd)}.")
    if coding.builtin == "cox" and (values < 0).any():
        raise error_at(lazy, f"{spec.name} is a time, so it cannot be negative; see rows {rows.labels(values < 0)}.")
    if coding.builtin == "fractional" and (is_odd := (values < 0) | (values > 1)).any():
        raise error_at(
            lazy,
            f"{spec.name} must be a share from 0 to 1; see rows {rows.labels(is_odd)}. Divide a percentage by 100.",
        )
    return values


def _successes(spec: VariableSpec, raw: Any, rows: Rows) -> np.ndarray:
    return as_numbers(raw.successes if isinstance(raw, Proportion) else raw, repr(spec.name), rows.size)


def trials_of(spec: VariableSpec, rows: Rows) -> np.ndarray:
    lazy = spec.additions.trials
    if lazy is None:
        call = bare(spec, rows.sample.env).response.expression
        if not (isinstance(call, LazyCall) and function_of(call, rows.sample.env).__name__ == "proportion"):
            raise error_at(call, f"A binomial {spec.name} needs its trials: write '{spec.name} | trials(n) ~ ...'.")
        lazy = call.kwargs.get("trials") or call.args[1]
    rows.sample.require(column_names(lazy), complete=False)
    return rows.numbers(lazy, f"The trials of {spec.name}")


def _standard_errors(lazy: Lazy, rows: Rows, may_be_zero: bool) -> np.ndarray:
    values = rows.numbers(lazy, f"The standard error {str(lazy)!r}")
    if (is_odd := ~(values >= 0 if may_be_zero else values > 0) | np.isinf(values)).any():
        allowed = "0 (exact) or positive" if may_be_zero else "positive"
        raise error_at(lazy, f"The standard error {str(lazy)!r} must be {allowed}; see rows {rows.labels(is_odd)}.")
    return values
