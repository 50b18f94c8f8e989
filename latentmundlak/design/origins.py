"""Makes the terms that nobody wrote from their records, for a new model and a saved one alike."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from formulae import terms as formulae_terms

from latentmundlak.design.columns import ByGroup, Term, evaluate_terms, intercept
from latentmundlak.design.records import GroupTerm, Linear, Variable
from latentmundlak.design.sample import Rows, Sample
from latentmundlak.design.true_means.moments import Strata, chance_shares
from latentmundlak.formula.calls import Lazy, Special, exact_text, parts
from latentmundlak.formula.syntax import Place
from latentmundlak.formula.terms import single_term
from latentmundlak.spec.model import SubModel, TrueMean
from latentmundlak.spec.terms import (
    Alone,
    Between,
    BySize,
    Deviation,
    Estimated,
    Generated,
    GroupKey,
    Kept,
    Mean,
    Origin,
    Shrinkage,
    Written,
)


class Terms:
    """The term behind each origin, evaluated once."""

    def __init__(self, variables: dict[str, Variable], sample: Sample) -> None:
        self.variables, self.sample = variables, sample
        self._cache: dict[Hashable, Any] = {}

    def cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def __getitem__(self, origin: Origin) -> Term:
        return self.cached(origin, lambda: self._make(origin))

    def on_all_rows(self, origin: Origin) -> Term:
        return on_rows(self[origin], self.sample.all_rows)

    def kept(self, origin: Origin, columns: np.ndarray) -> Origin:
        """A latent term keeps all its columns or none."""
        return origin if columns.all() or self[origin].factors else Kept(origin, tuple(columns.tolist()))

    def add_submodel(self, variable: Variable, submodel: SubModel) -> None:
        rows = variable.measurements(self.sample).rows
        constant = [] if variable.coding.is_ordinal else [intercept(rows)]
        terms = [self.generated(term, rows) for term in submodel.terms]
        effects = [GroupTerm(intercept(rows), group) for group in submodel.groups]
        variable.submodel = submodel
        variable.predictors[variable.parent] = Linear(variable.prefix, constant + terms, effects)

    def add_true_mean(self, variable: Variable, group: GroupKey, record: TrueMean) -> None:
        variable.true_means[group], start = record, 0
        if record.means is None:
            return
        linear, rows = variable.predictors[variable.parent], variable.measurements(self.sample).rows
        assert isinstance(linear, Linear)
        linear.terms += [self.generated(term, rows) for term in record.informants]
        if record.errors is not None:
            variable.mean_errors[group] = partial(self.estimates, record.errors)
        for origin in record.terms:
            places = slice(start, start := start + self.observed(origin, self.sample).shape[1])
            variable.mean_columns[group, self[origin]] = partial(self._some_estimates, record.means, places)

    def add_means(self, variable: Variable, parameter: str, origins: tuple[Origin, ...]) -> None:
        """The terms that between(gr=) stands for."""
        linear, rows = variable.predictors[parameter], variable.measurements(self.sample).rows
        assert isinstance(linear, Linear)
        variable.added_means[parameter] = (*variable.added_means.get(parameter, ()), *origins)
        linear.terms += [on_rows(self[origin], rows) for origin in origins]

    def observed(self, origin: Origin, sample: Sample) -> np.ndarray:
        """The term's columns on all the sample's rows, without any latent factor."""
        term = self[origin]
        is_at_hand = sample is self.sample and not term.factors and len(term.plug_in) == sample.size
        return term.plug_in if is_at_hand else term.observed(sample.all_rows)

    def estimates(self, estimated: Estimated, sample: Sample, unread: frozenset[str] = frozenset()) -> np.ndarray:
        """For each of the sample's groups. A fitted one keeps its values."""

        def values() -> np.ndarray:
            fitted = sample.grouping(estimated.group).fitted
            if fitted is None:
                return estimated.values
            result = estimated.values[fitted] * (fitted >= 0)[:, None]
            if estimated.for_new and (fitted < 0).any():
                result[fitted < 0] = self._of_new(estimated.for_new, estimated.group, sample, unread)[fitted < 0]
            return result

        return sample.cached((estimated, unread), values)

    def _some_estimates(self, estimated: Estimated, places: slice, sample: Sample) -> np.ndarray:
        return self.estimates(estimated, sample)[:, places]

    def _of_new(self, rule: Shrinkage | BySize, group: GroupKey, sample: Sample, unread: frozenset[str]) -> np.ndarray:
        if isinstance(rule, Shrinkage):
            return self._shrunk(rule, group, sample, unread)
        sizes = Strata(sample, group, rule.members, None).sizes
        return np.column_stack([np.interp(sizes, rule.sizes, column) for column in rule.values.T])

    def _shrunk(self, shrinkage: Shrinkage, group: GroupKey, sample: Sample, unread: frozenset[str]) -> np.ndarray:
        sources = [self.observed(origin, sample) for origin in shrinkage.sources]
        exposures = [self.variables[name].on_rows(sample, name not in unread) for name in shrinkage.exposures]
        columns = np.column_stack([np.ones(sample.size), *sources, *exposures])
        strata = Strata(sample, group, shrinkage.members, np.flatnonzero(np.isfinite(columns).all(axis=1)))
        means = strata.means(strata.of_members(columns))
        shares = chance_shares(shrinkage.signal, shrinkage.noise, strata.sizes)
        values = means @ shrinkage.linear - (means @ shrinkage.basis * shares) @ shrinkage.back
        return np.where(strata.sizes[:, None] > 0, values, np.nan)

    def _estimated_term(self, estimated: Estimated) -> Term:
        def observed(rows: Rows) -> np.ndarray:
            codes = rows.pick(rows.sample.grouping(estimated.group).codes)
            return np.nan_to_num(self.estimates(estimated, rows.sample))[codes]

        width, by_group = estimated.values.shape[1], ByGroup(estimated.group, partial(self.estimates, estimated))
        levels = list(range(width)) if width > 1 else None
        return Term(estimated.name, "numeric", observed(self.sample.all_rows), observed, levels, by_group=by_group)

    def generated(self, term: Generated, rows: Rows) -> Term:
        return replace(
            on_rows(self[term.origin], rows),
            stays_centred=term.stays_centred,
            prior_sd=term.prior_sd,
            is_mean_only=term.is_mean_only,
        )

    def _make(self, origin: Origin) -> Term:
        match origin:
            case Written():
                linear = self.variables[origin.variable].predictors[origin.parameter]
                assert isinstance(linear, Linear)
                return linear.effects[origin.place].term if origin.is_effect else linear.terms[origin.place]
            case Alone():
                return self._alone(self._written_part(origin.text))
            case Deviation():
                lazy = self.variables[origin.variable].spec.response.expression
                place = next(special.place for special in self._specials() if special.variable == origin.variable)
                return self._alone(Special("within", lazy, place, origin.group, latent=True, options=("latent=True",)))
            case Between():
                lazy = self._written_part(origin.text)
                return self._alone(Special("between", lazy, getattr(lazy, "place", None) or Place("", 0), origin.group))
            case Mean():
                return self.on_all_rows(origin.source).group_means(origin.group, self.sample.all_rows)
            case Kept():
                return self[origin.source].keeping(np.array(origin.columns))
            case Estimated():
                return self._estimated_term(origin)

    def _specials(self) -> list[Special]:
        return [special for variable in self.variables.values() for special in variable.spec.response.specials()]

    def _written_part(self, text: str) -> Lazy:
        expressions = (lazy for v in self.variables.values() for lazy in v.spec.response.predictor_expressions())
        return next(part for lazy in expressions for part in parts(lazy) if exact_text(part) == text)

    def _alone(self, lazy: Lazy) -> Term:
        return evaluate_terms([formulae_terms.Intercept(), single_term(lazy)], self.sample.all_rows)[1]


def on_rows(term: Term, rows: Rows) -> Term:
    """A copy of the term whose training columns cover these rows."""
    plug_in = rows.pick(term.plug_in) if len(term.plug_in) == rows.sample.size else term.plug_in_on(rows)
    return replace(term, plug_in=plug_in, weights=None if term.weights is None else rows.weights)
