"""A data frame as a model sees it: columns, groups and the special terms that are functions of the data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from formulae.environment import Environment
from formulae.terms.call_resolver import LazyVariable

from latentmundlak.design.lags import first_values, previous_values
from latentmundlak.design.reading.frame import as_levels, as_numbers
from latentmundlak.design.reading.groups import Grouping
from latentmundlak.design.reading.names import check_no_r_vector, error_at
from latentmundlak.design.weights import Stages, total_weights
from latentmundlak.errors import ModelError, listing, near_miss
from latentmundlak.formula.calls import GroupKey, Lazy, Special, column_names, exact_text
from latentmundlak.support.memory import require_memory


class Sample:
    """The training rows, or new rows with a link to them."""

    def __init__(
        self,
        frame: pd.DataFrame,
        env: Environment,
        training: Sample | None = None,
        uncut: pd.DataFrame | None = None,
        is_plain: bool = True,
    ) -> None:
        self.frame, self.env, self.size = frame, env, len(frame)
        self.training = training or self
        self.uncut = frame if uncut is None else uncut  # with the dropped rows, where lags may look
        self.factors: dict[str, Lazy] = training.factors if training else {}  # grouping factors that are calls
        self.plug_in: Callable[[Special], Any] = training.plug_in if training else _no_plug_in
        self.kept: np.ndarray | None = None  # marks this sample's rows in `uncut`
        self.nesting: dict[tuple[GroupKey, GroupKey], bool] = training.nesting if training else {}
        self.stages: Stages = training.stages if training else ()  # of sampling
        self._cache: dict[Hashable, Any] = {}
        self.is_plain = is_plain  # Bambi would accept the formula, so labels are read as it reads them
        self.all_rows = Rows(self, None)

    @property
    def is_new(self) -> bool:
        return self.training is not self

    @property
    def weights(self) -> np.ndarray | None:
        """Each row's total sampling weight, if there are any."""
        return self.cached("weights", lambda: total_weights(self.stages, self.frame, self.is_new))

    def of_frame(self, frame: pd.DataFrame, training: Sample | None) -> Sample:
        """Other rows, with the same names in scope."""
        return Sample(frame, self.env, training)

    def cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def rows(self, index: np.ndarray | None) -> Rows:
        return self.all_rows if index is None else Rows(self, index)

    def row_labels(self, rows: np.ndarray) -> str:
        return listing(self.frame.index[rows])

    def column(self, name: str) -> pd.Series:
        """The column with a plain index. Its levels are in order, and are those that occur in the training rows."""

        def prepared() -> pd.Series:
            column = self.frame[name]
            if isinstance(column.dtype, pd.CategoricalDtype):
                levels = as_levels(column if self.is_plain else column.cat.as_ordered())  # Bambi sorts unordered ones
                return pd.Series(self._in_training_order(levels, name), name=name)
            return column.reset_index(drop=True)

        return self.cached(("column", name), prepared)

    def _in_training_order(self, levels: pd.Categorical, name: str) -> pd.Categorical:
        """So that `o > 'low'` means the same in new rows."""
        if not self.is_new or name not in self.training.frame or self.training.frame[name].dtype != "category":
            return levels
        known = self.training.column(name).cat.categories
        return levels.set_categories(known) if (known.get_indexer(levels.categories) >= 0).all() else levels

    def gaps(self, name: str) -> np.ndarray:
        """The rows in which a column is missing."""
        return self.cached(("gaps", name), lambda: np.asarray(pd.isna(self.column(name).array)))

    def require(self, names: list[str], complete: bool = True) -> None:
        """Refuse new data that lacks one of these training columns, or has gaps in it."""
        for name in names if self.is_new else ():
            if name not in self.training.frame.columns:
                continue
            if name not in self.frame.columns:
                raise ModelError(f"The new data has no column {name!r}.{near_miss(name, self.frame.columns)}")
            if complete and self.gaps(name).any():
                rows = self.row_labels(self.gaps(name))
                raise ModelError(
                    f"The new data lacks {name!r} in rows {rows}. Only mi() and me() values may be absent."
                )

    def grouping(self, key: GroupKey) -> Grouping:
        def column(name: str) -> Any:
            if name not in self.factors:
                self.require([name])
                return self.column(name)
            self.require(column_names(self.factors[name]))
            values = self.all_rows.labels_or_numbers(factor := self.factors[name])
            if np.ndim(values) != 1 or pd.isna(values).any():
                raise error_at(factor, f"The grouping factor {factor} must give every row one label.")
            return values

        training = self.training.grouping(key) if self.is_new else None
        return self.cached(
            ("grouping", key), lambda: Grouping.of(":".join(key), [*map(column, key)], training, self.weights)
        )

    def nests(self, inner: GroupKey, outer: GroupKey) -> bool:
        """Whether each inner group lies in one outer group. Only the training rows tell: new ones may by chance."""
        if inner != outer and (inner, outer) not in self.nesting:
            self.nesting[inner, outer] = (
                self.training.grouping(inner).parent_codes(self.training.grouping(outer)) is not None
            )
        return inner == outer or self.nesting[inner, outer]

    def are_same(self, first: GroupKey, second: GroupKey) -> bool:
        """Whether both form the same groups, whatever their labels."""
        return self.nests(first, second) and self.nests(second, first)

    def finest_first(self, keys: Iterable[GroupKey]) -> list[GroupKey]:
        return sorted(keys, key=lambda key: -self.training.grouping(key).size)

    def set_grouping(self, key: GroupKey, grouping: Grouping) -> None:
        self._cache["grouping", key] = grouping

    def group_means(self, key: GroupKey, identity: Hashable, columns: Callable[[Sample], np.ndarray]) -> np.ndarray:
        """Each group's means. A fitted group keeps those of its training rows."""

        def means() -> np.ndarray:
            grouping = self.grouping(key)
            if grouping.fitted is None:
                return grouping.means(columns(self))
            result = self.training.group_means(key, identity, columns)[grouping.fitted]
            if (is_new := grouping.fitted < 0).any():
                result[is_new] = grouping.means(columns(self))[is_new]
            return result

        return self.cached(("means", key, identity), means)

    def levels_of(self, lazy: Lazy) -> pd.Index | None:
        """The training levels of a categorical expression."""

        def levels() -> pd.Index | None:
            values = self.training.all_rows.labels_or_numbers(lazy)
            return values.categories if isinstance(values, pd.Categorical) else None

        return self.training.cached(("levels", exact_text(lazy)), levels)

    def dummies(self, lazy: Lazy) -> np.ndarray:
        """A numeric expression's columns, or a categorical one's dummies without the first."""
        self.require(column_names(lazy))
        values, levels = self.all_rows.labels_or_numbers(lazy), self.levels_of(lazy)
        if levels is None:
            return np.asarray(values, dtype=float).reshape(self.size, -1)
        if len(levels) < 2:
            raise error_at(lazy, f"{lazy} has only 1 category.")
        require_memory(24 * self.size * len(levels), f"The {len(levels):,} dummies of {lazy}", "Merge its levels.")
        return np.equal.outer(codes_among(values, levels, str(lazy)), np.arange(1, len(levels))).astype(float)

    def special(self, special: Special) -> Any:
        """The values of a special term. A latent one gives a rough estimate, which serves to scale priors."""

        def values() -> Any:
            if special.is_latent:
                return self.plug_in(special)
            if special.kind == "lag":
                columns, gaps = self.previous(special, special.x)
                columns = np.where(gaps[:, None] == 1, columns, np.nan)
            elif special.kind == "first":
                columns = first_values(self, special)[0]
            else:
                assert special.group is not None
                means = self.group_means(special.group, exact_text(special.x), lambda s: s.dummies(special.x))
                columns = means[self.grouping(special.group).codes]
                if special.kind == "within":
                    columns = self.dummies(special.x) - columns
            return pd.Series(columns[:, 0]) if columns.shape[1] == 1 else columns

        return self.cached(("special", exact_text(special)), values)

    def previous(self, lag: Special, x: Lazy) -> tuple[np.ndarray, np.ndarray]:
        """The latest earlier value of `x` in each row's group, and how many time steps ago. With none: 0 and inf."""
        return self.cached(("previous", lag.clock, exact_text(x)), lambda: previous_values(self, lag, x))


def _no_plug_in(special: Special) -> Any:
    raise error_at(special, f"{special} cannot be used here.")


def codes_among(values: Any, levels: pd.Index, what: str) -> np.ndarray:
    """Each value's place among the training levels; -1 where it is missing."""
    values = pd.Categorical(values)
    places = np.append(levels.get_indexer(values.categories), -1)[values.codes]
    if (is_unseen := (places < 0) & (values.codes >= 0)).any():
        raise ModelError(
            f"The levels ({listing(values[is_unseen].unique())}) in '{what}' are not present in the original data set, "
            f"whose levels are {listing(levels)}."
        )
    return np.asarray(places)


class Rows:
    """Some rows of a sample, in the shape in which formulae reads a data frame."""

    def __init__(self, sample: Sample, selected: np.ndarray | None) -> None:
        self.sample, self.selected, self.is_new = sample, selected, sample.is_new
        self.size = sample.size if selected is None else len(selected)
        self.shape, self.index = (self.size,), pd.RangeIndex(self.size)

    def __getitem__(self, key: str | Special) -> Any:
        values = self.sample.special(key) if isinstance(key, Special) else self.sample.column(key)
        if self.selected is None or isinstance(values, np.ndarray):
            return self.pick(values)
        picked = values.iloc[self.selected].reset_index(drop=True)
        if isinstance(key, Special) or not isinstance(picked.dtype, pd.CategoricalDtype):
            return picked  # an imputed category may take any level, whichever these rows show
        return pd.Series(as_levels(picked), name=values.name)

    @property
    def weights(self) -> np.ndarray | None:
        return None if self.sample.weights is None else self.pick(self.sample.weights)

    def pick(self, values: np.ndarray) -> np.ndarray:
        """These rows of an array over all the sample's rows."""
        return values if self.selected is None else values[self.selected]

    def labels(self, mask: np.ndarray) -> str:
        """The index labels of the marked rows, for a message."""
        return self.sample.row_labels(self.pick(np.arange(self.sample.size))[mask])

    def evaluate(self, lazy: Lazy) -> Any:
        with blamed_on(lazy):
            return lazy.eval(self, self.sample.env)

    def numbers(self, lazy: Lazy, what: str | None = None) -> np.ndarray:
        return as_numbers(self.evaluate(lazy), what or repr(str(lazy)), self.size)

    def labels_or_numbers(self, lazy: Lazy) -> Any:
        values = self.evaluate(lazy)
        if hasattr(values, "contrast"):  # the result of C()
            return as_levels(pd.Categorical(values.data, values.levels, ordered=values.levels is not None))
        if isinstance(lazy, LazyVariable) and isinstance(values, pd.Series) and values.dtype.kind in "mM":
            raise error_at(lazy, f"{lazy} holds dates or durations. Convert it to a number, or write C({lazy}).")
        if not 0 < np.ndim(values) < 3 or len(values) != self.size:
            raise error_at(lazy, f"{lazy} must have one value per row.")
        with blamed_on(lazy):
            return values if pd.api.types.is_numeric_dtype(values) else as_levels(values)


@contextmanager
def blamed_on(lazy: Lazy) -> Iterator[None]:
    """Report whatever a function in the formula raises as an error that points at the term."""
    try:
        with np.errstate(all="ignore"):  # the values are checked afterwards
            yield
    except ModelError:
        raise
    except Exception as error:
        check_no_r_vector(lazy)
        raise error_at(lazy, f"{lazy} cannot be evaluated. {type(error).__name__}: {error}") from error
