"""The compiled simulator of paths, for effects, predictions and simulated data.

Under an exposure assignment, each process follows its own arm or is prevented. The terminal hazard is integrated for
every arm. Each path advances one step at a time: to its next event or visit, or to the next jump of a hazard.

Its terms are defined in `processes`, `config`, `inputs` and `state`, which are best read first.
"""

from typing import Any, NamedTuple

import numpy as np

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.core.jit import jit_inline, jit_kernel
from gapmed_bayes.core.simd import (
    WIDTH,
    add,
    broadcast,
    exp,
    gather_elements,
    get,
    load,
    put,
    reduce_any,
    reduce_max,
    reduce_sum,
    store,
    where,
)
from gapmed_bayes.simulation import marker_visits, recurrent_events, state, terminal_events
from gapmed_bayes.simulation.config import END, ONSET, RECURRENCES, SURVIVAL, SimulationConfig
from gapmed_bayes.simulation.inputs import PathBatch, PopulationArrays
from gapmed_bayes.simulation.processes import PREVENTED
from gapmed_bayes.simulation.state import (
    NOT_SAMPLED,
    BlockInputs,
    PathBlock,
    accumulate_quantity,
    allocate_block,
    set_parameters,
    set_risks,
    set_subjects,
)

MAX_EVENTS = 20_000
# With a lag, other paths use part of a path's hazard, so it continues far beyond `MAX_CUMULATIVE_HAZARD`.
_MAX_LAGGED_CUMULATIVE_HAZARD = 1e5

EVENT = np.dtype([("path", int), ("hazard", int), ("time", float)], align=True)


@jit_inline
def simulate_block(
    inputs: BlockInputs, block: PathBlock, config: SimulationConfig, population: PopulationArrays
) -> Any:
    """Simulate a block's paths to their ends. Return the survival on paths that were truncated at `MAX_EVENTS`."""
    clock = block.clock[0]
    samples_deaths = len(inputs.terminal_outcomes) > 0
    max_hazard = _MAX_LAGGED_CUMULATIVE_HAZARD if config.lag else terminal_events.MAX_CUMULATIVE_HAZARD
    if samples_deaths:
        max_hazard = np.inf
    truncated_survival = broadcast(0.0)
    _initialize_paths(inputs, block, config, population)
    first_time, first_knot, at_entry = 0, 0, True
    while True:
        now = get(clock.now)
        min_hazard = broadcast(np.inf)
        for arm in range(len(block.hazard)):
            min_hazard = min(min_hazard, load(block.hazard, arm))
        truncated = (get(clock.recurrence_count) == MAX_EVENTS) * (now < get(clock.end))
        if reduce_any(truncated):
            truncated_survival += truncated * exp(0.0 - min_hazard)
            put(clock.end, where(truncated, now, get(clock.end)))
        active = now < get(clock.end)
        if not reduce_any(active * (min_hazard <= max_hazard)):
            break

        changed = active * max(now < get(clock.risks_from), get(clock.risks_until) <= now)
        if reduce_any(changed):
            set_risks(block, config, population, inputs.path)
        _schedule_events(inputs, block, config, active, changed)
        if at_entry and config.first_recurrence_only:
            recurrent_events.add_control_variate(block, config, get(inputs.path.weight))
        at_entry = False

        # Skip the knots and requested times that every active path has passed.
        earliest = -reduce_max(where(active, 0.0 - now, -np.inf))
        while config.knots[first_knot] <= earliest:
            first_knot += 1
        while first_time < len(config.times) - 1 and config.times[first_time] < earliest:
            first_time += 1
        stop = where(active, _find_step_end(inputs, block, config, active, first_knot), now)
        stop = terminal_events.set_factors(block, config, get(inputs.path.frailty), stop)
        latest = reduce_max(active * stop)
        last_time = first_time
        while last_time < len(config.times) - 1 and config.times[last_time] < latest:
            last_time += 1
        span = (first_time, last_time + 1)

        for half in range(1 + config.is_time_varying):
            half_stop = (now + stop) * 0.5 if half < config.is_time_varying else stop
            _advance_paths(inputs, block, config, half, half_stop, span)
        continues = active * (stop < get(clock.end))
        marker_visits.measure_markers(inputs, block, config, continues)
        _apply_due_events(inputs, block, config, continues, span)
    if samples_deaths:
        put(inputs.terminal_outcomes[inputs.block_index].exit, get(clock.end))
        put(inputs.terminal_outcomes[inputs.block_index].recurrence_count, get(clock.recurrence_count))
    return truncated_survival


@jit_inline
def _initialize_paths(
    inputs: BlockInputs, block: PathBlock, config: SimulationConfig, population: PopulationArrays
) -> None:
    """Reset each path to its subject's state at entry."""
    clock = block.clock[0]
    for lane in range(WIDTH):
        clock.now[lane] = population.entry[inputs.path.subject[lane]]
    put(clock.end, config.times[-1])
    if len(inputs.terminal_outcomes):
        put(clock.end, get(inputs.terminal_outcomes[inputs.block_index].exit))
    put(clock.recurrence_count, 0.0)
    for r in config.sampled_hazards:
        gap = block.gaps[r]
        for lane in range(WIDTH):
            entry_state = population.entry_state[inputs.path.subject[lane], r]
            gap.count[lane], gap.start[lane] = entry_state.count, entry_state.start
        if r < config.type_count:
            put(gap.past_intensity, inputs.past_intensity[r])
            if config.has_episodes and inputs.arms[r] == PREVENTED:  # and so is an episode at entry
                put(gap.start, 0.0 if r == ONSET else np.inf)
        else:
            store(block.states, r, get(gap.count))
            if inputs.arms[r] != PREVENTED:
                is_at_risk = gather_elements(config.is_at_risk[r], load(block.arm_level, inputs.arms[r]))
                put(gap.start, where(is_at_risk, get(gap.start), np.inf))
        put(gap.variates_used, 0.0)
        due_if_at_risk = np.inf if inputs.arms[r] == PREVENTED else NOT_SAMPLED
        put(gap.due_time, where(get(gap.start) < np.inf, due_if_at_risk, np.inf))
    marker_visits.initialize_markers(inputs, block, config, population)
    for arm in range(len(block.hazard)):
        store(block.hazard, arm, 0.0)
        for cause in range(config.cause_count):
            baseline = state.integrate_terminal_baseline(block, config, arm, cause, get(clock.now))
            put(block.deaths[arm, cause].baseline, baseline)
            for j in range(len(config.times)):
                store(block.hazard_at, (inputs.assignment, arm, cause, j), 0.0)
            for j in range(len(config.times) if config.lag else 0):
                store(block.non_acute_hazard_at, (inputs.assignment, arm, cause, j), 0.0)


@jit_inline
def _schedule_events(
    inputs: BlockInputs, block: PathBlock, config: SimulationConfig, active: Any, changed: Any
) -> None:
    """Set the next event time of each open gap that is new, or whose risk may have changed."""
    for r in config.sampled_hazards:
        gap = block.gaps[r]
        is_new = active * (get(gap.due_time) == NOT_SAMPLED)
        is_stale = (active if config.hazards[r].has_modifier else changed) * (get(gap.start) < np.inf)
        if inputs.arms[r] == PREVENTED or not reduce_any(is_new + is_stale):
            continue
        if r < config.type_count:
            variate = recurrent_events.get_next_variate(
                gap, r, inputs.exponential_variates, inputs.seed, inputs.block_index, is_new, block.clock[0].scratch
            )
        else:
            variate = load(inputs.process_variates, r - config.type_count - config.cause_count)
        has_entry_episode_arm = (
            config.has_episodes and r == END and inputs.arms[config.entry_episode] != inputs.arms[END]
        )
        at_entry = get(block.gaps[ONSET].count) == 0.0 if has_entry_episode_arm else broadcast(0.0)
        for is_entry_pass in range(1 + has_entry_episode_arm):
            arm = inputs.arms[config.entry_episode if is_entry_pass else r]
            mask = at_entry if is_entry_pass else 1.0 - at_entry
            recurrent_events.schedule_event(block, config, arm, r, variate, is_new * mask, is_stale * mask)


@jit_inline
def _find_step_end(inputs: BlockInputs, block: PathBlock, config: SimulationConfig, active: Any, knot: int) -> Any:
    """Return the end of each path's next step: the first event, visit, knot, window end, change of risk or exit."""
    clock = block.clock[0]
    now = get(clock.now)
    stop = min(get(clock.end), get(clock.risks_until))
    while reduce_any(active):
        stop = min(stop, where(now < config.knots[knot], config.knots[knot], np.inf))
        active, knot = active * (config.knots[knot] <= now), knot + 1
    for h in range(config.type_count, len(config.hazards)):
        if h >= config.type_count + config.cause_count and inputs.arms[h] == PREVENTED:
            continue
        for m in range(config.hazards[h].first_mediator, config.hazards[h].first_nested_window):
            mediator = config.mediators[m]
            if mediator.window < np.inf:
                end = terminal_events.get_window_start(block.gaps[mediator.source]) + mediator.window
                stop = min(stop, where(now < end, end, np.inf))
    for r in config.sampled_hazards:
        stop = min(stop, get(block.gaps[r].due_time))
    for k in range(len(config.markers)):
        stop = min(stop, get(block.visits[k].next_time))
    return stop


@jit_inline
def _advance_paths(
    inputs: BlockInputs, block: PathBlock, config: SimulationConfig, half: int, stop: Any, span: tuple
) -> None:
    """Advance the paths to `stop`, integrating the terminal hazards."""
    for cause in range(config.cause_count):
        for first_arm in range(0, len(block.hazard), block.arms_per_baseline):
            terminal_events.integrate_terminal_hazard(
                block, config, inputs.assignment, cause, first_arm, half, stop, span
            )
    for arm in range(len(block.hazard)):
        before = load(block.hazard, arm)
        increment = broadcast(0.0)
        for cause in range(config.cause_count):
            increment += get(block.deaths[arm, cause].increment)
        store(block.hazard, arm, before + increment)
        if len(inputs.terminal_outcomes):
            terminal_events.sample_terminal_event(
                block, config, inputs.terminal_outcomes[inputs.block_index], before, increment, stop
            )
        elif config.has_detailed_output and not config.lag:
            weighted_survival = get(inputs.path.weight) * terminal_events.compute_mean_survival(before, increment)
            terminal_events.accumulate_step(block, config, inputs.assignment, arm, weighted_survival, stop, span)
    put(block.clock[0].now, stop)


@jit_inline
def _apply_due_events(
    inputs: BlockInputs, block: PathBlock, config: SimulationConfig, active: Any, span: tuple
) -> None:
    """Apply the events that are due at the current time, at most one on each path."""
    clock = block.clock[0]
    now = get(clock.now)
    for r in config.sampled_hazards:
        has_event = active * (get(block.gaps[r].due_time) <= now)
        arm = inputs.arms[r]
        if not reduce_any(has_event):
            continue
        if len(inputs.terminal_outcomes):
            put(clock.scratch, has_event)
            _log_events(inputs, clock, r)
        active -= has_event
        if r >= config.type_count:
            recurrent_events.apply_intercurrent_event(block, r, has_event)
            if r == config.dropout and len(inputs.terminal_outcomes):
                put(clock.end, where(has_event, now, get(clock.end)))
            continue
        if not (config.has_episodes and r == END):
            counted = has_event * (get(clock.recurrence_count) == 0.0) if config.first_recurrence_only else has_event
            weighted_survival = counted * get(inputs.path.weight) * exp(0.0 - load(block.hazard, arm))
            accumulate_quantity(block, config, (inputs.assignment, arm, RECURRENCES + r), span, now, weighted_survival)
            put(clock.recurrence_count, get(clock.recurrence_count) + has_event)
        recurrent_events.apply_event(block, config, r, has_event)


@jit_inline
def _log_events(inputs: BlockInputs, clock: Any, r: int) -> None:
    """Log an event of hazard r on the paths that `clock.scratch` marks."""
    for lane in range(WIDTH):
        if clock.scratch[lane]:
            if inputs.event_count[0] < len(inputs.event_log):
                event = inputs.event_log[inputs.event_count[0]]
                event.path, event.hazard, event.time = inputs.block_index * WIDTH + lane, r, clock.now[lane]
            inputs.event_count[0] += 1


class SimulationResult(NamedTuple):
    """The output arrays of one call of the simulator."""

    curves: np.ndarray  # (jobs, assignments, times, arms, quantities): weighted means over each job's paths
    truncated_survival: np.ndarray  # by job: the survival left on paths that were truncated at `MAX_EVENTS`
    event_log: np.ndarray  # each event other than a death, if deaths are sampled
    event_count: np.ndarray  # shape (1,): the number of events
    marker_log: np.ndarray  # (markers, paths, visits): each change from entry or NaN, if there is an event log


def simulate_paths(
    draws: np.ndarray,
    config: SimulationConfig,
    population: PopulationArrays,
    path_batch: PathBatch,
    assignments: np.ndarray,
    log_capacity: int = 0,
) -> SimulationResult:
    """Simulate every job under every exposure assignment.

    If `log_capacity` is positive and the number of logged events exceeds it, the simulation stops early.
    """
    block = allocate_block(config, population, len(assignments))
    job_count = len(path_batch.jobs)
    marker_count = len(config.markers) if log_capacity else 0
    visit_count = (path_batch.process_variates.shape[2] - config.first_marker_variate) // max(marker_count, 1)
    result = SimulationResult(
        np.empty((job_count, *block.sums.shape[:-1])),
        np.zeros(job_count),
        np.empty(log_capacity, EVENT),
        np.zeros(1, int),
        np.full((marker_count, path_batch.paths.shape[1] * WIDTH, visit_count), np.nan),
    )
    _simulate_jobs(np.require(draws, float, ["C", "W"]), block, config, population, path_batch, assignments, result)
    return result


def validate_truncation(truncated_survival: float) -> None:
    """Raise a `ModelError` if the survival on paths truncated at `MAX_EVENTS` is not below 0.1%."""
    if not truncated_survival < 1e-3:
        raise ModelError(
            f"{truncated_survival:.1%} of the simulated subjects survive {MAX_EVENTS:,} recurrences, the limit for one "
            "path. Request earlier times, or use a model whose recurrence rate stays bounded."
        )


@jit_kernel
def _simulate_jobs(
    draws: np.ndarray,
    block: PathBlock,
    config: SimulationConfig,
    population: PopulationArrays,
    path_batch: PathBatch,
    assignments: np.ndarray,
    result: SimulationResult,
) -> None:
    """Simulate each block of each job under each exposure assignment, and write the curves to `result`."""
    for index in range(len(path_batch.jobs)):
        job = path_batch.jobs[index]
        if index == 0 or job.draw != path_batch.jobs[index - 1].draw:
            set_parameters(block, config, draws[job.draw])
        for block_index in range(path_batch.paths.shape[1]):
            path = path_batch.paths[index, block_index]
            exponential_variates = path_batch.exponential_variates[job.variate_row, block_index]
            seed, past_intensity = path_batch.seeds[job.variate_row], path_batch.past_intensity[index]
            set_subjects(block, config, population, path, draws[job.draw])
            if block_index == 0 or config.first_piece.shape[1] > 1:
                _set_baselines(block, config)
            for assignment in range(len(assignments)):
                inputs = BlockInputs(
                    assignment,
                    assignments[assignment],
                    path,
                    exponential_variates,
                    path_batch.process_variates[job.variate_row, block_index],
                    seed,
                    past_intensity,
                    path_batch.marker_intercepts[index],
                    path_batch.terminal_outcomes,
                    block_index,
                    result.event_log,
                    result.event_count,
                    result.marker_log,
                )
                truncated_survival = simulate_block(inputs, block, config, population)
                result.truncated_survival[index] += reduce_sum(get(path.weight) * truncated_survival)
            _accumulate_survival(block, config, get(path.weight))
            if result.event_count[0] > len(result.event_log) > 0:
                return
        _reduce_sums(block, config, result.curves[index])


@jit_inline
def _set_baselines(block: PathBlock, config: SimulationConfig) -> None:
    """Store each cause's cumulative baseline at each requested time."""
    for arm in range(0, len(block.hazard), block.arms_per_baseline):
        for cause in range(config.cause_count):
            for j in range(len(config.times)):
                baseline = state.integrate_terminal_baseline(block, config, arm, cause, broadcast(config.times[j]))
                store(block.baseline_at, (arm, cause, j), baseline)


@jit_inline
def _accumulate_survival(block: PathBlock, config: SimulationConfig, weight: Any) -> None:
    """Convert a block's hazard increments to cumulative hazards, and add its weighted survival to `block.sums`."""
    assignment_count, arm_count, cause_count, time_count, _ = block.hazard_at.shape
    for curve in range(assignment_count * arm_count * cause_count):
        for row in range(curve * time_count + 1, (curve + 1) * time_count):
            add(block.hazard_at, row, load(block.hazard_at, row - 1))
            if config.lag:
                add(block.non_acute_hazard_at, row, load(block.non_acute_hazard_at, row - 1))
    for assignment in range(assignment_count):
        for arm in range(arm_count):
            if config.lag:
                terminal_events.accumulate_lagged_curves(block, config, assignment, arm, weight)
                continue
            for j in range(time_count):
                hazard = broadcast(0.0)
                for cause in range(cause_count):
                    hazard += load(block.hazard_at, (assignment, arm, cause, j))
                add(block.sums, (assignment, j, arm, SURVIVAL), weight * exp(0.0 - hazard))


@jit_inline
def _reduce_sums(block: PathBlock, config: SimulationConfig, curves: np.ndarray) -> None:
    """Sum a job's accumulators over the SIMD lanes into `curves`, and reset them for the next job."""
    assignment_count, time_count, arm_count, quantity_count = curves.shape
    for assignment in range(assignment_count):
        for j in range(time_count):
            for arm in range(arm_count):
                for quantity in range(quantity_count):
                    previous = curves[assignment, j - 1, arm, quantity] if j and quantity != SURVIVAL else 0.0
                    index = (assignment, j, arm, quantity)
                    curves[index] = previous + reduce_sum(load(block.sums, index))
                    store(block.sums, index, 0.0)
