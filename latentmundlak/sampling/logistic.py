"""The softplus function and its derivative, which take most of the time of a binary variable's density.

A call to the C library's exp or log, or a running sum, keeps a loop scalar. So they get a loop of their own, in plain
arithmetic, which compiles to vector instructions. Both series are cut at double precision.
"""

import hashlib
import math
from pathlib import Path
from typing import Any

import numba
import numpy as np
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key

_EXP_SERIES = np.array([1 / math.factorial(power) for power in range(12, -1, -1)])
_ARTANH_SERIES = np.array([2 / power for power in range(31, 0, -2)])
_LOG_2 = math.log(2)
_FARTHEST = 700.0  # beyond it, 2**-halvings would not be a normal double


@numba.njit(error_model="numpy", fastmath={"contract"}, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _softplus_and_slope(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, slopes = np.empty(len(points)), np.empty(len(points))
    for row in range(len(points)):
        x = points[row]
        distance = abs(x) if abs(x) < _FARTHEST else _FARTHEST
        halvings = np.int32(distance * (1 / _LOG_2) + 0.5)
        rest, decay, series = halvings * _LOG_2 - distance, 0.0, 0.0
        for index in range(len(_EXP_SERIES)):
            decay = decay * rest + _EXP_SERIES[index]
        decay *= np.int64((1023 - halvings) << 52).view(np.float64)  # now exp(-|x|)
        ratio = decay / (2 + decay)  # log(1 + decay) is 2 artanh(ratio)
        for index in range(len(_ARTANH_SERIES)):
            series = series * (ratio * ratio) + _ARTANH_SERIES[index]
        values[row] = (0.0 if x < 0 else x) + ratio * series
        slopes[row] = (decay if x < 0 else 1.0) / (1 + decay)
    return values, slopes


class VectorSoftplus(Op):
    """Its second output is the derivative. It runs under Numba only."""

    __props__ = ()
    default_output = 0

    def make_node(self, points: Any) -> Apply:
        return Apply(self, [points], [points.type(), points.type()])

    def perform(self, node: Any, inputs: Any, output_storage: Any) -> None:
        raise NotImplementedError

    def infer_shape(self, *arguments: Any) -> list[Any]:
        return arguments[-1] * 2

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [cotangents[0] * outputs[1]]


@register_funcify_and_cache_key(VectorSoftplus)
def _compiled(op: VectorSoftplus, **_: Any) -> tuple[Any, str]:
    return _softplus_and_slope, hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
