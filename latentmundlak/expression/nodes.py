"""The expressions that every predictor, latent value and density is written in.

An expression is a scalar or holds one value per element of a unit: the rows, or the levels of a
grouping. Operands on different units broadcast to the finer one. Equal operations on equal operands
give the same node, and operations on data alone are carried out at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
from scipy import special

# NumPy's version of each elementwise operation. PyTensor's has the same name.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "true_div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "square": np.square,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log_factor": np.log,  # a sum of these over a group may be taken as the logarithm of a product
    "log1p": np.log1p,
    "log2": np.log2,
    "log10": np.log10,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "tanh": np.tanh,
    "arctan": np.arctan,
    "floor": np.floor,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfcx": special.erfcx,
    "gammaln": special.gammaln,
    "digamma": special.digamma,
    "gammainc": special.gammainc,
    "gammaincc": special.gammaincc,
    "betainc": special.betainc,
    "i0e": special.i0e,
    "log1mexp": lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    "sigmoid": special.expit,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "logaddexp": np.logaddexp,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "lt": lambda x, y: np.less(x, y).astype(float),
    "le": lambda x, y: np.less_equal(x, y).astype(float),
    "eq": lambda x, y: np.equal(x, y).astype(float),
    "switch": lambda condition, x, y: np.where(condition, x, y),
}

SPARSE_COST = 12  # of an entry of a sparse matrix, in entries of a dense one


@dataclass(eq=False)
class Unit:
    """What an expression holds one value for. `parents` maps its elements to each coarser unit."""

    name: str
    size: int
    parents: dict[Unit, np.ndarray] = field(default_factory=dict)
    relatives: list[Unit] = field(default_factory=list, repr=False)
    crossings: dict[tuple[Unit, Unit], tuple[Unit, np.ndarray]] = field(default_factory=dict, repr=False)  # a cache
    weights: np.ndarray | None = field(default=None, repr=False)  # of sampling, within the next coarser unit

    def is_within(self, other: Unit | None) -> bool:
        return other is None or other is self or other in self.parents

    @property
    def fineness(self) -> tuple[int, int]:
        """Sorts a unit after those that it lies within, also where they have as many elements."""
        return self.size, len(self.parents)


def finer(first: Unit | None, second: Unit | None) -> Unit | None:
    """The coarsest unit that lies within both."""
    if first is None or second is None or first is second:
        return first or second
    candidates = [first, second, *sorted(first.relatives, key=lambda unit: unit.fineness)]
    return next(unit for unit in candidates if unit.is_within(first) and unit.is_within(second))


class Node:
    """An expression. Each kind of node is a class below."""

    __array_ufunc__ = None
    _serials = itertools.count()
    op = ""  # the name of an elementwise operation

    def __init__(self, unit: Unit | None = None, args: tuple[Node, ...] = (), is_value: bool = False) -> None:
        self.unit, self.args = unit, args
        # Marks responses and predictors, which residuals are linear in, apart from sizes, masks and sds.
        self.is_value = is_value
        self.serial = next(self._serials)

    @property
    def home(self) -> Unit:
        """The unit of a node that is not a scalar."""
        assert self.unit is not None
        return self.unit

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return apply("true_div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("true_div", other, self)

    def __pow__(self, other: Operand) -> Node:
        return apply("pow", self, other)

    def __neg__(self) -> Node:
        return apply("neg", self)


type Operand = Node | float


class Known(Node):
    """Numbers that no parameter moves."""

    def __init__(self, values: Any, unit: Unit | None = None, is_value: bool = False) -> None:
        super().__init__(unit, is_value=is_value)
        self.values = values


class Number(Known):
    """One number. Equal numbers are one node."""


class Data(Known):
    """An array of the sample."""


class ParameterEntry(Node):
    """One entry of the parameter vector."""

    def __init__(self, position: int) -> None:
        super().__init__()
        self.position = int(position)


class Dot(Node):
    """Columns of data times the parameters at `positions`."""

    def __init__(self, matrix: np.ndarray, positions: np.ndarray, unit: Unit) -> None:
        super().__init__(unit, is_value=True)
        self.matrix, self.positions = matrix, np.asarray(positions, dtype=np.intp)


class Unknown(Node):
    """A named value per element that is not a parameter. Whoever evaluates the expression supplies it."""

    def __init__(self, name: str, unit: Unit | None) -> None:
        super().__init__(unit)
        self.name = name


class StandardNormal(Unknown):
    """A standard normal per element of a unit. Where `active` is false it has no influence and is zero."""

    def __init__(self, name: str, unit: Unit, active: np.ndarray | None = None) -> None:
        super().__init__(name, unit)
        self.active = None if active is None or active.all() else active

    @cached_property
    def places(self) -> np.ndarray:
        """Each active element's place among the active ones."""
        assert self.active is not None
        return np.cumsum(self.active) - 1


class Given(Unknown):
    """One element of a variable whose values come from outside, such as a fitted group effect."""

    def __init__(
        self, name: str, unit: Unit | None, element: tuple[int, ...] = (), group: tuple[str, ...] | None = None
    ) -> None:
        super().__init__(name, unit)
        self.element, self.group = element, group

    def picked(self, values: Any) -> np.ndarray:
        """This element of the whole variable's values, whose first axis is the unit."""
        return values[:, *self.element]


class Choice(Unknown):
    """A discrete variable that takes one of `values` where `is_missing`."""

    def __init__(self, name: str, unit: Unit, values: np.ndarray, is_missing: np.ndarray) -> None:
        super().__init__(name, unit)
        self.values, self.is_missing = values, is_missing


class Elementwise(Node):
    def __init__(self, op: str, args: tuple[Node, ...], unit: Unit | None) -> None:
        super().__init__(unit, args)
        self.op = op


class Sum(Node):
    """The total of `summand` over the elements of `source` in each element of `unit`, or over all of them."""

    def __init__(self, summand: Node, source: Unit, unit: Unit | None = None) -> None:
        super().__init__(unit, (summand,))
        self.source = source


class Function(Protocol):
    """An elementwise function that another library defines."""

    @property
    def identity(self) -> tuple[Any, ...] | None:
        """What decides its graph, unless it runs the user's code."""

    def of_arrays(self, args: list[Any]) -> np.ndarray: ...

    def of_tensors(self, args: list[Any]) -> Any: ...


class Foreign(Node):
    """A `Function` of its operands, such as one of PyMC's densities or a user's link."""

    def __init__(self, function: Function, args: tuple[Node, ...], unit: Unit | None = None) -> None:
        super().__init__(unit or common_unit(args), args)
        self.function = function


_shared: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def shared(key: tuple[Any, ...], make: Callable[[], Node]) -> Node:
    """The live node made under this key, or a new one."""
    node = _shared.get(key)
    if node is None:
        node = _shared[key] = make()
    return node


def constant(value: float) -> Node:
    return shared(("constant", float(value)), lambda: Number(float(value)))


ZERO, ONE = constant(0), constant(1)


def data(values: Any, unit: Unit | None = None, is_value: bool = False) -> Node:
    return Data(np.asarray(values, dtype=float), unit, is_value)


def values_of(node: Node) -> Any:
    """The numbers of an expression of data alone."""
    assert isinstance(node, Known)
    return node.values


def indicator(mask: np.ndarray, unit: Unit) -> Node:
    return ONE if mask.all() else data(mask, unit) if mask.any() else ZERO


def scalar_dot(row: np.ndarray, positions: np.ndarray) -> Node:
    single = Unit("total", 1)
    return Sum(Dot(row[None], positions, single), single)


def dot(matrix: np.ndarray, positions: np.ndarray, unit: Unit) -> Node:
    """Columns times the parameters at `positions`. The centred columns of a large factor get their zeros back."""
    if matrix.shape[1] > SPARSE_COST and len(matrix) > SPARSE_COST:
        usual = np.sort(matrix[:: len(matrix) // SPARSE_COST], axis=0)[SPARSE_COST // 2]
        usual = np.where(sparse_columns(matrix != usual), usual, 0)
        if usual.any():
            return Dot(matrix - usual, positions, unit) + scalar_dot(usual, positions)
    return Dot(matrix, positions, unit)


def sparse_columns(matrix: np.ndarray) -> np.ndarray:
    """Those that are cheaper to multiply entry by entry, if there are enough of them."""
    is_sparse = np.count_nonzero(matrix, axis=0) * SPARSE_COST < len(matrix)
    return is_sparse & (is_sparse.sum() > SPARSE_COST)


def as_node(value: Operand) -> Node:
    return value if isinstance(value, Node) else constant(value)


def apply(op: str, *operands: Operand) -> Node:
    args = tuple(map(as_node, operands))
    return _simplified(op, args) or shared((op, *[arg.serial for arg in args]), lambda: _make(op, args))


def _simplified(op: str, args: tuple[Node, ...]) -> Node | None:
    first, last = args[0], args[-1]
    match op:
        case "add" | "sub" if last is ZERO:
            return first
        case "add" if first is ZERO:
            return last
        case "sub" if first is ZERO:
            return -last
        case "sub" if first is last:
            return ZERO
        case "mul" if first is ZERO or last is ZERO:
            return ZERO
        case "mul" if first is ONE:
            return last
        case "mul" | "true_div" | "pow" if last is ONE:
            return first
        case "true_div" if first is ZERO:
            return ZERO
        case "true_div" if first is last:
            return ONE
        case "neg" if first.op == "neg":
            return first.args[0]
        case "square" if first.op == "sqrt":
            return first.args[0]
        case "square":
            return first * first
    return None


def _make(op: str, args: tuple[Node, ...]) -> Node:
    unit = common_unit(args)
    if not isinstance(args[0], Known):
        return Elementwise(op, args, unit)
    if all(isinstance(arg, Number) for arg in args):
        return constant(ELEMENTWISE[op](*(values_of(arg) for arg in args)))
    if all(isinstance(arg, Known) for arg in args):
        values = ELEMENTWISE[op](*(spread(values_of(arg), arg.unit, unit) for arg in args))
        return data(values, unit, any(arg.is_value for arg in args))
    return Elementwise(op, args, unit)


def common_unit(nodes: Iterable[Node]) -> Unit | None:
    unit = None
    for node in nodes:
        unit = finer(unit, node.unit)
    return unit


def spread(values: Any, source: Unit | None, target: Unit | None) -> Any:
    """Values on `source`, repeated for each element of the finer `target`. Scalars stay scalars."""
    return values if source is None or target is None or source is target else values[target.parents[source]]


def add_all(nodes: Iterable[Operand]) -> Node:
    return sum(nodes, start=ZERO)  # type: ignore[return-value]


def square(value: Operand) -> Node:
    return apply("square", value)


def sqrt(value: Operand) -> Node:
    return apply("sqrt", value)


def log(value: Operand) -> Node:
    return apply("log", value)


def walk(roots: Iterable[Node], descend: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Every node under the roots, once, operands first."""
    seen: set[Node] = set()
    stack: list[tuple[Node, Iterator[Node]]] = []
    pending = iter(list(roots))
    while True:
        for node in pending:
            if node not in seen:
                seen.add(node)
                if node.args and (descend is None or descend(node)):
                    stack.append((node, pending))
                    pending = iter(node.args)
                    break
                yield node
        else:
            if not stack:
                return
            node, pending = stack.pop()
            yield node


def leaves[Kind: Node](roots: Iterable[Node], kind: type[Kind]) -> list[Kind]:
    return [node for node in walk(roots) if isinstance(node, kind)]


def positions_in(roots: list[Node]) -> set[int]:
    """Of the parameters that the roots depend on."""
    columns = (position for node in leaves(roots, Dot) for position in node.positions.tolist())
    return {*columns, *(node.position for node in leaves(roots, ParameterEntry))}
