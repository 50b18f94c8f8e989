"""The compiled code that all models share: from the sampler's coordinates to a model's values, and back.

Nothing here lets the compiler reorder arithmetic, so it rounds alike wherever it is inlined.
nutpie calls `log_density` and `store_draw` with the address of a table, whose entries `Slot` names.
"""

import math
from enum import IntEnum
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic

from latentmundlak.sampling.cache import Code, code_of

DOUBLES = types.CPointer(types.float64)
PER_SD = -1  # marks a coupling that divides by an sd; the others subtract a product
_BLOCK = 2048
# Only compiled code calls the helpers, so they need no wrappers, which halves their compile time.
_helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class Slot(IntEnum):
    LIKELIHOOD = 0  # the address of a program's code, followed by that of its table of arrays
    PRIORS = 2  # the same
    FREE = 4  # the number of sampled parameters
    PARAMETERS = 5  # the number of all parameters
    DENSE = 6  # how many of the sampled ones the whitening matrix covers
    COUPLED = 7  # the number of couplings
    TRACKING = 8  # how many normals, from the first, move with the parameters
    POSITIONS = 9
    BOUNDS = 10
    MATRIX = 11
    FIXED = 12
    COUPLINGS = 13
    TRACKS = 14
    END = 15


class Row(IntEnum):
    """The rows of the bounds array, which has a column per sampled parameter."""

    CENTRE = 0
    SCALE = 1
    LOWER = 2
    UPPER = 3
    KNEE = 4  # where a positive parameter turns from logarithmic to linear; infinite if it never does
    FOLLOWS = 5


@intrinsic
def pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@intrinsic
def _call_density(context: Any, address: Any, values: Any, gradient: Any, size: Any, inputs: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.IntType(64)] * 4)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.float64(*[types.int64] * 5), generate


@_helper
def gather(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    result = np.empty(len(places))
    for index in range(len(places)):
        result[index] = values[places[index]]
    return result


@_helper
def scatter(gradient: np.ndarray, places: np.ndarray, part: np.ndarray) -> None:
    for index in range(len(places)):
        gradient[places[index]] += part[index]


@_helper
def _add_multiple(total: np.ndarray, factor: float, addend: np.ndarray) -> None:
    for index in range(len(addend)):
        total[index] += factor * addend[index]


@_helper
def project(values: np.ndarray, places: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Each row of `columns` is a column of a design matrix. BLAS is several times slower on such narrow ones."""
    result = np.zeros(columns.shape[1])
    for start in range(0, len(result), _BLOCK):
        for index in range(len(places)):
            _add_multiple(result[start:], values[places[index]], columns[index, start : start + _BLOCK])
    return result


@_helper
def _inner(left: np.ndarray, right: np.ndarray) -> float:
    """An inner product in four running sums, which the processor can advance together."""
    a = b = c = d = 0.0
    whole = len(left) // 4
    for block in range(whole):
        a += left[4 * block] * right[4 * block]
        b += left[4 * block + 1] * right[4 * block + 1]
        c += left[4 * block + 2] * right[4 * block + 2]
        d += left[4 * block + 3] * right[4 * block + 3]
    for index in range(4 * whole, len(left)):
        a += left[index] * right[index]
    return (a + b) + (c + d)


@_helper
def project_back(gradient: np.ndarray, places: np.ndarray, columns: np.ndarray, part: np.ndarray) -> None:
    for index in range(len(places)):
        gradient[places[index]] += _inner(columns[index], part)


@_helper
def _bounded(line: float, lower: float, upper: float, knee: float) -> tuple[float, float, float, float]:
    """A point of the real line inside the bounds, its derivative, and the log derivative with its own derivative."""
    if lower == -np.inf and upper == np.inf:
        return line, 1.0, 0.0, 0.0
    if knee == np.inf and (lower == -np.inf or upper == np.inf):
        growth = math.exp(line)
        return (lower + growth, growth, line, 1.0) if upper == np.inf else (upper - growth, -growth, line, 1.0)
    softplus = max(line, 0.0) + math.log1p(math.exp(-abs(line)))
    share, rest = math.exp(line - softplus), math.exp(-softplus)
    if upper == np.inf:
        return lower + knee * softplus, knee * share, line - softplus, rest
    return lower + (upper - lower) * share, (upper - lower) * share * rest, line - 2 * softplus, rest - share


@_helper
def _couple(couplings: np.ndarray, values: np.ndarray) -> float:
    """Apply the couplings in place, and return their log Jacobian."""
    log_jacobian = 0.0
    for row in range(len(couplings)):
        moved, driver, third = int(couplings[row, 0]), int(couplings[row, 1]), int(couplings[row, 2])
        if third == PER_SD:
            factor = couplings[row, 3] / math.hypot(values[driver], couplings[row, 4])
            values[moved] *= factor
            log_jacobian += math.log(factor)
        else:
            values[moved] -= values[driver] * (couplings[row, 3] * values[third] + couplings[row, 4])
    return log_jacobian


@_helper
def _uncouple(couplings: np.ndarray, values: np.ndarray, pull: np.ndarray) -> None:
    """Undo `_couple`, and carry the gradient back with it."""
    for row in range(len(couplings) - 1, -1, -1):
        moved, driver, third = int(couplings[row, 0]), int(couplings[row, 1]), int(couplings[row, 2])
        if third == PER_SD:
            length = math.hypot(values[driver], couplings[row, 4])
            pull[driver] -= (pull[moved] * values[moved] + 1) * values[driver] / (length * length)
            pull[moved] *= couplings[row, 3] / length
            values[moved] *= length / couplings[row, 3]
        else:
            multiplier = couplings[row, 3] * values[third] + couplings[row, 4]
            pull[driver] -= pull[moved] * multiplier
            pull[third] -= pull[moved] * couplings[row, 3] * values[driver]
            values[moved] += values[driver] * multiplier


@_helper
def _couplings(table: np.ndarray) -> np.ndarray:
    return carray(pointer(table[Slot.COUPLINGS.value]), (table[Slot.COUPLED.value], 5), np.float64)


@_helper
def _constrain(point: np.ndarray, table: np.ndarray, values: np.ndarray, slopes: np.ndarray) -> float:
    """Fill in the parameters and normals, and return the log Jacobian. `slopes` gets the derivatives of both."""
    free, dense = table[Slot.FREE.value], table[Slot.DENSE.value]
    positions = carray(pointer(table[Slot.POSITIONS.value]), free, np.int64)
    bounds = carray(pointer(table[Slot.BOUNDS.value]), (6, free), np.float64)
    matrix = carray(pointer(table[Slot.MATRIX.value]), (dense, dense), np.float64)
    fixed = carray(pointer(table[Slot.FIXED.value]), table[Slot.PARAMETERS.value], np.float64)
    tracks = carray(pointer(table[Slot.TRACKS.value]), (free + 1, table[Slot.TRACKING.value]), np.float64)
    for index in range(len(fixed)):
        values[index] = fixed[index]
    normals, own = values[len(fixed) :], point[free:]
    for index in range(len(own)):
        normals[index] = own[index]
    _add_multiple(normals, 1.0, tracks[free])
    log_jacobian = 0.0
    for row in range(free):
        mixed = _inner(matrix[row, : row + 1], point) if row < dense else point[row]
        line = bounds[Row.CENTRE.value, row] + bounds[Row.SCALE.value, row] * mixed
        _add_multiple(normals, bounds[Row.SCALE.value, row] * mixed, tracks[row])
        lower = values[positions[row] - 1] if bounds[Row.FOLLOWS.value, row] else bounds[Row.LOWER.value, row]
        value, slope, log_slope, bend = _bounded(line, lower, bounds[Row.UPPER.value, row], bounds[Row.KNEE.value, row])
        values[positions[row]], slopes[0, row], slopes[1, row] = value, slope, bend
        log_jacobian += log_slope
    return log_jacobian + _couple(_couplings(table), values)


def _log_density(size: Any, point_at: Any, gradient_at: Any, result_at: Any, table_at: Any) -> int:
    table = carray(table_at, Slot.END.value, np.int64)
    point, gradient = carray(point_at, size), carray(gradient_at, size)
    free, dense, count = table[Slot.FREE.value], table[Slot.DENSE.value], table[Slot.PARAMETERS.value]
    positions = carray(pointer(table[Slot.POSITIONS.value]), free, np.int64)
    bounds = carray(pointer(table[Slot.BOUNDS.value]), (6, free), np.float64)
    matrix = carray(pointer(table[Slot.MATRIX.value]), (dense, dense), np.float64)
    tracks = carray(pointer(table[Slot.TRACKS.value]), (free + 1, table[Slot.TRACKING.value]), np.float64)
    normals = len(point) - free
    values, pull, slopes = np.zeros(count + normals + 1), np.zeros(count + normals + 1), np.empty((2, free))
    total = _constrain(point, table, values, slopes)
    total -= 0.5 * _inner(values[count:], values[count:])
    for slot in (Slot.LIKELIHOOD.value, Slot.PRIORS.value):
        total += _call_density(table[slot], values.ctypes.data, pull.ctypes.data, len(values), table[slot + 1])
    for index in range(normals):
        gradient[free + index] = pull[count + index] - values[count + index]
    _uncouple(_couplings(table), values, pull)
    for row in range(free):
        gradient[row] = 0.0
    for row in range(free - 1, -1, -1):
        if bounds[Row.FOLLOWS.value, row]:
            pull[positions[row] - 1] += pull[positions[row]]
        along = pull[positions[row]] * slopes[0, row] + slopes[1, row] + _inner(tracks[row], gradient[free:])
        along *= bounds[Row.SCALE.value, row]
        if row >= dense:
            gradient[row] = along
        for column in range(row + 1 if row < dense else 0):
            gradient[column] += matrix[row, column] * along
    check = total + _inner(gradient, gradient)
    result_at[0] = total
    return 0 if math.isfinite(check) else 4  # nutpie treats 4 as a divergence


def _store_draw(size: Any, stored: Any, point_at: Any, draw_at: Any, table_at: Any) -> int:
    """The parameters, then the normals in single precision, two to a double: that halves the trace."""
    table = carray(table_at, Slot.END.value, np.int64)
    free, count = table[Slot.FREE.value], table[Slot.PARAMETERS.value]
    point, draw = carray(point_at, size), carray(draw_at, stored)
    values = np.zeros(count + len(point) - free + 1)
    _constrain(point, table, values, np.empty((2, free)))
    for index in range(count):
        draw[index] = values[index]
    packed = draw[count:].view(np.float32)
    for index in range(len(packed)):
        packed[index] = values[count + index]
    return 0


def log_density() -> Code:
    return code_of(_log_density, types.int64(types.uint64, DOUBLES, DOUBLES, DOUBLES, types.voidptr), ())


def store_draw() -> Code:
    return code_of(_store_draw, types.int64(types.uint64, types.uint64, DOUBLES, DOUBLES, types.voidptr), ())
