"""Draws of group effects and latent values, from the sampler's draws and fresh standard normals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import dropwhile
from typing import Any

import numpy as np

from latentmundlak.collapse.density import Density
from latentmundlak.collapse.quadrature import Uniform, conditional, normals_on
from latentmundlak.expression.blocks import evaluate_in_blocks, select
from latentmundlak.expression.nodes import Given, Node, StandardNormal, Unit, leaves
from latentmundlak.expression.numeric import Evaluator, Supply, keyed_normals, keyed_uniforms
from latentmundlak.graph.observations import Output
from latentmundlak.sampling.draws import Integrals
from latentmundlak.sampling.on_machine import evaluate_on_machine


@dataclass
class Recovery:
    """Gives the same value for a group and draw, whichever others are asked for with it."""

    density: Density
    vector: np.ndarray
    normals: Mapping[str, np.ndarray]
    given: Supply
    seed: int
    total_draws: int
    chosen_draws: np.ndarray | slice = slice(None)  # those of the original run that `vector` holds
    integrals: Integrals = field(default_factory=Integrals)  # their normals are drawn from their conditional
    # The last elements that were asked for, and their supply: callers ask for one variable after another.
    _last: tuple[list[bytes], Supply] | None = field(default=None, init=False, repr=False)

    def values(self, outputs: list[Output], index: np.ndarray | None = None) -> list[np.ndarray]:
        """For outputs on one unit, an array each: its further dims, then the unit's elements, then the draws."""
        roots = self.density.recovered(node for output in outputs for node in output.nodes.values())
        unit = outputs[0].unit
        if unit is None:
            return [
                np.broadcast_to(value, self.vector.shape[1]) for value in Evaluator(self.vector, self.supply)(roots)
            ]
        values = evaluate_in_blocks(roots, unit, self.vector, self._supply_for(roots, unit, index), index)
        pieces = np.split(values, np.cumsum([len(output.nodes) for output in outputs])[:-1])
        shapes = [tuple(place + 1 for place in max(output.nodes)) for output in outputs]
        return [piece.reshape(*shape, *piece.shape[1:]) for piece, shape in zip(pieces, shapes, strict=True)]

    def integrals_under(self, roots: list[Node]) -> list[Unit]:
        """The units whose integrated normals the roots need, coarsest first. A finer one is drawn given the coarser."""
        sampled = self.density.sampled() if self.integrals.units else []
        homes = {normal.unit for normal in leaves(roots, StandardNormal) if normal in sampled}
        return list(dropwhile(lambda unit: unit not in homes, self.integrals.units))[::-1]

    def with_drawn(self, units: list[Unit]) -> "Recovery":
        """With all the normals of these coarsest integrated units drawn once and for all."""
        found = self._conditional_draws({unit: np.arange(unit.size) for unit in units})
        normals = {node.name: values if node.active is None else values[node.active] for node, values in found.items()}
        left = self.integrals._replace(units=tuple(unit for unit in self.integrals.units if unit not in units))
        return replace(self, normals={**self.normals, **normals}, integrals=left)

    def _supply_for(self, roots: list[Node], unit: Unit, index: np.ndarray | None) -> Supply:
        if not (units := self.integrals_under(roots)):
            return self.supply
        normals = [normal for own in units for normal in normals_on(self.density, own)]
        needed = select([*roots, *normals], unit, np.arange(unit.size) if index is None else np.unique(index))
        needed = {own: needed[own] for own in units}
        key, last = [own.tobytes() for own in needed.values()], self._last
        if last is None or last[0] != key:
            # A copy supplies them, so that no circle of references keeps the draws alive.
            last = self._last = key, partial(replace(self)._supply_with, needed, self._conditional_draws(needed))
        return last[1]

    def _conditional_draws(self, needed: dict[Unit, np.ndarray]) -> dict[StandardNormal, np.ndarray]:
        found: dict[StandardNormal, np.ndarray] = {}
        units, supply = self.integrals.units, partial(self._supply_with, needed, found)
        for unit, index in needed.items():
            drawn = conditional(self.density, units[: units.index(unit) + 1], self.integrals.lattice)
            values = evaluate_on_machine(list(drawn.values()), unit, self.vector, supply, index, np.float32)
            found.update(zip(drawn, values, strict=True))
        return found

    def _supply_with(
        self, needed: dict[Unit, np.ndarray], found: dict[StandardNormal, np.ndarray], node: Any, index: np.ndarray
    ) -> np.ndarray:
        if isinstance(node, Uniform):
            return keyed_uniforms(self.seed, node.name, index, self.total_draws)[:, self.chosen_draws]
        if node not in found:
            return self.supply(node, index)
        places = needed[node.home]
        return where_active(
            node, index, self.vector.shape[1], lambda at: found[node][np.searchsorted(places, at)].astype(float)
        )

    def first_draw(self) -> "Recovery":
        def given(node: Given, index: np.ndarray) -> np.ndarray:
            return self.given(node, index)[..., :1]

        normals = {name: values[:, :1] for name, values in self.normals.items()}
        chosen = np.arange(self.total_draws)[self.chosen_draws][:1]
        return replace(self, vector=self.vector[:, :1], normals=normals, given=given, chosen_draws=chosen)

    def supply(self, node: StandardNormal | Given, index: np.ndarray) -> np.ndarray:
        if isinstance(node, Given):
            return self.given(node, index)
        name, active = node.name, node.active

        def draw(elements: np.ndarray) -> np.ndarray:
            if name not in self.normals:
                return keyed_normals(self.seed, name, elements, self.total_draws)[:, self.chosen_draws]
            places = elements if active is None else node.places[elements]
            return self.normals[name][places].astype(float)

        return where_active(node, index, self.vector.shape[1], draw)


def where_active(
    normal: StandardNormal, index: np.ndarray, draws: int, draw: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """`draw(elements)` at the normal's active elements, and zero at the others."""
    if normal.active is None:
        return draw(index)
    values, is_active = np.zeros((len(index), draws)), normal.active[index]
    values[is_active] = draw(index[is_active])
    return values
