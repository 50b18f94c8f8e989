"""The random-intercept cross-lagged panel model against lavaan's fit of the wide data, with gaps."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import linalg

import latentmundlak as lm
from tests.helpers import log_likelihood
from tests.series.dense import X, Y

FOLDER = Path(__file__).parents[1] / "reference"
LAVAAN = pd.read_csv(FOLDER / "cross_lags.csv", index_col="label")
PATHS = {Y: "yy", X: "yx", f"x_{X}": "xx", f"x_{Y}": "xy"}


def panel_model():
    formulas = (lm.bf(f"{name} | mi() ~ C(t) + {X} + {Y} + (1|p|g)") for name in "yx")
    return lm.Model(next(formulas) + next(formulas) + lm.set_rescor(True), pd.read_csv(FOLDER / "panel.csv"))


def test_the_likelihood_at_lavaans_estimates_is_lavaans():
    est = LAVAAN["est"]
    noise, first, between = (
        np.array([[est[f"{kind}_x"], est[f"{kind}_xy"]], [est[f"{kind}_xy"], est[f"{kind}_y"]]])
        for kind in ("noise", "first", "between")
    )
    values = {name: est[label] for name, label in PATHS.items()}
    for prefix, name, place in (("x_", "x", 0), ("", "y", 1)):
        means = est[[f"mean_{name}{t}" for t in range(1, 5)]].to_numpy()
        values |= {f"{prefix}Intercept": means[0], f"{prefix}C(t)": means[1:] - means[0]}
        values |= {f"{prefix}sigma": noise[place, place] ** 0.5, f"{prefix}1|g_sigma": between[place, place] ** 0.5}
    for name, covariance in {"cor(y, x)": noise, "cor(1|g, x_1|g)": between}.items():
        values[name] = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])
    stationary = linalg.solve_discrete_lyapunov(est[["xx", "xy", "yx", "yy"]].to_numpy().reshape(2, 2), noise)
    own, usual = np.linalg.cholesky(first), np.linalg.cholesky(stationary)
    values |= {"x_start_sd": own[0, 0] / usual[0, 0], "start_sd": own[1, 1] / usual[1, 1]}
    values["start_on_x"] = (own[1, 0] - usual[1, 0] * values["x_start_sd"]) / usual[1, 1]
    assert log_likelihood(panel_model(), values) == pytest.approx(est["log_likelihood"], abs=1e-6)


@pytest.mark.slow
def test_the_posterior_agrees_with_lavaans_estimates():
    posterior = panel_model().fit(random_seed=1, progressbar=False)["posterior"]
    for name, label in PATHS.items():
        assert posterior[name].mean() == pytest.approx(LAVAAN["est"][label], abs=0.5 * LAVAAN["se"][label])
        assert posterior[name].std() == pytest.approx(LAVAAN["se"][label], rel=0.15)
