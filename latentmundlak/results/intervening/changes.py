"""The effects of a model as changes in each row, before they are averaged."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.columns import Term
from latentmundlak.design.records import Variable
from latentmundlak.errors import ModelError
from latentmundlak.expression.nodes import ONE, ZERO, data
from latentmundlak.formula.calls import GroupKey, Lazy
from latentmundlak.graph.expectations import expectations
from latentmundlak.graph.interventions import Intervention
from latentmundlak.results.intervening import moves
from latentmundlak.results.intervening.averages import Averages
from latentmundlak.results.intervening.exposures import PER_UNIT, Contrast, Exposure, exposures_of, note_on
from latentmundlak.results.intervening.means import KINDS, PER_SD, Mean, stated_means
from latentmundlak.results.intervening.moves import Move
from latentmundlak.results.intervening.settings import held_at, horizon_in
from latentmundlak.results.intervening.slopes import Slopes, Target, combined, size_of
from latentmundlak.support.arguments import as_dict


@dataclass(frozen=True)
class Change:
    """One row of the table for each level of the response. Without `slopes` it cannot be told, and `note` says why."""

    effect: str
    target: Target
    exposure: Exposure
    contrast: Contrast
    group: GroupKey
    mean: Mean | None = None  # the one that moves
    unit: str = PER_UNIT
    note: str = ""
    mediator: str = ""
    slopes: Slopes = field(default_factory=dict)

    def attempted(self, compute: Callable[[], Slopes]) -> "Change":
        try:
            return replace(self, slopes=compute())
        except ModelError as reason:
            return replace(self, note=str(reason).partition("\n")[0].rstrip("."))


class Changes:
    """`plain` names further columns whose slopes are wanted, although they have no group mean."""

    def __init__(
        self,
        averages: Averages,
        means: Mapping[str, str] | None,
        at: Any,
        on_response: bool,
        plain: tuple[str, ...] = (),
    ) -> None:
        design = averages.fit.design
        self.averages, self.on_response, self.plain = averages, on_response, plain
        self.horizon, at = horizon_in(design, at)
        self.stated, self.builder = stated_means(design, as_dict("means", means)), held_at(averages.builder, at)
        self.written = [variable for variable in design.variables.values() if variable.spec.response.main is not None]
        named = [LazyVariable(name) for name in (*(mean.exposure for mean in self.stated), *plain)]
        grouped = [special.x for special in moves.written_specials(design) if special.kind in KINDS]
        of_interactions = [
            t for v in self.written for _, linear in v.linear_predictors() for t in linear.slopes if t.mean_of
        ]
        grouped += [lazy for term in of_interactions for lazy in self._inside(term)]
        self._fixed = moves.value_columns(design.sample, (mean.term for mean in self.stated))
        self.exposures = exposures_of(self.builder, [*grouped, *named], self._fixed)
        self._implied = {term.mean_of: [*map(str, self._inside(term))] for term in of_interactions}
        self.targets = [
            self._target(variable, parameter)
            for variable in self.written
            for parameter in ([None] if on_response else variable.predictors)
        ]

    def _inside(self, term: Term) -> list[Lazy]:
        """The columns that vary within groups in an interaction, if the term is its group mean."""
        if term.mean_of is None:
            return []
        sample = self.averages.builder.sample
        columns = (lazy for lazy in term.expressions if isinstance(lazy, LazyVariable))
        return [lazy for lazy in columns if sample.grouping(term.mean_of[1]).varies(sample.dummies(lazy)).any()]

    def _target(self, variable: Variable, parameter: str | None) -> Target:
        horizon = self.horizon if variable.spec.is_outcome and parameter is None else None
        return Target(self.averages, self.builder, variable, parameter, self.exposures, self.stated, horizon)

    def __iter__(self) -> Iterator[Change]:
        for target in self.targets:
            for exposure in self._exposures_in(target):
                yield from self._direct(target, exposure)
        for target, mediator in itertools.product(self.targets, self.written):
            if mediator is not target.variable:
                yield from self._indirect(target, mediator)

    def _exposures_in(self, target: Target) -> list[Exposure]:
        """Those with a latent mean or a deviation come first, as the other means are likelier to be controls."""

        def is_control(name: str) -> bool:
            return not any(mean.latent or mean.deviations for mean in target.means[name].values())

        inside = (name for key in target.term_means for name in self._implied[key])
        found = [self.exposures[name] for name in (*sorted(target.means, key=is_control), *inside, *self.plain)]
        return list(dict.fromkeys(each for own in found for each in (own.source, own) if each is not None))

    def _means(self, target: Target, exposure: Exposure) -> dict[GroupKey, Mean]:
        """An exposure that is only known from the means of its functions has an empty mean in their groups."""
        derived = (means for name, means in target.means.items() if self.exposures[name].source is exposure)
        groups = [group for means in derived for group, mean in means.items() if mean.terms]
        groups += [key[1] for key in target.term_means if exposure.name in self._implied[key]]
        own = target.means.setdefault(exposure.name, {})
        own |= {group: Mean(self.builder, group, is_implied=True) for group in groups if group not in own}
        return own

    def _direct(self, target: Target, exposure: Exposure) -> Iterator[Change]:
        means, has_rows = self._means(target, exposure), target.reads_rows(exposure)
        finest = max(means, key=partial(size_of, self.builder), default=())
        for contrast in exposure.contrasts if has_rows and exposure.source is None else ():
            change = Change("within", target, exposure, contrast, finest, unit=contrast.unit, note=note_on(exposure))
            yield change.attempted(partial(target.within, exposure, contrast))
        for mean in (mean for mean in means.values() if mean.terms or mean.is_implied):
            if has_rows or exposure.source is not None or target.reads_past(exposure):
                note = f"at a fixed mean of {exposure.source.name}" if exposure.source else ""
                for change in self._of_mean("contextual", target, exposure, mean):
                    yield replace(change, note=note).attempted(partial(self._contextual, change))
            for change in self._of_mean("between", target, exposure, mean) if exposure.source is None else ():
                yield self._between(replace(change, note="in the long run" * target.is_dynamic(mean.group)))

    def _is_converted(self, mean: Mean, contrast: Contrast) -> bool:
        """On the response scale, a mean on its link scale is put in the exposure's own units."""
        return self.on_response and mean.unit not in (PER_UNIT, PER_SD) and mean.rate(contrast) is not None

    def _of_mean(self, effect: str, target: Target, exposure: Exposure, mean: Mean) -> Iterator[Change]:
        contrasts = exposure.contrasts
        if mean.latent is not None and len(contrasts) > 1:  # an ordinal variable has one mean for all its levels
            contrasts = [replace(contrasts[0], label=exposure.name)]
        for contrast in (own for own in contrasts if mean.latent or target.has_column(mean, exposure, own)):
            is_own = mean.unit == PER_UNIT or self._is_converted(mean, contrast)
            yield Change(effect, target, exposure, contrast, mean.group, mean, contrast.unit if is_own else mean.unit)

    def _contextual(self, change: Change) -> Slopes:
        target, contrast, mean = change.target, change.contrast, change.mean
        assert mean is not None
        factor = target.per_unit(mean, contrast) if self._is_converted(mean, contrast) else ONE
        return combined([(factor or ONE, target.contextual(change.exposure, contrast, mean))])

    def _between(self, change: Change) -> Change:
        assert change.mean is not None
        is_per_unit = self._is_converted(change.mean, change.contrast)
        return change.attempted(
            partial(change.target.between, change.exposure, change.contrast, change.group, is_per_unit)
        )

    def _indirect(self, target: Target, mediator: Variable) -> Iterator[Change]:
        """The mediator responds to the exposure, and the target to the mediator, in the same row."""
        path, lazy = self._target(mediator, None), mediator.spec.response.expression
        if (
            not path.means
            or mediator.coding.shape not in ("scalar", "binary", "trials")
            or mediator.spec.additions.index
        ):
            return
        middle = self.exposures.get(mediator.name) or exposures_of(self.builder, [lazy], self._fixed)[str(lazy)]
        is_used = target.reads_rows(middle) or mediator.name in target.means
        if not is_used or len(middle.contrasts) > 1 or not expectations(self.builder, mediator):
            return
        for exposure in (own for own in self._exposures_in(path) if own.source is None and own is not middle):
            found = {
                (first.effect, first.group, first.contrast.label): self._through(first, target, middle)
                for first in self._direct(path, exposure)
                if first.effect == "between" or (first.effect == "within" and target.reads_rows(middle))
            }
            yield from found.values()
            for (effect, group, label), between in found.items():
                within = found.get(("within", group, label))
                if effect == "between" and within and within.slopes and between.slopes and within.unit == between.unit:
                    slopes = combined([(ONE, between.slopes), (-ONE, within.slopes)])
                    yield replace(between, effect="indirect_contextual", slopes=slopes)

    def _through(self, first: Change, target: Target, middle: Exposure) -> Change:
        change, (contrast,) = replace(first, effect=f"indirect_{first.effect}", target=target), middle.contrasts
        if not first.slopes:
            return change
        coding = first.target.variable.coding
        is_reversed = coding.shape == "binary" and coding.level_codes(0) == 1
        units = data(-1.0 if is_reversed else 1.0 if coding.shape == "binary" else 1 / contrast.direction.sum())

        def second(end: Target) -> Slopes:
            is_within = first.effect == "within"
            return end.within(middle, contrast) if is_within else end.between(middle, contrast, first.group, True)

        def slopes() -> Slopes:
            move, step = first.contrast.move, first.slopes[None]
            if (
                target.is_linear
                or contrast.is_discrete
                or not (first.effect == "within" and first.contrast.is_discrete)
            ):
                return combined([(units * step, second(target))])
            assert move is not None  # a whole step of the exposure moves the mediator too far for one slope
            start = first.target.slopes(Move(Intervention(), move.low, 1.0)).get(None, ZERO)
            names = [name for name in target.variable.predictors if name in target.variable.family_parameters]
            return target.along({n: second(self._target(target.variable, n)) for n in names}, start, start + step)

        return replace(change, slopes={}, note=f"through {first.target.name}", mediator=first.target.name).attempted(
            slopes
        )
