"""The arguments of `read_events`, which specify the layout of a table."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gapmed_bayes.core.errors import ModelError, enforce_limit, format_truncated_list, format_unknown_name
from gapmed_bayes.core.options import Level, Levels, ensure_list
from gapmed_bayes.data.conditions import Condition
from gapmed_bayes.data.follow_up import DEATH, DROPOUT, RECURRENCE
from gapmed_bayes.data.readers.table import FileOptions

Ties = Literal["recurrence_first", "separate", "terminal_only"]
DropOrKeep = Literal["drop", "keep"]
# The values of `assume`. Each disables a plausibility check that rejects a probably misdeclared table.
Assumption = Literal[
    "times_from_entry",
    "same_time_unit",
    "flags_as_declared",
    "columns_of_times",
    "baseline_covariates",
    "long_follow_up",
    "common_study_end",
    "marker_values",
]
LateEntry = Literal["restart", "episode"]
RowFilter = dict[str, Annotated[Condition, Field(min_length=1)]]
RESTART_ADVICE = (
    "late_entry='restart' starts each subject's clock at their own entry, and adds the time of entry and the number "
    "of earlier recurrences as the covariates entry_time and prior_recurrences."
)
_DAYS_PER_UNIT = {"hours": 1 / 24, "days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
# Tables of effects and exported rows use these names, so a marker or an intercurrent event cannot.
_RESERVED_NAMES = ("", "all", "censored", "onset", "duration", "entry episode", RECURRENCE, DEATH, DROPOUT)
_MEASUREMENT_OPTIONS = (
    *("markers", "measurement_time", "measurement_name", "measurement_value", "measurements_sheet", "entry_window"),
    *("measurements_after_exit", "simultaneous_measurements", "invalid_measurements", "missing_at_entry"),
    "measurements_where",
)


def _make_dict_validator(default_key: str) -> BeforeValidator:
    """Return a validator that wraps a value other than a dict as `{default_key: value}`, with None as `()`."""
    return BeforeValidator(
        lambda value: value if isinstance(value, dict) else {default_key: () if value is None else value}
    )


def _index_by_name(markers: Any) -> Any:
    """Return the columns or parameter codes in `markers` by marker name. In a list, each is its own name."""
    return markers if isinstance(markers, dict) else {str(source): source for source in ensure_list(markers)}


class Layout(FileOptions):
    """The validated options of `read_events`: the roles of the columns and the rules for irregular records."""

    id: str
    time: str | None = None
    start: str | None = None
    status: str | None = None
    recurrent: Annotated[dict[str, Levels], _make_dict_validator(RECURRENCE), Field(min_length=1)] = Field(
        None, validate_default=True
    )
    terminal: Annotated[dict[str, Levels], _make_dict_validator(DEATH), Field(min_length=1)]
    censored: Levels = (0,)
    happened: Literal[True] | str | dict[str, str] | None = None
    not_happened: str | dict[str, str] | None = None
    gap: str | None = None
    order: str | None = None
    exit: str | None = None
    subjects: Any = None
    subjects_sheet: str | None = None
    entry: str | None = None
    day_first: bool | None = None
    ties: Ties | None = None
    tie_window: Annotated[float, Field(ge=0)] = 0
    resolution: Annotated[float, Field(gt=0)] | None = None
    index_event: DropOrKeep | None = None
    index_window: Annotated[float, Field(ge=0)] | None = None
    duplicates: DropOrKeep | None = None
    time_unit: str | None = None
    end: str | dict[str, str] | None = None
    holes: Literal["episodes"] | None = None
    from_state: str | None = None
    to_state: str | None = None
    overlaps: Literal["merge"] | None = None
    end_window: Annotated[float, Field(ge=0)] | None = None
    weights: str | None = None
    late_entry: LateEntry | None = None
    subjects_status: str | None = None
    other_events: Levels | None = None
    after_exit: Literal["drop"] | None = None
    death_after_exit: Literal["censor"] | None = None
    deaths_at_end: Literal["censor", "keep"] | None = None
    unknown_subjects: Literal["drop"] | None = None
    simultaneous: Literal["merge", "keep"] | None = None
    assume: Annotated[tuple[Assumption, ...], BeforeValidator(ensure_list)] = ()
    labels: dict[str, str | dict[Level, str]] | None = None
    intercurrent: dict[str, Annotated[Levels, Field(min_length=1)]] = Field(default_factory=dict)
    intercurrent_repeats: Literal["first"] | None = None
    dropout: Levels = ()
    measurements: Any = None
    markers: Annotated[dict[str, Level], BeforeValidator(_index_by_name)] = Field(default_factory=dict)
    measurement_time: str | None = None
    measurement_name: str | None = None
    measurement_value: str | None = None
    measurements_sheet: str | None = None
    entry_window: Annotated[float, Field(ge=0)] = 0
    missing_at_entry: Literal["drop"] | None = None
    measurements_after_exit: Literal["drop"] | None = None
    simultaneous_measurements: Literal["mean", "first", "last"] | None = None
    invalid_measurements: Literal["drop", "limit"] | None = None
    where: RowFilter = Field(default_factory=dict)
    subjects_where: RowFilter = Field(default_factory=dict)
    measurements_where: RowFilter = Field(default_factory=dict)
    reference_levels: dict[str, Level] = Field(default_factory=dict)

    @property
    def code_column(self) -> str | None:
        """The column that holds the codes given in `recurrent` and `terminal`, if any."""
        return self.status or self.to_state

    @property
    def recurrent_codes(self) -> list[Level]:
        """The values in `recurrent`, of all event types."""
        return [code for codes in self.recurrent.values() for code in codes]

    @property
    def terminal_codes(self) -> list[Level]:
        """The values in `terminal`, of all causes."""
        return [code for codes in self.terminal.values() for code in codes]

    @property
    def intercurrent_codes(self) -> list[Level]:
        """The values in `intercurrent`, of all intercurrent events."""
        return [code for codes in self.intercurrent.values() for code in codes]

    @property
    def measurement_value_columns(self) -> list[str]:
        """The columns of `measurements` that hold the markers' values."""
        return [self.measurement_value] if self.measurement_value else list(map(str, self.markers.values()))

    @property
    def checks_time_units(self) -> bool:
        """Whether two columns of times could be in different units. Dates cannot."""
        return not self.entry and "same_time_unit" not in self.assume

    @property
    def has_episodes(self) -> bool:
        return bool(self.end or self.holes or self.from_state)

    @property
    def is_wide(self) -> bool:
        """Whether the data are one table with a row per subject and columns of event times."""
        return self.exit is not None and self.subjects is None

    @property
    def days_per_unit(self) -> float | None:
        """The length of `time_unit` in days, or None if `time_unit` is only a label."""
        return _get_days_per_unit(self.time_unit)

    def require_unit(self, description: str) -> float:
        """Return `days_per_unit`, or raise a `ModelError` that starts with `description` if it is unknown."""
        if self.time_unit is None:
            raise ModelError(f"{description} need a unit. Give time_unit= as one of: {', '.join(_DAYS_PER_UNIT)}.")
        if self.days_per_unit is None:
            raise ModelError(
                f"{description} need a unit. {format_unknown_name('time_unit', self.time_unit, _DAYS_PER_UNIT)}"
            )
        return self.days_per_unit

    @property
    def event_time_columns(self) -> list[str]:
        """The columns that give the times of recurrences."""
        return list(map(str, self.recurrent_codes if self.is_wide else [self.time or self.gap]))

    @property
    def flag_columns(self) -> dict[str, str]:
        """The flag column that indicates whether the event happened, by event time column."""
        declared = self.not_happened or self.happened
        if isinstance(declared, str):
            return dict.fromkeys(self.event_time_columns, declared)
        return declared if isinstance(declared, dict) else {}

    @property
    def end_columns(self) -> dict[str, str]:
        """The column of episode end times, by event time column."""
        return dict.fromkeys(self.event_time_columns, self.end) if isinstance(self.end, str) else self.end or {}

    @model_validator(mode="after")
    def _validate_layout(self) -> Self:
        """Raise a `ModelError` unless the options describe exactly one consistent layout."""
        if (self.time is not None) + (self.gap is not None) + self.is_wide != 1:
            raise ModelError(
                "Give one of time= (rows' end times), gap= (their lengths), or exit= alone (a row per subject); got "
                f"time={self.time!r}, gap={self.gap!r}, exit={self.exit!r}."
            )
        if self.subjects is not None and (self.exit is None or self.time is None):
            raise ModelError("subjects= requires exit= for that table and time= for the table of events.")
        if self.start and (self.gap or (self.exit and self.late_entry != "restart")):
            raise ModelError(
                f"start={self.start!r} requires time=, in one table with a row for each event or exit. With exit=, it "
                "is the time of a late entry, and requires late_entry='restart'."
            )
        if (self.order and not self.gap) or (self.gap and self.entry):
            raise ModelError("order= requires gap=, and entry= cannot be combined with gap=.")
        if self.entry:
            self.require_unit("entry= names a column of dates. Dates")
        if self.subjects_sheet and self.subjects is None:
            raise ModelError(f"subjects_sheet={self.subjects_sheet!r} requires subjects=.")
        if self.index_window is not None and self.index_event != "drop":
            raise ModelError(f"index_window={self.index_window:g} requires index_event='drop'.")
        if self.duplicates == "drop" and self.gap and not self.order:
            raise ModelError("With gap=, duplicates='drop' requires order=, since two gaps can be equal.")
        if not all(self.terminal.values()) or (self.subjects is None and not all(self.recurrent.values())):
            raise ModelError(
                "recurrent= and terminal= must each give columns, or codes of the status column. The analysis needs "
                "both recurrences and a terminal event."
            )
        if "" in self.recurrent or "" in self.terminal:
            raise ModelError("The keys of recurrent= and terminal= name event types and causes, and must not be empty.")
        if duplicates := [name for name in self.event_time_columns if self.event_time_columns.count(name) > 1]:
            raise ModelError(
                f"recurrent= names {format_truncated_list(map(repr, duplicates))} twice, "
                "which would count each event twice."
            )
        return self

    @model_validator(mode="after")
    def _validate_flag_columns(self) -> Self:
        """Raise a `ModelError` unless each flag column is assigned unambiguously to an event time column."""
        if self.happened and self.not_happened:
            raise ModelError("Give happened= or not_happened=, not both.")
        if isinstance(self.not_happened or self.happened, str) and len(self.event_time_columns) > 1:
            raise ModelError(
                "With several time columns, happened= or not_happened= must map each time column to its flag, as in "
                f"{{{self.event_time_columns[0]!r}: 'flag_column'}}."
            )
        intercurrent_columns = self.intercurrent_codes if self.exit else []
        self._validate_time_column_names(name for name in self.flag_columns if name not in intercurrent_columns)
        return self

    @model_validator(mode="after")
    def _validate_episode_options(self) -> Self:
        """Raise a `ModelError` if the options for episodes conflict or are incomplete."""
        if sum(map(bool, (self.end, self.holes, self.from_state))) > 1:
            raise ModelError("Give only one of end=, holes= and from_state= to define episodes.")
        if self.gap and (self.end or self.late_entry):
            raise ModelError(f"end= and late_entry= require event times in time=; got gap={self.gap!r}.")
        if (self.holes or self.from_state) and (self.exit or not self.start):
            raise ModelError("holes= and from_state= require start= and time= in one table, without exit=.")
        if bool(self.from_state) != bool(self.to_state) or (self.to_state and self.status):
            raise ModelError(
                "Multi-state rows require from_state= and to_state=, and no status=. Give the flag of the observed "
                "transition as happened=."
            )
        if not self.has_episodes and (self.overlaps or self.end_window is not None):
            raise ModelError("overlaps= and end_window= require episodes: give end=, holes= or from_state=.")
        if self.has_episodes and self.simultaneous:
            raise ModelError(
                f"simultaneous={self.simultaneous!r} applies only to instantaneous events. For episodes with the same "
                "start, use overlaps=."
            )
        if self.late_entry == "episode" and not self.holes:
            raise ModelError("late_entry='episode' requires holes='episodes'.")
        self._validate_time_column_names(self.end_columns)
        is_end_shared = isinstance(self.end, str) and len(self.event_time_columns) > 1
        if self.end and (is_end_shared or set(self.end_columns) != set(self.event_time_columns)):
            raise ModelError(
                "end= must map each time column to its end column, as in "
                f"end={{{self.event_time_columns[0]!r}: 'end_column'}}; got {self.end!r}."
            )
        return self

    @model_validator(mode="after")
    def _validate_subject_options(self) -> Self:
        """Raise a `ModelError` if an option that requires `subjects` or `exit` is given without it."""
        if self.subjects is None and (self.subjects_status or (self.unknown_subjects and self.measurements is None)):
            raise ModelError("subjects_status= and unknown_subjects= require subjects=.")
        if self.subjects is None and self.subjects_where:
            raise ModelError("subjects_where= requires subjects=. For one table, give the filter as where=.")
        if self.other_events and (self.subjects is None or not self.status):
            raise ModelError(
                "other_events= requires subjects=, and status= for the table of events. In one table, give the codes "
                "of other events as censored=: such rows only show that the subject was still in follow-up."
            )
        if self.exit is None and (self.after_exit or self.death_after_exit):
            raise ModelError("after_exit= and death_after_exit= require exit=.")
        return self

    @model_validator(mode="after")
    def _validate_measurement_options(self) -> Self:
        """Raise a `ModelError` if the options for markers are incomplete."""
        if self.measurements is None:
            if given := [f"{option}=" for option in _MEASUREMENT_OPTIONS if getattr(self, option)]:
                raise ModelError(f"Give the table of the markers' values as measurements=, or omit {', '.join(given)}.")
            return self
        if not self.markers or not self.measurement_time:
            raise ModelError(
                "measurements= requires measurement_time= (its column of times) and markers= (its columns of values, "
                "or its parameter codes)."
            )
        if bool(self.measurement_name) != bool(self.measurement_value):
            raise ModelError(
                "A table with a row for each parameter requires both measurement_name= and measurement_value=, such as "
                "'PARAMCD' and 'AVAL'."
            )
        enforce_limit("markers", len(self.markers))
        return self

    @model_validator(mode="after")
    def _validate_intercurrent_options(self) -> Self:
        """Raise a `ModelError` if the options for intercurrent events conflict with the layout."""
        enforce_limit("intercurrent events", len(self.intercurrent))
        if self.intercurrent_repeats and not self.intercurrent:
            raise ModelError(f"intercurrent_repeats={self.intercurrent_repeats!r} requires intercurrent=.")
        if self.intercurrent and self.from_state:
            raise ModelError(
                "intercurrent= cannot be combined with from_state=, since an intercurrent event is not a state. Give "
                "the episodes with end=, in rows with a status column or in two tables."
            )
        return self

    @model_validator(mode="after")
    def _validate_process_names(self) -> Self:
        """Raise a `ModelError` unless each marker, intercurrent event and dropout has a name of its own."""
        event_names = [name.casefold() for name in (*self.recurrent, *self.terminal)]
        if self.dropout and DROPOUT in event_names:
            raise ModelError(f"With dropout=, no key of recurrent= or terminal= can be {DROPOUT!r}. Rename that key.")
        used_names = {*_RESERVED_NAMES, *event_names}
        for option, sources in (("intercurrent", self.intercurrent), ("markers", self.markers)):
            for name, source in sources.items():
                if name.casefold() in used_names:
                    raise ModelError(
                        f"The name {name!r} in {option}= is reserved, or is that of another event or marker. Rename "
                        f"it, as in {option}={{'new_name': {ensure_list(source)[0]!r}}}."
                    )
                used_names.add(name.casefold())
        return self

    def _validate_time_column_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.event_time_columns:
                raise ModelError(format_unknown_name("column of event times", name, self.event_time_columns))


def get_years_per_unit(time_unit: str | None) -> float | None:
    """Return the length of `time_unit` in years, or None if it is only a label."""
    days = _get_days_per_unit(time_unit)
    return days and days / _DAYS_PER_UNIT["years"]


def _get_days_per_unit(time_unit: str | None) -> float | None:
    return _DAYS_PER_UNIT.get(f"{(time_unit or '').lower().removesuffix('s')}s")
