"""A posterior in the sampler's coordinates."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from latentmundlak.collapse.centring import partly_centred
from latentmundlak.collapse.density import Density
from latentmundlak.collapse.quadrature import integrated
from latentmundlak.errors import ModelError
from latentmundlak.expression.blocks import evaluate_in_blocks
from latentmundlak.expression.evaluator.batches import Batches
from latentmundlak.expression.evaluator.routes import Route, collect, single, take, total
from latentmundlak.expression.nodes import Node, StandardNormal, Unit, leaves
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.sampling.coordinates import Chart, Coordinates
from latentmundlak.sampling.draws import Integrals, RawDraws
from latentmundlak.sampling.lowering import lowered
from latentmundlak.sampling.priors import PriorLayout, log_prior
from latentmundlak.sampling.program import Program, new_point, with_gradient


class Target:
    """A point holds the free parameters, the partly centred normals and then the other normals.

    The normals on the units in `integrals` are not in it: each is integrated out with so many `nodes`.
    """

    def __init__(
        self, density: Density, layout: PriorLayout, coordinates: Coordinates, centres: bool,
        integrals: Sequence[Unit] = (), nodes: int = 0,
    ) -> None:  # fmt: skip
        self.density, self.layout, self.integrals, self.nodes = density, layout, integrals, nodes
        likelihood = integrated(density, integrals, nodes).total()
        likelihood, self.centred = partly_centred(density, likelihood) if centres else (likelihood, {})
        self.positions, self.normals = np.flatnonzero(np.isnan(layout.fixed)), _spans(likelihood, self.centred)
        self.free, self.normal_count = len(self.positions), sum(s.stop - s.start for s in self.normals.values())
        self.size, self.tracking = self.free + self.normal_count, sum(normal.home.size for normal in self.centred)
        if not self.size:
            raise ModelError("Every parameter is constant, so there is nothing to sample.")
        point = self._point = new_point(self.size)
        with np.errstate(all="ignore"):
            self._chart = Chart(point, layout, coordinates)
            self._log_density, self._draw = self._expressions(point, likelihood)
        self._probe = self._standard_probe()
        if coordinates.tracks.shape[1] != self.tracking:
            coordinates = replace(coordinates, tracks=np.zeros((self.free + 1, self.tracking)))
        self.use(coordinates)

    def _expressions(self, point: Node, likelihood: Node) -> tuple[Node, list[tuple[Node, Route]]]:
        """The log density, and the parts of a draw: the parameter vector and the normals."""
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
        return density + lowered([likelihood], vector, normals)[0], draw

    def integrating(self, units: Sequence[Unit], nodes: int) -> "Target":
        return Target(self.density, self.layout, self.coordinates, True, units, nodes)

    @cached_property
    def program(self) -> Program:
        return Program(self._point, self._log_density, self._draw, len(self.layout.fixed), self.normal_count)

    @cached_property
    def values(self) -> Batches:
        """The log density at many points."""
        return Batches(collect([(self._log_density, single(0))], Unit("value", 1)), self._point, self._swept)

    @cached_property
    def gradients(self) -> Batches:
        """The gradient, and below it the log density, at many points."""
        return Batches(with_gradient(self._point, self._log_density), self._point, self._swept)

    @cached_property
    def draws(self) -> Batches:
        """The parameter vector, and below it the normals, at many points."""
        return Batches(collect(self._draw, Unit("draw", len(self.layout.fixed) + self.normal_count)), self._point)

    @property
    def _swept(self) -> Unit | None:
        """The largest grouping that was integrated out, in either way."""
        homes = {node.home for change in self.density.changes for node in change if isinstance(node, StandardNormal)}
        groupings = [unit for unit in homes if unit in unit.relatives[1:]]
        return max(groupings, key=lambda unit: (unit.fineness, unit.name), default=None)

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

    def raw_draws(
        self, table: ParameterTable, vector: np.ndarray, values: np.ndarray, statistics: dict[str, np.ndarray],
        attrs: dict[str, Any], lattice: int,
    ) -> RawDraws:  # fmt: skip
        """From the two parts of some draws, and a sampler's statistics by chain and draw."""
        normals = {normal.name: values[span] for normal, span in self.normals.items()}
        for normal, value in self.centred.items():
            own = normals[normal.name]
            own[:] = evaluate_in_blocks([value], normal.home, vector, lambda node, at: normals[node.name][at])[0]
        chains, draws = statistics["lp"].shape
        variables = {name: (("chain", "draw"), own) for name, own in statistics.items()}
        groups = {"sample_stats": xr.Dataset(variables, {"chain": np.arange(chains), "draw": np.arange(draws)}, attrs)}
        unusual, integrals = self.layout.unusual.variables(vector, chains), Integrals(tuple(self.integrals), lattice)
        return RawDraws(chains, vector[: table.size], self.density, normals, unusual, groups, attrs, None, integrals)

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
