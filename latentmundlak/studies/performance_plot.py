"""The figure of a simulation study."""

import itertools
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from latentmundlak.results.effects import PER_UNIT
from latentmundlak.results.style import BLUE, GREEN, INK, MUTED, ORANGE, PURPLE, SKY, VERMILION, chosen, literal, tidy

_TITLES = {
    "bias": "Bias",
    "relative_bias": "Relative bias",
    "rmse": "RMSE",
    "coverage": "Coverage of the 95% HDI",
    "width": "Width of the 95% HDI",
    "power": "Power",
}
_IDEALS = {"bias": 0.0, "relative_bias": 0.0, "coverage": 0.95}
_COLORS, _MARKERS = (VERMILION, BLUE, GREEN, PURPLE, ORANGE, SKY, INK), "osD^vP<X>*"


def plot(table: pd.DataFrame, factors: list[str], quantity: str, x: str | None, measures: Sequence[str]) -> Any:
    chosen(quantity, table["quantity"], "quantity")
    measures, table = chosen(measures, _TITLES, "measure"), table[table["quantity"] == quantity]
    varied = [name for name in factors if table[name].nunique(dropna=False) > 1]
    x = next(iter(varied), None) if x is None else chosen(x, factors, "condition")[0]
    others = [name for name in varied if name != x]
    facets = list(table.groupby(others, sort=False, dropna=False)) if others else [((), table)]
    series = table["estimator"] + table["scale"].map(lambda scale: "" if scale in (PER_UNIT, "") else f" ({scale})")
    styles: dict[str, Any] = {
        name: {"color": color, "marker": marker, "markersize": 4.5}
        for name, color, marker in zip(series.unique(), itertools.cycle(_COLORS), itertools.cycle(_MARKERS))
    }
    ticks = table[x].map(_text) if x else pd.Series("", table.index)
    size = (max(2.8 * len(measures), 5), 2.2 * len(facets) + 1.1)
    figure, grid = plt.subplots(
        len(facets), len(measures), figsize=size, sharex=True, squeeze=False, layout="constrained"
    )
    for panels, (levels, rows) in zip(grid, facets, strict=True):
        label = "\n".join(f"{name} = {_text(level)}" for name, level in zip(others, levels, strict=True))
        panels[0].set_ylabel(literal(label), fontsize=10, color=INK)
        for axes, measure in zip(panels, measures, strict=True):
            _panel(axes, rows, measure, series, ticks, styles)
    for top, bottom, measure in zip(grid[0], grid[-1], measures, strict=True):
        top.set_title(_TITLES[measure], loc="left", fontsize=10.5, fontweight="bold", color=INK)
        bottom.set_xlabel(literal(x or ""), fontsize=10, color=INK)
    key = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(
        key, [literal(name) for name in styles], loc="outside lower center", ncols=4, frameon=False, fontsize=9
    )
    figure.suptitle(literal(f"Estimates of {quantity}; bars are 95% Monte Carlo intervals"), fontsize=10, color=MUTED)
    return figure


def _text(level: Any) -> str:
    return "default" if pd.isna(level) is True else f"{level:g}" if isinstance(level, float) else str(level)


def _panel(
    axes: Any, rows: pd.DataFrame, measure: str, series: pd.Series, ticks: pd.Series, styles: dict[str, Any]
) -> None:
    tidy(axes)
    levels = pd.Index(ticks.unique())
    for index, (name, style) in enumerate(styles.items()):
        own = rows[series[rows.index] == name]
        places = levels.get_indexer(ticks[own.index]) + 0.2 * (index - (len(styles) - 1) / 2) / len(styles)
        order = np.argsort(places)
        values, errors = own[measure].to_numpy()[order], own[f"{measure}_mcse"].to_numpy()[order]
        axes.errorbar(places[order], values, 1.96 * errors, linewidth=1.3, elinewidth=1, **style)
    if measure in _IDEALS:
        axes.axhline(_IDEALS[measure], color=INK, linestyle="--", linewidth=0.9, zorder=1)
    else:
        axes.set_ylim(bottom=0)
    if measure in ("coverage", "power"):
        axes.set_ylim(-0.04, 1.04)
    if measure in ("coverage", "power", "relative_bias"):
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xticks(range(len(levels)), [literal(level) for level in levels])
    axes.set_xlim(-0.4, len(levels) - 0.6)
