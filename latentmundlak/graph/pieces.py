"""The parts that a Gaussian likelihood is given in, so that its normals can be eliminated."""

from dataclasses import dataclass

from latentmundlak.expression.nodes import Node, Unit


@dataclass(frozen=True)
class Piece:
    """The conditional distribution of the elements in `mask`."""

    mask: Node
    mean: Node
    variance: Node
    value: Node | None = None  # if not the observation's
    unit: Unit | None = None  # likewise
