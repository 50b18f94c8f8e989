"""Supplies a fit's group effects, latent values and Gaussian processes to expressions on any sample."""

import zlib
from collections.abc import Iterable

import numpy as np
import pymc as pm
from bambi import Prior

from latentmundlak.compat import adapter
from latentmundlak.design.sample import Sample
from latentmundlak.expression.blocks import evaluate_in_blocks
from latentmundlak.expression.nodes import Given, Node, leaves
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.parameters import GroupEffects
from latentmundlak.graph.scope import Knowledge
from latentmundlak.graph.series.dynamics import Past
from latentmundlak.results.fit import Fit


class FittedValues:
    """Fetches what the roots need once, so that blocks of rows or draws can index into it."""

    def __init__(self, fit: Fit, sample: Sample, seed: int) -> None:
        self.fit, self.sample, self.seed = fit, sample, seed
        self._found: dict[str, tuple[np.ndarray, np.ndarray | None]] = {}

    def prepare(self, roots: Iterable[Node]) -> None:
        roots = list(roots)
        for past in (past for past in leaves(roots, Past) if past.name not in self._found):
            self._found[past.name] = self._past(past)
        wanted = {node.name: node.group for node in leaves(roots, Given)}
        wanted = {name: group for name, group in wanted.items() if name not in self._found}
        for group in dict.fromkeys(wanted.values()):
            fitted = None if group is None else self.sample.grouping(group).fitted
            names = [name for name in wanted if wanted[name] == group]
            if deferred := list(filter(self.fit.is_deferred, names)):
                index = None if fitted is None else np.maximum(fitted, 0)
                places = None if fitted is None else np.where(fitted < 0, -1, np.arange(len(fitted)))
                self._found |= {
                    n: (v, places) for n, v in zip(deferred, self.fit.recovered(deferred, index), strict=True)
                }
            self._found |= {name: self._stored(name, fitted) for name in names if name not in deferred}

    def __call__(self, node: Given, index: np.ndarray, draws: slice = slice(None)) -> np.ndarray:
        values, places = self._found[node.name]
        values = node.picked(values)[:, draws]
        if places is None:
            return values[index]
        return np.where(places[index, None] < 0, 0, values[places[index]])

    def process(self, name: str) -> np.ndarray:
        """A Gaussian process's contribution: rows, then any levels of the response, then draws."""
        term = self.fit.plans(False).hsgp_terms[name]
        if term.hsgp is None:
            self.fit.plans(False).pymc()  # Bambi sets up the basis while it builds the process
        slot = next(slot for key, slot in self.fit.table.slots.items() if self.fit.table.naming.of(key) == name)
        assert slot.term is not None
        basis = adapter.hsgp_basis(term, slot.term.observed(self.sample.all_rows))
        order = {f"{name}_weights_dim": 0, f"{name}_by": 1}
        dims = sorted(self.fit.posterior[f"{name}_weights"].dims[2:], key=lambda dim: order.get(dim, 2))
        weights = self.fit.stored(f"{name}_weights", tuple(dims))
        return np.tensordot(
            basis, weights.reshape(basis.shape[1], *weights.shape[1 + (term.by_levels is not None) :]), 1
        )

    def _past(self, past: Past) -> tuple[np.ndarray, np.ndarray]:
        knowledge = Knowledge(lambda group: True, has_group_effects=past.has_group_effects)
        builder, fitted = (
            Builder(self.fit.table, knowledge=knowledge),
            FittedValues(self.fit, self.fit.design.sample, 0),
        )
        state, rows = builder.dynamics(past.series).fitted_state(past.place), np.unique(past.rows[past.rows >= 0])
        fitted.prepare([state])
        (values,) = evaluate_in_blocks([state], builder.units.rows, self.fit.vector, fitted, rows)
        return values, np.where(past.rows < 0, -1, np.searchsorted(rows, past.rows))

    def _stored(self, name: str, fitted: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
        """The values, and each level's place in them unless it is its own."""
        if name in self.fit.plans(True).hsgp_terms:
            return self.process(name), None
        record = next((r for r in self.fit.table.effects.values() if r.name == name and not r.is_normal), None)
        if record is None or fitted is None or (fitted >= 0).all():
            return self.fit.values(name), fitted
        values = self.fit.values(name, np.maximum(fitted, 0))
        values[fitted < 0] = self._from_population(record, values[fitted < 0].shape)
        return values, None

    def _from_population(self, record: GroupEffects, shape: tuple[int, ...]) -> np.ndarray:
        """Group effects for new groups, under a prior that is not normal."""
        prior: Prior = record.slot.prior
        arguments = {
            key: np.asarray(value)[..., None] for key, value in prior.args.items() if key not in record.hyperparameters
        }
        arguments |= {key: self.fit.vector[parameter.positions] for key, parameter in record.hyperparameters.items()}
        distribution = adapter.distribution_of(prior).dist(**arguments, size=shape)
        seed = np.random.default_rng([self.seed, zlib.crc32(record.name.encode())])
        return np.asarray(pm.draw(distribution, random_seed=seed, mode=adapter.THROUGH_NUMPY))
