"""The priors that Bambi's `Prior` cannot express: constants, bounds, one per level, and LKJ."""

import copy
import math
from typing import Any

import numpy as np
import pymc as pm
from bambi import Prior

from latentmundlak.compat import adapter
from latentmundlak.errors import ModelError

# The range of each distribution that the sampler transforms by itself. Uniform's is in its arguments.
_REAL, _POSITIVE = (-math.inf, math.inf), (0.0, math.inf)
SUPPORTS: dict[str, tuple[float, float]] = {
    **dict.fromkeys(["Normal", "StudentT", "Cauchy", "Laplace", "Logistic", "SkewNormal", "Gumbel", "Flat"], _REAL),
    **dict.fromkeys(["HalfNormal", "HalfStudentT", "HalfCauchy", "HalfFlat", "Exponential", "Gamma"], _POSITIVE),
    **dict.fromkeys(["InverseGamma", "LogNormal", "Weibull", "ChiSquared"], _POSITIVE),
    "Beta": (0.0, 1.0),
    "Uniform": _REAL,
}
_HALVES = {"Normal": "mu", "StudentT": "mu", "Cauchy": "alpha", "Flat": None}


class Constant(Prior):
    """A parameter that is fixed, and stays in the draws."""

    def __init__(self, value: float) -> None:
        super().__init__("Constant", auto_scale=False, value=float(value))


class Bounded(Prior):
    """A distribution truncated to an interval."""

    def __init__(self, base: Prior, lower: float, upper: float) -> None:
        super().__init__(base.name, auto_scale=False, dist=base.dist, **base.args)
        self.bounds = (lower, upper)

    def __str__(self) -> str:
        return f"{super().__str__()} on [{self.bounds[0]:g}, {self.bounds[1]:g}]"


class PerLevel(Prior):
    """A prior of its own for each entry of a vector."""

    def __init__(self, parts: list[Prior]) -> None:
        super().__init__("PerLevel", auto_scale=False)
        self.parts = parts

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.parts))}]"


def lkj(eta: float) -> Prior:
    return Prior("LKJ", auto_scale=False, eta=eta)


def support(prior: Prior) -> tuple[Any, Any]:
    if isinstance(prior, Bounded):
        return prior.bounds
    if prior.name == "Uniform":
        return prior.args.get("lower", 0.0), prior.args.get("upper", 1.0)
    return SUPPORTS.get(prior.name, _REAL)


def bounded(prior: Prior, lower: float | None, upper: float | None, what: str, is_natural: bool = False) -> Prior:
    """The prior restricted to the bounds. Natural ones are the parameter's own range, and not the user's wish."""
    low, high = -math.inf if lower is None else lower, math.inf if upper is None else upper
    if isinstance(prior, PerLevel):
        return PerLevel([bounded(part, lower, upper, what, is_natural) for part in prior.parts])
    if isinstance(prior, Constant):
        if not low <= prior.args["value"] <= high:
            raise ModelError(f"The constant {prior.args['value']:g} for {what} is outside [{low:g}, {high:g}].")
        return prior
    if prior.name == "LKJ":
        if lower is None and upper is None:
            return prior
        raise ModelError(f"lkj() is a prior for correlations, without bounds. It cannot be that of {what}.")
    own_low, own_high = support(prior)
    if np.all(low <= own_low) and np.all(own_high <= high):
        return prior
    if (prior.name not in SUPPORTS or prior.dist is not None) and not isinstance(prior, Bounded):
        is_function = not hasattr(adapter.distribution_of(prior), "dist")
        if is_natural and (is_function or _has_own_range(prior)):
            return prior
        if is_function:
            raise ModelError(f"The prior {prior.name} for {what} is a function, which lb and ub cannot truncate.")
        return Bounded(prior, low, high)
    low, high = float(max(low, np.max(own_low))), float(min(high, np.min(own_high)))
    if not low < high:
        raise ModelError(f"The bounds of the prior for {what} leave it no values.")
    if prior.name == "Uniform" or (prior.name in ("Flat", "HalfFlat") and math.isfinite(high - low)):
        return Prior("Uniform", auto_scale=False, lower=low, upper=high)
    if prior.name in _HALVES and (low, high) == _POSITIVE and not np.any(prior.args.get(_HALVES[prior.name], 0)):
        scales = {key: value for key, value in prior.args.items() if key != _HALVES[prior.name]}
        return Prior(f"Half{prior.name}", auto_scale=False, **scales)
    return Bounded(prior, low, high)


def _has_own_range(prior: Prior) -> bool:
    """Whether PyMC bounds the distribution by itself."""
    arguments = {key: 1.0 if isinstance(value, Prior) else value for key, value in prior.args.items()}
    with pm.Model(model=None) as model:
        return model.rvs_to_transforms[adapter.distribution_of(prior)("probe", **arguments)] is not None


def entry(prior: Prior, index: int) -> Prior:
    """The prior of one entry of a vector."""
    if isinstance(prior, PerLevel):
        return prior.parts[index]
    result = copy.copy(prior)
    result.args = {key: value[index] if np.ndim(value) else value for key, value in prior.args.items()}
    return result


def check_shape(prior: Prior, name: str, shape: tuple[int, ...]) -> None:
    """Each argument of a univariate prior is one number, or one per entry of the parameter."""
    for key, value in prior.args.items() if prior.name in SUPPORTS and prior.dist is None else ():
        if isinstance(value, np.ndarray | list | tuple) and key not in ("shape", "size", "dims"):
            try:
                np.broadcast_to(value, shape or (1,))
            except ValueError:
                raise ModelError(
                    f"In the prior of {name!r}, {key} has shape {np.shape(value)}, but the parameter has shape {shape}."
                ) from None


def parts_of(prior: Prior) -> list[Prior]:
    """The prior, with its entries' priors and its hyperpriors."""
    inner = prior.parts if isinstance(prior, PerLevel) else prior.args.values()
    return [prior, *(part for value in inner if isinstance(value, Prior) for part in parts_of(value))]


def has_hyperprior(prior: Any) -> bool:
    return isinstance(prior, Prior) and any(isinstance(value, Prior) for value in prior.args.values())
