"""Sorts the terms of a series into its level, which may move with time, and the inputs that its lags carry over."""

import numpy as np
import pandas as pd

from latentmundlak.design.columns import Term
from latentmundlak.design.lags import latest_before, occasions
from latentmundlak.design.own_levels import as_codes
from latentmundlak.design.records import Design, Variable
from latentmundlak.design.series_checks import varies_within
from latentmundlak.formula.calls import Lazy, Special, exact_text, specials
from latentmundlak.spec.series import Clock, SeriesMember
from latentmundlak.spec.terms import Written

_TOLD_BY_TIME = 0.95  # of a column's variance within groups, from which it counts as a function of time
_SWEEPS = 10  # that take out the groups' and the occasions' means in turn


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
        if not (inputs and schedule and self.clock.group in variable.true_means):
            return SeriesMember(variable.name, has_ar, tuple(same_time), tuple(inputs))
        trends = np.linalg.lstsq(self._within(_columns(variable, schedule)), self._within(_columns(variable, inputs)))[
            0
        ]
        return SeriesMember(variable.name, has_ar, tuple(same_time), tuple(inputs), tuple(schedule), trends)

    def deviations(self, members: list[SeriesMember]) -> np.ndarray:
        """All the members' inputs, less their trends and their groups' means."""
        blocks = [np.zeros((self.sample.size, 0))]
        for member in members:
            variable = self.design.variables[member.variable]
            trend = 0 if member.trends is None else _columns(variable, member.schedule) @ member.trends
            blocks += [self._within(_columns(variable, member.inputs) - trend)] if member.inputs else []
        return np.hstack(blocks)

    def changes(self, members: list[SeriesMember]) -> tuple[np.ndarray, ...]:
        """Unlike autocovariances, they owe nothing to the groups' unknown means."""
        columns, found = self.deviations(members), []
        for distance in (1, 2):
            sources, gaps = latest_before(self.events.assign(time=self.events["time"] - distance + 1), self.events)
            differences = (columns - columns[sources])[gaps == 1]
            if len(differences) < 2:
                return (self.covariance(members),)
            found.append(differences.T @ differences / (2 * len(differences)))
        return tuple(found)

    def covariance(self, members: list[SeriesMember]) -> np.ndarray:
        columns = self.deviations(members)
        return np.asarray(columns.T @ columns / max(self.sample.size - self.grouping.size, 1))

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
        """Whether the group and the occasion tell the column, as they do an age or a wave's label."""
        if name == self.clock.time or name not in self.sample.frame:
            return True
        values = as_codes(self.sample.column(name))
        if np.isnan(values).any():
            return False
        if not self.grouping.varies(values).any():
            return True
        left = within = self._within(values)
        times, waves = self._within(self.events["time"].to_numpy()), pd.factorize(self.events["time"])[0]
        left = left - times * (times @ left) / (times @ times)
        freedom = self.sample.size - self.grouping.size
        if left @ left <= (1 - _TOLD_BY_TIME) * (within @ within):
            return True
        for _ in range(_SWEEPS):
            left = self._within(left - (np.bincount(waves, left) / np.bincount(waves))[waves])
        return bool(left @ left * freedom < (1 - _TOLD_BY_TIME) * (within @ within) * (freedom - waves.max()))


def _columns(variable: Variable, places: list[Written] | tuple[Written, ...]) -> np.ndarray:
    return np.hstack([variable.term_at(place).plug_in for place in places])
