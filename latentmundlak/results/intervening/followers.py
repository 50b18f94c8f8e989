"""Finds the columns that were computed from another before the fit, since an intervention must move them too."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from latentmundlak.design.sample import Sample
from latentmundlak.formula.calls import GroupKey

_GLANCE = 300  # rows that are enough to clear most columns
_LEAST_ROWS, _LEAST_STEPPED = 12, 5  # with fewer, a match may be chance
_MOST_LEVELS = 10  # of a factor whose dummies may multiply the column
_CLOSE, _ROUNDED = 0.02, 0.15  # the largest error of a copy, and of a visibly rounded one, in its sds

type Rows = np.ndarray | slice


@dataclass(frozen=True)
class _Shape:
    """A kind of function. `basis` takes some values of the source and says which rows they are of."""

    basis: Callable[[np.ndarray, Rows], list[np.ndarray]]
    is_linear: bool = False
    groups: tuple[GroupKey, ...] = ()  # whose means of the source come last in the basis
    partner: str | None = None


@dataclass(frozen=True)
class Follower:
    shape: _Shape
    weights: np.ndarray

    def change(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            pairs = zip(self.weights, *(self.shape.basis(x, slice(None)) for x in (old, new)), strict=True)
            return np.nan_to_num(np.sum([weight * (after - before) for weight, before, after in pairs], axis=0))

    def slope_in_mean(self, group: GroupKey) -> float:
        return float(self.weights[1 + self.shape.groups.index(group)]) if group in self.shape.groups else 0.0


def numbers_of(sample: Sample, name: str) -> np.ndarray | None:
    column = sample.column(name)
    return np.asarray(column, dtype=float) if column.dtype.kind in "iufb" else None


def _glance(rows: np.ndarray) -> np.ndarray:
    return rows[np.unique(np.linspace(0, len(rows) - 1, _GLANCE).astype(int))]


def followers_of(sample: Sample, name: str, others: list[str], groups: list[GroupKey]) -> dict[str, Follower]:
    """Rescaled, rounded and centred copies, powers and logarithms, and products with another column."""
    x = numbers_of(sample, name)
    assert x is not None
    columns = {other: values for other in others if (values := numbers_of(sample, other)) is not None}
    rows = np.flatnonzero(np.isfinite(x))
    if not columns or len(rows) < _LEAST_ROWS:
        return {}
    glance, found = _glance(rows), dict[str, Follower]()
    shapes = list(_shapes(sample, x, others, groups, glance))
    targets = np.nan_to_num(np.column_stack([values[glance] for values in columns.values()]))
    errors = np.array([_fitted(shape, x, targets, glance)[1] for shape in shapes])
    for (other, values), target, own in zip(columns.items(), targets.T, errors.T, strict=True):
        is_curved = len(np.unique(target)) > 2
        own = np.where([shape.partner != other and (shape.is_linear or is_curved) for shape in shapes], own, np.inf)
        if own.min() < _tolerance(target) and np.isfinite(values[rows]).all():
            shape = shapes[np.argmax(own <= 1.5 * own.min() + 1e-9 * target.std())]  # the simplest that is as good
            weights, error = _fitted(shape, x, values[rows, None], rows)
            found |= {other: Follower(shape, weights[:, 0])} if error[0] < _tolerance(values[rows]) else {}
    return found


def _shapes(
    sample: Sample, x: np.ndarray, others: list[str], groups: list[GroupKey], glance: np.ndarray
) -> Iterator[_Shape]:
    centre, least = x[glance].mean(), np.nanmin(x)
    yield _Shape(lambda x, rows: [x - centre], is_linear=True)
    if groups and not np.isnan(x).any():
        means = [(grouping.means(x), grouping.codes) for grouping in map(sample.grouping, groups)]
        yield _Shape(lambda x, rows: [x - centre, *(m[codes[rows]] for m, codes in means)], True, tuple(groups))
    yield _Shape(lambda x, rows: [x - centre, (x - centre) ** 2])
    for function in (np.log, np.sqrt, np.reciprocal) if least > 0 else ():
        yield _Shape(lambda x, rows, function=function: [function(x)])  # type: ignore[misc]
    if least > -1:
        yield _Shape(lambda x, rows: [np.log1p(x)])
    yield _Shape(lambda x, rows: [x - centre, (x - centre) ** 2, (x - centre) ** 3])
    for other in others:
        for w in _partners(sample, other):
            yield _Shape(lambda x, rows, w=w: [x - centre, w[rows], (x - centre) * w[rows]], partner=other)  # type: ignore[misc]


def _partners(sample: Sample, name: str) -> list[np.ndarray]:
    column = sample.column(name)
    if not isinstance(column.dtype, pd.CategoricalDtype):
        values = numbers_of(sample, name)
        return [] if values is None or np.isnan(values).any() else [values]
    codes = column.cat.codes.to_numpy()
    return [1.0 * (codes == level) for level in range(codes.max() + 1)] if codes.max() < _MOST_LEVELS else []


def _fitted(shape: _Shape, x: np.ndarray, targets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares weights, and each target's largest error. That is infinite if any values would fit."""
    basis = np.column_stack(shape.basis(x[rows], rows)).astype(float)
    distinct = len(np.unique(basis[:_GLANCE] @ np.sqrt(np.arange(2, 2 + basis.shape[1]))))
    basis, targets = basis - basis.mean(axis=0), targets - targets.mean(axis=0)
    norms = np.linalg.norm(basis, axis=0) + 1e-300
    weights = np.linalg.lstsq(basis / norms, targets)[0] / norms[:, None]
    errors = np.abs(targets - basis @ weights).max(axis=0)
    return weights, errors if distinct > basis.shape[1] + 1 or len(rows) > _GLANCE else np.full_like(errors, np.inf)


def _tolerance(values: np.ndarray) -> float:
    units = (10.0**-digits for digits in range(-3, 7))
    unit = next((unit for unit in units if np.abs(values / unit - np.round(values / unit)).max() < 1e-3), 0)
    return float(max(_CLOSE * values.std(), min(0.6 * unit, _ROUNDED * values.std())))


def monotone_in(sample: Sample, name: str, others: list[str]) -> list[str]:
    """The columns that only rise, or only fall, with the named one, such as its ranks or its bins."""
    x = numbers_of(sample, name)
    assert x is not None
    known = np.flatnonzero(np.isfinite(x))

    def is_monotone(values: np.ndarray, rows: np.ndarray) -> bool:
        rows = rows[np.argsort(x[rows])]
        rises, is_tied = np.diff(values[rows]), np.diff(x[rows]) == 0
        is_stepped = (values[rows] != np.median(values[rows])).sum() >= _LEAST_STEPPED
        return is_stepped and not rises[is_tied].any() and bool((rises >= 0).all() or (rises <= 0).all())

    columns: Mapping[str, np.ndarray | None] = {other: numbers_of(sample, other) for other in others}
    return [
        other
        for other, values in columns.items()
        if values is not None and is_monotone(values, _glance(known)) and is_monotone(values, known)
    ]


def fixed_by(sample: Sample, codes: np.ndarray, others: list[str]) -> list[str]:
    """The columns that have one value for each of the codes, such as a factor's dummies. A gap's code is -1."""
    known = np.flatnonzero(codes >= 0)

    def is_fixed(name: str, rows: np.ndarray) -> bool:
        values = pd.Series(sample.column(name).array[rows])
        return bool(values.groupby(codes[rows]).nunique(dropna=False).max() == 1)

    return [name for name in others if is_fixed(name, _glance(known)) and is_fixed(name, known)]
