"""Plausibility checks for tables that are valid as recurrences and deaths, but are probably misinterpreted.

Each error names the option that resolves it. Data with too few subjects to show a pattern are always accepted.
"""

import re

import numpy as np

from gapmed_bayes.core.errors import DataError, format_truncated_list
from gapmed_bayes.data import value_parsing
from gapmed_bayes.data.follow_up import CENSORED, Recurrences
from gapmed_bayes.data.layouts.event_codes import FLAGS_AS_DECLARED_ADVICE, is_censoring_term
from gapmed_bayes.data.layouts.options import RESTART_ADVICE, Layout
from gapmed_bayes.data.layouts.rows import Rows
from gapmed_bayes.data.time_tolerance import SHORT_DURATION_TOLERANCE, mark_close_times, mark_times_up_to

_MIN_PATTERN_COUNT = 5
_HIGH_FRACTION = 0.95
_MIN_ADULT_AGE, _MAX_AGE = 15, 120  # ages, in years


def validate_no_index_events(events: Recurrences, exit: np.ndarray, ids: np.ndarray, layout: Layout) -> None:
    """Raise a `DataError` if many early recurrences are probably index events, which caused study entry.

    An index event may be coded as time 0, as day 1, or as a very short time after entry.
    """
    if layout.index_event == "keep" or layout.index_window is not None or not len(events):
        return
    episode_advice = " If it is dropped, its episode is in progress at entry." if events.end is not None else ""
    subjects_at_zero = np.unique(events.subject[events.time == 0])
    fraction = len(subjects_at_zero) / len(ids)
    is_excessive = fraction > 1 / 3 or (fraction > 1 / 10 and _has_initial_spike(events, 0))
    if len(subjects_at_zero) >= _MIN_PATTERN_COUNT and is_excessive:
        placeholder_hint = " or a placeholder for no recurrence" if layout.is_wide else ""
        raise DataError(
            f"{len(subjects_at_zero):,} of {len(ids):,} subjects have a recurrence at time 0 "
            f"({format_truncated_list(ids[subjects_at_zero])}). That is probably the index event (the cause of study "
            f"entry){placeholder_hint}. Exclude it with index_event='drop', or count it as a recurrence with "
            f"index_event='keep'.{episode_advice}"
        )
    window = 1 / layout.require_unit("Dates") if layout.entry else events.time[events.time > 0].min(initial=np.inf)
    if window > np.median(exit) / 10:  # at a coarse time resolution, the first step has many real events
        return
    early_subjects = np.unique(events.subject[mark_times_up_to(events.time, window)])
    is_frequent = len(early_subjects) >= _MIN_PATTERN_COUNT and len(early_subjects) > len(ids) / 3
    if is_frequent and _has_initial_spike(events, window):
        raise DataError(
            f"{len(early_subjects):,} of {len(ids):,} subjects have a recurrence by time {window:.8g} "
            f"({format_truncated_list(ids[early_subjects])}), far more than at any later time. That is probably the "
            f"index event (the cause of study entry). Exclude it with index_event='drop', index_window={window:.8g}, "
            f"or count it with index_event='keep'.{episode_advice}"
        )


def _has_initial_spike(events: Recurrences, window: float) -> bool:
    """Return whether [0, window] has over three times as many recurrences as any later bin of that width."""
    is_early = mark_times_up_to(events.time, window)
    later_times = events.time[~is_early]
    _, counts = np.unique(np.round(later_times / window) if window else later_times, return_counts=True)
    return bool(is_early.sum() > 3 * counts.max(initial=0))


def validate_time_origin(rows: Rows, events: Recurrences, layout: Layout) -> None:
    """Raise a `DataError` if the times are probably ages, or dates stored as numbers.

    Both leave a long interval from 0 in which no subject has an event or an exit.
    """
    is_origin_known = layout.start or layout.gap or layout.entry or "times_from_entry" in layout.assume
    if is_origin_known or len(np.unique(events.time)) < 4 * _MIN_PATTERN_COUNT:
        return
    min_time = rows.time.min()
    max_time = rows.time.max()
    if min_time > max_time / 2 or _are_ages(rows, layout):
        raise DataError(
            f"All times lie between {min_time:.8g} and {max_time:.8g}, so they are probably dates or ages. If all "
            "subjects were followed from 0, give assume='times_from_entry'. Otherwise measure them from each subject's "
            f"entry, or give dates with entry= and time_unit=. With the time of entry as start=, {RESTART_ADVICE}"
        )


def _are_ages(rows: Rows, layout: Layout) -> bool:
    """Return whether the times are probably adults' ages, judging by the unit, the column names or an age covariate.

    Ages span too wide a range to be detected by an empty first half of the time axis.
    """
    if rows.time.min() < _MIN_ADULT_AGE or rows.time.max() > _MAX_AGE:
        return False
    if (layout.time_unit or "").lower().startswith("year") or any(map(_is_age_name, layout.event_time_columns)):
        return True
    age_columns = [
        column for name, column in rows.covariates.items() if _is_age_name(name) and value_parsing.is_numeric(column)
    ]
    entry_ages = [column.to_numpy(float, na_value=np.nan)[rows.source_row] for column in age_columns]
    # An age at entry may have been rounded up.
    return any(
        np.mean(age >= _MIN_ADULT_AGE) > _HIGH_FRACTION and not (rows.time < age - 1).any() for age in entry_ages
    )


def _is_age_name(name: object) -> bool:
    return bool(re.search(r"(?<![a-z])age(?![a-z])", str(name).casefold()))


def validate_flag_polarity(events: Recurrences, exit: np.ndarray, died: np.ndarray, layout: Layout) -> None:
    """Raise a `DataError` if nearly all recurrences are at the exit, which suggests an inverted flag.

    An inverted flag turns censoring times into recurrences, and drops the true recurrences.
    """
    has_flags = any(name in layout.flag_columns for name in layout.event_time_columns)
    if not has_flags or layout.from_state or "flags_as_declared" in layout.assume:
        return
    if not died.any() or len(events) < 2 * _MIN_PATTERN_COUNT:
        return
    at_exit = events.time == exit[events.subject]
    if at_exit.mean() >= 0.9:
        given_option = "not_happened" if layout.not_happened else "happened"
        opposite_option = "happened" if layout.not_happened else "not_happened"
        raise DataError(
            f"With {given_option}=, {at_exit.sum():,} of {len(events):,} recurrences are at their subject's exit, like "
            f"censoring times. The flag {format_truncated_list(map(repr, layout.flag_columns.values()))} is probably "
            f"inverted: give it as {opposite_option}=. {FLAGS_AS_DECLARED_ADVICE}"
        )


def validate_no_exit_padding(events: Recurrences, exit: np.ndarray, ids: np.ndarray, layout: Layout) -> None:
    """Raise a `DataError` if many episodes end the same very short time before the exit.

    Data are padded in this way for software that allows no exit during an episode.
    """
    if events.end is None or layout.end_window is not None:
        return
    episodes = events.to_episodes()
    length, time_to_exit = episodes.end - episodes.start, exit[episodes.subject] - episodes.end
    padding = time_to_exit[time_to_exit > 0].min(initial=np.inf)
    if padding > length[length > 0].min(initial=np.inf) / 5:  # not finer than the episodes' time resolution
        return
    padded_subjects = episodes.subject[mark_close_times(time_to_exit, padding, SHORT_DURATION_TOLERANCE)]
    if len(padded_subjects) >= _MIN_PATTERN_COUNT and len(padded_subjects) > len(np.unique(episodes.subject)) / 10:
        raise DataError(
            f"{len(padded_subjects):,} subjects exit only {padding:.6g} after an episode ends "
            f"({format_truncated_list(ids[padded_subjects])}), so they probably exited during it. Extend those "
            f"episodes to the exit with end_window={padding:.6g}, or keep the times with end_window=0."
        )


def validate_no_undeclared_flag(
    rows: Rows, events: Recurrences, exit: np.ndarray, died: np.ndarray, layout: Layout
) -> None:
    """Raise a `DataError` if censoring times are probably being read as event times.

    Many tables give every endpoint a time, with a flag that distinguishes an event from censoring.
    """
    are_flags_declared = layout.happened is True or set(layout.flag_columns) >= set(layout.event_time_columns)
    # Histories for prediction have no deaths, and often end at a recurrence.
    if not died.any() or layout.from_state or are_flags_declared:
        return
    if layout.exit is None and _has_row_per_endpoint(rows, events, died):
        raise DataError(
            f"Nearly every subject has a row for each endpoint, death included. {_format_flag_advice(layout)}"
        )
    has_recurrence_flags = not layout.is_wide and layout.status is None and any(layout.recurrent.values())
    if has_recurrence_flags:
        return
    is_ambiguous = _mark_ambiguous_exits(rows)
    for kind, name in enumerate(layout.recurrent):
        if len(subjects := _find_excess_exit_events(events[events.kind == kind], exit, died, is_ambiguous)):
            raise DataError(
                f"{len(subjects):,} surviving subjects have a {name!r} event at their exit "
                f"({format_truncated_list(rows.ids[subjects])}), so "
                f"these may be times of censoring. {_format_flag_advice(layout)}"
            )


def _mark_ambiguous_exits(rows: Rows) -> np.ndarray:
    """Mark the subjects for whom a recurrence at the exit may represent censoring.

    If censoring has its own code, a last interval or last row that ends in a recurrence is a true recurrence.
    """
    is_censoring = ~rows.has_recurrence & ~rows.has_intercurrent & (rows.cause == CENSORED)
    if not is_censoring.any():
        return np.ones(len(rows.ids), bool)
    has_censoring_row = np.bincount(rows.subject, is_censoring) > 0
    return has_censoring_row & (rows.start is None)


def _format_flag_advice(layout: Layout) -> str:
    example = f"{{{layout.event_time_columns[0]!r}: 'flag'}}" if layout.is_wide else "'flag'"
    return (
        f"A flag column probably marks the observed events: give it as happened={example}, or as not_happened= if it "
        "marks censoring. If all events were observed, give happened=True."
    )


def _has_row_per_endpoint(rows: Rows, events: Recurrences, died: np.ndarray) -> bool:
    """Return whether the table seems to have a row for each subject and endpoint, observed or not.

    Nearly all subjects then seem to die, and either have equal recurrence counts, or a covariate resembles the flag.
    """
    if len(died) < 2 * _MIN_PATTERN_COUNT or died.mean() < _HIGH_FRACTION or not len(events):
        return False
    counts = np.bincount(events.subject, minlength=len(died))
    if np.mean(counts == max(np.median(counts), 1)) >= _HIGH_FRACTION:
        return True
    has_death = rows.cause != CENSORED
    for name, column in rows.covariates.items():
        if value_parsing.is_flag(column):
            happened = np.zeros(len(column), bool)
            happened[column.notna()] = value_parsing.parse_flags(column.dropna())
            happened = (~happened if is_censoring_term(name) else happened)[rows.source_row]
            # The flag is true for all recurrences, and false for some of the same subjects' deaths.
            is_censored_death = has_death & ~happened & (counts[rows.subject] > 0)
            marks_events = happened[rows.has_recurrence].all() and happened[has_death].any()
            if marks_events and is_censored_death.sum() >= _MIN_PATTERN_COUNT:
                return True
    return False


def _find_excess_exit_events(
    events: Recurrences, exit: np.ndarray, died: np.ndarray, is_ambiguous: np.ndarray
) -> np.ndarray:
    """Return the survivors with a recurrence at their exit, if there are more than coarse times would explain."""
    survivor_events = events[~died[events.subject]]
    at_exit = (survivor_events.time == exit[survivor_events.subject]) & is_ambiguous[survivor_events.subject]
    subjects = np.unique(survivor_events.subject[at_exit])
    if len(subjects) < _MIN_PATTERN_COUNT:
        return subjects[:0]
    subject_fraction = len(subjects) / len(np.unique(survivor_events.subject))
    nearly_all_recur = len(np.unique(events.subject)) >= _HIGH_FRACTION * len(exit)
    # In a table with a flag, a subject's last or only time equals the exit if the event did not happen.
    is_excessive = subject_fraction >= _HIGH_FRACTION or at_exit.mean() > (0.05 if nearly_all_recur else 0.25)
    return subjects if is_excessive else subjects[:0]
