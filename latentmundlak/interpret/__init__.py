"""Bambi's predictions, comparisons and slopes, with latent values in them.

The name of a group mean, a lag or a true value may stand wherever a column's may. That varies the term itself.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import bambi.interpret
from bambi.interpret import Result

from latentmundlak.interpret import labels, literal
from latentmundlak.interpret.averages import averaging_arguments
from latentmundlak.interpret.grids import binary_levels, step_for
from latentmundlak.interpret.proxy import PlotProxy, Proxy
from latentmundlak.model import Model
from latentmundlak.support.arguments import require_flags

__all__ = ["Result", "comparisons", "plot_comparisons", "plot_predictions", "plot_slopes", "predictions", "slopes"]

_PROB = 0.95  # as in the tables of summary() and effects()
_GROUPS = inspect.Parameter(
    "include_group_specific", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=bool | None
)


def _for_bambi(model: Model, given: dict[str, Any], is_plot: bool) -> dict[str, Any]:
    """The arguments that Bambi gets in place of the user's."""
    given = dict(given)
    if (includes := given.pop(_GROUPS.name)) is not None:
        require_flags(include_group_specific=includes)
    if isinstance(contrast := given.get("contrast"), str) and (levels := binary_levels(model.design, contrast)):
        given["contrast"] = {contrast: levels}
    given["model"] = (PlotProxy if is_plot else Proxy)(model, given, None if includes is None else bool(includes))
    if given["model"].time is not None:
        given["target"] = "mean"
    if given["average_by"] is not None:
        given |= averaging_arguments(given["model"], given)
    if is_plot:
        given |= {key: literal.with_escaped_values(given[key]) for key in given.keys() & {"conditional", "contrast"}}
    return given


def _through_proxy(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)
    signature = signature.replace(parameters=[*signature.parameters.values(), _GROUPS])
    is_plot = "fig_kwargs" in signature.parameters

    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        omitted = signature.parameters.keys() - bound.arguments.keys()
        bound.apply_defaults()
        if not isinstance(model := bound.arguments["model"], Model):
            return function(*args, **kwargs)
        given = _for_bambi(model, bound.arguments, is_plot)
        if "eps" in omitted:
            given["eps"] = step_for(given["model"].data, given["model"].focal, given["eps"])
        if "prob" in omitted and not model.design.is_plain:
            given["prob"] = _PROB
        with warnings.catch_warnings(record=True, action="always", category=FutureWarning) as caught:
            warnings.filterwarnings("ignore", "DataTree.ds is deprecated")  # Bambi's use of xarray
            result = function(**given)
        for message, category in dict.fromkeys((str(warning.message), warning.category) for warning in caught):
            warnings.warn(message, category, stacklevel=2)  # once each, and at the caller's line
        return labels.labelled(result, model, bound.arguments, given["model"].time is not None) if is_plot else result

    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    return wrapper


predictions = _through_proxy(bambi.interpret.predictions)
comparisons = _through_proxy(bambi.interpret.comparisons)
slopes = _through_proxy(bambi.interpret.slopes)
plot_predictions = _through_proxy(bambi.interpret.plot_predictions)
plot_comparisons = _through_proxy(bambi.interpret.plot_comparisons)
plot_slopes = _through_proxy(bambi.interpret.plot_slopes)
