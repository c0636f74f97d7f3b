"""Inspection of a data file whose layout is not yet known: its columns, its codes, and options to read it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from gapmed_bayes.core.formatting import format_toml_value
from gapmed_bayes.data.readers.sources import read_table
from gapmed_bayes.data.readers.table import FileOptions
from gapmed_bayes.data.schema_inference import contents, layouts
from gapmed_bayes.data.schema_inference.column_names import has_few_values
from gapmed_bayes.data.schema_inference.suggestions import Suggestion
from gapmed_bayes.data.value_parsing import is_numeric

_MAX_CODE_COUNT = 20


def read_frame(path: Path) -> pd.DataFrame:
    """Read a data file without interpreting its columns.

    Parameters
    ----------
    path : pathlib.Path
        A file in any format that `read_events` reads.

    Returns
    -------
    pandas.DataFrame
        The file's rows.
    """
    return read_table(path, FileOptions()).frame


def suggest_options(
    events: pd.DataFrame, subjects: pd.DataFrame | None, measurements: pd.DataFrame | None
) -> tuple[str, dict[str, list[Suggestion]]]:
    """Suggest the options of an analysis from the names and values of the columns.

    Parameters
    ----------
    events : pandas.DataFrame
        The table of events.
    subjects : pandas.DataFrame or None
        A second table, with one row per subject.
    measurements : pandas.DataFrame or None
        A table of the markers' values.

    Returns
    -------
    description : str
        The name of the layout.
    groups : dict of str to list of `Suggestion`
        The suggestions, by their group in an analysis file.
    """
    if subjects is None:
        layout = layouts.suggest_one_table_options(events)
    else:
        layout = layouts.suggest_two_table_options(events, subjects)
    tables = {"where": events, "subjects_where": subjects, "measurements_where": measurements}
    has_dates = any(suggestion.option == "entry" for suggestion in layout.times)
    return layout.description, {
        "times": layout.times,
        "codes": layout.codes,
        "filters": [contents.suggest_filter(option, frame) for option, frame in tables.items() if frame is not None],
        "processes": layout.processes,
        "markers": contents.suggest_marker_options(measurements, has_dates),
        "extra_options": layout.extra_options,
        "fit_options": contents.suggest_fit_options(events if subjects is None else subjects, layout.time_columns),
    }


def describe_columns(frame: pd.DataFrame) -> list[str]:
    """Describe each column by its codes and their counts, or else by its range or number of distinct values.

    Parameters
    ----------
    frame : pandas.DataFrame
        The table to describe.

    Returns
    -------
    list of str
        One line per column.
    """
    return [_describe_column(name, column, is_status=False) for name, column in frame.items()]


def describe_codes(path: Path, id: str, status_columns: Sequence[str], **file_options: Any) -> list[str]:
    """List the most frequent codes in a file's status columns.

    Parameters
    ----------
    path : pathlib.Path
        The data file.
    id : str
        The column of subject ids.
    status_columns : sequence of str
        The columns to describe. If the file has none of them, all columns with few values are described.
    **file_options
        `sheet`, `encoding` and `decimal`, as in `read_events`.

    Returns
    -------
    list of str
        One line per column.
    """
    table = read_table(path, FileOptions(**file_options), id)
    names = [name for name in status_columns if table.has_column(name)]
    names = names or [name for name, column in table.frame.items() if has_few_values(column)]
    return [_describe_column(name, table[name], is_status=True) for name in names]


def _describe_column(name: str, column: pd.Series, *, is_status: bool) -> str:
    counts = column.value_counts()
    if has_few_values(column):
        values = _format_code_counts(counts.sort_index())
    elif is_status or (not is_numeric(column) and len(counts) <= _MAX_CODE_COUNT):
        values = _format_code_counts(counts.head(_MAX_CODE_COUNT))
        values += f" and {len(counts) - _MAX_CODE_COUNT:,} more" if len(counts) > _MAX_CODE_COUNT else ""
    elif is_numeric(column):
        values = f"numbers from {column.min():g} to {column.max():g}"
    else:
        values = f"{len(counts):,} distinct values"
    missing = f"; {column.isna().sum():,} missing" if column.hasnans else ""
    return f"{format_toml_value(name)}: {values}{missing}"


def _format_code_counts(counts: pd.Series) -> str:
    return ", ".join(f"{format_toml_value(code)} ({row_count:,} rows)" for code, row_count in counts.items())
