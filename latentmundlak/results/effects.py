"""Within, contextual and between effects, read off the coefficients."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from scipy import stats

from latentmundlak.arguments import as_dict, require_probability
from latentmundlak.design import plug_ins
from latentmundlak.design.columns import Term
from latentmundlak.design.records import Linear, Variable
from latentmundlak.errors import ModelError, listing
from latentmundlak.formula.calls import GroupKey
from latentmundlak.results import reliability
from latentmundlak.results.exposures import Exposure, exposures_of
from latentmundlak.results.fit import Fit
from latentmundlak.results.table import Table

PER_UNIT = "per unit"


@dataclass(frozen=True)
class Effect:
    """`effect` is within, contextual, between, reliability, or one of the first three after 'indirect_'."""

    effect: str
    response: str
    variable: str
    group: str
    draws: np.ndarray  # one chain after another
    scale: str = PER_UNIT
    note: str = ""


def effect_draws(fit: Fit, means: Mapping[str, str] | None = None) -> list[Effect]:
    found: list[Effect] = []
    for variable, parameter, linear, exposure in exposures_of(fit.design, as_dict("means", means)):
        response = variable.name if parameter == variable.parent else variable.prefix + parameter
        found += _effects_of(fit, response, linear, exposure)
    reliabilities = {(e.variable, e.group): e for e in found if e.effect == "reliability"}
    found = [e for e in found if e.effect != "reliability" or reliabilities[e.variable, e.group] is e]
    return found + list(_indirect(fit, found))


def of_outcome(fit: Fit, effects: list[Effect]) -> list[Effect]:
    name = fit.design.outcome.name
    return [effect for effect in effects if effect.response == name or effect.response.startswith(f"{name}[")]


def _scale_of(fit: Fit, term: Term) -> str:
    special = term.special
    if special is None or special.kind != "latent":
        return PER_UNIT
    variable = fit.design.variables[special.variable]
    link = variable.coding.family.link[variable.parent].name
    if special.scale == "sd":
        return "per between-group sd"
    if special.scale == "response" or (link == "identity" and variable.coding.predicts_mean):
        return "per unit of the proportion" if variable.coding.shape == "trials" else PER_UNIT
    return "per unit of the location" if link == "identity" else f"per {link}"


def _coefficients(fit: Fit, linear: Linear, term: Term) -> np.ndarray:
    """Column by level of the response by draw."""
    return fit.vector[fit.table.by_slot[linear.prefix + term.name].positions].reshape(term.width, -1, fit.size)


def _effects_of(fit: Fit, response: str, linear: Linear, exposure: Exposure) -> Iterator[Effect]:
    name, terms = exposure.name, [*exposure.raw, *exposure.within.values(), *exposure.means.values()]
    others = [term.name for term in exposure.moderated if not exposure.is_curved or term not in exposure.curves]
    note = f"where the moderators in {listing(others, 3)} are zero" if others else ""
    slot = fit.table.slots[linear.prefix + terms[0].name]
    assert slot.variable is not None
    levels: list[Any] = list(slot.variable.coefficient_levels(slot.parameter) or ()) or [None]

    def names(width: int) -> list[str]:
        columns = next(term.levels for term in reversed(terms) if term.width == width)
        return [_labelled(name, column) for column in columns] if columns and width > 1 else [name]

    for effect, group, draws, scale in _totals(fit, linear, exposure):
        for (i, column), (j, level) in itertools.product(enumerate(names(len(draws))), enumerate(levels)):
            yield Effect(effect, _labelled(response, level), column, ":".join(group), draws[i, j], scale, note)
    for group, term in exposure.means.items():
        for column, draws in zip(names(term.width), _reliabilities(fit, term, group), strict=False):
            yield Effect("reliability", response, column, ":".join(group), draws, "of the observed means")


def _totals(fit: Fit, linear: Linear, exposure: Exposure) -> Iterator[tuple[str, GroupKey, Any, str]]:
    """A raw term is x, a within term x - m and a mean term m; the effects are the total coefficients of x and m."""
    slopes = [np.tensordot(units, _coefficients(fit, linear, term), 1) for term, units in exposure.raw.items()]
    slopes += [_coefficients(fit, linear, term) for term in exposure.within.values()]
    added = [term for term in exposure.means.values() if _scale_of(fit, term) == PER_UNIT]
    if len({*map(len, slopes), *(term.width for term in added)}) > 1:
        names = listing(term.name for term in (*exposure.raw, *exposure.within.values(), *added))
        raise ModelError(f"{names} code {exposure.name!r} differently. Keep the intercept.")
    within = sum(slopes)
    if slopes:
        finest = max([*exposure.means, *exposure.within], key=lambda g: fit.design.sample.grouping(g).size if g else 0)
        yield "within", finest, within, PER_UNIT
    contextual = {group: -_coefficients(fit, linear, term) for group, term in exposure.within.items()}
    for group, term in exposure.means.items():
        contextual[group] = contextual.get(group, 0) + _coefficients(fit, linear, term)
    for group, term in exposure.means.items():
        scale, inner = _scale_of(fit, term), [other for other in contextual if _is_within(fit, other, group)]
        if (slopes or exposure.is_curved) and (scale == PER_UNIT or group not in exposure.within):
            yield "contextual", group, contextual[group], scale
        if exposure.is_curved:  # there is no one within slope to add
            continue
        if all(exposure.means[other] in added for other in inner if other in exposure.means):
            yield "between", group, within + sum(contextual[other] for other in inner), scale
        elif not slopes or group in exposure.within:
            yield "between", group, _coefficients(fit, linear, term), scale


def _labelled(name: str, level: Any) -> str:
    return name if level is None else f"{name}[{level}]"


def _is_within(fit: Fit, inner: GroupKey, outer: GroupKey) -> bool:
    sample = fit.design.sample
    return inner == outer or bool(
        inner and outer and sample.grouping(inner).parent_codes(sample.grouping(outer)) is not None
    )


def _reliabilities(fit: Fit, term: Term, group: GroupKey) -> list[np.ndarray]:
    special, sample = term.special, fit.design.sample
    if special is None:
        return []
    if special.kind == "between":  # no model of the exposure, so no uncertainty
        return [
            np.full(fit.size, plug_ins.reliability(x, None, sample.grouping(group)))
            for x in sample.dummies(special.x).T
        ]
    variable: Variable | None = fit.design.variables.get(special.variable)
    if variable is None:
        return []
    draws = (
        reliability.of_latent_mean(fit, variable, group)
        if special.kind == "latent"
        else reliability.of_measurement(fit, variable)
    )
    return [] if draws is None else [draws]


def _indirect(fit: Fit, found: list[Effect]) -> Iterator[Effect]:
    """The product of the paths into and out of a Gaussian mediator, at each level."""
    mediators = {
        name
        for name, v in fit.design.variables.items()
        if v.coding.is_gaussian and v.coding.family.link["mu"].name == "identity"
    }
    products: dict[tuple[str, str, str], dict[tuple[str, str], Effect]] = {}
    for first, second in itertools.product(found, repeat=2):
        is_path = first.response == second.variable and first.response in mediators and second.scale == PER_UNIT
        is_level = first.effect == second.effect and (
            first.effect == "within" or (first.effect == "between" and first.group == second.group)
        )
        if is_path and is_level:
            effect = replace(
                first, effect=f"indirect_{first.effect}", response=second.response, draws=first.draws * second.draws,
                note=f"through {first.response}",
            )  # fmt: skip
            products.setdefault((first.variable, first.response, second.response), {})[first.effect, first.group] = (
                effect
            )
    for levels in products.values():
        yield from levels.values()
        within = next((effect for (level, _), effect in levels.items() if level == "within"), None)
        between = levels.get(("between", within.group)) if within else None
        if within and between and between.scale == within.scale:
            yield replace(between, effect="indirect_contextual", draws=between.draws - within.draws)


def mundlak_test(effects: list[Effect]) -> dict[str, float] | None:
    """A Wald test, from the posterior's mean and covariance, that these contextual effects are all zero."""
    draws = np.array([effect.draws for effect in effects if np.ptp(effect.draws) > 0])
    if not len(draws):
        return None
    scores = draws.mean(axis=1) / draws.std(axis=1, ddof=1)
    statistic = float(scores @ np.linalg.pinv(np.atleast_2d(np.corrcoef(draws))) @ scores)
    return {"statistic": statistic, "df": len(draws), "p_value": float(stats.chi2.sf(statistic, len(draws)))}


def effects_table(fit: Fit, means: Mapping[str, str] | None, prob: float) -> pd.DataFrame:
    require_probability("prob", prob)
    effects = effect_draws(fit, means)
    if not effects:
        raise ModelError(
            "The model has no latent(), between() or within() term to read effects from. If another term is "
            'a group mean, say whose, as in means={"X": "me(Xbar, Xse, gr=id)"}.'
        )
    rows = [_row(effect, prob) for effect in effects]
    test = mundlak_test([effect for effect in of_outcome(fit, effects) if effect.effect == "contextual"])
    if test is not None and test["df"] > 1:
        labels = {"effect": "mundlak_test", "response": fit.design.outcome.name, "variable": "", "group": ""}
        rows.append({**labels, "scale": "", "note": "all contextual effects are zero", **test})
    table = Table(rows).set_index("effect")
    table.attrs["mundlak_test"] = test
    is_uninformative = {"response": table["response"].nunique() == 1, "note": not table["note"].astype(bool).any()}
    return table.drop(columns=[name for name, drop in is_uninformative.items() if drop])


def _row(effect: Effect, prob: float) -> dict[str, Any]:
    draws, stem = effect.draws, f"hdi{100 * prob:g}"
    lower, upper = array_stats.hdi(draws, prob)
    return {
        **{name: getattr(effect, name) for name in ("effect", "response", "variable", "group")},
        **{"mean": draws.mean(), "sd": draws.std(ddof=1), f"{stem}_lb": lower, f"{stem}_ub": upper},
        **{"prob_positive": (draws > 0).mean(), "scale": effect.scale, "note": effect.note},
    }
