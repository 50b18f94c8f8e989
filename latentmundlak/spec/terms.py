"""Where the columns of a term that nobody wrote come from."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

type GroupKey = tuple[str, ...]


@dataclass(frozen=True)
class Written:
    """A term of a variable's predictor, or what multiplies one of its group effects."""

    variable: str
    parameter: str
    place: int
    is_effect: bool = False


@dataclass(frozen=True)
class Alone:
    """A part of a written formula, as a term by itself."""

    text: str


@dataclass(frozen=True)
class Deviation:
    """An exposure minus its latent mean."""

    variable: str
    group: GroupKey


@dataclass(frozen=True)
class Between:
    """The between() of a part of a written formula."""

    text: str
    group: GroupKey


@dataclass(frozen=True)
class Mean:
    """The observed group means of a term's columns."""

    source: Origin
    group: GroupKey


@dataclass(frozen=True)
class Kept:
    """Some of a term's columns."""

    source: Origin
    columns: tuple[bool, ...]


@dataclass(frozen=True, eq=False)
class Shrinkage:
    """Estimates a new group's true means from m: a one, then its means of the sources' columns and of the exposures.

    The estimate is m @ linear - (m @ basis * noise / (noise + signal * members)) @ back.
    """

    sources: tuple[Origin, ...]
    exposures: tuple[str, ...]
    members: GroupKey | None  # the groups that are averaged, if not the rows
    linear: np.ndarray
    basis: np.ndarray
    signal: np.ndarray
    noise: np.ndarray
    back: np.ndarray


@dataclass(frozen=True, eq=False)
class BySize:
    """Gives a new group the values of fitted ones with as many members, by interpolation."""

    members: GroupKey | None
    sizes: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Estimated:
    """Columns with a value per group that the training data gave."""

    name: str
    group: GroupKey
    values: np.ndarray
    for_new: Shrinkage | BySize | None  # without it, a new group's values are zero


type Origin = Written | Alone | Deviation | Between | Mean | Kept | Estimated


@dataclass(frozen=True)
class Generated:
    origin: Origin
    stays_centred: bool = False  # the reported intercept holds at this term's mean, not at zero
    prior_sd: np.ndarray | float | None = None  # of its coefficients, in place of the default
    is_mean_only: bool = False  # it is part of the latent mean, but not of the rows' predictor
