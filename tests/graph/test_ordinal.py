"""The cumulative family's density against SciPy's distributions."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import latentmundlak as lm
from tests.helpers import log_likelihood

ERRORS = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}


@pytest.mark.parametrize("link", ERRORS)
@settings(max_examples=6, deadline=None, derandomize=True)
@given(levels=st.integers(2, 9), slope=st.floats(-0.5, 0.5), seed=st.integers(0, 100))
def test_a_level_has_the_probability_between_its_thresholds(link, levels, slope, seed):
    rng = np.random.default_rng(seed)
    y, x = rng.permutation(np.arange(30) % levels), rng.uniform(-1, 1, 30)
    thresholds = np.sort(rng.uniform(-2, 2, levels - 1))
    data = pd.DataFrame({"y": pd.Categorical(y, ordered=True), "x": x})
    model = lm.Model("y ~ 0 + x", data, family="cumulative", link=link)
    ends = np.r_[-np.inf, thresholds, np.inf]
    expected = np.log(ERRORS[link].cdf(ends[y + 1] - slope * x) - ERRORS[link].cdf(ends[y] - slope * x)).sum()
    assert log_likelihood(model, {"x": slope, "threshold": thresholds}) == pytest.approx(expected, rel=1e-8)


def test_the_logit_keeps_its_digits_far_in_the_tails():
    data = pd.DataFrame({"y": pd.Categorical([0, 1, 2, 2], ordered=True), "x": [1.0, -1, -1, 1]})
    model = lm.Model("y ~ 0 + x", data, family="cumulative")
    expected = -61 + (-59 + np.log(1 - np.exp(-2))) - 61
    assert log_likelihood(model, {"x": 60.0, "threshold": np.array([-1.0, 1])}) == pytest.approx(expected)
