"""Lets the sampler move in what the data identifies about a latent term: its effect per sd, and the reduced form.

It reads both from the predictor's expression. Any numbers here leave the posterior as it is.
docs/mathematics.md derives it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from latentmundlak.design.records import Linear
from latentmundlak.expression.algebra import NotLinear, linear_form
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Dot,
    Node,
    ParameterEntry,
    StandardNormal,
    Sum,
    Unit,
    Unknown,
    data,
    dot,
    log,
    positions_in,
    spread,
    sqrt,
    square,
)
from latentmundlak.expression.numeric import Evaluator, at_zero
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.parameters import Parameter
from latentmundlak.priors.kinds import has_hyperprior
from latentmundlak.sampling.priors import PriorLayout

# Below this share of its plug-in's sd, a latent value's sd leaves the effect to its default prior.
_PRIOR_TAKES_OVER = 0.05
_TINY = 1e-8  # as a share of a plausible size
_MOST_DIRECTIONS = 16


@dataclass
class Shear:
    """Adds each amount to the parameters at its positions. The amounts are of the vector as it was before."""

    amounts: list[tuple[np.ndarray, Node]] = field(default_factory=list)
    log_jacobian: Node = ZERO
    per_sd: list[int] = field(default_factory=list)


class _Latent(NamedTuple):
    """What a coefficient multiplies: mean + sd * loading * normal, as the sd goes to zero."""

    position: int
    value: Node
    mean: Node
    normal: Node
    sd: int
    loading: np.ndarray  # on the predictor's unit


def couplings_of(builder: Builder, layout: PriorLayout, guess: np.ndarray) -> list[Shear]:
    """A shear for each predictor that has latent terms, to be applied in turn. `guess` is any plausible vector."""
    shears = [
        _Predictor(builder, linear, builder.predictor(variable, name, level), layout, guess).shear()
        for variable, name, linear in builder.design.linear_predictors()
        if name == variable.parent
        for level in range(len(variable.coefficient_levels(name) or [None]))
    ]
    return [shear for shear in shears if shear.amounts]


class _Predictor:
    def __init__(self, builder: Builder, linear: Linear, node: Node, layout: PriorLayout, guess: np.ndarray) -> None:
        parameters = builder.table.parameters
        self.node, self.rows = node, builder.units.rows
        self.owners = {int(p): own for own in parameters if own.slot.linear is linear for p in own.positions.flat}
        self.owners = {position: own for position, own in self.owners.items() if own.slot.effect is None}
        self.scales = {int(position) for own in parameters if own.is_scale for position in own.positions.flat}
        self.is_open = np.isnan(layout.fixed) & np.isinf(layout.lower) & np.isinf(layout.upper)
        self.vector = np.where(np.isin(np.arange(len(guess)), list(self.scales)), _TINY * guess, guess)

    def shear(self) -> Shear:
        shear = Shear()
        try:
            form = linear_form(self.node, self._is_coefficient, descend=lambda node: not self._is_coefficient(node))
        except NotLinear:
            return shear
        multipliers = {node.position: value for node, value in form.items() if isinstance(node, ParameterEntry)}
        latents = [found for position, value in multipliers.items() if (found := self._latent(position, value))]
        # A deviation from a latent mean lives on a finer unit than the normal does.
        for latent in (own for own in latents if own.value.unit is own.normal.unit and self.is_open[own.position]):
            moved, taken_up, left_over = self._reduced_form(latent, form, set(multipliers))
            factor, own = self._per_sd(latent, left_over), ParameterEntry(latent.position)
            others = ZERO
            for other, ratio in _in_proportion(latent, latents):
                others += ratio * ParameterEntry(other.position)
            shear.amounts += [(np.array([latent.position]), own * (factor - 1) - others)]
            shear.amounts += [(moved, -own * factor * taken_up)] if len(moved) else []
            shear.log_jacobian += log(factor)
            shear.per_sd.append(latent.position)
        return shear

    def _is_coefficient(self, node: Node) -> bool:
        node = node.args[0] if isinstance(node, Sum) and node.unit is None else node
        return isinstance(node, ParameterEntry | Dot) and positions_in([node]) <= self.owners.keys()

    def _values(self, node: Node, vectors: np.ndarray, unit: Unit) -> np.ndarray:
        return Evaluator(vectors, at_zero(None)).on([node], unit)[0]

    def _latent(self, position: int, value: Node) -> _Latent | None:
        """Unless exact measurements settle the value, or it has two sds."""
        try:
            form = linear_form(value, lambda node: isinstance(node, Unknown))
        except NotLinear:
            return None
        normals = [node for node in form if node is not ONE]
        if not normals or any(not isinstance(node, StandardNormal) or node.active is not None for node in normals):
            return None
        finest = [node for node in normals if all(node.home.is_within(other.unit) for other in normals)]
        sds = positions_in([form[node] for node in finest]) & self.scales
        if len(sds) != 1 or (len(normals) > 1 and finest[0].unit is self.rows):
            return None
        (sd,) = sds
        small, double = self._values(
            form[finest[-1]], self.vector[:, None] * _doubling(len(self.vector), sd), self.rows
        ).T
        if not (small.any() and np.allclose(double, 2 * small, rtol=1e-3, atol=0)):  # it is in units of its own sd
            return None
        return _Latent(position, value, form.get(ONE, ZERO), finest[-1], sd, small / self.vector[sd])

    def _per_sd(self, latent: _Latent, left_over: Node) -> Node:
        """The coefficient, for each unit of what the sampler moves."""
        own = self.owners[latent.position]
        assert own.slot.term is not None
        typical_sd = float(own.slot.term.plug_in.std())
        floor = _PRIOR_TAKES_OVER * typical_sd * _tightness(own)
        variance = float(np.mean(latent.loading**2)) * square(ParameterEntry(latent.sd)) + left_over
        return float(np.hypot(typical_sd, floor)) / sqrt(variance + floor**2) if floor else ONE

    def _reduced_form(self, latent: _Latent, form: dict[Node, Node], barred: set[int]) -> tuple[np.ndarray, Node, Node]:
        """Regresses the mean on the observed columns: their positions, its slopes, and the variance that is left."""
        unit, inner = latent.normal.home, np.array(sorted(positions_in([latent.mean]) - self.scales), dtype=int)
        probes = np.tile(self.vector[:, None], 1 + len(inner))
        probes[inner] = np.eye(len(inner), 1 + len(inner), 1)
        means = np.nan_to_num(self._values(latent.mean, probes, unit))
        means[:, 1:] -= means[:, :1]
        positions, columns = _shared_columns(form, unit, self.rows)
        means[:, 0] += columns[:, positions == latent.position].sum(axis=1)  # its centring
        is_moved = self.is_open[positions] & ~np.isin(positions, [*barred, *inner])
        (columns, lengths), (means, sizes) = _normalised(columns[:, is_moved]), _normalised(means)
        slopes = np.linalg.lstsq(columns, means, rcond=_TINY)[0]
        residuals = means - columns @ slopes
        _, spreads, directions = np.linalg.svd(residuals - residuals.mean(axis=0), full_matrices=False)
        root = (spreads[:, None] * directions)[spreads > _TINY][:_MOST_DIRECTIONS] * sizes / np.sqrt(unit.size)
        parts = _affine(root, inner)
        left_over = Sum(square(parts), parts.home) if len(root) else ZERO
        slopes = np.where(np.abs(slopes) > _TINY, slopes, 0) * sizes / lengths[:, None]
        return positions[is_moved], _affine(slopes, inner), left_over


def _normalised(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.linalg.norm(columns, axis=0)
    lengths[lengths == 0] = 1
    return columns / lengths, lengths


def _affine(matrix: np.ndarray, positions: np.ndarray) -> Node:
    """The first column, plus the others times the parameters at the positions."""
    unit = Unit("coupled", len(matrix))
    return data(matrix[:, 0], unit) + dot(matrix[:, 1:], positions, unit)


def _doubling(size: int, position: int) -> np.ndarray:
    return 1 + np.outer(np.arange(size) == position, [0, 1])


def _tightness(own: Parameter) -> float:
    """How many times narrower than the default a coefficient's prior is."""
    if has_hyperprior(own.prior) or own.typical is None:
        return 1
    return float(np.max(own.typical.args["sigma"] / own.prior.args.get("sigma", np.inf), initial=1))


def _in_proportion(latent: _Latent, others: list[_Latent]) -> Iterator[tuple[_Latent, float]]:
    """The deviations from a latent value, each with its multiple of that. The data identify the sum of the effects."""
    for other in (own for own in others if own.normal is latent.normal and own.value.unit is not latent.value.unit):
        ratio = other.loading @ latent.loading / (latent.loading @ latent.loading)
        if np.allclose(other.loading, ratio * latent.loading):
            yield other, float(ratio)


def _shared_columns(form: dict[Node, Node], unit: Unit, rows: Unit) -> tuple[np.ndarray, np.ndarray]:
    """The positions and the columns, on `unit`, of the observed terms that are constant within it."""
    codes = spread(np.arange(unit.size), unit, rows)
    examples = np.zeros(unit.size, dtype=np.intp)
    examples[codes] = np.arange(rows.size)
    positions, blocks = [np.zeros(0, dtype=int)], [np.zeros((unit.size, 0))]
    for node in (node for node, multiplier in form.items() if isinstance(node, Dot) and multiplier is ONE):
        matrix = spread(node.matrix, node.unit, rows)
        is_constant = (matrix[examples][codes] == matrix).all(axis=0)
        positions.append(node.positions[is_constant])
        blocks.append(matrix[examples][:, is_constant])
    return np.concatenate(positions), np.hstack(blocks)
