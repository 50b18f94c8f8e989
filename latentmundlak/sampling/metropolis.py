"""Independence Metropolis, for a posterior that is close to normal. It raises `NotNormal` where its checks fail.

A draw costs one evaluation of the density, or a few, where NUTS needs 7 to 30 gradients. See docs/sampling.md.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from arviz_stats.base import array_stats
from scipy import special

from latentmundlak.collapse.quadrature import normals_on
from latentmundlak.expression.nodes import StandardNormal, leaves
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.sampling.draws import RawDraws, require_memory_for_draws
from latentmundlak.sampling.proposal import NotNormal, Proposal, fitted, with_axes
from latentmundlak.sampling.ridges import Ridges, check_tails, straightened
from latentmundlak.sampling.rules import (
    CHECKED_POINTS,
    FEW_GROUPS,
    MOST_ERROR,
    Rule,
    Rules,
    integrated_units,
    weighted_normals,
)
from latentmundlak.sampling.settings import Settings
from latentmundlak.sampling.start import settle
from latentmundlak.sampling.target import Target
from latentmundlak.support.progress import progress_bar

NAME = "independence Metropolis"
# A fit that NUTS finishes with less work than this, in about half a second, is left to it.
LEAST_WORK = 5e9
MOST_DIMENSIONS = 2500  # the proposal has a dense matrix
MOST_PARETO_K = 0.5
_EVEN = 3.0  # if no weight is this many times the mean, the shape of their tail does not matter
# Draws per effective draw: what is aimed at, and what is put up with where more proposals would cost too much.
_GOOD_MIXING, _WORST_MIXING = 1.5, 3.0
_PILOT, _LEAST_PROPOSALS, _MOST_THINNING, _AT_ONCE = 256, 2000, 16, 2048
_MOST_RULES, _LEAST_RESETTLED = 3, 2e6
_MOST_CURVES, _MOST_SHAPED = 4, 200  # of the leading parameters; the proposal is normal in the others
_SHARP = 0.08  # an sd, as a share of the distance to a bound


def obstacle(target: Target, settings: Settings) -> str | None:
    """Why the fit does not try this sampler, if it does not."""
    if settings.tune is not None or settings.nuts:
        return "NUTS has been given settings"
    normals = [normal for unit in integrated_units(target.density) for normal in normals_on(target.density, unit)]
    if not target.is_standard or not target.free:
        return "some values per group or row can be neither standardised nor partly centred"
    in_variances = leaves([part.weight for part in target.density.squares], StandardNormal)
    if any(normal not in normals and normal.home.size > FEW_GROUPS for normal in in_variances):
        return "many sampled values enter a variance, which makes a funnel"
    left = target.size - sum(target.normals[normal].stop - target.normals[normal].start for normal in normals)
    if left > MOST_DIMENSIONS:
        return f"more than {MOST_DIMENSIONS:,} unknowns would be left"
    if not weighted_normals(target.density) and _budget(target, settings) < LEAST_WORK * 3 ** max(len(normals) - 1, 0):
        return "the model is small"
    return None


def _budget(target: Target, settings: Settings) -> float:
    """About the work that NUTS would do."""
    steps = max(7, 2.4 * target.size**0.25)
    return float(settings.chains * (200 + settings.draws) * steps * (target.program.work + 20 * target.size))


def sample(table: ParameterTable, rules: Rules, joint: Target, settings: Settings) -> RawDraws:
    generator, kept = np.random.default_rng([settings.seed, 1]), settings.chains * settings.draws
    with progress_bar(settings.progressbar) as progress:
        task = progress.add_task("Proposals", total=_PILOT + kept)
        rule, ridges, proposal = _prepared(table, rules, generator)
        # Under sampling weights, NUTS would have to work on the integrals too.
        budget = _budget(rule.target if weighted_normals(joint.density) else joint, settings)
        least = math.ceil(_LEAST_PROPOSALS / kept)
        most = min(int(budget / (kept * rule.work) - rules.drawing(rule)), max(_MOST_THINNING, 2 * least))
        if most < 1:
            raise NotNormal("the groups' integrals would cost more than NUTS")
        points, values, weights = np.zeros((rule.target.size, 0)), np.zeros(0), np.zeros(0)
        thinning, wanted = 0, _PILOT
        while len(weights) < wanted:
            straight, logs = proposal.draw(generator, min(wanted - len(weights), _AT_ONCE))
            new = ridges(straight)
            found = rule.values(new, partial(progress.advance, task))
            if not (found < np.inf).all():  # NaN too: one node outside a family's range spoils a whole integral
                raise NotNormal("the density is undefined at some proposals")
            points, values, weights = np.hstack([points, new]), np.r_[values, found], np.r_[weights, found - logs]
            thinning = max(thinning, least, _thinning(weights, max(most, least)))
            progress.update(task, total=(wanted := _PILOT + kept * thinning))
            require_memory_for_draws(wanted * len(points), len(points))
    pareto_k = float(array_stats.psislw(-weights)[1])  # it takes log likelihoods, whose negatives are its weights
    if not (pareto_k < MOST_PARETO_K or special.softmax(weights).max() * len(weights) < _EVEN):
        raise NotNormal(f"the importance weights have a Pareto k of {pareto_k:.2f}")
    states, rates = _chains(weights, settings.chains, thinning, generator)
    error = rule.error(points[:, generator.choice(states.ravel(), 2 * CHECKED_POINTS)])
    if not error < MOST_ERROR:
        raise NotNormal(f"the groups' integrals are off by {error:.2g}")
    attrs = {"sampler": NAME, "tuning_steps": 0, "thinning": thinning, "evaluations": wanted, "pareto_k": pareto_k}
    attrs |= {"quadrature_nodes": rule.target.nodes, "quadrature_error": error} if rules.units else {}
    statistics = {"lp": values[states], "acceptance_rate": rates, "diverging": np.zeros(states.shape, dtype=bool)}
    draws, count = rule.target.draws(points[:, states.ravel()]), len(joint.layout.fixed)
    return rule.target.raw_draws(table, draws[:count], draws[count:], statistics, attrs, rule.lattice)


def _prepared(table: ParameterTable, rules: Rules, generator: np.random.Generator) -> tuple[Rule, Ridges, Proposal]:
    """The rule is chosen where the posterior lies, which in turn depends a little on the rule."""
    first = rules.first
    if rules.units and _by_vagueness(table, first)[1] and first.values.work > _LEAST_RESETTLED:
        # The mode so far was found with rough integrals. They shrink a vague sd, in small groups even to zero.
        settle(first, rounds=3, was_whitened=True)
    (order, vague), mix = _by_vagueness(table, first), first.coordinates.mix(np.eye(first.free))
    # Turned so that each parameter, in this order, adds one entry to those before it.
    root = np.linalg.qr(mix[order].T)[0]
    ridges = straightened(root, first.size, first.gradients, min(vague, _MOST_CURVES))
    start = Proposal.normal(np.zeros(first.size), np.eye(first.size), min(first.free, _MOST_SHAPED))
    proposal = fitted(start, ridges.pulled(first.gradients))

    def wide_draws() -> np.ndarray:
        """A margin for the tails, of which so few draws see little."""
        return ridges(replace(proposal, root=1.25 * proposal.root).draw(generator, CHECKED_POINTS)[0])

    for _ in range(_MOST_RULES):
        rule = rules.at(wide_draws(), ridges(proposal.centre[:, None])[:, 0])
        if rule.correction or rule.target is not first:
            proposal = fitted(proposal, ridges.pulled(rule.gradients))
        if rule.error(wide_draws()) < MOST_ERROR:
            break
    else:
        raise NotNormal("the groups' integrals change too much over the posterior")
    proposal = with_axes(proposal, lambda straight: rule.values(ridges(straight)))
    if vague:
        check_tails(
            proposal,
            ridges.pulled(rule.gradients),
            np.pad(mix[order[:vague]] @ root, [(0, 0), (0, first.size - first.free)]),
        )
    return rule, ridges, proposal


def _by_vagueness(table: ParameterTable, target: Target) -> tuple[np.ndarray, int]:
    """The free parameters, and how many lead that are too uncertain for their bounds to be ignored.

    Sds come early: they are skewed, and the others' spread follows them.
    """
    layout, coordinates, is_scale = target.layout, target.coordinates, np.zeros(len(target.layout.fixed), dtype=bool)
    for parameter in table.parameters:
        is_scale[parameter.positions] = parameter.is_scale
    is_bounded = (np.isfinite(layout.lower) | np.isfinite(layout.upper))[target.positions]
    # Above its knee a parameter is in proportion to its line. Otherwise the line is a logarithm or a logit.
    shares = (
        is_bounded * coordinates.scale / np.where(np.isfinite(coordinates.knee), np.maximum(coordinates.centre, 1), 1)
    )
    return np.lexsort([-shares, ~is_scale[target.positions], shares <= _SHARP]), int((shares > _SHARP).sum())


def _thinning(log_weights: np.ndarray, most: int) -> int:
    """The proposals to a draw with which the chains mix well."""
    if not np.isfinite(log_weights.max()):
        raise NotNormal("the density vanishes at the proposals")
    weights = np.sort(np.exp(log_weights - log_weights.max()))
    weights = weights[weights > 0]
    # From each state, the chance that a proposal is accepted. It is that of all heavier ones, and a share of the rest.
    moves = (np.cumsum(weights) / weights + np.arange(len(weights))[::-1]) / len(log_weights)
    for thinning in range(1, most + 1):
        mixing = np.average(2 / (1 - (1 - moves) ** thinning) - 1, weights=weights)
        if mixing < _GOOD_MIXING or (thinning == most and mixing < _WORST_MIXING):
            return thinning
    raise NotNormal("too few proposals would be accepted")


def _chains(
    log_weights: np.ndarray, chains: int, thinning: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """By chain and draw: the proposal that it is, and the mean chance of acceptance since the last draw."""
    state = generator.choice(_PILOT, chains, p=special.softmax(log_weights[:_PILOT]))
    offers = np.arange(_PILOT, len(log_weights)).reshape(-1, chains)
    states, ratios = np.empty_like(offers), np.empty(offers.shape)
    for step, bar in enumerate(-generator.standard_exponential(offers.shape)):
        ratios[step] = log_weights[offers[step]] - log_weights[state]
        state = states[step] = np.where(ratios[step] > bar, offers[step], state)
    rates = np.exp(np.minimum(ratios, 0)).reshape(-1, thinning, chains).mean(axis=1)
    return states[thinning - 1 :: thinning].T, rates.T
