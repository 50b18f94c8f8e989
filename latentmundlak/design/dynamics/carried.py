"""Sorts the terms of a series into its level, which may move with time, and the inputs that its lags carry over."""

from dataclasses import replace

import numpy as np
import pandas as pd

from latentmundlak.design.columns import Term
from latentmundlak.design.dynamics.inputs import columns_of, moments_of, net_inputs
from latentmundlak.design.dynamics.series_checks import varies_within
from latentmundlak.design.lags import occasions
from latentmundlak.design.measured.own_levels import as_codes
from latentmundlak.design.reading.occasions import calendar_of
from latentmundlak.design.records import Design, Variable
from latentmundlak.design.stages import population_weights
from latentmundlak.formula.calls import Lazy, Special, exact_text, specials
from latentmundlak.spec.series import Clock, SeriesMember
from latentmundlak.spec.terms import Written

_TOLD_BY_TIME = 0.95  # of a column's variance within groups, from which it counts as a function of time
_SWEEPS = 10  # that take out the groups' and the occasions' means in turn
_LONGEST_PERIOD = 168  # steps: a week of hours
_GLANCE, _LEAST_ROWS = 5000, 100  # that a period is looked for in


def member_in(lazy: Lazy, members: list[Variable]) -> Variable | None:
    """The member whose true present value the expression is, up to a constant for each group."""
    is_true = isinstance(lazy, Special) and (lazy.kind in ("me", "mi") or (lazy.kind == "within" and lazy.latent))
    for member in members:
        if exact_text(lazy.x if is_true else lazy) == exact_text(member.spec.response.expression):
            return member if is_true or member.spec.additions.measurement_se is None else None
    return None


class Carried:
    def __init__(self, design: Design, clock: Clock) -> None:
        self.design, self.clock, self.sample = design, clock, design.sample
        self.grouping, self.events = self.sample.grouping(clock.group), occasions(self.sample, clock)[0]
        self.weights = population_weights(design, None)

    def varying(self, variable: Variable) -> list[Written]:
        """Its slopes, common or by group, whose columns vary within the groups. Lags are not among them."""
        is_shared = [self.sample.nests(self.clock.group, effect.group) for effect in variable.main.effects]
        places = [place for place in variable.places() if not place.is_effect or is_shared[place.place]]
        terms = {place: variable.term_at(place) for place in places}
        return [
            place
            for place, term in terms.items()
            if term.is_slope and not term.is_mean_only and self._varies(term, variable)
            if not any(special.is_latent_lag for lazy in term.expressions for special in specials(lazy))
        ]

    def member(self, variable: Variable, has_ar: bool, members: list[Variable]) -> SeriesMember:
        same_time, inputs, schedule = [], [], []
        for place in self.varying(variable):
            term = variable.term_at(place)
            if other := self._same_time(term, variable, members):
                same_time.append((place, other.name))
            elif term.factors or not all(map(self._follows_time, term.names())):
                inputs.append(place)
            elif not place.is_effect:
                schedule.append(place)
        member = SeriesMember(variable.name, has_ar, tuple(same_time), tuple(inputs))
        if not inputs or self.clock.group in variable.spec.adjusted:
            return member
        if schedule:
            times, columns = (
                self._within(columns_of(variable, tuple(own), self.sample)) * np.sqrt(self.weights)[:, None]
                for own in (schedule, inputs)
            )
            member = replace(member, schedule=tuple(schedule), trends=np.linalg.lstsq(times, columns)[0])
        moments = moments_of(net_inputs(variable, member, self.sample), self.events, self.grouping.codes, self.weights)
        return replace(member, moments=moments)

    def inputs(self, members: list[SeriesMember]) -> np.ndarray:
        """Of all the members, less their trends."""
        return np.hstack([net_inputs(self.design.variables[own.variable], own, self.sample) for own in members])

    def _varies(self, term: Term, variable: Variable) -> bool:
        return varies_within(term, variable, self.clock.group, self.design.variables, self.sample)

    def _same_time(self, term: Term, variable: Variable, members: list[Variable]) -> Variable | None:
        for place, lazy in enumerate(term.expressions if term.mean_of is None else ()):
            if (other := member_in(lazy, members)) and not self._varies(term.without(place), variable):
                return other
        return None

    def _within(self, columns: np.ndarray) -> np.ndarray:
        return np.asarray(columns - self.grouping.means(columns)[self.grouping.codes])

    def _follows_time(self, name: str) -> bool:
        """Whether the group and the time tell the column, as they do an age, a wave's label or a weekday."""
        if name == self.clock.time or name not in self.sample.frame:
            return True
        values = as_codes(self.sample.column(name))
        if np.isnan(values).any():
            return False
        if not self.grouping.varies(values).any():
            return True
        within, times = self._within(values), self._within(self.events["time"].to_numpy())
        left, allowed = within - times * (times @ within) / (times @ times), (1 - _TOLD_BY_TIME) * (within @ within)
        if left @ left <= allowed or self._is_periodic(within):
            return True
        readings = (self.events["time"].to_numpy(), *calendar_of(self.sample.frame[self.clock.time], self.clock))
        return any(self._left_by(own, waves) < allowed for waves in readings for own in (left, within))

    def _left_by(self, values: np.ndarray, waves: np.ndarray) -> float:
        """The sum of squares that the groups' and the waves' means leave, with their degrees of freedom given back."""
        codes, freedom = pd.factorize(waves)[0], self.sample.size - self.grouping.size
        for _ in range(_SWEEPS):
            values = self._within(values - (np.bincount(codes, values) / np.bincount(codes))[codes])
        return float(values @ values * freedom / (freedom - codes.max())) if freedom > codes.max() else np.inf

    def _is_periodic(self, values: np.ndarray) -> bool:
        """Whether each group's values come back after some number of steps, whatever its phase."""
        rows = np.lexsort([self.events["time"], self.events["group"]])[:_GLANCE]
        times, values = self.events["time"].to_numpy()[rows], values[rows]
        keys, largest = self.events["group"].to_numpy()[rows] * (np.ptp(times) + _LONGEST_PERIOD + 1) + times, 0.0
        for period in range(1, _LONGEST_PERIOD + 1):
            later = np.minimum(np.searchsorted(keys, keys + period), len(keys) - 1)
            is_pair = keys[later] == keys + period
            if 4 * is_pair.sum() >= max(len(keys), _LEAST_ROWS):
                change = np.mean(np.square(values[later] - values)[is_pair])
                if change < (1 - _TOLD_BY_TIME) * largest:
                    return True
                largest = max(largest, change)
        return False
