"""How estimators did over the replications of a study."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from latentmundlak.errors import ModelError, warn
from latentmundlak.results.table import Table
from latentmundlak.studies import performance_plot
from latentmundlak.studies.journal import Record
from latentmundlak.studies.quantities import FAILED, NOT_CONVERGED, NUMBERS
from latentmundlak.support.arguments import require_flags

MEASURES = ("bias", "relative_bias", "rmse", "coverage", "width", "power")
_ESTIMATES = ["estimator", "replication", "quantity", "truth", *NUMBERS, "seconds", "scale", "status", "note"]
_TABLE = [
    *("estimator", "quantity", "scale", "truth"),
    *(name for measure in MEASURES for name in (measure, f"{measure}_mcse")),
    *("replications", "not_converged", "failed"),
]
RESERVED = frozenset({*_ESTIMATES, *_TABLE, "kind", "seed"})


@dataclass(eq=False)
class Study:
    """`estimates` has a row per condition, estimator, replication and quantity. `factors` names its conditions."""

    estimates: pd.DataFrame
    factors: list[str]

    @classmethod
    def of(cls, fits: Iterable[tuple[dict[str, Any], str, Record]]) -> "Study":
        rows = []
        factors: dict[str, Any] = {}
        for condition, estimator, record in fits:
            factors |= condition
            fit = {
                **condition,
                "estimator": estimator,
                "replication": record["replication"],
                "seconds": record["seconds"],
            }
            rows += [fit | row for row in record["rows"]]
        estimates = pd.DataFrame(rows)[[*factors, *_ESTIMATES]]
        if len(failed := estimates[estimates["status"] == FAILED]):
            first = failed.iloc[0]
            warn(f"{len(failed)} fits failed. The first, of {first['estimator']}: {first['note']}")
        return cls(estimates, list(factors))

    def table(self, prob: float = 0.95, converged_only: bool = False) -> pd.DataFrame:
        """Each measure with its Monte Carlo standard error, for the quantities whose truth is known.

        Estimates are posterior means, and intervals are HDIs of probability 0.95 or 0.99. `power` is the share of
        intervals that exclude zero, which is the rate of false alarms where the truth is zero. Fits that did not
        converge count unless `converged_only`, because leaving them out can flatter an estimator.
        """
        if prob not in (0.95, 0.99):
            raise ModelError(f"A study keeps the 0.95 and 0.99 intervals, so prob= cannot be {prob!r}.")
        require_flags(converged_only=converged_only)
        rows = []
        for _, fits in self.estimates.groupby([*self.factors, "estimator"], sort=False, dropna=False):
            cell = {**fits.iloc[0][[*self.factors, "estimator"]], "failed": int((fits["status"] == FAILED).sum())}
            known = fits.dropna(subset=["truth", "mean"])
            for (quantity, scale), found in known.groupby(["quantity", "scale"], sort=False):
                is_doubtful = found["status"] == NOT_CONVERGED
                used = found[~is_doubtful] if converged_only else found
                counts = {"replications": len(used), "not_converged": int(is_doubtful.sum())}
                rows.append(
                    cell | {"quantity": quantity, "scale": scale} | _measures(used, f"hdi{100 * prob:.0f}") | counts
                )
            if known.empty:
                rows.append(cell | {"quantity": "within", "scale": "", "replications": 0, "not_converged": 0})
        return Table(rows, columns=[*self.factors, *_TABLE])

    def plot(
        self,
        quantity: str = "contextual",
        x: str | None = None,
        measures: Sequence[str] = ("bias", "rmse", "coverage", "width"),
    ) -> Any:
        """Each measure against the condition `x`, with a row of panels per combination of the other conditions."""
        return performance_plot.plot(self.table(), self.factors, quantity, x, measures)

    def __repr__(self) -> str:
        columns = [
            *self.factors,
            "estimator",
            "quantity",
            "truth",
            "bias",
            "rmse",
            "coverage",
            "width",
            "power",
            "replications",
        ]
        return str(self.table()[columns].to_string(index=False, float_format="{:.3g}".format))


def _measures(fits: pd.DataFrame, interval: str) -> dict[str, float]:
    truth, lower, upper = fits["truth"], fits[f"{interval}_lb"], fits[f"{interval}_ub"]
    errors = fits["mean"] - truth
    square, square_mcse = _mean_and_mcse(errors**2)
    found = {
        "bias": _mean_and_mcse(errors),
        "relative_bias": _mean_and_mcse(errors / truth.where(truth != 0)),
        "rmse": (math.sqrt(square), square_mcse / (2 * math.sqrt(square))),  # by the delta method
        "coverage": _share_and_mcse((lower <= truth) & (truth <= upper)),
        "width": _mean_and_mcse(upper - lower),
        "power": _share_and_mcse((lower > 0) | (upper < 0)),
    }
    named = {
        name + suffix: value for name, pair in found.items() for suffix, value in zip(("", "_mcse"), pair, strict=True)
    }
    return {"truth": truth.mean(), **named}


def _share_and_mcse(is_met: pd.Series) -> tuple[float, float]:
    share = is_met.mean()
    return share, np.sqrt(share * (1 - share) / max(len(is_met), 1))


def _mean_and_mcse(values: pd.Series) -> tuple[float, float]:
    return values.mean(), values.sem()
