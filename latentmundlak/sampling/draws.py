"""What any sampler hands back."""

from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from latentmundlak.collapse.density import Density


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
