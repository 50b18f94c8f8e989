"""Runs the sampler on each data frame, and warns of what its draws show."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import xarray as xr

from latentmundlak.calls import checking, fitting, weighting
from latentmundlak.calls.extending import backend_of
from latentmundlak.calls.frames import Frame, blamed_on_frame, frame_seed
from latentmundlak.compat.backend import Backend
from latentmundlak.errors import ModelError
from latentmundlak.results import sandwich, specification, summary
from latentmundlak.results.fit import Fit
from latentmundlak.results.frames import pooled_tree
from latentmundlak.results.table import Table
from latentmundlak.sampling.settings import Settings
from latentmundlak.storage import Request


def backends_of(first: Backend, frames: Sequence[Frame]) -> list[Backend]:
    return [first, *(Backend(first.spec, frame.plan, first.potentials) for frame in frames[1:])]


def check_request(frames: Sequence[Frame], backend: Backend, request: Request, has_file: bool) -> None:
    is_variational, table = request.settings.method == "vi", frames[0].table
    if has_file and (is_variational or backend.is_edited):
        raise ModelError("file= cannot keep a variational fit, or notice changes to backend.model. Leave it out.")
    if len(frames) > 1 and (is_variational or backend.is_edited):
        raise ModelError("Several data frames cannot be fitted by inference_method='vi', or with an edited backend.")
    if table.design.sample.stages:
        weighting.check_approach(fitting.approach_of(table, backend, request.settings, request.collapse))
    if is_variational and sandwich.is_wanted(table.design):
        raise ModelError("inference_method='vi' gives no draws that could be made robust, as this family needs.")


def sampled(frames: Sequence[Frame], first: Backend, request: Request) -> xr.DataTree:
    trees = []
    for place, (frame, backend) in enumerate(zip(frames, backends_of(first, frames), strict=True)):
        settings = replace(request.settings, seed=frame_seed(request.settings.seed, place))
        adjust = (
            partial(sandwich.adjusted, frame.plan, settings.seed) if sandwich.is_wanted(frame.table.design) else None
        )
        with blamed_on_frame(place, len(frames)):
            trees.append(
                fitting.sampled(
                    frame.table, backend, settings, request.collapse, request.omit_offsets, adjust, len(frames)
                )
            )
    return pooled_tree(trees, [frame.table for frame in frames])


def warn_of_faults(fit: Fit, backend: Backend, settings: Settings) -> None:
    if not settings.checks_convergence or settings.method == "laplace":
        return
    summary.warn_unless_converged(fit)
    summary.warn_of_few_frames(fit)
    if not backend.is_edited:  # the checks know only the model that was written
        specification.warn_of_contradictions(fit.frames[0].unadjusted)


def checked(fit: Fit, backends: Sequence[Backend]) -> pd.DataFrame:
    """Each frame is held against its own draws, as they were sampled."""
    owners = [backend_of(backends, frame) for frame in fit.frames]
    tables = [checking.checks_table(f.unadjusted, own.model) for f, own in zip(fit.frames, owners, strict=True)]
    if len(backends) == 1:
        return tables[0]
    return Table(pd.concat(table.assign(frame=backends.index(own)) for table, own in zip(tables, owners, strict=True)))
