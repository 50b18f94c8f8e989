"""What a formula meant in formats 1 and 2, where the same text means something else now."""

from collections.abc import Iterator
from dataclasses import replace

from formulae import expr
from formulae.environment import Environment

from latentmundlak.design.measured.recording import wrappers
from latentmundlak.design.measured.responses import Coding
from latentmundlak.formula.calls import LISTING_KINDS
from latentmundlak.formula.containers import Formulas, ParameterFormula, ResponseFormula
from latentmundlak.formula.resolver import COMPARISONS, LazyResolver, with_usual_power
from latentmundlak.formula.syntax import Syntax, children, is_operation, name_of, parse, place_of, subtrees, tokens_of
from latentmundlak.formula.variables import VariableSpec


def formulas_as_then(formulas: Formulas, shadowed: frozenset[str]) -> Formulas:
    """With the parentheses that keep the old order of operations. A term's name leaves them out, so it stays."""

    def rewritten[T: (ResponseFormula, ParameterFormula)](formula: T) -> T:
        return replace(formula, text=_with_parentheses(formula.text, formula.nl, shadowed))

    responses = (replace(rewritten(r), parameters=tuple(map(rewritten, r.parameters))) for r in formulas.responses)
    return replace(formulas, responses=tuple(responses))


def _with_parentheses(text: str, is_nonlinear: bool, shadowed: frozenset[str]) -> str:
    left, right = parse(text, add_intercept=not is_nonlinear)
    found = [tree for side in (left, right) for tree in subtrees(side) if _is_chain(tree)]
    # Powers were read from the left, and after their sign, in the calls of linear formulas that had no special term.
    for call in (call for side in ([left] if is_nonlinear else [left, right]) for call in _outermost_calls(side)):
        if not any(map(LazyResolver(call, shadowed).special_kind, subtrees(call))):
            found += filter(with_usual_power, subtrees(call))
    marks = [mark for tree in found for mark in ((_start(tree.left), "("), (tree.operator.place.start, ")"))]
    # A '+' inside between(), within() or latent() was a sum.
    for argument in (argument for side in (left, right) for argument in _listing_arguments(side)):
        marks += [(_start(argument), "("), (_end(text, _start(argument)), ")")] * is_operation(argument, "PLUS")
    for place, mark in sorted(marks, reverse=True):
        text = text[:place] + mark + text[place:]
    return text


def _is_chain(tree: Syntax) -> bool:
    return is_operation(tree, *COMPARISONS) and is_operation(tree.left, *COMPARISONS)


def _outermost_calls(tree: Syntax) -> Iterator[Syntax]:
    stack = [tree]
    while stack:
        if isinstance(current := stack.pop(), expr.Call):
            yield current
        else:
            stack.extend(children(current))


def _start(tree: Syntax) -> int:
    while isinstance(tree, expr.Binary):
        tree = tree.left
    return int((tree.operator.place if isinstance(tree, expr.Unary) else place_of(tree)).start)


def _listing_arguments(tree: Syntax) -> list[Syntax]:
    calls = (part for part in subtrees(tree) if isinstance(part, expr.Call) and name_of(part.callee) in LISTING_KINDS)
    return [given.value if isinstance(given, expr.Assign) else given for call in calls for given in call.args]


def _end(text: str, start: int) -> int:
    """Of the argument that starts there."""
    depth, tokens = 0, (token for token in tokens_of(text, False) if token.lexeme and token.place.start >= start)
    while (token := next(tokens)).kind not in ("COMMA", "RIGHT_PAREN") or depth:
        depth += token.kind.startswith("LEFT_") - token.kind.startswith("RIGHT_")
    return int(token.place.start)


def coding_as_then(coding: Coding, spec: VariableSpec, env: Environment) -> Coding:
    """Of Bambi's calls around a response only the outermost counted, and it read its column by position."""
    kinds = [kind for kind, _ in wrappers(spec.response.expression, env)]
    if len(kinds) < 2:
        return coding
    roles: list[str | None] = [None] * len(coding.recording.roles)
    place, role = (0, "weights") if kinds[-1] == "weighted" else (-1, "status")
    roles[place] = role
    recording = replace(coding.recording, roles=tuple(roles), includes_limit=role == "status", predicts_inside=False)
    return replace(coding, recording=recording)
