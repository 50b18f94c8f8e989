"""Effective draws per second and start-up, beside the same model written by hand in PyMC and sampled by nutpie.

    python benchmarks/against_pymc.py [CASE ...] [--groups 300] [--repeats 5]

Each side runs in a process of its own, after a first process has filled the compilers' caches. The
peer is charged for sampling alone, the library for all of `Model(...).fit()`.
"""

import argparse
import functools
import multiprocessing
import operator
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

from peers import CASES, Case, simulate

SAMPLER = {"chains": 4, "cores": 2}


def by_hand(case: Case, data, seed: int):
    import nutpie
    import pymc as pm

    with pm.Model() as model:
        parameters = {name: pm.Normal(name, 0, sd) for name, sd in case.locations.items()}
        case.by_hand(pm, parameters | {name: pm.Exponential(name, 1) for name in case.scales}, data)
    compiled, started = nutpie.compile_pymc_model(model), time.perf_counter()
    idata = nutpie.sample(compiled, draws=1000, tune=1000, seed=seed, progress_bar=False, save_warmup=False, **SAMPLER)
    return idata, time.perf_counter() - started


def by_formula(case: Case, data, seed: int):
    import latentmundlak as lm

    priors = {name: f"normal(0, {sd})" for name, sd in case.locations.items()} | dict.fromkeys(
        case.scales, "exponential(1)"
    )
    started = time.perf_counter()
    model = lm.Model(functools.reduce(operator.add, map(lm.bf, case.formulas)), data, case.family, priors)
    return model.fit(random_seed=seed, progressbar=False, **SAMPLER), time.perf_counter() - started


def run_side(fit, name: str, groups: int, repeats: int):
    """When the first result came, and each later fit's least ESS per second and largest R-hat."""
    warnings.simplefilter("ignore")
    case = CASES[name]
    fit(case, simulate(groups, 0, **case.design), 1)
    first_result, rates, rhats = time.time(), [], []
    import arviz as az

    for seed in range(1, repeats + 1):
        idata, seconds = fit(case, simulate(groups, seed, **case.design), seed)
        draws = [idata["posterior"][parameter].to_numpy() for parameter in (*case.locations, *case.scales)]
        rates.append(min(float(az.ess(values)) for values in draws) / seconds)
        rhats.append(max(float(az.rhat(values)) for values in draws))
    return first_result, rates, rhats


def measure(fit, name: str, groups: int, repeats: int) -> tuple[float, float, float]:
    for count in (0, repeats):
        started = time.time()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            first_result, rates, rhats = pool.submit(run_side, fit, name, groups, count).result()
    return first_result - started, statistics.median(rates), max(rhats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--groups", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print(
        f"{'':16}{'ESS/s':>20}{'':8}{'start-up (s)':>14}{'':8}{'worst R-hat':>14}\n{'':16}{'by hand':>10}{'here':>10}"
    )
    for name in args.cases or CASES:
        peer, ours = (measure(fit, name, args.groups, args.repeats) for fit in (by_hand, by_formula))
        print(
            f"{name:16}{peer[1]:10.1f}{ours[1]:10.0f}{ours[1] / peer[1]:7.1f}x"
            f"{peer[0]:7.1f}{ours[0]:7.1f}{peer[0] / ours[0]:7.1f}x{peer[2]:7.3f}{ours[2]:7.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
