"""Decides which variables move together through time. docs/series.md has the model."""

import math

from bambi import Prior

from latentmundlak.design.correlations import in_causal_order
from latentmundlak.design.dynamics.carried import Carried
from latentmundlak.design.dynamics.inputs import half_changes
from latentmundlak.design.dynamics.series_checks import can_be_series, series_terms
from latentmundlak.design.records import Design, Variable
from latentmundlak.design.submodels import uses
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import Special, specials
from latentmundlak.spec.series import Clock, Series, SeriesMember

_LEAST_HORIZON = 6  # doublings: 64 steps


def series_of(design: Design) -> tuple[Series, ...]:
    clocks: dict[Variable, Special] = {}
    for term, _, subject in series_terms(design.variables):
        _join(clocks, subject, term)
    exposures = _autocorrelated_exposures(design)
    for exposure, term in exposures.items():
        clocks.setdefault(exposure, term)
    found = []
    for clock, members in with_partners(design, clocks, takes_regressors=True).items():
        carried, records = Carried(design, clock), {}
        feeding = [member for member in members if any(member is s for _, s in _lags(design))]
        for member in reversed(members):
            _check_member(member, clock, design)
            has_ar = _has_ar(member, exposures, carried)
            is_carried = member in feeding
            records[member] = (
                carried.member(member, has_ar, members) if is_carried else SeriesMember(member.name, has_ar)
            )
            feeding += [design.variables[name] for _, name in records[member].same_time]
        ordered = [records[member] for member in members]
        horizon = max(_LEAST_HORIZON, math.ceil(math.log2(1 + _longest(carried))))
        found.append(
            Series(
                clock,
                tuple(ordered),
                horizon,
                True,
                half_changes(carried.inputs(ordered), carried.events, carried.weights),
            )
        )
    return tuple(found)


def with_partners(
    design: Design, clocks: dict[Variable, Special], takes_regressors: bool
) -> dict[Clock, list[Variable]]:
    """The variables on each clock, in causal order, with those whose residuals or present values they depend on."""
    pending, variables = list(clocks), design.variables
    while pending:
        member = pending.pop()
        owners = ([own.owner for own in block.members] for block in design.blocks)
        partners = [other for block in owners if member in block for other in block if isinstance(other, Variable)]
        for other in partners:
            if not can_be_series(other):
                raise ModelError(
                    f"The residuals of {other.name} cannot be correlated with those of the series {member.name}: it "
                    "needs a linear formula and the identity link. Add set_mecor(False), or leave out set_rescor()."
                )
        for other in variables.values() if takes_regressors else ():
            is_used = any(not (isinstance(use, Special) and _is_summary(use)) for use in uses(member, other))
            partners += [other] * (is_used and can_be_series(other))
        partners += [subject for user, subject in _lags(design) if user is member]
        for other in partners:
            pending += [other] * (other not in clocks)
            _join(clocks, other, clocks[member])
    ordered = in_causal_order([variable for variable in variables.values() if variable in clocks], variables)
    return {term.clock: [v for v in ordered if clocks[v].clock == term.clock] for term in clocks.values()}


def attach_series(design: Design, found: tuple[Series, ...]) -> None:
    """Gives the members their series, and the parameters that it adds."""
    design.series = found
    for series in found:
        earlier: list[Variable] = []
        for member in series.members:
            variable = design.variables[member.variable]
            variable.series, priors = series, variable.series_priors
            if member.has_ar:
                priors["ar"] = Prior("Uniform", lower=-1, upper=1)
            if series.frees_start and (variable.spec.own_lag or member.has_ar):
                priors["start_sd"] = Prior("LogNormal", mu=0, sigma=0.5)
                priors |= {
                    start_name(other): Prior("Normal", mu=0, sigma=0.5) for other in earlier if variable.spec.own_lag
                }
                priors |= {"start_inputs": Prior("Normal", mu=1, sigma=0.5)} if member.inputs else {}
                earlier.append(variable)
            for term in (term for term in variable.main.slopes if term.name in priors):
                term.name = f"`{term.name}`"


def start_name(other: Variable) -> str:
    """Of the first occasion's own regression on another member."""
    return f"start_on_{other.name}"


def _is_summary(use: Special) -> bool:
    return use.is_by_group or use.kind == "between"


def _lags(design: Design) -> list[tuple[Variable, Variable]]:
    """Who has a latent-centred lag of whom."""
    return [(user, subject) for term, user, subject in series_terms(design.variables) if term.kind == "lag"]


def _join(clocks: dict[Variable, Special], variable: Variable, term: Special) -> None:
    first = clocks.setdefault(variable, term)
    if first.clock != term.clock:
        raise term.place.error(
            f"{first} and {term} both order {variable.name}, so they need the same gr=, time= and step=."
        )


def _autocorrelated_exposures(design: Design) -> dict[Variable, Special]:
    """Each Gaussian exposure with time=, or with a latent mean in the groups of any lag or ar()."""
    written = [special for variable in design.variables.values() for special in variable.spec.response.specials()]
    lagged = {id(special.x) for special in written if special.is_latent_lag}
    found = {}
    for mean in (special for special in written if special.uses_latent_mean and id(special) not in lagged):
        exposure = design.variables[mean.variable]
        clocks = (s for s in (mean, *written) if s.time and s.kind != "first" and s.group and mean.group)
        term = next((s for s in clocks if design.sample.are_same(s.group or (), mean.group or ())), None)
        if term is not None and can_be_series(exposure):
            found[exposure] = term
    return found


def _has_ar(member: Variable, exposures: dict[Variable, Special], carried: Carried) -> bool:
    own = member.spec.response.specials()
    if any(special.kind == "ar" for special in own):
        return True
    has_lags = any(
        special.is_latent_lag or (special.kind == "lag" and special.variable == member.name) for special in own
    )
    is_implied = member.spec.response.main is None or member in exposures
    return is_implied and not has_lags and bool(carried.grouping.counts.max() > 2)


def _longest(carried: Carried) -> float:
    times = carried.events.groupby("group")["time"]
    return float((times.max() - times.min()).max())


def _check_member(member: Variable, clock: Clock, design: Design) -> None:
    name = member.name
    for lazy in (lazy for formula in member.spec.response.parameters.values() for lazy in formula.expressions()):
        for lag in (special for special in specials(lazy) if special.is_latent_lag):
            raise lag.place.error(f"{lag} can stand in the formula of the mean only.")
    if clock.group in dict(member.spec.sizes):
        raise ModelError(f"size= needs independent rows, but {name} is a series in each {':'.join(clock.group)}.")
    is_crossed = any(subject is member and user is not member for user, subject in _lags(design))
    if clock.group in member.spec.adjusted and is_crossed:
        raise ModelError(
            f"Another variable's lag of {name} is measured from its true mean, so leave out adjusted=True."
        )


def described(variable: Variable) -> str:
    """What a series makes of one of its members, for `print(model)`."""
    assert variable.series is not None
    (member,) = (member for member in variable.series.members if member.variable == variable.name)
    places = (*(place for place, _ in member.same_time), *member.inputs)
    carried = ", ".join(dict.fromkeys(variable.term_at(place).name for place in places))
    clock = variable.series.clock
    parts = [f"a series over {clock.time} in each {':'.join(clock.group)}", "autoregressive residuals" * member.has_ar]
    return "; ".join(filter(None, [*parts, carried and f"carries over {carried}"]))
