"""Gives a fit's draws the cluster-robust covariance, once, so that whatever is computed from them has it too.

The draws of a weighted or a quasi-likelihood have the wrong spread, and in small groups a bias; see docs/surveys.md.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import xarray as xr

from latentmundlak.design.records import Design
from latentmundlak.design.stages import stage_levels
from latentmundlak.expression.numeric import Evaluator, at_zero
from latentmundlak.formula.calls import GroupKey
from latentmundlak.graph.parameters import Parameter, ParameterTable
from latentmundlak.priors.kinds import PerLevel, support
from latentmundlak.results.clusters import nearest_uncorrelated, standardised
from latentmundlak.results.fit import Fit
from latentmundlak.results.groupings import groupings_of, nested_in
from latentmundlak.results.jackknife import check_group_sizes
from latentmundlak.results.robust import Robust, robust_within
from latentmundlak.results.scalars import scalar_names
from latentmundlak.results.tree import dataset, labelled, tree_of
from latentmundlak.sampling.draws import RawDraws
from latentmundlak.sampling.plan import Plan

_ENOUGH_CLUSTERS = 15  # the effects of fewer groups count as parameters
_MOST_STUDENT = 1.2  # a larger factor, as an sd with one outlying group gets, would spill over to the other parameters


def is_wanted(design: Design) -> bool:
    return bool(design.sample.stages) or any(v.coding.builtin == "fractional" for v in design.variables.values())


def clusters_of(design: Design) -> GroupKey | None:
    """The first stage of sampling, or a grouping of the model that holds it. Without either, the rows."""
    sample = design.sample
    stages = [level for level, _ in stage_levels(sample) if level]
    keys = [key for key in groupings_of(design) if sample.grouping(key).size >= _ENOUGH_CLUSTERS]
    keys = sample.finest_first([*stages, *(key for key in keys if all(sample.nests(s, key) for s in stages))])
    return next((key for key in keys if all(sample.nests(k, key) or not sample.nests(key, k) for k in keys)), None)


def adjusted(plans: Callable[[bool], Plan], seed: int, plan: Plan, raw: RawDraws) -> RawDraws:
    """The parameters as they were sampled go to a group of their own."""
    key = clusters_of(plan.table.design)
    fit, name = Fit(plan.table, plans, _as_sampled(plan, raw, seed, key)), "row" if key is None else ":".join(key)
    lower, upper = _bounds(plan.table)
    robust = robust_within(fit, key, name, "The robust covariance")
    check_group_sizes(robust.clusters)
    free = _moved(_opened(raw.vector, lower, upper), robust)
    vector = np.where(np.ptp(raw.vector, axis=1, keepdims=True) > 0, _closed(free, lower, upper), raw.vector)
    for parameter in plan.table.parameters:
        vector[parameter.positions] = _constrained(parameter, vector[parameter.positions])
    sampled = fit.posterior[scalar_names(fit)].assign_attrs(clusters=name)
    return replace(raw, vector=vector, groups={**raw.groups, Fit.UNADJUSTED: sampled})


def _as_sampled(plan: Plan, raw: RawDraws, seed: int, key: GroupKey | None) -> xr.DataTree:
    """The groups' values are drawn only if the clusters take some of them as given."""
    design = plan.table.design
    if raw.variables or not set(design.groups()) <= set(nested_in(design, key) if key else ()):
        return tree_of(plan, replace(raw, warmup=None), seed, omit_offsets=True)
    found = plan.table.reported(raw.vector)
    for output in (output for output in plan.outputs.values() if output.unit is None):
        (values,) = Evaluator(raw.vector, at_zero(None))([output.nodes[()]])
        found[output.name] = (), np.broadcast_to(values, raw.vector.shape[1])
    variables = {name: labelled(dims, values, raw.chains) for name, (dims, values) in found.items()}
    return xr.DataTree.from_dict({"posterior": dataset(plan.table, variables, {})})


def _moved(draws: np.ndarray, robust: Robust) -> np.ndarray:
    """Rid of their bias, and stretched along the directions that are uncorrelated in the draws and the influences."""
    varies = np.ptp(draws, axis=1) > 0
    if not varies.any():
        return draws
    _, sizes, axes = np.linalg.svd(standardised(draws[varies]), full_matrices=False)
    directions = axes[sizes > 1e-9 * sizes[0]] * np.sqrt(draws.shape[1])
    slopes = robust.clusters.slopes(directions)[0]
    influences = robust.influences(slopes - slopes.mean(axis=0), directions)
    directions = np.linalg.eigh(influences.T @ influences)[1].T @ directions
    sds = np.sqrt([[robust.spread(direction).variance] for direction in directions])
    # Single clusters dominate the first of those directions, so Student's factors are taken near the parameters.
    plain, size = nearest_uncorrelated(draws), draws.shape[1]
    students = np.array([[robust.spread(direction).student] for direction in plain])
    students, turned = np.minimum(students, max(np.median(students), _MOST_STUDENT)), plain @ directions.T / size
    scores = turned.T @ (students * turned) @ (sds * directions)
    if robust.jackknife:
        scores += (robust.jackknife.shift @ robust.jackknife.along(directions))[:, None]
    return np.asarray(draws + (draws - draws.mean(axis=1, keepdims=True)) @ directions.T / size @ (scores - directions))


def _bounds(table: ParameterTable) -> tuple[np.ndarray, np.ndarray]:
    lower, upper = np.full(table.size, -np.inf), np.full(table.size, np.inf)
    for parameter in table.parameters:
        is_split = isinstance(parameter.prior, PerLevel)
        for positions, prior in (
            zip(parameter.positions, parameter.prior.parts, strict=True)
            if is_split
            else [(parameter.positions, parameter.prior)]
        ):
            low, upper[positions] = (0, np.inf) if prior.name == "Dirichlet" else support(prior)
            lower[positions] = np.maximum(low, 0) if parameter.is_scale and parameter.slot.kind == "scalar" else low
    return lower[:, None], upper[:, None]


def _opened(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """A root opens one bound and an arcsine two. A logarithm would give an sd near zero a long tail to stretch."""
    with np.errstate(all="ignore"):
        above, below = np.sqrt(np.abs(values - lower)), np.sqrt(np.abs(upper - values))
        return _by_bounds(lower, upper, np.arctan2(above, below), above, below, values)


def _closed(free: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        inside = lower + (upper - lower) * np.square(np.sin(free))
        return _by_bounds(lower, upper, inside, lower + np.square(free), upper - np.square(free), free)


def _by_bounds(lower: np.ndarray, upper: np.ndarray, *choices: np.ndarray) -> np.ndarray:
    """The choice for both bounds, a lower one, an upper one, or none."""
    has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
    return np.select([has_lower & has_upper, has_lower, has_upper, ~has_lower], choices)


def _constrained(parameter: Parameter, values: np.ndarray) -> np.ndarray:
    """Shares add up to one again, and thresholds that were in order stay so."""
    if parameter.prior.name == "Dirichlet":
        return np.asarray(values / values.sum(axis=-2, keepdims=True))
    is_ordered = parameter.slot.parameter == "threshold" and "transform" in parameter.prior.args
    return np.sort(values, axis=0) if is_ordered else values
