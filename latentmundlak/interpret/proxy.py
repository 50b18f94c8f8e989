"""Stands in for a model in Bambi's `interpret` functions."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latentmundlak.calls.predicting import predictions, updated, with_parameters
from latentmundlak.compat import deprecated
from latentmundlak.design.assemble import new_sample
from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.formula.calls import Special
from latentmundlak.graph.observations import OBS_DIM
from latentmundlak.interpret import literal
from latentmundlak.interpret.grids import check_not_recording, check_varied, grid_columns, grid_source, survival_time
from latentmundlak.interpret.scenario import Scenario, fitted_values
from latentmundlak.interpret.typical import Typical
from latentmundlak.model import Model
from latentmundlak.results.fit import Fit
from latentmundlak.results.frames import Groups, groups_over_frames
from latentmundlak.results.intervening.settings import settable_terms, term_named
from latentmundlak.sampling.settings import seed_of

# Bambi's functions take no seed. A fixed one makes a table and its plot agree.
_SEED = 1978


class Proxy:
    """What Bambi's functions read of a model, for one call. `given` holds that call's arguments."""

    def __init__(self, model: Model, given: Mapping[str, Any], include_group_specific: bool | None) -> None:
        self.model, naming, design = model, model.table.naming, model.design
        self.response_term, self.parameters = model.response_term, model.parameters
        self.family = SimpleNamespace(likelihood=SimpleNamespace(parent=naming.of(design.outcome.parent)))
        focal, conditional = (
            _values_by_name(given.get("contrast", given.get("wrt"))),
            _values_by_name(given["conditional"]),
        )
        varied, is_grid = focal | conditional, bool(conditional)
        self.is_grid, self.averaged_by = is_grid, list(_values_by_name(given["average_by"]))
        self.grid = pd.DataFrame()  # the rows that Bambi asks for
        self.focal, self.terms = list(focal), _terms_among(design, varied)
        self.has_group_effects, self.is_mean = include_group_specific is not False, given["target"] == "mean"
        is_typical = is_grid and not (design.is_plain if include_group_specific is None else include_group_specific)
        self.typical = Typical(design, [*varied, *self.averaged_by]) if is_typical else None
        self.time = survival_time(design, given["target"], is_grid)
        check_varied(design, varied, is_grid)
        check_not_recording(design, varied, self.time)
        self.data = grid_source(design, varied, is_grid)
        for name, term in self.terms.items():
            self.data[name] = np.resize(fitted_values(model.read(given["idata"]).frames[0], term), len(self.data))
        self._defaults = self.data
        columns = grid_columns(design, draws_response=given["target"] == naming.of(design.outcome.name), time=self.time)
        shown = [name for name in columns if self.typical is None or name not in self.typical.hidden]
        terms = {name: SimpleNamespace(components=[SimpleNamespace(name=name)]) for name in shown}
        view = SimpleNamespace(common=SimpleNamespace(terms=terms), group=None)
        self.conditional_parameters = {design.outcome.parent: SimpleNamespace(design=view)}

    def predict(
        self, idata: xr.DataTree, data: pd.DataFrame, kind: str, inplace: bool, sample_new_groups: bool | None
    ) -> xr.DataTree:
        """Rows that differ only in the focal variable get the same random numbers, except for the outcome's noise."""
        deprecated.check_sample_new_groups(sample_new_groups)
        self.grid, known, fit = data, self.model.data.dtypes, self.model.read(idata)
        data = data.astype({name: known[name] for name in data if name in known and known[name].kind in "bmM"})
        data = data if self.typical is None else self.typical.labelled(data, self._defaults)

        def run(rows: pd.DataFrame) -> Any:
            def predicted(frame: Fit) -> Groups:
                typical = self.typical and replace(self.typical, design=frame.design)
                options = (self.terms, typical, self.has_group_effects, self.is_mean, self.time)
                scenario = Scenario(frame, self._in_frame(rows, frame.design), seed_of(_SEED), *options)
                return predictions(scenario, kind == "response", model=self.model, random_seed=_SEED, data=rows)

            return updated(idata, groups_over_frames(fit, predicted), inplace=False)

        if not self.focal or kind == "response" or not _has_row_state(self.model.design):
            return run(data)
        is_new = _in_new_groups(self.model.design, data)
        blocks = list(data.groupby(self.focal, sort=False).indices.values())
        # A new group's other rows come along, so that it has one latent mean in all blocks.
        trees = [run(data.iloc[[*rows, *np.setdiff1d(np.flatnonzero(is_new), rows)]]) for rows in blocks]
        return _joined(idata, trees, blocks)

    def _in_frame(self, rows: pd.DataFrame, design: Design) -> pd.DataFrame:
        """Without a grid, Bambi repeats the first data frame's rows. Each frame is to have its own values there."""
        first, own = self.model.design.sample.frame, design.sample.frame
        if self.is_grid or own is first:
            return rows
        differing = [
            name for name in rows if name in own and name not in self.focal and not own[name].equals(first[name])
        ]
        if by := [name for name in differing if name in self.averaged_by]:
            raise ModelError(f"average_by= names {listing(by)}, which the data frames do not agree on.")
        return rows.assign(**{name: own[name].iloc[rows.index % len(own)].set_axis(rows.index) for name in differing})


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


def _terms_among(design: Design, names: Iterable[Any]) -> dict[str, Special]:
    """The names that are not columns, each with the term that it spells."""
    found = {}
    for name in (name for name in names if name not in design.sample.frame.columns):
        if (term := term_named(design, name)) is not None:
            found[name] = term
        elif not design.is_plain:
            known = settable_terms(design)
            hint = f" These terms can be varied: {listing(known, 20)}." if known else ""
            raise ModelError(f"{name!r} is not a column.{near_miss(str(name), [*design.columns(), *known])}{hint}")
    return found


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


def _joined(idata: xr.DataTree, trees: list[Any], blocks: list[np.ndarray]) -> xr.DataTree:
    """The blocks' predictions in the grid's order, beside the fit's own draws."""
    order, result = np.argsort(np.concatenate(blocks)), idata.copy(deep=False)
    names = [name for name, array in trees[0]["posterior"].data_vars.items() if OBS_DIM in array.dims]
    parts = [
        tree["posterior"].to_dataset()[names].isel({OBS_DIM: slice(len(rows))})
        for tree, rows in zip(trees, blocks, strict=True)
    ]
    gathered = xr.concat(parts, OBS_DIM).isel({OBS_DIM: order}).assign_coords({OBS_DIM: np.arange(len(order))})
    result["posterior"] = with_parameters(idata["posterior"].to_dataset(), gathered)
    return result
