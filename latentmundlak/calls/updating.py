"""The recipe of a new model: from its arguments, or from another model's and a few changes."""

import copy
import numbers
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from latentmundlak.calls.frames import with_data
from latentmundlak.compat.backend import check_potentials
from latentmundlak.design.records import Design
from latentmundlak.design.weights import stages_of
from latentmundlak.errors import listing, warn
from latentmundlak.formula.containers import Formulas
from latentmundlak.formula.description import Description, describe
from latentmundlak.priors.addresses import PriorSetting, addresses_of
from latentmundlak.priors.resolve import Priors
from latentmundlak.priors.slots import Slot, slots_of
from latentmundlak.storage.recipe import Recipe, formulas_of, named_objects, shadowed_specials
from latentmundlak.support.arguments import as_names, require, require_flags, require_keywords

# Quoted text is matched only to be passed over.
_DOT = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|(?<![\w.)\]])(\.)(?![\w.])|(~)""")


def described(recipe: Recipe, namespace: Mapping[str, Any]) -> tuple[Recipe, Description]:
    """Checks the arguments, parses the formulas, and keeps those of the caller's objects that they name."""
    require_flags(dropna=recipe.options.dropna, center_predictors=recipe.options.center_predictors)
    scaling = recipe.auto_scale
    is_valid = isinstance(scaling, str | numbers.Integral | np.bool_) and scaling in ("data", True, False)
    require(is_valid, "auto_scale", "True, False or 'data'", scaling)
    check_potentials(recipe.potentials)
    description = describe(recipe.formulas, shadowed_specials(namespace))
    return replace(recipe, namespace=named_objects(description, namespace, recipe.data)), description


def updated_recipe(old: Recipe, formula: Any, data: Any, changes: dict[str, Any]) -> Recipe:
    """Nothing that the old model learnt from its data is carried over."""
    names = [field.name for field in fields(old.options)]
    require_keywords(
        "update()", changes, ["formula", "data", *names, "priors", "potentials", "auto_scale", "noncentered"]
    )
    if "categorical" in changes:
        changes["categorical"] = as_names("categorical", changes["categorical"])
    if "sampling_weights" in changes:
        changes["sampling_weights"] = stages_of(changes["sampling_weights"])
    if "family" in changes and changes["family"] != old.options.family:
        changes = {"link": None, **changes}  # a link belongs to its family
    formulas = old.formulas if formula is None else _formulas(old.formulas, formula)
    if "family" in changes and not isinstance(formula, Formulas):
        formulas = _with_outcome(formulas, family=None)  # bf()'s own would win
    recipe = Recipe(
        formulas,
        old.data,
        replace(old.options, **{name: changes[name] for name in names if name in changes}),
        copy.deepcopy([changes["priors"]] if "priors" in changes else old.priors),
        replace(copy.deepcopy(old.naming), noncentered=changes.get("noncentered", old.naming.noncentered)),
        changes.get("auto_scale", old.auto_scale),
        changes.get("potentials", old.potentials),
    )
    return with_data(recipe, [old.data, *old.further_data] if data is None else data)


def _formulas(old: Formulas, formula: Any) -> Formulas:
    """Text replaces the outcome's main formula, and in it a dot stands for what was on that side."""
    if not isinstance(formula, str):
        return formulas_of(formula)
    tilde = next(found.start() for found in _DOT.finditer(old.main) if found[2])
    left, right = old.main[:tilde].strip(), old.main[tilde + 1 :].strip()
    sides = [left, right]

    def filled(found: re.Match[str]) -> str:
        if found[2]:
            sides[0] = right
        if not found[1]:
            return found[0]
        # Sums are read from the left, so a leading dot needs no parentheses.
        before, after = formula[: found.start()].rstrip()[-1:], formula[found.end() :].lstrip()[:1]
        return sides[0] if sides[0] is left or (before == "~" and after in ("", "+", "-")) else f"({right})"

    text = _DOT.sub(filled, formula)
    return _with_outcome(old, text=f"{left} {text.lstrip()}" if text.lstrip().startswith("~") else text)


def _with_outcome(formulas: Formulas, **changes: Any) -> Formulas:
    outcome, *others = formulas.responses
    return replace(formulas, responses=(replace(outcome, **changes), *others))


def still_placed(layers: list[Priors], old: Mapping[str, Slot], design: Design) -> list[Priors]:
    """The kept priors without those whose parameters are gone."""
    new = slots_of(design)
    gone, addresses = _names(old) - _names(new), list(addresses_of(new.values()))
    dropped: list[str] = []

    def kept(layer: Priors) -> Priors:
        if isinstance(layer, Mapping):
            dropped.extend(name for name, prior in layer.items() if name in gone and prior is not None)
            return {name: prior for name, prior in layer.items() if name not in gone}
        settings = [layer] if isinstance(layer, PriorSetting) else list(layer or ())
        placed = [setting for setting in settings if any(address.matches(setting) for address in addresses)]
        dropped.extend(setting.address() for setting in settings if setting not in placed)
        return placed

    layers = [kept(layer) for layer in layers]
    if dropped:
        warn(f"The new model has no place for the priors of {listing(dict.fromkeys(dropped))}, so they are left out.")
    return [*layers, None]  # only the last layer's names must all be used


def _names(slots: Mapping[str, Slot]) -> set[str]:
    sds = (f"{name}_sigma" for name, slot in slots.items() if slot.effect)
    return {*slots, *sds, *(name for slot in slots.values() if slot.block for name in slot.block.pair_names())}
