"""A log density and its gradient as one function of the sampler's point, ready for the machine."""

import numpy as np

from latentmundlak.expression.evaluator.derivatives import pulls_on
from latentmundlak.expression.evaluator.machine import machine
from latentmundlak.expression.evaluator.routes import Route, collect, single
from latentmundlak.expression.evaluator.tape import Tape
from latentmundlak.expression.nodes import Node, Unit


def new_point(size: int) -> Node:
    return Node(Unit("point", size))


def with_gradient(point: Node, density: Node) -> Node:
    """The gradient, followed by the log density."""
    size = point.home.size
    return collect([*pulls_on(point, density), (density, single(size))], Unit("gradient", size + 1))


class Program:
    """`draw` puts together what is stored of a point: `precise` doubles, then `rough` values in single precision."""

    def __init__(
        self, point: Node, density: Node, draw: list[tuple[Node, Route]], precise: int, rough: int = 0
    ) -> None:
        self.size, self.precise, self.stored = point.home.size, precise, precise + (rough + 1) // 2
        gradient = with_gradient(point, density)
        self._tapes = Tape(gradient, point), Tape(collect(draw, Unit("draw", precise + rough + 1)), point)
        self.table = np.array([*(tape.address for tape in self._tapes), precise], dtype=np.int64)
        self._point, self._gradient, self._result = np.zeros(self.size), np.zeros(self.size), np.zeros(1)
        self._addresses = [array.ctypes.data for array in (self._point, self._gradient, self._result, self.table)]
        self.machine = machine()

    @property
    def work(self) -> int:
        """Of one gradient: a measure of its cost that, unlike the clock, is the same in every run."""
        return self._tapes[0].work

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient. A short point leaves the rest at zero."""
        self._point[: len(point)], self._point[len(point) :] = point, 0
        is_invalid = self.machine.log_density.call(self.size, *self._addresses)
        return (-np.inf, np.zeros(len(point))) if is_invalid else (self._result[0], self._gradient[: len(point)].copy())

    def draw(self, point: np.ndarray) -> np.ndarray:
        """The precise values at a point."""
        self._point[: len(point)], draw = point, np.zeros(self.stored)
        self.machine.store_draw.call(self.size, self.stored, self._addresses[0], draw.ctypes.data, self._addresses[3])
        return draw[: self.precise]
