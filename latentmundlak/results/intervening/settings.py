"""Sets columns and terms to values that the user chose, as `at=` and `interpret` do."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.design.records import Design, Variable
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.expression.nodes import Node
from latentmundlak.formula.calls import Special, exact_text
from latentmundlak.graph import predictors
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.interventions import Intervened, Intervention
from latentmundlak.graph.survival import time_of
from latentmundlak.graph.true_values import choice_values
from latentmundlak.results.intervening import moves
from latentmundlak.results.intervening.followers import followers_of, numbers_of
from latentmundlak.support.arguments import as_dict


def settable_terms(design: Design) -> dict[str, Special]:
    """The terms of one number that can be given a value, by name."""

    def is_settable(special: Special) -> bool:
        if special.kind in ("me", "mi"):
            return design.sample.levels_of(special.x) is None
        if special.is_latent:
            return special.kind != "within"
        return special.kind in ("between", "lag") and np.ndim(design.sample.special(special)) == 1

    return {str(special): special for special in moves.written_specials(design) if is_settable(special)}


def term_named(design: Design, name: Any) -> Special | None:
    return {_unspaced(text): term for text, term in settable_terms(design).items()}.get(_unspaced(name))


def _unspaced(text: Any) -> str:
    """Spaces and the kind of quotes do not matter in a name."""
    return "".join(str(text).replace('"', "'").split())


def terms_set(builder: Builder, values: Mapping[Special, np.ndarray]) -> Intervention:
    """Each term gets a value per row. Every term that is made from the same mean follows it."""
    result, seen = Intervention(), dict[object, Special]()
    for term, own in values.items():
        identity = (term.kind == "latent", term.variable, term.group) if term.kind != "lag" else term
        if seen.setdefault(identity, term) is not term:
            raise ModelError(f"{seen[identity]} and {term} are the same latent value. Give one of them.")
        result |= _term_set(builder, term, own)
    return result


def _term_set(builder: Builder, term: Special, values: np.ndarray) -> Intervention:
    if term.kind == "lag":
        return Intervention(terms={exact_text(term): values})
    if term.kind == "between":
        return observed_mean_set(builder, term, values.reshape(len(values), -1))
    variable = builder.design.variables[term.variable]
    if term.kind != "latent":
        return Intervention(true_values={variable.name: moves.as_node(builder, values)})
    assert term.group is not None
    return Intervention(
        latent_means={(variable.name, term.group, "link"): _on_link_scale(builder, variable, term, values)}
    )


def observed_mean_set(builder: Builder, term: Special, means: np.ndarray) -> Intervention:
    """Sets the mean behind a `between()` or `within()` term, in both."""
    sample = builder.sample
    now = np.asarray(sample.special(term)).reshape(sample.size, -1)
    shift = means - (now if term.kind == "between" else sample.dummies(term.x) - now)
    kin = (
        s
        for s in moves.written_specials(builder.design)
        if s.kind in ("between", "within") and not s.is_latent and (s.variable, s.group) == (term.variable, term.group)
    )
    return Intervention(shifts={exact_text(s): shift if s.kind == "between" else -shift for s in kin})


def _on_link_scale(builder: Builder, variable: Variable, term: Special, values: np.ndarray) -> Node:
    """Undoes `Builder.latent_mean`'s change of scale."""
    assert term.group is not None
    if term.scale == "link" or (term.scale == "response" and term.group in dict(variable.spec.sizes)):
        return moves.as_node(builder, values)
    if term.scale == "sd":
        centre, sd = builder.training().between_moments(variable, term.group)
        return centre + sd * moves.as_node(builder, values)
    low, high = choice_values(builder, variable) if variable.coding.shape == "binary" else (0, 1)
    with np.errstate(all="ignore"):
        linked = np.asarray(moves.link_of(variable).link((values - low) / (high - low)))
    if (is_odd := np.isnan(linked)).any():
        raise ModelError(
            f"{term} cannot be {values[is_odd][0]:g}. Pass values that a mean of {variable.name} can take."
        )
    return moves.as_node(builder, np.clip(linked, -1e300, 1e300))


def horizon_in(design: Design, at: Any) -> tuple[float | None, dict[Any, Any]]:
    """The time that `at=` gives the outcome, and the rest of it."""
    at, time = dict(as_dict("at", at)), time_of(design)
    name = next((name for name in at if time is not None and _unspaced(name) == _unspaced(time)), None)
    return (None if name is None else _number(name, at.pop(name))), at


def held_at(builder: Builder, at: Any) -> Builder:
    """Reads the argument `at=`."""
    at, design = as_dict("at", at), builder.design
    if not at:
        return builder
    columns, terms = {}, {}
    usable = moves.value_columns(builder.sample, moves.written_expressions(design))
    for name, value in at.items():
        if name in usable:
            columns[name] = _column_at(builder.sample.column(name), value)
        elif (term := term_named(design, name)) is not None:
            terms[term] = np.full(builder.sample.size, _number(name, value))
        else:
            known = [*usable, *settable_terms(design)]
            hint = near_miss(name, known) + f" It takes {listing(known, 20)}." * bool(known)
            raise ModelError(f"at= names {name!r}, which is no predictor.{hint}")
    for name, values in columns.items():
        _check_is_read(builder, name, values)
    held = moves.with_columns(builder, _with_followers(builder, columns, usable), is_set=True)
    held_builder = Intervened(Intervened(builder, held), set_terms := terms_set(builder, terms))
    for variable, _, linear in design.linear_predictors():  # refuses values that a term cannot take
        if variable.spec.response.main is not None:
            predictors.linear(held_builder, variable, linear, only=(held | set_terms).touches_term)
    return held_builder


def _number(name: Any, value: Any) -> float:
    is_number = isinstance(value, numbers.Real | np.bool_)
    if not is_number or not -1e300 < value < 1e300:
        raise ModelError(f"at= must give {name!r} one finite number, not {value!r:.60}.")
    return float(value)


def _column_at(column: pd.Series, value: Any) -> Any:
    if column.dtype.kind in "iuf":
        number = _number(column.name, value)
        is_whole = column.dtype.kind != "f" and number % 1 == 0 and abs(number) < 2**53
        return np.full(len(column), int(number) if is_whole else number)  # C() may want its whole-numbered levels
    levels = column.dropna().drop_duplicates()
    matches = [
        row
        for row, level in levels.items()
        if pd.api.types.is_scalar(value) and not pd.isna(value) and (level == value or str(level) == str(value))
    ]
    if not matches:
        known = levels.sort_values()
        raise ModelError(f"at= must give {column.name!r} one of its levels, {listing(known, 20)}, not {value!r:.60}.")
    return column.array.take(np.full(len(column), matches[0]))


def _check_is_read(builder: Builder, name: str, values: Any) -> None:
    held, design = moves.with_columns(builder, {name: values}, is_set=True), builder.design
    if not any(map(held.touches, moves.written_expressions(design))):
        terms = [
            text for text, term in settable_terms(design).items() if name in moves.value_columns(builder.sample, [term])
        ]
        raise ModelError(f"Holding {name!r} changes nothing: no row reads its own value. Name {listing(terms)} in at=.")


def _with_followers(builder: Builder, columns: dict[str, Any], usable: list[str]) -> dict[str, Any]:
    """A column that was computed from a held one is computed again."""
    sample, result = builder.sample, dict(columns)
    others = [name for name in usable if name not in columns]
    for name, values in columns.items():
        if (old := numbers_of(sample, name)) is not None:
            for other, follower in followers_of(sample, old, others, []).items():
                result[other] = result.get(other, numbers_of(sample, other)) + follower.change(
                    old, values.astype(float)
                )
    return result
