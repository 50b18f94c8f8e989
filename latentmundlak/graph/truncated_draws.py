"""Draws of a response inside its bounds, however little probability lies there."""

from collections.abc import Callable

import numpy as np

from latentmundlak.design.measured.limits import Range, support_of
from latentmundlak.expression.nodes import Given, Node, Unit
from latentmundlak.expression.numeric import Evaluator
from latentmundlak.graph.families import Distribution, random_function
from latentmundlak.graph.tails import Law

_TRIES = 8  # of drawing again, before the remaining values are found by inversion
_SIGN = np.int64(np.iinfo(np.int64).min)


class BoundedDraws:
    """Takes flat vectors of the distribution's arguments, as `random_function` does, then the bounds' two."""

    def __init__(self, distribution: Distribution, count: int, seed: int) -> None:
        self.distribution, self.draw = distribution, random_function(distribution, count, seed)
        self.generator = np.random.default_rng([seed, 1])

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        arguments, bounds = inputs[:-2], Range(*inputs[-2:])
        if self.distribution.coding.has_own_density:
            return self.distribution.own_draws(list(arguments), bounds, self.generator)
        drawn = self.draw(*arguments)
        outside = np.flatnonzero(~bounds.holds(drawn))
        for _ in range(_TRIES):
            if len(outside):
                drawn[outside] = self.draw(*(values[outside] for values in arguments))
                outside = outside[~bounds[outside].holds(drawn[outside])]
        if len(outside):
            drawn[outside] = self._inverted([values[outside] for values in arguments], bounds[outside])
        return drawn

    def _inverted(self, arguments: list[np.ndarray], bounds: Range) -> np.ndarray:
        coding = self.distribution.coding
        support = support_of(coding, arguments[-1])
        limits, allowed = bounds.open_at(support), bounds & support
        uniform, result = self.generator.random(len(bounds.low)), np.empty(len(bounds.low))
        has_low = np.isfinite(limits.low)
        at_low = np.where(has_low, self._tail("below", arguments)(limits.low), -np.inf)
        # Each value is sought through the tail that its range lies in, where probabilities keep their digits.
        for side, rows in (("above", at_low > np.log(0.5)), ("below", ~(at_low > np.log(0.5)))):
            if rows.any():
                tail, own = self._tail(side, [values[rows] for values in arguments]), limits[rows]
                at_ends = (0.0, -np.inf) if side == "above" else (-np.inf, 0.0)
                low = np.where(np.isfinite(own.low), tail(own.low), at_ends[0])
                high = np.where(np.isfinite(own.high), tail(own.high), at_ends[1])
                target = np.logaddexp(np.log1p(-uniform[rows]) + low, np.log(uniform[rows]) + high)
                result[rows] = _first_past(tail, target, side == "below", allowed[rows], coding.is_discrete)
        return result

    def _tail(self, side: str, arguments: list[np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
        unit, names = Unit("draws", len(arguments[0])), list(self.distribution.widths)
        nodes = [Given(str(index), unit) for index in range(len(arguments))]
        law = Law(self.distribution.coding, dict(zip(names, nodes, strict=False)), unit, tuple(nodes[len(names) + 1 :]))
        root = law.tail(side, nodes[len(names)])

        def evaluated(values: np.ndarray) -> np.ndarray:
            known: dict[Node, np.ndarray] = dict(zip(nodes, arguments, strict=True)) | {nodes[len(names)]: values}
            return Evaluator(np.empty((0, 1)), lambda node, index: known[node][:, None])([root])[0][:, 0]

        return evaluated


def _first_past(
    tail: Callable[[np.ndarray], np.ndarray], target: np.ndarray, is_rising: bool, allowed: Range, is_whole: bool
) -> np.ndarray:
    """The smallest allowed value at which a tail reaches the target. Halving a float's bits needs no scale."""
    largest = 2.0**53 if is_whole else 1e150
    low, high = (np.clip(end, -largest, largest) for end in (allowed.low, allowed.high))
    low, high = (end.astype(np.int64) if is_whole else _mirrored(end.view(np.int64)) for end in (low, high))

    def value(ranks: np.ndarray) -> np.ndarray:
        return ranks.astype(float) if is_whole else _mirrored(ranks).view(float)

    while (is_open := low + 1 < high).any():
        middle = np.where(is_open, (low >> 1) + (high >> 1) + (low & high & 1), high)
        found = tail(value(middle))
        is_short = is_open & (found < target if is_rising else found > target)
        low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
    return value(high)


def _mirrored(bits: np.ndarray) -> np.ndarray:
    """Between a float's bits and its rank among the floats, in either direction."""
    return np.where(bits < 0, _SIGN - bits, bits)
