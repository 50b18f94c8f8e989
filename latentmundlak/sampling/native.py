"""A fit on the library's own evaluator: by independence Metropolis where that pays and passes its checks, else NUTS."""

import logging
import time
from contextlib import suppress
from functools import cache
from itertools import pairwise

import numpy as np
from threadpoolctl import ThreadpoolController

from latentmundlak.collapse.density import with_any_sites
from latentmundlak.errors import ModelError, listing
from latentmundlak.expression.evaluator.machine import machine
from latentmundlak.sampling import metropolis, nuts
from latentmundlak.sampling.draws import RawDraws
from latentmundlak.sampling.plan import Plan
from latentmundlak.sampling.proposal import NotNormal
from latentmundlak.sampling.rules import (
    CHECKED_POINTS,
    MOST_ERROR,
    Rules,
    difference_at,
    integrated_units,
    weighted_normals,
)
from latentmundlak.sampling.settings import Settings
from latentmundlak.sampling.start import prepared_target
from latentmundlak.sampling.target import Target
from latentmundlak.support.threads import SharedSetting

_log = logging.getLogger("latentmundlak")
_blas, _one_thread = cache(ThreadpoolController), SharedSetting()


def unintegrable(plan: Plan) -> list[str]:
    """The unknowns under sampling weights that can be neither sampled nor integrated out."""
    density = with_any_sites(plan.density) if plan.collapse else plan.density
    units = integrated_units(density)
    return [plan.table.naming.of(normal.name) for normal in weighted_normals(density) if normal.unit not in units]


def sample(plan: Plan, settings: Settings) -> RawDraws:
    nuts.check(settings)
    if weighted_normals(plan.density) and (names := unintegrable(plan)):
        raise ModelError(f"Sampling weights need {listing(names)} to be integrated out, which is not possible here.")
    machine()  # compiled before the clock starts
    started = time.perf_counter()
    # With more threads, BLAS would round differently, and the draws would depend on the cores.
    with _one_thread.held(lambda: _blas().limit(limits=1)):
        raw = _sampled(plan, prepared_target(plan), settings)
    raw.attrs["sampling_time"] = time.perf_counter() - started
    raw.groups["sample_stats"].attrs.update(raw.attrs)
    return raw


def _sampled(plan: Plan, target: Target, settings: Settings) -> RawDraws:
    rules = cache(lambda: Rules(target))
    reason = metropolis.obstacle(target, settings) if plan.collapse else "the general path is taken"
    if reason is None:
        try:
            return metropolis.sample(plan.table, rules(), target, settings)
        except NotNormal as error:
            reason = str(error)
            _log.info("Sampling by NUTS, because %s.", reason)
    is_weighted = bool(weighted_normals(target.density))
    raw = _by_nuts_on_integrals(plan, rules(), settings) if is_weighted else nuts.sample(plan.table, target, settings)
    raw.attrs["why_nuts"] = reason
    return raw


def _by_nuts_on_integrals(plan: Plan, rules: Rules, settings: Settings) -> RawDraws:
    """The rule is chosen around the mode. The run is repeated with a finer one, if the draws show that it must be."""
    points = np.random.default_rng([settings.seed, 2]).standard_normal((rules.first.size, 2 * CHECKED_POINTS))
    with suppress(NotNormal):
        rule = rules.at(points)
        for nodes, finer in pairwise(own for own in rules.ladder if own >= min(rule.target.nodes, rules.ladder[-2])):
            raw = nuts.sample(plan.table, rules.of(nodes), settings, rule.lattice)
            if (error := difference_at(raw, nodes, finer)) < MOST_ERROR:
                raw.attrs |= {"quadrature_nodes": nodes, "quadrature_error": error}
                return raw
    raise ModelError(
        "Under sampling weights each group's values are integrated out, and here no rule is accurate enough. "
        "Give the group sds priors that rule out huge values. In place of mi(), pass a list of imputed frames."
    )
