"""A posterior in the sampler's coordinates: unbounded, centred and close to unit covariance."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from latentmundlak.graph.centring import partly_centred
from latentmundlak.graph.density import Density
from latentmundlak.sampling import kernels
from latentmundlak.sampling.compiler import CompiledProgram
from latentmundlak.sampling.priors import PriorLayout
from latentmundlak.sampling.program import LikelihoodProgram, PriorProgram

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_uint64] * 5)  # both take five sizes or addresses


@dataclass(frozen=True)
class Coordinates:
    """A sampled parameter is a bounded function of centre + scale * (matrix @ point), before any couplings."""

    centre: np.ndarray
    scale: np.ndarray
    knee: np.ndarray
    matrix: np.ndarray  # lower triangular; empty if there are too many parameters
    couplings: np.ndarray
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


class Target:
    """A point holds the free parameters, the partly centred normals and then the other normals."""

    def __init__(self, density: Density, layout: PriorLayout, coordinates: Coordinates, centres: bool) -> None:
        self.density, self.layout = density, layout
        total, self.centred = partly_centred(density) if centres else (density.total(), {})
        self.program = LikelihoodProgram(total, len(layout.fixed), first=self.centred)
        self.compiled, self.priors = CompiledProgram(self.program), CompiledProgram(PriorProgram(layout.vectors))
        self.positions = np.flatnonzero(np.isnan(layout.fixed))
        self.free, self.normal_count = len(self.positions), self.program.size - len(layout.fixed)
        self.tracking = sum(normal.home.size for normal in self.centred)
        self.size, self.stored = self.free + self.normal_count, len(layout.fixed) + (self.normal_count + 1) // 2
        self._point, self._gradient, self._result = np.zeros(self.size), np.zeros(self.size), np.zeros(1)
        self._addresses = [array.ctypes.data for array in (self._point, self._gradient, self._result)]
        self._log_density, self._store_draw = (_KERNEL(k().address) for k in (kernels.log_density, kernels.store_draw))
        self._probe = self._standard_probe()
        if coordinates.tracks.shape[1] != self.tracking:
            coordinates = replace(coordinates, tracks=np.zeros((self.free + 1, self.tracking)))
        self.use(coordinates)

    @property
    def is_standard(self) -> bool:
        """Whether the posterior of every sampled normal is close to a standard normal."""
        return self.density.standardised.union(self.centred).issuperset(self.program.normals)

    @property
    def numbers_read(self) -> int:
        """By one gradient: a measure of its cost that, unlike the clock, is the same in every run."""
        return sum(array.size for array in (*self.compiled.arrays, *self._arrays))

    def _standard_probe(self) -> np.ndarray:
        """The outer node of the three-point Gauss-Hermite rule, with arbitrary signs, for the standardised normals."""
        probe = np.zeros(self.program.size + 1)
        for normal in self.density.standardised.intersection(self.program.normals):
            probe[self.program.normals[normal]] = np.sqrt(3)
        signed = probe[len(self.layout.fixed) : -1] * np.random.default_rng(0).choice([-1, 1], self.normal_count)
        return np.concatenate([np.zeros(self.free), signed])

    def marginal(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient at a short point, roughly averaged over the standardised normals."""
        value, gradient = self(point)
        if not self._probe.any():
            return value, gradient
        padded = np.concatenate([point, np.zeros(self.size - len(point))])
        (above, up), (below, down) = (self(padded + side * self._probe) for side in (1, -1))
        return (4 * value + above + below) / 6, (4 * gradient + (up + down)[: len(point)]) / 6

    def use(self, coordinates: Coordinates) -> None:
        self.coordinates, layout, free = coordinates, self.layout, self.positions
        limits = [layout.lower[free], layout.upper[free], coordinates.knee, layout.follows[free]]
        bounds = np.array([coordinates.centre, coordinates.scale, *limits])
        floats = (bounds, coordinates.matrix, layout.fixed, coordinates.couplings, coordinates.tracks)
        # The table holds addresses, so the arrays must live as long as it does.
        self._arrays = [free.astype(np.int64), *map(np.ascontiguousarray, floats)]
        counts = [self.free, len(layout.fixed), len(coordinates.matrix), len(coordinates.couplings), self.tracking]
        addresses = [array.ctypes.data for array in self._arrays]
        self.table = np.array([*self.compiled.addresses, *self.priors.addresses, *counts, *addresses], dtype=np.int64)
        self._table_address = self.table.ctypes.data

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient. A short point leaves the normals at zero."""
        self._point[: len(point)], self._point[len(point) :] = point, 0
        is_invalid = self._log_density(self.size, *self._addresses, self._table_address)
        return (-np.inf, np.zeros(len(point))) if is_invalid else (self._result[0], self._gradient[: len(point)].copy())

    def parameters(self, point: np.ndarray) -> np.ndarray:
        """The parameter vector at a point."""
        self._point[: len(point)], draw = point, np.zeros(self.stored)
        self._store_draw(self.size, self.stored, self._addresses[0], draw.ctypes.data, self._table_address)
        return draw[: len(self.layout.fixed)]
