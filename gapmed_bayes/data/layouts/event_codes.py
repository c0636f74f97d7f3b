"""Detection of the rows that end in a recurrence or a death, from status codes or from 0/1 columns."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, ModelError, format_truncated_list, format_unknown_name
from gapmed_bayes.data import value_parsing
from gapmed_bayes.data.dates import mark_dates, mark_far_future_dates
from gapmed_bayes.data.follow_up import CENSORED
from gapmed_bayes.data.layouts.options import Layout
from gapmed_bayes.data.readers.table import Table
from gapmed_bayes.data.value_parsing import normalize_code

# Words for the absence of an event, in a column's name or in a value's label.
_CENSORING_PATTERN = re.compile(
    r"cnsr|(?<!not)(?<!not.)(?<!death.)(?<![a-z])"
    r"(cens|censor|censored|censoring|alive|living|survived|survivor)(?![a-z])|(?<![a-z])death.cens(or|ored|oring)?$"
)
FLAGS_AS_DECLARED_ADVICE = "If the declaration is correct, give assume='flags_as_declared'."


def mark_observed_events(table: Table, time_column: str, layout: Layout) -> np.ndarray:
    """Mark the rows whose event happened, according to the flag of `time_column`. Without a flag, mark all rows."""
    if (flag := layout.flag_columns.get(time_column)) is None:
        return np.ones(len(table), bool)
    # A row with neither a time nor a flag has no event, and its blank flag is not an error.
    has_value = value_parsing.mark_non_blank(table[time_column]) | value_parsing.mark_non_blank(table[flag])
    rows = table.drop_rows(~has_value, "blank")
    happened = np.zeros(len(table), bool)
    if layout.not_happened:
        happened[has_value] = ~_read_censoring_flag(rows, flag)
    else:
        happened[has_value] = _read_event_flag(rows, flag, layout)
    return happened


def mark_recurrences(table: Table, layout: Layout, happened: np.ndarray) -> np.ndarray:
    """Return a mask of recurrences with shape (rows, event types)."""
    if layout.status:
        # In a table of events, the codes of exits mark rows that are not recurrences, as those of other events do.
        exit_groups = [] if layout.subjects_status else [*layout.terminal.values(), layout.censored, layout.dropout]
        declared_groups = [*exit_groups, *layout.intercurrent.values()]
        declared_codes = {normalize_code(code) for codes in declared_groups for code in codes}
        other_codes = tuple(_find_excluded_codes(table, layout) - declared_codes)
        return _mark_groups_by_status(table, layout, layout.recurrent, [*declared_groups, other_codes], happened)
    return _mark_groups_by_flag(table, layout.recurrent, _read_event_flag, layout) & happened[:, None]


def mark_event_table_recurrences(events: Table, layout: Layout, happened: np.ndarray) -> np.ndarray:
    """Return the mask of recurrences for a table of events.

    Every row whose event happened is a recurrence, unless `layout.recurrent` specifies which are.
    """
    if not any(layout.recurrent.values()) and len(layout.recurrent) == 1:
        if layout.status and layout.status not in layout.flag_columns.values():
            raise ModelError(f"The table of events has the column {layout.status!r}: give the recurrent= codes.")
        return happened[:, None]
    return mark_recurrences(events, layout, happened)


def parse_causes(table: Table, layout: Layout, happened: np.ndarray) -> np.ndarray:
    """Return each row's index into the causes of death, or `CENSORED`. Raise a `DataError` if a row has several."""
    if layout.status:
        event_groups = [] if layout.is_wide or layout.subjects_status else [*layout.recurrent.values()]
        event_groups += [] if layout.exit else layout.intercurrent.values()
        has_cause = _mark_groups_by_status(
            table, layout, layout.terminal, [*event_groups, layout.censored, layout.dropout], happened
        )
    else:
        has_cause = _mark_groups_by_flag(table, layout.terminal, _read_death_flag, layout) & happened[:, None]
    if (has_multiple_causes := has_cause.sum(axis=1) > 1).any():
        raise DataError(
            f"Rows {format_truncated_list(table.frame.index[has_multiple_causes])} have more than one cause of death "
            "in terminal=. Record one cause per row."
        )
    return np.where(has_cause.any(axis=1), has_cause.argmax(axis=1), CENSORED)


def mark_intercurrent_events(table: Table, layout: Layout, happened: np.ndarray) -> np.ndarray:
    """Return a mask of intercurrent events with shape (rows, intercurrent events)."""
    masks = [mark_declared_rows(table, codes, layout) & happened for codes in layout.intercurrent.values()]
    return np.array(masks, bool).reshape(-1, len(table)).T


def mark_declared_rows(table: Table, declared: tuple, layout: Layout) -> np.ndarray:
    """Mark the rows with one of the `declared` codes or, without a column of codes, with one of those flags set."""
    if not declared:
        return np.zeros(len(table), bool)
    if layout.code_column:
        return mark_codes(table, layout.code_column, declared)
    return np.any([_parse_labelled_flag(table, name) for name in list_flag_names(declared)], axis=0)


def list_flag_names(declared: Iterable[object]) -> list[str]:
    """Return values of `intercurrent` or `dropout` as column names, or raise a `ModelError` if one is not a string."""
    if codes := [name for name in declared if not isinstance(name, str)]:
        raise ModelError(
            f"intercurrent= and dropout= must be column names here; got {codes}. Codes require status=, which must be "
            "a column of the events' rows for intercurrent=, and of the exits' rows for dropout=."
        )
    return list(map(str, declared))


def find_death_date_columns(table: Table, layout: Layout) -> list[str]:
    """Return the names of the terminal columns that hold dates of death instead of flags."""
    names = [] if layout.code_column else list_column_names(layout.terminal)
    return [name for name in names if mark_dates(table[name]).any()]


def count_flag_notes(table: Table, flag_columns: list[str], layout: Layout) -> Counter[str]:
    """Count the blanks in `flag_columns` that are read as false, and the dates that are read as death at the exit."""
    notes = Counter[str]()
    death_date_columns = find_death_date_columns(table, layout)
    for name in flag_columns:
        is_present = value_parsing.mark_non_blank(table[name])
        if name not in death_date_columns:
            notes[f"blanks in {name!r} read as no"] = int(np.sum(~is_present))
        elif not layout.entry:
            notes[f"dates in {name!r} read as death at the exit"] = int(np.sum(is_present))
    return notes


def mark_codes(table: Table, name: str, requested: Iterable[object]) -> np.ndarray:
    """Mark the rows whose value is in `requested`. A labelled column is matched by its labels or by its codes."""
    table.validate_codes(name)
    label_indices, labels = value_parsing.factorize_codes(table[name])
    code_indices, codes = value_parsing.factorize_codes(table.get_codes(name))
    requested = list(requested)
    # A fraction has lost its trailing zeros: 250.10 is 250.1.
    fractions = pd.Series([code for code in requested if isinstance(code, float) and code % 1], dtype=float, name=name)
    if len(fractions) and not value_parsing.is_numeric(table.get_codes(name)):
        requested += list(value_parsing.align_levels(fractions, list(dict.fromkeys(codes)), f"Some codes for {name!r}"))
    normalized = [normalize_code(code) for code in requested]
    file_labels = table.value_labels.get(str(table[name].name), {})
    # Codes that share a file label are displayed with distinct labels, but the shared label matches them all.
    label_codes = [normalize_code(code) for code, label in file_labels.items() if normalize_code(label) in normalized]
    non_label_codes = [code for code in normalized if code not in labels]
    is_requested = np.isin(codes, [*non_label_codes, *label_codes])
    distinct = np.unique(codes)
    for code in set(non_label_codes) - set(codes):  # the column may write it with other zeros
        matches = value_parsing.match_keys([code], distinct, f"Some codes of {name!r}")
        is_requested |= np.isin(codes, distinct[matches[matches != value_parsing.NO_MATCH]])
    return np.isin(labels, normalized)[label_indices] | is_requested[code_indices]


def validate_distinct_codes(code_groups: Iterable[tuple]) -> None:
    """Raise a `ModelError` if a status code occurs more than once in `code_groups`."""
    declared = Counter(normalize_code(code) for codes in code_groups for code in codes)
    if duplicates := [code for code, count in declared.items() if count > 1]:
        raise ModelError(
            f"The status code {format_truncated_list(duplicates)} is declared more than once. Give each code one role; "
            "the default of censored= is 0."
        )


def list_column_names(*groups: dict[str, tuple]) -> list[str]:
    """Return the column names in `groups`, or raise a `ModelError` if one is not a string."""
    names = [name for group in groups for names in group.values() for name in names]
    if not all(isinstance(name, str) for name in names):
        raise ModelError(
            f"Without status=, recurrent= and terminal= must be column names; got {names}. If these are codes, name "
            "their column with status=."
        )
    return names


def format_value_counts(column: pd.Series) -> str:
    """Return the most frequent values as text, each with its row count."""
    counts = column.astype(object).fillna("(missing)").value_counts()
    return format_truncated_list(f"{code!r} in {row_count} rows" for code, row_count in counts.items())


def is_censoring_term(text: object) -> bool:
    """Return whether a column name or a value label denotes censoring or survival."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(text))  # isAlive is two words
    return bool(_CENSORING_PATTERN.search(spaced.casefold()))


def _mark_groups_by_flag(
    table: Table, groups: dict[str, tuple], read_flag: Callable[[Table, str, Layout], np.ndarray], layout: Layout
) -> np.ndarray:
    """Return a (rows, groups) mask of the rows in which any flag column of the group is set."""
    list_column_names(groups)  # raises if `groups` has codes instead of column names
    by_group = [np.any([read_flag(table, name, layout) for name in names], axis=0) for names in groups.values()]
    return np.column_stack(by_group)


def _parse_labelled_flag(table: Table, name: str) -> np.ndarray:
    """Parse a flag column. Yes/no labels take precedence over their codes, which may be 1 and 2."""
    return value_parsing.parse_flags(table[name] if value_parsing.is_flag(table[name]) else table.get_codes(name))


def _read_event_flag(table: Table, name: str, layout: Layout) -> np.ndarray:
    """Parse an event flag. Raise a `DataError` if its name or labels denote censoring, unless `assume` allows it."""
    is_event = _parse_labelled_flag(table, name)
    descriptions = [name, *table[name][is_event].unique()]
    if "flags_as_declared" not in layout.assume and any(map(is_censoring_term, descriptions)):
        raise DataError(
            f"The name or labels of column {name!r} suggest that it marks censoring, but it is declared as an event "
            f"flag. Declare its codes, as in status={name!r}, terminal=0, censored=1; or, with a column of times or "
            f"endpoint types, give not_happened={name!r}. {FLAGS_AS_DECLARED_ADVICE}"
        )
    return is_event


def _read_death_flag(table: Table, name: str, layout: Layout) -> np.ndarray:
    """Mark the deaths in a column that holds either flags or dates of death."""
    column = table[name]
    is_date = mark_dates(column)
    if not is_date.any():
        return _read_event_flag(table, name, layout)
    if "flags_as_declared" not in layout.assume and is_censoring_term(name):
        raise DataError(
            f"The name of column {name!r} suggests censoring dates. Give the dates of death as terminal=. "
            f"{FLAGS_AS_DECLARED_ADVICE}"
        )
    if (is_invalid := value_parsing.mark_non_blank(column) & (~is_date | mark_far_future_dates(column))).any():
        raise DataError(
            f"Column {name!r} must contain a date of death or a blank; got {format_truncated_list(column[is_invalid])} "
            f"in rows {format_truncated_list(column.index[is_invalid])}."
        )
    return is_date


def _read_censoring_flag(table: Table, name: str) -> np.ndarray:
    """Mark the censored rows. Any positive code counts, since CDISC's CNSR numbers the censoring reasons from 1."""
    column = table.get_codes(name)
    if value_parsing.is_numeric(column) and not value_parsing.is_flag(table[name]) and column.isin(range(100)).all():
        return (column > 0).to_numpy(bool)
    return _parse_labelled_flag(table, name)


def _find_excluded_codes(table: Table, layout: Layout) -> set[str]:
    """Return the normalised status codes of the events that `layout.other_events` excludes."""
    if layout.other_events != ("drop",):
        return set(map(normalize_code, layout.other_events or ()))
    name = str(layout.status)
    # A misspelt code in `recurrent` would cause its events to be dropped with the other events.
    for code in layout.recurrent_codes:
        if len(table) and not mark_codes(table, name, [code]).any():
            problem = format_unknown_name(f"code of {name!r}", code, table[name].dropna().unique().tolist())
            raise DataError(
                f"{problem} If no such event occurred, give other_events= the codes to exclude, in place of 'drop'."
            )
    others = table[name][~mark_codes(table, name, layout.recurrent_codes)]
    return {"" if pd.isna(code) else normalize_code(code) for code in others.unique()}


def _mark_groups_by_status(
    table: Table, layout: Layout, groups: dict[str, tuple], other_code_groups: list[tuple], happened: np.ndarray
) -> np.ndarray:
    """Return a (rows, groups) mask of the group that each row's status code is in.

    `other_code_groups` has the other valid codes. An undeclared code raises a `DataError`.
    """
    name = str(layout.status)
    code_groups = [*groups.values(), *other_code_groups]
    validate_distinct_codes(code_groups)
    column = table[name]
    is_cdisc_flag = "CNSR" in str(column.name).upper() and "flags_as_declared" not in layout.assume
    if is_cdisc_flag and "0" in map(normalize_code, layout.censored):
        raise DataError(
            f"In CDISC's {column.name!r}, 0 marks the event and 1 censoring: give terminal=0, censored=1. "
            f"{FLAGS_AS_DECLARED_ADVICE}"
        )
    declared = [code for codes in code_groups for code in codes]
    if (is_undeclared := happened & ~mark_codes(table, name, declared)).any():
        advice = "Give each as recurrent=, terminal= or censored=."
        if layout.subjects is not None and groups is layout.recurrent:
            advice = "Give each as recurrent=, or exclude them: other_events= takes their codes, or 'drop' for all."
        raise DataError(
            f"Column {column.name!r} has codes that were not declared: {format_value_counts(column[is_undeclared])}"
            f" (rows {format_truncated_list(column.index[is_undeclared])}). {advice}"
        )
    in_group = np.column_stack([happened & mark_codes(table, name, group) for group in code_groups])
    if (has_several_roles := in_group.sum(axis=1) > 1).any():
        raise ModelError(
            f"Codes of {column.name!r} are declared more than once, under different spellings or labels: "
            f"{format_value_counts(column[has_several_roles])}. Give each code one role; the default of censored= is 0."
        )
    return in_group[:, : len(groups)]
