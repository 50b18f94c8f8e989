"""Faster versions of the PyTensor operations that visit every row. They run under Numba only."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

_EXP_SERIES = np.array([1 / math.factorial(power) for power in range(12, -1, -1)])
_ARTANH_SERIES = np.array([2 / power for power in range(31, 0, -2)])
_LOG_2 = math.log(2)
_FARTHEST = 700.0  # beyond it, 2**-halvings would not be a normal double

_loop = numba.njit(error_model="numpy", fastmath={"contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_loop
def _softplus_and_slope(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A call to exp or log would keep the loop scalar. These series are cut at double precision."""
    values, slopes = np.empty(len(points)), np.empty(len(points))
    for row in range(len(points)):
        x = points[row]
        distance = abs(x) if abs(x) < _FARTHEST else _FARTHEST
        halvings = np.int32(distance * (1 / _LOG_2) + 0.5)
        rest, decay, series = halvings * _LOG_2 - distance, 0.0, 0.0
        for index in range(len(_EXP_SERIES)):
            decay = decay * rest + _EXP_SERIES[index]
        decay *= np.int64((1023 - np.int64(halvings)) << 52).view(np.float64)  # now exp(-|x|)
        ratio = decay / (2 + decay)  # log(1 + decay) is 2 artanh(ratio)
        for index in range(len(_ARTANH_SERIES)):
            series = series * (ratio * ratio) + _ARTANH_SERIES[index]
        values[row] = (0.0 if x < 0 else x) + ratio * series
        slopes[row] = (decay if x < 0 else 1.0) / (1 + decay)
    return values, slopes


@_loop
def _spread(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    result = np.empty(len(codes))
    for row in range(len(codes)):
        result[row] = values[np.uint64(codes[row])]
    return result


@_loop
def _collect(values: np.ndarray, codes: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Takes distant rows in turn: neighbours tend to share a group, so each would wait for the sum before it."""
    totals, stride = np.zeros(size.item()), len(codes) // 8
    for start in range(stride):
        for lane in range(8):
            row = np.uint64(start + lane * stride)
            totals[np.uint64(codes[row])] += values[row]
    for last in range(8 * stride, len(codes)):
        totals[codes[last]] += values[last]
    return totals


class _Loop(Op):
    __props__ = ()
    default_output = 0
    loop: Any
    output_count = 1

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, inputs, [pt.dvector() for _ in range(self.output_count)])

    def perform(self, node: Any, inputs: Any, output_storage: Any) -> None:
        raise NotImplementedError


class Softplus(_Loop):
    """Its second output is the derivative."""

    loop, output_count = staticmethod(_softplus_and_slope), 2

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [cotangents[0] * outputs[1]]

    def infer_shape(self, node: Apply, shapes: Any) -> list[Any]:
        return [shapes[0], shapes[0]]


class Spread(_Loop):
    """values[codes]"""

    loop = staticmethod(_spread)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [Collect()(cotangents[0], inputs[1], inputs[0].shape[0]), disconnected_type()]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False]]

    def infer_shape(self, node: Apply, shapes: Any) -> list[Any]:
        return [shapes[1]]


class Collect(_Loop):
    """The sum of the values for each code."""

    loop = staticmethod(_collect)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [Spread()(cotangents[0], inputs[1]), disconnected_type(), disconnected_type()]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False], [False]]

    def infer_shape(self, node: Apply, shapes: Any) -> list[Any]:
        return [(node.inputs[2],)]


@register_funcify_and_cache_key(_Loop)
def _compiled(op: _Loop, **_: Any) -> tuple[Any, str]:
    return op.loop, hashlib.sha256(type(op).__name__.encode() + Path(__file__).read_bytes()).hexdigest()
