"""Markers, read from a table of measurements."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.api.events import get_follow_up
from tests.data.helpers import STATUS_OPTIONS

ROWS = pd.DataFrame({"id": [1, 1, 2], "t": [3, 8, 5], "s": [1, 2, 0]})
LABS = pd.DataFrame({"id": [2, 1, 1, 1, 1, 2], "day": [0, -9, -2, 8, 3, 4], "cd4": [40, 5, 10, 30, 20, None]})
EXPECTED = [[1, 0, 10], [1, 3, 20], [1, 8, 30], [2, 0, 40]]


def read_labs(labs=LABS, rows=ROWS, **options):
    defaults = STATUS_OPTIONS | {"measurements": labs, "measurement_time": "day", "markers": ["cd4"]}
    return gm.read_events(rows, progress=False, **defaults | options)


def list_measurements(events):
    return events.measurements[["id", "time", "value"]].to_numpy().tolist()


def append_lab(*row):
    return pd.concat([LABS, pd.DataFrame([row], columns=LABS.columns)], ignore_index=True)


def test_value_at_entry_is_the_last_one_up_to_time_zero():
    events = read_labs()
    assert list_measurements(events) == EXPECTED
    assert events.covariates.cd4_at_entry.tolist() == [10, 40]
    assert events.summary().value["measurements after entry: cd4"] == 2
    assert events.summary().value["measurements before the value at entry, not used"] == 1


def test_each_marker_skips_its_own_empty_cells():
    events = read_labs(LABS.assign(rna=[1, 2, None, None, None, 3]), markers=["cd4", "rna"])
    assert events.measurements.query("marker == 'rna'").value.tolist() == [2, 1, 3]


def test_parameter_rows_ignore_other_parameters():
    adlb = LABS.rename(columns={"cd4": "AVAL"}).assign(PARAMCD="CD4")
    adlb = pd.concat([adlb, adlb.assign(PARAMCD="COLOR", AVAL="yellow", day=None)])
    options = {"measurement_name": "PARAMCD", "measurement_value": "AVAL"}
    assert list_measurements(read_labs(adlb, markers={"count": "CD4"}, **options)) == EXPECTED
    with pytest.raises(gm.DataError, match="Unknown code of 'PARAMCD' 'CD8'"):
        read_labs(adlb, markers="CD8", **options)


def test_measurements_are_read_from_files(tmp_path):
    LABS.assign(id=LABS.id.map("{:03}".format)).to_csv(tmp_path / "labs.csv", index=False)
    assert list_measurements(read_labs(tmp_path / "labs.csv")) == EXPECTED
    with pd.ExcelWriter(path := tmp_path / "trial.xlsx") as writer:
        ROWS.to_excel(writer, sheet_name="events", index=False)
        LABS.to_excel(writer, sheet_name="labs", index=False)
    assert list_measurements(read_labs(path, path, sheet="events", measurements_sheet="labs")) == EXPECTED
    with pytest.raises(gm.DataError, match="with measurements_sheet="):
        read_labs(path, path, sheet="events")


@pytest.mark.parametrize(
    ("row", "message", "option", "added"),
    [
        ((2, 6, 1), "Subjects 2 have a measurement of 'cd4' after", {"measurements_after_exit": "drop"}, []),
        ((2, 0, 1), "Subjects 2 have two measurements", {"simultaneous_measurements": "first"}, []),
        ((2, 1, "<5"), "got '<5' for subjects 2", {"invalid_measurements": "drop"}, []),
        ((2, 1, "< 5"), "got '< 5' for subjects 2", {"invalid_measurements": "limit"}, [[2, 1, 5]]),
        ((2, 1, np.inf), "got inf for subjects 2", {"invalid_measurements": "drop"}, []),
        ((7, 1, 1), "have measurements but no row in the events: 7", {"unknown_subjects": "drop"}, []),
        ((1, 3, 20), "repeat an earlier row exactly", {"duplicates": "drop"}, []),
    ],
)
def test_invalid_row_is_refused_until_its_option_is_given(row, message, option, added):
    with pytest.raises(gm.DataError, match=f"{message}.*{next(iter(option))}="):
        read_labs(append_lab(*row))
    events = read_labs(append_lab(*row), **option)
    assert list_measurements(events) == EXPECTED + added
    assert len(events.summary()) == len(read_labs().summary()) + 1


@pytest.mark.parametrize(("rule", "expected"), [("mean", 22), ("first", 20), ("last", 24)])
def test_simultaneous_measurements_are_combined(rule, expected):
    assert list_measurements(read_labs(append_lab(1, 3, 24), simultaneous_measurements=rule))[1] == [1, 3, expected]


def test_missing_value_at_entry_needs_a_window_or_an_exclusion():
    labs = LABS.assign(day=LABS.day.replace(0, 1))
    with pytest.raises(gm.DataError, match="Subjects 2 have no value of 'cd4' at entry"):
        read_labs(labs)
    assert list_measurements(read_labs(labs, entry_window=1)) == EXPECTED
    events = read_labs(labs, missing_at_entry="drop")
    assert list_measurements(events) == EXPECTED[:3]
    assert get_follow_up(events).exclusions == ["1 subjects with no value of a marker at entry"]


@pytest.mark.parametrize("values", [np.nan, "not done"])
def test_marker_with_no_numbers_is_refused(values):
    with pytest.raises(gm.DataError, match="no value of 'cd4' at entry"):
        read_labs(LABS.assign(cd4=values), invalid_measurements="drop")


def test_histories_need_no_visits():
    assert list_measurements(read_labs(LABS[LABS.day <= 0])) == [[1, 0, 10], [2, 0, 40]]


def test_subjects_with_zero_weight_lose_their_measurements():
    events = read_labs(append_lab(1, 99, "<5"), ROWS.assign(w=[0, 0, 1]), weights="w")
    assert list_measurements(events) == [[2, 0, 40]]


def test_existing_entry_column_must_be_equal():
    assert read_labs(rows=ROWS.assign(cd4_at_entry=[10, 10, 40])).covariates.columns.tolist() == ["cd4_at_entry"]
    with pytest.raises(gm.DataError, match="derives the covariate 'cd4_at_entry'"):
        read_labs(rows=ROWS.assign(cd4_at_entry=1))


@pytest.mark.parametrize("error", [-1e-12, 1e-12])
@pytest.mark.parametrize("entry", [0, 60.1])
def test_times_equal_up_to_rounding_become_exactly_equal(error, entry):
    rows = ROWS.assign(entered=entry, t=entry + ROWS.t / 10)
    labs = LABS.assign(day=(entry + LABS.day / 10) * (1 + error))
    data = get_follow_up(read_labs(labs, rows, start="entered", late_entry="restart"))
    assert data.markers["cd4"].time.tolist() == [0, data.recurrences.time[0], data.exit[0], 0]
    assert data.exit == pytest.approx([0.8, 0.5])


def convert_to_dates(days, hour=0):
    return pd.Timestamp("2020-01-10") + pd.to_timedelta(days, "D") + pd.Timedelta(hours=hour)


@pytest.mark.parametrize(("event_hour", "lab_hour"), [(0, 0), (0, 9), (14, 0)])
def test_date_without_time_is_simultaneous_with_timestamps_on_that_day(event_hour, lab_hour):
    rows = ROWS.assign(entered="2020-01-10", t=convert_to_dates(ROWS.t, event_hour))
    labs = LABS.assign(day=convert_to_dates(LABS.day, lab_hour))
    data = get_follow_up(read_labs(labs, rows, entry="entered", time_unit="years"))
    assert data.markers["cd4"].time.tolist() == [0, data.recurrences.time[0], data.exit[0], 0]
    assert data.markers["cd4"].value.tolist() == [10, 20, 30, 40]


def test_dates_count_from_each_subjects_entry_in_the_order_of_the_events():
    rows = ROWS.assign(entered=["01/02/2020", "01/02/2020", "01/03/2020"], t=["04/02/2020", "20/02/2020", "06/03/2020"])
    labs = pd.DataFrame({"id": [2, 2, 1], "day": ["01/03/2020", "03/03/2020", "01/02/2020"], "cd4": [1, 2, 3]})
    events = read_labs(labs, rows, entry="entered", time_unit="days")
    assert list_measurements(events) == [[1, 0, 3], [2, 0, 1], [2, 2, 2]]


@pytest.mark.parametrize("factor", [1 / 12, 12])
def test_times_in_another_unit_are_refused(factor):
    rows = pd.DataFrame({"id": range(30), "t": 10.0, "s": 2})
    labs = pd.DataFrame({"id": np.repeat(range(30), 3), "day": np.tile([0, 4, 8], 30) * factor, "cd4": 1.0})
    with pytest.raises(gm.DataError, match="probably in different units"):
        read_labs(labs, rows, measurements_after_exit="drop")
    assert read_labs(labs, rows, measurements_after_exit="drop", assume="same_time_unit").n_subjects == 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"markers": ["all"]}, "'all' in markers= is reserved"),
        ({"markers": ["Recurrence"]}, "'Recurrence' in markers= is reserved"),
        ({"terminal": {"CD4": 2}}, "'cd4' in markers= is reserved, or is that of another event"),
        ({"intercurrent": {"cd4": 3}}, "'cd4' in markers="),
        ({"markers": list("abcdefg")}, "limit on markers is 6"),
        ({"measurement_time": None}, "requires measurement_time="),
        ({"measurement_name": "PARAMCD"}, "requires both"),
        ({"measurements": None}, "as measurements=, or omit markers=, measurement_time="),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(gm.ModelError, match=message):
        read_labs(**options)


def test_measurements_for_one_subject_are_limited():
    labs = pd.DataFrame({"id": 1, "day": np.linspace(0, 8, 10_001), "cd4": 1.0})
    with pytest.raises(gm.DataError, match="limit on measurements for one subject"):
        read_labs(labs)


def test_marker_label_also_labels_its_value_at_entry():
    labels = get_follow_up(read_labs(labels={"cd4": "CD4 count"})).labels
    assert labels.columns == {"cd4": "CD4 count", "cd4_at_entry": "CD4 count at entry"}


def test_exported_frames_round_trip():
    events = gm.load_dataset("pbcseq")
    copy = gm.read_events(
        events.to_frame(), id="id", start="start", time="stop", status="event", recurrent="recurrence",
        terminal="death", censored="censored", dropout="dropout", measurements=events.measurements,
        measurement_time="time", measurement_name="marker", measurement_value="value", markers="log_bilirubin",
    )  # fmt: skip
    assert get_follow_up(copy).has_same_events(get_follow_up(events))
    pd.testing.assert_frame_equal(copy.covariates, events.covariates)


@pytest.mark.parametrize(
    ("value", "is_refused"), [(-9999, True), (-99, True), (40_000, True), (999, False), (1500, False)]
)
def test_missing_value_code_or_extreme_value_is_refused(value, is_refused):
    rows = pd.DataFrame({"id": range(40), "time": np.linspace(11, 20, 40), "status": [0, 2] * 20})
    labs = pd.DataFrame({"id": np.repeat(range(40), 2), "day": [0, 10] * 40, "cd4": np.linspace(200, 900, 80)})
    labs.loc[[1, 3], "cd4"] = value
    options = {"id": "id", "time": "time", "status": "status", "recurrent": 1, "terminal": 2}
    options |= {"measurements": labs, "measurement_time": "day", "markers": ["cd4"]}
    if is_refused:
        with pytest.raises(gm.DataError, match=f"subjects 0, 1 have {value}"):
            gm.read_events(rows, **options)
        options["assume"] = "marker_values"
    assert (gm.read_events(rows, **options)._data.markers["cd4"].value == value).sum() == 2
