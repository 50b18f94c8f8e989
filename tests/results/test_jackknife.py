"""Selection inside small groups: the estimates against the truth of the population, and against refits."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import latentmundlak as lm

FIT = {"random_seed": 1, "progressbar": False, "chains": 2}
FORMULA = "y ~ x + latent(x, gr=g) + (1|g)"
TRUTH = pd.Series({"x": 0.5, "latent(x, gr=g)": 0.8, "1|g_sigma": 0.5})

pytestmark = pytest.mark.filterwarnings("ignore::latentmundlak.SpecificationWarning")


def population(groups, size, seed=0):
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(groups), size)
    (mean, effect), (noise, residual, z) = rng.normal(0, 0.5, (2, groups))[:, g], rng.normal(size=(3, len(g)))
    data = pd.DataFrame({"g": g, "x": mean + noise, "z": z, "noise": noise, "residual": residual})
    data["expected"] = 0.5 * data.x + 0.8 * mean + effect
    return data.assign(y=data.expected + residual, draw=rng.random(len(g)), district=g // 5)


def sampled(data, score):
    chance = 0.2 + 0.8 * expit(score)
    return data.assign(w=1 / chance)[data.draw < chance]


def by_residuals(groups, size):
    """Rows whose two residuals agree are sampled less often, which flattens the within slope."""
    data = population(groups, size)
    return sampled(data, -data.noise * data.residual)


def errors(idata, group="posterior"):
    return pd.Series({name: float(idata[group][name].mean()) for name in TRUTH.index}) - TRUTH


@pytest.fixture(scope="module")
def survey():
    data = by_residuals(4000, 16)
    model = lm.Model(FORMULA, data, sampling_weights="w")
    return data, model, model.fit(**FIT)


def test_most_of_the_bias_goes_and_the_intervals_hold_the_rest(survey):
    _, model, idata = survey
    assert errors(idata, "unadjusted_posterior")["x"] < -0.05
    assert abs(errors(idata)["x"]) < 0.02
    assert (errors(idata).abs() < 2.5 * model.summary(idata).loc[TRUTH.index, "sd"]).all()


def test_coarser_clusters_keep_the_allowance(survey):
    _, model, idata = survey
    own, coarser = (model.summary(idata, robust=by).loc[TRUTH.index, ["mean", "sd"]] for by in (None, "district"))
    assert own.sd["x"] > 1.5 * idata["unadjusted_posterior"]["x"].std()
    np.testing.assert_allclose(coarser, own, rtol=0.1)


def test_the_shift_is_that_of_refits_without_each_row():
    """With group effects that vary freely, the slope is that of the weighted regression within groups."""
    data = by_residuals(1500, 30).groupby("g").head(9)
    data = data[data.groupby("g").x.transform("size") == 9].assign(y=lambda d: d.y + 30 * np.sin(d.g))

    def slope(rows):
        sums = rows.assign(wx=rows.w * rows.x, ww=rows.w**2).groupby("g")[["w", "wx", "ww"]].transform("sum")
        pulls = rows.w * sums.w / sums.ww * (rows.x - sums.wx / sums.w)
        return pulls @ rows.y / (pulls @ rows.x)

    refits = np.mean([slope(data[data.groupby("g").cumcount() != place]) for place in range(9)])
    idata = lm.Model("y ~ x + (1|g)", data, sampling_weights="w").fit(**FIT, draws=4000)
    shift = float(idata["posterior"]["x"].mean() - idata["unadjusted_posterior"]["x"].mean())
    assert shift == pytest.approx(8 * (slope(data) - refits), rel=0.06)


def test_the_order_of_the_rows_does_not_choose_the_folds():
    data, shifts = by_residuals(60, 40), []
    for frame in (data, data.sample(frac=1, random_state=0).assign(g=lambda d: "g" + (-d.g).astype(str), w=7 * data.w)):
        idata = lm.Model(FORMULA, frame, sampling_weights="w").fit(**FIT, draws=4000)
        shifts.append(errors(idata) - errors(idata, "unadjusted_posterior"))
    np.testing.assert_allclose(shifts[0], shifts[1], rtol=0.08, atol=1e-3)


def test_a_binary_outcome_is_mended_too():
    data = population(1500, 16)
    residual = np.random.default_rng(1).logistic(size=len(data))
    data = sampled(data.assign(y=1 * (data.expected + residual > 0)), -data.noise * residual / 1.8)
    model = lm.Model(FORMULA, data, family="bernoulli", sampling_weights="w")
    idata = model.fit(**FIT, draws=500)
    assert errors(idata)["x"] - errors(idata, "unadjusted_posterior")["x"] > 0.05
    assert (errors(idata).abs() < 2.5 * model.summary(idata).loc[TRUTH.index, "sd"]).all()


def test_groups_that_were_selected_inside_larger_ones_are_left_out_in_turn():
    classes = by_residuals(2500, 16).rename(columns={"g": "school"}).rename_axis("g").reset_index()
    data = classes.loc[classes.index.repeat(2)]
    data = data.assign(y=data.y + np.random.default_rng(1).normal(0, 0.5, len(data)))
    formula = "y ~ x + between(x, gr=school) + (1|g) + (1|school)"
    idata = lm.Model(formula, data, sampling_weights={"g": "w"}).fit(**FIT)
    assert idata["unadjusted_posterior"]["x"].mean() < 0.46
    assert float(idata["posterior"]["x"].mean()) == pytest.approx(0.5, abs=0.025)


@pytest.mark.parametrize(("size", "finding"), [(3, "differ within groups"), (5, "move x by")])
def test_tiny_groups_are_refused_and_both_remedies_work(size, finding):
    data = population(6000, size).assign(y=lambda d: d.y + d.x * d.z)
    data = sampled(data, 2 * data.z)
    with pytest.raises(lm.ModelError, match=rf"{finding}.* groups of g with an effective size of [12]\.\d"):
        lm.Model("y ~ x + (1|g)", data, sampling_weights="w").fit(**FIT)
    remedies = [
        ("y ~ x * z + latent(x, gr=g) + (1|g)", {"g": None}, 0.5),
        ("y ~ x", {"rows": "w", "g": None}, 0.5 + 0.8 * 0.25 / 1.25),
    ]
    for formula, weights, slope in remedies:
        model = lm.Model(formula, data, sampling_weights=weights)
        row = model.summary(model.fit(**FIT)).loc["x"]
        assert abs(row["mean"] - slope) < 3 * row["sd"] < 0.08


@pytest.mark.parametrize("are_equal", [True, False])
def test_rows_of_weight_zero_are_as_if_they_were_dropped(are_equal):
    data, shifts = by_residuals(100, 8 if are_equal else 40), []
    data["w"] = (1 if are_equal else data.w) * (data.z > -0.5)
    for frame in (data, data[data.w > 0]):
        idata = lm.Model(FORMULA, frame, sampling_weights="w").fit(**FIT, draws=4000)
        shifts.append(errors(idata) - errors(idata, "unadjusted_posterior"))
    np.testing.assert_allclose(shifts[0], shifts[1], rtol=0.08, atol=2e-3)


def test_a_weakly_identified_mean_is_not_thrown_about():
    """The groups hardly differ in x, so the posterior is a funnel. The weights are unrelated to anything."""
    data = population(24, 5).assign(x=lambda d: d.noise, w=lambda d: 1 + 3 * d.draw)
    idata = lm.Model(FORMULA, data, sampling_weights="w").fit(**FIT)
    for name in TRUTH.index:
        moved, sampled = (idata[group][name] for group in ("posterior", "unadjusted_posterior"))
        assert abs(moved.mean() - sampled.mean()) < sampled.std() < moved.std() * 2 < sampled.std() * 6
