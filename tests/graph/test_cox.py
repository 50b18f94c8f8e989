"""The cox family against R's survival, its own definition and known truth."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import latentmundlak as lm
from latentmundlak.design.measured.baseline import Baseline, Spells
from latentmundlak.results.specification.omitted_means import omitted_means
from tests.helpers import log_likelihood
from tests.invention import invented_posterior

REFERENCE = Path(__file__).parents[1] / "reference"
EYES, HEART = (pd.read_csv(REFERENCE / f"{name}.csv") for name in ("diabetic", "heart"))
R = pd.read_csv(REFERENCE / "survival.csv", index_col=["case", "term"])
PLAIN = "time | cens(1 - status) ~ trt + risk + age"
QUICK = {"draws": 500, "chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}


def cox(formula, data, **options):
    return lm.Model(formula, data, family="cox", **options)


@pytest.fixture(scope="module")
def eyes():
    model = cox(PLAIN, EYES)
    return model, model.fit(**QUICK)


@pytest.mark.parametrize(
    ("case", "formula", "data"),
    [
        ("diabetic", PLAIN, EYES),
        ("heart", "stop | cens(1 - event) + trunc(lb=start) ~ age + year + surgery + transplant", HEART),
        ("heart", "censored(truncated(stop, start), 1 - event) ~ age + year + surgery + transplant", HEART),
    ],
)
def test_hazard_ratios_are_those_of_the_partial_likelihood(case, formula, data):
    model, expected = cox(formula, data), R.loc[case]
    found = model.summary(model.fit(random_seed=1, progressbar=False)).loc[expected.index]
    assert (abs(found["mean"] - expected["estimate"]) < 0.25 * expected["se"]).all()
    np.testing.assert_allclose(found["sd"], expected["se"], rtol=0.1)


def test_a_frailty_model_is_near_the_penalised_fit():
    model, expected = cox(f"{PLAIN} + (1|id)", EYES), R.loc["frailty"]
    found = model.summary(model.fit(**QUICK)).loc[expected.index]
    assert (abs(found["mean"] - expected["estimate"]) < 0.5 * expected["se"]).all()


@pytest.mark.parametrize("target", ["mean", "survival"])
def test_a_survival_curve_is_breslows(eyes, target):
    expected = R.loc["curve"]
    grid = {"time": expected.index.astype(float).tolist(), "trt": [1], "risk": [9], "age": [20]}
    found = lm.interpret.predictions(*eyes, grid, target=target).summary
    assert (abs(found["estimate"].to_numpy() - expected["estimate"]) < 0.5 * expected["se"]).all()


def cohort(size=60, seed=0):
    rng = np.random.default_rng(seed)
    entry = rng.uniform(0.2, 1, size)
    time = entry + rng.exponential(1, size)
    columns = {"g": np.arange(size) // 3, "x": rng.normal(size=size), "entry": entry, "time": time}
    statuses = np.resize(["none", "none", "right", "left", "interval"], size)
    return pd.DataFrame(columns).assign(end=time + 0.7, ub=time + 2, status=statuses, w=np.resize([1, 2, 3], size))


class Law:
    """A hazard that is integrated numerically."""

    def __init__(self, model, seed=0):
        self.knots, count = np.array(model.design.outcome.coding.knots), model.design.outcome.coding.baseline.size
        ratios = np.random.default_rng(seed).uniform(0.3, 2, count - 1)
        self.values = {"Intercept": -0.3, "x": 0.4, "baseline": ratios}
        self.rates = np.exp(-0.3) * np.insert(ratios, (count - 1) // 2, 1)

    def hazard(self, time, x):
        return self.rates[np.sum(self.knots[1:-1] < time)] * np.exp(0.4 * x)

    def survival(self, time, x):
        points = self.knots[self.knots < time]
        return np.exp(-integrate.quad(self.hazard, 0, time, (x,), points=points)[0]) if time < np.inf else 0.0


@pytest.mark.parametrize("bounds", ["", "lb=entry", "lb=entry, ub=ub"])
def test_every_status_and_bound_has_its_probability(bounds):
    data = cohort()
    model = cox(f"time | cens(status, end) + weights(w){f' + trunc({bounds})' * bool(bounds)} ~ x", data)
    law, expected = Law(model), 0
    tied = {time: before for before, time in model.design.outcome.coding.ties}
    assert 0 < data.query("status == 'none'")["time"].isin(tied).mean() < 1
    for row in data.itertuples():
        first, now, end, last = (
            law.survival(time, row.x)
            for time in (row.entry * bool(bounds), row.time, row.end, row.ub if "ub" in bounds else np.inf)
        )
        chances = {"none": now * law.hazard(row.time, row.x), "right": now - last, "left": first - now}
        if row.time in tied:  # a weight repeats the event
            start = max(tied[row.time], row.entry * bool(bounds))
            chances["none"] = (law.survival(start, row.x) - now) / (row.time - start)
        expected += row.w * np.log(chances.get(row.status, now - end) / (first - last))
    assert log_likelihood(model, law.values) == pytest.approx(expected)


def test_the_pymc_model_has_the_same_density_and_draws_inside_the_bounds():
    data = cohort().assign(status=lambda d: d["status"] == "right")
    model = cox("time | cens(status) + trunc(lb=entry) ~ x", data, center_predictors=False)
    law = Law(model)
    model.build()
    general, point = (
        model.backend.model,
        {"Intercept": -0.3, "x": 0.4, "baseline_log__": np.log(law.values["baseline"])},
    )
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        assert general.compile_logp(general.observed_RVs)(point) == pytest.approx(log_likelihood(model, law.values))
        assert (model.prior_predictive(5, random_seed=0).prior_predictive["time"] >= data["entry"].to_numpy()).all()


@pytest.mark.parametrize("left", ["time", "time | trunc(lb=entry, ub=ub)"])
def test_drawn_times_follow_the_hazard(left):
    model, row = cox(f"{left} ~ x", cohort()), {"x": [0.5], "entry": [0.6], "ub": [2.5]}
    law = Law(model)
    idata = invented_posterior(model, draws=20_000, values=law.values)
    drawn = model.predict(idata, "response", pd.DataFrame(row), inplace=False, random_seed=0)
    levels = np.linspace(0, 1, 21)
    chances = np.array([law.survival(time, 0.5) for time in np.quantile(drawn.posterior_predictive["time"], levels)])
    first, last = (law.survival(time, 0.5) for time in ((0.6, 2.5) if "trunc" in left else (0, np.inf)))
    np.testing.assert_allclose((first - chances) / (first - last), levels, atol=0.01)


def simulated(shape, size=2000):
    rng = np.random.default_rng(0)
    x = rng.normal(size=size)
    time = shape(rng.exponential(np.exp(-x)))
    end = np.quantile(time, 0.85, method="lower")
    return pd.DataFrame({"x": x, "time": np.minimum(time, end), "lost": time > end})


@pytest.mark.parametrize(
    "shape",
    [lambda e: e**4, lambda e: 1e6 * e**0.2, lambda e: e + 5 * (e > 0.5), lambda e: np.ceil(2 * e)],
    ids=["falling", "rising", "pause", "whole years"],
)
def test_no_baseline_and_no_rounding_moves_the_hazard_ratio(shape):
    """With whole years, Efron's approximation gives 0.82."""
    model = cox("time | cens(lost) ~ x", simulated(shape))
    found = model.summary(model.fit(**QUICK)).loc["x"]
    assert abs(found["mean"] - 1) < 3 * found["sd"] < 0.12


def test_losses_that_are_dated_by_the_day_leave_events_in_whole_years_their_year():
    """Counted from the latest loss, the events were as good as exact, which gave 0.65."""
    data = simulated(lambda e: np.ceil(2 * e))
    leaves = np.random.default_rng(1).uniform(0, 30, len(data))
    data = data.assign(time=np.minimum(data.time, leaves), lost=data.lost | (leaves < data.time))
    model = cox("time | cens(lost) ~ x", data)
    found = model.summary(model.fit(**QUICK)).loc["x"]
    assert abs(found["mean"] - 1) < 3 * found["sd"] < 0.12


@pytest.mark.parametrize("visits", [1, 5])
def test_events_that_are_only_seen_at_irregular_visits(visits):
    rng = np.random.default_rng(0)
    x, seen = rng.normal(size=1500), np.sort(rng.uniform(0, 2, (1500, visits)))
    passed = (seen < rng.exponential(np.exp(-x))[:, None] ** 0.5).sum(axis=1)
    ends = np.column_stack([0 * x, seen, np.nan * x])[np.arange(1500), [passed, passed + 1]]
    data = pd.DataFrame({"x": x, "low": ends[0], "high": ends[1], "status": np.where(passed < visits, 2, 1)})
    model = cox("low | cens(status, high) ~ x", data)
    with warnings.catch_warnings(action="error", category=lm.ConvergenceWarning):
        found = model.summary(model.fit(random_seed=1, progressbar=False)).loc["x"]
    assert abs(found["mean"] - 1) < 3 * found["sd"] < 0.25


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 12), st.booleans(), st.integers(1, 40)), max_size=40))
def test_every_period_holds_an_event_and_has_a_name(rows):
    entries, lengths, is_event, weights = np.transpose([(0, 1, True, 1), (1, 5, True, 1), *rows])
    entries, exits, is_event = 1e4 + entries / 7, 1e4 + (entries + lengths) / 7, is_event.astype(bool)
    baseline = Baseline.of(Spells(entries, exits, exits, is_event, weights.astype(float)))
    assert baseline.holding(exits[is_event]).any(axis=0).all() and len(set(baseline.names)) == baseline.size > 1
    np.testing.assert_allclose(baseline.spent(entries, exits).sum(axis=1), exits - entries)
    assert all(before < time for before, time in baseline.ties)


MUNDLAK = "time | trunc(lb=entry) ~ x + between(x, gr=g)"


@pytest.mark.parametrize("family", ["cox", "weibull", "exponential", "lognormal", "gamma"])
def test_a_risk_difference_is_that_of_the_survival_curves(family):
    data = cohort().assign(x=lambda d: 1 * (d["x"] > 0))
    model = lm.Model(MUNDLAK, data, family=family, link="log" if family == "gamma" else None)
    idata = invented_posterior(model, draws=3)
    grid = {"x": [0, 1], "time": [1.5], "g": list(range(20))}
    curves = lm.interpret.predictions(model, idata, grid, target="survival").summary.groupby("x")["estimate"].mean()
    row = model.effects(idata, scale="response", at={"time": 1.5}).loc["within"]
    assert row["mean"] == pytest.approx(curves[0] - curves[1]) and "risk difference by 1.5" in row["scale"]


def test_a_curve_says_where_it_starts_and_takes_no_other_entry():
    model = cox(MUNDLAK, cohort().eval("entry = entry + 30").eval("time = time + 30"))
    idata = invented_posterior(model)
    with pytest.raises(lm.ModelError, match="does not depend on 'entry'"):
        lm.interpret.predictions(model, idata, {"time": [31.5], "entry": [31.0]})
    assert "from the earliest entry, at 30" in model.report(idata, scale="response", at={"time": 31.5}).to_markdown()


def test_frames_with_other_times_share_the_first_ones_periods():
    data = simulated(lambda e: e, 400)
    frames = [data, data.assign(time=data.time * np.random.default_rng(0).uniform(0.9, 1.1, len(data)))]
    model = cox("time | cens(lost) ~ x", frames)
    with warnings.catch_warnings(action="ignore"):
        pooled = model.summary(model.fit(**QUICK))
        alone = (single := cox("time | cens(lost) ~ x", data)).summary(single.fit(**QUICK))
    assert list(pooled.index) == list(alone.index)
    assert abs(pooled.loc["x", "mean"] - alone.loc["x", "mean"]) < 0.3 * alone.loc["x", "sd"]


def test_a_parametric_curve_is_scipys():
    model = lm.Model("time ~ x", cohort(), family="weibull")
    idata = invented_posterior(model, values={"Intercept": 0.2, "x": 0.5, "alpha": 2})
    found = lm.interpret.predictions(model, idata, {"time": [0.0, 1.0, 3.0], "x": [1.0]}, target="survival").summary
    law = stats.weibull_min(2, scale=np.exp(0.7) / stats.weibull_min(2).mean())
    np.testing.assert_allclose(found["estimate"], law.sf([0, 1, 3]))


@pytest.mark.parametrize(
    ("family", "name", "word"),
    [("cox", "hazard ratio", "earlier"), ("weibull", "time ratio", "later"), ("exponential", "time ratio", "later")],
)
def test_effects_say_which_way_they_point(family, name, word):
    model = lm.Model(MUNDLAK, cohort(), family=family)
    idata = invented_posterior(model, values={"x": 0.5})
    ratio = model.effects(idata, scale="ratio").loc["within"]
    assert ratio["mean"] == pytest.approx(np.exp(0.5)) and ratio["scale"] == f"{name} per unit"
    assert model.effects(idata).loc["within", "note"] == f"log {name}; positive means {word} events"


def test_everything_after_a_fit(tmp_path):
    data = cohort(150).assign(status=lambda d: d["status"] == "right", x=lambda d: d["x"] + d["g"] % 3)
    model = cox("time | cens(status) + trunc(lb=entry) ~ x + latent(x, gr=g) + (1|g)", data)
    idata = model.fit(**QUICK, compute_convergence_checks=False)
    report = model.report(idata, scale="ratio", robust="g")
    assert "120 events" in report.note and not report.table.index.get_level_values(1).str.contains("baseline").any()
    assert model.variances(idata).loc["residual_within", "mean"] == pytest.approx(np.pi**2 / 6)
    assert model.loo(idata).elpd == pytest.approx(model.waic(idata).elpd, rel=0.03)
    model.save(tmp_path / "fit", idata)
    again, loaded = lm.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(again.effects(loaded), model.effects(idata))
    assert again.design.outcome.coding.knots == model.design.outcome.coding.knots


@pytest.mark.parametrize("effect", [0, 1])
def test_the_end_of_follow_up_is_no_omitted_mean(effect):
    rng, g = np.random.default_rng(1), np.repeat(np.arange(500), 3)
    cohorts, other = rng.normal(size=(2, 500))[:, g]
    data = pd.DataFrame({"g": g, "x": rng.normal(0.7 * cohorts + 0.6 * other), "w": rng.normal(cohorts, 0.5)})
    time = rng.exponential(np.exp(-0.4 * data["x"] - effect * cohorts))
    data = data.assign(time=np.minimum(time, np.exp(cohorts)), lost=time > np.exp(cohorts))
    model = cox("time | cens(lost) ~ x + w + between(x, gr=g)", data)
    (finding,) = omitted_means(model.read(model.fit(**QUICK, compute_convergence_checks=False)))
    assert finding.is_contradicted == bool(effect)


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("time ~ x", {"time": lambda d: d["time"] - 1}, "cannot be negative"),
        ("time ~ x", {"time": lambda d: d["time"] // 1}, "must come after 0"),
        ("time | trunc(lb=time) ~ x", {}, "after its entry"),
        ("time | trunc(lb=entry) ~ x", {"entry": lambda d: d["entry"].mask(d.index == 3)}, "missing"),
        ("time | cens(status) ~ x", {"status": 1}, r"cens\(1 - event\)"),
        ("time | cens(status) ~ x", {}, "upper end"),
        ("time ~ 0 + x", {}, "needs its intercept"),
        (lm.bf("time ~ x", "baseline ~ x"), {}, "takes no formula"),
        ("time ~ latent(end, gr=g, family='cox')", {}, "has no mean"),
    ],
)
def test_refusals(formula, change, message):
    with pytest.raises(lm.ModelError, match=message):
        cox(formula, cohort().assign(**change))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, i: m.effects(i, scale="response"), "at={'time'"),
        (lambda m, i: m.effects(i, scale="response", at={"time": 99}), "end of follow-up"),
        (lambda m, i: m.effects(i, scale="response", at={"time": "late"}), "one finite number"),
        (lambda m, i: lm.interpret.predictions(m, i, {"time": [-1.0]}), "end of follow-up"),
        (lambda m, i: lm.interpret.slopes(m, i, "x", average_by="all"), "needs a time"),
        (lambda m, i: m.r2_score(i), "no expected value"),
    ],
)
def test_what_a_baseline_does_not_tell_is_refused(call, message):
    model = cox("time ~ x + between(x, gr=g)", cohort())
    with pytest.raises(lm.ModelError, match=message):
        call(model, invented_posterior(model))
