"""Where a response puts each of its predictors, and how far they can vary: the constants of the default priors."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from bambi import Prior
from scipy import special, stats

from latentmundlak.compat import adapter
from latentmundlak.design.measured.baseline import Spells
from latentmundlak.design.measured.recording import LEFT, RIGHT
from latentmundlak.design.measured.responses import spells_of
from latentmundlak.design.records import Linear, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.priors.dispersion import dispersion_of
from latentmundlak.priors.kinds import Constant

WIDTH = 2.5  # a prior's sd, in sds of the predictor, as in Bambi
_ODDS_WIDTH = 5.0  # 2.5 sds of the logistic distribution, rounded up
_BASELINE_WIDTH = 5.0  # nearly flat in the logs, which integrates to the partial likelihood
_PROBABILITY_LINKS = ("logit", "probit", "cloglog")
_LEAST_EXACT = 0.01  # share of uncensored values, below which no prior gets any wider

# The power of the response's units in a family's parameter, and the degrees of freedom of its half-t prior.
# The response's sd bounds a residual sd, but nothing bounds a precision.
_SPREAD = (1, 4)
_UNITS = {
    **{(name, "sigma"): _SPREAD for name in ("gaussian", "t", "exgaussian", "lognormal", "hurdle_lognormal")},
    ("laplace", "b"): _SPREAD,
    ("exgaussian", "nu"): _SPREAD,
    ("asymmetriclaplace", "b"): (-1, 1),
    ("asymmetriclaplace", "kappa"): (0, 1),
    ("vonmises", "kappa"): (0, 1),
    ("wald", "lam"): (1, 1),
}


@dataclass(frozen=True)
class Scale:
    """A predictor's centre, and the prior sds of its coefficients."""

    centre: np.ndarray | float  # one for each level of the response, or each threshold, if it has any
    intercept: float
    slope: float  # per sd of the column
    group: float
    step: float | None = None  # of a two-valued column, where the link has no units and so flattens out
    has_heavy_tails: bool = False  # the slopes of observed columns follow Student's t

    @classmethod
    def in_units(cls, centre: float, sd: float) -> "Scale":
        return cls(centre, WIDTH * sd, WIDTH * sd, WIDTH * sd)

    @classmethod
    def of_logs(cls, centre: float, sd: float) -> "Scale":
        """Small counts hide how far the predictor varies, so the sd has a floor."""
        width = WIDTH * max(1, sd)
        return cls(centre, width, width, width, 2 * width)

    @classmethod
    def of_odds(cls, centre: np.ndarray | float, sd: float) -> "Scale":
        """A wide normal would inflate the slopes of a small sample, and a narrow one shrink a strong predictor's."""
        sd = max(1, sd)
        return cls(centre, max(_ODDS_WIDTH, WIDTH * sd), sd, WIDTH * sd, 2 * sd, has_heavy_tails=True)


class Response:
    """The observed values of a variable, as far as they tell its parameters' units."""

    def __init__(self, variable: Variable, sample: Sample) -> None:
        self.variable, self.coding, self.family = variable, variable.coding, variable.coding.builtin or ""
        self.sample, self.link = sample, self.coding.family.link[variable.parent]
        measured, mean = variable.measurements(sample), variable.predictors[variable.parent]
        offsets = (
            [term.plug_in[:, 0] for term in mean.terms if term.kind == "offset"] if isinstance(mean, Linear) else []
        )
        offset = measured.on_unit(np.sum(offsets, axis=0)) if offsets else np.zeros(len(measured.observed))
        is_used = measured.observed & (measured.weights > 0)
        is_zero = measured.primary == 0
        self.nonzero_share = _share(~is_zero[is_used], measured.weights[is_used])
        # The zeros of these families have a part of their own.
        if self.family.startswith(("hurdle", "zero_inflated")) and not is_zero[is_used].all():
            is_used = is_used & ~is_zero
        self.values, self.weights, self.offset = measured.response[is_used], measured.weights[is_used], offset[is_used]
        self.is_used = is_used
        is_open = np.isin(measured.column("status"), (LEFT, RIGHT))
        self.exact_share = max(1 - self._mean(is_open[is_used]), _LEAST_EXACT)

    def scale(self, parameter: str) -> Scale | None:
        """None for the mean of a family or link of the user's own, whose meaning is unknown."""
        if parameter != self.variable.parent:
            return self._further_scale(parameter)
        if self.link.name not in adapter.BUILTIN_LINKS or (self.coding.shape == "scalar" and not self.family):
            return None
        if self.coding.is_ordinal or self.coding.coefficient_levels:
            return Scale.of_odds(self._level_centres(), self._sd(self.offset))
        if self.family == "cox":
            return Scale.of_logs(self._log_rates[self.coding.baseline.reference], 1)
        if self.family == "vonmises":
            return Scale.in_units(float(stats.circmean(self.values - self.offset, math.pi, -math.pi)), 1)
        if self.link.name in _PROBABILITY_LINKS:
            return self._probability_scale()
        if self.link.name == "log":
            return self._log_scale()
        if self.link.name == "identity":
            return Scale.in_units(self._mean(self._numbers - self.offset), self.unit)
        sizes = np.abs(self._numbers[self._numbers != 0])
        centre, typical = self.link.link(
            np.array([self._mean(self._numbers) or 1, np.median(sizes) if len(sizes) else 1])
        )
        return Scale.in_units(centre - self._mean(self.offset), max(abs(centre), typical) / math.sqrt(self.exact_share))

    def scalar_prior(self, parameter: str) -> Prior | None:
        """None where Bambi's prior has no units and tails heavy enough."""
        if parameter == "psi" and self.family:
            return Prior("Beta", alpha=1, beta=1)
        if (self.family, parameter) == ("fractional", "dispersion"):
            return Constant(dispersion_of(self.variable, self.sample))
        if (self.family, parameter) == ("cox", "baseline"):
            rates, reference = self._log_rates, self.coding.baseline.reference
            is_told = np.delete(self.coding.baseline.is_told(self._spells), reference)
            sigma = _BASELINE_WIDTH if is_told.all() else np.where(is_told, _BASELINE_WIDTH, 1.0)
            return Prior("LogNormal", mu=np.delete(rates, reference) - rates[reference], sigma=sigma)
        if (self.family, parameter) not in _UNITS:
            return None
        power, degrees = _UNITS[self.family, parameter]
        return Prior("HalfStudentT", nu=degrees, sigma=self.unit**power)

    @cached_property
    def unit(self) -> float:
        """The response's sd. Censoring and truncation hide some of it."""
        sd = self._sd(self._numbers - self.offset * (self.link.name == "identity")) or 1
        return sd / math.sqrt(self.exact_share) * (1 + self.coding.recording.is_truncated)

    @cached_property
    def _numbers(self) -> np.ndarray:
        """The values whose location the family's main parameter is."""
        if self.coding.shape == "trials":
            return np.asarray(self.values[:, 0] / np.maximum(self.values[:, 1], 1))
        values = self.values.reshape(len(self.values), -1)[:, 0]
        return np.log(np.where(values > 0, values, 1)) if self.family.endswith("lognormal") else values

    @cached_property
    def _spells(self) -> Spells:
        return spells_of(self.variable.measurements(self.sample))[self.is_used]

    @cached_property
    def _log_rates(self) -> np.ndarray:
        """Events over time at risk. A period that may have no event gets part of one, at the overall rate."""
        spells, baseline, highest = self._spells, self.coding.baseline, self.offset.max()
        middles = (spells.earliest + spells.exits) / 2
        events = (self.weights * spells.is_event) @ baseline.holding(middles)
        times = (self.weights * np.exp(self.offset - highest)) @ baseline.spent(spells.entries, middles)
        extra = 0.5 * ~baseline.is_told(spells) + 0.5 * (events == 0)
        return np.asarray(np.log((events + extra) / (times + extra * times.sum() / events.sum())) - highest)

    def _mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    def _sd(self, values: np.ndarray) -> float:
        return math.sqrt(self._mean(np.square(values - self._mean(values))))

    def _log_scale(self) -> Scale:
        sizes = np.abs(self._numbers)
        half = 0.5 if self.coding.is_count else sizes[sizes > 0].min(initial=sizes.max() or 1) / 2
        centre = math.log(max(self.weights @ sizes, half)) - special.logsumexp(self.offset, b=self.weights)
        logs = np.log(np.maximum(sizes, half)) - self.offset
        return Scale.of_logs(centre, math.hypot(self._sd(logs), math.log(self.exact_share)))

    def _probability_scale(self) -> Scale:
        if self.family == "fractional":
            pooled, rough = _share(self._numbers, self.weights), self.link.link(np.clip(self._numbers, 0.02, 0.98))
        elif self.coding.shape == "scalar":
            shares = np.clip(self._numbers, 1e-9, 1 - 1e-9)
            pooled, rough = self._mean(shares), self.link.link(shares)
        elif self.coding.shape == "trials":
            successes, trials = self.values.T
            pooled = _share(self._numbers, self.weights * trials)
            rough = self.link.link((successes + 0.5) / (trials + 1))
        else:
            pooled, rough = _share(self._numbers, self.weights), 0
        centre = self.link.link(np.array([pooled]))[0] - self._mean(self.offset)
        return Scale.of_odds(centre, self._sd(rough - self.offset))

    def _level_centres(self) -> np.ndarray:
        """The thresholds or intercepts that give each level its observed share."""
        assert self.coding.levels is not None
        if self.coding.is_discrete_choice:
            counts = 0.5 + np.bincount(self._numbers.astype(int), self.weights, len(self.coding.levels))
        else:
            counts = 0.5 + self.weights @ np.abs(self.values)
        offset = self._mean(self.offset)
        if self.coding.shape == "cumulative":
            return np.asarray(self.link.link(counts.cumsum()[:-1] / counts.sum()) + offset)
        if self.coding.shape == "stopping":
            return np.asarray(self.link.link((counts / counts[::-1].cumsum()[::-1])[:-1]) + offset)
        return (
            np.log(counts / counts.mean() if self.coding.shape == "multivariate" else counts[1:] / counts[0]) - offset
        )

    def _further_scale(self, parameter: str) -> Scale:
        centre, link = 0.0, self.coding.family.link[parameter]
        if (self.family, parameter) in _UNITS and link.name == "log":
            centre = _UNITS[self.family, parameter][0] * math.log(self.unit)
        elif parameter == "psi" and self.family.startswith("hurdle") and link.name in _PROBABILITY_LINKS:
            centre = link.link(np.array([self.nonzero_share]))[0]
        scale = Scale(centre, WIDTH, WIDTH, WIDTH, WIDTH)
        # Every row tells a residual sd, and one that grows e-fold with each sd of a column is already extreme.
        return replace(scale, slope=1, group=1) if parameter == "sigma" else scale


def _share(values: np.ndarray, weights: np.ndarray) -> float:
    """With half a success and half a failure more, so that its link is finite."""
    return float((weights @ values + 0.5) / (weights.sum() + 1))
