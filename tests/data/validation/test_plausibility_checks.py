"""Plausibility checks on tables that parse as recurrences and deaths but encode something else."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.data.datasets import locate_file
from tests.data.helpers import (
    COHORT_OPTIONS,
    EVENT_TABLE_OPTIONS,
    HISTORY_OPTIONS,
    TWO_TABLE_OPTIONS,
    list_events,
    list_expected_events,
    simulate_cohort,
    simulate_tables,
)
from tests.helpers import READ_OPTIONS, read_event_frame
from tests.public_data import read_rows

ENDPOINT_OPTIONS = {"id": "id", "time": "time", "status": "etype", "recurrent": 1, "terminal": 2}


@pytest.fixture(scope="module")
def hfaction_rows():
    return read_rows("hfaction").set_axis(["id", "t", "s", "trt", "age60"], axis=1)


def build_endpoint_rows(cohort):
    relapses = pd.DataFrame({"id": cohort.id, "etype": 1, "time": cohort.relapse_day, "flag": cohort.relapsed})
    deaths = pd.DataFrame({"id": cohort.id, "etype": 2, "time": cohort.end, "flag": cohort.died})
    return pd.concat([deaths, relapses], ignore_index=True)


def build_two_tables():
    """Return a table of subjects and a table of their events, all long after entry."""
    cohort = simulate_cohort()
    events = cohort.query("relapsed == 1")[["id", "relapse_day"]]
    return cohort[["id", "end", "died"]], events


def convert_to_timestamps(days):
    return pd.Timestamp("2020-01-01") + pd.to_timedelta(days, unit="D")


@pytest.mark.parametrize("factor", [1 / 12, 30.4])
def test_read_events_rejects_tables_in_different_units(hfaction_rows, factor):
    subjects = hfaction_rows[hfaction_rows.s != 2].rename(columns={"t": "exit", "s": "died"})
    events = hfaction_rows[hfaction_rows.s == 2]
    with pytest.raises(gm.DataError, match="different units"):
        gm.read_events(events.assign(t=events.t * factor), subjects=subjects, **HISTORY_OPTIONS, after_exit="drop")


@pytest.mark.parametrize(
    ("time", "unit", "covariates"), [("t", "years", []), ("age_out", None, []), ("t", None, ["age"])]
)
def test_read_events_rejects_ages_as_times_since_entry(hfaction_rows, time, unit, covariates):
    age = 25 + hfaction_rows.groupby("id").ngroup() / 7
    rows = hfaction_rows.assign(age=age, **{time: age + hfaction_rows.t / 12})[["id", time, "s", *covariates]]
    with pytest.raises(gm.DataError, match=r"probably dates or ages.*late_entry"):
        gm.read_events(rows, id="id", time=time, status="s", recurrent=2, terminal=1, time_unit=unit)


def test_read_events_rejects_event_flag_passed_as_not_happened():
    options = {"id": "id", "time": "time", "status": "etype", "recurrent": 1, "terminal": 2, "ties": "separate"}
    with pytest.raises(gm.DataError, match="probably inverted: give it as happened="):
        gm.read_events(locate_file("colon"), **options, not_happened="status")


@pytest.mark.parametrize(("days", "assumption"), [((0, 30), "same_time_unit"), ((150, 200), "times_from_entry")])
def test_time_heuristic_error_names_its_override(days, assumption):
    subjects, events = simulate_tables(*days)
    with pytest.raises(gm.DataError, match=f"assume='{assumption}'"):
        gm.read_events(events, subjects=subjects, **TWO_TABLE_OPTIONS)
    assert gm.read_events(events, subjects=subjects, assume=assumption, **TWO_TABLE_OPTIONS).n_recurrences == 80


def test_after_exit_drop_accepts_short_follow_up_but_not_another_unit():
    subjects, events = simulate_tables(0, 200)
    with pytest.raises(gm.DataError, match="different units"):
        gm.read_events(events, subjects=subjects.eval("exit = exit / 30"), after_exit="drop", **TWO_TABLE_OPTIONS)
    truncated_subjects = subjects.assign(exit=30, died=0)
    result = gm.read_events(events, subjects=truncated_subjects, after_exit="drop", **TWO_TABLE_OPTIONS)
    assert result.n_recurrences == np.sum(events.day <= 30)


@pytest.mark.parametrize("start", [None, "start"])
def test_index_event_is_rejected_dropped_or_kept(trial, start):
    rows = trial.to_frame()
    with_index_events = pd.concat([rows.groupby("id").head(1).assign(stop=0.0, event="recurrence"), rows])
    with pytest.raises(gm.DataError, match=r"400 of 400 subjects.*index event.*index_event='drop'"):
        read_event_frame(with_index_events, start=start)
    dropped = read_event_frame(with_index_events, start=start, index_event="drop")
    assert list_events(dropped) == list_events(trial)
    assert dropped.summary().value["index events at time 0 dropped"] == 400
    assert (
        read_event_frame(with_index_events, start=start, index_event="keep").n_recurrences == trial.n_recurrences + 400
    )


@pytest.mark.parametrize("relapse_fraction", [0.1, 0.5, 0.85])
def test_event_time_with_flag_column_requires_happened(relapse_fraction):
    cohort = simulate_cohort(relapse_fraction)
    cohort["CNSR"] = np.where(cohort.relapsed, 0, 1 + cohort.id % 3)
    cohort["RELFL"] = np.where(cohort.relapsed, "Y", "")
    event_rows = cohort[["id", "relapse_day", "relapsed", "CNSR", "RELFL"]]
    expected = list_expected_events(cohort)
    for source, options in ((cohort, COHORT_OPTIONS), (event_rows, EVENT_TABLE_OPTIONS | {"subjects": cohort})):
        with pytest.raises(gm.DataError, match=r"at their exit.*flag column.*happened="):
            gm.read_events(source, **options, ties="terminal_only")
        for flag in ({"happened": "relapsed"}, {"happened": {"relapse_day": "RELFL"}}, {"not_happened": "CNSR"}):
            events = gm.read_events(source, **options, **flag)
            assert list_events(events) == expected
            assert events.summary().value["times whose flag says that no event happened"] == sum(cohort.relapsed == 0)
        assert gm.read_events(source, **options, happened=True, ties="separate").n_recurrences == 200


@pytest.mark.parametrize("only_observed_relapses", [False, True])
def test_endpoint_type_with_flag_column_requires_happened(only_observed_relapses):
    rows = build_endpoint_rows(cohort := simulate_cohort())
    rows = rows.query("etype == 2 or flag == 1") if only_observed_relapses else rows
    cdisc = rows.assign(CNSR=1 - rows.flag).drop(columns="flag")
    for source, flag in ((rows, {"happened": "flag"}), (cdisc, {"not_happened": "CNSR"})):
        with pytest.raises(gm.DataError, match=r"row for each endpoint.*happened="):
            gm.read_events(source, **ENDPOINT_OPTIONS, ties="terminal_only")
        assert list_events(gm.read_events(source, **ENDPOINT_OPTIONS, **flag)) == list_expected_events(cohort)


def test_colon_trial_requires_happened_and_matches_published_counts():
    """R's survival::colon has 468 recurrences and 452 deaths, and five of them share a day."""
    path = locate_file("colon")
    with pytest.raises(gm.DataError, match="row for each endpoint"):
        gm.read_events(path, **ENDPOINT_OPTIONS, ties="separate")
    events = gm.read_events(path, **ENDPOINT_OPTIONS, happened="status", ties="separate")
    assert (events.n_subjects, events.n_recurrences, events.n_terminal) == (929, 468, 452)
    assert events.summary().value["recurrences at the time of death (separate)"] == 5


def test_read_events_accepts_true_recurrences_at_exit(trial):
    rows = trial.to_frame()
    coarse = rows.assign(stop=np.ceil(rows.stop * 12))
    assert read_event_frame(coarse, start=None, ties="separate", duplicates="keep").n_recurrences == trial.n_recurrences
    missing_exits = read_event_frame(rows.query("event != 'censored' or id % 4 == 0"), start=None)
    assert read_event_frame(missing_exits.to_frame()).n_recurrences == trial.n_recurrences
    histories = rows.query("event == 'recurrence'")
    assert gm.read_events(histories, **READ_OPTIONS).n_recurrences == trial.n_recurrences


def test_read_events_accepts_study_where_all_subjects_die(trial):
    rows = trial.to_frame().groupby("id").filter(lambda subject_rows: subject_rows.event.iloc[-1] == "death")
    assert read_event_frame(rows).n_subjects == trial.n_terminal


@pytest.mark.parametrize(("day", "unit"), [(1, 1), (0.001, 1), (1, 365.25)])
@pytest.mark.parametrize("index_event", [None, "drop"])
def test_index_window_drops_index_event_just_after_entry(day, unit, index_event):
    cohort, events = build_two_tables()
    with_index_events = pd.concat([cohort[["id"]].assign(relapse_day=day), events])
    cohort, events, with_index_events = (
        table.assign(**{name: table[name] / unit})
        for table, name in ((cohort, "end"), (events, "relapse_day"), (with_index_events, "relapse_day"))
    )
    options = EVENT_TABLE_OPTIONS | {"subjects": cohort}
    with pytest.raises(gm.DataError, match=r"200 of 200 subjects.*index event") as error:
        gm.read_events(with_index_events, **options, index_event=index_event)
    window = float(str(error.value).split("index_window=")[1].split(",")[0])
    dropped = gm.read_events(with_index_events, **options, index_event="drop", index_window=window)
    assert list_events(dropped) == list_events(gm.read_events(events, **options))
    assert dropped.summary().value[f"index events up to time {window:g} dropped"] == 200
    assert gm.read_events(with_index_events, **options, index_event="keep").n_recurrences == len(with_index_events)


def test_index_window_drops_index_event_with_time_of_day():
    cohort, events = build_two_tables()
    with_index_events = pd.concat([cohort[["id"]].assign(relapse_day=np.linspace(0.2, 0.9, 200)), events])
    with_index_events["relapse_day"] = convert_to_timestamps(with_index_events.relapse_day)
    cohort = cohort.assign(entered=convert_to_timestamps(0), end=convert_to_timestamps(cohort.end))
    options = EVENT_TABLE_OPTIONS | {"subjects": cohort, "entry": "entered", "time_unit": "days"}
    with pytest.raises(gm.DataError, match="index_window=1,"):
        gm.read_events(with_index_events, **options)
    assert gm.read_events(with_index_events, **options, index_event="drop", index_window=1).n_recurrences == len(events)


def test_common_first_visit_is_not_flagged_as_index_event():
    cohort, _ = build_two_tables()
    visits = pd.merge(cohort[["id"]], pd.DataFrame({"relapse_day": [7, 30, 90, 180]}), how="cross")
    events = visits.sample(frac=0.5, random_state=1)
    assert gm.read_events(events, subjects=cohort, **EVENT_TABLE_OPTIONS).n_recurrences == 400


def test_read_events_detects_zero_as_placeholder_for_no_recurrence():
    cohort = simulate_cohort(0.8)
    zeros = cohort.assign(relapse_day=cohort.relapse_day * cohort.relapsed)
    with pytest.raises(gm.DataError, match="placeholder for no recurrence"):
        gm.read_events(zeros, **COHORT_OPTIONS)
    assert list_events(gm.read_events(zeros, **COHORT_OPTIONS, index_event="drop")) == list_expected_events(cohort)


def test_endpoint_types_in_two_columns_require_happened():
    rows = build_endpoint_rows(cohort := simulate_cohort()).eval("relapse = etype == 1").eval("death = etype == 2")
    rows = rows.drop(columns="etype")
    options = {"id": "id", "time": "time", "recurrent": "relapse", "terminal": "death"}
    with pytest.raises(gm.DataError, match="row for each endpoint"):
        gm.read_events(rows, **options, ties="separate")
    assert list_events(gm.read_events(rows, **options, happened="flag")) == list_expected_events(cohort)


def test_read_events_rejects_serial_dates_as_times():
    cohort, events = build_two_tables()
    with pytest.raises(gm.DataError, match="probably dates or ages"):
        gm.read_events(
            events.eval("relapse_day = relapse_day + 43831"),
            subjects=cohort.eval("end = end + 43831"),
            **EVENT_TABLE_OPTIONS,
        )
