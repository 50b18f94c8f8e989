"""The true means of the covariates on an exposure's rows, and what their errors add. See docs/mathematics.md."""

from dataclasses import replace

import numpy as np

from latentmundlak.design.true_means.estimates import Evidence
from latentmundlak.design.true_means.levels import Level
from latentmundlak.design.true_means.moments import Moments, chance_shares, slopes
from latentmundlak.design.weights import effective_counts
from latentmundlak.spec.terms import BySize, Estimated, Generated
from latentmundlak.support.sums import means_by

_NEGLIGIBLE = 2e-3  # of the variance of the exposure's means
_LEAST_DOUBT, _MOST_DOUBTED = 0.1, 3  # a share of the squared relative error of a mean's slope; directions


class CovariateMeans:
    """The wanted columns' means shrink towards what `given` predicts, and towards those of the next level up.

    Those of a design are what `given` makes them.
    """

    def __init__(self, level: Level, wanted: np.ndarray, is_design: np.ndarray, given: np.ndarray) -> None:
        self.level, self.wanted, self.given, moments = level, wanted, given, level.whole
        design, sampled = wanted[:, is_design], wanted[:, ~is_design]
        net = moments.net_within(sampled, design)
        self.found = moments.directions(net, given)
        # Each column is its design part, which `given` settles, plus its random part.
        design_part = np.zeros_like(wanted)
        design_part[:, is_design], design_part[:, ~is_design] = design, sampled - net
        self.linear = wanted - moments.net_between(design_part, given)
        self.back = np.zeros((len(self.found.noise), wanted.shape[1]))
        self.back[:, ~is_design] = self.found.back
        self.means, self.outer = moments.all_means @ self.found.basis, level.outer_codes()
        self.outer_signal = self._by_level(self.means, self.means, moments)[1].clip(0, self.found.signal)
        self.signal = self.found.signal - self.outer_signal
        self.shares = chance_shares(self.signal, self.found.noise, moments.strata.sizes)
        self.outer_noise = self.signal + moments.chance * self.found.noise
        sizes = effective_counts(self.outer, moments.strata.group_weights, self.outer.max() + 1)
        self.outer_shares = chance_shares(self.outer_signal, self.outer_noise, sizes)

    def _by_level(self, first: np.ndarray, second: np.ndarray, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """The covariance of two sets of residual means, as its parts within and between the outer groups."""
        first, second, codes = (values[moments.is_seen] for values in (first, second, self.outer))
        total = moments.weights @ (first * second) / moments.between_freedom(self.given)
        if self.level.outer is None or len(np.unique(codes)) == len(codes):
            return total, 0 * total
        deviations = first - means_by(first, codes, codes.max() + 1, moments.weights)[codes]
        inner = moments.weights @ (deviations * second) / moments.freedom_within(codes)
        return inner, total - inner

    def estimated(self) -> Estimated:
        """In the columns' own units."""
        level, found, moments = self.level, self.found, self.level.whole
        scales = np.nan_to_num(level.scales, posinf=0) @ self.wanted
        linear = self.linear * scales + np.eye(len(self.wanted), 1) * (level.centres @ self.wanted)
        back, chance = self.back * scales, self.means
        shrinkage = level.shrinkage(linear, replace(found, signal=self.signal, back=back))
        if level.outer is not None and self.outer_signal.any():
            outer, count = self._of_outer_groups(level.outer), len(self.signal)
            chance, place = chance - outer.values[self.outer], len(shrinkage.basis) - len(shrinkage.exposures)
            shrinkage = replace(
                shrinkage,
                sources=(*shrinkage.sources, outer),
                linear=np.insert(shrinkage.linear, [place] * count, 0, axis=0),
                basis=np.insert(shrinkage.basis, [place] * count, -np.eye(count), axis=0),
            )
        values = moments.all_means @ linear - chance * self.shares @ back
        if level.outer is not None and np.ptp(moments.weights):
            # A weighted mean of few groups is biased, and shrinking towards it must not move the grand mean.
            shift = moments.weights @ (moments.all_means @ linear - values)[moments.is_seen] / moments.count
            values = values + shift
            shrinkage = replace(shrinkage, linear=shrinkage.linear + np.eye(len(shrinkage.linear), 1) * shift)
        return Estimated("", level.group, values, shrinkage)

    def _of_outer_groups(self, outer: tuple[str, ...]) -> Estimated:
        found = replace(self.found, signal=self.outer_signal, noise=self.outer_noise, back=np.eye(len(self.signal)))
        shrinkage = replace(self.level.shrinkage(found.basis, found), members=self.level.group)
        means = means_by(self.means, self.outer, len(self.outer_shares), self.level.whole.strata.group_weights)
        return Estimated("", outer, means * (1 - self.outer_shares), shrinkage)

    def _pulls(self, is_estimated: np.ndarray) -> np.ndarray:
        """Of each direction on the exposure's rows."""
        return np.asarray(
            self.back @ (slopes(self.level.seen.within, self.level.target, self.wanted)[:, 0] * is_estimated)
        )

    def shrinkage_errors(self, is_estimated: np.ndarray) -> list[Generated]:
        """How far each group's mean moves with one standard error in a direction's ratio of signal to noise."""
        level, moments, noise = self.level, self.level.whole, self.found.noise
        freedom, sizes = moments.between_freedom(self.given), moments.strata.sizes[:, None]
        errors = (self.signal / np.maximum(noise, 1e-300) + moments.chance) * np.sqrt(2 / freedom + 2 / moments.freedom)
        columns = self.means * self._pulls(is_estimated) * sizes * self.shares**2 * errors
        doubts = freedom * moments.variance(columns[moments.is_seen])
        least = _LEAST_DOUBT * level.seen.variance(level.seen.means @ level.target)
        kept = [place for place in np.argsort(-doubts)[:_MOST_DOUBTED] if doubts[place] > least]
        name = f"shrinkage_errors(gr={':'.join(level.group)})"
        return [Generated(Estimated(name, level.group, level.unit * columns[:, kept], None), True, 1.0, True)] * bool(
            kept
        )

    def errors(self, is_estimated: np.ndarray) -> Estimated | None:
        """What the errors of those columns' estimates add to the exposure's mean, unless it is next to nothing.

        That is a multiple of the group's intercept, a multiple of the outer group's, and an independent rest.
        """
        level, moments = self.level, self.level.seen
        pulls = self._pulls(is_estimated)
        residual = moments.net_between(moments.net_within(level.target, self.wanted), self.given)
        own, freedom = moments.all_means @ residual, moments.between_freedom(self.given)
        inner, outer = (part.item() for part in self._by_level(own, own, moments))
        if not pulls.any() or inner + outer == 0:
            return None
        between, outer_between = self._between_slopes(own, inner + outer)
        unsure = self.signal * self.shares
        outer_unsure = (self.outer_signal * self.outer_shares)[self.outer]
        outer_leak = outer_between - between * (1 - self.shares)
        noise = moments.chance * (residual.T @ moments.within @ residual).item()
        # An intercept's variance counts as at least its standard error, or a small one would be stretched at random.
        rest = max(inner - noise - between**2 @ self.signal, inner * np.sqrt(2 / freedom))
        outer_rest = max(
            outer - outer_between**2 @ self.outer_signal, (inner + outer) / np.sqrt(len(self.outer_shares))
        )
        covariances = np.column_stack([unsure * between @ pulls, self.shares * outer_unsure * outer_leak @ pulls])
        variances = np.column_stack([rest + unsure @ between**2, outer_rest + (outer_unsure * outer_leak**2).sum(1)])
        total = (unsure + self.shares**2 * outer_unsure) @ pulls**2
        if total.mean() < _NEGLIGIBLE * (inner + outer):
            return None
        stretches = covariances / variances
        sd = np.sqrt(np.maximum(total - (stretches * covariances).sum(axis=1), 0)) * abs(level.unit)
        sizes, classes = np.unique(level.whole.strata.sizes.round(1), return_inverse=True)
        table = means_by(np.column_stack([stretches, sd]), classes, len(sizes))
        return Estimated("", level.group, table[classes], BySize(level.members, sizes, table))

    def _between_slopes(self, own: np.ndarray, variance: float) -> tuple[np.ndarray, np.ndarray]:
        """Of the exposure's intercepts on the directions' true means, at this level and the next."""
        moments, found = self.level.seen, self.found
        covariances, count = self._by_level(own, self.means, moments), len(self.signal)
        explained = np.sum(np.add(*covariances) ** 2 / (found.signal + moments.chance * found.noise)) / variance
        real = Evidence(count, min(explained, 1), count / moments.between_freedom(self.given)).real_share
        inner, outer = (
            np.clip(real * covariance, -np.sqrt(signal * variance), np.sqrt(signal * variance))
            / np.where(signal > 0, signal, 1)
            for covariance, signal in zip(covariances, (self.signal, self.outer_signal), strict=True)
        )
        return inner, outer
