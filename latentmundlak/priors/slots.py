"""Every place in a design that takes a prior."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from latentmundlak.design.columns import Term
from latentmundlak.design.records import Block, Design, GroupTerm, Linear, Variable
from latentmundlak.spec.model import ResolvedPrior


@dataclass(eq=False)
class Slot:
    """`kind` is intercept, slope, group, hsgp, scalar (a family's parameter) or correlation."""

    name: str
    kind: str
    variable: Variable | None = None
    parameter: str = ""
    linear: Linear | None = None
    term: Term | None = None
    effect: GroupTerm | None = None
    block: Block | None = None
    prior: Any = None
    is_default: bool = True
    typical: Any = None  # the default prior, which tells the sampler the parameter's units
    centres_predictors: bool = True  # the prior of thresholds applies at the predictors' means, as an intercept's does
    centres_latent: bool = True  # an intercept's prior applies at the means of me() and mi() terms too

    @property
    def is_generated(self) -> bool:
        """Its prior is part of a sub-model's construction, and is meant to shrink."""
        return self.kind == "slope" and self.term is not None and self.term.prior_sd is not None

    @property
    def key(self) -> str:
        """The name without its prefix."""
        return self.name.removeprefix(
            self.linear.prefix if self.linear else self.variable.prefix if self.variable else ""
        )


def slots_of(design: Design) -> dict[str, Slot]:
    slots = []
    for variable in design.variables.values():
        for parameter, linear in variable.linear_predictors():
            for term in (term for term in linear.terms if term.kind != "offset"):
                kind = "slope" if term.is_slope else term.kind
                slots.append(Slot(linear.prefix + term.name, kind, variable, parameter, linear, term))
            for effect in linear.effects:
                slots.append(
                    Slot(linear.prefix + effect.name, "group", variable, parameter, linear, effect.term, effect)
                )
        slots += [Slot(variable.prefix + name, "scalar", variable, name) for name in variable.scalar_parameters]
    slots += [Slot(block.name, "correlation", block=block) for block in design.blocks]
    return {slot.name: slot for slot in slots}


def resolved_priors(slots: dict[str, Slot]) -> dict[str, ResolvedPrior]:
    keys = [field.name for field in fields(ResolvedPrior)]
    return {name: ResolvedPrior(*(getattr(slot, key) for key in keys)) for name, slot in slots.items()}


def slots_from(design: Design, priors: Mapping[str, ResolvedPrior]) -> dict[str, Slot]:
    return {name: replace(slot, **vars(priors[name])) for name, slot in slots_of(design).items()}
