"""Labels a sampler's draws as the DataTree that Bambi returns."""

import datetime
from collections import defaultdict
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import bambi
import numpy as np
import xarray as xr

from latentmundlak.design.records import Variable
from latentmundlak.expression.nodes import Given, Unit
from latentmundlak.graph.observations import OBS_DIM, Output
from latentmundlak.graph.parameters import FACTOR, ParameterTable
from latentmundlak.results.deferred import STATE_GROUP, conditioned_on, state_of
from latentmundlak.results.recovery import Recovery
from latentmundlak.sampling.draws import RawDraws
from latentmundlak.sampling.plan import Plan

# A variable with more values than this, over all draws, is made on request instead of stored.
MOST_STORED = 25_000_000
VERSION = version("latentmundlak")


def interface_attrs() -> dict[str, Any]:
    return {
        "created_at": datetime.datetime.now(datetime.UTC).isoformat(),
        "modeling_interface": "bambi",
        "modeling_interface_version": bambi.__version__,
        "latentmundlak_version": VERSION,
        "sample_dims": ["chain", "draw"],
    }


def labelled(dims: tuple[str, ...], values: np.ndarray, chains: int) -> xr.Variable:
    """An array whose last axis runs over all draws, in Bambi's order of dims."""
    variable = xr.Variable((*dims, "chain", "draw"), values.reshape(*values.shape[:-1], chains, -1))
    return in_bambi_order(variable)


def in_bambi_order(variable: xr.Variable) -> xr.Variable:
    def rank(dim: Any) -> int:
        return 2 if dim.endswith(FACTOR) else 0 if dim.endswith("_reduced_dim") else 1

    return variable.transpose(
        "chain", "draw", *sorted((d for d in variable.dims if d not in ("chain", "draw")), key=rank)
    )


def output_variable(output: Output, values: np.ndarray, chains: int) -> xr.Variable:
    return labelled((*output.dims[1:], *output.dims[:1]), values, chains)


def dataset(table: ParameterTable, variables: Mapping[str, xr.Variable], coords: Mapping[Any, Any]) -> xr.Dataset:
    """With a coordinate for every dim: from `coords`, from the model, or else counting."""
    sizes = {dim: size for variable in variables.values() for dim, size in variable.sizes.items()}
    known = set(table.dims())
    found = {
        dim: coords[dim] if dim in coords else table.coordinate(dim) if dim in known else np.arange(size)
        for dim, size in sizes.items()
    }
    return xr.Dataset(variables, found, interface_attrs())


def draws_along(array: xr.DataArray, dims: tuple[str, ...], index: np.ndarray | None = None) -> np.ndarray:
    """The array over `dims`, then all draws. `index` picks along the first of `dims`."""
    values = array.variable.transpose(*dims, "chain", "draw").to_numpy()
    values = values if index is None else values[index]
    return values.reshape(*values.shape[:-2], -1)


def tree_of(plan: Plan, raw: RawDraws, seed: int, omit_offsets: bool, frames: int = 1) -> xr.DataTree:
    """The draws will be pooled with those of so many `frames` in all."""
    stored = _stored_names(plan, frames * raw.vector.shape[1])
    recovery = _recovery(plan, raw, seed, stored)
    posterior, deferred = _posterior(plan, raw, recovery, stored, omit_offsets)
    groups = {"posterior": posterior, **raw.groups, "observed_data": observed_data(plan.table)}
    if deferred:
        groups[STATE_GROUP] = state_of(plan, recovery, map(str, posterior.data_vars), raw.chains, omit_offsets)
    if raw.warmup is not None:
        stored = _stored_names(plan, frames * raw.warmup.vector.shape[1])
        recovery = _recovery(plan, raw.warmup, seed + 1, stored)
        groups["warmup_posterior"] = _posterior(plan, raw.warmup, recovery, stored, omit_offsets)[0]
        groups |= {f"warmup_{name}": group for name, group in raw.warmup.groups.items()}
    return xr.DataTree(
        children={name: xr.DataTree(group.assign_attrs(interface_attrs())) for name, group in groups.items()}
    )


def _stored_names(plan: Plan, draws: int) -> set[str]:
    outputs = plan.outputs.values()
    return {own.name for own in outputs if own.unit is None or own.unit.size * len(own.nodes) * draws <= MOST_STORED}


def _recovery(plan: Plan, raw: RawDraws, seed: int, stored: set[str]) -> Recovery:
    """Integrated normals are drawn now if the fit will store or hold anything that is made from them."""

    def given(node: Given, index: np.ndarray) -> np.ndarray:
        array = raw.variables[node.name]
        return node.picked(draws_along(array, array.dims[2:], index))

    draws = raw.vector.shape[1]
    recovery = Recovery(raw.density, raw.vector, raw.normals, given, seed, draws, integrals=raw.integrals)
    while recovery.integrals.units:
        kept = stored | conditioned_on(plan, stored, recovery.integrals.units)
        roots = raw.density.recovered(node for name in sorted(kept) for node in plan.outputs[name].nodes.values())
        if not (units := recovery.integrals_under(roots)):
            break
        recovery = recovery.with_drawn(units)
    return recovery


def _posterior(
    plan: Plan, raw: RawDraws, recovery: Recovery, stored: set[str], omit_offsets: bool
) -> tuple[xr.Dataset, bool]:
    variables = {
        name: labelled(dims, values, raw.chains) for name, (dims, values) in plan.table.reported(raw.vector).items()
    }
    by_unit: dict[Unit | None, list[Output]] = defaultdict(list)
    deferred = False
    for output in plan.outputs.values():
        if output.name in raw.variables or (output.is_offset and omit_offsets):
            continue
        if output.name in stored:
            by_unit[output.unit].append(output)
        else:
            deferred = True
    for outputs in by_unit.values():
        for output, values in zip(outputs, recovery.values(outputs), strict=True):
            variables[output.name] = output_variable(output, values, raw.chains)
    variables |= {name: in_bambi_order(array.variable) for name, array in raw.variables.items()}
    coords = {dim: array[dim].to_numpy() for array in raw.variables.values() for dim in array.coords}
    return dataset(plan.table, variables, coords).assign_attrs(raw.attrs), deferred


def observed_values(
    table: ParameterTable, variable: Variable, values: np.ndarray, is_observed: np.ndarray
) -> xr.Variable:
    """A response as PyMC would hold it, in the rows where it was observed."""
    if variable.coding.shape in ("multinomial", "multivariate"):
        return xr.Variable((OBS_DIM, table.level_dim(variable)), values[is_observed].astype(int))
    if values.ndim == 2 and variable.coding.shape == "scalar":
        return xr.Variable((OBS_DIM, f"{variable.name}_extra_dim_0"), values[is_observed])
    own = (values if values.ndim == 1 else values[:, 0])[is_observed]
    return xr.Variable(OBS_DIM, own.astype(int) if variable.coding.is_integer else own)


def observed_data(table: ParameterTable) -> xr.Dataset:
    outcome = table.design.outcome
    measured = outcome.measurements(table.design.sample)
    variable = observed_values(table, outcome, measured.response, measured.observed)
    return dataset(table, {table.naming.of(outcome.name): variable}, {OBS_DIM: np.flatnonzero(measured.observed)})
