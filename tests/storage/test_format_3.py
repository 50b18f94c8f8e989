"""Files of format 3, as its first release wrote them, keep their draws and their meaning.

Run as a script under that release, this file makes its own fixtures. Several of the models are refused, or resolved
otherwise, when they are constructed today.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import latentmundlak as lm

FIXTURES = Path(__file__).parents[1] / "fixtures"
MEAN, WEIGHTS = "latent(x, gr=g) + (1|g)", {"sampling_weights": {"rows": "rw", "g": "gw"}}
SPELLS = "stop | cens(lost) + trunc(lb=start) ~ x + w"
MODELS = {
    "weights": (f"y ~ mi(gaps) + w + {MEAN.replace('x', 'gaps')}", WEIGHTS),
    "spells": (f"{SPELLS} + between(w, gr=g) + {MEAN}", {"family": "cox"}),
    "frames": ("stop | cens(lost) ~ x + (1|g)", {"family": "cox"}),
    "lag": ("y ~ lag(y, gr=g, time=t) + x + between(gr=g) + (1|g)", {"dropna": True}),
    "repeats": (f"level ~ twice + w + {MEAN.replace('x', 'twice')}", {"family": "cumulative"}),
    "series": (f"y ~ lag(y, gr=g, time=t, latent=True) + x + w + t + {MEAN}", {"sampling_weights": {"g": "gw"}}),
    "shares": ("share ~ x + between(x, gr=g)", {"family": "fractional", **WEIGHTS}),
}


def simulated():
    rng, g, t = np.random.default_rng(0), np.repeat(np.arange(30), 4), np.tile(np.arange(4), 30)
    (mean, other, effect), (own, noise, error) = rng.normal(size=(3, 30))[:, g], rng.normal(size=(3, 120))
    data = pd.DataFrame({"g": g, "t": t, "w": other + noise, "x": mean + own + 0.5 * (other + noise)})
    length, y = rng.exponential(size=(30, 4)), data.x + mean + effect + error
    return data.assign(
        y=y, share=1 / (1 + np.exp(-y / 3)), level=pd.qcut(y, 3, labels=list("abc")), gaps=data.x.mask(g % 7 == t),
        twice=np.repeat(data.x[::2].to_numpy(), 2), rw=rng.uniform(1, 3, 120), gw=rng.uniform(1, 3, 30)[g],
        start=np.c_[np.zeros(30), length.cumsum(axis=1)[:, :-1]].ravel(), stop=length.cumsum(axis=1).ravel(),
        lost=rng.binomial(1, 0.5, 120),
    )  # fmt: skip


def recorded(model, idata):
    """What is arithmetic on the stored draws."""
    effects = model.effects(idata)["mean"] if "gr=g" in str(model.formula) else pd.Series()
    predicted = model.predict(idata, inplace=False)["posterior"]
    return {
        "summary": model.summary(idata)["mean"].to_dict(),
        "effects": effects[effects.index.isin(["within", "contextual"])].tolist(),
        "predictions": predicted["mu" if "mu" in predicted else "p"]
        .mean(["chain", "draw"])
        .values.ravel()[:8]
        .tolist(),
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_released_file_gives_what_it_gave(name):
    expected = json.loads((FIXTURES / "format-3.json").read_text())[name]
    found = recorded(*lm.load(FIXTURES / f"format-3-{name}.lmfit"))
    for part, values in expected.items():
        assert found[part] == pytest.approx(values, rel=1e-8), part


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    results, data = {}, simulated()
    for name, (formula, options) in MODELS.items():
        model = lm.Model(formula, [data, data.assign(stop=data.stop**1.1)] if name == "frames" else data, **options)
        idata = model.fit(60, chains=2, random_seed=1, progressbar=False).isel(draw=slice(3))
        model.save(FIXTURES / f"format-3-{name}.lmfit", idata)
        results[name] = recorded(model, idata)
    (FIXTURES / "format-3.json").write_text(json.dumps(results, indent=1) + "\n")
