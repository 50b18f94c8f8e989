"""Turns the arithmetic in a formula into an expression."""

from collections.abc import Callable
from typing import Any

import numpy as np
from formulae.terms.call_resolver import LazyCall, LazyOperator, LazyValue, LazyVariable
from formulae.transforms import TRANSFORMS, Center, Scale
from scipy import special as scipy_special

from latentmundlak.design.reading.names import error_at, function_of
from latentmundlak.design.sample import Rows
from latentmundlak.expression.nodes import ELEMENTWISE, Node, apply, constant, data, log
from latentmundlak.formula.calls import Lazy, Special, parts

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "true_div", "**": "pow"}
_FUNCTIONS: dict[Any, Callable[..., Node]] = {
    **{function: lambda *args, op=op: apply(op, *args) for op, function in ELEMENTWISE.items()},
    TRANSFORMS["I"]: lambda x: x,
    TRANSFORMS["offset"]: lambda x: x,
    abs: lambda x: apply("abs", x),
    scipy_special.logit: lambda p: log(p / (1 - p)),
    scipy_special.ndtr: lambda x: 0.5 * apply("erfc", x * -(0.5**0.5)),
}


def expression_of(
    lazy: Lazy,
    rows: Rows,
    unknown: Callable[[Lazy], Node],
    column: Callable[[Lazy], Node],
    parameters: frozenset[str] = frozenset(),
) -> Node:
    """`unknown` gives the latent terms and the parameters, and `column` each part that is data alone."""

    def is_unknown(part: Lazy) -> bool:
        return (
            part.is_latent if isinstance(part, Special) else isinstance(part, LazyVariable) and part.name in parameters
        )

    def convert(part: Lazy) -> Node:
        if is_unknown(part):
            return unknown(part)
        if isinstance(part, LazyValue) and isinstance(part.value, int | float):
            return constant(part.value)
        if not any(map(is_unknown, parts(part))):
            return column(part)
        if isinstance(part, LazyOperator) and part.symbol in _OPERATORS:
            operands = [convert(arg) for arg in part.args]
            if len(operands) == 1:
                return -operands[0] if part.symbol == "-" else operands[0]
            is_square = part.symbol == "**" and operands[1] is constant(2)
            return apply("square", operands[0]) if is_square else apply(_OPERATORS[part.symbol], *operands)
        if isinstance(part, LazyCall) and not part.kwargs:
            state, function = part.stateful_transform, function_of(part, rows.sample.env)
            if isinstance(state, Center | Scale):
                return (convert(part.args[0]) - data(state.mean)) / data(getattr(state, "std", 1))
            arity = function.nin if isinstance(function, np.ufunc) else 1
            if any(function is known for known in _FUNCTIONS) and len(part.args) == arity:
                return _FUNCTIONS[function](*map(convert, part.args))
        what = f"{part.callee}()" if isinstance(part, LazyCall) else repr(getattr(part, "symbol", part))
        raise error_at(
            part,
            f"{part} is not supported: {what} cannot transform a latent value or a parameter. Use arithmetic, "
            "exp, log, sqrt, abs, inv_logit, center or scale, as in I(latent(x, gr=g)**2).",
        )

    return convert(lazy)
