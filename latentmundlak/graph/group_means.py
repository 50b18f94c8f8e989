"""A variable's mean in each group, from the part of its predictor that the group's rows share."""

from __future__ import annotations

import math

import numpy as np

from latentmundlak.design.records import Linear, Variable
from latentmundlak.design.stages import population_weights
from latentmundlak.design.true_means.finite import member_counts
from latentmundlak.expression.algebra import group_sum
from latentmundlak.expression.nodes import ONE, ZERO, Node, StandardNormal, Unit, add_all, data, dot, sqrt, square
from latentmundlak.expression.pooling import pooled_squares
from latentmundlak.formula.calls import GroupKey
from latentmundlak.graph import families, true_values
from latentmundlak.graph.scope import Scope

# The variance of a normal whose distribution function is closest to the link's inverse.
_LINK_VARIANCES = {"probit": 1.0, "logit": (15 * math.pi) ** 2 / 768}


def averaged(builder: Scope, variable: Variable, group: GroupKey, shared: Node) -> Node:
    """The link of the rows' mean. Under a curved link that is not the mean of their predictors."""
    link, unit = variable.coding.family.link[variable.parent].name, builder.units.group(group)
    if group in variable.mean_errors and group in variable.spec.mean_groups and group not in dict(variable.spec.sizes):
        sd = variable.mean_errors[group](builder.sample)[:, -1]
        shared = shared + data(sd, unit) * StandardNormal(variable.mean_name(group), unit)
    if group not in variable.true_means or link not in ("log", *_LINK_VARIANCES):
        return shared
    variance = _varying_part(builder, variable, group)
    return shared + variance / 2 if link == "log" else shared / sqrt(1 + variance / _LINK_VARIANCES[link])


def intercept_weight(builder: Scope, variable: Variable, group: GroupKey, own: GroupKey) -> Node:
    """A high intercept in `own` says that the covariates' true means are off their estimates too."""
    levels = [group, variable.true_means[group].outer] if group in variable.mean_errors else []
    for place, level in enumerate(levels):
        if level and builder.design.sample.are_same(level, own):
            return data(1 + variable.mean_errors[group](builder.sample)[:, place], builder.units.group(group))
    return ONE


def _varying_part(builder: Scope, variable: Variable, group: GroupKey) -> Node:
    """The variance of the predictor within groups."""
    formula, training = variable.predictors[variable.parent], builder.design.sample
    assert isinstance(formula, Linear)
    grouping, rows = training.grouping(group), variable.measurements(training).rows
    others = [e for e in formula.effects if e.term.kind == "intercept" and not training.nests(group, e.group)]
    variance = add_all(square(builder.hyperparameter(other, "sigma", (0, 0))) for other in others)
    terms = [t for t in formula.slopes if not t.is_mean_only and grouping.varies(t.plug_in, rows.selected).any()]
    if not terms:
        return variance
    columns = np.hstack([term.plug_in for term in terms])
    deviations = columns - grouping.means(columns, rows.selected)[rows.pick(grouping.codes)]
    deviations *= np.sqrt(rows.pick(population_weights(builder.design, None)))[:, None]
    positions = np.concatenate([builder.table.by_slot[formula.prefix + term.name].positions.ravel() for term in terms])
    unit = Unit("training rows", rows.size)
    return variance + pooled_squares(dot(deviations, positions, unit), ONE, unit) / data(rows.size - grouping.size)


def in_own_units(builder: Scope, variable: Variable, mean: Node) -> Node:
    mean = families.inverse_link(variable.coding.family.link[variable.parent], mean)
    if variable.coding.shape != "binary":
        return mean
    low, high = true_values.choice_values(builder, variable)
    return data(low) + data(high - low) * mean


def of_members(builder: Scope, variable: Variable, group: GroupKey, mean: Node) -> Node:
    """The mean of a finite group's members, in the variable's units. The unseen ones scatter about `mean`."""
    own, unit, measured = builder.units.of(variable), builder.units.group(group), builder.measurements(variable)
    if variable.spec.has_true_value:
        is_counted, values = np.ones(own.size), builder.true_value(variable)
    else:
        is_counted = measured.observed
        values = data(true_values.measured_values(builder, variable) * is_counted, own, is_value=True)
    members, seen = (
        member_counts(variable, group, builder.sample),
        np.bincount(own.parents[unit], is_counted, unit.size),
    )
    total, unseen = group_sum(values, own, unit), np.maximum(members - seen, 0)
    if unseen.any():
        spread = sqrt(_variance_of_one(builder, variable, group, mean)) * StandardNormal(
            variable.mean_name(group), unit
        )
        total = total + data(unseen, unit) * mean + data(np.sqrt(unseen), unit) * spread
    return total / data(members, unit)


def _variance_of_one(builder: Scope, variable: Variable, group: GroupKey, mean: Node) -> Node:
    if variable.coding.shape == "binary":
        low, high = true_values.choice_values(builder, variable)
        return (mean - data(low)) * (data(high) - mean)
    if not variable.coding.is_gaussian:
        return mean  # a Poisson count
    own, unit, variance = builder.units.of(variable), builder.units.group(group), square(builder.residual_sd(variable))
    if not unit.is_within(variance.unit):
        variance = group_sum(variance, own, unit) / group_sum(ONE, own, unit)
    return variance + (_varying_part(builder, variable, group) if group in variable.true_means else ZERO)
