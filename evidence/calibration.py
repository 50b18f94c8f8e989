"""Simulation-based calibration of each collapsed model: the rank of a true value among its draws must be uniform.

python evidence/calibration.py [MODEL ...] --output build/evidence

The "large" models have enough groups for independence Metropolis. The share of fits that it finished is printed.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

import latentmundlak as lm
from latentmundlak.sampling import metropolis

GROUPS, MANY_GROUPS, KEPT, THINNING, SE = 40, 500, 100, 5, 0.6
LATENT = "latent(X, gr=id, family='{}')"
# The families of the outcome and the exposure. "measured" is a group's value with a known error.
MODELS = {
    "gaussian": ("gaussian", "gaussian"),
    "bernoulli": ("bernoulli", "gaussian"),
    "binary_exposure": ("gaussian", "bernoulli"),
    "me": ("gaussian", "measured"),
    "large_bernoulli": ("bernoulli", "gaussian"),
    "large_poisson": ("poisson", "gaussian"),
    "large_binary_exposure": ("gaussian", "bernoulli"),
}


def observed(family, predictor, sd, generator):
    if family == "poisson":
        return generator.poisson(np.exp(predictor))
    return generator.binomial(1, expit(predictor)) if family == "bernoulli" else generator.normal(predictor, sd)


def simulated(family, exposure, groups, generator):
    """A model of data drawn from its own prior, and the parameters that were drawn."""
    is_me = exposure == "measured"
    term, centre, spread = (
        ("me(M, SE, gr=id)", "M_Intercept", "M_sigma")
        if is_me
        else (LATENT.format(exposure), "X_Intercept", "X_1|id_sigma")
    )
    locations = ["Intercept", "X", term, centre]
    scales = ["1|id_sigma", spread] + ["sigma"] * (family == "gaussian") + ["X_sigma"] * (exposure == "gaussian")
    true = {name: generator.normal(0, 0.7) for name in locations} | {
        name: generator.lognormal(-0.2, 0.4) for name in scales
    }
    priors = dict.fromkeys(locations, "normal(0, 0.7)") | dict.fromkeys(scales, "lognormal(-0.2, 0.4)")
    codes = np.repeat(np.arange(groups), np.resize([1, 2, 3, 4], groups))
    means = generator.normal(true[centre], true[spread], groups)
    x = generator.normal(size=len(codes)) if is_me else observed(exposure, means[codes], true.get("X_sigma"), generator)
    intercepts = true["Intercept"] + true[term] * means + generator.normal(0, true["1|id_sigma"], groups)
    y = observed(family, intercepts[codes] + true["X"] * x, true.get("sigma"), generator)
    data = pd.DataFrame({"id": codes, "Y": y, "X": x, "M": generator.normal(means, SE)[codes], "SE": SE})
    formula = lm.bf(f"Y ~ X + {term} + (1|id)", family=family) + lm.bf("M ~ 1") if is_me else f"Y ~ X + {term} + (1|id)"
    # Without centring, an intercept's prior is the one that it was drawn from.
    model = lm.Model(formula, data, family=family, priors=priors, center_predictors=False)
    return model, true, ("M_latent|id" if is_me else "X_latent|id", means[0])


def ranks(name, replication):
    generator = np.random.default_rng([list(MODELS).index(name), replication])
    is_large = name.startswith("large")
    model, true, (latent, first_mean) = simulated(*MODELS[name], MANY_GROUPS if is_large else GROUPS, generator)
    sampling = {"chains": 1, "draws": KEPT * THINNING, "progressbar": False, "compute_convergence_checks": False}
    # One short chain would be left to NUTS, as too little work to save.
    with mock.patch.object(metropolis, "_budget", return_value=1e12) if is_large else nullcontext():
        idata = model.fit(random_seed=generator, **sampling)
    found = {key: int((idata["posterior"][key].to_numpy()[0, ::THINNING] < value).sum()) for key, value in true.items()}
    draws = model.draws(idata, latent, groups=[0]).to_numpy().ravel()[::THINNING]
    return found | {
        "first group's true mean": int((draws < first_mean).sum()),
        "sampler": idata["posterior"].attrs["sampler"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=MODELS)
    parser.add_argument("--output", type=Path, default=Path("build/evidence"))
    parser.add_argument("--replications", type=int, default=200)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    names = args.models or list(MODELS)
    figure = plt.figure(figsize=(3 * len(names), 3), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    grid = np.arange(KEPT + 1)
    uniform = (grid + 1) / (KEPT + 1)
    band = np.array(stats.binom.interval(0.99, args.replications, uniform)) / args.replications - uniform
    for axes, name in zip(panels, names, strict=True):
        table = pd.DataFrame([ranks(name, replication) for replication in range(args.replications)])
        table.to_csv(args.output / f"calibration_{name}.csv", index=False)
        share = (table.pop("sampler") == metropolis.NAME).mean()
        spread_out = (table + np.random.default_rng(0).uniform(size=table.shape)) / (KEPT + 1)
        p_values = spread_out.apply(lambda column: stats.kstest(column, "uniform").pvalue)
        print(f"{name}: {len(p_values)} quantities, least p {p_values.min():.3f} ({p_values.idxmin()})", end="; ")
        print(f"{share:.0%} by {metropolis.NAME}", flush=True)
        axes.fill_between(uniform, *band, color="0.9")
        axes.plot(uniform, (table.to_numpy() <= grid[:, None, None]).mean(axis=1) - uniform[:, None], linewidth=1)
        axes.set(title=name, xlabel="rank of the true value")
    panels[0].set_ylabel("ECDF minus uniform (99% band)")
    figure.savefig(args.output / "calibration.png", dpi=150)


if __name__ == "__main__":
    main()
