"""Converts formats 1 and 2, which hold a model as the user passed it, and some draws in the sampler's coordinates."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import xarray as xr

from latentmundlak.storage.archive import Arrays
from latentmundlak.storage.migration import designs, draws, meanings, priors
from latentmundlak.storage.recipe import Recipe, shadowed_specials
from latentmundlak.storage.recipes import RecipeDecoder


class OldDecoder(RecipeDecoder):
    """A fit of format 1 that was saved again in format 2 says so in its recipe."""

    def __init__(self, arrays: Arrays, namespace: Mapping[str, Any]) -> None:
        super().__init__(arrays, namespace)
        self._began_as_first = False

    def record(self, kind: str, state: dict[str, Any]) -> Any:
        self._began_as_first |= state.pop("is_format_1", False)
        return super().record(kind, state)

    def rules(self, written: int) -> int:
        """The format whose defaults the model was fitted under."""
        return 1 if self._began_as_first else written


def migrated(recipe: Recipe, idata: xr.DataTree, rules: int) -> tuple[Recipe, xr.DataTree]:
    recipe = replace(recipe, formulas=meanings.formulas_as_then(recipe.formulas, shadowed_specials(recipe.namespace)))
    design = designs.design_as_then(recipe, idata, rules)
    slots = priors.slots_as_then(design, recipe)
    return recipe.resolved_as(design, slots), draws.in_model_coordinates(design, slots, recipe.naming, idata)
