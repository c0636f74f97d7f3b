"""`Measurements`: one marker's values over follow-up."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gapmed_bayes.data.covariates import find_subject_rows, mark_group_starts, searchsorted_by_group


def format_entry_column(marker: str) -> str:
    """Return the name of the covariate that holds a marker's value at entry."""
    return f"{marker}_at_entry"


@dataclass(frozen=True, eq=False)
class Measurements:
    """One marker's measurements, sorted by subject and time.

    Each subject's first row is the value at entry, with a time of 0. Later rows are *visits*, at distinct times up to
    the subject's exit.
    """

    subject: np.ndarray
    time: np.ndarray
    value: np.ndarray

    @cached_property
    def is_entry(self) -> np.ndarray:
        return mark_group_starts(self.subject)

    @cached_property
    def visits(self) -> np.ndarray:
        """The indices of the rows after entry. The row before each is the same subject's previous measurement."""
        return np.flatnonzero(~self.is_entry)

    @property
    def entry_values(self) -> np.ndarray:
        return self.value[self.is_entry]

    @cached_property
    def change(self) -> np.ndarray:
        """Each row's change from the subject's value at entry."""
        return self.value - self.entry_values[self.subject]

    @property
    def spacings(self) -> np.ndarray:
        """Each visit's time since the subject's previous measurement."""
        return self.time[self.visits] - self.time[self.visits - 1]

    def find_last_rows(self, subjects: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the row of the last measurement strictly before each (subject, time), or that of the entry."""
        rows = searchsorted_by_group(self.subject, self.time, subjects, times) - 1
        return np.maximum(rows, np.flatnonzero(self.is_entry)[subjects])

    def select_subjects(self, selected: np.ndarray) -> Measurements:
        """Return the measurements of the `selected` subjects, renumbered from 0."""
        rows, new_subject = find_subject_rows(self.subject, selected)
        return Measurements(new_subject, self.time[rows], self.value[rows])
