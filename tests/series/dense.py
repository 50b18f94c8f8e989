"""Vector autoregressions as one multivariate normal per person, with nothing from the library."""

import numpy as np
import pandas as pd
from scipy import linalg, stats

X, Y = (f"lag({name}, gr=g, time=t, latent=True)" for name in "xy")


def diary(seed=0, people=6, waves=9, kept=0.75, gaps=0.0):
    """Shuffled rows, some left out. In the others, x and y each have the share `gaps` missing."""
    rng = np.random.default_rng(seed)
    g, t = np.divmod(np.arange(people * waves), waves)
    data = pd.DataFrame({"g": g, "t": t, "z": rng.normal(size=people)[g], "w": rng.normal(size=len(g))})
    for name in "xy":
        data[name] = pd.Series(rng.normal(rng.normal(size=people)[g])).mask((rng.random(len(g)) < gaps) & (g + t > 3))
    return data[(rng.random(len(g)) < kept) | (g == 0)].sample(frac=1, random_state=seed).reset_index(drop=True)


def over_time(decay, noise, waves, start=None):
    """The covariance of all waves' deviations, wave by wave. `start` changes the stationary one of the first."""
    decay, noise = np.atleast_2d(decay), np.atleast_2d(noise)
    first = linalg.solve_discrete_lyapunov(decay, noise)
    zero, power = np.zeros_like(decay), np.linalg.matrix_power
    reach = np.block([[power(decay, t - s) if s <= t else zero for s in range(waves)] for t in range(waves)])
    return reach @ linalg.block_diag(start(first) if start else first, *[noise] * (waves - 1)) @ reach.T


def moments(rows, names, means, between, within, errors=0.0):
    """The observed values of one person, and their normal. `means` has a row for each of the person's rows."""
    size, values = len(names), rows[list(names)].to_numpy().ravel()
    places = (size * rows["t"].to_numpy()[:, None] + np.arange(size)).ravel()
    covariance = within[np.ix_(places, places)] + np.tile(np.atleast_2d(between), (len(rows), len(rows)))
    covariance += np.diag(np.broadcast_to(errors, (len(rows), size)).ravel() ** 2)
    return values, np.broadcast_to(means, (len(rows), size)).ravel(), covariance


def log_density(*arguments, **options):
    values, means, covariance = moments(*arguments, **options)
    seen = np.isfinite(values)
    normal = seen.any() and stats.multivariate_normal(means[seen], covariance[np.ix_(seen, seen)])
    return normal.logpdf(values[seen]) if normal else 0.0


def conditional(values, means, covariance):
    """The mean and covariance of the missing values, given the others."""
    seen = np.isfinite(values)
    weights = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[np.ix_(seen, ~seen)]).T
    left = covariance[np.ix_(~seen, ~seen)] - weights @ covariance[np.ix_(seen, ~seen)]
    return means[~seen] + weights @ (values - means)[seen], left


def covariance_of(sds, correlation):
    return np.outer(sds, sds) * [[1, correlation], [correlation, 1]]


def freed(ratios, slope):
    """The first occasion of (x, y): each conditional sd times its ratio, and `slope` more of x in y, in those sds."""

    def start(stationary):
        root = np.linalg.cholesky(stationary)
        root[1, 0] += slope * root[1, 1] / ratios[0]
        return root @ np.diag(np.square(ratios)) @ root.T

    return start
