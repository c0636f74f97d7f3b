"""Conversion of durations and dates to times since entry."""

import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.data.helpers import COHORT_OPTIONS, STATUS_OPTIONS, TWO_TABLE_OPTIONS, list_stops_and_events, read_stop_times

DATED_TABLE_OPTIONS = TWO_TABLE_OPTIONS | {"entry": "entry", "time_unit": "days"}


@pytest.mark.parametrize("convert", [str, pd.Timestamp], ids=["text", "typed"])
@pytest.mark.parametrize(("admitted", "died"), [("2021-01-11 06:30", "2021-01-11"), ("2021-01-11", "2021-01-11 14:00")])
def test_date_without_time_ties_with_a_timestamp_on_that_day(admitted, died, convert):
    subjects = pd.DataFrame({"id": [1], "entry": "2021-01-01", "exit": "2021-12-31", "died": [convert(died)]})
    admissions = pd.DataFrame({"id": 1, "day": [convert("2021-01-03 12:00"), convert(admitted)]})
    with pytest.raises(gm.DataError, match="ties="):
        gm.read_events(admissions, subjects=subjects, **DATED_TABLE_OPTIONS)
    events = gm.read_events(admissions, subjects=subjects, ties="recurrence_first", **DATED_TABLE_OPTIONS)
    assert list_stops_and_events(events) == [[2.5, "recurrence"], [9.5, "recurrence"], [10, "death"]]


def test_date_without_time_is_neither_before_entry_nor_before_its_admission():
    subjects = pd.DataFrame({"id": [1, 2], "entry": "2021-01-01 12:00", "exit": "2021-01-21", "died": 0})
    stays = pd.DataFrame({"id": [1, 2], "day": ["2021-01-01", "2021-01-05 18:00"], "out": ["2021-01-03", "2021-01-05"]})
    rows = (
        gm.read_events(stays, subjects=subjects, end="out", **DATED_TABLE_OPTIONS)
        .to_frame()
        .query("event == 'recurrence'")
    )
    assert rows[["stop", "end"]].values.tolist() == [[0, 2], [3.5, 3.5]]


def test_dates_of_dropped_events_change_no_other_time():
    subjects = pd.DataFrame({"id": [1], "entry": "2021-01-01", "exit": "2021-01-21", "died": 0})
    days = ["2021-01-02 06:00", "2021-01-02 18:00", "2021-01-02"]
    events = pd.DataFrame({"id": 1, "day": days, "term": ["hf", "hf", "visit"]})
    result = gm.read_events(
        events, subjects=subjects, status="term", recurrent="hf", other_events="drop", **DATED_TABLE_OPTIONS
    )
    assert result.to_frame().stop.tolist() == [1.25, 1.75, 20]


def test_read_events_rejects_placeholder_exit_date():
    cohort = pd.DataFrame({"id": [1, 2], "in": "2020-01-01", "end": ["2021-01-01", "9999-12-31"], "died": [1, 0]})
    with pytest.raises(gm.DataError, match=r"'end' is over 120 years after entry.*rows 1"):
        gm.read_events(cohort.assign(relapse_day=None), **COHORT_OPTIONS, entry="in", time_unit="days")


@pytest.mark.parametrize("dtype", ["timedelta64[s]", object, "duration[ms][pyarrow]"])
def test_read_events_converts_timedeltas_to_time_unit(dtype):
    rows = pd.DataFrame({"id": 1, "t": pd.to_timedelta([7, 21], unit="D").astype(dtype), "s": [1, 2]})
    assert read_stop_times(rows, **STATUS_OPTIONS, time_unit="weeks") == [1, 3]
    assert read_stop_times(rows, **STATUS_OPTIONS | {"time": None, "gap": "t"}, time_unit="days") == [7, 28]
    with pytest.raises(gm.ModelError, match="durations in 't' need a unit"):
        gm.read_events(rows, **STATUS_OPTIONS)
