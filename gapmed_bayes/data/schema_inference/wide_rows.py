"""Suggested options for a table with one row per subject and a column of times for each event."""

import re
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pandas as pd

from gapmed_bayes.data import value_parsing
from gapmed_bayes.data.layouts.event_codes import is_censoring_term
from gapmed_bayes.data.schema_inference import column_names
from gapmed_bayes.data.schema_inference.column_names import contains_dates, list_matching_columns
from gapmed_bayes.data.schema_inference.suggestions import (
    LayoutSuggestions,
    Suggestion,
    suggest_column,
    suggest_from_candidates,
    suggest_late_entry,
    suggest_time_options,
    suggest_unconfirmed,
)

_TIME = "|".join([r".*(time|days?|date|dt|dy|months|years)\d*|time.*", *column_names.ONSET, *column_names.END])
_EXIT = rf"{column_names.EXIT}|(d|death|os|surv(ival)?)(time|days?|months|years)|(fu|followup)(months|years)"
# Real tables have a few rows that break a rule, such as a relapse that was last assessed before the exit.
_MIN_AGREEMENT = 0.9


def is_wide(frame: pd.DataFrame, id: str) -> bool:
    """Return whether each subject has one row, with at least two columns of times."""
    return frame[id].is_unique and len(_list_time_columns(frame)) > 1


def suggest_options(frame: pd.DataFrame, id: str, extra_options: list[Suggestion]) -> LayoutSuggestions:
    """Return the suggested options for wide rows. Which event a column of times records is left to the user."""
    time_columns = _list_time_columns(frame)
    exits = _list_exit_columns(frame, time_columns)
    exit = suggest_from_candidates("exit", exits, "the end of follow-up")
    death_columns = list_matching_columns(column_names.DEATH, frame)
    event_columns = [name for name in time_columns if name not in (*exits, *death_columns)]
    has_dates = any(contains_dates(frame[name]) for name in exits or time_columns)
    event_columns = [name for name in event_columns if contains_dates(frame[name]) == has_dates]
    terminal = [name for name in death_columns if value_parsing.is_flag(frame[name]) or contains_dates(frame[name])]
    codes = [
        suggest_unconfirmed("recurrent", event_columns, "the column, or a list of columns, of recurrence times"),
        suggest_unconfirmed("terminal", terminal, "the 0/1 column or date of death, or its codes in status"),
        Suggestion("status", "?", "the column of codes for the exit, if death has no column of its own"),
        Suggestion("censored", 0, "its codes for censoring"),
    ]
    if exit.is_confident and frame[exit.value].dtype.kind in "iuf":
        codes += _suggest_flags(frame.drop(columns=terminal), event_columns, str(exit.value))
    processes = [
        Suggestion("intercurrent", {"switch": "?"}, "the column of times of an event such as a treatment switch"),
        Suggestion("dropout", "?", "the codes or 0/1 column of an exit that is neither death nor the study's end"),
    ]
    times = [suggest_column("id", id, "the subject"), exit, *suggest_time_options(frame, has_dates)]
    after_exit = Suggestion("after_exit", "drop", "excludes recurrences after the exit")
    extra_options = [after_exit, *suggest_late_entry(frame), *extra_options]
    description = "wide rows: one for each subject, with a column of times for each event"
    return LayoutSuggestions(description, times, codes, processes, extra_options, tuple(time_columns))


def _list_time_columns(frame: pd.DataFrame) -> list[str]:
    """Return the columns of times or dates, except those of entry and birth."""
    named = {*list_matching_columns(f"{_TIME}|{_EXIT}", frame), *_list_numbered_time_columns(frame)}
    named -= set(list_matching_columns(rf"{column_names.ENTRY}|age.*|.*(birth|brth).*", frame))
    return [name for name, column in frame.items() if name in named and _contains_times(column)]


def _contains_times(column: pd.Series) -> bool:
    return (column.dtype.kind in "iufm" and not value_parsing.is_flag(column)) or contains_dates(column)


def _list_numbered_time_columns(frame: pd.DataFrame) -> list[str]:
    """Return columns such as oi1 and oi2, each of which is blank or larger than the previous one."""
    by_stem = defaultdict(list)
    for name in frame.select_dtypes("number", exclude="timedelta"):
        if match := re.fullmatch(r"(\D+)\d+", name):
            by_stem[match[1]].append(name)
    return [
        name
        for names in by_stem.values()
        if len(names) > 1 and frame[names[-1]].hasnans
        if all((frame[later].isna() | (frame[later] >= frame[earlier])).all() for earlier, later in pairwise(names))
        for name in names
    ]


def _list_exit_columns(frame: pd.DataFrame, time_columns: list[str]) -> list[str]:
    """Return the columns that are named like an exit. A numeric one must be complete, and the rows' latest time."""
    numbers = frame[[name for name in time_columns if frame[name].dtype.kind in "iuf"]].astype(float)
    latest = numbers.max(axis=1)
    return [
        name
        for name in list_matching_columns(_EXIT, frame[time_columns])
        if name not in numbers or (not numbers[name].hasnans and (numbers[name] == latest).mean() >= _MIN_AGREEMENT)
    ]


def _suggest_flags(frame: pd.DataFrame, event_columns: list[str], exit: str) -> list[Suggestion]:
    """Suggest the flags of the columns that have a time for every subject, which is the exit if nothing happened."""
    flag_columns = [name for name, column in frame.items() if column.nunique() == 2 and value_parsing.is_flag(column)]
    suggestions = []
    for name in event_columns:
        if frame[name].hasnans or frame[name].dtype.kind == "m":
            continue
        is_before_exit = (frame[name] < frame[exit]).to_numpy(bool)
        matches = [flag for flag in flag_columns if _agrees_with_flag(is_before_exit, frame[flag])]
        option = "not_happened" if len(matches) == 1 and is_censoring_term(matches[0]) else "happened"
        flag = matches[0] if len(matches) == 1 else "?"
        description = f"every subject has a time in {name!r}, so a flag must say whether the event happened"
        suggestions.append(Suggestion(option, {name: flag}, description))
    return suggestions


def _agrees_with_flag(is_before_exit: np.ndarray, flag: pd.Series) -> bool:
    """Return whether `flag` marks the times before the exit, both among those times and among the others."""
    happened = value_parsing.mark_flag_value(flag, not is_censoring_term(flag.name))
    groups = [happened[is_before_exit], ~happened[~is_before_exit]]
    return all(len(agrees) and agrees.mean() >= _MIN_AGREEMENT for agrees in groups)
