"""Standardises the slopes and sds that each group of a series has, by the group's own least squares.

Like any sites, these only decide how fast the sampler mixes.
"""

import math
from collections.abc import Iterator

import numpy as np

from latentmundlak.collapse.density import Density
from latentmundlak.collapse.elimination import Square, eliminable, eliminate
from latentmundlak.design.records import Linear, Variable
from latentmundlak.expression.nodes import ZERO, Node, StandardNormal, add_all, data, leaves
from latentmundlak.graph import slopes
from latentmundlak.graph.builder import Builder
from latentmundlak.spec.terms import GroupKey
from latentmundlak.support.sums import summing_matrix

_PRIOR_ROWS = 3  # that draw a group's own variance towards the common one


def with_own_regressions(builder: Builder, density: Density) -> Density:
    loose = [normal for normal in density.sampled() if normal not in density.standardised]
    sites = [
        site
        for variable in builder.design.variables.values()
        if loose and variable.series
        for site in _sites(builder, variable, variable.series.clock.group)
    ]
    normals = leaves([site.residual for site in sites], StandardNormal)
    others: dict[Node, Node] = {
        n: ZERO for n in normals if n not in loose or all(site.unit is not n.unit for site in sites)
    }
    sites = [site for site in (site.changed(others) for site in sites) if leaves([site.residual], StandardNormal)]
    found = eliminate(sites, eliminable(sites, set(), set(), math.inf))
    return density.standardised_by(found) if found.values else density


def _sites(builder: Builder, variable: Variable, group: GroupKey) -> Iterator[Square]:
    linear, measured, unit = variable.main, builder.measurements(variable), builder.units.group(group)
    grouping, rows = builder.sample.grouping(group), np.flatnonzero(measured.observed)
    summing, codes = summing_matrix(grouping.codes[rows], unit.size), grouping.codes[rows]
    counts, means = np.bincount(codes, minlength=unit.size), grouping.means(measured.primary[rows], rows)

    def within(columns: np.ndarray) -> np.ndarray:
        return np.asarray(columns[rows] - grouping.means(columns[rows], rows)[codes])

    places = [place for place in variable.places() if variable.term_at(place).is_slope]
    common = [place for place in places if not place.is_effect and not variable.term_at(place).is_mean_only]
    columns = within(np.hstack([np.zeros((builder.sample.size, 1)), *(variable.term_at(p).plug_in for p in common)]))
    pooled = np.linalg.lstsq(columns, within(measured.primary))[0]
    residuals = within(measured.primary) - columns @ pooled
    variances = (summing @ residuals**2 + _PRIOR_ROWS * residuals.var()) / (counts + _PRIOR_ROWS)
    if not variances.all():
        return
    # The variance of a mean of autocorrelated rows is about that of half as many independent ones.
    yield Square(data(means, unit) - builder.group_part(variable, group), data(counts / (2 * variances), unit), unit)

    sigma = variable.predictors.get("sigma")
    if isinstance(sigma, Linear) and variable.coding.family.link["sigma"].name == "log":
        (log_sd,) = slopes.by_group([builder.predictor(variable, "sigma", 0)], builder.units.rows, unit)
        if log_sd.unit is unit:
            yield Square(data(np.log(variances) / 2, unit) - log_sd, data(2 * np.maximum(counts - 1, 0), unit), unit)

    ends = np.cumsum([1, *(variable.term_at(place).width for place in common)])
    usual = {
        variable.term_at(place).name: [
            own - data(b) for own, b in zip(slopes.coefficients(builder, variable, place), pooled[start:], strict=False)
        ]
        for place, start in zip(common, ends, strict=False)
    }
    own = [p for p in places if p.is_effect and builder.units.group(linear.effects[p.place].group) is unit]
    departures = [
        effect + (usual[variable.term_at(place).name][index] if variable.term_at(place).name in usual else ZERO)
        for place in own
        for index, effect in enumerate(slopes.coefficients(builder, variable, place))
    ]
    if departures:
        both = np.column_stack([within(np.hstack([variable.term_at(place).plug_in for place in own])), residuals])
        products = (summing @ (both[:, :, None] * both[:, None]).reshape(len(rows), -1)).reshape(
            unit.size, -1, both.shape[1]
        )
        root = np.linalg.cholesky(products + np.diag(1e-6 * both.var(axis=0) + 1e-300)).mT
        for index, row in enumerate(np.moveaxis(root, 1, 0)[:-1]):
            fitted = add_all(data(row[:, at], unit) * departures[at] for at in range(index, len(departures)))
            yield Square(data(row[:, -1], unit) - fitted, data(1 / variances, unit), unit)
