"""A response's expected value, from its family's parameters."""

from collections.abc import Callable

import numpy as np

from latentmundlak.design.measured.responses import trials_of
from latentmundlak.design.records import Variable
from latentmundlak.expression.nodes import Node, add_all, apply, data, square
from latentmundlak.graph.builder import Builder


def _exp(value: Node) -> Node:
    return apply("exp", value)


def _above_zero(mean: Node, log_chance_of_zero: Node) -> Node:
    return mean / -apply("expm1", log_chance_of_zero)


# The families whose main parameter is not the mean. Each takes its parameters by name.
_MEANS: dict[str | None, Callable[..., Node]] = {
    "asymmetriclaplace": lambda mu, b, kappa: mu + (1 / kappa - kappa) / b,
    "exgaussian": lambda mu, sigma, nu: mu + nu,
    "lognormal": lambda mu, sigma: _exp(mu + 0.5 * square(sigma)),
    "hurdle_gamma": lambda mu, alpha, psi: psi * mu,
    "hurdle_lognormal": lambda mu, sigma, psi: psi * _exp(mu + 0.5 * square(sigma)),
    "hurdle_negativebinomial": lambda mu, alpha, psi: psi * _above_zero(mu, -alpha * apply("log1p", mu / alpha)),
    "hurdle_poisson": lambda mu, psi: psi * _above_zero(mu, -mu),
    "zero_inflated_binomial": lambda p, psi: psi * p,
    "zero_inflated_negativebinomial": lambda mu, alpha, psi: psi * mu,
    "zero_inflated_poisson": lambda mu, psi: psi * mu,
}


def mean_per_trial(builder: Builder, variable: Variable) -> Node | None:
    """The mean of a response with one main parameter, zeros included. None if the family gives none."""
    if mean := _MEANS.get(variable.coding.builtin):
        return mean(**{name: builder.scalar_parameter(variable, name) for name in variable.family_parameters})
    return builder.scalar_parameter(variable, variable.parent) if variable.coding.predicts_mean else None


def expectations(builder: Builder, variable: Variable) -> dict[str | None, Node]:
    """The expected value under the key None or, for unordered levels, each level's probability.

    An ordinal response counts as its numbers, or else as its levels' ranks. Censoring and truncation are left aside.
    """
    coding = variable.coding
    if coding.levels is not None and coding.shape != "binary":
        by_level = builder.family_parameter(variable, variable.parent)
        assert isinstance(by_level, list)
        if not coding.is_ordinal:
            return dict(zip(map(str, coding.levels), by_level, strict=True))
        scores = np.arange(len(by_level)) + 1 if coding.numeric_levels is None else coding.numeric_levels
        return {None: add_all(data(score) * chance for score, chance in zip(scores, by_level, strict=True))}
    mean = mean_per_trial(builder, variable)
    if mean is None or coding.shape != "trials":
        return {} if mean is None else {None: mean}
    measured = builder.layout(variable)
    trials = np.nan_to_num(trials_of(variable.spec, measured.rows))
    return {None: builder.units.column(measured.on_unit(trials), builder.units.of(variable)) * mean}
