"""From the sampler's coordinates, which are unbounded, centred and close to unit covariance, to the parameters."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from scipy import linalg

from latentmundlak.expression.evaluator.routes import Route, Setting, collect, in_lanes, known, step, take, total
from latentmundlak.expression.nodes import ZERO, Node, ParameterEntry, Unit, data, square
from latentmundlak.sampling.couplings import Shear
from latentmundlak.sampling.lowering import lowered
from latentmundlak.sampling.priors import PriorLayout

MOST_DENSE = 300  # past this many parameters, a few directions are stretched in place of a whole matrix
DIRECTIONS = 24


@dataclass(frozen=True)
class Triangle:
    """Mixes a point by a lower triangular matrix."""

    matrix: np.ndarray

    def __call__(self, point: np.ndarray) -> np.ndarray:
        return self.matrix @ point

    def per_line(self, slopes: np.ndarray) -> np.ndarray:
        """Derivatives in the point, a row for each entry, as derivatives in the mixed point."""
        return linalg.solve_triangular(self.matrix, slopes, trans="T", lower=True)

    @property
    def factors(self) -> list[np.ndarray]:
        return [self.matrix.T]


@dataclass(frozen=True)
class Stretch:
    """Mixes a point by stretching it along a few orthonormal directions, which are rows."""

    directions: np.ndarray
    lengths: np.ndarray

    def __call__(self, point: np.ndarray) -> np.ndarray:
        return point + self.directions.T * (self.lengths - 1) @ (self.directions @ point)

    def per_line(self, slopes: np.ndarray) -> np.ndarray:
        return Stretch(self.directions, 1 / self.lengths)(slopes)

    @property
    def factors(self) -> list[np.ndarray]:
        return [self.directions.T * (self.lengths - 1), self.directions]


def unmixed(size: int) -> Triangle | Stretch:
    return Triangle(np.eye(size)) if size <= MOST_DENSE else Stretch(np.eye(DIRECTIONS, size), np.ones(DIRECTIONS))


@dataclass(frozen=True)
class Coordinates:
    """A sampled parameter is a bounded function of centre + scale * mix(point), before any couplings."""

    centre: np.ndarray
    scale: np.ndarray
    knee: np.ndarray  # where a positive parameter turns from logarithmic to linear; infinite if it never does
    mix: Triangle | Stretch
    couplings: list[Shear]
    # A column per partly centred normal: how its centre moves with each parameter, and then that centre.
    tracks: np.ndarray
    # While the mode is sought, hyperparameters are held near their start: a hierarchy's density grows without
    # bound as its sd shrinks.
    holds_hyperparameters: bool = True

    def moved(self, point: np.ndarray) -> Coordinates:
        """With the origin at a point, which holds the parameters and the partly centred normals."""
        own, normals = np.split(point, [len(self.centre)])
        shift, slopes = self.scale * self.mix(own), self.tracks[:-1]
        tracks = np.vstack([slopes, self.tracks[-1] + shift @ slopes + normals])
        return replace(self, centre=self.centre + shift, tracks=tracks)

    def tracking(self, slopes: np.ndarray) -> Coordinates:
        """With the partly centred normals moving further, by a row of `slopes` for each step of the point."""
        slopes = self.mix.per_line(slopes)
        return replace(self, tracks=np.vstack([self.tracks[:-1] + slopes / self.scale[:, None], self.tracks[-1]]))


class Chart:
    """The map as expressions of the point. `use` changes its numbers, and keeps the expressions."""

    def __init__(self, point: Node, layout: PriorLayout, coordinates: Coordinates) -> None:
        self.layout, self.positions = layout, np.flatnonzero(np.isnan(layout.fixed))
        count, self.log_jacobian = len(self.positions), ZERO
        free, self._places = Unit("free", count), np.arange(count)
        self._centre, self._scale, self._knee = Setting(free), Setting(free), Setting(free)
        self._factors, mixed = [in_lanes(factor) for factor in coordinates.mix.factors], point
        for factor, shape in zip(self._factors, (factor.shape for factor in coordinates.mix.factors), strict=True):
            mixed = take(
                mixed, Route(free if shape[1] == count else Unit("directions", shape[1]), np.arange(shape[0]), factor)
            )
        if isinstance(coordinates.mix, Stretch):
            mixed += take(point, Route(free, self._places))
        self._shift = self._scale * mixed if count else ZERO
        self._tracks: list[tuple[slice, np.ndarray, Setting]] = []
        shears = [_completion(layout), *coordinates.couplings]
        self.vector = reduce(self._sheared, shears, self._bounded(self._centre + self._shift))
        self._holds = Setting(free)
        self.restraint = total(self._holds * square(self._centre + self._shift), free) if layout.holds.any() else ZERO

    def tracked(self, normal: Node, columns: slice) -> Node:
        """A partly centred normal, moved to the centre that these columns of the tracks give it."""
        slopes, centre = in_lanes(np.zeros((len(self.positions), normal.home.size))), Setting(normal.home)
        self._tracks.append((columns, slopes, centre))
        return normal + centre + (take(self._shift, Route(normal.home, self._places, slopes)) if len(slopes) else ZERO)

    def use(self, coordinates: Coordinates) -> None:
        pairs = [(self._centre.values, coordinates.centre), (self._scale.values, coordinates.scale)]
        pairs += [(self._knee.values, coordinates.knee)]
        pairs += [(self._holds.values, self.layout.holds[self.positions] * coordinates.holds_hyperparameters)]
        pairs += zip(self._factors, coordinates.mix.factors, strict=True)
        for columns, slopes, centre in self._tracks:
            pairs += [(slopes, coordinates.tracks[:-1, columns]), (centre.values, coordinates.tracks[-1, columns])]
        for target, values in pairs:
            target[..., : values.shape[-1]] = values

    def _bounded(self, line: Node) -> Node:
        """The parameter vector inside its bounds. An entry that follows another holds the step up from that."""
        layout, positions = self.layout, self.positions
        lower, upper = np.where(layout.follows, 0, layout.lower)[positions], layout.upper[positions]
        limits = np.isfinite(lower).astype(int) + np.isfinite(upper)
        fixed = np.flatnonzero(~np.isnan(layout.fixed))
        constants = Unit("constants", len(fixed))
        parts = [(data(layout.fixed[fixed], constants), Route(constants, fixed))] if len(fixed) else []
        for count in np.unique(limits):
            places = np.flatnonzero(limits == count)
            unit = Unit("bounded", len(places))
            value, knee = (take(source, Route(unit, places)) for source in (line, self._knee))
            if count:
                low, high = lower[places], upper[places]
                value, log_slope = _between(value, low, high) if count == 2 else _beyond(value, low, high, knee)
                self.log_jacobian += total(log_slope, unit)
            parts.append((value, Route(unit, positions[places])))
        return collect(parts, Unit("parameters", len(layout.fixed)))

    def _sheared(self, vector: Node, shear: Shear) -> Node:
        if not shear.amounts:
            return vector
        log_jacobian, *amounts = lowered([shear.log_jacobian, *(amount for _, amount in shear.amounts)], vector)
        self.log_jacobian += log_jacobian
        routes = [Route(amount.unit, positions) for positions, amount in shear.amounts]  # a scalar has one position
        return vector + collect(zip(amounts, routes, strict=True), vector.unit)


def _completion(layout: PriorLayout) -> Shear:
    """Fills in the entries that follow from others, or must exceed the one before."""
    amounts = dict(layout.unusual.derived)
    for position in np.flatnonzero(layout.follows).tolist():
        amounts[position] = amounts.get(position - 1, ZERO) + ParameterEntry(position - 1)
    return Shear([(np.array([position]), amount) for position, amount in amounts.items()])


def _beyond(line: Node, lower: np.ndarray, upper: np.ndarray, knee: Node) -> tuple[Node, Node]:
    """Values on one side of a bound, and their log derivatives up to a constant."""
    is_above, is_bent, softplus = np.isfinite(lower), step("lt", knee, np.inf), step("softplus", line)
    bound, sign = (known(data(values, line.unit)) for values in (np.where(is_above, lower, upper), 2 * is_above - 1))
    distance = step("switch", is_bent, knee * softplus, step("exp", line))
    return bound + sign * distance, line - is_bent * softplus


def _between(line: Node, lower: np.ndarray, upper: np.ndarray) -> tuple[Node, Node]:
    start, length = (known(data(values, line.unit)) for values in (lower, upper - lower))
    return start + length * step("sigmoid", line), line - 2 * step("softplus", line)
