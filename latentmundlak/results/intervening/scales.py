"""Turns average changes into ratios, or into standard deviations of each level."""

from dataclasses import replace
from functools import cache

import numpy as np

from latentmundlak.errors import ModelError
from latentmundlak.expression.nodes import Node, data
from latentmundlak.graph.survival import time_of
from latentmundlak.results.intervening import moves
from latentmundlak.results.intervening.averages import Averages
from latentmundlak.results.intervening.changes import Change
from latentmundlak.results.intervening.decomposition import decomposed
from latentmundlak.results.intervening.slopes import Slopes, Target, combined
from latentmundlak.results.levels import level_named, level_variances, levels_of

SCALES = ("link", "response", "ratio", "standardized")


def ratio_name(target: Target) -> str:
    """What the exponential of a change in the predictor is."""
    variable, coding, name = target.variable, target.variable.coding, target.parameter
    link = moves.link_of(variable, name).name if name in variable.family_parameters else "identity"
    if name != variable.parent and link in ("log", "logit"):
        return "odds ratio" if link == "logit" else f"ratio of {name}"
    if name == variable.parent:
        if coding.builtin == "cox" or (link == "cloglog" and coding.shape in ("binary", "trials")):
            return "hazard ratio"
        if link in ("logit", "softmax"):
            return "odds ratio"
        if link == "log" and coding.builtin in ("exponential", "weibull") and "alpha" not in variable.predictors:
            return "time ratio"
        if link == "log":
            return "rate ratio" if coding.is_count else "ratio of means"
        if link == "identity" and coding.family.name.endswith("lognormal"):
            return "ratio of medians"
    raise ModelError(f"scale='ratio' needs a log or logit link, and that of {target.name} is {link}. Try 'response'")


def direction_of(target: Target) -> str:
    """A positive coefficient means earlier events in one family for times, and later ones in the others."""
    coding = target.variable.coding
    if target.parameter != target.variable.parent or coding.builtin not in ("cox", "exponential", "weibull"):
        return ""
    if moves.link_of(target.variable).name != "log":
        return ""
    return f"log {ratio_name(target)}; positive means {'earlier' if coding.knots else 'later'} events"


class Scaler:
    def __init__(self, averages: Averages, scale: str) -> None:
        self.averages, self.scale = averages, scale
        self._variances = cache(lambda variable: level_variances(averages.fit, variable))
        self._decomposed = cache(lambda node, variable, levels: decomposed(averages, node, variable, list(levels)))
        self._values: dict[tuple[object, ...], Node] = {}

    def checked(self, change: Change) -> Change:
        """The change in standard deviations if those are asked for, and without slopes if it has no such scale."""
        variable = change.target.variable
        if self.scale == "response" and not change.slopes and not change.target.expected(self.averages.builder):
            remedy = f"; for the risk by a time, pass at={{{str(time_of(self.averages.fit.design))!r}: ...}}"
            remedy *= bool(variable.spec.is_outcome and variable.coding.knots)
            return replace(change, note=f"the {variable.coding.family.name} family has no expected value{remedy}")
        if not change.slopes or self.scale not in ("ratio", "standardized"):
            return change

        def slopes() -> Slopes:
            if self.scale == "standardized":
                return combined([(self.averages.known(self._sd_ratio(change)), change.slopes)])
            ratio_name(change.target)
            return change.slopes

        return replace(change, slopes={}).attempted(slopes)

    def applied(self, change: Change, draws: np.ndarray) -> tuple[np.ndarray, str]:
        if self.scale == "ratio":
            return np.exp(draws), f"{ratio_name(change.target)} {change.unit}"
        if change.target.horizon is not None:
            return draws, f"risk difference by {change.target.horizon:g} {change.unit}"
        return draws, "standardized" if self.scale == "standardized" else change.unit

    def _sd_ratio(self, change: Change) -> np.ndarray:
        """The exposure's sd over the response's, both at the level at which the exposure moves."""
        fit, variable = self.averages.fit, change.target.variable
        if change.target.parameter != variable.parent:
            raise ModelError(f"{change.target.name} has no variance of its own to standardize by")
        levels = levels_of(fit, variable)
        level = None if change.mean is None else level_named(fit, levels, change.group)
        total = self._variances(variable)[level].total
        if (change.mean is not None and level is None) or not total.all():
            raise ModelError(f"{variable.name} has no variance between those groups; add group intercepts")
        key = (change.target, change.exposure, change.contrast.label, change.mean)
        if key not in self._values:
            self._values[key] = self._moved_value(change)
        own = self._decomposed(self._values[key], variable, tuple(levels))[level]
        return np.asarray(np.sqrt(own / total))

    def _moved_value(self, change: Change) -> Node:
        """The mean or the row's value, in the contrast's units. Under observed centring the rows' is the deviation."""
        builder, exposure, direction = self.averages.builder, change.exposure, change.contrast.direction
        if change.mean is not None:
            return change.mean.value(builder, change.contrast)
        variable = builder.design.variables.get(exposure.name)
        if variable is not None and variable.spec.has_true_value and len(direction) == 1:
            return builder.true_value(variable) / data(direction[0])
        values = exposure.values @ direction / (direction @ direction)
        values = np.where(np.isnan(values), np.nanmean(values), values)
        if change.group in exposure.groups:
            grouping = builder.sample.grouping(change.group)
            values = values - grouping.means(values)[grouping.codes]
        return data(values, builder.units.rows)
