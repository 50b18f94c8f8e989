"""The density in the sampler's coordinates, and what the sampler does with it."""

import _thread
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import arviz as az
import joblib
import llvmlite.binding
import matplotlib
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import latentmundlak as lm
from latentmundlak.compat.adapter import THROUGH_NUMPY
from latentmundlak.results import summary, tree
from latentmundlak.sampling import interruption
from latentmundlak.sampling.coordinates import unmixed
from latentmundlak.sampling.start import prepared_target
from tests.helpers import evaluate, grouped_data

FORMULA = "Y ~ X + Z + latent(X, gr=id) + (1|id)"


@pytest.fixture(scope="module")
def siblings():
    return lm.load_data("siblings_gaussian")


@pytest.mark.parametrize(
    ("formula", "family", "priors"),
    [
        ("b ~ x + z + latent(x, gr=g) + (1|g)", "bernoulli", None),
        ("o ~ w + (1|g)", "cumulative", None),
        ("censored(y, status) ~ x + (1|g)", "gaussian", None),
        ("constrained(y, lb=-20) ~ x", "gaussian", None),
        ("k ~ x + (1|g)", "negativebinomial", None),
        ("y ~ x + z + (1|g) + (1|f)", "gaussian", None),
        ("y ~ mi(d_gaps) + (1|g)", "gaussian", None),
        (
            "y ~ x + z + w",
            "gaussian",
            [lm.set_prior("normal(0, 1)", coef="x", lb=-1, ub=2), lm.set_prior("", coef="z", ub=3)],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The intercept is omitted")
def test_the_gradient_is_that_of_the_log_density(formula, family, priors):
    data = grouped_data(np.resize([1, 2, 3], 90)).assign(status=np.resize(["none", "left", "none", "right"], 180))
    model = lm.Model(formula, data, family, priors)
    target = prepared_target(model.plan(True))
    point, step = np.random.default_rng(0).normal(size=target.size), 1e-5
    differences = [
        (target(point + step * e)[0] - target(point - step * e)[0]) / (2 * step) for e in np.eye(target.size)
    ]
    np.testing.assert_allclose(target(point)[1], differences, atol=1e-5)


def assert_is_the_posterior(model, target):
    """Up to a constant: the likelihood, PyMC's priors, and the Jacobian by finite differences."""

    def by_hand(point):
        vector, steps = target.parameters(point), 1e-5 * np.eye(len(point))
        jacobian = [(target.parameters(point + step) - target.parameters(point - step)) / 2e-5 for step in steps]
        likelihood = evaluate([model.plan(True).density.total()], vector[:, None])[0][0]
        priors = (
            pm.logp(getattr(pm, p.prior.name).dist(**p.prior.args), vector[p.positions]).sum()
            for p in model.table.parameters
            if p.prior.name != "Constant"
        )
        volume = np.linalg.slogdet(np.array(jacobian)[:, target.positions])[1]
        return likelihood + sum(priors).eval(mode=THROUGH_NUMPY) + volume

    points = np.random.default_rng(0).normal(size=(3, target.size))
    assert np.ptp([target(point)[0] - by_hand(point) for point in points]) < 1e-5


def test_the_compiled_density_is_the_likelihood_times_the_priors_times_the_jacobian(siblings):
    scales = ["1|id_sigma", "sigma", "X_1|id_sigma"]
    priors = dict.fromkeys(scales, "gamma(2, 1)") | {"X_sigma": "uniform(0.5, 2)"}
    priors |= dict.fromkeys(["Intercept", "X", "Z", "latent(X, gr=id)", "X_Intercept", "X_Z"], "normal(1, 2)")
    model = lm.Model(FORMULA, siblings, priors=priors)
    target = prepared_target(model.plan(True))

    def by_hand(point):
        vector, step = target.parameters(point), 1e-5
        jacobian = [
            (target.parameters(point + step * e) - target.parameters(point - step * e)) / (2 * step) for e in np.eye(10)
        ]
        values = {p.name: vector[p.positions] for p in model.table.parameters if p.name != "X_sigma"}
        prior = sum(
            (stats.gamma(2) if name in scales else stats.norm(1, 2)).logpdf(value) for name, value in values.items()
        )
        return (
            evaluate([model.plan(True).density.total()], vector[:, None])[0][0] + prior + np.linalg.slogdet(jacobian)[1]
        )

    differences = [target(point)[0] - by_hand(point) for point in np.random.default_rng(0).normal(size=(4, 10))]
    assert np.ptp(differences) < 1e-6


@pytest.mark.parametrize(
    ("formula", "per_sd"),
    [
        ("y ~ within(x, gr=g, latent=True) + latent(x, gr=g) + z + f + (1|g)", 1),
        ("y ~ x + w + z * latent(x, gr=g) + latent(v, gr=g) + (1|g)", 3),
        ("y ~ z + me(m, ms, gr=g) + (1|g)", 1),
        ("y ~ z + me(x, s)", 1),
        ("y ~ x + latent(x, gr=g, scale='sd') + (1|g)", 0),
    ],
)
def test_the_sampled_density_is_the_posterior_times_the_jacobian_of_the_couplings(formula, per_sd):
    model = lm.Model(formula, grouped_data(np.resize([1, 2, 3], 30)))
    target = prepared_target(model.plan(True))
    assert sum(len(shear.per_sd) for shear in target.coordinates.couplings) == per_sd
    assert_is_the_posterior(model, target)


@pytest.mark.parametrize("name", ["Z", "scale(Z)", "I(2 * Z + 1)"])
def test_the_reduced_form_is_found_whatever_a_column_is_called(siblings, name):
    """The coefficient of Z, plus the latent mean's effect times its own slope on Z, is what the sampler moves."""
    formula = lm.bf(f"Y ~ X + {name} + latent(X, gr=id) + (1|id)") + lm.bf("X ~ Z + (1|id)")
    model = lm.Model(formula, siblings)
    target, place = prepared_target(model.plan(True)), {p.name: p.positions.item() for p in model.table.parameters}
    target.use(replace(target.coordinates, mix=unmixed(target.free)))
    length = {"Z": 1, "scale(Z)": 1 / siblings["Z"].std(ddof=0)}.get(name, 2)
    vectors = [target.parameters(step * np.eye(target.free)[place["latent(X, gr=id)"]]) for step in (0, 5)]
    reduced = [length * v[place[name]] + v[place["latent(X, gr=id)"]] * v[place["X_Z"]] for v in vectors]
    assert abs(vectors[1][place[name]] - vectors[0][place[name]]) > 1e-3
    assert reduced[0] == pytest.approx(reduced[1], rel=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_a_barely_identified_latent_mean_converges(seed):
    rng, group = np.random.default_rng(seed), np.repeat(np.arange(50), 2)
    mean, trait, own = rng.normal(0, [[0.45], [1], [0.5]], (3, 50))[:, group]
    exposure = rng.normal(mean, 0.9)
    data = pd.DataFrame({"id": group, "X": exposure, "Z": trait, "Y": rng.normal(exposure + mean - trait + own)})
    model = lm.Model(FORMULA, data)
    assert summary.convergence_problems(model.read(model.fit(random_seed=seed, progressbar=False))) == []


def test_crossed_effects_match_the_posterior_on_a_grid_of_their_sd():
    rng, data = np.random.default_rng(0), grouped_data(np.resize([1, 2, 3], 90))
    data["f"] = rng.integers(12, size=len(data))
    data["y"] += rng.normal(0, 0.7, 12)[data["f"]]
    priors = dict.fromkeys(("Intercept", "x", "z"), "normal(0, 5)") | {"1|f_sigma": "exponential(1)"}
    priors |= {"sigma": "constant(1)", "1|g_sigma": "constant(1)"}
    model = lm.Model("y ~ x + z + (1|g) + (1|f)", data, priors=priors, center_predictors=False)
    posterior = model.fit(random_seed=1, progressbar=False)["posterior"]

    items, groups = (pd.get_dummies(data[name]).to_numpy(float) for name in ("f", "g"))
    fixed, sds = data[["x", "z"]].assign(one=1).to_numpy(), np.linspace(0.005, 3, 150)
    covariances = [np.eye(len(data)) + groups @ groups.T + 25 * fixed @ fixed.T + s**2 * items @ items.T for s in sds]
    weights = special.softmax([stats.multivariate_normal(cov=c).logpdf(data["y"]) for c in covariances] - sds)
    effects = [s**2 * items.T @ np.linalg.solve(c, data["y"]) for s, c in zip(sds, covariances, strict=True)]
    for name, expected in (("1|f_sigma", weights @ sds), ("1|f", weights @ effects)):
        draws = posterior[name].to_dataset()
        assert (az.ess(draws)[name] > 1500).all()
        assert (np.abs(draws[name].mean(("chain", "draw")) - expected) < 4 * az.mcse(draws)[name]).all()


def test_a_factor_with_hundreds_of_levels_matches_least_squares():
    """Its reference level makes one direction far wider than the others."""
    rng, level = np.random.default_rng(0), np.repeat(np.arange(320), 8)
    data = pd.DataFrame({"f": pd.Categorical(level), "x": rng.normal(size=len(level))})
    data["y"] = rng.normal(data["x"] + rng.normal(size=320)[level])
    model = lm.Model("y ~ x + f", data, priors={"f": "normal(0, 1000)", "sigma": "constant(1)"})
    idata = model.fit(random_seed=1, progressbar=False)
    columns = np.column_stack([np.ones(len(level)), data["x"], np.eye(320)[level, 1:]])
    covariance = np.linalg.inv(columns.T @ columns)
    means, sds = (covariance @ columns.T @ data["y"])[2:], np.sqrt(np.diag(covariance))[2:]
    draws = idata["posterior"]["f"]
    assert np.abs((draws.mean(("chain", "draw")) - means) / sds).max() < 0.1
    np.testing.assert_allclose(draws.std(("chain", "draw")), sds, rtol=0.1)
    assert idata["sample_stats"]["n_steps"].mean() < 32


@pytest.mark.parametrize(
    "nuts",
    [
        *({"sampler": "mclmc"}, {"microcanonical_trajectory": True}, {"blocking": False}, {"return_raw_trace": False}),
        *({"store_divergences": True}, {"store_gradient": True}, {"save_warmup": False}, {"zarr_store": None}),
        *({"draws": 5}, {"num_tune": 5}, {"seed": 1}, {"cores": 1}, {"maxdepth": 0}),
        *({"max_depth": 5}, {"adaptation": "dense"}, {"adaptation": "flow"}, {"max_energy_error": "much"}),
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(siblings, nuts):
    with pytest.raises(lm.ModelError, match=next(iter(nuts))):
        lm.Model(FORMULA, siblings).fit(nuts=nuts, progressbar=False)


@pytest.mark.parametrize("nuts", [{"adaptation": "low_rank"}, {"sampler": "nuts", "max_treedepth": 2}], ids=str)
def test_other_settings_reach_nutpie(siblings, nuts):
    model = lm.Model(FORMULA, siblings)
    usual, changed = (model.fit(nuts=own, random_seed=1, progressbar=False)["posterior"]["X"] for own in ({}, nuts))
    assert not changed.equals(usual)
    assert abs(changed.mean() - usual.mean()) < 0.15 * usual.std()


@pytest.mark.parametrize(("allowed", "cores", "expected"), [(1, None, 1), (1, 3, 1), (64, None, 4), (64, 3, 3)])
@pytest.mark.parametrize(("library", "method"), [(nutpie, "nutpie"), (pm, "pymc")])
def test_the_samplers_keep_to_a_containers_cores(siblings, monkeypatch, library, method, allowed, cores, expected):
    def sample(*_, cores, **__):
        raise InterruptedError(cores)

    monkeypatch.setattr(joblib, "cpu_count", lambda: allowed)
    monkeypatch.setattr(library, "sample", sample)
    with pytest.raises(InterruptedError, match=str(expected)):
        lm.Model(FORMULA, siblings).fit(inference_method=method, cores=cores, progressbar=False)


def test_without_a_home_folder_a_fit_works_or_names_the_remedy(tmp_path):
    script = """
import latentmundlak as lm, pytest
model = lm.Model("Y ~ X + (1|id)", lm.load_data("siblings_gaussian"), "t")
idata = model.fit(draws=100, progressbar=False)
model.predict(idata, kind="response")
model.compute_log_likelihood(idata)
with pytest.raises(lm.ModelError, match="base_compiledir"):
    model.fit(inference_method="pymc")
"""
    (tmp_path / "file").touch()
    variables = {key: value for key, value in os.environ.items() if key != "PYTENSOR_FLAGS"}
    variables |= {"HOME": str(tmp_path / "file"), "MPLCONFIGDIR": matplotlib.get_cachedir()}
    subprocess.run([sys.executable, "-c", script], env=variables, check=True)


def test_a_new_structure_compiles_nothing(siblings, monkeypatch):
    lm.Model(FORMULA, siblings).fit(progressbar=False)
    monkeypatch.setattr(llvmlite.binding, "parse_assembly", lambda *_: pytest.fail("Something was compiled."))
    data, priors = grouped_data(np.resize([1, 2, 3], 90)), {"x": "student_t(3, 0, 2)"}
    model = lm.Model("k ~ x + latent(x, gr=g) + (1|g)", data, "negativebinomial", priors)
    assert model.fit(progressbar=False)["posterior"].attrs["inference_library"] == "nutpie"


def test_one_seed_gives_the_same_draws_on_any_number_of_cores(siblings):
    first, second, third = (
        lm.Model(FORMULA, siblings).fit(random_seed=seed, cores=cores, progressbar=False)["posterior"]
        for seed, cores in ((3, 1), (3, 2), (4, 2))
    )
    xr.testing.assert_equal(first, second)
    assert not first["1|id"].equals(third["1|id"])


def test_a_fit_leaves_no_code_on_disk_and_always_has_double_precision(tmp_path):
    """Single precision would make sigma zero for an outcome this far from zero."""
    script = (
        "import latentmundlak as lm; data = lm.load_data('siblings_gaussian').eval('Y = Y + 1e8');"
        "idata = lm.Model('Y ~ X', data, 't').fit(random_seed=1, progressbar=False);"
        "print(idata['posterior']['sigma'].mean().item())"
    )

    def in_new_process(precision):
        variables = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path},floatX={precision}"}
        return float(subprocess.check_output([sys.executable, "-c", script], env=variables))

    data = lm.load_data("siblings_gaussian")
    near, far = (
        lm.Model("Y ~ X", frame, "t").fit(random_seed=1, progressbar=False)["posterior"]["sigma"].mean().item()
        for frame in (data, data.eval("Y = Y + 1e8"))
    )
    assert in_new_process("float32") == pytest.approx(near, rel=0.01)
    assert in_new_process("float64") == far
    assert not [path for path in tmp_path.rglob("*") if path.suffix in (".nbc", ".nbi", ".so")]


def test_sampled_values_too_large_to_store_are_the_same_on_request(monkeypatch, tmp_path):
    model = lm.Model(FORMULA, lm.load_data("siblings_bernoulli"), "bernoulli")
    options = {"draws": 50, "tune": 100, "random_seed": 1, "progressbar": False, "compute_convergence_checks": False}
    stored = model.fit(**options)["posterior"]
    monkeypatch.setattr(tree, "MOST_STORED", 10)
    model.save(tmp_path / "fit", model.fit(**options))
    model, deferred = lm.load(tmp_path / "fit")
    assert "1|id" not in deferred["posterior"]
    for name in ("1|id", "X_latent|id"):
        found = model.draws(deferred.sel(chain=[1, 3]), name)
        xr.testing.assert_allclose(found, stored[name].sel(chain=[1, 3]), atol=1e-6)  # kept in single precision


def test_a_short_run_warns_with_advice(siblings):
    with pytest.warns(lm.ConvergenceWarning, match=r"has not converged.*draws=4000"):
        lm.Model(FORMULA, siblings).fit(draws=20, tune=5, random_seed=1, progressbar=False)


@pytest.fixture
def interruptible():
    """A process that was started in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_an_interrupted_fit_raises_and_leaves_the_model_usable(siblings, interruptible):
    model = lm.Model(FORMULA, siblings)
    before = model.fit(random_seed=1, progressbar=False)["posterior"]
    timer = threading.Timer(1, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(draws=10, tune=2_000_000, progressbar=False)
    timer.join()
    xr.testing.assert_equal(model.fit(random_seed=1, progressbar=False)["posterior"], before)


def _press(*_, **__):
    signal.raise_signal(signal.SIGINT)


def _stop_at(count):
    def callback(trace, draw):
        if draw.draw_idx == count:
            raise KeyboardInterrupt

    return callback


@pytest.mark.parametrize("way", ["nutpie", "pymc, warming up", "pymc, in the second chain", "callback"])
def test_an_interrupted_fit_through_pymc_raises_and_saves_nothing(way, interruptible, tmp_path, monkeypatch):
    model = lm.Model("surv ~ 1", lm.load_data("reedfrogs"), potentials=[("Intercept", lambda x: -(x**2) / 1e4)])
    options = {"inference_method": "pymc", "draws": 30, "tune": 30, "chains": 2, "cores": 1}

    def pressing_at(owner, name, call):
        original, calls = getattr(owner, name), itertools.count()
        monkeypatch.setattr(owner, name, lambda *a, **k: (next(calls) == call and _press()) or original(*a, **k))

    if way == "nutpie":
        options, original = {"draws": 300_000, "tune": 10, "cores": 1}, nutpie.sample
        timer = threading.Timer(0.2, _thread.interrupt_main)
        monkeypatch.setattr(nutpie, "sample", lambda *a, **k: timer.start() or original(*a, **k))
    elif way == "callback":
        options["callback"] = _stop_at(45)
    else:
        pressing_at(pm.NUTS, "astep", 10 if "warming" in way else 100)
    with pytest.raises(KeyboardInterrupt):
        model.fit(**options, progressbar=False, file=tmp_path / "fit")
    assert not [path for path in tmp_path.iterdir() if path.stat().st_size]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_interrupt_that_a_library_swallows_is_raised_again(interruptible):
    with pytest.raises(KeyboardInterrupt), interruption.interruptible(), contextlib.suppress(KeyboardInterrupt):
        _press()


def test_draws_that_cannot_fit_in_memory_are_refused(siblings):
    with pytest.raises(lm.ModelError, match=r"GB of memory.*fewer draws"):
        lm.Model(FORMULA, siblings).fit(draws=10**11)
