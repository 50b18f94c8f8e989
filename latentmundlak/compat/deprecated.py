"""The spellings that Bambi has deprecated. They still work, with its warning."""

from functools import partial
from typing import Any

from latentmundlak.design.records import Variable
from latentmundlak.errors import warn
from latentmundlak.support.arguments import as_dict

_warn = partial(warn, category=FutureWarning)


def check_response(outcome: Variable) -> None:
    if outcome.coding.shape in ("multinomial", "multivariate") and outcome.name.startswith("c("):
        _warn(
            f"Using 'c(...)' as the response for the '{outcome.coding.family.name}' family is deprecated. "
            "Use 'counts(...)' instead."
        )


def check_sample_new_groups(value: bool | None) -> None:
    if value is not None:
        _warn(
            "'sample_new_groups' is deprecated and will go in a future version: new groups are handled automatically."
        )


def inference_method(method: str, options: dict[str, Any]) -> str:
    """Takes its other names out of `options`. In a variational fit, `method` names the approximation."""
    if method != "vi" and (old := options.pop("method", None)) is not None:
        _warn("the method argument has been deprecated, please use inference_method")
        method = old
    return options.pop("nuts_sampler", None) or method


def nuts_settings(nuts: dict[str, Any] | None, options: dict[str, Any]) -> dict[str, Any]:
    """Takes their old name out of `options`."""
    if "nuts_sampler_kwargs" in options:
        _warn("'nuts_sampler_kwargs' is deprecated. Pass NUTS settings as nuts={...}.")
    return as_dict("nuts_sampler_kwargs", options.pop("nuts_sampler_kwargs", None)) | as_dict("nuts", nuts)


def includes_parameters(include_response_params: bool, include_mean: bool | None) -> bool:
    if include_mean is None:
        return include_response_params
    _warn("'include_mean' has been replaced by 'include_response_params'.")
    return include_mean
