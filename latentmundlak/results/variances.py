"""The outcome's variance at each level, and the shares made from it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from latentmundlak.results.fit import Fit
from latentmundlak.results.frames import over_frames
from latentmundlak.results.levels import level_variances
from latentmundlak.results.robust import Robust
from latentmundlak.results.scalars import Bounds, estimate
from latentmundlak.results.table import Table
from latentmundlak.support.arguments import require_probability


@dataclass(frozen=True)
class Component:
    kind: str  # variance, residual, icc or r2
    level: str  # within, between, or one of several groupings
    is_grouping: bool
    draws: np.ndarray

    @property
    def name(self) -> str:
        if self.is_grouping:
            return f"{self.kind}[{self.level}]"
        return "icc" if self.kind == "icc" else f"{self.kind}_{self.level}"

    @property
    def bounds(self) -> Bounds:
        return 0, 1 if self.kind in ("icc", "r2") else np.inf


@over_frames
def components_of(fit: Fit) -> list[Component]:
    """The groupings count together as the between level. Where there are several, each has its own rows too."""
    groups = level_variances(fit)
    rows = groups.pop(None)
    has_rows = fit.design.outcome.spec.level is None  # otherwise their variance is nothing but rounding
    levels = [("within", False, [rows])] * has_rows + [("between", False, list(groups.values()))] * bool(groups)
    levels += [(":".join(key or ()), True, [level]) for key, level in groups.items() if len(groups) > 1]
    whole, found = rows.total + sum(level.total for level in groups.values()), []
    for name, is_grouping, parts in levels:
        total, residual = (np.sum([getattr(part, what) for part in parts], axis=0) for what in ("total", "unexplained"))
        values = {
            "variance": total,
            "residual": residual,
            "r2": 1 - np.divide(residual, total, np.ones(fit.size), where=total > 0),
        }
        values |= {"icc": total / whole} if parts[0] is not rows and (has_rows or is_grouping) else {}
        found += [Component(kind, name, is_grouping, draws) for kind, draws in values.items()]
    return sorted(found, key=lambda component: ("icc", "r2", "variance", "residual").index(component.kind))


def variances_table(fit: Fit, prob: float, robust: Robust | None) -> pd.DataFrame:
    require_probability("prob", prob)
    components = components_of(fit)
    draws = np.array([component.draws for component in components])
    rows = zip(robust.widened(draws) if robust else draws, components, strict=True)
    names = pd.Index([component.name for component in components], name="quantity")
    return Table([estimate(values, prob, component.bounds) for values, component in rows], names)
