"""The outcome's terms and parameters as the objects that Bambi scripts inspect."""

import copy
from typing import Any

from formulae import terms as formulae_terms
from formulae.matrices import ResponseMatrix

from latentmundlak.compat import adapter
from latentmundlak.design.columns import Term
from latentmundlak.design.measured.recording import bare
from latentmundlak.design.records import GroupTerm, Linear
from latentmundlak.design.sample import Rows
from latentmundlak.formula.evaluation import Call
from latentmundlak.formula.terms import single_term
from latentmundlak.graph.parameters import ParameterTable


def views_of(table: ParameterTable, model: Any) -> tuple[dict[str, Any], Any]:
    outcome, aliases = table.design.outcome, table.naming.aliases
    measured = outcome.measurements(table.design.sample)
    views = {}
    for name in sorted(outcome.family_parameters, key=lambda name: name != outcome.parent):
        if name in outcome.predictors:
            formula = outcome.predictors[name]
            terms = _term_views(table, formula, measured.rows) if isinstance(formula, Linear) else {}
            views[name] = adapter.predictor_view(name, terms, model, name == outcome.parent)
        else:
            views[name] = adapter.scalar_view(name, table.slots[name].prior, model)
        views[name].alias = aliases.get(name)
    rows = table.design.sample.rows(None if measured.observed.all() else measured.observed.nonzero()[0])
    term, recording = outcome.spec.response.term, outcome.coding.recording
    if recording.is_wrapped:  # Bambi's calls refuse some of what they take here
        term = single_term(Call("I", [bare(outcome.spec, rows.sample.env).response.expression], {}))
        term.name = outcome.name
    if (
        outcome.coding.is_discrete_choice
        and outcome.coding.shape != "binary"
        and outcome.coding.numeric_levels is not None
    ):
        rows = _AsLevels(rows.sample, rows.selected)
    is_recoded = outcome.coding.shape == "binary" and (recording.is_wrapped or not table.design.is_plain)
    if is_recoded:  # Bambi would take the first level
        term = copy.copy(term)
        term.components = [copy.copy(term.components[0])]
        term.components[0].reference = outcome.coding.success
    matrix = ResponseMatrix(formulae_terms.Response(term))
    matrix.evaluate(rows, rows.sample.env)
    response = adapter.response_view(matrix, model)
    response.term.is_censored, response.term.is_weighted = recording.is_censored, recording.is_weighted
    response.term.is_constrained = recording.predicts_inside
    response.term.is_truncated = recording.is_truncated and not recording.predicts_inside
    if is_recoded:
        term.data = matrix.design_matrix = measured.primary[measured.observed].astype(int)
    if recording.is_wrapped and outcome.coding.shape == "scalar":
        term.data = matrix.design_matrix = measured.values[measured.observed]
    if outcome.name in aliases:
        response.term.alias = aliases[outcome.name]
    return views, response


def assigned_priors(table: ParameterTable, views: dict[str, Any]) -> dict[str, Any]:
    """The priors that a script has put in place of the views' own, by parameter name."""
    found = {}
    for name, view in views.items():
        formula = table.design.outcome.predictors.get(name)
        if formula is None:
            found[name] = view.prior
        elif isinstance(formula, Linear):
            found |= {formula.prefix + key: term.prior for key, term in view.terms.items() if hasattr(term, "prior")}
    slots = {name: slot for name, slot in table.slots.items() if name in found and slot.prior is not None}
    return {name: found[name] for name, slot in slots.items() if found[name] is not slot.prior}


class _AsLevels(Rows):
    """Bambi takes a numeric response for a number, even in a family that has levels."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key).astype("category")


def _term_views(table: ParameterTable, formula: Linear, rows: Rows) -> dict[str, Any]:
    prefix, views = formula.prefix.removesuffix("_"), {}
    for term in formula.terms:
        slot = table.slots.get(formula.prefix + term.name)
        if slot is not None and slot.kind == "hsgp":
            views[term.name] = adapter.hsgp_term(term.source, slot.prior, prefix)
        else:
            views[term.name] = adapter.common_term_view(term.source or _source_of(term), slot and slot.prior, prefix)
    for effect in formula.effects:
        codes = rows.pick(rows.sample.grouping(effect.group).codes)
        prior = table.slots[formula.prefix + effect.name].prior
        views[effect.name] = adapter.group_term_view(_as_formulae(effect, rows), codes, prior, prefix)
        views[effect.name].hyperprior_alias = table.naming.hyper_aliases.get(formula.prefix, {})
    for name, view in views.items():
        if alias := table.naming.aliases.get(formula.prefix + name):
            view.alias = alias
    return views


def _source_of(term: Term) -> Any:
    """Stands for a term that no formula spelt, such as the mean of an interaction."""
    source = formulae_terms.Term(formulae_terms.Variable(term.name))
    source.kind, source.data = term.kind, term.plug_in
    source.components[0].kind = term.kind
    return source


def _as_formulae(effect: GroupTerm, rows: Rows) -> Any:
    factor = formulae_terms.Term(*(formulae_terms.Variable(name) for name in effect.group))
    term = formulae_terms.GroupSpecificTerm(effect.term.source, factor)
    term.kind, term.groups = effect.term.source.kind, rows.sample.grouping(effect.group).labels.tolist()
    return term
