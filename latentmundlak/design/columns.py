"""Terms as columns that can be replayed on new data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd
from formulae import terms as formulae_terms
from formulae.terms.call_resolver import LazyCall, LazyVariable
from formulae.utils import get_interaction_matrix

from latentmundlak.compat import adapter
from latentmundlak.design.reading.names import check_no_r_vector, error_at
from latentmundlak.design.sample import Rows, Sample, blamed_on, codes_among
from latentmundlak.errors import ModelError, listing
from latentmundlak.formula.calls import GroupKey, Lazy, Special, column_names, has_latent, literal, parts, specials
from latentmundlak.formula.terms import FormulaeTerm, expression_of, expressions_of
from latentmundlak.support.memory import require_memory

MAX_BASIS = 2_000
_CHUNK = 8_192


@dataclass(frozen=True)
class LatentFactor:
    """A component of a term that holds a latent value. A categorical one has a row of contrasts per level."""

    expression: Lazy
    contrasts: np.ndarray | None = None


@dataclass(frozen=True)
class ByGroup:
    """`values` takes a sample and the variables that may not be read. A new group without a usable row gets NaN."""

    group: GroupKey
    values: Callable[[Sample, frozenset[str]], np.ndarray]


@dataclass(eq=False)
class Term:
    """Observed columns times any latent factors."""

    name: str
    kind: str  # intercept, numeric, categoric, interaction, offset or hsgp
    plug_in: np.ndarray  # the training columns, with rough estimates for latent values
    observed: Callable[[Rows], np.ndarray]
    levels: list[Any] | None = None  # the coordinates of the coefficient, if it is a vector
    factors: tuple[LatentFactor, ...] = ()
    layout: np.ndarray | None = None  # the coefficient of each observed column and column of each factor
    expressions: tuple[Lazy, ...] = ()
    component_kinds: list[str] = field(default_factory=list)
    source: FormulaeTerm = None
    stays_centred: bool = False  # the reported intercept holds at this term's mean, not at zero
    prior_sd: np.ndarray | float | None = None  # in place of the default prior
    is_mean_only: bool = False  # it is part of the latent mean, but not of the rows' predictor
    by_group: ByGroup | None = None  # if its columns are estimates, one per group
    mean_of: tuple[Term, GroupKey] | None = None  # if its columns are another term's observed group means
    weights: np.ndarray | None = None  # of sampling, for its rows

    @property
    def width(self) -> int:
        return int(self.plug_in.shape[1])

    @property
    def has_coefficient(self) -> bool:
        return self.kind not in ("offset", "hsgp")

    @property
    def is_slope(self) -> bool:
        return self.has_coefficient and self.kind != "intercept"

    @cached_property
    def means(self) -> np.ndarray:
        return np.asarray(np.average(self.plug_in, axis=0, weights=self.weights))

    @property
    def special(self) -> Special | None:
        """The special term, if the term is nothing else."""
        only = self.expressions[0] if len(self.expressions) == 1 else None
        return only if isinstance(only, Special) and self.mean_of is None else None

    def names(self) -> list[str]:
        return [name for lazy in self.expressions for name in column_names(lazy)]

    def plug_in_on(self, rows: Rows) -> np.ndarray:
        """The columns on other rows than the training ones, with rough estimates for latent values."""
        columns = self.observed(rows)
        for factor in self.factors:
            values = rows.evaluate(factor.expression)
            coded = _as_matrix(values, rows.size) if factor.contrasts is None else factor.contrasts[values.cat.codes]
            columns = get_interaction_matrix(columns, coded)
        return columns[:, np.argsort(self.layout, axis=None)] if self.factors and self.layout is not None else columns

    def keeping(self, columns: np.ndarray) -> Term:
        """The term with only the marked columns."""
        if columns.all():
            return self
        assert self.levels is not None and not self.factors
        levels = [level for level, is_kept in zip(self.levels, columns, strict=True) if is_kept]
        return replace(
            self, plug_in=self.plug_in[:, columns], observed=lambda rows: self.observed(rows)[:, columns], levels=levels
        )

    def without(self, place: int) -> Term:
        """What multiplies one of its expressions, which has a single column."""
        assert self.layout is not None
        lazy, layout = self.expressions[place], self.layout
        if has_latent(lazy):
            axis = [factor.expression is lazy for factor in self.factors].index(True)
            return replace(
                self, factors=self.factors[:axis] + self.factors[axis + 1 :], layout=layout.squeeze(1 + axis)
            )
        others = [part for index, part in enumerate(self.source.components) if index != place]
        known = [part for part in others if not has_latent(expression_of(part))]

        def observed(rows: Rows) -> np.ndarray:
            values = [_component_columns(part, rows, is_training=False) for part in known]
            return np.asarray(reduce(get_interaction_matrix, values, np.ones((rows.size, 1))))

        return replace(self, observed=observed)

    def group_means(self, group: GroupKey, training: Rows) -> Term:
        """The term's `between()`."""

        def observed(rows: Rows) -> np.ndarray:
            means = rows.sample.group_means(group, self, lambda sample: self.observed(sample.all_rows))
            return means[rows.pick(rows.sample.grouping(group).codes)]

        name = f"between({self.name}, gr={':'.join(group)})"
        columns = observed(training)
        return Term(
            name,
            "numeric",
            columns,
            observed,
            self.levels,
            expressions=self.expressions,
            mean_of=(self, group),
            weights=training.weights,
        )


def intercept(rows: Rows) -> Term:
    return evaluate_terms([formulae_terms.Intercept()], rows)[0]


class _CheckedModel(formulae_terms.Model):
    def set_types(self, data: Rows, env: Any) -> None:
        for term in self.terms:
            _set_type(term, data)


def evaluate_terms(sources: Iterable[FormulaeTerm], rows: Rows) -> list[Term]:
    """Common terms, with the contrasts that formulae picks for them together."""
    model = _CheckedModel(*sources)
    try:
        model.eval(rows, rows.sample.env)
    except ModelError:
        raise
    except (IndexError, KeyError, TypeError, ValueError) as error:
        cause = error if isinstance(error, ValueError) else "write each term once, and main effects first"
        raise ModelError(f"The terms {listing(term.name for term in model.terms)} cannot be coded: {cause}.") from error
    return [_term(source, rows) for source in model.common_terms]


def evaluate_effect(source: FormulaeTerm, rows: Rows, spans_intercept: bool) -> Term:
    """What multiplies a group effect."""
    _set_type(source, rows)
    with blamed_on(next(iter(expressions_of(source)), None)):
        source.set_data(spans_intercept)
    term = _term(source, rows)
    if not term.has_coefficient:
        raise error_at(term.expressions[0], f"{term.name} cannot vary by group.")
    return term


def _set_type(source: FormulaeTerm, rows: Rows) -> None:
    expressions = expressions_of(source)
    if not expressions:
        source.set_type(rows, rows.sample.env)
        return
    for lazy in expressions:
        _check_evaluable(lazy, rows)
    with blamed_on(expressions[0]):
        source.set_type(rows, rows.sample.env)
    width = 1
    for component, lazy in zip(source.components, expressions, strict=True):
        values = component._intermediate_data
        stands_alone = component.kind == "offset" or adapter.is_hsgp(formulae_terms.Term(component))
        if component.kind == "proportion" or (stands_alone and len(expressions) > 1):
            raise error_at(lazy, f"{lazy} cannot be used in this term.")
        if component.kind == "numeric" and (np.ndim(values) not in (1, 2) or len(values) != rows.size):
            check_no_r_vector(lazy)
            raise error_at(lazy, f"{lazy} must have one value per row.")
        if component.kind == "numeric":
            component._intermediate_data = np.asarray(values, dtype=float)  # a product of integers could overflow
        if component.kind == "categoric":
            levels = rows.labels_or_numbers(lazy)
            if levels.isna().any():
                raise error_at(lazy, f"{lazy} is missing in rows {rows.labels(levels.isna())}.")
            width *= len(levels.categories)
    # The columns, a centred copy and the sampler's copy.
    require_memory(24 * width * max(rows.size, width), f"The {width:,} columns of {source.name}", "Write it as (1|g).")


def _check_evaluable(lazy: Lazy, rows: Rows) -> None:
    if isinstance(lazy, LazyVariable) and rows.sample.column(lazy.name).dtype.kind in "mM":
        rows.labels_or_numbers(lazy)  # refuses dates more helpfully than formulae
    for call in (part for part in parts(lazy) if isinstance(part, LazyCall) and part.callee in ("bs", "poly", "hsgp")):
        sizes = [*call.args[1:2], *(call.kwargs.get(key) for key in ("df", "degree", "m"))]
        if max((size for size in map(literal, sizes) if isinstance(size, int)), default=0) > MAX_BASIS:
            raise error_at(call, f"{call} asks for more than {MAX_BASIS:,} basis functions, which is the limit.")


def _as_matrix(values: Any, size: int) -> np.ndarray:
    return np.asarray(values, dtype=float).reshape(size, -1)


def _term(source: FormulaeTerm, training: Rows) -> Term:
    components = getattr(source, "components", [])
    expressions = tuple(expressions_of(source))
    plug_in = _as_matrix(source.data, training.size)
    latent = [component for component in components if has_latent(expression_of(component))]
    known = [component for component in components if all(component is not other for other in latent)]
    kind = "hsgp" if adapter.is_hsgp(source) else source.kind
    if kind == "hsgp" and latent:
        raise error_at(expressions[0], f"{source.name} is not supported: a Gaussian process needs observed inputs.")
    _check_finite(plug_in, expressions, source.name, training)

    def observed(rows: Rows) -> np.ndarray:
        if rows is training and not latent:
            return plug_in
        values = [_component_columns(component, rows, rows is training) for component in known]
        columns = reduce(get_interaction_matrix, values) if values else np.ones((rows.size, 1))
        _check_finite(columns, expressions, source.name, rows)
        return np.asarray(columns)

    widths = [_as_matrix(component.value, training.size).shape[1] for component in components]
    order = sorted(range(len(components)), key=lambda index: any(components[index] is other for other in latent))
    factor_widths = [widths[index] for index in order[len(known) :]]
    layout = np.arange(math.prod(widths)).reshape(widths).transpose(order).reshape(-1, *factor_widths)
    factors = tuple(
        LatentFactor(component.call, component.contrast_matrix.matrix if component.kind == "categoric" else None)
        for component in latent
    )
    kinds = [component.kind for component in components]
    levels = _levels(source, plug_in.shape[1], training.sample)
    term = Term(source.name, kind, plug_in, observed, levels, factors, layout, expressions, kinds, source)
    return replace(term, weights=training.weights)


def _component_columns(component: Any, rows: Rows, is_training: bool) -> np.ndarray:
    if is_training:
        return _as_matrix(component.value, rows.size)
    lazy = expression_of(component)
    bare = [part for part in parts(lazy) if isinstance(part, Special)]
    rows.sample.require([] if bare else column_names(lazy), complete=rows.selected is None)
    if component.kind == "categoric":
        values = rows.evaluate(lazy)
        values = values.data if hasattr(values, "contrast") else values
        codes = codes_among(values, pd.Index(component.levels), component.name)
        if (codes < 0).any():
            raise error_at(lazy, f"{lazy} is missing in rows {rows.labels(codes < 0)}.")
        return np.asarray(component.contrast_matrix.matrix[codes], dtype=float)
    with blamed_on(lazy):
        if component.kind == "offset":  # formulae expects a constant one to be a bare number
            return _as_matrix(np.broadcast_to(rows.evaluate(lazy).x, rows.size), rows.size)
        return _as_matrix(component.eval_new_data(rows), rows.size)


def _levels(source: FormulaeTerm, width: int, sample: Sample) -> list[Any] | None:
    kinds = [component.kind for component in getattr(source, "components", [])]
    if "categoric" in kinds:
        return list(source.levels or ())
    expressions = expressions_of(source)
    if len(expressions) == 1 and isinstance(special := expressions[0], Special) and not special.is_latent:
        levels = sample.levels_of(special.x)
        if levels is not None:
            return [str(level) for level in levels[1:]]
    return list(range(width)) if width > 1 else None


def _check_finite(columns: np.ndarray, expressions: tuple[Lazy, ...], name: str, rows: Rows) -> None:
    if not np.isfinite(columns).all():
        message = f"{name} is missing or infinite in rows {rows.labels(~np.isfinite(columns).all(axis=1))}."
        if any(special.kind == "lag" for lazy in expressions for special in specials(lazy)):
            message += " A lag needs its group's value one step earlier, in these rows or in the training data."
        raise error_at(expressions[0], message) if expressions else ModelError(message)


def independent_columns(columns: np.ndarray) -> np.ndarray:
    """Which columns are neither constant nor, up to rounding, a combination of earlier ones."""
    return _independent([columns], columns.mean(axis=0))


def independent_in_terms(terms: list[Term], has_intercept: bool = True) -> list[np.ndarray]:
    """The same for each of several terms, without a copy of the whole design."""
    means = np.concatenate([term.means for term in terms]) * has_intercept
    is_kept = _independent([term.plug_in for term in terms], means)
    return np.split(is_kept, np.cumsum([term.width for term in terms])[:-1])


def _independent(blocks: list[np.ndarray], means: np.ndarray) -> np.ndarray:
    size, products = len(blocks[0]), np.zeros((len(means), len(means)))
    for start in range(0, size, _CHUNK):
        centred = np.concatenate([block[start : start + _CHUNK].T for block in blocks]) - means[:, None]
        products += centred @ centred.T
    norms = np.sqrt(np.diag(products))
    spans = np.concatenate([np.ptp(block, axis=0) for block in blocks])  # unlike a long sum, these do not round
    is_kept = (norms > 1e-14 * math.sqrt(size) * np.abs(means)) & (spans >= 1e-14 * np.abs(means))
    norms = np.where(is_kept, norms, np.inf)
    remainder = products / np.outer(norms, norms)
    factor = np.zeros_like(remainder)
    for index in range(len(remainder)):
        column = remainder[index:, index] - factor[index:, :index] @ factor[index, :index]
        is_kept[index] = column[0] > 1e-10
        if is_kept[index]:
            factor[index:, index] = column / math.sqrt(column[0])
    return np.asarray(is_kept)
