"""The fractional family against statsmodels' quasi-binomial fit and known truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import latentmundlak as lm
from tests.invention import invented_posterior

QUICK = {"draws": 1000, "chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
SHARES = {
    "eighths": lambda rng, p: rng.binomial(8, p) / 8,
    "narrow": lambda rng, p: rng.beta(30 * p, 30 * (1 - p)),
    "ends": lambda rng, p: np.where(rng.random(len(p)) < 0.3, rng.binomial(1, p), rng.beta(10 * p, 10 * (1 - p))),
    "binary": lambda rng, p: rng.binomial(1, p),
}


def shares(kind, groups=500, crossed=0.0, slope=0.0):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(groups), rng.integers(1, 9, groups))
    u, a, b = rng.normal(size=(3, groups))[:, g]
    x, item = rng.normal(0.7 * u), rng.integers(30, size=len(g))
    p = expit(-0.5 + (0.5 + slope * b) * x + 0.7 * u + 0.6 * a + crossed * rng.normal(size=30)[item])
    return pd.DataFrame({"g": g, "top": g // 10, "item": item, "x": x, "mean": p, "y": SHARES[kind](rng, p)})


def fractional(formula, data, **options):
    return lm.Model(formula, data, family="fractional", **options)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_estimates_and_sds_are_papke_and_wooldridges(link):
    data = shares("ends")
    model = fractional("y ~ x", data, link=link)
    found = model.summary(model.fit(**QUICK)).loc[["Intercept", "x"]]
    family = sm.families.Binomial(
        {"logit": sm.families.links.Logit, "probit": sm.families.links.Probit}.get(link, sm.families.links.CLogLog)()
    )
    expected = sm.GLM(data["y"], sm.add_constant(data["x"]), family).fit(cov_type="HC0")
    assert (abs(found["mean"].to_numpy() - expected.params) < 0.15 * expected.bse).all()
    np.testing.assert_allclose(found["sd"], expected.bse, rtol=0.07)


@pytest.mark.parametrize("kind", SHARES)
@pytest.mark.parametrize(
    ("terms", "options"), [("(1|g) + (1|top)", {}), ("(1|g) + (1|item)", {"crossed": 1}), ("(x|g)", {"slope": 0.5})]
)
def test_the_dispersion_is_the_noises_share(kind, terms, options):
    data = shares(kind, 1000, **options)
    found = fractional(f"y ~ x + {terms}", data).table.slots["dispersion"].prior.args["value"]
    assert found == pytest.approx(data.eval("(y - mean)**2").sum() / data.eval("mean * (1 - mean)").sum(), rel=0.15)


@pytest.mark.parametrize("kind", ["eighths", "narrow", "ends"])
def test_the_contextual_effect_and_the_group_sd_are_recovered(kind):
    """At a dispersion of 1, the group sd would be near zero."""
    model = fractional("y ~ x + latent(x, gr=g) + (1|g)", shares(kind))
    found = model.summary(model.fit(**QUICK)).loc[["x", "latent(x, gr=g)", "1|g_sigma"]]
    assert (abs(found["mean"] - [0.5, 1, 0.6]) < 3 * found["sd"]).all() and found["sd"].max() < 0.12


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("I(100 * y) ~ x", {}, "percentage"),
        ("y | trunc(lb=0) ~ x", {}, "no distribution function"),
        ("y ~ x", {"priors": {"dispersion": "exponential(1)"}}, "cannot learn"),
        (lm.bf("y ~ x", "dispersion ~ x"), {}, "takes no formula"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(lm.ModelError, match=message):
        fractional(formula, shares("ends", 20), **options)


@pytest.mark.parametrize("call", ["loo", "waic", "compute_log_likelihood", "predict"])
def test_a_quasi_likelihood_gives_no_scores_and_no_draws(call):
    model = fractional("y ~ x", shares("ends", 20))
    with pytest.raises(lm.ModelError, match="fractional family"):
        getattr(model, call)(invented_posterior(model), *["response"] * (call == "predict"))


def test_a_saved_fit_keeps_its_dispersion(tmp_path):
    model = fractional("y ~ x + between(x, gr=g) + (1|g)", shares("ends", 40))
    idata = model.fit(**QUICK, compute_convergence_checks=False)
    model.save(tmp_path / "fit", idata)
    again, loaded = lm.load(tmp_path / "fit")
    assert str(again) == str(model).partition("\n------")[0] and "cluster-robust by g" in again.report(loaded).note
