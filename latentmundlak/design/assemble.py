"""From a description and a data frame to a design, and from a design to new data."""

import graphlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from formulae import terms as formulae_terms
from formulae.environment import Environment
from formulae.terms.call_resolver import LazyCall, LazyVariable

from latentmundlak.design import checks
from latentmundlak.design.columns import evaluate_effect, evaluate_terms
from latentmundlak.design.correlations import correlation_blocks
from latentmundlak.design.frame import (
    as_levels,
    as_numbers,
    as_pandas,
    check_exact_labels,
    check_labels,
    check_new_labels,
    check_not_numbers,
    cleaned,
    relabelled,
)
from latentmundlak.design.missing import complete_rows
from latentmundlak.design.names import check_names, error_at
from latentmundlak.design.parameter_names import separate_names
from latentmundlak.design.plug_ins import plug_in
from latentmundlak.design.records import Design, GroupTerm, Linear, Nonlinear, Variable
from latentmundlak.design.responses import coding_of
from latentmundlak.design.sample import Rows, Sample
from latentmundlak.design.submodels import add_default_submodels
from latentmundlak.errors import ModelError, near_miss, warn
from latentmundlak.formula.calls import Lazy, column_names, parts, specials
from latentmundlak.formula.description import Description, NonlinearSpec, ResponseSpec
from latentmundlak.formula.terms import LinearSpec, expressions_of
from latentmundlak.formula.variables import VariableSpec, variables_of


@dataclass(frozen=True)
class Options:
    family: Any = "gaussian"
    link: Any = None
    categorical: tuple[str, ...] = ()
    dropna: bool = False
    center_predictors: bool = True


def design_of(description: Description, data: Any, env: Environment, options: Options) -> Design:
    specs = variables_of(description)
    sample = _training_sample(specs, as_pandas(data), env, options)
    variables = {
        name: Variable(
            spec, coding_of(spec, sample, options.family, options.link), "" if spec.is_outcome else f"{name}_"
        )
        for name, spec in specs.items()
    }
    sample.plug_in = partial(plug_in, variables=variables, sample=sample)
    for variable in variables.values():
        variable.measurements(sample)  # an indexed variable defines the groups that the others then use
    checks.check_special_terms(variables, sample)
    for variable in variables.values():
        checks.check_variable(variable, variables, sample, description.is_plain)
    for variable in variables.values():
        _add_written_predictors(variable, sample, options.center_predictors)
    add_default_submodels(variables, sample)
    design = Design(sample, variables, [], description.is_plain)
    checks.check_design(design)
    separate_names(design)
    design.blocks = correlation_blocks(variables, description.rescor, sample)
    return design


def new_sample(design: Design, data: Any) -> Sample:
    """New rows, with labels in the types that the training data has."""
    training = design.sample
    frame = cleaned(as_pandas(data), design.columns())
    labels = _used_as_labels(variable.spec for variable in design.variables.values())
    for name in (name for name in design.columns() if name in frame.columns):
        known = training.frame[name]
        if name in labels or isinstance(known.dtype, pd.CategoricalDtype):
            frame[name] = relabelled(frame[name], as_levels(known).categories)
            if isinstance(known.dtype, pd.CategoricalDtype):
                frame[name] = frame[name].astype("category")
                check_new_labels(frame[name], known.cat.categories, name)
        elif isinstance(frame[name].dtype, pd.CategoricalDtype):
            frame[name] = as_numbers(frame[name], f"The column {name!r} of the new data", len(frame))
    return Sample(frame, training.env, training)


def _training_sample(specs: dict[str, VariableSpec], data: pd.DataFrame, env: Environment, options: Options) -> Sample:
    responses = [spec.response for spec in specs.values()]
    for response in responses:
        _check_response_names(response, data, env)
    frame = _checked_frame(list(specs.values()), data, options.categorical)
    factors = {str(f): f for r in responses for f in r.factor_expressions() if not isinstance(f, LazyVariable)}
    for factor in factors.values():
        if any(special.is_latent for special in specials(factor)):
            raise error_at(factor, f"The grouping factor {factor} cannot be latent.")
    sample = Sample(frame, env)
    is_complete = complete_rows(sample, specs, options.dropna)
    if not is_complete.all():
        sample = Sample(frame[is_complete], env, uncut=frame)
    sample.factors.update(factors)
    return sample


def _check_response_names(response: ResponseSpec, data: pd.DataFrame, env: Environment) -> None:
    for predictor in response.predictors():
        parameters = response.parameters if isinstance(predictor, NonlinearSpec) else ()
        for lazy in predictor.expressions():
            for name in set(column_names(lazy)).intersection(response.parameters).difference(parameters, data.columns):
                raise error_at(lazy, f"{name!r} is a parameter, which a linear formula cannot use. Pass nl=True.")
            check_names(lazy, data, env, parameters)
    index = [LazyVariable(response.additions.index)] if response.additions.index else []
    for lazy in (response.expression, *response.additions.expressions(), *response.factor_expressions(), *index):
        check_names(lazy, data, env)


def _checked_frame(specs: list[VariableSpec], data: pd.DataFrame, categorical: tuple[str, ...]) -> pd.DataFrame:
    used = list(dict.fromkeys(name for spec in specs for name in spec.response.names() if name in data.columns))
    frame, values, labels = cleaned(data, used, categorical), _used_as_values(specs), _used_as_labels(specs)
    for name in used:
        column = frame[name]
        if name in labels:
            check_exact_labels(column, name)
        if isinstance(column.dtype, pd.CategoricalDtype):
            if name in values and name not in categorical and not isinstance(data[name].dtype, pd.CategoricalDtype):
                check_not_numbers(column, name)
            check_labels(column, name, name in categorical)
    return frame


def _value_expressions(response: ResponseSpec) -> list[Lazy]:
    return [response.expression, *response.additions.expressions(), *response.predictor_expressions()]


def _boxed(lazy: Lazy) -> list[Lazy]:
    """The columns that C() turns into categories."""
    boxes = [part for part in parts(lazy) if isinstance(part, LazyCall) and part.callee in ("C", "S", "T")]
    return [box.args[0] for box in boxes if box.args and isinstance(box.args[0], LazyVariable)]


def _used_as_values(specs: Iterable[VariableSpec]) -> set[str]:
    """The columns that stand somewhere other than as a group or inside C()."""
    names = set()
    for lazy in (lazy for spec in specs for lazy in _value_expressions(spec.response)):
        names |= {part.name for part in parts(lazy) if isinstance(part, LazyVariable)} - {b.name for b in _boxed(lazy)}
    return names


def _used_as_labels(specs: Iterable[VariableSpec]) -> set[str]:
    """The columns that form groups or categories, whatever their type."""
    names = set()
    for response in (spec.response for spec in specs):
        found = [*response.factor_expressions(), *(b for lazy in response.all_expressions() for b in _boxed(lazy))]
        names |= {lazy.name for lazy in found if isinstance(lazy, LazyVariable)}
        names |= {name for special in response.specials() for name in (*(special.group or ()), special.idx) if name}
        names |= {response.additions.index} if response.additions.index else set()
    return names


def _add_written_predictors(variable: Variable, sample: Sample, center_predictors: bool) -> None:
    response = variable.spec.response
    if response.main is None:
        return
    _check_parameters(variable, sample)
    rows = variable.measurements(sample).rows
    for name, spec in {variable.parent: response.main, **response.parameters}.items():
        if isinstance(spec, NonlinearSpec):
            variable.predictors[name] = Nonlinear(spec.expression)
            continue
        prefix = variable.prefix if name == variable.parent else f"{variable.prefix}{name}_"
        is_centred = center_predictors and name in variable.family_parameters
        has_thresholds = variable.coding.is_ordinal and name == variable.parent
        variable.predictors[name] = _linear(spec, rows, prefix, is_centred, has_thresholds)


def _linear(spec: LinearSpec, rows: Rows, prefix: str, is_centred: bool, has_thresholds: bool) -> Linear:
    sources = list(spec.common)
    has_intercept = any(isinstance(source, formulae_terms.Intercept) for source in sources)
    if has_thresholds and has_intercept and not prefix:
        warn("The intercept is omitted in ordinal families")
    if has_thresholds and not has_intercept:
        sources.insert(0, formulae_terms.Intercept())  # the thresholds span it, which decides the contrasts
    terms = [term for term in evaluate_terms(sources, rows) if not (has_thresholds and term.kind == "intercept")]
    with_intercept = {t.factor.name for t in spec.group if isinstance(t.expression, formulae_terms.Intercept)}
    effects = [
        GroupTerm(
            evaluate_effect(term.expression, rows, spans_intercept=term.factor.name not in with_intercept),
            tuple(str(lazy) for lazy in expressions_of(term.factor)),
            term.label,
        )
        for term in spec.group
    ]
    return Linear(prefix, terms, effects, is_centred)


def _shadowed_column(response: ResponseSpec, frame: pd.DataFrame) -> ModelError:
    shadowed = [name for name in response.parameters if name in frame.columns]
    name = min(shadowed, key=lambda name: not isinstance(response.parameters[name], NonlinearSpec))
    group = next(iter(response.factor_expressions()), "id")
    return ModelError(
        f"The non-linear parameter {name!r} has the name of a column. It would replace the column, whose values would "
        "then never be used, and the model would not be identified. Rename the parameter. For the true group mean of "
        f"a predictor, write '{response.name} ~ {name} + latent({name}, gr={group}) + (1|{group})'."
    )


def _check_parameters(variable: Variable, sample: Sample) -> None:
    """Every parameter with a formula belongs to the family or is used by a non-linear formula."""
    response = variable.spec.response
    if variable.coding.is_ordinal and set(response.parameters) & set(variable.family_parameters):
        raise ModelError("Ordinal families don't accept multiple formulas")
    specs = {variable.parent: response.main, **response.parameters}
    needs = {
        name: [n for n in column_names(spec.expression) if n in response.parameters]
        for name, spec in specs.items()
        if isinstance(spec, NonlinearSpec)
    }
    if variable.parent in needs and variable.coding.coefficient_levels:
        raise ModelError(f"The {variable.coding.family.name} family has several predictors, so it cannot be nl=True.")
    others = [name for name in variable.family_parameters if name != variable.parent]
    for name in response.parameters:
        is_used = any(name in needed for needed in needs.values())
        if is_used and name in sample.frame.columns:
            raise _shadowed_column(response, sample.frame)
        if name not in others and (not is_used or name == variable.parent):
            hint = near_miss(name, others) or ("" if needs else " For a non-linear parameter, pass nl=True.")
            raise ModelError(f"'{name}' is not a parameter of the family. Available parameters: {others}.{hint}")
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        raise ModelError(f"The non-linear formulas form a cycle: {' -> '.join(error.args[1])}.") from None
