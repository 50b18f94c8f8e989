"""Sampling weights: the pseudo-likelihood against brute force, and the intervals against the survey sandwich."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import latentmundlak as lm
from latentmundlak.results import robust
from tests.helpers import grouped_data, log_likelihood
from tests.invention import invented_posterior

WEIGHTS = {"rows": "rw", "g": "gw"}
FIT = {"random_seed": 1, "progressbar": False}
NODES, MASSES = np.polynomial.hermite_e.hermegauss(90)
LOG_MASSES = np.log(MASSES / MASSES.sum())

pytestmark = pytest.mark.filterwarnings("ignore::latentmundlak.SpecificationWarning")


def weighted_data(sizes=(1, 2, 2, 3, 3, 4, 2, 5, 3), seed=0):
    data, rng = grouped_data(sizes, seed), np.random.default_rng(seed)
    by_group, by_school = rng.lognormal(0, 0.6, (2, len(sizes)))
    return data.assign(rw=rng.lognormal(0, 0.6, len(data)), gw=by_group[data.g], sw=by_school[data.school])


def effective(weights):
    weights = np.asarray(weights)
    return weights * weights.sum() / np.square(weights).sum()


def by_group(data, integral):
    """The groups' integrated log likelihoods, each counted with its weight."""
    groups = [rows for _, rows in data.groupby("g")]
    return effective([rows.gw.iloc[0] for rows in groups]) @ [integral(rows, effective(rows.rw)) for rows in groups]


def on_grid(rows):
    return {name: rows[name].to_numpy()[:, None, None] for name in ("x", "y", "b", "d", "m", "x_gaps")}


def integrated(weights, pointwise, once=0.0):
    """Over two standard normals, which run along the last two axes."""
    return special.logsumexp(np.tensordot(weights, pointwise, 1) + once + LOG_MASSES[:, None] + LOG_MASSES)


LATENT = {"Intercept": 0.5, "x": 0.8, "latent(x, gr=g)": 0.4, "1|g_sigma": 0.6, "sigma": 1.2}
LATENT |= {"x_Intercept": 0.1, "x_1|g_sigma": 0.7, "x_sigma": 1.1}
MEAN, EFFECT = 0.1 + 0.7 * NODES[:, None], 0.6 * NODES


@settings(max_examples=8, deadline=None, derandomize=True)
@given(seed=st.integers(0, 100), scale=st.floats(1e-6, 1e6), has_zeros=st.booleans())
def test_the_latent_mundlak_model_collapses_to_its_pseudo_likelihood(seed, scale, has_zeros):
    data = weighted_data(seed=seed)
    data = data.assign(rw=data.rw.mask(data.index == 6, 0), gw=data.gw.mask(data.g == 1, 0)) if has_zeros else data

    def integral(rows, weights):
        x, y = (on_grid(rows)[name] for name in "xy")
        both = stats.norm.logpdf(x, MEAN, 1.1) + stats.norm.logpdf(y, 0.5 + 0.8 * x + 0.4 * MEAN + EFFECT, 1.2)
        return integrated(weights, both)

    shuffled = data.assign(rw=data.rw * scale, gw=data.gw / scale).sample(frac=1, random_state=seed)
    model = lm.Model("y ~ x + latent(x, gr=g) + (1|g)", shuffled, sampling_weights=WEIGHTS)
    assert not model.plan(True).density.sampled()
    assert log_likelihood(model, LATENT) == pytest.approx(by_group(data, integral), rel=1e-8)


def test_a_rows_gap_is_integrated_out_before_its_weight_applies():
    data = weighted_data()
    formula = lm.bf("y ~ mi(x_gaps) + (1|g)") + lm.bf("x_gaps | mi() ~ 1 + (1|g)")
    values = {"Intercept": 0.5, "mi(x_gaps)": 0.8, "1|g_sigma": 0.6, "sigma": 1.2}
    values |= {"x_gaps_Intercept": 0.1, "x_gaps_1|g_sigma": 0.7, "x_gaps_sigma": 1.1}

    def integral(rows, weights):
        x, y = (on_grid(rows)[name] for name in ("x_gaps", "y"))
        seen = stats.norm.logpdf(x, MEAN, 1.1) + stats.norm.logpdf(y, 0.5 + 0.8 * x + EFFECT, 1.2)
        unseen = stats.norm.logpdf(y, 0.5 + 0.8 * MEAN + EFFECT, np.hypot(1.2, 0.8 * 1.1))
        return integrated(weights, np.where(np.isnan(x), unseen, seen))

    model = lm.Model(formula, data, sampling_weights=WEIGHTS)
    assert log_likelihood(model, values) == pytest.approx(by_group(data, integral), rel=1e-8)


def test_a_groups_outcome_does_not_get_a_rows_weight():
    data = weighted_data([3, 4, 2, 5] * 3)

    def integral(rows, weights):
        once = stats.norm.logpdf(rows.m.iloc[0], 0.5 + 0.4 * MEAN, 1.2)
        return integrated(weights, stats.norm.logpdf(on_grid(rows)["x"], MEAN, 1.1), once)

    model = lm.Model("m ~ latent(x, gr=g)", data, sampling_weights=WEIGHTS)
    assert log_likelihood(model, LATENT) == pytest.approx(by_group(data, integral), rel=1e-8)


def test_three_levels_are_weighted_one_inside_the_other():
    data = weighted_data()
    values = {"Intercept": 0.5, "1|g_sigma": 0.6, "1|school_sigma": 0.4, "sigma": 1.2}

    def given_school(rows, weights):
        pointwise = stats.norm.logpdf(on_grid(rows)["y"], 0.5 + 0.4 * NODES[:, None] + EFFECT, 1.2)
        return special.logsumexp(np.tensordot(weights, pointwise, 1) + LOG_MASSES, axis=1)

    schools = [special.logsumexp(by_group(rows, given_school) + LOG_MASSES) for _, rows in data.groupby("school")]
    model = lm.Model("y ~ 1 + (1|g) + (1|school)", data, sampling_weights=WEIGHTS | {"school": "sw"})
    expected = effective(data.groupby("school").sw.first()) @ schools
    assert log_likelihood(model, values) == pytest.approx(expected, rel=1e-8)


def test_a_stage_without_unknowns_counts_with_the_rows():
    data = weighted_data()
    model = lm.Model("y ~ x + between(x, gr=g)", data, sampling_weights=WEIGHTS)
    means = (data.x * data.rw).groupby(data.g).transform("sum") / data.rw.groupby(data.g).transform("sum")
    expected = effective(data.rw * data.gw) @ stats.norm.logpdf(data.y, 0.5 + 0.8 * data.x + 0.4 * means, 1.2)
    assert log_likelihood(model, LATENT | {"between(x, gr=g)": 0.4}) == pytest.approx(expected)


def binary_outcome(rows, weights, values):
    x, b = (on_grid(rows)[name] for name in "xb")
    chances = special.expit(values["Intercept"] + 0.8 * x + 0.4 * MEAN + EFFECT)
    return integrated(weights, stats.norm.logpdf(x, MEAN, 1.1) + stats.bernoulli.logpmf(b, chances))


def discrete_gaps(rows, weights, values):
    seen, y, terms = rows.d_gaps.to_numpy()[:, None, None], on_grid(rows)["y"], []
    for value in (0, 1):
        joint = stats.norm.logpdf(y, values["Intercept"] + 0.8 * value + EFFECT, 1.2) + np.log(0.5)
        terms.append(np.where(seen == 1 - value, -np.inf, joint))
    return integrated(weights, np.logaddexp(*terms))


WITHOUT_CLOSED_FORM = {
    binary_outcome: (
        lm.bf("b ~ x + latent(x, gr=g) + (1|g)", family="bernoulli"),
        {k: v for k, v in LATENT.items() if k != "sigma"},
    ),
    discrete_gaps: (
        lm.bf("y ~ mi(d_gaps) + (1|g)") + lm.bf("d_gaps | mi() ~ 1", family="bernoulli"),
        {"mi(d_gaps)": 0.8, "1|g_sigma": 0.6, "sigma": 1.2, "d_gaps_Intercept": 0.0},
    ),
}


@pytest.mark.parametrize("integral", WITHOUT_CLOSED_FORM)
def test_a_weight_multiplies_the_integral_that_has_no_closed_form(integral, monkeypatch):
    """With all but the intercept held, its pseudo-posterior and its sandwich follow from a grid."""
    monkeypatch.setattr(robust, "jackknife_of", lambda clusters: None)
    data, (formula, values) = weighted_data([3, 4, 6, 5] * 10), WITHOUT_CLOSED_FORM[integral]
    priors = {name: f"constant({value})" for name, value in values.items()} | {"Intercept": "normal(0, 100)"}
    model = lm.Model(formula, data, priors=priors, center_predictors=False, sampling_weights=WEIGHTS)
    idata = model.fit(draws=2000, **FIT)
    sampled = idata["unadjusted_posterior"]["Intercept"].to_numpy()
    grid = sampled.mean() + sampled.std() * np.linspace(-4, 4, 9)
    groups = [rows for _, rows in data.groupby("g")]
    logs = np.array([[integral(rows, effective(rows.rw), {"Intercept": at}) for at in grid] for rows in groups])
    logs *= effective([rows.gw.iloc[0] for rows in groups])[:, None]
    masses = special.softmax(logs.sum(axis=0))
    mean, variance = masses @ grid, masses @ (grid - masses @ grid) ** 2
    assert (sampled.mean() - mean) / np.sqrt(variance) == pytest.approx(0, abs=0.06)
    assert sampled.std() == pytest.approx(np.sqrt(variance), rel=0.04)
    sandwich = variance * np.linalg.norm((logs[:, 5] - logs[:, 3]) / (grid[5] - grid[3]))
    # Few clusters widen it: a slope's variance is its weight times its curvature, and fitting centres the slopes.
    curvatures = 2 * logs[:, 4] - logs[:, 3] - logs[:, 5]
    variances = curvatures * [rows.gw.iloc[0] for rows in groups]
    centring = np.eye(len(groups)) - curvatures[:, None] / curvatures.sum()
    parts = np.linalg.eigvalsh(centring * variances @ centring.T) / variances.sum()
    widening = stats.t.ppf(0.975, parts.sum() ** 2 / (parts @ parts)) / 1.96 / np.sqrt(parts.sum())
    assert idata["posterior"]["Intercept"].std() == pytest.approx(widening * sandwich, rel=0.06)


def survey_sandwich(x, residuals, weights, clusters, slopes=1.0):
    """The linearisation variance of survey regression, for clusters drawn with replacement."""
    bread = np.linalg.inv(x.T @ (x * (weights * slopes)[:, None]))
    scores = pd.DataFrame(x * (weights * residuals)[:, None]).groupby(np.asarray(clusters)).sum().to_numpy()
    return bread @ scores.T @ scores @ bread * len(scores) / (len(scores) - 1)


@pytest.fixture(scope="module")
def survey():
    data = weighted_data([8] * 450)
    data["y"] += 2 * np.sin(data.school)
    model = lm.Model("y ~ x + z + w", data, sampling_weights=WEIGHTS)
    return data, model, model.fit(draws=2000, **FIT)


def regression(data, clusters):
    x, weights = np.column_stack([np.ones(len(data)), data[["x", "z", "w"]]]), (data.rw * data.gw).to_numpy()
    slopes = np.linalg.solve(x.T @ (x * weights[:, None]), x.T @ (weights * data.y))
    return slopes, survey_sandwich(x, data.y.to_numpy() - x @ slopes, weights, clusters)


NAMES = ["Intercept", "x", "z", "w"]


def test_the_draws_have_the_survey_regressions_covariance(survey):
    data, model, idata = survey
    slopes, covariance = regression(data, data.g)
    draws, sds = np.array([idata["posterior"][name].values.ravel() for name in NAMES]), np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((draws.mean(axis=1) - slopes) / sds, 0, atol=0.06)
    np.testing.assert_allclose(np.cov(draws) / np.outer(sds, sds), covariance / np.outer(sds, sds), atol=0.12)
    assert idata["unadjusted_posterior"]["z"].std() < 0.65 * sds[2]
    contrast = np.array([1, 2, -1, 0])
    expected = np.sqrt(contrast @ covariance @ contrast)
    assert model.hypothesis(idata, "Intercept + 2 * x - z > 0")["sd"].item() == pytest.approx(expected, rel=0.06)
    grid = lm.interpret.predictions(model, idata, {"x": [2.0], "z": [-1.0], "w": [0.0]}, prob=0.95).summary
    assert np.ptp(grid.filter(regex="lower|upper").to_numpy()) == pytest.approx(3.92 * expected, rel=0.08)


@pytest.mark.parametrize("clusters", ["g", "school"])
def test_robust_works_on_top_of_the_design(survey, clusters):
    data, model, idata = survey
    expected = np.sqrt(np.diag(regression(data, data[clusters])[1]))
    np.testing.assert_allclose(model.summary(idata, robust=clusters).loc[NAMES, "sd"], expected, rtol=0.08)


def test_weighted_frames_add_their_spread_to_the_designs(survey):
    data, model, _ = survey
    frames = [data, data.assign(y=data.y + 0.2 * data.z)]
    pooled = model.update(data=frames)
    with pytest.warns(UserWarning, match="2 frames are too few"):
        idata = pooled.fit(**FIT)
    for clusters, by in (("g", None), ("school", "school")):
        expected = np.sqrt(regression(data, data[clusters])[1][2, 2] + 0.1**2)
        assert pooled.summary(idata, robust=by).loc["z", "sd"] == pytest.approx(expected, rel=0.06)


def test_a_weighted_logit_without_clusters_has_its_sandwich():
    data = weighted_data([1] * 3000)
    idata = lm.Model("b ~ x", data, family="bernoulli", sampling_weights="rw").fit(draws=2000, **FIT)
    draws = np.array([idata["posterior"][name].values.ravel() for name in NAMES[:2]])
    x, weights = np.column_stack([np.ones(len(data)), data.x]), data.rw.to_numpy()
    chances = special.expit(x @ draws.mean(axis=1))
    covariance = survey_sandwich(x, data.b.to_numpy() - chances, weights, data.index, chances * (1 - chances))
    np.testing.assert_allclose(draws.std(axis=1), np.sqrt(np.diag(covariance)), rtol=0.06)


def test_a_fractional_outcome_is_robust_without_any_weights():
    data = weighted_data([6] * 400)
    data["share"] = special.expit(data.y / 3)
    idata = lm.Model("share ~ x + between(x, gr=g)", data, family="fractional").fit(draws=2000, **FIT)
    draws = np.array([idata["posterior"][name].values.ravel() for name in ("Intercept", "x", "between(x, gr=g)")])
    x = np.column_stack([np.ones(len(data)), data.x, data.groupby("g").x.transform("mean")])
    means = special.expit(x @ draws.mean(axis=1))
    covariance = survey_sandwich(x, data.share.to_numpy() - means, np.ones(len(x)), data.g, means * (1 - means))
    np.testing.assert_allclose(draws.std(axis=1), np.sqrt(np.diag(covariance)), rtol=0.08)


def test_a_weighted_fit_is_saved_and_updated_with_its_design(survey, tmp_path):
    data, model, idata = survey
    model.save(tmp_path / "fit.lmfit", idata)
    loaded, draws = lm.load(tmp_path / "fit.lmfit")
    pd.testing.assert_frame_equal(loaded.summary(draws, robust="g"), model.summary(idata, robust="g"))
    assert model.update(". ~ . + v").design.sample.stages == tuple(WEIGHTS.items())
    with pytest.raises(lm.ModelError, match="sampling weights"):
        model.update(sampling_weights=None).summary(idata)
    new = data[["x", "z", "w"]].head()
    assert model.predict(idata, data=new, inplace=False)["posterior"]["mu"].shape[-1] == 5


def test_bounded_parameters_stay_inside_their_bounds():
    data = weighted_data([6] * 30)
    model = lm.Model("o ~ w", data.assign(o=data.o.cat.as_ordered()), family="cumulative", sampling_weights=WEIGHTS)
    assert (np.diff(model.fit(**FIT)["posterior"]["threshold"]) > 0).all()
    priors = {"x": lm.Prior("Uniform", lower=0.9, upper=1.0)}
    posterior = lm.Model("w ~ x + (1 + v|p|g)", data, priors=priors, sampling_weights=WEIGHTS).fit(**FIT)["posterior"]
    assert abs(posterior["cor(1|g, v|g)"]).max() <= 1
    assert 0.9 <= posterior["x"].min() < posterior["x"].max() <= 1
    assert min(posterior[name].min() for name in ("1|g_sigma", "v|g_sigma")) >= 0


DATA = weighted_data([3, 4, 2, 5] * 3).assign(N=50)
AT_THREE = DATA.index == 3
REFUSED = {
    "negative": ("y ~ x", DATA.assign(rw=DATA.rw.mask(AT_THREE, -1)), WEIGHTS, "'rw' is negative in rows 3"),
    "missing": ("y ~ x", DATA.assign(gw=DATA.gw.mask(AT_THREE)), WEIGHTS, "'gw' is missing in rows 3"),
    "infinite": ("y ~ x", DATA.assign(rw=DATA.rw.mask(AT_THREE, np.inf)), "rw", "'rw' is infinite in rows 3"),
    "zero": ("y ~ x", DATA.assign(rw=0), "rw", "zero in every row"),
    "text": ("y ~ x", DATA, "f", "must be numeric"),
    "varying": ("y ~ x", DATA.assign(gw=DATA.gw.mask(DATA.index == 4, 9)), WEIGHTS, "group of g: rows 4 differ"),
    "column": ("y ~ x", DATA, "rww", "Did you mean 'rw'"),
    "level": ("y ~ x", DATA, {"schol": "sw"}, "Did you mean 'school'"),
    "array": ("y ~ x", DATA, DATA.rw, "a column's name, or a dict"),
    "few": ("y ~ x", DATA, {"N": "sw"}, "too few"),
    "crossed": ("y ~ x + (1|g) + (1|t)", DATA, WEIGHTS, "g and t are crossed"),
    "frequencies": ("y | weights(s) ~ x", DATA, WEIGHTS, r"beside the weights\(\)"),
    "process": ("y ~ hsgp(x, m=4, c=2)", DATA, WEIGHTS, "Use a spline"),
    "finite": ("y ~ x + latent(x, gr=g, size=N) + (1|g)", DATA, WEIGHTS, "Leave size= out"),
    "series": ("y ~ lag(within(y, gr=g, latent=True), gr=g, time=t) + (1|g)", DATA, WEIGHTS, "Weight the groups alone"),
}


@pytest.mark.parametrize(("formula", "data", "weights", "message"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_weighted_is_refused(formula, data, weights, message):
    with pytest.raises(lm.ModelError, match=message):
        lm.Model(formula, data, sampling_weights=weights, dropna=True)


def test_calls_that_would_ignore_the_weights_are_refused(survey):
    _, model, idata = survey
    for call in (model.loo, model.waic, model.r2_score, lambda idata: model.summary(idata, robust="t")):
        with pytest.raises(lm.ModelError, match="sampling_weights="):
            call(idata)
    for options in ({"collapse": False}, {"inference_method": "vi"}, {"inference_method": "laplace"}):
        with pytest.raises(lm.ModelError, match="has no weights"):
            model.fit(**options)
    prior = lm.Prior("StudentT", nu=3, sigma=lm.Prior("HalfNormal", sigma=1))
    with pytest.raises(lm.ModelError, match=r"not possible for '1\|g'"):
        lm.Model("y ~ x + (1|g)", DATA, priors={"1|g": prior}, sampling_weights=WEIGHTS)


def test_a_final_weight_alone_is_warned_of():
    data = DATA.assign(final=DATA.gw * DATA.rw**0.1)
    with pytest.warns(UserWarning, match="varies mostly between the groups of g"):
        lm.Model("y ~ x + (1|g)", data, sampling_weights="final")
    with warnings.catch_warnings(action="error"):
        lm.Model("y ~ x + (1|g)", data, sampling_weights={"rows": "final", "g": None})
        lm.Model("y ~ x + (1|g)", data, sampling_weights="rw")


def with_a_covariate(groups, size, rng):
    """And the chance of each group, which is highest where the covariate's true mean is low or far out."""
    g = np.repeat(np.arange(groups), size)
    means = rng.normal(size=groups) + rng.normal(size=groups // 10).repeat(10)
    data = pd.DataFrame({"g": g, "school": g // 10, "t": np.tile(range(size), groups), "w": rng.normal(means[g], 1.5)})
    data["x"] = rng.normal(0.7 * data.w + rng.normal(0, 0.6, groups)[g])
    data["y"], chances = rng.normal(data.x), np.where((means < 0) | (means > 2.5), 1, 0.25)
    return data.assign(W=1 / chances[g], true_mean=means[g])[(rng.random(groups) < chances)[g]]


@pytest.mark.parametrize("levels", ["(1|g)", "(1|g) + (1|school)"])
def test_a_covariates_true_means_are_calibrated_in_the_population(levels):
    """Shrunk by the sample's moments, they gave contextual effects from 0.8 to 1.4 for 1."""
    data = with_a_covariate(20_000, 3, np.random.default_rng(0))
    formula = lm.bf("y ~ x + w + latent(x, gr=g) + (1|g)") + lm.bf(f"x ~ w + {levels}")
    model, groups = lm.Model(formula, data, sampling_weights={"g": "W"}), data.drop_duplicates("g")
    estimates = model.design.variables["x"].true_means["g",].means.values[:, 0]
    np.testing.assert_allclose(np.polyfit(estimates, groups.true_mean, 1, w=groups.W**0.5), [1, 0], atol=0.03)


def test_a_series_covariate_has_the_populations_moments():
    data = with_a_covariate(5000, 6, np.random.default_rng(0))
    model = lm.Model("y ~ w + lag(y, gr=g, time=t, latent=True) + (1|g)", data, sampling_weights={"g": "W"})
    mean, _, within, between = model.design.series[0].members[0].moments[:, 0]
    assert mean == pytest.approx(0, abs=0.15)
    assert (within, between) == pytest.approx((1.5**2, 2), rel=0.1)


def test_a_groups_gap_counts_with_the_groups_weight():
    data = weighted_data()
    data["z"] = data.z.mask(data.g == 4)
    values = {"Intercept": 0.5, "mi(z)": 0.8, "1|g_sigma": 0.6, "sigma": 1.2, "z_Intercept": 0.1, "z_sigma": 0.7}

    def integral(rows, weights):
        z = rows.z.iloc[0]
        pointwise = stats.norm.logpdf(on_grid(rows)["y"], 0.5 + 0.8 * (MEAN if np.isnan(z) else z) + EFFECT, 1.2)
        return integrated(weights, pointwise, np.nan_to_num(stats.norm.logpdf(z, 0.1, 0.7)))

    model = lm.Model("y ~ mi(z) + (1|g)", data, sampling_weights=WEIGHTS)
    assert log_likelihood(model, values) == pytest.approx(by_group(data, integral))


def test_a_groups_gap_is_imputed_from_the_weighted_groups_other_values():
    data = weighted_data([4] * 30)
    data["z"] = data.z.mask(data.g == 4)
    model = lm.Model("y ~ mi(z) + m + (1|g)", data, sampling_weights={"g": "gw"})
    (term,), groups = model.design.variables["z"].main.slopes, data.drop_duplicates("g")
    assert term.means == pytest.approx(np.average(groups.m, weights=groups.gw))


def test_a_counts_residual_variance_is_that_at_the_populations_mean():
    data = weighted_data([4] * 30).assign(rw=lambda data: 1 / (1 + data.k))
    model = lm.Model("k ~ x + (1|g)", data, family="poisson", sampling_weights=WEIGHTS)
    found = model.variances(invented_posterior(model)).loc["residual_within", "mean"]
    assert found == pytest.approx(np.log1p(1 / np.average(data.k, weights=data.rw * data.gw)))


def test_a_grid_holds_the_other_columns_at_the_populations_values():
    data = weighted_data([4] * 30)
    rarest = data.f.value_counts().idxmin()
    data["rw"] = np.exp(data.w) * np.where(data.f == rarest, 10, 1)
    model = lm.Model("y ~ x + w + f", data, sampling_weights="rw")
    row = lm.interpret.predictions(model, invented_posterior(model), {"x": [0.0]}).summary.iloc[0]
    assert (row["w"], row["f"]) == (pytest.approx(np.average(data.w, weights=data.rw)), rarest)


def test_rows_without_weight_are_not_counted():
    data = weighted_data([4] * 30)
    model = lm.Model("y ~ mi(x_gaps) + (1|g)", data.assign(gw=data.gw * (data.g > 1)), sampling_weights=WEIGHTS)
    assert model.describe().loc["x_gaps", ["rows", "gaps"]].tolist() == [111, 1]
    note = model.report(invented_posterior(model)).to_markdown()
    assert "112 rows in 28 groups (g); 8 more have a sampling weight of zero" in note


def test_a_shares_dispersion_is_the_populations():
    """The shares at 0 and 1 were sampled three times as often."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(500), 60)
    share = rng.binomial(6, special.expit(rng.normal(size=500)[g])) / 6
    chances = np.where(share % 1 == 0, 1, 1 / 3)
    data = pd.DataFrame({"g": g, "share": share, "w": 1 / chances})[rng.random(len(g)) < chances]
    model = lm.Model("share ~ (1|g)", data, family="fractional", sampling_weights="w")
    assert model.table.slots["dispersion"].prior.args["value"] == pytest.approx(1 / 6, rel=0.05)


def test_a_group_without_weight_keeps_its_own_means():
    """They enter its predictions, and nothing else."""
    data = with_a_covariate(500, 20, np.random.default_rng(0))
    data = data.assign(w=data.w + 100, W=data.W * (data.g >= 50))
    formula = lm.bf("y ~ x + between(w, gr=g) + latent(x, gr=g) + (1|g)") + lm.bf("x ~ w + (1|g)")
    whole, domain = (lm.Model(formula, rows, sampling_weights={"g": "W"}).design for rows in (data, data[data.W > 0]))
    means, groups = data.groupby("g").w.transform("mean"), data.drop_duplicates("g")
    np.testing.assert_allclose(whole.outcome.main.slopes[1].plug_in[:, 0], means)
    found, expected = (design.variables["x"].true_means["g",].means.values[:, 0] for design in (whole, domain))
    np.testing.assert_allclose(found[groups.W > 0], expected)
    assert np.abs(found - 100 - groups.true_mean)[groups.W == 0].mean() < 0.4
