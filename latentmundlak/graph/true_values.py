"""The true value behind a gap or a noisy measurement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from latentmundlak.design.checks import SUPPORT
from latentmundlak.design.records import Variable
from latentmundlak.design.responses import Measurements
from latentmundlak.errors import ModelError
from latentmundlak.graph.expression import ONE, ZERO, Choice, Node, apply, data, effect, indicator, log, sqrt, square
from latentmundlak.graph.families import normal_density

if TYPE_CHECKING:
    from latentmundlak.graph.builder import Builder


@dataclass(frozen=True)
class Imputation:
    """`correction` is what the log density needs beyond the variable's family at `value`."""

    value: Node
    correction: Node = ZERO


def is_unknown(measured: Measurements) -> np.ndarray:
    return measured.is_modelled & ~measured.is_exact


def choice_values(builder: Builder, variable: Variable) -> np.ndarray:
    """What stands for each level of a discrete variable: its number, or its code if it is a label."""
    coding = variable.coding
    assert coding.levels is not None
    is_label = builder.sample.levels_of(variable.spec.response.expression) is not None
    return np.arange(len(coding.levels), dtype=float) if is_label else np.asarray(coding.levels, dtype=float)


def level_indicators(value: Node, values: np.ndarray) -> list[Node]:
    above = [ONE, *(apply("lt", data(middle), value) for middle in (values[1:] + values[:-1]) / 2), ZERO]
    return [above[index] - above[index + 1] for index in range(len(values))]


def measured_values(builder: Builder, variable: Variable) -> np.ndarray:
    coded = builder.measurements(variable).primary
    if not variable.coding.is_discrete_choice:
        return coded
    return choice_values(builder, variable)[variable.coding.level_codes(coded).astype(int)]


def imputation(builder: Builder, variable: Variable) -> Imputation:
    measured, unit = builder.measurements(variable), builder.units.of(variable)
    values, unknown = data(measured_values(builder, variable), unit, is_value=True), is_unknown(measured)
    if not unknown.any():
        return Imputation(values)
    is_gap = indicator(unknown, unit)
    if variable.coding.is_discrete_choice:
        choice = Choice(variable.true_name, choice_values(builder, variable), unknown)
        return Imputation((1 - is_gap) * values + is_gap * Node("choice", unit=unit, payload=choice))
    if variable.coding.builtin not in SUPPORT or variable.coding.wrapper:
        raise ModelError(f"The gaps in {variable.name} cannot be imputed in the {variable.coding.family.name} family.")
    deviate = effect(variable.true_name, unit, unknown)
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


def _transformed(builder: Builder, variable: Variable, values: Node, deviate: Node) -> Imputation:
    """A non-Gaussian true value: a normal mapped into the family's range, with the normal's own density divided out."""
    measured, unit, support = builder.measurements(variable), deviate.unit, SUPPORT[str(variable.coding.builtin)]
    assert unit is not None
    training = variable.measurements(builder.design.sample)
    to_line = {"real": np.asarray, "positive": np.log, "unit": special.logit}[support]
    error_sd = np.zeros(unit.size) if measured.measurement_se is None else measured.measurement_se
    with np.errstate(all="ignore"):
        typical = to_line(training.primary[training.observed])
        typical = typical[np.isfinite(typical)]
        own = to_line(measured.primary)
        own_sd = np.abs(to_line(measured.primary + error_sd) - to_line(measured.primary - error_sd)) / 2
    is_precise = measured.observed & np.isfinite(own) & (own_sd > 0) & (own_sd < typical.std())
    scale = np.where(is_precise, own_sd, typical.std())
    line = data(np.where(is_precise, own, typical.mean()), unit) + data(scale, unit) * deviate
    imputed, log_slope = {
        "real": lambda: (line, ZERO),
        "positive": lambda: (apply("exp", line), line),
        "unit": lambda: (apply("sigmoid", line), line - 2 * apply("softplus", line)),
    }[support]()
    is_gap, is_noisy = indicator(is_unknown(measured), unit), measured.observed & (error_sd > 0)
    correction = is_gap * (log_slope + log(data(scale, unit)) - normal_density(deviate, ZERO, ONE))
    error = normal_density(values, imputed, data(np.where(is_noisy, np.square(error_sd), 1), unit))
    return Imputation((1 - is_gap) * values + is_gap * imputed, correction + indicator(is_noisy, unit) * error)
