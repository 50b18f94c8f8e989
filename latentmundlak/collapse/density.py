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

from latentmundlak.collapse.elimination import Elimination, Square, eliminable, eliminate, eliminations
from latentmundlak.errors import ModelError, listing
from latentmundlak.expression.algebra import NotLinear, assembled, flattened, linear_form, substitute
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Choice,
    Node,
    StandardNormal,
    Unit,
    add_all,
    apply,
    data,
    leaves,
    log,
    sqrt,
    square,
    walk,
)
from latentmundlak.expression.pooling import pooled_total
from latentmundlak.expression.weighting import weighted_sum
from latentmundlak.graph.families import HALF_LOG_TAU
from latentmundlak.graph.observations import Observation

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
        return weighted_sum(weighted_sum(self.node, self.unit, middle), middle, None)


@dataclass(frozen=True)
class Site:
    """A Gaussian stand-in for a likelihood, as a function of its predictor. It only guides the parameterisation."""

    precision: np.ndarray
    target: np.ndarray
    drift: Node = ZERO  # of the target, as the family's other parameters leave their values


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
        return [*map(as_part, self.squares), *self.normalisers, *summed_over_choices(self.parts)]

    def total(self) -> Node:
        squares = add_all(part.total for part in self.squares)
        normalisers = add_all(pooled_total(part.node, part.unit) for part in self.normalisers)
        others = add_all(part.total() for part in summed_over_choices(self.parts))
        return normalisers - 0.5 * squares + others

    def sampled(self) -> list[StandardNormal]:
        return leaves([*self._gaussian_nodes(), *(part.node for part in self.parts)], StandardNormal)

    def _gaussian_nodes(self) -> list[Node]:
        squares = (node for part in self.squares for node in (part.residual, part.weight))
        return [*squares, *(part.node for part in self.normalisers)]

    def standardised_by(self, found: Elimination) -> Density:
        """With these normals written around their conditional under some stand-in, and the Jacobian added."""
        corrections = [
            Part(0.5 * (square(normal) - square(value) - log(found.precisions[normal])), normal.home)
            for normal, value in found.values.items()
        ]
        changed, nodes = self._changed(found.values), substitute([part.node for part in self.normalisers], found.values)
        return replace(
            changed,
            squares=tuple(part.changed(found.values) for part in self.squares),
            normalisers=tuple(replace(part, node=node) for part, node in zip(self.normalisers, nodes, strict=True)),
            parts=(*changed.parts, *corrections),
            standardised=self.standardised.union(found.values),
        )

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
    barred, choices = set(barred), leaves([observation.density for observation in observations], Choice)
    # Given a group's discrete gaps, the normals inside that group can still be eliminated.
    homes = {choice.home for choice in choices if choice.home.relatives[0] is not choice.home}
    normals = leaves([observation.density for observation in observations], StandardNormal) if homes else []
    barred |= {normal for normal in normals if not all(map(normal.home.is_within, homes))}
    for observation in observations:
        if not observation.normal or any(c.home not in homes for c in leaves([observation.density], Choice)):
            parts += _parts(observation)
            continue
        spec = observation.variable.spec
        squares = measurements if spec.is_latent and not spec.is_outcome else responses
        for piece in (piece for piece in observation.normal if piece.mask is not ZERO):
            unit, value = piece.unit or observation.unit, piece.value or observation.value[0]
            squares.append(Square(value - piece.mean, piece.mask / piece.variance, unit))
            normalisers.append(Part(piece.mask * (-0.5 * log(piece.variance) - HALF_LOG_TAU), unit))
    needed = set(leaves([part.node for part in parts], StandardNormal))
    steps = eliminations(measurements, responses, barred, needed, most_per_unit)
    density = Density(normalisers=tuple(normalisers), parts=tuple(parts))
    for step in steps:
        before = substitute([part.node for part in density.normalisers], step.values)
        normalisers = [replace(part, node=node) for part, node in zip(density.normalisers, before, strict=True)]
        normalisers += [Part(-0.5 * log(value), normal.home) for normal, value in step.precisions.items()]
        density = replace(density, normalisers=tuple(normalisers))._changed(step.values)
    density = replace(density, squares=tuple(steps[-1].squares))
    gone = frozenset(normal for step in steps for normal in step.values)
    density = _with_choices_as_parts(density) if homes else density
    return replace(density, standardised=gone.difference(leaves(density._gaussian_nodes(), StandardNormal)))


def _with_choices_as_parts(density: Density) -> Density:
    squares = [part for part in density.squares if leaves([part.residual, part.weight], Choice)]
    normalisers = [part for part in density.normalisers if leaves([part.node], Choice)]
    return replace(
        density,
        squares=tuple(part for part in density.squares if part not in squares),
        normalisers=tuple(part for part in density.normalisers if part not in normalisers),
        parts=(*density.parts, *map(as_part, squares), *normalisers),
    )


def as_part(part: Square) -> Part:
    return Part(-0.5 * part.weight * square(part.residual), part.unit)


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
    private = {node for node in leaves([predictor], StandardNormal) if node not in elsewhere}
    try:
        form = linear_form(predictor, private.__contains__)
    except NotLinear:
        return density
    change: dict[Node, Node] = {}
    kept: dict[Unit, StandardNormal] = {}
    for normal in [
        n
        for n in form
        if isinstance(n, StandardNormal)
        and n in private
        and n.home.is_within(form[n].unit)
        and not leaves([form[n]], Choice)
    ]:
        if (first := kept.setdefault(normal.home, normal)) is normal:
            continue
        # The tiny shift turns the rotation into the identity where both coefficients vanish.
        along, across = form.pop(first) + 1e-150, form.pop(normal)
        length = sqrt(square(along) + square(across))
        seen, unseen = (StandardNormal(node.name, normal.home) for node in (first, normal))
        rotation: dict[Node, Node] = {
            first: (along * seen - across * unseen) / length,
            normal: (across * seen + along * unseen) / length,
        }
        change = dict(zip(change, substitute(change.values(), rotation), strict=True)) | {
            node: value for node, value in rotation.items() if node in private
        }
        form[seen], kept[normal.home] = length, seen
    return density._changed(change, {predictor: assembled(form)}) if change else density


def site_parts(density: Density) -> list[Part]:
    """The likelihoods that can guide the parameterisation of a sampled normal."""
    candidates = [part for part in density.parts if part.predictor and not leaves([part.node], Choice)]
    return [part for part in candidates if leaves([part.predictor or ZERO], StandardNormal)]


def without_choices(density: Density) -> Density:
    """A rough likeness that can be given sites: each discrete gap stands at the middle of its values."""
    choices = leaves([part.node for part in density.parts], Choice)
    return density._changed({}, {choice: data(choice.values.mean()) for choice in choices})


def site_squares(density: Density, sites: Mapping[str, Site]) -> list[Square]:
    pairs = ((part, sites.get(part.owner)) for part in site_parts(without_choices(density)))
    return [
        Square(data(site.target, unit, is_value=True) + site.drift - part.predictor, data(site.precision, unit), unit)
        for part, site in pairs
        if site and part.predictor and (unit := part.unit)
    ]


def standardised(density: Density, sites: Mapping[str, Site], most_per_unit: int | None = None) -> Density:
    """Write the sampled normals around their conditional given the sites. Any sites leave the posterior as it is."""
    squares, barred = site_squares(density, sites), set(leaves(density._gaussian_nodes(), StandardNormal))
    found = eliminate(squares, eliminable(squares, barred, set(), most_per_unit or MOST_STANDARDISED))
    return replace(density.standardised_by(found), sites=sites)


def with_any_sites(density: Density) -> Density:
    """Which normals are standardised does not depend on the sites' values."""
    parts = site_parts(without_choices(density))
    return standardised(density, {part.owner: Site(*np.ones((2, part.unit.size))) for part in parts})


@dataclass(frozen=True)
class _Alternatives:
    """Each combination of the values of one unit's discrete gaps, and an element's log density under it."""

    unit: Unit
    combinations: list[dict[Node, Node]]
    densities: list[Node]


def _summed_out(parts: Iterable[Part]) -> tuple[list[Part], list[_Alternatives]]:
    """The parts without discrete gaps, which go from the finest unit up."""
    parts, steps = list(parts), []
    while choices := leaves([part.node for part in parts], Choice):
        unit = max((choice.home for choice in choices), key=lambda unit: unit.fineness)
        choices = [choice for choice in choices if choice.home is unit]
        own = [part for part in parts if set(choices).intersection(leaves([part.node], Choice))]
        steps.append(_alternatives(choices, own))
        # Where a variable is known, all its alternatives are the same one.
        repeats = sum(~choice.is_missing * math.log(len(choice.values)) for choice in choices)
        mixture = Part(_log_sum_exp(steps[-1].densities) - data(repeats, unit), unit)
        parts = [*(part for part in parts if part not in own), mixture]
    return parts, steps


def _alternatives(choices: list[Choice], parts: list[Part]) -> _Alternatives:
    unit, names = choices[0].home, listing(choice.name for choice in choices)
    if math.prod(len(choice.values) for choice in choices) > MAX_COMBINATIONS:
        raise ModelError(
            f"The levels of {names} form more than {MAX_COMBINATIONS} "
            "combinations to sum over. Merge levels, or impute fewer categorical variables."
        )
    if not all(part.unit.is_within(unit) for part in parts):
        raise ModelError(f"The gaps in {names} cannot be summed over beside discrete gaps of a crossed grouping.")
    options = [[data(value) for value in choice.values] for choice in choices]
    combinations = [dict[Node, Node](zip(choices, values, strict=True)) for values in itertools.product(*options)]

    def joint(combination: dict[Node, Node]) -> Node:
        nodes = substitute([part.node for part in parts], combination)
        return add_all(weighted_sum(node, part.unit, unit) for node, part in zip(nodes, parts, strict=True))

    return _Alternatives(unit, combinations, [*map(joint, combinations)])


def _log_sum_exp(nodes: list[Node]) -> Node:
    return reduce(lambda total, node: apply("logaddexp", total, node), nodes)


def summed_over_choices(parts: Iterable[Part]) -> list[Part]:
    return _summed_out(parts)[0]


def _drawn_choices(parts: Iterable[Part]) -> dict[Node, Node]:
    drawn: dict[Node, Node] = {}
    for step in reversed(_summed_out(parts)[1]):
        densities = substitute(step.densities, drawn)
        total, name = _log_sum_exp(densities), f"discrete gaps {step.unit.name}".removesuffix(" rows")
        uniform = 0.5 * apply("erfc", StandardNormal(name, step.unit) * math.sqrt(0.5))
        cumulative = itertools.accumulate(apply("exp", density - total) for density in densities[:-1])
        is_past = [ONE, *(apply("lt", bound, uniform) for bound in cumulative), ZERO]
        for choice in step.combinations[0]:
            drawn[choice] = add_all(
                (is_past[i] - is_past[i + 1]) * own[choice] for i, own in enumerate(step.combinations)
            )
    return drawn
