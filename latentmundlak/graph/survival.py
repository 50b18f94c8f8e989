"""The chance that a time to an event is later than a given one."""

import numpy as np

from latentmundlak.design.measured.limits import Range
from latentmundlak.design.measured.recording import bare
from latentmundlak.design.records import Design, Variable
from latentmundlak.errors import ModelError
from latentmundlak.expression.nodes import Node, apply
from latentmundlak.formula.calls import Lazy
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.tails import Law

TIME_FAMILIES = ("cox", "exponential", "gamma", "lognormal", "weibull")
_OVERSHOOT = 1.001  # a slope at the end of follow-up steps past it


def time_of(design: Design) -> Lazy | None:
    """The outcome's expression, if its family is one for times."""
    outcome = design.outcome
    is_time = outcome.coding.builtin in TIME_FAMILIES
    return bare(outcome.spec, design.sample.env).response.expression if is_time else None


def survival(builder: Builder, variable: Variable, times: np.ndarray) -> Node:
    """At one time for each row. A baseline hazard is known from the first entry only, so its curve starts there."""
    coding, unit = variable.coding, builder.units.of(variable)
    last = coding.knots[-1] if coding.knots else np.inf
    if not (is_valid := (times >= 0) & (times < last * _OVERSHOOT)).all():
        span = f"from 0 to the end of follow-up, {last:g}" if coding.knots else "at 0 or more"
        raise ModelError(f"The survival of {variable.name} is known {span}, and not at {times[~is_valid][0]:g}.")
    law = Law(coding, builder.likelihood_parameters(variable), unit)
    if coding.knots:
        return apply("exp", -law.hazards.cumulative(Range(np.full(unit.size, coding.knots[0]), times)))
    return apply("exp", law.log_mass(Range(np.where(times > 0, times, -np.inf), np.full(unit.size, np.inf))))
