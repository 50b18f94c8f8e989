"""Bias and coverage of the contextual effect in the three sibling designs, with default priors.

python evidence/sibling_coverage.py gaussian bernoulli binary_exposure --output build/evidence
"""

import argparse
from pathlib import Path

import latentmundlak as lm

# Each design's condition and number of data sets.
DESIGNS = {
    "gaussian": ({}, 500),
    "bernoulli": ({"family": "bernoulli"}, 200),
    "binary_exposure": ({"exposure_family": "bernoulli"}, 200),
    "binary_exposure_with_sd": ({"exposure_family": "bernoulli", "group_sd": 1.0}, 200),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="+", choices=DESIGNS)
    parser.add_argument("--output", type=Path, default=Path("build/evidence"), help="a repeated run resumes from here")
    parser.add_argument("--estimators", nargs="+", default=["mundlak", "latent"])
    parser.add_argument("--replications", type=int)
    parser.add_argument("--workers", type=int, default=-1)
    parser.add_argument("--chains", type=int, default=2)
    parser.add_argument("--draws", type=int, default=750)
    args = parser.parse_args()
    for name in args.designs:
        condition, replications = DESIGNS[name]
        study = lm.simulate.study(
            lm.simulate.siblings,
            condition,
            args.estimators,
            args.replications or replications,
            workers=args.workers,
            file=args.output / f"coverage_{name}.jsonl",
            chains=args.chains,
            draws=args.draws,
        )
        table = study.table()
        table.to_csv(args.output / f"coverage_{name}.csv", index=False)
        print(f"\n{name}\n{table.round(3).to_string(index=False)}", flush=True)


if __name__ == "__main__":
    main()
