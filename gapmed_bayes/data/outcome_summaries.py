"""Each subject's outcomes as a few numbers, on which an imputation model can condition."""

import numpy as np

from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.measurements import Measurements


def summarize_outcomes(data: FollowUp) -> np.ndarray:
    """Return a (subjects, summaries) matrix with each hazard's event count and Nelson-Aalen estimate, and the markers.

    Under proportional hazards, a covariate's mean given the outcomes is nearly linear in those two summaries.
    """
    summaries = _multiply_summaries(data)
    for cause in data.causes:
        has_event = data.mark_deaths(cause)
        summaries += [has_event, estimate_cumulative_hazard(data.exit[has_event], data.exit)]
    for event_type in data.types:
        recurrences = data.select_recurrences(event_type)
        count = np.bincount(recurrences.subject, minlength=len(data))
        # A frailty explains most of a large count, so the dependence on the count is concave.
        summaries += [count, np.log1p(count), estimate_cumulative_hazard(recurrences.time, data.exit)]
    if data.has_episodes:
        summaries += _summarize_episodes(data)
    for times in data.intercurrent.values():
        has_event = np.isfinite(times)
        summaries += [has_event, estimate_cumulative_hazard(times[has_event], np.minimum(times, data.exit))]
    if data.dropped_out is not None:
        summaries += [data.dropped_out, estimate_cumulative_hazard(data.exit[data.dropped_out], data.exit)]
    for measurements in data.markers.values():
        summaries += _summarize_marker(measurements)
    return np.column_stack(summaries).astype(float)


def estimate_cumulative_hazard(event_times: np.ndarray, stop_times: np.ndarray) -> np.ndarray:
    """Return the Nelson-Aalen estimate at each of `stop_times`, which end the periods at risk from time 0."""
    event_times = np.sort(event_times)
    at_risk_counts = len(stop_times) - np.searchsorted(np.sort(stop_times), event_times)
    cumulative_hazard = np.r_[0, np.cumsum(1 / at_risk_counts)]
    return cumulative_hazard[np.searchsorted(event_times, stop_times, side="right")]


def _multiply_summaries(data: FollowUp) -> list[np.ndarray]:
    """Return products of the summaries of all deaths and all recurrences.

    Recurrences change the hazard of death. Without these products, imputation biases the frailty's loading.
    """
    log_count = np.log1p(data.recurrence_counts)
    death_hazard = estimate_cumulative_hazard(data.exit[data.died], data.exit)
    recurrence_hazard = estimate_cumulative_hazard(data.recurrences.time, data.exit)
    return [data.died * log_count, death_hazard * log_count, data.died * recurrence_hazard, recurrence_hazard**2]


def _summarize_episodes(data: FollowUp) -> list[np.ndarray]:
    """Return each subject's number of episodes that ended, and their cumulative hazard of ending."""
    episodes = data.recurrences.to_episodes()
    has_ended = np.isfinite(episodes.end)
    lengths = np.minimum(episodes.end, data.exit[episodes.subject]) - episodes.start
    cumulative_hazard = estimate_cumulative_hazard(lengths[has_ended], lengths)
    return [np.bincount(episodes.subject, values, len(data)) for values in (has_ended, cumulative_hazard)]


def _summarize_marker(measurements: Measurements) -> list[np.ndarray]:
    """Return each subject's value at entry, and their mean change from it."""
    mean_change = np.bincount(measurements.subject, measurements.change) / np.bincount(measurements.subject)
    return [measurements.entry_values, mean_change]
