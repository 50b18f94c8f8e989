"""Refuses models that the data cannot identify, or that the library cannot honour."""

import numpy as np

from latentmundlak.design.columns import Term, independent_in_terms
from latentmundlak.design.groups import Grouping
from latentmundlak.design.names import error_at
from latentmundlak.design.records import Design, Linear, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.submodels import dependants, specials_about, uses
from latentmundlak.errors import ModelError, listing, warn
from latentmundlak.formula.calls import Special, specials

# The continuous families whose true values can be imputed, and the range that each lives on.
SUPPORT = {
    **dict.fromkeys(["gaussian", "t", "laplace", "asymmetriclaplace", "exgaussian"], "real"),
    **dict.fromkeys(["gamma", "lognormal", "exponential", "wald", "weibull"], "positive"),
    "beta": "unit",
}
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
    if np.ptp(values) == 0 and coding.wrapper is None:
        message = f"{spec.name} is constant: it has the same value in every row"
        if not is_plain or coding.builtin in ("gaussian", "t"):
            raise error_at(lazy, f"{message}, so it cannot be modelled.")
        if measured.values.ndim == 1:  # Bambi accepts it, and a count of zeros still bounds a rate
            warn(f"{message}, so it says little about any predictor.")
    is_continuous = coding.builtin in SUPPORT and coding.wrapper is None
    if additions.measurement_se is not None and not is_continuous:
        raise error_at(lazy, f"A measurement error needs a continuous family, but {spec.name} is {family}.")
    if spec.has_true_value and not (is_continuous or (coding.is_discrete_choice and spec.unit is None)):
        raise error_at(lazy, f"mi({spec.name}) needs a continuous, binary or categorical variable, not {family}.")
    if additions.residual_se is not None and (coding.builtin not in ("gaussian", "t") or coding.wrapper):
        raise error_at(lazy, f"se() needs the gaussian or t family, but {spec.name} is {family}.")
    if spec.own_lag and not (coding.is_gaussian and coding.family.link["mu"].name == "identity"):
        raise spec.own_lag.place.error(f"{spec.own_lag} needs a Gaussian {spec.name} with the identity link.")
    for special in specials_about(variable, variables):
        if special.uses_latent_mean and not (spec.own_lag and special is spec.own_lag.x):
            _check_latent_mean(variable, special, sample)
    if not is_plain:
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
            rows = measured.rows.labels(is_odd if measured.slots is None else is_odd[measured.slots])
            raise ModelError(f"A {name} {variable.name} must be {description}; it is not in rows {rows}.")


def _check_latent_mean(variable: Variable, special: Special, sample: Sample) -> None:
    assert special.group is not None
    coding, measured, grouping = variable.coding, variable.measurements(sample), sample.grouping(special.group)
    if coding.shape in ("categorical", "multinomial", "multivariate"):
        levels = listing(coding.levels if coding.levels is not None else ())
        raise special.place.error(
            f"{special} needs a numeric, two-valued or ordered {variable.name}, but it has the unordered levels "
            f"{levels}. Convert it to numbers, order it, or give each level's indicator a latent() of its own."
        )
    if special.latent or special.scale == "response":
        if coding.is_ordinal:
            raise special.place.error(
                f"{special} is refused: the ordinal {variable.name} has no mean on its own scale."
            )
        if not coding.predicts_mean:
            raise special.place.error(
                f"{special} is refused: the {coding.family.name} family does not predict the mean."
            )
    if variable.spec.unit is not None and not sample.grouping(variable.spec.unit).size > grouping.size:
        raise special.place.error(f"{special} needs several values per group, but {variable.name} has one.")
    if variable.spec.unit is None:
        has_trials = coding.shape == "trials" and measured.values[:, 1].max() > 1
        rows = np.flatnonzero(measured.observed)
        if not has_trials:
            _check_replicates(special, measured.primary[rows, None], rows, grouping)
        _check_means_differ(special, measured.primary[rows], rows, grouping)


def _check_replicates(special: Special, columns: np.ndarray, rows: np.ndarray | None, grouping: Grouping) -> None:
    if np.bincount(grouping.codes if rows is None else grouping.codes[rows]).max() == 1:
        raise special.place.error(
            f"{special} is not identified: every group of {grouping.name} has one row, so variation within and between "
            "groups cannot be told apart. If the error's sd is known, use me()."
        )
    if not grouping.varies(columns, rows).any():
        raise special.place.error(
            f"{special} is refused: {special.x} has no variation within the groups of {grouping.name}. "
            f"It is a group-level predictor; use it as it is."
        )


def _check_means_differ(special: Special, values: np.ndarray, rows: np.ndarray | None, grouping: Grouping) -> None:
    if (np.ptp(grouping.means(values, rows), axis=0) <= 1e-9 * np.ptp(values, axis=0)).all():
        raise special.place.error(
            f"{special} is not identified: {special.x} has the same mean in every group of {grouping.name}, as time "
            f"has in a balanced panel. Use {special.x} as it is."
        )


def _check_unit_of_exposure(variable: Variable, design: Design) -> None:
    """The rows of a class are not replicates of a value that the class has once."""
    measured, sample = variable.measurements(design.sample), design.sample
    if variable.spec.unit is not None or not variable.coding.is_gaussian:
        return
    rows = np.flatnonzero(measured.observed)
    for key in (key for key in design.groups() if key not in variable.spec.mean_groups):
        grouping = sample.grouping(key)
        is_inner = any(grouping.parent_codes(sample.grouping(g)) is not None for g in variable.spec.mean_groups)
        if is_inner and grouping.counts.max() > 1 and not grouping.varies(measured.primary[rows], rows).any():
            raise ModelError(
                f"{variable.name} has one value per {grouping.name}, so its rows are not separate measurements of its "
                f"latent mean. Write me({variable.name}, 0, gr={grouping.name}) in place of {variable.name}."
            )


def check_special_terms(variables: dict[str, Variable], sample: Sample) -> None:
    written = [special for variable in variables.values() for special in variable.spec.response.specials()]
    for special in written:
        if special.group is not None and sample.grouping(special.group).size == 1:
            raise special.place.error(f"{special} needs several groups, but {':'.join(special.group)} has only one.")
        if special.kind in ("within", "between") and not special.latent:
            assert special.group is not None
            check = _check_replicates if special.kind == "within" else _check_means_differ
            check(special, sample.dummies(special.x), None, sample.grouping(special.group))
    for variable in variables.values():
        own = variable.spec.response.specials()
        for special in own:
            if special.kind in ("between", "within") and not special.latent:
                _check_one_centring(special, own, sample)
            if special.kind == "lag" and special.is_latent:
                _check_latent_lag(special, variable, variables[special.x.variable], sample)


def _check_one_centring(observed: Special, others: list[Special], sample: Sample) -> None:
    for other in (other for other in others if other.uses_latent_mean and other.variable == observed.variable):
        assert observed.group is not None and other.group is not None
        if sample.grouping(observed.group).is_same(sample.grouping(other.group)):
            group = ":".join(observed.group or ())
            raise observed.place.error(
                f"{observed} beside {other} mixes observed and latent centring, which estimates neither effect. "
                f"Write {observed.x} or within({observed.x}, gr={group}, latent=True) beside the latent mean."
            )


def _check_latent_lag(lag: Special, user: Variable, lagged: Variable, sample: Sample) -> None:
    assert lag.group is not None
    if lagged is user and sample.grouping(lag.group).counts.max() < 3:
        raise lag.place.error(f"{lag} is not identified: it needs groups with at least three occasions.")
    if lagged is not user and (lagged.spec.own_lag or not lagged.coding.is_gaussian):
        raise lag.place.error(
            f"{lag} is not supported: the latent-centred lag of another variable needs that variable to be Gaussian "
            f"and to have no autoregression of its own. lag({lagged.name}, ...) with dropna=True conditions on it."
        )


def check_design(design: Design) -> None:
    sample = design.sample
    _check_levels_differ(design)
    for variable in design.variables.values():
        for other in dependants(variable, design.variables)[1:]:
            if found := uses(variable, other):
                raise error_at(found[0], f"{variable.name} and {other.name} predict each other, which is a cycle.")
    for variable, parameter, linear in design.linear_predictors():
        for effect in linear.effects:
            if sample.grouping(effect.group).size == 1:
                raise ModelError(f"{effect.name} needs several groups, but {':'.join(effect.group)} has only one.")
        for term in linear.slopes:
            _check_varies(term, linear)
        _check_collinearity(variable, linear)
        if variable.spec.unit is not None:
            _check_group_level(variable, linear, sample)
        if parameter == variable.parent and variable.spec.mean_groups and not variable.spec.own_lag:
            _check_has_intercepts(variable, linear, sample)
    for variable in design.variables.values():
        if (variable.spec.mean_groups or variable.spec.own_lag) and not isinstance(
            variable.predictors[variable.parent], Linear
        ):
            raise ModelError(f"{variable.name} has a latent mean, so its formula must be linear.")
        if variable.spec.mean_groups:
            _check_unit_of_exposure(variable, design)


def _check_varies(term: Term, linear: Linear) -> None:
    if term.width == 0 or (term.kind == "categoric" and term.width == 1 and np.ptp(term.plug_in) == 0):
        raise ModelError(f"The term '{linear.prefix}{term.name}' has only 1 category!")
    if (np.ptp(term.plug_in, axis=0) <= 1e-14 * np.abs(term.means)).all():
        raise ModelError(f"The term '{linear.prefix}{term.name}' is constant! Remove it from the formula.")


def _check_collinearity(variable: Variable, linear: Linear) -> None:
    terms = sorted(linear.slopes, key=lambda term: bool(term.factors))
    if not terms or variable.spec.response.main is None:
        return
    masks = independent_in_terms(terms, linear.intercept is not None or variable.coding.is_ordinal)
    redundant = [term for term, mask in zip(terms, masks, strict=True) if not mask.all()]
    for term in (term for term in redundant if term.factors):
        _check_latent_identified(term, _partners(term, terms, linear), terms)
    redundant = [term for term in redundant if not term.factors]
    if redundant:
        names = [f"{linear.prefix}{term.name}" for term in redundant]
        warn(
            f"The columns of {listing(names)} are collinear with {listing(_partners(redundant[0], terms, linear))}. "
            "The data cannot tell their effects apart; the priors do."
        )


def _check_latent_identified(term: Term, partners: list[str], terms: list[Term]) -> None:
    """A latent term whose rough estimate is collinear with others. A true value still differs from its measurement."""
    has_dummies = any(other.name in partners and other.kind == "categoric" and not other.factors for other in terms)
    is_grouped = any(s.group or s.idx for factor in term.factors for s in specials(factor.expression))
    # An observed mean that the user computed is collinear with the rough estimate only, but it is as wrong.
    if (term.special is not None and term.special.uses_latent_mean) or (has_dummies and is_grouped):
        raise error_at(
            term.expressions[0],
            f"{term.name} is not identified beside {listing(partners)}, which already account for its variation. "
            "Replace group dummies by a group intercept (1|g), remove observed group means, and use only two of x, "
            "its latent mean and its deviation from that.",
        )


def _partners(term: Term, terms: list[Term], linear: Linear) -> list[str]:
    """The earlier terms that reproduce the term's columns."""
    earlier = terms[: terms.index(term)]
    if not earlier:
        return ["Intercept"]
    step = max(1, len(term.plug_in) // 20_000)
    columns = np.hstack([other.plug_in[::step] - other.means for other in earlier])
    target = (term.plug_in[::step] - term.means).sum(axis=1)
    spreads = columns.std(axis=0)
    shares = np.abs(np.linalg.lstsq(columns / np.where(spreads > 0, spreads, 1), target / (target.std() or 1))[0])
    owners: np.ndarray = np.repeat([other.name for other in earlier], [other.width for other in earlier])
    return list(dict.fromkeys(owners[shares > 1e-6].tolist())) or ["Intercept"]


def _check_group_level(variable: Variable, linear: Linear, sample: Sample) -> None:
    assert variable.spec.unit is not None
    grouping = sample.grouping(variable.spec.unit)
    coarse = [effect.name for effect in linear.effects if grouping.parent_codes(sample.grouping(effect.group)) is None]
    if variable.spec.additions.index is None and variable.spec.response.main is not None:
        coarse += [term.name for term in linear.slopes if grouping.varies(term.observed(sample.all_rows)).any()]
    for special in (special for lazy in linear.expressions() for special in specials(lazy) if special.is_latent):
        key = special.group if special.kind in ("latent", "me") else (special.idx,) if special.idx else None
        if key is None or grouping.parent_codes(sample.grouping(key)) is None:
            coarse.append(str(special))
    if coarse:
        raise ModelError(
            f"{variable.name} has one value per {grouping.name}, so its predictors must be constant there, "
            f"but {listing(coarse)} varies within groups."
        )


def _check_has_intercepts(variable: Variable, linear: Linear, sample: Sample) -> None:
    intercepts = [sample.grouping(effect.group) for effect in linear.effects if effect.term.kind == "intercept"]
    for grouping in map(sample.grouping, variable.spec.mean_groups):
        if not any(map(grouping.is_same, intercepts)):
            raise ModelError(
                f"latent({variable.name}, gr={grouping.name}) needs (1|{grouping.name}) "
                f"in the formula of {variable.name}."
            )


def _check_levels_differ(design: Design) -> None:
    for variable in design.variables.values():
        groupings = [design.sample.grouping(group) for group in variable.spec.mean_groups]
        for index, first in enumerate(groupings):
            for second in groupings[:index]:
                if first.is_same(second):
                    raise ModelError(
                        f"The latent means of {variable.name} by {first.name} and by {second.name} are not identified "
                        "together: both form the same groups. Keep one."
                    )
