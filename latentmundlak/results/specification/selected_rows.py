"""Looks for within slopes that the rows' sampling weights cannot mend in groups so small; see docs/surveys.md."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from latentmundlak.design.records import Linear
from latentmundlak.design.stages import level_weights, population_weights
from latentmundlak.results.fit import Fit
from latentmundlak.results.specification.finding import Finding
from latentmundlak.support.sums import summing_matrix

_FALSE_ALARMS = 0.002
_TOLERATED = 0.75  # standard errors; with so much bias, a 95% interval covers 88%
_MOST_COLUMNS = 100


def selected_rows(fit: Fit) -> Iterator[Finding]:
    """The working model is the outcome's linear regression within groups."""
    design, sample, outcome = fit.design, fit.design.sample, fit.design.outcome
    linear, measured = outcome.predictors[outcome.parent], outcome.measurements(sample)
    own = level_weights(design, sample).get(None)
    if own is None or not design.groups() or not isinstance(linear, Linear) or outcome.spec.level:
        return
    key = sample.finest_first(design.groups())[0]
    grouping, rows = sample.grouping(key), np.flatnonzero(measured.observed)
    terms = [term for term in linear.slopes if grouping.varies(term.plug_in, measured.rows.selected).any()]
    if not 0 < sum(term.width for term in terms) <= _MOST_COLUMNS:
        return
    values = np.column_stack([*(measured.on_unit(term.plug_in) for term in terms), outcome.on_rows(sample)])[rows]
    codes, own = grouping.codes[rows], own[rows]
    values = values - grouping.means(values, rows)[codes]
    values /= np.maximum(np.abs(values).max(axis=0), 1e-300)
    columns, weights = values[:, :-1], own * population_weights(design, key)[codes]
    pulls = columns * weights[:, None] @ np.linalg.pinv(columns.T @ (columns * weights[:, None]), 1e-10, hermitian=True)
    influences = pulls * (values[:, -1] - columns @ (pulls.T @ values[:, -1]))[:, None]
    shares = own**2 / np.maximum(np.bincount(codes, own**2), 1e-300)[codes]
    by_group = summing_matrix(codes, grouping.size)
    errors, biases = np.linalg.norm(by_group @ influences, axis=0), by_group @ (influences * -shares[:, None])
    total = biases.sum(axis=0)
    sizes, scores = (np.abs(total) / np.maximum(sd, 1e-12) for sd in (errors, np.linalg.norm(biases, axis=0)))
    is_found = (sizes > _TOLERATED) & (scores > -special.ndtri(_FALSE_ALARMS / 2 / len(sizes)))
    worst = np.lexsort([sizes, is_found])[-1]
    name = np.repeat([term.name for term in terms], [term.width for term in terms])[worst]
    advice = (
        f"The rows' sampling weights depend on the outcome's residuals, and the groups of {':'.join(key)} are too "
        f"small for them to make up for it: the within slope of {name} is still about {sizes[worst]:.1f} standard "
        f"errors too {'high' if total[worst] > 0 else 'low'}. Add the columns that decided a row's chance of selection "
        "as predictors, or report this bias."
    )
    measure = "bias of a within slope, in standard errors"
    yield Finding("selected rows", str(name), float(sizes[worst]), measure, bool(is_found[worst]), advice)
