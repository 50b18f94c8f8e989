"""Ties a fit to the model that made it, since another model's draws would give wrong numbers without any sign."""

import json
import zlib
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, listing
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.predicting import updated

ATTRIBUTE = "latentmundlak_model"
_REMEDY = "Pass this model's own fit. To predict other rows, pass them as data= to the model that was fitted."


@dataclass(frozen=True)
class Provenance:
    """What gives the draws their meaning. Priors and the order of the rows do not."""

    parts: list[str]  # the outcome, links and parameters
    columns: dict[str, list[float]]  # a few numbers that sum up each column
    meanings: dict[str, str] | None = None  # what each reported name stands for, where an alias could change that

    @classmethod
    def of(cls, table: ParameterTable) -> "Provenance":
        design = table.design
        links = (
            f"the {link.name} link of {variable.prefix}{name}"
            for variable in design.variables.values()
            for name, link in variable.coding.family.link.items()
            if name in variable.predictors
        )
        return cls([f"the outcome {design.outcome.name}", *links, *table.slots], _summaries(design), _meanings(table))

    def stamp(self, idata: xr.DataTree) -> xr.DataTree:
        """Draws keep the names that they were made under."""
        earlier = json.loads(idata["posterior"].attrs.get(ATTRIBUTE, "{}")).get("meanings")
        idata["posterior"].attrs[ATTRIBUTE] = json.dumps(asdict(replace(self, meanings=earlier or self.meanings)))
        return idata

    def check(self, idata: Any) -> None:
        """Draws without a stamp, such as Bambi's, pass."""
        posterior = _posterior_of(idata)
        if ATTRIBUTE not in posterior.attrs:
            return
        other = Provenance(**json.loads(posterior.attrs[ATTRIBUTE]))
        if parts := sorted(set(self.parts) ^ set(other.parts)):
            raise ModelError(f"idata was fitted by another model: only one of the two has {listing(parts)}. {_REMEDY}")
        shared = self.columns.keys() & other.columns.keys()
        if columns := sorted(name for name in shared if not _agree(self.columns[name], other.columns[name])):
            raise ModelError(f"idata was fitted to other values of {listing(columns)} than this model has. {_REMEDY}")
        for name, meaning in (other.meanings or {}).items():
            if (now := (self.meanings or {}).get(name, meaning)) != meaning:
                raise ModelError(
                    f"idata was fitted under other aliases: its {name!r} is {meaning}, and this model's is {now}. "
                    "Set the aliases back, or fit again."
                )


def _meanings(table: ParameterTable) -> dict[str, str]:
    meanings = {table.naming.of(name): name for name in sorted(table.own_names())}
    for effects in table.effects.values():
        meanings |= {hyper.name: f"{effects.slot.name}_{key}" for key, hyper in effects.hyperparameters.items()}
    return meanings


def _summaries(design: Design) -> dict[str, list[float]]:
    """A plain formula has none: as in Bambi, its coefficients mean the same on any rows."""
    return {} if design.is_plain else {name: _summary(design.sample.frame[name]) for name in design.columns()}


def _summary(column: pd.Series) -> list[float]:
    """The count, mean and sd of the values that are present. A label counts as the checksum of its text."""
    values = np.asarray(present := column.dropna())
    if values.dtype.kind not in "biuf":
        codes, labels = pd.factorize(present)
        values = np.array([zlib.crc32(ascii(str(label)).encode()) for label in labels.tolist()])[codes]
    values = values[np.isfinite(values)]  # an open bound is infinite
    return [len(values), values.mean(dtype=float), values.std(dtype=float)] if len(values) else [0, 0, 0]


def _agree(ours: list[float], theirs: list[float]) -> bool:
    """Up to rounding to single precision."""
    return ours[0] == theirs[0] and np.allclose(ours[1:], theirs[1:], rtol=1e-7, atol=1e-6 * ours[2])


def in_model_order(table: ParameterTable, idata: Any) -> Any:
    """Draws are read by position, so groups or levels that were sorted anew are put back."""
    posterior, moved = _posterior_of(idata), {}
    if scalars := [dim for dim in ("chain", "draw") if dim in posterior.coords and dim not in posterior.dims]:
        raise ModelError(f"idata has lost its {scalars[0]} dimension. Select with a list, as in {scalars[0]}=[0].")
    for dim in set(table.dims()).intersection(posterior.indexes):
        theirs, ours = posterior[dim].to_numpy(), np.asarray(table.coordinate(dim))
        if not np.array_equal(theirs, ours) and len(theirs) == len(ours) and set(theirs) == set(ours):
            moved[dim] = ours
    return updated(idata, {"posterior": posterior.sel(moved)}, inplace=False) if moved else idata


def _posterior_of(idata: Any) -> xr.Dataset:
    """Empty if there is none: the reader of the draws then says so."""
    has_one = isinstance(idata, xr.DataTree) and "posterior" in idata.children
    return idata["posterior"].to_dataset() if has_one else xr.Dataset()
