"""Adds predictions and log likelihoods to a DataTree, as Bambi lays them out."""

from typing import Any

import numpy as np
import xarray as xr
from arviz_stats import residual_r2

from latentmundlak.compat import adapter
from latentmundlak.errors import ModelError
from latentmundlak.graph.observations import OBS_DIM
from latentmundlak.results.fit import Fit
from latentmundlak.results.prediction import Prediction
from latentmundlak.results.tree import interface_attrs, observed_data

type Groups = dict[str, xr.Dataset]


def updated(idata: xr.DataTree, groups: Groups, inplace: bool) -> xr.DataTree | None:
    result = idata if inplace else idata.copy(deep=False)
    for name, group in groups.items():
        result[name] = group
    return None if inplace else result


def with_parameters(posterior: xr.Dataset, parameters: xr.Dataset) -> xr.Dataset:
    """The posterior with these values by row, in place of those of any earlier prediction."""
    return posterior.drop_dims(OBS_DIM, errors="ignore").assign(parameters.data_vars)


def predictions(prediction: Prediction, draws_response: bool, **for_family: Any) -> Groups:
    """`for_family` goes to a family that draws the response in its own way."""
    family = prediction.variable.coding.family
    is_own = (
        draws_response and prediction.variable.spec.is_outcome and adapter.overrides(family, "posterior_predictive")
    )
    parameters, responses = prediction.run(draws_response and not is_own)
    posterior = with_parameters(prediction.fit.posterior, parameters)
    if is_own:
        responses = _as_group(family.posterior_predictive(posterior=posterior, **for_family), prediction.name)
    return {"posterior": posterior} | ({} if responses is None else _aligned(responses, prediction))


def _aligned(responses: xr.Dataset, prediction: Prediction) -> Groups:
    """ArviZ holds the replicated outcome against `observed_data` row by row, so that group leaves out the gaps."""
    variable, sample = prediction.variable, prediction.sample
    if sample.is_new or not variable.spec.is_outcome:
        return {"posterior_predictive": responses}
    observed = np.flatnonzero(variable.measurements(sample).observed)
    if len(observed) == responses.sizes[OBS_DIM]:
        return {"posterior_predictive": responses}
    return {"posterior_predictive": responses.sel({OBS_DIM: observed}), "predictions": responses}


def log_likelihoods(prediction: Prediction, **for_family: Any) -> Groups:
    """`for_family` goes to a family that has its own log likelihood."""
    family = prediction.variable.coding.family
    if adapter.overrides(family, "log_likelihood"):
        posterior = with_parameters(prediction.fit.posterior, prediction.run(draws_response=False)[0])
        densities = _as_group(family.log_likelihood(posterior=posterior, **for_family), prediction.name)
    else:
        parameters, densities = prediction.parameters_and_log_likelihood()
        posterior = with_parameters(prediction.fit.posterior, parameters)
    return {"posterior": posterior, "log_likelihood": densities}


def _as_group(values: xr.DataArray, name: str) -> xr.Dataset:
    return values.to_dataset(name=name).assign_attrs(interface_attrs())


def r2_score(fit: Fit, summary: bool) -> Any:
    """As in Bambi, the fitted values stay in the fit's posterior if it had none."""
    outcome, naming = fit.design.outcome, fit.table.naming
    parent, observed = naming.of(outcome.parent), observed_data(fit.table)
    if outcome.coding.knots:
        raise ModelError("r2_score() is refused: the cox family has no expected value. Compare fits with loo().")
    if outcome.coding.recording.has_limits and not fit.design.is_plain:
        raise ModelError(f"r2_score() is refused: {outcome.name} is censored or truncated. Compare fits with loo().")
    prediction = Prediction(fit, None, 0)
    if parent not in fit.posterior:
        fit.idata["posterior"] = with_parameters(fit.posterior, prediction.run(draws_response=False)[0])
    fitted = prediction.expected().sel({OBS_DIM: observed[OBS_DIM]})
    tree = xr.DataTree.from_dict({"posterior": fitted.to_dataset(name=parent), "observed_data": observed})
    return residual_r2(tree, pred_mean=parent, obs_name=naming.of(outcome.name), summary=summary)
