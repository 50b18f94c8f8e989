"""Standardising each person's slopes and sds is a change of variables."""

import numpy as np
import pytest

import latentmundlak as lm
from latentmundlak.sampling.own_regressions import with_own_regressions
from tests.helpers import evaluate
from tests.series.dense import X, Y, diary


@pytest.mark.parametrize("effects", [f"(1 + {Y} + {X}|g)", f"(1 + {Y} + w|p|g)"])
def test_the_standardised_density_is_the_same_one(effects):
    formulas = lm.bf(f"y | mi() ~ w + {Y} * z + {X} + {effects}", "sigma ~ (1|g)") + lm.bf(f"x | mi() ~ {X} + (1|g)")
    plan, rng = lm.Model(formulas, diary(people=3, gaps=0.1, waves=12)).plan(True), np.random.default_rng(0)
    changed, normals = with_own_regressions(plan.builder, plan.density), plan.density.sampled()
    assert len(normals) > 2 and changed.standardised.issuperset(normals)
    vector, images = rng.uniform(0.1, 0.3, (plan.table.size, 1)), [changed.changes[-1][normal] for normal in normals]

    def named(point):
        return {normal.name: own for normal, own in zip(normals, point.reshape(-1, 3), strict=True)}

    def image(point):
        return np.concatenate(evaluate(images, vector, named(point)))

    def joint(density, point):
        return evaluate([density.total()], vector, named(point))[0][0] - point @ point / 2

    point = rng.normal(size=3 * len(normals))
    jacobian = np.linalg.slogdet([image(point + step) - image(point) for step in np.eye(len(point))])[1]
    assert joint(changed, point) == pytest.approx(joint(plan.density, image(point)) + jacobian, rel=1e-9)
