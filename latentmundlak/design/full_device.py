"""`between(gr=g)`: the observed mean of every row-level term that has none yet."""

import numpy as np

from latentmundlak.design.columns import Term, independent_in_terms
from latentmundlak.design.groups import rounding_of
from latentmundlak.design.origins import Terms, on_rows
from latentmundlak.design.records import Linear, Variable
from latentmundlak.design.shared_noise import is_function_of
from latentmundlak.design.submodels import is_made_from
from latentmundlak.formula.calls import Special, exact_text, specials
from latentmundlak.formula.terms import LinearSpec
from latentmundlak.spec.terms import Between, GroupKey, Mean, Origin, Written


def add_all_means(terms: Terms) -> None:
    for variable in terms.variables.values():
        response = variable.spec.response
        for parameter, spec in {variable.parent: response.main, **response.parameters}.items():
            for request in spec.all_means if isinstance(spec, LinearSpec) else ():
                _check_latent_terms(variable, parameter, request, terms)
                assert request.group is not None
                terms.add_means(variable, parameter, missing_means(variable, parameter, request.group, terms))


def missing_means(variable: Variable, parameter: str, group: GroupKey, terms: Terms) -> tuple[Origin, ...]:
    """Without the columns that do not vary, or that the formula's other terms reproduce."""
    linear, rows = variable.predictors[parameter], variable.measurements(terms.sample).rows
    assert isinstance(linear, Linear)
    exposures, grouping = _with_latent_means(linear, group, terms), terms.sample.grouping(group)
    found = []
    for place, term in enumerate(linear.terms):
        source = Written(variable.name, parameter, place)
        if not term.is_slope or term.factors or not grouping.varies(term.plug_in, rows.selected).any():
            continue
        if not is_made_from(term, exposures) and not any(_is_copy(source, other, terms) for other in exposures):
            is_whole = len(term.expressions) == 1 and term.mean_of is None
            mean = Between(exact_text(term.expressions[0]), group) if is_whole else Mean(source, group)
            varies = np.ptp(terms[mean].plug_in, axis=0) > rounding_of(term.plug_in).max()
            found += [terms.kept(mean, varies)] if varies.any() else []
    if not found:
        return ()
    known = [term for term in linear.slopes if not term.factors]
    masks = independent_in_terms([*known, *(on_rows(terms[mean], rows) for mean in found)])[len(known) :]
    return tuple(terms.kept(mean, mask) for mean, mask in zip(found, masks, strict=True) if mask.any())


def _with_latent_means(linear: Linear, group: GroupKey, terms: Terms) -> list[Variable]:
    means = (special for lazy in linear.expressions() for special in specials(lazy) if special.uses_latent_mean)
    return [terms.variables[s.variable] for s in means if s.group and terms.sample.are_same(s.group, group)]


def _is_copy(source: Origin, exposure: Variable, terms: Terms) -> bool:
    return is_function_of(terms.exposure(exposure.name, terms.sample), terms.observed(source, terms.sample))


def _check_latent_terms(variable: Variable, parameter: str, request: Special, terms: Terms) -> None:
    """A term with unknown values has no observed mean."""
    linear, group = variable.predictors[parameter], request.group
    assert isinstance(linear, Linear) and group is not None
    exposures = _with_latent_means(linear, group, terms)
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
