"""Files of formats 1 and 2, each written by the code of its time."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import latentmundlak as lm
from latentmundlak.collapse import density

FIXTURES = Path(__file__).parents[1] / "fixtures"
THEN = json.loads((FIXTURES / "format-2.json").read_text())


@pytest.mark.parametrize("name", THEN)
def test_a_model_keeps_its_submodels_and_priors(name, tmp_path):
    model, idata = lm.load(FIXTURES / f"format-2-{name}.lmfit")
    model.save(tmp_path / "again", idata)
    for loaded in (model, lm.load(tmp_path / "again")[0]):
        assert {key: str(slot.prior) for key, slot in loaded.table.slots.items()} == THEN[name]["priors"]


@pytest.mark.parametrize("name", THEN)
@pytest.mark.parametrize("limits", [{}, {"MOST_STANDARDISED": 1, "MOST_ELIMINATED": 1}], ids=["as is", "other solver"])
def test_a_fit_predicts_what_it_did(name, limits, tmp_path, monkeypatch):
    for key, value in limits.items():
        monkeypatch.setattr(density, key, value)
    model, idata = lm.load(FIXTURES / f"format-2-{name}.lmfit")
    model.save(tmp_path / "again", idata)
    parameter = model.design.outcome.parent
    for loaded, draws in ((model, idata), lm.load(tmp_path / "again")):
        predicted = loaded.predict(draws, inplace=False).posterior[parameter]
        np.testing.assert_allclose(predicted, idata.posterior[parameter], atol=1e-5)
        for variable, mean in THEN[name]["means"].items():
            assert float(loaded.draws(draws, variable).mean()) == pytest.approx(mean, abs=1e-5)


def test_a_thinned_fit_is_converted_too(tmp_path):
    model, idata = lm.load(FIXTURES / "format-2-binary.lmfit")
    thinned = idata.sel(draw=slice(3, None, 4), chain=[1])
    predicted = model.predict(thinned, inplace=False).posterior["p"]
    np.testing.assert_allclose(predicted, thinned.posterior["p"], atol=1e-5)


def test_an_old_cache_is_converted_if_it_is_this_model_and_stale_if_the_text_now_means_another(tmp_path):
    options = {"file": tmp_path / "fit", "file_refit": "never", "compute_convergence_checks": False}
    shutil.copy(FIXTURES / "format-2-crossed.lmfit", options["file"])
    old, idata = lm.load(options["file"])
    model = lm.Model("y ~ x + (1|g) + (1|t)", old.recipe.data)
    np.testing.assert_array_equal(model.draws(model.fit(**options), "1|g"), old.draws(idata, "1|g"))
