"""Digests of everything that decides a fit's draws, to tell whether a saved fit is still the one asked for."""

import contextlib
import functools
import hashlib
import json
import types
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import exact_text
from latentmundlak.results.tree import VERSION
from latentmundlak.sampling.settings import Settings
from latentmundlak.storage import trust
from latentmundlak.storage.recipe import Recipe
from latentmundlak.storage.recipes import Named, RecipeEncoder, calls_of, functions_of, reduced

_WITHOUT_EFFECT = frozenset({
    "blas_cores", "checks_convergence", "compute_convergence_checks", "cores", "mp_ctx", "progressbar",
    "progressbar_theme",
})  # fmt: skip
DEFAULTS = "defaults"
_DEEPEST = 12  # objects and functions that refer to others


@dataclass(frozen=True)
class Request:
    """The arguments of `fit()`. Without a seed from the caller, any seed will do."""

    settings: Settings
    collapse: bool | None
    omit_offsets: bool
    is_seeded: bool


def fingerprint(recipe: Recipe, design: Design, request: Request | None) -> dict[str, str | None]:
    defaults, recipe = defaults_digest(recipe), reduced(recipe, design)
    texts = ["".join(text.split()) for text in recipe.formulas.get_all_formulas()]
    families = [
        (v.coding.family.name, {k: link.name for k, link in v.coding.family.link.items()})
        for v in design.variables.values()
    ]
    functions, values = functions_of(design), own_values(design)
    calls = [values.get(exact_text(call), functions[call.callee]) for call in calls_of(design)]
    responses = [replace(r, text="", parameters=tuple(p.nl for p in r.parameters)) for r in recipe.formulas.responses]  # type: ignore[misc]
    parts = {
        "formulas": [texts, families, recipe.formulas.rescor, recipe.formulas.mecor],
        "parameter names": [_labels(design), recipe.naming.aliases, recipe.naming.hyper_aliases],
        "data": [*(own.data.reset_index(drop=True) for own in recipe.each()), recipe.namespace, calls],
        "priors": [[layer for layer in recipe.priors if layer], recipe.auto_scale, recipe.potentials],
        "options": [recipe.options, responses],
    }
    sampler = digest([_sampler_settings(request), recipe.naming.noncentered, VERSION]) if request else None
    return {name: digest(part) for name, part in parts.items()} | {DEFAULTS: defaults, "sampler settings": sampler}


def defaults_digest(recipe: Recipe) -> str:
    """Of what the defaults decided. Learnt numbers stay out, since another machine would round them otherwise."""
    assert recipe.resolved is not None
    variables = [
        (
            v.level,
            str(v.coding.success),
            v.coding.recording,
            [mean.terms for mean in v.true_means.values() if mean.terms],
        )
        for v in recipe.resolved.structure.variables.values()
    ]
    return digest(
        [variables, {name: str(slot.prior) for name, slot in recipe.resolved.priors.items() if slot.is_default}]
    )


def own_values(design: Design, also: Container[str] = ()) -> dict[str, Any]:
    """What each call of one of the caller's functions gives on the training rows. `also` names further calls."""
    functions, values = functions_of(design), {}
    for call in calls_of(design):
        if trust.trusted_name(functions[call.callee].value) is None or exact_text(call) in also:
            with contextlib.suppress(ModelError):  # it may work on the rows of a subset() only
                values[exact_text(call)] = design.sample.all_rows.evaluate(call)
    return values


def _labels(design: Design) -> list[Any]:
    terms = [
        (linear.prefix, term.name, term.levels)
        for _, _, linear in design.linear_predictors()
        for term in (*linear.terms, *(effect.term for effect in linear.effects))
    ]
    return [terms, [design.sample.grouping(key).labels for key in design.groups()]]


def _sampler_settings(request: Request) -> list[Any]:
    settings = {key: value for key, value in vars(request.settings).items() if key not in _WITHOUT_EFFECT}
    settings["for_pymc"] = {key: value for key, value in settings["for_pymc"].items() if key not in _WITHOUT_EFFECT}
    return [settings | ({} if request.is_seeded else {"seed": None}), request.collapse, request.omit_offsets]


def digest(value: Any) -> str:
    encoder = _CodeEncoder()
    state = hashlib.sha256(json.dumps(encoder.encode(value)).encode())
    for array in encoder.arrays:
        state.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return state.hexdigest()


class _CodeEncoder(RecipeEncoder):
    """Describes code by its instructions and what they refer to, and ignores the order of a dict."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, Any] = {}
        self.depth = 0

    def encode(self, value: Any) -> Any:
        is_dict = isinstance(value, Mapping)
        return super().encode(dict(sorted(value.items(), key=lambda item: str(item[0]))) if is_dict else value)

    def code(self, named: Named) -> Any:
        value = named.value
        if id(value) in self.seen or self.depth > _DEEPEST:
            return type(value).__name__
        self.seen[id(value)] = value
        self.depth += 1
        described = self.encode(_behaviour(value))
        self.depth -= 1
        return described


def _behaviour(value: Any) -> Any:
    match value:
        case list() | tuple() | set() | frozenset() | Mapping() | np.ndarray():
            return value
        case types.CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case types.FunctionType() if not _is_library(value):
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            found = [value.__globals__.get(name) for name in _names(value.__code__)]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, found]
        case types.MethodType() | staticmethod() | classmethod():
            return [value.__func__, getattr(value, "__self__", None)]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case type() if not _is_library(value):
            members = {key: part for key, part in vars(value).items() if callable(part) or not key.startswith("_")}
            return [value.__bases__, members]
        case type() | types.FunctionType() | types.BuiltinFunctionType() | types.ModuleType():
            return [getattr(value, "__module__", None), value.__name__]
    # A PyTensor variable's counter and creation trace differ between equal ones.
    state = {key: part for key, part in getattr(value, "__dict__", {}).items() if key not in ("auto_name", "tag")}
    return [type(value), state]


def _is_library(value: Any) -> bool:
    home = (value.__module__ or "").partition(".")[0]
    return home in trust.GENERAL_MODULES or home in ("bambi", "formulae", "pymc", "pytensor", "scipy")


def _names(code: types.CodeType) -> list[str]:
    inner = (name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names(part))
    return [*code.co_names, *inner]
