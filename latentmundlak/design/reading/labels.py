"""Tells whether two labels are the same, whatever the types that hold them."""

from collections import defaultdict
from collections.abc import Hashable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.errors import ModelError, listing


def label_text(value: Any) -> str:
    """One spelling for a label, whether it is held as 1, 1.0 or "1"."""
    if isinstance(value, pd.Timestamp) and value == value.normalize():
        return str(value.date())
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def places_among(labels: pd.Index, known: pd.Index, name: Hashable) -> np.ndarray:
    """Each label's place among the known ones, or -1."""
    is_text = labels.inferred_type == known.inferred_type == "string"
    is_number = {labels.dtype.kind, known.dtype.kind} <= {"i", "f"} and (np.abs(known) < 2**53).all()
    is_comparable = is_text or is_number or labels.dtype == known.dtype
    found = known.get_indexer(labels) if is_comparable else np.full(len(labels), -1)
    if is_text or (found >= 0).all():
        return found
    places = defaultdict(list)
    for place, label in enumerate(known.tolist()):
        places[_meaning(label, known)].append(place)
    for index, label in zip(np.flatnonzero(found < 0), labels[found < 0].tolist(), strict=True):
        found[index] = _only_place(label, places.get(_meaning(label, known), [-1]), known, name)
    return found


def _only_place(label: Any, places: list[int], known: pd.Index, name: Hashable) -> int:
    if len(places) == 1:
        return places[0]
    if exact := [place for place in places if label_text(known[place]) == label_text(label)]:
        return exact[0]
    raise ModelError(f"The label {label} of {name!r} could be any of {listing(known[places])}. Pass it as text.")


def _meaning(label: Any, known: pd.Index) -> Hashable:
    """The label as a time, if the known ones are, or as an exact number: a file's "007" is read back as 7."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else label_text(label)
    try:
        if isinstance(known, pd.DatetimeIndex):
            return _in_zone(pd.to_datetime(str(label), format="ISO8601"), known.tz)
        if isinstance(known, pd.PeriodIndex):
            return pd.Period(text, known.freq)
        if isinstance(known, pd.TimedeltaIndex):
            return text if isinstance(label, int | float) else pd.Timedelta(label)
        return _number(label, text)
    except (ValueError, ArithmeticError):
        return text


def _in_zone(time: pd.Timestamp, zone: Any) -> pd.Timestamp:
    """Where only one side has a time zone, the clock's reading counts."""
    return time if time.tz and zone else time.tz_localize(zone, ambiguous=True)


def _number(label: Any, text: str) -> Hashable:
    if text in ("True", "False"):
        return int(text == "True")
    if isinstance(label, float) and abs(label) < 2**24 and float(np.float32(label)) == label:
        text = str(np.float32(label))  # 0.1 in single precision is 0.10000000149
    return number if (number := Decimal(text)).is_finite() else text
