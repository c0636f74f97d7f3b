"""The terminal hazards along a path: survival, sampled deaths, and the acute part of a recurrence's effect.

Along a path, Λ is the cumulative hazard of death, and Λ_L is the same without the windows that end within the lag L.
The acute remainder Λ − Λ_L follows the exposure of the terminal hazard. With path A simulated under the exposure
assignment, and path B under the arm's exposure:

    S_L = E exp(−Λ_L(A) − (Λ(B) − Λ_L(B)))
"""

import math
from typing import Any

import numpy as np

from gapmed_bayes.core.jit import jit_inline
from gapmed_bayes.core.simd import add, broadcast, exp, get, load, put, reduce_any, store, where
from gapmed_bayes.model.terms import history
from gapmed_bayes.simulation import state
from gapmed_bayes.simulation.config import DURATION, ONSET, RECURRENCES, SURVIVAL, SimulationConfig
from gapmed_bayes.simulation.state import PathBlock, accumulate_quantity, sum_step_terms

# Beyond this cumulative hazard, a path's survival is treated as 0.
MAX_CUMULATIVE_HAZARD = -math.log(1e-5)
# A time-varying hazard is evaluated at two Gauss nodes, in steps so short that they differ by at most this fraction.
_MAX_RELATIVE_CHANGE = 0.3
_GAUSS_NODE_OFFSET = 0.5 / math.sqrt(3)
_MAX_ATTEMPTS, _MAX_LOG_RATIO, _NEGLIGIBLE_FACTOR = 20, 300.0, 5e-10


@jit_inline
def get_window_start(gap: Any) -> Any:
    """Return the end time of the last recurrence: minus infinity before the first one, and in an episode."""
    start = get(gap.start)
    return where(get(gap.count) * (start < np.inf), start, -np.inf)


@jit_inline
def set_factors(block: PathBlock, config: SimulationConfig, frailty: Any, stop: Any) -> Any:
    """Set each terminal baseline's multiplier for the next step, and return the step's end time.

    The end time is `stop`, or earlier where a mediator changes quickly.
    """
    now = get(block.clock[0].now)
    for attempt in range(_MAX_ATTEMPTS):
        for half in range(1 + config.is_time_varying):
            node = 0.5 + config.is_time_varying * (2 * half - 1) * _GAUSS_NODE_OFFSET
            _set_factors_at(block, config, frailty, now + (stop - now) * node, half)
        if not config.is_time_varying:
            break
        change = _match_moments(block, config)
        if attempt == _MAX_ATTEMPTS - 1 or not reduce_any(change > _MAX_RELATIVE_CHANGE):
            break
        stop = where(change > _MAX_RELATIVE_CHANGE, now + (stop - now) * (0.7 * _MAX_RELATIVE_CHANGE) / change, stop)
    return stop


@jit_inline
def _set_factors_at(block: PathBlock, config: SimulationConfig, frailty: Any, t: Any, half: int) -> None:
    """Set each terminal baseline's multiplier for one half of the step to its value at time `t`."""
    for cause in range(config.cause_count):
        hazard = config.hazards[config.type_count + cause]
        count_term = block.parameter_vector[hazard.count_loading] * get(block.gaps[0].count) * frailty
        shared, shared_acute = _sum_mediators(block, config, hazard.first_mediator, hazard.first_interaction, 0, t)
        ratio = non_acute_fraction = broadcast(1.0)
        for arm in range(len(block.hazard)):
            if arm == 0 or config.has_interactions:
                by_arm, acute = _sum_mediators(
                    block, config, hazard.first_interaction, hazard.first_nested_window, arm, t
                )
                linear_predictor = count_term + shared + by_arm
                linear_predictor += sum_step_terms(block, config, hazard, arm, get(block.clock[0].now), broadcast(0.0))
                linear_predictor += state.sum_state_terms(block, config, hazard, arm)
                if config.dropout_log_ratios[arm]:
                    linear_predictor += config.dropout_log_ratios[arm] * load(block.states, config.dropout)
                ratio = exp(min(linear_predictor, _MAX_LOG_RATIO))
                if config.lag:
                    non_acute_fraction = exp(0.0 - shared_acute - acute)
            death = block.deaths[arm, cause]
            risk = load(block.risk, (arm, config.type_count + cause, 0))
            put(death.second_factor if half else death.factor, ratio * risk)
            put(death.non_acute_fraction, non_acute_fraction)


@jit_inline
def _sum_mediators(block: PathBlock, config: SimulationConfig, start: int, stop: int, arm: int, t: Any) -> Any:
    """Return what the mediators from index `start` to `stop` add to the log hazard at `t`, and its acute part."""
    total = acute = broadcast(0.0)
    for m in range(start, stop):
        mediator = config.mediators[m]
        is_cumulative = mediator.code == history.CUMULATIVE
        intensity = state.compute_cumulative_intensity(block, config, mediator.source, t) if is_cumulative else t
        term = state.evaluate_mediator(block, mediator, arm, t, intensity)
        total += term
        if config.lag and mediator.effect_duration <= config.lag:
            acute += term
    return total, acute


@jit_inline
def _match_moments(block: PathBlock, config: SimulationConfig) -> Any:
    """Convert the factors at the two nodes to constants on two half-steps, with the same integral and first moment.

    Return the largest relative change of a factor between the nodes.
    """
    change = broadcast(0.0)
    for arm in range(len(block.hazard)):
        for cause in range(config.cause_count):
            death = block.deaths[arm, cause]
            mean = (get(death.factor) + get(death.second_factor)) * 0.5
            difference = get(death.second_factor) - get(death.factor)
            # The change is not limited if the hazard or the remaining survival is negligible.
            is_relevant = (mean > _NEGLIGIBLE_FACTOR) * (load(block.hazard, arm) < 2 * MAX_CUMULATIVE_HAZARD)
            change = max(change, where(is_relevant, max(difference, 0.0 - difference) / mean, 0.0))
            put(death.factor, max(mean - difference * (2 * _GAUSS_NODE_OFFSET), 0.0))
            put(death.second_factor, max(mean + difference * (2 * _GAUSS_NODE_OFFSET), 0.0))
    return change


@jit_inline
def integrate_terminal_hazard(
    block: PathBlock,
    config: SimulationConfig,
    assignment: int,
    cause: int,
    first_arm: int,
    half: int,
    stop: Any,
    span: tuple,
) -> None:
    """Integrate one cause's hazard from the current time to `stop`, for the arms that share `first_arm`'s baseline.

    Each requested time in the index range `span` receives the part between the previous requested time and itself.
    """
    hazard = config.hazards[config.type_count + cause]
    now = get(block.clock[0].now)
    low = get(block.deaths[first_arm, cause].baseline)
    high = state.integrate_terminal_baseline(block, config, first_arm, cause, stop)
    open_end = hazard.first_nested_window  # one past the index of the last window that is open on some path
    start = broadcast(0.0)
    if open_end < hazard.end_of_mediators:
        start = get_window_start(block.gaps[config.mediators[open_end].source])
    while open_end < hazard.end_of_mediators:
        window = config.mediators[open_end]
        end = min(max(start + window.window, now), stop)
        if not reduce_any(now < end):
            break
        if open_end > hazard.first_nested_window and window.window == config.mediators[open_end - 1].window:
            in_window = load(block.window_cumulative_baseline, open_end - 1)
        else:
            in_window = state.integrate_terminal_baseline(block, config, first_arm, cause, end) - low
        store(block.window_cumulative_baseline, open_end, in_window)
        open_end += 1

    for arm in range(first_arm, first_arm + block.arms_per_baseline):
        death = block.deaths[arm, cause]
        factor = get(death.second_factor if half else death.factor)
        # Integrals of the baseline times the nested windows' hazard ratio: for all, and for those longer than the lag.
        total = non_acute = broadcast(0.0)
        for j in range(span[0], span[1]):
            previous_total, previous_non_acute = total, non_acute
            total = non_acute = baseline = min(max(load(block.baseline_at, (first_arm, cause, j)), low), high) - low
            for m in range(hazard.first_nested_window, open_end):
                in_window = min(baseline, load(block.window_cumulative_baseline, m))
                total += load(block.hazard_ratio_increment, (arm, m)) * in_window
                if config.mediators[m].window > config.lag:
                    non_acute = total
            add(block.hazard_at, (assignment, arm, cause, j), factor * max(total - previous_total, 0.0))
            if config.lag:
                increment = factor * get(death.non_acute_fraction) * max(non_acute - previous_non_acute, 0.0)
                add(block.non_acute_hazard_at, (assignment, arm, cause, j), increment)
        put(death.increment, factor * max(total, 0.0))
        put(death.baseline, high)


@jit_inline
def compute_mean_survival(before: Any, increment: Any) -> Any:
    """Return the mean survival over a step whose cumulative hazard rises linearly from `before` by `increment`."""
    exact_mean = (exp(0.0 - before) - exp(0.0 - before - increment)) / increment
    return where(increment * increment < 1e-10, exp(0.0 - before - 0.5 * increment), exact_mean)


@jit_inline
def accumulate_step(
    block: PathBlock,
    config: SimulationConfig,
    assignment: int,
    arm: int,
    weighted_survival: Any,
    stop: Any,
    span: tuple,
) -> None:
    """Accumulate the duration and each cause's deaths over a step with constant hazards."""
    duration = weighted_survival * (stop - get(block.clock[0].now))
    if config.out_of_episodes:
        duration *= get(block.gaps[ONSET].start) < np.inf
    accumulate_quantity(block, config, (assignment, arm, DURATION), span, stop, duration)
    for cause in range(config.cause_count):
        deaths = weighted_survival * get(block.deaths[arm, cause].increment)
        quantity = RECURRENCES + config.type_count + cause
        accumulate_quantity(block, config, (assignment, arm, quantity), span, stop, deaths)


@jit_inline
def sample_terminal_event(
    block: PathBlock, config: SimulationConfig, terminal_outcome: Any, before: Any, increment: Any, stop: Any
) -> None:
    """End the paths whose cumulative hazard reaches its threshold in a step with constant hazards; set the cause."""
    clock = block.clock[0]
    threshold = get(terminal_outcome.hazard_threshold)
    dies = (before <= threshold) * (threshold < before + increment)
    now = get(clock.now)
    put(clock.end, where(dies, now + (stop - now) * (threshold - before) / increment, get(clock.end)))
    remainder = get(terminal_outcome.cause_variate) * increment
    for cause in range(config.cause_count):
        put(terminal_outcome.cause, where(dies * (remainder >= 0.0), cause, get(terminal_outcome.cause)))
        remainder -= get(block.deaths[0, cause].increment)


def make_integration_grid(times: np.ndarray) -> np.ndarray:
    """Return `times` merged with a grid that is fine enough for numerical integration."""
    first_positive_time = times[times > 0].min(initial=times[-1])
    return np.unique(np.r_[times, np.linspace(0, first_positive_time, 9), np.linspace(0, times[-1], 25)])


@jit_inline
def accumulate_lagged_curves(
    block: PathBlock, config: SimulationConfig, assignment: int, arm: int, weight: Any
) -> None:
    """Add a block's lagged curves for one exposure assignment and one arm to `block.sums`.

    For durations and deaths by cause, the hazards are treated as constant between consecutive times.
    """
    natural_assignment = arm * (len(block.sums) - 2)  # every mechanism follows this arm
    previous_hazard = broadcast(0.0)
    start = 0.0
    for j in range(len(config.times)):
        hazard = broadcast(0.0)
        for cause in range(config.cause_count):
            non_acute = load(block.non_acute_hazard_at, (assignment, arm, cause, j))
            total = load(block.hazard_at, (natural_assignment, arm, cause, j))
            acute = total - load(block.non_acute_hazard_at, (natural_assignment, arm, cause, j))
            # A negative acute part from a path with far more recurrences could make the hazard negative.
            cause_hazard = max(non_acute + acute, 0.5 * min(non_acute, total))
            death = block.deaths[arm, cause]  # unused after simulation, so it stores this hazard and its increment
            put(death.increment, cause_hazard - get(death.baseline) if j else cause_hazard)
            put(death.baseline, cause_hazard)
            hazard += cause_hazard
        add(block.sums, (assignment, j, arm, SURVIVAL), weight * exp(0.0 - hazard))
        if config.has_detailed_output:
            weighted_survival = weight * compute_mean_survival(previous_hazard, hazard - previous_hazard)
            add(block.sums, (assignment, j, arm, DURATION), weighted_survival * (config.times[j] - start))
            for cause in range(config.cause_count):
                deaths = weighted_survival * get(block.deaths[arm, cause].increment)
                add(block.sums, (assignment, j, arm, RECURRENCES + config.type_count + cause), deaths)
        previous_hazard, start = hazard, config.times[j]
