"""The distribution of each row of a series, given the row before it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentmundlak.design.dynamics.series import start_name
from latentmundlak.design.records import Variable
from latentmundlak.expression.algebra import substitute
from latentmundlak.expression.nodes import (
    ZERO,
    Given,
    Node,
    StandardNormal,
    Sum,
    Unit,
    add_all,
    data,
    indicator,
    sqrt,
    square,
)
from latentmundlak.graph.scope import Scope
from latentmundlak.graph.series.chain import Chain
from latentmundlak.graph.series.equations import Equations
from latentmundlak.graph.series.matrices import (
    Matrix,
    Vector,
    applied,
    conditionals,
    diagonal,
    factored,
    inner,
    part_of,
    product,
    sandwich,
    transposed,
)
from latentmundlak.graph.series.stretches import Stretch, stretches_of
from latentmundlak.graph.series.transitions import Transition
from latentmundlak.spec.series import Series


class Past(Given):
    """An entry of the fitted state in the training row that each new row follows; `rows` is -1 for none."""

    def __init__(self, unit: Unit, series: Series, place: int, rows: np.ndarray, has_group_effects: bool) -> None:
        super().__init__(f"state {place} of {series.members[0].variable}", unit)
        self.series, self.place, self.rows, self.has_group_effects = series, place, rows, has_group_effects


@dataclass(frozen=True)
class Law:
    """The joint distribution of a stretch's inputs and true values, given its previous rows."""

    values: Vector
    means: Vector
    covariance: Matrix

    def given(self, places: list[int]) -> tuple[Node, Node]:
        """The mean and variance of the last of these, given the others."""
        values, means = ([vector[place] for place in places] for vector in (self.values, self.means))
        return conditionals(values, means, part_of(self.covariance, places))[-1]


class Dynamics:
    def __init__(self, scope: Scope, chain: Chain) -> None:
        self.scope, self.chain, self.equations = scope, chain, Equations(scope, chain)
        self.stretches = list(stretches_of(chain, all(node.unit is None for node in self.equations.coefficients)))

    # What the rest of the model asks

    def conditionals(self, variable: Variable) -> list[tuple[Stretch, Node, Node, Node]]:
        """In each stretch: its value, and its mean and variance given the past and the members before it."""
        place = self.equations.places[variable]
        return [(own, law.values[place], *law.given([*range(place + 1)])) for own, law in self._laws.items()]

    def moments(self, variable: Variable) -> tuple[Node, Node]:
        """That mean and sd, on all rows."""
        return self._joined([(own, *moments) for own, _, *moments in self.conditionals(variable)])

    def predicted(self, variable: Variable) -> tuple[Node, Node]:
        """Its mean and sd given the past and its own predictors."""
        place, regressors = self.equations.places[variable], self.equations.regressors(variable)
        return self._joined([(s, *law.given([*regressors * (not s.is_next), place])) for s, law in self._laws.items()])

    def fitted_state(self, place: int) -> Node:
        """An entry of the state on all rows, which takes from a fit only the values that were not measured."""
        chain, values = self.chain, dict[Node, Node]()
        for variable in chain.members:
            is_unknown, measured = chain.is_unknown[variable], chain.placing(variable)[0]
            value = chain.scope.true_value(variable)
            values[value] = data(measured * ~is_unknown, chain.rows) + indicator(is_unknown, chain.rows) * value
        return substitute([self.equations.state[place]], values)[0]

    def last_deviation(self, variable: Variable) -> Node:
        """Its deviation one step earlier where there is a row for that, and elsewhere zero."""
        place, offset = self.equations.places[variable], self.equations.offsets[variable]
        return add_all(self._on_rows(own, self._before[own][place] + offset) for own in self.stretches if own.is_next)

    @cached_property
    def lagged_deviations(self) -> dict[Variable, Node]:
        """Each member's deviation one step earlier. Without a row there, it is drawn given the rows on both sides."""
        equations, chain = self.equations, self.chain
        wanted = {variable: name for variable in chain.members if (name := self.scope.lag_name(variable))}
        is_unseen = chain.is_first | (chain.steps != 1)
        normals = [StandardNormal(name, chain.rows, is_unseen) for name in wanted.values()]
        found = {variable: self.last_deviation(variable) for variable in wanted}
        for stretch in (stretch for stretch in self.stretches if not stretch.is_next):
            bridged = self._bridged(stretch, [equations.places[variable] for variable in wanted], [*normals])
            for variable, deviation in zip(wanted, bridged, strict=True):
                found[variable] += self._on_rows(stretch, deviation + equations.offsets[variable])
        return found

    # The laws

    def _on_rows(self, stretch: Stretch, node: Node) -> Node:
        return stretch.on_all_rows(node, self.equations.coefficients)

    def _joined(self, parts: list[tuple[Stretch, *tuple[Node, ...]]]) -> tuple[Node, Node]:
        spread = ([Sum(node, own.unit, self.chain.rows) for node in nodes] for own, *nodes in parts)
        means, variances = zip(*spread, strict=True)
        return add_all(means), sqrt(add_all(variances))

    @cached_property
    def _before(self) -> dict[Stretch, Vector]:
        """The state of each stretch's previous rows. What no equation reads there is left at zero."""
        chain, equations = self.chain, self.equations
        rows, has_effects = np.where(chain.follows_training, chain.previous, -1), self.scope.knowledge.has_group_effects
        fitted: Vector = [Past(chain.rows, chain.series, place, rows, has_effects) for place in range(equations.size)]

        def before(stretch: Stretch) -> Vector:
            if stretch.is_first or stretch.follows_training:
                return [ZERO] * equations.size if stretch.is_first else fitted
            readers = equations.lags[len(equations.fed) * stretch.is_next :]
            is_read = [
                at >= len(equations.fed) or any(row[at] is not ZERO for row in readers) for at in range(equations.size)
            ]
            return stretch.previous(
                node if reads else ZERO for node, reads in zip(equations.state, is_read, strict=True)
            )

        return {stretch: before(stretch) for stretch in self.stretches}

    @cached_property
    def _laws(self) -> dict[Stretch, Law]:
        return {stretch: self._law(stretch) for stretch in self.stretches}

    def _law(self, stretch: Stretch) -> Law:
        equations, before, fed = self.equations, self._before[stretch], len(self.equations.fed)
        shifts = equations.bases if stretch.is_next else equations.levels
        values = [*equations.state[:fed], *map(self.chain.scope.true_value, equations.members)]
        values, centres = stretch.present(values), stretch.present([*[ZERO] * fed, *shifts.values()])
        if stretch.is_next:
            decay, covariance = (_present(stretch, matrix) for matrix in (equations.lags, equations.noise))
        else:
            decay, covariance = self._after(stretch, [*values, *centres, *before], sooner=0)
        return Law(values, [a + b for a, b in zip(centres, applied(decay, before), strict=True)], covariance)

    def _step(self, stretch: Stretch) -> Transition:
        own = self.equations
        return Transition.of_equations(*(_present(stretch, matrix) for matrix in (own.lags, own.same_time, own.noise)))

    def _after(self, stretch: Stretch, beside: Vector, sooner: int) -> tuple[Matrix, Matrix]:
        """What multiplies the previous row's state, and the state's covariance given it, some steps before the row."""
        step = self._step(stretch)
        steps, unit = stretch.distances([*beside, *stretch.present(self.equations.coefficients)])
        passed = step.repeated(np.maximum(steps - sooner, 0), unit)
        if not stretch.is_first:
            return passed.decay, passed.noise
        stationary = step.settled(self.chain.series.horizon)
        return passed.decay, stationary if steps.max() < sooner else passed.spread(self._start(stationary))

    def _start(self, stationary: Matrix) -> Matrix:
        """The first occasion's covariance: the stationary one, with sds and regressions of its own."""
        free = {v: place for v, place in self.equations.places.items() if "start_sd" in v.series_priors}
        if not free:
            return stationary
        weights, variances = factored(stationary)
        for variable, place in free.items():
            for other, at in ((other, at) for other, at in free.items() if start_name(other) in variable.series_priors):
                change = self.scope.scalar_parameter(variable, start_name(other))
                weights[place][at] += change * sqrt(variances[place] / variances[at])
            for at in range(len(self.equations.fed) * ("start_inputs" in variable.series_priors)):
                weights[place][at] *= self.scope.scalar_parameter(variable, "start_inputs")
            variances[place] *= square(self.scope.scalar_parameter(variable, "start_sd"))
        return sandwich(weights, diagonal(variances))

    def _bridged(self, stretch: Stretch, places: list[int], normals: Vector) -> Vector:
        """Some entries of the state one step before the rows."""
        step, before, state = self._step(stretch), self._before[stretch], stretch.present(self.equations.state)
        decay, covariance = self._after(stretch, [*state, *before, *normals], sooner=1)
        means, shared = applied(decay, before), product(step.decay, covariance)
        across = [transposed(shared)[place] for place in places]
        joint = [[*row, *own] for row, own in zip(step.spread(covariance), transposed(across), strict=True)]
        joint += [[*own, *row] for own, row in zip(across, part_of(covariance, places), strict=True)]
        weights, variances = factored(joint)
        innovations: Vector = []
        for value, mean, row in zip(state, applied(step.decay, means), weights, strict=False):
            innovations.append(value - mean - inner(innovations, row))
        innovations += [
            sqrt(variance) * normal for variance, normal in zip(variances[len(state) :], normals, strict=True)
        ]
        return [
            means[place] + inner(row, innovations) for place, row in zip(places, weights[len(state) :], strict=True)
        ]


def _present(stretch: Stretch, matrix: Matrix) -> Matrix:
    entries = iter(stretch.present(entry for row in matrix for entry in row))
    return [[next(entries) for _ in row] for row in matrix]
