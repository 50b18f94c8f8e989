"""The standard estimators, from ignoring the groups to modelling their true means."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from latentmundlak.design.measured.spells import refuse_observed_mean
from latentmundlak.design.reading.groups import Grouping
from latentmundlak.design.weights import effective_counts
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.formula.containers import bf
from latentmundlak.model import Model
from latentmundlak.priors.slots import Slot
from latentmundlak.studies.conditional import method_of
from latentmundlak.studies.question import Question, identified_within, mean_predictor, quoted

# The prior sd of a fixed effect: on the link scale, or in sds of an outcome that has units.
WIDE = 10.0
# Rows that are equal and exactly measured would pull the sd of mi()'s true values to zero without bound.
LEAST_RELATIVE_SE = 0.01


@dataclass
class Estimator:
    """A model, and what is needed to read it."""

    model: Model
    means: Mapping[str, str] | None = None  # as in Model.effects
    has_fixed_effects: bool = False
    own_priors: dict[str, Any] = field(default_factory=dict)  # they define the rung, so they beat shared ones
    note: str = ""
    is_conditional: bool = False  # the model only lays out the terms; it is not sampled


def standard_errors(values: np.ndarray, grouping: Grouping) -> np.ndarray:
    """Of each group's mean: its own sd over the root of its effective size. A singleton takes the pooled sd."""
    counts = grouping.counts
    deviations = (values - grouping.means(values)[grouping.codes]) ** 2
    squares = np.bincount(grouping.codes, deviations) * (np.bincount(grouping.codes, grouping.varies(values)) > 0)
    pooled = squares.sum() / (counts - 1).sum()
    sizes = np.maximum(effective_counts(grouping.codes, grouping.weights, grouping.size), 1)
    return np.sqrt(np.where(counts > 1, squares / np.maximum(counts - 1, 1), pooled) / sizes)


def _naive(question: Question) -> Estimator:
    """Without the rows that `dropna` takes from the other rungs for lack of a group."""
    return Estimator(question.model(data=question.data.dropna(subset=list(question.key))))


def _grouped(question: Question, terms: str = "") -> Estimator:
    return Estimator(question.model(question.formulas(f"{terms} + (1|{question.gr})")))


def _fixed(question: Question) -> Estimator:
    """Group intercepts with a known, wide sd are dummies with wide priors, and need no rows-by-groups matrix."""
    if question.multilevel.outcome.coding.knots:
        raise ModelError("An intercept per group would take up the baseline hazard. Ask for the rung 'conditional'.")
    model = _grouped(question).model
    design, slots = model.design, model.table.slots
    linear, outcome = mean_predictor(design), design.outcome
    has_units = outcome.coding.shape == "scalar" and outcome.coding.family.link[outcome.parent].name == "identity"
    unit = float(np.nanstd(outcome.measurements(design.sample).primary)) if has_units else 1.0
    effect = next(effect for effect in linear.effects if effect.group == question.key)
    priors: dict[str, Any] = {f"{effect.name}_sigma": WIDE * unit}
    # The dummies absorb these, and leaving them free would only slow the sampler.
    identified = identified_within(design, question.key, [question.exposure])
    priors |= {name: 0.0 for name, columns in identified.items() if not columns.any()}
    if linear.intercept is not None and linear.is_centred:
        priors[linear.intercept.name] = _centre_of(slots[linear.intercept.name])
    return Estimator(model, has_fixed_effects=True, own_priors=priors)


def _conditional(question: Question) -> Estimator:
    model = _naive(question).model
    return Estimator(model, note=f"{method_of(model.design)}, with confidence intervals", is_conditional=True)


def _centre_of(intercept: Slot) -> float:
    return float(np.mean(intercept.typical.args.get("mu", 0.0)))


def _mundlak(question: Question) -> Estimator:
    return _grouped(question, f"+ between({question.x}, gr={question.gr}) {question.other_means()}")


def _centred(question: Question) -> Estimator:
    return _grouped(question, f"- {question.x} + within({question.x}, gr={question.gr}) {question.other_means()}")


def _latent(question: Question, options: str = "") -> Estimator:
    return _grouped(question, f"+ latent({question.x}, gr={question.gr}{options}) {question.other_means()}")


def _measured(question: Question) -> tuple[np.ndarray, np.ndarray]:
    """Each row's exposure, and the standard error of its group's mean."""
    if question.term.width > 1:
        raise ModelError(f"me() and mi() need a numeric or two-valued exposure; {question.exposure!r} has more levels.")
    design = question.multilevel
    refuse_observed_mean(design.variables, design.sample, question.key, f"The mean of {question.exposure}")
    values = question.term.plug_in[:, 0]
    return values, standard_errors(values, question.grouping)[question.grouping.codes]


def _me(question: Question) -> Estimator:
    (values, errors), grouping = _measured(question), question.grouping
    mean, se = (question.unused_name(question.exposure + suffix) for suffix in ("bar", "se"))
    data = question.with_columns({mean: grouping.means(values)[grouping.codes], se: errors})
    term = f"me({quoted(mean)}, {quoted(se)}, gr={question.gr})"
    exact = int((errors[grouping.examples] == 0).sum())
    note = f"{exact} groups without spread count as exactly measured" if exact else ""
    model = question.model(question.formulas(f"+ {term} {question.other_means()} + (1|{question.gr})"), data)
    return Estimator(model, {question.exposure: term}, note=note)


def _mi(question: Question) -> Estimator:
    values, errors = _measured(question)
    copy, se = (question.unused_name(question.exposure + suffix) for suffix in ("2", "se"))
    data = question.with_columns({copy: values, se: np.where(errors > 0, errors, LEAST_RELATIVE_SE * values.std())})
    term, intercepts = f"mi({quoted(copy)})", f"(1|{question.gr})"
    submodel = bf(f"{quoted(copy)} | mi({quoted(se)}) ~ {intercepts}", family="gaussian")
    model = question.model(
        question.formulas(f"+ {term} {question.other_means(by_name=True)} + {intercepts}") + submodel, data
    )
    note = "biased: mi() holds much of each row's own value, and so takes part of the within effect"
    note += "; standard errors of zero count as 1% of the exposure's sd" if (errors == 0).any() else ""
    return Estimator(model, {question.exposure: term}, note=note)


LADDER: dict[str, Callable[[Question], Estimator]] = {
    "naive": _naive,
    "fixed": _fixed,
    "multilevel": _grouped,
    "mundlak": _mundlak,
    "centred": _centred,
    "me": _me,
    "mi": _mi,
    "latent": _latent,
}
RUNGS: dict[str, Callable[[Question], Estimator]] = LADDER | {
    "conditional": _conditional,
    "latent_per_sd": partial(_latent, options=", scale='sd'"),
    "latent_response": partial(_latent, options=", scale='response'"),
}


def rung_names(rungs: Any) -> list[str]:
    if rungs is None:
        return list(LADDER)
    names = list(rungs) if isinstance(rungs, list | tuple) else [rungs]
    for name in names:
        if not isinstance(name, str) or name not in RUNGS:
            raise ModelError(f"There is no rung {name!r}.{near_miss(name, RUNGS)} The rungs are {listing(RUNGS, 20)}.")
    if "conditional" in names and find_spec("statsmodels") is None:
        raise ModelError("The conditional rung needs statsmodels: pip install statsmodels.")
    return list(dict.fromkeys(names))
