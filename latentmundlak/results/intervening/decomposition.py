"""Splits an expression's variance over the fitted rows into levels, as a random-effects analysis of variance does."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from latentmundlak.design.records import Variable
from latentmundlak.design.stages import population_weights
from latentmundlak.expression.nodes import ONE, Node, Unit, finer, spread, values_of
from latentmundlak.expression.polynomials import assembled, expanded
from latentmundlak.formula.calls import GroupKey
from latentmundlak.results.intervening.averages import Averages, row_weights, sampling_weights
from latentmundlak.results.intervening.resampling import Resampling, probed_draws
from latentmundlak.support.sums import means_by, summing_matrix


@dataclass(frozen=True)
class _Squares:
    """Of the data's columns, as matrices, and of the whole expression, by draw."""

    among_means: tuple[np.ndarray, np.ndarray]  # the variance of the groups' means, whatever their sizes
    inside: tuple[np.ndarray, np.ndarray]  # the sum of squares about those means
    inside_factors: np.ndarray | float = 1.0  # which the draws of that have been resampled by


class _Analysis:
    def __init__(self, averages: Averages, node: Node, variable: Variable) -> None:
        self.averages, self.rows = averages, averages.builder.units.rows
        own = averages.builder.units.of(variable)
        self.weights = spread(row_weights(averages.builder, variable), own, self.rows)
        self.sampling = spread(sampling_weights(averages.builder, variable), own, self.rows)
        if own is not self.rows:  # each group counts once
            self.weights = self.weights / np.bincount(self.rows.parents[own])[self.rows.parents[own]]
        polynomial = expanded(node)
        plain = {key: weight for key, weight in polynomial.items() if all(part.unit is None for part in key)}
        self.rest = assembled({key: weight for key, weight in polynomial.items() if key not in plain})
        plain = {key: weight for key, weight in plain.items() if weight.unit is not None}
        columns = [spread(values_of(weight), weight.unit, self.rows) for weight in plain.values()]
        self.columns = np.column_stack([np.empty((self.rows.size, 0)), *columns])
        self.columns -= np.average(self.columns, axis=0, weights=self.weights)
        slopes = [averages.scalar(assembled({key: ONE})) for key in plain]
        self.slopes = np.reshape(slopes, (len(plain), averages.fit.size))
        self._probes = probed_draws(averages.fit.size)
        self._rest_at_probes: np.ndarray | float = 0.0  # on the rows, once it has been streamed

    def codes(self, unit: Unit | None) -> np.ndarray:
        if unit is None:
            return np.zeros(self.rows.size, dtype=np.intp)
        return np.arange(unit.size) if unit is self.rows else self.rows.parents[unit]

    def _means(self, unit: Unit | None) -> tuple[np.ndarray, np.ndarray]:
        """The groups' sizes, and their means of the columns."""
        codes = self.codes(unit)
        sizes = np.bincount(codes, self.weights)
        sums = summing_matrix(codes, len(sizes)) @ (self.columns * self.weights[:, None])
        return sizes, sums / np.maximum(sizes, 1e-300)[:, None]

    def _inside(self, unit: Unit | None) -> np.ndarray:
        deviations = self.columns - self._means(unit)[1][self.codes(unit)]
        return np.asarray(deviations.T @ (deviations * self.weights[:, None]))

    def form(self, matrix: np.ndarray) -> np.ndarray:
        return np.asarray((self.slopes * (matrix @ self.slopes)).sum(axis=0))

    def group_shares(self, level: GroupKey | None) -> np.ndarray:
        """Each group's share of the population's groups. It is zero without a row that counts."""
        if level is None:
            return np.ones(1)
        builder = self.averages.builder
        is_met = np.bincount(self.codes(builder.units.group(level)), self.weights) > 0
        weights = population_weights(builder.design, level) * is_met
        return np.asarray(weights / weights.sum())

    def squares(self, level: GroupKey | None) -> _Squares:
        unit, shares = self.averages.builder.units.group(level) if level else None, self.group_shares(level)
        sizes, means = self._means(unit)
        centred = means - shares @ means
        among, inside = centred.T @ (centred * shares[:, None]) / _freedom(shares), self._inside(unit)
        if self.rest.unit is None:
            return _Squares((among, self.form(among)), (inside, self.form(inside)))
        cells = finer(self.rest.unit, unit)
        assert cells is not None
        among_all, among_cells = self._streamed(cells, unit, sizes, shares)
        return _Squares((among, among_all), (inside, among_cells + self.form(self._inside(cells))))

    def _streamed(
        self, cells: Unit, unit: Unit | None, group_sizes: np.ndarray, shares: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same for the expression's means in finer cells, a few cells at a time and one group after another."""
        (sizes, means), draws = self._means(cells), self.averages.fit.size
        groups = np.zeros(cells.size, dtype=np.intp)
        groups[self.codes(cells)] = self.codes(unit)
        order = np.argsort(groups, kind="stable")
        order = order[sizes[order] > 0]
        at_probes = np.zeros((cells.size, len(self._probes)))
        centre, totals, open_group, open_sum = None, np.zeros((4, draws)), -1, np.zeros(draws)

        def close(met: np.ndarray, sums: np.ndarray) -> None:
            own = sums / group_sizes[met, None]
            totals[1:] += [shares[met] @ own, shares[met] @ np.square(own), group_sizes[met] @ np.square(own)]

        for index, (rest,) in self.averages.in_chunks([self.rest], cells, order):
            values, at_probes[index] = rest + means[index] @ self.slopes, rest[:, self._probes]
            centre = values.mean(axis=0) if centre is None else centre
            values -= centre
            totals[0] += sizes[index] @ np.square(values)
            met, places = np.unique(np.append(open_group, groups[index]), return_inverse=True)
            sums = summing_matrix(places, len(met)) @ np.vstack([open_sum, sizes[index, None] * values])
            close(met[:-1][met[:-1] >= 0], sums[:-1][met[:-1] >= 0])
            open_group, open_sum = met[-1], sums[-1]
        close(np.array([open_group]), open_sum[None])
        self._rest_at_probes = at_probes[self.codes(cells)]
        return (totals[2] - totals[1] ** 2) / _freedom(shares), totals[0] - totals[3]

    def resampled(self, level: GroupKey | None, clusters: Unit, resampling: Resampling) -> _Squares:
        """The squares of the population, of which the rows' are an estimate."""
        squares, shares = self.squares(level), self.group_shares(level)
        codes, tops = self.codes(self.averages.builder.units.group(level) if level else None), self.codes(clusters)
        values = self.columns @ self.slopes[:, self._probes] + self._rest_at_probes
        sizes, means = (
            np.maximum(np.bincount(codes, self.weights), 1e-300),
            means_by(values, codes, len(shares), self.weights),
        )
        of_groups = np.zeros(len(shares), dtype=np.intp)
        of_groups[codes] = tops
        among = resampling.factors(shares[:, None] * np.square(means - shares @ means), shares, of_groups)
        expected = self.weights * (1 - np.minimum(self.weights, self.sampling) / sizes[codes])
        inside = resampling.factors(self.weights[:, None] * np.square(values - means[codes]), expected, tops)
        (among_columns, among_draws), (inside_columns, inside_draws) = squares.among_means, squares.inside
        return _Squares((among_columns, among_draws * among), (inside_columns, inside_draws * inside), inside)


def _freedom(shares: np.ndarray) -> float:
    """The part of a variance that is left about the weighted mean."""
    return float(1 - shares @ shares) or 1.0


def _at_most(noise: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The noise, cut down in each direction to what was observed. The means of a trend vary less than by chance."""
    scales = np.sqrt(np.diag(noise + observed))
    scales = np.where(scales > 0, scales, 1)
    total = (noise + observed) / np.outer(scales, scales)
    shares, directions = linalg.eigh(noise / np.outer(scales, scales), total + 1e-10 * np.eye(len(total)))
    back = scales[:, None] * (total @ directions)
    return np.asarray((back * np.clip(np.minimum(shares, 1 - shares), 0, None)) @ back.T)


class _Levels:
    """`levels` are finest first."""

    def __init__(
        self, averages: Averages, node: Node, variable: Variable, levels: list[GroupKey], is_resampled: bool
    ) -> None:
        self.analysis, self.own = _Analysis(averages, node, variable), averages.builder.units.of(variable)
        self.units = {level: averages.builder.units.group(level) for level in levels}
        self.squares: dict[Unit | None, _Squares] = {}
        tops = [self.own, *self.units.values()]
        for level in levels or [()]:
            unit = self.units.get(level)
            place = max(place for place, top in enumerate(tops) if (unit or self.own).is_within(top))
            resampling = Resampling(tops[place].size, averages.fit.size, place)
            self.squares[unit] = (
                self.analysis.resampled(level or None, tops[place], resampling)
                if is_resampled
                else self.analysis.squares(level or None)
            )

    def noise(self, level: GroupKey) -> tuple[np.ndarray, float]:
        """What the level below puts into the variance of the means, and its share in the variance of all rows."""
        analysis, unit = self.analysis, self.units[level]
        child = next((other for other in reversed(self.units.values()) if unit in other.parents), None)
        codes, weights = analysis.codes(unit), analysis.weights
        sizes, pieces = np.bincount(codes, weights), analysis.codes(child or self.own)
        # A group's mean averages its pieces, the rows or the groups one level down. A count above 1 stands for rows.
        is_by_row = (child or self.own) is analysis.rows
        own = np.minimum(weights, analysis.sampling) if is_by_row else np.bincount(pieces, weights)[pieces]
        concentrations = np.bincount(codes, weights * own)[sizes > 0] / sizes[sizes > 0] ** 2
        taken = concentrations @ sizes[sizes > 0]
        usual = concentrations @ analysis.group_shares(level)[sizes > 0]
        share = usual / max(weights.sum() - taken, 1e-9 * taken)
        below, observed = self.squares[child].inside if child else (0, 0), self.squares[unit].among_means
        columns, noise = (share * (mine - lower) for mine, lower in zip(self.squares[unit].inside, below, strict=True))
        if len(columns):
            noise = noise + self.squares[unit].inside_factors * analysis.form(_at_most(columns, observed[0]) - columns)
        return np.clip(noise, 0, observed[1]), taken / weights.sum() / usual


def noise_in_means(averages: Averages, node: Node, variable: Variable, levels: list[GroupKey]) -> np.ndarray:
    """The variance that chance adds to the expression's means in the last of these levels."""
    return _Levels(averages, node, variable, levels, is_resampled=False).noise(levels[-1])[0]


def decomposed(
    averages: Averages, node: Node, variable: Variable, levels: list[GroupKey]
) -> dict[GroupKey | None, np.ndarray]:
    """The population's variance at each of the levels, which are finest first, and under None that within them all."""
    parts = _Levels(averages, node, variable, levels, is_resampled=True)
    within, units = next(iter(parts.squares.values())).inside[1] / parts.analysis.weights.sum(), parts.units
    found: dict[GroupKey | None, np.ndarray] = {}
    for level in reversed(levels):
        noise, share = parts.noise(level)
        outer = [found[other] for other in found if other and units[other] in units[level].parents]
        found[level] = np.maximum(parts.squares[units[level]].among_means[1] - noise - sum(outer), 0)
        within = within + noise * share * (level == levels[0])
    crossed = [found[level] for level in levels if not units[levels[0]].is_within(units[level])]
    return {None: np.maximum(within - sum(crossed), 0), **found}
