"""What is read from a fitted series, against long simulations and closed forms."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import linalg

import latentmundlak as lm
from tests.invention import invented_posterior
from tests.series import dense
from tests.series.dense import X, Y, diary, over_time
from tests.series.test_density import DECAY, NOISE, PAIR, pair

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"


def rows_of(table, effect):
    own = table.loc[[effect]]
    return dict(zip(zip(own.get("response", ["y"] * len(own)), own["variable"], strict=True), own["mean"], strict=True))


def test_the_long_run_is_where_the_outcome_settles():
    model = pair(diary(), " + w", " + w")
    table = model.effects(invented_posterior(model, values=PAIR | {"w": 0.5, "x_w": -0.25}))
    held, state = 0.0, np.zeros(2)
    for _ in range(200):
        held, state = 0.4 * held + 0.3, DECAY @ state + [-0.25, 0.5]
    assert rows_of(table, "lagged") == pytest.approx(
        {("x", "x"): 0.5, ("x", "y"): -0.2, ("y", "x"): 0.3, ("y", "y"): 0.4}
    )
    expected = {("y", "x"): held, ("x", "y"): -0.2 / 0.5, ("x", "w"): state[0], ("y", "w"): state[1]}
    assert rows_of(table, "long_run") == pytest.approx(expected)


def test_a_series_that_does_not_settle_has_no_long_run():
    model = lm.Model(f"y ~ w + {Y} + (1|g)", diary())
    assert list(model.effects(invented_posterior(model, values={Y: 1.02})).index) == ["lagged"]


def test_lagged_effects_are_standardized_within_each_person():
    model, own = pair(diary(), f" + (0 + {X}|g)", sigma=["sigma ~ (1|g)"]), np.linspace(-0.3, 0.3, 6)
    values = {name: value for name, value in PAIR.items() if name != "sigma"}
    values |= {f"{X}|g": own, "sigma_1|g": 2 * own, "sigma_Intercept": 0}
    table, expected = model.effects(invented_posterior(model, values=values), scale="standardized"), []
    for change in own:
        decay = DECAY + np.array([[0, 0], [change, 0]])
        variances = np.diag(linalg.solve_discrete_lyapunov(decay, dense.covariance_of([1.2, np.exp(2 * change)], 0.35)))
        expected.append(decay[1, 0] * np.sqrt(variances[0] / variances[1]))
    assert rows_of(table, "lagged")["y", "x"] == pytest.approx(np.mean(expected))


def test_a_moderator_can_be_held():
    model = lm.Model(f"y ~ {Y} * z + (1|g)", diary())
    table = model.effects(invented_posterior(model, values={Y: 0.3, f"{Y}:z": 0.1}), at={"z": 2})
    assert table.loc["lagged", "mean"] == pytest.approx(0.5)


def test_the_rows_variance_is_the_stationary_one():
    model = pair(diary())
    icc = model.variances(invented_posterior(model, values=PAIR)).loc["icc", "mean"]
    assert icc == pytest.approx(0.36 / (0.36 + linalg.solve_discrete_lyapunov(DECAY, NOISE)[1, 1]))
    model = lm.Model("y ~ ar(time=t, gr=g) + (1|g)", diary())
    table = model.variances(invented_posterior(model, values={"ar": 0.6, "sigma": 0.8, "1|g_sigma": 0.5}))
    assert table.loc[["icc", "r2_within"], "mean"].tolist() == pytest.approx([0.25 / 1.25, 0])


def test_an_exposures_autocorrelation_lowers_its_reliability():
    data = diary()
    model = lm.Model("y ~ x + latent(x, gr=g, time=t) + (1|g)", data)
    table = model.effects(invented_posterior(model, values={"x_ar": 0.6, "x_sigma": 1.2, "x_1|g_sigma": 0.9}))
    noise = [over_time(0.6, 1.44, 9)[np.ix_(times, times)].mean() for _, times in data.groupby("g")["t"]]
    assert table.loc["reliability", "mean"] == pytest.approx(np.mean(0.81 / (0.81 + np.array(noise))))


def test_the_network_has_an_arrow_for_each_lag():
    model = pair(diary())
    figure = model.plot_network(invented_posterior(model, values=PAIR), scale="link", labels={"x": "stress"})
    texts = {text.get_text().partition("\n")[0] for text in figure.axes[0].texts}
    assert texts == {"stress", "y", "0.50", "\N{MINUS SIGN}0.20", "0.30", "0.40"}
    plt.close(figure)
    with pytest.raises(lm.ModelError, match="no network"):
        (other := lm.Model("y ~ x + (1|g)", diary())).plot_network(invented_posterior(other))


def test_a_new_persons_forecast_is_the_populations_series():
    model = lm.Model(f"y ~ {Y} + (1|g) + (1|t)", diary())
    values = {"Intercept": 0.4, Y: 0.5, "1|g_sigma": 0.6, "1|t_sigma": 0.3, "sigma": 0.7, "start_sd": 1}
    idata, ahead = invented_posterior(model, draws=10_000, values=values), pd.DataFrame({"g": 99, "t": [20, 21, 22]})
    drawn = model.predict(idata, kind="response", data=ahead, inplace=False, random_seed=1)["posterior_predictive"]["y"]
    expected = 0.36 + 0.09 * np.eye(3) + over_time(0.5, 0.49, 3)
    np.testing.assert_allclose(np.cov(drawn.to_numpy().reshape(-1, 3).T), expected, atol=0.04)


def test_prior_draws_are_paths_that_ignore_the_observed_outcome():
    data = diary(people=3, kept=1, waves=4).sort_values(["g", "t"], ignore_index=True)
    priors = {"Intercept": "constant(0.4)", Y: "constant(0.5)", "sigma": "constant(0.7)", "start_sd": "constant(1)"}
    data.loc[1, "y"], priors["w"], priors["start_inputs"] = np.nan, "constant(0)", "constant(1)"
    model = lm.Model(f"y | mi() ~ w + {Y}", data, priors=priors)
    model.build()
    drawn = model.prior_predictive(5000, random_seed=1)["prior_predictive"]["y"]
    np.testing.assert_allclose(drawn.mean(("chain", "draw")), 0.4, atol=0.05)
    np.testing.assert_allclose(np.cov(drawn.to_numpy()[0, :, :4].T), over_time(0.5, 0.49, 4), atol=0.05)


def test_a_lag_of_format_2_predicts_as_it_did():
    """Its model has covariates, an exposure, gaps and a slope by person, and its group values were made on request."""
    (model, idata), then = lm.load(FIXTURES / "lags-format-2.lmfit"), np.load(FIXTURES / "lags-format-2.npz")
    ahead = pd.DataFrame({"g": [0, 1], "t": [7, 9], "w": 1.0, "x": 0.5})
    found = {
        "u": model.draws(idata, "1|g"),
        "ll": model.compute_log_likelihood(idata, inplace=False)["log_likelihood"]["y"],
        "new": model.predict(idata, data=ahead, inplace=False)["posterior"]["mu"],
    }
    for name, values in found.items():
        np.testing.assert_allclose(values, then[name], atol=1e-6)


def test_a_simulated_diary_has_its_stated_dynamics():
    options = {"within": 0.3, "feedback": 0.1, "exposure_inertia": 0.5, "missed": 0}
    data = lm.simulate.diary(20, 4000, **options, seed=0)
    own = data[["X", "Y"]] - data.groupby("id")[["X", "Y"]].transform("mean")
    before = own.groupby(data["id"]).shift().dropna()
    now = own.loc[before.index]
    np.testing.assert_allclose(np.linalg.lstsq(before, now["X"])[0], [0.5, 0.1], atol=0.015)
    np.testing.assert_allclose(np.linalg.lstsq(np.c_[now["X"], before], now["Y"])[0], [0.3, 0.2, 0.3], atol=0.015)
    with pytest.raises(lm.ModelError, match="never settle"):
        lm.simulate.diary(inertia=1.1)
