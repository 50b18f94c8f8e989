"""From a description and a data frame to a design, and from a design to new data."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from formulae.environment import Environment
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design import checks
from latentmundlak.design.correlations import correlation_blocks
from latentmundlak.design.families import coding_of
from latentmundlak.design.frame import (
    as_pandas,
)
from latentmundlak.design.identification import check_special_terms
from latentmundlak.design.intake import new_frame, training_frame
from latentmundlak.design.missing import complete_rows
from latentmundlak.design.names import check_response_names, error_at
from latentmundlak.design.parameter_names import separate_names
from latentmundlak.design.plug_ins import plug_in
from latentmundlak.design.predictors import add_written_predictors
from latentmundlak.design.records import Design, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.submodels import add_default_submodels
from latentmundlak.formula.calls import specials
from latentmundlak.formula.description import Description
from latentmundlak.formula.variables import VariableSpec, variables_of


@dataclass(frozen=True)
class Options:
    family: Any = "gaussian"
    link: Any = None
    categorical: tuple[str, ...] = ()
    dropna: bool = False
    center_predictors: bool = True


def design_of(description: Description, data: Any, env: Environment, options: Options, is_format_1: bool) -> Design:
    specs = variables_of(description)
    sample = _training_sample(specs, as_pandas(data), env, options, is_format_1)
    variables = {
        name: Variable(
            spec, coding_of(spec, sample, options.family, options.link), "" if spec.is_outcome else f"{name}_"
        )
        for name, spec in specs.items()
    }
    sample.plug_in = partial(plug_in, variables=variables, sample=sample)
    for variable in variables.values():
        variable.measurements(sample)  # an indexed variable defines the groups that the others then use
    check_special_terms(variables, sample)
    for variable in variables.values():
        checks.check_variable(variable, variables, sample, description.is_plain)
    for variable in variables.values():
        add_written_predictors(variable, sample, options.center_predictors)
    add_default_submodels(variables, sample)
    design = Design(sample, variables, [], description.is_plain)
    checks.check_design(design)
    separate_names(design)
    design.blocks = correlation_blocks(variables, description.rescor, sample)
    return design


def new_sample(design: Design, data: Any) -> Sample:
    """New rows, with labels in the types that the training data has."""
    training, specs = design.sample, [variable.spec for variable in design.variables.values()]
    return Sample(new_frame(specs, as_pandas(data), training.frame[design.columns()]), training.env, training)


def _training_sample(
    specs: dict[str, VariableSpec], data: pd.DataFrame, env: Environment, options: Options, is_format_1: bool
) -> Sample:
    responses = [spec.response for spec in specs.values()]
    for response in responses:
        check_response_names(response, data, env)
    frame = training_frame(list(specs.values()), data, options.categorical)
    factors = {str(f): f for r in responses for f in r.factor_expressions() if not isinstance(f, LazyVariable)}
    for factor in factors.values():
        if any(special.is_latent for special in specials(factor)):
            raise error_at(factor, f"The grouping factor {factor} cannot be latent.")
    sample = Sample(frame, env, is_format_1=is_format_1)
    is_complete = complete_rows(sample, specs, options.dropna)
    if not is_complete.all():
        sample = Sample(frame[is_complete], env, uncut=frame, is_format_1=is_format_1)
    sample.factors.update(factors)
    return sample
