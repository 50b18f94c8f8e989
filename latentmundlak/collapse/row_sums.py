"""A group's total of a term, written so that new values of the group's normals cost its rows little or nothing.

docs/sampling.md derives the identities.
"""

import itertools
import math
from collections.abc import Collection

import numpy as np

from latentmundlak.collapse.density import Part
from latentmundlak.expression.algebra import NotLinear, assembled, depending_on, linear_form
from latentmundlak.expression.nodes import ONE, ZERO, Data, Node, Operand, StandardNormal, Unit, add_all, apply
from latentmundlak.expression.weighting import weighted_sum, weights_between

# The rows of a group whose factors cannot overflow a product: as they are, and once they are balanced.
_FEW_ROWS, _MOST_ROWS = 12, 10_000


def summed_sparingly(part: Part, normals: Collection[StandardNormal]) -> Node:
    """The part's total in each element of the normals' unit."""
    unit = next(iter(normals)).home
    if part.unit is unit:
        return part.node
    middle = part.predictor.unit if part.predictor and part.predictor.unit else part.unit
    if middle is not part.unit and middle.is_within(unit):
        return summed_sparingly(Part(weighted_sum(part.node, part.unit, middle), middle), normals)
    moving = set(depending_on([part.node], normals))

    def is_piece(node: Node) -> bool:
        """Whether it moves with the normals, and is neither a sum nor a multiple of other pieces."""
        factors = node.args if node.op == "mul" else node.args[1:] if node.op == "true_div" else ()
        is_open = node.op in ("add", "sub", "neg") or not moving.issuperset(factors)
        return node in moving and (node.unit is unit or not is_open)

    pieces = linear_form(part.node, is_piece, descend=lambda node: node in moving and not is_piece(node))
    return add_all(itertools.starmap(_Rows(part.unit, unit, normals).total, pieces.items()))


class _Rows:
    def __init__(self, rows: Unit, groups: Unit, normals: Collection[StandardNormal]) -> None:
        self.rows, self.groups, self.normals = rows, groups, normals

    def summed(self, node: Node) -> Node:
        return weighted_sum(node, self.rows, self.groups)

    def total(self, piece: Node, factor: Node) -> Node:
        if piece.unit is self.groups:
            return self.summed(factor) * piece
        if piece.op == "exp" and (split := self._split(piece.args[0])):
            return self.summed(factor * apply("exp", split[0])) * _exp(split[1])
        if piece.op == "softplus" and factor.unit is None and (total := self._softplus(piece.args[0])):
            return factor * total
        return self.summed(factor * piece)

    def _split(self, node: Node) -> tuple[Node, dict[Node, Node]] | None:
        """Its value where the normals are zero and their loadings, if they move all rows of a group alike."""
        try:
            form = linear_form(node, self.normals.__contains__)
        except NotLinear:
            return None
        base = form.pop(ONE, ZERO)
        return (base, form) if all(self.groups.is_within(loading.unit) for loading in form.values()) else None

    def _softplus(self, argument: Node) -> Node | None:
        """A logit's rows are multiplied, and take one logarithm."""
        sign, eta = ONE, argument
        if argument.op == "mul" and isinstance(first := argument.args[0], Data) and (np.abs(first.values) == 1).all():
            sign, eta = argument.args
        split, size = self._split(eta), np.bincount(self.rows.parents[self.groups]).max()
        if split is None or size > _MOST_ROWS or weights_between(self.rows, self.groups) is not None:
            return None
        base, loadings = split
        success, failure = apply("sigmoid", base), apply("sigmoid", -base)
        count = self.summed(ONE)
        share = ZERO if size <= _FEW_ROWS else self.summed(success) / apply("maximum", count, 1)
        factors = failure * _exp(loadings, -share) + success * _exp(loadings, 1 - share)
        slope = share * count - self.summed((1 - sign) / 2)
        at_zero = self.summed(apply("softplus", sign * base))
        return at_zero + slope * assembled(loadings) + self.summed(apply("log_factor", factors))


def _exp(loadings: dict[Node, Node], times: Operand = 1.0) -> Node:
    """A factor for each normal, which the nodes of a product rule then share."""
    return math.prod((apply("exp", times * loading * normal) for normal, loading in loadings.items()), start=ONE)
