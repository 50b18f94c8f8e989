"""Bias and coverage in dynamic models, with default priors and a fifth of the prompts missed.

python evidence/series_coverage.py panel diary exposure by_person --output build/evidence
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import arviz as az
from resuming import replications

import latentmundlak as lm

X, Y = (f"lag({name}, gr=id, time=t, latent=True)" for name in "XY")
LAGS = {Y: 0.3, X: 0.2, f"X_{X}": 0.4, f"X_{Y}": 0.1}
PAIR = {"inertia": 0.3, "lagged": 0.2, "exposure_inertia": 0.4, "feedback": 0.1}
CROSS_LAGS = lm.bf(f"Y ~ {Y} + {X} + (1|p|id)") + lm.bf(f"X ~ {X} + {Y} + (1|p|id)") + lm.set_rescor(True)
OWN = f"{X} + {Y} + (1|p|id) + (0 + {X} + {Y}|id)"
BY_PERSON = lm.bf(f"Y ~ {OWN}", "sigma ~ (1|id)") + lm.bf(f"X ~ {OWN}", "sigma ~ (1|id)") + lm.set_rescor(True)
# Each design's arguments to simulate.diary, its formula, and the truth by parameter.
DESIGNS = {
    "panel": ({"people": 200, "prompts": 5, **PAIR}, CROSS_LAGS, LAGS),
    "diary": (PAIR, CROSS_LAGS, LAGS),
    "exposure": (
        {"people": 200, "prompts": 5, "within": 0.3, "lagged": 0, "exposure_inertia": 0.4},
        f"Y ~ X + latent(X, gr=id) + {Y} + (1|id)",
        {Y: 0.3, "X": 0.3, "latent(X, gr=id)": 0.5},
    ),
    "by_person": (
        {**PAIR, "slope_sd": 0.12, "log_sd": 0.3},
        BY_PERSON,
        LAGS | {f"{Y}|id_sigma": 0.12, "sigma_1|id_sigma": 0.3},
    ),
}


def replicated(name: str, seed: int, **options: int) -> list[dict]:
    design, formula, truth = DESIGNS[name]
    model = lm.Model(formula, lm.simulate.diary(**design, seed=seed))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        posterior = model.fit(random_seed=seed, progressbar=False, **options)["posterior"]
    rows = []
    for parameter, true in truth.items():
        draws = posterior[parameter].to_numpy()
        low, high = az.hdi(draws.ravel(), prob=0.95)
        found = {"error": draws.mean() - true, "sd": draws.std(), "covers": bool(low <= true <= high)}
        rows.append({"seed": seed, "parameter": parameter, "r_hat": float(az.rhat(draws)), **found})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="+", choices=DESIGNS)
    parser.add_argument("--output", type=Path, default=Path("build/evidence"), help="a repeated run resumes from here")
    parser.add_argument("--replications", type=int, default=200)
    parser.add_argument("--cores", type=int, default=1)
    args = parser.parse_args()
    for name in args.designs:
        rows_of = partial(replicated, name, chains=2, draws=500, tune=300, cores=args.cores)
        table = (
            replications(args.output / f"series_{name}.jsonl", args.replications, rows_of)
            .groupby("parameter", sort=False)
            .agg(
                fits=("seed", "size"),
                bias=("error", "mean"),
                spread=("error", "std"),
                sd=("sd", "mean"),
                coverage=("covers", "mean"),
                r_hat=("r_hat", "max"),
            )
        )
        print(f"\n{name}\n{table.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
