"""Makes the terms that nobody wrote from their records, for a new model and a saved one alike."""

from dataclasses import replace

import numpy as np
from formulae import terms as formulae_terms

from latentmundlak.design.columns import Term, evaluate_terms, intercept
from latentmundlak.design.records import GroupTerm, Linear, Variable
from latentmundlak.design.sample import Rows, Sample
from latentmundlak.formula.calls import Lazy, Special, exact_text, parts
from latentmundlak.formula.terms import single_term
from latentmundlak.spec.model import SubModel
from latentmundlak.spec.terms import Alone, Deviation, Generated, Kept, Mean, Origin, Written


class Terms:
    """The term behind each origin, evaluated once."""

    def __init__(self, variables: dict[str, Variable], sample: Sample) -> None:
        self.variables, self.sample = variables, sample
        self._made: dict[Origin, Term] = {}

    def __getitem__(self, origin: Origin) -> Term:
        if origin not in self._made:
            self._made[origin] = self._make(origin)
        return self._made[origin]

    def on_all_rows(self, origin: Origin) -> Term:
        return on_rows(self[origin], self.sample.all_rows)

    def kept(self, origin: Origin, columns: np.ndarray) -> Origin:
        """A latent term keeps all its columns or none."""
        return origin if columns.all() or self[origin].factors else Kept(origin, tuple(columns.tolist()))

    def add_submodel(self, variable: Variable, submodel: SubModel) -> None:
        rows = variable.measurements(self.sample).rows
        constant = [] if variable.coding.is_ordinal else [intercept(rows)]
        terms = [self.generated(term, rows) for term in submodel.terms]
        effects = [GroupTerm(intercept(rows), group) for group in submodel.groups]
        variable.submodel = submodel
        variable.predictors[variable.parent] = Linear(variable.prefix, constant + terms, effects)

    def generated(self, term: Generated, rows: Rows) -> Term:
        return replace(on_rows(self[term.origin], rows), stays_centred=term.stays_centred)

    def _make(self, origin: Origin) -> Term:
        match origin:
            case Written():
                linear = self.variables[origin.variable].predictors[origin.parameter]
                assert isinstance(linear, Linear)
                return linear.effects[origin.place].term if origin.is_effect else linear.terms[origin.place]
            case Alone():
                return self._alone(self._written_part(origin.text))
            case Deviation():
                lazy = self.variables[origin.variable].spec.response.expression
                place = next(special.place for special in self._specials() if special.variable == origin.variable)
                return self._alone(Special("within", lazy, place, origin.group, latent=True, options=("latent=True",)))
            case Mean():
                return self.on_all_rows(origin.source).group_means(origin.group, self.sample.all_rows)
            case Kept():
                return self[origin.source].keeping(np.array(origin.columns))

    def _specials(self) -> list[Special]:
        return [special for variable in self.variables.values() for special in variable.spec.response.specials()]

    def _written_part(self, text: str) -> Lazy:
        expressions = (lazy for v in self.variables.values() for lazy in v.spec.response.predictor_expressions())
        return next(part for lazy in expressions for part in parts(lazy) if exact_text(part) == text)

    def _alone(self, lazy: Lazy) -> Term:
        return evaluate_terms([formulae_terms.Intercept(), single_term(lazy)], self.sample.all_rows)[1]


def on_rows(term: Term, rows: Rows) -> Term:
    """A copy of the term whose training columns cover these rows."""
    if len(term.plug_in) == rows.sample.size:
        return replace(term, plug_in=rows.pick(term.plug_in))
    return replace(term, plug_in=term.plug_in_on(rows))
