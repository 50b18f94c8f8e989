"""Finds the columns that were computed from another before the fit, since an intervention must move them too."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from latentmundlak.design.sample import Sample
from latentmundlak.formula.calls import GroupKey

_GLANCE = 300  # rows that are enough to clear most columns
_LEAST_ROWS, _LEAST_STEPPED = 12, 5  # with fewer, a match may be chance
_MOST_LEVELS = 10  # of a factor whose dummies may multiply the column
_LEAST_POINTS, _SMOOTH = 30, 0.02  # of a curve, and the mean squared step of its ranks over their variance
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


def followers_of(sample: Sample, x: np.ndarray, others: list[str], groups: list[GroupKey]) -> dict[str, Follower]:
    """Rescaled, rounded and centred copies of `x`, its powers and logarithm, and its products with another column."""
    columns = {other: values for other in others if (values := numbers_of(sample, other)) is not None}
    rows = np.flatnonzero(np.isfinite(x))
    if not columns or len(rows) < _LEAST_ROWS:
        return {}
    glance, found = _glance(rows), dict[str, Follower]()
    shapes = list(_shapes(sample, x, others, groups, glance))
    targets = np.nan_to_num(np.column_stack([values[glance] for values in columns.values()]))
    # Between a few values, any curve would fit and none gives the slope. Two values need no slope.
    is_two_valued = len(np.unique(x[glance])) <= 2
    shapes = [shape for shape in shapes if is_two_valued or shape.is_linear or _is_testable(shape, x, glance)]
    errors = np.array([_fitted(shape, x, targets, glance)[1] for shape in shapes])
    for (other, values), target, own in zip(columns.items(), targets.T, errors.T, strict=True):
        is_curved = is_two_valued or len(np.unique(target)) > 2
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


def _is_testable(shape: _Shape, x: np.ndarray, rows: np.ndarray) -> bool:
    basis = shape.basis(x[rows], rows)
    return len(np.unique(np.sqrt(np.arange(2, 2 + len(basis))) @ basis)) > len(basis) + 1


def _fitted(shape: _Shape, x: np.ndarray, targets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares weights, and each target's largest error."""
    basis = np.column_stack(shape.basis(x[rows], rows)).astype(float)
    basis, targets = basis - basis.mean(axis=0), targets - targets.mean(axis=0)
    norms = np.linalg.norm(basis, axis=0) + 1e-300
    weights = np.linalg.lstsq(basis / norms, targets)[0] / norms[:, None]
    return weights, np.abs(targets - basis @ weights).max(axis=0)


def _tolerance(values: np.ndarray) -> float:
    units = (10.0**-digits for digits in range(-3, 7))
    unit = next((unit for unit in units if np.abs(values / unit - np.round(values / unit)).max() < 1e-3), 0)
    return float(max(_CLOSE * values.std(), min(0.6 * unit, _ROUNDED * values.std())))


def functions_of(sample: Sample, x: np.ndarray, others: list[str]) -> list[str]:
    """The columns that trace a curve in `x`, or only rise or only fall with it, as its ranks and bins do."""
    known = np.flatnonzero(np.isfinite(x))

    def is_function(values: np.ndarray, rows: np.ndarray) -> bool:
        rows = rows[np.argsort(x[rows])]
        ranks = stats.rankdata(values[rows])
        rises, is_tied = np.diff(ranks), np.diff(x[rows]) == 0
        if rises[is_tied].any():
            return False
        steps, is_stepped = rises[~is_tied], (ranks != np.median(ranks)).sum() >= _LEAST_STEPPED
        is_smooth = len(steps) >= _LEAST_POINTS and np.square(steps).mean() < _SMOOTH * ranks.var()
        return bool(is_smooth or (is_stepped and ((steps >= 0).all() or (steps <= 0).all())))

    columns = {other: values for other in others if (values := numbers_of(sample, other)) is not None}
    return [name for name, own in columns.items() if is_function(own, _glance(known)) and is_function(own, known)]


def fixed_by(sample: Sample, codes: np.ndarray, others: list[str]) -> list[str]:
    """The columns that have one value for each of the codes, such as a factor's dummies. A gap's code is -1."""
    known = np.flatnonzero(codes >= 0)

    def is_fixed(name: str, rows: np.ndarray) -> bool:
        values = pd.Series(sample.column(name).array[rows])
        return bool(values.groupby(codes[rows]).nunique(dropna=False).max() == 1)

    return [name for name in others if is_fixed(name, _glance(known)) and is_fixed(name, known)]
