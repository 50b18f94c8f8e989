"""The gradient of an expression, as an expression: reverse-mode differentiation."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial, reduce

from latentmundlak.expression.evaluator.routes import Collect, Put, Route, Take, collect, step, take
from latentmundlak.expression.nodes import ONE, ZERO, Elementwise, Node, Number, Operand, as_node, shared, walk

_times, _over = partial(step, "mul"), partial(step, "true_div")
_exp, _log, _gammaln = partial(step, "exp"), partial(step, "log"), partial(step, "gammaln")
_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _gamma_density(shape: Node, x: Node) -> Node:
    return _exp((shape - 1) * _log(x) - x - _gammaln(shape))


def _beta_density(a: Node, b: Node, x: Node) -> Node:
    return _exp((a - 1) * _log(x) + (b - 1) * step("log1p", -x) + (_gammaln(a + b) - _gammaln(a) - _gammaln(b)))


# For each operand, the derivative in terms of the result and the operands. None stands for a central difference.
_SLOPES: dict[str, tuple[Callable[..., Operand] | float | None, ...]] = {
    "add": (1, 1),
    "sub": (1, -1),
    "neg": (-1,),
    "copy": (1,),
    "mul": (lambda f, x, y: y, lambda f, x, y: x),
    "true_div": (lambda f, x, y: _over(1, y), lambda f, x, y: -_times(f, _over(1, y))),
    "pow": (
        lambda f, x, y: y * step("pow", x, y - 1),
        lambda f, x, y: step("switch", step("eq", x, 0), 0, f * _log(x)),
    ),
    "sqrt": (lambda f, x: _over(0.5, f),),
    "exp": (lambda f, x: f,),
    "expm1": (lambda f, x: _exp(x),),
    "log": (lambda f, x: _over(1, x),),
    "log_factor": (lambda f, x: _over(1, x),),
    "log1p": (lambda f, x: _over(1, 1 + x),),
    "abs": (lambda f, x: step("lt", 0, x) - step("lt", x, 0),),
    "sin": (lambda f, x: step("cos", x),),
    "cos": (lambda f, x: -step("sin", x),),
    "tan": (lambda f, x: 1 + f * f,),
    "tanh": (lambda f, x: 1 - f * f,),
    "arctan": (lambda f, x: 1 / (1 + x * x),),
    "erf": (lambda f, x: _ERF_SLOPE * _exp(-(x * x)),),
    "erfc": (lambda f, x: -_ERF_SLOPE * _exp(-(x * x)),),
    "erfcx": (lambda f, x: 2 * x * f - _ERF_SLOPE,),
    "gammaln": (lambda f, x: step("digamma", x),),
    "digamma": (None,),
    "i0e": (None,),
    "gammainc": (None, lambda f, shape, x: _gamma_density(shape, x)),
    "gammaincc": (None, lambda f, shape, x: -_gamma_density(shape, x)),
    "betainc": (None, None, lambda f, a, b, x: _beta_density(a, b, x)),
    "sigmoid": (lambda f, x: f * (1 - f),),
    "softplus": (lambda f, x: step("sigmoid", x),),
    "logaddexp": (lambda f, x, y: _exp(x - f), lambda f, x, y: _exp(y - f)),
    "maximum": (lambda f, x, y: step("le", y, x), lambda f, x, y: step("lt", x, y)),
    "minimum": (lambda f, x, y: step("le", x, y), lambda f, x, y: step("lt", y, x)),
}
_STEPWISE = ("lt", "le", "eq", "floor")
_CHOICES = ("switch", "maximum", "minimum", "logaddexp")


def _difference(node: Node, operand: int) -> Node:
    """Good to about eight digits. An error in the gradient could only slow NUTS down: the posterior stays exact."""
    args = list(node.args)
    shift = 1e-6 * step("maximum", step("abs", args[operand]), 1e-3)
    above, below = (step(node.op, *args[:operand], args[operand] + s, *args[operand + 1 :]) for s in (shift, -shift))
    return _over(above - below, 2 * shift)


def _pulled(node: Node, operand: int, pull: Node, may_be_unused: bool) -> Node:
    """The pull on an operand. A value that was not chosen has none, even if its slope is infinite or NaN."""
    if node.op == "switch":
        return step("switch", node.args[0], *((pull, ZERO) if operand == 1 else (ZERO, pull))) if operand else ZERO
    rule = _SLOPES[node.op][operand]
    slope = _difference(node, operand) if rule is None else as_node(rule(node, *node.args) if callable(rule) else rule)
    if not may_be_unused or isinstance(slope, Number) or isinstance(pull, Number):
        return _times(pull, slope)
    unit = pull.unit or slope.unit
    return shared(("chain", pull.serial, slope.serial), lambda: Elementwise("chain", (pull, slope), unit))


def pulls_on(point: Node, result: Node) -> list[tuple[Node, Route]]:
    """The parts that `collect` adds up to the gradient of a scalar. It may read the point only through `take`."""
    order, moving = list(walk([result])), {point}
    for node in order:
        if node.op not in _STEPWISE and not moving.isdisjoint(node.args):
            moving.add(node)
    direct: dict[Node, list[Node]] = defaultdict(list, {result: [ONE]})
    routed: dict[Node, list[tuple[Node, Route]]] = defaultdict(list)
    optional: set[Node] = set()

    def pass_on(pull: Node, user: Node, operand: Node) -> None:
        if operand.unit is user.unit:
            direct[operand].append(pull)
        elif pull.unit is None:
            direct[operand].append(_times(pull, user.home.size))
        else:
            routed[operand].append((pull, Route(user.unit)))

    for node in (
        node for node in reversed(order) if node in moving and node is not point and not isinstance(node, Put)
    ):
        pull = reduce(partial(step, "add"), direct.pop(node, ()), collect(routed.pop(node, ()), node.unit))
        if pull is ZERO:
            continue
        if isinstance(node, Take):
            routed[node.args[0]].append((pull, node.route))
        elif isinstance(node, Collect):
            for put in (put for put in node.puts if put in moving):
                pass_on(take(pull, put.route), put, put.args[0])
        else:
            if node in optional or node.op in _CHOICES:
                optional.update(node.args)
            for index, operand in enumerate(node.args):
                if operand in moving:
                    pass_on(_pulled(node, index, pull, node in optional), node, operand)
    return routed[point]
