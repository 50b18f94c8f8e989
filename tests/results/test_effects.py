"""The table of effects, on posteriors with fixed coefficients."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import latentmundlak as lm
from latentmundlak.results.intervening import averages
from tests.helpers import grouped_data, posterior_at
from tests.invention import invented_posterior
from tests.results.test_prediction import with_draws

MEAN, CENTRED = "latent(x, gr=g)", "within(x, gr=g, latent=True)"
OWN_LAG = "lag(within(y, gr=g, latent=True), gr=g, time=t)"
REST = {"Intercept": 0, "sigma": 1, "x_Intercept": 0, "x_1|g_sigma": 1, "x_sigma": 2, "m_Intercept": 0, "m_sigma": 1}


def effects_at(formula, values, data=None, **options):
    model = lm.Model(formula, grouped_data() if data is None else data)
    return model.effects(with_draws(model, REST | values, 8), **options)


def invented_effects(formula, values, data=None, **options):
    model = lm.Model(formula, grouped_data() if data is None else data)
    return model.effects(invented_posterior(model, values=values), **options)


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({"x": 1, MEAN: 3}, {"within": 1, "contextual": 3, "between": 4}),
        ({CENTRED: 1, MEAN: 4}, {"within": 1, "contextual": 3, "between": 4}),
        ({"x": 1, "between(x, gr=g)": 3}, {"within": 1, "contextual": 3, "between": 4}),
        ({"within(x, gr=g)": 1, "between(x, gr=g)": 4}, {"within": 1, "contextual": 3, "between": 4}),
        ({"within(x, gr=g)": 1}, {"within": 1}),
        ({MEAN: 4}, {"between": 4}),
        ({"x": 1, "latent(x, gr=g, scale='sd')": 3}, {"within": 1, "contextual": 3, "between": 3 + 1 * 0.5}),
        ({CENTRED: 1, "latent(x, gr=g, scale='sd')": 4}, {"within": 1, "contextual": 4 - 1 * 0.5, "between": 4}),
    ],
)
def test_a_means_coefficient_is_read_by_what_stands_beside_it(terms, expected):
    table = effects_at(f"y ~ {' + '.join(terms)}", terms | {"x_1|g_sigma": 0.5})
    assert table["mean"].drop("reliability", errors="ignore").to_dict() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("term", "scale", "unit", "expected"),
    [
        (MEAN, "link", "per logit", [1, 3, 3 + 0.25]),
        (MEAN, "response", "per unit", [1, 3 / 0.25, 1 + 3 / 0.25]),
        ("latent(x, gr=g, scale='response')", "link", "per unit", [1, 3, 4]),
    ],
)
def test_a_binary_exposures_effects_are_added_in_one_unit(term, scale, unit, expected):
    data = grouped_data().assign(x=lambda frame: frame["d"])
    table = invented_effects(f"y ~ x + {term}", {"x": 1, term: 3, "x_latent|g": 0}, data, scale=scale)
    assert table["mean"].to_list()[:3] == pytest.approx(expected)
    assert table["scale"].to_list()[:3] == ["per unit", unit, unit]


def test_reliability_is_the_mean_over_groups():
    sizes = grouped_data().groupby("g").size()
    table = effects_at(f"y ~ x + {MEAN}", {"x": 1, MEAN: 3})
    assert table.loc["reliability", "mean"] == pytest.approx(np.mean(1 / (1 + 4 / sizes)))


def test_means_says_whose_mean_a_term_is():
    term = "me(m, ms, gr=g)"
    table = invented_effects(f"y ~ x + {term}", {"x": 1, term: 3, "m_sigma": 1}, means={"x": "me(m,ms,gr = g)"})
    errors = grouped_data().groupby("g")["ms"].first()
    assert table["mean"].to_list() == pytest.approx([1, 3, 4, np.mean(1 / (1 + errors**2))])
    with pytest.raises(lm.ModelError, match="means="):
        invented_effects(f"y ~ x + {term}", {"x": 1, term: 3})
    with pytest.raises(lm.ModelError, match="no formula has that term"):
        invented_effects(f"y ~ x + {term}", {"x": 1, term: 3}, means={"x": "me(q, ms, gr=g)"})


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


@pytest.mark.parametrize("term", ["I(x > 0)", "x + I(x >= 1)", "C(x)", "np.floor(x / 2):w", "ranks", "np.sqrt(x + 3)"])
def test_an_effect_that_has_no_slope_is_left_out_with_a_note(term):
    data = grouped_data(np.resize([4, 5], 12)).assign(x=lambda d: d["x"].round().clip(-3, 3))
    data = data.assign(ranks=lambda d: 1 * (d["x"] > 0))
    table = invented_effects(f"y ~ {term} + {MEAN}", {MEAN: 3}, data)
    assert table["mean"].drop("reliability").to_dict() == pytest.approx({"contextual": 3})
    assert "no within effect" in table.loc["contextual", "note"] and len(table.attrs["left_out"]) == 2


@pytest.mark.parametrize("term", ["between(I(k > 0), gr=g)", "lag(I(k > 0), gr=g, time=t)"])
@pytest.mark.filterwarnings("ignore:Dropped")
def test_the_mean_or_lag_of_a_step_leaves_no_between_effect(term):
    model = lm.Model(f"y ~ k + between(k, gr=g) + {term}", grouped_data([6] * 8), dropna=True)
    table = model.effects(invented_posterior(model, values={"k": 1, "between(k, gr=g)": 3})).query("variable == 'k'")
    assert table["mean"].drop("reliability").to_dict() == pytest.approx({"within": 1, "contextual": 3})


def test_a_curve_that_was_computed_beforehand_gives_no_between_effect():
    data = grouped_data(np.resize([4, 5], 30)).assign(bent=lambda d: np.abs(d["x"]))
    table = invented_effects(f"y ~ bent + {MEAN}", {MEAN: 3}, data)
    assert table["mean"].drop("reliability").to_dict() == pytest.approx({"contextual": 3})


@pytest.mark.parametrize("moderator", ["w", "b"])
@pytest.mark.parametrize("exposure", ["d", "label"])
def test_a_product_with_a_binary_exposure_moves_with_it(exposure, moderator):
    data = grouped_data(np.resize([4, 5], 30)).assign(label=lambda d: np.where(d["d"], "yes", "no"))
    data["both"], values = data["d"] * data[moderator], {exposure: 1, "both": 2}
    table = invented_effects(f"y ~ {exposure} + {moderator} + both + between({exposure}, gr=g)", values, data)
    assert table.loc["within", "mean"] == pytest.approx(1 + 2 * data[moderator].mean())


@pytest.mark.parametrize(("digits", "error"), [(1, 0.03), (2, 0.003)])
def test_a_rounded_copy_is_still_the_exposure(digits, error):
    data = grouped_data(np.resize([4, 5], 30)).assign(score=lambda d: (d["x"] / 2).round(digits))
    table = invented_effects(f"y ~ score + {MEAN}", {"score": 2, MEAN: 3}, data)
    assert table["mean"].to_list()[:3] == pytest.approx([1, 3, 4], abs=error)


@pytest.mark.parametrize("values", [lambda d: d["x"], lambda d: d["d"]])
def test_a_copy_that_was_centred_in_its_groups_makes_the_mean_a_between_effect(values):
    data = grouped_data().assign(x=values, own=lambda d: d["x"] - d.groupby("g")["x"].transform("mean"))
    table = effects_at("y ~ own + between(x, gr=g)", {"own": 1, "between(x, gr=g)": 4}, data)
    assert table["mean"].to_list()[:3] == pytest.approx([1, 3, 4])


@pytest.mark.parametrize("term", ["I(x**2)", "np.abs(x)", "I(d * k)", "np.sqrt(k)"])
def test_an_expression_whose_columns_stand_nowhere_else_is_moved_as_a_whole(term):
    model = lm.Model(f"y ~ {term} + between({term}, gr=g)", grouped_data().assign(x=lambda d: d["x"].round(1)))
    values = {own.name: value for own, value in zip(model.design.outcome.predictors["mu"].slopes, (1, 3), strict=True)}
    table = model.effects(invented_posterior(model, values=values))
    assert table["mean"].to_list()[:3] == pytest.approx([1, 3, 4], rel=1e-5)


def test_a_covariate_that_only_correlates_stays():
    data = grouped_data(np.resize([4, 5], 30)).assign(close=lambda d: d["x"] + 0.05 * d["w"])
    assert invented_effects(f"y ~ x + close + {MEAN}", {"x": 1, "close": 5, MEAN: 3}, data).loc[
        "within", "mean"
    ] == pytest.approx(1)


@pytest.mark.parametrize(("origin", "unit"), [(1e9, 1), (0, 1e-9), (0, 1e12)])
def test_the_exposures_origin_and_units_change_nothing(origin, unit):
    data = grouped_data().assign(x=lambda d: origin + unit * d["x"])
    table = effects_at("y ~ x + between(x, gr=g)", {"x": 1, "between(x, gr=g)": 3}, data)
    assert table["mean"].to_list()[:3] == pytest.approx([1, 3, 4], rel=1e-6)


@pytest.mark.parametrize(
    ("moderator", "at", "value"),
    [
        ("w", {"w": 60}, 60),
        ("d", {"d": True}, 1),
        ("I(f == 'b')", {"f": "b"}, 1),
        ("squared", {"w": 3}, 9),
        ("mi(x_gaps)", {"x_gaps": 2}, 2),
        ("mi(x_gaps)", {"mi(x_gaps)": 2}, 2),
        ("me(m, ms, gr=g)", {"me(m,ms,gr=g)": 2}, 2),
        ("between(w, gr=g)", {"between(w, gr=g)": -2}, -2),
        ("latent(w, gr=g)", {"latent(w, gr=g)": 5}, 5),
        ("latent(w, gr=g, scale='sd')", {'latent(w, gr=g, scale="sd")': 5}, 5),
        ("latent(d, gr=g, scale='response')", {"latent(d, gr=g, scale='response')": 0.2}, 0.2),
    ],
)
def test_at_holds_a_column_or_a_term(moderator, at, value):
    data = grouped_data().assign(squared=lambda d: d["w"] ** 2)
    formula, slopes = f"y ~ v + w + v:{moderator} + between(v, gr=g)", {"v": 1, f"v:{moderator}": 0.5}
    table = invented_effects(formula, slopes, data, at=at).query("variable == 'v'")
    assert table.loc["within", "mean"] == pytest.approx(1 + 0.5 * value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": {"ww": 1}}, "'ww', which is no predictor. Did you mean 'w'"),
        ({"at": {"g": 1}}, "no predictor"),
        ({"at": {"latent(x, gr=G)": 1}}, "Did you mean"),
        ({"at": {3: 1}}, "no predictor"),
        ({"at": "w"}, "at= must be a dict"),
        *(({"at": {"w": value}}, "one finite number") for value in ("1", [1, 2], None, np.nan, np.inf, 10**400)),
        *(({"at": {"f": value}}, "one of its levels") for value in ("d", ["a"], None, 0)),
        ({"at": {"s": -1}}, "log.s. is missing or infinite"),
        ({"at": {"t": 0.5}}, "not present"),
        ({"at": {"v": 1}}, r"Name 'between\(v, gr=g\)'"),
        ({"scale": "standardised"}, "Did you mean 'standardized'"),
        ({"scale": "ratio"}, "needs a log or logit link"),
        ({"means": {"x": "f"}}, "not one number"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(lm.ModelError, match=message):
        invented_effects(f"y ~ x * w + f + C(t) + np.log(s) + between(v, gr=g) + {MEAN}", {}, **options)


@pytest.mark.parametrize(
    ("response", "options", "name"),
    [
        ("b", {"family": "bernoulli"}, "odds ratio"),
        ("b", {"family": "bernoulli", "link": "cloglog"}, "hazard ratio"),
        ("k", {"family": "negativebinomial"}, "rate ratio"),
        ("s", {"family": "gamma", "link": "log"}, "ratio of means"),
        ("s", {"family": "lognormal"}, "ratio of medians"),
    ],
)
def test_a_ratio_is_named(response, options, name):
    model = lm.Model(f"{response} ~ x + {MEAN}", grouped_data(), **options)
    table = model.effects(invented_posterior(model, values={"x": -0.5, MEAN: 1}), scale="ratio").drop("reliability")
    assert table["mean"].to_list() == pytest.approx(np.exp([-0.5, 1, 0.5]))
    assert table["prob_positive"].to_list() == [0, 1, 1] and set(table["scale"]) == {f"{name} per unit"}


def test_random_paths_add_their_covariance():
    means = "between(x, gr=g) + between(v, gr=g)"
    formula = lm.bf(f"y ~ x + v + {means} + (0 + v|p|g)") + lm.bf("v ~ x + between(x, gr=g) + (0 + x|p|g)")
    values = {"v": 0.3, "v_x": 0.4, "v|g_sigma": 0.5, "v_x|g_sigma": 2, "cor(v|g, v_x|g)": 0.8}
    table = invented_effects(formula, values)
    assert table.loc["indirect_within", "mean"] == pytest.approx(0.3 * 0.4 + 0.8 * 0.5 * 2)
    assert table.query("variable == 'v'").loc["within", ["mean", "sd"]].to_list() == pytest.approx([0.3, 0], abs=1e-9)


@pytest.mark.parametrize(
    ("terms", "between"),
    [
        ({MEAN: 3, "lag(x, gr=g, time=t)": 0.5}, 4.5),
        ({MEAN: 3, "lag(within(x, gr=g, latent=True), gr=g, time=t)": 0.5}, 4),
        ({MEAN: 3, "lag(y, gr=g, time=t)": 0.6}, 4 / 0.4),
        ({MEAN: 3, OWN_LAG: 0.6}, 4),
        ({"between(x, gr=g)": 3, "lag(within(y, gr=g), gr=g, time=t)": 0.6}, 4),
        ({MEAN: 3, "lag(y, gr=g, time=t)": 1.1}, None),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_between_is_the_long_run(terms, between):
    model = lm.Model(f"y ~ x + {' + '.join(terms)} + (1|g)", grouped_data([6] * 8), dropna=True)
    table = model.effects(invented_posterior(model, values=terms | {"x": 1})).drop("reliability")
    means = table["mean"].drop(["lagged", "long_run"], errors="ignore")
    assert means.to_list() == pytest.approx([1, 3, *filter(None, [between])])


def test_beside_an_observed_mean_the_long_run_is_where_predictions_settle():
    values = {"x": 1, "between(x, gr=g)": 3, OWN_LAG: 0.6}
    model = lm.Model(f"y ~ {' + '.join(values)} + (1|g)", grouped_data([6] * 8))
    idata = invented_posterior(model, values=values | {"Intercept": 0})

    def settled(x, rows):
        steps = (pd.DataFrame({"g": 99, "t": np.arange(rows), "x": x, "y": y}) for y in (0.0, 1.0))
        trees = (model.predict(idata, data=step, inplace=False, include_group_specific=False) for step in steps)
        start, further = (float(tree["posterior"]["mu"][0, 0, 1]) for tree in trees)
        return start / (1 - (further - start))

    # The lag is measured from the true mean, which a new group's rows tell with an error of order 1 / rows.
    short, long = (settled(1.0, rows) - settled(0.0, rows) for rows in (5_000, 10_000))
    assert model.effects(idata).loc["between", "mean"] == pytest.approx(2 * long - short)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_mundlak_test_counts_only_what_the_data_tells_apart():
    data = grouped_data(np.resize([2, 3], 60))
    data["v"] += 2 * data.groupby("g")["x"].transform("mean") - data.groupby("g")["v"].transform("mean")
    model = lm.Model("y ~ x + v + between(x, gr=g) + between(v, gr=g)", data)
    rng = np.random.default_rng(0)
    told, ridge = rng.normal(0.3, 0.2, (2, 2000)), rng.normal(0, 5, (2, 2000))
    values = {"between(x, gr=g)": told - 2 * ridge, "between(v, gr=g)": ridge}
    test = model.effects(invented_posterior(model, draws=2000, values=values)).attrs["mundlak_test"]
    assert [test["df"], test["statistic"]] == pytest.approx([1, told.mean() ** 2 / told.var(ddof=1)])


def test_a_level_whose_mean_was_left_out_has_no_contextual_effect():
    data = grouped_data(np.resize([4, 5, 6], 30))
    table = invented_effects("y ~ C(t) + between(gr=g)", {}, data)
    kept = lm.Model("y ~ C(t) + between(gr=g)", data).design.outcome.predictors["mu"].slopes[-1].levels
    assert len(kept) == 2 and list(table.loc["contextual", "variable"]) == [f"C(t)[{level}]" for level in kept]


def test_the_mundlak_test_counts_the_mean_of_an_interaction():
    assert invented_effects("y ~ x * w + between(gr=g)", {}).attrs["mundlak_test"]["df"] == 3


def test_a_linear_model_never_visits_rows_by_draws(monkeypatch):
    monkeypatch.setattr(averages, "evaluate_in_blocks", None)
    table = invented_effects(f"y ~ x * w + bs(x, df=4):z + {MEAN} + (1 + x|g)", {MEAN: 3})
    assert table.loc["contextual", "mean"] == pytest.approx(3)


def test_another_reference_level_changes_no_effect():
    term = "C(f, Treatment('c'))"
    model = lm.Model(f"y ~ {term} + between(f, gr=g)", grouped_data())
    table = model.effects(posterior_at(model, REST | {term: [1, 5], "between(f, gr=g)": [10, 20]}, 8))
    between = table.loc["between"].set_index("variable")["mean"]
    assert between.to_dict() == pytest.approx({"f[b]": 5 - 1 + 10, "f[c]": 0 - 1 + 20})
