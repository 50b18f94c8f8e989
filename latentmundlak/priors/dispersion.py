"""How much a share varies about its mean, as a part of what a binary outcome would. docs/shares.md derives it."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsmr
from scipy.special import expit, logit

from latentmundlak.design.records import GroupTerm, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.stages import unit_weights
from latentmundlak.support.sums import means_by

_STEPS, _LONGEST_STEP = 12, 3.0
_LEAST_FREE = 0.1  # of the rows, whose residuals the group effects must leave
_LEAST = 1e-4


def dispersion_of(variable: Variable, sample: Sample) -> float:
    """From the residuals of a logistic curve with a free value for every group effect."""
    measured = variable.measurements(sample)
    sampling = measured.on_unit(measured.rows.pick(unit_weights(sample, None)))
    rows = np.flatnonzero(measured.observed & (measured.weights * sampling > 0))
    sampling = sampling[rows] / sampling[rows].mean()
    shares, weights = measured.primary[rows], measured.weights[rows] * sampling
    interior = float(np.average(shares * (1 - shares), weights=weights))
    if not interior:
        return 1.0
    linears = [linear for _, linear in variable.linear_predictors()]
    terms = [term for linear in linears for term in linear.terms if term.kind != "intercept"]
    columns = np.hstack([np.ones((len(rows), 1)), *(measured.on_unit(term.plug_in)[rows] for term in terms)])
    columns[:, 1:] -= columns[:, 1:].mean(axis=0)
    blocks, free = [sparse.csr_array(columns)], weights.sum() - columns.shape[1]
    effects = [effect for linear in linears for effect in linear.effects] if variable.spec.unit is None else []
    for effect in _distinct(effects, sample):
        codes = np.unique(sample.grouping(effect.group).codes[rows], return_inverse=True)[1]
        taken = means_by(sampling, codes, int(codes.max()) + 1, weights).sum() * effect.term.width
        if free - taken >= _LEAST_FREE * weights.sum():
            values = measured.on_unit(effect.term.plug_in)[rows] - effect.term.means * effect.term.is_slope
            blocks += [sparse.csr_array((column, (np.arange(len(rows)), codes))) for column in values.T]
            free -= taken
    noise = weights @ np.square(shares - _fitted(sparse.hstack(blocks, "csr"), shares, weights)) / max(free, 1)
    return max(float(noise / (noise + interior)), _LEAST)


def _distinct(effects: list[GroupTerm], sample: Sample) -> list[GroupTerm]:
    """Intercepts first, and without the effects that those of finer groups stand for."""
    kept: list[GroupTerm] = []
    for effect in sorted(effects, key=lambda effect: (effect.term.is_slope, -sample.grouping(effect.group).size)):
        alike = (other for other in kept if other.effect_name == effect.effect_name)
        kept += [effect] * (not any(sample.nests(other.group, effect.group) for other in alike))
    return kept


def _fitted(matrix: sparse.csr_array, shares: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By Newton's method. Only the fitted values are wanted, so collinear columns do no harm."""
    eta = np.full(len(shares), logit(np.average(shares, weights=weights)))
    for _ in range(_STEPS):
        mean = expit(eta)
        variance = np.maximum(mean * (1 - mean), 1e-9)
        roots = np.sqrt(weights * variance)
        weighted = matrix * roots[:, None]
        scales = 1 / np.maximum(np.sqrt(weighted.power(2).sum(axis=0)), 1e-300)
        step = matrix @ (scales * lsmr((weighted * scales).tocsr(), roots * (shares - mean) / variance)[0])
        eta += np.clip(step, -_LONGEST_STEP, _LONGEST_STEP)
    return np.asarray(expit(eta))
