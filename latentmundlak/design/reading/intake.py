"""Prepares the columns of training and new data for the roles that the formulas give them."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from formulae.terms.call_resolver import LazyCall, LazyVariable
from pandas.api.types import is_numeric_dtype

from latentmundlak.design.reading.ambiguity import (
    check_exact_labels,
    check_labels,
    check_new_labels,
    check_not_dates,
    check_not_numbers,
    check_single_precision,
)
from latentmundlak.design.reading.frame import (
    as_levels,
    as_numbers,
    cleaned,
    relabelled,
)
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import Lazy, parts
from latentmundlak.formula.description import ResponseSpec
from latentmundlak.formula.evaluation import BOXES
from latentmundlak.formula.variables import VariableSpec


def cleaned_columns(specs: list[VariableSpec], data: pd.DataFrame, categorical: tuple[str, ...]) -> pd.DataFrame:
    return cleaned(data, _used(specs, data), categorical, _used_as_labels(specs))


def _used(specs: list[VariableSpec], data: pd.DataFrame) -> list[str]:
    return list(dict.fromkeys(name for spec in specs for name in spec.response.names() if name in data.columns))


def training_frame(specs: list[VariableSpec], data: pd.DataFrame, categorical: tuple[str, ...]) -> pd.DataFrame:
    """The cleaned columns, unless one is ambiguous."""
    values, labels, frame = _used_as_values(specs), _used_as_labels(specs), cleaned_columns(specs, data, categorical)
    for name in _used(specs, data):
        column = frame[name]
        if name in labels:
            check_exact_labels(column, name)
            check_single_precision(data[name], name)
        if isinstance(column.dtype, pd.CategoricalDtype):
            if name in values and name not in categorical and not isinstance(data[name].dtype, pd.CategoricalDtype):
                check_not_numbers(column, name)
                check_not_dates(column, name)
            check_labels(column, name, name in categorical)
    return frame


def new_frame(specs: list[VariableSpec], data: pd.DataFrame, training: pd.DataFrame) -> pd.DataFrame:
    """`training` holds the columns that the model reads."""
    factors = {name for name, dtype in training.dtypes.items() if isinstance(dtype, pd.CategoricalDtype)}
    labels = _used_as_labels(specs) | factors
    frame = cleaned(data, training.columns, labels=labels)
    for name in training.columns.intersection(frame.columns):
        if name in labels:
            frame[name] = _new_labels(frame[name], training[name], name)
        elif is_numeric_dtype(training[name]) != is_numeric_dtype(frame[name]) or frame[name].dtype == "category":
            frame[name] = _new_values(frame[name], training[name], name)
    return frame


def _new_labels(column: pd.Series, known: pd.Series, name: str) -> pd.Series:
    levels = as_levels(known).categories
    if levels.dtype.kind != "f":
        check_exact_labels(column, name)
    column = relabelled(column, levels)
    check_new_labels(column, levels, name)
    return column.astype("category") if isinstance(known.dtype, pd.CategoricalDtype) else column


def _new_values(column: pd.Series, known: pd.Series, name: str) -> np.ndarray:
    what = f"The column {name!r} of the new data"
    if not is_numeric_dtype(known):
        raise ModelError(f"{what} must hold {known.dtype} values, as in the training data.")
    return as_numbers(column, what, len(column))


def _value_expressions(response: ResponseSpec) -> list[Lazy]:
    return [response.expression, *response.additions.expressions(), *response.predictor_expressions()]


def _boxed(lazy: Lazy) -> list[Lazy]:
    """The columns that C() turns into categories."""
    boxes = [part for part in parts(lazy) if isinstance(part, LazyCall) and part.callee in BOXES]
    return [box.args[0] for box in boxes if box.args and isinstance(box.args[0], LazyVariable)]


def _used_as_values(specs: Iterable[VariableSpec]) -> set[str]:
    """The columns that stand somewhere other than as a group or inside C()."""
    names = set()
    for lazy in (lazy for spec in specs for lazy in _value_expressions(spec.response)):
        names |= {part.name for part in parts(lazy) if isinstance(part, LazyVariable)} - {b.name for b in _boxed(lazy)}
    return names


def _used_as_labels(specs: Iterable[VariableSpec]) -> set[str]:
    """The columns that form groups or categories, whatever their type."""
    names = set()
    for response in (spec.response for spec in specs):
        found = [*response.factor_expressions(), *(b for lazy in response.all_expressions() for b in _boxed(lazy))]
        names |= {lazy.name for lazy in found if isinstance(lazy, LazyVariable)}
        names |= {name for special in response.specials() for name in (*(special.group or ()), special.idx) if name}
        names |= {response.additions.index} if response.additions.index else set()
    return names
