"""The forest plot of a comparison."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.results.effects import PER_UNIT
from latentmundlak.results.style import BLUE, FAINT, INK, MUTED, VERMILION, chosen, tidy, wrapped
from latentmundlak.studies.quantities import BIASED, NOT_CONVERGED
from latentmundlak.studies.truth import true_value, truth_of

MOST_COLUMNS, MOST_DEFAULT_PANELS = 3, 9
_TRUTH: dict[str, Any] = {"color": INK, "linestyle": "--", "linewidth": 1}
_WARNINGS = {BIASED: "biased in small groups", NOT_CONVERGED: "not converged"}
_TITLES = {"within": "Within effect", "contextual": "Contextual effect", "between": "Between effect"}


def plot(
    table: pd.DataFrame,
    kinds: Mapping[str, str],
    truth: Any,
    quantities: Sequence[str] | None,
    title: str | None,
    note: str,
) -> Any:
    values = {} if truth is None else truth_of(truth)
    if not isinstance(truth, pd.DataFrame):
        _check_names(values, kinds)
    if {"within", "contextual"} <= values.keys():
        values = {"between": values["within"] + values["contextual"], **values}
    shown = _default_panels(kinds, values) if quantities is None else chosen(quantities, kinds, "quantity")
    estimators = [wrapped(name, 28) for name in dict.fromkeys(table["estimator"])]
    headings = [wrapped(_TITLES.get(quantity, quantity), 28) for quantity in shown]
    columns = 2 if len(shown) == 4 else min(len(shown), MOST_COLUMNS)
    rows = math.ceil(len(shown) / columns)
    width = max(3.3 * columns + 0.3 + 0.09 * max(len(line) for name in estimators for line in name.split("\n")), 5.5)
    title = title and wrapped(title, int(9 * width))
    panel = max(0.44, 0.19 * _lines(estimators) + 0.06) * len(estimators) + 0.55 + 0.2 * _lines(headings)
    size = (width, rows * panel + 0.4 + 0.2 * bool(note) + (0.13 + 0.22 * _lines([title]) if title else 0))
    figure, grid = plt.subplots(rows, columns, figsize=size, sharey=True, squeeze=False, layout="constrained")
    figure.get_layout_engine().set(wspace=0.05)
    for axes, quantity, heading in zip(grid.flat, shown, headings, strict=False):
        _panel(axes, table[table["quantity"] == quantity], values)
        axes.set_title(heading, loc="left", fontsize=11, fontweight="bold", color=INK)
    for axes in grid.flat[len(shown) :]:
        axes.remove()
    grid[0, 0].set_yticks(range(len(estimators)), estimators)
    grid[0, 0].set_ylim(len(estimators) - 0.5, -0.5)
    key = {"ncols": 4, "frameon": False, "fontsize": 9, "title": note, "title_fontsize": 9}
    figure.legend(handles=_key(bool(values), "conditional" in estimators), loc="outside lower center", **key)
    if title:
        figure.suptitle(title, fontsize=12, color=INK)
    return figure


def _lines(labels: list[str]) -> int:
    return max(label.count("\n") for label in labels) + 1


def _check_names(truth: Mapping[str, float], kinds: Mapping[str, str]) -> None:
    for key in truth:
        name = key.partition(" per ")[0]
        if key not in kinds and name not in kinds and name not in _TITLES:
            raise ModelError(
                f"truth= names {key!r}, which is not a quantity.{near_miss(key, kinds)} They are {listing(kinds, 20)}."
            )


def _default_panels(kinds: Mapping[str, str], truth: Mapping[str, float]) -> list[str]:
    has_effects = "effect" in kinds.values()
    names = [name for name, kind in kinds.items() if kind in ("effect", "slope") or name in truth or not has_effects]
    return names[:MOST_DEFAULT_PANELS]


def _panel(axes: Any, rows: pd.DataFrame, truth: Mapping[str, float]) -> None:
    tidy(axes, ("top", "right", "left"))
    axes.tick_params(axis="y", length=0, labelsize=10)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    truths = [true_value(truth, row.quantity, row.scale) for row in rows.itertuples()]
    _draw_truths(axes, truths)
    ends = pd.Series([*rows["hdi99_lb"], *rows["hdi99_ub"], *truths]).dropna()
    lowest, highest = (ends.min(), ends.max()) if len(ends) else (0.0, 1.0)
    span = (highest - lowest) or 1.0
    axes.set_xlim(lowest - 0.08 * span, highest + 0.08 * span)
    typical_sd = rows["sd"][rows["sd"] > 0].median()
    decimals = int(np.clip(-math.floor(math.log10(typical_sd)), 2, 12)) if typical_sd > 0 else 2
    for place, row in enumerate(rows.itertuples()):
        if place % 2 == 0:
            axes.axhspan(place - 0.5, place + 0.5, color=FAINT, linewidth=0, zorder=0)
        if math.isnan(row.mean):
            position = axes.get_yaxis_transform()
            axes.text(0.02, place, row.status, transform=position, va="center", style="italic", **_label(place, MUTED))
        else:
            _draw_estimate(axes, place, row, decimals, (row.mean - lowest) / span)


def _label(place: int, color: str) -> dict[str, Any]:
    """On the row's own background, so that a dashed line does not strike it through."""
    box = {"facecolor": "white" if place % 2 else FAINT, "edgecolor": "none", "pad": 0.6}
    return {"fontsize": 8.5, "color": color, "bbox": box, "zorder": 3, "in_layout": False}


def _draw_truths(axes: Any, truths: list[float]) -> None:
    """One line for each run of rows whose estimates share a scale."""
    start = 0
    for value, run in itertools.groupby(truths):
        end = start + len(list(run))
        if not math.isnan(value):
            axes.plot([value, value], [start - 0.5, end - 0.5], zorder=2, **_TRUTH)
        start = end


def _draw_estimate(axes: Any, place: int, row: Any, decimals: int, position: float) -> None:
    color, height = VERMILION if row.status in _WARNINGS else BLUE, place + 0.17
    for lower, upper, width in ((row.hdi99_lb, row.hdi99_ub, 1.1), (row.hdi95_lb, row.hdi95_ub, 3.4)):
        axes.plot([lower, upper], [height, height], color=color, linewidth=width, solid_capstyle="butt", zorder=4)
    axes.plot(
        row.mean, height, "o", color=color, markerfacecolor="white", markersize=5.5, markeredgewidth=1.3, zorder=5
    )
    value = f"{row.mean:z.{decimals}f}".replace("-", "\N{MINUS SIGN}") + (
        "" if row.scale == PER_UNIT else f" {row.scale}"
    )
    text = ", ".join(filter(None, [value, _WARNINGS.get(row.status)]))
    # A long label slides inwards, to stay inside the panel.
    is_long = len(text) > 12
    anchor, align = (row.mean, "center")
    if is_long and not 0.3 < position < 0.7:
        anchor, align = (row.hdi99_lb, "left") if position <= 0.3 else (row.hdi99_ub, "right")
    axes.text(anchor, place - 0.2, text, ha=align, va="center", **_label(place, INK if color == BLUE else color))


def _key(has_truth: bool, has_likelihood: bool) -> list[Line2D]:
    centre, interval = ("estimate", "interval") if has_likelihood else ("posterior mean", "HDI")
    point: dict[str, Any] = {"marker": "o", "markerfacecolor": "white", "markeredgewidth": 1.3, "linestyle": ""}
    return [
        Line2D([], [], color=BLUE, label=centre, **point),
        Line2D([], [], color=BLUE, linewidth=3.4, label=f"95% {interval}"),
        Line2D([], [], color=BLUE, linewidth=1.1, label=f"99% {interval}"),
        *([Line2D([], [], label="true value", **_TRUTH)] if has_truth else []),
    ]
