"""An expression as a table of instructions for the machine."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from latentmundlak.expression.evaluator.emit import LANES
from latentmundlak.expression.evaluator.instructions import (
    BLOCK,
    BY_BLOCK,
    CALLS,
    IN_WORKSPACE,
    IS_VECTOR,
    NUMBERS,
    WIDTH,
    WORDS,
)
from latentmundlak.expression.evaluator.machine import machine
from latentmundlak.expression.evaluator.routes import Collect, Put, Route, Setting, Take, Transfer, in_lanes, padded
from latentmundlak.expression.evaluator.sweeps import Chunks
from latentmundlak.expression.nodes import ONE, Elementwise, Known, Node, Unit, constant, walk

# An operation and the side on which a product stands, as one instruction.
_WITH_PRODUCT = {("add", 0): "mul add", ("add", 1): "mul add", ("sub", 0): "mul sub", ("sub", 1): "sub mul"}
_WITH_PRODUCT |= {("mul", 0): "mul mul", ("mul", 1): "mul mul"}
# For a narrow tape and a wide one, by the kinds that `_along` tells apart.
_TAKES = ("project", "pick", "copy", "gather"), ("wide_project", "copy", "copy", "wide_gather")
_PUTS = ("project_back", "poke", "increase", "scatter"), ("wide_project_back", "increase", "increase", "wide_scatter")


class _Times(Put):
    """Multiplies where a `Put` adds."""


def _is_product(node: Node) -> bool:
    """Whether it sums logarithms of factors by group."""
    if not isinstance(node, Collect) or len(node.puts) > 1 or node.args[0].args[0].op != "log_factor":
        return False
    return (
        node.puts[0].route.places is not None and node.puts[0].route.columns is None and isinstance(node.unit, Chunks)
    )


def _size(unit: Unit | None) -> int:
    return 1 if unit is None else unit.size


def _for_machine(output: Node, is_wide: bool) -> Node:
    """With the machine's own steps in place of some operations, and each product that is used once inside its user."""
    order = list(walk([output]))
    uses, new, decays = Counter(arg for node in order for arg in node.args), dict[Node, Node](), dict[Node, Node]()

    def softened(op: str, x: Node, unit: Unit | None) -> Node:
        return Elementwise(op, (x, decays.setdefault(x, Elementwise("decay", (x,), unit))), unit)

    for node in order:
        op, args, unit = node.op, tuple(new[arg] for arg in node.args), node.unit
        sides = [k for k, arg in enumerate(args) if arg.op == "mul" and arg.unit is unit and uses[node.args[k]] == 1]
        if op in ("softplus", "sigmoid"):
            new[node] = softened(op, args[0], unit)
        elif op == "logaddexp":
            gap = Elementwise(
                "switch", (Elementwise("eq", args, unit), constant(0), Elementwise("sub", args, unit)), unit
            )
            rest = Elementwise("softplus", (constant(0), Elementwise("decay", (gap,), unit)), unit)
            new[node] = Elementwise("add", (Elementwise("maximum", args, unit), rest), unit)
        elif isinstance(node, Put) and node.route.places is None:
            new[node] = Put(args[0].args if sides else (*args, ONE), node.route)
        elif isinstance(node, Transfer):
            new[node] = type(node)(args, node.route)
        elif _is_product(node) and isinstance(put := args[0], Put):
            new[node] = Elementwise("log product", (Collect((_Times(put.args[0].args, put.route),), unit),), unit)
        elif op == "log_factor":
            new[node] = Elementwise("log", args, unit)
        elif isinstance(node, Collect):
            new[node] = Collect(tuple(put for put in args if isinstance(put, Put)), unit)
        elif sides and (op, sides[0]) in _WITH_PRODUCT:
            new[node] = Elementwise(_WITH_PRODUCT[op, sides[0]], (*args[sides[0]].args, args[1 - sides[0]]), unit)
        elif is_wide and unit is not None and isinstance(node, Known | Setting):
            new[node] = Elementwise("widen", (node,), unit)
        else:
            new[node] = Elementwise(op, args, unit) if args else node
    return new[output]


def _loops(order: list[Node]) -> list[list[Node]]:
    """Each sum is done as early as it can be, and all else only when it is needed.

    So the rows are usually visited once, for the density and the gradient together, and nothing is stored per row.
    """

    def wait(node: Node, arg: Node) -> bool:
        return not isinstance(node, Collect) and (
            isinstance(node, Take) or isinstance(arg, Collect) or arg.unit is not node.unit
        )

    phases: dict[Node, int] = {}
    for node in order:
        phases[node] = max((phases[arg] + wait(node, arg) for arg in node.args if arg.args), default=0)
    latest: dict[Node, int] = {}
    for node in reversed(order):
        if not isinstance(node, Put | Collect):
            phases[node] = latest.get(node, 0)
        for arg in node.args:
            needed = phases[node] - wait(node, arg)
            latest[arg] = min(latest.get(arg, needed), needed)
    loops, stages = defaultdict(list), dict[Node, int]()
    for node in order:
        # The sweeps have the odd stages.
        before = max((stages[arg] for arg in node.args), default=0)
        stages[node] = 2 * node.unit.sweep + 1 if isinstance(node.unit, Chunks) else before + before % 2
        if node.args and not isinstance(node, Collect):
            loops[stages[node], phases[node], node.unit].append(node)
    return [loops[key] for key in sorted(loops, key=lambda key: key[:2])]


def _schedule(units: list[Unit | None]) -> Iterator[np.ndarray]:
    """For each run of a loop: its number, its elements, the first of them, and whether it begins a chunk."""
    for sweep, members in groupby(enumerate(units), lambda pair: isinstance(pair[1], Chunks) and 1 + pair[1].sweep):
        numbers, own = zip(*members, strict=True)
        bounds = np.array([unit.bounds if isinstance(unit, Chunks) else [0, _size(unit)] for unit in own]).T
        sizes = np.diff(bounds, axis=0)
        begins = bool(sweep) & (np.cumsum(sizes > 0, axis=1) == 1)
        yield np.stack(np.broadcast_arrays(numbers, sizes, bounds[:-1], begins), axis=-1)[sizes > 0]


class Tape:
    """Computes `output`, which is a `collect`, from `point`. `address` is that of its header.

    A wide tape takes `LANES` points at once. Only such a tape may have sweeps.
    """

    def __init__(self, output: Node, point: Node, is_wide: bool = False) -> None:
        output, self._is_wide, self._span = _for_machine(output, is_wide), is_wide, LANES if is_wide else 1
        order = list(walk([output]))
        self._arrays: dict[object, np.ndarray] = {}  # the tape holds their addresses, so they must live as long
        self._operands: dict[Node, int] = {}
        self._spare: dict[int, list[int]] = defaultdict(list)
        self._length = 0
        self._place_fixed(node for node in order if isinstance(node, Known | Setting))
        sums = [node for node in order if isinstance(node, Collect)]
        cleared = self._place_sums([point, *(node for node in sums if not isinstance(node.unit, Chunks))])
        by_chunk = self._place_sums([node for node in sums if isinstance(node.unit, Chunks)])
        self._targets = {put: node for node in sums for put in node.args}
        loops = _loops(order)
        self._instructions = np.array(self._written(loops), dtype=np.int64)
        lengths = np.array([len(loop) for loop in loops])
        starts = self._instructions.ctypes.data + 8 * WORDS * (np.cumsum(lengths) - lengths)
        numbers, sizes, firsts, begins = np.concatenate(list(_schedule([loop[0].unit for loop in loops]))).T
        entries = np.column_stack([starts[numbers], lengths[numbers], sizes * self._span, firsts, begins * by_chunk])
        self.workspace, self.output = self._length, self._whole(output) & ~7  # in bytes
        head = [self.workspace, cleared, self.output, self._span.bit_length() - 1, len(entries)]
        self._header = np.concatenate([head, entries.ravel()], dtype=np.int64)
        self.address = self._header.ctypes.data
        steps = lengths[numbers] @ np.maximum(sizes, LANES // self._span)
        self.work = int(steps) + sum(array.size for array in self._arrays.values())

    def _bytes(self, unit: Unit | None) -> int:
        return WIDTH if unit is None else 8 * self._span * padded(unit.size)

    def _place_sums(self, nodes: list[Node]) -> int:
        """Side by side, so that they can be cleared together. Returns their bytes."""
        start = self._length
        for node in nodes:
            # The lanes past a vector's end have a place of their own to be scattered to.
            self._place(node, self._reserve(self._bytes(node.unit) + WIDTH * bool(node.unit)), is_whole=True)
        return self._length - start

    def _place_fixed(self, nodes: Iterable[Known | Setting]) -> None:
        scalars = []
        for node in nodes:
            if node.unit is None:
                scalars.append(node)
            else:
                self._arrays[node] = node.values if isinstance(node, Setting) else in_lanes(node.values)
                self._operands[node] = self._arrays[node].ctypes.data | BY_BLOCK | IS_VECTOR
        self._arrays[None] = in_lanes(np.repeat([float(node.values) for node in scalars], LANES))
        first = self._arrays[None].ctypes.data
        self._operands |= {node: first + WIDTH * index for index, node in enumerate(scalars)}

    def _reserve(self, size: int) -> int:
        if self._spare[size]:
            return self._spare[size].pop()
        self._length += size
        return self._length - size

    def _place(self, node: Node, offset: int, is_whole: bool) -> None:
        flags = 0 if node.unit is None else IS_VECTOR | BY_BLOCK * is_whole
        self._operands[node] = offset | IN_WORKSPACE | flags

    def _whole(self, node: Node) -> int:
        return self._operands[node] & ~BY_BLOCK

    def _written(self, loops: list[list[Node]]) -> list[list[int]]:
        """The instructions. A value that stays within its loop needs room for one block, and all room is used again."""
        last_user = {arg: node for loop in loops for node in loop for arg in node.args}
        loop_of = {node: number for number, loop in enumerate(loops) for node in loop}
        instructions, rooms = [], dict[Node, tuple[int, int]]()
        for number, loop in enumerate(loops):
            read_to_the_end: list[tuple[int, int]] = []
            for node in loop:
                for arg in node.args:
                    is_read_again = isinstance(node.unit, Chunks) and not isinstance(arg.unit, Chunks)
                    if last_user[arg] is node and arg in rooms and not is_read_again:
                        size, offset = room = rooms.pop(arg)
                        self._spare[size].append(offset) if loop_of[arg] == number else read_to_the_end.append(room)
                if not isinstance(node, Put):
                    is_whole = loop_of[last_user[node]] != number
                    size = self._bytes(node.unit) if is_whole else min(self._bytes(node.unit), 8 * BLOCK)
                    rooms[node] = size, self._reserve(size)
                    self._place(node, rooms[node][1], is_whole)
                name, *words = self._instruction(node)
                instructions.append([NUMBERS[name], *words, *[0] * (WORDS - 1 - len(words))])
            for size, offset in read_to_the_end:
                self._spare[size].append(offset)
        return instructions

    def _instruction(self, node: Node) -> tuple[Any, ...]:
        """Its name, its result and its operands."""
        operands = [self._operands[arg] for arg in node.args]
        if isinstance(node, Put):
            target = self._targets[node]
            if node.route.places is None:
                return "wide_inner" if self._is_wide else "inner", self._operands[target], *operands
            kind, far, *rest = self._along(node.route, target, is_written=True)
            return "wide_multiply" if isinstance(node, _Times) else _PUTS[self._is_wide][kind], far, *operands, *rest
        if isinstance(node, Take):
            kind, *rest = self._along(node.route, node.args[0], is_written=False)
            return _TAKES[self._is_wide][kind], self._operands[node], *rest
        if node.op not in CALLS:
            return node.op, self._operands[node], *operands
        name = node.op if node.op in NUMBERS else f"call {len(operands)}"
        return name, self._operands[node], *operands, machine().function_address(node.op)

    def _along(self, route: Route, far: Node, is_written: bool) -> tuple[int, ...]:
        """Whether it goes by columns, to one place, to a run or to any places; then the operands that say where."""
        assert route.places is not None
        if route.columns is not None:
            self._arrays[id(route.columns)] = route.columns
            places = self._arrays.setdefault(route, route.places.astype(np.int64)).ctypes.data
            columns = route.columns.ctypes.data | BY_BLOCK
            return 0, self._whole(far), places, columns, len(route.places), 8 * route.columns.shape[1]
        if not isinstance(route.unit, Chunks) and route.start is not None:
            offset = 8 * self._span * route.start
            return (
                (1, (self._whole(far) & ~IS_VECTOR) + offset)
                if route.unit is None
                else (2, self._operands[far] + offset)
            )
        if (route, is_written) not in self._arrays:
            self._arrays[route, is_written] = in_lanes(route.places, padded(far.home.size) if is_written else 0)
        return 3, self._whole(far), self._arrays[route, is_written].ctypes.data | BY_BLOCK
