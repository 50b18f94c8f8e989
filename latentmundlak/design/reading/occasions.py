"""Turns time, as people record it, into whole steps."""

import numpy as np
import pandas as pd

from latentmundlak.design.reading.frame import as_numbers
from latentmundlak.errors import ModelError, listing
from latentmundlak.spec.series import Clock

_SECOND = pd.Timedelta(seconds=1)


def events_of(frames: list[pd.DataFrame], clock: Clock, only_orders: bool = False) -> list[pd.DataFrame]:
    """Each frame's groups and steps. Rounding starts from a group's earliest time in the first frame that has it."""
    labels = pd.concat([frame[list(clock.group)].astype(object) for frame in frames], ignore_index=True)
    readings = [_read(frame[clock.time], clock) for frame in frames]
    kind, sizes = readings[0][1], [len(frame) for frame in frames]
    if any(other != kind for _, other in readings):
        raise ModelError(f"The time {clock.time!r} must count in the same steps as in the training data.")
    events = pd.DataFrame(
        {
            "group": labels.groupby(list(clock.group), sort=False, dropna=False).ngroup(),
            "time": np.where(labels.isna().any(axis=1), np.nan, np.concatenate([times for times, _ in readings])),
            "part": np.repeat(np.arange(len(frames)), sizes),
        }
    )
    length = None if only_orders else _step_length(kind, clock)
    if length is not None:
        origins = events.dropna().sort_values(["part", "time"]).groupby("group")["time"].first()
        events["time"] = np.floor((events["time"] - events["group"].map(origins)) / length + 0.5)
    parts = [events[events["part"] == part].reset_index(drop=True) for part in range(len(frames))]
    for frame, part in zip(frames, parts, strict=True):
        if not only_orders and (is_odd := (part["time"] % 1 > 0).to_numpy()).any():
            raise ModelError(
                f"The time {clock.time!r} must count whole steps; it does not in rows {listing(frame.index[is_odd])}. "
                "To round it, give a step's length as step=."
            )
    return parts


def check_one_row_each(events: pd.DataFrame, frame: pd.DataFrame, clock: Clock) -> None:
    repeats = (events.duplicated(keep=False) & events["time"].notna()).to_numpy()
    if repeats.any():
        remedy = "Remove or average them" + ("." if clock.step is None else ", or take a shorter step=.")
        first = listing(frame.loc[repeats, [*clock.group, clock.time]].iloc[0])
        raise ModelError(
            f"A series needs one row per group and time, but rows {listing(frame.index[repeats])} share a step of "
            f"{clock.time!r} with another, first {first}. {remedy}"
        )


def calendar_of(column: pd.Series, clock: Clock) -> list[np.ndarray]:
    """What times that are rounded from each group's first say besides: the step itself, the weekday and the hour."""
    times, kind = _read(column, clock)
    if (length := _step_length(kind, clock)) is None:
        return []
    moments = _as_moments(column)
    if moments.dtype.kind != "M":
        return [times // length]
    return [times // length, *(own.to_numpy() for own in (moments.dt.date, moments.dt.day_of_week, moments.dt.hour))]


def _as_moments(column: pd.Series) -> pd.Series:
    """Dates and periods that are held as labels become timestamps."""
    levels = getattr(column.dtype, "categories", None)
    if levels is None or levels.inferred_type not in ("period", "date", "datetime", "datetime64"):
        return column
    moments = levels.start_time if isinstance(levels, pd.PeriodIndex) else pd.to_datetime(levels)
    return pd.Series(moments.take(column.cat.codes, fill_value=pd.NaT))


def multiple_of(column: pd.Series) -> int:
    """How many hours, days or the like make up one of the column's periods."""
    levels = getattr(column.dtype, "categories", None)
    return int(levels.freq.n) if isinstance(levels, pd.PeriodIndex) else 1


def _read(column: pd.Series, clock: Clock) -> tuple[np.ndarray, str | pd.offsets.BaseOffset]:
    """As numbers, and what they count: themselves, seconds of some kind, or periods."""
    levels, what = getattr(column.dtype, "categories", None), f"The time {clock.time!r}"
    if isinstance(levels, pd.PeriodIndex) and clock.step is None:
        return np.append(levels.asi8, np.nan)[column.cat.codes], levels.freq
    column = _as_moments(column)
    if column.dtype.kind == "m":
        return (column / _SECOND).to_numpy(float), "durations"
    if column.dtype.kind == "M":
        start = pd.Timestamp(0, tz=column.dt.tz and "UTC")
        return ((column - start) / _SECOND).to_numpy(float), "dates" if start.tz is None else "dates with a zone"
    if isinstance(clock.step, str):
        raise ModelError(
            f"{what} must hold dates or durations for step={clock.step!r}. Convert it with pd.to_datetime."
        )
    return as_numbers(column, what, len(column)), "numbers"


def _step_length(kind: str | pd.offsets.BaseOffset, clock: Clock) -> float | None:
    """None if the numbers are steps as they are."""
    if not isinstance(kind, str):
        return None if kind.n == 1 else float(kind.n)
    if kind == "numbers":
        return None if clock.step is None else float(clock.step)
    advice = "Give the time between occasions with its unit, as in step='3h' or step='1D', or use .dt.to_period('M')."
    if not isinstance(clock.step, str):
        raise ModelError(f"The time {clock.time!r} holds {kind}. {advice}")
    try:
        length = pd.Timedelta(clock.step if clock.step[:1].isdigit() else f"1{clock.step}") / _SECOND
    except ValueError:
        length = np.nan
    if not length > 0 or not clock.step[-1].isalpha():
        raise ModelError(f"step={clock.step!r} is no fixed length of time. {advice}")
    return float(length)
