"""A picture of the lagged effects among the members of a series."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Circle, FancyArrowPatch

from latentmundlak.errors import ModelError
from latentmundlak.results.effects import Effect
from latentmundlak.results.scalars import estimate
from latentmundlak.results.style import BLUE, INK, MUTED, VERMILION, literal, wrapped

_RADIUS, _BEND = 0.24, 0.28  # of a variable's disc, on a circle of radius one; of an arrow


def plot_network(effects: list[Effect], prob: float, labels: dict[str, str]) -> Any:
    """An arrow's width is its effect's size. It is dashed if the interval holds zero."""
    lagged = [effect for effect in effects if effect.effect == "lagged"]
    if not lagged:
        raise ModelError("The model has no network: no series in it has a lag(..., latent=True).")
    names = list(dict.fromkeys(name for effect in lagged for name in (effect.response, effect.variable)))
    angles = np.pi - 2 * np.pi * np.arange(len(names)) / len(names)
    places = dict(zip(names, np.column_stack([np.cos(angles), np.sin(angles)]), strict=True))
    figure, axes = plt.subplots(figsize=(6.5, 6.5 if len(names) > 2 else 3), layout="constrained")
    discs = {name: Circle(place, _RADIUS, facecolor="white", edgecolor=INK, zorder=3) for name, place in places.items()}
    for name, disc in discs.items():
        axes.add_patch(disc)
        axes.text(*places[name], wrapped(labels.get(name, name), 11), ha="center", va="center", fontsize=9, color=INK)
    largest = max(abs(effect.draws.mean()) for effect in lagged) or 1.0
    for effect in lagged:
        mean, _, low, high = list(estimate(effect.draws, prob).values())[:4]
        path, middle = _path(places[effect.variable], places[effect.response])
        ends: dict[str, Any] = (
            {}
            if effect.variable == effect.response
            else {"patchA": discs[effect.variable], "patchB": discs[effect.response]}
        )
        style: dict[str, Any] = {"color": BLUE if mean > 0 else VERMILION, "linestyle": "--" if low < 0 < high else "-"}
        width = 0.6 + 3 * abs(mean) / largest
        axes.add_patch(FancyArrowPatch(**path, **ends, **style, linewidth=width, arrowstyle="-|>", mutation_scale=14))
        text = f"{mean:.2f}\n[{low:.2f}, {high:.2f}]".replace("-", "\N{MINUS SIGN}")
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.text(*middle, text, ha="center", va="center", fontsize=8, color=INK, bbox=box)
    reach = 2.1 if len(names) > 2 else 0.75
    axes.set(xlim=(-2.2, 2.2), ylim=(-reach, reach), aspect="equal")
    axes.set_axis_off()
    caption = f"Effects after one step, {lagged[0].scale}. Mean [{100 * prob:g}% interval]"
    axes.set_title(literal(caption), fontsize=9, color=MUTED)
    return figure


def _path(start: np.ndarray, end: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
    """The arrow's course, and where its label goes. A variable's own lag loops outwards."""
    if start is end:
        side = 0.6 * _RADIUS * np.array([-start[1], start[0]])
        edge = start * (1 + 0.8 * _RADIUS)
        return {"posA": edge + side, "posB": edge - side, "connectionstyle": "arc3,rad=-2.4"}, 1.85 * start
    along = end - start
    middle = start + 0.42 * along + _BEND / 2 * np.array([along[1], -along[0]])
    return {"posA": start, "posB": end, "connectionstyle": f"arc3,rad={_BEND}"}, middle
