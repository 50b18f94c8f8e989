"""Any prior that PyMC can declare keeps the library's own sampler, and its changes of variables."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from pymc.distributions.transforms import ordered
from scipy import special, stats

import latentmundlak as lm
from latentmundlak import Prior
from latentmundlak.results import summary
from tests.helpers import grouped_data

# With this much noise the data say nothing, so the posterior is the prior.
DEAF = {"sigma": "constant(1e6)"}


def noncentred(name, dims=None, **_):
    scale = pm.Gamma(f"{name}_scale", 4, 2)
    return pm.Deterministic(name, 1 + scale * pm.Normal(f"{name}_unit", dims=dims), dims=dims)


def random_bound(name, dims=None, **_):
    return pm.Uniform(name, 0, pm.Uniform(f"{name}_upper", 1, 3), dims=dims)


def assert_moments(draws, mean, sd):
    draws = draws.to_dataset(name="value")
    for found, expected, method in ((draws.mean, mean, "mean"), (draws.std, sd, "sd")):
        errors = np.abs(found(("chain", "draw"))["value"].to_numpy() - expected)
        assert (errors < 4.5 * az.mcse(draws, method=method)["value"].to_numpy()).all()


_COVARIANCE = np.array([[1, 0.5, 0], [0.5, 2, 0], [0, 0, 3]])
_TRUNCATED = stats.truncnorm(-0.5, 1, 1, 2)


@pytest.mark.parametrize(
    ("prior", "mean", "sd"),
    [
        (Prior("TruncatedNormal", mu=1, sigma=2, lower=0, upper=3), _TRUNCATED.mean(), _TRUNCATED.std()),
        (Prior("Wald", mu=1, lam=4), 1, 0.5),
        (Prior("Triangular", lower=0, c=1, upper=4), 5 / 3, np.sqrt(13 / 18)),
        (Prior("ExGaussian", mu=1, sigma=1, nu=2), 3, np.sqrt(5)),
        (Prior("random_bound", dist=random_bound), 1, 2 / 3),
        (Prior("MvNormal", mu=np.arange(3.0), cov=_COVARIANCE), np.arange(3), np.sqrt(np.diag(_COVARIANCE))),
        (Prior("Dirichlet", a=np.array([2.0, 3, 5])), [0.2, 0.3, 0.5], np.sqrt(np.array([16, 21, 25]) / 1100)),
        (Prior("ZeroSumNormal", sigma=2), 0, 2 * np.sqrt(2 / 3)),
        (Prior("Uniform", lower=0, upper=1, transform=ordered), [0.25, 0.5, 0.75], np.sqrt(np.array([3, 4, 3]) / 80)),
        (Prior("noncentred", dist=noncentred), 1, np.sqrt(5)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_prior_is_sampled_exactly(prior, mean, sd, monkeypatch):
    monkeypatch.setattr(pm, "sample", lambda **_: pytest.fail("It went through PyMC."))
    model = lm.Model("y ~ 0 + f", grouped_data(), priors={"f": prior, **DEAF})
    assert_moments(model.fit(draws=2000, random_seed=1, progressbar=False)["posterior"]["f"], mean, sd)


def test_hyperparameters_are_reported_as_pymc_names_them_and_saved(tmp_path):
    """The sd of a factor's effects, against its posterior on a grid."""
    rng, level = np.random.default_rng(0), np.repeat(np.arange(20), 5)
    data = pd.DataFrame({"f": pd.Categorical(level), "y": rng.normal(rng.normal(0, 2, 20)[level])})

    def pooled(name, dims=None, **_):
        return pm.Normal(name, 0, pm.Exponential(f"{name}_sd", 1), dims=dims)

    model = lm.Model("y ~ 0 + f", data, priors={"f": Prior("pooled", dist=pooled), "sigma": "constant(1)"})
    posterior = model.fit(random_seed=1, progressbar=False)["posterior"]
    sds, means = np.linspace(0.01, 6, 600), data.groupby("f")["y"].mean().to_numpy()
    weights = special.softmax(stats.norm(0, np.sqrt(sds**2 + 0.2)[:, None]).logpdf(means).sum(axis=1) - sds)
    assert_moments(posterior["f_sd"], weights @ sds, np.sqrt(weights @ sds**2 - (weights @ sds) ** 2))

    sd = Prior("HalfNormal", sigma=Prior("Gamma", alpha=4, beta=2))
    model = lm.Model("y ~ 1 + (1|f)", data, priors={"1|f": Prior("Normal", mu=0, sigma=sd)})
    idata = model.fit(draws=50, progressbar=False, compute_convergence_checks=False, discard_tuned_samples=False)
    assert idata["posterior"]["1|f_sigma_sigma"].dims[2:] == model.backend.model.named_vars_to_dims.get(
        "1|f_sigma_sigma", ()
    )
    model.save(tmp_path / "fit", idata)
    assert lm.load(tmp_path / "fit")[1]["posterior"]["1|f_sigma_sigma"].equals(idata["posterior"]["1|f_sigma_sigma"])


@pytest.mark.parametrize(
    "priors",
    [
        {"X": Prior("AsymmetricLaplace", mu=0, b=0.5, kappa=1)},
        {"latent(X, gr=id)": Prior("Moyal", mu=0, sigma=3)},
        {"X_1|id_sigma": Prior("TruncatedNormal", mu=0, sigma=1, lower=0)},
    ],
    ids=lambda priors: next(iter(priors)),
)
def test_a_barely_identified_latent_mean_converges_beside_an_unusual_prior(priors):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(50), 2)
    mean, trait, own = rng.normal(0, [[0.45], [1], [0.5]], (3, 50))[:, group]
    exposure = rng.normal(mean, 0.9)
    data = pd.DataFrame({"id": group, "X": exposure, "Z": trait, "Y": rng.normal(exposure + mean - trait + own)})
    model = lm.Model("Y ~ X + Z + latent(X, gr=id) + (1|id)", data, priors=priors)
    idata = model.fit(random_seed=1, progressbar=False)
    assert summary.convergence_problems(model.read(idata)) == []
    assert idata["sample_stats"]["n_steps"].mean() < 16
