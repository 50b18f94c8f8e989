"""Data in which an unobserved group trait drives both an exposure and the outcome."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from latentmundlak.errors import ModelError
from latentmundlak.support.arguments import require, require_choice, require_count

OUTCOME_FAMILIES = ("gaussian", "bernoulli", "poisson")
EXPOSURE_FAMILIES = ("gaussian", "bernoulli")
SIBLING_ICC = 0.8**2 / (0.8**2 + 1)
_NODES = 40


@dataclass(frozen=True)
class Process:
    """How a group's confound `Ug` and trait `Z` lead to its rows' `X` and `Y`."""

    family: str
    exposure_family: str
    intercept: float
    within: float
    contextual: float
    trait: float
    icc: float
    trait_correlation: float
    group_sd: float
    sigma: float
    confound_mean: float = 0.0

    def __post_init__(self) -> None:
        require_choice("family", self.family, OUTCOME_FAMILIES)
        require_choice("exposure_family", self.exposure_family, EXPOSURE_FAMILIES)
        for name, value in vars(self).items():
            if not name.endswith("family"):
                require(isinstance(value, numbers.Real) and math.isfinite(value), name, "a finite number", value)
        require(0 < self.icc < 1, "icc", "between 0 and 1", self.icc)
        require(abs(self.trait_correlation) < 1, "trait_correlation", "between -1 and 1", self.trait_correlation)
        require(self.group_sd >= 0, "group_sd", "zero or positive", self.group_sd)
        require(self.sigma > 0, "sigma", "positive", self.sigma)

    @property
    def confound_sd(self) -> float:
        """Rows scatter around the confound with sd 1, so the intraclass correlation fixes this."""
        return math.sqrt(self.icc / (1 - self.icc))

    def confound(self, trait: np.ndarray, own: np.ndarray) -> np.ndarray:
        r = self.trait_correlation
        return self.confound_mean + self.confound_sd * (r * trait + math.sqrt(1 - r**2) * own)

    def frame(self, codes: np.ndarray, groups: int, generator: np.random.Generator) -> pd.DataFrame:
        trait, own, intercepts = generator.standard_normal((3, groups))[:, codes]
        confound = self.confound(trait, own)
        exposure: Any = generator.normal(confound)
        if self.exposure_family == "bernoulli":
            exposure = generator.binomial(1, expit(exposure))
        group_part = self.contextual * confound + self.trait * trait + self.group_sd * intercepts
        outcome = self._outcome(self.intercept + self.within * exposure + group_part, generator)
        data = pd.DataFrame({"id": codes + 1, "Y": outcome, "X": exposure, "Z": trait, "Ug": confound})
        data.attrs["truth"] = self.truth()
        data.attrs["model"] = {"formula": "Y ~ X + Z", "exposure": "X", "group": "id", "family": self.family}
        return data

    def _outcome(self, predictor: np.ndarray, generator: np.random.Generator) -> Any:
        if self.family == "gaussian":
            return generator.normal(predictor, self.sigma)
        if self.family == "bernoulli":
            return generator.binomial(1, expit(predictor))
        if predictor.max() > 40:
            raise ModelError("These effects give Poisson counts too large to store. Choose smaller ones.")
        return generator.poisson(np.exp(predictor))

    def truth(self) -> dict[str, float]:
        """By quantity. A key that goes on to name a scale holds for estimates on that scale."""
        contextual, scales = self.contextual, {"per between-group sd": self.contextual * self.confound_sd}
        if self.exposure_family == "bernoulli":
            contextual, scales = self._binary_effects()
        truth = {"within": self.within, "contextual": contextual, "between": self.within + contextual, "Z": self.trait}
        truth |= {f"contextual {scale}": value for scale, value in scales.items()}
        if self.exposure_family == "bernoulli":
            truth["between per unit of the proportion"] = truth["between"]
        return {key: float(value) for key, value in truth.items()}

    def _binary_effects(self) -> tuple[float, dict[str, float]]:
        """The confound is not quite linear in a group's true proportion or its logit, so these are the slopes of
        the best linear fit in the population, given `Z`."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
        weights = weights / weights.sum()
        trait: np.ndarray = np.repeat(nodes, _NODES)
        own = np.tile(nodes, _NODES)
        confound, mass = self.confound(trait, own), np.outer(weights, weights).ravel()
        proportion = (expit(confound[:, None] + nodes) @ weights).clip(1e-15, 1 - 1e-15)

        def slope_and_sd(mean: np.ndarray) -> tuple[float, float]:
            moments = np.cov([mean, trait, self.contextual * confound], aweights=mass, ddof=0)
            return np.linalg.solve(moments[:2, :2], moments[:2, 2])[0], math.sqrt(moments[0, 0])

        (per_unit, _), (per_logit, sd) = slope_and_sd(proportion), slope_and_sd(logit(proportion))
        scales = {"per unit of the proportion": per_unit, "per logit": per_logit}
        return per_unit, scales | {"per between-group sd": per_logit * sd}


def siblings(
    groups: int = 300,
    sizes: int | Sequence[int] | None = None,
    *,
    family: str = "gaussian",
    exposure_family: str = "gaussian",
    within: float = 1.0,
    contextual: float = 3.0,
    trait: float = -0.5,
    intercept: float = -2.0,
    icc: float = SIBLING_ICC,
    trait_correlation: float = 0.0,
    group_sd: float = 0.0,
    sigma: float = 1.0,
    seed: Any = None,
) -> pd.DataFrame:
    """Families of two or three, with columns `id`, `Y`, `X`, `Z` and the confound `Ug`.

    `X` is `Ug` plus standard normal noise, or a Bernoulli draw with that logit; `icc` is the share of `Ug` in the
    variance of that sum. `Y` depends on `X` (`within`), `Ug` (`contextual`), the group trait `Z` (`trait`) and a
    group intercept with sd `group_sd`. `sizes` is one size, or several that the groups take in turn; by default
    it is 2 plus a Poisson count with mean 0.2. The true effects are in `attrs["truth"]`.
    """
    process = Process(
        family, exposure_family, intercept, within, contextual, trait, icc, trait_correlation, group_sd, sigma
    )
    require_count("groups", groups, 2)
    generator = generator_of(seed)
    counts = 2 + generator.poisson(0.2, groups) if sizes is None else np.resize(_checked_sizes(sizes), groups)
    return process.frame(np.repeat(np.arange(groups), counts), groups, generator)


def confounded_groups(
    groups: int = 30,
    rows: int = 200,
    *,
    family: str = "bernoulli",
    exposure_family: str = "gaussian",
    within: float = 1.0,
    contextual: float = 1.0,
    trait: float = -0.5,
    intercept: float = -2.0,
    icc: float = 0.5,
    trait_correlation: float = 0.0,
    group_sd: float = 0.0,
    sigma: float = 1.0,
    confound_mean: float = 1.5,
    seed: Any = None,
) -> pd.DataFrame:
    """The design of Statistical Rethinking 2023, lecture 12: each of `rows` rows joins a group at random.

    The columns and the other arguments are those of `siblings`.
    """
    effects = (intercept, within, contextual, trait)
    process = Process(family, exposure_family, *effects, icc, trait_correlation, group_sd, sigma, confound_mean)
    require_count("groups", groups, 2)
    require_count("rows", rows, 2)
    generator = generator_of(seed)
    return process.frame(generator.integers(groups, size=rows), groups, generator)


def _checked_sizes(sizes: Any) -> np.ndarray:
    counts = list(sizes) if pd.api.types.is_list_like(sizes) else [sizes]
    require(bool(counts), "sizes", "a whole number, or a list of them", sizes)
    for count in counts:
        require_count("sizes", count, 1)
    return np.array(counts)


def generator_of(seed: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ModelError(f"seed= is a whole number from 0 up, or a NumPy generator, not {seed!r}.") from None
