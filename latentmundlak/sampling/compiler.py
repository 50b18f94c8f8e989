"""Wraps a program as a C function that finds its arrays through a table of addresses."""

import itertools

import numba
import numpy as np
from pytensor.link.numba.cache import compile_numba_function_src

from latentmundlak.sampling import kernels
from latentmundlak.sampling.cache import code_of
from latentmundlak.sampling.program import Program

_SIGNATURE = numba.float64(*[numba.int64] * 4)
_HELPERS = ("pointer", "gather", "scatter", "project", "project_back")


class CompiledProgram:
    def __init__(self, program: Program) -> None:
        inputs = [part for read in program.reads.values() for part in (read.places, read.columns) if part is not None]
        inputs = [np.transpose(array) for array in (*inputs, *program.arrays.values())]
        self.arrays = [np.asarray(a, np.float64 if a.dtype.kind == "f" else np.int64, order="C") for a in inputs]
        self.table = np.array([[array.ctypes.data, *array.shape, 0, 0][:3] for array in self.arrays], dtype=np.int64)
        source = _source(program, self.arrays)
        names = {"__name__": __name__, "np": np, "carray": numba.carray, **{n: getattr(kernels, n) for n in _HELPERS}}
        function = compile_numba_function_src(source, "density", names)
        form = None if program.form is None else (source, program.form)
        self.code = code_of(function, _SIGNATURE, form, lambda: names.update(function=program.function()))

    @property
    def addresses(self) -> list[int]:
        return [self.code.address, self.table.ctypes.data]


def _source(program: Program, arrays: list[np.ndarray]) -> str:
    """A C function that finds the program's inputs, calls it, and adds up its gradients."""
    lines = [
        f"table = carray(pointer(table_at), ({len(arrays)}, 3), np.int64)",
        "values = carray(pointer(values_at), size, np.float64)",
        "gradient = carray(pointer(gradient_at), size, np.float64)",
    ]
    for index, array in enumerate(arrays):
        shape = ", ".join(f"table[{index}, {axis + 1}]" for axis in range(array.ndim)) or "1"
        view = f"carray(pointer(table[{index}, 0]), ({shape},), np.{array.dtype})"
        lines.append(f"a{index} = {view}" + ("" if array.ndim else "[0]"))
    names, arguments, returns = (f"a{index}" for index in range(len(arrays))), [], []
    for index, read in enumerate(program.reads.values(), start=1):
        places = next(names)
        if read.columns is not None:
            places += f", {next(names)}"
            forward, back = f"project(values, {places})", f"project_back(gradient, {places}, result[{index}])"
        elif read.places.ndim:
            forward, back = f"gather(values, {places})", f"scatter(gradient, {places}, result[{index}])"
        else:
            forward, back = f"values[{places}]", f"gradient[{places}] += result[{index}]"
        arguments.append(forward)
        returns.append(back)
    # Numba cannot read the bytecode that Python makes for a longer list of arguments.
    batches = [f"({', '.join(batch)},)" for batch in itertools.batched([*arguments, *names], 20)]
    lines += [f"arguments = {' + '.join(batches) or '()'}", "try:", "    result = function(*arguments)"]
    lines += ["except Exception:", "    return np.nan", *returns, "return result[0]"]
    return "\n    ".join(["def density(values_at, gradient_at, size, table_at):", *lines])
