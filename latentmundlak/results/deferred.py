"""Values per group or row that are too many to store.

A fit holds those that were sampled, as they are. The others are drawn on request from their conditional,
given the parameters and everything that is held. So nothing in a fit depends on the sampler's coordinates.
"""

import json
import math
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from latentmundlak.collapse.density import Density, collapsed, eliminated, merged, standardised, without_choices
from latentmundlak.collapse.quadrature import integrable
from latentmundlak.collapse.sites import with_sites
from latentmundlak.errors import ModelError
from latentmundlak.expression.nodes import Choice, Given, StandardNormal, Unit, Unknown, leaves, walk
from latentmundlak.expression.numeric import Supply
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.observations import Output, observation_of, outputs_of
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.graph.scope import Knowledge
from latentmundlak.results.recovery import Recovery
from latentmundlak.sampling.draws import Integrals
from latentmundlak.sampling.plan import Plan

STATE_GROUP = "latent_state"
_CHUNK_VALUES = 2**23


def state_of(
    plan: Plan, recovery: Recovery, stored: Iterable[str], chains: int, omit_offsets: bool, dtype: type = np.float32
) -> xr.Dataset:
    """`stored` names the variables in the posterior."""
    stored, draws = set(stored), recovery.vector.shape[1] // chains
    given = conditioned_on(plan, stored, recovery.integrals.units)
    variables: dict[str, xr.Variable] = {}
    offsets = set() if omit_offsets else {f"{name}_offset" for name in given}
    for output in (output for name, output in plan.outputs.items() if name in (given | offsets) - stored):
        variables |= _held(output, recovery, chains, dtype)
    attrs = {"seed": str(recovery.seed), "chains": chains, "draws": draws, "given": json.dumps(sorted(given))}
    if recovery.integrals.units:
        attrs["lattice"], variables = recovery.integrals.lattice, variables | _guide(plan, recovery, given)
    return xr.Dataset(variables, {"chain": np.arange(chains), "draw": np.arange(draws)}, attrs)


def _guide(plan: Plan, recovery: Recovery, given: set[str]) -> dict[str, xr.Variable]:
    """The first draw. Lattices are laid out around it, whichever draws are selected later."""
    first, variables = recovery.first_draw(), {"guide": xr.Variable("guide entry", recovery.vector[:, 0])}
    for name in sorted(given):
        values = np.moveaxis(first.values([plan.outputs[name]])[0][..., 0], -1, 0)
        variables[f"guide {name}"] = xr.Variable([f"guide {name} axis {axis}" for axis in range(values.ndim)], values)
    return variables


def conditioned_on(plan: Plan, stored: set[str], integrated: Collection[Unit] = ()) -> set[str]:
    """The group effects and true values that are stored or were sampled, and all that those are made from.

    Those on the `integrated` units were not.
    """
    others = [o for o in plan.observations if not o.normal or leaves([o.density], Choice)]
    nodes = [node for observation in others for node in (observation.density, observation.correction)]
    density = plan.density if plan.collapse else collapsed(plan.observations)
    normals = [
        normal for normal in (*leaves(nodes, StandardNormal), *density.sampled()) if normal.unit not in integrated
    ]
    pending = [*(stored & plan.outputs.keys()), *(_owner(plan.builder, normal) for normal in normals)]
    sets = [_names_in(plan, [member.owner for member in block.members]) for block in plan.table.design.blocks]
    found: set[str] = set()
    while pending:
        if (name := pending.pop()) not in found and name in plan.outputs:
            found.add(name)
            pending += _owners(plan, name)
            pending += [other for names in sets if name in names for other in names]
    return {name for name in found if name in _owners(plan, name)}


def _owners(plan: Plan, name: str) -> set[str]:
    unknowns = (node for node in walk(plan.outputs[name].nodes.values()) if isinstance(node, Unknown))
    return {_owner(plan.builder, node) for node in unknowns}


def _owner(builder: Builder, unknown: Unknown) -> str:
    """The name of the variable whose own unknown it is."""
    if unknown in builder.offsets:
        return builder.offsets[unknown][0].name
    return builder.table.naming.of(re.sub(r"@\d+$", "", unknown.name))  # a series' gaps have a normal for each level


def _names_in(plan: Plan, owners: list[Any]) -> list[str]:
    table = plan.table
    return [table.effects[own].name if own in table.effects else table.naming.of(own.true_name) for own in owners]


def _held(output: Output, recovery: Recovery, chains: int, dtype: type) -> dict[str, xr.Variable]:
    """Each element's first draw, and how the uncertain elements' draws differ from it: that needs fewer digits."""
    assert output.unit is not None
    name, entries, draws = output.name, len(output.nodes), recovery.vector.shape[1]
    own = [n for n in leaves(output.nodes.values(), StandardNormal) if n.active is not None and n.unit is output.unit]
    is_everywhere = len(own) != 1 or len(leaves(output.nodes.values(), Choice)) > 0
    places = np.arange(output.unit.size) if is_everywhere else np.flatnonzero(np.asarray(own[0].active))
    first = recovery.first_draw().values([output])[0].reshape(entries, -1)
    differences: np.ndarray = np.empty((entries, len(places), draws), dtype)
    for chunk in np.array_split(np.arange(len(places)), 1 + differences.size // _CHUNK_VALUES):
        values = recovery.values([output], places[chunk])[0].reshape(entries, len(chunk), draws)
        differences[:, chunk] = values - first[:, places[chunk], None]
    dims = (f"entries of {name}", f"uncertain {name}", "chain", "draw")
    return {
        name: xr.Variable(dims, differences.reshape(entries, len(places), chains, -1)),
        f"first {name}": xr.Variable((dims[0], f"all {name}"), first),
        f"places of {name}": xr.Variable(dims[1], places),
    }


class Deferred:
    """Reads a fit's state, for the chains and draws in `coords`."""

    def __init__(
        self, table: ParameterTable, state: xr.Dataset, coords: dict[str, np.ndarray], vector: np.ndarray, given: Supply
    ) -> None:
        self.table, self.state, self.coords, self.vector, self.given = table, state, coords, vector, given
        if "given" not in state.attrs:
            raise ModelError("idata's latent_state is of an earlier version. lm.load() converts it; or fit again.")
        self.conditioned_on = frozenset(json.loads(state.attrs["given"]))

    def holds(self, name: str) -> bool:
        return name in self.state

    def held(self, output: Output, index: np.ndarray | None) -> np.ndarray:
        """The elements at `index`, then the output's further dims, then the draws."""
        first, places = (self.state[f"{part} {output.name}"].to_numpy() for part in ("first", "places of"))
        index = np.arange(first.shape[1]) if index is None else index
        found = np.minimum(np.searchsorted(places, index), len(places) - 1)
        differences = self._chosen[output.name].to_numpy()[:, found].reshape(len(first), len(index), -1)
        values = first[:, index, None] + differences * (places[found] == index)[:, None]
        return np.moveaxis(values, 1, 0).reshape(len(index), *(size + 1 for size in max(output.nodes)), -1)

    def drawn(self, names: list[str], index: np.ndarray | None) -> list[np.ndarray]:
        outputs, recovery = self._recovery
        return [np.moveaxis(values, -2, 0) for values in recovery.values([outputs[name] for name in names], index)]

    @cached_property
    def _draws(self) -> np.ndarray | slice:
        """The places of the chosen draws in the whole run."""
        chains, draws = int(self.state.attrs["chains"]), int(self.state.attrs["draws"])
        chosen = (self.coords["chain"][:, None] * draws + self.coords["draw"]).ravel()
        return slice(None) if np.array_equal(chosen, np.arange(chains * draws)) else chosen

    @cached_property
    def _chosen(self) -> xr.Dataset:
        return self.state if isinstance(self._draws, slice) else self.state.sel(self.coords)

    @cached_property
    def _recovery(self) -> tuple[dict[str, Output], Recovery]:
        builder = Builder(self.table, knowledge=Knowledge(held=self.conditioned_on))
        observations = [observation_of(builder, variable) for variable in self.table.design.variables.values()]
        outputs = {output.name: output for output in outputs_of(builder)}
        informative = [
            o for o in observations if any(isinstance(node, StandardNormal | Choice) for node in walk([o.density]))
        ]
        density = eliminated(informative, (), math.inf)
        attrs, integrals = self.state.attrs, Integrals()
        if density.sampled():
            density = self._standardised(merged(density, range(len(density.parts))))
            integrals = Integrals(tuple(integrable(density)), int(attrs["lattice"]))
        assert all(normal.unit in integrals.units for normal in density.sampled()), "A fit holds all other values."
        total = int(attrs["chains"]) * int(attrs["draws"])
        return outputs, Recovery(
            density, self.vector, {}, self.given, int(attrs["seed"]), total, self._draws, integrals
        )

    def _standardised(self, density: Density) -> Density:
        def given(node: Given, index: np.ndarray) -> np.ndarray:
            return node.picked(self.state[f"guide {node.name}"].to_numpy()[index, ..., None])

        guide = with_sites(without_choices(density), self.state["guide"].to_numpy()[:, None], given)
        return standardised(density, guide.sites)
