"""Reads a fit's draws back from its DataTree."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latentmundlak.design.reading.frame import relabelled
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.expression.nodes import Given
from latentmundlak.graph.observations import Output
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.results.deferred import STATE_GROUP, Deferred
from latentmundlak.results.tree import dataset, draws_along, output_variable
from latentmundlak.sampling.plan import Plan
from latentmundlak.support.memory import require_memory


class Fit:
    """A model's parameters together with draws of them. The draws may be any selection of the fit's."""

    UNADJUSTED = "unadjusted_posterior"  # the group with the parameters as they were sampled, if they were then moved

    def __init__(self, table: ParameterTable, plans: Callable[[bool], Plan], idata: xr.DataTree) -> None:
        if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
            raise ModelError("idata must be the DataTree that fit() returned, with its posterior group.")
        self.table, self.design, self.plans, self.idata = table, table.design, plans, idata
        self.posterior = idata["posterior"].to_dataset()
        self.chains = self.posterior.sizes["chain"]
        self.size = self.chains * self.posterior.sizes["draw"]
        self.coords = {dim: self.posterior[dim].to_numpy() for dim in ("chain", "draw")}

    @property
    def frames(self) -> list[Fit]:
        """A fit for each data frame."""
        return [self]

    @property
    def is_robust(self) -> bool:
        """Whether the draws have been given the cluster-robust spread."""
        return self.UNADJUSTED in self.idata.children

    @cached_property
    def unadjusted(self) -> Fit:
        """With the parameters' draws from the density itself, for whatever holds them against that density."""
        if not self.is_robust:
            return self
        sampled, tree = self.idata[self.UNADJUSTED].to_dataset().sel(self.coords), self.idata.copy(deep=False)
        tree["posterior"] = self.posterior.assign(sampled.data_vars)
        return Fit(self.table, self.plans, tree)

    def stored(self, name: str, dims: tuple[str, ...] = (), index: np.ndarray | None = None) -> np.ndarray:
        if name not in self.posterior:
            raise ModelError(f"The posterior has no {name!r}. Was idata fitted by this model, with these aliases?")
        array = self.posterior[name]
        for dim in set(dims).intersection(self.table.dims()):
            if array.sizes.get(dim) != len(self.table.coordinate(dim)):
                raise ModelError(
                    f"{name!r} has other levels in the posterior than in this model. Pass the model's own fit."
                )
        return draws_along(array, dims, index)

    @cached_property
    def vector(self) -> np.ndarray:
        sampled = [p for p in self.table.parameters if p.is_reported and p.prior.name != "Constant"]
        values = {parameter.name: self.stored(parameter.name, parameter.dims) for parameter in sampled}
        pairs = [self.table.naming.of(name) for block in self.design.blocks for name in block.pair_names()]
        return self.table.vector(values | {name: self.stored(name) for name in pairs}, self.size)

    @property
    def outputs(self) -> dict[str, Output]:
        return self.plans(True).outputs

    def values(self, name: str, index: np.ndarray | None = None) -> np.ndarray:
        """A group-level or row-level variable: the elements at `index`, then its further dims, then the draws."""
        if not self.is_deferred(name):
            dims = self.outputs[name].dims if name in self.outputs else self.posterior[name].dims[2:]
            return self.stored(name, dims, index)
        return self.recovered([name], index)[0]

    def is_deferred(self, name: str) -> bool:
        if name in self.posterior or name not in self.outputs or STATE_GROUP not in self.idata.children:
            return False
        return self._deferred.holds(name) or name not in self._deferred.conditioned_on

    def recovered(self, names: list[str], index: np.ndarray | None) -> list[np.ndarray]:
        """`values` of deferred variables on one unit. Making them together is faster, since they share normals."""
        found = {name: self._deferred.held(self.outputs[name], index) for name in names if self._deferred.holds(name)}
        if others := [name for name in names if name not in found]:
            found.update(zip(others, self._deferred.drawn(others, index), strict=True))
        return [found[name] for name in names]

    def given(self, node: Given, index: np.ndarray) -> np.ndarray:
        """Supplies the fitted values to expressions on the training sample."""
        return node.picked(self.values(node.name, index))

    @cached_property
    def _deferred(self) -> Deferred:
        return Deferred(self.table, self.idata[STATE_GROUP].to_dataset(), self.coords, self.vector, self.given)

    def draws(self, name: str, groups: Any = None) -> xr.DataArray:
        output = self.outputs.get(name)
        if output is None or output.unit is None:
            known = [key for key, found in self.outputs.items() if found.unit is not None and not found.is_offset]
            if name in self.posterior and groups is None:
                return self.posterior[name]
            raise ModelError(
                f"{name!r} has no values per group or row.{near_miss(name, known)} These have: {listing(known, 20)}."
            )
        index = np.arange(output.unit.size) if groups is None else self._places(output, groups)
        require_memory(
            8 * len(index) * len(output.nodes) * self.size, f"The draws of {name!r}", "Ask for some groups= at a time."
        )
        variable = output_variable(output, np.moveaxis(self.values(name, index), 0, -2), self.chains)
        labels = index if output.group is None else self.design.sample.grouping(output.group).labels[index]
        return dataset(self.table, {name: variable}, {**self.coords, output.dims[0]: labels})[name]

    def _places(self, output: Output, groups: Any) -> np.ndarray:
        assert output.unit is not None
        wanted = pd.Series(list(groups) if pd.api.types.is_list_like(groups) else [groups])
        if output.group is None:
            places = pd.RangeIndex(output.unit.size).get_indexer(wanted)
        else:
            grouping = self.design.sample.grouping(output.group)
            if isinstance(grouping.index, pd.MultiIndex):
                texts = wanted.map(lambda label: ":".join(map(str, label)) if isinstance(label, tuple) else str(label))
                places = pd.Index(grouping.labels).get_indexer(texts)
            else:
                places = grouping.index.get_indexer(relabelled(wanted, grouping.index))
        if (places < 0).any():
            raise ModelError(
                f"{output.name!r} has no {'group' if output.group else 'row'} {listing(wanted[places < 0])}."
            )
        return np.asarray(places)
