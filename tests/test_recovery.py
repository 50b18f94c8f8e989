"""Fits with default settings recover known truth."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import latentmundlak as lm
from tests import scenarios

pytestmark = pytest.mark.filterwarnings("error::latentmundlak.ConvergenceWarning")


def fitted(formula, data, **options):
    model = lm.Model(formula, data, **options)
    return model, model.fit(random_seed=1, progressbar=False)


def assert_recovered(model, idata, truth):
    table = scenarios.estimates(model, idata, truth)
    assert ((table["mean"] - table["truth"]).abs() < 3.5 * table["sd"]).all(), table
    return table.set_index("quantity")


@pytest.mark.parametrize("scenario", scenarios.EXTENSIONS, ids=lambda scenario: scenario.__name__)
def test_each_extension_is_recovered_and_works_after_the_fit(scenario, tmp_path):
    formula, data, truth = scenario(np.random.default_rng(0))
    model, idata = fitted(formula, data)
    assert_recovered(model, idata, truth)
    thinned, group = idata.sel(draw=slice(None, None, 20)), ":".join(model.design.groups()[0])
    new = pd.concat([data[:20], data[-20:].assign(**{group: -1})])
    model.save(tmp_path / "fit", thinned)
    first, second = (
        m.predict(i, "response", new, inplace=False, random_seed=1)["posterior_predictive"]["y"]
        for m, i in ((model, thinned), lm.load(tmp_path / "fit"))
    )
    assert np.isfinite(first).all() and first.equals(second)
    assert np.isfinite(model.loo(thinned, by=group).elpd)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", scenarios.EXTENSIONS, ids=lambda scenario: scenario.__name__)
def test_intervals_have_nominal_coverage(scenario, replications=40):
    tables = []
    for seed in range(replications):
        formula, data, truth = scenario(np.random.default_rng([1, seed]))
        model = lm.Model(formula, data)
        # Short runs: their Monte Carlo error can only lower the coverage.
        short = {"draws": 300, "tune": 200, "chains": 2, "target_accept": 0.85, "compute_convergence_checks": False}
        idata = model.fit(random_seed=seed, progressbar=False, **short)
        tables.append(scenarios.estimates(model, idata, truth))
    table = pd.concat(tables).eval("covers = hdi95_lb < truth < hdi95_ub\nerror = mean - truth")
    by_quantity = table.groupby("quantity")[["covers", "error"]].mean()
    print(f"\n{scenario.__name__}: coverage {table['covers'].mean():.3f}\n{by_quantity.round(3)}")
    assert (by_quantity["covers"] * replications >= stats.binom.ppf(1e-3, replications, 0.95)).all()


def test_latent_centring_removes_nickells_bias():
    observed, slopes = "lag(within(y, gr=g), gr=g, time=t)", []
    for seed in range(8):
        formula, data, _ = scenarios.autoregression(np.random.default_rng(seed))
        with pytest.warns(UserWarning, match="Dropped 200 of 2000 rows"):
            centred = fitted(f"y ~ {observed} + (1|g)", data, dropna=True)[1]
        slopes.append(
            [fitted(formula, data)[1]["posterior"][scenarios.LAG].mean(), centred["posterior"][observed].mean()]
        )
    latent, nickell = np.mean(slopes, axis=0)
    assert latent == pytest.approx(0.4, abs=0.03)
    assert nickell == pytest.approx(0.4 - 1.4 / 9, abs=0.04)


def test_the_product_of_two_true_values():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 300))
    data = pd.DataFrame(
        {"a": rng.normal(a, 0.5), "b": rng.normal(b, 0.5), "s": 0.5, "y": rng.normal(a - b + 0.5 * a * b, 0.5)}
    )
    assert_recovered(*fitted("y ~ me(a, s) * me(b, s)", data), {"me(a, s):me(b, s)": 0.5, "me(a, s)": 1})


def test_a_number_as_standard_error_and_a_shifted_origin():
    rng = np.random.default_rng(0)
    true = rng.normal(40, 7, 300)
    data = pd.DataFrame({"x": rng.normal(true, 4), "k": rng.poisson(np.exp(1 + 0.08 * (true - 40)))})
    near, far = (
        assert_recovered(
            *fitted("k ~ me(x, 4)", data.assign(x=data["x"] + shift), family="poisson"), {"me(x, 4)": 0.08}
        ).iloc[0]
        for shift in (0, 1000)
    )
    assert far["mean"] == pytest.approx(near["mean"], abs=0.15 * near["sd"])


@pytest.mark.parametrize(("groups", "size", "is_trend"), [(20_000, 2, False), (2_000, 4, True)])
def test_a_row_level_predictor_that_moves_the_exposure(groups, size, is_trend):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(groups), size)
    u, age = rng.normal(0, 0.8, groups)[g], np.where(is_trend, np.arange(len(g)) % size, rng.normal(size=len(g)))
    x = rng.normal(u + 0.5 * age)
    data = pd.DataFrame(
        {"g": g, "x": x, "age": age, "y": rng.normal(x + 3 * u + 0.3 * age + rng.normal(size=groups)[g])}
    )
    model, idata = fitted("y ~ x + age + latent(x, gr=g) + (1|g)", data)
    assert assert_recovered(model, idata, {("within", "x"): 1, ("contextual", "x"): 3})["sd"].max() < 0.1


def test_a_binary_predictor_missing_at_random():
    rng = np.random.default_rng(0)
    d = rng.binomial(1, 0.4, 3000)
    y = rng.normal(1.5 * d)
    data = pd.DataFrame({"y": y, "d": np.where(rng.random(3000) < expit(3 * (y - 1)), np.nan, d)})
    assert_recovered(*fitted("y ~ mi(d)", data), {"mi(d)": 1.5})
    complete = data.dropna()
    assert np.polyfit(complete["d"], complete["y"], 1)[0] < 1.2


def test_singletons_are_shrunk_most():
    rng, sizes = np.random.default_rng(0), np.tile([1, 1, 2, 5, 6], 30)
    g = np.repeat(np.arange(len(sizes)), sizes)
    data = pd.DataFrame({"g": g, "x": rng.normal(rng.normal(size=len(sizes))[g]), "y": rng.normal(size=len(g))})
    model, idata = fitted("y ~ x + latent(x, gr=g) + (1|g)", data)
    latent, observed = (
        model.draws(idata, "x_latent|g").mean(("chain", "draw")).to_numpy(),
        data.groupby("g")["x"].mean(),
    )
    kept = [np.polyfit(observed[sizes == size], latent[sizes == size], 1)[0] for size in (1, 2, 5)]
    assert 0 < kept[0] < kept[1] < kept[2] < 1
