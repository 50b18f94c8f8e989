"""The wait for formulas that a machine has never fitted, here and in Bambi.

    python benchmarks/first_fits.py

Each side runs in a process of its own, with empty compile caches. Bambi gets observed means in place of latent ones.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd
from scipy.special import expit

# The first is timed from the launch of Python.
FORMULAS = [
    ("y ~ x + latent(x, gr=g) + (1|g)", "gaussian"),
    ("y ~ x + z + latent(x, gr=g) + (1|g)", "gaussian"),
    ("y ~ x + z + w + f + latent(x, gr=g) + (1|g)", "gaussian"),
    ("y ~ x + w + latent(x, gr=g) + latent(w, gr=g) + (1|g)", "gaussian"),
    ("y ~ x + z * latent(x, gr=g) + (1 + w|g)", "gaussian"),
    ("y ~ x * latent(x, gr=g) + z + (1|g) + (1|wave)", "gaussian"),
    ("y ~ d + z + latent(d, gr=g) + (1|g)", "gaussian"),
    ("event ~ x + z + latent(x, gr=g) + (1|g)", "bernoulli"),
    ("event ~ d + w + latent(d, gr=g) + (1|g)", "bernoulli"),
    ("count ~ x + f + latent(x, gr=g) + (1|g)", "poisson"),
    ("count ~ x + z + latent(x, gr=g) + (1|g)", "negativebinomial"),
]


def panel() -> pd.DataFrame:
    rng, (g, wave) = np.random.default_rng(0), np.divmod(np.arange(1200), 6)
    u, v, z, own = rng.normal(0, 0.8, (4, 200))[:, g]
    data = pd.DataFrame({"x": rng.normal(u), "w": rng.normal(v), "d": rng.binomial(1, expit(2 * u))})
    eta = (
        0.4 * data["x"]
        + 0.6 * u
        - 0.3 * z
        + own
        + rng.normal(0.2, 0.3, 200)[g] * data["w"]
        + rng.normal(0, 0.3, 6)[wave]
    )
    return data.join(data.groupby(g).transform("mean").add_suffix("_mean")).assign(
        g=g, wave=wave, z=z, f=rng.choice(list("abc"), 1200), y=rng.normal(eta), event=rng.binomial(1, expit(eta)),
        count=rng.poisson(rng.gamma(5, np.exp(eta / 2) / 5)),
    )  # fmt: skip


def fit_all(side: str) -> None:
    library, data, ends = importlib.import_module(side), panel(), []
    for formula, family in FORMULAS:
        text = re.sub(r"latent\((\w+), gr=g\)", r"\1_mean", formula) if side == "bambi" else formula
        model = library.Model(text, data, family=family)
        model.fit(inference_method="nutpie", chains=4, cores=2, random_seed=1, progressbar=False)
        ends.append(time.time())
    print(json.dumps(ends))


def waits(side: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        launched, command = time.time(), [sys.executable, __file__, f"--side={side}"]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout
    return np.diff(json.loads(output.splitlines()[-1]), prepend=launched)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    if side := parser.parse_args().side:
        return fit_all(side)
    peer, own = waits("bambi"), waits("latentmundlak")
    worst = 1 + np.argmin(peer[1:] / own[1:])
    for name, part in {"first fit ever": [0], "ten formulas": slice(1, None), "least ratio": [worst]}.items():
        theirs, ours = peer[part].sum(), own[part].sum()
        print(f"| {name} | {theirs:.1f} s | {ours:.1f} s | {theirs / ours:.1f}x |")


if __name__ == "__main__":
    main()
