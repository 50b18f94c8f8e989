"""A converged posterior beside the point estimate of R's mixed-model packages, at the scale of a register.

    python benchmarks/registers.py [KIND ...] [--rscript ENV/bin/Rscript] [--rows 60000] [--seed 1]

R gets the easier job: observed group means, and Laplace's approximation where the outcome is not Gaussian. The library
is timed from the data frame to the checked fit, with its default settings, after a small fit of the same formula.
"""

import argparse
import logging
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import latentmundlak as lm


class Kind(NamedTuple):
    family: str
    size: float  # of a group, on average
    terms: str = "(1|g)"


KINDS = {
    "binary": Kind("bernoulli", 2.2),
    "binary_both": Kind("bernoulli", 2.2),  # the exposure is binary too
    "count": Kind("poisson", 6),
    "binary_schools": Kind("bernoulli", 200),
    "slopes": Kind("gaussian", 6, "(1 + w0|p|g)"),
    "crossed": Kind("gaussian", 6, "(1|g) + (1|item)"),  # an item for every 60 rows
}
COVARIATES = " + ".join(f"w{index}" for index in range(8))
IN_R = {
    "bernoulli": "glmmTMB::glmmTMB({}, d, binomial)",
    "poisson": "glmmTMB::glmmTMB({}, d, poisson)",
    "gaussian": "lme4::lmer({}, d)",
}


def simulate(kind: str, rows: int, seed: int) -> pd.DataFrame:
    """A within effect of 0.4, and a confounder of the exposure's mean. About one row in seven has an event."""
    rng, (family, size, _) = np.random.default_rng(seed), KINDS[kind]
    count = round(rows / size)
    group = np.repeat(np.arange(count), 1 + rng.poisson(size - 1, count))
    confound, own, slope = rng.normal(0, [[0.8], [0.7], [0.3]], (3, count))[:, group]
    covariates, item = rng.normal(size=(len(group), 8)), rng.integers(rows // 60, size=len(group))
    pull = 0.2 * covariates[:, 0]
    x = rng.binomial(1, expit(2 * confound + pull - 1.5)) if kind == "binary_both" else rng.normal(confound + pull)
    eta = 0.4 * x + 0.6 * confound + own + covariates @ np.linspace(-0.3, 0.3, 8)
    eta += (kind == "slopes") * slope * covariates[:, 0] + (kind == "crossed") * rng.normal(0, 0.5, rows // 60)[item]
    outcomes = {"bernoulli": rng.binomial(1, expit(eta - 2.5)), "poisson": rng.poisson(np.exp(eta - 1.5))}
    y = outcomes.get(family, rng.normal(eta))
    return pd.DataFrame(covariates).add_prefix("w").assign(g=group, item=item, x=x, y=y)


def model_of(kind: str, data: pd.DataFrame) -> lm.Model:
    return lm.Model(f"y ~ x + latent(x, gr=g) + {COVARIATES} + {KINDS[kind].terms}", data, KINDS[kind].family)


def seconds_in_r(rscript: str, kind: str, data: pd.DataFrame) -> float:
    call = IN_R[KINDS[kind].family].format(f"y ~ x + mean + {COVARIATES} + {KINDS[kind].terms.replace('|p|', '|')}")
    with tempfile.TemporaryDirectory() as folder:
        data.assign(mean=data.groupby("g")["x"].transform("mean")).to_csv(Path(folder, "data.csv"), index=False)
        script = f"library({call.partition(':')[0]}); d <- read.csv('data.csv'); cat(system.time({call})[['elapsed']])"
        return float(subprocess.run([rscript, "-e", script], cwd=folder, check=True, capture_output=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", choices=KINDS)
    parser.add_argument("--rscript", help="of an environment with lme4 and glmmTMB; without it, R is not timed")
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    print("| Kind | R | Here | Ratio | Least ESS | Peak GB so far |\n|---|---|---|---|---|---|")
    for kind in args.kinds or KINDS:
        model_of(kind, simulate(kind, 4000, 0)).fit(random_seed=1, progressbar=False)
        data, started = simulate(kind, args.rows, args.seed), time.perf_counter()
        model = model_of(kind, data)
        idata = model.fit(random_seed=1, progressbar=False)
        own, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        peer = seconds_in_r(args.rscript, kind, data) if args.rscript else np.nan
        ess = model.summary(idata)["ess_bulk"].min()
        print(f"| `{kind}` | {peer:.1f} s | {own:.1f} s | {peer / own:.1f}x | {ess:,.0f} | {peak:.1f} |", flush=True)


if __name__ == "__main__":
    main()
