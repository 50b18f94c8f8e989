"""`Model.hypothesis` against arithmetic on the draws, and its parser against arbitrary text."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import latentmundlak as lm

MEAN = "between(ses, gr=school)"
quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def schools():
    data = lm.load_data("hsb82").iloc[:2000].assign(size=lambda d: d.groupby("school")["ses"].transform("size"))
    formula = f"mathach ~ ses + {MEAN} + minority + between(minority, gr=school) + size + log(size) + (1|school)"
    model = lm.Model(formula, data)
    return model, model.fit(random_seed=1, progressbar=False, draws=500)


def draws(schools, name):
    return schools[1].posterior[name].to_numpy().ravel()


def test_a_row_per_hypothesis(schools):
    model, idata = schools
    difference = draws(schools, MEAN) - draws(schools, "ses")
    table = model.hypothesis(idata, ["contextual[ses] - ses > 0", "contextual[ses] < within[ses]", f"`{MEAN}` = ses"])
    np.testing.assert_allclose(table[["mean", "sd"]], [[difference.mean(), difference.std(ddof=1)]] * 3)
    above = np.mean(difference > 0)
    np.testing.assert_allclose(table["probability"], [above, 1 - above, np.nan])
    assert table["evidence_ratio"].iloc[0] == pytest.approx(above / (1 - above))
    assert np.mean(
        (table["hdi95_lb"].iloc[0] <= difference) & (difference <= table["hdi95_ub"].iloc[0])
    ) == pytest.approx(0.95, abs=0.002)
    assert list(model.hypothesis(idata, {"H1": "ses > 2"}, prob=0.9).T.query("index == 'hdi90_lb'")) == ["H1"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-ses^2", lambda v: -(v("ses") ** 2)),
        ("2 ** -ses ** 0.5", lambda v: 2 ** -(v("ses") ** 0.5)),
        ("1 - ses / sigma / 2 - 1e-1", lambda v: 0.9 - v("ses") / v("sigma") / 2),
        ("between(ses,gr=school) * .5", lambda v: v(MEAN) / 2),
        ("minority[Yes] + `minority`[Yes]", lambda v: 2 * v("minority")),
        (
            "`1|school_sigma`^2 / (`1|school_sigma`^2 + sigma^2)",
            lambda v: 1 / (1 + (v("sigma") / v("1|school_sigma")) ** 2),
        ),
        ("inv_logit(ses) + exp (abs(size))", lambda v: expit(v("ses")) + np.exp(np.abs(v("size")))),
        ("`log(size)`", lambda v: v("log(size)")),
        ("between[ses, school]", lambda v: v("ses") + v(MEAN)),
        ("`1|school`[1224]", lambda v: v("1|school").reshape(2000, -1)[:, 0]),
    ],
)
def test_arithmetic(schools, text, expected):
    found = schools[0].hypothesis(schools[1], text)["mean"].item()
    assert found == pytest.approx(expected(lambda name: draws(schools, name)).mean())


def test_robust_hypotheses_agree_with_summary(schools):
    model, idata = schools
    columns = ["mean", "sd", "hdi95_lb", "hdi95_ub"]
    found = model.hypothesis(idata, "ses > 0", robust="school")[columns].iloc[0]
    np.testing.assert_allclose(found, model.summary(idata, robust="school").loc["ses", columns], rtol=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sigma + sse > 0", r"(?s)'sse' is not a parameter.*\n    sigma \+ sse > 0\n {12}\^"),
        ("contextual > 0", r"ambiguous.*'contextual\[ses\]', 'contextual\[minority"),
        ("log(size) > 0", "parameter's name too"),
        ("1|school_sigma > 1", "back-quotes"),
        ("0 < ses < 1", "one comparison"),
        ("(ses > 0", "not closed"),
        ("`ses > 0", "never closed"),
        ("ses >", "must stand here"),
        ("", "must stand here"),
        ("1 > 0", "names no parameter"),
        ("log(-ses) > 0", "undefined"),
        ("print(ses)", "The functions are"),
        ("`1|school`[0]", "no group '0'"),
        ("(" * 5000 + "ses", "nested more than"),
        ("-" * 5000 + "ses", "nested more than"),
        ([], "must be text"),
        (3, "must be text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(schools, text, message):
    with pytest.raises(lm.ModelError, match=message):
        schools[0].hypothesis(schools[1], text)


_PIECES = [
    "ses",
    "sigma",
    "within",
    "contextual[",
    "`",
    "exp(",
    "log",
    "1e999",
    "0",
    ".",
    MEAN,
    *"()[]+-*/^<>=, :|\\\n²",
]


@quick
@given(st.lists(st.sampled_from(_PIECES) | st.text(max_size=3), max_size=8).map("".join))
def test_any_text_gives_numbers_or_a_refusal(schools, text):
    try:
        table = schools[0].hypothesis(schools[1], text)
    except lm.ModelError:
        return
    assert np.isfinite(table.iloc[0, :4]).all()


def _joined(parts):
    (left, first), symbol, (right, second) = parts
    operation = {"+": np.add, "-": np.subtract, "*": np.multiply}[symbol]
    return f"({left}){symbol}({right})", lambda value: operation(first(value), second(value))


_LEAVES = st.sampled_from(["ses", "sigma", MEAN]).map(lambda name: (f"`{name}`", lambda value: value(name)))


@settings(quick, max_examples=40)
@given(st.recursive(_LEAVES, lambda inner: st.tuples(inner, st.sampled_from("+-*"), inner).map(_joined), max_leaves=8))
def test_any_expression_is_its_arithmetic(schools, expression):
    text, expected = expression
    found = schools[0].hypothesis(schools[1], text)["mean"].item()
    assert found == pytest.approx(expected(lambda name: draws(schools, name)).mean())
