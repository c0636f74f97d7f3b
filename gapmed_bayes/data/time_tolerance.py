"""Comparison of times that may differ only by rounding error. All tolerances for equal times are defined here."""

import numpy as np
import pyarrow as pa

from gapmed_bayes.data.covariates import mark_group_starts, searchsorted_by_group

# The relative errors of a few operations on 32-bit floats, and of many on 64-bit ones.
FLOAT32_TOLERANCE = 3e-7
FLOAT64_TOLERANCE = 1e-9
# The relative error of a time that is a difference of rounded values, such as two ages.
DIFFERENCE_TOLERANCE = 1e-6
# The relative error of a duration that is far shorter than the two times that bound it.
SHORT_DURATION_TOLERANCE = 1e-3
# The error of a gap between two times, relative to the longest gap.
GAP_TOLERANCE = 1e-5
# The absolute error of a difference that should be 0, such as 0.3 - (0.1 + 0.2).
ZERO_TOLERANCE = 1e-13
# The error of a time that is computed from dates, as a fraction of a day.
DAY_TOLERANCE = 1e-7
# A time that exceeds a cut or a window's end by at most this factor is treated as equal to it.
TIME_TOLERANCE_FACTOR = 1 + FLOAT64_TOLERANCE


def convert_to_float64(values: np.ndarray) -> np.ndarray:
    """Convert 32-bit floats to the decimals that they represent: 3.1, not 3.0999999046."""
    return pa.array(values).cast(pa.string()).cast(pa.float64()).to_numpy()


def mark_close_times(first: np.ndarray, second: np.ndarray, tolerance: float = FLOAT32_TOLERANCE) -> np.ndarray:
    """Mark the pairs of times that differ by at most the relative `tolerance`."""
    return np.isclose(first, second, rtol=tolerance, atol=0)


def mark_equal_times(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Mark the pairs of times that are equal to within their apparent precision.

    Full-precision times use `FLOAT64_TOLERANCE`, since distinct times in a large simulation can be very close.
    """
    is_equal = mark_close_times(first, second, FLOAT64_TOLERANCE)
    is_borderline = ~is_equal & mark_close_times(first, second)
    first, second = first[is_borderline], second[is_borderline]
    are_integers = (first % 1 == 0) & (second % 1 == 0)
    is_equal[is_borderline] = (_mark_low_precision(first) | _mark_low_precision(second)) & ~are_integers
    return is_equal


def _mark_low_precision(times: np.ndarray) -> np.ndarray:
    """Mark the times that a 32-bit float, or ten significant digits, represent exactly."""
    rounded = np.array([float(f"{time:.10g}") for time in times])
    return (times == times.astype(np.float32)) | (times == rounded)


def mark_times_up_to(times: np.ndarray, limit: float) -> np.ndarray:
    """Mark the times that are at most `limit`, allowing for rounding error."""
    return times <= limit * (1 + FLOAT32_TOLERANCE)


def mark_within_window(times: np.ndarray, end: np.ndarray, window: float) -> np.ndarray:
    """Mark the times that are at most `window` before `end`, or after it. A `window` of 0 is compared exactly."""
    return end - times <= (window + FLOAT32_TOLERANCE * end if window else 0)


def mark_last_time(times: np.ndarray) -> np.ndarray:
    """Mark the times that equal the maximum, to within `DIFFERENCE_TOLERANCE`."""
    return times >= times.max() * (1 - DIFFERENCE_TOLERANCE)


def compute_excess(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Return `later - earlier` where it exceeds the rounding error, and otherwise 0."""
    return np.where(later > earlier + FLOAT32_TOLERANCE * np.abs(earlier), later - earlier, 0)


def merge_close_times(subject: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return the sorted times, with each run of one subject's nearly equal times set to the last of them."""
    begins_run = mark_group_starts(subject) | ~mark_equal_times(time, np.roll(time, 1))
    ends_run = np.roll(begins_run, -1)
    return time[ends_run][np.cumsum(begins_run) - 1]


def count_distinct_times(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the times that are distinct as 32-bit floats, and the count of each."""
    return np.unique(times.astype(np.float32), return_counts=True)


def compute_gap_tolerance(gaps: np.ndarray) -> float:
    """Return the absolute rounding error of `gaps`, which are differences of times."""
    return GAP_TOLERANCE * gaps.max(initial=0)


def find_run_ends(sorted_gaps: np.ndarray) -> np.ndarray:
    """Return the last index of each run of nearly equal gaps, except for the final run."""
    # With very many gaps, distinct ones are close too, so the tolerance is at most 1% of their mean spacing.
    max_tolerance = 0.01 / max(len(sorted_gaps), 1) * sorted_gaps.max(initial=0)
    return np.flatnonzero(np.diff(sorted_gaps) > min(compute_gap_tolerance(sorted_gaps), max_tolerance))


def merge_close_durations(durations: np.ndarray, max_time: float) -> np.ndarray:
    """Return `durations`, with nearly equal ones set to one value. Each is a difference of times up to `max_time`."""
    tolerance = DIFFERENCE_TOLERANCE * max_time
    ordered = np.r_[0, np.sort(durations)]
    starts = ordered[np.r_[True, np.diff(ordered) > tolerance]]
    nearest = starts[np.searchsorted(starts, durations, side="right") - 1]
    # In very large data, long runs of distinct durations can each be within `tolerance` of the next.
    return np.where(durations - nearest <= tolerance, nearest, durations)


def align_times(subject: np.ndarray, time: np.ndarray, known_subject: np.ndarray, known_time: np.ndarray) -> np.ndarray:
    """Replace each time that differs only by rounding from one of its subject's sorted known times with that time."""
    following = searchsorted_by_group(known_subject, known_time, subject, time)
    for neighbour in (following - 1, following):
        row = np.clip(neighbour, 0, len(known_time) - 1)
        is_same_time = (known_subject[row] == subject) & mark_equal_times(known_time[row], time)
        time = np.where(is_same_time, known_time[row], time)
    return time
