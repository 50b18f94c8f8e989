"""The log density of a series against a dense multivariate normal."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import latentmundlak as lm
from latentmundlak.collapse.density import general
from latentmundlak.results.cross_validation import held_out_log_likelihood
from tests.helpers import evaluate, log_likelihood, posterior_at, vector_at
from tests.series import dense
from tests.series.dense import X, Y, covariance_of, diary, freed, over_time

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DECAY = np.array([[0.5, -0.2], [0.3, 0.4]])  # of (x, y)
PAIR = {Y: 0.4, X: 0.3, f"x_{X}": 0.5, f"x_{Y}": -0.2, "sigma": 0.7, "x_sigma": 1.2, "cor(y, x)": 0.35}
PAIR |= {"Intercept": 0.4, "x_Intercept": -0.3, "1|g_sigma": 0.6, "x_1|g_sigma": 0.9, "cor(1|g, x_1|g)": -0.4}
PAIR |= {"start_sd": 1.3, "x_start_sd": 0.8, "start_on_x": 0.25}
NOISE, BETWEEN, START = covariance_of([1.2, 0.7], 0.35), covariance_of([0.9, 0.6], -0.4), freed([0.8, 1.3], 0.25)


def pair(data, y="", x="", sigma=()):
    formulas = lm.bf(f"y | mi() ~ {Y} + {X} + (1|p|g){y}", *sigma) + lm.bf(f"x | mi() ~ {X} + {Y} + (1|p|g){x}")
    return lm.Model(formulas + lm.set_rescor(True), data)


def total(data, density):
    return sum(density(g, rows) for g, rows in data.groupby("g"))


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 1000), kept=st.sampled_from([0.5, 0.8, 1]), gaps=st.sampled_from([0, 0.15, 0.6]))
def test_cross_lags_with_gaps_anywhere(seed, kept, gaps):
    data, within = diary(seed, waves=12, kept=kept, gaps=gaps), over_time(DECAY, NOISE, 12, START)
    model = pair(data)
    assert not model.plan(True).density.sampled()
    expected = total(data, lambda _, rows: dense.log_density(rows, "xy", [-0.3, 0.4], BETWEEN, within))
    assert log_likelihood(model, PAIR) == pytest.approx(expected, rel=1e-10)


def test_rows_without_any_value_are_time_passing():
    data = diary(kept=1)
    data.loc[::4, ["x", "y"]] = np.nan
    model = pair(data)
    assert "x_latent" not in model.plan(True).outputs
    assert log_likelihood(model, PAIR) == pytest.approx(log_likelihood(pair(data.dropna()), PAIR))


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_slopes_and_sds_by_person_with_moderators_and_trends(gaps):
    data = diary(gaps=gaps, kept=0.6, waves=14)
    model = pair(data, f" + t + {X}:z + (0 + {Y} + {X}|g)", f" + (0 + {Y}|g)", ["sigma ~ z + (1|g)"])
    names = [f"{Y}|g", f"{X}|g", f"x_{Y}|g", "sigma_1|g"]
    normals = dict(zip(names, np.random.default_rng(0).normal(size=(4, 6)), strict=True))
    values = PAIR | {f"{name}_sigma": 0.1 for name in names} | {f"{X}:z": 0.05, "t": 0.2}
    values |= {"sigma_Intercept": -0.2, "sigma_z": 0.3}

    def density(g, rows):
        (own, cross, back, sd), z = (0.1 * normals[name][g] for name in names), rows["z"].iloc[0]
        decay = DECAY + np.array([[0, back], [cross + 0.05 * z, own]])
        within = over_time(decay, covariance_of([1.2, np.exp(-0.2 + 0.3 * z + sd)], 0.35), 14, START)
        return dense.log_density(rows, "xy", np.c_[np.full(len(rows), -0.3), 0.4 + 0.2 * rows["t"]], BETWEEN, within)

    assert {normal.name for normal in model.plan(True).density.sampled()} == set(names)
    assert log_likelihood(model, values, normals) == pytest.approx(total(data, density), rel=1e-9)


@pytest.mark.parametrize(
    ("term", "error", "gaps"),
    [("x", 0, 0), ("mi(x)", 0, 0.3), ("within(x, gr=g, latent=True)", 0, 0), ("me(x, 0.5)", 0.5, 0)],
)
def test_an_autocorrelated_exposure_acts_at_the_same_time(term, error, gaps):
    data = diary(gaps=gaps).assign(y=lambda d: d["y"].fillna(0.3))
    model = lm.Model(f"y ~ {term} + latent(x, gr=g) + {Y} + (1|g)", data)
    values = {term: 0.8, "latent(x, gr=g)": 0.5, Y: 0.4, "x_ar": 0.6, "sigma": 0.7, "x_sigma": 1.2}
    values |= {"start_sd": 1.3, "x_start_sd": 0.8, "start_on_x": 0.25}
    values |= {"Intercept": 0.4, "x_Intercept": -0.3, "1|g_sigma": 0.6, "x_1|g_sigma": 0.9}
    reach, lasting = np.array([[1, 0], [0.8, 1]]), 0.5 + 0.8 * ("within" not in term)
    within = over_time(reach @ np.diag([0.6, 0.4]), reach @ np.diag([1.44, 0.49]) @ reach.T, 9, START)
    between = 0.81 * np.outer([1, lasting], [1, lasting]) + np.diag([0, 0.36])
    means = [-0.3, 0.4 - 0.3 * lasting]
    expected = total(data, lambda _, rows: dense.log_density(rows, "xy", means, between, within, [error, 0]))
    assert log_likelihood(model, values) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("slope", [0.6, -0.7])
def test_autoregressive_residuals_carry_no_predictor_over(slope):
    data = diary().assign(y=lambda d: d["y"].mask(d.index % 7 == 0))
    model = lm.Model("y | mi() ~ w + ar(time=t, gr=g) + (1|g)", data)
    within = over_time(slope, 0.49, 9, lambda first: 1.69 * first)
    expected = total(data, lambda _, rows: dense.log_density(rows, "y", 0.4 + 0.2 * rows[["w"]], 0.36, within))
    values = {"Intercept": 0.4, "w": 0.2, "ar": slope, "start_sd": 1.3, "1|g_sigma": 0.6, "sigma": 0.7}
    assert log_likelihood(model, values) == pytest.approx(expected, rel=1e-10)


def test_effects_of_waves_belong_to_the_level():
    data, waves = diary(), np.random.default_rng(0).normal(size=9)
    model = lm.Model(f"y ~ {Y} + (1|g) + (1|t)", data)
    within = over_time(0.5, 0.49, 9, lambda first: 1.69 * first)
    expected = total(data, lambda _, rows: dense.log_density(rows, "y", 0.4 + 0.3 * waves[rows[["t"]]], 0.36, within))
    values = {"Intercept": 0.4, Y: 0.5, "1|g_sigma": 0.6, "1|t_sigma": 0.3, "sigma": 0.7, "start_sd": 1.3}
    assert log_likelihood(model, values, {"1|t": waves}) == pytest.approx(expected, rel=1e-10)


def test_a_covariate_is_an_autoregression_with_its_own_moments_between_the_rows():
    data = diary(people=30).sort_values(["g", "t"]).assign(w=lambda d: d["w"].rolling(3, min_periods=1).mean() + d["z"])
    model = lm.Model(f"y ~ w + {Y} + (1|g)", data)
    wide = data.pivot(index="g", columns="t", values="w")
    near, far = (np.nanmean(wide.diff(steps, axis=1) ** 2) / 2 for steps in (1, 2))
    rho, reach = far / near - 1, np.array([[1, 0], [0.8, 1]])
    within = over_time(reach @ np.diag([rho, 0.5]), reach @ np.diag([near * (1 + rho), 0.49]) @ reach.T, 9)
    grand, variance, between = data["w"].mean(), near / (1 - rho), model.design.series[0].members[0].moments[3, 0]
    assert between > 0

    def density(g, rows):
        covariance = between + variance * rho ** np.abs(rows[["t"]].to_numpy() - rows["t"].to_numpy())
        centre = grand + between * np.linalg.solve(covariance, rows["w"] - grand).sum()
        arguments = "wy", [centre, 0.4 + 0.8 * centre], np.diag([0, 0.36]), within
        return dense.log_density(rows, *arguments) - dense.log_density(rows.assign(y=np.nan), *arguments)

    values = {"Intercept": 0.4, "w": 0.8, Y: 0.5, "1|g_sigma": 0.6, "sigma": 0.7, "start_sd": 1, "start_inputs": 1}
    assert log_likelihood(model, values) == pytest.approx(total(data, density), rel=1e-7)


def test_a_formula_outside_the_series_integrates_the_lags_that_were_not_seen():
    data = diary()
    model = lm.Model(f"y ~ {X} + (1|g)", data)
    values = {X: 0.8, "x_ar": 0.6, "x_start_sd": 1, "sigma": 0.7, "x_sigma": 1.2, "Intercept": 0.4, "x_Intercept": -0.3}
    within = over_time([[0.6, 0], [0.8, 0]], np.diag([1.44, 0.49]), 9)
    expected = total(data, lambda _, rows: dense.log_density(rows, "xy", [-0.3, 0.4], np.diag([0.81, 0.36]), within))
    assert log_likelihood(model, values | {"1|g_sigma": 0.6, "x_1|g_sigma": 0.9}) == pytest.approx(expected, rel=1e-10)


def test_the_general_density_integrates_to_the_collapsed_one():
    data = diary(people=3, waves=4, kept=1).sort_values(["g", "t"], ignore_index=True)
    data.loc[[5, 6], "y"] = np.nan
    model = lm.Model(f"y | mi() ~ w + {Y}", data)
    values = {"Intercept": 0.4, "w": 0.3, Y: 0.5, "sigma": 0.7, "start_sd": 1.2, "start_inputs": 0.8}
    density = general(model.plan(False).observations)
    first, second = density.sampled()
    nodes, logs = np.linspace(-4.2, 4.2, 22), []
    for a, b in np.reshape(np.meshgrid(nodes, nodes), (2, -1)).T:
        normals = {first.name: a * first.active, second.name: b * second.active}
        logs.append(evaluate([density.total()], vector_at(model, values), normals)[0] + stats.norm.logpdf([a, b]).sum())
    assert special.logsumexp(logs) + 2 * np.log(0.4) == pytest.approx(log_likelihood(model, values), abs=1e-4)


def test_gaps_are_drawn_jointly_given_both_sides():
    data = diary(3, gaps=0.4)
    model, rows = pair(data), data[data["g"] == 2]
    idata = posterior_at(model, PAIR, draws=20_000)
    true = np.stack([model.draws(idata, f"{name}_latent").to_numpy()[..., rows.index] for name in "xy"], axis=-1)
    drawn = true.reshape(20_000, -1)[:, rows[["x", "y"]].isna().to_numpy().ravel()]
    mean, covariance = dense.conditional(
        *dense.moments(rows, "xy", [-0.3, 0.4], BETWEEN, over_time(DECAY, NOISE, 9, START))
    )
    assert len(mean) > 3
    np.testing.assert_allclose(drawn.mean(axis=0), mean, atol=0.04)
    np.testing.assert_allclose(np.cov(drawn.T), covariance, atol=0.07)


def test_a_forecast_is_a_joint_path():
    data, ahead = diary(gaps=0.2), pd.DataFrame({"g": 0, "t": [9, 10, 13], "y": np.nan})
    data.loc[(data["g"] == 0) & (data["t"] == 8), "y"] = np.nan
    model, rows = pair(data), pd.concat([data[data["g"] == 0], ahead])
    idata = model.predict(posterior_at(model, PAIR, draws=20_000), kind="response", data=ahead, inplace=False)
    mean, covariance = dense.conditional(
        *dense.moments(rows, "xy", [-0.3, 0.4], BETWEEN, over_time(DECAY, NOISE, 14, START))
    )
    drawn, expected = (
        idata[group][name].to_numpy().reshape(-1, 3)
        for group, name in [("posterior_predictive", "y"), ("posterior", "mu")]
    )
    np.testing.assert_allclose([drawn.mean(axis=0), expected.mean(axis=0)], [mean[-5::2]] * 2, atol=0.03)
    np.testing.assert_allclose(np.cov(drawn.T), covariance[-5::2, -5::2], atol=0.05)
    assert (expected.var(axis=0) < drawn.var(axis=0) - 0.4).all()


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_loo_by_person_integrates_the_outcome_out_of_the_other_series(gaps):
    data, within = diary(gaps=gaps), over_time(DECAY, NOISE, 9, START)
    model, arguments = pair(data), ("xy", [-0.3, 0.4], BETWEEN, within)
    scores = held_out_log_likelihood(model.read(posterior_at(model, PAIR, draws=4)), "g")["y"][0, 0]
    expected = [
        dense.log_density(r, *arguments) - dense.log_density(r.assign(y=np.nan), *arguments)
        for _, r in data.groupby("g")
    ]
    np.testing.assert_allclose(scores, expected, rtol=1e-8)
