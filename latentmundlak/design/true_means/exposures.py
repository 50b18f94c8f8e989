"""The default sub-model of a variable with a value or a mean per group. docs/mathematics.md derives it."""

import numpy as np

from latentmundlak.design import submodels
from latentmundlak.design.measured import spells
from latentmundlak.design.origins import Terms
from latentmundlak.design.plug_ins import link_slope
from latentmundlak.design.records import Variable
from latentmundlak.design.true_means import shared_noise
from latentmundlak.design.true_means.estimates import Informants, leftovers, within_evidence
from latentmundlak.design.true_means.levels import Level, varies
from latentmundlak.formula.calls import exact_text
from latentmundlak.spec.model import SubModel
from latentmundlak.spec.terms import Alone, Generated, GroupKey, Mean, Origin

_NARROW = 2  # a wider term must show by itself that it says something


def of_exposure(variable: Variable, terms: Terms) -> SubModel:
    return _Exposure(variable, terms).submodel()


class _Exposure:
    def __init__(self, variable: Variable, terms: Terms) -> None:
        self.variable, self.terms, self.sample, unit = variable, terms, terms.sample, variable.spec.unit
        self.groups = (
            submodels.exposure_groups(variable, terms.variables, self.sample) if variable.spec.mean_groups else []
        )
        self.keys = self.sample.finest_first([*filter(None, [unit]), *self.groups])
        self.finest = [k for k in self.keys if not any(o != k and self.sample.nests(o, k) for o in self.keys)]
        found = self._candidates()
        is_shared = {origin: not all(varies(terms, origin, key) for key in self.keys) for origin in found}
        self.latent = [origin for origin in found if terms[origin].factors and self._is_shared_latent(origin)]
        self.shared = [origin for origin in found if is_shared[origin] and not terms[origin].factors]
        self.sampled = [origin for origin in found if not is_shared[origin] and not terms[origin].factors]
        if unit is not None:  # an exposure's latent mean says all that its rows do
            known = [
                v for v in terms.variables.values() if any(self.sample.are_same(g, unit) for g in v.spec.mean_groups)
            ]
            self.sampled = [origin for origin in self.sampled if not submodels.is_made_from(terms[origin], known)]
            if spells.are_split(terms.variables, self.sample, unit):
                self.sampled = [origin for origin in self.sampled if not varies(terms, origin, unit)]
        else:
            spells.check_is_adjusted(variable, self.keys[0], terms.variables, self.sample)
        self.design: list[Origin] = []
        self.scheduled: dict[Origin, Origin] = {}  # the part of the design whose means differ by group, and those means
        self.noisy = submodels.observed_lags(variable, terms) if unit is None else []  # they share other rows' noise
        peers = [v for v in terms.variables.values() if v.spec.mean_groups and not v.spec.own_lag]
        peers = [v for v in peers if v is variable or v not in submodels.dependants(variable, terms.variables)]
        # Covariates can be freed of the exposures' noise only if that is seen in every row.
        self.frees_covariates = unit is None and all(map(self._is_simple, peers))
        # A count has no parameter to take up the variation that they cause in its rows.
        self.frees_covariates &= variable.coding.builtin not in ("poisson", "binomial")
        self.exposures = [peer.name for peer in peers] if self.frees_covariates else []

    def submodel(self) -> SubModel:
        generated: list[Generated] = []
        on_rows: list[Generated] = []
        if self.sampled or self.shared or self.noisy:
            levels = [self._level(key, [*self.shared, *self.sampled]) for key in self.finest]
            for level in levels:
                self._screen(level)
            on_rows = [Generated(origin, True) for origin in self.design] + self._row_terms(levels[0])
            for key in self.keys:
                level = levels[self.finest.index(key)] if key in self.finest else self._outer_level(key, generated)
                generated += self._informants(level, levels[0], on_rows).terms()
            generated += self._leftovers(generated) if self.noisy else []
        chosen = [*map(Generated, [*self.shared, *self.scheduled.values(), *self.latent]), *on_rows]
        chosen += submodels.within_regressions(self.variable, self.terms) if self.groups else []
        rows = self.variable.measurements(self.sample).rows
        return SubModel((*submodels.without_redundant(chosen, self.terms, rows), *generated), self._intercepts())

    def _intercepts(self) -> tuple[GroupKey, ...]:
        """Gaps per group borrow from the larger groups in which the outcome has intercepts."""
        spec, groups = self.variable.spec, list(self.groups)
        for key in submodels.intercepts_of_users(self.variable, self.terms) if spec.unit and not spec.is_me else ():
            is_new = not any(self.sample.are_same(key, other) for other in (*self.keys, *groups))
            groups += [key] if spec.unit and is_new and self.sample.nests(spec.unit, key) else []
        return tuple(groups)

    def _candidates(self) -> list[Origin]:
        """A covariate stands in for its observed deviations and means, which share its noise."""
        found: dict[str, Origin] = {}
        for origin in submodels.candidates_of(self.variable, self.terms):
            special = self.terms[origin].special
            if special is not None and special.kind in ("within", "between") and not special.latent:
                assert special.group is not None
                if special.kind == "within" or any(self.sample.are_same(special.group, key) for key in self.keys):
                    origin = Alone(exact_text(special.x))
            found.setdefault(self.terms[origin].name, origin)
        return list(found.values())

    def _is_shared_latent(self, origin: Origin) -> bool:
        columns = self.terms.on_all_rows(origin).plug_in
        return any(not self.sample.grouping(key).varies(columns).any() for key in self.keys)

    def _is_simple(self, variable: Variable) -> bool:
        spec = variable.spec
        is_default = spec.response.main is None and spec.unit is None and not spec.adjusted
        return is_default and bool(variable.measurements(self.sample).is_exact.all())

    def _level(self, key: GroupKey, origins: list[Origin]) -> Level:
        return Level(self.terms, self.variable, key, origins, self.keys, self.exposures)

    def _outer_level(self, key: GroupKey, generated: list[Generated]) -> Level:
        inner = [term.origin for term in generated if not term.is_mean_only]
        return self._level(key, [*self.shared, *self.design, *self.sampled, *inner])

    def _leftovers(self, generated: list[Generated]) -> list[Generated]:
        known = [*self.shared, *self.design, *(term.origin for term in generated if not term.is_mean_only)]
        level = self._level(self.finest[0], [*known, *self.noisy])
        return leftovers(level, level.of(self.noisy), np.hstack([level.given([]), level.of(known)]))

    def _given(self, level: Level) -> np.ndarray:
        known = level.given(origin for origin in self.shared if not level.varies(origin))
        return np.hstack([known, level.of(o for o, mean in self.scheduled.items() if mean == Mean(o, level.group))])

    def _fixed(self, level: Level) -> list[Origin]:
        """The terms that vary within the level's groups, but not by chance."""
        crossed = [o for o in self.shared if level.varies(o) and any(not level.varies(o, key) for key in level.crossed)]
        return [*self.design, *crossed]

    def _screen(self, level: Level) -> None:
        """Sets the design apart, and leaves out what would mislead or says nothing."""
        constant = [origin for origin in self.shared if not level.varies(origin)]
        given = self._given(level)
        is_kept = [level.of([origin]).T @ given for origin in constant]
        self.shared = [o for o in self.shared if o not in constant or is_kept[constant.index(o)].any()]
        if self.variable.spec.unit is not None:
            self.sampled = [origin for origin in self.sampled if not _is_the_measurement(level, origin, given)]
        else:
            self._set_design_apart(level, given, constant)
            design = level.of(self._fixed(level))
            misleading = [o for o in constant if shared_noise.is_summary(level, o, design)]
            self.shared = [origin for origin in self.shared if origin not in misleading]
            given = self._given(level)
            self.sampled = [o for o in self.sampled if not self._is_copy(level, o)]
            shared_noise.check_variation_left(level, [*self.design, *self.sampled], allows_copies=True)
            self.noisy += [o for o in self.sampled if shared_noise.shares_noise(level, o, design, given)]
            self.sampled = [origin for origin in self.sampled if origin not in self.noisy]
            self._set_schedules_apart(level)
            net = level.whole.net_within(level.of(self.sampled), level.of(self._fixed(level)))
            self.frees_covariates &= not level.whole.directions(net, self._given(level)).is_fixed.any()
        self.sampled = [o for o in self.sampled if self.terms[o].width <= _NARROW or self._says_something(level, o)]

    def _set_design_apart(self, level: Level, given: np.ndarray, constant: list[Origin]) -> None:
        for origin in [origin for origin in self.sampled if level.is_design(origin, given)]:
            self.sampled.remove(origin)
            if shared_noise.is_relative(level, origin):
                shared_noise.check_centred(level, origin, constant)
                self.noisy.append(origin)
            else:
                self.design.append(origin)

    def _set_schedules_apart(self, level: Level) -> None:
        x = self.variable.on_rows(self.sample)
        for origin in [origin for origin in self.sampled if level.is_scheduled(origin)]:
            has_room = 2 * self.terms[origin].width <= level.whole.between_freedom(self._given(level))
            if has_room and not shared_noise.is_function_of(x, self.terms.observed(origin, self.sample)):
                self.sampled.remove(origin)
                self.design.append(origin)
                self.scheduled[origin] = Mean(origin, level.group)

    def _is_copy(self, level: Level, origin: Origin) -> bool:
        """On the rows, a function of the exposure would explain it away. So would its product with another term."""
        if self.frees_covariates:
            return False
        x, columns = self.variable.on_rows(self.sample), self.terms.observed(origin, self.sample)
        others = (self.terms.observed(other, self.sample) for other in level.origins if other != origin)
        factors = [column for block in others if columns.shape[1] == 1 and block.shape[1] < 10 for column in block.T]
        with np.errstate(all="ignore"):
            ratios = (columns / np.where(np.abs(f) > 0.1 * f.std(), f, np.nan)[:, None] for f in factors)
            return any(shared_noise.is_function_of(x, values) for values in (columns, *ratios))

    def _says_something(self, level: Level, origin: Origin) -> bool:
        design = level.of(self._fixed(level))
        is_on_rows = not self.frees_covariates and self.variable.spec.unit is None
        if is_on_rows and within_evidence(level.seen, level.of([origin]), level.target, design).is_clear:
            return True
        sources, target = self._sources(level, [origin]), level.seen.net_within(level.target, design)
        return Informants(level, sources, self._given(level), target, self.frees_covariates).evidence.is_clear

    def _sources(self, level: Level, sampled: list[Origin]) -> np.ndarray:
        """The covariates, less their regression within groups on the design and, if possible, on the exposures."""
        noisy = level.exposures if self.frees_covariates else []
        return level.whole.net_within(level.of(sampled), level.of([*self._fixed(level), *noisy]))

    def _row_terms(self, level: Level) -> list[Generated]:
        """Covariates that cannot be freed of the exposure's noise predict its rows instead."""
        if self.frees_covariates or self.variable.spec.unit is not None or not self.sampled:
            return []
        evidence = within_evidence(level.seen, level.of(self.sampled), level.target, level.of(self._fixed(level)))
        if evidence.count <= _NARROW or self.variable.spec.adjusted:
            return [Generated(origin, True) for origin in self.sampled]
        own, spreads = level.places[self.variable.name].item(), np.sqrt(np.diag(level.seen.within)) * level.scales
        sd = evidence.prior_sd() * spreads[own] * abs(link_slope(self.variable, self.sample))
        scales = [np.maximum(spreads[level.places[o]], 0.01 * level.scales[level.places[o]]) for o in self.sampled]
        return [Generated(o, True, sd / s) for o, s in zip(self.sampled, scales, strict=True)] if sd > 0 else []

    def _informants(self, level: Level, finest: Level, on_rows: list[Generated]) -> Informants:
        """The rows' noise is taken out at the finest level, and that of the groups in between at this one."""
        inner = [o for o in level.origins if o not in (*self.sampled, *self._fixed(level)) and level.varies(o)]
        inner = [origin for origin in inner if origin in self.shared or origin not in finest.origins]
        lowest = level if level.members is None else finest
        sources = _carried(self._sources(lowest, self.sampled), lowest, level)
        sources = np.hstack([sources, level.of(origin for origin in inner if origin in self.shared)])
        rows = [*self._fixed(level), *(term.origin for term in on_rows)] if self.variable.spec.unit is None else []
        target = lowest.seen.net_within(lowest.target, lowest.of(o for o in rows if o in lowest.origins))
        target = level.seen.net_within(_carried(target, lowest, level), level.of(inner))
        return Informants(level, sources, self._given(level), target, self.frees_covariates and level.members is None)


def _carried(combinations: np.ndarray, source: Level, target: Level) -> np.ndarray:
    """The same combinations, of another level's columns."""
    keys = [key for key in source.places if key in target.places]
    return target.of(keys) @ (source.of(keys).T @ combinations)


def _is_the_measurement(level: Level, origin: Origin, given: np.ndarray) -> bool:
    """Whether a term's means explain more of a measurement than its error leaves, as when it is their mean."""
    moments, measured = level.seen, level.variable.measurements(level.sample)
    both = np.hstack([given, level.of([origin])])
    left = moments.between(moments.net_between(level.target, both), moments.between_freedom(both)).item()
    errors = np.zeros(1) if measured.measurement_se is None else measured.measurement_se[measured.observed]
    noise = np.mean(errors**2) / level.scales[level.places[level.variable.name].item()] ** 2
    return left < max(0.5 * noise, 1e-3)
