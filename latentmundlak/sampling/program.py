"""Separates a log density into its form, which is compiled, and its arrays, which are passed at run time."""

from collections.abc import Container, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph import clone_replace

from latentmundlak.graph.expression import Node, Unit, leaves, walk
from latentmundlak.graph.symbolic import Tensor, Translator
from latentmundlak.sampling import operations
from latentmundlak.sampling.priors import PriorVector

# The builder's expressions already keep each operation on its coarsest unit and share what they can.
# Reordering sums and products undoes that, which doubles the time of a gradient.
_UNHELPFUL_REWRITES = (
    "local_add_canonizer",
    "local_exp_over_1_plus_exp",
    "local_greedy_distributor",
    "local_log1p",
    "local_mul_canonizer",
    "local_reciprocal_1_plus_exp",
    "stabilize",
)


@dataclass(frozen=True)
class Read:
    """An input that the density is differentiated in: the values at `places`, or `columns` times them."""

    places: np.ndarray
    columns: np.ndarray | None = None


class Program:
    """A function of one vector of values: the parameters, then the sampled normals, then a zero.

    Programs with equal `form` run the same code, whatever their names, data, sizes and constants.
    One that runs the user's own code has no form.
    """

    reads: dict[Hashable, Read]
    arrays: dict[Hashable, np.ndarray]
    form: tuple[Any, ...] | None

    def graph(self, reads: dict[Hashable, Tensor], arrays: dict[Hashable, Tensor]) -> Tensor:
        raise NotImplementedError

    def function(self) -> Any:
        """A Numba function of the reads and the arrays, giving the log density and its gradient for each read."""
        reads = {key: _placeholder(np.zeros(read.places.shape)) for key, read in self.reads.items()}
        arrays = {key: _placeholder(values) for key, values in self.arrays.items()}
        total = self.graph(reads, arrays)
        outputs = [total, *pt.grad(total, list(reads.values()), disconnected_inputs="ignore")]
        # Numbers are cheaper to pass than 0-d arrays. They come in only now: a rewrite may remove the
        # conversion, and with it the variable that a gradient was asked for.
        tensors = [*reads.values(), *arrays.values()]
        inputs = [tensor if tensor.ndim else ps.ScalarType(tensor.dtype)() for tensor in tensors]
        numbers = {old: pt.as_tensor(new) for old, new in zip(tensors, inputs, strict=True) if not old.ndim}
        outputs = clone_replace(outputs, numbers)
        outputs = [output if output.ndim else pt.scalar_from_tensor(output) for output in outputs]
        mode = pytensor.compile.get_mode("NUMBA").including("local_remove_all_assert").excluding(*_UNHELPFUL_REWRITES)
        return pm.compile(inputs, outputs, mode=mode, on_unused_input="ignore").vm.jit_fn


def _placeholder(values: np.ndarray) -> Any:
    dtype = "float64" if values.dtype.kind == "f" else "int64"
    return pt.tensor(dtype=dtype, shape=(None,) * values.ndim)


class PriorProgram(Program):
    """PyMC's log densities of the priors."""

    def __init__(self, priors: list[PriorVector]) -> None:
        self.priors = priors
        self.reads = {index: Read(prior.positions) for index, prior in enumerate(priors)}
        self.arrays = {(i, key): values for i, prior in enumerate(priors) for key, values in prior.arguments.items()}
        self.form = tuple((prior.distribution, *prior.arguments) for prior in priors)

    def graph(self, reads: dict[Hashable, Tensor], arrays: dict[Hashable, Tensor]) -> Tensor:
        total = pt.constant(0.0, dtype="float64")
        for index, prior in enumerate(self.priors):
            distribution = getattr(pm, prior.distribution).dist(**{key: arrays[index, key] for key in prior.arguments})
            total = total + pm.logp(distribution, reads[index]).sum()
        return rewrite_pregrad(total)


class LikelihoodProgram(Program):
    def __init__(self, total: Node, parameter_count: int, first: Container[Node] = ()) -> None:
        self.total, self.reads, self.arrays = total, {}, {}
        self.normals: dict[Node, np.ndarray] = {}  # where each one's elements are in the values
        self.size = parameter_count
        for normal in sorted(leaves([total], "effect"), key=lambda normal: normal not in first):
            is_active = np.ones(normal.home.size, bool) if normal.payload.active is None else normal.payload.active
            self.normals[normal] = np.where(is_active, self.size + np.cumsum(is_active) - 1, -1)
            self.size += int(is_active.sum())
        places: dict[Node, int] = {}
        units: dict[Unit | None, int] = {}
        form, self.has_families = [], False
        for node in walk([total]):
            places[node], detail = len(places), self._add_inputs(node)
            own_units = [node.unit, node.payload] if node.op == "sum" else [node.unit]
            numbers = [units.setdefault(unit, len(units)) for unit in own_units]
            form.append((node.op, detail, *numbers, node.unit is None, *(places[arg] for arg in node.args)))
        foreign = [detail for op, detail, *_ in form if op in ("density", "link")]
        self.form, self.has_families = tuple(form) if all(foreign) else None, bool(foreign)

    def _add_inputs(self, node: Node) -> Any:
        """Note what the node reads, and return whatever else decides its code."""
        unit: Any = node.payload if node.op == "sum" else node.unit
        for arg in node.args:
            if unit is not None and arg.unit is not None and arg.unit is not unit:
                self.arrays[unit, arg.unit] = unit.parents[arg.unit]
        match node.op:
            case "constant":
                return node.payload
            case "parameter":
                self.reads[_key(node)] = Read(np.asarray(node.payload))
                return list(self.reads).index(_key(node))
            case "data":
                self.arrays[node] = node.payload
            case "effect":
                self.reads[node] = Read(self.normals[node])
            case "dot":
                self.reads[node] = Read(node.payload[1], node.payload[0])
            case "sum":
                if node.args[0].unit is None:
                    self.arrays[unit] = np.asarray(unit.size)
                if node.unit is not None:
                    self.arrays[node.unit] = np.asarray(node.unit.size)
                    self.arrays[unit, node.unit] = unit.parents[node.unit]
            case "density":
                return node.payload.identity
        return None

    def graph(self, reads: dict[Hashable, Tensor], arrays: dict[Hashable, Tensor]) -> Tensor:
        total = _ProgramTranslator(reads, arrays)(self.total)
        return rewrite_pregrad(total) if self.has_families else total


def _key(node: Node) -> Hashable:
    return node.payload if node.op == "parameter" else node


class _ProgramTranslator(Translator):
    def __init__(self, reads: dict[Hashable, Tensor], arrays: dict[Hashable, Tensor]) -> None:
        super().__init__()
        self.reads, self.arrays = reads, arrays

    def array(self, key: Hashable, values: np.ndarray) -> Tensor:
        return self.arrays[key]

    def unknown(self, node: Node) -> Tensor:
        return self.reads[_key(node)]

    def softplus(self, value: Tensor) -> Tensor:
        return operations.Softplus()(value) if value.ndim else super().softplus(value)

    def spread(self, values: Tensor, codes: Tensor) -> Tensor:
        return operations.Spread()(values, codes)

    def collect(self, values: Tensor, codes: Tensor, size: Tensor) -> Tensor:
        return operations.Collect()(values, codes, size)

    parameters = product = unknown
