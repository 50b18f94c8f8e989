"""Finds the columns that cannot inform a true mean, because they share noise with other rows of the exposure.

A function of a row's own exposure needs no finding: docs/mathematics.md shows that it does no harm.
"""

import numpy as np
import pandas as pd

from latentmundlak.design.true_means.levels import Level
from latentmundlak.design.true_means.moments import Moments
from latentmundlak.errors import ModelError, listing
from latentmundlak.spec.terms import Origin

_EXACT = 1e-4  # a share of variance that is only a file's rounding
_GLANCE = 2_000  # rows that are enough to compare values
_RANDOM = 0.5  # from this scatter up, the rows of a column are not a design
_LEAST_CLASHES = 10  # where so many are expected, none is no accident
_NEGLIGIBLE = 0.05  # of the variance of the true means


def shares_noise(level: Level, origin: Origin, design: np.ndarray, given: np.ndarray) -> bool:
    """A lag, a running total, a mean over other members, or the group's first or largest value."""
    return any(
        _cancels_noise(level.seen, level.of([origin]), level.of([name]), design, given)
        or _repeats_values(level, origin, name)
        for name in level.exposures
    )


def is_summary(level: Level, origin: Origin, design: np.ndarray) -> bool:
    """Whether a group-level term was made from the exposure's rows, such as "ever above a limit"."""
    return shares_noise(level, origin, design, level.given([])) or any(
        _steps_with_values(level, origin, name) for name in level.exposures
    )


def _steps_with_values(level: Level, origin: Origin, name: str) -> bool:
    """Whether the term rises, without exception, with the groups' least, mean or largest value, or one in between."""
    sample = level.sample
    by_group = pd.Series(level.terms.variables[name].on_rows(sample)).groupby(sample.grouping(level.group).codes)
    low, mean, high = by_group.agg(["min", "mean", "max"]).to_numpy().T
    is_seen = np.isfinite(mean)
    columns = level.whole.all_means[is_seen] @ np.hstack([level.given([]), level.of([origin])])
    low, mean, high = low[is_seen], mean[is_seen], high[is_seen]
    distinct, codes = np.unique(columns.round(9), axis=0, return_inverse=True)
    scores = (distinct @ np.linalg.lstsq(columns, mean)[0])[codes]
    # Both comparisons deal the groups out again, in an order that the labels and the rows' order do not touch.
    order = np.lexsort([low, high, mean, scores])
    other = np.empty_like(order)
    other[order] = np.random.default_rng(0).permutation(order)
    return any(
        not _clashes(scores, start, end)
        and _clashes(scores[other], start, end) >= _LEAST_CLASHES
        and _clashes(scores[other], *(v - scores + scores[other] for v in (start, end))) >= _LEAST_CLASHES
        for start, end in ((low, high), (low, low), (mean, mean), (high, high))
    )


def _clashes(scores: np.ndarray, low: np.ndarray, high: np.ndarray) -> int:
    """About how many groups lie wholly below one with a lower score, or above one with a higher."""
    order, slack = np.argsort(scores), np.sqrt(_EXACT) * np.std(low + high) / 2
    scores, low, high = scores[order], low[order] - slack, high[order]
    floors = np.r_[-np.inf, np.maximum.accumulate(low)][np.searchsorted(scores, scores)]
    ceilings = np.r_[np.minimum.accumulate(high[::-1])[::-1], np.inf][np.searchsorted(scores, scores, "right")]
    return int(min((high < floors).sum(), (low > ceilings).sum()))


def _cancels_noise(moments: Moments, columns: np.ndarray, x: np.ndarray, design: np.ndarray, given: np.ndarray) -> bool:
    """Whether the means of some blend of the exposure and a column vary less than those of independent rows can."""
    both, freedom = moments.net_within(np.hstack([x, columns]), design), moments.between_freedom(given)
    noise = moments.chance * both.T @ moments.within @ both
    between = moments.between(moments.net_between(both, given), freedom)
    (nx, nw, nxw), (bx, bw, bxw) = ((m[0, 0], np.diag(m)[1:], m[0, 1:]) for m in (noise, between))
    # The smaller root of det(between - ratio * noise), for each column.
    first, middle, last = nx * nw - nxw**2, bx * nw + bw * nx - 2 * bxw * nxw, bx * bw - bxw**2
    with np.errstate(all="ignore"):
        ratios = 2 * last / (middle + np.sqrt(np.maximum(middle**2 - 4 * first * last, 0)))
        alone = np.minimum(np.minimum(bx / nx, bw / nw), 1)
    return bool((ratios < alone * moments.least_ratio(freedom)).any())


def _repeats_values(level: Level, origin: Origin, name: str) -> bool:
    """Whether nearly every group holds one of its exposure's values in the column, as other groups' values do not."""
    columns, codes = level.terms.observed(origin, level.sample), level.sample.grouping(level.group).codes
    if columns.shape[1] > 1:
        return False
    rows = np.flatnonzero(codes < max(20, _GLANCE * (codes.max() + 1) // len(codes)))
    x, column, codes = level.terms.variables[name].on_rows(level.sample)[rows], columns[rows, 0], codes[rows]
    x = np.nan_to_num(x, nan=np.nanmin(x, initial=0))
    span, count = 3 * (np.ptp(np.r_[x, column]) + 1e-300), codes.max() + 1
    known = np.sort(codes + x / span)

    def share_found(groups: np.ndarray) -> float:
        wanted, tolerance = groups + column / span, np.sqrt(_EXACT) * x.std() / span
        is_found = np.searchsorted(known, wanted + tolerance) > np.searchsorted(known, wanted - tolerance)
        return len(np.unique(codes[is_found])) / count

    return count >= 20 and share_found(codes) > 0.9 and share_found((codes + count // 2) % count) < 0.5


def is_relative(level: Level, origin: Origin) -> bool:
    """Of a column whose means hardly vary: whether it is a rank, a difference or a deviation, and so no design."""
    term, moments = level.terms[origin], level.whole
    if term.width > 1 or term.kind != "numeric":
        return False
    place = level.places[origin].item()
    if moments.variance(moments.means[:, place]) >= moments.chance * moments.within[place, place]:
        return _ranks_exposure(level, place)
    is_centred = moments.variance(moments.means[:, place]) < _EXACT * moments.within[place, place]
    is_continuous = len(np.unique(level.columns[:_GLANCE, place])) > min(_GLANCE, level.sample.size) / 20 + 12
    return _ranks_exposure(level, place) or ((is_centred or is_continuous) and level.scatter(place) >= _RANDOM)


def _ranks_exposure(level: Level, place: int) -> bool:
    """A steep trend orders the rows as the exposure does too, but then the exposure's spread is steady."""
    own, rows = level.places[level.variable.name].item(), level.sample.rows(level.seen_rows)
    x, column = rows.pick(level.columns[:, own]), rows.pick(level.columns[:, place])
    codes = rows.pick(level.sample.grouping(level.group).codes)
    order = np.lexsort([x, codes])
    is_next = np.diff(codes[order]) == 0
    rises, is_tied = np.diff(column[order])[is_next], np.diff(x[order])[is_next] == 0
    is_monotone = (rises[~is_tied] >= 0).all() or (rises[~is_tied] <= 0).all()
    return bool(is_monotone and is_tied.mean() * (rises[is_tied] != 0).any() < 0.05 and not level.is_steady(own))


def check_centred(level: Level, origin: Origin, group_level: list[Origin]) -> None:
    """Refuse a column that was centred within groups, where its mean matters and may be among the other terms."""
    moments, name, x = level.seen, level.variable.name, level.places[level.variable.name].item()
    term, place, group = level.terms[origin], level.places[origin].item(), ":".join(level.group)
    if moments.variance(moments.means[:, place]) >= _EXACT * moments.within[place, place]:
        return
    explained = moments.within[x, place] ** 2 / moments.within[place, place]
    if explained > (1 - _EXACT) * moments.within[x, x]:
        raise ModelError(
            f"{term.name} is {name} minus its observed mean in each {group}. Beside a latent mean, that mixes two "
            f"centrings and estimates neither effect. Write {name} or within({name}, gr={group}, latent=True) in its "
            "place."
        )
    beyond_chance = explained - 10 * moments.within[x, x] / moments.freedom
    matters = moments.chance * beyond_chance > _NEGLIGIBLE * moments.variance(moments.means[:, x])
    numeric = [level.terms[other] for other in group_level if level.terms[other].kind == "numeric"]
    means = [other.name for other in numeric if len(np.unique(other.plug_in[:_GLANCE])) > 2]
    if matters and means and not _ranks_exposure(level, place):
        raise ModelError(
            f"{term.name} was centred within each {group} beforehand. The latent mean of {name} needs to know whether "
            f"{listing(means)} is the mean that was taken out. Use the uncentred column, as in within(w, gr={group}) "
            f"+ between(w, gr={group})."
        )


def check_variation_left(level: Level, origins: list[Origin], allows_copies: bool) -> None:
    """Refuse terms that leave the exposure no variation within groups. A copy of it merely stands in for it."""
    moments, columns = level.seen, level.of(origins)
    if 2 * columns.shape[1] > moments.freedom:
        return
    residual = moments.net_within(level.target, columns)
    left, total = ((part.T @ moments.within @ part).item() for part in (residual, level.target))
    if left > _EXACT * total or (allows_copies and moments.variance(moments.means @ residual) < 100 * _EXACT * total):
        return
    names = [level.terms[origin].name for origin in origins if np.abs(residual[level.places[origin]]).max() > 0.01]
    name, group = level.variable.name, ":".join(level.group)
    raise ModelError(
        f"Within each {group}, {name} is fixed by {listing(names)}. No variation is left to tell their effects apart, "
        f"or to tell how noisy the means of {name} are. Leave one of them out, or use between({name}, gr={group})."
    )


def is_function_of(values: np.ndarray, columns: np.ndarray) -> bool:
    """Whether rows with nearly equal values have nearly equal columns, as those of a logarithm or of quartiles do."""
    is_seen = np.isfinite(values) & np.isfinite(columns).all(axis=1)
    if is_seen.sum() < 20 or not (spreads := columns[is_seen].var(axis=0)).all():
        return False
    by_row = np.cos(np.arange(is_seen.sum()) ** 2.0)  # ties must not follow the order of the rows
    steps = np.diff(columns[is_seen][np.lexsort([by_row, values[is_seen]])], axis=0)
    return bool((np.mean(steps**2, axis=0) / 2 < 0.1 * spreads).all())
