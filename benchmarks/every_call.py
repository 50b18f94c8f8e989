"""Seconds for each public call, and peak memory, by kind of model and shape of data.

    python benchmarks/every_call.py KIND [--rows 60000] [--group-size 2.2] [--predictors 2] [--calls fit effects]

The model is compiled on a small part of the data first, so the times are those of a warm cache.
"""

import argparse
import logging
import resource
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import latentmundlak as lm

LAG = "lag(within(y, gr=g, latent=True), gr=g, time=t)"
KINDS = {
    "gaussian": ("y ~ x + latent(x, gr=g) + (1|g)", "gaussian"),
    "bernoulli": ("b ~ x + latent(x, gr=g) + (1|g)", "bernoulli"),
    "binary_exposure": ("y ~ d + latent(d, gr=g) + (1|g)", "gaussian"),
    "mi": ("y ~ mi(gaps) + (1|g)", "gaussian"),
    "me": ("y ~ x + me(mean, se, gr=g) + (1|g)", "gaussian"),
    "slopes": ("y ~ x + (1 + x|p|g)", "gaussian"),
    "lag": (f"y ~ {LAG} + (1|g)", "gaussian"),
}


def simulate(rows: int, group_size: float, predictors: int) -> pd.DataFrame:
    rng = np.random.default_rng(7)
    sizes = rng.integers(1, 2 * group_size, rows) if group_size > 10 else 1 + rng.poisson(group_size - 1, rows)
    group = np.repeat(np.arange(rows), sizes * (np.cumsum(sizes) - sizes < rows))[:rows]
    confound, own, trait = (rng.normal(size=group.max() + 1)[group] for _ in range(3))
    x = rng.normal(0.8 * confound)
    eta = -1 + x + 1.5 * confound + 0.7 * own - 0.5 * trait
    data = pd.DataFrame({"g": group, "x": x, "y": rng.normal(eta), "b": rng.binomial(1, expit(eta)), "w1": trait})
    extra = {f"w{index}": rng.normal(size=rows) for index in range(2, predictors)}
    by_group = data.groupby("g")["x"]
    return data.assign(
        d=rng.binomial(1, expit(x)), gaps=data["x"].mask(rng.random(rows) < 0.2), t=by_group.cumcount(),
        mean=by_group.transform("mean"), se=by_group.transform("size") ** -0.5, **extra,
    )  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--group-size", type=float, default=2.2)
    parser.add_argument("--predictors", type=int, default=2)
    parser.add_argument("--calls", nargs="*")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    formula, family = KINDS[args.kind]
    formula += "".join(f" + w{index}" for index in range(1, args.predictors))
    data = simulate(args.rows, args.group_size, args.predictors)
    lm.Model(formula, data[: max(5000, int(400 * args.group_size))], family).fit(draws=10, tune=10, progressbar=False)
    times = {}

    def timed(name, call):
        if name in ("construct", "fit") or not args.calls or name in args.calls:
            started, result = time.perf_counter(), call()
            times[name] = time.perf_counter() - started
            return result

    model = timed("construct", lambda: lm.Model(formula, data, family))
    idata = timed("fit", lambda: model.fit(random_seed=1, progressbar=False))
    table = timed("summary", lambda: model.summary(idata))
    if "latent(" in formula:
        timed("effects", lambda: model.effects(idata))
    # Per-row results take rows times draws, so they use 1,000 draws and at most 100,000 rows.
    thinned = idata.sel(draw=slice(None, None, 4))
    timed("predict", lambda: model.predict(thinned, data=data[:100_000], inplace=False))
    timed("interpret", lambda: lm.interpret.predictions(model, idata, "w1"))
    timed("loo", lambda: model.loo(thinned, by="g"))
    with tempfile.TemporaryDirectory() as folder:
        timed("save", lambda: model.save(Path(folder) / "fit", idata))
        timed("load", lambda: lm.load(Path(folder) / "fit"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{args.kind}, {len(data):,} rows, {data['g'].nunique():,} groups, {args.predictors} predictors:", end=" ")
    print(
        ", ".join(f"{name} {seconds:.2f}" for name, seconds in times.items()), f"; peak {peak:.2f} GB", sep="", end=""
    )
    print("" if table is None else f"; least ESS {table['ess_bulk'].min():.0f}, R-hat {table['r_hat'].max():.3f}")


if __name__ == "__main__":
    main()
