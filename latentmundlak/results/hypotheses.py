"""Estimates and probabilities of statements about parameters and effects."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.results import hypothesis_syntax
from latentmundlak.results.effects import Effect, effect_draws, of_outcome
from latentmundlak.results.fit import Fit
from latentmundlak.results.robust import Robust
from latentmundlak.results.scalars import estimate, scalars_of
from latentmundlak.results.table import Table
from latentmundlak.support.arguments import require, require_probability


def hypotheses_table(
    fit: Fit, hypotheses: Any, options: dict[str, Any], prob: float, robust: Robust | None
) -> pd.DataFrame:
    require_probability("prob", prob)
    names, labelled = _Names(fit, options), _labelled(hypotheses)
    if options:
        _ = names.effects  # a wrong option is refused even if no effect is named
    rows = [_row(text, names, prob, robust) for _, text in labelled]
    return Table(rows, index=pd.Index([label for label, _ in labelled], name="hypothesis"))


def _labelled(hypotheses: Any) -> list[tuple[Any, str]]:
    texts = hypotheses if pd.api.types.is_list_like(hypotheses) else [hypotheses]
    pairs = list(texts.items()) if isinstance(texts, Mapping) else [(text, text) for text in texts]
    is_valid = bool(pairs) and all(isinstance(text, str) for _, text in pairs)
    require(is_valid, "hypothesis", "text such as 'x > 0', or a list or dict of such texts", hypotheses)
    return pairs


def _row(text: str, names: "_Names", prob: float, robust: Robust | None) -> dict[str, float]:
    statement = hypothesis_syntax.read(text, names)
    with np.errstate(all="ignore"):
        draws = statement.left - statement.right
    if not np.ndim(draws):
        raise ModelError(f"The hypothesis {text!r} names no parameter or effect.")
    if undefined := np.count_nonzero(~(np.abs(draws) < 1e150)):
        raise ModelError(f"The hypothesis {text!r} is undefined or overflows in {undefined} of {len(draws)} draws.")
    is_ratio = names.options.get("scale") == "ratio" and not np.ndim(statement.right) and statement.left.min() > 0
    shown, origin = (
        (statement.left, statement.right) if is_ratio else (draws, 0.0)
    )  # a ratio is treated as in `effects`
    shown = robust.widened_one(shown, is_ratio) if robust else shown
    numbers = {
        name: value - origin * (name != "sd") for name, value in estimate(shown, prob, is_ratio=is_ratio).items()
    }
    draws = shown - origin
    # A point has no posterior probability, so an equality is judged by its interval.
    probability = {">": np.mean(draws > 0), "<": np.mean(draws < 0)}.get(statement.relation, np.float64("nan"))
    with np.errstate(divide="ignore"):
        return {**numbers, "probability": probability, "evidence_ratio": probability / (1 - probability)}


def effect_names(fit: Fit, effects: list[Effect]) -> list[str]:
    """For each effect, the shortest name that a hypothesis knows it by."""

    def name(effect: Effect) -> str:
        marks = _marks(effect)
        options = ([], marks[:1], *([marks[0], mark] for mark in marks[1:]))
        chosen = next(
            (
                option
                for option in options
                if len(found := _matching(fit, effects, effect.effect, option)) == 1 and found[0] is effect
            ),
            marks,
        )
        return f"{effect.effect}[{', '.join(chosen)}]" if chosen else effect.effect

    return [name(effect) for effect in effects]


def _marks(effect: Effect) -> list[str]:
    """What tells effects of one kind apart: the variable, then the group, the response and the mediator."""
    return [mark for mark in (effect.variable, effect.group, effect.response, effect.mediator) if mark]


def _matching(fit: Fit, effects: list[Effect], kind: str, marks: list[str]) -> list[Effect]:
    """Those on the outcome, unless a mark names another response."""
    wanted = [_compact(mark) for mark in marks]

    def is_match(effect: Effect) -> bool:
        own = [_compact(mark) for mark in _marks(effect)]
        return effect.effect == kind and wanted[:1] in ([], own[:1]) and set(wanted[1:]) <= set(own[1:])

    found = list(filter(is_match, effects))
    return of_outcome(fit, found) or found


def _compact(name: str) -> str:
    return "".join(name.replace("\N{DIVISION SLASH}", "/").split())


def _split(text: str) -> list[str]:
    """At the commas outside brackets."""
    parts, depth = [""], 0
    for char in text:
        depth += (char in "([") - (char in ")]")
        if char == "," and not depth:
            parts.append("")
        else:
            parts[-1] += char
    return parts if text else []


class _Names:
    """A name is a row of `summary`, a row of `effects`, or one group's value."""

    def __init__(self, fit: Fit, options: dict[str, Any]) -> None:
        self.fit, self.options = fit, options
        self.parameters = {scalar.label: scalar.draws for scalar in scalars_of(fit)}

    @cached_property
    def effects(self) -> list[Effect]:
        return effect_draws(self.fit, **self.options)

    def _parameters(self, name: str) -> list[str]:
        """Spaces count only where they alone tell two names apart."""
        return (
            [name] if name in self.parameters else [key for key in self.parameters if _compact(key) == _compact(name)]
        )

    def is_parameter(self, name: str) -> bool:
        return bool(self._parameters(name))

    def draws(self, name: str, is_quoted: bool) -> np.ndarray:
        stem, _, subscript = name.removesuffix("]").partition("[") if name.endswith("]") else (name, "", "")
        parameters = self._parameters(name)
        could_be_effect = stem.removeprefix("indirect_") in ("within", "contextual", "between", "reliability")
        is_sought = not parameters or (could_be_effect and not is_quoted)
        effects = _matching(self.fit, self.effects, stem, _split(subscript)) if is_sought else []
        found = [*(self.parameters[label] for label in parameters), *(effect.draws for effect in effects)]
        if len(found) == 1:
            return found[0]
        if found:
            rows = dict(zip(map(id, self.effects), effect_names(self.fit, self.effects), strict=True))
            names = [rows[id(e)] if rows[id(e)] != name else f"{name}[{e.variable}]" for e in effects]
            raise ModelError(
                f"{name!r} is ambiguous. Write one of {listing([*(f'`{p}`' for p in parameters), *names], 20)}."
            )
        output = self.fit.outputs.get(stem)
        if subscript and output is not None and output.group and len(output.nodes) == 1:
            labels = self.fit.design.sample.grouping(output.group).labels
            if len(places := np.flatnonzero(labels == subscript)):
                return np.ravel(self.fit.values(stem, places))
            raise ModelError(f"{stem!r} has no group {subscript!r}.")
        known = [*effect_names(self.fit, self.effects), *self.parameters]
        raise ModelError(
            f"{name!r} is not a parameter or an effect.{near_miss(name, known)} The names are {listing(known, 30)}."
        )
