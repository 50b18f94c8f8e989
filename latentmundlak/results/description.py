"""What the data shows of each variable, within groups and between them. It needs no fit."""

from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.design.reading.frame import as_levels
from latentmundlak.design.reading.groups import Grouping
from latentmundlak.design.records import Design
from latentmundlak.design.stages import population_weights
from latentmundlak.design.weights import effective_counts, stage_columns
from latentmundlak.formula.calls import GroupKey
from latentmundlak.results.groupings import grouping_named, groupings_of
from latentmundlak.results.table import Table

_OVERALL = ["level", "rows", "gaps", "categories", "share_of", "mean", "sd"]
_BY_GROUP = ["groups", "singletons", "varying_groups", "within_sd", "between_sd", "icc", "reliability"]


def description_table(design: Design, by: Any) -> pd.DataFrame:
    sample, keys = design.sample, groupings_of(design)
    key = next(iter(keys), None) if by is None else grouping_named(sample, "by", by)
    keys = sorted({*keys, *filter(None, [key])}, key=lambda key: (sample.grouping(key).size, key))
    factors = {name for key in keys for name in key if len(key) == 1}
    names = [name for name in design.columns() if name not in {*factors, *stage_columns(sample.stages, sample.frame)}]
    rows = [_row(design, name, key, keys) for name in names]
    table = Table(rows, pd.Index(names, name="variable"), [*_OVERALL, *(_BY_GROUP if key else ())])
    table.attrs["group"] = key and ":".join(key)
    labels = table.columns.intersection(["categories", "share_of"])
    if table["categories"].isna().all():
        return table.drop(columns=labels)
    return table.astype({"categories": "Int64", "share_of": "str"}).fillna({"share_of": ""})


def _row(design: Design, name: str, key: GroupKey | None, coarsest_first: list[GroupKey]) -> dict[str, Any]:
    """Counts are the sample's. Means and sds are the population's, if there are sampling weights."""
    sample, weights = design.sample, population_weights(design, None)
    rows = np.flatnonzero(~sample.gaps(name) & (weights > 0))
    values, labels = _coded(sample.column(name).iloc[rows])
    gaps = sample.uncut[name].isna().sum() - np.sum(sample.gaps(name) & (weights == 0))
    row = {"level": "rows", "rows": len(rows), "gaps": int(gaps), **labels}
    is_number = labels.get("categories", 2) == 2
    if not len(rows):
        return row
    if is_number:
        row |= {"mean": np.average(values, weights=weights[rows]), "sd": np.sqrt(_variance(values, weights[rows]))}
    constant_in = (key for key in coarsest_first if _is_constant(sample.grouping(key), values, rows))
    row["level"] = ":".join(next(constant_in, ("rows",)))
    if key is None:
        return row
    grouping = sample.grouping(key)
    counts = np.bincount(grouping.codes[rows], minlength=grouping.size)
    varying = np.unique(grouping.codes[rows][grouping.varies(values, rows)])
    row |= {"groups": np.count_nonzero(counts), "singletons": np.sum(counts == 1), "varying_groups": len(varying)}
    return row | (_components(design, key, values, rows, bool(len(varying))) if is_number else {})


def _variance(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.cov(values, aweights=weights)) if len(values) > 1 else np.nan


def _coded(column: pd.Series) -> tuple[np.ndarray, dict[str, Any]]:
    """Numbers as they are. Labels become their places, which for two is the indicator of the second."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=float), {}
    levels = as_levels(column)
    share = {"share_of": str(levels.categories[1])} if len(levels.categories) == 2 else {}
    return levels.codes.astype(float), {"categories": len(levels.categories), **share}


def _is_constant(grouping: Grouping, values: np.ndarray, rows: np.ndarray) -> bool:
    """One value to each group shows nothing."""
    return len(np.unique(grouping.codes[rows])) < len(rows) and not grouping.varies(values, rows).any()


def _components(design: Design, key: GroupKey, values: np.ndarray, rows: np.ndarray, varies: bool) -> dict[str, float]:
    """By the analysis of variance for groups of unequal size. `between_sd` is that of the groups' true means."""
    grouping, weights = design.sample.grouping(key), population_weights(design, None)[rows]
    codes, means = grouping.codes[rows], grouping.means(values, rows)
    is_met = np.bincount(codes, minlength=grouping.size) > 0
    if not 1 < is_met.sum() < len(rows):
        return {}
    sizes, groups = effective_counts(codes, weights, grouping.size)[is_met], population_weights(design, key)[is_met]
    within, between = 0.0, _variance(means[is_met], groups)
    if varies:
        counts = groups * sizes
        shares, totals = counts / counts.sum(), np.bincount(codes, weights, grouping.size)[is_met]
        within = weights @ np.square(values - means[codes]) / (totals @ (1 - 1 / sizes))
        noise = within * (shares * (1 - shares)) @ (1 / sizes) / (1 - shares @ shares)
        between = max(_variance(means[is_met], counts) - noise, 0)
    found = {"within_sd": np.sqrt(within), "between_sd": np.sqrt(between)}
    if not within + between:
        return found
    reliability = np.average(between / (between + within / sizes), weights=groups)
    return found | {"icc": between / (between + within), "reliability": reliability}
