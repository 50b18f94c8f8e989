"""Expressions for many draws on the machine, which repays its set-up where NumPy would make many passes."""

from itertools import pairwise

import numpy as np

from latentmundlak.expression.blocks import restricted, select
from latentmundlak.expression.evaluator.batches import Batches
from latentmundlak.expression.evaluator.routes import Route, collect, take
from latentmundlak.expression.nodes import Known, Node, ParameterEntry, Unit, Unknown, data, walk
from latentmundlak.expression.numeric import Evaluator, Supply
from latentmundlak.sampling.lowering import lowered
from latentmundlak.sampling.program import new_point

_SLAB_VALUES = 2**24  # inputs and results that are in memory together


def evaluate_on_machine(
    roots: list[Node], unit: Unit, vector: np.ndarray, supply: Supply, index: np.ndarray, dtype: type = np.float64
) -> np.ndarray:
    """The roots at the sorted `index` of `unit`, as an array of root by element by draw."""
    inside = list(walk(roots, lambda node: node.unit is not None))
    scalars = [node for node in inside if node.unit is None and not isinstance(node, Known | ParameterEntry)]
    entries: dict[Node, Node] = {node: ParameterEntry(len(vector) + place) for place, node in enumerate(scalars)}
    draws, unknowns = vector.shape[1], [node for node in inside if isinstance(node, Unknown) and node.unit is not None]
    extended = np.vstack([vector, *(np.broadcast_to(value, draws) for value in Evaluator(vector, supply)(scalars))])
    per_element = len(roots) + sum(max(1, node.home.size / unit.size) for node in unknowns)
    result: np.ndarray = np.empty((len(roots), len(index), draws), dtype)
    step = max(1, int(_SLAB_VALUES / (per_element * draws)))
    for start in range(0, len(index), step):
        slab = index[start : start + step]
        selection = select(roots, unit, slab)
        units, nodes = restricted([*roots, *unknowns], selection, entries)
        inputs = [extended, *(supply(node, selection[node.home]) for node in unknowns)]
        batches = _batches(nodes[: len(roots)], nodes[len(roots) :], len(extended), units[unit])
        values = batches(np.vstack([np.broadcast_to(own, (len(own), draws)) for own in inputs]))
        values = values.reshape(len(roots), -1, draws)
        result[:, start : start + step] = (
            values if values.shape[1] == len(slab) else values[:, np.searchsorted(selection[unit], slab)]
        )
    return result


def _batches(roots: list[Node], unknowns: list[Node], parameters: int, unit: Unit) -> Batches:
    """A point holds the parameters, and then each unknown."""
    ends = parameters + np.cumsum([0, *(node.home.size for node in unknowns)])
    point = new_point(int(ends[-1]))
    inputs = {
        node: take(point, Route(node.unit, np.arange(*span)))
        for node, span in zip(unknowns, pairwise(ends), strict=True)
    }
    values = lowered(
        [root if root.unit in (unit, None) else root + data(np.zeros(unit.size), unit) for root in roots], point, inputs
    )
    routes = (Route(unit, unit.size * place + np.arange(unit.size)) for place in range(len(roots)))
    return Batches(collect(zip(values, routes, strict=True), Unit("results", unit.size * len(roots))), point, unit)
