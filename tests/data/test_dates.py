"""Parsing of dates, times of day and time zones."""

import datetime

import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.data.helpers import DATE_OPTIONS, DATED_ROW_OPTIONS, LETTER_OPTIONS, STATUS_OPTIONS, read_stop_times


def read_duration(entry, event_date, **options):
    frame = pd.DataFrame({"id": [1], "entry": [entry], "when": [event_date], "status": ["D"]})
    return (
        gm.read_events(frame, id="id", time="when", entry="entry", **LETTER_OPTIONS | {"time_unit": "days"} | options)
        .to_frame()
        .stop[0]
    )


def test_ambiguous_date_requires_day_first():
    with pytest.raises(gm.DataError, match="'03/04/2020' could be day-first or month-first"):
        read_duration("01/01/2020", "03/04/2020")
    assert read_duration("01/01/2020", "03/04/2020", day_first=True) == 93
    assert read_duration("01/01/2020", "03/04/2020", day_first=False, time_unit="weeks") == 9
    with pytest.raises(gm.DataError, match="must contain dates"):
        read_duration("01/01/2020", "13/04/2020", day_first=False)
    with pytest.raises(gm.DataError, match="must contain dates"):
        read_duration(43831, 43900)
    with pytest.raises(gm.ModelError, match="Dates need a unit"):
        read_duration("2020-01-01", "2020-01-02", time_unit=None)


def test_read_events_parses_twelve_hour_clock():
    days = ["1/13/2020 12:30 AM", "1/13/2020 9:00:00 AM", "1/13/2020 12:00 PM", "1/13/2020 1:15 pm"]
    rows = pd.DataFrame({"id": 1, "entered": "1/13/2020", "day": days, "s": 1})
    assert gm.read_events(rows, **DATED_ROW_OPTIONS, time_unit="hours").to_frame().stop[:4].tolist() == pytest.approx(
        [0.5, 9, 12, 13.25]
    )


def test_read_events_rejects_mixed_day_and_month_order():
    rows = pd.DataFrame({"id": [1], "entered": "13/01/2020", "day": "02/14/2020", "s": 1})
    with pytest.raises(gm.DataError, match="'13/01/2020' is day-first and '02/14/2020' is month-first"):
        gm.read_events(rows, **DATED_ROW_OPTIONS, time_unit="days")


@pytest.mark.parametrize("date_format", ["%d/%m/%y", "%d%b%y", "%d-%b-%y", "%b %d, %y", "%d %B %y", "%d.%m.%y %H:%M"])
def test_read_events_parses_two_digit_years_across_century(date_format):
    entered, died = (datetime.date(year, 12, 25).strftime(date_format) for year in (1998, 2000))
    assert read_stop_times(
        pd.DataFrame({"id": [1], "entered": entered, "t": died, "s": 2}), **STATUS_OPTIONS, **DATE_OPTIONS
    ) == [731]


@pytest.mark.parametrize(
    ("entered", "died"),
    [
        ("2020-01-01", "2020-01-03T00:00:00+09:00"),
        (datetime.date(2020, 1, 1), pd.Timestamp("2020-01-03", tz="Asia/Tokyo")),
        (pd.Timestamp("2020-01-01", tz="UTC"), pd.Timestamp("2020-01-03 09:00", tz="Asia/Tokyo")),
        ("2020-01-01T00:00:00Z", "2020-01-03T09:00:00+09:00"),
        (pd.Timestamp("2020-03-28", tz="Europe/Paris"), pd.Timestamp("2020-03-30", tz="Europe/Paris")),
    ],
)
def test_time_zones_do_not_shift_durations(entered, died):
    assert read_stop_times(
        pd.DataFrame({"id": [1], "entered": [entered], "t": [died], "s": 2}), **STATUS_OPTIONS, **DATE_OPTIONS
    ) == [2]
