"""Files of formats 1 and 2 keep the default priors that they were fitted under.

Run as a script under the release that wrote format 2, this file makes its own fixtures.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import latentmundlak as lm
from tests.compat.test_bambi_parity import make_data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"
TERMS = "x + a + z:a + latent(x, gr=g) + (1 + z|p|g)"
RESPONSES = {
    "y": ["gaussian", "t", "laplace", "asymmetriclaplace", "exgaussian"],
    "pos": ["gamma", "lognormal", "exponential", "weibull", "wald"],
    "gapped": ["hurdle_gamma", "hurdle_lognormal"],
    "k": ["poisson", "negativebinomial", "zero_inflated_poisson", "hurdle_negativebinomial"],
    "k | trials(n)": ["binomial", "beta_binomial", "zero_inflated_binomial"],
    "two['yes']": ["bernoulli"],
    "share": ["beta"],
    "angle": ["vonmises"],
    "rank": ["cumulative", "sratio"],
    "h": ["categorical"],
}
THRESHOLDS = {"family": "cumulative", "priors": lm.set_prior("normal(0, 2)", class_="Intercept")}
MODELS = {
    **{
        family: (f"{left} ~ {TERMS}", {"family": family}) for left, families in RESPONSES.items() for family in families
    },
    "log link": (f"pos ~ {TERMS} + offset(w)", {"link": "log"}),
    "no intercept": ("y ~ 0 + a + between(x, gr=g)", {}),
    "uncentred": (f"y ~ {TERMS}", {"center_predictors": False, "priors": {"x": "normal(0, 1)"}}),
    "flat": (f"y ~ {TERMS}", {"auto_scale": False}),
    "sigma": (lm.bf(f"y ~ {TERMS}", "sigma ~ z + a + (1 + z|g)"), {}),
    "b": (lm.bf(f"y ~ {TERMS}", "b ~ z"), {"family": "laplace"}),
    "non-linear": (lm.bf("y ~ b0 + b1 * x", "b0 ~ 1 + (1|g)", "b1 ~ z", nl=True), {}),
    "exposures": ("y ~ z + latent(two, gr=g) + latent(rank, gr=g) + me(x, w) + (1|g)", {}),
    "process": ("y ~ hsgp(z, m=3, c=2) + between(x, gr=g)", {}),
    "censored": ("censored(y, status) ~ x + between(x, gr=g)", {}),
    "addressed thresholds": ("rank ~ x", THRESHOLDS),
}
SAVED = {
    "thresholds": ("rank ~ x", THRESHOLDS),
    "defaults": ("rank ~ x + between(x, gr=g)", {"family": "cumulative"}),
}


def described(prior):
    if not isinstance(prior, lm.Prior):
        return None if prior is None else np.round(np.asarray(prior, dtype=float), 8).tolist()
    return [prior.name, {key: described(value) for key, value in prior.args.items() if key != "transform"}]


def model_of(formula, options):
    return lm.Model(formula, make_data(), **options)


@pytest.mark.parametrize("name", MODELS)
def test_the_migration_gives_the_releases_priors(name):
    from latentmundlak.storage.migration.priors import slots_as_then  # which that release lacks

    model = model_of(*MODELS[name])
    slots = slots_as_then(model.design, model.recipe)
    expected = json.loads((FIXTURES / "format-2-priors.json").read_text())[name]
    # Today's default sub-models have other terms.
    shared = [key for key in expected if key in slots]
    assert {key for key in expected if not key.startswith(("x_", "two_", "rank_"))} <= set(shared)
    assert {key: described(slots[key].prior) for key in shared} == {key: expected[key] for key in shared}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_fit_keeps_its_priors_and_where_they_apply(name):
    model, idata = lm.load(FIXTURES / f"format-2-priors-{name}.lmfit")
    for key, expected in model.compute_log_prior(idata.copy(), inplace=False)["log_prior"].data_vars.items():
        np.testing.assert_allclose(idata["log_prior"][key], expected)
    assert bool(model.table.centring(model.design.outcome.predictors["p"])) == (name == "defaults")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    priors = {name: {k: described(s.prior) for k, s in model_of(*MODELS[name]).table.slots.items()} for name in MODELS}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(own)}" for name, own in priors.items())
    (FIXTURES / "format-2-priors.json").write_text(f"{{\n{lines}\n}}\n")
    for name, arguments in SAVED.items():
        model = model_of(*arguments)
        idata = model.fit(10, chains=1, random_seed=1, progressbar=False, idata_kwargs={"log_prior": True})
        model.save(FIXTURES / f"format-2-priors-{name}.lmfit", idata)
