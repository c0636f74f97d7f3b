"""`FollowUp`: the validated histories of all subjects, and their labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
from pydantic import AfterValidator, Field

from gapmed_bayes.core.errors import DataError, escape_controls
from gapmed_bayes.core.options import Options
from gapmed_bayes.data.covariates import Covariates, find_subject_rows, mark_group_starts, searchsorted_by_group
from gapmed_bayes.data.measurements import Measurements

# Control characters are escaped, since labels appear in the headers of data frames that users print.
Label = Annotated[str, AfterValidator(escape_controls)]

# A cause with such a name shows that the causes are not all kinds of death.
_NOT_A_CAUSE_OF_DEATH = re.compile(
    r"^(deaths?|dead|died|mortality)$|discharg|discontinu|transplant|recover|withdr|drop.?out", re.I
)

CENSORED = -1
RECURRENCE, DEATH, DROPOUT = "recurrence", "death", "dropout"
# The covariate that marks the subjects who enter during an episode, if any do.
ENTERED_IN_EPISODE = "entered_in_episode"
# Keys of `FollowUp.notes`. Their text is shown to users and stored in saved fits.
MISSING_COVARIATES = "subjects dropped for missing covariates"
ZERO_WEIGHT = "subjects with a weight of 0"
OTHER_EVENTS = "listed events that are not recurrences"
BEFORE_ENTRY = "recurrences that began before entry"
MERGED_IN_FOLLOW_UP = "recurrences in follow-up merged with another at the same time"
MERGED_BEFORE_ENTRY = "recurrences before entry merged with another at the same time"
NO_RECURRENCE = "subjects with no recurrence"
UNKNOWN_SUBJECTS = "listed events of people who are not among the subjects"
AFTER_EXIT = "recurrences after the exit"
DEATHS_AFTER_EXIT = "deaths after the exit"
DEATHS_AT_END = "terminal events at the last time, read as the end of the study"
ASSUMED_BASELINE = "constant columns assumed to be known at entry"
INTERCURRENT_AFTER_EXIT = "intercurrent events after the exit"
INTERCURRENT_REPEATS = "repeats of an intercurrent event"
MISSING_AT_ENTRY = "subjects with no value of a marker at entry"
MEASUREMENTS_AFTER_EXIT = "measurements after the exit"
INVALID_MEASUREMENTS = "measurements that are not finite numbers"
UNKNOWN_MEASURED_SUBJECTS = "rows of measurements of people who are not among the subjects"
# Each note of a row filter contains this phrase, and counts excluded subjects, events or measurements.
OUTSIDE_FILTER = "outside the filter"
# The suffix of a note whose count includes subjects who were then dropped for missing covariates.
_BEFORE_DROPPING = ", before subjects were dropped"
# The other notes that count excluded subjects, events or measurements.
_EXCLUSION_NOTES = (
    *(MISSING_COVARIATES, ZERO_WEIGHT, UNKNOWN_SUBJECTS, AFTER_EXIT, DEATHS_AFTER_EXIT),
    *(INTERCURRENT_AFTER_EXIT, INTERCURRENT_REPEATS),
    *(MISSING_AT_ENTRY, MEASUREMENTS_AFTER_EXIT, INVALID_MEASUREMENTS, UNKNOWN_MEASURED_SUBJECTS),
)


class Adjustment(NamedTuple):
    """The number of events that one of the user's reading rules changed, and a phrase for when they occurred."""

    event_count: int
    timing: str = ""


class Labels(Options):
    """Display labels. A column, level or event without a label is shown by its name.

    Parameters
    ----------
    columns : By column or marker, such as {"trt": "treatment"}.
    levels : By column and then by level, written as text, such as {"trt": {"0": "usual care"}}.
    events : By event type, cause, intercurrent event or "dropout", as a singular noun, such as {"recurrence": "stay"}.
    """

    columns: dict[str, Label] = Field(default_factory=dict)
    levels: dict[str, dict[str, Label]] = Field(default_factory=dict)
    events: dict[str, Label] = Field(default_factory=dict)

    def get_column_label(self, name: str) -> str:
        return self.columns.get(name, name)

    def get_level_label(self, column: str, value: object) -> str | None:
        """Return the label of the level `value` of `column`, or None if it has none."""
        return self.levels.get(column, {}).get(format_level(value))

    def get_event_label(self, name: str) -> str:
        return self.events.get(name, name)

    def get_cause_label(self, name: str, causes: Sequence[str]) -> str:
        """Return the label of one of several `causes`, as a noun phrase that can follow "the risk of"."""
        return self.events.get(name, f"death from {name}" if self.are_all_deaths(causes) else name)

    def are_all_deaths(self, causes: Sequence[str]) -> bool:
        """Return whether the names and labels of all `causes` could be causes of death."""
        return not any(
            _NOT_A_CAUSE_OF_DEATH.search(text) for name in causes for text in (name, self.get_event_label(name))
        )


def format_level(value: object) -> str:
    """Return a level as text, which is the same for 1, 1.0 and "1"."""
    return str(value).removesuffix(".0")


@dataclass(frozen=True, eq=False)
class Recurrences:
    """Recurrent events, sorted by subject and time. `kind` indexes the event types.

    If recurrences start episodes, `end` has each episode's end, and `entry_end` has, for each subject, the end of the
    episode in progress at entry, or 0. An episode that lasts to the exit ends at infinity. Both are None for
    instantaneous events.
    """

    subject: np.ndarray
    time: np.ndarray
    kind: np.ndarray
    end: np.ndarray | None = None
    entry_end: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: np.ndarray) -> Recurrences:
        end = None if self.end is None else self.end[rows]
        return Recurrences(self.subject[rows], self.time[rows], self.kind[rows], end, self.entry_end)

    @property
    def resume_times(self) -> np.ndarray:
        """The time at which the subject is at risk again after each recurrence."""
        return self.time if self.end is None else self.end

    def get_first_risk_times(self, subjects: np.ndarray) -> np.ndarray:
        """Return the time at which each of `subjects` is first at risk: the end of any episode at entry, or 0."""
        return np.zeros(len(subjects)) if self.entry_end is None else self.entry_end[subjects]

    @property
    def gaps(self) -> np.ndarray:
        """The gap time of each recurrence: the time at risk since the previous one, or since entry."""
        gap_start = np.where(
            mark_group_starts(self.subject), self.get_first_risk_times(self.subject), np.roll(self.resume_times, 1)
        )
        return self.time - gap_start

    def compute_history(self, subjects: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the recurrence count strictly before each (subject, time), and the start of the current gap.

        The start is infinity during an episode.
        """
        index = searchsorted_by_group(self.subject, self.time, subjects, times)
        count = index - np.searchsorted(self.subject, subjects)
        gap_start = np.where(count > 0, np.r_[0.0, self.resume_times][index], self.get_first_risk_times(subjects))
        in_episode = (gap_start >= times) & (gap_start > 0)
        return count, np.where(in_episode, np.inf, gap_start)

    def select_subjects(self, selected: np.ndarray) -> Recurrences:
        """Return the recurrences of the `selected` subjects, renumbered from 0."""
        rows, new_subject = find_subject_rows(self.subject, selected)
        return replace(
            self[rows], subject=new_subject, entry_end=None if self.entry_end is None else self.entry_end[selected]
        )

    def to_episodes(self) -> Episodes:
        """Return the episodes that recurrences start, and those in progress at entry."""
        assert self.end is not None and self.entry_end is not None
        entered_in_episode = np.flatnonzero(self.entry_end > 0)
        subject = np.r_[entered_in_episode, self.subject]
        order = np.argsort(subject, kind="stable")
        start = np.r_[np.zeros(len(entered_in_episode)), self.time]
        end = np.r_[self.entry_end[entered_in_episode], self.end]
        return Episodes(subject[order], start[order], end[order])


@dataclass(frozen=True, eq=False)
class Episodes:
    """Episodes, sorted by subject and start. A subject is in an episode on (start, end]."""

    subject: np.ndarray
    start: np.ndarray
    end: np.ndarray


@dataclass(frozen=True, eq=False)
class FollowUp:
    """The validated event histories and covariates of all subjects.

    `ids`, `exit`, `cause` and any `weights` have an entry for each subject. `notes` counts the irregularities found
    in reading, and `ties` is the user's rule for a recurrence at the time of death. `cause` indexes `causes`, or is
    `CENSORED`. `adjustments` has an entry for each of the options "ties", "index_event" and "deaths_at_end" that
    changed events. `about` is the description and citation of a public data set, and `randomised_columns` its arms.

    `intercurrent` has each subject's time of each intercurrent event, which is infinite if it did not happen by the
    exit. If dropout is declared, `dropped_out` marks the censored subjects who left before the study's end.
    `imputed` marks, by column, the subjects whose value `missing="impute"` supplied.
    """

    ids: np.ndarray
    exit: np.ndarray
    cause: np.ndarray
    recurrences: Recurrences
    covariates: Covariates
    types: tuple[str, ...] = (RECURRENCE,)
    causes: tuple[str, ...] = (DEATH,)
    time_unit: str | None = None
    notes: dict[str, int] = field(default_factory=dict)
    about: str | None = None
    weights: np.ndarray | None = None  # positive, as the user gave them
    labels: Labels = field(default_factory=Labels)
    ties: str | None = None
    weights_column: str | None = None
    adjustments: dict[str, Adjustment] = field(default_factory=dict)
    randomised_columns: tuple[str, ...] = ()
    markers: dict[str, Measurements] = field(default_factory=dict)
    intercurrent: dict[str, np.ndarray] = field(default_factory=dict)
    dropped_out: np.ndarray | None = None
    imputed: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def died(self) -> np.ndarray:
        return self.cause != CENSORED

    @property
    def reached_study_end(self) -> np.ndarray:
        """Marks the subjects who neither died nor dropped out."""
        return ~self.died if self.dropped_out is None else ~self.died & ~self.dropped_out

    @property
    def recurrence_counts(self) -> np.ndarray:
        """Each subject's number of recurrences."""
        return np.bincount(self.recurrences.subject, minlength=len(self))

    @property
    def has_episodes(self) -> bool:
        return self.recurrences.end is not None

    @property
    def relative_weights(self) -> np.ndarray:
        """The subjects' weights, scaled to a mean of 1."""
        return np.ones(len(self)) if self.weights is None else self.weights / self.weights.mean()

    @property
    def exclusions(self) -> list[str]:
        """A phrase, with its count, for each kind of excluded subject or event."""
        notes = [*(note for note in self.notes if OUTSIDE_FILTER in note), *_EXCLUSION_NOTES]
        return [f"{self.notes[note]:,} {note}" for note in notes if note in self.notes]

    @property
    def exclusion_notes(self) -> list[str]:
        """The sentences on excluded subjects and events, which every summary must include."""
        return [f"Left out: {exclusion}." for exclusion in self.exclusions]

    @property
    def imputation_notes(self) -> list[str]:
        """A sentence for each column that has imputed values, which every summary must include."""
        counts = {self.labels.get_column_label(name): is_imputed.sum() for name, is_imputed in self.imputed.items()}
        return [f"Imputed: {label}, for {count:,} of {len(self):,} subjects." for label, count in counts.items()]

    def get_note_count(self, note: str) -> int:
        """Return the count of `note` when the data were read, before any subject was dropped, or 0 if it has none."""
        return self.notes.get(note, self.notes.get(note + _BEFORE_DROPPING, 0))

    def get_entry_covariates(self) -> pd.DataFrame:
        """Return each subject's covariates at entry, indexed by id."""
        intervals = self.covariates.select_columns(self.covariates.columns)
        return intervals.get_entry_values().set_axis(pd.Index(self.ids, name="id"))

    def select_recurrences(self, name: str) -> Recurrences:
        """Return the recurrences of the event type `name`, or all of them if `name` is ""."""
        return self.recurrences[self.recurrences.kind == self.types.index(name)] if name else self.recurrences

    def mark_deaths(self, name: str) -> np.ndarray:
        """Mark the subjects who died of the cause `name`, or of any cause if `name` is ""."""
        return self.cause == self.causes.index(name) if name else self.died

    def count_followed(self, times: np.ndarray) -> np.ndarray:
        """Return the number of subjects whose exit is at or after each of `times`."""
        return len(self) - np.searchsorted(np.sort(self.exit), times)

    def select_subjects(self, selected: np.ndarray) -> FollowUp:
        """Return the follow-up of the subjects with the indices `selected`."""
        return replace(
            self,
            ids=self.ids[selected],
            exit=self.exit[selected],
            cause=self.cause[selected],
            recurrences=self.recurrences.select_subjects(selected),
            covariates=self.covariates.select_subjects(selected),
            weights=None if self.weights is None else self.weights[selected],
            markers={name: measurements.select_subjects(selected) for name, measurements in self.markers.items()},
            intercurrent={name: times[selected] for name, times in self.intercurrent.items()},
            dropped_out=None if self.dropped_out is None else self.dropped_out[selected],
            imputed={name: is_imputed[selected] for name, is_imputed in self.imputed.items()},
        )

    def remove_imputed_values(self) -> FollowUp:
        """Return the data as they were observed, in which the imputed values are missing."""
        constant = self.covariates.constant.copy(deep=False)
        for name, is_imputed in self.imputed.items():
            constant[name] = constant[name].mask(is_imputed)
        return replace(self, covariates=replace(self.covariates, constant=constant), imputed={})

    def drop_missing(self, columns: Sequence[str]) -> FollowUp:
        """Drop the subjects with a missing value in any of `columns`. Raise a `DataError` if none would remain."""
        intervals = self.covariates.select_columns(columns)
        incomplete = np.unique(intervals.subject[intervals.table.isna().any(axis=1)])
        if len(incomplete) == len(self):
            raise DataError(
                "missing='drop' leaves no subjects: each has a missing value in one of the columns "
                f"{', '.join(columns)}. Impute the values, or remove a column from the model."
            )
        if not len(incomplete):
            return self
        original_notes = {
            note
            if note in (*_EXCLUSION_NOTES, OTHER_EVENTS) or OUTSIDE_FILTER in note
            else note + _BEFORE_DROPPING: count
            for note, count in self.notes.items()
        }
        return replace(
            self.select_subjects(np.setdiff1d(np.arange(len(self)), incomplete)),
            notes=original_notes | {MISSING_COVARIATES: len(incomplete)},
        )

    def has_same_events(self, other: FollowUp) -> bool:
        """Return whether `other` has the same subjects, exits, events and measurements, regardless of covariates."""
        names, other_names = (
            (data.types, data.causes, [*data.markers], [*data.intercurrent]) for data in (self, other)
        )
        arrays, other_arrays = self.list_outcome_arrays(), other.list_outcome_arrays()
        return (
            names == other_names
            and len(arrays) == len(other_arrays)
            and all(map(np.array_equal, arrays, other_arrays, strict=True))
        )

    def list_outcome_arrays(self) -> list[np.ndarray]:
        """Return the ids, and all the arrays whose likelihood a model gives."""
        arrays = [self.ids, self.exit, self.cause, *vars(self.recurrences).values()]
        for measurements in self.markers.values():
            arrays += [measurements.subject, measurements.time, measurements.value]
        arrays += [*self.intercurrent.values(), self.dropped_out]
        return [array for array in arrays if array is not None]

    def is_imputation_of(self, other: FollowUp) -> bool:
        """Return whether both have the same events, except for subjects that a weight of 0 excluded from one."""
        shared_subjects = []
        for data, counterpart in ((self, other), (other, self)):
            is_shared = pd.Index(data.ids).isin(counterpart.ids)
            if not is_shared.any() or np.sum(~is_shared) > counterpart.notes.get(ZERO_WEIGHT, 0):
                return False
            shared_subjects.append(data.select_subjects(np.flatnonzero(is_shared)))
        return FollowUp.has_same_events(*shared_subjects)
