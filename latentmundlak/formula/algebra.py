"""Expands the right-hand side of a linear formula into common and group terms."""

import copy
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

from formulae import expr
from formulae import terms as formulae_terms
from formulae.resolver import Resolver, ResolverError

from latentmundlak.errors import ModelError, warn
from latentmundlak.formula.calls import ALL_MEANS, LISTING_KINDS, exact_text, specials
from latentmundlak.formula.resolver import LazyResolver
from latentmundlak.formula.syntax import Place, Syntax, children, is_operation, name_of, place_of, summands, unwrapped
from latentmundlak.formula.terms import (
    CallComponent,
    FormulaeTerm,
    GroupTermSpec,
    LinearSpec,
    expressions_of,
    single_term,
)

MAX_TERMS = 1_000

MAX_INTERACTION = 10


_PRODUCTS = {"COLON": operator.matmul, "STAR": operator.mul, "SLASH": operator.truediv}


def linear_spec(tree: Syntax, shadowed: frozenset[str]) -> LinearSpec:
    _term_count(tree)
    resolver = TermResolver(tree, shadowed)
    resolved = resolver.resolve()
    model = resolved if isinstance(resolved, formulae_terms.Model) else formulae_terms.Model(resolved)
    for term in [*model.common_terms, *(part for group in model.group_terms for part in (group.expr, group.factor))]:
        if isinstance(term, formulae_terms.NegatedIntercept):
            raise place_of(tree).error("Put '0 +' at the start of the terms to leave out the intercept.")
        if len(getattr(term, "components", ())) > MAX_INTERACTION:
            raise place_of(tree).error(f"An interaction joins at most {MAX_INTERACTION} terms.")
    effects = _separated([term.expr for term in model.group_terms])
    group = [
        GroupTermSpec(effect, term.factor, resolver.labels[term.name])
        for effect, term in zip(effects, model.group_terms, strict=True)
    ]
    is_request = [
        any(getattr(lazy, "kind", "") in (ALL_MEANS, "ar") for lazy in expressions_of(t)[:1]) and len(t.components) == 1
        for t in model.common_terms
    ]
    common = [term for term, asks in zip(model.common_terms, is_request, strict=True) if not asks]
    requests = [expressions_of(term)[0] for term in itertools.compress(model.common_terms, is_request)]
    means, ar = (tuple(request for request in requests if request.kind == kind) for kind in (ALL_MEANS, "ar"))
    return LinearSpec(tuple(_separated(common)), tuple(group), means, ar)


def _one_call_each(call: Syntax, shadowed: frozenset[str]) -> list[Syntax]:
    """between(a + b, gr=g) stands for between(a, gr=g) + between(b, gr=g), and likewise within() and latent()."""
    is_named = [isinstance(argument, expr.Assign) and name_of(argument.name) == "x" for argument in call.args]
    place = is_named.index(True) if any(is_named) else 0
    if LazyResolver(call, shadowed).special_kind(call) not in LISTING_KINDS or not call.args:
        return [call]
    listed = summands(call.args[place].value if any(is_named) else call.args[place])
    if len(listed) == 1 or any(sign == "MINUS" for sign, _ in listed):
        return [call]
    calls = [copy.copy(call) for _ in listed]
    for own, (_, part) in zip(calls, listed, strict=True):
        own.args = [
            *call.args[:place],
            expr.Assign(call.args[place].name, part) if any(is_named) else part,
            *call.args[place + 1 :],
        ]
    return calls


class TermResolver(Resolver):
    """formulae's term algebra, with labels on group terms and errors that point into the text."""

    def __init__(self, tree: Syntax, shadowed: frozenset[str], is_response: bool = False) -> None:
        super().__init__(tree)
        self.shadowed, self.is_response = shadowed, is_response
        self.labels: dict[str, str | None] = {}
        self.spellings: dict[object, str] = {}

    def visitCallExpr(self, tree: Syntax) -> FormulaeTerm:
        calls = [tree] if self.is_response else _one_call_each(tree, self.shadowed)
        terms = [single_term(LazyResolver(call, self.shadowed).resolve()) for call in calls]
        return terms[0] if len(terms) == 1 else formulae_terms.Model(*dict.fromkeys(terms))

    def visitAssignExpr(self, tree: Syntax) -> FormulaeTerm:
        raise place_of(tree).error("'=' names an argument of a call; it cannot stand between terms.")

    def visitVariableExpr(self, tree: Syntax) -> FormulaeTerm:
        if tree.level is not None and not self.is_response:
            raise place_of(tree).error("A level in square brackets works on the outcome only. Write I(x == 'level').")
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
        except (TypeError, ValueError, AttributeError, KeyError, ResolverError):
            message = f"{tree.operator.lexeme!r} cannot join these terms. Put arithmetic inside I()."
            raise getattr(tree.operator, "place", place_of(tree)).error(message) from None

    def _binary(self, tree: Syntax) -> Any:
        if is_operation(tree, "PLUS", "MINUS"):
            (_, first), *others = summands(tree)
            result = first.accept(self)
            for kind, part in others:
                result = result + part.accept(self) if kind == "PLUS" else _without(result, part.accept(self), part)
            return result
        if is_operation(tree, "STAR_STAR"):
            return self._to_power(tree)
        if is_operation(tree, "PIPE"):
            return self._group_terms(tree)
        return self._product(tree, _PRODUCTS[tree.operator.kind])

    def _to_power(self, tree: Syntax) -> Any:
        terms, power = tree.left.accept(self), min(_power(tree), MAX_INTERACTION + 1)
        if len(found := _terms_in(terms)) > 1:
            return terms ** formulae_terms.Term(formulae_terms.Variable(power)) if power > 1 else terms
        for term in found:
            message = f"Between terms, ** forms interactions, so it leaves {term.name} as it is. For a power, use I()."
            _report_idle(term, tree.operator.place, message)
        return terms

    def _product(self, tree: Syntax, combine: Callable[[Any, Any], Any]) -> Any:
        left, right, place = tree.left.accept(self), tree.right.accept(self), tree.operator.place
        sides = _terms_in(left), _terms_in(right)
        if not all(side and all(isinstance(term, formulae_terms.Term) for term in side) for side in sides):
            raise place.error(f"{tree.operator.lexeme!r} joins terms, not numbers. Put arithmetic inside I().")
        if set(sides[0]) == set(sides[1]) and len(sides[0]) == 1:
            message = f"Joining {sides[0][0].name} with itself leaves it as it is. For a square, write I(x**2)."
            _report_idle(sides[0][0], place, message)
        # formulae would leave out the interactions of the first form, and take apart those of the second.
        elif combine is operator.mul and set(sides[0]) == set(sides[1]):
            raise place.error("For all pairs of these terms, write (a + b)**2.")
        elif (
            combine is operator.truediv
            and all(isinstance(side, formulae_terms.Model) for side in (left, right))
            and any(len(term.components) > 1 for term in sides[1])
        ):
            raise place.error("'/' cannot nest interactions in several terms. Write the terms out with ':'.")
        result = combine(left, right)
        return formulae_terms.Model(*dict.fromkeys(result.terms)) if hasattr(result, "terms") else result

    def _group_terms(self, tree: Syntax) -> Any:
        effects, label, place = tree.left, None, tree.operator.place
        if is_operation(effects, "PIPE"):
            label = str(effects.right.value) if isinstance(effects.right, expr.Literal) else name_of(effects.right)
            if label is None or "||" in (tree.operator.lexeme, effects.operator.lexeme):
                raise place.error("Correlated effects are written (1 + x|p|g), where p is any name.")
            effects = effects.left
        _check_effects(effects)
        left, right = effects.accept(self), tree.right.accept(self)
        if _group_terms_in(left) or _group_terms_in(right):
            raise place.error("A group term cannot hold another.")
        if not all(isinstance(factor, formulae_terms.Term) for factor in _terms_in(right)):
            raise place.error("A grouping factor is a column, or several joined by ':' or '/'.")
        if all(isinstance(effect, formulae_terms.NegatedIntercept) for effect in _terms_in(left)):
            raise place.error("This group term has no effect in it.")
        result = left | right
        for term in _group_terms_in(result):
            # (1 + x|p|a/b) has one covariance at each level.
            own = label if label is None or term.factor == _terms_in(right)[0] else f"{label}|{term.factor.name}"
            spelling = self.spellings.setdefault(_unordered(term), term.name)
            if self.labels.setdefault(term.name, own) != own or spelling != term.name:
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


def _terms_in(resolved: Any) -> list[Any]:
    return list(resolved.terms) if isinstance(resolved, formulae_terms.Model) else [resolved]


def _unordered(term: Any) -> object:
    """Equal for a:b and b:a, which formulae takes for different terms."""
    if isinstance(term, formulae_terms.GroupSpecificTerm):
        return _unordered(term.expr), _unordered(term.factor)
    return frozenset(term.components) if isinstance(term, formulae_terms.Term) else term.name


def _without(terms: Any, removed: Any, tree: Syntax) -> Any:
    """`terms - removed`. formulae would pass in silence over a term that it does not find."""
    present = _terms_in(terms)
    for term in _terms_in(removed):
        if isinstance(term, formulae_terms.Term | formulae_terms.GroupSpecificTerm) and term not in present:
            twin = next((other for other in present if _unordered(other) == _unordered(term)), None)
            if twin is not None:
                raise place_of(tree).error(f"To remove this term, spell it in its own order: {twin.name}.")
            message = f"'- {term.name}' has no effect: no such term precedes it. For a difference, write I(a - b)."
            _report_idle(term, place_of(tree), message)
    return terms - removed


def _report_idle(term: Any, place: Place, message: str) -> None:
    """Text that does nothing. Bambi and R accept it, so among their terms it is only a warning."""
    if any(specials(lazy) for lazy in expressions_of(getattr(term, "expr", term))):
        raise place.error(message)
    warn(place.marked(message))


def _check_effects(tree: Syntax) -> None:
    """formulae honours the removal of a group intercept only at the start, and only if nothing puts it back."""
    parts = summands(unwrapped(tree))
    numbers = [
        (index, kind, _intercept_sign(part)) for index, (kind, part) in enumerate(parts) if _intercept_sign(part)
    ]
    removals = [index for index, kind, sign in numbers if (sign > 0) != (kind == "PLUS")]
    if removals and (removals != [0] or len(numbers) > 1):
        raise place_of(parts[numbers[-1][0]][1]).error("To leave out the group intercept, write (0 + x|g).")


def _intercept_sign(tree: Syntax) -> int:
    """1 for '1', -1 for '0' and '-1', and 0 for any other term."""
    tree = unwrapped(tree)
    if isinstance(tree, expr.Unary):
        return _intercept_sign(tree.right) * (-1 if tree.operator.kind == "MINUS" else 1)
    return {0: -1, 1: 1}.get(tree.value, 0) if isinstance(tree, expr.Literal) else 0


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
        count = _listed(tree) if isinstance(tree, expr.Call) else max(1, sum(map(_term_count, children(tree))))
    if count > MAX_TERMS + 1:
        raise place_of(tree).error(f"The formula expands to more than {MAX_TERMS:,} terms, which is the limit.")
    return count


def _listed(call: Syntax) -> int:
    return len(_one_call_each(call, frozenset()))


def _has_group_term(tree: Syntax) -> bool:
    return is_operation(tree, "PIPE") or (not isinstance(tree, expr.Call) and any(map(_has_group_term, children(tree))))


def _separated(terms: list[FormulaeTerm]) -> list[FormulaeTerm]:
    """Copies that share no component, since each keeps its own contrasts, and that share no name."""
    calls = {part.text: part for term in terms for part in getattr(term, "components", ()) if hasattr(part, "text")}
    uses = Counter(call.name for call in calls.values())

    def separate(component: Any) -> Any:
        component = copy.copy(component)
        if isinstance(component, CallComponent) and uses[component.name] > 1:
            component.name = exact_text(component.call, quote="")
        return component

    copies = [formulae_terms.Term(*map(separate, t.components)) if expressions_of(t) else copy.copy(t) for t in terms]
    for term in copies:
        if term.name == "Intercept" and expressions_of(term):  # formulae picks contrasts by the terms' names
            term.name = "`Intercept`"
    return copies
