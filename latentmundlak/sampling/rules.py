"""Chooses which groups' normals to integrate out, and how many nodes that takes. docs/sampling.md has the reasons."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, starmap

import numpy as np

from latentmundlak.collapse.density import Density
from latentmundlak.collapse.quadrature import integrable, integrated, normals_on
from latentmundlak.expression.nodes import StandardNormal, Unit
from latentmundlak.expression.numeric import Evaluator
from latentmundlak.expression.weighting import is_weighted
from latentmundlak.sampling.draws import RawDraws
from latentmundlak.sampling.proposal import NotNormal
from latentmundlak.sampling.target import Target

# The sd over the posterior of the error in the log density. No posterior mean moves by more sds than that.
MOST_ERROR = 0.02
CHECKED_POINTS = 16
_NODES, _MOST_NODES = (3, 5, 7, 11, 17, 25, 35), 1400
_AGREEMENT = MOST_ERROR
_LEAST_CORRECTED = 2e6  # with less work to an evaluation, more nodes are cheaper than a correction
FEW_GROUPS = 50  # their normals cost less as parameters
_GROUP_ERROR, _STEP = 3e-3, 0.01
_TOO_MANY = "the groups' integrals need too many nodes"


def integrated_units(density: Density) -> list[Unit]:
    units = integrable(density)
    while units and units[-1].size <= FEW_GROUPS and not is_weighted(units[-1]):
        units.pop()
    return units


def weighted_normals(density: Density) -> list[StandardNormal]:
    """Those that cannot be sampled, since a sampling weight applies to their integral."""
    return [normal for normal in density.sampled() if is_weighted(normal.home)]


@dataclass(frozen=True)
class Quadratic:
    """A function of the parameters, which come first in a point."""

    centre: np.ndarray
    slopes: np.ndarray
    curvature: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """The gradients, and below them the values."""
        count, result = len(self.centre), np.zeros((len(points) + 1, points.shape[1]))
        offsets = points[:count] - self.centre[:, None]
        result[:count] = self.slopes[:, None] + self.curvature @ offsets
        result[-1] = (offsets * (self.slopes[:, None] + result[:count])).sum(axis=0) / 2
        return result


@dataclass(frozen=True)
class Rule:
    """A target with few nodes. What it lacks of the reference is smooth, and `correction` may make up for it."""

    target: Target
    reference: Target
    lattice: int  # the points for each normal, when it is drawn from its conditional
    correction: Quadratic | None = None

    @property
    def work(self) -> int:
        return self.target.values.work

    def values(self, points: np.ndarray, advance: Callable[[int], None] | None = None) -> np.ndarray:
        return np.asarray(
            self.target.values(points, advance)[0] + (self.correction(points)[-1] if self.correction else 0)
        )

    def gradients(self, points: np.ndarray) -> np.ndarray:
        return self.target.gradients(points) + (self.correction(points) if self.correction else 0)

    def error(self, points: np.ndarray) -> float:
        return _spread(self.reference.values(points)[0], self.values(points)) if self.target.integrals else 0.0


def _spread(first: np.ndarray, second: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.nan_to_num(np.std(first - second), nan=np.inf))


def _curved(target: Target, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the Hessian in the parameters."""
    found = target.gradients(centre[:, None] + _STEP * np.eye(target.size, target.free + 1, 1))[: target.free]
    hessian = (found[:, 1:] - found[:, :1]) / _STEP
    return found[:, 0], (hessian + hessian.T) / 2


def difference_at(raw: RawDraws, nodes: int, finer: int) -> float:
    """The sd of the difference between two rules, over a few of a fit's draws."""
    chosen = np.linspace(0, raw.vector.shape[1] - 1, 2 * CHECKED_POINTS).astype(int)

    def supply(normal: StandardNormal, index: np.ndarray) -> np.ndarray:
        places = index if normal.active is None else normal.places[index]
        return raw.normals[normal.name][:, chosen][places] * (
            1 if normal.active is None else normal.active[index, None]
        )

    totals = (integrated(raw.density, raw.integrals.units, count).total() for count in (nodes, finer))
    return _spread(*Evaluator(raw.vector[:, chosen], supply)(totals))


class Rules:
    """A target with its groups' normals integrated out, by ever finer rules."""

    def __init__(self, target: Target) -> None:
        self.units = integrated_units(target.density)
        self.dimensions = sum(len(normals_on(target.density, unit)) for unit in self.units)
        self.first = target.integrating(self.units, _NODES[1]) if self.units else target
        self.of = cache(
            lambda nodes: self.first if nodes == self.first.nodes else self.first.integrating(self.units, nodes)
        )
        self.ladder = [nodes for nodes in _NODES if nodes**self.dimensions <= _MOST_NODES]

    def at(self, points: np.ndarray, centre: np.ndarray | None = None) -> Rule:
        """The cheapest rule that is accurate at these draws. With their `centre`, it may have a correction."""
        if not self.units:
            return Rule(self.first, self.first, 0)
        values = self._converged(points)
        *rougher, nodes = values
        reference, root = self.of(nodes), np.sqrt(self.units[-1].size)
        lattice = 4 + next(own for own in values if _spread(values[own], values[nodes]) / root < _GROUP_ERROR)
        exact = cache(lambda: _curved(reference, np.asarray(centre)))
        for target in map(self.of, rougher):
            found, correction = values[target.nodes], None
            is_rough = not _spread(found, values[nodes]) < MOST_ERROR / 2
            if is_rough and centre is not None and reference.values.work > _LEAST_CORRECTED:
                slopes, curvature = map(np.subtract, exact(), _curved(target, centre))
                correction = Quadratic(centre[: target.free], slopes, curvature)
                found = found + correction(points)[-1]
            # Half the bound, so that other draws will meet it too.
            if _spread(found, values[nodes]) < MOST_ERROR / 2:
                return Rule(target, reference, lattice, correction)
        if nodes == self.ladder[-1]:
            raise NotNormal(_TOO_MANY)
        return Rule(reference, self.of(self.ladder[len(values)]), lattice)

    def drawing(self, rule: Rule) -> float:
        """About how many evaluations it costs to draw the integrated normals once."""
        return 0.8**self.dimensions * (rule.lattice / rule.target.nodes) ** self.dimensions if self.units else 0.0

    def _converged(self, points: np.ndarray) -> dict[int, np.ndarray]:
        """The log densities under each rule, until two in a row agree."""
        values: dict[int, np.ndarray] = {}
        for nodes in self.ladder:
            values[nodes] = self.of(nodes).values(points)[0]
            changes = list(starmap(_spread, pairwise(values.values())))
            # The errors fall geometrically, so the last two changes tell what is left.
            if changes and changes[-1] * (min(changes[-1] / changes[-2], 1) if changes[1:] else 1) < _AGREEMENT:
                return values
        raise NotNormal(_TOO_MANY)
