"""The observed against the latent mean, by group size and intraclass correlation.

python evidence/when_it_matters.py --output build/evidence
"""

import argparse
from pathlib import Path

import latentmundlak as lm

# A modest study and a modest effect: the setting in which the latent mean's extra variance can outweigh the bias.
CONDITIONS = {"groups": 50, "contextual": 0.5, "group_sd": 0.5, "icc": [0.2, 0.5], "sizes": [2, 5, 20]}
# The siblings' number of groups and their strong effect.
CONDITIONS_LARGE = {"groups": 300, "contextual": 3.0, "group_sd": 0.5, "icc": [0.2, 0.5], "sizes": [2, 5, 20]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/evidence"), help="a repeated run resumes from here")
    parser.add_argument("--replications", type=int, default=50)
    parser.add_argument("--workers", type=int, default=-1)
    args = parser.parse_args()
    for name, conditions in (("small", CONDITIONS), ("large", CONDITIONS_LARGE)):
        study = lm.simulate.study(
            lm.simulate.siblings,
            conditions,
            ["mundlak", "latent"],
            args.replications,
            workers=args.workers,
            file=args.output / "when_it_matters.jsonl",
            chains=2,
            draws=750,
            target_accept=0.95,
        )
        table = study.table().query("quantity == 'contextual'")
        table.to_csv(args.output / f"when_it_matters_{name}.csv", index=False)
        figure = study.plot(x="sizes", measures=["bias", "rmse", "coverage"])
        figure.savefig(args.output / f"when_it_matters_{name}.png", dpi=150)
        print(table.round(3).to_string(index=False), flush=True)


if __name__ == "__main__":
    main()
