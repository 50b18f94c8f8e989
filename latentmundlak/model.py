"""The Bambi-compatible front."""

from __future__ import annotations

import copy
import inspect
import logging
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import bambi
import pandas as pd
import xarray as xr
from arviz_stats import residual_r2

from latentmundlak import adapter, fitting, prior_draws, storage
from latentmundlak.aliases import check_distinct, with_aliases
from latentmundlak.backend import Backend
from latentmundlak.design.assemble import Options, design_of
from latentmundlak.design.frame import as_pandas
from latentmundlak.design.names import environment
from latentmundlak.errors import ModelError, listing
from latentmundlak.formula.containers import Formulas
from latentmundlak.formula.description import describe
from latentmundlak.graph.parameters import Naming, ParameterTable
from latentmundlak.graph.plan import Plan
from latentmundlak.graph.pymc_model import OBS_DIM, along_first_axis
from latentmundlak.priors.addresses import address_table
from latentmundlak.priors.kinds import check_shape
from latentmundlak.priors.resolve import Priors, resolve_priors
from latentmundlak.recipe import Recipe, caller_namespace, formulas_of, named_objects, shadowed_specials
from latentmundlak.results import cross_validation, effects, printing, summary, views
from latentmundlak.results.fit import Fit
from latentmundlak.results.prediction import Prediction
from latentmundlak.results.tree import interface_attrs
from latentmundlak.sampling import with_pymc
from latentmundlak.sampling.settings import seed_of, settings_of

_log = logging.getLogger("bambi")
_MADE_FROM_RECIPE = {"recipe", "design", "data", "family", "table", "backend", "_plans", "_views"}


class Model(adapter.BambiModel):
    """A regression model from a formula. The arguments are Bambi's.

    The formula is a string, a `Formula`, or `bf()` objects joined by `+`. Beside Bambi's terms it may
    hold `latent()`, `between()`, `within()`, `me()`, `mi()` and `lag()`. `priors` is a dict by
    parameter name, whose values may be Stan text, or a list of `set_prior()`.
    """

    _formula: Any

    def __init__(
        self,
        formula: str | bambi.Formula | Formulas,
        data: Any,
        family: str | bambi.Family = "gaussian",
        priors: Priors = None,
        link: str | dict[str, Any] | None = None,
        categorical: str | list[str] | None = None,
        potentials: Any = None,
        dropna: bool = False,
        auto_scale: bool = True,
        noncentered: bool | dict[str, bool] = True,
        center_predictors: bool = True,
        extra_namespace: dict[str, Any] | None = None,
    ) -> None:
        names = (categorical,) if isinstance(categorical, str) else () if categorical is None else tuple(categorical)
        options = Options(family, link, names, dropna, center_predictors)
        frame, naming = as_pandas(data).copy(deep=False), Naming(noncentered=noncentered)
        recipe = Recipe(formulas_of(formula), frame, options, [copy.deepcopy(priors)], naming, auto_scale, potentials)
        self._prepare(recipe, caller_namespace(extra_namespace, self))
        if isinstance(formula, bambi.Formula):
            self._formula = formula
        if dropped := len(frame) - self.design.sample.size:
            _log.info("Automatically removing %s/%s rows from the dataset.", dropped, len(frame))

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Model:
        model = cls.__new__(cls)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # they were given when the model was first made
            model._prepare(recipe, recipe.namespace)
        return model

    def _prepare(self, recipe: Recipe, namespace: Mapping[str, Any]) -> None:
        description = describe(recipe.formulas, shadowed_specials(namespace))
        self.recipe = replace(recipe, namespace=named_objects(description, namespace, recipe.data))
        self.design = design_of(description, recipe.data, environment([self.recipe.namespace]), recipe.options)
        self.family = self.design.outcome.coding.family
        self.dropna, self.center_predictors = recipe.options.dropna, recipe.options.center_predictors
        self.auto_scale, self.noncentered, self.potentials = (
            recipe.auto_scale,
            recipe.naming.noncentered,
            recipe.potentials,
        )
        self._formula = None
        self.backend: Backend | None = None
        self._check_options()
        self._lay_out(self.recipe)

    def _check_options(self) -> None:
        valid = {
            v.prefix + name for v in self.design.variables.values() for name in (*v.family_parameters, *v.predictors)
        }
        if isinstance(self.noncentered, dict) and (unknown := set(self.noncentered) - valid):
            raise ModelError(
                f"Unknown component name(s) in `noncentered`: {sorted(unknown)}. "
                f"Valid component names for this model: {sorted(valid)}."
            )
        outcome = self.design.outcome
        if outcome.coding.shape in ("multinomial", "multivariate") and outcome.name.startswith("c("):
            warnings.warn(
                f"Using 'c(...)' as the response for the '{self.family.name}' family is deprecated. "
                "Use 'counts(...)' instead.",
                FutureWarning,
                stacklevel=4,
            )

    def _lay_out(self, recipe: Recipe, slots: Any = None) -> None:
        """Take on new priors or names, unless they are refused."""
        slots = slots or resolve_priors(self.design, recipe.priors, recipe.auto_scale)
        table = ParameterTable(self.design, slots, recipe.naming)
        for parameter in table.parameters:
            check_shape(along_first_axis(parameter.prior, parameter), parameter.name, parameter.shape)
        plan = Plan(table, collapse=True)
        check_distinct(plan)
        self.table, self.recipe, self.built, self._plans = table, recipe, False, {True: plan}
        self._views: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name not in _MADE_FROM_RECIPE}
        return type(self).from_recipe, (self.recipe,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.backend = Backend(self, self.plan, self.potentials) if self.built else None

    @cached_property
    def data(self) -> pd.DataFrame:
        """The rows that the model uses. As in Bambi, text columns are categorical."""
        frame = self.design.sample.frame
        texts = [name for name, column in frame.items() if pd.api.types.infer_dtype(column) == "string"]
        return frame.astype(dict.fromkeys(texts, "category"))

    @property
    def formula(self) -> Any:
        """A `Formula` if Bambi would accept it, otherwise the `bf()` objects."""
        formulas = self.recipe.formulas
        if (
            self._formula is None
            and self.design.is_plain
            and not any("+" in a.partition("~")[0] for a in formulas.additionals)
        ):
            self._formula = bambi.Formula(formulas.main, *formulas.additionals)
        return self._formula or formulas

    def views(self) -> tuple[dict[str, Any], Any]:
        self._views = self._views or views.views_of(self.table, self)
        return self._views

    def plan(self, collapse: bool) -> Plan:
        if collapse not in self._plans:
            self._plans[collapse] = Plan(self.table, collapse)
        return self._plans[collapse]

    def read(self, idata: xr.DataTree) -> Fit:
        return Fit(self.table, self.plan, idata)

    def __str__(self) -> str:
        text, further = super().__str__(), printing.further_sections(self.design, self.table.slots)
        head, rule, foot = text.partition("\n------\n")
        return f"{head}\n{further}{rule}{foot}" if further else text

    def set_priors(self, priors: Priors = None, common: Any = None, group_specific: Any = None) -> None:
        """Replace some priors. The remaining defaults are scaled afresh, as if the constructor had been given these."""
        for prior in (common, group_specific):
            if isinstance(prior, bambi.Prior):
                prior.auto_scale = False  # as Bambi leaves it, so that it equals the model's copy
        formula = self.design.outcome.predictors[self.design.outcome.parent]
        classes = {term.name: common for term in getattr(formula, "slopes", ())} | {"group_specific": group_specific}
        self._lay_out(replace(self.recipe, priors=[*self.recipe.priors, *copy.deepcopy([classes, priors])]))

    def set_alias(self, aliases: dict[str, Any]) -> None:
        """Rename parameters, terms or the outcome in the graph and the results."""
        self._lay_out(replace(self.recipe, naming=with_aliases(self.table, aliases)), self.table.slots)

    def build(self) -> None:
        """Build the general PyMC model, `backend.model`, with every latent value in it."""
        _ = self._new_backend().model

    def _new_backend(self) -> Backend:
        """Bambi scripts may assign to the model's attributes, or to a term's prior, before they build it."""
        if self._views and (assigned := views.assigned_priors(self.table, self._views[0])):
            self.set_priors(assigned)
        if self.noncentered != self.recipe.naming.noncentered:
            self._check_options()
            naming = replace(self.recipe.naming, noncentered=self.noncentered)
            self._lay_out(replace(self.recipe, naming=naming), self.table.slots)
        self.recipe = replace(self.recipe, potentials=self.potentials)
        self.backend, self.built = Backend(self, self.plan, self.potentials), True
        return self.backend

    def fit(
        self,
        draws: int = 1000,
        tune: int | None = None,
        discard_tuned_samples: bool = True,
        omit_offsets: bool = True,
        include_mean: bool | None = None,
        include_response_params: bool = False,
        inference_method: str = "nutpie",
        init: str = "auto",
        n_init: int = 50000,
        chains: int | None = None,
        cores: int | None = None,
        random_seed: Any = None,
        nuts: dict[str, Any] | None = None,
        *,
        collapse: bool | None = None,
        file: str | os.PathLike[str] | None = None,
        file_refit: str = "on_change",
        **kwargs: Any,
    ) -> Any:
        """Sample the posterior, and return it as a `DataTree`.

        The arguments are Bambi's. By default nutpie runs four chains, `tune` is as long as the model
        needs, and Gaussian latent values are integrated out and drawn afterwards; `collapse=False`
        samples them all. With `file`, the fit is saved there and reused: `file_refit` is "on_change",
        "never" or "always".
        """
        inference_method, nuts, include_response_params = _current_spellings(
            inference_method, nuts, include_mean, include_response_params, kwargs
        )
        extras, kept = kwargs.pop("idata_kwargs", None) or {}, kwargs.pop("var_names", None)
        if inference_method == "pymc":
            kwargs |= {"init": init, "n_init": n_init}
        settings = settings_of(
            inference_method, draws, tune, chains, cores, random_seed, not discard_tuned_samples, nuts, kwargs
        )
        backend = self.backend if self.built and self.backend else self._new_backend()
        coding = self.design.outcome.coding
        if coding.shape == "binary" and (self.design.is_plain or coding.numeric_levels is None):
            _log.info("Modeling the probability that %s==%s", self.design.outcome.name, coding.success)
        if file is not None and (settings.method == "vi" or backend.is_edited):
            raise ModelError("file= cannot keep a variational fit, or notice changes to backend.model. Leave it out.")
        if settings.method == "vi":
            backend.vi_approx, backend.fit = with_pymc.variational(backend.model, settings), True
            return backend.vi_approx

        def sample() -> xr.DataTree:
            return fitting.sampled(self.table, backend, settings, collapse, omit_offsets)

        if file is None:
            idata = sample()
        else:
            request = storage.Request(settings, collapse, omit_offsets, is_seeded=random_seed is not None)
            idata = storage.cached_fit(file, file_refit, self.recipe, self.design, request, sample)
        backend.fit = True
        if settings.checks_convergence and settings.method != "laplace":
            summary.warn_unless_converged(self.read(idata))
        if include_response_params:
            self.predict(idata)
        if extras.get("log_likelihood"):
            self.compute_log_likelihood(idata)
        if extras.get("log_prior"):
            self.compute_log_prior(idata)
        if kept is not None:
            if unknown := [name for name in kept if name not in idata["posterior"]]:
                warnings.warn(f"var_names= holds {listing(unknown)}, which the posterior does not.", stacklevel=2)
            idata["posterior"] = idata["posterior"].to_dataset()[[name for name in kept if name not in unknown]]
        return idata

    def prior_predictive(
        self, draws: int = 500, var_names: Any = None, omit_offsets: bool = True, random_seed: Any = None
    ) -> xr.DataTree:
        """Draws from the prior and the prior predictive distribution of the general model."""
        self._check_built()
        assert self.backend is not None
        if var_names is None:
            model, left_out = self.backend.model, prior_draws.internal_names(self.backend, omit_offsets)
            var_names = [v.name for v in (*model.unobserved_RVs, *model.observed_RVs) if v.name not in left_out]
        return super().prior_predictive(draws, var_names, False, random_seed)

    def plot_priors(self, draws: int = 5000, var_names: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Plot the priors, those of sub-models included. The arguments are Bambi's."""
        self._check_built()
        assert self.backend is not None
        call = inspect.signature(super().plot_priors).bind(draws, var_names, *args, **kwargs)
        if var_names is None:
            omits = (call.arguments.get(name, True) for name in ("omit_offsets", "omit_group_specific"))
            call.arguments["var_names"] = prior_draws.plotted_names(self.backend, *omits)
        call.arguments["omit_offsets"] = False  # Bambi would go by the end of a name
        return super().plot_priors(*call.args, **call.kwargs)

    def compute_log_prior(self, idata: xr.DataTree, inplace: bool = True) -> xr.DataTree | None:
        """Add each parameter's log prior density at each draw."""
        if not self.built:
            self.build()
        assert self.backend is not None
        result = idata if inplace else idata.copy(deep=False)
        result["log_prior"] = prior_draws.log_prior(self.backend.model, self.read(idata))
        return None if inplace else result

    def r2_score(self, idata: xr.DataTree, summary: bool = True) -> Any:
        """ArviZ's residual R², over the rows where the outcome was observed."""
        outcome, naming = self.design.outcome, self.table.naming
        if naming.of(outcome.parent) not in self.read(idata).posterior:
            self.predict(idata)
        observed = idata["observed_data"].to_dataset()
        fitted = Prediction(self.read(idata), None, 0).run(draws_response=False)[0].sel({OBS_DIM: observed[OBS_DIM]})
        tree = xr.DataTree.from_dict({"posterior": fitted, "observed_data": observed})
        return residual_r2(tree, pred_mean=naming.of(outcome.parent), obs_name=naming.of(outcome.name), summary=summary)

    def _re_center_intercept(self, idata: xr.DataTree) -> xr.DataTree:
        """The draws as `backend.model` has them. Packages built on Bambi call this."""
        fit = self.read(idata)
        if self.backend is None or (posterior := prior_draws.as_sampled(fit)).equals(fit.posterior):
            return idata
        result = idata.copy(deep=False)
        result["posterior"] = posterior
        return result

    def summary(self, idata: xr.DataTree, **kwargs: Any) -> pd.DataFrame:
        """A row per scalar parameter, with 95% HDIs and diagnostics. Other arguments go to `arviz.summary`."""
        return summary.summary(self.read(idata), **kwargs)

    def effects(self, idata: xr.DataTree, means: Mapping[str, str] | None = None, prob: float = 0.95) -> pd.DataFrame:
        """Within, contextual and between effects, and the reliability of the observed means.

        `means` says which `me()` or `mi()` term is whose group mean: `{"X": "me(Xbar, Xse, gr=id)"}`.
        """
        return effects.effects_table(self.read(idata), means, prob)

    def draws(self, idata: xr.DataTree, name: str, groups: Any = None) -> xr.DataArray:
        """Draws of a group effect or latent value, also if it was too large to store.

        `groups` picks groups by label, or rows by position.
        """
        return self.read(idata).draws(name, groups)

    def save(self, path: str | os.PathLike[str], idata: xr.DataTree) -> None:
        """Write the model, its data and the fit to one file. `load` reads it."""
        storage.save(path, self.recipe, self.design, idata)

    def predict(
        self,
        idata: xr.DataTree,
        kind: str = "response_params",
        data: Any = None,
        inplace: bool = True,
        include_group_specific: bool = True,
        sample_new_groups: bool | None = None,
        random_seed: Any = None,
        *,
        resp: str | None = None,
    ) -> xr.DataTree | None:
        """Add the family's parameters for each row to the posterior and, with `kind="response"`, draws of the outcome.

        A fitted group keeps its latent values. A new group draws them given the rows passed for it,
        and its group effects from the population. `resp` names a response other than the outcome.
        """
        if sample_new_groups is not None:
            warnings.warn(
                "'sample_new_groups' is deprecated and will go in a future version: "
                "new groups are handled automatically.",
                FutureWarning,
                stacklevel=2,
            )
        if kind not in ("response_params", "response"):
            raise ModelError("'kind' must be one of 'response_params' or 'response'")
        prediction = Prediction(self.read(idata), data, seed_of(random_seed), resp, include_group_specific)
        is_own = kind == "response" and resp is None and adapter.overrides(self.family, "posterior_predictive")
        parameters, responses = prediction.run(draws_response=kind == "response" and not is_own)
        if is_own:
            posterior = _with_parameters(idata, parameters)
            drawn = self.family.posterior_predictive(
                model=self, posterior=posterior, random_seed=random_seed, data=data
            )
            responses = drawn.to_dataset(name=prediction.name).assign_attrs(interface_attrs())
        return _updated(idata, inplace, parameters, posterior_predictive=responses)

    def compute_log_likelihood(
        self, idata: xr.DataTree, data: Any = None, inplace: bool = True, *, random_seed: Any = None
    ) -> xr.DataTree | None:
        """Add the outcome's pointwise log likelihood, given the latent values and group effects."""
        prediction = Prediction(self.read(idata), data, seed_of(random_seed))
        parameters = prediction.run(draws_response=False)[0]
        if not adapter.overrides(self.family, "log_likelihood"):
            return _updated(idata, inplace, parameters, log_likelihood=prediction.log_likelihood())
        own = self.family.log_likelihood(model=self, posterior=_with_parameters(idata, parameters), data=data)
        densities = own.to_dataset(name=prediction.name).assign_attrs(interface_attrs())
        return _updated(idata, inplace, parameters, log_likelihood=densities)

    def loo(self, idata: xr.DataTree, by: str | None = None, **kwargs: Any) -> Any:
        """ArviZ's leave-one-out score of the outcome, by row or by the groups of column `by`.

        The held-out unit's latent values and group effects are integrated out.
        """
        return cross_validation.loo(self.read(idata), by, **kwargs)

    def waic(self, idata: xr.DataTree) -> cross_validation.WAIC:
        """WAIC, given the latent values and group effects."""
        prediction = Prediction(self.read(idata), None, 0)
        return cross_validation.waic(prediction.log_likelihood()[prediction.name])


def _current_spellings(
    method: str,
    nuts: dict[str, Any] | None,
    include_mean: bool | None,
    include_parameters: bool,
    kwargs: dict[str, Any],
) -> tuple[str, dict[str, Any] | None, bool]:
    """Bambi's deprecated arguments of `fit`."""
    if kwargs.get("method") is not None and method != "vi":
        warnings.warn(
            "the method argument has been deprecated, please use inference_method", FutureWarning, stacklevel=3
        )
        method = kwargs.pop("method")
    method = kwargs.pop("nuts_sampler", None) or method
    if "nuts_sampler_kwargs" in kwargs:
        warnings.warn(
            "'nuts_sampler_kwargs' is deprecated. Pass NUTS settings as nuts={...}.", FutureWarning, stacklevel=3
        )
        nuts = {**kwargs.pop("nuts_sampler_kwargs"), **(nuts or {})}
    if include_mean is not None:
        warnings.warn("'include_mean' has been replaced by 'include_response_params'.", FutureWarning, stacklevel=3)
    return method, nuts, include_parameters if include_mean is None else include_mean


def _with_parameters(idata: xr.DataTree, parameters: xr.Dataset) -> xr.Dataset:
    return idata["posterior"].to_dataset().drop_dims(OBS_DIM, errors="ignore").assign(parameters.data_vars)


def _updated(
    idata: xr.DataTree, inplace: bool, parameters: xr.Dataset, **groups: xr.Dataset | None
) -> xr.DataTree | None:
    result = idata if inplace else idata.copy(deep=False)
    result["posterior"] = _with_parameters(idata, parameters)
    for name, group in groups.items():
        if group is not None:
            result[name] = group
    return None if inplace else result


def get_prior(
    formula: str | bambi.Formula | Formulas, data: Any, family: Any = "gaussian", **kwargs: Any
) -> pd.DataFrame:
    """Every address that `set_prior` can take for this model, with its prior and its parameter's name."""
    return address_table(Model(formula, data, family=family, **kwargs).table.slots)


def load(path: str | os.PathLike[str], extra_namespace: dict[str, Any] | None = None) -> tuple[Model, xr.DataTree]:
    """The model and the fit that `Model.save` wrote. No code from the file is run.

    `extra_namespace` hands back, by name, any of your own functions that the model used.
    """
    recipe, idata = storage.load(path, extra_namespace)
    return Model.from_recipe(recipe), idata
