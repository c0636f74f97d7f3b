"""The state of a block of simulated paths, and the baseline hazards that advance it.

A *risk* is the multiplier of a baseline, excluding mediators: the exponential of the covariate, frailty and
group-effect terms. Conditions are masks of 0 and 1, so their product is a logical AND.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gapmed_bayes.core.jit import jit_inline
from gapmed_bayes.core.simd import (
    WIDTH,
    add,
    allocate_aligned,
    broadcast,
    exp,
    get,
    load,
    make_record_dtype,
    put,
    reduce_any,
    store,
    where,
)
from gapmed_bayes.model.terms import history
from gapmed_bayes.model.terms.term import NO_COLUMN
from gapmed_bayes.simulation.config import ALL_LEVELS, SimulationConfig
from gapmed_bayes.simulation.inputs import PopulationArrays

# Per-path state in addition to `inputs.PATH`. The risks are valid from `risks_from` until `risks_until`.
PATH_STATE = make_record_dtype(
    now=float,
    end=float,
    recurrence_count=float,
    covariate_interval=int,
    risks_from=float,
    risks_until=float,
    scratch=float,
)
# The state of the open gap of one event type.
GAP_STATE = make_record_dtype(
    count=float,  # the events of this type so far
    start=float,  # infinite while the path is not at risk of this type
    past_intensity=float,  # the baseline's cumulative intensity over the earlier gaps
    variates_used=float,
    due_time=float,  # the next event time if the risk stays constant, or `NOT_SAMPLED`
    remaining_variate=float,  # the unused exponential variate. This and the next two are from when `due_time` was set.
    baseline=float,
    risk=float,
)
NOT_SAMPLED = -1.0
# One marker's visits. `subject_effect` is the part of its linear predictor that is due to the random effects.
VISIT_STATE = make_record_dtype(last_time=float, next_time=float, next_index=float, subject_effect=float)
# The hazard of one cause of death under one arm.
TERMINAL_STATE = make_record_dtype(
    baseline=float,  # the cumulative baseline at the current time
    factor=float,  # baseline multiplier in this step (its first half if a mediator varies), without nested windows
    second_factor=float,  # the multiplier in the second half of the step
    non_acute_fraction=float,  # the fraction of the factor that remains without the windows that end within the lag
    increment=float,  # the hazard's integral over this step
)


class BlockInputs(NamedTuple):
    """The inputs for simulating one block under one exposure assignment. See `inputs.PathBatch`."""

    assignment: int
    arms: np.ndarray  # the assignment: by process, the arm that it follows
    path: Any
    exponential_variates: np.ndarray
    process_variates: np.ndarray
    seed: int
    past_intensity: np.ndarray
    marker_intercepts: np.ndarray
    terminal_outcomes: np.ndarray
    block_index: int  # within its job
    event_log: np.ndarray  # of all but deaths, if those are sampled
    event_count: np.ndarray  # shape (1,): the number of events so far, which may exceed the log's capacity
    marker_log: np.ndarray  # (markers, paths, visits): each change from entry, if deaths are sampled


class PathBlock(NamedTuple):
    """The mutable state and the accumulators of one block of paths."""

    parameter_vector: np.ndarray  # The first four fields hold scalars, and the other arrays SIMD vectors.
    rate: np.ndarray  # exp(parameter_vector)
    inverse_rate: np.ndarray  # exp(−parameter_vector)
    level_value: np.ndarray  # by level of a step term
    clock: np.ndarray  # one `PATH_STATE`
    gaps: np.ndarray  # by hazard, unused for the terminal ones
    visits: np.ndarray  # by marker
    states: np.ndarray  # by process: a marker's change from entry, or whether an intercurrent event has happened
    arm_level: np.ndarray  # by arm
    deaths: np.ndarray  # (arms, causes)
    columns: np.ndarray  # (arms, design columns), at the current time
    stratum: np.ndarray  # (arms, hazards)
    group_effect: np.ndarray  # (arms, hazards)
    risk: np.ndarray  # (arms, hazards, classes), at the current time
    hazard_ratio_increment: np.ndarray  # (arms, mediators): hazard ratio inside a nested window minus just outside
    window_cumulative_baseline: np.ndarray  # by mediator: the integral over a nested window's part of this step
    hazard: np.ndarray  # by arm: the cumulative hazard of death at the current time
    baseline_at: np.ndarray  # (arms, causes, times): the cumulative baseline at each requested time
    hazard_at: np.ndarray  # (assignments, arms, causes, times): cumulative hazard; increments during simulation
    non_acute_hazard_at: np.ndarray  # the same without the windows that end within the lag
    sums: np.ndarray  # (assignments, times, arms, quantities) over a job's blocks; increments, except for survival
    arms_per_baseline: int  # the arm count if all arms have the same terminal baselines, otherwise 1


def allocate_block(config: SimulationConfig, population: PopulationArrays, assignment_count: int) -> PathBlock:
    """Allocate a `PathBlock` for this configuration and population."""
    arm_count = population.matrix.shape[1]
    hazard_count = len(config.hazards)
    time_count = len(config.times)
    terminal = slice(config.type_count, config.type_count + config.cause_count)
    is_stratified = config.hazards["stratum_count"][terminal].max() > 1
    strata = population.stratum[:, :, terminal]
    return PathBlock(
        parameter_vector=np.empty(len(config.piece_end)),
        rate=np.empty(len(config.piece_end)),
        inverse_rate=np.empty(len(config.piece_end)),
        hazard_ratio_increment=allocate_aligned(arm_count, len(config.mediators)),
        level_value=np.empty(len(config.level_start)),
        clock=allocate_aligned(1, dtype=PATH_STATE),
        gaps=allocate_aligned(hazard_count, dtype=GAP_STATE),
        visits=allocate_aligned(len(config.markers), dtype=VISIT_STATE),
        states=allocate_aligned(hazard_count + len(config.markers)),
        arm_level=allocate_aligned(arm_count),
        deaths=allocate_aligned(arm_count, config.cause_count, dtype=TERMINAL_STATE),
        columns=allocate_aligned(arm_count, config.coefficients.shape[1]),
        stratum=allocate_aligned(arm_count, hazard_count),
        group_effect=allocate_aligned(arm_count, hazard_count),
        risk=allocate_aligned(arm_count, hazard_count, config.first_piece.shape[2]),
        window_cumulative_baseline=allocate_aligned(len(config.mediators)),
        hazard=allocate_aligned(arm_count),
        baseline_at=allocate_aligned(arm_count, config.cause_count, time_count),
        hazard_at=allocate_aligned(assignment_count, arm_count, config.cause_count, time_count),
        non_acute_hazard_at=allocate_aligned(assignment_count, arm_count, config.cause_count, time_count),
        sums=allocate_aligned(assignment_count, time_count, arm_count, config.quantity_count),
        arms_per_baseline=1 if is_stratified and (strata != strata[:, :1]).any() else arm_count,
    )


@jit_inline
def set_parameters(block: PathBlock, config: SimulationConfig, parameter_vector: np.ndarray) -> None:
    """Store a parameter vector in `block`, with its rates, inverse rates and the levels of its step terms."""
    for i in range(len(block.parameter_vector)):
        block.parameter_vector[i] = parameter_vector[i]
        block.rate[i] = math.exp(parameter_vector[i])
        block.inverse_rate[i] = 1 / block.rate[i]
    for level in range(len(block.level_value)):
        value = 0.0
        for i in range(len(block.parameter_vector)):
            value += config.level_basis[level, i] * parameter_vector[i]
        block.level_value[level] = value


@jit_inline
def set_subjects(
    block: PathBlock, config: SimulationConfig, population: PopulationArrays, path: Any, parameter_vector: np.ndarray
) -> None:
    """Store the strata, arm levels and group effects of the paths' subjects, which are constant over time."""
    for arm in range(len(block.hazard)):
        for h in range(len(config.hazards)):
            store(block.group_effect, (arm, h), 0.0)
            for lane in range(WIDTH if config.hazards[h].stratum_count > 1 else 0):
                block.stratum[arm, h, lane] = population.stratum[path.subject[lane], arm, h]
        for lane in range(WIDTH if config.is_at_risk.shape[1] > 1 else 0):
            block.arm_level[arm, lane] = population.arm_level[path.subject[lane], arm]
        for k in range(len(config.group_effect_hazards)):
            for lane in range(WIDTH):
                index = population.group_effect_indices[path.subject[lane], arm, k]
                block.group_effect[arm, config.group_effect_hazards[k], lane] += parameter_vector[index]
    put(block.clock[0].risks_from, np.inf)


@jit_inline
def set_risks(block: PathBlock, config: SimulationConfig, population: PopulationArrays, path: Any) -> None:
    """Store the risks that apply just after each path's current time, and the time until which they are valid."""
    clock = block.clock[0]
    _set_columns(block, population, path)
    now = get(clock.now)
    until = get(clock.risks_until)
    for p in range(len(config.predictors)):
        predictor = config.predictors[p]
        shared_term = broadcast(block.parameter_vector[predictor.intercept])
        shared_term += block.parameter_vector[predictor.loading] * get(path.frailty)
        shared_term += block.parameter_vector[predictor.independent_loading] * get(path.independent_frailty)
        for arm in range(len(block.hazard)):
            linear_predictor = shared_term + load(block.group_effect, (arm, predictor.hazard))
            for k in range(config.coefficients.shape[1]):
                coefficient = block.parameter_vector[config.coefficients[predictor.coefficient_set, k]]
                linear_predictor += coefficient * load(block.columns, (arm, k))
            index = (arm, predictor.hazard, predictor.gap_class)
            store(block.risk, index, where(predictor.start <= now, exp(linear_predictor), load(block.risk, index)))
        until = min(until, where(now < predictor.start, predictor.start, np.inf))
    put(clock.risks_from, now)
    put(clock.risks_until, until)
    _set_window_increments(block, config)


@jit_inline
def _set_window_increments(block: PathBlock, config: SimulationConfig) -> None:
    """Store, for each nested window, the hazard ratio inside it minus the hazard ratio just outside it."""
    for h in range(config.type_count, config.type_count + config.cause_count):
        for arm in range(len(block.hazard)):
            ratio_outside = broadcast(1.0)
            for m in range(config.hazards[h].first_nested_window, config.hazards[h].end_of_mediators):
                window = config.mediators[m]
                if window.column == NO_COLUMN:
                    ratio_inside = ratio_outside * block.rate[window.coefficient]
                else:
                    log_ratio = block.parameter_vector[window.coefficient] * load_multiplier(block, window, arm)
                    ratio_inside = ratio_outside * exp(log_ratio)
                store(block.hazard_ratio_increment, (arm, m), ratio_inside - ratio_outside)
                ratio_outside = ratio_inside


@jit_inline
def load_multiplier(block: PathBlock, mediator: Any, arm: int) -> Any:
    """Return the design column that multiplies a mediator term."""
    return load(block.columns, (arm, mediator.column)) + mediator.offset


@jit_inline
def _set_columns(block: PathBlock, population: PopulationArrays, path: Any) -> None:
    """Advance each path to its current covariate interval, and load that interval's design columns.

    A path that has been restarted searches from its subject's first interval.
    """
    clock = block.clock[0]
    for lane in range(WIDTH):
        now = clock.now[lane]
        was_restarted = now < clock.risks_from[lane]
        interval = population.first_interval[path.subject[lane]] if was_restarted else clock.covariate_interval[lane]
        while population.interval_end[interval] <= now:
            interval += 1
        clock.covariate_interval[lane] = interval
        clock.risks_until[lane] = population.interval_end[interval]
    for arm in range(block.columns.shape[0]):
        for k in range(block.columns.shape[1]):
            for lane in range(WIDTH):
                block.columns[arm, k, lane] = population.matrix[clock.covariate_interval[lane], arm, k]


@jit_inline
def sum_step_terms(block: PathBlock, config: SimulationConfig, process: Any, arm: int, t: Any, count: Any) -> Any:
    """Return the sum of a hazard's or a marker's step terms just after time `t`, given `count` events."""
    total = broadcast(0.0)
    for index in range(process.first_step_term, process.end_of_step_terms):
        term = config.step_terms[index]
        value = broadcast(block.level_value[term.first_level])
        argument = count if term.depends_on_count else t
        for level in range(term.first_level + 1, term.end_of_levels):
            value = where(config.level_start[level] <= argument, block.level_value[level], value)
        total += value if term.column == NO_COLUMN else value * load(block.columns, (arm, term.column))
    return total


@jit_inline
def sum_state_terms(block: PathBlock, config: SimulationConfig, process: Any, arm: int) -> Any:
    """Return what the markers and the intercurrent events now add to a log hazard, or to a marker's mean."""
    total = broadcast(0.0)
    for index in range(process.first_state_term, process.end_of_state_terms):
        term = config.state_terms[index]
        value = block.parameter_vector[term.coefficient] * load(block.states, term.process)
        total += value if term.arm_level == ALL_LEVELS else value * (load(block.arm_level, arm) == term.arm_level)
    return total


@jit_inline
def sum_history_terms(block: PathBlock, config: SimulationConfig, process: Any, arm: int, t: Any) -> Any:
    """Return the sum of the history terms of a marker or an intercurrent hazard at time `t`."""
    total = broadcast(0.0)
    for m in range(process.first_mediator, process.end_of_mediators):
        total += evaluate_mediator(block, config.mediators[m], arm, t, t)  # none of them reads the intensity
    return total


@jit_inline
def evaluate_mediator(block: PathBlock, mediator: Any, arm: int, t: Any, cumulative_intensity: Any) -> Any:
    """Return a history term at time `t`, times its coefficient and any design column."""
    gap = block.gaps[mediator.source]
    term = history.evaluate_term(
        mediator.code, mediator.constant, t, get(gap.count), get(gap.start), cumulative_intensity
    )
    if mediator.column != NO_COLUMN:
        term *= load_multiplier(block, mediator, arm)
    return block.parameter_vector[mediator.coefficient] * term


@jit_inline
def accumulate_quantity(
    block: PathBlock, config: SimulationConfig, sum_index: tuple, span: tuple, t: Any, amount: Any
) -> None:
    """Add `amount` to a quantity at the first requested time at or after `t`, within the index range `span`."""
    assignment, arm, quantity = sum_index
    for j in range(span[0], span[1]):
        is_reached = t <= config.times[j]
        add(block.sums, (assignment, j, arm, quantity), where(is_reached, amount, 0.0))
        amount = where(is_reached, broadcast(0.0), amount)


@jit_inline
def integrate_baseline(rate: np.ndarray, piece_end: np.ndarray, piece: int, t: Any) -> Any:
    """Return the integral from 0 to `t` of the baseline whose first piece has the index `piece`."""
    total = piece_start = broadcast(0.0)
    while True:
        upper_limit = min(t, piece_end[piece])
        total += rate[piece] * (upper_limit - piece_start)
        if piece_end[piece] == np.inf:
            return total
        piece_start, piece = upper_limit, piece + 1


@jit_inline
def invert_cumulative_baseline(
    rate: np.ndarray, inverse_rate: np.ndarray, piece_end: np.ndarray, piece: int, total: Any
) -> Any:
    """Return the time at which the cumulative baseline reaches `total`. `inverse_rate` is 1 / `rate`."""
    t = broadcast(0.0)
    start = 0.0
    while start < np.inf:
        piece_integral = rate[piece] * (piece_end[piece] - start)
        t += inverse_rate[piece] * min(max(total, 0.0), piece_integral)
        total, start, piece = total - piece_integral, piece_end[piece], piece + 1
    return t


@jit_inline
def integrate_terminal_baseline(block: PathBlock, config: SimulationConfig, arm: int, cause: int, t: Any) -> Any:
    """Return the integral from 0 to `t` of one cause's baseline, in each path's stratum."""
    h = config.type_count + cause
    if config.hazards[h].stratum_count == 1:
        return integrate_baseline(block.rate, config.piece_end, config.first_piece[h, 0, 0], t)
    total = broadcast(0.0)
    for stratum in range(config.hazards[h].stratum_count):
        in_stratum = load(block.stratum, (arm, h)) == stratum
        if reduce_any(in_stratum):
            integral = integrate_baseline(block.rate, config.piece_end, config.first_piece[h, stratum, 0], t)
            total = where(in_stratum, integral, total)
    return total


@jit_inline
def compute_cumulative_intensity(block: PathBlock, config: SimulationConfig, r: int, t: Any) -> Any:
    """Return the integral of event type `r`'s baselines over all of a path's gaps up to `t`."""
    gap, class_count = block.gaps[r], config.hazards[r].class_count
    total = get(gap.past_intensity)
    for k in range(class_count):
        in_class = min(get(gap.count), class_count - 1) == k
        piece = config.first_piece[r, 0, k]
        total += in_class * integrate_baseline(block.rate, config.piece_end, piece, t - get(gap.start))
    return total
