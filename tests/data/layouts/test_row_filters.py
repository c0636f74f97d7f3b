import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.data.helpers import STATUS_OPTIONS

ADSL = pd.DataFrame(
    {
        "USUBJID": ["a", "b", "c", "d", "e"],
        "SAFFL": ["Y", "Y", "N", "Y", None],
        "ARM": ["A", "B", "C", "B", None],
        "AGE": [40, 65, 70, 80, None],
        "EOSDY": [20, 30, 10, 15, None],
        "DTHFL": ["Y", "N", "Y", "N", None],
    }
)
ADAE = pd.DataFrame(
    {"USUBJID": list("aabccd"), "AESER": list("YNYYYN"), "ASTDY": ["5", "unknown", "8", "99", "99", "3"]}
)
ADLB = pd.DataFrame(
    {
        "USUBJID": list("aabbcd"),
        "ADY": [0, 0, 0, 4, 50, 0],
        "DTYPE": [None, "AVERAGE", None, None, None, None],
        "cd4": ["350", "360", "410", "400", "<5", "280"],
    }
)
OPTIONS = {"subjects": ADSL, "id": "USUBJID", "time": "ASTDY", "exit": "EOSDY", "terminal": "DTHFL"}
FILTERS = {"where": {"AESER": "Y"}, "subjects_where": {"SAFFL": "Y"}}
MARKER = {"measurement_time": "ADY", "markers": "cd4"}
ROWS = pd.DataFrame(
    {"id": [1, 1, 1, 2, 2, 3], "t": [2, 4, 6, 3, 5, 7], "s": [1, 1, 2, 1, 0, 2], "site": list("xxxxxy")}
)


def test_filters_equal_filtering_in_pandas_and_count_every_exclusion():
    events = gm.read_events(ADAE, **OPTIONS, **FILTERS, measurements=ADLB, measurements_where={"DTYPE": ""}, **MARKER)
    tables = {"subjects": ADSL.iloc[[0, 1, 3]], "measurements": ADLB.iloc[[0, 2, 3, 5]]}
    expected = gm.read_events(ADAE.iloc[[0, 2]], **OPTIONS | tables, **MARKER)
    pd.testing.assert_frame_equal(events.to_frame(), expected.to_frame())
    pd.testing.assert_frame_equal(events.measurements, expected.measurements)
    assert events._data.exclusions == [
        "2 subjects outside the filter (which keeps SAFFL = Y)",
        "1 terminal events of subjects outside the filter",
        "2 listed events outside the filter (which keeps AESER = Y)",
        "2 listed events of subjects outside the filter",
        "1 rows of measurements outside the filter (which keeps DTYPE = blank)",
        "1 rows of measurements of subjects outside the filter",
    ]


def test_filter_counts_survive_dropping_missing_covariates():
    subjects = ADSL.assign(bmi=[20, None, 22, 23, 24])
    data = gm.read_events(ADAE, **OPTIONS | {"subjects": subjects}, **FILTERS)._data
    assert data.drop_missing(["bmi"]).exclusions == [*data.exclusions, "1 subjects dropped for missing covariates"]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ({"AGE": {"at_least": 65}}, "bcd"),
        ({"AGE": {"above": 65, "at_most": 80}, "saffl": "y"}, "d"),
        ({"AGE": [40, {"at_least": 65, "below": 70}]}, "ab"),
        ({"ARM": ["A", "B"]}, "abd"),
    ],
)
def test_filter_selects_levels_and_ranges(condition, expected):
    events = gm.read_events(ADAE.iloc[[0, 2]], **OPTIONS, subjects_where=condition, labels={"ARM": {"C": "third"}})
    assert "".join(events.ids) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects_where": {"SAFL": "Y"}}, "subjects_where: Unknown column 'SAFL'. Did you mean 'SAFFL'"),
        ({"subjects_where": {"ARM": ["A", "D"]}}, "No row has 'D' in column 'ARM'. Its values are: 'A', 'B', 'C', ''"),
        ({"subjects_where": {"AGE": {"above": 90}}}, "No row has {'above': 90.0} in column 'AGE'"),
        ({"subjects_where": {"ARM": "C", "SAFFL": "Y"}}, "No row meets all the conditions ARM = C; SAFFL = Y"),
        ({"subjects_where": {"ARM": {"below": 3}}}, "needs numbers"),
        ({"subjects_where": {"AGE": {"min": 3}}}, "Unknown option 'min'"),
        ({"subjects_where": {"AGE": {"above": 3, "at_least": 4}}}, "A range needs"),
        ({"where": {"AESER": []}}, "where: "),
        ({"where": "AESER == 'Y'"}, "where: "),
        ({"measurements_where": {"DTYPE": ""}}, "omit measurements_where="),
    ],
)
def test_filter_raises_on_invalid_condition(options, message):
    with pytest.raises((gm.DataError, gm.ModelError), match=message):
        gm.read_events(ADAE, **OPTIONS | FILTERS | options)


def test_filter_of_subjects_still_raises_on_unknown_subject():
    with pytest.raises(gm.DataError, match="no row in subjects=: z"):
        gm.read_events(ADAE.replace({"USUBJID": {"b": "z"}}), **OPTIONS, **FILTERS)


def test_filter_on_ids_does_not_list_them():
    events = gm.read_events(ROWS, **STATUS_OPTIONS, where={"id": [1, 2]})
    assert events._data.exclusions[0] == "1 subjects outside the filter (which keeps listed values of id)"


def test_filter_of_one_table_counts_deaths_of_remaining_subjects():
    adtte = pd.DataFrame(
        {
            "id": [1, 1, 1, 2, 2, 2, 3],
            "t": [2, 5, 9, 4, 4, 8, 1],
            "s": [1, 2, 2, 1, 2, 2, 2],
            "CNSR": [0, 1, 0, 1, 1, 2, 0],
            "period": ["on", "on", "all", "on", "on", "all", "all"],
        }
    )
    events = gm.read_events(adtte, **STATUS_OPTIONS, not_happened="CNSR", where={"period": "on"})
    assert (events.n_subjects, events.n_recurrences, events.n_terminal) == (2, 1, 0)
    assert events._data.exclusions == [
        "1 subjects outside the filter (which keeps period = on)",
        "1 terminal events of subjects outside the filter",
        "2 rows of the remaining subjects outside the filter (which keeps period = on)",
        "1 terminal events in rows outside the filter, whose subjects remain as censored",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"s": [1, 2]}}, "subjects 2 without their row of death or censoring"),
        ({"where": {"t": {"above": 2}}, "time": None, "gap": "t"}, "removes some rows of subjects 1 and keeps others"),
    ],
)
def test_filter_raises_if_it_would_change_follow_up(options, message):
    with pytest.raises(gm.DataError, match=message):
        gm.read_events(ROWS, **STATUS_OPTIONS | options)


def test_filter_of_gap_rows_excludes_whole_subjects():
    events = gm.read_events(ROWS, **STATUS_OPTIONS | {"time": None, "gap": "t"}, where={"site": "x"})
    assert events._data.exit.tolist() == [12, 8]
