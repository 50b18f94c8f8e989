"""Integrates the normals that remain in a density, level by level, for many draws at once."""

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import special, stats
from scipy.stats import qmc

from latentmundlak.collapse.density import Density
from latentmundlak.collapse.quadrature import mask_of
from latentmundlak.collapse.row_sums import summed_sparingly
from latentmundlak.expression.algebra import depending_on, replayed
from latentmundlak.expression.blocks import over_draws, select
from latentmundlak.expression.nodes import (
    ZERO,
    Node,
    StandardNormal,
    Sum,
    Unit,
    add_all,
    apply,
    constant,
    leaves,
    spread,
    walk,
)
from latentmundlak.expression.numeric import Evaluator, Supply, summed_to
from latentmundlak.expression.weighting import weighted_sum, weights_between
from latentmundlak.sampling.lowering import missing_operation
from latentmundlak.sampling.on_machine import evaluate_on_machine
from latentmundlak.support.sums import summing_matrix

# By how many normals share a unit: the step of the stretched grid, and the nodes of the other rules.
_STEPS = {1: 0.25, 2: 0.4, 3: 0.55}
_HERMITE_NODES = {1: 7, 2: 7, 3: 5}
_ROUGH_NODES = 3
_EVEN_NODES = {1: 61, 2: 25}
_SOBOL_NODES = 1024
# A row's log likelihood is added and then taken out again, so it must not swamp the digits of the others.
_FLOOR = -1e7
# Rows times draws that repay the machine's set-up, and the nodes that it can still be written out for.
_LEAST_FOR_MACHINE, _MOST_MACHINE_NODES = 500_000, 250

# A `Supply` for a slice of the draws.
type ByDraws = Callable[[Any, np.ndarray, slice], np.ndarray]


def _rule(are_standard: list[bool], width: float | None, is_rough: bool) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and log weights for independent standard normals.

    A standardised normal gets a grid that is dense near zero and reaches far enough for an integrand
    `width` times as wide. Any other may be narrow or off-centre, and gets an even grid. Without
    a width, standardised normals get a short Gauss-Hermite rule.
    """
    count = len(are_standard)
    if count not in (_STEPS if all(are_standard) else _EVEN_NODES):
        nodes = special.ndtri(qmc.Sobol(count, seed=0).random(_SOBOL_NODES))
        return nodes, np.full(len(nodes), -np.log(len(nodes)))
    axes = []
    for is_standard in are_standard:
        if is_standard and width is None:
            nodes, weights = np.polynomial.hermite_e.hermegauss(_ROUGH_NODES if is_rough else _HERMITE_NODES[count])
            spacing = weights / weights.sum() / stats.norm.pdf(nodes)
        elif is_standard and width is not None:
            reach = np.ceil(np.arcsinh(2 * max(width, 2)) / _STEPS[count])
            line = np.arange(-reach, reach + 1) * _STEPS[count]
            nodes, spacing = 3 * np.sinh(line), 3 * np.cosh(line) * _STEPS[count]
        else:
            nodes, spacing = np.linspace(-5.5, 5.5, _EVEN_NODES[count], retstep=True)
        axes.append(np.column_stack([nodes, stats.norm.logpdf(nodes) + np.log(spacing)]))
    product = np.array(list(itertools.product(*axes)))
    return product[..., 0], product[..., 1].sum(axis=1)


class Quadrature:
    """The sampled normals must lie on nested units, all within `top`. A rough rule serves to screen."""

    def __init__(
        self,
        density: Density,
        top: Unit,
        rows: Unit,
        pointwise: Node | None = None,
        width: float = 1,
        is_rough: bool = False,
    ) -> None:
        self.top, self.rows, self.pointwise = top, rows, pointwise
        self.normals = density.sampled()
        self.floor = _FLOOR if any(part.owner and part.node is pointwise for part in density.parts) else -np.inf
        self.levels = sorted({top, *(normal.home for normal in self.normals)}, key=lambda unit: unit.fineness)
        parts = [part for part in density.terms() if part.unit.is_within(top)]
        if pointwise is not None:  # what no sampled normal touches cancels
            parts = [part for part in parts if set(self.normals).intersection(leaves([part.node], StandardNormal))]
        home = {part: [unit for unit in self.levels if part.unit.is_within(unit)][-1] for part in parts}
        self.parts = {unit: [part for part in parts if home[part] is unit] for unit in self.levels}
        self.own = {unit: [normal for normal in self.normals if normal.unit is unit] for unit in self.levels}
        reach = None if is_rough or (pointwise is None and len(self.normals) > 1) else width
        self.rules = {
            unit: _rule([normal in density.standardised for normal in own], reach, is_rough)
            if own
            else (np.zeros((1, 0)), np.zeros(1))
            for unit, own in self.own.items()
        }

    @property
    def node_count(self) -> int:
        return math.prod(len(weights) for _, weights in self.rules.values())

    def selection(self, index: np.ndarray) -> dict[Unit, np.ndarray]:
        """What the integrals of these elements of `top` need of each unit."""
        parts = [part for parts in self.parts.values() for part in parts]
        return select(
            [Sum(part.node, part.unit, self.top) if part.unit is not self.top else part.node for part in parts],
            self.top,
            index,
        )

    def over_draws(self, vector: np.ndarray, given: ByDraws, index: np.ndarray | None = None) -> np.ndarray:
        """The same for many draws, on all cores, and for the sorted `index` of `top` or all of it."""
        unit = self.top if self.pointwise is None else self.rows
        size, draws = unit.size if index is None else len(index), vector.shape[1]
        rows, roots = self.rows.size * size // unit.size, [part.node for own in self.parts.values() for part in own]
        is_heavy = rows * draws > _LEAST_FOR_MACHINE and 1 < self.node_count <= _MOST_MACHINE_NODES
        if is_heavy and not missing_operation([*roots, self.pointwise or ZERO]):
            total, without_row = self._expression(0, {})
            root, chosen = (
                total if self.pointwise is None else -without_row,
                np.arange(size) if index is None else index,
            )
            return evaluate_on_machine([root], unit, vector, lambda node, at: given(node, at, slice(None)), chosen)[0]
        selection = None if index is None else self.selection(index)
        return over_draws(
            lambda own: self(vector[:, own], lambda node, at: given(node, at, own), selection), size, draws, rows
        )

    def _expression(self, depth: int, state: dict[Node, Node]) -> tuple[Node, Node]:
        """What `_integrate` computes."""
        unit, own, values, changes = self.levels[depth], self.own[self.levels[depth]], [], []
        sums = (
            summed_sparingly(part, own) if own else weighted_sum(part.node, part.unit, unit)
            for part in self.parts[unit]
        )
        joint, pointwise = (
            depending_on([node], self.normals) or [node] for node in (add_all(sums), self.pointwise or ZERO)
        )
        for nodes, log_weight in zip(*self.rules[unit], strict=True):
            state = state | {normal: float(z) * mask_of(normal) for normal, z in zip(own, nodes, strict=True)}
            value = replayed(joint, state) + float(log_weight)
            if depth + 1 == len(self.levels):
                change = -replayed(pointwise, state)
            else:
                inner, change = self._expression(depth + 1, state)
                value += weighted_sum(inner, self.levels[depth + 1], unit)
            values.append(value)
            changes.append(value + change)
        total = _log_total(values)
        return total, ZERO if self.pointwise is None else _log_total(changes) - total

    def __call__(
        self, vector: np.ndarray, given: Supply, selection: dict[Unit, np.ndarray] | None = None
    ) -> np.ndarray:
        """The log integral for each element of `top` or, with `pointwise`, each row's log density given the others."""
        state: dict[Node, float] = dict.fromkeys(self.normals, 0.0)

        def supply(node: StandardNormal, index: np.ndarray) -> np.ndarray:
            if node not in state:
                return given(node, index)
            return np.full((len(index), 1), state[node]) * (1 if node.active is None else node.active[index, None])

        evaluator = Evaluator(vector, supply, selection)
        roots = [part.node for parts in self.parts.values() for part in parts]
        if selection:  # a total over all groups must not be cut down to the selected ones
            scalars = [node for node in walk(roots, lambda node: node.unit is not None) if node.unit is None]
            evaluator.known.update(zip(scalars, Evaluator(vector, supply)(scalars), strict=True))
        if state or self.pointwise:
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
            value = np.full((len(evaluator.index(unit)), evaluator.vector.shape[1]), log_weight)
            for part, values in zip(parts, found, strict=False):
                value += _summed(evaluator, np.fmax(values, _FLOOR) if part.owner else values, part.unit, unit)
            if is_last:
                change = -np.fmax(found[-1], self.floor) if self.pointwise else np.zeros(1)
            else:
                inner, change = self._integrate(depth + 1, evaluator, state)
                value += _summed(evaluator, inner, self.levels[depth + 1], unit)
            total = _log_add(total, value)
            if self.pointwise:
                reduced = _log_add(reduced, spread(value, unit, self.rows) + change)
        assert total is not None
        return total, np.zeros(1) if reduced is None else reduced - spread(total, unit, self.rows)


def _log_total(logs: list[Node]) -> Node:
    """Outside a family's range there is no density."""
    logs = [apply("switch", apply("eq", log, log), log, -np.inf) for log in logs]
    top = reduce(partial(apply, "maximum"), logs, constant(-1e300))
    return top + apply("log", add_all(apply("exp", log - top) for log in logs))


def _summed(evaluator: Evaluator, values: np.ndarray, source: Unit, target: Unit) -> np.ndarray:
    if (weights := weights_between(source, target)) is not None:
        values = values * weights[evaluator.index(source), None]
    if source is target or not evaluator.selection:
        return summed_to(values, source, target)
    chosen = evaluator.index(target)
    codes = np.searchsorted(chosen, source.parents[target][evaluator.index(source)])
    return np.asarray(summing_matrix(codes, len(chosen)) @ values)


def _log_add(total: np.ndarray | None, value: np.ndarray) -> np.ndarray:
    value = (
        np.nan_to_num(value, copy=False, nan=-np.inf, posinf=np.inf, neginf=-np.inf) if np.isnan(value).any() else value
    )
    return value if total is None else np.logaddexp(total, value)
