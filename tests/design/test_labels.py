"""Labels and booleans never decide the sign of an effect unseen."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import special, stats

import latentmundlak as lm
from tests.helpers import grouped_data, log_likelihood, posterior_at

DATA = grouped_data().assign(
    answer=lambda d: np.where(d["b"], "yes", "no"), rating=lambda d: d["o"].astype(str), flag=lambda d: d["b"] == 1
)
OURS = "x + between(x, gr=g)"
VALUES = {"Intercept": 0.2, "x": 0.7, "between(x, gr=g)": 0}
OF_YES = stats.bernoulli.logpmf(DATA["b"], special.expit(0.2 + 0.7 * DATA["x"])).sum()


def refusal(formula, data=DATA, **options):
    with pytest.raises(lm.ModelError) as caught:
        lm.Model(formula, data, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("left", "column"),
    [
        ("answer", DATA["answer"]),
        ("answer", pd.Categorical(DATA["answer"], ["no", "yes"])),
        ("`the answer`", DATA["answer"]),
        ("C(answer)", DATA["answer"]),
        ("answer", pd.Categorical(DATA["b"] + 1)),
    ],
)
def test_two_unordered_labels_are_refused_with_a_spelling_that_works(left, column):
    data = DATA.assign(**{"answer": column, "the answer": column})
    spelling = re.search(r"as in (.*), or order", refusal(f"{left} ~ {OURS}", data, family="bernoulli"))[1]
    assert log_likelihood(lm.Model(f"{spelling} ~ {OURS}", data, family="bernoulli"), VALUES) == pytest.approx(OF_YES)


def test_every_response_is_held_to_that():
    assert "answer['yes']" in refusal(lm.bf("y ~ x") + lm.bf("answer ~ x", family="bernoulli"))
    assert "I(answer == 'yes')" in refusal("weighted(answer, n) ~ x", family="bernoulli")


@pytest.mark.parametrize(
    ("column", "level"),
    [
        (pd.Categorical(DATA["answer"], ordered=True), "'yes'"),
        (pd.Categorical(np.where(DATA["b"], "agree", "deny"), ["deny", "unsure", "agree"], ordered=True), "'agree'"),
        (pd.Categorical(DATA["b"]), "1"),
        (pd.Categorical(DATA["flag"], [True, False]), "1"),
        (DATA["flag"], "1"),
    ],
)
def test_the_later_label_is_modelled_and_named(column, level):
    model = lm.Model(f"answer ~ {OURS}", DATA.assign(answer=column), family="bernoulli")
    assert log_likelihood(model, VALUES) == pytest.approx(OF_YES)
    assert f"the probability that answer is {level}" in str(model)
    np.testing.assert_array_equal(model.response_term.data, DATA["b"])
    np.testing.assert_array_equal(posterior_at(model, VALUES, draws=2)["observed_data"]["answer"], DATA["b"])


def test_a_formula_of_bambis_keeps_its_first_label_and_names_it():
    model = lm.Model("answer ~ x", DATA, family="bernoulli")
    assert log_likelihood(model, {"Intercept": -0.2, "x": -0.7}) == pytest.approx(OF_YES)
    assert "the probability that answer is 'no'" in str(model)


@pytest.mark.parametrize("right", ["x", OURS])
@pytest.mark.parametrize("left", ["rating", "o"])
def test_three_labels_need_a_chosen_one(left, right):
    spelling = re.search(r"as in (.*)\. To", refusal(f"{left} ~ {right}", family="bernoulli"))[1]
    assert f"is {spelling[len(left) + 1 : -1]}" in str(lm.Model(f"{spelling} ~ {right}", DATA, family="bernoulli"))


@pytest.mark.parametrize("family", ["cumulative", "sratio"])
@pytest.mark.parametrize("left", ["f", "C(f)", "f | weights(n)"])
@pytest.mark.parametrize("levels", [["low", "mid", "high"], list("LMH"), ["1 no", "2 some", "10 all"], ["no", "yes"]])
def test_an_ordinal_outcome_needs_an_order(family, left, levels):
    labels = np.resize(levels, len(DATA))
    for column in (labels, pd.Categorical(labels)):
        assert "ordered=True" in refusal(f"{left} ~ 0 + x", DATA.assign(f=column, n=2), family=family)
    model = lm.Model(f"{left} ~ 0 + x", DATA.assign(f=pd.Categorical(labels, levels, True), n=2), family=family)
    assert list(model.design.outcome.coding.levels) == levels


@pytest.mark.parametrize("levels", [["1 low", "2 mid", "3 high"], ["1", "2", "3"], [2, 10, 30]])
@pytest.mark.filterwarnings("error")
def test_numbered_levels_have_an_order(levels):
    model = lm.Model("f ~ 0 + x", DATA.assign(f=np.resize(levels, len(DATA))), family="cumulative")
    assert list(model.design.outcome.coding.levels) == levels


def test_an_ordinal_exposure_needs_an_order_too():
    assert "ordered=True" in refusal("y ~ latent(rating, gr=g, family='cumulative') + (1|g)")


def levels_of(formula, data):
    return list(lm.Model(formula, data).table.coordinate("f_dim"))


def test_a_categoricals_first_level_is_the_reference():
    data = DATA.assign(f=pd.Categorical(DATA["f"], ["unused", "c", "a", "b"]))
    assert levels_of("y ~ f + x", data) == ["b", "c"]  # as in Bambi
    assert levels_of(f"y ~ f + {OURS}", data) == ["a", "b"]
    model, values = lm.Model(f"y ~ f + {OURS}", data), VALUES | {"f": [10, 20], "sigma": 1}
    new = pd.DataFrame({"f": pd.Categorical(["b", "c", "a"], ["a", "b", "c"]), "x": 0.0, "g": 0})
    found = model.predict(posterior_at(model, values, draws=2), data=new, inplace=False)["posterior"]["mu"]
    np.testing.assert_allclose(found[0, 0], [20.2, 0.2, 10.2])
    assert list(lm.Model(f"f ~ {OURS}", data, family="categorical").design.outcome.coding.levels) == ["c", "a", "b"]


@pytest.mark.parametrize("rows", [slice(None), slice(None, None, -1), slice(1, None)])
def test_the_order_in_which_labels_appear_is_no_order(rows):
    data = DATA[["y", "x", "g", "f"]].iloc[rows]
    encoded = pa.array(data["f"].tolist()).dictionary_encode()
    assert levels_of(f"y ~ f + {OURS}", pl.from_pandas(data).cast({"f": pl.Categorical})) == ["b", "c"]
    assert levels_of(f"y ~ f + {OURS}", data.assign(f=pd.arrays.ArrowExtensionArray(encoded))) == ["b", "c"]


@pytest.mark.parametrize(
    ("formula", "remedy"),
    [
        ("y ~ I((x > 0) + (w > 0))", "1 * a + b"),
        (f"y ~ {OURS} + I(flag + (w > 0) + x)", "1 * a + b"),
        ("I(flag + (w > 0)) ~ x", "1 * a + b"),
        (lm.bf("y ~ a * (flag + (w > 0))", "a ~ 1", nl=True), "1 * a + b"),
        (lm.bf("y ~ flag + (w > 0) + a", "a ~ 1", nl=True), "1 * a + b"),
        ("y ~ I(-flag + x)", "-1 * a"),
        ("y ~ I(x > 0 == flag)", "Add parentheses"),
    ],
)
def test_booleans_that_numpy_would_misread_are_refused(formula, remedy):
    assert remedy in refusal(formula)


def test_booleans_that_meet_only_in_new_rows_are_refused_there():
    data = DATA.assign(other=~DATA["flag"] & (DATA["w"] > 0))
    model = lm.Model("y ~ 0 + I(flag + other)", data)
    idata = posterior_at(model, {"I(flag + other)": 1, "sigma": 1}, draws=2)
    with pytest.raises(lm.ModelError, match="would mean 'or'"):
        model.predict(idata, data=data.assign(other=True))
