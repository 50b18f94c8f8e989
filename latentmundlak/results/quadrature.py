"""Integrates the normals that remain in a density, level by level, for many draws at once."""

import itertools
from collections.abc import Callable

import numpy as np
from scipy import special
from scipy.stats import qmc

from latentmundlak.graph.density import Density
from latentmundlak.graph.expression import Node, Unit, leaves, spread
from latentmundlak.graph.numeric import Evaluator, summed_to

# Nodes per normal, by how many share a unit. One whose posterior may be narrow or off-centre needs an even grid.
_HERMITE_NODES = {1: 15, 2: 9, 3: 6}
_GRID_NODES = {1: 61, 2: 25}
_SOBOL_NODES = 1024


def _rule(are_standard: list[bool], is_fine: bool) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and log weights for independent standard normals."""
    count = len(are_standard)
    if count not in (_HERMITE_NODES if all(are_standard) else _GRID_NODES):
        nodes = special.ndtri(qmc.Sobol(count, seed=0).random(_SOBOL_NODES))
        return nodes, np.full(len(nodes), -np.log(len(nodes)))
    axes = []
    for is_standard in are_standard:
        if is_standard:
            nodes, weights = np.polynomial.hermite_e.hermegauss(_HERMITE_NODES[count] * (1 + (is_fine and count == 1)))
        else:
            nodes = np.linspace(-5.5, 5.5, _GRID_NODES[count])
            weights = np.exp(-(nodes**2) / 2)
        axes.append(np.column_stack([nodes, np.log(weights / weights.sum())]))
    product = np.array(list(itertools.product(*axes)))
    return product[..., 0], product[..., 1].sum(axis=1)


class Quadrature:
    """The sampled normals must lie on nested units, all within `top`."""

    def __init__(self, density: Density, top: Unit, rows: Unit, pointwise: Node | None = None) -> None:
        self.top, self.rows, self.pointwise = top, rows, pointwise
        self.normals = density.sampled()
        self.levels = sorted(
            {top, *(normal.home for normal in self.normals)}, key=lambda unit: (unit.size, len(unit.parents))
        )
        parts = [part for part in density.terms() if part.unit.is_within(top)]
        if pointwise is not None:  # what no sampled normal touches cancels
            parts = [part for part in parts if set(self.normals).intersection(leaves([part.node], "effect"))]
        home = {part: [unit for unit in self.levels if part.unit.is_within(unit)][-1] for part in parts}
        self.parts = {unit: [part for part in parts if home[part] is unit] for unit in self.levels}
        self.own = {unit: [normal for normal in self.normals if normal.unit is unit] for unit in self.levels}
        is_fine = bool(pointwise and density.squares)  # without its own Gaussian row, a normal is much wider
        self.rules = {
            unit: _rule([normal in density.standardised for normal in own], is_fine)
            if own
            else (np.zeros((1, 0)), np.zeros(1))
            for unit, own in self.own.items()
        }

    def __call__(self, vector: np.ndarray, given: Callable[[Node, np.ndarray], np.ndarray]) -> np.ndarray:
        """The log integral for each element of `top` or, with `pointwise`, each row's log density given the others."""
        state: dict[Node, float] = dict.fromkeys(self.normals, 0.0)

        def supply(node: Node, index: np.ndarray) -> np.ndarray:
            if node not in state:
                return given(node, index)
            return np.full((len(index), 1), state[node]) * (
                1 if node.payload.active is None else node.payload.active[:, None]
            )

        evaluator = Evaluator(vector, supply)
        roots = [part.node for parts in self.parts.values() for part in parts]
        evaluator.remember([*roots, *filter(None, [self.pointwise])], lambda node: node not in state)
        with np.errstate(all="ignore"):
            total, without_row = self._integrate(0, evaluator, state)
        return total if self.pointwise is None else -without_row

    def _integrate(self, depth: int, evaluator: Evaluator, state: dict[Node, float]) -> tuple[np.ndarray, np.ndarray]:
        """The log integral over this level and finer ones, and its change when each row's response is left out."""
        unit, total, reduced = self.levels[depth], None, None
        for nodes, log_weight in zip(*self.rules[unit], strict=True):
            state.update(zip(self.own[unit], nodes, strict=True))
            is_last, parts = depth + 1 == len(self.levels), self.parts[unit]
            wanted = [(part.node, part.unit) for part in parts] + [(self.pointwise, self.rows)] * bool(
                is_last and self.pointwise
            )
            found = evaluator.each_on(wanted)  # type: ignore[arg-type]
            value = np.full((unit.size, evaluator.vector.shape[1]), log_weight)
            for part, values in zip(parts, found, strict=False):
                value += summed_to(values, part.unit, unit)
            if is_last:
                change = -found[-1] if self.pointwise else np.zeros(1)
            else:
                inner, change = self._integrate(depth + 1, evaluator, state)
                value += summed_to(inner, self.levels[depth + 1], unit)
            total = _log_add(total, value)
            if self.pointwise:
                reduced = _log_add(reduced, spread(value, unit, self.rows) + change)
        assert total is not None
        return total, np.zeros(1) if reduced is None else reduced - spread(total, unit, self.rows)


def _log_add(total: np.ndarray | None, value: np.ndarray) -> np.ndarray:
    value = (
        np.nan_to_num(value, copy=False, nan=-np.inf, posinf=np.inf, neginf=-np.inf) if np.isnan(value).any() else value
    )
    return value if total is None else np.logaddexp(total, value)
