"""Posteriors of arbitrary draws. Effects and predictions are arithmetic on draws, so they need no sampling."""

import numpy as np
import xarray as xr


def invented_posterior(model, seed=2, draws=20, values=None, spread=(0.2, 0.9)):
    """Every parameter, group effect and latent value is uniform, unless `values` gives it by name."""
    table, rng = model.table, np.random.default_rng(seed)
    shapes = {p.name: (p.dims, p.shape) for p in table.parameters if p.is_reported}
    for name, output in model.plan(True).outputs.items():
        if not output.is_offset:
            own = () if output.unit is None else (output.unit.size, *(place + 1 for place in max(output.nodes)))
            shapes[name] = (output.dims, own)
    arrays = {name: rng.uniform(*spread, (2, draws, *shape)) for name, (_, shape) in shapes.items()}
    for name, array in arrays.items():
        if name.endswith("threshold"):
            arrays[name] = np.cumsum(array, axis=-1)
        elif name.startswith("cor("):
            arrays[name] = array / 3
        elif name in (values or {}):
            arrays[name] = np.broadcast_to(np.asarray(values[name], dtype=float), array.shape).copy()
    for name in (name for name in values or {} if name.startswith("cor(") or name.endswith("threshold")):
        arrays[name][...] = values[name]
    assert set(values or {}) <= set(arrays)
    variables = {name: (("chain", "draw", *shapes[name][0]), array) for name, array in arrays.items()}
    used = {dim for dims, _ in shapes.values() for dim in dims}
    coords = {dim: table.coordinate(dim) for dim in table.dims() if dim in used}
    posterior = xr.Dataset(variables, coords | {"chain": [0, 1], "draw": np.arange(draws)})
    observed = xr.Dataset(coords={"__obs__": np.arange(len(model.data))})
    return xr.DataTree.from_dict({"posterior": posterior, "observed_data": observed})
