"""Follow-up that was split into spells gives the numbers of the unsplit data, or is refused."""

import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from tests.helpers import grouped_data

TIME = "exit | cens(1 - event) + trunc(lb=entry) ~ "
QUICK = {"draws": 500, "chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}


def cohort(families=600, size=3, seed=0):
    """Siblings are of like ages, and are followed for five years."""
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(families), size)
    trait = rng.normal(0, 0.7, families)[g]
    x, entry = rng.normal(trait), rng.uniform(0, 20, families)[g] + rng.uniform(0, 8, len(g))
    lasted = rng.exponential(8 * np.exp(-0.4 * x - 0.6 * trait))
    data = pd.DataFrame({"g": g, "id": range(len(g)), "x": x, "d": 1 * (x > 0), "entry": entry})
    return data.assign(exit=entry + np.minimum(lasted, 5), event=1 * (lasted < 5), w=rng.normal(size=len(g)))


def split(data, *times):
    """At each of these times; `later` counts those that have passed."""
    spells = []
    for later, (start, end) in enumerate(zip((0, *times), (*times, np.inf), strict=True)):
        own = {"entry": np.maximum(data.entry, start), "exit": np.minimum(data.exit, end), "later": later}
        spells.append(data.assign(**own, event=data.event * (data.exit <= end)).query("exit > entry"))
    return pd.concat(spells).sample(frac=1, random_state=0)


def rounded(data, step=1):
    return data.assign(entry=np.floor(data.entry / step), exit=np.ceil(data.exit / step))


WHOLE = cohort()
SPLIT = {
    "at own times": split(WHOLE, WHOLE.entry + 2),
    "at one age": split(WHOLE, 15),
    "by whole years": split(rounded(WHOLE), *range(1, 35)),
    "by years in the study": split(rounded(WHOLE.assign(entry=0, exit=WHOLE.exit - WHOLE.entry)), *range(1, 6)),
    "by age bands": split(WHOLE.assign(entry=0), *range(5, 35, 5)),
}


@pytest.mark.parametrize("data", SPLIT.values(), ids=SPLIT)
@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x + latent(x, gr=g)", r"Write mi\(x, gr=id\)"),
        ("d + latent(d, gr=g)", r"Write mi\(d, gr=id\)"),
        ("me(x, 0.3)", r"Write me\(x, se, gr=id\)"),
        ("x + between(x, gr=g)", "how long each subject"),
        ("within(x, gr=g)", "how long each subject"),
        ("x + between(gr=g)", "how long each subject"),
    ],
)
def test_what_would_count_spells_as_subjects_is_refused(data, terms, message):
    with pytest.raises(lm.ModelError, match=message):
        lm.Model(f"{TIME}{terms} + (1|g)", data, family="cox")


@pytest.mark.parametrize("step", [0.01, 1, 5])
@pytest.mark.parametrize(("families", "size"), [(30, 2), (5000, 3), (30, 200)])
def test_rounded_times_that_meet_by_chance_are_no_spells(families, size, step):
    data = rounded(cohort(families, size), step)
    lm.Model(f"{TIME}d + latent(d, gr=g) + w + between(w, gr=g) + (1|g)", data, family="cox")


@pytest.mark.parametrize(("families", "size"), [(5000, 3), (30, 200)])
def test_waves_of_entry_and_loss_are_no_spells(families, size):
    data, rng = cohort(families, size), np.random.default_rng(0)
    entry = rng.choice([0, 1, 2], len(data), p=[0.6, 0.2, 0.2])
    onset, lost = entry + data.exit - data.entry, entry + rng.choice([1, 2, 3], len(data))
    data = data.assign(entry=entry, exit=np.minimum(onset, lost), event=1 * (onset < lost))
    lm.Model(f"{TIME}d + latent(d, gr=g) + w + between(w, gr=g) + (1|g)", data, family="cox")


def test_splitting_leaves_the_effects_as_they_were():
    """`later` has no effect, but its mean over the spells tells who lasted."""
    found = []
    for terms, data in (("x", WHOLE), ("mi(x, gr=id) + later", SPLIT["at own times"])):
        model = lm.Model(f"{TIME}{terms} + latent(x, gr=g) + (1|g)", data, family="cox")
        found.append(model.effects(model.fit(**QUICK)))
    np.testing.assert_allclose((found[1]["mean"] - found[0]["mean"]) / found[0]["sd"], 0, atol=0.5)


def test_a_fresh_measurement_in_each_spell_needs_its_trend():
    """Without it, the effects were 0.71 and -0.52."""
    rng, visits = np.random.default_rng(0), np.arange(6)
    trait = rng.normal(0, 0.7, (2000, 1))
    x = rng.normal(trait + 0.2 * visits)
    waits = rng.exponential(25 * np.exp(-0.4 * x - 0.5 * trait))
    data = pd.DataFrame({"id": np.repeat(range(2000), 6), "entry": np.tile(visits, 2000), "x": x.ravel()})
    data = data.assign(exit=data.entry + waits.ravel().clip(max=1), event=1 * (waits.ravel() < 1))
    data = data[data.groupby("id").event.cumsum() == data.event]
    outcome, trend = lm.bf(f"{TIME}x + latent(x, gr=id)"), lm.bf("x ~ entry + (1|id)")
    for formula in (outcome, outcome + trend):
        with pytest.raises(lm.ModelError, match="Write its formula with the trend"):
            lm.Model(formula, data, family="cox")
    model = lm.Model(lm.bf(f"{TIME}x + latent(x, gr=id, adjusted=True)") + trend, data, family="cox")
    found = model.effects(idata := model.fit(**QUICK)).loc[["within", "contextual"]]
    assert (abs(found["mean"] - [0.4, 0.5]) < 3 * found["sd"]).all() and (found["sd"] < 0.15).all()
    grid = {"exit": [5.0], "x": [0.0], "latent(x, gr=id, adjusted=True)": [0.2 * data.entry.mean()]}  # a trait of 0
    curve = lm.interpret.predictions(model, idata, grid)
    assert curve.summary["estimate"].item() == pytest.approx(np.exp(-5 / 25), abs=0.03)


def test_the_ladder_takes_no_mean_over_spells():
    rungs = ["mundlak", "me", "mi", "latent"]
    table = lm.compare_estimators(TIME + "x", SPLIT["at one age"], "x", "g", "cox", rungs=rungs, **QUICK).table()
    assert table["note"].str.contains("spells").all()


def test_a_classs_binary_exposure_is_not_measured_by_each_pupil():
    data = grouped_data([4] * 60).assign(treated=lambda data: 1 * (data.z > 0))
    with pytest.raises(lm.ModelError, match=r"Write mi\(treated, gr=g\)"):
        lm.Model("y ~ treated + latent(treated, gr=school) + (1|school) + (1|g)", data)
    lm.Model("y ~ mi(treated, gr=g) + latent(treated, gr=school) + (1|school) + (1|g)", data)


def test_a_persons_exposure_is_not_measured_by_each_year():
    """In rows by person and year, which name no spells."""
    years = SPLIT["by years in the study"]
    with pytest.raises(lm.ModelError, match=r"Write me\(x, 0, gr=id\)"):
        lm.Model("event ~ x + latent(x, gr=g) + (1|g)", years, family="bernoulli")
    model = lm.Model("event ~ me(x, 0, gr=id) + latent(x, gr=g) + (1|g)", years, family="bernoulli")
    found = model.summary(model.fit(**QUICK)).loc[["x_1|g_sigma", "x_sigma"]]
    assert (abs(found["mean"] - [0.7, 1]) < 3 * found["sd"]).all()
    for x in (WHOLE.x.round(), WHOLE.x.clip(0.5)):
        lm.Model("event ~ x + latent(x, gr=g) + (1|g)", WHOLE.assign(x=x), family="bernoulli")
