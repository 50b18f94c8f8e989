"""The one piece of machine code, which carries out any model's tape. It is compiled in each process and never stored.

A tape is a list of loops. A loop takes the elements of one unit a block at a time, and carries out its instructions
on each block. One instruction serves for scalars and vectors in any mixture.
"""

import ctypes
import threading
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from scipy import LowLevelCallable
from scipy.special import cython_special

from latentmundlak.expression.evaluator import elementary
from latentmundlak.expression.evaluator.emit import (
    DOUBLE,
    DOUBLES,
    INTEGER,
    LANES,
    SINGLE,
    Value,
    compiled,
    define,
    loop,
)
from latentmundlak.expression.evaluator.instructions import (
    BLOCK,
    BY_BLOCK,
    FROM_C,
    FROM_SCIPY,
    IN_WORKSPACE,
    WIDTH,
    WORDS,
    Instruction,
    carry_out,
)

_DIVERGENCE, _FAILURE = 4, -1  # as nutpie reads them


class Header(IntEnum):
    """The entries of a tape's description. The input is put at the start of the workspace."""

    WORKSPACE = 0  # bytes
    CLEARED = 1  # how many of them start at zero
    OUTPUT = 2  # its offset
    SPAN = 3  # the base-2 logarithm of the numbers that a value has for each element
    LOOP_COUNT = 4
    LOOPS = 5  # then a `Loop` for each


class Loop(IntEnum):
    INSTRUCTIONS = 0  # their address
    LENGTH = 1
    NUMBERS = 2
    FIRST = 3  # the element of the data at which it starts
    CLEARED = 4  # the bytes that it first sets to zero, after those that the header counts


class Table(IntEnum):
    """The entries of what nutpie hands to `log_density` and `store_draw`."""

    GRADIENT = 0  # the header of the tape that gives the gradient, followed by the log density
    VALUES = 1  # the header of the tape that gives a draw
    PRECISE = 2  # how many values of a draw are stored in double precision


def _copy(target: Value, source: Value, size: Value) -> None:
    target.call("memcpy", INTEGER, target, source, size)


def run(header: Value, workspace: Value, inputs: Value, size: Value) -> Value:
    """Returns the address of the output."""
    bases = header.emit("ptrtoint", header.emit("alloca", INTEGER, 8), INTEGER)
    header.call("memset", INTEGER, workspace, header.like(0), header.word(Header.CLEARED.value))
    _copy(workspace, inputs, size * 8)
    span = header.word(Header.SPAN.value)

    def run_loop(number: Value) -> None:
        first, length, elements, offset, cleared = (
            header.word(number * len(Loop) + (Header.LOOPS + entry)) for entry in Loop
        )
        with header.builder.if_then((cleared > 0).raw):
            header.call("memset", INTEGER, workspace + header.word(Header.CLEARED.value), header.like(0), cleared)

        def run_block(start: Value) -> None:
            for flags in range(8):
                base = (workspace if flags & IN_WORKSPACE else workspace.like(0)) - flags
                element = start if flags & IN_WORKSPACE else offset + (start >> span)
                (bases + 8 * flags).store(base + element * 8 if flags & BY_BLOCK else base)
            count = elementary.minimum(elements - start, start.like(BLOCK))
            loop(length * (8 * WORDS), lambda at: carry_out(Instruction(first + at, bases, count)), 8 * WORDS)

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
    """A function of sizes and addresses."""

    address: int
    call: Callable[..., int]


class Machine:
    def __init__(self) -> None:
        module = ir.Module()
        for function in (run, log_density, store_draw):
            define(module, function)
        for op, name in FROM_C.items():
            kind = ir.FunctionType(DOUBLE, [DOUBLE] * (2 if op == "pow" else 1))
            ir.GlobalVariable(module, kind.as_pointer(), f"{op}_address").initializer = ir.Function(module, kind, name)
        self.engine: Any = compiled(module)
        self.run, self.log_density, self.store_draw = (
            self._entry(run),
            self._entry(log_density),
            self._entry(store_draw),
        )

    def _entry(self, function: Callable[..., Value]) -> Entry:
        address, count = self.engine.get_function_address(function.__name__), function.__code__.co_argcount
        return Entry(address, ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_uint64] * count)(address))

    def function_address(self, op: str) -> int:
        if op in FROM_C:
            return ctypes.c_int64.from_address(self.engine.get_global_value_address(f"{op}_address")).value
        return _scipy_address(FROM_SCIPY[op])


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
