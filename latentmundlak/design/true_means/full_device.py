"""`between(gr=g)`: the observed mean of every row-level term that has none yet."""

import numpy as np

from latentmundlak.design.columns import Term, independent_in_terms
from latentmundlak.design.measured.spells import are_split
from latentmundlak.design.origins import Terms, on_rows
from latentmundlak.design.reading.groups import rounding_of
from latentmundlak.design.records import Design, Linear, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.submodels import is_made_from
from latentmundlak.design.true_means.levels import Level
from latentmundlak.design.true_means.shared_noise import is_function_of, shares_noise
from latentmundlak.formula.calls import Special, exact_text, specials
from latentmundlak.formula.terms import LinearSpec
from latentmundlak.spec.terms import Between, GroupKey, Mean, Origin, Written


def add_all_means(terms: Terms) -> None:
    design = Design(terms.sample, terms.variables, [], is_plain=False)
    for variable in terms.variables.values():
        response = variable.spec.response
        for parameter, spec in {variable.parent: response.main, **response.parameters}.items():
            for request in spec.all_means if isinstance(spec, LinearSpec) else ():
                _check_latent_terms(variable, parameter, request, terms)
                assert request.group is not None
                terms.add_means(variable, parameter, _missing_means(variable, parameter, request.group, terms, design))


def without_means(variable: Variable, linear: Linear, group: GroupKey, design: Design) -> list[Term]:
    """The observed terms that vary within the groups, and so do their means. An exposure with a latent mean has one.

    The mean of the response's own lag holds the values that it predicts, and is never wanted.
    """
    if are_split(design.variables, design.sample, group):
        return []
    sample, exposures = design.sample, _with_latent_means(linear, group, design.variables, design.sample)
    grouping, rows = sample.grouping(group), variable.measurements(sample).rows
    values = [rows.pick(other.on_rows(sample)) for other in exposures]
    return [
        term
        for term in linear.slopes
        if not term.factors and grouping.varies(term.plug_in, rows.selected).any()
        if not is_made_from(term, [*exposures, variable])
        if (np.ptp(grouping.means(term.plug_in, rows.selected), axis=0) > rounding_of(term.plug_in)).any()
        if not any(is_function_of(exposure, term.plug_in) for exposure in values)
    ]


def _missing_means(
    variable: Variable, parameter: str, group: GroupKey, terms: Terms, design: Design
) -> tuple[Origin, ...]:
    """Without the columns that do not vary, or that the formula's other terms reproduce."""
    linear, rows = variable.predictors[parameter], variable.measurements(terms.sample).rows
    assert isinstance(linear, Linear)
    found, exposures = [], _with_latent_means(linear, group, terms.variables, terms.sample)
    for term in without_means(variable, linear, group, design):
        source = Written(variable.name, parameter, linear.terms.index(term))
        if any(_holds_other_rows(Level(terms, exposure, group, [source]), source) for exposure in exposures):
            continue
        mean = Between(exact_text(term.expressions[0]), group) if len(term.expressions) == 1 else Mean(source, group)
        varies = np.ptp(terms[mean].plug_in, axis=0) > rounding_of(term.plug_in).min()
        found += [terms.kept(mean, varies)] if varies.any() else []
    if not found:
        return ()
    masks = independent_in_terms([*linear.slopes, *(on_rows(terms[mean], rows) for mean in found)])[
        len(linear.slopes) :
    ]
    return tuple(terms.kept(mean, mask) for mean, mask in zip(found, masks, strict=True) if mask.any())


def _holds_other_rows(level: Level, origin: Origin) -> bool:
    """The true mean of an exposure's lag is the exposure's own."""
    constant = level.given([])
    return not level.is_design(origin, constant) and shares_noise(level, origin, level.of([]), constant)


def _with_latent_means(
    linear: Linear, group: GroupKey, variables: dict[str, Variable], sample: Sample
) -> list[Variable]:
    means = (special for lazy in linear.expressions() for special in specials(lazy) if special.uses_latent_mean)
    return [
        variables[name]
        for name in dict.fromkeys(s.variable for s in means if s.group and sample.are_same(s.group, group))
    ]


def _check_latent_terms(variable: Variable, parameter: str, request: Special, terms: Terms) -> None:
    """A term with unknown values has no observed mean."""
    linear, group = variable.predictors[parameter], request.group
    assert isinstance(linear, Linear) and group is not None
    exposures = _with_latent_means(linear, group, terms.variables, terms.sample)
    for term in (term for term in linear.slopes if term.factors and not _is_settled(term, exposures, group, terms)):
        name = ":".join(group)
        raise request.place.error(
            f"{request} cannot take the mean of {term.name}, whose values are not all observed. Give its column a "
            f"latent(..., gr={name}), or list the means that you want, as in between(a + b, gr={name})."
        )


def _is_settled(term: Term, exposures: list[Variable], group: GroupKey, terms: Terms) -> bool:
    """Whether all that varies within groups in a latent term is an exposure with a latent mean."""
    sample, names = terms.sample, {exposure.name for exposure in exposures}
    for lazy in term.expressions:
        latent = [special for special in specials(lazy) if special.is_latent]
        for special in (s for s in latent if s.kind != "lag" and s.variable not in names):
            own = special.group if special.kind == "latent" else terms.variables[special.variable].spec.unit
            if own is None:
                return False
        if not latent and str(lazy) not in names and sample.grouping(group).varies(sample.dummies(lazy)).any():
            return False
    return True
