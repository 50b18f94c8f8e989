"""Where a series' inputs lie on average, in each group and at each time. docs/series.md derives it."""

import numpy as np
import pandas as pd

from latentmundlak.design.columns import Term
from latentmundlak.design.lags import latest_before, occasions
from latentmundlak.design.records import Design, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.spec.series import Clock, SeriesMember
from latentmundlak.spec.terms import Written
from latentmundlak.support.sums import means_by

AUTOCORRELATIONS = -0.9, 0.98  # the range of an input's


def is_estimated(term: Term, design: Design) -> bool:
    """Whether the input's true mean must be estimated, since the model has no latent one."""
    other = design.variables.get(term.name)
    return not term.factors and not (other and other.spec.mean_groups)


def columns_of(variable: Variable, places: tuple[Written, ...], sample: Sample) -> np.ndarray:
    """With rough values for a latent term, which new rows do not need."""

    def columns(term: Term) -> np.ndarray:
        if not sample.is_new:
            return term.plug_in
        return np.zeros((sample.size, term.width)) if term.factors else term.observed(sample.all_rows)

    return np.hstack([np.zeros((sample.size, 0)), *(columns(variable.term_at(place)) for place in places)])


def half_changes(columns: np.ndarray, events: pd.DataFrame, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Half the mean products of the changes over one step and over two. With too few, the covariance within groups."""
    found = []
    for distance in (1, 2):
        sources, gaps = latest_before(events.assign(time=events["time"] - distance + 1), events)
        is_pair = (gaps == 1) & (weights > 0)
        differences = (columns - columns[sources])[is_pair]
        if len(differences) < 2:
            return (within_covariance(columns, events, weights),)
        found.append(differences.T * weights[is_pair] @ differences / (2 * weights[is_pair].sum()))
    return tuple(found)


def within_covariance(columns: np.ndarray, events: pd.DataFrame, weights: np.ndarray) -> np.ndarray:
    deviations = columns - pd.DataFrame(columns).groupby(events["group"]).transform("mean").to_numpy()
    freedom = weights @ events["group"].duplicated().to_numpy()
    return np.asarray(deviations.T * weights @ deviations / (freedom or 1))


def moments_of(columns: np.ndarray, events: pd.DataFrame, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of each column: its mean, autocorrelation and variance within groups, and the variance of its true means."""
    least = 1e-12 * columns.var(axis=0) + 1e-300
    near, *far = (np.diag(products) + least for products in half_changes(columns, events, weights))
    autocorrelation = np.clip(far[0] / near - 1, *AUTOCORRELATIONS) if far else np.zeros_like(near)
    within = np.array([np.average(columns, 0, weights), autocorrelation, near / (1 - autocorrelation)])
    scores, information = _evidence(columns, events, codes, *within)
    of_groups = means_by(weights, codes, len(scores))
    between = np.maximum(of_groups @ (scores**2 / information - 1) / (of_groups @ information), 0)
    return np.vstack([within, between])


def centres_of(variable: Variable, member: SeriesMember, clock: Clock, sample: Sample) -> np.ndarray:
    """For each row and input column: the trend, plus the group's shrunken mean. A fitted group keeps its own."""
    moments, grouping = member.moments, sample.grouping(clock.group)
    assert moments is not None

    def means(own: Sample) -> np.ndarray:
        codes, columns = own.grouping(clock.group).codes, net_inputs(variable, member, own)
        scores, information = _evidence(columns, occasions(own, clock)[0], codes, *moments[:3])
        return np.asarray(moments[0] + moments[3] * scores / (1 + moments[3] * information))[codes]

    centres = sample.group_means(clock.group, member, means)[grouping.codes]
    return np.asarray(
        centres + columns_of(variable, member.schedule, sample) @ member.trends if member.schedule else centres
    )


def net_inputs(variable: Variable, member: SeriesMember, sample: Sample) -> np.ndarray:
    """Less their trends."""
    columns = columns_of(variable, member.inputs, sample)
    return columns - columns_of(variable, member.schedule, sample) @ member.trends if member.schedule else columns


def _evidence(
    columns: np.ndarray,
    events: pd.DataFrame,
    codes: np.ndarray,
    mean: np.ndarray,
    autocorrelation: np.ndarray,
    variance: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The score and information of each group's true mean, at the grand mean."""
    sources, gaps = latest_before(events, events)
    decay, deviations = (
        np.where(sources[:, None] < 0, 0, autocorrelation ** np.where(sources < 0, 1, gaps)[:, None]),
        columns - mean,
    )
    weights = 1 / ((1 + decay) * variance)
    parts = (weights * (deviations - decay * deviations[sources]), weights * (1 - decay))
    scores, information = (pd.DataFrame(part).groupby(codes).sum().to_numpy() for part in parts)
    return scores, information
