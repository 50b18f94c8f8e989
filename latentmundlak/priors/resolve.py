"""One prior for every parameter, from the defaults and what the user passed."""

import copy
import inspect
import math
import numbers
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import bambi
import numpy as np
from bambi import Prior

from latentmundlak import adapter
from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, near_miss
from latentmundlak.priors.addresses import PriorSetting, assign_by_address, within_range
from latentmundlak.priors.defaults import fill_defaults
from latentmundlak.priors.kinds import SUPPORTS, Bounded, Constant, bounded, has_hyperprior, parts_of
from latentmundlak.priors.slots import Slot, slots_of
from latentmundlak.priors.stan import from_stan

type Priors = Mapping[str, Any] | list[PriorSetting] | PriorSetting | None

_CLASS_KEYS = {"common": ("intercept", "slope"), "group_specific": ("group",)}
_OUR_FILES = (str(Path(__file__).parents[1]),)
_VARIABLE_OPTIONS = ("transform", "default_transform", "initval", "shape", "size")
_POSITIVE = ("sigma", "tau", "lam", "nu", "b", "s", "beta")


def resolve_priors(design: Design, layers: list[Priors], auto_scale: bool) -> dict[str, Slot]:
    """Each layer overrides the earlier ones."""
    slots = slots_of(design)
    for index, layer in enumerate(layers):
        if isinstance(layer, Mapping):
            _assign_by_name(design, slots, layer, is_new=index == len(layers) - 1)
    fill_defaults(design, slots, auto_scale)
    is_addressed = False
    for layer in layers:
        if isinstance(layer, Mapping):
            if is_addressed:
                _assign_by_name(design, slots, layer, is_new=False)
        elif isinstance(layer, PriorSetting | list | tuple):
            assign_by_address(slots, [layer] if isinstance(layer, PriorSetting) else list(layer))
            is_addressed = True
        elif layer is not None:
            raise ModelError(f"priors= takes a dict or a list of set_prior(), not {type(layer).__name__}.")
    for slot in slots.values():
        _check(slot)
    return slots


def _assign_by_name(design: Design, slots: dict[str, Slot], priors: Mapping[str, Any], is_new: bool) -> None:
    sds = {f"{slot.name}_sigma": slot for slot in slots.values() if slot.kind == "group"}
    pairs = {name: slot for slot in slots.values() if slot.block for name in slot.block.pair_names()}
    named = slots | pairs
    entries = list(_flattened(design, priors))
    # A class applies first, and a key inside a parameter's dict beats the same key outside.
    for prefix, key, value, _ in sorted(entries, key=lambda entry: (entry[1] not in _CLASS_KEYS, "." in entry[3])):
        name = prefix + key
        if value is None:
            continue
        if key in _CLASS_KEYS and name not in named:
            for slot in slots.values():
                if slot.linear and slot.linear.prefix == prefix and slot.kind in _CLASS_KEYS[key]:
                    _assign(slot, value)
        elif name in named:
            _assign(named[name], value)
        elif name in sds:
            if any(p + k == sds[name].name and v is not None for p, k, v, _ in entries):
                raise ModelError(f"The priors of {sds[name].name!r} and {name!r} both set that sd. Keep one.")
            scale = within_range(sds[name], _as_prior(value, name))
            sds[name].prior, sds[name].is_default = Prior("Normal", auto_scale=False, mu=0, sigma=scale), False
    offsets = {linear.prefix + term.name for _, _, linear in design.linear_predictors() for term in linear.terms}
    valid = {*named, *sds, *offsets}
    unused = [shown for prefix, key, _, shown in entries if key not in _CLASS_KEYS and prefix + key not in valid]
    if unused and is_new:
        is_bambi_script = design.is_plain and not any(isinstance(value, str) for _, _, value, _ in entries)
        _report_unused(sorted(unused), valid, is_bambi_script)


def _flattened(design: Design, priors: Mapping[str, Any]) -> Iterator[tuple[str, str, Any, str]]:
    """Prefix, key, prior and the key as written. A dict under a parameter's name holds its terms' priors."""
    prefixes = {variable.prefix + name: linear.prefix for variable, name, linear in design.linear_predictors()}
    for key, value in priors.items():
        if isinstance(value, Mapping) and key in prefixes:
            yield from ((prefixes[key], str(inner), prior, f"{key}.{inner}") for inner, prior in value.items())
        else:
            yield "", str(key).replace("\N{DIVISION SLASH}", "/"), value, str(key)


def _report_unused(unused: list[str], valid: set[str], is_bambi_script: bool) -> None:
    message = f"Unused name(s) in `priors`: {unused}."
    behaviour = bambi.config["UNUSED_PRIORS"] if is_bambi_script else "error"
    hint = ' Set `bmb.config["UNUSED_PRIORS"]` to change this.' if is_bambi_script else ""
    if behaviour == "error":
        raise ModelError(f"{message}{near_miss(unused[0], valid)} Valid names for this model: {sorted(valid)}.{hint}")
    if behaviour == "warn":
        warnings.warn(f"{message} They will be ignored.{hint}", stacklevel=2, skip_file_prefixes=_OUR_FILES)


def _as_prior(value: Any, name: str) -> Prior:
    if isinstance(value, str):
        return from_stan(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return Constant(float(value))
    if not isinstance(value, Prior):
        raise ModelError(f"{value!r} is not a valid prior for {name!r}. Pass a Prior, or Stan text.")
    prior = copy.deepcopy(value)
    prior.auto_scale = False
    return prior


def _kernel_prior(value: Any, name: str) -> Any:
    """Stan text as one of the plain priors or numbers that Bambi's kernels take."""
    if not isinstance(value, str):
        return value
    prior = bounded(from_stan(value), 0, None, name)
    if isinstance(prior, Bounded):
        raise ModelError(
            f"The prior of {name!r} must be centred on zero, or have positive values only, unlike {value!r}."
        )
    return float(prior.args["value"]) if isinstance(prior, Constant) else prior


def _assign(slot: Slot, value: Any) -> None:
    slot.is_default, slot.centres_latent = False, True
    if slot.kind == "hsgp" and isinstance(value, Mapping):
        slot.prior = {key: _kernel_prior(part, f"{slot.name}_{key}") for key, part in value.items()}
    elif slot.kind == "hsgp" or (slot.kind == "scalar" and isinstance(value, numbers.Real)):
        slot.prior = value  # as in Bambi, a bare number leaves the parameter out of the draws
    elif slot.kind == "group" and isinstance(value, str):
        raise ModelError(f"{slot.name!r} is a set of group effects. Put the prior on their sd, '{slot.name}_sigma'.")
    else:
        prior = _as_prior(value, slot.name)
        slot.prior = within_range(slot, prior) if isinstance(value, str) else prior


def _check(slot: Slot) -> None:
    prior = slot.prior
    if slot.kind == "hsgp":
        assert slot.term is not None and slot.linear is not None
        adapter.hsgp_term(slot.term.source, prior, slot.linear.prefix)
    if slot.kind == "scalar" and isinstance(prior, Constant | numbers.Real):
        _check_constant(slot)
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
