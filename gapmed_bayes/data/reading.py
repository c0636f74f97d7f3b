"""Conversion of a user's tables, in any layout, to a validated `FollowUp`."""

from dataclasses import replace
from typing import Any

import numpy as np

from gapmed_bayes.core.errors import DataError, collect_errors, enforce_limit, format_truncated_list
from gapmed_bayes.data.covariates import Covariates
from gapmed_bayes.data.follow_up import (
    ASSUMED_BASELINE,
    BEFORE_ENTRY,
    CENSORED,
    DEATHS_AT_END,
    ENTERED_IN_EPISODE,
    INTERCURRENT_REPEATS,
    NO_RECURRENCE,
    Adjustment,
    FollowUp,
    Recurrences,
)
from gapmed_bayes.data.layouts.long_rows import build_long_rows
from gapmed_bayes.data.layouts.measurement_rows import read_markers
from gapmed_bayes.data.layouts.options import Layout
from gapmed_bayes.data.layouts.row_filters import filter_rows, filter_subjects
from gapmed_bayes.data.layouts.rows import (
    ENTRY_TIME,
    PRIOR_RECURRENCES,
    SHARED_IDS_ADVICE,
    Rows,
    count_prior_recurrences,
    derive_entry_dates,
    drop_zero_weights,
    handle_duplicates,
    require_columns,
    shift_to_entry,
    validate_exit_after_entry,
)
from gapmed_bayes.data.layouts.subject_rows import build_subject_rows
from gapmed_bayes.data.layouts.time_columns import truncate_shared_days
from gapmed_bayes.data.measurements import Measurements, format_entry_column
from gapmed_bayes.data.readers.sources import read_table
from gapmed_bayes.data.readers.table import Table
from gapmed_bayes.data.reference_levels import set_reference_levels
from gapmed_bayes.data.time_tolerance import mark_times_up_to, mark_within_window, merge_close_times
from gapmed_bayes.data.validation import event_times, intercurrent_events, plausibility_checks
from gapmed_bayes.data.validation.labels import build_labels
from gapmed_bayes.data.value_parsing import find_column


def read_follow_up(source: Any, layout: Layout) -> FollowUp:
    """Read a file or data frame in the given `layout`, and return validated follow-up data."""
    unfiltered_table, event_table = read_tables(source, layout)
    table, selection = filter_subjects(unfiltered_table, layout)
    table = _handle_repeated_rows(table, layout)
    if event_table is not None:
        event_table = filter_rows(event_table, "where", "listed events", layout)
        event_table = _handle_repeated_rows(selection.drop_excluded_rows(event_table, "listed events", layout), layout)
    rows, layout = build_rows(table, event_table, layout)
    listed_ids = rows.ids
    rows = drop_zero_weights(rows.sort_by_time(), layout)
    selection.validate_exits(rows)
    rows = event_times.resolve_end_times(_merge_close_row_times(rows), layout)
    markers: dict[str, Measurements] = {}
    if layout.markers:
        rows, markers = read_markers(rows, listed_ids, selection, [table, event_table], layout)
    entry_time = None
    if layout.late_entry == "restart":
        rows, entry_time = shift_to_entry(rows, layout)
    if layout.deaths_at_end == "censor":
        rows = event_times.censor_deaths_at_end(rows, layout)
    data = _add_markers(_build_follow_up(rows, entry_time, layout), markers)
    covariates = set_reference_levels(data.covariates, table, layout.reference_levels)
    data = replace(data, covariates=replace(covariates, merged_codes=table.merged_codes))
    # A level that the filter excludes may still have a label.
    return replace(data, labels=build_labels(data, unfiltered_table, layout.labels or {}))


def read_tables(source: Any, layout: Layout) -> tuple[Table, Table | None]:
    """Return the table with the covariates, and the separate table of events or None."""
    # A table of events is empty if no subject has had an event yet.
    table = read_table(source, layout, layout.id, allow_empty=layout.subjects is not None)
    events = None
    if layout.subjects is not None:
        options = layout.replace(sheet=layout.subjects_sheet or layout.sheet)
        table, events = read_table(layout.subjects, options, layout.id), table
    names = [name for name in (*layout.numeric, *layout.categorical) if name not in layout.measurement_value_columns]
    require_columns(table, [name for name in names if events is None or not events.has_column(name)])
    return table, events


def build_rows(table: Table, events: Table | None, layout: Layout) -> tuple[Rows, Layout]:
    """Return the rows, and the layout used to read them, which may have gained a column of entry dates."""
    table, layout = derive_entry_dates(table, layout)
    table, events, layout = truncate_shared_days(table, events, layout)
    rows = build_long_rows(table, layout) if layout.exit is None else build_subject_rows(table, events, layout)
    return rows, layout


def _handle_repeated_rows(table: Table, layout: Layout) -> Table:
    """Apply `layout.duplicates`, except to gap times without `layout.order`, whose rows can validly be equal."""
    return table if layout.gap and not layout.order else handle_duplicates(table, [layout.time, layout.order], layout)


def _add_markers(data: FollowUp, markers: dict[str, Measurements]) -> FollowUp:
    """Return `data` with the `markers`, and with their values at entry as covariates."""
    covariates = data.covariates
    for name, measurements in markers.items():
        covariates = _add_constant_covariate(covariates, format_entry_column(name), measurements.entry_values)
    return replace(data, markers=markers, covariates=covariates)


def _build_follow_up(rows: Rows, entry_time: np.ndarray | None, layout: Layout) -> FollowUp:
    """Validate the sorted `rows`, apply the layout's rules, and return the follow-up data with its notes."""
    ids, subject, time = rows.ids, rows.subject, rows.time
    exit = time[rows.is_last]
    cause = np.maximum.reduceat(rows.cause, np.flatnonzero(rows.is_first))
    died = cause != CENSORED
    is_flagged_on_all_rows = _mark_death_on_all_rows(rows, cause) & (layout.code_column is None)
    is_death_row = (rows.cause != CENSORED) & (rows.is_last | ~is_flagged_on_all_rows[subject])
    death_time = np.where(died, exit, np.nan)
    validate_exit_after_entry(rows, exit, layout)

    with collect_errors() as attempt:
        attempt(_validate_deaths, rows, is_death_row)
        dropped_out = attempt(intercurrent_events.mark_dropouts, rows, died, layout)
        intercurrent = attempt(intercurrent_events.extract_times, rows, layout)
        attempt(event_times.validate_start_times, rows, layout)
        attempt(event_times.validate_deaths_at_end, exit, died, ids, layout)
        attempt(event_times.validate_tie_window, time, layout)
        if extracted := attempt(_build_recurrences, rows, exit, layout):
            events, prior_counts, index_events, recurrence_notes = extracted
            is_tied = mark_within_window(events.time, death_time[events.subject], layout.tie_window)
            attempt(plausibility_checks.validate_no_index_events, events, exit, ids, layout)
            attempt(event_times.validate_repeats, events, ids, layout)
            attempt(plausibility_checks.validate_time_origin, rows, events, layout)
            attempt(plausibility_checks.validate_no_undeclared_flag, rows, events, exit, died, layout)
            attempt(plausibility_checks.validate_flag_polarity, events, exit, died, layout)
            attempt(plausibility_checks.validate_no_exit_padding, events, exit, ids, layout)
            resolved_events = attempt(event_times.resolve_ties, events, is_tied, death_time, ids, time, layout)
    resolved_events = event_times.drop_ends_if_instantaneous(resolved_events, exit)
    recurrences, episode_notes = event_times.truncate_at_exit(resolved_events, exit, died, layout)

    covariate_intervals = event_times.build_covariate_intervals(rows)
    frozen_count = 0
    if rows.start is not None and layout.ties != "recurrence_first":
        covariate_intervals, frozen_count = event_times.freeze_covariates_at_ties(covariate_intervals, events[is_tied])
    covariates = Covariates.from_intervals(covariate_intervals, has_start_times=rows.start is not None)
    if entry_time is not None:
        covariates = _add_constant_covariate(covariates, ENTRY_TIME, entry_time)
        covariates = _add_constant_covariate(covariates, PRIOR_RECURRENCES, prior_counts)
    if recurrences.entry_end is not None and recurrences.entry_end.any():
        covariates = _add_constant_covariate(covariates, ENTERED_IN_EPISODE, (recurrences.entry_end > 0).astype(int))

    censored_at_recurrence = events.subject[(events.time == exit[events.subject]) & ~is_tied]
    has_event = rows.has_recurrence | rows.has_intercurrent | is_death_row
    is_split_row = ~has_event & (time < exit[subject]) & (layout.from_state is None)
    all_instantaneous = layout.has_episodes and recurrences.end is None
    adjustments = {
        "index_event": index_events,
        "ties": Adjustment(int(is_tied.sum()), event_times.describe_ties(layout)),
        "deaths_at_end": Adjustment(int(rows.notes.get(DEATHS_AT_END, 0))),
    }
    notes = {
        "ids that differ from another only in letter case": _count_case_duplicates(ids),
        **recurrence_notes,
        NO_RECURRENCE: len(ids) - len(np.unique(recurrences.subject)),
        "subjects with zero follow-up": np.sum(exit == 0),
        "subjects censored at a recurrence": len(np.unique(censored_at_recurrence)),
        "zero-length gaps": np.sum(recurrences.gaps == 0),
        "censoring rows that only split follow-up": is_split_row.sum(),
        "subjects whose terminal flag is on every row": is_flagged_on_all_rows.sum(),
        f"recurrences {event_times.describe_ties(layout)} ({layout.ties})": is_tied.sum(),
        "subjects whose covariates are held from a tied recurrence": frozen_count,
        "episodes read as instants, since all have length 0": len(recurrences) if all_instantaneous else 0,
        **episode_notes,
        ASSUMED_BASELINE: len(covariates.constant.columns) if "baseline_covariates" in layout.assume else 0,
        INTERCURRENT_REPEATS: rows.intercurrent_mask.sum() - np.isfinite([*intercurrent.values()]).sum(),
    }
    return FollowUp(
        ids,
        exit,
        cause,
        recurrences,
        covariates,
        tuple(layout.recurrent),
        tuple(layout.terminal),
        layout.time_unit,
        notes={note: int(count) for note, count in (dict(rows.notes) | notes).items() if count},
        weights=None if rows.weights is None else rows.get_subject_values(rows.weights),
        weights_column=layout.weights,
        ties=layout.ties,
        adjustments={option: each for option, each in adjustments.items() if each.event_count},
        intercurrent=intercurrent,
        dropped_out=dropped_out,
    )


def _build_recurrences(
    rows: Rows, exit: np.ndarray, layout: Layout
) -> tuple[Recurrences, np.ndarray, Adjustment, dict[str, int]]:
    """Return the recurrences in follow-up, each subject's count before entry, the dropped index events, and notes."""
    all_events = event_times.extract_recurrences(rows)
    enforce_limit("recurrences for one subject", np.bincount(all_events.subject, minlength=1).max(), DataError)
    all_events = event_times.drop_ends_if_instantaneous(all_events, exit)
    all_events, merge_notes = event_times.merge_repeats(all_events, layout)
    all_events, notes = event_times.merge_episodes(all_events, rows.ids, layout)
    notes |= merge_notes
    prior_counts = count_prior_recurrences(all_events, rows.ids, layout)
    notes[BEFORE_ENTRY] = int(prior_counts.sum())
    events = event_times.drop_early_recurrences(all_events, all_events.time < 0)
    index_events = Adjustment(0)
    if layout.index_event == "drop":
        window = layout.index_window or 0
        is_index = mark_times_up_to(events.time, window)
        index_events = Adjustment(int(is_index.sum()), f"up to time {window:g}" if window else "at time 0")
        notes[f"index events {index_events.timing} dropped"] = index_events.event_count
        events = event_times.drop_early_recurrences(events, is_index)
    return events, prior_counts, index_events, notes


def _add_constant_covariate(covariates: Covariates, name: str, values: np.ndarray) -> Covariates:
    """Add a derived constant covariate, or raise a `DataError` if a different column has that name.

    The data may have an equal column already, if they were exported from events that had it.
    """
    existing_name = find_column(name, covariates.columns)
    if existing_name is None:
        return replace(covariates, constant=covariates.constant.assign(**{name: values}))
    if name in covariates.constant and np.array_equal(covariates.constant[name], values):
        return covariates
    raise DataError(
        f"read_events derives the covariate {name!r}, but the column {existing_name!r} has different values. Rename "
        "that column."
    )


def _count_case_duplicates(ids: np.ndarray) -> int:
    """Count the ids that differ from another only in letter case.

    They stay distinct, since some systems are case-sensitive, although a typing error is more likely.
    """
    return len(ids) - len(set(map(str.casefold, ids))) if ids.dtype == object else 0


def _merge_close_row_times(rows: Rows) -> Rows:
    """Return sorted rows whose times can be compared exactly."""
    time = merge_close_times(rows.subject, rows.time)
    if not (changed_count := np.sum(time != rows.time)):
        return rows
    return replace(rows, time=time).add_note("times made equal that differed by rounding", changed_count).sort_by_time()


def _mark_death_on_all_rows(rows: Rows, cause: np.ndarray) -> np.ndarray:
    """Mark the subjects with several rows, all of which record their death."""
    row_counts = np.bincount(rows.subject)
    flagged_counts = np.bincount(rows.subject, rows.cause == cause[rows.subject])
    return (cause != CENSORED) & (row_counts > 1) & (flagged_counts == row_counts)


def _validate_deaths(rows: Rows, is_death_row: np.ndarray) -> None:
    """Raise a `DataError` if a subject has rows after their death, or more than one death."""
    first_death = np.full(len(rows.ids), np.inf)
    np.minimum.at(first_death, rows.subject[is_death_row], rows.time[is_death_row])
    has_later_rows = np.zeros(len(rows.ids), bool)
    has_later_rows[rows.subject[~is_death_row & (rows.time > first_death[rows.subject])]] = True
    has_multiple_deaths = (np.bincount(rows.subject, is_death_row) > 1) & ~has_later_rows
    problems = []
    if has_later_rows.any():
        problems.append(
            f"Subjects {format_truncated_list(rows.ids[has_later_rows])} have rows after a terminal event. Check "
            "whether the codes of recurrent= and terminal= are swapped, or time= names the rows' lengths, which "
            "require gap=."
        )
    if has_multiple_deaths.any():
        problems.append(
            f"Subjects {format_truncated_list(rows.ids[has_multiple_deaths])} have a death listed twice or more. Keep "
            "one row per death, or give the flag of the observed row as happened=."
        )
    if problems:
        raise DataError("\n".join([*problems, SHARED_IDS_ADVICE]))
