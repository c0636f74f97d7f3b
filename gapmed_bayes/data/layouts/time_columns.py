"""Conversion of time and date columns to times since entry.

A date with no time of day denotes the whole day, so it is simultaneous with its subject's timestamps on that day.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, format_truncated_list
from gapmed_bayes.data import dates, value_parsing
from gapmed_bayes.data.layouts.event_codes import mark_codes
from gapmed_bayes.data.layouts.options import RESTART_ADVICE, Layout
from gapmed_bayes.data.readers.table import Table
from gapmed_bayes.data.time_tolerance import ZERO_TOLERANCE, convert_to_float64
from gapmed_bayes.data.value_parsing import normalize_keys

_TRUNCATED_NOTE = "times of day dropped, since the subject has a date without one on that day"
_MAX_FINITE_TIME = 1e15
_MIN_SUBJECTS_TO_COMPARE_UNITS = 20


@dataclass(frozen=True)
class TimeParser:
    """A parser of time columns, with the layout and the day-month order that they share."""

    layout: Layout
    day_first: bool

    @classmethod
    def from_columns(cls, layout: Layout, *sources: tuple[Table, Sequence[str | None]]) -> TimeParser:
        """Return a parser with the settings that all time columns must share.

        Each source is a table and the names of its time columns.
        """
        columns = [(table, table[name]) for table, names in sources for name in names if name]
        units = {table.units[column.name] for table, column in columns if column.name in table.units}
        if len(units) > 1:
            layout.require_unit("Durations in different units")
        if layout.entry and layout.day_first is None:
            return cls(layout, dates.infer_day_first(column for _, column in columns))
        return cls(layout, bool(layout.day_first))

    def get_entry_dates(self, table: Table) -> pd.Series | None:
        return table[self.layout.entry] if self.layout.entry else None

    def parse_event_times(
        self, table: Table, name: str, entry: pd.Series | None, is_required: np.ndarray | bool = True
    ) -> np.ndarray:
        """Return the validated event times in the column `name`.

        A recurrence may precede entry if it is to be counted as history, or if its episode may end after entry.
        """
        allow_negative = self.layout.late_entry == "restart" or bool(self.layout.end)
        advice = f"If those are recurrences before entry, {RESTART_ADVICE}"
        return self.parse_valid_times(table, name, entry, is_required, allow_negative, advice)

    def parse_start_times(self, table: Table, entry: pd.Series | None) -> np.ndarray | None:
        """Return the rows' start times, or None if the layout has no `start` column.

        Under late entry with entry dates, a start may be negative: such rows are history, not follow-up.
        """
        if not self.layout.start:
            return None
        allow_negative = self.layout.late_entry == "restart" and entry is not None
        return self.parse_valid_times(table, self.layout.start, entry, allow_negative=allow_negative)

    def parse_end_times(
        self, table: Table, name: str, entry: pd.Series | None, has_recurrence: np.ndarray | bool = True
    ) -> np.ndarray:
        """Return the episode end times: infinity for a blank, and NaN on a row with no recurrence."""
        is_present = value_parsing.mark_non_blank(table[name])
        end = self.parse_valid_times(table, name, entry, is_present & has_recurrence, allow_negative=True)
        return np.where(has_recurrence, np.where(is_present, end, np.inf), np.nan)

    def parse_death_times(self, table: Table, death_date_columns: list[str]) -> np.ndarray:
        """Return each row's earliest time in `death_date_columns`, or NaN if it has no date."""
        entry = self.get_entry_dates(table)
        times = [
            self.parse_valid_times(table, name, entry, value_parsing.mark_non_blank(table[name]))
            for name in death_date_columns
        ]
        return np.fmin.reduce(times)

    def compute_calendar_times(self, table: Table) -> np.ndarray | None:
        """Return each row's entry date as time since the earliest, or None without late entry and entry dates."""
        entry = self.get_entry_dates(table)
        if entry is None or self.layout.late_entry != "restart":
            return None
        return dates.compute_days_since_earliest(entry, self.day_first) / self.layout.require_unit("Dates")

    def parse_valid_times(
        self,
        table: Table,
        name: str,
        entry: pd.Series | None,
        is_required: np.ndarray | bool = True,
        allow_negative: bool = False,
        advice: str = "",
    ) -> np.ndarray:
        """Return each row's time since entry. Raise a `DataError` if a required time is missing or infinite.

        Unless `allow_negative` is set, a required time before entry is also an error, and `advice` is appended.
        """
        column = table[name]
        time = self._convert_times(table, name, entry)
        violations = {
            "missing" if entry is None else "missing, or the entry date is,": np.isnan(time),
            "infinite": np.abs(time) > _MAX_FINITE_TIME,
        }
        is_before_entry = (time < 0) & (not allow_negative)
        violations["negative" if entry is None else "before entry"] = is_before_entry
        # Databases use 9999-12-31 as a placeholder for a missing date.
        if entry is not None and "long_follow_up" not in self.layout.assume:
            years = time * self.layout.require_unit("Dates") / 365.25
            violations["over 120 years after entry (a placeholder date)"] = years > 120
            violations["over 100 years before entry (a placeholder date)"] = (years < -100) & allow_negative
        problems = [
            f"Column {column.name!r} is {description} in rows "
            f"{format_truncated_list(column.index[is_invalid & is_required])}."
            for description, is_invalid in violations.items()
            if (is_invalid & is_required).any()
        ]
        if any("placeholder" in problem for problem in problems):
            problems.append("If those dates are real, give assume='long_follow_up'.")
        if advice and (is_before_entry & is_required).any():
            problems.append(advice)
        if problems:
            raise DataError("\n".join(problems))
        return time

    def _convert_times(self, table: Table, name: str, entry: pd.Series | None) -> np.ndarray:
        """Return the column `name` as unvalidated times since entry, in the layout's time unit."""
        column = table.get_codes(name)
        layout = self.layout
        if not value_parsing.mark_non_blank(column).any():
            return np.full(len(column), np.nan)
        if entry is not None:
            return dates.compute_elapsed_days(entry, column, self.day_first) / layout.require_unit("Dates")
        if column.dtype.kind == "m":
            days = column.to_numpy() / np.timedelta64(1, "D")
            return days / layout.require_unit(f"The durations in {column.name!r}")
        time = value_parsing.parse_numbers(column, layout.decimal)
        if column.dtype.name.lower() == "float32":
            time = convert_to_float64(time.astype(np.float32))
        if column.name in table.units and layout.days_per_unit:
            time = time * table.units[column.name] / layout.days_per_unit
        return np.where(np.abs(time) < ZERO_TOLERANCE, 0.0, time)


def validate_time_units(
    subject: np.ndarray,
    time: np.ndarray,
    exit: np.ndarray,
    died: np.ndarray,
    noun: str,
    columns: str,
    after_exit: str | None,
) -> None:
    """Raise a `DataError` if the times of `noun` and the subjects' exit times are probably in different units.

    Days, weeks, months and years differ by factors of over four, so a wrong unit displaces every time far.
    `columns` describes both sources, and `after_exit` is the user's rule for times after the exit.
    """
    subject_exit, has_death = exit[subject], died[subject]
    is_positive = (time > 0) & (subject_exit > 0)
    if len(np.unique(subject[is_positive])) < _MIN_SUBJECTS_TO_COMPARE_UNITS:
        return
    fraction = time[is_positive] / subject_exit[is_positive]
    # Deliberately truncated follow-up leaves times after censoring, but none after a death.
    is_truncated = after_exit == "drop" and np.sum((time > subject_exit) & has_death) <= has_death.sum() / 3
    if fraction.max() < 1 / 4:
        evidence = f"No {noun} time exceeds {fraction.max():.1%} of its subject's exit time"
    elif np.mean(fraction > 1) > 2 / 3 and not is_truncated:
        evidence = f"{np.mean(fraction > 1):.0%} of the {noun}s are after their subject's exit"
    else:
        return
    raise DataError(
        f"{evidence}, so {columns} are probably in different units. Convert one of them. If the units are the same, "
        "give assume='same_time_unit'."
    )


def truncate_shared_days(table: Table, events: Table | None, layout: Layout) -> tuple[Table, Table | None, Layout]:
    """Drop the time of day from each timestamp whose subject also has a plain date on that day.

    Return the tables, and the layout with `day_first` resolved. `table` has the covariates. An entry date truncates
    nothing: follow-up then starts at the beginning of that day.
    """
    if not layout.entry:
        return table, events, layout
    tables = {"covariates": table} if events is None else {"covariates": table, "events": events}
    columns = _find_date_columns(tables, layout)
    has_ids = all(each.has_column(layout.id) for each in tables.values())
    if not has_ids or not any(map(dates.has_time_of_day, columns.values())):
        return table, events, layout
    if layout.day_first is None:
        layout = layout.replace(day_first=dates.infer_day_first(columns.values()))

    ids = {role: _normalize_ids(each.get_codes(layout.id)) for role, each in tables.items()}
    is_used = {role: np.ones(len(each), bool) for role, each in tables.items()}
    if events is not None and layout.other_events and layout.status and events.has_column(layout.status):
        is_used["events"] = mark_codes(events, layout.status, [*layout.recurrent_codes, *layout.intercurrent_codes])
    subject_days, is_date_only = {}, {}
    for (role, name), column in columns.items():
        local_time = dates.parse_local_times(column, bool(layout.day_first))
        day = local_time.dt.normalize()
        subject_days[role, name] = pd.MultiIndex.from_arrays([ids[role], day], names=["id", "day"])
        is_date_only[role, name] = dates.mark_dates_without_time(column, local_time) & is_used[role]
    whole_days = [subject_days[key][is_date_only[key]] for key in columns if key != ("covariates", layout.entry)]
    for (role, name), days in subject_days.items():
        is_shared = np.any([days.isin(each) for each in whole_days], axis=0) & ~is_date_only[role, name]
        tables[role] = _truncate_column(tables[role], name, is_shared, days.get_level_values("day"))
    return tables["covariates"], tables.get("events"), layout


def _find_date_columns(tables: dict[str, Table], layout: Layout) -> dict[tuple[str, str], pd.Series]:
    """Return the columns of dates that exist in `tables`, keyed by their table's role and their name."""
    table = tables["covariates"]
    declared_columns = [
        name
        for name in map(str, [*layout.terminal_codes, *layout.intercurrent_codes])
        if table.has_column(name) and dates.mark_dates(table[name]).any()
    ]
    event_role = "events" if "events" in tables else "covariates"
    keys = [("covariates", name) for name in (layout.entry, layout.start, layout.exit, *declared_columns) if name]
    keys += [(event_role, name) for name in (*layout.event_time_columns, *layout.end_columns.values())]
    return {(role, name): tables[role][name] for role, name in keys if tables[role].has_column(name)}


def _normalize_ids(column: pd.Series) -> pd.Index:
    codes, ids = pd.factorize(column, use_na_sentinel=False)
    return normalize_keys(ids).take(codes)


def _truncate_column(table: Table, name: str, is_truncated: np.ndarray, days: pd.DatetimeIndex) -> Table:
    """Replace the timestamps marked in `is_truncated` with their dates, and count them in the table's notes."""
    if not is_truncated.any():
        return table
    column = table[name]
    if column.dtype.kind == "M":
        column = column.mask(is_truncated, column.dt.normalize())
    else:
        column = column.astype("str").mask(is_truncated, days.strftime("%Y-%m-%d"))
    notes = table.notes | {_TRUNCATED_NOTE: table.notes.get(_TRUNCATED_NOTE, 0) + int(is_truncated.sum())}
    return replace(table, frame=table.frame.assign(**{str(column.name): column}), notes=notes)
