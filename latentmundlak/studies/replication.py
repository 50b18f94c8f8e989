"""Fits estimators to many simulated data sets."""

import hashlib
import inspect
import itertools
import os
import warnings
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.errors import ModelError
from latentmundlak.model import Model
from latentmundlak.results.tree import VERSION
from latentmundlak.storage.fingerprint import digest
from latentmundlak.studies.designs import siblings
from latentmundlak.studies.journal import Journal, Record
from latentmundlak.studies.lineup import Lineup
from latentmundlak.studies.performance import RESERVED, Study
from latentmundlak.studies.quantities import FAILED
from latentmundlak.studies.question import Question
from latentmundlak.studies.running import Result, run, split_options
from latentmundlak.studies.truth import true_value, truth_of
from latentmundlak.studies.workers import results_of
from latentmundlak.support.arguments import require, require_count, require_flags
from latentmundlak.support.progress import progress_bar
from latentmundlak.support.threads import SharedSetting, bounded_cores

_QUESTION = ("formula", "exposure", "group")


@dataclass(frozen=True)
class Cell:
    """One estimator under one condition: all that a worker needs."""

    design: Callable[..., pd.DataFrame]
    condition: dict[str, Any]
    seed: int
    arguments: dict[str, Any]  # of the question and its models
    lineup: Lineup
    fit_options: dict[str, Any]
    estimator: str = ""
    fingerprint: str = ""

    def seeds(self, replication: int) -> list[int]:
        """For the data and the sampler. They depend on no other condition or estimator, nor on who runs them."""
        condition = int(_digest(sorted(self.condition.items())), 16)
        return np.random.SeedSequence([self.seed, condition, replication]).generate_state(2, np.uint64).tolist()

    def question(self, replication: int) -> Question:
        data = self.design(seed=self.seeds(replication)[0], **self.condition)
        if not isinstance(data, pd.DataFrame):
            raise ModelError(f"The design must return a pandas DataFrame, not {type(data).__name__}.")
        arguments = {**data.attrs.get("model", {}), **self.arguments}
        if absent := [name for name in _QUESTION if name not in arguments]:
            raise ModelError(f"This design does not say what to fit. Pass {absent[0]}= to study().")
        formula, exposure, group = (arguments.pop(name) for name in _QUESTION)
        return Question(formula, data, exposure, group, arguments)


def study(
    design: Callable[..., pd.DataFrame] = siblings,
    conditions: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    estimators: Sequence[str] = ("mundlak", "latent"),
    replications: int = 100,
    *,
    models: Mapping[str, Any] | None = None,
    priors: Any = None,
    seed: int = 0,
    workers: int = -1,
    client: Any = None,
    file: str | os.PathLike[str] | None = None,
    progressbar: bool = True,
    **options: Any,
) -> Study:
    """Bias, RMSE, coverage and interval width of estimators, over conditions and replications.

    `design(seed=..., **condition)` returns data with its truth in `attrs["truth"]`. `conditions` is a dict of
    lists to cross, or a list of dicts. `estimators`, `models` and `priors` are the `rungs`, `models` and `priors`
    of `compare_estimators`, whose other arguments work here too. Fits run on `workers` processes (-1: one per
    core), or on a Dask `client`. With `file`, each finished fit is recorded, and a repeated call goes on from there.
    """
    _check_arguments(design, replications, seed, workers, options)
    require(client is None or hasattr(client, "map"), "client", "a distributed.Client", client)
    require_flags(progressbar=progressbar)
    asked = {name: options.pop(name) for name in _QUESTION if name in options}
    lineup, (arguments, fit_options) = Lineup.of(estimators, models, priors), split_options(options)
    if any(isinstance(own["formula"], Model) for own in lineup.models.values()):
        raise ModelError("A Model is tied to its data. In a study, give models= as formulas.")
    cells = [
        cell
        for condition in _conditions(conditions, design)
        for cell in _cells(Cell(design, condition, int(seed), asked | arguments, lineup, fit_options))
    ]
    journal = Journal(file)
    tasks = [(cell, replication) for replication in range(replications) for cell in cells]
    pending = [task for task in tasks if not _is_done(journal.records.get((task[0].fingerprint, task[1])))]
    with progress_bar(progressbar) as progress, closing(results_of(_replicate, pending, workers, client)) as records:
        bar = progress.add_task("Fits", total=len(tasks), completed=len(tasks) - len(pending))
        for record in records:
            journal.add(record)
            progress.advance(bar)
    fits = [(c.condition, c.estimator, journal.records[c.fingerprint, r]) for c in cells for r in range(replications)]
    return Study.of(fits)


def _check_arguments(design: Any, replications: Any, seed: Any, workers: Any, options: Mapping[str, Any]) -> None:
    if not callable(design):
        raise ModelError("The design is a function that returns data, such as lm.simulate.siblings.")
    require_count("replications", replications, 1)
    require_count("seed", seed, 0)
    if workers != -1:
        require_count("workers", workers, 1)
    for name, ours in (("cores", "workers"), ("random_seed", "seed")):
        if name in options:
            raise ModelError(f"A study sets {name}= for each fit itself. Pass {ours}= instead.")


def _conditions(given: Any, design: Callable[..., Any]) -> list[dict[str, Any]]:
    if given is None or isinstance(given, Mapping):
        levels = {key: value if pd.api.types.is_list_like(value) else [value] for key, value in (given or {}).items()}
        given = [dict(zip(levels, values, strict=True)) for values in itertools.product(*levels.values())]
    if not isinstance(given, Sequence) or not given or not all(isinstance(each, Mapping) for each in given):
        raise ModelError("conditions= is a dict of non-empty lists to cross, or a non-empty list of dicts.")
    conditions = [{key: _plain(value) for key, value in condition.items()} for condition in given]
    for index, condition in enumerate(conditions):
        if clashing := RESERVED.intersection(condition):
            raise ModelError(f"A condition cannot be named {min(clashing)!r}: the study uses that name.")
        if condition in conditions[:index]:
            raise ModelError(f"The condition {condition} is listed twice.")
        try:
            inspect.signature(design).bind(seed=0, **condition)
        except TypeError as error:
            raise ModelError(f"The design cannot be called with seed= and {condition}: {error}.") from None
    return conditions


def _plain(value: Any) -> Any:
    """A condition's text seeds its data, so it must be the same in every process."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple | range | np.ndarray):
        return tuple(map(_plain, value))
    if not isinstance(value, str | int | float | None):
        raise ModelError(f"A condition's value is a number, a text or a list of them, not {type(value).__name__}.")
    return value


def _cells(cell: Cell) -> list[Cell]:
    """Tries a condition on its first data set, so that bad input is refused before any fit."""
    question = cell.question(0)
    truth = truth_of(question.data)
    question.check()
    estimators = cell.lineup.assembled(question)
    # The caller's functions, which a worker could not look up.
    used = {name: {} if isinstance(e, ModelError) else e.model.recipe.namespace for name, e in estimators.items()}
    data = pd.util.hash_pandas_object(question.data).to_numpy().tobytes()
    settings = [sorted(part.items()) for part in (cell.condition, question.arguments, cell.fit_options, truth)]
    common = [VERSION, data, cell.seed, str(question.formulas()), question.exposure, question.group, settings]
    cell = replace(cell, arguments={**cell.arguments, "extra_namespace": dict(ChainMap(*used.values()))})
    return [
        replace(cell, estimator=name, fingerprint=_fingerprint(common, name, cell.lineup, used[name])) for name in used
    ]


def _fingerprint(common: list[Any], name: str, lineup: Lineup, namespace: Mapping[str, Any]) -> str:
    own = (lineup.models.get(name), lineup.priors_by_name.get(name))
    # Their text would not tell two versions of a function apart, nor two priors that differ after four decimals.
    objects = [namespace, lineup.shared_priors, own[1], (own[0] or {}).get("priors")]
    return _digest([common, name, own, lineup.shared_priors, *([digest(objects)] if any(objects) else [])])


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _is_done(record: Record | None) -> bool:
    """A failure is tried again, since its cause may have been the machine."""
    return record is not None and record["rows"][0]["status"] != FAILED


_warning_filters = SharedSetting()  # a Dask worker may run several fits at once, and in the caller's process


def _replicate(task: tuple[Cell, int]) -> Record:
    cell, replication = task
    # One thread, so that workers neither crowd each other nor round differently.
    with bounded_cores(1), _warning_filters.held(lambda: warnings.catch_warnings(action="ignore")):
        question = cell.question(replication)
        try:
            estimator = cell.lineup.declared(cell.estimator, question)
            cell.lineup.give_priors(cell.estimator, estimator, question.exposure)
        except ModelError as error:
            result = Result.failure(error)
        else:
            result = run(
                estimator, question, {**cell.fit_options, "cores": 1, "random_seed": cell.seeds(replication)[1]}
            )
    truth = truth_of(question.data)
    rows = [row | {"truth": true_value(truth, row["quantity"], row["scale"])} for row in result.rows]
    return {"fingerprint": cell.fingerprint, "replication": replication, "seconds": result.seconds, "rows": rows}
