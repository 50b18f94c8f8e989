"""Chooses a variable's family, and the coding of its values for that family."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from bambi import Family
from formulae.terms import Intercept
from formulae.terms.call_resolver import LazyVariable
from formulae.transforms import Proportion

from latentmundlak.compat import adapter
from latentmundlak.design.measured.baseline import Baseline
from latentmundlak.design.measured.recording import bare, recording_of
from latentmundlak.design.measured.responses import LEVELLED_SHAPES, Coding, measurements_of, spells_of
from latentmundlak.design.measured.units import observed_rows
from latentmundlak.design.reading.frame import as_levels
from latentmundlak.design.reading.missing import selected_rows
from latentmundlak.design.reading.names import error_at
from latentmundlak.design.sample import Sample
from latentmundlak.errors import ModelError, listing
from latentmundlak.formula.calls import Lazy, column_names
from latentmundlak.formula.terms import LinearSpec
from latentmundlak.formula.variables import VariableSpec


def coding_of(spec: VariableSpec, sample: Sample, default_family: Any, link: Any) -> Coding:
    recording = recording_of(spec, sample.env)
    follows_bambi = sample.is_plain and not recording.is_wrapped
    coding = _bare_coding(bare(spec, sample.env), sample, default_family, link, follows_bambi)
    coding = replace(coding, recording=recording)
    further = coding.family.likelihood.params[-1]
    if coding.has_own_density and further in spec.response.parameters:
        raise ModelError(f"The {further} of the {coding.family.name} family takes no formula.")
    return _with_baseline(coding, spec, sample) if coding.builtin == "cox" else coding


def _with_baseline(coding: Coding, spec: VariableSpec, sample: Sample) -> Coding:
    lazy, measured = spec.response.expression, measurements_of(spec, coding, sample)
    if spec.is_latent:
        raise error_at(lazy, f"{spec.name} has the cox family, which has no mean and no true value to impute.")
    if isinstance(main := spec.response.main, LinearSpec) and not any(isinstance(t, Intercept) for t in main.common):
        raise ModelError("The cox family needs its intercept, which is the level of the baseline hazard.")
    spells = spells_of(measured)
    is_used = (spells.weights > 0) & np.isfinite(spells.weights + spells.exits)
    if (is_early := is_used & spells.is_event & (spells.exits <= spells.entries)).any():
        raise error_at(
            lazy,
            f"An event of {spec.name} must come after 0 and after its entry; see rows {measured.labels(is_early)}. "
            "If times are rounded down, as completed years are, add one unit to every exit.",
        )
    if len(np.unique(spells.exits[is_used & spells.is_event])) < 2:
        raise error_at(
            lazy,
            f"The cox family needs events at two or more times of {spec.name}. A status of 1 means censored; for "
            "a column that marks events, write cens(1 - event).",
        )
    baseline = Baseline.of(spells[is_used])
    return replace(coding, knots=baseline.knots, ties=baseline.ties)


def _bare_coding(spec: VariableSpec, sample: Sample, default_family: Any, link: Any, follows_bambi: bool) -> Coding:
    lazy = spec.response.expression
    rows = sample.rows(observed_rows(spec, sample.rows(selected_rows(sample, spec))))
    if rows.size == 0:
        raise error_at(lazy, f"{spec.name} is missing in every row.")
    raw = rows.evaluate(lazy)
    is_special = isinstance(raw, Proportion) or np.ndim(getattr(raw, "data", raw)) == 2
    values = raw if is_special else rows.labels_or_numbers(lazy)
    chosen = spec.response.family
    if chosen is None:
        is_inferred = spec.is_latent and not spec.is_outcome
        chosen = _usual_family(spec, values, sample) if is_inferred else default_family
    family = adapter.family_of(chosen, link if spec.is_outcome else None)
    shape = adapter.shape_of(family)
    reference = getattr(spec.response.term.components[0], "reference", None)
    if reference is not None and shape != "binary":
        raise error_at(lazy, "Index notation for response is only available for 'bernoulli' family.")
    if shape == "binary":
        return Coding(family, shape, *_binary_levels(spec, values, reference, follows_bambi))
    if shape in LEVELLED_SHAPES:
        return Coding(family, shape, as_levels(values).categories)
    if shape in ("multinomial", "multivariate"):
        return Coding(family, shape, _column_levels(lazy, raw, family))
    return Coding(family, shape)


def _is_ordered(spec: VariableSpec, sample: Sample) -> bool:
    name = str(spec.response.expression)
    return name in sample.frame.columns and getattr(sample.frame[name].dtype, "ordered", False)


def _column_levels(lazy: Lazy, raw: Any, family: Family) -> pd.Index:
    if np.ndim(raw) != 2:
        raise error_at(lazy, f"The {family.name} family needs a response such as counts(a, b, c).")
    names = column_names(lazy) if all(isinstance(a, LazyVariable) for a in getattr(lazy, "args", [0])) else []
    return pd.Index(names if len(names) == raw.shape[1] else map(str, range(raw.shape[1])))


def _usual_family(spec: VariableSpec, values: Any, sample: Sample) -> str:
    if isinstance(values, Proportion) or spec.additions.trials is not None:
        return "binomial"
    has_limits = any(role != "weights" for role, _ in spec.additions.recorded)
    if has_limits or spec.additions.measurement_se is not None or spec.additions.residual_se is not None:
        return "gaussian"
    if not isinstance(values, pd.Categorical):
        numbers = np.asarray(values)
        is_two_valued = numbers.ndim == 1 and ((numbers == numbers.min()) ^ (numbers == numbers.max())).all()
        return "bernoulli" if is_two_valued else "gaussian"
    if len(values.categories) == 2:
        return "bernoulli"
    return "cumulative" if _is_ordered(spec, sample) else "categorical"


def _binary_levels(spec: VariableSpec, values: Any, reference: str | None, follows_bambi: bool) -> tuple[pd.Index, Any]:
    lazy = spec.response.expression
    if np.ndim(values) != 1:
        raise error_at(lazy, "The 'bernoulli' family needs one column. For counts of successes use 'binomial'.")
    levels = as_levels(values).categories
    if reference is not None:
        matches = [level for level in levels if str(level) == reference]
        if not matches:
            raise error_at(lazy, f"{spec.name} has no level {reference!r}; its levels are {listing(levels)}.")
        return levels, matches[0]
    if spec.is_latent and not spec.is_outcome:
        if len(levels) != 2:
            raise error_at(lazy, f"A Bernoulli {spec.name} needs two values, but it has {listing(levels)}.")
        return levels, levels[1]
    if isinstance(values, pd.Categorical):
        if follows_bambi:
            return levels, levels[0]
        if not set(levels) <= {0, 1}:
            return levels, levels[-1]
    if not np.isin(levels, (0, 1)).all():
        raise error_at(lazy, f"Numeric response must be all 0 and 1 for 'bernoulli' family, not {listing(levels)}.")
    return pd.Index([0, 1]), 1
