"""How columns vary within and between the groups of one level."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats

from latentmundlak.design.sample import Sample
from latentmundlak.design.stages import to_effective_size, unit_weights
from latentmundlak.design.weights import effective_counts, equal_if_none
from latentmundlak.formula.calls import GroupKey
from latentmundlak.support.sums import means_by

_RANK = 1e-10  # a direction with less than this share of its columns' variance is rounding
_LEAST_SWEPT = 10  # the means of smaller crossed groups are mostly noise, and stay part of it
_SWEEPS = 4


class Strata:
    """A level's groups and their members: the rows, or the groups of the next level down."""

    def __init__(self, sample: Sample, group: GroupKey, members: GroupKey | None, rows: np.ndarray | None) -> None:
        grouping = sample.grouping(group)
        self.sample, self.group, self.rows, self.count = sample, group, sample.rows(rows), grouping.size
        self.codes, self._member_codes = self.rows.pick(grouping.codes), None
        self.weights = self._row_weights = None if sample.weights is None else self.rows.pick(sample.weights)
        self._has_weight = np.bincount(self.codes, self.weights, self.count) > 0
        if members is not None:
            member_of_row = self.rows.pick(sample.grouping(members).codes)
            pairs = member_of_row * grouping.size + self.codes
            _, firsts, self._member_codes = np.unique(pairs, return_index=True, return_inverse=True)
            self.codes = self.codes[firsts]
            if self._row_weights is not None:
                is_met = np.bincount(self._member_codes, self._row_weights) > 0
                self.weights = unit_weights(sample, members)[member_of_row[firsts]] * is_met
                self._row_weights = equal_if_none(self._row_weights, self._member_codes)
        if self.weights is not None:
            self.weights = equal_if_none(self.weights, self.codes)
        # Under sampling weights, the likelihood makes a mean as noisy as that of so many equal members.
        self.sizes = effective_counts(self.codes, self.weights, self.count)

    @cached_property
    def group_weights(self) -> np.ndarray:
        """They add up to the effective number of the groups that have members."""
        return to_effective_size(
            unit_weights(self.sample, self.group) * self._has_weight, np.zeros(self.count, np.intp)
        )

    def of_members(self, columns: np.ndarray) -> np.ndarray:
        """`columns` has all the sample's rows."""
        values = self.rows.pick(columns)
        return (
            values
            if self._member_codes is None
            else means_by(values, self._member_codes, len(self.codes), self._row_weights)
        )

    def means(self, members: np.ndarray) -> np.ndarray:
        return means_by(members, self.codes, self.count, self.weights)

    def scaled(self, members: np.ndarray) -> np.ndarray:
        """So that their squares are weighted, and each group's weights add up to its size."""
        if self.weights is None:
            return members
        totals = np.bincount(self.codes, self.weights, self.count)
        return members * np.sqrt(self.weights * (self.sizes / np.where(totals > 0, totals, 1))[self.codes])[:, None]

    def swept(self, columns: np.ndarray, group: GroupKey, crossed: list[GroupKey]) -> tuple[np.ndarray, int]:
        """The columns without the effects of large crossed groups, and how many effects that took."""
        own = self.rows.pick(self.sample.grouping(group).codes)
        groupings = [g for g in map(self.sample.grouping, crossed) if g.size * _LEAST_SWEPT <= self.sample.size]
        columns = columns.copy() if groupings else columns
        for grouping in groupings * _SWEEPS:
            values = self.rows.pick(columns)
            deviations = values - means_by(values, own, self.count)[own]
            columns -= means_by(deviations, self.rows.pick(grouping.codes), grouping.size)[grouping.codes]
        return columns, sum(grouping.size - 1 for grouping in groupings)


@dataclass(frozen=True)
class Directions:
    """Combinations of columns that are uncorrelated both within and between groups."""

    basis: np.ndarray  # from the columns
    back: np.ndarray  # to the columns that were decomposed
    signal: np.ndarray  # the variance of their true means
    noise: np.ndarray  # the variance within groups
    is_fixed: np.ndarray  # their means vary less than chance allows


class Moments:
    """The first column is the constant. Combinations of the columns are matrices with a row for each.

    Under sampling weights the moments are the population's, and the degrees of freedom are effective ones.
    """

    def __init__(self, strata: Strata, columns: np.ndarray, spent: int = 0) -> None:
        members = strata.of_members(columns)
        self.strata, self.all_means, self.is_seen = strata, strata.means(members), strata.group_weights > 0
        self.means, self.sizes = self.all_means[self.is_seen], strata.sizes[self.is_seen]
        self.weights = strata.group_weights[self.is_seen]
        self.count = float(self.weights.sum())
        self.deviations = strata.scaled(members - self.all_means[strata.codes])
        self.freedom = max(float(self.weights @ (self.sizes - 1)) - spent, 1)
        self.within = (self.deviations.T * strata.group_weights[strata.codes]) @ self.deviations / self.freedom
        self.chance = float(self.weights @ (1 / self.sizes) / self.count)  # a mean's variance, per unit of that within

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """The seen groups' values, so that their squares are weighted."""
        return np.asarray((values.T * np.sqrt(self.weights)).T)

    def squares(self, values: np.ndarray) -> np.ndarray:
        """The sums of squares and products of the seen groups' values."""
        scaled = self.scaled(values)
        return np.asarray(scaled.T @ scaled)

    def variance(self, values: np.ndarray) -> np.ndarray:
        """Of the seen groups' values."""
        return np.asarray(self.weights @ np.square(values - self.weights @ values / self.count) / self.count)

    @cached_property
    def products(self) -> np.ndarray:
        return self.squares(self.means)

    def net_within(self, targets: np.ndarray, given: np.ndarray) -> np.ndarray:
        """The targets, less their regression on `given` within groups."""
        return targets - given @ slopes(self.within, targets, given)

    def net_between(self, targets: np.ndarray, given: np.ndarray) -> np.ndarray:
        """The targets, less their regression on the groups' means of `given`, which holds the constant."""
        return targets - given @ slopes(self.products, targets, given)

    def between(self, residuals: np.ndarray, freedom: float) -> np.ndarray:
        return self.squares(self.means @ residuals) / freedom

    def between_alike(self, targets: np.ndarray, given: np.ndarray) -> tuple[float, float]:
        """The total variance of the targets' means among groups of one size, and its degrees of freedom."""
        distinct, classes = np.unique(self.sizes.round(), return_inverse=True)
        classes = classes if 10 * len(distinct) <= len(classes) else 0 * classes
        own, known = (
            self.scaled(m - means_by(m, classes, len(distinct), self.weights)[classes])
            for m in (self.means @ targets, self.means @ given)
        )
        whitening = whitened(known.T @ known)
        freedom = max(self.freedom_within(classes) - whitening.shape[1], 1)
        return float(np.square(own).sum() - np.square((known @ whitening).T @ own).sum()) / freedom, freedom

    def between_freedom(self, given: np.ndarray) -> float:
        return max(self.count - given.shape[1], 1)

    def freedom_within(self, classes: np.ndarray) -> float:
        """What the seen groups' values keep, once each class's mean is taken out."""
        totals, squares = (np.bincount(classes, weights) for weights in (self.weights, self.weights**2))
        return float(self.count - np.sum(squares[totals > 0] / totals[totals > 0]))

    def directions(self, targets: np.ndarray, given: np.ndarray) -> Directions:
        """Variance ratios that differ only as chance would make them get their common mean."""
        residuals, freedom = self.net_between(targets, given), self.between_freedom(given)
        within, between = targets.T @ self.within @ targets, self.between(residuals, freedom)
        whitening = whitened(within + between)
        noise, rotation = np.linalg.eigh(whitening.T @ within @ whitening)
        basis, noise = whitening @ rotation, np.clip(noise, _RANK, 1)
        ratios = (1 - noise) / (self.chance * noise)
        is_fixed = ratios < self._edges(len(ratios), freedom)[0] * self.least_ratio(freedom)
        if not is_fixed.all():
            low, high = np.multiply(self._edges(len(ratios), freedom), max(np.median(ratios[~is_fixed]), 1))
            is_alike = ~is_fixed & (ratios >= low) & (ratios <= high)
            ratios[is_alike] = ratios[is_alike].sum() / max(is_alike.sum(), 1)
        signal = np.maximum(ratios - 1, 0) * self.chance * noise
        return Directions(residuals @ basis, basis.T @ (within + between), signal, noise, is_fixed)

    def least_ratio(self, freedom: float) -> float:
        """Means whose variance is a smaller share than this of what chance gives are not those of random rows."""
        return min(float(stats.f.ppf(1e-3, freedom, self.freedom)), 0.9)

    def _edges(self, count: int, freedom: float) -> tuple[float, float]:
        """The Marchenko-Pastur range of so many sample variance ratios, if all the true ones are one."""
        between, within = np.sqrt(max(count - 1, 0) / freedom), min(np.sqrt(max(count - 1, 0) / self.freedom), 0.9)
        return float((max(1 - between, 0) / (1 + within)) ** 2), float(((1 + between) / (1 - within)) ** 2)


def slopes(products: np.ndarray, targets: np.ndarray, given: np.ndarray) -> np.ndarray:
    whitening = whitened(given.T @ products @ given)
    return whitening @ (whitening.T @ (given.T @ products @ targets))


def whitened(covariance: np.ndarray) -> np.ndarray:
    """A basis in which the covariance is the identity, without its null directions. The columns have unit scale."""
    variances, directions = np.linalg.eigh(covariance)
    is_real = variances > _RANK * max(variances.max(initial=0), 1)
    return directions[:, is_real] / np.sqrt(variances[is_real])


def chance_shares(signal: np.ndarray, noise: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For each group and direction, the share of its mean's variance that is sampling noise."""
    return noise / (noise + signal * sizes[:, None])
