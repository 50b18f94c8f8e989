"""Bias and coverage of the cox and fractional families, with covariates, uneven groups and a latent mean.

python evidence/survival_and_shares.py [data sets per design]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import latentmundlak as lm

TERMS = "x + w + z + latent(x, gr=g) + (1|g)"
TRUTH = pd.Series({"x": 0.5, "latent(x, gr=g)": 0.8, "1|g_sigma": 0.6})


def frame(rng, groups=250):
    g = np.repeat(np.arange(groups), rng.integers(1, 7, groups))
    u, a, z = rng.normal(size=(3, groups))[:, g]
    mean, w = 0.6 * u + 0.3 * z, rng.binomial(1, 0.4, len(g))
    x = rng.normal(mean)
    return pd.DataFrame({"g": g, "x": x, "w": w, "z": z, "eta": 0.5 * x + 0.8 * mean + 0.4 * w - 0.3 * z + 0.6 * a})


def onsets(rng, d):
    """The hazard falls, and then rises."""
    ages = np.linspace(0, 40, 4001)
    return np.interp(rng.exponential(np.exp(-d["eta"])), 0.1 * np.sqrt(ages) + 0.0005 * ages**3, ages)


def late_entry(rng, d):
    onset, entry, end = onsets(rng, d), rng.uniform(0, 1, len(d)), rng.uniform(6, 14, len(d))
    d = d.assign(time=np.minimum(onset, end), lost=onset > end, entry=entry)[onset > entry]
    return "time | cens(lost) + trunc(lb=entry)", d, "cox"


def three_year_periods(rng, d):
    onset = 3 * np.ceil(onsets(rng, d) / 3)
    return "time | cens(lost)", d.assign(time=np.minimum(onset, 12), lost=onset > 12), "cox"


def eighths(rng, d):
    return "y", d.assign(y=rng.binomial(8, expit(d["eta"] - 0.5)) / 8), "fractional"


def beta_with_ends(rng, d):
    p = expit(d["eta"] - 0.5)
    y = np.where(rng.random(len(d)) < 0.2, rng.binomial(1, p), rng.beta(10 * p, 10 * (1 - p)))
    return "y", d.assign(y=y), "fractional"


DESIGNS = (late_entry, three_year_periods, eighths, beta_with_ends)


def replicate(design, seed):
    rng = np.random.default_rng([DESIGNS.index(design), seed])
    left, data, family = design(rng, frame(rng))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = lm.Model(f"{left} ~ {TERMS}", data, family=family)
        idata = model.fit(500, chains=2, cores=1, random_seed=seed, progressbar=False)
    found = model.summary(idata, var_names=list(TRUTH.index)).loc[TRUTH.index]
    covers = (found["hdi95_lb"] < TRUTH) & (found["hdi95_ub"] > TRUTH)
    warned = any(warning.category is lm.SpecificationWarning for warning in caught)
    return found[["mean", "sd"]].assign(design=design.__name__, term=TRUTH.index, covers=covers, warned=warned)


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 50
    for design in DESIGNS:
        fits = pd.concat(replicate(design, seed) for seed in range(count)).groupby(["design", "term"], sort=False)
        print(fits.mean().assign(scatter=fits["mean"].std()).round(3).to_string(), flush=True)
