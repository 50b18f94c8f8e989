"""A response that PyMC has no distribution for, as an observed PyMC variable with the density that fitting uses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from latentmundlak.design.measured.limits import UNLIMITED
from latentmundlak.design.measured.recording import INTERVAL, LEFT, RIGHT
from latentmundlak.expression.nodes import Given, Unit, data
from latentmundlak.graph.families import Distribution
from latentmundlak.graph.tails import Law, Limits, recorded_density
from latentmundlak.graph.truncated_draws import BoundedDraws
from latentmundlak.sampling.general.symbolic import Tensor, Translator


@dataclass(frozen=True)
class RecordedVariable:
    """The counted rows of a response. As in Bambi, its prior draws are truncated, and censored() cuts them off."""

    distribution: Distribution
    value: list[np.ndarray]
    limits: Limits | None
    weights: np.ndarray

    def add(self, name: str, parameters: list[Tensor], predictor: Tensor, observed: np.ndarray, dims: Any) -> None:
        coding, size = self.distribution.coding, len(self.weights)
        if self._is_bambis:
            self._add_as_in_bambi(name, parameters, observed, dims)
            return
        inputs = [pt.broadcast_to(predictor, (size,)), *parameters]
        words = {"Censored": coding.recording.is_censored, "Truncated": coding.recording.is_truncated}
        label = "Weighted" * coding.recording.is_weighted + "".join(word for word, is_so in words.items() if is_so)
        drawing: dict[str, Any] = {"dist": self._symbolic_draws, "ndim_supp": observed.ndim - 1}
        # PyMC's own draws fail where the bounds hold little probability.
        if coding.recording.is_truncated or coding.has_own_density:
            drawing = {"random": self._bounded_draws, "dtype": "int64" if coding.is_discrete else "float64"}
        class_name = label + (coding.family.name.title() if coding.has_own_density else coding.family.likelihood.name)
        pm.CustomDist(name, *inputs, logp=self._logp, observed=observed, dims=dims, class_name=class_name, **drawing)

    @property
    def _is_bambis(self) -> bool:
        """Scripts may look for PyMC's own variable behind one of Bambi's calls, where that is exact."""
        coding, recording = self.distribution.coding, self.distribution.coding.recording
        if not (self.limits and recording.is_wrapped and not recording.is_weighted):
            return False
        if recording.is_truncated:
            return coding.builtin == "gaussian" and not recording.is_censored
        return coding.builtin in ("exponential", "gaussian", "weibull") and INTERVAL not in self.limits.status

    def _add_as_in_bambi(self, name: str, parameters: list[Tensor], observed: np.ndarray, dims: Any) -> None:
        assert self.limits is not None
        kind, arguments, _ = self.distribution.arguments(self.distribution.split(parameters)[0], self.value)
        bounds = self.limits.bounds
        wrapper, ends = (pm.Censored, self._cuts()) if self._is_cut else (pm.Truncated, (bounds.low, bounds.high))
        wrapper(name, kind.dist(**arguments), *ends, observed=observed, dims=dims)

    def _logp(self, observed: Tensor, *inputs: Tensor) -> Tensor:
        coding, unit, translate = self.distribution.coding, Unit("rows", len(self.weights)), Translator()

        def node(tensor: Tensor) -> Any:
            made = Given("input", unit)
            translate.tensors[made] = tensor
            return made

        predictor, *nodes = map(node, inputs)
        parameters, _ = self.distribution.grouped(nodes)
        value = [data(column, unit) for column in self.value]
        if coding.builtin and observed.ndim == 1 and not coding.knots:
            value[0] = node(observed.astype("float64"))
        law, is_counted = Law(coding, parameters, unit, tuple(value[1:])), np.ones(unit.size, dtype=bool)
        return translate.filled(recorded_density(law, predictor, value[0], is_counted, self.limits, self.weights), unit)

    def _symbolic_draws(self, predictor: Tensor, *inputs: Tensor) -> Tensor:
        parameters = pt.broadcast_arrays(predictor, *inputs[:-1])[1:]  # the last input is the size
        drawn = self.distribution.random([*parameters, *map(pt.constant, self.value)])
        return pt.clip(drawn, *self._cuts()).astype(drawn.dtype) if self._is_cut else drawn

    def _bounded_draws(self, predictor: np.ndarray, *parameters: np.ndarray, rng: Any, size: Any) -> np.ndarray:
        bounds = self.limits.bounds if self.limits else UNLIMITED
        shape, columns = size or predictor.shape, (*parameters, *self.value)
        draw = BoundedDraws(self.distribution, len(columns), int(rng.integers(2**31)))
        inputs = (*columns, bounds.low, bounds.high)
        drawn = draw(*(np.broadcast_to(values, shape).ravel() for values in inputs)).reshape(shape)
        return np.clip(drawn, *self._cuts()).astype(drawn.dtype) if self._is_cut else drawn

    @property
    def _is_cut(self) -> bool:
        return self.limits is not None and self.distribution.coding.recording.includes_limit

    def _cuts(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.limits is not None
        status, recorded = self.limits.status, self.value[0]
        return np.where(status == LEFT, recorded, -np.inf), np.where(status == RIGHT, recorded, np.inf)
