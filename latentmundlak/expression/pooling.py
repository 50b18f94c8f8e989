"""Sufficient statistics: totals over many rows or groups, rewritten over a few classes of alike ones."""

import numpy as np
import pandas as pd

from latentmundlak.expression.algebra import NotLinear, group_sum, linear_form, substitute
from latentmundlak.expression.nodes import (
    SPARSE_COST,
    Data,
    Dot,
    Elementwise,
    Node,
    Sum,
    Unit,
    add_all,
    data,
    sparse_columns,
    spread,
    square,
    values_of,
    walk,
)
from latentmundlak.expression.weighting import weighted_sum, weights_between

# Pooling pays when there are at least this many elements to a class.
_LEAST_CLASS_SIZE = 3
_LEAST_COMPACTED, _ROUNDING = 24, 1e-14  # rows of a factor; a share of its largest singular value


def pooled_total(node: Node, unit: Unit) -> Node:
    """The sum of `node` over `unit`, with any sampling weights."""
    found = classes_of([node], unit)
    if found is None:
        return weighted_sum(node, unit, None)
    classes, codes, (pooled,) = found
    return group_sum(data(np.bincount(codes, weights_between(unit, None)), classes) * pooled, classes, None)


def pooled_squares(residual: Node, weight: Node, unit: Unit) -> Node:
    """The sum of weight * residual**2 over `unit`, with any sampling weights.

    Within a class the residual is one linear combination of data columns, so a QR factor of those
    columns can stand in for them.
    """
    in_weight, counts = set(walk([weight])), weights_between(unit, None)
    try:
        form = linear_form(
            residual,
            lambda node: isinstance(node, Dot) or (node.is_value and node not in in_weight),
            descend=lambda node: not isinstance(node, Sum),
        )
    except NotLinear:
        form = {}
    found = classes_of([weight, *form.values()], unit) if form else None
    if found is None or _is_cheaper_as_it_is([column.matrix for column in form if isinstance(column, Dot)], found[1]):
        return Sum((weight if counts is None else data(counts, unit) * weight) * square(residual), unit)
    classes, codes, (pooled_weight, *coefficients) = found
    blocks = [_columns_of(column, unit) for column in form]
    columns = np.hstack(blocks)
    factor, owners = _stacked_factors(columns if counts is None else columns * np.sqrt(counts)[:, None], codes)
    rows = Unit("pooled rows", len(factor), {classes: owners} | {u: c[owners] for u, c in classes.parents.items()})
    pieces = np.split(factor, np.cumsum([block.shape[1] for block in blocks])[:-1], axis=1)
    pooled_residual = add_all(
        coefficient * (Dot(piece, column.positions, rows) if isinstance(column, Dot) else data(piece[:, 0], rows))
        for column, coefficient, piece in zip(form, coefficients, pieces, strict=True)
    )
    return Sum(pooled_weight * square(pooled_residual), rows)


def classes_of(roots: list[Node], unit: Unit) -> tuple[Unit, np.ndarray, list[Node]] | None:
    """The classes of elements on which all the roots agree, each element's class, and the roots by class."""
    inputs = [
        node
        for node in walk(roots, lambda node: isinstance(node, Elementwise))
        if node.unit is not None and not isinstance(node, Elementwise)
    ]
    sources = {node.unit: None for node in inputs if not isinstance(node, Data) and node.unit is not None}
    if unit in sources or len(sources) > 1:
        return None
    columns = [node for node in inputs if isinstance(node, Data)]
    codes = np.zeros(unit.size, dtype=np.intp)
    for key in [*(unit.parents[source] for source in sources), *(spread(c.values, c.unit, unit) for c in columns)]:
        key_codes, distinct = pd.factorize(key)
        codes = pd.factorize(codes * len(distinct) + key_codes)[0]
        if (codes.max() + 1) * _LEAST_CLASS_SIZE > unit.size:
            return None
    examples = np.zeros(codes.max() + 1, dtype=np.intp)
    examples[codes] = np.arange(unit.size)
    coarser = [parent for source in sources for parent in (source, *source.parents) if parent in unit.parents]
    # Where the classes lie within the unit of all the inputs, what was computed on that unit is not computed again.
    inside = max((node.home for node in inputs), key=lambda own: own.fineness, default=unit)
    is_shared = bool(sources) and inside in unit.parents and all(inside.is_within(node.unit) for node in inputs)
    if is_shared and np.array_equal(unit.parents[inside][examples][codes], unit.parents[inside]):
        coarser, columns = [parent for parent in (inside, *inside.parents) if parent in unit.parents], []
    classes = Unit("classes", len(examples), {parent: unit.parents[parent][examples] for parent in coarser})
    by_class: dict[Node, Node] = {
        column: data(spread(column.values, column.unit, unit)[examples], classes) for column in columns
    }
    # What is not elementwise keeps its own inputs.
    by_class |= {node: node for node in walk(roots) if isinstance(node, Sum)}
    return classes, codes, substitute(roots, by_class)


def _columns_of(column: Node, unit: Unit) -> np.ndarray:
    if isinstance(column, Dot):
        return spread(column.matrix, column.unit, unit)
    return np.broadcast_to(spread(values_of(column), column.unit, unit), unit.size)[:, None]


def _is_cheaper_as_it_is(matrices: list[np.ndarray], codes: np.ndarray) -> bool:
    """The columns of a large factor are nearly all zeros, and their QR factor is not."""
    wide = [matrix for matrix in matrices if matrix.shape[1] > SPARSE_COST and sparse_columns(matrix).any()]
    entries, width = sum(map(np.count_nonzero, wide)), sum(matrix.shape[1] for matrix in wide)
    return bool(SPARSE_COST * (entries + len(codes)) < 2 * width * np.minimum(np.bincount(codes), width).sum())


def _stacked_factors(matrix: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The R factor of each class's rows, stacked, and the class of each row of the stack."""
    sizes = np.bincount(codes)
    order, starts = np.argsort(codes, kind="stable"), np.cumsum(sizes) - sizes
    factors, owners = [], []
    for size in np.unique(sizes):
        members = np.flatnonzero(sizes == size)
        block = matrix[None] if len(sizes) == 1 else matrix[order[starts[members, None] + np.arange(size)]]
        factor, is_needed = _compacted(np.linalg.qr(block, mode="r"))
        factors.append(factor[is_needed])
        owners.append(np.repeat(members, is_needed.sum(axis=1)))
    return np.vstack(factors), np.concatenate(owners)


def _compacted(factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors rotated so that repeated columns leave rows of mere rounding, and which rows are more than that."""
    lengths = np.linalg.norm(factors, axis=1, keepdims=True)
    if factors.shape[1] < _LEAST_COMPACTED or not np.isfinite(lengths).all():
        return factors, np.ones(factors.shape[:2], dtype=bool)
    _, sizes, directions = np.linalg.svd(factors / np.where(lengths > 0, lengths, 1), full_matrices=False)
    return sizes[..., None] * directions * lengths, sizes >= _ROUNDING * sizes[:, :1]
