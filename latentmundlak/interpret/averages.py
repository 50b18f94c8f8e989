"""`average_by`: Bambi averages the rows' interval bounds, which is no interval of their average.

So each row's draws are replaced by the average's before Bambi sums them up. It then averages equal bounds.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from latentmundlak.compat import adapter
from latentmundlak.design.records import Design
from latentmundlak.design.stages import population_weights
from latentmundlak.graph.observations import OBS_DIM
from latentmundlak.interpret.proxy import Proxy


def averaging_arguments(proxy: Proxy, given: dict[str, Any]) -> dict[str, Any]:
    """Extends the last function that Bambi applies to the draws: the slope, or else the transform.

    A ratio is that of the two averages.
    """
    by = given["average_by"]

    def then_averaged(function: Callable[..., xr.DataArray]) -> Callable[..., xr.DataArray]:
        return functools.wraps(function)(lambda *draws: _averaged(function(*draws), proxy, by))

    if "slope" in given:
        return {"slope": then_averaged(adapter.slope_function(given["slope"]))}
    if (name := given.get("comparison")) in ("ratio", "lift"):

        def compare(reference: xr.DataArray, contrast: xr.DataArray) -> xr.DataArray:
            return _averaged(contrast, proxy, by) / _averaged(reference, proxy, by) - (name == "lift")

        compare.__name__ = name
        return {"comparison": compare}
    transforms, key = given["transforms"] or {}, adapter.transform_key(proxy, given["target"])
    return {"transforms": {**transforms, key: then_averaged(transforms.get(key, lambda draws: draws))}}


def _fitted_weights(design: Design) -> np.ndarray:
    """How much each fitted row counts, as in `effects`."""
    repeats = design.outcome.measurements(design.sample).weights if design.outcome.spec.unit is None else 1
    return np.asarray(repeats * population_weights(design, None))


def _averaged(draws: xr.DataArray, proxy: Proxy, by: Any) -> xr.DataArray:
    rows = proxy.grid
    for name in proxy.focal:  # a comparison or slope has a row for each row of the focal variable's first value
        rows = rows[rows[name] == rows[name].iloc[0]]
    keys = [] if by == "all" else [name for name in ([by] if isinstance(by, str) else by) if name in rows]
    blocks = rows.groupby(keys, observed=True).indices.values() if keys else [slice(None)]
    result = draws.transpose(OBS_DIM, ...).astype(float)
    values: np.ndarray = result.to_numpy()
    weights = np.ones(len(rows)) if proxy.is_grid else _fitted_weights(proxy.model.design)
    for block in blocks:
        values[block] = np.average(values[block], axis=0, weights=weights[block] + 1e-300)
    return result.copy(data=values).transpose(*draws.dims)
