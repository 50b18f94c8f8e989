"""Prepares a fit's density so that the unknowns inside some groupings can be integrated out."""

from collections.abc import Sequence

import numpy as np

from latentmundlak.collapse.density import Density, Part, collapsed
from latentmundlak.design.stages import LevelWeights
from latentmundlak.expression.algebra import substitute
from latentmundlak.expression.nodes import Given, Node, StandardNormal, Unit, data, leaves, square
from latentmundlak.expression.numeric import Evaluator, Supply, summed_to
from latentmundlak.expression.weighting import weights_between
from latentmundlak.formula.calls import GroupKey
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.observations import Observation, observation_of
from latentmundlak.graph.scope import Knowledge
from latentmundlak.results.fit import Fit

_MOST_NEWTON_STEPS = 30


def opened(fit: Fit, inside: list[GroupKey], weights: LevelWeights | None = None) -> tuple[Builder, list[Observation]]:
    """The observations with the rows' and these groupings' unknowns open, and all others at their fitted draws."""
    sample = fit.design.sample

    def is_fitted(group: GroupKey | None) -> bool:
        return group is not None and not any(
            np.array_equal(sample.grouping(group).codes, sample.grouping(g).codes) for g in inside
        )

    builder = Builder(fit.table, knowledge=Knowledge(is_fitted, weights=weights))
    return builder, [observation_of(builder, variable) for variable in fit.design.variables.values()]


def separable(observations: list[Observation], density: Density | None = None) -> Density:
    """Collapsed only so far that the elements of a unit stay independent given the coarser ones.

    `density` saves collapsing the observations again.
    """
    density = density or collapsed(observations)
    if not density.sampled():
        return density
    tied = {
        part.unit
        for part in density.squares
        for normal in leaves([part.residual, part.weight], StandardNormal)
        if not part.unit.is_within(normal.unit)
    }
    normals = leaves([observation.density for observation in observations], StandardNormal)
    return collapsed(observations, barred=[normal for normal in normals if normal.unit in tied]) if tied else density


def at_modes(density: Density, point: np.ndarray, given: Supply) -> Density:
    """With each normal that is not yet standardised written around its mode, in units of its conditional sd."""
    loose = [normal for normal in density.sampled() if normal not in density.standardised]
    if not loose:
        return density
    terms, change, corrections = density.terms(), {}, []
    for normal, (mode, sd) in _modes(terms, loose, point, given).items():
        change[normal] = data(mode, normal.home) + data(sd, normal.home) * normal
        jacobian = 0.5 * (square(normal) - square(change[normal])) + data(np.log(sd), normal.home)
        corrections.append(Part(jacobian, normal.home))
    nodes = substitute([term.node for term in terms], change)
    parts = [Part(node, term.unit, term.owner) for term, node in zip(terms, nodes, strict=True)]
    return Density(parts=(*parts, *corrections), standardised=density.standardised.union(loose))


def _modes(
    terms: list[Part], normals: Sequence[Node], point: np.ndarray, given: Supply
) -> dict[Node, tuple[np.ndarray, np.ndarray]]:
    """Newton's method, for one normal at a time and all its elements at once."""
    found = {normal: (np.zeros(normal.home.size), np.ones(normal.home.size)) for normal in normals}
    own = {normal: [term for term in terms if normal in leaves([term.node], StandardNormal)] for normal in normals}
    values = {normal: mode[:, None] for normal, (mode, _) in found.items()}

    def supply(node: Node, index: np.ndarray) -> np.ndarray:
        return given(node, index) if isinstance(node, Given) else values.get(node, np.zeros((len(index), 1)))

    evaluator = Evaluator(np.repeat(point, 3, axis=1), supply)
    evaluator.remember([term.node for term in terms], lambda node: node not in found)
    for _ in range(_MOST_NEWTON_STEPS):
        is_settled = True
        for normal, (mode, sd) in found.items():
            values[normal] = probes = mode[:, None] + sd[:, None] * [-1, 0, 1]
            logs = evaluator.each_on([(term.node, term.unit) for term in own[normal]])
            sums = (_total(log, term.unit, normal.home) for term, log in zip(own[normal], logs, strict=True))
            below, here, above = np.nan_to_num(sum(sums) - probes**2 / 2, nan=-1e100, neginf=-1e100).T
            precision = np.clip((2 * here - below - above) / sd**2, 1, 100 / sd**2)
            step = np.clip((above - below) / (2 * sd) / precision, -1, 1)
            found[normal], values[normal] = (mode + step, precision**-0.5), (mode + step)[:, None]
            is_settled &= bool(np.all(np.abs(step) < 0.2 * sd) and np.all(np.abs(precision * sd**2 - 1) < 0.5))
        if is_settled:
            break
    return found


def _total(values: np.ndarray, source: Unit, target: Unit) -> np.ndarray:
    weights = weights_between(source, target)
    return summed_to(values if weights is None else values * weights[:, None], source, target)
