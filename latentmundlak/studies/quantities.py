"""Reads a fit as quantities that mean the same in every estimator."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import ndtri

from latentmundlak.design.columns import Term
from latentmundlak.design.records import Design
from latentmundlak.formula.calls import GroupKey
from latentmundlak.results.effects import effect_draws, of_outcome
from latentmundlak.results.fit import Fit
from latentmundlak.results.intervening.exposures import PER_UNIT
from latentmundlak.results.intervening.means import spelling
from latentmundlak.results.summary import convergence_problems, diagnostics
from latentmundlak.studies.ladder import Estimator
from latentmundlak.studies.question import identified_within, is_column, mean_predictor

EFFECTS = ("within", "contextual", "between")
NUMBERS = ("mean", "sd", "hdi95_lb", "hdi95_ub", "hdi99_lb", "hdi99_ub", "r_hat", "ess_bulk")
OK, BIASED, OTHER_SCALE, NOT_CONVERGED = "ok", "biased", "other scale", "not converged"
NOT_IDENTIFIED, NOT_ESTIMATED, FAILED = "not identified", "not estimated", "failed"
ABSORBED = "absorbed by the group dummies"
CONDITIONED = "conditioned away with the groups"
_POOLED = "one slope for the variation within and between groups"

type Row = dict[str, Any]


@dataclass(frozen=True)
class Quantity:
    name: str
    kind: str  # effect, slope, intercept or other
    draws: np.ndarray | None
    scale: str = PER_UNIT
    status: str = OK
    note: str = ""


def roles(design: Design, exposures: Collection[str], means: Mapping[str, str] | None) -> dict[str, str]:
    """The terms that the effects are read from. Each is an exposure's "row" value or its "mean"."""
    stated = {spelling(text) for name, text in (means or {}).items() if name in exposures}
    found = {}
    for term in mean_predictor(design).slopes:
        kind = term.special.kind if term.special is not None and term.special.variable in exposures else None
        if spelling(term.name) in stated or kind in ("between", "latent"):
            found[term.name] = "mean"
        elif kind in ("within", "me", "mi") or any(is_column(term, name) for name in exposures):
            found[term.name] = "row"
    return found


def rows_of(estimator: Estimator, fit: Fit, exposures: Collection[str], group: GroupKey | None) -> list[Row]:
    """One record per quantity, with its summary and its marks."""
    found = [*_effects(estimator, fit, exposures), *_parameters(estimator, fit, exposures, group)]
    if group and (estimator.has_fixed_effects or _dummies(fit.design, group)):
        found = list(_under_fixed_effects(found, fit, exposures, group))
    problems = " ".join(convergence_problems(fit))
    return [_row(quantity, fit.chains, problems, estimator.note) for quantity in found]


def conditional_rows(estimator: Estimator, fit: Fit, exposure: str) -> list[Row]:
    """The same for maximum likelihood, from points with the estimates' mean and covariance."""
    rows = []
    for quantity in (*_effects(estimator, fit, [exposure]), *_parameters(estimator, fit, [exposure], None)):
        name, kind, points = quantity.name, quantity.kind, quantity.draws
        if points is None or kind not in ("effect", "slope") or not np.ptp(points):
            rows.append(empty_row(name, kind, NOT_IDENTIFIED, CONDITIONED))
            continue
        mean, sd = points.mean(), points.std()
        numbers = [mean, sd, *(mean + sd * ndtri([0.025, 0.975, 0.005, 0.995])), np.nan, np.nan]
        row = empty_row(name, kind, OK, estimator.note) | {"scale": quantity.scale}
        rows.append(row | dict(zip(NUMBERS, map(float, numbers), strict=True)))
        others = (name.replace("within", other, 1) for other in EFFECTS[1:] if kind == "effect")
        rows += [empty_row(other, kind, NOT_IDENTIFIED, CONDITIONED) for other in others]
    return rows


def empty_row(quantity: str, kind: str, status: str, note: str) -> Row:
    return {
        "quantity": quantity,
        "kind": kind,
        **dict.fromkeys(NUMBERS, np.nan),
        "scale": "",
        "status": status,
        "note": note,
    }


def _row(quantity: Quantity, chains: int, problems: str, note: str) -> Row:
    draws = quantity.draws
    if draws is None:
        return empty_row(quantity.name, quantity.kind, quantity.status, quantity.note)
    rhat, ess = diagnostics(draws.reshape(chains, -1))
    values = (draws.mean(), draws.std(ddof=1), *array_stats.hdi(draws, 0.95), *array_stats.hdi(draws, 0.99), rhat, ess)
    status = NOT_CONVERGED if problems else OTHER_SCALE if quantity.scale != PER_UNIT else quantity.status
    notes = "; ".join(filter(None, [quantity.note, note if quantity.kind == "effect" else "", problems]))
    numbers = dict(zip(NUMBERS, map(float, values), strict=True))
    return empty_row(quantity.name, quantity.kind, status, notes) | numbers | {"scale": quantity.scale}


def _effects(estimator: Estimator, fit: Fit, exposures: Collection[str]) -> Iterator[Quantity]:
    """A model without a group mean offers the exposure's slope as its estimate of the within effect."""
    columns = tuple(name for name in exposures if name in fit.design.columns())
    effects = [e for e in of_outcome(fit, effect_draws(fit, estimator.means, plain=columns)) if e.effect in EFFECTS]
    outcome = fit.design.outcome.name
    for exposure in exposures:
        own = [e for e in effects if e.variable == exposure or e.variable.startswith(f"{exposure}[")]
        has_levels = len({effect.group for effect in own if effect.effect != "within"}) > 1
        for effect in own:
            qualifiers = [
                effect.variable if len(exposures) > 1 or effect.variable != exposure else "",
                effect.group if has_levels and effect.effect != "within" else "",
                effect.response if effect.response != outcome else "",
            ]
            name = f"{effect.effect} ({', '.join(filter(None, qualifiers))})" if any(qualifiers) else effect.effect
            is_pooled = len(own) == sum(other.effect == "within" and not other.group for other in own)
            yield Quantity(name, "effect", effect.draws, effect.scale, note=_POOLED if is_pooled else effect.note)


def _dummies(design: Design, group: GroupKey | None) -> list[Term]:
    slopes = mean_predictor(design).slopes
    return [term for term in slopes if tuple(term.names()) == group and "categoric" in term.component_kinds]


def _parameters(
    estimator: Estimator, fit: Fit, exposures: Collection[str], group: GroupKey | None
) -> Iterator[Quantity]:
    """The outcome's other parameters, by name."""
    skipped = {*roles(fit.design, exposures, estimator.means), *(term.name for term in _dummies(fit.design, group))}
    reported = fit.table.reported(fit.vector)
    for parameter in fit.table.parameters:
        slot = parameter.slot
        is_known = parameter.prior.name == "Constant"
        is_listed = estimator.has_fixed_effects if is_known else parameter.is_reported
        is_listed &= slot.kind != "scalar" or not fit.design.outcome.coding.has_own_density  # of no interest here
        if slot.variable is fit.design.outcome and slot.name not in skipped and slot.kind != "hsgp" and is_listed:
            kind = slot.kind if slot.kind in ("slope", "intercept") and not _is_mean(slot.term) else "other"
            labels = itertools.product(*(fit.table.coordinate(dim) for dim in parameter.dims))
            values = fit.vector[parameter.positions] if is_known else reported[parameter.name][1]
            for label, draws in zip(labels, values.reshape(-1, fit.size), strict=True):
                name = f"{parameter.name}[{', '.join(map(str, label))}]" if label else parameter.name
                yield _absorbed(name, kind) if is_known else Quantity(name, kind, draws)


def _is_mean(term: Term | None) -> bool:
    return term is not None and bool(term.mean_of or (term.special and term.special.kind == "between"))


def _absorbed(name: str, kind: str) -> Quantity:
    return Quantity(name, kind, None, status=NOT_IDENTIFIED, note=ABSORBED)


def _under_fixed_effects(
    found: list[Quantity], fit: Fit, exposures: Collection[str], group: GroupKey
) -> Iterator[Quantity]:
    identified = identified_within(fit.design, group, exposures)
    lost: set[str] = set()
    for term in mean_predictor(fit.design).slopes:
        names = [f"{term.name}[{level}]" for level in term.levels] if term.levels else [term.name]
        lost.update(itertools.compress(names, ~identified[term.name]))
    coding = fit.design.outcome.coding
    is_biased = coding.shape != "scalar" or coding.has_own_density or coding.recording.has_limits
    for quantity in found:
        if quantity.kind == "intercept" or quantity.name in lost:
            yield _absorbed(quantity.name, quantity.kind)
        elif is_biased and quantity.draws is not None:
            note = "biased away from zero in small groups (incidental parameters)"
            yield replace(quantity, status=BIASED, note=note)
        else:
            yield replace(quantity, note="" if quantity.note == _POOLED else quantity.note)
        if quantity.kind == "effect" and quantity.name.startswith("within"):
            yield from (_absorbed(quantity.name.replace("within", other, 1), "effect") for other in EFFECTS[1:])
