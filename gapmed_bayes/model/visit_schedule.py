"""The times at which simulated paths measure a marker, and their agreement with the visits in the data.

Hazards follow the last measured value, so effects are those of a schedule. It must resemble that of the data.
"""

import math

import numpy as np

from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.time_tolerance import TIME_TOLERANCE_FACTOR
from gapmed_bayes.model.process_specs import Marker

# A schedule fits the data if its count of visits is always this close to theirs, absolutely or relatively.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 0.6, 0.25
# They are compared up to this quantile of the exits, after which few subjects are followed.
_HORIZON_QUANTILE = 0.95


def list_visit_times(marker: Marker, horizon: float) -> np.ndarray:
    """Return 0, and then the scheduled times up to the first that is at or after `horizon`."""
    if marker.visits is not None:
        return np.r_[0.0, marker.visits[: np.searchsorted(marker.visits, horizon) + 1]]
    assert marker.spacing is not None
    return np.arange(math.ceil(horizon / marker.spacing) + 1) * marker.spacing


def estimate_visit_counts(data: FollowUp, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct times of visits, and the Nelson-Aalen estimate of a followed subject's visits by each."""
    measurements = data.markers[name]
    times, visit_counts = np.unique(measurements.time[measurements.visits], return_counts=True)
    return times, np.cumsum(visit_counts / data.count_followed(times))


def choose_visit_times(data: FollowUp, name: str) -> tuple[float, ...]:
    """Return the typical time of the first visit, of the second, and so on: where the mean count passes a half."""
    times, counts = estimate_visit_counts(data, name)
    levels = np.arange(min(0.5, counts[-1] / 2), counts[-1])
    return tuple(np.unique(times[np.searchsorted(counts, levels)]).tolist())


def describe_schedule_misfit(marker: Marker, data: FollowUp, name: str) -> str | None:
    """Return a sentence if the schedule has far more or fewer visits by some time than the data, and otherwise None."""
    horizon = np.quantile(data.exit, _HORIZON_QUANTILE)
    schedule = list_visit_times(marker, horizon)
    # Visits scatter around their scheduled times, so the counts are compared midway between those.
    midpoints = (schedule[:-1] + schedule[1:]) / 2
    checkpoints = midpoints[midpoints < horizon]
    if not len(checkpoints) or schedule[-1] < horizon:
        checkpoints = np.r_[checkpoints, horizon]
    times, counts = estimate_visit_counts(data, name)
    observed = np.r_[0, counts][np.searchsorted(times, checkpoints * TIME_TOLERANCE_FACTOR)]
    scheduled = np.searchsorted(schedule[1:], checkpoints)
    is_misfit = np.abs(observed - scheduled) > np.maximum(_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE * scheduled)
    if not is_misfit.any():
        return None
    last = np.flatnonzero(is_misfit)[-1]
    return (
        f"Simulated paths measure {name!r} {scheduled[last]} times by time {checkpoints[last]:.3g}, and the data "
        f"{observed[last]:.1f} times. The effects are those of the simulated schedule. For that of the data, give its "
        "Marker no spacing or visits."
    )
