"""Robust intervals against sandwich estimators, and the warning of intervals that are too narrow."""

import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import integrate, stats
from scipy.special import expit

import latentmundlak as lm
from latentmundlak.results.clusters import Clusters
from latentmundlak.results.robust import robust_by

MUNDLAK = "y ~ x + between(x, gr=g) + (1|g)"

pytestmark = pytest.mark.filterwarnings("ignore::latentmundlak.SpecificationWarning")


def fitted(formula, data, **options):
    model = lm.Model(formula, data, **options)
    return model, model.fit(random_seed=1, progressbar=False)


def panel(groups, size, phi=0.0, seed=0):
    """The predictor and the errors each follow an autoregression."""
    rng = np.random.default_rng(seed)
    series = np.linalg.cholesky(phi ** np.abs(np.subtract.outer(*[np.arange(size)] * 2)))
    x, error = ((series @ rng.normal(size=(size, groups)) + rng.normal(size=groups)).T.ravel() for _ in range(2))
    return pd.DataFrame({"g": np.repeat(np.arange(groups), size), "x": x, "y": x + error})


def sandwich(x, y, clusters):
    """Least squares, and its cluster-robust covariance."""
    bread = np.linalg.inv(x.T @ x)
    slopes = bread @ x.T @ y
    scores = pd.DataFrame(x * (y - x @ slopes)[:, None]).groupby(np.asarray(clusters)).sum().to_numpy()
    return slopes, bread @ scores.T @ scores @ bread


def within_errors(data, outcome, columns, group):
    values = data[[outcome, *columns]] - data.groupby(group)[[outcome, *columns]].transform("mean")
    return np.sqrt(np.diag(sandwich(values[columns].to_numpy(), values[outcome].to_numpy(), data[group])[1]))


@pytest.fixture(scope="module")
def wages():
    means = " + ".join(f"between({name}, gr=nr)" for name in ("exper", "union", "married"))
    return fitted(f"wage ~ exper + union + married + {means} + (1|nr)", lm.load_data("wage_panel"))


def test_within_slopes_of_the_wage_panel(wages):
    model, idata = wages
    columns = ["exper", "union", "married"]
    found = model.summary(idata, robust="nr").loc[columns, "sd"]
    np.testing.assert_allclose(found, within_errors(model.data, "wage", columns, "nr"), rtol=0.06)


def test_only_the_spread_changes(wages):
    model, idata = wages
    plain, robust = model.summary(idata), model.summary(idata, robust="nr")
    same = plain.columns.drop(["sd", "hdi95_lb", "hdi95_ub"])
    pd.testing.assert_frame_equal(robust[same], plain[same])
    np.testing.assert_allclose((robust["hdi95_ub"] - robust["hdi95_lb"]) / robust["sd"], 3.92, rtol=0.05)
    chosen = model.summary(idata, robust="nr", var_names="uni", filter_vars="like")
    pd.testing.assert_frame_equal(chosen, robust.loc[chosen.index])


def test_joint_test_against_the_regression_of_mundlak(wages):
    model, idata = wages
    data, columns = model.data, ["exper", "union", "married"]
    x = np.column_stack([np.ones(len(data)), data[columns], data.groupby("nr")[columns].transform("mean")])
    slopes, covariance = sandwich(x, data["wage"].to_numpy(), data["nr"])
    draws = np.array([idata.posterior[f"between({name}, gr=nr)"].to_numpy().ravel() for name in columns])
    found = robust_by(model.read(idata), "nr").wald(draws)
    assert found["statistic"] == pytest.approx(slopes[4:] @ np.linalg.solve(covariance[4:, 4:], slopes[4:]), rel=0.1)


def test_clusters_that_the_model_does_not_name():
    data = lm.load_data("hsb82")
    model, idata = fitted("mathach ~ ses", data)
    covariance = sandwich(
        np.column_stack([np.ones(len(data)), data["ses"]]), data["mathach"].to_numpy(), data["school"]
    )[1]
    found = model.summary(idata, robust="school").loc[["Intercept", "ses"], "sd"]
    np.testing.assert_allclose(found, np.sqrt(np.diag(covariance)), rtol=0.06)


def test_many_small_groups_add_no_noise():
    data = panel(20_000, 3, 0.9)
    data["y"] += np.random.default_rng(1).normal(0, np.abs(data["x"] - data.groupby("g")["x"].transform("mean")) * 2)
    model, idata = fitted(MUNDLAK, data)
    found = model.summary(idata, robust="g").loc["x", "sd"]
    assert found == pytest.approx(within_errors(data, "y", ["x"], "g")[0], rel=0.06)


def test_what_the_clusters_cannot_tell_keeps_the_models_sd():
    data = panel(200, 12, 0.8).assign(t=lambda d: d.index % 12)
    rng = np.random.default_rng(2)
    data = data.assign(z=rng.normal(size=12)[data["t"]], y=data["y"] + rng.normal(size=12)[data["t"]])
    model, idata = fitted("y ~ x + z + between(x, gr=g) + (1|g) + (1|t)", data)
    ratio = model.summary(idata, robust="g")["sd"] / model.summary(idata)["sd"]
    assert ratio["z"] == pytest.approx(1, abs=0.05)
    assert ratio["x"] > 1.3


def test_a_group_sd_stays_positive():
    model, idata = fitted(MUNDLAK, panel(60, 4).assign(y=np.random.default_rng(3).standard_t(2, 240)))
    assert model.summary(idata, robust="g").loc["1|g_sigma", "hdi95_lb"] >= 0


@pytest.mark.parametrize("is_scale", [False, True])
def test_a_groups_likelihood_against_its_integral(is_scale):
    """With a group sd of its own, a large group's integrand is far narrower than the population's."""
    data = panel(6, 400 if is_scale else 5)
    data["y"] = data["y"] * np.exp(data["g"] / 2) if is_scale else (data["y"] > 0).astype(int)
    formula = lm.bf("y ~ 1", "sigma ~ 1 + (1|g)") if is_scale else "y ~ 1 + (1|g)"
    model = lm.Model(formula, data, family="gaussian" if is_scale else "bernoulli")
    values = {"Intercept": 0.3, "sigma_Intercept": 1.0, "sigma_1|g_sigma": 0.9, "1|g_sigma": 0.9}
    posterior = {name: (("chain", "draw"), np.full((1, 2), value)) for name, value in values.items()}
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset(posterior)})
    found = Clusters(model.read(idata), ("g",)).at(np.full((1, 2), 0.5))[:, 0]
    z = np.linspace(-8, 8, 4001)
    for group, y in data.groupby("g")["y"]:
        y = y.to_numpy()[:, None]
        logs = (
            stats.norm.logpdf(y, 0.3, np.exp(1 + 0.9 * z))
            if is_scale
            else stats.bernoulli.logpmf(y, expit(0.3 + 0.9 * z))
        )
        logs = logs.sum(axis=0) + stats.norm.logpdf(z)
        assert found[group] == pytest.approx(
            logs.max() + np.log(integrate.trapezoid(np.exp(logs - logs.max()), z)), abs=1e-4
        )


def test_a_selection_of_groups_has_the_same_likelihoods(wages):
    model, idata = wages
    fit, weights = model.read(idata), np.eye(4000)[:3]
    some = Clusters(fit, ("nr",), most_rows=1000)
    assert some.size < some.total
    np.testing.assert_allclose(some.at(weights), Clusters(fit, ("nr",)).at(weights)[some.index])


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("Nr", "not a column.*Did you mean 'nr'"),
        (True, "name of a column"),
        ("union", "2 groups"),
        ("nr:", "not a column"),
    ],
)
def test_refusals(wages, by, message):
    model, idata = wages
    with pytest.raises(lm.ModelError, match=message):
        model.summary(idata, robust=by)


def test_serial_correlation_is_warned_of():
    with pytest.warns(lm.SpecificationWarning, match=r"robust sd of x .* robust='g'"):
        fitted(MUNDLAK, panel(300, 40, 0.8))
    with warnings.catch_warnings():
        warnings.simplefilter("error", lm.SpecificationWarning)
        fitted(MUNDLAK, panel(300, 40))


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "most"), [(12, 1), (100, 0.985)])
def test_coverage_under_serial_correlation(groups, most):
    """With few groups, the intervals of a group-level effect are wider than they need be."""
    covered = []
    for seed in range(300):
        model, idata = fitted(MUNDLAK, panel(groups, 20, 0.8, seed))
        table = model.summary(idata, robust="g", kind="stats").loc[["x", "between(x, gr=g)"]]
        covered.append((table["hdi95_lb"] < [1, 0]) & (table["hdi95_ub"] > [1, 0]))
    assert all(0.91 <= coverage <= most for coverage in np.mean(covered, axis=0))


def test_a_weakly_measured_mean_keeps_its_sd_when_the_model_is_right():
    ratios = []
    for seed in range(8):
        rng, g = np.random.default_rng(seed), np.repeat(np.arange(200), 4)
        mean, intercept = rng.normal(0, 1, 200)[g], rng.normal(0, 0.5, 200)[g]
        x = rng.binomial(1, expit(mean))
        model, idata = fitted(
            "y ~ x + latent(x, gr=g) + (1|g)", pd.DataFrame({"g": g, "x": x, "y": rng.normal(x + mean + intercept)})
        )
        options = {"var_names": "latent(x, gr=g)", "kind": "stats"}
        ratios.append((model.summary(idata, robust="g", **options) / model.summary(idata, **options))["sd"].item())
    assert np.mean(ratios) == pytest.approx(1, abs=0.15)


@pytest.mark.filterwarnings("ignore::latentmundlak.ConvergenceWarning")
def test_a_right_model_keeps_its_sds_beside_the_latent_mean_of_a_few_larger_groups():
    """The data fixes the product of that mean and its slope, but neither factor."""
    data = panel(240, 5).assign(country=lambda data: data.g % 6)
    model, idata = fitted("y ~ x + latent(x, gr=g) + latent(x, gr=country) + (1|g) + (1|country)", data)
    ratios = model.summary(idata, robust="g")["sd"] / model.summary(idata)["sd"]
    np.testing.assert_allclose(ratios, 1, atol=0.15)
