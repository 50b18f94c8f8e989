"""The model's expressions with some columns, terms or latent values changed, and all else as it was."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import pandas as pd
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.columns import Term
from latentmundlak.design.measured.responses import Measurements
from latentmundlak.design.reading.groups import Grouping
from latentmundlak.design.records import GroupTerm, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.expression.algebra import substitute
from latentmundlak.expression.nodes import Node
from latentmundlak.formula.calls import GroupKey, Lazy, Special, exact_text, operands
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.series.chain import Chain
from latentmundlak.graph.series.dynamics import Dynamics
from latentmundlak.spec.series import Series


@dataclass(frozen=True)
class Intervention:
    """Group means and lags keep their values unless they are named here, whatever happens to the columns."""

    columns: Mapping[str, Any] = field(default_factory=dict)  # a value for each row
    terms: Mapping[str, np.ndarray] = field(default_factory=dict)  # between() and lag() terms, by their exact text
    shifts: Mapping[str, np.ndarray] = field(default_factory=dict)  # added to such terms, or to within()
    term_means: Mapping[tuple[Hashable, GroupKey], np.ndarray] = field(default_factory=dict)  # added, by group
    true_values: Mapping[str, Node] = field(default_factory=dict)  # by variable
    latent_means: Mapping[tuple[str, GroupKey, str], Node] = field(default_factory=dict)  # by variable, group and scale
    group_effects: Mapping[GroupKey, Node] = field(default_factory=dict)  # for all of a grouping's

    def __or__(self, other: "Intervention") -> "Intervention":
        return Intervention(*({**getattr(self, part.name), **getattr(other, part.name)} for part in fields(self)))

    def moves_mean(self, variable: str, group: GroupKey | None) -> bool:
        return any(key[:2] == (variable, group) for key in self.latent_means)

    def touches(self, lazy: Lazy) -> bool:
        if isinstance(lazy, LazyVariable):
            return lazy.name in self.columns
        if not isinstance(lazy, Special):
            return any(map(self.touches, operands(lazy)))
        if exact_text(lazy) in {*self.terms, *self.shifts}:
            return True
        if not lazy.is_latent:
            return lazy.kind == "within" and self.touches(lazy.x)
        if lazy.uses_latent_mean and self.moves_mean(lazy.variable, lazy.group):
            return True
        return lazy.kind in ("within", "me", "mi") and lazy.variable in self.true_values

    def touches_term(self, term: Term) -> bool:
        return term.mean_of in self.term_means if term.mean_of else any(map(self.touches, term.expressions))


class MovedSample(Sample):
    """The rows of another sample, with an intervention's columns and observed terms."""

    def __init__(self, base: Sample, intervention: Intervention) -> None:
        super().__init__(base.frame, base.env, base.training)
        self.base, self.intervention = base, intervention

    def column(self, name: str) -> pd.Series:
        columns = self.intervention.columns
        return pd.Series(columns[name], name=name, copy=False) if name in columns else self.base.column(name)

    def require(self, names: list[str], complete: bool = True) -> None:
        self.base.require(names, complete)

    def grouping(self, key: GroupKey) -> Grouping:
        return self.base.grouping(key)

    def group_means(self, key: GroupKey, identity: Hashable, columns: Callable[[Sample], np.ndarray]) -> np.ndarray:
        return self.base.group_means(key, identity, columns) + self.intervention.term_means.get((identity, key), 0)

    def previous(self, lag: Special, x: Lazy) -> tuple[np.ndarray, np.ndarray]:
        return self.base.previous(lag, x)

    def special(self, special: Special) -> Any:
        if special.is_latent or not self.intervention.touches(special):
            return self.base.special(special)
        return self.cached(("special", exact_text(special)), lambda: self._moved(special))

    def _moved(self, special: Special) -> Any:
        text, intervention = exact_text(special), self.intervention
        values = intervention.terms[text] if text in intervention.terms else self.base.special(special)
        columns = np.asarray(values, dtype=float).reshape(self.size, -1) + intervention.shifts.get(text, 0)
        if special.kind == "within" and intervention.touches(special.x):
            columns += self.dummies(special.x) - self.base.dummies(special.x)
        return pd.Series(columns[:, 0], copy=False) if columns.shape[1] == 1 else columns


class Intervened(Builder):
    """Takes every unknown from `base`, so that two interventions on one builder differ in nothing else.

    A latent-centred lag keeps its deviation, as any lag keeps its value. With `moves_levels` it is instead taken from
    the level that the series has under the intervention.
    """

    def __init__(self, base: Builder, intervention: Intervention, moves_levels: bool = False) -> None:
        vars(self).update(vars(base))
        self.base, self.intervention, self.moves_levels = base, intervention, moves_levels
        self.sample, self.built = MovedSample(base.sample, intervention), {}

    def training(self) -> Builder:
        return self.base.training()

    def measurements(self, variable: Variable) -> Measurements:
        return self.base.measurements(variable)

    def layout(self, variable: Variable) -> Measurements:
        measured = self.base.layout(variable)
        return replace(measured, rows=self.sample.rows(measured.rows.selected))

    def group_effect(self, term: GroupTerm, element: tuple[int, int]) -> Node:
        return self.intervention.group_effects.get(term.group) or self.base.group_effect(term, element)

    def given_earlier(self, owner: GroupTerm | Variable, element: tuple[int, int] = (0, 0)) -> tuple[Node, Node]:
        return self.base.given_earlier(owner, element)

    def own_lag(self, variable: Variable) -> Node:
        return self.base.own_lag(variable)

    def true_value(self, variable: Variable) -> Node:
        return self.intervention.true_values.get(variable.name) or self.base.true_value(variable)

    def latent_mean(self, variable: Variable, group: GroupKey, scale: str) -> Node:
        changed = self.intervention.latent_means
        if (variable.name, group, scale) in changed:
            return changed[variable.name, group, scale]
        if (variable.name, group, "link") in changed:
            return super().latent_mean(variable, group, scale)
        return self.base.latent_mean(variable, group, scale)

    def group_part(self, variable: Variable, group: GroupKey) -> Node:
        return super().group_part(variable, group) if self.moves_levels else self.base.group_part(variable, group)

    def lagged_deviation(self, variable: Variable, lag: Special) -> Node:
        return self._set_lag(lag) or self.base.lagged_deviation(variable, lag)

    def chain(self, series: Series) -> Chain:
        return self.base.chain(series)

    def dynamics(self, series: Series) -> Dynamics:
        return super().dynamics(series) if self.moves_levels else self.base.dynamics(series)

    def predicted(self, variable: Variable) -> tuple[Node, Node]:
        """Autoregressive residuals count as zero. So does the more distant past, once a lag is set."""
        assert variable.series is not None
        lags = {self.design.variables[lag.x.variable]: self._set_lag(lag) for lag in variable.spec.latent_lags}
        past = {self.own_lag(v): own or self.dynamics(variable.series).last_deviation(v) for v, own in lags.items()}
        (mean,) = substitute([self.predictor(variable, variable.parent, 0)], past)
        if not lags or any(lags.values()):
            return mean, self.residual_sd(variable)
        dynamics = self.dynamics(variable.series)
        before, sd = dynamics.predicted(variable)
        return mean + (before - substitute([dynamics.scope.predictor(variable, variable.parent, 0)], past)[0]), sd

    def _set_lag(self, lag: Special) -> Node | None:
        values = self.intervention.terms.get(exact_text(lag))
        if values is not None:
            return self.units.column(values.ravel(), self.units.rows)
        return self.base._set_lag(lag) if isinstance(self.base, Intervened) else None
