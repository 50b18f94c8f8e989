"""The default sub-model of a latent variable, made from the predictors of the responses that use it."""

from dataclasses import replace

import numpy as np
from formulae import terms as formulae_terms
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.columns import Term, evaluate_terms, independent_in_terms, intercept
from latentmundlak.design.copies import copies_of
from latentmundlak.design.groups import Grouping, rounding_of
from latentmundlak.design.records import GroupTerm, Linear, Nonlinear, Variable
from latentmundlak.design.sample import Rows, Sample
from latentmundlak.formula.calls import GroupKey, Lazy, Special, column_names, operands, parts, specials
from latentmundlak.formula.terms import single_term


def uses(variable: Variable, other: Variable) -> list[Lazy]:
    """The parts of `variable`'s predictors that are made from `other`, apart from its past values."""
    own_columns = set(column_names(other.spec.response.expression))
    found, pending = [], variable.expressions()
    while pending:
        part = pending.pop()
        if isinstance(part, Special) and (part.is_latent or part.kind == "lag"):
            found += [part] if part.kind != "lag" and part.variable == other.name else []
        elif isinstance(part, LazyVariable) and part.name in own_columns and part.name not in variable.predictors:
            found.append(part)
        else:
            pending += operands(part)
    return found


def dependants(variable: Variable, variables: dict[str, Variable]) -> list[Variable]:
    """The variable, and those whose predictors lead back to it."""
    found = [variable]
    for known in found:
        found += [other for other in variables.values() if other not in found and uses(other, known)]
    return found


def add_default_submodels(variables: dict[str, Variable], sample: Sample) -> None:
    unwritten = [variable for variable in variables.values() if variable.spec.response.main is None]
    for variable in sorted(unwritten, key=_rank):
        variable.predictors[variable.parent] = _default_submodel(variable, variables, sample)


def _rank(variable: Variable) -> tuple[int, int]:
    """A default sub-model may regress on latent variables that rank earlier, so there is no cycle."""
    spec, coding = variable.spec, variable.coding
    level = 0 if spec.unit is not None or spec.mean_groups else 1
    return level, 0 if coding.is_gaussian else 2 if coding.is_ordinal else 1


def _default_submodel(variable: Variable, variables: dict[str, Variable], sample: Sample) -> Linear:
    spec, rows = variable.spec, variable.measurements(sample).rows
    users = [
        other
        for other in variables.values()
        if any(special.variable == variable.name and special.is_latent for special in other.spec.response.specials())
        and other is not variable
    ]
    barred = dependants(variable, variables) + _peers(variable, variables, sample)
    candidates = [term for user in users for term in _predictor_terms(user, sample) if not _is_made_from(term, barred)]
    candidates = list({term.name: term for term in candidates}.values())
    if spec.mean_groups:
        groups = _exposure_groups(variable, variables, sample)
        copies = [] if sample.is_format_1 else copies_of(variable, candidates, sample)
        candidates = [term for term in candidates if term not in copies]
        terms = _exposure_terms(candidates, groups, sample) + _within_regressions(variable, variables, sample)
    elif spec.unit is not None:
        groups, grouping = [], sample.grouping(spec.unit)
        terms = [term for term in candidates if not grouping.varies(_on_rows(term, sample.all_rows).plug_in).any()]
    else:
        effects = [effect for user in users for _, linear in user.linear_predictors() for effect in linear.effects]
        groups = list(dict.fromkeys(effect.group for effect in effects if effect.term.kind == "intercept"))
        terms = candidates
    terms = _without_redundant([_on_rows(term, rows) for term in terms])
    constant = [] if variable.coding.is_ordinal else [intercept(rows)]
    return Linear(variable.prefix, constant + terms, [GroupTerm(intercept(rows), group) for group in groups])


def _exposure_groups(variable: Variable, variables: dict[str, Variable], sample: Sample) -> list[GroupKey]:
    """Its own levels, and those of other exposures at which it can correlate with them."""
    groups, spec = list(variable.spec.mean_groups), variable.spec
    others = [key for other in variables.values() if other.spec.own_lag is None for key in other.spec.mean_groups]
    for key in (key for key in others if key not in spec.mean_groups):
        grouping, measured = sample.grouping(key), variable.measurements(sample)
        if spec.unit is None:
            rows = np.flatnonzero(measured.observed)
            has_replicates = bool(grouping.varies(measured.primary[rows], rows).any())
        else:
            has_replicates = _is_nested(spec.unit, key, sample) and not _is_nested(key, spec.unit, sample)
        if has_replicates and not any(grouping.is_same(sample.grouping(group)) for group in groups):
            groups.append(key)
    return groups


def _is_nested(inner: GroupKey, outer: GroupKey, sample: Sample) -> bool:
    return inner == outer or sample.grouping(inner).parent_codes(sample.grouping(outer)) is not None


def _peers(variable: Variable, variables: dict[str, Variable], sample: Sample) -> list[Variable]:
    """The latent variables that stay out of the sub-model: they are correlated with it, or will regress on it."""
    others = (other for other in variables.values() if other is not variable and other.spec.is_latent)
    return [other for other in others if not _is_regressor(other, variable, sample)]


def _is_regressor(other: Variable, variable: Variable, sample: Sample) -> bool:
    own_level, other_level = _rank(variable)[0], _rank(other)[0]
    if own_level != other_level:
        return other_level < own_level
    if own_level == 1:  # both on the rows, where only two Gaussian residuals can correlate
        is_apart = not (other.spec.is_correlated or other.spec.is_me) or not variable.coding.is_gaussian
        return is_apart and bool(other.predictors)
    own, others = ([*filter(None, [spec.unit])] or list(spec.mean_groups) for spec in (variable.spec, other.spec))
    if set(own) & set(others) or (variable.spec.mean_groups and other.spec.mean_groups):
        return False
    is_finer = any(_is_nested(key, group, sample) for key in others for group in own)
    is_coarser = any(_is_nested(group, key, sample) for key in others for group in own)
    return is_coarser or (not is_finer and bool(variable.spec.mean_groups))


def _predictor_terms(user: Variable, sample: Sample) -> list[Term]:
    terms = []
    for predictor in user.predictors.values():
        if isinstance(predictor, Nonlinear):
            found = [p for p in parts(predictor.expression, into_latent=False) if isinstance(p, Special | LazyVariable)]
            lazies = [p for p in found if isinstance(p, Special) or p.name in sample.frame.columns]
            terms += [_alone(lazy, sample) for lazy in lazies]
        else:
            terms += predictor.slopes
            terms += [effect.term for effect in predictor.effects if effect.term.is_slope and not effect.term.levels]
    # A lagged latent value is a past residual, not a cause of the present true value.
    return [term for term in terms if not any(s.kind == "lag" and s.is_latent for s in _specials_in(term))]


def _alone(lazy: Lazy, sample: Sample) -> Term:
    return evaluate_terms([formulae_terms.Intercept(), single_term(lazy)], sample.all_rows)[1]


def _specials_in(term: Term) -> list[Special]:
    return [special for lazy in term.expressions for special in specials(lazy)]


def _is_made_from(term: Term, variables: list[Variable]) -> bool:
    columns = {name for variable in variables for name in column_names(variable.spec.response.expression)}
    values = (part for lazy in term.expressions for part in _values_in(lazy))
    return any(isinstance(part, LazyVariable) and part.name in columns for part in values)


def _values_in(lazy: Lazy) -> list[Lazy]:
    errors = {id(part) for special in specials(lazy) if special.se is not None for part in parts(special.se)}
    return [part for part in parts(lazy) if id(part) not in errors]


def _exposure_terms(candidates: list[Term], groups: list[GroupKey], sample: Sample) -> list[Term]:
    """Group-level predictors as they are; each other predictor with its group means."""
    rows, group_level, row_level = sample.all_rows, [], []
    means: list[tuple[GroupKey, Term]] = []
    for candidate in candidates:
        special = candidate.special
        if special is not None and special.kind == "within":
            # Beside within(w) alone, the latent mean would absorb the chance mean of w.
            candidate = _alone(special.x, sample)
        term = _on_rows(candidate, rows)
        finer_than = [group for group in groups if sample.grouping(group).varies(term.plug_in).any()]
        if len(finer_than) < len(groups):
            group_level.append(term)
        else:
            row_level.append(replace(term, stays_centred=True))
        means += [(g, mean) for g in finer_than if not term.factors for mean in _varying_means(term, g, rows)]
    shared = [*group_level, *(mean for _, mean in means)]
    saturated = [] if sample.is_format_1 else [group for group in groups if _saturate(shared, sample.grouping(group))]
    terms = [*group_level, *row_level, *(mean for group, mean in means if group not in saturated)]
    return list({term.name: term for term in reversed(terms)}.values())[::-1]


def _saturate(terms: list[Term], grouping: Grouping) -> bool:
    """Whether the terms can fit any group means. The latent means would then be the observed ones."""
    if sum(term.width for term in terms) + 1 < grouping.size:
        return False
    constant = [term for term in terms if not grouping.varies(term.plug_in).any()]
    return sum(term.width for term in _without_redundant(constant)) + 1 >= grouping.size


def _varying_means(term: Term, group: GroupKey, rows: Rows) -> list[Term]:
    """The means of a centred time in a balanced panel are pure rounding, which only the term's own scale reveals."""
    means = term.group_means(group, rows)
    varies = np.ptp(means.plug_in, axis=0) > rounding_of(term.plug_in)
    varies |= rows.sample.is_format_1
    return [means.keeping(varies)] if varies.any() else []


def _within_regressions(variable: Variable, variables: dict[str, Variable], sample: Sample) -> list[Term]:
    """A non-Gaussian exposure has no residual to correlate, so it regresses on earlier exposures' deviations."""
    if variable.coding.is_gaussian or not variable.spec.is_correlated:
        return []
    terms = []
    for other in variables.values():
        is_earlier = other.spec.mean_groups and other.predictors and other not in dependants(variable, variables)
        if is_earlier and not other.coding.is_ordinal and other.measurements(sample).observed.all():
            group = max(other.spec.mean_groups, key=lambda key: sample.grouping(key).size)
            place = specials_about(other, variables)[0].place
            deviation = Special(
                "within", other.spec.response.expression, place, group, latent=True, options=("latent=True",)
            )
            terms.append(_alone(deviation, sample))
    return terms


def specials_about(variable: Variable, variables: dict[str, Variable]) -> list[Special]:
    """The latent terms, in any written formula, that refer to the variable."""
    written = (special for other in variables.values() for special in other.spec.response.specials())
    return [s for s in written if s.is_latent and s.kind != "lag" and s.variable == variable.name]


def _on_rows(term: Term, rows: Rows) -> Term:
    """A copy of the term whose training columns cover these rows."""
    if len(term.plug_in) == rows.sample.size:
        return replace(term, plug_in=rows.pick(term.plug_in))
    return replace(term, plug_in=term.plug_in_on(rows))


def _without_redundant(terms: list[Term]) -> list[Term]:
    if not terms:
        return []
    masks = independent_in_terms(terms)
    return [term if term.factors else term.keeping(mask) for term, mask in zip(terms, masks, strict=True) if mask.any()]
