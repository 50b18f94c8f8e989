"""The warning of a biased lag and its remedies, and the table of checks."""

import warnings

import arviz as az
import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from latentmundlak.results.summary import convergence_problems

LAG, LATENT_LAG = "lag(y, gr=g, time=t)", "lag(y, gr=g, time=t, latent=True)"
FIRST = "first(y, gr=g, time=t)"


def series(groups, waves, is_binary=False):
    """An autoregression of 0.5 that began long before the data, in shuffled rows."""
    rng = np.random.default_rng(0)
    level, states = rng.normal(0, 0.8, groups), [np.zeros(groups)]
    for _ in range(30 + waves):
        state = rng.normal(level + 0.5 * states[-1] - 0.25)
        states.append(1.0 * (state > 0) if is_binary else state)
    data = pd.DataFrame({"g": np.repeat(np.arange(groups), waves), "t": np.tile(np.arange(waves), groups)})
    data["y"] = np.transpose(states[-waves:]).ravel()
    return data.assign(first=data.groupby("g")["y"].transform("first")).sample(frac=1, random_state=0)


def lag_fit(terms, data, **options):
    """The lag's error in sds, and what the fit said of it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        idata = lm.Model(f"y ~ {terms} + (1|g)", data, dropna=True, **options).fit(random_seed=1, progressbar=False)
    draws = idata.posterior[next(name for name in idata.posterior if name.startswith("lag("))]
    said = " ".join(str(w.message) for w in caught if w.category is lm.SpecificationWarning)
    return float((draws.mean() - 0.5) / draws.std()), said


@pytest.mark.parametrize(
    ("term", "sign", "word"), [(LAG, 1, "upwards"), ("lag(within(y, gr=g), gr=g, time=t)", -1, "downwards")]
)
def test_a_biased_lag_is_warned_of(term, sign, word):
    error, said = lag_fit(term, series(300, 5))
    assert sign * error > 4
    assert word in said and LATENT_LAG in said and FIRST in said


@pytest.mark.parametrize(
    ("terms", "waves"), [(LATENT_LAG, 5), (f"{LAG} + {FIRST}", 5), (f"{LAG} + first", 5), (LAG, 40)]
)
def test_the_remedies_mend_it(terms, waves):
    error, said = lag_fit(terms, series(300, waves))
    assert abs(error) < 3 and not said


def test_a_binary_outcome_is_offered_only_its_first_value():
    data, options = series(600, 5, is_binary=True), {"family": "bernoulli", "link": "probit"}
    error, said = lag_fit(LAG, data, **options)
    assert error > 4 and FIRST in said and "latent" not in said
    error, said = lag_fit(f"{LAG} + {FIRST}", data, **options)
    assert abs(error) < 3 and not said


def test_check_lists_what_was_looked_for():
    data = lm.load_data("wage_panel").assign(wage=lambda d: d["wage"] + d["exper"] * (d["nr"] % 5) / 20)
    model = lm.Model("wage ~ exper + between(exper, gr=nr) + (1|nr)", data)
    with pytest.warns(lm.SpecificationWarning, match="robust") as caught:
        idata = model.fit(random_seed=1, progressbar=False)
    table = model.check(idata)
    narrow = table.loc["narrow intervals"].set_index("term")
    ratio = model.summary(idata, robust="nr")["sd"] / model.summary(idata)["sd"]
    np.testing.assert_allclose(narrow["statistic"], ratio[narrow.index], rtol=0.05)
    assert narrow.loc["exper", "advice"] in [str(warning.message) for warning in caught]
    assert not table.loc["prior sensitivity", "flagged"].any()


@pytest.mark.parametrize(
    ("prior", "is_flagged"), [("normal(0, 0.03)", True), ("normal(0, 30)", False), (lm.Prior("Flat"), False)]
)
def test_prior_sensitivity(prior, is_flagged):
    """The intercept's prior applies at the mean of x, far from the reported intercept."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(2000, 1, 300)}).assign(y=lambda d: rng.normal(d["x"] - 2000))
    model = lm.Model("y ~ x", data, priors={"x": prior})
    idata = model.fit(random_seed=1, progressbar=False)
    table = model.check(idata).loc["prior sensitivity"].set_index("term")
    assert table.loc["x", "flagged"] == is_flagged
    if is_flagged:
        centred = lm.Model("y ~ x", data.assign(x=data["x"] - data["x"].mean()), priors={"x": prior})
        idata = centred.compute_log_prior(centred.fit(random_seed=1, progressbar=False), inplace=False)
        assert table.loc["x", "statistic"] == pytest.approx(float(az.psense(idata)["x"]), rel=0.15)


def test_draws_that_are_not_finite_have_not_converged():
    model = lm.Model("Y ~ X", lm.load_data("siblings_gaussian"))
    idata = model.fit(random_seed=1, progressbar=False)
    idata["posterior"]["X"][0, -1] = np.nan
    assert convergence_problems(model.read(idata)) == ["Some draws of 'X' are not finite. Fit again."]


def test_the_full_device_leaves_the_outcomes_own_lag_alone():
    data = series(600, 5, is_binary=True).assign(x=np.random.default_rng(1).normal(size=3000))
    for means in ("between(gr=g)", "between(x, gr=g)"):
        error, said = lag_fit(f"{LAG} + {FIRST} + x + {means}", data, family="bernoulli", link="probit")
        assert abs(error) < 3 and not said


@pytest.mark.parametrize("family", ["gaussian", "bernoulli", "cumulative"])
def test_a_latent_mean_that_stands_in_for_group_intercepts_is_warned_of(family):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(800), 6)
    (mean, effect), (noise, error) = rng.normal(0, 0.8, (2, 800))[:, g], rng.normal(size=(2, len(g)))
    cuts = {"bernoulli": [0], "cumulative": [-2, 0, 2]}.get(family)

    def contextual(sd, terms=""):
        y = noise + 2.5 * mean + sd * effect + (error if cuts is None else rng.logistic(size=len(g)))
        y = y if cuts is None else pd.Categorical(np.digitize(y, cuts), ordered=True)
        data = pd.DataFrame({"g": g, "x": mean + noise, "y": y})
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = lm.Model(f"y ~ x + latent(x, gr=g){terms}", data, family=family)
            draws = model.fit(random_seed=1, progressbar=False).posterior["latent(x, gr=g)"]
        return float((draws.mean() - 1.5) / draws.std()), any("Add (1|g)" in str(w.message) for w in caught)

    error_in_sds, is_warned = contextual(1.5)
    assert error_in_sds > 3 and is_warned
    for error_in_sds, is_warned in (contextual(1.5, " + (1|g)"), contextual(0)):
        assert abs(error_in_sds) < 3 and not is_warned


@pytest.mark.parametrize("intercepts", [" + (1|g)", ""])
def test_the_checks_take_another_variables_latent_lag(intercepts):
    data = series(60, 6).assign(later=np.random.default_rng(1).normal(size=360))
    model = lm.Model(f"later ~ {LATENT_LAG}{intercepts}", data)
    table = model.check(model.fit(random_seed=1, progressbar=False))
    assert not table.drop(index="prior sensitivity")["flagged"].any()
