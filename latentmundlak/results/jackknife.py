"""The bias that sampling weights leave in small groups, by a jackknife within them. docs/surveys.md derives it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from latentmundlak.design.records import Design
from latentmundlak.design.stages import (
    GroupsOrRows,
    level_weights,
    lies_in,
    parent_codes,
    parent_levels,
    population_weights,
    to_effective_size,
)
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import GroupKey
from latentmundlak.results.clusters import Clusters, nearest_uncorrelated, standardised

_MOST_FOLDS = 10
_LEFT_OUT = 1e-9  # not zero: a group keeps its only row, and the row that holds a value of the whole group
_MISSED, _MOST_MISSED = 2.0, 0.55  # the share of the bias that stays is about 2 / the effective size
_PAIRS, _LEAST_SIZE = 2.25, 3  # effective sizes. In pairs, weights mend too little of a bias even to show it
_ROUNDING = 0.01  # of weights that are equal in each group
_FALSE_ALARMS = 0.002


@dataclass(frozen=True)
class Jackknife:
    """The last axis of each array runs over `basis`, whose directions are rows of scores of the draws."""

    basis: np.ndarray
    shift: np.ndarray  # of the estimate
    influences: np.ndarray  # of each cluster, on the shift
    doubt: np.ndarray  # the bias that may be left, which counts as one more cluster's influence

    def along(self, directions: np.ndarray) -> np.ndarray:
        """Takes an array's last axis to these directions."""
        return np.asarray(self.basis @ directions.T / directions.shape[1])


@dataclass(frozen=True)
class _Stage:
    """A level whose elements have unequal weights within groups that have unknowns."""

    level: GroupsOrRows
    parent: GroupKey
    codes: np.ndarray
    weights: np.ndarray

    @property
    def size(self) -> float:
        """The harmonic mean over the elements of their group's effective size."""
        return float(stats.hmean(np.bincount(self.codes, self.weights)[self.codes][self.weights > 0]))

    def slopes(self, clusters: Clusters, weights: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The clusters' slopes and the total curvatures, under other weights."""
        fit, own = clusters.fit, {self.level: to_effective_size(weights, self.codes)}
        changed = Clusters(fit, clusters.key, weights=level_weights(fit.design, fit.design.sample) | own)
        slopes, curvatures = changed.slopes(basis)
        return slopes, curvatures.sum(axis=0)


def _stages(clusters: Clusters) -> list[_Stage]:
    """The effects of groups outside the clusters count as parameters, and those groups as large."""
    design, sample = clusters.fit.design, clusters.fit.design.sample
    parents = parent_levels(design, sample)
    return [
        _Stage(level, parent, parent_codes(sample, level, parent), weights)
        for level, weights in level_weights(design, sample).items()
        if (parent := parents[level]) and lies_in(sample, parent, clusters.key) and np.ptp(clusters.fit.vector, 1).any()
        if np.ptp(weights[weights > 0]) > _ROUNDING
    ]


def jackknife_of(clusters: Clusters) -> Jackknife | None:
    if not (stages := _stages(clusters)):
        return None
    basis, parts = nearest_uncorrelated(clusters.fit.vector), []
    slopes, curvatures = clusters.slopes(basis)
    information = np.maximum(curvatures.sum(axis=0), 1)  # a funnel is narrower at its mean than its sds say
    for stage in stages:
        changes, losses = np.zeros_like(slopes), np.zeros(len(basis))
        for kept in _folds(clusters.fit.design, stage):
            slope, curvature = stage.slopes(clusters, stage.weights * kept, basis)
            changes, losses = changes + slope - slopes, losses + curvatures.sum(axis=0) - curvature
        shift, missed = -changes.sum(axis=0) / information, min(_MISSED / stage.size, _MOST_MISSED)
        own, theirs = ((values - values.mean(axis=0)) / np.sqrt(information) for values in (-changes, slopes))
        parts.append((shift, _influences(own, theirs, losses / information), shift * missed / (1 - missed)))
    return Jackknife(basis, *(np.sum(own, axis=0) for own in zip(*parts, strict=True)))


def check_group_sizes(clusters: Clusters) -> None:
    """Where the groups are too small for the jackknife, the weights inside them must not move the outcome's slopes."""
    for stage in (stage for stage in _stages(clusters) if stage.size < _PAIRS):
        raise _refusal(stage, "differ within groups")
    fit = clusters.fit
    slopes = [p for p in fit.table.parameters if p.slot.variable is fit.design.outcome and p.slot.kind == "slope"]
    named = [(p.name, own) for p in slopes for own in fit.vector[p.positions.ravel()] if np.ptp(own) > 0]
    for stage in (stage for stage in _stages(clusters) if stage.size < _LEAST_SIZE and named):
        directions = standardised(np.array([draws for _, draws in named]))
        weighted = clusters.slopes(directions)[0]
        equal, information = stage.slopes(clusters, 1.0 * (stage.weights > 0), directions)
        # Equal weights hold more information, which is no part of the difference that is tested.
        equal = weighted.mean(axis=0) + (equal - weighted.mean(axis=0)) / np.maximum(information, 1)
        moves, root = (weighted - equal).sum(axis=0), np.sqrt(len(weighted))
        sizes = np.abs(moves) / np.maximum(root * weighted.std(axis=0), 1)
        bound = stats.t.isf(_FALSE_ALARMS / 2 / len(named), len(weighted) - 1) * root * (weighted - equal).std(axis=0)
        if (sizes := np.where(np.abs(moves) > bound, sizes, 0)).max() > 1:
            raise _refusal(stage, f"move {named[sizes.argmax()][0]} by {sizes.max():.1f} standard errors")


def _refusal(stage: _Stage, finding: str) -> ModelError:
    inner, outer = "groups of " + ":".join(stage.level) if stage.level else "rows", ":".join(stage.parent)
    return ModelError(
        f"The sampling weights of the {inner} {finding}, and in groups of {outer} with an effective size of "
        f"{stage.size:.1f} no weights are free of bias. Add the columns that decided the selection as predictors, and "
        f"leave out the weights of the {inner}. Or drop the group effects and latent means of {outer}, for a weighted "
        f"regression, and keep {outer!r} in sampling_weights= as its clusters."
    )


def _folds(design: Design, stage: _Stage) -> Iterator[np.ndarray]:
    """Each leaves out a share of every group's elements, at random, but whatever the order of the rows."""
    sample, weights = design.sample, population_weights(design, None)
    order = np.lexsort([weights, *(variable.on_rows(sample) for variable in design.variables.values())])
    keys = np.zeros(sample.size)
    keys[order[weights[order] > 0]] = np.random.default_rng(0).random(np.count_nonzero(weights))
    keys = keys if stage.level is None else np.bincount(sample.grouping(stage.level).codes, keys) % 1
    places = (
        pd.Series(np.where(stage.weights > 0, keys, 1)).groupby(stage.codes).rank(method="first").to_numpy(int)
        % _MOST_FOLDS
    )
    for fold in np.unique(places):
        yield np.where(places == fold, _LEFT_OUT, 1)


def _influences(own: np.ndarray, slopes: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """A cluster moves the shift by its `own` change, and through the estimate at which the others' are taken.

    That takes the folds' loss of curvature. Its diagonal is known, and a ridge regression on the slopes gives the rest.
    """
    rest, (clusters, size) = own - slopes * losses, slopes.shape
    others = np.linalg.solve(slopes.T @ slopes + size / clusters * np.eye(size), slopes.T @ rest)
    np.fill_diagonal(others, 0)
    return np.asarray(rest - slopes @ others)
