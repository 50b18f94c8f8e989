"""The one builder of predictors, group effects and latent values.

It writes every unknown Gaussian quantity in terms of standard normals. Sampling, collapsing,
prediction and cross-validation all start from its expressions.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate

import numpy as np

from latentmundlak.design.records import Block, GroupTerm, Linear, Member, Variable
from latentmundlak.design.responses import Measurements
from latentmundlak.design.sample import Sample
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Given,
    Node,
    Unit,
    add_all,
    data,
    effect,
    given,
    parameter,
    sqrt,
    square,
)
from latentmundlak.formula.calls import GroupKey, Special
from latentmundlak.graph import autoregression, families, group_means, predictors, true_values
from latentmundlak.graph.parameters import GroupEffects, ParameterTable
from latentmundlak.graph.units import Units


def once[**P, T](method: Callable[Concatenate[Builder, P], T]) -> Callable[Concatenate[Builder, P], T]:
    """Build each expression once per builder, so that all its uses share the same unknowns."""

    @wraps(method)
    def cached(self: Builder, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (method.__name__, *args, *kwargs.items())
        if key not in self.built:
            self.built[key] = method(self, *args, **kwargs)
        return self.built[key]

    return cached


@dataclass(frozen=True)
class Knowledge:
    """What the expressions may take as known. By default: the data, and nothing from a fit."""

    is_fitted: Callable[[GroupKey | None], bool] = lambda group: False  # None asks about the rows
    unread: frozenset[str] = frozenset()  # variables whose values count as unobserved
    has_group_effects: bool = True  # in the responses; latent means keep theirs
    is_centred: Callable[[GroupEffects], bool] = lambda effects: False  # sampled as they are, not as standard normals
    held: frozenset[str] = frozenset()  # by name: further group effects and true values that count as fitted


class Builder:
    def __init__(self, table: ParameterTable, sample: Sample | None = None, knowledge: Knowledge | None = None) -> None:
        self.table, self.design = table, table.design
        self.sample, self.knowledge = sample or self.design.sample, knowledge or Knowledge()
        self.units = Units(self.design, self.sample)
        self.built: dict[tuple[Any, ...], Any] = {}
        self.offsets: dict[Node, tuple[GroupEffects, tuple[int, ...]]] = {}  # the group effect behind a standard normal
        self.lagged: dict[str, Node] = {}  # lagged deviations that are partly imputed, by name
        self._members = {(m.owner, m.element): (b, i) for b in self.design.blocks for i, m in enumerate(b.members)}
        for group in () if self.sample.is_new else self.design.groups():
            self.units.group(group)

    @once
    def training(self) -> Builder:
        """The builder for quantities that the training data fixes, such as a between-group sd."""
        return (
            Builder(self.table) if self.sample.is_new or self.knowledge.is_fitted is not Knowledge.is_fitted else self
        )

    def measurements(self, variable: Variable) -> Measurements:
        return variable.measurements(self.sample, variable.name not in self.knowledge.unread)

    def layout(self, variable: Variable) -> Measurements:
        """The rows on which the variable's formulas are evaluated, whatever its own values are."""
        return variable.measurements(self.sample, is_read=False)

    def unless_fitted(self, what: Given, unit: Unit, unknown: Callable[[], Node]) -> Node:
        """The fitted value where there is one, and `unknown()` elsewhere."""
        if not self.knowledge.is_fitted(what.group) and what.name not in self.knowledge.held:
            return unknown()
        fitted = None if what.group is None else self.sample.grouping(what.group).fitted
        if fitted is None or (fitted >= 0).all():
            return given(what, unit)
        return unknown() if (fitted < 0).all() else given(what, unit) + data(fitted < 0, unit) * unknown()

    # Correlated normals

    @once
    def cholesky(self, block: Block) -> list[list[Node]]:
        """The rows of the correlation matrix's Cholesky factor."""
        partials = dict(zip(block.pairs(), self.table.by_slot[block.name].positions, strict=True))
        rows = []
        for later in range(len(block.members)):
            row, remaining = [], ONE
            for earlier in range(later):
                partial = 2 * parameter(partials[later, earlier]) - 1
                row.append(partial * remaining)
                remaining = remaining * sqrt(1 - square(partial))
            rows.append([*row, remaining])
        return rows

    def given_earlier(self, owner: GroupTerm | Variable, element: tuple[int, int] = (0, 0)) -> tuple[Node, Node]:
        """The mean and sd of a standardised normal, given those before it in its block."""
        if (owner, element) not in self._members:
            return ZERO, ONE
        block, index = self._members[owner, element]
        *weights, own = self.cholesky(block)[index]
        return add_all(w * self._innovation(member) for w, member in zip(weights, block.members, strict=False)), own

    def _innovation(self, member: Member) -> Node:
        if isinstance(member.owner, GroupTerm):
            return self._standard_normal(member.owner, member.element)
        mean, sd = self.normal_moments(member.owner)
        return (self.true_value(member.owner) - mean) / sd

    # Group effects

    def index_of(self, term: GroupTerm, element: tuple[int, int]) -> tuple[int, ...]:
        has_columns = bool(term.term.levels)
        return element[not has_columns :][: len(self.table.effects[term].dims) - 1]

    @once
    def _standard_normal(self, term: GroupTerm, element: tuple[int, int]) -> Node:
        record, index = self.table.effects[term], self.index_of(term, element)
        node = effect(record.slot.name + "".join(f"[{i}]" for i in index), self.units.group(term.group))
        self.offsets[node] = (record, index)
        return node

    def is_correlated(self, term: GroupTerm) -> bool:
        return (term, (0, 0)) in self._members

    def standardised_effect(self, term: GroupTerm, element: tuple[int, int]) -> Node:
        mean, sd = self.given_earlier(term, element)
        return mean + sd * self._standard_normal(term, element)

    @once
    def hyperparameter(self, term: GroupTerm, key: str, element: tuple[int, int]) -> Node:
        found = self.table.effects[term].hyperparameters.get(key)
        return ZERO if found is None else parameter(found.positions[self.index_of(term, element)])

    @once
    def group_effect(self, term: GroupTerm, element: tuple[int, int]) -> Node:
        record, unit = self.table.effects[term], self.units.group(term.group)
        what = Given(record.name, self.index_of(term, element), term.group)
        if not self.is_correlated(term) and (not record.is_normal or self.knowledge.is_centred(record)):
            return given(what, unit)

        def unknown() -> Node:
            mean, sd = (self.hyperparameter(term, key, element) for key in ("mu", "sigma"))
            return mean + sd * self.standardised_effect(term, element)

        return self.unless_fitted(what, unit, unknown)

    # Predictors and the parameters of a family

    @once
    def predictor(self, variable: Variable, name: str, level: int = 0) -> Node:
        formula = variable.predictors[name]
        if isinstance(formula, Linear):
            return predictors.linear(self, variable, formula, level)
        return predictors.arithmetic(self, variable, formula.expression, frozenset(variable.spec.response.parameters))

    @once
    def family_parameter(self, variable: Variable, name: str) -> Node | list[Node]:
        coding = variable.coding
        if name not in variable.predictors:
            positions = self.table.by_slot[variable.prefix + name].positions
            return [parameter(position) for position in positions] if positions.ndim else parameter(int(positions))
        if name != variable.parent:
            return families.inverse_link(coding.family.link[name], self.predictor(variable, name, 0))
        if variable.spec.own_lag:
            return add_all(piece.mask * piece.mean for piece in self.autoregression(variable))
        etas = [self.predictor(variable, name, level) for level in range(len(coding.coefficient_levels or [0]))]
        thresholds = self.family_parameter(variable, "threshold") if coding.is_ordinal else []
        return families.mean_parameter(coding, etas, thresholds if isinstance(thresholds, list) else [thresholds])

    def scalar_parameter(self, variable: Variable, name: str) -> Node:
        found = self.family_parameter(variable, name)
        assert isinstance(found, Node)
        return found

    @once
    def residual_sd(self, variable: Variable) -> Node:
        sigma = self.scalar_parameter(variable, "sigma") if variable.spec.additions.keeps_sigma else ZERO
        known = self.measurements(variable).residual_se
        return sigma if known is None else sqrt(square(sigma) + data(np.square(known), self.units.of(variable)))

    @once
    def likelihood_parameters(self, variable: Variable) -> families.Parameters:
        """The family's parameters for one true value, whatever the variable's other responses are."""
        found = {name: self.family_parameter(variable, name) for name in variable.family_parameters}
        if variable.spec.own_lag:
            found["sigma"] = add_all(piece.mask * sqrt(piece.variance) for piece in self.autoregression(variable))
        elif variable.spec.additions.residual_se is not None:
            found["sigma"] = self.residual_sd(variable)
        return found

    @once
    def normal_moments(self, variable: Variable) -> tuple[Node, Node]:
        """The mean and sd of a Gaussian true value, given the residuals that it is correlated with."""
        mean, sd = (self.likelihood_parameters(variable)[name] for name in ("mu", "sigma"))
        assert isinstance(mean, Node) and isinstance(sd, Node)
        shift, share = self.given_earlier(variable)
        return mean + sd * shift, sd * share

    @once
    def autoregression(self, variable: Variable) -> list[autoregression.Piece]:
        return autoregression.pieces(self, variable)

    @once
    def own_lag(self, variable: Variable) -> Node:
        """Stands for the previous deviation until the autoregression has been read off the predictor."""
        return Node("lag", unit=self.units.rows)

    # Latent values

    def is_imputed(self, variable: Variable) -> bool:
        """Whether the variable has true values that differ from its measurements and that the model needs."""
        spec, measured = variable.spec, self.measurements(variable)
        is_needed = spec.has_true_value or spec.is_centred or measured.measurement_se is not None
        is_cheap = variable.coding.is_gaussian and not spec.own_lag
        return bool((is_needed or is_cheap) and true_values.is_unknown(measured).any())

    @once
    def imputation(self, variable: Variable) -> true_values.Imputation:
        return true_values.imputation(self, variable)

    @once
    def true_value(self, variable: Variable) -> Node:
        unit, what = self.units.of(variable), Given(self.table.naming.of(variable.true_name), group=variable.spec.unit)
        if variable.spec.unit is None and not self.is_imputed(variable):
            return data(true_values.measured_values(self, variable), unit, is_value=True)
        return self.unless_fitted(what, unit, lambda: self.imputation(variable).value)

    @once
    def group_part(self, variable: Variable, group: GroupKey) -> Node:
        """What a group's rows have in common in the variable's predictor."""
        formula = variable.predictors[variable.parent]
        assert isinstance(formula, Linear)
        return group_means.averaged(self, variable, group, predictors.linear(self, variable, formula, at=group))

    @once
    def latent_mean(self, variable: Variable, group: GroupKey, scale: str) -> Node:
        """That of a finite group is in the variable's own units, on every scale."""
        is_finite = group in dict(variable.spec.sizes)

        def unknown() -> Node:
            mean = self.group_part(variable, group)
            own = group_means.in_own_units(self, variable, mean) if is_finite else None
            return mean if own is None else group_means.of_members(self, variable, group, own)

        if scale == "link":
            what = Given(self.table.naming.of(variable.mean_name(group)), group=group)
            return self.unless_fitted(what, self.units.group(group), unknown)
        mean = self.latent_mean(variable, group, "link")
        if scale == "sd":
            centre, sd = self.training().between_moments(variable, group)
            return (mean - centre) / sd
        return mean if is_finite else group_means.in_own_units(self, variable, mean)

    @once
    def unseen_part(self, variable: Variable, group: GroupKey) -> Node:
        """A standard normal for the new groups in which the variable's covariates cannot be read."""
        return effect(f"{variable.mean_name(group)} covariates", self.units.group(group))

    @once
    def between_moments(self, variable: Variable, group: GroupKey) -> tuple[Node, Node]:
        return predictors.between_moments(self, variable, group)

    def special(self, special: Special, user: Variable) -> Node:
        """The value of a latent term in one of `user`'s formulas."""
        if special.kind == "lag":
            lagged = self.design.variables[special.x.variable]
            return self.own_lag(user) if lagged is user else self.lagged_deviation(lagged, special)
        variable = self.design.variables[special.variable]
        if not special.uses_latent_mean:
            return self.true_value(variable)
        assert special.group is not None
        if special.kind == "latent":
            return self.latent_mean(variable, special.group, special.scale)
        return self.true_value(variable) - self.expected_value(variable, special.group)

    def expected_value(self, variable: Variable, group: GroupKey) -> Node:
        """The latent mean in the variable's own units."""
        mean = self.latent_mean(variable, group, "response")
        is_count = variable.coding.shape == "trials"
        return data(self.measurements(variable).values[:, 1], self.units.rows) * mean if is_count else mean

    def lagged_deviation(self, variable: Variable, lag: Special) -> Node:
        name = self.table.naming.of(f"{lag}_latent")
        if name not in self.lagged:
            self.lagged[name] = autoregression.lagged_deviation(self, variable, lag, name)
        return self.lagged[name]
