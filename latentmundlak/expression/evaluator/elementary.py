"""Elementary functions of all lanes at once. The C library's take one number at a time, and several times as long.

Each series is cut at double precision.
"""

import math

from scipy import special

from latentmundlak.expression.evaluator.emit import DOUBLES, INTEGERS, Value

_LOG_2_HIGH = float.fromhex("0x1.62e42feep-1")  # short, so that its whole multiples are exact
_LOG_2_LOW = 1.9082149292705877e-10
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest whole number in the last bits
_BIAS, _FRACTION_BITS = 1023, 52
_SHIFT = 8  # from here on, Stirling's series is accurate
_BERNOULLI = special.bernoulli(16)[2::2].tolist()


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """From the constant upwards. The odd and even terms advance side by side."""
    square, halves = x * x, []
    for half in (coefficients[1::2], coefficients[::2]):
        total = x.like(half[-1])
        for coefficient in reversed(half[:-1]):
            total = total.multiply_add(square, coefficient)
        halves.append(total)
    return halves[0].multiply_add(x, halves[1])


def maximum(x: Value, y: Value) -> Value:
    """NaN if `x` is."""
    return (x < y).choose(y, x)


def minimum(x: Value, y: Value) -> Value:
    return (x > y).choose(y, x)


def exp(x: Value) -> Value:
    x = minimum(maximum(x, x.like(-746)), x.like(710))
    rounded = x.multiply_add(1 / math.log(2), _ROUNDER)
    doublings = rounded - _ROUNDER
    rest = doublings.multiply_add(-_LOG_2_LOW, doublings.multiply_add(-_LOG_2_HIGH, x))
    result = _polynomial(rest, [1 / math.factorial(power) for power in range(14)])
    # Two factors reach the smallest and largest doubles, where one would not be a double itself.
    count = rounded.view(INTEGERS) - x.like(_ROUNDER).view(INTEGERS)
    half = count >> 1
    for exponent in (half, count - half):
        result = result * ((exponent + _BIAS) << _FRACTION_BITS).view(DOUBLES)
    return result


def _log_near_one(excess: Value, terms: int) -> Value:
    """log(1 + excess), which is twice the inverse hyperbolic tangent of the ratio."""
    ratio = excess / (2 + excess)
    return ratio * _polynomial(ratio * ratio, [2 / (2 * term + 1) for term in range(terms)])


def log(x: Value) -> Value:
    is_tiny = x < 2.0**-1000
    bits = is_tiny.choose(x * 2.0**100, x).view(INTEGERS)
    exponent = (bits - x.like(math.sqrt(0.5)).view(INTEGERS)) >> _FRACTION_BITS
    near_one = (bits - (exponent << _FRACTION_BITS)).view(DOUBLES)
    doublings = (exponent + x.like(_ROUNDER).view(INTEGERS)).view(DOUBLES) - is_tiny.choose(
        _ROUNDER + 100, x.like(_ROUNDER)
    )
    result = doublings.multiply_add(math.log(2), _log_near_one(near_one - 1, 11))
    return (x > 0).choose((x < math.inf).choose(result, x), x.equals(0).choose(-math.inf, x.like(math.nan)))


def log1p(x: Value) -> Value:
    rounded = 1 + x
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + (abs(correction) < 1).choose(correction, 0)


def softplus(x: Value, decay: Value) -> Value:
    """`decay` is exp(-|x|), which the derivative shares."""
    return maximum(x, x.like(0)) + _log_near_one(decay, 16)


def sigmoid(x: Value, decay: Value) -> Value:
    return (x < 0).choose(decay, 1) / (1 + decay)


def _raised(x: Value) -> tuple[Value, Value, Value]:
    """A small x plus the shift, the product of the steps up to it, and the derivative of that product."""
    product, slope = x, x.like(1)
    for step in range(1, _SHIFT):
        product, slope = product * (x + step), slope.multiply_add(x + step, product)
    is_small = x < _SHIFT
    return is_small.choose(x + _SHIFT, x), is_small.choose(product, 1), is_small.choose(slope, 0)


def gammaln(x: Value) -> Value:
    """For positive x."""
    large, product, _ = _raised(x)
    inverse = 1 / large
    series = _polynomial(inverse * inverse, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    stirling = (large - 0.5).multiply_add(log(large) - 1, 0.5 * math.log(math.tau) - 0.5)
    return series.multiply_add(inverse, stirling) - log(product)


def digamma(x: Value) -> Value:
    """For positive x."""
    large, product, slope = _raised(x)
    inverse = 1 / large
    series = _polynomial(inverse * inverse, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    return log(large) - inverse * series.multiply_add(inverse, 0.5) - slope / product
