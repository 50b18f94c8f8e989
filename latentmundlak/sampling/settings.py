"""The arguments of `fit()` that decide the draws."""

import numbers
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from latentmundlak.errors import ModelError, near_miss

METHODS = ("blackjax", "laplace", "numpyro", "nutpie", "pymc", "vi")

# PyMC's names for NUTS settings, and nutpie's.
_NUTPIE_NAMES = {"max_treedepth": "maxdepth"}
_WITHOUT_EFFECT = ("compute_convergence_checks", "blas_cores", "progressbar_theme", "mp_ctx")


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


def settings_of(
    method: str, draws: int, tune: int | None, chains: int | None, cores: int | None, random_seed: Any,
    keeps_warmup: bool, nuts: dict[str, Any] | None, options: dict[str, Any],
) -> Settings:  # fmt: skip
    method, options, nuts = str(method).lower(), dict(options), dict(nuts or {})
    if method not in METHODS:
        raise ModelError(
            f"'{method}' is not a supported inference method. Must be one of: {', '.join(METHODS)}.{near_miss(method, METHODS)}"
        )
    for name, value, least in (("draws", draws, 1), ("tune", tune, 0), ("chains", chains, 1), ("cores", cores, 1)):
        if value is not None and (not isinstance(value, numbers.Integral) or value < least):
            raise ModelError(f"{name}= must be a whole number, at least {least}, not {value!r}.")
    nuts |= {key: options.pop(key) for key in ("target_accept", "max_treedepth") if key in options}
    progressbar = bool(options.pop("progressbar", True)) and not options.pop("quiet", False)
    checks_convergence = options.get("compute_convergence_checks", True)
    if method == "nutpie":
        nuts = {_NUTPIE_NAMES.get(key, key): value for key, value in nuts.items()}
        options = {key: value for key, value in options.items() if key not in _WITHOUT_EFFECT}
    tune = 1000 if tune is None and (keeps_warmup or method != "nutpie") else tune
    return Settings(
        method, int(draws), tune if tune is None else int(tune), int(chains or 4), cores, seed_of(random_seed),
        progressbar, keeps_warmup, checks_convergence, nuts, options,
    )  # fmt: skip


def seed_of(random_seed: Any) -> int:
    """One integer from any seed or generator that NumPy or PyMC accepts. None gives a fresh one."""
    if isinstance(random_seed, np.random.RandomState):
        return int(random_seed.randint(2**31))
    return int(np.random.default_rng(random_seed).integers(2**62))
