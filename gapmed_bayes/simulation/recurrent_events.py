"""Sampling of the next event time of each type and intercurrent hazard, and the state update at an event."""

from typing import Any

import numpy as np

from gapmed_bayes.core.jit import jit_inline
from gapmed_bayes.core.simd import WIDTH, add, broadcast, exp, get, load, log, put, reduce_any, reduce_max, store, where
from gapmed_bayes.data.time_tolerance import TIME_TOLERANCE_FACTOR
from gapmed_bayes.simulation import state
from gapmed_bayes.simulation.config import END, ONSET, RECURRENCES, SimulationConfig
from gapmed_bayes.simulation.state import NOT_SAMPLED, PathBlock, sum_step_terms

# The layout of the random stream: a range of positions for each path, and within it one for each gap and type.
_POSITION_BITS_PER_PATH, _POSITIONS_PER_GAP = 20, 8
# The factor that takes a window's end to a time at which the window is closed.
_JUST_AFTER = TIME_TOLERANCE_FACTOR**4
# The constants of SplitMix64.
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
_MIX_2 = np.uint64(0x94D049BB133111EB)


@jit_inline
def schedule_event(
    block: PathBlock, config: SimulationConfig, arm: int, r: int, variate: Any, is_new: Any, changed: Any
) -> None:
    """Set the next event time of type `r`.

    Paths marked `is_new` use `variate`. Paths whose risk `changed` use the remainder of their previous variate.
    """
    gap = block.gaps[r]
    hazard = config.hazards[r]
    now = get(block.clock[0].now)
    needs_update = max(is_new, changed)
    origin = where(needs_update * hazard.uses_gap_clock, get(gap.start), 0.0)
    modifier = broadcast(1.0)
    if hazard.has_modifier:
        log_modifier = sum_step_terms(block, config, hazard, arm, now, get(gap.count))
        log_modifier += state.sum_state_terms(block, config, hazard, arm)
        log_modifier += state.sum_history_terms(block, config, hazard, arm, now * _JUST_AFTER)
        modifier = exp(log_modifier)
    gap_class = min(get(gap.count), hazard.class_count - 1)
    for stratum in range(hazard.stratum_count):
        for k in range(hazard.class_count):
            chosen = needs_update * (load(block.stratum, (arm, r)) == stratum) * (gap_class == k)
            if not reduce_any(chosen):
                continue
            piece = config.first_piece[r, stratum, k]
            baseline = broadcast(0.0)
            risk = modifier * load(block.risk, (arm, r, k))
            if reduce_any(chosen * (origin < now)):
                baseline = state.integrate_baseline(block.rate, config.piece_end, piece, now - origin)
            elapsed_hazard = get(gap.risk) * (baseline - get(gap.baseline))
            remainder = where(is_new, variate, get(gap.remaining_variate) - elapsed_hazard)
            target = baseline + remainder / risk
            length = state.invert_cumulative_baseline(block.rate, block.inverse_rate, config.piece_end, piece, target)
            put(gap.due_time, where(chosen, max(origin + length, now), get(gap.due_time)))
            put(gap.remaining_variate, where(chosen, remainder, get(gap.remaining_variate)))
            put(gap.baseline, where(chosen, baseline, get(gap.baseline)))
            put(gap.risk, where(chosen, risk, get(gap.risk)))


@jit_inline
def get_next_variate(
    gap: Any, r: int, precomputed: np.ndarray, seed: int, block_index: int, mask: Any, scratch: np.ndarray
) -> Any:
    """Return the next exponential variate of each path in `mask`. A gap has the same one under every exposure.

    `precomputed` is (types, gaps). The variates of later gaps are generated from `seed`.
    """
    used = get(gap.variates_used)
    precomputed_count = precomputed.shape[1]
    max_used = reduce_max(used * mask)
    variate = broadcast(0.0)
    if max_used >= precomputed_count:
        for lane in range(WIDTH):
            path_offset = (block_index * WIDTH + lane) << _POSITION_BITS_PER_PATH
            position = path_offset + int(gap.variates_used[lane]) * _POSITIONS_PER_GAP + r
            scratch[lane] = _generate_uniform(seed, position)
        variate = 0.0 - log(get(scratch))
    # Lanes are mostly at the same gap, so this loop seldom repeats.
    index = min(int(max_used), precomputed_count - 1)
    pending = mask * (used < precomputed_count)
    while reduce_any(pending):
        variate = where(used == index, load(precomputed, (r, index)), variate)
        pending, index = pending * (used < index), index - 1
    put(gap.variates_used, used + mask)
    return variate


@jit_inline
def _generate_uniform(seed: int, position: int) -> float:
    """Return the uniform variate at `position` in the SplitMix64 stream of `seed`, which allows random access."""
    z = np.uint64(seed) + np.uint64(position) * _GOLDEN_GAMMA
    z = (z ^ (z >> np.uint64(30))) * _MIX_1
    z = (z ^ (z >> np.uint64(27))) * _MIX_2
    return (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(12)) + 0.5) * 2.0**-52


@jit_inline
def apply_event(block: PathBlock, config: SimulationConfig, r: int, has_event: Any) -> None:
    """Close type `r`'s gap at the current time and open the next, which with episodes is of the other type."""
    gap = block.gaps[r]
    now = get(block.clock[0].now)
    next_gap = block.gaps[ONSET + END - r if config.has_episodes else r]
    if config.is_time_varying and not config.has_episodes:
        intensity = state.compute_cumulative_intensity(block, config, r, now)
        put(gap.past_intensity, where(has_event, intensity, get(gap.past_intensity)))
    put(gap.count, get(gap.count) + has_event)
    put(gap.start, where(has_event, np.inf, get(gap.start)))
    put(gap.due_time, where(has_event, np.inf, get(gap.due_time)))
    put(next_gap.start, where(has_event, now, get(next_gap.start)))
    put(next_gap.due_time, where(has_event, NOT_SAMPLED, get(next_gap.due_time)))


@jit_inline
def apply_intercurrent_event(block: PathBlock, r: int, has_event: Any) -> None:
    """Set the state of the intercurrent hazard `r`, whose paths are then no longer at risk."""
    gap = block.gaps[r]
    store(block.states, r, max(load(block.states, r), has_event))
    put(gap.start, where(has_event, np.inf, get(gap.start)))
    put(gap.due_time, where(has_event, np.inf, get(gap.due_time)))


@jit_inline
def add_control_variate(block: PathBlock, config: SimulationConfig, weight: Any) -> None:
    """Add a control variate for the probability of a first recurrence, for one subject's newly scheduled paths.

    With no deaths and constant risk, that probability is known. It is added, and the indicator that a recurrence is
    scheduled by each time is subtracted.
    """
    # All lanes hold the same subject in the same state, so lane 0 represents them.
    previous_correction = broadcast(0.0)
    for j in range(len(config.times)):
        hazard = broadcast(0.0)
        due = broadcast(np.inf)
        for r in range(config.type_count):
            gap = block.gaps[r]
            if gap.start[0] < np.inf and not (config.has_episodes and r == END):
                gap_class = min(int(gap.count[0]), config.hazards[r].class_count - 1)
                piece = config.first_piece[r, int(block.stratum[0, r, 0]), gap_class]
                clock = broadcast(config.times[j] - config.hazards[r].uses_gap_clock * gap.start[0])
                baseline = state.integrate_baseline(block.rate, config.piece_end, piece, clock)
                hazard += get(gap.risk) * max(baseline - get(gap.baseline), 0.0)
                due = min(due, get(gap.due_time))
        correction = weight * (1.0 - exp(0.0 - hazard) - (due <= config.times[j]))
        add(block.sums, (0, j, 0, RECURRENCES), correction - previous_correction)
        previous_correction = correction
