"""What expressions are built from: a sample, what is known of it, and its group effects."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate

from latentmundlak.design.measured.responses import Measurements
from latentmundlak.design.records import Block, GroupTerm, Member, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.stages import LevelWeights
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Given,
    Node,
    ParameterEntry,
    StandardNormal,
    Unknown,
    add_all,
    data,
    sqrt,
    square,
)
from latentmundlak.formula.calls import GroupKey, Special
from latentmundlak.graph.parameters import GroupEffects, ParameterTable
from latentmundlak.graph.units import Units


def once[S: Scope, **P, T](method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Build each expression once per builder, so that all its uses share the same unknowns."""

    @wraps(method)
    def cached(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (method.__name__, *args, *kwargs.items())
        if key not in self.built:
            self.built[key] = method(self, *args, **kwargs)
        return self.built[key]

    return cached


@dataclass(frozen=True)
class Knowledge:
    """What the expressions may take as known. By default: the data, and nothing from a fit."""

    is_fitted: Callable[[GroupKey | None], bool] = lambda group: False  # None asks about the rows
    unread: frozenset[str] = frozenset()  # variables whose values count as unobserved
    has_group_effects: bool = True  # in the responses; latent means keep theirs
    is_centred: Callable[[GroupEffects], bool] = lambda effects: False  # sampled as they are, not as standard normals
    hidden: frozenset[str] = frozenset()  # members of a series whose values not even a lag may read
    held: frozenset[str] = frozenset()  # by name: further group effects and true values that count as fitted
    weights: LevelWeights | None = None  # in place of the sampling weights


class PendingLag(Node):
    """Stands for the previous deviation until the autoregression has been read off the predictor."""


class Scope(ABC):
    def __init__(self, table: ParameterTable, sample: Sample | None = None, knowledge: Knowledge | None = None) -> None:
        self.table, self.design = table, table.design
        self.sample, self.knowledge = sample or self.design.sample, knowledge or Knowledge()
        self.units = Units(self.design, self.sample, self.knowledge.weights)
        self.built: dict[tuple[Any, ...], Any] = {}
        self.offsets: dict[
            Unknown, tuple[GroupEffects, tuple[int, ...]]
        ] = {}  # the group effect behind a standard normal
        self.lagged: dict[str, Node] = {}  # lagged deviations that are partly imputed, by name
        self._members = {(m.owner, m.element): (b, i) for b in self.design.blocks for i, m in enumerate(b.members)}
        for group in () if self.sample.is_new else self.design.groups():
            self.units.group(group)

    def measurements(self, variable: Variable) -> Measurements:
        return variable.measurements(self.sample, variable.name not in self.knowledge.unread)

    def layout(self, variable: Variable) -> Measurements:
        """The rows on which the variable's formulas are evaluated, whatever its own values are."""
        return variable.measurements(self.sample, is_read=False)

    def unless_fitted(self, what: Given, unknown: Callable[[], Node]) -> Node:
        """The fitted value where there is one, and `unknown()` elsewhere."""
        if not self.knowledge.is_fitted(what.group) and what.name not in self.knowledge.held:
            return unknown()
        fitted = None if what.group is None else self.sample.grouping(what.group).fitted
        if fitted is None or (fitted >= 0).all():
            return what
        return unknown() if (fitted < 0).all() else what + data(fitted < 0, what.unit) * unknown()

    # Correlated normals

    @once
    def cholesky(self, block: Block) -> list[list[Node]]:
        """The rows of the correlation matrix's Cholesky factor."""
        partials = dict(zip(block.pairs(), self.table.by_slot[block.name].positions, strict=True))
        rows = []
        for later in range(len(block.members)):
            row, remaining = [], ONE
            for earlier in range(later):
                partial = 2 * ParameterEntry(partials[later, earlier]) - 1
                row.append(partial * remaining)
                remaining = remaining * sqrt(1 - square(partial))
            rows.append([*row, remaining])
        return rows

    def given_earlier(self, owner: GroupTerm | Variable, element: tuple[int, int] = (0, 0)) -> tuple[Node, Node]:
        """The mean and sd of a standardised normal, given those before it in its block."""
        if (owner, element) not in self._members:
            return ZERO, ONE
        block, index = self._members[owner, element]
        *weights, own = self.cholesky(block)[index]
        return add_all(w * self._innovation(member) for w, member in zip(weights, block.members, strict=False)), own

    def correlation(self, first: Variable, second: Variable) -> Node:
        """Of two variables' residuals."""
        (block, i), (other, j) = (self._members.get((own, (0, 0)), (None, 0)) for own in (first, second))
        if first is second or block is None or block is not other:
            return ONE if first is second else ZERO
        return add_all(a * b for a, b in zip(self.cholesky(block)[i], self.cholesky(block)[j], strict=False))

    def _innovation(self, member: Member) -> Node:
        if isinstance(member.owner, GroupTerm):
            return self._standard_normal(member.owner, member.element)
        mean, sd = self.normal_moments(member.owner)
        return (self.true_value(member.owner) - mean) / sd

    # Group effects

    def has_effects(self, variable: Variable) -> bool:
        return self.knowledge.has_group_effects or (variable.spec.is_latent and not variable.spec.is_outcome)

    def index_of(self, term: GroupTerm, element: tuple[int, int]) -> tuple[int, ...]:
        has_columns = bool(term.term.levels)
        return element[not has_columns :][: len(self.table.effects[term].dims) - 1]

    @once
    def _standard_normal(self, term: GroupTerm, element: tuple[int, int]) -> Node:
        record, index = self.table.effects[term], self.index_of(term, element)
        node = StandardNormal(record.slot.name + "".join(f"[{i}]" for i in index), self.units.group(term.group))
        self.offsets[node] = (record, index)
        return node

    def is_correlated(self, term: GroupTerm) -> bool:
        return (term, (0, 0)) in self._members

    def standardised_effect(self, term: GroupTerm, element: tuple[int, int]) -> Node:
        mean, sd = self.given_earlier(term, element)
        return mean + sd * self._standard_normal(term, element)

    @once
    def hyperparameter(self, term: GroupTerm, key: str, element: tuple[int, int]) -> Node:
        found = self.table.effects[term].hyperparameters.get(key)
        return ZERO if found is None else ParameterEntry(found.positions[self.index_of(term, element)])

    @once
    def group_effect(self, term: GroupTerm, element: tuple[int, int]) -> Node:
        record, unit = self.table.effects[term], self.units.group(term.group)
        what = Given(record.name, unit, self.index_of(term, element), term.group)
        if not self.is_correlated(term) and (not record.is_normal or self.knowledge.is_centred(record)):
            return what

        def unknown() -> Node:
            mean, sd = (self.hyperparameter(term, key, element) for key in ("mu", "sigma"))
            return mean + sd * self.standardised_effect(term, element)

        return self.unless_fitted(what, unknown)

    @once
    def unseen_part(self, variable: Variable, group: GroupKey) -> Node:
        """A standard normal for the new groups in which the variable's covariates cannot be read."""
        return StandardNormal(f"{variable.mean_name(group)} covariates", self.units.group(group))

    @once
    def own_lag(self, variable: Variable) -> Node:
        """What stands for its previous deviation in the predictors of its series."""
        return PendingLag(self.units.rows)

    def lag_name(self, variable: Variable) -> str | None:
        """Of its previous deviation, if a formula outside its series uses that."""
        lags = (lag for user in self.design.variables.values() if not user.series for lag in user.spec.latent_lags)
        return next((self.table.naming.of(f"{lag}_latent") for lag in lags if lag.x.variable == variable.name), None)

    # What the builder adds. Variables use each other, so each part of it may ask for these.

    @abstractmethod
    def predictor(self, variable: Variable, name: str, level: int = 0) -> Node: ...

    @abstractmethod
    def scalar_parameter(self, variable: Variable, name: str) -> Node: ...

    @abstractmethod
    def residual_sd(self, variable: Variable) -> Node: ...

    @abstractmethod
    def normal_moments(self, variable: Variable) -> tuple[Node, Node]: ...

    @abstractmethod
    def true_value(self, variable: Variable) -> Node: ...

    @abstractmethod
    def group_part(self, variable: Variable, group: GroupKey) -> Node: ...

    @abstractmethod
    def latent_mean(self, variable: Variable, group: GroupKey, scale: str) -> Node: ...

    @abstractmethod
    def expected_value(self, variable: Variable, group: GroupKey) -> Node: ...

    @abstractmethod
    def special(self, special: Special, user: Variable) -> Node: ...
