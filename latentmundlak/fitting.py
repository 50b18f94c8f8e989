"""Chooses the path and the sampler for a fit."""

import xarray as xr

from latentmundlak.backend import Backend, potential_names
from latentmundlak.design.checks import check_support
from latentmundlak.errors import ModelError
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.results.tree import tree_of
from latentmundlak.sampling import nuts, priors, with_pymc
from latentmundlak.sampling.settings import Settings


def sampled(
    table: ParameterTable, backend: Backend, settings: Settings, collapse: bool | None, omit_offsets: bool
) -> xr.DataTree:
    obstacle = _needs_general(table, backend, settings)
    if collapse and obstacle:
        raise ModelError(f"collapse=True is not possible with {obstacle}. Leave it out.")
    if collapse is None:
        collapse = not obstacle and settings.method != "laplace"
        collapse &= settings.method == "nutpie" or not table.design.is_plain
    plan = backend.plans(collapse)
    check_support(table.design.outcome, table.design.sample)
    is_ours = settings.method == "nutpie" and not (settings.for_pymc or backend.potentials or obstacle)
    if is_ours and not plan.needs_pymc and priors.are_simple(table):
        raw = nuts.sample(plan, settings)
    elif collapse:
        raw = with_pymc.sample(plan, *plan.pymc(backend.potentials, plan.density), settings)
    else:
        raw = with_pymc.sample(plan, backend.model, backend.general[1], settings)
    return tree_of(plan, raw, settings.seed, omit_offsets)


def _needs_general(table: ParameterTable, backend: Backend, settings: Settings) -> str | None:
    """What only the general PyMC model can honour, if anything."""
    if backend.is_edited:
        return "changes to backend.model"
    likelihoods = (variable.coding.family.likelihood for variable in table.design.variables.values())
    if any(likelihood.dist is not None and not hasattr(likelihood.dist, "dist") for likelihood in likelihoods):
        return "a likelihood that is a function"
    if not potential_names(backend.potentials) <= {parameter.name for parameter in table.parameters}:
        return "a potential on anything but the model's parameters"
    return next((f"{name}=" for name in ("initvals", "step", "start") if name in settings.for_pymc), None)
