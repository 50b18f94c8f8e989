"""Lets the sampler move in what the data identifies about a latent term: its effect per sd, and the reduced form.

docs/mathematics.md derives it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from latentmundlak.design.columns import Term
from latentmundlak.design.records import Linear, Variable
from latentmundlak.formula.calls import Special
from latentmundlak.graph.expression import ZERO, Node, log, parameter, sqrt, square
from latentmundlak.graph.parameters import Parameter, ParameterTable
from latentmundlak.sampling.priors import PriorLayout

# Below this share of its plug-in's sd, a latent value's sd leaves the effect to its default prior.
_PRIOR_TAKES_OVER = 0.05
PER_SD = -1


class Coupling(NamedTuple):
    """Between positions in the parameter vector: moved -= driver * (weight * third + offset).

    If `third` is PER_SD: moved *= weight / hypot(driver, offset).
    """

    moved: int
    driver: int
    third: int
    weight: float
    offset: float


def couplings_of(table: ParameterTable, layout: PriorLayout) -> list[Coupling]:
    is_open = np.isnan(layout.fixed) & np.isinf(layout.lower) & np.isinf(layout.upper)
    return [
        coupling
        for variable, name, linear in table.design.linear_predictors()
        if name == variable.parent and not variable.coding.coefficient_levels
        for term in linear.slopes
        for coupling in _of_term(table, linear, term)
        if is_open[coupling.moved] and coupling.moved not in (coupling.driver, coupling.third)
    ]


def coupled(couplings: list[Coupling], values: dict[int, Node]) -> tuple[dict[int, Node], Node]:
    """`values`, which replace entries of the vector, after the couplings in turn; and their log Jacobian."""
    values, log_jacobian = dict(values), ZERO

    def at(position: int) -> Node:
        return values.setdefault(int(position), parameter(position))

    for moved, driver, third, weight, offset in couplings:
        if third == PER_SD:
            factor = weight / sqrt(square(at(driver)) + offset**2)
            values[moved], log_jacobian = at(moved) * factor, log_jacobian + log(factor)
        else:
            values[moved] = at(moved) - at(driver) * (weight * at(third) + offset)
    return {position: value for position, value in values.items() if value.op != "parameter"}, log_jacobian


def _of_term(table: ParameterTable, linear: Linear, term: Term) -> Iterator[Coupling]:
    special = term.special
    if special is None or special.kind not in ("latent", "me", "mi") or special.scale != "link" or term.width != 1:
        return
    latent, effect = table.design.variables[special.variable], table.by_slot[linear.prefix + term.name]
    submodel, sd, typical_sd = latent.predictors[latent.parent], _sd_of(table, latent, special), term.plug_in.std()
    if sd is None or not isinstance(submodel, Linear) or typical_sd == 0:
        return
    tightness = np.max(effect.slot.typical.args["sigma"] / effect.prior.args.get("sigma", np.inf), initial=1)
    position, floor = effect.positions.item(), _PRIOR_TAKES_OVER * typical_sd * tightness
    yield Coupling(position, sd.positions.item(), PER_SD, np.hypot(typical_sd, floor), floor)
    centre = dict(table.centring(linear)).get(effect, np.zeros(1)).item()
    for shared in submodel.terms:
        own = table.by_slot.get(linear.prefix + shared.name)
        if own and own.positions.size == shared.width and _is_part_of(special, shared, table):
            offset = -centre if shared.kind == "intercept" else 0.0
            pairs = zip(own.positions.flat, table.by_slot[submodel.prefix + shared.name].positions.flat, strict=True)
            yield from (Coupling(moved, position, third, 1.0, offset) for moved, third in pairs)
    # Beside a latent deviation the coefficient is the between effect: the contextual one plus that slope.
    for other in (other for other in linear.slopes if _is_deviation_from(special, other.special)):
        slope = table.by_slot[linear.prefix + other.name].positions.item()
        yield Coupling(position, slope, slope, 0.0, -1.0)


def _sd_of(table: ParameterTable, latent: Variable, special: Special) -> Parameter | None:
    """The sd of the latent value given its predictors, unless exact measurements settle it or it has two."""
    if special.kind != "latent":
        if any(linear.effects for _, linear in latent.linear_predictors()):
            return None
        is_noisy = latent.measurements(table.design.sample).measurement_se is not None and latent.coding.is_gaussian
        return table.by_slot.get(f"{latent.prefix}sigma") if is_noisy else None
    for effect, record in table.effects.items():
        is_own = record.slot.variable is latent and record.slot.parameter == latent.parent
        if is_own and effect.term.kind == "intercept" and effect.group == special.group:
            return record.hyperparameters.get("sigma")
    return None


def _is_part_of(special: Special, term: Term, table: ParameterTable) -> bool:
    """Whether an observed term of the sub-model enters the latent value."""
    if term.factors or special.kind != "latent" or special.group is None:
        return not term.factors
    rows = table.design.variables[special.variable].measurements(table.design.sample).rows
    return not table.design.sample.grouping(special.group).varies(term.plug_in, rows.selected).any()


def _is_deviation_from(mean: Special, other: Special | None) -> bool:
    return other is not None and other.latent and (other.variable, other.group) == (mean.variable, mean.group)
