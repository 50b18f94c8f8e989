"""Completes the variables' predictors: sub-models for those without a formula, and what makes a mean the true one."""

import numpy as np

from latentmundlak.design import submodels
from latentmundlak.design.columns import Term
from latentmundlak.design.measured import spells
from latentmundlak.design.origins import Terms
from latentmundlak.design.records import Linear, Variable
from latentmundlak.design.true_means import shared_noise
from latentmundlak.design.true_means.covariate_means import CovariateMeans
from latentmundlak.design.true_means.estimates import Informants
from latentmundlak.design.true_means.exposures import of_exposure
from latentmundlak.design.true_means.levels import Level, varies
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import Special, specials
from latentmundlak.spec.model import TrueMean
from latentmundlak.spec.terms import GroupKey, Written

# The links on whose scale the mean over a group's rows is known.
AVERAGED_LINKS = ("identity", "log", "logit", "probit")


def add_default_submodels(terms: Terms) -> None:
    for variable in submodels.unwritten(terms.variables):
        is_by_group = variable.spec.mean_groups or (variable.spec.unit and variable.spec.additions.index is None)
        terms.add_submodel(variable, (of_exposure if is_by_group else submodels.of_true_value)(variable, terms))


def add_true_means(terms: Terms) -> None:
    for variable in terms.variables.values():
        for group in terms.sample.finest_first(variable.spec.centred_groups):
            if group not in variable.spec.adjusted:
                _add_true_mean(variable, group, terms)


def _add_true_mean(variable: Variable, group: GroupKey, terms: Terms) -> None:
    linear, sample = variable.predictors[variable.parent], terms.sample
    if group in variable.true_means:
        return
    if not isinstance(linear, Linear):
        raise _refusal(variable, group, "its formula is not linear")
    origins = [Written(variable.name, variable.parent, i) for i, term in enumerate(linear.terms) if term.is_slope]
    origins = [origin for origin in origins if not terms[origin].is_mean_only]
    origins += [
        Written(variable.name, variable.parent, place, is_effect=True)
        for place, effect in enumerate(linear.effects)
        if effect.term.is_slope and sample.nests(group, effect.group)
    ]
    varying = [origin for origin in origins if varies(terms, origin, group)]
    levels = [*filter(None, [variable.spec.unit]), *(e.group for e in linear.effects if e.term.kind == "intercept")]
    has_latent_parts = [_add_latent_parts(variable, origin, group, terms) for origin in origins]
    link = variable.coding.family.link[variable.parent].name
    if link not in AVERAGED_LINKS and (
        varying or any(has_latent_parts) or not all(sample.nests(group, k) for k in levels)
    ):
        raise _refusal(variable, group, f"its predictor varies inside the groups, on the scale of the {link} link")
    constant = [origin for origin in origins if origin not in varying and not terms[origin].factors]
    record = _true_mean(variable, group, terms, varying, constant, levels) if varying else TrueMean((), None)
    terms.add_true_mean(variable, group, record)


def _true_mean(
    variable: Variable,
    group: GroupKey,
    terms: Terms,
    varying: list[Written],
    constant: list[Written],
    levels: list[GroupKey],
) -> TrueMean:
    spells.check_is_adjusted(variable, group, terms.variables, terms.sample)
    level = Level(terms, variable, group, [*varying, *constant], levels)
    given, wanted = level.given(origin for origin in constant if not terms[origin].by_group), level.of(varying)
    if level.members is None:
        shared_noise.check_variation_left(level, [*varying], allows_copies=False)
    widths = [len(level.places[origin]) for origin in varying]
    scheduled = [origin for origin in varying if not level.is_design(origin, given) and level.is_scheduled(origin)]
    given = np.hstack([given, level.of(scheduled)])
    is_design = np.repeat([level.is_design(origin, given) for origin in varying], widths)
    is_estimated = ~np.repeat([_has_latent_mean(terms[origin], group, terms) for origin in varying], widths)
    means, informants = CovariateMeans(level, wanted, is_design, given), []
    if variable.submodel is None and group in variable.spec.mean_groups:
        sources = level.whole.net_within(wanted[:, is_estimated & ~is_design], wanted[:, is_design])
        target, written = level.seen.net_within(level.target, wanted), np.hstack([given[:, :1], level.of(constant)])
        found = Informants(level, sources, written, target, is_freed=False)
        informants = found.terms() if found.evidence.is_clear else []
    informants += means.shrinkage_errors(is_estimated) if group in variable.spec.mean_groups else []
    return TrueMean(tuple(varying), means.estimated(), means.errors(is_estimated), level.outer, tuple(informants))


def _has_latent_mean(term: Term, group: GroupKey, terms: Terms) -> bool:
    other = terms.variables.get(str(term.expressions[0])) if len(term.expressions) == 1 else None
    return other is not None and any(terms.sample.nests(group, key) for key in other.column_mean_groups)


def _add_latent_parts(variable: Variable, origin: Written, group: GroupKey, terms: Terms) -> bool:
    """A latent value that varies inside the groups enters by its own true mean. Returns whether the term has one."""
    found = False
    for factor in terms[origin].factors:
        inside = [s for s in specials(factor.expression) if s.is_latent and _is_inside(s, group, terms)]
        if not inside:
            continue
        special, found = inside[0], True
        is_single = factor.contrasts is None or factor.contrasts.shape[1] == 1
        if special is not factor.expression or not is_single or special.scale == "sd":
            raise _refusal(variable, group, f"the mean of {factor.expression} in each group is not known")
        if special.kind in ("within", "lag") and special.group and terms.sample.nests(special.group, group):
            continue  # a deviation averages zero
        other = terms.variables[special.x.variable if special.kind == "lag" else special.variable]
        if special.kind == "lag" or not other.coding.predicts_mean:
            raise _refusal(variable, group, f"the mean of {special} in each group is not known")
        if group not in other.spec.adjusted:
            _add_true_mean(other, group, terms)
    return found


def _is_inside(special: Special, group: GroupKey, terms: Terms) -> bool:
    """Whether the term takes several values in a group. Those of a crossed level are no part of its mean."""
    own = special.group if special.is_by_group else None
    own = terms.variables[special.variable].spec.unit if special.kind in ("me", "mi") else own
    return own is None or (terms.sample.nests(own, group) and not terms.sample.nests(group, own))


def _refusal(variable: Variable, group: GroupKey, cause: str) -> ModelError:
    return ModelError(
        f"The true mean of {variable.name} in each {':'.join(group)} cannot be found, because {cause}. Simplify the "
        f"formula of {variable.name}, or ask for the adjusted mean, with adjusted=True in latent()."
    )
