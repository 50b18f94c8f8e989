"""How a response changes in each row, per unit of an exposure or of its group mean."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_

import numpy as np

from latentmundlak.design.columns import Term
from latentmundlak.design.records import Linear, Variable
from latentmundlak.errors import ModelError, listing
from latentmundlak.expression.algebra import linear_form, substitute
from latentmundlak.expression.nodes import ONE, ZERO, Node, data
from latentmundlak.expression.polynomials import simplified
from latentmundlak.formula.calls import GroupKey, Lazy, Special, exact_text, specials
from latentmundlak.graph import predictors
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.expectations import expectations
from latentmundlak.graph.interventions import Intervened, Intervention
from latentmundlak.graph.survival import survival
from latentmundlak.results.intervening import moves
from latentmundlak.results.intervening.averages import Averages
from latentmundlak.results.intervening.even import even_slopes
from latentmundlak.results.intervening.exposures import PER_UNIT, Contrast, Exposure
from latentmundlak.results.intervening.means import PER_SD, Mean, StatedMean, means_in
from latentmundlak.results.intervening.moves import Move

# A node for each level of the response, or one under None. A level that does not change may be absent.
type Slopes = dict[str | None, Node]

_MOST_EXPLOSIVE = 0.01  # the share of draws in which a series that is given a long run may have none


def combined(parts: Iterable[tuple[Node, Slopes]]) -> Slopes:
    """A weighted sum."""
    total: Slopes = defaultdict(lambda: ZERO)
    for weight, slopes in parts:
        for level, slope in slopes.items():
            total[level] += weight * slope
    return dict(total)


@dataclass(eq=False)
class Target:
    """What an effect is on: the predictor of one parameter or, without one, the response's expected value."""

    averages: Averages
    builder: Builder
    variable: Variable
    parameter: str | None
    exposures: dict[str, Exposure]
    stated: list[StatedMean]
    horizon: float | None = None  # the risk of an event by this time takes the place of the expected value
    _found: dict[tuple[object, ...], Slopes] = field(default_factory=dict, repr=False)

    @cached_property
    def name(self) -> str:
        variable = self.variable
        return variable.name if self.parameter in (None, variable.parent) else f"{variable.prefix}{self.parameter}"

    @cached_property
    def _formula(self) -> Linear | None:
        """The one linear predictor that is the target, if there is one."""
        formula = self.variable.predictors[self.parameter or self.variable.parent]
        return formula if isinstance(formula, Linear) and (self.parameter or self._is_mean) else None

    @cached_property
    def _is_mean(self) -> bool:
        coding = self.variable.coding
        is_mean = coding.shape == "scalar" and coding.predicts_mean and self.horizon is None
        return is_mean and moves.link_of(self.variable).name == "identity"

    @cached_property
    def expressions(self) -> list[Lazy]:
        return (self._formula or self.variable).expressions()

    @cached_property
    def means(self) -> dict[str, dict[GroupKey, Mean]]:
        return means_in(self.builder, self.expressions, self.stated)

    def _terms(self) -> list[Term]:
        formulas = [self._formula] if self._formula else [linear for _, linear in self.variable.linear_predictors()]
        return [term for formula in formulas for term in (*formula.terms, *(effect.term for effect in formula.effects))]

    @cached_property
    def term_means(self) -> list[tuple[Term, GroupKey]]:
        """The interactions whose group means are terms."""
        return [term.mean_of for term in self._terms() if term.mean_of]

    def has_column(self, mean: Mean, exposure: Exposure, contrast: Contrast) -> bool:
        """`between(gr=g)` leaves out the means of those levels of a factor that do not vary, or repeat others."""
        terms = (term for term in self._terms() if term.special in mean.terms and term.width < len(contrast.direction))
        return all(contrast.label in (f"{exposure.name}[{level}]" for level in term.levels or ()) for term in terms)

    def _values(self, builder: Builder, move: Move) -> Slopes:
        """The target, or as much of it as the move can change."""
        variable, levels = self.variable, _levels(self.variable, self.parameter)
        if self._formula is not None:
            only = (move.low | move.high).touches_term
            return {
                name: predictors.linear(builder, variable, self._formula, i, only=only) for i, name in enumerate(levels)
            }
        return {None: builder.predictor(variable, self.parameter, 0)} if self.parameter else self.expected(builder)

    def expected(self, builder: Builder) -> Slopes:
        if self.horizon is None:
            return expectations(builder, self.variable)
        return {None: 1 - survival(builder, self.variable, np.full(builder.sample.size, self.horizon))}

    def slopes(self, move: Move, of_level: bool = False) -> Slopes:
        """With `of_level`, those of the level about which the response's series varies."""
        if not move.high.term_means and not any(map((move.low | move.high).touches, self.expressions)):
            return {}
        if self._formula and not of_level and (even := even_slopes(self.builder, self.variable, self._formula, move)):
            return dict(zip(_levels(self.variable, self.parameter), even, strict=True))

        def values(side: Intervention) -> Slopes:
            builder, lag = Intervened(self.builder, side, moves_levels=of_level), self.variable.spec.own_lag
            if of_level and lag is not None and lag.group is not None:
                return {None: builder.group_part(self.variable, lag.group)}
            return {level: self.averages.located(node, builder) for level, node in self._values(builder, move).items()}

        low, high = values(move.low), values(move.high)
        return {level: simplified((high[level] - low[level]) / data(move.span)) for level in high}

    def reads_rows(self, exposure: Exposure) -> bool:
        unfollowed = Intervention(dict.fromkeys(exposure.unfollowed))
        return any(map((exposure.reach | unfollowed).touches, self.expressions))

    def reads_past(self, exposure: Exposure) -> bool:
        lags = (s for s in moves.outermost_specials(self.expressions) if s.kind == "lag")
        return any(exposure.reach.touches(lag.x) for lag in lags)

    def within(self, exposure: Exposure, contrast: Contrast, of_level: bool = False) -> Slopes:
        """A row's value moves. Raises a `ModelError` with the reason if that has no one meaning."""
        if not self.reads_rows(exposure):
            return {}
        if exposure.source is not None:
            raise ModelError(f"{exposure.name} moves with {exposure.source.name}")
        if contrast.move is None:
            raise ModelError(f"{exposure.name} cannot move while the other terms made from its columns stay")
        if not any(map(contrast.move.high.touches, self.expressions)):
            raise ModelError(f"{listing(exposure.unfollowed)} was made from {exposure.name}; write that in the formula")
        if (key := (exposure, contrast.label, of_level)) not in self._found:
            for term in self._terms():
                exposure.check_smooth(term, contrast)
            self._found[key] = self.slopes(contrast.move, of_level)
        return self._found[key]

    def contextual(self, exposure: Exposure, contrast: Contrast, mean: Mean, of_level: bool = False) -> Slopes:
        """The mean moves by one of its own units, and with it the means of all that is made from the exposure."""
        if (key := (mean, contrast.label, of_level)) not in self._found:
            own, rate = self.slopes(mean.move(contrast), of_level), mean.rate(contrast)
            others = self.slopes(self._other_means(exposure, contrast, mean.group), of_level)
            self._found[key] = own if rate is None else combined([(ONE, own), (rate, others)])
        return self._found[key]

    def _kin(self, exposure: Exposure, group: GroupKey) -> list[tuple[Exposure, Mean]]:
        """The other means in these groups, which may be those of functions of the exposure."""
        found = ((self.exposures[name], means[group]) for name, means in self.means.items() if group in means)
        return [(other, mean) for other, mean in found if other is not exposure and mean.unit == PER_UNIT]

    def _other_means(self, exposure: Exposure, contrast: Contrast, group: GroupKey) -> Move:
        sample, rates = self.builder.sample, []
        for other, mean in self._kin(exposure, group):
            with suppress(ModelError):  # the mean of a step stays, and has a contextual effect of its own
                if (changes := exposure.lasting_change(other.expression, contrast)) is not None:
                    rates.append((mean, sample.grouping(group).means(changes)[sample.grouping(group).codes]))
        of_terms = {}
        for key in (key for key in self.term_means if key[1] == group):
            with suppress(ModelError):
                if (changes := exposure.change_of(key[0], contrast)) is not None:
                    of_terms[key] = sample.grouping(group).means(changes)
        centred = {name: slope for name, own in exposure.followers.items() if (slope := own.slope_in_mean(group))}

        def side(step: float) -> Intervention:
            amount = step * contrast.direction.sum()
            columns = {name: sample.column(name).to_numpy(float) + amount * slope for name, slope in centred.items()}
            own = Intervention(columns, term_means={key: step * rate for key, rate in of_terms.items()})
            return reduce(or_, (mean.shifted(step * rate) for mean, rate in rates), own)

        return Move(side(-contrast.step), side(contrast.step), 2 * contrast.step)

    def _lags(self, group: GroupKey) -> list[Special]:
        """The observed lags that a lasting change in these groups reaches."""
        lags = (s for s in moves.outermost_specials(self.expressions) if s.kind == "lag" and not s.is_latent)
        return [lag for lag in lags if lag.group and is_within(self.builder, lag.group, group)]

    def _lag_move(self, changes: dict[Special, np.ndarray], step: float) -> Move:
        low, high = ({exact_text(lag): s * change for lag, change in changes.items()} for s in (-step, step))
        return Move(Intervention(shifts=low), Intervention(shifts=high), 2 * step)

    def per_unit(self, mean: Mean, contrast: Contrast) -> Node | None:
        """What turns a slope in the mean's own unit into one per unit of the exposure's average."""
        rate = mean.rate(contrast)
        if rate is None or rate is ONE or mean.latent is None:
            return rate
        return self.averages.known(1 / self.averages.of(rate, mean.latent))

    def between(self, exposure: Exposure, contrast: Contrast, group: GroupKey, is_per_unit: bool) -> Slopes:
        """The rows move, at all times, with their mean in these groups and in all finer ones."""
        slopes, lag = self._first_step(exposure, contrast, group, is_per_unit), self.variable.spec.own_lag
        if self.parameter not in (None, self.variable.parent):
            return slopes
        if lag is not None and lag.group in self.variable.true_means:
            lag = None  # it is measured from the true mean, which takes up the whole change
        level: Slopes = {}
        if lag is not None and lag.group is not None and is_within(self.builder, lag.group, group):
            level = self._first_step(exposure, contrast, group, is_per_unit, of_level=True)
        elif not self._own_lags(group):
            return slopes
        passing = combined([(ONE, slopes), (-ONE, level)])
        sizes = np.abs(self.averages.of_each([(own.get(None, ZERO), self.variable) for own in (passing, slopes)]))
        if level and (sizes[0] <= 1e-6 * sizes[1].mean()).all():
            return slopes  # the level has taken up the whole change, so nothing is left to carry over
        return combined([(ONE, level), (self._multiplier(group), passing)])

    def is_dynamic(self, group: GroupKey) -> bool:
        return self.variable.spec.own_lag is not None or bool(self._lags(group))

    def _first_step(
        self, exposure: Exposure, contrast: Contrast, group: GroupKey, is_per_unit: bool, of_level: bool = False
    ) -> Slopes:
        means = self.means.get(exposure.name, {})
        inner = [mean for mean in means.values() if is_within(self.builder, mean.group, group)]
        outer = None if is_per_unit else means[group]
        alike = [m for m in inner if outer is m or (outer is not None and outer.unit == m.unit != PER_SD)]
        for other, _ in (pair for mean in inner for pair in self._kin(exposure, mean.group)):
            exposure.lasting_change(other.expression, contrast)  # refuses the mean of a step
        changes = {lag: exposure.lasting_change(lag, contrast) for lag in self._lags(group)}
        lags = self._lag_move({lag: c for lag, c in changes.items() if c is not None}, contrast.step)
        parts: list[tuple[Node | None, Slopes]] = [
            (ONE, self.within(exposure, contrast, of_level)),
            (ONE, self.slopes(lags, of_level)),
        ]
        parts += [
            (self.per_unit(mean, contrast), self.contextual(exposure, contrast, mean, of_level))
            for mean in inner
            if mean not in alike
        ]
        rate = max(alike, key=lambda mean: size_of(self.builder, mean.group)).rate(contrast) if alike else ONE
        if any(slopes and None in (rate, weight) for weight, slopes in parts):
            raise ModelError(f"the latent mean of {exposure.name} is no mean of its values")
        own = [(ONE, self.contextual(exposure, contrast, mean, of_level)) for mean in alike]
        return combined([*own, *((rate * weight, slopes) for weight, slopes in parts if rate and weight)])

    def _own_lags(self, group: GroupKey) -> list[Special]:
        """The observed lags of the response itself."""
        own = Intervention(
            dict.fromkeys(moves.value_columns(self.builder.sample, [self.variable.spec.response.expression]))
        )
        return [lag for lag in self._lags(group) if not specials(lag.x) and own.touches(lag.x)]

    def _multiplier(self, group: GroupKey) -> Node:
        """How far an autoregression, at its average, carries a lasting input."""
        variable, lags = self.variable, self._own_lags(group)
        if not self._is_mean or any(str(lag.x) != variable.name for lag in lags):
            raise ModelError(
                f"{variable.name} depends on its own past non-linearly, so its long run has no closed form"
            )
        step = moves.STEP * float(np.std(self.builder.measurements(variable).primary))
        slope = self.slopes(self._lag_move(dict.fromkeys(lags, np.ones(1)), step)).get(None, ZERO)
        inertia = self.averages.of(slope + autoregression_of(self.builder, variable), variable)
        if (inertia >= 1).mean() > _MOST_EXPLOSIVE:
            raise ModelError(f"the autoregression of {variable.name} may be 1 or more, so it has no long run")
        return self.averages.known(1 / (1 - inertia))

    def along(self, slopes: dict[str, Slopes], low: Node, high: Node) -> Slopes:
        """The change in the expected value as each predictor moves from `low` to `high` times its slope."""
        builder, variable = self.builder, self.variable
        places = {
            builder.predictor(variable, name, index): own.get(level, ZERO)
            for name, own in slopes.items()
            for index, level in enumerate(_levels(variable, name))
        }
        means = {level: self.averages.located(node, builder) for level, node in self.expected(builder).items()}
        before, after = (
            substitute(means.values(), {node: node + amount * slope for node, slope in places.items()})
            for amount in (low, high)
        )
        return {level: end - start for level, start, end in zip(means, before, after, strict=True)}

    @property
    def is_linear(self) -> bool:
        return self.parameter is not None or self._is_mean


def _levels(variable: Variable, parameter: str | None) -> list[str | None]:
    return list(variable.coefficient_levels(parameter or "") or ()) or [None]


def autoregression_of(builder: Builder, variable: Variable) -> Node:
    """The slope of the variable's latent-centred lag."""
    if variable.spec.own_lag is None:
        return ZERO
    marker = builder.own_lag(variable)
    return linear_form(builder.predictor(variable, variable.parent, 0), lambda node: node is marker)[marker]


def is_within(builder: Builder, inner: GroupKey, outer: GroupKey) -> bool:
    """A stated mean may have no grouping."""
    return inner == outer or bool(inner and outer and builder.sample.nests(inner, outer))


def size_of(builder: Builder, group: GroupKey) -> int:
    return builder.sample.grouping(group).size if group else 0
