"""Where the columns of a term that nobody wrote come from."""

from __future__ import annotations

from dataclasses import dataclass

type GroupKey = tuple[str, ...]


@dataclass(frozen=True)
class Written:
    """A term of a written formula, or what multiplies one of its group effects."""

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
class Mean:
    """The observed group means of a term's columns."""

    source: Origin
    group: GroupKey


@dataclass(frozen=True)
class Kept:
    """Some of a term's columns."""

    source: Origin
    columns: tuple[bool, ...]


type Origin = Written | Alone | Deviation | Mean | Kept


@dataclass(frozen=True)
class Generated:
    origin: Origin
    stays_centred: bool = False  # the reported intercept holds at this term's mean, not at zero
