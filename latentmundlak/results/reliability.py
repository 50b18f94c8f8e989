"""How much of the variation in observed group means is real. docs/mathematics.md derives it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from latentmundlak.design.lags import occasions
from latentmundlak.design.reading.groups import Grouping
from latentmundlak.design.records import Linear, Variable
from latentmundlak.design.stages import population_weights
from latentmundlak.design.true_means.finite import member_counts
from latentmundlak.design.weights import effective_counts
from latentmundlak.expression.algebra import NotLinear, linear_form
from latentmundlak.expression.blocks import select
from latentmundlak.expression.nodes import ONE, ZERO, Data, Dot, Node, StandardNormal, add_all, leaves, square
from latentmundlak.expression.numeric import Evaluator, at_zero
from latentmundlak.expression.weighting import weights_between
from latentmundlak.formula.calls import GroupKey, Special
from latentmundlak.graph import predictors
from latentmundlak.results.fit import Fit
from latentmundlak.results.intervening import moves
from latentmundlak.results.intervening.averages import Averages
from latentmundlak.results.intervening.decomposition import noise_in_means
from latentmundlak.results.intervening.means import Mean
from latentmundlak.results.levels import common_part, levels_of
from latentmundlak.results.reduced_form import ReducedForm
from latentmundlak.spec.series import Series

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(21)
_MOST_ELEMENTS = 2000  # enough to average over
_FARTHEST = 60  # steps, beyond which two rows of a series count as independent

type Source = tuple[np.ndarray, np.ndarray]  # of noise: a weight for each group, and draws of a variance


@dataclass(frozen=True)
class Reliability:
    draws: np.ndarray
    note: str = ""


def reliabilities(averages: Averages, mean: Mean) -> list[Reliability]:
    """One for each of the mean's columns, or none if the model does not tell."""
    fit, term = averages.fit, next(iter(mean.terms), None)
    if not isinstance(term, Special) or not mean.group:
        return []
    if term.kind == "between":  # no model of the exposure, so no uncertainty
        columns = fit.design.sample.dummies(term.x).T
        return [Reliability(np.full(fit.size, _of_observed_mean(fit, x, mean.group))) for x in columns]
    variable = fit.design.variables.get(term.variable)
    if variable is None:
        return []
    found = _of_latent_mean(averages, variable, mean.group) if term.kind == "latent" else _of_measurement(fit, variable)
    return [] if found is None else [found]


def _averages(fit: Fit, nodes: list[Node]) -> list[np.ndarray]:
    """Each expression's mean over its unit, per draw, with every normal at zero."""
    found = []
    for node in nodes:
        if node.unit is None:
            found.append(np.broadcast_to(Evaluator(fit.vector, fit.given)([node])[0], fit.size))
            continue
        index = np.unique(np.linspace(0, node.unit.size - 1, _MOST_ELEMENTS).astype(int))
        evaluator = Evaluator(fit.vector, at_zero(fit.given), select([node], node.unit, index))
        shares = weights_between(node.unit, None)
        shares = shares[index] if shares is not None and shares[index].any() else None
        found.append(np.average(evaluator.on([node], node.unit)[0], axis=0, weights=shares))
    return found


def _share(signal: np.ndarray, noise: list[Source], groups: np.ndarray, told: list[Source] | None = None) -> np.ndarray:
    """The mean over groups of signal / (signal + noise). What is `told` is a part of the noise that is signal too.

    `groups` says how many of the population each stands for.
    """
    weights, variances = (np.array(part) for part in zip(*noise, *(told or ()), strict=True))
    order = np.argsort(variances.mean(axis=1) @ weights)
    counts = groups[order]
    if len(order) > _MOST_ELEMENTS:
        evenly = (np.arange(_MOST_ELEMENTS) + 0.5) * counts.sum() / _MOST_ELEMENTS
        order, counts = order[np.searchsorted(np.cumsum(counts), evenly)], np.ones(_MOST_ELEMENTS)
    distinct, places = np.unique(weights[:, order], axis=1, return_inverse=True)
    lost, gained = (distinct[part].T @ variances[part] for part in (slice(len(noise)), slice(len(noise), None)))
    return np.asarray(np.average((signal + gained) / (signal + lost), axis=0, weights=np.bincount(places, counts)))


def _overlaps(groups: np.ndarray, others: np.ndarray, weights: np.ndarray, is_nested: bool) -> np.ndarray:
    """For each group, the variance of its mean of other groups' standard effects, less what all groups share."""
    shares = sparse.csr_array((weights, (groups, others)))
    own = np.asarray((shares * shares).sum(axis=1))
    if is_nested:
        return own
    common = np.asarray(shares.mean(axis=0))
    return np.asarray((own - 2 * (shares @ common) + common @ common) * len(own) / (len(own) - 1))


class _Observations:
    """The measurements behind each observed mean."""

    def __init__(self, fit: Fit, variable: Variable, group: GroupKey) -> None:
        self.builder, self.variable = fit.plans(True).builder, variable
        self.measured, self.unit = self.builder.measurements(variable), self.builder.units.group(group)
        self.grouping, self.seen = self.builder.sample.grouping(group), self.measured.observed
        counts = self.measured.trials[self.seen] if variable.coding.shape == "trials" else np.ones(self.seen.sum())
        sizes = np.bincount(self.codes_of(self.grouping), counts, self.grouping.size)
        if (weights := self.builder.sample.weights) is not None and variable.spec.unit is None:
            counts, codes = counts * weights[self.seen], self.codes_of(self.grouping)
            sizes = (
                sizes
                * effective_counts(codes, weights[self.seen], len(sizes))
                / np.bincount(codes, None, len(sizes)).clip(1)
            )
        self.counts, self.is_met, self.sizes = counts, sizes > 0, sizes[sizes > 0]

    @cached_property
    def groups(self) -> np.ndarray:
        """Each measurement's place among the groups that have any."""
        return np.asarray(np.maximum(np.cumsum(self.is_met) - 1, 0)[self.codes_of(self.grouping)])

    @cached_property
    def weights(self) -> np.ndarray:
        return np.asarray(self.counts / np.bincount(self.groups, self.counts)[self.groups])

    def codes_of(self, grouping: Grouping) -> np.ndarray:
        codes = grouping.codes if self.variable.spec.unit is None else self.measured.rows.pick(grouping.codes)
        return codes[self.seen]

    def other_levels(self) -> list[tuple[np.ndarray, Node]]:
        """The effects of finer and crossed groups, which a mean of few of them does not average out."""
        builder, found = self.builder, []
        for effect in getattr(self.variable.predictors[self.variable.parent], "effects", ()):
            unit, term = builder.units.group(effect.group), effect.term
            if self.unit.is_within(unit) or term.factors:
                continue
            others = self.codes_of(builder.sample.grouping(effect.group))
            for index, column in enumerate(self.measured.on_unit(term.observed(self.measured.rows))[self.seen].T):
                overlaps = _overlaps(self.groups, others, self.weights * column, unit.is_within(self.unit))
                found.append((overlaps, square(builder.hyperparameter(effect, "sigma", (index, 0)))))
        return found

    def of_series(self, fit: Fit, series: Series) -> list[Source]:
        """For each distance in time, the weight of a group's pairs of rows so far apart, and their covariance."""
        events = occasions(self.builder.sample, series.clock)[0][self.seen]
        order = np.lexsort([events["time"], events["group"], self.groups])
        times, own = series.pace * events["time"].to_numpy(int)[order], events["group"].to_numpy()[order]
        groups, weights = self.groups[order], self.weights[order]
        pairs = np.zeros((_FARTHEST + 1, len(self.sizes)))
        for places in range(1, min(int(np.bincount(own).max()), _FARTHEST)):
            is_pair = (own[places:] == own[:-places]) & (groups[places:] == groups[:-places])
            distances = np.minimum(np.where(is_pair, times[places:] - times[:-places], _FARTHEST), _FARTHEST)
            np.add.at(pairs, (distances, groups[places:]), 2 * weights[places:] * weights[:-places])
        pairs[0] = 1 / self.sizes
        equations = self.builder.dynamics(series).equations
        form = ReducedForm.of(equations, lambda nodes: np.array(_averages(fit, nodes)))
        covariances = form.autocovariances(equations.places[self.variable], _FARTHEST)
        return [(weight, covariance) for weight, covariance in zip(pairs, covariances, strict=False) if weight.any()]


def _of_latent_mean(averages: Averages, variable: Variable, group: GroupKey) -> Reliability | None:
    """Given whatever predicts the true mean, since that is the part which the observed mean must tell."""
    fit, coding, formula = averages.fit, variable.coding, variable.predictors[variable.parent]
    is_normal = coding.is_gaussian and moves.link_of(variable).name == "identity"
    if not isinstance(formula, Linear) or not (is_normal or coding.builtin in ("bernoulli", "binomial", "poisson")):
        return None
    seen = _Observations(fit, variable, group)
    builder, unit = seen.builder, seen.unit
    shared = (
        builder.group_part(variable, group) if is_normal else predictors.linear(builder, variable, formula, at=group)
    )
    try:
        form = linear_form(shared, lambda node: isinstance(node, StandardNormal) and node.unit is unit)
    except NotLinear:
        return None
    groups = population_weights(fit.design, group)[seen.is_met]
    fixed, others = form.pop(ONE, ZERO), seen.other_levels()
    signal, *variances = _averages(fit, [add_all(map(square, form.values())), *(v for _, v in others)])
    if (covariates := _of_covariates(averages, variable, group)) is not None:
        variances.append(covariates / np.average(1 / seen.sizes, weights=groups))
    if is_normal:
        (residual,) = _averages(fit, [square(builder.residual_sd(variable))])
    else:
        signal, variances, residual = _on_response_scale(variable, _averages(fit, [fixed])[0], signal, variances)
    of_row = residual + sum(variances[len(others) :])
    noise = [(1 / seen.sizes, of_row)]
    if variable.series:
        is_in_state = any(
            own.variable == variable.name and (own.inputs or own.same_time) for own in variable.series.members
        )
        noise = [(1 / seen.sizes, (of_row - residual) * (not is_in_state)), *seen.of_series(fit, variable.series)]
    noise += [(weights, variance) for (weights, _), variance in zip(others, variances, strict=False)]
    if (errors := seen.measured.measurement_se) is not None:
        noise.append((np.bincount(seen.groups, np.square(errors[seen.seen] * seen.weights)), np.ones(fit.size)))
    is_finite = group in dict(variable.spec.sizes)
    told = [(1 / member_counts(variable, group, builder.sample)[seen.is_met], of_row)] if is_finite else []
    return Reliability(_share(signal, noise, groups, told), _note(fixed))


def _of_covariates(averages: Averages, variable: Variable, group: GroupKey) -> np.ndarray | None:
    """The noise in the observed means that comes from the chance means of the variable's own predictors."""
    sample, formula = averages.builder.sample, variable.predictors[variable.parent]
    assert isinstance(formula, Linear)
    selected = variable.measurements(sample).rows.selected
    terms = (term for term in formula.slopes if term.by_group is None or not sample.nests(group, term.by_group.group))
    if not any(sample.grouping(group).varies(term.plug_in, selected).any() for term in terms):
        return None
    finer = [
        key for key in levels_of(averages.fit, variable) if sample.nests(key, group) and not sample.nests(group, key)
    ]
    return noise_in_means(averages, common_part(averages, variable), variable, [*finer, group])


def _note(fixed: Node) -> str:
    """What the part of a true value that is taken as known depends on."""
    outer = list(dict.fromkeys(node.home.name for node in leaves([fixed], StandardNormal)))
    columns = [node.matrix for node in leaves([fixed], Dot)]
    columns += [node.values for node in leaves([fixed], Data) if node.unit is not None]
    given = ["covariates"] * any((column != column[0]).any() for column in columns) + outer
    return f"conditional on {' and '.join(given)}" if given else ""


def _on_response_scale(
    variable: Variable, centre: np.ndarray, between: np.ndarray, others: list[np.ndarray]
) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """The variances of the true proportion or rate, of the other levels' parts of it, and of one measurement."""
    rest, inner = sum(others, np.zeros_like(between)), _NODES[:, None, None] if others else np.zeros((1, 1, 1))
    means = moves.link_of(variable).linkinv(centre + np.sqrt(between) * _NODES[:, None] + np.sqrt(rest) * inner)

    def expected(values: np.ndarray) -> np.ndarray:
        return np.asarray(np.average(values, axis=0, weights=_WEIGHTS if len(values) > 1 else None))

    mean, of_groups, of_all = expected(expected(means)), expected(expected(means) ** 2), expected(expected(means**2))
    shares = [(of_all - of_groups) * other / np.maximum(rest, 1e-300) for other in others]
    return of_groups - mean**2, shares, mean if variable.coding.is_count else mean - of_all


def _of_measurement(fit: Fit, variable: Variable) -> Reliability | None:
    """The same for a measurement with a known sd."""
    builder = fit.plans(True).builder
    measured = builder.measurements(variable)
    if measured.measurement_se is None or variable.spec.unit is None or not variable.coding.is_gaussian:
        return None
    (signal,) = _averages(fit, [square(builder.residual_sd(variable))])
    noise = [(np.square(measured.measurement_se[measured.observed]), np.ones(fit.size))]
    groups = population_weights(fit.design, variable.spec.unit)[measured.observed]
    return Reliability(_share(signal, noise, groups), _note(builder.predictor(variable, variable.parent, 0)))


def _of_observed_mean(fit: Fit, x: np.ndarray, group: GroupKey) -> float:
    """By the method of moments, with a variance for each finer or crossed grouping of the model."""
    sample = fit.design.sample
    keys = [
        *fit.design.groups(),
        *(s.group for s in moves.written_specials(fit.design) if s.kind == "between" and s.group),
    ]
    levels = [group]
    for key in (key for key in keys if not sample.nests(group, key) and sample.grouping(key).size < sample.size):
        levels += [key] * (not any(sample.are_same(key, other) for other in levels))
    own, groupings = sample.grouping(group), [sample.grouping(key) for key in levels]
    rows = population_weights(fit.design, None)
    totals = [np.bincount(grouping.codes, rows) for grouping in groupings]
    shares = [population_weights(fit.design, key) * (total > 0) for key, total in zip(levels, totals, strict=True)]
    # Each grouping's variance of means is a known mixture of all the groupings' variances and the rows'.
    observed, mixture = [], []
    for grouping, share in zip(groupings, shares, strict=True):
        overlaps = [
            _row_overlaps(grouping, other, False) if other is not grouping else np.ones(grouping.size)
            for other in groupings
        ]
        observed.append(float(np.cov(grouping.means(x), aweights=share)))
        mixture.append(np.average([*overlaps, 1 / _sizes(grouping)], axis=1, weights=share))
    inside = np.average(np.square(x - own.means(x)[own.codes]), weights=rows)
    kept = [
        1 - np.average(_row_overlaps(own, other, True), weights=totals[0]) if other is not own else 0
        for other in groupings
    ]
    mixture.append(np.array([*kept, 1 - np.average(1 / _sizes(own), weights=totals[0])]))
    variances = np.linalg.lstsq(np.array(mixture), np.array([*observed, inside]))[0]
    noise = np.maximum(variances[1:], 0) @ mixture[0][1:]
    return float(max(0, 1 - noise / observed[0])) if observed[0] > 0 else 0.0


def _sizes(grouping: Grouping) -> np.ndarray:
    """How many equally weighted rows would make each mean as precise."""
    return effective_counts(grouping.codes, grouping.weights, grouping.size).clip(1)


def _row_overlaps(grouping: Grouping, other: Grouping, is_nested: bool) -> np.ndarray:
    return _overlaps(grouping.codes, other.codes, 1 / grouping.counts[grouping.codes], is_nested)
