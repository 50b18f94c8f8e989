"""Names a plot's axes, and keeps its legend inside the saved figure."""

from collections.abc import Mapping
from typing import Any

from latentmundlak.interpret.literal import escaped
from latentmundlak.model import Model

_COMPARISONS = {"diff": "Difference in", "ratio": "Ratio of", "lift": "Relative change in"}
_SLOPES = {"dydx": "Slope of", "eyex": "Elasticity of"}


def labelled(plot: Any, model: Model, given: Mapping[str, Any], is_survival: bool) -> Any:
    """A label or a theme that the user wrote stays as it is."""
    own = given["fig_kwargs"] or {}
    names = {"x": escaped, "y": escaped(_quantity(model, given, is_survival))}
    plot = plot.label(color=escaped, **{axis: name for axis, name in names.items() if not own.get(f"{axis}label")})
    return plot.layout(engine="constrained").theme({"savefig.bbox": "tight", **(own.get("theme") or {})})


def _quantity(model: Model, given: Mapping[str, Any], is_survival: bool) -> str:
    outcome, target = model.design.outcome, given["target"]
    name = model.table.naming.of(outcome.name)
    if is_survival:
        name = "P(no event)"
    elif target not in ("mean", name):
        name = f"{target} of {name}"
    elif target == "mean" and outcome.coding.shape == "binary":
        name = f"P({name} = {outcome.coding.success})"
    if given["transforms"]:
        name = f"transformed {name}"
    for focal, kind, phrases in (("contrast", "comparison", _COMPARISONS), ("wrt", "slope", _SLOPES)):
        if focal in given:
            how = given[kind] if isinstance(given[kind], str) else given[kind].__name__
            varied = given[focal] if isinstance(given[focal], str) else next(iter(given[focal]))
            return f"{phrases.get(how, f'{how} of')} {name}\nwith {varied}"
    return name
