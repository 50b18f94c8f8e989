"""Refuses a prior that its parameter cannot have."""

import inspect
import numbers

import numpy as np
from bambi import Prior

from latentmundlak.compat import adapter
from latentmundlak.errors import ModelError, near_miss
from latentmundlak.priors.kinds import SUPPORTS, Constant, has_hyperprior, parts_of
from latentmundlak.priors.slots import Slot

_VARIABLE_OPTIONS = ("transform", "default_transform", "initval", "shape", "size")

_POSITIVE = ("sigma", "tau", "lam", "nu", "b", "s", "beta")


def check_prior(slot: Slot) -> None:
    prior = slot.prior
    if slot.kind == "hsgp":
        assert slot.term is not None and slot.linear is not None
        adapter.hsgp_term(slot.term.source, prior, slot.linear.prefix)
    if slot.kind == "scalar" and isinstance(prior, Constant | numbers.Real):
        _check_constant(slot)
    elif slot.parameter == "dispersion" and slot.variable and slot.variable.coding.has_own_density:
        raise ModelError(f"A quasi-likelihood cannot learn {slot.name}. Give it a number, or leave it to the default.")
    if not isinstance(prior, Prior):
        return
    if slot.kind in ("intercept", "slope") and has_hyperprior(prior):
        raise ModelError(f"Trying to set hyperprior on '{slot.name}'. Can't set a hyperprior on common effects.")
    if slot.kind == "group" and not has_hyperprior(prior):
        raise ModelError(f"Prior for group-specific terms must have hyperpriors; that of {slot.name!r} has none.")
    if slot.block is not None:
        size = len(slot.block.members)
        is_valid_constant = isinstance(prior, Constant) and -1 / (size - 1) < prior.args["value"] < 1
        if prior.name != "LKJ" and not is_valid_constant:
            raise ModelError(f"The prior of {slot.name} must be lkj(eta) or a valid constant(r), not {prior}.")
        return
    for part in parts_of(prior):
        if part.name == "LKJ":
            raise ModelError(f"lkj() is a prior for correlations, not for {slot.name!r}.")
        if part.name not in ("Constant", "PerLevel"):
            adapter.distribution_of(part)
        if not slot.is_default:
            _check_arguments(part, slot.name)


def _check_constant(slot: Slot) -> None:
    """A family's parameter on the edge of its range, or tied thresholds, leave the data no likelihood."""
    assert slot.variable is not None
    value = slot.prior.args["value"] if isinstance(slot.prior, Constant) else slot.prior
    coding, link = slot.variable.coding, slot.variable.coding.family.link.get(slot.parameter)
    if link is not None and link.name == "log" and not value > 0:
        raise ModelError(f"{slot.name} must be positive; it cannot be constant({value:g}).")
    if slot.parameter == "threshold" and coding.shape == "cumulative" and len(coding.levels) > 2:  # type: ignore[arg-type]
        raise ModelError(f"The entries of {slot.name} must increase, so they cannot all be constant({value:g}).")


def _check_arguments(prior: Prior, name: str) -> None:
    """What PyMC would report only when the model is built, or as a failure to start sampling."""
    if prior.name not in SUPPORTS or prior.dist is not None:
        return
    known = {*inspect.signature(adapter.distribution_of(prior).dist).parameters, *_VARIABLE_OPTIONS}
    for key, value in prior.args.items():
        if key not in known:
            raise ModelError(f"In the prior of {name!r}, {prior.name} has no argument {key!r}.{near_miss(key, known)}")
        if isinstance(value, np.ndarray) and (np.isnan(value).any() or (key in _POSITIVE and (value <= 0).any())):
            raise ModelError(f"In the prior of {name!r}, {key} cannot be {value}.")
