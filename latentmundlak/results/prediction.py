"""Predictions and pointwise log likelihoods, from the builder's own expressions."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from latentmundlak.design.assemble import new_sample
from latentmundlak.design.measured.limits import Range, bounds_of, support_of
from latentmundlak.design.measured.recording_checks import check_recorded_values, require_likelihood
from latentmundlak.design.measured.responses import trials_of
from latentmundlak.design.records import Variable
from latentmundlak.errors import ModelError, near_miss
from latentmundlak.expression.algebra import substitute
from latentmundlak.expression.blocks import evaluate_in_blocks
from latentmundlak.expression.nodes import ZERO, Data, Node, data, values_of
from latentmundlak.expression.numeric import Evaluator
from latentmundlak.graph.builder import Builder
from latentmundlak.graph.expectations import expectations
from latentmundlak.graph.families import Distribution, Parameters, random_function
from latentmundlak.graph.interventions import Intervened
from latentmundlak.graph.observations import OBS_DIM, observation_of
from latentmundlak.graph.scope import Knowledge
from latentmundlak.graph.series.chain import has_columns
from latentmundlak.graph.truncated_draws import BoundedDraws
from latentmundlak.results.fit import Fit
from latentmundlak.results.fitted_values import FittedValues
from latentmundlak.results.new_units import conditioned
from latentmundlak.results.tree import dataset, labelled
from latentmundlak.support.memory import require_memory

_CHUNK_VALUES = 2**20
# Keeps new groups independent of fitted ones when fit() and predict() get the same seed.
_OWN_STREAM = 2**62


class Prediction:
    """One response on the training rows, or on new ones."""

    def __init__(
        self, fit: Fit, frame: Any, seed: int, response: str | None = None, has_group_effects: bool = True
    ) -> None:
        design = fit.design
        self.fit, self.seed, self.has_group_effects = fit, seed, has_group_effects
        self.sample = design.sample if frame is None else new_sample(design, frame)
        if response is not None and response not in design.variables:
            raise ModelError(f"The model has no response {response!r}.{near_miss(response, design.variables)}")
        self.variable = design.outcome if response is None else design.variables[response]
        self.name = fit.table.naming.of(self.variable.name)
        self.fitted = FittedValues(fit, self.sample, seed + _OWN_STREAM)

    def _builder(self, reads_response: bool) -> Builder:
        is_new = self.sample.is_new
        variables = self.fit.design.variables.values()
        unread = {
            v.name for v in variables if (v is self.variable or not v.spec.is_latent) and is_new and not reads_response
        }
        # A forecast need not bring the columns of the other series that have lags.
        unread |= {v.name for v in variables if v.series and v.spec.latent_lags and not has_columns(v, self.sample)}
        knowledge = Knowledge(lambda group: group is not None or not is_new, frozenset(unread), self.has_group_effects)
        return Builder(self.fit.table, self.sample, knowledge)

    def _evaluated(
        self, builder: Builder, roots: list[Node], rows: np.ndarray | None = None, calm: int = 0
    ) -> np.ndarray:
        """The first `calm` roots are means: in them, the innovations of a forecast are at zero."""
        what = f"{self.fit.size:,} draws for {self.sample.size:,} rows"
        require_memory(
            8 * len(roots) * self.sample.size * self.fit.size, what, "Thin the draws, or pass some rows at a time."
        )
        recovery = conditioned(builder, roots, self.fitted)
        roots, sampled = recovery.density.recovered(roots), recovery.density.sampled()
        members = ((v, v.series) for v in builder.design.variables.values() if v.series and not v.spec.has_true_value)
        innovations = (normal for member, series in members for normal in builder.chain(series).normals_of(member))
        roots[:calm] = substitute(roots[:calm], {normal: ZERO for normal in innovations if normal not in sampled})
        return evaluate_in_blocks(roots, builder.units.rows, self.fit.vector, recovery.supply, rows)

    def _rows(self) -> np.ndarray:
        """A response with subset() exists in those rows only."""
        measured = self.variable.measurements(self.sample, is_read=False)
        return np.arange(self.sample.size) if measured.slots is None else measured.slots

    def _unknown_rows(self, builder: Builder) -> np.ndarray:
        """Where the response is a member of a series, and has no value."""
        if self.variable.series is None or isinstance(builder, Intervened):
            return np.zeros(0, dtype=bool)
        chain = builder.chain(self.variable.series)
        return np.asarray(chain.is_unknown[self.variable] & ~chain.readings[self.variable].observed)

    def run(self, draws_response: bool) -> tuple[xr.Dataset, xr.Dataset | None]:
        """The family's parameters that have formulas and, if asked for, draws of the response."""
        builder, variable, rows = self._builder(reads_response=False), self.variable, self._rows()
        parameters, roots = self._parameters(builder)
        calm, is_unknown = len(roots), self._unknown_rows(builder)
        if draws_response:
            likelihood = builder.likelihood_parameters(variable)
            distribution, arguments = Distribution.of(variable.coding, likelihood, self._context(builder))
            # Scalars and data are cheap to make again for each chunk, and would each take the result's memory.
            roots += [
                node
                for node in dict.fromkeys(arguments)
                if (node not in roots or self.fit.design.series) and node.unit and not isinstance(node, Data)
            ]
            roots += [builder.true_value(variable)] if is_unknown.any() else []
        values, coords = self._evaluated(builder, roots, rows, calm), {**self.fit.coords, OBS_DIM: rows}
        posterior = dataset(self.fit.table, self._parameter_variables(parameters, values), coords)
        if not draws_response:
            return posterior, None
        drawn = self._drawn(distribution, arguments, dict(zip(roots, values, strict=True)), rows)
        if is_unknown.any():  # the very values that the next rows follow, so that each draw is a path
            drawn[is_unknown] = values[-1][is_unknown]
        if variable.spec.counted_by and not self.sample.is_new:  # a group's rows repeat its one value
            grouping = self.sample.grouping(variable.spec.counted_by)
            drawn = drawn[grouping.examples[grouping.codes]]
        return posterior, dataset(self.fit.table, {self.name: self._by_row(drawn)}, coords)

    def expected(self) -> xr.DataArray:
        """The response's expected value, zeros and trials included. With levels, their probabilities."""
        builder, variable, rows = self._builder(reads_response=False), self.variable, self._rows()
        if variable.coding.shape not in ("scalar", "trials"):
            return self.run(draws_response=False)[0][self.fit.table.naming.of(variable.prefix + variable.parent)]
        values = self._evaluated(builder, [expectations(builder, variable)[None]], rows, calm=1)[0]
        return self._dataset(values, rows)[self.name]

    def _parameters(self, builder: Builder) -> tuple[Parameters, list[Node]]:
        """The family's parameters that have formulas, and all their nodes in order."""
        variable = self.variable
        names = [name for name in variable.family_parameters if name in variable.predictors]
        parameters = {name: builder.family_parameter(variable, name) for name in names}
        return parameters, [n for value in parameters.values() for n in (value if isinstance(value, list) else [value])]

    def _by_row(self, values: np.ndarray, is_reduced: bool = False) -> xr.Variable:
        """Labels an array of rows, then any levels of the response, then draws."""
        if values.ndim == 2:
            return labelled((OBS_DIM,), values, self.fit.chains)
        has_levels = self.variable.coding.levels is not None
        dim = self.fit.table.level_dim(self.variable, is_reduced) if has_levels else f"{self.name}_dim"
        return labelled((OBS_DIM, dim), values, self.fit.chains)

    def _parameter_variables(self, parameters: Parameters, values: np.ndarray) -> dict[str, xr.Variable]:
        """`values` starts with those of the parameters, in order."""
        variable, variables, start = self.variable, {}, 0
        for name, nodes in parameters.items():
            width = len(nodes) if isinstance(nodes, list) else 1
            own = np.moveaxis(values[start : start + width], 0, 1) if isinstance(nodes, list) else values[start]
            if variable.coding.builtin == "vonmises" and name == variable.parent:
                own = np.angle(np.exp(1j * own))
            variables[self.fit.table.naming.of(variable.prefix + name)], start = self._by_row(own), start + width
        for name in self.fit.plans(True).hsgp_terms if variable.spec.is_outcome else ():
            variables[name] = self._by_row(self.fitted.process(name), is_reduced=True)
        return variables

    def _context(self, builder: Builder) -> list[Node]:
        """The response's columns, as far as drawing it needs them: trials and totals."""
        variable, rows = self.variable, builder.units.rows
        training = variable.measurements(self.fit.design.sample).response
        columns = np.repeat(training.reshape(len(training), -1)[:1], self.sample.size, axis=0)
        if variable.coding.shape == "trials":
            measured = variable.measurements(self.sample, is_read=False)
            trials = trials_of(variable.spec, measured.rows)
            if (is_odd := ~((trials >= 0) & (trials % 1 == 0))).any():
                raise ModelError(
                    f"The trials of {variable.name} must be whole numbers; see rows {measured.rows.labels(is_odd)}."
                )
            columns[:, 0], columns[:, 1] = 0, measured.on_unit(trials)
        elif variable.coding.shape in ("multinomial", "multivariate"):
            columns = variable.measurements(self.sample).response
        return [data(column, rows) for column in columns.T]

    def _bounds(self, trials: Node) -> Range:
        variable, measured = self.variable, self.variable.measurements(self.sample, is_read=False)
        bounds = bounds_of(variable, measured, measured.is_modelled)
        allowed = bounds & support_of(variable.coding, values_of(trials))
        if (is_empty := allowed.low >= allowed.high).any():
            raise ModelError(f"The bounds of {variable.name} leave no value in rows {measured.labels(is_empty)}.")
        return bounds

    def _drawn(
        self, distribution: Distribution, arguments: tuple[Node, ...], known: dict[Node, np.ndarray], rows: np.ndarray
    ) -> np.ndarray:
        bounds = self._bounds(arguments[-1])[rows] if self.variable.coding.recording.predicts_inside else None
        draw = (BoundedDraws if bounds else random_function)(distribution, len(arguments), self.seed)
        size, result = self.fit.size, None
        scalars = [node for node in arguments if node.unit is None]
        by_draw = dict(zip(scalars, Evaluator(self.fit.vector, self.fitted)(scalars), strict=True))
        step = max(1, _CHUNK_VALUES // size)
        for chunk in (slice(start, start + step) for start in range(0, len(rows), step)):
            shape = (len(rows[chunk]), size)
            inputs = [
                known[node][chunk]
                if node in known
                else by_draw[node]
                if node in by_draw
                else values_of(node)[rows[chunk], None]
                for node in arguments
            ]
            inputs += [bounds.low[chunk, None], bounds.high[chunk, None]] if bounds else []
            drawn = draw(*(np.broadcast_to(values, shape).ravel() for values in inputs))
            drawn = np.moveaxis(drawn.reshape(*shape, *drawn.shape[1:]), 1, -1)
            result = np.empty((len(rows), *drawn.shape[1:]), drawn.dtype) if result is None else result
            result[chunk] = drawn
        assert result is not None
        return result

    def log_likelihood(self) -> xr.Dataset:
        """The density of the response in the rows where it was observed, given the latent values and group effects."""
        builder, density, rows = self._density()
        return self._dataset(self._evaluated(builder, [density], rows)[0], rows)

    def parameters_and_log_likelihood(self) -> tuple[xr.Dataset, xr.Dataset]:
        """In one pass, unless the two are for other rows or may read other responses."""
        builder, density, rows = self._density()
        if self.sample.is_new or len(rows) < len(self._rows()):
            return self.run(draws_response=False)[0], self.log_likelihood()
        parameters, roots = self._parameters(builder)
        values, coords = self._evaluated(builder, [*roots, density], rows), {**self.fit.coords, OBS_DIM: rows}
        posterior = dataset(self.fit.table, self._parameter_variables(parameters, values), coords)
        return posterior, self._dataset(values[-1], rows)

    def _density(self) -> tuple[Builder, Node, np.ndarray]:
        variable: Variable = self.variable
        require_likelihood(variable)
        if variable.spec.unit is not None:
            raise ModelError(f"{variable.name} has one value per group, so it has no likelihood by row.")
        if self.sample.is_new and variable.coding.recording.roles:
            check_recorded_values(variable, self.sample)
        builder = self._builder(reads_response=True)
        density = observation_of(builder, variable).density
        # The response that is being scored must not inform the latent values of new groups.
        builder.knowledge = replace(builder.knowledge, unread=frozenset({variable.name}))
        return builder, density, np.flatnonzero(variable.measurements(self.sample).observed)

    def _dataset(self, values: np.ndarray, rows: np.ndarray) -> xr.Dataset:
        variables = {self.name: labelled((OBS_DIM,), values, self.fit.chains)}
        return dataset(self.fit.table, variables, {**self.fit.coords, OBS_DIM: rows})
