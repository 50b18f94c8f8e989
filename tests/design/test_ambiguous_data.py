"""Data that could be read in two ways gets a message that names the cause."""

import io
import re

import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from tests.helpers import grouped_data

DATA = grouped_data([3] * 14)[["y", "x", "w", "f", "g", "k"]].round(3).assign(g=lambda d: "g" + d["g"].astype(str))
FORMULAS = [
    "y ~ x + f + (1|g)",
    "y ~ x + f + latent(x, gr=g) + (1|g)",
    "y ~ within(x, gr=g) + f",
    "y ~ mi(x) + f + (1|g)",
]


def cell(column, value, data=DATA):
    """The frame with one value changed, in row 4."""
    return data.assign(**{column: data[column].astype(object).mask(data.index == 4, value).infer_objects()})


def reread(data, **options):
    return pd.read_csv(io.StringIO(data.to_csv(index=False, sep=";", **options)), sep=";")


NUMBERED = DATA.assign(g=DATA["g"].str[1:])
CASES = {
    "decimal commas": (reread(DATA, decimal=","), "'y' looks like numbers read as text"),
    "thousands": (DATA.assign(x=(1e4 * DATA["x"]).map("{:,.0f}".format)), "'x' looks like numbers read as text"),
    "percent": (DATA.assign(x=DATA["x"].map("{:.1%}".format)), "'x' looks like numbers read as text"),
    "quoted": (DATA.astype({"x": str}), "'x' looks like numbers read as text"),
    **{
        f"gap {text!r}": (reread(cell("x", text)), f"such as {text!r} in rows 4")
        for text in ("NA ", ".", "-", " ", "missing", "<0.01", "#DIV/0!")
    },
    "gap among objects": (cell("x", "."), "such as '.' in rows 4"),
    "gap in an indicator": (cell("x", ".", DATA.eval("x = 1 * (x > 0)")), "such as '.' in rows 4"),
    "infinite predictor": (cell("x", np.inf), "'x' is infinite in rows 4"),
    "infinite outcome": (cell("y", -np.inf), "'y' is infinite in rows 4"),
    "no label": (cell("g", None), "'g' is missing in rows 4"),
    **{
        f"label {text!r}": (cell("g", text), f"'g' has the labels {text!r} in rows 4, which look like missing")
        for text in ("", " ", ".", "nan", "NA ")
    },
    "NA among numbered labels": (cell("g", "NA", NUMBERED), "'g' has the labels 'NA' in rows 4"),
    "level '.'": (cell("f", "."), "'f' has the labels '.' in rows 4"),
    "case": (cell("g", "G1"), "'G1', 'g1' of 'g' differ only by case or surrounding spaces"),
    "spaces": (cell("g", "g1 "), "'g1', 'g1 ' of 'g' differ only by case or surrounding spaces"),
    "no-break space": (cell("g", "g1\N{NO-BREAK SPACE}"), "of 'g' differ only by case or surrounding spaces"),
    **{
        f"look-alike {text!a}": (cell("g", text, DATA.replace({"g": {"g1": "Süd 1"}})), "by invisible characters")
        for text in (
            "Su\u0308d 1",
            "Süd\u00a01",
            "Süd\t1",
            "Süd  1",
            "\ufeffSüd 1",
            "\uff33üd 1",
            "Süd 1.",
        )
    },
    "case of a categorical": (cell("f", "A").astype({"f": "category"}), "'A', 'a' of 'f' differ only by case"),
    "long identifiers": (DATA.assign(g=NUMBERED["g"].astype(float) + 1e17), "more digits than a float holds"),
    "empty": (DATA[:0], "does not contain any observation"),
    "one group": (DATA.assign(g="only"), "needs several groups, but g has only one"),
    "constant outcome": (DATA.assign(y=2.5), "y is constant"),
    "one category": (DATA.assign(f="a"), "only 1 category"),
    "two columns of one name": (DATA.rename(columns={"w": "x"}), "several columns named 'x'"),
    "column in the index": (DATA.set_index("g"), "reset_index"),
    "wrong separator": (pd.read_csv(io.StringIO(DATA.to_csv(sep=";"))), "sep="),
    "lists": (DATA.assign(g=[[1]] * len(DATA)), "'g' holds lists"),
    "complex": (DATA.assign(x=DATA["x"] * 1j), "'x' holds complex numbers"),
    "dates": (DATA.assign(x=pd.date_range("2020", periods=len(DATA))), "x holds dates or durations"),
    "not a frame": (DATA.to_numpy(), "must be a pandas DataFrame"),
}


@pytest.mark.parametrize(("data", "cause"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("formula", FORMULAS)
def test_the_message_names_the_cause(formula, data, cause):
    with pytest.raises(lm.ModelError, match=re.escape(cause)):
        lm.Model(formula, data)


@pytest.mark.parametrize("data", [cell("g", "G1"), cell("g", "."), cell("g", "NA", NUMBERED)])
def test_declared_labels_are_taken_as_they_are(data):
    assert lm.Model("y ~ (1|g)", data, categorical=["g"]).design.sample.grouping(("g",)).size == 15


@pytest.mark.parametrize(
    "labels", [["0.5", "1.0", "2.0"], ["4", "6", "8"], ["EU", "NA", "SA"], ["none", "some", "all"], ["0", "1", "2+"]]
)
@pytest.mark.filterwarnings("error")
def test_ordinary_labels_pass_in_silence(labels):
    model = lm.Model("y ~ f", DATA.assign(f=np.resize(labels, len(DATA))))
    assert model.design.outcome.predictors["mu"].terms[1].levels == sorted(labels)[1:]


def test_many_whole_numbers_as_text_are_labels_with_a_warning():
    with pytest.warns(UserWarning, match="'g' looks like numbers read as text.*taken as 14 labels"):
        lm.Model("y ~ g", NUMBERED)


@pytest.mark.parametrize("latent", ["", " + latent(x, gr=g)"])
def test_collinear_columns_are_kept_and_named(latent):
    with pytest.warns(UserWarning, match="'total' are collinear with 'w', 'k'") as caught:
        model = lm.Model("y ~ x + w + k + total" + latent, DATA.eval("total = w + 2 * k"))
    assert caught[0].filename == __file__
    assert {"w", "k", "total"} <= set(model.table.slots)


def test_a_constant_binary_outcome_is_refused_unless_bambi_accepts_the_formula():
    with pytest.warns(UserWarning, match="y is constant"):
        lm.Model("y ~ x", DATA.assign(y=0), family="bernoulli")
    with pytest.raises(lm.ModelError, match="y is constant"):
        lm.Model("y ~ latent(x, gr=g)", DATA.assign(y=0), family="bernoulli")


def test_collinear_columns_still_fit_and_their_sum_is_identified():
    data = DATA.assign(twin=DATA["x"])
    with pytest.warns(UserWarning, match="'twin' are collinear with 'x'"):
        posterior = lm.Model("y ~ x + twin", data).fit(random_seed=1, progressbar=False)["posterior"]
    total = posterior["x"] + posterior["twin"]
    assert float(total.mean()) == pytest.approx(np.polyfit(data["x"], data["y"], 1)[0], abs=0.2 * float(total.std()))


@pytest.mark.parametrize(
    ("formula", "family", "data", "cause"),
    [
        ("y ~ (1|g)", "gaussian", DATA.assign(g=(DATA.index // 3 + 2**24).astype("float32")), "single precision"),
        ("y ~ f", "gaussian", DATA.assign(f=pd.to_datetime(DATA["k"], unit="D").dt.date), "'f' holds dates"),
    ],
)
def test_where_bambis_reading_may_surprise_it_is_named(formula, family, data, cause):
    with pytest.warns(UserWarning, match=re.escape(cause)):
        lm.Model(formula, data, family=family)
