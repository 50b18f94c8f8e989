"""Under sampling weights, averages, variances and descriptives are the population's."""

import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from tests.invention import invented_posterior

FORMULA = "y ~ x * z + w + between(x, gr=g) + (1|g)"
VALUES = {"Intercept": 0, "x": 1, "z": 1, "x:z": 0.5, "w": 1, "between(x, gr=g)": 0, "1|g_sigma": 0.5, "sigma": 1}


@pytest.fixture(scope="module")
def fits():
    """Groups with a high z, and rows with a high w, are sampled less often."""
    rng, g = np.random.default_rng(0), np.repeat(np.arange(4000), 20)
    z, u, chance = *rng.normal(size=(2, 4000))[:, g], rng.random(4000)[g]
    whole = pd.DataFrame({"g": g, "z": z, "x": rng.normal(u), "w": rng.normal(z), "y": rng.normal(u)})
    whole = whole.assign(W=np.where(z > 0, 4, 1), v=np.where(whole["w"] > z, 2, 1))
    sample = whole[(chance < 1 / whole["W"]) & (rng.random(len(g)) < 1 / whole["v"])]
    models = lm.Model(FORMULA, whole), lm.Model(FORMULA, sample, sampling_weights={"rows": "v", "g": "W"})
    return [(model, invented_posterior(model, draws=2, values=VALUES)) for model in models]


def test_a_moderated_effect(fits):
    expected, found = (model.effects(idata).loc["within", "mean"] for model, idata in fits)
    assert found == pytest.approx(expected, abs=0.03)  # the sample's is 0.76
    slopes = lm.interpret.slopes(*fits[1], "x", average_by="all").summary["estimate"]
    assert slopes.item() == pytest.approx(found)
    assert not {"v", "W"} & set(lm.interpret.predictions(*fits[1], "x").summary)


def test_variances(fits):
    expected, found = (model.variances(idata)["mean"] for model, idata in fits)
    np.testing.assert_allclose(found, expected, rtol=0.08)


def test_descriptives(fits):
    expected, found = (model.describe() for model, _ in fits)
    numbers = ["mean", "sd", "within_sd", "between_sd", "icc"]
    assert list(found.index) == list(expected.index) and (found["rows"] == len(fits[1][0].data)).all()
    np.testing.assert_allclose(found[numbers], expected[numbers], atol=0.06)
