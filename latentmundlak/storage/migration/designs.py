"""The design that a model of format 1 or 2 was fitted with. Its latent means are the adjusted ones."""

import json
from dataclasses import replace

import numpy as np
import xarray as xr

from latentmundlak.design import submodels
from latentmundlak.design.assemble import named_design, sample_of, variables_with
from latentmundlak.design.correlations import correlation_blocks
from latentmundlak.design.dynamics.series import attach_series
from latentmundlak.design.measured.families import coding_of
from latentmundlak.design.origins import Terms
from latentmundlak.design.predictors import add_written_predictors
from latentmundlak.design.reading.groups import rounding_of
from latentmundlak.design.reading.intake import cleaned_columns
from latentmundlak.design.reading.missing import complete_rows
from latentmundlak.design.reading.names import environment
from latentmundlak.design.records import Design, Variable
from latentmundlak.formula.calls import exact_text
from latentmundlak.formula.description import describe
from latentmundlak.formula.variables import variables_of
from latentmundlak.spec.model import SubModel
from latentmundlak.spec.terms import Alone, Generated, GroupKey, Mean, Origin
from latentmundlak.storage.migration.meanings import coding_as_then
from latentmundlak.storage.migration.series import series_as_then
from latentmundlak.storage.recipe import Recipe, shadowed_specials


def design_as_then(recipe: Recipe, idata: xr.DataTree, rules: int) -> Design:
    description, options = describe(recipe.formulas, shadowed_specials(recipe.namespace)), recipe.options
    specs, env = variables_of(description), environment([recipe.namespace])
    specs = {name: replace(s, is_correlated=s.is_correlated and not s.own_lag) for name, s in specs.items()}
    frame = cleaned_columns(list(specs.values()), recipe.data, options.categorical)
    # Every formula read labels as Bambi does.
    kept = complete_rows(sample_of(specs, frame, None, env, is_plain=True), specs, dropna=True)
    sample = sample_of(specs, frame, None if kept.all() else kept, env, is_plain=True)
    codings = {
        name: coding_as_then(coding_of(spec, sample, options.family, options.link), spec, env)
        for name, spec in specs.items()
    }
    variables = variables_with(specs, codings, sample)
    for variable in variables.values():
        add_written_predictors(variable, sample, options.center_predictors)
    terms, fitted = Terms(variables, sample), _fitted_names(idata)
    for variable in submodels.unwritten(variables):
        is_exposure = bool(variable.spec.mean_groups)
        submodel = (
            _of_exposure(variable, terms, rules, fitted) if is_exposure else submodels.of_true_value(variable, terms)
        )
        terms.add_submodel(variable, submodel)
    design = named_design(sample, variables, description)
    design.blocks = correlation_blocks(variables, description.rescor, sample)
    attach_series(design, series_as_then(design))
    return design


def _fitted_names(idata: xr.DataTree) -> list[str] | None:
    """Format 2 lists the parameters in its draws, which tells what terms it left out by their values."""
    stamp = idata["posterior"].attrs.get("latentmundlak_model") if "posterior" in idata.children else None
    return None if stamp is None else json.loads(stamp)["parts"]


def _of_exposure(variable: Variable, terms: Terms, rules: int, fitted: list[str] | None) -> SubModel:
    """Group-level predictors as they are; each other predictor with its observed group means."""
    sample, groups = terms.sample, submodels.exposure_groups(variable, terms.variables, terms.sample)
    group_level, row_level, means = [], [], []
    for origin in submodels.candidates_of(variable, terms):
        special = terms[origin].special
        origin = Alone(exact_text(special.x)) if special is not None and special.kind == "within" else origin
        term = terms.on_all_rows(origin)
        finer_than = [group for group in groups if sample.grouping(group).varies(term.plug_in).any()]
        if len(finer_than) < len(groups):
            group_level.append(Generated(origin))
        else:
            row_level.append(Generated(origin, stays_centred=True))
        means += [mean for group in finer_than if not term.factors for mean in _means(origin, group, terms, rules)]
    by_name = {terms[term.origin].name: term for term in reversed([*group_level, *row_level, *means])}
    if fitted is not None:
        own = {name.removeprefix(variable.prefix).strip("_`") for name in fitted if name.startswith(variable.prefix)}
        by_name = {name: term for name, term in by_name.items() if name.strip("_`") in own}
    chosen = [*reversed(by_name.values()), *submodels.within_regressions(variable, terms)]
    return SubModel(submodels.without_redundant(chosen, terms, variable.measurements(sample).rows), tuple(groups))


def _means(origin: Origin, group: GroupKey, terms: Terms, rules: int) -> list[Generated]:
    """Format 2 left out the means that differ only by rounding."""
    means = Mean(origin, group)
    varies = (np.ptp(terms[means].plug_in, axis=0) > rounding_of(terms.on_all_rows(origin).plug_in)) | (rules == 1)
    return [Generated(terms.kept(means, varies))] if varies.any() else []
