"""The markers along a path: a visit at each time of a marker's schedule. `model.marker` has the model.

The k-th marker's normal variate for visit j is the process variate `first_marker_variate` + j·(markers) + k. That of
visit 0 gives the subject's intercept.
"""

from typing import Any

import numpy as np

from gapmed_bayes.core.jit import jit_inline
from gapmed_bayes.core.simd import (
    WIDTH,
    broadcast,
    gather_elements,
    get,
    load,
    log,
    put,
    reduce_any,
    sqrt,
    store,
    where,
)
from gapmed_bayes.data.time_tolerance import TIME_TOLERANCE_FACTOR
from gapmed_bayes.model.marker import compute_transition
from gapmed_bayes.simulation import state
from gapmed_bayes.simulation.config import SimulationConfig
from gapmed_bayes.simulation.inputs import PopulationArrays
from gapmed_bayes.simulation.processes import PREVENTED
from gapmed_bayes.simulation.state import BlockInputs, PathBlock


@jit_inline
def initialize_markers(
    inputs: BlockInputs, block: PathBlock, config: SimulationConfig, population: PopulationArrays
) -> None:
    """Reset each marker to the subject's last measurement, and draw the subject's effect on it."""
    frailty = get(inputs.path.frailty)
    for k in range(len(config.markers)):
        marker, visits = config.markers[k], block.visits[k]
        for lane in range(WIDTH):
            measurement = population.last_measurement[inputs.path.subject[lane], k]
            block.states[marker.process, lane], visits.last_time[lane] = measurement.change, measurement.time
        start = get(block.clock[0].now) * TIME_TOLERANCE_FACTOR
        next_index = broadcast(0.0)
        for time in config.visit_times[k]:
            if not reduce_any(time <= start):
                break
            next_index += time <= start
        put(visits.next_index, next_index)
        put(visits.next_time, gather_elements(config.visit_times[k], next_index))
        if inputs.arms[marker.process] == PREVENTED:
            put(visits.next_time, np.inf)

        posterior = inputs.marker_intercepts[k]
        sd = posterior.relative_sd * block.parameter_vector[marker.subject_sd]
        intercept = posterior.mean + posterior.slope * frailty
        intercept += sd * load(inputs.process_variates, config.first_marker_variate + k)
        put(visits.subject_effect, block.parameter_vector[marker.loading] * frailty + intercept)


@jit_inline
def measure_markers(inputs: BlockInputs, block: PathBlock, config: SimulationConfig, active: Any) -> None:
    """Draw a new value of each marker whose visit is at the current time."""
    now = get(block.clock[0].now)
    for k in range(len(config.markers)):
        marker, visits = config.markers[k], block.visits[k]
        is_due = active * (get(visits.next_time) <= now)
        if not reduce_any(is_due):
            continue
        relative_spacing = where(is_due, (now - get(visits.last_time)) * (1 / marker.spacing), 1.0)
        decay, spacing_power = block.rate[marker.log_decay], block.parameter_vector[marker.spacing_power]
        transition = compute_transition(decay, spacing_power, log(relative_spacing))
        mean = _compute_linear_predictor(block, config, k, inputs.arms[marker.process]) + get(visits.subject_effect)
        variate_index = is_due * get(visits.next_index) * len(config.markers) + (config.first_marker_variate + k)
        noise = gather_elements(inputs.process_variates, variate_index) * sqrt(transition.variance_ratio)
        previous = load(block.states, marker.process)
        change = transition.autocorrelation * previous + transition.gain * mean + block.rate[marker.log_sd] * noise
        store(block.states, marker.process, where(is_due, change, previous))
        if len(inputs.marker_log):
            _log_visits(inputs, block, k, marker.process, is_due)
        put(visits.last_time, where(is_due, now, get(visits.last_time)))
        put(visits.next_index, get(visits.next_index) + is_due)
        put(visits.next_time, gather_elements(config.visit_times[k], get(visits.next_index)))


@jit_inline
def _compute_linear_predictor(block: PathBlock, config: SimulationConfig, k: int, arm: int) -> Any:
    """Return the k-th marker's linear predictor just before the current time, without the frailty."""
    marker, now = config.markers[k], get(block.clock[0].now)
    total = broadcast(block.parameter_vector[marker.intercept])
    for column in range(config.marker_coefficients.shape[1]):
        total += block.parameter_vector[config.marker_coefficients[k, column]] * load(block.columns, (arm, column))
    total += state.sum_step_terms(block, config, marker, arm, now * (1 / TIME_TOLERANCE_FACTOR), broadcast(0.0))
    total += state.sum_history_terms(block, config, marker, arm, now)
    return total + state.sum_state_terms(block, config, marker, arm)


@jit_inline
def _log_visits(inputs: BlockInputs, block: PathBlock, k: int, process: int, is_due: Any) -> None:
    """Log the k-th marker's new change from entry, on the paths that `is_due` marks."""
    clock = block.clock[0]
    put(clock.scratch, is_due)
    for lane in range(WIDTH):
        if clock.scratch[lane]:
            visit = int(block.visits[k].next_index[lane])
            inputs.marker_log[k, inputs.block_index * WIDTH + lane, visit] = block.states[process, lane]
