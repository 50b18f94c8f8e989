"""The arguments of `fit()` that decide the draws."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm

from latentmundlak.errors import ModelError, near_miss
from latentmundlak.support.arguments import (
    as_dict,
    require,
    require_count,
    require_flags,
    require_keywords,
    require_probability,
)
from latentmundlak.support.threads import usable_cores

METHODS = ("blackjax", "laplace", "numpyro", "nutpie", "pymc", "vi")

# PyMC's names for NUTS settings, and nutpie's.
_NUTPIE_NAMES = {"max_treedepth": "maxdepth"}
_WITHOUT_EFFECT = ("blas_cores", "progressbar_theme", "mp_ctx", "jitter_max_retries")
# Arguments of pm.sample, and NUTS settings, that only PyMC's own sampler honours.
_PYMC_ARGUMENTS = {"step", "callback", "trace", "keep_warning_stat"}
_PYMC_NUTS = {
    "step_scale",
    "early_max_treedepth",
    "Emax",
    "gamma",
    "k",
    "t0",
    "adapt_step_size",
    "scaling",
    "potential",
}
# What fit() takes beside its named arguments.
SAMPLE_ARGUMENTS = frozenset({*inspect.signature(pm.sample).parameters, "target_accept", "max_treedepth"}) - {
    "kwargs",
    "model",
}
# Arguments of nutpie.sample that fit() decides, each with what to write in its place.
_NOT_FOR_NUTPIE = {
    **{
        key: f"Use fit({key.removeprefix('num_')}=)."
        for name in ("draws", "tune", "chains")
        for key in (name, f"num_{name}")
    },
    "cores": "Use fit(cores=).",
    "seed": "Use fit(random_seed=).",
    "progress_bar": "Use fit(progressbar=).",
    "save_warmup": "Use fit(discard_tuned_samples=False).",
    "zarr_store": "Use fit(file=).",
    "blocking": "fit() returns when it has finished.",
    "return_raw_trace": "fit() always returns a DataTree.",
    **dict.fromkeys(["sampler", "microcanonical_trajectory"], "The fit and its checks are those of ordinary NUTS."),
}
_AS_FIT_SETS = (("sampler", "nuts"), ("blocking", True), ("save_warmup", True), ("microcanonical_trajectory", False))
_STEP_ARGUMENTS = {step.name for step in pm.step_methods.STEP_METHODS} | {"start"}


@dataclass(frozen=True)
class Settings:
    method: str
    draws: int
    tune: int | None
    chains: int
    cores: int | None
    seed: int
    progressbar: bool
    keeps_warmup: bool
    checks_convergence: bool
    nuts: dict[str, Any] = field(default_factory=dict)
    for_pymc: dict[str, Any] = field(default_factory=dict)  # what only pm.sample or pm.fit understands

    @property
    def parallel_chains(self) -> int:
        """Left to themselves, the samplers would go by the host's cores, and not by a container's."""
        return min(self.cores or self.chains, self.chains, usable_cores())


def settings_of(
    method: str, draws: int, tune: int | None, chains: int | None, cores: int | None, random_seed: Any,
    keeps_warmup: bool, nuts: dict[str, Any] | None, options: dict[str, Any],
) -> Settings:  # fmt: skip
    method, options, nuts = str(method).lower(), dict(options), as_dict("nuts", nuts)
    if method not in METHODS:
        raise ModelError(
            f"'{method}' is not a supported inference method. Must be one of: {', '.join(METHODS)}."
            f"{near_miss(method, METHODS)}"
        )
    _check_sizes(draws, tune, chains, cores)
    _check_options(method, options)
    nuts = _with_nuts_options(nuts, options)
    if not options.pop("return_inferencedata", True):
        raise ModelError("fit() always returns a DataTree; leave out return_inferencedata=False.")
    progressbar = not options.pop("quiet", False) and bool(options.pop("progressbar", True))
    checks_convergence = options.pop("compute_convergence_checks", True)
    options = {key: value for key, value in options.items() if value is not None and key != "progressbar"}
    is_per_chain = isinstance(options.get("initvals"), list | tuple)
    if method == "nutpie" and (options.keys() & _PYMC_ARGUMENTS or nuts.keys() & _PYMC_NUTS or is_per_chain):
        method = "pymc"
    if method == "nutpie":
        nuts = _for_nutpie(nuts)
        options = {key: value for key, value in options.items() if key not in _WITHOUT_EFFECT}
        tune = 1 if tune == 0 else tune  # nutpie panics without warm-up
    tune = 1000 if tune is None and (keeps_warmup or method != "nutpie") else tune
    return Settings(
        method, int(draws), tune if tune is None else int(tune), int(chains or 4), cores, seed_of(random_seed),
        progressbar, keeps_warmup, checks_convergence, nuts, options,
    )  # fmt: skip


def _for_nutpie(nuts: dict[str, Any]) -> dict[str, Any]:
    changed = (key for key in _NOT_FOR_NUTPIE if key in nuts and (key, nuts[key]) not in _AS_FIT_SETS)
    if key := next(changed, None):
        raise ModelError(f"nuts= cannot set {key}={nuts[key]!r}. {_NOT_FOR_NUTPIE[key]}")
    if "maxdepth" in nuts:
        require_count("maxdepth", nuts["maxdepth"], 1)
    return {_NUTPIE_NAMES.get(key, key): value for key, value in nuts.items()}


@contextmanager
def nutpie_refusals(settings: Settings) -> Iterator[None]:
    """nutpie refuses a setting with any of several errors, before it samples."""
    try:
        yield
    except (AttributeError, ImportError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        if settings.method != "nutpie" or not settings.nuts.keys() - {"target_accept"}:
            raise
        raise ModelError(f"nutpie could not run with nuts={settings.nuts}: {error}") from error


def _check_sizes(draws: Any, tune: Any, chains: Any, cores: Any) -> None:
    require_count("draws", draws, 1)
    for name, value, least in (("tune", tune, 0), ("chains", chains, 1), ("cores", cores, 1)):
        if value is not None:
            require_count(name, value, least)


def _with_nuts_options(nuts: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Takes the settings that may also stand outside `nuts` out of `options`."""
    for key in (key for key in ("target_accept", "max_treedepth") if key in options):
        value = options.pop(key)
        if nuts.setdefault(key, value) != value:
            raise ModelError(f"{key}= and nuts= give different values of {key}. Keep one.")
    if "target_accept" in nuts:
        require_probability("target_accept", nuts["target_accept"])
    if "max_treedepth" in nuts:
        require_count("max_treedepth", nuts["max_treedepth"], 1)
    return nuts


def _check_options(method: str, options: dict[str, Any]) -> None:
    """`pm.fit` hands its arguments on through several calls, and refuses the unknown ones itself."""
    if method != "vi":
        known = SAMPLE_ARGUMENTS | _STEP_ARGUMENTS | ({*_PYMC_NUTS, "is_cov"} if method == "pymc" else set())
        require_keywords("fit()", options, known | {"file", "file_refit", "collapse", "inference_method"})
    initvals = options.get("initvals")
    require(
        isinstance(initvals, Mapping | list | tuple | None), "initvals", "a dict, or a list of one per chain", initvals
    )
    require_flags(**{name: options[name] for name in options.keys() & {"quiet", "compute_convergence_checks"}})


def seed_of(random_seed: Any) -> int:
    """One integer from any seed or generator that NumPy or PyMC accepts. None gives a fresh one."""
    if isinstance(random_seed, np.random.RandomState):
        return int(random_seed.randint(2**31))
    try:
        return int(np.random.default_rng(random_seed).integers(2**62))
    except (TypeError, ValueError):
        raise ModelError(
            f"random_seed= takes a whole number from 0 up, a list of them or a NumPy generator, not {random_seed!r}."
        ) from None
