"""A DataTree as plain data. Names are values here, so any text will do."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from latentmundlak.storage.values import Encoder, NotData


def tree_parts(tree: xr.DataTree) -> dict[str, Any]:
    group = tree.to_dataset(inherit=False)
    stacked = {dim: index for dim, index in group.indexes.items() if isinstance(index, pd.MultiIndex)}
    return {
        "variables": {name: _variable_parts(group.variables[name]) for name in group.data_vars},
        "coords": {name: _variable_parts(group.variables[name]) for name in group.coords if name not in stacked},
        "stacked": {dim: index for dim, index in stacked.items() if dim in group.dims},
        "attrs": _plain(group.attrs),
        "children": {name: tree_parts(child) for name, child in tree.children.items()},
    }


def tree_from(parts: Mapping[str, Any]) -> xr.DataTree:
    variables, coords = ({name: xr.Variable(*v) for name, v in parts[key].items()} for key in ("variables", "coords"))
    group = xr.Dataset(variables, coords, parts["attrs"])
    for dim, index in parts["stacked"].items():
        group = group.assign_coords(xr.Coordinates.from_pandas_multiindex(index, dim))
    return xr.DataTree(group, {name: tree_from(child) for name, child in parts["children"].items()})


def _variable_parts(variable: xr.Variable) -> list[Any]:
    return [variable.dims, variable.to_numpy(), _plain(variable.attrs)]


def _plain(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    """An attribute that is not data is kept as its text."""

    def plain(value: Any) -> Any:
        try:
            Encoder().encode(value)
        except NotData:
            return str(value)
        return value

    return {key: plain(value) for key, value in attrs.items()}
