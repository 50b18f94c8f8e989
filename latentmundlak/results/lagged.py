"""What the lags of a series say: effects after one step and in the long run, and each member's variance over time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from latentmundlak.design.records import Variable
from latentmundlak.expression.nodes import ZERO, Node, common_unit
from latentmundlak.graph import slopes
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.series.equations import Equations
from latentmundlak.results.intervening.averages import Averages
from latentmundlak.results.reduced_form import ReducedForm

_MOST_EXPLOSIVE = 0.01  # the share of draws in which a series that is given a long run may have none


@dataclass(frozen=True)
class LaggedEffect:
    """`effect` is lagged or long_run."""

    effect: str
    response: str
    variable: str
    group: str
    draws: np.ndarray


def lagged_effects(averages: Averages, builder: Builder, is_standardized: bool = False) -> Iterator[LaggedEffect]:
    """Of each latent-centred lag among the members of a series. `builder` may hold moderators at some values."""
    for series in averages.fit.design.series:
        equations, group = Equations(builder, builder.chain(series)), ":".join(series.clock.group)
        lagging = {variable: place for variable, place in equations.places.items() if variable.spec.latent_lags}
        if not lagging:
            continue
        average = typical_form(averages, equations)
        lags = _standardized(averages, equations) if is_standardized else average.lags
        for response, row in lagging.items():
            for other, place in equations.places.items():
                if equations.lags[row][place] is not ZERO:
                    yield LaggedEffect("lagged", response.name, other.name, group, lags[:, row, place])
            if not is_standardized and (~average.is_stable).mean() <= _MOST_EXPLOSIVE:
                for name, draws in _long_run(averages, equations, average, response):
                    yield LaggedEffect("long_run", response.name, name, group, draws)


def typical_form(averages: Averages, equations: Equations) -> ReducedForm:
    """With each coefficient at its average."""
    member = equations.members[0]
    return ReducedForm.of(equations, lambda nodes: averages.of_each([(node, member) for node in nodes]))


def carried_variance(averages: Averages, variable: Variable) -> np.ndarray:
    """What the past adds to a member's variance about its level, with each coefficient at its average."""
    assert variable.series is not None
    equations = averages.builder.dynamics(variable.series).equations
    form, place = typical_form(averages, equations), equations.places[variable]
    present = form.same_time @ form.covariance @ form.same_time.mT + form.noise
    return np.asarray((form.covariance - present)[:, place, place])


def _standardized(averages: Averages, equations: Equations) -> np.ndarray:
    """The groups' mean of each lag's coefficient, in the group's own stationary sds."""
    unit = common_unit(equations.coefficients)
    chunks = [] if unit is None else averages.in_chunks(equations.coefficients, unit)
    forms = (ReducedForm.of(equations, lambda _, values=values: values) for _, values in chunks)  # type: ignore[misc]
    total = 0
    for form in [typical_form(averages, equations)] if unit is None else forms:
        sds = np.sqrt(np.diagonal(form.covariance, axis1=-2, axis2=-1))
        scaled = form.lags * sds[..., None, :] / sds[..., None]
        total += scaled if unit is None else scaled.sum(axis=0) / unit.size
    return np.asarray(total)


def _long_run(
    averages: Averages, equations: Equations, form: ReducedForm, response: Variable
) -> Iterator[tuple[str, np.ndarray]]:
    """Where the response settles when another member, or an input, stays one unit higher and the rest follows."""
    members, row = [*equations.places.values()], equations.places[response]
    slope = form.lags + form.same_time

    def settled(pushes: np.ndarray, held: int | None = None) -> np.ndarray:
        free = [place for place in members if place != held]
        matrix = np.eye(len(free)) - slope[:, free][:, :, free]
        return np.asarray(np.linalg.solve(matrix, pushes[:, free, None])[:, free.index(row), 0])

    for other, place in equations.places.items():
        if other is not response and (draws := settled(slope[:, :, place], held=place)).any():
            yield other.name, draws
    for name, pushes in _inputs(averages, equations).items():
        if (draws := settled(np.einsum("dij,dj->di", slope, pushes))).any():
            yield name, draws


def _inputs(averages: Averages, equations: Equations) -> dict[str, np.ndarray]:
    """What each input adds to each entry of the state, if it is a plain term and a part of no other."""
    found: dict[str, list[Node]] = {}
    tangled: set[str] = set()
    for index, variable in enumerate(equations.fed):
        terms = [variable.term_at(place) for place in variable.places()]
        for place in equations.records[variable].inputs:
            term = variable.term_at(place)
            others = (
                own for own in terms if own.name != term.name and not (own.special and own.special.kind == "between")
            )
            if len(term.expressions) > 1 or any(set(term.names()) & set(own.names()) for own in others):
                tangled.add(term.name)
            labels = [f"{term.name}[{level}]" for level in term.levels] if term.levels else [term.name]
            for label, own in zip(labels, slopes.coefficients(equations.scope, variable, place), strict=True):
                found.setdefault(label, [ZERO] * equations.size)[index] += own
    plain = {label: nodes for label, nodes in found.items() if not {label, label.rpartition("[")[0]} & tangled}
    return {
        label: averages.of_each([(node, equations.members[0]) for node in nodes]).T for label, nodes in plain.items()
    }
