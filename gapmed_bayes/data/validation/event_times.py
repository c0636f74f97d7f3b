"""The rules for event times, in the order: start times, the end of the study, episodes, ties and repeats."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, format_truncated_list
from gapmed_bayes.data.covariates import CovariateIntervals, mark_changes, mark_group_starts
from gapmed_bayes.data.follow_up import CENSORED, DEATHS_AT_END, MERGED_BEFORE_ENTRY, MERGED_IN_FOLLOW_UP, Recurrences
from gapmed_bayes.data.layouts.options import RESTART_ADVICE, Layout
from gapmed_bayes.data.layouts.rows import Rows
from gapmed_bayes.data.time_tolerance import (
    align_times,
    compute_excess,
    mark_close_times,
    mark_equal_times,
    mark_last_time,
    mark_times_up_to,
    mark_within_window,
)

# The minimum numbers of subjects at the last time, and of other death times to compare their count with.
_MIN_SUBJECTS_AT_END, _MIN_OTHER_DEATH_TIMES = 10, 5

# Repeats are accepted without an option if they are below either of these thresholds.
_MIN_REPEAT_COUNT, _MIN_REPEAT_FRACTION = 5, 0.02


def validate_start_times(rows: Rows, layout: Layout) -> None:
    """Raise a `DataError` for rows with negative length, overlaps, holes or undeclared late entry."""
    if rows.start is None:
        return
    is_first, previous_time = rows.is_first, rows.previous_time
    negative_length = compute_excess(rows.start, rows.time)
    entry_delay = np.where(is_first & (layout.late_entry != "episode"), np.maximum(rows.start, 0), 0)
    overlap = np.where(is_first, 0, compute_excess(previous_time, rows.start))
    hole = np.where(is_first | _mark_rows_after_episode(rows, layout), 0, compute_excess(rows.start, previous_time))
    entry_advice = f"Their history before entry is unknown. {RESTART_ADVICE}"
    if layout.holes:
        entry_advice += " If they were followed from 0, and in an episode until then, give late_entry='episode'."
    overlap_advice = "Start each row at the previous row's end: events are instantaneous unless end= is given."
    hole_advice = (
        "Events are instantaneous unless end= is given. If each hole is the episode that a recurrence starts, such as "
        "a hospital stay, give holes='episodes'."
    )
    if layout.has_episodes:
        hole_advice = "No recurrence's episode covers these holes. Add the missing rows."
    violations = [
        (negative_length, "have rows that end before they start, by", "Check start= and time=."),
        (entry_delay, "enter after time 0, by", entry_advice),
        (overlap, "have rows that overlap, by", overlap_advice),
        (hole, "have unobserved holes between rows, of", hole_advice),
    ]
    problems = [
        f"Subjects {rows.format_ids(size > 0)} {description} up to {size.max():g}. {advice}"
        for size, description, advice in violations
        if size.any()
    ]
    if problems:
        raise DataError("\n".join(problems))


def _mark_rows_after_episode(rows: Rows, layout: Layout) -> np.ndarray:
    """Mark the rows that start as the previous row's episode ends, or are the exit from an episode with no end."""
    if rows.start is None or rows.end is None or layout.from_state:
        return np.zeros(len(rows.time), bool)
    end = np.roll(rows.end, 1)
    return mark_close_times(rows.start, end) | (np.isinf(end) & (rows.start == rows.time))


def build_covariate_intervals(rows: Rows) -> CovariateIntervals:
    """Return the covariate intervals from entry.

    Values are carried forward through a hole, since those of the next row are not yet known.
    """
    rows = rows[rows.time >= 0]
    is_first = rows.is_first
    start = rows.previous_time
    is_kept = np.ones(len(is_first), bool)
    if rows.start is not None:
        start = np.where(~is_first & (compute_excess(rows.start, start) > 0), rows.start, start)
        # A zero-length row is dropped, unless no other row gives the subject's values at entry.
        is_kept = rows.time > start
        known_at_entry = np.bincount(rows.subject, is_kept & (start == 0)) > 0
        is_kept |= is_first & ~known_at_entry[rows.subject]
    table = rows.covariates.iloc[rows.source_row[is_kept]].reset_index(drop=True)
    return CovariateIntervals(table, rows.subject[is_kept], start[is_kept])


def validate_deaths_at_end(exit: np.ndarray, died: np.ndarray, ids: np.ndarray, layout: Layout) -> None:
    """Raise a `DataError` if the terminal events at the last time are probably administrative censoring."""
    at_end = mark_last_time(exit)
    if layout.deaths_at_end or at_end.sum() < _MIN_SUBJECTS_AT_END or not died[at_end].all():
        return
    _, other_death_counts = np.unique(exit[died & ~at_end], return_counts=True)
    if len(other_death_counts) >= _MIN_OTHER_DEATH_TIMES and at_end.sum() > 3 * np.median(other_death_counts):
        raise DataError(
            f"All {at_end.sum():,} subjects who reach the last time, {exit.max():.8g}, have a terminal event at that "
            f"time ({format_truncated_list(ids[at_end])}). That is probably the end of the study. Censor them with "
            "deaths_at_end='censor', or count the events with deaths_at_end='keep'."
        )


def censor_deaths_at_end(rows: Rows, layout: Layout) -> Rows:
    """Recode the terminal events at the last time as censoring, or raise a `DataError` if there are too few.

    Times must be measured from entry. A terminal flag that is on all of a subject's rows is cleared from all of them.
    """
    has_terminal_code = rows.cause != CENSORED
    at_end = has_terminal_code & mark_last_time(rows.time)
    subjects = np.unique(rows.subject[at_end])
    if len(subjects) < _MIN_SUBJECTS_AT_END and "common_study_end" not in layout.assume:
        raise DataError(
            f"deaths_at_end='censor' requires at least {_MIN_SUBJECTS_AT_END} terminal events at the last time, "
            f"{rows.time.max():.8g}; found {len(subjects)}, so that is probably not a common end of the study. Give "
            "the censored subjects a censoring code. If it is the end of the study, give assume='common_study_end'."
        )
    on_every_row = np.bincount(rows.subject, has_terminal_code) == np.bincount(rows.subject)
    is_cleared = at_end | (np.isin(rows.subject, subjects) & on_every_row[rows.subject])
    return replace(rows, cause=np.where(is_cleared, CENSORED, rows.cause)).add_note(DEATHS_AT_END, len(subjects))


def resolve_end_times(rows: Rows, layout: Layout) -> Rows:
    """Return the sorted `rows` with validated episode ends that can be compared exactly with their times."""
    if layout.holes:
        rows = _derive_ends_from_holes(rows, layout)
    if rows.end is None:
        return rows
    end = align_times(rows.subject, rows.end, rows.subject, rows.time)
    if (ends_before_start := end < rows.time).any():
        raise DataError(
            f"Subjects {rows.format_ids(ends_before_start)} have an episode that ends before it starts. end= must give "
            "its end time, on the same time scale as its start, and not its length."
        )
    if (is_ambiguous := rows.is_last & (rows.cause != CENSORED) & np.isfinite(end) & (end > rows.time)).any():
        raise DataError(
            f"The last row of subjects {rows.format_ids(is_ambiguous)} has a death, and an episode that ends later. A "
            "row's death is read at its time=, so record the death in a separate row, at the time of death."
        )
    return replace(rows, end=end)


def _derive_ends_from_holes(rows: Rows, layout: Layout) -> Rows:
    """Return `rows` with each recurrence's episode ending at the start of the subject's next row."""
    assert rows.start is not None
    next_start = np.where(rows.is_last, np.inf, np.roll(rows.start, -1))
    rows = replace(rows, end=np.where(rows.has_recurrence, np.maximum(next_start, rows.time), np.nan))
    if layout.late_entry != "episode":
        return rows
    assert rows.start is not None
    first_start = rows.start[rows.is_first][rows.subject]
    entry_end = np.full(len(rows.covariates), np.nan)
    entry_end[rows.source_row] = np.where(first_start > 0, first_start, np.nan)
    return replace(rows, entry_end=entry_end)


def extract_recurrences(rows: Rows) -> Recurrences:
    """Return all recurrences in `rows`, including those before entry.

    An episode that began at an unknown time before entry has the time -∞.
    """
    row, kind = np.nonzero(rows.recurrence_mask)
    subject, time = rows.subject[row], rows.time[row]
    if rows.end is None:
        return Recurrences(subject, time, kind)
    entry_end = np.full(len(rows.ids), np.nan) if rows.entry_end is None else rows.get_subject_values(rows.entry_end)
    entered_in_episode = np.flatnonzero(~np.isnan(entry_end))
    subject = np.r_[subject, entered_in_episode]
    time = np.r_[time, np.full(len(entered_in_episode), -np.inf)]
    kind = np.r_[kind, np.zeros(len(entered_in_episode), int)]
    end = np.r_[rows.end[row], entry_end[entered_in_episode]]
    return Recurrences(subject, time, kind, end, np.zeros(len(rows.ids)))[np.lexsort((end, time, subject))]


def drop_ends_if_instantaneous(events: Recurrences, exit: np.ndarray) -> Recurrences:
    """Return `events` without end times if no subject spends any follow-up time in an episode."""
    if events.end is None or events.entry_end is None:
        return events
    has_duration = np.minimum(events.end, exit[events.subject]) > np.maximum(events.time, 0)
    if has_duration.any() or np.minimum(events.entry_end, exit).any():
        return events
    return replace(events[np.isfinite(events.time)], end=None, entry_end=None)


def merge_episodes(events: Recurrences, ids: np.ndarray, layout: Layout) -> tuple[Recurrences, dict[str, int]]:
    """Merge adjoining and overlapping episodes, and return them with the counts of merges.

    An episode that starts as another ends is a transfer, and continues it. A merged episode has the event type of the
    first. An overlap raises a `DataError` unless `layout.overlaps` is set.
    """
    if events.end is None or not len(events):
        return events, {}
    latest_end = pd.Series(events.end).groupby(events.subject).cummax().to_numpy()
    previous_end = np.where(mark_group_starts(events.subject), np.nan, np.roll(latest_end, 1))
    is_transfer, is_overlap = events.time == previous_end, events.time < previous_end
    follows_blank_end = is_overlap & np.isinf(previous_end)
    if is_overlap.any() and layout.overlaps is None:
        problems = [
            f"{is_overlap.sum():,} episodes overlap an earlier one (subjects "
            f"{format_truncated_list(ids[events.subject[is_overlap]])}). Correct the times, or merge overlapping "
            "episodes with overlaps='merge'."
        ]
        if follows_blank_end.any():
            problems.append(
                "An empty end means that the episode lasts to the exit, but subjects "
                f"{format_truncated_list(ids[events.subject[follows_blank_end]])} have a later episode. Supply those "
                "ends, or all their later episodes would be merged into one."
            )
        raise DataError("\n".join(problems))
    starts_episode = ~is_transfer & ~is_overlap
    notes = {
        "transfers joined to the episode that ended as they began": is_transfer.sum(),
        "overlapping episodes merged into an earlier one": np.sum(is_overlap & ~follows_blank_end),
        "episodes merged into an earlier one whose end is empty": follows_blank_end.sum(),
    }
    return replace(events[starts_episode], end=latest_end[np.roll(starts_episode, -1)]), notes


def drop_early_recurrences(events: Recurrences, is_early: np.ndarray) -> Recurrences:
    """Drop the recurrences marked in `is_early`.

    The part of their episodes that lies within follow-up becomes an episode in progress at entry.
    """
    if events.end is None or events.entry_end is None:
        return events[~is_early]
    has_duration = is_early & (events.end > events.time)
    entry_end = events.entry_end.copy()
    np.maximum.at(entry_end, events.subject[has_duration], events.end[has_duration])
    return replace(events[~is_early], entry_end=entry_end)


def truncate_at_exit(
    events: Recurrences, exit: np.ndarray, died: np.ndarray, layout: Layout
) -> tuple[Recurrences, dict[str, int]]:
    """Set the end of each episode that lasts to the exit to infinity, and return the events with their notes.

    A last episode lasts to the exit if it ends at the exit, after it, or within `layout.end_window` before it.
    """
    if events.end is None or events.entry_end is None:
        return events, {}
    window = layout.end_window or 0
    is_last = np.roll(mark_group_starts(events.subject), -1)
    entered_in_episode = events.entry_end > 0
    last_end = np.where(entered_in_episode, events.entry_end, np.nan)
    last_end[events.subject[is_last]] = events.end[is_last]
    lasts_to_exit = mark_within_window(last_end, exit, window)
    has_recurrences = np.bincount(events.subject, minlength=len(exit)) > 0
    end = np.where(is_last & lasts_to_exit[events.subject], np.inf, events.end)
    entry_end = np.where(lasts_to_exit & ~has_recurrences, np.inf, events.entry_end)
    ends_in_window = lasts_to_exit & (last_end < exit)
    notes = {
        "subjects who enter during an episode": entered_in_episode.sum(),
        "episodes of length 0": np.sum(end == events.time),
        "terminal events during an episode": np.sum(lasts_to_exit & died),
        "subjects censored during an episode": np.sum(lasts_to_exit & ~died),
        "episodes with no end, read as lasting to the exit": np.sum(np.isinf(last_end)) if layout.end else 0,
        "episodes that end at the exit, read as lasting to it": np.sum(last_end == exit),
        "episodes that end after the exit, cut there": np.sum(np.isfinite(last_end) & (last_end > exit)),
        f"episodes that end within {window:g} of the exit, read as lasting to it": ends_in_window.sum(),
    }
    return replace(events, end=end, entry_end=entry_end), notes


def validate_tie_window(times: np.ndarray, layout: Layout) -> None:
    """Raise a `DataError` if `layout.tie_window` is under one day and the times are whole days from dates.

    A day that is rounded down, such as 0.0027 years, would not match events that are one day apart.
    """
    if not layout.entry or not layout.tie_window:
        return
    days_per_unit = layout.require_unit("Dates")
    days, one_day = times * days_per_unit, 1 / days_per_unit
    if not mark_times_up_to(np.array(one_day), layout.tie_window) and mark_equal_times(days, days.round()).all():
        raise DataError(
            f"tie_window={layout.tie_window:g} is in {layout.time_unit}, and is less than the one-day resolution of "
            f"the dates. For one day, give tie_window={one_day:.8g}."
        )


def describe_ties(layout: Layout) -> str:
    """Return a phrase that describes the tie window, for messages."""
    if not layout.tie_window:
        return "at the time of death"
    if layout.entry:  # with dates, a number without a unit would be misread as days
        return f"within {layout.tie_window * layout.require_unit('Dates'):g} days of death"
    return f"within {layout.tie_window:g} of death"


def resolve_ties(
    events: Recurrences, is_tied: np.ndarray, death_time: np.ndarray, ids: np.ndarray, times: np.ndarray, layout: Layout
) -> Recurrences:
    """Apply `layout.ties` to the tied recurrences, or raise a `DataError` if there are any and it is not set.

    The history of a death consists of the recurrences strictly before it.
    """
    if not is_tied.any():
        return events
    subject_death_time = death_time[events.subject]
    match layout.ties:
        case "terminal_only":
            return events[~is_tied]
        case "separate":
            end = None if events.end is None else np.where(is_tied, subject_death_time, events.end)
            return replace(events, time=np.where(is_tied, subject_death_time, events.time), end=end)
        case "recurrence_first":
            return _shift_earlier(events, events.time == subject_death_time, ids, _infer_resolution(times, layout))
    raise DataError(
        f"{is_tied.sum()} recurrences fall {describe_ties(layout)} (subjects "
        f"{format_truncated_list(ids[events.subject[is_tied]])}). Set ties='recurrence_first' (just before the death), "
        "ties='separate' (counted, but not in that death's history) or ties='terminal_only' (dropped)."
    )


def _infer_resolution(times: np.ndarray, layout: Layout) -> float | None:
    """Return the time resolution: `layout.resolution`, else one day for dates, else 1 for integers, else None."""
    if layout.resolution:
        return layout.resolution
    if layout.entry:
        return 1 / layout.require_unit("Dates")
    return 1 if mark_equal_times(times, times.round()).all() else None


def _shift_earlier(
    events: Recurrences, is_shifted: np.ndarray, ids: np.ndarray, resolution: float | None
) -> Recurrences:
    """Shift the recurrences marked in `is_shifted` earlier by half of `resolution`, and sort them again."""
    if not is_shifted.any():
        return events
    if resolution is None:
        raise DataError(
            "ties='recurrence_first' requires resolution=, the time step in which these times were recorded."
        )
    time = np.where(is_shifted, events.time - resolution / 2, events.time)
    shifted = replace(events, time=time)
    is_in_episode = (shifted.gaps < 0) & (events.end is not None)
    for is_invalid, boundary in ((time < 0, "entry"), (is_in_episode, "an episode's end")):
        if is_invalid.any():
            raise DataError(
                f"Subjects {format_truncated_list(ids[events.subject[is_invalid]])} die within half a resolution of "
                f"{boundary}, so ties='recurrence_first' cannot move their recurrence {resolution / 2:g} earlier. "
                "Set another value of ties=, or a smaller resolution=."
            )
    return shifted[np.lexsort((time, events.subject))]


def freeze_covariates_at_ties(
    intervals: CovariateIntervals, tied_events: Recurrences
) -> tuple[CovariateIntervals, int]:
    """Hold covariates constant from each subject's first tied recurrence. Also return the count of subjects altered.

    A value that changed at the recurrence would put that recurrence back into the history of the death.
    """
    first_tie = np.full(intervals.n_subjects, np.inf)
    np.minimum.at(first_tie, tied_events.subject, tied_events.time)
    is_after_tie = (intervals.start >= first_tie[intervals.subject]) & ~mark_group_starts(intervals.subject)
    if not is_after_tie.any():
        return intervals, 0
    changed = np.zeros(len(is_after_tie), bool)
    for _, column in intervals.table.items():
        changed |= mark_changes(column, intervals.subject)
    frozen = CovariateIntervals(
        intervals.table[~is_after_tie].reset_index(drop=True),
        intervals.subject[~is_after_tie],
        intervals.start[~is_after_tie],
    )
    return frozen, len(np.unique(intervals.subject[is_after_tie & changed]))


def merge_repeats(events: Recurrences, layout: Layout) -> tuple[Recurrences, dict[str, int]]:
    """Return the recurrences under `layout.simultaneous`, and the numbers merged in and before follow-up."""
    if layout.simultaneous != "merge":
        return events, {}
    is_repeat = _mark_repeats(events)
    is_before_entry = events.time < 0
    notes = {
        MERGED_IN_FOLLOW_UP: int(np.sum(is_repeat & ~is_before_entry)),
        MERGED_BEFORE_ENTRY: int(np.sum(is_repeat & is_before_entry)),
    }
    return events[~is_repeat], notes


def validate_repeats(events: Recurrences, ids: np.ndarray, layout: Layout) -> None:
    """Raise a `DataError` if many recurrences are repeats, and neither `simultaneous` nor `duplicates` allows them."""
    if layout.simultaneous or layout.duplicates == "keep":
        return
    is_repeat = _mark_repeats(events)
    if is_repeat.sum() >= max(_MIN_REPEAT_COUNT, _MIN_REPEAT_FRACTION * len(events)):
        raise DataError(
            f"{is_repeat.sum():,} of {len(events):,} recurrences have the same time as another of the same subject "
            f"({format_truncated_list(ids[events.subject[is_repeat]])}). The model would infer a very high hazard just "
            "after each recurrence. Count simultaneous recurrences once with simultaneous='merge', or count each with "
            "simultaneous='keep'."
        )


def _mark_repeats(events: Recurrences) -> np.ndarray:
    return pd.DataFrame({"subject": events.subject, "time": events.time, "kind": events.kind}).duplicated().to_numpy()
