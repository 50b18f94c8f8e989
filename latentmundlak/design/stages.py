"""The weight that each level of a model has in the pseudo-likelihood. docs/surveys.md derives it."""

from collections.abc import Callable

import numpy as np

from latentmundlak.design.records import Design, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.weights import ROWS, effective_counts, level_columns, weight_column
from latentmundlak.formula.calls import GroupKey

type GroupsOrRows = GroupKey | None
type LevelWeights = dict[GroupsOrRows, np.ndarray]


def stage_levels(sample: Sample) -> list[tuple[GroupsOrRows, str | None]]:
    """Each stage of sampling, with the column of its weights."""
    frame = sample.training.frame
    return [(None if level == ROWS else level_columns(level, frame), column) for level, column in sample.stages]


def lies_in(sample: Sample, inner: GroupsOrRows, outer: GroupsOrRows) -> bool:
    return inner is None or (outer is not None and sample.nests(inner, outer))


def population_weights(design: Design, level: GroupsOrRows) -> np.ndarray:
    """How many of the population each row or group stands for, with a mean of one."""
    weights = unit_weights(design.sample, level)
    return np.asarray(weights / weights.mean())


def unit_weights(sample: Sample, level: GroupsOrRows) -> np.ndarray:
    """The product of the weights of the level's own stage and of those above it."""
    return _product(sample, level, lambda stage: lies_in(sample, level, stage))


def parent_levels(design: Design, sample: Sample) -> dict[GroupsOrRows, GroupKey | None]:
    """The rows and each grouping with unknowns, and the next coarser such grouping."""
    levels: list[GroupsOrRows] = [None]
    for key in sample.finest_first(design.groups()):
        levels += [key] * (not lies_in(sample, key, levels[-1]))
    return dict(zip(levels, [*levels[1:], None], strict=True))


def level_weights(design: Design, sample: Sample) -> LevelWeights:
    """Of each level within its parent. Weights of one are left out."""
    if not sample.stages:
        return {}
    pairs = list(parent_levels(design, sample).items())[: 1 if sample.is_new else None]
    found = {level: _scaled(sample, level, parent) for level, parent in pairs}
    return {level: weights for level, weights in found.items() if np.abs(weights - 1).max() > 1e-12}


def parent_codes(sample: Sample, level: GroupsOrRows, parent: GroupKey | None) -> np.ndarray:
    examples = _examples(sample, level)
    return sample.grouping(parent).codes[examples] if parent else np.zeros(len(examples), np.intp)


def to_effective_size(weights: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Scaled to add up to the effective size of each group."""
    totals = np.bincount(codes, weights)
    return np.asarray(weights * (effective_counts(codes, weights, len(totals)) / np.where(totals, totals, 1))[codes])


def _scaled(sample: Sample, level: GroupsOrRows, parent: GroupKey | None) -> np.ndarray:
    """A stage without unknowns counts with the level below it."""

    def is_passed(stage: GroupsOrRows) -> bool:
        return lies_in(sample, level, stage) and not (parent and lies_in(sample, parent, stage))

    return to_effective_size(_product(sample, level, is_passed), parent_codes(sample, level, parent))


def _examples(sample: Sample, level: GroupsOrRows) -> np.ndarray:
    return np.arange(sample.size) if level is None else sample.grouping(level).examples


def _product(sample: Sample, level: GroupsOrRows, counts: Callable[[GroupsOrRows], bool]) -> np.ndarray:
    names = [name for stage, name in stage_levels(sample) if name in sample.frame.columns and counts(stage)]
    columns = [np.ones(sample.size), *(weight_column(sample.frame, str(name)) for name in names)]
    return np.asarray(np.prod(columns, axis=0)[_examples(sample, level)])


def repeats_of(sample: Sample, by_level: LevelWeights, variable: Variable, repeats: np.ndarray) -> np.ndarray:
    """How often each of the variable's values counts, apart from the weights of its levels.

    A value that a group's rows repeat is held by one of them, whose own weight must not apply to it.
    """
    own = variable.spec.counted_by
    for level, weights in by_level.items() if own else ():
        if not lies_in(sample, own, level):
            on_rows = weights if level is None else weights[sample.grouping(level).codes]
            repeats = repeats / np.where(on_rows, on_rows, 1)
    return repeats
