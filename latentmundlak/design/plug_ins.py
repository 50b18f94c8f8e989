"""Rough estimates of latent values. They set the centre and scale of default priors and never enter the model."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special as scipy_special

from latentmundlak.design.lags import no_single_step
from latentmundlak.design.reading.groups import Grouping
from latentmundlak.design.records import Variable
from latentmundlak.design.sample import Sample
from latentmundlak.formula.calls import TRAITS, Special

_PRIOR_ROWS = 5


def plug_in(special: Special, variables: dict[str, Variable], sample: Sample) -> Any:
    if special.kind == "lag":
        previous, gaps = sample.previous(special, special.x.x)
        deviations = previous[:, 0] - _group_means(variables[special.x.variable], special.x, sample, "response")
        is_known = gaps == 1
        if not is_known.any():
            raise no_single_step(special)
        return pd.Series(np.where(is_known, deviations - deviations[is_known].mean(), 0))
    variable = variables[special.variable]
    if special.kind in TRAITS:
        return pd.Series(_traits(variable, special, sample))
    if special.kind == "latent":
        return pd.Series(_group_means(variable, special, sample, special.scale))
    if special.kind == "within":
        deviations = _row_values(variable, sample) - _group_means(variable, special, sample, "response")
        return pd.Series(deviations - deviations.mean())
    coding, measured = variable.coding, variable.measurements(sample)
    if coding.levels is not None and sample.levels_of(variable.spec.response.expression) is not None:
        codes = _on_rows(measured.primary.astype(int), variable, sample)
        return pd.Series(pd.Categorical.from_codes(codes, coding.levels, ordered=True))
    return pd.Series(_row_values(variable, sample))


def _traits(variable: Variable, special: Special, sample: Sample) -> np.ndarray:
    """Each group's own slope or log sd, with a few rows' worth of the common one."""
    assert special.group is not None
    grouping, values = sample.grouping(special.group), _row_values(variable, sample)
    y = values - grouping.means(values)[grouping.codes]
    x = np.ones(sample.size)
    if special.term is not None:
        x = np.nan_to_num(sample.dummies(special.term)[:, 0])
        x = x - grouping.means(x)[grouping.codes]
    products = (y * y, x * x) if special.term is None else (x * y, x * x)
    above, below = (np.bincount(grouping.codes, part) + _PRIOR_ROWS * part.mean() for part in products)
    ratios = above / np.where(below > 0, below, 1)
    return np.asarray((np.log(ratios) / 2 if special.term is None else ratios)[grouping.codes])


def _on_rows(values: np.ndarray, variable: Variable, sample: Sample) -> np.ndarray:
    return values if variable.spec.unit is None else values[sample.grouping(variable.spec.unit).codes]


def _row_values(variable: Variable, sample: Sample) -> np.ndarray:
    """The measurements in their own units, with the mean in the gaps."""
    measured, levels = variable.measurements(sample), variable.coding.numeric_levels
    values = measured.primary if levels is None else levels[measured.primary.astype(int)]
    return _on_rows(np.where(measured.observed, values, values[measured.observed].mean()), variable, sample)


def _group_means(variable: Variable, special: Special, sample: Sample, scale: str) -> np.ndarray:
    """Observed means, shrunk so that they vary about as much as the true ones."""
    assert special.group is not None
    coding, measured, grouping = variable.coding, variable.measurements(sample), sample.grouping(special.group)
    values = measured.primary
    if coding.shape == "trials":
        values = values / np.maximum(measured.values[:, 1], 1)
    elif coding.is_ordinal:
        values = values / values.max()
    rows = np.flatnonzero(_on_rows(measured.observed, variable, sample))
    values = _on_rows(values, variable, sample)[rows]
    centre = values.mean()
    deviations = (grouping.means(values, rows) - centre) * np.sqrt(max(reliability(values, rows, grouping), 0.1))
    if scale == "sd":
        means = deviations / (deviations.std() or 1)
    elif scale == "response":
        levels = coding.numeric_levels if coding.shape == "binary" else None
        means = centre + deviations if levels is None else levels[0] + (levels[1] - levels[0]) * (centre + deviations)
    elif coding.shape != "scalar":
        means = scipy_special.logit(centre) * (not coding.is_ordinal) + deviations * _slope_at(variable, centre)
    else:
        means = coding.family.link[variable.parent].link(np.array([centre])) + deviations * _slope_at(variable, centre)
    return np.asarray(means[grouping.codes])


def link_slope(variable: Variable, sample: Sample) -> float:
    """Roughly how far the predictor moves with the mean of the coded values, or of the share of successes."""
    coding, measured = variable.coding, variable.measurements(sample)
    values = (measured.primary / (np.maximum(measured.trials, 1) if coding.shape == "trials" else 1))[measured.observed]
    top = values.max() if coding.is_discrete_choice else 1
    return _slope_at(variable, values.mean() / top) / top


def _slope_at(variable: Variable, centre: float) -> float:
    link = variable.coding.family.link[variable.parent]
    if variable.coding.shape != "scalar":
        return 1 / (centre * (1 - centre))
    if link.name == "identity":
        return 1.0
    return float(np.diff(link.link(np.array([centre, centre * (1 + 1e-4)])))[0] / (centre * 1e-4))


def reliability(values: np.ndarray, rows: np.ndarray | None, grouping: Grouping) -> float:
    """The share of the variance of observed group means that is not sampling noise, by the method of moments."""
    codes = grouping.codes if rows is None else grouping.codes[rows]
    counts, means = np.bincount(codes, minlength=grouping.size), grouping.means(values, rows)
    is_seen = counts > 0
    within = np.square(values - means[codes]).sum() / max(len(values) - is_seen.sum(), 1)
    between = means[is_seen].var(ddof=1) if is_seen.sum() > 1 else 0.0
    return float(max(0, 1 - within * np.mean(1 / counts[is_seen]) / between)) if between > 0 else 0.0
