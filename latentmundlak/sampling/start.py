"""Finds coordinates in which the posterior is close to a standard normal, whatever the data's units.

This only decides how fast the sampler mixes. The posterior is the same for any coordinates and sites.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import optimize
from scipy.sparse.linalg import LinearOperator, cg

from latentmundlak.collapse.density import site_parts, standardised, without_choices
from latentmundlak.collapse.sites import with_sites
from latentmundlak.errors import ModelError
from latentmundlak.graph.parameters import Parameter, ParameterTable
from latentmundlak.priors.kinds import has_hyperprior
from latentmundlak.sampling.coordinates import DIRECTIONS, Coordinates, Stretch, Triangle, unmixed
from latentmundlak.sampling.couplings import couplings_of
from latentmundlak.sampling.own_regressions import with_own_regressions
from latentmundlak.sampling.plan import Plan
from latentmundlak.sampling.priors import PriorLayout, layout_of
from latentmundlak.sampling.target import Target

MOST_ROTATED = 2500  # past this many parameters, only their scales are adapted
_STEP = 1e-3  # of finite differences
_LEAST_CURVATURE = 1e-2
_SITE_ROUNDS = 2
# With gradients of this much work, the curvature is not measured again if the mode was found in a few steps.
_COSTLY, _FEW_STEPS = 1e6, 12
_FEW_GROUPS = 12  # with fewer, a group sd has a long right tail, which only a logarithm tames
_KNEE = 0.25  # as a share of the sd at the mode


def prepared_target(plan: Plan) -> Target:
    """On the general path, the normals are sampled as they are."""
    table, base, reparameterises = plan.table, plan.density, plan.collapse
    base = with_own_regressions(plan.builder, base) if reparameterises else base
    layout = layout_of(table)
    guess, coordinates = first_guess(plan, layout)
    likeness, guide = without_choices(base), None
    # Sites are fitted at the mode, which in turn depends on the sites.
    for done in range(_SITE_ROUNDS if reparameterises and site_parts(likeness) else 0):
        guide = with_sites(likeness, guess[:, None], start=guide)
        target = Target(standardised(base, guide.sites), layout, coordinates, reparameterises)
        settle(target, rounds=2, was_whitened=done > 0)
        guess, coordinates = target.parameters(np.zeros(target.free)), target.coordinates
    density = base if guide is None else standardised(base, with_sites(likeness, guess[:, None], start=guide).sites)
    target = Target(density, layout, coordinates, reparameterises)
    settle(target, rounds=6, was_whitened=guide is not None)
    if target.is_standard:
        _bend_scales(target, table)
    target.use(replace(target.coordinates, holds_hyperparameters=False))
    return target


def _guess_of(parameter: Parameter, table: ParameterTable) -> tuple[np.ndarray | float, np.ndarray | float]:
    """A plausible value, and the size of a plausible change in it."""
    slot, typical = parameter.slot, parameter.typical.args if parameter.typical else {}
    own, variable = parameter.prior.args, slot.variable
    is_nonlinear = variable is not None and slot.parameter not in variable.family_parameters
    scale = np.reshape(typical.get("sigma", 1.0), (-1, *[1] * (len(parameter.shape) - 1))).squeeze(
        axis=() if parameter.shape else 0
    )
    if parameter.typical and parameter.typical.name == "LogNormal":
        return np.exp(typical["mu"]), 1.0
    if parameter.is_scale:
        return scale / (2 if slot.kind == "scalar" else 8), 1.0
    if is_nonlinear and isinstance(own.get("sigma"), np.ndarray) and not has_hyperprior(parameter.prior):
        return own.get("mu", 0.0) + 0.1 * own["sigma"], own["sigma"]
    if slot.kind == "intercept" and variable is not None and slot.parameter == variable.parent:
        measured, link = variable.measurements(table.design.sample), variable.coding.family.link[slot.parameter]
        if variable.coding.shape in ("scalar", "binary") and variable.coding.predicts_mean:
            with np.errstate(all="ignore"):
                mean = measured.primary[measured.observed].mean()
                centre, nearby = link.link(np.array([mean, mean * 0.7]))
            if np.isfinite(centre):
                return centre, scale / 2.5 if link.name in ("identity", "logit", "probit") else abs(nearby - centre)
    # A product of non-linear parameters has a saddle at zero.
    return typical.get("mu", 0.0) + 0.1 * is_nonlinear * scale, scale / 2.5


def first_guess(plan: Plan, layout: PriorLayout) -> tuple[np.ndarray, Coordinates]:
    table = plan.table
    value, scale = np.zeros(len(layout.fixed)), np.ones(len(layout.fixed))
    for parameter in table.parameters:
        centre, scale[parameter.positions] = _guess_of(parameter, table)
        value[parameter.positions] = (
            np.reshape(centre, (-1, *[1] * (len(parameter.shape) - 1))) if parameter.shape else centre
        )
    lower, upper = np.where(layout.follows, np.roll(value, 1), layout.lower), layout.upper
    is_interval, is_inside = np.isfinite(lower) & np.isfinite(upper), (lower < value) & (value < upper)
    with np.errstate(all="ignore"):
        inside = np.where(is_interval, (lower + upper) / 2, np.where(np.isfinite(lower), lower + scale, upper - scale))
        value = np.where(is_inside, value, inside)
        above, below = np.log(value - lower), np.log(upper - value)
        line = np.where(
            is_interval, above - below, np.where(np.isfinite(lower), above, np.where(np.isfinite(upper), below, value))
        )
    scale[np.isfinite(lower) | np.isfinite(upper)] = 1
    free = np.isnan(layout.fixed)
    is_constant = ~free & ~np.isin(np.arange(len(free)), list(layout.unusual.derived))
    value = np.where(is_constant, layout.fixed, value)
    return value, Coordinates(
        line[free],
        scale[free],
        np.full(free.sum(), np.inf),
        unmixed(free.sum()),
        couplings_of(plan.builder, layout, value),
        np.zeros((free.sum() + 1, 0)),
    )


def settle(target: Target, rounds: int, was_whitened: bool) -> None:
    """Move to the mode of the parameters, and whiten by the curvature there."""
    if not target.free:
        return
    for done in range(rounds):
        start = _valid_point(target)
        offset = target.marginal(start)[0]

        def loss(point: np.ndarray, offset: float = offset) -> tuple[float, np.ndarray]:
            value, gradient = target.marginal(point)
            return min(offset - value, 1e30), -gradient

        found = optimize.minimize(
            loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 60, "gtol": 1e-2, "ftol": 1e-9}
        )
        target.use(target.coordinates.moved(found.x if found.fun <= 0 else start))
        is_costly = target.program.work > _COSTLY and not target.tracking
        if was_whitened and not done and is_costly and found.success and found.nfev <= _FEW_STEPS:
            return
        _track(target)
        if _whiten(target) and np.abs(target.marginal(np.zeros(target.free))[1]).max() < 0.1:
            return


def _valid_point(target: Target) -> np.ndarray:
    generator = np.random.default_rng(0)
    for spread in (0, *np.geomspace(0.01, 10, 300)):
        point = spread * generator.standard_normal(target.free + target.tracking)
        if np.isfinite(target.marginal(point)[0]):
            return point
    raise ModelError(
        "The model gives the data zero probability at every starting point that was tried. Check that the response "
        "suits the family and link, and that priors and logarithms allow the values they must take."
    )


def _track(target: Target) -> None:
    """Let the partly centred normals follow their conditional mode, as crossed effects do when the intercept moves."""
    if not target.tracking:
        return
    base = target(np.zeros(target.free + target.tracking))[1]

    def pull(parameters: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """The change in the normals' gradient along a direction."""
        direction = np.concatenate([parameters, normals])
        step = _STEP / (np.linalg.norm(direction) + 1e-100)
        return (target(step * direction)[1] - base)[target.free :] / step

    curvature = LinearOperator((target.tracking,) * 2, lambda normals: -pull(np.zeros(target.free), normals))
    pulls = (pull(np.eye(1, target.free, index)[0], np.zeros(target.tracking)) for index in range(target.free))
    slopes = np.array([cg(curvature, wanted, rtol=0.02, atol=0.02, maxiter=10)[0] for wanted in pulls])
    target.use(target.coordinates.tracking(np.where(np.isfinite(slopes), slopes, 0)))


def _whiten(target: Target) -> bool:
    """Returns whether the curvature was that of a mode, and moderate enough to have been measured well."""
    coordinates = target.coordinates
    base = target.marginal(np.zeros(target.free))[1]
    steps = (_STEP * np.eye(1, target.free, index)[0] for index in range(target.free))
    rows = ((base - target.marginal(step)[1]) / _STEP for step in steps)
    if target.free > MOST_ROTATED:
        curvature = np.array([row[index] for index, row in enumerate(rows)])
        target.use(replace(coordinates, scale=coordinates.scale * _lengths(curvature)))
        return bool(curvature.min() > _LEAST_CURVATURE)
    hessian = np.array(list(rows))
    rescale = _by_triangle if isinstance(coordinates.mix, Triangle) else _by_stretch
    curvature, lengths, mix = rescale((hessian + hessian.T) / 2, coordinates.mix)
    target.use(replace(coordinates, scale=coordinates.scale * lengths, mix=mix))
    return bool(curvature.min() > _LEAST_CURVATURE and curvature.max() < 1e3 * min(curvature.min(), 1))


def _lengths(curvature: np.ndarray, least: float = _LEAST_CURVATURE) -> np.ndarray:
    return 1 / np.sqrt(np.maximum(np.abs(curvature), least))


def _by_triangle(hessian: np.ndarray, mix: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """The curvatures that were found, then the change in each parameter's scale and the mix that make them all one."""
    curvature, directions = np.linalg.eigh(hessian)
    root = mix(directions * _lengths(curvature))
    lengths = np.linalg.norm(root, axis=1)
    return curvature, lengths, Triangle(np.linalg.qr((root / lengths[:, None]).T, mode="r").T)


def _by_stretch(hessian: np.ndarray, mix: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """The same for each parameter given the others, and then for the directions that are left farthest from one."""
    measured, hessian = np.diag(hessian), mix.per_line(mix.per_line(hessian).T)
    lengths = _lengths(np.diag(hessian))
    curvature, directions = np.linalg.eigh(hessian * lengths * lengths[:, None])
    stretches = _lengths(curvature, least=_LEAST_CURVATURE / len(curvature))  # a factor's reference level needs that
    worst = np.argsort(np.abs(np.log(stretches)))[-DIRECTIONS:]
    return measured, lengths, Stretch(directions.T[worst], stretches[worst])


def _bend_scales(target: Target, table: ParameterTable) -> None:
    """Give group sds a linear scale above a knee. On a log scale, one near zero has a wall on its right."""
    coordinates, is_bent = target.coordinates, np.zeros(len(target.layout.fixed), dtype=bool)
    for parameter in (parameter for parameter in table.parameters if parameter.is_scale):
        group = parameter.slot.effect.group if parameter.slot.effect else None
        size = table.design.sample.grouping(group).size if group else table.design.sample.size
        is_bent[parameter.positions] = size >= _FEW_GROUPS
    is_bent = (is_bent & np.isposinf(target.layout.upper) & np.isfinite(target.layout.lower))[target.positions]
    if is_bent.any():
        line = np.log(np.expm1(1 / _KNEE))
        knee = np.where(is_bent, _KNEE * np.exp(np.where(is_bent, coordinates.centre, 0)), np.inf)
        scale = np.where(is_bent, coordinates.scale / (_KNEE * -np.expm1(-1 / _KNEE)), coordinates.scale)
        target.use(replace(coordinates, centre=np.where(is_bent, line, coordinates.centre), scale=scale, knee=knee))
        settle(target, rounds=1, was_whitened=True)
