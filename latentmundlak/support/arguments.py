"""Checks of the arguments that users pass. Each refusal names the argument."""

import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.errors import ModelError, listing, near_miss


def require(is_valid: bool, name: str, wanted: str, value: Any) -> None:
    if not is_valid:
        raise ModelError(f"{name}= must be {wanted}, not {reprlib.repr(value)}.")


def require_flags(**flags: Any) -> None:
    """Text such as "False" would count as true."""
    for name, value in flags.items():
        require(isinstance(value, numbers.Integral | np.bool_) and value in (0, 1), name, "True or False", value)


def require_count(name: str, value: Any, least: int) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    require(is_whole and value >= least, name, f"a whole number, at least {least}", value)


def require_probability(name: str, value: Any) -> None:
    require(isinstance(value, numbers.Real) and 0 < float(value) < 1, name, "a probability between 0 and 1", value)


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ModelError(f"{name}= must be one of {listing(choices, 20)}, not {value!r}.{near_miss(value, choices)}")


def require_keywords(caller: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise ModelError(f"{name}= is not an argument of {caller}.{near_miss(name, known)}")


def as_dict(name: str, value: Any) -> dict[Any, Any]:
    """A copy of a mapping. None gives an empty one."""
    require(isinstance(value, Mapping | None), name, "a dict", value)
    return dict(value or {})


def as_names(name: str, value: Any) -> tuple[str, ...]:
    """One name, several, or None for none."""
    names = () if value is None else tuple(value) if pd.api.types.is_list_like(value) else (value,)
    is_valid = isinstance(value, str | None) or pd.api.types.is_list_like(value)
    require(is_valid and all(map(pd.api.types.is_hashable, names)), name, "a name or a list of names", value)
    return names
