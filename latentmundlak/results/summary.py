"""The table of a fit's parameters, and the check that the sampler converged."""

import warnings
from functools import partial
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats

from latentmundlak.errors import ConvergenceWarning, listing
from latentmundlak.results.fit import Fit
from latentmundlak.results.robust import Robust
from latentmundlak.results.scalars import UNBOUNDED, scalar_names, scalars_of
from latentmundlak.support.arguments import require

MOST_RHAT = 1.015
LEAST_ESS_PER_CHAIN = 100


def summary(fit: Fit, robust: Robust | None = None, **options: Any) -> pd.DataFrame:
    posterior = fit.posterior if "var_names" in options else fit.posterior[scalar_names(fit)]
    table = _summarised(posterior, options)
    if robust is None:
        return table
    require(options.get("fmt", "wide") == "wide", "fmt", "'wide' beside robust=", options.get("fmt"))
    require(
        options.get("group", "posterior") == "posterior", "group", "'posterior' beside robust=", options.get("group")
    )
    chosen = {name: options.pop(name, None) for name in ("var_names", "filter_vars")}
    posterior = az.extract(posterior, combined=False, keep_dataset=True, **chosen).sel(options.pop("coords", None))
    widened = _summarised(posterior.map(partial(_widened, robust)), options)
    bounds = {scalar.label: scalar.bounds for scalar in scalars_of(fit)}
    lower, upper = np.transpose([bounds.get(label, UNBOUNDED) for label in table.index])
    for name in table.columns.intersection(["sd", "mad"]):
        table[name] = widened[name]
    for name in (name for name in table.columns if name.endswith(("_lb", "_ub"))):
        table[name] = widened[name].astype(float).clip(lower, upper)
    return table


def _summarised(posterior: xr.Dataset, options: dict[str, Any]) -> pd.DataFrame:
    with np.errstate(all="ignore"):  # a constant has no R-hat
        return pd.DataFrame(az.summary(posterior, **{"ci_prob": 0.95, "ci_kind": "hdi", "round_to": "none", **options}))


def _widened(robust: Robust, array: xr.DataArray) -> xr.DataArray:
    array = array.transpose(..., "chain", "draw")
    values = robust.widened(array.to_numpy().reshape(-1, robust.fit.size))
    return array.copy(data=values.reshape(array.shape)).transpose("chain", "draw", ...)


def diagnostics(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and bulk ESS of an array that ends in chain and draw. R-hat is NaN for one chain."""
    with np.errstate(all="ignore"):
        rhat = array_stats.rhat(draws) if draws.shape[-2] > 1 else np.full(draws.shape[:-2], np.nan)
        return np.asarray(rhat), np.asarray(array_stats.ess(draws))


def convergence_problems(fit: Fit) -> list[str]:
    """What is wrong with the sampler's run, each with advice. An empty list means that it converged."""
    problems, statistics = [], fit.idata.children.get("sample_stats")
    if statistics is None:
        return []
    if divergences := int(statistics["diverging"].to_numpy().sum()) if "diverging" in statistics else 0:
        problems.append(
            f"{divergences} of {fit.size} draws diverged, so the sampler may have missed part of the posterior. "
            "Give the group sds priors that rule out only what you know to be impossible, or drop terms that the "
            "data cannot support."
        )
    if fit.size < 4 * fit.chains:
        return [*problems, "There are too few draws to judge convergence."]
    arrays = {
        name: fit.posterior.variables[name].transpose(..., "chain", "draw").to_numpy() for name in scalar_names(fit)
    }
    names = np.repeat(list(arrays), [array.size // fit.size for array in arrays.values()])
    draws = (
        np.concatenate([array.reshape(-1, *array.shape[-2:]) for array in arrays.values()])
        if arrays
        else np.empty((0, 1, 1))
    )
    if not (is_finite := np.isfinite(draws).all(axis=(1, 2))).all():
        return [*problems, f"Some draws of {listing(dict.fromkeys(names[~is_finite]))} are not finite. Fit again."]
    varies = np.ptp(draws, axis=(1, 2)) > 0
    if not varies.any():
        return problems
    names, (rhat, ess) = names[varies], diagnostics(draws[varies])
    if (is_high := rhat > MOST_RHAT).any():
        problems.append(
            f"The chains disagree about {listing(dict.fromkeys(names[is_high]))} (R-hat up to {np.nanmax(rhat):.2f}). "
            "Run longer, with fit(draws=4000, tune=2000); if that does not help, the model is only weakly identified."
        )
    elif (is_low := ess < LEAST_ESS_PER_CHAIN * fit.chains).any():
        problems.append(
            f"There are only {np.nanmin(ess):.0f} effective draws of {listing(dict.fromkeys(names[is_low]))}, "
            "too few for reliable intervals. Ask for more, as in fit(draws=4000)."
        )
    return problems


def warn_unless_converged(fit: Fit) -> None:
    if problems := convergence_problems(fit):
        warnings.warn(" ".join(["The fit has not converged.", *problems]), ConvergenceWarning, stacklevel=3)
