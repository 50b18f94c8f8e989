"""Priors as a few vectors, one per distribution, so that many parameters need no more instructions than one."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from bambi import Prior
from pymc.distributions import transforms

from latentmundlak.errors import ModelError
from latentmundlak.expression.evaluator.routes import Route, known, take, total
from latentmundlak.expression.nodes import Node, Unit, add_all, data
from latentmundlak.graph.parameters import Parameter, ParameterTable, along_first_axis
from latentmundlak.priors.kinds import SUPPORTS, PerLevel, parts_of, support
from latentmundlak.sampling.lowering import lowered
from latentmundlak.sampling.tracing import Untraceable, traced
from latentmundlak.sampling.unusual_priors import UnusualPriors

_FLAT = ("Flat", "HalfFlat", "Uniform")


@dataclass(frozen=True)
class PriorVector:
    distribution: str
    positions: np.ndarray
    arguments: dict[str, np.ndarray]

    def log_density(self, vector: Node) -> Node:
        def of_pymc(inputs: list[Any]) -> Any:
            arguments = dict(zip(self.arguments, inputs[1:], strict=True))
            return pm.logp(getattr(pm, self.distribution).dist(**arguments), inputs[0])

        unit = Unit("prior", len(self.positions))
        args = [take(vector, Route(unit, self.positions)), *(known(data(v, unit)) for v in self.arguments.values())]
        return total(traced(of_pymc, args, (self.distribution, *self.arguments)), unit)


@dataclass(frozen=True)
class PriorLayout:
    """Each array has an entry per position of the parameter vector."""

    vectors: list[PriorVector]
    lower: np.ndarray
    upper: np.ndarray
    fixed: np.ndarray  # NaN where the parameter is sampled; zero where `unusual` derives it
    follows: np.ndarray  # it must exceed the entry before it
    unusual: UnusualPriors
    holds: np.ndarray  # how firmly a hyperparameter is held while the mode is sought


def log_prior(layout: PriorLayout, vector: Node) -> Node:
    return add_all(
        [*(prior.log_density(vector) for prior in layout.vectors), *lowered([layout.unusual.log_density], vector)]
    )


def _pieces(parameter: Parameter) -> list[tuple[np.ndarray, Prior]]:
    if isinstance(parameter.prior, PerLevel):
        return list(zip(parameter.positions, parameter.prior.parts, strict=True))
    return [(parameter.positions, along_first_axis(parameter.prior, parameter))]


def _is_simple(prior: Prior) -> bool:
    arguments = {key: value for key, value in prior.args.items() if value is not transforms.ordered}
    are_numbers = all(isinstance(value, np.ndarray | np.number | list | tuple) for value in arguments.values())
    is_ordered_within_bounds = len(arguments) < len(prior.args) and np.isfinite(support(prior)).any()
    has_options = bool(arguments.keys() & {"initval", "shape", "size", "dims"})
    is_known = prior.name in (*SUPPORTS, "Constant") and prior.dist is None
    return is_known and are_numbers and not has_options and not is_ordered_within_bounds


def _unusual_priors(table: ParameterTable) -> tuple[list[Parameter], UnusualPriors]:
    """First, the parameters whose priors are common distributions with numbers as arguments."""
    simple, unusual = [], UnusualPriors(table.size)
    for parameter in table.parameters:
        if all(_is_simple(prior) for _, prior in _pieces(parameter)):
            simple.append(parameter)
            continue
        try:
            if any("initval" in part.args for part in parts_of(parameter.prior)):
                raise Untraceable("a starting value")
            unusual.add(parameter, table)
        except Untraceable as error:
            raise Untraceable(f"the prior of {parameter.name!r}, which has {error}") from error
    return simple, unusual


def layout_of(table: ParameterTable) -> PriorLayout:
    """Raises `Untraceable` if only PyMC can sample a prior."""
    simple, unusual = _unusual_priors(table)
    lower, upper = np.full(unusual.size, -np.inf), np.full(unusual.size, np.inf)
    fixed, follows = np.full(unusual.size, np.nan), np.zeros(unusual.size, dtype=bool)
    fixed[list(unusual.derived)] = 0
    holds = np.zeros(unusual.size)
    for positions, low, high, hold in unusual.entries:
        lower[positions], upper[positions], holds[positions] = low, high, hold
    grouped = defaultdict(list)
    for parameter in simple:
        for positions, prior in _pieces(parameter):
            arguments = {
                key: _spread(value, positions, parameter) for key, value in prior.args.items() if key != "transform"
            }
            if prior.name == "Constant":
                fixed[positions.ravel()] = arguments["value"]
                continue
            lower[positions], upper[positions] = support(prior)
            if parameter.is_scale and parameter.slot.kind == "scalar":
                lower[positions] = np.maximum(lower[positions], 0)
            follows[positions.ravel()[1:]] = "transform" in prior.args
            if prior.name not in _FLAT:
                grouped[prior.name, *sorted(arguments)].append((positions.ravel(), arguments))
    vectors = [
        PriorVector(
            name,
            np.concatenate([positions for positions, _ in members]),
            {key: np.concatenate([arguments[key] for _, arguments in members]) for key in keys},
        )
        for (name, *keys), members in sorted(grouped.items())
    ]
    return PriorLayout(vectors, lower, upper, fixed, follows, unusual, holds)


def _spread(value: np.ndarray, positions: np.ndarray, parameter: Parameter) -> np.ndarray:
    try:
        return np.broadcast_to(np.asarray(value, dtype=float), positions.shape).ravel()
    except ValueError:
        raise ModelError(
            f"The prior of {parameter.name!r} has an argument of shape {np.shape(value)}, but the parameter's is "
            f"{positions.shape}."
        ) from None
