"""Standardised effects and each level's variance, against lavaan and against known truth."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from latentmundlak.results.intervening import averages
from latentmundlak.results.levels import level_variances
from tests.helpers import grouped_data
from tests.invention import invented_posterior

REFERENCE = Path(__file__).parents[1] / "reference"
SES, MEANS = "latent(ses, gr=school)", "latent(x, gr=g) + (1|g)"
CASES = {
    "hsb82": ("hsb82", f"mathach ~ ses + {SES} + (1|school)"),
    "hsb82_sector": ("hsb82", f"mathach ~ ses + sector + {SES} + (1|school)"),
    "hsb82_observed": ("hsb82", "mathach ~ ses + between(ses, gr=school) + (1|school)"),
    "siblings_gaussian": ("siblings_gaussian", "Y ~ X + latent(X, gr=id) + (1|id)"),
    "mediation": (None, lm.bf(f"y ~ x + m + latent(m, gr=g) + {MEANS}") + lm.bf(f"m ~ x + {MEANS}")),
}


@pytest.mark.parametrize("case", CASES)
def test_standardized_effects_are_lavaans(case):
    name, formula = CASES[case]
    model = lm.Model(formula, lm.load_data(name) if name else pd.read_csv(REFERENCE / "mediation.csv"))
    idata = model.fit(random_seed=1, progressbar=False)
    table = model.effects(idata, scale="standardized")
    table = table[table["variable"] != "m"]
    found = table[~table.index.duplicated()][["mean", "sd"]]
    for label, level in zip(("within", "between"), level_variances(model.read(idata)).values(), strict=True):
        found.loc[f"r2_{label}"] = [(level.explained / level.total).mean(), np.nan]
    expected = pd.read_csv(REFERENCE / "standardized.csv").query("case == @case").set_index("quantity")
    errors = (found.loc[expected.index, "mean"] - expected["estimate"]) / expected["se"]
    assert errors.abs().max() < 0.5


def variances(formula, data, values, **options):
    model = lm.Model(formula, data, **options)
    found = level_variances(model.read(invented_posterior(model, draws=2, values=values)))
    return {key and key[0]: (level.explained.mean(), level.unexplained.mean()) for key, level in found.items()}


def uneven(rng, groups=6000):
    g = np.repeat(np.arange(groups), rng.integers(1, 7, groups))
    return pd.DataFrame({"g": g, "school": g // 5, "y": rng.normal(size=len(g))})


def test_a_covariates_chance_means_are_not_variance_between_groups():
    rng = np.random.default_rng(0)
    data = uneven(rng).assign(w=lambda d: rng.normal(rng.normal(0, 0.5, 6000)[d["g"]] + 1e6))
    found = variances("y ~ w + (1|g)", data, {"w": 2, "sigma": 3, "1|g_sigma": 0.5})
    assert found == {None: pytest.approx((4, 9), rel=0.03), "g": pytest.approx((1, 0.25), rel=0.1)}


def test_a_trend_has_all_its_variance_within_groups():
    data = pd.DataFrame({"g": np.repeat(np.arange(500), 4), "t": np.tile(np.arange(4), 500)})
    data = data.assign(z=np.random.default_rng(0).normal(size=500)[data["g"]], y=np.arange(2000) % 7)
    found = variances("y ~ t + z + (1|g)", data, {"t": 2, "z": 1})
    assert [found[None][0], found["g"][0]] == pytest.approx([4 * 1.25, data["z"][::4].var()], rel=1e-3)


@pytest.mark.parametrize("chunk", [2**23, 4 * 101])
def test_three_levels_with_latent_means(chunk, monkeypatch):
    monkeypatch.setattr(averages, "_CHUNK_VALUES", chunk)
    rng = np.random.default_rng(0)
    schools = rng.normal(0, 0.7, 1200)
    classes = np.repeat(schools, 5) + rng.normal(0, 0.5, 6000)
    data = uneven(rng).assign(x=lambda d: rng.normal(classes[d["g"]]))
    slopes = {"x": 1, "latent(x, gr=g)": 1, "latent(x, gr=school)": 1}
    found = variances(f"y ~ {' + '.join(slopes)}", data, slopes | {"x_latent|g": classes, "x_latent|school": schools})
    assert [level[0] for level in found.values()] == pytest.approx([1, 4 * 0.25, 9 * schools.var()], rel=0.06)


def test_a_random_slope_adds_to_each_level_by_what_it_multiplies():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.repeat(np.arange(50), 2), "w": np.tile([1.0, 5.0], 50), "y": rng.normal(size=100)})
    values = {"1|g_sigma": 1, "w|g_sigma": 0.5, "cor(1|g, w|g)": -0.4, "sigma": 2}
    found = variances("y ~ w + (1 + w|p|g)", data, values)
    assert [found[None][1], found["g"][1]] == pytest.approx([4 + 0.25 * 4, 1 - 2 * 0.4 * 0.5 * 3 + 0.25 * 9])


def test_an_outcome_per_group_has_all_its_variance_there():
    rng = np.random.default_rng(0)
    means, data = rng.normal(size=6000), uneven(rng)
    data = data.assign(x=rng.normal(means[data["g"]]), y=rng.normal(size=6000)[data["g"]])
    found = variances("y ~ latent(x, gr=g)", data, {"latent(x, gr=g)": 2, "x_latent|g": means, "sigma": 3})
    assert found == {None: pytest.approx((0, 0), abs=1e-9), "g": pytest.approx((4 * means.var(ddof=1), 9))}


def test_an_outcome_per_group_has_no_shares_of_a_variance_within():
    """They would be ratios of rounding errors."""
    model = lm.Model("m ~ latent(x, gr=g)", grouped_data())
    names = model.variances(invented_posterior(model)).index
    assert list(names) == ["r2_between", "variance_between", "residual_between"]


def test_a_binary_outcome_has_the_variance_of_its_link():
    data = uneven(np.random.default_rng(0), 30).assign(b=lambda d: 1 * (d["y"] > 0))
    assert variances("b ~ (1|g)", data, {}, family="bernoulli")[None] == pytest.approx((0, np.pi**2 / 3))
    with pytest.raises(lm.ModelError, match="no single linear predictor"):
        variances("school ~ (1|g)", data, {}, family="categorical")


@pytest.mark.parametrize("levels", [["g"], ["g", "school"]])
def test_the_draws_vary_as_the_variances_do_from_sample_to_sample(levels):
    """With the parameters held, all that is uncertain is the skewed predictor's own distribution."""
    formula, values = "y ~ w + " + " + ".join(f"(1|{level})" for level in levels), {"w": 2.0}
    estimates, sds = [], []
    for seed in range(120):
        rng = np.random.default_rng(seed)
        data = uneven(rng, 1000)
        means = rng.gamma(8, 0.3, 1000)[data["g"]] + rng.normal(0, 0.6, 200)[data["school"]] * (len(levels) - 1)
        model = lm.Model(formula, data.assign(w=means + rng.gamma(4, 0.5, len(data))))
        found = level_variances(model.read(invented_posterior(model, draws=200, values=values))).values()
        estimates.append([level.explained.mean() for level in found])
        sds.append([level.explained.std() for level in found])
    np.testing.assert_allclose(np.mean(sds, axis=0), np.std(estimates, axis=0, ddof=1), rtol=0.2)
