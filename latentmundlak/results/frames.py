"""One fit per imputed data frame: their draws as one DataTree, and each frame's own draws back from it.

The frames' chains stand one after another. What means something else in each frame is kept in a group of its own.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Concatenate

import numpy as np
import xarray as xr

from latentmundlak.errors import ModelError
from latentmundlak.graph.observations import OBS_DIM
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.results.deferred import STATE_GROUP
from latentmundlak.results.fit import Fit

FRAMES_GROUP = "frames"
_CHAINS = "chains_per_frame"
# Under these names, a selection of the pooled chains or draws passes the frames' own groups by.
_OWN_DIMS = {"chain": "frame_chain", "draw": "frame_draw"}

type Groups = dict[str, xr.Dataset]


def estimated_names(table: ParameterTable) -> set[str]:
    """The coefficients of columns that were estimated from the frame itself."""
    return {p.name for p in table.parameters if p.slot.term is not None and p.slot.term.by_group is not None}


def pooled_tree(trees: Sequence[xr.DataTree], tables: Sequence[ParameterTable]) -> xr.DataTree:
    if len(trees) == 1:
        return trees[0]
    chains, unshared = trees[0]["posterior"].sizes["chain"], set().union(*map(estimated_names, tables))
    frames = [{str(name): child.to_dataset() for name, child in tree.children.items()} for tree in trees]
    pooled = {"observed_data": frames[0]["observed_data"]}
    for name in (name for name in frames[0] if name not in (*pooled, STATE_GROUP) and all(name in f for f in frames)):
        pooled[name] = _stacked([frame[name] for frame in frames], range(0, chains * len(frames), chains), unshared)
        for frame in frames:
            frame[name] = frame[name][[key for key in frame[name].data_vars if key not in pooled[name]]]
    times = [tree["posterior"].attrs.get("sampling_time", np.nan) for tree in trees]
    pooled["posterior"].attrs |= {_CHAINS: chains, "sampling_time": float(np.sum(times))}
    own = {
        f"{FRAMES_GROUP}/{place}/{name}": _renamed(group, _OWN_DIMS)
        for place, frame in enumerate(frames)
        for name, group in frame.items()
        if group.data_vars or name in ("posterior", STATE_GROUP)
    }
    return xr.DataTree.from_dict(pooled | own)


def _renamed(group: xr.Dataset, names: Mapping[str, str]) -> xr.Dataset:
    return group.rename({old: new for old, new in names.items() if old in group.dims})


def _stacked(groups: Sequence[xr.Dataset], starts: Iterable[int], unshared: Iterable[str] = ()) -> xr.Dataset:
    """The variables that all the groups have alike. Each group's chains are counted on from its start."""

    def is_shared(name: Any) -> bool:
        first = groups[0][name]
        return all(
            name in group and group[name].dims == first.dims and all(group[d].equals(first[d]) for d in first.dims[1:])
            for group in groups
        )

    names = [name for name in groups[0].data_vars if name not in unshared and is_shared(name)]
    parts = [g[names].assign_coords(chain=g["chain"] + start) for g, start in zip(groups, starts, strict=True)]
    return xr.concat(parts, "chain", combine_attrs="override") if names else xr.Dataset()


class PooledFit(Fit):
    """Its design is the first frame's, which serves for names. Whatever reads the data goes through `frames`."""

    def __init__(self, models: Sequence[tuple[ParameterTable, Callable[..., Any]]], idata: xr.DataTree) -> None:
        super().__init__(*models[0], idata)
        if _CHAINS not in self.posterior.attrs or FRAMES_GROUP not in idata.children:
            raise ModelError(
                f"This model has {len(models)} data frames, but idata is not the whole result of its fit()."
            )
        if not self.posterior.indexes["chain"].is_monotonic_increasing:
            self.posterior = self.posterior.sortby("chain")
            self.coords["chain"] = self.posterior["chain"].to_numpy()
        self._models, self._chains = models, int(self.posterior.attrs[_CHAINS])
        self.places = [int(place) for place in np.unique(self.coords["chain"] // self._chains)]  # in the list of frames

    @cached_property
    def frames(self) -> list[Fit]:
        return [Fit(*self._models[place], self._own_tree(place)) for place in self.places]

    def _own_tree(self, place: int) -> xr.DataTree:
        chains = self.coords["chain"][self.coords["chain"] // self._chains == place]
        chosen = {"chain": chains - place * self._chains, "draw": self.coords["draw"]}
        dims, own = {new: old for old, new in _OWN_DIMS.items()}, self.idata[FRAMES_GROUP][str(place)].children
        groups = {str(name): _renamed(child.to_dataset(), dims) for name, child in own.items()}
        for name in (name for name in ("posterior", "sample_stats", self.UNADJUSTED) if name in self.idata.children):
            shared = self.idata[name].to_dataset()
            places = shared.indexes["chain"].get_indexer(chains)
            run = slice(places[0], places[-1] + 1)  # which copies no draws
            shared = shared.isel(chain=run if (np.diff(places) == 1).all() else places).assign_coords(
                chain=chosen["chain"]
            )
            groups[name] = shared.assign(groups[name].sel(chosen).data_vars) if groups.get(name) else shared
        return xr.DataTree.from_dict(groups)

    @cached_property
    def vector(self) -> np.ndarray:
        """Laid out as the first frame's. What the frames do not share is NaN."""
        unshared, parts = estimated_names(self.table), []
        for frame in self.frames:
            own = {parameter.name: parameter for parameter in frame.table.parameters}
            parts.append(np.full((self.table.size, frame.size), np.nan))
            for p in self.table.parameters:
                if p.name not in unshared and p.name in own and own[p.name].shape == p.shape:
                    parts[-1][p.positions] = frame.vector[own[p.name].positions]
        return np.hstack(parts)

    def values(self, name: str, index: np.ndarray | None = None) -> np.ndarray:
        return np.concatenate([frame.values(name, index) for frame in self.frames], axis=-1)

    def joined(self, parts: Sequence[xr.Dataset]) -> xr.Dataset:
        """A group of the DataTree, from each frame's. The variables that only a frame has stay where they are."""
        own = (self.idata[FRAMES_GROUP][str(place)]["posterior"].data_vars for place in self.places)
        unshared = {str(name) for names in own for name, array in names.items() if OBS_DIM not in array.dims}
        return _stacked(parts, [place * self._chains for place in self.places], unshared)


def groups_over_frames(fit: Fit, compute: Callable[[Fit], Groups]) -> Groups:
    """The groups of a DataTree that `compute` makes of each frame's fit, with all the frames' chains."""
    found = [compute(frame) for frame in fit.frames]
    if not isinstance(fit, PooledFit):
        return found[0]
    return {name: fit.joined([groups[name] for groups in found]) for name in found[0]}


def over_frames[**P, T](function: Callable[Concatenate[Fit, P], T]) -> Callable[Concatenate[Fit, P], T]:
    """Runs a function of a fit on each frame's own data and draws, and joins the arrays of draws in its results."""

    @functools.wraps(function)
    def pooled(fit: Fit, /, *args: P.args, **kwargs: P.kwargs) -> T:
        found = [function(frame, *args, **kwargs) for frame in fit.frames]
        return found[0] if len(found) == 1 else _joined(found)

    return pooled


def _joined(parts: Sequence[Any]) -> Any:
    """Labels and notes are the first frame's."""
    first = parts[0]
    if isinstance(first, np.ndarray):
        return np.concatenate(parts, axis=-1)
    if is_dataclass(first) and not isinstance(first, type):
        arrays = [field.name for field in fields(first) if isinstance(getattr(first, field.name), np.ndarray)]
        return replace(first, **{name: _joined([getattr(part, name) for part in parts]) for name in arrays})
    if not isinstance(first, list | tuple) or all(isinstance(item, str) for part in parts for item in part):
        return first
    if len({len(part) for part in parts}) > 1:
        raise ModelError("The data frames differ in which quantities can be told, so these cannot be pooled.")
    return type(first)(_joined(items) for items in zip(*parts, strict=True))


def by_frame(draws: np.ndarray, fit: Fit) -> list[np.ndarray]:
    """Pooled draws, along the last axis, as each frame's."""
    return np.split(draws, np.cumsum([frame.size for frame in fit.frames])[:-1], axis=-1)


def share_between(draws: np.ndarray, fit: Fit) -> np.ndarray:
    """The share of the variance of these draws, along the last axis, that lies between the frames."""
    parts = by_frame(draws, fit)
    within, total = sum(part.var(axis=-1) * part.shape[-1] for part in parts) / fit.size, draws.var(axis=-1)
    return np.asarray(np.where(np.ptp(draws, axis=-1) > 0, 1 - within / np.maximum(total, 1e-300), 0))
