"""`fit(file=)`: a saved fit in place of sampling again."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xarray as xr

from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, warn
from latentmundlak.storage import archive, fits
from latentmundlak.storage.fingerprint import DEFAULTS, Request, defaults_digest, fingerprint
from latentmundlak.storage.recipe import Recipe
from latentmundlak.storage.recipes import own_objects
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
            recorded, saved = _recorded(manifest, arrays, recipe, design, digests)
            changed = [part for part, digest in digests.items() if recorded.get(part) != digest]
            if policy != "never" and changed:
                saved = None
            elif saved is None:
                saved = tree_from(Decoder(arrays).decode(manifest["fit"]))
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


def _recorded(
    manifest: dict[str, Any], arrays: archive.Arrays, recipe: Recipe, design: Design, digests: dict[str, str | None]
) -> tuple[dict[str, str | None], xr.DataTree | None]:
    """The file's digests and, if its format is older, its converted fit. The same text may have meant another model."""
    recorded = manifest["fingerprint"]
    if manifest["format"] == archive.FORMAT or recorded["formulas"] != digests["formulas"]:
        return recorded, None
    try:
        old, idata = fits.read(manifest, arrays, own_objects(recipe, design))
    except ModelError:  # it needs code that this model lacks, so it is another's
        return recorded, None
    return recorded | {DEFAULTS: defaults_digest(old)}, idata


def _check_stale(path: Path, changed: list[str]) -> None:
    what = f"The fit in {path} was made with other {' and '.join(changed)} than this model has."
    remedy = "Pass file_refit='on_change' to refit, or get the saved model with load()."
    if {"formulas", "parameter names"}.intersection(changed):
        raise ModelError(f"{what} {remedy}")
    if changed:
        warn(f"{what} These draws are not this model's posterior. {remedy}")
