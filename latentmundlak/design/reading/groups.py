"""Grouping factors as integer codes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.design.reading.frame import as_levels
from latentmundlak.design.weights import equal_if_none
from latentmundlak.support.sums import means_by


@dataclass(eq=False)
class Grouping:
    """The levels of one or more columns that occur together, and each row's level."""

    name: str
    codes: np.ndarray
    levels: list[pd.Index]  # one per column, each with an entry per level
    fitted: np.ndarray | None = None  # in new data: each level's place among the fitted ones, or -1
    weights: np.ndarray | None = None  # of sampling, for each row

    @classmethod
    def of(
        cls, name: str, columns: list[Any], training: Grouping | None = None, weights: np.ndarray | None = None
    ) -> Grouping:
        factors = [as_levels(column) for column in columns]
        codes = factors[0].codes.astype(np.intp)
        for factor in factors[1:]:
            codes = pd.factorize(codes * len(factor.categories) + factor.codes, sort=True)[0]
        examples = np.zeros(codes.max() + 1, dtype=np.intp)
        examples[codes] = np.arange(len(codes))
        grouping = cls(name, codes, [factor.categories[factor.codes[examples]] for factor in factors], weights=weights)
        if training is not None:
            grouping.fitted = training.index.get_indexer(grouping.index)
        return grouping

    @property
    def size(self) -> int:
        return len(self.levels[0])

    @cached_property
    def index(self) -> pd.Index:
        return self.levels[0] if len(self.levels) == 1 else pd.MultiIndex.from_arrays(self.levels)

    @cached_property
    def labels(self) -> np.ndarray:
        """The levels as text, as Bambi writes them."""
        parts = zip(*(map(str, levels.tolist()) for levels in self.levels), strict=True)
        labels = [":".join(part) for part in parts]
        if len(self.levels) > 1 and len(set(labels)) < len(labels):
            labels = [":".join(map(repr, part)) for part in self.index]
        return np.array(labels)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=self.size)

    @cached_property
    def examples(self) -> np.ndarray:
        """The first row of each level."""
        rows: np.ndarray = np.zeros(self.size, dtype=np.intp)
        rows[self.codes[::-1]] = np.arange(len(self.codes))[::-1]
        return rows

    def means(self, columns: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Each level's mean of columns that hold the given rows. A level without rows gets the overall mean."""
        codes = self.codes if rows is None else self.codes[rows]
        weights = self.weights if rows is None or self.weights is None else self.weights[rows]
        overall = np.average(columns, axis=0, weights=weights if weights is None or weights.any() else None)
        weights = None if weights is None else equal_if_none(weights, codes)
        return np.asarray(overall + means_by(columns - overall, codes, self.size, weights))

    def varies(self, columns: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Which entries differ from their group's others by more than rounding."""
        codes = self.codes if rows is None else self.codes[rows]
        example = np.zeros((self.size, *columns.shape[1:]))
        example[codes] = columns
        differences = example[codes]
        differences -= columns
        return np.asarray(np.abs(differences, out=differences) > rounding_of(columns))

    def parent_codes(self, other: Grouping) -> np.ndarray | None:
        """Each level's level of `other`, if this grouping is nested in it."""
        codes = other.codes[self.examples]
        return codes if np.array_equal(codes[self.codes], other.codes) else None


def rounding_of(columns: np.ndarray) -> np.ndarray:
    """For each column, the largest difference that may be rounding, in single precision too."""
    low, high = columns.min(axis=0), columns.max(axis=0)
    return np.asarray(2e-6 * (high - low) + 1e-14 * np.maximum(-low, high))
