"""Default sub-models and correlations, and the models that the data cannot identify."""

import re

import numpy as np
import pytest

import latentmundlak as lm
from latentmundlak import bf
from latentmundlak.results.printing import submodel_text
from tests.helpers import grouped_data

DATA = grouped_data([4] * 18).assign(
    u=lambda data: np.sin(data["school"]),
    age=lambda data: data["t"] + data["z"] * data["s"],
    xbar=lambda data: data.groupby("g")["x"].transform("mean"),
)
CENTRED = "within(y, gr=g, latent=True)"
COVARIATES = "covariates(gr=g) + slope_errors(gr=g)"

# The formula, each default sub-model, and the correlations.
DEFAULTS = [
    ("y ~ x + latent(x, g)", ["x ~ 1 + (1|g)"], []),
    ("y ~ x + z + latent(x, g)", ["x ~ 1 + z + (1|g)"], []),
    ("y ~ x + w + z + latent(x, g)", [f"x ~ 1 + z + {COVARIATES} + (1|g)"], []),
    ("y ~ x + f + latent(x, g)", [f"x ~ 1 + {COVARIATES} + (1|g)"], []),
    ("y ~ x + within(w, g) + latent(x, g)", [f"x ~ 1 + {COVARIATES} + (1|g)"], []),
    ("y ~ x + w + between(w, g) + latent(x, g)", [f"x ~ 1 + {COVARIATES} + (1|g)"], []),
    ("y ~ x + w + latent(x, g, adjusted=True)", ["x ~ 1 + w + covariates(gr=g) + (1|g)"], []),
    ("y ~ mi(x_gaps) + w + latent(x_gaps, g)", ["x_gaps ~ 1 + w + covariates(gr=g) + (1|g)"], []),
    ("y ~ x + latent(x, g, size=10) + between(gr=g) + v", [f"x ~ 1 + {COVARIATES} + (1|g)"], []),
    ("z ~ latent(x, g)", ["x ~ 1 + (1|g)"], []),
    ("y ~ x + t + latent(x, g)", ["x ~ 1 + t + (1|g)"], []),
    ("y ~ x*z + I(x**2) + latent(x, g):z", ["x ~ 1 + z + (1|g)"], []),
    (bf("y ~ x + latent(x, g)", "sigma ~ z"), ["x ~ 1 + z + (1|g)"], []),
    (bf("y ~ a*x + b1*latent(x, g) + z", "a + b1 ~ 1", nl=True), ["x ~ 1 + z + (1|g)"], []),
    ("y ~ o + z + latent(o, g)", ["o ~ 0 + z + (1|g)"], []),
    # Measured and imputed values.
    ("y ~ x + z + me(m, ms, g) + (1|g)", ["m ~ 1 + z"], []),
    ("y ~ w + z + me(x, s) + (1 + w|g)", ["x ~ 1 + w + z + (1|g)"], []),
    ("y ~ mi(x_gaps)*z + f + (1|school/cls)", ["x_gaps ~ 1 + z + f + (1|school) + (1|school:cls)"], []),
    ("y ~ me(x, s) + me(v, s) + z", ["x ~ 1 + z", "v ~ 1 + z"], ["cor(x, v)"]),
    (bf("y ~ me(x, s) + me(v, s)") + lm.set_mecor(False), ["x ~ 1", "v ~ 1"], []),
    ("y ~ mi(d_gaps) + mi(x_gaps)", ["d_gaps ~ 1 + mi(x_gaps)", "x_gaps ~ 1"], []),
    ("y ~ mi(x_gaps) + latent(x_gaps, g) + z", ["x_gaps ~ 1 + z + (1|g)"], []),
    (
        bf("y | subset(d) ~ mi(x_gaps) + me(m, ms, g):f"),
        ["x_gaps ~ 1 + me(m, ms, gr=g):f", "m ~ 1"],
        [],
    ),
    # Several latent variables.
    (
        "y ~ x + v + z + latent(x, g) + latent(v, g)",
        ["x ~ 1 + z + (1|g)", "v ~ 1 + z + (1|g)"],
        ["cor(x, v)", "cor(x_1|g, v_1|g)"],
    ),
    (
        "y ~ x + d + latent(x, g) + latent(d, g)",
        ["x ~ 1 + (1|g)", "d ~ 1 + within(x, gr=g, latent=True) + (1|g)"],
        ["cor(x_1|g, d_1|g)"],
    ),
    ("y ~ x + latent(x, g) + me(m, ms, g)", ["x ~ 1 + (1|g)", "m ~ 1"], ["cor(x_1|g, m)"]),
    ("y ~ x + latent(x, g) + me(u, 0.1, school)", ["x ~ 1 + me(u, 0.1, gr=school) + (1|g)", "u ~ 1"], []),
    (
        "y ~ x + latent(x, school) + me(m, ms, g)",
        ["x ~ 1 + (1|school)", "m ~ 1 + latent(x, gr=school) + covariates(gr=g)"],
        [],
    ),
    ("y ~ me(m, ms, g) + me(u, 0.1, school)", ["m ~ 1 + me(u, 0.1, gr=school)", "u ~ 1"], []),
    ("y ~ x + latent(x, g) + me(v, s)", ["x ~ 1 + (1|g)", "v ~ 1 + x + latent(x, gr=g)"], []),
    # Levels.
    ("y ~ x + latent(x, school) + latent(x, school:cls) + u", ["x ~ 1 + u + (1|school) + (1|school:cls)"], []),
    (
        "y ~ x + latent(x, school) + latent(x, school:cls) + z",
        ["x ~ 1 + z + covariates(gr=school) + shrinkage_errors(gr=school) + (1|school) + (1|school:cls)"],
        [],
    ),
    ("y ~ x + latent(x, g) + latent(x, t)", ["x ~ 1 + (1|g) + (1|t)"], []),
    (
        "y ~ x + latent(x, g) + me(m, 0, g) + latent(m, school)",
        ["x ~ 1 + (1|g) + (1|school)", "m ~ 1 + (1|school)"],
        ["cor(x_1|g, m)", "cor(x_1|school, m_1|school)"],
    ),
    # Mediation and lags.
    (
        bf("y ~ x + v + z + latent(x, g) + latent(v, g)") + bf("v ~ x + latent(x, g) + (1|g)"),
        ["x ~ 1 + z + (1|g)"],
        [],
    ),
    (bf("y ~ x + v + latent(x, g)") + bf("v ~ x"), ["x ~ 1 + (1|g)"], []),
    (f"y ~ lag({CENTRED}, g, t) + (1|g)", [], []),
    (f"y ~ lag({CENTRED}, g, t) + x + latent(x, g) + (1|g)", ["x ~ 1 + (1|g)"], []),
    # Written correlations.
    ("y ~ (1 + x|g)", [], []),
    ("y ~ (1 + x|p|school/cls)", [], ["cor(1|school, x|school)", "cor(1|school:cls, x|school:cls)"]),
    (bf("y ~ x + (1|p|g)") + bf("x ~ (1|p|g)"), [], ["cor(1|g, x_1|g)"]),
    (bf("y ~ x") + bf("x ~ w") + lm.set_rescor(), [], ["cor(y, x)"]),
    (bf("y ~ x + latent(x, g) + (1|p|g)") + bf("x ~ z + (1|p|g)"), [], ["cor(1|g, x_1|g)"]),
]


@pytest.mark.parametrize(("formula", "submodels", "correlations"), DEFAULTS, ids=range(len(DEFAULTS)))
def test_defaults(formula, submodels, correlations):
    model = lm.Model(formula, DATA)
    unwritten = [variable for variable in model.design.variables.values() if variable.spec.response.main is None]
    assert [submodel_text(variable) for variable in unwritten] == submodels
    assert [block.name for block in model.design.blocks] == correlations
    assert all(text in str(model) for text in submodels + correlations)


def test_inner_labels_may_repeat_across_outer_groups():
    design = lm.Model("y ~ x + latent(x, school) + latent(x, school:cls)", DATA).design
    np.testing.assert_array_equal(design.sample.grouping(("school", "cls")).codes, DATA["g"])


def test_observed_means_and_lags_are_those_of_pandas():
    data = DATA.drop([5, 10]).sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="Dropped 20 of 70"):
        model = lm.Model("y ~ lag(x, g, t) + within(w, g) + between(f, g)", data, dropna=True)
    _, lag, within, between = (term.plug_in for term in model.design.outcome.predictors["mu"].terms)
    kept = model.data
    earlier = data.set_index(["g", "t"])["x"][list(zip(kept["g"], kept["t"] - 1, strict=True))]
    np.testing.assert_allclose(lag[:, 0], earlier)
    np.testing.assert_allclose(within[:, 0], kept["w"] - kept.groupby("g")["w"].transform("mean"), atol=1e-12)
    np.testing.assert_allclose(between[:, 1], (kept["f"] == "c").groupby(kept["g"]).transform("mean"), atol=1e-12)


UNIDENTIFIED = [
    ("y ~ x + xbar + latent(x, g)", "not identified beside 'xbar'"),
    ("y ~ x + within(x, g, True) + latent(x, g)", "not identified"),
    ("y ~ x + latent(x, g) + within(x, g, True)", "not identified"),
    ("y ~ latent(x, g) + latent(x, g, scale='sd')", "not identified"),
    ("y ~ latent(x, g) + latent(x, school:cls)", "both form the same groups"),
    ("y ~ C(g) + latent(x, school)", "not identified beside 'C(g)'"),
    ("y ~ t + latent(t, g)", "same mean in every group"),
    ("y ~ t + between(t, g)", "same mean in every group"),
    ("y ~ m + latent(m, school) + (1|g)", "me(m, 0, gr=g)"),
    ("y ~ f + latent(f, g)", "unordered levels 'a', 'b', 'c'"),
    ("y ~ within(o, g, True)", "ordinal o has no mean"),
    ("y ~ latent(o, g, scale='response')", "ordinal o has no mean"),
    ("y ~ latent(x, g, family='poisson')", "whole number"),
    ("y ~ latent(x, g, family='bernoulli')", "needs two values"),
    ("y ~ x + latent(y, g)", "cycle"),
    (bf("y ~ latent(x, g)") + bf("x ~ z"), "needs (1|g)"),
    (bf("y ~ latent(x, g)") + bf("x ~ y + (1|g)"), "cycle"),
    (bf("y ~ x") + bf("x ~ v") + bf("v ~ y"), "cycle"),
    (bf("y ~ me(m, ms, g)") + bf("m ~ w"), "'w' varies within groups"),
    (bf("y ~ x + latent(x, g) + (1|p|g)") + bf("x ~ w + (1|p|g)"), "cor(1|g, x_1|g) is not identified"),
    (bf("y ~ mi(x) + z") + bf("x | mi() ~ z") + lm.set_rescor(), "cor(y, x) is not identified"),
    ("y ~ lag(x, g, t)", "no value in 18 rows"),
    ("y ~ lag(x, school, t)", "one row per group and time"),
    ("y ~ lag(within(y, school, True), school, t)", "one row per group and time"),
    (f"y ~ lag({CENTRED}, school, t)", "same groups"),
    (f"y ~ lag({CENTRED}, g, age)", "whole steps"),
    (bf("b ~ lag(within(b, g, True), g, t)", family="bernoulli"), "needs a Gaussian b"),
]


@pytest.mark.parametrize(("formula", "cause"), UNIDENTIFIED, ids=range(len(UNIDENTIFIED)))
def test_unidentified_models_are_refused(formula, cause):
    with pytest.raises(lm.ModelError, match=re.escape(cause)):
        lm.Model(formula, DATA)


@pytest.mark.parametrize(
    ("data", "cause"), [(DATA.query("t < 2"), "three occasions"), (DATA.eval("t = 5 * t"), "one step apart")]
)
def test_an_autoregression_needs_consecutive_occasions(data, cause):
    with pytest.raises(lm.ModelError, match=cause):
        lm.Model(f"y ~ lag({CENTRED}, g, t) + (1|g)", data)


@pytest.mark.parametrize(
    "time",
    [
        "C(t)",
        "scale(t)",
        "poly(t, 2)",
        "bs(t, df=3)",
        "I(t / 10 + 2000)",
    ],
)
@pytest.mark.parametrize(("groups", "size"), [(30, 5), (400, 7)])
def test_time_predicts_the_rows_and_says_nothing_of_the_mean(time, groups, size):
    data = grouped_data([size] * groups).sample(frac=1, random_state=0)
    model = lm.Model(f"y ~ x + {time} + latent(x, g)", data)
    assert submodel_text(model.design.variables["x"]) == f"x ~ 1 + {time} + (1|g)"


def test_a_level_that_never_changes_within_a_group_is_named():
    with pytest.warns(UserWarning, match=r"within\(f, gr=g\) does not vary for the levels 'stayer'"):
        lm.Model("y ~ within(f, g)", DATA.assign(f=DATA["f"].mask(DATA["g"] < 3, "stayer")))


def test_a_column_centred_at_the_observed_group_means_is_refused_beside_the_latent_mean():
    data = grouped_data([3] * 40).assign(xw=lambda d: d["x"] - d.groupby("g")["x"].transform("mean"))
    with pytest.raises(lm.ModelError, match=r"xw is x minus its observed mean.*latent=True"):
        lm.Model("y ~ xw + latent(x, gr=g) + (1|g)", data)


@pytest.mark.parametrize(("count", "has_means"), [(2, True), (6, False), (9, False)])
def test_generated_means_never_fit_every_group(count, has_means):
    columns = {f"w{index}": np.random.default_rng([1, index]).normal(size=160) for index in range(count)}
    data = grouped_data([20] * 8).assign(**columns)
    model = lm.Model(f"y ~ x + z + {' + '.join(columns)} + latent(x, gr=g) + (1|g)", data)
    assert ("covariates" in submodel_text(model.design.variables["x"])) == has_means
