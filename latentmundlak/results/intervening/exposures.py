"""The exposures of a model, and what it means for a row's value of each to move."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.columns import Term
from latentmundlak.design.sample import Sample
from latentmundlak.errors import ModelError, listing
from latentmundlak.expression.nodes import ZERO
from latentmundlak.formula.calls import GroupKey, Lazy, Special, has_latent, parts, specials
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.interventions import Intervention, MovedSample
from latentmundlak.results.intervening import followers, moves
from latentmundlak.results.intervening.moves import Move

PER_UNIT = "per unit"
_JUMP = 0.05  # the share of its range that a smooth column cannot cover in one step


@dataclass(frozen=True)
class Contrast:
    """One change of an exposure: a small step, or the step from its first level to another."""

    label: str
    direction: np.ndarray  # what one unit of the change adds to the exposure's columns
    step: float  # for central differences in that unit
    move: Move | None = None  # of every row's own value
    is_discrete: bool = False
    unit: str = PER_UNIT


@dataclass(eq=False)
class Exposure:
    """`others` are the columns that may have been computed from it, and `groups` those of its observed means."""

    builder: Builder
    expression: Lazy
    others: list[str]
    groups: list[GroupKey]
    source: "Exposure | None" = None  # the exposure that it is made from, so that its rows have no move of their own

    @property
    def name(self) -> str:
        return str(self.expression)

    @cached_property
    def columns(self) -> list[str]:
        """Those through which it moves. A lag is moved as it is."""
        is_term = isinstance(self.expression, Special)
        return [] if is_term else moves.value_columns(self.builder.sample, [self.expression])

    @cached_property
    def values(self) -> np.ndarray:
        return moves.columns_of(self.builder.design.sample, self.expression)

    @cached_property
    def _private(self) -> list[str]:
        """Its columns that stand nowhere else."""
        elsewhere = moves.value_columns(
            self.builder.sample, moves.written_expressions(self.builder.design), self.expression
        )
        return [name for name in self.columns if name not in elsewhere]

    @cached_property
    def _others(self) -> list[str]:
        return [name for name in self.others if name not in self.columns]

    @cached_property
    def _levels(self) -> tuple[np.ndarray, Any] | None:
        """Each row's level, or -1, and the levels, if it is a factor or has two values."""
        levels, values = self.builder.sample.levels_of(self.expression), self.values
        if levels is not None:
            return np.nan_to_num(values @ np.arange(1, len(levels)), nan=-1).astype(int), levels
        low, high = np.nanmin(values), np.nanmax(values)
        if values.shape[1] > 1 or ((low < values) & (values < high)).any():
            return None
        return np.where(np.isnan(values[:, 0]), -1, values[:, 0] == high), np.array([low, high])

    def _origin(self, sample: Sample) -> np.ndarray | None:
        """The one column of numbers that other columns may have been computed from."""
        if self._levels is not None:
            return (
                moves.columns_of(sample, self.expression)[:, 0] if self.columns and self.values.shape[1] == 1 else None
            )
        return followers.numbers_of(sample, self.columns[0]) if len(self.columns) == 1 and self._rates else None

    @cached_property
    def followers(self) -> dict[str, followers.Follower]:
        sample, groups = self.builder.design.sample, self.groups if isinstance(self.expression, LazyVariable) else []
        return {} if (x := self._origin(sample)) is None else followers.followers_of(sample, x, self._others, groups)

    @cached_property
    def unfollowed(self) -> list[str]:
        """Columns that were made from it in some way that cannot be repeated."""
        sample, others = self.builder.design.sample, [name for name in self._others if name not in self.followers]
        return [] if self._levels or (x := self._origin(sample)) is None else followers.functions_of(sample, x, others)

    def _with_followers(self, columns: dict[str, Any]) -> dict[str, Any]:
        if not self.followers:
            return columns
        sample = self.builder.sample
        old, new = self._origin(sample), self._origin(MovedSample(sample, Intervention(columns)))
        assert old is not None and new is not None
        return {
            name: sample.column(name).to_numpy(float) + own.change(old, new) for name, own in self.followers.items()
        } | columns

    @cached_property
    def _rates(self) -> dict[str, np.ndarray]:
        if self.values.shape[1] > 1:
            return {}
        names = self.columns if len(self.columns) == 1 else self._private
        return moves.gradient(self.builder.sample, self.expression, names, may_turn=self._private == self.columns)

    @cached_property
    def contrasts(self) -> list[Contrast]:
        if self._levels is not None:
            return self._discrete(*self._levels)
        width, now = self.values.shape[1], moves.columns_of(self.builder.sample, self.expression)
        step = moves.step_for(self.values, now)
        if width > 1:
            return [Contrast(f"{self.name}[{index}]", np.eye(width)[index], step) for index in range(width)]
        is_movable = self.source is None and (self._rates or not self.columns)
        move = self._move(step) if is_movable else None
        return [Contrast(self.name, np.ones(1), step, move)]

    def _move(self, step: float) -> Move:
        if not self.columns:
            low, high = (moves.shifted(self.builder, self.expression, np.full((1, 1), s)) for s in (-step, step))
            return Move(low, high, 2 * step)
        sides = [self._nudged(-step), self._nudged(step)]
        if self._private == self.columns and not isinstance(self.expression, LazyVariable):
            donors = self._donors(Move(Intervention(sides[0]), Intervention(sides[1]), 2 * step))
            sides = [side | {name: side[name][donors] for name in self._rates} for side in sides]
        low, high = (moves.with_columns(self.builder, side, is_set=False) for side in sides)
        return Move(low, high, 2 * step, isinstance(self.expression, LazyVariable) and not _curved(self))

    def _nudged(self, amount: float) -> dict[str, np.ndarray]:
        column = self.builder.sample.column
        return self._with_followers(
            {name: column(name).to_numpy(float) + amount * rate for name, rate in self._rates.items()}
        )

    def _donors(self, move: Move) -> np.ndarray:
        """A row in which the expression is flat or kinked takes the columns of the row with the nearest value."""
        values = self.values[:, 0]
        is_moved = np.abs(moves.difference(self.builder.sample, self.expression, move)[:, 0] - 1) < 1e-6
        good = np.flatnonzero(is_moved)[np.argsort(values[is_moved])]
        if not len(good):
            return np.arange(len(values))
        nearest = good[np.minimum(np.searchsorted(values[good], values), len(good) - 1)]
        return np.where(is_moved | np.isnan(values), np.arange(len(values)), nearest)

    def _discrete(self, codes: np.ndarray, levels: Any) -> list[Contrast]:
        sample, width = self.builder.design.sample, len(levels) - 1
        gap = 1.0 if isinstance(levels, pd.Index) else float(np.ptp(levels))
        unit = PER_UNIT if gap == 1 else f"from {levels[0]:g} to {levels[1]:g}"
        fixed = [*self._private, *followers.fixed_by(sample, codes, [*self.columns, *self._others])]
        is_movable = self.source is None and set(self.columns) <= set(fixed)

        def at_level(level: int) -> Intervention:
            donor = np.full(sample.size, np.argmax(codes == level))
            if not self.columns:
                now = moves.columns_of(self.builder.sample, self.expression)
                return moves.shifted(self.builder, self.expression, self.values[donor] - now)
            columns = {name: sample.column(name).array.take(donor) for name in fixed}
            return moves.with_columns(self.builder, self._with_followers(columns), is_set=True)

        first = at_level(0) if is_movable else None
        return [
            Contrast(
                f"{self.name}[{levels[level]}]" if width > 1 else self.name,
                gap * np.eye(width)[level - 1],
                moves.STEP,
                None if first is None else Move(first, at_level(level), 1.0, bool(self.columns) and not _curved(self)),
                True,
                unit,
            )
            for level in range(1, len(levels))
        ]

    @cached_property
    def reach(self) -> Intervention:
        """Touches all that a move of the rows would, also where there is no such move."""
        move = self.contrasts[0].move
        touched = Intervention(dict.fromkeys(self.columns), true_values={self.name: ZERO})
        return touched if move is None else move.high

    @cached_property
    def _unheld(self) -> "Exposure":
        """Its terms' shapes show only in the data as it is, since a held moderator may make one flat."""
        is_held = self.builder.sample is not self.builder.design.sample
        return replace(self, builder=Builder(self.builder.table)) if is_held else self

    def check_smooth(self, term: Term, contrast: Contrast) -> None:
        """Refuses a term in which the exposure has steps, since a slope would miss them or be infinite."""
        move = contrast.move
        curves = [e for e in term.expressions if not isinstance(e, LazyVariable | Special) and not has_latent(e)]
        if move is None or contrast.is_discrete or term.source is None or not any(map(move.high.touches, curves)):
            return
        sample, move = self.builder.design.sample, self._unheld.contrasts[0].move or move
        is_known = np.ones(sample.size, dtype=bool)
        for name in moves.value_columns(sample, term.expressions):
            is_known &= ~sample.gaps(name)
        rows = None if is_known.all() else np.flatnonzero(is_known)
        try:
            low, high = (term.observed(MovedSample(sample, side).rows(rows)) for side in (move.low, move.high))
        except ModelError:
            low = high = np.zeros((1, 1))
        self._check_slope(term.name, low, high)

    def _check_slope(self, name: str, low: np.ndarray, high: np.ndarray) -> None:
        steps, ranges = np.abs(high - low), np.fmax.reduce(high) - np.fmin.reduce(high)
        if not (steps > 0).any() or (steps > _JUMP * ranges + 1e-9 * np.abs(high)).any():
            raise ModelError(f"{name} has no slope in {self.name}")

    def change_of(self, term: Term, contrast: Contrast) -> np.ndarray | None:
        """Of the term's columns in each row, per unit."""
        if (move := contrast.move) is None or not move.high.touches_term(term):
            return None
        self.check_smooth(term, contrast)
        low, high = (term.observed(MovedSample(self.builder.sample, side).all_rows) for side in (move.low, move.high))
        return np.asarray((high - low) / move.span)

    def lasting_change(self, lazy: Lazy, contrast: Contrast) -> np.ndarray | None:
        """Of an expression or its lag, when the exposure moves at all times. A deviation from its mean has none."""
        while isinstance(lazy, Special) and lazy.kind == "lag" and str(lazy) != self.name:
            lazy = lazy.x
        if contrast.move is None or specials(lazy) or not contrast.move.high.touches(lazy):
            return None
        if not contrast.is_discrete and not isinstance(lazy, LazyVariable):
            sample, move = self.builder.design.sample, self._unheld.contrasts[0].move or contrast.move
            self._check_slope(
                str(lazy), *(moves.columns_of(MovedSample(sample, side), lazy) for side in (move.low, move.high))
            )
        return np.nan_to_num(moves.difference(self.builder.sample, lazy, contrast.move))


def exposures_of(builder: Builder, expressions: list[Lazy], fixed: list[str]) -> dict[str, Exposure]:
    """By name, in order. The `fixed` columns follow no exposure."""
    design = builder.design
    others = [n for n in moves.value_columns(builder.sample, moves.written_expressions(design)) if n not in fixed]
    observed = [s for s in moves.written_specials(design) if s.kind in ("between", "within") and not s.is_latent]

    def exposure(lazy: Lazy) -> Exposure:
        groups = dict.fromkeys(s.group for s in observed if s.variable == str(lazy) and s.group)
        return Exposure(builder, lazy, others, list(groups))

    found = {str(lazy): exposure(lazy) for lazy in expressions}
    sources: list[Exposure] = []
    for own in sorted(found.values(), key=lambda each: len(list(parts(each.expression)))):
        own.source = next((other for other in sources if set(own.columns) & set(other.reach.columns)), None)
        if (
            own.source is None
            and len(own.columns) == 1
            and own.contrasts[0].move is None
            and not own.contrasts[0].is_discrete
        ):
            own.source = exposure(LazyVariable(own.columns[0]))  # the mean of a spline or a square is that of a column
            found[own.source.name] = own.source
            sources.append(own.source)
        elif own.source is None:
            sources.append(own)
    return found


def _curved(exposure: Exposure) -> list[str]:
    return [name for name, follower in exposure.followers.items() if not follower.shape.is_linear]


def note_on(exposure: Exposure) -> str:
    curved = _curved(exposure)
    notes = {f"{listing(curved)} moves with it": curved, f"{listing(exposure.unfollowed)} stays": exposure.unfollowed}
    return "; ".join(note for note, names in notes.items() if names)
