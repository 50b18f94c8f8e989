"""The groups' integrals and conditional draws, against dense grids over the model as it is written."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import latentmundlak as lm
from latentmundlak.collapse.density import standardised, without_choices
from latentmundlak.collapse.quadrature import integrable, integrated
from latentmundlak.collapse.sites import with_sites
from latentmundlak.expression.numeric import Evaluator, summed_to
from latentmundlak.results.quadrature import Quadrature
from latentmundlak.results.recovery import Recovery
from latentmundlak.sampling.draws import Integrals
from latentmundlak.sampling.on_machine import evaluate_on_machine
from latentmundlak.sampling.priors import layout_of
from latentmundlak.sampling.start import first_guess
from tests.helpers import grouped_data

pytestmark = pytest.mark.filterwarnings("ignore")

MEAN = "latent(x, gr=g)"
GAPS = lm.bf("b ~ mi(x_gaps) + (1|g)") + lm.bf("x_gaps | mi() ~ 1")
ONE_LEVEL = [
    (f"b ~ x + {MEAN} + (1|g)", "bernoulli"),
    ("b ~ d + latent(d, gr=g) + (1|g)", "bernoulli"),
    ("b ~ x + (1 + w|g)", "bernoulli"),
    ("b ~ z + (1|g)", "bernoulli"),
    ("y ~ d + latent(d, gr=g) + (1|g)", "gaussian"),
    (f"k ~ w + {MEAN} + (1|g)", "poisson"),
    ("k ~ w + (1 + w|g)", "poisson"),
    ("k ~ w + (1|g)", "negativebinomial"),
    ("p(k, n) ~ w + (1|g)", "binomial"),
    ("o ~ w + (1|g)", "cumulative"),
    ("y | cens(d) ~ w + (1|g)", "gaussian"),
    ("s | cens(d) ~ w + (1|g)", "weibull"),
    ("b ~ mi(d_gaps) + (1|g)", "bernoulli"),
]


def prepared(formula, family, data=None, sd=0.8):
    """The model, a plausible vector, and the density that is standardised there."""
    model = lm.Model(formula, grouped_data() if data is None else data, family=family)
    plan = model.plan(True)
    vector = first_guess(plan, layout_of(plan.table))[0]
    for parameter in plan.table.parameters:
        vector[parameter.positions] += 0.3 * (parameter.slot.kind == "slope")
        vector[parameter.positions] = sd if parameter.is_scale else vector[parameter.positions]
    sites = with_sites(without_choices(plan.density), vector[:, None]).sites
    return model, vector[:, None], standardised(plan.density, sites)


def on_a_grid(model, vector, output="1|g", points=121, reach=6):
    """By group and point of a grid over all its normals: the log of the mass, and the value of an output."""
    plan = model.plan(False)
    normals, (line, step) = plan.density.sampled(), np.linspace(-reach, reach, points, retstep=True)
    grid, unit = np.array(list(itertools.product(line, repeat=len(normals)))).T, normals[0].home
    evaluator = Evaluator(np.repeat(vector, grid.shape[1], 1), lambda node, _: grid[None, normals.index(node)])
    terms = plan.density.terms()
    values = evaluator.each_on([(term.node, term.unit) for term in terms])
    logs = sum(summed_to(own, term.unit, unit) for own, term in zip(values, terms, strict=True))
    logs = logs + (stats.norm.logpdf(grid) + np.log(step)).sum(axis=0)
    return logs, evaluator.on(plan.outputs[output].nodes.values(), unit)[0]


def total_at(density, vector, nodes):
    return Evaluator(vector, None)([integrated(density, integrable(density), nodes).total()])[0].item()


@pytest.mark.parametrize(("formula", "family"), ONE_LEVEL)
def test_the_integral_is_that_of_a_dense_grid(formula, family):
    model, vector, density = prepared(formula, family)
    expected = special.logsumexp(on_a_grid(model, vector, points=121)[0], axis=1).sum()
    assert total_at(density, vector, 17) == pytest.approx(expected, abs=2e-5)
    assert total_at(density, vector, 5) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("sd", [0.5, 4])
def test_a_logits_products_hold_in_large_groups_of_one_outcome(sd):
    data = grouped_data([400, 400, 2000, 3, 1]).assign(b=lambda frame: frame["b"].mask(frame["g"] < 2, frame["g"]))
    _, vector, density = prepared("b ~ x + (1|g)", "bernoulli", data.sort_values("x"), sd)
    part = integrated(density, integrable(density), 35).parts[-1]
    found = evaluate_on_machine([part.node], part.unit, vector, None, np.arange(5))[0]
    np.testing.assert_allclose(found, Evaluator(vector, None)([part.node])[0], rtol=1e-9)
    expected = special.logsumexp(
        on_a_grid(*prepared("b ~ x + (1|g)", "bernoulli", data, sd)[:2], points=3001, reach=14)[0], axis=1
    )
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-3)


@pytest.mark.parametrize("formula", [GAPS, "b ~ x + (1|g) + (1|school)"])
def test_nested_integrals_are_those_of_nested_grids(formula):
    model, vector, density = prepared(formula, "bernoulli")
    units = integrable(density)
    expected = Quadrature(model.plan(True).density, units[-1], model.plan(True).builder.units.rows)(vector, None)
    assert len(units) == 2
    assert total_at(density, vector, 11) == pytest.approx(expected.sum(), abs=1e-5)


def test_crossed_groups_are_left_to_the_sampler():
    _, _, density = prepared("b ~ x + (1|g) + (1|t)", "bernoulli")
    assert [unit.name for unit in integrable(density)] == ["g"]
    assert [normal.unit.name for normal in integrated(density, integrable(density), 3).sampled()] == ["t"]


def recovered(model, vector, density, lattice, draws, output="1|g", index=None):
    integrals = Integrals(tuple(integrable(density)), lattice)
    recovery = Recovery(density, np.repeat(vector, draws, 1), {}, None, 1, draws, integrals=integrals)
    return recovery.values([model.plan(True).outputs[output]], index)[0].reshape(-1, draws)


@pytest.mark.parametrize(
    ("formula", "family", "sd", "lattice"),
    [
        *((*ONE_LEVEL[place], 0.8, 7) for place in (0, 1, 5, 9, 12)),
        ("b ~ x + (1|g)", "bernoulli", 2.5, 9),
        ("k ~ w + (1|g)", "poisson", 2.5, 9),
    ],
)
def test_conditional_draws_follow_the_grid(formula, family, sd, lattice):
    model, vector, density = prepared(formula, family, sd=sd)
    logs, values = on_a_grid(model, vector, points=121)
    found, masses = recovered(model, vector, density, lattice, 40_000), special.softmax(logs, axis=1)
    mean = (masses * values).sum(axis=1, keepdims=True)
    spread = np.sqrt((masses * (values - mean) ** 2).sum(axis=1, keepdims=True))
    for shape in (np.positive, np.square, np.tanh, lambda z: special.expit(3 * (z - 2)), lambda z: np.cos(2 * z)):
        own, expected = shape((found - mean) / spread), (masses * shape((values - mean) / spread)).sum(axis=1)
        assert (np.abs(own.mean(axis=1) - expected) < 4.5 * own.std(axis=1) / 200).all()


@pytest.mark.parametrize(("formula", "output"), [(ONE_LEVEL[0][0], "x_latent|g"), (GAPS, "x_gaps_latent")])
def test_a_groups_draws_do_not_depend_on_which_others_are_asked_for(formula, output):
    model, vector, density = prepared(formula, "bernoulli")
    index = np.array([7, 2, 2, 5])
    whole, part = (recovered(model, vector, density, 9, 21, output, own) for own in (None, index))
    np.testing.assert_allclose(part, whole[index], rtol=1e-6)
    assert whole[7].std() > 0.1


@settings(max_examples=8, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), groups=st.sampled_from([9, 64, 65, 200]), case=st.sampled_from(ONE_LEVEL[:8]))
def test_the_machine_gives_numpys_integrals_in_any_row_order(seed, groups, case):
    rng = np.random.default_rng(seed)
    data = grouped_data(1 + rng.poisson(2, groups), seed).sample(frac=1, random_state=seed)
    _, vector, density = prepared(*case, data)
    part, vectors = (
        integrated(density, integrable(density), 3).parts[-1],
        vector * rng.uniform(0.9, 1.1, (len(vector), 11)),
    )
    index = np.flatnonzero(rng.random(groups) < 0.9)
    found = evaluate_on_machine([part.node], part.unit, vectors, None, index)[0]
    np.testing.assert_allclose(found, Evaluator(vectors, None)([part.node])[0][index], rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("is_by_row", [False, True])
@pytest.mark.parametrize(("formula", "family"), [*ONE_LEVEL[:12:3], ("k ~ x + (1|g) + (1|school)", "poisson")])
def test_scores_on_the_machine_are_numpys(formula, family, is_by_row, monkeypatch):
    model, vector, density = prepared(formula, family)
    rows, vectors = model.plan(True).builder.units.rows, vector * np.linspace(0.9, 1.1, 3)
    top = min((normal.home for normal in density.sampled()), key=lambda unit: unit.size)
    pointwise = next(part.node for part in density.parts if part.owner) if is_by_row else None
    rule = Quadrature(density, top, rows, pointwise, is_rough=len(density.sampled()) > 1)
    monkeypatch.setattr("latentmundlak.results.quadrature._LEAST_FOR_MACHINE", 0)
    np.testing.assert_allclose(rule.over_draws(vectors, None), rule(vectors, None), rtol=1e-9, atol=1e-9)
