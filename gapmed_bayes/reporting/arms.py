"""Descriptions of the observed data, overall and by arm.

Counts and person-time are unweighted. Proportions, rates, means and curves use the subjects' weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gapmed_bayes.core.formatting import format_rounded, format_significant
from gapmed_bayes.data.follow_up import BEFORE_ENTRY, DROPOUT, FollowUp, Recurrences
from gapmed_bayes.data.layouts.options import get_years_per_unit
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.effects.request import Request
from gapmed_bayes.effects.summaries import mark_request_subset
from gapmed_bayes.model.formulas.design_matrix import list_levels
from gapmed_bayes.model.labels import DisplayLabels, append_unit, capitalize_text, pluralize_noun

MAX_LEVEL_COUNT = 12
WEIGHTING_NOTE = "Counts and person-time are unweighted. Percentages, rates, means and SDs use the weights."


def summarize_data(data: FollowUp) -> pd.DataFrame:
    """Return a table of unweighted counts of subjects and events, and of follow-up times."""
    statistics: dict[str, object] = {"subjects": len(data), "recurrences": len(data.recurrences)}
    if len(data.types) > 1:
        statistics |= {f"recurrences: {name}": len(data.select_recurrences(name)) for name in data.types}
    statistics["terminal events"] = int(data.died.sum())
    if len(data.causes) > 1:
        statistics |= {f"terminal events: {name}": int(data.mark_deaths(name).sum()) for name in data.causes}
    statistics |= {
        f"intercurrent events: {name}": int(np.isfinite(times).sum()) for name, times in data.intercurrent.items()
    }
    if data.dropped_out is not None:
        statistics["dropouts"] = int(data.dropped_out.sum())
    statistics |= {f"measurements after entry: {name}": len(marker.visits) for name, marker in data.markers.items()}
    statistics["most recurrences for one subject"] = int(data.recurrence_counts.max())
    times = {"median follow-up": np.median(data.exit), "longest follow-up": data.exit.max()}
    statistics |= {append_unit(name, data.time_unit): float(f"{time:.4g}") for name, time in times.items()}
    if data.has_episodes:
        in_episodes = float(_compute_time_in_episodes(data).sum())
        statistics["episodes"] = len(data.recurrences.to_episodes().start)
        statistics[append_unit("time in episodes", data.time_unit)] = in_episodes
        statistics[append_unit("person-time at risk", data.time_unit)] = float(data.exit.sum()) - in_episodes
    if data.weights is not None:
        statistics["sum of the weights"] = float(data.weights.sum())
        effective_count = 1 / np.mean(data.relative_weights**2) * len(data)
        statistics["effective number of subjects, given the weights"] = float(effective_count)
    return pd.Series(statistics | data.notes, name="value", dtype=object).to_frame()


def _compute_time_in_episodes(data: FollowUp) -> np.ndarray:
    """Return each subject's total time in episodes, up to their exit."""
    if not data.has_episodes:
        return np.zeros(len(data))
    episodes = data.recurrences.to_episodes()
    lengths = np.minimum(episodes.end, data.exit[episodes.subject]) - episodes.start
    return np.bincount(episodes.subject, lengths, len(data))


def build_event_rows(data: FollowUp) -> pd.DataFrame:
    """Return a table with a row for each recurrence, intercurrent event, covariate change and exit."""
    events = data.recurrences
    intervals = data.covariates.select_columns(data.covariates.columns)
    # A change of covariates needs a row of its own, unless a recurrence's row ends there.
    count_before, _ = events.compute_history(intervals.subject, intervals.start)
    count_after, _ = events.compute_history(intervals.subject, np.nextafter(intervals.start, np.inf))
    needs_row = (intervals.start > 0) & (count_before == count_after)

    types = np.array(data.types, object)
    outcomes = np.array([*data.causes, "censored"], object)[data.cause]
    if data.dropped_out is not None:
        outcomes[data.dropped_out] = DROPOUT
    recurrences = pd.DataFrame({"subject": events.subject, "stop": events.time, "event": types[events.kind]})
    if events.end is not None:
        recurrences["end"] = _replace_inf_with_nan(events.end)
    changes = pd.DataFrame(
        {"subject": intervals.subject[needs_row], "stop": intervals.start[needs_row], "event": "censored"}
    )
    exits = pd.DataFrame({"subject": np.arange(len(data)), "stop": data.exit, "event": outcomes})
    intercurrent = [
        pd.DataFrame({"subject": np.arange(len(data)), "stop": times, "event": name})[np.isfinite(times)]
        for name, times in data.intercurrent.items()
    ]
    rows = pd.concat([*_build_entry_episode_rows(events), recurrences, *intercurrent, changes, exits])
    rows = rows.sort_values(["subject", "stop"], ignore_index=True)

    subject = rows.pop("subject").to_numpy()
    rows.insert(0, "id", data.ids[subject])
    rows.insert(1, "start", rows.groupby(subject).stop.shift(fill_value=0.0))
    if data.weights is not None:
        rows["weight"] = data.weights[subject]
    covariates = intervals.table.iloc[intervals.find_rows(subject, rows.stop.to_numpy())].reset_index(drop=True)
    return rows.join(covariates.rename(columns=lambda name: f"{name}_column" if name in rows else name))


def build_measurement_rows(data: FollowUp) -> pd.DataFrame:
    """Return a table with a row for each measurement of each marker, sorted by subject and time."""
    tables = [
        pd.DataFrame(
            {"id": data.ids[marker.subject], "time": marker.time, "marker": name, "value": marker.value}, marker.subject
        )
        for name, marker in data.markers.items()
    ]
    if not tables:
        return pd.DataFrame(columns=["id", "time", "marker", "value"])
    return pd.concat(tables).rename_axis("subject").sort_values(["subject", "time"], ignore_index=True)


def _build_entry_episode_rows(events: Recurrences) -> list[pd.DataFrame]:
    """Return the rows of the episodes in progress at entry, as a list of at most one table.

    They have their own event code, so that reading the rows back never counts them as recurrences by default.
    """
    if events.entry_end is None or not events.entry_end.any():
        return []
    entered = np.flatnonzero(events.entry_end)
    ends = _replace_inf_with_nan(events.entry_end[entered])
    return [pd.DataFrame({"subject": entered, "stop": 0.0, "event": "episode at entry", "end": ends})]


def _replace_inf_with_nan(ends: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(ends), np.nan, ends)


@dataclass(frozen=True)
class _Cell:
    """One arm's entry in a table row: its display `text`, and its `statistics` by their names in the data frame."""

    row_label: str
    text: str
    statistics: dict[str, float]


def summarize_arms(data: FollowUp, by: str, covariates: Sequence[str], labelled: bool = True) -> pd.DataFrame:
    """Return the descriptive statistics at full precision, with a column for each arm. Imputed values are missing."""
    data = data.remove_imputed_values()
    labels = DisplayLabels.from_data(data)
    format_name = labels.format_value if labelled else DisplayLabels().format_value
    columns = {}
    for arm, arm_mask in _build_arm_masks(data, by, format_name).items():
        cells = _ArmSummary(data, arm_mask, labels).iter_cells(covariates, by)
        statistics = {name: value for cell in cells for name, value in cell.statistics.items()}
        columns[arm] = pd.Series(statistics, dtype=object)
    return pd.DataFrame(columns).rename_axis(columns=labels.format_column(by))


def format_arm_table(data: FollowUp, by: str, covariates: Sequence[str]) -> pd.DataFrame:
    """Return the descriptive statistics as text, with a column for each arm and a last one for all subjects."""
    data = data.remove_imputed_values()
    labels = DisplayLabels.from_data(data)
    arms = _build_arm_masks(data, by, labels.format_arm) | {"All subjects": np.ones(len(data), bool)}
    cells = {arm: list(_ArmSummary(data, mask, labels).iter_cells(covariates, by)) for arm, mask in arms.items()}
    texts = {arm: [cell.text for cell in column] for arm, column in cells.items()}
    return pd.DataFrame({"": [capitalize_text(cell.row_label) for cell in cells["All subjects"]]} | texts)


def format_subject_counts(data: FollowUp, by: str, subject_mask: np.ndarray) -> dict[str, str]:
    """Return the count and percentage of each arm's subjects who are in `subject_mask`, as text."""
    labels = DisplayLabels.from_data(data)
    return {
        arm: _ArmSummary(data, arm_mask, labels).make_proportion_cell("", "", subject_mask).text
        for arm, arm_mask in _build_arm_masks(data, by, labels.format_arm).items()
    }


def _build_arm_masks(data: FollowUp, by: str, format_name: Callable[[str, object], str]) -> dict[str, np.ndarray]:
    """Return a subject mask for each arm. A numeric column with many distinct values is split at its median."""
    label = DisplayLabels.from_data(data).format_column(by)
    column = get_entry_values(data, by)
    if is_numeric(column) and not _has_few_levels(column):
        # If over half of the values equal the maximum, no subject would be above the median.
        cut = min(column.median(), column[column < column.max()].max())
        masks = {
            f"{label} up to {cut:.6g}": _to_mask(column <= cut),
            f"{label} above {cut:.6g}": _to_mask(column > cut),
        }
    else:
        masks = {format_name(by, level): _to_mask(column == level) for level in list_levels(column)}
    if column.hasnans:
        masks[f"{label} missing"] = _to_mask(column.isna())
    return masks


def mark_observed_arms(data: FollowUp, request: Request) -> list[np.ndarray]:
    """Return masks of the requested subjects with the reference exposure and with the comparison exposure.

    The list is empty if either arm is empty, if the exposure is continuous, or if the request sets covariates or a
    population.
    """
    exposure = get_entry_values(data, request.exposure)
    if request.at or request.population is not None or (is_numeric(exposure) and not _has_few_levels(exposure)):
        return []
    in_subset = mark_request_subset(data, request)
    masks = [_to_mask(exposure == level) & in_subset for level in (request.reference, request.comparison)]
    return masks if all(arm.any() for arm in masks) else []


def get_entry_values(data: FollowUp, name: str) -> pd.Series:
    """Return each subject's value of the covariate `name` at entry."""
    return data.covariates.select_columns([name]).get_entry_values()[name].reset_index(drop=True)


def _has_few_levels(column: pd.Series) -> bool:
    return column.nunique() <= MAX_LEVEL_COUNT


def _to_mask(condition: pd.Series) -> np.ndarray:
    """Convert `condition` to a boolean array in which missing values are False."""
    return condition.to_numpy(bool, na_value=False)


@dataclass(frozen=True, eq=False)
class _ArmSummary:
    """The descriptive statistics of one arm. Methods take arrays with an entry for every subject in `data`."""

    data: FollowUp
    mask: np.ndarray
    labels: DisplayLabels

    def iter_cells(self, covariates: Sequence[str], by: str) -> Iterator[_Cell]:
        """Yield the cells of the events, the rates, and each of `covariates` except the grouping column `by`."""
        yield from self._iter_event_cells()
        yield from self._iter_rate_cells()
        for name in covariates:
            if name != self.data.covariates.resolve_name(by):
                yield from self._iter_covariate_cells(name)

    def _iter_event_cells(self) -> Iterator[_Cell]:
        data, labels = self.data, self.labels
        yield self._make_count_cell("subjects", "Subjects", np.ones(len(data)))
        yield self.make_proportion_cell("terminal events", capitalize_text(pluralize_noun(labels.death)), data.died)
        for cause in data.causes if len(data.causes) > 1 else ():
            cause_label = capitalize_text(labels.format_cause(cause))
            yield self.make_proportion_cell(f"terminal events: {cause}", cause_label, data.mark_deaths(cause))
        if data.dropped_out is not None:
            dropout_label = capitalize_text(pluralize_noun(data.labels.get_event_label(DROPOUT)))
            yield self.make_proportion_cell("dropouts", dropout_label, data.dropped_out)
        for name, times in data.intercurrent.items():
            event_label = f"Intercurrent event: {data.labels.get_event_label(name)}"
            yield self.make_proportion_cell(f"intercurrent events: {name}", event_label, np.isfinite(times))
        after_entry = " that began after entry" if data.has_episodes or data.get_note_count(BEFORE_ENTRY) else ""
        recurrences_label = f"{capitalize_text(labels.recurrences)}{after_entry}"
        yield self._make_count_cell("recurrences", recurrences_label, data.recurrence_counts)
        for name in data.types if len(data.types) > 1 else ():
            counts = np.bincount(data.select_recurrences(name).subject, minlength=len(data))
            yield self._make_count_cell(f"recurrences: {name}", f"Recurrences: {labels.format_event(name)}", counts)
        any_event_label = f"Subjects with any {labels.recurrence}{after_entry}"
        yield self.make_proportion_cell("subjects with a recurrence", any_event_label, data.recurrence_counts > 0)
        if data.has_episodes:
            episodes = np.bincount(data.recurrences.to_episodes().subject, minlength=len(data))
            yield self._make_count_cell("episodes", "Episodes, with those under way at entry", episodes)
        for name, marker in data.markers.items():
            marker_label = f"Measurements of {data.labels.get_column_label(name)} after entry"
            visit_counts = np.bincount(marker.subject[marker.visits], minlength=len(data))
            yield self._make_count_cell(f"measurements after entry: {name}", marker_label, visit_counts)

    def _iter_rate_cells(self) -> Iterator[_Cell]:
        data, labels = self.data, self.labels
        in_episodes = _compute_time_in_episodes(data)
        at_risk = data.exit - in_episodes
        yield self._make_time_cell("person-time", data.exit)
        if data.has_episodes:
            yield self._make_time_cell("time in episodes", in_episodes)
            yield self._make_time_cell("person-time at risk", at_risk)
        yield self._make_rate_cell("terminal events", pluralize_noun(labels.death), data.died, data.exit)
        suffix = " at risk" if data.has_episodes else ""
        yield self._make_rate_cell("recurrences", labels.recurrences, data.recurrence_counts, at_risk, suffix)

    def _iter_covariate_cells(self, name: str) -> Iterator[_Cell]:
        """Yield the cells of a covariate at entry. Text with many levels is omitted, as it may identify subjects."""
        column = get_entry_values(self.data, name)
        label = self.labels.format_column(name)
        is_observed = _to_mask(column.notna())
        if _has_few_levels(column) and column.dtype.kind not in "Mm":
            for level in list_levels(column):
                key = f"{name} = {level}"
                row_label = self.labels.format_group(name, level)
                yield self.make_proportion_cell(key, row_label, _to_mask(column == level), denominator_mask=is_observed)
        elif is_numeric(column):
            values = column.to_numpy(float, na_value=0.0)
            mean = self._compute_weighted_ratio(values, is_observed)
            variance = self._compute_weighted_ratio((values - mean) ** 2 * is_observed, is_observed)
            sd = np.sqrt(variance * self._compute_bessel_correction(is_observed))
            text = "" if np.isnan(sd) else f"{format_rounded(mean, sd / 3)} ({format_rounded(sd, sd / 3)})"
            statistics = {
                self._append_weighted_suffix(f"{name}, mean"): mean,
                self._append_weighted_suffix(f"{name}, SD"): sd,
            }
            yield _Cell(f"{label}, mean (SD)", text, statistics)
        if not is_observed.all():
            count_cell = self._make_count_cell(f"{name} missing", f"{label} missing", ~is_observed)
            yield replace(count_cell, text=self.make_proportion_cell("", "", ~is_observed).text)

    def _make_count_cell(self, key: str, row_label: str, counts: np.ndarray) -> _Cell:
        total = int(counts[self.mask].sum())
        return _Cell(row_label, f"{total:,}", {key: total})

    def make_proportion_cell(
        self, key: str, row_label: str, numerator_mask: np.ndarray, denominator_mask: np.ndarray | None = None
    ) -> _Cell:
        total = int(numerator_mask[self.mask].sum())
        denominator = np.ones(len(numerator_mask)) if denominator_mask is None else denominator_mask
        proportion = self._compute_weighted_ratio(numerator_mask, denominator)
        text = f"{total:,}" if np.isnan(proportion) else f"{total:,} ({proportion:.1%})"
        return _Cell(row_label, text, {key: total, self._append_weighted_suffix(f"{key}, share"): proportion})

    def _make_time_cell(self, name: str, times: np.ndarray) -> _Cell:
        total = float(times[self.mask].sum())
        text = f"{total:,.0f}" if total >= 100 else format_significant(total)
        return _Cell(self.labels.append_time_unit(name.capitalize()), text, {self.labels.append_time_unit(name): total})

    def _make_rate_cell(self, key: str, noun: str, counts: np.ndarray, times: np.ndarray, suffix: str = "") -> _Cell:
        """Return a rate whose statistic is in the data's time unit. Its text is in years, where possible."""
        time_unit = self.labels.time_unit
        unit = f"per 100 person-{time_unit}" if time_unit else "per 100 units of person-time"
        rate = 100 * self._compute_weighted_ratio(counts, times)
        years_per_unit = get_years_per_unit(time_unit)
        display_rate, display_unit = (rate / years_per_unit, "per 100 person-years") if years_per_unit else (rate, unit)
        margin = 2 * display_rate / max(1, counts[self.mask].sum()) ** 0.5  # two standard errors of a Poisson count
        text = "" if np.isnan(rate) else format_rounded(display_rate, margin)
        statistics = {self._append_weighted_suffix(f"{key} {unit}{suffix}"): rate}
        return _Cell(f"{capitalize_text(noun)} {display_unit}{suffix}", text, statistics)

    def _compute_weighted_ratio(self, numerator: np.ndarray, denominator: np.ndarray) -> float:
        """Return the ratio of two weighted sums over the arm, or NaN if the denominator is not positive."""
        weights = self.data.relative_weights * self.mask
        return float(weights @ numerator / (weights @ denominator)) if weights @ denominator > 0 else np.nan

    def _compute_bessel_correction(self, is_observed: np.ndarray) -> float:
        """Return n / (n − 1), where n is the effective number of subjects."""
        weights = self.data.relative_weights[self.mask & is_observed]
        return 1 / (1 - (weights @ weights) / weights.sum() ** 2) if len(weights) > 1 else np.nan

    def _append_weighted_suffix(self, key: str) -> str:
        return key if self.data.weights is None else f"{key} (weighted)"
