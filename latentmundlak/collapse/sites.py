"""Gaussian stand-ins for non-Gaussian likelihoods, fitted at one value of the parameters."""

import numpy as np

from latentmundlak.collapse.density import Density, Part, Site, site_parts, standardised
from latentmundlak.expression.algebra import NotLinear, linear_form, substitute
from latentmundlak.expression.nodes import ONE, ZERO, Dot, Given, StandardNormal, add_all, leaves, positions_in, square
from latentmundlak.expression.numeric import Evaluator, Supply, at_zero

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()

_MOST_STEPS = 30
_LONGEST_STEP = 2.0  # of a predictor that is still travelling, in its own units
_STEP, _LEAST_MOVED = 1e-4, 1e-5  # a finite difference is a share of the parameter, which must not be lost in rounding
_MOST_DRIFTING = 2_000  # more groups tell the parameters far more closely than one does its predictor


def with_sites(base: Density, vector: np.ndarray, given: Supply | None = None, start: Density | None = None) -> Density:
    """`base` standardised by sites at the mean of the draws, from scratch or from those of `start`.

    A site's slope and curvature match its likelihood's, on average over the predictor.
    """
    point, density = vector.mean(axis=1, keepdims=True), start or base

    supply = at_zero(given and (lambda node, index: given(node, index).mean(axis=1, keepdims=True)))
    before: dict[str, np.ndarray] = {}
    for step in range(_MOST_STEPS if site_parts(base) else 0):
        sites, is_settled = {}, step > 0
        for part in site_parts(base):
            mean, sd = _moments(density, part, Evaluator(point, supply))
            moved = np.abs(mean - before[part.owner]) if step else np.full(len(mean), 0 if start else np.inf)
            before[part.owner], is_travelling = mean, moved > 0.5
            is_settled = is_settled and bool(np.all(moved <= 0.25 * sd + 1e-3))
            # Wide probes of a predictor that is far from home would see only the likelihood's tails.
            sd = np.clip(sd, 1e-3, np.where(is_travelling, 1, 3))
            sites[part.owner] = _matched(part, mean, sd, is_travelling, point, supply)
        if is_settled:
            break
        density = standardised(base, sites)
    drifting = {part.owner: _drifting(part, density, point, supply) for part in site_parts(base)}
    return standardised(base, drifting) if any(site.drift is not ZERO for site in drifting.values()) else density


def _drifting(part: Part, density: Density, point: np.ndarray, supply: Supply) -> Site:
    """Thresholds or a baseline hazard move the best predictor, and the target follows them."""
    assert part.predictor is not None
    site, probe = density.sites[part.owner], Given("probe", part.unit)
    (node,) = substitute([part.node], {part.predictor: probe})
    positions = np.array([at for at in sorted(positions_in([node])) if abs(point[at, 0]) > _LEAST_MOVED], dtype=int)
    groups = max(normal.home.size for normal in leaves([part.predictor], StandardNormal))
    if not len(positions) or groups > _MOST_DRIFTING:
        return site
    mean, sd = _moments(density, part, Evaluator(point, supply))
    sd, steps = np.clip(sd, 1e-3, 3)[:, None], _STEP * point[positions, 0]
    points = np.tile(point, 1 + len(positions))
    points[positions, 1 + np.arange(len(positions))] += steps

    def at(probes: np.ndarray) -> np.ndarray:
        probed = Evaluator(points, lambda asked, index: probes if asked is probe else supply(asked, index))
        return probed.on([node], part.unit)[0]

    with np.errstate(all="ignore"):
        slopes = (at(mean[:, None] + sd) - at(mean[:, None] - sd)) / (2 * sd)
        rates = np.nan_to_num((slopes[:, 1:] - slopes[:, :1]) / steps / site.precision[:, None], posinf=0, neginf=0)
    return Site(site.precision, site.target - rates @ point[positions, 0], Dot(rates, positions, part.unit))


def _moments(density: Density, part: Part, evaluator: Evaluator) -> tuple[np.ndarray, np.ndarray]:
    """The mean and sd of a predictor under the present sites."""
    predictor = next(moved.predictor for moved in density.parts if moved.owner == part.owner)
    assert predictor is not None
    try:
        form = linear_form(
            predictor, lambda node: node in density.standardised if density.sites else isinstance(node, StandardNormal)
        )
    except NotLinear:
        form = {}
    variance = add_all(square(coefficient) for normal, coefficient in form.items() if normal is not ONE)
    means, variances = evaluator.on([predictor, variance], part.unit)
    return means[:, 0], np.sqrt(variances[:, 0])


def _matched(
    part: Part, mean: np.ndarray, sd: np.ndarray, is_travelling: np.ndarray, point: np.ndarray, supply: Supply
) -> Site:
    assert part.predictor is not None
    probe, probes = Given("probe", part.unit), mean[:, None] + sd[:, None] * _NODES
    probed = Evaluator(point, lambda node, index: probes if node is probe else supply(node, index))
    values = np.broadcast_to(probed(substitute([part.node], {part.predictor: probe}))[0], probes.shape)
    with np.errstate(all="ignore"):
        # Stein's identities give the mean derivatives from the values alone.
        slope, precision = values @ (_WEIGHTS * _NODES) / sd, values @ (_WEIGHTS * (1 - _NODES**2)) / sd**2
    is_usable = np.isfinite(slope + precision)
    slope, precision = np.where(is_usable, slope, 0), np.where(is_usable, precision, 0)
    precision = np.maximum(precision, np.abs(slope) / np.where(is_travelling, _LONGEST_STEP, 1e3) + 1e-12)
    return Site(precision, np.nan_to_num(mean) + slope / precision)
