"""Sorts a predictor's terms by the exposure that they are made from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.columns import Term
from latentmundlak.design.records import Design, Linear, Variable
from latentmundlak.design.sample import Rows
from latentmundlak.errors import ModelError, near_miss
from latentmundlak.formula.calls import GroupKey, column_names, specials
from latentmundlak.priors.addresses import brms_spelling

_ROUNDING = 1e-6  # the share of its variance by which a rescaled column may differ from the exposure


@dataclass
class Exposure:
    name: str
    within: dict[GroupKey, Term] = field(default_factory=dict)
    means: dict[GroupKey, Term] = field(default_factory=dict)
    # Terms that are the rows' own values, with the matrix that puts their coefficients in the exposure's units.
    raw: dict[Term, np.ndarray] = field(default_factory=dict)
    curves: list[Term] = field(default_factory=list)  # other functions of those values alone
    moderated: list[Term] = field(default_factory=list)  # all else that is made from the exposure, curves included

    @property
    def is_curved(self) -> bool:
        """Whether the rows' values enter only through a curve, such as a logarithm or a spline."""
        return bool(self.curves) and not self.raw and not self.within


def spelling(text: str) -> str:
    """The same for a term's name, with or without spaces and `gr=`, and for brms's name of it."""
    return brms_spelling(str(text)).replace("grEQ", "")


def exposures_of(design: Design, means: Mapping[str, str]) -> Iterator[tuple[Variable, str, Linear, Exposure]]:
    """For each predictor that the user wrote. `means` names further terms as an exposure's mean."""
    written = [each for each in design.linear_predictors() if each[0].spec.response.main is not None]
    _check_means(design, means, [term.name for _, _, linear in written for term in linear.slopes])
    for variable, parameter, linear in written:
        for exposure in _by_group_terms(design, linear, means):
            _add_row_terms(exposure, linear, variable.measurements(design.sample).rows)
            yield variable, parameter, linear, exposure


def _check_means(design: Design, means: Mapping[str, str], terms: list[str]) -> None:
    for name, text in means.items():
        if spelling(text) not in map(spelling, terms):
            raise ModelError(
                f"means= gives {text!r} as the mean of {name!r}, but no formula has that term.{near_miss(text, terms)}"
            )
        if name not in (columns := design.sample.frame.columns):
            raise ModelError(f"means= names {name!r}, which is not a column.{near_miss(name, columns)}")


def _by_group_terms(design: Design, linear: Linear, means: Mapping[str, str]) -> list[Exposure]:
    found: dict[str, Exposure] = {}
    for term in linear.slopes:
        special = term.special
        if special is not None and special.group is not None and special.kind in ("within", "between", "latent"):
            exposure = found.setdefault(special.variable, Exposure(special.variable))
            (exposure.within if special.kind == "within" else exposure.means)[special.group] = term
        for name in (name for name, text in means.items() if spelling(text) == spelling(term.name)):
            found.setdefault(name, Exposure(name)).means[_group_of(design, linear, term)] = term
    return list(found.values())


def _group_of(design: Design, linear: Linear, term: Term) -> GroupKey:
    """The groups whose mean the user says that a term is."""
    special = term.special
    if special is not None and (special.group or special.idx):
        return special.group or (str(special.idx),)
    own = design.variables[special.variable].linear_predictors() if special is not None and special.is_latent else ()
    groups = [effect.group for predictor in (*(p for _, p in own), linear) for effect in predictor.effects]
    return groups[0] if groups else ()


def _add_row_terms(exposure: Exposure, linear: Linear, rows: Rows) -> None:
    grouped = [*exposure.within.values(), *exposure.means.values()]
    sources = [term.special.x for term in grouped if term.special and term.special.variable == exposure.name]
    columns = {exposure.name}.union(*map(column_names, sources))
    values = rows.pick(rows.sample.dummies(sources[0] if sources else LazyVariable(exposure.name)))
    for term in (term for term in linear.slopes if term not in grouped):
        kinds = {special.kind for lazy in term.expressions for special in specials(lazy)}
        is_by_row = len(term.expressions) == 1 and kinds <= {"mi", "me"}
        is_own = not columns.isdisjoint(term.names()) and (term.special is None or term.special.kind != "lag")
        if is_by_row and (term.special.variable if term.special else str(term.expressions[0])) == exposure.name:
            exposure.raw[term] = np.eye(term.width)
        elif is_by_row and (is_own or not kinds) and (units := _linear_map(values, term.plug_in)) is not None:
            exposure.raw[term] = units
        elif is_own:
            exposure.moderated.append(term)
            exposure.curves += [term] if is_by_row and columns.issuperset(term.names()) else []


def _linear_map(values: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
    """The matrix that makes the columns from the values, if they differ only in origin, units or contrasts."""
    is_known = np.isfinite(values).all(axis=1)
    values, columns = (array[is_known] - array[is_known].mean(axis=0) for array in (values, columns))
    matrix = np.linalg.lstsq(values.T @ values, values.T @ columns)[0]
    is_exact = (columns - values @ matrix).var(axis=0) < _ROUNDING * columns.var(axis=0)
    return matrix if is_exact.all() else None
