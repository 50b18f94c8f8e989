"""Finds the terms of a predictor that are constant, or that others reproduce."""

import numpy as np

from latentmundlak.design.columns import Term, independent_in_terms
from latentmundlak.design.reading.names import error_at
from latentmundlak.design.records import Linear, Variable
from latentmundlak.errors import ModelError, listing, warn
from latentmundlak.formula.calls import specials


def check_varies(term: Term, linear: Linear) -> None:
    if term.width == 0 or (term.kind == "categoric" and term.width == 1 and np.ptp(term.plug_in) == 0):
        raise ModelError(f"The term '{linear.prefix}{term.name}' has only 1 category!")
    if (np.ptp(term.plug_in, axis=0) <= 1e-14 * np.abs(term.means)).all():
        raise ModelError(f"The term '{linear.prefix}{term.name}' is constant! Remove it from the formula.")


def check_collinearity(variable: Variable, linear: Linear) -> None:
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
