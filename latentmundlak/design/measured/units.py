"""The rows on which a variable lives, and those in which it was measured."""

import numpy as np
import pandas as pd
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.measured.own_levels import as_codes
from latentmundlak.design.reading.groups import Grouping
from latentmundlak.design.reading.missing import selected_rows
from latentmundlak.design.reading.names import error_at
from latentmundlak.design.sample import Rows, Sample
from latentmundlak.errors import ModelError, listing
from latentmundlak.formula.calls import column_names
from latentmundlak.formula.variables import VariableSpec


def observed_rows(spec: VariableSpec, rows: Rows) -> np.ndarray | None:
    """Those of the rows in which the variable was measured. None stands for every row of the sample."""
    sample = rows.sample
    names = [name for name in column_names(spec.response.expression) if name in sample.frame.columns]
    is_observed: np.ndarray = np.ones(rows.size, dtype=bool)
    for name in names:
        is_observed &= ~rows.pick(sample.gaps(name))
    if spec.additions.measurement_se is not None:
        is_observed = is_observed & ~np.isposinf(rows.numbers(spec.additions.measurement_se))
    if spec.counted_by is not None:
        is_observed &= np.isin(np.arange(sample.size), _first_rows(sample.grouping(spec.counted_by), is_observed))
    return rows.selected if is_observed.all() else rows.pick(np.arange(sample.size))[is_observed]


def _first_rows(grouping: Grouping, is_observed: np.ndarray) -> np.ndarray:
    """For each group its first observed row, or else its first row."""
    rows, observed = grouping.examples.copy(), np.flatnonzero(is_observed)[::-1]
    rows[grouping.codes[observed]] = observed
    return rows


def own_rows(spec: VariableSpec, sample: Sample) -> Rows:
    """One row per element of the variable's unit, or those that subset() selects."""
    if spec.unit is None:
        return sample.rows(selected_rows(sample, spec))
    if spec.additions.index is not None:
        return _indexed_rows(spec, sample)
    grouping = sample.grouping(spec.unit)
    for lazy in filter(None, [spec.response.expression, spec.additions.measurement_se]):
        sample.require(column_names(lazy), complete=False)
        is_column = isinstance(lazy, LazyVariable) and not spec.is_me
        values = as_codes(sample.column(lazy.name)) if is_column else sample.all_rows.numbers(lazy)
        # In new data a fitted group keeps its fitted value, whatever its rows say.
        counts = np.isfinite(values) & (True if grouping.fitted is None else grouping.fitted[grouping.codes] < 0)
        varies = grouping.varies(values[counts], np.flatnonzero(counts)) if counts.any() else counts[:0]
        if varies.any():
            groups = listing(grouping.labels[np.unique(grouping.codes[counts][varies])])
            raise error_at(
                lazy,
                f"{lazy} varies within the groups {groups} "
                f"of {grouping.name}, but {spec.name} has one value per group here. Drop gr=, or use latent().",
            )
    observed = observed_rows(spec, sample.all_rows)
    return sample.rows(
        grouping.examples if observed is None else _first_rows(grouping, np.isin(np.arange(sample.size), observed))
    )


def _indexed_rows(spec: VariableSpec, sample: Sample) -> Rows:
    """The rows that index() labels, in the order of the groups that idx= forms."""
    assert spec.unit is not None and spec.additions.index is not None
    index, (idx,) = spec.additions.index, spec.unit
    sample.require([index, idx], complete=False)
    selected, wanted = selected_rows(sample, spec), sample.column(idx)
    rows = np.arange(sample.size) if selected is None else selected
    labels = sample.column(index).iloc[rows]
    fitted = sample.training.grouping(spec.unit).index if sample.is_new else None
    if fitted is not None:  # a fitted value needs no row of its own, so any row that asks for it stands in
        stand_ins = wanted[wanted.isin(fitted) & ~wanted.isin(labels)].drop_duplicates()
        rows, labels = np.append(rows, stand_ins.index), pd.concat([labels, stand_ins])
    if (is_unmatched := (~wanted.isin(labels) & wanted.notna()).to_numpy()).any():
        dropped = " dropna=True may have left that row out." if len(sample.uncut) > sample.size else ""
        raise ModelError(
            f"mi({spec.name}, idx={idx}) asks for {listing(wanted[is_unmatched].unique())} in rows "
            f"{sample.row_labels(is_unmatched)}, but no row of {spec.name} has that index({index}).{dropped}"
        )
    keys = Grouping.of(index, [labels])
    if keys.size < len(rows):
        repeated = listing(keys.labels[keys.counts > 1])
        raise ModelError(f"index({index}) of {spec.name} must label one row each, but {repeated} label several.")
    codes = np.maximum(keys.index.get_indexer(wanted), 0)
    places = None if fitted is None else fitted.get_indexer(keys.index)
    sample.set_grouping(spec.unit, Grouping(idx, codes, keys.levels, places))
    return sample.rows(rows[keys.examples])
