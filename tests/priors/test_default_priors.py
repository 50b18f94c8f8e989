"""Default priors beside groups, sub-models, weights and censoring, and the warning of one in conflict."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.special import expit, log_expit, logit, logsumexp

import latentmundlak as lm
from latentmundlak.results.specification.prior_conflict import prior_conflicts
from tests.helpers import grouped_data

pytestmark = pytest.mark.filterwarnings("ignore:The intercept is omitted")
MEANS = "x + between(x, gr=g)"
LATENT = "x + latent(x, gr=g) + (1|g)"


def grouped(groups, size, seed=0):
    rng, group = np.random.default_rng(seed), np.repeat(np.arange(groups), size)
    mean, effect = rng.normal(0, 0.7, groups)[group], rng.normal(0, 0.5, groups)[group]
    return rng, pd.DataFrame({"g": group, "u": mean, "a": effect, "x": rng.normal(mean)})


def fitted(formula, data, **options):
    """The model and its fit, which must converge."""
    model = lm.Model(formula, data, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", lm.ConvergenceWarning)
        warnings.simplefilter("ignore", lm.SpecificationWarning)
        return model, model.fit(random_seed=1, progressbar=False)


def posterior(formula, data, **options):
    return fitted(formula, data, **options)[1]["posterior"]


def assert_near(draws, expected, sds=0.5):
    assert abs(float(draws.mean()) - expected) < sds * float(draws.std())


def rare_counts(groups=6):
    rng, data = grouped(groups, 8)
    data["a"] = np.linspace(-0.8, 0.8, groups)[data.g]
    return data.assign(n=5_000_000, k=rng.binomial(5_000_000, expit(-11.5 + 0.2 * data.x + 0.6 * data.a)))


def ratings():
    rng, data = grouped(100, 15)
    return data.assign(x=100 + 10 * data.x, y=np.digitize(rng.logistic(3.5 * data.x), [-9, -5, 0, 4, 8]))


# Agreement with plenty of data


def test_a_rare_outcome_in_few_groups_keeps_its_rate():
    data = rare_counts()
    found = posterior(f"k | trials(n) ~ {MEANS} + (1|g)", data, family="binomial")
    means = data.groupby("g").x.transform("mean")
    columns = np.column_stack([np.ones(len(data)), data.x, means])
    assert_near(found["Intercept"], np.linalg.lstsq(columns, logit(data.k / data.n))[0][0])
    assert found["1|g_sigma"].mean() < 1


def test_a_rare_exposures_sub_model_keeps_its_rate():
    data = rare_counts(12).assign(y=lambda d: d.a + d.x)
    formula = lm.bf("y ~ latent(k, gr=g) + (1|g)") + lm.bf("k | trials(n) ~ 1 + (1|g)", family="binomial")
    rates = logit(data.groupby("g").k.sum() / data.groupby("g").n.sum())
    found = posterior(formula, data)
    assert_near(found["k_Intercept"], rates.mean())
    assert_near(found["k_1|g_sigma"], rates.std(), 1)


@pytest.mark.parametrize(("slope", "sd"), [(0.5, 4), (3, 1)])
def test_a_logit_with_group_intercepts_agrees_with_quadrature(slope, sd):
    rng, data = grouped(600, 8)
    data["y"] = rng.binomial(1, expit(-3 + slope * data.x + data.u + 2 * sd * data.a))
    columns = np.column_stack([np.ones(len(data)), data.x, data.groupby("g").x.transform("mean")])
    nodes, signs = np.linspace(-5, 5, 81), 2 * data.y.to_numpy()[:, None] - 1

    def loss(point):
        rows = log_expit(signs * ((columns @ point[:3])[:, None] + point[3] * nodes))
        return -logsumexp(rows.reshape(600, 8, -1).sum(axis=1) - nodes**2 / 2, axis=1).sum()

    likeliest = optimize.minimize(loss, [-3, slope, 1, sd], method="L-BFGS-B").x
    found = posterior(f"y ~ {MEANS} + (1|g)", data, family="bernoulli")
    for name, expected in zip(["Intercept", "x", "between(x, gr=g)", "1|g_sigma"], likeliest, strict=True):
        assert_near(found[name], expected)


def test_weights_count_as_repeated_rows():
    data = grouped_data().assign(times=lambda d: np.where(d.b, 1, 300))
    formula = "~ w + between(w, gr=g)"
    for response, family in (("b", "bernoulli"), ("k", "poisson"), ("y", "gaussian")):
        weighted = lm.Model(f"{response} | weights(times) {formula}", data, family=family)
        repeated = lm.Model(f"{response} {formula}", data.loc[data.index.repeat(data.times)], family=family)
        centres = [model.table.slots["Intercept"].prior.args["mu"] for model in (weighted, repeated)]
        assert centres[0] == pytest.approx(centres[1])


@pytest.mark.parametrize("limit", ["cens(status)", "trunc(lb=2)"])
def test_a_response_of_which_only_the_tail_is_seen(limit):
    rng, data = grouped(100, 1_000 if "trunc" in limit else 40)
    data["y"] = rng.normal(0.5 * data.x)
    is_seen, is_cut = data.y > 2, "trunc" in limit
    data = data[is_seen] if is_cut else data.assign(y=data.y.clip(lower=2), status=np.where(is_seen, "none", "left"))

    def loss(point):
        model = stats.norm(point[0] + point[1] * data.x, np.exp(point[2]))
        seen = model.logpdf(data.y) - is_cut * model.logsf(2)
        return -np.where(data.y > 2, seen, model.logcdf(2)).sum()

    intercept, slope, _ = optimize.minimize(loss, [0, 0.5, 0]).x
    found = posterior(f"y | {limit} ~ x", data)
    assert_near(found["Intercept"], intercept)
    assert_near(found["x"], slope)


def test_group_intercepts_may_undo_their_correlated_slopes_far_from_the_origin():
    rng, data = grouped(60, 20)
    data["y"] = rng.normal(data.a + data.x * rng.normal(0, 0.5, 60)[data.g], 0.5)
    formula = f"y ~ {MEANS} + (1 + x|p|g)"
    model = lm.Model(formula, data.assign(x=data.x + 50))
    assert model.table.slots["1|g"].prior.args["sigma"].args["sigma"] > 50 * 0.5


def test_the_intercepts_prior_at_zero_allows_for_the_slopes():
    rng, data = grouped(50, 10)
    data = data.assign(x=data.x + 2_000, y=rng.normal(data.x))
    columns = np.column_stack([np.ones(len(data)), data.x, data.groupby("g").x.transform("mean")])
    found = posterior(f"y ~ {MEANS}", data, center_predictors=False)
    for name, expected in zip(["Intercept", "x"], np.linalg.lstsq(columns, data.y)[0], strict=False):
        assert_near(found[name], expected, 0.2)


def test_a_gaussian_process_takes_the_responses_units():
    def curves(formula, data):
        model = lm.Model(formula, data)
        model.build()
        name = "hsgp(w, m=5, c=2)"
        return pm.draw(model.backend.model[name], 2_000, random_seed=0, mode="FAST_COMPILE").std()

    data = grouped_data().assign(y=lambda d: d.y / d.y.std(ddof=0))
    bambis = curves("y ~ hsgp(w, m=5, c=2)", data)
    moved = data.assign(y=1e4 * data.y, w=30 * data.w)
    assert curves(f"y ~ hsgp(w, m=5, c=2) + {MEANS}", moved) == pytest.approx(1e4 * bambis, rel=0.15)


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(
    st.sampled_from(
        [("y", "gaussian"), ("b", "bernoulli"), ("k", "poisson"), ("o", "cumulative"), ("f", "categorical")]
    ),
    st.floats(-6, 6),
    st.floats(-1e4, 1e4),
    st.randoms(use_true_random=False),
)
def test_a_columns_units_and_the_rows_order_change_no_default(response, power, origin, random):
    def scales(data):
        slots = lm.Model(f"{response[0]} ~ w + d + {LATENT}", data, family=response[1]).table.slots
        priors = {name: s.prior.args["sigma"] if s.effect else s.prior for name, s in slots.items()}
        return {
            (name, key): np.ravel(p.args[key]) for name, p in priors.items() for key in ("mu", "sigma") if key in p.args
        }

    data, factor = grouped_data(), 10**power
    moved = data.assign(w=factor * (data.w + origin)).iloc[random.sample(range(len(data)), len(data))]
    expected, found = scales(data), scales(moved)
    for (name, key), values in expected.items():
        per_unit = factor if name in ("w", "x_w", "x_between(w, gr=g)") else 1
        np.testing.assert_allclose(found[name, key] * per_unit, values, rtol=1e-6, atol=1e-9, err_msg=name)


def test_every_rung_of_a_comparison_follows_the_data():
    data = ratings()[:600]
    options = {"family": "cumulative", "random_seed": 1, "progressbar": False, "chains": 2}
    table = lm.compare_estimators("y ~ x", data, "x", "g", rungs=["naive", "multilevel"], **options).table()
    within = table.query("quantity == 'within'")
    assert len(within) == 2 and (abs(within["mean"] - 0.35) < 2.5 * within["sd"]).all()


# Little data


@pytest.mark.parametrize(
    ("family", "terms"), [(f, MEANS + g) for f in ("bernoulli", "poisson") for g in ("", " + (1|g)")]
)
def test_a_small_fit_with_a_separated_level_converges(family, terms):
    rng, data = grouped(20, 4)
    data["rare"] = (data.index % 17 == 0).astype(int)
    data["y"] = rng.binomial(1, expit(0.7 * data.x + data.u)) * (1 - data.rare)
    assert -8 < posterior(f"y ~ rare + {terms}", data, family=family)["rare"].mean() < 0


# Thresholds


@pytest.mark.parametrize("family", ["cumulative", "sratio"])
@pytest.mark.parametrize("terms", ["x", MEANS])
def test_an_addressed_prior_of_thresholds_applies_at_the_predictors_means(family, terms):
    def slope(data, priors):
        return posterior(f"y ~ {terms}", data, family=family, priors=priors)

    data, addressed = ratings()[:300], lm.set_prior("normal(0, 1.5)", class_="Intercept")
    far, centred = slope(data, addressed), slope(data.assign(x=data.x - data.x.mean()), addressed)
    assert_near(far["x"], centred["x"].mean(), 0.15)
    shift = data.x.mean() * sum(far[name] for name in terms.split(" + "))
    assert_near((far["threshold"] - shift)[..., 0], centred["threshold"][..., 0].mean(), 0.15)


def test_a_named_prior_of_thresholds_applies_at_zero_in_bambis_formulas():
    model = lm.Model("y ~ x", ratings(), family="cumulative", priors=lm.set_prior("normal(0, 9)", class_="Intercept"))
    linear = model.design.outcome.predictors["p"]
    assert model.table.centring(linear)
    model.set_priors({"threshold": "normal(0, 9)"})
    assert not model.table.centring(linear)


# The warning


def far_from_zero():
    rng, data = grouped(20, 10)
    return data.assign(y=rng.normal(1_000 + data.x), f=np.resize(["a", "b"], len(data)))


def steep():
    rng, data = grouped(100, 8)
    return data.assign(y=rng.binomial(1, expit(4 * data.x)))


CONFLICTS = {
    "rare outcome": ("p(k, n) ~ x + (1|g)", rare_counts, "binomial", "Intercept", -11.5),
    "thresholds": ("y ~ x", lambda: ratings().eval("x = x - 100"), "cumulative", "x", 0.35),
    "uncentred thresholds": ("y ~ x", ratings, "cumulative", "x", 0.35),
    "strong predictor": ("y ~ x", steep, "bernoulli", "x", 4),
    "cell means": ("y ~ 0 + f + x", far_from_zero, "gaussian", "sigma", 1),
    "units": ("y ~ x", lambda: far_from_zero().eval("y = 100 * y"), "laplace", "x", 100),
}


@pytest.mark.parametrize("kind", CONFLICTS)
def test_bambis_prior_in_conflict_is_warned_of_and_the_remedy_works(kind):
    formula, data, family, name, truth = CONFLICTS[kind]
    with pytest.warns(lm.SpecificationWarning, match="default prior.*auto_scale='data'"):
        lm.Model(formula, data(), family=family).fit(random_seed=1, progressbar=False)
    model, idata = fitted(formula, data(), family=family, auto_scale="data")
    assert not any(finding.is_contradicted for finding in prior_conflicts(model.read(idata)))
    assert_near(idata["posterior"][name], truth, 2.5)


@pytest.mark.parametrize(
    ("formula", "data", "options"),
    [
        ("p(k, n) ~ x", rare_counts, {"family": "binomial"}),  # far out, but the data overrules it
        ("y ~ x", steep, {"family": "bernoulli", "priors": {"x": "normal(0, 0.1)"}}),  # the user's own
        ("y ~ I(x > 0)", lambda: steep()[:12].assign(y=lambda d: 1 * (d.x > 0)), {"family": "bernoulli"}),
        ("y ~ x", lambda: steep().eval("y = x + a / 1e4"), {}),  # sigma is tiny
    ],
    ids=["overruled", "chosen", "separated", "precise"],
)
def test_no_warning_where_a_prior_is_harmless_or_chosen_or_all_there_is(formula, data, options):
    model, idata = fitted(formula, data(), **options)
    assert [finding.is_contradicted for finding in prior_conflicts(model.read(idata))] == [False]


def test_the_reported_pull_is_that_of_the_closed_form():
    """With sigma known, a normal prior moves the mean by its distance times the posterior's share of the variance."""
    data = pd.DataFrame({"x": np.resize([-1.0, 1], 100)}).assign(y=lambda d: d.x)
    data["y"] += np.resize([0.1, 0.1, -0.1, -0.1], 100)
    model, idata = fitted("y ~ 0 + x", data, priors={"sigma": "constant(10)"})
    prior_variance = (2.5 * data.y.std(ddof=0)) ** 2
    variance = 1 / (1 + 1 / prior_variance)
    (finding,) = prior_conflicts(model.read(idata))
    assert finding.statistic == pytest.approx(variance * variance**0.5 / prior_variance, abs=0.02)
