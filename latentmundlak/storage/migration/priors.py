"""The priors that a model of format 1 or 2 was fitted with."""

from latentmundlak.design.records import Design
from latentmundlak.priors.resolve import resolve_priors
from latentmundlak.priors.slots import Slot
from latentmundlak.recipe import Recipe


def slots_as_then(design: Design, recipe: Recipe) -> dict[str, Slot]:
    return resolve_priors(design, recipe.priors, recipe.auto_scale)
