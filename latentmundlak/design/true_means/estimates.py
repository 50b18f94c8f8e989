"""What covariates say about a true mean. docs/mathematics.md derives it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from latentmundlak.design.true_means.levels import Level
from latentmundlak.design.true_means.moments import Moments, chance_shares, slopes, whitened
from latentmundlak.spec.terms import Estimated, Generated

_LEAST_SIGNAL = 0.02  # of a direction's noise; it sets only how the group sizes are weighted
_LEAST_REAL = 0.1  # with a smaller share of their fit beyond chance, the columns are left out
_LEAST_NOISE = 0.05  # with less noise in the means, an error in the within-group slopes does not matter
_WIDE = 2.5
_COLLINEAR = 1e-8


@dataclass(frozen=True)
class Evidence:
    """How much of a target's variance some columns explain, and how much they would by chance."""

    count: int
    explained: float
    sampling: float
    leak: float = 0.0  # what the errors of the within-group slopes add to chance

    @property
    def chance(self) -> float:
        return (self.sampling + self.leak) * (1 - self.explained)

    @property
    def real_share(self) -> float:
        """James and Stein's factor, which is one for one or two columns."""
        return max(0.0, 1 - max(self.count - 2, 0) / max(self.count, 1) * self.chance / max(self.explained, 1e-300))

    @property
    def is_clear(self) -> bool:
        return self.count > 0 and self.explained * self.count > self.chance * stats.chi2.ppf(0.99, self.count)

    @property
    def leaked_share(self) -> float:
        """Of the fitted slopes."""
        return (1 - self.real_share) * self.leak / (self.sampling + self.leak)

    def prior_sd(self) -> float:
        """Of each standardised slope: the ridge that shrinks them by the real share, once the leak is taken out."""
        kept = min(self.real_share / (1 - self.leaked_share), 1 - 1e-12)
        return min(float(np.sqrt(kept / (1 - kept) * self.sampling / self.count * (1 - self.explained))), _WIDE)


class Informants:
    """The estimated true means of some sources, as predictors of the variable's."""

    def __init__(
        self, level: Level, sources: np.ndarray, given: np.ndarray, target: np.ndarray, is_freed: bool
    ) -> None:
        """If `is_freed`, the sources are free of the exposures' noise."""
        self.level, self.sources, self.given, self.target, self.is_freed = level, sources, given, target, is_freed
        found = level.whole.directions(sources, given)
        basis, signal, noise = (part[..., ~found.is_fixed] for part in (found.basis, found.signal, found.noise))
        self.directions = replace(found, basis=basis, signal=np.maximum(signal, _LEAST_SIGNAL * noise), noise=noise)
        self.means = level.whole.all_means @ basis
        self.shrunk = self.means * (1 - chance_shares(self.directions.signal, noise, level.whole.strata.sizes))
        self.residuals = level.seen.means @ level.seen.net_between(target, given)[:, 0]
        self.freedom = level.seen.between_freedom(given)
        self.variance = float(level.seen.squares(self.residuals)) / self.freedom
        whole, sds = level.whole, np.maximum(self.shrunk.std(axis=0), 1e-300)
        self.whitening = whitened(whole.squares(self.shrunk[whole.is_seen] / sds) / whole.count) / sds[:, None]

    @property
    def evidence(self) -> Evidence:
        """None can be had from more columns than half the groups."""
        columns, moments = (self.shrunk @ self.whitening)[self.level.seen.is_seen], self.level.seen
        if not 0 < 2 * columns.shape[1] <= self.freedom or self.variance == 0:
            return Evidence(0, 0.0, 1.0)
        columns, residuals, whole = moments.scaled(columns), moments.scaled(self.residuals), self.level.whole
        fitted = columns @ np.linalg.lstsq(columns, residuals)[0]
        noise = (self.target.T @ moments.within @ self.target).item()
        ratios = self.directions.noise / whole.variance(self.means[whole.is_seen])
        leak = ratios.sum() * self.variance / (noise * moments.freedom or 1)
        explained = min(fitted @ fitted / (residuals @ residuals), 1 - 1e-9)
        return Evidence(columns.shape[1], explained, columns.shape[1] / self.freedom, leak * self.is_freed)

    def terms(self) -> list[Generated]:
        evidence, level = self.evidence, self.level
        if not evidence.count or evidence.real_share < _LEAST_REAL:
            return []
        moved = self._without_leak(evidence.leaked_share) if evidence.leaked_share else self
        group, found, unit = ":".join(level.group), moved.directions, level.unit
        shrinkage = level.shrinkage(found.basis @ moved.whitening, replace(found, back=moved.whitening))
        columns = Estimated(f"covariates(gr={group})", level.group, moved.shrunk @ moved.whitening, shrinkage)
        terms = [Generated(columns, True, abs(unit) * np.sqrt(self.variance) * evidence.prior_sd())]
        if self.is_freed and (errors := moved._errors()) is not None:
            values = unit * np.sqrt(evidence.real_share) * errors
            terms.append(Generated(Estimated(f"slope_errors(gr={group})", level.group, values, None), True, 1.0, True))
        return terms

    def _without_leak(self, share: float) -> "Informants":
        """With that share of the sources' fit to the target put down to errors in their within-group slopes."""
        moments = self.level.whole
        target = moments.net_between(self.target, self.given)
        sources = self.sources - share * self.target @ slopes(moments.products, self.sources, target)
        return Informants(self.level, sources, self.given, self.target, self.is_freed)

    def _errors(self) -> np.ndarray | None:
        """How far each group's estimated mean moves with one standard error in each within-group slope."""
        moments = self.level.whole
        noise = (self.target.T @ moments.within @ self.target).item()
        if noise * moments.chance < _LEAST_NOISE * self.variance:
            return None
        means, errors = self.means[moments.is_seen], np.zeros_like(self.means)
        weighted = moments.weights * self.residuals
        own = means - np.outer(self.residuals, weighted @ means) / (weighted @ self.residuals)
        pulls = (
            own @ np.linalg.pinv(moments.squares(own) / self.freedom, hermitian=True) * np.sqrt(self.directions.noise)
        )
        errors[moments.is_seen] = pulls * np.sqrt(noise / moments.freedom) / moments.sizes[:, None]
        return errors


def within_evidence(moments: Moments, columns: np.ndarray, target: np.ndarray, design: np.ndarray) -> Evidence:
    """What the columns explain of the target within groups, beyond the design."""
    columns, target = moments.net_within(columns, design), moments.net_within(target, design)
    count = whitened(columns.T @ moments.within @ columns).shape[1]
    left, total = ((part.T @ moments.within @ part).item() for part in (moments.net_within(target, columns), target))
    is_testable = 0 < 2 * count <= moments.freedom and total > 0
    return Evidence(count, 1 - left / total, count / moments.freedom) if is_testable else Evidence(0, 0.0, 1.0)


def leftovers(level: Level, columns: np.ndarray, known: np.ndarray) -> list[Generated]:
    """What columns that share the exposure's noise say beyond the known ones and its own mean, as a lag's first value.

    The exposure cannot tell their slopes, so they are no part of its rows. The outcome tells them.
    """
    moments = level.whole
    own = moments.directions(level.target, known)
    shares = chance_shares(own.signal, own.noise, moments.strata.sizes)
    known = np.hstack([known, level.of(level.exposures)])
    regressors = np.hstack([moments.all_means @ known, moments.all_means @ own.basis * shares])
    found = np.linalg.lstsq(
        moments.scaled(regressors[moments.is_seen]), moments.scaled(moments.means @ columns), rcond=_COLLINEAR
    )[0]
    residuals = moments.all_means @ columns - regressors @ found
    whitening = whitened(moments.squares(residuals[moments.is_seen]) / moments.count)
    if not 0 < 2 * whitening.shape[1] <= moments.between_freedom(known):
        return []
    linear, back = (columns - known @ found[: known.shape[1]]) @ whitening, found[known.shape[1] :] @ whitening
    shrinkage = level.shrinkage(linear, replace(own, back=back))
    term = Estimated(f"other_rows(gr={':'.join(level.group)})", level.group, residuals @ whitening, shrinkage)
    return [Generated(term, True, abs(level.unit) * np.sqrt(moments.chance * own.noise.item() / len(whitening)), True)]
