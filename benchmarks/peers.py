"""Simulated data, and each benchmark model twice: as a formula, and written by hand in PyMC."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

MEAN, DEVIATION = "latent(X, gr=id)", "within(X, gr=id, latent=True)"


def simulate(
    groups: int, seed: int, extra_rows: float = 0.2, exposure: str = "gaussian", outcome: str = "gaussian"
) -> pd.DataFrame:
    """Siblings: a within effect of 1 and a contextual effect of 3. `W` is a second exposure."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(groups), 2 + rng.poisson(extra_rows, groups))
    confound, trait, other, slope = (rng.normal(size=groups)[group] for _ in range(4))
    x, w = rng.normal(0.8 * confound), rng.normal(0.4 * confound + 0.7 * other)
    if exposure == "bernoulli":
        x = rng.binomial(1, 1 / (1 + np.exp(-x)))
    eta = -2 + x + 2.4 * confound - 0.5 * trait + 0.4 * slope * (x - 0.8 * confound) * (extra_rows > 1)
    y = rng.binomial(1, 1 / (1 + np.exp(-eta))) if outcome == "bernoulli" else rng.normal(eta)
    data = pd.DataFrame({"id": group, "Y": y, "X": x, "W": w, "Z": trait, "X2": x})
    by_group = data.groupby("id")["X"]
    return data.assign(school=group // 10, Xbar=by_group.transform("mean"), Xse=by_group.transform("sem"))


@dataclass(frozen=True)
class Case:
    """Both sides get Normal(0, sd) priors on `locations` and Exponential(1) priors on `scales`."""

    formulas: tuple[str, ...]
    locations: dict[str, float]
    scales: tuple[str, ...]
    by_hand: Callable[[Any, dict[str, Any], pd.DataFrame], None]
    design: dict[str, Any]

    @property
    def family(self) -> str:
        return self.design.get("outcome", "gaussian")


def _by_group(pm: Any, name: str, data: pd.DataFrame) -> Any:
    return pm.Normal(name, shape=data["id"].nunique())[data["id"].to_numpy()]


def _observe(pm: Any, name: str, eta: Any, sigma: Any, data: pd.DataFrame) -> None:
    if sigma is None:
        pm.Bernoulli(f"{name}_observed", logit_p=eta, observed=data[name])
    else:
        pm.Normal(f"{name}_observed", eta, sigma, observed=data[name])


def _common(pm: Any, p: dict[str, Any], data: pd.DataFrame) -> Any:
    return p["Intercept"] + p["Z"] * data["Z"].to_numpy() + p["1|id_sigma"] * _by_group(pm, "a", data)


def _latent_mean(pm: Any, p: dict[str, Any], data: pd.DataFrame) -> Any:
    mean = p["X_Intercept"] + p["X_Z"] * data["Z"].to_numpy() + p["X_1|id_sigma"] * _by_group(pm, "u", data)
    _observe(pm, "X", mean, p.get("X_sigma"), data)
    return mean


def _latent(pm: Any, p: dict[str, Any], data: pd.DataFrame) -> None:
    eta = _common(pm, p, data) + p["X"] * data["X"].to_numpy() + p[MEAN] * _latent_mean(pm, p, data)
    _observe(pm, "Y", eta, p.get("sigma"), data)


def _centred(pm: Any, p: dict[str, Any], data: pd.DataFrame) -> None:
    mean = _latent_mean(pm, p, data)
    slope = p[DEVIATION] + p[f"{DEVIATION}|id_sigma"] * _by_group(pm, "s", data)
    _observe(pm, "Y", _common(pm, p, data) + slope * (data["X"].to_numpy() - mean) + p[MEAN] * mean, p["sigma"], data)


def _imputed(pm: Any, p: dict[str, Any], data: pd.DataFrame) -> None:
    true = (
        p["X2_Intercept"]
        + p["X2_1|id_sigma"] * _by_group(pm, "u", data)
        + p["X2_sigma"] * pm.Normal("e", shape=len(data))
    )
    _observe(pm, "X2", true, data["Xse"].to_numpy(), data)
    _observe(pm, "Y", _common(pm, p, data) + p["X"] * data["X"].to_numpy() + p["mi(X2)"] * true, p["sigma"], data)


def _two_means(pm: Any, p: dict[str, Any], data: pd.DataFrame) -> None:
    x, w, z = (data[name].to_numpy() for name in "XWZ")
    between, within = pm.Uniform("between", -1, 1), pm.Uniform("within", -1, 1)
    first, second = _by_group(pm, "u", data), _by_group(pm, "v", data)
    x_mean = p["X_Intercept"] + p["X_Z"] * z + p["X_1|id_sigma"] * first
    w_mean = p["W_Intercept"] + p["W_Z"] * z + p["W_1|id_sigma"] * (between * first + (1 - between**2) ** 0.5 * second)
    _observe(pm, "X", x_mean, p["X_sigma"], data)
    _observe(
        pm,
        "W",
        w_mean + p["W_sigma"] * within * (x - x_mean) / p["X_sigma"],
        p["W_sigma"] * (1 - within**2) ** 0.5,
        data,
    )
    eta = _common(pm, p, data) + p["X"] * x + p["W"] * w + p[MEAN] * x_mean + p["latent(W, gr=id)"] * w_mean
    _observe(pm, "Y", eta, p["sigma"], data)


def _slopes(pm: Any, p: dict[str, Any], data: pd.DataFrame) -> None:
    slope = p["X"] + p["X|id_sigma"] * _by_group(pm, "s", data)
    _observe(pm, "Y", _common(pm, p, data) + slope * data["X"].to_numpy(), p["sigma"], data)


def _nested(pm: Any, p: dict[str, Any], data: pd.DataFrame) -> None:
    school = p["1|school_sigma"] * _by_group(pm, "s", data.assign(id=data["id"] // 10))
    _observe(pm, "Y", _common(pm, p, data) + school + p["X"] * data["X"].to_numpy(), p["sigma"], data)


_LATENT = (f"Y ~ X + Z + {MEAN} + (1|id)",)
_OUTCOME = {"Intercept": 5.0, "Z": 1.0}
_EXPOSURE = {MEAN: 2.5, "X_Intercept": 5.0, "X_Z": 1.0}
_ALL = _OUTCOME | _EXPOSURE | {"X": 1.0}
_SDS = ("1|id_sigma", "X_1|id_sigma", "sigma", "X_sigma")

CASES = {
    "gaussian": Case(_LATENT, _ALL, _SDS, _latent, {}),
    "bernoulli": Case(_LATENT, _ALL, (*_SDS[:2], "X_sigma"), _latent, {"outcome": "bernoulli"}),
    "binary_exposure": Case(_LATENT, _ALL, _SDS[:3], _latent, {"exposure": "bernoulli"}),
    "mi": Case(
        ("Y ~ X + Z + mi(X2) + (1|id)", "X2 | mi(Xse) ~ (1|id)"),
        _OUTCOME | {"X": 1.0, "mi(X2)": 1.0, "X2_Intercept": 5.0},
        ("1|id_sigma", "sigma", "X2_1|id_sigma", "X2_sigma"),
        _imputed,
        {},
    ),
    "centred_slopes": Case(
        (f"Y ~ {DEVIATION} + Z + {MEAN} + (1 + {DEVIATION}|id)",),
        _OUTCOME | _EXPOSURE | {DEVIATION: 1.0},
        (*_SDS, f"{DEVIATION}|id_sigma"),
        _centred,
        {"extra_rows": 8},
    ),
    "two_means": Case(
        (f"Y ~ X + W + Z + {MEAN} + latent(W, gr=id) + (1|id)",),
        _ALL | {"W": 1.0, "latent(W, gr=id)": 2.5, "W_Intercept": 5.0, "W_Z": 1.0},
        (*_SDS, "W_1|id_sigma", "W_sigma"),
        _two_means,
        {},
    ),
    "slopes": Case(
        ("Y ~ X + Z + (1 + X|id)",),
        _OUTCOME | {"X": 1.0},
        ("1|id_sigma", "X|id_sigma", "sigma"),
        _slopes,
        {"extra_rows": 8},
    ),
    "nested": Case(
        ("Y ~ X + Z + (1|school) + (1|id)",),
        _OUTCOME | {"X": 1.0},
        ("1|id_sigma", "1|school_sigma", "sigma"),
        _nested,
        {"extra_rows": 8},
    ),
}
