"""Latent Mundlak models from R-style formulas: Bambi's syntax plus latent(), me() and mi()."""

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
    load_data,
    math,
)

from latentmundlak.errors import ConvergenceWarning, ModelError
from latentmundlak.formula.containers import bf, lf, nlf, set_mecor, set_rescor
from latentmundlak.model import Model, get_prior, load
from latentmundlak.priors.addresses import set_prior
from latentmundlak.results.tree import VERSION as __version__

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
    "__version__",
    "bf",
    "clear_data_home",
    "config",
    "get_prior",
    "lf",
    "load",
    "load_data",
    "math",
    "nlf",
    "set_mecor",
    "set_prior",
    "set_rescor",
]
