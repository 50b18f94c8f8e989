"""A formula that Bambi accepts has Bambi's variables, dims, default priors and log density."""

import warnings

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from bambi import Formula, Prior

import latentmundlak as lm


@pytest.fixture(autouse=True)
def uncompiled():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        yield


@pytest.fixture(autouse=True)
def hsgp_for_bambi(monkeypatch):
    """Bambi 0.21 passes PyMC an argument that PyMC 6.5 has dropped."""
    process = pm.gp.HSGP
    monkeypatch.setattr(pm.gp, "HSGP", lambda drop_first=False, **arguments: process(**arguments))


def make_data(size=48):
    rng = np.random.default_rng(0)
    x, z = rng.normal(1, 2, size), rng.normal(-1, 0.5, size)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "y": 3 + x + rng.normal(size=size),
            "a": np.resize(list("pqr"), size),
            "two": rng.choice(["no", "yes"], size),
            "g": np.repeat(np.arange(6), size // 6),
            "h": np.resize(list("ABCD"), size),
            "pos": rng.gamma(3, 1, size),
            "gapped": rng.gamma(3, 1, size) * (rng.random(size) < 0.7),
            "share": rng.beta(2, 3, size),
            "angle": rng.uniform(-3, 3, size),
            "k": rng.poisson(2, size),
            "k2": rng.poisson(3, size),
            "k3": 1 + rng.poisson(1, size),
            "n": rng.integers(10, 15, size),
            "rank": pd.Categorical(rng.choice(["lo", "mid", "hi"], size), ["lo", "mid", "hi"], ordered=True),
            "status": rng.choice(["none", "left", "right"], size),
            "w": rng.uniform(0.5, 2, size),
        }
    )


def gumbel_family():
    family = lm.Family("gumbel", lm.Likelihood("Gumbel", params=["mu", "beta"], parent="mu"), "identity")
    family.set_default_priors({"beta": Prior("HalfNormal", sigma=2)})
    return family


def softplus_link():
    return lm.Link("softplus", np.log, lambda eta: np.logaddexp(0, eta), pm.math.log1pexp)


def normal(**arguments):
    return Prior("Normal", **{"mu": 0, "sigma": Prior("Exponential", lam=1), **arguments})


def case(formula, *more, aliases=None, **options):
    label = " ".join([formula, *more, *(v if isinstance(v, str) else k for k, v in options.items())])
    return pytest.param(Formula(formula, *more), options, aliases or {}, id=label + " aliases" * bool(aliases))


CASES = [
    case("y ~ 1"),
    case("y ~ x * a + z"),
    case("y ~ 0 + a + x:a"),
    case("y ~ x + C(g) + scale(z) + I(x ** 2)", center_predictors=False),
    case("y ~ g + T(a, 'q') + S(h)", categorical="g"),
    case("y ~ bs(x, df=4) + poly(z, 2)"),
    case("y ~ x + (1|g)", auto_scale=False),
    case("y ~ x + (x|g) + (1|h)"),
    case("y ~ x + (a|g)"),
    case("y ~ (0 + a|g) + (1|g:h)"),
    case("y ~ x + (x|g)", noncentered=False),
    case("y ~ x + (1|g)", priors={"x": Prior("Laplace", mu=1, b=2), "1|g": normal(), "sigma": 2}),
    case("y ~ x + a + (1|g)", priors={"common": Prior("Normal", mu=0, sigma=3), "group_specific": normal()}),
    case("y ~ a + z", priors={"a": Prior("Normal", mu=np.array([1, 2]), sigma=np.array([3, 4]))}),
    case("y ~ (1|g)", priors={"1|g": normal(mu=Prior("Normal", mu=1, sigma=2))}, noncentered=False),
    case("y ~ (1|g)", priors={"1|g": Prior("StudentT", nu=4, sigma=Prior("HalfNormal"))}, noncentered=False),
    case(
        "y ~ (1|g)",
        priors={"1|g": normal(sigma=Prior("HalfNormal", sigma=Prior("HalfCauchy", beta=1)))},
        noncentered=False,
    ),
    case("y ~ x + z", potentials=[("x", lambda x: -(x**4)), (("x", "z"), lambda x, z: -((x - z) ** 2))]),
    case("y ~ x + a + (a|g)", aliases={"x": "slope", "a": "b", "a|g": "c", "sigma": "s", "y": "out", "mu": "m"}),
    case("y ~ x", "sigma ~ z + (1|g)"),
    case("y ~ x", "sigma ~ z + (1|g)", aliases={"sigma": {"z": "spread", "1|g": "u", "sigma": "s"}}),
    case("y ~ (1|h)", "sigma ~ (1|g)", noncentered={"sigma": False}, priors={"sigma": {"1|g": normal()}}),
    case("y ~ hsgp(x, m=5, c=1.5)"),
    case("y ~ z + hsgp(x, by=a, m=4, c=2)", aliases={"hsgp(x, by=a, m=4, c=2)": "gp"}),
    case("y ~ x", "sigma ~ hsgp(z, m=4, c=2, centered=True)"),
    case("y ~ hsgp(x, z, by=two, m=3, c=2, share_cov=False, iso=False, cov='Matern52')"),
    case("h ~ hsgp(x, m=4, c=2)", family="categorical"),
    case("censored(y, status) ~ x"),
    case("truncated(y, -10, 20) ~ x"),
    case("constrained(y, -10, 20) ~ x"),
    case("weighted(y, w) ~ x + (1|g)"),
    case("y ~ x", "nu ~ z", family="t"),
    case("y ~ x", family="laplace"),
    case("y ~ x", family="asymmetriclaplace"),
    case("y ~ x", family=gumbel_family()),
    case("two ~ x * a + (x|g)", family="bernoulli"),
    case("two['no'] ~ z", family="bernoulli", link="probit"),
    case("two ~ z", family="bernoulli", link="cloglog"),
    case("p(k, n) ~ x + (1|g)", family="binomial"),
    case("p(k, n) ~ x", family="beta_binomial"),
    case("p(k, 20) ~ x", family="zero_inflated_binomial"),
    case("k ~ x + offset(np.log(n))", family="poisson"),
    case("k ~ x", family="poisson", link={"mu": softplus_link()}),
    case("k ~ x", "alpha ~ z", family="negativebinomial"),
    case("k ~ x", "psi ~ z", family="zero_inflated_poisson"),
    case("k ~ x", family="zero_inflated_negativebinomial"),
    case("k ~ x", family="hurdle_poisson"),
    case("k ~ x", family="hurdle_negativebinomial"),
    case("gapped ~ x", family="hurdle_gamma", link="log"),
    case("gapped ~ x", family="hurdle_lognormal"),
    case("pos ~ x", family="gamma", link="log"),
    case("pos ~ 0 + w", family="gamma"),
    case("pos ~ 0 + w", family="wald"),
    case("pos ~ x", family="lognormal"),
    case("y ~ x", family="exgaussian"),
    case("censored(pos, status) ~ z", family="weibull"),
    case("pos ~ x", family="exponential"),
    case("share ~ x", "kappa ~ z", family="beta"),
    case("angle ~ x", family="vonmises"),
    case("rank ~ x + a + (1|g)", family="cumulative"),
    case("rank ~ x", family="cumulative", link="probit"),
    case("rank ~ x + two", family="sratio"),
    case("h ~ x + a + (1|g)", family="categorical"),
    case("h ~ x + (x|g)", family="categorical", aliases={"h": "choice"}),
    case("counts(k, k2, k3) ~ x + a", family="multinomial"),
    case("counts(k, k2, k3) ~ z", family="dirichlet_multinomial"),
]


def built(library, formula, options, aliases):
    model = library.Model(formula, make_data(), **options)
    model.set_alias(aliases)
    # Only the part that Bambi prints too. It lists a family's parameters in a set's order.
    text = sorted(bambi.Model.__str__(model).splitlines())
    model.build()
    return model.backend.model, text


def log_densities(model, points):
    variables = sorted([*model.basic_RVs, *model.potentials], key=lambda variable: variable.name)
    evaluate = model.compile_fn(model.logp(variables, sum=False), inputs=model.value_vars, on_unused_input="ignore")
    return [{v.name: found for v, found in zip(variables, evaluate(point), strict=True)} for point in points]


def layout(model):
    dims = {name: tuple(model.named_vars_to_dims.get(name) or ()) for name in model.named_vars}
    return {name: [(dim, list(map(str, model.coords[dim]))) for dim in own] for name, own in dims.items()}


@pytest.mark.parametrize(("formula", "options", "aliases"), CASES)
def test_same_model_as_bambi(formula, options, aliases):
    (ours, our_text), (theirs, their_text) = (built(library, formula, options, aliases) for library in (lm, bambi))
    assert our_text == their_text
    assert {value.name for value in ours.value_vars} == {value.name for value in theirs.value_vars}
    assert layout(ours) == layout(theirs)
    rng = np.random.default_rng(1)
    shapes = {name: np.shape(value) for name, value in theirs.initial_point(0).items()}
    points = [{name: rng.uniform(0.05, 0.4, shape) for name, shape in shapes.items()} for _ in range(2)]
    for found, expected in zip(log_densities(ours, points), log_densities(theirs, points), strict=True):
        assert found.keys() == expected.keys()
        for name, density in expected.items():
            assert np.isfinite(density).all(), name
            np.testing.assert_allclose(found[name], density, rtol=1e-7, atol=1e-9, err_msg=name)


def test_every_builtin_family_has_a_case():
    from bambi.defaults.families import BUILTIN_FAMILIES

    assert set(BUILTIN_FAMILIES) <= {found.values[1].get("family", "gaussian") for found in CASES}


def test_every_public_name_exists():
    assert set(bambi.__all__) <= set(lm.__all__)
