"""Refuses variables and sub-models that the library cannot honour."""

import numpy as np

from latentmundlak.design.collinearity import check_collinearity, check_varies
from latentmundlak.design.identification import check_latent_mean, check_levels_differ, check_unit_of_exposure
from latentmundlak.design.measured.outcome_labels import check_outcome_labels
from latentmundlak.design.measured.recording_checks import check_recording
from latentmundlak.design.measured.responses import SUPPORT
from latentmundlak.design.reading.names import error_at
from latentmundlak.design.records import Design, Linear, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.submodels import dependants, specials_about, uses
from latentmundlak.errors import ModelError, listing, warn
from latentmundlak.formula.calls import column_names, has_latent, parts, specials
from latentmundlak.formula.evaluation import Operation

_ALLOWED = {
    "positive": ("positive", lambda y: y > 0),
    "unit": ("between 0 and 1", lambda y: (y > 0) & (y < 1)),
    "count": ("a whole number, 0 or more", lambda y: (y >= 0) & (y % 1 == 0)),
    "hurdle": ("0 or more", lambda y: y >= 0),
}


def check_variable(variable: Variable, variables: dict[str, Variable], sample: Sample, is_plain: bool) -> None:
    """What can be checked from the family and the measurements, before any predictor is evaluated."""
    spec, coding, measured = variable.spec, variable.coding, variable.measurements(sample)
    lazy, additions, family = spec.response.expression, spec.additions, coding.family.name
    values = measured.primary[measured.observed]
    check_outcome_labels(variable, sample, is_plain)
    check_recording(variable, sample, is_plain)
    if np.ptp(values) == 0 and not (measured.is_censored.any() or (is_plain and coding.recording.is_wrapped)):
        message = f"{spec.name} is constant: it has the same value in every row"
        if not is_plain or coding.builtin in ("gaussian", "t"):
            raise error_at(lazy, f"{message}, so it cannot be modelled.")
        if measured.response.ndim == 1:  # Bambi accepts it, and a count of zeros still bounds a rate
            warn(f"{message}, so it says little about any predictor.")
    is_continuous = coding.builtin in SUPPORT
    if additions.measurement_se is not None and not is_continuous:
        raise error_at(lazy, f"A measurement error needs a continuous family, but {spec.name} is {family}.")
    if spec.has_true_value and not (is_continuous or (coding.is_discrete_choice and additions.index is None)):
        raise error_at(lazy, f"mi({spec.name}) needs a continuous, binary or categorical variable, not {family}.")
    if additions.residual_se is not None and coding.builtin not in ("gaussian", "t"):
        raise error_at(lazy, f"se() needs the gaussian or t family, but {spec.name} is {family}.")
    for special in specials_about(variable, variables):
        if special.uses_latent_mean and not (spec.own_lag and special is spec.own_lag.x):
            check_latent_mean(variable, special, sample)
    if not is_plain or coding.recording.has_limits:
        check_support(variable, sample)


def check_support(variable: Variable, sample: Sample) -> None:
    name, measured = variable.coding.builtin or "", variable.measurements(sample)
    kind = "count" if variable.coding.is_count else "hurdle" if name.startswith("hurdle") else SUPPORT.get(name)
    if kind in _ALLOWED:
        description, is_allowed = _ALLOWED[kind]
        is_odd = measured.is_exact & ~(
            is_allowed(measured.primary) | ((name == "exponential") & (measured.primary == 0))
        )
        if is_odd.any():
            rows = measured.labels(is_odd)
            raise ModelError(f"A {name} {variable.name} must be {description}; it is not in rows {rows}.")


def check_design(design: Design) -> None:
    sample = design.sample
    check_levels_differ(design)
    for variable in design.variables.values():
        _check_arithmetic(variable, sample)
        for other in dependants(variable, design.variables)[1:]:
            if found := uses(variable, other):
                raise error_at(found[0], f"{variable.name} and {other.name} predict each other, which is a cycle.")
    for variable, parameter, linear in design.linear_predictors():
        for effect in linear.effects:
            if sample.grouping(effect.group).size == 1:
                raise ModelError(f"{effect.name} needs several groups, but {':'.join(effect.group)} has only one.")
        for term in linear.slopes:
            check_varies(term, linear)
        check_collinearity(variable, linear)
        if variable.spec.level is not None:
            _check_group_level(variable, linear, design)
        if parameter == variable.parent and variable.spec.mean_groups and not variable.spec.own_lag:
            _check_has_intercepts(variable, linear, sample)
    for variable in design.variables.values():
        if (variable.spec.mean_groups or variable.spec.own_lag) and not isinstance(
            variable.predictors[variable.parent], Linear
        ):
            raise ModelError(f"{variable.name} has a latent mean, so its formula must be linear.")
        if variable.spec.mean_groups:
            check_unit_of_exposure(variable, design)


def check_correlated_weights(design: Design) -> None:
    """Each residual is modelled given those before it, so only a common weight applies to their joint density."""
    for block in design.blocks:
        variables = [member.owner for member in block.members if isinstance(member.owner, Variable)]
        if any(variable.coding.recording.is_weighted for variable in variables):
            measured = [variable.measurements(design.sample) for variable in variables]
            weights = np.ma.array([own.weights for own in measured], mask=[~own.observed for own in measured])
            if np.ma.ptp(weights, axis=0).any():
                names = listing(variable.name for variable in variables)
                raise ModelError(f"The residuals of {names} are correlated, so they need the same weights().")


def _check_arithmetic(variable: Variable, sample: Sample) -> None:
    response, rows = variable.spec.response, variable.measurements(sample).rows
    for part in (part for lazy in response.all_expressions() for part in parts(lazy) if isinstance(part, Operation)):
        is_data = not has_latent(part) and response.parameters.keys().isdisjoint(column_names(part))
        if is_data and not part.is_evaluated:  # in a non-linear formula
            rows.evaluate(part)
        if part.misreading:
            raise error_at(part, part.misreading)


def _check_group_level(variable: Variable, linear: Linear, design: Design) -> None:
    sample, level = design.sample, variable.spec.level
    assert level is not None
    grouping = sample.grouping(level)
    coarse = [effect.name for effect in linear.effects if not sample.nests(level, effect.group)]
    if variable.spec.additions.index is None and variable.spec.response.main is not None:
        terms = [*linear.terms, *(effect.term for effect in linear.effects)]
        coarse += [term.name for term in terms if grouping.varies(term.observed(sample.all_rows)).any()]
    for special in (special for lazy in linear.expressions() for special in specials(lazy) if special.is_latent):
        key = design.variables[special.variable].spec.unit if special.kind in ("me", "mi") else None
        if not (key := special.group if special.is_by_group else key) or not sample.nests(level, key):
            coarse.append(str(special))
    if coarse:
        raise ModelError(
            f"{variable.name} has one value per {grouping.name}, so its predictors must be constant there, "
            f"but {listing(coarse)} varies within groups. Use its mean, as in between(x, gr={grouping.name})."
        )
    own = [effect.name for effect in linear.effects if sample.nests(effect.group, level)]
    if (
        own
        and not (variable.coding.is_count or variable.coding.shape == "trials")
        and variable.spec.additions.index is None
    ):
        raise ModelError(
            f"{variable.name} has one value per {grouping.name}, so ({own[0]}) cannot be told from its residual. "
            "Leave that term out."
        )


def _check_has_intercepts(variable: Variable, linear: Linear, sample: Sample) -> None:
    intercepts = [effect.group for effect in linear.effects if effect.term.kind == "intercept"]
    for group in variable.spec.mean_groups:
        if not any(sample.are_same(group, other) for other in intercepts):
            name = ":".join(group)
            raise ModelError(f"latent({variable.name}, gr={name}) needs (1|{name}) in the formula of {variable.name}.")
