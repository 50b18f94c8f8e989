"""What stands inside a call: formulae's lazy expressions, plus the record of each special term."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from formulae import expr
from formulae.terms.call_resolver import CallResolver, LazyCall, LazyOperator, LazyValue, LazyVariable

from latentmundlak.errors import near_miss
from latentmundlak.formula.syntax import Place, Syntax, is_operation, name_of, place_of, subtrees

type Lazy = Any  # formulae's lazy classes share no base
type GroupKey = tuple[str, ...]

MAX_ARGUMENTS = 500
SCALES = ("link", "response", "sd")

# Each special term's arguments in order, and how many of them are required.
_SIGNATURES = {
    "between": (("x", "gr"), 2),
    "within": (("x", "gr", "latent"), 2),
    "latent": (("x", "gr", "family", "scale", "trials"), 2),
    "me": (("x", "se", "gr"), 2),
    "mi": (("x", "idx"), 1),
    "lag": (("x", "gr", "time"), 3),
}
SPECIAL_NAMES = frozenset(_SIGNATURES)
_R_LITERALS = {"TRUE": "True", "FALSE": "False", "T": "True", "F": "False", "NULL": "None"}
_MISSPELT_ARGUMENTS = {"group": "gr", "groups": "gr", "by": "gr", "id": "gr", "cluster": "gr", "sd": "se", "t": "time"}


@dataclass(frozen=True, eq=False)
class Special:
    """One of this library's terms. formulae evaluates it by looking it up in the data."""

    kind: str
    x: Lazy
    place: Place
    group: GroupKey | None = None
    se: Lazy | None = None
    time: str | None = None
    idx: str | None = None
    trials: Lazy | None = None
    family: str | None = None
    scale: str = "link"
    latent: bool = False
    options: tuple[str, ...] = ()  # as written, for the term's name
    stateful_transform = None  # Bambi asks this of every call

    def __str__(self) -> str:
        return self.spelt(str)

    def spelt(self, spell: Any) -> str:
        positional = [spell(part) for part in (self.x, self.se) if part is not None]
        group = [f"gr={':'.join(self.group)}"] if self.group else []
        return f"{self.kind}({', '.join([*positional, *group, *self.options])})"

    @property
    def variable(self) -> str:
        return str(self.x)

    @property
    def is_latent(self) -> bool:
        """Whether the term's value is unknown, unlike a function of the data."""
        if self.kind == "lag":
            return has_latent(self.x)
        return self.latent or self.kind in ("latent", "me", "mi")

    @property
    def uses_latent_mean(self) -> bool:
        return self.latent or self.kind == "latent"

    def eval(self, data_mask: Any, env: Any) -> Any:
        return data_mask[self]

    def accept(self, visitor: Any) -> list[str]:
        return column_names(self)


class LazyResolver(CallResolver):
    """Resolves a call, and turns the special terms in it into records."""

    def __init__(self, tree: Syntax, shadowed: frozenset[str], is_arithmetic: bool = False) -> None:
        super().__init__(tree)
        self.shadowed = shadowed
        # formulae reads -x**2 as (-x)**2. Formulas that Bambi accepts keep that; the others follow Python and R.
        self.usual_powers = is_arithmetic or any(self._special_kind(part) for part in subtrees(tree))

    def _special_kind(self, tree: Syntax) -> str | None:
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
        if self.usual_powers and is_operation(tree, "STAR_STAR"):
            base = tree.left
            if isinstance(base, expr.Unary):
                return expr.Unary(base.operator, expr.Binary(base.right, tree.operator, tree.right)).accept(self)
            if is_operation(base, "STAR_STAR"):
                exponent = expr.Binary(base.right, tree.operator, tree.right)
                return expr.Binary(base.left, tree.operator, exponent).accept(self)
        lazy = super().visitBinaryExpr(tree)
        if is_operation(tree, "STAR_STAR"):
            lazy.op = _power
        return lazy

    def visitCallExpr(self, tree: Syntax) -> Lazy:
        if not isinstance(tree.callee, expr.Variable) or tree.callee.level is not None:
            raise place_of(tree).error("Only a function's name can be called. Is a '+' or '*' missing?")
        if len(tree.args) > MAX_ARGUMENTS:
            raise place_of(tree).error(f"A call takes at most {MAX_ARGUMENTS} arguments.")
        keywords = [argument for argument in tree.args if isinstance(argument, expr.Assign)]
        seen = set()
        for keyword in keywords:
            if (key := name_of(keyword.name)) is None:
                raise place_of(keyword).error("An argument's name takes no square brackets.")
            if key in seen:
                raise place_of(keyword).error(f"{name_of(tree.callee)}() is given {key}= twice.")
            seen.add(key)
        kind = self._special_kind(tree)
        return self._special(kind, tree) if kind else _placed(super().visitCallExpr(tree), tree)

    def _special(self, kind: str, tree: Syntax) -> Special:
        given = bound_arguments(tree, *_SIGNATURES[kind], synonyms={"sdx": "se"})
        fields: dict[str, Any] = {}
        options = []
        for key in _SIGNATURES[kind][0]:
            if key in given:
                fields["group" if key == "gr" else key] = value = self._argument(kind, key, given[key])
                if key not in ("x", "se", "gr") and value is not False:
                    options.append(f"{key}={value!r}" if key in ("family", "scale") else f"{key}={value}")
        special = Special(kind, place=place_of(tree), options=tuple(options), **fields)
        _check_nesting(special)
        return special

    def _argument(self, kind: str, key: str, tree: Syntax) -> Any:
        if key in ("x", "se", "trials"):
            return tree.accept(self)
        if key == "gr":
            return group_key(tree)
        if key in ("time", "idx"):
            return column_name(tree, f"{key}=")
        if key == "latent":
            return truth_value(tree, key)
        value = tree.value if isinstance(tree, expr.Literal) else None
        if not isinstance(value, str):
            raise place_of(tree).error(f"{key}= of {kind}() takes a name in quotes.")
        if key == "scale" and value not in SCALES:
            raise place_of(tree).error(f"scale= is one of {SCALES}, not {value!r}.{near_miss(value, SCALES)}")
        return value


def _power(base: Any, exponent: Any) -> Any:
    """Python's integers would spend hours on 9**9**9; a float overflows at once."""
    is_large = isinstance(base, int) and isinstance(exponent, int) and base.bit_length() * exponent > 128
    return (float(base) if is_large else base) ** exponent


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
    elif any(has_latent(part) for part in (special.x, special.se, special.trials) if part is not None):
        raise special.place.error(
            f"{special} is not supported: {special.kind}() cannot take a latent value. "
            "For gaps in an exposure, write mi(x) + latent(x, gr=g)."
        )


def bound_arguments(
    call: Syntax, names: tuple[str, ...], required: int, synonyms: dict[str, str] | None = None
) -> dict[str, Syntax]:
    """The call's arguments by name."""
    function = name_of(call.callee)
    bound: dict[str, Syntax] = {}
    for position, argument in enumerate(call.args):
        if isinstance(argument, expr.Assign):
            key, value = argument.name.name.lexeme, argument.value
            key = (synonyms or {}).get(key, key)
            if key not in names:
                hint = near_miss(_MISSPELT_ARGUMENTS.get(key, key), [f"{name}=" for name in names])
                raise place_of(argument).error(f"{function}() has no argument {key}=.{hint}")
        elif position < len(names):
            key, value = names[position], argument
        else:
            raise place_of(argument).error(f"{function}() takes at most {len(names)} arguments.")
        if key in bound:
            raise place_of(argument).error(f"{function}() is given {key}= twice.")
        bound[key] = value
    for key in names[:required]:
        if key not in bound:
            raise place_of(call).error(f"{function}() needs its argument {key}=.")
    return bound


def column_name(tree: Syntax, role: str) -> str:
    name = name_of(tree)
    if name is None:
        raise place_of(tree).error(f"{role} takes a column's name, without quotes.")
    return name


def group_key(tree: Syntax) -> GroupKey:
    if is_operation(tree, "SLASH"):
        raise tree.operator.place.error("gr= takes one grouping. For nested groups write two terms: gr=a and gr=a:b.")
    if is_operation(tree, "COLON"):
        return tuple(dict.fromkeys(group_key(tree.left) + group_key(tree.right)))
    if name_of(tree) is None:
        raise place_of(tree).error("gr= takes a column's name without quotes, or several joined by ':', as in a:b.")
    return (column_name(tree, "gr="),)


def truth_value(tree: Syntax, key: str) -> bool:
    if isinstance(tree, expr.Literal) and isinstance(tree.value, bool):
        return tree.value
    raise place_of(tree).error(f"{key}= is True or False.{python_spelling(name_of(tree))}")


def python_spelling(name: str | None) -> str:
    return f" Write R's {name} as {_R_LITERALS[name]}." if name in _R_LITERALS else ""


def operands(lazy: Lazy) -> list[Lazy]:
    match lazy:
        case LazyOperator():
            return list(lazy.args)
        case LazyCall():
            return [*lazy.args, *lazy.kwargs.values()]
        case Special():
            return [part for part in (lazy.x, lazy.se, lazy.trials) if part is not None]
    return []


def parts(lazy: Lazy, into_latent: bool = True) -> Iterator[Lazy]:
    """The expression and everything in it."""
    yield lazy
    if into_latent or not (isinstance(lazy, Special) and lazy.is_latent):
        for operand in operands(lazy):
            yield from parts(operand, into_latent)


def specials(lazy: Lazy) -> list[Special]:
    return [part for part in parts(lazy) if isinstance(part, Special)]


def has_latent(lazy: Lazy) -> bool:
    return any(special.is_latent for special in specials(lazy))


def column_names(lazy: Lazy) -> list[str]:
    """Every name that the expression looks up, groups and times included."""
    names = [part.name for part in parts(lazy) if isinstance(part, LazyVariable)]
    for special in specials(lazy):
        names += [*(special.group or ()), *filter(None, [special.time, special.idx])]
    return list(dict.fromkeys(names))


def exact_text(lazy: Lazy, quote: str = "`") -> str:
    """Text that tells expressions apart. formulae's own drops parentheses and back-quotes."""

    def spell(part: Lazy) -> str:
        return exact_text(part, quote)

    match lazy:
        case LazyVariable():
            return f"{quote}{lazy.name}{quote}"
        case LazyOperator():
            texts = [f"({spell(arg)})" if isinstance(arg, LazyOperator) else spell(arg) for arg in lazy.args]
            return f"{lazy.symbol}{texts[0]}" if len(texts) == 1 else f" {lazy.symbol} ".join(texts)
        case LazyCall():
            keywords = [f"{key}={spell(value)}" for key, value in lazy.kwargs.items()]
            return f"{lazy.callee}({', '.join([*map(spell, lazy.args), *keywords])})"
        case Special():
            return lazy.spelt(spell)
    return str(lazy)


def sum_of(first: Lazy, second: Lazy, kind: str) -> Lazy:
    return LazyOperator(operator.add if kind == "PLUS" else operator.sub, first, second)


def literal(lazy: Lazy) -> Any:
    return lazy.value if isinstance(lazy, LazyValue) else None
