"""The times of measurements, made exactly comparable with their subjects' entries, events and exits."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gapmed_bayes.data import dates
from gapmed_bayes.data.covariates import searchsorted_by_group
from gapmed_bayes.data.layouts.options import Layout
from gapmed_bayes.data.layouts.rows import Rows, find_entry_times, subtract_origin
from gapmed_bayes.data.layouts.time_columns import TimeParser
from gapmed_bayes.data.readers.table import Table
from gapmed_bayes.data.time_tolerance import DAY_TOLERANCE, align_times, merge_close_times


def parse_measurement_times(
    table: Table, subject: np.ndarray, rows: Rows, event_tables: Sequence[Table | None], layout: Layout
) -> np.ndarray:
    """Return the time since entry of each row of `table`. `subject` indexes the subjects of the sorted `rows`."""
    name = str(layout.measurement_time)
    names = [layout.entry, layout.start, layout.exit, *layout.event_time_columns]
    sources = [
        (each, [name for name in names if name and each.has_column(name)]) for each in filter(None, event_tables)
    ]
    time_parser = TimeParser.from_columns(layout, (table, [name]), *sources)
    entry_dates = None if rows.entry_dates is None else rows.entry_dates.iloc[rows.source_row[rows.is_first][subject]]
    time = time_parser.parse_valid_times(table, name, entry_dates, allow_negative=True)
    order = np.lexsort((time, subject))
    merged = np.empty(len(time))
    merged[order] = merge_close_times(subject[order], time[order])
    entry_time = find_entry_times(rows, layout)
    known = _list_known_times(rows, entry_time)
    if layout.entry:
        local_time = dates.parse_local_times(table[name], time_parser.day_first)
        is_date_only = dates.mark_dates_without_time(table[name], local_time)
        day_length = 1 / layout.require_unit("Dates")
        day_fraction = (local_time - local_time.dt.normalize()) / pd.Timedelta(days=1)
        day_start = merged - day_fraction.to_numpy() * day_length
        first_time, last_time = _find_times_on_day(subject, day_start, day_length, known)
        # A date with no time of day denotes the whole day, whether it is the measurement's or the event's.
        is_visit_date = is_date_only & (merged > entry_time[subject]) & ~np.isnan(last_time)
        is_on_event_date = first_time < day_start + DAY_TOLERANCE * day_length
        merged = np.select([is_visit_date, is_on_event_date], [last_time, first_time], merged)
    return subtract_origin(align_times(subject, merged, *known), entry_time[subject])


def _list_known_times(rows: Rows, entry_time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the subjects and times of all entries, rows and episode ends, sorted by subject and time."""
    subject = np.r_[np.arange(len(entry_time)), rows.subject]
    time = np.r_[entry_time, rows.time]
    if rows.end is not None:
        has_end = np.isfinite(rows.end)
        subject = np.r_[subject, rows.subject[has_end]]
        time = np.r_[time, rows.end[has_end]]
    order = np.lexsort((time, subject))
    return subject[order], time[order]


def _find_times_on_day(
    subject: np.ndarray, day_start: np.ndarray, day_length: float, known: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and last of each subject's `known` times on the day from `day_start`, or NaN if it has none."""
    lower_bound = day_start - DAY_TOLERANCE * day_length
    first_row = searchsorted_by_group(*known, subject, lower_bound)
    last_row = searchsorted_by_group(*known, subject, lower_bound + day_length) - 1
    _, known_time = known
    first_time, last_time = known_time.take([first_row, last_row], mode="clip")
    is_empty = last_row < first_row
    return np.where(is_empty, np.nan, first_time), np.where(is_empty, np.nan, last_time)
