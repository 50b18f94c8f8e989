"""Checks of the model that was written against its data. Each module holds one."""

from collections.abc import Callable, Iterable

from latentmundlak.errors import SpecificationWarning, warn
from latentmundlak.results.fit import Fit
from latentmundlak.results.specification.finding import Finding
from latentmundlak.results.specification.initial_conditions import initial_conditions
from latentmundlak.results.specification.narrow_intervals import narrow_intervals
from latentmundlak.results.specification.omitted_intercepts import omitted_intercepts
from latentmundlak.results.specification.omitted_means import omitted_means
from latentmundlak.results.specification.prior_conflict import prior_conflicts

CHECKS: list[Callable[[Fit], Iterable[Finding]]] = [
    omitted_means,
    omitted_intercepts,
    narrow_intervals,
    initial_conditions,
    prior_conflicts,
]


def findings(fit: Fit) -> list[Finding]:
    return [finding for check in CHECKS for finding in check(fit)]


def warn_of_contradictions(fit: Fit) -> None:
    for advice in dict.fromkeys(finding.advice for finding in findings(fit) if finding.is_contradicted):
        warn(advice, SpecificationWarning)
