"""Fits one estimator, so that its failure stops no other."""

import inspect
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import xarray as xr

from latentmundlak.errors import ModelError
from latentmundlak.model import Model
from latentmundlak.sampling.settings import SAMPLE_ARGUMENTS, settings_of
from latentmundlak.studies.conditional import conditional_fit
from latentmundlak.studies.ladder import Estimator
from latentmundlak.studies.quantities import FAILED, Row, conditional_rows, empty_row, rows_of
from latentmundlak.studies.question import Question
from latentmundlak.support.arguments import require_flags, require_keywords
from latentmundlak.support.threads import bounded_cores

_FLAGS = {"collapse", "discard_tuned_samples", "include_response_params", "omit_offsets"}
_MODEL_ARGUMENTS = set(inspect.signature(Model.__init__).parameters) - {"self", "formula", "data", "priors"}
_FIT_ARGUMENTS = {*inspect.signature(Model.fit).parameters, *SAMPLE_ARGUMENTS} - {
    "self",
    "kwargs",
    "file",
    "file_refit",
}


@dataclass
class Result:
    rows: list[Row]
    seconds: float
    idata: xr.DataTree | None = None

    @classmethod
    def failure(cls, error: Exception, seconds: float = 0.0) -> "Result":
        message = str(error) if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        return cls([empty_row("within", "effect", FAILED, message)], seconds)


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `Model`, and those of `fit`. A fault in the latter would fail every fit, so it is raised."""
    require_keywords("every model or fit", options, _MODEL_ARGUMENTS | _FIT_ARGUMENTS)
    fit = {name: value for name, value in options.items() if name not in _MODEL_ARGUMENTS}
    require_flags(**{name: fit[name] for name in fit.keys() & _FLAGS if fit[name] is not None})
    sizes = (fit.get("draws", 1000), fit.get("tune"), fit.get("chains"), fit.get("cores"))
    further = {name: fit[name] for name in fit.keys() & {"target_accept", "max_treedepth"}}
    settings = settings_of(fit.get("inference_method", "nutpie"), *sizes, 0, False, fit.get("nuts"), further)
    if settings.method == "vi":
        raise ModelError("A comparison needs draws, which inference_method='vi' does not return. Use the default.")
    return {name: value for name, value in options.items() if name in _MODEL_ARGUMENTS}, fit


def run(estimator: Estimator, question: Question, options: Mapping[str, Any]) -> Result:
    started = time.perf_counter()
    try:
        if estimator.is_conditional:
            rows = conditional_rows(estimator, conditional_fit(estimator.model, question.key), question.exposure)
            return Result(rows, time.perf_counter() - started)
        # The rows carry the diagnostics instead of a warning.
        idata = estimator.model.fit(**{"progressbar": False, **options, "compute_convergence_checks": False})
        seconds = time.perf_counter() - started
        with bounded_cores(options.get("cores")):
            rows = rows_of(estimator, estimator.model.read(idata), [question.exposure], question.key)
        return Result(rows, seconds, idata)
    except Exception as error:
        return Result.failure(error, time.perf_counter() - started)
