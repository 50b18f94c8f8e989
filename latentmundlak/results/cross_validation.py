"""Leave-one-out scores of the outcome, with the held-out unit's latent values integrated out."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import arviz as az
import numpy as np
import xarray as xr
from arviz_stats.utils import ELPDData
from scipy.special import logsumexp

from latentmundlak.collapse.density import Density, summed_over_choices
from latentmundlak.collapse.sites import with_sites
from latentmundlak.design.measured.recording_checks import require_likelihood
from latentmundlak.design.records import Design, Variable
from latentmundlak.design.submodels import uses
from latentmundlak.errors import ModelError
from latentmundlak.expression.algebra import linear_form, substitute
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Choice,
    Node,
    StandardNormal,
    add_all,
    data,
    leaves,
    log,
    sqrt,
    square,
)
from latentmundlak.expression.numeric import Evaluator, at_zero
from latentmundlak.formula.calls import GroupKey, Special, column_names
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.families import normal_density
from latentmundlak.graph.observations import OBS_DIM, Observation, observation_of
from latentmundlak.results.fit import Fit
from latentmundlak.results.fitted_values import FittedValues
from latentmundlak.results.groupings import grouping_named, nested_in
from latentmundlak.results.integration import at_modes, opened, separable
from latentmundlak.results.many_normals import has_many, integrated_by_points
from latentmundlak.results.quadrature import Quadrature
from latentmundlak.results.scalars import scalar_names
from latentmundlak.results.tree import dataset, labelled
from latentmundlak.support.memory import require_memory

MOST_ROW_NODES = 700


def loo(fit: Fit, by: str | None, **options: Any) -> ELPDData:
    scores = held_out_log_likelihood(fit, by)
    posterior = fit.posterior[scalar_names(fit)]
    return az.loo(
        xr.DataTree.from_dict({"posterior": posterior, "log_likelihood": scores}), **{"pointwise": True, **options}
    )


def held_out_log_likelihood(fit: Fit, by: str | None) -> xr.Dataset:
    """The log density of each row's or group's outcome, given the parameters and all other observations."""
    design, outcome = fit.design, fit.design.outcome
    require_likelihood(outcome)
    measured = outcome.measurements(design.sample)
    if not outcome.coding.is_gaussian and (
        measured.measurement_se is not None
        or (outcome.spec.is_latent and not measured.observed.all())
        or ((outcome.spec.has_true_value or outcome.spec.is_centred) and measured.is_censored.any())
    ):
        raise ModelError(f"LOO is not available for {outcome.name}: it is imputed, and not Gaussian.")
    if by is None:
        require_memory(
            24 * design.sample.size * fit.size, "The pointwise log likelihood", "Thin the draws, or pass by=."
        )
        dim, kept = OBS_DIM, np.flatnonzero(measured.observed)
        values, labels = _by_row(fit), kept
    else:
        key = _held_out_groups(fit, by)
        grouping = design.sample.grouping(key)
        dim, kept = f"{by}__factor_dim", np.unique(grouping.codes[measured.observed])
        values, labels = _by_group(fit, key), grouping.labels[kept]
    scores = labelled((dim,), values if len(kept) == len(values) else values[kept], fit.chains)
    return dataset(fit.table, {fit.table.naming.of(outcome.name): scores}, {**fit.coords, dim: labels})


def _held_out_groups(fit: Fit, by: str) -> GroupKey:
    sample = fit.design.sample
    key = grouping_named(sample, "by", by)
    grouping = sample.grouping(key)
    for _, linear in fit.design.outcome.linear_predictors():
        rows = fit.design.outcome.measurements(sample).rows
        for term in (term for term in linear.slopes if not term.factors and term.width >= min(2, grouping.size - 1)):
            homes = [np.unique(rows.pick(grouping.codes)[column != 0]) for column in term.plug_in.T]
            if sum(len(home) == 1 for home in homes) >= (grouping.size - 1) / 2:
                raise ModelError(
                    f"LOO by {by} is refused: {term.name} gives each group a coefficient of its own, about which "
                    "the other groups say nothing. Leave out rows instead, or use (1|g) "
                    "with between() of each predictor."
                )
    return key


def _setting(fit: Fit, inside: list[GroupKey]) -> tuple[Builder, list[Observation], FittedValues]:
    builder, observations = opened(fit, inside)
    fitted = FittedValues(fit, fit.design.sample, 0)
    fitted.prepare([node for observation in observations for node in (observation.density, observation.correction)])
    return builder, observations, fitted


def _separable(observations: list[Observation], fitted: FittedValues) -> Density:
    return with_sites(separable(observations), fitted.fit.vector, fitted)


def _by_row(fit: Fit) -> np.ndarray:
    design, outcome = fit.design, fit.design.outcome
    own_columns = set(column_names(outcome.spec.response.expression))
    for variable in design.variables.values():
        if (
            variable.spec.unit
            and variable.coding.is_discrete_choice
            and not variable.measurements(design.sample).observed.all()
        ):
            group = ":".join(variable.spec.unit)
            raise ModelError(
                f"LOO by row is refused with gaps in the discrete {variable.name} of each {group}. Pass by={group!r}."
            )
    for special in outcome.spec.response.specials():
        if special.kind == "lag" and own_columns.intersection(column_names(special.x)):
            raise ModelError(
                f"LOO by row is refused with {special}: a held-out outcome would still predict the next one. "
                f"Pass by={':'.join(special.group or ())!r}."
            )
    if outcome.series:
        group = ":".join(outcome.series.clock.group)
        raise ModelError(f"LOO by row is refused: {outcome.name} is part of a series. Pass by={group!r}.")
    finest = sorted(design.groups(), key=lambda group: -design.sample.grouping(group).size)[:1]
    # Where integrating the groups too takes many nodes, their values stay at the fitted draws. The importance
    # weights then vary more, but estimate the same score.
    for inside in (finest, []):
        builder, observations, fitted = _setting(fit, inside)
        density, rows = _separable(observations, fitted), builder.units.rows
        top = min([rows, *(normal.home for normal in density.sampled())], key=lambda unit: unit.fineness)
        pointwise, width = _row_density(density, observations[0]), _widening(density, observations[0], fitted)
        quadrature = Quadrature(density, top, rows, pointwise, width)
        if quadrature.node_count <= MOST_ROW_NODES:
            break
    return quadrature.over_draws(fit.vector, fitted)


def _widening(density: Density, outcome: Observation, fitted: FittedValues) -> float:
    """At most how many times wider a sampled normal's posterior gets when one row's outcome is left out."""
    site, sampled = density.sites.get(outcome.variable.name), density.standardised.intersection(density.sampled())
    if not sampled or leaves([outcome.density], Choice) or (site is None and not outcome.normal):
        return 1.0
    if site is None:
        mean, precision = density.rewritten(
            [outcome.normal[0].mean, outcome.normal[0].mask / outcome.normal[0].variance]
        )
    else:
        mean = next(part.predictor for part in density.parts if part.owner == outcome.variable.name) or ZERO
        precision = data(site.precision, outcome.unit)
    # A step of one sd in each normal in turn measures the variance of the row's predictor, linear or not.
    normals = leaves([mean], StandardNormal)
    centre = substitute([mean], dict.fromkeys(normals, ZERO))[0]
    steps = [substitute([mean], dict.fromkeys(normals, ZERO) | {normal: ONE})[0] - centre for normal in normals]
    is_open = [normal in sampled or normal not in density.sampled() for normal in normals]
    leverage = precision * add_all(square(step) for step in itertools.compress(steps, is_open))
    draws = slice(None, None, max(1, fitted.fit.size // 20))
    supply = at_zero(partial(fitted, draws=draws))
    largest = np.nanmax(Evaluator(fitted.fit.vector[:, draws], supply)([leverage])[0])
    return 1.3 / math.sqrt(max(1 - largest, 1e-8))


def _row_density(density: Density, outcome: Observation) -> Node:
    """The log density of a row's outcome given the sampled normals, and all else that the eliminated ones explain."""
    if leaves([outcome.density], Choice):
        others = [part for part in density.parts if part.owner != outcome.variable.name]
        return summed_over_choices(density.parts)[-1].node - summed_over_choices(others)[-1].node
    if not outcome.normal:
        return next(part.node for part in density.parts if part.owner == outcome.variable.name)
    (piece,) = outcome.normal
    mean, variance = density.rewritten([piece.mean, piece.variance])
    sampled = set(density.sampled())
    form = linear_form(mean, lambda node: isinstance(node, StandardNormal) and node not in sampled)
    # The row's own pull on the posterior of its mean is taken back out.
    leverage = add_all(square(loading) for normal, loading in form.items() if normal is not ONE) / variance
    kept, residual = 1 - piece.mask * leverage, outcome.value[0] - form.get(ONE, ZERO)
    return piece.mask * normal_density(residual / sqrt(kept), ZERO, variance) + 0.5 * log(kept)


def _by_group(fit: Fit, key: GroupKey) -> np.ndarray:
    builder, observations, fitted = _setting(fit, nested_in(fit.design, key))
    top, rows, point = builder.units.group(key), builder.units.rows, fit.vector.mean(axis=1, keepdims=True)

    def integrated(kept: list[Observation]) -> np.ndarray:
        density = at_modes(_separable(kept, fitted), point, lambda *asked: fitted(*asked).mean(axis=1, keepdims=True))
        if has_many(density, top):
            return integrated_by_points(density, top, fit.vector)
        return Quadrature(density, top, rows).over_draws(fit.vector, fitted)

    joint, outcome = integrated(observations), fit.design.outcome
    if not _reaches_others(outcome, fit.design, key):
        return joint - integrated(observations[1:])
    # The rest of the series depends on the outcome's past, so its density needs the outcome integrated out.
    held_out = frozenset({outcome.name})
    builder = Builder(fit.table, knowledge=replace(builder.knowledge, unread=held_out, hidden=held_out))
    top, rows = builder.units.group(key), builder.units.rows
    return joint - integrated([observation_of(builder, variable) for variable in fit.design.variables.values()])


def _reaches_others(outcome: Variable, design: Design, key: GroupKey) -> bool:
    """Whether the outcome is a member of a series whose other members, or their users, depend on it."""
    for series in design.series:
        if not design.sample.nests(series.clock.group, key):
            name = ":".join(series.clock.group)
            raise ModelError(f"LOO by {':'.join(key)} is refused: it would cut the series apart. Pass by={name!r}.")
    if outcome.series is None:
        return False
    others = [variable for variable in design.variables.values() if variable is not outcome]
    for other in (v for v in others if v.series and any(not isinstance(use, Special) for use in uses(v, outcome))):
        raise ModelError(
            f"LOO is refused: the series {other.name} takes {outcome.name} as given. Write mi({outcome.name})."
        )
    is_lagged = any(lag.x.variable == outcome.name for other in others for lag in other.spec.latent_lags)
    return is_lagged or outcome.series.members[-1].variable != outcome.name or outcome.spec.has_true_value


@dataclass(kw_only=True, repr=False)
class WAIC(ELPDData):
    """ArviZ's record of an expected log predictive density. `waic` is on the deviance scale."""

    _kind: ClassVar[str] = "loo"  # the only kind that arviz.compare stacks; both estimate the same quantity
    _display_kind: ClassVar[str] = "waic"

    @property
    def waic(self) -> float:
        return float(-2 * self.elpd)


def waic(log_likelihood: xr.DataArray) -> WAIC:
    values = log_likelihood.variable.transpose(..., "chain", "draw").to_numpy()
    values = values.reshape(len(values), -1)
    penalty = values.var(axis=1, ddof=1)
    pointwise = logsumexp(values, axis=1) - np.log(values.shape[1]) - penalty
    return WAIC(
        elpd=float(pointwise.sum()),
        se=float(np.sqrt(len(pointwise) * pointwise.var())),
        p=float(penalty.sum()),
        n_samples=values.shape[1],
        n_data_points=len(pointwise),
        scale="log",
        warning=bool((penalty > 0.4).any()),
        good_k=0.7,
        elpd_i=log_likelihood.isel(chain=0, draw=0, drop=True).copy(data=pointwise),
    )
