"""Within, contextual and between effects, read off the coefficients."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from scipy import stats

from latentmundlak.design import plug_ins
from latentmundlak.design.columns import Term
from latentmundlak.design.records import Linear, Variable
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.formula.calls import GroupKey, column_names
from latentmundlak.priors.addresses import brms_spelling
from latentmundlak.results import reliability
from latentmundlak.results.fit import Fit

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


@dataclass
class _Exposure:
    """The terms of one predictor that are made from one variable."""

    raw: list[Term] = field(default_factory=list)
    within: dict[GroupKey, Term] = field(default_factory=dict)
    means: dict[GroupKey, Term] = field(default_factory=dict)


def effect_draws(fit: Fit, means: Mapping[str, str] | None = None) -> list[Effect]:
    found: list[Effect] = []
    unused = dict(means or {})
    for variable, parameter, linear in fit.design.linear_predictors():
        if variable.spec.response.main is not None:
            response = variable.name if parameter == variable.parent else variable.prefix + parameter
            for name, exposure in _exposures(fit, linear, means or {}, unused).items():
                found += _effects_of(fit, response, linear, name, exposure)
    for name, text in unused.items():
        terms = [term.name for _, _, linear in fit.design.linear_predictors() for term in linear.slopes]
        raise ModelError(
            f"means= gives {text!r} as the mean of {name!r}, but no formula has that term.{near_miss(text, terms)}"
        )
    reliabilities = {(e.variable, e.group): e for e in found if e.effect == "reliability"}
    found = [e for e in found if e.effect != "reliability" or reliabilities[e.variable, e.group] is e]
    return found + list(_indirect(fit, found))


def _exposures(fit: Fit, linear: Linear, means: Mapping[str, str], unused: dict[str, str]) -> dict[str, _Exposure]:
    exposures: dict[str, _Exposure] = {}
    for term in linear.slopes:
        special = term.special
        if special is not None and special.group is not None and special.kind in ("within", "between", "latent"):
            exposure = exposures.setdefault(special.variable, _Exposure())
            (exposure.within if special.kind == "within" else exposure.means)[special.group] = term
        for name, text in means.items():
            if brms_spelling(str(text)).replace("grEQ", "") == brms_spelling(term.name).replace("grEQ", ""):
                if name not in (columns := fit.design.sample.frame.columns):
                    raise ModelError(f"means= names {name!r}, which is not a column.{near_miss(name, columns)}")
                exposures.setdefault(name, _Exposure()).means[_group_of(fit, linear, term)] = term
                unused.pop(name, None)
    for term in (term for term in linear.slopes if len(term.expressions) == 1):
        special = term.special
        name = special.variable if special is not None and special.kind in ("mi", "me") else str(term.expressions[0])
        if name in exposures and term not in exposures[name].means.values():
            exposures[name].raw.append(term)
    return exposures


def _group_of(fit: Fit, linear: Linear, term: Term) -> GroupKey:
    """The groups whose mean the user says that a term is."""
    special = term.special
    if special is not None and (special.group or special.idx):
        return special.group or (str(special.idx),)
    own = (
        fit.design.variables[special.variable].linear_predictors() if special is not None and special.is_latent else ()
    )
    groups = [effect.group for predictor in (*(p for _, p in own), linear) for effect in predictor.effects]
    return groups[0] if groups else ()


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


def _effects_of(fit: Fit, response: str, linear: Linear, name: str, exposure: _Exposure) -> Iterator[Effect]:
    terms = [*exposure.raw, *exposure.within.values(), *exposure.means.values()]
    own_columns = {name}.union(*(column_names(term.special.x) for term in terms if term.special))
    others = [t.name for t in linear.slopes if t not in terms and own_columns.intersection(_value_columns(t))]
    note = f"where the moderators in {listing(others, 3)} are zero" if others else ""
    slot = fit.table.slots[linear.prefix + terms[0].name]
    assert slot.variable is not None
    levels: list[Any] = list(slot.variable.coefficient_levels(slot.parameter) or ()) or [None]

    def names(width: int) -> list[str]:
        columns = next(term.levels for term in terms if term.width == width)
        return [_labelled(name, column) for column in columns] if columns and width > 1 else [name]

    for effect, group, draws, scale in _totals(fit, linear, name, exposure):
        for (i, column), (j, level) in itertools.product(enumerate(names(len(draws))), enumerate(levels)):
            yield Effect(effect, _labelled(response, level), column, ":".join(group), draws[i, j], scale, note)
    for group, term in exposure.means.items():
        for column, draws in zip(names(term.width), _reliabilities(fit, term, group), strict=False):
            yield Effect("reliability", response, column, ":".join(group), draws, "of the observed means")


def _totals(fit: Fit, linear: Linear, name: str, exposure: _Exposure) -> Iterator[tuple[str, GroupKey, Any, str]]:
    """A raw term is x, a within term x - m and a mean term m; the effects are the total coefficients of x and m."""
    row_terms = [*exposure.raw, *exposure.within.values()]
    added = [*row_terms, *(term for term in exposure.means.values() if _scale_of(fit, term) == PER_UNIT)]
    if len({term.width for term in added}) > 1:
        raise ModelError(f"{listing(term.name for term in added)} code {name!r} differently. Keep the intercept.")
    within = sum(_coefficients(fit, linear, term) for term in row_terms)
    if row_terms:
        finest = max([*exposure.means, *exposure.within], key=lambda g: fit.design.sample.grouping(g).size if g else 0)
        yield "within", finest, within, PER_UNIT
    contextual = {group: -_coefficients(fit, linear, term) for group, term in exposure.within.items()}
    for group, term in exposure.means.items():
        contextual[group] = contextual.get(group, 0) + _coefficients(fit, linear, term)
    for group, term in exposure.means.items():
        scale, inner = _scale_of(fit, term), [other for other in contextual if _is_within(fit, other, group)]
        if row_terms and (scale == PER_UNIT or group not in exposure.within):
            yield "contextual", group, contextual[group], scale
        if all(exposure.means[other] in added for other in inner if other in exposure.means):
            yield "between", group, within + sum(contextual[other] for other in inner), scale
        elif not row_terms or group in exposure.within:
            yield "between", group, _coefficients(fit, linear, term), scale


def _value_columns(term: Term) -> list[str]:
    special = term.special
    return [] if special is not None and special.kind == "lag" else term.names()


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
    if not 0 < prob < 1:
        raise ModelError(f"prob= is a probability between 0 and 1, not {prob!r}.")
    effects = effect_draws(fit, means)
    if not effects:
        raise ModelError(
            "The model has no latent(), between() or within() term to read effects from. If another term is "
            'a group mean, say whose, as in means={"X": "me(Xbar, Xse, gr=id)"}.'
        )
    rows, stem = [], f"hdi{100 * prob:g}"
    for effect in effects:
        lower, upper = array_stats.hdi(effect.draws, prob)
        rows.append(
            {
                "effect": effect.effect,
                "response": effect.response,
                "variable": effect.variable,
                "group": effect.group,
                "mean": effect.draws.mean(),
                "sd": effect.draws.std(ddof=1),
                f"{stem}_lb": lower,
                f"{stem}_ub": upper,
                "prob_positive": (effect.draws > 0).mean(),
                "scale": effect.scale,
                "note": effect.note,
            }
        )
    outcome = fit.design.outcome.name
    test = mundlak_test(
        [
            e
            for e in effects
            if e.effect == "contextual" and (e.response == outcome or e.response.startswith(f"{outcome}["))
        ]
    )
    if test is not None and test["df"] > 1:
        empty = dict.fromkeys(("variable", "group", "scale"), "")
        rows.append(
            {"effect": "mundlak_test", "response": outcome, **empty, "note": "all contextual effects are zero", **test}
        )
    table = pd.DataFrame(rows).set_index("effect")
    table.attrs["mundlak_test"] = test
    is_uninformative = {"response": table["response"].nunique() == 1, "note": not table["note"].astype(bool).any()}
    return table.drop(columns=[name for name, drop in is_uninformative.items() if drop])
