"""Held-out densities at fixed parameters, against closed forms and brute force."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import latentmundlak as lm
from latentmundlak.results.cross_validation import held_out_log_likelihood
from tests.collapse.test_closed_forms import FORMULA, VALUES, on_a_grid, sibling_moments
from tests.helpers import grouped_data, posterior_at
from tests.results.test_prediction import with_draws


def held_out(model, idata, by=None):
    (scores,) = held_out_log_likelihood(model.read(idata), by).values()
    return scores.to_numpy()[0, 0]


@pytest.mark.parametrize(("by", "unit"), [(None, "row"), ("g", "g"), ("school", "school")])
def test_gaussian_outcome_given_everything_else(by, unit):
    data = grouped_data().assign(row=lambda frame: frame.index)
    model, (mean, covariance) = lm.Model(f"y ~ {FORMULA}", data), sibling_moments(data, VALUES)
    observed = np.concatenate([mean[: 2 * len(data)], data["x"], data["y"] - VALUES["x"] * data["x"]])

    def density(left_out):
        kept = np.concatenate([2 * len(data) + data.index, 3 * len(data) + data.index.difference(left_out)])
        return stats.multivariate_normal(mean[kept], covariance[np.ix_(kept, kept)]).logpdf(observed[kept])

    expected = [density([]) - density(rows.index) for _, rows in data.groupby(unit)]
    np.testing.assert_allclose(held_out(model, posterior_at(model, VALUES, 4), by), expected)


def bernoulli_outcome(rows, mean, eta):
    outcome = stats.bernoulli.logpmf(rows["b"].to_numpy(), special.expit(eta))
    return stats.norm.logpdf(rows["x"], mean, 1.2) + rows["is_kept"].to_numpy() * outcome


def binary_exposure(rows, mean, eta):
    outcome = stats.norm.logpdf(rows["y"], eta, 0.7)
    return stats.bernoulli.logpmf(rows["x"].to_numpy(), special.expit(mean)) + rows["is_kept"].to_numpy() * outcome


@pytest.mark.parametrize(("by", "unit"), [(None, "row"), ("g", "g")])
@pytest.mark.parametrize(
    ("outcome", "family", "exposure", "row_density"),
    [("b", "bernoulli", "x", bernoulli_outcome), ("y", "gaussian", "d", binary_exposure)],
)
def test_other_families_given_everything_else(by, unit, outcome, family, exposure, row_density):
    data = grouped_data().assign(row=lambda frame: frame.index, x=lambda frame: frame[exposure])
    model = lm.Model(f"{outcome} ~ {FORMULA}", data, family=family)
    expected = []
    for _, rows in data.groupby(unit):
        group = data[data["g"] == rows["g"].iloc[0]]
        whole, rest = (
            on_a_grid(group.assign(is_kept=kept), VALUES, row_density) for kept in (True, ~group.index.isin(rows.index))
        )
        expected.append(whole - rest)
    np.testing.assert_allclose(held_out(model, with_draws(model, VALUES, 4), by), expected, atol=2e-3)


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize("sd", [0.3, 1.5, 4])
@pytest.mark.parametrize(
    ("response", "family", "log_pmf"),
    [
        ("k | trials(n)", "binomial", lambda k, eta: stats.binom.logpmf(k, 3000, special.expit(eta))),
        ("k", "poisson", lambda k, eta: stats.poisson.logpmf(k, np.exp(eta))),
    ],
)
def test_a_row_that_is_all_its_group_knows(by, sd, response, family, log_pmf):
    data = pd.DataFrame({"g": range(7), "k": [0, 1, 4, 9, 30, 200, 2000], "n": 3000})
    intercept = {"binomial": -3, "poisson": 3}[family]
    model, line = lm.Model(f"{response} ~ 1 + (1|g)", data, family), np.linspace(-30, 30, 120_001)[:, None]
    joint = log_pmf(data["k"].to_numpy(), line) + stats.norm.logpdf(line, intercept, sd)
    expected = special.logsumexp(joint, axis=0) + np.log(60 / 120_000)
    is_plausible = expected > -15  # past that, the intercept is wildly wrong for the row
    found = held_out(model, with_draws(model, {"Intercept": intercept, "1|g_sigma": sd}, 4), by)
    np.testing.assert_allclose(found[is_plausible], expected[is_plausible], atol=0.02)


def test_a_binary_gap_is_summed_out():
    data = grouped_data()
    model = lm.Model("y ~ mi(d_gaps)", data)
    idata = posterior_at(model, {"Intercept": 0, "mi(d_gaps)": 2, "sigma": 1, "d_gaps_Intercept": 0.3}, 4)
    share = data["d_gaps"].fillna(special.expit(0.3))
    expected = np.log(share * stats.norm.pdf(data["y"], 2) + (1 - share) * stats.norm.pdf(data["y"]))
    np.testing.assert_allclose(held_out(model, idata), expected)


def test_refusals():
    data, lag = grouped_data(), "lag(within(y, gr=g, latent=True), gr=g, time=t)"
    lagged, dummies = lm.Model(f"y ~ {lag} + (1|g)", data), lm.Model("y ~ C(g) + x", data)
    with pytest.raises(lm.ModelError, match="by='g'"):
        lagged.loo(posterior_at(lagged, {"Intercept": 0, lag: 0.5, "1|g_sigma": 1, "sigma": 1, "start_sd": 1}))
    idata = posterior_at(dummies, {"Intercept": 0, "C(g)": np.zeros(7), "x": 1, "sigma": 1})
    with pytest.raises(lm.ModelError, match=r"C\(g\) gives each group"):
        dummies.loo(idata, by="g")
    with pytest.raises(lm.ModelError, match="Did you mean 'school'"):
        dummies.loo(idata, by="School")


@pytest.fixture(scope="module")
def siblings():
    data = lm.load_data("siblings_gaussian")
    return data[data["id"] <= 30]


SIBLING_PRIORS = {
    "Intercept": "normal(-2, 5)",
    "X": "normal(0, 2)",
    "Z": "normal(0, 2)",
    "latent(X, gr=id)": "normal(0, 3)",
}
SIBLING_PRIORS |= {"1|id_sigma": "exponential(1)", "sigma": "exponential(1)"}


def test_group_loo_agrees_with_exact_refits(siblings):
    def model_of(data):
        return lm.Model("Y | mi() ~ X + Z + latent(X, gr=id) + (1|id)", data, priors=SIBLING_PRIORS)

    model = model_of(siblings)
    result = model.loo(model.fit(random_seed=1, progressbar=False), by="id")
    assert (result.pareto_k < 0.7).all()
    for label in (1, 7, 13, 22, 30):
        is_out = (siblings["id"] == label).to_numpy()
        refit = model_of(siblings.assign(Y=siblings["Y"].mask(is_out)))
        idata = refit.fit(draws=4000, random_seed=label, progressbar=False)
        refit.predict(idata)
        mu, sigma = idata["posterior"]["mu"].to_numpy()[..., is_out], idata["posterior"]["sigma"].to_numpy()
        likelihood = stats.norm.pdf(siblings["Y"][is_out], mu, sigma[..., None]).prod(axis=-1)
        error = np.hypot(float(az.mcse(likelihood)) / likelihood.mean(), 0.02)
        assert result.elpd_i.sel(id__factor_dim=str(label)).item() == pytest.approx(
            np.log(likelihood.mean()), abs=4 * error
        )


def test_scores_go_into_arviz_compare(siblings):
    models = {term: lm.Model(f"Y ~ X + Z + {term}(X, gr=id) + (1|id)", siblings) for term in ("latent", "between")}
    fits = {name: model.fit(random_seed=1, progressbar=False) for name, model in models.items()}
    for score in (lambda m, i: m.loo(i), lambda m, i: m.loo(i, by="id"), lambda m, i: m.waic(i)):
        table = az.compare({name: score(models[name], fits[name]) for name in models})
        assert set(table.index) == set(models) and np.isfinite(table["elpd"]).all()
    scores = models["latent"].compute_log_likelihood(fits["latent"], inplace=False)["log_likelihood"]["Y"].to_numpy()
    by_hand = np.log(np.exp(scores).mean(axis=(0, 1))).sum() - scores.var(axis=(0, 1), ddof=1).sum()
    assert models["latent"].waic(fits["latent"]).elpd == pytest.approx(by_hand)


def test_pareto_k_stays_usable_with_large_measurement_errors():
    rng = np.random.default_rng(5)
    true = rng.normal(size=30)
    data = grouped_data([1] * 30).assign(x=true + rng.normal(0, 1.5, 30), y=2 * true + rng.normal(0, 0.3, 30), s=1.5)
    model = lm.Model("y ~ me(x, s)", data)
    assert (model.loo(model.fit(random_seed=1, progressbar=False)).pareto_k < 0.7).all()
