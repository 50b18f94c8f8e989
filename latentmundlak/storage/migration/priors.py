"""The priors that files of formats 1 and 2 were fitted under. They hold only those that the user gave."""

import math

import numpy as np

from latentmundlak.design.records import Design, Variable
from latentmundlak.priors.defaults import observed_values, per_column, replace_infinite_scales
from latentmundlak.priors.resolve import resolve_priors
from latentmundlak.priors.slots import Slot
from latentmundlak.storage.recipe import Recipe

_LATENT_LOGIT_SCALE = 5.0

# The families whose response has units that Bambi's priors ignore, and the power of those units in other parameters.
_UNSCALED_FAMILIES: dict[str | None, dict[str, int]] = {
    **{name: {} for name in ("gamma", "hurdle_gamma", "lognormal", "hurdle_lognormal", "exponential", "weibull")},
    "laplace": {"b": 1},
    "asymmetriclaplace": {"b": -1},
    "exgaussian": {"sigma": 1, "nu": 1},
    "wald": {"lam": 1},
}


def slots_as_then(design: Design, recipe: Recipe) -> dict[str, Slot]:
    slots = resolve_priors(design, recipe.priors, recipe.auto_scale, _rescale)
    for slot in slots.values():
        if slot.parameter == "threshold":
            slot.centres_predictors = not design.is_plain
    return slots


def _rescale(design: Design, variable: Variable, slots: list[Slot]) -> None:
    is_logit = variable.coding.shape != "scalar" and variable.coding.family.link[variable.parent].name in (
        "logit",
        "probit",
    )
    for slot in slots:
        if slot.term is None or slot.typical is None or slot.parameter not in variable.family_parameters:
            continue
        if slot.parameter != variable.parent:
            _scale_other(design, variable, slot)
        elif slot.kind == "slope" and slot.term.factors and is_logit:
            with np.errstate(divide="ignore"):
                slot.typical.update(sigma=_LATENT_LOGIT_SCALE / slot.term.plug_in.std(axis=0))
            replace_infinite_scales(slot.typical)
    if variable.coding.builtin in _UNSCALED_FAMILIES:
        _move_to_response_units(design, variable, slots)


def _scale_other(design: Design, variable: Variable, slot: Slot) -> None:
    if slot.kind == "group":
        slot.typical.args["sigma"].update(sigma=per_column(slot))
    elif slot.kind == "slope":
        slot.typical.update(sigma=per_column(slot))
    elif slot.parameter == "sigma" and variable.coding.builtin in ("gaussian", "t"):
        slot.typical.update(mu=math.log(observed_values(design, variable).std()), sigma=2.5)


def _move_to_response_units(design: Design, variable: Variable, slots: list[Slot]) -> None:
    values, name = observed_values(design, variable), str(variable.coding.builtin)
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
