"""What a file may name without the caller's say: pure functions and PyMC's distributions."""

import functools
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pymc as pm
from formulae.categorical import ENCODINGS
from formulae.terms.call_resolver import LazyCall
from formulae.transforms import TRANSFORMS
from scipy import special

from latentmundlak.compat import adapter
from latentmundlak.design.reading.names import R_FUNCTIONS, environment, function_of
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import parts
from latentmundlak.formula.description import ResponseSpec, describe
from latentmundlak.storage.recipe import Recipe, shadowed_specials

# None of these touches a file or calls an argument.
_PURE_NUMPY = (
    "array", "asarray", "clip", "column_stack", "cumsum", "digitize", "interp", "isin", "max", "mean", "median", "min",
    "nan_to_num", "nanmean", "nanmedian", "nanstd", "percentile", "quantile", "round", "sinc", "std", "sum", "var",
    "where",
)  # fmt: skip
_TRANSFORMS = ("circular", "log", "log_exp_m1", "logodds", "ordered", "simplex")
_OWN_DISTRIBUTIONS = ("Constant", "Cumulative", "Horseshoe", "LKJ", "PerLevel", "StoppingRatio")
# Passing one of these modules does not vouch for all its functions: some run code.
GENERAL_MODULES = frozenset({"numpy", "pandas", *sys.stdlib_module_names})


@functools.cache
def trusted() -> dict[str, Any]:
    """By the name that a file uses."""
    tables = {
        "numpy": {k: v for k, v in vars(np).items() if isinstance(v, np.ufunc) or k in _PURE_NUMPY},
        "scipy.special": {k: v for k, v in vars(special).items() if isinstance(v, np.ufunc)},
        "builtins": {"abs": abs},
        "formulae": TRANSFORMS | ENCODINGS,
        "bambi": adapter.TRANSFORMATIONS,
        "r": R_FUNCTIONS,
        "pymc": {k: v for k, v in vars(pm).items() if _is_distribution(v)},
        "pymc.transforms": {k: getattr(pm.distributions.transforms, k) for k in _TRANSFORMS},
    }
    return {f"{home}.{name}": value for home, table in tables.items() for name, value in table.items()}


def _is_distribution(value: Any) -> bool:
    return isinstance(value, type) and value.__module__.startswith("pymc.distributions.") and hasattr(value, "dist")


def trusted_name(value: Any) -> str | None:
    def is_same(name: str, known: Any) -> bool:
        # A prior's transform is copied along with the prior.
        is_alike = name.startswith("pymc.transforms.") and type(value) is type(known)
        return value is known or (is_alike and vars(value) == vars(known))

    return next((name for name, known in trusted().items() if is_same(name, known)), None)


def is_trusted_distribution(name: Any) -> bool:
    return isinstance(name, str) and (name in _OWN_DISTRIBUTIONS or f"pymc.{name}" in trusted())


def supplied(name: str, namespace: Mapping[str, Any]) -> Any:
    """The caller's object of this name, or a public member of one. None if there is none."""
    if name in namespace:
        return namespace[name]
    root, _, member = name.partition(".")
    if root not in namespace or not member.isidentifier() or member.startswith("_"):
        return None
    owner = namespace[root]
    is_general = isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] in GENERAL_MODULES
    return None if is_general else getattr(owner, member, None)


def calls_in(responses: Iterable[ResponseSpec]) -> list[LazyCall]:
    expressions = (lazy for response in responses for lazy in response.all_expressions())
    return [part for lazy in expressions for part in parts(lazy) if isinstance(part, LazyCall)]


def namespace_of(functions: Mapping[str, Any]) -> dict[str, Any]:
    """Stands in for the modules in dotted names, with these functions and nothing else."""
    inner: dict[str, dict[str, Any]] = {}
    for name, function in functions.items():
        root, dot, rest = name.partition(".")
        if dot:
            inner.setdefault(root, {})[rest] = function
    modules = {root: SimpleNamespace(**namespace_of(members)) for root, members in inner.items()}
    return {name: function for name, function in functions.items() if "." not in name} | modules


def check_calls(recipe: Recipe, functions: Mapping[str, Any]) -> None:
    """Refuse formulas that call anything but trusted functions and `functions`, which are trusted or the caller's."""
    env = environment([recipe.namespace])
    for call in calls_in(describe(recipe.formulas, shadowed_specials(recipe.namespace)).responses):
        is_listed = call.callee in functions
        function = function_of(call, env) if is_listed or "." not in call.callee else None
        if function is None or not (function is functions.get(call.callee) or trusted_name(function)):
            raise ModelError(
                f"The file's formula calls {call.callee!r}, which the file does not declare. It was altered after "
                "saving, and nothing in it has been run."
            )
