"""Groups with a known number of members: `latent(x, gr=g, size=N)`."""

import numpy as np

from latentmundlak.design.reading.names import error_at
from latentmundlak.design.records import Variable
from latentmundlak.design.sample import Sample
from latentmundlak.errors import listing
from latentmundlak.formula.calls import GroupKey, Special, column_names


def member_counts(variable: Variable, group: GroupKey, sample: Sample) -> np.ndarray:
    """For each group. In new data, the rows of a fitted group say nothing."""
    lazy, grouping = dict(variable.spec.sizes)[group], sample.grouping(group)
    sample.require(column_names(lazy))
    sizes, rows = sample.all_rows.numbers(lazy, f"The size {lazy}"), variable.measurements(sample, is_read=False).rows
    counts, seen = sizes[grouping.examples], np.bincount(rows.pick(grouping.codes), minlength=grouping.size)
    is_read = True if grouping.fitted is None else grouping.fitted < 0
    faults = {
        "must be a whole number": ~np.isfinite(counts) | (counts % 1 != 0),
        "must be the same in all rows of a group": np.bincount(grouping.codes, sizes != counts[grouping.codes]) > 0,
        "counts all of a group's members, so it cannot be less than its rows": counts < seen,
    }
    for fault, is_odd in faults.items():
        if (is_odd := is_odd & is_read).any():
            raise error_at(lazy, f"size={lazy} {fault}; see {listing(grouping.labels[is_odd])} of {grouping.name}.")
    return np.where(is_read, counts, seen)


def check_size(variable: Variable, special: Special, sample: Sample) -> None:
    assert special.group is not None
    coding = variable.coding
    is_normal = coding.is_gaussian and coding.family.link[variable.parent].name == "identity"
    if not (is_normal or coding.builtin in ("bernoulli", "poisson")) or variable.spec.own_lag:
        raise special.place.error(f"{special} needs a Gaussian, binary or Poisson {variable.name} without a lag.")
    if not is_normal and special.scale != "response":
        raise special.place.error(
            f"{special} needs scale='response': the members' mean may be zero, which has no link."
        )
    if others := [key for key in variable.spec.mean_groups if not sample.nests(special.group, key)]:
        raise special.place.error(
            f"{special} is refused beside a latent mean by {':'.join(others[0])}: size= takes the unseen members to be "
            "independent, so it belongs to the finest level."
        )
    member_counts(variable, special.group, sample)
