"""A model's expressions as a PyMC model."""

import math
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from bambi import Prior
from pymc.distributions.transforms import Interval, ordered

from latentmundlak.collapse.density import general, summed_over_choices
from latentmundlak.compat import adapter
from latentmundlak.expression.nodes import (
    ZERO,
    Choice,
    Data,
    Dot,
    Given,
    ParameterEntry,
    StandardNormal,
    Unknown,
    leaves,
    values_of,
)
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.families import Distribution
from latentmundlak.graph.observations import OBS_DIM, ROW_DIM, Observation, Output
from latentmundlak.graph.parameters import GroupEffects, Parameter, ParameterTable, along_first_axis
from latentmundlak.priors.kinds import Bounded, PerLevel, support
from latentmundlak.sampling.general.recorded_variable import RecordedVariable
from latentmundlak.sampling.general.symbolic import Tensor, Translator


def entry_names(name: str, prior: Prior) -> list[str]:
    """The variables that a vector is stacked from, if its entries have priors of their own."""
    return [f"{name}_{index}_entry" for index in range(len(prior.parts))] if isinstance(prior, PerLevel) else []


def random_variable(
    name: str, prior: Prior, dims: tuple[str, ...], hyper_dims: tuple[str, ...] = (), **known: Tensor
) -> Tensor:
    """A variable of the model in context. `known` holds the hyperparameters that exist already."""
    model, dims_argument = pm.modelcontext(None), dims or None
    shape = tuple(len(model.coords[dim]) for dim in dims)
    if prior.name == "Constant":
        return pm.Deterministic(
            name, pt.constant(np.broadcast_to(prior.args["value"], shape).copy()), dims=dims_argument
        )
    if isinstance(prior, PerLevel):
        entries = zip(entry_names(name, prior), prior.parts, strict=True)
        parts = [random_variable(entry, part, dims[1:]) for entry, part in entries]
        return pm.Deterministic(name, pt.stack(parts), dims=dims_argument)
    arguments = {
        key: random_variable(f"{name}_{key}", value, hyper_dims, hyper_dims) if isinstance(value, Prior) else value
        for key, value in prior.args.items()
        if key not in known
    } | known
    distribution = adapter.distribution_of(prior)
    options = {key: arguments.pop(key) for key in ("transform", "initval") if key in arguments}
    is_flat = isinstance(prior, Bounded) and prior.name in ("Flat", "HalfFlat")
    is_tied = options.get("transform") is ordered and not any(np.ndim(value) for value in prior.args.values())
    if is_flat or is_tied:
        options.setdefault("initval", _increasing(*support(prior), shape))
    if not isinstance(prior, Bounded):
        return distribution(name, dims=dims_argument, **arguments, **options)
    lower, upper = (bound if np.isfinite(bound) else None for bound in prior.bounds)
    if is_flat:
        return pm.Flat(name, dims=dims_argument, default_transform=Interval(lower, upper), **options)
    return pm.Truncated(name, distribution.dist(**arguments), lower=lower, upper=upper, dims=dims_argument, **options)


def _increasing(lower: float, upper: float, shape: tuple[int, ...]) -> np.ndarray:
    """A starting point inside the bounds, for priors whose own would be outside them or not in order."""
    lower = lower if np.isfinite(lower) else min(upper - 2, -1)
    upper = upper if np.isfinite(upper) else max(lower + 2, 1)
    return np.linspace(lower, upper, math.prod(shape) + 2)[1:-1].reshape(shape)


class ModelTranslator(Translator):
    """Declares the parameters in the model in context, and its other unknowns as expressions ask for them."""

    def __init__(self, builder: Builder, hsgp_terms: dict[str, Any], groups_offsets: bool) -> None:
        super().__init__()
        self.builder, self.table, self.hsgp_terms = builder, builder.table, hsgp_terms
        self.offsets = builder.offsets if groups_offsets else {}
        self.model = pm.modelcontext(None)
        self.normals: dict[StandardNormal, str] = {}
        self.model.add_coords({OBS_DIM: np.arange(builder.sample.size)})
        self.model.add_coords({dim: self.table.coordinate(dim) for dim in self.table.dims()})
        in_bambi_order = sorted(self.table.parameters, key=lambda parameter: parameter.slot.kind != "scalar")
        self.variables = {parameter: self._declare(parameter) for parameter in in_bambi_order}
        sizes = [parameter.positions.size for parameter in self.table.parameters]
        self.owners: np.ndarray = np.repeat(np.arange(len(sizes)), sizes)

    def _declare(self, parameter: Parameter) -> Tensor:
        if parameter.prior.name == "Constant" and not parameter.is_reported:
            return pt.constant(np.broadcast_to(parameter.prior.args["value"], parameter.shape).copy())
        return random_variable(
            parameter.name, along_first_axis(parameter.prior, parameter), parameter.dims, parameter.dims
        )

    def parameters(self, node: ParameterEntry | Dot) -> Tensor:
        positions = np.atleast_1d(node.positions if isinstance(node, Dot) else node.position)
        pieces = []
        for run in np.split(positions, np.flatnonzero(np.diff(self.owners[positions])) + 1) if len(positions) else ():
            parameter = self.table.parameters[self.owners[run[0]]]
            values, places = self.variables[parameter], run - parameter.positions.flat[0]
            if isinstance(node, ParameterEntry):
                return values.ravel()[places[0]] if parameter.dims else values
            pieces.append(
                values.ravel() if np.array_equal(run, parameter.positions.ravel()) else values.ravel()[places]
            )
        return pt.concatenate(pieces) if pieces else pt.zeros(0)

    def unknown(self, node: Unknown) -> Tensor:
        if isinstance(node, Given):
            name = node.name
            return (self.model[name] if name in self.model.named_vars else self._given(name))[
                (slice(None), *node.element)
            ]
        if node in self.offsets:
            record, index = self.offsets[node]
            name = f"{record.name}_offset"
            values = self.model[name] if name in self.model.named_vars else pm.Normal(name, 0, 1, dims=record.dims)
            return values[(slice(None), *index)]
        assert isinstance(node, StandardNormal) and node.unit is not None
        name = self.normals[node] = self.table.naming.of(f"{node.name}_offset")
        if node.active is None:
            return pm.Normal(name, 0, 1, shape=node.unit.size)
        places = np.flatnonzero(node.active)
        return pt.zeros(node.unit.size)[places].set(pm.Normal(name, 0, 1, shape=len(places)))

    def _given(self, name: str) -> Tensor:
        if name in self.hsgp_terms:
            slot = next(slot for key, slot in self.table.slots.items() if self.table.naming.of(key) == name)
            assert slot.variable is not None
            has_levels = slot.variable.coefficient_levels(slot.parameter)
            dims = (self.table.level_dim(slot.variable, is_reduced=True),) if has_levels else ()
            self.model.add_coords({dim: self.table.coordinate(dim) for dim in dims})
            return adapter.build_hsgp(self.hsgp_terms[name], dims)
        record: GroupEffects = next(record for record in self.table.effects.values() if record.name == name)
        known = {key: self.variables[parameter] for key, parameter in record.hyperparameters.items()}
        return random_variable(name, record.slot.prior, record.dims, **known)


def hsgp_terms_of(table: ParameterTable) -> dict[str, Any]:
    """Bambi's record of each Gaussian process, by its reported name."""
    return {
        table.naming.of(name): adapter.hsgp_term(
            slot.term.source, slot.prior, slot.linear.prefix, table.naming.aliases.get(name)
        )
        for name, slot in table.slots.items()
        if slot.kind == "hsgp" and slot.term and slot.linear
    }


def add_general(translate: ModelTranslator, observations: list[Observation], outputs: list[Output]) -> None:
    """Every variable, with every latent value sampled."""
    for output in outputs:
        is_declared = output.is_offset or all(isinstance(node, Given) for node in output.nodes.values())
        if not is_declared and not leaves(output.nodes.values(), Choice):
            _add_output(translate, output)
    enumerated = [o for o in observations if leaves([o.density], Choice)]
    for observation in observations:
        if observation not in enumerated:
            _add_observation(translate, observation)
    for part in summed_over_choices(general(enumerated).parts):
        pm.Potential(f"discrete_gaps_{len(translate.model.potentials)}", translate.filled(part.node, part.unit).sum())


def _add_output(translate: ModelTranslator, output: Output) -> None:
    if ROW_DIM in output.dims and ROW_DIM not in translate.model.coords:
        translate.model.add_coords({ROW_DIM: np.arange(translate.builder.sample.size)})
    tensors = [
        translate(node) if output.unit is None else translate.filled(node, output.unit)
        for node in output.nodes.values()
    ]
    shape = tuple(len(translate.model.coords[dim]) for dim in output.dims)
    joined = tensors[0] if len(output.dims) < 2 else pt.stack(tensors, axis=-1).reshape(shape)
    variable = pm.Deterministic(output.name, joined, dims=output.dims or None)
    for index, node in output.nodes.items():
        if node.unit is output.unit and node.args:
            translate.tensors[node] = variable[(slice(None), *index)] if index else variable


def _add_family_parameters(translate: ModelTranslator, observation: Observation) -> None:
    variable, table = observation.variable, translate.table
    for name in (name for name in variable.family_parameters if name in variable.predictors):
        found = translate.builder.family_parameter(variable, name)
        nodes = found if isinstance(found, list) else [found]
        dims = (OBS_DIM, table.level_dim(variable)) if isinstance(found, list) else (OBS_DIM,)
        translate.model.add_coords({dim: table.coordinate(dim) for dim in dims if dim not in translate.model.coords})
        output = Output(
            table.naming.of(name), dims, observation.unit, {(i,) * (len(dims) - 1): n for i, n in enumerate(nodes)}
        )
        _add_output(translate, output)


def _add_observation(translate: ModelTranslator, observation: Observation) -> None:
    variable, unit, table = observation.variable, observation.unit, translate.table
    is_response = variable.spec.is_outcome or not variable.spec.is_latent
    name = table.naming.of(variable.name) + ("" if variable.spec.is_outcome else "_observed")
    if variable.spec.is_outcome:
        _add_family_parameters(translate, observation)
    if any(not isinstance(node, Data) for node in observation.value) or observation.correction is not ZERO:
        pm.Potential(name, translate.filled(observation.density + observation.correction, unit).sum())
        return
    is_whole, rows = observation.is_counted.all(), np.flatnonzero(observation.is_counted)
    distribution, args = Distribution.of(variable.coding, observation.parameters, [])
    tensors = [translate.on(node, unit) for node in (observation.predictor or ZERO, *args)]
    predictor, *tensors = [tensor if is_whole or not tensor.ndim else tensor[rows] for tensor in tensors]
    parameters, _ = distribution.split(tensors)
    value = [values_of(node)[rows] for node in observation.value]
    kind, arguments, observed = distribution.arguments(parameters, value)
    dims: tuple[str, ...] | None = (OBS_DIM,) if is_whole and is_response and np.ndim(observed) == 1 else None
    if is_whole and variable.coding.shape in ("multinomial", "multivariate"):
        dims = (OBS_DIM, table.level_dim(variable))
    elif is_whole and np.ndim(observed) == 2:
        dims = (OBS_DIM, f"{name}_extra_dim_0")
        translate.model.add_coords({dims[1]: np.arange(observed.shape[1])})
    if not (variable.coding.recording.roles or variable.coding.has_own_density):
        kind(name, **arguments, observed=observed, dims=dims)
        return
    limits, weights = observation.limits and observation.limits[rows], translate.builder.measurements(variable).weights
    RecordedVariable(distribution, value, limits, weights[rows]).add(name, tensors, predictor, observed, dims)
