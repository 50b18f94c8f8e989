"""`explain` says what a fit does, and why it falls back."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import latentmundlak as lm
from latentmundlak import Prior
from latentmundlak.calls import fitting
from latentmundlak.sampling.start import prepared_target
from tests.helpers import grouped_data


def model_of(formula, **options):
    return lm.Model(formula, grouped_data(np.resize([1, 2, 3], 90)), **options)


def explained(model, inference_method="nutpie", collapse=None):
    return fitting.explained(model.table, model._current_backend(), inference_method, collapse)


@pytest.mark.parametrize(
    ("formula", "family", "name", "treatment", "reason"),
    [
        ("y ~ x + latent(x, gr=g) + (1|g)", "gaussian", "x_1|g", "integrated out", "Gaussian terms linearly"),
        ("y ~ x + latent(x, gr=g) + (1|g)", "gaussian", "data", "pooled", "sums"),
        ("y ~ x + latent(x, gr=g) + (1|g)", "gaussian", "latent(x, gr=g)", "sampled per sd", "product"),
        ("b ~ x + latent(x, gr=g) + (1|g)", "bernoulli", "x_1|g", "sampled, standardised", "b is bernoulli"),
        ("b ~ x + latent(x, gr=g) + (1|g)", "bernoulli", "1|g", "integrated out", "one predictor alone"),
        ("b ~ x + (1|g)", "bernoulli", "data", "read at each step", "no shorter summary"),
        ("y ~ x + (1|g) + (1|f)", "gaussian", "1|f", "sampled, partly centred", "crossed with those of 'g'"),
        ("y ~ x + I(latent(x, gr=g)**2) + (1|g)", "gaussian", "x_1|g", "sampled", "non-linear"),
        ("y ~ mi(d_gaps) + (1|g)", "gaussian", "d_gaps_latent", "summed out", "discrete"),
        ("y ~ mi(d_gaps) + (1|g)", "gaussian", "1|g", "sampled, standardised", "discrete gaps"),
    ],
)
def test_each_unknown_has_its_treatment_and_the_counts_are_the_samplers(formula, family, name, treatment, reason):
    model = model_of(formula, family=family)
    table = explained(model)
    assert table.loc[name, "treatment"] == treatment
    assert reason in table.loc[name, "reason"]
    is_sampled = table["treatment"].str.match("sampled(,|$)")
    assert table.loc[is_sampled, "size"].sum() == prepared_target(model.plan(True)).size


def _family(inverse):
    link = lm.Link("own", link=lambda x: x, linkinv=lambda x: x, linkinv_backend=inverse)
    return lm.Family("own", lm.Likelihood("Normal", ["mu", "sigma"], "mu"), {"mu": link, "sigma": "log"})


_SIGMA = {"sigma": Prior("HalfNormal", sigma=1)}


@pytest.mark.parametrize(
    ("options", "method", "cause"),
    [
        ({}, "pymc", "inference_method='pymc'"),
        ({"potentials": [("x", lambda x: -x * x)]}, "nutpie", "potentials="),
        ({"priors": {"x": Prior("Poisson", mu=1)}}, "nutpie", "'x', which has a discrete variable"),
        ({"priors": {"x": Prior("Normal", mu=0, sigma=1, initval=2)}}, "nutpie", "a starting value"),
        ({"priors": {"1|g": Prior("Laplace", mu=0, b=Prior("HalfNormal", sigma=1))}}, "nutpie", "the prior of '1|g'"),
        ({"family": _family(pt.j0), "priors": _SIGMA}, "nutpie", "PyTensor's j0"),
    ],
)
def test_a_fit_through_pymc_names_its_cause_before_it_compiles(options, method, cause, capsys, monkeypatch):
    model = model_of("y ~ x + (1|g)", **options)
    row = explained(model, method).loc["parameters"]
    assert row["treatment"] == "sampled through PyMC"
    assert cause in row["reason"]
    monkeypatch.setattr(pm, "sample", lambda **_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(inference_method=method)
    assert cause in capsys.readouterr().err


def test_a_link_of_the_users_own_needs_no_compilation():
    own, built_in = model_of("y ~ x", family=_family(lambda x: x + 0 * pt.tanh(x)), priors=_SIGMA), model_of("y ~ x")
    assert explained(own).loc["parameters", "treatment"] == "sampled"
    slopes = [model.fit(random_seed=1, progressbar=False)["posterior"]["x"] for model in (own, built_in)]
    assert abs(slopes[0].mean() - slopes[1].mean()) < 0.15 * slopes[1].std()


def test_the_general_path_names_its_cause():
    table = explained(model_of("y ~ x + latent(x, gr=g) + (1|g)"), collapse=False)
    assert table.loc["1|g", "treatment"] == "sampled"
    assert "collapse=False" in table.loc["1|g", "reason"]
