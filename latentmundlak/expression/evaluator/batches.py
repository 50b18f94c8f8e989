"""An expression at many points: each lane of the machine takes one, and each core a share of them."""

from collections.abc import Callable

import numpy as np

from latentmundlak.expression.evaluator.emit import LANES
from latentmundlak.expression.evaluator.machine import machine
from latentmundlak.expression.evaluator.routes import aligned
from latentmundlak.expression.evaluator.sweeps import in_sweeps
from latentmundlak.expression.evaluator.tape import Tape
from latentmundlak.expression.nodes import Node, Unit
from latentmundlak.support.threads import in_parallel

_TASK_WORK = 2e7  # of one task for a thread: a few milliseconds


class Batches:
    """Computes `output`, which is a `collect`, from `point`. `top` names groups to take a few at a time."""

    def __init__(self, output: Node, point: Node, top: Unit | None = None) -> None:
        self._tape = Tape(output if top is None else in_sweeps(output, top), point, is_wide=True)
        self.size, self.work = output.home.size, self._tape.work

    def __call__(self, points: np.ndarray, advance: Callable[[int], None] | None = None) -> np.ndarray:
        """A column for each column of `points`, which does not depend on the others. `advance` hears of each part."""
        tape, run, (size, count) = self._tape, machine().run.call, points.shape
        result, step = np.empty((self.size, count)), LANES * max(1, int(_TASK_WORK / (LANES * self.work)))

        def fill(first: int) -> None:
            workspace, inputs = aligned(tape.workspace // 8), np.zeros((size, LANES))
            outputs = workspace[tape.output // 8 :][: self.size * LANES].reshape(-1, LANES)
            arguments, last = (
                (tape.address, workspace.ctypes.data, inputs.ctypes.data, inputs.size),
                min(first + step, count),
            )
            for start in range(first, last, LANES):
                used = min(LANES, last - start)
                inputs[:, :used] = points[:, start : start + used]
                run(*arguments)
                result[:, start : start + used] = outputs[:, :used]
            if advance:
                advance(last - first)

        in_parallel(fill, range(0, count, step))
        return result
