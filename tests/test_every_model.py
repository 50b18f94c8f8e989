"""What must hold for every kind of model that the other tests know, on invented posteriors."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmundlak as lm
from tests import scenarios, true_means
from tests.collapse import test_collapse
from tests.design import test_submodels
from tests.helpers import grouped_data
from tests.invention import invented_posterior

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DRAWS = 100


def _simulated(simulate, *arguments):
    formula, data, _ = simulate(np.random.default_rng(1), *arguments)
    return lm.Model(formula, data)


KINDS = {
    **{
        name: lambda formula=formula, family=family: lm.Model(formula, grouped_data([4] * 18), family)
        for name, (formula, family, _) in test_collapse.MODELS.items()
    },
    **{
        f"default {place}": lambda formula=formula: lm.Model(formula, test_submodels.DATA)
        for place, (formula, *_) in enumerate(test_submodels.DEFAULTS)
    },
    **{
        f"mean: {name}": lambda own=own: _simulated(own, 150)
        for name, own in true_means.CASES.items()
        if name != "lag_term"
    },
    **{f"scenario: {own.__name__}": lambda own=own: _simulated(own) for own in scenarios.EXTENSIONS},
}


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    model = KINDS[request.param]()
    return model, invented_posterior(model, draws=DRAWS)


def expected(model, idata, data, seed=1):
    """The outcome's main parameter, with a row for each draw."""
    posterior = model.predict(idata, data=data, inplace=False, random_seed=seed)["posterior"]
    return posterior[model.design.outcome.parent].to_numpy().reshape(2 * DRAWS, -1)


def modelled_rows(model):
    return model.data[model.design.outcome.measurements(model.design.sample).is_modelled]


def in_new_groups(model, but=("t",)):
    names = {name for key in model.design.groups() for name in key} - set(but)
    return modelled_rows(model).assign(**{name: model.data[name] + 10_000 for name in names})


def assert_alike(first, second):
    """Exactly, or else but for values that each call draws anew: then the draws' differences average zero."""
    differences = first - second
    assert (np.abs(differences.mean(axis=0)) <= 1e-6 + 5 * differences.std(axis=0) / np.sqrt(len(first))).all()


@settings(max_examples=2, deadline=None, derandomize=True, database=None)
@given(place=st.floats(0.01, 0.99))
def test_one_row_is_predicted_as_in_the_whole_frame(fitted, place):
    model, idata = fitted
    data = modelled_rows(model)
    row = int(place * len(data))
    alone, whole = expected(model, idata, data.iloc[[row]]), expected(model, idata, data)
    assert_alike(alone, whole[:, [row]])
    if np.array_equal(whole[:, row], expected(model, idata, data, seed=2)[:, row]):
        np.testing.assert_allclose(alone, whole[:, [row]], rtol=1e-9, atol=1e-9)


@settings(max_examples=1, deadline=None, derandomize=True, database=None)
@given(place=st.floats(0.01, 0.99))
def test_a_new_group_is_predicted_as_beside_others(fitted, place):
    model, idata = fitted
    new = in_new_groups(model, but=("t", "wave", "rater"))  # a new crossed group would tie the others together
    top = "school" if "school" in new else "g"
    is_chosen = (new[top] == new[top].iloc[int(place * len(new))]).to_numpy()
    assert_alike(expected(model, idata, new[is_chosen]), expected(model, idata, new)[:, is_chosen])


def test_a_saved_model_equals_the_fresh_one(fitted, tmp_path):
    model, idata = fitted
    model.save(tmp_path / "fit", idata)
    loaded, draws = lm.load(tmp_path / "fit")
    assert str(loaded) == str(model)
    for data in (None, pd.concat([model.data[:24], in_new_groups(model)[:24]], ignore_index=True)):
        np.testing.assert_allclose(expected(loaded, draws, data), expected(model, idata, data), rtol=1e-9, atol=1e-9)
