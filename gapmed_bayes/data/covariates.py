"""Subjects' covariates, constant or time-varying, and helpers for arrays that are sorted by subject."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from gapmed_bayes.core.errors import DataError, ModelError, format_truncated_list, format_unknown_name
from gapmed_bayes.data.value_parsing import describe_column_problem, find_column, normalize_dtype


def searchsorted_by_group(
    subject: np.ndarray, time: np.ndarray, query_subject: np.ndarray, query_time: np.ndarray
) -> np.ndarray:
    """Return the number of sorted (subject, time) pairs strictly before each (query_subject, query_time)."""
    return np.searchsorted(_pack_pairs(subject, time), _pack_pairs(query_subject, query_time))


def _pack_pairs(subject: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Pack (subject, time) pairs as complex numbers.

    NumPy orders complex numbers by their real part first, and searches them far faster than records.
    """
    pairs = np.empty(len(subject), complex)
    pairs.real, pairs.imag = subject, time
    return pairs


def mark_group_starts(subject: np.ndarray) -> np.ndarray:
    """Mark each subject's first row."""
    return np.diff(subject, prepend=-1) != 0


def count_within_group(is_first: np.ndarray) -> np.ndarray:
    """Return row numbers from 0, restarting at each row marked in `is_first`."""
    index = np.arange(len(is_first))
    return index - np.maximum.accumulate(np.where(is_first, index, 0))


def find_subject_rows(subject: np.ndarray, selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the `selected` subjects, and for each row its subject's index in `selected`."""
    first_row = np.searchsorted(subject, selected)
    row_counts = np.searchsorted(subject, selected, side="right") - first_row
    new_subject = np.repeat(np.arange(len(selected)), row_counts)
    return first_row[new_subject] + count_within_group(mark_group_starts(new_subject)), new_subject


def mark_changes(column: pd.Series, subject: np.ndarray) -> np.ndarray:
    """Mark the rows whose value differs from that of the same subject's previous row."""
    values = column.to_numpy() if column.dtype.kind in "iub" and not column.hasnans else pd.factorize(column)[0]
    return np.r_[False, values[1:] != values[:-1]][: len(column)] & ~mark_group_starts(subject)


@dataclass(frozen=True, eq=False)
class CovariateIntervals:
    """Piecewise-constant covariates. A row's values apply from just after its start to the subject's next start."""

    table: pd.DataFrame
    subject: np.ndarray
    start: np.ndarray

    @classmethod
    def from_constant(cls, table: pd.DataFrame) -> CovariateIntervals:
        """Return one interval per subject, from a `table` with a row for each."""
        return cls(table.reset_index(drop=True), np.arange(len(table)), np.zeros(len(table)))

    @property
    def n_subjects(self) -> int:
        return int(self.subject[-1]) + 1

    @property
    def varying_columns(self) -> list[str]:
        """The columns that change within at least one subject."""
        if len(self.subject) == self.n_subjects:
            return []
        return [name for name, column in self.table.items() if mark_changes(column, self.subject).any()]

    def get_entry_values(self) -> pd.DataFrame:
        """Return each subject's first row."""
        return self.table[mark_group_starts(self.subject)]

    def find_rows(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the index of the row that applies to each of `subjects` at the corresponding entry of `times`."""
        if len(self.subject) == self.n_subjects:
            return subjects
        last_started_row = searchsorted_by_group(self.subject, self.start, subjects, times) - 1
        return np.maximum(last_started_row, np.searchsorted(self.subject, subjects))

    def select_subjects(self, selected: np.ndarray) -> CovariateIntervals:
        """Return the intervals of the `selected` subjects, renumbered from 0."""
        rows, new_subject = find_subject_rows(self.subject, selected)
        return CovariateIntervals(self.table.iloc[rows].reset_index(drop=True), new_subject, self.start[rows])

    def assign_columns(self, values: dict[str, object]) -> CovariateIntervals:
        """Return a copy in which each column in `values` has the given value for all subjects."""
        table = self.table.copy(deep=False)
        for name, value in values.items():
            table[name] = value
        return replace(self, table=table)


@dataclass(frozen=True, eq=False)
class Covariates:
    """Subjects' covariates, split into constant and time-varying columns.

    `constant` has a row per subject. `has_start_times` is whether the user gave the times at which the columns of
    `time_varying` change. `merged_codes` has an error message for each column whose file had several spellings of a
    number, which may have been distinct codes.
    """

    constant: pd.DataFrame
    time_varying: CovariateIntervals
    has_start_times: bool
    merged_codes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_intervals(cls, intervals: CovariateIntervals, has_start_times: bool) -> Covariates:
        """Split the columns of `intervals` into constant and time-varying ones."""
        columns = {name: normalize_dtype(column) for name, column in intervals.table.items()}
        intervals = replace(intervals, table=pd.DataFrame(columns, intervals.table.index, copy=False))
        varying = intervals.varying_columns
        is_first = mark_group_starts(intervals.subject)
        constant = intervals.table.drop(columns=varying)[is_first].reset_index(drop=True)
        return cls(constant, _merge_intervals(intervals, varying), has_start_times)

    @property
    def columns(self) -> list[str]:
        return [*self.constant, *self.time_varying.table]

    def resolve_name(self, name: str) -> str:
        """Return the column name in the letter case of the data, or raise a `ModelError` if there is no match."""
        if (column := find_column(name, self.columns)) is None:
            raise ModelError(format_unknown_name("column", name, self.columns))
        return column

    def select_subjects(self, selected: np.ndarray) -> Covariates:
        return replace(
            self,
            constant=self.constant.iloc[selected].reset_index(drop=True),
            time_varying=self.time_varying.select_subjects(selected),
        )

    def select_columns(self, columns: Sequence[str]) -> CovariateIntervals:
        """Return `columns` on the minimum number of intervals."""
        resolved_names = [self.resolve_name(name) for name in columns]
        varying = [name for name in self.time_varying.table if name in resolved_names]
        intervals = _merge_intervals(self.time_varying, varying)

        def get_values(name: str) -> ExtensionArray:
            return intervals.table[name].array if name in varying else self.constant[name].array.take(intervals.subject)

        selected = dict(zip(columns, map(get_values, resolved_names), strict=True))
        return replace(intervals, table=pd.DataFrame(selected, intervals.table.index))

    def select_validated(
        self, columns: Sequence[str], ids: np.ndarray, factors: Collection[str] = ()
    ) -> CovariateIntervals:
        """Return `select_columns(columns)`, validated for use in a model.

        Raise a `DataError` if a column has missing values, has an unusable type, or changes at unknown times.
        The model declares `factors` as categorical, so their levels may be numbers stored as text.
        """
        intervals = self.select_columns(columns)
        row_ids, problems = ids[intervals.subject], []
        for name, column in intervals.table.items():
            if column.hasnans:
                problems.append(
                    f"Column {name!r} is missing for subjects {format_truncated_list(row_ids[column.isna()])}. Supply "
                    "the values, impute them with missing='impute', or drop those subjects with missing='drop'."
                )
            elif name in factors and (message := self.merged_codes.get(self.resolve_name(name))):
                problems.append(message)
            elif problem := describe_column_problem(column, name in factors):
                problems.append(f"Column {name!r} {problem}")
            elif not self.has_start_times and (changed := mark_changes(column, intervals.subject)).any():
                problems.append(
                    f"Column {name!r} changes within subjects {format_truncated_list(row_ids[changed])}. If it is "
                    "time-varying, give the rows' start times with start=."
                )
        if problems:
            raise DataError("\n".join(problems))
        return intervals


def _merge_intervals(intervals: CovariateIntervals, columns: list[str]) -> CovariateIntervals:
    """Return only `columns`, merging a subject's consecutive intervals where none of them changes."""
    is_kept = mark_group_starts(intervals.subject)
    for name in columns:
        is_kept |= mark_changes(intervals.table[name], intervals.subject)
    table = pd.DataFrame({name: intervals.table[name].array[is_kept] for name in columns}, pd.RangeIndex(is_kept.sum()))
    return CovariateIntervals(table, intervals.subject[is_kept], intervals.start[is_kept])
