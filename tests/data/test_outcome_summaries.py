import numpy as np
import pytest

from gapmed_bayes.data.outcome_summaries import estimate_cumulative_hazard, summarize_outcomes
from tests.cases import CASES


def test_cumulative_hazard_matches_a_hand_calculation_with_ties():
    stop_times = np.array([2.0, 2.0, 0.5, 3.0, 5.0])
    expected = [2 / 4, 2 / 4, 0, 2 / 4 + 1 / 2, 2 / 4 + 1 / 2]
    assert estimate_cumulative_hazard(np.array([3.0, 2.0, 2.0]), stop_times) == pytest.approx(expected)


def test_summaries_span_each_cause_and_event_type():
    data = CASES["types and causes"].setting.simulate(200, seed=1)._data
    summaries = summarize_outcomes(data)
    outcomes = [data.mark_deaths(cause) for cause in data.causes]
    outcomes += [np.bincount(data.select_recurrences(name).subject, minlength=200) for name in data.types]
    assert all(any(np.array_equal(outcome, summary) for summary in summaries.T) for outcome in outcomes)
