"""Log densities at fixed points, without compiling anything, and posteriors made of fixed points."""

import numpy as np
import pandas as pd

from latentmundlak.expression.numeric import Evaluator
from latentmundlak.results.tree import tree_of
from latentmundlak.sampling.draws import RawDraws


def vector_at(model, values, draws=1):
    """The parameter vector for values given by reported name."""
    arrays = {name: np.repeat(np.asarray(value, dtype=float)[..., None], draws, -1) for name, value in values.items()}
    return model.table.vector(arrays, draws)


def evaluate(nodes, vector, normals=None):
    """The nodes at one draw. `normals` holds the standard normals by name; the others are zero."""

    def supply(node, index):
        return (normals or {}).get(node.name, np.zeros(node.unit.size))[index, None]

    return [np.ravel(value) for value in Evaluator(vector, supply)(nodes)]


def log_likelihood(model, values, normals=None):
    """The collapsed log density of all observations."""
    return float(evaluate([model.plan(True).density.total()], vector_at(model, values), normals)[0][0])


def posterior_at(model, values, draws=2000, seed=0):
    """A fit whose every draw has these parameters, with exact draws of what was collapsed."""
    plan = model.plan(True)
    assert not plan.density.sampled()
    return tree_of(plan, RawDraws(2, vector_at(model, values, draws), plan.density), seed, omit_offsets=True)


def grouped_data(sizes=(1, 2, 2, 3, 3, 4, 2, 5), seed=0):
    """A small frame with a column for every kind of term. Classes are nested in schools, and waves crossed."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(len(sizes)), sizes)
    rows, per_group = len(group), lambda: rng.normal(size=len(sizes))[group]
    data = pd.DataFrame(
        {"g": group, "school": group // 3, "cls": group % 3, "z": per_group(), "w": rng.normal(size=rows)}
    )
    data["t"] = data.groupby("g").cumcount()
    data["x"], data["v"] = per_group() + rng.normal(size=rows), per_group() + rng.normal(size=rows)
    data["y"] = 1 + data["x"] + per_group() + rng.normal(size=rows)
    data["b"], data["d"] = (data["y"] > 1).astype(int), (data["x"] > 0).astype(int)
    data["k"], data["n"] = rng.poisson(np.exp(data["x"] / 2)), 40
    data["s"], data["m"], data["ms"] = rng.uniform(0.2, 1, rows), per_group(), np.abs(per_group())
    data["s0"] = np.where(np.arange(rows) % 4 == 0, 0, data["s"])
    data["o"] = pd.cut(data["x"], [-np.inf, -0.5, 0.5, np.inf], labels=["low", "mid", "high"])
    data["f"] = rng.permutation(np.resize(["a", "b", "c"], rows))
    for name, gaps in (("x", [2, 7, 11]), ("d", [1, 7, 12]), ("f", [3, 7]), ("y", [0, 2, 9])):
        data[f"{name}_gaps"] = data[name].mask(data.index.isin(gaps))
    return data
