"""Sets of rows that follow their predecessors alike, each as a unit of its own."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np
import pandas as pd

from latentmundlak.errors import ModelError
from latentmundlak.expression.algebra import NotLinear, group_sum, linear_form, substitute
from latentmundlak.expression.nodes import (
    Choice,
    Data,
    Dot,
    Elementwise,
    Foreign,
    Given,
    Node,
    Sum,
    Unit,
    Unknown,
    add_all,
    data,
    leaves,
    spread,
    walk,
)
from latentmundlak.graph.series.chain import Chain

_MOST_DISTANCES = 6  # that get a stretch each, where all groups share their coefficients


class Stretch:
    def __init__(self, chain: Chain, rows: np.ndarray) -> None:
        self.chain, self.rows, self.steps = chain, rows, chain.steps[rows]
        self.is_first, self.follows_training = bool(chain.is_first[rows[0]]), bool(chain.follows_training[rows[0]])
        self.is_next = not self.is_first and bool((self.steps == 1).all())
        self.unit = self._unit_of(rows)

    def _unit_of(self, rows: np.ndarray) -> Unit:
        whole = self.chain.rows
        return Unit("rows", len(rows), {whole: rows} | {unit: codes[rows] for unit, codes in whole.parents.items()})

    def present(self, nodes: Iterable[Node]) -> list[Node]:
        """Expressions on all rows, for these alone."""
        return self._moved(list(nodes), self.rows)

    def previous(self, nodes: Iterable[Node]) -> list[Node]:
        """The same for the row before each."""
        return self._moved(list(nodes), self.chain.previous[self.rows])

    def _moved(self, nodes: list[Node], rows: np.ndarray) -> list[Node]:
        chain, is_present = self.chain, rows is self.rows
        imputed = {chain.scope.true_value(v): v for v in chain.members if chain.is_unknown[v].any()}

        def stays(node: Node) -> bool:
            return node.unit is not chain.rows if is_present else chain.group.is_within(node.unit)

        def is_made_here(node: Node) -> bool:
            return isinstance(node, Elementwise | Foreign) and not stays(node) and node not in imputed

        def moved(node: Node) -> Node:
            variable = imputed.get(node)
            if variable and not (isinstance(node, Given) and chain.is_unknown[variable][rows].any()):
                return chain.values(variable, rows, self.unit)
            if stays(node):
                return node
            if isinstance(node, Data):
                return data(spread(node.values, node.unit, chain.rows)[rows], self.unit, node.is_value)
            if isinstance(node, Dot):
                return Dot(spread(node.matrix, node.unit, chain.rows)[rows], node.positions, self.unit)
            return node if is_present else self._fetched(node)

        return substitute(nodes, {node: moved(node) for node in walk(nodes, is_made_here) if not is_made_here(node)})

    @cached_property
    def _link(self) -> tuple[Unit, Unit]:
        """The previous rows as a unit, and a twin of this one that knows no more than the groups."""
        group, own = self.chain.group, np.arange(self.unit.size)
        twin = Unit("rows", len(own), {unit: self.unit.parents[unit] for unit in (group, *group.parents)})
        link = self._unit_of(self.chain.previous[self.rows])
        link.parents[twin] = self.unit.parents[twin] = own
        return link, twin

    def _fetched(self, node: Node) -> Node:
        """An unknown of the previous row. No rule sees through this, so its normal is sampled."""
        for choice in leaves([node], Choice):
            raise ModelError(
                f"The discrete gaps of {choice.name.removesuffix('_latent')} cannot be summed over in a series, where "
                "they reach the next row. Fill them by multiple imputation, or drop their rows."
            )
        return data(np.ones(self.unit.size), self.unit) * Sum(node, *self._link)

    def distances(self, beside: list[Node]) -> tuple[np.ndarray, Unit]:
        """The steps, once for each group and distance if nothing `beside` them crosses such cells."""
        group = self.chain.group
        if not all(node.unit is self.unit or group.is_within(node.unit) for node in walk(beside)):
            return self.steps, self.unit
        return self._cells

    @cached_property
    def _cells(self) -> tuple[np.ndarray, Unit]:
        group = self.chain.group
        pairs = self.unit.parents[group] * (self.steps.max() + 1) + self.steps
        _, examples, codes = np.unique(pairs, return_index=True, return_inverse=True)
        cells = Unit("cells", len(examples), {u: self.unit.parents[u][examples] for u in (group, *group.parents)})
        self.unit.parents[cells] = codes
        return self.steps[examples], cells

    def on_all_rows(self, node: Node, coefficients: Iterable[Node] = ()) -> Node:
        """With zeros in the other rows. It stays linear in those unknowns that `coefficients` do not hold."""
        held = set(leaves(coefficients, Unknown))
        with suppress(NotLinear):
            form = linear_form(node, lambda part: isinstance(part, Unknown) and part not in held)
            return add_all(group_sum(weight, self.unit, self.chain.rows) * key for key, weight in form.items())
        return group_sum(node, self.unit, self.chain.rows)


def stretches_of(chain: Chain, is_shared: bool) -> Iterator[Stretch]:
    """`is_shared` says that all groups have the same coefficients, so that one distance's rows can be pooled."""
    kinds = chain.is_first + 2 * chain.follows_training + 4 * chain.touches_unknown
    for kind in np.unique(kinds):
        rows = np.flatnonzero(kinds == kind)
        steps, apart = chain.steps[rows], [0 if chain.is_first[rows[0]] else 1]
        if is_shared and not chain.touches_unknown[rows[0]]:
            apart += list(pd.Series(steps).value_counts().index[:_MOST_DISTANCES])
        codes = np.where(np.isin(steps, apart), steps, -1)
        yield from (Stretch(chain, rows[codes == code]) for code in np.unique(codes))
