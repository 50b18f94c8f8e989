"""Saves and loads a recipe with its draws."""

import os
import warnings
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError
from latentmundlak.results.tree import VERSION
from latentmundlak.storage import archive, migration, trust
from latentmundlak.storage.fingerprint import fingerprint, own_values
from latentmundlak.storage.recipe import Recipe
from latentmundlak.storage.recipes import RecipeDecoder, RecipeEncoder, functions_of, missing_error, reduced
from latentmundlak.storage.trees import tree_from, tree_parts
from latentmundlak.storage.values import Encoder, NotData
from latentmundlak.support.arguments import as_dict


def save(
    file: str | os.PathLike[str],
    recipe: Recipe,
    design: Design,
    idata: xr.DataTree,
    digests: Mapping[str, str | None] | None = None,
) -> None:
    path = archive.path_of(file)
    if not isinstance(idata, xr.DataTree):
        raise ModelError(f"idata must be the DataTree that fit() returned, not a {type(idata).__name__}.")
    if not (path.is_file() and path.stat().st_size == 0):  # as the tempfile module leaves it
        archive.check_destination(path)
    check_data(recipe, design)
    encoder = RecipeEncoder()
    manifest = {
        "version": VERSION,
        "fingerprint": digests or fingerprint(recipe, design, None),
        "functions": encoder.encode(functions_of(design)),
        "recipe": encoder.encode(reduced(recipe, design)),
        "probes": encoder.encode(_probes(design)),
        "fit": encoder.encode(tree_parts(idata)),
    }
    encoder.meets_copies = True
    manifest |= {"model": encoder.encode(recipe.resolved), "further_models": encoder.encode(recipe.further_resolved)}
    archive.write(path, manifest | {"needs": list(encoder.needs)}, encoder.arrays)


def check_data(recipe: Recipe, design: Design) -> None:
    frames = [recipe.data, *recipe.further_data]
    columns = [(name, data[name]) for data in frames for name in design.columns()]
    for name, values in [*(("index", data.index) for data in frames), *columns]:
        try:
            Encoder().encode(values)
        except NotData as error:
            raise ModelError(
                f"The data's {name!r} holds {error} objects, which cannot be saved. Make them text."
            ) from None


def load(file: str | os.PathLike[str], extra_namespace: Mapping[str, Any] | None) -> tuple[Recipe, xr.DataTree]:
    namespace = as_dict("extra_namespace", extra_namespace)
    with archive.opened(archive.path_of(file)) as (manifest, arrays):
        return read(manifest, arrays, namespace)


def read(manifest: dict[str, Any], arrays: archive.Arrays, namespace: Mapping[str, Any]) -> tuple[Recipe, xr.DataTree]:
    if missing := [name for name in manifest["needs"] if trust.supplied(name, namespace) is None]:
        raise missing_error(missing)
    is_old = manifest["format"] < archive.FORMAT
    decoder = (migration.OldDecoder if is_old else RecipeDecoder)(arrays, namespace)
    functions, recipe, probes, fit = (decoder.decode(manifest[key]) for key in ("functions", "recipe", "probes", "fit"))
    recipe = replace(recipe, namespace=recipe.namespace | trust.namespace_of(functions))
    trust.check_calls(recipe, functions)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # they were given when the model was first made
        if isinstance(decoder, migration.OldDecoder):
            recipe, idata = migration.migrated(recipe, tree_from(fit), decoder.rules(manifest["format"]))
        else:
            resolved, further = (decoder.decode(manifest[key]) for key in ("model", "further_models"))
            recipe, idata = replace(recipe, resolved=resolved, further_resolved=further), tree_from(fit)
        if probes:
            _check_probes(recipe, probes)
    return recipe, idata


def _probes(design: Design, also: Container[str] = ()) -> dict[str, np.ndarray]:
    """Two weighted sums of each numeric result of the caller's functions. Unlike a digest, they survive rounding."""
    probes = {}
    for text, result in own_values(design, also).items():
        if (values := np.asarray(result).ravel()).dtype.kind in "biuf":
            weighted = np.where(np.isfinite(values), values, 0) * np.cos(np.arange(values.size))
            probes[text] = np.array([weighted.sum(), np.abs(weighted).sum()])
    return probes


def _check_probes(recipe: Recipe, saved: Mapping[str, np.ndarray]) -> None:
    """A different function under the same name would give wrong predictions without any sign."""
    found = _probes(recipe.design(), saved)
    for text, probe in saved.items():
        if text in found and not np.allclose(found[text], probe, rtol=0, atol=1e-6 * probe[1]):
            raise ModelError(
                f"{text} gives other values than when the fit was saved. Pass the function it was fitted with."
            )
