"""The only module that touches Bambi's private parts."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import bambi
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from bambi import Family, Prior
from bambi import terms as bambi_terms
from bambi.backend import terms as backend_terms
from bambi.backend.utils import get_distribution_from_prior
from bambi.defaults import get_builtin_family, get_default_prior
from bambi.defaults.families import BUILTIN_FAMILIES
from bambi.families import multivariate, univariate
from bambi.families.link import LINKS
from bambi.interpret.ops import get_slope_func
from bambi.interpret.utils import resolve_target
from bambi.model_components import ConstantComponent, DistributionalComponent, ResponseComponent
from bambi.priors import PriorScaler
from bambi.transformations import transformations_namespace
from bambi.utils import is_hsgp_term
from formulae.utils import row_khatri_rao_sparse
from pytensor.compile.mode import Mode
from pytensor.link.basic import PerformLinker

from latentmundlak.errors import ModelError, near_miss

THROUGH_NUMPY = Mode(PerformLinker(), "fast_compile")  # PyTensor's own FAST_COMPILE still builds a C module

families = bambi.families
TRANSFORMATIONS: dict[str, Any] = transformations_namespace
BUILTIN_LINKS = frozenset(LINKS)
default_prior = get_default_prior
is_hsgp = is_hsgp_term
slope_function = get_slope_func

_BRMS_FAMILIES = {"student": "t", "negbinomial": "negativebinomial", "normal": "gaussian", "ordinal": "cumulative"}


def distribution_of(prior: Any) -> Any:
    """The PyMC distribution, or the user's function, behind a prior or a likelihood."""
    try:
        return get_distribution_from_prior(prior)
    except ValueError as error:
        raise ModelError(f"{error}.{near_miss(prior.name, pm.distributions.__all__)}") from None


# Families


class _Cox(Family):
    SUPPORTED_LINKS: ClassVar = {"mu": ["log"], "baseline": ["log"]}


class _Fractional(Family):
    SUPPORTED_LINKS: ClassVar = {"p": ["logit", "probit", "cloglog"], "dispersion": ["log"]}


_OWN_FAMILIES: dict[str, Any] = {"cox": _Cox, "fractional": _Fractional}
_FAMILIES = {name: entry["family"] for name, entry in BUILTIN_FAMILIES.items()} | _OWN_FAMILIES


def _own_family(name: str) -> Family:
    """One that Bambi lacks. Its second parameter gets its prior from the data."""
    links = {parameter: names[0] for parameter, names in _OWN_FAMILIES[name].SUPPORTED_LINKS.items()}
    return _OWN_FAMILIES[name](name, bambi.Likelihood("CustomDist", list(links), next(iter(links))), links)


def family_of(family: Any, link: Any = None) -> Family:
    if isinstance(family, str):
        name = _BRMS_FAMILIES.get(family, family)
        if name not in _FAMILIES:
            raise ModelError(f"'{family}' is not a valid built-in family name.{near_miss(family, _FAMILIES)}")
        family = _own_family(name) if name in _OWN_FAMILIES else get_builtin_family(name)
    if not isinstance(family, Family):
        raise ModelError("'family' must be a string or a Family object.")
    if link is None:
        return family
    if not isinstance(link, str | dict):
        raise ModelError("'link' must be of type 'str' or 'dict'.")
    family = copy.copy(family)
    try:
        family.link = family.link | (link if isinstance(link, dict) else {family.likelihood.parent: link})
    except (ValueError, KeyError) as error:
        raise ModelError(str(error)) from None
    return family


def builtin_name(family: Family) -> str | None:
    """The family's name, unless the user defined the family."""
    is_builtin = type(family) is _FAMILIES.get(family.name) and family.likelihood.dist is None
    return str(family.name) if is_builtin else None


def overrides(family: Family, method: str) -> bool:
    """Whether the user's subclass of `Family` has its own version of the method."""
    return str(getattr(family, method).__module__).partition(".")[0] != "bambi"


def wrapper_name(function: Any) -> str | None:
    """Which of Bambi's calls around a response this function is, under whatever name it is called."""
    kinds = ("censored", "truncated", "constrained", "weighted")
    return next((kind for kind in kinds if function is TRANSFORMATIONS[kind]), None)


def backend_arguments(family: Family, parameters: dict[str, Any], observed: Any) -> tuple[dict[str, Any], Any]:
    """The arguments of the family's PyMC distribution, and the value that it observes."""
    arguments = {**parameters, "observed": observed}
    if hasattr(family, "transform_backend_kwargs") and shape_of(family) not in ("cumulative", "stopping"):
        arguments = family.transform_backend_kwargs(arguments)
    return arguments, arguments.pop("observed")


def _stand_in(family: Family) -> Any:
    """A family of one column, with or without trials, at symbolic parameters."""
    parameters = {name: pt.vector() for name in family.likelihood.params}
    observed = pt.matrix(shape=(None, 2)) if shape_of(family) == "trials" else pt.vector()
    return distribution_of(family.likelihood).dist(**backend_arguments(family, parameters, observed)[0])


def is_discrete(family: Family) -> bool:
    return bool(_stand_in(family).dtype.startswith("int"))


def has_cdf(family: Family) -> bool:
    if isinstance(family, _Cox | _Fractional):
        return isinstance(family, _Cox)
    try:
        pm.logcdf(_stand_in(family), pt.vector())
    except (NotImplementedError, TypeError):  # the second, if it takes one value at a time
        return False
    return True


def shape_of(family: Family) -> str:
    """How a family's response and mean are laid out."""
    shapes = {
        univariate.Bernoulli: "binary",
        univariate.BinomialBaseFamily: "trials",
        univariate.Categorical: "categorical",
        univariate.Cumulative: "cumulative",
        univariate.StoppingRatio: "stopping",
        multivariate.Multinomial: "multinomial",
        multivariate.MultivariateFamily: "multivariate",
    }
    return next((shape for kind, shape in shapes.items() if isinstance(family, kind)), "scalar")


# Default priors


@dataclass
class ScaledTerm:
    """What Bambi's scaler needs to know of a term. It rescales `prior` in place."""

    name: str
    columns: np.ndarray
    kind: str
    component_kinds: list[str]
    prior: Prior


def scale_priors(
    family: Family, response: np.ndarray, common: list[ScaledTerm], group: list[ScaledTerm]
) -> dict[str, Prior]:
    """Scale the priors of the mean's terms as Bambi does, and return those of the family's other parameters."""

    def as_bambi(term: ScaledTerm) -> SimpleNamespace:
        columns = term.columns[:, 0] if term.columns.shape[1] == 1 else term.columns
        components = [SimpleNamespace(kind=kind) for kind in term.component_kinds]
        is_categorical = "categoric" in term.component_kinds
        return SimpleNamespace(
            **vars(term), data=columns, predictor=columns, categorical=is_categorical,
            term=SimpleNamespace(components=components),
        )  # fmt: skip

    slopes = {term.name: as_bambi(term) for term in common if term.kind != "intercept"}
    mean = SimpleNamespace(
        intercept_term=next((term for term in common if term.kind == "intercept"), None),
        terms=slopes,
        common_terms=slopes,
        group_specific_terms={term.name: as_bambi(term) for term in group},
    )
    others = {
        name: ConstantComponent(name, copy.deepcopy(family.default_priors.get(name)), None)
        for name in family.auxiliary_parameters
    }
    parameters = {family.likelihood.parent: mean, **others}
    _Scaler(SimpleNamespace(family=family, response_term=SimpleNamespace(data=response), parameters=parameters)).scale()
    return {name: component.prior for name, component in others.items()}


class _Scaler(PriorScaler):
    def scale_common(self, term: Any) -> None:
        try:
            super().scale_common(term)
        except ValueError:
            # Bambi fails on a spline in a logit model. Each column gets what it would get alone.
            scaled = {"mu": np.zeros(term.data.shape[1]), "sigma": 1 / term.data.std(axis=0)}
            self.priors[term.name] = scaled
            term.prior.update(**scaled)


# Gaussian processes


def hsgp_term(source: Any, prior: Any, prefix: str, alias: str | None = None) -> Any:
    try:
        term = bambi_terms.HSGPTerm(source, prior, prefix.removesuffix("_"))
    except (ValueError, AssertionError) as error:
        raise ModelError(str(error)) from None
    default = get_default_prior("hsgp", cov_func=term.cov)
    term.prior = term.prior or default
    if missing := [name for name in default if name not in term.prior]:
        raise ModelError(f"The priors of {term.name} need an entry for each of {list(default)}; {missing} has none.")
    if alias:
        term.alias = alias
    return term


def build_hsgp(term: Any, level_dims: tuple[str, ...]) -> Any:
    """Add the process to the PyMC model in context, and return its contribution to each row.

    Bambi's own builder passes an argument that PyMC 6.5 no longer takes, so only its kernels are reused.
    """
    builder, model = backend_terms.HSGPTerm(term), pm.modelcontext(None)
    name, first = builder.name, int(term.drop_first)
    coords = builder.coords | {f"{name}_weights_dim": np.arange(np.prod(term.m) - first)}
    model.add_coords({dim: values for dim, values in coords.items() if dim not in model.coords})
    inputs, by = _hsgp_inputs(term, term.term.data)
    with pytensor.config.change_flags(mode=THROUGH_NUMPY):
        kernels = enumerate(builder.get_covariance_functions())
        term.hsgp = [pm.gp.HSGP(m=list(term.m), L=list(term.L[index]), cov_func=kernel) for index, kernel in kernels]
        # The first call also fixes each basis's centre, at that of its training inputs.
        spectra = [process.prior_linearized(inputs[by == index])[1][first:] for index, process in enumerate(term.hsgp)]
    sds = spectra[0] if term.by_levels is None else pt.stack(spectra, axis=1)
    sds = sds[..., None] if level_dims else sds
    dims = (f"{name}_weights_dim", *([] if term.by_levels is None else [f"{name}_by"]), *level_dims)
    if term.centered:
        weights = pm.Normal(f"{name}_weights", sigma=sds, dims=dims)
    else:
        weights = pm.Deterministic(f"{name}_weights", pm.Normal(f"{name}_weights_raw", dims=dims) * sds, dims=dims)
    basis = hsgp_basis(term, term.term.data)
    columns = weights.reshape((basis.shape[1], *(len(model.coords[dim]) for dim in level_dims)))
    return pm.Deterministic(name, pt.dot(basis, columns), dims=("__obs__", *level_dims))


def _hsgp_inputs(term: Any, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centred and scaled inputs, and each row's level of `by`."""
    distance = term.maximum_distance if term.scale_predictors else 1
    if term.by_levels is None:
        return (columns - term.mean) / distance, np.zeros(len(columns), dtype=int)
    by: np.ndarray = columns[:, -1].astype(int)
    if (by < 0).any():
        raise ModelError(f"The new data has a level of by= that {term.name} was not fitted to.")
    return (columns[:, :-1] - term.mean[by]) / distance, by


def hsgp_basis(term: Any, columns: np.ndarray) -> np.ndarray:
    """A built process's basis at any inputs, with a column for each weight in the weights' own order."""
    inputs, by = _hsgp_inputs(term, columns)
    bases = [
        process.prior_linearized(inputs)[0].eval(mode=THROUGH_NUMPY)[:, int(term.drop_first) :] * (by == index)[:, None]
        for index, process in enumerate(term.hsgp)
    ]
    return np.stack(bases, axis=-1).reshape(len(inputs), -1)


# Bambi's interpret


def transform_key(model: Any, target: str) -> str:
    """The key of `transforms=` that applies to the target."""
    return str(resolve_target(model, target).response_name)


# The objects that Bambi scripts inspect


class _GroupTermView(bambi_terms.GroupSpecificTerm):
    """Bambi's group term on integer codes. Its indicator matrices exist only while someone asks for them."""

    def __init__(self, term: Any, codes: np.ndarray, prior: Prior, prefix: str) -> None:
        self._hyperprior_alias: dict[str, str] = {}
        self._term, self._prior, self.group_index, self.prefix = term, prior, codes, prefix

    @property
    def data(self) -> Any:
        predictor = self.predictor.reshape(len(self.group_index), -1)
        return row_khatri_rao_sparse(predictor, self.group_index, len(self.groups))

    @property
    def grouper(self) -> np.ndarray:
        return np.equal.outer(self.group_index, np.arange(len(self.groups))).astype(int)

    @property
    def levels(self) -> list[str]:
        effects = ["1"] if self.kind == "intercept" else self.term.expr.labels
        return [f"{effect}|{self.term.factor.name}[{group}]" for group in self.groups for effect in effects]


def common_term_view(source: Any, prior: Any, prefix: str) -> Any:
    if source.kind == "offset":
        return bambi_terms.OffsetTerm(source, prefix)
    return bambi_terms.CommonTerm(source, prior, prefix)


def group_term_view(term: Any, codes: np.ndarray, prior: Prior, prefix: str) -> Any:
    return _GroupTermView(term, codes, prior, prefix)


def predictor_view(name: str, terms: dict[str, Any], model: Any, is_parent: bool) -> Any:
    view = DistributionalComponent(name, SimpleNamespace(common=None, group=None), {}, model, is_parent)
    view.terms = terms
    for kind, views in (
        ("common", view.common_terms | view.offset_terms | view.hsgp_terms),
        ("group", view.group_specific_terms),
    ):
        sources = {key: term.term for key, term in views.items()}
        setattr(view.design, kind, SimpleNamespace(terms=sources) if sources else None)
    return view


def scalar_view(name: str, prior: Any, model: Any) -> Any:
    return ConstantComponent(name, prior, model)


def response_view(matrix: Any, model: Any) -> Any:
    try:
        return ResponseComponent(matrix, model)
    except ValueError as error:
        raise ModelError(str(error)) from None


class BambiModel(bambi.Model):
    """Inherits the parts of Bambi's model that need only the PyMC model and the views above."""

    def views(self) -> tuple[dict[str, Any], Any]:
        """The views of the outcome's parameters, and of the outcome."""
        raise NotImplementedError

    def as_sampled(self, idata: Any) -> Any:
        """The draws as `backend.model` has them."""
        raise NotImplementedError

    def built_backend(self) -> Any:
        self._check_built()
        return self.backend

    def _re_center_intercept(self, idata: Any) -> Any:
        """Packages built on Bambi call this."""
        return self.as_sampled(idata)

    @property
    def _components(self) -> dict[str, Any]:
        return self.views()[0]

    @property
    def _response_component(self) -> Any:
        return self.views()[1]
