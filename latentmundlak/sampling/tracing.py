"""PyTensor functions as expressions. That is how the evaluator gets PyMC's densities, without a copy of any.

A function is traced on one row, so each tensor in it becomes a small array of nodes.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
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

from latentmundlak.expression.evaluator.routes import step
from latentmundlak.expression.nodes import ELEMENTWISE, Node, as_node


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
# Linear in all their tensors together, or else in any one of them.
_LINEAR = {"AdvancedIncSubtensor", "Alloc", "CumOp", "ExtractDiag", "IncSubtensor", "Join", "Reshape"}
_LINEAR |= {"AdvancedSubtensor", "AdvancedSubtensor1", "Subtensor"}
_LINEAR_IN = {"Dot": (0, 1), "SolveTriangular": (1,), "Solve": (1,)}
_graphs: dict[Hashable, tuple[list[Any], Any]] = {}


def traced(function: Callable[[list[Any]], Any], args: Sequence[Node], key: Hashable | None = None) -> Node:
    """`function` takes vectors and works row by row. Calls with the same `key` share its graph."""
    graph = _graphs.get((key, len(args)))
    if graph is None:
        with pytensor.config.change_flags(floatX="float64"):
            inputs = [pt.tensor(dtype="float64", shape=(1,)) for _ in args]
            graph = inputs, rewrite_pregrad(pt.as_tensor(function(inputs)))
        if key is not None:
            _graphs[key, len(args)] = graph
    inputs, output = graph
    (result,) = followed([output], {name: np.array([arg]) for name, arg in zip(inputs, args, strict=True)})
    if result.size != 1:
        raise Untraceable("an array of its own")
    return as_node(result.item())


def followed(outputs: list[Any], inputs: Mapping[Any, np.ndarray]) -> list[np.ndarray]:
    """Tensors as arrays of nodes or numbers, given such arrays for their inputs."""
    values = dict(inputs)

    def value_of(variable: Any) -> Any:
        if isinstance(variable, Constant):
            return variable.data
        if variable not in values:
            raise Untraceable("a shared or random variable")
        return values[variable]

    with np.errstate(all="ignore"):
        for operation in toposort(outputs):
            results = _results(operation, [np.asarray(value_of(variable)) for variable in operation.inputs])
            values.update(zip(operation.outputs, results, strict=True))
    return [np.asarray(value_of(output)) for output in outputs]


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
    op, name = operation.op, type(getattr(operation.op, "core_op", operation.op)).__name__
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
            return followed(op.inner_outputs, dict(zip(op.inner_inputs, args, strict=True)))
        case _ if all(is_known):
            return _performed(operation, args)
        case Elemwise():
            return [_each(_scalar_function(op), *args)]
        case CAReduce():
            return [_reduced(_scalar_function(op), args[0], op.axis)]
        case DimShuffle():
            shape = [1 if axis == "x" else args[0].shape[axis] for axis in op.new_order]
            return [args[0].transpose([*op.shuffle, *op.drop]).reshape(shape)]
    unknown = [index for index, arg in enumerate(args) if arg.dtype == object]
    match name:
        case "ScalarFromTensor" | "TensorFromScalar" | "SpecifyShape" | "ViewOp":
            return args[:1]
        case "MakeVector":
            return [np.stack(args)]
        case "Shape" | "Shape_i":
            return _performed(operation, args)
        case "Subtensor" | "AdvancedSubtensor" | "AdvancedSubtensor1" if unknown[-1] > 0:
            return [_by_level(operation, args, unknown[-1])]
    is_linear = name in _LINEAR and getattr(op, "mode", "add") == "add"
    is_linear &= all(operation.inputs[index].dtype.startswith("float") for index in unknown) or name in (
        "Join",
        "Alloc",
    )
    if is_linear or (len(unknown) == 1 and unknown[0] in _LINEAR_IN.get(name, ())):
        return [_linear(operation, args, unknown)]
    raise Untraceable(f"PyTensor's {name}")


def _linear(operation: Any, args: list[np.ndarray], unknown: list[int]) -> np.ndarray:
    """Finds each entry's coefficients by carrying out the operation on unit vectors."""
    probes = [np.zeros(arg.shape) if index in unknown else arg for index, arg in enumerate(args)]

    def probed() -> np.ndarray:
        typed = zip(probes, operation.inputs, strict=True)
        return np.array(_performed(operation, [probe.astype(variable.dtype) for probe, variable in typed])[0], float)

    base = probed()
    result = _each(as_node, base)
    for index in unknown:
        for place, node in np.ndenumerate(args[index]):
            probes[index][place] = 1
            changed, probes[index][place] = probed(), 0
            for at in map(tuple, np.argwhere(changed != base)):
                result[at] = step("add", result[at], step("mul", changed[at] - base[at], node))
    return result


def _by_level(operation: Any, args: list[np.ndarray], varying: int) -> np.ndarray:
    """One index may vary by row, along the last axis, as a categorical outcome does."""
    if args[varying].size > 1 or any(arg.dtype == object for arg in args[1:varying]):
        raise Untraceable("an index that varies")

    def at(level: int) -> np.ndarray:
        fixed = [*args[:varying], np.full(args[varying].shape, level), *args[varying + 1 :]]
        return np.asarray(_results(operation, fixed)[0])

    result = at(0)
    for level in range(1, args[0].shape[-1]):
        result = _each(_SCALAR["switch"], _each(_SCALAR["eq"], args[varying], np.array(level)), at(level), result)
    return result
