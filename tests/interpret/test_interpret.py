"""Predictions, comparisons and slopes, against Bambi and against the fit's own coefficients."""

import inspect
import warnings

import bambi
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.image import imread
from scipy.special import expit

import latentmundlak as lm
from latentmundlak import interpret
from latentmundlak.results import tree
from tests.invention import invented_posterior

pytestmark = [
    pytest.mark.filterwarnings("error::FutureWarning"),
    pytest.mark.filterwarnings("ignore::pandas.errors.Pandas4Warning:bambi"),
    pytest.mark.filterwarnings("ignore::bambi.PlottingFutureWarning"),
    pytest.mark.filterwarnings("ignore::latentmundlak.ConvergenceWarning"),
]
LATENT = "latent(X, gr=id)"
OWN_LAG = "lag(within(Y, gr=id, latent=True), gr=id, time=t)"
QUICK = {"draws": 50, "tune": 200, "chains": 2, "random_seed": 1, "progressbar": False}


def families(groups=30):
    rng = np.random.default_rng(1)
    ids = np.repeat(np.arange(groups), 4)
    trait = rng.normal(size=groups)[ids]
    data = pd.DataFrame({"id": ids**2, "X": trait + rng.normal(size=len(ids)), "Z": rng.normal(size=len(ids))})
    data["Y"] = data.X + 3 * trait - 0.5 * data.Z + rng.normal(size=len(ids))
    return data.assign(
        Xbar=data.groupby("id").X.transform("mean"),
        se=0.5,
        B=(data.X > 0).astype(float),
        flag=data.Z > 0,
        kind=np.where(data.X > data.Z, "a", "b"),
        t=np.tile(np.arange(4.0), groups),
        n=rng.integers(5, 9, len(ids)).astype(float),
        k=rng.integers(0, 5, len(ids)),
    )


def invented(formula, data=None, values=None, **kwargs):
    model = lm.Model(formula, families() if data is None else data, **kwargs)
    return model, invented_posterior(model, values=values)


def mean(idata, name):
    return float(idata.posterior[name].mean())


def slope(model, idata, wrt, **kwargs):
    return interpret.slopes(model, idata, wrt, **kwargs).summary["estimate"].to_numpy()


@pytest.fixture(scope="module")
def fitted():
    model = lm.Model(f"Y ~ X + Z + {LATENT} + (1|id)", families())
    return model, model.fit(**QUICK)


@pytest.mark.parametrize("name", [name for name in bambi.interpret.__all__ if name != "Result"])
def test_signatures_are_bambis(name):
    *ours, added = inspect.signature(getattr(interpret, name)).parameters.values()
    assert ours == list(inspect.signature(getattr(bambi.interpret, name)).parameters.values())
    assert added.name == "include_group_specific"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("predictions", {}),
        ("predictions", {"conditional": ["X", "kind"], "prob": [0.5, 0.9]}),
        ("predictions", {"conditional": {"id": [0, 4]}, "use_hdi": False}),
        ("comparisons", {"contrast": "kind", "conditional": "X", "comparison": "ratio"}),
        ("comparisons", {"contrast": {"X": [0, 1, 2]}}),
        ("slopes", {"wrt": "X", "conditional": "kind", "slope": "eyex"}),
    ],
)
def test_plain_formulas_give_bambis_tables(name, arguments):
    formula = "Y ~ X*kind + np.exp(Z) + (1|id)"
    (model, idata), theirs = invented(formula), bambi.Model(formula, families())
    theirs.build()
    with warnings.catch_warnings(action="ignore"):
        expected = getattr(bambi.interpret, name)(theirs, idata, **arguments).summary
    found = getattr(interpret, name)(model, idata, **arguments).summary
    pd.testing.assert_frame_equal(found, expected, check_like=True, check_dtype=False, check_categorical=False)


@pytest.mark.parametrize("conditional", [None, "Z", {"id": [0, 1]}, {"id": [-1, -2]}])
def test_the_slope_of_the_exposure_is_the_within_effect(fitted, conditional):
    model, idata = fitted
    np.testing.assert_allclose(slope(model, idata, "X", conditional=conditional), mean(idata, "X"), rtol=1e-6)


@pytest.mark.parametrize("label", [float, str, lambda i: pd.Timestamp("2020-01-01") + pd.Timedelta(days=i)])
def test_a_grid_describes_the_typical_group_unless_asked(label):
    data = families()
    model, idata = invented(f"Y ~ X + {LATENT} + (1|id)", data.assign(id=data.id.map(label)))
    draws, first = idata.posterior, {"id": [data.id.map(label)[0]]}
    typical = draws["Intercept"] + draws[LATENT] * draws["X_Intercept"]
    without = draws["Intercept"] + draws[LATENT] * draws["X_latent|id"][..., 0]
    own = without + draws["1|id"][..., 0]
    for named, includes, level in [({}, None, typical), ({}, True, own), (first, None, own), (first, False, without)]:
        table = interpret.predictions(
            model, idata, {"X": [-1.0, 2.0], **named}, include_group_specific=includes
        ).summary
        np.testing.assert_allclose(table.estimate, float(level.mean()) + mean(idata, "X") * np.array([-1, 2]))
        assert ("id" in table) == (level is not typical)


def test_a_plain_formula_has_a_typical_group_on_request():
    model, idata = invented("Y ~ X + (X|id)")
    np.testing.assert_allclose(
        slope(model, idata, "X", conditional={"Z": 0.0}, include_group_specific=False), mean(idata, "X")
    )
    with pytest.raises(lm.ModelError, match="include_group_specific="):
        interpret.predictions(model, idata, "X", include_group_specific="no")


def test_the_typical_group_has_average_means_and_lags():
    values = {"Intercept": 1, "within(X, gr=id)": 2, "between(X, gr=id)": 3, "me(Xbar, se, gr=id)": 4, OWN_LAG: 0.5}
    values["lag(Z, gr=id, time=t)"] = 5
    with pytest.warns(UserWarning, match="Dropped"):
        model, idata = invented(
            f"Y ~ {' + '.join(list(values)[1:])} + (1 + within(X, gr=id)|id)", values=values, dropna=True
        )
    rows, lagged = model.data, families().query("t < 3").Z.mean()
    table = interpret.predictions(model, idata, {"X": [0.0, 1.0], "t": [2.0]}).summary
    expected = 1 + 2 * (table.X - rows.X.mean()) + 3 * rows.X.mean() + 4 * rows.Xbar.mean() + 5 * lagged
    np.testing.assert_allclose(table.estimate, expected)


def test_the_typical_group_has_the_average_mean_of_an_interaction():
    values = {"Intercept": 0, "X": 0, "Z": 0, "X:Z": 0, "between(X, gr=id)": 0, "between(Z, gr=id)": 0}
    model, idata = invented("Y ~ X * Z + between(gr=id)", values=values | {"between(X:Z, gr=id)": 2})
    np.testing.assert_allclose(
        interpret.predictions(model, idata, "X").summary.estimate, 2 * families().eval("X * Z").mean()
    )
    assert "between(X:Z, gr=id) ~ Normal" in str(model)


def test_a_predictor_with_gaps_by_group_is_varied_in_the_typical_group():
    data = families().assign(gappy=lambda d: d.Xbar.mask(d.id < 5))
    model, idata = invented("Y ~ X + mi(gappy) + (1|id)", data)
    np.testing.assert_allclose(slope(model, idata, "gappy", conditional="X"), mean(idata, "mi(gappy)"), rtol=1e-6)


@pytest.mark.parametrize("mean_term", ["latent", "between"])
def test_naming_one_level_leaves_the_finer_typical_and_brings_the_coarser(mean_term):
    data, term = families().assign(school=lambda d: d.index // 20), f"{mean_term}(X, gr=id)"
    values = {"Intercept": 0, term: 2, f"{mean_term}(X, gr=school)": 0, "1|id": 10, "1|school": np.arange(6)}
    if mean_term == "latent":
        values |= {"X_latent|id": data.groupby("id").X.mean(), "X_latent|school": data.groupby("school").X.mean()}
    model, idata = invented(f"Y ~ {term} + {mean_term}(X, gr=school) + (1|id) + (1|school)", data, values)
    table = interpret.predictions(model, idata, {"school": [1, 4]}).summary
    np.testing.assert_allclose(table.estimate, 2 * data.groupby("school").X.mean()[[1, 4]] + [1, 4])
    table = interpret.predictions(model, idata, {"id": [0, 400]}).summary
    np.testing.assert_allclose(table.estimate, 2 * data.groupby("id").X.mean()[[0, 400]] + 10 + [0, 4])


@pytest.mark.parametrize("conditional", [None, "Z", {"id": [0, 1]}])
@pytest.mark.parametrize("term", [LATENT, "between(X, gr=id)"])
def test_a_mean_beside_a_latent_centred_lag_agrees_with_effects(term, conditional):
    model, idata = invented(f"Y ~ X + Z + {term} + {OWN_LAG} + (1|id)")
    expected = model.effects(idata).loc["contextual", "mean"]
    np.testing.assert_allclose(
        slope(model, idata, term, conditional=conditional, average_by="all"), expected, rtol=1e-6
    )


@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize("conditional", [None, "X"])
@pytest.mark.parametrize("term", ["lag(Z, gr=id, time=t)", OWN_LAG, "between(Z, gr=id)", "me(Z, se)"])
def test_other_terms_are_varied_by_name(term, conditional):
    model, idata = invented(f"Y ~ X + {term} + (1|id)", dropna=True)
    table = interpret.comparisons(model, idata, {term: [1, 3]}, conditional, average_by="all").summary
    np.testing.assert_allclose(table.estimate, 2 * mean(idata, term))


@pytest.mark.parametrize(("comparison", "less"), [("ratio", 0), ("lift", 1)])
def test_an_averaged_ratio_is_the_ratio_of_the_averages(comparison, less):
    model, idata = invented("B ~ X + Z", family="bernoulli")
    low, high = (model.predict(idata, data=families().assign(X=x), inplace=False).posterior["p"] for x in (-3, 1))
    table = interpret.comparisons(model, idata, {"X": [-3, 1]}, comparison=comparison, average_by="all").summary
    np.testing.assert_allclose(table.estimate, (high.mean("__obs__") / low.mean("__obs__")).mean() - less)
    assert list(table.estimate_type) == [comparison]


@pytest.mark.parametrize(
    ("family", "expected"), [("zero_inflated_poisson", 0.25 * 2), ("hurdle_poisson", 0.25 * 2 / (1 - np.exp(-2)))]
)
def test_the_mean_counts_the_zeros(family, expected):
    model, idata = invented("k ~ X", values={"Intercept": np.log(2), "psi": 0.25}, family=family)
    np.testing.assert_allclose(interpret.predictions(model, idata, {"X": [0.0]}).summary.estimate, expected)
    np.testing.assert_allclose(interpret.predictions(model, idata, {"X": [0.0]}, target="mu").summary.estimate, 2)


def test_intervals_are_those_of_the_tables():
    assert "lower_2.5%" in interpret.predictions(*invented(f"Y ~ {LATENT}"), LATENT).summary


def test_a_saved_plot_names_the_outcome_and_keeps_its_legend(tmp_path):
    plot = interpret.plot_predictions(*invented(f"Y ~ X + {LATENT}"), {"X": None, LATENT: [-1.0, 1.0]})
    figure = Figure()
    with warnings.catch_warnings(action="ignore"):
        plot.save(tmp_path / "plot.png").on(figure).plot()
    pixels = imread(tmp_path / "plot.png")[..., :3]
    assert figure.axes[0].get_ylabel() == "Y"
    assert (pixels[:, [0, -1]] == 1).all() and (pixels[[0, -1]] == 1).all()


def test_the_default_of_a_nested_group_is_a_combination_that_exists():
    data = families().assign(a=np.repeat([0, 0, 1, 2, 3], 24), b=np.repeat([1, 2, 3, 3, 3], 24))
    row = interpret.predictions(*invented("Y ~ X + (1|a:b)", data), {"X": [0.0]}).summary.iloc[0]
    assert ((data.a == row.a) & (data.b == row.b)).any()


@pytest.mark.parametrize(
    "term",
    [
        LATENT,
        "latent(X, gr=id, scale='sd')",
        "latent(B, gr=id)",
        "latent(B, gr=id, scale='response')",
        "me(Xbar, se, gr=id)",
    ],
)
def test_varying_a_latent_term_gives_its_coefficient(term):
    model, idata = invented(f"Y ~ X + Z + {term} + (1|id)")
    before = idata.copy(deep=True)
    np.testing.assert_allclose(slope(model, idata, term, conditional="Z"), mean(idata, term), rtol=1e-6)
    contrast = interpret.comparisons(model, idata, {term.replace(" ", ""): [0.25, 0.75]}, average_by="all")
    np.testing.assert_allclose(contrast.summary.estimate, 0.5 * mean(idata, term))
    assert idata.identical(before)


def test_a_grid_over_a_latent_mean_keeps_its_order_and_interactions():
    model, idata = invented(f"B ~ Z * {LATENT}", family="bernoulli")
    table = interpret.predictions(model, idata, {"Z": [0.0, 1.0], LATENT: [-1.0, 0.0, 2.0]}).summary
    b, z, m = idata.posterior, xr.DataArray(table.Z), xr.DataArray(table[LATENT])
    expected = expit(b["Intercept"] + b["Z"] * z + (b[LATENT] + b[f"Z:{LATENT}"] * z) * m).mean(("chain", "draw"))
    np.testing.assert_allclose(table.estimate, expected)


def test_the_latent_slope_is_contextual_under_latent_centring_too():
    within = "within(X, gr=id, latent=True)"
    model, idata = invented(f"Y ~ {within} + {LATENT} + (1|id)")
    expected = mean(idata, LATENT) - mean(idata, within)
    np.testing.assert_allclose(slope(model, idata, LATENT, average_by="all"), expected, rtol=1e-6)


def test_a_fit_too_large_to_store_its_latent_means(fitted, monkeypatch):
    model, stored = fitted
    monkeypatch.setattr(tree, "MOST_STORED", 10)
    deferred = model.fit(**QUICK)
    assert "X_latent|id" not in deferred.posterior
    expected, found = (interpret.predictions(model, idata, LATENT).summary for idata in (stored, deferred))
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize("conditional", [None, {"id": [0, 1]}, {"id": [-1, -2]}])
@pytest.mark.parametrize("term", ["me(Z, se)", "mi(gappy)"])
def test_slopes_beside_noisy_rows_are_not_noise(term, conditional):
    data = families().assign(gappy=lambda d: d.Z.mask(d.index % 5 == 0))
    name = term[3:-1].split(",")[0]
    formulas = lm.bf(f"Y ~ X + {term} + {LATENT} + (1|id)") + lm.set_mecor(False) + lm.bf("X ~ 1 + (1|id)")
    model, idata = invented(formulas + lm.bf({"Z": "Z ~ 1", "gappy": "gappy | mi() ~ 1"}[name]), data)
    np.testing.assert_allclose(slope(model, idata, "X", conditional=conditional), mean(idata, "X"), rtol=1e-6)


def test_the_slope_of_a_noisy_measurement_is_attenuated():
    model, idata = invented(lm.bf("Y ~ me(Z, se)") + lm.bf("Z ~ 1"))
    variance = idata.posterior["Z_sigma"] ** 2
    expected = (idata.posterior["me(Z, se)"] * variance / (variance + 0.25)).mean()
    np.testing.assert_allclose(slope(model, idata, "Z", average_by="all"), float(expected), rtol=1e-6)


@pytest.mark.parametrize(
    ("formula", "family", "columns"),
    [
        ("Y ~ X + I(Z**2) + flag", "gaussian", {"Z", "flag"}),
        (lm.bf("Y ~ a * exp(X)", "a ~ Z", nl=True), "gaussian", {"Z"}),
        (lm.bf(f"Y ~ X + {LATENT}") + lm.bf("X ~ Z + (1|id)"), "gaussian", {"Z"}),
        ("Y | se(se) ~ X", "gaussian", {"se"}),
        ("k | trials(n) ~ X", "binomial", {"n"}),
        ("p(k, n) ~ X", "binomial", {"n"}),
        ("Y ~ X + B + latent(B, gr=id)", "gaussian", {"B"}),
        ("Y ~ X + lag(within(Y, gr=id, latent=True), gr=id, time=t) + (1|id)", "gaussian", {"Y", "t"}),
    ],
)
def test_grids_hold_every_column_that_is_read(formula, family, columns):
    model, idata = invented(formula, family=family)
    table = interpret.predictions(model, idata, {"X": [0.0, 1.0]}, target=model.response_term.name).summary
    assert set(table.columns[:-3]) == {"X", *columns}
    assert np.isfinite(table.estimate).all()


@pytest.mark.parametrize("values", [[0, 1], [0.0, 1.0], [False, True], ["no", "yes"]])
@pytest.mark.parametrize("term", ["latent(B, gr=id)", "between(B, gr=id)", LATENT])
def test_a_binary_column_is_compared_at_its_two_values(values, term):
    data = families().assign(B=lambda d: np.array(values)[d.B.astype(int)])
    model, idata = invented(f"Y ~ B + {term} + (1|id)", data)
    table = interpret.comparisons(model, idata, "B", average_by="all").summary
    np.testing.assert_allclose(table.estimate, mean(idata, "B"))


def test_an_aliased_mean_is_found():
    model, idata = invented("Y ~ X")
    model.set_alias({"mu": "level"})
    np.testing.assert_allclose(slope(model, idata, "X", average_by="all"), mean(idata, "X"), rtol=1e-6)


@pytest.mark.parametrize(
    ("conditional", "message"),
    [
        ("latent(X, gr=ID)", "Did you mean"),
        ({LATENT: [0.0], "latent(X, gr=id, scale='sd')": [1.0]}, "the same latent value"),
        ({"latent(B, gr=id, scale='response')": [1.5]}, "cannot be 1.5"),
    ],
)
def test_refusals(conditional, message):
    model, idata = invented(f"Y ~ {LATENT} + Z:latent(X, gr=id, scale='sd') + latent(B, gr=id, scale='response')")
    with pytest.raises(lm.ModelError, match=message):
        interpret.predictions(model, idata, conditional)


def test_a_lagged_column_is_varied_together_with_time():
    term = "lag(within(Y, gr=id, latent=True), gr=id, time=t)"
    model, idata = invented(f"Y ~ X + {term} + (1|id)")
    with pytest.raises(lm.ModelError, match="Add 't' to conditional"):
        interpret.predictions(model, idata, "Y")
    later = slope(model, idata, "Y", conditional={"t": [1.0, 2.0]})[1]
    np.testing.assert_allclose(later, mean(idata, term), rtol=1e-6)


def test_varying_a_groups_measurement_points_to_the_term():
    with pytest.raises(lm.ModelError, match=r"Vary 'me\(Xbar, se, gr=id\)'"):
        interpret.predictions(*invented("Y ~ X + me(Xbar, se, gr=id)"), "Xbar")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("plot_predictions", {"conditional": LATENT}),
        ("plot_comparisons", {"contrast": "X", "conditional": LATENT}),
        ("plot_slopes", {"wrt": "Z", "conditional": LATENT}),
    ],
)
def test_plots_span_the_fitted_latent_means(fitted, name, arguments):
    model, idata = fitted
    figure, means = Figure(), idata.posterior["X_latent|id"].mean(("chain", "draw"))
    plot = getattr(interpret, name)(model, idata, **arguments)
    with warnings.catch_warnings(action="ignore"):  # seaborn's use of pandas
        plot.on(figure).plot()
    assert figure.axes[0].get_xlabel() == LATENT
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xdata()[[0, -1]], [means.min(), means.max()])


def test_names_and_labels_are_not_read_as_mathematics():
    data = families().assign(**{"$_a_b$": lambda d: d.kind.map({"a": "$_1_2$", "b": "$_3_4$"})})
    model, idata = invented("Y ~ `$_a_b$`", data)
    figure, plot = Figure(), interpret.plot_predictions(model, idata, {"$_a_b$": ["$_3_4$"]})
    with warnings.catch_warnings(action="ignore"):
        plot.on(figure).plot()
    figure.draw_without_rendering()
    assert figure.axes[0].get_xlabel() == r"\$_a_b\$"
    assert r"\$_3_4\$" in [label.get_text() for label in figure.axes[0].get_xticklabels()]


def test_bambis_warnings_point_at_the_caller():
    with pytest.warns(FutureWarning) as caught:
        interpret.plot_predictions(*invented(f"Y ~ {LATENT}"), {LATENT: [0.0, 1.0]}, sample_new_groups=True)
    assert [warning.filename for warning in caught if issubclass(warning.category, FutureWarning)] == [__file__] * 2


@pytest.mark.parametrize(
    ("name", "arguments", "of_rows"),
    [
        ("predictions", {"transforms": {"Y": np.square}}, lambda mu, data: mu(data) ** 2),
        ("comparisons", {"contrast": {"X": [0, 1]}}, lambda mu, data: mu(data.assign(X=1)) - mu(data.assign(X=0))),
        ("slopes", {"wrt": "X"}, lambda mu, data: mu(data.assign(X=1)) - mu(data.assign(X=0))),
    ],
)
@pytest.mark.parametrize("by", ["kind", "all"])
def test_the_interval_of_an_average_comes_from_the_averaged_draws(name, arguments, of_rows, by):
    model, idata = invented("Y ~ X*Z + kind + (X|id)")
    rows = of_rows(lambda data: model.predict(idata, data=data, inplace=False).posterior["mu"].to_numpy(), families())
    labels = families().assign(all="all")[by]
    averages = [rows[..., labels == label].mean(axis=-1) for label in sorted(set(labels))]
    found = getattr(interpret, name)(model, idata, average_by=by, use_hdi=False, prob=0.5, **arguments).summary
    expected = [[draws.mean(), *np.quantile(draws, [0.25, 0.75])] for draws in averages]
    np.testing.assert_allclose(found[["estimate", "lower_25.0%", "upper_75.0%"]], expected, rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1e12])
def test_a_slope_does_not_depend_on_the_units(unit):
    model, idata = invented("B ~ X", families().assign(X=lambda frame: frame["X"] * unit), family="bernoulli")
    idata.posterior["X"].values[...] /= unit
    p = expit(idata.posterior["Intercept"] + idata.posterior["X"] * model.data["X"].mean())
    expected = float((p * (1 - p) * idata.posterior["X"]).mean())
    np.testing.assert_allclose(slope(model, idata, "X"), expected, rtol=1e-3)


def test_fractions_of_a_column_of_whole_numbers_are_not_cut_off():
    model, idata = invented("Y ~ k")
    found = interpret.comparisons(model, idata, {"k": [1, 2.5]}).summary["estimate"]
    np.testing.assert_allclose(found, 1.5 * mean(idata, "k"))
