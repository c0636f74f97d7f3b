"""Weights and late entry."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.data.helpers import HISTORY_OPTIONS, STATUS_OPTIONS
from tests.public_data import read_rows

WEIGHTED_ROWS = pd.DataFrame(
    {"id": [3, 1, 1, 2], "t": [4, 2, 6, 5], "s": [0, 1, 2, 0], "w": [6, 1.5, 1.5, 0], "x": [3, 1, 1, 2]}
)
HISTORY = pd.DataFrame({"id": [1, 1, 1, 1, 2], "t": [3, 8, 12, 20, 30], "s": [1, 1, 1, 2, 0], "t0": [10] * 4 + [25]})
HISTORY_SUBJECTS = HISTORY[HISTORY.s != 1].rename(columns={"t": "exit"}).assign(died=[1, 0]).drop(columns="s")


def convert_to_dates(frame):
    times = frame.columns.intersection(["t", "t0", "exit", "from"])
    return frame.assign(**{name: (np.datetime64("2020-01-01") + frame[name].to_numpy()).astype(str) for name in times})


def test_read_events_keeps_weights_and_drops_zero_weight_subjects():
    data = gm.read_events(WEIGHTED_ROWS, **STATUS_OPTIONS, weights="w")._data
    assert (data.ids.tolist(), data.weights.tolist(), data.exit.tolist()) == ([1, 3], [1.5, 6], [6, 4])
    assert data.covariates.constant.to_dict("list") == {"x": [1, 3]}
    assert data.exclusion_notes == ["Left out: 1 subjects with a weight of 0."]
    subjects = WEIGHTED_ROWS[WEIGHTED_ROWS.s != 1].assign(died=[0, 1, 0])
    options = {"id": "id", "time": "t", "exit": "t", "terminal": "died", "weights": "w"}
    assert gm.read_events(WEIGHTED_ROWS[WEIGHTED_ROWS.s == 1], subjects=subjects, **options)._data.weights.tolist() == [
        1.5,
        6,
    ]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1, 2, 1], "changes within subjects 1"),
        ([1, 1, 1, -1], "negative in rows 3"),
        ([None, 1, 1, 1], "missing in rows 0"),
        ([np.inf, 1, 1, 1], "infinite"),
        (0, "leaves no subjects"),
        ("heavy", "must contain numbers"),
    ],
)
def test_read_events_rejects_invalid_weights(weights, message):
    with pytest.raises(gm.DataError, match=message):
        gm.read_events(WEIGHTED_ROWS.assign(w=weights), **STATUS_OPTIONS, weights="w")


def test_late_entry_on_age_scale_matches_manually_shifted_times():
    rows = read_rows("readmission")
    age = 40 + rows.id / 9.7
    rows = rows.assign(age_in=age + rows.pop("t.start") / 365.25, age_out=age + rows.pop("t.stop") / 365.25)
    options = {"id": "id", "start": "age_in", "time": "age_out", "recurrent": "event", "terminal": "death"}
    with pytest.raises(gm.DataError, match="late_entry='restart' starts each subject's clock"):
        gm.read_events(rows, **options)
    actual = gm.read_events(rows, **options, late_entry="restart")
    restarted = rows.assign(age_in=rows.age_in - age, age_out=rows.age_out - age, entry_time=age, prior_recurrences=0)
    expected = gm.read_events(restarted, **options)
    assert actual._data.has_same_events(expected._data)
    assert actual._data.notes == expected._data.notes
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame(), check_exact=True)


@pytest.mark.parametrize(
    ("source", "options", "entry_time"),
    [
        (HISTORY, STATUS_OPTIONS | {"start": "t0"}, [10, 25]),
        (HISTORY[:3][["id", "t"]], HISTORY_OPTIONS | {"subjects": HISTORY_SUBJECTS, "start": "t0"}, [10, 25]),
        (convert_to_dates(HISTORY), STATUS_OPTIONS | {"entry": "t0"}, [0, 15]),
        (convert_to_dates(HISTORY), STATUS_OPTIONS | {"start": "t0"}, [0, 15]),
        (
            convert_to_dates(HISTORY).assign(born="2020-01-01"),
            STATUS_OPTIONS | {"start": "t0", "entry": "born"},
            [10, 25],
        ),
        (
            convert_to_dates(HISTORY.assign(**{"from": [0, 3, 8, 12, 25]})),
            STATUS_OPTIONS | {"start": "from", "entry": "t0"},
            [0, 15],
        ),
        (
            convert_to_dates(HISTORY[:3][["id", "t"]]),
            HISTORY_OPTIONS | {"subjects": convert_to_dates(HISTORY_SUBJECTS), "entry": "t0"},
            [0, 15],
        ),
        (
            convert_to_dates(HISTORY[:3][["id", "t"]]),
            HISTORY_OPTIONS | {"subjects": convert_to_dates(HISTORY_SUBJECTS), "start": "t0"},
            [0, 15],
        ),
    ],
)
def test_late_entry_counts_recurrences_before_entry(source, options, entry_time):
    data = gm.read_events(source, **options, late_entry="restart", time_unit="days")._data
    assert (data.exit.tolist(), data.recurrences.time.tolist(), data.died.tolist()) == ([10, 5], [2], [True, False])
    assert data.covariates.constant.to_dict("list") == {"entry_time": entry_time, "prior_recurrences": [2, 0]}
    assert data.notes["recurrences that began before entry"] == 2


def test_late_entry_during_episode_sets_entry_end():
    rows = HISTORY.assign(end=[4, 11, 15, None, None])
    data = gm.read_events(rows, **STATUS_OPTIONS, start="t0", end="end", late_entry="restart")._data
    assert (data.recurrences.entry_end.tolist(), data.recurrences.end.tolist()) == ([1, 0], [5])
    states = pd.DataFrame({"id": 1, "t0": [50, 52], "t": [52, 60], "from": [2, 1], "to": [1, 3]})
    options = {"id": "id", "time": "t", "start": "t0", "from_state": "from", "to_state": "to", "late_entry": "restart"}
    data = gm.read_events(states, **options, recurrent=2, terminal=3)._data
    assert (data.recurrences.entry_end.tolist(), data.exit.tolist()) == ([2], [10])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (
            convert_to_dates(HISTORY),
            {"entry": "t0", "time_unit": "days"},
            "(?s)before entry in rows 0, 1.*late_entry='restart'",
        ),
        (HISTORY.assign(t0=25), {"start": "t0", "late_entry": "restart"}, "subjects 1 ends before their entry"),
        (HISTORY.assign(prior_recurrences=7), {"start": "t0", "late_entry": "restart"}, "Rename"),
    ],
)
def test_read_events_rejects_invalid_late_entry(source, options, message):
    with pytest.raises(gm.DataError, match=message):
        gm.read_events(source, **STATUS_OPTIONS, **options)
