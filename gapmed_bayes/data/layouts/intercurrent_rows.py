"""Intercurrent events beside a table of subjects: in its columns of times, or listed in the table of events."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from gapmed_bayes.core.errors import DataError, ModelError, format_unknown_name
from gapmed_bayes.data import value_parsing
from gapmed_bayes.data.follow_up import CENSORED, INTERCURRENT_AFTER_EXIT
from gapmed_bayes.data.layouts import event_codes
from gapmed_bayes.data.layouts.options import Layout
from gapmed_bayes.data.layouts.rows import Rows, match_subjects
from gapmed_bayes.data.layouts.time_columns import TimeParser, validate_time_units
from gapmed_bayes.data.readers.table import Table
from gapmed_bayes.data.time_tolerance import mark_equal_times
from gapmed_bayes.data.value_parsing import NO_MATCH

_MIN_PLACEHOLDER_COUNT = 5
_COLUMNS_OF_TIMES_ADVICE = "If they are all times of the event, give assume='columns_of_times'."


def list_time_columns(subjects: Table, events: Table | None, layout: Layout) -> list[str]:
    """Return the values of `layout.intercurrent` that name columns of times in `subjects`.

    A value that the table of `events` has, as a code or as a flag column, refers to that table.
    """
    if events is None:
        return event_codes.list_flag_names(layout.intercurrent_codes)
    names = [name for name in layout.intercurrent_codes if isinstance(name, str) and subjects.has_column(name)]
    return [name for name in names if not _is_listed(events, name, layout)]


def mark_listed_events(events: Table, declared: Iterable[object], layout: Layout) -> np.ndarray:
    """Mark the rows of the table of `events` with any of the `declared` codes or flags that it has."""
    listed = tuple(code for code in declared if _is_listed(events, code, layout))
    return event_codes.mark_declared_rows(events, listed, layout)


def _is_listed(events: Table, code: object, layout: Layout) -> bool:
    """Return whether `code` occurs in the status column of `events` or, without one, names a column."""
    if layout.status:
        return bool(event_codes.mark_codes(events, layout.status, [code]).any())
    return events.has_column(str(code))


def append_rows(rows: Rows, subjects: Table, events: Table | None, time_parser: TimeParser) -> Rows:
    """Return `rows`, which end with an exit for each row of `subjects`, and a row for each intercurrent event."""
    layout = time_parser.layout
    exit_row = np.arange(len(rows.time) - len(subjects), len(rows.time))
    exits = rows[exit_row]
    records = [
        (subject_row, time, np.full(len(time), kind))
        for kind, name in enumerate(layout.intercurrent)
        for subject_row, time in _iter_times(name, exits, subjects, events, time_parser)
    ]
    subject_row, time, kind = map(np.concatenate, zip(*records, strict=True))
    is_after_exit = (time > exits.time[subject_row]) & ~mark_equal_times(time, exits.time[subject_row])
    if is_after_exit.any() and layout.after_exit is None:
        raise DataError(
            f"Subjects {exits[subject_row].format_ids(is_after_exit)} have an intercurrent event after their exit in "
            f"{layout.exit!r}, or after their death. Correct the times, or exclude those events with after_exit='drop'."
        )
    # Each new row starts as a copy of its subject's exit.
    combined = rows[np.r_[np.arange(len(rows.time)), exit_row[subject_row]]]
    is_new = np.arange(len(combined.time)) >= len(rows.time)
    combined = replace(
        combined,
        time=np.r_[rows.time, time],
        cause=np.where(is_new, CENSORED, combined.cause),
        intercurrent_mask=np.r_[rows.intercurrent_mask, kind[:, None] == np.arange(len(layout.intercurrent))],
        is_dropout=combined.is_dropout & ~is_new,
    )
    is_kept = np.r_[np.ones(len(rows.time), bool), ~is_after_exit]
    return combined[is_kept].add_note(INTERCURRENT_AFTER_EXIT, is_after_exit.sum())


def _iter_times(
    name: str, exits: Rows, subjects: Table, events: Table | None, time_parser: TimeParser
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows in `subjects` and the times of the intercurrent event `name`, for each of its declared values."""
    layout = time_parser.layout
    time_columns = list_time_columns(subjects, events, layout)
    for code in layout.intercurrent[name]:
        if events is None or code in time_columns:
            yield _read_time_column(str(code), exits, subjects, time_parser)
        else:
            yield _read_listed_times(code, exits, events, time_parser)


def _read_time_column(
    name: str, exits: Rows, subjects: Table, time_parser: TimeParser
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `subjects` whose event in the column `name` happened, and their times."""
    layout = time_parser.layout
    has_flag = name in layout.flag_columns
    is_checked = not has_flag and "columns_of_times" not in layout.assume
    is_present = value_parsing.mark_non_blank(subjects[name])
    happened = event_codes.mark_observed_events(subjects, name, layout) if has_flag else is_present
    if is_checked and is_present.any() and value_parsing.is_flag(subjects.get_codes(name)):
        raise DataError(
            f"With exit=, intercurrent= names columns of times, but {name!r} has only the values of a flag. Give the "
            f"column of times, which is empty if the event did not happen. {_COLUMNS_OF_TIMES_ADVICE}"
        )
    time = time_parser.parse_valid_times(subjects, name, exits.entry_dates, happened)
    is_placeholder = happened & ((time == 0) | mark_equal_times(time, exits.time))
    if is_checked and is_placeholder.sum() >= max(_MIN_PLACEHOLDER_COUNT, happened.sum() / 4):
        raise DataError(
            f"Column {name!r} is 0 or equals the exit for {is_placeholder.sum():,} subjects "
            f"({exits.format_ids(is_placeholder)}), which probably means that the event did not happen. Clear those "
            f"cells, or give its flag as happened={{{name!r}: 'flag_column'}}. {_COLUMNS_OF_TIMES_ADVICE}"
        )
    subject_row = np.flatnonzero(happened)
    if layout.checks_time_units:
        columns = f"{name!r} and {layout.exit!r}"
        died = exits.cause != CENSORED
        validate_time_units(subject_row, time[happened], exits.time, died, "event", columns, layout.after_exit)
    return subject_row, time[happened]


def _read_listed_times(
    code: object, exits: Rows, events: Table, time_parser: TimeParser
) -> tuple[np.ndarray, np.ndarray]:
    """Return the subjects' rows and the times of the rows of `events` that have the status or flag `code`."""
    layout = time_parser.layout
    time_column = str(layout.time)
    if not layout.recurrent_codes and _is_listed(events, code, layout):
        raise ModelError(f"The table of events has the intercurrent event {code!r}, so recurrent= must be given too.")
    # The events of a misspelt code would be dropped with the other events.
    if layout.other_events == ("drop",) and len(events) and not _is_listed(events, code, layout):
        codes = events[str(layout.status)].dropna().unique()
        raise DataError(format_unknown_name(f"code of {layout.status!r}", code, codes))
    subject_row, _ = match_subjects(events, exits.ids[exits.subject], "events", layout)
    is_selected = event_codes.mark_declared_rows(events, (code,), layout) & (subject_row != NO_MATCH)
    is_selected &= event_codes.mark_observed_events(events, time_column, layout)
    subject_row = subject_row[is_selected]
    entry = None if exits.entry_dates is None else exits.entry_dates.iloc[subject_row]
    return subject_row, time_parser.parse_valid_times(events.drop_rows(~is_selected, "other"), time_column, entry)
