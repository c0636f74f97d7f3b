"""Follow-up as counting-process rows, split wherever a hazard changes."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from gapmed_bayes.data.covariates import count_within_group, mark_group_starts, searchsorted_by_group
from gapmed_bayes.data.time_tolerance import TIME_TOLERANCE_FACTOR
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.terms.term import Breakpoints, HazardData, Points

# Three Gauss-Legendre nodes integrate exp(x) over a range of 2 to 3e-5.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(3)
_MAX_PANEL_COUNT = 200


class Nodes(NamedTuple):
    """The points at which a hazard is evaluated. Each adds events · log(hazard) − duration · hazard."""

    points: Points
    duration: np.ndarray
    events: np.ndarray


@dataclass(frozen=True, eq=False)
class PiecewiseIntervals:
    """Counting-process rows, each of which adds events · log(hazard) − time · hazard to its subject's log-likelihood.

    `features` has the values of the hazard's mediator terms, and `step_state` a row of
    `TimeVaryingEffects.tabulate_features`. Neither is yet multiplied by its design column: see `Feature`.
    """

    subject: np.ndarray
    covariate_interval: np.ndarray
    coefficient_set: np.ndarray
    piece: np.ndarray
    loading: np.ndarray
    count: np.ndarray  # what multiplies the count loading
    time: np.ndarray
    events: np.ndarray
    features: np.ndarray
    step_state: np.ndarray
    states: np.ndarray  # of the markers and the intercurrent events

    def __getitem__(self, rows: np.ndarray) -> PiecewiseIntervals:
        return PiecewiseIntervals(*(getattr(self, field.name)[rows] for field in fields(self)))


def build_nodes(hazard: Hazard, data: HazardData, spans: np.ndarray) -> Nodes:
    """Return a node for each interval on which `hazard` is constant, for each quadrature node, and for each event.

    `spans` holds, for each parameter, how much its mediator term may change within one quadrature panel.
    """
    risk_interval, start, stop = _split_at_breakpoints(hazard, data)
    time = (start + stop) / 2
    duration = stop - start
    if any(mediator.term.is_time_varying for mediator in hazard.mediators):
        early = hazard.mediator.approximate_mediators(Points(data, risk_interval, time - duration / 4))
        late = hazard.mediator.approximate_mediators(Points(data, risk_interval, time + duration / 4))
        change = 2 * np.abs(late - early) / spans[[mediator.parameter for mediator in hazard.mediators]]
        panel_counts = np.minimum(np.ceil(change.sum(axis=1)), _MAX_PANEL_COUNT).astype(int)
        risk_interval, time, duration = _make_quadrature_nodes(risk_interval, start, duration, panel_counts)

    event_intervals = np.flatnonzero(data.risk_intervals.has_event)
    event_duration = hazard.compute_event_durations(data.follow_up, data.risk_intervals[event_intervals])
    return Nodes(
        Points(data, np.r_[risk_interval, event_intervals], np.r_[time, data.risk_intervals.stop[event_intervals]]),
        duration=np.r_[duration, event_duration],
        events=np.r_[np.zeros(len(duration)), np.ones(len(event_intervals))],
    )


def build_piecewise_intervals(hazard: Hazard, data: HazardData, spans: np.ndarray) -> PiecewiseIntervals:
    """Return the hazard's nodes as rows of its terms' indices and features, with equal adjacent rows merged."""
    points, duration, events = build_nodes(hazard, data, spans)
    rows = PiecewiseIntervals(
        subject=points.subject,
        covariate_interval=points.covariate_interval,
        coefficient_set=hazard.covariates.find_coefficient_sets(points),
        piece=hazard.baseline.find_pieces(points),
        loading=hazard.frailty.find_loadings(points),
        count=hazard.frailty.count_recurrences(points),
        time=duration,
        events=events,
        features=hazard.mediator.evaluate_features(points),
        step_state=hazard.time_varying.find_step_states(points),
        states=hazard.states.evaluate_features(points),
    )
    order = np.lexsort((points.time, rows.count, rows.coefficient_set, rows.piece, rows.covariate_interval))
    return _merge_adjacent_rows(rows[order])


def _split_at_breakpoints(hazard: Hazard, data: HazardData) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (risk interval, start, stop): the time at risk, split wherever the hazard or its slope jumps."""
    risk_intervals = data.risk_intervals
    breakpoints = [
        Breakpoints(risk_intervals.subject, risk_intervals.start),
        Breakpoints(risk_intervals.subject, risk_intervals.stop),
        *(each for term in hazard.terms for each in term.list_breakpoints(data)),
    ]
    subjects = np.concatenate([each.subjects for each in breakpoints])
    times = np.minimum(np.concatenate([each.times for each in breakpoints]), data.follow_up.exit[subjects])
    order = np.lexsort((times, subjects))
    subjects, times = subjects[order], times[order]
    # Drop the intervals between breakpoints that differ only by rounding error.
    has_length = (subjects[1:] == subjects[:-1]) & (times[1:] > times[:-1] * TIME_TOLERANCE_FACTOR)
    subjects, start, stop = subjects[1:][has_length], times[:-1][has_length], times[1:][has_length]
    risk_interval = searchsorted_by_group(risk_intervals.subject, risk_intervals.start, subjects, stop) - 1
    at_risk = risk_interval >= np.searchsorted(risk_intervals.subject, subjects)
    at_risk[at_risk] = stop[at_risk] <= risk_intervals.stop[risk_interval[at_risk]]
    return risk_interval[at_risk], start[at_risk], stop[at_risk]


def _make_quadrature_nodes(
    risk_interval: np.ndarray, start: np.ndarray, length: np.ndarray, panel_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the risk interval, time and weight of each node. An interval with no panels has one, at its midpoint."""
    row = np.repeat(np.arange(len(risk_interval)), panel_counts)
    width = (length[row] / panel_counts[row])[:, None]
    nodes = start[row, None] + width * (count_within_group(mark_group_starts(row))[:, None] + (_NODES + 1) / 2)
    is_constant = panel_counts == 0
    return (
        np.r_[risk_interval[is_constant], np.repeat(risk_interval[row], len(_NODES))],
        np.r_[(start + length / 2)[is_constant], nodes.ravel()],
        np.r_[length[is_constant], (width * _WEIGHTS / 2).ravel()],
    )


def _merge_adjacent_rows(rows: PiecewiseIntervals) -> PiecewiseIntervals:
    """Merge adjacent rows that have the same hazard."""
    keys = np.column_stack(
        [
            rows.covariate_interval,
            rows.piece,
            rows.coefficient_set,
            rows.count,
            rows.step_state,
            rows.features,
            rows.states,
        ]
    )
    is_group_start = np.r_[True, (keys[1:] != keys[:-1]).any(axis=1)][: len(keys)]
    merged = rows[is_group_start]
    group = np.cumsum(is_group_start) - 1
    merged.time[:] = np.bincount(group, rows.time)
    merged.events[:] = np.bincount(group, rows.events)
    return merged
