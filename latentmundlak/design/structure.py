"""A design as its resolved structure, and the design that a structure stands for."""

import copy
import itertools
from dataclasses import replace
from typing import Any

import pandas as pd
from formulae.environment import Environment
from formulae.terms.call_resolver import LazyCall
from formulae.transforms import BSpline, Center, Polynomial, Scale

from latentmundlak.compat import adapter
from latentmundlak.design.assemble import Options, named_design, sample_of, variables_with
from latentmundlak.design.dynamics.series import attach_series
from latentmundlak.design.measured.own_levels import at_level
from latentmundlak.design.measured.responses import Coding
from latentmundlak.design.origins import Terms
from latentmundlak.design.predictors import add_written_predictors
from latentmundlak.design.reading.intake import cleaned_columns
from latentmundlak.design.reading.names import function_of
from latentmundlak.design.records import Block, Design, GroupTerm, Member, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.weights import Stages
from latentmundlak.formula.calls import parts
from latentmundlak.formula.description import Description
from latentmundlak.formula.variables import VariableSpec, variables_of
from latentmundlak.spec.model import Correlated, Correlation, ResolvedVariable, Structure

_LEARNERS = (BSpline, Center, Polynomial, Scale)


def structure_of(design: Design) -> Structure:
    sample = design.sample
    keys = [*design.groups(), *(s.group for v in design.variables.values() for s in v.spec.response.specials())]
    calls = enumerate(_calls([variable.spec for variable in design.variables.values()]))
    return Structure(
        rows=sample.kept,
        levels={n: sample.column(n).cat.categories for n in design.columns() if sample.frame[n].dtype == "category"},
        nesting={pair: sample.nests(*pair) for pair in itertools.permutations(dict.fromkeys(filter(None, keys)), 2)},
        transforms=tuple(
            (place, vars(call.stateful_transform))
            for place, call in calls
            if type(call.stateful_transform) in _LEARNERS
        ),
        variables={
            name: ResolvedVariable(
                variable.spec.level,
                _without_own_family(variable.coding),
                variable.submodel,
                variable.true_means,
                variable.added_means,
            )
            for name, variable in design.variables.items()
        },
        correlations=tuple(_correlation(block, design) for block in design.blocks),
        series=design.series,
    )


def design_from(
    structure: Structure, description: Description, data: pd.DataFrame, env: Environment, options: Options
) -> Design:
    """Decides nothing and refuses nothing, so a saved model stays what it was."""
    specs = {name: at_level(s, structure.variables[name].level) for name, s in variables_of(description).items()}
    calls = _calls(list(specs.values()))
    for place, state in structure.transforms:
        calls[place].stateful_transform = _learner(function_of(calls[place], env), state)
    frame = cleaned_columns(list(specs.values()), data, options.categorical)
    sample = _sample(structure, specs, frame, env, description.is_plain, options.sampling_weights)
    codings = {name: _with_family(structure.variables[name].coding, spec, options) for name, spec in specs.items()}
    variables = variables_with(specs, codings, sample)
    for variable in variables.values():
        add_written_predictors(variable, sample, options.center_predictors)
    terms = Terms(variables, sample)
    resolved = [(variable, structure.variables[name]) for name, variable in variables.items()]
    for variable, record in resolved:
        for parameter, origins in record.added_means.items():
            terms.add_means(variable, parameter, origins)
    for variable, record in resolved:
        if record.submodel:
            terms.add_submodel(variable, record.submodel)
        for group, true_mean in record.true_means.items():
            terms.add_true_mean(variable, group, true_mean)
    design = named_design(sample, variables, description)
    design.blocks = [_block(correlation, variables) for correlation in structure.correlations]
    attach_series(design, structure.series)
    return design


def _calls(specs: list[VariableSpec]) -> list[LazyCall]:
    expressions = (lazy for spec in specs for lazy in spec.response.all_expressions())
    return [part for lazy in expressions for part in parts(lazy) if isinstance(part, LazyCall)]


def _learner(kind: Any, state: Any) -> Any:
    learner = _LEARNERS[_LEARNERS.index(kind)]()
    vars(learner).update({key: copy.deepcopy(state[key]) for key in vars(learner)})
    return learner


def _sample(
    structure: Structure,
    specs: dict[str, VariableSpec],
    frame: pd.DataFrame,
    env: Environment,
    is_plain: bool,
    stages: Stages,
) -> Sample:
    sample = sample_of(specs, frame, structure.rows, env, is_plain, stages)
    for name, levels in structure.levels.items():
        if not sample.column(name).cat.categories.equals(levels):
            order = levels.append(frame[name].cat.categories.difference(levels, sort=False))
            frame = frame.assign(**{name: frame[name].cat.set_categories(order, ordered=True)})
            sample = sample_of(specs, frame, structure.rows, env, is_plain, stages)
    sample.nesting.update(structure.nesting)
    return sample


def _without_own_family(coding: Coding) -> Coding:
    return coding if coding.builtin else replace(coding, family=None)


def _with_family(coding: Coding, spec: VariableSpec, options: Options) -> Coding:
    if coding.family is not None:
        return coding
    family = adapter.family_of(spec.response.family or options.family, options.link if spec.is_outcome else None)
    return replace(coding, family=family)


def _correlation(block: Block, design: Design) -> Correlation:
    places: dict[GroupTerm | Variable, tuple[str, tuple[str, int] | None]] = {}
    for name, variable in design.variables.items():
        places[variable] = name, None
        for parameter, linear in variable.linear_predictors():
            places |= {effect: (name, (parameter, place)) for place, effect in enumerate(linear.effects)}
    members = (Correlated(m.label, *places[m.owner], m.element, m.rank) for m in block.members)
    return Correlation(block.kind, block.group, tuple(members))


def _block(correlation: Correlation, variables: dict[str, Variable]) -> Block:
    def owner(member: Correlated) -> GroupTerm | Variable:
        variable = variables[member.variable]
        if member.effect is None:
            return variable
        parameter, place = member.effect
        return dict(variable.linear_predictors())[parameter].effects[place]

    members = [Member(member.label, owner(member), member.element, member.rank) for member in correlation.members]
    return Block(correlation.kind, correlation.group, members)
