"""Expressions as PyTensor graphs."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pytensor.tensor as pt

from latentmundlak.graph.expression import Node, Unit, walk

type Tensor = Any


class Translator:
    """Subclasses say where arrays, parameters and unknowns come from."""

    def __init__(self) -> None:
        self.tensors: dict[Node, Tensor] = {}

    def array(self, key: Hashable, values: np.ndarray) -> Tensor:
        return pt.constant(values)

    def parameters(self, node: Node) -> Tensor:
        """The value of a parameter node, or the coefficients of a dot node."""
        raise NotImplementedError

    def product(self, node: Node) -> Tensor:
        return self.array(node, node.payload[0]) @ self.parameters(node)

    def unknown(self, node: Node) -> Tensor:
        raise NotImplementedError

    def softplus(self, value: Tensor) -> Tensor:
        return pt.softplus(value)

    def spread(self, values: Tensor, codes: Tensor) -> Tensor:
        return values[codes]

    def collect(self, values: Tensor, codes: Tensor, size: Tensor) -> Tensor:
        return pt.zeros(size)[codes].inc(values)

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
        return self.spread(tensor, self._codes(unit, node.unit))

    def filled(self, node: Node, unit: Unit) -> Tensor:
        return pt.full(self._size(unit), self(node)) if node.unit is None else self.on(node, unit)

    def _codes(self, unit: Unit, parent: Unit) -> Tensor:
        return self.array((unit, parent), unit.parents[parent])

    def _size(self, unit: Unit) -> Tensor:
        return self.array(unit, np.asarray(unit.size))

    def _translate(self, node: Node) -> Tensor:
        match node.op:
            case "constant":
                return pt.constant(node.payload, dtype="float64")
            case "data":
                return self.array(node, node.payload)
            case "parameter":
                return self.parameters(node)
            case "dot":
                return self.product(node)
            case "effect" | "given":
                return self.unknown(node)
            case "sum":
                values = self.filled(node.args[0], node.payload)
                if node.unit is None:
                    return values.sum()
                return self.collect(values, self._codes(node.payload, node.unit), self._size(node.unit))
        args = [self.on(arg, node.unit) for arg in node.args]
        match node.op:
            case "density":
                return node.payload.log_density(args)
            case "link":
                return node.payload.linkinv_backend(*args)
            case "softplus":
                return self.softplus(*args)
            case "lt":
                return pt.lt(*args).astype("float64")
        return getattr(pt, node.op)(*args)
