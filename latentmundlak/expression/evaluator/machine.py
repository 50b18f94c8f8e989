"""The one piece of machine code, which carries out any model's tape. It is compiled in each process and never stored.

A tape is a list of loops. A loop takes the elements of one unit a block at a time, and carries out its instructions
on each block. A scalar fills all lanes, so one instruction serves for scalars and vectors in any mixture.
"""

import ctypes
import threading
from collections.abc import Callable
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import ir
from scipy import LowLevelCallable
from scipy.special import cython_special

from latentmundlak.expression.evaluator import elementary
from latentmundlak.expression.evaluator.emit import (
    DOUBLE,
    DOUBLES,
    INTEGER,
    INTEGERS,
    LANES,
    SINGLE,
    Value,
    compiled,
    define,
    loop,
)

BLOCK = 512  # elements; the intermediate values of a block should stay in the processor's first cache
WIDTH = 8 * LANES  # bytes
WORDS = 8  # of an instruction: its number, the result, then operands and plain integers
# An operand is an address or, in the workspace, an offset. Its three lowest bits are these flags.
IN_WORKSPACE, BY_BLOCK, IS_VECTOR = 1, 2, 4
_DIVERGENCE, _FAILURE = 4, -1  # as nutpie reads them


class Header(IntEnum):
    """The entries of a tape's description. The input is put at the start of the workspace."""

    WORKSPACE = 0  # bytes
    CLEARED = 1  # how many of them start at zero
    OUTPUT = 2  # its offset
    LOOP_COUNT = 3
    LOOPS = 4  # then, for each: the address of its instructions, their number, and the number of elements


class Table(IntEnum):
    """The entries of what nutpie hands to `log_density` and `store_draw`."""

    GRADIENT = 0  # the header of the tape that gives the gradient, followed by the log density
    VALUES = 1  # the header of the tape that gives a draw
    PRECISE = 2  # how many values of a draw are stored in double precision


class _Instruction(NamedTuple):
    at: Value
    bases: Value  # what to add to an operand, by its flags
    size: Value  # the elements in this block

    def address(self, operand: int) -> Value:
        word = self.at.word(1 + operand)
        return word + self.bases.word(word & 7)

    def elements(self, operand: int) -> Callable[[Value], Value]:
        """The address of each element of an operand. The result is operand zero."""
        address, stride = self.address(operand), (self.at.word(1 + operand) & IS_VECTOR) << 1
        return lambda index: address + index * stride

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


def _in_lanes(function: Callable[..., Value], this: _Instruction) -> None:
    result, operands = this.address(0), [this.elements(1 + k) for k in range(function.__code__.co_argcount)]
    loop(this.size, lambda i: (result + i * 8).store(function(*(at(i).load() for at in operands))), LANES)


def _one_by_one(arity: int, this: _Instruction) -> None:
    """Call the function whose address follows the operands. SciPy's take a flag, which the C library's ignore."""
    result, operands = this.address(0), [this.elements(1 + k) for k in range(arity)]
    flag = this.size.constant(ir.IntType(32), 1)
    function = this.number(1 + arity).pointer(ir.FunctionType(DOUBLE, [*[DOUBLE] * arity, flag.raw.type]))

    def call(index: Value) -> None:
        (result + index * 8).store(
            index.emit("call", function, [*(at(index).load(DOUBLE).raw for at in operands), flag.raw])
        )

    loop(this.size, call)
    with result.builder.if_then(this.size.equals(1).raw):
        result.store(result.load(DOUBLE).in_all_lanes())


def _if_positive(function: Callable[[Value], Value], this: _Instruction) -> None:
    """`function` where all of the block is positive, as it nearly always is, and otherwise a call."""
    operand = this.elements(1)
    is_odd = this.sum(lambda i: (operand(i).load() > 0).choose(0, i.constant(DOUBLES, 1.0))).lane(0) > 0
    with is_odd.builder.if_else(is_odd.raw) as (then, otherwise):
        with then:
            _one_by_one(1, this)
        with otherwise:
            _in_lanes(function, this)


def _pick(this: _Instruction) -> None:
    """result = source[0]"""
    this.address(0).store(this.address(1).load(DOUBLE).in_all_lanes())


def _poke(this: _Instruction) -> None:
    """result[0] += value"""
    _add_to(this.address(0), this.address(1).load(DOUBLE))


def _increase(this: _Instruction) -> None:
    """result += values"""
    result, values = this.address(0), this.elements(1)
    loop(this.size, lambda i: _add_to(result + i * 8, this.masked(i, values(i).load())), LANES)


def _inner(this: _Instruction) -> None:
    """result += first @ second"""
    first, second = this.elements(1), this.elements(2)
    _add_to(this.address(0), this.sum(lambda i: first(i).load() * second(i).load()))


def _gather(this: _Instruction) -> None:
    """result = source[places]"""
    result, source, places = map(this.address, range(3))

    def fill(index: Value) -> None:
        values = index.constant(DOUBLES, None)
        for lane in range(LANES):
            values = values.with_lane(lane, (source + places.word(index + lane) * 8).load(DOUBLE))
        (result + index * 8).store(values)

    loop(this.size, fill, LANES)


def _scatter(this: _Instruction) -> None:
    """result[places] += values. Neighbours tend to share a place, and would wait for each other, so it skips about."""
    result, values, places = this.address(0), this.elements(1), this.address(2)
    stride = (this.size + (LANES - 1)) >> (LANES.bit_length() - 1)

    def add(start: Value) -> None:
        for index in (start + stride * lane for lane in range(LANES)):
            _add_to(result + places.word(index) * 8, values(index).load(DOUBLE))

    loop(stride, add)


def _project(this: _Instruction) -> None:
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


def _project_back(this: _Instruction) -> None:
    """result[places] += values @ columns"""
    result, values, places, columns = this.address(0), this.elements(1), this.address(2), this.address(3)
    width, spacing = this.number(4), this.number(5)

    def add(column: Value) -> None:
        own = columns + column * spacing
        _add_to(result + places.word(column) * 8, this.sum(lambda i: values(i).load() * (own + i * 8).load()).lane(0))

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
    "decay": lambda x: elementary.exp(-abs(x)),
    **{name: getattr(elementary, name) for name in ("exp", "log", "log1p", "softplus", "sigmoid")},
    "maximum": lambda x, y: y.equals(y).choose(elementary.maximum(x, y), y),
    "minimum": lambda x, y: y.equals(y).choose(elementary.minimum(x, y), y),
}
_INSTRUCTIONS: dict[str, Callable[[_Instruction], None]] = {
    **{name: partial(_in_lanes, function) for name, function in _IN_LANES.items()},
    **{name: partial(_if_positive, getattr(elementary, name)) for name in ("gammaln", "digamma")},
    **{f"call {arity}": partial(_one_by_one, arity) for arity in (1, 2, 3)},
    **{f.__name__[1:]: f for f in (_pick, _poke, _increase, _inner, _gather, _scatter, _project, _project_back)},
}
NUMBERS = {name: number for number, name in enumerate(_INSTRUCTIONS)}
# The operations that call a function, and its name in the C library or else in SciPy.
_FROM_C = {name: name for name in ("pow", "sin", "cos", "tan", "tanh", "expm1", "erf", "erfc")} | {"arctan": "atan"}
_FROM_SCIPY = {name: name for name in ("erfcx", "gammaln", "gammainc", "gammaincc", "betainc", "i0e")}
_FROM_SCIPY |= {"digamma": "psi"}
CALLS = frozenset({*_FROM_C, *_FROM_SCIPY})


def _carry_out(this: _Instruction) -> None:
    builder = this.at.builder
    done = builder.append_basic_block()
    cases = builder.switch(this.at.word(0).raw, done)
    for number, write in enumerate(_INSTRUCTIONS.values()):
        builder.position_at_end(builder.append_basic_block())
        cases.add_case(number, builder.block)
        write(this)
        builder.branch(done)
    builder.position_at_end(done)


def _copy(target: Value, source: Value, size: Value) -> None:
    target.call("memcpy", INTEGER, target, source, size)


def run(header: Value, workspace: Value, inputs: Value, size: Value) -> Value:
    """Returns the address of the output."""
    bases = header.emit("ptrtoint", header.emit("alloca", INTEGER, 8), INTEGER)
    header.call("memset", INTEGER, workspace, header.like(0), header.word(Header.CLEARED.value))
    _copy(workspace, inputs, size * 8)

    def run_loop(number: Value) -> None:
        first, length, elements = (header.word(number * 3 + (Header.LOOPS + entry)) for entry in range(3))

        def run_block(start: Value) -> None:
            for flags in range(8):
                base = (workspace if flags & IN_WORKSPACE else workspace.like(0)) - flags
                (bases + 8 * flags).store(base + start * 8 if flags & BY_BLOCK else base)
            count = elementary.minimum(elements - start, start.like(BLOCK))
            loop(length * (8 * WORDS), lambda at: _carry_out(_Instruction(first + at, bases, count)), 8 * WORDS)

        loop(elements, run_block, BLOCK)

    loop(header.word(Header.LOOP_COUNT.value), run_loop)
    return workspace + header.word(Header.OUTPUT.value)


def _with_output(header: Value, inputs: Value, size: Value, use: Callable[[Value], Value]) -> Value:
    """Each call has a workspace of its own, since the chains run in threads."""
    memory = header.call("malloc", INTEGER, header.word(Header.WORKSPACE.value) + 2 * WIDTH)
    with header.builder.if_then(memory.equals(0).raw):
        header.builder.ret(INTEGER(_FAILURE))
    status = use(header.call("run", INTEGER, header, (memory + (WIDTH - 1)) & -WIDTH, inputs, size))
    header.call("free", ir.VoidType(), memory)
    return status


def log_density(size: Value, point: Value, gradient: Value, result: Value, table: Value) -> Value:
    def use(output: Value) -> Value:
        _copy(gradient, output, size * 8)
        result.store((output + size * 8).load(DOUBLE))
        zero = size.constant(DOUBLES, 0.0)
        check = loop(size + 1, lambda i, total: total + (output + i * 8).load() * 0, LANES, zero)
        return check.sum().lane(0).equals(0).choose(size.like(0), _DIVERGENCE)

    return _with_output(table.word(Table.GRADIENT.value), point, size, use)


def store_draw(size: Value, stored: Value, point: Value, draw: Value, table: Value) -> Value:
    """The parameters, then the normals in single precision, two to a double: that halves the trace."""

    def use(output: Value) -> Value:
        precise = table.word(Table.PRECISE.value)
        _copy(draw, output, precise * 8)
        packed, normals = draw + precise * 8, output + precise * 8
        with size.builder.if_then((stored > precise).raw):
            loop(
                (stored - precise) * 2,
                lambda i: (packed + i * 4).store(i.emit("fptrunc", (normals + i * 8).load(DOUBLE), SINGLE)),
            )
        return size.like(0)

    return _with_output(table.word(Table.VALUES.value), point, size, use)


class Entry(NamedTuple):
    """A function of five sizes or addresses."""

    address: int
    call: Callable[..., int]


class Machine:
    def __init__(self) -> None:
        module = ir.Module()
        for function in (run, log_density, store_draw):
            define(module, function)
        for op, name in _FROM_C.items():
            kind = ir.FunctionType(DOUBLE, [DOUBLE] * (2 if op == "pow" else 1))
            ir.GlobalVariable(module, kind.as_pointer(), f"{op}_address").initializer = ir.Function(module, kind, name)
        self.engine: Any = compiled(module)
        self.log_density, self.store_draw = self._entry("log_density"), self._entry("store_draw")

    def _entry(self, name: str) -> Entry:
        address = self.engine.get_function_address(name)
        return Entry(address, ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_uint64] * 5)(address))

    def function_address(self, op: str) -> int:
        if op in _FROM_C:
            return ctypes.c_int64.from_address(self.engine.get_global_value_address(f"{op}_address")).value
        return _scipy_address(_FROM_SCIPY[op])


@cache
def _scipy_address(name: str) -> int:
    """SciPy's Cython interface has a function for each type of argument, under a numbered name."""
    exported = cython_special.__pyx_capi__
    variants = [key for key in (name, *(f"__pyx_fuse_{number}{name}" for number in range(4))) if key in exported]
    functions = (LowLevelCallable.from_cython(cython_special, key) for key in variants)
    function = next(function for function in functions if function.signature.startswith("double (double,"))
    kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return kind(("PyCapsule_GetPointer", ctypes.pythonapi))(function.function, function.signature.encode())


_compiled_once, _compiling = cache(Machine), threading.Lock()


def machine() -> Machine:
    with _compiling:
        return _compiled_once()
