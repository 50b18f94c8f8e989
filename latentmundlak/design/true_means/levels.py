"""An exposure and the terms beside it, as one level of the model sees them."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from scipy import stats

from latentmundlak.design.measured.own_levels import as_codes
from latentmundlak.design.origins import Terms
from latentmundlak.design.plug_ins import link_slope
from latentmundlak.design.records import Variable
from latentmundlak.design.true_means.moments import Directions, Moments, Strata
from latentmundlak.spec.terms import GroupKey, Origin, Shrinkage

_SAME_MEAN = 1e-3  # the share of its variance by which a rounded group mean may differ from the exact one
_CLOSE = 0.1  # of the steps between sorted random rows, about so many are under a quarter of the median step
_ENOUGH_ROWS = 20_000
_STEADY = 0.25  # of the scatter that the groups' spreads would have in random rows


class Level:
    """Holds a one, the terms' columns and the exposures, all standardised. Matrices stand for combinations of these."""

    def __init__(
        self,
        terms: Terms,
        variable: Variable,
        group: GroupKey,
        origins: Iterable[Origin],
        others: Iterable[GroupKey] = (),
        exposures: Iterable[str] = (),
    ) -> None:
        """`others` are the variable's further levels, and `exposures` further variables."""
        self.terms, self.variable, self.group, self.sample = terms, variable, group, terms.sample
        self.origins, self.exposures = list(dict.fromkeys(origins)), list(dict.fromkeys([variable.name, *exposures]))
        others = list(others)
        outer = [other for other in others if self.sample.nests(group, other) and not self.sample.nests(other, group)]
        self.outer = self.sample.finest_first(outer)[0] if outer else None
        others = [other for other in others if not self.sample.nests(group, other)]
        inner = self.sample.finest_first(other for other in others if self.sample.nests(other, group))
        self.members, self.crossed = inner[-1] if inner else None, [other for other in others if other not in inner]
        blocks = [terms.observed(origin, self.sample) for origin in self.origins]
        blocks += [terms.variables[name].on_rows(self.sample)[:, None] for name in self.exposures]
        ends = 1 + np.cumsum([block.shape[1] for block in blocks])
        keys = [*self.origins, *self.exposures]
        self.places = {key: np.arange(end - b.shape[1], end) for key, end, b in zip(keys, ends, blocks, strict=True)}
        self.columns = np.hstack([np.ones((self.sample.size, 1)), *blocks])
        is_seen = np.isfinite(blocks[len(self.origins)][:, 0])
        self.seen_rows = None if is_seen.all() else np.flatnonzero(is_seen)
        centres, scales = np.nanmean(self.columns, axis=0), np.nanstd(self.columns, axis=0)
        centres[0], self.scales = 0, np.where(scales > 1e-14 * np.abs(centres), scales, np.inf)
        self.scales[0] = 1
        self.columns -= centres
        self.columns /= self.scales
        np.nan_to_num(self.columns, copy=False)
        self.centres, self._from_raw = centres, np.diag(1 / self.scales)
        self._from_raw[0] -= centres / self.scales

    def of(self, keys: Iterable[Origin | str]) -> np.ndarray:
        """The columns of these terms or exposures."""
        places = np.concatenate([np.arange(0), *(self.places[key] for key in keys)])
        return np.equal.outer(np.arange(len(self.scales)), places).astype(float)

    @cached_property
    def target(self) -> np.ndarray:
        return self.of([self.variable.name])

    @cached_property
    def whole(self) -> Moments:
        return self._moments(None)

    @cached_property
    def seen(self) -> Moments:
        """Over the rows in which the variable was measured."""
        return self.whole if self.seen_rows is None else self._moments(self.seen_rows)

    def _moments(self, rows: np.ndarray | None) -> Moments:
        strata = Strata(self.sample, self.group, self.members, rows)
        return Moments(strata, *strata.swept(self.columns, self.group, self.crossed))

    @cached_property
    def unit(self) -> float:
        """One unit of the target, on the scale of the variable's link."""
        return float(self.scales[self.places[self.variable.name].item()] * link_slope(self.variable, self.sample))

    def outer_codes(self) -> np.ndarray:
        """Each group's place among those of the next level up."""
        own, codes = self.sample.grouping(self.group), np.zeros(self.whole.strata.count, dtype=np.intp)
        if self.outer is not None:
            codes[own.codes] = self.sample.grouping(self.outer).codes
        return codes

    def shrinkage(self, linear: np.ndarray, found: Directions) -> Shrinkage:
        """The record names only what the estimate reads, so that new rows need no more."""
        linear, basis = self._from_raw @ linear, self._from_raw @ found.basis
        is_read = linear.any(axis=1) | basis.any(axis=1)
        sources = tuple(origin for origin in self.origins if is_read[self.places[origin]].any())
        exposures = tuple(name for name in self.exposures if is_read[self.places[name]].any())
        rows = np.concatenate([[0], *(self.places[key] for key in (*sources, *exposures))])
        return Shrinkage(
            sources, exposures, self.members, linear[rows], basis[rows], found.signal, found.noise, found.back
        )

    def varies(self, origin: Origin, group: GroupKey | None = None) -> bool:
        return varies(self.terms, origin, group or self.group)

    def given(self, origins: Iterable[Origin]) -> np.ndarray:
        """The constant and these group-level terms, but for observed means of random rows, which share their noise."""
        columns = self.of(origins)
        varying = self.of(origin for origin in self.origins if self.varies(origin))
        means = (self.whole.all_means - self.whole.all_means.mean(axis=0)) * np.nan_to_num(self.scales, posinf=0)
        own, theirs = means @ columns, means @ varying
        squares = np.square(own).sum(axis=0)
        is_same = np.square(theirs).sum(axis=0)[:, None] + squares - 2 * theirs.T @ own < _SAME_MEAN * squares
        for index in np.flatnonzero(is_same.any(axis=0)):  # a group's arm or sex is no mean of random rows
            is_same[:, index] &= len(np.unique(self.columns[:, columns[:, index].argmax()])) > 2
        for index in np.flatnonzero(is_same.any(axis=1)):
            place = int(varying[:, index].argmax())
            owner = next(origin for origin in self.origins if place in self.places[origin])
            is_same[index] &= not (self.is_steady(place) or self.is_scheduled(owner))
        return np.hstack([np.eye(len(self.scales), 1), columns[:, ~is_same.any(axis=0)]])

    def scatter(self, place: int) -> float:
        """How much a column's spread differs between groups: near one in random rows, and zero in a fixed design."""
        moments = self.seen
        squares = np.bincount(moments.strata.codes, moments.deviations[:, place] ** 2)
        sizes = np.bincount(moments.strata.codes)
        variances, sizes = squares[sizes > 1] / (sizes[sizes > 1] - 1), sizes[sizes > 1]
        typical = (np.bincount(sizes, variances) / np.maximum(np.bincount(sizes), 1))[sizes]
        ratios = np.divide(variances, typical, out=np.ones(len(sizes)), where=typical > 1e-12)
        return float(np.mean(np.square(ratios - 1) * (sizes - 1) / 2)) if len(sizes) else 0.0

    def is_steady(self, place: int) -> bool:
        return self.scatter(place) < _STEADY

    def is_scheduled(self, origin: Origin) -> bool:
        """Whether the term steps through each group, as age does in a panel. Its observed mean is then no accident."""
        term, grouping = self.terms[origin], self.sample.grouping(self.group)
        if self.members is not None or term.special is not None:
            return False
        columns = [as_codes(self.sample.column(name)) for name in term.names() if name in self.sample.frame.columns]
        varying = [column for column in columns if grouping.varies(column).any()]
        return bool(varying) and all(_keeps_apart(column, grouping.codes) for column in varying)

    def is_design(self, origin: Origin, given: np.ndarray) -> bool:
        """Whether the term's means vary less than chance allows, among groups of one size. Time's do."""
        if any(not self.varies(origin, other) for other in self.crossed):
            return True
        moments, columns = self.whole, self.of([origin])
        noise = moments.chance * np.trace(columns.T @ moments.within @ columns)
        between, freedom = moments.between_alike(columns, given)
        return bool(between < noise * moments.least_ratio(freedom))


def _keeps_apart(values: np.ndarray, codes: np.ndarray) -> bool:
    """Independent rows are as likely to be close as to be any other distance apart. Successive occasions are not."""
    rows = np.flatnonzero(codes % (1 + len(codes) // _ENOUGH_ROWS) == 0)
    rows = rows[np.lexsort([values[rows], codes[rows]])]
    steps = np.diff(values[rows])[np.diff(codes[rows]) == 0]
    close = np.sum(steps <= np.median(steps) / 4) if len(steps) else 0
    return bool(close < _CLOSE / 3 * len(steps) and stats.binom.cdf(close, len(steps), _CLOSE) < 1e-3)


def varies(terms: Terms, origin: Origin, group: GroupKey) -> bool:
    def check() -> bool:
        return bool(terms.sample.grouping(group).varies(terms.observed(origin, terms.sample)).any())

    return terms.cached(("varies", origin, group), check)
