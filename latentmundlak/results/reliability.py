"""How much of the variation in observed group means is real."""

import numpy as np

from latentmundlak.design.records import Variable
from latentmundlak.formula.calls import GroupKey
from latentmundlak.graph.algebra import NotLinear, linear_form
from latentmundlak.graph.blocks import select
from latentmundlak.graph.expression import ONE, ZERO, Node, add_all, square
from latentmundlak.graph.numeric import Evaluator, at_zero
from latentmundlak.results.fit import Fit

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(21)
_MOST_ELEMENTS = 2000  # enough to average over


def _averages(fit: Fit, nodes: list[Node]) -> list[np.ndarray]:
    """Each expression's mean over its unit, per draw, with every normal at zero."""
    found = []
    for node in nodes:
        if node.unit is None:
            found.append(np.broadcast_to(Evaluator(fit.vector, fit.given)([node])[0], fit.size))
            continue
        index = np.unique(np.linspace(0, node.unit.size - 1, _MOST_ELEMENTS).astype(int))
        evaluator = Evaluator(fit.vector, at_zero(fit.given), select([node], node.unit, index))
        found.append(evaluator.on([node], node.unit)[0].mean(axis=0))
    return found


def _share(signal: np.ndarray, noise: np.ndarray, precisions: np.ndarray) -> np.ndarray:
    """The mean over groups of signal / (signal + noise / precision)."""
    if len(np.unique(precisions)) > _MOST_ELEMENTS:
        precisions = np.quantile(precisions, np.linspace(0, 1, _MOST_ELEMENTS), method="nearest")
    distinct, counts = np.unique(precisions, return_counts=True)
    return np.asarray(np.average(signal / (signal + noise / distinct[:, None]), axis=0, weights=counts))


def of_latent_mean(fit: Fit, variable: Variable, group: GroupKey) -> np.ndarray | None:
    """Draws of the reliability of the variable's observed means, given the sub-model's predictors."""
    builder, coding = fit.plans(True).builder, variable.coding
    measured, unit = builder.measurements(variable), builder.units.group(group)
    try:
        form = linear_form(builder.group_part(variable, group), lambda node: node.op == "effect" and node.unit is unit)
    except NotLinear:
        return None
    counts = measured.observed * (measured.values[:, 1] if coding.shape == "trials" else 1.0)
    sizes = np.bincount(measured.rows.pick(builder.sample.grouping(group).codes), counts)
    between = add_all(square(loading) for normal, loading in form.items() if normal is not ONE)
    if coding.is_gaussian and coding.family.link["mu"].name == "identity":
        signal, noise = _averages(fit, [between, square(builder.residual_sd(variable))])
        return _share(signal, noise, sizes[sizes > 0])
    if coding.builtin not in ("bernoulli", "binomial", "poisson"):
        return None
    centre, variance = _averages(fit, [form.get(ONE, ZERO), between])
    means = coding.family.link[variable.parent].linkinv(centre + np.sqrt(variance) * _NODES[:, None])
    mean, mean_square = (np.average(values, axis=0, weights=_WEIGHTS) for values in (means, means**2))
    return _share(mean_square - mean**2, mean if coding.is_count else mean - mean_square, sizes[sizes > 0])


def of_measurement(fit: Fit, variable: Variable) -> np.ndarray | None:
    """The same for a measurement with a known sd."""
    builder = fit.plans(True).builder
    measured = builder.measurements(variable)
    if measured.measurement_se is None or variable.spec.unit is None or not variable.coding.is_gaussian:
        return None
    (signal,) = _averages(fit, [square(builder.residual_sd(variable))])
    with np.errstate(divide="ignore"):
        return _share(signal, np.ones(1), measured.measurement_se[measured.observed] ** -2.0)
