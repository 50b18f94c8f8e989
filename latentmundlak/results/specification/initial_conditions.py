"""Looks for an observed lag of the outcome that the groups' levels bias.

It goes by the formula and the series' length. A test on the residuals misses even a bias of seven sds, because
the lag's coefficient takes up the groups' levels.
"""

from collections.abc import Iterator

import numpy as np

from latentmundlak.design.columns import Term
from latentmundlak.design.records import Linear
from latentmundlak.formula.calls import Special, column_names, specials
from latentmundlak.results.fit import Fit
from latentmundlak.results.specification.finding import Finding

# Rows per group from which the bias is about 0.02 or less, for an autoregression of 0.5.
_LONG_BESIDE_INTERCEPTS, _LONG_WHEN_CENTRED = 20, 75


def initial_conditions(fit: Fit) -> Iterator[Finding]:
    outcome = fit.design.outcome
    linear = outcome.predictors[outcome.parent]
    if not isinstance(linear, Linear):
        return
    own = set(column_names(outcome.spec.response.expression))
    for term in linear.slopes:
        for lag in (special for lazy in term.expressions for special in specials(lazy)):
            if lag.kind == "lag" and not lag.is_latent and own.intersection(column_names(lag.x)):
                yield from _finding(fit, linear, term, lag, own)
                return


def _finding(fit: Fit, linear: Linear, term: Term, lag: Special, own: set[str]) -> Iterator[Finding]:
    assert lag.group is not None
    outcome, group = fit.design.outcome, ":".join(lag.group)
    length = fit.design.sample.grouping(lag.group).counts.mean()
    means = (s for lazy in linear.expressions() for s in specials(lazy) if s.kind in ("within", "between"))
    mean = next((s for s in means if s.group == lag.group and not s.is_latent and own & set(column_names(s.x))), None)
    has_intercepts = any(effect.group == lag.group and effect.term.kind == "intercept" for effect in linear.effects)
    clock = f"gr={group}, time={lag.time}"
    remedy, step = f"add first({outcome.name}, {clock})", "" if lag.step is None else f", step={lag.step!r}"
    if outcome.coding.is_gaussian:
        remedy = f"write lag({outcome.name}, {clock}, latent=True{step}), or {remedy}"
    if mean is not None:
        is_biased = length < _LONG_WHEN_CENTRED
        advice = (
            f"{mean} uses a mean of the very values that {term.name} predicts, which biases that coefficient "
            f"downwards in series of {length:.0f} rows. Use no observed mean of {outcome.name}."
        ) + f" Instead, {remedy}." * (not _holds_first_values(fit, linear, lag))
    elif has_intercepts:
        is_biased = length < _LONG_BESIDE_INTERCEPTS and not _holds_first_values(fit, linear, lag)
        advice = (
            f"{term.name} beside (1|{group}) assumes that a group's first value says nothing of its intercept. If the "
            f"series began before the data did, that coefficient is biased upwards. To allow for it, {remedy}."
        )
    else:
        return
    yield Finding("lagged outcome", term.name, float(length), "rows per group", bool(is_biased), advice)


def _holds_first_values(fit: Fit, linear: Linear, lag: Special) -> bool:
    """Whether the group-level predictors add up to the lag in each group's earliest row, or nearly so."""
    assert lag.group is not None and lag.time is not None
    if any(
        own.kind == "first" and own.variable == lag.variable for lazy in linear.expressions() for own in specials(lazy)
    ):
        return True
    rows, grouping = fit.design.outcome.measurements(fit.design.sample).rows, fit.design.sample.grouping(lag.group)
    order = np.asarray(rows[lag.time].argsort())
    earliest = order[np.unique(rows.pick(grouping.codes)[order], return_index=True)[1]]
    values = np.asarray(rows[lag], dtype=float).reshape(rows.size, -1)[earliest]
    shared = (t.plug_in[earliest] for t in linear.slopes if not grouping.varies(t.plug_in, rows.selected).any())
    columns = np.hstack([np.ones((len(earliest), 1)), *shared])
    left = values - columns @ np.linalg.lstsq(columns, values)[0]
    return bool(not np.ptp(values, axis=0).any() or left.var(axis=0).sum() <= 0.1 * values.var(axis=0).sum())
