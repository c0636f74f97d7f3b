"""`Suggestion`, and the suggestions that several layouts share."""

from dataclasses import dataclass, replace

import pandas as pd

from gapmed_bayes.data.schema_inference.column_names import ENTRY, contains_dates, list_matching_columns


@dataclass(frozen=True)
class Suggestion:
    """A suggested option of `read_events`. Unless `is_confident`, the user must choose it or fill in its value."""

    option: str
    value: object
    description: str
    is_confident: bool = False


@dataclass(frozen=True)
class LayoutSuggestions:
    """The suggested options for a layout, in the groups of an analysis file.

    `time_columns` hold times, so a missing value in them is no missing covariate.
    """

    description: str
    times: list[Suggestion]
    codes: list[Suggestion]
    processes: list[Suggestion]
    extra_options: list[Suggestion]
    time_columns: tuple[str, ...] = ()


def suggest_column(option: str, name: str | None, description: str) -> Suggestion:
    return Suggestion(option, name or "?", description, is_confident=name is not None)


def suggest_from_candidates(option: str, names: list[str], description: str) -> Suggestion:
    """Suggest the only column in `names`, or list the candidates if there are several."""
    if len(names) > 1:
        return Suggestion(option, "?", f"{description}: perhaps {' or '.join(map(repr, names))}")
    return suggest_column(option, names[0] if names else None, description)


def suggest_time_options(frame: pd.DataFrame, has_dates: bool) -> list[Suggestion]:
    """Suggest `time_unit`, and also `entry` if the times are dates."""
    if not has_dates:
        return [Suggestion("time_unit", "?", 'such as "months"')]
    entries = [name for name in list_matching_columns(ENTRY, frame) if contains_dates(frame[name])]
    return [
        suggest_from_candidates("entry", entries, "the date from which times are measured"),
        Suggestion("time_unit", "?", 'dates need one: "days", "weeks", "months" or "years"'),
    ]


def suggest_late_entry(frame: pd.DataFrame) -> list[Suggestion]:
    """Suggest late entry if a table with no start times has a numeric column that is named like an entry."""
    names = [name for name in list_matching_columns(ENTRY, frame) if frame[name].dtype.kind in "iuf"]
    if not names:
        return []
    return [
        suggest_unconfirmed(
            "start", names, "if this is the time of a late entry, on the same scale as the other times"
        ),
        Suggestion("late_entry", "restart", "starts each subject's clock at that entry"),
    ]


def suggest_unconfirmed(option: str, names: list[str], description: str) -> Suggestion:
    """Return `suggest_from_candidates(...)` for a column whose meaning only the user can confirm."""
    return replace(suggest_from_candidates(option, names, description), is_confident=False)
