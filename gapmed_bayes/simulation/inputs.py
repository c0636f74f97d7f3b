"""The path kernel's inputs: the population, and quasi-random variates.

A *randomization* is one random digital shift of the same Sobol points. Randomizations are independent, and each is
unbiased. Draws that are simulated on the same randomization have nearly the same error.

An *arm* is the population under one exposure. A *covariate interval* is a period in which a subject's covariates are
constant. Each gap has a standard *exponential variate*, and ends when its cumulative hazard reaches that variate.
The *process variates* are an exponential for each intercurrent hazard, and then the markers' standard normals.
A *job* is one parameter draw, with a set of paths to average over.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.stats import qmc

from gapmed_bayes.core.simd import WIDTH, make_record_dtype, make_scalar_dtype
from gapmed_bayes.data.covariates import CovariateIntervals, mark_group_starts
from gapmed_bayes.data.follow_up import ENTERED_IN_EPISODE, FollowUp
from gapmed_bayes.model.design import Design
from gapmed_bayes.simulation.config import END, ONSET, SimulationConfig, count_visits, list_arm_levels

# The coordinates of a point, most uniform first. The remaining exponential variates follow, gap by gap, and then
# the process variates.
_FRAILTY, _FIRST_VARIATE, _SUBJECT, _INDEPENDENT_FRAILTY = range(4)
_NON_GAP_COORDINATES, _BITS = 3, 30

# The column that is added to a population's table if its subjects have weights.
WEIGHT_COLUMN = "(weight)"

# A subject's event count and the start of their open gap, for one hazard. `start` is infinite if not at risk.
ENTRY_STATE = np.dtype([("count", float), ("start", float)], align=True)
# A marker's last measurement before a path starts: its change from entry, and its time.
MEASUREMENT = make_scalar_dtype(change=float, time=float)
# A subject's intercept in a marker is normal, with mean `mean` + `slope`·u. Its SD is relative to that of all subjects.
MARKER_INTERCEPT = make_scalar_dtype(mean=float, slope=float, relative_sd=float)
# A job's `draw` is a row of the draws, and its `variate_row` is a row of the batch's exponential variates.
JOB = np.dtype([("draw", int), ("variate_row", int)], align=True)
# Frailties are standardised. The weights of a job's paths add up to 1.
PATH = make_record_dtype(subject=int, weight=float, frailty=float, independent_frailty=float)
# A subject dies when the cumulative hazard reaches `hazard_threshold`, and `cause_variate` selects the cause.
# `exit` starts as the time of censoring. The simulator replaces it at a death, and fills in the last two fields.
TERMINAL_OUTCOME = make_record_dtype(
    hazard_threshold=float, cause_variate=float, exit=float, cause=float, recurrence_count=float
)


class RandomInputs(NamedTuple):
    """The random inputs of paths, as (randomizations, paths).

    Paths with similar step counts should share a block, so `make_inputs` sorts them by frailty.
    """

    frailty: np.ndarray  # a uniform variate, as is `subject`
    subject: np.ndarray
    independent_frailty: np.ndarray  # a standard normal
    exponential_variates: np.ndarray  # (randomizations, paths, types, gaps)
    process_variates: np.ndarray  # (randomizations, paths, variates)
    seeds: np.ndarray  # (randomizations,): for the later gaps

    def sort_paths(self, keys: np.ndarray) -> RandomInputs:
        """Return the inputs with each randomization's paths in the order of `keys`. Ties keep their order."""
        index = np.arange(len(keys))[:, None], np.argsort(keys, axis=1, kind="stable")
        *path_fields, seeds = self
        return RandomInputs._make([*(field[index] for field in path_fields), seeds])


class SobolSampler:
    """A generator of Sobol points, their randomizations, and the random inputs of paths."""

    def __init__(self, design: Design, horizon: float, gap_count: int, rng: np.random.Generator) -> None:
        self.gap_count, self.rng = gap_count, rng
        self.first_process_variate = _NON_GAP_COORDINATES + len(design.mediating_hazards) * gap_count
        self.first_marker_variate = self.first_process_variate + len(design.intercurrent)
        dimension = self.first_marker_variate + len(design.markers) * count_visits(design, horizon)
        self.engine = qmc.Sobol(dimension, bits=_BITS, rng=rng)

    def draw_randomizations(self, count: int) -> np.ndarray:
        """Return `count` new randomizations as (count, coordinates + 1): the digital shifts, and a seed."""
        shifts = self.rng.integers(2**_BITS, size=(count, self.engine.d))
        return np.column_stack([shifts, self.rng.integers(2**62, size=count)])

    def generate_points(self, start: int, count: int) -> np.ndarray:
        """Return Sobol points as integers. They are balanced if `count` is a power of 2 and divides `start`."""
        if start < self.engine.num_generated:
            self.engine.reset()
        if start > self.engine.num_generated:
            self.engine.fast_forward(start - self.engine.num_generated)
        return (self.engine.random(count) * 2**_BITS).astype(np.int32)

    def make_inputs(self, randomizations: np.ndarray, points: np.ndarray, start: int) -> RandomInputs:
        """Return the paths' random inputs from `points`, which begin at index `start`, under each randomization."""
        shifts = randomizations[:, None, :-1].astype(np.int32)
        shifted = points[np.argsort(points[:, _FRAILTY] ^ shifts[..., _FRAILTY])] ^ shifts

        def to_uniform(coordinates: int | np.ndarray) -> np.ndarray:
            return (shifted.take(coordinates, axis=-1) + 0.5) * 2.0**-_BITS

        gap_coordinates = np.r_[_FIRST_VARIATE, _INDEPENDENT_FRAILTY + 1 : self.first_process_variate]
        exponential_variates = -np.log(to_uniform(gap_coordinates))
        intercurrent_variates = -np.log(to_uniform(np.arange(self.first_process_variate, self.first_marker_variate)))
        marker_variates = special.ndtri(to_uniform(np.arange(self.first_marker_variate, self.engine.d)))
        by_gap = exponential_variates.reshape(len(randomizations), len(points), self.gap_count, -1)
        return RandomInputs(
            frailty=to_uniform(_FRAILTY),
            subject=to_uniform(_SUBJECT),
            independent_frailty=special.ndtri(to_uniform(_INDEPENDENT_FRAILTY)),
            exponential_variates=by_gap.swapaxes(2, 3),
            process_variates=np.concatenate([intercurrent_variates, marker_variates], axis=-1),
            seeds=randomizations[:, -1] + start,
        )


class PopulationArrays(NamedTuple):
    """A population under one or two exposures, as the arrays that the simulator reads."""

    matrix: np.ndarray  # (covariate intervals, arms, design columns)
    interval_end: np.ndarray  # infinite for a subject's last interval
    first_interval: np.ndarray  # (subjects + 1,)
    stratum: np.ndarray  # (subjects, arms, hazards)
    group_effect_indices: np.ndarray  # (subjects, arms, hazards with group effects)
    entry: np.ndarray  # when each subject's paths start
    entry_state: np.ndarray  # (subjects, hazards)
    last_measurement: np.ndarray  # (subjects, markers)
    arm_level: np.ndarray  # (subjects, arms): the index in `list_arm_levels`, or its length for any other level
    weights: np.ndarray

    def mark_in_episode(self) -> np.ndarray:
        """Mark the subjects whose paths start during an episode."""
        return self.entry_state["start"][:, ONSET] == np.inf


class PathBatch(NamedTuple):
    """A batch of jobs and the inputs of their paths, in blocks of `WIDTH`."""

    jobs: np.ndarray
    paths: np.ndarray  # (jobs, blocks)
    exponential_variates: np.ndarray  # (·, blocks, types, gaps, WIDTH). Later gaps use the seed.
    process_variates: np.ndarray  # (·, blocks, variates, WIDTH)
    seeds: np.ndarray  # one for each row of the exponential variates
    past_intensity: np.ndarray  # (jobs, types): the baseline's cumulative intensity over the gaps that closed by entry
    marker_intercepts: np.ndarray  # (jobs, markers)
    terminal_outcomes: np.ndarray  # (blocks,) for the single job if deaths are sampled, otherwise empty


def make_path_batch(
    config: SimulationConfig,
    draw: np.ndarray,
    variate_row: np.ndarray,
    exponential_variates: np.ndarray,
    process_variates: np.ndarray,
    seeds: np.ndarray,
    **path_fields: np.ndarray,
) -> PathBatch:
    """Pack jobs and the inputs of their paths into a `PathBatch`.

    `exponential_variates` is (rows, paths, types, gaps), and `process_variates` (rows, paths, variates).
    `path_fields` holds fields of `PATH` that broadcast to (jobs, paths).
    """
    row_count, path_count, _ = process_variates.shape
    block_count = path_count // WIDTH
    jobs = np.empty(len(draw), JOB)
    jobs["draw"], jobs["variate_row"] = draw, variate_row
    records = np.empty((len(jobs), block_count), PATH)
    for field, values in path_fields.items():
        records[field] = np.broadcast_to(values, (len(jobs), path_count)).reshape(-1, block_count, WIDTH)

    def move_lanes_last(variates: np.ndarray) -> np.ndarray:
        return np.moveaxis(variates.reshape(row_count, block_count, WIDTH, *variates.shape[2:]), 2, -1).copy()

    marker_intercepts = np.zeros((len(jobs), len(config.markers)), MARKER_INTERCEPT)
    marker_intercepts["relative_sd"] = 1
    return PathBatch(
        jobs=jobs,
        paths=records,
        exponential_variates=move_lanes_last(exponential_variates),
        process_variates=move_lanes_last(process_variates),
        seeds=seeds,
        past_intensity=np.zeros((len(jobs), config.type_count)),
        marker_intercepts=marker_intercepts,
        terminal_outcomes=np.empty(0, TERMINAL_OUTCOME),
    )


def make_population_arrays(design: Design, arms: Sequence[CovariateIntervals]) -> PopulationArrays:
    """Return the population's arrays at time 0. The `arms` must differ only in their covariate values."""
    is_first_row = mark_group_starts(arms[0].subject)
    matrix = np.empty((len(is_first_row), len(arms), len(design.names)))
    for index, arm in enumerate(arms):
        matrix[:, index] = design.build_matrix(arm.table)
    strata = [
        np.column_stack([hazard.baseline.find_stratum_indices(arm.table)[is_first_row] for hazard in design.hazards])
        for arm in arms
    ]
    group_effect_indices = [design.find_group_effect_indices(arm.table[is_first_row]) for arm in arms]
    at_entry = arms[0].table[is_first_row]
    entry_state = np.zeros((len(at_entry), len(design.hazards)), ENTRY_STATE)
    if design.episode:
        in_episode = np.asarray(at_entry.get(ENTERED_IN_EPISODE, 0), float) > 0
        entry_state["start"][:, ONSET] = np.where(in_episode, np.inf, 0.0)
        entry_state["start"][:, END] = np.where(in_episode, 0.0, np.inf)
    return PopulationArrays(
        matrix=matrix,
        interval_end=np.where(np.roll(is_first_row, -1), np.inf, np.roll(arms[0].start, -1)),
        first_interval=np.r_[np.flatnonzero(is_first_row), len(is_first_row)],
        stratum=np.ascontiguousarray(np.stack(strata, axis=1), int),
        group_effect_indices=np.ascontiguousarray(np.stack(group_effect_indices, axis=1), int),
        entry=np.zeros(len(at_entry)),
        entry_state=entry_state,
        last_measurement=np.zeros((len(at_entry), len(design.markers)), MEASUREMENT),
        arm_level=np.column_stack([_find_arm_levels(design, arm.table[is_first_row]) for arm in arms]),
        weights=np.array(at_entry.get(WEIGHT_COLUMN, np.ones(len(at_entry))), float),
    )


def _find_arm_levels(design: Design, table: pd.DataFrame) -> np.ndarray:
    if not (levels := list_arm_levels(design)):
        return np.zeros(len(table), int)
    indices = pd.Index(levels, dtype=object).get_indexer(table[design.spec.exposure].astype(object))
    return np.where(indices < 0, len(levels), indices)


def advance_to_exit(population: PopulationArrays, design: Design, histories: FollowUp) -> PopulationArrays:
    """Return the population with each subject's paths starting at the end of their observed history."""
    entry_state = np.zeros(population.entry_state.shape, ENTRY_STATE)
    entry_state["start"] = np.inf
    for r, hazard in enumerate(design.hazards):
        risk_intervals = hazard.build_risk_intervals(histories)
        entry_state["count"][:, r] = np.bincount(risk_intervals.subject, risk_intervals.has_event, len(histories))
        is_open = ~risk_intervals.has_event
        entry_state["start"][risk_intervals.subject[is_open], r] = risk_intervals.start[is_open]
    last_measurement = np.zeros(population.last_measurement.shape, MEASUREMENT)
    for k, marker in enumerate(design.markers):
        measurements = histories.markers[marker.name]
        is_last = np.roll(measurements.is_entry, -1)
        last_measurement["change"][:, k] = measurements.change[is_last]
        last_measurement["time"][:, k] = measurements.time[is_last]
    entry = np.array(histories.exit, float)
    return population._replace(entry=entry, entry_state=entry_state, last_measurement=last_measurement)
