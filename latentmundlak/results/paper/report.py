"""The rows and the note of a paper's table."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from latentmundlak.design.measured.responses import spells_of
from latentmundlak.design.records import Design
from latentmundlak.design.stages import population_weights
from latentmundlak.errors import ModelError
from latentmundlak.priors.slots import Slot
from latentmundlak.results.effects import PER_UNIT, Effect, mundlak_test
from latentmundlak.results.groupings import groupings_of
from latentmundlak.results.paper.formats import Report
from latentmundlak.results.paper.wording import Subject, decimals_for, number
from latentmundlak.results.scalars import UNBOUNDED, Bounds, Scalar, estimate, scalars_of
from latentmundlak.results.summary import convergence_problems
from latentmundlak.results.table import Table
from latentmundlak.results.variances import components_of
from latentmundlak.support.arguments import require_count

_VARIATION = "Variation"
_SCALES = {"response": "on the expected outcome", "standardized": "standardized by each level's SDs"}


@dataclass(frozen=True)
class Row:
    section: str
    term: str
    draws: np.ndarray
    bounds: Bounds = UNBOUNDED
    is_ratio: bool = False


def report_of(subject: Subject, digits: int | None) -> Report:
    if digits is not None:
        require_count("digits", digits, 0)
    rows = [*_effects(subject), *_parameters(subject), *_shares(subject)]
    sections = list(dict.fromkeys(row.section for row in rows))
    rows.sort(key=lambda row: (row.section == _VARIATION, sections.index(row.section)))
    index = pd.MultiIndex.from_tuples([(row.section, row.term) for row in rows], names=["section", "term"])
    table = Table([estimate(row.draws, subject.prob, row.bounds, row.is_ratio) for row in rows], index)
    sds = [sd if np.ptp(row.draws) else 0 for row, sd in zip(rows, table["sd"], strict=True)]
    cells = list(map(_cells, table.to_numpy(), decimals_for(sds) if digits is None else [digits] * len(rows)))
    return Report(table, " ".join(_note(subject)), ["", "Estimate", "SD", subject.interval], cells)


def _cells(numbers: np.ndarray, decimals: int) -> list[str]:
    mean, sd, lower, upper = (number(value, decimals) for value in numbers)
    return [mean, sd, f"[{lower}, {upper}]"] if numbers[2] < numbers[3] else [mean, "", ""]


def _is_covariate(subject: Subject, effect: Effect) -> bool:
    return bool(subject.exposures) and subject.rank(effect) == len(subject.exposures)


def _effects(subject: Subject) -> Iterator[Row]:
    headed: dict[str, list[Effect]] = {}
    for effect in subject.effects:
        headed.setdefault(subject.heading(effect), []).append(effect)
    for heading, effects in headed.items():
        changes = [effect for effect in effects if effect.effect != "reliability"]
        if _is_covariate(subject, effects[0]):
            for effect in (effect for effect in changes if effect.effect != "between" or len(changes) == 1):
                title = subject.title(effect)
                term = f"{heading}, {title[0].lower()}{title[1:]}{_unit(effect, ', {}')}"
                yield Row("Covariates", term, effect.draws, is_ratio=effect.is_ratio)
            continue
        is_shared = len({effect.scale for effect in changes}) == 1
        section = heading + _unit(changes[0], " ({})") if is_shared else heading
        for effect in changes:
            term = subject.title(effect) + _unit(effect, "" if is_shared else ", {}")
            yield Row(section, term, effect.draws, is_ratio=effect.is_ratio)
        yield from (Row(section, subject.title(e), e.draws, (0, 1)) for e in effects if e.effect == "reliability")


def _unit(effect: Effect, form: str) -> str:
    return "" if effect.scale == PER_UNIT else form.format(effect.scale)


def _parameters(subject: Subject) -> Iterator[Row]:
    """Those of the formulas that the user wrote, but for the coefficients that are effects shown already."""
    shown = [effect.draws for effect in subject.link_effects if subject.scale in ("link", "ratio")]
    found = [(s, s.slot) for s in scalars_of(subject.fit) if s.slot and _is_written(subject.fit.design, s.slot)]
    for scalar, slot in sorted(found, key=lambda pair: (not _is_main(pair[1]), pair[1].kind != "slope")):
        if slot.is_generated or (slot.kind == "scalar" and slot.parameter.startswith(("baseline", "start_"))):
            continue  # a model needs them, but they answer no question
        if slot.kind == "slope" and any(np.allclose(scalar.draws, draws, rtol=1e-6, atol=0) for draws in shown):
            continue
        draws = subject.robust.widened_one(scalar.draws) if subject.robust else scalar.draws
        if slot.kind not in ("intercept", "slope") and slot.parameter != "threshold":
            yield Row(_VARIATION, _variation_title(subject, scalar), draws, scalar.bounds)
            continue
        title = _coefficient_title(subject, scalar, slot)
        if not _is_main(slot):
            yield Row(f"Coefficients for {_predicted(subject, scalar)}", title, draws, scalar.bounds)
        elif subject.scale == "ratio" and slot.kind == "slope":
            yield Row("Exponentiated coefficients", title, np.exp(draws), is_ratio=True)
        else:
            scale = subject.link_scale and f"{subject.link_scale} scale"
            scale = scale or "unstandardized" * (subject.scale == "standardized")
            yield Row("Coefficients" + f" ({scale})" * bool(scale), title, draws, scalar.bounds)


def _is_main(slot: Slot) -> bool:
    variable = slot.variable
    return variable is not None and variable.spec.is_outcome and slot.parameter in (variable.parent, "threshold")


def _coefficient_title(subject: Subject, scalar: Scalar, slot: Slot) -> str:
    name = subject.fit.table.naming.of(slot.name)
    if (
        slot.term is None
        or slot.name in subject.fit.table.naming.aliases
        or subject.labels.keys() & {scalar.label, name} - {slot.term.name}
    ):
        return subject.label(scalar.label)
    level = scalar.label.removeprefix(name)[1:-1]
    return subject.term_label(slot.term) + f": {level}" * bool(level)


def _is_written(design: Design, slot: Slot) -> bool:
    written = [variable for variable in design.variables.values() if variable.spec.response.main is not None]
    effects = [
        effect for variable in written for _, linear in variable.linear_predictors() for effect in linear.effects
    ]
    owners = [member.owner for member in slot.block.members] if slot.block else [slot.variable]
    return any(owner in written or owner in effects for owner in owners)


def _predicted(subject: Subject, scalar: Scalar) -> str:
    assert scalar.slot is not None and scalar.slot.variable is not None
    variable, parameter = scalar.slot.variable, scalar.slot.parameter
    is_mean = parameter in (variable.parent, "threshold")
    link = variable.coding.family.link.get(variable.parent if is_mean else parameter)
    name = subject.label(variable.name if is_mean else variable.prefix + parameter)
    return name if link is None or link.name == "identity" else f"{name} ({link.name} scale)"


def _variation_title(subject: Subject, scalar: Scalar) -> str:
    slot = scalar.slot
    assert slot is not None
    if scalar.label in subject.labels or slot.variable is None or slot.name in subject.fit.table.naming.aliases:
        return subject.labels.get(scalar.label, scalar.label.replace("cor(", "Correlation (", slot.block is not None))
    is_main = slot.variable is subject.fit.design.outcome
    if slot.effect is not None and scalar.is_scale:
        what = (
            "intercepts"
            if slot.effect.term.kind == "intercept"
            else f"slopes of {subject.term_label(slot.effect.term)}"
        )
        owner = "" if is_main and slot.parameter == slot.variable.parent else f" for {_predicted(subject, scalar)}"
        level = f" [{scalar.label.rpartition('_sigma[')[2]}" if scalar.label.endswith("]") else ""
        return f"SD of {subject.label(':'.join(slot.effect.group))} {what}{level}{owner}"
    if slot.key == "sigma" and slot.variable.coding.builtin == "gaussian":
        return "Residual SD" + ("" if is_main else f" of {subject.label(slot.variable.name)}")
    return "Dispersion" if slot.name == "dispersion" else scalar.label


def _shares(subject: Subject) -> Iterator[Row]:
    try:
        components = [component for component in components_of(subject.fit) if component.kind in ("icc", "r2")]
    except ModelError:  # the family has no variance to share out
        return
    for component in (component for component in components if np.ptp(component.draws) > 1e-12):
        level = f"({subject.label(component.level)})" if component.is_grouping else component.level
        level = level if groupings_of(subject.fit.design) else ""
        title = f"R² {level}".strip() if component.kind == "r2" else f"ICC {level}" if component.is_grouping else "ICC"
        draws = subject.robust.widened_one(component.draws) if subject.robust else component.draws
        yield Row(_VARIATION, title, draws, component.bounds)


def _note(subject: Subject) -> Iterator[str]:
    fit, outcome, sample = subject.fit, subject.fit.design.outcome, subject.fit.design.sample
    link = outcome.coding.family.link[outcome.parent].name
    family = outcome.coding.family.name.replace("_", " ")
    family = family.capitalize() if len(family) > 1 else family
    yield f"Outcome: {subject.label(outcome.name)} ({family} family, {link} link)."
    counts = population_weights(fit.design, None) > 0
    groups = " and ".join(
        f"{len(np.unique(sample.grouping(key).codes[counts])):,} groups ({subject.label(':'.join(key))})"
        for key in groupings_of(fit.design)
    )
    dropped = len(sample.uncut) - sample.size
    yield (
        f"{counts.sum():,} rows"
        + f" in {groups}" * bool(groups)
        + f"; {(~counts).sum():,} more have a sampling weight of zero" * (not counts.all())
        + f"; {dropped:,} with gaps were left out" * bool(dropped)
        + "."
    )
    yield from _events(subject)
    if len(fit.frames) > 1:
        yield f"Draws are pooled over {len(fit.frames)} data frames."
    if subject.clusters:
        means = "weighted posterior means" if sample.stages else "posterior means"
        clusters = subject.label(subject.clusters)
        yield f"Estimates are {means}, with SDs and intervals that are cluster-robust by {clusters}."
    else:
        yield "Estimates are posterior means and SDs, with highest-density intervals."
    if subject.all_effects:
        scale = _SCALES.get(subject.scale) if not subject.is_risk else "on the risk of an event"
        scale = scale or (
            f"on the {subject.link_scale} scale" if subject.link_scale and subject.scale == "link" else ""
        )
        held = ", ".join(
            f"{subject.label(name)} = {value}" for name, value in (subject.options.get("at") or {}).items()
        )
        if clauses := [*filter(None, [scale]), *[f"at {held}"] * bool(held)]:
            yield f"Effects are {', '.join(clauses)}."
    for name in (name for name, variable in fit.design.variables.items() if variable.spec.mean_groups):
        yield f"The group mean of {subject.label(name)} is latent."
    yield from _remarks(subject)
    test = mundlak_test(fit, subject.link_effects, subject.robust)
    if test is not None and test["df"] > 1:
        p_value = "p < 0.001" if test["p_value"] < 0.001 else f"p = {test['p_value']:.3f}"
        statistic = f"Wald statistic {test['statistic']:.1f} on {test['df']} df"
        yield f"Mundlak test that all contextual effects are zero: {statistic}, {p_value}."
    if convergence_problems(fit):
        yield "THE FIT HAS NOT CONVERGED."


def _events(subject: Subject) -> Iterator[str]:
    outcome = subject.fit.design.outcome
    if outcome.coding.knots:
        spells, baseline = spells_of(outcome.measurements(subject.fit.design.sample)), outcome.coding.baseline
        counts = population_weights(subject.fit.design, outcome.spec.unit) > 0
        yield f"{spells.weights @ (spells.is_event & counts):,.0f} events."
        yield (
            f"The baseline hazard is constant within {baseline.size} periods, and the intercept is its log from "
            f"{baseline.names[baseline.reference]}."
        )
        if subject.is_risk and baseline.knots[0] > 0:
            yield f"Risks count from the earliest entry, at {baseline.knots[0]:.4g}."


def _remarks(subject: Subject) -> Iterator[str]:
    """The notes of the effects' table."""
    remarks: dict[str, list[str]] = {}
    for effect in subject.all_effects:
        note = effect.note.removeprefix(f"through {effect.mediator}").removeprefix("; ")
        if note and not (effect.effect == "reliability" and _is_covariate(subject, effect)):
            level = f" by {subject.label(effect.group)}" * subject.has_levels(effect)
            remarks.setdefault(note, []).append(f"{subject.heading(effect)} ({effect.effect.replace('_', ' ')}{level})")
    return (f"{', '.join(dict.fromkeys(headings))}: {note}." for note, headings in remarks.items())
