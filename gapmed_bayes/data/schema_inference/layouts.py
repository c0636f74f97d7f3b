"""Suggested options for the layout of one table, or of a table of events beside one of subjects."""

import pandas as pd

from gapmed_bayes.data import value_parsing
from gapmed_bayes.data.layouts.event_codes import is_censoring_term
from gapmed_bayes.data.schema_inference import column_names, wide_rows
from gapmed_bayes.data.schema_inference.column_names import (
    contains_dates,
    find_matching_column,
    has_few_values,
    list_matching_columns,
)
from gapmed_bayes.data.schema_inference.suggestions import (
    LayoutSuggestions,
    Suggestion,
    suggest_column,
    suggest_from_candidates,
    suggest_time_options,
    suggest_unconfirmed,
)
from gapmed_bayes.data.time_tolerance import DIFFERENCE_TOLERANCE

# Times since entry increase over a subject's rows. Lengths of rows decrease about half of the time.
_MAX_DECREASING_FRACTION = 0.2


def suggest_one_table_options(frame: pd.DataFrame) -> LayoutSuggestions:
    """Return the suggested options for one table."""
    id = find_matching_column(column_names.ID, frame)
    start = find_matching_column(column_names.START, frame)
    time = find_matching_column(column_names.STOP_WITH_START if start else column_names.STOP, frame)
    start = start if time else None
    if id and not start and wide_rows.is_wide(frame, id):
        return wide_rows.suggest_options(frame, id, _suggest_common_options(frame))
    from_state = find_matching_column(column_names.FROM_STATE, frame)
    to_state = find_matching_column(column_names.TO_STATE, frame)
    is_multi_state = bool(start and from_state and to_state and _are_states(frame[from_state], frame[to_state]))
    end = None if is_multi_state else _find_end_column(frame, column_names.END)
    columns = [
        suggest_column("id", id, "the subject"),
        suggest_column("time", time, "time since entry at the row's end, not the row's length"),
        suggest_column("start", start, "the rows' start times. Time-varying covariates need them."),
        *suggest_time_options(frame, has_dates=bool(time and contains_dates(frame[time]))),
    ]
    processes = [
        Suggestion("intercurrent", {"switch": "?"}, "the code or 0/1 column of an event such as a treatment switch"),
        Suggestion("dropout", "?", "the codes or 0/1 column of an exit that is neither death nor the study's end"),
    ]
    if is_multi_state:
        description = "multi-state rows"
        codes = _suggest_state_options(frame, str(from_state), str(to_state))
        processes = [Suggestion("dropout", "?", "the state of an exit that is neither death nor the study's end")]
    elif id and not start and (endpoint := _find_endpoint_column(frame, id)):
        description = "a row for each endpoint"
        codes = _suggest_endpoint_options(frame, endpoint)
    else:
        description = "start-stop rows" if start else "a row for each event or exit"
        codes = _suggest_status_options(frame)
        if id and time and not start and _has_non_increasing_times(frame, id, time):
            columns[1:2] = [
                Suggestion("time", time, "if it is the time at the row's end. It does not increase within subjects."),
                Suggestion("gap", time, "instead of time, if it is the row's length"),
            ]
    extra_options = _suggest_interval_options(frame, id, start, time, bool(end)) if id and start and time else []
    if end:
        extra_options += _suggest_end_options(end)
    elif is_multi_state:
        extra_options = [suggestion for suggestion in extra_options if suggestion.option == "late_entry"]
    extra_options += _suggest_common_options(frame)
    return LayoutSuggestions(description, columns, codes, processes, extra_options, (end,) if end else ())


def suggest_two_table_options(events: pd.DataFrame, subjects: pd.DataFrame) -> LayoutSuggestions:
    """Return the suggested options for tables of events and subjects."""
    shared_columns = [name for name in events if value_parsing.find_column(name, subjects)]
    exit_candidates = list_matching_columns(column_names.EXIT, subjects)
    has_dates = any(contains_dates(subjects[name]) for name in exit_candidates)
    # CDISC gives both dates and study days, and all times must be of one kind.
    exits = [
        name
        for name in exit_candidates
        if contains_dates(subjects[name]) == has_dates and not value_parsing.is_flag(subjects[name])
    ]
    same_type_columns = events[[name for name in events if contains_dates(events[name]) == has_dates]]
    time = find_matching_column((*column_names.ONSET, *column_names.START, *column_names.STOP), same_type_columns)
    columns = [
        suggest_column(
            "id", find_matching_column(column_names.ID, events[shared_columns]), "the subject, in both tables"
        ),
        suggest_column("time", time, "the event time")
        if time
        else suggest_unconfirmed("time", list_matching_columns(column_names.DURATION, events), "the event time"),
        suggest_from_candidates("exit", exits, "the end of follow-up, among the subjects"),
        *suggest_time_options(subjects, has_dates),
    ]
    codes = [
        suggest_unconfirmed(
            "terminal",
            list_matching_columns(column_names.DEATH, subjects),
            "the subjects' column with a flag, or a date, of death",
        ),
        Suggestion("subjects_status", "?", "or their column of codes: give those as terminal and censored"),
        suggest_unconfirmed(
            "status", _list_code_columns(events), "the events' column of codes, unless every row is a recurrence"
        ),
        Suggestion("recurrent", "?", "its codes for a recurrence; without status, a 0/1 column"),
        Suggestion("other_events", "drop", "excludes the events with any other code"),
    ]
    if flag := find_matching_column((column_names.CDISC_FLAG,), events):
        codes.append(_suggest_flag_option(flag))
    extra_options = [
        Suggestion("after_exit", "drop", "excludes recurrences after the exit"),
        Suggestion("death_after_exit", "censor", "censors at the exit those whose date of death is later"),
        Suggestion("unknown_subjects", "drop", "excludes the events whose id is not in the table of subjects"),
        Suggestion("late_entry", "restart", "counts recurrences before entry as history"),
    ]
    if end := _find_end_column(same_type_columns, (*column_names.END, rf"(stop|end){column_names.TIME_SUFFIX}")):
        extra_options += _suggest_end_options(end)
    processes = [
        Suggestion("intercurrent", {"switch": "?"}, "the events' code, or the subjects' column of times, of a switch"),
        Suggestion("dropout", "?", "the subjects' codes or 0/1 column, of an exit that is not the study's end"),
    ]
    extra_options += _suggest_common_options(subjects)
    description = "a table of events and a table of subjects"
    return LayoutSuggestions(description, columns, codes, processes, extra_options, tuple(exit_candidates))


def _list_code_columns(frame: pd.DataFrame) -> list[str]:
    """Return the columns that are named like a status. A 0/1 column has too few codes to be one."""
    return [
        name for name in list_matching_columns(column_names.STATUS, frame) if not value_parsing.is_flag(frame[name])
    ]


def _suggest_status_options(frame: pd.DataFrame) -> list[Suggestion]:
    code_columns = _list_code_columns(frame)
    flags = [
        name for name in list_matching_columns("|".join(column_names.EVENT_FLAG), frame) if name not in code_columns
    ]
    happened = Suggestion(
        "happened", "?", "if an endpoint has a row even when it did not happen, the flag that marks events"
    )
    return [
        suggest_unconfirmed("status", code_columns, "the column of event codes, unless the events are in 0/1 columns"),
        Suggestion("recurrent", "?", "its codes for a recurrence, or the 0/1 column of recurrences"),
        Suggestion("terminal", "?", 'the same for death. Competing exits: { death = "?", discharge = "?" }'),
        Suggestion("censored", 0, "its codes for censoring"),
        _suggest_flag_option(flags[0]) if code_columns and len(flags) == 1 else happened,
    ]


def _suggest_endpoint_options(frame: pd.DataFrame, endpoint: str) -> list[Suggestion]:
    return [
        suggest_column("status", endpoint, "every subject has a row for each of its endpoints"),
        Suggestion("recurrent", "?", "the endpoint that is a recurrence"),
        Suggestion("terminal", "?", "the endpoint that is death"),
        _suggest_flag_option(find_matching_column(column_names.EVENT_FLAG, frame.drop(columns=endpoint))),
    ]


def _suggest_state_options(frame: pd.DataFrame, from_state: str, to_state: str) -> list[Suggestion]:
    origins, destinations = (set(frame[name].dropna().tolist()) for name in (from_state, to_state))
    transient, absorbing = (
        ", ".join(sorted(map(repr, states))) or "none" for states in (origins, destinations - origins)
    )
    return [
        suggest_column("from_state", from_state, "multi-state rows: the state during the row"),
        suggest_column("to_state", to_state, "the destination state"),
        Suggestion("recurrent", "?", f"the state that is an episode. States that subjects leave: {transient}"),
        Suggestion("terminal", "?", f"the state that is death. States that no subject leaves: {absorbing}"),
        Suggestion("censored", 0, "the code of to_state for censoring, if there is one"),
        _suggest_flag_option(find_matching_column(column_names.EVENT_FLAG, frame)),
    ]


def _suggest_flag_option(name: str | None) -> Suggestion:
    """Suggest `not_happened` if the column name denotes censoring, and otherwise `happened`."""
    if name and is_censoring_term(name):
        return Suggestion("not_happened", name, "if 1 in this flag means that the row's event did not happen")
    description = "if 1 in this flag means that the row's event happened. If it marks censoring, write not_happened."
    return Suggestion("happened", name or "?", description)


def _suggest_interval_options(frame: pd.DataFrame, id: str, start: str, time: str, has_end: bool) -> list[Suggestion]:
    """Suggest options for any late entry and holes in start-stop rows."""
    if not (value_parsing.is_numeric(frame[start]) and value_parsing.is_numeric(frame[time])):
        return [Suggestion("late_entry", "restart", "starts each subject's clock at their first start")]
    rows = pd.DataFrame({"id": frame[id], "start": frame[start], "time": frame[time]}).sort_values(["time", "start"])
    subjects = rows.groupby("id", observed=True)
    late_entry_count = (subjects.start.min() > 0).sum()
    hole_count = (rows.start > subjects.time.shift() * (1 + DIFFERENCE_TOLERANCE)).sum()
    suggestions = []
    if late_entry_count:
        description = f"{late_entry_count:,} subjects start after 0: this starts each one's clock at their own entry"
        suggestions.append(Suggestion("late_entry", "restart", description))
    if hole_count and not has_end:
        description = f"{hole_count:,} rows start after the previous row's end: if each hole is a recurrence's episode"
        suggestions += [
            Suggestion("holes", "episodes", description),
            Suggestion("index_event", "drop", "if an episode that starts at entry was already in progress"),
            Suggestion("index_window", "?", "the time at which those are recorded, if it is not 0"),
            Suggestion("end_window", "?", "an episode that ends within this time of the exit lasts to it"),
        ]
    return suggestions


def _suggest_end_options(end: str) -> list[Suggestion]:
    return [
        suggest_column("end", end, "when the recurrence's episode ends; empty if it lasts to the exit"),
        Suggestion("overlaps", "merge", "reads episodes that overlap as one"),
    ]


def _suggest_common_options(frame: pd.DataFrame) -> list[Suggestion]:
    ties_description = 'for a recurrence at the time of death: "recurrence_first", "separate" or "terminal_only"'
    weights = [
        Suggestion("weights", name, "only if it is a sampling weight")
        for name in list_matching_columns(column_names.WEIGHT, frame)
    ]
    deaths_at_end = Suggestion("deaths_at_end", "censor", "if all who reach the end of the study have a terminal code")
    return [Suggestion("ties", "?", ties_description), deaths_at_end, *weights[:1]]


def _are_states(origins: pd.Series, destinations: pd.Series) -> bool:
    """Return whether two columns have few values, and subjects enter a state of `origins` in `destinations`."""
    origin_codes, destination_codes = (
        set(map(value_parsing.normalize_code, column.dropna().unique())) for column in (origins, destinations)
    )
    return has_few_values(origins) and has_few_values(destinations) and bool(origin_codes & destination_codes)


def _has_non_increasing_times(frame: pd.DataFrame, id: str, time: str) -> bool:
    """Return whether the numbers in `time` often decrease over a subject's rows, or never change."""
    if frame[time].dtype.kind not in "iuf":
        return False
    steps = frame[time].astype(float).groupby(frame[id], observed=True).diff().dropna()
    return not steps.empty and bool((steps < 0).mean() > _MAX_DECREASING_FRACTION or (steps == 0).all())


def _find_end_column(frame: pd.DataFrame, patterns: tuple[str, ...]) -> str | None:
    """Return the column of episode ends, or None. It must hold times, since one named discharge may be a flag."""
    name = find_matching_column(patterns, frame)
    if name is None or value_parsing.is_flag(frame[name]):
        return None
    return name if frame[name].dtype.kind in "iufm" or contains_dates(frame[name]) else None


def _find_endpoint_column(frame: pd.DataFrame, id: str) -> str | None:
    """Return the endpoint column, which has each of its values once for every subject, or None."""
    name = find_matching_column(column_names.ENDPOINT, frame)
    if name is None or frame[name].nunique() < 2 or frame.duplicated([id, name]).any():
        return None
    return name if len(frame) == frame[id].nunique() * frame[name].nunique() else None
