"""Independence Metropolis on the integrated density, against a long run of NUTS on the joint one.

python evidence/agreement.py [KIND ...] [--groups 3000] [--draws 2500]

For each kind it prints the largest difference of a mean and of an sd, in Monte Carlo standard errors, over all the
parameters and the first five groups' intercepts.
"""

import argparse
import logging
import sys
from pathlib import Path

import numpy as np
from arviz_stats.base import array_stats

import latentmundlak as lm

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from registers import KINDS, model_of, simulate


def moments(model: lm.Model, **options) -> tuple[np.ndarray, dict]:
    """The means and sds, and their standard errors."""
    idata = model.fit(random_seed=1, progressbar=False, compute_convergence_checks=False, **options)
    arrays = [own for own in idata["posterior"].data_vars.values() if not any("factor" in dim for dim in own.dims)]
    arrays.append(model.draws(idata, "1|g", groups=range(5)))
    draws = np.concatenate([own.to_numpy().reshape(*own.shape[:2], -1) for own in arrays], axis=2).transpose(2, 0, 1)
    errors = [array_stats.mcse(draws, method=method) for method in ("mean", "sd")]
    return np.array([[draws.mean(axis=(1, 2)), draws.std(axis=(1, 2))], errors]), idata["posterior"].attrs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", choices=KINDS)
    parser.add_argument("--groups", type=int, default=3000)
    parser.add_argument("--draws", type=int, default=2500, help="of each of NUTS's four chains")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    for kind in args.kinds or KINDS:
        model = model_of(kind, simulate(kind, int(args.groups * KINDS[kind].size), seed=1))
        (found, attrs), (expected, _) = moments(model), moments(model, draws=args.draws, tune=300)
        scores = (found[0] - expected[0]) / np.hypot(found[1], expected[1])
        print(
            f"{kind:15} {attrs['sampler']}: {scores.shape[1]} quantities; "
            f"means at most {np.abs(scores[0]).max():.1f} standard errors apart, sds {np.abs(scores[1]).max():.1f}; "
            f"root mean square {np.sqrt(np.mean(scores**2)):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
