"""Refuses what cannot be right under sampling weights."""

import itertools

import numpy as np

from latentmundlak.calls.fitting import Approach
from latentmundlak.design.records import Design
from latentmundlak.design.sample import Sample
from latentmundlak.design.stages import level_weights, lies_in, stage_levels
from latentmundlak.design.weights import ROWS, weight_column
from latentmundlak.errors import ModelError, listing, warn
from latentmundlak.expression.nodes import Given, leaves
from latentmundlak.expression.weighting import is_weighted
from latentmundlak.formula.calls import GroupKey
from latentmundlak.results.groupings import grouping_named
from latentmundlak.results.robust import LEAST_CLUSTERS
from latentmundlak.sampling.native import unintegrable
from latentmundlak.sampling.plan import Plan
from latentmundlak.sampling.rules import weighted_normals


def check_design(design: Design) -> None:
    sample = design.sample
    if not sample.stages:
        return
    _ = sample.weights  # which checks their values
    for name in (name for name, variable in design.variables.items() if variable.spec.additions.index):
        raise ModelError(f"sampling_weights= cannot tell the weights of {name}'s index(). Use mi({name}, gr=) instead.")
    stages = [_checked_stage(sample, level, column) for level, column in sample.stages if level != ROWS]
    for first, second in itertools.combinations(dict.fromkeys([*stages, *design.groups()]), 2):
        if not (sample.nests(first, second) or sample.nests(second, first)):
            raise ModelError(
                f"sampling_weights= needs nested groupings, but {':'.join(first)} and {':'.join(second)} are crossed. "
                "If labels repeat across the larger groups, name the smaller ones as 'a:b'. Otherwise give the one "
                "with few groups a coefficient each, with C()."
            )
    _check_variables(design)
    _warn_of_final_weights(design)


def _checked_stage(sample: Sample, level: str, column: str | None) -> GroupKey:
    key = grouping_named(sample, "sampling_weights", level)
    grouping = sample.grouping(key)
    if grouping.size < LEAST_CLUSTERS:
        raise ModelError(f"sampling_weights= names {level!r}, whose {grouping.size} groups are too few to compare.")
    if column is not None:
        weights = weight_column(sample.frame, column)
        if (differs := ~np.isclose(weights, weights[grouping.examples][grouping.codes], rtol=1e-6, atol=0)).any():
            raise ModelError(
                f"The sampling weight {column!r} varies within a group of {level}: rows {sample.row_labels(differs)} "
                f"differ from their group's first. A group has one weight; the rows' go under {ROWS!r}."
            )
    return key


def _check_variables(design: Design) -> None:
    sample, weights = design.sample, level_weights(design, design.sample)
    for variable in design.variables.values():
        spec, name = variable.spec, variable.name
        if "weights" in variable.measurements(sample).roles:
            raise ModelError(f"sampling_weights= cannot stand beside the weights() or weighted() of {name}. Keep one.")
        for group, _ in spec.sizes:
            if any(not lies_in(sample, group, level) for level in weights):
                raise ModelError(
                    f"size= takes the seen members of a group for a simple random sample, which under "
                    f"sampling_weights= they are not. Leave size= out of the latent mean of {name}."
                )
        if (spec.own_lag or variable.series) and None in weights:
            raise ModelError(
                f"The rows of {name} form a series, so sampling_weights= cannot weight them one by one. "
                "Weight the groups alone."
            )
        if spec.counted_by and not all(
            w.all() for key, w in weights.items() if not lies_in(sample, spec.counted_by, key)
        ):
            raise ModelError(f"{name} has one value per group. Leave out the rows whose sampling weight is zero.")


def _warn_of_final_weights(design: Design) -> None:
    """A survey's final weight holds the groups' weights too, which scaling within the groups takes out."""
    sample, stages = design.sample, stage_levels(design.sample)
    if not design.groups() or sample.weights is None or any(level for level, _ in stages):
        return
    key = sample.finest_first(design.groups())[0]
    grouping, weights = sample.grouping(key), sample.weights
    means, name = (np.bincount(grouping.codes, weights) / grouping.counts)[grouping.codes], ":".join(key)
    within = np.square(weights - means).sum() / max(sample.size - grouping.size, 1)
    if weights.var() > 1e-12 and within < weights.var() / 2:
        warn(
            f"The sampling weight {stages[0][1]!r} varies mostly between the groups of {name}, but a row's weight "
            f"counts only within its group. If it holds the groups' weights, name them too: sampling_weights="
            f"{{'rows': {stages[0][1]!r}, {name!r}: ...}}. If the groups had equal chances, put None there."
        )


def check_plan(plan: Plan) -> None:
    """A weight multiplies an integrated likelihood, so no unknown inside a weighted unit can be sampled."""
    if not plan.table.design.sample.stages:
        return
    for name in plan.hsgp_terms:
        raise ModelError(f"sampling_weights= is not possible with {name}. Use a spline, bs(), in its place.")
    given = leaves([observation.density for observation in plan.observations], Given)
    names = [node.name for node in given if node.unit is not None and is_weighted(node.home)]
    if names := list(dict.fromkeys(names or unintegrable(plan))):
        raise ModelError(
            f"sampling_weights= needs all unknowns of a weighted row or group integrated out, which is not possible "
            f"for {listing(names)}. Use normal group effects and fewer of them, and let none multiply a latent value: "
            "write (1 + x|g) for a slope beside latent(x, gr=g), and pass imputed frames in place of mi()."
        )


def check_approach(approach: Approach) -> None:
    if approach.why_general:
        raise ModelError(
            f"sampling_weights= is not possible with {approach.why_general}: that samples the general model, which "
            "has no weights. Leave it out, or pass collapse=True."
        )
    if approach.why_pymc and (normals := weighted_normals(approach.plan.density)):
        raise ModelError(
            f"sampling_weights= is not possible with {approach.why_pymc}: PyMC would have to sample "
            f"{listing(normal.name for normal in normals)}, which the weights need integrated out. Leave it out."
        )


def refuse(design: Design, call: str, remedy: str) -> None:
    if design.sample.stages:
        raise ModelError(f"{call} is refused under sampling_weights=: it would describe the sample alone. {remedy}")
