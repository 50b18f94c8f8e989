"""Averages of expressions over the fitted rows, for each draw."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from latentmundlak.design.records import Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.stages import population_weights
from latentmundlak.errors import ModelError
from latentmundlak.expression.algebra import linear_form, substitute
from latentmundlak.expression.blocks import evaluate_in_blocks, select
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Given,
    Node,
    ParameterEntry,
    StandardNormal,
    Unit,
    add_all,
    common_unit,
    finer,
    leaves,
    spread,
    values_of,
)
from latentmundlak.expression.numeric import Evaluator
from latentmundlak.expression.polynomials import expanded
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.scope import Knowledge, PendingLag
from latentmundlak.results.fit import Fit
from latentmundlak.results.fitted_values import FittedValues

_CHUNK_VALUES = 2**23  # of the group effects and latent values that are fetched at a time
_PIECE_VALUES = 2**18  # that are handed on together, and stay in the processor's cache


def fitted_builder(fit: Fit) -> Builder:
    """Builds on the training rows, with every group effect and latent value as it was fitted."""
    return Builder(fit.table, knowledge=Knowledge(is_fitted=lambda group: True))


@dataclass(frozen=True)
class _Sum:
    """A product of unknowns that vary over a unit, to be added up with these weights and multiplied by `factor`."""

    place: int
    factor: np.ndarray
    node: Node
    weights: np.ndarray


class Averages:
    """What is linear in the data is averaged before it meets the draws, so its cost does not grow with both."""

    def __init__(self, fit: Fit) -> None:
        self.fit, self.builder, self.vector = fit, fitted_builder(fit), fit.vector
        self._samples: dict[Node, Sample] = {}
        self._processes: dict[Node, np.ndarray] = {}

    def known(self, draws: np.ndarray) -> Node:
        """A scalar node that takes these values."""
        self.vector = np.vstack([self.vector, draws])
        return ParameterEntry(len(self.vector) - 1)

    def located(self, root: Node, builder: Builder) -> Node:
        """Notes that the Gaussian processes in the expression are those at the builder's inputs."""
        processes = self.fit.plans(True).hsgp_terms
        self._samples |= {node: builder.sample for node in leaves([root], Given) if node.name in processes}
        return root

    def scalar(self, node: Node) -> np.ndarray:
        return np.broadcast_to(Evaluator(self.vector, self.fit.given)([node])[0], self.fit.size)

    def of(self, node: Node, variable: Variable) -> np.ndarray:
        return self.of_each([(node, variable)])[0]

    def of_each(self, wanted: list[tuple[Node, Variable]]) -> np.ndarray:
        """Each node's average over the rows of a variable. A group's own effects count as the population's."""
        totals, sums = np.zeros((len(wanted), self.fit.size)), defaultdict(list)
        for place, (node, variable) in enumerate(wanted):
            for unknowns, weight in expanded(without_lag(node)).items():
                varying = [part for part in unknowns if part.unit is not None]
                factor = self.scalar(math.prod((part for part in unknowns if part.unit is None), start=ONE))
                if (moment := self._population_moment(varying)) is not None:
                    totals[place] += factor * self.scalar(moment) * self._weights(weight, variable, None).sum()
                else:
                    product = math.prod(varying, start=ONE)
                    sums[product.home].append(
                        _Sum(place, factor, product, self._weights(weight, variable, product.unit))
                    )
        for unit, parts in sums.items():
            roots = list(dict.fromkeys(part.node for part in parts))
            for index, values in self.in_chunks(roots, unit):
                for part in parts:
                    totals[part.place] += part.factor * (part.weights[index] @ values[roots.index(part.node)])
        return totals

    def _weights(self, weight: Node, variable: Variable, unit: Unit | None) -> np.ndarray:
        """The data's share in an average over the variable's rows, added up within each element of `unit`."""
        if weight.unit is None and unit is None:
            return np.asarray(values_of(weight))
        own = self.builder.units.of(variable)
        finest = finer(own, finer(weight.unit, unit))
        assert finest is not None
        shares = spread(row_weights(self.builder, variable), own, finest)
        shares = shares / shares.sum() * spread(values_of(weight), weight.unit, finest)
        return shares if unit in (None, finest) else np.bincount(finest.parents[unit], shares, unit.size)

    def _population_moment(self, nodes: Sequence[Node]) -> Node | None:
        """The mean of a product of at most two group effects. None for any other product."""
        names = {record.name for record in self.fit.table.effects.values()}
        fitted = [node for node in nodes if isinstance(node, Given) and node.name in names]
        if len(nodes) > 2 or len(fitted) < len(nodes):
            return None
        drawn = [self.fit.outputs[node.name].nodes[node.element] for node in fitted]
        forms = [linear_form(node, lambda part: isinstance(part, StandardNormal | Given)) for node in drawn]
        if common_unit(loading for form in forms for loading in form.values()) is not None:
            return None
        if len(forms) < 2:
            return forms[0].get(ONE, ZERO) if forms else ONE
        return add_all(loading * forms[1].get(normal, ZERO) for normal, loading in forms[0].items())

    def covariance(self, first: Given, second: Given) -> Node:
        """Of two normal group effects, in the population."""
        both, *means = (self._population_moment(nodes) for nodes in ([first, second], [first], [second]))
        if both is None or means[0] is None or means[1] is None:
            raise ModelError(f"The variance of {first.name} differs between groups.")
        return both - means[0] * means[1]

    def in_chunks(
        self, roots: list[Node], unit: Unit, order: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some elements of the unit at a time, with the roots' values there: root by element by draw."""
        if order is None:
            order = np.lexsort([np.arange(unit.size), *(unit.parents[p] for p in sorted(unit.parents, key=_by_size))])
        fitted = [node for node in leaves(roots, Given) if node.unit is not None]
        step = max(1, _CHUNK_VALUES // (self.fit.size * max(len(roots), len(fitted))))
        for index in np.split(order, range(step, len(order), step)):
            values, piece = self._evaluated(roots, fitted, unit, index), max(1, _PIECE_VALUES // self.fit.size)
            yield from ((index[at : at + piece], values[:, at : at + piece]) for at in range(0, len(index), piece))

    def _evaluated(self, roots: list[Node], fitted: list[Given], unit: Unit, index: np.ndarray) -> np.ndarray:
        needed = select(roots, unit, np.sort(index))
        values = {node: self._fitted(node, needed[node.home]) for node in fitted}

        def supply(node: Given, at: np.ndarray) -> np.ndarray:
            return np.asarray(values[node][np.searchsorted(needed[node.home], at)], dtype=float)

        return evaluate_in_blocks(roots, unit, self.vector, supply, index)

    def _fitted(self, node: Given, index: np.ndarray) -> np.ndarray:
        if node.name not in self.fit.plans(True).hsgp_terms:
            return self.fit.given(node, index)
        if node not in self._processes:
            sample = self._samples.get(node, self.builder.sample)
            self._processes[node] = FittedValues(self.fit, sample, 0).process(node.name)
        return self._processes[node][(index, *node.element)]


def _by_size(unit: Unit) -> int:
    return unit.size


def without_lag(node: Node) -> Node:
    """A series' previous deviation from its level is zero on average."""
    return substitute([node], dict.fromkeys(leaves([node], PendingLag), ZERO))[0]


def row_weights(builder: Builder, variable: Variable) -> np.ndarray:
    """How much each element of the variable's unit counts."""
    measured = builder.measurements(variable)
    return np.asarray(measured.is_modelled * measured.weights * sampling_weights(builder, variable), dtype=float)


def sampling_weights(builder: Builder, variable: Variable) -> np.ndarray:
    """How many of the population each element of the variable's unit stands for."""
    spec, design = variable.spec, builder.design
    weights = population_weights(design, spec.unit or spec.counted_by)
    return weights if spec.unit or not spec.counted_by else weights[design.sample.grouping(spec.counted_by).codes]
