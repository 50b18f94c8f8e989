"""Saving, loading and cached fits."""

import datetime
import io
import json
import os
import pickle
import subprocess
import sys
import types
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy.special import expit

import latentmundlak as lm
from latentmundlak.calls import fitting
from latentmundlak.results import tree
from latentmundlak.storage import archive
from latentmundlak.storage.values import Decoder, Encoder

pytestmark = pytest.mark.filterwarnings("ignore::latentmundlak.ConvergenceWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMULA = "y ~ x + z + latent(x, gr=g) + (1|g)"
QUICK = {"draws": 30, "tune": 100, "chains": 2, "random_seed": 1, "progressbar": False}
ANY_FIT = xr.DataTree.from_dict({"posterior": xr.Dataset({"x": (("chain", "draw"), [[1.0]])})})
KNOTS = [-0.5, 0.5]


def rows():
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(12), 4)
    x = rng.normal(size=12)[g] + rng.normal(size=48)
    data = pd.DataFrame({"g": g, "x": x, "z": rng.normal(size=48), "y": x + rng.normal(size=48), "se": 0.3})
    return data.assign(
        b=(data.y > 0).astype(int),
        o=pd.cut(data.y, [-9, -0.5, 0.5, 9], labels=["low", "mid", "high"]),
        f=np.resize(["u", "v", "w"], 48),
        gappy=data.z.mask(data.index % 9 == 0),
        secret="private text",
    )


def cubed(values):
    return values**3


def own_normal(name, mu, sigma, **kwargs):
    return pm.Normal(name, mu, sigma, **kwargs)


def log_density(model):
    model.build()
    graph, rng = model.backend.model, np.random.default_rng(0)
    shapes = graph.eval_rv_shapes()
    point = {v.name: rng.uniform(0.1, 0.6, shapes[v.name]) for v in graph.value_vars}
    return float(graph.compile_logp(mode="FAST_COMPILE")(point))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.lmfit"


@pytest.fixture(scope="module")
def fitted():
    model = lm.Model(FORMULA, rows())
    return model, model.fit(**QUICK)


def members(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def rewrite(path, contents):
    with zipfile.ZipFile(path, "w") as file:
        for name, content in contents.items():
            file.writestr(name, content)


def alter(path, old, new):
    contents = members(path)
    assert old.encode() in contents[archive.MANIFEST]
    rewrite(path, contents | {archive.MANIFEST: contents[archive.MANIFEST].replace(old.encode(), new.encode())})


# Round trips

HYPER = lm.Prior("Normal", mu=0, sigma=lm.Prior("Gamma", alpha=2, beta=3), noncentered=False)
ORDERED = lm.Prior("Normal", mu=[-1.0, 1.0], sigma=2, transform=pm.distributions.transforms.ordered)
LAPLACE = lm.Family("mine", lm.Likelihood("Laplace"), {"mu": "identity", "b": "log"})
LAPLACE.set_default_priors({"b": lm.Prior("HalfNormal", sigma=3)})
MODELS = {
    "priors by name": (FORMULA, {"priors": {"x": "student_t(3, 0, 1)", "1|g": HYPER, "z": 0.5}}),
    "priors by address": (FORMULA, {"priors": [lm.set_prior("normal(0, 2)", lb=0), lm.set_prior("gamma(2, 1)", "sd")]}),
    "array prior": ("y ~ f", {"priors": {"f": lm.Prior("Normal", mu=np.array([1, 2]), sigma=3)}, "auto_scale": False}),
    "ordered transform": ("o ~ 0 + x", {"family": "cumulative", "priors": {"threshold": ORDERED}}),
    "link": ("b ~ x", {"family": "bernoulli", "link": "probit", "center_predictors": False}),
    "family of data": ("y ~ x", {"family": LAPLACE}),
    "distributional": (lm.Formula("y ~ x + (1|g)", "sigma ~ z"), {"noncentered": {"mu": False}}),
    "categorical and dropna": ("y ~ g + gappy", {"categorical": ["g", "secret"], "dropna": True}),
    "knots": ("y ~ bs(x, knots=KNOTS) + np.exp(z) + expit(z) + C(f, Sum)", {"extra_namespace": {"expit": expit}}),
    "non-linear": (lm.bf("y ~ a * exp(x)", "a ~ 1 + (1|g)", nl=True), {"priors": {"a_Intercept": "normal(1, 1)"}}),
    "responses": (lm.bf("b ~ mi(gappy)", family="bernoulli") + lm.bf("gappy | mi() ~ x"), {}),
    "settings": (lm.bf("y ~ me(x, se) + me(z, 0.2)") + lm.set_mecor(False), {}),
    "correlations": ("y ~ x + (1 + x|p|g)", {"priors": lm.set_prior("lkj(3)", "cor")}),
}


@pytest.mark.parametrize(("formula", "options"), MODELS.values(), ids=MODELS)
def test_a_loaded_model_has_the_same_density(path, formula, options):
    model = lm.Model(formula, rows(), **options)
    model.save(path, ANY_FIT)
    lm.load(path)[0].save(path, ANY_FIT)
    loaded = lm.load(path)[0]
    assert str(loaded) == str(model)
    assert log_density(loaded) == pytest.approx(log_density(model), rel=1e-12)


def test_later_priors_and_aliases_are_kept(path):
    model = lm.Model("y ~ x + (1|g)", rows(), priors={"x": "normal(1, 2)"})
    model.set_priors(priors=[lm.set_prior("exponential(3)", "sigma")], group_specific=HYPER)
    model.set_alias({"x": "slope/x", "y": "outcome"})
    model.save(path, ANY_FIT)
    loaded = pickle.loads(pickle.dumps(lm.load(path)[0]))
    assert log_density(loaded) == pytest.approx(log_density(model), rel=1e-12)
    assert loaded.backend.model.named_vars.keys() == model.backend.model.named_vars.keys()


DAYS = pd.to_datetime(["2020-01-02", "2021-03-04", None])
COLUMNS = [
    *(pd.Series([1, 0, 2], dtype=dtype) for dtype in ("int8", "uint64", "float32", "bool", "Sparse[int]")),
    *(pd.Series([1, None, 0], dtype=dtype) for dtype in ("Int16", "Float32", "boolean", "int32[pyarrow]", "category")),
    *(pd.Series(["é/\0", None, ""], dtype=t) for t in ("str", "string[python]", object, pd.ArrowDtype(pa.string()))),
    pd.Series(pd.Categorical(["b", None, "a"], ["z", "b", "a"], ordered=True)),
    pd.Series(pd.cut([0.5, 1.5, 2.5], [0, 1, 3])),
    *map(pd.Series, (DAYS, DAYS.as_unit("s").tz_localize("Europe/Oslo"), DAYS.to_period("M"), DAYS - DAYS[0])),
    pd.Series([datetime.date(2020, 1, 2), Decimal("1.10"), (1, "a")]),
    pd.Series([1, "1", DAYS[0]]),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.dtype))
def test_columns_and_indexes_keep_their_types(column):
    frames = [column.to_frame("a b").set_axis([7, 7, 1]), pd.DataFrame({"v": [1, 2, 3]}, pd.Index(column, name="i"))]
    encoder = Encoder()
    text = json.dumps(encoder.encode(frames), allow_nan=False)
    for found, expected in zip(Decoder(encoder.arrays.__getitem__).decode(json.loads(text)), frames, strict=True):
        pd.testing.assert_frame_equal(found, expected, check_exact=True, check_index_type=True)


def test_only_the_columns_that_the_model_reads_are_saved(path):
    data = rows().set_index([np.resize(["p", "q"], 48), pd.date_range("2020", periods=48)])
    lm.Model("y ~ gappy + o", data, dropna=True).save(path, ANY_FIT)
    pd.testing.assert_frame_equal(lm.load(path)[0].recipe.data, data[["y", "gappy", "o"]], check_like=True)
    assert not any(word in content for content in members(path).values() for word in (b"secret", b"private"))


def test_any_names_and_labels_in_a_fit_are_kept(path):
    variables = {' 1|a:b, "é" ': (("chain", "d, (e)"), np.float32([[1, np.nan]]), {"unit": "m"})}
    group = xr.Dataset(variables, {"d, (e)": ["../x", ""], "when": DAYS}, {"n": np.int8(1), "more": {"a": [None]}})
    stacked = xr.Dataset({"v": (("a", "b"), np.eye(2))}, {"a": ["p", "q"]}).stack(both=("a", "b"))
    idata = xr.DataTree(xr.Dataset(attrs={"top": 1.5}), {"posterior": xr.DataTree(group), "s": xr.DataTree(stacked)})
    lm.Model("y ~ x", rows()).save(path, idata)
    xr.testing.assert_identical(lm.load(path)[1], idata)


def test_another_process_predicts_the_same_draws(fitted, path, tmp_path):
    model, idata = fitted
    model.save(path, idata)
    script = """if True:
        import sys, numpy, latentmundlak
        model, idata = latentmundlak.load(sys.argv[1])
        model.predict(idata, data=model.data.assign(g=model.data.g + 6), random_seed=3)
        numpy.save(sys.argv[2], idata.posterior["mu"])
    """
    subprocess.run([sys.executable, "-c", script, path, tmp_path / "mu.npy"], check=True)
    expected = model.predict(idata, data=rows().assign(g=rows().g + 6), random_seed=3, inplace=False)
    np.testing.assert_array_equal(np.load(tmp_path / "mu.npy"), expected.posterior["mu"])


def test_values_made_on_request_survive(fitted, path, monkeypatch):
    model, stored = fitted
    monkeypatch.setattr(tree, "MOST_STORED", 10)
    model.save(path, model.fit(**QUICK))
    loaded, idata = lm.load(path)
    assert "x_latent|g" not in idata.posterior and "latent_state" in idata.children
    np.testing.assert_allclose(loaded.draws(idata, "x_latent|g"), stored.posterior["x_latent|g"])


def test_a_file_of_format_1_still_predicts_its_stored_values():
    model, idata = lm.load(FIXTURES / "format-1.lmfit")
    predicted = model.predict(idata.copy(), data=model.data, inplace=False)
    np.testing.assert_allclose(predicted.posterior["mu"], idata.posterior["mu"], rtol=1e-10, atol=1e-12)
    assert "StudentT" in str(model)


@pytest.mark.parametrize(
    ("name", "parameter"),
    [("format-1-rules", "mu"), ("format-1-gaps", "mu"), ("format-1-bern", "p"), ("format-2", "mu")],
)
def test_a_saved_fit_makes_the_group_values_that_it_made_when_it_was_fitted(name, parameter, tmp_path):
    """These files hold none of them, but the state to make them and the predictions that followed."""
    model, idata = lm.load(FIXTURES / f"{name}.lmfit")
    model.save(tmp_path / "again", idata)
    for loaded, _ in (lm.load(FIXTURES / f"{name}.lmfit"), lm.load(tmp_path / "again")):
        assert {p.name for p in loaded.table.parameters} == set(idata.posterior.data_vars) - {parameter}
        predicted = loaded.predict(idata, inplace=False).posterior[parameter]
        np.testing.assert_allclose(predicted, idata.posterior[parameter], rtol=1e-8, atol=1e-10)


# The caller's own code

OWN_LINK = lm.Link("doubled", lambda mu: mu / 2, lambda eta: 2 * eta, lambda eta: 2 * eta)
POTENTIALS = [("x", lambda x: -pt.square(x))]
HELPERS = types.SimpleNamespace(cubed=cubed)


class OwnFamily(lm.Family):
    pass


OWN_FAMILY = OwnFamily("own", lm.Likelihood("Poisson"), "log")


@pytest.mark.parametrize(
    ("formula", "options", "name", "value"),
    [
        ("y ~ cubed(x)", {}, "cubed", cubed),
        ("y ~ HELPERS.cubed(x)", {}, "HELPERS.cubed", cubed),
        ("y ~ lag(x)", {"extra_namespace": {"lag": cubed}}, "lag", cubed),
        ("y ~ np.sort(x)", {}, "np.sort", np.sort),
        ("y ~ x", {"link": {"mu": OWN_LINK}}, "doubled", OWN_LINK),
        ("b ~ x", {"family": OWN_FAMILY}, "own", OWN_FAMILY),
        ("y ~ x", {"priors": {"x": lm.Prior("Mine", mu=1, sigma=2, dist=own_normal)}}, "own_normal", own_normal),
        ("y ~ x", {"potentials": POTENTIALS}, "potentials", POTENTIALS),
    ],
)
def test_own_code_comes_back_by_name_and_never_from_the_loaders_frame(path, formula, options, name, value):
    model = lm.Model(formula, rows(), **options)
    model.save(path, ANY_FIT)
    with pytest.raises(lm.ModelError, match=f"extra_namespace={{'{name}': "):
        lm.load(path)
    assert log_density(lm.load(path, {name: value})[0]) == pytest.approx(log_density(model), rel=1e-12)


def test_an_own_module_may_be_passed_whole_but_not_numpy(path):
    lm.Model("y ~ HELPERS.cubed(x) + np.sort(z)", rows()).save(path, ANY_FIT)
    with pytest.raises(lm.ModelError, match=r"extra_namespace=\{'np.sort': ...\}"):
        lm.load(path, {"HELPERS": HELPERS, "np": np})


def test_another_function_under_the_same_name_is_refused(path):
    lm.Model("y ~ cubed(x)", rows()).save(path, ANY_FIT)
    with pytest.raises(lm.ModelError, match="gives other values"):
        lm.load(path, {"cubed": np.square})


@pytest.mark.parametrize(
    "term",
    [
        "np.save('{marker}', x)",
        "I(np.exp(np.save('{marker}', x)))",
        "me(x, np.save('{marker}', x))",
        "between(np.save('{marker}', x), gr=g)",
        "(1|np.save('{marker}', x))",
        "bs(x, df=np.save('{marker}', x))",
        "np.ndarray.tofile(np.array(x), '{marker}')",
        "scale.__init__.__globals__.get('np')",
        "np.exp.__class__(x)",
        "open('{marker}', 'w')",
        "cubed(x)",
    ],
)
def test_an_altered_formula_runs_nothing(path, tmp_path, term):
    lm.Model("y ~ x + np.exp(z) + (1|g)", rows()).save(path, ANY_FIT)
    alter(path, "y ~ x +", f"y ~ {term.format(marker=(tmp_path / 'marker').as_posix())} +")
    with pytest.raises(lm.ModelError, match=r"does not declare|no function"):
        lm.load(path, {"np": np})
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"numpy.exp"', '"numpy.load"', "not among the functions"),
        ('"Cauchy"', '"sample"', "no such distribution"),
        ('"Cauchy"', '"Model"', "no such distribution"),
        ('"Laplace"', '"model_to_graphviz"', "no such distribution"),
        ('"Options"', '"Popen"', "damaged"),
        ('"format": 3', '"format": 4', "Upgrade"),
    ],
)
def test_altered_names_are_refused(path, old, new, message):
    lm.Model("y ~ np.exp(x)", rows(), LAPLACE, {"b": lm.Prior("Cauchy", alpha=0, beta=1)}).save(path, ANY_FIT)
    alter(path, old, new)
    with pytest.raises(lm.ModelError, match=message):
        lm.load(path)


def test_a_pickled_array_is_not_read(path):
    lm.Model("y ~ x", rows()).save(path, ANY_FIT)
    np.save(buffer := io.BytesIO(), np.array([{}]))
    rewrite(path, members(path) | {"arrays/0.npy": buffer.getvalue()})
    with pytest.raises(lm.ModelError, match="allow_pickle"):
        lm.load(path)


# Bad files


@pytest.mark.parametrize("share", [0, 0.001, 0.1, 0.5, 0.999])
def test_a_truncated_file_is_refused(fitted, path, share):
    fitted[0].save(path, fitted[1])
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(lm.ModelError, match="truncated"):
        lm.load(path)


def test_a_flipped_bit_is_noticed(fitted, path):
    fitted[0].save(path, fitted[1])
    content = bytearray(path.read_bytes())
    content[content.index(rows().y.to_numpy().tobytes()) + 9] ^= 1
    path.write_bytes(content)
    with pytest.raises(lm.ModelError, match="damaged"):
        lm.load(path)


def test_a_failed_write_leaves_the_old_file(fitted, path, monkeypatch):
    model, idata = fitted
    model.save(path, idata)
    before = path.read_bytes()

    def full_disk(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(path, idata)
    with pytest.warns(UserWarning, match="not saved"):
        assert "posterior" in model.fit(**QUICK, file=path).children
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


# Cached fits


@pytest.fixture
def runs(fitted, monkeypatch):
    """Counts the sampler's runs, and numbers their results, without sampling."""
    calls = []

    def sampled(*args):
        calls.append(args)
        idata = fitted[1].copy()
        idata.attrs["run"] = len(calls)
        return idata

    monkeypatch.setattr(fitting, "sampled", sampled)
    return calls


def cached(path, formula=FORMULA, data=None, aliases=None, fit=None, **options):
    model = lm.Model(formula, rows() if data is None else data, **options)
    model.set_alias(aliases or {})
    return model.fit(**QUICK | {"compute_convergence_checks": False} | (fit or {}), file=path).attrs["run"]


CHANGES = {
    "formula": {"formula": "y ~ x + latent(x, gr=g) + (1|g)"},
    "one value": {"data": rows().assign(y=lambda d: d.y + 1e-9 * (d.index == 5))},
    "labels": {"data": rows().assign(g=lambda d: d.g + 1)},
    "family": {"family": "t"},
    "prior": {"priors": {"x": "normal(0, 1)"}},
    "scaling": {"center_predictors": False},
    "alias": {"aliases": {"x": "slope"}},
    "draws": {"fit": {"draws": 31}},
    "seed": {"fit": {"random_seed": 2}},
    "target_accept": {"fit": {"target_accept": 0.99}},
    "path": {"fit": {"collapse": False}},
    "always": {"fit": {"file_refit": "always"}},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_refits(path, runs, change):
    assert [
        cached(path),
        cached(path, **change),
        cached(path, **change | {"fit": change.get("fit", {}) | {"file_refit": "on_change"}}),
    ] == [1, 2, 2]


@pytest.mark.parametrize(
    "change",
    [
        {"fit": {"cores": 1, "progressbar": True}},
        {"data": rows().assign(secret=1, more=2).iloc[:, ::-1].set_axis(range(100, 148))},
        {"formula": FORMULA.replace(" ", "")},
        {"fit": {"draws": 5, "file_refit": "never"}},
    ],
)
def test_what_cannot_change_the_draws_does_not_refit(path, runs, change):
    assert [cached(path), cached(path, **change)] == [1, 1]


def test_an_unseeded_fit_is_reused(path, runs):
    assert [cached(path, fit={"random_seed": None}) for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    "options",
    [
        lambda k: {"formula": "y ~ own(x)", "extra_namespace": {"own": lambda x: x**k}},
        lambda k: {"formula": lm.bf("y ~ a * own(x)", "a ~ 1", nl=True), "extra_namespace": {"own": lambda x: x**k}},
        lambda k: {"formula": "y ~ I(x * k)", "extra_namespace": {"k": k}},
        lambda k: {"potentials": [("x", lambda x: -k * x**2)]},
        lambda k: {"potentials": [("x", {2: lambda x: pt.exp(x), 3: lambda x: pt.log(x)}[k])]},
        lambda k: {"priors": {"x": lm.Prior("Mine", dist=lambda name, **_: pm.Normal(name, k))}},
    ],
)
def test_a_change_in_own_code_refits(path, runs, options):
    assert [cached(path, **options(k)) for k in (2, 2, 3)] == [1, 1, 2]


@pytest.mark.parametrize("name", ["formula", "labels", "family", "alias"])
def test_never_refuses_another_models_draws(path, runs, name):
    cached(path)
    with pytest.raises(lm.ModelError, match="was made with other"):
        cached(path, **CHANGES[name], fit={"file_refit": "never"})


@pytest.mark.parametrize("name", ["one value", "prior"])
def test_never_warns_of_stale_draws(path, runs, name):
    cached(path)
    with pytest.warns(UserWarning, match="not this model's posterior"):
        assert cached(path, **CHANGES[name], fit={"file_refit": "never"}) == 1


@pytest.mark.parametrize("policy", ["on_change", "never", "always"])
@pytest.mark.parametrize("write", [lambda p: rows().to_csv(p), lambda p: rewrite(p, {"thesis.txt": "..."})])
def test_a_foreign_file_is_never_overwritten(path, runs, policy, write):
    write(path)
    before = path.read_bytes()
    for attempt in (
        lambda: cached(path, fit={"file_refit": policy}),
        lambda: lm.load(path),
        lambda: lm.Model("y ~ x", rows()).save(path, ANY_FIT),
    ):
        with pytest.raises(lm.ModelError, match="not a saved fit"):
            attempt()
    assert path.read_bytes() == before and not runs


@pytest.mark.parametrize(
    ("name", "policy", "message"),
    [("no/fit", "always", "Cannot write"), (".", "never", "not a saved"), ("fit", "no", "one of")],
)
def test_a_bad_destination_is_refused_before_sampling(tmp_path, runs, name, policy, message):
    with pytest.raises(lm.ModelError, match=message):
        cached(tmp_path / name, fit={"file_refit": policy})
    assert not runs


def test_a_cached_fit_is_the_fit_and_can_be_loaded(fitted, path):
    first = fitted[0].fit(**QUICK, file=path)
    xr.testing.assert_identical(lm.Model(FORMULA, rows()).fit(**QUICK, file=str(path)), first)
    xr.testing.assert_identical(lm.load(path)[1], first)
