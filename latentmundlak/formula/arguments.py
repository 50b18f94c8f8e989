"""Reads the arguments of the calls that this library defines."""

from __future__ import annotations

from formulae import expr

from latentmundlak.errors import near_miss
from latentmundlak.formula.calls import GroupKey
from latentmundlak.formula.syntax import Syntax, is_operation, name_of, place_of

_R_LITERALS = {"TRUE": "True", "FALSE": "False", "T": "True", "F": "False", "NULL": "None"}

_MISSPELT_ARGUMENTS = {"group": "gr", "groups": "gr", "by": "gr", "id": "gr", "cluster": "gr", "sd": "se", "t": "time"}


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
