"""brms's way to place priors: by class, coefficient, group, response and parameter."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import pandas as pd
import pymc as pm
from bambi import Prior

from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.priors.kinds import PerLevel, bounded, entry, support
from latentmundlak.priors.slots import Slot
from latentmundlak.priors.stan import from_stan

_BRMS_CLASSES = {"shape": "alpha", "phi": "kappa", "L": "cor", "Lrescor": "rescor", "Lme": "corme"}
_CLASS_HINTS = {
    **dict.fromkeys(["cor", "L"], " Group effects are correlated only under a label, as in (1 + x|p|g)."),
    **dict.fromkeys(["zi", "hu"], " The parameter here is psi, which is one minus brms's."),
}
_BRMS_SYMBOLS = str.maketrans(
    {**dict.fromkeys(" ()[],'\"`", ""), "+": "P", "-": "M", "*": "MU", "/": "D", "^": "E", "=": "EQ"}
)


@dataclass(frozen=True)
class PriorSetting:
    """A prior and its address. Settings join with `+`."""

    prior: Any
    class_: str = "b"
    coef: str = ""
    group: str = ""
    resp: str = ""
    dpar: str = ""
    nlpar: str = ""
    lb: float | None = None
    ub: float | None = None

    def __add__(self, other: PriorSetting | list[PriorSetting]) -> list[PriorSetting]:
        return [self, *(other if isinstance(other, list) else [other])]

    def __radd__(self, other: list[PriorSetting]) -> list[PriorSetting]:
        return [*other, self]

    def address(self) -> str:
        keys = ("class_", "coef", "group", "resp", "dpar", "nlpar")
        return ", ".join(f"{key}={getattr(self, key)!r}" for key in keys if getattr(self, key))


def set_prior(
    prior: str | Prior,
    class_: str = "b",
    coef: str = "",
    group: str = "",
    resp: str = "",
    dpar: str = "",
    nlpar: str = "",
    lb: float | None = None,
    ub: float | None = None,
) -> PriorSetting:
    """A prior for `priors=[...]`, addressed as in brms. `get_prior` lists the addresses of a model.

    `prior` is Stan text or a `Prior`. A coefficient's prior beats its group's, which beats its class's.
    `lb` and `ub` truncate every prior under the address.
    """
    if not isinstance(prior, str | Prior):
        raise ModelError(f"set_prior() takes Stan text or a Prior, not {prior!r}.")
    if isinstance(prior, str):
        from_stan(prior)
    if not all(isinstance(part, str) for part in (class_, coef, group, resp, dpar, nlpar)):
        raise ModelError("class_, coef, group, resp, dpar and nlpar of set_prior() are strings.")
    if not all(bound is None or isinstance(bound, numbers.Real) for bound in (lb, ub)):
        raise ModelError("lb and ub of set_prior() are numbers.")
    lb, ub = (None if bound is None or pd.isna(bound) else float(bound) for bound in (lb, ub))
    return PriorSetting(prior, class_, coef, group, resp, dpar, nlpar, lb, ub)


def brms_spelling(name: str) -> str:
    return name.replace("**", "^").translate(_BRMS_SYMBOLS)


@dataclass(frozen=True)
class Address:
    """Where brms would find one entry of a slot."""

    slot: Slot
    index: int | None
    class_: str
    coefs: tuple[str, ...] = ()  # every accepted spelling; the first is shown
    group: str = ""
    resp: str | None = None  # None: the class takes no resp
    dpar: str = ""
    nlpar: str = ""

    def matches(self, setting: PriorSetting) -> bool:
        variable = self.slot.variable
        if variable is None or self.resp is None:
            responses = {"", *([variable.name] if variable else [])}
        else:
            mangled = "".join(char for char in variable.name if char.isalnum())
            responses = {self.resp, variable.name, mangled}
        return (
            _BRMS_CLASSES.get(setting.class_, setting.class_) == _BRMS_CLASSES.get(self.class_, self.class_)
            and setting.resp in responses
            and (_BRMS_CLASSES.get(setting.dpar, setting.dpar), setting.nlpar) == (self.dpar, self.nlpar)
            and setting.group in ("", self.group)
            and (not setting.coef or brms_spelling(setting.coef) in map(brms_spelling, self.coefs))
        )

    def rank(self, setting: PriorSetting) -> tuple[bool, bool, bool]:
        names_level = self.index is not None and setting.coef not in ("", self.coefs[-1])
        return bool(setting.coef), names_level, bool(setting.group)


def addresses_of(slots: Iterable[Slot]) -> Iterator[Address]:
    for slot in slots:
        if slot.block is not None:
            yield Address(slot, None, slot.block.kind, group=":".join(slot.block.group or ()))
            continue
        variable = slot.variable
        assert variable is not None
        resp = "" if variable.spec.is_outcome else variable.name
        is_nonlinear = slot.kind != "scalar" and slot.parameter not in variable.family_parameters
        dpar = "" if is_nonlinear or slot.parameter == variable.parent or slot.kind == "scalar" else slot.parameter
        base = Address(slot, None, "", resp=resp, dpar=dpar, nlpar=slot.parameter if is_nonlinear else "")
        if slot.kind == "scalar":
            yield replace(base, class_="Intercept" if slot.parameter == "threshold" else slot.parameter)
        elif slot.kind == "intercept":
            yield replace(base, class_="b", coefs=("Intercept",)) if is_nonlinear else replace(base, class_="Intercept")
        elif slot.kind != "hsgp":
            group = ":".join(slot.effect.group) if slot.effect else ""
            for index, coefs in _coefficients(slot):
                yield replace(base, index=index, class_="sd" if slot.effect else "b", coefs=coefs, group=group)
        if variable.spec.is_me and not dpar and (slot.kind == "intercept" or slot.key == "sigma"):
            class_ = "meanme" if slot.kind == "intercept" else "sdme"
            yield Address(slot, None, class_, (f"me{brms_spelling(variable.name)}", variable.name))


def _coefficients(slot: Slot) -> Iterator[tuple[int | None, tuple[str, ...]]]:
    term = slot.term
    assert term is not None
    # brms keeps an argument as it was written, so me(x, s, id) is spelt without gr=.
    spellings = [term.name, term.name.replace("gr=", "")]
    if term.kind == "intercept":
        yield None, ("Intercept", "1")
    elif term.levels is None:
        yield None, tuple(spellings)
    else:
        labels = term.source.labels if term.source is not None else None
        for index, level in enumerate(term.levels):
            by_component = [labels[index]] if labels and len(labels) == len(term.levels) else []
            yield (
                index,
                (f"{term.name}[{level}]", *by_component, *(b.replace("gr=", "") for b in by_component), term.name),
            )


def assign_by_address(slots: dict[str, Slot], settings: list[PriorSetting]) -> None:
    """Replace the default priors of the slots that the settings reach."""
    addresses = list(addresses_of(slots.values()))
    found: dict[tuple[Slot, int | None], list[tuple[tuple[bool, ...], PriorSetting]]] = {}
    for setting in settings:
        if not isinstance(setting, PriorSetting):
            raise ModelError(f"A list of priors holds results of set_prior(), not {setting!r}.")
        reached = [address for address in addresses if address.matches(setting)]
        if not reached:
            raise _no_match(setting, addresses)
        # brms spells the column q12 and level 2 of q1 alike.
        for address in [address for address in reached if setting.coef in address.coefs] or reached:
            found.setdefault((address.slot, address.index), []).append((address.rank(setting), setting))
    for slot in dict.fromkeys(slot for slot, _ in found):
        size = len(slot.term.levels) if slot.term and slot.term.levels else None
        chosen = [found.get((slot, index), []) for index in (range(size) if size else [None])]
        default = slot.prior.args["sigma"] if slot.kind == "group" else slot.prior
        if all([s for _, s in options] == [s for _, s in chosen[0]] for options in chosen):
            prior = _winner(slot, chosen[0])
        else:
            prior = PerLevel([_winner(slot, c) if c else entry(default, index) for index, c in enumerate(chosen)])
        slot.prior = Prior("Normal", auto_scale=False, mu=0, sigma=prior) if slot.kind == "group" else prior
        slot.is_default = slot.centres_latent = False


def _winner(slot: Slot, options: list[tuple[tuple[bool, ...], PriorSetting]]) -> Prior:
    options = sorted(options, key=lambda option: option[0], reverse=True)
    for (rank, setting), (next_rank, other) in pairwise(options):
        if rank == next_rank:
            raise ModelError(f"Two priors, {setting.prior!r} and {other.prior!r}, share the address {other.address()}.")
    settings = [setting for _, setting in options]
    prior = from_stan(settings[0].prior) if isinstance(settings[0].prior, str) else copy.deepcopy(settings[0].prior)
    lower = next((setting.lb for setting in settings if setting.lb is not None), None)
    upper = next((setting.ub for setting in settings if setting.ub is not None), None)
    return within_range(slot, bounded(prior, lower, upper, slot.name))


def within_range(slot: Slot, prior: Prior) -> Prior:
    """A prior for a group sd or a family's parameter, cut to the values that the parameter can take."""
    if slot.kind == "group":
        return bounded(prior, 0, None, f"{slot.name}_sigma", is_natural=True)
    is_cumulative = slot.variable is not None and slot.variable.coding.shape == "cumulative"
    if slot.kind == "scalar" and slot.parameter == "threshold" and is_cumulative and prior.name != "Constant":
        prior.args["transform"] = pm.distributions.transforms.ordered
    if slot.kind == "scalar" and slot.variable and slot.parameter in slot.variable.series_priors:
        return bounded(prior, *support(slot.variable.series_priors[slot.parameter]), slot.name, is_natural=True)
    link = slot.variable.coding.family.link.get(slot.parameter) if slot.variable and slot.kind == "scalar" else None
    if link is None or link.name not in ("log", "logit"):
        return prior
    return bounded(prior, 0, 1 if link.name == "logit" else None, slot.name, is_natural=True)


def _no_match(setting: PriorSetting, addresses: list[Address]) -> ModelError:
    hint = _hint(setting, addresses)
    return ModelError(f"The prior at {setting.address()} matches no parameter.{hint} get_prior() lists every address.")


def _hint(setting: PriorSetting, addresses: list[Address]) -> str:
    if alike := [address for address in addresses if address.matches(replace(setting, coef="", group=""))]:
        coefs, groups = [a.coefs[0] for a in alike if a.coefs], [a.group for a in alike if a.group]
        return near_miss(setting.coef, coefs) + near_miss(setting.group, groups)
    elsewhere = [a for a in addresses if a.class_ == setting.class_]
    places = [PriorSetting("", a.class_, resp=a.resp or "", dpar=a.dpar, nlpar=a.nlpar).address() for a in elsewhere]
    if places:
        return f" That class is at {listing(dict.fromkeys(places))}."
    return _CLASS_HINTS.get(setting.class_) or near_miss(setting.class_, {a.class_ for a in addresses})


def address_table(slots: dict[str, Slot]) -> pd.DataFrame:
    """A row per class, per group and per coefficient. A row without a prior of its own has an empty one."""
    rows: dict[tuple[str, ...], tuple[str, str, str]] = {}
    for address in addresses_of(slots.values()):
        slot, place = address.slot, (address.resp or "", address.dpar, address.nlpar)
        prior = slot.prior.args["sigma"] if slot.kind == "group" and "sigma" in slot.prior.args else slot.prior
        prior = prior if address.index is None else entry(prior, address.index)
        rows.setdefault((address.class_, "", "", *place), ("", "", ""))
        rows.setdefault((address.class_, "", address.group, *place), ("", "", ""))
        name = f"{slot.name}_sigma" if slot.kind == "group" else slot.name
        coef = address.coefs[0] if address.coefs else ""
        rows[address.class_, coef, address.group, *place] = (str(prior), "default" if slot.is_default else "user", name)
    columns = ["prior", "class_", "coef", "group", "resp", "dpar", "nlpar", "brms_coef", "parameter", "source"]
    records = [(prior, *key, brms_spelling(key[1]), name, source) for key, (prior, source, name) in rows.items()]
    return pd.DataFrame(records, columns=columns)
