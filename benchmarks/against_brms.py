"""The me() and mi() sibling models here and in brms: seconds from launch until the least ESS reaches 400.

    python benchmarks/against_brms.py PREFIX

PREFIX is a conda-forge environment with r-brms, r-cmdstanr and cmdstan. Both sides start with empty
compile caches and run four chains of 1,000 draws on two cores. If a side falls short of 400, its
sampling time is scaled up to the draws that it would need.
"""

import os
import subprocess
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

DATA = files("latentmundlak") / "data" / "siblings_gaussian.csv"
FORMULAS = {
    "me": ["Y ~ X + Z + me(Xbar, Xse, gr=id) + (1|id)", "Xbar ~ 1"],
    "mi": ["Y ~ X + Z + mi(X2) + (1|id)", "X2 | mi(Xse) ~ (1|id)"],
}
HERE = """
import sys, latentmundlak as lm
model = lm.Model(lm.bf(sys.argv[1]) + lm.bf(sys.argv[2]), lm.load_data("siblings_gaussian"))
print(model.summary(model.fit(cores=2, random_seed=1, progressbar=False))["ess_bulk"].min(), 0)
"""


def seconds_to_400(command: list[str], **variables: str) -> tuple[float, float]:
    started = time.perf_counter()
    output = subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.PIPE, text=True).stdout
    ess, sampling = map(float, output.splitlines()[-1].split())
    return time.perf_counter() - started + sampling * max(0, 400 / ess - 1), ess


if __name__ == "__main__":
    script = Path(__file__).with_name("siblings.R")
    for name, formulas in FORMULAS.items():
        peer = seconds_to_400(["micromamba", "run", "--prefix", sys.argv[1], "Rscript", str(script), name, str(DATA)])
        with tempfile.TemporaryDirectory() as cache:
            empty = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
            cold, warm = (seconds_to_400([sys.executable, "-c", HERE, *formulas], **empty) for _ in range(2))
        print(
            f"{name}: brms {peer[0]:.1f} s (ESS {peer[1]:.0f}); here {cold[0]:.1f} s cold, {peer[0] / cold[0]:.1f}x, "
            f"and {warm[0]:.1f} s warm, {peer[0] / warm[0]:.1f}x (ESS {cold[1]:.0f})",
            flush=True,
        )
