"""formulae's calls and operators, made to give new rows their fitted meaning and to keep integers from overflowing."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulae.categorical import CategoricalBox
from formulae.terms.call_resolver import LazyCall, LazyOperator, get_function_from_module

from latentmundlak.errors import ModelError
from latentmundlak.formula.syntax import Place

type Function = Callable[[list[Any]], Any]

BOXES = ("C", "S", "T")  # the calls that turn a column into categories
_ARRAYS = (np.ndarray, pd.Series, pd.Categorical)
_GROWING = frozenset({"poly", "pow", "square", "power", "multiply"})


class Evaluation(NamedTuple):
    arguments: list[Any]
    result: Any
    size: int


class Operation(LazyOperator):
    is_evaluated = False
    misreading = ""  # why NumPy's result in the training rows is not what the text says

    def eval(self, rows: Any, env: Any) -> Any:
        values, self.is_evaluated = [argument.eval(rows, env) for argument in self.args], True
        if self.op in (operator.add, operator.sub, operator.neg) and all(_kind(value) == "b" for value in values):
            return self._of_booleans(values, getattr(rows, "is_new", False))
        if self.symbol == "**" and all(isinstance(value, int) for value in values):
            base, exponent = values  # Python's integers would spend hours on 9**9**9; a float overflows at once
            return (float(base) if base.bit_length() * exponent > 128 else base) ** exponent
        if self.symbol in ("+", "-", "*", "**"):
            return _without_overflow(lambda operands: self.op(*operands), values)
        return self.op(*values)

    def _of_booleans(self, values: list[Any], is_new: bool) -> Any:
        if self.op is operator.sub:
            return values[0] * 1 - values[1]
        if self.op is operator.neg:
            self.misreading = f"Before a boolean, - would mean 'not' in {self}. Write -1 * a, or 1 - a for 'not a'."
        elif (values[0] & values[1]).any() and not self.misreading:
            message = f"Between booleans, + would mean 'or' in {self}. Write 1 * a + b, or 1 * a + b > 0 for 'a or b'."
            if is_new:
                raise ModelError(message)
            self.misreading = message
        return self.op(*values)


class Chain(Operation):
    """a < x < b: both comparisons hold."""

    def __init__(self, earlier: Operation, last: Operation) -> None:
        super().__init__(operator.mul, earlier, last)

    def __str__(self) -> str:
        earlier, last = self.args
        return f"{earlier} {last.symbol} {last.args[1]}"


class Call(LazyCall):
    """Remembers its first arguments and result, since a function may look at other rows than its own."""

    place: Place
    stateful_transform: Any
    _fitted: Evaluation | None = None

    def eval(self, rows: Any, env: Any) -> Any:
        callee = get_function_from_module(self.callee, env)
        if getattr(callee, "__stateful_transform__", False):
            callee = self.stateful_transform = self.stateful_transform or callee()
        function = self._on_list(callee)
        values = [argument.eval(rows, env) for argument in (*self.args, *self.kwargs.values())]
        if self.stateful_transform or isinstance(callee, np.ufunc) or self.callee == "I":
            return function(values)
        if self._fitted and getattr(rows, "is_new", False):
            return self._as_fitted(function, self._fitted, values, rows.shape[0])
        result = function(values)
        self._fitted = self._fitted or Evaluation(values, result, rows.shape[0])
        return result

    def _on_list(self, callee: Callable[..., Any]) -> Function:
        count = min(len(self.args), getattr(callee, "nin", len(self.args)))  # a ufunc would write into any further one

        def function(values: list[Any]) -> Any:
            return callee(*values[:count], **dict(zip(self.kwargs, values[len(self.args) :], strict=True)))

        return partial(_without_overflow, function) if self.callee.removeprefix("np.") in _GROWING else function

    def _as_fitted(self, function: Function, fitted: Evaluation, values: list[Any], size: int) -> Any:
        """New rows are evaluated together with the training rows, whose values must stay as they were."""
        if self.callee in BOXES and self.args:  # C() insists that every level occurs
            labels = values[0].data if isinstance(values[0], CategoricalBox) else values[0]
            return CategoricalBox(np.asarray(labels), fitted.result.contrast, None)
        pairs = list(zip(values, fitted.arguments, strict=True))
        columns = [i for i, (new, old) in enumerate(pairs) if _has_rows(new, size) and _has_rows(old, fitted.size)]
        if not columns or not (np.isscalar(fitted.result) or isinstance(fitted.result, _ARRAYS)):
            return function(values)
        if not _has_rows(fitted.result, fitted.size) or all(_is_same(*pairs[i]) for i in columns):
            return fitted.result  # a summary, such as np.mean(x), or the training rows again
        joint = function([_stacked(new, old) if i in columns else new for i, (new, old) in enumerate(pairs)])
        if not _is_same(joint[size:], fitted.result):
            raise self.place.error(
                f"{self} depends on all the rows that it is given, so it would mean something else in the new data. "
                "Compute it as a column before fitting, or use center() or scale(), which remember the training rows."
            )
        return joint[:size]


def _kind(value: Any) -> str:
    return "i" if isinstance(value, int) else str(getattr(getattr(value, "dtype", None), "kind", "O"))


def _without_overflow(function: Function, values: list[Any]) -> Any:
    """NumPy's integers wrap around in silence, and have no negative powers. Others stay whole, to serve as labels."""
    is_whole = [_kind(value) in "iu" and np.ndim(value) > 0 for value in values]
    if not any(is_whole) or any(_kind(value) == "f" for value in values):
        return function(values)
    wide = function([value.astype(float) if found else value for value, found in zip(values, is_whole, strict=True)])
    return function(values) if np.all((np.abs(wide) < 2.0**63) & (wide % 1 == 0)) else wide


def _has_rows(value: Any, size: int) -> bool:
    return isinstance(value, _ARRAYS) and value.shape[:1] == (size,)


def _stacked(first: Any, second: Any) -> Any:
    if isinstance(first, np.ndarray):
        return np.concatenate([first, second])
    return pd.concat([pd.Series(first), pd.Series(second)], ignore_index=True)


def _is_same(first: Any, second: Any) -> bool:
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape or not first.dtype.kind == second.dtype.kind == "f":
        return np.array_equal(first, second)
    scale = np.abs(second[np.isfinite(second)])
    return np.allclose(first, second, rtol=1e-12, atol=1e-12 * np.median(scale) if scale.size else 0, equal_nan=True)
