"""The fit's parameters, one number at a time, under the labels that `summary` gives them."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from arviz_stats.base import array_stats

from latentmundlak.graph.observations import OBS_DIM, ROW_DIM
from latentmundlak.graph.parameters import FACTOR
from latentmundlak.priors.kinds import support
from latentmundlak.priors.slots import Slot
from latentmundlak.results.fit import Fit

type Bounds = tuple[float, float]

UNBOUNDED = (-np.inf, np.inf)


@dataclass(frozen=True)
class Scalar:
    label: str
    draws: np.ndarray  # one chain after another
    slot: Slot | None
    bounds: Bounds
    is_scale: bool = False  # a group or residual sd


def scalar_names(fit: Fit) -> list[str]:
    """The variables that do not have a value per group or row."""
    return [
        str(name)
        for name, array in fit.posterior.variables.items()
        if "draw" in array.dims
        and name != "draw"
        and not any(dim in (OBS_DIM, ROW_DIM) or str(dim).endswith(FACTOR) for dim in array.dims)
    ]


def scalars_of(fit: Fit) -> list[Scalar]:
    owners: dict[str, tuple[Any, ...]] = {p.name: (p.slot, _bounds(p), p.is_scale) for p in fit.table.parameters}
    for block in fit.design.blocks:
        owners |= {fit.table.naming.of(name): (fit.table.slots[block.name], (-1, 1)) for name in block.pair_names()}
    found = []
    for name in scalar_names(fit):
        dims = fit.posterior[name].dims[2:]
        levels = itertools.product(*(fit.posterior[dim].to_numpy() for dim in dims))
        for level, draws in zip(levels, fit.stored(name, dims).reshape(-1, fit.size), strict=True):
            label = f"{name}[{', '.join(map(str, level))}]" if level else name
            found.append(Scalar(label, draws, *owners.get(name, (None, UNBOUNDED))))
    return found


def _bounds(parameter: Any) -> Bounds:
    """An intercept's prior is on another number than the reported one."""
    if parameter.slot.kind == "intercept" or parameter.slot.parameter == "threshold":
        return UNBOUNDED
    lower, upper = support(parameter.prior)
    return max(float(np.min(lower)), 0 if parameter.is_scale else -np.inf), float(np.max(upper))


def estimate(draws: np.ndarray, prob: float, bounds: Bounds = UNBOUNDED, is_ratio: bool = False) -> dict[str, float]:
    """The columns that the tables share. Only a robust interval can pass the bounds.

    A ratio's interval is that of its logarithm, so that it excludes 1 just where the link scale's excludes 0.
    """
    ends = np.exp(array_stats.hdi(np.log(draws), prob)) if is_ratio else array_stats.hdi(draws, prob)
    lower, upper = np.clip(ends, *bounds)
    stem = f"hdi{100 * prob:g}"
    return {"mean": draws.mean(), "sd": draws.std(ddof=1), f"{stem}_lb": lower, f"{stem}_ub": upper}
