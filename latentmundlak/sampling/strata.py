"""Splits a unit by its pattern of gaps. Within one pattern the masks are constants, and most operations vanish."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from latentmundlak.expression.nodes import Data, Node, Sum, Unit, leaves, walk

# Each stratum repeats the unit's instructions, so it must hold enough elements, and there must be work to save.
_MOST_STRATA, _LEAST_ELEMENTS, _LEAST_OPERATIONS = 12, 48, 30


@dataclass(frozen=True, eq=False)
class Stratum:
    whole: Unit | None
    unit: Unit | None
    elements: np.ndarray | None = None  # of the whole unit; None for all of them

    def of(self, values: np.ndarray) -> np.ndarray:
        return values if self.elements is None else values[self.elements]


def strata_of(roots: list[Node]) -> dict[Unit | None, list[Stratum]]:
    """For each unit that is worth splitting. One that others are summed into is not: its zeros are no gaps."""
    nodes, summed_into = defaultdict(list), {node.unit for node in leaves(roots, Sum)}
    for node in walk(roots):
        if node.unit is not None and node.unit not in summed_into and node.unit.size >= 8 * _LEAST_ELEMENTS:
            nodes[node.unit].append(node)
    found = {unit: _split(unit, own) for unit, own in nodes.items() if len(own) >= _LEAST_OPERATIONS}
    return {unit: strata for unit, strata in found.items() if len(strata) > 1}


def _split(unit: Unit, nodes: list[Node]) -> list[Stratum]:
    patterns = np.zeros(unit.size, dtype=np.intp)
    for node in nodes:
        if isinstance(node, Data) and not node.is_value and ((node.values == 0) | (node.values == 1)).all():
            patterns = pd.factorize(2 * patterns + (node.values == 0))[0]
    counts = np.bincount(patterns)
    common = [code for code in np.argsort(-counts, kind="stable")[:_MOST_STRATA] if counts[code] >= _LEAST_ELEMENTS]
    members = [np.flatnonzero(patterns == code) for code in common] + [np.flatnonzero(~np.isin(patterns, common))]
    return [Stratum(unit, Unit(unit.name, len(elements)), elements) for elements in members if len(elements)]
