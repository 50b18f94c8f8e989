"""Bias and coverage of the contextual effect beside covariates that move the exposure, with default priors.

python evidence/covariates.py gaussian binary_outcome binary_exposure
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit

import latentmundlak as lm

GROUPS, CONTEXTUAL = 300, 1.5
GRID = [{"size": size, "icc": icc, "count": count} for size in (2, 5, 50) for icc in (0, 0.4) for count in (1, 12)]
# Fits with a binary variable are slower, so they get the corners of the grid.
CORNERS = [{"size": 2, "icc": 0.4, "count": 1}, {"size": 5, "icc": 0, "count": 1}, {"size": 5, "icc": 0.4, "count": 12}]
ALONE = {"size": 2, "icc": 0, "count": 0}  # shows what small groups do without covariates
MODELS = {"gaussian": [*GRID, ALONE], "binary_outcome": [*CORNERS, ALONE], "binary_exposure": CORNERS}


def formula(count: int) -> str:
    return " + ".join(["y ~ x", *(f"w{index}" for index in range(count))])


def covariates(seed: int, variables: str, size: int, icc: float, count: int) -> pd.DataFrame:
    """Together the covariates explain a quarter of `x` within groups and, unless their ICC is zero, 40% between."""
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(GROUPS), size)
    levels, own = rng.normal(size=(GROUPS, count))[g], rng.normal(size=(len(g), count))
    w, share, weights = np.sqrt(icc) * levels + np.sqrt(1 - icc) * own, 0.4 * (icc > 0), np.ones(count) / count**0.5
    mean = 0.7 * (np.sqrt(share) * levels @ weights + np.sqrt(1 - share) * rng.normal(size=GROUPS)[g])
    x = rng.normal(mean + 0.5 * own @ weights, np.sqrt(0.75 if count else 1))
    if variables == "binary_exposure":  # its true mean is the logit of the group's share of ones
        nodes, masses = np.polynomial.hermite_e.hermegauss(30)
        x = 1 * (rng.logistic(2 * mean + own @ weights) > 0)
        mean = logit(expit(2 * mean[:, None] + nodes) @ masses / masses.sum())
    predictor = x + CONTEXTUAL * mean + 0.3 * w @ weights + rng.normal(0, 0.5, GROUPS)[g]
    y = 1 * (rng.logistic(predictor) > 0) if variables == "binary_outcome" else rng.normal(predictor)
    data = pd.DataFrame({"g": g, "x": x, "y": y}).join(pd.DataFrame(w).add_prefix("w").round(2))
    family = "bernoulli" if variables == "binary_outcome" else "gaussian"
    data.attrs["model"] = {"formula": formula(count), "exposure": "x", "group": "g", "family": family}
    data.attrs["truth"] = {"within": 1, "contextual": CONTEXTUAL, "contextual per logit": CONTEXTUAL}
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--output", type=Path, default=Path("build/evidence"), help="a repeated run resumes from here")
    parser.add_argument("--replications", type=int, default=200)
    parser.add_argument("--workers", type=int, default=-1)
    args = parser.parse_args()
    options = {"workers": args.workers, "file": args.output / "covariates.jsonl", "chains": 2, "draws": 750}
    tables = []
    for cell in ({"variables": name, **cell} for name in args.models for cell in MODELS[name]):
        models = {"bare": f"{formula(cell['count'])} + latent(x, gr=g) + (1|g)"}  # the ladder would add the other means
        tables.append(lm.simulate.study(covariates, [cell], [], args.replications, models=models, **options).table())
    print(pd.concat(tables).query("quantity == 'contextual'").round(3).to_string(index=False))


if __name__ == "__main__":
    main()
