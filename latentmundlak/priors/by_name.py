"""Bambi's way to place priors: a dict by parameter name."""

import copy
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import bambi
from bambi import Prior

from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, near_miss, warn
from latentmundlak.priors.addresses import within_range
from latentmundlak.priors.kinds import Bounded, Constant, bounded
from latentmundlak.priors.slots import Slot
from latentmundlak.priors.stan import from_stan

_CLASS_KEYS = {"common": ("intercept", "slope"), "group_specific": ("group",)}


def assign_by_name(design: Design, slots: dict[str, Slot], priors: Mapping[str, Any], is_new: bool) -> None:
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
        warn(f"{message} They will be ignored.{hint}")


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
