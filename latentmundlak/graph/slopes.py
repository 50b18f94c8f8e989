"""A group's own coefficients and sds, read from a variable's formulas."""

from collections.abc import Iterable

import numpy as np

from latentmundlak.design.dynamics.series_checks import place_in
from latentmundlak.design.records import Variable
from latentmundlak.expression.algebra import substitute
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Data,
    Dot,
    Node,
    ParameterEntry,
    Unit,
    add_all,
    data,
    log,
    spread,
    walk,
)
from latentmundlak.formula.calls import Special
from latentmundlak.graph import predictors
from latentmundlak.graph.scope import Scope
from latentmundlak.spec.terms import Written


def coefficients(scope: Scope, variable: Variable, place: Written) -> list[Node]:
    """One for each of the term's columns."""
    linear, term = variable.main, variable.term_at(place)
    if not place.is_effect:
        return [ParameterEntry(at) for at in scope.table.by_slot[linear.prefix + term.name].positions.ravel()]
    effect = linear.effects[place.place]
    return [scope.group_effect(effect, (at, 0)) if scope.has_effects(variable) else ZERO for at in range(term.width)]


def slope_in(scope: Scope, variable: Variable, place: Written, factor: int) -> Node:
    """What one of a term's factors is multiplied by."""
    columns = predictors.term_columns(scope, variable, variable.term_at(place).without(factor))
    return add_all(a * b for a, b in zip(coefficients(scope, variable, place), columns, strict=True))


def trait(scope: Scope, special: Special) -> Node:
    """The value of latent_sd() or latent_slope()."""
    assert special.group is not None
    variable = scope.design.variables[special.variable]
    if special.term is None:
        is_logged = variable.coding.family.link["sigma"].name == "log"
        value = scope.predictor(variable, "sigma", 0) if is_logged else log(scope.scalar_parameter(variable, "sigma"))
    else:
        factors = ((place, place_in(variable.term_at(place), special.term)) for place in variable.places())
        value = add_all(slope_in(scope, variable, place, factor) for place, factor in factors if factor is not None)
    return by_group([value], scope.units.rows, scope.units.group(special.group))[0]


def by_group(nodes: Iterable[Node], rows: Unit, group: Unit) -> list[Node]:
    """With all data that is constant in the groups placed on them."""
    nodes, codes = list(nodes), rows.parents[group]
    examples = np.zeros(group.size, dtype=np.intp)
    examples[codes] = np.arange(rows.size)

    def placed(column: np.ndarray) -> Node:
        if (column == column[0]).all():
            return ONE if column[0] == 1 else data(column[0])
        return data(column[examples], group) if np.array_equal(column[examples][codes], column) else data(column, rows)

    found: dict[Node, Node] = {}
    for node in walk(nodes, lambda part: not group.is_within(part.unit) and bool(part.op)):
        if isinstance(node, Dot) and rows.is_within(node.unit):
            columns = zip(node.positions, spread(node.matrix, node.unit, rows).T, strict=True)
            found[node] = add_all(ParameterEntry(position) * placed(column) for position, column in columns)
        elif isinstance(node, Data) and not group.is_within(node.unit):
            found[node] = placed(spread(node.values, node.unit, rows))
    return substitute(nodes, found)
