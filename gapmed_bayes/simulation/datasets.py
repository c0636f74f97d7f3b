"""Simulated data sets, for new subjects or as replicates of the fitted ones."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gapmed_bayes.core.errors import LIMITS, enforce_limit
from gapmed_bayes.core.simd import WIDTH, pack_blocks
from gapmed_bayes.data.covariates import CovariateIntervals, Covariates, mark_group_starts
from gapmed_bayes.data.follow_up import CENSORED, DEATH, RECURRENCE, FollowUp, Recurrences
from gapmed_bayes.data.measurements import Measurements, format_entry_column
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.resolved_model import build_covariate_intervals
from gapmed_bayes.model.risk_intervals import Role
from gapmed_bayes.simulation.config import END, ONSET, SimulationConfig, count_visits, make_simulation_config
from gapmed_bayes.simulation.inputs import (
    TERMINAL_OUTCOME,
    PathBatch,
    PopulationArrays,
    make_path_batch,
    make_population_arrays,
)
from gapmed_bayes.simulation.path_kernel import simulate_paths
from gapmed_bayes.simulation.processes import find_process_index, make_natural_course

_INITIAL_EVENTS_PER_SUBJECT = 8


def simulate_dataset(
    design: Design,
    parameter_vector: np.ndarray,
    covariate_intervals: CovariateIntervals,
    censoring: np.ndarray,
    rng: np.random.Generator,
) -> FollowUp:
    """Simulate the follow-up of subjects with these covariate intervals and censoring times."""
    config = make_simulation_config(design, np.array([censoring.max()]), "data")
    population = make_population_arrays(design, [covariate_intervals])
    capacity = _INITIAL_EVENTS_PER_SUBJECT * len(censoring)
    at_entry = covariate_intervals.get_entry_values()
    entry_values = {name: at_entry[format_entry_column(name)].to_numpy(float) for name in design.spec.markers}
    outcomes = simulate_outcomes(design, parameter_vector, config, population, entry_values, censoring, rng, capacity)
    enforce_limit("recurrences for one subject", np.bincount(outcomes["recurrences"].subject, minlength=1).max())
    table, subject, start = covariate_intervals.table, covariate_intervals.subject, covariate_intervals.start
    is_observed = mark_group_starts(subject) | (start < outcomes["exit"][subject])
    observed = CovariateIntervals(table[is_observed].reset_index(drop=True), subject[is_observed], start[is_observed])
    return FollowUp(
        ids=np.arange(len(censoring)),
        covariates=Covariates.from_intervals(observed, has_start_times=True),
        types=tuple(name or RECURRENCE for name in design.spec.recurrent),
        causes=tuple(name or DEATH for name in design.spec.terminal),
        **outcomes,
    )


def simulate_outcomes(
    design: Design,
    parameter_vector: np.ndarray,
    config: SimulationConfig,
    population: PopulationArrays,
    entry_values: Mapping[str, np.ndarray],
    censoring: np.ndarray,
    rng: np.random.Generator,
    initial_capacity: int,
) -> dict[str, Any]:
    """Simulate the fields of `FollowUp` that hold outcomes. `entry_values` has each marker's values at entry.

    If there are more events than `initial_capacity`, the simulation is repeated with a larger event log.
    """
    subject_count = len(censoring)
    assignment = make_natural_course(design, with_dropout=True)
    frailties = draw_frailties(design, parameter_vector, subject_count, rng)
    capacity = min(initial_capacity, LIMITS["simulated events"])
    initial_batch = _make_subject_paths(design, config, censoring, frailties, rng)
    while True:
        outcomes = initial_batch.terminal_outcomes.copy()  # the simulator overwrites them
        path_batch = initial_batch._replace(terminal_outcomes=outcomes)
        result = simulate_paths(parameter_vector[None], config, population, path_batch, assignment, capacity)
        (count,) = result.event_count
        if count <= capacity:
            break
        enforce_limit("simulated events", count)
        capacity = min(4 * count, LIMITS["simulated events"])
    log = result.event_log[:count]
    log = log[np.argsort(log["path"], kind="stable")]
    recurrences = Recurrences(log["path"], log["time"], log["hazard"])[log["hazard"] < config.type_count]
    if config.has_episodes:
        recurrences = _pair_episode_events(recurrences, population.entry_state["start"][:, END] < np.inf)

    def find_event_times(hazard: Hazard) -> np.ndarray:
        events = log[log["hazard"] == find_process_index(design, hazard)]
        times = np.full(subject_count, np.inf)
        times[events["path"]] = events["time"]
        return times

    return {
        "exit": outcomes["exit"].ravel()[:subject_count],
        "cause": outcomes["cause"].ravel()[:subject_count].astype(int),
        "recurrences": recurrences,
        "markers": {
            marker.name: _collect_measurements(changes[:subject_count], entry_values[marker.name], visit_times)
            for marker, changes, visit_times in zip(design.markers, result.marker_log, config.visit_times, strict=True)
        },
        "intercurrent": {each.name: find_event_times(each) for each in design.select_hazards(Role.INTERCURRENT)},
        "dropped_out": np.isfinite(find_event_times(design.dropout)) if design.dropout else None,
    }


def _collect_measurements(changes: np.ndarray, entry_values: np.ndarray, visit_times: np.ndarray) -> Measurements:
    """Convert the (subjects, visits) `changes` from entry, which are NaN at entry and after the exit."""
    changes[:, 0] = 0
    subject, visit = np.nonzero(~np.isnan(changes))
    return Measurements(subject, visit_times[visit], entry_values[subject] + changes[subject, visit])


def draw_frailties(design: Design, parameter_vector: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a (2, n) array: the standardised frailty, and the second frailty of a model with correlated frailties."""
    first = rng.permutation(design.compute_frailty_quantiles(parameter_vector[None], np.sort(rng.random(n)))[0])
    return np.array([first, rng.normal(size=n)])


def _make_subject_paths(
    design: Design, config: SimulationConfig, censoring: np.ndarray, frailties: np.ndarray, rng: np.random.Generator
) -> PathBatch:
    """Return a batch with one path per subject, for which deaths are sampled. Padding paths end at time 0.

    Any rows of `frailties` after the second are the markers' standardised intercepts.
    """
    subject_count = len(censoring)
    zero_index = np.zeros(1, int)
    seeds = np.array([rng.integers(2**62)])
    terminal_outcomes = np.zeros(-(-subject_count // WIDTH), TERMINAL_OUTCOME)
    terminal_outcomes["hazard_threshold"] = pack_blocks(rng.exponential(size=subject_count))
    terminal_outcomes["cause_variate"] = pack_blocks(rng.random(subject_count))
    terminal_outcomes["exit"] = pack_blocks(censoring)
    terminal_outcomes["cause"] = CENSORED
    path_count = len(terminal_outcomes) * WIDTH
    marker_variate_count = len(design.markers) * count_visits(design, config.times[-1])
    enforce_limit("simulated measurements", subject_count * marker_variate_count)
    intercurrent_variates = rng.exponential(size=(path_count, len(design.intercurrent)))
    marker_variates = rng.normal(size=(path_count, marker_variate_count))
    frailty, independent_frailty, *intercepts = frailties
    for k, intercept in enumerate(intercepts):
        marker_variates[:subject_count, k] = intercept
    path_batch = make_path_batch(
        config,
        draw=zero_index,
        variate_row=zero_index,
        exponential_variates=np.empty((1, path_count, config.type_count, 0)),
        process_variates=np.hstack([intercurrent_variates, marker_variates])[None],
        seeds=seeds,
        subject=pack_blocks(np.arange(subject_count)).ravel(),
        weight=pack_blocks(np.full(subject_count, 1 / subject_count)).ravel(),
        frailty=pack_blocks(frailty).ravel(),
        independent_frailty=pack_blocks(independent_frailty).ravel(),
    )
    return path_batch._replace(terminal_outcomes=terminal_outcomes)


def _pair_episode_events(events: Recurrences, entered_in_episode: np.ndarray) -> Recurrences:
    """Convert alternating onset and end events to recurrences that have end times."""
    is_first_event = mark_group_starts(events.subject)
    next_time = np.where(np.roll(is_first_event, -1), np.inf, np.roll(events.time, -1))
    entry_end = np.where(entered_in_episode, np.inf, 0.0)
    starts_with_end = is_first_event & (events.kind == END)
    entry_end[events.subject[starts_with_end]] = events.time[starts_with_end]
    return replace(events, end=next_time, entry_end=entry_end)[events.kind == ONSET]


def estimate_kaplan_meier(time: np.ndarray, event: np.ndarray, weights: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Return the weighted Kaplan-Meier survival at the times `at`.

    Tied events can be processed one by one, provided that subjects censored at that time are sorted after them.
    """
    order = np.argsort(np.where(event, time, np.nextafter(time, np.inf)))
    weights = weights[order]
    at_risk = weights[::-1].cumsum()[::-1]
    survival = np.ones(len(time) + 1)
    np.cumprod(1 - weights * event[order] / at_risk, out=survival[1:])
    return survival[np.searchsorted(time[order], at, side="right")]


class Replicator:
    """A simulator of replicates of an observed trial.

    A subject who died or dropped out gets a later censoring time, from the reverse Kaplan-Meier curve.
    """

    def __init__(self, design: Design, data: FollowUp) -> None:
        self.design, self.data = design, data
        self.config = make_simulation_config(design, np.array([data.exit.max()]), "data")
        self.population = make_population_arrays(design, [build_covariate_intervals(design, data)])
        self.log_capacity = 2 * len(data.recurrences) + (2 + len(design.intercurrent)) * len(data)
        self.entry_values = {name: measurements.entry_values for name, measurements in data.markers.items()}
        self.times = np.unique(data.exit)
        self.uncensored = estimate_kaplan_meier(data.exit, data.reached_study_end, data.relative_weights, self.times)
        self.uncensored_at_exit = np.r_[1, self.uncensored][np.searchsorted(self.times, data.exit)]

    def simulate_trials(self, draws: np.ndarray, rng: np.random.Generator) -> Iterator[FollowUp]:
        """Yield one simulated trial for each parameter draw."""
        types = tuple(self.design.spec.recurrent)
        causes = tuple(self.design.spec.terminal)
        for parameter_vector in draws:
            censoring = self._sample_censoring(rng)
            outcomes = simulate_outcomes(
                self.design,
                parameter_vector,
                self.config,
                self.population,
                self.entry_values,
                censoring,
                rng,
                self.log_capacity,
            )
            yield replace(self.data, types=types, causes=causes, **outcomes)

    def simulate_event_counts(
        self, parameter_vector: np.ndarray, rng: np.random.Generator, frailties: np.ndarray | None = None
    ) -> np.ndarray:
        """Simulate each subject's number of events, including death. New `frailties` are drawn if none are given."""
        if frailties is None:
            frailties = draw_frailties(self.design, parameter_vector, len(self.data), rng)
        path_batch = _make_subject_paths(self.design, self.config, self._sample_censoring(rng), frailties, rng)
        assignment = make_natural_course(self.design, with_dropout=True)
        simulate_paths(parameter_vector[None], self.config, self.population, path_batch, assignment)
        outcomes = path_batch.terminal_outcomes
        counts = outcomes["recurrence_count"] + (outcomes["cause"] != CENSORED)
        return counts.ravel()[: len(self.data)].astype(int)

    def _sample_censoring(self, rng: np.random.Generator) -> np.ndarray:
        index = np.searchsorted(-self.uncensored, -self.uncensored_at_exit * rng.random(len(self.data)))
        return np.where(self.data.reached_study_end, self.data.exit, self.times[index.clip(max=len(self.times) - 1)])
