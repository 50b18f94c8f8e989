"""Carries out `fit()`: chooses the path and the sampler, and adds what else was asked for."""

from dataclasses import dataclass
from typing import Any

import xarray as xr

from latentmundlak.arguments import as_dict, as_names, require_flags
from latentmundlak.backend import Backend, potential_names
from latentmundlak.design.checks import check_support
from latentmundlak.errors import ModelError, listing, warn
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.results.tree import tree_of
from latentmundlak.sampling import nuts, priors, with_pymc
from latentmundlak.sampling.interruption import interruptible
from latentmundlak.sampling.lowering import missing_operation
from latentmundlak.sampling.settings import Settings


@dataclass(frozen=True)
class Extras:
    """What to add to the draws, and which variables to keep."""

    parameters: bool
    log_likelihood: bool
    log_prior: bool
    var_names: tuple[str, ...] | None

    @classmethod
    def taken_from(cls, options: dict[str, Any], parameters: bool) -> "Extras":
        require_flags(include_response_params=parameters)
        asked, kept = as_dict("idata_kwargs", options.pop("idata_kwargs", None)), options.pop("var_names", None)
        likelihood, prior = (bool(asked.pop(name, False)) for name in ("log_likelihood", "log_prior"))
        if ignored := [name for name, value in asked.items() if value]:
            warn(f"idata_kwargs= takes 'log_likelihood' and 'log_prior', so {listing(ignored)} has no effect.")
        return cls(parameters, likelihood, prior, None if kept is None else as_names("var_names", kept))

    def apply(self, model: Any, idata: xr.DataTree) -> None:
        if self.log_likelihood:
            model.compute_log_likelihood(idata)  # which adds the parameters too
        elif self.parameters:
            model.predict(idata)
        if self.log_prior:
            model.compute_log_prior(idata)
        if self.var_names is not None:
            posterior = idata["posterior"].to_dataset()
            if unknown := [name for name in self.var_names if name not in posterior]:
                warn(f"var_names= holds {listing(unknown)}, which the posterior does not.")
            idata["posterior"] = posterior[[name for name in self.var_names if name in posterior]]


@interruptible()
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
    is_ours = is_ours and not plan.needs_pymc and priors.are_simple(table)
    if is_ours and not missing_operation(observation.density for observation in plan.observations):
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
