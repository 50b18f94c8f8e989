"""Linear predictors, on the rows or as the part that a group's rows share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.columns import LatentFactor, Term
from latentmundlak.design.reading.names import error_at
from latentmundlak.design.records import Linear, Variable
from latentmundlak.design.stages import population_weights
from latentmundlak.errors import ModelError
from latentmundlak.expression.algebra import NotLinear, group_sum, linear_form
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Given,
    Node,
    ParameterEntry,
    StandardNormal,
    add_all,
    data,
    dot,
    sqrt,
    square,
)
from latentmundlak.expression.pooling import pooled_squares
from latentmundlak.formula.calls import GroupKey, Lazy, Special, column_names, specials
from latentmundlak.graph import group_means, true_values
from latentmundlak.graph.arithmetic import expression_of
from latentmundlak.graph.scope import Scope

# Up to this width, the observed columns of a latent term stay separate, so that each can sit on its coarsest unit.
_SEPARATE_COLUMNS = 4


def linear(
    builder: Scope,
    variable: Variable,
    formula: Linear,
    level: int = 0,
    at: GroupKey | None = None,
    only: Callable[[Term], bool] = lambda term: True,
) -> Node:
    """The predictor of one level of the response, or the part of it that comes from `only` some terms.

    With `at`, whatever varies inside those groups is replaced by its latent or estimated true mean. For
    an adjusted mean, the grand mean stands in for the estimate.
    """
    table, site = builder.table, _Site(builder, variable, at)
    centres = dict(table.centring(formula))
    blocks, positions, parts = [], [], []
    for term in filter(only, formula.terms):
        if term.is_mean_only and not (at and term.by_group and builder.sample.nests(at, term.by_group.group)):
            continue
        if term.kind == "hsgp":
            if variable.spec.mean_groups or variable.spec.unit:
                raise error_at(term.expressions[0], f"The sub-model of {variable.name} cannot hold {term.name}.")
            element = (level,) * bool(variable.coding.coefficient_levels)
            parts.append(ZERO if at else Given(table.naming.of(formula.prefix + term.name), site.unit, element))
        elif term.kind == "offset":
            parts.append(site.offset(term))
        else:
            coefficient = table.by_slot[formula.prefix + term.name]
            own, centre = coefficient.positions.reshape(term.width, -1)[:, level], centres.get(coefficient)
            latent_part = site.latent_part(term, own)
            if latent_part is not None:
                parts.append(latent_part)
            parts.append(site.unseen_part(term, own))
            columns = site.columns(term) if latent_part is None else np.zeros((site.unit.size, term.width))
            if latent_part is None or centre is not None:
                blocks.append(columns if centre is None else columns - centre)
                positions.append(own)
    if blocks:
        matrix, position = np.hstack(blocks), np.concatenate(positions)
        is_used = matrix.any(axis=0) if at else np.ones(len(position), dtype=bool)
        matrix, unit = matrix if is_used.all() else matrix[:, is_used], site.unit
        if at is None and variable.coding.shape != "scalar":  # its costly likelihood may then be one per group
            matrix, unit = builder.units.coarsest(matrix, unit)
        parts.insert(0, dot(matrix, position[is_used], unit))
    if builder.has_effects(variable):
        for effect in (effect for effect in formula.effects if only(effect.term)):
            is_shared = effect.term.kind == "intercept" or at in variable.true_means
            if at is None or (is_shared and builder.units.lies_in(at, effect.group)):
                multipliers = site.separate_columns(effect.term)
                if at and effect.term.kind == "intercept":
                    multipliers = [group_means.intercept_weight(builder, variable, at, effect.group)]
                parts += [builder.group_effect(effect, (index, level)) * x for index, x in enumerate(multipliers)]
    return add_all(parts)


def term_columns(builder: Scope, variable: Variable, term: Term) -> list[Node]:
    return _Site(builder, variable, None).separate_columns(term)


def arithmetic(builder: Scope, variable: Variable, lazy: Lazy, parameters: frozenset[str] = frozenset()) -> Node:
    """A non-linear formula, or a call around a latent term."""
    measured, unit = builder.layout(variable), builder.units.of(variable)

    def unknown(part: Lazy) -> Node:
        if isinstance(part, Special):
            return builder.special(part, variable)
        is_family = part.name in variable.family_parameters
        return builder.scalar_parameter(variable, part.name) if is_family else builder.predictor(variable, part.name, 0)

    def column(part: Lazy) -> Node:
        sample = builder.sample
        levels = sample.levels_of(part) if set(column_names(part)) & set(sample.training.frame.columns) else None
        if levels is not None and len(levels) != 2:
            raise error_at(part, f"{part} has {len(levels)} levels; arithmetic takes numbers or a two-level factor.")
        sample.require(column_names(part))
        values = measured.rows.numbers(part) if levels is None else measured.rows.pick(sample.dummies(part)[:, 0])
        if not np.isfinite(values).all():
            raise error_at(part, f"{part} is missing or infinite in rows {measured.rows.labels(~np.isfinite(values))}.")
        node = builder.units.column(measured.on_unit(values), unit)
        node.is_value = True
        return node

    return expression_of(lazy, measured.rows, unknown, column, parameters)


class _Site:
    """Where a predictor is built: on a variable's own unit, or on groups of it."""

    def __init__(self, builder: Scope, variable: Variable, at: GroupKey | None) -> None:
        self.builder, self.variable, self.at = builder, variable, at
        self.measured = builder.layout(variable)
        self.unit = builder.units.of(variable) if at is None else builder.units.group(at)

    def columns(self, term: Term) -> np.ndarray:
        """The term's observed columns."""
        if self.at is None:
            return self.measured.on_unit(self._observed(term))
        if estimates := self.variable.mean_columns.get((self.at, term)):
            return estimates(self.builder.sample)
        training_rows = self.variable.measurements(self.builder.design.sample).rows
        training = term.observed(training_rows)
        varies = training_rows.sample.grouping(self.at).varies(training, training_rows.selected).any(axis=0)
        weights = training_rows.pick(population_weights(self.builder.design, None))
        means = term.means if term.kind == "intercept" else np.average(training, axis=0, weights=weights)
        grand_means = np.broadcast_to(means, (self.unit.size, len(varies)))
        if varies.all() or term.kind == "intercept":
            return grand_means
        rows = self.measured.rows
        return np.where(varies, grand_means, rows.sample.grouping(self.at).means(self._observed(term), rows.selected))

    def _observed(self, term: Term) -> np.ndarray:
        rows = self.measured.rows
        if term.by_group is None:
            return term.observed(rows)
        values = term.by_group.values(rows.sample, self.builder.knowledge.unread)
        return np.nan_to_num(values)[rows.pick(rows.sample.grouping(term.by_group.group).codes)]

    def unseen_part(self, term: Term, positions: np.ndarray) -> Node:
        """Where estimated columns cannot be had, they vary as they do among the fitted groups: as standard normals."""
        builder, by_group = self.builder, term.by_group
        if by_group is None or not (self.at is None or builder.sample.nests(self.at, by_group.group)):
            return ZERO
        is_unseen = np.isnan(by_group.values(builder.sample, builder.knowledge.unread)[:, 0])
        if not is_unseen.any():
            return ZERO
        sd = sqrt(add_all(square(ParameterEntry(position)) for position in positions))
        return (
            data(is_unseen, builder.units.group(by_group.group))
            * sd
            * builder.unseen_part(self.variable, by_group.group)
        )

    def offset(self, term: Term) -> Node:
        return (
            self.separate_columns(term)[0] if term.factors else data(self.columns(term)[:, 0], self.unit, is_value=True)
        )

    def separate_columns(self, term: Term) -> list[Node]:
        """Each column of the term, latent factors included."""
        if term.kind == "intercept":
            return [ONE]
        assert term.layout is not None
        observed = [self._placed(column) for column in self.columns(term).T]
        found: dict[int, Node] = {}
        for index, product in self._factor_products(term):
            found |= {int(term.layout[(row, *index)]): column * product for row, column in enumerate(observed)}
        return [found[index] for index in range(term.width)]

    def latent_part(self, term: Term, positions: np.ndarray) -> Node | None:
        """The term times its coefficients, unless it is plain data."""
        if not term.factors:
            mean = self._latent_mean_of(term.expressions[0]) if term.width == len(term.expressions) == 1 else None
            return None if mean is None else ParameterEntry(positions[0]) * mean
        assert term.layout is not None
        if len(term.layout) <= _SEPARATE_COLUMNS:
            return add_all(
                ParameterEntry(p) * column for p, column in zip(positions, self.separate_columns(term), strict=True)
            )
        columns = self.columns(term)
        return add_all(
            dot(columns, positions[np.moveaxis(term.layout, 0, -1)[index]], self.unit) * product
            for index, product in self._factor_products(term)
        )

    def _placed(self, column: np.ndarray) -> Node:
        return ONE if (column == 1).all() else self.builder.units.column(column, self.unit)

    def _factor_products(self, term: Term) -> list[tuple[tuple[int, ...], Node]]:
        factors = [list(enumerate(self._factor_columns(factor))) for factor in term.factors]
        return [
            (tuple(index for index, _ in chosen), math.prod((node for _, node in chosen), start=ONE))
            for chosen in itertools.product(*factors)
        ]

    def _factor_columns(self, factor: LatentFactor) -> list[Node]:
        lazy, builder = factor.expression, self.builder
        if self.at is not None and not all(self._is_shared(special) for special in specials(lazy) if special.is_latent):
            return self._averaged(factor)
        if factor.contrasts is None:
            return [arithmetic(builder, self.variable, lazy)]
        if not isinstance(lazy, Special):
            raise error_at(lazy, f"{lazy} is not supported: a latent value cannot be turned into categories.")
        variable = builder.design.variables[lazy.variable]
        is_level = true_values.level_indicators(
            builder.true_value(variable), true_values.choice_values(builder, variable)
        )
        return [
            add_all(float(weight) * node for weight, node in zip(column, is_level, strict=True))
            for column in factor.contrasts.T
        ]

    def _is_shared(self, special: Special) -> bool:
        unit = self.builder.design.variables[special.variable].spec.unit if special.kind in ("me", "mi") else None
        group = special.group if special.is_by_group else unit
        return group is not None and self.at is not None and self.builder.units.lies_in(self.at, group)

    def _averaged(self, factor: LatentFactor) -> list[Node]:
        """What stands in a group's part for a latent factor that varies inside the group."""
        lazy, training = factor.expression, self.builder.design.sample
        if isinstance(lazy, Special) and (lazy.kind == "lag" or (lazy.kind == "within" and lazy.group == self.at)):
            return [ZERO]
        is_single = factor.contrasts is None or factor.contrasts.shape[1] == 1
        if (
            isinstance(lazy, Special)
            and lazy.kind in ("mi", "me")
            and is_single
            and (mean := self._latent_mean_of(lazy.x))
        ):
            return [mean]
        if isinstance(lazy, Special) and (mean := self._true_mean_of(lazy)):
            return [mean]
        values = training.all_rows.evaluate(lazy)
        means = [np.mean(values)] if factor.contrasts is None else factor.contrasts[values.cat.codes].mean(axis=0)
        return [data(mean) for mean in means]

    def _true_mean_of(self, special: Special) -> Node | None:
        """Of a latent value that has no latent mean at this level, from its own sub-model."""
        builder, other = self.builder, self.builder.design.variables[special.variable]
        if self.at is None or self.at not in self.variable.true_means or self.at not in other.true_means:
            return None
        mean = builder.group_part(other, self.at)
        if special.kind == "latent" and special.scale == "link":
            return mean
        mean = group_means.in_own_units(builder, other, mean)
        if special.kind != "within":
            return mean
        assert special.group is not None
        is_outer = builder.sample.nests(self.at, special.group)
        return mean - builder.expected_value(other, special.group) if is_outer else ZERO

    def _latent_mean_of(self, lazy: Lazy) -> Node | None:
        """The latent mean of another variable's column, in the column's own units."""
        is_name = isinstance(lazy, LazyVariable) or not specials(lazy)
        other = self.builder.design.variables.get(str(lazy)) if is_name else None
        if other is None or other is self.variable or self.at is None:
            return None
        groups = [group for group in other.column_mean_groups if self.builder.units.lies_in(self.at, group)]
        return (
            self.builder.latent_mean(other, self.builder.sample.finest_first(groups)[0], "response") if groups else None
        )


def between_moments(builder: Scope, variable: Variable, group: GroupKey) -> tuple[Node, Node]:
    """The mean and total sd of a latent mean over the training groups."""
    unit = builder.units.group(group)
    try:
        form = linear_form(builder.group_part(variable, group), lambda node: isinstance(node, StandardNormal | Given))
    except NotLinear:
        form = {}
    if not form or any(isinstance(node, Given) for node in form):
        raise ModelError(f"scale='sd' needs the latent mean of {variable.name} to be normal given its predictors.")
    fixed, size, weights = form.pop(ONE, ZERO), data(unit.size), population_weights(builder.design, group)
    weight = data(weights, unit) if np.ptp(weights) else ONE
    centre = group_sum(weight * fixed, unit, None) / size
    variance = add_all(
        square(sd) if sd.unit is None else group_sum(weight * square(sd), unit, None) / size for sd in form.values()
    )
    if fixed is not ZERO:
        variance = variance + pooled_squares(fixed - centre, weight, unit) / size
    return centre, sqrt(variance)
