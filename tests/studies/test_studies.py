"""Comparisons, simulated designs and studies, against least squares and closed forms."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from latentmundlak.design.reading.groups import Grouping
from latentmundlak.studies.ladder import LADDER, standard_errors
from latentmundlak.studies.lineup import Lineup
from latentmundlak.studies.question import Question

plt.switch_backend("agg")
SMALL = {"conditions": {"groups": 40}, "estimators": ["mundlak"], "chains": 2, "draws": 100, "progressbar": False}


def halved(values):
    return values / 2


@pytest.fixture(scope="module")
def data():
    return lm.simulate.siblings(seed=1).rename(columns={"X": "my $x$", "id": "family id"})


@pytest.fixture(scope="module")
def comparison(data):
    options = {"rungs": ["fixed", "mundlak", "latent"], "models": {"broken": "Y ~ absent"}, "random_seed": 1}
    return lm.compare_estimators("Y ~ `my $x$` + halved(Z)", data, "my $x$", "family id", **options)


@pytest.fixture(scope="module")
def serial():
    return lm.simulate.study(replications=4, workers=1, **SMALL)


def assert_same(one, other):
    pd.testing.assert_frame_equal(one.estimates.drop(columns="seconds"), other.estimates.drop(columns="seconds"))


def test_within_effects_match_least_squares_on_deviations(data, comparison):
    columns = data[["my $x$", "Y"]]
    x, y = (columns - columns.groupby(data["family id"]).transform("mean")).to_numpy().T
    means = comparison.table().set_index(["quantity", "estimator"])["mean"]
    assert means["within"][["fixed", "mundlak"]].to_numpy() == pytest.approx(x @ y / (x @ x), abs=0.01)
    assert means["contextual", "latent"] == pytest.approx(3, abs=0.6)


def test_the_intercept_is_that_of_summary(comparison):
    model, idata = comparison.fits["mundlak"]
    found = comparison.table().set_index(["estimator", "quantity"]).loc[("mundlak", "Intercept"), ["mean", "sd"]]
    assert found.to_list() == pytest.approx(model.summary(idata).loc["Intercept", ["mean", "sd"]].to_list(), rel=1e-3)


def test_what_is_missing_is_marked(comparison):
    status = comparison.table().set_index(["estimator", "quantity"])["status"]
    assert set(status["fixed"][["contextual", "halved(Z)"]]) == {"not identified"}
    assert set(status["broken"]) == {"failed"}


def test_any_fits_give_the_same_rows(comparison):
    again = lm.compare({"latent": comparison.fits["latent"]}).table().set_index("quantity")["mean"]
    assert again.to_dict() == comparison.table().query("estimator == 'latent'").set_index("quantity")["mean"].to_dict()


def test_plot_draws_the_truth(comparison):
    figure = comparison.plot({"within": 1, "contextual": 3})
    figure.canvas.draw()
    dashed = [[line.get_xdata()[0] for line in axes.lines if line.get_linestyle() == "--"] for axes in figure.axes]
    assert dashed == [[1], [3], [4], []]


@pytest.mark.parametrize(
    "change",
    [
        {"exposure": "W"},
        {"exposure": "Z"},
        {"group": "W"},
        {"rungs": ["latnet"]},
        {"priors": {"W": "normal(0, 1)"}},
        {"drws": 5},
    ],
)
def test_bad_input_is_refused_before_any_fit(change, monkeypatch):
    monkeypatch.setattr(lm.Model, "fit", lambda *args, **kwargs: pytest.fail("fitted"))
    with pytest.raises(lm.ModelError):
        lm.compare_estimators(
            "Y ~ X + Z", lm.simulate.siblings(20, seed=1), **{"exposure": "X", "group": "id", **change}
        )


@pytest.mark.filterwarnings("ignore::latentmundlak.ConvergenceWarning")
def test_a_fit_without_warm_up_returns_draws(comparison):
    idata = comparison.fits["latent"][0].fit(5, tune=0, chains=1, random_seed=1, progressbar=False)
    assert idata["posterior"].sizes["draw"] == 5


def test_standard_errors_of_pairs_ties_and_singletons():
    errors = standard_errors(np.array([0.0, 2, 5, 5, 9]), Grouping.of("g", [pd.Series([1, 1, 2, 2, 3])]))
    assert errors == pytest.approx([1, 0, 1])


def test_simulated_data_has_the_stated_structure():
    data = lm.simulate.siblings(50_000, 2, icc=0.2, trait_correlation=0.6, seed=1)
    slopes = np.linalg.lstsq(data[["X", "Ug", "Z"]].assign(one=1), data["Y"])[0]
    assert slopes == pytest.approx([1, 3, -0.5, -2], abs=0.04)
    assert (data["Ug"].var() / data["X"].var(), data["Ug"].corr(data["Z"])) == pytest.approx((0.2, 0.6), abs=0.01)
    truth = lm.simulate.siblings(exposure_family="bernoulli").attrs["truth"]
    assert truth["contextual per logit"] == pytest.approx(3.6, abs=0.05)


def test_measures_follow_their_definitions(serial):
    errors = serial.estimates.query("quantity == 'contextual'")["mean"].to_numpy() - 3
    row = serial.table().set_index("quantity").loc["contextual"]
    expected = [errors.mean(), errors.std(ddof=1) / 2, np.sqrt((errors**2).mean())]
    assert list(row[["bias", "bias_mcse", "rmse"]]) == pytest.approx(expected)


def test_a_study_resumes_after_a_torn_write(serial, tmp_path):
    file = tmp_path / "study.jsonl"
    first = lm.simulate.study(replications=3, workers=1, file=file, **SMALL)
    file.write_bytes(file.read_bytes()[:-20])
    resumed = lm.simulate.study(replications=4, workers=1, file=file, **SMALL)
    assert_same(resumed, serial)
    assert list(resumed.estimates["seconds"].unique()[:2]) == list(first.estimates["seconds"].unique()[:2])


def test_joblib_workers_change_nothing(serial):
    assert_same(lm.simulate.study(replications=4, workers=2, **SMALL), serial)


def test_a_dask_cluster_changes_nothing(serial):
    distributed = pytest.importorskip("distributed")
    addresses = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **addresses) as cluster,
        cluster.get_client() as client,
    ):
        assert_same(lm.simulate.study(replications=4, client=client, **SMALL), serial)


ROW_TERMS = {rung: ["X"] for rung in LADDER} | {"centred": ["within(X, gr=id)"]}
MEAN_TERMS = {
    "mundlak": ["between(X, gr=id)"],
    "me": ["me(Xbar, Xse, gr=id)"],
    "mi": ["mi(X2)"],
    "latent": ["latent(X, gr=id)"],
}


@pytest.mark.parametrize(
    ("priors", "reached"),
    [
        ({"within": "normal(7, 1)"}, ROW_TERMS),
        ({"X": "normal(7, 1)"}, ROW_TERMS),
        ({"contextual": "normal(7, 1)"}, MEAN_TERMS),
        ({"Z": "normal(7, 1)"}, {rung: ["Z"] for rung in LADDER if rung != "fixed"}),
        ({"X_Intercept": "normal(7, 1)"}, {"latent": ["X_Intercept"]}),
        ({"latent": {"contextual": "normal(7, 1)"}, "contextual": "normal(0, 1)"}, {"latent": MEAN_TERMS["latent"]}),
        ([lm.set_prior("normal(7, 1)", coef="between(X, gr=id)")], {"mundlak": MEAN_TERMS["mundlak"]}),
    ],
)
def test_priors_reach_the_rungs_that_have_their_parameter(priors, reached, monkeypatch):
    found = []

    def record(model, **options):
        slots = model.table.slots.items()
        found.append([name for name, slot in slots if np.array_equal(slot.prior.args.get("mu"), 7)])
        raise RuntimeError("not fitted")

    monkeypatch.setattr(lm.Model, "fit", record)
    lm.compare_estimators("Y ~ X + Z", lm.simulate.siblings(20, seed=1), "X", "id", priors=priors, progressbar=False)
    assert found == [reached.get(rung, []) for rung in LADDER]


@pytest.mark.filterwarnings("ignore:Dropped")
def test_every_rung_keeps_the_same_rows():
    data = lm.simulate.siblings(20, 4, seed=1).assign(t=np.tile(range(4), 20), W=np.sin(range(80)))
    data.loc[3, "id"] = np.nan
    question = Question(
        "Y ~ X + lag(W, gr=family, time=t)", data.assign(family=data.index // 4), "X", "id", {"dropna": True}
    )
    rows = [
        estimator.model.data.index.to_list() for estimator in Lineup.of(None, None, None).assembled(question).values()
    ]
    assert rows == [[row for row in range(80) if row % 4 and row != 3]] * len(LADDER)


def test_a_study_fits_again_when_a_function_in_its_formula_changes(tmp_path):
    def sd_of_trait(function):
        options = {"formula": "Y ~ X + changed(Z)", "extra_namespace": {"changed": function}, **SMALL}
        study = lm.simulate.study(replications=1, workers=1, file=tmp_path / "study", **options)
        return study.estimates.set_index("quantity").loc["changed(Z)", "sd"]

    versions = [lambda z: z, lambda z: z / 100]
    assert sd_of_trait(versions[1]) > 10 * sd_of_trait(versions[0])
