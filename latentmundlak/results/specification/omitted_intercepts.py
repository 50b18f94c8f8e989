"""Looks for groups whose outcomes differ beyond their latent value, which then stands in for those differences.

It is the score test of a group intercept's variance at zero, and one Newton step from there.
"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from latentmundlak.design.records import Linear
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import GroupKey, specials
from latentmundlak.results.clusters import Clusters, standardised
from latentmundlak.results.fit import Fit
from latentmundlak.results.robust import LEAST_DRAWS
from latentmundlak.results.specification.finding import Finding

_FALSE_ALARMS = 0.01  # at most: the scores are skewed, which makes the test cautious
_TOLERATED = 1.0  # posterior sds
_MOST_ROWS, _MOST_NODES, _MOST_PARAMETERS = 30_000, 81, 60


def omitted_intercepts(fit: Fit) -> Iterator[Finding]:
    design, outcome = fit.design, fit.design.outcome
    linear = outcome.predictors[outcome.parent]
    if not isinstance(linear, Linear) or outcome.spec.level or outcome.series or outcome.coding.coefficient_levels:
        return
    latent = [special for lazy in linear.expressions() for special in specials(lazy) if special.is_latent]
    groups = [s.group for s in latent if s.uses_latent_mean]
    groups += [design.variables[s.variable].spec.unit for s in latent if s.kind in ("me", "mi")]
    for group in dict.fromkeys(filter(None, groups)):
        is_met = any(design.sample.are_same(effect.group, group) for effect in linear.effects)
        if not is_met and fit.size >= LEAST_DRAWS and fit.table.size <= _MOST_PARAMETERS:
            yield from _finding(fit, linear, group)


def _finding(fit: Fit, linear: Linear, group: GroupKey) -> Iterator[Finding]:
    own = [p for p in fit.table.parameters if p.slot.variable is fit.design.outcome]
    shifted, slopes = np.zeros((2, fit.table.size), dtype=bool)
    for parameter in own:
        is_level = parameter.slot.linear is linear and parameter.slot.kind == "intercept"
        shifted[parameter.positions] = is_level or parameter.slot.parameter == "threshold"
        slopes[parameter.positions] = parameter.slot.linear is linear and parameter.slot.kind == "slope"
    is_free = np.ptp(fit.vector, axis=1) > 0
    clusters, draws = Clusters(fit, group, _MOST_ROWS), fit.vector[is_free]
    is_possible = clusters.quadrature.node_count <= _MOST_NODES and clusters.size > 2 * len(draws)
    if not (is_possible and (shifted & is_free).any() and (slopes & is_free).any()):
        return
    directions = standardised(draws)
    # The direction that moves the level of the predictor, and no other parameter.
    level = standardised(np.linalg.lstsq(directions, shifted[is_free] / draws.std(axis=1))[0])
    try:
        scores, curvatures = clusters.slopes(np.vstack([directions, level]))
    except ModelError:
        return
    excess, scores = np.square(scores[:, -1]) / clusters.weights - curvatures[:, -1], scores[:, :-1]
    left = excess - scores @ np.linalg.lstsq(scores, excess)[0]
    # Each parameter's influence, times the excess, is how far that parameter gives way to the new variance.
    steps = (excess @ scores) * left.sum() / (left @ left) * clusters.total / clusters.size
    moves, name = float(np.abs(steps[slopes[is_free]]).max()), ":".join(group)
    advice = (
        f"The groups of {name} differ in {fit.design.outcome.name} by more than their latent value explains. It then "
        f"stands in for those differences too, which biases the effects. Add (1|{name})."
    )
    is_clear = left.sum() / np.linalg.norm(left) > -special.ndtri(_FALSE_ALARMS)
    measure = f"about how far (1|{name}) would move a slope, in posterior sds"
    yield Finding("omitted group intercept", f"1|{name}", moves, measure, is_clear and moves > _TOLERATED, advice)
