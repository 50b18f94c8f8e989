"""Refuses group means that the data cannot identify."""

import itertools

import numpy as np
from formulae.terms.call_resolver import LazyOperator

from latentmundlak.design.measured.own_levels import belong_to
from latentmundlak.design.reading.groups import Grouping, rounding_of
from latentmundlak.design.records import Design, Variable
from latentmundlak.design.sample import Sample
from latentmundlak.design.true_means.finite import check_size
from latentmundlak.errors import ModelError, listing, warn
from latentmundlak.formula.calls import ALL_MEANS, LISTING_KINDS, Lazy, Special
from latentmundlak.formula.terms import LinearSpec

_MOST_REPEATS, _LEAST_REPEATS = 0.4, 20  # a share of the rows, and a count


def check_special_terms(variables: dict[str, Variable], sample: Sample) -> None:
    written = [special for variable in variables.values() for special in variable.spec.response.specials()]
    _check_spellings(variables, written)
    for special in written:
        if special.group is not None and sample.grouping(special.group).size == 1:
            raise special.place.error(f"{special} needs several groups, but {':'.join(special.group)} has only one.")
        if special.kind in ("within", "between") and not special.latent:
            assert special.group is not None
            check = _check_replicates if special.kind == "within" else _check_means_differ
            check(special, sample.dummies(special.x), None, sample.grouping(special.group))
            _check_each_level(special, sample)
    for variable in variables.values():
        own = variable.spec.response.specials()
        for special in own:
            if special.kind in ("between", "within") and not special.latent:
                _check_one_centring(special, own, sample)


def _check_spellings(variables: dict[str, Variable], written: list[Special]) -> None:
    specs = (spec for variable in variables.values() for spec in variable.spec.response.predictors())
    requests = [request for spec in specs if isinstance(spec, LinearSpec) for request in spec.all_means]
    for special in written:
        if special.kind == ALL_MEANS and special not in requests:
            raise special.place.error(f"{special} stands for several terms, so it must be added by itself.")
        if special.kind in LISTING_KINDS and _is_sum(special.x):
            raise special.place.error(
                f"In {special}, '+' could list terms or add them up. A list takes no brackets and no '-', and cannot "
                f"stand inside another call. For the sum, write I({special.x})."
            )


def _is_sum(lazy: Lazy) -> bool:
    is_chain = isinstance(lazy, LazyOperator) and lazy.symbol in ("+", "-") and len(lazy.args) == 2
    return is_chain and (lazy.symbol == "+" or _is_sum(lazy.args[0]))


def _check_each_level(special: Special, sample: Sample) -> None:
    """A factor may vary although one of its dummies does not. That column is then nothing but rounding."""
    if (levels := sample.levels_of(special.x)) is None:
        return
    spans = np.ptp(np.asarray(sample.special(special)).reshape(sample.size, -1), axis=0)
    if (is_flat := spans <= rounding_of(sample.dummies(special.x))).any():
        warn(
            f"{special} does not vary for the levels {listing(levels[1:][is_flat])}, so their coefficients mean "
            "nothing. Merge those levels with others, or use indicators of the remaining ones."
        )


def _check_one_centring(observed: Special, others: list[Special], sample: Sample) -> None:
    for other in (other for other in others if other.uses_latent_mean and other.variable == observed.variable):
        assert observed.group is not None and other.group is not None
        if sample.are_same(observed.group, other.group):
            group = ":".join(observed.group or ())
            raise observed.place.error(
                f"{observed} beside {other} mixes observed and latent centring, which estimates neither effect. "
                f"Write {observed.x} or within({observed.x}, gr={group}, latent=True) beside the latent mean."
            )


def check_latent_mean(variable: Variable, special: Special, sample: Sample) -> None:
    assert special.group is not None
    coding, measured, grouping = variable.coding, variable.measurements(sample), sample.grouping(special.group)
    if coding.shape in ("categorical", "multinomial", "multivariate"):
        levels = listing(coding.levels if coding.levels is not None else ())
        raise special.place.error(
            f"{special} needs a numeric, two-valued or ordered {variable.name}, but it has the unordered levels "
            f"{levels}. Convert it to numbers, order it, or give each level's indicator a latent() of its own."
        )
    if special.size is not None:
        check_size(variable, special, sample)
    if special.latent or special.scale == "response":
        if coding.is_ordinal:
            raise special.place.error(
                f"{special} is refused: the ordinal {variable.name} has no mean on its own scale."
            )
        if not coding.predicts_mean:
            raise special.place.error(
                f"{special} is refused: the {coding.family.name} family does not predict the mean."
            )
    if variable.spec.unit is not None and not sample.grouping(variable.spec.unit).size > grouping.size:
        raise special.place.error(f"{special} needs several values per group, but {variable.name} has one.")
    if variable.spec.unit is None:
        has_trials = coding.shape == "trials" and measured.values[:, 1].max() > 1
        rows = np.flatnonzero(measured.observed)
        if not has_trials:
            _check_replicates(special, measured.primary[rows, None], rows, grouping)
        _check_means_differ(special, measured.primary[rows], rows, grouping)


def _check_replicates(special: Special, columns: np.ndarray, rows: np.ndarray | None, grouping: Grouping) -> None:
    if np.bincount(grouping.codes if rows is None else grouping.codes[rows]).max() == 1:
        raise special.place.error(
            f"{special} is not identified: every group of {grouping.name} has one row, so variation within and between "
            "groups cannot be told apart. If the error's sd is known, use me()."
        )
    if not grouping.varies(columns, rows).any():
        raise special.place.error(
            f"{special} is refused: {special.x} has no variation within the groups of {grouping.name}. "
            f"It is a group-level predictor; use it as it is."
        )


def _check_means_differ(special: Special, values: np.ndarray, rows: np.ndarray | None, grouping: Grouping) -> None:
    if (np.ptp(grouping.means(values, rows), axis=0) <= 1e-9 * np.ptp(values, axis=0)).all():
        raise special.place.error(
            f"{special} is not identified: {special.x} has the same mean in every group of {grouping.name}, as time "
            f"has in a balanced panel. Use {special.x} as it is."
        )


def check_unit_of_exposure(variable: Variable, design: Design) -> None:
    """The rows of a class are not replicates of a value that the class has once."""
    measured, sample = variable.measurements(design.sample), design.sample
    if variable.spec.unit is not None:
        return
    rows = np.flatnonzero(measured.observed)
    for key in (key for key in design.groups() if key not in variable.spec.mean_groups):
        grouping = sample.grouping(key)
        is_inner = any(sample.nests(key, g) for g in variable.spec.mean_groups)
        if is_inner and belong_to(grouping, measured.primary[rows], rows):
            name, coding = variable.name, variable.coding
            remedy = f"Write me({name}, 0, gr={grouping.name}) in place of {name}"
            if coding.is_discrete_choice:
                remedy = f"Write mi({name}, gr={grouping.name}) in place of {name}"
            elif coding.is_count or coding.shape == "trials":
                remedy += ", and leave out its family= and trials="
            raise ModelError(
                f"{variable.name} has one value per {grouping.name}, so its rows are not separate measurements of its "
                f"latent mean. {remedy}."
            )


def check_no_repeats(variable: Variable, sample: Sample) -> None:
    """The same for a level that the formula does not name, as the persons in a family's rows by year."""
    spec, measured = variable.spec, variable.measurements(sample)
    if spec.unit is not None or spec.own_lag or variable.series or measured.rows.selected is not None:
        return
    key, rows = sample.finest_first(spec.mean_groups)[0], np.flatnonzero(measured.observed)
    grouping = sample.grouping(key)
    places = np.unique(measured.primary[rows], return_inverse=True)[1]
    cells, counts = np.unique(places * grouping.size + grouping.codes[rows], return_counts=True)
    is_own = np.bincount(cells // grouping.size)[cells // grouping.size] == 1  # a rounded value is in other groups too
    if (repeats := (counts[is_own] - 1).sum()) > max(_MOST_REPEATS * len(rows), _LEAST_REPEATS):
        name = variable.name
        raise ModelError(
            f"In {repeats:,} of {len(rows):,} rows, {name} repeats an exact value of its {grouping.name}, so the rows "
            f"are not separate measurements of its latent mean. Write me({name}, 0, gr=id) in place of {name}, where "
            "the column id labels the rows that share one measurement, such as a person's or a class's."
        )


def check_levels_differ(design: Design) -> None:
    for variable in design.variables.values():
        for first, second in itertools.combinations(variable.spec.mean_groups, 2):
            if design.sample.are_same(first, second):
                raise ModelError(
                    f"The latent means of {variable.name} by {':'.join(first)} and by {':'.join(second)} are not "
                    "identified together: both form the same groups. Keep one."
                )
