"""Gaussian stand-ins for non-Gaussian likelihoods, fitted at one value of the parameters."""

from collections.abc import Mapping

import numpy as np

from latentmundlak.graph.algebra import NotLinear, linear_form, substitute
from latentmundlak.graph.density import Density, Part, Site, site_parts, standardised
from latentmundlak.graph.expression import ONE, Node, add_all, square
from latentmundlak.graph.numeric import Evaluator, Supply

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()

# A step of the predictor is at most this many of its sds, or of its units, whichever is more.
_LONGEST_STEP = 3.0


def with_sites(base: Density, vector: np.ndarray, given: Supply, rounds: int = 5) -> Density:
    """`base` standardised by sites fitted at the mean of the draws."""
    mean, density = vector.mean(axis=1, keepdims=True), base
    sites: dict[str, Site] = {}
    for _ in range(rounds if site_parts(base) else 0):
        sites = improved_sites(
            base, density, mean, sites, lambda node, index: given(node, index).mean(axis=1, keepdims=True)
        )
        density = standardised(base, sites)
    return density


def improved_sites(
    base: Density, current: Density, vector: np.ndarray, sites: Mapping[str, Site], given: Supply | None = None
) -> dict[str, Site]:
    """One step towards the sites whose slope and curvature match the likelihood's, on average over the predictor.

    `current` is `base` standardised by `sites`. `vector` holds one draw.
    """

    def supply(node: Node, index: np.ndarray) -> np.ndarray:
        return np.zeros((len(index), 1)) if node.op == "effect" or given is None else given(node, index)

    moved = {part.owner: part for part in site_parts(current)}
    improved = {}
    for part in site_parts(base):
        predictor = moved[part.owner].predictor
        assert predictor is not None
        try:
            form = linear_form(
                predictor, current.standardised.__contains__ if sites else lambda node: node.op == "effect"
            )
        except NotLinear:
            form = {}
        variance = add_all(square(coefficient) for normal, coefficient in form.items() if normal is not ONE)
        mean, variance = Evaluator(vector, supply).on([predictor, variance], part.unit)
        improved[part.owner] = _matched(part, mean, np.sqrt(variance), vector, supply, sites.get(part.owner))
    return improved


def _matched(
    part: Part, mean: np.ndarray, sd: np.ndarray, vector: np.ndarray, supply: Supply, old: Site | None
) -> Site:
    assert part.predictor is not None
    # Wide probes at the start, under a vague prior, would see only the likelihood's tails.
    sd = np.clip(sd, 1e-3, 1.0 if old is None else 3.0)
    probe = Node("given", unit=part.unit)
    probed = Evaluator(vector, lambda node, index: mean + sd * _NODES if node is probe else supply(node, index))
    values = np.broadcast_to(probed(substitute([part.node], {part.predictor: probe}))[0], (part.unit.size, len(_NODES)))
    with np.errstate(all="ignore"):
        # Stein's identities give the mean derivatives from the values alone.
        slope = values @ (_WEIGHTS * _NODES) / sd[:, 0]
        precision = values @ (_WEIGHTS * (1 - _NODES**2)) / sd[:, 0] ** 2
    is_usable = np.isfinite(slope + precision)
    slope, precision = np.where(is_usable, slope, 0), np.where(is_usable, np.maximum(precision, 0), 0)
    if old is None:
        precision = np.maximum(precision, np.abs(slope) / _LONGEST_STEP)
    precision = np.maximum(precision, 1e-3 * np.abs(slope) + 1e-12)
    return Site(precision, mean[:, 0] + slope / precision)
