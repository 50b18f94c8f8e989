"""Separates a log density into its form, which is compiled, and its arrays, which are passed at run time."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad

from latentmundlak.graph.expression import Node, Unit, leaves, walk
from latentmundlak.graph.symbolic import Tensor, Translator
from latentmundlak.sampling.priors import PriorVector

_SCALARS = "scalars"


class Program:
    """Reads one vector of values: the parameters, then the sampled normals, then a zero.

    Programs with equal `form` run the same code, whatever their names, data, sizes and prior constants.
    """

    def __init__(self, total: Node, priors: list[PriorVector], parameter_count: int) -> None:
        self.total, self.priors = total, priors
        self.normals: dict[Node, np.ndarray] = {}  # where each one's elements are in the values
        self.size = parameter_count
        for normal in leaves([total], "effect"):
            assert normal.unit is not None
            is_active = (
                np.ones(normal.unit.size, dtype=bool) if normal.payload.active is None else normal.payload.active
            )
            self.normals[normal] = np.where(is_active, self.size + np.cumsum(is_active) - 1, -1)
            self.size += int(is_active.sum())
        self.scalars = list(dict.fromkeys(node.payload for node in leaves([total], "parameter")))
        self.reads: dict[Hashable, np.ndarray] = {_SCALARS: np.array(self.scalars, dtype=np.intp)}
        self.arrays: dict[Hashable, np.ndarray] = {}
        self.form = self._collect()

    def _collect(self) -> tuple[Any, ...] | None:
        """Fills `reads` and `arrays`. There is no form if the user's own code is part of the density."""
        places: dict[Node, int] = {}
        units: dict[Unit | None, int] = {}
        form, is_closed = [], True
        for node in walk([self.total]):
            places[node], detail = len(places), self._inputs_of(node)
            is_closed = is_closed and not (node.op in ("density", "link") and detail is None)
            form.append((node.op, units.setdefault(node.unit, len(units)), detail, *(places[arg] for arg in node.args)))
            form.append((units.setdefault(node.payload, len(units)),) if node.op == "sum" else ())
        for index, prior in enumerate(self.priors):
            self.reads["prior", index] = prior.positions
            self.arrays |= {("prior", index, key): values for key, values in prior.arguments.items()}
            form.append((prior.distribution, *prior.arguments))
        shapes = [(array.dtype.kind, array.ndim) for array in self.arrays.values()]
        return (*form, *shapes) if is_closed else None

    def _inputs_of(self, node: Node) -> Any:
        unit = node.payload if node.op == "sum" else node.unit
        for arg in node.args:
            if unit is not None and arg.unit is not None and arg.unit is not unit:
                self.arrays[unit, arg.unit] = unit.parents[arg.unit]
        match node.op:
            case "constant":
                return node.payload
            case "parameter":
                return self.scalars.index(node.payload)
            case "data":
                self.arrays[node] = node.payload
            case "effect":
                self.reads[node] = self.normals[node]
            case "dot":
                self.arrays[node] = node.payload[0]
                self.reads.setdefault(_coefficients_key(node), node.payload[1])
                return list(self.reads).index(_coefficients_key(node))
            case "sum":
                if node.args[0].unit is None:
                    self.arrays[unit] = np.asarray(unit.size)
                if node.unit is not None:
                    self.arrays[node.unit], self.arrays[unit, node.unit] = (
                        np.asarray(node.unit.size),
                        unit.parents[node.unit],
                    )
            case "density":
                return node.payload.identity
        return None

    def function(self) -> Any:
        """A Numba function of the reads and the arrays, giving the log density and its gradient for each read."""
        translate = _ProgramTranslator(self)
        total = translate(self.total)
        for index, prior in enumerate(self.priors):
            arguments = {key: translate.arrays["prior", index, key] for key in prior.arguments}
            distribution = getattr(pm, prior.distribution).dist(**arguments)
            total = total + pm.logp(distribution, translate.reads["prior", index]).sum()
        total, reads = rewrite_pregrad(total), list(translate.reads.values())
        gradients = pt.grad(total, reads, disconnected_inputs="ignore")
        inputs = [*reads, *translate.arrays.values()]
        return pm.compile(inputs, [total, *gradients], mode="NUMBA", on_unused_input="ignore").vm.jit_fn


def _coefficients_key(node: Node) -> Hashable:
    return node.payload[1].tobytes()  # type: ignore[no-any-return]


class _ProgramTranslator(Translator):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.reads = {key: pt.dvector() for key in program.reads} | {
            _SCALARS: pt.vector(dtype="float64", shape=(len(program.scalars),))
        }
        self.arrays = {
            key: pt.tensor(dtype="float64" if values.dtype.kind == "f" else "int64", shape=(None,) * values.ndim)
            for key, values in program.arrays.items()
        }

    def array(self, key: Hashable, values: np.ndarray) -> Tensor:
        return self.arrays[key]

    def parameters(self, node: Node) -> Tensor:
        if node.op == "dot":
            return self.reads[_coefficients_key(node)]
        return self.reads[_SCALARS][self.program.scalars.index(node.payload)]

    def unknown(self, node: Node) -> Tensor:
        return self.reads[node]
