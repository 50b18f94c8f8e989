"""Finds default priors that the data contradicts, and that move the estimates."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import special, stats

from latentmundlak.errors import listing
from latentmundlak.graph.parameters import Parameter, along_first_axis
from latentmundlak.results.fit import Fit
from latentmundlak.results.specification.finding import Finding

_BY_CHANCE = 0.002  # that a parameter drawn from its prior counts as in conflict with it
_MOVES = 0.5  # posterior sds
_ABSORBS = 4.5  # an sd this far out stands in for coefficients that their priors hold back
_DRAWS = 1_000

# Each default prior as one of SciPy's distributions, with its arguments.
_SCIPY: dict[str, Callable[..., tuple[Any, ...]]] = {
    "Normal": lambda mu=0, sigma=1, **_: (stats.norm, mu, sigma),
    "StudentT": lambda nu, mu=0, sigma=1, **_: (stats.t, nu, mu, sigma),
    "HalfNormal": lambda sigma=1, **_: (stats.norm, 0, sigma),
    "HalfStudentT": lambda nu, sigma=1, **_: (stats.t, nu, 0, sigma),
    "HalfCauchy": lambda beta, **_: (stats.cauchy, 0, beta),
    "Gamma": lambda alpha, beta, **_: (stats.gamma, alpha, 0, 1 / beta),
    "Beta": lambda alpha, beta, **_: (stats.beta, alpha, beta),
}


def prior_conflicts(fit: Fit) -> Iterator[Finding]:
    """One finding: for the priors in conflict, or else for the one that comes closest."""
    defaults = [parameter for parameter in fit.table.parameters if _is_checked(parameter)]
    if not defaults or fit.size < 2:
        return
    draws = fit.vector[:, :: 1 + fit.size // (_DRAWS + 1)]
    surprises = {parameter: _surprise(parameter, draws[parameter.positions]) for parameter in defaults}
    suspects = [p for p in defaults if surprises[p] > -special.ndtri(_BY_CHANCE / 2 / p.positions.size)]
    named = suspects or [max(defaults, key=surprises.__getitem__)]
    shift = _largest_shift(draws, sum(_log_prior(parameter, draws[parameter.positions]) for parameter in named))
    is_contradicted = any(shift > _MOVES or (p.is_scale and surprises[p] > _ABSORBS) for p in suspects)
    names = [parameter.name for parameter in named]
    measure = "largest pull on an estimate, in posterior sds"
    yield Finding("default prior", ", ".join(names), shift, measure, is_contradicted, _advice(names, fit))


def _is_checked(parameter: Parameter) -> bool:
    """The other families' priors are their authors' choice."""
    slot = parameter.slot
    is_ours = slot.variable is not None and (slot.kind != "scalar" or slot.variable.coding.builtin is not None)
    return is_ours and slot.is_default and not slot.is_generated and parameter.prior.name in _SCIPY


def _at(method: str, parameter: Parameter, values: np.ndarray) -> np.ndarray:
    """A method of the prior, at values with the parameter's shape and one more axis."""
    prior = along_first_axis(parameter.prior, parameter)
    distribution, *arguments = _SCIPY[prior.name](**prior.args)
    return np.asarray(getattr(distribution, method)(np.moveaxis(values, -1, 0), *arguments))


def _log_prior(parameter: Parameter, draws: np.ndarray) -> np.ndarray:
    return np.asarray(_at("logpdf", parameter, draws).reshape(draws.shape[-1], -1).sum(axis=1))


def _surprise(parameter: Parameter, draws: np.ndarray) -> float:
    """How far out the posterior lies, as a normal score: data from the prior would make it a standard normal.

    On a scale where the prior is a standard normal, such data scatters the posterior's mean with variance one minus
    the posterior's own. A half distribution is scored as the whole, since its small values are the likeliest.
    """
    quantiles = np.moveaxis(np.quantile(draws, special.ndtr([-1, 0, 1]), axis=-1), 0, -1)
    low, middle, high = special.ndtri(np.clip(_at("cdf", parameter, quantiles), 1e-15, 1 - 1e-15))
    return float(np.max(np.abs(middle) / np.sqrt(np.maximum(1 - np.square(high - low) / 4, 0.25))))


def _largest_shift(draws: np.ndarray, log_prior: Any) -> float:
    """Weakening a prior moves each posterior mean at the rate of its covariance with that prior's log density."""
    sds, covariances = draws.std(axis=1), draws @ (log_prior - log_prior.mean()) / len(log_prior)
    is_free = sds > 1e-12 * np.abs(draws[:, 0])
    return float(np.max(np.abs(covariances[is_free]) / sds[is_free], initial=0))


def _advice(names: list[str], fit: Fit) -> str:
    remedy = "Give wider ones in priors=; print(model) shows them."
    if fit.design.is_plain:
        remedy = "Pass auto_scale='data' to Model for defaults that follow the data's scale, or give your own priors=."
    return f"The data conflicts with the default prior of {listing(names)}, which moves the estimates. {remedy}"
