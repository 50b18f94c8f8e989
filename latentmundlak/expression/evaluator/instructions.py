"""What each instruction does to one block of its loop.

On a narrow tape the lanes hold neighbouring elements, and a scalar fills them all. On a wide tape they hold one
element at `LANES` different points. Elementwise instructions are the same for both; those that move values are not.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from latentmundlak.expression.evaluator import elementary
from latentmundlak.expression.evaluator.emit import DOUBLE, DOUBLES, INTEGERS, LANES, Value, loop, loop_of_many

BLOCK = 512  # elements; the intermediate values of a block should stay in the processor's first cache
WIDTH = 8 * LANES  # bytes
WORDS = 8  # of an instruction: its number, the result, then operands and plain integers
# An operand is an address or, in the workspace, an offset. Its three lowest bits are these flags.
IN_WORKSPACE, BY_BLOCK, IS_VECTOR = 1, 2, 4


class Instruction(NamedTuple):
    at: Value
    bases: Value  # what to add to an operand, by its flags
    size: Value  # the numbers in this block

    def address(self, operand: int) -> Value:
        word = self.at.word(1 + operand)
        return word + self.bases.word(word & 7)

    def elements(self, operand: int) -> Callable[[Value], Value]:
        """The address of each element of an operand. The result is operand zero."""
        address, stride = self.address(operand), (self.at.word(1 + operand) & IS_VECTOR) << 1
        return lambda index: address + index * stride

    def lanes(self, operand: int) -> Callable[[Value], Value]:
        """The address of each single number of an operand, of which a scalar has one for each lane."""
        address, is_vector = self.address(operand), (self.number(operand) & IS_VECTOR) > 0
        kept = is_vector.choose(address.like(-1), LANES - 1)
        return lambda index: address + (index & kept) * 8

    def number(self, operand: int) -> Value:
        return self.at.word(1 + operand)

    def masked(self, index: Value, values: Value) -> Value:
        """With zeros in the lanes past the last element."""
        return (index.constant(INTEGERS, list(range(LANES))) < (self.size - index).in_all_lanes()).choose(values, 0)

    def sum(self, term: Callable[[Value], Value]) -> Value:
        zero = self.size.constant(DOUBLES, 0.0)
        return loop(self.size, lambda index, total: total + self.masked(index, term(index)), LANES, zero).sum()


def _add_to(address: Value, value: Value) -> None:
    address.store(address.load(value.raw.type) + value)


def _in_lanes(function: Callable[..., Value], this: Instruction) -> None:
    result, operands = this.address(0), [this.elements(1 + k) for k in range(function.__code__.co_argcount)]
    loop(this.size, lambda i: (result + i * 8).store(function(*(at(i).load() for at in operands))), LANES)


def _one_by_one(arity: int, this: Instruction) -> None:
    """Call the function whose address follows the operands. SciPy's take a flag, which the C library's ignore."""
    result, operands = this.address(0), [this.lanes(1 + k) for k in range(arity)]
    flag = this.size.constant(ir.IntType(32), 1)
    function = this.number(1 + arity).pointer(ir.FunctionType(DOUBLE, [*[DOUBLE] * arity, flag.raw.type]))

    def call(index: Value) -> None:
        (result + index * 8).store(
            index.emit("call", function, [*(at(index).load(DOUBLE).raw for at in operands), flag.raw])
        )

    loop(this.size, call)
    with result.builder.if_then(this.size.equals(1).raw):
        result.store(result.load(DOUBLE).in_all_lanes())


def _if_positive(function: Callable[[Value], Value], this: Instruction) -> None:
    """`function` where all of the block is positive, as it nearly always is, and otherwise a call."""
    operand = this.elements(1)
    is_odd = this.sum(lambda i: (operand(i).load() > 0).choose(0, i.constant(DOUBLES, 1.0))).lane(0) > 0
    with is_odd.builder.if_else(is_odd.raw) as (then, otherwise):
        with then:
            _one_by_one(1, this)
        with otherwise:
            _in_lanes(function, this)


def _pick(this: Instruction) -> None:
    """result = source[0]"""
    this.address(0).store(this.address(1).load(DOUBLE).in_all_lanes())


def _poke(this: Instruction) -> None:
    """result[0] += value"""
    _add_to(this.address(0), this.address(1).load(DOUBLE))


def _increase(this: Instruction) -> None:
    """result += values"""
    result, values = this.address(0), this.elements(1)
    loop(this.size, lambda i: _add_to(result + i * 8, this.masked(i, values(i).load())), LANES)


def _inner(this: Instruction) -> None:
    """result += first @ second"""
    first, second = this.elements(1), this.elements(2)
    _add_to(this.address(0), this.sum(lambda i: first(i).load() * second(i).load()))


def _gather(this: Instruction) -> None:
    """result = source[places]"""
    result, source, places = map(this.address, range(3))

    def fill(index: Value) -> None:
        values = index.constant(DOUBLES, None)
        for lane in range(LANES):
            values = values.with_lane(lane, (source + places.word(index + lane) * 8).load(DOUBLE))
        (result + index * 8).store(values)

    loop(this.size, fill, LANES)


def _scatter(this: Instruction) -> None:
    """result[places] += values. Neighbours tend to share a place, and would wait for each other, so it skips about."""
    result, values, places = this.address(0), this.elements(1), this.address(2)
    stride = (this.size + (LANES - 1)) >> (LANES.bit_length() - 1)

    def add(start: Value) -> None:
        for index in (start + stride * lane for lane in range(LANES)):
            _add_to(result + places.word(index) * 8, values(index).load(DOUBLE))

    loop(stride, add)


def _project(this: Instruction) -> None:
    """result = columns @ source[places], followed by the number of columns and the bytes between them."""
    result, source, places, columns = map(this.address, range(4))
    width, spacing = this.number(4), this.number(5)

    def add(column: Value) -> None:
        factor, values = (source + places.word(column) * 8).load(DOUBLE).in_all_lanes(), columns + column * spacing

        def step(at: Value) -> None:
            (result + at).store(factor.multiply_add((values + at).load(), (result + at).load()))

        loop(this.size * 8, step, WIDTH)

    loop(this.size * 8, lambda at: (result + at).store(at.constant(DOUBLES, 0.0)), WIDTH)
    loop(width, add)


def _project_back(this: Instruction) -> None:
    """result[places] += values @ columns"""
    result, values, places, columns = this.address(0), this.elements(1), this.address(2), this.address(3)
    width, spacing = this.number(4), this.number(5)

    def add(column: Value) -> None:
        own = columns + column * spacing
        _add_to(result + places.word(column) * 8, this.sum(lambda i: values(i).load() * (own + i * 8).load()).lane(0))

    loop(width, add)


def _widen(this: Instruction) -> None:
    """Data has one number for an element, and a wide value one in each lane."""
    result, source = this.address(0), this.address(1)
    loop(this.size, lambda i: (result + i * 8).store((source + i).load(DOUBLE).in_all_lanes()), LANES)


def _wide_inner(this: Instruction) -> None:
    first, second, zero = this.elements(1), this.elements(2), this.size.constant(DOUBLES, 0.0)
    total = loop(this.size, lambda i, total: total + first(i).load() * second(i).load(), LANES, zero)
    _add_to(this.address(0), total)


def _wide_gather(this: Instruction) -> None:
    result, source, places = map(this.address, range(3))
    loop(this.size, lambda i: (result + i * 8).store((source + (places + i).word(0) * WIDTH).load()), LANES)


def _wide_scatter(this: Instruction) -> None:
    result, values, places = this.address(0), this.elements(1), this.address(2)
    loop(this.size, lambda i: _add_to(result + (places + i).word(0) * WIDTH, values(i).load()), LANES)


def _wide_multiply(this: Instruction) -> None:
    """result[places] *= values, where zero stands for the empty product"""
    result, values, places = this.address(0), this.elements(1), this.address(2)

    def multiply(index: Value) -> None:
        target = result + (places + index).word(0) * WIDTH
        target.store(_product(target.load()) * values(index).load())

    loop(this.size, multiply, LANES)


def _product(stored: Value) -> Value:
    return stored.equals(0).choose(1, stored)


def _wide_project(this: Instruction) -> None:
    """Takes `LANES` elements at a time, whose sums stay in registers."""
    result, source, places, columns = map(this.address, range(4))
    width, spacing = this.number(4), this.number(5)

    def fill(start: Value) -> None:
        def add(column: Value, *totals: Value) -> list[Value]:
            factor, own = (source + places.word(column) * WIDTH).load(), columns + column * spacing + start
            entries = ((own + 8 * k).load(DOUBLE).in_all_lanes() for k in range(LANES))
            return [factor.multiply_add(entry, total) for entry, total in zip(entries, totals, strict=True)]

        for k, total in enumerate(loop_of_many(width, add, 1, [start.constant(DOUBLES, 0.0)] * LANES)):
            (result + start * 8 + k * WIDTH).store(total)

    loop(this.size, fill, LANES * LANES)


def _wide_project_back(this: Instruction) -> None:
    result, values, places, columns = this.address(0), this.elements(1), this.address(2), this.address(3)
    width, spacing, zero = this.number(4), this.number(5), this.size.constant(DOUBLES, 0.0)

    def add(column: Value) -> None:
        own = columns + column * spacing

        def step(index: Value, total: Value) -> Value:
            return total + values(index).load() * (own + index).load(DOUBLE).in_all_lanes()

        _add_to(result + places.word(column) * WIDTH, loop(this.size, step, LANES, zero))

    loop(width, add)


def _truth(condition: Value) -> Value:
    return condition.choose(condition.constant(DOUBLES, 1.0), 0)


_IN_LANES: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "true_div": lambda x, y: x / y,
    "neg": lambda x: -x,
    "abs": lambda x: abs(x),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "lt": lambda x, y: _truth(x < y),
    "le": lambda x, y: _truth(x <= y),
    "eq": lambda x, y: _truth(x.equals(y)),
    "switch": lambda condition, x, y: condition.equals(0).choose(y, x),
    "chain": lambda pull, slope: pull.equals(0).choose(0, pull * slope),
    "mul add": lambda x, y, z: x.multiply_add(y, z),
    "mul sub": lambda x, y, z: x.multiply_add(y, -z),
    "sub mul": lambda x, y, z: (-x).multiply_add(y, z),
    "mul mul": lambda x, y, z: x * y * z,
    "log product": lambda x: elementary.log(_product(x)),
    "decay": lambda x: elementary.exp(-abs(x)),
    **{name: getattr(elementary, name) for name in ("exp", "log", "log1p", "softplus", "sigmoid")},
    "maximum": lambda x, y: y.equals(y).choose(elementary.maximum(x, y), y),
    "minimum": lambda x, y: y.equals(y).choose(elementary.minimum(x, y), y),
}
_INSTRUCTIONS: dict[str, Callable[[Instruction], None]] = {
    **{name: partial(_in_lanes, function) for name, function in _IN_LANES.items()},
    **{name: partial(_if_positive, getattr(elementary, name)) for name in ("gammaln", "digamma")},
    **{f"call {arity}": partial(_one_by_one, arity) for arity in (1, 2, 3)},
    **{f.__name__[1:]: f for f in (_pick, _poke, _increase, _inner, _gather, _scatter, _project, _project_back)},
    **{
        f.__name__[1:]: f
        for f in (_widen, _wide_inner, _wide_gather, _wide_scatter, _wide_multiply, _wide_project, _wide_project_back)
    },
}
NUMBERS = {name: number for number, name in enumerate(_INSTRUCTIONS)}
# The operations that call a function, and its name in the C library or else in SciPy.
FROM_C = {name: name for name in ("pow", "sin", "cos", "tan", "tanh", "expm1", "erf", "erfc")} | {"arctan": "atan"}
FROM_SCIPY = {name: name for name in ("erfcx", "gammaln", "gammainc", "gammaincc", "betainc", "i0e")}
FROM_SCIPY |= {"digamma": "psi"}
CALLS = frozenset({*FROM_C, *FROM_SCIPY})


def carry_out(this: Instruction) -> None:
    builder = this.at.builder
    done = builder.append_basic_block()
    cases = builder.switch(this.at.word(0).raw, done)
    for number, write in enumerate(_INSTRUCTIONS.values()):
        builder.position_at_end(builder.append_basic_block())
        cases.add_case(number, builder.block)
        write(this)
        builder.branch(done)
    builder.position_at_end(done)
