"""How often a right model gets a specification warning, and how much of a fit the checks take.

python evidence/specification_warnings.py [data sets per design]
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import latentmundlak as lm
from latentmundlak.results import specification

MEAN = "latent(x, gr=g)"


def frame(rng):
    """Between 20 and 400 groups of uneven size, with covariates at both levels and a trend."""
    groups, largest = rng.choice([20, 50, 150, 400]), rng.choice([3, 8, 25])
    g = np.repeat(np.arange(groups), rng.integers(2, largest + 1, groups))
    u, a, b, z, v = rng.normal(size=(5, groups))[:, g] * np.array([[0.8], [0.5], [0.3], [1], [1]])
    data = pd.DataFrame(
        {"g": g, "u": u + 0.3 * z, "a": a, "b": b, "z": z, "w": rng.normal(v), "e": rng.normal(size=len(g))}
    )
    data["t"], data["f"] = data.groupby("g").cumcount(), rng.choice(list("abc"), len(g))
    data["x"] = rng.normal(data["u"])
    data["mean"] = data.groupby("g")["x"].transform("mean")
    return data.assign(
        rest=0.5 * data["x"] + 0.3 * data["w"] - 0.4 * z + 0.03 * data["t"] + 0.3 * (data["f"] == "b") + a
    )


def latent(rng, d):
    return f"y ~ x + w + z + t + f + {MEAN} + (1|g)", d.assign(y=d.rest + d.u + d.e), "gaussian"


def observed_in_large_units(rng, d):
    return (
        "y ~ x + w + z + t + f + between(x, gr=g) + (1|g)",
        d.assign(y=5e4 + 900 * (d.rest + d["mean"] + d.e)),
        "gaussian",
    )


def plain(rng, d):
    return "y ~ x + w + z + t + f + (1|g)", d.assign(y=d.rest + d.e), "gaussian"


def random_slopes(rng, d):
    return (
        "y ~ x + w + z + t + f + between(x, gr=g) + (1 + x|g)",
        d.assign(y=d.rest + d["mean"] + d.b * d.x + d.e),
        "gaussian",
    )


def three_levels(rng, d):
    y = d.rest + d["mean"] + d.e + rng.normal(0, 0.5, len(d))[d.g // 4]
    return "y ~ x + w + z + t + f + between(x, gr=g) + (1|g) + (1|top)", d.assign(y=y, top=d.g // 4), "gaussian"


def heavy_tails(rng, d):
    return f"y ~ x + w + z + t + f + {MEAN} + (1|g)", d.assign(y=d.rest + d.u + rng.standard_t(4, len(d))), "t"


def binary(rng, d):
    return (
        f"y ~ x + w + z + t + f + {MEAN} + (1|g)",
        d.assign(y=rng.binomial(1, expit(d.rest + 0.5 * d.u - 1))),
        "bernoulli",
    )


def counts(rng, d):
    return (
        "y ~ x + w + z + t + f + between(x, gr=g) + (1|g)",
        d.assign(y=rng.poisson(np.exp(d.rest - 0.3 * d["mean"]))),
        "poisson",
    )


DESIGNS = (latent, observed_in_large_units, plain, random_slopes, three_levels, heavy_tails, binary, counts)


def replicate(design, seed):
    rng = np.random.default_rng([DESIGNS.index(design), seed])
    formula, data, family = design(rng, frame(rng))
    start = time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = lm.Model(formula, data, family=family)
        idata = model.fit(random_seed=seed, progressbar=False)
    seconds, fit = time.process_time() - start, model.read(idata)
    start = time.process_time()
    findings = specification.findings(fit)
    share = (time.process_time() - start) / seconds
    is_warned = any(warning.category is lm.SpecificationWarning for warning in caught)
    flagged = ", ".join(dict.fromkeys(finding.check for finding in findings if finding.is_contradicted))
    return {
        "design": design.__name__,
        "seed": seed,
        "rows": len(data),
        "warned": is_warned,
        "by": flagged,
        "share": share,
    }


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 25
    fits = pd.DataFrame(replicate(design, seed) for design in DESIGNS for seed in range(count))
    shares = {"median_share": ("share", "median"), "largest_share": ("share", "max")}
    print(fits.groupby("design", sort=False).agg(warned=("warned", "sum"), **shares).round(3))
    print(fits[fits["warned"]].to_string(index=False))
    print(f"{fits['warned'].sum()} of {len(fits)} were warned. The checks took {fits['share'].median():.1%} of a fit.")
