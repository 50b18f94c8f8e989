"""A posterior in the sampler's coordinates."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from latentmundlak.collapse.centring import partly_centred
from latentmundlak.collapse.density import Density
from latentmundlak.errors import ModelError
from latentmundlak.expression.evaluator.routes import Route, collect, take, total
from latentmundlak.expression.nodes import Node, StandardNormal, Unit, leaves
from latentmundlak.sampling.coordinates import Chart, Coordinates
from latentmundlak.sampling.lowering import lowered
from latentmundlak.sampling.priors import PriorLayout, log_prior
from latentmundlak.sampling.program import Program, new_point


class Target:
    """A point holds the free parameters, the partly centred normals and then the other normals."""

    def __init__(self, density: Density, layout: PriorLayout, coordinates: Coordinates, centres: bool) -> None:
        self.density, self.layout = density, layout
        likelihood, self.centred = partly_centred(density) if centres else (density.total(), {})
        self.positions, self.normals = np.flatnonzero(np.isnan(layout.fixed)), _spans(likelihood, self.centred)
        self.free, self.normal_count = len(self.positions), sum(s.stop - s.start for s in self.normals.values())
        self.size, self.tracking = self.free + self.normal_count, sum(normal.home.size for normal in self.centred)
        if not self.size:
            raise ModelError("Every parameter is constant, so there is nothing to sample.")
        point = new_point(self.size)
        with np.errstate(all="ignore"):
            self._chart = Chart(point, layout, coordinates)
            self.program = self._program(point, likelihood)
        self._probe = self._standard_probe()
        if coordinates.tracks.shape[1] != self.tracking:
            coordinates = replace(coordinates, tracks=np.zeros((self.free + 1, self.tracking)))
        self.use(coordinates)

    def _program(self, point: Node, likelihood: Node) -> Program:
        vector, count = self._chart.vector, len(self.layout.fixed)
        density = self._chart.log_jacobian - 0.5 * self._chart.restraint + log_prior(self.layout, vector)
        draw, normals = [(vector, Route(vector.unit, np.arange(count)))], dict[Node, Node]()
        for normal, span in self.normals.items():
            active, places = normal.active, np.arange(span.start, span.stop)
            unit = normal.home if active is None else Unit("active", len(places))
            value = take(point, Route(unit, self.free + places))
            value = self._chart.tracked(value, span) if normal in self.centred else value
            density -= 0.5 * total(value * value, unit)
            draw.append((value, Route(unit, count + places)))
            normals[normal] = (
                value if active is None else collect([(value, Route(unit, np.flatnonzero(active)))], normal.home)
            )
        return Program(point, density + lowered([likelihood], vector, normals)[0], draw, count, self.normal_count)

    @property
    def is_standard(self) -> bool:
        """Whether the posterior of every sampled normal is close to a standard normal."""
        return self.density.standardised.union(self.centred).issuperset(self.normals)

    def _standard_probe(self) -> np.ndarray:
        """The outer node of the three-point Gauss-Hermite rule, with arbitrary signs, for the standardised normals."""
        probe = np.zeros(self.normal_count)
        for normal in filter(self.density.standardised.__contains__, self.normals):
            probe[self.normals[normal]] = np.sqrt(3)
        return np.concatenate([np.zeros(self.free), probe * np.random.default_rng(0).choice([-1, 1], len(probe))])

    def marginal(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient at a short point, roughly averaged over the standardised normals."""
        value, gradient = self(point)
        if not self._probe.any():
            return value, gradient
        padded = np.concatenate([point, np.zeros(self.size - len(point))])
        (above, up), (below, down) = (self(padded + side * self._probe) for side in (1, -1))
        return (4 * value + above + below) / 6, (4 * gradient + (up + down)[: len(point)]) / 6

    def use(self, coordinates: Coordinates) -> None:
        self.coordinates = coordinates
        self._chart.use(coordinates)

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient. A short point leaves the normals at zero."""
        return self.program(point)

    def parameters(self, point: np.ndarray) -> np.ndarray:
        """The parameter vector at a point."""
        return self.program.draw(point)


def _spans(likelihood: Node, first: Container[Node]) -> dict[StandardNormal, slice]:
    """Where each normal's active elements lie among those of all."""
    spans, start = {}, 0
    for normal in sorted(leaves([likelihood], StandardNormal), key=lambda normal: normal not in first):
        count = normal.home.size if normal.active is None else int(normal.active.sum())
        spans[normal], start = slice(start, start + count), start + count
    return spans
