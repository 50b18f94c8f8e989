"""The table of effects, on posteriors with fixed coefficients."""

import numpy as np
import pytest
from helpers import grouped_data, posterior_at
from scipy import stats
from test_prediction import with_draws

import latentmundlak as lm

MEAN, CENTRED = "latent(x, gr=g)", "within(x, gr=g, latent=True)"
REST = {"Intercept": 0, "sigma": 1, "x_Intercept": 0, "x_1|g_sigma": 1, "x_sigma": 2, "m_Intercept": 0, "m_sigma": 1}


def effects_at(formula, values, data=None, **options):
    model = lm.Model(formula, grouped_data() if data is None else data)
    return model.effects(with_draws(model, REST | values, 8), **options)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({"x": 1, MEAN: 3}, {"within": 1, "contextual": 3, "between": 4}),
        ({CENTRED: 1, MEAN: 4}, {"within": 1, "contextual": 3, "between": 4}),
        ({"x": 1, "between(x, gr=g)": 3}, {"within": 1, "contextual": 3, "between": 4}),
        ({"within(x, gr=g)": 1, "between(x, gr=g)": 4}, {"within": 1, "contextual": 3, "between": 4}),
        ({"within(x, gr=g)": 1}, {"within": 1}),
        ({MEAN: 4}, {"between": 4}),
        ({"x": 1, "latent(x, gr=g, scale='sd')": 3}, {"within": 1, "contextual": 3}),
        ({CENTRED: 1, "latent(x, gr=g, scale='sd')": 4}, {"within": 1, "between": 4}),
    ],
)
def test_a_means_coefficient_is_read_by_what_stands_beside_it(terms, expected):
    table = effects_at(f"y ~ {' + '.join(terms)}", terms)
    assert table["mean"].drop("reliability", errors="ignore").to_dict() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("term", "scale", "effects"),
    [(MEAN, "per logit", 2), ("latent(x, gr=g, scale='response')", "per unit", 3)],
)
def test_a_binary_exposures_effects_are_added_on_one_scale_only(term, scale, effects):
    table = effects_at(f"y ~ x + {term}", {"x": 1, term: 3}, grouped_data().assign(x=lambda frame: frame["d"]))
    assert table.loc["contextual", "scale"] == scale
    assert list(table.index) == [*["within", "contextual", "between"][:effects], "reliability"]


def test_reliability_is_the_mean_over_groups():
    sizes = grouped_data().groupby("g").size()
    table = effects_at(f"y ~ x + {MEAN}", {"x": 1, MEAN: 3})
    assert table.loc["reliability", "mean"] == pytest.approx(np.mean(1 / (1 + 4 / sizes)))


def test_means_says_whose_mean_a_term_is():
    term = "me(m, ms, gr=g)"
    table = effects_at(f"y ~ x + {term}", {"x": 1, term: 3}, means={"x": "me(m,ms,gr = g)"})
    errors = grouped_data().groupby("g")["ms"].first()
    assert table["mean"].to_list() == pytest.approx([1, 3, 4, np.mean(1 / (1 + errors**2))])
    with pytest.raises(lm.ModelError, match="means="):
        effects_at(f"y ~ x + {term}", {"x": 1, term: 3})
    with pytest.raises(lm.ModelError, match="no formula has that term"):
        effects_at(f"y ~ x + {term}", {"x": 1, term: 3}, means={"x": "me(q, ms, gr=g)"})


def test_the_mundlak_test_is_the_wald_test_of_the_observed_means():
    data = grouped_data(np.resize([2, 3], 60))
    model = lm.Model("y ~ x + v + between(x, gr=g) + between(v, gr=g)", data)
    idata = posterior_at(model, REST | {"x": 0, "v": 0, "between(x, gr=g)": 0, "between(v, gr=g)": 0}, 4000)
    draws = np.random.default_rng(0).multivariate_normal([0.3, -0.1], [[0.04, 0.01], [0.01, 0.02]], (2, 2000))
    for index, name in enumerate("xv"):
        idata["posterior"][f"between({name}, gr=g)"].values[...] = draws[..., index]
    mean, covariance = draws.reshape(-1, 2).mean(axis=0), np.cov(draws.reshape(-1, 2).T)
    table = model.effects(idata)
    assert table.loc["mundlak_test", "p_value"] == pytest.approx(
        stats.chi2.sf(mean @ np.linalg.solve(covariance, mean), 2)
    )
    assert table.loc["contextual", "prob_positive"].to_list() == pytest.approx((draws > 0).mean(axis=(0, 1)))


@pytest.mark.parametrize(
    ("term", "within"),
    [("center(x)", 1), ("I(10 - 0.5 * x)", -0.5), ("scale(x)", 1 / grouped_data()["x"].std(ddof=0)), ("shifted", 2)],
)
def test_a_rescaled_exposure_is_still_the_exposure(term, within):
    mean = "between(x, gr=g)"
    data = grouped_data().assign(shifted=lambda frame: 2 * frame["x"] - 7)
    table = effects_at(f"y ~ {term} + {mean}", {term: 1, mean: 3}, data)
    assert table["mean"].to_list()[:3] == pytest.approx([within, 3, within + 3])
    assert "note" not in table


def test_beside_a_curve_a_mean_gives_the_contextual_effect_only():
    table = effects_at(f"y ~ np.exp(x) + {MEAN}", {"np.exp(x)": 1, MEAN: 3})
    assert table["mean"].drop("reliability").to_dict() == {"contextual": 3}


def test_another_reference_level_changes_no_effect():
    term = "C(f, Treatment('c'))"
    model = lm.Model(f"y ~ {term} + between(f, gr=g)", grouped_data())
    table = model.effects(posterior_at(model, REST | {term: [1, 5], "between(f, gr=g)": [10, 20]}, 8))
    between = table.loc["between"].set_index("variable")["mean"]
    assert between.to_dict() == pytest.approx({"f[b]": 5 - 1 + 10, "f[c]": 0 - 1 + 20})
