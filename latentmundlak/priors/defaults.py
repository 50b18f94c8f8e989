"""Default priors: Bambi's for its own formulas, and the same scaling on centred columns for the others."""

import math
from typing import Any

import numpy as np
from bambi import Prior

from latentmundlak import adapter
from latentmundlak.design.records import Design, Variable
from latentmundlak.errors import ModelError
from latentmundlak.priors.kinds import lkj
from latentmundlak.priors.slots import Slot

# Prior sd of a latent term's effect per sd of the term, on the logit or probit scale. Bambi's 1 would pull a
# strong contextual effect towards zero; this is its 2.5 times the sd of the logistic distribution, rounded up.
LATENT_LOGIT_SCALE = 5.0

_BAMBI_KINDS = {"intercept": "intercept", "slope": "common", "group": "group_specific"}

# The families whose response has units that Bambi's priors ignore, and the power of those units in other parameters.
_UNSCALED_FAMILIES: dict[str | None, dict[str, int]] = {
    **{name: {} for name in ("gamma", "hurdle_gamma", "lognormal", "hurdle_lognormal", "exponential", "weibull")},
    "laplace": {"b": 1},
    "asymmetriclaplace": {"b": -1},
    "exgaussian": {"sigma": 1, "nu": 1},
    "wald": {"lam": 1},
}


def fill_defaults(design: Design, slots: dict[str, Slot], auto_scale: bool) -> None:
    """Give every slot its typical prior, and make that the prior wherever the user gave none."""
    for variable in design.variables.values():
        own = [slot for slot in slots.values() if slot.variable is variable]
        for slot in own:
            if slot.kind in _BAMBI_KINDS:
                slot.typical = adapter.default_prior(_BAMBI_KINDS[slot.kind])
        scalars = _scale_mean(design, variable, [s for s in own if s.parameter == variable.parent and s.typical])
        for slot in own:
            if slot.kind == "scalar":
                slot.typical = scalars.get(slot.parameter)
            elif slot.typical and slot.parameter != variable.parent and not design.is_plain:
                _scale_other(design, slot)
        if variable.coding.builtin in _UNSCALED_FAMILIES and not design.is_plain:
            _move_to_response_units(design, variable, own)
    for slot in slots.values():
        if slot.kind == "correlation":
            slot.typical = lkj(1)
        if slot.is_default:
            slot.prior = _default(slot, auto_scale)


def _default(slot: Slot, auto_scale: bool) -> Any:
    if slot.variable is None or slot.kind == "hsgp":
        return slot.typical
    if slot.kind == "scalar":
        prior = slot.typical if auto_scale else slot.variable.coding.family.default_priors.get(slot.parameter)
        if prior is None:
            raise ModelError(f"The component '{slot.name}' needs a prior.")
        return prior
    is_nonlinear = slot.parameter not in slot.variable.family_parameters
    # Nothing in the data tells the units of a non-linear parameter, so its coefficients are flat, as in brms.
    if not auto_scale or (is_nonlinear and slot.kind != "group"):
        return adapter.default_prior(f"{_BAMBI_KINDS[slot.kind]}_flat")
    return slot.typical


def _response(design: Design, variable: Variable) -> np.ndarray:
    measured = variable.measurements(design.sample)
    # Bambi takes the mean and sd of a censored or weighted response's whole matrix.
    is_whole = design.is_plain and np.isfinite(measured.values).all()
    values = measured.values if is_whole else measured.primary
    return values if measured.observed.all() else values[measured.observed]


def _scale_mean(design: Design, variable: Variable, slots: list[Slot]) -> dict[str, Prior]:
    def scaled(slot: Slot) -> adapter.ScaledTerm:
        assert slot.term is not None and slot.linear is not None
        columns = slot.term.plug_in
        is_centred = not design.is_plain and slot.linear.is_centred
        # Bambi widens the intercept's prior by each default slope's sd times its column's mean.
        if slot.kind == "slope" and (is_centred or not slot.is_default):
            columns = columns - slot.term.means
        return adapter.ScaledTerm(slot.name, columns, slot.term.kind, slot.term.component_kinds, slot.typical)

    family = variable.coding.family
    common = [scaled(slot) for slot in slots if slot.kind != "group"]
    group = [scaled(slot) for slot in slots if slot.kind == "group"]
    with np.errstate(divide="ignore", invalid="ignore"):
        scalars = adapter.scale_priors(family, _response(design, variable), common, group)
    is_logit = variable.coding.shape != "scalar" and family.link[variable.parent].name in ("logit", "probit")
    for slot in slots:
        assert slot.term is not None
        if slot.kind == "slope" and slot.term.factors and is_logit:
            slot.typical.update(sigma=LATENT_LOGIT_SCALE / slot.term.plug_in.std(axis=0))
        _replace_infinite_scales(slot.typical.args["sigma"] if slot.kind == "group" else slot.typical)
    return scalars


def _move_to_response_units(design: Design, variable: Variable, slots: list[Slot]) -> None:
    values, name = _response(design, variable), str(variable.coding.builtin)
    link = variable.coding.family.link[variable.parent]
    values = values[values > 0] if name.endswith(("gamma", "lognormal")) else values
    if not len(values) or (link.name != "identity" and values.mean() <= 0):
        return
    if name.endswith("lognormal"):
        centre, unit = np.log(values).mean(), 1.0
    else:
        centre = link.link(np.array([values.mean()]))[0]
        unit = {"identity": values.std(), "inverse": centre, "inverse_squared": centre}.get(link.name, 1.0)
    for slot in (slot for slot in slots if slot.typical):
        prior = slot.typical.args["sigma"] if slot.kind == "group" else slot.typical
        if slot.parameter == variable.parent:
            prior.update(sigma=unit * prior.args["sigma"], **({"mu": centre} if slot.kind == "intercept" else {}))
        elif power := _UNSCALED_FAMILIES[name].get(slot.parameter):
            if slot.kind == "scalar":
                prior.update(**{key: value * values.std() ** power for key, value in prior.args.items()})
            elif slot.kind == "intercept":
                prior.update(mu=power * math.log(values.std()))


def _replace_infinite_scales(prior: Prior) -> None:
    """A combination of levels that never occurs has a column without spread."""
    scales = prior.args["sigma"]
    if not (is_finite := np.isfinite(scales)).all():
        prior.update(sigma=np.where(is_finite, scales, scales[is_finite].max(initial=1)))


def _scale_other(design: Design, slot: Slot) -> None:
    """Bambi leaves the terms of `sigma ~ ...` at unit scale, which would tie conclusions to the data's units."""
    assert slot.variable is not None and slot.term is not None
    variable, spread = slot.variable, slot.term.plug_in.std(axis=0)
    per_unit = 1 / np.where((spread > 0) & ("categoric" not in slot.term.component_kinds), spread, 1)
    has_units = variable.coding.builtin in ("gaussian", "t")
    response_sd = float(_response(design, variable).std()) if has_units else 1.0
    if slot.parameter not in variable.family_parameters:
        if slot.kind == "group":
            slot.typical.args["sigma"] = Prior("HalfStudentT", nu=3, sigma=2.5 * response_sd * per_unit)
        else:
            slot.typical.update(sigma=per_unit)
    elif slot.kind == "group":
        slot.typical.args["sigma"].update(sigma=per_unit)
    elif slot.kind == "slope":
        slot.typical.update(sigma=per_unit)
    elif slot.parameter == "sigma" and has_units:
        slot.typical.update(mu=math.log(response_sd), sigma=2.5)
