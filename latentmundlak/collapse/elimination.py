"""The elimination rule: complete the square in a standard normal that enters Gaussian terms linearly.

docs/mathematics.md derives it.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property

from latentmundlak.expression.algebra import LinearForm, NotLinear, assembled, linear_form, substitute
from latentmundlak.expression.nodes import ONE, ZERO, Node, StandardNormal, Unit, leaves, sqrt
from latentmundlak.expression.pooling import pooled_squares
from latentmundlak.expression.weighting import weighted_sum


@dataclass(frozen=True)
class Square:
    """Contributes -weight * residual**2 / 2 to the log density, for each element of `unit`."""

    residual: Node
    weight: Node
    unit: Unit

    @cached_property
    def total(self) -> Node:
        """Of weight * residual**2. It is kept, since pooling reads all the data."""
        return pooled_squares(self.residual, self.weight, self.unit)

    def changed[Key: Node](self, values: Mapping[Key, Node]) -> "Square":
        residual, weight = substitute([self.residual, self.weight], values)
        return self if residual is self.residual and weight is self.weight else Square(residual, weight, self.unit)


@dataclass(frozen=True)
class Elimination:
    squares: list[Square]  # free of the eliminated normals
    precisions: dict[Node, Node]  # of each one, given those eliminated after it
    values: dict[Node, Node]  # each one in terms of new, independent standard normals, which reuse the old nodes


def eliminations(
    measurements: list[Square], responses: list[Square], barred: Set[Node], needed: Set[Node], most_per_unit: float
) -> list[Elimination]:
    """One step if it can take all the latent values. Otherwise they are first written given their measurements."""
    squares = [*responses, *measurements]
    chosen = eliminable(squares, barred, needed, most_per_unit)
    measured = eliminable(measurements, barred, needed, most_per_unit)
    if not set(chosen).issuperset(measured):
        first = eliminate(measurements, measured)
        moved = [*(square.changed(first.values) for square in responses), *first.squares]
        return [first, eliminate(moved, eliminable(moved, barred, needed | set(measured), most_per_unit))]
    return [eliminate(squares, chosen)]


def eliminable(squares: list[Square], barred: Set[Node], needed: Set[Node], most_per_unit: float) -> list[Node]:
    """The normals that can go together, in order: finer units first and, within one, those in `needed` last."""
    barred = barred | set(leaves([square.weight for square in squares], StandardNormal))
    uses: dict[StandardNormal, int] = {}
    for square in squares:
        for node in leaves([square.residual], StandardNormal):
            uses[node] = uses.get(node, 0) + 1
    chosen: list[Node] = []
    # Of two that multiply each other only one can go; the one that more observations speak of gains most.
    for node in sorted(uses, key=lambda node: (-node.home.size, -len(node.home.parents), node in needed, -uses[node])):
        is_nested = all(other.home.is_within(node.unit) for other in chosen)
        has_room = sum(other.unit is node.unit for other in chosen) < most_per_unit
        if node not in barred and is_nested and has_room and _are_linear(squares, {*chosen, node}):
            chosen.append(node)
    levels = list(dict.fromkeys(node.unit for node in chosen))
    return sorted(chosen, key=lambda node: (levels.index(node.unit), node in needed))


def _are_linear(squares: list[Square], normals: set[Node]) -> bool:
    try:
        for square in squares:
            linear_form(square.residual, normals.__contains__)
    except NotLinear:
        return False
    return True


def eliminate(squares: list[Square], normals: list[Node]) -> Elimination:
    is_normal = set(normals).__contains__
    pending = [(linear_form(square.residual, is_normal), square.weight, square.unit) for square in squares]
    precisions, conditionals = {}, {}
    for normal in normals:
        unit, precision = normal.home, ONE
        pull: LinearForm = {}
        for form, weight, source in pending:
            loading = form.pop(normal, ZERO)
            if loading is not ZERO:
                precision = precision + weighted_sum(weight * loading * loading, source, unit)
                for key, coefficient in form.items():
                    pull[key] = pull.get(key, ZERO) + weighted_sum(weight * loading * coefficient, source, unit)
        variance = 1 / precision
        precisions[normal], conditionals[normal] = precision, sqrt(variance) * normal - variance * assembled(pull)
        pending.append((pull, -variance, unit))
    values: dict[Node, Node] = {}
    for normal in reversed(normals):
        values[normal] = substitute([conditionals[normal]], values)[0]
    remaining = [Square(form[ONE], weight, unit) for form, weight, unit in pending if form.get(ONE, ZERO) is not ZERO]
    return Elimination(remaining, precisions, values)
