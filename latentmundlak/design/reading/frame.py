"""Turns data as people hold it into plain pandas columns."""

import numbers
from collections.abc import Container, Iterable
from decimal import Decimal
from typing import Any

import narwhals
import numpy as np
import pandas as pd
import pyarrow
from pandas.api import types

from latentmundlak.design.reading.labels import label_text, places_among
from latentmundlak.errors import ModelError, listing, near_miss


def as_pandas(data: Any) -> pd.DataFrame:
    if isinstance(data, list | tuple) and data and isinstance(data[0], pd.DataFrame):
        raise ModelError("Only Model() and update() take a list of data frames. Pass one frame here.")
    if not isinstance(data, pd.DataFrame):
        try:
            data = narwhals.from_native(data).lazy().collect().to_pandas()
        except TypeError:
            raise ModelError(
                f"'data' must be a pandas DataFrame, or a Polars or Arrow table, not {type(data).__name__}."
            ) from None
        data = data.assign(
            **{name: _in_label_order(column) for name, column in data.items() if column.dtype == "category"}
        )
    if len(data) == 0:
        raise ModelError("'data' does not contain any observation.")
    return data


def _in_label_order(column: pd.Series) -> pd.Series:
    """Arrow and Polars list unordered labels as they first appear, which is no choice of the user's."""
    is_unordered = column.dtype == "category" and not column.cat.ordered
    return column.cat.reorder_categories(column.cat.categories.sort_values()) if is_unordered else column


def cleaned(
    data: pd.DataFrame, used: Iterable[str], categorical: Iterable[str] = (), labels: Container[str] = ()
) -> pd.DataFrame:
    """A new frame whose used columns have NumPy dtypes or are categorical. The caller's is not changed."""
    frame, categorical = data.copy(deep=False), list(categorical)
    for name in categorical:
        if name not in frame.columns:
            raise ModelError(f"categorical= names {name!r}, which is not a column.{near_miss(name, frame.columns)}")
    for name in dict.fromkeys([*used, *categorical]):
        if name in frame.columns:
            if isinstance(frame[name], pd.DataFrame):
                raise ModelError(
                    f"The data has several columns named {name!r}, or levels of names. Give each its own name."
                )
            column = (_plain_labels if name in labels or name in categorical else _plain)(frame[name], name)
            frame[name] = column.astype("category") if name in categorical else column
    return frame


def _plain_labels(column: pd.Series, name: str) -> pd.Series:
    """Whole numbers that a float would round, because of a gap or their length, are kept as text."""
    plain = _plain(column, name)
    if too_long_for_floats(plain).any() and types.infer_dtype(column) in ("integer", "integer-na", "decimal"):
        return _plain(column.astype(object).map(str, na_action="ignore"), name)
    return plain


def too_long_for_floats(column: pd.Series, bits: int = 53) -> np.ndarray:
    """The rows with a float so large that its neighbours among the whole numbers round to it."""
    if column.dtype.kind != "f":
        return np.zeros(len(column), dtype=bool)
    values = column.to_numpy(dtype=float, na_value=np.nan)
    return np.isfinite(values) & (np.abs(values) >= 2**bits)


def _plain(column: pd.Series, name: str) -> pd.Series:
    if isinstance(column.dtype, pd.ArrowDtype) and not types.is_numeric_dtype(column):
        column = _in_label_order(pyarrow.array(column).to_pandas().set_axis(column.index))
    if isinstance(column.dtype, pd.CategoricalDtype):
        is_mixed = column.cat.categories.inferred_type.startswith("mixed") and not column.cat.ordered
        return _plain(column.astype(object), name).astype("category") if is_mixed else column
    if types.is_complex_dtype(column):
        raise ModelError(f"The column {name!r} holds complex numbers.")
    if types.is_numeric_dtype(column) or types.is_bool_dtype(column):
        if isinstance(column.dtype, pd.SparseDtype):
            column = column.sparse.to_dense()
        if column.dtype in (np.float64, np.int64, np.bool_):
            return column.copy()
        if column.hasnans or column.dtype.kind not in "iub":
            return pd.Series(column.to_numpy(dtype=float, na_value=np.nan), column.index)
        is_huge = column.dtype.kind == "u" and column.max() > np.iinfo(np.int64).max
        return column.astype(bool if column.dtype.kind == "b" else np.uint64 if is_huge else np.int64)
    if column.dtype.kind in "mM":
        return column
    if isinstance(column.dtype, pd.StringDtype) or types.infer_dtype(column) == "string":
        codes, labels = pd.factorize(column.astype("str"), sort=True)
        return pd.Series(pd.Categorical.from_codes(codes, labels), column.index)
    return _from_objects(column, name)


def _from_objects(column: pd.Series, name: str) -> pd.Series:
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


def as_levels(values: Any) -> pd.Categorical:
    """Values as codes of the levels that occur: in their own order if they have one, otherwise sorted."""
    levels = pd.Categorical(values)
    occurs = np.bincount(levels.codes.astype(np.intp) + 1, minlength=len(levels.categories) + 1)[1:] > 0
    if not occurs.all():
        levels = levels.set_categories(levels.categories[occurs])
    if levels.ordered or levels.categories.is_monotonic_increasing:
        return levels.as_ordered()
    key = (lambda labels: labels.map(str)) if levels.categories.inferred_type.startswith("mixed") else None
    return levels.reorder_categories(levels.categories.sort_values(key=key), ordered=True)


def relabelled(column: pd.Series, known: pd.Index) -> pd.Series:
    """`column` with each label that is one of `known` in another type replaced by the known one."""
    levels = pd.Categorical(column)
    if levels.categories.dtype == known.dtype and known.dtype.kind not in "fO":
        return column
    found = places_among(levels.categories, known, column.name)
    labels = np.where(found >= 0, known.astype(object).to_numpy()[found], levels.categories.astype(object).to_numpy())
    return pd.Series(np.append(labels, np.nan)[levels.codes], column.index, dtype=object).infer_objects()


def as_numbers(values: Any, what: str, size: int) -> np.ndarray:
    """One float per row, from a column or a single number."""
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype) and types.is_numeric_dtype(dtype.categories):
        values = values.astype(float)
    if isinstance(values, pd.Series) and not types.is_numeric_dtype(values):
        odd = values.dropna().unique()
        raise ModelError(f"{what} must be numeric, but holds {listing(odd, 3)}. Convert it with pandas.to_numeric.")
    try:
        return np.broadcast_to(np.asarray(values, dtype=float), size)
    except (TypeError, ValueError, OverflowError):
        raise ModelError(f"{what} must be one number, or one number per row.") from None
