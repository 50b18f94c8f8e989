"""Decides which rows a model uses: one mask for all its formulas."""

from collections.abc import Iterator

import numpy as np
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.measured.recording import INTERVAL, bare, status_codes
from latentmundlak.design.reading.names import error_at
from latentmundlak.design.sample import Sample
from latentmundlak.errors import ModelError, warn
from latentmundlak.formula.calls import Lazy, Special, column_names, operands
from latentmundlak.formula.variables import VariableSpec

# The expression that needs a column, the column's name, and the rows that need it.
type Need = tuple[Lazy, str, np.ndarray | bool]


def complete_rows(sample: Sample, variables: dict[str, VariableSpec], dropna: bool) -> np.ndarray:
    """The rows that have every value that they need. Unless `dropna`, any other row is an error."""
    specs, columns = [bare(spec, sample.env) for spec in variables.values()], sample.frame.columns
    needs = [need for spec in specs for need in _needs(sample, spec) if need[1] in columns]
    is_complete: np.ndarray = np.ones(sample.size, dtype=bool)
    for lazy, name, needed in needs:
        column = sample.column(name)
        if column.dtype.kind == "f" and (is_infinite := np.isinf(column.to_numpy()) & needed).any():
            rows = sample.row_labels(is_infinite)
            raise error_at(lazy, f"{name!r} is infinite in rows {rows}. Correct or drop them.")
    needs += [need for spec in specs for need in _limits_needed(sample, spec) if need[1] in columns]
    for _, name, needed in needs:
        is_complete &= ~(sample.gaps(name) & needed)
    for need in needs if not is_complete.all() else ():
        _check_gaps(sample, need, variables, dropna, (~is_complete).sum())
    for lag in (s for v in variables.values() for s in v.response.specials() if s.kind == "lag" and not s.is_latent):
        is_first = (sample.previous(lag, lag.x)[1] != 1) & is_complete
        if is_first.any() and not dropna:
            raise lag.place.error(
                f"{lag} has no value in {is_first.sum()} rows ({sample.row_labels(is_first)}): nothing was observed "
                "one step earlier. latent=True in lag() keeps them. dropna=True leaves them out, "
                "but an observed lag also takes up the groups' stable differences."
            )
        is_complete &= ~is_first
    if not is_complete.any():
        raise ModelError("Every row lacks a value that the model needs, so dropna=True leaves nothing to fit.")
    if not is_complete.all():
        dropped = f"{(~is_complete).sum()} of {sample.size} rows"
        warn(f"Dropped {dropped} with missing values: {sample.row_labels(~is_complete)}.")
    return is_complete


def _check_gaps(sample: Sample, need: Need, variables: dict[str, VariableSpec], dropna: bool, count: int) -> None:
    lazy, name, needed = need
    is_missing, is_imputed = sample.gaps(name) & needed, name in variables and variables[name].allows_gaps
    # Dropping the very rows that mi() is there to keep cannot be what was meant.
    if is_missing.any() and (is_imputed or not dropna):
        remedy = (
            f"Its gaps are imputed only where it is written mi({name}); here it stands bare."
            if is_imputed
            else "Pass dropna=True to leave them out, or impute a predictor with mi() and a response with '| mi()'."
        )
        rows = sample.row_labels(is_missing)
        raise error_at(lazy, f"'data' contains {count} incomplete rows: {name!r} is missing in rows {rows}. {remedy}")


def selected_rows(sample: Sample, variable: VariableSpec) -> np.ndarray | None:
    """The rows that `subset()` flags."""
    flag = variable.additions.subset
    if flag is None:
        return None
    sample.require(column_names(flag))
    values = sample.all_rows.numbers(flag, f"The flag of subset({flag})")
    if (is_odd := ~np.isin(values, (0, 1))).any():
        raise error_at(flag, f"subset({flag}) must be true or false; it is not in rows {sample.row_labels(is_odd)}.")
    if not values.any() and not (sample.is_new and variable.unit):  # new rows may ask for fitted values only
        raise error_at(flag, f"subset({flag}) selects no row.")
    return np.flatnonzero(values)


def _active_and_observed(sample: Sample, variable: VariableSpec) -> tuple[np.ndarray, np.ndarray]:
    selected = selected_rows(sample, variable)
    active = np.ones(sample.size, dtype=bool) if selected is None else np.isin(np.arange(sample.size), selected)
    observed = active.copy()
    for name in column_names(variable.response.expression):
        if variable.allows_gaps and name in sample.frame.columns:
            observed &= ~sample.gaps(name)
    return active, observed


def _limits_needed(sample: Sample, variable: VariableSpec) -> Iterator[Need]:
    """These columns may be infinite, and only an interval needs its upper end."""
    recorded, (active, observed) = dict(variable.additions.recorded), _active_and_observed(sample, variable)
    for role in ("lower", "upper"):
        yield from _columns_in(recorded.get(role), active if variable.has_true_value else observed)
    if recorded.get("limit") is not None:
        rows = np.flatnonzero(observed)
        observed[rows] = status_codes(recorded["status"], sample.rows(rows)) == INTERVAL
        yield from _columns_in(recorded["limit"], observed)


def _needs(sample: Sample, variable: VariableSpec) -> Iterator[Need]:
    response, additions = variable.response, variable.additions
    recorded, (active, observed) = dict(additions.recorded), _active_and_observed(sample, variable)
    yield from _columns_in(response.expression, observed)
    if additions.measurement_se is not None:
        is_unmeasured = variable.allows_gaps and np.isposinf(sample.all_rows.numbers(additions.measurement_se))
        yield from _columns_in(additions.measurement_se, observed & ~np.asarray(is_unmeasured))
    for lazy in filter(
        None, [additions.residual_se, additions.trials, recorded.get("status"), recorded.get("weights")]
    ):
        yield from _columns_in(lazy, observed)
    if additions.index is not None:
        yield LazyVariable(additions.index), additions.index, active
    for lazy in response.predictor_expressions():
        yield from _columns_in(lazy, active)
    for lazy in response.factor_expressions():
        yield from _columns_in(lazy, True)


def _columns_in(lazy: Lazy, needed: np.ndarray | bool) -> Iterator[Need]:
    """A latent term's own variable answers for its measurements, and a lag looks at other rows."""
    if isinstance(lazy, LazyVariable):
        yield lazy, lazy.name, needed
    if isinstance(lazy, Special):
        yield from ((lazy, name, True) for name in (*(lazy.group or ()), *filter(None, [lazy.time])))
        if lazy.idx is not None:
            yield lazy, lazy.idx, needed
        if lazy.size is not None:
            yield from _columns_in(lazy.size, True)
        if lazy.is_latent or lazy.kind in ("lag", "first"):
            return
        needed = True  # a group's mean takes all its rows
    for operand in operands(lazy):
        yield from _columns_in(operand, needed)
