"""Seconds for each public call, and peak memory, by kind of model and shape of data.

    python benchmarks/every_call.py [KIND ...] [--rows 600 60000 600000] [--groups many few] [--predictors 2 50]

Each combination runs in a process of its own, after a small fit. "many" groups have 2.2 rows on average, and "few" are
30 of unequal sizes. A series or a weighted survey has 10 rows to a group in place of 2.2.
"""

import argparse
import itertools
import logging
import multiprocessing
import resource
import tempfile
import time
import warnings
from collections.abc import Callable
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
    "series": (f"y ~ {LAG} + (1|g)", "gaussian"),
    "crossed": ("rated ~ x + latent(x, gr=g) + (1|g) + (1|item)", "gaussian"),
    "ordinal": ("grade ~ x + latent(x, gr=g) + (1|g)", "cumulative"),
    "negative_binomial": ("count ~ x + latent(x, gr=g) + (1|g)", "negativebinomial"),
    "censored": ("capped | cens(is_capped) ~ x + latent(x, gr=g) + (1|g)", "gaussian"),
    "cox": ("time | cens(is_capped) ~ x + latent(x, gr=g) + (1|g)", "cox"),
    "mi_bernoulli": ("b ~ mi(gaps) + (1|g)", "bernoulli"),
    "fractional": ("share ~ x + latent(x, gr=g) + (1|g)", "fractional"),
    "weighted": ("y ~ x + latent(x, gr=g) + (1|g)", "gaussian"),
    "weighted_bernoulli": ("b ~ x + latent(x, gr=g) + (1|g)", "bernoulli"),
    "five_frames": ("y ~ x + latent(x, gr=g) + (1|g)", "gaussian"),
}
SCALES = ("response", "ratio", "standardized")
CALLS = (
    "construct",
    "fit",
    "summary",
    "effects",
    *SCALES,
    "robust",
    "check",
    "report",
    "predict",
    "interpret",
    "loo",
    "save",
    "load",
    "compare",
)
MOST_PREDICTED, MOST_SCORED = 100_000, 30_000_000  # rows to predict; rows times draws to score


def simulate(rows: int, groups: str, predictors: int, size: float = 2.2) -> pd.DataFrame:
    rng = np.random.default_rng(11)
    if groups == "few":
        group = np.sort(rng.choice(30, rows, p=rng.dirichlet(np.full(30, 8))))
    else:
        group = np.repeat(np.arange(rows), 1 + rng.poisson(size - 1, rows))[:rows]
    confound, own, trait = (rng.normal(size=group.max() + 1)[group] for _ in range(3))
    x, item = rng.normal(0.8 * confound), rng.integers(20, size=rows)
    eta = -1 + x + 1.5 * confound + 0.7 * own - 0.5 * trait
    data = pd.DataFrame({"g": group, "x": x, "y": rng.normal(eta), "b": rng.binomial(1, expit(eta)), "w1": trait})
    extra = {f"w{index}": rng.normal(size=rows) for index in range(2, predictors)}
    by_group = data.groupby("g")["x"]
    return data.assign(
        d=rng.binomial(1, expit(x)), gaps=data["x"].mask(rng.random(rows) < 0.2), t=by_group.cumcount(),
        mean=by_group.transform("mean"), se=by_group.transform("size") ** -0.5,
        item=item, rated=data["y"] + rng.normal(0, 0.5, 20)[item], **extra,
        grade=pd.cut(eta + rng.logistic(size=rows), [-np.inf, -2, 0, 2, np.inf], labels=list("abcd")),
        count=rng.poisson(rng.gamma(5, np.exp(eta / 3) / 5)), capped=data["y"].clip(upper=1.5),
        is_capped=(data["y"] > 1.5).astype(int), time=rng.exponential(np.exp(-eta / 3)),
        share=expit(data["y"] / 2), of_row=rng.uniform(1, 3, rows), of_group=rng.uniform(1, 3, rows)[group],
    )  # fmt: skip


def model_of(kind: str, data: pd.DataFrame, predictors: int) -> lm.Model:
    formula, family = KINDS[kind]
    formula += "".join(f" + w{index}" for index in range(1, predictors))
    weights = {"rows": "of_row", "g": "of_group"} if kind.startswith("weighted") else None
    if kind == "five_frames":
        data = [data.assign(y=np.random.default_rng(seed).normal(data["y"], 0.2)) for seed in range(5)]
    return lm.Model(formula, data, family, sampling_weights=weights)


def measure(
    kind: str,
    rows: int,
    groups: str,
    predictors: int,
    calls: list[str],
    options: dict[str, int],
    clock: Callable[[], float],
) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    formula, family = KINDS[kind]
    size = 10 if kind == "series" or "weighted" in kind else 2.2
    small = model_of(kind, simulate(600, groups, predictors, size), predictors)
    small.fit(draws=1, tune=1, chains=1, progressbar=False)
    data = simulate(rows, groups, predictors, size)

    def timed(name, call):
        if name in ("construct", "fit", *calls):
            started, result = clock(), call()
            print(f"{clock() - started:13.2f}", end="", flush=True)
            return result
        print(f"{'':13}", end="")

    model = timed("construct", lambda: model_of(kind, data, predictors))
    idata = timed("fit", lambda: model.fit(random_seed=1, progressbar=False, **options))
    table = timed("summary", lambda: model.summary(idata))
    has_effects = "latent(" in formula
    timed("effects" * has_effects, lambda: model.effects(idata))
    for scale in SCALES:
        is_defined = family != "gaussian" if scale == "ratio" else family not in ("cox", "cumulative")
        is_defined &= (family, scale) != ("fractional", "standardized")
        timed(scale * (has_effects and is_defined), lambda scale=scale: model.effects(idata, scale=scale))
    timed("robust", lambda: (model.effects if has_effects else model.summary)(idata, robust="g"))
    timed("check", lambda: model.check(idata))
    timed("report", lambda: model.report(idata))
    chains, draws = (idata["posterior"].sizes[dim] for dim in ("chain", "draw"))

    def thinned(count: int):
        return idata.sel(draw=slice(None, None, max(1, chains * draws // count)))

    timed("predict", lambda: model.predict(thinned(1000), data=data[:MOST_PREDICTED], inplace=False))
    timed("interpret", lambda: lm.interpret.predictions(model, idata, "w1"))
    timed(
        "loo" * (family != "fractional" and "weighted" not in kind),
        lambda: model.loo(thinned(np.clip(MOST_SCORED // rows, 100, 1000)), by="g"),
    )
    with tempfile.TemporaryDirectory() as folder:
        timed("save", lambda: model.save(Path(folder) / "fit", idata))
        timed("load" * ("save" in calls), lambda: lm.load(Path(folder) / "fit"))
    timed("compare", lambda: lm.compare({"one": (model, idata), "two": (model, idata)}, exposure="w1").table())
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:6.1f}", end="")
    print("" if table is None else f"{table['ess_bulk'].min():7.0f}{table['r_hat'].max():7.3f}", end="")
    print(f"  {idata['posterior'].attrs.get('why_nuts', '')}", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", choices=KINDS)
    parser.add_argument("--rows", nargs="+", type=int, default=[600, 60_000, 600_000])
    parser.add_argument("--groups", nargs="+", choices=["many", "few"], default=["many", "few"])
    parser.add_argument("--predictors", nargs="+", type=int, default=[2, 50])
    parser.add_argument("--calls", nargs="*", choices=CALLS, default=CALLS)
    parser.add_argument("--limit", type=float, help="seconds after which a combination is stopped")
    parser.add_argument("--cpu", action="store_true", help="count CPU seconds, which other work disturbs less")
    for option in ("draws", "tune", "chains"):
        parser.add_argument(f"--{option}", type=int, help="passed to fit()")
    args = parser.parse_args()
    options = {name: getattr(args, name) for name in ("draws", "tune", "chains") if getattr(args, name)}
    print(f"{'':35}{''.join(f'{call:>13}' for call in CALLS)}{'GB':>6}{'ESS':>7}{'R-hat':>7}  Why NUTS")
    for case in itertools.product(args.kinds or KINDS, args.rows, args.groups, args.predictors):
        print("{:19}{:>8,}{:>5}{:>3}".format(*case), end="", flush=True)
        process = multiprocessing.get_context("fork").Process(
            target=measure, args=(*case, args.calls, options, time.process_time if args.cpu else time.perf_counter)
        )
        process.start()
        process.join(args.limit)
        print("  stopped" * process.is_alive())
        process.kill()


if __name__ == "__main__":
    main()
