"""The rows that every layout is converted to, with the subjects' weights and entry times."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, collect_errors, format_truncated_list
from gapmed_bayes.data import dates, value_parsing
from gapmed_bayes.data.covariates import mark_group_starts
from gapmed_bayes.data.follow_up import ZERO_WEIGHT, Recurrences
from gapmed_bayes.data.layouts.options import RESTART_ADVICE, Layout
from gapmed_bayes.data.readers.table import Table
from gapmed_bayes.data.time_tolerance import mark_equal_times
from gapmed_bayes.data.value_parsing import NO_MATCH, format_keys, match_keys

DID_NOT_HAPPEN = "times whose flag says that no event happened"
SHARED_IDS_ADVICE = (
    "If subjects share an id, as when ids are unique only within a site, give id= a column that joins site and number."
)

ENTRY_TIME, PRIOR_RECURRENCES = "entry_time", "prior_recurrences"


@dataclass(frozen=True, eq=False)
class Rows:
    """Event and exit rows. `ids` is sorted, and `subject` indexes it. `recurrence_mask` has a column per event type.

    `end` is the end of the episode that a row's recurrence starts, or infinity if it was blank.
    `source_row` is each row's index in `covariates`, and in the three arrays that hold one value for a subject:
    `weights`, `entry_end` (the end of an episode in progress at entry, or NaN) and `calendar_time` (the entry date, as
    time since the earliest). It also indexes `entry_dates`. `intercurrent_mask` has a column per intercurrent event.
    """

    ids: np.ndarray
    subject: np.ndarray
    time: np.ndarray
    start: np.ndarray | None
    end: np.ndarray | None
    recurrence_mask: np.ndarray
    cause: np.ndarray
    intercurrent_mask: np.ndarray
    is_dropout: np.ndarray
    source_row: np.ndarray
    covariates: pd.DataFrame
    notes: Counter[str]
    weights: np.ndarray | None = None
    entry_end: np.ndarray | None = None
    calendar_time: np.ndarray | None = None
    entry_dates: pd.Series | None = None

    def __getitem__(self, selected: np.ndarray) -> Rows:
        return replace(
            self,
            subject=self.subject[selected],
            time=self.time[selected],
            start=None if self.start is None else self.start[selected],
            end=None if self.end is None else self.end[selected],
            recurrence_mask=self.recurrence_mask[selected],
            cause=self.cause[selected],
            intercurrent_mask=self.intercurrent_mask[selected],
            is_dropout=self.is_dropout[selected],
            source_row=self.source_row[selected],
        )

    def select_subjects(self, is_selected: np.ndarray) -> Rows:
        """Return the rows of the subjects marked in `is_selected`, renumbered from 0."""
        kept = self[is_selected[self.subject]]
        new_index = np.cumsum(is_selected) - 1
        return replace(kept, ids=self.ids[is_selected], subject=new_index[kept.subject])

    def sort_by_time(self) -> Rows:
        """Return the rows sorted by subject and time.

        At equal times, the row with the earliest start is first, then recurrences, exits and deaths.
        """
        start = self.time if self.start is None else self.start
        return self[np.lexsort((~self.has_recurrence, self.cause, start, self.time, self.subject))]

    @property
    def has_recurrence(self) -> np.ndarray:
        return self.recurrence_mask.any(axis=1)

    @property
    def has_intercurrent(self) -> np.ndarray:
        return self.intercurrent_mask.any(axis=1)

    @property
    def is_first(self) -> np.ndarray:
        """The mask of each subject's first row. The rows must be sorted."""
        return mark_group_starts(self.subject)

    @property
    def is_last(self) -> np.ndarray:
        """The mask of each subject's last row. The rows must be sorted."""
        return np.roll(self.is_first, -1)

    @property
    def previous_time(self) -> np.ndarray:
        """The time of the subject's previous row, or 0 on the first. The rows must be sorted."""
        return np.where(self.is_first, 0.0, np.roll(self.time, 1))

    def get_subject_values(self, source_values: np.ndarray) -> np.ndarray:
        """Return the entry of `source_values` for each subject's first row. The rows must be sorted."""
        return source_values[self.source_row[self.is_first]]

    def format_ids(self, mask: np.ndarray) -> str:
        """Return the ids of the subjects with a row in `mask`, for an error message."""
        return format_truncated_list(self.ids[self.subject[mask]])

    def add_note(self, note: str, count: int | np.integer) -> Rows:
        """Return the rows with `count` added to `note`. A count of 0 is not recorded."""
        return replace(self, notes=self.notes + Counter({note: int(count)}))


def require_columns(table: Table, names: Iterable[str | None]) -> list[str]:
    """Return `names` in the table's letter case. Raise one `DataError` for all unknown or unreadable columns."""
    with collect_errors() as attempt:
        columns = [attempt(table.__getitem__, name) for name in names if name is not None]
    return [str(column.name) for column in columns]


def handle_duplicates(table: Table, key_columns: Iterable[str | None], layout: Layout) -> Table:
    """Apply `layout.duplicates` to exactly repeated rows, or raise a `DataError` if there are any and it is not set.

    Whole rows are slow to compare, so only those that share a subject and the values of `key_columns` are compared.
    """
    keys = [table[name].name for name in key_columns if name and table.has_column(name)]
    is_candidate = table.frame.duplicated([table[layout.id].name, *keys], keep=False).to_numpy()
    is_duplicate = np.zeros(len(table), bool)
    is_duplicate[is_candidate] = table.frame[is_candidate].duplicated()
    if not is_duplicate.any():
        return table
    if layout.duplicates is None:
        raise DataError(
            f"{is_duplicate.sum():,} rows repeat an earlier row exactly (rows "
            f"{format_truncated_list(table.frame.index[is_duplicate])}; subjects "
            f"{format_truncated_list(table[layout.id][is_duplicate])}). Give duplicates='drop' if they were entered "
            "twice, or duplicates='keep' if they are separate events."
        )
    if layout.duplicates == "drop":
        return table.drop_rows(is_duplicate, "repeated rows dropped")
    return replace(table, notes=table.notes | {"repeated rows kept": int(is_duplicate.sum())})


def factorize_ids(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's subject index, and the sorted ids.

    The ids are integers if all are written as integers, and otherwise text. A missing id raises a `DataError`.
    """
    value_parsing.validate_decimal_zeros(column)
    if column.dtype.kind == "f" and (np.spacing(np.abs(column.dropna().to_numpy())) > 1).any():
        raise DataError(
            f"The id {column.name!r} is stored as {column.dtype}, which rounds ids as large as "
            f"{column.abs().max():.0f}, so subjects may have merged. Export the ids as text. If they are still "
            f"distinct, give categorical={column.name!r}."
        )
    indices, distinct = pd.factorize(column)
    ids = pd.Series(distinct)
    if ids.dtype.kind not in "iu":
        is_text_factor = ids.dtype == "category" and ids.cat.categories.dtype.kind != "f"
        ids = ids.astype("str").str.strip()
        if not is_text_factor and ids.str.fullmatch(r"[^.]*(\.0+)?").all():
            ids = ids.str.replace(r"^(\d+)\.0+$", r"\1", regex=True)
        if ids.str.fullmatch(r"0|[1-9][0-9]{0,17}").all():
            ids = ids.astype(int)
    if (is_missing := np.append(ids == "", True)[indices]).any():  # a missing value has the index -1
        raise DataError(
            f"The id {column.name!r} is missing in rows {format_truncated_list(column.index[is_missing])}. Supply the "
            "ids, or remove those rows."
        )
    order, ids = pd.factorize(ids, sort=True)
    return order[indices], ids.to_numpy(int if ids.dtype.kind in "iu" else object)


def match_subjects(table: Table, ids: np.ndarray, noun: str, layout: Layout) -> tuple[np.ndarray, int]:
    """Return each row's index in `ids` or `NO_MATCH`, and how many ids are written differently.

    `noun` says what the rows of `table` are, for the error on unknown subjects.
    """
    id_indices, table_ids = factorize_ids(table.get_codes(layout.id))
    matches = match_keys(table_ids, ids, "Some ids in the two tables")
    is_inexact = (matches != NO_MATCH) & (format_keys(ids[matches]) != format_keys(table_ids))
    subject = matches[id_indices]
    is_unmatched = subject == NO_MATCH
    if is_unmatched.any() and (layout.unknown_subjects is None or is_unmatched.all()):
        advice = "" if is_unmatched.all() else f", or exclude their {noun} with unknown_subjects='drop'"
        raise DataError(
            f"These ids have {noun} but no row in {'the events' if layout.subjects is None else 'subjects='}: "
            f"{format_truncated_list(table_ids[id_indices[is_unmatched]])}. Use the same format for {layout.id!r} in "
            f"both tables{advice}."
        )
    return subject, int(is_inexact.sum())


def parse_weights(table: Table, layout: Layout) -> np.ndarray | None:
    """Return each row's weight, or None without weights. Raise a `DataError` unless all are finite and non-negative."""
    if not layout.weights:
        return None
    column = table.get_codes(layout.weights)
    weights = value_parsing.parse_numbers(column, layout.decimal)
    violations = {"missing": np.isnan(weights), "infinite": np.isinf(weights), "negative": weights < 0}
    problems = [
        f"The weight {column.name!r} is {description} in rows {format_truncated_list(column.index[is_invalid])}. Give "
        "each row its subject's weight, or 0 to exclude the subject."
        for description, is_invalid in violations.items()
        if is_invalid.any()
    ]
    if problems:
        raise DataError("\n".join(problems))
    return weights


def drop_zero_weights(rows: Rows, layout: Layout) -> Rows:
    """Drop the subjects with a weight of 0 from the sorted `rows`.

    Raise a `DataError` if a weight changes within a subject, or if all weights are 0.
    """
    if rows.weights is None:
        return rows
    weight = rows.get_subject_values(rows.weights)
    if (changed := rows.weights[rows.source_row] != weight[rows.subject]).any():
        raise DataError(
            f"The weight {layout.weights!r} changes within subjects {rows.format_ids(changed)}. Give each subject one "
            "weight: time-varying weights are not supported."
        )
    is_positive = weight > 0
    if not is_positive.any():
        raise DataError(f"Every weight in {layout.weights!r} is 0, which leaves no subjects.")
    return rows.select_subjects(is_positive).add_note(ZERO_WEIGHT, np.sum(~is_positive))


def derive_entry_dates(table: Table, layout: Layout) -> tuple[Table, Layout]:
    """Return the table and layout with each subject's earliest `layout.start` date as the entry date.

    This applies only under late_entry='restart', if `layout.start` holds dates and `layout.entry` is not set.
    """
    if layout.late_entry != "restart" or layout.entry or not layout.start:
        return table, layout
    start = table[layout.start]
    if start.dtype.kind in "iufm" or not dates.mark_dates(start).any():
        return table, layout
    layout.require_unit(f"The dates in {layout.start!r}")
    other_date_columns = [table[name] for name in (layout.time, layout.exit) if name and table.has_column(name)]
    day_first = dates.infer_day_first([start, *other_date_columns]) if layout.day_first is None else layout.day_first
    subject, _ = factorize_ids(table.get_codes(layout.id))
    days = pd.Series(dates.compute_days_since_earliest(start, day_first)).fillna(np.inf)
    earliest_row = days.groupby(subject).idxmin().to_numpy()[subject]
    name = f"earliest {layout.start}"
    frame = table.frame.assign(**{name: start.iloc[earliest_row].set_axis(start.index)})
    return replace(table, frame=frame), layout.replace(entry=name)


def find_entry_times(rows: Rows, layout: Layout) -> np.ndarray:
    """Return each subject's entry on the time scale of the sorted `rows`. It is 0 unless late_entry='restart'."""
    if rows.start is None or layout.late_entry != "restart":
        return np.zeros(len(rows.ids))
    earliest = np.minimum.reduceat(rows.start, np.flatnonzero(rows.is_first))
    return np.maximum(earliest, 0)  # rows before a date of entry are history


def subtract_origin(time: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return `time - origin`, which is exactly 0 where they differ only by rounding."""
    return np.where(mark_equal_times(time, origin), 0.0, time - origin)


def shift_to_entry(rows: Rows, layout: Layout) -> tuple[Rows, np.ndarray]:
    """Return the sorted `rows` with times measured from each subject's entry, and the entry times."""
    entry = find_entry_times(rows, layout)
    start = rows.start
    if start is not None:
        earliest = np.minimum.reduceat(start, np.flatnonzero(rows.is_first))
        if (start == earliest[rows.subject]).all() and not (layout.from_state or layout.holes):
            start = None  # the column holds the subjects' entries, and not the rows' starts
        else:  # a rounding error that is negligible relative to an age may not be relative to a time since entry
            start = np.where(mark_equal_times(start, rows.previous_time), rows.previous_time, start)

    def subtract_entry(time: np.ndarray) -> np.ndarray:
        return subtract_origin(time, entry[rows.subject])

    entry_end = rows.entry_end
    if entry_end is not None:
        entry_end = entry_end.copy()
        entry_end[rows.source_row] = subtract_entry(entry_end[rows.source_row])
    shifted = replace(
        rows,
        time=subtract_entry(rows.time),
        start=None if start is None else subtract_entry(start),
        end=None if rows.end is None else subtract_entry(rows.end),
        entry_end=entry_end,
    )
    if rows.calendar_time is not None and not entry.any():
        return shifted, rows.get_subject_values(rows.calendar_time)
    return shifted, entry


def validate_exit_after_entry(rows: Rows, exit: np.ndarray, layout: Layout) -> None:
    """Raise a `DataError` if a subject's follow-up ends before their entry."""
    exits_before_entry = exit < 0
    if layout.late_entry != "restart":
        exits_before_entry[rows.subject[(rows.time < 0) & ~rows.has_recurrence]] = True
    if exits_before_entry.any():
        raise DataError(
            f"The follow-up of subjects {format_truncated_list(rows.ids[exits_before_entry])} ends before their entry, "
            "at a negative time. Correct the times, add a row for their exit, or remove those subjects."
        )


def count_prior_recurrences(events: Recurrences, ids: np.ndarray, layout: Layout) -> np.ndarray:
    """Return each subject's number of recurrences that are known to have begun before entry.

    Raise a `DataError` if one also ended by entry, unless late_entry='restart'.
    """
    is_before_entry = (events.time < 0) & np.isfinite(events.time)
    ended_by_entry = is_before_entry & (events.resume_times <= 0)
    if ended_by_entry.any() and layout.late_entry != "restart":
        raise DataError(
            f"Subjects {format_truncated_list(ids[events.subject[ended_by_entry]])} have recurrences at negative "
            f"times, whose episodes ended by entry. {RESTART_ADVICE}"
        )
    return np.bincount(events.subject[is_before_entry], minlength=len(ids))
