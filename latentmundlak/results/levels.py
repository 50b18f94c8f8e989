"""A response's variance at each level: that which its predictors explain, and the rest. See docs/mathematics.md."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from latentmundlak.design.records import Linear, Variable
from latentmundlak.errors import ModelError
from latentmundlak.expression.algebra import substitute
from latentmundlak.expression.nodes import ZERO, Data, Given, Node, add_all, data, leaves, square
from latentmundlak.expression.polynomials import simplified
from latentmundlak.formula.calls import GroupKey
from latentmundlak.results.fit import Fit
from latentmundlak.results.intervening import moves
from latentmundlak.results.intervening.averages import Averages, row_weights, without_lag
from latentmundlak.results.intervening.decomposition import decomposed
from latentmundlak.results.lagged import carried_variance

# The variance of the error behind a threshold.
_THRESHOLD_VARIANCES = {"logit": math.pi**2 / 3, "probit": 1.0, "cloglog": math.pi**2 / 6}


@dataclass(frozen=True)
class LevelVariance:
    explained: np.ndarray
    unexplained: np.ndarray

    @property
    def total(self) -> np.ndarray:
        return np.asarray(self.explained + self.unexplained)


def levels_of(fit: Fit, variable: Variable) -> list[GroupKey]:
    """The groupings of the variable's group effects and group means, finest first, and each partition once."""
    sample = fit.design.sample
    keys = [*filter(None, [variable.spec.level])]
    keys += [effect.group for _, linear in variable.linear_predictors() for effect in linear.effects]
    keys += [
        s.group for s in moves.outermost_specials(variable.expressions()) if s.group and s.kind not in ("lag", "first")
    ]
    found: list[GroupKey] = []
    for key in sample.finest_first(dict.fromkeys(keys)):
        found += [key] * (not any(sample.are_same(key, other) for other in found))
    return found


def level_named(fit: Fit, levels: list[GroupKey], group: GroupKey) -> GroupKey | None:
    return next((key for key in levels if group and fit.design.sample.are_same(key, group)), None)


def _predictor_of(averages: Averages, variable: Variable) -> tuple[Node, list[Given]]:
    """And the variable's own group effects in it."""
    predictor = without_lag(averages.builder.predictor(variable, variable.parent, 0))
    names = {record.name for record in averages.fit.table.effects.values() if record.slot.variable is variable}
    return predictor, [node for node in leaves([predictor], Given) if node.name in names]


def common_part(averages: Averages, variable: Variable) -> Node:
    """The predictor without its group effects."""
    predictor, effects = _predictor_of(averages, variable)
    return substitute([predictor], dict.fromkeys(effects, ZERO))[0]


def level_variances(fit: Fit, variable: Variable | None = None) -> dict[GroupKey | None, LevelVariance]:
    """On the link scale. The rows' level has the key None, and comes first."""
    variable, averages = variable or fit.design.outcome, Averages(fit)
    levels = levels_of(fit, variable)
    formula = variable.predictors[variable.parent]
    if not isinstance(formula, Linear) or variable.coding.coefficient_levels:
        raise ModelError(f"{variable.name} has no single linear predictor, so its variance has no levels.")
    predictor, effects = _predictor_of(averages, variable)
    explained = decomposed(averages, common_part(averages, variable), variable, levels)
    unexplained: dict[GroupKey | None, np.ndarray] = dict.fromkeys((None, *levels), np.zeros(fit.size))
    unexplained[level_named(fit, levels, variable.spec.level or ())] = _residual_variance(averages, variable)
    for level in levels:
        own = [node for node in effects if level_named(fit, levels, node.group or ()) == level]
        between, within = _of_group_effects(averages, predictor, own, effects, variable, level)
        unexplained |= {level: unexplained[level] + between, None: unexplained[None] + within}
    if variable.series is not None:  # what lags carry over counts as explained, and what residuals do as unexplained
        part = explained if variable.spec.latent_lags else unexplained
        part[None] = part[None] + carried_variance(averages, variable)
    return {key: LevelVariance(explained[key], unexplained[key]) for key in (None, *levels)}


def _of_group_effects(
    averages: Averages, predictor: Node, own: list[Given], effects: list[Given], variable: Variable, level: GroupKey
) -> tuple[np.ndarray, np.ndarray]:
    """What one grouping's effects add between its groups, through the means of what they multiply, and within them."""
    fit = averages.fit
    if any(node.name == record.name for node in own for record in fit.table.effects.values() if not record.is_normal):
        raise ModelError(f"The effects of {':'.join(level)} are not normal, so the model gives them no variance.")
    common = common_part(averages, variable)
    weights = [
        simplified(substitute([predictor], dict.fromkeys(effects, ZERO) | {node: data(1.0)})[0] - common)
        for node in own
    ]
    between = [_group_means(averages, weight, variable, level) for weight in weights]
    pairs = [(i, j, averages.covariance(own[i], own[j])) for i in range(len(own)) for j in range(len(own))]
    squares = [add_all(c * parts[i] * parts[j] for i, j, c in pairs) for parts in (between, weights)]
    at_means, in_all = averages.of_each([(node, variable) for node in squares])
    return at_means, np.maximum(in_all - at_means, 0)


def _group_means(averages: Averages, weight: Node, variable: Variable, level: GroupKey) -> Node:
    """Of what multiplies a group effect. A latent deviation has none."""
    units = averages.builder.units
    if units.group(level).is_within(weight.unit):
        return weight
    if not isinstance(weight, Data):
        return averages.known(averages.of(weight, variable))
    grouping, unit = averages.builder.sample.grouping(level), weight.home
    values = weight.values if unit is units.rows else weight.values[units.rows.parents[unit]]
    return data(grouping.means(values), units.group(level))


def _residual_variance(averages: Averages, variable: Variable) -> np.ndarray:
    builder, coding, link = averages.builder, variable.coding, moves.link_of(variable).name

    def parameter(name: str) -> Node:
        return builder.scalar_parameter(variable, name)

    def average(node: Node) -> np.ndarray:
        return averages.of(node, variable)

    if coding.shape != "scalar" and link in _THRESHOLD_VARIANCES:
        return np.full(averages.fit.size, _THRESHOLD_VARIANCES[link])
    match coding.builtin, link:
        case "gaussian" | "lognormal" | "hurdle_lognormal", "identity":
            return average(square(builder.residual_sd(variable)))
        case "t", "identity" if ((nu := average(parameter("nu"))) > 2).all():
            return average(square(builder.residual_sd(variable))) * nu / (nu - 2)
        case "poisson" | "negativebinomial", "log":
            measured = builder.measurements(variable)
            mean = np.average(
                measured.primary[measured.observed], weights=row_weights(builder, variable)[measured.observed]
            )
            spread = average(1 / parameter("alpha")) if coding.builtin != "poisson" else np.zeros(averages.fit.size)
            return np.log1p(1 / mean + spread)
        case "gamma" | "hurdle_gamma" | "exponential", "log":
            shape = np.ones(averages.fit.size) if coding.builtin == "exponential" else average(parameter("alpha"))
            return np.asarray(special.polygamma(1, shape))
        case "cox", _:
            return np.full(averages.fit.size, _THRESHOLD_VARIANCES["cloglog"])
        case "weibull", "log":
            return math.pi**2 / 6 * average(1 / square(parameter("alpha")))
    raise ModelError(
        f"The {coding.family.name} family of {variable.name} has no residual variance on its {link} scale."
    )
