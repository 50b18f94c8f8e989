"""From a description and a data frame to a design, and from a design to new data."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulae.environment import Environment
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design import checks
from latentmundlak.design.correlations import correlation_blocks
from latentmundlak.design.dynamics.series import attach_series, series_of
from latentmundlak.design.dynamics.series_checks import check_series_terms, check_traits
from latentmundlak.design.identification import check_no_repeats, check_special_terms
from latentmundlak.design.measured.families import coding_of
from latentmundlak.design.measured.own_levels import with_levels
from latentmundlak.design.measured.responses import Coding
from latentmundlak.design.measured.spells import check_spells
from latentmundlak.design.origins import Terms
from latentmundlak.design.parameter_names import separate_names
from latentmundlak.design.plug_ins import plug_in
from latentmundlak.design.predictors import add_written_predictors
from latentmundlak.design.reading.frame import as_pandas
from latentmundlak.design.reading.intake import new_frame, training_frame
from latentmundlak.design.reading.missing import complete_rows
from latentmundlak.design.reading.names import check_response_names, error_at
from latentmundlak.design.records import Design, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.true_means.defaults import add_default_submodels, add_true_means
from latentmundlak.design.true_means.full_device import add_all_means
from latentmundlak.design.weights import Stages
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
    sampling_weights: Stages = ()


def design_of(
    description: Description, data: Any, env: Environment, options: Options, first: Design | None = None
) -> Design:
    """Checks the data, and makes every decision that the formulas leave open. `first` is that of an earlier frame."""
    specs = variables_of(description)
    sample = _training_sample(specs, as_pandas(data), env, options, description.is_plain)
    specs = with_levels(specs, sample)
    codings = {name: coding_of(spec, sample, options.family, options.link) for name, spec in specs.items()}
    if first is not None:
        codings = {name: replace(own, knots=first.variables[name].coding.knots) for name, own in codings.items()}
    variables = variables_with(specs, codings, sample)
    check_special_terms(variables, sample)
    for variable in variables.values():
        checks.check_variable(variable, variables, sample, description.is_plain)
    check_series_terms(variables, sample)
    check_spells(variables, sample)
    for variable in variables.values():
        add_written_predictors(variable, sample, options.center_predictors)
    check_traits(variables, sample)
    terms = Terms(variables, sample)
    add_all_means(terms)
    add_default_submodels(terms)
    checks.check_design(Design(sample, variables, [], description.is_plain))
    add_true_means(terms)
    design = named_design(sample, variables, description)
    design.blocks = correlation_blocks(variables, description.rescor, sample)
    checks.check_correlated_weights(design)
    attach_series(design, series_of(design))
    for variable in (variable for variable in variables.values() if variable.spec.mean_groups):
        check_no_repeats(variable, sample)
    return design


def sample_of(
    specs: dict[str, VariableSpec],
    frame: pd.DataFrame,
    kept: np.ndarray | None,
    env: Environment,
    is_plain: bool,
    stages: Stages = (),
) -> Sample:
    """The training sample: the rows that `kept` marks, or all."""
    sample = Sample(frame if kept is None else frame[kept], env, uncut=frame, is_plain=is_plain)
    factors = (factor for spec in specs.values() for factor in spec.response.factor_expressions())
    sample.factors.update({str(factor): factor for factor in factors if not isinstance(factor, LazyVariable)})
    sample.kept, sample.stages = kept, stages
    return sample


def variables_with(specs: dict[str, VariableSpec], codings: dict[str, Coding], sample: Sample) -> dict[str, Variable]:
    """The variables, as yet without predictors."""
    variables = {
        name: Variable(spec, codings[name], "" if spec.is_outcome else f"{name}_") for name, spec in specs.items()
    }
    sample.plug_in = partial(plug_in, variables=variables, sample=sample)
    for variable in variables.values():
        variable.measurements(sample)  # an indexed variable defines the groups that the others then use
    return variables


def named_design(sample: Sample, variables: dict[str, Variable], description: Description) -> Design:
    """The design, as yet without correlations."""
    design = Design(sample, variables, [], description.is_plain)
    separate_names(design)
    return design


def new_sample(design: Design, data: Any) -> Sample:
    """New rows, with labels in the types that the training data has."""
    training, specs = design.sample, [variable.spec for variable in design.variables.values()]
    return Sample(new_frame(specs, as_pandas(data), training.frame[design.columns()]), training.env, training)


def _training_sample(
    specs: dict[str, VariableSpec], data: pd.DataFrame, env: Environment, options: Options, is_plain: bool
) -> Sample:
    for spec in specs.values():
        check_response_names(spec.response, data, env)
    frame = training_frame(list(specs.values()), data, options.categorical)
    sample = sample_of(specs, frame, None, env, is_plain, options.sampling_weights)
    for factor in sample.factors.values():
        if any(special.is_latent for special in specials(factor)):
            raise error_at(factor, f"The grouping factor {factor} cannot be latent.")
    is_complete = complete_rows(sample, specs, options.dropna)
    return (
        sample if is_complete.all() else sample_of(specs, frame, is_complete, env, is_plain, options.sampling_weights)
    )
