"""Tells by their values which columns were computed from an exposure, such as a centred copy or a square."""

import numpy as np

from latentmundlak.design.columns import Term
from latentmundlak.design.groups import Grouping
from latentmundlak.design.records import Variable
from latentmundlak.design.sample import Sample
from latentmundlak.errors import ModelError

_ROUNDING = 0.01  # of a column's typical deviation, since files often hold two or three decimals
_GLANCE = 300  # rows that are enough to clear most columns
_LEAST_ROWS, _LEAST_STEPPED = 20, 5  # with fewer, a match may be chance


def copies_of(exposure: Variable, terms: list[Term], sample: Sample) -> list[Term]:
    """The terms that are a cubic or monotone function of the exposure, or its product with another term."""
    measured = exposure.measurements(sample)
    if exposure.spec.unit is not None or measured.observed.sum() < _LEAST_ROWS:
        return []
    rows, values = np.flatnonzero(measured.observed), measured.primary[measured.observed]
    values = (values - values.mean()) / values.std()
    plain = [term for term in terms if term.width == 1 and not term.factors and len(term.plug_in) == sample.size]
    if not plain:
        return []
    columns = [term.plug_in[rows, 0] for term in plain]
    for grouping in map(sample.grouping, exposure.spec.mean_groups):
        means = grouping.means(values[:, None], rows)[grouping.codes[rows], 0]
        for term, is_deviation in zip(plain, _are_spanned(columns, [values - means]), strict=True):
            if is_deviation:
                raise _mixed_centring(term, exposure, grouping)
    found = _are_spanned(columns, [values, values**2, values**3]) | _are_monotone(columns, values)
    for index, other in enumerate(columns):
        if not found[index] and (spanned := _are_spanned(columns, [values, other, values * other])).sum() > 1:
            found |= spanned & ~_are_spanned(columns, [values, other])
    return [term for term, is_copy in zip(plain, found, strict=True) if is_copy]


def _mixed_centring(term: Term, exposure: Variable, grouping: Grouping) -> ModelError:
    return ModelError(
        f"{term.name} is {exposure.name} minus its observed mean in each {grouping.name}. Beside a latent mean, that "
        f"mixes two centrings and estimates neither effect. Write {exposure.name} or "
        f"within({exposure.name}, gr={grouping.name}, latent=True) in its place."
    )


def _are_spanned(columns: list[np.ndarray], basis: list[np.ndarray]) -> np.ndarray:
    """Which columns are, in every row, a constant plus a combination of the basis."""

    def fits(chosen: list[np.ndarray], rows: slice) -> tuple[np.ndarray, np.ndarray]:
        targets, design = (np.array([array[rows] for array in arrays]).T for arrays in (chosen, basis))
        targets, design = targets - targets.mean(axis=0), design - design.mean(axis=0)
        design /= np.linalg.norm(design, axis=0) + 1e-300
        return targets, np.abs(targets - design @ np.linalg.lstsq(design, targets)[0]).max(axis=0)

    targets, errors = fits(columns, slice(None, None, max(1, len(basis[0]) // _GLANCE)))
    result = errors <= _ROUNDING * np.ptp(targets, axis=0)
    for index in np.flatnonzero(result):
        deviations = np.abs(columns[index] - np.median(columns[index]))
        typical = np.median(deviations[deviations > 0]) if deviations.any() else 0
        result[index] = fits([columns[index]], slice(None))[1][0] < _ROUNDING * typical
    return np.asarray(result)


def _are_monotone(columns: list[np.ndarray], values: np.ndarray) -> np.ndarray:
    def is_monotone(column: np.ndarray, step: int) -> bool:
        order = np.argsort(values[::step], kind="stable")
        rises, is_tied = np.diff(column[::step][order]), np.diff(values[::step][order]) == 0
        return not rises[is_tied].any() and bool((rises >= 0).all() or (rises <= 0).all())

    steps = (max(1, len(values) // _GLANCE), 1)
    return np.array([
        all(is_monotone(column, step) for step in steps) and (column != np.median(column)).sum() >= _LEAST_STEPPED
        for column in columns
    ])  # fmt: skip
