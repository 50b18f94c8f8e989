"""Bambi's way to place priors: a dict by parameter name."""

import copy
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import bambi
from bambi import Prior

from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, near_miss, warn
from latentmundlak.priors.addresses import within_range
from latentmundlak.priors.kinds import Bounded, Constant, bounded
from latentmundlak.priors.slots import Slot
from latentmundlak.priors.stan import from_stan

_CLASS_KEYS = {"common": ("intercept", "slope"), "group_specific": ("group",)}


class Entry(NamedTuple):
    prefix: str
    key: str
    value: Any
    written: str

    @property
    def name(self) -> str:
        return self.prefix + self.key


def assign_by_name(design: Design, slots: dict[str, Slot], priors: Mapping[str, Any], is_new: bool) -> None:
    sds = {f"{slot.name}_sigma": slot for slot in slots.values() if slot.kind == "group"}
    named = slots | {name: slot for slot in slots.values() if slot.block for name in slot.block.pair_names()}
    entries = list(_flattened(design, priors))
    # A class applies first, and a key inside a parameter's dict beats the same key outside.
    given = sorted(
        (e for e in entries if e.value is not None), key=lambda e: (e.key not in _CLASS_KEYS, "." in e.written)
    )
    for entry in given:
        if entry.name in named:
            _assign(named[entry.name], entry.value)
        elif entry.key in _CLASS_KEYS:
            _assign_class(slots, entry)
        elif entry.name in sds:
            _assign_sd(sds[entry.name], entry, given)
    if is_new:
        _check_one_per_matrix(given, named)
        _check_used(design, entries, {*named, *sds})


def _assign_class(slots: dict[str, Slot], entry: Entry) -> None:
    for slot in slots.values():
        if slot.linear and slot.linear.prefix == entry.prefix and slot.kind in _CLASS_KEYS[entry.key]:
            _assign(slot, entry.value)


def _assign_sd(slot: Slot, entry: Entry, given: list[Entry]) -> None:
    if any(other.name == slot.name for other in given):
        raise ModelError(f"The priors of {slot.name!r} and {entry.name!r} both set that sd. Keep one.")
    scale = within_range(slot, _as_prior(entry.value, entry.name))
    slot.prior, slot.is_default = Prior("Normal", auto_scale=False, mu=0, sigma=scale), False


def _check_one_per_matrix(given: list[Entry], named: dict[str, Slot]) -> None:
    for entry in (entry for entry in given if entry.name in named and named[entry.name].block):
        slot = named[entry.name]
        if str(_as_prior(entry.value, entry.name)) != str(slot.prior):
            warn(f"{slot.name} has one prior for the whole matrix, {slot.prior}. That of {entry.name!r} is ignored.")


def _flattened(design: Design, priors: Mapping[str, Any]) -> Iterator[Entry]:
    """A dict under a parameter's name holds its terms' priors."""
    prefixes = {variable.prefix + name: linear.prefix for variable, name, linear in design.linear_predictors()}
    for key, value in priors.items():
        if isinstance(value, Mapping) and key in prefixes:
            yield from (Entry(prefixes[key], str(inner), prior, f"{key}.{inner}") for inner, prior in value.items())
        else:
            yield Entry("", str(key).replace("\N{DIVISION SLASH}", "/"), value, str(key))


def _check_used(design: Design, entries: list[Entry], names: set[str]) -> None:
    # Bambi lets an offset have a key, although it has no parameter.
    valid = names | {linear.prefix + term.name for _, _, linear in design.linear_predictors() for term in linear.terms}
    unused = sorted(entry.written for entry in entries if entry.key not in _CLASS_KEYS and entry.name not in valid)
    if not unused:
        return
    message = f"Unused name(s) in `priors`: {unused}."
    is_bambi_script = design.is_plain and not any(isinstance(entry.value, str) for entry in entries)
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
