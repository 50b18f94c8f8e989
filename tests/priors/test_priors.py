"""Priors by name, as Stan text and by brms's addresses. Densities are held against SciPy."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from bambi import Prior
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import latentmundlak as lm
from latentmundlak import set_prior
from latentmundlak.priors.stan import from_stan
from tests.compat.test_bambi_parity import make_data

LATENT = "latent(x, gr=g)"
BASIC = f"y ~ x + z + {LATENT} + (1|g)"


def log_prior(model, name, value):
    """The density that the PyMC model gives one of its free variables."""
    model.build()
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        return pm.logp(model.backend.model[name], value).eval()


def assert_prior(model, name, expected):
    values = expected.ppf([0.1, 0.5, 0.9])
    np.testing.assert_allclose(log_prior(model, name, values), expected.logpdf(values), rtol=1e-6, err_msg=name)


def priors_of(model):
    return {name: str(slot.prior) for name, slot in model.table.slots.items()}


# Stan text

STAN = {
    "normal(1, 2)": stats.norm(1, 2),
    " normal( -1e-1 , sqrt(4) / 8 ) ": stats.norm(-0.1, 0.25),
    "std_normal()": stats.norm(),
    "student_t(3, 1, 2.5)": stats.t(3, 1, 2.5),
    "cauchy(1, 2)": stats.cauchy(1, 2),
    "double_exponential(1, 2)": stats.laplace(1, 2),
    "logistic(1, 2)": stats.logistic(1, 2),
    "skew_normal(1, 2, 3)": stats.skewnorm(3, 1, 2),
    "gumbel(1, 2)": stats.gumbel_r(1, 2),
    "lognormal(1, .5)": stats.lognorm(0.5, scale=np.e),
    "exponential(2)": stats.expon(scale=0.5),
    "gamma(3, 2)": stats.gamma(3, scale=0.5),
    "inv_gamma(3, 2)": stats.invgamma(3, scale=2),
    "weibull(3, 2)": stats.weibull_min(3, scale=2),
    "chi_square(3)": stats.chi2(3),
    "beta(3, 2)": stats.beta(3, 2),
    "uniform(-1, 3)": stats.uniform(-1, 4),
}


@pytest.mark.parametrize("text", STAN)
def test_stan_text_has_stans_parameterisation(text):
    assert_prior(lm.Model("y ~ x", make_data(), priors={"x": text}), "x", STAN[text])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nromal(0, 1)", "Did you mean 'normal'"),
        ("normal(0)", r"normal\(mu, sigma\)"),
        ("normal(0, 0)", "sigma must be positive"),
        ("uniform(1, 1)", "lower bound"),
        ("normal(0, s)", "not a valid prior"),
        ("normal(0, 1e999)", "not a valid prior"),
        ("normal(0, 1/0)", "not a valid prior"),
        ("normal(0, 1) + 1", "not a valid prior"),
        ("normal(0, len('ab'))", "not a valid prior"),
    ],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(lm.ModelError, match=message):
        set_prior(text)


_PIECES = [*"(),.-+*/^ \n\x00'_=j", "normal(", "lkj(", "constant(", "log(", "exp(", "0", "1", "1e308", "9" * 60]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.text(max_size=20) | st.lists(st.sampled_from(_PIECES), max_size=12).map("".join))
def test_any_text_gives_a_prior_or_a_refusal(text):
    for candidate in (text, f"normal({text})", f"normal(0, {text})"):
        try:
            prior = from_stan(candidate)
        except lm.ModelError:
            continue
        assert all(np.isfinite(value) for value in prior.args.values())


# By name


def test_every_reported_name_is_a_key():
    priors = {
        "Intercept": ("normal(1, 2)", stats.norm(1, 2)),
        LATENT: ("cauchy(0, 3)", stats.cauchy(0, 3)),
        "1|g_sigma": ("exponential(2)", stats.expon(scale=0.5)),
        "sigma": ("normal(0, 3)", stats.halfnorm(0, 3)),
        "x_Intercept": (Prior("Laplace", mu=1, b=2), stats.laplace(1, 2)),
        "x_covariates(gr=g)": ("normal(0, 4)", stats.norm(0, 4)),
        "x_1|g_sigma": ("cauchy(0, 2)", stats.halfcauchy(0, 2)),
        "x_sigma": ("normal(1, 2)", stats.truncnorm(-0.5, np.inf, 1, 2)),
    }
    model = lm.Model(BASIC, make_data(), priors={name: prior for name, (prior, _) in priors.items()})
    for name, (_, expected) in priors.items():
        assert_prior(model, name, expected)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"latent(x, g)": "normal(0, 1)"}, r"Did you mean 'latent\(x, gr=g\)'"),
        ({"typo": Prior("Normal")}, "Unused name"),
        ({"1|g": "normal(0, 1)"}, r"1\|g_sigma"),
        ({"1|g": Prior("Normal", sigma=Prior("HalfNormal")), "1|g_sigma": "exponential(1)"}, "Keep one"),
        ({"x": "lkj(2)"}, "correlations"),
        ({"x": float("nan")}, "not a valid prior"),
        ([set_prior(Prior("Horseshoe"), lb=0)], "cannot truncate"),
        ([set_prior("lkj(2)", "sd")], "correlations"),
        ({"x": [0, 1]}, "not a valid prior"),
        ({"x": Prior("Nromal")}, "Nromal"),
        ({"x": Prior("Normal", sd=1)}, "no argument 'sd'"),
        ({"x": Prior("Normal", sigma=-1)}, "sigma cannot be"),
        ({"x": Prior("Normal", mu=np.zeros(3))}, "shape"),
        ({"sigma": "constant(0)"}, "must be positive"),
        ({"sigma": -1}, "must be positive"),
        ({"sigma": "uniform(-2, -1)"}, "no values"),
        ("normal(0, 1)", "a dict or a list"),
        (["normal(0, 1)"], "set_prior"),
        ([set_prior("normal(0, 1)", coef="zz")], "matches no parameter"),
        ([set_prior("normal(0, 1)", "sd", group="h")], "matches no parameter"),
        ([set_prior("normal(0, 1)", "bsp")], "matches no parameter"),
        ([set_prior("normal(0, 1)", dpar="sigma")], "matches no parameter"),
        ([set_prior("normal(0, 1)", resp="w")], "matches no parameter"),
        ([set_prior("normal(0, 1)"), set_prior("normal(0, 2)")], "share the address"),
        ([set_prior("normal(0, 1)", coef=LATENT), set_prior("normal(0, 2)", coef="latentxgrEQg")], "share the address"),
        ([set_prior("normal(0, 1)", lb=1, ub=0)], "no values"),
        ([set_prior("constant(-1)", "sd")], "outside"),
    ],
    ids=str,
)
def test_refusals(priors, message):
    with pytest.raises(lm.ModelError, match=message):
        lm.Model(BASIC, make_data(), priors=priors)


def test_a_bambi_script_is_only_warned_of_an_unused_prior():
    with pytest.warns(UserWarning, match="Unused name") as caught:
        lm.Model("y ~ x", make_data(), priors={"typo": Prior("Normal")})
    assert caught[0].filename == __file__


def test_a_refused_change_leaves_the_model_as_it_was():
    model = lm.Model(BASIC, make_data())
    before = str(model)
    with pytest.raises(lm.ModelError):
        model.set_priors({"x": "normal(0, 1)", "z": Prior("Normal", mu=np.zeros(3))})
    model.set_priors({})
    assert str(model) == before


def test_later_priors_override_earlier_ones_in_either_form():
    model = lm.Model(BASIC, make_data(), priors=[set_prior("normal(0, 1)")])
    model.set_priors({"x": "normal(0, 2)", "z": "normal(0, 2)"})
    model.set_priors([set_prior("normal(0, 3)", coef="z")])
    for name, sd in {LATENT: 1, "x": 2, "z": 3}.items():
        assert_prior(model, name, stats.norm(0, sd))


# By address


@pytest.mark.parametrize("step", [1, -1])
def test_coefficient_beats_group_beats_class_in_any_order(step):
    priors = (
        set_prior("normal(0, 1)")
        + set_prior("normal(0, 2)", coef="z")
        + set_prior("normal(0, 3)", "sd")
        + set_prior("normal(0, 4)", "sd", group="g")
        + set_prior("normal(0, 5)", "sd", coef="x", group="g")
    )
    model = lm.Model("y ~ x + z + (x|g) + (1|h)", make_data(), priors=priors[::step])
    for name, sd in {"x": 1, "z": 2}.items():
        assert_prior(model, name, stats.norm(0, sd))
    for name, sd in {"1|h_sigma": 3, "1|g_sigma": 4, "x|g_sigma": 5}.items():
        assert_prior(model, name, stats.halfnorm(0, sd))


DISTRIBUTIONAL = lm.bf("y ~ x + (1|g)", "sigma ~ x + (1|g)")
NONLINEAR = lm.bf("y ~ b0 + b1 * x", "b0 ~ 1 + (1|g)", "b1 ~ z", nl=True)
TWO = lm.bf("y ~ x") + lm.bf("pos ~ x + z")
MEASURED = "y ~ me(x, w) + me(z, 0.2)"
ADDRESSES = [
    (BASIC, {}, {"x", "z", LATENT}),
    (BASIC, {"resp": "y", "class_": "sigma"}, {"sigma"}),
    (BASIC, {"coef": LATENT}, {LATENT}),
    (BASIC, {"coef": "latentxgrEQg"}, {LATENT}),
    (BASIC, {"class_": "Intercept", "resp": "x"}, {"x_Intercept"}),
    (BASIC, {"class_": "sd", "resp": "x", "coef": "Intercept", "group": "g"}, {"x_1|g"}),
    (DISTRIBUTIONAL, {}, {"x"}),
    (DISTRIBUTIONAL, {"dpar": "sigma"}, {"sigma_x"}),
    (DISTRIBUTIONAL, {"class_": "Intercept", "dpar": "sigma"}, {"sigma_Intercept"}),
    (DISTRIBUTIONAL, {"class_": "sd", "dpar": "sigma"}, {"sigma_1|g"}),
    (NONLINEAR, {"nlpar": "b1"}, {"b1_Intercept", "b1_z"}),
    (NONLINEAR, {"nlpar": "b1", "coef": "Intercept"}, {"b1_Intercept"}),
    (NONLINEAR, {"class_": "sd", "nlpar": "b0"}, {"b0_1|g"}),
    (TWO, {"resp": "pos", "coef": "z"}, {"pos_z"}),
    (TWO, {"class_": "sigma", "resp": "pos"}, {"pos_sigma"}),
    (MEASURED, {"coef": "mez0.2"}, {"me(z, 0.2)"}),
    (MEASURED, {"class_": "meanme"}, {"x_Intercept", "z_Intercept"}),
    (MEASURED, {"class_": "sdme", "coef": "mex"}, {"x_sigma"}),
    ("y ~ I(me(x, w) ** 2)", {"coef": "ImexwE2"}, {"I(me(x, w) ** 2)"}),
    ("y ~ between(x, g)", {"coef": "betweenxg"}, {"between(x, gr=g)"}),
]


@pytest.mark.parametrize(
    ("formula", "address", "expected"),
    ADDRESSES,
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value)[:60],
)
def test_an_address_reaches_exactly_its_parameters(formula, address, expected):
    default = priors_of(lm.Model(formula, make_data()))
    changed = priors_of(lm.Model(formula, make_data(), priors=set_prior("gamma(3, 7)", **address)))
    assert {name for name in default if changed[name] != default[name]} == expected


@pytest.mark.parametrize("coef", ["a[r]", "ar"])
def test_one_level_can_have_its_own_prior(coef):
    model = lm.Model("y ~ a", make_data(), priors=[set_prior("normal(0, 2)"), set_prior("exponential(1)", coef=coef)])
    assert_prior(model, "a_0_entry", stats.norm(0, 2))
    assert_prior(model, "a_1_entry", stats.expon())
    assert model.backend.model.named_vars_to_dims["a"] == ("a_dim",)


def test_other_levels_keep_their_defaults():
    data = make_data()
    model = lm.Model("y ~ a", data, priors=[set_prior("constant(1)", coef="aq")])
    assert_prior(model, "a_1_entry", stats.norm(0, 2.5 * data["y"].std(ddof=0) / (data["a"] == "r").std(ddof=0)))


def test_bounds_truncate_the_whole_class():
    priors = [set_prior("normal(0, 2)", lb=-1, ub=3), set_prior("normal(1, 1)", coef="z"), set_prior("", coef="w")]
    model = lm.Model("y ~ x + z + w", make_data(), priors=priors)
    assert_prior(model, "x", stats.truncnorm(-0.5, 1.5, 0, 2))
    assert_prior(model, "z", stats.truncnorm(-2, 2, 1, 1))
    assert_prior(model, "w", stats.uniform(-1, 4))


def test_any_pymc_distribution_is_truncated_where_it_needs_to_be():
    moyal, pareto = Prior("Moyal", mu=1, sigma=2), Prior("Pareto", alpha=3, m=2)
    priors = [set_prior(moyal, lb=0), set_prior(moyal, "sd"), set_prior(pareto, "sigma")]
    model, whole = lm.Model("y ~ x + (1|g)", make_data(), priors=priors), stats.moyal(1, 2)
    for name in ("x", "1|g_sigma"):
        assert log_prior(model, name, 1.5) == pytest.approx(whole.logpdf(1.5) - whole.logsf(0))
    assert_prior(model, "sigma", stats.pareto(3, scale=2))


def test_a_gaussian_process_takes_stan_text():
    formula, name = "y ~ hsgp(x, m=3, c=2)", "hsgp(x, m=3, c=2)"
    model = lm.Model(formula, make_data(), priors={name: {"sigma": "normal(0, 2)", "ell": "constant(1)"}})
    assert_prior(model, f"{name}_sigma", stats.halfnorm(0, 2))
    with pytest.raises(lm.ModelError, match="ell"):
        lm.Model(formula, make_data(), priors={name: {"sigma": 1}})


@pytest.mark.parametrize(
    ("formula", "family", "priors"),
    [
        ("y ~ x + a", "gaussian", [set_prior("", lb=2)]),
        ("y ~ x + a", "gaussian", [set_prior("", ub=-2)]),
        ("y ~ x + a + (a|g)", "gaussian", [set_prior("normal(0, 2)", ub=1), set_prior("normal(1, 2)", "sd")]),
        ("truncated(y, -10) ~ x", "gaussian", None),
        ("rank ~ x", "cumulative", [set_prior("normal(0, 2)", "Intercept")]),
        ("rank ~ x", "cumulative", [set_prior("normal(0, 2)", "Intercept", lb=-3, ub=3)]),
        ("rank ~ x", "cumulative", {"threshold": "student_t(3, 0, 2.5)"}),
        ("k ~ x", "negativebinomial", [set_prior("normal(0, 2)", "shape")]),
        ("k ~ x", "zero_inflated_poisson", [set_prior("beta(2, 5)", "psi")]),
        ("h ~ a", "categorical", [set_prior("normal(0, 2)", coef="aq")]),
    ],
    ids=str,
)
def test_the_sampler_can_start_inside_the_priors_range(formula, family, priors):
    model = lm.Model(formula, make_data(), family=family, priors=priors)
    model.build()
    graph = model.backend.model
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        assert np.isfinite(graph.compile_logp()(graph.initial_point(0)))
        assert np.isfinite(graph.compile_dlogp()(graph.initial_point(0))).all()


@pytest.mark.parametrize(
    ("formula", "class_", "name"),
    [
        ("y ~ (1 + x + z|p|g)", "cor", "cor(x|g, z|g)"),
        (lm.bf("y ~ 1") + lm.bf("x ~ 1") + lm.bf("z ~ 1") + lm.set_rescor(), "rescor", "cor(x, z)"),
        ("y ~ me(x, w) + me(z, w) + me(pos, w)", "corme", "cor(x, z)"),
    ],
    ids=["cor", "rescor", "corme"],
)
def test_correlations_follow_lkj_or_are_constant(formula, class_, name):
    def draws(prior):
        model = lm.Model(formula, make_data(), priors=[set_prior(prior, class_)])
        model.build()
        return np.ravel(pm.draw(model.backend.model[name], 1000, random_seed=0, mode="FAST_COMPILE"))

    # Under LKJ(eta) in d dimensions, each correlation is Beta(eta - 1 + d / 2) twice over, on (-1, 1).
    assert stats.kstest(draws("lkj(2)"), stats.beta(2.5, 2.5, -1, 2).cdf).pvalue > 0.001
    np.testing.assert_allclose(draws("constant(0.3)"), 0.3)
    with pytest.raises(lm.ModelError, match="lkj"):
        draws("normal(0, 1)")


def test_set_prior_leaves_true_values_uncentred_as_brms_does():
    def intercept_at_zero(priors):
        model = lm.Model("y ~ me(x, 0) + z", data, priors=priors)
        model.build()
        return pm.draw(model.backend.model["mu"], mode="FAST_COMPILE") - 2 * data["x"] - 3 * data["z"]

    data, slopes = make_data(), {"me(x, 0)": "constant(2)", "z": "constant(3)"}
    addressed = [
        set_prior("constant(1)", "Intercept"),
        *(set_prior(prior, coef=name) for name, prior in slopes.items()),
    ]
    np.testing.assert_allclose(intercept_at_zero(addressed), 1 - 3 * data["z"].mean())
    named = {"Intercept": "constant(1)", **slopes}
    np.testing.assert_allclose(intercept_at_zero(named), 1 - 3 * data["z"].mean() - 2 * data["x"].mean())


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x * a + latent(x, gr=g) + latent(z, gr=g) + (1 + a|p|h)", "gaussian"),
        ("y ~ me(x, w) * a + me(z, w)", "t"),
        ("rank ~ bs(x, df=4) + (a|g)", "cumulative"),
        ("h ~ a + (1|g)", "categorical"),
        (DISTRIBUTIONAL, "gaussian"),
        (NONLINEAR, "gaussian"),
        (TWO + lm.set_rescor(), "gaussian"),
    ],
    ids=range(7),
)
def test_every_listed_address_is_accepted(formula, family):
    table = lm.get_prior(formula, make_data(), family=family)
    model = lm.Model(formula, make_data(), family=family)
    assert set(table["parameter"]) - {""} == {p.name.removesuffix("_partial") for p in model.table.parameters}
    for row in table.itertuples():
        text, mark = ("lkj(7.5)", "7.5") if "cor" in row.class_ else ("gamma(7.5, 2)", "7.5")
        for coef in {row.coef, row.brms_coef}:
            address = (row.class_, coef, row.group, row.resp, row.dpar, row.nlpar)
            changed = lm.get_prior(formula, make_data(), family=family, priors=set_prior(text, *address))
            assert changed["prior"].str.contains(mark, regex=False)[row.Index if row.parameter else slice(None)].any()


def test_the_default_sampler_honours_bounds_levels_and_constants():
    """With sigma and the intercept fixed, and columns that do not overlap, each posterior is a truncated normal."""
    data = make_data()
    priors = [
        set_prior("normal(0, 1)", coef="ap", ub=3),
        set_prior("normal(5, 0.2)", coef="aq"),
        set_prior("constant(2)", coef="ar"),
        set_prior("constant(3)", "sigma"),
    ]
    draws = lm.Model("y ~ 0 + a", data, priors=priors).fit(2000, random_seed=0, progressbar=False).posterior
    assert (draws["sigma"] == 3).all() and (draws["a"].sel(a_dim="r") == 2).all()
    for level, mean, sd, upper in (("p", 0, 1, 3), ("q", 5, 0.2, np.inf)):
        values = data["y"][data["a"] == level]
        variance = 1 / (sd**-2 + len(values) / 9)
        centre = variance * (mean / sd**2 + values.sum() / 9)
        expected = stats.truncnorm(-np.inf, (upper - centre) / variance**0.5, centre, variance**0.5)
        found = expected.cdf(draws["a"].sel(a_dim=level).to_numpy().ravel())
        np.testing.assert_allclose(np.quantile(found, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.04)


# Defaults

UNITLESS = [
    (BASIC, "gaussian"),
    ("y ~ within(x, gr=g) + between(x, gr=g) + z + (1|g)", "gaussian"),
    ("y ~ within(x, gr=g, latent=True) + latent(x, gr=g, scale='sd') + (1|g)", "gaussian"),
    ("y ~ me(x, w) + z + a + (1|g)", "t"),
    (f"two['yes'] ~ x + z + {LATENT} + (1|g)", "bernoulli"),
    (f"k ~ x + z + {LATENT} + (1|g)", "poisson"),
    (f"rank ~ x + z + {LATENT} + (1|g)", "cumulative"),
    (f"h ~ x + z + {LATENT} + (1|g)", "categorical"),
    (lm.bf(BASIC, f"sigma ~ z + {LATENT} + (1|g)"), "gaussian"),
]


@pytest.mark.parametrize(("formula", "family"), UNITLESS, ids=lambda value: str(value)[:40])
def test_units_and_origins_change_no_prior_prediction(formula, family):
    def predicted(data):
        model = lm.Model(formula, data, family=family)
        model.build()
        names = list(model.conditional_parameters)
        with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
            return model.prior_predictive(5, names, random_seed=0).prior.to_dataset()

    data = make_data()
    moved = data.eval("x = 1000 * x + 5e4\nw = 1000 * w\nz = z / 50 - 7\ny = 20 * y + 300")
    expected, found = predicted(data), predicted(moved)
    is_gaussian = family in ("gaussian", "t")
    in_new_units = {"mu": lambda mu: 20 * mu + 300, "sigma": lambda sigma: 20 * sigma} if is_gaussian else {}
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], in_new_units.get(name, np.asarray)(values), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    ("family", "link", "in_new_units"),
    [
        ("gamma", "log", lambda mu: 1e6 * mu),
        ("gamma", "inverse", lambda mu: 1e6 * mu),
        ("lognormal", "identity", lambda mu: mu + np.log(1e6)),
        ("laplace", "identity", lambda mu: 1e6 * mu),
    ],
)
def test_the_units_of_other_continuous_responses_change_no_prior_prediction(family, link, in_new_units):
    def predicted(data):
        model = lm.Model(f"pos ~ x + {LATENT} + (1|g)", data, family=family, link=link)
        model.build()
        with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
            return model.prior_predictive(5, ["mu"], random_seed=0).prior["mu"]

    np.testing.assert_allclose(predicted(make_data().eval("pos = 1e6 * pos")), in_new_units(predicted(make_data())))


def test_a_latent_terms_default_is_wide_on_the_logit_scale():
    data = lm.load_data("siblings_bernoulli")
    model = lm.Model("Y ~ X + latent(X, gr=id) + (1|id)", data, family="bernoulli")
    at_truth, at_zero = (log_prior(model, "latent(X, gr=id)", value) for value in (3, 0))
    assert at_zero - at_truth < 0.5


def test_printing_shows_every_sub_model_and_prior():
    data = make_data().assign(gaps=lambda frame: frame["pos"].mask(frame.index < 3))
    formula = lm.bf(f"y ~ x + {LATENT} + latent(two, gr=g) + me(z, w) + mi(gaps) + (1 + x|p|h)", "sigma ~ w")
    model = lm.Model(formula + lm.bf("k ~ z", family="poisson"), data)
    text = " ".join(str(model).split())
    for name, prior in priors_of(model).items():
        assert " ".join(f"{name} ~ {prior}".split()) in text
    for heading in ("x", "two", "z", "gaps"):
        assert f"Sub-model (default): {heading} ~ 1" in text
    assert "Response: k ~ 1 + z" in text


@pytest.mark.parametrize(("coef", "reached"), [("q12", "q12"), ("q1[2]", "q1")])
def test_an_exact_name_beats_another_terms_brms_spelling(coef, reached):
    data = make_data().assign(q1=lambda d: np.resize(list("123"), len(d)), q12=lambda d: d["x"])
    model = lm.Model("y ~ q1 + q12", data, priors=lm.set_prior("normal(0, 3^2)", coef=coef))
    assert [name for name, slot in model.table.slots.items() if not slot.is_default] == [reached]
    assert "sigma: 9.0" in str(model.table.slots[reached].prior)


def test_a_second_prior_for_one_correlation_matrix_is_not_dropped_in_silence():
    priors = {"cor(1|g, x|g)": "constant(0)", "cor(1|g, z|g)": "lkj(2)"}
    with pytest.warns(UserWarning, match=r"one prior for the whole matrix.*'cor\(1\|g, x\|g\)' is ignored"):
        lm.Model("y ~ (1 + x + z|p|g)", make_data(), priors=priors)


def test_a_prior_for_correlations_that_the_formula_lacks_shows_the_label():
    with pytest.raises(lm.ModelError, match="correlated only under a label"):
        lm.Model("y ~ (1 + x|g)", make_data(), priors=lm.set_prior("lkj(2)", class_="cor"))
