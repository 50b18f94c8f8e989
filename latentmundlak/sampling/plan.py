"""Everything that a fit samples or recovers, built once per model and path."""

from functools import cached_property
from typing import Any

import pymc as pm

from latentmundlak.collapse.density import Density, collapsed, general
from latentmundlak.expression.nodes import Given, leaves
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.observations import observation_of, outputs_of
from latentmundlak.graph.parameters import ParameterTable
from latentmundlak.graph.scope import Knowledge
from latentmundlak.sampling.general import pymc_model


class Plan:
    def __init__(self, table: ParameterTable, collapse: bool) -> None:
        self.table, self.collapse = table, collapse
        knowledge = Knowledge(is_centred=lambda effects: not collapse and not table.naming.is_noncentered(effects.slot))
        self.builder = Builder(table, knowledge=knowledge)
        self.observations = [observation_of(self.builder, variable) for variable in table.design.variables.values()]
        self.outputs = {output.name: output for output in outputs_of(self.builder)}

    @cached_property
    def density(self) -> Density:
        return (collapsed if self.collapse else general)(self.observations)

    @cached_property
    def hsgp_terms(self) -> dict[str, Any]:
        return pymc_model.hsgp_terms_of(self.table)

    @property
    def needs_pymc(self) -> bool:
        """Whether some unknowns are neither parameters nor standard normals."""
        return bool(leaves([observation.density for observation in self.observations], Given))

    def pymc(self, potentials: Any = None, final: Density | None = None) -> tuple[pm.Model, pymc_model.ModelTranslator]:
        """The general model with all its variables or, given a `final` density, just what sampling that needs."""
        with pm.Model() as model:
            translate = pymc_model.ModelTranslator(self.builder, self.hsgp_terms, groups_offsets=final is None)
            if final is None:
                pymc_model.add_general(translate, self.observations, list(self.outputs.values()))
            else:
                pm.Potential("likelihood", translate(final.total()))
            for index, (names, constraint) in enumerate(potentials or ()):
                variables = [model[name] for name in (names if isinstance(names, list | tuple) else [names])]
                pm.Potential(f"pot_{index}", constraint(*variables))
        return model, translate
