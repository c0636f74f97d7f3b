"""Layouts with a row for each event, interval or transition."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.data.helpers import DATE_OPTIONS, STATE_OPTIONS, build_state_layout, simulate_episode_cohort
from tests.public_data import read_rows


def test_prothr_time_in_episodes_matches_source_rows():
    rows, data = read_rows("prothr"), gm.load_dataset("prothr", ties="separate")._data
    episode_rows = rows[rows.trans == 4]
    episodes = data.recurrences.to_episodes()
    assert np.sum(np.minimum(episodes.end, data.exit[episodes.subject]) - episodes.start) == sum(
        episode_rows.Tstop - episode_rows.Tstart
    )
    assert (len(data), len(data.recurrences), data.died.sum()) == (488, 274, 292)
    assert data.covariates.columns == ["treat", "entered_in_episode"]
    assert gm.load_dataset("prothr")._data.ties == "recurrence_first"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"happened": None}, "several transitions from one interval"),
        ({"happened": None, "not_happened": "observed"}, "several transitions from one interval"),
        ({"recurrent": 3, "terminal": 2}, "may be swapped"),
        ({"recurrent": 4}, "several states that are not episodes"),
        ({"terminal": 4}, "not declared: 3"),
    ],
)
def test_read_events_rejects_misdeclared_states(options, message):
    rows, valid_options = build_state_layout(simulate_episode_cohort())
    with pytest.raises(gm.DataError, match=message):
        gm.read_events(rows, **valid_options | options)


def test_read_events_rejects_discontinuous_states():
    rows = pd.DataFrame({"id": 1, "t0": [0, 3], "t": [3, 9], "from": [1, 1], "to": [2, 3]})
    with pytest.raises(gm.DataError, match="does not start in the state"):
        gm.read_events(rows, **STATE_OPTIONS)


@pytest.mark.parametrize("died", [["2020-01-09"] * 2, [None, "2020-01-09"], ["2020-01-09", None]])
def test_read_events_accepts_death_date_on_any_row_of_subject(died):
    rows = pd.DataFrame({"id": 1, "entered": "2020-01-01", "t": ["2020-01-04", "2020-01-09"], "r": [1, 0], "d": died})
    options = {"id": "id", "time": "t", "recurrent": "r", "terminal": "d"} | DATE_OPTIONS
    assert gm.read_events(rows, **options).to_frame().event.tolist() == ["recurrence", "death"]
    with pytest.raises(gm.DataError, match="not that of the last row for subjects 1"):
        gm.read_events(rows.assign(d="2020-02-01"), **options)
