"""The text of `print(model)`: every sub-model and prior that the formula implied."""

import textwrap

from latentmundlak import adapter
from latentmundlak.design.records import Design, Linear, Variable
from latentmundlak.priors.slots import Slot

_HEADINGS = {
    "intercept": "Common-level effects",
    "slope": "Common-level effects",
    "group": "Group-level effects",
    "hsgp": "HSGP contributions",
    "scalar": "Auxiliary parameters",
}


def further_sections(design: Design, slots: dict[str, Slot]) -> str:
    """What follows Bambi's text on the outcome's own parameters."""
    lines = []
    outcome = design.outcome
    for name in (name for name, _ in outcome.linear_predictors() if name not in outcome.family_parameters):
        lines += [
            f"target = {name} (non-linear parameter)",
            *_priors([s for s in slots.values() if s.variable is outcome and s.parameter == name]),
        ]
    for variable in list(design.variables.values())[1:]:
        lines += ["", *_header(variable), *_priors([slot for slot in slots.values() if slot.variable is variable])]
    if blocks := [slot for slot in slots.values() if slot.block]:
        lines += ["", "Correlations", *(f"    {slot.name} ~ {slot.prior}" for slot in blocks)]
    return textwrap.indent("\n".join(lines), "    ")


def submodel_text(variable: Variable) -> str:
    """The formula of a variable's mean, with the terms that a default sub-model came to have."""
    formula = variable.predictors[variable.parent]
    if not isinstance(formula, Linear):
        return f"{variable.name} ~ {formula.expression}"
    terms = [term.name for term in formula.terms if term.kind != "intercept"] + [f"({e.name})" for e in formula.effects]
    return f"{variable.name} ~ {' + '.join(['1' if formula.intercept else '0', *terms])}"


def _header(variable: Variable) -> list[str]:
    spec, coding = variable.spec, variable.coding
    link = coding.family.link[variable.parent].name
    role = (
        "Response" if not spec.is_latent else "Sub-model" if spec.response.main is not None else "Sub-model (default)"
    )
    success = f", probability of {coding.success}" if coding.shape == "binary" else ""
    lines = [f"{role}: {submodel_text(variable)}", f"    Family: {coding.family.name} (link: {link}{success})"]
    scale = f"in the units of {variable.name}" if link == "identity" else f"on the {link} scale"
    lines += [f"    Latent mean: {variable.mean_name(group)}, {scale}" for group in spec.mean_groups]
    if spec.has_true_value:
        error = spec.additions.measurement_se
        source = "imputed in its gaps" if error is None else f"measured with sd {error}"
        lines.append(f"    True value: {variable.true_name}, one per {':'.join(spec.unit or ['row'])}, {source}")
    return lines


def _prior(slot: Slot) -> object:
    if slot.kind == "hsgp" and slot.term:
        return adapter.hsgp_term(slot.term.source, slot.prior, "").prior
    return slot.prior


def _priors(slots: list[Slot]) -> list[str]:
    lines = []
    for heading in dict.fromkeys(_HEADINGS.values()):
        if own := [slot for slot in slots if _HEADINGS[slot.kind] == heading]:
            lines += [f"    {heading}", *(f"        {slot.name} ~ {_prior(slot)}" for slot in own)]
    return lines
