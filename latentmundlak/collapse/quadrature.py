"""Integrates out the normals that remain in each group by quadrature, and draws them from their conditional.

Both are expressions, so they serve any family. docs/sampling.md derives them.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from latentmundlak.collapse.density import Density, Part, as_part, summed_over_choices
from latentmundlak.collapse.row_sums import summed_sparingly
from latentmundlak.expression.algebra import depending_on, replayed
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Node,
    Operand,
    StandardNormal,
    Sum,
    Unit,
    Unknown,
    add_all,
    apply,
    as_node,
    data,
    leaves,
    log,
    shared,
    square,
)

MOST_NORMALS = 3  # of a group and all inside it, since the nodes multiply
_LEAST_WEIGHT = 0.02  # of a corner of a product rule, as a share of the least weight on an axis
_REACH, _STRETCH = 4.6, 4.0  # the lattice spans this far each way, before a sinh of this scale spreads its ends


class Uniform(Unknown):
    """A value per element that is uniform between zero and one."""


def normals_on(density: Density, unit: Unit) -> list[StandardNormal]:
    return [normal for normal in density.sampled() if normal.unit is unit]


def integrable(density: Density) -> list[Unit]:
    """The units whose sampled normals can be integrated element by element, each within the next."""
    units: list[Unit] = []
    terms, count = density.terms(), 0
    for unit in sorted({normal.home for normal in density.sampled()}, key=lambda u: (u.fineness, u.name), reverse=True):
        own = normals_on(density, unit)
        count += len(own)
        is_nested = not units or units[-1].is_within(unit)
        if not is_nested or count > MOST_NORMALS or not density.standardised.issuperset(own):
            break
        mentioning = [term for term in terms if _mentions([term.node], own)]
        sums = (node for node in leaves([term.node for term in mentioning], Sum) if _mentions([node], own))
        if not all(home and home.is_within(unit) for home in [*(t.unit for t in mentioning), *(s.unit for s in sums)]):
            break
        units.append(unit)
    return units


def integrated(density: Density, units: Sequence[Unit], count: int) -> Density:
    """Without the normals of these units, by a Gauss-Hermite rule with `count` nodes for each. `count` is odd."""
    for unit in units:
        own = normals_on(density, unit)
        joint, density = _split(density, own)
        nodes, log_weights = _hermite(count, len(own))
        centre, *others = (_at(joint, own, node) for node in nodes)
        ratios = (apply("exp", value - centre) * math.exp(w) for value, w in zip(others, log_weights[1:], strict=True))
        integral = centre + log(math.exp(log_weights[0]) + add_all(ratios))
        if all(normal.active is not None for normal in own):
            integral = apply("switch", reduce(partial(apply, "maximum"), map(mask_of, own)), integral, centre)
        density = replace(density, parts=(*density.parts, Part(integral, unit)))
    return density


def conditional(density: Density, units: Sequence[Unit], count: int) -> dict[StandardNormal, Node]:
    """Draws of the last unit's normals, given all that is coarser, in terms of `Uniform`s. The others are integrated.

    Each is one point of a lattice with a random origin, chosen in proportion to the density.
    """
    *finer, unit = units
    density = integrated(density, finer, count)
    own = normals_on(density, unit)
    joint, step = _split(density, own)[0], 2 * _REACH / count
    axes = [_lattice_axis(Uniform(f"origin of {normal.name}", unit), count, step) for normal in own]
    indices = itertools.product(range(count), repeat=len(own))
    kept = (index for index in indices if step * math.dist(index, [count // 2] * len(own)) <= _REACH + step / 2)
    points = [[axis[place] for axis, place in zip(axes, index, strict=True)] for index in kept]
    centre = _at(joint, own, [0.0] * len(own))
    masses = [
        math.prod((mass for _, mass in point), start=apply("exp", _at(joint, own, [z for z, _ in point]) - centre))
        for point in points
    ]
    # Outside a family's range there is no density.
    *bounds, total = itertools.accumulate(apply("switch", apply("eq", mass, mass), mass, ZERO) for mass in masses)
    chosen, drawn = Uniform(f"choice of {own[0].name}", unit) * total, [z for z, _ in points[0]]
    for bound, point in zip(bounds, points[1:], strict=True):
        drawn = [apply("switch", apply("le", bound, chosen), z, old) for (z, _), old in zip(point, drawn, strict=True)]
    return dict(zip(own, drawn, strict=True))


def _mentions(roots: Iterable[Node], normals: Iterable[StandardNormal]) -> bool:
    return not set(normals).isdisjoint(leaves(roots, StandardNormal))


def _split(density: Density, own: list[StandardNormal]) -> tuple[list[Node], Density]:
    """The steps from these normals to each element's total of the terms that mention them, and the other terms."""
    squares = [part for part in density.squares if _mentions([part.residual, part.weight], own)]
    normalisers = [part for part in density.normalisers if _mentions([part.node], own)]
    parts = summed_over_choices(density.parts)
    inside = [part for part in parts if _mentions([part.node], own)]
    rest = replace(
        density,
        squares=tuple(part for part in density.squares if part not in squares),
        normalisers=tuple(part for part in density.normalisers if part not in normalisers),
        parts=tuple(part for part in parts if part not in inside),
    )
    joint = add_all(summed_sparingly(part, own) for part in (*map(as_part, squares), *normalisers, *inside))
    return depending_on([joint], own), rest


def _at(joint: list[Node], own: list[StandardNormal], values: Iterable[Operand]) -> Node:
    return replayed(joint, {normal: as_node(z) * mask_of(normal) for normal, z in zip(own, values, strict=True)})


def mask_of(normal: StandardNormal) -> Node:
    if normal.active is None:
        return ONE
    return shared(("active", normal.serial), lambda: data(normal.active, normal.home))


def _hermite(count: int, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and log weights, from the centre outwards."""
    line, weights = np.polynomial.hermite_e.hermegauss(count)
    line[count // 2], weights = 0, weights / weights.sum()
    indices = np.array(list(itertools.product(range(count), repeat=dimensions)))
    masses = weights[indices].prod(axis=1)
    kept = np.argsort(-masses, kind="stable")[: np.count_nonzero(masses > _LEAST_WEIGHT * weights.min())]
    return line[indices[kept]], np.log(masses[kept] / masses[kept].sum())


def _lattice_axis(origin: Node, count: int, step: float) -> list[tuple[Node, Node]]:
    """Each point, and its spacing times the standard normal density, up to a constant."""
    shift, axis = apply("exp", origin * (step / _STRETCH)), []
    for place in range(count):
        rising = shift * math.exp((place * step - _REACH) / _STRETCH)
        z = (rising - 1 / rising) * (_STRETCH / 2)
        axis.append((z, (rising + 1 / rising) * apply("exp", -0.5 * square(z))))
    return axis
