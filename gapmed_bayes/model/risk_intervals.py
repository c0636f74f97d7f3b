"""The roles of hazards, and the intervals in which subjects are at risk of each role's event."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from gapmed_bayes.data.covariates import count_within_group, mark_group_starts
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.measurements import Measurements


class Role(StrEnum):
    """What a hazard or a marker is to the mediation analysis. Its value is the prefix of its parameter groups."""

    MEDIATOR = "recurrent"
    EPISODE_END = "episode"
    TERMINAL = "terminal"
    INTERCURRENT = "intercurrent"
    DROPOUT = "dropout"
    MARKER = "marker"


@dataclass(frozen=True, eq=False)
class RiskIntervals:
    """The intervals at risk of one hazard's event, sorted by subject and start.

    An interval ends with the event if `has_event`, and otherwise at the subject's exit. `ordinal` counts the subject's
    earlier intervals, and so determines a gap's class.
    """

    subject: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    has_event: np.ndarray
    ordinal: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> RiskIntervals:
        return RiskIntervals(*(array[rows] for array in vars(self).values()))

    @property
    def length(self) -> np.ndarray:
        return self.stop - self.start


def find_gap_class(ordinal: np.ndarray, class_count: int) -> np.ndarray:
    """Return the class of each gap, given the subject's number of earlier gaps. The last class takes all later gaps."""
    return np.minimum(ordinal, class_count - 1)


def build_gap_intervals(data: FollowUp, name: str) -> RiskIntervals:
    """Return the gaps of one event type, or of all types if `name` is the empty string."""
    events = data.select_recurrences(name)
    all_subjects = np.arange(len(data))
    subject = np.r_[all_subjects, events.subject]
    order = np.argsort(subject, kind="stable")
    subject = subject[order]
    start = np.r_[events.get_first_risk_times(all_subjects), events.resume_times][order]
    is_first = mark_group_starts(subject)
    has_event = ~np.roll(is_first, -1)
    stop = data.exit[subject]
    stop[has_event] = events.time
    has_start = np.isfinite(start)  # no gap follows an episode that lasts to the exit
    fields = subject, start, stop, has_event, count_within_group(is_first)
    return RiskIntervals(*(field[has_start] for field in fields))


def build_episode_intervals(data: FollowUp) -> RiskIntervals:
    """Return the intervals at risk of an episode's end. An episode that is ongoing at entry starts its clock there."""
    episodes = data.recurrences.to_episodes()
    stop = np.minimum(episodes.end, data.exit[episodes.subject])
    ordinal = count_within_group(mark_group_starts(episodes.subject))
    return RiskIntervals(episodes.subject, episodes.start, stop, np.isfinite(episodes.end), ordinal)


def build_subject_intervals(stop: np.ndarray, has_event: np.ndarray) -> RiskIntervals:
    """Return one interval for each subject, from entry to `stop`."""
    start, ordinal = np.zeros(len(stop)), np.zeros(len(stop), int)
    return RiskIntervals(np.arange(len(stop)), start, stop, has_event, ordinal)


def build_intercurrent_intervals(data: FollowUp, times: np.ndarray) -> RiskIntervals:
    """Return each subject's interval at risk of an event that happens at `times`, which are infinite if it does not.

    The event follows any recurrence or measurement at the same time, since those are what prompt it.
    """
    has_event = np.isfinite(times)
    return build_subject_intervals(np.where(has_event, np.nextafter(times, np.inf), data.exit), has_event)


def mark_instant_events(role: Role, data: FollowUp, intervals: RiskIntervals) -> np.ndarray:
    """Mark the `intervals` whose event is recorded at the instant when its hazard took its value.

    That is an episode of length 0, or an intercurrent event at entry, at a recurrence or at a marker's visit.
    """
    if role is Role.EPISODE_END:
        return intervals.length == 0
    recorded_time = np.nextafter(intervals.stop, 0)
    count_before, _ = data.recurrences.compute_history(intervals.subject, recorded_time)
    count_after, _ = data.recurrences.compute_history(intervals.subject, intervals.stop)
    at_visits = [mark_events_at_visits(measurements, intervals) for measurements in data.markers.values()]
    return np.any([recorded_time == 0, count_after > count_before, *at_visits], axis=0)


def mark_events_at_visits(measurements: Measurements, intervals: RiskIntervals) -> np.ndarray:
    """Mark the `intervals` of an intercurrent hazard whose event is recorded at the time of a measurement."""
    last_rows = measurements.find_last_rows(intervals.subject, intervals.stop)
    return measurements.time[last_rows] == np.nextafter(intervals.stop, 0)


def build_risk_intervals(role: Role, name: str, data: FollowUp) -> RiskIntervals:
    """Return the risk intervals of the hazard that has this `role` and event `name`."""
    match role:
        case Role.MEDIATOR:
            return build_gap_intervals(data, name)
        case Role.EPISODE_END:
            return build_episode_intervals(data)
        case Role.TERMINAL:
            return build_subject_intervals(data.exit, data.mark_deaths(name))
        case Role.INTERCURRENT:
            return build_intercurrent_intervals(data, data.intercurrent[name])
        case Role.DROPOUT:
            assert data.dropped_out is not None
            return build_intercurrent_intervals(data, np.where(data.dropped_out, data.exit, np.inf))
        case Role.MARKER:
            return build_subject_intervals(data.exit, np.zeros(len(data), bool))
