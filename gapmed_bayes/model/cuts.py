"""Cut points: their validation, their choice from event times, and the pieces between them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from gapmed_bayes.core.errors import ModelError, enforce_limit
from gapmed_bayes.core.options import Numbers
from gapmed_bayes.data.time_tolerance import (
    TIME_TOLERANCE_FACTOR,
    compute_gap_tolerance,
    count_distinct_times,
    find_run_ends,
)
from gapmed_bayes.model.risk_intervals import RiskIntervals, find_gap_class

# The rate beside an interval is measured over this many distinct event times.
NEIGHBOUR_COUNT = 20
# The probability that a smooth hazard leaves any interval that is classified as empty.
FALSE_ALARM_PROBABILITY = 1e-4
# Coarse times leave empty intervals too, so one counts only if it is this many times the spacing beside it.
MIN_SPACING_RATIO = 4
MAX_EMPTY_INTERVALS = 3

# The default's limits on the pieces of one baseline, and on those of all strata together.
MAX_PIECE_COUNT, _MAX_TOTAL_PIECE_COUNT = 12, 240


@dataclass(frozen=True, eq=False)
class BaselineRiskIntervals:
    """The intervals at risk for one baseline, on that baseline's clock."""

    start: np.ndarray
    stop: np.ndarray
    has_event: np.ndarray

    @property
    def event_times(self) -> np.ndarray:
        return self.stop[self.has_event]

    def compute_time_at_risk(self, times: np.ndarray) -> np.ndarray:
        """Return the total time at risk before each of `times`."""
        return _sum_capped(self.stop, times) - _sum_capped(self.start, times)


def split_by_class(intervals: RiskIntervals, clock_restarts: bool, class_count: int) -> list[BaselineRiskIntervals]:
    """Return the intervals at risk for each gap class."""
    origin = intervals.start if clock_restarts else 0.0
    start, stop = intervals.start - origin, intervals.stop - origin
    gap_class = find_gap_class(intervals.ordinal, class_count)
    masks = [gap_class == k for k in range(class_count)]
    return [BaselineRiskIntervals(start[mask], stop[mask], intervals.has_event[mask]) for mask in masks]


def add_cuts_around_empty_intervals(cuts: tuple[float, ...], intervals: BaselineRiskIntervals) -> tuple[float, ...]:
    """Return `cuts` with a piece for each long interval that has no event."""
    for start, stop in find_empty_intervals(intervals):
        outside = [cut for cut in cuts if not start <= cut <= stop]
        cuts = tuple(sorted({*outside, start, stop} - {0.0, np.inf}))
    return cuts


def find_empty_intervals(intervals: BaselineRiskIntervals) -> list[tuple[float, float]]:
    """Return the intervals without events that the event rates on both sides make implausible.

    One that starts at 0, or never stops, has only one side.
    """
    times, event_counts = count_distinct_times(intervals.event_times)
    if len(times) < 3:
        return []
    edges = np.r_[0, times, intervals.stop.max()]
    time_at_risk = intervals.compute_time_at_risk(edges)
    event_total = np.r_[0, event_counts.cumsum()]
    lower = np.arange(len(times) + 1)  # the index of each interval's lower edge
    upper = lower + 1
    sides = (
        (np.maximum(lower - NEIGHBOUR_COUNT, 1), lower),
        (upper, np.minimum(upper + NEIGHBOUR_COUNT, len(times))),
    )
    log_probabilities, spacings = np.full((2, len(sides), len(lower)), np.nan)
    for side, (first, last) in enumerate(sides):
        exists = first < last
        first, last = first[exists], last[exists]
        relative_time = np.diff(time_at_risk)[exists] / np.maximum(time_at_risk[last] - time_at_risk[first], 1e-300)
        log_probabilities[side, exists] = -(event_total[last] - event_total[first]) * np.log1p(relative_time)
        spacings[side, exists] = (edges[last] - edges[first]) / (last - first)

    log_probability = np.nanmax(log_probabilities, axis=0)
    is_implausible = log_probability < np.log(FALSE_ALARM_PROBABILITY / len(lower))
    is_long = np.diff(edges) > MIN_SPACING_RATIO * np.nanmax(spacings, axis=0)
    empty_indices = np.flatnonzero(is_implausible & is_long)
    empty_indices = empty_indices[np.argsort(log_probability[empty_indices])][:MAX_EMPTY_INTERVALS]
    margin = np.nanmin(spacings, axis=0) / 2
    starts = np.where(lower == 0, 0.0, edges[lower] + margin)
    stops = np.where(lower == len(times), np.inf, edges[upper] - margin)
    return list(zip(starts[empty_indices].tolist(), stops[empty_indices].tolist(), strict=True))


def _sum_capped(values: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """Return the sum of min(value, cap) for each cap."""
    values = np.sort(values)
    count_below = np.searchsorted(values, caps)
    return np.r_[0, values.cumsum()][count_below] + (len(values) - count_below) * caps


def choose_default_cuts(
    event_times: np.ndarray,
    piece_count: int | None = None,
    stratum_count: int = 1,
    max_piece_count: int = MAX_PIECE_COUNT,
) -> tuple[float, ...]:
    """Return cut points near quantiles of the event times, always between two distinct times.

    By default `piece_count` is the cube root of the number of events in an average stratum, up to `max_piece_count`.
    It is lower where all the strata together would have over `_MAX_TOTAL_PIECE_COUNT` pieces.
    """
    cube_root = round((len(event_times) / stratum_count) ** (1 / 3))
    piece_count = piece_count or max(1, min(cube_root, max_piece_count, _MAX_TOTAL_PIECE_COUNT // stratum_count))
    times = np.sort(event_times)
    boundary_indices = find_run_ends(times)
    if not len(boundary_indices):
        return ()
    target_ranks = np.arange(1, piece_count) / piece_count * len(times)
    nearest = np.rint(np.interp(target_ranks, boundary_indices + 1, np.arange(len(boundary_indices)))).astype(int)
    return shift_to_midpoints(times[boundary_indices[nearest]], times)


def shift_to_midpoints(points: np.ndarray, times: np.ndarray) -> tuple[float, ...]:
    """Move each point to the midpoint of the interval between `times` that contains it or starts at it.

    Times that differ only by rounding must stay together, so the widest interval that starts at a point is chosen.
    """
    times = np.unique(times)
    tolerance = compute_gap_tolerance(times)
    widths = np.diff(times)
    midpoints = set()
    for point in points[points < times[-1] - tolerance]:
        last = max(np.searchsorted(times, point + tolerance, side="right") - 1, 0)
        first = min(np.searchsorted(times, point - tolerance), last)
        widest = first + widths[first : last + 1].argmax()
        midpoints.add(float(times[widest] + times[widest + 1]) / 2)
    return tuple(sorted(midpoints))


def find_piece_index(cuts: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return the piece index of each time. Pieces are (a, b]: the first includes 0 and the last is open-ended."""
    return np.searchsorted(cuts * TIME_TOLERANCE_FACTOR, time)


def format_piece_labels(cuts: np.ndarray) -> list[str]:
    edges = ["0", *format_distinct_labels(cuts, 4)]
    return [*(f"{low} to {high}" for low, high in pairwise(edges)), f"after {edges[-1]}"]


def format_distinct_labels(numbers: Iterable[float], min_digits: int) -> list[str]:
    """Format `numbers` with the fewest significant digits that distinguish them, and at least `min_digits`."""
    numbers = list(numbers)
    candidates = ([f"{number:.{digit_count}g}" for number in numbers] for digit_count in range(min_digits, 18))
    return next(labels for labels in candidates if len(set(labels)) == len(labels))


def validate_increasing(cuts: tuple[float, ...]) -> tuple[float, ...]:
    enforce_limit("baseline pieces", len(cuts) + 1)
    if any(later <= earlier for earlier, later in zip((0.0, *cuts), cuts, strict=False)):
        raise ModelError(f"Cut points and knots must be positive and increasing; got {list(cuts)}.")
    return cuts


CutPoints = Annotated[Numbers, AfterValidator(validate_increasing)]
