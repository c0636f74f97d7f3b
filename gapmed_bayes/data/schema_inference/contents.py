"""Suggested options that do not depend on the layout: row filters, markers and missing covariates."""

import pandas as pd

from gapmed_bayes.core.errors import format_truncated_list
from gapmed_bayes.data.schema_inference import column_names
from gapmed_bayes.data.schema_inference.column_names import contains_dates, find_matching_column, list_matching_columns
from gapmed_bayes.data.schema_inference.suggestions import Suggestion, suggest_column, suggest_from_candidates

_ANALYSIS_FLAG = r"(saf|itt|fas|pprot|eff|trtem|anl\d+)fl"
_MEASUREMENT_TIME = r"ad[ty]|lbd(y|tc)|(visit|lab|obs)?(time|days?|date|weeks?|months?|years?)"
_MEASUREMENT_NAME = (r"paramcd", r"(lb|vs)?test(cd|code)?", r"param(eter)?|marker|analyte|variable")
_MEASUREMENT_VALUE = (r"aval", r"(lb|vs)stresn", r"value|result")
_MAX_LISTED_MARKERS = 12


def suggest_filter(option: str, frame: pd.DataFrame) -> Suggestion:
    """Suggest the row filter `option`, with the first of CDISC's analysis flags if `frame` has any."""
    if flags := list_matching_columns(_ANALYSIS_FLAG, frame):
        description = f"the rows to keep. The table has the flags {format_truncated_list(map(repr, flags))}"
        return Suggestion(option, {flags[0]: "Y"}, description)
    return Suggestion(option, {"?": "?"}, "the rows to keep, by column")


def suggest_marker_options(frame: pd.DataFrame | None, has_dates: bool) -> list[Suggestion]:
    """Suggest the options for a table of measurements. `has_dates` is whether the events' times are dates."""
    time_description = "the time of a measurement, on the same scale as the events' times"
    if frame is None:
        return [
            Suggestion("measurements", "?", "their file. gapmed init --measurements FILE fills in these lines."),
            Suggestion("measurement_time", "?", time_description),
            Suggestion("markers", ["?"], "the columns of values"),
        ]
    times = [
        name for name in list_matching_columns(_MEASUREMENT_TIME, frame) if contains_dates(frame[name]) == has_dates
    ]
    suggestions = [suggest_from_candidates("measurement_time", times, time_description)]
    name, value = (find_matching_column(patterns, frame) for patterns in (_MEASUREMENT_NAME, _MEASUREMENT_VALUE))
    if name and value:
        suggestions.append(suggest_column("measurement_name", name, "the column of parameter codes"))
        suggestions.append(suggest_column("measurement_value", value, "the column of values"))
        candidates = frame[name].value_counts().index.tolist()
    else:
        other_columns = [find_matching_column(column_names.ID, frame), *times]
        numbers = [key for key, column in frame.items() if column.dtype.kind in "iuf" and key not in other_columns]
        candidates = [key for key in numbers if not column_names.has_few_values(frame[key])] or numbers
    choices = format_truncated_list(map(repr, candidates), _MAX_LISTED_MARKERS)
    return [
        *suggestions,
        Suggestion("markers", ["?"], f"the markers to model, among {choices or 'the columns'}"),
        Suggestion("entry_window", "?", "the value at entry is the last one up to this time; 1 if entry is day 1"),
        Suggestion("missing_at_entry", "drop", "excludes the subjects who have no value at entry"),
        Suggestion("measurements_after_exit", "drop", "excludes measurements after the exit"),
        Suggestion("simultaneous_measurements", "mean", "combines two values at one time"),
    ]


def suggest_fit_options(frame: pd.DataFrame, time_columns: tuple[str, ...]) -> list[Suggestion]:
    """Suggest the fit's method, and imputation if a column that could be a covariate has missing values."""
    incomplete = [
        name
        for name, column in frame.items()
        if column.hasnans and column.nunique() > 1 and name not in time_columns and not contains_dates(column)
    ]
    suggestions = [Suggestion("method", "laplace", "a fast approximation, for a first look")]
    if incomplete:
        names = format_truncated_list(map(repr, incomplete))
        suggestions.append(Suggestion("missing", "impute", f"if the model uses a column with missing values: {names}"))
    return suggestions
