"""The estimators that condition the groups away: conditional logit and stratified Cox, from statsmodels."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from latentmundlak.design.columns import independent_columns
from latentmundlak.design.measured.baseline import Spells
from latentmundlak.design.measured.recording import EXACT, RIGHT
from latentmundlak.design.measured.responses import spells_of
from latentmundlak.design.reading.groups import Grouping
from latentmundlak.design.records import Design, Linear
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import GroupKey
from latentmundlak.model import Model
from latentmundlak.results.fit import Fit
from latentmundlak.studies.question import Question, mean_predictor

_INFINITE = "The conditional estimate is infinite: a predictor orders the outcomes of all its groups."
_LARGEST_SD = 100  # of the predictor, per sd of a column. Past it, the estimate has run off to infinity
_MOST_ROWS, _MOST_STEPS = 500, 2_000_000  # statsmodels recurses once per row of a group, and step by step in Python


@dataclass(frozen=True)
class Discordance:
    """The groups, those in which the exposure varies, and those of them whose outcomes can be compared."""

    groups: int
    discordant: int
    informative: int

    @classmethod
    def of(cls, question: Question) -> "Discordance":
        design, grouping = question.multilevel, question.grouping
        rows = design.outcome.measurements(design.sample).rows
        varies = _any_in(grouping, grouping.varies(question.term.plug_in, rows.selected), rows.selected)
        return cls(grouping.size, int(varies.sum()), int((varies & _has_contrast(design, grouping)).sum()))

    def __str__(self) -> str:
        text = f"The exposure varies in {self.discordant:,} of {self.groups:,} groups"
        return text + f", of which {self.informative:,} differ in outcome too" * (self.informative < self.discordant)


def _any_in(grouping: Grouping, marks: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    codes = grouping.codes if rows is None else grouping.codes[rows]
    return np.bincount(codes, marks.reshape(len(codes), -1).any(axis=1), grouping.size) > 0


def _has_contrast(design: Design, grouping: Grouping) -> np.ndarray:
    """The groups whose outcomes differ. Times differ only if one of them is an event's."""
    measured = design.outcome.measurements(design.sample)
    rows = np.flatnonzero(measured.observed)
    if design.outcome.coding.recording.is_censored:
        return _any_in(grouping, spells_of(measured).is_event[rows], rows)
    return _any_in(grouping, grouping.varies(measured.response[rows], rows), rows)


def method_of(design: Design) -> str:
    """The estimator's name. Refuses a model that has none."""
    outcome, linear = design.outcome, design.outcome.predictors[design.outcome.parent]
    coding, measured = outcome.coding, outcome.measurements(design.sample)
    if (coding.builtin, coding.family.link[outcome.parent].name) not in (("bernoulli", "logit"), ("cox", "log")):
        raise ModelError("A conditional estimator needs the bernoulli family with the logit link, or the cox family.")
    is_simple = isinstance(linear, Linear) and not linear.effects and len(design.variables) == 1
    if not is_simple or not all(term.has_coefficient for term in mean_predictor(design).terms):
        raise ModelError("A conditional estimator takes observed terms, without group effects or offsets.")
    is_right = np.isin(measured.column("status"), (EXACT, RIGHT)) & np.isposinf(measured.column("upper"))
    if coding.recording.is_weighted or design.sample.stages or not is_right[measured.observed].all():
        raise ModelError("A conditional estimator takes late entry and right censoring, but no other limit or weight.")
    return "stratified Cox" if coding.knots else "conditional logit"


def conditional_fit(model: Model, key: GroupKey) -> Fit:
    """Points with the estimates' mean and covariance, as draws. What the groups absorb is zero in them."""
    design, linear = model.design, mean_predictor(model.design)
    measured, grouping = design.outcome.measurements(design.sample), design.sample.grouping(key)
    spells = spells_of(measured)
    is_used = measured.observed & _has_contrast(design, grouping)[grouping.codes]
    rows = np.flatnonzero(is_used & (spells.exits > spells.entries) if design.outcome.coding.knots else is_used)
    columns = measured.on_unit(np.hstack([term.plug_in for term in linear.slopes]))[rows]
    varies = grouping.varies(columns, rows)
    is_informative = _any_in(grouping, varies, rows)[grouping.codes[rows]]
    if not is_informative.any():
        raise ModelError("No group differs in both its outcome and a predictor.")
    deviations = (columns - grouping.means(columns, rows)[grouping.codes[rows]]) * varies.any(axis=0)
    rows, deviations = rows[is_informative], deviations[is_informative]
    is_kept = independent_columns(deviations)
    sds, codes = deviations[:, is_kept].std(axis=0), grouping.codes[rows]
    columns = deviations[:, is_kept] / sds
    try:
        with warnings.catch_warnings(action="ignore"):  # the covariance tells of a failure
            if design.outcome.coding.knots:
                found = _stratified_cox(spells[rows], codes, columns)
            else:
                found = _conditional_logit(measured.primary[rows], codes, columns)
            covariance = np.asarray(found.cov_params())
    except np.linalg.LinAlgError:
        raise ModelError(_INFINITE) from None
    if not (np.diag(covariance) < _LARGEST_SD**2).all():
        raise ModelError(_INFINITE)
    steps = np.linalg.cholesky(covariance) * np.sqrt(len(sds))
    vector = np.zeros((model.table.size, 2 * len(sds)))
    positions = np.concatenate([model.table.by_slot[term.name].positions.ravel() for term in linear.slopes])
    vector[positions[is_kept]] = (np.asarray(found.params)[:, None] + np.hstack([steps, -steps])) / sds[:, None]
    return _fit_of(model, vector)


def _conditional_logit(outcomes: np.ndarray, codes: np.ndarray, columns: np.ndarray) -> Any:
    from statsmodels.discrete.conditional_models import ConditionalLogit

    sizes = np.bincount(codes)
    if sizes.max() > _MOST_ROWS or (sizes * (sizes > 50)) @ np.bincount(codes, outcomes) > _MOST_STEPS:
        raise ModelError(
            f"With up to {sizes.max():,} rows, the groups are too large for conditional logit. In such groups the "
            "rung 'fixed' gives nearly the same."
        )
    return ConditionalLogit(outcomes, columns, groups=codes).fit(method="newton", disp=False)


def _stratified_cox(spells: Spells, codes: np.ndarray, columns: np.ndarray) -> Any:
    from statsmodels.duration.hazard_regression import PHReg

    after = np.nextafter(spells.entries, np.inf)  # statsmodels would count a row at risk at the time of its entry
    return PHReg(spells.exits, columns, status=spells.is_event, entry=after, strata=codes, ties="efron").fit()


def _fit_of(model: Model, vector: np.ndarray) -> Fit:
    table = model.table
    variables = {
        name: (("chain", "draw", *dims), np.moveaxis(values, -1, 0)[None])
        for name, (dims, values) in table.reported(vector).items()
    }
    coords = {dim: table.coordinate(dim) for dim in table.dims()} | {"chain": [0], "draw": range(vector.shape[1])}
    return Fit(table, model.plan, xr.DataTree.from_dict({"posterior": xr.Dataset(variables, coords)}))
