"""Time as people record it, the terms about a series, and what is refused."""

import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from tests.helpers import log_likelihood
from tests.invention import invented_posterior
from tests.series.dense import X, Y, diary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATA = diary(kept=0.7, waves=12)
STEPS = DATA["t"] - DATA.groupby("g")["t"].transform("min")
MINUTES = 180 * DATA["t"] + np.random.default_rng(0).uniform(0, 80, len(DATA)) + 500 * DATA["g"]
WHEN = pd.Timestamp("2024-03-01 09:00") + pd.to_timedelta(MINUTES, "min")
DAYS = pd.Timestamp("2024-03-25") + pd.to_timedelta(DATA["t"], "D")
TIMES = {
    "timestamps": (WHEN, "'3h'"),
    "in seconds": (WHEN.dt.as_unit("s"), "'180min'"),
    "with a zone": (WHEN.dt.tz_localize("Asia/Tokyo"), "'3h'"),
    "over a change of clocks": (DAYS.dt.tz_localize("Europe/Berlin"), "'D'"),
    "dates": (DAYS.dt.date, "'1D'"),
    "durations": (pd.to_timedelta(MINUTES, "min"), "'3h'"),
    "hours as numbers": (MINUTES / 60, "3"),
    "periods of three hours": (
        (pd.Timestamp("2024-03-01") + pd.to_timedelta(3 * DATA["t"], "h")).dt.to_period("3h"),
        None,
    ),
    "periods with a step": (WHEN.dt.to_period("min"), "'3h'"),
}


def density(times, step=None):
    lag = f"lag(y, gr=g, time=t, latent=True{f', step={step}' * bool(step)})"
    values = {"Intercept": 0.4, lag: 0.5, "1|g_sigma": 0.6, "sigma": 0.7, "start_sd": 1.4}
    return log_likelihood(lm.Model(f"y ~ {lag} + (1|g)", DATA.assign(t=times)), values)


@pytest.mark.parametrize(("times", "step"), TIMES.values(), ids=TIMES)
def test_times_count_in_whole_steps_from_each_groups_first(times, step):
    assert density(times, step) == pytest.approx(density(STEPS))


def test_new_timestamps_count_from_the_fitted_groups_first():
    model = lm.Model("y ~ lag(x, gr=g, time=when, step='3h')", DATA.assign(when=WHEN), dropna=True)
    idata, last = invented_posterior(model, values={"Intercept": 0}), WHEN[DATA["g"] == 0].idxmax()
    new = pd.DataFrame({"g": [0], "when": WHEN[last] + pd.Timedelta("3h")})
    posterior = model.predict(idata, data=new, inplace=False)["posterior"]
    np.testing.assert_allclose(
        posterior["mu"][..., 0], DATA["x"][last] * posterior["lag(x, gr=g, time=when, step='3h')"]
    )


def test_first_is_the_earliest_observed_value_even_in_a_dropped_row():
    data = diary(kept=1, gaps=0.2)
    model = lm.Model("y ~ lag(y, gr=g, time=t) + first(y, gr=g, time=t)", data, dropna=True)
    term, firsts = model.design.outcome.main.terms[-1], data.sort_values("t").groupby("g")["y"].first()
    np.testing.assert_array_equal(term.plug_in[:, 0], firsts[model.design.sample.frame["g"]])
    values = {"Intercept": 0, "lag(y, gr=g, time=t)": 0, term.name: 1}
    new = pd.DataFrame({"g": [0, 0], "t": [1, 2], "y": 9.0})
    mu = model.predict(invented_posterior(model, values=values), data=new, inplace=False)["posterior"]["mu"]
    np.testing.assert_allclose(mu, firsts[0])


def test_a_groups_true_slope_and_sd_include_its_moderators():
    data = DATA.assign(later=DATA["z"] ** 2)
    later = lm.bf(f"later ~ latent_slope(y, {Y}, gr=g) + latent_slope(y, w, gr=g) + latent_sd(y, gr=g)")
    model = lm.Model(later + lm.bf(f"y ~ (w + {Y}) * z + (1 + w + {Y}|g)", "sigma ~ z + (1|g)"), data)
    idata = model.predict(invented_posterior(model), inplace=False)
    draw, z = idata["posterior"].isel(chain=0, draw=0), data["z"].to_numpy()

    def own(common, moderated, effect):
        return draw[common].item() + draw[moderated].item() * z + draw[effect].to_numpy()[data["g"]]

    traits = [own(f"y_{term}", f"y_{term}:z", f"y_{term}|g") for term in (Y, "w")]
    traits.append(own("y_sigma_Intercept", "y_sigma_z", "y_sigma_1|g"))
    slopes = [draw[term.name].item() for term in model.design.outcome.main.slopes]
    np.testing.assert_allclose(draw["mu"], draw["Intercept"].item() + slopes @ np.array(traits))


def test_terms_that_follow_the_clock_belong_to_the_level():
    data = DATA.assign(age=DATA["z"] + DATA["t"] / 12, wave=DATA["t"].mod(3).map("abc".__getitem__))
    model = lm.Model(f"y ~ w + age:z + wave + x + latent(x, gr=g) + {Y} + (1|g)", data)
    ((_, member),), outcome = (series.members for series in model.design.series), model.design.outcome
    assert [outcome.term_at(place).name for place in member.inputs] == ["w"]
    assert [(outcome.term_at(place).name, name) for place, name in member.same_time] == [("x", "x")]
    assert "carries over x, w" in str(model) and "x is a series over t in each g; autoregressive" in str(model)


@pytest.mark.parametrize(("days", "clock"), [(7, "time=when, step='1D'"), (28, "time=t")])
def test_a_weekend_follows_the_clock_whoever_starts_when(days, clock):
    data = diary(people=40, waves=days)
    data["when"] = pd.Timestamp("2024-03-01 20:00") + pd.to_timedelta(data["t"] + 3 * data["g"], "D")
    data = data.assign(
        weekend=data["when"].dt.day_of_week > 4, treated=data["t"] > data["g"] % days, event=data["w"] > 1.5
    )
    model = lm.Model(f"y ~ weekend + treated + event + lag(y, gr=g, {clock}, latent=True) + (1|g)", data)
    inputs = model.design.series[0].members[0].inputs
    assert [model.design.outcome.term_at(place).name for place in inputs] == ["treated", "event"]


REFUSED = [
    ("y ~ lag(y, gr=g, time=when, latent=True)", "holds dates.*step='3h'"),
    ("y ~ lag(y, gr=g, time=when, step='6h', latent=True)", r"rows \d+, \d+.*share a step.*shorter step="),
    ("y ~ lag(y, gr=g, time=when, step='1M', latent=True)", "no fixed length"),
    ("y ~ lag(y, gr=g, time=when, step='3', latent=True)", "no fixed length"),
    ("y ~ lag(y, gr=g, time=when, step='1min', latent=True)", "one step apart"),
    ("y ~ lag(y, gr=g, time=t, step='3h', latent=True)", "must hold dates"),
    ("y ~ lag(y, gr=g, time=t, step=0, latent=True)", "positive number"),
    ("y ~ latent(x, gr=g, step=2)", "needs time="),
    (f"y ~ {Y} + lag(x, gr=g, time=u, latent=True)", "same gr=, time= and step="),
    (f"y ~ {Y}:w", "between groups, but not within"),
    (f"y ~ I({Y}**2)", "linearly|not known"),
    (lm.bf(f"y ~ {Y}", f"sigma ~ {X}"), "formula of the mean only"),
    (f"y ~ {X} + ar(time=t, gr=g)", "two steps back"),
    ("y ~ ar(time=t, gr=g, step=0.5)", "usual distance"),
    ("y ~ ar(time=t, gr=g, p=2)", "p=1 only"),
    ("y ~ x:ar(time=t, gr=g)", "by itself"),
    ("y ~ (ar(time=t, gr=g)|g)", "by itself"),
    (lm.bf("y ~ ar(time=t, gr=g)", family="t"), "needs a Gaussian y"),
    ("y ~ latent(b, gr=g, time=t)", "needs a Gaussian b"),
    ("y ~ latent(x, gr=g, size=30) + ar(time=t, gr=g)", "independent rows"),
    (f"y ~ latent(x, gr=g, adjusted=True) + {X}", "adjusted=True"),
    (f"y ~ mi(b_gaps) + {Y}", "discrete gaps of b_gaps"),
    ("y ~ first(y, gr=g, time=t)", "predict itself"),
    ("z ~ latent_sd(y, gr=g)", "needs a formula for y"),
    (lm.bf("z ~ latent_sd(y, gr=g)") + lm.bf("y ~ (1|g)"), r"sigma ~ \(1\|g\)"),
    (lm.bf("z ~ latent_sd(y, gr=g)") + lm.bf("y ~ 1", "sigma ~ w + (1|g)"), "no one value in each g, because of w"),
    (lm.bf("z ~ latent_slope(y, x, gr=g)") + lm.bf("y ~ x + (1|g)"), r"needs \(x\|g\)"),
    (lm.bf("z ~ latent_slope(y, x, gr=g)") + lm.bf("y ~ x * w + (x|g)"), "because of x:w"),
]


@pytest.mark.parametrize(("formula", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refusals(formula, message):
    data = DATA.assign(when=WHEN, u=DATA["t"] + 1, b=1 * (DATA["x"] > 0))
    with pytest.raises(lm.ModelError, match=message):
        lm.Model(formula, data.assign(b_gaps=data["b"].mask(data.index % 4 == 0)))
