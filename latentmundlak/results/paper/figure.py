"""A paper's figure of the effects."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from latentmundlak.errors import ModelError
from latentmundlak.results.effects import PER_UNIT, Effect
from latentmundlak.results.paper.wording import Subject, decimals_for, number
from latentmundlak.results.scalars import estimate
from latentmundlak.results.style import BLUE, GREEN, INK, MUTED, VERMILION, literal, tidy, wrapped

_MOST_DEFAULT_PANELS = 8
_STYLES = {"within": (BLUE, "o"), "contextual": (VERMILION, "D"), "between": (GREEN, "s")}


def plot_effects(subject: Subject) -> Any:
    """A panel for each exposure and unit, because effects in different units share no axis."""
    panels: dict[tuple[str, str], list[Effect]] = {}
    for effect in (effect for effect in subject.effects if effect.effect != "reliability"):
        if not subject.exposures or subject.rank(effect) < len(subject.exposures):
            panels.setdefault((subject.heading(effect), effect.scale), []).append(effect)
    if not panels:
        raise ModelError("The model has no latent(), between() or within() term whose effects could be plotted.")
    if not subject.exposures and len(panels) > _MOST_DEFAULT_PANELS:
        raise ModelError(f"The model's effects would fill {len(panels)} panels. Choose some variables with exposures=.")
    titles = [[wrapped(subject.title(effect), 32) for effect in effects] for effects in panels.values()]
    heights = [len(own) * (0.18 + 0.14 * max(title.count("\n") + 1 for title in own)) for own in titles]
    headings = [wrapped(heading, 48) for heading, _ in panels]
    labels = [wrapped(_axis_label(subject, effects[0]), 56) for effects in panels.values()]
    height = sum(heights) + 0.95 * len(panels) + 0.18 * sum(text.count("\n") for text in (*headings, *labels))
    figure, grid = plt.subplots(
        len(panels), figsize=(6.5, height), height_ratios=heights, squeeze=False, layout="constrained"
    )
    figure.get_layout_engine().set(hspace=0.08)
    for axes, effects, own, heading, label in zip(grid.flat, panels.values(), titles, headings, labels, strict=True):
        _panel(axes, effects, subject.prob)
        axes.set_yticks(range(len(own)), own)
        axes.set_title(heading, loc="left", fontsize=10.5, fontweight="bold", color=INK)
        axes.set_xlabel(label, fontsize=9, color=INK)
    key = {"xy": (1, 1), "xycoords": "axes fraction", "xytext": (8, 6), "textcoords": "offset points"}
    grid[0, 0].annotate(literal(f"Mean [{subject.interval}]"), **key, fontsize=9, color=MUTED)
    return figure


def _axis_label(subject: Subject, effect: Effect) -> str:
    response = subject.label(effect.response)
    if effect.is_ratio or subject.is_risk:
        return f"{effect.scale.capitalize()}, for {response}"
    if subject.scale == "standardized":
        return f"Standardised effect on {response}"
    link = subject.link_scale if subject.scale == "link" and effect.response == subject.fit.design.outcome.name else ""
    expected = "expected " * (subject.scale == "response")
    unit = f" {PER_UNIT}" if effect.scale == PER_UNIT else f", {effect.scale}"
    return f"Change in {expected}{response}" + f" ({link} scale)" * bool(link) + unit


def _panel(axes: Any, effects: list[Effect], prob: float) -> None:
    tidy(axes, ("top", "right", "left"))
    axes.tick_params(axis="y", length=0, labelsize=10)
    axes.axvline(float(effects[0].is_ratio), color=MUTED, linestyle="--", linewidth=0.9, zorder=1)
    texts, decimals = [], decimals_for([effect.draws.std() for effect in effects])
    for place, effect in enumerate(effects):
        mean, _, lower, upper = estimate(effect.draws, prob, is_ratio=effect.is_ratio).values()
        color, marker = _STYLES.get(effect.effect.removeprefix("indirect_"), (MUTED, "^"))
        face = "white" if effect.effect.startswith("indirect_") else color
        axes.plot([lower, upper], [place, place], color=color, linewidth=1.8, solid_capstyle="butt")
        axes.plot(mean, place, marker, color=color, markerfacecolor=face, markersize=5.5)
        texts.append("{} [{}, {}]".format(*(number(value, decimals[place]) for value in (mean, lower, upper))))
    axes.set_ylim(len(effects) - 0.5, -0.5)
    numbers = axes.secondary_yaxis("right")
    numbers.set_yticks(range(len(effects)), texts)
    numbers.tick_params(length=0, pad=8, labelsize=9, labelcolor=INK)
    numbers.spines[:].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if effects[0].is_ratio:
        _as_ratios(axes)


def _as_ratios(axes: Any) -> None:
    axes.set_xscale("log")
    lowest, highest = axes.get_xlim()
    decades = np.log10(highest / lowest)
    axes.xaxis.set_major_locator(
        MaxNLocator(5) if decades < 0.8 else LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,))
    )
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
