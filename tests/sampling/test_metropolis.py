"""The sampler for nearly normal posteriors: its draws, its checks and its fall-back."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import latentmundlak as lm
from latentmundlak.results import tree
from latentmundlak.sampling import metropolis, proposal, ridges, rules
from tests.sampling.test_explanation import explained

QUIET = {"random_seed": 1, "progressbar": False, "compute_convergence_checks": False}
GAPS = lm.bf("b ~ mi(gaps) + (1|g)") + lm.bf("gaps | mi() ~ 1")
LATENT = "b ~ x + latent(x, gr=g) + (1|g)"


@pytest.fixture(autouse=True)
def small_models_too(monkeypatch):
    monkeypatch.setattr(metropolis, "LEAST_WORK", 0)


def families(groups=300, size=5, sd=1.0):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(groups), 1 + rng.poisson(size - 1, groups))
    mean, own = rng.normal(size=(2, groups))[:, g]
    x, item = rng.normal(mean), rng.integers(60, size=len(g))
    eta = -0.5 + 0.5 * x + 0.5 * mean + sd * own + rng.normal(size=60)[item]
    return pd.DataFrame({
        "g": g, "school": g // 6, "item": item, "x": x, "gaps": np.where(rng.random(len(g)) < 0.1, np.nan, x),
        "b": rng.binomial(1, special.expit(eta)), "y": rng.normal(eta),
    })  # fmt: skip


def assert_moments(draws, mean, sd, effective=1500):
    assert abs(draws.mean() - mean) < 4 * sd / np.sqrt(effective)
    assert abs(draws.std() / sd - 1) < 4 / np.sqrt(2 * effective)


@pytest.mark.parametrize(("is_null", "is_corrected"), [(False, False), (False, True), (True, False)])
def test_the_posterior_is_that_of_a_grid_over_the_parameters_and_each_group(is_null, is_corrected, monkeypatch):
    """Without differences between the groups, the posterior of their sd leans against zero."""
    monkeypatch.setattr(rules, "_LEAST_CORRECTED", 0 if is_corrected else np.inf)
    data = families()
    data["b"] = np.random.default_rng(1).permutation(data["b"]) if is_null else data["b"]
    priors = {"Intercept": "normal(0, 2)", "1|g_sigma": "exponential(1)"}
    posterior = lm.Model("b ~ 1 + (1|g)", data, "bernoulli", priors=priors).fit(**QUIET).posterior
    counts, z = data.groupby("g")["b"].agg(["sum", "size"]), np.linspace(-6, 6, 81)
    intercept, sd = np.meshgrid(np.linspace(-1.2, 0.4, 41), np.arange(0.0125, 2.4, 0.025))
    chances = special.expit(intercept[..., None] + sd[..., None] * z)
    joints = {kind: stats.binom.pmf(*kind, chances) * stats.norm.pdf(z) for kind in set(map(tuple, counts.to_numpy()))}
    logs = sum(np.log(joints[tuple(kind)].sum(axis=-1)) for kind in counts.to_numpy()) - intercept**2 / 8 - sd
    masses, first = special.softmax(logs), joints[tuple(counts.iloc[0])]
    effect = masses[..., None] * first / first.sum(axis=-1, keepdims=True), sd[..., None] * z
    found = posterior["Intercept"], posterior["1|g_sigma"], posterior["1|g"][..., 0]
    assert posterior.attrs["sampler"] == metropolis.NAME and posterior.attrs["quadrature_error"] < rules.MOST_ERROR
    for draws, (weights, values) in zip(found, [(masses, intercept), (masses, sd), effect], strict=True):
        mean = (weights * values).sum()
        assert_moments(draws.to_numpy(), mean, np.sqrt((weights * (values - mean) ** 2).sum()))


def test_crossed_effects_agree_with_nuts():
    model = lm.Model("y ~ x + latent(x, gr=g) + (1|g) + (1|item)", families())
    found, expected = model.fit(**QUIET).posterior, model.fit(2000, tune=300, **QUIET).posterior
    assert (found.attrs["sampler"], expected.attrs["sampler"]) == (metropolis.NAME, "NUTS")
    assert set(found) == set(expected)
    for name in found:
        own, reference = (
            draws[name].to_numpy().reshape(draws.sizes["draw"] * 4, -1)[:, 0] for draws in (found, expected)
        )
        assert_moments(own, reference.mean(), reference.std(), effective=1000)


def test_a_proposal_has_the_density_that_it_reports():
    """Its weights give the known moments of a skewed funnel: a gamma's logarithm, and a normal of that precision."""

    def gradients(points):
        line, other = points[0] / 5, points[1]
        precision = np.exp(line)
        rate = 1 + other**2 / 50
        return np.array([(25.5 - 25 * precision * rate) / 5, -precision * other, 25.5 * line - 25 * precision * rate])

    found = proposal.fitted(proposal.Proposal.normal(np.ones(2), np.eye(2), 2), gradients)
    points, logs = proposal.with_axes(found, lambda at: gradients(at)[-1]).draw(np.random.default_rng(0), 100_000)
    weights = special.softmax(gradients(points)[-1] - logs)
    assert weights @ weights < 1.03 / len(weights)
    assert weights @ np.exp(points[0] / 5) == pytest.approx(1, abs=0.003)
    assert weights @ points[1] ** 2 == pytest.approx(25 / 24, abs=0.02)


def test_the_chains_follow_the_target_and_not_the_proposal():
    generator = np.random.default_rng(0)
    points = generator.normal(0.5, 1.5, metropolis._PILOT + 60_000)
    weights = stats.norm.logpdf(points) - stats.norm.logpdf(points, 0.5, 1.5)
    states, rates = metropolis._chains(weights, 4, 3, generator)
    assert states.shape == rates.shape == (4, 5000)
    assert_moments(points[states], 0, 1, effective=12_000)


@pytest.mark.parametrize(
    ("module", "limits", "reason"),
    [
        (metropolis, {"MOST_PARETO_K": -9, "_EVEN": 0}, "Pareto k"),
        (proposal, {"LEAST_FALL": 1e9}, "long tail"),
        (metropolis, {"_GOOD_MIXING": 0, "_WORST_MIXING": 0}, "too few proposals"),
        (metropolis, {"MOST_ERROR": -1}, "integrals change"),
        (rules, {"_AGREEMENT": 0}, "too many nodes"),
    ],
)
def test_a_failed_check_gives_the_draws_of_nuts(module, limits, reason, monkeypatch):
    model = lm.Model(LATENT, families(), "bernoulli")
    expected = model.fit(200, tune=200, chains=1, target_accept=0.85, **QUIET).posterior
    monkeypatch.setattr(metropolis, "_budget", lambda *_: 1e12)
    monkeypatch.setattr("latentmundlak.sampling.nuts._improved", lambda run, *_: run)
    for name, value in limits.items():
        monkeypatch.setattr(module, name, value)
    found = model.fit(200, chains=1, **QUIET).posterior
    assert found.attrs["sampler"] == "NUTS" and reason in found.attrs["why_nuts"]
    np.testing.assert_array_equal(found["x"], expected["x"])


def test_the_funnel_of_a_few_groups_is_left_to_nuts():
    attrs = lm.Model("b ~ x + (1|g)", families(5, 20), "bernoulli").fit(100, **QUIET).posterior.attrs
    assert attrs["sampler"] == "NUTS" and "small" not in attrs["why_nuts"]


def test_a_ridge_is_followed_and_its_neglect_is_noticed():
    """The second entry lies around a curve in the first, which is flat at the centre and then turns sharply."""

    def gradients(points):
        first, curve = points[0], np.maximum(-points[0] - 1.5, 0)
        gap = points[1] - 4 * curve**2
        return np.array([-first - 8 * gap * curve, -gap, -0.5 * (first**2 + gap**2)])

    normal, frame = proposal.Proposal.normal(np.zeros(2), np.eye(2), 2), ridges.straightened(np.eye(2), 2, gradients, 1)
    with pytest.raises(proposal.NotNormal, match="tail"):
        ridges.check_tails(normal, gradients, np.eye(1, 2))
    ridges.check_tails(normal, frame.pulled(gradients), np.eye(1, 2))
    np.testing.assert_allclose(frame(np.array([[-4.5, 2.8], [0, 0]])), [[-4.5, 2.8], [36, 0]], atol=0.01)


def test_one_seed_gives_the_same_draws_on_any_number_of_cores():
    model = lm.Model(LATENT, families(), "bernoulli")
    assert "integrated by quadrature" in set(explained(model)["treatment"])
    first, second = (model.fit(500, cores=cores, **QUIET) for cores in (1, 2))
    assert first.posterior.attrs["sampler"] == metropolis.NAME
    assert dict(first.sample_stats.sizes) == {"chain": 4, "draw": 500}
    for name in ("x", "1|g", "x_latent|g"):
        np.testing.assert_array_equal(first.posterior[name], second.posterior[name])


@pytest.mark.parametrize(
    ("formula", "name", "most_stored"),
    [
        (LATENT, "x_latent|g", 10_000),
        ("b ~ x + (1|g) + (1|item)", "1|g", 200_000),
        (GAPS, "gaps_latent", 10_000),
        (GAPS, "gaps_latent", 700_000),
    ],
)
def test_values_on_request_have_the_posterior_of_stored_ones(formula, name, most_stored, monkeypatch, tmp_path):
    monkeypatch.setattr(metropolis, "_budget", lambda *_: 1e12)
    data = families()
    model, index = lm.Model(formula, data, "bernoulli"), np.flatnonzero(data["gaps"].isna())[:12]
    stored = model.fit(500, **QUIET)
    monkeypatch.setattr(tree, "MOST_STORED", most_stored)
    idata = model.fit(500, **QUIET)
    assert idata.posterior.attrs["sampler"] == metropolis.NAME, idata.posterior.attrs["why_nuts"]
    assert name not in idata.posterior and name not in idata.latent_state and "lattice" in idata.latent_state.attrs
    found, expected = (model.draws(own, name, groups=index) for own in (idata, stored))
    for place in range(len(index)):
        assert_moments(found[..., place], expected[..., place].mean(), expected[..., place].std(), effective=700)
    model.save(tmp_path / "fit", idata)
    loaded, again = lm.load(tmp_path / "fit")
    some = loaded.draws(again.sel(draw=slice(3, None, 7)), name, groups=index[2:4])
    np.testing.assert_allclose(some, found[:, 3::7, 2:4], rtol=1e-5, atol=1e-6)
