"""Everything that a model was made from, so that it can be made again in another process or from a file."""

import sys
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, Literal

import bambi
import pandas as pd
from formulae.terms.call_resolver import LazyCall, LazyVariable

from latentmundlak.design.assemble import Options, design_of
from latentmundlak.design.reading.names import environment
from latentmundlak.design.records import Design
from latentmundlak.design.structure import design_from, structure_of
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import SPECIAL_NAMES, parts
from latentmundlak.formula.containers import Formulas, bf
from latentmundlak.formula.description import Description, describe
from latentmundlak.graph.parameters import Naming
from latentmundlak.priors.resolve import Priors, resolve_priors
from latentmundlak.priors.slots import Slot, resolved_priors, slots_from
from latentmundlak.spec.model import Resolved


@dataclass
class Recipe:
    formulas: Formulas
    data: pd.DataFrame  # as it was passed, with any rows that dropna leaves out
    options: Options
    priors: list[Priors]  # each layer overrides the earlier ones
    naming: Naming
    auto_scale: bool | Literal["data"] = True
    potentials: Any = None
    namespace: dict[str, Any] = field(default_factory=dict)  # the caller's objects that the formulas name
    resolved: Resolved | None = None  # what all this came to; with it, no default is applied again
    further_data: tuple[pd.DataFrame, ...] = ()  # the other imputed versions of `data`
    further_resolved: tuple[Resolved, ...] = ()

    def each(self) -> list["Recipe"]:
        """One for each data frame."""
        pairs = zip_longest([self.data, *self.further_data], [self.resolved, *self.further_resolved])
        return [replace(self, data=data, resolved=own, further_data=(), further_resolved=()) for data, own in pairs]

    def description(self) -> Description:
        return describe(self.formulas, shadowed_specials(self.namespace))

    def design(self, description: Description | None = None, first: Design | None = None) -> Design:
        """`description` saves parsing the formulas again. `first` is the design of the first of several frames."""
        arguments = description or self.description(), self.data, environment([self.namespace]), self.options
        return design_from(self.resolved.structure, *arguments) if self.resolved else design_of(*arguments, first)

    def slots(self, design: Design) -> dict[str, Slot]:
        return (
            slots_from(design, self.resolved.priors)
            if self.resolved
            else resolve_priors(design, self.priors, self.auto_scale)
        )

    def resolved_as(self, design: Design, slots: dict[str, Slot]) -> "Recipe":
        return replace(self, resolved=Resolved(structure_of(design), resolved_priors(slots)))


def formulas_of(formula: Any) -> Formulas:
    if isinstance(formula, str):
        return bf(formula)
    if isinstance(formula, bambi.Formula):
        return bf(formula.main, *formula.additionals)
    if not isinstance(formula, Formulas):
        raise ModelError("'.formula' must be instance of 'str' or 'bambi.Formula', or made with bf().")
    return formula


def caller_namespace(extra: Any, owner: object = None) -> Mapping[str, Any]:
    """The variables of the code that called the library. The constructors of `owner`'s subclasses do not count."""
    if not isinstance(extra, dict | None):
        raise ModelError("extra_namespace=: the 'namespace' must be a dictionary or None")
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals.get("__name__", "").partition(".")[0] == "latentmundlak"
        or (owner is not None and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is owner)
    ):
        frame = frame.f_back
    return ChainMap(dict(frame.f_locals), frame.f_globals, extra or {})


def shadowed_specials(namespace: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for name in SPECIAL_NAMES if callable(namespace.get(name)))


def named_objects(description: Description, namespace: Mapping[str, Any], data: pd.DataFrame) -> dict[str, Any]:
    """The part of the namespace that the formulas use, so that a model keeps nothing else alive."""
    found = {}
    for response in description.responses:
        for part in (part for lazy in response.all_expressions() for part in parts(lazy)):
            if isinstance(part, LazyCall):
                root, _, attribute = part.callee.partition(".")
                if root in namespace and (attribute or callable(namespace[root])):
                    found[root] = namespace[root]
            elif isinstance(part, LazyVariable) and part.name in namespace:
                value = namespace[part.name]
                if part.name not in data.columns and part.name not in response.parameters:
                    found[part.name] = _by_position(value, data.index) if isinstance(value, pd.Series) else value
    return found


def _by_position(series: pd.Series, rows: pd.Index) -> pd.Series:
    """A series that covers the data's rows is a further column, whatever its order."""
    if series.index.equals(rows):
        return series.reset_index(drop=True)
    places = series.index.get_indexer(rows) if series.index.is_unique else None
    return series if places is None or (places < 0).any() else series.iloc[places].reset_index(drop=True)
