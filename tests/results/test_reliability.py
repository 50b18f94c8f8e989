"""The reliability in `effects`, against the squared correlation of true and observed means in a simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import latentmundlak as lm
from tests.invention import invented_posterior

SCHOOLS, SCHOOL = 4000, "latent(x, gr=school)"


def schools(rng):
    """Two classes of five in each school. A rater sees a few pupils in many schools."""
    row = np.arange(SCHOOLS * 10)
    return pd.DataFrame(
        {"school": row // 10, "g": row // 5, "rater": rng.integers(400, size=len(row)), "y": row % 7, "w": row % 10}
    )


def reliability(formula, data, values):
    model = lm.Model(formula, data)
    table = model.effects(invented_posterior(model, draws=2, values=values)).loc[["reliability"]]
    return table.query("group == 'school'").iloc[0]


def truth(data, true_means):
    return np.corrcoef(data.groupby("school")["x"].mean(), true_means)[0, 1] ** 2


@pytest.mark.parametrize("other", ["g", "rater"])
@pytest.mark.parametrize("kind", ["gaussian", "bernoulli", "poisson", "observed"])
def test_lower_and_crossed_levels_are_noise(other, kind):
    rng = np.random.default_rng(0)
    data, means = schools(rng), rng.normal(0, 0.5, SCHOOLS)
    eta = means[data["school"]] + rng.normal(0, 0.7, len(data))[data[other]]
    inverse = {"bernoulli": expit, "poisson": np.exp}.get(kind, np.asarray)
    data["x"] = {"bernoulli": lambda p: rng.binomial(1, p), "poisson": rng.poisson}.get(kind, rng.normal)(inverse(eta))
    true_means = inverse(means[:, None] + 0.7 * rng.normal(size=500)).mean(axis=1)
    values = {"x_Intercept": 0, "x_1|school_sigma": 0.5, f"x_1|{other}_sigma": 0.7} | (
        {"x_sigma": 1} if kind == "gaussian" else {}
    )
    if kind == "observed":
        found = reliability(f"y ~ x + between(x, gr=school) + (1|{other})", data, {})
    else:
        found = reliability(
            lm.bf(f"y ~ x + {SCHOOL}") + lm.bf(f"x ~ (1|school) + (1|{other})", family=kind), data, values
        )
    assert found["mean"] == pytest.approx(truth(data, true_means), abs=0.04)


def test_waves_that_all_groups_share_are_no_noise():
    data = schools(np.random.default_rng(0)).assign(x=lambda d: np.sin(d.index))
    values = {"x_1|school_sigma": 0.5, "x_1|w_sigma": 3, "x_sigma": 1}
    found = reliability(lm.bf(f"y ~ x + {SCHOOL}") + lm.bf("x ~ (1|school) + (1|w)"), data, values)
    assert found["mean"] == pytest.approx(0.25 / (0.25 + 1 / 10))


def test_measurement_error_is_noise():
    rng = np.random.default_rng(0)
    data, means = schools(rng).assign(se=lambda d: 0.5 + d["w"] / 3), rng.normal(0, 0.5, SCHOOLS)
    data["x"] = rng.normal(rng.normal(means[data["school"]]), data["se"])
    formula = lm.bf(f"y ~ mi(x) + {SCHOOL}") + lm.bf("x | mi(se) ~ (1|school)")
    found = reliability(formula, data, {"x_1|school_sigma": 0.5, "x_sigma": 1})
    assert found["mean"] == pytest.approx(truth(data, means), abs=0.04)


@pytest.mark.parametrize("is_trend", [False, True])
def test_a_covariates_chance_mean_is_noise_and_a_trend_is_not(is_trend):
    rng = np.random.default_rng(0)
    data, means = schools(rng), rng.normal(0, 0.5, SCHOOLS)
    data["w"] = data["w"] / 3 if is_trend else rng.normal(size=len(data))
    data["x"] = rng.normal(means[data["school"]] + 2 * data["w"])
    formula = lm.bf(f"y ~ x + {SCHOOL}") + lm.bf("x ~ w + (1|school)")
    found = reliability(formula, data, {"x_1|school_sigma": 0.5, "x_sigma": 1, "x_w": 2})
    assert found["mean"] == pytest.approx(truth(data, means), abs=0.03)


@pytest.mark.parametrize("members", [10, 15])
def test_a_finite_group_is_told_by_its_seen_members(members):
    rng = np.random.default_rng(0)
    everyone = rng.normal(rng.normal(0, 0.5, (SCHOOLS, 1)), 2, (SCHOOLS, members))
    data = schools(rng).assign(x=everyone[:, :10].ravel())
    found = reliability(f"y ~ x + latent(x, gr=school, size={members})", data, {"x_1|school_sigma": 0.5, "x_sigma": 2})
    assert found["mean"] == pytest.approx(truth(data, everyone.mean(axis=1)), abs=0.02)


def test_autocorrelated_rows_average_out_slowly():
    rng, lag = np.random.default_rng(0), "lag(within(x, gr=school, latent=True), gr=school, time=w)"
    data, means, series = schools(rng), rng.normal(size=SCHOOLS), [rng.normal(0, 1 / 0.8, SCHOOLS)]
    for _ in range(9):
        series.append(rng.normal(0.6 * series[-1]))
    data["x"] = means[data["school"]] + np.transpose(series).ravel()
    data = data[~data["w"].isin([2, 3, 7])].sample(frac=1, random_state=0)
    formula = lm.bf(f"y ~ x + {SCHOOL}") + lm.bf(f"x ~ {lag} + (1|school)")
    found = reliability(formula, data, {"x_1|school_sigma": 1, "x_sigma": 1, f"x_{lag}": 0.6})
    assert found["mean"] == pytest.approx(truth(data, means), abs=0.03)


@pytest.mark.parametrize(
    ("terms", "note"),
    [("", None), ("+ z", "conditional on covariates"), ("+ latent(x, gr=region)", "conditional on region")],
)
def test_the_note_says_what_it_is_conditional_on(terms, note):
    data = schools(np.random.default_rng(0))[:400].assign(x=lambda d: np.sin(d.index), z=lambda d: d["school"] % 3)
    assert reliability(f"y ~ x + {SCHOOL} {terms}", data.assign(region=data["school"] // 4), {}).get("note") == note


@pytest.mark.parametrize("term", ["latent", "between"])
def test_the_reliability_is_that_of_the_population_of_groups(term):
    """Groups are sampled in proportion to their size, and some are outside the domain."""
    rng = np.random.default_rng(0)
    sizes = rng.choice([2, 20], 12_000)
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, chances = rng.normal(rng.normal(0, 0.5, len(sizes))[g]), sizes[g] / 25
    data = pd.DataFrame({"g": g, "x": x, "y": rng.normal(x), "W": (g % 4 > 0) / chances})
    data = data[rng.random(len(sizes))[g] < chances]
    model = lm.Model(f"y ~ x + {term}(x, gr=g) + (1|g)", data, sampling_weights={"g": "W"})
    found = model.effects(model.fit(random_seed=1, progressbar=False)).loc["reliability", "mean"]
    truth = np.mean(0.25 / (0.25 + 1 / sizes)) if term == "latent" else 0.25 / (0.25 + np.mean(1 / sizes))
    assert found == pytest.approx(truth, abs=0.06)
