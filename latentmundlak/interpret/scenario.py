"""Predictions under the interventions that a grid stands for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.expression.nodes import Node
from latentmundlak.formula.calls import Lazy, Special
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.expectations import mean_per_trial
from latentmundlak.graph.families import Parameters
from latentmundlak.graph.interventions import Intervened
from latentmundlak.graph.survival import survival
from latentmundlak.interpret.typical import Typical
from latentmundlak.results.fit import Fit
from latentmundlak.results.intervening.averages import Averages
from latentmundlak.results.intervening.settings import terms_set
from latentmundlak.results.prediction import Prediction

_MOST_VALUES = 2000  # enough to choose the range of an axis


class Scenario(Prediction):
    """`terms` names the grid's columns that hold a term's values.

    With `is_mean`, the main parameter is the mean. With `time`, it is the chance of no event by then.
    """

    def __init__(
        self,
        fit: Fit,
        grid: pd.DataFrame,
        seed: int,
        terms: Mapping[str, Special],
        typical: Typical | None,
        has_group_effects: bool,
        is_mean: bool,
        time: Lazy | None,
    ) -> None:
        super().__init__(fit, grid, seed, None, has_group_effects)
        self.values = {term: grid[name].to_numpy(float) for name, term in terms.items()}
        self.typical, self.is_mean, self.time = typical, is_mean, time

    def _builder(self, *args: Any, **kwargs: Any) -> Builder:
        builder = self._unchanged = super()._builder(*args, **kwargs)
        if self.typical is not None:
            builder = Intervened(builder, self.typical.intervention(builder), moves_levels=True)
        return Intervened(builder, terms_set(builder, self.values)) if self.values else builder

    def _evaluated(self, builder: Builder, *args: Any, **kwargs: Any) -> np.ndarray:
        """What a new group's rows say of its unknowns does not depend on the intervention."""
        return super()._evaluated(self._unchanged, *args, **kwargs)

    def _parameters(self, builder: Builder) -> tuple[Parameters, list[Node]]:
        (parameters, roots), variable = super()._parameters(builder), self.variable
        is_other = self.is_mean and variable.coding.levels is None and not variable.coding.predicts_mean
        mean = mean_per_trial(builder, variable) if is_other else None
        if self.time is not None:
            mean = survival(builder, variable, self.sample.all_rows.numbers(self.time))
        if mean is not None:
            roots[list(parameters).index(variable.parent)] = parameters[variable.parent] = mean
        return parameters, roots


def fitted_values(fit: Fit, term: Special) -> np.ndarray:
    """The term's values in the data. For a latent term they are posterior means, of evenly spaced groups or rows."""
    if not term.is_latent or term.kind == "lag":  # a latent lag gives rough deviations
        return np.asarray(fit.design.sample.special(term))
    averages = Averages(fit)
    node = averages.builder.special(term, fit.design.outcome)
    index = np.unique(np.linspace(0, node.home.size - 1, _MOST_VALUES).round().astype(int))
    return np.concatenate([values[0].mean(axis=-1) for _, values in averages.in_chunks([node], node.home, index)])
