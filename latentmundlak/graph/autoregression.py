"""Latent-centred lags. First observations and gaps in time are integrated out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latentmundlak.design.records import Linear, Variable
from latentmundlak.expression.algebra import NotLinear, linear_form
from latentmundlak.expression.nodes import ONE, ZERO, Given, Node, StandardNormal, Unit, data, dot, indicator, square
from latentmundlak.expression.pooling import pooled_squares
from latentmundlak.formula.calls import GroupKey, Special, specials
from latentmundlak.graph.scope import Scope

# A series starts this many steps before its first row. That is the stationary distribution to within
# 1e-4 up to an autoregression of 0.97, and unlike it stays defined for a group whose slope passes 1.
HORIZON = 200


@dataclass(frozen=True)
class Piece:
    """The conditional distribution of the rows in `mask`."""

    mask: Node
    mean: Node
    variance: Node
    value: Node | None = None  # if not the observation's
    unit: Unit | None = None  # likewise


def pieces(builder: Scope, variable: Variable) -> list[Piece]:
    """One piece each for the rows that follow directly, that come first, and that follow a gap."""
    lag, rows = variable.spec.own_lag, builder.units.rows
    assert lag is not None and lag.group is not None
    if any(
        s.kind == "lag" and s.is_latent
        for p in variable.spec.response.parameters.values()
        for e in p.expressions()
        for s in specials(e)
    ):
        raise lag.place.error(f"{lag} can stand in the formula of the mean only.")
    marker, group = builder.own_lag(variable), builder.units.group(lag.group)
    try:
        form = linear_form(builder.predictor(variable, variable.parent, 0), lambda node: node is marker)
    except NotLinear:
        raise lag.place.error(f"{lag} must enter linearly, or the series has no known distribution.") from None
    slope, level = form[marker], builder.group_part(variable, lag.group)
    if not builder.sample.is_new and not group.is_within(slope.unit):
        raise lag.place.error(f"The slope of {lag} may vary between groups, but not within them.")
    previous, steps = builder.sample.previous(lag, lag.x.x)
    deviation = data(previous[:, 0], rows, is_value=True) - level
    innovation = square(builder.residual_sd(variable))
    input_mean, input_variance = _unseen_input(builder, variable, lag.group)

    def piece(mask: np.ndarray, decay: Node, start: Node) -> Piece:
        mean = form.get(ONE, ZERO) + decay * start + input_mean * (slope - decay) / (1 - slope)
        unseen = (square(slope) - square(decay)) / (1 - square(slope))
        return Piece(indicator(mask, rows), mean, innovation + (innovation + input_variance) * unseen)

    is_first = np.isinf(steps)
    found = [
        piece(steps == 1, slope, deviation),
        piece(is_first, slope**HORIZON, ZERO),
        piece((steps > 1) & ~is_first, slope ** data(np.minimum(steps, HORIZON), rows), deviation),
    ]
    return [part for part in found if part.mask is not ZERO]


def _unseen_input(builder: Scope, variable: Variable, group: GroupKey) -> tuple[Node, Node]:
    """The mean and variance of what the row-level predictors added at times without a row.

    They are taken to vary about their group's means as they do in the training rows.
    """
    formula, training = variable.predictors[variable.parent], builder.design.sample
    assert isinstance(formula, Linear)
    grouping, rows = training.grouping(group), variable.measurements(training).rows
    mean, deviations, positions = ZERO, [], []
    for term in formula.slopes:
        is_lag = any(s.kind == "lag" and s.is_latent for lazy in term.expressions for s in specials(lazy))
        if is_lag or not grouping.varies(term.plug_in, rows.selected).any():
            continue
        positions.append(builder.table.by_slot[formula.prefix + term.name].positions.ravel())
        deviations.append(term.plug_in - grouping.means(term.plug_in, rows.selected)[rows.pick(grouping.codes)])
        other = builder.design.variables.get(term.name)
        if not term.factors and not (other and group in other.spec.mean_groups):
            means = builder.sample.group_means(group, term, lambda sample, term=term: term.observed(sample.all_rows))  # type: ignore[misc]
            mean = mean + dot(means - term.means, positions[-1], builder.units.group(group))
    if not positions:
        return ZERO, ZERO
    unit = Unit("training rows", rows.size)
    total = pooled_squares(dot(np.hstack(deviations), np.concatenate(positions), unit), ONE, unit)
    return mean, total / data(rows.size - grouping.size)


def lagged_deviation(builder: Scope, variable: Variable, lag: Special, name: str) -> Node:
    """Another variable's deviation from its latent mean one step earlier. Unobserved ones follow its sub-model."""
    assert lag.group is not None
    rows, (previous, steps) = builder.units.rows, builder.sample.previous(lag, lag.x.x)
    is_gap = indicator(steps != 1, rows)
    seen = data(previous[:, 0], rows, is_value=True) - builder.expected_value(variable, lag.group)
    unseen = builder.residual_sd(variable) * StandardNormal(name, rows, steps != 1)
    return builder.unless_fitted(Given(name, rows), lambda: (1 - is_gap) * seen + is_gap * unseen)
