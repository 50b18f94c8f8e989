"""Totals of a sample in which an element of a unit stands for several of the population."""

import numpy as np

from latentmundlak.expression.algebra import group_sum
from latentmundlak.expression.nodes import Node, Unit, data, spread


def weights_between(source: Unit, target: Unit | None) -> np.ndarray | None:
    """How much each element of `source` counts in its element of `target`: the weights of the levels on the way."""
    passed = [unit for unit in (source, *source.parents) if target is None or not target.is_within(unit)]
    factors = [spread(unit.weights, unit, source) for unit in passed if unit.weights is not None]
    return np.prod(factors, axis=0) if factors else None


def weighted_sum(node: Node, source: Unit, target: Unit | None) -> Node:
    """`group_sum` for the terms of a log density."""
    weights = weights_between(source, target)
    return group_sum(node if weights is None else data(weights, source) * node, source, target)


def is_weighted(unit: Unit) -> bool:
    """An unknown on such a unit must be integrated out before the weight applies, so it cannot be sampled."""
    return weights_between(unit, None) is not None
