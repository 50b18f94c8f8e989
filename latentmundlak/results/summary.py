"""The table of a fit's parameters, and the check that the sampler converged."""

from functools import partial
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from arviz_stats.base import array_stats
from scipy import special

from latentmundlak.errors import ConvergenceWarning, listing, warn
from latentmundlak.results.fit import Fit
from latentmundlak.results.frames import share_between
from latentmundlak.results.robust import Robust
from latentmundlak.results.scalars import UNBOUNDED, scalar_names, scalars_of
from latentmundlak.support.arguments import require

MOST_RHAT = 1.015
LEAST_ESS_PER_CHAIN = 100
_TOLERATED = 1.25  # at this ratio of widths, a 95% interval covers 88%


def summary(fit: Fit, robust: Robust | None = None, **options: Any) -> pd.DataFrame:
    posterior = fit.posterior if "var_names" in options else fit.posterior[scalar_names(fit)]
    table = _summarised(posterior, options)
    if len(fit.frames) > 1:
        table = _judged_by_frame(table, posterior, fit, options)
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


def _judged_by_frame(table: pd.DataFrame, posterior: xr.Dataset, fit: Fit, options: dict[str, Any]) -> pd.DataFrame:
    """Frames are meant to differ, so the diagnostics are those within them."""
    require(options.get("fmt", "wide") == "wide", "fmt", "'wide' beside several frames", options.get("fmt"))
    unrounded = {key: value for key, value in options.items() if key != "round_to"}
    parts = [posterior.isel(chain=chains) for chains in _chains_by_frame(fit)]
    tables = pd.concat([_summarised(part, unrounded) for part in parts]).groupby(level=0, sort=False)
    for name in table.columns:
        if name == "r_hat" or name.startswith("ess_"):
            table[name] = tables[name].max() if name == "r_hat" else tables[name].sum(min_count=1)
        elif name.startswith("mcse_"):
            table[name] = tables[name].agg(np.linalg.norm) / len(parts)
    chosen = {name: value for name, value in options.items() if name in ("var_names", "filter_vars", "coords")}
    moments = pd.concat([_summarised(part, {**chosen, "kind": "stats"}) for part in parts]).groupby(level=0, sort=False)
    between, within = moments["mean"].var(ddof=0), moments["sd"].agg(lambda sds: np.mean(np.square(sds)))
    table["between_frames"] = (between / (between + within)).fillna(0)
    return table.round(digits) if isinstance(digits := options.get("round_to"), int) else table


def _chains_by_frame(fit: Fit) -> list[np.ndarray]:
    return np.split(np.arange(fit.chains), np.cumsum([frame.chains for frame in fit.frames])[:-1])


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
    found = [_problems(frame) for frame in fit.frames]
    if len(found) == 1 or not any(found):
        return found[0]
    places = [place for place, problems in enumerate(found) if problems]
    return [f"That is so for {len(places)} of the {len(found)} data frames. In data[{places[0]}]:", *found[places[0]]]


def _problems(fit: Fit) -> list[str]:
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
        warn(" ".join(["The fit has not converged.", *problems]), ConvergenceWarning)


def warn_of_few_frames(fit: Fit) -> None:
    """Pooled draws take the frames' spread for the true one. Rubin's rules say how much that leaves out."""
    slopes = [s for s in scalars_of(fit) if s.slot and s.slot.kind == "slope" and s.slot.variable is fit.design.outcome]
    if (count := len(fit.frames)) == 1 or not slopes:
        return
    shares = share_between(np.array([scalar.draws for scalar in slopes]), fit)
    share, between = shares.max(), shares.max() * (count + 1) / (count - 1)
    total = 1 - share + between
    ratio = np.sqrt(total) * special.stdtrit((count - 1) * (total / max(between, 1e-6)) ** 2, 0.975) / 1.96
    if ratio > _TOLERATED:
        warn(
            f"{share:.0%} of the variance of {slopes[shares.argmax()].label} lies between the frames, which {count} "
            f"frames are too few to show: by Rubin's rules its 95% interval would be {ratio:.1f} times as wide. "
            "Use 20 frames or more."
        )
