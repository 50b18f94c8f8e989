"""An exposure's group means in some formulas, and what it means for one to move."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

import numpy as np

from latentmundlak.design.records import Design, Linear, Variable
from latentmundlak.errors import ModelError, near_miss
from latentmundlak.expression.nodes import ONE, Node, data
from latentmundlak.expression.polynomials import simplified
from latentmundlak.formula.calls import GroupKey, Lazy, Special, exact_text
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.interventions import Intervened, Intervention
from latentmundlak.priors.addresses import brms_spelling
from latentmundlak.results.intervening import moves
from latentmundlak.results.intervening.exposures import PER_UNIT, Contrast
from latentmundlak.results.intervening.moves import Move

PER_SD = "per between-group sd"
KINDS = ("within", "between", "latent")


def spelling(text: str) -> str:
    """The same for a term's name, with or without spaces and `gr=`, and for brms's name of it."""
    return brms_spelling(str(text)).replace("grEQ", "")


@dataclass(eq=False)
class Mean:
    """The terms that hold an exposure's mean in one grouping: the mean itself, and the deviation from it."""

    builder: Builder
    group: GroupKey
    terms: list[Lazy] = field(default_factory=list)
    deviations: list[Special] = field(default_factory=list)
    is_implied: bool = False  # the formula has no term for it, but the means of a spline or another function

    @property
    def latent(self) -> Variable | None:
        """The variable, if its mean is latent."""
        own = (s for s in (*self.terms, *self.deviations) if isinstance(s, Special) and s.uses_latent_mean)
        return next((self.builder.design.variables[special.variable] for special in own), None)

    @property
    def scale(self) -> str:
        """That on which a latent mean is written, and so is moved."""
        scales = {term.scale for term in self.terms if isinstance(term, Special) and term.kind == "latent"}
        return "link" if len(scales) > 1 else next(iter(scales), "response")

    @property
    def unit(self) -> str:
        variable = self.latent
        if variable is None or self.scale == "sd":
            return PER_UNIT if variable is None else PER_SD
        link = moves.link_of(variable).name
        if self.scale == "response" or (link == "identity" and variable.coding.predicts_mean):
            return "per unit of the proportion" if variable.coding.shape == "trials" else PER_UNIT
        return "per unit of the location" if link == "identity" else f"per {link}"

    def shifted(self, amount: np.ndarray) -> Intervention:
        """`amount` is in `unit`, and has one row or all."""
        builder, variable = self.builder, self.latent
        own = [moves.shifted(builder, t, amount) for t in self.terms if not getattr(t, "uses_latent_mean", False)]
        own += [moves.shifted(builder, term, -amount) for term in self.deviations if not term.is_latent]
        if variable is not None:
            own.append(
                moves.latent_mean_shifted(builder, variable, self.group, self.scale, moves.as_node(builder, amount))
            )
        return reduce(or_, own, Intervention())

    def move(self, contrast: Contrast) -> Move:
        direction, step = (contrast.direction, contrast.step) if self.unit == PER_UNIT else (np.ones(1), moves.STEP)
        is_even = all(isinstance(term, Special) for term in self.terms)
        return Move(self.shifted(-step * direction[None]), self.shifted(step * direction[None]), 2 * step, is_even)

    def rate(self, contrast: Contrast) -> Node | None:
        """How far a row's expected value moves with the mean, in the contrast's units. None if it has none."""
        variable = self.latent
        if variable is None or self.unit == PER_UNIT:
            return ONE
        if not variable.coding.predicts_mean:
            return None
        move = self.move(contrast)
        low, high = (
            Intervened(self.builder, side).expected_value(variable, self.group) for side in (move.low, move.high)
        )
        return simplified((high - low) / data(move.span * contrast.direction.sum()))

    def value(self, builder: Builder, contrast: Contrast) -> Node:
        """The mean in each row, in `unit`."""
        term, variable = next(iter(self.terms), None), self.latent
        if term is None:
            raise ModelError("the formula does not hold the mean itself")
        direction = (
            contrast.direction / (contrast.direction @ contrast.direction) if self.unit == PER_UNIT else np.ones(1)
        )
        if variable is not None:
            return builder.latent_mean(variable, self.group, self.scale) * data(direction.sum())
        if isinstance(term, Special) and term.is_latent:
            return builder.true_value(builder.design.variables[term.variable]) * data(direction.sum())
        return moves.as_node(builder, moves.columns_of(builder.sample, term) @ direction)


@dataclass(frozen=True)
class StatedMean:
    """A term that the user has named as an exposure's mean."""

    exposure: str
    term: Lazy
    group: GroupKey


def stated_means(design: Design, means: Mapping[str, str]) -> list[StatedMean]:
    """Reads the argument `means=`."""
    written = [linear for variable, _, linear in design.linear_predictors() if variable.spec.response.main is not None]
    terms = {spelling(term.name): (term, linear) for linear in reversed(written) for term in linear.slopes}
    found = []
    for name, text in means.items():
        if spelling(text) not in terms:
            hint = near_miss(text, (term.name for term, _ in terms.values()))
            raise ModelError(f"means= gives {text!r} as the mean of {name!r}, but no formula has that term.{hint}")
        if name not in (columns := design.sample.frame.columns):
            raise ModelError(f"means= names {name!r}, which is not a column.{near_miss(name, columns)}")
        term, linear = terms[spelling(text)]
        if term.kind != "numeric" or term.width > 1:
            raise ModelError(f"means= gives {text!r} as the mean of {name!r}, but that term is not one number.")
        found.append(StatedMean(name, term.expressions[0], _group_of(design, linear, term.special)))
    return found


def _group_of(design: Design, linear: Linear, special: Special | None) -> GroupKey:
    if special is not None and (special.group or special.idx):
        return special.group or (str(special.idx),)
    own = design.variables[special.variable].linear_predictors() if special is not None and special.is_latent else ()
    groups = [effect.group for predictor in (*(p for _, p in own), linear) for effect in predictor.effects]
    return groups[0] if groups else ()


def means_in(builder: Builder, expressions: list[Lazy], stated: list[StatedMean]) -> dict[str, dict[GroupKey, Mean]]:
    """By exposure and grouping."""
    found: dict[str, dict[GroupKey, Mean]] = {}

    def mean(exposure: str, group: GroupKey) -> Mean:
        return found.setdefault(exposure, {}).setdefault(group, Mean(builder, group))

    for special in moves.outermost_specials(expressions):
        if special.kind in KINDS and special.group is not None:
            own = mean(special.variable, special.group)
            (own.deviations if special.kind == "within" else own.terms).append(special)
    for each in (each for each in stated if exact_text(each.term) in map(exact_text, expressions)):
        terms = mean(each.exposure, each.group).terms
        terms += [each.term] * (exact_text(each.term) not in map(exact_text, terms))
    return found
