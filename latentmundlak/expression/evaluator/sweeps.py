"""Takes the groups a few at a time, each with its rows, so that their values stay in the processor's caches."""

from collections import defaultdict
from functools import cache

import numpy as np

from latentmundlak.expression.evaluator.emit import LANES
from latentmundlak.expression.evaluator.instructions import BLOCK
from latentmundlak.expression.evaluator.routes import Collect, Put, Route, Setting, Take, Transfer, in_lanes
from latentmundlak.expression.nodes import Data, Elementwise, Node, Unit, walk

_GROUPS = BLOCK // LANES  # to a chunk


class Chunks(Unit):
    """A unit's elements in the order of their chunks. The workspace holds one chunk, so `size` is the largest's."""

    def __init__(self, unit: Unit, owners: np.ndarray, count: int, sweep: int) -> None:
        chunks = owners // _GROUPS
        sizes = np.bincount(chunks, minlength=count)
        super().__init__(unit.name, int(sizes.max()))
        self.sweep, self.bounds = sweep, np.r_[0, np.cumsum(sizes)]
        # The groups take turns: neighbours that are added to one place would wait for each other.
        by_group, ranks = np.argsort(owners, kind="stable"), np.empty(unit.size, dtype=np.intp)
        members = np.bincount(owners)
        ranks[by_group] = np.arange(unit.size) - np.repeat(np.cumsum(members) - members, members)
        self.order = np.argsort(chunks * unit.size + ranks, kind="stable")
        self.places = np.empty(unit.size, dtype=np.intp)  # of each element, within its chunk
        self.places[self.order] = np.arange(unit.size) - np.repeat(self.bounds[:-1], sizes)


def in_sweeps(output: Node, top: Unit) -> Node:
    """The same output, with `top` and the units inside it in chunks. It is left alone if they cannot be told apart.

    A total that the groups need in turn ends a sweep. The next one computes again what it needs of the last.
    """
    order = list(walk([output]))
    owners = _owners(order, top)
    if any(isinstance(node, Setting) and node.unit in owners for node in order) or output.unit in owners:
        return output

    @cache
    def chunks(unit: Unit, sweep: int) -> Chunks:
        return Chunks(unit, owners[unit], -(-top.size // _GROUPS), sweep)

    @cache
    def rerouted(route: Route, far: Unit | None, sweep: int) -> Route:
        assert route.unit is not None
        near = chunks(route.unit, sweep)
        if route.columns is not None:
            return Route(near, route.places, in_lanes(np.take(route.columns, near.order, axis=1)))
        if route.places is None:
            return Route(near)
        places = route.places[near.order]
        return Route(near, chunks(far, sweep).places[places] if far in owners else places)

    sweeps: dict[Node, int] = {}
    outside: dict[Node, Node] = {}
    inside: dict[int, dict[Node, Node]] = defaultdict(dict)

    def swept(put: Put, target: Unit | None) -> Put:
        sweep, done = sweeps[put], inside[sweeps[put]]

        def moved(own: Put, far: Unit | None) -> Put:
            return Put(tuple(outside.get(arg) or done[arg] for arg in own.args), rerouted(own.route, far, sweep))

        for node in walk(put.args, lambda node: node not in outside and node not in done):
            if node in outside or node in done or isinstance(node, Put):
                continue
            unit = chunks(node.home, sweep)
            if isinstance(node, Collect):
                done[node] = Collect(tuple(moved(own, node.unit) for own in node.puts), unit)
            elif isinstance(node, Data):
                done[node] = Data(node.values[unit.order], unit)
            else:
                args = tuple(outside.get(arg) or done[arg] for arg in node.args)
                done[node] = (
                    Take(args, rerouted(node.route, node.args[0].unit, sweep))
                    if isinstance(node, Take)
                    else Elementwise(node.op, args, unit)
                )
        return moved(put, target)

    for node in order:
        is_inside = node.unit in owners
        sweeps[node] = max((sweeps[arg] + (arg.unit in owners and not is_inside) for arg in node.args), default=0)
        if is_inside:
            continue
        if isinstance(node, Collect):
            puts = (swept(put, node.unit) if put.unit in owners else outside[put] for put in node.puts)
            outside[node] = Collect(tuple(put for put in puts if isinstance(put, Put)), node.unit)
        elif isinstance(node, Transfer):
            outside[node] = type(node)(tuple(outside[arg] for arg in node.args), node.route)
        else:
            outside[node] = (
                Elementwise(node.op, tuple(map(outside.__getitem__, node.args)), node.unit) if node.args else node
            )
    return outside[output]


def _owners(order: list[Node], top: Unit) -> dict[Unit | None, np.ndarray]:
    """For each unit with a route into `top`, the group of each element. Empty if an element would lie in two."""
    routes: dict[Unit | None, dict[Route, None]] = defaultdict(dict)
    for node in order:
        if isinstance(node, Take):
            routes[node.args[0].unit][node.route] = None
        elif isinstance(node, Collect):
            routes[node.unit] |= dict.fromkeys(put.route for put in node.puts)
    owners: dict[Unit | None, np.ndarray] = {top: np.arange(top.size)}
    pending: list[Unit] = [top]
    for far in pending:
        for route in routes[far]:
            if route.unit is None or route.columns is not None:
                return {}
            found = owners[far][route.places]
            if route.unit not in owners:
                pending.append(route.unit)
            if not np.array_equal(owners.setdefault(route.unit, found), found):
                return {}
    return owners
