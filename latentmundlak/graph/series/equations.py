"""Reads the equations of a series off its members' predictors.

The state holds what each member's inputs add, and then each member's deviation from its level.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from latentmundlak.design.dynamics.carried import member_in
from latentmundlak.design.dynamics.inputs import AUTOCORRELATIONS, centres_of, is_estimated
from latentmundlak.design.records import Variable
from latentmundlak.expression.algebra import NotLinear, linear_form, substitute
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Dot,
    Node,
    ParameterEntry,
    Unit,
    add_all,
    apply,
    data,
    leaves,
    sqrt,
    walk,
)
from latentmundlak.formula.calls import Special
from latentmundlak.graph import predictors, slopes
from latentmundlak.graph.scope import PendingLag, Scope
from latentmundlak.graph.series.chain import Chain
from latentmundlak.graph.series.matrices import Matrix, Vector, applied, diagonal, inner
from latentmundlak.spec.terms import Written

_LEAST_INPUT = 1e-9  # of the member's variance: keeps the state's covariance regular where a coefficient is zero


def without_lag(node: Node) -> Node:
    """A series' previous deviation from its level is zero on average."""
    return substitute([node], dict.fromkeys(leaves([node], PendingLag), ZERO))[0]


def _without_constant_columns(nodes: Vector, rows: Unit) -> Vector:
    """A residual holds several predictors, and each of their columns would cost a pooled row for every group."""
    found: dict[Node, Node] = {}
    for node in (
        node for node in walk(nodes, lambda part: bool(part.op)) if isinstance(node, Dot) and node.unit is rows
    ):
        varies = np.ptp(node.matrix, axis=0) > 0
        constants = zip(node.positions[~varies], node.matrix[0, ~varies], strict=True)
        rest = Dot(node.matrix[:, varies], node.positions[varies], rows) if varies.any() else ZERO
        found[node] = rest + add_all(ParameterEntry(position) * data(value) for position, value in constants if value)
    return substitute(nodes, found)


class Equations:
    def __init__(self, scope: Scope, chain: Chain) -> None:
        self.scope, self.chain, self.series, self.members = scope, chain, chain.series, chain.members
        self.records = dict(zip(self.members, self.series.members, strict=True))
        self.fed = [variable for variable in self.members if self.records[variable].inputs]
        self.places = {variable: len(self.fed) + index for index, variable in enumerate(self.members)}
        self.size = len(self.fed) + len(self.members)
        self.lags, self.same_time, self.noise = (diagonal([ZERO] * self.size) for _ in range(3))
        self.inputs, self.levels, self.bases = (dict[Variable, Node]() for _ in range(3))
        self.offsets = dict.fromkeys(self.members, ZERO)  # of the level, from what the lag is measured from
        for variable in self.members:
            self._read_lags(variable)
            self._read_level(variable)
        self._add_inputs()
        for variable, place in self.places.items():
            self.bases[variable] += inner(self.lags[place][len(self.fed) :], [*self.offsets.values()])
            if self.records[variable].has_ar:
                ar = scope.scalar_parameter(variable, "ar")
                self.lags[place] = [ar if at == place else -ar * b for at, b in enumerate(self.same_time[place])]
        for own in (self.bases, self.levels):
            own.update(zip(own, _without_constant_columns([*own.values()], chain.rows), strict=True))
        sds = dict(zip(self.members, self._by_group([*map(scope.residual_sd, self.members)]), strict=True))
        for first, i in self.places.items():
            for second, j in list(self.places.items())[: i - len(self.fed) + 1]:
                self.noise[i][j] = self.noise[j][i] = scope.correlation(first, second) * sds[first] * sds[second]

    @cached_property
    def state(self) -> Vector:
        deviations = [self.chain.scope.true_value(variable) - self.levels[variable] for variable in self.members]
        return [*(self.inputs[variable] for variable in self.fed), *deviations]

    @property
    def coefficients(self) -> Vector:
        return [entry for matrix in (self.lags, self.same_time, self.noise) for row in matrix for entry in row]

    def regressors(self, variable: Variable) -> list[int]:
        """The places of the inputs, and of the members whose present values reach this one."""
        found = [self.places[variable]]
        for place in found:
            found += [at for at, slope in enumerate(self.same_time[place]) if slope is not ZERO and at not in found]
        return sorted({*range(len(self.fed)), *found[1:]})

    def _by_group(self, nodes: Vector) -> Vector:
        return slopes.by_group(nodes, self.chain.rows, self.chain.group)

    def _read_lags(self, variable: Variable) -> None:
        scope, written = self.scope, variable.spec.latent_lags
        try:
            form = linear_form(scope.predictor(variable, variable.parent, 0), lambda node: isinstance(node, PendingLag))
        except NotLinear:
            raise written[0].place.error(
                f"The lags in the formula of {variable.name} must enter linearly, or its distribution is not known."
            ) from None
        self.bases[variable] = form.get(ONE, ZERO)
        for lag in written:
            other = scope.design.variables[lag.x.variable]
            (slope,) = self._by_group([form.get(scope.own_lag(other), ZERO)])
            if not (scope.sample.is_new or self.chain.group.is_within(slope.unit)) and (
                other is variable or self.series.frees_start
            ):
                raise lag.place.error(f"The slope of {lag} may vary between groups, but not within them.")
            self.lags[self.places[variable]][self.places[other]] = slope

    def _read_level(self, variable: Variable) -> None:
        scope, record, linear = self.scope, self.records[variable], variable.main
        inputs = [variable.term_at(place) for place in record.inputs]
        present = [variable.term_at(place) for place, _ in record.same_time]
        rest = predictors.linear(scope, variable, linear, only=lambda term: term not in (*inputs, *present))
        level = without_lag(rest) if inputs or present else self.bases[variable]
        for (place, name), term in zip(record.same_time, present, strict=True):
            other = scope.design.variables[name]
            factor, lazy = next((at, lazy) for at, lazy in enumerate(term.expressions) if member_in(lazy, [other]))
            (slope,) = self._by_group([slopes.slope_in(scope, variable, place, factor)])
            is_centred = isinstance(lazy, Special) and lazy.kind == "within"
            level += slope * (self.levels[other] - (scope.expected_value(other, lazy.group) if is_centred else ZERO))
            level += self._added(variable, place, np.zeros((self.chain.rows.size, term.width)))
            self.same_time[self.places[variable]][self.places[other]] += slope
        if inputs:
            usual, drift = self._usual_input(variable), self._drift(variable) if record.moments is None else ZERO
            self.inputs[variable] = predictors.linear(scope, variable, linear, only=inputs.__contains__) - usual - drift
            self.offsets[variable] = drift / (1 - self.lags[self.places[variable]][self.places[variable]])
            self.same_time[self.places[variable]][self.fed.index(variable)] = ONE
            level += usual + self.offsets[variable]
        self.levels[variable] = level

    def _input_coefficients(self, variable: Variable) -> Vector:
        return [
            own for place in self.records[variable].inputs for own in slopes.coefficients(self.scope, variable, place)
        ]

    def _usual_input(self, variable: Variable) -> Node:
        """What the inputs add at their true means and trends."""
        scope, record, clock = self.scope, self.records[variable], self.series.clock
        terms = [variable.term_at(place) for place in record.inputs]
        estimated = [term for term in terms if record.moments is not None and is_estimated(term, scope.design)]
        others = [term for term in terms if term not in estimated]
        usual = predictors.linear(scope, variable, variable.main, at=clock.group, only=others.__contains__)
        if not estimated:
            return usual
        centres = centres_of(variable, record, clock, self.chain.scope.sample)
        blocks = np.split(centres, np.cumsum([term.width for term in terms])[:-1], axis=1)
        for place, term, block in zip(record.inputs, terms, blocks, strict=True):
            if term in estimated:
                usual += self._added(variable, place, block)
        return usual

    def _added(self, variable: Variable, place: Written, columns: np.ndarray) -> Node:
        """What a term adds to the predictor if it has these columns."""
        term, centring = variable.term_at(place), self.scope.table.centring(variable.main)
        columns = columns - next((means for own, means in centring if own.slot.term is term), 0)
        placed = (
            (own[0], None) if not np.ptp(own) else self.scope.units.coarsest(own, self.chain.rows) for own in columns.T
        )
        nodes = [
            ZERO if unit is None and not own else data(own, unit, is_value=unit is not None) for own, unit in placed
        ]
        return inner(slopes.coefficients(self.scope, variable, place), nodes)

    def _drift(self, variable: Variable) -> Node:
        """What the inputs add on average to an adjusted mean, which holds at their grand means."""
        scope, group, total = self.scope, self.series.clock.group, ZERO
        for place in self.records[variable].inputs:
            term = variable.term_at(place)
            if is_estimated(term, scope.design):
                means = scope.sample.group_means(group, term, lambda sample, term=term: term.observed(sample.all_rows))  # type: ignore[misc]
                columns = [data(own, self.chain.group, is_value=True) for own in (means - term.means).T]
                total += inner(slopes.coefficients(scope, variable, place), columns)
        return total

    def _add_inputs(self) -> None:
        """Between the rows, what the inputs add is an autoregression with the moments that they have in the data."""
        weights = [self._input_coefficients(variable) for variable in self.fed]
        ends = np.cumsum([0, *map(len, weights)])

        def moment(products: np.ndarray, i: int, j: int) -> Node:
            block: Matrix = [[*map(data, row)] for row in products[ends[i] : ends[i + 1], ends[j] : ends[j + 1]]]
            measured = self.fed[i].measurements(self.scope.design.sample)
            least = data(_LEAST_INPUT * measured.primary[measured.observed].var()) if i == j else ZERO
            return inner(weights[i], applied(block, weights[j])) + least

        for i in range(len(self.fed)):
            near, *far = (moment(products, i, i) for products in self.series.changes)
            if far:
                self.lags[i][i] = apply(
                    "minimum", apply("maximum", far[0] / near - 1, AUTOCORRELATIONS[0]), AUTOCORRELATIONS[1]
                )
            for j in range(i + 1):
                growth = sqrt((1 + self.lags[i][i]) * (1 + self.lags[j][j]))
                self.noise[i][j] = self.noise[j][i] = growth * (
                    near if i == j else moment(self.series.changes[0], i, j)
                )
