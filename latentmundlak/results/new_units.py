"""Draws the latent values of new groups and rows, given their measurements and never their outcome."""

import math
from dataclasses import replace

import numpy as np

from latentmundlak.collapse.density import Density, Part, collapsed, eliminated
from latentmundlak.collapse.sites import with_sites
from latentmundlak.errors import ModelError
from latentmundlak.expression.blocks import over_draws
from latentmundlak.expression.nodes import Choice, Node, StandardNormal, Sum, Unit, leaves, spread, walk
from latentmundlak.expression.numeric import Evaluator, summed_to
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.observations import Observation, observation_of
from latentmundlak.results.fitted_values import FittedValues
from latentmundlak.results.recovery import Recovery

# Metropolis sweeps when the proposals are close to the target, and when they are not.
_SWEEPS, _ROUGH_SWEEPS = 15, 100
_PROPOSAL_SD = 1.25


def conditioned(builder: Builder, roots: list[Node], fitted: FittedValues) -> Recovery:
    """What evaluates the roots with every unknown drawn from its conditional distribution."""
    vector, density = fitted.fit.vector, Density()
    unknowns = [node for node in walk(roots) if isinstance(node, StandardNormal | Choice)]
    # An unread member of a series has only the equations of its unknown values, which carry them forward.
    variables, unread = builder.design.variables.values(), builder.knowledge.unread
    measured = [v for v in variables if v.series or (v.spec.is_latent and v.name not in unread)]
    if any(_is_measured(builder, node) for node in unknowns):
        observations = [observation_of(builder, variable) for variable in measured]
        observations = [
            o
            for o in observations
            if any(isinstance(n, StandardNormal | Choice) for n in walk([o.density, o.correction]))
        ]
        fitted.prepare([node for observation in observations for node in (observation.density, observation.correction)])
        forward, others = _carried_forward(builder, observations)
        density = with_sites(collapsed(others, _crossed(others)), vector, fitted)
        density = replace(density, changes=(*forward.changes, *density.changes))
    fitted.prepare(roots)
    return Recovery(density, vector, _metropolis(density, fitted), fitted, fitted.seed, vector.shape[1])


def _carried_forward(builder: Builder, observations: list[Observation]) -> tuple[Density, list[Observation]]:
    """Members of a series without a measurement follow from all else, and say nothing of it. Also gives the rest."""
    own = {
        o: builder.chain(o.variable.series).normals_of(o.variable)
        for o in observations
        if o.variable.series and not o.is_counted.any()
    }
    others = [observation for observation in observations if observation not in own]
    unknowns = {normal for normals in own.values() for normal in normals}
    if unknowns.intersection(_normals(others)) or leaves([o.correction for o in own], Choice):
        return Density(), observations
    return eliminated([*own], set(_normals([*own])) - unknowns, math.inf), others


def _normals(observations: list[Observation]) -> list[StandardNormal]:
    return leaves([node for o in observations for node in (o.density, o.correction)], StandardNormal)


def _crossed(observations: list[Observation]) -> list[StandardNormal]:
    """The normals of crossed groups. Integrating one set out would tie all elements of the other together."""
    normals = leaves([observation.density for observation in observations], StandardNormal)
    normals = [normal for normal in normals if normal.home in normal.home.relatives]  # a series' gaps are no grouping
    return [n for n in normals if not all(n.home.is_within(m.home) or m.home.is_within(n.home) for m in normals)]


def _is_measured(builder: Builder, unknown: Node) -> bool:
    """A response's own group effects come from the population, unless they correlate with a latent variable's."""
    if unknown not in builder.offsets:
        return True
    slot = builder.offsets[unknown][0].slot
    assert slot.variable is not None and slot.effect is not None
    return slot.variable.spec.is_latent or builder.is_correlated(slot.effect)


def _cluster(normal: StandardNormal, parts: list[Part]) -> Unit:
    """The finest unit whose elements are independent, as far as this normal goes."""
    sums = (node for node in leaves([part.node for part in parts], Sum) if normal in leaves([node], StandardNormal))
    units = [*(part.unit for part in parts), *(node.unit for node in sums if node.unit)]
    for cluster in sorted([normal.home, *normal.home.parents], key=lambda unit: unit.fineness, reverse=True):
        if all(unit.is_within(cluster) for unit in units):
            return cluster
    raise ModelError(
        f"New levels of {normal.home.name} cannot be drawn given rows of a series, which tie them together. "
        "Leave that variable's values out of the new data, or predict fitted levels."
    )


def _metropolis(density: Density, fitted: FittedValues) -> dict[str, np.ndarray]:
    """Draws of the normals that no closed form covers, by independent proposals for all units at once."""
    normals, vector = density.sampled(), fitted.fit.vector
    if not normals:
        return {}
    terms = {
        normal: [part for part in density.terms() if normal in leaves([part.node], StandardNormal)]
        for normal in normals
    }
    clusters = {normal: _cluster(normal, terms[normal]) for normal in normals}
    sizes = [normal.home.size for normal in normals]
    sweeps = _SWEEPS if density.standardised.issuperset(normals) else _ROUGH_SWEEPS

    def run(draws: slice) -> np.ndarray:
        generator, count = np.random.default_rng([fitted.seed, draws.start]), draws.stop - draws.start
        state = {normal: generator.standard_normal((normal.home.size, count)) for normal in normals}
        evaluator = Evaluator(
            vector[:, draws], lambda node, index: state[node] if node in state else fitted(node, index, draws)
        )
        evaluator.remember([part.node for parts in terms.values() for part in parts], lambda node: node not in state)

        def weight(normal: StandardNormal, cluster: Unit) -> np.ndarray:
            own = summed_to(0.5 * (_PROPOSAL_SD**-2 - 1) * state[normal] ** 2, normal.home, cluster)
            return own + sum(
                summed_to(evaluator.on([part.node], part.unit)[0], part.unit, cluster) for part in terms[normal]
            )

        current: dict[Node, np.ndarray] = {}
        for normal in normals * sweeps:
            cluster = clusters[normal]
            before = current[normal] if normal in current and len(normals) == 1 else weight(normal, cluster)
            old, state[normal] = state[normal], _PROPOSAL_SD * generator.standard_normal(state[normal].shape)
            after = weight(normal, cluster)
            is_taken = ~np.isfinite(before) | (after - before > -generator.standard_exponential(before.shape))
            state[normal] = np.where(spread(is_taken, cluster, normal.unit), state[normal], old)
            current[normal] = np.where(is_taken, after, before)
        return np.vstack(list(state.values()))

    values = np.split(over_draws(run, sum(sizes), vector.shape[1], fitted.sample.size), np.cumsum(sizes)[:-1])
    return {n.name: v if n.active is None else v[n.active] for n, v in zip(normals, values, strict=True)}
