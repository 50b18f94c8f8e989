"""Chooses which groups' normals to integrate out, and how many nodes that takes. docs/sampling.md has the reasons."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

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
_AGREEMENT = 1.5 * MOST_ERROR  # of two rules in a row; the finer is then several times as close to the integral
_FEW_GROUPS = 50  # their normals cost less as parameters
_GROUP_ERROR, _STEP = 3e-3, 0.01
_TOO_MANY = "the groups' integrals need too many nodes"


def integrated_units(density: Density) -> list[Unit]:
    units = integrable(density)
    while units and units[-1].size <= _FEW_GROUPS and not is_weighted(units[-1]):
        units.pop()
    return units


def weighted_normals(density: Density) -> list[StandardNormal]:
    """Those that cannot be sampled, since a sampling weight applies to their integral."""
    return [normal for normal in density.sampled() if is_weighted(normal.home)]


@dataclass(frozen=True)
class Rule:
    """A target with few nodes. `tilt` is the slope, in the parameters, of what it lacks of the reference."""

    target: Target
    reference: Target
    tilt: np.ndarray
    lattice: int  # the points for each normal, when it is drawn from its conditional

    @property
    def work(self) -> int:
        return self.target.values.work

    def values(self, points: np.ndarray, advance: Callable[[int], None] | None = None) -> np.ndarray:
        return np.asarray(self.target.values(points, advance)[0] + self.tilt @ points)

    def gradients(self, points: np.ndarray) -> np.ndarray:
        return self.target.gradients(points) + np.append(self.tilt, 0)[:, None]

    def error(self, points: np.ndarray) -> float:
        return _spread(self.reference.values(points)[0], self.values(points)) if self.target.integrals else 0.0


def _spread(first: np.ndarray, second: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.nan_to_num(np.std(first - second), nan=np.inf))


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
        self.of = cache(lambda nodes: target.integrating(self.units, nodes) if self.units else target)
        self.ladder = [nodes for nodes in _NODES if nodes**self.dimensions <= _MOST_NODES]
        self.roughest = self.of(_NODES[0])

    def at(self, points: np.ndarray, is_tilted: bool = True) -> Rule:
        """The cheapest rule that is accurate at these draws."""
        if not self.units:
            return Rule(self.roughest, self.roughest, np.zeros(len(points)), 0)
        values = self._converged(points)
        *rougher, nodes = values
        reference, groups = self.of(nodes), self.units[-1].size
        errors = [_spread(own, values[nodes]) / np.sqrt(groups) for own in values.values()]
        lattice = 2 + max(5, next(n for n, error in zip(values, errors, strict=True) if error < _GROUP_ERROR) + 2)
        probes = points.mean(axis=1, keepdims=True) + _STEP * np.eye(reference.size, reference.free + 1)
        exact = cache(lambda: reference.values(probes)[0])
        for target in map(self.of, rougher):
            tilt = np.zeros(target.size)
            if is_tilted and _spread(values[target.nodes], values[nodes]) > MOST_ERROR / 4:
                lacking = exact() - target.values(probes)[0]
                tilt[: target.free] = (lacking[:-1] - lacking[-1]) / _STEP
            # Half the bound, so that other draws will meet it too.
            if _spread(values[target.nodes] + tilt @ points, values[nodes]) < MOST_ERROR / 2:
                return Rule(target, reference, tilt, lattice)
        if nodes == self.ladder[-1]:
            raise NotNormal(_TOO_MANY)
        return Rule(reference, self.of(self.ladder[len(values)]), np.zeros(reference.size), lattice)

    def drawing(self, rule: Rule) -> float:
        """About how many evaluations it costs to draw the integrated normals once."""
        return 0.8**self.dimensions * (rule.lattice / rule.target.nodes) ** self.dimensions if self.units else 0.0

    def _converged(self, points: np.ndarray) -> dict[int, np.ndarray]:
        """The log densities under each rule, until two in a row agree."""
        values: dict[int, np.ndarray] = {}
        for nodes in self.ladder:
            values[nodes] = self.of(nodes).values(points)[0]
            if len(values) > 1 and _spread(*list(values.values())[-2:]) < _AGREEMENT:
                return values
        raise NotNormal(_TOO_MANY)
