"""Interventions that shift or set one thing: a column, an expression of columns, a group mean or a lag."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.records import Design, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.errors import ModelError
from latentmundlak.expression.nodes import Node, data, indicator
from latentmundlak.formula.calls import GroupKey, Lazy, Special, exact_text, operands
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.interventions import Intervention, MovedSample
from latentmundlak.graph.true_values import choice_values

STEP = 2.0**-13  # of a central difference, in sds. A power of two is added without rounding.


@dataclass(frozen=True)
class Move:
    """Two interventions that lie `span` units apart."""

    low: Intervention
    high: Intervention
    span: float
    is_even: bool = False  # what it changes, it changes by as much in every row


def step_for(values: np.ndarray, now: np.ndarray) -> float:
    """A step that is small for a column with these values, and keeps the present ones positive if they are."""
    sd, least = np.nanstd(values) or 1.0, np.nanmin(now)
    step = max(min(STEP * sd, least / 256 if least > 0 else np.inf), STEP**2 * sd, 16 * np.spacing(abs(least)))
    return 2.0 ** math.floor(math.log2(step))


def written_expressions(design: Design) -> list[Lazy]:
    return [lazy for v in design.variables.values() if v.spec.response.main is not None for lazy in v.expressions()]


def written_specials(design: Design) -> list[Special]:
    return outermost_specials(written_expressions(design))


def outermost_specials(expressions: Iterable[Lazy]) -> list[Special]:
    """Each once, and without those that stand inside another, as a deviation does in its lag."""
    found = (
        s for lazy in expressions for s in ([lazy] if isinstance(lazy, Special) else outermost_specials(operands(lazy)))
    )
    return list({exact_text(special): special for special in found}.values())


def value_columns(sample: Sample, expressions: Iterable[Lazy], skipped: Lazy | None = None) -> list[str]:
    """The columns that the expressions compute with, unlike groups, times and standard errors."""
    names = []
    for lazy in expressions:
        if skipped is not None and exact_text(lazy) == exact_text(skipped):
            continue
        if isinstance(lazy, LazyVariable) and lazy.name in sample.frame.columns:
            names.append(lazy.name)
        names += value_columns(sample, [lazy.x] if isinstance(lazy, Special) else operands(lazy), skipped)
    return list(dict.fromkeys(names))


def columns_of(sample: Sample, lazy: Lazy) -> np.ndarray:
    """A numeric expression's columns or a factor's dummies, with NaN in the gaps."""
    values, levels = sample.all_rows.labels_or_numbers(lazy), sample.levels_of(lazy)
    if levels is None:
        return np.asarray(values, dtype=float).reshape(sample.size, -1)
    codes = np.append(levels.get_indexer(values.categories), -1)[values.codes, None]
    return np.where(codes < 0, np.nan, codes == np.arange(1, len(levels)))


def difference(sample: Sample, lazy: Lazy, move: Move) -> np.ndarray:
    """How the expression's columns change in each row, per unit of the move."""
    low, high = (columns_of(MovedSample(sample, side), lazy) for side in (move.low, move.high))
    return (high - low) / move.span


def as_node(builder: Builder, values: np.ndarray) -> Node:
    values = np.ravel(values)
    return data(values[0]) if (values == values[0]).all() else builder.units.column(values, builder.units.rows)


def with_columns(builder: Builder, columns: Mapping[str, Any], is_set: bool) -> Intervention:
    """The true values behind the columns are set as they are or, unless `is_set`, move by as much."""
    plain, true_values = Intervention(columns), {}
    for variable in builder.design.variables.values():
        if (variable.spec.has_true_value or variable.spec.is_centred) and plain.touches(
            variable.spec.response.expression
        ):
            true_values[variable.name] = true_value_at(builder, variable, MovedSample(builder.sample, plain), is_set)
    return Intervention(columns, true_values=true_values)


def true_value_at(builder: Builder, variable: Variable, moved: Sample, is_set: bool = True) -> Node:
    """Where `moved` has a gap, a true value that is set stays as it was."""
    lazy, coding, old = variable.spec.response.expression, variable.coding, builder.true_value(variable)
    if coding.is_discrete_choice and coding.numeric_levels is None:
        assert coding.levels is not None
        codes = coding.levels.get_indexer(pd.Index(np.asarray(moved.all_rows.labels_or_numbers(lazy))))
        values = np.append(choice_values(builder, variable), np.nan)[codes]
    else:
        values = columns_of(moved, lazy)[:, 0]
        if not is_set:
            shifts = values - columns_of(builder.sample, lazy)[:, 0]
            return old + as_node(builder, np.where(np.isnan(shifts), np.nanmean(shifts), shifts))
    return as_node(builder, np.nan_to_num(values)) + indicator(np.isnan(values), builder.units.rows) * old


def gradient(sample: Sample, lazy: Lazy, names: list[str], may_turn: bool = False) -> dict[str, np.ndarray]:
    """How far these columns must move in each row, for the expression to move by one. Empty if no way is clear.

    With `may_turn`, the expression may be flat in some rows, which then get NaN.
    """
    if isinstance(lazy, LazyVariable):
        return dict.fromkeys(names, np.ones(1))
    slopes = {}
    for name in (name for name in names if sample.column(name).dtype.kind in "iuf"):
        now = np.asarray(sample.column(name), dtype=float)
        step = step_for(np.asarray(sample.training.column(name), dtype=float), now)
        move = Move(Intervention({name: now - step}), Intervention({name: now + step}), 2 * step)
        slopes[name] = difference(sample, lazy, move)[:, 0]
    length = np.sum([np.square(slope) for slope in slopes.values()], axis=0)
    turns = len(slopes) == 1 and any(np.nanmin(slope) < 0 < np.nanmax(slope) for slope in slopes.values())
    if not np.any(length > 0) or (not may_turn and (turns or np.any(length == 0))):
        return {}
    return {name: slope / np.where(length > 0, length, np.nan) for name, slope in slopes.items()}


def shifted(builder: Builder, lazy: Lazy, amount: np.ndarray) -> Intervention:
    """Adds to a term that is no latent mean. `amount` has one row or all, and the term's columns."""
    if isinstance(lazy, Special) and not lazy.is_latent:
        return Intervention(shifts={exact_text(lazy): amount})
    if isinstance(lazy, Special):
        true_value = builder.true_value(builder.design.variables[lazy.variable])
        return Intervention(true_values={lazy.variable: true_value + as_node(builder, amount)})
    sample = builder.sample
    rates = gradient(sample, lazy, value_columns(sample, [lazy]))
    if not rates:
        raise ModelError(f"{lazy} cannot be moved smoothly through its columns")
    columns = {name: np.asarray(sample.column(name), dtype=float) + amount[:, 0] * rate for name, rate in rates.items()}
    return Intervention(columns)


def latent_mean_shifted(builder: Builder, variable: Variable, group: GroupKey, scale: str, by: Node) -> Intervention:
    """Adds to a latent mean on one of its scales."""
    values = {scale: builder.latent_mean(variable, group, scale) + by}
    if scale == "sd":
        by = by * builder.training().between_moments(variable, group)[1]
    if scale == "sd" or link_of(variable).name == "identity":
        values["link"] = builder.latent_mean(variable, group, "link") + by
    return Intervention(latent_means={(variable.name, group, own): value for own, value in values.items()})


def link_of(variable: Variable, parameter: str | None = None) -> Any:
    return variable.coding.family.link[parameter or variable.parent]
