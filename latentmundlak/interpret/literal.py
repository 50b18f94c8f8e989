"""Keeps Matplotlib from reading labels such as "$10-$20" as mathematics."""

from collections.abc import Mapping
from typing import Any

import pandas as pd


def escaped(text: Any) -> Any:
    return text.replace("$", r"\$") if isinstance(text, str) else text


def unescaped(text: Any) -> Any:
    return text.replace(r"\$", "$") if isinstance(text, str) else text


def with_levels(frame: pd.DataFrame, rename: Any) -> pd.DataFrame:
    result = frame.copy(deep=False)
    for place, (_, column) in enumerate(frame.items()):
        if isinstance(column.dtype, pd.CategoricalDtype):
            result.isetitem(place, column.cat.rename_categories(rename))
    return result


def with_escaped_values(argument: Any) -> Any:
    """A `conditional` or `contrast` argument."""

    def convert(values: Any) -> Any:
        has_text = pd.api.types.is_list_like(values) and any(isinstance(value, str) for value in values)
        return [*map(escaped, values)] if has_text else values

    return {name: convert(v) for name, v in argument.items()} if isinstance(argument, Mapping) else argument
