"""Refuses the terms of a series that the model cannot honour."""

from collections.abc import Iterator

from latentmundlak.design.columns import Term
from latentmundlak.design.lags import first_values, no_single_step
from latentmundlak.design.records import Linear, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.formula.calls import TRAITS, GroupKey, Lazy, Special, column_names, exact_text, specials
from latentmundlak.formula.description import NonlinearSpec


def can_be_series(variable: Variable) -> bool:
    spec, coding = variable.spec, variable.coding
    is_plain = (
        spec.level is None and spec.additions.subset is None and not isinstance(spec.response.main, NonlinearSpec)
    )
    return is_plain and coding.is_gaussian and coding.family.link["mu"].name == "identity"


def series_terms(variables: dict[str, Variable]) -> Iterator[tuple[Special, Variable, Variable]]:
    """Each term that asks for a series, with the variable whose formula holds it and the one that it is about."""
    for user in variables.values():
        for special in user.spec.response.specials():
            if special.kind == "ar":
                yield special, user, user
            elif special.is_latent_lag:
                yield special, user, variables[special.x.variable]
            elif special.kind == "latent" and special.time:
                yield special, user, variables[special.variable]


def check_series_terms(variables: dict[str, Variable], sample: Sample) -> None:
    for term, user, subject in series_terms(variables):
        assert term.group is not None
        own = user.spec.response.specials()
        if not can_be_series(subject):
            remedy = f" For other families, write lag({subject.name}, ...) + first({subject.name}, ...)."
            raise term.place.error(
                f"{term} needs a Gaussian {subject.name} on the rows, with a linear formula and the identity link, "
                f"and without censoring, truncation or subset().{remedy * (subject is user)}"
            )
        if sample.grouping(term.group).counts.max() < 3 and (subject is user or term.kind == "latent"):
            raise term.place.error(f"{term} is not identified: it needs groups with at least three occasions.")
        if term.kind != "lag" and not (sample.previous(term, subject.spec.response.expression)[1] == 1).any():
            raise no_single_step(term)
        if term.kind == "ar" and getattr(user.spec.response.main, "ar", ()) != (term,):
            raise term.place.error(f"{term} must be added by itself, once, to the formula of the mean.")
        if term.kind == "ar" and (lag := next((other for other in own if other.is_latent_lag), None)):
            raise term.place.error(f"{term} beside {lag} would reach two steps back. Keep one.")
    for variable in variables.values():
        columns = set(column_names(variable.spec.response.expression))
        for first in (special for special in variable.spec.response.specials() if special.kind == "first"):
            if columns.intersection(column_names(first.x)) and (is_own := first_values(sample, first)[1]).any():
                raise first.place.error(
                    f"{first} would predict itself in rows {sample.row_labels(is_own)}. It belongs beside the observed "
                    f"lag({first.x}, ...), where dropna=True leaves those rows out."
                )


def is_same_term(first: Lazy, second: Lazy) -> bool:
    """A latent-centred lag has two spellings."""
    if all(isinstance(lazy, Special) and lazy.is_latent_lag for lazy in (first, second)):
        return bool(first.x.variable == second.x.variable)
    return exact_text(first) == exact_text(second)


def place_in(term: Term, lazy: Lazy) -> int | None:
    """Where the expression stands among those that the term multiplies."""
    places = (place for place, own in enumerate(term.expressions) if is_same_term(own, lazy))
    return next(places, None) if term.is_slope and term.mean_of is None else None


def varies_within(
    term: Term, variable: Variable, group: GroupKey, variables: dict[str, Variable], sample: Sample
) -> bool:
    """Whether its observed columns or its latent factors take several values in a group."""
    rows = variable.measurements(sample).rows
    for special in (s for factor in term.factors for s in specials(factor.expression) if s.is_latent):
        own = variables[special.variable].spec.unit if special.kind in ("me", "mi") else None
        if not (own := special.group if special.is_by_group else own) or not sample.nests(group, own):
            return True
    return bool(sample.grouping(group).varies(term.observed(rows), rows.selected).any())


def check_traits(variables: dict[str, Variable], sample: Sample) -> None:
    written = (special for variable in variables.values() for special in variable.spec.response.specials())
    for trait in (special for special in written if special.kind in TRAITS):
        assert trait.group is not None
        subject, name = variables[trait.variable], ":".join(trait.group)
        linear = subject.predictors.get("sigma" if trait.term is None else subject.parent)
        if not isinstance(linear, Linear) or subject.coding.coefficient_levels:
            linear = Linear("", [], [])
        parts: list[tuple[Term, GroupKey | None]] = [(effect.term, effect.group) for effect in linear.effects]
        parts += [(term, None) for term in linear.terms]
        if trait.term is None:
            wanted = f"'sigma ~ (1|{name})' in the bf() of {subject.name}"
            if subject.spec.additions.residual_se is not None:
                raise trait.place.error(f"{trait} is refused beside se(), which gives each row an sd of its own.")
        else:
            wanted = f"({trait.term}|{name}) in the formula of {subject.name}, where it must have one column"
            places = [(term, group, place_in(term, trait.term)) for term, group in parts]
            is_single = any(place is not None for *_, place in places) and sample.dummies(trait.term).shape[1] == 1
            parts = [(term.without(place), group) for term, group, place in places if place is not None and is_single]
        if not any(group and sample.are_same(group, trait.group) for _, group in parts):
            raise trait.place.error(f"{trait} needs {wanted}.")
        for term, group in parts:
            is_finer = group and not sample.nests(trait.group, group)
            if is_finer or varies_within(term, subject, trait.group, variables, sample):
                cause = f"the effects of {':'.join(group)}" if group and is_finer else term.name
                raise trait.place.error(f"{trait} has no one value in each {name}, because of {cause}.")
