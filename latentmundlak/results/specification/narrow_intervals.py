"""Looks for coefficients whose intervals are far narrower than the robust ones."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from latentmundlak.design.records import Design, Linear
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import GroupKey, column_names
from latentmundlak.results.clusters import Clusters, standardised
from latentmundlak.results.fit import Fit
from latentmundlak.results.groupings import groupings_of
from latentmundlak.results.robust import LEAST_DRAWS, Robust, Spread
from latentmundlak.results.specification.finding import Finding

_TOLERATED = 1.25  # at this ratio of sds, a 95% interval covers 88%
_FALSE_ALARMS = 0.002
_LEAST_GROUPS, _MOST_COEFFICIENTS, _MOST_ROWS, _MOST_NODES = 15, 8, 8_000, 81


def narrow_intervals(fit: Fit) -> Iterator[Finding]:
    if fit.is_robust:
        return
    key, coefficients = _outermost(fit.design), _coefficients(fit)
    is_known = all(variable.coding.builtin for variable in fit.design.variables.values())
    if key is None or not coefficients or not is_known or fit.size < LEAST_DRAWS:
        return
    if any(map(fit.is_deferred, _crossed_with(fit, key))):  # making their draws would take as long as the fit
        return
    name, clusters = ":".join(key), Clusters(fit, key, _MOST_ROWS)
    if clusters.quadrature.node_count > _MOST_NODES:
        return
    try:
        ratios = _ratios(Robust(clusters, name), np.array(list(coefficients.values())))
    except ModelError:
        return
    worst, (ratio, _) = max(zip(coefficients, ratios, strict=True), key=lambda pair: pair[1][::-1])
    advice = (
        f"The rows of a group of {name} depend on each other, or vary, in ways that the model leaves out: the robust "
        f"sd of {worst} is about {ratio:.1f} times the model's. Report effects(idata, robust={name!r}) and "
        f"summary(idata, robust={name!r}), which need no refit."
    )
    for label, (ratio, is_contradicted) in zip(coefficients, ratios, strict=True):
        measure = f"robust sd by {name} over the model's"
        yield Finding("narrow intervals", label, ratio, measure, is_contradicted, advice)


def _ratios(robust: Robust, draws: np.ndarray) -> list[tuple[float, bool]]:
    """A first look at all the coefficients together settles most of them."""
    slopes, curvatures = robust.clusters.slopes(standardised(draws))
    scale = robust.clusters.total / robust.clusters.size
    squares, information = scale * len(slopes) * slopes.var(axis=0), scale * curvatures.sum(axis=0)
    first = np.sqrt(squares / np.maximum(information, 1) + 1 - np.clip(information, 0, 1))
    found = [(float(ratio), False) for ratio in first]
    for index in np.flatnonzero(first > 0.95 * _TOLERATED):
        spread = robust.spread(draws[index])
        ratio = float(np.sqrt(spread.variance))
        found[index] = (ratio, ratio > _TOLERATED and _p_value(spread) < _FALSE_ALARMS / len(draws))
    return found


def _p_value(spread: Spread) -> float:
    """Of so large a variance under the model. Heavy-tailed influences count as fewer."""
    squares = np.square(spread.influences)
    df = min(spread.df, 3 * squares.sum() ** 2 / (squares @ squares))
    return float(special.chdtrc(df, df * spread.variance))


def _outermost(design: Design) -> GroupKey | None:
    """Of the groupings that lie in no other, the one with most groups."""
    found = {key: design.sample.grouping(key) for key in groupings_of(design)}
    found = {key: grouping for key, grouping in found.items() if grouping.size >= _LEAST_GROUPS}
    for key, grouping in found.items():
        if all(other.size >= grouping.size or grouping.parent_codes(other) is None for other in found.values()):
            return key
    return None


def _crossed_with(fit: Fit, key: GroupKey) -> list[str]:
    """The fitted values that the groups' likelihoods take as given."""
    grouping = fit.design.sample.grouping
    groups = {name: output.group for name, output in fit.outputs.items() if not output.is_offset}
    return [name for name, group in groups.items() if group and grouping(group).parent_codes(grouping(key)) is None]


def _coefficients(fit: Fit) -> dict[str, np.ndarray]:
    """The draws of the outcome's first slopes. Those of the exposures lead, and wide terms come last."""
    outcome = fit.design.outcome
    linear = outcome.predictors[outcome.parent]
    if not isinstance(linear, Linear):
        return {}
    exposures = {name for special in outcome.spec.response.specials() for name in column_names(special.x)}
    found: dict[str, np.ndarray] = {}
    for term in sorted(linear.slopes, key=lambda term: (exposures.isdisjoint(term.names()), term.width > 1)):
        parameter = fit.table.by_slot[linear.prefix + term.name]
        for place in list(np.ndindex(parameter.shape))[: _MOST_COEFFICIENTS - len(found)]:
            levels = [str(fit.table.coordinate(dim)[index]) for dim, index in zip(parameter.dims, place, strict=True)]
            if np.ptp(draws := fit.vector[parameter.positions[place]]) > 0:
                found[f"{parameter.name}[{', '.join(levels)}]" if levels else parameter.name] = draws
    return found
