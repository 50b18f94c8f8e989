"""Small matrices of expressions. Zeros and ones cost nothing, so a matrix's structure is kept."""

from collections.abc import Sequence

from latentmundlak.expression.nodes import ONE, ZERO, Node, add_all

type Vector = list[Node]
type Matrix = list[Vector]


def diagonal(entries: Sequence[Node]) -> Matrix:
    return [[entry if i == j else ZERO for j in range(len(entries))] for i, entry in enumerate(entries)]


def inner(first: Sequence[Node], second: Sequence[Node]) -> Node:
    return add_all(a * b for a, b in zip(first, second, strict=False))


def applied(matrix: Matrix, vector: Sequence[Node]) -> Vector:
    return [inner(row, vector) for row in matrix]


def transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def product(first: Matrix, second: Matrix) -> Matrix:
    return [applied(transposed(second), row) for row in first]


def sandwich(outer: Matrix, covariance: Matrix, added: Matrix | None = None) -> Matrix:
    """outer @ covariance @ outer.T + added."""
    half, size = product(outer, covariance), range(len(outer))
    lower = [[inner(half[i], outer[j]) + (added[i][j] if added else ZERO) for j in range(i + 1)] for i in size]
    return [[lower[max(i, j)][min(i, j)] for j in size] for i in size]


def part_of(matrix: Matrix, places: Sequence[int]) -> Matrix:
    return [[matrix[i][j] for j in places] for i in places]


def factored(covariance: Matrix) -> tuple[Matrix, Vector]:
    """Each variable's regression on the innovations of those before it, and its own innovation's variance."""
    weights, variances = diagonal([ONE] * len(covariance)), list[Node]()
    for i, row in enumerate(covariance):
        shared: Vector = []
        for j in range(i):
            shared.append(row[j] - inner(shared, weights[j]))
            weights[i][j] = shared[j] / variances[j]
        variances.append(row[i] - inner(shared, weights[i]))
    return weights, variances


def conditionals(values: Sequence[Node], means: Sequence[Node], covariance: Matrix) -> list[tuple[Node, Node]]:
    """Each variable's mean and variance, given the values of those before it."""
    found, innovations = [], list[Node]()
    for value, mean, weights, variance in zip(values, means, *factored(covariance), strict=True):
        found.append((mean + inner(innovations, weights), variance))
        innovations.append(value - found[-1][0])
    return found
