"""Default priors: Bambi's, and on top of them those that follow the data's scale."""

from collections.abc import Callable
from typing import Any

import numpy as np
from bambi import Prior

from latentmundlak.compat import adapter
from latentmundlak.design.records import Design, Variable
from latentmundlak.errors import ModelError
from latentmundlak.priors.kinds import lkj
from latentmundlak.priors.slots import Slot

# Changes the typical priors of one variable's slots.
type Rescale = Callable[[Design, Variable, list[Slot]], None]

_BAMBI_KINDS = {"intercept": "intercept", "slope": "common", "group": "group_specific"}


def fill_defaults(design: Design, slots: dict[str, Slot], auto_scale: bool, rescale: Rescale | None) -> None:
    """Give every slot its typical prior, and make that the prior wherever the user gave none."""
    for variable in design.variables.values():
        own = [slot for slot in slots.values() if slot.variable is variable]
        _fill_as_in_bambi(design, variable, own)
        if rescale:
            rescale(design, variable, own)
    for slot in slots.values():
        if slot.kind == "scalar" and slot.variable and slot.parameter in slot.variable.series_priors:
            slot.typical = slot.variable.series_priors[slot.parameter]
        if slot.kind == "correlation":
            slot.typical = lkj(1)
        if slot.is_default:
            slot.prior = _default(slot, auto_scale)
        # A generated term's prior is part of its sub-model's construction.
        if slot.kind == "slope" and slot.term and slot.term.prior_sd is not None:
            sd = np.broadcast_to(slot.term.prior_sd, slot.term.width)
            slot.typical = Prior("Normal", mu=0, sigma=sd.copy() if slot.term.levels else sd.item())
            slot.prior = slot.typical if slot.is_default else slot.prior


def _fill_as_in_bambi(design: Design, variable: Variable, slots: list[Slot]) -> None:
    for slot in slots:
        if slot.kind in _BAMBI_KINDS:
            slot.typical = adapter.default_prior(_BAMBI_KINDS[slot.kind])
    scalars = _scale_mean(design, variable, [s for s in slots if s.parameter == variable.parent and s.typical])
    for slot in slots:
        if slot.kind == "scalar":
            slot.typical = scalars.get(slot.parameter)
        elif slot.typical and slot.parameter not in variable.family_parameters:
            _scale_nonlinear(design, variable, slot)


def _default(slot: Slot, auto_scale: bool) -> Any:
    if slot.variable is None or slot.kind == "hsgp":
        return slot.typical
    if slot.kind == "scalar":
        coding = slot.variable.coding
        is_bambis = not (auto_scale or coding.has_own_density or slot.parameter in slot.variable.series_priors)
        prior = coding.family.default_priors.get(slot.parameter) if is_bambis else slot.typical
        if prior is None:
            raise ModelError(f"The component '{slot.name}' needs a prior.")
        return prior
    is_nonlinear = slot.parameter not in slot.variable.family_parameters
    # Nothing in the data tells the units of a non-linear parameter, so its coefficients are flat, as in brms.
    if not auto_scale or (is_nonlinear and slot.kind != "group"):
        return adapter.default_prior(f"{_BAMBI_KINDS[slot.kind]}_flat")
    return slot.typical


def observed_values(design: Design, variable: Variable) -> np.ndarray:
    measured = variable.measurements(design.sample)
    # Bambi takes the mean and sd of a censored or weighted response's whole matrix.
    whole = measured.values if variable.coding.shape == "scalar" else measured.response
    values = whole if design.is_plain and np.isfinite(whole).all() else measured.primary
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
        scalars = adapter.scale_priors(family, observed_values(design, variable), common, group)
    for slot in slots:
        replace_infinite_scales(slot.typical.args["sigma"] if slot.kind == "group" else slot.typical)
    return scalars


def replace_infinite_scales(prior: Prior) -> None:
    """A combination of levels that never occurs has a column without spread."""
    scales = prior.args["sigma"]
    if not (is_finite := np.isfinite(scales)).all():
        prior.update(sigma=np.where(is_finite, scales, scales[is_finite].max(initial=1)))


def per_column(slot: Slot) -> np.ndarray:
    """One over each column's sd, or 1 for a dummy."""
    assert slot.term is not None
    spread = slot.term.plug_in.std(axis=0)
    return 1 / np.where((spread > 0) & ("categoric" not in slot.term.component_kinds), spread, 1)


def _scale_nonlinear(design: Design, variable: Variable, slot: Slot) -> None:
    if slot.kind != "group":
        slot.typical.update(sigma=per_column(slot))
        return
    unit = observed_values(design, variable).std() if variable.coding.builtin in ("gaussian", "t") else 1.0
    slot.typical.args["sigma"] = Prior("HalfStudentT", nu=3, sigma=2.5 * unit * per_column(slot))
