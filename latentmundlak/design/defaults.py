"""Gives each variable without a formula its sub-model."""

from latentmundlak.design import submodels
from latentmundlak.design.origins import Terms


def add_default_submodels(terms: Terms) -> None:
    from latentmundlak.storage.migration.designs import _of_exposure

    for variable in submodels.unwritten(terms.variables):
        terms.add_submodel(
            variable,
            _of_exposure(variable, terms, 2, None)
            if variable.spec.mean_groups
            else submodels.of_true_value(variable, terms),
        )
