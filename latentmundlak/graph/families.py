"""Links and densities of Bambi's families, as expressions."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from latentmundlak.compat import adapter
from latentmundlak.design.measured.limits import UNLIMITED, Range
from latentmundlak.design.measured.responses import Coding
from latentmundlak.errors import ModelError
from latentmundlak.expression.nodes import ONE, ZERO, Data, Dot, Foreign, Node, apply, data, log, sqrt, square
from latentmundlak.graph.hazards import drawn_times

# A family's parameters after their links. Probabilities of levels are lists.
type Parameters = dict[str, Node | list[Node]]

HALF_LOG_TAU = 0.5 * math.log(math.tau)
_NEVER = 700.0  # a threshold on the logit scale whose probability is lost in any sum


def _probability(value: Node) -> Node:
    return apply("minimum", apply("maximum", value, 1e-300), 1 - np.finfo(float).eps)


_INVERSE_LINKS = {
    "identity": lambda eta: eta,
    "log": lambda eta: apply("exp", eta),
    "logit": lambda eta: _probability(apply("sigmoid", eta)),
    "probit": lambda eta: _probability(0.5 * apply("erfc", eta * -math.sqrt(0.5))),
    "cloglog": lambda eta: _probability(-apply("expm1", -apply("exp", eta))),
    "inverse": lambda eta: 1 / eta,
    "inverse_squared": lambda eta: 1 / sqrt(eta),
}


@dataclass(frozen=True, eq=False)
class _CustomLink:
    link: Any
    identity = None

    def of_arrays(self, args: list[Any]) -> np.ndarray:
        return self.link.linkinv(np.array(args[0]))

    def of_tensors(self, args: list[Any]) -> Any:
        return self.link.linkinv_backend(*args)


def inverse_link(link: Any, eta: Node) -> Node:
    if link.name in _INVERSE_LINKS:
        return _INVERSE_LINKS[link.name](eta)
    return Foreign(_CustomLink(link), (eta,))


def mean_parameter(coding: Coding, etas: list[Node], thresholds: list[Node]) -> Node | list[Node]:
    """The family's main parameter, from the predictor of each level that has one."""
    link = coding.family.link[coding.family.likelihood.parent]
    if coding.shape in ("categorical", "multinomial"):
        normaliser = reduce(lambda total, eta: apply("logaddexp", total, eta), etas, ZERO)
        return [apply("exp", eta - normaliser) for eta in (ZERO, *etas)]
    if coding.shape == "multivariate":
        return [inverse_link(link, eta) for eta in etas]
    if not coding.is_ordinal:
        if hasattr(coding.family, "transform_backend_eta"):
            raise ModelError(f"The family {coding.family.name} defines transform_backend_eta, which is not supported.")
        return inverse_link(link, etas[0])
    below = [inverse_link(link, threshold - etas[0]) for threshold in thresholds]
    if coding.shape == "cumulative":
        return [upper - lower for lower, upper in zip([ZERO, *below], [*below, ONE], strict=True)]
    probabilities, remaining = [], ONE
    for stop in below:
        probabilities.append(remaining * stop)
        remaining = remaining * (1 - stop)
    return [*probabilities, remaining]


def normal_density(value: Node, mean: Node, variance: Node) -> Node:
    return -0.5 * (square(value - mean) / variance + log(variance)) - HALF_LOG_TAU


def weibull_log_hazard(value: Node, log_mean: Node, shape: Node) -> Node:
    """The log of the cumulative hazard."""
    return shape * (log(value) - log_mean + apply("gammaln", 1 + 1 / shape))


def _is_positive(value: Node) -> bool:
    return isinstance(value, Data) and bool((value.values > 0).all())


def log_density(coding: Coding, parameters: Parameters, eta: Node, value: list[Node]) -> Node:
    """The family's own log density of `value`, whose second column may be its trials."""
    link = coding.family.link[coding.family.likelihood.parent].name
    own = {name: node for name, node in parameters.items() if isinstance(node, Node)}
    # The canonical families are written in their predictor, which is exact in the tails and twice as fast.
    match coding.builtin, link, value:
        case "bernoulli", "logit", [y] if eta.unit is not y.unit:
            return y * eta - apply("softplus", eta)  # linear in y, so a group's rows add up to one binomial
        case "bernoulli", "logit", [y]:
            return -apply("softplus", (1 - 2 * y) * eta)
        case "binomial", "logit", [y, n]:
            ways = apply("gammaln", n + 1) - apply("gammaln", y + 1) - apply("gammaln", n - y + 1)
            return y * eta - n * apply("softplus", eta) + ways
        case "fractional", "logit", [y]:
            return (y * eta - apply("softplus", eta)) / own["dispersion"]
        case "fractional", _, [y]:
            return (y * log(own["p"]) + (1 - y) * apply("log1p", -own["p"])) / own["dispersion"]
        case "poisson", "log", [y]:
            return y * eta - apply("exp", eta) - apply("gammaln", y + 1)
        case "gaussian", _, [y]:
            return normal_density(y, own["mu"], square(own["sigma"]))
        case "lognormal", _, [y] if _is_positive(y):
            return normal_density(log(y), own["mu"], square(own["sigma"])) - log(y)
        case "exponential", "log", [y] if _is_positive(y):
            return -eta - y * apply("exp", -eta)
        case "weibull", "log", [y] if _is_positive(y):
            log_hazard = weibull_log_hazard(y, eta, own["alpha"])
            return log(own["alpha"]) - log(y) + log_hazard - apply("exp", log_hazard)
        case "cumulative", _, [Data() as y] if link in _INVERSE_LINKS and isinstance(parameters.get("threshold"), list):
            return _between_thresholds(link, parameters["threshold"], eta, y)
    return Distribution.node(coding, parameters, value)


def _between_thresholds(link: str, thresholds: Any, eta: Node, y: Data) -> Node:
    """Each row meets only the two thresholds of its own level, however many there are."""
    levels, positions = y.values[:, None] == np.arange(len(thresholds) + 1), [node.position for node in thresholds]
    lower, upper = (Dot(1.0 * own, np.array(positions), y.home) for own in (levels[:, 1:], levels[:, :-1]))
    is_first, is_last = (data(levels[:, end], y.home) for end in (0, -1))
    if link != "logit":
        below, above = (_INVERSE_LINKS[link](threshold - eta) for threshold in (lower, upper))
        return log(apply("maximum", is_last + (1 - is_last) * above - (1 - is_first) * below, 0))
    # The difference of two logistic functions is their product, times a factor that is free of the predictor.
    low, high = lower - _NEVER * is_first, upper + _NEVER * is_last
    width = log(-apply("expm1", apply("minimum", low - high, 0)))
    return width - apply("softplus", low - eta) - apply("softplus", eta - high)


def _t_tails(y: Any, mu: Any, sigma: Any, nu: Any) -> tuple[Any, Any]:
    z = (y - mu) / sigma
    # The incomplete beta function has no derivative at the centre itself.
    beyond = 0.5 * pt.betainc(nu / 2, 0.5, nu / (nu + z**2 + 1e-14 * nu * pt.lt(z**2, 1e-14 * nu)))
    return pt.switch(z < 0, beyond, 1 - beyond), pt.switch(z < 0, 1 - beyond, beyond)


# The probabilities of at most y and of more. PyMC takes the second from the first, which loses it in the upper tail.
EXACT_TAILS: dict[str | None, Callable[..., tuple[Any, Any]]] = {
    "t": _t_tails,
    "gamma": lambda y, mu, alpha: (pt.gammainc(alpha, alpha * y / mu), pt.gammaincc(alpha, alpha * y / mu)),
    "poisson": lambda y, mu: (pt.gammaincc(y + 1, mu), pt.gammainc(y + 1, mu)),
    "negativebinomial": lambda y, mu, alpha: (
        pt.betainc(alpha, y + 1, alpha / (mu + alpha)),
        pt.betainc(y + 1, alpha, mu / (mu + alpha)),
    ),
}


@dataclass(frozen=True, eq=False)
class Distribution:
    """PyMC's distribution for a response, given a flat list of vectors: the parameters, then the response."""

    coding: Coding
    widths: dict[str, int | None]  # per parameter, its number of levels if it has any
    tail: str | None = None  # "below" or "above", for the probability of that side in place of the density

    @classmethod
    def of(
        cls, coding: Coding, parameters: Parameters, value: list[Node], tail: str | None = None
    ) -> tuple["Distribution", tuple[Node, ...]]:
        used = {name: given for name, given in parameters.items() if not (coding.is_ordinal and name == "threshold")}
        widths = {name: len(given) if isinstance(given, list) else None for name, given in used.items()}
        flat = [node for given in used.values() for node in (given if isinstance(given, list) else [given])]
        return cls(coding, widths, tail), (*flat, *value)

    @classmethod
    def node(cls, coding: Coding, parameters: Parameters, value: list[Node], tail: str | None = None) -> Node:
        distribution, args = cls.of(coding, parameters, value, tail)
        return Foreign(distribution, args)

    @property
    def identity(self) -> tuple[Any, ...] | None:
        """What decides the graph, unless the family runs the user's code."""
        return (self.coding.builtin, self.tail, *self.widths.items()) if self.coding.builtin else None

    def grouped(self, args: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        """The parameters by name, with a list for one that has levels, and the response's columns."""
        remaining, parameters = list(args), {}
        for name, width in self.widths.items():
            taken, remaining = remaining[: width or 1], remaining[width or 1 :]
            parameters[name] = taken[0] if width is None else taken
        return parameters, remaining

    def split(self, args: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        parameters, value = self.grouped(args)
        for name in (name for name, width in self.widths.items() if width):
            parameters[name] = pt.stack(pt.broadcast_arrays(*parameters[name]), axis=-1)
        return parameters, value

    def arguments(self, parameters: dict[str, Any], value: list[Any]) -> tuple[Any, dict[str, Any], Any]:
        """The PyMC class, its arguments, and the observed value."""
        family = self.coding.family
        stack = np.stack if all(isinstance(column, np.ndarray) for column in value) else pt.stack
        observed = value[0] if len(value) == 1 else stack(value, axis=-1)
        return adapter.distribution_of(family.likelihood), *adapter.backend_arguments(family, parameters, observed)

    def of_arrays(self, args: list[Any]) -> np.ndarray:
        arrays = np.broadcast_arrays(*args)
        return _density_function(self, len(args))(*(array.ravel() for array in arrays)).reshape(arrays[0].shape)

    def of_tensors(self, args: list[Any]) -> Any:
        parameters, value = self.split(args)
        if self.tail and self.coding.builtin in EXACT_TAILS:
            probability = EXACT_TAILS[self.coding.builtin](*value, **parameters)[self.tail == "above"]
            return pt.log(pt.maximum(probability, 1e-300))
        kind, arguments, observed = self.arguments(parameters, value)
        distribution = kind.dist(**arguments)
        function = {None: pm.logp, "below": pm.logcdf, "above": pm.logccdf}[self.tail]
        return function(distribution, pt.as_tensor(observed).astype(distribution.dtype))

    def own_draws(self, args: list[Any], bounds: Range, generator: np.random.Generator) -> np.ndarray:
        """Of a family that PyMC lacks."""
        if not self.coding.knots:
            raise ModelError(
                "The fractional family models a share's mean and not its distribution, so shares cannot be drawn. "
                "predict() without kind= gives the means, and prior_predictive(var_names=['p']) their prior."
            )
        parameters, _ = self.grouped(args)
        return drawn_times(self.coding.baseline, parameters["mu"], parameters["baseline"], bounds, generator)

    def random(self, args: list[Any]) -> Any:
        kind, arguments, _ = self.arguments(*self.split(args))
        if self.coding.shape != "scalar" and "n" in arguments:
            arguments["n"] = arguments["n"].astype("int64")
        return kind.dist(**arguments)


def _vectors(count: int) -> list[Any]:
    return [pt.vector(dtype="float64") for _ in range(count)]


@lru_cache(maxsize=32)
def _density_function(distribution: Distribution, count: int) -> Callable[..., np.ndarray]:
    inputs = _vectors(count)
    return _Locked(
        pm.compile(inputs, distribution.of_tensors(inputs), mode=adapter.THROUGH_NUMPY, on_unused_input="ignore")
    )


def random_function(distribution: Distribution, count: int, seed: int) -> Callable[..., np.ndarray]:
    """Draws of a response, from flat vectors of its parameters."""
    if distribution.coding.has_own_density:
        generator = np.random.default_rng(seed)
        return lambda *args: distribution.own_draws(list(args), UNLIMITED, generator)
    inputs = _vectors(count)
    draws = distribution.random(inputs)
    return pm.compile(inputs, draws, random_seed=seed, mode=adapter.THROUGH_NUMPY, on_unused_input="ignore")


class _Locked:
    """A PyTensor function keeps its arrays in itself, so threads must take turns."""

    def __init__(self, function: Callable[..., np.ndarray]) -> None:
        self.function, self.lock = function, threading.Lock()

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        with self.lock:
            return self.function(*arrays)
