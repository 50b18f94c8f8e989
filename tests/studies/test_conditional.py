"""The ladder's conditional estimators against R's survival, and its count of discordant groups."""

import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from latentmundlak.studies import ladder
from tests.graph.test_cox import EYES, HEART, R
from tests.invention import invented_posterior


def compared(formula, data, exposure, group, family, rungs=("conditional",), **options):
    return lm.compare_estimators(formula, data, exposure, group, family, rungs=rungs, progressbar=False, **options)


@pytest.mark.parametrize(
    ("case", "formula", "data", "family"),
    [
        ("stratified", "time | cens(1 - status) ~ trt + risk + age", EYES, "cox"),
        ("clogit", "status ~ trt + risk + age", EYES.sample(frac=1, random_state=0), "bernoulli"),
        (
            "stratified_entry",
            "stop | cens(1 - event) + trunc(lb=start) ~ transplant + age",
            HEART.eval("id = id // 8"),
            "cox",
        ),
    ],
)
def test_estimates_are_those_of_r(case, formula, data, family):
    expected = R.loc[case]
    table = compared(formula, data, expected.index[0], "id", family).table().set_index("quantity")
    found = table.loc[["within", expected.index[1]]]
    np.testing.assert_allclose(found[["mean", "sd"]], expected, rtol=1e-4)
    np.testing.assert_allclose(found["hdi95_ub"], found["mean"] + 1.96 * found["sd"], atol=1e-4)
    assert set(table.drop(found.index)["status"]) == {"not identified"}


def test_the_within_effect_is_averaged_over_a_moderator():
    data = EYES.assign(centred=EYES["age"] - EYES["age"].mean())
    found = [
        compared(f"status ~ {terms}", data, "trt", "id", "bernoulli").table().iloc[0][["mean", "sd"]].to_numpy(float)
        for terms in ("trt * age", "trt * centred")
    ]
    np.testing.assert_allclose(found[0], found[1], rtol=1e-4)


def test_discordant_groups_are_counted_and_the_figure_has_the_between_effect():
    data = EYES.assign(high=1 * (EYES["risk"] > 9)).iloc[:-1]
    options = {"draws": 100, "chains": 1, "random_seed": 1}
    comparison = compared("status ~ high", data, "high", "id", "bernoulli", ("conditional", "mundlak"), **options)
    varies = data.groupby("id")[["high", "status"]].nunique() > 1
    counts = comparison.discordance
    assert (counts.groups, counts.discordant, counts.informative) == (
        197,
        varies["high"].sum(),
        varies.all(axis=1).sum(),
    )
    assert str(counts) in repr(comparison) and list(comparison.fits) == ["mundlak"]
    titles = [axes.get_title(loc="left") for axes in comparison.plot().axes]
    assert titles == ["Within effect", "Contextual effect", "Between effect"]


@pytest.mark.parametrize(
    ("formula", "family", "rung", "message"),
    [
        ("time ~ trt", "gaussian", "conditional", "bernoulli family"),
        ("status | weights(risk) ~ trt", "bernoulli", "conditional", "no other limit or weight"),
        ("status ~ trt + (1|risk)", "bernoulli", "conditional", "without group effects"),
        ("status ~ trt + offset(risk)", "bernoulli", "conditional", "or offsets"),
        ("I(1 - trt) ~ trt", "bernoulli", "conditional", "infinite"),
        ("time | cens(1 - status) ~ trt", "cox", "fixed", "rung 'conditional'"),
    ],
)
def test_what_has_no_such_estimator_says_so(formula, family, rung, message):
    (row,) = compared(formula, EYES, "trt", "id", family, rung).table().itertuples()
    assert row.status == "failed" and message in row.note and pd.isna(row.mean)


def test_without_statsmodels_the_package_is_named(monkeypatch):
    monkeypatch.setattr(ladder, "find_spec", lambda name: None)
    with pytest.raises(lm.ModelError, match="pip install statsmodels"):
        compared("status ~ trt", EYES, "trt", "id", "bernoulli")


LABELLED = EYES.assign(
    blind=pd.Categorical.from_codes(EYES["status"], ["sighted", "blind"], ordered=True),
    arm=pd.Categorical.from_codes(EYES["trt"], ["untreated", "laser"]),
)
QUICK = {"draws": 300, "chains": 2, "cores": 1, "random_seed": 1}


@pytest.mark.parametrize("terms", ["blind ~ trt", "status ~ arm", "blind['blind'] ~ arm", "C(blind) ~ trt"])
def test_every_rung_reads_labels_alike(terms):
    """Bambi models the first label and sorts unordered ones, which turned the signs of the rungs that it accepts."""
    data, rungs = LABELLED.iloc[1:], ["naive", "conditional", "centred"]
    table = compared(f"{terms} + risk + age", data, terms[-3:], "id", "bernoulli", rungs, **QUICK).table()
    found = table.query("quantity == 'within'").set_index("estimator")["mean"]
    assert found["conditional"] == pytest.approx(R.loc["clogit", "estimate"].iloc[0], abs=0.05)
    assert (found < -0.5).all()


def test_an_outcome_with_labels_in_no_order_is_refused_for_all_rungs():
    with pytest.raises(lm.ModelError, match="either sign"):
        compared("blind ~ trt", LABELLED.astype({"blind": str}), "trt", "id", "bernoulli")


def test_fits_that_read_labels_differently_say_so():
    models = (lm.Model(f"blind ~ arm{more}", LABELLED, family="bernoulli") for more in ("", " + between(risk, gr=id)"))
    fits = {name: (model, invented_posterior(model)) for name, model in zip("ab", models, strict=True)}
    notes = lm.compare(fits, "arm").table().query("quantity == 'within'").set_index("estimator")["note"]
    assert "blind[sighted] in 394 rows; arm against laser" in notes["a"]
    assert "blind[blind] in 394 rows; arm against untreated" in notes["b"]


def test_conditional_logit_refuses_groups_that_it_would_fail_on():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(3000) % 2, "x": rng.normal(size=3000), "y": rng.integers(2, size=3000)})
    assert "the rung 'fixed'" in compared("y ~ x", data, "x", "g", "bernoulli").table()["note"].iloc[0]
