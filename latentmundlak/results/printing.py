"""The text of `print(model)`: every sub-model and prior that the formula implied."""

import textwrap

from latentmundlak.compat import adapter
from latentmundlak.design.dynamics.series import described
from latentmundlak.design.measured.recording import INTERVAL, LEFT, RIGHT
from latentmundlak.design.records import Design, Linear, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.errors import listing
from latentmundlak.formula.calls import GroupKey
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
    if own := [slots[outcome.prefix + name] for name in outcome.scalar_parameters if name in outcome.series_priors]:
        lines += ["target = the series", *_priors(own)]
    modelled = [f"Modelled: the probability that {outcome.name} is {listing([outcome.coding.success])}"]
    weights = ", ".join(f"{level} by {column}" for level, column in design.sample.stages if column)
    lines += ["", f"Sampling weights: {weights}"] if weights else []
    if notes := modelled * (outcome.coding.shape == "binary") + _notes(outcome, design.sample):
        lines += ["", *notes]
    for variable in list(design.variables.values())[1:]:
        lines += ["", *_header(variable), *(f"    {line}" for line in _notes(variable, design.sample))]
        lines += _priors([slot for slot in slots.values() if slot.variable is variable])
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
    lines += [
        f"    Latent mean: {variable.mean_name(group)}, {_kind(variable, group, scale)}" for group in spec.mean_groups
    ]
    if spec.has_true_value:
        error = spec.additions.measurement_se
        source = "imputed in its gaps" if error is None else f"measured with sd {error}"
        lines.append(f"    True value: {variable.true_name}, one per {':'.join(spec.unit or ['row'])}, {source}")
    return lines


def _kind(variable: Variable, group: GroupKey, scale: str) -> str:
    if (size := dict(variable.spec.sizes).get(group)) is not None:
        return f"of the group's {size} members, in the units of {variable.name}"
    formula = variable.predictors[variable.parent]
    has_row_terms = isinstance(formula, Linear) and (bool(formula.slopes) or len(formula.effects) > 1)
    return scale + ", at the grand mean of any row-level predictors" * (
        group not in variable.true_means and has_row_terms
    )


def _notes(variable: Variable, sample: Sample) -> list[str]:
    series = [f"{variable.name} is {described(variable)}"] if variable.series else []
    return [*_level(variable, sample), *series, *_added_means(variable), *_recording(variable, sample)]


def _level(variable: Variable, sample: Sample) -> list[str]:
    if variable.spec.counted_by is None:
        return []
    count = variable.measurements(sample).observed.sum()
    return [f"Level: one observation of {variable.name} per {':'.join(variable.spec.counted_by)}, {count:,} in all"]


def _added_means(variable: Variable) -> list[str]:
    lines = []
    for parameter, origins in variable.added_means.items():
        terms = dict(variable.linear_predictors())[parameter].terms[-len(origins) :] if origins else []
        lines.append(f"between(gr=) adds: {' + '.join(term.name for term in terms) or 'nothing'}")
    return lines


def _recording(variable: Variable, sample: Sample) -> list[str]:
    recording, measured = variable.coding.recording, variable.measurements(sample)
    statuses, lines = measured.column("status")[measured.observed], []
    if recording.is_censored:
        sides = {LEFT: "on the left", RIGHT: "on the right", INTERVAL: "in an interval"}
        counts = [f"{count:,} {side}" for code, side in sides.items() if (count := (statuses == code).sum())]
        lines.append(f"Censored: {', '.join(counts).replace(' ', ' rows ', 1) or 'no row'}")
    if recording.is_truncated:
        lines.append(f"Truncated: predictions {'respect' if recording.predicts_inside else 'ignore'} the bounds")
    if recording.is_weighted:
        lines.append(f"Weighted: the fit counts {measured.weights[measured.observed].sum():,.0f} rows")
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
