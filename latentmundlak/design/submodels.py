"""The default sub-model of a latent variable, made from the predictors of the responses that use it."""

from dataclasses import replace

import numpy as np
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.columns import Term, independent_in_terms
from latentmundlak.design.origins import Terms, on_rows
from latentmundlak.design.records import Nonlinear, Variable
from latentmundlak.design.sample import Rows, Sample
from latentmundlak.formula.calls import GroupKey, Lazy, Special, column_names, exact_text, operands, parts, specials
from latentmundlak.spec.model import SubModel
from latentmundlak.spec.terms import Alone, Deviation, Generated, Origin, Written


def uses(variable: Variable, other: Variable) -> list[Lazy]:
    """The parts of `variable`'s predictors that are made from `other`, apart from its past values."""
    own_columns = set(column_names(other.spec.response.expression))
    found, pending = [], variable.expressions()
    while pending:
        part = pending.pop()
        if isinstance(part, Special) and (part.is_latent or part.kind in ("lag", "first")):
            found += [part] if part.kind not in ("lag", "first") and part.variable == other.name else []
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


def unwritten(variables: dict[str, Variable]) -> list[Variable]:
    """The variables without a formula, in the order in which they get their sub-models."""
    return sorted((variable for variable in variables.values() if variable.spec.response.main is None), key=_rank)


def _rank(variable: Variable) -> tuple[int, int]:
    """A default sub-model may regress on latent variables that rank earlier, so there is no cycle."""
    spec, coding = variable.spec, variable.coding
    level = 0 if spec.unit is not None or spec.mean_groups else 1
    return level, 0 if coding.is_gaussian else 2 if coding.is_ordinal else 1


def candidates_of(variable: Variable, terms: Terms) -> list[Origin]:
    """The other predictors in the formulas that use the variable, unless they would make a cycle."""
    barred = dependants(variable, terms.variables) + _peers(variable, terms.variables, terms.sample)
    found = (origin for user in _users(variable, terms.variables) for origin in _predictor_terms(user, terms))
    found = (origin for origin in found if terms[origin].width and not is_made_from(terms[origin], barred))
    return list({terms[origin].name: origin for origin in found}.values())


def observed_lags(variable: Variable, terms: Terms) -> list[Origin]:
    """The terms with the variable's observed earlier values, in the formulas that use it."""
    found = (origin for user in _users(variable, terms.variables) for origin in _predictor_terms(user, terms))
    lags = (o for o in found if not terms[o].factors and any(s.kind == "lag" for s in _specials_in(terms[o])))
    return [origin for origin in lags if is_made_from(terms[origin], [variable])]


def _users(variable: Variable, variables: dict[str, Variable]) -> list[Variable]:
    return [
        other
        for other in variables.values()
        if any(special.variable == variable.name and special.is_latent for special in other.spec.response.specials())
        and other is not variable
    ]


def of_true_value(variable: Variable, terms: Terms) -> SubModel:
    """The sub-model of me() or mi(): the candidates that live on its unit, and on the rows its users' intercepts."""
    candidates, sample, groups = candidates_of(variable, terms), terms.sample, []
    if variable.spec.unit is None:
        groups = intercepts_of_users(variable, terms)
    else:
        grouping = sample.grouping(variable.spec.unit)
        candidates = [origin for origin in candidates if not grouping.varies(terms.on_all_rows(origin).plug_in).any()]
    rows = variable.measurements(sample).rows
    return SubModel(without_redundant(list(map(Generated, candidates)), terms, rows), tuple(groups))


def intercepts_of_users(variable: Variable, terms: Terms) -> list[GroupKey]:
    linears = (linear for user in _users(variable, terms.variables) for _, linear in user.linear_predictors())
    return list(dict.fromkeys(e.group for linear in linears for e in linear.effects if e.term.kind == "intercept"))


def exposure_groups(variable: Variable, variables: dict[str, Variable], sample: Sample) -> list[GroupKey]:
    """Its own levels, and those of other exposures at which it can correlate with them."""
    groups, spec = list(variable.spec.mean_groups), variable.spec
    others = [key for other in variables.values() if other.spec.own_lag is None for key in other.spec.mean_groups]
    for key in (key for key in others if key not in spec.mean_groups):
        grouping, measured = sample.grouping(key), variable.measurements(sample)
        if spec.unit is None:
            rows = np.flatnonzero(measured.observed)
            has_replicates = bool(grouping.varies(measured.primary[rows], rows).any())
        else:
            has_replicates = sample.nests(spec.unit, key) and not sample.nests(key, spec.unit)
        if has_replicates and not any(sample.are_same(key, group) for group in groups):
            groups.append(key)
    return groups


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
    if set(own) & set(others) and any(v.spec.unit and not v.coding.is_gaussian for v in (variable, other)):
        return bool(other.predictors)  # one has no residual to correlate
    if set(own) & set(others) or (variable.spec.mean_groups and other.spec.mean_groups):
        return False
    is_finer = any(sample.nests(key, group) for key in others for group in own)
    is_coarser = any(sample.nests(group, key) for key in others for group in own)
    return is_coarser or (not is_finer and bool(variable.spec.mean_groups))


def _predictor_terms(user: Variable, terms: Terms) -> list[Origin]:
    found: list[Origin] = []
    for name, predictor in user.predictors.items():
        if isinstance(predictor, Nonlinear):
            lazies = [
                p for p in parts(predictor.expression, into_latent=False) if isinstance(p, Special | LazyVariable)
            ]
            found += [Alone(exact_text(p)) for p in lazies if isinstance(p, Special) or p.name in terms.sample.frame]
            continue
        found += [Written(user.name, name, place) for place, term in enumerate(predictor.terms) if term.is_slope]
        found += [
            Written(user.name, name, place, is_effect=True)
            for place, effect in enumerate(predictor.effects)
            if effect.term.is_slope and not effect.term.levels
        ]
    # A lagged latent value is a past residual, not a cause of the present true value.
    return [origin for origin in found if not any(s.kind == "lag" and s.is_latent for s in _specials_in(terms[origin]))]


def _specials_in(term: Term) -> list[Special]:
    return [special for lazy in term.expressions for special in specials(lazy)]


def is_made_from(term: Term, variables: list[Variable]) -> bool:
    columns = {name for variable in variables for name in column_names(variable.spec.response.expression)}
    values = (part for lazy in term.expressions for part in _values_in(lazy))
    return any(isinstance(part, LazyVariable) and part.name in columns for part in values)


def _values_in(lazy: Lazy) -> list[Lazy]:
    errors = {id(part) for special in specials(lazy) if special.se is not None for part in parts(special.se)}
    return [part for part in parts(lazy) if id(part) not in errors]


def within_regressions(variable: Variable, terms: Terms) -> list[Generated]:
    """A non-Gaussian exposure has no residual to correlate, so it regresses on earlier exposures' deviations."""
    if variable.coding.is_gaussian or not variable.spec.is_correlated:
        return []
    return [
        Generated(Deviation(other.name, terms.sample.finest_first(other.spec.mean_groups)[0]))
        for other in terms.variables.values()
        if other.spec.mean_groups and other.predictors and other not in dependants(variable, terms.variables)
        if not other.coding.is_ordinal and other.measurements(terms.sample).observed.all()
    ]


def specials_about(variable: Variable, variables: dict[str, Variable]) -> list[Special]:
    """The latent terms, in any written formula, that refer to the variable."""
    written = (special for other in variables.values() for special in other.spec.response.specials())
    return [s for s in written if s.is_latent and s.kind != "lag" and s.variable == variable.name]


def without_redundant(generated: list[Generated], terms: Terms, rows: Rows) -> tuple[Generated, ...]:
    """Without the columns that are constant, or that earlier ones reproduce."""
    masks = independent_in_terms([on_rows(terms[term.origin], rows) for term in generated]) if generated else []
    return tuple(
        replace(term, origin=terms.kept(term.origin, mask))
        for term, mask in zip(generated, masks, strict=True)
        if mask.any()
    )
