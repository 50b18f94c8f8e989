"""A recipe as plain data. What is code is saved as a name, under which the caller hands it back."""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from bambi import Family, Likelihood, Link, Prior
from formulae.terms.call_resolver import LazyCall, LazyVariable

from latentmundlak.compat import adapter
from latentmundlak.design.assemble import Options
from latentmundlak.design.measured.recording import Recording
from latentmundlak.design.measured.responses import Coding
from latentmundlak.design.reading.names import function_of
from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import parts
from latentmundlak.formula.containers import Formulas, ParameterFormula, ResponseFormula
from latentmundlak.graph.parameters import Naming
from latentmundlak.priors.addresses import PriorSetting
from latentmundlak.priors.kinds import Bounded, Constant, PerLevel
from latentmundlak.spec import model, series, terms
from latentmundlak.storage import trust
from latentmundlak.storage.archive import Arrays
from latentmundlak.storage.recipe import Recipe
from latentmundlak.storage.values import Decoder, Encoder, NotData

_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Coding, Formulas, Naming, Options, ParameterFormula, PriorSetting, Recipe, Recording, ResponseFormula),
        *(
            kind
            for module in (model, series, terms)
            for kind in vars(module).values()
            if isinstance(kind, type) and is_dataclass(kind)
        ),
    )
}
_SPARED = ("sampling_weights",)  # left out if empty, so that the digests in older files still match
_PRIORS: dict[str, Any] = {kind.__name__: kind for kind in (Prior, Bounded, Constant, PerLevel)}
_PRIOR_FIELDS = ("name", "args", "auto_scale", "dist", "noncentered", "bounds", "parts")


@dataclass(eq=False)
class Named:
    """Marks an object that, unless it is plain data or trusted, the caller hands back under `name`."""

    name: str
    value: Any


def calls_of(design: Design) -> list[LazyCall]:
    return trust.calls_in(variable.spec.response for variable in design.variables.values())


def functions_of(design: Design) -> dict[str, Named]:
    """Every function that the formulas call, by its spelling there."""
    return {call.callee: Named(call.callee, function_of(call, design.sample.env)) for call in calls_of(design)}


def reduced(recipe: Recipe, design: Design) -> Recipe:
    """The recipe without the columns that the model does not read, the formulas' functions and the resolved model."""
    columns = design.columns()
    expressions = (lazy for v in design.variables.values() for lazy in v.spec.response.all_expressions())
    names = {part.name for lazy in expressions for part in parts(lazy) if isinstance(part, LazyVariable)}
    return replace(
        recipe,
        data=recipe.data[columns],
        resolved=None,
        further_data=tuple(data[columns] for data in recipe.further_data),
        further_resolved=(),
        options=replace(recipe.options, categorical=tuple(n for n in recipe.options.categorical if n in columns)),
        potentials=Named("potentials", recipe.potentials),
        namespace={name: Named(name, v) for name, v in recipe.namespace.items() if name in names - set(columns)},
    )


class RecipeEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.needs: dict[str, Any] = {}  # what the caller must hand back
        self.meets_copies = False  # the resolved priors hold copies of the objects in the recipe's

    def other(self, value: Any) -> Any:
        kind = type(value)
        if kind is Named:
            return self._named(value)
        if kind in _RECORDS.values():
            state = {f.name: getattr(value, f.name) for f in fields(value)}
            state = {name: part for name, part in state.items() if name not in _SPARED or part}
            return {"record": self.encode([kind.__name__, state])}
        if kind in _PRIORS.values():
            state = {key: part for key, part in vars(value).items() if key in _PRIOR_FIELDS}
            return {"prior": self.encode([kind.__name__, state | {"dist": _dist(value)}])}
        if kind is Likelihood:
            return {"likelihood": self.encode([value.name, value.params, value.parent, _dist(value)])}
        if kind is Link and value.name in adapter.BUILTIN_LINKS:
            return {"link": value.name}
        if isinstance(value, Family) and (kind is Family or adapter.builtin_name(value)):
            family = [kind is not Family, value.name, value.likelihood, value.link, value.default_priors]
            return {"family": self.encode(family)}
        name = getattr(value, "__name__", None) or getattr(value, "name", None)
        return self._named(Named(name if isinstance(name, str) else kind.__name__, value))

    def _named(self, named: Named) -> Any:
        if name := trust.trusted_name(named.value):
            return {"trusted": name}
        try:
            Encoder().encode(named.value)
        except NotData:
            return self.code(named)
        return self.encode(named.value)

    def code(self, named: Named) -> Any:
        is_only = f"{named.name}_2" not in self.needs
        if self.meets_copies and is_only and type(self.needs.get(named.name)) is type(named.value):
            return {"caller's": named.name}
        names = itertools.chain([named.name], (f"{named.name}_{count}" for count in itertools.count(2)))
        name = next(name for name in names if self.needs.setdefault(name, named.value) is named.value)
        return {"caller's": name}


def own_objects(recipe: Recipe, design: Design) -> dict[str, Any]:
    """What a file of this model would ask its reader for, by name."""
    encoder = RecipeEncoder()
    encoder.encode([functions_of(design), reduced(recipe, design)])
    return encoder.needs


def _dist(owner: Prior | Likelihood) -> Named | None:
    """The callable behind a prior or likelihood, unless its name is enough."""
    if owner.dist is None:
        return None if trust.is_trusted_distribution(owner.name) else Named(owner.name, adapter.distribution_of(owner))
    name = getattr(owner.dist, "__name__", "")
    return Named(name if name.isidentifier() else owner.name, owner.dist)


class RecipeDecoder(Decoder):
    def __init__(self, arrays: Arrays, namespace: Mapping[str, Any]) -> None:
        super().__init__(arrays)
        self.namespace = namespace

    def record(self, kind: str, state: dict[str, Any]) -> Any:
        return _RECORDS[kind](**state)

    def other(self, tag: str, contents: Any) -> Any:
        match tag, self.decode(contents):
            case "record", [kind, state]:
                return self.record(kind, state)
            case "prior", [kind, state]:
                prior = object.__new__(_PRIORS[kind])
                vars(prior).update({key: state[key] for key in _PRIOR_FIELDS if key in state})
                return _checked(prior)
            case "likelihood", arguments:
                return _checked(Likelihood(*arguments))
            case "link", name:
                return Link(name)
            case "family", [is_builtin, name, likelihood, links, priors]:
                family = copy.copy(adapter.family_of(name)) if is_builtin else Family(name, likelihood, links)
                family.likelihood, family.link, family.default_priors = likelihood, links, priors
                return family
            case "trusted", name:
                if name not in trust.trusted():
                    raise ModelError(f"The file names {name!r}, which is not among the functions that it may call.")
                return trust.trusted()[name]
            case "caller's", name:
                if (found := trust.supplied(name, self.namespace)) is None:
                    raise missing_error([name])
                return found
        return super().other(tag, contents)


def _checked(owner: Any) -> Any:
    if not callable(owner.dist) and not trust.is_trusted_distribution(owner.name):
        raise ModelError(f"The file names {owner.name!r} as a distribution, but PyMC has no such distribution.")
    return owner


def missing_error(names: list[str]) -> ModelError:
    entries = ", ".join(f"{name!r}: ..." for name in names)
    return ModelError(
        f"The saved model uses code of its author's, which a file never holds. If you trust it, pass each object by "
        f"name: load(path, extra_namespace={{{entries}}}). The file's formulas can call what you pass."
    )
