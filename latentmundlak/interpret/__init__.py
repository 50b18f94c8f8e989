"""Bambi's predictions, comparisons and slopes, with latent values in them.

The name of a `latent()` or `me(..., gr=)` term may stand wherever a column's may. That varies the latent value itself.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import bambi.interpret
from bambi.interpret import Result

from latentmundlak.interpret import literal
from latentmundlak.interpret.averages import averaging_arguments
from latentmundlak.interpret.grids import binary_levels, step_for
from latentmundlak.interpret.proxy import PlotProxy, Proxy
from latentmundlak.model import Model

__all__ = ["Result", "comparisons", "plot_comparisons", "plot_predictions", "plot_slopes", "predictions", "slopes"]


def _for_bambi(model: Model, given: dict[str, Any], is_plot: bool) -> dict[str, Any]:
    """The arguments that Bambi gets in place of the user's."""
    given = dict(given)
    if isinstance(contrast := given.get("contrast"), str) and (levels := binary_levels(model.design, contrast)):
        given["contrast"] = {contrast: levels}
    focal, proxy = given.get("contrast", given.get("wrt")), PlotProxy if is_plot else Proxy
    given["model"] = proxy(model, given["idata"], focal, given["conditional"], given["target"])
    if given["average_by"] is not None:
        given |= averaging_arguments(given["model"], given)
    if is_plot:
        given |= {key: literal.with_escaped_values(given[key]) for key in given.keys() & {"conditional", "contrast"}}
    return given


def _through_proxy(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)
    is_plot = "fig_kwargs" in signature.parameters

    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        lacks_step = "eps" in signature.parameters and "eps" not in bound.arguments
        bound.apply_defaults()
        given = bound.arguments
        if not isinstance(model := given["model"], Model):
            return function(*args, **kwargs)
        given = _for_bambi(model, given, is_plot)
        if lacks_step:
            given["eps"] = step_for(given["model"].data, given["model"].focal, given["eps"])
        with warnings.catch_warnings(record=True, action="always", category=FutureWarning) as caught:
            warnings.filterwarnings("ignore", "DataTree.ds is deprecated")  # Bambi's use of xarray
            result = function(**given)
        for message, category in dict.fromkeys((str(warning.message), warning.category) for warning in caught):
            warnings.warn(message, category, stacklevel=2)  # once each, and at the caller's line
        return literal.with_escaped_names(result, given["fig_kwargs"]) if is_plot else result

    return wrapper


predictions = _through_proxy(bambi.interpret.predictions)
comparisons = _through_proxy(bambi.interpret.comparisons)
slopes = _through_proxy(bambi.interpret.slopes)
plot_predictions = _through_proxy(bambi.interpret.plot_predictions)
plot_comparisons = _through_proxy(bambi.interpret.plot_comparisons)
plot_slopes = _through_proxy(bambi.interpret.plot_slopes)
