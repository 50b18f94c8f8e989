"""Simulated data with known truth. Each scenario gives a formula, data, and the true effects or parameters."""

import numpy as np
import pandas as pd
from scipy.special import expit

import latentmundlak as lm

LAG = "lag(within(y, gr=g, latent=True), gr=g, time=t)"


def _groups(count, size):
    return np.repeat(np.arange(count), size)


def _correlated(rng, count, correlation):
    return rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], count).T


def two_means(rng):
    g = _groups(300, 4)
    (u, v), (e, f) = 0.8 * _correlated(rng, 300, 0.5)[:, g], _correlated(rng, len(g), 0.3)
    y = (u + e) - 0.5 * (v + f) + 1.5 * u + v + rng.normal(0, 0.7, 300)[g] + rng.normal(size=len(g))
    truth = {("within", "x"): 1, ("contextual", "x"): 1.5, ("within", "w"): -0.5, ("contextual", "w"): 1}
    truth |= {"cor(x_1|g, w_1|g)": 0.5, "cor(x, w)": 0.3}
    return (
        "y ~ x + w + latent(x, gr=g) + latent(w, gr=g) + (1|g)",
        pd.DataFrame({"g": g, "x": u + e, "w": v + f, "y": y}),
        truth,
    )


def _exposure(rng, draw, options=""):
    g = _groups(200, 6)
    u = rng.normal(0, 0.9, 200)[g]
    x, shown = draw(u)
    y = 0.5 * x + 1.5 * u + rng.normal(0, 0.7, 200)[g] + rng.normal(size=len(g))
    data = pd.DataFrame({"g": g, "x": shown, "n": 5, "y": y})
    return f"y ~ x + latent(x, gr=g{options}) + (1|g)", data, {("within", "x"): 0.5, ("contextual", "x"): 1.5}


def count_exposure(rng):
    return _exposure(rng, lambda u: [rng.poisson(np.exp(0.3 + u))] * 2, ", family='poisson'")


def binomial_exposure(rng):
    return _exposure(rng, lambda u: [rng.binomial(5, expit(u - 0.3))] * 2, ", trials=n")


def ordinal_exposure(rng):
    def draw(u):
        codes = np.digitize(rng.logistic(u), [-1, 0.8])
        return codes, pd.Categorical.from_codes(codes, ["low", "mid", "high"], ordered=True)

    formula, data, _ = _exposure(rng, draw)
    return formula, data, {("contextual", "x"): 1.5, ("within", "x[mid]"): 0.5, "x[high]": 1}


def nested(rng):
    cls = _groups(300, 4)
    school = cls // 5
    outer, inner = rng.normal(0, 0.8, 60)[school], rng.normal(0, 0.7, 300)[cls]
    x = rng.normal(outer + inner)
    y = x + 1.5 * (outer + inner) - outer + rng.normal(0, 0.5, 60)[school] + rng.normal(0, 0.5, 300)[cls]
    data = pd.DataFrame({"school": school, "cls": cls % 5, "x": x, "y": rng.normal(y)})
    truth = {("contextual", "x", "school:cls"): 1.5, ("contextual", "x", "school"): -1, ("within", "x"): 1}
    truth |= {("between", "x", "school:cls"): 2.5, ("between", "x", "school"): 1.5}
    return "y ~ x + latent(x, gr=school) + latent(x, gr=school:cls) + (1|school/cls)", data, truth


def crossed(rng):
    g, wave = _groups(60, 20), np.tile(np.arange(20), 60)
    person, period = rng.normal(0, 0.8, 60)[g], rng.normal(0, 0.6, 20)[wave]
    x = rng.normal(person + period)
    y = x + 1.5 * person - period + rng.normal(0, 0.5, 60)[g] + rng.normal(0, 0.3, 20)[wave]
    truth = {("within", "x"): 1, ("contextual", "x", "g"): 1.5, ("contextual", "x", "wave"): -1}
    data = pd.DataFrame({"g": g, "wave": wave, "x": x, "y": rng.normal(y)})
    return "y ~ x + latent(x, gr=g) + latent(x, gr=wave) + (1|g) + (1|wave)", data, truth


def _series(rng, slope):
    deviations = [rng.normal(size=200) / np.sqrt(1 - slope**2)]
    for _ in range(9):
        deviations.append(rng.normal(slope * deviations[-1]))
    y = rng.normal(2, 1, 200)[:, None] + np.transpose(deviations)
    return pd.DataFrame({"g": _groups(200, 10), "t": np.tile(np.arange(10), 200), "y": y.ravel()})


def autoregression(rng):
    return f"y ~ {LAG} + (1|g)", _series(rng, 0.4), {LAG: 0.4, "sigma": 1, "1|g_sigma": 1}


def random_autoregression(rng):
    data = _series(rng, np.clip(rng.normal(0.4, 0.15, 200), -0.95, 0.95))
    return f"y ~ {LAG} + (1 + {LAG}|g)", data, {LAG: 0.4, f"{LAG}|g_sigma": 0.15}


def cross_lags(rng):
    """With whole prompts and single answers missing."""
    data = lm.simulate.diary(120, 6, feedback=0.1, seed=rng).rename(columns={"id": "g", "X": "x", "Y": "y"})
    x, y = (f"lag({name}, gr=g, time=t, latent=True)" for name in "xy")
    formulas = lm.bf(f"y ~ {x} + {y} + (1|p|g)") + lm.bf(f"x | mi() ~ {x} + {y} + (1|p|g)") + lm.set_rescor(True)
    return formulas, data.assign(x=data["x"].mask(rng.random(len(data)) < 0.1)), {x: 0.2, y: 0.3, f"x_{y}": 0.1}


def mediation(rng):
    g = _groups(300, 4)
    u, e = rng.normal(0, 0.8, 300)[g], rng.normal(size=len(g))
    v, f = 1.2 * u + rng.normal(0, 0.7, 300)[g], rng.normal(0.5 * e)
    y = 0.3 * e + 0.6 * f - 0.4 * u + 1.5 * v + rng.normal(0, 0.6, 300)[g] + rng.normal(size=len(g))
    formula = lm.bf("y ~ x + m + latent(x, gr=g) + latent(m, gr=g) + (1|g)") + lm.bf("m ~ x + latent(x, gr=g) + (1|g)")
    truth = {("indirect_within", "x"): 0.3, ("indirect_between", "x"): 1.8, ("between", "m"): 1.5}
    return formula, pd.DataFrame({"g": g, "x": u + e, "m": v + f, "y": y}), truth


def centred_slopes(rng):
    g, deviation = _groups(150, 8), "within(x, gr=g, latent=True)"
    u, e = rng.normal(0, 0.8, 150)[g], rng.normal(size=len(g))
    y = (1 + 0.5 * u + rng.normal(0, 0.4, 150)[g]) * e + 2 * u + rng.normal(0, 0.5, 150)[g]
    truth = {("within", "x"): 1, ("between", "x"): 2, ("contextual", "x"): 1, f"{deviation}:latent(x, gr=g)": 0.5}
    return (
        f"y ~ {deviation} * latent(x, gr=g) + (1 + {deviation}|g)",
        pd.DataFrame({"g": g, "x": u + e, "y": rng.normal(y)}),
        truth,
    )


EXTENSIONS = [
    two_means, count_exposure, binomial_exposure, ordinal_exposure, nested, crossed, autoregression,
    random_autoregression, cross_lags, mediation, centred_slopes,
]  # fmt: skip


def estimates(model, idata, truth):
    """The mean, sd and 95% HDI of each quantity in `truth`: a parameter's name, or an effect's labels."""
    summary, columns, rows = model.summary(idata, kind="stats"), ["mean", "sd", "hdi95_lb", "hdi95_ub"], []
    for key in truth:
        if isinstance(key, str):
            rows.append(summary.loc[key, columns])
            continue
        table = model.effects(idata).reset_index()
        (index,) = table.index[(table[["effect", "variable", "group"][: len(key)]] == list(key)).all(axis=1)]
        rows.append(table.loc[index, columns])
    return pd.DataFrame(rows).astype(float).assign(quantity=[str(key) for key in truth], truth=list(truth.values()))
