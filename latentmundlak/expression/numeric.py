"""Expressions as NumPy arrays, for many draws at once: a row per element of the unit, a column per draw."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from latentmundlak.expression.nodes import (
    ELEMENTWISE,
    Dot,
    Foreign,
    Given,
    Known,
    Node,
    ParameterEntry,
    Sum,
    Unit,
    Unknown,
    walk,
)
from latentmundlak.support.sums import summing_matrix

# The draws of an unknown at some elements of its unit.
type Supply = Callable[[Any, np.ndarray], np.ndarray]


def at_zero(given: Supply | None) -> Supply:
    """Holds every normal at zero."""
    return lambda node, index: given(node, index) if given and isinstance(node, Given) else np.zeros((len(index), 1))


class Evaluator:
    """`selection` restricts units to some of their elements; see `blocks.select`."""

    def __init__(self, vector: np.ndarray, supply: Supply, selection: dict[Unit, np.ndarray] | None = None) -> None:
        self.vector, self.supply, self.selection = vector, supply, selection or {}
        self.known: dict[Node, Any] = {}

    def __call__(self, roots: Iterable[Node]) -> list[Any]:
        roots = list(roots)
        order = [node for node in walk(roots, lambda node: node not in self.known) if node not in self.known]
        uses = Counter([*roots, *(arg for node in order for arg in node.args)])
        values = dict(self.known)
        with np.errstate(all="ignore"):
            for node in order:
                values[node] = self._evaluate(node, [values[arg] for arg in node.args])
                for arg in node.args:
                    uses[arg] -= 1
                    if not uses[arg]:
                        del values[arg]
        return [values[root] for root in roots]

    def on(self, roots: Iterable[Node], unit: Unit) -> list[np.ndarray]:
        """The roots with a row for each element of `unit`, and a column for each draw."""
        return self.each_on([(root, unit) for root in roots])

    def each_on(self, wanted: list[tuple[Node, Unit]]) -> list[np.ndarray]:
        return [
            np.broadcast_to(self._spread(value, root.unit, unit), (len(self.index(unit)), self.vector.shape[1]))
            for (root, unit), value in zip(wanted, self(root for root, _ in wanted), strict=True)
        ]

    def remember(self, roots: Iterable[Node], is_fixed: Callable[[Node], bool]) -> None:
        """Evaluate now the largest parts of the roots for which `is_fixed` holds throughout."""
        roots, fixed = list(roots), set[Node]()
        for node in walk(roots):
            if is_fixed(node) and fixed.issuperset(node.args):
                fixed.add(node)
        tops = [node for node in walk(roots, lambda node: node not in fixed) if node in fixed]
        self.known.update(zip(tops, self(tops), strict=True))

    def index(self, unit: Unit) -> np.ndarray:
        return self.selection[unit] if unit in self.selection else np.arange(unit.size)

    def _picked(self, values: np.ndarray, unit: Unit) -> np.ndarray:
        return values[self.selection[unit]] if unit in self.selection else values

    def _codes(self, unit: Unit, parent: Unit) -> np.ndarray:
        codes = self._picked(unit.parents[parent], unit)
        return np.searchsorted(self.selection[parent], codes) if parent in self.selection else codes

    def _spread(self, value: Any, source: Unit | None, target: Unit | None) -> Any:
        if source is None or target is None or source is target or len(value) == 1:
            return value
        return value[self._codes(target, source)]

    def _column(self, values: np.ndarray, unit: Unit) -> np.ndarray:
        """Selected values that are all equal get one row, and so does all that is computed from them."""
        picked = self._picked(values, unit)[:, None]
        return picked[:1] if unit in self.selection and (picked == picked[:1]).all() else picked

    def _evaluate(self, node: Node, args: list[Any]) -> Any:
        unit = node.unit
        match node:
            case Known():
                return node.values if unit is None else self._column(node.values, unit)
            case ParameterEntry():
                return self.vector[node.position]
            case Dot():
                return self._picked(node.matrix, node.home) @ self.vector[node.positions]
            case Unknown():
                return self.supply(node, self.index(node.home))
            case Sum():
                return self._sum(node, self._spread(args[0], node.args[0].unit, node.source))
        args = [self._spread(value, arg.unit, unit) for arg, value in zip(node.args, args, strict=True)]
        return node.function.of_arrays(args) if isinstance(node, Foreign) else ELEMENTWISE[node.op](*args)

    def _sum(self, node: Sum, values: Any) -> np.ndarray:
        source = node.source
        values = np.broadcast_to(values, (len(self.index(source)), np.shape(np.atleast_1d(values))[-1]))
        if node.unit is None:
            return np.asarray(values.sum(axis=0))
        return np.asarray(summing_matrix(self._codes(source, node.unit), len(self.index(node.unit))) @ values)


def keyed_normals(seed: int, name: str, index: np.ndarray, draws: int) -> np.ndarray:
    return _keyed(np.random.Generator.standard_normal, seed, name, index, draws)


def keyed_uniforms(seed: int, name: str, index: np.ndarray, draws: int) -> np.ndarray:
    return _keyed(np.random.Generator.random, seed, name, index, draws)


def _keyed(fill: Callable[..., Any], seed: int, name: str, index: np.ndarray, draws: int) -> np.ndarray:
    """Random numbers that depend only on the seed, the name, the element and the draw."""
    bits = np.random.Philox(key=[seed, zlib.crc32(name.encode())])
    generator, state, result = np.random.Generator(bits), bits.state, np.empty((len(index), draws))
    for row, element in zip(result, index.tolist(), strict=True):
        state["state"]["counter"][3] = element
        bits.state = state
        fill(generator, out=row)
    return result


def summed_to(values: np.ndarray, source: Unit, target: Unit) -> np.ndarray:
    return values if source is target else np.asarray(summing_matrix(source.parents[target], target.size) @ values)
