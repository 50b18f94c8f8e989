"""Expressions as PyTensor graphs."""

from typing import Any

import pytensor.tensor as pt

from latentmundlak.expression.nodes import Dot, Foreign, Known, Node, ParameterEntry, Sum, Unit, Unknown, walk

type Tensor = Any


class Translator:
    """Subclasses say where parameters and unknowns come from."""

    def __init__(self) -> None:
        self.tensors: dict[Node, Tensor] = {}

    def parameters(self, node: ParameterEntry | Dot) -> Tensor:
        """The value of a parameter node, or the coefficients of a dot node."""
        raise NotImplementedError

    def unknown(self, node: Unknown) -> Tensor:
        raise NotImplementedError

    def __call__(self, root: Node) -> Tensor:
        for node in walk([root], lambda node: node not in self.tensors):
            if node not in self.tensors:
                self.tensors[node] = self._translate(node)
        return self.tensors[root]

    def on(self, node: Node, unit: Unit | None) -> Tensor:
        """The node on a unit as fine as its own. A scalar stays one."""
        tensor = self(node)
        if node.unit is None or unit is None or node.unit is unit:
            return tensor
        return tensor[unit.parents[node.unit]]

    def filled(self, node: Node, unit: Unit) -> Tensor:
        return pt.full(unit.size, self(node)) if node.unit is None else self.on(node, unit)

    def _translate(self, node: Node) -> Tensor:
        match node:
            case Known():
                return pt.constant(node.values, dtype="float64")
            case ParameterEntry():
                return self.parameters(node)
            case Dot():
                return pt.constant(node.matrix) @ self.parameters(node)
            case Unknown():
                return self.unknown(node)
            case Sum():
                values = self.filled(node.args[0], node.source)
                if node.unit is None:
                    return values.sum()
                return pt.zeros(node.unit.size)[node.source.parents[node.unit]].inc(values)
        args = [self.on(arg, node.unit) for arg in node.args]
        if isinstance(node, Foreign):
            return node.function.of_tensors(args)
        match node.op:
            case "mul" if node.args[0] is node.args[1]:  # PyTensor would flatten repeated squares into one long product
                return pt.square(args[0])
            case "log_factor":
                return pt.log(*args)
            case "i0e":
                return pt.ive(0, *args)
            case "lt" | "le" | "eq":
                return getattr(pt, node.op)(*args).astype("float64")
        return getattr(pt, node.op)(*args)
