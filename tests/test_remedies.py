"""Whoever follows the advice of an error or of the manual gets the truth of a simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import latentmundlak as lm

pytestmark = pytest.mark.filterwarnings("ignore:Dropped", "ignore::latentmundlak.ConvergenceWarning")


def assert_recovers(truth, formula, data, **options):
    idata = lm.Model(formula, data, **options).fit(200, chains=2, cores=1, random_seed=1, progressbar=False)
    for start, value in truth.items():
        draws = idata["posterior"][min((name for name in idata["posterior"] if name.startswith(start)), key=len)]
        assert float(draws.mean()) == pytest.approx(value, abs=3.5 * float(draws.std())), start
        assert draws.std() < 0.15 * max(abs(value), 1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def grouped(rng, groups=2000):
    """Uneven groups. The within effect is 1 and the contextual effect 1.5."""
    g = np.repeat(np.arange(groups), rng.integers(2, 7, groups))
    u, a = rng.normal(0, 0.7, groups)[g], rng.normal(0, 0.5, groups)[g]
    x = rng.normal(u)
    return pd.DataFrame({"g": g, "u": u, "x": x, "y": rng.normal(x + 1.5 * u + a)})


def test_a_mean_from_another_source_is_regressed_on_the_observed_one(rng):
    data = grouped(rng).assign(xbar=lambda d: d["u"] + rng.normal(0, 0.5, 2000)[d["g"]])
    formula = lm.bf("y ~ x + me(xbar, 0.5, gr=g) + (1|g)") + lm.bf("xbar ~ between(x, gr=g)")
    assert_recovers({"x": 1, "me(": 1.5}, formula, data)


@pytest.mark.parametrize("mean", ["latent", "between"])
def test_me_beside_the_mean_repairs_a_noisy_exposure(rng, mean):
    data = grouped(rng).assign(x=lambda d: rng.normal(d["x"], 0.7))
    assert_recovers({"me(": 1}, f"y ~ me(x, 0.7) + {mean}(x, gr=g) + (1|g)", data)


def test_the_within_effect_needs_every_predictors_mean(rng):
    data = grouped(rng).assign(level=lambda d: rng.normal(size=2000)[d["g"]], w=lambda d: rng.normal(d["level"]))
    data = data.assign(x=data["x"] + 0.7 * data["w"], y=data["y"] + 0.7 * data["w"] + 1.5 * data["level"])
    assert_recovers({"x": 1}, "y ~ x + w + between(x, gr=g) + between(w, gr=g) + (1|g)", data)


def test_mi_repairs_gaps_that_depend_on_the_outcome(rng):
    data = grouped(rng).assign(x=lambda d: d["x"].mask(rng.random(len(d)) < special.expit(d["y"] - 1)))
    assert_recovers({"mi(": 1, "latent(": 1.5}, "y ~ mi(x) + latent(x, gr=g) + (1|g)", data)


def test_a_small_count_is_imputed_as_ordinal(rng):
    z = rng.normal(size=3000)
    x = np.minimum(rng.poisson(np.exp(0.6 * z - 0.5)), 4)
    y = rng.normal(0.7 * x + 0.3 * z)
    data = pd.DataFrame({"y": y, "z": z, "x": np.where(rng.random(3000) < special.expit(y - 1.5), np.nan, x)})
    assert_recovers({"mi(": 0.7, "z": 0.3}, lm.bf("y ~ mi(x) + z") + lm.bf("x | mi() ~ z", family="cumulative"), data)


def test_a_predictor_below_its_detection_limit_is_imputed(rng):
    x = rng.normal(size=1500)
    data = pd.DataFrame({"y": rng.normal(x), "x": np.maximum(x, 0), "status": np.where(x < 0, "left", "none")})
    assert_recovers({"mi(": 1, "x_sigma": 1}, lm.bf("y ~ mi(x)") + lm.bf("x | mi() + cens(status) ~ 1"), data)


@pytest.mark.slow
def test_indicators_stand_for_an_unordered_exposure(rng):
    g = np.repeat(np.arange(5000), 6)
    shares = special.softmax(np.c_[np.zeros(5000), rng.normal(size=(5000, 2))], axis=1)[g]
    level = (rng.random((len(g), 1)) > shares.cumsum(axis=1)).sum(axis=1)
    data = pd.DataFrame({"g": g, "a": 1 * (level == 1), "b": 1 * (level == 2)})
    data["y"] = rng.normal(data["a"] - 0.5 * data["b"] + 2 * shares[:, 1] + rng.normal(0, 0.4, 5000)[g])
    formula = "y ~ a + b + latent(a, gr=g, scale='response') + latent(b, gr=g, scale='response') + (1|g)"
    assert_recovers({"a": 1, "b": -0.5, "latent(a": 2, "latent(b": 0}, formula, data)


def test_a_trend_stands_beside_an_autoregression(rng):
    series = [rng.normal(size=1000) / np.sqrt(1 - 0.4**2)]
    for _ in range(5):
        series.append(rng.normal(0.4 * series[-1]))
    t = np.tile(np.arange(6), 1000)
    y = (rng.normal(size=(1000, 1)) + np.transpose(series)).ravel() + 0.5 * t
    data = pd.DataFrame({"g": np.repeat(np.arange(1000), 6), "t": t, "y": y})
    assert_recovers({"lag(": 0.4}, "y ~ t + lag(y, gr=g, time=t, latent=True) + (1|g)", data)


def test_what_decided_the_selection_replaces_survey_weights(rng):
    z = rng.normal(size=20_000)
    data = pd.DataFrame({"z": z, "x": rng.normal(0.5 * z)}).assign(y=lambda d: rng.normal(d["x"] + z))
    assert_recovers({"x": 1}, "y ~ x + z", data[rng.random(len(z)) < special.expit(z - 1)])


@pytest.mark.parametrize(("family", "others"), [("gaussian", {"sigma": 1}), ("weibull", {"alpha": 1.5})])
def test_effects_are_recovered_from_late_entry_and_censoring(rng, family, others):
    data = grouped(rng, 500)
    eta = 0.5 * data["x"] + 0.75 * data["u"] + rng.normal(0, 0.3, 500)[data["g"]]
    scale = np.exp(eta) / special.gamma(1 + 1 / 1.5)
    lowest, highest = (-3, 1.5) if family == "gaussian" else (0.05, 3)
    entry = lowest + rng.uniform(0, 0.2, len(data))
    law = stats.norm(eta) if family == "gaussian" else stats.weibull_min(1.5, scale=scale)
    y = law.isf(rng.random(len(data)) * law.sf(entry))  # each row is drawn given its entry, as the model says
    data = data.assign(y=np.minimum(y, highest), lost=y > highest, entry=entry)
    formula = "y | cens(lost) + trunc(lb=entry) ~ x + latent(x, gr=g) + (1|g)"
    assert_recovers({"x": 0.5, "latent(": 0.75} | others, formula, data, family=family)
