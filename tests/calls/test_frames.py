"""Several data frames: every call on the pooled fit, against the same call on each frame's own model and draws."""

import pickle
import warnings

import arviz as az
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmundlak as lm
from latentmundlak.results import tree
from latentmundlak.results.effects import effect_draws
from latentmundlak.results.frames import pooled_tree
from latentmundlak.results.variances import components_of
from tests.helpers import grouped_data
from tests.invention import invented_posterior

FORMULA = "y ~ x + latent(x, gr=g) + w + I(x**2) + f + (1|g)"
QUICK = {"draws": 150, "chains": 2, "random_seed": 1, "progressbar": False}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def imputed(count=3, groups=40):
    """The exposure, a covariate and the outcome each differ between the frames."""
    data, rng = grouped_data([5] * groups), np.random.default_rng(1)
    data["w"] += data.groupby("g")["x"].transform("mean") + data["z"]
    noise = rng.normal(size=(count, 3, len(data))) * (np.arange(len(data)) % 3 == 0)
    shifts = rng.normal(size=(count, groups))[:, data["g"]]
    return [
        data.assign(x=data.x + x + place, w=data.w + w, y=data.y + y + shift)
        for place, ((x, w, y), shift) in enumerate(zip(noise, shifts, strict=True))
    ]


@pytest.fixture(scope="module")
def fits():
    """The pooled model and fit, and each frame's own."""
    frames = imputed()
    with warnings.catch_warnings(action="ignore"):
        own = [(model, model.fit(**QUICK)) for model in (lm.Model(FORMULA, frame) for frame in frames)]
        model = lm.Model(FORMULA, frames)
    idata = pooled_tree([fit for _, fit in own], [part.table for part, _ in own])
    return model, model._provenance.stamp(idata), own


def stacked(arrays):
    return np.concatenate([np.asarray(array) for array in arrays])


def test_fit_samples_each_frame_from_its_own_posterior():
    frames = imputed(groups=60)
    model = lm.Model("y ~ x + (1|g)", frames)
    idata = model.fit(**QUICK | {"draws": 500})
    assert idata["posterior"].sizes["chain"] == idata["sample_stats"].sizes["chain"] == 6
    for place, frame in enumerate(frames):
        alone = lm.Model("y ~ x + (1|g)", frame).fit(**QUICK | {"draws": 500})["posterior"]["Intercept"]
        own = idata["posterior"]["Intercept"].sel(chain=[2 * place, 2 * place + 1])
        assert float(own.mean()) == pytest.approx(float(alone.mean()), abs=0.25 * float(alone.std()))
    assert az.rhat(idata, var_names="Intercept")["Intercept"] > 1.5
    assert model.summary(idata).loc["Intercept", "r_hat"] < 1.05


def test_effects_and_variances_use_each_frames_rows(fits):
    model, idata, own = fits
    for compute in (effect_draws, components_of):
        each = [compute(part.read(fit)) for part, fit in own]
        for pooled, *parts in zip(compute(model.read(idata)), *each, strict=True):
            np.testing.assert_allclose(pooled.draws, stacked(part.draws for part in parts))
    within = np.mean([part.effects(fit).loc["within", "mean"] for part, fit in own])
    assert model.effects(idata).loc["within", "mean"] == pytest.approx(within)
    assert model.hypothesis(idata, "within[x] > 0")["mean"].item() == pytest.approx(within)
    assert model.report(idata).table["mean"].iloc[0] == pytest.approx(within)


def test_summary_judges_convergence_within_frames(fits):
    model, idata, own = fits
    table = model.summary(idata)
    each = pd.concat([part.summary(fit) for part, fit in own]).groupby(level=0)
    np.testing.assert_allclose(table["r_hat"], each["r_hat"].max()[table.index])
    np.testing.assert_allclose(table["ess_bulk"], each["ess_bulk"].sum()[table.index])
    between = each["mean"].var(ddof=0)[table.index]
    np.testing.assert_allclose(table["between_frames"], between / table["sd"] ** 2, atol=0.005)
    assert table.loc["x_Intercept", "between_frames"] > 0.9
    assert not any("covariates" in name for name in table.index)  # their columns differ between frames


def test_robust_intervals_add_the_spread_between_frames(fits):
    model, idata, own = fits
    each = pd.DataFrame([part.summary(fit, robust="g").loc["x"] for part, fit in own])
    expected = np.sqrt((each["sd"] ** 2).mean() + each["mean"].var(ddof=0))
    assert model.summary(idata, robust="g").loc["x", "sd"] == pytest.approx(expected, rel=0.01)
    tables = [part.effects(fit, robust="g") for part, fit in [*own, (model, idata)]]
    means = np.array([table.loc["contextual", "mean"] for table in tables])
    variances = means**2 / [table.attrs["mundlak_test"]["statistic"] for table in tables]
    assert variances[-1] == pytest.approx(variances[:-1].mean() + means[:-1].var())


def test_predictions_and_scores_are_each_frames_own(fits):
    model, idata, own = fits
    found = model.compute_log_likelihood(idata, inplace=False)
    each = [part.compute_log_likelihood(fit, inplace=False) for part, fit in own]
    for group, name in (("posterior", "mu"), ("log_likelihood", "y")):
        np.testing.assert_allclose(found[group][name], stacked(fit[group][name] for fit in each))
    assert list(found["posterior"].data_vars) == [*idata["posterior"].data_vars, "mu"]
    assert model.effects(found).equals(model.effects(idata))
    priors = stacked(part.compute_log_prior(fit, inplace=False)["log_prior"]["x"] for part, fit in own)
    np.testing.assert_allclose(model.compute_log_prior(idata, inplace=False)["log_prior"]["x"], priors)
    for call in (lambda m, fit: m.loo(fit).elpd, lambda m, fit: m.loo(fit, by="g").p, lambda m, fit: m.waic(fit).elpd):
        assert call(model, idata) == pytest.approx(np.mean([call(*pair) for pair in own]))
    r2 = stacked(part.r2_score(fit.copy(), summary=False) for part, fit in own)
    assert model.r2_score(idata)[0] == pytest.approx(r2.mean())
    assert set(model.check(idata)["frame"]) == {0, 1, 2}


def test_new_groups_get_fresh_noise_in_each_frame(fits):
    model, idata, _ = fits
    rows = imputed()[0].head(5).assign(g=-1)
    draws = model.predict(idata, kind="response", data=rows, inplace=False, random_seed=0)["posterior_predictive"]["y"]
    assert draws.shape == (6, 150, 5)
    assert abs(np.corrcoef(draws[:2, :, 0].values.ravel(), draws[2:4, :, 0].values.ravel())[0, 1]) < 0.2


@pytest.mark.parametrize("conditional", [None, {"w": [0.0], "x": [1.0]}])
def test_interpret_uses_each_frames_rows(fits, conditional):
    model, idata, own = fits
    options = {"conditional": conditional, "average_by": "all"}
    each = [lm.interpret.predictions(*pair, **options).summary["estimate"].item() for pair in own]
    assert lm.interpret.predictions(model, idata, **options).summary["estimate"].item() == pytest.approx(np.mean(each))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(chains=st.lists(st.integers(0, 5), min_size=1, unique=True), step=st.integers(1, 7))
def test_any_selection_of_draws_keeps_its_frames(fits, chains, step):
    model, idata, _ = fits
    whole = effect_draws(model.read(idata))[0].draws.reshape(6, -1)
    chosen = idata.sel(chain=chains, draw=slice(None, None, step))
    np.testing.assert_allclose(effect_draws(model.read(chosen))[0].draws, whole[sorted(chains), ::step].ravel())


def test_a_saved_or_pickled_model_keeps_its_frames(fits, tmp_path):
    model, idata, _ = fits
    model.save(tmp_path / "fit.lmfit", idata)
    for other, draws in (lm.load(tmp_path / "fit.lmfit"), (pickle.loads(pickle.dumps(model)), idata)):
        pd.testing.assert_frame_equal(other.effects(draws), model.effects(idata))
        pd.testing.assert_frame_equal(other.variances(draws), model.variances(idata))


def test_a_file_is_refitted_if_any_frame_changes(tmp_path):
    frames, path = imputed(2), tmp_path / "fit.lmfit"
    first = lm.Model("y ~ x", frames).fit(file=path, **QUICK)["posterior"]["x"]
    assert lm.Model("y ~ x", frames).fit(file=path, **QUICK)["posterior"]["x"].equals(first)
    changed = lm.Model("y ~ x", [frames[0], frames[1].assign(y=-frames[1].y)]).fit(file=path, **QUICK)
    assert changed["posterior"]["x"][2:].mean() < 0 < first[2:].mean()


def test_values_too_large_to_store_are_made_for_each_frame(monkeypatch):
    monkeypatch.setattr(tree, "MOST_STORED", 100)
    frames = imputed()
    model = lm.Model("y ~ x + latent(x, gr=g) + (1|g)", frames)
    idata = model.fit(**QUICK)
    assert "x_latent|g" not in idata["posterior"]
    means = model.draws(idata, "x_latent|g").mean(["draw", "g__factor_dim"]).to_numpy()
    np.testing.assert_allclose(means, np.repeat([frame.x.mean() for frame in frames], 2), atol=0.05)
    thinned = model.draws(idata.sel(chain=[3], draw=[5, 9]), "x_latent|g")
    np.testing.assert_allclose(thinned, model.draws(idata, "x_latent|g").sel(chain=[3], draw=[5, 9]))


def test_a_coefficient_has_one_meaning_in_all_frames():
    frames = imputed()
    model = lm.Model("y ~ scale(x)", frames)
    for other in (model, pickle.loads(pickle.dumps(model))):
        last = other._frames[-1].table.slots["scale(x)"].term.plug_in[:, 0]
        np.testing.assert_allclose(last, (frames[-1].x - frames[0].x.mean()) / frames[0].x.std(ddof=0))


def test_priors_aliases_and_updates_reach_every_frame():
    model = lm.Model("y ~ x", imputed())
    model.set_priors({"x": lm.Prior("Normal", mu=7, sigma=0.001)})
    model.set_alias({"x": "slope"})
    posterior = model.update(". ~ . + w").fit(**QUICK)["posterior"]
    assert posterior.sizes["chain"] == 6
    np.testing.assert_allclose(posterior["slope"], 7, atol=0.01)
    assert "Data frames: 3" in str(model)
    assert "Data frames" not in str(model.update(data=imputed()[:1]))


def test_too_few_frames_are_warned_of():
    data = grouped_data([5] * 40)
    with pytest.warns(UserWarning, match="2 frames are too few"):
        lm.Model("y ~ x", [data, data.assign(y=data.y + data.x / 2)]).fit(**QUICK)


DATA = grouped_data([5] * 10)
UNLIKE = {
    "rows": (DATA.iloc[1:], r"data\[1\]: it has 49 rows"),
    "order": (DATA.iloc[::-1], "the groups of g differ"),
    "groups": (DATA.assign(g=DATA.g.mask(DATA.index == 7, 0)), "groups of g differ from data.0.'s in rows 7"),
    "levels": (DATA.assign(f=DATA.f.replace("c", "d")), "'f' has the levels 'a', 'b', 'd'"),
    "codes": (DATA.assign(cls=DATA.cls + 1), r"other terms or levels .*C\(cls\)"),
    "gaps": (DATA.assign(x=DATA.x.mask(DATA.index == 3)), r"data\[1\]: dropna=True leaves other rows .*: 3"),
    "column": (DATA.drop(columns="x"), r"data\[1\]: .*'x'"),
    "type": (DATA.to_numpy(), r"data\[1\]: 'data' must be a pandas DataFrame"),
}


@pytest.mark.parametrize(("other", "message"), UNLIKE.values(), ids=UNLIKE)
def test_frames_that_differ_are_refused(other, message):
    with pytest.raises(lm.ModelError, match=message):
        lm.Model("y ~ x + f + C(cls) + (1|g)", [DATA, other], dropna=True)


def test_an_outcome_needs_the_same_categories_in_each_frame():
    counts = DATA.assign(k=DATA.k.clip(upper=2))
    assert "Data frames: 2" in str(lm.Model("k ~ x", [counts, counts.assign(k=2 - counts.k)], family="categorical"))
    with pytest.raises(lm.ModelError, match=r"other terms or levels .*k in '0', '1', '2'"):
        lm.Model("k ~ x", [counts, counts.assign(k=counts.k + 1)], family="categorical")


def test_other_draws_and_unpoolable_calls_are_refused(fits):
    model, idata, own = fits
    with pytest.raises(lm.ModelError, match="3 data frames"):
        own[0][0].effects(idata)
    with pytest.raises(lm.ModelError, match="3 data frames"):
        model.effects(invented_posterior(own[0][0]))
    first, second, third = imputed()
    with pytest.raises(lm.ModelError, match=r"x in data\[1\]"):
        lm.Model(FORMULA, [first, third, second]).effects(idata)
    with pytest.raises(lm.ModelError, match="Several data frames"):
        model.fit(inference_method="vi")
    with pytest.raises(lm.ModelError, match="empty list"):
        lm.Model("y ~ x", [])
    with pytest.raises(lm.ModelError, match="list of data frames"):
        lm.compare_estimators("y ~ x", [first, second], "x", "g")
