"""The right-hand side of a linear formula, expanded into common and group terms."""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from formulae import expr
from formulae import terms as formulae_terms
from formulae.resolver import Resolver, ResolverError
from formulae.terms.call_resolver import LazyCall, LazyVariable

from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import Lazy, LazyResolver, exact_text
from latentmundlak.formula.syntax import Syntax, children, is_operation, name_of, place_of, summands

MAX_TERMS = 1_000
MAX_INTERACTION = 10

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

    def expressions(self) -> list[Lazy]:
        """The components of every term, apart from the grouping factors."""
        terms = [*self.common, *(term.expression for term in self.group)]
        return [lazy for term in terms for lazy in expressions_of(term)]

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


def calls_function(term: FormulaeTerm, *names: str) -> bool:
    found = expressions_of(term)
    return len(found) == 1 and isinstance(found[0], LazyCall) and found[0].callee in names


class TermResolver(Resolver):
    """formulae's term algebra, with labels on group terms and errors that point into the text."""

    def __init__(self, tree: Syntax, shadowed: frozenset[str]) -> None:
        super().__init__(tree)
        self.shadowed = shadowed
        self.labels: dict[str, str | None] = {}

    def visitCallExpr(self, tree: Syntax) -> FormulaeTerm:
        return single_term(LazyResolver(tree, self.shadowed).resolve())

    def visitAssignExpr(self, tree: Syntax) -> FormulaeTerm:
        raise place_of(tree).error("'=' names an argument of a call; it cannot stand between terms.")

    def visitVariableExpr(self, tree: Syntax) -> FormulaeTerm:
        if tree.level is not None and not isinstance(tree.level, expr.Literal):
            raise place_of(tree).error("Square brackets take a level, as a name or in quotes.")
        return self._placed(super().visitVariableExpr(tree), tree)

    def visitQuotedNameExpr(self, tree: Syntax) -> FormulaeTerm:
        return self._placed(super().visitQuotedNameExpr(tree), tree)

    def visitLiteralExpr(self, tree: Syntax) -> FormulaeTerm:
        if isinstance(tree.value, str):  # formulae reads a quoted string as a column
            return self._placed(super().visitLiteralExpr(tree), tree)
        if tree.value not in (0, 1):
            raise place_of(tree).error(f"{tree.value} is not a term. Put arithmetic inside I(), as in I(2 * x).")
        return super().visitLiteralExpr(tree)

    def visitUnaryExpr(self, tree: Syntax) -> FormulaeTerm:
        try:
            return super().visitUnaryExpr(tree)
        except ResolverError:
            raise tree.operator.place.error("A sign cannot open a term. To negate a column, write I(-x).") from None

    def visitBinaryExpr(self, tree: Syntax) -> Any:
        try:
            return self._binary(tree)
        except ModelError:
            raise
        except (TypeError, ValueError, AttributeError, ResolverError):
            message = f"{tree.operator.lexeme!r} cannot join these terms. Put arithmetic inside I()."
            raise getattr(tree.operator, "place", place_of(tree)).error(message) from None

    def _binary(self, tree: Syntax) -> Any:
        if is_operation(tree, "PLUS", "MINUS"):
            (_, first), *others = summands(tree)
            result = first.accept(self)
            for kind, part in others:
                result = result + part.accept(self) if kind == "PLUS" else result - part.accept(self)
            return result
        if is_operation(tree, "STAR_STAR"):
            terms = tree.left.accept(self)
            power = min(_power(tree), MAX_TERMS)
            return terms if power == 1 else terms ** formulae_terms.Term(formulae_terms.Variable(power))
        return self._group_terms(tree) if is_operation(tree, "PIPE") else super().visitBinaryExpr(tree)

    def _group_terms(self, tree: Syntax) -> Any:
        effects, label = tree.left, None
        if is_operation(effects, "PIPE"):
            label = str(effects.right.value) if isinstance(effects.right, expr.Literal) else name_of(effects.right)
            if label is None or "||" in (tree.operator.lexeme, effects.operator.lexeme):
                raise tree.operator.place.error("Correlated effects are written (1 + x|p|g), where p is any name.")
            effects = effects.left
        left, right = effects.accept(self), tree.right.accept(self)
        if _group_terms_in(left) or _group_terms_in(right):
            raise tree.operator.place.error("A group term cannot hold another.")
        result = left | right
        if not _group_terms_in(result):
            raise tree.operator.place.error("This group term has no effect in it.")
        for term in _group_terms_in(result):
            if self.labels.setdefault(term.name, label) != label:
                raise place_of(tree).error(f"The effect {term.name} appears twice. Remove one, as in (0 + x|g).")
        return result

    @staticmethod
    def _placed(term: FormulaeTerm, tree: Syntax) -> FormulaeTerm:
        term.components[0].place = place_of(tree)
        return term


def _power(tree: Syntax) -> int:
    power = tree.right.value if isinstance(tree.right, expr.Literal) else None
    if not isinstance(power, int) or power < 1:
        raise tree.operator.place.error("Between terms, ** takes a whole number. For a power, write I(x**0.5).")
    return power


def _group_terms_in(resolved: Any) -> list[Any]:
    return (
        [resolved] if isinstance(resolved, formulae_terms.GroupSpecificTerm) else getattr(resolved, "group_terms", [])
    )


def _term_count(tree: Syntax) -> int:
    """An upper bound on the number of terms, found without expanding them."""
    if is_operation(tree, "PLUS", "MINUS"):
        count = sum(_term_count(part) for _, part in summands(tree))
    elif is_operation(tree, "STAR_STAR"):
        terms = _term_count(tree.left)
        count = sum(math.comb(terms, order) for order in range(1, min(_power(tree), terms) + 1))
    elif isinstance(tree, expr.Binary):
        if not is_operation(tree, "PIPE") and any(map(_has_group_term, children(tree))):
            raise tree.operator.place.error("A group term cannot be part of an interaction. Write it as (x:z|g).")
        left, right = _term_count(tree.left), _term_count(tree.right)
        count = {"COLON": left * right, "SLASH": left + right, "PIPE": (left + 1) * right}.get(
            tree.operator.kind, left * right + left + right
        )
    else:
        count = 1 if isinstance(tree, expr.Call) else max(1, sum(map(_term_count, children(tree))))
    if count > MAX_TERMS + 1:
        raise place_of(tree).error(f"The formula expands to more than {MAX_TERMS:,} terms, which is the limit.")
    return count


def _has_group_term(tree: Syntax) -> bool:
    return is_operation(tree, "PIPE") or (not isinstance(tree, expr.Call) and any(map(_has_group_term, children(tree))))


def linear_spec(tree: Syntax, shadowed: frozenset[str]) -> LinearSpec:
    _term_count(tree)
    resolver = TermResolver(tree, shadowed)
    resolved = resolver.resolve()
    model = resolved if isinstance(resolved, formulae_terms.Model) else formulae_terms.Model(resolved)
    for term in [*model.common_terms, *(part for term in model.group_terms for part in (term.expr, term.factor))]:
        if isinstance(term, formulae_terms.NegatedIntercept):
            raise place_of(tree).error("Put '0 +' at the start of the terms to leave out the intercept.")
        if len(getattr(term, "components", ())) > MAX_INTERACTION:
            raise place_of(tree).error(f"An interaction joins at most {MAX_INTERACTION} terms.")
    if any(isinstance(term.factor, formulae_terms.Intercept) for term in model.group_terms):
        raise place_of(tree).error("A grouping factor is a column, or several joined by ':' or '/'.")
    effects = _separated([term.expr for term in model.group_terms])
    group = [
        GroupTermSpec(effect, term.factor, resolver.labels[term.name])
        for effect, term in zip(effects, model.group_terms, strict=True)
    ]
    return LinearSpec(tuple(_separated(model.common_terms)), tuple(group))


def _separated(terms: list[FormulaeTerm]) -> list[FormulaeTerm]:
    """Copies that share no component, since each keeps its own contrasts, and that share no name."""
    calls = {part.text: part for term in terms for part in getattr(term, "components", ()) if hasattr(part, "text")}
    uses = Counter(call.name for call in calls.values())

    def separate(component: Any) -> Any:
        component = copy.copy(component)
        if isinstance(component, CallComponent) and uses[component.name] > 1:
            component.name = exact_text(component.call, quote="")
        return component

    return [
        formulae_terms.Term(*map(separate, term.components)) if hasattr(term, "components") else copy.copy(term)
        for term in terms
    ]
