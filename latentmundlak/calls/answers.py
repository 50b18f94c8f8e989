"""The calls of a `Model` that need nothing of it but its reading of a fit."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import arviz as az
import pandas as pd
import xarray as xr

from latentmundlak.calls import extending, predicting, scoring
from latentmundlak.compat import deprecated
from latentmundlak.errors import ModelError
from latentmundlak.results import cross_validation, effects, summary
from latentmundlak.results.fit import Fit
from latentmundlak.results.hypotheses import hypotheses_table
from latentmundlak.results.paper.wording import Subject
from latentmundlak.results.robust import robust_by
from latentmundlak.results.table import Table
from latentmundlak.results.variances import variances_table
from latentmundlak.support.arguments import (
    as_dict,
    require,
    require_flags,
    require_keywords,
    require_probability,
)

if TYPE_CHECKING:
    from latentmundlak.results.paper.formats import Report

_EFFECT_OPTIONS = ("means", "at", "scale")


class Answers(ABC):
    @abstractmethod
    def read(self, idata: xr.DataTree) -> Fit: ...

    def summary(self, idata: xr.DataTree, *, robust: str | None = None, **kwargs: Any) -> pd.DataFrame:
        """A row per scalar parameter, with 95% HDIs and diagnostics. Other arguments go to `arviz.summary`.

        With `robust="g"`, the sds and intervals hold under any dependence or unequal variance within those groups.
        """
        require_keywords("summary()", kwargs, {"robust", *inspect.signature(az.summary).parameters})
        fit = self.read(idata)
        return Table(summary.summary(fit, robust_by(fit, robust), **kwargs))

    def effects(
        self,
        idata: xr.DataTree,
        means: Mapping[str, str] | None = None,
        prob: float = 0.95,
        *,
        at: Mapping[str, Any] | None = None,
        scale: str = "link",
        robust: str | None = None,
    ) -> pd.DataFrame:
        """Within, contextual and between effects, averaged over the fitted rows, and the reliability of observed means.

        `at` holds columns or terms at a value. `scale` is "link", "response", "ratio" or "standardized". `robust` names
        the clusters for robust intervals. `means` says which term is whose group mean: `{"X": "me(Xbar, Xse, gr=id)"}`.
        """
        fit = self.read(idata)
        return effects.effects_table(fit, means, prob, at, scale, robust_by(fit, robust))

    def hypothesis(
        self, idata: xr.DataTree, hypothesis: Any, prob: float = 0.95, *, robust: str | None = None, **options: Any
    ) -> pd.DataFrame:
        """The estimate, interval and probability of each statement, such as `"contextual - x > 0"`.

        `hypothesis` is a text, a list of texts, or a dict of them by name. The names in it are rows of `summary`,
        in back-quotes if need be, and rows of `effects`, as in `within[x]`. `means`, `at` and `scale` go to `effects`.
        """
        require_keywords("hypothesis()", options, ("prob", "robust", *_EFFECT_OPTIONS))
        fit = self.read(idata)
        return hypotheses_table(fit, hypothesis, options, prob, robust_by(fit, robust))

    def variances(self, idata: xr.DataTree, prob: float = 0.95, *, robust: str | None = None) -> pd.DataFrame:
        """The outcome's ICC, and its R² and variances within and between groups, on the link scale."""
        fit = self.read(idata)
        return variances_table(fit, prob, robust_by(fit, robust))

    def report(
        self,
        idata: xr.DataTree,
        prob: float = 0.95,
        *,
        exposures: Any = None,
        labels: Mapping[str, str] | None = None,
        digits: int | None = None,
        robust: str | None = None,
        **options: Any,
    ) -> Report:
        """A paper's table of the effects, the other coefficients and the variation, with its note.

        `exposures` names the variables to lead with. `labels` maps columns and parameters to the words to show.
        By default there are enough `digits` to show each sd. `means`, `at` and `scale` go to `effects`.
        """
        from latentmundlak.results.paper.report import report_of

        require_keywords("report()", options, ("prob", "exposures", "labels", "digits", "robust", *_EFFECT_OPTIONS))
        return report_of(Subject(self.read(idata), prob, exposures, labels, robust, options), digits)

    def plot_effects(
        self,
        idata: xr.DataTree,
        prob: float = 0.95,
        *,
        exposures: Any = None,
        labels: Mapping[str, str] | None = None,
        robust: str | None = None,
        **options: Any,
    ) -> Any:
        """A Matplotlib figure of the effects, with a panel per exposure. The arguments are `report`'s."""
        from latentmundlak.results.paper.figure import plot_effects

        require_keywords("plot_effects()", options, ("prob", "exposures", "labels", "robust", *_EFFECT_OPTIONS))
        return plot_effects(Subject(self.read(idata), prob, exposures, labels, robust, options))

    def plot_network(
        self,
        idata: xr.DataTree,
        prob: float = 0.95,
        *,
        scale: str = "standardized",
        labels: Mapping[str, str] | None = None,
        at: Mapping[str, Any] | None = None,
    ) -> Any:
        """A Matplotlib figure of the lagged effects among the members of a series. `scale` and `at` go to `effects`."""
        from latentmundlak.results.network import plot_network

        require_probability("prob", prob)
        return plot_network(effects.effect_draws(self.read(idata), None, at, scale), prob, as_dict("labels", labels))

    def draws(self, idata: xr.DataTree, name: str, groups: Any = None) -> xr.DataArray:
        """Draws of a group effect or latent value, also if it was too large to store.

        `groups` picks groups by label, or rows by position.
        """
        require(isinstance(name, str), "name", "the name of one variable", name)
        return self.read(idata).draws(name, groups)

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
        deprecated.check_sample_new_groups(sample_new_groups)
        require_flags(inplace=inplace, include_group_specific=include_group_specific)
        require(isinstance(resp, str | None), "resp", "the name of one response", resp)
        if not isinstance(kind, str) or kind not in ("response_params", "response"):
            raise ModelError("'kind' must be one of 'response_params' or 'response'. New rows go in data=.")
        options = kind == "response", resp, include_group_specific
        groups = extending.predictions(self, self.read(idata), data, random_seed, *options)
        return predicting.updated(idata, groups, inplace)

    def compute_log_likelihood(
        self, idata: xr.DataTree, data: Any = None, inplace: bool = True, *, random_seed: Any = None
    ) -> xr.DataTree | None:
        """Add the outcome's pointwise log likelihood, given the latent values and group effects."""
        require_flags(inplace=inplace)
        return predicting.updated(idata, extending.log_likelihoods(self, self.read(idata), data, random_seed), inplace)

    def loo(self, idata: xr.DataTree, by: str | None = None, **kwargs: Any) -> Any:
        """ArviZ's leave-one-out score of the outcome, by row or by the groups of column `by`.

        The held-out unit's latent values and group effects are integrated out.
        """
        require(isinstance(by, str | None), "by", "the name of a column, or 'a:b'", by)
        require_keywords("loo()", kwargs, {"by", *inspect.signature(az.loo).parameters})
        return scoring.loo(self.read(idata), by, **kwargs)

    def waic(self, idata: xr.DataTree) -> cross_validation.WAIC:
        """WAIC, given the latent values and group effects."""
        return scoring.waic(self.read(idata))

    def r2_score(self, idata: xr.DataTree, summary: bool = True) -> Any:
        """ArviZ's residual R², over the rows where the outcome was observed."""
        require_flags(summary=summary)
        return scoring.r2_score(self.read(idata), summary)
