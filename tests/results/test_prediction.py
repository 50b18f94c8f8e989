"""The rules of prediction, on posteriors whose parameters are fixed so that the answers are known."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import latentmundlak as lm
from latentmundlak.expression import blocks
from latentmundlak.expression.numeric import Evaluator
from latentmundlak.results import tree
from latentmundlak.results.recovery import Recovery
from latentmundlak.results.tree import dataset, labelled
from latentmundlak.sampling.settings import seed_of
from tests.collapse.test_closed_forms import FORMULA, LATENT, VALUES
from tests.helpers import grouped_data, posterior_at
from tests.invention import invented_posterior

DRAWS = 20_000


@pytest.fixture(scope="module")
def fitted():
    data = grouped_data()
    model = lm.Model(f"y ~ {FORMULA}", data)
    return data, model, posterior_at(model, VALUES, DRAWS)


def flat(array):
    return array.to_numpy().reshape(array.sizes["chain"] * array.sizes["draw"], -1)


def predicted(model, idata, data=None, name="mu", **options):
    return flat(model.predict(idata, data=data, inplace=False, **{"random_seed": 1, **options})["posterior"][name])


def test_training_rows_use_the_fitted_values(fitted):
    data, model, idata = fitted
    mean, intercept = (flat(idata["posterior"][name])[:, data["g"]] for name in ("x_latent|g", "1|g"))
    fixed = (-0.5 + 0.8 * data["x"] + 0.2 * data["z"]).to_numpy()
    np.testing.assert_allclose(predicted(model, idata), fixed + 1.7 * mean + intercept, atol=1e-12)
    np.testing.assert_allclose(predicted(model, idata, include_group_specific=False), fixed + 1.7 * mean, atol=1e-12)
    assert "mu" not in idata["posterior"]


def test_a_subset_in_any_order_predicts_as_in_the_whole(fitted):
    data, model, idata = fitted
    rows = [17, 3, 9, 0]
    np.testing.assert_allclose(
        predicted(model, idata, data.loc[rows, ["x", "z", "g"]]), predicted(model, idata)[:, rows], atol=1e-12
    )


@pytest.mark.parametrize("term", [LATENT, "between(x, gr=g)"])
@pytest.mark.parametrize("label", [3, 3.0, "3"])
def test_a_grid_in_a_fitted_group_shows_the_within_effect(term, label):
    model = lm.Model(f"y ~ x + z + {term} + (1|g)", grouped_data())
    idata = posterior_at(model, VALUES | {term: 1.7}, 50)
    grid = pd.DataFrame({"x": np.linspace(5, 9, 20), "z": np.linspace(0, 1, 20), "g": label})
    steps = np.diff(predicted(model, idata, grid), axis=1)
    np.testing.assert_allclose(steps, (0.8 * 4 + 0.2) / 19)


def test_new_groups_are_drawn_given_their_rows_and_independently(fitted):
    _, model, idata = fitted
    new = pd.DataFrame({"g": [100, 100, 100, 101, 2], "x": [2.0, 3, 1, -1, 0], "z": [0.5, 0.5, 0.5, 0, 0], "y": 50.0})
    mu = predicted(model, idata, new)
    for row, size, mean in ((0, 3, 2.0), (3, 1, -1.0)):
        prior, share = 0.3 - 0.4 * new["z"][row], 0.81 / (0.81 + 1.44 / size)
        centre = -0.5 + 0.8 * new["x"][row] + 0.2 * new["z"][row] + 1.7 * (prior + share * (mean - prior))
        assert (
            stats.kstest(mu[:, row], stats.norm(centre, np.sqrt(1.7**2 * 0.81 * (1 - share) + 0.36)).cdf).pvalue > 1e-3
        )
    np.testing.assert_allclose(mu[:, 1] - mu[:, 0], 0.8)
    assert abs(np.corrcoef(mu[:, 0], mu[:, 3])[0, 1]) < 4 / np.sqrt(DRAWS)
    np.testing.assert_array_equal(mu, predicted(model, idata, new.drop(columns="y")))
    assert not np.array_equal(mu, predicted(model, idata, new, random_seed=2))


def test_a_new_group_is_independent_of_fitted_ones_under_the_fits_own_seed():
    model = lm.Model(f"y ~ {FORMULA}", grouped_data())
    idata = posterior_at(model, VALUES, 2000, seed=seed_of(1))
    mu = predicted(model, idata, pd.DataFrame({"g": [-5], "x": 0.0, "z": 0.0}), random_seed=1)
    fitted_values = np.hstack([flat(idata["posterior"][name]) for name in ("1|g", "x_latent|g")])
    assert np.abs(np.corrcoef(mu.T, fitted_values.T)[0, 1:]).max() < 4.5 / np.sqrt(2000)


def with_draws(model, values, draws, **per_group):
    """A posterior of fixed parameters for a model that does not collapse."""
    variables = {name: labelled((), np.full(draws, float(value)), 2) for name, value in values.items()}
    variables |= {name: labelled(("g__factor_dim",), np.tile(v[:, None], draws), 2) for name, v in per_group.items()}
    return tree.xr.DataTree.from_dict({"posterior": dataset(model.table, variables, {})})


@pytest.mark.parametrize(("ones", "size"), [(0, 2), (3, 3), (45, 60)])
def test_a_new_group_of_a_binary_exposure(ones, size):
    model = lm.Model(f"y ~ x + {LATENT}", grouped_data().assign(x=lambda frame: frame["d"]))
    values = {"Intercept": 0, "x": 0, LATENT: 1, "sigma": 1, "x_Intercept": 0.3, "x_1|g_sigma": 1.5}
    new = pd.DataFrame({"g": 100, "x": (np.arange(size) < ones).astype(int)})
    mu = predicted(model, with_draws(model, values, 4000), new)[:, 0]
    line = np.linspace(-10, 10, 4001)
    exact = np.cumsum(stats.norm.pdf(line, 0.3, 1.5) * stats.binom.pmf(ones, size, special.expit(line)))
    assert stats.kstest(mu, lambda value: np.interp(value, line, exact / exact[-1])).pvalue > 1e-3


def test_a_new_row_with_a_gap_is_imputed_from_the_sub_model():
    model = lm.Model("y ~ mi(x_gaps) + w", grouped_data())
    values = {
        "Intercept": 1,
        "mi(x_gaps)": 2,
        "w": 0.5,
        "sigma": 1,
        "x_gaps_Intercept": 0.3,
        "x_gaps_w": -1,
        "x_gaps_sigma": 0.8,
    }
    new = pd.DataFrame({"x_gaps": [1.0, None, -1.0], "w": 2.0})
    mu = predicted(model, posterior_at(model, values, DRAWS), new)
    np.testing.assert_allclose(mu[:, [0, 2]], np.broadcast_to([4, 0], (DRAWS, 2)), atol=1e-12)
    assert stats.kstest(mu[:, 1], stats.norm(2 + 2 * (0.3 - 2), 1.6).cdf).pvalue > 1e-3


def test_a_new_row_with_a_binary_gap():
    model = lm.Model("y ~ mi(d_gaps) + w", grouped_data())
    values = {"Intercept": 0, "mi(d_gaps)": 1, "w": 0, "sigma": 1, "d_gaps_Intercept": 0.3, "d_gaps_w": -1}
    mu = predicted(model, posterior_at(model, values, DRAWS), pd.DataFrame({"d_gaps": [1, None], "w": 2.0}))
    assert set(np.round(mu[:, 1], 9)) == {0, 1}
    assert mu.mean(axis=0) == pytest.approx([1, special.expit(-1.7)], abs=4 * 0.36 / np.sqrt(DRAWS))


def test_a_new_measurement_is_shrunk():
    model = lm.Model("y ~ me(x, s)", grouped_data())
    values = {"Intercept": 0, "me(x, s)": 1, "sigma": 1, "x_Intercept": 0.5, "x_sigma": 1}
    mu = predicted(model, posterior_at(model, values, DRAWS), pd.DataFrame({"x": [2.5, 2.5], "s": [1.0, 0.0]}))
    assert stats.kstest(mu[:, 0], stats.norm(1.5, np.sqrt(0.5)).cdf).pvalue > 1e-3
    np.testing.assert_allclose(mu[:, 1], 2.5)


def test_gaps_in_the_outcome_are_predicted_and_never_scored():
    data = grouped_data()
    model = lm.Model("y_gaps | mi() ~ mi(x_gaps)", data)
    values = {"Intercept": 1, "mi(x_gaps)": 2, "sigma": 0.7, "x_gaps_Intercept": 0.3, "x_gaps_sigma": 0.8}
    idata, seen = posterior_at(model, values, 200), np.flatnonzero(data["y_gaps"].notna())
    model.predict(idata, kind="response")
    model.compute_log_likelihood(idata)
    assert np.isfinite(flat(idata["predictions"]["y_gaps"])).sum() == 200 * len(data)
    np.testing.assert_array_equal(idata["observed_data"]["y_gaps"], data["y"][seen])
    expected = stats.norm.logpdf(data["y"][seen], flat(idata["posterior"]["mu"])[:, seen], 0.7)
    np.testing.assert_allclose(flat(idata["log_likelihood"]["y_gaps"]), expected)


def test_responses_have_the_residual_noise_and_follow_the_seed(fitted):
    data, model, idata = fitted
    first, second = (model.predict(idata, "response", data[:3], inplace=False, random_seed=4) for _ in range(2))
    noise = flat(first["posterior_predictive"]["y"]) - flat(first["posterior"]["mu"])
    assert stats.kstest(noise.ravel(), stats.norm(0, 0.7).cdf).pvalue > 1e-3
    np.testing.assert_array_equal(first["posterior_predictive"]["y"], second["posterior_predictive"]["y"])


def test_a_forecast_takes_its_lag_from_the_training_rows():
    lag, data = "lag(within(y, gr=g, latent=True), gr=g, time=t)", grouped_data()
    model = lm.Model(f"y ~ {lag} + (1|g)", data)
    idata = posterior_at(model, {"Intercept": 0.4, lag: 0.5, "1|g_sigma": 0.6, "sigma": 0.7, "start_sd": 1}, 50)
    level, last = flat(idata["posterior"]["y_latent|g"])[:, [7]], data["y"].iloc[-1]
    mu = predicted(model, idata, pd.DataFrame({"g": 7, "t": [5, 7]}))
    np.testing.assert_allclose(mu, level + np.array([0.5, 0.125]) * (last - level))


def test_values_too_large_to_store_are_the_same_on_request(monkeypatch):
    data = grouped_data(np.resize([1, 2, 3], 90))
    model = lm.Model(f"y ~ {FORMULA}", data)
    stored = posterior_at(model, VALUES, 100)
    monkeypatch.setattr(tree, "MOST_STORED", 10)
    deferred = posterior_at(model, VALUES, 100)
    assert "1|g" not in deferred["posterior"]
    thinned = deferred.sel(draw=slice(10, None, 3))
    expected = stored["posterior"]["x_latent|g"].sel(draw=slice(10, None, 3), g__factor_dim=["70", "2"])
    tree.xr.testing.assert_allclose(model.draws(thinned, "x_latent|g", groups=[70, "2"]), expected)
    np.testing.assert_allclose(predicted(model, deferred, data[::7]), predicted(model, stored, data[::7]))
    with pytest.raises(lm.ModelError, match="no group 999"):
        model.draws(deferred, "1|g", groups=[999])


@pytest.mark.parametrize("formula", [lm.bf("y ~ x + (1|g)", "sigma ~ w"), "y ~ me(x, s) + (1|g)"])
def test_large_groups_are_recovered_alike_in_little_memory(formula, monkeypatch):
    model = lm.Model(formula, grouped_data([3000, 2, 2000, 5]))
    plan, vector = model.plan(True), np.random.default_rng(0).uniform(0.3, 1, (model.table.size, 500))
    recovery = Recovery(plan.density, vector, {}, None, 1, 500)
    whole = Evaluator(vector, recovery.supply)(plan.density.recovered(plan.outputs["1|g"].nodes.values()))[0]
    monkeypatch.setattr(blocks, "_BLOCK_VALUES", 4000)
    tracemalloc.start()
    (found,) = recovery.values([plan.outputs["1|g"]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(found, whole, rtol=1e-9, atol=1e-11)
    assert peak < 8 * 3000 * 500


def test_new_groups_in_two_crossed_groupings_have_their_joint_conditional():
    model = lm.Model("y ~ latent(x, gr=g) + latent(x, gr=t)", grouped_data([4] * 8))
    values = {"Intercept": 0, "latent(x, gr=g)": 2, "latent(x, gr=t)": -1, "sigma": 1, "x_Intercept": 0, "x_sigma": 1}
    idata = invented_posterior(model, draws=1000, values=values | {"x_1|g_sigma": 1, "x_1|t_sigma": 1})
    new = grouped_data([3] * 4).eval("g = g + 100").eval("t = t + 100")
    groups, times = (np.equal.outer(new[name].to_numpy(), new[name].to_numpy()) * 1.0 for name in "gt")
    weights = (2 * groups - times) @ np.linalg.inv(groups + times + np.eye(len(new)))
    drawn = model.predict(idata, data=new, inplace=False, random_seed=1)["posterior"]["mu"].to_numpy().reshape(2000, -1)
    np.testing.assert_allclose(drawn.mean(axis=0), weights @ new["x"], atol=0.15)
    np.testing.assert_allclose(
        drawn.var(axis=0), np.diag(4 * groups + times - weights @ (2 * groups - times)), rtol=0.15
    )
