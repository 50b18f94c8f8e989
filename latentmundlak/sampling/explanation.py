"""What a fit does with each unknown, and why."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from latentmundlak.collapse.centring import partly_centred
from latentmundlak.collapse.density import MOST_ELIMINATED, Density, with_any_sites
from latentmundlak.errors import listing
from latentmundlak.expression.nodes import Choice, Given, Node, StandardNormal, Sum, leaves, walk
from latentmundlak.sampling import metropolis
from latentmundlak.sampling.coordinates import DIRECTIONS, MOST_DENSE
from latentmundlak.sampling.own_regressions import with_own_regressions
from latentmundlak.sampling.plan import Plan
from latentmundlak.sampling.priors import layout_of
from latentmundlak.sampling.rules import integrated_units, weighted_normals
from latentmundlak.sampling.settings import Settings
from latentmundlak.sampling.start import MOST_ROTATED, first_guess
from latentmundlak.sampling.target import Target


class Line(NamedTuple):
    name: str
    level: str
    size: int
    treatment: str
    reason: str


def lines_of(plan: Plan, why_general: str | None, why_pymc: str | None, settings: Settings) -> Iterator[Line]:
    is_tuned = plan.collapse and not why_pymc
    density = with_any_sites(with_own_regressions(plan.builder, plan.density)) if is_tuned else plan.density
    total, centred = partly_centred(density) if is_tuned else (density.total(), {})
    why_nuts = _why_nuts(plan, density, settings) if is_tuned else "the general path is taken"
    integrated = [] if why_nuts and not weighted_normals(density) else integrated_units(density)
    yield from _parameters(plan, why_pymc, why_nuts)
    nodes, rows = [observation.density for observation in plan.observations], plan.builder.units.rows
    originals, sampled = leaves(nodes, StandardNormal), {node.name: node for node in density.sampled()}
    for normal in originals:
        name, size = normal.name, normal.home.size
        if (own := sampled.get(name)) is None:
            treatment, reason = "integrated out", _why_integrated(normal, originals, plan.density)
        else:
            manner = ", standardised" if own in density.standardised else ", partly centred" if own in centred else ""
            treatment = "integrated by quadrature" if own.unit in integrated else f"sampled{manner}"
            reason = f"the general path is taken, because of {why_general}" if why_general else _why_sampled(own, plan)
        count = size if normal.active is None else int(normal.active.sum())
        yield Line(plan.table.naming.of(name), normal.home.name, count, treatment, reason)
    for node in leaves(nodes, Choice):
        count = int(node.is_missing.sum())
        yield Line(plan.table.naming.of(node.name), node.home.name, count, "summed out", "it is discrete")
    for name, given in {node.name: node for node in leaves(nodes, Given)}.items():
        yield Line(name, given.home.name, given.home.size, "sampled", "it is not written in standard normals")
    if (plan.collapse or not why_pymc) and not any(
        node.unit is rows or (isinstance(node, Sum) and node.source is rows) for node in walk([total])
    ):
        yield Line("data", rows.name, rows.size, "pooled", "a few sums of the rows say all that they do")
    else:
        yield Line("data", rows.name, rows.size, "read at each step", "no shorter summary of the rows was found")


def _why_nuts(plan: Plan, density: Density, settings: Settings) -> str | None:
    layout = layout_of(plan.table)
    return metropolis.obstacle(Target(density, layout, first_guess(plan, layout)[1], centres=True), settings)


def _parameters(plan: Plan, why_pymc: str | None, why_nuts: str | None) -> Iterator[Line]:
    table = plan.table
    if why_pymc:
        count = sum(parameter.positions.size for parameter in table.parameters if parameter.prior.name != "Constant")
        yield Line("parameters", "", count, "sampled through PyMC", f"only PyMC can honour {why_pymc}")
        return
    layout = layout_of(table)
    count, manner = int(np.isnan(layout.fixed).sum()), "by the curvature at the mode"
    if count > MOST_ROTATED:
        manner = f"one by one, as there are more than {MOST_ROTATED:,}"
    elif count > MOST_DENSE:
        manner = f"one by one and in {DIRECTIONS} directions, as there are more than {MOST_DENSE}"
    sampler = f"by NUTS, because {why_nuts}" if why_nuts else f"by {metropolis.NAME}, or by NUTS if its checks fail"
    yield Line("parameters", "", count, "sampled", f"{sampler}; they are rescaled {manner}")
    scaled = [position for shear in first_guess(plan, layout)[1].couplings for position in shear.per_sd]
    for parameter in (parameter for parameter in table.parameters if np.isin(parameter.positions, scaled).any()):
        yield Line(parameter.name, "", 1, "sampled per sd", "the data fix its product with the latent value's sd")


def _why_integrated(normal: Node, originals: list[StandardNormal], density: Density) -> str:
    rotations = (change for change in density.changes if set(leaves(change.values(), StandardNormal)) - set(originals))
    if any(normal in change for change in rotations):
        return "one predictor alone sees it, added to a value that is sampled"
    return "it is normal, and enters Gaussian terms linearly"


def _why_sampled(normal: Node, plan: Plan) -> str:
    density, reasons = plan.density, []
    gaussian = [node for part in density.squares for node in (part.residual, part.weight)]
    if normal in leaves([*gaussian, *(part.node for part in density.normalisers)], StandardNormal):
        gone = {node for change in density.changes for node in change if isinstance(node, StandardNormal)}
        homes = sorted({node.home for node in gone}, key=lambda unit: unit.name)
        if crossed := [u.name for u in homes if not (u.is_within(normal.home) or normal.home.is_within(u))]:
            reasons.append(f"its groups are crossed with those of {listing(crossed)}")
        elif sum(node.unit is normal.unit for node in gone) >= MOST_ELIMINATED:
            reasons.append(f"at most {MOST_ELIMINATED} values of a level are integrated out")
        else:
            reasons.append("it multiplies another unknown, or enters an sd or a non-linear term")
    for part in (part for part in density.parts if part.owner and normal in leaves([part.node], StandardNormal)):
        family = plan.table.design.variables[part.owner].coding
        if leaves([part.node], Choice):
            reasons.append(f"the likelihood of {part.owner} is summed over discrete gaps")
        else:
            kind = "censored or truncated" if family.builtin == "gaussian" else family.family.name
            reasons.append(f"the likelihood of {part.owner} is {kind}")
    return "; ".join(reasons) or "it is mapped into the range of a variable that is not Gaussian"
