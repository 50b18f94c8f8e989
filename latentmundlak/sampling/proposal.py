"""A distribution that is close to a nearly normal posterior, and easy to draw from. docs/sampling.md derives it.

It only decides how many proposals are accepted. The posterior is the same for any.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import interpolate, linalg, special

# Of points, which are columns: the log densities, or the gradients with the log densities below them.
type AtPoints = Callable[[np.ndarray], np.ndarray]

_PROBE = 1.5  # sds from the centre, where the gradients are taken
_MOST_ROUNDS, _LONGEST_STEP = 6, 10.0
KNOTS = np.array([-14, -10, -7, -4.5, -2.8, -1.4, 0, 1.4, 2.8, 4.5, 7, 10, 14])
_CELLS, _CELL_SCALE = 512, 3.0
LEAST_FALL = 8.0  # of the log density; what lies lower has less mass than one draw in a few thousand
_THINNEST = 0.15  # an axis's log density is at most this times t**2 below the standard normal's


class NotNormal(Exception):
    """The posterior is too far from normal. The argument says what showed it."""


@dataclass(frozen=True)
class Proposal:
    """centre + root @ bent(e), where the entries of e are independent. The parameters come first in it."""

    centre: np.ndarray
    root: np.ndarray
    # Entry by parameter: how an entry's mean moves with an earlier one's square, and its log sd with that one.
    shifts: np.ndarray
    spreads: np.ndarray
    cells: np.ndarray | None = None  # each parameter's probabilities of `_CELLS` intervals; the rest is normal

    @classmethod
    def normal(cls, centre: np.ndarray, root: np.ndarray, parameters: int) -> "Proposal":
        return cls(centre, root, *np.zeros((2, len(centre), parameters)))

    def bent(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points, and the log Jacobians."""
        own = entries[: self.shifts.shape[1]]
        log_sds = self.spreads @ own
        with np.errstate(all="ignore"):
            points = self.centre[:, None] + self.root @ (entries * np.exp(log_sds) + self.shifts @ (own**2 - 1))
        return points, log_sds.sum(axis=0)

    def draw(self, generator: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Points, and their log densities up to a constant."""
        entries = generator.standard_normal((len(self.centre), count))
        for axis, chances in enumerate(() if self.cells is None else self.cells):
            entries[axis] = _line((generator.choice(_CELLS, count, p=chances) + generator.random(count)) / _CELLS)
        points, log_jacobians = self.bent(entries)
        return points, self._log_density(entries) - log_jacobians

    def log_density(self, whitened: np.ndarray) -> np.ndarray:
        """At centre + root @ whitened."""
        own = np.zeros((self.shifts.shape[1], whitened.shape[1]))
        with np.errstate(all="ignore"):
            for axis in range(len(own)):
                own[axis] = (whitened[axis] - self.shifts[axis] @ (own**2 - 1)) / np.exp(self.spreads[axis] @ own)
            log_sds = self.spreads @ own
            entries = np.nan_to_num((whitened - self.shifts @ (own**2 - 1)) / np.exp(log_sds))
            return np.asarray(self._log_density(entries) - log_sds.sum(axis=0))

    def _log_density(self, entries: np.ndarray) -> np.ndarray:
        logs = -0.5 * entries**2
        for axis, chances in enumerate(() if self.cells is None else self.cells):
            cells = (_CELLS * (0.5 + np.arctan(entries[axis] / _CELL_SCALE) / np.pi)).astype(int)
            logs[axis] = np.log(chances[np.clip(cells, 0, _CELLS - 1)]) - _log_slope(entries[axis])
        return np.asarray(logs.sum(axis=0))


def _line(shares: np.ndarray) -> np.ndarray:
    """Maps the cells onto the whole line, so that no value is out of reach."""
    return np.asarray(_CELL_SCALE * np.tan(np.pi * (shares - 0.5)))


def _log_slope(line: np.ndarray) -> np.ndarray:
    return np.asarray(np.log1p((line / _CELL_SCALE) ** 2))


def fitted(start: Proposal, gradients: AtPoints) -> Proposal:
    """By Newton's method, on the gradient and curvature averaged over the proposal."""
    centre, root, (size, parameters) = start.centre, start.root, start.shifts.shape
    for _ in range(_MOST_ROUNDS):
        found = gradients(centre[:, None] + _PROBE * np.hstack([root, -root, np.zeros((size, 1))]))
        if not np.isfinite(found).all():
            raise NotNormal("the density vanishes near its mode")
        ahead, behind, here = np.split(root.T @ found[:-1], [size, 2 * size], axis=1)
        curvature = (behind - ahead + (behind - ahead).T) / (4 * _PROBE)
        thirds = (ahead + behind - 2 * here) / (2 * _PROBE**2)  # half the derivative in the row, twice in the column
        try:
            # Factored from the last entry up, so that its inverse keeps the order of `root`.
            upper = linalg.cholesky(curvature[::-1, ::-1], lower=True)[::-1, ::-1]
        except linalg.LinAlgError:
            raise NotNormal("the density has no single peak") from None
        change = linalg.lapack.dtrtri(upper)[0].T
        step = change.T @ (here[:, 0] + thirds.sum(axis=1))
        length, sds = np.linalg.norm(step), np.diag(change)
        centre, root = centre + root @ (change @ step) * min(1, _LONGEST_STEP / (length + 1e-12)), root @ change
        if np.abs(step).max() < 1 and np.abs(np.log(sds)).max() < 0.25 and np.abs(np.tril(change, -1)).max() < 0.25:
            thirds *= sds[:, None] * sds**2
            return Proposal(centre, root, np.tril(thirds[:, :parameters], -1), np.tril(thirds[:parameters].T, -1))
    raise NotNormal("its curvature changes too fast")


def with_axes(proposal: Proposal, values: AtPoints) -> Proposal:
    """With each parameter's entry distributed as the posterior is along it: that takes up skewness and long tails."""
    size, parameters = proposal.shifts.shape
    points, log_jacobians = proposal.bent(np.kron(np.eye(size, parameters), KNOTS))
    logs = np.nan_to_num(values(points) + log_jacobians, nan=-np.inf).reshape(parameters, len(KNOTS))
    logs = logs - logs[:, [len(KNOTS) // 2]]
    if not (logs[:, [0, -1]] < -LEAST_FALL).all():
        raise NotNormal("a parameter has a long tail")
    # A ridge that bends away from the axis would make a tail look thinner than it is.
    excess = np.maximum(logs + 0.5 * KNOTS**2, -_THINNEST * KNOTS**2)
    middles = _line((np.arange(_CELLS) + 0.5) / _CELLS)
    inside = np.clip(middles, KNOTS[0], KNOTS[-1])
    logs = interpolate.CubicSpline(KNOTS, excess, axis=1)(inside) - 0.5 * inside**2 - np.abs(middles - inside)
    return replace(proposal, cells=special.softmax(np.maximum(logs + _log_slope(middles), -30), axis=1))
