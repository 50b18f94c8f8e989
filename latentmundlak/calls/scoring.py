"""Carries out `loo()`, `waic()` and `r2_score()`. Each data frame is scored by its own draws."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import arviz as az
import numpy as np
from arviz_stats.base import array_stats
from arviz_stats.utils import ELPDData

from latentmundlak.calls import predicting, weighting
from latentmundlak.results import cross_validation
from latentmundlak.results.fit import Fit
from latentmundlak.results.prediction import Prediction

_COMPARE = "Test the terms that two models differ in with hypothesis()."


def loo(fit: Fit, by: str | None, **options: Any) -> ELPDData:
    weighting.refuse(fit.design, "loo()", _COMPARE)
    options |= {"pointwise": True} if len(fit.frames) > 1 else {}
    return _averaged([cross_validation.loo(frame.unadjusted, by, **options) for frame in fit.frames])


def waic(fit: Fit) -> cross_validation.WAIC:
    weighting.refuse(fit.design, "waic()", _COMPARE)
    predictions = (Prediction(frame, None, 0) for frame in fit.frames)
    return _averaged([cross_validation.waic(own.log_likelihood()[own.name]) for own in predictions])


def _averaged[Score: ELPDData](scores: Sequence[Score]) -> Score:
    """Each unit's mean score over the frames, and its worst diagnostic."""
    first = scores[0]
    if len(scores) == 1:
        return first
    pointwise = first.elpd_i.copy(data=np.mean([score.elpd_i for score in scores], axis=0))
    changes = {
        "elpd_i": pointwise,
        "elpd": float(pointwise.sum()),
        "se": float(np.sqrt(pointwise.size * pointwise.var())),
        "p": float(np.mean([score.p for score in scores])),
        "warning": any(score.warning for score in scores),
    }
    if getattr(first, "pareto_k", None) is not None:
        changes["pareto_k"] = first.pareto_k.copy(data=np.max([score.pareto_k for score in scores], axis=0))
        changes["log_weights"] = None  # they belong to one frame's draws
    return replace(first, **changes)


def r2_score(fit: Fit, summary: bool) -> Any:
    weighting.refuse(fit.design, "r2_score()", "variances() gives the population's R².")
    if len(fit.frames) == 1:
        return predicting.r2_score(fit, summary)
    draws = np.concatenate([predicting.r2_score(frame, summary=False) for frame in fit.frames])
    if not summary:
        return draws
    point, kind, prob = (az.rcParams[f"stats.{key}"] for key in ("point_estimate", "ci_kind", "ci_prob"))
    numbers = [getattr(np, point)(draws), *getattr(array_stats, kind)(draws, prob)]
    return predicting.r2_score(fit.frames[0], summary=True)._make(map(float, numbers))
