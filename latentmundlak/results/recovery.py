"""Draws of group effects and latent values, from the sampler's draws and fresh standard normals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from latentmundlak.collapse.density import Density
from latentmundlak.expression.blocks import evaluate_in_blocks
from latentmundlak.expression.nodes import Given, StandardNormal
from latentmundlak.expression.numeric import Evaluator, Supply, keyed_normals
from latentmundlak.graph.observations import Output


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

    def values(self, outputs: list[Output], index: np.ndarray | None = None) -> list[np.ndarray]:
        """For outputs on one unit, an array each: its further dims, then the unit's elements, then the draws."""
        roots = self.density.recovered(node for output in outputs for node in output.nodes.values())
        unit = outputs[0].unit
        if unit is None:
            return [
                np.broadcast_to(value, self.vector.shape[1]) for value in Evaluator(self.vector, self.supply)(roots)
            ]
        values = evaluate_in_blocks(roots, unit, self.vector, self.supply, index)
        pieces = np.split(values, np.cumsum([len(output.nodes) for output in outputs])[:-1])
        shapes = [tuple(place + 1 for place in max(output.nodes)) for output in outputs]
        return [piece.reshape(*shape, *piece.shape[1:]) for piece, shape in zip(pieces, shapes, strict=True)]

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
