"""The one builder of predictors, group effects and latent values.

It writes every unknown Gaussian quantity in terms of standard normals. Sampling, collapsing,
prediction and cross-validation all start from its expressions.
"""

from __future__ import annotations

import numpy as np

from latentmundlak.design.records import Linear, Variable
from latentmundlak.expression.nodes import (
    ZERO,
    Given,
    Node,
    ParameterEntry,
    data,
    sqrt,
    square,
)
from latentmundlak.formula.calls import TRAITS, GroupKey, Special
from latentmundlak.graph import families, group_means, predictors, slopes, true_values
from latentmundlak.graph.scope import Knowledge, Scope, once
from latentmundlak.graph.series.chain import Chain
from latentmundlak.graph.series.dynamics import Dynamics
from latentmundlak.spec.series import Series


class Builder(Scope):
    @once
    def training(self) -> Builder:
        """The builder for quantities that the training data fixes, such as a between-group sd."""
        return (
            Builder(self.table) if self.sample.is_new or self.knowledge.is_fitted is not Knowledge.is_fitted else self
        )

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
            return (
                [ParameterEntry(position) for position in positions]
                if positions.ndim
                else ParameterEntry(int(positions))
            )
        if name != variable.parent:
            return families.inverse_link(coding.family.link[name], self.predictor(variable, name, 0))
        if variable.series:
            return self.predicted(variable)[0]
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
        if variable.series:
            found["sigma"] = self.predicted(variable)[1]
        elif variable.spec.additions.residual_se is not None:
            found["sigma"] = self.residual_sd(variable)
        return found

    @once
    def normal_moments(self, variable: Variable) -> tuple[Node, Node]:
        """The mean and sd of a Gaussian true value, given the residuals that it is correlated with."""
        if variable.series:
            return self.dynamics(variable.series).moments(variable)
        mean, sd = (self.likelihood_parameters(variable)[name] for name in ("mu", "sigma"))
        assert isinstance(mean, Node) and isinstance(sd, Node)
        shift, share = self.given_earlier(variable)
        return mean + sd * shift, sd * share

    # Series

    @once
    def chain(self, series: Series) -> Chain:
        return Chain(self, series)

    @once
    def dynamics(self, series: Series) -> Dynamics:
        return Dynamics(self, self.chain(series))

    @once
    def predicted(self, variable: Variable) -> tuple[Node, Node]:
        """The mean and sd of a member of a series, given the past."""
        assert variable.series is not None
        return self.dynamics(variable.series).predicted(variable)

    # Latent values

    def is_imputed(self, variable: Variable) -> bool:
        """Whether the variable has true values that differ from its measurements and that the model needs."""
        if variable.series:
            return bool(self.chain(variable.series).is_unknown[variable].any())
        spec, measured = variable.spec, self.measurements(variable)
        is_needed = spec.has_true_value or spec.is_centred or measured.measurement_se is not None
        return bool((is_needed or variable.coding.is_gaussian) and true_values.is_unknown(measured).any())

    @once
    def imputation(self, variable: Variable) -> true_values.Imputation:
        return true_values.imputation(self, variable)

    @once
    def true_value(self, variable: Variable) -> Node:
        unit = self.units.of(variable)
        what = Given(self.table.naming.of(variable.true_name), unit, group=variable.spec.unit)
        if variable.series:
            values = self.chain(variable.series).values(variable, np.arange(unit.size), unit)
            return self.unless_fitted(what, lambda: values) if self.is_imputed(variable) else values
        if variable.spec.unit is None and not self.is_imputed(variable):
            return data(true_values.measured_values(self, variable), unit, is_value=True)
        return self.unless_fitted(what, lambda: self.imputation(variable).value)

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
            what = Given(self.table.naming.of(variable.mean_name(group)), self.units.group(group), group=group)
            return self.unless_fitted(what, unknown)
        mean = self.latent_mean(variable, group, "link")
        if scale == "sd":
            centre, sd = self.training().between_moments(variable, group)
            return (mean - centre) / sd
        return mean if is_finite else group_means.in_own_units(self, variable, mean)

    @once
    def between_moments(self, variable: Variable, group: GroupKey) -> tuple[Node, Node]:
        return predictors.between_moments(self, variable, group)

    def special(self, special: Special, user: Variable) -> Node:
        """The value of a latent term in one of `user`'s formulas."""
        if special.kind == "lag":
            lagged = self.design.variables[special.x.variable]
            return self.own_lag(lagged) if user.series else self.lagged_deviation(lagged, special)
        if special.kind in TRAITS:
            return slopes.trait(self, special)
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
        """For a formula outside the series. Both spellings of the lag are one value."""
        name, series = self.lag_name(variable), variable.series
        assert name is not None and series is not None
        if name not in self.lagged:
            what = Given(name, self.units.rows)
            self.lagged[name] = self.unless_fitted(what, lambda: self.dynamics(series).lagged_deviations[variable])
        return self.lagged[name]
