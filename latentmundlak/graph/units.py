"""The units of a sample, and how they nest."""

import numpy as np

from latentmundlak.design.records import Design, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.stages import LevelWeights, level_weights
from latentmundlak.errors import ModelError, listing
from latentmundlak.expression.nodes import Node, Unit, data
from latentmundlak.formula.calls import GroupKey


class Units:
    def __init__(self, design: Design, sample: Sample, weights: LevelWeights | None = None) -> None:
        self.sample, self.rows = sample, Unit("rows", sample.size)
        self._groups: dict[GroupKey, Unit] = {}
        self.rows.relatives.append(self.rows)
        self._design, self.weights = design, weights or level_weights(design, sample)
        self.rows.weights = self.weights.get(None)

    def group(self, key: GroupKey) -> Unit:
        if key not in self._groups:
            for variable in self._design.variables.values():
                if variable.spec.unit == key and variable.spec.additions.index:
                    variable.measurements(self.sample)  # defines the groups
            self._groups[key] = self._new_unit(key)
        return self._groups[key]

    def _new_unit(self, key: GroupKey) -> Unit:
        grouping = self.sample.grouping(key)
        unit = Unit(grouping.name, grouping.size, relatives=self.rows.relatives, weights=self.weights.get(key))
        for other_key, other in self._groups.items():
            rival = self.sample.grouping(other_key)
            if self.sample.are_same(key, other_key) and np.array_equal(rival.codes, grouping.codes):
                return other
            if self.sample.nests(key, other_key) and (codes := grouping.parent_codes(rival)) is not None:
                unit.parents[other] = codes
            if self.sample.nests(other_key, key) and (codes := rival.parent_codes(grouping)) is not None:
                other.parents[unit] = codes
        self.rows.parents[unit] = grouping.codes
        self.rows.relatives.append(unit)
        return unit

    def lies_in(self, inner: GroupKey, outer: GroupKey) -> bool:
        """As in the training rows. New rows that break the nesting leave a group's mean undefined."""
        if not self.sample.nests(inner, outer):
            return False
        if not self.group(inner).is_within(self.group(outer)):
            own, other = self.sample.grouping(inner), self.sample.grouping(outer)
            split = np.unique(own.codes[other.codes != other.codes[own.examples][own.codes]])
            raise ModelError(
                f"Each {own.name} lies in one {other.name} in the training data, but in the new data "
                f"{listing(own.labels[split])} lies in several. Give each of those groups a label of its own."
            )
        return True

    def of(self, variable: Variable) -> Unit:
        return self.rows if variable.spec.unit is None else self.group(variable.spec.unit)

    def coarsest(self, values: np.ndarray, unit: Unit) -> tuple[np.ndarray, Unit]:
        """Data on the coarsest unit in which it is constant, so that what it multiplies stays there."""
        for parent in sorted((p for p in unit.parents if p in unit.relatives), key=lambda parent: parent.fineness):
            codes, examples = unit.parents[parent], np.zeros(parent.size, dtype=np.intp)
            examples[codes] = np.arange(unit.size)
            glance = slice(0, None, max(1, unit.size // 200))
            if all(np.array_equal(values[examples[codes[rows]]], values[rows]) for rows in (glance, slice(None))):
                return values[examples], parent
        return values, unit

    def column(self, values: np.ndarray, unit: Unit) -> Node:
        return data(*self.coarsest(values, unit))
