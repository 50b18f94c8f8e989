"""What the table and the figure share: the effects that they show, and the words and digits for them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.columns import Term
from latentmundlak.design.sample import Sample
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.formula.calls import Lazy, Special
from latentmundlak.results.effects import Effect, adjusted, effect_draws
from latentmundlak.results.fit import Fit
from latentmundlak.results.intervening.settings import horizon_in
from latentmundlak.results.robust import Robust, robust_by
from latentmundlak.results.scalars import scalars_of
from latentmundlak.support.arguments import as_dict, as_names, require, require_probability

MINUS = "\N{MINUS SIGN}"
_FEW_VARIABLES = 3


@dataclass
class Subject:
    """A fit, with the arguments of `report` or `plot_effects`."""

    fit: Fit
    prob: float
    exposures: Any
    labels: Any
    robust_by: Any
    options: dict[str, Any]  # of the effects

    def __post_init__(self) -> None:
        require_probability("prob", self.prob)
        self.labels = as_dict("labels", self.labels)
        require(all(isinstance(text, str) for text in self.labels.values()), "labels", "a dict of texts", self.labels)
        self.robust: Robust | None = robust_by(self.fit, self.robust_by)
        self.scale: str = self.options.get("scale", "link")
        self.all_effects = effect_draws(self.fit, **self.options)
        variables = list(dict.fromkeys(effect.variable for effect in self.all_effects))
        known = [*self.fit.design.sample.frame.columns, *variables, *(scalar.label for scalar in scalars_of(self.fit))]
        known += [name for effect in self.all_effects for name in (effect.response, effect.group)]
        _check_known("labels", self.labels, [*known, *self.fit.table.slots, *self.fit.design.variables])
        self.exposures = as_names("exposures", self.exposures) or self._leading(variables)
        _check_known(
            "exposures",
            self.exposures,
            [*variables, *(self.options.get("means") or ()), *(name.partition("[")[0] for name in variables)],
        )

    def _leading(self, variables: list[str]) -> tuple[str, ...]:
        """Those whose means were written out and not left to between(gr=) or, among many, latent or centred on."""
        specials = [special for v in self.fit.design.variables.values() for special in v.spec.response.specials()]
        stems = list(dict.fromkeys(name.partition("[")[0] for name in variables))
        for kinds in [("latent", "within")] * (len(variables) > _FEW_VARIABLES) + [("latent", "within", "between")]:
            named = {special.variable for special in specials if special.kind in kinds}
            if 0 < len(chosen := tuple(stem for stem in stems if stem in named)) < len(stems):
                return (*chosen, *(self.options.get("means") or ()))
        return ()

    def rank(self, effect: Effect) -> int:
        """The place of its variable among the exposures that were named. The others follow."""
        places = (
            place
            for place, name in enumerate(self.exposures)
            if name in (effect.variable, effect.variable.partition("[")[0])
        )
        return next(places, len(self.exposures))

    @cached_property
    def effects(self) -> list[Effect]:
        effects = sorted(self.all_effects, key=self.rank)
        return adjusted(effects, self.robust)

    @cached_property
    def link_effects(self) -> list[Effect]:
        means, at = self.options.get("means"), self.options.get("at")
        return self.all_effects if self.scale == "link" else effect_draws(self.fit, means, at)

    def label(self, name: str) -> str:
        """The user's label of the name, or of the variable whose level it is."""
        stem, bracket, level = name.partition("[") if name.endswith("]") and name not in self.labels else (name, "", "")
        return f"{self.label(stem)}: {level[:-1]}" if bracket else str(self.labels.get(name, name))

    def term_label(self, term: Term) -> str:
        if term.name in self.labels or not term.expressions:
            return self.label(term.name)
        return " \N{MULTIPLICATION SIGN} ".join(map(self._factor_label, term.expressions))

    def _factor_label(self, lazy: Lazy) -> str:
        if not isinstance(lazy, Special) or lazy.group is None or str(lazy) in self.labels:
            return self.label(str(lazy))
        mean = f"{'latent ' * lazy.uses_latent_mean}{self.label(':'.join(lazy.group))} mean"
        is_plain = len(lazy.options) == lazy.latent  # another option, such as a scale, changes what it is
        words = {"between": mean, "latent": mean, "within": f"less its {mean}"}.get(lazy.kind) if is_plain else None
        return f"{self._factor_label(lazy.x)} ({words})" if words else str(lazy)

    def heading(self, effect: Effect) -> str:
        sample, name = self.fit.design.sample, self.label(effect.variable)
        if effect.variable in sample.frame and len(levels := _labels_of(sample, effect.variable)) == 2:
            name = f"{name}: {levels[1]} against {levels[0]}"
        is_plain = all(other.response == self.fit.design.outcome.name for other in self.all_effects)
        return name if is_plain else f"{name} on {self.label(effect.response)}"

    def has_levels(self, effect: Effect) -> bool:
        """Whether its variable has such an effect at several levels."""
        peers = (
            other for other in self.all_effects if other.variable == effect.variable and "within" not in other.effect
        )
        return len({other.group for other in peers}) > 1 and "within" not in effect.effect

    def title(self, effect: Effect) -> str:
        """Among the effects under one heading."""
        title = effect.effect.replace("_", " ").capitalize() + f" {effect.scale}" * (effect.effect == "reliability")
        title += f" ({self.label(effect.group)})" if self.has_levels(effect) else ""
        return f"{title}, through {self.label(effect.mediator)}" if effect.mediator else title

    @property
    def clusters(self) -> str:
        """Those that the intervals are robust to, on request or by default."""
        if self.robust:
            return self.robust.name
        return str(self.fit.idata[self.fit.UNADJUSTED].attrs["clusters"]) if self.fit.is_robust else ""

    @property
    def interval(self) -> str:
        return f"{100 * self.prob:g}% {'robust interval' if self.clusters else 'HDI'}"

    @property
    def is_risk(self) -> bool:
        return self.scale == "response" and horizon_in(self.fit.design, self.options.get("at"))[0] is not None

    @property
    def link_scale(self) -> str:
        """The scale of the coefficients, unless it is the outcome's own."""
        outcome = self.fit.design.outcome
        link, is_logged = outcome.coding.family.link[outcome.parent].name, "lognormal" in outcome.coding.family.name
        if outcome.coding.knots:
            return "log hazard"
        return str({"identity": "log" * is_logged, "softmax": "multinomial logit"}.get(link, link))


def _labels_of(sample: Sample, name: str) -> list[Any]:
    levels = sample.levels_of(LazyVariable(name))
    return [] if levels is None else list(levels)


def _check_known(argument: str, names: Mapping[Any, Any] | tuple[Any, ...], known: list[Any]) -> None:
    for name in (name for name in names if name not in known):
        raise ModelError(
            f"{argument}= names {name!r}, which the model does not.{near_miss(name, known)} "
            f"It has {listing(dict.fromkeys(known), 20)}."
        )


def decimals_for(sds: Sequence[float]) -> list[int]:
    """Two for all or, where most sds are small, three; and more for a number whose sd would not show."""
    common = 3 if np.median([sd for sd in sds if sd > 0] or [1]) < 0.095 else 2
    return [int(np.clip(-math.floor(math.log10(1.05 * sd)), common, 12)) if sd > 0 else common for sd in sds]


def number(value: float, decimals: int) -> str:
    return f"{value:z.{decimals}f}".replace("-", MINUS)
