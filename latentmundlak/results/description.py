"""What the data shows of each variable, within groups and between them. It needs no fit."""

from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.design.frame import as_levels
from latentmundlak.design.groups import Grouping
from latentmundlak.design.records import Design
from latentmundlak.design.sample import Sample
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
    names = [name for name in design.columns() if name not in factors]
    rows = [_row(sample, name, key, keys) for name in names]
    table = Table(rows, pd.Index(names, name="variable"), [*_OVERALL, *(_BY_GROUP if key else ())])
    table.attrs["group"] = key and ":".join(key)
    labels = table.columns.intersection(["categories", "share_of"])
    if table["categories"].isna().all():
        return table.drop(columns=labels)
    return table.astype({"categories": "Int64"}).fillna({"share_of": ""})


def _row(sample: Sample, name: str, key: GroupKey | None, coarsest_first: list[GroupKey]) -> dict[str, Any]:
    rows = np.flatnonzero(~sample.gaps(name))
    values, labels = _coded(sample.column(name).iloc[rows])
    row = {"level": "rows", "rows": len(rows), "gaps": int(sample.uncut[name].isna().sum()), **labels}
    is_number = labels.get("categories", 2) == 2
    if not len(rows):
        return row
    if is_number:
        row |= {"mean": values.mean(), "sd": pd.Series(values).std()}
    constant_in = (key for key in coarsest_first if _is_constant(sample.grouping(key), values, rows))
    row["level"] = ":".join(next(constant_in, ("rows",)))
    if key is None:
        return row
    grouping = sample.grouping(key)
    counts = np.bincount(grouping.codes[rows], minlength=grouping.size)
    varying = np.unique(grouping.codes[rows][grouping.varies(values, rows)])
    row |= {"groups": np.count_nonzero(counts), "singletons": np.sum(counts == 1), "varying_groups": len(varying)}
    return row | (_components(grouping, values, rows, counts, bool(len(varying))) if is_number else {})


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


def _components(
    grouping: Grouping, values: np.ndarray, rows: np.ndarray, counts: np.ndarray, varies: bool
) -> dict[str, float]:
    """By the analysis of variance for groups of unequal size. `between_sd` is that of the groups' true means."""
    means, sizes = grouping.means(values, rows), counts[counts > 0]
    if not 1 < len(sizes) < len(rows):
        return {}
    if varies:
        within = np.square(values - means[grouping.codes[rows]]).sum() / (len(rows) - len(sizes))
        mean_square = counts @ np.square(means - values.mean()) / (len(sizes) - 1)
        between = max(mean_square - within, 0) * (len(sizes) - 1) / (len(rows) - sizes @ sizes / len(rows))
    else:
        within, between = 0.0, means[counts > 0].var(ddof=1)
    found = {"within_sd": np.sqrt(within), "between_sd": np.sqrt(between)}
    if not within + between:
        return found
    return found | {"icc": between / (between + within), "reliability": np.mean(between / (between + within / sizes))}
