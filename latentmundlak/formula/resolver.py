"""Turns the syntax inside a call, or of a non-linear formula, into an expression."""

from __future__ import annotations

import operator
from typing import Any

from formulae import expr
from formulae.terms.call_resolver import CallResolver, LazyVariable

from latentmundlak.errors import near_miss
from latentmundlak.formula.arguments import bound_arguments, column_name, group_key, truth_value
from latentmundlak.formula.calls import ALL_MEANS, SIGNATURES, SPECIAL_NAMES, Lazy, Special, has_latent, literal, parts
from latentmundlak.formula.evaluation import Call, Chain, Operation
from latentmundlak.formula.syntax import Syntax, is_operation, name_of, place_of

MAX_ARGUMENTS = 500
COMPARISONS = ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL_EQUAL", "BANG_EQUAL")

SCALES = ("link", "response", "sd")


class LazyResolver(CallResolver):
    """Resolves a call, and turns the special terms in it into records."""

    def __init__(self, tree: Syntax, shadowed: frozenset[str]) -> None:
        super().__init__(tree)
        self.shadowed = shadowed

    def special_kind(self, tree: Syntax) -> str | None:
        if not isinstance(tree, expr.Call) or name_of(tree.callee) not in SPECIAL_NAMES:
            return None
        is_grouped = any(isinstance(arg, expr.Assign) and name_of(arg.name) == "gr" for arg in tree.args)
        return name_of(tree.callee) if is_grouped or name_of(tree.callee) not in self.shadowed else None

    def visitAssignExpr(self, tree: Syntax) -> Lazy:
        raise place_of(tree).error("'=' names an argument of a call. To compare, write '=='.")

    def visitVariableExpr(self, tree: Syntax) -> Lazy:
        if tree.level is not None:
            raise place_of(tree).error("A level in square brackets works on the outcome only. Compare with '=='.")
        return _placed(super().visitVariableExpr(tree), tree)

    def visitQuotedNameExpr(self, tree: Syntax) -> Lazy:
        return _placed(super().visitQuotedNameExpr(tree), tree)

    def visitBinaryExpr(self, tree: Syntax) -> Lazy:
        if tree.operator.kind not in self.BINARY_OPERATORS:
            message = f"{tree.operator.lexeme!r} has no meaning inside a call or a non-linear formula."
            raise tree.operator.place.error(message)
        if regrouped := with_usual_power(tree):
            return regrouped.accept(self)
        op, left = self.BINARY_OPERATORS[tree.operator.kind], tree.left.accept(self)
        if is_operation(tree, *COMPARISONS) and is_operation(tree.left, *COMPARISONS):
            _check_chain(tree)
            return Chain(left, Operation(op, tree.left.right.accept(self), tree.right.accept(self)))
        return Operation(op, left, tree.right.accept(self))

    def visitUnaryExpr(self, tree: Syntax) -> Lazy:
        return Operation(self.UNARY_OPERATORS[tree.operator.kind], tree.right.accept(self))

    def visitCallExpr(self, tree: Syntax) -> Lazy:
        if not isinstance(tree.callee, expr.Variable) or tree.callee.level is not None:
            raise place_of(tree).error("Only a function's name can be called. Is a '+' or '*' missing?")
        if len(tree.args) > MAX_ARGUMENTS:
            raise place_of(tree).error(f"A call takes at most {MAX_ARGUMENTS} arguments.")
        _check_keywords(tree)
        kind = self.special_kind(tree)
        if kind:
            return self._special(kind, tree)
        call = super().visitCallExpr(tree)
        return _placed(Call(call.callee, call.args, call.kwargs), tree)

    def _special(self, kind: str, tree: Syntax) -> Special:
        if kind == "between" and all(isinstance(argument, expr.Assign) for argument in tree.args):
            named = bound_arguments(tree, ("gr", "x"), 1)
            if "x" not in named:
                return Special(ALL_MEANS, None, place_of(tree), group_key(named["gr"]))
        given = bound_arguments(tree, *SIGNATURES[kind], synonyms={"sdx": "se"})
        fields: dict[str, Any] = {"x": None}
        options = []
        for key in SIGNATURES[kind][0]:
            if key in given:
                fields["group" if key == "gr" else key] = value = self._argument(kind, key, given[key])
                if key not in ("x", "se", "gr", "term") and value is not False:
                    options.append(f"{key}={value!r}" if key in ("family", "scale", "step") else f"{key}={value}")
        if kind == "lag" and fields.pop("latent", False):
            centring = {"group": fields["group"], "latent": True, "options": ("latent=True",)}
            fields["x"] = Special("within", fields["x"], place_of(tree), **centring)
            _check_nesting(fields["x"])
        if fields.pop("p", 1) != 1:
            raise place_of(tree).error("ar() has the order p=1 only.")
        fields.pop("cov", None)  # the first residual is stationary either way
        if "step" in fields and "time" not in fields:
            raise place_of(tree).error(f"step= of {kind}() needs time=.")
        special = Special(kind, place=place_of(tree), options=tuple(options), **fields)
        if kind != "ar":
            _check_nesting(special)
        return special

    def _argument(self, kind: str, key: str, tree: Syntax) -> Any:
        if key in ("x", "se", "trials", "size", "term"):
            return tree.accept(self)
        if key == "gr":
            return group_key(tree)
        if key in ("time", "idx"):
            return column_name(tree, f"{key}=")
        if key in ("latent", "adjusted", "cov"):
            return truth_value(tree, key)
        value = tree.value if isinstance(tree, expr.Literal) else None
        if key == "p" or (key == "step" and type(value) in (int, float) and value):
            return value
        if key == "step" and not isinstance(value, str):
            raise place_of(tree).error("step= takes a duration in quotes, such as '3h', or a positive number.")
        if not isinstance(value, str):
            raise place_of(tree).error(f"{key}= of {kind}() takes a name in quotes.")
        if key == "scale" and value not in SCALES:
            raise place_of(tree).error(f"scale= is one of {SCALES}, not {value!r}.{near_miss(value, SCALES)}")
        return value


def with_usual_power(tree: Syntax) -> Syntax | None:
    """-(x**2) for formulae's (-x)**2, and a**(b**c) for its (a**b)**c."""
    if not is_operation(tree, "STAR_STAR"):
        return None
    base = tree.left
    if isinstance(base, expr.Unary):
        return expr.Unary(base.operator, expr.Binary(base.right, tree.operator, tree.right))
    if is_operation(base, "STAR_STAR"):
        return expr.Binary(base.left, tree.operator, expr.Binary(base.right, tree.operator, tree.right))
    return None


def _check_chain(tree: Syntax) -> None:
    """x > 0 == z is a chain in Python, but is more often meant as (x > 0) == z."""
    if {tree.operator.kind, tree.left.operator.kind} & {"EQUAL_EQUAL", "BANG_EQUAL"}:
        raise tree.operator.place.error("Only <, <=, > and >= can be chained. Add parentheses, as in (x > 0) == z.")


def _check_keywords(tree: Syntax) -> None:
    keywords = [argument for argument in tree.args if isinstance(argument, expr.Assign)]
    seen = set()
    for keyword in keywords:
        if (key := name_of(keyword.name)) is None:
            raise place_of(keyword).error("An argument's name takes no square brackets.")
        if key in seen:
            raise place_of(keyword).error(f"{name_of(tree.callee)}() is given {key}= twice.")
        seen.add(key)


def _placed(lazy: Lazy, tree: Syntax) -> Lazy:
    lazy.place = place_of(tree)
    return lazy


def _check_nesting(special: Special) -> None:
    if not any(isinstance(part, LazyVariable) for part in parts(special.x)):
        raise special.place.error(f"The first argument of {special.kind}() must be a column, without quotes.")
    if special.kind == "me" and special.se is not None and isinstance(literal(special.se), str):
        raise special.place.error("The standard error of me() is a number, or a column's name without quotes.")
    if special.kind == "mi" and not isinstance(special.x, LazyVariable):
        raise special.place.error("mi() takes a column's name. Transform its result instead, as in log(mi(x)).")
    is_latent_centred = isinstance(special.x, Special) and special.x.kind == "within" and special.x.latent
    if special.kind == "lag" and is_latent_centred:
        if special.x.group != special.group:
            raise special.place.error(f"{special} must centre and lag within the same groups.")
    elif any(has_latent(part) for part in (special.x, special.se, special.trials, special.size) if part is not None):
        raise special.place.error(
            f"{special} is not supported: {special.kind}() cannot take a latent value. "
            "For gaps in an exposure, write mi(x) + latent(x, gr=g), or centre it as I(mi(x) - latent(x, gr=g))."
        )


def sum_of(first: Lazy, second: Lazy, kind: str) -> Lazy:
    return Operation(operator.add if kind == "PLUS" else operator.sub, first, second)
