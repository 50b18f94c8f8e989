"""A diary study with lagged effects and sds by person, beside the same model written by hand in PyMC.

    python benchmarks/diary.py [--people 100] [--prompts 50] [--draws 1000] [--seeds 1]

A fifth of the prompts are missed. Both sides run four chains of nutpie on two cores, with the same priors. The peer is
charged for sampling alone, the library for all of `Model(...).fit()`. The ESS is the least of any parameter's.
"""

import argparse
import time
import warnings

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt

import latentmundlak as lm

SAMPLER = {"chains": 4, "cores": 2}
LAGS = X, Y = tuple(f"lag({name}, gr=id, time=t, latent=True)" for name in "XY")
PREFIXES = ("X_", "")
LOCATIONS = [f"{prefix}{name}" for prefix in PREFIXES for name in ("Intercept", "sigma_Intercept", X, Y)]
SCALES = [f"{prefix}{name}|id_sigma" for prefix in PREFIXES for name in ("1", "sigma_1", X, Y)]
CORRELATIONS = ["cor(1|id, X_1|id)", "cor(Y, X)"]
NAMES = [*LOCATIONS, *SCALES, *CORRELATIONS, "X_start_sd", "start_sd", "start_on_X"]
PLAIN = {name: f"parameter_{place}" for place, name in enumerate(NAMES)}  # nutpie misreads names with commas


def by_formula(data, draws: int, seed: int):
    priors = dict.fromkeys(LOCATIONS, "normal(0, 1)") | dict.fromkeys(SCALES, "exponential(1)")
    terms, started = f"{X} + {Y} + (1|p|id) + (0 + {X} + {Y}|id)", time.perf_counter()
    formulas = lm.bf(f"Y ~ {terms}", "sigma ~ (1|id)") + lm.bf(f"X ~ {terms}", "sigma ~ (1|id)") + lm.set_rescor(True)
    idata = lm.Model(formulas, data, priors=priors).fit(draws, random_seed=seed, progressbar=False, **SAMPLER)
    return idata, time.perf_counter() - started


def _pair_density(x, y, sd_x, slope, sd_y):
    """`y` has this slope on `x`, and this sd given it."""
    return (pm.logp(pm.Normal.dist(0, sd_x), x) + pm.logp(pm.Normal.dist(slope * x, sd_y), y)).sum()


def _stationary(a, b, c, d, xx, xy, yy):
    """Of the transition [[a, b], [c, d]], over 64 steps."""
    for _ in range(6):
        xx, xy, yy = (
            xx + a * a * xx + 2 * a * b * xy + b * b * yy,
            xy + a * c * xx + (a * d + b * c) * xy + b * d * yy,
            yy + c * c * xx + 2 * c * d * xy + d * d * yy,
        )
        a, b, c, d = a**2 + b * c, b * (a + d), c * (a + d), d**2 + b * c
        bound = pt.maximum(abs(a + d) / 2, 1)
        a, b, c, d = a / bound, b / bound, c / bound, d / bound
    return xx, xy, yy


def by_hand(data, draws: int, seed: int):
    """Missed values are parameters. Means and sds, which the data tell well, are centred, and the slopes are not."""
    wide = [data.pivot(index="t", columns="id", values=name).to_numpy() for name in "XY"]
    people, gaps = wide[0].shape[1], np.nonzero(np.isnan(wide[0]))
    with pm.Model() as model:
        p = {name: pm.Normal(PLAIN[name]) for name in LOCATIONS} | {
            name: pm.Exponential(PLAIN[name], 1) for name in SCALES
        }
        between, within = (pm.Uniform(PLAIN[name], -1, 1) for name in CORRELATIONS)
        mean_x = pm.Normal("mean_x", p["X_Intercept"], p["X_1|id_sigma"], shape=people)
        shift = between * p["1|id_sigma"] * (mean_x - p["X_Intercept"]) / p["X_1|id_sigma"]
        mean_y = pm.Normal("mean_y", p["Intercept"] + shift, p["1|id_sigma"] * pt.sqrt(1 - between**2), shape=people)
        sd_x, sd_y = (
            pt.exp(pm.Normal(f"{own}log_sd", p[f"{own}sigma_Intercept"], p[f"{own}sigma_1|id_sigma"], shape=people))
            for own in PREFIXES
        )
        a, b, c, d = (
            p[f"{own}{lag}"] + p[f"{own}{lag}|id_sigma"] * pm.Normal(PLAIN[own + lag] + "_offset", shape=people)
            for own in PREFIXES
            for lag in LAGS
        )
        x, y = (
            pt.constant(np.nan_to_num(values))[gaps].set(pm.Flat(name, shape=len(gaps[0]))) - mean
            for name, values, mean in zip("xy", wide, (mean_x, mean_y), strict=True)
        )
        steps = x[1:] - a * x[:-1] - b * y[:-1], y[1:] - c * x[:-1] - d * y[:-1]
        pm.Potential("later", _pair_density(*steps, sd_x, within * sd_y / sd_x, sd_y * pt.sqrt(1 - within**2)))
        xx, xy, yy = _stationary(a, b, c, d, sd_x**2, within * sd_x * sd_y, sd_y**2)
        first_x, left = pm.LogNormal(PLAIN["X_start_sd"], 0, 0.5) * pt.sqrt(xx), pt.sqrt(yy - xy**2 / xx)
        slope = xy / xx + pm.Normal(PLAIN["start_on_X"], 0, 0.5) * left / first_x
        pm.Potential("first", _pair_density(x[0], y[0], first_x, slope, pm.LogNormal(PLAIN["start_sd"], 0, 0.5) * left))
    compiled, started = nutpie.compile_pymc_model(model, var_names=[*PLAIN.values()]), time.perf_counter()
    idata = nutpie.sample(compiled, draws=draws, seed=seed, progress_bar=False, save_warmup=False, **SAMPLER)
    return idata, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--people", type=int, default=100)
    parser.add_argument("--prompts", type=int, default=50)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for seed in args.seeds:
        data = lm.simulate.diary(args.people, args.prompts, feedback=0.1, slope_sd=0.12, log_sd=0.3, seed=seed)
        rates, found = [], []
        for fit in (by_formula, by_hand):
            started = time.process_time()
            idata, seconds = fit(data, args.draws, seed)
            draws = [idata["posterior"][PLAIN[name] if fit is by_hand else name].to_numpy() for name in NAMES]
            ess, r_hat = min(float(az.ess(own)) for own in draws), max(float(az.rhat(own)) for own in draws)
            rates.append(ess / seconds)
            found.append(np.array([(own.mean(), own.std()) for own in draws]))
            stats = idata["sample_stats"]
            print(
                f"{fit.__name__:12}{seconds:6.1f} s  ESS {ess:5.0f}  ESS/s {rates[-1]:6.1f}  R-hat {r_hat:.3f}  "
                f"{int(stats['diverging'].sum())} divergences  {float(stats['n_steps'].mean()):.0f} steps a draw  "
                f"({time.process_time() - started:.0f} s of processor time in all)",
                flush=True,
            )
        gap = np.abs(found[0][:, 0] - found[1][:, 0]) / found[1][:, 1]
        print(f"{rates[0] / rates[1]:.1f}x the ESS/s. The posterior means differ by at most {gap.max():.2f} sds.")


if __name__ == "__main__":
    main()
