"""Where a vector autoregression goes in a number of steps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latentmundlak.expression.nodes import ONE, ZERO, Node, Unit, add_all, apply, indicator
from latentmundlak.graph.series.matrices import Matrix, diagonal, inner, product, sandwich, transposed


@dataclass(frozen=True)
class Transition:
    """The state becomes `decay` times itself, plus a normal with the covariance `noise`."""

    decay: Matrix
    noise: Matrix

    @classmethod
    def of_equations(cls, lagged: Matrix, same_time: Matrix, noise: Matrix) -> Transition:
        """Each variable has `same_time` coefficients on earlier ones only."""
        reach = diagonal([ONE] * len(lagged))
        for i, row in enumerate(same_time):
            reach[i] = [own + inner(row[:i], column) for own, column in zip(reach[i], transposed(reach), strict=True)]
        return cls(product(reach, lagged), sandwich(reach, noise))

    def then(self, later: Transition) -> Transition:
        return Transition(product(later.decay, self.decay), later.spread(self.noise))

    def spread(self, covariance: Matrix) -> Matrix:
        """What becomes of a state's covariance."""
        return sandwich(self.decay, covariance, self.noise)

    def settled(self, doublings: int) -> Matrix:
        """The stationary covariance. An explosive series has none: its powers are held to a stable one's trace."""
        twice = self.then(self)
        if doublings == 1:
            return twice.noise
        trace = add_all(row[i] for i, row in enumerate(twice.decay))
        share = 1 / apply("maximum", apply("abs", trace) / len(twice.decay), 1)
        return Transition([[share * entry for entry in row] for row in twice.decay], twice.noise).settled(doublings - 1)

    def repeated(self, steps: np.ndarray, unit: Unit) -> Transition:
        """So many times for each element, by the numbers' binary digits."""
        total, power = self._where(ZERO), self
        for digit in range(int(steps.max()).bit_length()):
            total, power = total.then(power._where(indicator(steps >> digit & 1 > 0, unit))), power.then(power)
        return total

    def _where(self, mask: Node) -> Transition:
        """Elsewhere the state stays as it is."""
        decay = [
            [mask * entry + (1 - mask) * (ONE if i == j else ZERO) for j, entry in enumerate(row)]
            for i, row in enumerate(self.decay)
        ]
        return Transition(decay, [[mask * entry for entry in row] for row in self.noise])
