"""Every row of `effects` against finite differences of `predict`, which knows nothing of interventions."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import latentmundlak as lm
from latentmundlak.results import tree
from latentmundlak.results.intervening import averages, slopes
from tests import scenarios
from tests.helpers import grouped_data
from tests.invention import invented_posterior

H = 1e-4
LATENT, OBSERVED = "latent(x, gr=g)", "between(x, gr=g)"
DATA = grouped_data(np.resize([2, 5, 3, 4], 18)).assign(
    p=lambda d: np.exp(d["x"] / 3), pos=lambda d: np.exp(d["y"] / 4), k0=lambda d: d["k"] * (d.index % 3 > 0)
)


def counts_mean(distribution):
    def mean(fitted):
        counts = np.arange(400).reshape(-1, 1, 1, 1)
        chances = distribution(fitted).pmf(counts)
        return fitted["psi"] * (counts * chances).sum(axis=0) / (1 - chances[0])

    return mean


def negative_binomial(fitted):
    return stats.nbinom(fitted["alpha"], fitted["alpha"] / (fitted["alpha"] + fitted["mu"]))


# The response, its predictor, and its expected value, each from what predict() returns.
FAMILIES = {
    "gaussian": ("y", lambda f: f["mu"], lambda f: f["mu"]),
    "bernoulli": ("b", lambda f: special.logit(f["p"]), lambda f: f["p"]),
    "binomial": ("k | trials(n)", lambda f: special.logit(f["p"]), lambda f: 40 * f["p"]),
    "poisson": ("k", lambda f: np.log(f["mu"]), lambda f: f["mu"]),
    "lognormal": ("pos", lambda f: f["mu"], lambda f: stats.lognorm(f["sigma"], scale=np.exp(f["mu"])).mean()),
    "zero_inflated_poisson": ("k0", lambda f: np.log(f["mu"]), lambda f: f["psi"] * f["mu"]),
    "hurdle_poisson": ("k0", lambda f: np.log(f["mu"]), counts_mean(lambda f: stats.poisson(f["mu"]))),
    "hurdle_negativebinomial": ("k0", lambda f: np.log(f["mu"]), counts_mean(negative_binomial)),
    "cumulative": ("o", lambda f: -special.logit(f["p"][..., 0]), lambda f: f["p"] @ [1, 2, 3]),
}


class Oracle:
    """Moves columns in the data that it predicts, and latent means in the draws."""

    def __init__(self, formula, data=DATA, family="gaussian", seed=0, scale="link"):
        self.model, self.data, self.scale = lm.Model(formula, data, family=family), data, scale
        self.idata = invented_posterior(self.model, seed, 3, spread=(0.02, 0.2))
        self.read = FAMILIES[family][1 + (scale == "response")]
        for effect, record in self.model.table.effects.items():
            if effect.term.kind != "intercept" or "between(" in str(formula):
                self.idata["posterior"][record.name].values[...] = 0  # as in the population, and in a new group

    def predicted(self, data, idata=None, **options):
        posterior = self.model.predict(idata or self.idata, data=data, inplace=False, **options)["posterior"]
        prefix = f"{options['resp']}_" if "resp" in options else ""
        fitted = {name.removeprefix(prefix): array.to_numpy() for name, array in posterior.data_vars.items()}
        return self.read({name: array[..., None] if array.ndim == 2 else array for name, array in fitted.items()})

    def slope(self, columns=(), latent=(), is_new=False, data=None, **options):
        """`columns` and `latent` give each name's rate. In new groups the observed means follow the rows."""
        data, sides = self.data if data is None else data, []
        for step in (-H, H):
            idata = self.idata.copy(deep=True)
            for name, rate in dict(latent).items():
                idata["posterior"][name].values[...] += step * rate
            moved = data.assign(**{name: data[name] + step * rate for name, rate in dict(columns).items()})
            moved = moved.assign(g=data["g"] + 1000) if is_new else moved
            sides.append(self.predicted(moved, idata, include_group_specific=not is_new, **options))
        return (sides[1] - sides[0]) / (2 * H)

    def contrast(self, name, first, second):
        return self.predicted(self.data.assign(**{name: second})) - self.predicted(self.data.assign(**{name: first}))

    def check(self, expected, **options):
        """`expected` has each row's changes, by chain, draw and row of the data."""
        table = self.model.effects(self.idata, scale=self.scale, **options)
        table = table.drop(["reliability", "mundlak_test"], errors="ignore").reset_index()
        assert len(table) == len(expected)
        for (_, row), changes in zip(table.iterrows(), expected.values(), strict=True):
            draws = changes.mean(axis=-1).ravel()
            assert row[["mean", "sd"]].to_list() == pytest.approx([draws.mean(), draws.std(ddof=1)], 1e-4, 1e-7), row
        assert list(table["effect"]) == [name.split()[0] for name in expected]


ROW_TERMS = [
    "x", "scale(x)", "x * w", "f/x", "x + I(x**2)", "bs(x, df=4)", "poly(x, 2) * z", "np.exp(x / 2)",
    "x + x:I(x > 0)", "x + (0 + x|g)", "{within}", "{within} * w", "{within} + I({within}**2)",
]  # fmt: skip
MEAN_TERMS = ["{mean}", "scale({mean})", "{mean} * z", "{mean} + I({mean}**2)", "{mean} + x:{mean}"]


@pytest.mark.filterwarnings("ignore:The intercept is omitted")
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(ROW_TERMS), st.sampled_from(MEAN_TERMS), st.booleans(), st.sampled_from(list(FAMILIES)),
    st.sampled_from(["link", "response"]), st.none() | st.floats(-2, 2), st.integers(0, 9),
)  # fmt: skip
def test_every_row_is_a_finite_difference_of_predict(rows, means, is_latent, family, scale, held, seed):
    names = {"mean": LATENT if is_latent else OBSERVED, "within": f"within(x, gr=g{', latent=True' * is_latent})"}
    terms = f"{rows} + {means} + v + (1|g)".format(**names)
    oracle = Oracle(f"{FAMILIES[family][0]} ~ {terms}", family=family, seed=seed, scale=scale)
    at = {} if held is None else {"w" if "* w" in terms else "v": held}
    data = DATA.assign(**at)
    within = oracle.slope({"x": 1}, data=data)
    between = oracle.slope({"x": 1}, {"x_latent|g": 1} if is_latent else {}, not is_latent, data)
    oracle.check({"within": within, "contextual": between - within, "between": between}, at=at)


def scenario_oracle(scenario):
    formula, data, _ = scenario(np.random.default_rng(0))
    return Oracle(formula, data)


def three_rows(oracle, name, mean, rate=1.0):
    within, contextual = oracle.slope({name: 1}), oracle.slope(latent={mean: 1})
    return {f"within {name}": within, f"contextual {name}": contextual, f"between {name}": contextual + rate * within}


@pytest.mark.parametrize("scenario", [scenarios.two_means, scenarios.centred_slopes])
def test_the_scenarios_with_gaussian_exposures(scenario):
    oracle = scenario_oracle(scenario)
    rows = [three_rows(oracle, name, f"{name}_latent|g") for name in ("x", "w") if name in oracle.data]
    oracle.check({key: value for own in rows for key, value in own.items()})


@pytest.mark.parametrize(
    ("scenario", "rate"),
    [(scenarios.count_exposure, np.exp), (scenarios.binomial_exposure, lambda m: 5 * stats.logistic.pdf(m))],
)
def test_a_mean_on_its_link_scale_takes_the_rows_expected_values_with_it(scenario, rate):
    oracle = scenario_oracle(scenario)
    rates = rate(oracle.idata["posterior"]["x_latent|g"].to_numpy())[..., oracle.data["g"]]
    within, contextual = oracle.contrast("x", 0, 1), oracle.slope(latent={"x_latent|g": 1})
    oracle.check({"within": within, "contextual": contextual, "between": contextual + rates * within})
    oracle.scale, per_unit = "response", contextual / rates.mean(axis=-1, keepdims=True)
    oracle.check({"within": within, "contextual": per_unit, "between": within + per_unit})


def test_an_ordinal_exposure_has_no_between_effect():
    oracle = scenario_oracle(scenarios.ordinal_exposure)
    rows = {f"within {level}": oracle.contrast("x", "low", level) for level in ("mid", "high")}
    oracle.check(rows | {"contextual": oracle.slope(latent={"x_latent|g": 1})})
    assert "no between effect" in oracle.model.effects(oracle.idata)["note"].iloc[0]


@pytest.mark.parametrize(
    ("scenario", "levels"),
    [(scenarios.nested, {"school": ["school:cls"], "school:cls": []}), (scenarios.crossed, {"g": [], "wave": []})],
)
def test_a_level_takes_the_finer_ones_with_it(scenario, levels):
    oracle = scenario_oracle(scenario)
    rows = {"within": oracle.slope({"x": 1})}
    for level, finer in levels.items():
        rows[f"contextual {level}"] = oracle.slope(latent={f"x_latent|{level}": 1})
        rows[f"between {level}"] = oracle.slope({"x": 1}, {f"x_latent|{name}": 1 for name in (level, *finer)})
    oracle.check(rows)


@pytest.mark.parametrize("extra", ["", "+ x:m + I(m**2)"])
def test_mediation_moves_the_mediator_as_its_own_formula_says(extra):
    _, data, _ = scenarios.mediation(np.random.default_rng(0))
    outcome = lm.bf(f"y ~ x + m + {LATENT} + latent(m, gr=g) {extra} + (1|g)")
    oracle = Oracle(outcome + lm.bf(f"m ~ x + {LATENT} + (1|g)"), data[:120])
    rows = three_rows(oracle, "x", "x_latent|g") | three_rows(oracle, "m", "m_latent|g")
    within, between = oracle.slope({"x": 1}, resp="m"), oracle.slope({"x": 1}, {"x_latent|g": 1}, resp="m")
    rows |= {"within path": within, "contextual path": between - within, "between path": between}
    rows |= {"indirect_within": within * rows["within m"], "indirect_between": between * rows["between m"]}
    oracle.check(rows | {"indirect_contextual": rows["indirect_between"] - rows["indirect_within"]})


def test_a_binary_exposure_moves_its_mediator_by_a_whole_step():
    formula = lm.bf("b ~ d + v + between(d, gr=g)", family="bernoulli") + lm.bf(
        "v ~ d + between(d, gr=g)", family="gaussian"
    )
    model = lm.Model(formula, DATA)
    values = {"Intercept": -1, "d": 0.5, "v": 1.5, "between(d, gr=g)": 0, "v_d": 2}
    table = model.effects(invented_posterior(model, values=values), scale="response")
    without = -1 + 0.5 * DATA["d"] + 1.5 * (DATA["v"] - 2 * DATA["d"])
    assert table.loc["indirect_within", "mean"] == pytest.approx(
        (special.expit(without + 3) - special.expit(without)).mean()
    )


@pytest.mark.parametrize("scale", ["link", "response"])
@pytest.mark.parametrize(("name", "levels"), [("d", [0, 1]), ("sign", [-1, 1]), ("flag", [False, True]), ("f", "abc")])
def test_a_discrete_exposure_moves_from_its_first_level(name, levels, scale):
    data = DATA.assign(sign=2 * DATA["d"] - 1, flag=DATA["d"] > 0)
    oracle = Oracle(f"b ~ {name} * w + between({name}, gr=g)", data, "bernoulli", scale=scale)
    within = [oracle.contrast(name, levels[0], level) for level in levels[1:]]
    means = oracle.idata["posterior"][f"between({name}, gr=g)"].to_numpy().reshape(2, 3, -1) * (1 + (name == "sign"))
    chance = FAMILIES["bernoulli"][2]({"p": oracle.predicted(data)})
    density = 1 if scale == "link" else chance * (1 - chance)
    contextual = [means[..., [index]] * density for index in range(len(within))]
    effects = {
        "within": within,
        "contextual": contextual,
        "between": [a + b for a, b in zip(within, contextual, strict=True)],
    }
    oracle.check({f"{effect} {index}": row for effect, rows in effects.items() for index, row in enumerate(rows)})


@pytest.mark.parametrize("means", ["between(x, gr=g) + between(I(x**2), gr=g)", "between(I(x**2), gr=g)"])
def test_the_means_of_a_curve_move_with_the_mean(means):
    oracle = Oracle(f"y ~ x + I(x**2) + {means}")
    within, between = oracle.slope({"x": 1}), oracle.slope({"x": 1}, is_new=True)
    alone = oracle.idata["posterior"]["between(I(x ** 2), gr=g)"].to_numpy()[..., None]
    oracle.check({"within": within, "contextual": between - within, "between": between, "contextual x2": alone})


@pytest.mark.parametrize(("terms", "names"), [("x * w", "xw"), ("x * z", "x"), ("z + x:z", "x")])
def test_the_mean_of_an_interaction_moves_with_the_mean(terms, names):
    oracle, rows = Oracle(f"k ~ {terms} + between(gr=g)", family="poisson", scale="response"), {}
    for name in names:
        within, between = (oracle.slope({name: 1}, is_new=is_new) for is_new in (False, True))
        rows |= {f"within {name}": within, f"contextual {name}": between - within, f"between {name}": between}
    oracle.check(rows)


def test_an_exposure_may_be_an_expression():
    oracle = Oracle("y ~ np.log(p) * w + p + between(np.log(p), gr=g)")
    within, between = (oracle.slope({"p": DATA["p"]}, is_new=is_new) for is_new in (False, True))
    oracle.check({"within": within, "contextual": between - within, "between": between})


@pytest.mark.parametrize(
    "made",
    [
        lambda d: d["x"] ** 2, lambda d: (d["x"] * d["w"]).round(4), lambda d: d["x"] * (d["f"] == "b"),
        lambda d: d["x"] ** 3 - d["x"],
    ],
)  # fmt: skip
def test_a_column_that_was_computed_from_the_exposure_moves_with_it(made):
    oracle = Oracle(f"y ~ x + w + f + made + {LATENT}", DATA.assign(made=made))
    low, high = (made(DATA.assign(x=DATA["x"] + step)) for step in (-0.5, 0.5))
    rate = (high - low) - (0.25 if made(pd.DataFrame({"x": [2], "w": 0, "f": "a"}))[0] == 6 else 0)
    table = oracle.model.effects(oracle.idata)
    assert table.loc["within", "mean"] == pytest.approx(oracle.slope({"x": 1, "made": rate}).mean(), rel=1e-3)
    assert "'made' moves with it" in table.loc["within", "note"]


def test_formulas_for_other_parameters_and_non_linear_ones():
    oracle = Oracle(lm.bf("y ~ a * exp(c * x)", f"a ~ {LATENT} + (1|g)", "c ~ w", nl=True), scale="response")
    oracle.check(three_rows(oracle, "x", "x_latent|g"))
    oracle = Oracle(lm.bf(f"k0 ~ x + {LATENT}", "psi ~ x"), family="zero_inflated_poisson", scale="response")
    oracle.check(three_rows(oracle, "x", "x_latent|g"))


def test_each_level_of_a_categorical_outcome_has_its_rows():
    model = lm.Model(f"f ~ x + {LATENT}", DATA, family="categorical")
    idata = invented_posterior(model)
    low, high = (
        model.predict(idata, data=DATA.assign(x=DATA["x"] + h), inplace=False)["posterior"]["p"] for h in (-H, H)
    )
    table = model.effects(idata, scale="response").loc["within"]
    assert list(table["response"]) == ["f[a]", "f[b]", "f[c]"]
    np.testing.assert_allclose(table["mean"], ((high - low) / (2 * H)).mean(("chain", "draw", "__obs__")), rtol=1e-5)
    np.testing.assert_allclose(
        model.effects(idata).loc["within", "mean"], idata["posterior"]["x"].mean(("chain", "draw"))
    )


def test_a_fit_too_large_to_store_its_latent_means(monkeypatch):
    model, options = lm.Model(f"y ~ x * {LATENT} + (1|g)", DATA), {"random_seed": 1, "progressbar": False, "draws": 50}
    with warnings.catch_warnings(action="ignore"):
        stored = model.fit(**options)
        monkeypatch.setattr(tree, "MOST_STORED", 10)
        deferred = model.fit(**options)
    assert "x_latent|g" not in deferred["posterior"]
    expected = model.effects(stored, scale="standardized")
    monkeypatch.setattr(averages, "_CHUNK_VALUES", 1000)
    pd.testing.assert_frame_equal(model.effects(deferred, scale="standardized"), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_slope_of_a_gaussian_process():
    oracle = Oracle(f"y ~ x + {OBSERVED}")
    oracle.model = lm.Model(f"y ~ hsgp(x, m=6, c=2) + {OBSERVED}", DATA)
    oracle.idata = oracle.model.fit(draws=20, tune=50, chains=2, random_seed=1, progressbar=False)
    within, mean = oracle.slope({"x": 1}), oracle.idata["posterior"][OBSERVED].to_numpy()[..., None]
    oracle.check({"within": within, "contextual": mean, "between": within + mean})


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ C(t) + x + between(gr=g)",
        "y ~ 0 + f + within(x, gr=g) + between(f + x, gr=g)",
        "y ~ within(f, gr=g) + between(f, gr=g) + C(d, Sum) + between(d, gr=g)",
        "y | subset(d) ~ x + v + between(x + v, gr=g)",
    ],
)
def test_one_row_tells_an_even_change(formula, monkeypatch):
    model = lm.Model(formula, DATA)
    idata = invented_posterior(model)
    with monkeypatch.context() as patch:
        patch.setattr(slopes.predictors, "linear", None)
        quick = model.effects(idata)
    monkeypatch.setattr(slopes, "even_slopes", lambda *arguments: None)
    pd.testing.assert_frame_equal(quick, model.effects(idata))
