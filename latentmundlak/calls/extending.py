"""The groups that calls after the fit add to a DataTree, from each data frame's own rows and draws."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from latentmundlak.calls import predicting, prior_draws
from latentmundlak.calls.frames import frame_seed
from latentmundlak.compat import adapter
from latentmundlak.compat.backend import Backend
from latentmundlak.errors import ModelError
from latentmundlak.results.fit import Fit
from latentmundlak.results.frames import Groups, groups_over_frames
from latentmundlak.results.prediction import Prediction
from latentmundlak.sampling.settings import seed_of


def predictions(
    model: Any, fit: Fit, data: Any, seed: Any, draws_response: bool, resp: str | None, has_group_effects: bool
) -> Groups:
    def run(frame: Fit, own_seed: int) -> Groups:
        prediction = Prediction(frame, data, own_seed, resp, has_group_effects)
        return predicting.predictions(prediction, draws_response, model=model, random_seed=seed, data=data)

    return _seeded(fit, seed, run)


def log_likelihoods(model: Any, fit: Fit, data: Any, seed: Any) -> Groups:
    if len(fit.frames) > 1 and data is None and adapter.overrides(model.family, "log_likelihood"):
        raise ModelError("This family's own log_likelihood reads one data frame. Pass the rows that you mean in data=.")
    return _seeded(
        fit, seed, lambda frame, own: predicting.log_likelihoods(Prediction(frame, data, own), model=model, data=data)
    )


def _seeded(fit: Fit, random_seed: Any, run: Callable[[Fit, int], Groups]) -> Groups:
    seed, places = seed_of(random_seed), itertools.count()
    return groups_over_frames(fit, lambda frame: run(frame, frame_seed(seed, next(places))))


def log_priors(backends: Sequence[Backend], fit: Fit) -> Groups:
    def run(frame: Fit) -> Groups:
        return {"log_prior": prior_draws.log_prior(backend_of(backends, frame).model, frame)}

    return groups_over_frames(fit, run)


def backend_of(backends: Sequence[Backend], frame: Fit) -> Backend:
    return next(backend for backend in backends if backend.plans(True).table is frame.table)
