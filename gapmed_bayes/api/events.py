"""`Events`, and the functions that read them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from gapmed_bayes.api.printing import Printable
from gapmed_bayes.core.errors import DataError, escape_controls
from gapmed_bayes.core.options import omit_keys, reject_unknown_options
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.data import datasets, reading
from gapmed_bayes.data.follow_up import DROPOUT, FollowUp
from gapmed_bayes.data.layouts.options import Assumption, DropOrKeep, LateEntry, Layout, Ties
from gapmed_bayes.reporting import arms

if TYPE_CHECKING:
    from gapmed_bayes.reporting.plots.style import Figure

type Codes = str | float | Sequence[str | float]

_OPTIONS_WITH_EMPTY_DEFAULTS = (
    *("intercurrent", "dropout", "markers", "reference_levels"),
    *("where", "subjects_where", "measurements_where"),
)


@dataclass(frozen=True, eq=False, repr=False)
class Events(Printable):
    """Validated follow-up data with recurrences and terminal events.

    `read_events`, `load_dataset` and `Setting.simulate` return it.
    """

    _data: FollowUp

    @property
    def ids(self) -> np.ndarray:
        """The subject ids, in the order of offsets and other per-subject arrays."""
        return self._data.ids.copy()

    @property
    def covariates(self) -> pd.DataFrame:
        """Each subject's covariates at entry, indexed by id and in the order of `ids`."""
        return self._data.get_entry_covariates()

    @property
    def measurements(self) -> pd.DataFrame:
        """The markers' measurements, in the columns `id`, `time`, `marker` and `value`.

        The value at entry has the time 0. Without markers, there are no rows.

        Examples
        --------
        >>> gm.load_dataset("pbcseq").measurements.head(2).round(2)
           id   time         marker  value
        0   1    0.0  log_bilirubin   2.67
        1   1  192.0  log_bilirubin   3.06
        """
        return arms.build_measurement_rows(self._data)

    @property
    def n_subjects(self) -> int:
        """The number of subjects."""
        return len(self._data)

    @property
    def n_recurrences(self) -> int:
        """The number of recurrences."""
        return len(self._data.recurrences)

    @property
    def n_terminal(self) -> int:
        """The number of terminal events."""
        return int(self._data.died.sum())

    @property
    def time_unit(self) -> str | None:
        """The unit of time, or None if it is unknown."""
        return self._data.time_unit

    def summary(self, *, by: str | None = None) -> pd.DataFrame:
        """Summarise the data, overall or by arm.

        Parameters
        ----------
        by : str, optional
            A column whose levels at entry define the arms. A numeric column with over 12 values is split at its
            median.

        Returns
        -------
        pandas.DataFrame
            Without `by`, one column, `value`, with the counts of subjects, of events, and of each irregularity found
            in reading. With `by`, one column per arm: subjects, deaths, recurrences, person-time, rates, and the
            covariates at entry. Rows that use the subjects' weights are labelled as such. Counts are never weighted.

        Examples
        --------
        >>> table = events.summary(by="trt")
        """
        if by is None:
            return arms.summarize_data(self._data)
        table = arms.summarize_arms(self._data, by, self._data.covariates.columns)
        return table.rename(index=escape_controls, columns=escape_controls)

    def to_frame(self) -> pd.DataFrame:
        """Return the data as start-stop rows.

        With episodes, a recurrence's row has an `end`, which is missing if the episode lasts to the exit. An episode
        in progress at entry has a row at time 0 with the event "episode at entry": to read it back, add that code to
        `recurrent` and pass `index_event="drop"`. With weights, there is a column `weight`. A covariate that has the
        name of one of these columns gets the suffix "_column".

        Returns
        -------
        pandas.DataFrame
            The columns `id`, `start`, `stop`, `event`, and the covariates. `event` is an event type, an intercurrent
            event, a cause, "dropout" or "censored". The markers' values are in `measurements`.

        Examples
        --------
        >>> rows = events.to_frame()
        """
        return arms.build_event_rows(self._data)

    def plot(self) -> Figure:
        """Plot subjects' follow-up, with their recurrences, episodes and deaths.

        Returns
        -------
        matplotlib.figure.Figure
            The subjects' timelines.
        """
        from gapmed_bayes.reporting import plots

        return plots.plot_follow_up(self._data)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        data, labels = self._data, self._data.labels
        lines = [f"Covariates: {_format_labelled_names(data.covariates.columns, labels.columns) or 'none'}."]
        if labels.events:
            names = [*data.types, *data.causes, *data.intercurrent, *([] if data.dropped_out is None else [DROPOUT])]
            lines.append(f"Events: {_format_labelled_names(names, labels.events)}.")
        if data.markers:
            lines.append(f"Markers: {_format_labelled_names([*data.markers], labels.columns)}.")
        return [*filter(None, [data.about]), self.summary(), "\n".join(lines)]


def _format_labelled_names(names: list[str], labels: dict[str, str]) -> str:
    return ", ".join(f"{name} ({labels[name]})" if name in labels else name for name in names)


def get_follow_up(events: object) -> FollowUp:
    """Return the data that an `Events` wraps.

    Parameters
    ----------
    events : object
        The argument to unwrap. Any type other than `Events` raises a `DataError`.

    Returns
    -------
    `FollowUp`
        The validated data.
    """
    if not isinstance(events, Events):
        raise DataError(f"events must be Events; got {type(events).__name__}. Read the table with read_events first.")
    return events._data


@reject_unknown_options
def read_events(
    source: Any,
    *,
    id: str,
    time: str | None = None,
    start: str | None = None,
    status: str | None = None,
    recurrent: Codes | Mapping[str, Codes] | None = None,
    terminal: Codes | Mapping[str, Codes],
    censored: Codes = 0,
    happened: str | Mapping[str, str] | Literal[True] | None = None,
    not_happened: str | Mapping[str, str] | None = None,
    ties: Ties | None = None,
    tie_window: float = 0,
    resolution: float | None = None,
    index_event: DropOrKeep | None = None,
    index_window: float | None = None,
    duplicates: DropOrKeep | None = None,
    time_unit: str | None = None,
    gap: str | None = None,
    order: str | None = None,
    exit: str | None = None,
    subjects: Any = None,
    entry: str | None = None,
    day_first: bool | None = None,
    sheet: str | None = None,
    subjects_sheet: str | None = None,
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    na_text: Literal["missing", "level"] | None = None,
    numeric: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    end: str | Mapping[str, str] | None = None,
    holes: Literal["episodes"] | None = None,
    from_state: str | None = None,
    to_state: str | None = None,
    overlaps: Literal["merge"] | None = None,
    end_window: float | None = None,
    weights: str | None = None,
    late_entry: LateEntry | None = None,
    subjects_status: str | None = None,
    other_events: Codes | None = None,
    after_exit: Literal["drop"] | None = None,
    death_after_exit: Literal["censor"] | None = None,
    deaths_at_end: Literal["censor", "keep"] | None = None,
    unknown_subjects: Literal["drop"] | None = None,
    simultaneous: Literal["merge", "keep"] | None = None,
    intercurrent: Mapping[str, Codes] | None = None,
    intercurrent_repeats: Literal["first"] | None = None,
    dropout: Codes | None = None,
    measurements: Any = None,
    markers: Codes | Mapping[str, str | float] | None = None,
    measurement_time: str | None = None,
    measurement_name: str | None = None,
    measurement_value: str | None = None,
    measurements_sheet: str | None = None,
    entry_window: float = 0,
    missing_at_entry: Literal["drop"] | None = None,
    measurements_after_exit: Literal["drop"] | None = None,
    simultaneous_measurements: Literal["mean", "first", "last"] | None = None,
    invalid_measurements: Literal["drop", "limit"] | None = None,
    where: Mapping[str, Any] | None = None,
    subjects_where: Mapping[str, Any] | None = None,
    measurements_where: Mapping[str, Any] | None = None,
    reference_levels: Mapping[str, Any] | None = None,
    assume: Assumption | Sequence[Assumption] = (),
    labels: Mapping[str, str | Mapping[Any, str]] | None = None,
    progress: bool = True,
) -> Events:
    """Read and validate event data from a file or a data frame.

    Most tables need only the first group of options. The other groups each serve one task. An irregularity in the data
    raises an error that names the option for it, and `Events.summary` counts what each option changed.

    Parameters
    ----------
    source : str, os.PathLike or data frame
        The table to read.
    id : str
        The column of subject ids.
    time : str, optional
        The column of times since entry at each row's end. With `entry`, a column of dates.
    start : str, optional
        The column of start times, which are checked for gaps and overlaps. Time-varying covariates need it.
    status : str, optional
        The column of event codes.
    recurrent : str, float, sequence or mapping, optional
        The codes of recurrences in `status`. Without `status`, the names of 0/1 columns. A mapping names several
        event types.
    terminal : str, float, sequence or mapping
        The codes of terminal events in `status`. Without `status`, the names of 0/1 columns. A mapping names
        several causes.
    censored : str, float or sequence, default 0
        The codes of censoring in `status`.
    time_unit : str, optional
        The unit that labels tables and axes. For dates and timedeltas it is hours, days, weeks, months or years.
    progress : bool, default True
        Whether to show progress.

    Other layouts
    -------------
    exit : str, optional
        The column with the end of follow-up, in a table with one row per subject. `recurrent` then names columns
        of times, unless that table is given as `subjects` and `source` lists the events.
    gap, order : str, optional
        Instead of `time`, the column of each row's duration, and the column that orders a subject's rows.
    happened : str, mapping or True, optional
        The column that indicates whether the row's event occurred, in a table that lists an endpoint even when it
        did not. With several columns of times, a mapping from each to its indicator. True states that all events
        occurred.
    not_happened : str or mapping, optional
        Like `happened`, for an indicator of censoring, such as CDISC's CNSR.

    Two tables
    ----------
    subjects : str, os.PathLike or data frame, optional
        A second table, with one row per subject.
    subjects_status : str, optional
        The column of `subjects` that has the codes of `terminal` and `censored`, if it differs from `status`.
    other_events : str, float or sequence, optional
        The codes to exclude from a table of events, or "drop" for all that are not in `recurrent`.
    unknown_subjects : {"drop"}, optional
        "drop" excludes the events and measurements whose ids are not among the subjects.
    after_exit : {"drop"}, optional
        "drop" excludes recurrences and intercurrent events after the `exit`.
    death_after_exit : {"censor"}, optional
        "censor" ignores a date of death after the `exit`.

    Row filters
    -----------
    where : mapping, optional
        The rows of `source` to keep, such as `{"PARAMCD": ["HOSP", "DEATH"]}`. A row must meet every column's
        condition: a value, a list of values, or a range such as `{"at_least": 18, "below": 65}`. The value "" matches
        a blank. A value that matches no row is an error.
    subjects_where : mapping, optional
        The rows of `subjects` to keep, such as `{"SAFFL": "Y"}`. An excluded subject's events and measurements are
        excluded too.
    measurements_where : mapping, optional
        The rows of `measurements` to keep, such as `{"ANL01FL": "Y"}`.

    Dates and late entry
    --------------------
    entry : str, optional
        The column of entry dates.
    day_first : bool, optional
        Whether the day precedes the month in a date such as 03/04/2020.
    late_entry : {"restart", "episode"}, optional
        "restart" measures each subject's time from their first `start`, or their `entry`, and adds the covariates
        entry_time and prior_recurrences. With `holes`, "episode" reads the time before a subject's first row as
        an episode.

    Episodes
    --------
    end : str or mapping, optional
        The column with the end of the episode that a recurrence starts, such as a discharge. It is empty if the
        episode lasts to the exit. With several columns of times, a mapping from each to its end.
    holes : {"episodes"}, optional
        "episodes" reads the interval between a recurrence and the next row's `start` as its episode.
    from_state, to_state : str, optional
        The state columns of multi-state rows. `recurrent` then gives the states that are episodes, and `terminal`
        those that are deaths.
    overlaps : {"merge"}, optional
        "merge" combines overlapping episodes into one.
    end_window : float, optional
        An episode that ends within this time of the exit, inclusive, lasts to the exit.

    Markers
    -------
    measurements : str, os.PathLike or data frame, optional
        A table of the markers' values, with the column `id`. An empty cell is a missed measurement.
    markers : str, sequence or mapping, optional
        The markers' columns in `measurements`, or their codes in `measurement_name`. A mapping gives them new names.
        Each marker's value at entry becomes the covariate NAME_at_entry.
    measurement_time : str, optional
        The column of times in `measurements`, on the time scale of the events. With `entry`, a column of dates.
    measurement_name, measurement_value : str, optional
        The columns of parameter codes and of values, if `measurements` has a row for each parameter, such as
        CDISC's PARAMCD and AVAL.
    entry_window : float, default 0
        A marker's value at entry is the last one at or before this time. Use 1 if entry is day 1.
    missing_at_entry : {"drop"}, optional
        "drop" excludes the subjects who have no value of a marker at entry.
    measurements_after_exit : {"drop"}, optional
        "drop" excludes measurements after the exit.
    simultaneous_measurements : {"mean", "first", "last"}, optional
        How to combine a subject's values of one marker at one time. "first" and "last" follow the order of the rows.
    invalid_measurements : {"drop", "limit"}, optional
        "drop" reads text and infinite values as missed measurements. "limit" reads "<5" and ">5" as 5.

    Intercurrent events and dropout
    -------------------------------
    intercurrent : mapping, optional
        Events that happen at most once and do not end follow-up, by name, such as `{"switch": 3}`. The values are
        codes or 0/1 columns, as for `recurrent`. With `exit`, they may be columns of times in the subjects' rows.
    intercurrent_repeats : {"first"}, optional
        "first" keeps only a subject's earliest record of each intercurrent event.
    dropout : str, float or sequence, optional
        The codes or 0/1 columns, as for `terminal`, of an exit that is neither a death nor the end of the study.

    Covariates and labels
    ---------------------
    reference_levels : mapping, optional
        The reference level of each factor, by column, such as `{"stage": "II"}`. A numeric column becomes a factor.
    numeric : str or sequence of str, optional
        Columns to read as numbers, although they are text, have leading zeros or have labels for some values.
    categorical : str or sequence of str, optional
        Columns to read as codes, exactly as they are written, so that 250.1 and 250.10 stay distinct.
    weights : str, optional
        The column of subjects' weights. A weight of 0 excludes the subject.
    labels : mapping, optional
        Display labels for events, markers, covariates and levels, such as `{"recurrence": "admission", "age": "age in
        years", "trt": {"label": "treatment", 0: "placebo", 1: "drug"}}`.

    Ties and irregular records
    --------------------------
    ties : str, optional
        The rule for a recurrence at the time of death. "recurrence_first" moves it half a `resolution` earlier.
        "separate" counts it, but not in that death's history. "terminal_only" drops it.
    tie_window : float, default 0
        A death within this time of a recurrence, inclusive, is also a tie. With dates, it is in `time_unit`.
    resolution : float, optional
        The precision of the recorded times. By default, 1 for whole-number times and one day for dates.
    index_event : {"drop", "keep"}, optional
        Whether to drop or keep recurrences at time 0, which may be the event that qualified subjects for entry.
    index_window : float, optional
        With `index_event="drop"`, recurrences up to this time, inclusive, are also index events. Use 1 if entry
        is day 1.
    simultaneous : {"merge", "keep"}, optional
        "merge" counts a subject's recurrences of one type at one time as one, and "keep" counts each.
    duplicates : {"drop", "keep"}, optional
        Whether to drop or keep exact duplicates of rows.
    deaths_at_end : {"censor", "keep"}, optional
        "censor" reads terminal events at the last time in the data as the end of the study.
    assume : str or sequence of str, optional
        Assumptions that override a heuristic plausibility check. The check's error message names the one to pass.

    File formats
    ------------
    sheet : str, optional
        The sheet of a workbook, or the name of a data frame in an .rda file.
    subjects_sheet : str, optional
        The sheet of `subjects`, if it differs from `sheet`.
    measurements_sheet : str, optional
        The sheet or data frame of `measurements`, if its file has several.
    encoding : str, optional
        The text encoding, for a file in which it is ambiguous.
    decimal : {".", ","}, optional
        The decimal separator, for a file in which it is ambiguous.
    na_text : {"missing", "level"}, optional
        Whether NA, in a text column of a text file or workbook, is a missing value or a level.

    Returns
    -------
    Events
        The validated data.

    Examples
    --------
    >>> codes = {"recurrent": "recurrence", "terminal": "death", "censored": "censored"}
    >>> rows = events.to_frame()
    >>> copy = gm.read_events(rows, id="id", start="start", time="stop", status="event", time_unit="years", **codes)

    With a marker, an intercurrent event and dropout:

    >>> rows = pd.DataFrame({"id": [1, 1, 1, 2], "day": [3, 5, 8, 6], "status": [1, 3, 2, 4]})
    >>> labs = pd.DataFrame({"id": [1, 1, 2], "day": [-2, 4, 0], "cd4": [350, 280, 410]})
    >>> codes = {"recurrent": 1, "terminal": 2, "intercurrent": {"switch": 3}, "dropout": 4}
    >>> marker = {"measurements": labs, "measurement_time": "day", "markers": ["cd4"]}
    >>> trial = gm.read_events(rows, id="id", time="day", status="status", **codes, **marker)
    >>> trial.covariates.cd4_at_entry.tolist()
    [350.0, 410.0]
    """
    options = omit_keys(locals(), "source", "progress")
    unset = [name for name in _OPTIONS_WITH_EMPTY_DEFAULTS if options[name] is None]
    layout = Layout(**omit_keys(options, *unset))
    with show_progress(progress) as callback:
        callback("Reading the events", 0)
        return Events(reading.read_follow_up(source, layout))


def load_dataset(
    name: Literal[
        "hfaction_cpx12",
        "prothr",
        "bladder1",
        "colon",
        "pbcseq",
        "hfaction",
        "readmission",
        "colorectal",
        "colorectal_sizes",
    ],
    *,
    ties: Ties | None = None,
    tie_window: float = 0,
    reference_levels: Mapping[str, Any] | None = None,
) -> Events:
    """Load a public data set.

    Parameters
    ----------
    name : str
        "hfaction_cpx12", "prothr", "bladder1", "colon" and "pbcseq" are bundled. "hfaction", "readmission",
        "colorectal" and "colorectal_sizes" are downloaded on first use, to `GAPMED_DATA_DIR` or the user's cache.
        "pbcseq" and "colorectal_sizes" have a marker.
    ties : str, optional
        The rule for a recurrence at the time of death, as in `read_events`.
    tie_window : float, default 0
        A death within this time of a recurrence is also a tie, as in `read_events`.
    reference_levels : mapping, optional
        The reference level of each factor, by column, as in `read_events`.

    Returns
    -------
    Events
        The data. Printing them shows the citation and licence.

    Examples
    --------
    >>> events = gm.load_dataset("hfaction_cpx12")
    """
    return Events(datasets.read_dataset(name, ties=ties, tie_window=tie_window, reference_levels=reference_levels))
