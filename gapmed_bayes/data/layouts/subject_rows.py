"""Layouts with a row per subject, whose recurrences are in columns of that row or in a second table."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from gapmed_bayes.core.errors import DataError, format_truncated_list
from gapmed_bayes.data import value_parsing
from gapmed_bayes.data.follow_up import AFTER_EXIT, CENSORED, DEATHS_AFTER_EXIT, OTHER_EVENTS, UNKNOWN_SUBJECTS
from gapmed_bayes.data.layouts import event_codes, intercurrent_rows
from gapmed_bayes.data.layouts.options import Layout
from gapmed_bayes.data.layouts.rows import (
    DID_NOT_HAPPEN,
    SHARED_IDS_ADVICE,
    Rows,
    factorize_ids,
    match_subjects,
    parse_weights,
    require_columns,
)
from gapmed_bayes.data.layouts.time_columns import TimeParser, validate_time_units
from gapmed_bayes.data.readers.table import Table
from gapmed_bayes.data.time_tolerance import mark_equal_times
from gapmed_bayes.data.value_parsing import NO_MATCH


@dataclass(frozen=True, eq=False)
class _RecurrenceRows:
    """Recurrences that are recorded separately from the exits. `subject_row` indexes the table of subjects."""

    subject_row: np.ndarray
    time: np.ndarray
    end: np.ndarray | None
    recurrence_mask: np.ndarray
    notes: Counter[str]

    def __getitem__(self, selected: np.ndarray) -> _RecurrenceRows:
        end = None if self.end is None else self.end[selected]
        return _RecurrenceRows(
            self.subject_row[selected], self.time[selected], end, self.recurrence_mask[selected], self.notes
        )


def build_subject_rows(subjects: Table, events: Table | None, layout: Layout) -> Rows:
    """Convert a table of subjects, and any table of events, to a row for each recurrence and each exit."""
    layout, events_layout = _split_layout(subjects, events, layout)
    flag_columns = [] if layout.status else event_codes.list_column_names(layout.terminal)
    flag_columns += [] if layout.status else event_codes.list_flag_names(layout.dropout)
    event_flags = [flag for name, flag in layout.flag_columns.items() if name in layout.event_time_columns]
    event_detail_columns = [*event_flags, *layout.end_columns.values()]
    intercurrent_columns = intercurrent_rows.list_time_columns(subjects, events, events_layout)
    intercurrent_flags = [layout.flag_columns.get(name) for name in intercurrent_columns]
    wide_columns = [*event_codes.list_column_names(layout.recurrent), *event_detail_columns] if events is None else []
    time_columns = [layout.exit, layout.start, layout.entry, *intercurrent_columns]
    used_columns = require_columns(
        subjects,
        [layout.id, *time_columns, layout.status, layout.weights, *flag_columns, *wide_columns, *intercurrent_flags],
    )
    subject, ids = factorize_ids(subjects.get_codes(layout.id))
    if len(ids) < len(subject):
        repeated = format_truncated_list(ids[np.bincount(subject) > 1])
        raise DataError(f"exit= requires one row per subject; subjects {repeated} have several. {SHARED_IDS_ADVICE}")
    row_ids = ids[subject]
    death_date_columns = event_codes.find_death_date_columns(subjects, layout)
    source = subjects if events is None else events
    require_columns(source, [layout.id, *layout.event_time_columns, *event_detail_columns])
    time_parser = TimeParser.from_columns(
        layout,
        (subjects, [*time_columns, *death_date_columns]),
        (source, [*layout.event_time_columns, *layout.end_columns.values()]),
    )
    exit, cause, exit_notes = _parse_exits(subjects, row_ids, death_date_columns, time_parser)
    if events is None:
        recurrences = _read_wide_recurrences(subjects, row_ids, time_parser)
    else:
        recurrences = _read_event_table(events, subjects, row_ids, time_parser, events_layout)
    recurrences = _drop_events_after_exit(recurrences, exit, cause != CENSORED, row_ids, layout)
    source_row = np.r_[recurrences.subject_row, np.arange(len(subjects))]
    start = time_parser.parse_start_times(subjects, time_parser.get_entry_dates(subjects))
    is_dropout = event_codes.mark_declared_rows(subjects, layout.dropout, layout)
    flag_notes = event_codes.count_flag_notes(subjects, flag_columns, layout)
    rows = Rows(
        ids,
        subject[source_row],
        time=np.r_[recurrences.time, exit],
        start=None if start is None else start[source_row],
        end=None if recurrences.end is None else np.r_[recurrences.end, np.full(len(subjects), np.nan)],
        recurrence_mask=np.r_[recurrences.recurrence_mask, np.zeros((len(subjects), len(layout.recurrent)), bool)],
        cause=np.r_[np.full(len(recurrences.time), CENSORED), cause],
        intercurrent_mask=np.zeros((len(source_row), len(layout.intercurrent)), bool),
        is_dropout=np.r_[np.zeros(len(recurrences.time), bool), is_dropout],
        source_row=source_row,
        covariates=subjects.frame.drop(columns=used_columns),
        notes=Counter(subjects.notes) + recurrences.notes + flag_notes + exit_notes,
        weights=parse_weights(subjects, layout),
        calendar_time=time_parser.compute_calendar_times(subjects),
        entry_dates=time_parser.get_entry_dates(subjects),
    )
    if not layout.intercurrent:
        return rows
    return intercurrent_rows.append_rows(rows, subjects, events, replace(time_parser, layout=events_layout))


def _split_layout(subjects: Table, events: Table | None, layout: Layout) -> tuple[Layout, Layout]:
    """Return the layouts of the subjects and of the events. A table without a status column has flags, not codes."""
    if layout.subjects_status:
        return layout.replace(status=layout.subjects_status), layout
    if events is None or not layout.status or subjects.has_column(layout.status) == events.has_column(layout.status):
        return layout, layout
    if subjects.has_column(layout.status):
        return layout, layout.replace(status=None)
    return layout.replace(status=None, other_events=None), layout


def _parse_exits(
    subjects: Table, ids: np.ndarray, death_date_columns: list[str], time_parser: TimeParser
) -> tuple[np.ndarray, np.ndarray, Counter[str]]:
    """Return each subject's exit time and cause, and notes. A date of death replaces an exit that is blank or later."""
    layout = time_parser.layout
    entry = time_parser.get_entry_dates(subjects)
    name = str(layout.exit)
    cause = event_codes.parse_causes(subjects, layout, np.ones(len(subjects), bool))
    if entry is None or not death_date_columns:
        return time_parser.parse_valid_times(subjects, name, entry), cause, Counter()
    death_time = time_parser.parse_death_times(subjects, death_date_columns)
    is_required = np.isnan(death_time) | value_parsing.mark_non_blank(subjects[name])
    exit = time_parser.parse_valid_times(subjects, name, entry, is_required)
    dies_after_exit = death_time > exit
    if dies_after_exit.any() and layout.death_after_exit is None:
        raise DataError(
            f"Subjects {format_truncated_list(ids[dies_after_exit])} have a date of death after their exit in "
            f"{name!r}. Set the exit to the date of death if they were followed until then, or censor them at the exit "
            "with death_after_exit='censor'."
        )
    is_exit_replaced = (death_time < exit) | np.isnan(exit)
    notes = Counter(
        {"exits set to the date of death": int(is_exit_replaced.sum()), DEATHS_AFTER_EXIT: int(dies_after_exit.sum())}
    )
    return np.fmin(exit, death_time), np.where(dies_after_exit, CENSORED, cause), notes


def _drop_events_after_exit(
    recurrences: _RecurrenceRows, exit: np.ndarray, died: np.ndarray, ids: np.ndarray, layout: Layout
) -> _RecurrenceRows:
    """Drop the recurrences after the exit, or raise a `DataError` for them if `layout.after_exit` is not set."""
    subject_exit = exit[recurrences.subject_row]
    is_after_exit = (recurrences.time > subject_exit) & ~mark_equal_times(recurrences.time, subject_exit)
    columns = f"{format_truncated_list(map(repr, layout.event_time_columns))} and {layout.exit!r}"
    if layout.checks_time_units:
        validate_time_units(
            recurrences.subject_row, recurrences.time, exit, died, "recurrence", columns, layout.after_exit
        )
    if is_after_exit.any() and layout.after_exit is None:
        raise DataError(
            f"Subjects {format_truncated_list(ids[recurrences.subject_row[is_after_exit]])} have a recurrence after "
            f"their exit in {layout.exit!r}, or after their death ({is_after_exit.sum():,} in all). Correct the times, "
            "or exclude those recurrences with after_exit='drop'."
        )
    notes = recurrences.notes + Counter({AFTER_EXIT: int(is_after_exit.sum())})
    return replace(recurrences[~is_after_exit], notes=notes)


def _read_wide_recurrences(subjects: Table, ids: np.ndarray, time_parser: TimeParser) -> _RecurrenceRows:
    """Return the recurrences in the event time columns of the table of subjects."""
    layout = time_parser.layout
    entry = time_parser.get_entry_dates(subjects)
    row_indices, times, ends, kinds = [], [], [], []
    notes = Counter[str]()
    for kind, names in enumerate(layout.recurrent.values()):
        latest = np.full(len(subjects), -np.inf)
        is_unordered = np.zeros(len(subjects), bool)
        for name in map(str, names):
            if "columns_of_times" not in layout.assume:
                _validate_time_column(subjects, name)
            is_present = value_parsing.mark_non_blank(subjects[name])
            has_flag = name in layout.flag_columns
            happened = event_codes.mark_observed_events(subjects, name, layout) if has_flag else is_present
            time = np.where(happened, time_parser.parse_event_times(subjects, name, entry, happened), np.nan)
            is_unordered |= time < latest
            latest = np.fmax(latest, time)
            row_indices.append(np.flatnonzero(happened))
            times.append(time[happened])
            kinds.append(np.full(happened.sum(), kind))
            notes[DID_NOT_HAPPEN] += int(np.sum(is_present & ~happened))
            if end_column := layout.end_columns.get(name):
                if (lacks_start := value_parsing.mark_non_blank(subjects[end_column]) & ~is_present).any():
                    raise DataError(
                        f"Subjects {format_truncated_list(ids[lacks_start])} have an end in {end_column!r} but no "
                        f"start in {name!r}. Supply the start, or clear the end."
                    )
                ends.append(time_parser.parse_end_times(subjects, end_column, entry, happened)[happened])
        notes["subjects whose columns of times do not rise, as if they held gaps"] += int(is_unordered.sum())
    subject_row = np.concatenate(row_indices)
    time = np.concatenate(times)
    zero_counts = np.bincount(subject_row[time == 0], minlength=len(subjects))
    if layout.index_event is None and (has_placeholders := zero_counts > len(layout.recurrent)).any():
        raise DataError(
            f"Subjects {format_truncated_list(ids[has_placeholders])} have several recurrences at 0. Use an empty cell "
            "for no recurrence. If they are recurrences, give index_event='keep'."
        )
    recurrence_mask = np.concatenate(kinds)[:, None] == np.arange(len(layout.recurrent))
    return _RecurrenceRows(subject_row, time, np.concatenate(ends) if ends else None, recurrence_mask, notes)


def _validate_time_column(subjects: Table, name: str) -> None:
    """Raise a `DataError` if the column `name` is a flag, whose 0 and 1 would be read as times.

    The mistake is likely because `recurrent` does name a flag in the long layout.
    """
    column = subjects.get_codes(name)
    if len(column) >= 10 and not column.hasnans and column.nunique() == 2 and value_parsing.is_flag(column):
        raise DataError(
            f"With exit=, recurrent= names columns of times, but {name!r} is a flag. Give its time column as "
            f"recurrent=, and the flag as happened={name!r}. If it contains times, give assume='columns_of_times'."
        )


def _read_event_table(
    events: Table, subjects: Table, ids: np.ndarray, time_parser: TimeParser, layout: Layout
) -> _RecurrenceRows:
    """Return the recurrences in a separate table of events, matched to the rows of `subjects`."""
    subject_row, inexact_count = match_subjects(events, ids, "events", layout)
    events = events.drop_rows(subject_row == NO_MATCH, UNKNOWN_SUBJECTS)
    subject_row = subject_row[subject_row != NO_MATCH]
    time_column = str(layout.time)
    happened = event_codes.mark_observed_events(events, time_column, layout)
    recurrence_mask = event_codes.mark_event_table_recurrences(events, layout, happened)
    is_recurrence = recurrence_mask.any(axis=1)
    notes = Counter(events.notes)
    notes[DID_NOT_HAPPEN] = int(np.sum(~happened))
    is_intercurrent = intercurrent_rows.mark_listed_events(events, layout.intercurrent_codes, layout)
    notes[OTHER_EVENTS] = int(np.sum(happened & ~is_recurrence & ~is_intercurrent))
    notes["ids matched between the tables despite letter case or leading zeros"] = inexact_count
    if layout.status:
        notes["listed events with no code"] = int(np.sum(happened & events[layout.status].isna()))
    # The dates of excluded events are often partial, and need not be read.
    events = events.drop_rows(~is_recurrence, OTHER_EVENTS)
    subject_row = subject_row[is_recurrence]
    entry = subjects[layout.entry].iloc[subject_row] if layout.entry else None
    time = time_parser.parse_event_times(events, time_column, entry)
    end = time_parser.parse_end_times(events, layout.end_columns[time_column], entry) if layout.end_columns else None
    return _RecurrenceRows(subject_row, time, end, recurrence_mask[is_recurrence], notes)
