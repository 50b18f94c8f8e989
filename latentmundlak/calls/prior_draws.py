"""Which of the general model's variables a user wants to see, and their log prior at a fit's draws."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.replace import graph_replace, vectorize_graph

from latentmundlak.compat.adapter import THROUGH_NUMPY
from latentmundlak.compat.backend import Backend
from latentmundlak.graph.observations import OBS_DIM
from latentmundlak.results.fit import Fit
from latentmundlak.results.tree import in_bambi_order, interface_attrs, labelled
from latentmundlak.sampling.general.pymc_model import entry_names


def _internal_names(backend: Backend, with_offsets: bool) -> set[str]:
    """The variables that are only a means to others."""
    translate = backend.general[1]
    parameters = translate.table.parameters
    names = {parameter.name for parameter in parameters if not parameter.is_reported}
    names |= {name for parameter in parameters for name in entry_names(parameter.name, parameter.prior)}
    if with_offsets:
        names |= {*translate.normals.values(), *(f"{record.name}_offset" for record, _ in translate.offsets.values())}
    return names


def drawn_names(backend: Backend, omit_offsets: bool) -> list[str]:
    model, left_out = backend.model, _internal_names(backend, omit_offsets)
    return [variable.name for variable in (*model.unobserved_RVs, *model.observed_RVs) if variable.name not in left_out]


def plotted_names(backend: Backend, omit_offsets: bool, omit_group_specific: bool) -> list[str]:
    model, plan = backend.model, backend.plans(False)
    left_out = _internal_names(backend, omit_offsets)
    left_out |= {name for name, dims in model.named_vars_to_dims.items() if OBS_DIM in dims}
    left_out |= {parameter.name for parameter in plan.table.parameters if parameter.prior.name == "Constant"}
    if omit_group_specific:
        left_out |= {name for name, output in plan.outputs.items() if output.unit is not None and not output.is_offset}
    return [variable.name for variable in model.unobserved_RVs if variable.name not in left_out]


def _sampled_parameters(fit: Fit) -> dict[str, xr.Variable]:
    return {p.name: labelled(p.dims, fit.vector[p.positions], fit.chains) for p in fit.table.parameters}


def with_centred_intercepts(fit: Fit) -> xr.Dataset:
    """The posterior with its intercepts at the predictors' means."""
    return fit.posterior.assign({name: own for name, own in _sampled_parameters(fit).items() if name in fit.posterior})


def as_sampled(fit: Fit) -> xr.Dataset:
    """The same, with standardised group effects."""
    values, posterior = _sampled_parameters(fit), with_centred_intercepts(fit)
    for term, record in fit.table.effects.items():
        name, plan = f"{record.name}_offset", fit.plans(False)
        if name in plan.outputs and name not in posterior and not plan.builder.is_correlated(term):
            mean, sd = (record.hyperparameters.get(key) for key in ("mu", "sigma"))
            assert sd is not None
            effects = fit.draws(record.name).variable
            posterior[name] = (effects - (values[mean.name] if mean else 0)) / values[sd.name]
    return posterior


def log_prior(model: pm.Model, fit: Fit) -> xr.Dataset:
    """The density of each free variable that the draws determine, without Jacobians."""
    values = {name: array.variable for name, array in fit.posterior.data_vars.items()}
    # Bambi scores the reported intercept, though its prior is on the centred one. Its own formulas keep that.
    sampled = _sampled_parameters(fit)
    values = sampled | values if fit.design.is_plain else values | sampled
    dims = {name: tuple(own) for name, own in model.named_vars_to_dims.items()}
    for parameter in fit.table.parameters:
        for index, name in enumerate(entry_names(parameter.name, parameter.prior)):
            values[name] = sampled[parameter.name].isel({parameter.dims[0]: index})
    variables = [variable for variable in model.free_RVs if variable.name in values]
    inputs = {variable: variable.type() for variable in variables}
    densities = graph_replace([pm.logp(v, inputs[v]) for v in variables], inputs, strict=False)
    arrays = [values[v.name].transpose("chain", "draw", *dims.get(v.name, [...])) for v in variables]
    batches = {
        inputs[v]: pt.constant(array.to_numpy().astype(v.dtype)) for v, array in zip(variables, arrays, strict=True)
    }
    found = pytensor.function([], vectorize_graph(densities, batches), mode=THROUGH_NUMPY)()
    result = {
        v.name: in_bambi_order(xr.Variable(array.dims[: np.ndim(density)], density))
        for v, array, density in zip(variables, arrays, found, strict=True)
    }
    used = {dim for variable in result.values() for dim in variable.dims}
    coords = {dim: fit.posterior[dim] for dim in fit.posterior.coords if dim in used}
    return xr.Dataset(result, coords, interface_attrs())
