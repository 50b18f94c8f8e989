"""Plain data as JSON and arrays. Anything but a JSON scalar or list is `{tag: contents}`."""

import datetime
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa

from latentmundlak.storage.archive import Arrays

# Each tag's type, its parts, and how to make it from them. A subclass comes before its base.
_COMPOSITES: dict[str, tuple[Any, Callable[[Any], Any], Callable[..., Any]]] = {
    "float": (float, lambda x: [repr(x)], float),
    "complex": (complex, lambda x: [x.real, x.imag], complex),
    "bytes": (bytes, lambda x: [x.hex()], bytes.fromhex),
    "decimal": (Decimal, lambda x: [str(x)], Decimal),
    "uuid": (UUID, lambda x: [str(x)], UUID),
    "NA": (type(pd.NA), lambda x: [], lambda: pd.NA),
    "NaT": (type(pd.NaT), lambda x: [], lambda: pd.NaT),
    "pandas scalar": (pd.Timestamp | pd.Timedelta | pd.Period | pd.Interval, lambda x: [pd.array([x])], lambda x: x[0]),
    "datetime": (datetime.datetime, lambda x: [x.isoformat()], datetime.datetime.fromisoformat),
    "date": (datetime.date, lambda x: [x.isoformat()], datetime.date.fromisoformat),
    "time": (datetime.time, lambda x: [x.isoformat()], datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, lambda x: [x.days, x.seconds, x.microseconds], datetime.timedelta),
    "range": (range, lambda x: [x.start, x.stop, x.step], range),
    "tuple": (tuple, list, lambda *items: items),
    "set": (set | frozenset, lambda x: sorted(x, key=repr), lambda *items: set(items)),
    "dict": (Mapping, lambda x: map(list, x.items()), lambda *items: dict(items)),
    "categorical": (pd.Categorical, lambda x: [x.codes, x.categories, x.ordered], pd.Categorical.from_codes),
    "sparse": (
        pd.arrays.SparseArray,
        lambda x: [x.to_dense(), x.fill_value],
        lambda dense, fill: pd.arrays.SparseArray(dense, fill_value=fill),
    ),
    "range index": (pd.RangeIndex, lambda x: [range(x.start, x.stop, x.step), x.name], pd.RangeIndex.from_range),
    "multi index": (
        pd.MultiIndex,
        lambda x: [[level.to_flat_index() for level in x.levels], list(x.codes), list(x.names)],
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    "index": (
        pd.Index,
        lambda x: [_values(x), x.name],
        lambda values, name: pd.Index(values, values.dtype, name=name, tupleize_cols=False),
    ),
    "series": (
        pd.Series,
        lambda x: [_values(x), x.index, x.name],
        lambda values, index, name: pd.Series(values, index, values.dtype, name),
    ),
    "frame": (
        pd.DataFrame,
        lambda x: [[_values(column) for _, column in x.items()], x.index, x.columns],
        lambda columns, index, names: _frame(columns, index, names),
    ),
}


class NotData(TypeError):
    """An object that a file cannot hold."""


class Encoder:
    """Collects the arrays that the JSON refers to by number."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return {"numpy scalar": self.encode(np.asarray(value))}
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return {"objects": [list(value.shape), self.encode(value.ravel().tolist())]}
            self.arrays.append(value)
            return {"array": len(self.arrays) - 1}
        for tag, (kind, parts, _) in _COMPOSITES.items():
            if isinstance(value, kind):
                return {tag: self.encode(list(parts(value)))}
        if isinstance(value, pd.api.extensions.ExtensionArray):
            return self._extension(value)
        return self.other(value)

    def other(self, value: Any) -> Any:
        raise NotData(type(value).__name__)

    def _extension(self, values: Any) -> Any:
        dtype = values.dtype
        if isinstance(dtype, pd.StringDtype):
            codes, labels = pd.factorize(values)
            return {"text": self.encode([codes, labels.tolist(), dtype.storage, dtype.na_value])}
        if isinstance(dtype, np.dtype):
            return self.encode(np.asarray(values))
        table, sink = pa.Table.from_pandas(pd.DataFrame({"values": values})), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
        return {"arrow": self.encode([np.frombuffer(sink.getvalue(), np.uint8), isinstance(dtype, pd.ArrowDtype)])}


class Decoder:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        [(tag, contents)] = node.items()
        if tag in _COMPOSITES:
            return _COMPOSITES[tag][2](*self.decode(contents))
        match tag:
            case "array":
                return self.arrays(contents)
            case "numpy scalar":
                return self.decode(contents)[()]
            case "objects":
                return np.fromiter(self.decode(contents[1]), object).reshape(contents[0])
            case "text":
                codes, labels, storage, missing = self.decode(contents)
                return pd.array(labels, pd.StringDtype(storage, missing)).take(codes, allow_fill=True)
            case "arrow":
                stream, is_arrow_backed = self.decode(contents)
                table = pa.ipc.open_stream(stream.tobytes()).read_all()
                table.validate(full=True)
                return table.to_pandas(types_mapper=pd.ArrowDtype if is_arrow_backed else None)["values"].array
        return self.other(tag, contents)

    def other(self, tag: str, contents: Any) -> Any:
        raise ValueError(f"unknown tag {tag!r}")


def _values(column: pd.Series | pd.Index) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _frame(columns: list[Any], index: pd.Index, names: pd.Index) -> pd.DataFrame:
    series = {place: pd.Series(values, dtype=values.dtype) for place, values in enumerate(columns)}
    return pd.DataFrame(series, pd.RangeIndex(len(index))).set_axis(index).set_axis(names, axis=1)
