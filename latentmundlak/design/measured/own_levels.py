"""Reads from the data whether a response, or a variable with gaps, has one value per group."""

from dataclasses import replace

import numpy as np
import pandas as pd

from latentmundlak.design.reading.groups import Grouping
from latentmundlak.design.sample import Sample
from latentmundlak.formula.calls import GroupKey, column_names
from latentmundlak.formula.terms import LinearSpec, expressions_of
from latentmundlak.formula.variables import VariableSpec

_BY_CHANCE = 0.01  # values that agree within groups no more often than this by chance belong to the groups


def with_levels(specs: dict[str, VariableSpec], sample: Sample) -> dict[str, VariableSpec]:
    """A formula that Bambi accepts keeps its rows."""
    responses = [spec.response for spec in specs.values()]
    specials = [special for response in responses for special in response.specials()]
    if not specials:
        return specs
    linears = (p for response in responses for p in response.predictors() if isinstance(p, LinearSpec))
    factors = (tuple(map(str, expressions_of(term.factor))) for linear in linears for term in linear.group)
    keys = sample.finest_first(dict.fromkeys([*(special.group for special in specials if special.group), *factors]))
    return {name: at_level(spec, _level_of(spec, keys, sample)) for name, spec in specs.items()}


def at_level(spec: VariableSpec, level: GroupKey | None) -> VariableSpec:
    return replace(spec, unit=level) if spec.has_true_value else replace(spec, counted_by=level)


def _level_of(spec: VariableSpec, keys: list[GroupKey], sample: Sample) -> GroupKey | None:
    """The coarsest grouping within which the observed values are constant."""
    additions = spec.additions
    is_open = not (spec.unit or spec.is_me or spec.own_lag or additions.subset or additions.index)
    if not is_open or (spec.mean_groups and not spec.has_true_value):
        return spec.unit
    names = [name for name in column_names(spec.response.expression) if name in sample.frame.columns]
    rows = np.flatnonzero(~np.any([sample.gaps(name) for name in names], axis=0)) if names else np.arange(0)
    level = None
    for key in keys if len(rows) else ():
        grouping = sample.grouping(key)
        is_coarser = level is None or sample.nests(level, key)
        if not is_coarser or any(sample.nests(group, key) for group in spec.mean_groups):
            continue
        if belong_to(grouping, np.column_stack([as_codes(sample.column(name))[rows] for name in names]), rows):
            level, rows = key, rows[np.unique(grouping.codes[rows], return_index=True)[1]]
    return level


def belong_to(grouping: Grouping, values: np.ndarray, rows: np.ndarray) -> bool:
    """Whether these rows' values are constant within the groups, and not by chance."""
    if grouping.varies(values, rows).any():
        return False
    firsts = np.unique(grouping.codes[rows], return_index=True)[1]
    shares = np.unique(values[firsts], axis=0, return_counts=True)[1] / len(firsts)
    return bool((shares @ shares) ** (len(rows) - len(firsts)) < _BY_CHANCE)


def as_codes(column: pd.Series) -> np.ndarray:
    """Numbers as they are, and other values as codes. Gaps are NaN."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=float)
    codes = pd.factorize(column)[0]
    return np.where(codes < 0, np.nan, codes)
