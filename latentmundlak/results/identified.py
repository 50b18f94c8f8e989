"""The combinations of some effects that the data can tell apart, for a joint test."""

import numpy as np
from scipy import linalg

from latentmundlak.design.columns import independent_in_terms
from latentmundlak.design.records import Linear
from latentmundlak.results.fit import Fit

_FLAT = 1e-9  # a variance below this share of the largest is rounding


def identified(fit: Fit, draws: np.ndarray) -> np.ndarray:
    """Linearly independent combinations of the rows, none of which moves along a ridge of the outcome's likelihood."""
    draws = draws / draws.std(axis=1, keepdims=True)
    centred = draws - draws.mean(axis=1, keepdims=True)
    if (ridges := _ridges(fit)) is not None:
        coefficients, directions = ridges
        slopes = np.linalg.lstsq(coefficients.T, centred.T)[0].T
        left, sizes, _ = np.linalg.svd(slopes @ directions)
        combinations = left[:, (sizes > 0.01).sum() :].T
        draws, centred = combinations @ draws, combinations @ centred
    variances, axes = np.linalg.eigh(centred @ centred.T)
    return np.asarray(axes[:, variances > _FLAT * variances.max(initial=0)].T @ draws)


def _ridges(fit: Fit) -> tuple[np.ndarray, np.ndarray] | None:
    """The standardised draws of the outcome's slopes, and the directions in them that leave its predictor as it is."""
    formula = fit.design.outcome.predictors[fit.design.outcome.parent]
    terms = formula.slopes if isinstance(formula, Linear) else []
    terms = [term for term in terms if not term.factors and fit.table.by_slot[term.name].prior.name != "Constant"]
    if not terms or np.concatenate(independent_in_terms(terms)).all():
        return None
    columns = np.hstack([term.plug_in - term.means for term in terms])
    positions = np.vstack([fit.table.by_slot[term.name].positions.reshape(term.width, -1) for term in terms])
    norms = np.linalg.norm(columns, axis=0)
    norms = np.where(norms > 1e-9 * np.linalg.norm(np.hstack([term.plug_in for term in terms]), axis=0), norms, np.inf)
    columns /= norms
    flat = linalg.null_space(columns.T @ columns, 1e-10) / np.where(np.isinf(norms), 1, norms)[:, None]
    coefficients = fit.vector[positions.ravel()]
    sds = coefficients.std(axis=1, keepdims=True) + 1e-300
    directions = linalg.orth(np.kron(flat, np.eye(positions.shape[1])) / sds)
    return (coefficients - coefficients.mean(axis=1, keepdims=True)) / sds, directions
