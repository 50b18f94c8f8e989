"""A model with every decision made. With its formulas and its data, it is all that a saved fit needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentmundlak.spec.series import Series
from latentmundlak.spec.terms import Estimated, Generated, GroupKey, Origin, Written


@dataclass(frozen=True)
class SubModel:
    """The predictor of a variable that has no formula: an intercept, these terms, and an intercept per group."""

    terms: tuple[Generated, ...]
    groups: tuple[GroupKey, ...]


@dataclass(frozen=True)
class TrueMean:
    """What makes the part of a predictor that a group's rows share into their true mean.

    Without it, whatever varies inside the groups stays at its grand mean, which gives the adjusted mean.
    """

    terms: tuple[Written, ...]  # those that vary inside the groups
    means: Estimated | None  # of their columns
    # The errors of those add a multiple of the group's intercept, one of the outer group's, and a normal of this sd.
    errors: Estimated | None = None
    outer: GroupKey | None = None
    informants: tuple[Generated, ...] = ()  # the covariates' means, if a written formula lacks them; their errors


@dataclass(frozen=True)
class ResolvedVariable:
    level: GroupKey | None  # it has one value per group, or else per row
    coding: Any  # design's Coding. It lacks the family if that is the user's own class
    submodel: SubModel | None
    true_means: Mapping[GroupKey, TrueMean]
    added_means: Mapping[str, tuple[Origin, ...]]  # by parameter: the terms that between(gr=) stands for


@dataclass(frozen=True)
class Correlated:
    """One of a set of correlated normals: a variable's residual, or a column of one of its group effects."""

    label: str
    variable: str
    effect: tuple[str, int] | None  # the parameter, and the place among its predictor's group effects
    element: tuple[int, int]
    rank: int


@dataclass(frozen=True)
class Correlation:
    kind: str
    group: GroupKey | None
    members: tuple[Correlated, ...]


@dataclass(frozen=True)
class Structure:
    """What `design/` resolves."""

    rows: np.ndarray | None  # marks those that are fitted, if not all
    levels: Mapping[str, Any]  # of each categorical column, in order
    nesting: Mapping[tuple[GroupKey, GroupKey], bool]  # whether the first grouping lies within the second
    transforms: tuple[tuple[int, Mapping[str, Any]], ...]  # what scale(), bs() and the like learnt, by the call's place
    variables: Mapping[str, ResolvedVariable]
    correlations: tuple[Correlation, ...]
    series: tuple[Series, ...] = ()


@dataclass(frozen=True)
class ResolvedPrior:
    """The fields of a slot that `priors/` fills in."""

    prior: Any
    is_default: bool
    typical: Any
    centres_latent: bool
    centres_predictors: bool


@dataclass(frozen=True)
class Resolved:
    structure: Structure
    priors: Mapping[str, ResolvedPrior]  # by slot
