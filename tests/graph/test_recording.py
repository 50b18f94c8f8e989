"""Censoring, truncation and weights, against SciPy's distributions and brute-force integrals."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytensor
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import latentmundlak as lm
from tests.helpers import evaluate, grouped_data, log_likelihood, posterior_at, vector_at

pytestmark = pytest.mark.filterwarnings("ignore:The weights of")


@pytest.fixture(autouse=True)
def uncompiled():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


class Inflated:
    """A count that is zero with probability 1 - psi, and otherwise follows `base`, without its zeros if a hurdle."""

    def __init__(self, base, psi, is_hurdle=False):
        self.base, self.psi, self.lost = base, psi, base.cdf(0) if is_hurdle else 0

    def cdf(self, y):
        return np.where(y < 0, 0, 1 - self.psi + self.psi * (self.base.cdf(y) - self.lost) / (1 - self.lost))

    def pmf(self, y):
        return self.cdf(y) - self.cdf(y - 1)


# Each family's other parameters, and SciPy's distribution at a predictor.
LAWS = {
    "gaussian": ({"sigma": 1.3}, lambda eta: stats.norm(eta, 1.3)),
    "t": ({"sigma": 1.3, "nu": 4}, lambda eta: stats.t(4, eta, 1.3)),
    "laplace": ({"b": 1.3}, lambda eta: stats.laplace(eta, 1.3)),
    "lognormal": ({"sigma": 0.7}, lambda eta: stats.lognorm(0.7, scale=np.exp(eta))),
    "exponential": ({}, lambda eta: stats.expon(scale=np.exp(eta))),
    "weibull": ({"alpha": 1.7}, lambda eta: stats.weibull_min(1.7, scale=np.exp(eta) / special.gamma(1 + 1 / 1.7))),
    "gamma": ({"alpha": 2.5}, lambda eta: stats.gamma(2.5, scale=np.exp(eta) / 2.5)),
    "wald": ({"lam": 6}, lambda eta: stats.invgauss(np.exp(eta) / 6, scale=6)),
    "exgaussian": ({"sigma": 1.3, "nu": 0.9}, lambda eta: stats.exponnorm(0.9 / 1.3, eta, 1.3)),
    "beta": ({"kappa": 5}, lambda eta: stats.beta(5 * special.expit(eta), 5 * special.expit(-eta))),
    "poisson": ({}, lambda eta: stats.poisson(np.exp(eta))),
    "negativebinomial": ({"alpha": 3}, lambda eta: stats.nbinom(3, 3 / (3 + np.exp(eta)))),
    "binomial": ({}, lambda eta: stats.binom(9, special.expit(eta))),
    "zero_inflated_poisson": ({"psi": 0.7}, lambda eta: Inflated(stats.poisson(np.exp(eta)), 0.7)),
    "hurdle_poisson": ({"psi": 0.7}, lambda eta: Inflated(stats.poisson(np.exp(eta)), 0.7, is_hurdle=True)),
}
COEFFICIENTS = {"Intercept": 1.0, "x": 0.3}


def recorded(family):
    """Every status with every kind of bounds."""
    is_count = hasattr(LAWS[family][1](0.0), "pmf")
    unit = 0.1 if family == "beta" else 1
    rows = itertools.product(["none", "left", "right", "interval"], [-np.inf, 0, unit], [7 * unit, np.inf])
    data = pd.DataFrame(rows, columns=["status", "lb", "ub"])
    rng = np.random.default_rng(0)
    data["y"] = unit * (rng.integers(2, 5, len(data)) if is_count else rng.uniform(1.5, 4.5, len(data)))
    data["y2"] = (data["y"] + 2 * unit).where(data["status"] == "interval")
    return data.assign(x=rng.normal(size=len(data)), w=rng.integers(0, 4, len(data)), n=9)


def model_of(left, data, family):
    if family == "binomial":
        left += " + trials(n)" if "|" in left else " | trials(n)"
    return lm.Model(f"{left} ~ x", data, family=family, link="log" if family in ("gamma", "wald") else None)


def expected_densities(family, data, includes_limit=False):
    law = LAWS[family][1](1 + 0.3 * data["x"].to_numpy())
    step = 1 * hasattr(law, "pmf")
    y, floor, ceiling = data["y"].to_numpy(), data["lb"].to_numpy() - step, data["ub"].to_numpy()
    low = np.where(data["status"] == "left", floor, y - step * includes_limit)
    high = np.select([data["status"] == "left", data["status"] == "interval"], [y, data["y2"]], ceiling)
    own = np.where(data["status"] == "none", (law.pmf if step else law.pdf)(y), law.cdf(high) - law.cdf(low))
    return data["w"].to_numpy() * np.log(own / (law.cdf(ceiling) - law.cdf(floor)))


def pointwise(model, values, data=None):
    idata = model.compute_log_likelihood(posterior_at(model, values, draws=2), data=data, inplace=False)
    return idata["log_likelihood"].to_dataset().to_dataarray().to_numpy()[0, 0, 0]


def in_pymc(model, values, with_gradient=True):
    """The observed variable's log density in the general model and, if asked for, the gradient of its sum."""
    model.build()
    general, means = model.backend.model, model.data[["x"]].mean()
    (observed,) = general.observed_RVs
    point = {}
    for variable in general.free_RVs:
        value = np.asarray(values[variable.name] + (variable.name == "Intercept") * values["x"] * means["x"], float)
        transform = general.rvs_to_transforms[variable]
        moved = value if transform is None else transform.forward(value, *variable.owner.inputs).eval()
        point[general.rvs_to_values[variable].name] = moved
    density = general.logp([observed], sum=False)[0]
    gradient = pytensor.grad(density.sum(), general.value_vars, disconnected_inputs="ignore") if with_gradient else []
    found = general.compile_fn([density, *gradient], inputs=general.value_vars)(point)
    return found[0], found[1:]


@pytest.mark.parametrize("family", LAWS)
def test_every_status_and_bound_has_scipys_probability(family):
    data, values = recorded(family), COEFFICIENTS | LAWS[family][0]
    model = model_of("y | weights(w) + trunc(lb=lb, ub=ub) + cens(status, y2)", data, family)
    expected = expected_densities(family, data)
    assert log_likelihood(model, values) == pytest.approx(expected.sum())
    np.testing.assert_allclose(pointwise(model, values), expected, atol=1e-9)
    np.testing.assert_allclose(pointwise(model, values, data[::-3]), expected[::-3], atol=1e-9)
    densities, gradient = in_pymc(model, values, family in ("gaussian", "weibull", "poisson"))
    np.testing.assert_allclose(densities, expected, atol=1e-9)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("family", ["weibull", "poisson"])
@pytest.mark.parametrize(
    "order", [*itertools.permutations(["censored({}, y2, status)", "truncated({}, lb, ub=ub)", "weighted({}, w)"])]
)
def test_bambis_calls_nest_in_any_order(family, order):
    data = recorded(family)
    model = model_of(order[0].format(order[1].format(order[2].format("y"))), data, family)
    expected = expected_densities(family, data, includes_limit=True)
    assert log_likelihood(model, COEFFICIENTS | LAWS[family][0]) == pytest.approx(expected.sum())
    assert "Censored: 6 rows on the left, 6 on the right, 6 in an interval" in str(model)


def test_the_two_spellings_mix():
    data, values = recorded("gaussian"), COEFFICIENTS | {"sigma": 1.3}
    model = model_of("censored(y, y2, status) | weights(w) + trunc(lb, ub)", data, "gaussian")
    assert log_likelihood(model, values) == pytest.approx(expected_densities("gaussian", data).sum())


@pytest.mark.parametrize("left", ["y | cens(c)", "censored(y, c)", "y | cens(1 - event)", "censored(y, event == 0)"])
@pytest.mark.parametrize("dtype", [int, float, bool, "Int8", "boolean", "category"])
def test_a_status_of_ones_is_censored_on_the_right(left, dtype):
    data = pd.DataFrame({"y": [1.0, 2, 3, 4], "event": [1, 0, 0, 1], "x": [0, 1, 0, 1]})
    model = lm.Model(f"{left} ~ x", data.assign(c=(1 - data["event"]).astype(dtype)), family="exponential")
    assert log_likelihood(model, {"Intercept": np.log(5), "x": 0}) == pytest.approx(-2 * np.log(5) - 10 / 5)
    assert "2 rows on the right" in str(model)


@pytest.mark.parametrize(
    ("family", "y", "y2"),
    [("gaussian", 60, 61), ("gaussian", -61, -60), ("exponential", 900, 910), ("gamma", 200, 210), ("poisson", 40, 45)],
)
def test_far_tails_keep_their_digits(family, y, y2):
    data = pd.DataFrame({"y": [y, y, 3], "y2": y2, "status": ["interval", "right" if y > 0 else "left", "none"]})
    values, law = COEFFICIENTS | {"x": 0} | LAWS[family][0], LAWS[family][1](1.0)
    model = model_of("y | cens(status, y2)", data.assign(x=[0, 1, 2]), family)
    near, far = (law.logsf(y), law.logsf(y2)) if y > 0 else (law.logcdf(y2), law.logcdf(y))
    expected = [near + np.log1p(-np.exp(far - near)), law.logsf(y) if y > 0 else law.logcdf(y)]
    densities, gradient = in_pymc(model, values)
    np.testing.assert_allclose(densities[:2], expected, rtol=1e-9)
    assert np.isfinite(gradient).all()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.sampled_from(["gaussian", "weibull", "poisson"]), st.lists(st.integers(2, 12), min_size=1, unique=True))
def test_the_cells_of_a_truncated_range_add_up_to_one(family, cuts):
    cuts = sorted(cuts)
    status = ["left", *["interval"] * (len(cuts) - 1), "right"]
    data = pd.DataFrame({"y": [cuts[0], *cuts], "y2": [0, *cuts[1:], 0], "status": status, "x": range(len(status))})
    model = lm.Model("y | cens(status, y2) + trunc(lb=1, ub=13) ~ x", data, family=family)
    assert np.exp(pointwise(model, {"Intercept": 1, "x": 0} | LAWS[family][0])).sum() == pytest.approx(1)


def test_known_standard_errors_and_gaps_stand_beside_censoring():
    data = grouped_data().assign(c=lambda d: (d["b"] * 1.0).mask(d["y_gaps"].isna()))
    model = lm.Model("y_gaps | se(s, sigma=True) + cens(c) + mi() + weights(k) ~ x", data)
    seen = data.dropna(subset="y_gaps")
    law = stats.norm(1 + 0.3 * seen["x"], np.hypot(seen["s"], 0.8))
    expected = seen["k"] * np.where(seen["c"], law.logsf(seen["y"]), law.logpdf(seen["y"]))
    np.testing.assert_allclose(pointwise(model, COEFFICIENTS | {"sigma": 0.8}), expected)


@pytest.mark.parametrize(
    ("left", "family", "values"),
    [
        ("b", "bernoulli", COEFFICIENTS),
        ("p(k, n)", "binomial", COEFFICIENTS),
        ("o", "cumulative", {"x": 0.3, "threshold": [-0.5, 1]}),
        ("f", "categorical", {"Intercept": [0.2, -0.4], "x": [0.3, 0.1]}),
        ("counts(k, b, n)", "multinomial", {"Intercept": [0.2, -0.4], "x": [0.3, 0.1]}),
    ],
)
@pytest.mark.parametrize("spelling", ["weighted({}, times)", "{} | weights(times)"])
def test_a_weight_repeats_its_row_in_any_family(left, family, values, spelling):
    data = grouped_data().assign(times=lambda d: 1 + d.index % 3)
    model = lm.Model(f"{spelling.format(left)} ~ x", data, family=family, center_predictors=False)
    repeated = lm.Model(f"{left} ~ x", data.loc[data.index.repeat(data["times"])], family=family)
    expected = log_likelihood(repeated, values)
    assert log_likelihood(model, values) == pytest.approx(expected)
    assert pointwise(model, values).sum() == pytest.approx(expected)
    assert f"the fit counts {data['times'].sum()} rows" in str(model)
    model.build()
    general = model.backend.model
    assert general.compile_fn(general.observedlogp, inputs=general.value_vars)(general.initial_point()) < 0
    drawn = model.predict(posterior_at(model, values, draws=2), kind="response", inplace=False)
    shapes = [tree.to_dataset().to_dataarray().shape[3:] for tree in (drawn["posterior_predictive"],)]
    assert shapes == [model.prior_predictive(draws=2)["prior_predictive"].to_dataset().to_dataarray().shape[3:]]


GROUPED = COEFFICIENTS | {"sigma": 0.9, "1|g_sigma": 0.7}


def weighted_integral(rows):
    """Of the rows' weighted likelihood over their group's effect."""

    def density(effect):
        own = stats.norm.logpdf(rows["y"], 1 + 0.3 * rows["x"] + effect, 0.9)
        return np.exp((rows["times"] * own).sum()) * stats.norm.pdf(effect, 0, 0.7)

    grid = np.linspace(-7, 7, 141)
    return np.log(integrate.trapezoid([density(effect) for effect in grid], grid))


@pytest.mark.parametrize("left", ["weighted(y, times)", "y | weights(times)"])
def test_a_weighted_gaussian_model_collapses_and_scores_exactly(left):
    data = grouped_data(sizes=(1, 2, 3)).assign(times=[2, 0, 1.5, 0.3, 3, 1])
    model = lm.Model(f"{left} ~ x + (1|g)", data)
    assert not model.plan(True).density.sampled()
    whole = data.groupby("g").apply(weighted_integral)
    assert log_likelihood(model, GROUPED) == pytest.approx(whole.sum())
    fit = model.read(posterior_at(model, GROUPED, draws=4))
    scores = {
        by: lm.results.cross_validation.held_out_log_likelihood(fit, by).to_dataarray()[0, 0, 0] for by in (None, "g")
    }
    rest = [weighted_integral(data.drop(index=row).query(f"g == {group}")) for row, group in data["g"].items()]
    np.testing.assert_allclose(scores[None], whole[data["g"]] - rest, atol=1e-8)
    np.testing.assert_allclose(scores["g"], whole, atol=1e-8)


def test_weights_beside_a_latent_mean_leave_nothing_to_sample():
    model = lm.Model("y | weights(k) ~ x + latent(x, gr=g) + (1 + x|p|g)", grouped_data())
    assert not model.plan(True).density.sampled()


@pytest.mark.parametrize(
    ("family", "lb", "ub"),
    [
        ("gaussian", 0, np.inf),
        ("gaussian", 30, np.inf),
        ("gaussian", -21, -20),
        ("t", -np.inf, -50),
        ("weibull", 0, 0.01),
        ("gamma", 40, np.inf),
        ("poisson", 1, np.inf),
        ("poisson", 19.5, 23),
        ("binomial", 0, 1),
    ],
)
def test_predictions_follow_the_truncated_distribution(family, lb, ub):
    data, law = recorded(family), LAWS[family][1](1.0)
    model = model_of("y | trunc(lb=lb, ub=ub)", data, family)
    new = pd.DataFrame({"x": 0.0, "lb": [lb, -np.inf], "ub": [ub, np.inf], "n": 9})
    idata = posterior_at(model, COEFFICIENTS | LAWS[family][0], draws=1000)
    drawn = model.predict(idata, kind="response", data=new, inplace=False, random_seed=1)["posterior_predictive"]["y"]
    bounded, free = drawn.to_numpy().reshape(-1, 2).T
    assert lb <= bounded.min() and bounded.max() <= ub
    tail, floor = law.sf if lb > 5 else law.cdf, np.ceil(lb) - 1 if hasattr(law, "pmf") else lb
    shares = (tail(bounded) - tail(floor)) / (tail(ub) - tail(floor))
    for values, expected in ((bounded, shares), (free, law.cdf(free))):
        assert np.abs(stats.rankdata(values, "max") / 1000 - expected).max() < 0.062  # the 0.1% point


@pytest.mark.parametrize(
    ("left", "is_inside"),
    [("truncated(y, 1)", False), ("constrained(y, 1)", True), ("weighted(constrained(y, 1), w)", True)],
)
def test_bambis_calls_predict_as_in_bambi(left, is_inside):
    model = model_of(left, recorded("gaussian"), "gaussian")
    idata = model.predict(posterior_at(model, COEFFICIENTS | {"sigma": 1}, draws=20), kind="response", inplace=False)
    assert (idata["posterior_predictive"][left].min() >= 1) == is_inside


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_prior_draws_respect_the_bounds(family):
    data = recorded(family)
    model = model_of("y | trunc(lb=lb, ub=ub) + cens(status, y2) + weights(w)", data, family)
    model.build()
    drawn = model.prior_predictive(draws=10, random_seed=1)["prior_predictive"]["y"].to_numpy()
    assert ((drawn >= data["lb"].to_numpy()) & (drawn <= data["ub"].to_numpy())).all()
    assert len(np.unique(drawn)) > 5


@pytest.mark.parametrize("additions", ["cens(c)", "cens(c) + trunc(lb=-3)", "trunc(lb=-3, ub=3)", "trunc(ub=3)"])
def test_an_imputed_predictor_is_integrated_over_its_own_range(additions):
    """The first row is a gap, or is known only to lie below a detection limit."""
    is_censored = "cens" in additions
    data = pd.DataFrame({"x": [-0.5 if is_censored else np.nan, 0.2, 1, 2], "c": [-1, 0, 0, 0], "y": [0, 1, 3, 2.0]})
    formula = lm.bf("y ~ mi(x)") + lm.bf(f"x | mi() + {additions} ~ 1")
    model = lm.Model(formula, data)
    values = {"Intercept": 1, "mi(x)": 0.8, "sigma": 0.9, "x_Intercept": 0.4, "x_sigma": 1.2}
    lb, ub = -3 if "lb" in additions else -np.inf, 3 if "ub" in additions else np.inf
    law = stats.truncnorm((lb - 0.4) / 1.2, (ub - 0.4) / 1.2, 0.4, 1.2)

    def joint(x, y):
        return law.pdf(x) * stats.norm.pdf(y, 1 + 0.8 * x, 0.9)

    expected = integrate.quad(joint, lb, -0.5 if is_censored else ub, (0,))[0] * joint(data["x"], data["y"])[1:].prod()
    total, grid = model.plan(True).density.total(), np.linspace(-20, 12, 161)
    found = [evaluate([total], vector_at(model, values), {"x_latent": np.array([z, 0, 0, 0])})[0][0] for z in grid]
    assert integrate.trapezoid(np.exp(found) * stats.norm.pdf(grid), grid) == pytest.approx(expected, rel=1e-4)


def test_correlated_residuals_share_their_weights():
    data = grouped_data().assign(times=lambda d: 1 + d.index % 3)
    values = {"Intercept": 1, "sigma": 2, "x_Intercept": 0.3, "x_sigma": 1.5, "cor(y, x)": 0.4}
    first = lm.bf("y | weights(times) ~ 1") + lm.set_rescor(True)
    expected = stats.multivariate_normal([1, 0.3], [[4, 1.2], [1.2, 2.25]]).logpdf(data[["y", "x"]]) @ data["times"]
    assert log_likelihood(lm.Model(first + lm.bf("x | weights(times) ~ 1"), data), values) == pytest.approx(expected)
    with pytest.raises(lm.ModelError, match="same weights"):
        lm.Model(first + lm.bf("x ~ 1"), data)


@pytest.mark.parametrize("left", ["y | cens(status, y2) + trunc(lb, ub)", "weighted(censored(y, y2, status), w)"])
def test_a_fit_is_saved_with_its_recording(left, tmp_path):
    model = model_of(left, recorded("poisson"), "poisson")
    idata = model.fit(20, chains=1, cores=1, random_seed=1, progressbar=False, compute_convergence_checks=False)
    model.save(tmp_path / "fit", idata)
    loaded, draws = lm.load(tmp_path / "fit")
    assert loaded.waic(draws).elpd == model.waic(idata).elpd


REFUSED = [
    ("y | cens(f)", "gaussian", "holds 'b', 'c', 'a' in rows|must be 'left', 'none'"),
    ("y | cens(b + 1)", "gaussian", "needs the interval's upper end"),
    ("y | cens(2 * b, y - 1)", "gaussian", "must be above its lower end"),
    ("y | cens(1)", "gaussian", "same side in every row"),
    ("y | cens(b) + mi(s)", "gaussian", "both censored and measured with error"),
    ("y | trunc(lb=0)", "gaussian", "lies outside its bounds; see rows"),
    ("y | trunc(lb=1, ub=0)", "gaussian", "leave no value"),
    ("y | trunc(lb=x_gaps - 50)", "gaussian", "'x_gaps' is missing in rows 2, 7, 11"),
    ("y | weights(x)", "gaussian", "Weights must be positive"),
    ("y | weights(0)", "gaussian", "0 in every row"),
    ("y | weights(k) + mi(s)", "t", "unknown true values"),
    ("weighted(y, k) | weights(n)", "gaussian", "weighted twice"),
    ("truncated(constrained(y, -50), ub=50)", "gaussian", "truncated twice"),
    ("truncated(y)", "gaussian", "at least one of the bounds"),
    ("censored(y)", "gaussian", "2 or 3 argument"),
    ("o | cens(b)", "cumulative", "no distribution function"),
    ("y | cens(b)", "vonmises", "no distribution function"),
    ("k | cens(-1 * (k == 0))", "weibull", "outside its bounds or its family's range"),
    ("censored(y, b)", "weibull", "must be positive|outside its bounds or its family's range"),
]


@pytest.mark.parametrize(("left", "family", "message"), REFUSED)
def test_contradictions_are_refused(left, family, message):
    with pytest.raises(lm.ModelError, match=message):
        lm.Model(f"{left} ~ x", grouped_data(), family=family)


def test_new_rows_need_sound_bounds():
    data = recorded("gaussian")
    model = model_of("y | trunc(lb=lb)", data, "gaussian")
    idata = posterior_at(model, COEFFICIENTS | {"sigma": 1}, draws=2)
    model.predict(idata, data=data[["x"]])
    for new, message in ((data[["x"]], "no column 'lb'"), (data.assign(lb=np.nan), "bound lb of y is missing")):
        with pytest.raises(lm.ModelError, match=message):
            model.predict(idata, kind="response", data=new)
    with pytest.raises(lm.ModelError, match="outside its bounds"):
        model.compute_log_likelihood(idata, data=data.assign(lb=3))


@pytest.mark.parametrize("left", ["weighted(y, w)", "y | weights(w)"])
@pytest.mark.parametrize(("weights", "count"), [(2500, "55,000"), (0.5, "11"), (3, None)])
def test_weights_that_may_be_a_surveys_say_how_many_rows_count(left, weights, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lm.Model(f"{left} ~ x", grouped_data().assign(w=weights))
    texts = [str(warning.message) for warning in caught]
    assert [f"counts {count} rows" in text and "sampling_weights=" in text for text in texts] == [True] * bool(count)


@pytest.mark.parametrize("terms", ["x", "x + (1|g)"])
def test_bambis_model_with_values_outside_the_bounds_is_built_but_not_fitted(terms):
    with pytest.warns(UserWarning, match="outside its bounds in rows"):
        model = lm.Model(f"truncated(y, 0) ~ {terms}", grouped_data())
    with pytest.raises(lm.ModelError, match="zero probability"):
        model.fit(progressbar=False)
