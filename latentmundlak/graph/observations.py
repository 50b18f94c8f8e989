"""What a model observes, and the quantities that it reports beside its parameters."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from latentmundlak.design.measured.limits import bounds_of, censored_range, support_of
from latentmundlak.design.measured.recording import EXACT
from latentmundlak.design.measured.responses import Measurements
from latentmundlak.design.records import Variable
from latentmundlak.design.stages import repeats_of
from latentmundlak.expression.nodes import (
    ZERO,
    Choice,
    Given,
    Node,
    Unit,
    add_all,
    data,
    indicator,
    leaves,
    sqrt,
    square,
)
from latentmundlak.formula.calls import GroupKey
from latentmundlak.graph import true_values
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.families import Parameters, normal_density
from latentmundlak.graph.pieces import Piece
from latentmundlak.graph.tails import Law, Limits, recorded_density, weights_node

OBS_DIM = "__obs__"
ROW_DIM = "__row__"  # not Bambi's __obs__, whose length changes with each prediction


@dataclass(frozen=True, eq=False)
class Observation:
    """One variable's likelihood."""

    variable: Variable
    unit: Unit
    is_counted: np.ndarray
    parameters: Parameters
    value: list[Node]
    density: Node  # per element; zero where it is not counted
    normal: list[Piece] = field(default_factory=list)  # the same density, if it is Gaussian; masks hold weights
    predictor: Node | None = None  # the one predictor of its mean, unless `normal` can be eliminated
    correction: Node = ZERO
    limits: Limits | None = None  # if it is censored or truncated


def observation_of(builder: Builder, variable: Variable) -> Observation:
    measured, unit, coding = builder.measurements(variable), builder.units.of(variable), variable.coding
    columns = measured.response.reshape(unit.size, -1).T
    value = [data(column, unit, is_value=True) for column in columns]
    if variable.series:
        return _of_series(builder, variable)
    if coding.is_gaussian:
        return _gaussian(builder, variable, value[0])
    is_counted, is_censored, correction = measured.observed, measured.is_censored, ZERO
    if builder.is_imputed(variable):
        is_counted, value[0] = measured.is_modelled, builder.true_value(variable)
        is_censored = np.zeros_like(is_censored)  # the true value is drawn within its range instead
        if not isinstance(value[0], Given):
            correction = builder.imputation(variable).correction
        if coding.is_discrete_choice:
            is_level = true_values.level_indicators(value[0], true_values.choice_values(builder, variable))
            value[0] = coding.level_codes(add_all(code * node for code, node in enumerate(is_level)))
    parameters, predictor = builder.likelihood_parameters(variable), builder.predictor(variable, variable.parent, 0)
    limits = _limits(variable, measured, is_counted, is_censored) if coding.recording.has_limits else None
    law = Law(coding, parameters, unit, tuple(value[1:]))
    density = recorded_density(law, predictor, value[0], is_counted, limits, _repeats(builder, variable))
    single = None if coding.coefficient_levels else predictor
    return Observation(variable, unit, is_counted, parameters, value, density, [], single, correction, limits)


def _repeats(builder: Builder, variable: Variable) -> np.ndarray:
    return repeats_of(builder.sample, builder.units.weights, variable, builder.measurements(variable).weights)


def _limits(variable: Variable, measured: Measurements, is_counted: np.ndarray, is_censored: np.ndarray) -> Limits:
    bounds, support = bounds_of(variable, measured, is_counted), support_of(variable.coding, measured.trials)
    censored = (censored_range(variable.coding, measured) & bounds).only(is_censored)
    status = np.where(is_censored, measured.column("status"), EXACT)
    return Limits(status, censored.open_at(support), bounds.open_at(support))


def _gaussian(builder: Builder, variable: Variable, value: Node) -> Observation:
    measured, unit = builder.measurements(variable), builder.units.of(variable)
    is_seen = indicator(measured.observed, unit) * weights_node(_repeats(builder, variable), unit)
    mean, sd = builder.normal_moments(variable)
    if measured.measurement_se is not None:
        sd = sqrt(true_values.measured_variance(sd, data(measured.measurement_se, unit)))
    pieces = [Piece(is_seen, mean, square(sd))]
    density = is_seen * normal_density(value, mean, square(sd))
    predictor = mean if leaves([density], Choice) else None
    return Observation(
        variable, unit, measured.observed, {"mu": mean, "sigma": sd}, [value], density, pieces, predictor
    )


def _of_series(builder: Builder, variable: Variable) -> Observation:
    """An unknown value has its equation like any other. If it was measured with error, it has that density too."""
    assert variable.series is not None
    chain, rows, measured = builder.chain(variable.series), builder.units.rows, builder.measurements(variable)
    is_unknown, repeats, value = chain.is_unknown[variable], _repeats(builder, variable), builder.true_value(variable)
    weights = np.where(is_unknown, 1, measured.observed * repeats)
    pieces = [
        Piece(_weighted(weights[stretch.rows], stretch.unit), mean, variance, own, stretch.unit)
        for stretch, own, mean, variance in builder.dynamics(variable.series).conditionals(variable)
    ]
    mean, sd = builder.normal_moments(variable)
    equation = normal_density(value, mean, square(sd))
    density, correction = _weighted(weights * ~is_unknown, rows) * equation, indicator(is_unknown, rows) * equation
    centres, scale = chain.placing(variable)
    if not isinstance(value, Given):
        pieces += chain.flattening(variable)
        correction -= indicator(is_unknown, rows) * normal_density(value, data(centres, rows), square(scale))
    if measured.measurement_se is not None:
        is_noisy, seen = measured.observed & is_unknown, data(centres, rows, is_value=True)
        variance = data(np.where(is_noisy, np.square(measured.measurement_se), 1), rows)
        pieces.append(Piece(_weighted(is_noisy * repeats, rows), value, variance, seen))
        density += pieces[-1].mask * normal_density(seen, value, variance)
    predictor = mean if leaves([density], Choice) else None
    parameters: Parameters = {"mu": mean, "sigma": sd}
    return Observation(variable, rows, measured.observed, parameters, [value], density, pieces, predictor, correction)


def _weighted(weights: np.ndarray, unit: Unit) -> Node:
    return indicator(weights > 0, unit) * weights_node(np.where(weights > 0, weights, 1), unit)


@dataclass(frozen=True, eq=False)
class Output:
    """A reported variable. `nodes` has one expression per entry of its dims other than the unit's."""

    name: str
    dims: tuple[str, ...]  # the unit's first
    unit: Unit | None
    nodes: dict[tuple[int, ...], Node]
    group: GroupKey | None = None
    is_offset: bool = False


def outputs_of(builder: Builder) -> list[Output]:
    """Correlations, group effects and latent values. Call it once the observations are built."""
    table, naming, outputs = builder.table, builder.table.naming, []
    for block in builder.design.blocks:
        rows = builder.cholesky(block)
        for name, (later, earlier) in zip(block.pair_names(), block.pairs(), strict=True):
            correlation = add_all(a * b for a, b in zip(rows[later], rows[earlier], strict=False))
            outputs.append(Output(naming.of(name), (), None, {(): correlation}))
    for term, record in table.effects.items():
        assert record.slot.variable is not None
        levels = record.slot.variable.coefficient_levels(record.slot.parameter) or [""]
        pairs = itertools.product(range(term.term.width), range(len(levels)))
        elements = {builder.index_of(term, element): element for element in pairs}
        unit, effects = builder.units.group(term.group), {i: builder.group_effect(term, e) for i, e in elements.items()}
        outputs.append(Output(record.name, record.dims, unit, effects, term.group))
        if all(not isinstance(node, Given) for node in effects.values()) and naming.is_noncentered(record.slot):
            offsets = {index: builder.standardised_effect(term, element) for index, element in elements.items()}
            outputs.append(Output(f"{record.name}_offset", record.dims, unit, offsets, term.group, is_offset=True))

    def add(name: str, group: GroupKey | None, node: Node) -> None:
        dim, unit = (
            (ROW_DIM, builder.units.rows) if group is None else (table.factor_dim(group), builder.units.group(group))
        )
        outputs.append(Output(naming.of(name), (dim,), unit, {(): node}, group))

    for variable in builder.design.variables.values():
        spec = variable.spec
        for group in spec.centred_groups:
            add(variable.mean_name(group), group, builder.latent_mean(variable, group, "link"))
        if spec.has_true_value or builder.is_imputed(variable):
            add(variable.true_name, spec.unit, builder.true_value(variable))
    for name, node in builder.lagged.items():
        add(name, None, node)
    return outputs
