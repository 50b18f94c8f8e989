"""Reads a prior written as Stan text, such as "normal(0, 1)". Nothing in the text is run."""

import ast
import math
import operator
from typing import Any

from bambi import Prior

from latentmundlak.errors import ModelError, near_miss
from latentmundlak.priors.kinds import Constant, lkj

MAX_LENGTH = 200

# PyMC's distribution and its arguments in Stan's order. A + marks those that must be positive.
_DISTRIBUTIONS = {
    "normal": ("Normal", "mu sigma+"),
    "std_normal": ("Normal", ""),
    "student_t": ("StudentT", "nu+ mu sigma+"),
    "cauchy": ("Cauchy", "alpha beta+"),
    "double_exponential": ("Laplace", "mu b+"),
    "logistic": ("Logistic", "mu s+"),
    "skew_normal": ("SkewNormal", "mu sigma+ alpha"),
    "gumbel": ("Gumbel", "mu beta+"),
    "lognormal": ("LogNormal", "mu sigma+"),
    "exponential": ("Exponential", "lam+"),
    "gamma": ("Gamma", "alpha+ beta+"),
    "inv_gamma": ("InverseGamma", "alpha+ beta+"),
    "weibull": ("Weibull", "alpha+ beta+"),
    "chi_square": ("ChiSquared", "nu+"),
    "beta": ("Beta", "alpha+ beta+"),
    "uniform": ("Uniform", "lower upper"),
    "lkj": ("LKJ", "eta+"),
    "lkj_corr": ("LKJ", "eta+"),
    "lkj_corr_cholesky": ("LKJ", "eta+"),
    "constant": ("Constant", "value"),
}
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Any] = {"sqrt": math.sqrt, "log": math.log, "exp": math.exp}


def from_stan(text: str) -> Prior:
    """The prior that the text describes. An empty text is a flat prior."""
    if not text.strip():
        return Prior("Flat", auto_scale=False)
    name, values = _call(text)
    if name not in _DISTRIBUTIONS:
        known = near_miss(name, _DISTRIBUTIONS) or f" Known are {', '.join(_DISTRIBUTIONS)}."
        raise ModelError(f"The prior {text!r} names no known distribution.{known}")
    distribution, signature = _DISTRIBUTIONS[name]
    keys = signature.split()
    if len(values) != len(keys):
        raise ModelError(f"The prior {text!r} must be written {name}({', '.join(keys).replace('+', '')}).")
    for key, value in zip(keys, values, strict=True):
        if key.endswith("+") and value <= 0:
            raise ModelError(f"In the prior {text!r}, {key[:-1]} must be positive.")
    if distribution == "Uniform" and values[0] >= values[1]:
        raise ModelError(f"In the prior {text!r}, the lower bound must be below the upper.")
    if distribution in ("Constant", "LKJ"):
        return Constant(values[0]) if distribution == "Constant" else lkj(values[0])
    arguments = {key.rstrip("+"): value for key, value in zip(keys, values, strict=True)}
    return Prior(distribution, auto_scale=False, **(arguments or {"mu": 0, "sigma": 1}))


def _call(text: str) -> tuple[str, list[float]]:
    if len(text) > MAX_LENGTH:
        raise ModelError(f"A prior's text has at most {MAX_LENGTH} characters.")
    try:
        match ast.parse(text.strip().replace("^", "**"), mode="eval").body:
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                values = [_number(argument) for argument in arguments]
                if all(map(math.isfinite, values)):
                    return name, values
    except (SyntaxError, ValueError, ArithmeticError, RecursionError):
        pass
    raise ModelError(f"{text!r} is not a valid prior. Write a Stan distribution of numbers, like 'normal(0, 1)'.")


def _number(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            return float(value)
        case ast.UnaryOp() if type(node.op) in _OPERATORS:
            return float(_OPERATORS[type(node.op)](_number(node.operand)))
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return float(_OPERATORS[type(node.op)](_number(node.left), _number(node.right)))
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in _FUNCTIONS:
            return float(_FUNCTIONS[name](_number(argument)))
    raise ValueError
