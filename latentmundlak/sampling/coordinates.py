"""From the sampler's coordinates, which are unbounded, centred and close to unit covariance, to the parameters."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from latentmundlak.graph.expression import ZERO, Node, Unit, data, parameter
from latentmundlak.sampling.couplings import Coupling, coupled
from latentmundlak.sampling.evaluator.routes import Route, collect, in_lanes, known, setting, single, step, take, total
from latentmundlak.sampling.lowering import Lowering
from latentmundlak.sampling.priors import PriorLayout


@dataclass(frozen=True)
class Coordinates:
    """A sampled parameter is a bounded function of centre + scale * (matrix @ point), before any couplings."""

    centre: np.ndarray
    scale: np.ndarray
    knee: np.ndarray  # where a positive parameter turns from logarithmic to linear; infinite if it never does
    matrix: np.ndarray  # lower triangular; empty if there are too many parameters
    couplings: list[Coupling]
    # A column per partly centred normal: how its centre moves with each parameter, and then that centre.
    tracks: np.ndarray

    def moved(self, point: np.ndarray) -> Coordinates:
        """With the origin at a point, which holds the parameters and the partly centred normals."""
        own, normals = np.split(point, [len(self.centre)])
        shift, slopes = self.scale * (self.matrix @ own if self.matrix.size else own), self.tracks[:-1]
        tracks = np.vstack([slopes, self.tracks[-1] + shift @ slopes + normals])
        return replace(self, centre=self.centre + shift, tracks=tracks)

    def tracking(self, slopes: np.ndarray) -> Coordinates:
        """With the partly centred normals moving further, by a row of `slopes` for each step of the point."""
        slopes = linalg.solve_triangular(self.matrix, slopes, trans="T", lower=True) if self.matrix.size else slopes
        return replace(self, tracks=np.vstack([self.tracks[:-1] + slopes / self.scale[:, None], self.tracks[-1]]))


class Chart:
    """The map as expressions of the point. `use` changes its numbers, and keeps the expressions."""

    def __init__(self, point: Node, layout: PriorLayout, coordinates: Coordinates) -> None:
        self.layout, self.positions = layout, np.flatnonzero(np.isnan(layout.fixed))
        count, self.log_jacobian = len(self.positions), ZERO
        free, self._places = Unit("free", count), np.arange(count)
        self._centre, self._scale, self._knee = setting(free), setting(free), setting(free)
        self._matrix = in_lanes(coordinates.matrix) if coordinates.matrix.size else None
        self._shift = self._scale * take(point, Route(free, self._places, self._matrix)) if count else ZERO
        self._tracks: list[tuple[slice, np.ndarray, Node]] = []
        self.vector = self._coupled(self._bounded(self._centre + self._shift), coordinates.couplings)

    def tracked(self, normal: Node, columns: slice) -> Node:
        """A partly centred normal, moved to the centre that these columns of the tracks give it."""
        slopes, centre = in_lanes(np.zeros((len(self.positions), normal.home.size))), setting(normal.home)
        self._tracks.append((columns, slopes, centre))
        return normal + centre + (take(self._shift, Route(normal.home, self._places, slopes)) if len(slopes) else ZERO)

    def use(self, coordinates: Coordinates) -> None:
        pairs = [(self._centre.payload, coordinates.centre), (self._scale.payload, coordinates.scale)]
        pairs += [(self._knee.payload, coordinates.knee)]
        pairs += [] if self._matrix is None else [(self._matrix, coordinates.matrix.T)]
        for columns, slopes, centre in self._tracks:
            pairs += [(slopes, coordinates.tracks[:-1, columns]), (centre.payload, coordinates.tracks[-1, columns])]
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

    def _coupled(self, vector: Node, couplings: list[Coupling]) -> Node:
        ordered: dict[int, Node] = {}
        for position in np.flatnonzero(self.layout.follows).tolist():
            ordered[position] = ordered.get(position - 1, parameter(position - 1)) + parameter(position)
        values, log_jacobian = coupled(couplings, ordered)
        if not values:
            return vector
        lowered, others = Lowering(vector), np.setdiff1d(np.arange(vector.home.size), list(values))
        self.log_jacobian += lowered(log_jacobian)
        rest = Route(Unit("uncoupled", len(others)), others)
        parts = [(lowered(value), single(position)) for position, value in values.items()]
        return collect([*parts, *([(take(vector, rest), rest)] if len(others) else [])], vector.unit)


def _beyond(line: Node, lower: np.ndarray, upper: np.ndarray, knee: Node) -> tuple[Node, Node]:
    """Values on one side of a bound, and their log derivatives up to a constant."""
    is_above, is_bent, softplus = np.isfinite(lower), step("lt", knee, np.inf), step("softplus", line)
    bound, sign = (known(data(values, line.unit)) for values in (np.where(is_above, lower, upper), 2 * is_above - 1))
    distance = step("switch", is_bent, knee * softplus, step("exp", line))
    return bound + sign * distance, line - is_bent * softplus


def _between(line: Node, lower: np.ndarray, upper: np.ndarray) -> tuple[Node, Node]:
    start, length = (known(data(values, line.unit)) for values in (lower, upper - lower))
    return start + length * step("sigmoid", line), line - 2 * step("softplus", line)
