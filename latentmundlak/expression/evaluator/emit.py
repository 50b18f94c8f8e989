"""A notation for writing LLVM functions as Python arithmetic.

A `Value` is an integer, which also serves as an address, a double, or `LANES` of either.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir

LANES = 8  # LLVM splits them over narrower registers where it must
INTEGER, DOUBLE, SINGLE = ir.IntType(64), ir.DoubleType(), ir.FloatType()
INTEGERS, DOUBLES = ir.VectorType(INTEGER, LANES), ir.VectorType(DOUBLE, LANES)
_INDEX = ir.IntType(32)


def _arithmetic(on_integers: str, on_doubles: str = "", is_reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        operands = (self.like(other), self) if is_reflected else (self, self.like(other))
        return self.emit(on_doubles if self.is_real else on_integers, *operands)

    return method


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: self.emit(
        "fcmp_ordered" if self.is_real else "icmp_signed", symbol, self, self.like(other)
    )


class Value:
    def __init__(self, builder: ir.IRBuilder, raw: Any) -> None:
        self.builder, self.raw = builder, raw

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", is_reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", is_reflected=True)
    __and__, __or__, __lshift__, __rshift__ = map(_arithmetic, ("and_", "or_", "shl", "ashr"))
    __lt__, __le__, __gt__, equals = map(_comparison, ("<", "<=", ">", "=="))

    def __neg__(self) -> Value:
        return self.emit("fneg", self)

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    @property
    def is_real(self) -> bool:
        return self.raw.type in (DOUBLE, DOUBLES)

    def emit(self, instruction: str, *operands: Any, **options: Any) -> Value:
        raws = (operand.raw if isinstance(operand, Value) else operand for operand in operands)
        return Value(self.builder, getattr(self.builder, instruction)(*raws, **options))

    def constant(self, kind: Any, number: Any) -> Value:
        return Value(self.builder, ir.Constant(kind, number))

    def like(self, other: Any) -> Value:
        """A number as a constant of this type."""
        if isinstance(other, Value):
            return other
        return self.constant(self.raw.type, float(other) if self.is_real else other)

    def choose(self, if_true: Any, if_false: Any) -> Value:
        example = if_true if isinstance(if_true, Value) else if_false
        return self.emit("select", self, example.like(if_true), example.like(if_false))

    def call(self, name: str, result: Any, *args: Value) -> Value:
        """Call a function of the module, of LLVM or of the C library."""
        module, kind = self.builder.module, ir.FunctionType(result, [arg.raw.type for arg in args])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.emit("call", function, [arg.raw for arg in args])

    def intrinsic(self, name: str, *others: Any) -> Value:
        return self.call(f"llvm.{name}.v{LANES}f64", DOUBLES, self, *map(self.like, others))

    def multiply_add(self, factor: Any, addend: Any) -> Value:
        return self.intrinsic("fmuladd", factor, addend)

    def view(self, kind: Any) -> Value:
        return self.emit("bitcast", self, kind)

    def pointer(self, kind: Any) -> Value:
        return self.emit("inttoptr", self, kind.as_pointer())

    def load(self, kind: Any = DOUBLES) -> Value:
        return self.emit("load", self.pointer(kind), align=8)

    def word(self, index: Any) -> Value:
        """An entry of the array of integers at this address."""
        return (self + index * 8).load(INTEGER)

    def store(self, value: Value) -> None:
        self.emit("store", value, self.pointer(value.raw.type), align=4)

    def with_lane(self, lane: int, value: Value) -> Value:
        return self.emit("insert_element", self, value, _INDEX(lane))

    def lane(self, lane: int) -> Value:
        return self.emit("extract_element", self, _INDEX(lane))

    def shuffled(self, lanes: list[int]) -> Value:
        return self.emit("shuffle_vector", self, self, ir.Constant(ir.VectorType(_INDEX, LANES), lanes))

    def in_all_lanes(self) -> Value:
        return self.constant(ir.VectorType(self.raw.type, LANES), None).with_lane(0, self).shuffled([0] * LANES)

    def sum(self) -> Value:
        """The sum of the lanes, in each of them."""
        total = self
        for level in range(LANES.bit_length() - 1):
            total = total + total.shuffled([lane ^ (1 << level) for lane in range(LANES)])
        return total

    def any(self) -> Value:
        return self.emit("zext", self.view(ir.IntType(LANES)), INTEGER) > 0


def loop(stop: Value, body: Callable[..., Any], step: int = 1, total: Value | None = None) -> Any:
    """`for index in range(0, stop, step): total = body(index, total)`, at least once. The total is optional."""
    totals = [] if total is None else [total]
    return next(iter(loop_of_many(stop, lambda *carried: [body(*carried)][: len(totals)], step, totals)), None)


def loop_of_many(stop: Value, body: Callable[..., list[Value]], step: int, totals: list[Value]) -> list[Value]:
    builder = stop.builder
    before, inside, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(inside)
    builder.position_at_end(inside)
    starts = [stop.like(0), *totals]
    carried = [stop.emit("phi", start.raw.type) for start in starts]
    results, following = body(*carried), carried[0] + step
    for variable, start, then in zip(carried, starts, (following, *results), strict=True):
        variable.raw.add_incoming(start.raw, before)
        variable.raw.add_incoming(then.raw, builder.block)
    builder.cbranch((following < stop).raw, inside, after)
    builder.position_at_end(after)
    return results


def define(module: ir.Module, body: Callable[..., Value]) -> None:
    """Add a function of integers, with the name and arguments of `body`."""
    function = ir.Function(module, ir.FunctionType(INTEGER, [INTEGER] * body.__code__.co_argcount), body.__name__)
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(body(*(Value(builder, argument) for argument in function.args)).raw)


def compiled(module: ir.Module) -> binding.ExecutionEngine:
    """Machine code for this processor. Nothing lets LLVM reorder arithmetic."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    processor = target.create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    # A context of its own, since Numba may be using the global one in another thread.
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module), binding.create_context()), processor)
    engine.finalize_object()
    return engine
