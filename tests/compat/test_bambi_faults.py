"""Inputs that Bambi 0.21 gets wrong."""

import formulae
import numpy as np
import pandas as pd
import pytest
from bambi import Formula, Prior

import latentmundlak as lm
from tests.compat.test_bambi_features import prior_fit, uncompiled  # noqa: F401
from tests.compat.test_bambi_parity import make_data

pytestmark = pytest.mark.usefixtures("uncompiled")


def terms_of(model):
    return model.parameters[model.family.likelihood.parent].terms


def test_a_group_priors_mean_is_kept():
    prior = Prior("Normal", mu=100, sigma=Prior("HalfNormal", sigma=1))
    draws = prior_fit(lm.Model("y ~ 0 + (1|g)", make_data(), priors={"1|g": prior})).posterior
    assert float(draws["1|g"].mean()) == pytest.approx(100, abs=1)


def test_several_formulas_drop_the_same_rows():
    data = make_data()
    data.loc[0, "x"] = data.loc[47, "z"] = np.nan
    model = lm.Model(Formula("y ~ x", "sigma ~ z"), data, dropna=True)
    np.testing.assert_array_equal(model.data["y"], data["y"][1:47])
    np.testing.assert_array_equal(model.parameters["sigma"].terms["z"].data, data["z"][1:47])


def test_new_groups_are_drawn_independently_by_default():
    model = lm.Model("y ~ 0 + (1|g)", make_data(), priors={"1|g_sigma": "constant(2)"})
    new = pd.DataFrame({"g": np.arange(100, 300)})
    effects = model.predict(prior_fit(model), data=new, inplace=False, random_seed=0).posterior["mu"]
    np.testing.assert_allclose(effects.std("__obs__"), 2, rtol=0.25)


def test_a_failed_prediction_leaves_formulae_as_it_was():
    model, before = lm.Model("y ~ x + (1|g)", make_data()), formulae.config["EVAL_UNSEEN_CATEGORIES"]
    with pytest.raises(lm.ModelError, match="'g'"):
        model.predict(prior_fit(model), data=make_data()[["x"]])
    assert formulae.config["EVAL_UNSEEN_CATEGORIES"] == before


def test_prediction_keeps_true_values_by_row():
    model = lm.Model("y ~ me(x, w)", make_data())
    idata = prior_fit(model)
    model.predict(idata, data=make_data()[:3])
    assert idata.posterior["x_latent"].shape == (2, 20, 48)


def test_a_predictor_may_end_in_offset():
    model = lm.Model("y ~ log_offset + (1|g)", make_data().rename(columns={"x": "log_offset"}))
    expected = {"Intercept", "log_offset", "sigma", "1|g", "1|g_sigma"}
    assert set(prior_fit(model).posterior) == expected
    assert set(model.prior_predictive(5).prior) == expected | {"mu"}
    assert "log_offset" in model.plot_priors(50).data


def test_a_subclass_sees_its_callers_functions():
    class Wrapped(lm.Model):
        def __init__(self, formula):
            super().__init__(formula, make_data())

    def double(values):
        return 2 * values

    np.testing.assert_allclose(terms_of(Wrapped("y ~ double(x)"))["double(x)"].data, double(make_data()["x"]))


@pytest.mark.parametrize("formula", ["y ~ x | g", "y ~ x z", "y ~ x %in% z", "y ~ x) + z"])
def test_no_part_of_a_formula_is_ignored(formula):
    with pytest.raises(lm.ModelError):
        lm.Model(formula, make_data())


def test_terms_that_differ_in_parentheses_stay_distinct():
    data = make_data()
    _, first, second = terms_of(lm.Model("y ~ I((x + z) * w) + I(x + z * w)", data)).values()
    np.testing.assert_allclose(first.data, data.eval("(x + z) * w"))
    np.testing.assert_allclose(second.data, data.eval("x + z * w"))


def test_nested_calls_can_be_compared():
    assert len(terms_of(lm.Model("y ~ I(me(x, w)) + I(z)", make_data()))) == 3


def test_an_integer_group_is_a_label():
    data = make_data().assign(g=lambda frame: 10 * frame["g"])
    term = terms_of(lm.Model("y ~ between(x, gr=g)", data))["between(x, gr=g)"]
    np.testing.assert_allclose(term.data, data.groupby("g")["x"].transform("mean"))


def test_only_observed_groups_get_effects():
    data = make_data().assign(
        school=lambda frame: frame["g"] // 3, o=lambda frame: frame["rank"].cat.add_categories("x")
    )
    sizes = prior_fit(lm.Model("y ~ (1|school:g) + (1|o)", data)).posterior.sizes
    assert (sizes["school:g__factor_dim"], sizes["o__factor_dim"]) == (6, 3)


def test_many_groups_need_no_indicator_matrix():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": rng.normal(size=400_000), "g": np.arange(400_000) // 2})  # 640 GB as a matrix
    model = lm.Model("y ~ (1|g)", data)
    model.build()
    assert "1|g" in str(model)
    assert len(model.backend.model.coords["g__factor_dim"]) == 200_000


def test_two_offsets_before_a_term():
    data = make_data()
    model = lm.Model("y ~ 0 + offset(z) + offset(w) + x", data)
    draws = model.predict(prior_fit(model), data=data, inplace=False).posterior
    expected = draws["x"].values[..., None] * data["x"].values + (data["z"] + data["w"]).values
    np.testing.assert_allclose(draws["mu"], expected)


def test_interpret_finds_a_column_inside_a_call():
    model = lm.Model("y ~ 0 + I(x**2) + z", make_data())
    idata = prior_fit(model)
    found = lm.interpret.predictions(model, idata, {"z": [0.0]}).summary["estimate"].item()
    assert found == pytest.approx(float(idata.posterior["I(x ** 2)"].mean()) * make_data()["x"].mean() ** 2)


def test_set_priors_scales_the_intercept_afresh():
    priors = {"x": Prior("Normal", mu=0, sigma=0.1)}
    model = lm.Model("y ~ x", make_data())
    model.set_priors(priors)
    assert str(model) == str(lm.Model("y ~ x", make_data(), priors=priors))


def test_a_spline_in_a_logit_model_gets_a_prior():
    term = terms_of(lm.Model("two ~ bs(x, df=4)", make_data(), family="bernoulli"))["bs(x, df=4)"]
    np.testing.assert_allclose(term.prior.args["sigma"], 1 / term.data.std(axis=0))


def test_an_unbounded_side_does_not_spoil_the_priors():
    data = make_data()
    prior = terms_of(lm.Model("constrained(y, -10) ~ 1", data))["Intercept"].prior
    assert (prior.args["mu"], prior.args["sigma"]) == pytest.approx((data["y"].mean(), 2.5 * data["y"].std(ddof=0)))


def test_categorical_group_slopes_in_a_categorical_model():
    draws = prior_fit(lm.Model("h ~ x + (a|g)", make_data(), family="categorical")).posterior
    assert dict(draws["a|g"].sizes) == {
        "chain": 2,
        "draw": 20,
        "h_reduced_dim": 3,
        "a__expr_dim": 2,
        "g__factor_dim": 6,
    }


def test_a_gaussian_process_can_drop_its_first_basis_vector():
    model = lm.Model("y ~ hsgp(x, m=5, c=2, drop_first=True)", make_data())
    idata, name = prior_fit(model), "hsgp(x, m=5, c=2, drop_first=True)"
    assert idata.posterior[f"{name}_weights"].shape == (2, 20, 4)
    np.testing.assert_allclose(
        model.predict(idata, data=make_data(), inplace=False).posterior[name], idata.posterior[name]
    )
