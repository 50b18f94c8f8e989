"""The predictors that a variable's formulas spell out."""

import graphlib

import pandas as pd
from formulae import terms as formulae_terms

from latentmundlak.design.columns import evaluate_effect, evaluate_terms
from latentmundlak.design.records import GroupTerm, Linear, Nonlinear, Variable
from latentmundlak.design.sample import Rows, Sample
from latentmundlak.errors import ModelError, near_miss, warn
from latentmundlak.formula.calls import column_names
from latentmundlak.formula.description import NonlinearSpec, ResponseSpec
from latentmundlak.formula.terms import LinearSpec, expressions_of


def add_written_predictors(variable: Variable, sample: Sample, center_predictors: bool) -> None:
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


def _shadowed_column(response: ResponseSpec, frame: pd.DataFrame) -> ModelError:
    shadowed = [name for name in response.parameters if name in frame.columns]
    name = min(shadowed, key=lambda name: not isinstance(response.parameters[name], NonlinearSpec))
    group = next(iter(response.factor_expressions()), "id")
    return ModelError(
        f"The non-linear parameter {name!r} has the name of a column. It would replace the column, whose values would "
        "then never be used, and the model would not be identified. Rename the parameter. For the true group mean of "
        f"a predictor, write '{response.name} ~ {name} + latent({name}, gr={group}) + (1|{group})'."
    )
