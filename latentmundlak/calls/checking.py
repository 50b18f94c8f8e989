"""Carries out `check()`: the checks of the specification, and ArviZ's prior sensitivity."""

import copy
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats
from scipy.special import softmax

from latentmundlak.calls import prior_draws
from latentmundlak.results import specification
from latentmundlak.results.effects import effect_draws
from latentmundlak.results.fit import Fit
from latentmundlak.results.hypotheses import effect_names
from latentmundlak.results.scalars import scalar_names, scalars_of
from latentmundlak.results.specification.finding import Finding
from latentmundlak.results.table import Table

_SENSITIVE, _POWERS = 0.05, (0.99, 1.01)  # ArviZ's defaults
_ADVICE = "The priors move this estimate. Report them, and refit with wider ones to see by how much."


def checks_table(fit: Fit, model: pm.Model) -> pd.DataFrame:
    rows = [
        (
            found.check,
            found.term,
            found.statistic,
            found.measure,
            bool(found.is_contradicted),
            found.advice if found.is_contradicted else "",
        )
        for found in (*specification.findings(fit), *_prior_sensitivity(fit, model))
    ]
    return Table(rows, columns=["check", "term", "statistic", "measure", "flagged", "advice"]).set_index("check")


def _prior_sensitivity(fit: Fit, model: pm.Model) -> Iterator[Finding]:
    """Of the effects and the outcome's parameters, to all priors but those of group effects and generated terms."""
    effects = effect_draws(fit)
    quantities = [*zip(effect_names(fit, effects), (effect.draws for effect in effects), strict=True)]
    quantities += [(s.label, s.draws) for s in scalars_of(fit) if s.slot and s.slot.variable is fit.design.outcome]
    quantities = [(name, draws) for name, draws in quantities if np.ptp(draws) > 0]
    if not quantities:
        return
    values = np.array([draws for _, draws in quantities]).reshape(len(quantities), fit.chains, -1)
    found = _power_scaled(values, _log_prior(fit, model).transpose("chain", "draw").to_numpy())
    for (name, _), value in zip(quantities, found, strict=True):
        yield Finding("prior sensitivity", name, float(value), "power-scaling sensitivity", value > _SENSITIVE, _ADVICE)


def _power_scaled(values: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
    if np.ptp(log_prior) < 1e-9:  # flat priors give no weights to smooth
        return np.zeros(len(values))
    weights = (softmax(array_stats.power_scale_lw(log_prior, power, axis=(0, 1))) for power in _POWERS)
    lower, upper = (np.broadcast_to(own.reshape(log_prior.shape), values.shape) for own in weights)
    return np.asarray(array_stats.power_scale_sense(values, lower, upper, *_POWERS))


def _log_prior(fit: Fit, model: pm.Model) -> xr.DataArray:
    """At the intercepts as they are sampled, to which their priors apply."""
    shown = copy.copy(fit)
    generated = {parameter.name for parameter in fit.table.parameters if parameter.slot.is_generated}
    sampled = prior_draws.with_centred_intercepts(fit)
    shown.posterior = sampled[[name for name in scalar_names(fit) if not name.endswith(("_weights", "_weights_raw"))]]
    densities = prior_draws.log_prior(model, shown).drop_vars(generated, errors="ignore").values()
    nothing = xr.DataArray(np.zeros((fit.chains, fit.size // fit.chains)), fit.coords)
    return sum((density.sum(set(density.dims) - {"chain", "draw"}) for density in densities), nothing)
