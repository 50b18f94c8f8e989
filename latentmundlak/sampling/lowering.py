"""A model's expressions in the evaluator's steps."""

from collections.abc import Iterable, Mapping
from functools import cache, partial, reduce

import numpy as np

from latentmundlak.expression.evaluator.routes import Route, collect, known, product, single, step, take, total
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Data,
    Dot,
    Foreign,
    Given,
    Known,
    Node,
    ParameterEntry,
    StandardNormal,
    Sum,
    Unit,
    Unknown,
    data,
    leaves,
    walk,
)
from latentmundlak.sampling.strata import Stratum, strata_of
from latentmundlak.sampling.tracing import Untraceable, traced


def _from_pytensor(node: Foreign, args: list[Node]) -> Node:
    return traced(node.function.of_tensors, args, node.function.identity)


def missing_operation(roots: Iterable[Node]) -> str | None:
    """What a family or link under the roots needs and the evaluator lacks, if anything."""
    try:
        for node in leaves(roots, Foreign):
            _from_pytensor(node, [Given("operand", None) for _ in node.args])
    except Untraceable as error:
        return str(error)
    return None


def lowered(roots: list[Node], vector: Node, normals: Mapping[Node, Node] | None = None) -> list[Node]:
    """`vector` holds the parameters, and `normals` gives each unknown's value."""
    lowering = _Lowering(vector, normals or {}, strata_of(roots))
    with np.errstate(all="ignore"):
        for node in walk(roots):
            lowering.add(node)
    return [lowering.whole(root) for root in roots]


class _Lowering:
    def __init__(self, vector: Node, normals: Mapping[Node, Node], strata: dict[Unit | None, list[Stratum]]) -> None:
        self.vector, self.strata = vector, strata
        self.wholes, self.parts = dict(normals), dict[tuple[Node, Stratum], Node]()
        self.route, self.summed, self.parameter = cache(self._route), cache(self._summed), cache(self._parameter)
        self.columns: dict[tuple[Stratum, bytes], Node] = {}

    def strata_of(self, unit: Unit | None) -> list[Stratum]:
        if unit not in self.strata:
            self.strata[unit] = [Stratum(unit, unit)]
        return self.strata[unit]

    def add(self, node: Node) -> None:
        if isinstance(node, Sum):
            sums = (self.summed(self.on(node.args[0], own), own, node.unit) for own in self.strata_of(node.source))
            self.wholes[node] = reduce(partial(step, "add"), sums)
        elif isinstance(node, ParameterEntry):
            self.wholes[node] = self.parameter(node.position)
        elif not isinstance(node, Unknown | Known):
            self.parts |= {(node, stratum): self._within(node, stratum) for stratum in self.strata_of(node.unit)}

    def whole(self, node: Node) -> Node:
        if node not in self.wholes:
            strata = self.strata_of(node.unit)
            if isinstance(node, Known) or len(strata) == 1:
                return self.parts[node, strata[0]] if node.args or isinstance(node, Dot) else known(node)
            parts = [(self.parts[node, stratum], self.route(stratum, node.unit)) for stratum in strata]
            self.wholes[node] = collect(parts, node.unit)
        return self.wholes[node]

    def on(self, node: Node, stratum: Stratum) -> Node:
        """The node's values for the elements of a stratum of its own unit, or of a finer one."""
        if (node, stratum) not in self.parts:
            value, active = self.whole(node), node.active if isinstance(node, StandardNormal) else None
            if value.unit not in (None, stratum.unit):
                route = self.route(stratum, node.unit)
                value = take(value, route) if active is None or active[route.places].any() else ZERO
            if isinstance(value, Data) and stratum.elements is not None:
                # Columns that differ only in other strata become one node, and so does all that follows from them.
                value = self.columns.setdefault((stratum, value.values.tobytes()), value)
            self.parts[node, stratum] = value
        return self.parts[node, stratum]

    def _route(self, stratum: Stratum, source: Unit) -> Route:
        assert stratum.whole is not None
        places = np.arange(source.size) if source is stratum.whole else stratum.whole.parents[source]
        return Route(stratum.unit, stratum.of(places))

    def _parameter(self, position: int) -> Node:
        return take(self.vector, single(position))

    def _within(self, node: Node, stratum: Stratum) -> Node:
        if isinstance(node, Dot):
            assert stratum.unit is not None
            return product(stratum.of(node.matrix), node.positions, self.vector, stratum.unit)
        args = [self.on(arg, stratum) for arg in node.args]
        return _from_pytensor(node, args) if isinstance(node, Foreign) else step(node.op, *args)

    def _summed(self, value: Node, stratum: Stratum, target: Unit | None) -> Node:
        """Scalar factors stay outside, so that sums which differ only in them are done once, or done now."""
        assert stratum.unit is not None
        if target is None:
            return total(value, stratum.unit)
        route = self.route(stratum, target)
        assert route.places is not None
        if value.unit is None and value is not ONE:
            return step("mul", value, self.summed(ONE, stratum, target))
        if isinstance(value, Known):
            weights = np.broadcast_to(value.values, stratum.unit.size)
            return known(data(np.bincount(route.places, weights, target.size), target))
        if value.op == "neg":
            return -self.summed(value.args[0], stratum, target)
        if value.op == "mul" and any(arg.unit is None for arg in value.args):
            factor, rest = sorted(value.args, key=lambda arg: arg.unit is not None)
            return step("mul", factor, self.summed(rest, stratum, target))
        return collect([(value, route)], target)
