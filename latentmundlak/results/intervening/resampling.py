"""How a sum of squares would differ in another sample of clusters. docs/mathematics.md derives it."""

from functools import cached_property

import numpy as np

from latentmundlak.support.sums import summing_matrix

_PROBES = 16
_MOST_BUCKETS = 1024  # more clusters share normals, with random signs


def probed_draws(draws: int) -> np.ndarray:
    """The few draws at which the clusters' shares are measured."""
    return np.linspace(0, draws - 1, min(_PROBES, draws)).astype(int)


class Resampling:
    """Whatever is resampled with one `seed` and as many clusters moves together, as it would in another sample."""

    def __init__(self, clusters: int, draws: int, seed: int) -> None:
        self.clusters, self.draws, self.seed = clusters, draws, seed

    @cached_property
    def _noise(self) -> tuple[np.ndarray, np.ndarray]:
        """A sign for each cluster, and a normal for each bucket and draw."""
        generator, buckets = np.random.default_rng(self.seed), min(self.clusters, _MOST_BUCKETS)
        return generator.choice([-1, 1], self.clusters), generator.standard_normal((buckets, self.draws), np.float32)

    def factors(self, squares: np.ndarray, expected: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """One for each draw, with a mean of one. `squares` has a column per probe, in proportion to `expected`."""
        if not squares.any() or not expected.any():
            return np.ones(self.draws)
        (signs, normals), totals = self._noise, squares.sum(axis=0)
        excess = (squares / np.where(totals > 0, totals, 1) - (expected / expected.sum())[:, None]) * (totals > 0)
        influences = summing_matrix(codes % len(normals), len(normals)) @ (excess * signs[codes, None])
        own = np.arange(self.draws)
        factors = np.exp((influences.T @ normals)[own % len(totals), own])
        return np.asarray(factors / factors.mean())
