"""Files of format 2 whose formulas mean something else now, or are refused. The code of that time wrote them."""

import json
from pathlib import Path

import numpy as np
import pytest

import latentmundlak as lm
from latentmundlak.storage.migration.meanings import formulas_as_then

FIXTURES = Path(__file__).parents[1] / "fixtures"
THEN = json.loads((FIXTURES / "meanings.json").read_text())


@pytest.mark.parametrize("name", THEN)
@pytest.mark.filterwarnings("error")
def test_a_fit_predicts_and_scores_as_it_did(name, tmp_path):
    model, idata = lm.load(FIXTURES / f"meaning-{name}.lmfit")
    model.save(tmp_path / "again", idata)
    for loaded, draws in ((model, idata), lm.load(tmp_path / "again")):
        predicted = loaded.predict(draws, data=loaded.recipe.data[:6], inplace=False)["posterior"]
        np.testing.assert_allclose(predicted[loaded.design.outcome.parent][0, 0], THEN[name]["predicted"], atol=1e-7)
        scores = loaded.compute_log_likelihood(draws, inplace=False)["log_likelihood"].to_dataset().to_dataarray()
        assert float(scores[0, 0, 0].sum()) == pytest.approx(THEN[name]["log_likelihood"])
        assert loaded.formula.main in str(loaded)


def test_a_weighted_fit_that_sampled_its_group_effects_gets_them_from_the_same_posterior():
    model, idata = lm.load(FIXTURES / "meaning-weighted.lmfit")
    data, draws = model.data, idata["posterior"].to_dataset().isel(chain=0)
    sigma, sd, intercept, slope = (draws[name].to_numpy()[:, None] for name in ("sigma", "1|g_sigma", "Intercept", "x"))
    weights = data["w"].to_numpy()[:, None] * np.equal.outer(data["g"].to_numpy(), range(8))
    precision = weights.sum(axis=0) / sigma**2 + sd**-2
    mean = (data["y"].to_numpy() - intercept - slope * data["x"].to_numpy()) @ weights / sigma**2 / precision
    assert 0.3 < np.mean((model.draws(idata, "1|g")[0].to_numpy() - mean) ** 2 * precision) < 2


@pytest.mark.parametrize(
    ("text", "then"),
    [
        ("y ~ I(-x**2) + (a + b)**2", "y ~ I((-x)**2) + (a + b)**2"),
        ("I(-`a b`**2**f(x)) ~ {-(x)**2}", "I(((-`a b`)**2)**f(x)) ~ {(-(x))**2}"),
        ("y ~ I(2**-x**2) + (np.exp(-x**2)|g)", "y ~ I((2**-x)**2) + (np.exp((-x)**2)|g)"),
        ("y ~ between(-1 < x < 1 == z, gr=g)", "y ~ between(((-1 < x )< 1 )== z, gr=g)"),
        ("y ~ I(-mi(x)**2 - z**2**2)", "y ~ I(-mi(x)**2 - z**2**2)"),
    ],
)
def test_parentheses_keep_the_old_order_of_operations(text, then):
    assert formulas_as_then(lm.bf(text, text), frozenset()) == lm.bf(then, then)


def test_a_non_linear_formula_always_had_the_usual_powers():
    formula = lm.bf("y ~ a * exp(-x**2)", "a ~ 1", nl=True)
    assert formulas_as_then(formula, frozenset()) == formula
