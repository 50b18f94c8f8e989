"""`fit(file=)`: a saved fit in place of sampling again."""

import os
from collections.abc import Callable
from pathlib import Path

import xarray as xr

from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, warn
from latentmundlak.recipe import Recipe
from latentmundlak.storage import archive, fits
from latentmundlak.storage.fingerprint import Request, fingerprint
from latentmundlak.storage.trees import tree_from
from latentmundlak.storage.values import Decoder

POLICIES = ("on_change", "never", "always")


def cached_fit(
    file: str | os.PathLike[str],
    policy: str,
    recipe: Recipe,
    design: Design,
    request: Request,
    sample: Callable[[], xr.DataTree],
) -> xr.DataTree:
    path = archive.path_of(file)
    fits.check_data(recipe, design)
    digests = fingerprint(recipe, design, request)
    if policy != "always" and archive.is_saved_fit(path):
        with archive.opened(path) as (manifest, arrays):
            changed = [part for part, digest in digests.items() if manifest["fingerprint"].get(part) != digest]
            is_reused = policy == "never" or not changed
            saved = tree_from(Decoder(arrays).decode(manifest["fit"])) if is_reused else None
        if saved is not None:
            _check_stale(path, [part for part in changed if part != "sampler settings"])
            return saved
    archive.check_destination(path)
    idata = sample()
    try:
        fits.save(path, recipe, design, idata, digests)
    except (OSError, ModelError) as error:  # a full disk must not cost the draws
        warn(f"The fit was not saved: {error} Save it elsewhere with model.save().")
    return idata


def _check_stale(path: Path, changed: list[str]) -> None:
    what = f"The fit in {path} was made with other {' and '.join(changed)} than this model has."
    remedy = "Pass file_refit='on_change' to refit, or get the saved model with load()."
    if {"formulas", "parameter names"}.intersection(changed):
        raise ModelError(f"{what} {remedy}")
    if changed:
        warn(f"{what} These draws are not this model's posterior. {remedy}")
