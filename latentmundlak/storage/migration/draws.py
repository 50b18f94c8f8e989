"""Formats 1 and 2 hold a large fit's values per group as the sampler's own normals. This undoes its coordinates."""

import numpy as np
import xarray as xr

from latentmundlak.collapse import density as passes
from latentmundlak.collapse.density import Density, Site
from latentmundlak.design.records import Design
from latentmundlak.graph.parameters import Naming, ParameterTable
from latentmundlak.priors.slots import Slot
from latentmundlak.results.deferred import STATE_GROUP, state_of
from latentmundlak.results.fit import Fit
from latentmundlak.results.recovery import Recovery
from latentmundlak.results.tree import draws_along
from latentmundlak.sampling.plan import Plan

_MOST_ELIMINATED, _MOST_STANDARDISED = 8, 3


def in_model_coordinates(design: Design, slots: dict[str, Slot], naming: Naming, idata: xr.DataTree) -> xr.DataTree:
    if STATE_GROUP not in idata.children:
        return idata
    table = ParameterTable(design, slots, naming)
    plans = {collapse: Plan(table, collapse) for collapse in (True, False)}
    fit, old = Fit(table, plans.__getitem__, idata), idata[STATE_GROUP].to_dataset()
    if any(p.is_reported and p.name not in fit.posterior for p in table.parameters):
        return idata  # var_names= kept too little to make any value from
    plan, state = plans[bool(old.attrs["collapse"])], old.sel(fit.coords)
    density = _density(plan, state)
    arrays = {node.name: state[naming.of(f"normal {node.name}")] for node in density.sampled()}
    normals = {name: draws_along(array, array.dims[2:]) for name, array in arrays.items()}
    chains, draws = int(old.attrs["chains"]), int(old.attrs["draws"])
    chosen = np.ravel(fit.coords["chain"][:, None] * draws + fit.coords["draw"])
    recovery = Recovery(density, fit.vector, normals, fit.given, int(old.attrs["seed"]), chains * draws, chosen)
    new = state_of(plan, recovery, map(str, fit.posterior.data_vars), fit.chains, omit_offsets=True, dtype=np.float64)
    attrs = {key: value for key, value in old.attrs.items() if key != "collapse"} | {"given": new.attrs["given"]}
    idata[STATE_GROUP] = new.assign_coords(fit.coords).drop_attrs().assign_attrs(attrs)
    return idata


def _density(plan: Plan, state: xr.Dataset) -> Density:
    """The changes of variables of those formats, which left the normals of a Gaussian response unmerged."""
    if not plan.collapse:
        return plan.density
    density = passes.eliminated(plan.observations, (), _MOST_ELIMINATED)
    gaussian = {observation.variable.name for observation in plan.observations if observation.normal}
    density = passes.merged(density, [place for place, part in enumerate(density.parts) if part.owner not in gaussian])
    keys = {part.owner: plan.table.naming.of(f"site {part.owner}") for part in density.parts}
    sites = {owner: Site(*state[key].to_numpy()) for owner, key in keys.items() if key in state}
    return passes.standardised(density, sites, _MOST_STANDARDISED) if sites else density
