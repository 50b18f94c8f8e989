"""Standardised normals stay standard, wherever in their posterior the family's other parameters are."""

import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm
from latentmundlak.sampling.start import prepared_target


def large_groups():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(20), 300)
    x = rng.normal(size=len(g))
    eta = 0.5 * x + rng.normal(0, 1.5, 20)[g]
    level = pd.cut(eta + rng.logistic(size=len(g)), [-np.inf, -2, -1, 0.5, 2, np.inf], labels=list("abcde"))
    time = rng.weibull(2, len(g)) * np.exp(-eta / 2)
    return pd.DataFrame({"g": g, "x": x, "level": level, "time": np.minimum(time, 2), "lost": 1 * (time > 2)})


@pytest.mark.filterwarnings("ignore:The intercept is omitted")
@pytest.mark.parametrize(
    ("response", "family"), [("level", "cumulative"), ("level", "sratio"), ("time | cens(lost)", "cox")]
)
def test_large_groups_follow_the_thresholds_and_the_baseline(response, family):
    """The gradient of a standard normal's log density is its distance from the mode."""
    model = lm.Model(f"{response} ~ x + between(x, gr=g) + (1|g)", large_groups(), family=family)
    target = prepared_target(model.plan(True))
    points = np.eye(target.size, target.free)
    distances = target.gradients(np.hstack([points, -points]))[target.free : -1]
    assert np.abs(distances).max() < 0.25
