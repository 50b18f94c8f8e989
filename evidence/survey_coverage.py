"""Bias and coverage under informative sampling of schools and of pupils, with the weights and without them.

python evidence/survey_coverage.py [schools slope ...]
"""

import argparse
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from resuming import replications
from scipy.special import expit

import latentmundlak as lm

FORMULA = "y ~ x + latent(x, gr=school) + minority + private + (1|school)"
TRUTH = {"within[x]": 0.5, "contextual[x]": 0.8, "between[x]": 1.3, "minority": -0.4, "private": 0.3}
TRUTH |= {"Intercept": 0.0, "`1|school_sigma`": 0.5}


@dataclass(frozen=True)
class Survey:
    schools: int  # about so many are sampled
    pupils: int  # of each
    family: str = "gaussian"
    on_slope: float = 0.0  # how much less often pupils are sampled whose two residuals agree


SURVEYS = {
    "schools": Survey(150, 25),
    "few_schools": Survey(40, 25),
    "few_pupils": Survey(150, 8),
    "slope": Survey(150, 25, on_slope=1.0),
    "slope_few_pupils": Survey(150, 8, on_slope=1.0),
    "slope_four_pupils": Survey(500, 4, on_slope=1.0),
    "binary": Survey(150, 25, "bernoulli"),
}


def simulated(survey: Survey, rng: np.random.Generator) -> pd.DataFrame:
    """A school's chance depends on its effect and its true mean, and a pupil's on both residuals and on minority."""
    count, size = round(survey.schools / 0.6), round(survey.pupils / 0.6)
    school = np.repeat(np.arange(count), size)
    share, effect, private = rng.beta(1.5, 3.5, count), rng.normal(0, 0.5, count), rng.binomial(1, 0.3, count)
    mean = rng.normal(0.4 * private - 0.8 * (share - 0.3) - 0.12, 0.5)
    minority, noise = rng.binomial(1, share[school]), rng.normal(size=len(school))
    x = mean[school] - 0.5 * (minority - share[school]) + noise
    residual = rng.normal(size=len(x)) if survey.family == "gaussian" else rng.logistic(size=len(x))
    y = 0.5 * x - 0.4 * minority + (0.8 * mean + 0.3 * private + effect)[school] + residual
    of_school = 0.2 + 0.8 * expit(effect - 8 * effect * mean)
    score = residual / residual.std()
    of_pupil = 0.2 + 0.8 * expit(1.5 * (minority - 0.3) + 0.5 * (noise + score) - survey.on_slope * noise * score)
    columns = {"school": school, "x": x, "minority": minority, "private": private[school]}
    data = pd.DataFrame(columns).assign(y=y if survey.family == "gaussian" else 1 * (y > 0))
    data = data.assign(w=1 / of_pupil, W=1 / of_school[school])
    return data[(rng.random(count) < of_school)[school] & (rng.random(len(x)) < of_pupil)]


def replication(survey: Survey, seed: int) -> list[dict]:
    data, rows = simulated(survey, np.random.default_rng(seed)), []
    for name, weights in {"weighted": {"rows": "w", "school": "W"}, "unweighted": None}.items():
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = lm.Model(FORMULA, data, family=survey.family, sampling_weights=weights)
            idata = model.fit(chains=2, cores=1, random_seed=seed, progressbar=False)
        table = model.hypothesis(idata, {quantity: f"{quantity} = 0" for quantity in TRUTH})
        for quantity, row in table.iterrows():
            covers = bool(row["hdi95_lb"] <= TRUTH[quantity] <= row["hdi95_ub"])
            numbers = {"error": row["mean"] - TRUTH[quantity], "sd": row["sd"], "covers": covers}
            rows.append({"seed": seed, "fit": name, "quantity": quantity, "warned": bool(caught), **numbers})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("surveys", nargs="*", choices=SURVEYS)
    parser.add_argument("--output", type=Path, default=Path("build/evidence"), help="a repeated run resumes from here")
    parser.add_argument("--replications", type=int, default=200)
    args = parser.parse_args()
    for name in args.surveys or SURVEYS:
        file, rows_of = args.output / f"survey_{name}.jsonl", partial(replication, SURVEYS[name])
        rows = replications(file, args.replications, rows_of).groupby(["fit", "quantity"], sort=False)
        columns = {"bias": ("error", "mean"), "scatter": ("error", "std"), "sd": ("sd", "mean")}
        table = rows.agg(**columns, coverage=("covers", "mean"), warned=("warned", "mean"))
        print(f"\n{name}, {args.replications} data sets\n{table.round(3).to_string()}", flush=True)


if __name__ == "__main__":
    main()
