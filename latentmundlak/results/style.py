"""What the figures share."""

import re
import textwrap
from collections.abc import Iterable
from typing import Any

from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.support.arguments import as_names

INK, MUTED, FAINT = "#222222", "#6b6b6b", "#f3f3f3"
# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"


def literal(text: object) -> str:
    """Matplotlib would read what stands between two dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def wrapped(text: object, width: int) -> str:
    """A label in lines that a figure has room for. A long name breaks after an underscore or a colon."""
    parted = re.sub(r"(?<=[_:])(?=\w)", "\v", " ".join(str(text).split()))
    return literal(textwrap.fill(parted, width, break_on_hyphens=False, replace_whitespace=False).replace("\v", ""))


def tidy(axes: Any, hidden: Iterable[str] = ("top", "right")) -> None:
    axes.spines[list(hidden)].set_visible(False)
    axes.spines[:].set_color(MUTED)
    axes.tick_params(color=MUTED, labelcolor=INK, labelsize=9)
    axes.set_facecolor("white")
    axes.grid(False)


def chosen(wanted: Any, known: Iterable[str], what: str) -> list[str]:
    names, known = list(as_names(what, wanted)), list(dict.fromkeys(known))
    for name in names or [""]:
        if name not in known:
            raise ModelError(f"There is no {what} {name!r}.{near_miss(name, known)} Choose from {listing(known, 20)}.")
    return names
