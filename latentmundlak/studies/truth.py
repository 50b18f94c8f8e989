"""True values by quantity and scale."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import pandas as pd

from latentmundlak.errors import ModelError
from latentmundlak.results.effects import PER_UNIT


def truth_of(source: Any) -> dict[str, float]:
    """From a mapping, or from simulated data."""
    if isinstance(source, pd.DataFrame):
        if "truth" not in source.attrs:
            raise ModelError('This data carries no truth. Set data.attrs["truth"] = {"within": 1, "contextual": 3}.')
        source = source.attrs["truth"]
    if not isinstance(source, Mapping) or not all(
        isinstance(value, numbers.Real) and math.isfinite(value) for value in source.values()
    ):
        raise ModelError('The truth is a dict of finite numbers by quantity, as in {"within": 1, "contextual": 3}.')
    return {str(key): float(value) for key, value in source.items()}


def true_value(truth: Mapping[str, float], quantity: str, scale: str) -> float:
    """NaN if it is not known on that scale."""
    return truth.get(quantity if scale in (PER_UNIT, "") else f"{quantity} {scale}", math.nan)
