"""The rules for intercurrent events and dropout, in any layout."""

import numpy as np

from gapmed_bayes.core.errors import DataError, format_truncated_list
from gapmed_bayes.data.covariates import mark_group_starts
from gapmed_bayes.data.layouts.options import Layout
from gapmed_bayes.data.layouts.rows import SHARED_IDS_ADVICE, Rows


def extract_times(rows: Rows, layout: Layout) -> dict[str, np.ndarray]:
    """Return each subject's time of each intercurrent event in the sorted `rows`, or infinity if there is none."""
    times = {}
    for name, is_event in zip(layout.intercurrent, rows.intercurrent_mask.T, strict=True):
        events = rows[is_event]
        is_first = mark_group_starts(events.subject)
        if (is_before_entry := events.time < 0).any():
            raise DataError(
                f"Subjects {events.format_ids(is_before_entry)} have the intercurrent event {name!r} before their "
                "entry. Remove those subjects, or record it as a covariate instead."
            )
        if not is_first.all() and layout.intercurrent_repeats is None:
            raise DataError(
                f"Subjects {events.format_ids(~is_first)} have the intercurrent event {name!r} more than once. A code "
                "or flag must mark only the row at whose end it happened, and not the rows that follow. To use each "
                "subject's earliest time, give intercurrent_repeats='first'."
            )
        times[name] = np.full(len(rows.ids), np.inf)
        times[name][events.subject[is_first]] = events.time[is_first]
    return times


def mark_dropouts(rows: Rows, died: np.ndarray, layout: Layout) -> np.ndarray | None:
    """Mark the subjects of the sorted `rows` who dropped out, or return None if dropout is not declared.

    Like a terminal flag, a flag of dropout may be on all of a subject's rows.
    """
    if not layout.dropout:
        return None
    dropout_counts = np.bincount(rows.subject, rows.is_dropout)
    is_on_all_rows = (dropout_counts == np.bincount(rows.subject)) & (layout.code_column is None)
    is_before_exit = rows.time < rows.time[rows.is_last][rows.subject]
    if (has_later_rows := rows.is_dropout & is_before_exit & ~is_on_all_rows[rows.subject]).any():
        raise DataError(
            f"Subjects {rows.format_ids(has_later_rows)} have rows after their dropout. Remove those rows. If "
            f"follow-up goes on after it, declare it with intercurrent= instead of dropout=. {SHARED_IDS_ADVICE}"
        )
    dropped_out = dropout_counts > 0
    if (has_both := dropped_out & died).any():
        raise DataError(
            f"Subjects {format_truncated_list(rows.ids[has_both])} have both a dropout and a terminal event. Record "
            "only the one that ended their follow-up."
        )
    return dropped_out
