"""A call into each dependency. `make lowest` runs these, and the demo, on the oldest versions that are allowed."""

import tomllib
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyarrow as pa
import pytest
import xarray as xr

import latentmundlak as lm

plt.switch_backend("agg")
FORMULA = "Y ~ X + Z + latent(X, gr=id) + (1|id)"
QUICK = {"chains": 2, "draws": 300, "random_seed": 1}


@pytest.fixture(scope="module")
def fitted():
    model = lm.Model(FORMULA, pa.Table.from_pandas(lm.load_data("siblings_gaussian")))
    return model, model.fit(**QUICK, compute_convergence_checks=False)


def test_every_dependency_has_a_lowest_version():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    assert [line for line in project["dependencies"] + extras if ">=" not in line] == []


def test_scores_print_and_compare(fitted):
    model, idata = fitted
    waic, loo = model.waic(idata), model.loo(idata)
    assert "waic" in str(waic) and waic.elpd == pytest.approx(loo.elpd, rel=0.1)
    assert list(az.compare({"one": waic, "other": waic})["rank"]) == [0, 1]


def test_a_fit_survives_both_kinds_of_file(fitted, tmp_path):
    model, idata = fitted
    model.save(tmp_path / "fit", idata)
    idata.to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as netcdf:
        for again in (lm.load(tmp_path / "fit")[1], netcdf):
            np.testing.assert_array_equal(model.summary(again)["mean"], model.summary(idata)["mean"])


def test_predictions_and_figures(fitted, tmp_path):
    model, idata = fitted
    predicted = model.predict(idata, kind="response", inplace=False, random_seed=1)["posterior_predictive"]["Y"]
    assert float(predicted.mean()) == pytest.approx(model.data["Y"].mean(), abs=0.1)
    lm.interpret.plot_predictions(model, idata, "X").save(tmp_path / "predictions.png")
    assert plt.imread(tmp_path / "predictions.png").std() > 0


def test_a_study_runs_here_and_on_dask():
    distributed = pytest.importorskip("distributed")
    small = {"conditions": {"groups": 40}, "estimators": ["latent"], "replications": 2, "chains": 2, "draws": 100}
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    here = lm.simulate.study(workers=1, **small)
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=2, processes=False, protocol="tcp://", **local
        ) as ours,
        ours.get_client() as client,
    ):
        there = lm.simulate.study(client=client, **small)
    assert "failed" not in set(here.estimates["status"])
    np.testing.assert_array_equal(there.estimates["mean"], here.estimates["mean"])
