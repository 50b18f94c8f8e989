"""Integrates many normals per group by quasi-random points, on the compiled evaluator."""

import numpy as np
from scipy import special
from scipy.stats import qmc

from latentmundlak.collapse.density import Density
from latentmundlak.collapse.quadrature import MOST_NORMALS
from latentmundlak.expression.evaluator.batches import Batches
from latentmundlak.expression.evaluator.routes import Route, collect, single, take
from latentmundlak.expression.nodes import Foreign, Given, Node, Sum, Unit, add_all, walk
from latentmundlak.sampling.lowering import lowered
from latentmundlak.sampling.program import new_point

_NODES = 256
_VALUES = 2**23  # that are held at a time


def has_many(density: Density, top: Unit) -> bool:
    """Whether the sampled normals are too many for a grid, and the groups' own, with nothing fitted beside them."""
    normals, nodes = density.sampled(), walk(part.node for part in density.terms())
    is_own = len(normals) > MOST_NORMALS and all(normal.unit is top and normal.active is None for normal in normals)
    return is_own and not any(isinstance(node, Given | Foreign) for node in nodes)


def integrated_by_points(density: Density, top: Unit, vector: np.ndarray) -> np.ndarray:
    """The log integral for each group and draw. The normals' posterior should be close to standard."""
    normals, (size, draws) = density.sampled(), vector.shape
    nodes, point = special.ndtri(qmc.Sobol(len(normals), seed=0).random(_NODES)).T, new_point(size + len(normals))
    parts = (part for part in density.terms() if part.unit.is_within(top))
    total = add_all(part.node if part.unit is top else Sum(part.node, part.unit, top) for part in parts)
    values: dict[Node, Node] = {normal: take(point, single(size + place)) for place, normal in enumerate(normals)}
    output = collect([(lowered([total], point, values)[0], Route(top, np.arange(top.size)))], Unit("scores", top.size))
    batches, found = Batches(output, point, top), []
    for own in np.array_split(vector, min(draws, 1 + top.size * _NODES * draws // _VALUES), axis=1):
        logs = batches(np.vstack([np.repeat(own, _NODES, axis=1), np.tile(nodes, own.shape[1])]))
        logs = np.where(np.isnan(logs), -np.inf, logs).reshape(top.size, -1, _NODES)
        found.append(special.logsumexp(logs, axis=2) - np.log(_NODES))
    return np.hstack(found)
