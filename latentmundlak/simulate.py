"""Simulated data whose truth is known, and studies of estimators on it."""

from latentmundlak.studies.designs import confounded_groups, siblings
from latentmundlak.studies.diaries import diary
from latentmundlak.studies.performance import Study
from latentmundlak.studies.replication import study

__all__ = ["Study", "confounded_groups", "diary", "siblings", "study"]
