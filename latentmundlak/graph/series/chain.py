"""Links each row of a series to the one before it, and gives its unknown values their normals."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from latentmundlak.design.lags import latest_before, occasions
from latentmundlak.design.records import Design, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.expression.nodes import Node, StandardNormal, Unit, add_all, data, indicator
from latentmundlak.formula.calls import column_names
from latentmundlak.graph.pieces import Piece
from latentmundlak.graph.scope import Scope
from latentmundlak.spec.series import Series


@dataclass(frozen=True)
class _Unknowns:
    """One variable's, on one level: each is `centre + scale * normal`."""

    normal: StandardNormal
    rows: np.ndarray  # marks them


class Chain:
    """A row that no other follows, as one of several at the same time, is a leaf. New rows may follow training rows."""

    def __init__(self, scope: Scope, series: Series) -> None:
        design, sample = scope.design, scope.sample
        self.scope, self.series = scope, series
        self.members = [design.variables[member.variable] for member in series.members]
        for key in design.groups():
            scope.units.group(key)  # the units made here must know them all
        self.rows, self.group = scope.units.rows, scope.units.group(series.clock.group)
        # A lag reads a variable wherever the sample has it, even if nothing else may.
        is_read = {v: v.name not in scope.knowledge.hidden and has_columns(v, sample) for v in self.members}
        self.readings = {variable: variable.measurements(sample, reads) for variable, reads in is_read.items()}
        own, training = occasions(sample, series.clock)
        is_kept = _on_training_chain(design, series)
        self.is_unknown = {v: ~reading.is_exact & (sample.is_new or is_kept) for v, reading in self.readings.items()}
        unknowns = np.sum([*self.is_unknown.values()], axis=0)
        earlier = training[is_kept & sample.is_new]
        is_linked = _is_linked(own, earlier, unknowns) if sample.is_new else is_kept
        sources, gaps = latest_before(own, pd.concat([earlier, own[is_linked]]))
        self.is_first, self.follows_training = sources < 0, (sources >= 0) & (sources < len(earlier))
        self.previous = np.concatenate([earlier.index, own.index[is_linked]]).astype(np.intp)[sources]
        since_start = np.clip(own["time"] - training["time"].min(), 0, 2**series.horizon)
        has_start = any("start_sd" in member.series_priors for member in self.members)
        self.steps = series.pace * np.where(self.is_first, since_start * has_start, gaps).astype(np.int64)
        is_open = (unknowns > 0) & is_linked
        follows_open = ~self.is_first & ~self.follows_training
        follows_open[follows_open] = is_open[self.previous[follows_open]]
        self.touches_unknown = (unknowns > 0) | follows_open
        levels = [
            (self.rows, (unknowns > 0) & ~is_linked),
            *self._levels(is_open, follows_open, own["time"].to_numpy()),
        ]
        self._unknowns = {variable: self._normals(variable, levels) for variable in self.members}

    def _levels(
        self, is_open: np.ndarray, follows_open: np.ndarray, times: np.ndarray
    ) -> list[tuple[Unit, np.ndarray]]:
        """Nested dissection: every other unknown row of a run with the rows it touches, and so on with the rest."""
        runs, places = np.arange(self.rows.size), np.ones(self.rows.size, dtype=np.intp)
        for row in np.flatnonzero(follows_open)[np.argsort(times[follows_open], kind="stable")]:
            runs[row], places[row] = runs[self.previous[row]], places[self.previous[row]] + 1
        lengths, groups = np.bincount(runs, is_open, len(runs))[runs], self.rows.parents[self.group]
        found, coarser = [], {unit: self.rows.parents[unit] for unit in (self.group, *self.group.parents)}
        for level in reversed(range(int(lengths.max()).bit_length())):
            blocks = np.where(lengths >= 2**level, runs * len(runs) + ((places - 1) >> (level + 1)), -1 - groups)
            _, examples, codes = np.unique(blocks, return_index=True, return_inverse=True)
            parents = {unit: own[examples] for unit, own in coarser.items()}
            unit = Unit("runs of gaps", len(examples), parents, self.rows.relatives)
            self.rows.parents[unit] = coarser[unit] = codes
            found.append((unit, is_open & (places & -places == 2**level)))
        return found[::-1]

    def _normals(self, variable: Variable, levels: list[tuple[Unit, np.ndarray]]) -> list[_Unknowns]:
        found = []
        for level, (unit, is_here) in enumerate(levels):
            if (rows := is_here & self.is_unknown[variable]).any():
                active = rows if unit is self.rows else np.bincount(self.rows.parents[unit], rows, unit.size) > 0
                found.append(_Unknowns(StandardNormal(f"{variable.true_name}@{level}", unit, active), rows))
        return found

    def placing(self, variable: Variable) -> tuple[np.ndarray, Node]:
        """Each row's value, or roughly where it lies, and the scale of the unknown ones."""
        reading, training = self.readings[variable], variable.measurements(self.scope.design.sample)
        seen = training.primary[training.observed]
        return np.where(reading.observed, reading.primary, seen.mean()), data(seen.std())

    def values(self, variable: Variable, rows: np.ndarray, unit: Unit) -> Node:
        """The true values of `rows`, for the elements of a unit that are those rows or follow them."""
        centres, scale = self.placing(variable)
        normals = (indicator(own.rows[rows], unit) * (scale * own.normal) for own in self._unknowns[variable])
        return data(centres[rows], unit, is_value=True) + add_all(normals)

    def flattening(self, variable: Variable) -> list[Piece]:
        """Takes the normals' own density out again: the equations of the series give an unknown value its law."""
        scale, pieces = self.placing(variable)[1], []
        for normal in self.normals_of(variable):
            mask = indicator(np.ones(1) if normal.active is None else normal.active, normal.home)
            pieces.append(Piece(-mask, data(0), scale * scale, scale * normal, normal.home))
        return pieces

    def normals_of(self, variable: Variable) -> list[StandardNormal]:
        return [own.normal for own in self._unknowns[variable]]


def has_columns(variable: Variable, sample: Sample) -> bool:
    names = column_names(variable.spec.response.expression)
    return all(name in sample.frame for name in names if name in sample.training.frame)


def _on_training_chain(design: Design, series: Series) -> np.ndarray:
    """Rows in which nothing was measured count as time passing, unless some unknown value is needed anyway."""
    members = [design.variables[member.variable] for member in series.members]
    readings = [member.measurements(design.sample) for member in members]
    is_empty = ~np.any([reading.observed for reading in readings], axis=0)
    is_full = np.all([reading.is_exact for reading in readings], axis=0)
    is_needed = any(member.inputs for member in series.members) or not (is_empty | is_full).all()
    for user in design.variables.values():
        written = user.spec.response.specials()
        lagged = [special.x for special in written if special.is_latent_lag and user in members]
        uses = (s for s in written if s.is_latent and not s.is_by_group and s not in lagged)
        is_needed |= any(design.variables.get(special.variable) in members for special in uses)
    return np.asarray(~is_empty | is_needed)


def _is_linked(own: pd.DataFrame, earlier: pd.DataFrame, unknowns: np.ndarray) -> np.ndarray:
    """Of new rows at one time, the last of the best known stands for it, unless a training row is better known."""
    keys = ["group", "time"]
    is_best = ~own.iloc[np.argsort(-unknowns, kind="stable")].duplicated(keys, keep="last").sort_index()
    is_taken = pd.MultiIndex.from_frame(own[keys]).isin(pd.MultiIndex.from_frame(earlier[keys]))
    return np.asarray(is_best.to_numpy() & ~(is_taken & (unknowns > 0)))
