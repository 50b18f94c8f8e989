"""The estimators that a user chose, and which of the user's priors each one takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import bambi

from latentmundlak.errors import ModelError, near_miss
from latentmundlak.formula.containers import Formulas
from latentmundlak.model import Model
from latentmundlak.priors.addresses import PriorSetting, addresses_of
from latentmundlak.studies.ladder import RUNGS, Estimator, rung_names
from latentmundlak.studies.quantities import roles
from latentmundlak.studies.question import Question
from latentmundlak.support.arguments import as_dict

_OWN_KEYS = ("formula", "means", "priors")
_CLASSES = ("common", "group_specific")


@dataclass(frozen=True)
class Lineup:
    """It holds no data, so a study can send it to its workers."""

    names: list[str]
    models: dict[str, Any]  # the user's own
    shared_priors: dict[str, Any] | list[PriorSetting]
    priors_by_name: dict[str, Any]

    @classmethod
    def of(cls, rungs: Any, models: Mapping[str, Any] | None, priors: Any) -> "Lineup":
        names, own = rung_names(rungs), _own_models({} if models is None else models)
        if repeated := [name for name in own if name in names]:
            raise ModelError(f"models= has {repeated[0]!r}, which is also a rung. Give your model another name.")
        names += list(own)
        if not names:
            raise ModelError("There is nothing to compare: rungs= and models= are both empty.")
        if isinstance(priors, PriorSetting | list | tuple):
            return cls(names, own, _settings(priors), {})
        if not isinstance(priors, Mapping | None):
            raise ModelError(f"priors= takes a dict or a list of set_prior(), not {type(priors).__name__}.")
        given = dict(priors or {})
        by_name = {
            name: given.pop(name) for name in names if isinstance(given.get(name), Mapping | list | PriorSetting)
        }
        return cls(names, own, given, by_name)

    def declared(self, name: str, question: Question) -> Estimator:
        """The estimator before any priors are given to it."""
        own = self.models.get(name)
        if own is None:
            return RUNGS[name](question)
        formula = own["formula"]
        model = Model.from_recipe(formula.recipe) if isinstance(formula, Model) else question.model(formula)
        return Estimator(model, own.get("means"))

    def give_priors(self, name: str, estimator: Estimator, exposure: str) -> list[str]:
        """Returns the shared priors that it took."""
        if estimator.is_conditional:
            return []
        own = self.models.get(name, {})
        shared, taken = ({}, []) if isinstance(own.get("formula"), Model) else self._shared(estimator, exposure)
        particular = self.priors_by_name.get(name)
        if isinstance(particular, Mapping):
            particular = _by_term(particular, estimator, exposure)
        for layer in filter(None, (shared, estimator.own_priors, own.get("priors"), particular)):
            estimator.model.set_priors(layer)
        return taken

    def _shared(self, estimator: Estimator, exposure: str) -> tuple[Any, list[str]]:
        if not self.shared_priors:
            return {}, []
        if isinstance(self.shared_priors, list):
            addresses = list(addresses_of(estimator.model.table.slots.values()))
            settings = [setting for setting in self.shared_priors if any(a.matches(setting) for a in addresses)]
            return settings, [setting.address() for setting in settings]
        known = _prior_names(estimator.model)
        renamed = {key: _by_term({key: prior}, estimator, exposure) for key, prior in self.shared_priors.items()}
        taken = [key for key, entry in renamed.items() if entry.keys() <= known]
        return {name: prior for key in taken for name, prior in renamed[key].items()}, taken

    def assembled(self, question: Question) -> dict[str, Estimator | ModelError]:
        """Every estimator, or why its rung does not suit the data. Faults in the user's models or priors are raised."""
        found: dict[str, Estimator | ModelError] = {}
        taken, known = set(), set()
        for name in self.names:
            try:
                found[name] = estimator = self.declared(name, question)
            except ModelError as error:
                found[name] = error
            else:
                taken.update(self.give_priors(name, estimator, question.exposure))
                known.update(_prior_names(estimator.model))
        shared = self.shared_priors
        keys = [setting.address() for setting in shared] if isinstance(shared, list) else list(shared)
        if known and (unused := [key for key in keys if key not in taken]):
            hint = near_miss(unused[0], {*known, *self.names} - {unused[0]})
            raise ModelError(f"The prior for {unused[0]} matches no parameter of any estimator.{hint}")
        return found


def _own_models(models: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(models, Mapping) or not all(isinstance(name, str) for name in models):
        raise ModelError("models= is a dict from names to formulas.")
    found = {name: dict(own) if isinstance(own, Mapping) else {"formula": own} for name, own in models.items()}
    for name, own in found.items():
        if not own.keys() <= set(_OWN_KEYS) or not isinstance(
            own.get("formula"), str | Formulas | bambi.Formula | Model
        ):
            raise ModelError(
                f"models[{name!r}] must be a formula, a Model, or a dict of 'formula' and any of 'means' and 'priors'."
            )
        as_dict("means", own.get("means"))
    return found


def _settings(priors: Any) -> list[PriorSetting]:
    settings = [priors] if isinstance(priors, PriorSetting) else list(priors)
    if not all(isinstance(setting, PriorSetting) for setting in settings):
        raise ModelError("A list of priors holds results of set_prior().")
    return settings


def _prior_names(model: Model) -> set[str]:
    slots = model.table.slots.values()
    sds = (f"{slot.name}_sigma" for slot in slots if slot.kind == "group")
    pairs = (name for block in model.design.blocks for name in block.pair_names())
    predictors = (variable.prefix + name for variable, name, _ in model.design.linear_predictors())
    return {*model.table.slots, *sds, *pairs, *predictors, *_CLASSES}


def _by_term(priors: Mapping[str, Any], estimator: Estimator, exposure: str) -> dict[str, Any]:
    """`within`, `contextual` and the exposure's name stand for whichever term has that role in the estimator."""
    found = roles(estimator.model.design, [exposure], estimator.means)
    terms = {role: name for name, role in found.items()}
    aliases = {exposure: terms.get("row", exposure), "within": terms.get("row"), "contextual": terms.get("mean")}
    slots = estimator.model.table.slots
    return {key if key in slots else aliases.get(key) or key: prior for key, prior in priors.items()}
