"""Lets the sampler move in what the data identifies about a latent term: its effect per sd, and the reduced form.

docs/mathematics.md derives it. `kernels` applies the couplings, in order, to the bounded parameters.
"""

from collections.abc import Iterator

import numpy as np

from latentmundlak.design.columns import Term
from latentmundlak.design.records import Linear, Variable
from latentmundlak.formula.calls import Special
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.sampling.kernels import PER_SD
from latentmundlak.sampling.priors import PriorLayout

# A coupling: the position that changes, the position that drives it, a third position or PER_SD, and two constants.
type Coupling = tuple[int, int, int, float, float]

# Below this share of its plug-in's sd, a latent value's sd leaves the effect to its default prior.
_PRIOR_TAKES_OVER = 0.05


def couplings_of(table: ParameterTable, layout: PriorLayout) -> np.ndarray:
    is_open = np.isnan(layout.fixed) & np.isinf(layout.lower) & np.isinf(layout.upper) & ~layout.follows
    found = [
        coupling
        for variable, name, linear in table.design.linear_predictors()
        if name == variable.parent and not variable.coding.coefficient_levels
        for term in linear.slopes
        for coupling in _of_term(table, linear, term)
        if is_open[coupling[0]]
    ]
    # An effect must be on its own scale before it shifts any other parameter.
    return np.array(sorted(found, key=lambda coupling: coupling[2] != PER_SD), dtype=float).reshape(-1, 5)


def _of_term(table: ParameterTable, linear: Linear, term: Term) -> Iterator[Coupling]:
    special = term.special
    if special is None or not term.factors or term.width != 1 or special.kind not in ("latent", "me", "mi"):
        return
    latent = table.design.variables[special.variable]
    submodel, spread = latent.predictors[latent.parent], _spread_of(table, latent, special)
    if spread is None or special.scale != "link" or not isinstance(submodel, Linear):
        return
    coefficient = table.by_slot[linear.prefix + term.name]
    effect, typical_sd = coefficient.positions.item(), float(term.plug_in.std())
    tightness = np.max(coefficient.typical.args["sigma"] / coefficient.prior.args.get("sigma", np.inf))
    floor = _PRIOR_TAKES_OVER * typical_sd * max(float(tightness), 1)
    yield effect, spread, PER_SD, float(np.hypot(typical_sd, floor)), floor
    centre = dict(table.centring(linear)).get(coefficient, np.zeros(1)).item()
    for shared in submodel.terms:
        own = table.by_slot.get(linear.prefix + shared.name)
        if (
            own is None
            or shared.factors
            or own.positions.size != shared.width
            or not _is_absorbed(table, shared, special)
        ):
            continue
        theirs = table.by_slot[submodel.prefix + shared.name].positions
        for absorbing, absorbed in zip(own.positions.flat, theirs.flat, strict=True):
            yield absorbing, effect, absorbed, 1.0, -centre if shared.kind == "intercept" else 0.0
    for deviation in (other for other in linear.slopes if other.special and other.width == 1):
        within = deviation.special
        if (
            within.kind == "within"
            and within.latent
            and (within.variable, within.group) == (latent.name, special.group)
        ):
            slope = table.by_slot[linear.prefix + deviation.name].positions.item()
            yield effect, slope, slope, 0.0, -1.0


def _spread_of(table: ParameterTable, latent: Variable, special: Special) -> int | None:
    """The position of the sd of the latent value, unless exact measurements settle that."""
    if special.kind != "latent":
        is_noisy = latent.measurements(table.design.sample).measurement_se is not None and latent.coding.is_gaussian
        sd = table.by_slot.get(f"{latent.prefix}sigma") if is_noisy else None
    else:
        intercepts = (
            record.hyperparameters.get("sigma")
            for effect, record in table.effects.items()
            if record.slot.variable is latent
            and record.slot.parameter == latent.parent
            and effect.term.kind == "intercept"
            and effect.group == special.group
        )
        sd = next(intercepts, None)
    return None if sd is None else sd.positions.item()


def _is_absorbed(table: ParameterTable, term: Term, special: Special) -> bool:
    """Whether this term of the sub-model is part of the latent value."""
    if special.kind != "latent" or term.kind == "intercept":
        return True
    rows = table.design.variables[special.variable].measurements(table.design.sample).rows
    return not table.design.sample.grouping(special.group).varies(term.plug_in, rows.selected).any()
