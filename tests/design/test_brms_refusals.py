"""Inputs that brms refuses or mishandles. Each is refused here with its cause, or gets the right model."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import latentmundlak as lm
from latentmundlak import bf, nlf, set_prior
from tests.helpers import grouped_data, log_likelihood, posterior_at

DATA = grouped_data().assign(
    first=lambda data: data["t"] == 0,
    never=False,
    other=lambda data: data["g"] + 1,
    positive=lambda data: np.exp(data["y"]),
    s_gaps=lambda data: data["s"].mask(data.index == 5),
)
INDEXED = bf("m | mi(ms) + subset(first) + index(g) ~ z")
MEASURED = {"Intercept": 0.3, "sigma": 1.1, "x_Intercept": 0.2, "x_sigma": 1.4}

REFUSED = [
    ("y ~ me(x)", "needs its argument se="),
    ("y ~ me(f, s)", "'f' must be numeric"),
    ("y ~ me(x, f)", "'f' must be numeric"),
    ("y ~ me(x, -1)", "0 (exact) or positive"),
    ("y | mi(w) ~ x", "0 (exact) or positive"),
    ("y ~ me(x, ms, gr=g)", "x varies within the groups"),
    ("y ~ me(m, s, gr=g)", "s varies within the groups"),
    ("y ~ me(x, s) + me(x, s0):z", "me(x, s) and me(x, s0) give x two different true values"),
    ("y ~ me(x, s) + mi(x):z", "two different true values"),
    (bf("y ~ mi(x)") + bf("x ~ z"), "write 'x | mi() ~ ...'"),
    ("y ~ mi(log(x))", "log(mi(x))"),
    (bf("y ~ mi(k)") + bf("k | mi() ~ 1", family="poisson"), "not poisson"),
    (bf("k | mi(s) ~ x", family="poisson"), "needs a continuous family"),
    (bf("y | mi(s0) ~ x", family="gamma"), "must be positive"),
    (bf("y ~ mi(m)") + INDEXED, "idx=key"),
    (bf("y ~ mi(m, idx=g)") + bf("m | mi(ms) + subset(first) ~ 1"), "needs index()"),
    (bf("y ~ mi(m, idx=g)") + bf("m | mi(ms) + index(g) ~ 1"), "must label one row each"),
    (bf("y ~ mi(m, idx=other)") + INDEXED, "asks for 8 in rows 17"),
    ("y | subset(d_gaps) ~ x", "must be true or false; it is not in rows 1, 7, 12"),
    ("y | subset(never) ~ x", "selects no row"),
    (bf("y ~ x") + bf("y ~ z"), "response of two formulas"),
    (bf("y ~ x") + bf("b ~ x", family="bernoulli") + lm.set_rescor(), "needs Gaussian responses"),
    (bf("y ~ x") + bf("v | subset(d) ~ x") + lm.set_rescor(), "without subset()"),
    ("y ~ (1|p|g) + (1|p|school)", "two grouping factors"),
    ("y ~ (1|g) + (1 + x|p|g)", "appears twice"),
    ("y ~ (1|factor(g))", "C(x)"),
    (bf("k ~ x", family="binomial"), "trials(n)"),
    (bf("k | trials(1) ~ x", family="binomial"), "from 0 to its trials"),
    ("k | trials(n) ~ x", "such as 'binomial'"),
    ("y | se(w) ~ x", "must be positive"),
    ("y | se(s0) ~ x", "must be positive; see rows 0, 4"),
    (bf("y ~ a * x", "a + unused ~ 1", nl=True), "'unused' is not a parameter"),
    (bf("y ~ a * x", "a ~ 1"), "nl=True"),
    (bf("y ~ a", nlf("a ~ c1 * x"), nlf("c1 ~ a"), nl=True), "cycle"),
    (bf("y ~ a * unknown", "a ~ 1", nl=True), "'unknown' is not a column"),
    (bf("y ~ a * x + (1|g)", "a ~ 1", nl=True), "no meaning inside a call or a non-linear formula"),
    (bf("y ~ a * f", "a ~ 1", nl=True), "two-level factor"),
    (bf("y ~ x_gaps") + bf("x_gaps | mi() ~ z"), "mi(x_gaps); here it stands bare"),
    ("y | mi(s_gaps) ~ x", "'s_gaps' is missing in rows 5"),
    (bf("y_gaps ~ mi(m, idx=g)") + INDEXED, "'y_gaps' is missing in rows 0, 2, 9"),
]


@pytest.mark.parametrize(("formula", "cause"), REFUSED, ids=range(len(REFUSED)))
def test_refused_with_the_cause(formula, cause):
    with pytest.raises(lm.ModelError, match=re.escape(cause)):
        lm.Model(formula, DATA)


def test_a_parameter_named_like_a_column_shows_the_formula_that_was_meant():
    formula = bf("y ~ a + bx*x + bxbar*xbar", nlf("x ~ xbar"), "xbar ~ 1 + (1|g)", "a + bx + bxbar ~ 1", nl=True)
    with pytest.raises(lm.ModelError, match=r"'x' has the name of a column.*y ~ x \+ latent\(x, gr=g\) \+ \(1\|g\)"):
        lm.Model(formula, DATA)


REFUSED_PRIORS = [
    ("y ~ me(x, s)", [("normal(0, 1)", {"class_": "bsp"})], "bsp"),
    (bf("y ~ x", "sigma ~ z"), [("normal(0, 1)", {"class_": "sigma"})], "sigma"),
    (bf("y ~ a * x", "a ~ 1", nl=True), [("normal(0, 1)", {"class_": "Intercept", "nlpar": "b"})], "nlpar"),
    ("y ~ x", [("normal(0, 1)", {"resp": "v"})], "resp"),
    ("y ~ x", [("normal(0, 1)", {}), ("normal(0, 2)", {})], "(?i)two priors|twice"),
    ("y ~ (1 + x|p|g)", [("normal(0, 1)", {"class_": "cor"})], "lkj"),
    ("y ~ x", [("normall(0, 1)", {})], "Did you mean 'normal'"),
]


@pytest.mark.parametrize(("formula", "priors", "cause"), REFUSED_PRIORS, ids=range(len(REFUSED_PRIORS)))
def test_refused_priors(formula, priors, cause):
    with pytest.raises(lm.ModelError, match=cause):
        lm.Model(formula, DATA, priors=[set_prior(text, **address) for text, address in priors])


def density(formula, data=DATA):
    """The log density where each parameter has a value that depends only on its position."""
    model = lm.Model(formula, data)
    values = {p.name: np.full(p.shape, 0.5 + 0.07 * i) for i, p in enumerate(model.table.parameters)}
    return log_likelihood(model, values | {name: 0.2 for block in model.design.blocks for name in block.pair_names()})


SAME_MODEL = [
    ("y ~ me(m, ms, gr=school:cls)", "y ~ me(m, ms, gr=g)"),
    ("y ~ me(x, s) + me(x, sdx=s):z", "y ~ me(x, s) + me(x, s):z"),
    ("y ~ (1|g) + (1 + x|g)", "y ~ (1 + x|g)"),
    ("y ~ (1|C(g))", "y ~ (1|g)"),
    ("y ~ mi(x_gaps) + z", bf("y ~ mi(x_gaps) + z") + bf("x_gaps | mi() ~ z")),
    (bf("y ~ mi(m, idx=g) + z") + INDEXED, "y ~ me(m, ms, gr=g) + z"),
    (bf("y ~ a_1.b * x", "a_1.b ~ 1", nl=True), "y ~ 0 + x"),
    (bf("y ~ a * k / n * (1 / 2)", "a ~ 1", nl=True), "y ~ 0 + I(k / 80)"),
    (bf("y ~ a * me(x, s)", "a ~ 1", nl=True), "y ~ 0 + me(x, s)"),
    (bf("y ~ 0 + I(z * me(x, s))") + bf("x ~ 1"), bf("y ~ 0 + z:me(x, s)") + bf("x ~ 1")),
    (
        bf("y ~ me(x, s) + me(v, s)") + lm.set_mecor(False) + bf("w ~ 1"),
        bf("y ~ me(x, s) + me(v, s)") + bf("w ~ 1") + lm.set_mecor(False),
    ),
]


@pytest.mark.parametrize(("formula", "equivalent"), SAME_MODEL, ids=range(len(SAME_MODEL)))
def test_accepted_with_the_meaning_of_an_equivalent_formula(formula, equivalent):
    assert density(formula) == pytest.approx(density(equivalent))


def measured_density(slopes, shifts=0.0, scored=True):
    """y = 0.3 + shift + slope * true x, by the bivariate normal density of each row. Unscored rows have no y."""
    total = 0.0
    for x, y, s, slope, shift, has_y in np.broadcast(DATA["x"], DATA["y"], DATA["s"], slopes, shifts, scored):
        mean = np.array([0.2, 0.3 + shift + 0.2 * slope])
        covariance, size = 1.4**2 * np.outer([1, slope], [1, slope]) + np.diag([s**2, 1.1**2]), 1 + has_y
        total += stats.multivariate_normal.logpdf([x, y][:size], mean[:size], covariance[:size, :size])
    return total


def test_a_column_and_a_latent_value_in_one_call():
    model = lm.Model(bf("y ~ I(w - me(x, s))") + bf("x ~ 1"), DATA)
    assert log_likelihood(model, MEASURED | {"I(w - me(x, s))": 0.7}) == pytest.approx(
        measured_density(-0.7, 0.7 * DATA["w"])
    )


def test_a_measured_predictor_of_a_subset():
    model = lm.Model("y | subset(d) ~ me(x, s)", DATA)
    assert log_likelihood(model, MEASURED | {"me(x, s)": 0.7}) == pytest.approx(
        measured_density(0.7, scored=DATA["d"] == 1)
    )


def test_two_latent_values_in_one_call():
    shared = MEASURED | {"v_Intercept": 0.1, "v_sigma": 0.8, "cor(x, v)": 0.3}
    joined = log_likelihood(lm.Model("y ~ I(me(x, s) - me(v, s))", DATA), shared | {"I(me(x, s) - me(v, s))": 0.7})
    apart = log_likelihood(lm.Model("y ~ me(x, s) + me(v, s)", DATA), shared | {"me(x, s)": 0.7, "me(v, s)": -0.7})
    assert joined == pytest.approx(apart)


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("y ~ me(x, s) + (me(x, s):z|g)", {"me(x, s):z|g_sigma"}),
        (bf("y ~ x") + bf("y_2 ~ x") + bf("y2 ~ x"), {"y_2_x", "y2_x"}),
        (bf("y | mi(s) ~ x", family="gamma"), {"alpha"}),
        (bf("d_gaps | mi() ~ x", family="bernoulli"), {"x"}),
        (bf("y | se(s, sigma=True) ~ x") + bf("v ~ x") + lm.set_rescor(), {"v_x", "sigma"}),
    ],
)
def test_accepted_although_brms_refuses(formula, names):
    model = lm.Model(formula, DATA.assign(y_2=DATA["v"], y2=DATA["w"]))
    assert names <= {parameter.name for parameter in model.table.parameters}


def test_a_gap_in_the_outcome_of_a_flagged_row_is_explained_or_imputed():
    with pytest.warns(UserWarning, match="Dropped 1 of 22"), pytest.raises(lm.ModelError, match="dropna"):
        lm.Model(bf("y ~ mi(m, idx=g)") + INDEXED, DATA.assign(y=DATA["y"].mask(DATA.index == 1)), dropna=True)
    data = DATA.assign(y=DATA["y"].mask(DATA.index == 1))
    assert density(bf("y | mi() ~ mi(m, idx=g) + z") + INDEXED, data) == pytest.approx(
        density("y ~ me(m, ms, gr=g) + z", DATA.drop(1))
    )


def test_default_priors_follow_the_scale_of_a_response_with_gaps():
    small, large = (lm.Model("y_gaps | mi() ~ x", DATA.eval(f"y_gaps = {k} * y_gaps")).table.slots for k in (1, 1000))
    for name in ("Intercept", "x", "sigma"):
        assert large[name].prior.args["sigma"] == pytest.approx(1000 * small[name].prior.args["sigma"])


def test_a_prior_with_a_bounded_support_bounds_its_parameter():
    model = lm.Model("y ~ x", DATA, priors=[set_prior("gamma(2, 1)", coef="x")])
    model.build()
    assert "x_log__" in [value.name for value in model.backend.model.value_vars]


def test_new_rows_are_shrunk_towards_the_sub_model_and_gaps_are_imputed():
    model = lm.Model("y ~ me(x, s)", DATA)
    idata = posterior_at(model, MEASURED | {"me(x, s)": 1.0}, draws=20_000)
    model.predict(idata, data=pd.DataFrame({"x": [3.0, np.nan], "s": [1.4, 1.4]}), random_seed=0)
    np.testing.assert_allclose(idata.posterior["mu"].mean(["chain", "draw"]), [0.3 + 1.6, 0.3 + 0.2], atol=0.04)
    with pytest.raises(lm.ModelError, match=r"0 \(exact\) or positive"):
        model.predict(idata, data=pd.DataFrame({"x": [3.0], "s": [-1.0]}))


def test_new_rows_for_an_indexed_measurement():
    model = lm.Model(bf("y ~ mi(m, idx=g)") + INDEXED, DATA)
    values = {"Intercept": 0, "mi(m, idx=g)": 1, "sigma": 1, "m_Intercept": 0, "m_z": 0.5, "m_sigma": 1}
    idata = posterior_at(model, values, draws=20)
    fitted = idata.posterior["m_latent|g"].to_numpy()
    for rows in (DATA[DATA["g"] > 3], DATA[~DATA["first"]]):
        model.predict(idata, data=rows)
        np.testing.assert_allclose(idata.posterior["mu"], fitted[..., rows["g"]])


def test_a_missing_category_in_new_rows_is_not_the_reference_level():
    model = lm.Model("y ~ f", DATA)
    idata = posterior_at(model, {"Intercept": 0, "f": [1, 2], "sigma": 1}, draws=4)
    with pytest.raises(lm.ModelError, match="lacks 'f' in rows 1"):
        model.predict(idata, data=pd.DataFrame({"f": ["a", None]}))


def test_the_log_likelihood_of_a_noisy_outcome_includes_its_error():
    model = lm.Model("y | mi(s) ~ x", DATA)
    idata = posterior_at(model, {"Intercept": 0.3, "x": 1, "sigma": 1.1}, draws=4)
    model.compute_log_likelihood(idata)
    expected = stats.norm.logpdf(DATA["y"], 0.3 + DATA["x"], np.hypot(1.1, DATA["s"]))
    np.testing.assert_allclose(idata.log_likelihood["y"][0, 0], expected)
