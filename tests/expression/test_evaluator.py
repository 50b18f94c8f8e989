"""The evaluator against NumPy, PyTensor and PyMC."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.compile import Mode
from pytensor.link.basic import PerformLinker

import latentmundlak as lm
from latentmundlak.compat.adapter import THROUGH_NUMPY
from latentmundlak.expression.evaluator.batches import Batches
from latentmundlak.expression.evaluator.routes import Route, step, take, total
from latentmundlak.expression.nodes import (
    ELEMENTWISE,
    Dot,
    ParameterEntry,
    StandardNormal,
    Sum,
    Unit,
    apply,
    data,
    dot,
    leaves,
    sparse_columns,
)
from latentmundlak.sampling.general.symbolic import Translator
from latentmundlak.sampling.lowering import lowered
from latentmundlak.sampling.priors import layout_of, log_prior
from latentmundlak.sampling.program import Program, new_point, with_gradient
from latentmundlak.sampling.strata import strata_of
from tests.helpers import evaluate, grouped_data

ARITY = {"switch": 3, "lt": 2, "le": 2, "eq": 2, "softplus": 1, "log1mexp": 1}


def by_machine(root, vector, normals=None):
    """The value and the gradient in the parameters, with fixed normals."""
    point = new_point(len(vector))
    (density,) = lowered([root], point, normals)
    return Program(point, density, [(point, Route(point.unit, np.arange(len(vector))))], len(vector))(vector)


class OfVector(Translator):
    def __init__(self, normals):
        super().__init__()
        self.vector, self.normals = pt.dvector(), normals

    def parameters(self, node):
        return self.vector[node.positions if isinstance(node, Dot) else node.position]

    def unknown(self, node):
        return pt.constant(self.normals[node].values)


def by_pytensor(root, vector, normals=None):
    translate = OfVector(normals)
    value = translate(root)
    outputs = [value, pt.grad(value, translate.vector, disconnected_inputs="ignore")]
    return pytensor.function([translate.vector], outputs, mode=Mode(PerformLinker(), None))(vector)


def assert_lanes_agree(root, vector, normals, top):
    """A wide tape gives each of eleven points what a narrow one does."""
    point, points = new_point(len(vector)), vector[:, None] * np.linspace(0.99, 1, 11)
    (density,) = lowered([root], point, normals)
    narrow = Program(point, density, [(point, Route(point.unit, np.arange(len(vector))))], len(vector))
    expected = np.transpose([[*slopes, value] for value, slopes in map(narrow, points.T)])
    found = Batches(with_gradient(point, density), point, top)(points)
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-10 * np.abs(expected).max())


def assert_agree(root, vector, normals=None, rtol=1e-10, top=None):
    assert_lanes_agree(root, vector, normals, top)
    (value, gradient), (expected, slopes) = (way(root, vector, normals) for way in (by_machine, by_pytensor))
    assert value == pytest.approx(float(expected), rel=1e-11)
    np.testing.assert_allclose(gradient, slopes, rtol=rtol, atol=rtol * np.abs(slopes).max())


def summed(node, source, target=None):
    return Sum(node, source, target)


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_each_operation_has_pytensors_value_and_gradient(op):
    """On vectors, on scalars and on a mixture."""
    rng, rows, count = np.random.default_rng(0), Unit("rows", 11), ARITY.get(op) or ELEMENTWISE[op].nin
    is_signed = not op.startswith(("log", "gamma", "beta", "sqrt", "pow", "digamma"))
    vector = rng.uniform(-3 if is_signed else 0.05, 0.95 if op == "betainc" else 3, 11 * count)
    vector = -vector if op == "log1mexp" else vector
    vectors = [dot(np.eye(11), np.arange(11) + 11 * k, rows) for k in range(count)]
    scalars = [ParameterEntry(11 * k) for k in range(count)]
    mixtures = [[*scalars[:k], *vectors[k:]] for k in range(count + 1)] + [[*vectors[:-1], scalars[-1]]]
    is_differenced = op in ("gammainc", "gammaincc", "betainc", "digamma", "i0e")
    for args in mixtures:
        args = [apply("lt", args[0], 0), *args[1:]] if op == "switch" else args
        root = summed(apply(op, *args) * data(rng.normal(size=11), rows), rows) + ParameterEntry(0)
        assert_agree(root, vector, rtol=1e-7 if is_differenced else 1e-10)


@pytest.mark.parametrize("op", ["exp", "log", "log1p", "softplus", "sigmoid", "gammaln", "digamma", "log1mexp"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_elementary_functions_are_accurate_over_all_doubles(op, sign):
    ordinary = np.concatenate([np.geomspace(1e-300, 1e300, 2000), np.linspace(1e-3, 40, 2000), np.arange(1.0, 800)])
    values = sign * np.concatenate([ordinary, [0, 5e-324, 1e-310, 1 - 1e-16, 1e308, np.inf, np.nan]])
    point, places = new_point(len(values)), np.arange(len(values))
    route = Route(Unit("rows", len(values)), places)
    result = step(op, take(point, route))
    found = Program(point, total(result, route.unit), [(result, route)], len(values)).draw(values)
    with np.errstate(all="ignore"):
        expected = ELEMENTWISE[op](values)
    np.testing.assert_allclose(found, expected, rtol=4e-15, atol=2e-14 if "gamma" in op else 1e-307)


def test_a_branch_that_is_not_taken_does_not_spoil_the_gradient():
    rows = Unit("rows", 3)
    x = dot(np.eye(3), np.arange(3), rows)
    root = summed(apply("switch", apply("lt", 0, x), apply("sqrt", x) * apply("log", x), 2 * x), rows)
    value, gradient = by_machine(root, np.array([-1.0, 0, 1]))
    assert value == -2
    np.testing.assert_allclose(gradient, [2, 2, 1])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), size=st.sampled_from([1, 7, 8, 17, 512, 513, 1500]), width=st.sampled_from([3, 60]))
def test_any_expression_over_nested_and_crossed_units_agrees_with_pytensor(seed, size, width):
    rng = np.random.default_rng(seed)
    schools, waves, groups = Unit("schools", 1 + size // 40), Unit("waves", 3), Unit("groups", 1 + size // 2)
    groups.parents[schools] = rng.integers(schools.size, size=groups.size)
    codes = np.sort(rng.integers(groups.size, size=size))
    parents = {groups: codes, schools: groups.parents[schools][codes], waves: rng.integers(3, size=size)}
    rows = Unit("rows", size, parents)
    units = [schools, waves, groups, rows]
    nodes = [ParameterEntry(0), ParameterEntry(1)]
    for unit in units:
        unit.relatives = units
        is_filled = rng.random((unit.size, width)) < np.where(np.arange(width) < 2, 1, 1 / width)
        matrix = rng.normal(size=is_filled.shape) * is_filled
        nodes += [data(rng.normal(size=unit.size), unit), dot(matrix, rng.integers(70, size=width), unit)]
    for _ in range(25):
        first, second = rng.choice(nodes, 2)
        op = rng.choice(["add", "sub", "mul", "mul", "logaddexp", "tanh", "neg", "softplus", "sum"])
        if op == "sum":
            source = rng.choice([unit for unit in units if unit.is_within(first.unit)])
            nodes.append(summed(first, source, rng.choice([None, *source.parents])) / source.size)
        else:
            nodes.append(apply(op, *(first, second)[: 1 if op in ("tanh", "neg", "softplus") else 2]))
    root = sum(summed(node, node.unit or rows) for node in nodes[-8:]) + nodes[0]
    assert_agree(root, rng.normal(size=70), top=rng.choice([groups, groups, schools, rows]))


@pytest.mark.parametrize(
    "formula",
    [
        "y_gaps | mi() ~ mi(x_gaps) + mi(v_gaps) + latent(w, gr=g) + (1|g)",
        "y ~ mi(x_gaps) + mi(d_gaps) + (1|g)",
        "y ~ x + many + latent(x, gr=g) + (1|g)",
        "y ~ x * many + (1 + w|g)",
    ],
)
def test_strata_of_gaps_and_sparse_factors_leave_the_density_as_it_is(formula):
    frame, rng = grouped_data(np.resize([2, 3, 7], 200)), np.random.default_rng(1)
    frame["many"] = rng.integers(60, size=len(frame)).astype(str)
    for name in "xvyd":
        frame[f"{name}_gaps"] = frame[name].mask(rng.random(len(frame)) < 0.15)
    model = lm.Model(formula, frame)
    root, vector = model.plan(True).density.total(), rng.uniform(0.3, 0.9, model.table.size)
    normals = {
        node: data(rng.normal(size=node.unit.size) * (1 if node.active is None else node.active), node.unit)
        for node in leaves([root], StandardNormal)
    }
    assert strata_of([root]) or any(sparse_columns(node.matrix).any() for node in leaves([root], Dot))
    (value, gradient), direction = by_machine(root, vector, normals), rng.normal(size=len(vector))
    named = {node.name: values.values for node, values in normals.items()}
    below, at, above = evaluate([root], vector[:, None] + np.outer(direction, [-1e-6, 0, 1e-6]), named)[0]
    assert value == pytest.approx(at, rel=1e-11)
    assert gradient @ direction == pytest.approx((above - below) / 2e-6, rel=1e-6)


def outcomes():
    frame = grouped_data(np.resize([1, 2, 3], 12))
    frame = frame.assign(positive=np.exp(frame["y"] / 3), angle=np.arctan(frame["y"]), rest=40 - frame["k"])
    return frame.assign(
        zeros=frame["positive"] * frame["b"], status=np.resize(["none", "left", "none", "right"], len(frame))
    )


_COUNTS = ["poisson", "negativebinomial"]
_RESPONSES = {
    "y": ["gaussian", "t", "laplace", "asymmetriclaplace", "exgaussian"],
    "positive": ["gamma", "wald", "weibull", "lognormal", "exponential"],
    "zeros": ["hurdle_gamma", "hurdle_lognormal"],
    "s": ["beta"],
    "angle": ["vonmises"],
    "b": ["bernoulli", "bernoulli probit", "bernoulli cloglog"],
    "k": [f"{kind}{family}" for kind in ("", "hurdle_", "zero_inflated_") for family in _COUNTS],
    "p(k, n)": ["binomial", "binomial probit", "beta_binomial", "zero_inflated_binomial"],
    "o": ["categorical", "cumulative", "cumulative probit", "sratio"],
    "counts(k, rest, b)": ["multinomial", "dirichlet_multinomial"],
    "censored(positive, status)": ["gaussian", "t", "gamma log", "weibull", "lognormal", "wald log", "exgaussian"],
    "censored(k, status)": _COUNTS,
    "truncated(positive, 0.01, 50)": ["gaussian", "gamma log"],
    "weighted(positive, s)": ["t"],
}


@pytest.mark.parametrize(("response", "family"), [(r, family) for r, known in _RESPONSES.items() for family in known])
@pytest.mark.filterwarnings("ignore:The intercept is omitted")
def test_each_family_has_pymcs_density_and_its_gradient(response, family):
    name, *link = family.split()
    model = lm.Model(f"{response} ~ s0 + z", outcomes(), name, link=link[0] if link else None)
    root, vector = model.plan(False).density.total(), np.linspace(0.05, 0.1, model.table.size)
    for own in (p for p in model.table.parameters if p.slot.kind != "common" and p.name not in ("s0", "z")):
        vector[own.positions] = np.linspace(0.6, 0.9, own.positions.size).reshape(own.shape)
    value, gradient = by_machine(root, vector)
    shifts = 1e-6 * np.eye(len(vector))
    expected, above, below = (evaluate([root], vector[:, None] + shift)[0] for shift in (0, shifts, -shifts))
    assert np.isfinite(value)
    assert value == pytest.approx(expected[0], rel=1e-7)  # PyMC has some constants in single precision
    np.testing.assert_allclose(gradient, (above - below) / 2e-6, rtol=1e-6, atol=1e-6)


_PRIORS = {
    "Normal": {"mu": 1, "tau": 2},
    "StudentT": {"nu": 3, "mu": 1, "sigma": 2},
    "Cauchy": {"alpha": 1, "beta": 2},
    "Laplace": {"mu": 1, "b": 2},
    "Logistic": {"mu": 1, "s": 2},
    "SkewNormal": {"mu": 1, "sigma": 2, "alpha": -3},
    "Gumbel": {"mu": 1, "beta": 2},
    "HalfNormal": {"sigma": 2},
    "HalfStudentT": {"nu": 4, "sigma": 2},
    "HalfCauchy": {"beta": 2},
    "Exponential": {"lam": 2},
    "Gamma": {"mu": 2, "sigma": 1},
    "InverseGamma": {"alpha": 3, "beta": 2},
    "LogNormal": {"mu": 1, "sigma": 2},
    "Weibull": {"alpha": 1.5, "beta": 2},
    "ChiSquared": {"nu": 3},
    "Beta": {"alpha": 2, "beta": 3},
}


@pytest.mark.parametrize("name", _PRIORS)
def test_each_prior_has_pymcs_density_and_gradient(name):
    priors = {"f": lm.Prior(name, **_PRIORS[name]), "sigma": lm.Prior("HalfFlat")}
    table = lm.Model("y ~ 0 + f", grouped_data(), priors=priors).table
    vector, point, values = np.linspace(0.2, 0.8, table.size), new_point(table.size), pt.dvector()
    draw = [(point, Route(point.unit, np.arange(table.size)))]
    value, gradient = Program(point, log_prior(layout_of(table), point), draw, table.size)(vector)
    expected = pm.logp(getattr(pm, name).dist(**_PRIORS[name]), values[table.by_slot["f"].positions]).sum()
    function = pytensor.function([values], [expected, pt.grad(expected, values)], mode=THROUGH_NUMPY)
    assert value == pytest.approx(float(function(vector)[0]), rel=1e-6)
    np.testing.assert_allclose(gradient, function(vector)[1], rtol=1e-6)
