"""Links and densities of Bambi's families, as expressions."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from latentmundlak import adapter
from latentmundlak.design.responses import BOUND_COLUMNS, Coding
from latentmundlak.errors import ModelError
from latentmundlak.graph.expression import ONE, ZERO, Node, apply, common_unit, log, sqrt, square

# A family's parameters after their links. Probabilities of levels are lists.
type Parameters = dict[str, Node | list[Node]]

HALF_LOG_TAU = 0.5 * math.log(math.tau)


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


def inverse_link(link: Any, eta: Node) -> Node:
    if link.name in _INVERSE_LINKS:
        return _INVERSE_LINKS[link.name](eta)
    return Node("link", (eta,), eta.unit, link)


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


def log_density(coding: Coding, parameters: Parameters, eta: Node, value: list[Node]) -> Node:
    """The log density of `value`, whose further columns are trials, bounds or weights."""
    link = coding.family.link[coding.family.likelihood.parent].name if coding.wrapper is None else None
    # The canonical families are written in their predictor, which is exact in the tails and twice as fast.
    match coding.builtin, link, value:
        case "bernoulli", "logit", [y] if eta.unit is not y.unit:
            return y * eta - apply("softplus", eta)  # linear in y, so a group's rows add up to one binomial
        case "bernoulli", "logit", [y]:
            return -apply("softplus", (1 - 2 * y) * eta)
        case "binomial", "logit", [y, n]:
            ways = apply("gammaln", n + 1) - apply("gammaln", y + 1) - apply("gammaln", n - y + 1)
            return y * eta - n * apply("softplus", eta) + ways
        case "poisson", "log", [y]:
            return y * eta - apply("exp", eta) - apply("gammaln", y + 1)
    distribution, args = Distribution.of(coding, parameters, value)
    return Node("density", args, common_unit(args), distribution)


@dataclass(frozen=True, eq=False)
class Distribution:
    """PyMC's distribution for a response, given a flat list of vectors: the parameters, then the response."""

    coding: Coding
    widths: dict[str, int | None]  # per parameter, its number of levels if it has any

    @classmethod
    def of(cls, coding: Coding, parameters: Parameters, value: list[Node]) -> tuple["Distribution", tuple[Node, ...]]:
        used = {name: given for name, given in parameters.items() if not (coding.is_ordinal and name == "threshold")}
        widths = {name: len(given) if isinstance(given, list) else None for name, given in used.items()}
        flat = [node for given in used.values() for node in (given if isinstance(given, list) else [given])]
        return cls(coding, widths), (*flat, *value)

    @property
    def identity(self) -> tuple[Any, ...] | None:
        """What decides the graph, unless the family runs the user's code."""
        coding = self.coding
        return (coding.builtin, coding.wrapper, coding.bounded_sides, *self.widths.items()) if coding.builtin else None

    def split(self, args: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        remaining, parameters = list(args), {}
        for name, width in self.widths.items():
            taken, remaining = remaining[: width or 1], remaining[width or 1 :]
            parameters[name] = taken[0] if width is None else pt.stack(pt.broadcast_arrays(*taken), axis=-1)
        return parameters, remaining

    def arguments(self, parameters: dict[str, Any], value: list[Any]) -> tuple[Any, dict[str, Any], Any]:
        """The PyMC class, its arguments, and the observed value."""
        family, wrapper = self.coding.family, self.coding.wrapper
        stack = np.stack if all(isinstance(column, np.ndarray) for column in value) else pt.stack
        observed = value[0] if len(value) == 1 or wrapper else stack(value, axis=-1)
        arguments = {**parameters, "observed": observed}
        if hasattr(family, "transform_backend_kwargs") and not self.coding.is_ordinal:
            arguments = family.transform_backend_kwargs(arguments)
        observed = arguments.pop("observed")
        base = adapter.distribution_of(family.likelihood)
        if wrapper == "censored":
            status, where = value[-1], pt.switch
            bounds = {
                "lower": where(pt.eq(status, -1), observed, -np.inf),
                "upper": where(pt.eq(status, 1), observed, np.inf),
            }
            return pm.Censored, {"dist": base.dist(**arguments), **bounds}, observed
        if wrapper in ("truncated", "constrained"):
            bounds = {side: value[BOUND_COLUMNS[side]] for side in self.coding.bounded_sides}
            return pm.Truncated, {"dist": base.dist(**arguments), "lower": None, "upper": None, **bounds}, observed
        return base, arguments, observed

    def log_density(self, args: list[Any]) -> Any:
        parameters, value = self.split(args)
        kind, arguments, observed = self.arguments(parameters, value)
        if kind is pm.Truncated and self.coding.builtin == "gaussian" and len(self.coding.bounded_sides) == 1:
            # PyMC's truncated normal has no gradient when one bound is a vector and the other is absent.
            base, (side,) = arguments["dist"], self.coding.bounded_sides
            is_outside, mass = (pt.lt, pm.logccdf) if side == "lower" else (pt.gt, pm.logcdf)
            inside = pm.logp(base, observed) - mass(base, arguments[side])
            return pt.switch(is_outside(observed, arguments[side]), -np.inf, inside)
        distribution = kind.dist(**arguments)
        density = pm.logp(distribution, pt.as_tensor(observed).astype(distribution.dtype))
        return density * value[1] if self.coding.wrapper == "weighted" else density

    def random(self, args: list[Any]) -> Any:
        """As in Bambi, predictions ignore censoring and truncation, and respect constraints."""
        parameters, value = self.split(args)
        kind, arguments, _ = self.arguments(parameters, value)
        if self.coding.shape != "scalar" and "n" in arguments:
            arguments["n"] = arguments["n"].astype("int64")
        return arguments["dist"] if self.coding.wrapper in ("censored", "truncated") else kind.dist(**arguments)
