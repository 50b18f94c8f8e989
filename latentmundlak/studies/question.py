"""What a comparison asks: the effect of which exposure, in which groups, beside which other terms."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.design.columns import Term, independent_columns
from latentmundlak.design.measured.outcome_labels import check_outcome_labels
from latentmundlak.design.reading.groups import Grouping
from latentmundlak.design.records import Design, Linear
from latentmundlak.design.true_means.full_device import without_means
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.formula.calls import GroupKey, column_names, exact_text
from latentmundlak.formula.containers import Formulas
from latentmundlak.model import Model
from latentmundlak.storage.recipe import formulas_of


@dataclass(eq=False)
class Question:
    formula: Any
    data: pd.DataFrame
    exposure: str
    group: str
    arguments: dict[str, Any] = field(default_factory=dict)  # of every Model
    _multilevel: Design | None = None

    def check(self) -> None:
        """Refuse what no rung could fit."""
        for name, value in (("exposure", self.exposure), ("group", self.group)):
            if not isinstance(value, str) or "`" in value:
                raise ModelError(f"{name}= is the name of a column, without back-quotes, not {value!r}.")
        for name, column in (("exposure", self.exposure), *(("group", column) for column in self.key)):
            if column not in self.data.columns:
                hint = near_miss(column, self.data.columns) or f" The columns are {listing(self.data.columns, 10)}."
                raise ModelError(f"{name}= names {column!r}, which is not a column.{hint}")
        if self.exposure in self.key:
            raise ModelError(f"{self.exposure!r} cannot be both the exposure and the group.")
        _check_is_naive(self.model().design, self.exposure, self.key)
        if not self.grouping.varies(self.term.plug_in).any():
            raise ModelError(
                f"{self.exposure!r} does not vary within the groups of {self.group!r}, so it has no within effect."
            )

    @property
    def key(self) -> GroupKey:
        return (self.group,) if self.group in self.data.columns else tuple(self.group.split(":"))

    @property
    def x(self) -> str:
        return quoted(self.exposure)

    @property
    def gr(self) -> str:
        return ":".join(map(quoted, self.key))

    def formulas(self, addition: str = "") -> Formulas:
        """The user's formula, with more text at the end of the outcome's."""
        formulas = formulas_of(self.formula)
        outcome, *others = formulas.responses
        return replace(formulas, responses=(replace(outcome, text=f"{outcome.text} {addition}".rstrip()), *others))

    def model(self, formula: Any = None, data: pd.DataFrame | None = None) -> Model:
        """A rung that Bambi would accept gets the same default priors and reference levels as those beside it."""
        formula, data = self.formulas() if formula is None else formula, self.data if data is None else data
        arguments: dict[str, Any] = {"auto_scale": "data", **self.arguments}
        model = Model(formula, data, **arguments)
        if model.design.is_plain and (columns := _in_our_order(model.design, data)):
            with warnings.catch_warnings(action="ignore"):  # they were just given
                model = Model(formula, data.assign(**columns), **arguments)
        return model

    @property
    def multilevel(self) -> Design:
        """It holds the rows that every grouped rung uses."""
        # Under cached_property, the formula's names would be looked up in functools' frame instead of the user's.
        if self._multilevel is None:
            numbered = self.data.assign(**{self.unused_name("row"): np.arange(len(self.data))})
            self._multilevel = self.model(self.formulas(f"+ (1|{self.gr})"), numbered).design
        return self._multilevel

    def with_columns(self, columns: Mapping[str, np.ndarray]) -> pd.DataFrame:
        """The data, plus values for the rows that the grouped rungs use. The other rows stay, as lags may read them."""
        rows, data = self.multilevel.sample.frame[self.unused_name("row")].to_numpy(), self.data.copy(deep=False)
        for name, values in columns.items():
            data[name] = pd.Series(values, rows).reindex(range(len(data))).to_numpy()
        return data

    @property
    def grouping(self) -> Grouping:
        return self.multilevel.sample.grouping(self.key)

    @property
    def term(self) -> Term:
        return next(term for term in mean_predictor(self.multilevel).slopes if is_column(term, self.exposure))

    def other_means(self, by_name: bool = False) -> str:
        """The text that adds the other terms' group means. Beside unobserved values they must be named one by one."""
        design, linear = self.multilevel, mean_predictor(self.multilevel)
        terms = [t for t in without_means(design.outcome, linear, self.key, design) if t is not self.term]
        if not by_name and not any(term.factors for term in linear.slopes):
            return f"+ between(gr={self.gr})" * bool(terms)
        texts = (exact_text(term.expressions[0]) for term in terms if len(term.expressions) == 1)
        return " ".join(f"+ between({text}, gr={self.gr})" for text in texts)

    def unused_name(self, name: str) -> str:
        taken = {*self.data.columns, *re.findall(r"\w+", " ".join(self.formulas().get_all_formulas()))}
        while name in taken:
            name += "_"
        return name


def _in_our_order(design: Design, data: pd.DataFrame) -> dict[str, pd.Series]:
    """The columns to replace, since Bambi sorts unordered labels, and models an outcome's first label."""
    outcome, labelled = design.outcome, [name for name in design.columns() if data[name].dtype == "category"]
    check_outcome_labels(outcome, design.sample, is_plain=False)
    unsorted = (name for name in labelled if not data[name].cat.categories.is_monotonic_increasing)
    columns = {name: data[name].cat.as_ordered() for name in unsorted if not data[name].cat.ordered}
    response, coding = outcome.spec.response, outcome.coding
    is_chosen = getattr(response.term.components[0], "reference", None) is not None
    if coding.shape == "binary" and coding.levels is not None and coding.success == coding.levels[0] and not is_chosen:
        own = (name for name in labelled if name in column_names(response.expression))
        columns |= {name: data[name].cat.reorder_categories(data[name].cat.categories[::-1], True) for name in own}
    return columns


def quoted(name: str) -> str:
    is_bare = re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) and name not in ("True", "False", "None")
    return name if is_bare else f"`{name}`"


def mean_predictor(design: Design) -> Linear:
    """The outcome's linear predictor; an empty one if its formula is non-linear."""
    predictor = design.outcome.predictors[design.outcome.parent]
    return predictor if isinstance(predictor, Linear) else Linear("", [], [])


def is_column(term: Term, name: str) -> bool:
    return len(term.expressions) == 1 and term.special is None and term.name in (name, f"C({name})")


def identified_within(design: Design, key: GroupKey, exposures: Any) -> dict[str, np.ndarray]:
    """Which columns of each slope still have variation of their own once every group has a free intercept."""
    terms = sorted(mean_predictor(design).slopes, key=lambda term: not any(is_column(term, x) for x in exposures))
    grouping, found = design.sample.grouping(key), {}
    candidates = [term for term in terms if grouping.varies(term.plug_in).any()]
    if candidates:
        columns = np.hstack([term.plug_in for term in candidates])
        deviations = (columns - grouping.means(columns)[grouping.codes]) * grouping.varies(columns).any(axis=0)
        parts = np.split(independent_columns(deviations), np.cumsum([term.width for term in candidates])[:-1])
        found = {term.name: part for term, part in zip(candidates, parts, strict=True)}
    return {term.name: found.get(term.name, np.zeros(term.width, dtype=bool)) for term in terms}


def _check_is_naive(design: Design, exposure: str, key: GroupKey) -> None:
    linear = mean_predictor(design)
    if not any(is_column(term, exposure) and term.name == exposure for term in linear.slopes):
        raise ModelError(
            f"The exposure {exposure!r} is not a term of the formula. Write the naive model, as in "
            f"'Y ~ {quoted(exposure)} + Z'; to transform the exposure, make that a column."
        )
    added = [effect.name for effect in linear.effects if effect.group == key]
    for term in linear.slopes:
        special = term.special
        is_mean = special is not None and special.variable == exposure and special.group == key
        if (is_mean and special is not None and special.kind != "lag") or tuple(term.names()) == key:
            added.append(term.name)
    if added:
        raise ModelError(
            f"Leave {listing(added)} out of the formula: each rung adds its own terms for the groups. "
            "A model of your own can join them through models=."
        )
