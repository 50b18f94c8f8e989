"""What the names in a formula refer to: columns, the caller's objects, or built-in functions."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulae.categorical import ENCODINGS
from formulae.environment import Environment
from formulae.terms.call_resolver import LazyCall, LazyVariable, get_function_from_module
from formulae.transforms import TRANSFORMS
from scipy import special

from latentmundlak.compat import adapter
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.formula.arguments import python_spelling
from latentmundlak.formula.calls import SPECIAL_NAMES, Lazy, Special, column_names, parts
from latentmundlak.formula.description import NonlinearSpec, ResponseSpec
from latentmundlak.formula.syntax import Place

# R's functions that a ported formula may call. The caller's own of the same name come first.
R_FUNCTIONS: dict[str, Any] = {
    name: getattr(np, name)
    for name in ("abs", "cos", "exp", "expm1", "log", "log10", "log1p", "log2", "sin", "sqrt", "square", "tan", "tanh")
} | {"inv_logit": special.expit, "plogis": special.expit, "logit": special.logit, "pow": np.power, "Phi": special.ndtr}

_R_HINTS = {
    "factor": "C(x)",
    "as.factor": "C(x)",
    "cbind": "p(successes, successes + failures) or counts(a, b)",
    "mvbind": "bf(...) + bf(...)",
    "s": "bs(x, df=5) for a spline of fixed size, or hsgp(x, m=10, c=2) for a curve whose smoothness is learnt",
    "t2": "hsgp(x, z, m=10, c=2)",
    "mo": "C(x) for a free effect of each level, or x itself for equal steps; no term is held monotonic",
    "mm": "(1|g) for each row's main group; a row cannot belong to several groups of one grouping",
    "cs": "x itself for one effect on all thresholds, or use family='categorical' for an effect on each level",
    "Surv": "time | cens(1 - event) + trunc(lb=entry) ~ ..., with family='cox'",
    "strata": "between(gr=g) + (1|g) to compare within the groups of g",
    **dict.fromkeys(["frailty", "cluster"], "(1|g), and robust='g' in effects() for clustered intervals"),
    "gp": "hsgp(x, m=10, c=3), with twice the c of gp()",
    "ifelse": "np.where(test, yes, no)",
    "mean": "np.mean(x), or between(x, gr=g) for a group's mean",
    "ave": "between(x, gr=g)",
    "ns": "bs(x, df=5)",
    "relevel": "T(x, ref='level')",
    "interaction": "a:b",
    "gr": "the grouping factor alone, as in (1|g)",
    **dict.fromkeys(["arma", "ma", "unstr", "cosy"], "ar(time=t, gr=g) or (1|g); residuals have no other structure"),
    "pmax": "np.maximum(a, b)",
    "pmin": "np.minimum(a, b)",
    **{name: f"np.{name}(x)" for name in ("round", "floor", "sign", "median")},
    "sd": "np.std(x, ddof=1)",
}


def environment(namespaces: Iterable[Mapping[str, Any]]) -> Environment:
    """The lookup order: formulae's transforms, the given namespaces, Bambi's transforms, R's functions."""
    return Environment([{**TRANSFORMS, **ENCODINGS}, *namespaces, adapter.TRANSFORMATIONS, R_FUNCTIONS, {"np": np}])


def function_of(call: LazyCall, env: Environment) -> Any:
    try:
        function = get_function_from_module(call.callee, env)
    except (KeyError, AttributeError):
        known = [*SPECIAL_NAMES, *TRANSFORMS, *adapter.TRANSFORMATIONS, *R_FUNCTIONS]
        hint = f" Write {_R_HINTS[call.callee]}." if call.callee in _R_HINTS else near_miss(call.callee, known)
        raise error_at(call, f"There is no function {call.callee!r}.{hint}") from None
    if not callable(function):
        raise error_at(call, f"{call.callee!r} is not a function here: a variable of that name hides it.")
    return function


def _check_names(expression: Lazy, data: pd.DataFrame, env: Environment, parameters: Iterable[str] = ()) -> None:
    """Refuse a name that refers to nothing. Only a call's arguments may be the caller's variables."""

    def require(name: str, part: Lazy) -> None:
        if name not in data.columns and name not in parameters:
            hint = python_spelling(name) or _hint(name, data) or near_miss(name, [*data.columns, *parameters])
            hint = hint or f" Its columns are {listing(data.columns, 8)}."
            raise error_at(part, f"{name!r} is not a column of the data.{hint}")

    for part in parts(expression):
        if isinstance(part, LazyCall):
            if isinstance(function := function_of(part, env), np.ufunc) and len(part.args) > function.nin:
                message = f"{part.callee}() takes {function.nin} argument(s). For a base, write log(x) / log(b)."
                raise error_at(part, message)
        elif isinstance(part, LazyVariable) and (part is expression or part.name not in env.namespace):
            require(part.name, part)
        elif isinstance(part, Special):
            for name in (*(part.group or ()), part.time, part.idx):
                if name is not None:
                    require(name, part)
            if isinstance(part.x, LazyVariable):
                require(part.x.name, part.x)


def check_no_r_vector(expression: Lazy) -> None:
    """Explains a term that failed because c() stacks columns here."""
    for part in parts(expression):
        if isinstance(part, LazyCall) and part.callee == "c" and not column_names(part):
            raise error_at(part, f"{part} is not R's vector. Name a Python list, or pass one in extra_namespace=.")


def _hint(name: str, data: pd.DataFrame) -> str:
    if name in data.index.names:
        return " It is in the index; pass data.reset_index()."
    if name in map(str, data.columns):
        return " That column's name is not text; pass data.rename(columns=str)."
    if name == "Intercept":
        return " For an intercept without centring, pass center_predictors=False."
    if len(data.columns) == 1:
        return f" The only column is {str(data.columns[0])[:60]!r}; check read_csv's sep= and skiprows=."
    return ""


def error_at(lazy: Lazy, message: str) -> ModelError:
    """An error that points at the expression in the formula's text."""
    place: Place | None = next(filter(None, (getattr(part, "place", None) for part in parts(lazy))), None)
    return place.error(message) if place else ModelError(message)


def check_response_names(response: ResponseSpec, data: pd.DataFrame, env: Environment) -> None:
    for predictor in response.predictors():
        parameters = response.parameters if isinstance(predictor, NonlinearSpec) else ()
        for lazy in predictor.expressions():
            for name in column_names(lazy):
                if name in response.parameters and name not in parameters and name not in data.columns:
                    raise error_at(lazy, f"{name!r} is a parameter, which a linear formula cannot use. Pass nl=True.")
            _check_names(lazy, data, env, parameters)
    index = [LazyVariable(response.additions.index)] if response.additions.index else []
    for lazy in (response.expression, *response.additions.expressions(), *response.factor_expressions(), *index):
        _check_names(lazy, data, env)
