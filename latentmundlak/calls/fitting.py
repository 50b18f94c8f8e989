"""Carries out `fit()`: chooses the path and the sampler, and adds what else was asked for."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xarray as xr

from latentmundlak.compat.backend import Backend, potential_names
from latentmundlak.design.checks import check_support
from latentmundlak.errors import ModelError, listing, warn
from latentmundlak.expression.nodes import Given, leaves
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.results.table import Table
from latentmundlak.results.tree import tree_of
from latentmundlak.sampling import explanation, native, priors
from latentmundlak.sampling.draws import RawDraws
from latentmundlak.sampling.general import with_pymc
from latentmundlak.sampling.interruption import interruptible
from latentmundlak.sampling.lowering import missing_operation
from latentmundlak.sampling.plan import Plan
from latentmundlak.sampling.settings import Settings, settings_of
from latentmundlak.sampling.tracing import Untraceable
from latentmundlak.support.arguments import as_dict, as_names, require_flags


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


@dataclass(frozen=True)
class Approach:
    """How a model is fitted. Each reason is None unless the fit falls back in that way."""

    plan: Plan
    why_general: str | None
    why_pymc: str | None


def approach_of(table: ParameterTable, backend: Backend, settings: Settings, collapse: bool | None) -> Approach:
    obstacle = _needs_general(table, backend, settings)
    if collapse and obstacle:
        raise ModelError(f"collapse=True is not possible with {obstacle}. Leave it out.")
    why_general = obstacle or ("collapse=False" if collapse is False else None)
    is_bambis = settings.method == "laplace" or (settings.method != "nutpie" and table.design.is_plain)
    if settings.method == "vi" or (collapse is None and is_bambis):
        why_general = why_general or f"inference_method={settings.method!r}"
    plan = backend.plans(why_general is None)
    return Approach(plan, why_general, obstacle or _needs_pymc(plan, backend, settings))


@interruptible()
def sampled(
    table: ParameterTable,
    backend: Backend,
    settings: Settings,
    collapse: bool | None,
    omit_offsets: bool,
    adjust: Callable[[Plan, RawDraws], RawDraws] | None,
    frames: int,
) -> xr.DataTree:
    """`adjust` may move the parameters' draws. The groups' values follow them."""
    approach = approach_of(table, backend, settings, collapse)
    plan = approach.plan
    check_support(table.design.outcome, table.design.sample)
    if approach.why_pymc and settings.progressbar:
        print(f"Compiling with PyMC, because of {approach.why_pymc} ...", file=sys.stderr, flush=True)
    if not approach.why_pymc:
        raw = native.sample(plan, settings)
    elif plan.collapse:
        raw = with_pymc.sample(plan, *plan.pymc(backend.potentials, plan.density), settings)
    else:
        raw = with_pymc.sample(plan, backend.model, backend.general[1], settings)
    return tree_of(plan, adjust(plan, raw) if adjust else raw, settings.seed, omit_offsets, frames)


def explained(table: ParameterTable, backend: Backend, method: str, collapse: bool | None) -> Table:
    """What `fit()` would do with these arguments: a row for each unknown, and one for the data."""
    require_flags(collapse=False if collapse is None else collapse)
    settings = settings_of(method, 1000, None, None, None, 0, False, None, {})
    approach = approach_of(table, backend, settings, collapse)
    lines = explanation.lines_of(approach.plan, approach.why_general, approach.why_pymc, settings)
    return Table(list(lines)).set_index("name").rename_axis(None)


def _needs_pymc(plan: Plan, backend: Backend, settings: Settings) -> str | None:
    """What the library's own evaluator cannot honour, if anything."""
    densities = [observation.density for observation in plan.observations]
    if settings.method != "nutpie":
        return f"inference_method={settings.method!r}"
    if settings.for_pymc:
        return ", ".join(f"{name}=" for name in settings.for_pymc)
    if backend.potentials:
        return "potentials="
    if names := dict.fromkeys(node.name for node in leaves(densities, Given)):
        return f"the prior of {listing(names)}"
    if operation := missing_operation(densities):
        return f"a family or link that has {operation}"
    try:
        priors.layout_of(plan.table)
    except Untraceable as error:
        return str(error)
    return None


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
