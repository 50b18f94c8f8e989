"""The formula language: its grammar as a table, its errors, its limits, and fuzzing."""

import re
import time
import warnings

import numpy as np
import pytest
from formulae import model_description
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import latentmundlak as lm
from latentmundlak.formula.description import describe
from tests.helpers import grouped_data

DATA = grouped_data()


def terms_of(formula):
    linear = describe(lm.bf(formula)).responses[0].main
    effects = [
        "|".join(filter(None, [term.expression.name.replace("Intercept", "1"), term.label, term.factor.name]))
        for term in linear.group
    ]
    return "; ".join([term.name.replace("Intercept", "1") for term in linear.common] + effects)


GRAMMAR = {
    "y ~ 1": "1",
    "y ~ x + z": "1; x; z",
    "(y ~ x)": "1; x",
    "y ~\n  x +\N{NO-BREAK SPACE}z": "1; x; z",
    "y ~ 0": "",
    "y ~ 0 + x": "x",
    "y ~ -1 + x": "x",
    "y ~ x - 1": "x",
    "y ~ x + 0": "x",
    "y ~ x*z": "1; x; z; x:z",
    "y ~ x*z - z": "1; x; x:z",
    "y ~ x*z - x:z": "1; x; z",
    "y ~ x/z": "1; x; x:z",
    "y ~ (x + z):w": "1; x:w; z:w",
    "y ~ (x + z + w)**2": "1; x; z; w; x:z; x:w; z:w",
    "y ~ ((x + z)*(x + w) - x)": "1; z; w; x:w; z:x; z:w",
    "y ~ x + x + `x`": "1; x",
    "y ~ `a b` + a.b + _a + é": "1; a b; a.b; _a; é",
    "y ~ {x + 1} + I(x * 1e-3)": "1; I(x + 1); I(x * 0.001)",
    "y ~ I((x + z) * w) + I(x + z * w)": "1; I((x + z) * w); I(x + (z * w))",
    "y ~ (1|g)": "1; 1|g",
    "y ~ (x|g)": "1; 1|g; x|g",
    "y ~ (1 + x||g)": "1; 1|g; x|g",
    "y ~ (0 + x|g)": "1; x|g",
    "y ~ (-1 + x + z|g)": "1; x|g; z|g",
    "y ~ (1|g) + (1 + x|g)": "1; 1|g; x|g",
    "y ~ (x|g) - (1|g)": "1; x|g",
    "y ~ (1|a:b)": "1; 1|a:b",
    "y ~ (1|a/b/c)": "1; 1|a; 1|a:b; 1|a:b:c",
    "y ~ (1|a + b)": "1; 1|a; 1|b",
    "y ~ (1 + x|p|g)": "1; 1|p|g; x|p|g",
    "y ~ (1|2|g) + (0 + x|2|g) + (0 + z|g)": "1; 1|2|g; x|2|g; z|g",
    "y ~ latent(x, g)": "1; latent(x, gr=g)",
    "y ~ latent(gr = a:b, x = x)": "1; latent(x, gr=a:b)",
    "y ~ latent(x, g) + latent(x, gr=g)": "1; latent(x, gr=g)",
    'y ~ latent(x, scale="sd", gr=g, family="t")': "1; latent(x, gr=g, family='t', scale='sd')",
    "y ~ within(x, g) + between(log(x), g)": "1; within(x, gr=g); between(log(x), gr=g)",
    "y ~ within(x, g, latent=False) + within(x, g, True)": "1; within(x, gr=g); within(x, gr=g, latent=True)",
    "y ~ me(x, s, g) + me(x, sdx=s, gr=g)": "1; me(x, s, gr=g)",
    "y ~ me(x, 0.5) * z": "1; me(x, 0.5); z; me(x, 0.5):z",
    "y ~ x * mi(z) - mi(z)": "1; x; x:mi(z)",
    "y ~ mi(x, idx=g) + (0 + mi(z)|g)": "1; mi(x, idx=g); mi(z)|g",
    "y ~ lag(within(y, g, True), g, t)": "1; lag(within(y, gr=g, latent=True), gr=g, time=t)",
    "y | mi(s) + subset(b) + index(g) ~ x": "1; x",
}


@pytest.mark.parametrize(("formula", "expected"), GRAMMAR.items())
@pytest.mark.filterwarnings("error")
def test_grammar(formula, expected):
    assert terms_of(formula) == expected


# The caret marks the place that the message must point at.
ERRORS = {
    "y ~ x ‸| g": "needs parentheses",
    "y ~ x ‸z": "Join terms with +",
    "y ~ x‸) + z": "closes no parenthesis",
    "y ~ (x + z‸": "ends too early",
    "y ~ x +‸": "ends too early",
    "y ~ x ‸~ z": "one '~'",
    "y ~ x‸, z": "Unexpected ','",
    "y ~ x ‸> 0": "inside I()",
    "y ~ ‸`x": "never closed",
    "y ~ C(f, ‸'a)": "never closed",
    "‸x + z": "No outcome",
    "y ~ ‸.": "List the predictors",
    "y ~ I(x‸^2)": "**",
    "y ~ x ‸%in% f": "a:b",
    "y ~ d‸$x": "bare name",
    "y ~ x + ‸schol": "Did you mean 'school'?",
    "y ~ x + (1|‸School)": "Did you mean 'school'?",
    "y ~ np.log(‸x_gap)": "Did you mean 'x_gaps'?",
    "y ~ ‸latent(x, gr=shool)": "Did you mean 'school'?",
    "y ~ ‸latnet(x, gr=g)": "Did you mean 'latent'?",
    "y ~ latent(x, ‸group=g)": "Did you mean 'gr='?",
    "y ~ me(x, ‸sd=s)": "Did you mean 'se='?",
    "y ~ latent(x, gr=g, scale=‸'respons')": "Did you mean 'response'?",
    "y ~ latent(x, gr=g, scale=‸sd)": "in quotes",
    "y ~ latent(x, gr=‸'g')": "without quotes",
    "y ~ ‸latent('x', gr=g)": "without quotes",
    "y ~ latent(x, gr=school‸/cls)": "gr=a:b",
    "y ~ ‸latent(x)": "gr=",
    "y ~ latent(x, g, ‸gr=g)": "twice",
    "y ~ bs(x, df=4, ‸df=5)": "twice",
    "y ~ within(x, gr=g, latent=‸TRUE)": "Write R's TRUE as True",
    "y ~ poly(x, 2, raw=‸TRUE)": "Write R's TRUE as True",
    "y ~ bs(x, knots=‸c(0, 1))": "extra_namespace",
    "y ~ ‸factor(f)": "C(x)",
    "y ~ ‸relevel(f, ref='b')": "T(x, ref='level')",
    "y ~ ‸log(s, n)": "log(x) / log(b)",
    "y ~ 0 + ‸Intercept + x": "center_predictors=False",
    "y | ‸weight(s) ~ x": "Did you mean 'weights'",
    "y | ‸trunc() ~ x": "lb= or ub=",
    "y | ‸trails(n) ~ x": "Did you mean 'trials'?",
    "‸y + v ~ x": "bf(...) + bf(...)",
    "y ~ ‸2 * x": "I(2 * x)",
    "y ~ x ‸* 1": "inside I()",
    "y ~ x‸**0.5": "I(x**0.5)",
    "y ~ x‸:(1|g)": "(x:z|g)",
    "y ~ (1‸|1)": "grouping factor",
    "y ~ (0‸|g)": "no effect",
    "y ~ (1 + x|p‸||g)": "(1 + x|p|g)",
    "y ~ (1|g) + (‸1 + x|p|g)": "appears twice",
    "y ~ (1|school:cls) + (‸1|cls:school)": "appears twice",
    "y ~ x + ‸latent(mi(x), gr=g)": "mi(x) + latent(x, gr=g)",
    "y ~ latent(k, g, trials=n) + ‸latent(k, t, trials=50)": "two different trials",
    "y ~ latent(I((x + v) * w), g) + ‸latent(I(x + v * w), g)": "Two different variables",
    "y ~ ‸offset(x):z": "cannot be used",
    "y ~ z:‸hsgp(x, m=5, c=2)": "cannot be used",
    # formulae accepts these, and ignores a part of each.
    "y ~ ‸f[a]": "outcome only",
    "y ~ (1|‸f[a])": "outcome only",
    "y ~ (x + z)‸*(z + x)": "(a + b)**2",
    "y ~ (x + z)‸/(w:v + s)": "Write the terms out",
    "y ~ x*z - ‸z:x": "x:z",
    "y ~ (x + w - ‸1|g)": "(0 + x|g)",
    "y ~ (x + w + ‸0|g)": "(0 + x|g)",
    "y ~ (0 + x + ‸1|g)": "(0 + x|g)",
    "y ~ latent(x, g)‸**2": "use I()",
    "y ~ me(x, s)‸:me(x, s)": "I(x**2)",
    "y ~ x - ‸latent(x, g)": "I(a - b)",
}


@pytest.mark.parametrize(("marked", "advice"), ERRORS.items())
def test_errors_point_at_the_text(marked, advice):
    formula = marked.replace("‸", "")
    with pytest.raises(lm.ModelError, match=re.escape(advice)) as caught:
        lm.Model(formula, DATA)
    assert str(caught.value).splitlines()[-2:] == [f"    {formula}", f"    {' ' * marked.index('‸')}^"]


@pytest.mark.parametrize("formula", ["y ~ x + x**2", "y ~ x*x", "y ~ x - z"])
def test_idle_text_keeps_bambis_meaning_with_a_warning(formula):
    with pytest.warns(UserWarning, match=r"I\(") as caught:
        assert terms_of(formula) == "1; x"
    assert caught[0].filename == __file__


X = DATA["x"]


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("I(-x ** 2)", -(X**2)),
        ("np.exp(-x ** 2 / 2)", np.exp(-(X**2) / 2)),
        ("I(2 ** -x ** 2)", 2 ** -(X**2)),
        ("I(x ** 2 ** 3)", X**8),
        ("I(0 < x < 1)", X.between(0, 1)),
        ("I(2 >= x * 2 > -1 > -2)", X.between(-0.5, 1)),
        ("I((x < 0) + (x > 1))", ~X.between(0, 1)),
        ("I(1 * (x > 0) + (x > 1))", 1 * (X > 0) + (X > 1)),
        ("I(1 * (x > 0) + (x > 1) > 0)", X > 0),
        ("I(-1 * (x > 0))", -1 * (X > 0)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_arithmetic_means_what_it_says(term, values):
    model = lm.Model(f"y ~ {term}", DATA)
    assert "(" in term[3:] or term in model.table.slots
    np.testing.assert_allclose(model.design.outcome.predictors["mu"].terms[1].plug_in[:, 0], values)


def many(count, separator="+"):
    return separator.join(f"x{index}" for index in range(count))


LIMITS = {
    "length": ("y ~ x" + " " * 50_000, "limit is 50,000"),
    "nesting": ("y ~ " + "(" * 20_000 + "x" + ")" * 20_000, "at most 30 deep"),
    "calls": ("y ~ " + "I(" * 31 + "x" + ")" * 31, "at most 30 deep"),
    "signs": ("y ~ " + "-" * 40_000 + "1", "signs in a row"),
    "chain": ("y ~ I(" + "x*" * 20_000 + "x)", "more than 120 operations"),
    "sum": ("y ~ " + many(1_001), "1,000 terms"),
    "product": ("y ~ " + many(60, "*"), "1,000 terms"),
    "power": (f"y ~ ({many(100)})**999999999", "1,000 terms"),
    "groups": (f"y ~ ({many(40)}|{many(40)})", "1,000 terms"),
    "interaction": ("y ~ " + many(11, ":"), "at most 10"),
    "arguments": ("y ~ c(" + "x," * 20_000 + "x)", "at most 500 arguments"),
    "number": (f"y ~ me(x, {'9' * 400})", "too large"),
    "tower": ("y ~ I(x + 9**(9**(9**9)))", "cannot be evaluated"),
    "basis": ("y ~ bs(x, df=999999999)", "2,000 basis functions"),
    "block": ("y ~ (1 + C(x)|p|g)", "limit is 20"),
}


@pytest.mark.parametrize(("formula", "limit"), LIMITS.values(), ids=LIMITS)
def test_limits_refuse_within_a_second(formula, limit):
    start = time.thread_time()
    with pytest.raises(lm.ModelError, match=limit):
        lm.Model(formula, DATA)
    assert time.thread_time() - start < 1


def test_the_largest_formula_is_accepted():
    assert terms_of("y ~ " + many(1_000)).count(";") == 1_000


def test_dummies_that_cannot_fit_in_memory_are_refused():
    data = DATA.sample(300_000, replace=True, random_state=0).assign(id=np.arange(300_000))
    with pytest.raises(lm.ModelError, match=r"300,000 columns of C\(id\) would take [\d,.]+ GB.*\(1\|g\)"):
        lm.Model("y ~ C(id)", data[["y", "id"]])


def test_a_function_of_the_caller_keeps_its_name():
    model = lm.Model("y ~ lag(x) + between(x, gr=g)", DATA, extra_namespace={"lag": np.square, "between": np.exp})
    _, squared, mean = model.design.outcome.predictors["mu"].terms
    np.testing.assert_allclose(squared.plug_in[:, 0], DATA["x"] ** 2)
    np.testing.assert_allclose(mean.plug_in[:, 0], DATA.groupby("g")["x"].transform("mean"))


# Fuzzing


def fuzz(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def one(text):
    return st.sampled_from(text.split())


def filled(template, *parts):
    return st.builds(template.format, *parts)


COLUMNS = one("x x v w z d f o k m t g x_gaps d_gaps f_gaps")
GROUPS = one("g g g g school school:cls cls t f")
SPECIALS = st.one_of(
    filled("{}({}, gr={})", one("latent latent within between"), COLUMNS, GROUPS),
    filled(
        "latent({}, gr={}, {})",
        one("x d k o"),
        GROUPS,
        one("scale='sd' scale='response' family='poisson' family='t' trials=n"),
    ),
    filled("within({}, gr={}, latent=True)", COLUMNS, GROUPS),
    filled("me({}, {})", COLUMNS, one("s s0 0 0.5")),
    filled("me({}, {}, gr={})", one("m z"), one("ms 0 0.5"), one("g g school:cls school")),
    filled("mi({})", one("x_gaps d_gaps f_gaps x o")),
    filled("lag({}, gr=g, time=t)", one("x y f within(y,g,True) within(x,g,True) within(y,g)")),
)
ATOMS = st.one_of(one("x v w z d f o"), SPECIALS, SPECIALS)
FACTORS = st.one_of(
    ATOMS,
    ATOMS,
    ATOMS,
    filled("{}({})", one("exp center scale C offset I abs between mi"), ATOMS),
    filled("I({} {} {})", ATOMS, one("+ - * / ** >"), ATOMS | one("2")),
    filled("poly({}, 2)", ATOMS),
)
PRODUCTS = FACTORS | filled("{}{}{}", FACTORS, one(": * /"), FACTORS)
GROUP_TERMS = filled("({}{}{}{})", one("1+ 0+"), one("1") | FACTORS, one("| | |p| ||"), GROUPS | one("school/cls"))
SIDES = st.lists(PRODUCTS | GROUP_TERMS | one("(1|g) 0"), min_size=1, max_size=3).map(" + ".join)
OUTCOMES = st.sampled_from(
    [
        *[("y", "gaussian")] * 5,
        ("y", "t"),
        ("b", "bernoulli"),
        ("k", "poisson"),
        ("k | trials(n)", "binomial"),
        ("o", "cumulative"),
        ("f", "categorical"),
        ("y_gaps | mi()", "gaussian"),
        ("y | mi(s0)", "gaussian"),
        ("y | se(s)", "gaussian"),
        ("y | subset(d)", "gaussian"),
    ]
)
LINEAR = st.builds(lambda left, right: lm.bf(f"{left[0]} ~ {right}", family=left[1]), OUTCOMES, SIDES)
NONLINEAR = st.builds(
    lambda main, side: lm.bf(f"y ~ {main}", f"a1 + a2 ~ {side}", nl=True),
    filled("a1 + {}(a2 {} {})", one("exp I inv_logit"), one("+ * / **"), FACTORS),
    one("1 (1|g) (1|p|g)") | SIDES,
)
FURTHER = st.one_of(
    filled("{} ~ {}", one("x v d m x_gaps|mi() d_gaps|mi() x|mi(s) v|subset(b)"), SIDES | one("(1|g) 1")).map(lm.bf),
    filled("sigma ~ {}", SIDES).map(lm.lf),
    filled("sigma ~ exp({})", FACTORS).map(lm.nlf),
    st.sampled_from([lm.set_rescor(True), lm.set_mecor(False)]),
)
MODELS = st.builds(lambda first, more: sum(more, first), LINEAR | LINEAR | NONLINEAR, st.lists(FURTHER, max_size=2))
TOKENS = one(
    "y x z f g s t 0 1 2 .5 1e3 + + + - * / : ** | || ( ( ) ) [ ] { } , = == ~ ` ' 'a' `x` True None . % ^ ² "
    "latent( me( mi( within( lag( C( I( c( offset( bs( p( np.log( gr= (1|g)"
)
SOUP = filled("{}{}", st.sampled_from(["y ~ ", "y ~ x + ", "y | ", ""]), st.lists(TOKENS, max_size=7).map(" ".join))


def model_or_refusal(formula, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        try:
            model = lm.Model(formula, DATA, **options)
        except lm.ModelError as error:
            assert str(error)
            return None
        assert "Observations" in str(model)
        return model


@fuzz(1_500)
@given(SOUP | st.text(max_size=20).map("y ~ {}".format))
def test_any_text_gives_a_model_or_a_refusal(formula):
    model_or_refusal(formula)


@fuzz(500)
@given(MODELS, st.booleans())
def test_any_sentence_gives_a_model_or_a_refusal(formulas, dropna):
    model_or_refusal(formulas, dropna=dropna)


@fuzz(15)
@given(MODELS)
def test_what_is_accepted_builds(formulas):
    model = model_or_refusal(formulas)
    assume(model is not None)
    model.build()
    assert model.backend.model.free_RVs


def expanded(operator, left, right):
    """A formula's text and its terms as sets of names, by the rules of R."""
    products = {a | b for a in left[1] for b in right[1]}
    everything = frozenset().union(*left[1])
    terms = {
        "+": left[1] | right[1],
        "-": left[1] - right[1],
        ":": products,
        "*": left[1] | right[1] | products,
        "/": left[1] | {everything | b for b in right[1]},
    }
    return f"({left[0]} {operator} {right[0]})", terms[operator]


ALGEBRA = st.recursive(
    one("a b c d").map(lambda name: (name, {frozenset(name)})),
    lambda inner: st.builds(expanded, one("+ + - : * /"), inner, inner),
    max_leaves=6,
)


@fuzz(600)
@given(ALGEBRA)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_accepted_term_algebra_agrees_with_r_and_with_bambi(case):
    text, expected = case
    try:
        names = terms_of(f"y ~ {text}").split("; ")[1:]
    except lm.ModelError:
        assume(False)
    assert {frozenset(name.split(":")) for name in names} == expected
    assert names == [term.name for term in model_description(f"y ~ {text}").common_terms[1:]]


@pytest.mark.parametrize(
    ("formula", "hint"),
    [
        ("y ~ s(x)", "hsgp"),
        ("y ~ t2(x, z)", "hsgp"),
        ("y ~ mo(x)", "monotonic"),
        ("y ~ cs(x)", "categorical"),
        ("y ~ (1|mm(g, t))", "main group"),
        ("Surv(t, k) ~ x", "cox"),
        ("y ~ x + strata(g)", "between"),
    ],
)
def test_terms_of_other_packages_name_their_nearest_spelling(formula, hint):
    with pytest.raises(lm.ModelError, match=hint):
        lm.Model(formula, DATA)
