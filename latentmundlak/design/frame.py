"""Turns data as people hold it into plain pandas columns, or says what is ambiguous about it."""

import numbers
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import narwhals
import numpy as np
import pandas as pd
from pandas.api import types

from latentmundlak.errors import ModelError, listing, near_miss

_MISSING_WORDS = frozenset({"", ".", "-", "--", "?", "na", "n/a", "#n/a", "nan", "null", "none", "missing"})


def as_pandas(data: Any) -> pd.DataFrame:
    if not isinstance(data, pd.DataFrame):
        try:
            data = narwhals.from_native(data, eager_only=True).to_pandas()
        except TypeError:
            raise ModelError(
                f"'data' must be a pandas DataFrame, or a Polars or Arrow table, not {type(data).__name__}."
            ) from None
    if len(data) == 0:
        raise ModelError("'data' does not contain any observation.")
    return data


def cleaned(data: pd.DataFrame, used: Iterable[str], categorical: Iterable[str] = ()) -> pd.DataFrame:
    """A new frame whose used columns have NumPy dtypes or are categorical. The caller's is not changed."""
    frame, categorical = data.copy(deep=False), list(categorical)
    for name in categorical:
        if name not in frame.columns:
            raise ModelError(f"categorical= names {name!r}, which is not a column.{near_miss(name, frame.columns)}")
    for name in dict.fromkeys([*used, *categorical]):
        if name in frame.columns:
            if isinstance(frame[name], pd.DataFrame):
                raise ModelError(f"The data has several columns named {name!r}. Rename or drop all but one.")
            column = _plain(frame[name], name)
            frame[name] = column.astype("category") if name in categorical else column
    return frame


def _plain(column: pd.Series, name: str) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column
    if types.is_complex_dtype(column):
        raise ModelError(f"The column {name!r} holds complex numbers.")
    if types.is_numeric_dtype(column) or types.is_bool_dtype(column):
        if isinstance(column.dtype, pd.SparseDtype):
            column = column.sparse.to_dense()
        if column.hasnans or column.dtype.kind not in "iub":
            return pd.Series(column.to_numpy(dtype=float, na_value=np.nan), column.index)
        is_huge = column.dtype.kind == "u" and column.max() > np.iinfo(np.int64).max
        return column.astype(bool if column.dtype.kind == "b" else np.uint64 if is_huge else np.int64)
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "mM":
        return column
    try:
        codes, values = pd.factorize(column)
    except TypeError:
        raise ModelError(f"The column {name!r} holds lists or other values that cannot be labels.") from None
    distinct = pd.Series(list(values), dtype=object)
    if all(isinstance(value, numbers.Real | Decimal | np.bool_) for value in distinct):
        typed = distinct.infer_objects()
        typed = typed.astype(float) if typed.dtype == object or (codes < 0).any() else typed
        return pd.Series(typed.reindex(codes).to_numpy(), column.index)
    if distinct.map(type).nunique() > 1:
        # The same label may be 1 in one row and "1" in another.
        return column.map(label_text, na_action="ignore").astype("category")
    categories = pd.Categorical.from_codes(codes, pd.Index(distinct.infer_objects()))
    return pd.Series(categories.reorder_categories(categories.categories.sort_values()), column.index)


def label_text(value: Any) -> str:
    """One spelling for a label, whether it is held as 1, 1.0 or "1"."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def as_levels(values: Any) -> pd.Categorical:
    """Values as codes of the levels that occur: in their own order if they have one, otherwise sorted."""
    if not isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        return pd.Categorical(values, ordered=True)
    levels = pd.Categorical(values)
    levels = levels.set_categories(
        levels.categories[np.bincount(levels.codes + 1, minlength=len(levels.categories) + 1)[1:] > 0]
    )
    return levels if levels.ordered else levels.reorder_categories(levels.categories.sort_values(), ordered=True)


def relabelled(column: pd.Series, known: pd.Index) -> pd.Series:
    """`column` with each label that is one of `known` in another type replaced by the known one."""
    levels = pd.Categorical(column)
    if levels.categories.dtype == known.dtype:
        return column
    if isinstance(known, pd.DatetimeIndex):
        keys = pd.to_datetime(levels.categories.astype(str), errors="coerce", format="ISO8601")
        found = known.get_indexer(keys)
    elif types.is_numeric_dtype(known) and not types.is_bool_dtype(known):
        found = known.get_indexer(pd.to_numeric(levels.categories, errors="coerce"))
    else:
        spellings = {label_text(label): index for index, label in enumerate(known)}
        found = np.array([spellings.get(label_text(label), -1) for label in levels.categories.tolist()], dtype=int)
    labels = [known[index] if index >= 0 else old for old, index in zip(levels.categories, found, strict=True)]
    return pd.Series(np.array([*labels, np.nan], dtype=object)[levels.codes], column.index).infer_objects()


def check_labels(column: pd.Series, name: str, is_declared: bool) -> None:
    """Refuse labels that probably mean one thing. `is_declared` says that the user chose these very levels."""
    if not isinstance(column.dtype, pd.CategoricalDtype) or not types.is_string_dtype(column.cat.categories):
        return
    labels = as_levels(column).categories.astype(str)
    folded = labels.str.strip() if is_declared else labels.str.strip().str.casefold()
    alike = labels[folded.duplicated(keep=False)]
    # A code book of single letters uses both cases on purpose.
    is_alphabet = len(labels) > 26 and labels.str.len().max() == 1
    if len(alike) and not is_alphabet:
        first = labels[folded == folded[labels.get_loc(alike[0])]]
        raise ModelError(
            f"The labels {listing(first)} of {name!r} differ only by case or surrounding spaces. If they mean one "
            f"thing, tidy them with .str.strip().str.lower(). If case matters, pass categorical=[{name!r}]."
        )
    blank = labels[labels.str.strip() == ""]
    if len(blank) and not is_declared:
        raise ModelError(
            f"{name!r} has blank labels in rows {listing(column.index[column.isin(blank)])}. Fill them in or set them "
            f"to NaN. If blank is a level of its own, pass categorical=[{name!r}]."
        )


def check_not_numbers(column: pd.Series, name: str) -> None:
    """Refuse a text column that is numbers with decimal commas or with words for missing values."""
    if not isinstance(column.dtype, pd.CategoricalDtype) or not types.is_string_dtype(column.cat.categories):
        return
    labels = column.cat.categories.astype(str)
    text = labels.str.strip().str.casefold()
    is_gap = text.isin(_MISSING_WORDS)
    digits = text.str.replace("\N{MINUS SIGN}", "-").str.replace(r"[,.'%$€£\s\u00a0\u202f()]", "", regex=True)
    is_number = np.asarray(pd.to_numeric(digits, errors="coerce").notna()) & ~is_gap
    is_whole = np.asarray(text.str.fullmatch(r"\d+"))
    mostly_numbers = is_number.sum() >= 2 and is_number.sum() >= 0.9 * (~is_gap).sum()
    if mostly_numbers and not is_whole.all():
        is_odd = np.asarray(pd.to_numeric(labels, errors="coerce").isna())
        examples = labels[is_odd] if is_odd.any() else labels
        raise ModelError(
            f"The column {name!r} looks like numbers read as text, such as {listing(examples, 3)} in rows "
            f"{listing(column.index[column.isin(examples[:3])], 3)}. Convert it, for example with read_csv's decimal=, "
            f"thousands= or na_values=. If these are labels, pass categorical=[{name!r}]."
        )


def as_numbers(values: Any, what: str, size: int) -> np.ndarray:
    """One float per row, from a column or a single number."""
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype) and types.is_numeric_dtype(
        values.cat.categories
    ):
        values = values.astype(float)
    if isinstance(values, pd.Series) and not types.is_numeric_dtype(values):
        odd = values.dropna().unique()
        raise ModelError(f"{what} must be numeric, but holds {listing(odd, 3)}. Convert it with pandas.to_numeric.")
    try:
        return np.broadcast_to(np.asarray(values, dtype=float), size)
    except (TypeError, ValueError):
        raise ModelError(f"{what} must be one number, or one number per row.") from None
