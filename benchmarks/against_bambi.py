"""Plain Bambi formulas, here and in Bambi with nutpie: seconds from data frame to result, and the least ESS.

    python benchmarks/against_bambi.py

Each is fitted twice, and the second fit is timed, so that Bambi does not pay for a cold compile cache.
"""

import logging
import time
import warnings

import arviz as az
import bambi

import latentmundlak as lm

CASES = [
    ("mathach ~ ses + sector + minority + sex", "hsb82", "gaussian"),
    ("mathach ~ ses + sector + (1 + ses|school)", "hsb82", "gaussian"),
    ("wage ~ union + exper + (1|nr) + (1|year)", "wage_panel", "gaussian"),
    ("union ~ married + exper + (1|nr)", "wage_panel", "bernoulli"),
    ("p(surv, density) ~ pred * size + (1|tank)", "reedfrogs", "binomial"),
    ("surv ~ pred + density", "reedfrogs", "negativebinomial"),
]


def timed(library, formula: str, data, family: str) -> tuple[float, float]:
    for _ in range(2):
        started = time.perf_counter()
        model = library.Model(formula, data, family=family)
        idata = model.fit(inference_method="nutpie", chains=4, cores=2, random_seed=1, progressbar=False)
        seconds = time.perf_counter() - started
    posterior = idata["posterior"].to_dataset()
    scalars = posterior.drop_dims([dim for dim in posterior.dims if str(dim).endswith("__factor_dim")])
    return seconds, min(float(values.min()) for values in az.ess(scalars).values())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(f"{'':45}{'Bambi: s':>10}{'ESS':>7}{'here: s':>10}{'ESS':>7}")
    for formula, name, family in CASES:
        peer, ours = (timed(library, formula, lm.load_data(name), family) for library in (bambi, lm))
        print(f"{formula:45}{peer[0]:10.2f}{peer[1]:7.0f}{ours[0]:10.2f}{ours[1]:7.0f}", flush=True)
