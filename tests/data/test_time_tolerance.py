"""Times that differ only by rounding error."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.data.helpers import STATUS_OPTIONS, WIDE_OPTIONS, read_stop_times
from tests.helpers import read_event_frame


@pytest.mark.parametrize(
    ("time", "rounded_time"),
    [(0.3, 0.1 + 0.2), (float(np.float32(2 / 3)), 2 / 3), (3.0999999, 3.1), (7 * 30.4375 / 365.25, 7 / 12 + 1e-16)],
)
def test_read_events_equates_times_that_differ_by_rounding(time, rounded_time):
    for recurrence, death in ((time, rounded_time), (rounded_time, time)):
        rows = pd.DataFrame({"id": 1, "t": [recurrence, death], "s": [1, 2]})
        subjects = pd.DataFrame({"id": [1], "first": recurrence, "end": death, "died": 1})
        for source, options in ((rows, STATUS_OPTIONS), (subjects, WIDE_OPTIONS)):
            events = gm.read_events(source, **options, ties="terminal_only")
            assert events.n_recurrences == 0
            assert events.summary().value["times made equal that differed by rounding"] == 1
        intervals = pd.DataFrame({"id": 1, "t0": [0.3 - (0.1 + 0.2), time], "t": [rounded_time, 9], "s": [1, 2]})
        assert read_stop_times(intervals, **STATUS_OPTIONS, start="t0") == [rounded_time, 9]


@pytest.mark.parametrize("times", [[np.pi, np.pi * (1 + 1e-7)], [100_000_000, 100_000_001]])
def test_read_events_keeps_close_precise_times_distinct(times):
    assert read_stop_times(pd.DataFrame({"id": 1, "t": times, "s": [1, 2]}), **STATUS_OPTIONS) == times


def test_read_events_converts_float32_times_to_their_decimal_values():
    assert read_stop_times(pd.DataFrame({"id": 1, "t": np.float32([3.1, 8.3]), "s": [1, 2]}), **STATUS_OPTIONS) == [
        3.1,
        8.3,
    ]


def test_simulated_events_round_trip_exactly(trial):
    pd.testing.assert_frame_equal(read_event_frame(trial.to_frame()).to_frame(), trial.to_frame(), check_exact=True)
