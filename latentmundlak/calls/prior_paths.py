"""The prior predictive of a model with a series. PyMC would draw each row given the observed one before it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from latentmundlak.design.submodels import uses
from latentmundlak.formula.calls import Special
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.graph.scope import Knowledge
from latentmundlak.results.fit import Fit
from latentmundlak.results.prediction import Prediction
from latentmundlak.sampling.plan import Plan


class _Paths(Prediction):
    def _builder(self, reads_response: bool) -> Builder:
        """The response is drawn together with the others that have lags, unless a formula takes those as given."""
        variables = self.fit.design.variables
        given = {
            v
            for v in variables.values()
            for user in variables.values()
            for use in uses(user, v)
            if not isinstance(use, Special)
        }
        hidden = {self.variable.name, *(name for name, v in variables.items() if v.spec.latent_lags and v not in given)}
        return Builder(
            self.fit.table,
            knowledge=Knowledge(lambda group: group is not None, frozenset(variables), hidden=frozenset(hidden)),
        )


def with_paths(
    table: ParameterTable,
    plans: Callable[[bool], Plan],
    draw: Callable[[list[str]], xr.DataTree],
    wanted: Sequence[str],
    seed: Any,
) -> xr.DataTree:
    """`draw` gives PyMC's prior draws of some variables. It is asked for none on the rows."""
    plan, naming = plans(False), table.naming
    on_rows = {name for name, output in plan.outputs.items() if output.unit is plan.builder.units.rows}
    responses = {
        naming.of(name) + "_observed" * (not variable.spec.is_outcome): name
        for name, variable in table.design.variables.items()
        if variable.spec.unit is None
    }
    outcome, variables = table.design.outcome, table.design.variables
    # PyMC has no variable for a series with gaps, only its true values, which its draws stand for.
    wanted = [
        *wanted,
        *(
            label
            for label, name in responses.items()
            if variables[name].series and naming.of(variables[name].true_name) in wanted
        ),
    ]
    on_rows |= {*responses, *(naming.of(name) for name in outcome.family_parameters if name in outcome.predictors)}
    needed = [p.name for p in table.parameters if p.is_reported] + [
        n for n, o in plan.outputs.items() if not o.is_offset
    ]
    idata = draw([name for name in dict.fromkeys([*wanted, *needed]) if name not in on_rows])
    prior, own_seed = idata["prior"].to_dataset(), int(np.random.default_rng(seed).integers(2**31))
    fit, drawn = Fit(table, plans, xr.DataTree.from_dict({"posterior": prior})), dict[str, xr.DataArray]()
    for label, name in responses.items() if on_rows.intersection(wanted) else ():
        parameters, values = _Paths(fit, None, own_seed, name).run(draws_response=label in wanted)
        prior = prior.assign(parameters.data_vars) if name == outcome.name else prior
        drawn |= {} if values is None else {label: values[naming.of(name)]}
    idata["prior"] = prior[[name for name in wanted if name in prior]]
    if drawn:
        others = (
            idata["prior_predictive"].to_dataset()
            if "prior_predictive" in idata.children
            else xr.Dataset(attrs=prior.attrs)
        )
        idata["prior_predictive"] = others.assign(drawn)
    return idata
