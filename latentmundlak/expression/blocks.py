"""Evaluates expressions for a few elements or draws at a time, in parallel, so that memory holds just the result."""

from collections.abc import Callable

import numpy as np

from latentmundlak.expression.algebra import substitute
from latentmundlak.expression.nodes import (
    Data,
    Dot,
    Elementwise,
    Foreign,
    Given,
    Node,
    StandardNormal,
    Sum,
    Unit,
    Unknown,
    leaves,
    walk,
)
from latentmundlak.expression.numeric import Evaluator, Supply
from latentmundlak.support.sums import summing_matrix
from latentmundlak.support.threads import in_parallel

_BLOCK_VALUES = 2**17  # a block's intermediate arrays should stay in the processor's cache
_BLOCKS_PER_SUM = 32  # evaluated together before they are added up

# Once glibc has seen an array of this size freed, it reuses the blocks' memory instead of mapping it anew each time.
np.empty(4_000_000)


def select(roots: list[Node], unit: Unit, index: np.ndarray) -> dict[Unit, np.ndarray]:
    """The elements of each unit that the roots need at the sorted `index` of `unit`."""
    nodes = [node for node in walk(roots, lambda node: node.unit is not None) if node.unit is not None]
    units = {unit, *(node.unit for node in nodes if node.unit is not None)}
    sums = {(node.source, node.unit) for node in nodes if isinstance(node, Sum) and node.unit is not None}
    units |= {source for source, _ in sums}
    selection, empty = {unit: index}, np.arange(0)
    while True:
        size = sum(map(len, selection.values()))
        for child in list(selection):
            for parent in units.intersection(child.parents):
                selection[parent] = np.union1d(selection.get(parent, empty), child.parents[parent][selection[child]])
        for source, target in sums:
            members = np.flatnonzero(np.isin(source.parents[target], selection.get(target, empty), kind="table"))
            selection[source] = np.union1d(selection.get(source, empty), members)
        if not sums or sum(map(len, selection.values())) == size:
            return selection


def restricted(
    roots: list[Node], selection: dict[Unit, np.ndarray], scalars: dict[Node, Node]
) -> tuple[dict[Unit, Unit], list[Node]]:
    """A unit for the elements that `select` found of each, and the roots on those. `scalars` replaces some scalars."""
    units = {unit: Unit(unit.name, len(index)) for unit, index in selection.items()}
    for unit, own in units.items():
        for parent in (parent for parent in unit.parents if parent in units):
            own.parents[units[parent]] = np.searchsorted(selection[parent], unit.parents[parent][selection[unit]])
    done: dict[Node, Node] = {}
    for node in walk(roots, lambda node: node.unit is not None):
        if node.unit is None:
            done[node] = scalars.get(node, node)
            continue
        unit, index, args = units[node.unit], selection[node.unit], tuple(done[arg] for arg in node.args)
        match node:
            case Data():
                done[node] = Data(node.values[index], unit, node.is_value)
            case Dot():
                done[node] = Dot(node.matrix[index], node.positions, unit)
            case Unknown():
                done[node] = Unknown(node.name, unit)
            case Sum():
                done[node] = Sum(args[0], units[node.source], unit)
            case Foreign():
                done[node] = Foreign(node.function, args, unit)
            case _:
                done[node] = Elementwise(node.op, args, unit)
    return units, [done[root] for root in roots]


def evaluate_in_blocks(
    roots: list[Node], unit: Unit, vector: np.ndarray, supply: Supply, index: np.ndarray | None = None
) -> np.ndarray:
    """The roots at some elements of `unit`, or all, as an array of root by element by draw."""
    index = np.arange(unit.size) if index is None else index
    step = max(8, _BLOCK_VALUES // vector.shape[1])
    roots, supply = _without_long_sums(roots, unit, index, vector, supply, step)
    result = np.empty((len(roots), len(index), vector.shape[1]))
    scalars = Evaluator(vector, supply)
    shared = [node for node in walk(roots, lambda node: node.unit is not None) if node.unit is None]
    scalars.known.update(zip(shared, scalars(shared), strict=True))
    order = _visiting_order(roots, unit, index)

    def fill(start: int) -> None:
        places = order[start : start + step]
        evaluator = Evaluator(vector, supply, select(roots, unit, np.unique(index[places])))
        evaluator.known = scalars.known
        rows = np.searchsorted(evaluator.index(unit), index[places])
        is_whole = len(rows) == len(evaluator.index(unit)) and (np.diff(rows) == 1).all()
        for target, values in zip(result, evaluator.on(roots, unit), strict=True):
            target[places] = values if is_whole else values[rows]

    in_parallel(fill, range(0, len(index), step))
    return result


def _visiting_order(roots: list[Node], unit: Unit, index: np.ndarray) -> np.ndarray:
    """A block should hold whole groups, so that none is visited twice, and of one size, which is computed once."""
    nodes = list(walk(roots, lambda node: node.unit is not None))
    homes = {node.unit for node in nodes if isinstance(node, StandardNormal | Given)}
    parents = sorted((parent for parent in unit.parents if parent in homes), key=lambda parent: -parent.size)
    columns = (
        node.values[index] for node in nodes if isinstance(node, Data) and node.unit is unit and not node.is_value
    )
    counts = [column for column in columns if not (column % 1).any()]
    return np.lexsort([index, *counts, *(unit.parents[parent][index] for parent in parents)])


def _without_long_sums(
    roots: list[Node], unit: Unit, index: np.ndarray, vector: np.ndarray, supply: Supply, step: int
) -> tuple[list[Node], Supply]:
    """Sums over groups that are larger than a block are done first. Each block would otherwise hold the whole group."""
    sums = [node for node in leaves(roots, Sum) if node.unit is not None]
    sums = [node for node in sums if np.bincount(node.source.parents[node.home]).max() > step]
    needed = select(roots, unit, index) if sums else {}
    stand_ins: dict[Node, Node] = {}
    totals: dict[Node, np.ndarray] = {}

    def extended(node: Node, at: np.ndarray) -> np.ndarray:
        return totals[node][np.searchsorted(needed[node.home], at)] if node in totals else supply(node, at)

    for node in (node for node in sums if node.unit in needed):
        source, groups, summand = node.source, needed[node.home], substitute(node.args, stand_ins)
        members = np.flatnonzero(np.isin(source.parents[node.home], groups))
        total = np.zeros((len(groups), vector.shape[1]))
        for chunk in np.array_split(members, 1 + len(members) // (_BLOCKS_PER_SUM * step)):
            met, codes = np.unique(source.parents[node.home][chunk], return_inverse=True)
            (values,) = evaluate_in_blocks(summand, source, vector, extended, chunk)
            total[np.searchsorted(groups, met)] += summing_matrix(codes, len(met)) @ values
        stand_ins[node] = Given("total", node.unit)
        totals[stand_ins[node]] = total
    return substitute(roots, stand_ins), extended


def over_draws(compute: Callable[[slice], np.ndarray], size: int, draws: int, rows: int) -> np.ndarray:
    """`compute` for a few draws at a time, in parallel. It returns `size` values per draw, from `rows` inputs."""
    result, step = np.empty((size, draws)), max(1, _BLOCK_VALUES // rows)

    def fill(start: int) -> None:
        result[:, start : start + step] = compute(slice(start, min(start + step, draws)))

    in_parallel(fill, range(0, draws, step))
    return result
