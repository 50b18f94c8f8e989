"""A model on each of its data frames. Most have one; imputed data and plausible values make several."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latentmundlak.calls import weighting
from latentmundlak.compat.aliases import check_distinct
from latentmundlak.design.reading.frame import as_pandas
from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, listing
from latentmundlak.formula.description import Description
from latentmundlak.graph.parameters import ParameterTable, along_first_axis
from latentmundlak.priors.kinds import check_shape
from latentmundlak.results.fit import Fit
from latentmundlak.results.frames import PooledFit
from latentmundlak.results.groupings import groupings_of
from latentmundlak.sampling.plan import Plan
from latentmundlak.sampling.settings import seed_of
from latentmundlak.storage.recipe import Recipe


class Frame:
    """The parameters of the model on one data frame, and the plans to sample them."""

    def __init__(self, table: ParameterTable) -> None:
        for parameter in table.parameters:
            check_shape(along_first_axis(parameter.prior, parameter), parameter.name, parameter.shape)
        self.table, self._plans = table, {True: Plan(table, collapse=True)}
        check_distinct(self._plans[True])
        weighting.check_plan(self._plans[True])

    def plan(self, collapse: bool) -> Plan:
        if collapse not in self._plans:
            self._plans[collapse] = Plan(self.table, collapse)
        return self._plans[collapse]


@contextmanager
def blamed_on_frame(place: int, count: int) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if count == 1:
            raise
        raise ModelError(f"In data[{place}]: {error}") from None


def with_data(recipe: Recipe, data: Any) -> Recipe:
    """Reads the argument `data`: a frame, or a list of them."""
    if isinstance(data, list | tuple) and not data:
        raise ModelError("'data' is an empty list. Pass a data frame, or a list of imputed ones.")
    tables, frames = data if isinstance(data, list | tuple) else [data], []
    for place, table in enumerate(tables):
        with blamed_on_frame(place, len(tables)):
            frames.append(as_pandas(table).copy(deep=False))
    return replace(recipe, data=frames[0], further_data=tuple(frames[1:]))


def designs_of(recipe: Recipe, description: Description) -> list[Design]:
    """So that a coefficient has one meaning, scale(), bs() and a baseline's periods follow the first frame."""
    recipes, designs = recipe.each(), list[Design]()
    for place, own in enumerate(recipes):
        with blamed_on_frame(place, len(recipes)):
            if len(own.data) != len(recipe.data):
                raise _unlike(f"it has {len(own.data):,} rows, and data[0] has {len(recipe.data):,}")
            designs.append(own.design(description, next(iter(designs), None)))
            if recipe.resolved is None:
                weighting.check_design(designs[-1])
            if recipe.resolved is None and place:
                _check_alike(designs[0], designs[-1])
    return designs


def _unlike(how: str, remedy: str = "") -> ModelError:
    return ModelError(
        f"{how}. The frames must be versions of one data set: the same rows in the same order, with the same groups "
        f"and levels. {remedy}".strip()
    )


def _check_alike(first: Design, other: Design) -> None:
    ours, theirs = first.sample, other.sample
    kept = [np.ones(len(s.uncut), dtype=bool) if s.kept is None else s.kept for s in (ours, theirs)]
    if (differs := kept[0] != kept[1]).any():
        raise _unlike(f"dropna=True leaves other rows than in data[0]: {listing(theirs.uncut.index[differs])}")
    for key in groupings_of(first):
        groups = [grouping.labels[grouping.codes] for grouping in (ours.grouping(key), theirs.grouping(key))]
        if (differs := groups[0] != groups[1]).any():
            raise _unlike(f"the groups of {':'.join(key)} differ from data[0]'s in rows {theirs.row_labels(differs)}")
    for name in first.columns():
        levels = [_levels(sample.column(name)) for sample in (ours, theirs)]
        if levels[0] != levels[1]:
            told = [f"the levels {listing(own, 8)}" if own else "numbers" for own in levels]
            raise _unlike(f"{name!r} has {told[1]}, and in data[0] {told[0]}", "Merge the levels that are rare.")
    parts = [set(_written_parts(design)) for design in (first, other)]
    if differing := sorted(parts[0] ^ parts[1]):
        raise _unlike(f"the formula has other terms or levels than in data[0]: {listing(differing)}")


def _levels(column: pd.Series) -> list[str]:
    return [str(level) for level in column.cat.categories] if column.dtype == "category" else []


def _written_parts(design: Design) -> Iterator[str]:
    """A default sub-model may differ, since each frame chooses its own."""
    for variable in design.variables.values():
        yield f"{variable.name} by {':'.join(variable.spec.level or ('row',))}"
        if variable.coding.levels is not None:
            yield f"{variable.name} in {listing(map(str, variable.coding.levels), 20)}"
        for _, linear in variable.linear_predictors() if variable.submodel is None else ():
            for term in (term for term in linear.terms if term.by_group is None):
                yield from (f"{linear.prefix}{term.name}[{level}]" for level in term.levels or ())
                yield linear.prefix + term.name


def laid_out(recipe: Recipe, designs: Sequence[Design]) -> tuple[Recipe, list[Frame]]:
    """The recipe with all that it came to, and its frames."""
    pairs = zip(recipe.each(), designs, strict=True)
    frames = [Frame(ParameterTable(design, own.slots(design), recipe.naming)) for own, design in pairs]
    first, *others = (recipe.resolved_as(frame.table.design, frame.table.slots) for frame in frames)
    return replace(first, further_resolved=tuple(other.resolved for other in others if other.resolved)), frames


def fit_of(frames: Sequence[Frame], idata: xr.DataTree) -> Fit:
    models = [(frame.table, frame.plan) for frame in frames]
    return Fit(*models[0], idata) if len(models) == 1 else PooledFit(models, idata)


def frame_seed(seed: int, place: int) -> int:
    return seed_of([seed, place]) if place else seed
