"""Layouts with several rows for each subject: one for each event, interval or transition."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, collect_errors, format_truncated_list
from gapmed_bayes.data import value_parsing
from gapmed_bayes.data.covariates import mark_changes, mark_group_starts
from gapmed_bayes.data.follow_up import CENSORED
from gapmed_bayes.data.layouts import event_codes
from gapmed_bayes.data.layouts.event_codes import format_value_counts, mark_codes
from gapmed_bayes.data.layouts.options import Layout
from gapmed_bayes.data.layouts.rows import DID_NOT_HAPPEN, Rows, factorize_ids, parse_weights, require_columns
from gapmed_bayes.data.layouts.time_columns import TimeParser
from gapmed_bayes.data.readers.table import Table
from gapmed_bayes.data.time_tolerance import mark_equal_times

# States are numbered. Those of episodes and deaths count up from 0, in the order in which they were declared.
_AT_RISK = -1


@dataclass(frozen=True, eq=False)
class _Transitions:
    """For each table row, the states during it and after it, and the recurrence or death that it ends in."""

    state_during: np.ndarray
    state_after: np.ndarray
    recurrence_mask: np.ndarray
    cause: np.ndarray

    @property
    def changes_state(self) -> np.ndarray:
        return self.state_during != self.state_after


def build_long_rows(table: Table, layout: Layout) -> Rows:
    """Convert a table in the long layout to `Rows`."""
    (time_column,) = layout.event_time_columns
    end_column = layout.end_columns.get(time_column)
    flag_columns = [] if layout.code_column else event_codes.list_column_names(layout.recurrent, layout.terminal)
    if not layout.code_column:
        flag_columns += event_codes.list_flag_names([*layout.intercurrent_codes, *layout.dropout])
    flag_columns += layout.flag_columns.values()
    time_columns = [time_column, layout.start, end_column, layout.entry]
    used_columns = require_columns(
        table,
        [layout.id, *time_columns, layout.code_column, layout.from_state, layout.order, layout.weights, *flag_columns],
    )
    death_date_columns = event_codes.find_death_date_columns(table, layout)
    time_parser = TimeParser.from_columns(layout, (table, [*time_columns, *death_date_columns]))
    entry = time_parser.get_entry_dates(table)
    happened = event_codes.mark_observed_events(table, time_column, layout)
    with collect_errors() as attempt:
        factorized_ids = attempt(factorize_ids, table.get_codes(layout.id))
        time = attempt(time_parser.parse_event_times, table, time_column, entry)
        start = attempt(time_parser.parse_start_times, table, entry)
        weights = attempt(parse_weights, table, layout)
        if layout.from_state:
            transitions = attempt(_parse_transitions, table, layout, happened)
        else:
            recurrence_mask = attempt(event_codes.mark_recurrences, table, layout, happened)
            cause = attempt(event_codes.parse_causes, table, layout, happened)
    if layout.from_state:
        recurrence_mask, cause = transitions.recurrence_mask, transitions.cause
    subject, ids = factorized_ids
    if entry is not None and (entry_varies := entry.groupby(subject).nunique() > 1).any():
        raise DataError(
            f"The entry date {layout.entry!r} changes within subjects {format_truncated_list(ids[entry_varies])}. Give "
            "each subject one entry date."
        )
    if layout.gap:
        time, start = _accumulate_gaps(time, subject, ids, table, layout)
    if death_date_columns and entry is not None:
        last_time = pd.Series(time).groupby(subject).transform("max").to_numpy()
        death_time = time_parser.parse_death_times(table, death_date_columns)
        if (is_mismatch := ~np.isnan(death_time) & ~mark_equal_times(death_time, last_time)).any():
            raise DataError(
                f"The date of death in {format_truncated_list(map(repr, death_date_columns))} is not that of the last "
                f"row for subjects {format_truncated_list(ids[subject[is_mismatch]])}. End their rows at the death, or "
                "clear a date of death that is after follow-up."
            )
        cause = pd.Series(cause).groupby(subject).transform("max").to_numpy()
    notes = Counter(table.notes) + event_codes.count_flag_notes(table, flag_columns, layout)
    if not layout.from_state:
        notes[DID_NOT_HAPPEN] = int(np.sum(~happened))
    end = None
    if end_column:
        has_recurrence = recurrence_mask.any(axis=1)
        end = time_parser.parse_end_times(table, end_column, entry, has_recurrence)
        has_end = value_parsing.mark_non_blank(table[end_column])
        notes["ends ignored on rows with no recurrence"] = int(np.sum(has_end & ~has_recurrence))
    rows = Rows(
        ids,
        subject,
        time,
        start,
        end,
        recurrence_mask,
        cause,
        intercurrent_mask=event_codes.mark_intercurrent_events(table, layout, happened),
        is_dropout=event_codes.mark_declared_rows(table, layout.dropout, layout) & happened,
        source_row=np.arange(len(table)),
        covariates=table.frame.drop(columns=used_columns),
        notes=notes,
        weights=weights,
        calendar_time=time_parser.compute_calendar_times(table),
        entry_dates=entry,
    )
    return _derive_episodes(rows, transitions) if layout.from_state else rows


def _accumulate_gaps(
    gap: np.ndarray, subject: np.ndarray, ids: np.ndarray, table: Table, layout: Layout
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' stop and start times from their gap times. Raise a `DataError` if their order is ambiguous."""
    if layout.order:
        rank = value_parsing.parse_numbers(table[layout.order])
        is_ambiguous = np.isnan(rank) | pd.DataFrame({"subject": subject, "rank": rank}).duplicated().to_numpy()
    else:
        rank = np.arange(len(gap))
        is_ambiguous = mark_group_starts(subject) & pd.Series(subject).duplicated().to_numpy()
    if is_ambiguous.any():
        raise DataError(
            f"The order of the gaps is ambiguous for subjects {format_truncated_list(ids[subject[is_ambiguous]])}. "
            "Give a column of distinct sequence numbers as order=."
        )
    order = np.lexsort((rank, subject))
    stop, start = np.empty(len(gap)), np.empty(len(gap))
    cumulative_gap = pd.Series(gap[order]).groupby(subject[order]).cumsum()
    stop[order] = cumulative_gap.groupby(subject[order]).cummax()  # compensated summation is not monotonic
    start[order] = np.where(mark_group_starts(subject[order]), 0, np.roll(stop[order], 1))
    return stop, start


def _parse_transitions(table: Table, layout: Layout, happened: np.ndarray) -> _Transitions:
    """Return each row's transition. Raise a `DataError` for a missing, undeclared or impossible state."""
    from_state = str(layout.from_state)
    to_state = str(layout.to_state)
    episode_codes, death_codes = layout.recurrent_codes, layout.terminal_codes
    event_codes.validate_distinct_codes([tuple(episode_codes), tuple(death_codes), layout.dropout])
    if (is_invalid := mark_codes(table, from_state, [*death_codes, *layout.dropout]) | table[from_state].isna()).any():
        raise DataError(
            f"Column {from_state!r} is missing or has a terminal state in rows "
            f"{format_truncated_list(table.frame.index[is_invalid])}. The codes of recurrent= and terminal= may be "
            "swapped."
        )
    other_states = table[from_state][~mark_codes(table, from_state, episode_codes)]
    at_risk_codes = tuple({value_parsing.normalize_code(code) for code in other_states.unique()})
    if len(at_risk_codes) > 1:
        raise DataError(
            f"Column {from_state!r} has several states that are not episodes: {format_value_counts(other_states)}. "
            "Only one can be the at-risk state. Give the others as recurrent=, or recode them all as one state."
        )
    # A state may be numbered 0, which is also the default code of censoring.
    is_reached = happened & mark_codes(table, to_state, [*episode_codes, *death_codes, *at_risk_codes])
    is_censored = mark_codes(table, to_state, [*layout.censored, *layout.dropout])
    if (is_undeclared := happened & ~is_reached & ~is_censored).any():
        raise DataError(
            f"Column {to_state!r} has states that were not declared: "
            f"{format_value_counts(table[to_state][is_undeclared])}. "
            "Give each as recurrent=, terminal= or censored=."
        )
    state_during = _encode_states(table, from_state, layout)
    state_after = np.where(is_reached, _encode_states(table, to_state, layout), state_during)
    type_count = len(layout.recurrent)
    recurrence_mask = (state_after != state_during)[:, None] & (state_after[:, None] == np.arange(type_count))
    cause = np.where(state_after >= type_count, state_after - type_count, CENSORED)
    return _Transitions(state_during, state_after, recurrence_mask, cause)


def _encode_states(table: Table, name: str, layout: Layout) -> np.ndarray:
    """Return the state number of each row in the column `name`."""
    state = np.full(len(table), _AT_RISK)
    for number, codes in enumerate([*layout.recurrent.values(), *layout.terminal.values()]):
        state[mark_codes(table, name, codes)] = number
    return state


def _derive_episodes(rows: Rows, transitions: _Transitions) -> Rows:
    """Return one row per interval, with the ends of the episode that it starts and of any episode at entry."""
    rows = _select_interval_rows(rows, transitions)
    state_during, state_after = transitions.state_during[rows.source_row], transitions.state_after[rows.source_row]
    if (is_discontinuous := ~rows.is_first & (state_during != np.roll(state_after, 1))).any():
        row_labels = rows.covariates.index[rows.source_row[is_discontinuous]]
        raise DataError(
            f"Subjects {rows.format_ids(is_discontinuous)} have a row that does not start in the state in which their "
            f"previous row ended (rows {format_truncated_list(row_labels)}). Check the states, and whether the "
            "transition flag is happened= or not_happened=."
        )
    # An episode that is ended by death lasts to the exit.
    transition_time = pd.Series(np.where(rows.cause == CENSORED, rows.time, np.inf)).where(state_during != state_after)
    state_ends = transition_time.groupby(rows.subject).bfill().fillna(np.inf).to_numpy()
    next_state_ends = np.where(rows.is_last, np.inf, np.roll(state_ends, -1))
    entry_end = np.full(len(rows.covariates), np.nan)
    first_episode_end = np.where(state_during == _AT_RISK, np.nan, state_ends)[rows.is_first]
    entry_end[rows.source_row] = first_episode_end[rows.subject]
    return replace(rows, end=np.where(rows.has_recurrence, next_state_ends, np.nan), entry_end=entry_end)


def _select_interval_rows(rows: Rows, transitions: _Transitions) -> Rows:
    """Keep one row per interval: that of the observed transition, if there is a row for each possible one."""
    keys = pd.DataFrame(
        {"subject": rows.subject, "start": rows.start, "time": rows.time, "state": transitions.state_during}
    )
    # Zero-length intervals at one time keep the order of the table.
    interval = keys.groupby(list(keys), sort=False).ngroup().to_numpy()
    is_observed = transitions.changes_state | rows.is_dropout
    rows = rows[np.lexsort((~is_observed, interval, rows.time, keys.start, rows.subject))]
    interval = interval[rows.source_row]
    is_first = mark_group_starts(interval)
    if (is_extra_transition := is_observed[rows.source_row] & ~is_first).any():
        raise DataError(
            f"Subjects {rows.format_ids(is_extra_transition)} have several transitions from one interval. If there is "
            "a row for each possible transition, give the flag of the observed one as happened=."
        )
    # Such a column describes the transitions and not the subject, so no value of it holds for the interval.
    transition_columns = [
        name for name, column in rows.covariates.items() if mark_changes(column.iloc[rows.source_row], interval).any()
    ]
    note = f"columns set aside that differ between transitions ({format_truncated_list(transition_columns)})"
    rows = replace(rows[is_first], covariates=rows.covariates.drop(columns=transition_columns))
    return rows.add_note(note, len(transition_columns))
