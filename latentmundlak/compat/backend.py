"""`model.backend`: the general PyMC model."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import bambi
import pymc as pm

from latentmundlak.errors import ModelError
from latentmundlak.sampling.general.pymc_model import ModelTranslator
from latentmundlak.sampling.plan import Plan
from latentmundlak.support.arguments import require


def check_potentials(potentials: Any) -> None:
    def is_pair(entry: Any) -> bool:
        return isinstance(entry, list | tuple) and len(entry) == 2 and callable(entry[1])

    is_valid = potentials is None or (isinstance(potentials, list | tuple) and all(map(is_pair, potentials)))
    require(is_valid, "potentials", "a list of pairs, each a name or names and a function of them", potentials)


def potential_names(potentials: Any) -> set[str]:
    return {name for names, _ in potentials or () for name in (names if isinstance(names, list | tuple) else [names])}


def _contents(model: pm.Model) -> tuple[Any, ...]:
    return model, *model.named_vars, *map(id, model.rvs_to_initial_values.values())


class Backend(bambi.PyMCModel):
    """Builds the model when it is first asked for, since most fits do not need it."""

    def __init__(self, spec: Any, plans: Callable[[bool], Plan], potentials: Any) -> None:
        super().__init__()
        self.spec, self.plans, self.potentials = spec, plans, potentials
        self._as_built: tuple[Any, ...] = ()
        del self.model

    @cached_property
    def general(self) -> tuple[pm.Model, ModelTranslator]:
        try:
            model, translate = self.plans(False).pymc(self.potentials)
        except KeyError as error:
            if error.args[0] not in potential_names(self.potentials):
                raise
            raise ModelError(f"A potential names {error.args[0]!r}, which is no variable of the model.") from None
        self._as_built = _contents(model)
        return model, translate

    @cached_property
    def model(self) -> pm.Model:
        return self.general[0]

    @property
    def is_edited(self) -> bool:
        """Whether the user has added to the model, or replaced it."""
        return "model" in vars(self) and _contents(self.model) != self._as_built
