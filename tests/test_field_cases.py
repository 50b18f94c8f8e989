"""Kinds of fault that users of other packages have met. Those of prediction and recovery are in their own files."""

import itertools
import tracemalloc

import arviz
import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import latentmundlak as lm
from tests.helpers import grouped_data, log_likelihood, posterior_at

DATA = grouped_data()
ME = {"Intercept": 0.3, "sigma": 1.1, "x_Intercept": 0.2, "x_sigma": 1.4}


def point_of(model, seed=0):
    """Positive values for every scalar parameter, in the model's own order."""
    rng = np.random.default_rng(seed)
    values = {p.name: rng.uniform(0.4, 0.9, p.shape) for p in model.table.parameters}
    return values | {name: 0.2 for block in model.design.blocks for name in block.pair_names()}


def prior_draw(model, name):
    """One draw of every variable in the PyMC model, which must hold `name`."""

    model.build()
    graph = model.backend.model
    names = [rv.name for rv in (*graph.free_RVs, *graph.deterministics)]
    assert name in names
    return dict(zip(names, pm.draw([graph[n] for n in names], random_seed=1, mode="FAST_COMPILE"), strict=True))


# Standard errors


@pytest.mark.parametrize("errors", [DATA["s0"], DATA["s"], 0 * DATA["s"]], ids=["some", "none", "all"])
def test_a_zero_standard_error_means_exact(errors):
    model = lm.Model("y ~ me(x, s)", DATA.assign(s=errors))
    expected = sum(
        stats.multivariate_normal.logpdf(
            [x, y], [0.2, 0.3 + 0.7 * 0.2], 1.4**2 * np.outer([1, 0.7], [1, 0.7]) + np.diag([s**2, 1.1**2])
        )
        for x, y, s in zip(DATA["x"], DATA["y"], errors, strict=True)
    )
    assert log_likelihood(model, ME | {"me(x, s)": 0.7}) == pytest.approx(expected)


@pytest.mark.parametrize("formula", ["y ~ me(x, s)", "y | mi(s) ~ x", "y | se(s) ~ x"])
@pytest.mark.parametrize("value", [-0.1, np.nan, -np.inf])
def test_a_bad_standard_error_is_refused_by_column_and_row(formula, value):
    data = DATA.assign(s=DATA["s"].mask(DATA.index.isin([4, 9]), value)).rename("row{}".format)
    with pytest.raises(lm.ModelError, match=r"'s'.*rows 'row4', 'row9'"):
        lm.Model(formula, data)


# Units of true values


@pytest.mark.parametrize("terms", list(itertools.permutations(["me(m, ms, gr=g)", "me(x, s)", "(1|g)"])))
def test_true_values_per_group_and_per_row_in_any_order(terms):
    model = lm.Model("b ~ " + " + ".join(terms), grouped_data([4] * 6), family="bernoulli")
    model.build()
    graph = model.backend.model
    sizes = [[len(graph.coords[dim]) for dim in graph.named_vars_to_dims[name]] for name in ("m_latent|g", "x_latent")]
    assert sizes == [[6], [24]]


@pytest.mark.parametrize("column", ["m", "ms"])
def test_a_group_measurement_that_varies_names_the_group(column):
    data = DATA.assign(g="group" + DATA["g"].astype(str))
    data.loc[6, column] += 0.01
    with pytest.raises(lm.ModelError, match=f"{column} varies within the groups 'group3' of g"):
        lm.Model("y ~ me(m, ms, gr=g)", data)


# Gaps


@pytest.mark.parametrize("name", ["x_1", "x.1", "x 1", "größe", "mi", "x-1", "y_sigma", "x|1", "x/1", "x (cm)"])
def test_imputation_keeps_every_row_under_any_name(name):
    plain = lm.Model("y ~ mi(x_gaps) + z", DATA)
    renamed = lm.Model(f"y ~ mi(`{name}`) + z", DATA.rename(columns={"x_gaps": name}))
    assert len(renamed.data) == len(DATA)
    assert log_likelihood(renamed, point_of(renamed)) == pytest.approx(log_likelihood(plain, point_of(plain)))


def test_gaps_in_outcome_and_predictor_leave_a_prediction_per_row_and_scores_for_the_observed():
    data = grouped_data([1] * 12)
    data.loc[[0, 1, 2], "y"] = data.loc[[2, 7], "x"] = np.nan
    model = lm.Model("y | mi() ~ mi(x)", data)
    idata = posterior_at(model, ME | {"mi(x)": 0.7}, draws=20)
    model.predict(idata, kind="response")
    model.compute_log_likelihood(idata)
    drawn, observed = idata["posterior_predictive"]["y"], idata["observed_data"]["y"]
    assert idata["predictions"].sizes["__obs__"] == 12 and np.isfinite(idata["predictions"]["y"]).all()
    np.testing.assert_array_equal(observed, data["y"][3:])
    assert list(idata["log_likelihood"]["__obs__"]) == list(drawn["__obs__"]) == list(range(3, 12))


@pytest.mark.parametrize(("left", "family"), [("y_gaps", "gaussian"), ("d_gaps", "bernoulli")])
@pytest.mark.filterwarnings("ignore")
def test_arviz_reads_a_fit_with_gaps_in_the_outcome(left, family):
    model = lm.Model(f"{left} | mi() ~ w", grouped_data([4] * 12), family=family)
    idata = model.fit(100, chains=2, cores=1, random_seed=1, progressbar=False)
    model.predict(idata, kind="response")
    model.compute_log_likelihood(idata)
    xr.align(*(idata[name][left] for name in ("observed_data", "posterior_predictive", "log_likelihood")), join="exact")
    assert az.loo(idata).n_data_points == az.loo_pit(idata)[left].size == 45


@pytest.mark.parametrize(
    ("family", "values", "mean"),
    [
        ("zero_inflated_poisson", {"psi": 0.6}, lambda eta: 0.6 * np.exp(eta)),
        ("hurdle_poisson", {"psi": 0.6}, lambda eta: 0.6 * np.exp(eta) / -np.expm1(-np.exp(eta))),
        ("hurdle_lognormal", {"psi": 0.6, "sigma": 0.5}, lambda eta: 0.6 * np.exp(eta + 0.125)),
    ],
)
def test_r2_uses_the_expected_value_with_its_zeros(family, values, mean):
    data = grouped_data()
    model, fitted = lm.Model("k ~ x", data, family=family), mean(0.2 + 0.5 * data["x"])
    found = model.r2_score(posterior_at(model, values | {"Intercept": 0.2, "x": 0.5}, draws=4), summary=False)
    np.testing.assert_allclose(found, fitted.var() / (fitted.var() + (data["k"] - fitted).var()))


@pytest.mark.parametrize("dropna", [False, True])
@pytest.mark.parametrize("bare", ["‸x:z", "‸x", "I(‸x**2)", "(0 + ‸x|g)", "between(‸x, gr=g)", "I(mi(x) * ‸x)"])
def test_a_bare_column_beside_its_imputation_is_refused(bare, dropna):
    formula = f"y ~ mi(x) + {bare}"
    with pytest.raises(lm.ModelError, match=r"rows 2, 7, 11.*mi\(x\); here it stands bare") as caught:
        lm.Model(formula.replace("‸", ""), DATA.assign(x=DATA["x_gaps"]), dropna=dropna)
    assert str(caught.value).splitlines()[-1].index("^") == 4 + formula.index("‸")


@pytest.mark.parametrize(
    "formula",
    [
        lm.Formula("y ~ x", "sigma ~ w"),
        lm.bf("y ~ x + latent(x, gr=g) + (1|g)", "sigma ~ w"),
        lm.bf("y ~ between(x, gr=g)") + lm.bf("v ~ w"),
        lm.bf("y ~ a * x", "a ~ w", nl=True),
        lm.bf("y ~ me(x, I(w**2))"),
    ],
)
def test_dropna_uses_one_mask_and_reports_the_count(formula):
    data = DATA.assign(x=DATA["x_gaps"], w=DATA["w"].mask(DATA.index.isin([7, 15])))
    with pytest.warns(UserWarning, match="Dropped 4 of 22 rows with missing values: 2, 7, 11, 15"):
        dropped = lm.Model(formula, data, dropna=True)
    complete = lm.Model(formula, data.drop([2, 7, 11, 15]))
    assert dropped.data.index.equals(complete.data.index)
    assert str(dropped) == str(complete)
    assert log_likelihood(dropped, point_of(dropped)) == pytest.approx(log_likelihood(complete, point_of(complete)))


# Calls around latent terms


@pytest.mark.parametrize(
    ("term", "latent", "transform"),
    [
        ("center(mi(x_gaps))", "x_gaps_latent", lambda x: x - DATA["x_gaps"].mean()),
        ("exp(me(x, s) / 9)", "x_latent", lambda x: np.exp(x / 9)),
        ("I(w - me(x, s))", "x_latent", lambda x: DATA["w"] - x),
        ("I(latent(x, gr=g)**2)", "x_latent|g", lambda m: m[DATA["g"]] ** 2),
        ("I(-latent(x, gr=g)**2)", "x_latent|g", lambda m: -(m[DATA["g"]] ** 2)),
        ("inv_logit(latent(x, gr=g))", "x_latent|g", lambda m: special.expit(m[DATA["g"]])),
    ],
)
def test_a_call_transforms_the_latent_value(term, latent, transform):
    model = lm.Model(f"y ~ 0 + {term}", DATA)
    draw, name = prior_draw(model, latent), model.design.outcome.predictors["mu"].terms[0].name
    np.testing.assert_allclose(draw["mu"], draw[model.table.naming.of(name)] * transform(draw[latent]))


def test_an_offset_holds_the_latent_value():
    draw = prior_draw(lm.Model("y ~ offset(me(x, s))", DATA), "x_latent")
    np.testing.assert_allclose(draw["mu"], draw["Intercept"] + draw["x_latent"])


@pytest.mark.parametrize("inner", ["latent(x, gr=g)", "me(x, s)", "mi(x_gaps)"])
@pytest.mark.parametrize(
    "call", ["bs({}, df=4)", "poly({}, 2)", "hsgp({}, m=5, c=2)", "np.sign({})", "I({} > 0)", "C({})", "own({})"]
)
def test_a_call_that_cannot_take_a_latent_value_is_refused_by_name(call, inner):
    with pytest.raises(lm.ModelError, match="not supported") as caught:
        lm.Model(f"y ~ {call.format(inner)}", DATA, extra_namespace={"own": lambda x: x**3})
    assert inner in str(caught.value).splitlines()[0]


@pytest.mark.parametrize(("term", "latent"), [("me(x, s)", "x_latent"), ("mi(x_gaps)", "x_gaps_latent")])
def test_a_varying_slope_alone_enters_the_predictor(term, latent):
    draw, g = prior_draw(lm.Model(f"y ~ 1 + ({term}|g)", DATA), latent), DATA["g"]
    np.testing.assert_allclose(draw["mu"], draw["Intercept"] + draw["1|g"][g] + draw[f"{term}|g"][g] * draw[latent])


# Groups


def peak_bytes(groups):
    data = grouped_data([5] * groups)[["y", "x", "g"]]
    tracemalloc.start()
    try:
        model = lm.Model("y ~ x + latent(x, gr=g) + (1|g)", data)
        model.build()
        idata = posterior_at(model, point_of(model), draws=2)
        model.predict(idata, data=data)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_grows_with_rows_plus_groups():
    small, large = peak_bytes(10_000), peak_bytes(40_000)
    assert large < 4.5 * small
    assert large < 100 * 8 * 200_000  # a hundred numbers a row; a rows-by-groups matrix has 40,000


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_pareto_k_stays_usable_with_a_latent_mean_of_pairs(by):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(30), 2)
    trait, intercept = rng.normal(size=(2, 30))[:, g]
    x = rng.normal(trait)
    data = pd.DataFrame({"g": g, "x": x, "y": rng.normal(x + 3 * trait + intercept)})
    model = lm.Model("y ~ x + latent(x, gr=g) + (1|g)", data)
    idata = model.fit(random_seed=1, progressbar=False)
    model.compute_log_likelihood(idata)
    given_latent_values = arviz.loo(idata, pointwise=True)
    assert model.loo(idata, by=by).pareto_k.max() < 0.7 < given_latent_values.pareto_k.max()


def test_singletons_are_kept_and_shrunk_most():
    data = grouped_data([1, 1, 2, 5, 6])
    model = lm.Model("y ~ x + latent(x, gr=g) + (1|g)", data)
    values = {"Intercept": 0, "x": 1, "latent(x, gr=g)": 0, "1|g_sigma": 1, "sigma": 1}
    idata = posterior_at(model, values | {"x_Intercept": 0, "x_1|g_sigma": 1, "x_sigma": 1}, draws=20_000)
    sizes = data.groupby("g").size()
    expected = sizes / (sizes + 1) * data.groupby("g")["x"].mean()
    np.testing.assert_allclose(idata.posterior["x_latent|g"].mean(["chain", "draw"]), expected, atol=0.02)


@pytest.mark.parametrize("term", ["latent(x, gr=g)", "latent(d, gr=g)", "within(x, gr=g)", "within(x, g, latent=True)"])
def test_all_singletons_are_not_identified(term):
    with pytest.raises(lm.ModelError, match="not identified: every group of g has one row"):
        lm.Model(f"y ~ {term} + (1|g)", grouped_data([1] * 12))


@pytest.mark.parametrize("term", ["latent(z, gr=g)", "within(z, gr=g)", "within(z, gr=g, latent=True)"])
@pytest.mark.parametrize(
    "z",
    [
        DATA["z"],
        DATA["z"] + DATA["w"] - DATA["w"],
        (DATA["z"] + 1e9 + DATA["w"]) - DATA["w"],
        1e-6 * DATA["z"] * DATA["s"] / DATA["s"],
        (DATA["z"] + DATA["w"]).astype("float32") - DATA["w"].astype("float32"),
        DATA["z"] > 0,
    ],
    ids=["exact", "rounded", "far", "small", "single precision", "bool"],
)
def test_no_variation_within_groups_is_refused(term, z):
    with pytest.raises(lm.ModelError, match="z has no variation within the groups of g"):
        lm.Model(f"y ~ {term} + (1|g)", DATA.assign(z=z))


@pytest.mark.parametrize(
    "d",
    [
        DATA["d"].astype(bool),
        DATA["d"].astype(float),
        DATA["d"].astype("boolean"),
        DATA["d"].map({0: "no", 1: "yes"}),
        pd.Categorical.from_codes(DATA["d"], ["untreated", "treated", "unused"], ordered=True),
    ],
    ids=["bool", "float", "nullable", "text", "ordered"],
)
def test_one_bernoulli_model_for_every_two_valued_exposure(d):
    assert (DATA.groupby("g")["d"].max() == 0).any()
    plain, other = (lm.Model("y ~ d + latent(d, gr=g) + (1|g)", data) for data in (DATA, DATA.assign(d=d)))
    assert "Family: bernoulli" in str(other) and "on the logit scale" in str(other)
    assert log_likelihood(other, point_of(other)) == pytest.approx(log_likelihood(plain, point_of(plain)))


@pytest.mark.parametrize("formula", ["y ~ x | g", "y ~ x z", "y ~ x) + z", "y ~ x, z", "y ~ x 1", "y ~ x]", "y ~ x; z"])
@pytest.mark.parametrize("wrap", [str, lm.Formula, lambda text: lm.bf("v ~ 1", text.replace("y", "sigma"))])
def test_trailing_text_is_never_dropped(formula, wrap):
    with pytest.raises(lm.ModelError, match=r"(?s)Unexpected.*\^"):
        lm.Model(wrap(formula), DATA)


@pytest.mark.parametrize("dummies", ["C(g)", "0 + C(g)", "name", "S(g)"])
@pytest.mark.parametrize("mean", ["latent(x, gr=g)", "latent(d, gr=g)", "me(m, ms, gr=g)", "I(latent(x, gr=g)**2)"])
def test_group_dummies_leave_the_contextual_effect_unidentified(dummies, mean):
    with pytest.raises(lm.ModelError, match=r"not identified beside.*\(1\|g\)"):
        lm.Model(f"y ~ {dummies} + x + {mean}", DATA.assign(name="g" + DATA["g"].astype(str)))


@pytest.mark.parametrize(
    "terms",
    [
        "within(x, gr=g) + latent(x, gr=g)",
        "latent(x, gr=g, scale='sd') + within(x, g):z",
        "latent(x, gr=g) + (within(x, gr=g)|g)",
        "within(x, gr=g, latent=True) + between(x, gr=g)",
        "within(x, gr=school:cls) + latent(x, gr=g)",
    ],
)
def test_two_centrings_do_not_mix(terms):
    with pytest.raises(lm.ModelError, match="mixes observed and latent centring"):
        lm.Model(f"y ~ {terms}", DATA)
