"""A model's log density, as it is written or collapsed.

Each step is a change of variables between independent standard normals, so the posterior stays the
same. A normal that no term mentions afterwards needs no sampling: fresh draws of it are exact.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from latentmundlak.errors import ModelError, listing
from latentmundlak.graph.algebra import NotLinear, assembled, flattened, group_sum, linear_form, substitute
from latentmundlak.graph.elimination import Square, eliminable, eliminate, eliminations
from latentmundlak.graph.expression import (
    ONE,
    ZERO,
    Node,
    Unit,
    add_all,
    apply,
    data,
    effect,
    leaves,
    log,
    sqrt,
    square,
    walk,
)
from latentmundlak.graph.families import HALF_LOG_TAU
from latentmundlak.graph.observations import Observation
from latentmundlak.graph.pooling import pooled_squares, pooled_total

# The graph grows with the cube of these. Normals past them are sampled.
MOST_ELIMINATED = 8
MOST_STANDARDISED = 3
MAX_COMBINATIONS = 64


@dataclass(frozen=True)
class Part:
    """Contributes `node` to the log density, for each element of `unit`."""

    node: Node
    unit: Unit
    owner: str = ""  # the variable whose likelihood it is
    predictor: Node | None = None

    def total(self) -> Node:
        """Rows that share their predictor are added up first, which the data alone may settle."""
        middle = (self.predictor and self.predictor.unit) or self.unit
        return group_sum(group_sum(self.node, self.unit, middle), middle, None)


@dataclass(frozen=True)
class Site:
    """A Gaussian stand-in for a likelihood, as a function of its predictor. It only guides the parameterisation."""

    precision: np.ndarray
    target: np.ndarray


@dataclass(frozen=True)
class Density:
    """The log density of the observations, given the parameters and the normals that remain."""

    squares: tuple[Square, ...] = ()
    normalisers: tuple[Part, ...] = ()  # these and the squares hold no eliminated normal
    parts: tuple[Part, ...] = ()
    changes: tuple[Mapping[Node, Node], ...] = ()  # the changes of variables so far
    standardised: frozenset[Node] = field(default_factory=frozenset)  # normals whose posterior is close to standard
    sites: Mapping[str, Site] = field(default_factory=dict)  # by the variable whose likelihood they stand in for

    def rewritten(self, nodes: Iterable[Node]) -> list[Node]:
        """Expressions of the original normals, in terms of the present ones."""
        return reduce(substitute, self.changes, list(nodes))

    def recovered(self, nodes: Iterable[Node]) -> list[Node]:
        """The same, with each discrete gap drawn from its conditional distribution."""
        return [flattened(node) for node in substitute(self.rewritten(nodes), _drawn_choices(self.parts))]

    def terms(self) -> list[Part]:
        squares = [Part(-0.5 * part.weight * square(part.residual), part.unit) for part in self.squares]
        return [*squares, *self.normalisers, *summed_over_choices(self.parts)]

    def total(self) -> Node:
        squares = add_all(pooled_squares(part.residual, part.weight, part.unit) for part in self.squares)
        normalisers = add_all(pooled_total(part.node, part.unit) for part in self.normalisers)
        others = add_all(part.total() for part in summed_over_choices(self.parts))
        return normalisers - 0.5 * squares + others

    def sampled(self) -> list[Node]:
        return leaves([*self._gaussian_nodes(), *(part.node for part in self.parts)], "effect")

    def _gaussian_nodes(self) -> list[Node]:
        squares = (node for part in self.squares for node in (part.residual, part.weight))
        return [*squares, *(part.node for part in self.normalisers)]

    def _changed(self, change: Mapping[Node, Node], shortcuts: Mapping[Node, Node] | None = None) -> Density:
        """`shortcuts` gives a simpler form for some of what the change produces."""
        roots = [node for part in self.parts for node in (part.node, part.predictor or ZERO)]
        new = dict(zip(roots, substitute(roots, {**change, **(shortcuts or {})}), strict=True))
        parts = [
            replace(part, node=new[part.node], predictor=part.predictor and new[part.predictor]) for part in self.parts
        ]
        return replace(self, parts=tuple(parts), changes=(*self.changes, change))


def general(observations: Iterable[Observation]) -> Density:
    return Density(parts=tuple(part for observation in observations for part in _parts(observation)))


def _parts(observation: Observation) -> list[Part]:
    likelihood = Part(observation.density, observation.unit, observation.variable.name, observation.predictor)
    return [part for part in (likelihood, Part(observation.correction, observation.unit)) if part.node is not ZERO]


def collapsed(observations: list[Observation], barred: Iterable[Node] = ()) -> Density:
    """Eliminate what the Gaussian observations allow, then leave the others as few normals as possible."""
    density = eliminated(observations, barred, MOST_ELIMINATED)
    return merged(density, range(len(density.parts)))


def eliminated(observations: list[Observation], barred: Iterable[Node], most_per_unit: float) -> Density:
    measurements: list[Square] = []
    responses: list[Square] = []
    normalisers, parts = [], []
    for observation in observations:
        if not observation.normal or leaves([observation.density], "choice"):
            parts += _parts(observation)
            continue
        spec, unit = observation.variable.spec, observation.unit
        squares = measurements if spec.is_latent and not spec.is_outcome else responses
        for piece in (piece for piece in observation.normal if piece.mask is not ZERO):
            squares.append(Square(observation.value[0] - piece.mean, piece.mask / piece.variance, unit))
            normalisers.append(Part(piece.mask * (-0.5 * log(piece.variance) - HALF_LOG_TAU), unit))
    needed = set(leaves([part.node for part in parts], "effect"))
    steps = eliminations(measurements, responses, set(barred), needed, most_per_unit)
    density = Density(normalisers=tuple(normalisers), parts=tuple(parts))
    for step in steps:
        before = substitute([part.node for part in density.normalisers], step.values)
        normalisers = [replace(part, node=node) for part, node in zip(density.normalisers, before, strict=True)]
        normalisers += [Part(-0.5 * log(value), normal.home) for normal, value in step.precisions.items()]
        density = replace(density, normalisers=tuple(normalisers))._changed(step.values)
    density = replace(density, squares=tuple(steps[-1].squares))
    gone = frozenset(normal for step in steps for normal in step.values)
    return replace(density, standardised=gone.difference(leaves(density._gaussian_nodes(), "effect")))


def merged(density: Density, places: Iterable[int]) -> Density:
    """With the normals merged in the parts at these places."""
    density = reduce(_merged, places, density)
    predictors = [part.predictor for part in density.parts if part.predictor]
    return density._changed({}, {predictor: flattened(predictor) for predictor in predictors})


def _merged(density: Density, index: int) -> Density:
    """Rotate the normals that one predictor alone sees, so that it sees one per unit."""
    predictor = density.parts[index].predictor
    if predictor is None:
        return density
    others = [*density._gaussian_nodes(), *(part.node for part in density.parts)]
    elsewhere = set(walk(others, lambda node: node is not predictor))
    private = {node for node in leaves([predictor], "effect") if node not in elsewhere}
    try:
        form = linear_form(predictor, private.__contains__)
    except NotLinear:
        return density
    change: dict[Node, Node] = {}
    kept: dict[Unit, Node] = {}
    for normal in [
        n for n in form if n in private and n.home.is_within(form[n].unit) and not leaves([form[n]], "choice")
    ]:
        if (first := kept.setdefault(normal.home, normal)) is normal:
            continue
        # The tiny shift turns the rotation into the identity where both coefficients vanish.
        along, across = form.pop(first) + 1e-150, form.pop(normal)
        length = sqrt(square(along) + square(across))
        seen, unseen = (effect(node.payload.name, normal.home) for node in (first, normal))
        rotation = {first: (along * seen - across * unseen) / length, normal: (across * seen + along * unseen) / length}
        change = dict(zip(change, substitute(change.values(), rotation), strict=True)) | {
            node: value for node, value in rotation.items() if node in private
        }
        form[seen], kept[normal.home] = length, seen
    return density._changed(change, {predictor: assembled(form)}) if change else density


def site_parts(density: Density) -> list[Part]:
    """The likelihoods that can guide the parameterisation of a sampled normal."""
    candidates = [part for part in density.parts if part.predictor and not leaves([part.node], "choice")]
    return [part for part in candidates if leaves([part.predictor or ZERO], "effect")]


def without_choices(density: Density) -> Density:
    """A rough likeness that can be given sites: each discrete gap stands at the middle of its values."""
    choices = leaves([part.node for part in density.parts], "choice")
    return density._changed({}, {choice: data(choice.payload.values.mean()) for choice in choices})


def site_squares(density: Density, sites: Mapping[str, Site]) -> list[Square]:
    return [
        Square(data(site.target, part.unit, is_value=True) - part.predictor, data(site.precision, part.unit), part.unit)
        for part in site_parts(without_choices(density))
        if part.predictor and (site := sites.get(part.owner))
    ]


def standardised(density: Density, sites: Mapping[str, Site], most_per_unit: int | None = None) -> Density:
    """Write the sampled normals around their conditional given the sites. Any sites leave the posterior as it is."""
    squares, barred = site_squares(density, sites), set(leaves(density._gaussian_nodes(), "effect"))
    result = eliminate(squares, eliminable(squares, barred, set(), most_per_unit or MOST_STANDARDISED))
    corrections = [
        Part(0.5 * (square(normal) - square(value) - log(result.precisions[normal])), normal.home)
        for normal, value in result.values.items()
    ]
    changed = density._changed(result.values)
    return replace(
        changed,
        parts=(*changed.parts, *corrections),
        standardised=density.standardised | set(result.values),
        sites=sites,
    )


def _alternatives(parts: Iterable[Part]) -> tuple[list[dict[Node, Node]], list[Node]]:
    """Each combination of the discrete gaps' values, and the log density of a row under it."""
    joint = add_all(part.node for part in parts if leaves([part.node], "choice"))
    choices = leaves([joint], "choice")
    if math.prod(len(choice.payload.values) for choice in choices) > MAX_COMBINATIONS:
        raise ModelError(
            f"The levels of {listing(choice.payload.name for choice in choices)} form more than {MAX_COMBINATIONS} "
            "combinations to sum over. Merge levels, or impute fewer categorical variables."
        )
    options = [[data(value) for value in choice.payload.values] for choice in choices]
    combinations = [dict(zip(choices, values, strict=True)) for values in itertools.product(*options)]
    return combinations, [substitute([joint], combination)[0] for combination in combinations]


def _log_sum_exp(nodes: list[Node]) -> Node:
    return reduce(lambda total, node: apply("logaddexp", total, node), nodes)


def summed_over_choices(parts: Iterable[Part]) -> list[Part]:
    parts = list(parts)
    discrete = [part for part in parts if leaves([part.node], "choice")]
    if not discrete:
        return parts
    combinations, densities = _alternatives(discrete)
    # In a row where a variable is known, all its alternatives are the same one.
    repeats = sum(~choice.payload.is_missing * math.log(len(choice.payload.values)) for choice in combinations[0])
    mixture = Part(_log_sum_exp(densities) - data(repeats, discrete[0].unit), discrete[0].unit)
    return [*(part for part in parts if part not in discrete), mixture]


def _drawn_choices(parts: Iterable[Part]) -> dict[Node, Node]:
    combinations, densities = _alternatives(parts)
    if not combinations[0]:
        return {}
    total, rows = _log_sum_exp(densities), next(iter(combinations[0])).home
    uniform = 0.5 * apply("erfc", effect("discrete gaps", rows) * math.sqrt(0.5))
    cumulative = itertools.accumulate(apply("exp", density - total) for density in densities[:-1])
    is_past = [ONE, *(apply("lt", bound, uniform) for bound in cumulative), ZERO]
    return {
        choice: add_all(
            (is_past[i] - is_past[i + 1]) * combination[choice] for i, combination in enumerate(combinations)
        )
        for choice in combinations[0]
    }
