"""Layouts with a row per subject, and optionally a table of events."""

import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.data.helpers import (
    ADAE,
    CDISC_OPTIONS,
    COHORT_OPTIONS,
    DATE_OPTIONS,
    DROP_OPTIONS,
    EVENTS,
    LETTER_OPTIONS,
    SUBJECT_OPTIONS,
    SUBJECTS,
    TWO_TABLE_OPTIONS,
    WIDE_OPTIONS,
    build_long_rows,
    simulate_cohort,
)


def list_event_types(events):
    return events.to_frame().event.tolist()


@pytest.mark.parametrize("other_events", ["drop", ["Rash"]])
def test_read_events_reads_unmodified_cdisc_tables(other_events):
    data = gm.read_events(ADAE, **CDISC_OPTIONS, **DROP_OPTIONS | {"other_events": other_events})._data
    assert (data.recurrences.time.tolist(), data.exit.tolist()) == ([4, 7], [20, 30, 10])
    assert data.died.tolist() == [True, False, False]
    assert data.notes["listed events that are not recurrences"] == 1
    assert data.exclusion_notes == [
        "Left out: 1 listed events of people who are not among the subjects.",
        "Left out: 1 recurrences after the exit.",
        "Left out: 1 deaths after the exit.",
    ]


@pytest.mark.parametrize("option", DROP_OPTIONS)
def test_read_events_raises_unless_drop_option_is_given(option):
    with pytest.raises(gm.DataError, match=f"{option}="):
        gm.read_events(ADAE, **CDISC_OPTIONS, **DROP_OPTIONS | {option: None})


def test_read_events_accepts_separate_codes_for_each_table():
    codes = {"status": "kind", "recurrent": 1, "subjects_status": "outcome", "terminal": 1, "censored": 2}
    data = gm.read_events(ADAE.assign(kind=[1, 2, 1, 0, 2]), **CDISC_OPTIONS | codes, **DROP_OPTIONS)._data
    assert (data.recurrences.time.tolist(), data.died.tolist()) == ([4, 7], [True, False, False])


@pytest.mark.parametrize("format_id", [int, "{:04d}".format, float], ids=["integer", "padded", "float"])
def test_two_tables_keep_every_event_under_unknown_subjects_drop(format_id):
    subjects = pd.DataFrame({"id": ["001", "020", "300"], "exit": 9, "died": [1, 0, 0]})
    events = pd.DataFrame({"id": [format_id(key) for key in (1, 1, 300, 4)], "day": [1, 2, 3, 4]})
    result = gm.read_events(events, subjects=subjects, unknown_subjects="drop", **TWO_TABLE_OPTIONS)
    assert result.to_frame().query("event == 'recurrence'").id.tolist() == ["001", "001", "300"]


def test_layouts_reject_ambiguous_or_inconsistent_rows():
    rows = build_long_rows([([2, 3], True, 0), ([4, 1], False, 1)])
    subjects = pd.DataFrame({"id": [0, 1], "end": [5, 5], "dead": [1, 0], "a": [0, 7], "b": [0, None]})
    with pytest.raises(gm.DataError, match="order of the gaps is ambiguous"):
        gm.read_events(rows.iloc[[0, 2, 1, 3]], id="id", gap="gap", **LETTER_OPTIONS)
    with pytest.raises(gm.DataError, match="Subjects 1 have a recurrence after their exit"):
        gm.read_events(subjects[1:], id="id", exit="end", recurrent=["a", "b"], terminal="dead")
    with pytest.raises(gm.DataError, match="several recurrences at 0"):
        gm.read_events(subjects[:1], id="id", exit="end", recurrent=["a", "b"], terminal="dead")
    with pytest.raises(gm.DataError, match="no row in subjects=: 1"):
        gm.read_events(rows[["id", "stop"]], subjects=subjects[:1], id="id", time="stop", exit="end", terminal="dead")


def test_read_events_combines_event_types_with_subject_death_flag():
    events = gm.read_events(
        EVENTS, subjects=SUBJECTS, **SUBJECT_OPTIONS, status="type", recurrent={"hf": "HF", "mi": "MI"}
    )
    assert list_event_types(events) == ["hf", "mi", "death", "hf", "censored", "censored"]


def test_read_events_combines_event_flags_with_subject_death_codes():
    events = gm.read_events(
        EVENTS, subjects=SUBJECTS, **SUBJECT_OPTIONS | {"terminal": 1}, status="died", recurrent="hf"
    )
    assert list_event_types(events) == ["recurrence", "death", "recurrence", "censored", "censored"]


def test_read_events_accepts_empty_event_table(tmp_path):
    EVENTS[:0].to_csv(path := tmp_path / "none.csv", index=False)
    for source in (EVENTS[:0], path):
        assert list_event_types(gm.read_events(source, subjects=SUBJECTS[1:], **SUBJECT_OPTIONS)) == [
            "censored",
            "censored",
        ]


def test_blank_codes_and_ends_are_counted():
    subjects = pd.DataFrame({"id": [1, 2], "exit": 9, "died": [1, 0]})
    events = pd.DataFrame({"id": [1, 1, 2], "day": [3, 5, 6], "term": ["skin", "", "skin"], "out": [4, 6, None]})
    options = {"status": "term", "recurrent": "skin", "other_events": "drop", "end": "out"}
    counts = gm.read_events(events, subjects=subjects, **TWO_TABLE_OPTIONS, **options).summary().value
    assert counts["recurrences"] == 2
    assert counts["listed events with no code"] == counts["episodes with no end, read as lasting to the exit"] == 1


def test_read_events_rejects_flag_as_time_column():
    with pytest.raises(gm.DataError, match=r"'relapsed' is a flag.*happened='relapsed'"):
        gm.read_events(simulate_cohort(), **COHORT_OPTIONS | {"recurrent": "relapsed"}, index_event="drop")


def test_summary_counts_unordered_time_columns_and_case_variant_ids():
    cohort = pd.DataFrame({"id": ["p1", "P1", "p2"], "end": 20, "died": 0, "a": [9, 2, None], "b": [3, 5, 1]})
    counts = gm.read_events(cohort, **COHORT_OPTIONS | {"recurrent": ["a", "b"]}).summary().value
    assert counts["subjects whose columns of times do not rise, as if they held gaps"] == 1
    assert counts["ids that differ from another only in letter case"] == 1


@pytest.mark.parametrize("typed", [False, True])
def test_read_events_accepts_death_date_or_blank_as_terminal(typed):
    died = pd.Series(["2020-01-09", "2020-01-06", "2020-01-04", ""])
    subjects = pd.DataFrame({"id": [1, 2, 3, 4], "entered": "2020-01-01", "first": ["2020-01-02", "", "", ""]})
    subjects = subjects.assign(end=["2020-01-09", "2020-01-09", None, "2020-01-09"])
    subjects["died"] = pd.to_datetime(died) if typed else died
    events = gm.read_events(subjects, **WIDE_OPTIONS, **DATE_OPTIONS)
    assert (events.to_frame().stop.tolist(), events.n_terminal) == ([1, 8, 5, 3, 8], 3)
    assert events.summary().value["exits set to the date of death"] == 2
    with pytest.raises(gm.DataError, match="Subjects 1 have a date of death after their exit"):
        gm.read_events(subjects.assign(end="2020-01-07"), **WIDE_OPTIONS, **DATE_OPTIONS)
    with pytest.raises(gm.DataError, match="got unknown in rows 3"):
        gm.read_events(subjects.assign(first=None, end=8, died=died.replace("", "unknown")), **WIDE_OPTIONS)
    undated = gm.read_events(subjects.assign(first=None, end=8), **WIDE_OPTIONS)
    assert undated.summary().value["dates in 'died' read as death at the exit"] == 3
