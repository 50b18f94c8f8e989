"""Sets a group-level latent value, by replacing the draws from which predictions read it."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from latentmundlak.design.records import Design, Variable
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import GroupKey
from latentmundlak.graph.blocks import evaluate_in_blocks
from latentmundlak.graph.builder import Builder, Knowledge
from latentmundlak.graph.numeric import Evaluator
from latentmundlak.graph.true_values import choice_values
from latentmundlak.results.fit import Fit

_MOST_GROUPS = 2000  # enough to choose the range of an axis


@dataclass(frozen=True)
class LatentTerm:
    name: str
    variable: Variable
    group: GroupKey
    scale: str

    @property
    def stored_name(self) -> str:
        return self.variable.mean_name(self.group)

    def typical_values(self, fit: Fit) -> np.ndarray:
        """The term's posterior mean in the fitted groups, or in evenly spaced ones if they are many."""
        builder = _builder(fit)
        unit = builder.units.group(self.group)
        index: np.ndarray = np.linspace(0, unit.size - 1, min(unit.size, _MOST_GROUPS)).round().astype(int)
        node = builder.latent_mean(self.variable, self.group, self.scale)
        return np.asarray(evaluate_in_blocks([node], unit, fit.vector, fit.given, index)[0].mean(axis=-1))

    def fixed_at(self, fit: Fit, idata: xr.DataTree, value: float) -> xr.DataTree:
        """A shallow copy of `idata` in which the term is `value` in every group and draw."""
        dim, result = fit.table.factor_dim(self.group), idata.copy(deep=False)
        draws = np.broadcast_to(self._on_link_scale(fit, value), fit.size).reshape(fit.chains, -1, 1)
        draws = np.broadcast_to(draws, (*draws.shape[:2], fit.design.sample.grouping(self.group).size))
        name = fit.table.naming.of(self.stored_name)
        result["posterior"] = idata["posterior"].to_dataset().assign({name: (("chain", "draw", dim), draws)})
        return result

    def _on_link_scale(self, fit: Fit, value: float) -> np.ndarray:
        """Undoes `Builder.latent_mean`'s change of scale."""
        if self.scale == "link":
            return np.asarray(value, dtype=float)
        builder, coding = _builder(fit), self.variable.coding
        if self.scale == "sd":
            moments = builder.training().between_moments(self.variable, self.group)
            centre, sd = Evaluator(fit.vector, fit.given)(list(moments))
            return np.asarray(centre + sd * value)
        low, high = choice_values(builder, self.variable) if coding.shape == "binary" else (0, 1)
        with np.errstate(all="ignore"):
            linked = np.asarray(coding.family.link[self.variable.parent].link(np.array([value - low]) / (high - low)))
        if np.isnan(linked).any():
            raise ModelError(
                f"{self.name} cannot be {value:g}. Pass values that a mean of {self.variable.name} can take."
            )
        return np.clip(linked, -1e300, 1e300)


def latent_terms(design: Design) -> dict[str, LatentTerm]:
    """The `latent()` and `me(..., gr=)` terms, by name."""
    return {
        str(special): LatentTerm(str(special), design.variables[special.variable], special.group, special.scale)
        for variable in design.variables.values()
        for special in variable.spec.response.specials()
        if special.kind in ("latent", "me") and special.group
    }


def _builder(fit: Fit) -> Builder:
    return Builder(fit.table, knowledge=Knowledge(is_fitted=lambda group: True))
