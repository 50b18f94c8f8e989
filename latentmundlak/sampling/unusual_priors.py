"""Any other prior that PyMC can declare: its own small PyMC model is traced into expressions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions import transforms
from pymc.logprob.transforms import IntervalTransform
from pymc.model.transform.conditioning import remove_value_transforms
from pymc.model.transform.optimization import freeze_dims_and_data
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph import ancestors

from latentmundlak.compat.adapter import THROUGH_NUMPY
from latentmundlak.expression.nodes import ZERO, Node, ParameterEntry, as_node
from latentmundlak.expression.numeric import Evaluator, at_zero
from latentmundlak.graph.parameters import Parameter, ParameterTable, along_first_axis
from latentmundlak.sampling.general.pymc_model import entry_names, random_variable
from latentmundlak.sampling.tracing import Untraceable, followed

_UNBOUNDED = (-np.inf, np.inf)


class Entries(NamedTuple):
    positions: np.ndarray
    lower: Any
    upper: Any
    dependants: float  # how many entries have their distribution from each of these


@dataclass
class UnusualPriors:
    """Hyperparameters, and variables whose transform is more than bounds, get entries past the model's own."""

    size: int
    log_density: Node = ZERO
    entries: list[Entries] = field(default_factory=list)
    derived: dict[int, Node] = field(default_factory=dict)  # the model's entries that follow from the added ones
    reported: dict[str, xr.DataArray] = field(default_factory=dict)  # of nodes

    def add(self, own: Parameter, table: ParameterTable) -> None:
        with pytensor.config.change_flags(floatX="float64"):
            with pm.Model(model=None, coords={dim: table.coordinate(dim) for dim in own.dims}) as model:
                random_variable(own.name, along_first_axis(own.prior, own), own.dims, own.dims)
            if model.discrete_value_vars:
                raise Untraceable("a discrete variable")
            bounds = {variable.name: _bounds(variable, model) for variable in model.free_RVs}
            model = freeze_dims_and_data(model)
            model = remove_value_transforms(model, [model[name] for name, found in bounds.items() if found])
            self._trace(model, own, bounds)

    def _trace(self, model: pm.Model, own: Parameter, bounds: dict[str, tuple[Any, Any] | None]) -> None:
        values = {}
        for variable in model.free_RVs:
            is_own, shape = variable.name == own.name and bounds[own.name], _value_shape(variable, model)
            positions = own.positions if is_own else self.size + np.arange(np.prod(shape, dtype=int)).reshape(shape)
            self.size += 0 if is_own else positions.size
            children = [other for other in model.free_RVs if variable in ancestors(other.owner.inputs)]
            dependants = sum(np.prod(_value_shape(child, model)) for child in children) / positions.size
            lower, upper = bounds[variable.name] or _UNBOUNDED
            self.entries.append(Entries(positions, lower, upper, dependants))
            values[model.rvs_to_values[variable]] = np.asarray(np.frompyfunc(ParameterEntry, 1, 1)(positions))
        names = [variable.name for variable in (*model.free_RVs, *model.deterministics)]
        outputs = [model.logp(), *model.replace_rvs_by_values([model[name] for name in names])]
        density, *arrays = followed(rewrite_pregrad(outputs), values)
        self.log_density += density.item()
        for name, nodes in zip(names, arrays, strict=True):
            if name == own.name and not bounds.get(name):
                pairs = zip(own.positions.ravel().tolist(), np.broadcast_to(nodes, own.shape).flat, strict=True)
                self.derived |= {position: as_node(node) for position, node in pairs}
            elif name not in (own.name, *entry_names(own.name, own.prior)):
                dims = model.named_vars_to_dims.get(name) or [f"{name}_dim_{axis}" for axis in range(nodes.ndim)]
                coords = {
                    dim: np.array(model.coords.get(dim) or range(n)) for dim, n in zip(dims, nodes.shape, strict=True)
                }
                self.reported[name] = xr.DataArray(nodes, coords, dims)

    def variables(self, vector: np.ndarray, chains: int) -> dict[str, xr.DataArray]:
        """The draws of the hyperparameters."""
        evaluate, variables = Evaluator(vector, at_zero(None)), {}
        for name, nodes in self.reported.items():
            draws = [np.broadcast_to(value, vector.shape[1]) for value in evaluate(map(as_node, nodes.to_numpy().flat))]
            values = np.transpose(draws).reshape(chains, -1, *nodes.shape)
            variables[name] = xr.DataArray(values, nodes.coords, ("chain", "draw", *nodes.dims))
        return variables


def _numbers(tensor: Any) -> np.ndarray:
    return followed(rewrite_pregrad([pt.as_tensor(tensor)]), {})[0]


def _value_shape(variable: Any, model: pm.Model) -> tuple[int, ...]:
    transform = model.rvs_to_transforms[variable]
    value = variable if transform is None else transform.forward(variable, *variable.owner.inputs)
    return tuple(value.shape.eval(mode=THROUGH_NUMPY))


def _bounds(variable: Any, model: pm.Model) -> tuple[Any, Any] | None:
    """What its transform keeps a variable within, if that is all that it does."""
    transform = model.rvs_to_transforms[variable]
    if isinstance(transform, IntervalTransform):
        try:
            ends = zip(transform.args_fn(*variable.owner.inputs), _UNBOUNDED, strict=True)
            lower, upper = (default if end is None else _numbers(end) for end, default in ends)
        except Untraceable:  # they are random themselves
            return None
        return lower, upper
    kinds = {type(None): _UNBOUNDED, type(transforms.log): (0, np.inf), type(transforms.logodds): (0, 1)}
    return kinds.get(type(transform))
