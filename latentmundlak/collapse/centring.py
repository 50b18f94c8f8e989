"""Partial centring of the normals that could be neither eliminated nor standardised, such as crossed effects.

docs/mathematics.md derives it.
"""

from latentmundlak.collapse.density import Density, site_squares
from latentmundlak.collapse.elimination import Square
from latentmundlak.expression.algebra import NotLinear, group_sum, linear_form, substitute
from latentmundlak.expression.nodes import (
    ONE,
    ZERO,
    Given,
    Node,
    StandardNormal,
    Sum,
    add_all,
    data,
    leaves,
    log,
    sqrt,
    square,
)
from latentmundlak.expression.pooling import pooled_total
from latentmundlak.expression.weighting import weighted_sum


def partly_centred(density: Density, total: Node | None = None) -> tuple[Node, dict[StandardNormal, Node]]:
    """The total log density with each such normal in units of its rough posterior sd, and each in those new terms.

    `total` stands for the density's own, if other normals have been integrated out of it.
    """
    normals = [normal for normal in density.sampled() if normal not in density.standardised]
    likelihood = total or density.total()
    if not normals:
        return likelihood, {}
    squares = [*density.squares, *site_squares(density, density.sites)]
    values, corrections = {}, ZERO
    for normal in normals:
        if (precision := _precision(normal, squares)) is ONE:
            continue
        unit, root = normal.home, sqrt(precision)
        total = group_sum(precision, unit, None)
        common = None if density.sites else _common_precision(normal, squares)
        stretch = ONE if common is None else sqrt(total / common)
        values[normal] = normal / root + (stretch - 1) * group_sum(root * normal, unit, None) / total
        change = 0.5 * (square(normal) - square(values[normal])) - log(root)
        corrections += group_sum(change, unit, None) + log(stretch)
    return substitute([likelihood], values)[0] + corrections, values


def _precision(normal: StandardNormal, squares: list[Square]) -> Node:
    """Given all other normals, and ignoring what crossed groups take away. It is one if it would depend on them."""
    total = ONE
    for part in (part for part in squares if part.unit.is_within(normal.home)):
        try:
            form = linear_form(
                part.residual, lambda node: node is normal, descend=lambda node: not isinstance(node, Sum)
            )
        except NotLinear:
            return ONE
        total += weighted_sum(part.weight * square(form.get(normal, ZERO)), part.unit, normal.home)
    return ONE if leaves([total], StandardNormal) or normal.active is not None else total


def _common_precision(normal: StandardNormal, squares: list[Square]) -> Node | None:
    """Of a shift in all the normal's elements, which the eliminated groups can mostly take up."""
    shift = Given("shift", None)
    residuals = substitute([part.residual for part in squares], {normal: shift})
    try:
        loadings = [linear_form(residual, lambda node: node is shift).get(shift, ZERO) for residual in residuals]
    except NotLinear:
        return None
    pairs = [(part, loading) for part, loading in zip(squares, loadings, strict=True) if loading is not ZERO]
    total = data(normal.home.size) + add_all(pooled_total(part.weight * square(a), part.unit) for part, a in pairs)
    return None if leaves([total], StandardNormal) else total
