"""Looks for covariates whose group means are left out, although they would move an exposure's effects.

It fits the outcome again with those means, in a working linear model around the posterior mean.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc, expit

from latentmundlak.collapse.density import collapsed
from latentmundlak.collapse.sites import with_sites
from latentmundlak.design.columns import Term
from latentmundlak.design.records import Linear
from latentmundlak.design.stages import population_weights
from latentmundlak.design.true_means.full_device import without_means
from latentmundlak.design.true_means.moments import whitened
from latentmundlak.design.weights import effective_counts
from latentmundlak.expression.algebra import substitute
from latentmundlak.expression.nodes import data
from latentmundlak.expression.numeric import Evaluator, at_zero
from latentmundlak.formula.calls import LISTING_KINDS, GroupKey, column_names
from latentmundlak.graph.predictors import term_columns
from latentmundlak.results.fit import Fit
from latentmundlak.results.specification.finding import Finding
from latentmundlak.support.sums import means_by, summing_matrix

_FALSE_ALARMS = 0.002
_TOLERATED = 1.0  # standard errors
_MOST_VALUES, _MOST_COLUMNS = 2_000_000, 100


def omitted_means(fit: Fit) -> Iterator[Finding]:
    outcome, linear = fit.design.outcome, fit.design.outcome.predictors[fit.design.outcome.parent]
    is_single = not (outcome.coding.coefficient_levels or outcome.series or fit.plans(True).needs_pymc)
    if not isinstance(linear, Linear) or not is_single or sum(term.width for term in linear.slopes) > _MOST_COLUMNS:
        return
    means = [s for s in outcome.spec.response.specials() if s.kind in LISTING_KINDS and s.group]
    for group in dict.fromkeys(special.group for special in means if special.group):
        names = {name for special in means if special.group == group for name in column_names(special.x)}
        covariates = [
            term for term in without_means(outcome, linear, group, fit.design) if names.isdisjoint(term.names())
        ]
        if covariates:
            yield from _findings(fit, linear, group, covariates, names)


def _findings(fit: Fit, linear: Linear, group: GroupKey, covariates: list[Term], names: set[str]) -> Iterator[Finding]:
    sample, measured = fit.design.sample, fit.design.outcome.measurements(fit.design.sample)
    grouping, own = sample.grouping(group), measured.rows
    width = sum(term.width for term in (*linear.slopes, *covariates))
    rows = np.flatnonzero(measured.observed & (grouping.codes % (1 + sample.size * width // _MOST_VALUES) == 0))
    columns, predictor = _expected_columns(fit, linear)
    missing = np.hstack([grouping.means(term.plug_in, own.selected)[grouping.codes[rows]] for term in covariates])
    residuals, weights = _working_residuals(fit, predictor, rows)
    codes = np.unique(grouping.codes[rows], return_inverse=True)[1]
    design, added = (_standardised(part) * weights[:, None] for part in (columns[rows], missing))
    shares = population_weights(fit.design, None)[rows]
    design, added, residuals = _decorrelated(np.column_stack([weights, design]), added, residuals, codes, shares)
    inverse = np.linalg.pinv(design.T @ design, hermitian=True)
    slopes = inverse @ design.T @ added
    added, residuals = added - design @ slopes, residuals - design @ (inverse @ (design.T @ residuals))
    basis, by_group = whitened(added.T @ added / len(added)), summing_matrix(codes, int(codes.max()) + 1)
    if not 0 < 2 * basis.shape[1] < codes.max():
        return
    scores = by_group @ (added * residuals[:, None])
    statistic = np.sum(scores @ basis @ np.linalg.lstsq(scores @ basis, np.ones(len(scores)))[0])
    shifts = slopes @ basis @ (basis.T @ scores.sum(axis=0)) / len(added)
    errors = np.linalg.norm(by_group @ (design * residuals[:, None]) @ inverse, axis=0)
    is_effect = np.repeat(
        [not names.isdisjoint(term.names()) for term in linear.slopes], [t.width for t in linear.slopes]
    )
    moves = float(np.max(np.abs(shifts / np.maximum(errors, 1e-300))[1:][is_effect], initial=0))
    strengths = np.abs(scores.sum(axis=0)) / np.maximum(np.linalg.norm(scores, axis=0), 1e-6 * np.linalg.norm(scores))
    worst = np.repeat([term.name for term in covariates], [term.width for term in covariates])[strengths.argmax()]
    name = ":".join(group)
    advice = (
        f"The group mean of {worst} predicts the outcome but is not in the formula, which moves the reported effects "
        f"by about {moves:.1f} standard errors. Add between(gr={name}) for the means of all row-level terms, or "
        f"between({worst}, gr={name}) for this one."
    )
    is_clear = chdtrc(basis.shape[1], statistic) < _FALSE_ALARMS
    measure = f"how far the missing means by {name} move an effect, in standard errors"
    yield Finding("omitted group mean", str(worst), moves, measure, bool(is_clear and moves > _TOLERATED), advice)


def _expected_columns(fit: Fit, linear: Linear) -> tuple[np.ndarray, np.ndarray]:
    """The outcome's columns and its predictor, with each latent value at its estimate from all but the outcome."""
    plan, outcome, point = fit.plans(True), fit.design.outcome, fit.vector.mean(axis=1, keepdims=True)
    builder, measured = plan.builder, outcome.measurements(fit.design.sample)
    latent = {term: term_columns(builder, outcome, term) for term in linear.slopes if term.factors}
    nodes = [builder.predictor(outcome, outcome.parent, 0), *(node for own in latent.values() for node in own)]
    density = with_sites(collapsed([o for o in plan.observations[1:] if o.variable.spec.is_latent]), point)
    predictor, *values = Evaluator(point, at_zero(None)).on(density.recovered(nodes), builder.units.rows)
    found = iter(values)
    columns = [
        np.hstack([next(found) for _ in latent[term]]) if term.factors else measured.on_unit(term.plug_in)
        for term in linear.slopes
    ]
    return np.hstack(columns), predictor[:, 0]


def _working_residuals(fit: Fit, predictor: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With the weights of the columns. Unless the outcome is a share or a count, the model is linear in its values."""
    outcome = fit.design.outcome
    coding, measured, link = outcome.coding, outcome.measurements(fit.design.sample), outcome.coding.family.link
    values, name = measured.primary[rows], link[outcome.parent].name
    trials = measured.trials[rows] if coding.shape == "trials" else 1.0
    if coding.recording.has_limits or coding.knots:  # the recorded values also follow whatever set their limits
        return _scores(fit, predictor)[rows], np.ones(len(rows))
    if not coding.predicts_mean or name not in ("log", "logit"):
        return values / np.maximum(trials, 1), np.ones(len(rows))
    mean = np.exp(predictor[rows]) if name == "log" else expit(predictor[rows])
    spread = np.sqrt(trials * mean * (1 if name == "log" else 1 - mean) + 1e-300)
    return (values - trials * mean) / spread, spread


def _scores(fit: Fit, predictor: np.ndarray) -> np.ndarray:
    """The slope of each row's log likelihood in its predictor."""
    observation, step = fit.plans(True).observations[0], 1e-4 * (predictor.std() or 1)
    assert observation.predictor is not None
    sides = [{observation.predictor: data(predictor + shift, observation.unit)} for shift in (-step, step)]
    evaluator = Evaluator(fit.vector.mean(axis=1, keepdims=True), at_zero(None))
    low, high = evaluator.on([substitute([observation.density], side)[0] for side in sides], observation.unit)
    return np.nan_to_num((high - low)[:, 0] / (2 * step), posinf=0, neginf=0)


def _standardised(columns: np.ndarray) -> np.ndarray:
    spreads = columns.std(axis=0)
    return (columns - columns.mean(axis=0)) / np.where(spreads > 1e-9 * np.abs(columns).max(axis=0), spreads, np.inf)


def _decorrelated(
    design: np.ndarray, added: np.ndarray, values: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    """Less the share of their group means that leaves the residuals of a group's rows uncorrelated, and weighted."""
    count, weighted = int(codes.max()) + 1, design.T * weights
    sizes = np.maximum(effective_counts(codes, weights, count), 1)
    residuals = values - design @ np.linalg.lstsq(weighted @ design, weighted @ values)[0]
    means = means_by(residuals, codes, count, weights)
    within = np.square(residuals - means[codes]).sum() / max(len(codes) - count, 1)
    between = max(means.var() - within * np.mean(1 / sizes), 0)
    shares = 1 - np.sqrt(within / (within + between * sizes)) if within > 0 else 0 * sizes
    parts = [
        (part - (shares[:, None] * means_by(part, codes, count, weights))[codes]) * np.sqrt(weights)[:, None]
        for part in (design, added, values[:, None])
    ]
    return [parts[0], parts[1], parts[2][:, 0]]
