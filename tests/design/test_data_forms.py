"""Ordinary data, however it is held, gives the clean result."""

import datetime
import decimal
import re

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import stats

import latentmundlak as lm
from tests.helpers import grouped_data, log_likelihood, posterior_at

# Multiples of 1/64 are exact in single precision, and after adding 1e9.
CLEAN = grouped_data([1, 2, 3, 3, 4, 4, 3, 5, 4, 4, 3, 4])[["y", "x", "w", "z", "d", "f", "o", "s", "g", "t", "x_gaps"]]
CLEAN = CLEAN.assign(**{name: (64 * CLEAN[name]).round() / 64 for name in CLEAN.select_dtypes(float)})
LATENT = "{y} ~ {x} + {w} + {z} + {f} + {d} + latent({x}, gr={g}) + (1|{g})"
FORMULAS = [
    LATENT,
    "{y} ~ {x} + {o} + {d} + (1 + {w}|{g})",
    "{y} ~ within({x}, gr={g}) + between({x}, gr={g}) + between({f}, gr={g}) + (1|{g})",
    "{y} ~ me({x}, {s}) + me({z}, 0.5, gr={g}) + {w}",
    "{y} ~ mi({x_gaps}) + latent({x_gaps}, gr={g}) + {f} + (1|{g})",
    "{y} ~ {d} + latent({d}, gr={g}) + latent({o}, gr={g}) + (1|{g})",
    "{y} ~ {w} + lag(within({y}, gr={g}, latent=True), gr={g}, time={t}) + (1|{g})",
]
property_test = settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def model_of(formula, data, **names):
    return lm.Model(formula.format(**{name: f"`{names.get(name, name)}`" for name in CLEAN}), data)


def point_of(model):
    rng = np.random.default_rng(0)
    values = {p.name: rng.uniform(0.4, 0.9, p.shape).cumsum().reshape(p.shape) for p in model.table.parameters}
    return values | {name: 0.2 for block in model.design.blocks for name in block.pair_names()}


def prior_numbers(prior):
    parts = [prior_numbers(arg) if isinstance(arg, lm.Prior) else arg for arg in prior.args.values()]
    return np.concatenate([np.ravel(part) for part in parts if not callable(part) and not hasattr(part, "forward")])


def fingerprint(model):
    """The log density at one point, and every number in the default priors."""
    priors = [prior_numbers(slot.prior) for slot in model.table.slots.values()]
    return np.concatenate([[log_likelihood(model, point_of(model))], *priors]).astype(float)


def assert_same_model(model, formula):
    np.testing.assert_allclose(fingerprint(model), fingerprint(model_of(formula, CLEAN)), rtol=1e-8, atol=1e-10)


def days(g):
    return pd.Timestamp("2020-01-01") + pd.to_timedelta(g, unit="D")


LABELS = {
    "int": lambda g: g,
    "int8": lambda g: (g - 5).astype("int8"),
    "huge": lambda g: g.astype("uint64") + np.uint64(2**63),
    "float": lambda g: g.astype(float),
    "fraction": lambda g: g / 10,
    "nullable": lambda g: g.astype("Int64"),
    "arrow": lambda g: g.astype("int32[pyarrow]"),
    "digits": lambda g: g.astype(str),
    "text": lambda g: "école, n°" + (100 - g).astype(str),
    "object": lambda g: ("s" + g.astype(str)).astype(object),
    "mixed": lambda g: g.astype(object).mask(np.arange(len(g)) % 2 == 0, g.astype(str)),
    "timestamp": days,
    "zoned": lambda g: days(g).dt.tz_localize("UTC"),
    "date": lambda g: g.map(lambda day: datetime.date(2020, 1, 1) + datetime.timedelta(day)),
    "period": lambda g: days(g).dt.to_period("D"),
    "unused levels": lambda g: g.astype(pd.CategoricalDtype(range(40, -3, -1))),
    "ordered": lambda g: g.astype(pd.CategoricalDtype(range(40, -3, -1), ordered=True)),
    "partly labelled": lambda g: g.astype(pd.CategoricalDtype(range(12), True)).cat.rename_categories({2: "two"}),
    "duration": lambda g: pd.to_timedelta(g, unit="D"),
    "long integers": lambda g: g.map(lambda label: 10**25 + label),
    "long decimals": lambda g: (g + 2**60).map(decimal.Decimal),
    "mixed levels": lambda g: g.astype(object).mask(g == 3, "three").astype("category"),
}
INDEXES = {
    "duplicate": lambda data: data.set_axis(np.arange(len(data)) % 3),
    "text": lambda data: data.set_axis([f"row {i}" for i in range(len(data))]),
    "multi-level": lambda data: data.set_index(["g", "t"], drop=False),
    "named like a column": lambda data: data.rename_axis("g"),
}


def floats_as(convert):
    return lambda data: data.assign(**{name: convert(data[name]) for name in ("y", "x", "w", "z", "s", "x_gaps")})


FORMS = {
    **{f"{name} labels": lambda data, form=form: data.assign(g=form(data["g"])) for name, form in LABELS.items()},
    **{f"{name} index": form for name, form in INDEXES.items()},
    **{
        dtype: floats_as(lambda column, dtype=dtype: column.astype(dtype))
        for dtype in ("float32", "Float32", "Float64", "float64[pyarrow]", "object", "Sparse[float64]")
    },
    "decimals": floats_as(lambda column: column.map(decimal.Decimal, na_action="ignore")),
    **{
        f"{dtype} indicator": lambda data, dtype=dtype: data.assign(d=data["d"].astype(bool).astype(dtype))
        for dtype in ("bool", "boolean", "bool[pyarrow]", "object", "uint8", "Int8", "float32")
    },
    **{
        f"{dtype} factor": lambda data, dtype=dtype: data.assign(f=data["f"].astype(dtype))
        for dtype in ("object", "string[python]", "string[pyarrow]", "category")
    },
    "unused factor levels": lambda data: data.assign(f=pd.Categorical(data["f"], ["_", "a", "__", "b", "c"])),
    "small time": lambda data: data.assign(t=data["t"].astype("uint8")),
    "years": lambda data: data.assign(t=data["t"] + 1990.0),
    "months": lambda data: data.assign(t=pd.period_range("2020-11", periods=5, freq="M")[data["t"]]),
    "nullable": lambda data: data.convert_dtypes(),
    "arrow": lambda data: pyarrow.Table.from_pandas(data).to_pandas(types_mapper=pd.ArrowDtype),
    "arrow table": pyarrow.Table.from_pandas,
    "polars": lambda data: polars.from_pandas(data).with_columns(
        polars.col("o").cast(str).cast(polars.Enum(["low", "mid", "high"]))
    ),
    "lazy polars": lambda data: FORMS["polars"](data).lazy(),
    "unused columns": lambda data: data.assign(junk=[[1]] * len(data), gaps=np.nan).rename(columns={"gaps": 0}),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.filterwarnings("error")
def test_each_form_in_each_kind_of_model(form):
    for formula in FORMULAS:
        assert_same_model(model_of(formula, form(CLEAN)), formula)


def effects_of(data):
    model = model_of(LATENT, data)
    return model.effects(posterior_at(model, point_of(model), draws=8))[["mean", "sd"]]


@property_test
@given(st.sampled_from(list(FORMS)), st.permutations(range(len(CLEAN))))
def test_each_form_has_the_same_effects(form, order):
    pd.testing.assert_frame_equal(effects_of(FORMS[form](CLEAN.iloc[order])), effects_of(CLEAN))


@property_test
@given(
    st.sampled_from(FORMULAS),
    st.permutations(range(len(CLEAN))),
    st.sampled_from(list(LABELS)),
    st.sampled_from(list(INDEXES)),
    st.sampled_from(["float32", "Float64", "float64[pyarrow]", "bool indicator", "object factor"]),
)
def test_forms_combine_and_the_callers_frame_is_not_changed(formula, order, labels, index, dtype):
    data = INDEXES[index](FORMS[dtype](FORMS[f"{labels} labels"](CLEAN)).iloc[order])
    before = data.copy(deep=True)
    assert_same_model(model_of(formula, data), formula)
    pd.testing.assert_frame_equal(data, before)


NAMES = [
    *["a b", "a.b", "größe", "年齢", "a,b", "a:b", "a/b", "a|b", "1", "x[0]", "$x$", "True", "it's", "log(x)"],
    *["latent", "me", "mi", "within", "gr", "I", "C", "np", "center", "scale", "offset"],
    *["Intercept", "sigma", "mu", "chain", "draw", "__obs__", "x_sigma", "x_Intercept", "x_z", "x_latent", "x_mu"],
    *["f_dim", "g__factor_dim", "1|g", "1|g_sigma", "x_latent|g"],
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("column", ["y", "x", "f", "g"])
def test_a_column_may_have_any_name(column, name):
    model = model_of(LATENT, CLEAN.rename(columns={column: name}), **{column: name})
    assert_same_model(model, LATENT)
    idata = posterior_at(model, point_of(model), draws=2)
    model.predict(idata, kind="response")
    assert len(idata.posterior.data_vars) == len(model.table.parameters) + 4  # group effects, latent mean and mu


@property_test
@given(st.sampled_from(FORMULAS), st.lists(st.sampled_from(NAMES), min_size=len(CLEAN.columns), unique=True))
def test_all_columns_may_have_odd_names_at_once(formula, chosen):
    names = dict(zip(CLEAN, chosen, strict=False))
    assert_same_model(model_of(formula, CLEAN.rename(columns=names), **names), formula)


@pytest.mark.parametrize("formula", FORMULAS)
def test_changing_the_frame_afterwards_changes_nothing(formula):
    data = CLEAN.copy(deep=True)
    model = model_of(formula, data)
    data.loc[:, ["x", "y", "w"]] = 0.0
    data["g"] += data["t"]
    data.sort_values("z", inplace=True)
    assert_same_model(model, formula)
    assert_same_model(lm.Model.from_recipe(model.recipe), formula)


def test_two_level_text_is_an_indicator():
    text = model_of(LATENT, CLEAN.assign(d=CLEAN["d"].map({0: "no", 1: "yes"})))
    assert fingerprint(text)[0] == pytest.approx(fingerprint(model_of(LATENT, CLEAN))[0])


def test_small_integers_do_not_overflow():
    model = lm.Model("y ~ I(t**2)", CLEAN.assign(t=(30 * CLEAN["t"]).astype("int8")))
    np.testing.assert_array_equal(model.design.outcome.predictors["mu"].terms[1].plug_in[:, 0], 900 * CLEAN["t"] ** 2)


@pytest.mark.parametrize("term", ["I(t**2)", "I(t * n)", "t:n", "square(t)", "pow(t, 2)", "I(1 / (t + 1)**-2 - 1)"])
def test_large_integers_do_not_overflow(term):
    data = CLEAN.assign(t=10**10 * CLEAN["t"], n=10**10 * CLEAN["t"])
    column = lm.Model(f"y ~ {term}", data).design.outcome.predictors["mu"].terms[1].plug_in[:, 0]
    np.testing.assert_allclose(column, 1e20 * CLEAN["t"] ** 2)


@pytest.mark.parametrize("categorical", [None, "g"])
def test_long_identifiers_stay_apart_beside_a_gap(categorical):
    data = CLEAN.assign(g=(CLEAN["g"] + 2**60).astype("Int64").mask(CLEAN.index == 5))
    with pytest.warns(UserWarning, match="Dropped 1 of"):
        model = lm.Model("y ~ (1|g)", data, dropna=True, categorical=categorical)
    assert list(model.design.sample.grouping(("g",)).labels) == [str(2**60 + label) for label in range(12)]


# Units and origins

SIMPLE = "y ~ x + w + latent(x, gr=g) + (1|g)"
UNITS = st.sampled_from([(1e-6, 0), (1, 0), (1e9, 0), (1, 1e9), (1e3, -1e9)])


def converted(data, **units):
    return data.assign(**{name: scale * data[name] + shift for name, (scale, shift) in units.items()})


@property_test
@given(UNITS, UNITS, UNITS)
def test_units_and_origins_only_transform_the_density_and_the_priors(y, x, w):
    clean, model = lm.Model(SIMPLE, CLEAN), lm.Model(SIMPLE, converted(CLEAN, y=y, x=x, w=w))
    scales = {
        **dict.fromkeys(["Intercept", "1|g_sigma", "sigma"], y[0]),
        **dict.fromkeys(["x_Intercept", "x_1|g_sigma", "x_sigma"], x[0]),
        **dict.fromkeys(["x", "latent(x, gr=g)"], y[0] / x[0]),
        "x_covariates(gr=g)": x[0],
        "x_slope_errors(gr=g)": 1,
        "w": y[0] / w[0],
    }
    point = point_of(clean)
    moved = {name: value * scales[name] for name, value in point.items()}
    moved["Intercept"] += y[1] - x[1] * (moved["x"] + moved["latent(x, gr=g)"]) - w[1] * moved["w"]
    moved["x_Intercept"] += x[1]
    jacobian = len(CLEAN) * np.log(x[0] * y[0])
    assert log_likelihood(model, moved) + jacobian == pytest.approx(log_likelihood(clean, point), rel=1e-5)
    for before, after in zip(clean.table.parameters, model.table.parameters, strict=True):
        assert after.prior.args["sigma"] == pytest.approx(before.prior.args["sigma"] * scales[before.name], rel=1e-5)


@pytest.fixture(scope="module")
def siblings():
    data = lm.load_data("siblings_gaussian")
    model = lm.Model("Y ~ X + Z + latent(X, gr=id) + (1|id)", data)
    return data, model.effects(model.fit(random_seed=1, progressbar=False))


@pytest.mark.parametrize(
    ("y", "x", "z"),
    [((1, 0), (1, 0), (1, 0)), ((1e9, 0), (1e-6, 0), (1e9, 0)), ((1e-6, 0), (1e9, 0), (1, 0)), ((1, 1e9),) * 3],
)
@pytest.mark.filterwarnings("error::latentmundlak.ConvergenceWarning")
def test_effects_do_not_depend_on_units_order_or_labels(siblings, y, x, z):
    data, expected = siblings
    data = converted(data, Y=y, X=x, Z=z).sample(frac=1, random_state=0).assign(id=lambda d: "f" + d["id"].astype(str))
    model = lm.Model("Y ~ X + Z + latent(X, gr=id) + (1|id)", polars.from_pandas(data))
    effects = model.effects(model.fit(random_seed=2, progressbar=False))
    scale = np.where(effects.index == "reliability", 1, y[0] / x[0])
    # Two runs with an ESS above 1,000 differ by less than 0.05 sd, as a standard error.
    np.testing.assert_allclose((effects["mean"] / scale - expected["mean"]) / expected["sd"], 0, atol=0.2)
    np.testing.assert_allclose(effects["sd"] / scale, expected["sd"], rtol=0.15)


# New data


def predicted(training, new):
    """Predictions that depend on each row's group, from a posterior without noise in them."""
    model = model_of("{y} ~ {x} + {f} + {d} + between({w}, gr={g})", training)
    idata = posterior_at(model, point_of(model), draws=2)
    model.predict(idata, data=new)
    return idata.posterior["mu"][0, 0].to_numpy()


ROWS = [30, 2, 7, 8, 21]  # parts of groups, whose own means are not the fitted ones


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_new_data_in_the_form_of_the_training_data(form):
    np.testing.assert_allclose(predicted(form(CLEAN), form(CLEAN.iloc[ROWS])), predicted(CLEAN, CLEAN)[ROWS])


@pytest.mark.parametrize("training", ["int", "float", "digits", "nullable", "unused levels"])
@pytest.mark.parametrize("new", ["int", "float", "digits", "arrow", "ordered", "mixed"])
def test_new_labels_match_across_types(training, new):
    found = predicted(FORMS[f"{training} labels"](CLEAN), FORMS[f"{new} labels"](CLEAN.iloc[ROWS]))
    np.testing.assert_allclose(found, predicted(CLEAN, CLEAN)[ROWS])


@pytest.mark.parametrize("training", [days, LABELS["date"], lambda g: days(g).astype(str)])
@pytest.mark.parametrize("new", [lambda g: days(g).astype("M8[s]"), LABELS["date"], lambda g: days(g).astype(str)])
def test_new_dates_match_across_types(training, new):
    found = predicted(CLEAN.assign(g=training(CLEAN["g"])), CLEAN.assign(g=new(CLEAN["g"])).iloc[ROWS])
    np.testing.assert_allclose(found, predicted(CLEAN, CLEAN)[ROWS])


RESPELT = {
    "zeros lost": ("{:03d}".format, int),
    "zeros gained": (int, "{:03d}".format),
    "text of a float": ("{:.1f}".format, int),
    "single precision": (lambda label: float(np.float32(label / 10)), lambda label: label / 10),
    "bytes": (b"s%d".__mod__, "s{}".format),
    "bool": (lambda label: label > 5, lambda label: int(label > 5)),
    "long": (lambda label: 2**60 + label, lambda label: str(2**60 + label)),
    "zone gained": (days, lambda label: days(label).tz_localize("Asia/Tokyo")),
    "zone lost": (lambda label: days(label).tz_localize("Asia/Tokyo"), days),
    "other zone": (
        lambda label: days(label).tz_localize("UTC"),
        lambda label: days(label).tz_localize("UTC").tz_convert("America/Lima"),
    ),
    "period": (lambda label: pd.Period("2020-01", "M") + label, lambda label: pd.Timestamp(2020, label + 1, 1)),
    "duration": (lambda label: pd.Timedelta(days=label), "{} days".format),
}


@pytest.mark.parametrize(("old", "new"), RESPELT.values(), ids=RESPELT)
def test_a_label_that_a_file_respelt_is_the_fitted_group(old, new):
    training = CLEAN.assign(g=CLEAN["g"].map(old))
    found = predicted(training, CLEAN.assign(g=CLEAN["g"].map(new)).iloc[ROWS])
    np.testing.assert_allclose(found, predicted(training, training)[ROWS])


@pytest.mark.parametrize(
    ("training", "new", "cause"),
    [
        (CLEAN["g"] + 2**60, float(2**60), "more digits than a float holds"),
        (CLEAN["g"].map(lambda label: "0" * (label + 1) + "7"), 7, "could be any of"),
    ],
)
def test_a_new_label_that_could_be_several_groups_is_refused(training, new, cause):
    with pytest.raises(lm.ModelError, match=cause):
        predicted(CLEAN.assign(g=training), CLEAN.assign(g=new))


def test_a_lag_in_new_data_counts_the_fitted_steps():
    model = lm.Model("y ~ lag(within(y, g, True), g, t) + (1|g)", FORMS["months"](CLEAN))
    with pytest.raises(lm.ModelError, match="same steps as in the training data"):
        model.predict(posterior_at(model, point_of(model), draws=2), data=CLEAN[["g"]].assign(t=700))


OWN = {"cube": lambda x: x**3, "zscore": stats.zscore, "rank": stats.rankdata, "pd": pd, "order": ["c", "a", "b"]}


def means_of(term, new=None):
    model = lm.Model(f"y ~ {term}", CLEAN, extra_namespace=OWN)
    idata = posterior_at(model, point_of(model), draws=2)
    return model.predict(idata, data=new, inplace=False).posterior["mu"][0, 0].to_numpy()


@pytest.mark.parametrize(
    "term",
    [
        *["I(x - np.mean(x))", "I(x > np.median(x))", "(I(x / np.max(x))|g)", "within(I(x - np.mean(x)), gr=g)"],
        *["binary(f)", "binary(f, 'a')", "I(o > 'low')", "C(f, levels=order)", "S(f)", "cube(x)", "offset(log(10))"],
    ],
)
def test_a_call_keeps_its_fitted_meaning_in_new_rows(term):
    rows = CLEAN.index[(CLEAN["f"] != "a") & (CLEAN["o"] != "low")]
    np.testing.assert_allclose(means_of(term, CLEAN.loc[rows].astype({"o": str})), means_of(term)[rows])


@pytest.mark.parametrize("term", ["zscore(x)", "rank(x)", "pd.qcut(x, 3)", "np.cumsum(x)"])
def test_a_call_that_looks_at_other_rows_predicts_only_the_training_rows(term):
    np.testing.assert_allclose(means_of(term, CLEAN), means_of(term))
    with pytest.raises(lm.ModelError, match=re.escape(f"{term} depends on all the rows")):
        means_of(term, CLEAN.iloc[ROWS])


def test_a_fitted_group_keeps_its_latent_mean_under_another_label_type():
    model = model_of(LATENT, CLEAN)
    idata = posterior_at(model, point_of(model), draws=4)
    own = model.predict(idata, inplace=False).posterior["mu"][..., ROWS]
    other = model.predict(idata, data=CLEAN.iloc[ROWS].astype({"g": str}), inplace=False).posterior["mu"]
    np.testing.assert_allclose(other, own)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda new: new.drop(columns="x"), "has no column 'x'"),
        (lambda new: new.rename(columns={"g": "G"}), "has no column 'g'. Did you mean 'G'?"),
        (lambda new: new.assign(f="unseen"), "levels ('unseen') in 'f' are not present"),
        (lambda new: new.assign(x=np.nan), "lacks 'x' in rows 30, 2"),
        (lambda new: new.assign(g=None), "lacks 'g' in rows 30, 2"),
        (lambda new: new.assign(x=np.inf), "infinite in rows 30, 2"),
        (lambda new: new.assign(x="1,5"), "'x' of the new data must be numeric"),
        (lambda new: new.assign(g=new["g"].str.upper() + " "), "only by case or surrounding spaces"),
        (lambda new: new.assign(x=days(new["t"])), "'x' of the new data must be numeric"),
        (lambda new: new.assign(g=" "), "look like missing values"),
        (lambda new: new[:0], "does not contain any observation"),
    ],
)
def test_bad_new_data(change, cause):
    data = FORMS["object labels"](CLEAN)
    with pytest.raises(lm.ModelError, match=re.escape(cause)):
        predicted(data, change(data.iloc[ROWS]))


def test_a_series_of_the_callers_is_matched_by_its_index():
    data = grouped_data()
    rows = data.drop(columns="w").sample(frac=1, random_state=0)
    model = lm.Model("y ~ I(x * w)", rows, extra_namespace={"w": data["w"]})
    for found in (model, lm.Model.from_recipe(model.recipe)):
        (term,) = found.design.outcome.predictors["mu"].slopes
        np.testing.assert_allclose(term.plug_in[:, 0], (data["x"] * data["w"])[rows.index])
