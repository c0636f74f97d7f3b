"""The row filters `where`, `subjects_where` and `measurements_where`, and the counts of what they exclude."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, collect_errors, escape_controls, format_truncated_list
from gapmed_bayes.data import value_parsing
from gapmed_bayes.data.conditions import format_condition, split_condition
from gapmed_bayes.data.dates import mark_dates
from gapmed_bayes.data.follow_up import CENSORED, OUTSIDE_FILTER
from gapmed_bayes.data.layouts.event_codes import mark_codes
from gapmed_bayes.data.layouts.options import Layout
from gapmed_bayes.data.layouts.rows import Rows, factorize_ids
from gapmed_bayes.data.readers.table import Table
from gapmed_bayes.data.value_parsing import NO_MATCH, match_keys

_MAX_LISTED_VALUES = 20


@dataclass(frozen=True, eq=False)
class SubjectSelection:
    """All the `ids` of a filtered table, with masks of the subjects who lost all their rows, or a possible exit row."""

    ids: np.ndarray
    is_excluded: np.ndarray
    lost_exit_row: np.ndarray

    def drop_excluded_rows(self, table: Table, noun: str, layout: Layout) -> Table:
        """Drop the excluded subjects' rows from another table. `noun` says what its rows are, for the notes."""
        if not self.is_excluded.any():
            return table
        subject, table_ids = _factorize_present_ids(table, layout)
        matches = match_keys(table_ids, self.ids, "Some ids in the two tables")
        is_excluded = _select_by_subject(self.is_excluded, matches)
        return table.drop_rows(_select_by_subject(is_excluded, subject), f"{noun} of subjects {OUTSIDE_FILTER}")

    def validate_exits(self, rows: Rows) -> None:
        """Raise a `DataError` if the filter left a subject's sorted `rows` to end at a recurrence, not at the exit."""
        if not self.lost_exit_row.any():
            return
        lost_exit_row = self.lost_exit_row[match_keys(rows.ids, self.ids, "Some ids")][rows.subject]
        ends_at_recurrence = rows.is_last & rows.has_recurrence & (rows.cause == CENSORED) & ~rows.is_dropout
        if (is_truncated := lost_exit_row & ends_at_recurrence).any():
            raise DataError(
                f"where= leaves subjects {rows.format_ids(is_truncated)} without their row of death or censoring, so "
                "their follow-up would end at a recurrence. Add the values of those rows to where=. To ignore one "
                "type of event, give its code as censored=."
            )


def filter_rows(table: Table, option: str, noun: str, layout: Layout) -> Table:
    """Apply the filter `option` to a table of events or measurements, whose rows are called `noun` in the notes."""
    is_kept = _mark_kept_rows(table, option, layout)
    return table.drop_rows(~is_kept, f"{noun} {_describe_filter(option, layout)}")


def filter_subjects(table: Table, layout: Layout) -> tuple[Table, SubjectSelection]:
    """Apply its filter to the table that has the subjects' exits. Count the subjects and deaths that it excludes."""
    option = "where" if layout.subjects is None else "subjects_where"
    is_kept = _mark_kept_rows(table, option, layout)
    if is_kept.all():
        return table, SubjectSelection(np.empty(0), np.empty(0, bool), np.empty(0, bool))
    subject, ids = _factorize_present_ids(table, layout)

    def mark_subjects(row_mask: np.ndarray) -> np.ndarray:
        return np.bincount(subject[row_mask & (subject != NO_MATCH)], minlength=len(ids)) > 0

    is_excluded = ~mark_subjects(is_kept)
    is_incomplete = mark_subjects(~is_kept) & ~is_excluded
    if is_incomplete.any() and (layout.gap or layout.holes):
        raise DataError(
            f"where= removes some rows of subjects {format_truncated_list(ids[is_incomplete])} and keeps others, which "
            f"would change the times that {'gap=' if layout.gap else 'holes='} derives from consecutive rows. Filter "
            "on columns that are constant within subjects."
        )
    is_terminal = _mark_event_rows(table, layout.terminal_codes, layout)
    lost_death = mark_subjects(is_terminal) & ~mark_subjects(is_terminal & is_kept)
    outside = _describe_filter(option, layout)
    counts = {
        f"subjects {outside}": is_excluded.sum(),
        f"terminal events of subjects {OUTSIDE_FILTER}": np.sum(lost_death & is_excluded),
        f"rows of the remaining subjects {outside}": np.sum(~is_kept & ~_select_by_subject(is_excluded, subject)),
        f"terminal events in rows {OUTSIDE_FILTER}, whose subjects remain as censored": np.sum(
            lost_death & ~is_excluded
        ),
    }
    lost_exit_row = np.zeros(len(ids), bool)
    if layout.exit is None:
        is_exit_row = is_terminal | ~_mark_event_rows(table, layout.recurrent_codes, layout)
        lost_exit_row = mark_subjects(is_exit_row & ~is_kept) & ~is_excluded
    notes = table.notes | {note: int(count) for note, count in counts.items() if count}
    kept = replace(table.drop_rows(~is_kept, outside), notes=notes)
    return kept, SubjectSelection(ids, is_excluded, lost_exit_row)


def _mark_kept_rows(table: Table, option: str, layout: Layout) -> np.ndarray:
    """Mark the rows that meet every condition of the filter `option`. Raise a `DataError` if there are none."""
    with collect_errors(f"{option}: ") as attempt:
        masks = [attempt(_mark_condition, table, *item) for item in getattr(layout, option).items()]
    is_kept = np.all([np.ones(len(table), bool), *masks], axis=0)
    if masks and not is_kept.any():
        raise DataError(
            f"{option}: No row meets all the conditions {_format_conditions(option, layout)}. Remove or widen one."
        )
    return is_kept


def _mark_condition(table: Table, name: str, condition: tuple) -> np.ndarray:
    """Mark the rows that meet `condition`. Raise a `DataError` if one of its levels or ranges matches no row."""
    column = table[name]
    levels, ranges = split_condition(condition)
    masks = [*(mark_codes(table, name, [level]) for level in levels), *(each.mark_values(column) for each in ranges)]
    for alternative, mask in zip([*levels, *ranges], masks, strict=True):
        if not mask.any():
            raise DataError(f"No row has {alternative!r} in column {column.name!r}. {_describe_values(column)}")
    return np.any(masks, axis=0)


def _describe_values(column: pd.Series) -> str:
    values = column.dropna().drop_duplicates().sort_values().tolist()
    if value_parsing.is_numeric(column) and len(values) > _MAX_LISTED_VALUES:
        return f"Its values are numbers from {values[0]:g} to {values[-1]:g}."
    values += [""] if column.hasnans else []
    return f"Its values are: {format_truncated_list(map(repr, values), _MAX_LISTED_VALUES) or 'none'}."


def _describe_filter(option: str, layout: Layout) -> str:
    return f"{OUTSIDE_FILTER} (which keeps {escape_controls(_format_conditions(option, layout))})"


def _format_conditions(option: str, layout: Layout) -> str:
    """Return the filter as text. Ids are not listed, since the notes appear in reports."""
    return "; ".join(
        f"listed values of {name}" if name.casefold() == layout.id.casefold() else format_condition(name, condition)
        for name, condition in getattr(layout, option).items()
    )


def _factorize_present_ids(table: Table, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's subject index, or `NO_MATCH` if its id is missing, and the sorted ids."""
    column = table.get_codes(layout.id)
    is_present = column.notna().to_numpy()
    subject = np.full(len(table), NO_MATCH)
    subject[is_present], ids = factorize_ids(column[is_present])
    return subject, ids


def _select_by_subject(subject_mask: np.ndarray, subject: np.ndarray) -> np.ndarray:
    """Return `subject_mask[subject]`, which is False for `NO_MATCH`."""
    return np.append(subject_mask, False)[subject]


def _mark_event_rows(table: Table, declared: list, layout: Layout) -> np.ndarray:
    """Mark the rows that record one of the `declared` codes, flags or dates of death.

    Excluded rows need not be valid, so an undeclared code or a blank flag is no event here, and no error.
    """
    code_column = layout.subjects_status or layout.code_column
    is_event = np.zeros(len(table), bool)
    if code_column and table.has_column(code_column):
        is_event = mark_codes(table, code_column, declared)
    else:
        for name in filter(table.has_column, map(str, declared)):
            is_event |= _mark_set_flags(table, name) | mark_dates(table[name])
    if layout.exit is None:
        for flag in layout.flag_columns.values():
            is_event &= _mark_set_flags(table, flag, value=not layout.not_happened)
    return is_event


def _mark_set_flags(table: Table, name: str, value: bool = True) -> np.ndarray:
    """Mark the rows whose flag has `value`. Yes/no labels take precedence over their codes."""
    column = table[name] if value_parsing.is_flag(table[name]) else table.get_codes(name)
    return value_parsing.mark_flag_value(column, value)
