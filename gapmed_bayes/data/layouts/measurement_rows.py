"""Conversion of a table of measurements to each marker's `Measurements`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import (
    DataError,
    collect_errors,
    enforce_limit,
    format_truncated_list,
    format_unknown_name,
)
from gapmed_bayes.data import value_parsing
from gapmed_bayes.data.covariates import mark_group_starts
from gapmed_bayes.data.follow_up import (
    CENSORED,
    INVALID_MEASUREMENTS,
    MEASUREMENTS_AFTER_EXIT,
    MISSING_AT_ENTRY,
    OUTSIDE_FILTER,
    UNKNOWN_MEASURED_SUBJECTS,
)
from gapmed_bayes.data.layouts.event_codes import mark_codes
from gapmed_bayes.data.layouts.measurement_times import parse_measurement_times
from gapmed_bayes.data.layouts.options import Layout
from gapmed_bayes.data.layouts.row_filters import SubjectSelection, filter_rows
from gapmed_bayes.data.layouts.rows import (
    Rows,
    find_entry_times,
    handle_duplicates,
    match_subjects,
    require_columns,
    subtract_origin,
    validate_exit_after_entry,
)
from gapmed_bayes.data.layouts.time_columns import validate_time_units
from gapmed_bayes.data.measurements import Measurements
from gapmed_bayes.data.readers.sources import read_table
from gapmed_bayes.data.readers.table import Table
from gapmed_bayes.data.time_tolerance import mark_times_up_to
from gapmed_bayes.data.value_parsing import NO_MATCH

# Any separators are accepted here. `parse_numbers` then decides what they mean.
_NUMBER = r"[-+]?[.,]?[0-9][0-9.,' ]*(?:[eE][-+]?[0-9]+)?"
_MISSING_CODES = [-9, *(sign * (10**digits - 1) for sign in (-1, 1) for digits in range(2, 8))]
# An outlier lies beyond the central 90% of the values by this many times their width.
_OUTLIER_DISTANCE, _MIN_OUTLIER_SAMPLE_SIZE = 5, 50
_LIMIT_PREFIX = r"^(?:[<>]=?|≤|≥) *"


def read_markers(
    rows: Rows,
    listed_ids: np.ndarray,
    selection: SubjectSelection,
    event_tables: Sequence[Table | None],
    layout: Layout,
) -> tuple[Rows, dict[str, Measurements]]:
    """Return the sorted `rows` with the notes on the measurements, and each marker's measurements since entry.

    `listed_ids` includes the subjects with a weight of 0, and not those that `selection` excludes. `event_tables` are
    the sources of `rows`, whose times are not yet shifted to a late entry. Under `layout.missing_at_entry`, both
    results may have fewer subjects.
    """
    exit = subtract_origin(rows.time[rows.is_last], find_entry_times(rows, layout))
    validate_exit_after_entry(rows, exit, layout)
    with collect_errors("measurements: ") as attempt:
        parsed = attempt(_read_measured_rows, rows, listed_ids, selection, event_tables, layout)
    table, subject, time, notes = parsed
    if layout.checks_time_units:
        died = np.bincount(rows.subject, rows.cause != CENSORED) > 0
        columns = f"measurement_time={layout.measurement_time!r} and the events' times"
        visit_time = np.where(mark_times_up_to(time, layout.entry_window), 0, time)
        validate_time_units(subject, visit_time, exit, died, "measurement", columns, layout.measurements_after_exit)

    def read_marker(name: str) -> pd.DataFrame:
        is_measured = _mark_measured_rows(table, name, layout)
        column = table.get_codes(layout.measurement_value or str(layout.markers[name]))[is_measured]
        records = pd.DataFrame({"subject": subject[is_measured], "time": time[is_measured]})
        records["value"] = _parse_values(column, rows.ids[subject[is_measured]], name, notes, layout)
        records = _drop_after_exit(records.dropna(), exit, rows.ids, name, notes, layout)
        records = _drop_before_entry_value(records, notes, layout)
        records = _combine_simultaneous(records, rows.ids, name, notes, layout)
        records["time"] = records.time.mask(mark_times_up_to(records.time.to_numpy(), layout.entry_window), 0.0)
        _validate_entry_values(records, rows.ids, name, layout)
        return records

    with collect_errors() as attempt:
        by_marker = {name: attempt(read_marker, name) for name in layout.markers}
    is_complete = np.all([_mark_entry_values(records, len(rows.ids)) for records in by_marker.values()], axis=0)
    if not is_complete.any():
        raise DataError("missing_at_entry='drop' leaves no subjects. Remove a marker, or give entry_window=.")
    notes[MISSING_AT_ENTRY] = int(np.sum(~is_complete))
    markers = {
        name: Measurements(*(column.to_numpy() for _, column in records.items())).select_subjects(
            np.flatnonzero(is_complete)
        )
        for name, records in by_marker.items()
    }
    return replace(rows.select_subjects(is_complete), notes=rows.notes + notes), markers


def _read_measured_rows(
    rows: Rows,
    listed_ids: np.ndarray,
    selection: SubjectSelection,
    event_tables: Sequence[Table | None],
    layout: Layout,
) -> tuple[Table, np.ndarray, np.ndarray, Counter[str]]:
    """Return the rows with a value for a subject in `rows`, their subjects, their times since entry, and notes."""
    try:
        table = read_table(layout.measurements, layout.replace(sheet=layout.measurements_sheet), layout.id)
    except DataError as error:
        raise DataError(str(error).replace(" sheet=", " measurements_sheet=")) from None
    key_columns = [layout.measurement_time, layout.measurement_name]
    require_columns(table, [layout.id, *key_columns, *layout.measurement_value_columns])
    table = filter_rows(table, "measurements_where", "rows of measurements", layout)
    table = selection.drop_excluded_rows(table, "rows of measurements", layout)
    for code in layout.markers.values():
        if (name := layout.measurement_name) and not mark_codes(table, name, [code]).any():
            raise DataError(format_unknown_name(f"code of {name!r}", code, table[name].dropna().unique()))
    has_value = np.any([_mark_measured_rows(table, name, layout) for name in layout.markers], axis=0)
    table = handle_duplicates(
        table.drop_rows(~has_value, "rows that are blank or of other parameters"), key_columns, layout
    )
    notes = Counter(
        {note if OUTSIDE_FILTER in note else f"measurements: {note}": count for note, count in table.notes.items()}
    )
    listed_subject, inexact_count = match_subjects(table, listed_ids, "measurements", layout)
    is_unknown = listed_subject == NO_MATCH
    notes[UNKNOWN_MEASURED_SUBJECTS] = int(is_unknown.sum())
    notes["measurements: ids matched despite letter case or leading zeros"] = inexact_count
    subject = pd.Index(rows.ids).get_indexer(listed_ids)[listed_subject]
    is_excluded = is_unknown | (subject == NO_MATCH)
    table, subject = table.drop_rows(is_excluded, "excluded"), subject[~is_excluded]
    return table, subject, parse_measurement_times(table, subject, rows, event_tables, layout), notes


def _mark_measured_rows(table: Table, name: str, layout: Layout) -> np.ndarray:
    """Mark the rows that have a value of the marker `name`."""
    source = layout.markers[name]
    has_value = value_parsing.mark_non_blank(table[layout.measurement_value or str(source)])
    return has_value & mark_codes(table, layout.measurement_name, [source]) if layout.measurement_name else has_value


def _parse_values(column: pd.Series, row_ids: np.ndarray, name: str, notes: Counter[str], layout: Layout) -> np.ndarray:
    """Return the non-blank `column` as numbers, with NaN where `layout.invalid_measurements` drops a value."""
    numbers = column
    if not value_parsing.is_numeric(column):
        text = value_parsing.clean_text(column)
        if layout.invalid_measurements == "limit":
            notes["measurements beyond a limit, read as the limit"] += int(text.str.contains(_LIMIT_PREFIX).sum())
            text = text.str.replace(_LIMIT_PREFIX, "", regex=True)
        numbers = text.where(text.str.fullmatch(_NUMBER))
    values = value_parsing.parse_numbers(numbers, layout.decimal)
    is_invalid = ~np.isfinite(values)
    if is_invalid.any() and layout.invalid_measurements != "drop":
        raise DataError(
            f"The marker {name!r} must have finite numbers; got "
            f"{format_truncated_list(map(repr, column[is_invalid].tolist()))} for subjects "
            f"{format_truncated_list(row_ids[is_invalid])}. Replace those values, or give invalid_measurements='limit' "
            "to read '<5' as 5, or invalid_measurements='drop' to read them as missed measurements."
        )
    notes[INVALID_MEASUREMENTS] += int(is_invalid.sum())
    if "marker_values" not in layout.assume:
        _validate_no_outliers(values[~is_invalid], row_ids[~is_invalid], name)
    return np.where(is_invalid, np.nan, values)


def _validate_no_outliers(values: np.ndarray, row_ids: np.ndarray, name: str) -> None:
    """Raise a `DataError` for values that would dominate a normal model, or that look like a code for missing."""
    if len(values) < _MIN_OUTLIER_SAMPLE_SIZE:
        return
    is_code = np.isin(values, _MISSING_CODES)
    others = values[~is_code] if (~is_code).any() else values
    low, high = np.quantile(others, [0.05, 0.95])
    width = high - low or np.ptp(others)
    is_outlier = (values < low - _OUTLIER_DISTANCE * width) | (values > high + _OUTLIER_DISTANCE * width)
    is_outlier |= is_code & ((values < others.min() - width / 4) | (values > others.max() + width / 4))
    if is_outlier.any():
        raise DataError(
            f"The marker {name!r} is mostly between {low:.3g} and {high:.3g}, but subjects "
            f"{format_truncated_list(row_ids[is_outlier])} have {format_truncated_list(values[is_outlier].tolist())}. "
            "Such values would dominate its model. Blank a code for a missing value, or transform a skewed marker, as "
            "by a log. To fit them as they are, give assume='marker_values'."
        )


def _drop_after_exit(
    records: pd.DataFrame, exit: np.ndarray, ids: np.ndarray, name: str, notes: Counter[str], layout: Layout
) -> pd.DataFrame:
    """Drop the measurements after the exit, or raise a `DataError` if `layout.measurements_after_exit` is not set."""
    is_after_exit = records.time > exit[records.subject]
    if is_after_exit.any() and layout.measurements_after_exit is None:
        raise DataError(
            f"Subjects {format_truncated_list(ids[records.subject[is_after_exit]])} have a measurement of {name!r} "
            f"after their exit ({is_after_exit.sum():,} in all). Correct the times, or exclude those measurements with "
            "measurements_after_exit='drop'."
        )
    notes[MEASUREMENTS_AFTER_EXIT] += int(is_after_exit.sum())
    return records[~is_after_exit]


def _drop_before_entry_value(records: pd.DataFrame, notes: Counter[str], layout: Layout) -> pd.DataFrame:
    """Drop the measurements that precede the subject's last one at or before `layout.entry_window`."""
    early_time = records.time.where(mark_times_up_to(records.time.to_numpy(), layout.entry_window))
    is_superseded = records.time < early_time.groupby(records.subject).transform("max")
    notes["measurements before the value at entry, not used"] += int(is_superseded.sum())
    return records[~is_superseded]


def _combine_simultaneous(
    records: pd.DataFrame, ids: np.ndarray, name: str, notes: Counter[str], layout: Layout
) -> pd.DataFrame:
    """Return one sorted row per subject and time, by the rule in `layout.simultaneous_measurements`."""
    records = records.iloc[np.lexsort((records.time, records.subject))]
    is_distinct = mark_group_starts(records.subject.to_numpy()) | (records.time.diff() != 0).to_numpy()
    if not is_distinct.all() and layout.simultaneous_measurements is None:
        raise DataError(
            f"Subjects {format_truncated_list(ids[records.subject[~is_distinct]])} have two measurements of {name!r} "
            "at one time. Keep one, or give simultaneous_measurements='mean', 'first' or 'last'."
        )
    notes["measurements combined with another at the same time"] += int(np.sum(~is_distinct))
    values = records.value.groupby(np.cumsum(is_distinct)).agg(layout.simultaneous_measurements or "first")
    return records[is_distinct].assign(value=values.to_numpy())


def _mark_entry_values(records: pd.DataFrame, subject_count: int) -> np.ndarray:
    """Mark the subjects who have a measurement at time 0."""
    return np.bincount(records.subject[records.time == 0], minlength=subject_count) > 0


def _validate_entry_values(records: pd.DataFrame, ids: np.ndarray, name: str, layout: Layout) -> None:
    """Raise a `DataError` if a subject has too many measurements, or none at entry without an option for that."""
    enforce_limit("measurements for one subject", np.bincount(records.subject, minlength=1).max(), DataError)
    is_missing = ~_mark_entry_values(records, len(ids))
    if is_missing.any() and layout.missing_at_entry is None:
        raise DataError(
            f"Subjects {format_truncated_list(ids[is_missing])} have no value of {name!r} at entry, which is the last "
            f"one at or before time {layout.entry_window:g}. Supply it, accept a later one with entry_window=, or "
            "exclude those subjects with missing_at_entry='drop'."
        )
