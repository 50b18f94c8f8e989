"""Intervals and tests that hold under any dependence inside clusters. docs/reporting.md derives them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special, stats

from latentmundlak.design.stages import stage_levels
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import GroupKey
from latentmundlak.results.clusters import STEP, Clusters, standardised
from latentmundlak.results.fit import Fit
from latentmundlak.results.frames import by_frame
from latentmundlak.results.groupings import grouping_named
from latentmundlak.results.jackknife import Jackknife, jackknife_of

LEAST_CLUSTERS, _MOST_NODES = 3, 20_000
LEAST_DRAWS = 100
_MOST_PROBES = 32
_NEGLIGIBLE_LEVERAGE = 0.04


@dataclass(frozen=True)
class Spread:
    """What the clusters say about one quantity, whose posterior sd is 1."""

    influences: np.ndarray  # of each cluster
    noise: np.ndarray  # the same for a direction that is nothing but Monte Carlo error
    unseen: float  # the share of the variance that the clusters cannot speak of, which stays the model's
    df: float

    @property
    def variance(self) -> float:
        squares = self.influences @ self.influences
        return float(max(squares - self.noise @ self.noise, squares / 10) + self.unseen)

    @property
    def student(self) -> float:
        """Raises an sd so that a normal 95% interval is as wide as Student's."""
        return float(special.stdtrit(self.df, 0.975) / special.ndtri(0.975))

    @property
    def widening(self) -> float:
        return float(np.sqrt(self.variance) * self.student)


class Robust:
    """A quantity's direction is its regression on the draws. A cluster's slope in it is that cluster's influence."""

    def __init__(self, clusters: Clusters, name: str, jackknife: Jackknife | None = None) -> None:
        self.clusters, self.name, self.fit, self.jackknife = clusters, name, clusters.fit, jackknife

    def influences(self, slopes: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """From the clusters' centred slopes."""
        if self.jackknife is None:
            return slopes
        change = self.jackknife.along(directions)
        return np.vstack([slopes + self.jackknife.influences @ change, self.jackknife.doubt @ change])

    def spread(self, draws: np.ndarray) -> Spread:
        direction = standardised(draws)
        # The two halves of the draws give the same direction but for Monte Carlo error.
        noise = np.where(np.arange(len(draws)) < len(draws) / 2, direction, -direction)
        directions = np.array([direction, noise - noise.mean()])
        slopes, curvatures = self.clusters.slopes(directions)
        shares = np.abs(curvatures[:, 0]) + 1e-300
        shares /= shares.sum()
        slopes -= shares[:, None] * slopes.sum(axis=0)  # the prior keeps them from adding up to zero
        scale = self.clusters.total / self.clusters.size
        information: float = max(scale * float(curvatures[:, 0].sum() - curvatures[:, 1].sum()), 1e-12)
        # A sampling weight counts once in a cluster's curvature, and twice in the variance of its slope.
        weights = self.clusters.weights / (shares @ self.clusters.weights)
        leverage = self._leverage(direction, curvatures[:, 0], information, shares, np.maximum(2 * weights - 1, 0))
        # Residuals are smaller than errors. Past a leverage of a half, the model's variance makes up the rest.
        inflation = 1 / (1 - min(leverage, 0.5))
        seen = min(information, 1) * inflation * (1 - leverage)
        slopes = self.influences(slopes * np.sqrt(scale * inflation / max(information, 1)), directions)
        df = max((1 - leverage) / float(np.square(shares * weights).sum()), 1.0) / max(seen, 1e-3) ** 2
        return Spread(slopes[:, 0], slopes[:, 1], 1 - seen, df)

    def _leverage(
        self, direction: np.ndarray, curvatures: np.ndarray, information: float, shares: np.ndarray, losses: np.ndarray
    ) -> float:
        """The share of the clusters' variation that fitting the parameters takes up."""
        taken = losses @ np.square(curvatures)
        if self.fit.table.size * (shares @ shares) > _NEGLIGIBLE_LEVERAGE or self.clusters.outer:
            probes, weight, at_probes = self._probes
            values = self.clusters.along(np.vstack([direction + probes, direction]))
            mixed = (at_probes[:, :-1] - at_probes[:, -1:] - values[:, :-1] + values[:, -1:]) / STEP**2
            others = mixed - curvatures[:, None] * (probes @ direction) / len(direction)
            taken += weight * losses @ np.square(others).sum(axis=1)
        # Outside a linear model, curvatures also scatter with either sign, which is no sign of leverage.
        agreement = curvatures.sum() / (np.abs(curvatures).sum() + 1e-300)
        return float(min(agreement**2 * taken / information, 1))

    @cached_property
    def _probes(self) -> tuple[np.ndarray, float, np.ndarray]:
        """Directions that span the coefficients' posterior or sample it, their weight, and the likelihoods there."""
        table, size = self.fit.table, self.fit.size
        kept = [p.positions.ravel() for p in table.parameters if p.slot.kind in ("intercept", "slope")]
        draws = self.fit.vector[np.concatenate([*kept, np.arange(0)])]
        draws = draws[np.ptp(draws, axis=1) > 0]
        if len(draws) <= _MOST_PROBES and not self.clusters.outer:
            probes, weight = np.linalg.qr((draws - draws.mean(axis=1, keepdims=True)).T)[0].T * np.sqrt(size), 1.0
        else:
            signs = np.random.default_rng(0).choice([-1.0, 1.0], (_MOST_PROBES, size))
            probes, weight = standardised(signs) * np.sqrt(size) / 4, 16 / _MOST_PROBES
        return probes, weight, self.clusters.along(np.vstack([probes, np.zeros(size)]))

    def widened(self, draws: np.ndarray) -> np.ndarray:
        """Each row about the same mean, with its robust spread."""
        factors = np.array([self.spread(row).widening if np.ptp(row) > 0 else 1.0 for row in draws])
        means = draws.mean(axis=1, keepdims=True)
        return np.asarray(means + factors[:, None] * (draws - means))

    def widened_one(self, draws: np.ndarray, is_ratio: bool = False) -> np.ndarray:
        return np.asarray(np.exp(self.widened(np.log(draws)[None])[0]) if is_ratio else self.widened(draws[None])[0])

    def covariance(self, whitened: np.ndarray) -> tuple[np.ndarray, float]:
        """Of quantities that are uncorrelated in the posterior and have sds of one, and its degrees of freedom."""
        spreads = [self.spread(row) for row in whitened]
        influences = np.array([spread.influences for spread in spreads])
        products = influences @ influences.T + np.diag([spread.unseen + 1e-12 for spread in spreads])
        scales = np.sqrt([spread.variance for spread in spreads] / np.diag(products))
        return products * np.outer(scales, scales), float(stats.hmean([spread.df for spread in spreads]))

    def wald(self, draws: np.ndarray) -> dict[str, float]:
        """The test that these linearly independent quantities are all zero, with Hotelling's reference."""
        whitened, count = np.linalg.solve(_root(draws), draws), len(draws)
        (covariance, df), means = self.covariance(whitened), whitened.mean(axis=1)
        statistic, left = float(means @ np.linalg.solve(covariance, means)), df - count + 1
        p_value = float(stats.f.sf(statistic * left / (df * count), count, left)) if left > 0 else np.nan
        return {"statistic": statistic, "df": count, "p_value": p_value}


def _root(draws: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(np.atleast_2d(np.cov(draws, ddof=0)))


class _Combined(Robust):
    """For draws that are not those of one density: several frames', or draws that are robust already."""

    def __init__(self, fit: Fit, parts: list[Robust]) -> None:
        self.fit, self.name, self.parts = fit, parts[0].name, parts

    def _each(self, draws: np.ndarray) -> Iterator[tuple[Robust, np.ndarray, np.ndarray]]:
        """Each frame's draws, and the same quantities at its parameters as they were sampled."""
        for frame, robust, own in zip(self.fit.frames, self.parts, by_frame(draws, self.fit), strict=True):
            if not frame.is_robust:
                yield robust, own, own
                continue
            centred = frame.vector - frame.vector.mean(axis=1, keepdims=True)
            sds = np.where(np.ptp(centred, axis=1) > 0, centred.std(axis=1), np.inf)[:, None]
            slopes = np.linalg.lstsq((centred / sds).T, (own - own.mean(axis=1, keepdims=True)).T, 1e-9)[0].T
            shifts = slopes @ ((robust.fit.vector - frame.vector) / sds)
            yield robust, own, own + shifts - shifts.mean(axis=1, keepdims=True)

    def widened(self, draws: np.ndarray) -> np.ndarray:
        parts = []
        for robust, own, sampled in self._each(draws):
            means, sds = own.mean(axis=1, keepdims=True), own.std(axis=1, keepdims=True)
            parts.append(means + (own - means) * robust.widened(sampled).std(axis=1, keepdims=True) / (sds + 1e-300))
        return np.hstack(parts)

    def covariance(self, whitened: np.ndarray) -> tuple[np.ndarray, float]:
        total, dfs, centre = np.zeros((len(whitened),) * 2), [], whitened.mean(axis=1)
        for robust, own, sampled in self._each(whitened):
            root, shift = _root(sampled), own.mean(axis=1) - centre
            covariance, df = robust.covariance(np.linalg.solve(root, sampled))
            total += (root @ covariance @ root.T + np.outer(shift, shift)) * own.shape[1] / self.fit.size
            dfs.append(df)
        return total, float(np.mean(dfs))


def robust_by(fit: Fit, by: Any) -> Robust | None:
    """Reads the argument `robust=`."""
    if by is None:
        return None
    sample = fit.design.sample
    key = grouping_named(sample, "robust", by)
    if (count := sample.grouping(key).size) < LEAST_CLUSTERS:
        raise ModelError(f"robust={by!r} has {count} groups, too few to compare. Name a finer grouping.")
    if (size := min(frame.size for frame in fit.frames)) < LEAST_DRAWS:
        raise ModelError(f"robust= needs at least {LEAST_DRAWS} draws, and this fit has {size}.")
    for level in (level for level, _ in stage_levels(sample) if level and not sample.nests(level, key)):
        raise ModelError(
            f"robust={by!r} splits the groups of {':'.join(level)}, which sampling_weights= says were sampled whole. "
            "Leave it out: the intervals allow for the design already."
        )
    keys = (grouping_named(frame.design.sample, "robust", by) for frame in fit.frames)
    parts = [robust_within(f.unadjusted, key, by, f"robust={by!r}") for f, key in zip(fit.frames, keys, strict=True)]
    return parts[0] if parts[0].fit is fit else _Combined(fit, parts)


def robust_within(fit: Fit, key: GroupKey | None, name: str, asker: str) -> Robust:
    clusters = Clusters(fit, key)
    if clusters.quadrature.node_count > _MOST_NODES:
        raise ModelError(
            f"{asker} would have to integrate {len(clusters.quadrature.normals)} unknowns at several levels of "
            "each group, which is too many. Drop some group effects or imputed predictors."
        )
    return Robust(clusters, name, jackknife_of(clusters))
