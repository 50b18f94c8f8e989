"""Censoring, truncation and weights as one record, whether written as Bambi's calls or after brms's bar."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from formulae.environment import Environment
from formulae.terms.call_resolver import LazyCall, LazyValue

from latentmundlak.compat import adapter
from latentmundlak.design.reading.labels import label_text
from latentmundlak.design.reading.names import error_at, function_of
from latentmundlak.design.sample import Rows
from latentmundlak.errors import listing
from latentmundlak.formula.calls import Lazy, column_names
from latentmundlak.formula.description import RECORDED, Recorded
from latentmundlak.formula.terms import single_term
from latentmundlak.formula.variables import VariableSpec

LEFT, EXACT, RIGHT, INTERVAL = -1, 0, 1, 2
STATUSES = {"left": LEFT, "none": EXACT, "right": RIGHT, "interval": INTERVAL}
_CODES = STATUSES | {str(code): code for code in STATUSES.values()} | {"False": EXACT, "True": RIGHT}

# What a column holds where it is not written.
UNWRITTEN = {"status": EXACT, "limit": np.inf, "lower": -np.inf, "upper": np.inf, "weights": 1.0}


@dataclass(frozen=True)
class Recording:
    """How a response came to be in the data, beyond its family."""

    roles: tuple[str | None, ...] = ()  # of the last columns of its values: a key of UNWRITTEN, or None if unused
    is_wrapped: bool = False  # it is written in Bambi's calls
    includes_limit: bool = False  # a censored count may equal the recorded one, as in Bambi. In brms it is above it
    predicts_inside: bool = False  # predictions respect the bounds

    @property
    def is_censored(self) -> bool:
        return "status" in self.roles

    @property
    def is_truncated(self) -> bool:
        return "lower" in self.roles or "upper" in self.roles

    @property
    def has_limits(self) -> bool:
        return self.is_censored or self.is_truncated

    @property
    def is_weighted(self) -> bool:
        return "weights" in self.roles


def wrappers(lazy: Lazy, env: Environment) -> list[tuple[str, LazyCall]]:
    """Bambi's calls around a response, from the innermost, each with its name in Bambi."""
    kind = adapter.wrapper_name(function_of(lazy, env)) if isinstance(lazy, LazyCall) else None
    return [] if kind is None else [*wrappers(_arguments(kind, lazy)[0], env), (kind, lazy)]


def bare(spec: VariableSpec, env: Environment) -> VariableSpec:
    """The variable with Bambi's calls rewritten as additions. It keeps its name."""
    calls = [_arguments(kind, call) for kind, call in wrappers(spec.response.expression, env)]
    if not calls:
        return spec
    recorded = (*(column for _, columns in calls for column in columns), *spec.additions.recorded)
    additions = replace(spec.additions, recorded=recorded)
    return replace(spec, response=replace(spec.response, term=single_term(calls[0][0]), additions=additions))


def _arguments(kind: str, call: LazyCall) -> tuple[Lazy, Recorded]:
    """The response inside the call, and the columns that Bambi would put beside it."""
    if kind == "censored":
        if call.kwargs or len(call.args) not in (2, 3):
            raise error_at(call, "censored() needs 2 or 3 argument values: (y, status) or (y, upper, status).")
        return call.args[0], tuple(zip(("limit", "status")[3 - len(call.args) :], call.args[1:], strict=True))
    roles = {"weights": "weights"} if kind == "weighted" else RECORDED["trunc"]
    given = dict(zip(["x", *roles], call.args, strict=False)) | call.kwargs
    is_complete = len(given) == len(call.args) + len(call.kwargs) and {"x"} <= given.keys() <= {"x", *roles}
    given = {key: lazy for key, lazy in given.items() if not (isinstance(lazy, LazyValue) and lazy.value is None)}
    if not is_complete or len(given) < 2:
        usage = "(y, weights)" if kind == "weighted" else "(y, lb, ub), with at least one of the bounds"
        raise error_at(call, f"Write {kind}{usage}.")
    return given["x"], tuple((role, given.get(key)) for key, role in roles.items())


def recording_of(spec: VariableSpec, env: Environment) -> Recording:
    kinds = {kind for kind, _ in wrappers(spec.response.expression, env)}
    return Recording(
        tuple(role if lazy is not None else None for role, lazy in bare(spec, env).additions.recorded),
        is_wrapped=bool(kinds),
        includes_limit="censored" in kinds,
        predicts_inside="constrained" in kinds or any(role == "lower" for role, _ in spec.additions.recorded),
    )


def recorded_column(role: str, lazy: Lazy | None, rows: Rows) -> np.ndarray:
    if lazy is None:
        return np.full(rows.size, UNWRITTEN[role], dtype=float)
    rows.sample.require(column_names(lazy), complete=False)
    if role == "status":
        return status_codes(lazy, rows)
    values = rows.evaluate(lazy)
    return recorded_column(role, None, rows) if values is None else rows.numbers(lazy)


def status_codes(lazy: Lazy, rows: Rows) -> np.ndarray:
    """Each row's kind of censoring; NaN in a gap."""
    values: Any = rows.evaluate(lazy)
    if np.shape(values) not in ((), (rows.size,)):
        raise error_at(lazy, f"The status {lazy} must have one value per row.")
    places, labels = pd.factorize(np.broadcast_to(np.asarray(values), rows.size))
    codes = np.array([*(_CODES.get(label_text(label), np.inf) for label in labels), np.nan])
    if (is_unknown := np.isinf(codes)).any():
        raise error_at(
            lazy,
            f"The status {lazy} holds {listing(labels[is_unknown[:-1]])} in rows {rows.labels(is_unknown[places])}. "
            "It must be 'left', 'none', 'right' or 'interval'; or -1, 0, 1 or 2; or True where censored on the right.",
        )
    return codes[places]
