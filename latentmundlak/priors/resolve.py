"""One prior for every parameter, from the defaults and what the user passed."""

from collections.abc import Mapping
from typing import Any

from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError
from latentmundlak.priors.addresses import PriorSetting, assign_by_address
from latentmundlak.priors.by_name import assign_by_name
from latentmundlak.priors.checks import check_prior
from latentmundlak.priors.data_scaled import follow_data
from latentmundlak.priors.defaults import Rescale, fill_defaults
from latentmundlak.priors.slots import Slot, slots_of

type Priors = Mapping[str, Any] | list[PriorSetting] | PriorSetting | None


def resolve_priors(
    design: Design, layers: list[Priors], auto_scale: bool | str, rescale: Rescale = follow_data
) -> dict[str, Slot]:
    """Each layer overrides the earlier ones."""
    slots = slots_of(design)
    for index, layer in enumerate(layers):
        if isinstance(layer, Mapping):
            assign_by_name(design, slots, layer, is_new=index == len(layers) - 1)
    is_bambis = design.is_plain and not design.outcome.coding.has_own_density
    follows_bambi = is_bambis and auto_scale != "data"
    fill_defaults(design, slots, bool(auto_scale), None if follows_bambi else rescale)
    is_addressed = False
    for layer in layers:
        if isinstance(layer, Mapping):
            if is_addressed:
                assign_by_name(design, slots, layer, is_new=False)
        elif isinstance(layer, PriorSetting | list | tuple):
            assign_by_address(slots, [layer] if isinstance(layer, PriorSetting) else list(layer))
            is_addressed = True
        elif layer is not None:
            raise ModelError(f"priors= takes a dict or a list of set_prior(), not {type(layer).__name__}.")
    for slot in slots.values():
        # Bambi's prior of thresholds applies with the predictors at zero. One from set_prior() is brms's.
        slot.centres_predictors = not (follows_bambi and slot.parameter == "threshold" and slot.centres_latent)
        check_prior(slot)
    return slots
