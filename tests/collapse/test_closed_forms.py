"""Log densities and recovered draws against multivariate normals and brute force, written out by hand."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import latentmundlak as lm
from latentmundlak.collapse.sites import with_sites
from tests.helpers import evaluate, grouped_data, log_likelihood, posterior_at, vector_at

LATENT = "latent(x, gr=g)"
EXPOSURE = {"x_Intercept": 0.3, "x_z": -0.4, "x_1|g_sigma": 0.9, "x_sigma": 1.2}
OUTCOME = {"Intercept": -0.5, "x": 0.8, "z": 0.2, LATENT: 1.7, "1|g_sigma": 0.6}
VALUES = OUTCOME | EXPOSURE | {"sigma": 0.7}
FORMULA = f"x + z + {LATENT} + (1|g)"


def same(*labels):
    return np.prod([np.equal.outer(*[np.asarray(column)] * 2) for column in labels], axis=0).astype(float)


def sibling_moments(data, v):
    """The mean and covariance of (latent mean by row, group intercept by row, x, y - slope * x)."""
    block, eye, b = same(data["g"]), np.eye(len(data)), v[LATENT]
    mean = v["x_Intercept"] + v["x_z"] * data["z"].to_numpy()
    loadings = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [b, 1, 0, 1]])
    sources = [
        v["x_1|g_sigma"] ** 2 * block,
        v["1|g_sigma"] ** 2 * block,
        v["x_sigma"] ** 2 * eye,
        v["sigma"] ** 2 * eye,
    ]
    covariance = sum(
        np.kron(np.outer(column, column), source) for column, source in zip(loadings.T, sources, strict=True)
    )
    return np.concatenate([mean, 0 * mean, mean, v["Intercept"] + v["z"] * data["z"] + b * mean]), covariance


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    sizes=st.lists(st.integers(1, 6), min_size=4, max_size=25).filter(lambda sizes: max(sizes) > 1),
    numbers=st.lists(st.floats(0.05, 3), min_size=len(VALUES), max_size=len(VALUES)),
)
def test_gaussian_model_is_a_multivariate_normal(sizes, numbers):
    data, values = grouped_data([*sizes, 3, 3, 3, 3]), dict(zip(VALUES, numbers, strict=True))
    mean, covariance = sibling_moments(data, values)
    seen = slice(2 * len(data), None)
    observed = np.concatenate([data["x"], data["y"] - values["x"] * data["x"]])
    expected = stats.multivariate_normal(mean[seen], covariance[seen, seen]).logpdf(observed)
    assert log_likelihood(lm.Model(f"y ~ {FORMULA}", data), values) == pytest.approx(expected, rel=1e-8)


def test_recovered_draws_have_the_exact_joint_distribution():
    data, draws = grouped_data(), 40_000
    model, first = lm.Model(f"y ~ {FORMULA}", data), data.groupby("g").head(1).index.to_numpy()
    mean, covariance = sibling_moments(data, VALUES)
    wanted, seen = np.concatenate([first, len(data) + first]), np.arange(2 * len(data), 4 * len(data))
    gain = covariance[np.ix_(wanted, seen)] @ np.linalg.inv(covariance[np.ix_(seen, seen)])
    exact_mean = mean[wanted] + gain @ (np.concatenate([data["x"], data["y"] - VALUES["x"] * data["x"]]) - mean[seen])
    exact_covariance = covariance[np.ix_(wanted, wanted)] - gain @ covariance[np.ix_(seen, wanted)]
    posterior = posterior_at(model, VALUES, draws)["posterior"]
    found = np.hstack([posterior[name].to_numpy().reshape(draws, -1) for name in ("x_latent|g", "1|g")])
    whitened = np.linalg.solve(np.linalg.cholesky(exact_covariance), (found - exact_mean).T)
    assert np.abs(whitened.mean(axis=1)).max() < 4.5 / np.sqrt(draws)
    assert np.abs(np.cov(whitened) - np.eye(len(wanted))).max() < 4.5 * np.sqrt(2 / draws)


def integrated_over_one_normal(model, values):
    """The collapsed density with its one sampled normal per group integrated numerically."""
    vector = vector_at(model, values)
    density = with_sites(model.plan(True).density, vector, None)
    (normal,) = density.sampled()
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)

    def total(point):
        return evaluate([density.total()], vector, {normal.name: point})[0][0]

    at_zero, groups = total(np.zeros(normal.unit.size)), np.eye(normal.unit.size)
    changes = np.array([[total(node * group) - at_zero for node in nodes] for group in groups])
    return at_zero + special.logsumexp(changes, b=weights / weights.sum(), axis=1).sum()


def on_a_grid(data, v, row_density):
    """Each group's likelihood summed over a grid of its latent mean and intercept."""
    line = np.linspace(-8, 8, 321)
    u, a = (axis.ravel()[:, None] for axis in np.meshgrid(line, line))
    prior = stats.norm.logpdf(u[:, 0]) + stats.norm.logpdf(a[:, 0]) + 2 * np.log(line[1] - line[0])
    total = 0
    for _, rows in data.groupby("g"):
        x, z = rows["x"].to_numpy(), rows["z"].to_numpy()
        mean = v["x_Intercept"] + v["x_z"] * z + v["x_1|g_sigma"] * u
        eta = v["Intercept"] + v["x"] * x + v["z"] * z + v[LATENT] * mean + v["1|g_sigma"] * a
        total += special.logsumexp(prior + row_density(rows, mean, eta).sum(axis=1))
    return total


def test_bernoulli_outcome_equals_brute_force():
    def row_density(rows, mean, eta):
        return stats.norm.logpdf(rows["x"], mean, 1.2) + stats.bernoulli.logpmf(
            rows["b"].to_numpy(), special.expit(eta)
        )

    data = grouped_data()
    model = lm.Model(f"b ~ {FORMULA}", data, family="bernoulli")
    assert integrated_over_one_normal(model, VALUES) == pytest.approx(on_a_grid(data, VALUES, row_density), abs=1e-6)


def test_binary_exposure_equals_brute_force():
    def row_density(rows, mean, eta):
        return stats.bernoulli.logpmf(rows["x"].to_numpy(), special.expit(mean)) + stats.norm.logpdf(
            rows["y"], eta, 0.7
        )

    data = grouped_data().assign(x=lambda frame: frame["d"])
    model = lm.Model(f"y ~ {FORMULA}", data)
    assert integrated_over_one_normal(model, VALUES) == pytest.approx(on_a_grid(data, VALUES, row_density), abs=1e-6)


def test_measurement_error_with_exact_rows_and_gaps():
    data = grouped_data()
    model = lm.Model(lm.bf("y ~ mi(x_gaps) + (1|g)") + lm.bf("x_gaps | mi(s0) ~ w"), data)
    v = {"Intercept": 0.4, "mi(x_gaps)": 1.5, "1|g_sigma": 0.6, "sigma": 0.7}
    v |= {"x_gaps_Intercept": 0.1, "x_gaps_w": -0.3, "x_gaps_sigma": 1.1}
    mean, eye = 0.1 - 0.3 * data["w"], np.eye(len(data))
    true = 1.1**2 * eye
    covariance = np.block(
        [
            [true + np.diag(data["s0"] ** 2), 1.5 * true],
            [1.5 * true, 1.5**2 * true + 0.6**2 * same(data["g"]) + 0.7**2 * eye],
        ]
    )
    observed = np.concatenate([data["x_gaps"] - mean, data["y"] - 0.4 - 1.5 * mean])
    seen = np.flatnonzero(np.isfinite(observed))
    expected = stats.multivariate_normal(cov=covariance[np.ix_(seen, seen)]).logpdf(observed[seen])
    assert log_likelihood(model, v) == pytest.approx(expected)
    exact = (data["s0"] == 0) & data["x_gaps"].notna()
    drawn = posterior_at(model, v, 10)["posterior"]["x_gaps_latent"].to_numpy()[..., exact]
    np.testing.assert_allclose(drawn, np.broadcast_to(data["x"][exact], drawn.shape))


def test_nested_means_and_correlated_slopes():
    data = grouped_data()
    outcome = lm.bf("y ~ x + latent(x, gr=school) + latent(x, gr=school:cls) + (1 + w|p|school)")
    model = lm.Model(outcome + lm.bf("x ~ (1|school/cls)"), data)
    v = {"Intercept": 0.4, "x": 0.5, "latent(x, gr=school)": 2, "latent(x, gr=school:cls)": -1, "sigma": 0.7}
    v |= {"1|school_sigma": 0.6, "w|school_sigma": 0.3, "cor(1|school, w|school)": -0.4}
    v |= {"x_Intercept": 0.1, "x_1|school_sigma": 0.8, "x_1|school:cls_sigma": 0.5, "x_sigma": 1.1}
    school, cls, eye = 0.8**2 * same(data["school"]), 0.5**2 * same(data["g"]), np.eye(len(data))
    columns, spread = np.column_stack([np.ones(len(data)), data["w"]]), np.array([[0.36, -0.072], [-0.072, 0.09]])
    own = same(data["school"]) * (columns @ spread @ columns.T) + 0.7**2 * eye
    # The class's mean includes its school's, so the school's part has the coefficient 2 - 1.
    covariance = np.block([[school + cls + 1.1**2 * eye, school - cls], [school - cls, school + cls + own]])
    observed = np.concatenate([data["x"] - 0.1, data["y"] - 0.4 - 0.5 * data["x"] - 0.1])
    assert log_likelihood(model, v) == pytest.approx(stats.multivariate_normal(cov=covariance).logpdf(observed))


def test_two_exposures_correlate_between_and_within():
    data = grouped_data()
    model = lm.Model("y ~ x + v + latent(x, gr=g) + latent(v, gr=g)", data)
    v = {
        "Intercept": 0,
        "x": 0,
        "v": 0,
        LATENT: 0,
        "latent(v, gr=g)": 0,
        "sigma": 1,
        "x_Intercept": 0,
        "v_Intercept": 0,
    }
    v |= {
        "x_1|g_sigma": 0.9,
        "v_1|g_sigma": 0.5,
        "x_sigma": 1.2,
        "v_sigma": 0.8,
        "cor(x_1|g, v_1|g)": 0.6,
        "cor(x, v)": -0.3,
    }
    between, within = np.array([[0.81, 0.27], [0.27, 0.25]]), np.array([[1.44, -0.288], [-0.288, 0.64]])
    covariance = np.kron(between, same(data["g"])) + np.kron(within, np.eye(len(data)))
    expected = stats.multivariate_normal(cov=covariance).logpdf(np.concatenate([data["x"], data["v"]]))
    assert log_likelihood(model, v) == pytest.approx(expected + stats.norm.logpdf(data["y"]).sum())


def test_discrete_gaps_are_summed_out_and_drawn_exactly():
    data, draws = grouped_data(), 20_000
    model = lm.Model(
        lm.bf("y ~ mi(d_gaps) + mi(f_gaps)") + lm.bf("d_gaps | mi() ~ w") + lm.bf("f_gaps | mi() ~ 1"), data
    )
    v = {"Intercept": 0.2, "mi(d_gaps)": 1.5, "mi(f_gaps)": [0.5, -1], "sigma": 1.1}
    v |= {"d_gaps_Intercept": -0.3, "d_gaps_w": 0.8, "f_gaps_Intercept": [0.4, -0.2]}
    d_rows, f_rows = data.index[data["d_gaps"].isna()], data.index[data["f_gaps"].isna()]
    fillings = list(itertools.product(*[range(2)] * len(d_rows), *[range(3)] * len(f_rows)))
    joint = []
    for filling in fillings:
        d, f = data["d"].to_numpy().copy(), data["f"].map({"a": 0, "b": 1, "c": 2}).to_numpy().copy()
        d[d_rows], f[f_rows] = filling[: len(d_rows)], filling[len(d_rows) :]
        rows = stats.bernoulli.logpmf(d, special.expit(-0.3 + 0.8 * data["w"])) + special.log_softmax([0, 0.4, -0.2])[f]
        joint.append((rows + stats.norm.logpdf(data["y"], 0.2 + 1.5 * d + np.array([0, 0.5, -1])[f], 1.1)).sum())
    assert log_likelihood(model, v) == pytest.approx(special.logsumexp(joint))
    posterior = posterior_at(model, v, draws)["posterior"]
    drawn = np.hstack(
        [
            posterior[f"{n}_latent"].to_numpy().reshape(draws, -1)[:, r]
            for n, r in (("d_gaps", d_rows), ("f_gaps", f_rows))
        ]
    )
    frequencies = (drawn[:, None] == np.array(fillings)).all(axis=2).mean(axis=0)
    exact = special.softmax(joint)
    assert frequencies.sum() == pytest.approx(1)
    assert (np.abs(frequencies - exact) < 4.5 * np.sqrt(exact / draws) + 2 / draws).all()


def test_gamma_gaps_integrate_to_the_mixture():
    data = grouped_data().assign(p=lambda frame: np.exp(frame["x"] / 2).mask(frame.index == 4))
    model = lm.Model(lm.bf("y ~ mi(p)") + lm.bf("p | mi() ~ 1", family="lognormal"), data)
    v = {"Intercept": 0.2, "mi(p)": 0.9, "sigma": 1.1, "p_Intercept": 0.1, "p_sigma": 0.6}

    def rows(p, y):
        return stats.lognorm.logpdf(p, 0.6, scale=np.exp(0.1)) + stats.norm.logpdf(y, 0.2 + 0.9 * p, 1.1)

    grid, line = np.linspace(1e-4, 30, 100_000), np.linspace(-7, 7, 141)
    expected = np.nansum(rows(data["p"], data["y"])) + np.log(np.trapezoid(np.exp(rows(grid, data["y"][4])), grid))
    found = [
        log_likelihood(model, v, {"p_latent": node * (data.index == 4)}) + stats.norm.logpdf(node) for node in line
    ]
    assert special.logsumexp(found) + np.log(line[1] - line[0]) == pytest.approx(expected, abs=1e-5)


def test_known_residual_sds():
    data = grouped_data()
    covariance = np.diag(data["s"] ** 2) + 0.6**2 * same(data["g"])
    expected = stats.multivariate_normal(np.full(len(data), 0.4), covariance).logpdf(data["y"])
    assert log_likelihood(
        lm.Model("y | se(s) ~ 1 + (1|g)", data), {"Intercept": 0.4, "1|g_sigma": 0.6}
    ) == pytest.approx(expected)


def test_indexed_response_is_me_by_group():
    data = grouped_data().assign(first=lambda frame: frame["t"] == 0)
    by_index = lm.Model(lm.bf("y ~ mi(m, idx=g)") + lm.bf("m | mi(ms) + subset(first) + index(g) ~ z"), data)
    by_group = lm.Model(lm.bf("y ~ me(m, ms, gr=g)") + lm.bf("m ~ z"), data)
    v = {
        "Intercept": 0.2,
        "mi(m, idx=g)": 0.9,
        "me(m, ms, gr=g)": 0.9,
        "sigma": 1.1,
        "m_Intercept": 0.1,
        "m_z": 0.3,
        "m_sigma": 0.6,
    }
    assert log_likelihood(by_index, v) == pytest.approx(log_likelihood(by_group, v))


@pytest.mark.parametrize("sizes", [[2, 3] * 6, [40, 25, 60, 30]], ids=["few rows to a cell", "many"])
def test_crossed_effects_given_as_data_leave_a_multivariate_normal(sizes):
    data, normals = grouped_data(sizes), np.array([0.4, -1.3, 0.9])
    values = {"Intercept": 0.3, "x": 0.8, "1|g_sigma": 0.6, "1|f_sigma": 1.4, "x|f_sigma": 0.5, "sigma": 0.7}
    codes = data["f"].map({"a": 0, "b": 1, "c": 2})
    mean = 0.3 + 1.4 * normals[codes] + (0.8 - 0.5 * normals[codes]) * data["x"]
    expected = stats.multivariate_normal(mean, 0.6**2 * same(data["g"]) + 0.7**2 * np.eye(len(data))).logpdf(data["y"])
    found = log_likelihood(lm.Model("y ~ x + (1|g) + (x|f)", data), values, {"1|f": normals, "x|f": -normals})
    assert found == pytest.approx(expected, rel=1e-9)


def test_a_wide_pooled_model_is_a_multivariate_normal():
    rng, data = np.random.default_rng(0), grouped_data([2] * 150)
    columns = rng.normal(size=(len(data), 15)) * np.logspace(-6, 6, 15)
    names, slopes = [f"c{index}" for index in range(15)], rng.normal(size=15) / np.logspace(-6, 6, 15)
    data[names], data["y"] = columns, data["y"] + 1e6
    values = {"Intercept": 1e6, "1|g_sigma": 0.6, "sigma": 0.7} | dict(zip(names, slopes, strict=True))
    normal = stats.multivariate_normal(1e6 + columns @ slopes, 0.6**2 * same(data["g"]) + 0.7**2 * np.eye(len(data)))
    model = lm.Model(f"y ~ {' + '.join(names)} + (1|g)", data)
    assert log_likelihood(model, values) == pytest.approx(normal.logpdf(data["y"]), rel=1e-8)
