"""The probability that a family gives to a range, and densities that are censored, truncated or weighted."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from latentmundlak.design.measured.limits import Range
from latentmundlak.design.measured.recording import EXACT
from latentmundlak.design.measured.responses import Coding
from latentmundlak.expression.nodes import ONE, ZERO, Data, Node, Unit, apply, data, indicator, log, square, values_of
from latentmundlak.graph.families import EXACT_TAILS, Distribution, Parameters, log_density, weibull_log_hazard
from latentmundlak.graph.hazards import Hazards

_DEEP = -30.0  # erfc underflows a little beyond this many sds
_HARMLESS = 0.5  # a valid value of every built-in family's parameters


def _log1mexp(value: Node) -> Node:
    return log(-apply("expm1", value))


def _log_normal_cdf(z: Node) -> Node:
    def series(t: Node) -> Node:
        return apply("log1p", (3 / square(t) - 1) / square(t))

    near, far = apply("maximum", z, _DEEP), apply("minimum", z, _DEEP)
    beyond = -0.5 * (far - _DEEP) * (far + _DEEP) - log(far / _DEEP) + (series(far) - series(ZERO + _DEEP))
    return log(0.5 * apply("erfc", near * -math.sqrt(0.5))) + beyond


def _log_laplace_cdf(z: Node) -> Node:
    return apply("minimum", z, 0) + log(1 - 0.5 * apply("exp", -apply("maximum", z, 0)))


@dataclass(frozen=True)
class Law:
    """A family at given parameters, on a unit."""

    coding: Coding
    parameters: Parameters
    unit: Unit
    trials: tuple[Node, ...] = ()  # or whichever further columns the family's response has

    def _get(self, name: str) -> Node:
        found = self.parameters[name]
        assert isinstance(found, Node)
        return found

    @property
    def hazards(self) -> Hazards:
        ratios = self.parameters["baseline"]
        assert isinstance(ratios, list)
        return Hazards(self.coding.baseline, self._get("mu"), ratios, self.unit)

    def tail(self, side: str, value: Node) -> Node:
        """The log probability of at most `value` ("below"), or of more ("above")."""
        oriented: Callable[[Node], Node] = (lambda z: z) if side == "below" else (lambda z: -z)
        match self.coding.builtin:
            case "gaussian" | "lognormal" as name:
                deviation = (log(value) if name == "lognormal" else value) - self._get("mu")
                return _log_normal_cdf(oriented(deviation) / self._get("sigma"))
            case "laplace":
                return _log_laplace_cdf(oriented(value - self._get("mu")) / self._get("b"))
            case "exponential" | "weibull" as name:
                hazard = value / self._get("mu")
                if name == "weibull":
                    hazard = apply("exp", weibull_log_hazard(value, log(self._get("mu")), self._get("alpha")))
                return _log1mexp(-hazard) if side == "below" else -hazard
        return Distribution.node(self.coding, self.parameters, [value, *self.trials], side)

    def between(self, low: Node, high: Node, mask: Node = ONE) -> Node:
        """The log probability of (low, high]. Where `mask` is zero the two may be equal."""
        result = self.tail("below", high)
        ratio = self.tail("below", low) - result
        if self.coding.builtin in ("gaussian", "lognormal", "laplace", "exponential", "weibull", *EXACT_TAILS):
            # F(high) - F(low) = F(high) S(low) - F(low) S(high), which loses no digits in either tail.
            above = self.tail("above", low)
            result, ratio = result + above, ratio + self.tail("above", high) - above
        return result + _log1mexp(mask * ratio - (1 - mask))

    def only(self, mask: Node) -> Law:
        """Harmless where `mask` is zero, so that what is masked out there is finite and has a finite gradient."""
        if self.coding.builtin is None:
            return self
        parameters = {
            name: _harmless(node, mask) if isinstance(node, Node) and node.unit else node
            for name, node in self.parameters.items()
        }
        return replace(self, parameters=parameters, trials=tuple(_harmless(n, mask, 2) for n in self.trials))

    def column(self, values: np.ndarray, rows: np.ndarray) -> Node:
        """The values in the marked rows, and a harmless one elsewhere."""
        harmless = values[rows][0] if self.coding.builtin is None else 0 if self.coding.is_discrete else _HARMLESS
        return data(np.where(rows, values, harmless), self.unit, is_value=True)

    def log_mass(self, limits: Range) -> Node:
        """Zero where the range has no limit."""
        has_low, has_high, total = np.isfinite(limits.low), np.isfinite(limits.high), ZERO
        for side, rows in (("above", has_low & ~has_high), ("below", ~has_low & has_high), ("", has_low & has_high)):
            if rows.any():
                mask = indicator(rows, self.unit)
                law, low, high = self.only(mask), self.column(limits.low, rows), self.column(limits.high, rows)
                mass = law.tail(side, low if side == "above" else high) if side else law.between(low, high, mask)
                total = total + mask * mass
        return total


def _harmless(node: Node, mask: Node, value: float = _HARMLESS) -> Node:
    return mask * node + (1 - mask) * value


@dataclass(frozen=True)
class Limits:
    """What is known of each element's value. A range has no limit where it would cut nothing off."""

    status: np.ndarray
    censored: Range  # within the bounds
    bounds: Range

    def __getitem__(self, index: np.ndarray) -> Limits:
        return Limits(self.status[index], self.censored[index], self.bounds[index])


def weights_node(weights: np.ndarray, unit: Unit) -> Node:
    return ONE if (weights == 1).all() else data(weights, unit)


def recorded_density(
    law: Law, eta: Node, value: Node, is_counted: np.ndarray, limits: Limits | None, weights: np.ndarray
) -> Node:
    """Per counted element: its weight times the log density of its value or censored range, given its bounds."""
    if law.coding.knots:
        open_range = Range(np.full(law.unit.size, -np.inf), np.full(law.unit.size, np.inf))
        limits = limits or Limits(np.full(law.unit.size, EXACT), open_range, open_range)
        times = np.where(limits.status == EXACT, values_of(value), np.nan)
        density = law.hazards.log_likelihood(eta, times, limits.censored, limits.bounds, is_counted)
        return weights_node(weights, law.unit) * density
    if limits is None:
        density = log_density(law.coding, law.parameters, eta, [value, *law.trials])
        return indicator(is_counted, law.unit) * weights_node(weights, law.unit) * density
    is_exact = is_counted & (limits.status == EXACT)
    mask, exact = indicator(is_exact, law.unit), ZERO
    if is_exact.any():
        own = law.only(mask)
        if isinstance(value, Data):
            if (is_outside := is_exact & ~limits.bounds.allows(value.values, law.coding)).any():
                exact = data(np.where(is_outside, -np.inf, 0), law.unit)
            value = law.column(value.values, is_exact)
        elif law.coding.builtin:
            value = _harmless(value, mask, 0 if law.coding.is_discrete else _HARMLESS)
        exact += mask * log_density(law.coding, own.parameters, _harmless(eta, mask), [value, *own.trials])
    return weights_node(weights, law.unit) * (exact + law.log_mass(limits.censored) - law.log_mass(limits.bounds))
