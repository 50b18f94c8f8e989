"""The columns that a grid of predictions needs, and the values at which Bambi is to hold them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.records import Design
from latentmundlak.design.weights import stage_columns
from latentmundlak.errors import ModelError, listing
from latentmundlak.formula.calls import GroupKey, Lazy, Special, column_names, parts, specials
from latentmundlak.graph.survival import TIME_FAMILIES, time_of

SURVIVAL = "survival"


def grid_columns(design: Design, draws_response: bool, time: Lazy | None = None) -> list[str]:
    """All that the model reads, but for the outcome where nothing else uses it."""
    responses = [v.spec.response for v in design.variables.values() if v.spec.is_outcome or v.spec.is_latent]
    used = _names(lazy for r in responses for lazy in r.all_expressions()[1:])
    unread = set(column_names(design.outcome.spec.response.expression)) - set(used)
    if draws_response:
        unread -= set(_sizes(design))
    unread |= set(stage_columns(design.sample.stages, design.sample.frame)) - set(used)
    if time is not None:
        unread = (unread | set(_names(design.outcome.spec.additions.expressions()))) - set(column_names(time))
        unread -= set(_names(design.outcome.expressions()))
    return [name for name in design.columns() if name not in unread]


def survival_time(design: Design, target: str, is_grid: bool) -> Lazy | None:
    """The outcome's time, if the target is the chance of no event by then. The cox family has no other mean."""
    if not (target == SURVIVAL != design.outcome.name or (target == "mean" and design.outcome.coding.knots)):
        return None
    if (time := time_of(design)) is None:
        raise ModelError(f"target={SURVIVAL!r} needs a family for times: {listing(TIME_FAMILIES)}.")
    if not is_grid:
        raise ModelError(
            f"Survival needs a time: put {time} in conditional=. For a difference in risk that is averaged over the "
            f"fitted rows, use effects(idata, scale='response', at={{{str(time)!r}: ...}})."
        )
    return time


def grid_source(design: Design, varied: Mapping[Any, Any], is_grid: bool) -> pd.DataFrame:
    """The data, changed so that Bambi's defaults (a float's mean, otherwise the mode) are values that can occur."""
    frame = design.sample.frame.copy(deep=False)
    keys = [key_columns(design, key) for key in group_keys(design)]
    labels = list(dict.fromkeys(name for key in keys for name in key if name in frame))
    for name in design.columns():
        column = frame[name]
        if isinstance(column.dtype, pd.CategoricalDtype):
            frame[name] = column.cat.remove_unused_categories() if varied.get(name) is None else column
        elif column.dtype.kind in "bmM":
            frame[name] = column.astype("category")
        elif name in labels and name in varied and varied[name] is None and column.dtype.kind == "f":
            frame[name] = column if name in _values(design) else column.astype("category")
        elif column.dtype.kind in "iu" and _has_fractions(varied.get(name)):  # Bambi would cut them off
            frame[name] = column.astype(float)
    if is_grid:
        counts = [name for name in _whole_numbers(design) if name in frame and name not in varied]
        held = {name: frame[name].mode().iloc[0] for name in counts}
        if (weights := design.sample.weights) is not None:
            free = (name for name in design.columns() if name not in varied and name not in labels)
            held |= {name: _population_default(frame[name], weights, name in counts) for name in free}
        held |= _fitted_labels(frame[[name for name in labels if name not in varied]], keys, design.is_plain)
        for name, value in held.items():
            frame[name] = pd.Series(value, frame.index, frame[name].dtype)
    return frame


def _population_default(column: pd.Series, weights: np.ndarray, is_whole: bool) -> Any:
    """Bambi's default, under sampling weights."""
    totals = pd.Series(weights).groupby(column.reset_index(drop=True), observed=True).sum()
    if totals.sum() == 0:
        return column.iloc[0]
    return np.average(totals.index, weights=totals) if column.dtype.kind == "f" and not is_whole else totals.idxmax()


def _has_fractions(values: Any) -> bool:
    array = np.asarray(values)
    return array.dtype.kind == "f" and bool((array % 1).any())


def step_for(data: pd.DataFrame, focal: list[Any], default: float) -> float:
    """The step of a slope's finite difference: Bambi's, times the power of 1,000 that is nearest the column's sd."""
    sds = data.filter(items=focal).std(numeric_only=True)
    return float(default * 1000.0 ** round(math.log(sds.iloc[0], 1000))) if (sds > 0).any() else default


def binary_levels(design: Design, name: str) -> list[float] | None:
    """The two numbers of a column that has no others. Bambi would compare values that cannot occur."""
    if design.is_plain or name not in design.sample.frame or design.sample.frame[name].dtype.kind not in "iuf":
        return None
    values = design.sample.frame[name].dropna().unique()
    return sorted(values.tolist()) if len(values) == 2 else None


def check_varied(design: Design, varied: Mapping[Any, Any], is_grid: bool) -> None:
    """Refuse to vary a column that cannot move the prediction, as a flat line would read as "no effect"."""
    expressions = design.outcome.expressions()
    terms = [special for lazy in expressions for special in specials(lazy)]
    for name in varied:
        inside = [special for special in terms if _uses([special.x, special.se], name)]
        lags = [s for s in inside if s.kind == "lag" and is_grid and s.time not in varied]
        means = [s for s in inside if s.kind == "me" and s.group and all(varied.get(k) is None for k in s.group)]
        if lags and _uses(lags, name) == _uses(expressions, name):
            raise ModelError(
                f"{lags[0]} reads an earlier row, so varying {name!r} at one time changes nothing. "
                f"Add {lags[0].time!r} to conditional=, or vary {str(lags[0])!r}."
            )
        if means and _uses(means, name) == _uses(expressions, name):
            raise ModelError(
                f"A fitted group keeps its true value, so varying {name!r} changes nothing. Vary {str(means[0])!r}."
            )


def check_not_recording(design: Design, varied: Mapping[Any, Any], time: Lazy | None) -> None:
    """A survival curve reads no entry or status, so beside one it would pass for conditional on it."""
    outcome, read = design.outcome, _names([time, *design.outcome.expressions()])
    recorded = _names([outcome.spec.response.expression, *outcome.spec.additions.expressions()])
    for name in (name for name in varied if time is not None and name in recorded and name not in read):
        raise ModelError(
            f"A survival curve does not depend on {name!r}, so leave it out. For the chance of lasting from one time "
            "to another, divide the curve's draws at the later time by those at the earlier."
        )


def _uses(expressions: Iterable[Lazy | None], name: str) -> int:
    found = (part for lazy in expressions if lazy is not None for part in parts(lazy))
    return sum(isinstance(part, LazyVariable) and part.name == name for part in found)


def _fitted_labels(labels: pd.DataFrame, keys: list[list[str]], is_plain: bool) -> dict[str, Any]:
    """The commonest combination of groups. A plain formula keeps Bambi's choice unless that is a new group."""
    if labels.columns.empty:
        return {}
    modes = {name: labels[name].mode().iloc[0] for name in labels}
    matches = pd.DataFrame({name: labels[name] == mode for name, mode in modes.items()})
    if is_plain and all(matches.filter(items=key).all(axis=1).any() for key in keys):
        return modes
    codes = labels.groupby(list(labels), observed=True).ngroup().to_numpy()
    row = (codes == pd.Series(codes[codes >= 0]).mode().iloc[0]).argmax()
    return {name: labels[name].iloc[row] for name in labels}


def _names(expressions: Iterable[Lazy | None]) -> list[str]:
    return [name for lazy in expressions if lazy is not None for name in column_names(lazy)]


def _specials(design: Design) -> list[Special]:
    return [special for variable in design.variables.values() for special in variable.spec.response.specials()]


def _values(design: Design) -> set[str]:
    """The columns that are terms by themselves."""
    return {str(lazy) for variable in design.variables.values() for lazy in variable.expressions()}


def group_keys(design: Design) -> list[GroupKey]:
    return [*design.groups(), *(special.group for special in _specials(design) if special.group)]


def key_columns(design: Design, key: GroupKey) -> list[str]:
    factors = design.sample.factors
    return [name for part in key for name in (column_names(factors[part]) if part in factors else [part])]


def _sizes(design: Design) -> list[str]:
    """The outcome's own columns that say how many trials to draw."""
    names = column_names(design.outcome.spec.response.expression)
    return {"trials": names[1:], "multinomial": names}.get(design.outcome.coding.shape, [])


def _whole_numbers(design: Design) -> list[str]:
    """The columns whose mean would be refused: trials, times and the levels of a discrete variable."""
    variables = design.variables.values()
    discrete = [v.spec.response.expression for v in variables if v.spec.is_latent and v.coding.is_integer]
    times = [special.time for special in _specials(design) if special.time]
    return [*_sizes(design), *times, *_names([*discrete, *(v.spec.additions.trials for v in variables)])]
