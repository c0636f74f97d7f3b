"""Intercurrent events and dropout, in each layout."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.api.events import get_follow_up
from tests.data.helpers import STATE_OPTIONS, STATUS_OPTIONS

# The subjects switch at a recurrence, at their dropout, never, and at their death.
ROWS = pd.DataFrame({
    "id": [1, 1, 1, 2, 2, 3, 4, 4], "t0": [0, 3, 3, 0, 5, 0, 0, 7], "t": [3, 3, 8, 5, 5, 6, 7, 7],
    "s": [1, 3, 2, 3, 4, 0, 2, 3],
})  # fmt: skip
FLAGS = ROWS.assign(relapse=ROWS.s == 1, died=ROWS.s == 2, switched=ROWS.s == 3, lost=ROWS.s == 4).drop(columns="s")
SUBJECTS = pd.DataFrame({"id": [4, 3, 2, 1], "end": [7, 6, 5, 8], "s": [2, 0, 4, 2]})
WIDE = SUBJECTS.assign(relapse=[None, None, None, 3], switch_day=[7, None, 5, 3])
LISTED = ROWS[ROWS.s.isin([1, 3])]
CODE_OPTIONS = STATUS_OPTIONS | {"intercurrent": {"switch": 3}, "dropout": 4}
FLAG_OPTIONS = {"id": "id", "time": "t", "recurrent": "relapse", "terminal": "died", "dropout": "lost"}
FLAG_OPTIONS |= {"intercurrent": {"switch": "switched"}}
TWO_TABLE_OPTIONS = CODE_OPTIONS | {"subjects": SUBJECTS, "exit": "end"}
COLUMN_OPTIONS = {"exit": "end", "intercurrent": {"switch": "switch_day"}}
WIDE_OPTIONS = CODE_OPTIONS | COLUMN_OPTIONS | {"time": None, "recurrent": "relapse"}


def convert_to_dates(frame, *names):
    dates = {name: pd.Timestamp("2020-01-01") + pd.to_timedelta(frame[name], "D") for name in names}
    return frame.assign(entered="2020-01-01", **dates)


DATE_OPTIONS = {"entry": "entered", "time_unit": "days"}
LAYOUTS = {
    "status": (ROWS, CODE_OPTIONS),
    "flags": (FLAGS, FLAG_OPTIONS),
    "dropout flag on all rows": (FLAGS.assign(lost=FLAGS.id == 2), FLAG_OPTIONS),
    "start-stop": (ROWS[::-1], CODE_OPTIONS | {"start": "t0"}),
    "gaps": (ROWS.assign(gap=ROWS.t - ROWS.t0), CODE_OPTIONS | {"time": None, "gap": "gap"}),
    "episodes": (ROWS.assign(out=[4, *[None] * 7]), CODE_OPTIONS | {"end": "out"}),
    "late entry": (
        ROWS.assign(t0=ROWS.t0 + 50, t=ROWS.t + 50),
        CODE_OPTIONS | {"start": "t0", "late_entry": "restart"},
    ),
    "two tables": (LISTED, TWO_TABLE_OPTIONS),
    "two tables with other events": (ROWS.replace({"s": {0: 9}}), TWO_TABLE_OPTIONS | {"other_events": "drop"}),
    "two tables with dates": (
        convert_to_dates(LISTED, "t"),
        TWO_TABLE_OPTIONS | DATE_OPTIONS | {"subjects": convert_to_dates(SUBJECTS, "end")},
    ),
    "two tables with flags": (
        FLAGS.loc[LISTED.index],
        FLAG_OPTIONS | {"subjects": SUBJECTS.assign(died=SUBJECTS.s == 2, lost=SUBJECTS.s == 4), "exit": "end"},
    ),
    "two tables with a column of times": (ROWS[:1], CODE_OPTIONS | COLUMN_OPTIONS | {"subjects": WIDE}),
    "wide": (WIDE, WIDE_OPTIONS),
    "wide with dates": (convert_to_dates(WIDE, "end", "relapse", "switch_day"), WIDE_OPTIONS | DATE_OPTIONS),
    "wide with a flag": (
        WIDE.assign(switch_day=[7, 6, 5, 3], switched=[1, 0, 1, 1]),
        WIDE_OPTIONS | {"happened": {"switch_day": "switched"}},
    ),
}


def read_data(source, options, **changes):
    return get_follow_up(gm.read_events(source, progress=False, **options | changes))


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_events(name):
    data = read_data(*LAYOUTS[name])
    assert data.intercurrent["switch"].tolist() == [3, 5, np.inf, 7]
    assert data.dropped_out.tolist() == [False, True, False, False]
    assert data.exit.tolist() == [8, 5, 6, 7]
    assert data.died.tolist() == [True, False, False, True]
    assert data.recurrences.time.tolist() == [3]
    assert not {"switch_day", "switched", "lost"} & set(data.covariates.columns)


def test_undeclared_events_leave_the_fields_empty():
    data = read_data(ROWS, STATUS_OPTIONS, censored=[0, 3, 4])
    assert (data.intercurrent, data.dropped_out) == ({}, None)


def test_listed_intercurrent_events_are_not_counted_as_excluded():
    assert read_data(LISTED, TWO_TABLE_OPTIONS).exclusions == []


def test_repeats_are_refused_or_reduced_to_the_first():
    rows = pd.concat([ROWS, pd.DataFrame({"id": [1], "t": [2], "s": [3]})])
    with pytest.raises(gm.DataError, match=r"Subjects 1 have the intercurrent event 'switch' more than once"):
        read_data(rows, CODE_OPTIONS)
    data = read_data(rows, CODE_OPTIONS, intercurrent_repeats="first")
    assert data.intercurrent["switch"][0] == 2
    assert data.exclusions == ["1 repeats of an intercurrent event"]


def test_event_after_the_exit_is_refused_or_dropped():
    subjects = WIDE.assign(switch_day=[9, None, 5, 3])
    with pytest.raises(gm.DataError, match="Subjects 4 have an intercurrent event after their exit"):
        read_data(subjects, WIDE_OPTIONS)
    data = read_data(subjects, WIDE_OPTIONS, after_exit="drop")
    assert (data.intercurrent["switch"][3], data.exit[3]) == (np.inf, 7)
    assert data.exclusions == ["1 intercurrent events after the exit"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (ROWS.assign(s=[4, 3, 0, 3, 4, 0, 2, 3]), CODE_OPTIONS, "Subjects 1 have rows after their dropout"),
        (FLAGS.assign(lost=FLAGS.died), FLAG_OPTIONS, "Subjects 1, 4 have both a dropout and a terminal event"),
        (ROWS.assign(t=[3, 9, 8, 5, 5, 6, 7, 7]), CODE_OPTIONS, "Subjects 1 have rows after a terminal event"),
        (ROWS.assign(t=[3, -1, 8, 5, 5, 6, 7, 7]), CODE_OPTIONS | {"late_entry": "restart"}, "before their entry"),
        (WIDE.assign(switch_day=[1, None, 1, 1]), WIDE_OPTIONS, "only the values of a flag"),
        (pd.concat([WIDE] * 3).assign(id=range(12)), WIDE_OPTIONS, "is 0 or equals the exit for 6 subjects"),
        (LISTED, TWO_TABLE_OPTIONS | {"intercurrent": {"switch": 33}, "other_events": "drop"}, "Unknown code"),
    ],
)
def test_invalid_data_are_refused(source, options, message):
    with pytest.raises(gm.DataError, match=message):
        read_data(source, options)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (ROWS, CODE_OPTIONS | {"dropout": 0}, "declared more than once"),
        (ROWS, CODE_OPTIONS | {"intercurrent": {"switch": 1}}, "declared more than once"),
        (ROWS, CODE_OPTIONS | {"intercurrent": {"death": 3}}, "'death' in intercurrent= is reserved"),
        (ROWS, CODE_OPTIONS | {"terminal": {"dropout": 2}}, "no key of recurrent= or terminal="),
        (ROWS, CODE_OPTIONS | {"intercurrent": dict.fromkeys("abcdefg", 3)}, "limit on intercurrent events is 6"),
        (FLAGS, FLAG_OPTIONS | {"dropout": 4}, "must be column names"),
        (ROWS, STATE_OPTIONS | {"intercurrent": {"switch": 5}}, "cannot be combined with from_state="),
        (FLAGS, LAYOUTS["two tables with flags"][1] | {"recurrent": None}, "recurrent= must be given too"),
    ],
)
def test_invalid_options_are_refused(source, options, message):
    with pytest.raises(gm.ModelError, match=message):
        read_data(source, options)


def test_multi_state_rows_take_dropout_as_a_state():
    rows = pd.DataFrame({"id": [1, 1, 1, 2, 2, 2], "from": 1, "to": [2, 3, 4] * 2, "t0": 0, "t": 5})
    data = read_data(rows.assign(made=[0, 0, 1, 0, 0, 0]), STATE_OPTIONS, happened="made", dropout=4)
    assert data.dropped_out.tolist() == [True, False]


def test_summaries_count_the_events_and_exported_rows_round_trip():
    labels = {"switch": "crossover", "dropout": "withdrawal"}
    events = gm.read_events(ROWS.assign(z=ROWS.id % 2), labels=labels, **CODE_OPTIONS)
    assert events.summary().value[["intercurrent events: switch", "dropouts"]].tolist() == [3, 1]
    assert events.summary(by="z").loc["intercurrent events: switch"].tolist() == [2, 1]
    assert "switch (crossover), dropout (withdrawal)" in str(events)
    options = {"id": "id", "start": "start", "time": "stop", "status": "event", "censored": "censored"}
    codes = {"recurrent": "recurrence", "terminal": "death", "intercurrent": {"switch": "switch"}, "dropout": "dropout"}
    assert read_data(events.to_frame(), options | codes).has_same_events(get_follow_up(events))
