"""Refuses a response whose labels do not say which way its effects point."""

import numpy as np
import pandas as pd
from formulae.terms.call_resolver import LazyCall, LazyVariable
from pandas.api import types

from latentmundlak.design.measured.recording import bare
from latentmundlak.design.reading.names import error_at
from latentmundlak.design.records import Variable
from latentmundlak.design.sample import Sample
from latentmundlak.errors import listing
from latentmundlak.formula.calls import Lazy, column_names
from latentmundlak.formula.evaluation import BOXES


def check_outcome_labels(variable: Variable, sample: Sample, is_plain: bool) -> None:
    coding, response = variable.coding, bare(variable.spec, sample.env).response
    lazy, levels = response.expression, coding.levels
    if levels is None or not (coding.is_ordinal or coding.shape == "binary"):
        return
    column = lazy.args[0] if _is_box(lazy) else lazy
    name = f"`{column}`" if isinstance(column, LazyVariable) and not column.name.isidentifier() else str(column)
    order = "pandas.Categorical(..., categories=[...], ordered=True)"
    if coding.is_ordinal:
        if not (_is_ordered(lazy, sample) or _is_numbered(levels)):
            message = f"{name} is ordinal, but its labels {listing(levels, 10)} have no order. Give them one with"
            raise error_at(lazy, f"{message} {order}.")
        return
    is_exposure = variable.spec.is_latent and not variable.spec.is_outcome
    if is_exposure or getattr(response.term.components[0], "reference", None) is not None:
        return
    last = repr(str(levels[-1])) if isinstance(levels[-1], str) else str(levels[-1])
    is_bare = name.isidentifier() and not coding.recording.is_wrapped
    choice = f"{name}[{str(levels[-1])!r}]" if is_bare else f"I({name} == {last})"
    if len(levels) > 2:
        raise error_at(
            lazy,
            f"A Bernoulli {name} needs two labels, but it has {listing(levels)}. To model one against the others, "
            f"write it as in {choice}. To model them all, use the 'categorical' or 'cumulative' family.",
        )
    follows_bambi = is_plain and not coding.recording.is_wrapped
    if not (follows_bambi or coding.is_zero_or_one or _is_ordered(lazy, sample)):
        raise error_at(
            lazy,
            f"{name} has the labels {listing(levels)}, in no order, so every effect could have either sign. Write the "
            f"label to model, as in {choice}, or order them with {order}; the later one is then modelled.",
        )


def _is_box(lazy: Lazy) -> bool:
    return isinstance(lazy, LazyCall) and lazy.callee in BOXES and bool(lazy.args)


def _is_ordered(lazy: Lazy, sample: Sample) -> bool:
    """By the user. A sample orders the levels of all its columns."""
    if _is_box(lazy):
        return "levels" in lazy.kwargs or len(lazy.args) > 2 or _is_ordered(lazy.args[0], sample)
    dtypes = [sample.frame[name].dtype for name in column_names(lazy) if name in sample.frame.columns]
    result = getattr(sample.all_rows.evaluate(lazy), "dtype", None)
    return getattr(result, "ordered", False) and all(getattr(dtype, "ordered", True) for dtype in dtypes)


def _is_numbered(levels: pd.Index) -> bool:
    """Whether the levels are numbers, or start with numbers, that rise."""
    if types.is_string_dtype(levels):
        levels = pd.to_numeric(levels.astype(str).str.extract(r"^(-?\d+(?:\.\d+)?)", expand=False))
        return bool((np.diff(levels) > 0).all())
    return bool(levels.is_monotonic_increasing)
