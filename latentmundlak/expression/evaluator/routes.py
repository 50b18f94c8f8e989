"""Expressions in which the operands of each operation are scalars or share its unit.

Values move between units by a `Route`, in two steps that are each other's transpose: `take` reads along it, and
`collect` adds up what is `put` back along it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentmundlak.expression.evaluator.emit import LANES
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Data,
    Elementwise,
    Node,
    Number,
    Operand,
    Unit,
    apply,
    as_node,
    constant,
    data,
    sparse_columns,
)

_LEAST_RUN = 2 * LANES  # a shorter run of places is as fast one at a time


def padded(size: int) -> int:
    return -(-size // LANES) * LANES


def aligned(size: int, dtype: type = np.float64) -> np.ndarray:
    """An empty array that starts with a whole set of lanes. The machine may read one set past its end."""
    memory: np.ndarray = np.empty(size + 2 * LANES, dtype)
    start = -(memory.ctypes.data // 8) % LANES
    return memory[start : start + size]


def in_lanes(values: np.ndarray, filler: float = 0) -> np.ndarray:
    """A copy that is aligned for the machine, with its last axis filled up to whole sets of lanes."""
    shape = (*values.shape[:-1], padded(values.shape[-1]))
    result = aligned(math.prod(shape), np.float64 if values.dtype.kind == "f" else np.int64).reshape(shape)
    result[..., : values.shape[-1]], result[..., values.shape[-1] :] = values, filler
    return result


@dataclass(frozen=True, eq=False)
class Route:
    """From a vector to `unit`: its values at `places`, or `columns` times those. Without places, from a scalar."""

    unit: Unit | None
    places: np.ndarray | None = None
    columns: np.ndarray | None = None  # a row for each, made by `in_lanes`; the machine reads this very array

    @cached_property
    def start(self) -> int | None:
        """The first place, if the others follow it."""
        places = self.places
        if places is None or self.columns is not None or (self.unit is not None and len(places) < _LEAST_RUN):
            return None
        return int(places[0]) if self.unit is None or (np.diff(places) == 1).all() else None


def single(place: int) -> Route:
    return Route(None, np.array([place]))


class Setting(Node):
    """Data that can be overwritten between evaluations."""

    def __init__(self, unit: Unit) -> None:
        super().__init__(unit)
        self.values = in_lanes(np.zeros(unit.size))


class Transfer(Node):
    """Values on their way along a route."""

    def __init__(self, args: tuple[Node, ...], route: Route) -> None:
        super().__init__(route.unit, args)
        self.route = route


class Take(Transfer):
    pass


class Put(Transfer):
    pass


class Collect(Node):
    def __init__(self, puts: tuple[Put, ...], unit: Unit | None) -> None:
        super().__init__(unit, puts)
        self.puts = puts


def take(source: Node, route: Route) -> Node:
    if route.columns is None and source.unit is None:
        return source
    if route.columns is None and isinstance(source, Data):
        values = source.values[route.places]
        return known(data(values if route.unit else values[0], route.unit))
    assert route.places is not None
    if source.unit is None:
        source = Elementwise("copy", (source,), Unit("filled", int(route.places.max()) + 1))
    return Take((source,), route)


def collect(parts: Iterable[tuple[Node, Route]], unit: Unit | None) -> Node:
    puts = tuple(Put((value,), route) for value, route in parts if value is not ZERO)
    return Collect(puts, unit) if puts else ZERO


def product(matrix: np.ndarray, places: np.ndarray, source: Node, unit: Unit) -> Node:
    """The matrix times the source's values at the places."""
    is_sparse, dense = sparse_columns(matrix), ZERO
    if not is_sparse.all():
        dense = take(source, Route(unit, places[~is_sparse], in_lanes(matrix.T[~is_sparse].astype(float))))
    if not is_sparse.any():
        return dense
    rows, columns = np.nonzero((matrix != 0) & is_sparse)
    if np.diff(rows).all():  # at most one to a row, as in a factor
        own, values = np.full(unit.size, places[0]), np.zeros(unit.size)
        own[rows], values[rows] = places[columns], matrix[rows, columns]
        return dense + known(data(values, unit)) * take(source, Route(unit, own))
    entries = Unit("entries", len(rows))
    products = known(data(matrix[rows, columns], entries)) * take(source, Route(entries, places[columns]))
    return dense + collect([(products, Route(entries, rows))], unit)


def total(value: Node, unit: Unit) -> Node:
    if value.unit is None:
        return step("mul", value, unit.size)
    return constant(value.values.sum()) if isinstance(value, Data) else collect([(value, Route(unit))], None)


def known(node: Node) -> Node:
    """Data that is the same everywhere is a constant."""
    if isinstance(node, Data) and node.values.size and (node.values == node.values.flat[0]).all():
        return constant(node.values.flat[0])
    return node


def step(op: str, *operands: Operand) -> Node:
    """`apply`, in the operations that the machine has and with whatever can be settled now settled."""
    args = [as_node(operand) for operand in operands]
    return _rewritten(op, args[0], args[-1], args) or known(apply(op, *args))


def _rewritten(op: str, x: Node, y: Node, args: list[Node]) -> Node | None:
    match op:
        # Signs move outwards, until a sum takes them up.
        case "mul" | "true_div" if x.op == "neg":
            return -step(op, x.args[0], y)
        case "mul" | "true_div" if y.op == "neg":
            return -step(op, x, y.args[0])
        case "add" | "sub" if y.op == "neg":
            return step("sub" if op == "add" else "add", x, y.args[0])
        case "add" if x.op == "neg":
            return step("sub", y, x.args[0])
        case "mul" if isinstance(y, Number) and y.values == -1:
            return -x
        case "mul" if isinstance(x, Number) and x.values == -1:
            return -y
        case "true_div" if x.unit is not None and (y.unit is None or isinstance(y, Data)):
            return step("mul", x, step("true_div", ONE, y))
        case "switch" if isinstance(x, Number):
            return args[1] if x.values else y
        case "switch" if args[1] is y:
            return y
        case "pow" if isinstance(y, Number) and abs(y.values) in (0.5, 1, 2, 3):
            power = {0.5: step("sqrt", x), 1: x, 2: x * x, 3: x * x * x}[abs(y.values)]
            return power if y.values > 0 else step("true_div", ONE, power)
        # The chance of a count of zero, which hurdles need.
        case "gammaincc" if x is ONE:
            return step("exp", -y)
        case "betainc" if args[1] is ONE:
            return step("exp", x * step("log", y))
        case "logaddexp" if x is y:
            return x + math.log(2)
        case "log" if x.op == "exp":
            return x.args[0]
        case "log2" | "log10":
            return step("true_div", step("log", x), math.log(int(op[3:])))
        case "log1mexp":
            near, far = step("log", -step("expm1", x)), step("log1p", -step("exp", x))
            return step("switch", step("lt", x, -math.log(2)), far, near)
    return None
