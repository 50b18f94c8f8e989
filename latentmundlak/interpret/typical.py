"""The typical group, which a grid describes unless it names one."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from latentmundlak.design.columns import Term
from latentmundlak.design.records import Design, Variable
from latentmundlak.design.stages import population_weights
from latentmundlak.expression.algebra import group_sum, substitute
from latentmundlak.expression.nodes import ZERO, Node, Unknown, data, walk
from latentmundlak.formula.calls import GroupKey, Special, exact_text
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.interventions import Intervention
from latentmundlak.interpret.grids import group_keys, key_columns
from latentmundlak.results.intervening import moves
from latentmundlak.results.intervening.settings import observed_mean_set


@dataclass(frozen=True)
class Typical:
    """`varied` are the names in the grid. A grouping is typical unless they name it, or one that lies within it."""

    design: Design
    varied: Collection[str]

    @cached_property
    def named(self) -> list[GroupKey]:
        columns = {key: set(key_columns(self.design, key)) for key in group_keys(self.design)}
        whole = [key for key, own in columns.items() if own <= set(self.varied)]
        loose = set(self.varied).difference(*(columns[key] for key in whole))
        return [key for key, own in columns.items() if key in whole or own & loose]

    @cached_property
    def groups(self) -> list[GroupKey]:
        keys = dict.fromkeys(group_keys(self.design))
        return [key for key in keys if not any(self.design.sample.nests(named, key) for named in self.named)]

    @cached_property
    def hidden(self) -> list[str]:
        """The labels that the grid does without."""
        design = self.design
        labels = dict.fromkeys(name for key in group_keys(design) for name in key_columns(design, key))
        values = moves.value_columns(
            design.sample, (lazy for v in design.variables.values() for lazy in v.expressions())
        )
        return [name for name in labels if name in design.sample.frame and name not in {*self.varied, *values}]

    def labelled(self, grid: pd.DataFrame, defaults: pd.DataFrame) -> pd.DataFrame:
        """The grid with labels that occur together with the named ones, so that every row has a place."""
        frame = self.design.sample.frame
        named = [name for key in self.named for name in key_columns(self.design, key) if name in self.varied]
        named, places = list(dict.fromkeys(named)), np.full(len(grid), -1)
        if named:
            frame = frame.drop_duplicates(named)
            known, wanted = (pd.MultiIndex.from_frame(rows[named].astype(object)) for rows in (frame, grid))
            places = known.get_indexer(wanted)
        labels = {name: pd.concat([frame[name], defaults[name][:1].astype(frame[name].dtype)]) for name in self.hidden}
        return grid.assign(**{name: column.array.take(places) for name, column in labels.items()})

    def intervention(self, builder: Builder) -> Intervention:
        """No group effects, and average means and lags. Inside a named group, a mean is that group's."""
        result = Intervention(group_effects=dict.fromkeys(self.groups, ZERO))
        for variable in self.design.variables.values():
            for group in (group for group in variable.spec.mean_groups if group in self.groups):
                outer = self._finest_named(group, variable.spec.mean_groups)
                centre = builder.latent_mean(variable, outer, "link") if outer else _centre(builder, variable, group)
                result |= Intervention(latent_means={(variable.name, group, "link"): centre})
            if variable.spec.unit in self.groups and variable.spec.has_true_value:
                result |= Intervention(
                    true_values={variable.name: moves.true_value_at(builder, variable, builder.sample)}
                )
        for term in moves.written_specials(self.design):
            if term.group in self.groups and term.kind in ("lag", "first"):
                result |= self._lag(builder, term)
            elif term.group in self.groups and term.kind in ("between", "within") and not term.is_latent:
                result |= observed_mean_set(builder, term, self._observed_mean(builder, term))
        terms = (term for _, _, linear in self.design.linear_predictors() for term in linear.slopes)
        for mean in (term for term in terms if term.mean_of and term.mean_of[1] in self.groups):
            result |= _at_its_average(builder, mean)
        return result

    def _finest_named(self, group: GroupKey | None, among: Collection[GroupKey]) -> GroupKey | None:
        outer = [key for key in among if key not in self.groups and group and self.design.sample.nests(group, key)]
        return next(iter(self.design.sample.finest_first(outer)), None)

    def _observed_mean(self, builder: Builder, term: Special) -> np.ndarray:
        sample, outer = builder.sample, self._finest_named(term.group, self.named)
        if outer is None:
            training = self.design.sample
            return np.asarray(np.average(training.dummies(term.x), 0, training.weights, keepdims=True))
        return sample.group_means(outer, exact_text(term.x), lambda s: s.dummies(term.x))[sample.grouping(outer).codes]

    def _lag(self, builder: Builder, lag: Special) -> Intervention:
        """The grid's own earlier rows count only if it varies both the time and what is lagged."""
        if lag.time in self.varied and set(moves.value_columns(builder.sample, [lag])) & set(self.varied):
            return Intervention()
        training = self.design.sample
        mean = (
            0.0
            if lag.is_latent
            else np.ma.average(np.ma.masked_invalid(np.asarray(training.special(lag))), 0, training.weights)
        )
        return Intervention(terms={exact_text(lag): np.tile(np.asarray(mean), (builder.sample.size, 1))})


def _centre(builder: Builder, variable: Variable, group: GroupKey) -> Node:
    """The average over the fitted groups of what their latent means are expected to be."""
    training = Builder(builder.table)
    mean, unit = training.latent_mean(variable, group, "link"), training.units.group(group)
    unknowns = (node for node in walk([mean]) if isinstance(node, Unknown))
    shares = data(population_weights(builder.design, group) / unit.size, unit)
    return group_sum(shares * substitute([mean], dict.fromkeys(unknowns, ZERO))[0], unit, None)


def _at_its_average(builder: Builder, mean: Term) -> Intervention:
    assert mean.mean_of is not None
    source, group = mean.mean_of
    own = builder.sample.group_means(group, source, lambda sample: source.observed(sample.all_rows))
    return Intervention(term_means={mean.mean_of: source.means - own})
