"""Duplicate rows, terminal events and the notes of `read_events`."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.data.helpers import (
    COHORT_OPTIONS,
    EVENT_TABLE_OPTIONS,
    list_events,
    list_expected_events,
    read_coded_rows,
    read_flagged_rows,
    simulate_cohort,
)
from tests.helpers import read_event_frame


def test_ids_repeated_across_sites_are_diagnosed(trial):
    rows = trial.to_frame()
    with pytest.raises(gm.DataError, match="joins site and number"):
        read_event_frame(rows.assign(id=rows.id % 200), start=None)


def test_duplicate_rows_are_rejected_dropped_or_kept(trial):
    rows = trial.to_frame()
    extra = rows.query("event == 'recurrence' and id < 50")
    duplicated = pd.concat([rows, extra])
    with pytest.raises(gm.DataError, match=rf"{len(extra)} rows repeat.*duplicates='drop'"):
        read_event_frame(duplicated)
    dropped = read_event_frame(duplicated, duplicates="drop")
    assert list_events(dropped) == list_events(trial)
    assert dropped.summary().value["repeated rows dropped"] == len(extra)
    assert read_event_frame(duplicated, start=None, duplicates="keep").n_recurrences == trial.n_recurrences + len(extra)
    assert read_event_frame(
        duplicated.assign(note=range(len(duplicated))), start=None, simultaneous="keep"
    ).n_recurrences == trial.n_recurrences + len(extra)


def test_duplicate_rows_are_detected_in_other_layouts():
    cohort = simulate_cohort().query("relapsed == 1")
    event_rows = cohort[["id", "relapse_day"]]
    with pytest.raises(gm.DataError, match="3 rows repeat"):
        gm.read_events(pd.concat([event_rows, event_rows[:3]]), subjects=cohort, **EVENT_TABLE_OPTIONS)
    assert list_events(
        gm.read_events(pd.concat([cohort, cohort]), **COHORT_OPTIONS, duplicates="drop")
    ) == list_expected_events(cohort)
    equal_gaps = pd.DataFrame({"id": 1, "gap": [3, 3, 3], "s": [1, 1, 2]})
    assert gm.read_events(equal_gaps, id="id", gap="gap", status="s", recurrent=1, terminal=2).n_recurrences == 2


def test_read_events_keeps_and_counts_edge_cases():
    events = read_coded_rows(
        [(1, 4, 0), (2, 3, 1), (3, 0, 1), (3, 2, 1), (3, 2, 1), (3, 5, 2), (4, 0, 2), (5, 1, 0), (5, 2, 1), (5, 6, 0)],
        duplicates="keep",
    )
    assert events.summary().value.iloc[6:].to_dict() == {
        "repeated rows kept": 1,
        "subjects with no recurrence": 2,
        "subjects with zero follow-up": 1,
        "subjects censored at a recurrence": 1,
        "zero-length gaps": 2,
        "censoring rows that only split follow-up": 1,
    }
    assert list_events(events)[1:3] == [(2, 3, "recurrence"), (2, 3, "censored")]
    assert list_events(events)[-2:] == [(5, 2, "recurrence"), (5, 6, "censored")]


def test_terminal_flag_on_every_row_means_death_at_last_row():
    assert list_events(read_flagged_rows([(1, 1, 1, 1), (1, 3, 0, 1)])) == [(1, 1, "recurrence"), (1, 3, "death")]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([("a", 1, 2), ("a", 2, 1)], {}, "Subjects a have rows after a terminal event.*swapped"),
        ([("a", 1, 2), ("a", 1, 2)], {"duplicates": "keep"}, "death listed twice"),
        (
            [("a", 1, 1), ("a", 2, 2), ("a", 3, 2)],
            {},
            "^Subjects a have a death listed twice[^\n]*\nIf subjects share an id[^\n]*$",
        ),
        ([(1, 1, 9), (2, 1, 9)], {}, "9 in 2 rows"),
        ([(1, 1, None)], {}, "missing"),
        (
            [(1, -1, 0), (2, np.inf, 0), (3, None, 0), (None, 1, 0)],
            {},
            "(?s)id 'id' is missing in rows 3.*missing in rows 2.*infinite in rows 1.*negative in rows 0",
        ),
        ([(1, 3, 1), (1, 3, 2)], {}, "1 recurrences fall.*recurrence_first.*separate.*terminal_only"),
        ([(1, 0.3, 1), (1, 0.3, 2)], {"ties": "recurrence_first"}, "requires resolution"),
        ([(1, 0, 1), (1, 0, 2)], {"ties": "recurrence_first"}, "within half a resolution of entry"),
        ([(1, "soon", 0)], {}, "not numbers: 'soon'"),
        ([(1, "2020-01-02", 0)], {}, "give entry="),
        ([(1, 1, 0)], {"time": "tt"}, "Did you mean 't'"),
        ([], {}, "no rows"),
        ([(1, k, 1) for k in range(10_001)], {}, "limit on recurrences for one subject is 10,000"),
    ],
)
def test_read_events_error_identifies_invalid_rows(rows, options, message):
    with pytest.raises(gm.DataError, match=message):
        read_coded_rows(rows, **options)
