"""A model's expressions in the evaluator's steps."""

from collections.abc import Iterable, Mapping

import numpy as np

from latentmundlak.graph.expression import ELEMENTWISE, ZERO, Node, Unit, walk
from latentmundlak.sampling.evaluator.routes import Route, collect, in_lanes, known, single, step, take, total
from latentmundlak.sampling.tracing import Untraceable, traced


def _from_pytensor(node: Node, args: list[Node]) -> Node:
    if node.op == "link":
        return traced(lambda inputs: node.payload.linkinv_backend(*inputs), args)
    return traced(node.payload.log_density, args, node.payload.identity)


def missing_operation(roots: Iterable[Node]) -> str | None:
    """What a family or link under the roots needs and the evaluator lacks, if anything."""
    try:
        for node in (node for node in walk(roots) if node.op in ("density", "link")):
            _from_pytensor(node, [Node("given") for _ in node.args])
    except Untraceable as error:
        return str(error)
    return None


class Lowering:
    """`vector` holds the parameters, and `normals` gives each effect node's value."""

    def __init__(self, vector: Node, normals: Mapping[Node, Node] | None = None) -> None:
        self.vector, self.done = vector, dict(normals or {})
        self._routes: dict[tuple[Unit, Unit], Route] = {}
        self._spread: dict[tuple[Node, Unit], Node] = {}
        self._parameters: dict[int, Node] = {}

    def __call__(self, root: Node) -> Node:
        for node in walk([root], lambda node: node not in self.done):
            if node not in self.done:
                self.done[node] = self._lowered(node)
        return self.done[root]

    def _route(self, unit: Unit, parent: Unit) -> Route:
        return self._routes.setdefault((unit, parent), Route(unit, unit.parents[parent]))

    def _on(self, node: Node, unit: Unit | None) -> Node:
        value = self.done[node]
        if value.unit is None or unit is None or value.unit is unit:
            return value
        if (value, unit) not in self._spread:
            self._spread[value, unit] = take(value, self._route(unit, value.unit))
        return self._spread[value, unit]

    def _lowered(self, node: Node) -> Node:
        match node.op:
            case "constant" | "data":
                return known(node)
            case "parameter":
                return self._parameters.setdefault(node.payload, take(self.vector, single(node.payload)))
            case "dot":
                return self._product(node.payload[0], node.payload[1], node.home)
            case "sum":
                value = self._on(node.args[0], node.payload)
                if node.unit is None:
                    return total(value, node.payload)
                return collect([(value, self._route(node.payload, node.unit))], node.unit)
        args = [self._on(arg, node.unit) for arg in node.args]
        return step(node.op, *args) if node.op in ELEMENTWISE else _from_pytensor(node, args)

    def _product(self, matrix: np.ndarray, positions: np.ndarray, unit: Unit) -> Node:
        if not len(positions):
            return ZERO
        return take(self.vector, Route(unit, positions, in_lanes(np.asarray(matrix, dtype=float).T)))
