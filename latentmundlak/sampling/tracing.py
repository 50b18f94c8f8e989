"""PyTensor functions as expressions. That is how the evaluator gets PyMC's densities, without a copy of any.

A function is traced on one row, so each tensor in it becomes a small array of nodes.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise

from latentmundlak.graph.expression import ELEMENTWISE, Node, as_node
from latentmundlak.sampling.evaluator.routes import step


class Untraceable(Exception):
    """A function needs an operation that expressions lack. Its argument names that."""


def _folded(op: str) -> Callable[..., Node]:
    return lambda *args: reduce(partial(step, op), args)


# By the name of PyTensor's class. Truth is one, and falsehood zero.
_SCALAR: dict[str, Callable[..., Any]] = {
    **{op.replace("_", ""): partial(step, op) for op in ELEMENTWISE},
    **{name: _folded(op) for name, op in {"add": "add", "mul": "mul", "and": "mul", "or": "maximum"}.items()},
    **{name: _folded(op) for op in ("maximum", "minimum") for name in (op, f"scalar{op}")},
    "cast": lambda x: x,
    "identity": lambda x: x,
    "second": lambda _, x: x,
    "sqr": partial(step, "square"),
    "reciprocal": partial(step, "true_div", 1),
    "psi": partial(step, "digamma"),
    "gamma": lambda x: step("exp", step("gammaln", x)),
    "i0": lambda x: step("i0e", x) * step("exp", step("abs", x)),
    "gt": lambda x, y: step("lt", y, x),
    "ge": lambda x, y: step("le", y, x),
    "neq": lambda x, y: step("sub", 1, step("eq", x, y)),
    "invert": partial(step, "sub", 1),
    "isnan": lambda x: step("sub", 1, step("eq", x, x)),
    "isinf": lambda x: step("eq", step("abs", x), math.inf),
    "sign": lambda x: step("sub", step("lt", 0, x), step("lt", x, 0)),
    "ceil": lambda x: -step("floor", -x),
    "clip": lambda x, lower, upper: step("minimum", step("maximum", x, lower), upper),
}
_graphs: dict[Hashable, tuple[list[Any], list[Any], Any]] = {}


def traced(function: Callable[[list[Any]], Any], args: Sequence[Node], key: Hashable | None = None) -> Node:
    """`function` takes vectors and works row by row. Calls with the same `key` share its graph."""
    graph = _graphs.get((key, len(args)))
    if graph is None:
        with pytensor.config.change_flags(floatX="float64"):
            inputs = [pt.tensor(dtype="float64", shape=(1,)) for _ in args]
            output = rewrite_pregrad(pt.as_tensor(function(inputs)))
        graph = inputs, list(toposort([output])), output
        if key is not None:
            _graphs[key, len(args)] = graph
    inputs, operations, output = graph
    values = {variable: np.array([arg], dtype=object) for variable, arg in zip(inputs, args, strict=True)}
    with np.errstate(all="ignore"):
        (result,) = _followed(operations, values, [output])
    if result.size != 1:
        raise Untraceable("an array of its own")
    return as_node(result.item())


def _followed(operations: list[Any], values: dict[Any, np.ndarray], outputs: list[Any]) -> list[np.ndarray]:
    def value_of(variable: Any) -> Any:
        if variable not in values and not isinstance(variable, Constant):
            raise Untraceable("a shared or random variable")
        return values[variable] if variable in values else np.asarray(variable.data)

    for operation in operations:
        results = _results(operation, [value_of(variable) for variable in operation.inputs])
        values.update(zip(operation.outputs, map(np.asarray, results), strict=True))
    return [value_of(output) for output in outputs]


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    together = np.broadcast(*arrays)
    return np.array([function(*map(as_node, entries)) for entries in together], dtype=object).reshape(together.shape)


def _reduced(function: Callable[..., Any], array: np.ndarray, axis: Any) -> np.ndarray:
    axes = range(array.ndim) if axis is None else np.atleast_1d(axis)
    moved = np.moveaxis(array, axes, range(len(axes)))
    return np.asarray(reduce(partial(_each, function), moved.reshape(-1, *moved.shape[len(axes) :])))


def _scalar_function(op: Any) -> Callable[..., Any]:
    name = type(op.scalar_op).__name__.lower()
    if name not in _SCALAR:
        raise Untraceable(f"PyTensor's {name}")
    return _SCALAR[name]


def _performed(operation: Any, args: list[Any]) -> list[Any]:
    storage = [[None] for _ in operation.outputs]
    operation.op.perform(operation, args, storage)
    return [cell[0] for cell in storage]


def _results(operation: Any, args: list[np.ndarray]) -> list[Any]:
    op, name = operation.op, type(operation.op).__name__
    is_known = [arg.dtype != object for arg in args]
    match op:
        case CheckParameterValue():
            holds = _reduced(_SCALAR["and"], np.concatenate([arg.ravel() for arg in args[1:]]), None)
            return [_each(_SCALAR["switch"], holds, args[0], np.array(-np.inf))]
        case CheckAndRaise():
            return args[:1]
        case _ if name in ("LogAddExp", "LogSumExp"):
            logaddexp = _folded("logaddexp")
            return [_each(logaddexp, *args) if name == "LogAddExp" else _reduced(logaddexp, args[0], op.axis)]
        case OpFromGraph():
            inner = dict(zip(op.inner_inputs, args, strict=True))
            return _followed(list(toposort(op.inner_outputs)), inner, op.inner_outputs)
        case _ if all(is_known):
            return _performed(operation, args)
        case Elemwise():
            return [_each(_scalar_function(op), *args)]
        case CAReduce():
            return [_reduced(_scalar_function(op), args[0], op.axis)]
        case DimShuffle():
            shape = [1 if axis == "x" else args[0].shape[axis] for axis in op.new_order]
            return [args[0].transpose([*op.shuffle, *op.drop]).reshape(shape)]
    match name:
        case "ScalarFromTensor" | "TensorFromScalar" | "SpecifyShape" | "ViewOp":
            return args[:1]
        case "MakeVector":
            return [np.stack(args)]
        case "Join":
            return [np.concatenate(args, axis=op.axis)]
        case "Alloc" if all(is_known[1:]):
            return [np.broadcast_to(args[0], tuple(map(int, args[1:])))]
        case "Shape" | "Shape_i":
            return _performed(operation, args)
        case "Subtensor" | "AdvancedSubtensor" | "AdvancedSubtensor1" | "Reshape":
            return [_indexed(operation, args[0], args[1:])]
    raise Untraceable(f"PyTensor's {name}")


def _indexed(operation: Any, array: np.ndarray, indices: list[np.ndarray]) -> np.ndarray:
    """One index may vary by row, along the last axis, as a categorical outcome does."""
    numbering = np.arange(array.size).reshape(array.shape)
    varying = [index for index in indices if index.dtype == object]

    def at(level: int) -> np.ndarray:
        fixed = [np.full(index.shape, level) if index.dtype == object else index for index in indices]
        return np.asarray(array.ravel()[_performed(operation, [numbering, *(index[()] for index in fixed)])[0]])

    if sum(index.size for index in varying) > 1:
        raise Untraceable("an index that varies")
    result = at(0)
    for level in range(1, array.shape[-1] if varying else 0):
        result = _each(_SCALAR["switch"], _each(_SCALAR["eq"], varying[0], np.array(level)), at(level), result)
    return result
