"""Ties a fit to the model that made it, since another model's draws would give wrong numbers without any sign."""

import json
import zlib
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latentmundlak.calls.predicting import updated
from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, listing
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.graph.true_values import is_unknown

ATTRIBUTE = "latentmundlak_model"
_REMEDY = "Pass this model's own fit. To predict other rows, pass them as data= to the model that was fitted."


@dataclass(frozen=True)
class Provenance:
    """What gives the draws their meaning. Priors do not."""

    parts: list[str]  # the outcome, links and parameters
    columns: dict[str, list[float]]  # a few numbers that sum up each column
    meanings: dict[str, str] | None = None  # what each reported name stands for, where an alias could change that
    order: dict[str, float] | None = None  # sums up the order of the rows, if some draws are by row

    @classmethod
    def of(cls, table: ParameterTable, *further: ParameterTable) -> "Provenance":
        """With a table for each data frame."""
        design = table.design
        links = (
            f"the {link.name} link of {variable.prefix}{name}"
            for variable in design.variables.values()
            for name, link in variable.coding.family.link.items()
            if name in variable.predictors
        )
        parts = [f"the outcome {design.outcome.name}", *links, *table.slots]
        parts += [f"{1 + len(further)} data frames"] * bool(further) + ["sampling weights"] * bool(design.sample.stages)
        columns = _summaries(design)
        for place, other in enumerate(further, 1):
            columns |= {f"{name} in data[{place}]": found for name, found in _summaries(other.design).items()}
        return cls(parts, columns, _meanings(table), _order(design))

    def stamp(self, idata: xr.DataTree) -> xr.DataTree:
        """Draws keep the names that they were made under, and the order that these same rows had."""
        earlier = json.loads(idata["posterior"].attrs.get(ATTRIBUTE, "{}"))
        is_same = all(_agree(own, earlier.get("columns", {}).get(name, own)) for name, own in self.columns.items())
        order = (is_same and earlier.get("order")) or self.order
        stamped = replace(self, meanings=earlier.get("meanings") or self.meanings, order=order)
        idata["posterior"].attrs[ATTRIBUTE] = json.dumps(asdict(stamped))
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
        orders = (own - (self.order or {}).get(name, own) for name, own in (other.order or {}).items())
        if any(abs(difference) > 1e-4 for difference in orders):
            raise ModelError(f"idata has draws for each row, but was fitted to rows in another order. {_REMEDY}")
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


def _order(design: Design) -> dict[str, float] | None:
    """Each column's covariance with a sequence that has no pattern."""
    variables, sample = design.variables.values(), design.sample
    on_rows = [variable for variable in variables if variable.spec.unit is None]
    has_lags = any(s.kind == "lag" and s.is_latent for v in variables for s in v.spec.response.specials())
    if not (has_lags or any(v.spec.has_true_value or is_unknown(v.measurements(sample)).any() for v in on_rows)):
        return None
    sequence, found = np.cos(np.arange(sample.size) ** 2.0) / np.sqrt(sample.size), {}
    for name in design.columns():
        values, rows = _numbers(sample.frame[name])
        found[name] = float(sequence[rows] @ (1 + (values - values.mean()) / (values.std() or 1))) if len(rows) else 0
    return found


def _summary(column: pd.Series) -> list[float]:
    """The count, mean and sd of the values that are present."""
    values = _numbers(column)[0]
    return [len(values), values.mean(dtype=float), values.std(dtype=float)] if len(values) else [0, 0, 0]


def _numbers(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The values that are present, and their rows. A label counts as the checksum of its text."""
    values = np.asarray(present := column.dropna())
    if values.dtype.kind not in "biuf":
        codes, labels = pd.factorize(present)
        values = np.array([zlib.crc32(ascii(str(label)).encode()) for label in labels.tolist()])[codes]
    is_finite = np.isfinite(values)  # an open bound is infinite
    return values[is_finite], np.flatnonzero(column.notna())[is_finite]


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
