"""Posteriors from brms, Stan, lavaan and lme4. tests/reference/README.md describes the files."""

import functools
import json
import math
import operator
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from tests import scenarios

FOLDER = Path(__file__).parent / "reference"
CASES = sorted(path.stem for path in FOLDER.glob("*.json"))


def draws_of(posterior, name):
    if name in posterior:
        return posterior[name].to_numpy()
    term, level = name.removesuffix("]").rsplit("[", 1)
    return posterior[term].sel({f"{term}_dim": level}).to_numpy()


def model_of(name):
    case = json.loads((FOLDER / f"{name}.json").read_text())
    parts = [lm.bf(*part["formulas"], family=part["family"], nl=part["nl"]) for part in case["model"]]
    priors = case.get("priors")
    priors = [lm.set_prior(**prior) for prior in priors] if isinstance(priors, list) else priors
    data = lm.load_data(Path(case["data"]).stem)
    return case, lm.Model(functools.reduce(operator.add, parts), data, priors=priors, categorical=case["categorical"])


def assert_agrees(case, idata):
    for name, reference in case["posterior"].items():
        draws = draws_of(idata["posterior"], name)
        ess = float(az.ess(draws))
        if case.get("maximum_likelihood"):
            mean_limit, sd_limit = 0.5 * reference["sd"], 0.2
        else:
            mean_limit = 0.05 * reference["sd"] + 4 * math.hypot(reference["mcse"], draws.std() / math.sqrt(ess))
            sd_limit = 0.03 + 4 * math.sqrt(0.5 / reference["ess"] + 0.5 / ess)
        assert draws.mean() == pytest.approx(reference["mean"], abs=mean_limit), name
        assert draws.std() == pytest.approx(reference["sd"], rel=sd_limit), name


@pytest.mark.filterwarnings("ignore:.*collinear", "error::latentmundlak.ConvergenceWarning")
@pytest.mark.parametrize("name", CASES)
def test_default_fit_converges_and_agrees(name):
    case, model = model_of(name)
    assert_agrees(case, model.fit(random_seed=2, progressbar=False))


@pytest.mark.parametrize("name", ["confounded_groups-latent", "nhanes-missing"])
def test_the_general_path_agrees_too(name):
    case, model = model_of(name)
    assert_agrees(case, model.fit(collapse=False, random_seed=2, progressbar=False))


@pytest.mark.parametrize("scenario", [scenarios.two_means, scenarios.mediation], ids=lambda scenario: scenario.__name__)
def test_effects_agree_with_lavaan(scenario):
    reference = pd.read_csv(FOLDER / "lavaan.csv").query("scenario == @scenario.__name__")
    model = lm.Model(scenario(np.random.default_rng(0))[0], pd.read_csv(FOLDER / f"{scenario.__name__}.csv"))
    truth = dict(zip(zip(reference["effect"], reference["variable"], strict=True), reference["estimate"], strict=True))
    found = scenarios.estimates(model, model.fit(random_seed=2, progressbar=False), truth)
    assert ((found["mean"] - found["truth"]).abs().to_numpy() < 0.5 * reference["se"].to_numpy()).all()
    np.testing.assert_allclose(found["sd"], reference["se"], rtol=0.2)
