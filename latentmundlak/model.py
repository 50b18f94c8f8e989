"""The Bambi-compatible front."""

from __future__ import annotations

import copy
import inspect
import logging
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import bambi
import pandas as pd
import xarray as xr

from latentmundlak import storage
from latentmundlak.calls import extending, fitting, frames, predicting, prior_draws, prior_paths, running, updating
from latentmundlak.calls.answers import Answers
from latentmundlak.calls.provenance import ATTRIBUTE, Provenance, in_model_order
from latentmundlak.compat import adapter, deprecated, views
from latentmundlak.compat.aliases import check_noncentered, with_aliases
from latentmundlak.compat.backend import Backend, check_potentials
from latentmundlak.design.assemble import Options
from latentmundlak.design.records import Design
from latentmundlak.design.weights import stages_of
from latentmundlak.formula.containers import Formulas
from latentmundlak.formula.description import Description
from latentmundlak.graph.parameters import Naming
from latentmundlak.priors.addresses import address_table
from latentmundlak.priors.resolve import Priors
from latentmundlak.results import printing
from latentmundlak.results.description import description_table
from latentmundlak.results.fit import Fit
from latentmundlak.results.table import Table
from latentmundlak.sampling.general import with_pymc
from latentmundlak.sampling.plan import Plan
from latentmundlak.sampling.settings import settings_of
from latentmundlak.storage.recipe import Recipe, caller_namespace, formulas_of
from latentmundlak.support.arguments import (
    as_dict,
    as_names,
    require_choice,
    require_count,
    require_flags,
)
from latentmundlak.support.threads import bounded_cores

_log = logging.getLogger("bambi")
_MADE_FROM_RECIPE = {"recipe", "design", "data", "family", "table", "backend", "_frames", "_views", "_provenance"}


class Model(Answers, adapter.BambiModel):
    """A regression model from a formula. The arguments are Bambi's.

    The formula is a string, a `Formula`, or `bf()` objects joined by `+`. Beside Bambi's terms it may
    hold `latent()`, `between()`, `within()`, `me()`, `mi()` and `lag()`. `priors` is a dict by
    parameter name, whose values may be Stan text, or a list of `set_prior()`. `auto_scale="data"` gives
    a plain Bambi formula the default priors of the others, which follow the data's scale.

    `data` may be a list of imputed frames, whose fits are pooled. `sampling_weights` names a survey's
    weights by level, as in `{"rows": "w", "school": "W"}`; all intervals then allow for the design.
    """

    _formula: Any
    _frames: list[frames.Frame]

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
        auto_scale: bool | Literal["data"] = True,
        noncentered: bool | dict[str, bool] = True,
        center_predictors: bool = True,
        extra_namespace: dict[str, Any] | None = None,
        *,
        sampling_weights: str | Mapping[str, str | None] | None = None,
    ) -> None:
        categories, naming = as_names("categorical", categorical), Naming(noncentered=noncentered)
        options = Options(family, link, categories, dropna, center_predictors, stages_of(sampling_weights))
        recipe = Recipe(formulas_of(formula), data, options, [copy.deepcopy(priors)], naming, auto_scale, potentials)
        self._construct(*updating.described(frames.with_data(recipe, data), caller_namespace(extra_namespace, self)))
        if isinstance(formula, bambi.Formula):
            self._formula = formula

    def _construct(self, recipe: Recipe, description: Description) -> None:
        self._prepare(recipe, description)
        check_noncentered(self.design, recipe.naming.noncentered)
        deprecated.check_response(self.design.outcome)
        if dropped := len(recipe.data) - self.design.sample.size:
            _log.info("Automatically removing %s/%s rows from the dataset.", dropped, len(recipe.data))

    def update(self, formula: Any = None, data: Any = None, **changes: Any) -> Model:
        """A new model, with these of the constructor's arguments changed and the rest kept.

        Text replaces the outcome's formula, and a dot stands for its old side: `". ~ . + age"`.
        """
        extra = as_dict("extra_namespace", changes.pop("extra_namespace", None))
        namespace = {**caller_namespace(None), **self.recipe.namespace, **extra}
        recipe, description = updating.described(
            updating.updated_recipe(self.recipe, formula, data, changes), namespace
        )
        if "priors" not in changes and any(recipe.priors):
            with warnings.catch_warnings(action="ignore"):  # the new model gives them
                design = recipe.design(description)
            recipe = replace(recipe, priors=updating.still_placed(recipe.priors, self.table.slots, design))
        model = type(self).__new__(type(self))
        model._construct(recipe, description)
        return model

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Model:
        model = cls.__new__(cls)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # they were given when the model was first made
            model._prepare(recipe, recipe.description())
        return model

    def _prepare(self, recipe: Recipe, description: Description) -> None:
        designs = frames.designs_of(recipe, description)
        self.design = designs[0]
        self.family = self.design.outcome.coding.family
        self.dropna, self.center_predictors = recipe.options.dropna, recipe.options.center_predictors
        self.auto_scale, self.noncentered, self.potentials = (
            recipe.auto_scale,
            recipe.naming.noncentered,
            recipe.potentials,
        )
        self._formula = None
        self.backend: Backend | None = None
        self._lay_out(recipe, designs)

    def _lay_out(self, recipe: Recipe, designs: list[Design] | None = None) -> None:
        """Take on new priors or names, unless they are refused."""
        self.recipe, self._frames = frames.laid_out(recipe, designs or [frame.table.design for frame in self._frames])
        self.table, self.built = self._frames[0].table, False
        self._views: Any = None
        self.__dict__.pop("_provenance", None)  # it records the aliases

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
        return self._frames[0].plan(collapse)

    @cached_property
    def _provenance(self) -> Provenance:
        return Provenance.of(*(frame.table for frame in self._frames))

    def read(self, idata: xr.DataTree) -> Fit:
        self._provenance.check(idata)
        return frames.fit_of(self._frames, in_model_order(self.table, idata))

    def __str__(self) -> str:
        text, further = super().__str__(), printing.further_sections(self.design, self.table.slots)
        if len(self._frames) > 1:
            text = text.replace("\n        Priors:", f"\n   Data frames: {len(self._frames)}\n        Priors:", 1)
        head, rule, foot = text.partition("\n------\n")
        return f"{head}\n{further}{rule}{foot}" if further else text

    def set_priors(self, priors: Priors = None, common: Any = None, group_specific: Any = None) -> None:
        """Replace some priors. The remaining defaults are scaled afresh, as if the constructor had been given these."""
        for prior in (common, group_specific):
            if isinstance(prior, bambi.Prior):
                prior.auto_scale = False  # as Bambi leaves it, so that it equals the model's copy
        formula = self.design.outcome.predictors[self.design.outcome.parent]
        classes = {term.name: common for term in getattr(formula, "slopes", ())} | {"group_specific": group_specific}
        layers = [*self.recipe.priors, *copy.deepcopy([classes, priors])]
        self._lay_out(replace(self.recipe, priors=layers, resolved=None, further_resolved=()))

    def set_alias(self, aliases: dict[str, Any]) -> None:
        """Rename parameters, terms or the outcome in the graph and the results."""
        self._lay_out(replace(self.recipe, naming=with_aliases(self.table, aliases)))

    def build(self) -> None:
        """Build the general PyMC model, `backend.model`, with every latent value in it."""
        _ = self._new_backend().model

    def _current_backend(self) -> Backend:
        return self.backend if self.built and self.backend else self._new_backend()

    def _new_backend(self) -> Backend:
        """Bambi scripts may assign to the model's attributes, or to a term's prior, before they build it."""
        if self._views and (assigned := views.assigned_priors(self.table, self._views[0])):
            self.set_priors(assigned)
        if self.noncentered != self.recipe.naming.noncentered:
            check_noncentered(self.design, self.noncentered)
            naming = replace(self.recipe.naming, noncentered=self.noncentered)
            self._lay_out(replace(self.recipe, naming=naming))
        check_potentials(self.potentials)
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
        require_flags(discard_tuned_samples=discard_tuned_samples, omit_offsets=omit_offsets)
        require_flags(collapse=False if collapse is None else collapse)
        require_choice("file_refit", file_refit, storage.POLICIES)
        method, nuts = deprecated.inference_method(inference_method, kwargs), deprecated.nuts_settings(nuts, kwargs)
        adds_parameters = deprecated.includes_parameters(include_response_params, include_mean)
        extras = fitting.Extras.taken_from(kwargs, adds_parameters)
        kwargs |= {"init": init, "n_init": n_init} if method == "pymc" else {}
        settings = settings_of(method, draws, tune, chains, cores, random_seed, not discard_tuned_samples, nuts, kwargs)
        backend = self._current_backend()
        coding = self.design.outcome.coding
        if coding.shape == "binary" and (self.design.is_plain or coding.success != 1):
            _log.info("Modeling the probability that %s==%s", self.design.outcome.name, coding.success)
        request = storage.Request(settings, collapse, omit_offsets, is_seeded=random_seed is not None)
        running.check_request(self._frames, backend, request, file is not None)
        with bounded_cores(settings.cores):
            if settings.method == "vi":
                backend.vi_approx, backend.fit = with_pymc.variational(backend.model, settings), True
                return backend.vi_approx
            idata = self._sampled(backend, request, file, file_refit)
            running.warn_of_faults(self.read(idata), backend, settings)
            extras.apply(self, idata)
        return idata

    def _sampled(self, backend: Backend, request: storage.Request, file: Any, file_refit: str) -> xr.DataTree:
        def sample() -> xr.DataTree:
            return self._provenance.stamp(running.sampled(self._frames, backend, request))

        if file is None:
            idata = sample()
        else:
            idata = storage.cached_fit(file, file_refit, self.recipe, self.design, request, sample)
        backend.fit = True
        return self._provenance.stamp(idata)  # with file_refit="never", the user takes another fit for this model's

    def prior_predictive(
        self, draws: int = 500, var_names: Any = None, omit_offsets: bool = True, random_seed: Any = None
    ) -> xr.DataTree:
        """Draws from the prior and the prior predictive distribution of the general model."""
        require_count("draws", draws, 1)
        require_flags(omit_offsets=omit_offsets)
        backend = self.built_backend()
        if var_names is None:
            var_names = prior_draws.drawn_names(backend, omit_offsets)
        if self.design.series:
            draw = partial(super().prior_predictive, draws, omit_offsets=False, random_seed=random_seed)
            return prior_paths.with_paths(self.table, self.plan, draw, as_names("var_names", var_names), random_seed)
        return super().prior_predictive(draws, var_names, False, random_seed)

    def plot_priors(self, draws: int = 5000, var_names: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Plot the priors, those of sub-models included. The arguments are Bambi's."""
        backend = self.built_backend()
        call = inspect.signature(super().plot_priors).bind(draws, var_names, *args, **kwargs)
        if var_names is None:
            omits = (call.arguments.get(name, True) for name in ("omit_offsets", "omit_group_specific"))
            call.arguments["var_names"] = prior_draws.plotted_names(backend, *omits)
        call.arguments["omit_offsets"] = False  # Bambi would go by the end of a name
        return super().plot_priors(*call.args, **call.kwargs)

    def compute_log_prior(self, idata: xr.DataTree, inplace: bool = True) -> xr.DataTree | None:
        """Add each parameter's log prior density at each draw."""
        require_flags(inplace=inplace)
        backends = running.backends_of(self._current_backend(), self._frames)
        return predicting.updated(idata, extending.log_priors(backends, self.read(idata)), inplace)

    def as_sampled(self, idata: xr.DataTree) -> xr.DataTree:
        fit = self.read(idata)
        if self.backend is None or (posterior := prior_draws.as_sampled(fit)).equals(fit.posterior):
            return idata
        return predicting.updated(idata, {"posterior": posterior}, inplace=False)

    def check(self, idata: xr.DataTree) -> pd.DataFrame:
        """The checks behind `SpecificationWarning`, and each estimate's sensitivity to the priors.

        A row that is `flagged` has `advice`.
        """
        return running.checked(self.read(idata), running.backends_of(self._current_backend(), self._frames))

    def describe(self, by: str | None = None) -> pd.DataFrame:
        """A row per variable: its level, its gaps, and how it varies within and between groups. It needs no fit.

        `by` names the grouping. The default is the model's finest.
        """
        return description_table(self.design, by)

    def explain(self, inference_method: str = "nutpie", collapse: bool | None = None) -> pd.DataFrame:
        """What `fit()` would do with each unknown, and why: integrate it out or sample it. It needs no fit."""
        return fitting.explained(self.table, self._current_backend(), inference_method, collapse)

    def save(self, path: str | os.PathLike[str], idata: xr.DataTree) -> None:
        """Write the model, its data and the fit to one file. `load` reads it."""
        self._provenance.check(idata)
        storage.save(path, self.recipe, self.design, idata)


def get_prior(
    formula: str | bambi.Formula | Formulas, data: Any, family: Any = "gaussian", **kwargs: Any
) -> pd.DataFrame:
    """Every address that `set_prior` can take for this model, with its prior and its parameter's name."""
    return Table(address_table(Model(formula, data, family=family, **kwargs).table.slots))


def load(path: str | os.PathLike[str], extra_namespace: dict[str, Any] | None = None) -> tuple[Model, xr.DataTree]:
    """The model and the fit that `Model.save` wrote. No code from the file is run.

    `extra_namespace` hands back, by name, any of your own functions that the model used.
    """
    recipe, idata = storage.load(path, extra_namespace)
    model = Model.from_recipe(recipe)
    if "posterior" in idata.children and ATTRIBUTE in idata["posterior"].attrs:
        model._provenance.stamp(idata)  # an old file's stamp lacks the aliases
    return model, idata
