"""A group's total of a term, written so that new values of the group's normals cost few visits to its rows."""

import itertools
from collections.abc import Collection

from latentmundlak.collapse.density import Part
from latentmundlak.expression.algebra import LinearForm, NotLinear, assembled, linear_form
from latentmundlak.expression.nodes import ONE, ZERO, Node, StandardNormal, add_all, apply, walk
from latentmundlak.expression.weighting import weighted_sum


def summed_sparingly(part: Part, normals: Collection[StandardNormal]) -> Node:
    """The part's total in each element of the normals' unit."""
    unit = next(iter(normals)).home
    if part.unit is unit:
        return part.node
    middle = part.predictor.unit if part.predictor and part.predictor.unit else part.unit
    if middle is not part.unit and middle.is_within(unit):
        return summed_sparingly(Part(weighted_sum(part.node, part.unit, middle), middle), normals)
    moving = set[Node](normals)
    for node in walk([part.node]):
        if not moving.isdisjoint(node.args):
            moving.add(node)

    def is_piece(node: Node) -> bool:
        """Whether it moves with the normals, and is neither a sum nor a multiple of other pieces."""
        factors = node.args if node.op == "mul" else node.args[1:] if node.op == "true_div" else ()
        is_open = node.op in ("add", "sub", "neg") or not moving.issuperset(factors)
        return node in moving and (node.unit is unit or not is_open)

    def summed(piece: Node, factor: Node) -> Node:
        if piece.unit is unit:
            return weighted_sum(factor, part.unit, unit) * piece
        if piece.op == "exp" and (form := shifted(piece.args[0])):
            # exp(a + b z) = exp(a) exp(b z)
            at_zero = apply("exp", form.pop(ONE, ZERO))
            return weighted_sum(factor * at_zero, part.unit, unit) * apply("exp", assembled(form))
        return weighted_sum(factor * piece, part.unit, unit)

    def shifted(node: Node) -> LinearForm | None:
        """Its linear form, if the normals move all rows of a group alike."""
        try:
            form = linear_form(node, normals.__contains__)
        except NotLinear:
            return None
        return form if all(unit.is_within(form[normal].unit) for normal in form if normal is not ONE) else None

    pieces = linear_form(part.node, is_piece, descend=lambda node: node in moving and not is_piece(node))
    return add_all(itertools.starmap(summed, pieces.items()))
