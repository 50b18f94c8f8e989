"""Latent Mundlak models from R-style formulas: Bambi's syntax plus latent(), me() and mi()."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

# Importing PyMC makes a million objects and no garbage. Not searching them saves a sixth of the time.
_collects = gc.isenabled()
gc.disable()
try:
    import bambi  # noqa: F401
finally:
    if _collects:
        gc.enable()

from bambi import (
    Family,
    Formula,
    Likelihood,
    Link,
    PlottingFutureWarning,
    Prior,
    PyMCModel,
    clear_data_home,
    config,
    math,
)

from latentmundlak.compat.adapter import families
from latentmundlak.datasets import load_data
from latentmundlak.errors import ConvergenceWarning, ModelError, SpecificationWarning
from latentmundlak.formula.containers import bf, lf, nlf, set_mecor, set_rescor
from latentmundlak.model import Model, get_prior, load
from latentmundlak.priors.addresses import set_prior
from latentmundlak.results.tree import VERSION as __version__

if TYPE_CHECKING:
    from latentmundlak import interpret, simulate
    from latentmundlak.studies.comparison import compare, compare_estimators

__all__ = [
    "ConvergenceWarning",
    "Family",
    "Formula",
    "Likelihood",
    "Link",
    "Model",
    "ModelError",
    "PlottingFutureWarning",
    "Prior",
    "PyMCModel",
    "SpecificationWarning",
    "__version__",
    "bf",
    "clear_data_home",
    "compare",
    "compare_estimators",
    "config",
    "families",
    "get_prior",
    "interpret",
    "lf",
    "load",
    "load_data",
    "math",
    "nlf",
    "set_mecor",
    "set_prior",
    "set_rescor",
    "simulate",
]


def __getattr__(name: str) -> Any:
    """Studies and plots are imported on first use, to keep start-up short."""
    if name in ("interpret", "simulate"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("compare", "compare_estimators"):
        return getattr(importlib.import_module(f"{__name__}.studies.comparison"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
