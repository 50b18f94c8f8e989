"""Follow-up that was split into spells. A subject's number of rows then tells how long it lasted.

So a mean over the rows holds the outcome, and a value that the spells repeat is one measurement.
"""

import numpy as np

from latentmundlak.design.measured.baseline import Spells
from latentmundlak.design.measured.responses import spells_of
from latentmundlak.design.records import Variable
from latentmundlak.design.sample import Sample
from latentmundlak.errors import ModelError
from latentmundlak.formula.calls import ALL_MEANS, GroupKey

_LEAST_SHARE = 0.02  # of the rows. Fewer continuations hardly move a mean
_BEYOND_CHANCE, _MARGIN = 4, 0.1  # in standard errors, and as a share
_FEW_VALUES, _NEARLY_ALL = 12, 0.95


def are_split(variables: dict[str, Variable], sample: Sample, group: GroupKey) -> bool:
    """Whether rows of the outcome start where others of their group end."""

    def check() -> bool:
        spells = _spells(variables, sample)
        return spells is not None and _continuations(spells, sample.grouping(group).codes) > 0

    return sample.cached(("split", group), check)


def check_spells(variables: dict[str, Variable], sample: Sample) -> None:
    if (spells := _spells(variables, sample)) is None:
        return
    for variable in variables.values():
        for special in variable.spec.response.specials():
            if special.kind in ("between", "within", ALL_MEANS) and special.group and not special.latent:
                refuse_observed_mean(variables, sample, special.group, str(special))
        spec = variable.spec
        is_on_rows = spec.is_latent and spec.level is None and not spec.is_outcome
        if is_on_rows and _is_repeated(variable, spells, sample):
            term = f"me({spec.name}, se, gr=id)" if spec.is_me else f"mi({spec.name}, gr=id)"
            raise ModelError(
                f"The rows are spells that continue each other and repeat {spec.name}, so they are not separate "
                f"measurements of it. Write {term} in place of the row's {spec.name}, where the column id labels "
                "the spells that share one measurement, such as a person's."
            )


def refuse_observed_mean(variables: dict[str, Variable], sample: Sample, group: GroupKey, what: str) -> None:
    if are_split(variables, sample, group):
        raise ModelError(
            f"{what} would average over spells that continue each other, and so depend on how long each subject "
            f"lasted. Compute the mean of each {':'.join(group)} as a column, from one row per subject, and name it "
            "in effects(means=). Or use latent()."
        )


def check_is_adjusted(variable: Variable, group: GroupKey, variables: dict[str, Variable], sample: Sample) -> None:
    """Refuses a default sub-model, which knows no trend that the baseline hides, and the covariates' means."""
    if variable.spec.unit is None and are_split(variables, sample, group):
        name, gr = variable.name, ":".join(group)
        raise ModelError(
            f"{name} is measured in spells that continue each other. With a trend or a covariate, its mean over them "
            f"depends on how long each subject lasted. Write its formula with the trend, as in + lm.bf('{name} ~ "
            f"visit + (1|{gr})'), and ask for its level net of that: latent({name}, gr={gr}, adjusted=True)."
        )


def _spells(variables: dict[str, Variable], sample: Sample) -> Spells | None:
    outcome = next(variable for variable in variables.values() if variable.spec.is_outcome)
    measured = outcome.measurements(sample)
    is_timed = outcome.coding.recording.is_censored and "lower" in measured.roles
    return spells_of(measured) if is_timed and measured.rows.selected is None else None


def _is_repeated(variable: Variable, spells: Spells, sample: Sample) -> bool:
    values, groups = variable.on_rows(sample), sample.finest_first(variable.spec.mean_groups)
    is_seen = np.isfinite(values)
    codes = sample.grouping(groups[0]).codes[is_seen] if groups else np.zeros(is_seen.sum(), np.intp)
    distinct, places = np.unique(values[is_seen], return_inverse=True)
    cells = np.unique(codes * len(distinct) + places, return_inverse=True)[1]
    # Fresh measurements with few values often agree too.
    least = _NEARLY_ALL * _continuations(spells[is_seen], codes) * (len(distinct) <= _FEW_VALUES)
    return _continuations(spells[is_seen], cells) > least


def _continuations(spells: Spells, codes: np.ndarray) -> int:
    """How many rows enter as another with their code leaves. It is zero if rounded times could explain them."""
    is_spell = (spells.exits > spells.entries) & (spells.weights > 0)
    if not is_spell.any():
        return 0
    times, places = np.unique(np.r_[spells.entries[is_spell], spells.exits[is_spell]], return_inverse=True)
    (entries, exits), codes = np.split(places, 2), codes[is_spell]
    starts, counts = np.unique(codes * len(times) + entries, return_counts=True)
    ends = np.sort(codes * len(times) + exits)
    met, next_met = (
        np.searchsorted(ends, keys, "right") - np.searchsorted(ends, keys) for keys in (starts, starts + 1)
    )
    found, pairs = int(np.minimum(counts, met).sum()), float(counts @ met)

    def passes(chance: float) -> bool:
        return bool(pairs - chance > max(_BEYOND_CHANCE * np.sqrt(pairs), _LEAST_SHARE * len(codes), _MARGIN * pairs))

    # Among separate subjects, an entry is at least as often a step before another's exit as at it.
    if not passes(counts @ next_met - np.sum(exits == entries + 1)):
        return 0
    # Heaped times meet more often, but then as often across groups, and they do not pair off.
    entering, leaving, sizes = np.bincount(entries, minlength=len(times)), np.bincount(exits), np.bincount(codes)
    pair_off = found >= _NEARLY_ALL * entering[leaving > 0].sum() and 2 * found >= leaving[entering > 0].sum()
    return found * bool(pair_off or passes(entering @ leaving * (sizes @ (sizes - 1) / len(codes) ** 2)))
