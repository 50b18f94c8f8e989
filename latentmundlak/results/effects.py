"""Within, contextual and between effects: the changes that interventions make, averaged and put on a scale."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from latentmundlak.errors import ModelError
from latentmundlak.results.fit import Fit
from latentmundlak.results.frames import over_frames
from latentmundlak.results.identified import identified
from latentmundlak.results.intervening.averages import Averages
from latentmundlak.results.intervening.changes import Change, Changes
from latentmundlak.results.intervening.exposures import PER_UNIT
from latentmundlak.results.intervening.scales import SCALES, Scaler, direction_of
from latentmundlak.results.lagged import lagged_effects
from latentmundlak.results.reliability import reliabilities
from latentmundlak.results.robust import Robust
from latentmundlak.results.scalars import UNBOUNDED, estimate
from latentmundlak.results.table import Table
from latentmundlak.support.arguments import require_choice, require_probability


@dataclass(frozen=True)
class Effect:
    """`effect` is within, contextual or between, perhaps after 'indirect_'; or reliability, lagged or long_run."""

    effect: str
    response: str
    variable: str
    group: str
    draws: np.ndarray  # one chain after another
    scale: str = PER_UNIT
    note: str = ""
    is_ratio: bool = False
    mediator: str = ""


def effect_draws(
    fit: Fit, means: Mapping[str, str] | None = None, at: Any = None, scale: str = "link", plain: tuple[str, ...] = ()
) -> list[Effect]:
    """The rows that can be told. `plain` names columns whose slopes are wanted although they have no group mean."""
    return _found(fit, means, at, scale, plain)[0]


@over_frames
def _found(fit: Fit, means: Any, at: Any, scale: str, plain: tuple[str, ...] = ()) -> tuple[list[Effect], list[str]]:
    """The effects, and a sentence for each that is left out."""
    require_choice("scale", scale, SCALES)
    averages = Averages(fit)
    scaler = Scaler(averages, scale)
    found = Changes(averages, means, at, scale == "response", plain)
    changes = [scaler.checked(change) for change in found]
    rows = [(change, level) for change in changes for level in change.slopes]
    values = averages.of_each([(change.slopes[level], change.target.variable) for change, level in rows])
    draws = dict(zip(((id(change), level) for change, level in rows), values, strict=True))
    effects, left_out = [], []
    for own in _by_exposure(changes):
        lost = list(
            dict.fromkeys(
                f"no {change.effect} effect: {change.note}" for change in own if not change.slopes and change.note
            )
        )
        left_out += [f"{own[0].exposure.name} on {own[0].target.name} has {sentence}" for sentence in lost]
        told = [_effect(scaler, change, level, draws[id(change), level]) for change in own for level in change.slopes]
        effects += [replace(first, note="; ".join(filter(None, [first.note, *lost]))) for first in told[:1]] + told[1:]
        effects += [e for e in _reliabilities(averages, own) if not any(_is_same_mean(e, other) for other in effects)]
    if scale != "ratio":
        unit = "standardized within each group" if scale == "standardized" else PER_UNIT
        lagged = lagged_effects(averages, found.builder, scale == "standardized")
        effects += [Effect(own.effect, own.response, own.variable, own.group, own.draws, unit) for own in lagged]
    return effects, left_out


def _by_exposure(changes: list[Change]) -> Iterator[list[Change]]:
    """Runs of changes with one target, exposure and path."""
    for _, run in itertools.groupby(changes, lambda c: (c.target, c.exposure, c.effect.startswith("indirect"))):
        yield list(run)


def _effect(scaler: Scaler, change: Change, level: str | None, draws: np.ndarray) -> Effect:
    response = change.target.name if level is None else f"{change.target.name}[{level}]"
    draws, scale = scaler.applied(change, draws)
    note = "; ".join(filter(None, [change.note, direction_of(change.target) * (scaler.scale == "link")]))
    labels = (change.effect, response, change.contrast.label, ":".join(change.group))
    return Effect(*labels, draws, scale, note, scaler.scale == "ratio", change.mediator)


def _reliabilities(averages: Averages, changes: list[Change]) -> Iterator[Effect]:
    direct = [change for change in changes if change.mean is not None and not change.effect.startswith("indirect")]
    for mean in dict.fromkeys(change.mean for change in direct if change.mean):
        labels = dict.fromkeys(change.contrast.label for change in direct if change.mean is mean)
        for label, found in zip(labels, reliabilities(averages, mean), strict=False):
            response, group = direct[0].target.name, ":".join(mean.group)
            yield Effect("reliability", response, label, group, found.draws, "of the observed means", found.note)


def _is_same_mean(first: Effect, second: Effect) -> bool:
    return (first.effect, first.variable, first.group) == (second.effect, second.variable, second.group)


def of_outcome(fit: Fit, effects: list[Effect]) -> list[Effect]:
    name = fit.design.outcome.name
    return [effect for effect in effects if effect.response == name or effect.response.startswith(f"{name}[")]


def adjusted(effects: list[Effect], robust: Robust | None) -> list[Effect]:
    """With the robust spread about the same centre, which for a ratio is that of its logarithm."""
    if robust is None or not effects:
        return effects
    widened = robust.widened(np.array([np.log(e.draws) if e.is_ratio else e.draws for e in effects]))
    return [replace(e, draws=np.exp(draws) if e.is_ratio else draws) for e, draws in zip(effects, widened, strict=True)]


def mundlak_test(fit: Fit, effects: list[Effect], robust: Robust | None = None) -> dict[str, float] | None:
    """A Wald test that the outcome's contextual effects, on the link scale, are all zero."""
    outcome = fit.design.outcome
    rows = [effect.draws for effect in of_outcome(fit, effects) if effect.effect == "contextual"]
    for term in (term for term in getattr(outcome.predictors[outcome.parent], "slopes", ()) if term.mean_of):
        rows += list(fit.vector[fit.table.by_slot[term.name].positions.ravel()])  # an interaction's mean has no row
    draws = np.array([row for row in rows if np.ptp(row) > 0])
    draws = identified(fit, draws) if len(draws) else draws
    if not len(draws):
        return None
    if robust is not None:
        return robust.wald(draws)
    scores = draws.mean(axis=1) / draws.std(axis=1, ddof=1)
    statistic = float(scores @ np.linalg.solve(np.atleast_2d(np.corrcoef(draws)), scores))
    return {"statistic": statistic, "df": len(draws), "p_value": float(stats.chi2.sf(statistic, len(draws)))}


def joint_test(fit: Fit, means: Any = None, at: Any = None, robust: Robust | None = None) -> dict[str, float] | None:
    return mundlak_test(fit, effect_draws(fit, means, at), robust)


def effects_table(
    fit: Fit,
    means: Mapping[str, str] | None = None,
    prob: float = 0.95,
    at: Any = None,
    scale: str = "link",
    robust: Robust | None = None,
) -> pd.DataFrame:
    require_probability("prob", prob)
    effects, left_out = _found(fit, means, at, scale)
    if left_out and all(effect.effect == "reliability" for effect in effects):
        raise ModelError(f"No effect can be given. {'. '.join(left_out[:3])}.")
    if not effects:
        raise ModelError(
            "The model has no latent(), between() or within() term to read effects from. If another term is "
            'a group mean, say whose, as in means={"X": "me(Xbar, Xse, gr=id)"}.'
        )
    rows = [_row(effect, prob) for effect in adjusted(effects, robust)]
    test = mundlak_test(fit, effects, robust) if scale == "link" else joint_test(fit, means, at, robust)
    if test is not None and test["df"] > 1:
        labels = {"effect": "mundlak_test", "response": fit.design.outcome.name, "variable": "", "group": ""}
        rows.append({**labels, "scale": "", "note": "all contextual effects are zero", **test})
    table = Table(rows).set_index("effect")
    table.attrs |= {"mundlak_test": test, "left_out": left_out}
    is_uninformative = {"response": table["response"].nunique() == 1, "note": not table["note"].astype(bool).any()}
    return table.drop(columns=[name for name, drop in is_uninformative.items() if drop])


def _row(effect: Effect, prob: float) -> dict[str, Any]:
    return {
        **{name: getattr(effect, name) for name in ("effect", "response", "variable", "group")},
        **estimate(effect.draws, prob, (0, 1) if effect.effect == "reliability" else UNBOUNDED, effect.is_ratio),
        **{"prob_positive": (effect.draws > effect.is_ratio).mean(), "scale": effect.scale, "note": effect.note},
    }
