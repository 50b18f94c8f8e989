"""Bambi's features work beside latent terms, and what Bambi scripts do to a model works here."""

import copy
import pickle
import warnings

import bambi
import matplotlib
import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from bambi import Formula, Prior
from pymc.testing import mock_sample
from scipy import stats

import latentmundlak as lm
from tests.compat.test_bambi_parity import hsgp_for_bambi, make_data  # noqa: F401

matplotlib.use("Agg")
LATENT = "latent(x, gr=g)"
BASIC = f"y ~ x + {LATENT} + (1|g)"
QUIET = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 1}


@pytest.fixture
def uncompiled(monkeypatch):
    """Nothing compiles, and PyMC's sampler returns draws from the prior."""
    monkeypatch.setattr(pm, "sample", mock_sample)
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def prior_fit(model, **options):
    return model.fit(20, chains=2, inference_method="pymc", collapse=False, **QUIET, **options)


def at_point(model, outputs, point):
    return model.compile_fn(outputs, inputs=model.value_vars, on_unused_input="ignore")(point)


BESIDE = [
    (["y ~ x + {m} + bs(z, df=4) + (1|h)"], "gaussian"),
    (["y ~ x + {m} + hsgp(z, m=4, c=2)"], "gaussian"),
    (["y ~ x + {m} * a + (0 + {m}|h)"], "t"),
    (["y ~ x + {m}", "sigma ~ z + {m}"], "gaussian"),
    (["censored(y, status) ~ x + {m}"], "gaussian"),
    (["truncated(y, -10, 20) ~ x + {m}"], "gaussian"),
    (["weighted(y, w) ~ x + {m}"], "gaussian"),
    (["k ~ x + {m} + offset(np.log(n))"], "poisson"),
    (["k ~ {m}", "psi ~ {m}"], "zero_inflated_poisson"),
    (["p(k, n) ~ x + {m}"], "binomial"),
    (["rank ~ x + {m} + (1|g)"], "cumulative"),
    (["rank ~ x + {m}"], "sratio"),
    (["h ~ x + {m} + (1|g)"], "categorical"),
    (["counts(k, k2, k3) ~ x + {m}"], "multinomial"),
]


def beside(formulas, family, data=None, library=lm, term=LATENT, **options):
    formula = Formula(*(text.format(m=term) for text in formulas))
    return library.Model(formula, make_data() if data is None else data, family=family, **options)


@pytest.mark.usefixtures("uncompiled")
class TestWithoutSampling:
    @pytest.mark.parametrize(("formulas", "family"), BESIDE, ids=str)
    def test_likelihood_is_bambis_given_the_latent_mean(self, formulas, family):
        model, rng = beside(formulas, family, center_predictors=False), np.random.default_rng(0)
        model.build()
        ours = model.backend.model
        point = {name: rng.uniform(0.05, 0.4, np.shape(value)) for name, value in ours.initial_point(0).items()}
        outcome = ours[model.response_term.name]
        (mean,) = ours.replace_rvs_by_values([ours["x_latent|g"]])
        density, means = at_point(ours, [ours.logp([outcome], sum=False)[0], mean], point)

        data = make_data().assign(known=lambda frame: means[frame["g"]])
        # Bambi rescales a process's inputs under its own priors, so it gets these.
        kernels = {name: slot.prior for name, slot in model.table.slots.items() if slot.kind == "hsgp"}
        plugged = beside(formulas, family, data, bambi, "known", center_predictors=False, priors=kernels)
        plugged.build()
        theirs = plugged.backend.model
        point = {value.name: point[value.name.replace("known", LATENT)] for value in theirs.value_vars}
        np.testing.assert_allclose(density, at_point(theirs, theirs.logp(theirs.observed_RVs, sum=False)[0], point))

    @pytest.mark.parametrize(("formulas", "family"), BESIDE, ids=str)
    def test_everything_after_a_fit(self, formulas, family):
        model = beside(formulas, family)
        idata, name = prior_fit(model), model.response_term.name
        assert idata.posterior["x_latent|g"].shape == (2, 20, 6)
        fitted = model.predict(idata, inplace=False).posterior[model.family.likelihood.parent]
        again = model.predict(idata, data=make_data()[5:9], inplace=False).posterior[fitted.name]
        np.testing.assert_allclose(again, fitted.isel(__obs__=slice(5, 9)))
        model.compute_log_likelihood(idata)
        assert idata.log_likelihood[name].shape == (2, 20, 48)
        assert model.prior_predictive(5, [fitted.name]).prior[fitted.name].shape[:3] == (1, 5, 48)

    @pytest.mark.filterwarnings("ignore:The effect of Potentials")
    @pytest.mark.parametrize("collapse", [False, True])
    @pytest.mark.parametrize(
        "formula",
        [
            "y ~ mi(gaps) + mi(level_gaps) + z",
            "gaps | mi() ~ z",
            "y | se(w) ~ me(x, w)",
            "y ~ lag(within(y, gr=g, latent=True), gr=g, time=t) + (1|g)",
            "y ~ two + latent(two, gr=g, scale='response') + latent(rank, gr=g)",
            "y ~ I(x / z) + (1 + z|p|g) + (1|g:h)",
            lm.bf("y ~ x") + lm.bf("z ~ x") + lm.set_rescor(),
            lm.bf("y ~ mi(gaps)") + lm.bf("gaps | mi() ~ hsgp(z, m=3, c=2)") + lm.bf("h ~ z", family="categorical"),
        ],
        ids=range(8),
    )
    def test_every_kind_of_term_reaches_pymc(self, formula, collapse):
        data = make_data().assign(t=lambda frame: frame.groupby("g").cumcount())
        data = data.assign(gaps=data["x"].mask(data.index % 7 == 0), level_gaps=data["a"].mask(data.index % 11 == 1))
        model = lm.Model(formula, data)
        idata = model.fit(5, chains=2, inference_method="pymc", collapse=collapse, **QUIET)
        model.predict(idata, kind="response")
        model.compute_log_prior(idata)
        assert np.isfinite(idata.posterior_predictive[model.response_term.name]).all()
        assert np.isfinite(idata.log_prior["Intercept"]).all()
        assert np.isfinite(model.backend.model.compile_logp()(model.backend.model.initial_point(0)))

    def test_aliases_rename_latent_terms_and_sub_models(self):
        model = lm.Model(BASIC, make_data())
        model.set_alias({LATENT: "contextual", "x_latent|g": "trait", "x_sigma": "noise", "1|g": "u"})
        idata = prior_fit(model)
        assert {"contextual", "trait", "noise", "u", "u_sigma"} <= set(idata.posterior)
        assert not {LATENT, "x_latent|g", "x_sigma", "1|g"} & set(idata.posterior)
        model.predict(idata, data=make_data().assign(g=99))
        assert np.isfinite(idata.posterior["mu"]).all()

    def test_an_alias_cannot_take_a_name_in_use(self):
        model = lm.Model(BASIC, make_data())
        with pytest.raises(lm.ModelError, match="two variables"):
            model.set_alias({"x": "Intercept"})
        assert "x" in prior_fit(model).posterior

    def test_potentials_reach_latent_values(self):
        model = lm.Model(BASIC, make_data(), potentials=[("x_latent|g", lambda means: -(means**2).sum())])
        model.build()
        graph = model.backend.model
        found, means = at_point(
            graph, graph.replace_rvs_by_values([graph["pot_0"], graph["x_latent|g"]]), graph.initial_point(0)
        )
        assert found == pytest.approx(-np.sum(means**2))
        with pytest.raises(lm.ModelError, match="collapse=True is not possible"):
            model.fit(collapse=True)
        with pytest.raises(lm.ModelError, match="A potential names 'typo'"):
            lm.Model(BASIC, make_data(), potentials=[("typo", abs)]).build()

    def test_graph_and_prior_plots_show_sub_models(self):
        model = lm.Model(BASIC, make_data())
        model.build()
        assert "x_latent|g" in model.graph().source
        assert set(model.plot_priors(50).data) == {
            *("Intercept", "x", LATENT, "1|g_sigma", "sigma"),
            *("x_Intercept", "x_1|g_sigma", "x_sigma"),
        }

    @pytest.mark.parametrize(
        "formula", ["y ~ me(x, w) + z", "y ~ mi(x) + (1 + z|p|g)", f"y ~ x + {LATENT} + latent(z, gr=g)"]
    )
    def test_prior_predictive_hides_what_is_only_a_means(self, formula):
        data = make_data()
        data.loc[[3, 4] if "mi(" in formula else [], "x"] = np.nan
        model = lm.Model(formula, data)
        model.build()
        draws = model.prior_predictive(5, random_seed=0)
        assert not [name for name in draws.prior if name.endswith(("_offset", "_partial"))]
        assert np.isfinite(draws.prior_predictive["y"]).all()

    def test_log_prior_is_that_of_the_sampled_parameters(self):
        priors = {"Intercept": "normal(1, 2)", "x": "normal(0, 1)", "x_sigma": "exponential(2)"}
        model = lm.Model("y ~ x + between(x, gr=g) + (1|h)", make_data(), priors={"Intercept": "normal(1, 2)"})
        idata = prior_fit(model, idata_kwargs={"log_prior": True, "log_likelihood": True})
        slopes = idata.posterior["x"] + idata.posterior["between(x, gr=g)"]
        centred = idata.posterior["Intercept"] + slopes * make_data()["x"].mean()
        np.testing.assert_allclose(idata.log_prior["Intercept"], stats.norm(1, 2).logpdf(centred))
        assert "log_likelihood" in idata.children

        model = lm.Model(BASIC, make_data(), priors=priors, noncentered={"mu": False})
        idata = model.compute_log_prior(prior_fit(model), inplace=False)
        draws, found = idata.posterior, idata.log_prior
        np.testing.assert_allclose(found["x_sigma"], stats.expon(scale=0.5).logpdf(draws["x_sigma"]))
        np.testing.assert_allclose(
            found["1|g"], stats.norm(0, draws["1|g_sigma"].values[..., None]).logpdf(draws["1|g"])
        )

    def test_r2_counts_the_latent_mean(self):
        model, data = lm.Model(f"y ~ x + {LATENT}", make_data()), make_data()
        idata = prior_fit(model)
        draws = idata.posterior
        row = lambda values: xr.DataArray(values.to_numpy(), dims="row")  # noqa: E731
        means = draws["x_latent|g"].isel(g__factor_dim=row(data["g"]))
        mu = draws["Intercept"] + draws["x"] * row(data["x"]) + draws[LATENT] * means
        expected = mu.var("row") / (mu.var("row") + (row(data["y"]) - mu).var("row"))
        np.testing.assert_allclose(np.sort(model.r2_score(idata, summary=False)), np.sort(expected, axis=None))

    def test_r2_ignores_aliases_gaps_and_earlier_predictions(self):
        data = make_data().assign(y=lambda frame: frame["y"].mask(frame.index < 3))
        model = lm.Model("y | mi() ~ 0 + x", data, priors={"x": "constant(1)"})
        model.set_alias({"y": "outcome", "mu": "mean"})
        idata, seen = prior_fit(model), data[3:]
        model.predict(idata, data=data[:2])
        expected = seen["x"].var() / (seen["x"].var() + (seen["y"] - seen["x"]).var())
        np.testing.assert_allclose(model.r2_score(idata, summary=False), expected)

    def test_assignments_before_building_take_effect(self):
        model = lm.Model(BASIC, make_data())
        model.parameters["mu"].terms["x"].prior = Prior("Uniform", lower=7, upper=8)
        model.parameters["sigma"].prior = 3
        model.noncentered = False
        draws = prior_fit(model).posterior
        assert draws["x"].min() > 7 and draws["x"].max() < 8 and "sigma" not in draws
        assert model.backend.model["1|g"] in model.backend.model.free_RVs

    def test_a_familys_own_methods_are_called(self):
        class Shifted(lm.Family):
            def posterior_predictive(self, model, posterior, random_seed, **kwargs):
                return posterior["mu"] + 100

            def log_likelihood(self, model, posterior, data, **kwargs):
                return 2 * super().log_likelihood(model, posterior, data, **kwargs)

        family = Shifted("shifted", lm.Likelihood("Normal", params=["mu", "sigma"], parent="mu"), "identity")
        model = lm.Model(BASIC, make_data(), family=family, priors={"sigma": Prior("HalfNormal", sigma=1)})
        idata = prior_fit(model)
        model.predict(idata, kind="response")
        model.compute_log_likelihood(idata)
        mu, sigma = idata.posterior["mu"].values, idata.posterior["sigma"].values[..., None]
        np.testing.assert_allclose(idata.posterior_predictive["y"], mu + 100)
        np.testing.assert_allclose(idata.log_likelihood["y"], 2 * stats.norm(mu, sigma).logpdf(make_data()["y"]))

    def test_a_fit_honours_changes_to_the_pymc_model(self, tmp_path):
        model = lm.Model(BASIC, make_data())
        model.build()
        with model.backend.model as graph:
            pm.Deterministic("between", graph["x"] + graph[LATENT])
        draws = model.fit(20, **QUIET).posterior
        np.testing.assert_allclose(draws["between"], draws["x"] + draws[LATENT])
        assert graph.named_vars_to_dims["1|g"] == ("g__factor_dim",)
        assert set(graph.coords) == {"__obs__", "g__factor_dim"}
        with pytest.raises(lm.ModelError, match="file="):
            model.fit(file=tmp_path / "fit")

    @pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
    def test_a_copy_is_the_same_model(self, duplicate):
        model = lm.Model(BASIC, make_data(), priors={"x": "normal(0, 3)"})
        model.set_alias({"x": "slope"})
        idata = prior_fit(model)
        other = duplicate(model)
        assert str(model).startswith(str(other))
        assert "slope" in other.graph().source
        expected, found = (m.predict(idata, inplace=False).posterior["mu"] for m in (model, other))
        np.testing.assert_array_equal(found, expected)

    def test_var_names_and_a_list_of_seeds(self):
        model = lm.Model(BASIC, make_data())
        options = {**QUIET, "random_seed": [1, 2], "inference_method": "pymc", "collapse": False}
        first, second = (model.fit(20, var_names=["x", "sigma"], **options).posterior for _ in range(2))
        assert set(first) == {"x", "sigma"}
        np.testing.assert_array_equal(first["x"], second["x"])

    @pytest.mark.parametrize(
        "options",
        [{"draws": 0}, {"chains": 1.5}, {"random_seed": "a"}, {"target_accept": 1}, {"inference_method": "nuts"}],
        ids=str,
    )
    def test_bad_settings_are_refused(self, options):
        with pytest.raises(lm.ModelError):
            lm.Model("y ~ x", make_data()).fit(**options)

    def test_variational_inference_returns_an_approximation(self):
        approximation = lm.Model(BASIC, make_data()).fit(inference_method="vi", n=20, progressbar=False)
        assert approximation.sample(5).posterior["x_latent|g"].shape == (1, 5, 6)

    def test_laplace_matches_least_squares(self):
        data = make_data()
        draws = lm.Model("y ~ x", data, auto_scale=False).fit(2000, inference_method="laplace", **QUIET).posterior
        expected = stats.linregress(data["x"], data["y"])
        assert float(draws["x"].mean()) == pytest.approx(expected.slope, abs=0.1 * expected.stderr)
        assert float(draws["Intercept"].mean()) == pytest.approx(
            expected.intercept, abs=0.1 * expected.intercept_stderr
        )
        assert float(draws["x"].std()) == pytest.approx(expected.stderr, rel=0.1)


@pytest.fixture(scope="module")
def siblings():
    data = lm.load_data("siblings_gaussian")
    model = lm.Model("Y ~ X + Z + latent(X, gr=id) + (1|id)", data)
    return model, model.fit(**QUIET).posterior


def assert_same_posterior(found, expected):
    """Within five standard errors of an effective sample of 200."""
    assert set(found) == set(expected)
    for name in ("Intercept", "X", "latent(X, gr=id)", "X_sigma"):
        assert abs(found[name].mean() - expected[name].mean()) < 5 * expected[name].std() / np.sqrt(200), name
    errors = (found["X_latent|id"] - expected["X_latent|id"].mean(("chain", "draw"))).mean(("chain", "draw"))
    assert abs(errors / expected["X_latent|id"].std(("chain", "draw"))).max() < 5 / np.sqrt(200)


@pytest.mark.parametrize("method", ["pymc", "numpyro", "blackjax"])
def test_other_samplers_agree_with_the_default(siblings, method):
    pytest.importorskip(method)
    model, expected = siblings
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = model.fit(400, 400, chains=2, cores=1, inference_method=method, **QUIET).posterior
    assert_same_posterior(found, expected)


def test_nutpie_through_pymc_honours_a_potential():
    """A comma in a dim's name breaks nutpie unless the sampler gets plain names."""
    model = lm.Model("y ~ x + bs(z, df=4)", make_data(), potentials=[("x", lambda x: -1e6 * (x - 5) ** 2)])
    idata = model.fit(100, 300, chains=1, initvals={"x": 5.0}, discard_tuned_samples=False, **QUIET)
    np.testing.assert_allclose(idata.posterior["x"], 5, atol=0.01)
    assert idata.posterior["bs(z, df=4)"].dims == ("chain", "draw", "bs(z, df=4)_dim")
    assert idata.warmup_posterior.sizes["draw"] == 300
