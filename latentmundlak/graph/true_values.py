"""The true value behind a gap or a noisy measurement."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latentmundlak.design.measured.limits import Range, bounds_of, censored_range, support_of
from latentmundlak.design.measured.recording import bare
from latentmundlak.design.measured.responses import SUPPORT, Measurements
from latentmundlak.design.records import Variable
from latentmundlak.errors import ModelError
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Choice,
    Node,
    StandardNormal,
    apply,
    data,
    indicator,
    log,
    sqrt,
    square,
)
from latentmundlak.graph.families import normal_density
from latentmundlak.graph.scope import Scope


@dataclass(frozen=True)
class Imputation:
    """`correction` is what the log density needs beyond the variable's family at `value`."""

    value: Node
    correction: Node = ZERO


def is_unknown(measured: Measurements) -> np.ndarray:
    return measured.is_modelled & ~measured.is_exact


def choice_values(builder: Scope, variable: Variable) -> np.ndarray:
    """What stands for each level of a discrete variable: its number, or its code if it is a label."""
    coding = variable.coding
    assert coding.levels is not None
    is_label = builder.sample.levels_of(bare(variable.spec, builder.sample.env).response.expression) is not None
    return np.arange(len(coding.levels), dtype=float) if is_label else np.asarray(coding.levels, dtype=float)


def level_indicators(value: Node, values: np.ndarray) -> list[Node]:
    above = [ONE, *(apply("lt", data(middle), value) for middle in (values[1:] + values[:-1]) / 2), ZERO]
    return [above[index] - above[index + 1] for index in range(len(values))]


def measured_values(builder: Scope, variable: Variable) -> np.ndarray:
    coded = builder.measurements(variable).primary
    if not variable.coding.is_discrete_choice:
        return coded
    return choice_values(builder, variable)[variable.coding.level_codes(coded).astype(int)]


def imputation(builder: Scope, variable: Variable) -> Imputation:
    measured, unit = builder.measurements(variable), builder.units.of(variable)
    values, unknown = data(measured_values(builder, variable), unit, is_value=True), is_unknown(measured)
    if not unknown.any():
        return Imputation(values)
    is_gap = indicator(unknown, unit)
    if variable.coding.is_discrete_choice:
        choice = Choice(variable.true_name, unit, choice_values(builder, variable), unknown)
        return Imputation((1 - is_gap) * values + is_gap * choice)
    if variable.coding.builtin not in SUPPORT:
        raise ModelError(f"The gaps in {variable.name} cannot be imputed in the {variable.coding.family.name} family.")
    deviate = StandardNormal(variable.true_name, unit, unknown)
    if not variable.coding.is_gaussian:
        return _transformed(builder, variable, values, deviate)
    mean, sd = builder.normal_moments(variable)
    if measured.measurement_se is None:
        return Imputation((1 - is_gap) * values + is_gap * (mean + sd * deviate))
    # Around the conditional given the measurement, which stays finite when the error's sd is zero.
    is_seen, error_sd = indicator(measured.observed, unit), data(measured.measurement_se, unit)
    total = measured_variance(sd, error_sd)
    shrunk = mean + is_seen * (square(sd) / total) * (values - mean)
    return Imputation(shrunk + sd * (1 - is_seen + is_seen * error_sd / sqrt(total)) * deviate)


def measured_variance(sd: Node, error_sd: Node) -> Node:
    return square(sd) + square(error_sd)


def _to_line(values: np.ndarray, ends: Range) -> np.ndarray:
    """Maps a range onto all numbers: by a logarithm if it has one end, and by a logit if it has two."""
    has_low, has_high = np.isfinite(ends.low), np.isfinite(ends.high)
    stretched = np.where(has_low, np.log(values - ends.low), 0) - np.where(has_high, np.log(ends.high - values), 0)
    return np.where(has_low | has_high, stretched, values)


def _from_line(line: Node, ends: Range) -> tuple[Node, Node]:
    """The inverse of `_to_line`, and the log of its slope."""
    has_low, has_high, unit = np.isfinite(ends.low), np.isfinite(ends.high), line.home
    is_free, is_above, is_below, is_between = (
        indicator((has_low == low) & (has_high == high), unit) for high in (False, True) for low in (False, True)
    )
    start = np.where(has_low, ends.low, np.where(has_high, ends.high, 0))
    width = np.where(has_low & has_high, ends.high - ends.low, 1)
    outward = (is_above - is_below) * line
    step = (is_above - is_below) * apply("exp", outward) + is_between * data(width, unit) * apply("sigmoid", line)
    log_slope = outward + is_between * (data(np.log(width), unit) + line - 2 * apply("softplus", line))
    return (data(start, unit) if start.any() else ZERO) + is_free * line + step, log_slope


def _usual_place(seen: np.ndarray, ends: Range, support: Range) -> tuple[np.ndarray, np.ndarray]:
    """About where an unseen value lies on its range's line, and how widely."""
    typical = _to_line(seen, support)
    typical, spread = typical[np.isfinite(typical)], seen.std() or 1.0
    margin = np.minimum(0.6 * spread, (ends.high - ends.low) / 2)
    inside = np.clip(seen.mean(), ends.low + margin, ends.high - margin)
    width = np.minimum(spread * (1 / (inside - ends.low) + 1 / (ends.high - inside)), 1.5)
    is_whole = (ends.low == support.low) & (ends.high == support.high)
    return np.where(is_whole, typical.mean(), _to_line(inside, ends)), np.where(is_whole, typical.std() or 1.0, width)


def _transformed(builder: Scope, variable: Variable, values: Node, deviate: Node) -> Imputation:
    """A non-Gaussian true value: a normal mapped into the value's range, with the normal's own density divided out."""
    measured, unit, coding = builder.measurements(variable), deviate.home, variable.coding
    training, support = variable.measurements(builder.design.sample), support_of(coding, 0)
    ends = (bounds_of(variable, measured, is_unknown(measured)) & censored_range(coding, measured)) & support
    error_sd = np.zeros(unit.size) if measured.measurement_se is None else measured.measurement_se
    with np.errstate(all="ignore"):
        centre, scale = _usual_place(training.primary[training.observed], ends, support)
        own = _to_line(measured.primary, ends)
        own_sd = np.abs(_to_line(measured.primary + error_sd, ends) - _to_line(measured.primary - error_sd, ends)) / 2
    is_precise = measured.observed & np.isfinite(own) & (own_sd > 0) & (own_sd < scale)
    scale = np.where(is_precise, own_sd, scale)
    imputed, log_slope = _from_line(data(np.where(is_precise, own, centre), unit) + data(scale, unit) * deviate, ends)
    is_gap, is_noisy = indicator(is_unknown(measured), unit), measured.observed & (error_sd > 0)
    correction = is_gap * (log_slope + log(data(scale, unit)) - normal_density(deviate, ZERO, ONE))
    error = normal_density(values, imputed, data(np.where(is_noisy, np.square(error_sd), 1), unit))
    return Imputation((1 - is_gap) * values + is_gap * imputed, correction + indicator(is_noisy, unit) * error)
