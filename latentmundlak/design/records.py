"""The design: every modelled variable with its predictors, checked against the training data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from bambi import Prior

from latentmundlak.design.columns import Term
from latentmundlak.design.measured.responses import Coding, Measurements, measurements_of
from latentmundlak.design.sample import Sample
from latentmundlak.design.weights import stage_columns
from latentmundlak.formula.calls import GroupKey, Lazy
from latentmundlak.formula.variables import VariableSpec
from latentmundlak.spec.model import SubModel, TrueMean
from latentmundlak.spec.series import Series
from latentmundlak.spec.terms import Origin, Written


@dataclass(eq=False)
class GroupTerm:
    """An effect per group, which multiplies `term`."""

    term: Term
    group: GroupKey
    label: str | None = None

    @property
    def effect_name(self) -> str:
        return "1" if self.term.kind == "intercept" else self.term.name

    @property
    def name(self) -> str:
        return f"{self.effect_name}|{':'.join(self.group)}"


@dataclass(eq=False)
class Linear:
    prefix: str  # of its parameters' names
    terms: list[Term]
    effects: list[GroupTerm]
    is_centred: bool = True  # the intercept's prior applies at the means of the predictors

    @property
    def intercept(self) -> Term | None:
        return next((term for term in self.terms if term.kind == "intercept"), None)

    @property
    def slopes(self) -> list[Term]:
        return [term for term in self.terms if term.is_slope]

    def expressions(self) -> list[Lazy]:
        return [lazy for term in (*self.terms, *(e.term for e in self.effects)) for lazy in term.expressions]


@dataclass(eq=False)
class Nonlinear:
    expression: Lazy

    def expressions(self) -> list[Lazy]:
        return [self.expression]


@dataclass(eq=False)
class Variable:
    """The outcome, a further response or a latent variable: a unit, a sub-model and a measurement model."""

    spec: VariableSpec
    coding: Coding
    prefix: str  # of its parameters' names
    predictors: dict[str, Linear | Nonlinear] = field(default_factory=dict)  # by family or non-linear parameter
    submodel: SubModel | None = None  # what its predictor was made from, if it has no formula
    true_means: dict[GroupKey, TrueMean] = field(default_factory=dict)
    mean_columns: dict[tuple[GroupKey, Term], Callable[[Sample], np.ndarray]] = field(default_factory=dict)  # of those
    mean_errors: dict[GroupKey, Callable[[Sample], np.ndarray]] = field(default_factory=dict)  # of those columns
    added_means: dict[str, tuple[Origin, ...]] = field(default_factory=dict)  # by parameter, for between(gr=)
    series: Series | None = None  # the one that it is a member of
    series_priors: dict[str, Prior] = field(default_factory=dict)  # the defaults of the parameters that this adds

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def parent(self) -> str:
        """The family's parameter that the main formula predicts."""
        return str(self.coding.family.likelihood.parent)

    @property
    def family_parameters(self) -> list[str]:
        names = self.coding.family.likelihood.params
        return [name for name in names if name != "sigma" or self.spec.additions.keeps_sigma]

    @property
    def scalar_parameters(self) -> list[str]:
        """The parameters of its family and of its series that have no formula."""
        return [name for name in (*self.family_parameters, *self.series_priors) if name not in self.predictors]

    @property
    def main(self) -> Linear:
        """The predictor of a variable that is known to have a linear one."""
        linear = self.predictors[self.parent]
        assert isinstance(linear, Linear)
        return linear

    def places(self) -> list[Written]:
        """Of that predictor's terms, and then of its group effects."""
        terms = [Written(self.name, self.parent, place) for place in range(len(self.main.terms))]
        return terms + [Written(self.name, self.parent, place, True) for place in range(len(self.main.effects))]

    def term_at(self, place: Written) -> Term:
        return self.main.effects[place.place].term if place.is_effect else self.main.terms[place.place]

    def linear_predictors(self) -> Iterator[tuple[str, Linear]]:
        return ((name, p) for name, p in self.predictors.items() if isinstance(p, Linear))

    def coefficient_levels(self, parameter: str) -> list[str] | None:
        return self.coding.coefficient_levels if parameter == self.parent else None

    def expressions(self) -> list[Lazy]:
        return [lazy for predictor in self.predictors.values() for lazy in predictor.expressions()]

    def measurements(self, sample: Sample, is_read: bool = True) -> Measurements:
        key = ("measurements", self.name, is_read)
        return sample.cached(key, lambda: measurements_of(self.spec, self.coding, sample, is_read))

    def on_rows(self, sample: Sample, is_read: bool = True) -> np.ndarray:
        """Its coded values, or shares of trials, with NaN in the gaps."""
        measured = self.measurements(sample, is_read)
        values = measured.primary / (np.maximum(measured.trials, 1) if self.coding.shape == "trials" else 1)
        values = np.where(measured.observed, values, np.nan)
        return values if self.spec.unit is None else values[sample.grouping(self.spec.unit).codes]

    @property
    def column_mean_groups(self) -> tuple[GroupKey, ...]:
        """Where its latent mean can stand for the true mean of its column."""
        return self.spec.centred_groups if self.coding.predicts_mean and self.coding.shape != "trials" else ()

    def mean_name(self, group: GroupKey) -> str:
        return f"{self._latent_name}|{':'.join(group)}"

    @property
    def true_name(self) -> str:
        return self._latent_name if self.spec.unit is None else self.mean_name(self.spec.unit)

    @property
    def _latent_name(self) -> str:
        return f"{self.prefix or self.name + '_'}latent"


@dataclass(frozen=True)
class Member:
    """One of a set of correlated normals: a column of a group term, or a variable's residual."""

    label: str
    owner: GroupTerm | Variable
    element: tuple[int, int] = (0, 0)  # the term's column, and the response's level
    rank: int = 0  # names list members by this, then by their order in the block


@dataclass(eq=False)
class Block:
    """Correlated normals on one unit. `kind` is the class of their prior in brms."""

    kind: str
    group: GroupKey | None
    members: list[Member]

    def pairs(self) -> list[tuple[int, int]]:
        return [
            (later, earlier) for earlier in range(len(self.members)) for later in range(earlier + 1, len(self.members))
        ]

    def pair_names(self) -> list[str]:
        return [_correlation_name([self.members[earlier], self.members[later]]) for later, earlier in self.pairs()]

    @property
    def name(self) -> str:
        return _correlation_name(self.members)


def _correlation_name(members: list[Member]) -> str:
    return f"cor({', '.join(member.label for member in sorted(members, key=lambda member: member.rank))})"


@dataclass(eq=False)
class Design:
    sample: Sample
    variables: dict[str, Variable]  # the outcome first
    blocks: list[Block]
    is_plain: bool  # Bambi would accept the formula
    series: tuple[Series, ...] = ()

    @property
    def outcome(self) -> Variable:
        return next(iter(self.variables.values()))

    def linear_predictors(self) -> Iterator[tuple[Variable, str, Linear]]:
        return ((v, name, linear) for v in self.variables.values() for name, linear in v.linear_predictors())

    def groups(self) -> list[GroupKey]:
        """Every grouping that has effects or latent values."""
        keys = [effect.group for _, _, linear in self.linear_predictors() for effect in linear.effects]
        for spec in (variable.spec for variable in self.variables.values()):
            keys += [*spec.mean_groups, *filter(None, [spec.unit, spec.counted_by]), *spec.centred_groups]
        return list(dict.fromkeys([*keys, *(series.clock.group for series in self.series)]))

    def columns(self) -> list[str]:
        """The columns of the data that the model reads."""
        names = [name for variable in self.variables.values() for name in variable.spec.response.names()]
        names += stage_columns(self.sample.stages, self.sample.frame)
        return [name for name in dict.fromkeys(names) if name in self.sample.frame.columns]
