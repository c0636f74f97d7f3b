"""A marker's course by arm, in the data and in replicas.

Replicas have every visit of the marker's schedule, and real visits may be irregular or missed. So the data give
one visit per subject near each of a few times. A replica gives as many, from its scheduled visits on either side.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.core.jit import with_one_blas_thread
from gapmed_bayes.core.parallel import Progress
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.measurements import Measurements
from gapmed_bayes.diagnostics import results
from gapmed_bayes.diagnostics.predictive import Arms, Panels, Statistic, split_arms
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.marker import MarkerModel
from gapmed_bayes.simulation.datasets import Replicator

_MAX_TIME_COUNT, _MIN_VISIT_COUNT, _REPLICA_COUNT = 10, 5, 400
# Replicas have no value before their first visit, so visits before this fraction of its time are left out.
_MIN_RELATIVE_TIME = 0.9
# Interpolation between scheduled visits is inexact, so the check takes no standard error below this many SDs.
_RESOLUTION = 0.03


class _Cell(NamedTuple):
    """The visits of one arm near one time: their rows in the data, and the count to take at each scheduled visit."""

    rows: np.ndarray
    scheduled_counts: dict[int, int]


class MarkerCourse:
    """The mean and SD of a marker's change from entry, by arm and time. They are NaN where there are few visits."""

    def __init__(self, marker: MarkerModel, data: FollowUp, arms: Arms, rng: np.random.Generator) -> None:
        self.marker, self.data, self.arms, self.rng = marker, data, arms, rng
        measurements = data.markers[marker.name]
        self.schedule = marker.list_visit_times(data.exit.max())
        rows_by_time = _select_visits(measurements, self.schedule[1], np.quantile(data.exit, 0.95))
        self.times = np.array([measurements.time[rows].mean() for rows in rows_by_time])
        self.cells = [[self._make_cell(rows[arm[measurements.subject[rows]]]) for rows in rows_by_time] for arm in arms]

    def compute_moments(self, trial: FollowUp) -> np.ndarray:
        """Return the (2, arms, times) means and SDs of `trial`, which is the data or a replica of them."""
        measurements, weights = trial.markers[self.marker.name], self.data.relative_weights
        moments = np.full((2, len(self.arms), len(self.times)), np.nan)
        for arm_index, arm in enumerate(self.arms):
            for time_index, rows in enumerate(self._select_rows(trial, arm, self.cells[arm_index])):
                if len(rows) < _MIN_VISIT_COUNT:
                    continue
                change, row_weights = measurements.change[rows], weights[measurements.subject[rows]]
                mean = row_weights @ change / row_weights.sum()
                variance = row_weights @ (change - mean) ** 2 / row_weights.sum()
                moments[:, arm_index, time_index] = mean, np.sqrt(variance)
        return moments

    def _make_cell(self, rows: np.ndarray) -> _Cell:
        """Divide the visits in `rows` between the scheduled visits on either side, as in linear interpolation."""
        times = self.data.markers[self.marker.name].time[rows]
        relative_times = np.maximum(np.interp(times, self.schedule, np.arange(len(self.schedule))), 1)
        candidates = np.unique(np.r_[np.floor(relative_times), np.ceil(relative_times)])
        shares = np.maximum(1 - np.abs(relative_times - candidates[:, None]), 0).sum(axis=1)
        counts = np.diff(np.round(np.r_[0, shares.cumsum()]))
        return _Cell(rows, {int(visit): int(count) for visit, count in zip(candidates, counts, strict=True)})

    def _select_rows(self, trial: FollowUp, arm: np.ndarray, cells: list[_Cell]) -> list[np.ndarray]:
        """Return the rows of `trial`'s measurements in each of an arm's `cells`."""
        if trial is self.data:
            return [cell.rows for cell in cells]
        measurements = trial.markers[self.marker.name]
        subjects = self.rng.permutation(np.flatnonzero(arm))
        entry_rows = np.flatnonzero(measurements.is_entry)[subjects]
        last_visits = np.bincount(measurements.subject)[subjects] - 1
        rows_by_cell = []
        for cell in cells:
            rows, is_unused = [np.empty(0, int)], np.ones(len(subjects), bool)
            for visit, count in reversed(cell.scheduled_counts.items()):
                chosen = np.flatnonzero(is_unused & (last_visits >= visit))[:count]
                is_unused[chosen] = False
                rows.append(entry_rows[chosen] + visit)
            rows_by_cell.append(np.concatenate(rows))
        return rows_by_cell


def _select_visits(measurements: Measurements, first_time: float, horizon: float) -> list[np.ndarray]:
    """Return the rows of the visits near each of a few times up to `horizon`, with the nearest for each subject."""
    rows = np.flatnonzero((measurements.time >= _MIN_RELATIVE_TIME * first_time) & (measurements.time <= horizon))
    if not len(rows):
        return []
    times, window = measurements.time[rows], np.median(measurements.spacings)
    levels = (np.arange(_MAX_TIME_COUNT) + 0.5) / _MAX_TIME_COUNT
    centres: list[float] = []
    for time in np.quantile(times, 1 - (1 - levels) ** 1.3, method="nearest"):  # late visits are sparse
        if not centres or time - centres[-1] >= 0.75 * window:
            centres.append(time)
    rows_by_time = []
    for centre in centres:
        distance = np.abs(times - centre)
        nearby = np.flatnonzero(distance <= window / 2)
        nearest_first = rows[nearby[np.argsort(distance[nearby], kind="stable")]]
        _, first_indices = np.unique(measurements.subject[nearest_first], return_index=True)
        rows_by_time.append(nearest_first[first_indices])
    return rows_by_time


def build_marker_statistic(design: Design, course: MarkerCourse) -> Statistic:
    """Return the statistic of the predictive check of a marker."""

    def measure_course(trial: FollowUp, _: Arms) -> Panels:
        means, sds = course.compute_moments(trial)
        return {"mean": list(means), "SD": list(sds)}

    name, data = course.marker.name, course.data
    measurements = data.markers[name]
    remedy = (
        f"If the mean is off, give the Marker of {name!r} more knots, at the times of the misfit. If the SD is, "
        "transform the marker, as by a log, and read the data again."
    )
    return Statistic(
        f"course of {name}",
        f"Time ({data.time_unit})" if data.time_unit else "Time",
        f"Change from entry in {data.labels.get_column_label(name)}",
        course.times,
        measure_course,
        results.append_prior_warning(design.spec, remedy),
        magnitude=measurements.change[measurements.visits].std(),
        resolution=_RESOLUTION,
    )


@with_one_blas_thread
def tabulate_marker_curves(posteriors: Sequence[Posterior], level: float, progress: Progress) -> pd.DataFrame:
    """Return each marker's observed mean change by arm and time, with its median and interval over replicas."""
    design, data = posteriors[0].design, posteriors[0].data
    if not design.markers:
        raise ModelError("The model has no markers. Pass measurements= and markers= to read_events.")
    rng = np.random.default_rng(posteriors[0].options.seed)
    arms = split_arms(design, data, design.spec.exposure)
    courses = [MarkerCourse(marker, data, arms.values(), rng) for marker in design.markers]
    draws = np.concatenate([each.thin_draws(max(_REPLICA_COUNT // len(posteriors), 1)) for each in posteriors])
    replicated: list[list[np.ndarray]] = []
    for replica in Replicator(design, data).simulate_trials(np.resize(draws, (_REPLICA_COUNT, design.size)), rng):
        progress("Simulating replicas", len(replicated) / _REPLICA_COUNT)
        replicated.append([course.compute_moments(replica)[0].ravel() for course in courses])

    tables = []
    for course, *means in zip(courses, *replicated, strict=True):
        cells = pd.MultiIndex.from_product([[course.marker.name], arms, course.times], names=["marker", "arm", "time"])
        table = cells.to_frame(index=False)
        table["visits"] = [len(cell.rows) for arm_cells in course.cells for cell in arm_cells]
        table["observed"] = course.compute_moments(data)[0].ravel()
        quantiles = pd.DataFrame(means).quantile([0.5, (1 - level) / 2, (1 + level) / 2])
        table[["estimate", "lower", "upper"]] = quantiles.to_numpy().T
        tables.append(table.dropna())
    return pd.concat(tables, ignore_index=True)
