"""A vague sd drags other parameters along a curve. This straightens such ridges, and searches them for missed mass."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import CubicSpline

from latentmundlak.sampling.proposal import KNOTS, LEAST_FALL, AtPoints, NotNormal, Proposal

_STEPS_PER_KNOT = 4
_SEARCHED, _SEARCH_STEPS, _MOST_WEIGHT = np.array([-14, -9, -6, -4, -3, 3, 5, 14]), 14, 5.0


@dataclass(frozen=True)
class Ridges:
    """A point is root @ (y + a curve of each of y's first entries). A curve moves only the entries after its own."""

    root: np.ndarray  # of the leading entries; the others stay as they are
    curves: tuple[CubicSpline, ...] = ()

    def __call__(self, straight: np.ndarray) -> np.ndarray:
        bends = (curve(np.clip(own, KNOTS[0], KNOTS[-1])) for curve, own in zip(self.curves, straight, strict=False))
        bent = sum(bends, straight)
        return np.vstack([self.root @ bent[: len(self.root)], bent[len(self.root) :]])

    def pulled(self, gradients: AtPoints) -> AtPoints:
        """The gradients in y. The Jacobian is constant."""

        def along_ridges(straight: np.ndarray) -> np.ndarray:
            found = gradients(self(straight))
            found[: len(self.root)] = self.root.T @ found[: len(self.root)]
            slopes = found[:-1].copy() if self.curves else found[:-1]
            for axis, (curve, own) in enumerate(zip(self.curves, straight, strict=False)):
                found[axis] += (curve(own, 1) * slopes).sum(axis=0) * (np.abs(own) < KNOTS[-1])
            return found

        return along_ridges


def straightened(root: np.ndarray, size: int, gradients: AtPoints, count: int) -> Ridges:
    """With the highest density given each of the first `count` entries lying on that entry's axis."""
    if not count:
        return Ridges(root)
    axes, pulled = np.tile(np.arange(count), 2), Ridges(root).pulled(gradients)
    is_later, outwards = np.arange(size)[:, None] > axes, np.repeat([-1, 1], count) * np.eye(size, count)[:, axes]
    found: list[np.ndarray] = []
    start, knots = np.zeros((size, 2 * count)), KNOTS[KNOTS >= 0]
    for place, knot in enumerate(knots):
        if place > 1:
            start = found[-1] + (found[-1] - found[-2]) * (knot - knots[place - 1]) / np.diff(knots)[place - 2]
        points, _ = _climbed(start + knot * outwards, pulled, lambda slopes: slopes * is_later, _STEPS_PER_KNOT)
        found.append(start := points * is_later)
    bends = np.array(found) - found[0]
    paths = (np.concatenate([bends[:0:-1, :, axis], bends[:, :, count + axis]]).T for axis in range(count))
    return Ridges(root, tuple(CubicSpline(KNOTS, path, axis=1) for path in paths))


def check_tails(proposal: Proposal, gradients: AtPoints, quantities: np.ndarray) -> None:
    """Raises if the proposal misses mass far out in a quantity, which is a row of coefficients of the point.

    Weights cannot show what no proposal comes near, such as the neck of a funnel. So each quantity is held a few
    sds out, and the rest climbs to the highest density there.
    """
    directions = (quantities @ proposal.root).T
    directions = np.repeat(directions / np.linalg.norm(directions, axis=0), len(_SEARCHED), axis=1)
    whitened = Ridges(proposal.root).pulled(lambda offsets: gradients(proposal.centre[:, None] + offsets))
    sds, centre = np.tile(_SEARCHED, len(quantities)), np.zeros((len(directions), 1))
    points, heights = _climbed(
        directions * sds,
        whitened,
        lambda slopes: slopes - directions * (directions * slopes).sum(axis=0),
        _SEARCH_STEPS,
    )
    falls = whitened(centre)[-1] - heights
    log_weights = proposal.log_density(centre) - proposal.log_density(points) - falls
    if ((falls < LEAST_FALL) & ((np.abs(sds) == _SEARCHED[-1]) | ~(log_weights < np.log(_MOST_WEIGHT)))).any():
        raise NotNormal("a tail of the posterior bends out of the proposal's reach")


def _climbed(
    points: np.ndarray, gradients: AtPoints, allowed: Callable[[np.ndarray], np.ndarray], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each point after `count` steps uphill, and its log density. The steps are Barzilai and Borwein's."""

    def at(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            found = gradients(points)
        is_valid = np.isfinite(found).all(axis=0)
        return np.where(is_valid, found[-1], -np.inf), allowed(np.where(is_valid, found[:-1], 0))

    (heights, slopes), steps = at(points), np.full(points.shape[1], 0.8)
    for _ in range(count):
        move = steps * slopes
        reached, there = at(points + move)
        is_higher, bend = reached > heights, (move * (slopes - there)).sum(axis=0)
        steps = np.where(is_higher, np.minimum((move**2).sum(axis=0) / np.maximum(bend, 1e-12), 4), steps / 4)
        points, heights = points + is_higher * move, np.fmax(heights, reached)
        slopes = np.where(is_higher, there, slopes)
    return points, heights
