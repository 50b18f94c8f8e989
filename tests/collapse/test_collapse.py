"""The collapsed path is the general PyMC model after a change of variables."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import latentmundlak as lm
from latentmundlak.collapse.sites import with_sites
from latentmundlak.expression.nodes import Dot, StandardNormal, leaves
from tests.helpers import evaluate, grouped_data, log_likelihood

LATENT = "x + z + latent(x, gr=g) + (1|g)"
CENTRED = "within(x, gr=g, latent=True)"
LAG = "lag(within(y, gr=g, latent=True), gr=g, time=t)"

# Each formula, its family, and how many standard normals per model remain to be sampled.
MODELS = {
    "random intercept": ("y ~ x + (1|g)", "gaussian", 0),
    "latent": (f"y ~ w + {LATENT}", "gaussian", 0),
    "per sd": ("y ~ x + z + latent(x, gr=g, scale='sd') + (1|g)", "gaussian", 0),
    "cross-level": ("y ~ w + z * latent(x, gr=g) + w:latent(x, gr=g) + (1|g)", "gaussian", 0),
    "two means": (f"y ~ v + latent(v, gr=g) + {LATENT}", "gaussian", 0),
    "nested": ("y ~ x + latent(x, gr=school) + latent(x, gr=school:cls) + (1|school/cls)", "gaussian", 0),
    "slopes": ("y ~ x + (1 + x + w|p|g)", "gaussian", 0),
    "me by group": ("y ~ x + z + me(m, ms, gr=g) + (1|g)", "gaussian", 0),
    "me with exact rows": ("y ~ w + me(x, s0) + me(v, s) + (1|g)", "gaussian", 0),
    "me and latent": (f"y ~ me(m, ms, gr=g) + {LATENT}", "gaussian", 0),
    "gaps": ("y_gaps | mi() ~ mi(x_gaps) + latent(x_gaps, gr=g) + (1|g)", "gaussian", 0),
    "sigma formula": (lm.bf(f"y ~ {LATENT}", "sigma ~ w"), "gaussian", 0),
    "non-linear": (lm.bf("y ~ a + exp(c) * mi(x_gaps)", "a ~ 1 + (1|g)", "c ~ w", nl=True), "gaussian", 0),
    "rescor": (lm.bf("y ~ w + (1|p|g)") + lm.bf("x_gaps | mi() ~ z + (1|p|g)") + lm.set_rescor(), "gaussian", 0),
    "mediation": (lm.bf(f"y ~ v + latent(v, gr=g) + {LATENT}") + lm.bf(f"v ~ {LATENT}"), "gaussian", 0),
    "autoregression": (f"y ~ w + {LAG} + (1|g)", "gaussian", 0),
    "lagged exposure": (f"y ~ lag({CENTRED}, gr=g, time=t) + (1|g)", "gaussian", 0),
    "random autoregression": (f"y ~ {LAG} + (1 + {LAG}|g)", "gaussian", 1),
    "crossed": ("y ~ x + latent(x, gr=g) + latent(x, gr=t) + (1|g) + (1|t)", "gaussian", 2),
    "centred slopes": (f"y ~ {CENTRED} * latent(x, gr=g) + (1 + {CENTRED}|g)", "gaussian", 1),
    "product": ("y ~ me(x, s) * me(v, s)", "gaussian", 1),
    "bernoulli": (f"b ~ {LATENT}", "bernoulli", 1),
    "bernoulli, three normals": (f"b ~ v + latent(v, gr=g) + {LATENT}", "bernoulli", 1),
    "bernoulli, rows": ("b ~ me(x, s0) + me(v, s) + (1|g)", "bernoulli", 1 + 3),
    "poisson slopes": ("k ~ x + (1 + x|g)", "poisson", 2),
    "negative binomial": (f"k ~ {LATENT}", "negativebinomial", 1),
    "binary exposure": ("y ~ d + z + latent(d, gr=g, scale='response') + (1|g)", "gaussian", 1),
    "ordinal exposure": ("y ~ o + latent(o, gr=g) + (1|g)", "gaussian", 1),
    "count exposure": ("y ~ k + latent(k, gr=g, family='poisson') + (1|g)", "gaussian", 1),
    "binomial exposure": ("y ~ k + latent(k, gr=g, trials=n) + (1|g)", "gaussian", 1),
    "discrete gaps": ("y ~ mi(d_gaps) + mi(f_gaps) + w + (1|g)", "gaussian", 3 + 1),
}


def general_log_density(model, vector):
    """The PyMC model's log density without its priors on parameters, as a function of its standard normals."""
    pymc_model, translate = model.plan(False).pymc()
    parameters = {p.name: vector[p.positions][..., 0] for p in model.table.parameters if p.prior.name != "Constant"}
    others = [rv for rv in pymc_model.basic_RVs if rv.name not in parameters] + pymc_model.potentials
    function = pymc_model.compile_fn(
        pymc_model.logp(others), inputs=pymc_model.value_vars, on_unused_input="ignore", mode="FAST_COMPILE"
    )
    point = {}
    for name, value in parameters.items():
        variable, transform = pymc_model[name], pymc_model.rvs_to_transforms[pymc_model[name]]
        line = (
            value if transform is None else transform.forward(value, *variable.owner.inputs).eval(mode="FAST_COMPILE")
        )
        point[pymc_model.rvs_to_values[variable].name] = line

    def log_density(normals):
        values = {name: normals[node.name] for node, name in translate.normals.items()}
        for node, (record, index) in translate.offsets.items():
            shape = [len(model.table.coordinate(dim)) for dim in record.dims]
            values.setdefault(f"{record.name}_offset", np.zeros(shape))[(slice(None), *index)] = normals[node.name]
        return float(function(point | values))

    return log_density


def arbitrary_vector(model, rng):
    vector = rng.uniform(0.2, 0.8, (model.table.size, 1))
    return np.sort(vector, axis=0) if "o" in model.design.variables else vector


@pytest.mark.parametrize(("formula", "family", "sampled"), MODELS.values(), ids=MODELS)
def test_collapsed_density_is_the_general_one_in_new_variables(formula, family, sampled):
    """If so, the normals that it does not mention are integrated out, and fresh draws of them are exact."""
    model, rng = lm.Model(formula, grouped_data(), family=family), np.random.default_rng(1)
    plan, vector = model.plan(True), arbitrary_vector(model, rng)
    density = with_sites(plan.density, vector, None)
    assert len(density.sampled()) == sampled
    reported = [node for output in plan.outputs.values() for node in output.nodes.values()]
    old = leaves([*reported, *(node for o in plan.observations for node in (o.density, o.correction))], StandardNormal)
    images = density.rewritten(old)
    active = {n.name: np.ones(n.unit.size, bool) if n.active is None else n.active for n in old}
    splits = np.cumsum([normal.unit.size for normal in old])[:-1]

    def named(point):
        return dict(zip(active, np.split(point, splits), strict=True))

    def change(point):
        return np.concatenate(evaluate(images, vector, named(point)))

    general = general_log_density(model, vector)
    point = rng.normal(size=sum(normal.unit.size for normal in old))
    image, step = change(point), 1e-6
    jacobian = np.array([change(point + step * e) - change(point - step * e) for e in np.eye(len(point))]) / (2 * step)
    unused = image[~np.concatenate(list(active.values()))]
    expected = general({name: values[active[name]] for name, values in named(image).items()})
    expected += stats.norm.logpdf(unused).sum() + np.linalg.slogdet(jacobian)[1]
    found = evaluate([density.total()], vector, named(point))[0][0] + stats.norm.logpdf(point).sum()
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("formula", "family", "sampled"), MODELS.values(), ids=MODELS)
def test_pooling_changes_nothing_in_many_small_groups(formula, family, sampled):
    data = grouped_data(np.resize([1, 2, 3, 4, 12], 150), seed=2)
    model, rng = lm.Model(formula, data, family=family), np.random.default_rng(3)
    density, vector = model.plan(True).density, arbitrary_vector(model, rng)
    normals = {normal.name: 0.3 * rng.normal(size=normal.unit.size) for normal in density.sampled()}
    terms = density.terms()
    values = evaluate([part.node for part in terms], vector, normals)
    spread = [
        v if p.node.unit in (None, p.unit) else v[p.unit.parents[p.node.unit]]
        for p, v in zip(terms, values, strict=True)
    ]
    expected = sum(np.broadcast_to(value, part.unit.size).sum() for part, value in zip(terms, spread, strict=True))
    assert evaluate([density.total()], vector, normals)[0][0] == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("name", ["random intercept", "latent", "per sd", "two means", "mediation"])
def test_gaussian_cost_does_not_grow_with_the_rows(name):
    def size(groups):
        model = lm.Model(MODELS[name][0], grouped_data(np.resize([1, 2, 3], groups)))
        return max(node.unit.size for node in leaves([model.plan(True).density.total()], Dot))

    assert size(3000) == size(300) < 100


def test_gaps_in_many_rows_cost_no_more_than_their_patterns():
    data = grouped_data(np.resize([1, 2, 3], 3000))
    data["x_gaps"] = data["x"].mask(np.random.default_rng(0).random(len(data)) < 0.2)
    whole = lm.Model("y ~ mi(x_gaps) + w + (1|g)", data)
    doubled = pd.concat([data, data.assign(g=data["g"] + 3000)])
    larger = lm.Model("y ~ mi(x_gaps) + w + (1|g)", pd.concat([doubled, doubled.assign(g=doubled["g"] + 6000)]))
    sizes = [max(n.unit.size for n in leaves([m.plan(True).density.total()], Dot)) for m in (whole, larger)]
    assert sizes[1] < 1.1 * sizes[0]
    values = {"Intercept": 1, "mi(x_gaps)": 0.8, "w": 0.1, "1|g_sigma": 0.7, "sigma": 1.1}
    values |= {"x_gaps_Intercept": 0.1, "x_gaps_w": 0.2, "x_gaps_1|g_sigma": 0.9, "x_gaps_sigma": 1.2}
    parts = [lm.Model("y ~ mi(x_gaps) + w + (1|g)", part) for _, part in data.groupby(data["g"] // 300)]
    assert log_likelihood(whole, values) == pytest.approx(sum(log_likelihood(part, values) for part in parts))
