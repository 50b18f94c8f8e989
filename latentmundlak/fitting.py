"""Chooses the path and the sampler for a fit."""

from collections.abc import Callable
from typing import Any

import xarray as xr

from latentmundlak.design.checks import check_support
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.graph.plan import Plan
from latentmundlak.results.tree import tree_of
from latentmundlak.sampling import nuts, priors, with_pymc
from latentmundlak.sampling.settings import Settings


def sampled(
    table: ParameterTable,
    plans: Callable[[bool], Plan],
    potentials: Any,
    settings: Settings,
    collapse: bool | None,
    omit_offsets: bool,
) -> xr.DataTree:
    if collapse is None:
        collapse = _can_collapse(table, potentials, settings)
    plan = plans(collapse)
    is_ours = settings.method == "nutpie" and not settings.for_pymc and not potentials
    if is_ours and not plan.needs_pymc and priors.are_simple(table):
        check_support(table.design.outcome, table.design.sample)
        raw = nuts.sample(plan, settings)
    else:
        raw = with_pymc.sample(plan, settings, potentials)
    return tree_of(plan, raw, settings.seed, omit_offsets)


def _can_collapse(table: ParameterTable, potentials: Any, settings: Settings) -> bool:
    """Potentials and PyMC's own arguments may name any variable of the general model."""
    parameters = {parameter.name for parameter in table.parameters}
    named = {name for names, _ in potentials or () for name in (names if isinstance(names, list | tuple) else [names])}
    if (
        not named <= parameters
        or settings.for_pymc.keys() & {"initvals", "step", "start"}
        or settings.method == "laplace"
    ):
        return False
    return settings.method == "nutpie" or not table.design.is_plain
