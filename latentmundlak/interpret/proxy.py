"""Stands in for a model in Bambi's `interpret` functions."""

import functools
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latentmundlak.design.assemble import new_sample
from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.graph.pymc_model import OBS_DIM
from latentmundlak.interpret import literal
from latentmundlak.interpret.grids import check_varied, grid_columns, grid_source
from latentmundlak.interpret.interventions import LatentTerm, latent_terms
from latentmundlak.model import Model
from latentmundlak.predicting import with_parameters

# Bambi's functions take no seed. A fixed one makes a table and its plot agree.
_SEED = 1978


class Proxy:
    """What Bambi's functions read of a model, for one call."""

    def __init__(self, model: Model, idata: xr.DataTree, focal: Any, conditional: Any, target: str) -> None:
        self.model, naming, outcome = model, model.table.naming, model.design.outcome
        self.response_term, self.parameters = model.response_term, model.parameters
        self.family = SimpleNamespace(likelihood=SimpleNamespace(parent=naming.of(outcome.parent)))
        varied = _values_by_name(focal) | _values_by_name(conditional)
        self.grid = pd.DataFrame()  # the rows that Bambi asks for
        self.focal = list(_values_by_name(focal))
        self.terms = _terms_among(model.design, varied)
        is_grid = bool(_values_by_name(conditional))
        check_varied(model.design, varied, is_grid)
        columns = grid_columns(model.design, draws_response=target == naming.of(outcome.name))
        self.data = grid_source(model.design, varied, is_grid)
        for name, term in self.terms.items():
            self.data[name] = np.resize(term.typical_values(model.read(idata)), len(self.data))
        terms = {name: SimpleNamespace(components=[SimpleNamespace(name=name)]) for name in columns}
        design = SimpleNamespace(common=SimpleNamespace(terms=terms), group=None)
        self.conditional_parameters = {outcome.parent: SimpleNamespace(design=design)}

    def predict(
        self, idata: xr.DataTree, data: pd.DataFrame, kind: str, inplace: bool, sample_new_groups: bool | None
    ) -> xr.DataTree:
        """Rows that differ only in the focal variable get the same random numbers, except for the outcome's noise."""
        self.grid, known = data, self.model.data.dtypes
        data = data.astype({name: known[name] for name in data if name in known and known[name].kind in "bmM"})
        keys = [*self.terms, *(self.focal if _has_row_state(self.model.design) and kind != "response" else ())]
        run = functools.partial(self.model.predict, kind=kind, inplace=False, sample_new_groups=sample_new_groups)
        if not keys:
            return run(idata, data=data, random_seed=_SEED)
        is_new, fit = _in_new_groups(self.model.design, data), self.model.read(idata)
        if self.terms and is_new.any():
            raise ModelError(f"{listing(self.terms)} can be varied in fitted groups only. Leave out the new group.")
        blocks, trees = list(data.groupby(list(dict.fromkeys(keys)), sort=False).indices.values()), []
        for index, rows in enumerate(blocks):
            altered = idata
            for name, term in self.terms.items():
                altered = term.fixed_at(fit, altered, data[name].iloc[rows[0]])
            # A new group's other rows come along, so that it has one latent mean in all blocks.
            passed = data.iloc[[*rows, *np.setdiff1d(np.flatnonzero(is_new), rows)]]
            trees.append(run(altered, data=passed, random_seed=_SEED + index * (kind == "response")))
        return _joined(idata, trees, blocks, kind)


class PlotProxy(Proxy):
    """Shows Bambi labels that Matplotlib will draw as they are."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.data = literal.with_levels(self.data, literal.escaped)

    def predict(self, idata: xr.DataTree, data: pd.DataFrame, *args: Any, **kwargs: Any) -> xr.DataTree:
        return super().predict(idata, literal.with_levels(data, literal.unescaped), *args, **kwargs)


def _values_by_name(argument: Any) -> dict[Any, Any]:
    if isinstance(argument, Mapping):
        return dict(argument)
    return dict.fromkeys([argument] if isinstance(argument, str) else argument if isinstance(argument, list) else ())


def _terms_among(design: Design, names: Iterable[Any]) -> dict[str, LatentTerm]:
    """The names that are not columns, each with the latent term that it spells."""
    known, found = latent_terms(design), {}
    spellings = {_unspaced(name): term for name, term in known.items()}
    for name in (name for name in names if name not in design.sample.frame.columns):
        if _unspaced(name) in spellings:
            found[name] = spellings[_unspaced(name)]
        elif not design.is_plain:
            hint = f" These terms can be varied: {listing(known, 20)}." if known else ""
            raise ModelError(f"{name!r} is not a column.{near_miss(str(name), [*design.columns(), *known])}{hint}")
    if len({term.stored_name for term in found.values()}) < len(found):
        raise ModelError(f"Two of {listing(found)} are the same latent value. Vary one of them.")
    return found


def _unspaced(name: Any) -> str:
    return "".join(str(name).replace('"', "'").split())


def _has_row_state(design: Design) -> bool:
    """Whether a row's prediction depends on its place among the rows passed, or on its neighbours."""
    specs = [variable.spec for variable in design.variables.values()]
    has_lags = any(special.kind == "lag" for spec in specs for special in spec.response.specials())
    return has_lags or any(spec.unit is None and (spec.has_true_value or spec.allows_gaps) for spec in specs)


def _in_new_groups(design: Design, data: pd.DataFrame) -> np.ndarray:
    sample = new_sample(design, data)
    is_new: np.ndarray = np.zeros(len(data), dtype=bool)
    for grouping in map(sample.grouping, design.groups()):
        assert grouping.fitted is not None
        is_new |= grouping.fitted[grouping.codes] < 0
    return is_new


def _joined(idata: xr.DataTree, trees: list[Any], blocks: list[np.ndarray], kind: str) -> xr.DataTree:
    """The blocks' predictions in the grid's order, beside the fit's own draws."""
    order, result = np.argsort(np.concatenate(blocks)), idata.copy(deep=False)

    def gathered(group: str) -> xr.Dataset:
        names = [name for name, array in trees[0][group].data_vars.items() if OBS_DIM in array.dims]
        parts = [
            tree[group].to_dataset()[names].isel({OBS_DIM: slice(len(rows))})
            for tree, rows in zip(trees, blocks, strict=True)
        ]
        return xr.concat(parts, OBS_DIM).isel({OBS_DIM: order}).assign_coords({OBS_DIM: np.arange(len(order))})

    result["posterior"] = with_parameters(idata["posterior"].to_dataset(), gathered("posterior"))
    if kind == "response":
        result["posterior_predictive"] = gathered("posterior_predictive")
    return result
