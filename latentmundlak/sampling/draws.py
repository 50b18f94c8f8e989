"""What any sampler hands back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xarray as xr

from latentmundlak.collapse.density import Density
from latentmundlak.expression.nodes import Unit
from latentmundlak.support.memory import require_memory


class Integrals(NamedTuple):
    """The units whose normals were integrated out, finest first, and the lattice points for drawing each normal."""

    units: tuple[Unit, ...] = ()
    lattice: int = 0


@dataclass
class RawDraws:
    """The last axis of each array runs over the draws of one chain after another."""

    chains: int
    vector: np.ndarray
    density: Density
    normals: dict[str, np.ndarray] = field(default_factory=dict)  # by name; a row per active element
    variables: dict[str, xr.DataArray] = field(default_factory=dict)  # those that only the PyMC model knows
    groups: dict[str, xr.Dataset] = field(default_factory=dict)  # sample_stats and the like
    attrs: dict[str, object] = field(default_factory=dict)
    warmup: "RawDraws | None" = None
    integrals: Integrals = field(default_factory=Integrals)


def require_memory_for_draws(values: int, unknowns: int) -> None:
    """A sampler holds about three copies of its values."""
    require_memory(3 * 8 * values, f"The draws of {unknowns:,} unknowns", "Ask for fewer draws or chains.")
