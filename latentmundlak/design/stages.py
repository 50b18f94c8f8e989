"""The weight that each level of a model has in the pseudo-likelihood. docs/surveys.md derives it."""

from collections.abc import Callable

import numpy as np

from latentmundlak.design.records import Design, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.weights import ROWS, effective_counts, level_columns, weight_column
from latentmundlak.formula.calls import GroupKey

type Level = GroupKey | None  # None is the rows


def stage_levels(sample: Sample) -> list[tuple[Level, str | None]]:
    """Each stage of sampling, with the column of its weights."""
    frame = sample.training.frame
    return [(None if level == ROWS else level_columns(level, frame), column) for level, column in sample.stages]


def lies_in(sample: Sample, inner: Level, outer: Level) -> bool:
    return inner is None or (outer is not None and sample.nests(inner, outer))


def population_weights(design: Design, level: Level) -> np.ndarray:
    """How many of the population each row or group stands for, with a mean of one."""
    weights = _product(design.sample, level, lambda stage: lies_in(design.sample, level, stage))
    return np.asarray(weights / weights.mean())


def level_weights(design: Design, sample: Sample) -> dict[Level, np.ndarray]:
    """Of the rows and of each grouping with unknowns, within the next coarser one. Weights of one are left out."""
    if not sample.stages:
        return {}
    levels: list[Level] = [None]
    for key in sample.finest_first(design.groups()):
        levels += [key] * (not lies_in(sample, key, levels[-1]))
    parents = [*levels[1:], None]
    pairs = list(zip(levels, parents, strict=True))[: 1 if sample.is_new else None]
    found = {level: _scaled(sample, level, parent) for level, parent in pairs}
    return {level: weights for level, weights in found.items() if np.abs(weights - 1).max() > 1e-12}


def _scaled(sample: Sample, level: Level, parent: GroupKey | None) -> np.ndarray:
    """They add up to the effective size of each parent. A stage without unknowns counts with the level below it."""

    def is_passed(stage: Level) -> bool:
        return lies_in(sample, level, stage) and not (parent and lies_in(sample, parent, stage))

    weights = _product(sample, level, is_passed)
    codes = sample.grouping(parent).codes[_examples(sample, level)] if parent else np.zeros(len(weights), np.intp)
    totals = np.bincount(codes, weights)
    return np.asarray(weights * (effective_counts(codes, weights, len(totals)) / np.where(totals, totals, 1))[codes])


def _examples(sample: Sample, level: Level) -> np.ndarray:
    return np.arange(sample.size) if level is None else sample.grouping(level).examples


def _product(sample: Sample, level: Level, counts: Callable[[Level], bool]) -> np.ndarray:
    names = [name for stage, name in stage_levels(sample) if name in sample.frame.columns and counts(stage)]
    columns = [np.ones(sample.size), *(weight_column(sample.frame, str(name)) for name in names)]
    return np.asarray(np.prod(columns, axis=0)[_examples(sample, level)])


def repeats_of(design: Design, sample: Sample, variable: Variable, repeats: np.ndarray) -> np.ndarray:
    """How often each of the variable's values counts, apart from the weights of its levels.

    A value that a group's rows repeat is held by one of them, whose own weight must not apply to it.
    """
    own = variable.spec.counted_by
    for level, weights in level_weights(design, sample).items() if own else ():
        if not lies_in(sample, own, level):
            on_rows = weights if level is None else weights[sample.grouping(level).codes]
            repeats = repeats / np.where(on_rows, on_rows, 1)
    return repeats
