"""`latent()` is the true mean, whatever else the formula holds. Default fits are held against known truth."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logit

import latentmundlak as lm
from tests.helpers import grouped_data, log_likelihood, posterior_at
from tests.true_means import CASES, MEAN, pupils

pytestmark = pytest.mark.filterwarnings("ignore::latentmundlak.ConvergenceWarning")
CONTEXTUAL = "latent(x, gr=g)"


def fitted(formula, data, **options):
    model = lm.Model(formula, data, **options)
    return model, model.fit(random_seed=1, progressbar=False, chains=1, draws=200)


def assert_recovered(idata, truth):
    for name, value in truth.items():
        draws = idata["posterior"][name].to_numpy()
        assert draws.mean() == pytest.approx(value, abs=4 * draws.std()), name


@pytest.mark.parametrize("name", CASES)
def test_the_contextual_effect_is_recovered(name):
    formula, data, truth = CASES[name](np.random.default_rng(0), 3_000 if "nested_gaps" in name else 10_000)
    with warnings.catch_warnings():
        warnings.simplefilter("error", lm.SpecificationWarning)
        idata = fitted(formula, data, dropna=name == "lag_term")[1]
    assert idata["posterior"][CONTEXTUAL].std() < 0.08
    assert_recovered(idata, {CONTEXTUAL: 1.5, **truth})


@pytest.mark.parametrize("name", ["covariate", "gaps", "written_without_a_mean"])
def test_each_groups_draws_cover_its_true_mean(name):
    formula, data, _ = CASES[name](np.random.default_rng(0), 4_000)
    model, idata = fitted(formula, data)
    draws = model.draws(idata, "x_latent|g")
    errors = (draws.mean(("chain", "draw")) - data.groupby("g").u.first().to_numpy()) / draws.std(("chain", "draw"))
    assert float(errors.std()) == pytest.approx(1, abs=0.08)


def test_a_binary_exposures_mean_is_the_logit_of_its_true_share():
    rng = np.random.default_rng(0)
    data = pupils(rng, 1_500, 8).assign(own=lambda d: rng.normal(size=len(d)))
    share = expit(2 * data.u.to_numpy()[:, None] + 1.5 * stats.norm.ppf(np.linspace(0.005, 0.995, 100))).mean(axis=1)
    data["x"] = 1 * (rng.logistic(2 * data.u + 1.5 * data.own) > 0)
    data["y"] = rng.normal(data.x + 1.5 * logit(share) + data.a)
    assert_recovered(fitted(f"y ~ x + own + {MEAN}", data)[1], {CONTEXTUAL: 1.5, "own": 0})


def test_an_adjusted_mean_is_net_of_age():
    rng = np.random.default_rng(0)
    data = pupils(rng, 3_000, 4).assign(age=lambda d: d.t + rng.uniform(20, 40, 3_000)[d.g])
    data = data.assign(x=data.x + 0.2 * data.age, y=data.y + 0.3 * data.age)
    idata = fitted("y ~ x + age + latent(x, gr=g, adjusted=True) + (1|g)", data)[1]
    assert_recovered(idata, {"latent(x, gr=g, adjusted=True)": 1.5, "age": 0.1})


def test_a_measurement_per_group_is_informed_by_the_rows_covariates():
    rng = np.random.default_rng(0)
    data = pupils(rng, 4_000, 4).assign(m=lambda d: d.u + rng.normal(0, 0.6, 4_000)[d.g])
    assert_recovered(fitted("y ~ me(m, 0.6, gr=g) + x + (1|g)", data)[1], {"me(m, 0.6, gr=g)": 1.5, "x": 1})


# Finite groups


def test_a_finite_mean_is_that_of_the_seen_members_and_of_draws_for_the_others():
    data = grouped_data().assign(n=lambda d: d.groupby("g").t.transform("size") + 3 * (d.g % 2))
    model = lm.Model("y ~ latent(x, gr=g, size=n)", data)
    values = {
        "Intercept": 0,
        "latent(x, gr=g, size=n)": 0,
        "sigma": 1,
        "x_Intercept": 0,
        "x_1|g_sigma": 1,
        "x_sigma": 2,
    }
    draws = posterior_at(model, values, 8_000)["posterior"]["x_latent|g"].to_numpy().reshape(8_000, -1)
    seen, total, members = data.groupby("g").size(), data.groupby("g").x.sum(), data.groupby("g").n.first()
    unseen = members - seen
    np.testing.assert_allclose(draws.mean(axis=0), (total + unseen * total / (seen + 4)) / members, atol=0.04)
    variance = (unseen**2 * 4 / (seen + 4) + unseen * 4) / members**2
    np.testing.assert_allclose(draws.var(axis=0), variance, rtol=0.08, atol=1e-10)


# Mundlak's full device


def panel():
    """People enter at different waves, and the late ones differ."""
    rng = np.random.default_rng(0)
    data = pupils(rng, 600, 8).assign(start=lambda d: rng.integers(6, size=600)[d.g])
    data = data.assign(x=data.x + 0.5 * data.t, y=data.y + data.t - data.start, w=rng.normal(data.a))
    return data.query("start <= t < start + 3")


@pytest.mark.parametrize("means", ["between(gr=g)", "between(x + w + C(t), gr=g)", f"{CONTEXTUAL} + between(gr=g)"])
def test_with_all_the_means_the_within_effect_is_that_of_fixed_effects(means):
    data = panel()
    columns = data[["y", "x", "w"]].join(pd.get_dummies(data.t, drop_first=True, dtype=float))
    deviations = (columns - columns.groupby(data.g).transform("mean")).to_numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("error", lm.SpecificationWarning)
        draws = fitted(f"y ~ x + w + C(t) + {means} + (1|g)", data)[1]["posterior"]["x"]
    assert float(draws.mean()) == pytest.approx(np.linalg.lstsq(deviations[:, 1:], deviations[:, 0])[0][0], abs=0.012)


def test_a_missing_mean_is_named():
    with pytest.warns(lm.SpecificationWarning, match=re.escape("between(gr=g)")):
        fitted("y ~ x + w + C(t) + between(x, gr=g) + (1|g)", panel())


def test_a_list_gives_a_mean_for_each_term():
    data = grouped_data()
    terms = lm.Model("y ~ between(x + w, gr=g) + between(I(x + v), gr=g)", data).design.outcome.predictors["mu"].slopes
    expected = data.eval("s = x + v").groupby("g")[["x", "w", "s"]].transform("mean")
    np.testing.assert_allclose(np.hstack([term.plug_in for term in terms]), expected)


# Levels


def test_an_outcome_per_group_counts_once():
    data = grouped_data()
    model, groups = lm.Model("z ~ between(x, gr=g)", data), data.groupby("g")[["z", "x"]].mean()
    values = {"Intercept": 0.2, "between(x, gr=g)": 0.5, "sigma": 0.8}
    assert log_likelihood(model, values) == pytest.approx(stats.norm(0.2 + 0.5 * groups.x, 0.8).logpdf(groups.z).sum())
    assert "one observation of z per g, 8 in all" in str(model)


@pytest.mark.parametrize("term", ["mi(c)", "mi(c, gr=g)"])
def test_a_binary_gap_per_group_is_summed_over_once(term):
    data = grouped_data([3] * 12).assign(c=lambda d: (d.g % 2).mask(d.g % 5 == 0))
    model = lm.Model(f"y ~ {term} + (1|g)", data)
    slope = model.design.outcome.predictors["mu"].slopes[0].name
    values = {"Intercept": 0.2, slope: 1.5, "1|g_sigma": 0.6, "sigma": 0.8, "c_Intercept": 0.4}
    rows, expected = stats.multivariate_normal(cov=0.36 + 0.64 * np.eye(3)), 0
    for _, group in data.groupby("g"):
        options = [0, 1] if group.c.isna().all() else [group.c.iloc[0]]
        expected += np.log(sum(expit(0.4 * (2 * c - 1)) * rows.pdf(group.y - 0.2 - 1.5 * c) for c in options))
    assert log_likelihood(model, values) == pytest.approx(expected)


def test_a_continuous_gap_per_group_is_one_value():
    rng = np.random.default_rng(0)
    data = pupils(rng, 1_000, 6).assign(y=lambda d: rng.normal(d.u + d.a))
    model, idata = fitted("y ~ mi(u) + (1|g)", data.assign(u=data.u.mask(data.g % 3 == 0)))
    assert "one per g" in str(model)
    assert_recovered(idata, {"mi(u)": 1, "u_sigma": 0.6})


REFUSED = [
    ("y ~ age + born + latent(age, gr=g) + (1|g)", "age is fixed by 'born'"),
    ("y ~ between((x + w), gr=g)", "I("),
    ("y ~ latent(x, gr=g, size=2)", "cannot be less than its rows"),
    ("y ~ latent(x, gr=g, size=4.5)", "whole number"),
    ("y ~ latent(x, gr=g, size=born)", "the same in all rows"),
    ("y ~ latent(d, gr=g, size=9)", "scale='response'"),
    ("y ~ mi(x_gaps) + between(gr=g)", "cannot take the mean of mi(x_gaps)"),
    ("y ~ mi(x_gaps, gr=g)", "varies"),
]


@pytest.mark.parametrize(("formula", "cause"), REFUSED)
def test_refusals_name_their_cause(formula, cause):
    data = grouped_data([3] * 40).assign(born=lambda d: np.random.default_rng(0).integers(1980, 1990, len(d)))
    with pytest.raises(lm.ModelError, match=re.escape(cause)):
        lm.Model(formula, data.assign(age=data.born - 1945 - data.g % 11))


def test_draws_per_row_are_refused_for_rows_in_another_order():
    data = grouped_data()
    idata = fitted("y ~ me(x, 0.1)", data)[1]
    with pytest.raises(lm.ModelError, match="order"):
        lm.Model("y ~ me(x, 0.1)", data.sort_values("y")).predict(idata)


def test_the_shrinkage_of_a_covariates_means_has_its_standard_error():
    """The sub-model's column against how much the estimated reliability varies from sample to sample."""
    reliabilities, errors, g = [], [], np.repeat(np.arange(400), 3)
    for rng in map(np.random.default_rng, range(150)):
        w = rng.normal(rng.normal(size=400)[g], 1.5)
        x = rng.normal(rng.normal(0, 0.6, 400)[g] + 0.7 * w)
        data = pd.DataFrame({"g": g, "w": w, "x": np.where(rng.random(1200) < 0.2, np.nan, x), "y": rng.normal(x)})
        record = lm.Model("y ~ mi(x) + w + latent(x, gr=g) + (1|g)", data).design.variables["x"].true_means["g",]
        means = w.reshape(-1, 3).mean(axis=1)
        reliabilities.append(np.polyfit(means, record.means.values[:, 0], 1)[0])
        errors.append(np.polyfit(means, record.informants[-1].origin.values[:, 0], 1)[0] / 0.7)
    assert np.mean(reliabilities) == pytest.approx(1 / (1 + 1.5**2 / 3), abs=0.02)
    assert np.mean(errors) == pytest.approx(np.std(reliabilities), rel=0.15)
