"""A request for effects, and the validation of its exposure, times and tables."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import AfterValidator, BeforeValidator, model_validator

from gapmed_bayes.core.errors import DataError, ModelError, enforce_limit, format_truncated_list, format_unknown_name
from gapmed_bayes.core.options import Level, Names, Numbers, Options, Probability, Seed
from gapmed_bayes.data.conditions import Condition
from gapmed_bayes.data.covariates import CovariateIntervals, Covariates, mark_changes, mark_group_starts
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.readers.sources import as_frame
from gapmed_bayes.data.time_tolerance import TIME_TOLERANCE_FACTOR, mark_equal_times
from gapmed_bayes.data.value_parsing import (
    align_levels,
    find_column,
    is_numeric,
    mask_blank_text,
    match_keys,
    parse_numbers,
)
from gapmed_bayes.model.design import STORED_BASIS, Design
from gapmed_bayes.model.formulas.design_matrix import list_levels

ALLOW_EXTRAPOLATION = "Pass extrapolate=True to allow it."
# A value may lie outside the range by this fraction of its width, as 0.7 does if a file stored it in 32 bits.
_RANGE_TOLERANCE = 1e-6


def _validate_times(times: tuple[float, ...]) -> tuple[float, ...]:
    enforce_limit("requested times", len(times))
    if not times or min(times) < 0:
        raise ModelError(f"Give at least one time, and none below 0; got {format_truncated_list(times) or 'none'}.")
    return times


Times = Annotated[Numbers, AfterValidator(_validate_times)]
Decomposition = Literal["pure_direct", "total_direct", "average"]
Scale = Literal["survival", "rmst", "risk_ratio", "cumulative_incidence", "time_out_of_episode"]
Table = Annotated[pd.DataFrame, BeforeValidator(as_frame)]


def get_null_value(scale: str) -> float:
    """Return the value that means no effect on `scale`."""
    return 1.0 if scale == "risk_ratio" else 0.0


class Request(Options):
    """A user's request for effects: the exposure contrast, the times, the scale and the target population."""

    exposure: str
    reference: Level
    comparison: Level
    times: Times | None = None
    decomposition: Decomposition = "pure_direct"
    scale: Scale = "survival"
    at: dict[str, Level] | None = None
    subset: dict[str, Condition] | None = None
    population: Table | None = None
    population_weights: str | None = None
    paths: Table | None = None
    external: Names = ()
    carry_forward: bool = False
    level: Probability = 0.95
    extrapolate: bool = False
    seed: Seed | None = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.exposure in (self.at or {}):
            raise ModelError(f"at cannot set the exposure {self.exposure!r}: reference and comparison do.")
        if self.population_weights and self.population is None:
            raise ModelError("population_weights= names a column of population=, which is not given.")
        return self


def make_round_grid(end: float) -> np.ndarray:
    """Return up to 12 evenly spaced round times, none beyond `end`."""
    power = 10 ** np.floor(np.log10(end / 12))
    step = next(size * power for size in (1, 2, 2.5, 5, 10) if end / (size * power) < 13)
    return np.array([float(f"{step * k:.12g}") for k in range(1, int(end / step) + 1)])


def read_population(table: pd.DataFrame, paths: pd.DataFrame | None) -> tuple[np.ndarray, Covariates]:
    """Return the ids and covariates of one subject per row. The ids are the column `id`, or else the index."""
    table = _normalize_column_names(table, "population")
    if not len(table):
        raise DataError("population has no rows. Give one row for each subject.")
    id_column = _find_id_column(table)
    ids = table.index.to_flat_index() if id_column is None else pd.Index(id_column)
    if id_column is not None or paths is not None:
        if ids.hasnans:
            rows = format_truncated_list(np.flatnonzero(ids.isna()))
            raise DataError(f"population: The id is missing in rows {rows}. Fill it in.")
        if ids.has_duplicates:
            raise DataError(
                f"population has the duplicate ids {format_truncated_list(ids[ids.duplicated()])}. "
                "Keep one row for each subject, or give each row a unique id."
            )
    if id_column is None and paths is not None and table.index.name is None:
        # Row numbers can look like ids. They are taken as such only if the paths are for just those subjects.
        path_ids = _find_id_column(_normalize_column_names(paths, "paths"))
        if path_ids is not None and set(_match_ids(path_ids, ids)) != set(range(len(ids))):
            raise DataError("population needs a column 'id' to match its subjects to paths.")
    return ids.to_numpy(), Covariates.from_intervals(CovariateIntervals.from_constant(table), has_start_times=False)


def read_weights(table: pd.DataFrame, name: str | None) -> np.ndarray | None:
    """Return the population's weights from the column `name`."""
    if name is None:
        return None
    table = _normalize_column_names(table, "population")
    if (found := find_column(name, table)) is None:
        raise DataError(f"population_weights: {format_unknown_name('column', name, table)}")
    weights = parse_numbers(table[found])
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise DataError(f"population: The weights in {found!r} must be finite and at least 0, and not all 0.")
    return weights


def read_covariate_paths(
    table: pd.DataFrame, ids: np.ndarray, varying: list[str], constant: list[str], last_time: float
) -> CovariateIntervals:
    """Return the `varying` columns of the subjects `ids` from time 0 to `last_time`, dropping all other rows."""
    table = _normalize_column_names(table, "paths")
    if not varying:
        raise DataError("paths is for a model with time-varying covariates, and this request has none. Omit paths.")
    id_column = _find_id_column(table)
    column_names = {name: find_column(name, table) for name in ("start", "stop", *varying)}
    if id_column is None or None in column_names.values():
        raise DataError(f"paths needs the columns id, {format_truncated_list(column_names, 20)}.")
    if not is_numeric(table[column_names["start"]]) or not is_numeric(table[column_names["stop"]]):
        raise DataError("paths: start and stop must be numbers: the time since entry.")

    subject = _match_ids(id_column, ids)
    start, stop = (table[column_names[name]].to_numpy(float, na_value=np.nan) for name in ("start", "stop"))
    rows = np.lexsort((stop, start, subject))
    rows = rows[subject[rows] >= 0]
    _validate_coverage(ids, subject[rows], start[rows], stop[rows], last_time)
    rows = rows[mark_group_starts(subject[rows]) | (start[rows] < last_time)]
    table = table.iloc[rows].reset_index(drop=True)
    subject = subject[rows]
    start = start[rows]

    for name in constant:
        if (column_name := find_column(name, table)) and mark_changes(table[column_name], subject).any():
            raise DataError(f"paths: Column {name!r} changes over time, but did not in the fit. Leave it out.")
    return CovariateIntervals(pd.DataFrame({name: table[column_names[name]] for name in varying}), subject, start)


def _validate_coverage(
    ids: np.ndarray, subject: np.ndarray, start: np.ndarray, stop: np.ndarray, last_time: float
) -> None:
    """Raise a `DataError` unless each subject's intervals cover time 0 to `last_time` contiguously."""
    first = mark_group_starts(subject)
    last = np.roll(first, -1)
    is_contiguous = mark_equal_times(start, np.where(first, 0, np.roll(stop, 1)))
    reaches_last_time = ~last | (stop >= last_time)
    is_covered = np.zeros(len(ids), bool)
    is_covered[subject] = True
    is_covered[subject[~(is_contiguous & reaches_last_time)]] = False
    if not is_covered.all():
        raise DataError(
            f"paths must cover time 0 to {last_time:g} without holes or overlaps, and do not for subjects "
            f"{format_truncated_list(ids[~is_covered])}. Start each row at the stop of the previous one."
        )


def _normalize_column_names(table: pd.DataFrame, source: str) -> pd.DataFrame:
    """Convert the column names to strings, and raise a `DataError` if any is duplicated."""
    table = table.rename(columns=str)
    if table.columns.has_duplicates:
        names = format_truncated_list(table.columns[table.columns.duplicated()])
        raise DataError(f"{source}: More than one column is named {names}. Rename or drop the duplicates.")
    return table


def _find_id_column(table: pd.DataFrame) -> pd.Series | pd.Index | None:
    if name := find_column("id", table):
        return table[name]
    return table.index.get_level_values("id") if "id" in table.index.names else None


def _match_ids(path_ids: pd.Series | pd.Index, subject_ids: np.ndarray | pd.Index) -> np.ndarray:
    return match_keys(path_ids, subject_ids, "paths: Some ids")


@dataclass(frozen=True, eq=False)
class CovariateSupport:
    """The covariate values that a model was fitted to: a factor's levels, and the range of any other column."""

    design: Design
    fitted: pd.DataFrame
    extrapolate: bool

    def validate_value(self, name: str, value: object) -> object:
        """Validate a value to assign to all subjects, and return it. A level is returned as in the data: True for 1."""
        if name not in self.fitted:
            raise ModelError(format_unknown_name("model column", name, self.design.columns))
        if any(re.search(rf"\b{re.escape(name)}\b", each) for each in self.fitted if each.startswith(STORED_BASIS)):
            raise ModelError(f"Release 0.1.0 misread a basis of {name!r}, so effects cannot set it. Refit the model.")
        self._validate_column(name, pd.Series([value]), "")
        if self._is_factor(name):
            return next(level for level in list_levels(self.fitted[name]) if level == value)
        return value

    def align_subjects(
        self, covariate_intervals: CovariateIntervals, ids: np.ndarray, source: str
    ) -> CovariateIntervals:
        """Validate some subjects' covariates, from the argument `source`, and return them with levels as in the fit."""
        aligned = {}
        for name, column in covariate_intervals.table.items():
            column = mask_blank_text(column)
            if column.hasnans:
                missing_ids = format_truncated_list(ids[covariate_intervals.subject[column.isna()]])
                raise DataError(f"{source}: Column {name!r} is missing for subjects {missing_ids}. Fill it in.")
            if self._is_factor(name):
                column = align_levels(column, list_levels(self.fitted[name]), f"{source}: Some levels of {name!r}")
            if name != self.design.spec.site or self._has_fixed_effects(name):  # a new site gets a fresh effect
                self._validate_column(name, column, f"{source}: ")
            aligned[name] = column
        return replace(covariate_intervals, table=covariate_intervals.table.assign(**aligned))

    def _validate_column(self, name: str, given: pd.Series, prefix: str) -> None:
        """Raise a `ModelError` if `given` has an unknown level, a non-numeric value or a value out of range."""
        fitted = self.fitted[name]
        if self._is_factor(name):
            validate_levels(name, given.drop_duplicates().tolist(), fitted, prefix)
        if not is_numeric(fitted):
            return
        low = float(fitted.min())
        high = float(fitted.max())
        range_description = f"{prefix}Column {name!r} holds numbers from {low:g} to {high:g}"
        if not is_numeric(given):
            non_numeric = next((value for value in given if not isinstance(value, int | float)), None)
            problem = (
                f"these are stored as {given.dtype}" if non_numeric is None else f"{non_numeric!r} is not a number"
            )
            raise ModelError(f"{range_description}, and {problem}.")
        tolerance = _RANGE_TOLERANCE * (high - low)
        for value in (float(given.min()), float(given.max())):
            if np.isinf(value):
                raise ModelError(f"{range_description}, and {value:g} is not a finite number.")
            if not self.extrapolate and not low - tolerance <= value <= high + tolerance:
                raise ModelError(
                    f"{prefix}{name} = {value:g} is outside the observed range, {low:g} to {high:g}. "
                    f"{ALLOW_EXTRAPOLATION}"
                )

    def _has_fixed_effects(self, name: str) -> bool:
        return any(
            name in (hazard.spec.strata, *self.design.list_source_columns(hazard)) for hazard in self.design.hazards
        )

    def _is_factor(self, name: str) -> bool:
        return name in self.design.factors or not is_numeric(self.fitted[name])


def list_subgroup_columns(requests: Iterable[Request]) -> list[str]:
    """Return the fitted data's columns that define a subgroup. A `population` has columns of its own."""
    sample_requests = [request for request in requests if request.population is None]
    return list(dict.fromkeys(name for request in sample_requests for name in request.subset or ()))


def validate_levels(name: str, values: Iterable[object], column: pd.Series, prefix: str = "") -> None:
    """Raise a `ModelError` if any of `values` does not occur in `column`."""
    levels = list_levels(column)
    known = set(levels)
    for value in values:
        if value not in known:  # a similar name may be that of another arm, so none is suggested
            choices = format_truncated_list(map(repr, levels), 20)
            raise ModelError(f"{prefix}Column {name!r}: Unknown level {value!r}. The choices are: {choices}.")


class Horizon(NamedTuple):
    """The last time that the data cover, and the stratum that determines it, if any."""

    time: float
    stratum: str = ""

    def validate_time(self, time: float, extrapolate: bool) -> None:
        """Raise a `ModelError` if `time` is beyond the horizon, unless `extrapolate` is set."""
        if time > self.time * TIME_TOLERANCE_FACTOR and not extrapolate:
            stratum_suffix = f" of the stratum {self.stratum}" if self.stratum else ""
            raise ModelError(
                f"Time {time:g} is beyond the follow-up{stratum_suffix}, which runs from 0 to {self.time:g}. "
                f"{ALLOW_EXTRAPOLATION}"
            )


def compute_horizon(design: Design, data: FollowUp, requested_tables: list[pd.DataFrame]) -> Horizon:
    """Return the last time at which the baselines are known for all the strata in `requested_tables`.

    A stratum's baseline is known only while at least one of its subjects was followed.
    """
    horizons = [Horizon(float(data.exit.max()))]
    for column in {hazard.spec.strata for hazard in design.hazards if hazard.spec.strata}:
        fitted = data.covariates.select_columns([column]).table[column]  # strata are constant, so a row is a subject
        last_exit = pd.Series(data.exit).groupby(fitted, observed=True).max().to_dict()
        for level in {level for table in requested_tables for level in table[column].drop_duplicates().tolist()}:
            horizons.append(Horizon(last_exit[level], f"{column} = {level}"))
    return min(horizons)
