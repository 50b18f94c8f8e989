"""Rewriting expressions: linear forms, sums over groups and substitution."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Data,
    Dot,
    Elementwise,
    Foreign,
    Given,
    Node,
    StandardNormal,
    Sum,
    Unit,
    add_all,
    apply,
    common_unit,
    data,
    scalar_dot,
    shared,
    spread,
    values_of,
    walk,
)
from latentmundlak.support.sums import summing_matrix

# Each variable's coefficient. The key ONE holds the part that is free of variables.
type LinearForm = dict[Node, Node]

# Each pattern of gaps repeats the graph, so splitting by them pays only with many rows.
_MOST_PATTERNS, _LEAST_ROWS_PER_PATTERN = 4, 1000


class NotLinear(Exception):
    """An expression has no linear form in the variables asked for."""


def _refuse_product(first: Node, second: Node) -> Node:
    raise NotLinear


def linear_form(
    root: Node,
    is_variable: Callable[[Node], bool],
    product: Callable[[Node, Node], Node] = _refuse_product,
    descend: Callable[[Node], bool] | None = None,
) -> LinearForm:
    """`root` as a sum of coefficient times variable. `product` may turn two variables into one."""
    forms: dict[Node, LinearForm] = {}
    for node in walk([root], descend):
        if is_variable(node):
            forms[node] = {node: ONE}
        elif any(arg in forms for arg in node.args):
            forms[node] = _combined(node, [forms.get(arg, {ONE: arg}) for arg in node.args], product)
    return forms.get(root, {ONE: root})


def _combined(node: Node, operands: list[LinearForm], product: Callable[[Node, Node], Node]) -> LinearForm:
    first, last = operands[0], operands[-1]
    match node.op:
        case "add" | "sub":
            return {key: apply(node.op, first.get(key, ZERO), last.get(key, ZERO)) for key in first | last}
        case "neg":
            return {key: -coefficient for key, coefficient in first.items()}
        case "true_div" if list(last) == [ONE]:
            return {key: coefficient / last[ONE] for key, coefficient in first.items()}
        case "mul":
            result: LinearForm = {}
            for left, left_coefficient in first.items():
                for right, right_coefficient in last.items():
                    key = right if left is ONE else left if right is ONE else product(left, right)
                    result[key] = result.get(key, ZERO) + left_coefficient * right_coefficient
            return result
    raise NotLinear


def assembled(form: LinearForm) -> Node:
    return add_all(coefficient * variable for variable, coefficient in form.items())


def group_sum(node: Node, source: Unit, target: Unit | None) -> Node:
    """The sum over the elements of `source` in each element of `target`, or over all of them.

    Whatever is linear in the data is summed now, so that evaluating it no longer visits `source`.
    """
    if source is target or node is ZERO:
        return node
    with suppress(NotLinear):
        return _summed_now(node, source, target, None if target is None else source.parents[target])
    if cases := _by_masks(node, source, partial(_varies, target)):
        return add_all(group_sum(case, source, target) for case in cases)
    if target is not None:
        with suppress(NotLinear):
            return _by_crossed(node, source, target)
    return _summed_later(node, source, target)


def _varies(target: Unit | None, node: Node) -> bool:
    return node.unit is not None and not (target is not None and target.is_within(node.unit))


def _summed_now(node: Node, source: Unit, target: Unit | None, codes: np.ndarray | None) -> Node:
    varies = partial(_varies, target)

    def is_column(part: Node) -> bool:
        if varies(part) and not isinstance(part, Data | Dot | Elementwise):
            raise NotLinear
        return varies(part) and not part.args

    form = linear_form(node, is_column, _column_product, descend=varies)
    if any(map(varies, form.values())):
        raise NotLinear
    return add_all(weight * _summed_column(column, source, target, codes) for column, weight in form.items())


def _summed_later(node: Node, source: Unit, target: Unit | None) -> Node:
    return shared(("sum", node.serial, source, target), lambda: Sum(node, source, target))


def _by_crossed(node: Node, source: Unit, target: Unit) -> Node:
    """Sums the effects of crossed groups apart from the rest, once for each pair of groups that meet."""

    def is_crossed(part: Node) -> bool:
        return isinstance(part, StandardNormal | Given) and _varies(target, part) and not part.home.is_within(target)

    form = linear_form(node, is_crossed, descend=partial(_varies, target))
    if list(form) == [ONE]:
        raise NotLinear
    rest = group_sum(form.pop(ONE, ZERO), source, target)
    return add_all([rest, *(_crossed_sum(weight, unknown, source, target) for unknown, weight in form.items())])


def _crossed_sum(coefficient: Node, unknown: Node, source: Unit, target: Unit) -> Node:
    cells, codes = _cells(source, target, unknown.home)
    if 2 * cells.size <= source.size:
        with suppress(NotLinear):
            return _summed_later(_summed_now(coefficient, source, cells, codes) * unknown, cells, target)
    return _summed_later(coefficient * unknown, source, target)


def _cells(source: Unit, first: Unit, second: Unit) -> tuple[Unit, np.ndarray]:
    """The pairs of groups that occur, and each element's pair."""
    if (first, second) not in source.crossings:
        pairs = source.parents[first] * second.size + source.parents[second]
        _, examples, codes = np.unique(pairs, return_index=True, return_inverse=True)
        coarser = [unit for unit in source.parents if first.is_within(unit) or second.is_within(unit)]
        parents = {unit: source.parents[unit][examples] for unit in coarser}
        source.crossings[first, second] = Unit("cells", len(examples), parents, source.relatives), codes
    return source.crossings[first, second]


def _by_masks(node: Node, source: Unit, varies: Callable[[Node], bool]) -> list[Node]:
    """One summand per pattern of gaps, if a few masks are all that keeps the node from being linear in the data."""
    inside = [part for part in walk([node], varies) if varies(part)]
    curved = [part for part in inside if part.args and part.op not in ("add", "sub", "neg", "mul")]
    curved = [part.args[-1] if part.op == "true_div" else part for part in curved]
    masks = [part for part in walk(curved, varies) if varies(part) and not isinstance(part, Elementwise)]
    if not 0 < len(masks) < 32 or not all(isinstance(m, Data) and np.isin(m.values, (0, 1)).all() for m in masks):
        return []
    codes = sum(spread(values_of(mask), mask.unit, source).astype(int) << bit for bit, mask in enumerate(masks))
    patterns = np.unique(codes)
    if len(patterns) > min(_MOST_PATTERNS, source.size // _LEAST_ROWS_PER_PATTERN):
        return []
    return [
        shared(("pattern", pattern, source, *(mask.serial for mask in masks)), partial(data, codes == pattern, source))
        * substitute([node], {mask: ONE if pattern >> bit & 1 else ZERO for bit, mask in enumerate(masks)})[0]
        for pattern in patterns.tolist()
    ]


def _column_product(first: Node, second: Node) -> Node:
    if isinstance(first, Data) and isinstance(second, Data):
        return first * second
    weights, columns = (first, second) if isinstance(second, Dot) else (second, first)
    if not isinstance(weights, Data) or not isinstance(columns, Dot):
        raise NotLinear

    def weighted() -> Node:
        unit = common_unit([first, second])
        assert unit is not None
        matrix = spread(columns.matrix, columns.unit, unit) * spread(weights.values, weights.unit, unit)[:, None]
        return Dot(matrix, columns.positions, unit)

    return shared(("weighted", weights.serial, columns.serial), weighted)


def _summed_column(column: Node, source: Unit, target: Unit | None, codes: np.ndarray | None) -> Node:
    def summed() -> Node:
        if not isinstance(column, Dot):
            values = np.broadcast_to(spread(values_of(column), column.unit, source), source.size)
            if target is None or codes is None:
                return data(values.sum())
            return data(np.bincount(codes, values, target.size), target, column.is_value)
        matrix, positions = spread(column.matrix, column.unit, source), column.positions
        if target is None or codes is None:
            return scalar_dot(matrix.sum(axis=0), positions)
        return Dot(summing_matrix(codes, target.size) @ matrix, positions, target)

    return shared(("summed", column.serial, source, target), summed)


def flattened(node: Node) -> Node:
    """The same value with one coefficient per column or normal, and the coarser parts added up first."""

    def is_variable(part: Node) -> bool:
        return part.unit is not None and (part.is_value or not isinstance(part, Data | Elementwise))

    try:
        form = linear_form(node, is_variable, descend=lambda part: not is_variable(part))
    except NotLinear:
        return node
    parts = [coefficient * variable for variable, coefficient in form.items()]
    return add_all(sorted(parts, key=lambda part: part.unit.size if part.unit else 0))


def depending_on(roots: Iterable[Node], sources: Iterable[Node]) -> list[Node]:
    """The nodes under the roots that are among the sources or depend on one, operands first."""
    found, sources = dict[Node, None](), set(sources)
    for node in walk(roots):
        if node in sources or not found.keys().isdisjoint(node.args):
            found[node] = None
    return list(found)


def replayed(nodes: list[Node], replacements: Mapping[Node, Node]) -> Node:
    """The last of what `depending_on` found, with the sources replaced. Sums are not simplified again."""
    done = dict(replacements)
    for node in (node for node in nodes if not done.keys().isdisjoint(node.args)):
        args = tuple([done.get(arg, arg) for arg in node.args])
        if isinstance(node, Sum):
            done[node] = _summed_later(args[0], node.source, node.unit)
        elif isinstance(node, Foreign):
            done[node] = shared(
                ("foreign", node.serial, *(arg.serial for arg in args)), partial(Foreign, node.function, args)
            )
        else:
            done[node] = apply(node.op, *args)
    return done.get(nodes[-1], nodes[-1])


def substitute[Key: Node](roots: Iterable[Node], replacements: Mapping[Key, Node]) -> list[Node]:
    """The roots with each key replaced by its value. The values are not searched in turn."""
    roots, done = list(roots), dict[Node, Node](replacements.items())
    for node in walk(roots, lambda part: part not in replacements):
        if node in done or not any(arg in done for arg in node.args):
            continue
        args = tuple(done.get(arg, arg) for arg in node.args)
        if isinstance(node, Sum):
            done[node] = group_sum(args[0], node.source, node.unit)
        elif isinstance(node, Foreign):
            done[node] = Foreign(node.function, args)
        else:
            done[node] = apply(node.op, *args)
    return [done.get(root, root) for root in roots]
