"""Prepares the columns of training and new data for the roles that the formulas give them."""

from collections.abc import Iterable

import pandas as pd
from formulae.terms.call_resolver import LazyCall, LazyVariable

from latentmundlak.design.ambiguity import check_exact_labels, check_labels, check_not_numbers
from latentmundlak.design.frame import (
    cleaned,
)
from latentmundlak.formula.calls import Lazy, parts
from latentmundlak.formula.description import ResponseSpec
from latentmundlak.formula.variables import VariableSpec


def training_frame(specs: list[VariableSpec], data: pd.DataFrame, categorical: tuple[str, ...]) -> pd.DataFrame:
    used = list(dict.fromkeys(name for spec in specs for name in spec.response.names() if name in data.columns))
    frame, values, labels = cleaned(data, used, categorical), _used_as_values(specs), used_as_labels(specs)
    for name in used:
        column = frame[name]
        if name in labels:
            check_exact_labels(column, name)
        if isinstance(column.dtype, pd.CategoricalDtype):
            if name in values and name not in categorical and not isinstance(data[name].dtype, pd.CategoricalDtype):
                check_not_numbers(column, name)
            check_labels(column, name, name in categorical)
    return frame


def _value_expressions(response: ResponseSpec) -> list[Lazy]:
    return [response.expression, *response.additions.expressions(), *response.predictor_expressions()]


def _boxed(lazy: Lazy) -> list[Lazy]:
    """The columns that C() turns into categories."""
    boxes = [part for part in parts(lazy) if isinstance(part, LazyCall) and part.callee in ("C", "S", "T")]
    return [box.args[0] for box in boxes if box.args and isinstance(box.args[0], LazyVariable)]


def _used_as_values(specs: Iterable[VariableSpec]) -> set[str]:
    """The columns that stand somewhere other than as a group or inside C()."""
    names = set()
    for lazy in (lazy for spec in specs for lazy in _value_expressions(spec.response)):
        names |= {part.name for part in parts(lazy) if isinstance(part, LazyVariable)} - {b.name for b in _boxed(lazy)}
    return names


def used_as_labels(specs: Iterable[VariableSpec]) -> set[str]:
    """The columns that form groups or categories, whatever their type."""
    names = set()
    for response in (spec.response for spec in specs):
        found = [*response.factor_expressions(), *(b for lazy in response.all_expressions() for b in _boxed(lazy))]
        names |= {lazy.name for lazy in found if isinstance(lazy, LazyVariable)}
        names |= {name for special in response.specials() for name in (*(special.group or ()), special.idx) if name}
        names |= {response.additions.index} if response.additions.index else set()
    return names
