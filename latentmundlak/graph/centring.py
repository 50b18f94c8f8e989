"""Partial centring of the normals that could be neither eliminated nor standardised, such as crossed effects."""

from latentmundlak.graph.algebra import NotLinear, group_sum, linear_form, substitute
from latentmundlak.graph.density import Density, site_squares
from latentmundlak.graph.elimination import Square
from latentmundlak.graph.expression import ONE, ZERO, Node, add_all, leaves, log, sqrt, square


def partly_centred(density: Density) -> tuple[Node, dict[Node, Node]]:
    """The total log density with each such normal in units of its rough posterior sd, and those sds."""
    squares = [*density.squares, *site_squares(density, density.sites)]
    precisions = {z: _precision(z, squares) for z in density.sampled() if z not in density.standardised}
    sds = {normal: 1 / sqrt(precision) for normal, precision in precisions.items() if precision is not ONE}
    corrections = add_all(
        group_sum(0.5 * (square(normal) * (1 - square(sd))) + log(sd), normal.home, None) for normal, sd in sds.items()
    )
    return substitute([density.total()], {normal: sd * normal for normal, sd in sds.items()})[0] + corrections, sds


def _precision(normal: Node, squares: list[Square]) -> Node:
    """Given all other normals, and ignoring what crossed groups take away. It is one if it would depend on them."""
    total = ONE
    for part in (part for part in squares if part.unit.is_within(normal.home)):
        try:
            form = linear_form(part.residual, lambda node: node is normal, descend=lambda node: node.op != "sum")
        except NotLinear:
            return ONE
        total = total + group_sum(part.weight * square(form.get(normal, ZERO)), part.unit, normal.home)
    return ONE if leaves([total], "effect") or normal.payload.active is not None else total
