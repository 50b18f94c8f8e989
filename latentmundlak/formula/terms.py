"""The terms of a linear formula, and the expressions in them."""

import copy
from dataclasses import dataclass
from typing import Any

from formulae import terms as formulae_terms
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.formula.calls import Lazy, Special, exact_text

type FormulaeTerm = Any  # formulae's Term or Intercept


class CallComponent(formulae_terms.Call):
    """A call in a term. Calls are equal if their exact text is."""

    def __init__(self, call: Lazy) -> None:
        super().__init__(call)
        self.text = exact_text(call)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CallComponent) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __deepcopy__(self, memo: object) -> "CallComponent":
        # formulae copies components between terms; the namespace behind a call cannot be copied.
        return copy.copy(self)


@dataclass(frozen=True)
class GroupTermSpec:
    """One effect that varies by group. Terms with the same label are correlated."""

    expression: FormulaeTerm
    factor: FormulaeTerm
    label: str | None


@dataclass(frozen=True)
class LinearSpec:
    common: tuple[FormulaeTerm, ...]
    group: tuple[GroupTermSpec, ...]
    all_means: tuple[Special, ...] = ()  # each between(gr=), whose terms only the data can tell
    ar: tuple[Special, ...] = ()  # each ar(), which has no column

    def expressions(self) -> list[Lazy]:
        """The components of every term, apart from the grouping factors."""
        terms = [*self.common, *(term.expression for term in self.group)]
        return [*(lazy for term in terms for lazy in expressions_of(term)), *self.all_means, *self.ar]

    def factors(self) -> list[Lazy]:
        return [lazy for term in self.group for lazy in expressions_of(term.factor)]


def expressions_of(term: FormulaeTerm) -> list[Lazy]:
    return [expression_of(component) for component in getattr(term, "components", ())]


def expression_of(component: Any) -> Lazy:
    if isinstance(component, formulae_terms.Call):
        return component.call
    lazy = LazyVariable(component.name)
    lazy.place = getattr(component, "place", None)
    return lazy


def single_term(lazy: Lazy) -> FormulaeTerm:
    """The term that consists of one expression."""
    if not isinstance(lazy, LazyVariable):
        return formulae_terms.Term(CallComponent(lazy))
    component = formulae_terms.Variable(lazy.name)
    component.place = getattr(lazy, "place", None)
    return formulae_terms.Term(component)
