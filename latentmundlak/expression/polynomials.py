"""Expressions multiplied out, so that equal parts cancel and data can be summed before any draw is touched."""

import itertools
import math
from collections import defaultdict

import numpy as np

from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Dot,
    Known,
    Node,
    ParameterEntry,
    Unit,
    add_all,
    apply,
    data,
    dot,
    shared,
    values_of,
    walk,
)

# Each product of unknowns, with the data that multiplies it. An unknown is any node that cannot be multiplied out.
type Polynomial = dict[tuple[Node, ...], Node]

_MOST_PRODUCTS = 5_000
_ROUNDING = 1e-9  # of a column that a finite difference leaves, relative to its size


def is_data(node: Node) -> bool:
    return isinstance(node, Known)


def _is_opened(node: Node) -> bool:
    return node.op in ("add", "sub", "neg", "mul") or (node.op == "true_div" and is_data(node.args[1]))


def expanded(root: Node) -> Polynomial:
    """Products that cancel are left out, and data that is the same throughout becomes a scalar."""
    found: dict[Node, Polynomial] = {}
    for node in walk([root], _is_opened):
        found[node] = _combined(node, [found[arg] for arg in node.args]) if _is_opened(node) else _single(node)
    return {unknowns: _compact(weight) for unknowns, weight in found[root].items() if np.any(values_of(weight))}


def _parameter(position: int) -> Node:
    return shared(("parameter", int(position)), lambda: ParameterEntry(position))


def _single(node: Node) -> Polynomial:
    if is_data(node):
        return {(): node}
    if not isinstance(node, Dot):
        return {(_parameter(node.position) if isinstance(node, ParameterEntry) else node,): ONE}
    matrix, positions = node.matrix, node.positions
    return _gathered([((_parameter(p),), data(x, node.unit)) for p, x in zip(positions, matrix.T, strict=True)])


def _combined(node: Node, operands: list[Polynomial]) -> Polynomial:
    first, last = operands[0], operands[-1]
    match node.op:
        case "add" | "sub":
            return first | {key: apply(node.op, first.get(key, ZERO), weight) for key, weight in last.items()}
        case "neg":
            return {key: -weight for key, weight in first.items()}
        case "true_div":
            return {key: weight / node.args[1] for key, weight in first.items()}
    if len(first) * len(last) > _MOST_PRODUCTS:
        return {(node,): ONE}
    pairs = itertools.product(first.items(), last.items())
    return _gathered([(tuple(sorted(a + b, key=lambda part: part.serial)), v * w) for (a, v), (b, w) in pairs])


def _gathered(products: list[tuple[tuple[Node, ...], Node]]) -> Polynomial:
    result: Polynomial = {}
    for key, weight in products:
        result[key] = result.get(key, ZERO) + weight
    return result


def _compact(weight: Node) -> Node:
    values = values_of(weight)
    is_even = weight.unit is not None and np.ptp(values) <= _ROUNDING * abs(values[0])
    return data(values.mean()) if is_even else weight


def assembled(polynomial: Polynomial) -> Node:
    """The expression again, with the plain parameters' columns in one matrix per unit."""
    columns: dict[Unit, dict[int, np.ndarray]] = defaultdict(dict)
    parts = []
    for unknowns, weight in polynomial.items():
        if weight.unit is not None and len(unknowns) == 1 and isinstance(unknowns[0], ParameterEntry):
            columns[weight.unit][unknowns[0].position] = values_of(weight)
        else:
            parts.append(math.prod(unknowns, start=ONE) * weight)
    matrices = (dot(np.column_stack(list(own.values())), np.array(list(own)), unit) for unit, own in columns.items())
    return add_all([*parts, *matrices])


def simplified(root: Node) -> Node:
    return assembled(expanded(root))
