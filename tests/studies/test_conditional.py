"""The ladder's conditional estimators against R's survival, and its count of discordant groups."""

import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from latentmundlak.studies import ladder
from tests.graph.test_cox import EYES, HEART, R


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


def test_without_statsmodels_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(ladder, "find_spec", lambda name: None)
    with pytest.raises(lm.ModelError, match=r"latentmundlak\[conditional\]"):
        compared("status ~ trt", EYES, "trt", "id", "bernoulli")
