"""The series that the latent-centred lags of formats 1 and 2 stood for."""

from latentmundlak.design.dynamics.carried import Carried
from latentmundlak.design.dynamics.inputs import within_covariance
from latentmundlak.design.dynamics.series import with_partners
from latentmundlak.design.dynamics.series_checks import series_terms
from latentmundlak.design.reading.occasions import multiple_of
from latentmundlak.design.records import Design
from latentmundlak.spec.series import Series, SeriesMember

_HORIZON = 8  # doublings; it was 200 steps


def series_as_then(design: Design) -> tuple[Series, ...]:
    """Stationary from the start. All predictors were inputs, independent over time, and '3h' counted hours."""
    lagged, found = {subject: term for term, _, subject in series_terms(design.variables)}, []
    for clock, members in with_partners(design, lagged, takes_regressors=False).items():
        carried, pace = Carried(design, clock), multiple_of(design.sample.frame[clock.time])
        records = [SeriesMember(v.name, False, inputs=tuple(carried.varying(v)) * (v in lagged)) for v in members]
        covariance = within_covariance(carried.inputs(records), carried.events, carried.weights)
        found.append(Series(clock, tuple(records), _HORIZON, False, (covariance,), pace))
    return tuple(found)
