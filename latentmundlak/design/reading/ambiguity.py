"""Says what is ambiguous about a column: labels that may mean one thing or a gap, and numbers held as text."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from latentmundlak.design.reading.frame import as_levels, too_long_for_floats
from latentmundlak.errors import ModelError, listing, warn

_MISSING_WORDS = frozenset({"", ".", "-", "--", "?", "na", "n/a", "#n/a", "nan", "null", "none", "missing", "<na>"})

# These spell a gap wherever they stand. "NA" and "none" may be labels, unless the other labels are numbers.
_GAP_LABELS = frozenset({"", ".", "nan", "NaN", "<NA>", "N/A", "n/a", "#N/A", "NULL", "NaT"})

MAX_NUMBER_LABELS = 12  # up to this many numbers held as text, such as doses, are plainly meant as labels


def _text_labels(column: pd.Series) -> pd.Index | None:
    is_text = isinstance(column.dtype, pd.CategoricalDtype) and types.is_string_dtype(column.cat.categories)
    return as_levels(column).categories.astype(str) if is_text else None


def _rows_with(column: pd.Series, labels: Iterable[Any]) -> str:
    return listing(column.index[column.isin(labels)])


def _as_seen(labels: pd.Index) -> pd.Index:
    """Labels without the differences that a reader cannot see."""
    if not labels.str.contains("[^!-~]").any():
        return labels
    visible = labels.str.normalize("NFKC").str.replace("[\\x00\u00ad\u200b\ufeff]", "", regex=True)
    return visible.str.replace(r"\s+", " ", regex=True).str.strip()


def _folded(labels: pd.Index) -> pd.Index:
    return _as_seen(labels).str.lower().str.removesuffix(".")


def check_labels(column: pd.Series, name: str, is_declared: bool) -> None:
    """Refuse labels that probably mean one thing, or a gap. `is_declared` says that the user chose these levels."""
    if (labels := _text_labels(column)) is None:
        return
    stripped = labels.str.strip()
    # A code book of single letters uses both cases on purpose.
    is_alphabet = len(labels) > 26 and labels.str.len().max() == 1
    folded = stripped if is_declared else _as_seen(labels) if is_alphabet else _folded(labels)
    if not folded.equals(labels) and (is_alike := folded.duplicated(keep=False)).any():
        raise ModelError(
            f"The labels {listing(labels[folded == folded[is_alike][0]])} of {name!r} differ only by case or "
            "surrounding spaces, or by invisible characters or a final dot. If they mean one thing, tidy them, as with "
            ".str.normalize('NFKC').str.strip().str.lower(). "
            f"If the difference matters, pass categorical=[{name!r}]."
        )
    is_word = folded.isin(_MISSING_WORDS)
    is_gap = stripped.isin(_GAP_LABELS)
    if is_word.any():
        is_gap |= is_word & ((stripped != labels) | stripped[~is_word].str.fullmatch(r"[\d.]+").all() & ~is_word.all())
    if is_gap.any() and not is_declared:
        raise ModelError(
            f"{name!r} has the labels {listing(labels[is_gap])} in rows {_rows_with(column, labels[is_gap])}, which "
            f"look like missing values. Fill them in or set them to NaN. "
            f"If they are levels, pass categorical=[{name!r}]."
        )


def check_new_labels(column: pd.Series, known: pd.Index, name: str) -> None:
    """Refuse a label that would make a new group out of a fitted one, or out of gaps."""
    texts = pd.Index([label for label in column.unique() if isinstance(label, str)], dtype=str)
    unseen = texts[known.get_indexer(texts) < 0]
    if unseen.empty:
        return
    if types.is_string_dtype(known) and (is_alike := _folded(unseen).isin(_folded(known.astype(str)))).any():
        raise ModelError(
            f"The labels {listing(unseen[is_alike])} of {name!r} in the new data differ from fitted ones only by case "
            "or surrounding spaces. Spell them as in the training data, or give new groups distinct labels."
        )
    if len(gaps := unseen[unseen.str.strip().isin(_GAP_LABELS)]):
        raise ModelError(
            f"{name!r} of the new data has the labels {listing(gaps)} in rows {_rows_with(column, gaps)}, which look "
            "like missing values. Fill them in; each new group needs a label of its own."
        )


def check_exact_labels(column: pd.Series, name: str) -> None:
    """Long identifiers become floats when a column has a gap, and neighbours then merge."""
    if (is_long := too_long_for_floats(column)).any():
        raise ModelError(
            f"The labels of {name!r} in rows {listing(column.index[is_long])} have more digits than a float holds, so "
            f"different groups may have merged. Read them as text, for example with read_csv(dtype={{{name!r}: str}})."
        )


def check_single_precision(column: pd.Series, name: str) -> None:
    """Stata's default type holds seven digits. Whether identifiers merged cannot be seen any more."""
    if column.dtype.kind == "f" and column.dtype.itemsize == 4 and too_long_for_floats(column, bits=24).any():
        warn(
            f"The labels of {name!r} have more digits than single precision holds, so different groups may have "
            "merged. Store them as integers or text from the start."
        )


def check_not_dates(column: pd.Series, name: str) -> None:
    if column.cat.categories.inferred_type in ("date", "time"):
        warn(
            f"{name!r} holds dates or times of day, which are taken as {len(column.cat.categories)} labels. For a "
            f"trend, convert it to a number. If these are labels, write C({name})."
        )


def check_not_numbers(column: pd.Series, name: str) -> None:
    """Refuse a text column that is numbers, perhaps with decimal commas or with words for missing values."""
    if (labels := _text_labels(column)) is None:
        return
    text = labels.str.strip().str.casefold()
    is_gap = text.isin(_MISSING_WORDS)
    digits = text.str.replace("\N{MINUS SIGN}", "-").str.replace("[,.'\u2019%$€£\\s\u00a0\u202f()]", "", regex=True)
    count = (np.asarray(pd.to_numeric(digits.str.removesuffix("-"), errors="coerce").notna()) & ~is_gap).sum()
    if count < max(2, 0.9 * (~is_gap).sum()):
        return
    is_odd = np.asarray(pd.to_numeric(labels, errors="coerce").isna())
    if not is_odd.any() and len(labels) <= min(MAX_NUMBER_LABELS, len(column) / 2):
        return
    examples = (labels[is_odd] if is_odd.any() else labels)[:3]
    message = (
        f"The column {name!r} looks like numbers read as text, such as {listing(examples)} in rows "
        f"{_rows_with(column, examples)}. Convert it, for example with read_csv's decimal=, thousands= or na_values=. "
        f"If these are labels, pass categorical=[{name!r}]."
    )
    if not labels.str.fullmatch(r"\d+").all():
        raise ModelError(message)
    warn(f"{message} They are taken as {len(labels)} labels.")  # Bambi scripts turn identifiers into text on purpose
