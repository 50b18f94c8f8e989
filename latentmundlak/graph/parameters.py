"""The model's named parameters, laid out in one vector."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from bambi import Prior

from latentmundlak.design.columns import Term
from latentmundlak.design.records import Block, Design, GroupTerm, Linear, Variable
from latentmundlak.formula.calls import specials
from latentmundlak.priors.kinds import Constant
from latentmundlak.priors.slots import Slot

FACTOR = "__factor_dim"


@dataclass
class Naming:
    """The user's choices of names and of parameterisation. Neither changes the posterior."""

    aliases: dict[str, str] = field(default_factory=dict)
    hyper_aliases: dict[str, dict[str, str]] = field(default_factory=dict)  # by predictor prefix
    noncentered: bool | dict[str, bool] = True

    def of(self, name: str) -> str:
        # A DataTree reads a slash as a path.
        return self.aliases.get(name, name).replace("/", "\N{DIVISION SLASH}")

    def is_noncentered(self, slot: Slot) -> bool:
        assert slot.variable is not None
        if slot.prior.noncentered is not None:
            return bool(slot.prior.noncentered)
        if isinstance(self.noncentered, dict):
            return self.noncentered.get(slot.variable.prefix + slot.parameter, True)
        return self.noncentered


@dataclass(eq=False)
class Parameter:
    name: str
    dims: tuple[str, ...]
    positions: np.ndarray  # in the parameter vector, with one axis per dim
    prior: Prior
    typical: Prior | None
    slot: Slot
    is_reported: bool = True
    is_scale: bool = False  # a group or residual sd

    @property
    def shape(self) -> tuple[int, ...]:
        return self.positions.shape


@dataclass(eq=False)
class GroupEffects:
    """A group term's effects. Normal ones have a mean and an sd; others follow `slot.prior` as it stands."""

    name: str
    dims: tuple[str, ...]  # the factor first
    slot: Slot
    hyperparameters: dict[str, Parameter]
    is_normal: bool


class ParameterTable:
    def __init__(self, design: Design, slots: dict[str, Slot], naming: Naming) -> None:
        self.design, self.slots, self.naming = design, slots, naming
        self.size = 0
        self.parameters: list[Parameter] = []
        self.by_slot: dict[str, Parameter] = {}
        self.effects: dict[GroupTerm, GroupEffects] = {}
        self._coords: dict[str, Any] = {}
        self._factors: dict[str, tuple[str, ...]] = {}
        for slot in slots.values():
            self._add_slot(slot)

    def coordinate(self, dim: str) -> Any:
        if dim in self._factors:
            return self.design.sample.grouping(self._factors[dim]).labels
        return self._coords[dim]

    def dims(self) -> list[str]:
        return [*self._coords, *self._factors]

    def own_names(self) -> set[str]:
        """All that can take an alias."""
        design, slots = self.design, self.slots
        names = {*slots, *design.outcome.family_parameters, design.outcome.name}
        names |= {name for block in design.blocks for name in block.pair_names()}
        for variable in design.variables.values():
            names |= {variable.true_name, *map(variable.mean_name, variable.spec.mean_groups)}
        return names | {f"{name}_{key}" for name, slot in slots.items() if slot.effect for key in slot.prior.args}

    def factor_dim(self, group: tuple[str, ...], stem: str | None = None) -> str:
        dim = (stem or ":".join(group)).replace("/", "_") + FACTOR
        self._factors[dim] = group
        return dim

    def level_dim(self, variable: Variable, is_reduced: bool = False) -> str:
        """The dim of a categorical or multivariate response's levels."""
        levels = variable.coding.levels
        assert levels is not None
        is_reduced = is_reduced and variable.coding.shape != "multivariate"
        dim = self.naming.of(variable.name) + ("_reduced_dim" if is_reduced else "_dim")
        self._coords[dim] = [str(level) for level in levels[is_reduced:]]
        return dim

    def _dim(self, name: str, levels: list[Any], fallback: str) -> str:
        dim = name if list(self._coords.get(name, levels)) == list(levels) else fallback
        self._coords[dim] = levels
        return dim

    def _add(
        self, name: str, dims: tuple[str, ...], prior: Prior, typical: Any, slot: Slot, **flags: bool
    ) -> Parameter:
        shape = tuple(len(self._coords[dim]) for dim in dims)
        positions = self.size + np.arange(math.prod(shape)).reshape(shape)
        self.size += positions.size
        self.parameters.append(Parameter(name, dims, positions, prior, typical, slot, **flags))
        return self.parameters[-1]

    def _add_slot(self, slot: Slot) -> None:
        name, variable = self.naming.of(slot.name), slot.variable
        if slot.block is not None:
            self.by_slot[slot.name] = self._add_partial_correlations(slot, slot.block)
            return
        assert variable is not None
        if slot.kind == "scalar":
            dims: tuple[str, ...] = ()
            if entries := variable.coding.entries_of(slot.parameter):
                dims = (self._dim(f"{name}_dim", entries, f"{name}__dim"),)
            is_number = not isinstance(slot.prior, Prior)
            prior = Constant(slot.prior) if is_number else slot.prior
            flags = {"is_reported": not is_number, "is_scale": slot.parameter == "sigma"}
            self.by_slot[slot.name] = self._add(name, dims, prior, slot.typical, slot, **flags)
            return
        assert slot.term is not None
        by_level = (self.level_dim(variable, True),) if variable.coefficient_levels(slot.parameter) else ()
        if slot.effect is not None:
            self._add_group_term(slot, slot.effect, by_level)
        elif slot.kind != "hsgp":
            own = (self._dim(f"{name}_dim", slot.term.levels, f"{name}__dim"),) if slot.term.levels else ()
            self.by_slot[slot.name] = self._add(name, own + by_level, slot.prior, slot.typical, slot)

    def _add_group_term(self, slot: Slot, effect: GroupTerm, by_level: tuple[str, ...]) -> None:
        assert slot.linear is not None
        name, prior, is_aliased = self.naming.of(slot.name), slot.prior, slot.name in self.naming.aliases
        stem = name if is_aliased else self.naming.of(slot.linear.prefix + effect.effect_name)
        own = (self._dim(f"{stem}__expr_dim", effect.term.levels, f"{name}__expr_dim"),) if effect.term.levels else ()
        is_normal = prior.name == "Normal" and prior.dist is None and set(prior.args) in ({"sigma"}, {"mu", "sigma"})
        hyperparameters = {}
        for key, value in prior.args.items():
            if isinstance(value, Prior) or (is_normal and (key == "sigma" or np.any(value))):
                label = f"{name}_{self.naming.hyper_aliases.get(slot.linear.prefix, {}).get(key, key)}"
                label = self.naming.of(label)
                is_random = isinstance(value, Prior)
                typical = slot.typical.args["sigma"] if key == "sigma" else None
                flags = {"is_reported": is_random, "is_scale": key == "sigma"}
                hyperprior = value if is_random else Prior("Constant", value=value)
                hyperparameters[key] = self._add(label, own + by_level, hyperprior, typical, slot, **flags)
        factor = self.factor_dim(effect.group, name if is_aliased else None)
        self.effects[effect] = GroupEffects(name, (factor, *own, *by_level), slot, hyperparameters, is_normal)

    def _add_partial_correlations(self, slot: Slot, block: Block) -> Parameter:
        """Under an LKJ prior, the partial correlations of a C-vine are independent Betas on (-1, 1)."""
        size, layers = len(block.members), np.array([earlier for _, earlier in block.pairs()])
        if isinstance(slot.prior, Constant):
            value = slot.prior.args["value"]
            prior = Prior("Constant", value=(1 + value / (1 + layers * value)) / 2)
        else:
            shape = slot.prior.args["eta"] + (size - 2 - layers) / 2
            prior = Prior("Beta", alpha=shape, beta=shape)
        name = f"{self.naming.of(slot.name)}_partial"
        dim = self._dim(f"{name}_dim", list(range(len(layers))), name)
        return self._add(name, (dim,), prior, None, slot, is_reported=False)

    def _anchor(self, linear: Linear) -> Parameter | None:
        """The intercept, or the ordinal thresholds that take its place."""
        if linear.intercept is not None:
            return self.by_slot[f"{linear.prefix}Intercept"]
        variable = next(variable for variable, _, own in self.design.linear_predictors() if own is linear)
        has_thresholds = variable.coding.is_ordinal and variable.predictors[variable.parent] is linear
        thresholds = self.by_slot[f"{variable.prefix}threshold"] if has_thresholds else None
        return thresholds if thresholds and thresholds.slot.centres_predictors else None

    def centring(self, linear: Linear) -> list[tuple[Parameter, np.ndarray]]:
        """The slopes whose columns are centred while sampling, each with its columns' means."""
        anchor = self._anchor(linear) if linear.is_centred else None
        return [
            (self.by_slot[linear.prefix + term.name], term.means)
            for term in linear.slopes
            if self._stays_centred(linear, term)
            or (anchor and (anchor.slot.centres_latent or not _has_true_value(term)))
        ]

    def _stays_centred(self, linear: Linear, term: Term) -> bool:
        """The latent mean of an ordinal variable has no intercept to absorb a shift, so it is reported around zero."""
        variable = self.slots[linear.prefix + term.name].variable
        return term.stays_centred or bool(variable and variable.coding.is_ordinal and variable.spec.mean_groups)

    def intercept_shifts(self, vector: np.ndarray) -> list[tuple[Parameter, np.ndarray]]:
        """How far each sampled intercept lies above the reported one, which holds where the predictors are zero."""
        shifts = []
        for _, _, linear in self.design.linear_predictors():
            slopes = [
                (p, m) for p, m in self.centring(linear) if p.slot.term and not self._stays_centred(linear, p.slot.term)
            ]
            if slopes and (anchor := self._anchor(linear)):
                shape, sign = (anchor.shape, 1) if linear.intercept else ((), -1)
                positions = np.concatenate([p.positions.reshape(len(m), *shape) for p, m in slopes])
                shifts.append(
                    (anchor, sign * np.tensordot(np.concatenate([m for _, m in slopes]), vector[positions], 1))
                )
        return shifts

    def reported(self, vector: np.ndarray) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        """Each reported parameter's dims and draws, from a vector with the draws on its last axis."""
        vector = vector.copy()
        for intercept, shift in self.intercept_shifts(vector):
            vector[intercept.positions] -= shift
        return {p.name: (p.dims, vector[p.positions]) for p in self.parameters if p.is_reported}

    def vector(self, values: Mapping[str, np.ndarray], draws: int) -> np.ndarray:
        """The inverse of `reported`. Correlations come under their pairs' names."""
        vector = np.empty((self.size, draws))
        for parameter in self.parameters:
            block = parameter.slot.block
            if parameter.prior.name == "Constant":
                vector[parameter.positions] = np.broadcast_to(parameter.prior.args["value"], parameter.shape)[..., None]
            elif block is not None:
                vector[parameter.positions] = _partials(block, [values[self.naming.of(n)] for n in block.pair_names()])
            else:
                vector[parameter.positions] = values[parameter.name]
        for intercept, shift in self.intercept_shifts(vector):
            vector[intercept.positions] += shift
        return vector


def _has_true_value(term: Term) -> bool:
    return any(s.kind in ("me", "mi") for factor in term.factors for s in specials(factor.expression))


def _partials(block: Block, correlations: list[np.ndarray]) -> np.ndarray:
    matrix = np.tile(np.eye(len(block.members)), (len(correlations[0]), 1, 1))
    later, earlier = np.array(block.pairs()).T
    matrix[:, later, earlier] = matrix[:, earlier, later] = np.transpose(correlations)
    factor = np.linalg.cholesky(matrix)
    remaining = np.cumsum(np.square(factor)[..., ::-1], axis=-1)[..., ::-1]
    return np.transpose((1 + factor[:, later, earlier] / np.sqrt(remaining[:, later, earlier])) / 2)


def along_first_axis(prior: Prior, parameter: Parameter) -> Prior:
    """A prior with one argument per column of a term applies alike to each level of the response."""
    if len(parameter.shape) < 2:
        return prior
    result = copy.copy(prior)
    is_per_column = lambda value: isinstance(value, np.ndarray) and value.shape == parameter.shape[:1]  # noqa: E731
    result.args = {key: value[:, None] if is_per_column(value) else value for key, value in prior.args.items()}
    return result
