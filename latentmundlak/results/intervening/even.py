"""A shortcut for a change that is the same in every row, which one row then tells."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from formulae.terms.call_resolver import LazyCall, LazyVariable

from latentmundlak.design.columns import Term
from latentmundlak.design.records import Linear, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.expression.nodes import Node, ParameterEntry, add_all, data
from latentmundlak.formula.calls import Lazy, Special
from latentmundlak.formula.evaluation import BOXES
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.interventions import Intervention, MovedSample
from latentmundlak.results.intervening.moves import Move


class _OneRow(Sample):
    def __init__(self, base: Sample, row: slice) -> None:
        super().__init__(base.frame.iloc[row], base.env, base.training)
        self.base, self.row = base, row

    def column(self, name: str) -> pd.Series:
        return self.base.column(name).iloc[self.row].reset_index(drop=True)

    def special(self, special: Special) -> Any:
        return np.asarray(self.base.special(special))[self.row]


def _is_plain(lazy: Lazy) -> bool:
    """A column, its dummies, or its observed mean, deviation or lag."""
    if isinstance(lazy, Special):
        return not lazy.is_latent and (lazy.kind != "within" or _is_plain(lazy.x))
    is_box = isinstance(lazy, LazyCall) and lazy.callee in BOXES and bool(lazy.args)
    return isinstance(lazy.args[0] if is_box else lazy, LazyVariable)


def _is_even(term: Term) -> bool:
    return term.is_slope and len(term.expressions) == 1 and _is_plain(term.expressions[0])


def even_slopes(builder: Builder, variable: Variable, formula: Linear, move: Move) -> list[Node] | None:
    """The predictor's slope for each level of the response, or None if it may differ between rows."""
    terms = list(filter(move.high.touches_term, formula.terms))
    if (
        not move.is_even
        or not all(map(_is_even, terms))
        or any(move.high.touches_term(e.term) for e in formula.effects)
    ):
        return None
    selected = variable.measurements(builder.design.sample).rows.selected
    row = slice(first := 0 if selected is None else int(selected[0]), first + 1)

    def columns(side: Intervention) -> np.ndarray:
        own = replace(side, columns={name: values[row] for name, values in side.columns.items()})
        rows = MovedSample(_OneRow(builder.sample, row), own).all_rows
        return np.concatenate([term.observed(rows)[0] for term in terms])

    changes = (columns(move.high) - columns(move.low)) / move.span
    slots = (builder.table.by_slot[formula.prefix + term.name].positions.reshape(term.width, -1) for term in terms)
    moved = np.flatnonzero(changes)
    return [
        add_all(ParameterEntry(position) * data(change) for position, change in zip(own, changes[moved], strict=True))
        for own in np.vstack(list(slots))[moved].T
    ]
