"""Wrong arguments, and draws that belong to another model, are refused by name."""

import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from latentmundlak.calls import fitting
from tests.collapse.test_closed_forms import FORMULA, VALUES
from tests.helpers import grouped_data, posterior_at
from tests.results.test_prediction import with_draws

DATA = grouped_data()


@pytest.fixture
def fitted(monkeypatch):
    """Every fit has the same parameters, so nothing is sampled."""
    model = lm.Model(f"y ~ {FORMULA}", DATA)
    monkeypatch.setattr(fitting, "sampled", lambda *arguments: posterior_at(model, VALUES, 20))
    return model, model.fit()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("categorical", value) for value in (3, True, [["g"]])),
        *((name, "False") for name in ("dropna", "auto_scale", "center_predictors", "noncentered")),
        ("noncentered", {"mu": "no"}),
        *(("potentials", value) for value in (3, "x", ("x", abs), [("x", 3)])),
        *((name, 3) for name in ("family", "link", "priors", "extra_namespace")),
    ],
)
def test_arguments_of_a_model(name, value):
    with pytest.raises(lm.ModelError, match=name):
        lm.Model("y ~ x + (1|g)", DATA, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("draws", value) for value in (None, True, 1e3)),
        *((name, "no") for name in ("collapse", "omit_offsets", "include_response_params", "file_refit", "quiet")),
        *((name, 3) for name in ("nuts", "idata_kwargs", "var_names", "target_accept", "file", "initvals")),
        *((name, 1) for name in ("iter", "seed", "drwas", "model")),
        ("warmup", None),
        ("max_treedepth", "deep"),
    ],
)
@pytest.mark.parametrize("method", ["nutpie", "pymc", "laplace"])
def test_arguments_of_a_fit(fitted, method, name, value):
    with pytest.raises(lm.ModelError, match=name):
        fitted[0].fit(inference_method=method, **{name: value})


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        *(("predict", name, "False") for name in ("inplace", "include_group_specific", "random_seed")),
        ("predict", "kind", DATA),
        ("predict", "resp", ["x"]),
        ("effects", "means", "x"),
        ("effects", "prob", "95%"),
        ("draws", "name", ["1|g"]),
        ("loo", "by", ["g"]),
        ("loo", "group", "g"),
        ("summary", "prob", 0.9),
        ("compute_log_likelihood", "inplace", "no"),
    ],
)
def test_arguments_after_the_fit(fitted, call, name, value):
    model, idata = fitted
    with pytest.raises(lm.ModelError, match=name):
        getattr(model, call)(idata, **{name: value})


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        (lm.simulate.siblings, "sizes", [[2], [2, 3]]),
        (lm.simulate.siblings, "family", ["gaussian"]),
        (lm.simulate.study, "client", "local"),
        (lm.simulate.study, "file", 3),
        (lm.simulate.study, "target_accept", 95),
        (lm.load_data, "dataset", ["hsb82"]),
    ],
)
def test_arguments_of_functions(call, name, value):
    with pytest.raises(lm.ModelError, match=name):
        call(**{name: value})


def test_a_setting_given_twice_must_agree(fitted):
    with pytest.raises(lm.ModelError, match="different values of target_accept"):
        fitted[0].fit(target_accept=0.8, nuts={"target_accept": 0.9})


def test_one_chain_is_selected_by_a_list(fitted):
    model, idata = fitted
    assert model.effects(idata.sel(chain=[1])).loc["within", "mean"] == pytest.approx(VALUES["x"])
    with pytest.raises(lm.ModelError, match=r"chain=\[0\]"):
        model.effects(idata.sel(chain=1))


def test_fits_of_different_rows_are_compared_with_a_note(fitted):
    fewer = lm.Model(f"y ~ {FORMULA}", DATA[:15])
    table = lm.compare({"all": fitted, "fewer": (fewer, posterior_at(fewer, VALUES, 20))}).table()
    assert table.query("quantity == 'within'")["note"].to_list() == ["y in 22 rows", "y in 15 rows"]


def test_one_name_is_not_read_letter_by_letter(fitted):
    assert list(fitted[0].fit(var_names="sigma")["posterior"].data_vars) == ["sigma"]


OTHERS = {
    "'z'": lambda: lm.Model(f"y ~ {FORMULA} - z", DATA),
    "outcome": lambda: lm.Model(f"v ~ {FORMULA}", DATA),
    "link": lambda: lm.Model(f"y ~ {FORMULA}", DATA, link="log"),
    "values of 'x'": lambda: lm.Model(f"y ~ {FORMULA}", DATA.assign(x=DATA["x"] / 2)),
    "values of 'g'": lambda: lm.Model(f"y ~ {FORMULA}", DATA.assign(g=DATA["g"] + 1)),
    "values of": lambda: lm.Model(f"y ~ {FORMULA}", DATA[:-1]),
}


@pytest.mark.parametrize("difference", OTHERS)
def test_another_models_draws_are_refused(fitted, difference, tmp_path):
    model, idata = fitted
    model.predict(idata)
    other, thinned = OTHERS[difference](), idata.isel(draw=slice(0, None, 2), missing_dims="ignore")
    for call in (other.effects, other.predict, other.loo, lambda idata: other.save(tmp_path / "fit", idata)):
        with pytest.raises(lm.ModelError, match=difference):
            call(thinned)


def test_the_same_model_made_again_reads_the_draws(fitted):
    model, idata = fitted
    again = lm.Model(
        f"y ~ {FORMULA}", DATA[::-1].astype({"x": "float32", "g": "category"}), priors={"z": "normal(0, 1)"}
    )
    pd.testing.assert_frame_equal(again.effects(idata), model.effects(idata))


def test_groups_sorted_by_their_effects_keep_their_labels(fitted):
    model, idata = fitted
    ranked = idata.copy()
    ranked["posterior"] = idata["posterior"].to_dataset().sortby(idata["posterior"]["1|g"].mean(("chain", "draw")))
    model.predict(ranked)
    model.predict(idata)
    np.testing.assert_array_equal(ranked["posterior"]["mu"], idata["posterior"]["mu"])


def test_a_narrow_terminal_shows_every_number(fitted, monkeypatch):
    model, idata = fitted
    monkeypatch.setenv("COLUMNS", "80")
    tables = (
        model.effects(idata),
        model.effects(idata).round(3),
        model.summary(idata),
        lm.compare({"a": fitted}).table(),
    )
    with pd.option_context("display.max_columns", 0):
        for table in tables:
            assert set(table.columns) <= set(str(table).split())


def test_r2_of_a_binomial_outcome_compares_counts_with_expected_counts():
    data = DATA.assign(n=20 + DATA["g"], k=(10 + 2 * DATA["x"]).round().astype(int))
    model = lm.Model("k | trials(n) ~ x", data, family="binomial")
    idata = with_draws(model, {"Intercept": 0, "x": 0.4}, 4)
    idata["observed_data"] = data[["k"]].rename_axis("__obs__").to_xarray()
    counts = data["n"] / (1 + np.exp(-0.4 * data["x"]))
    expected = counts.var() / (counts.var() + (data["k"] - counts).var())
    np.testing.assert_allclose(model.r2_score(idata, summary=False), expected)
