"""Each cluster's log likelihood near the posterior mean, with all that is unknown inside the cluster integrated out."""

from dataclasses import replace

import numpy as np

from latentmundlak.collapse.density import Density
from latentmundlak.collapse.sites import with_sites
from latentmundlak.design.stages import LevelWeights
from latentmundlak.errors import ModelError
from latentmundlak.expression.algebra import substitute
from latentmundlak.expression.nodes import Given, Node, ParameterEntry, Unit, leaves, walk
from latentmundlak.expression.numeric import Evaluator, Supply
from latentmundlak.expression.weighting import weights_between
from latentmundlak.formula.calls import GroupKey
from latentmundlak.results.fit import Fit
from latentmundlak.results.fitted_values import FittedValues
from latentmundlak.results.groupings import nested_in
from latentmundlak.results.integration import at_modes, opened, separable
from latentmundlak.results.quadrature import Quadrature

STEP = 0.25  # of the finite differences, in posterior sds; the points are then weighted means of the draws
_LEAST_SELECTED = 40


def standardised(draws: np.ndarray) -> np.ndarray:
    centred = draws - draws.mean(axis=-1, keepdims=True)
    return np.asarray(centred / centred.std(axis=-1, keepdims=True))


def nearest_uncorrelated(draws: np.ndarray) -> np.ndarray:
    """Directions that span the draws. Each stays close to one parameter, and so mostly to one level."""
    left, sizes, right = np.linalg.svd(standardised(draws[np.ptp(draws, axis=1) > 0]), full_matrices=False)
    return np.asarray(left * (sizes > 1e-9 * sizes[0]) @ right * np.sqrt(draws.shape[1]))


class Clusters:
    """Effects of groups that are not nested in the clusters count as parameters. Without a key, each row is a cluster.

    With `most_rows`, the integrals are rough, and taken for an even selection of clusters with about that many rows.
    `weights` take the place of the sampling weights.
    """

    def __init__(
        self, fit: Fit, key: GroupKey | None, most_rows: int | None = None, weights: LevelWeights | None = None
    ) -> None:
        design, inside = fit.design, nested_in(fit.design, key) if key else []
        if weights is None and set(inside) == set(design.groups()):
            plan = fit.plans(True)
            builder, density = plan.builder, separable(plan.observations, plan.density)
        else:
            builder, observations = opened(fit, inside, weights)
            density = separable(observations)
        top = builder.units.group(key) if key else builder.units.rows
        self.fit, self.key = fit, key
        self.fitted, sampling = FittedValues(fit, design.sample, 0), weights_between(top, None)
        self.outer = leaves([part.node for part in density.terms()], Given)
        self.fitted.prepare(self.outer)
        self.centre = fit.vector.mean(axis=1, keepdims=True)
        if density.sampled():
            density = with_sites(density, self.centre, self._outer_means)
            density = at_modes(density, self.centre, self._outer_means)
        density, self._products = _with_products_given(density, top, fit.vector, self.fitted)
        self.quadrature = Quadrature(density, top, builder.units.rows, is_rough=most_rows is not None)
        self.total, self.size = top.size, top.size
        if most_rows is not None:
            self.size = min(self.total, max(_LEAST_SELECTED, self.total * most_rows // design.sample.size))
        self.index = np.linspace(0, self.total - 1, self.size).astype(int)
        self.weights = np.ones(self.size) if sampling is None else sampling[self.index]

    def _outer_means(self, node: Given, index: np.ndarray) -> np.ndarray:
        return np.asarray(self.fitted(node, index).mean(axis=1, keepdims=True))

    def at(self, weights: np.ndarray) -> np.ndarray:
        """Cluster by point. A point is the mean under one row of `weights` of the draws."""
        vectors = self.fit.vector @ weights.T
        outer: dict[Node, np.ndarray] = {n: self.fitted(n, np.arange(n.home.size)) @ weights.T for n in self.outer}
        outer |= {node: draws @ weights.T for node, draws in self._products.items()}
        chosen = self.index if self.size < self.total else None
        values = self.quadrature.over_draws(vectors, lambda node, index, points: outer[node][index, points], chosen)
        return np.asarray(values * self.weights[:, None])

    def along(self, directions: np.ndarray) -> np.ndarray:
        """The log likelihoods one step along each direction, which is a row of scores of the draws."""
        values = self.at((1 + STEP * directions) / self.fit.size)
        if not np.isfinite(values).all():
            name = f"groups of {':'.join(self.key)}" if self.key else "rows"
            raise ModelError(f"The likelihood of some {name} is zero near the posterior mean.")
        return values

    def slopes(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cluster's slope and curvature, for each direction."""
        count = len(directions)
        values = self.along(np.vstack([directions, -directions, np.zeros(self.fit.size)]))
        ahead, behind, here = values[:, :count], values[:, count:-1], values[:, -1:]
        return (ahead - behind) / (2 * STEP), (2 * here - ahead - behind) / STEP**2


def _with_products_given(
    density: Density, top: Unit, vector: np.ndarray, fitted: Supply
) -> tuple[Density, dict[Node, np.ndarray]]:
    """A slope times an outer group's value becomes one value with its own draws.

    The data may fix the product but not its factors, and then the product of their means is far from it.
    """
    terms = [part for part in density.terms() if part.unit.is_within(top)]
    nodes = [part.node for part in terms]
    units = {node.unit for node in leaves(nodes, Given) if node.unit is not None and not node.unit.is_within(top)}
    products = [
        node
        for node in walk(nodes)
        if node.op == "mul" and node.unit in units and any(isinstance(arg, Given) for arg in node.args)
        if any(isinstance(arg, ParameterEntry) for arg in node.args)
    ]
    if not products:
        return density, {}
    names: dict[Node, Node] = {node: Given(f"product {place}", node.unit) for place, node in enumerate(products)}
    parts = [replace(part, node=node) for part, node in zip(terms, substitute(nodes, names), strict=True)]
    draws = dict(zip(names.values(), Evaluator(vector, fitted)(products), strict=True))
    return Density(parts=tuple(parts), standardised=density.standardised), draws
