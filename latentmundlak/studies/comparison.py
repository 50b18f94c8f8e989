"""Several estimators of the same effects, side by side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latentmundlak.design.reading.frame import as_pandas
from latentmundlak.design.records import Design
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.model import Model
from latentmundlak.results.table import Table
from latentmundlak.sampling.settings import seed_of
from latentmundlak.studies import forest
from latentmundlak.studies.conditional import Discordance
from latentmundlak.studies.ladder import Estimator
from latentmundlak.studies.lineup import Lineup
from latentmundlak.studies.quantities import EFFECTS, FAILED, NOT_ESTIMATED, NUMBERS, empty_row, roles, rows_of
from latentmundlak.studies.question import Question, mean_predictor
from latentmundlak.studies.running import Result, run, split_options
from latentmundlak.support.arguments import as_dict, require, require_flags
from latentmundlak.support.progress import progress_bar

COLUMNS = ["estimator", "quantity", *NUMBERS, "seconds", "scale", "status", "note"]
_KINDS = ("effect", "slope", "intercept", "other")


class Comparison:
    """Fits of the same question. `fits` maps each estimator that was sampled to its `(model, idata)`.

    `discordance` counts the `groups`, the `discordant` ones, in which the exposure varies, and the `informative` ones
    among them, which differ in outcome too.
    """

    def __init__(
        self,
        results: Mapping[str, Result],
        fits: dict[str, tuple[Model, xr.DataTree]],
        discordance: Discordance | None = None,
    ) -> None:
        self.fits, self.discordance = fits, discordance
        self._rows = _aligned(results)

    def table(self) -> pd.DataFrame:
        """A row per estimator and quantity. `status` and `note` say where a number is missing or not comparable."""
        return Table(self._rows[COLUMNS])

    def plot(self, truth: Any = None, quantities: Sequence[str] | None = None, *, title: str | None = None) -> Any:
        """A forest plot with a panel per quantity, as a Matplotlib figure.

        `truth` maps quantities to true values, or is simulated data that carries them. A key such as
        "contextual per logit" holds for the estimates on that scale.
        """
        kinds = self._rows.drop_duplicates("quantity").set_index("quantity")["kind"]
        return forest.plot(self.table(), dict(kinds), truth, quantities, title, str(self.discordance or ""))

    def __repr__(self) -> str:
        shown = self._rows[self._rows["kind"].isin(_KINDS[:2])] if "effect" in set(self._rows["kind"]) else self._rows
        columns = ["quantity", "estimator", "mean", "sd", "hdi95_lb", "hdi95_ub", "status"]
        shown = shown.iloc[np.argsort(pd.factorize(shown["quantity"])[0], kind="stable")]
        text = shown[columns].set_index(columns[:2]).to_string(float_format="{:.3g}".format, na_rep="")
        return f"{text}\n\n{self.discordance}." if self.discordance else str(text)


def _aligned(results: Mapping[str, Result]) -> pd.DataFrame:
    """Every estimator gets a row for every quantity that any has."""
    fitted = [result for result in results.values() if result.rows[0]["status"] != FAILED] or results.values()
    kinds = {row["quantity"]: row["kind"] for result in fitted for row in result.rows}

    def place(name: str) -> tuple[int, int]:
        return _KINDS.index(kinds[name]), EFFECTS.index(name.split()[0]) if kinds[name] == "effect" else 0

    rows = []
    for estimator, result in results.items():
        own, first = {row["quantity"]: row for row in result.rows}, result.rows[0]
        absence = (
            (FAILED, first["note"]) if first["status"] == FAILED else (NOT_ESTIMATED, "the model has no such term")
        )
        for name in sorted(kinds, key=place):
            row = own.get(name) or empty_row(name, kinds[name], *absence)
            rows.append({"estimator": estimator, "seconds": result.seconds, **row})
    return pd.DataFrame(rows)


def compare_estimators(
    formula: Any,
    data: Any,
    exposure: str,
    group: str,
    family: Any = "gaussian",
    *,
    rungs: Sequence[str] | None = None,
    models: Mapping[str, Any] | None = None,
    priors: Any = None,
    random_seed: Any = None,
    progressbar: bool = True,
    **options: Any,
) -> Comparison:
    """Fit the ladder of estimators of an exposure's effect, from the naive `formula` to the latent Mundlak model.

    `rungs` picks from naive, fixed, multilevel, mundlak, centred, me, mi and latent (the default), conditional,
    latent_per_sd and latent_response. `models` adds your own, by name. Each of `priors` goes to the estimators that
    have its parameter; those under an estimator's name go to it alone. Other arguments go to `Model` or `fit`.
    """
    require_flags(progressbar=progressbar)
    lineup, (arguments, fit_options) = Lineup.of(rungs, models, priors), split_options(options)
    question = Question(formula, as_pandas(data), exposure, group, {"family": family, **arguments})
    question.check()
    estimators, seed = lineup.assembled(question), seed_of(random_seed)
    results, fits = {}, {}
    with progress_bar(progressbar) as progress:
        task = progress.add_task("", total=len(estimators))
        for name, estimator in estimators.items():
            progress.update(task, description=f"Fitting {name}")
            if isinstance(estimator, ModelError):
                results[name] = Result.failure(estimator)
            else:
                results[name] = result = run(estimator, question, {**fit_options, "random_seed": seed})
                if result.idata is not None:
                    fits[name] = (estimator.model, result.idata)
            progress.advance(task)
    return Comparison(results, fits, Discordance.of(question))


def compare(fits: Mapping[str, tuple[Any, ...]], exposure: str | None = None, group: str | None = None) -> Comparison:
    """Line up any fits, given as `{name: (model, idata)}`.

    A third item is the `means=` of `Model.effects`. By default the exposures are the variables that have a
    group mean or a `within()` term in any of the models, and the group is that of those terms.
    """
    for name, value in (("exposure", exposure), ("group", group)):
        require(isinstance(value, str | None), name, "the name of a column", value)
    estimators = _estimators(fits)
    exposures, groups = _exposures_and_groups(list(estimators.values()))
    if exposure is not None:
        if not any(roles(e.model.design, [exposure], e.means) for e in estimators.values()):
            terms = [term.name for e in estimators.values() for term in mean_predictor(e.model.design).slopes]
            raise ModelError(f"No model has a term for the exposure {exposure!r}.{near_miss(exposure, terms)}")
        exposures = [exposure]
    if group is not None:
        if not any(group in estimator.model.data.columns for estimator in estimators.values()):
            raise ModelError(f"group= names {group!r}, which is not a column of any model's data.")
        groups = [(group,)]
    results = {}
    for name, estimator in estimators.items():
        fit = estimator.model.read(fits[name][1])
        rows = rows_of(estimator, fit, exposures, groups[0] if len(groups) == 1 else None)
        results[name] = Result(rows, float(fit.posterior.attrs.get("sampling_time", np.nan)))
    return Comparison(results, {name: (fit[0], fit[1]) for name, fit in fits.items()})


def _estimators(fits: Any) -> dict[str, Estimator]:
    if not isinstance(fits, Mapping) or not fits:
        raise ModelError("compare() takes a dict of one or more fits: {name: (model, idata)}.")
    wrong = [
        name
        for name, fit in fits.items()
        if not (isinstance(fit, tuple | list) and len(fit) in (2, 3) and isinstance(fit[0], Model))
    ]
    if wrong:
        raise ModelError(
            f"The fit of {listing(wrong)} must be a pair (model, idata). To rank by LOO, use arviz.compare."
        )
    notes = _differences({name: fit[0].design for name, fit in fits.items()})
    return {
        name: Estimator(fit[0], as_dict("means", fit[2] if len(fit) == 3 else None), note=notes[name])
        for name, fit in fits.items()
    }


def _differences(designs: Mapping[str, Design]) -> dict[str, str]:
    """What each model says of the outcome, the rows and the reference levels, where not all say the same."""
    facts: dict[str, dict[str, str]] = defaultdict(dict)
    for name, design in designs.items():
        outcome, sample = design.outcome, design.sample
        label = f"[{outcome.coding.success}]" * (outcome.coding.shape == "binary" and outcome.coding.success != 1)
        facts[""][name] = f"{outcome.name}{label} in {sample.size:,} rows"
        for term in mean_predictor(design).slopes:
            for column in (column for column in term.names() if column in sample.frame):
                if (values := sample.column(column)).dtype == "category" and not term.special:
                    facts[column][name] = f"{column} against {values.cat.categories[0]}"
    differing = [own for own in facts.values() if len(set(own.values())) > 1]
    return {name: "; ".join(own[name] for own in differing if name in own) for name in designs}


def _exposures_and_groups(estimators: list[Estimator]) -> tuple[list[str], list[tuple[str, ...]]]:
    terms = [term for estimator in estimators for term in mean_predictor(estimator.model.design).slopes]
    means = [term.special for term in terms if term.special and term.special.kind in ("within", "between", "latent")]
    exposures = [*(special.variable for special in means), *(name for e in estimators for name in e.means or {})]
    return list(dict.fromkeys(exposures)), list(dict.fromkeys(special.group for special in means if special.group))
