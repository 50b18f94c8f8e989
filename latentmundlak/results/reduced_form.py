"""A series' equations as arrays, and what follows from them. The last two axes of each are the state's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentmundlak.expression.nodes import Node
from latentmundlak.graph.series.equations import Equations


@dataclass(frozen=True)
class ReducedForm:
    lags: np.ndarray
    same_time: np.ndarray
    noise: np.ndarray
    horizon: int

    @classmethod
    def of(cls, equations: Equations, evaluate: Callable[[list[Node]], np.ndarray]) -> ReducedForm:
        """`evaluate` gives an array for each node, along its first axis."""
        values = np.moveaxis(evaluate(equations.coefficients), 0, -1)
        matrices = values.reshape(*values.shape[:-1], 3, equations.size, equations.size)
        lags, same_time, noise = np.moveaxis(matrices, -3, 0)
        return cls(lags, same_time, noise, equations.series.horizon)

    @cached_property
    def _reach(self) -> np.ndarray:
        return np.linalg.inv(np.eye(self.lags.shape[-1]) - self.same_time)

    @cached_property
    def decay(self) -> np.ndarray:
        return np.asarray(self._reach @ self.lags)

    @cached_property
    def is_stable(self) -> np.ndarray:
        return np.asarray(np.abs(np.linalg.eigvals(self.decay)).max(axis=-1) < 1)

    @cached_property
    def covariance(self) -> np.ndarray:
        """The stationary one, as the model has it: after so many steps that a stable series has settled."""
        decay, total = self.decay, self._reach @ self.noise @ self._reach.mT
        for _ in range(self.horizon):
            decay, total = decay @ decay, total + decay @ total @ decay.mT
            decay /= np.maximum(np.abs(np.linalg.trace(decay)) / decay.shape[-1], 1)[..., None, None]
        return np.asarray(total)

    def autocovariances(self, place: int, count: int) -> list[np.ndarray]:
        """Of one entry of the state, from zero steps apart."""
        found = [self.covariance[..., place : place + 1]]
        while len(found) < count:
            found.append(self.decay @ found[-1])
        return [column[..., place, 0] for column in found]
