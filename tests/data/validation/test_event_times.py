"""The rules for start times, episodes, ties and simultaneous recurrences."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.data.helpers import (
    DATED_ROW_OPTIONS,
    STATUS_OPTIONS,
    list_episodes,
    list_events,
    list_stops_and_events,
    read_coded_rows,
    read_flagged_rows,
)
from tests.helpers import read_event_frame
from tests.public_data import load_dataset, simulate_intensive_care

TIED_ROWS = pd.DataFrame({"id": [1, 1, 1, 1, 1, 2, 2], "t": [3, 8, 9, 10, 10, 4, 5], "s": [1, 1, 1, 1, 2, 1, 0]})


def read_episodes(episodes, exit=20, died=False, **options):
    rows = [(1, start, end, 1) for start, end in episodes] + [(1, exit, None, 2 * died)]
    return gm.read_events(
        pd.DataFrame(rows, columns=["id", "t", "end", "s"]), **STATUS_OPTIONS, end="end", **options
    )._data


def get_recurrence_times(events):
    return events.to_frame().query("event == 'recurrence'").stop.tolist()


@pytest.mark.parametrize(
    ("episodes", "options", "entry_end", "expected", "note"),
    [
        ([(2, 5), (5, 9), (9, 9)], {}, 0, [(2, 9)], "transfers"),
        ([(2, 2), (5, 9)], {}, 0, [(2, 2), (5, 9)], "length 0"),
        ([(2, 9), (3, 4), (8, 11), (15, 16)], {"overlaps": "merge"}, 0, [(2, 11), (15, 16)], "overlapping"),
        ([(2, None), (8, 11)], {"overlaps": "merge"}, 0, [(2, np.inf)], "end is empty"),
        ([(2, 20)], {"died": True}, 0, [(2, np.inf)], "terminal events during"),
        ([(2, 25)], {}, 0, [(2, np.inf)], "after the exit"),
        ([(2, 19)], {"end_window": 1}, 0, [(2, np.inf)], "within 1 of the exit"),
        ([(-4, 3), (3, 6), (8, 9)], {}, 6, [(8, 9)], "enter during"),
        ([(-4, None)], {}, np.inf, [], "enter during"),
        ([(0, 3), (3, 6), (8, 9)], {"index_event": "drop"}, 6, [(8, 9)], "index events"),
        ([(1, 1), (8, 9)], {"index_event": "drop", "index_window": 1}, 0, [(8, 9)], "index events"),
        ([(2, 5), (2, 5)], {"duplicates": "drop"}, 0, [(2, 5)], "repeated"),
        ([(0.1, 0.1 + 0.2), (0.3, 0.7)], {}, 0, [(0.1, 0.7)], "transfers"),
        ([(2, 20), (20, 20)], {"died": True}, 0, [(2, np.inf)], "transfers"),
        ([(2, 5), (20, 20)], {"died": True, "ties": "recurrence_first"}, 0, [(2, 5), (19.5, np.inf)], "time of death"),
        ([(2, 5), (20, None)], {"died": True, "ties": "terminal_only"}, 0, [(2, 5)], "time of death"),
        (
            [(2, 5), (18, 19)],
            {"died": True, "ties": "separate", "tie_window": 2},
            0,
            [(2, 5), (20, np.inf)],
            "within 2",
        ),
    ],
)
def test_read_events_normalises_episode_edge_cases(episodes, options, entry_end, expected, note):
    data = read_episodes(episodes, **options)
    assert list_episodes(data) == ([entry_end], expected)
    assert any(note in description for description in data.notes)
    assert data.ties == options.get("ties")
    assert ("entered_in_episode" in data.covariates.columns) == (entry_end > 0)


def test_zero_length_episodes_are_read_as_instants():
    data = read_episodes([(2, 2), (2, 2), (20, None)], died=True, ties="recurrence_first", duplicates="keep")
    assert (data.recurrences.end, data.recurrences.entry_end) == (None, None)
    assert data.recurrences.time.tolist() == [2, 2, 19.5]
    assert data.notes["episodes read as instants, since all have length 0"] == 3


@pytest.mark.parametrize(
    ("episodes", "options", "message"),
    [
        ([(2, 9), (3, 4)], {}, "1 episodes overlap.*overlaps='merge'"),
        ([(2, None), (3, 4)], {}, "empty end means"),
        ([(5, 3)], {}, "ends before it starts.*not its length"),
        ([(-5, -3), (2, 4)], {}, "late_entry='restart'"),
        ([(20, 20)], {"died": True}, "ties='recurrence_first'"),
        ([(2, 19), (20, 20)], {"died": True, "ties": "recurrence_first", "resolution": 7}, "of an episode's end"),
    ],
)
def test_read_events_rejects_invalid_episodes(episodes, options, message):
    with pytest.raises(gm.DataError, match=message):
        read_episodes(episodes, **options)


def test_read_events_rejects_death_flag_on_admission_row():
    rows = pd.DataFrame({"id": [1], "t": 3, "end": 9, "admitted": 1, "died": 1})
    with pytest.raises(gm.DataError, match="record the death in a separate row"):
        gm.read_events(rows, id="id", time="t", end="end", recurrent="admitted", terminal="died", ties="separate")


@pytest.mark.parametrize("options", [{"holes": "episodes"}, {"end": "end"}])
def test_covariates_carry_forward_through_episode(options):
    rows = pd.DataFrame({"id": 1, "t0": [0, 5], "t": [3, 9], "s": [1, 0], "end": [5, None], "dose": [10, 20]})
    data = gm.read_events(rows, **STATUS_OPTIONS, start="t0", **options)._data
    intervals = data.covariates.select_columns(["dose"])
    assert (intervals.start.tolist(), intervals.table.dose.tolist()) == ([0, 5], [10, 20])
    assert list_episodes(data) == ([0], [(3, 5)])
    with pytest.raises(gm.DataError, match="unobserved holes"):
        gm.read_events(rows.assign(s=0), **STATUS_OPTIONS, start="t0", **options)


def test_intensive_care_rows_require_each_extra_option():
    rows, counts = simulate_intensive_care()
    options = {"id": "id", "start": "t.start", "time": "t.stop", "recurrent": "del", "terminal": "death"}
    with pytest.raises(gm.DataError, match="holes='episodes'"):
        gm.read_events(rows, **options)
    padded_count = counts["exits_in_delirium"]
    with pytest.raises(gm.DataError, match=rf"(?s)index_window=0\.01,.*{padded_count} subjects.*end_window=0\.01,"):
        gm.read_events(rows, **options, holes="episodes")
    extra_options = {"holes": "episodes", "index_event": "drop", "index_window": 0.01, "end_window": 0.01}
    with pytest.raises(gm.DataError, match=rf"All {counts['at_end']} subjects who reach the last time, 28\.01"):
        gm.read_events(rows, **options, **extra_options)
    assert gm.read_events(rows, **options, **extra_options, deaths_at_end="censor").n_terminal == counts["deaths"]
    data = gm.read_events(rows, **options, **extra_options, deaths_at_end="keep")._data
    assert data.died.sum() == counts["deaths"] + counts["at_end"]
    assert (len(data.recurrences), np.sum(data.recurrences.entry_end > 0)) == (counts["onsets"], counts["at_entry"])
    episodes = data.recurrences.to_episodes()
    at_risk = data.exit.sum() - np.sum(np.minimum(episodes.end, data.exit[episodes.subject]) - episodes.start)
    assert at_risk == pytest.approx(
        (rows["t.stop"] - rows["t.start"]).sum() - 0.01 * (counts["at_entry"] + padded_count)
    )


def test_tie_window_with_dates_rejects_value_just_under_one_day():
    rows = pd.DataFrame({"id": 1, "entered": "2020-01-01", "day": ["2020-06-01", "2020-06-02"], "s": [1, 2]})
    options = DATED_ROW_OPTIONS | {"time_unit": "years", "ties": "terminal_only"}
    with pytest.raises(gm.DataError, match=r"For one day, give tie_window=0\.0027378508\."):
        gm.read_events(rows, **options, tie_window=0.0027)
    events = gm.read_events(rows, **options, tie_window=0.0027378508)
    assert events.summary().value["recurrences within 1 days of death (terminal_only)"] == 1


def test_many_simultaneous_recurrences_require_option(trial):
    rows = trial.to_frame().drop(columns="start").assign(term="rash")
    repeats = rows.query("event == 'recurrence'").iloc[::4].assign(term="itch")
    with_repeats = pd.concat([rows, repeats])
    with pytest.raises(gm.DataError, match=rf"{len(repeats)} of .*simultaneous='merge'.*simultaneous='keep'"):
        read_event_frame(with_repeats, start=None)
    assert list_stops_and_events(
        read_event_frame(with_repeats, start=None, simultaneous="merge")
    ) == list_stops_and_events(trial)
    assert read_event_frame(with_repeats, start=None, simultaneous="keep").n_recurrences == trial.n_recurrences + len(
        repeats
    )


def test_simultaneous_recurrences_of_two_types_are_not_merged():
    rows = pd.DataFrame({"id": 1, "stop": [2, 2, 5], "event": ["a", "b", "death"]})
    assert read_event_frame(rows, start=None, recurrent={"a": "a", "b": "b"}, simultaneous="merge").n_recurrences == 2


@pytest.mark.parametrize(
    ("ties", "expected"),
    [("recurrence_first", [(1, 2.5, "recurrence")]), ("separate", [(1, 3, "recurrence")]), ("terminal_only", [])],
)
def test_ties_option_resolves_recurrence_at_time_of_death(ties, expected):
    for events in (read_coded_rows([(1, 3, 2), (1, 3, 1)], ties=ties), read_flagged_rows([(1, 3, 1, 1)], ties=ties)):
        assert list_events(events) == [*expected, (1, 3, "death")]
        assert events.summary().value[f"recurrences at the time of death ({ties})"] == 1


@pytest.mark.parametrize(
    ("second_start", "first_start", "message"),
    [
        (3, 0, "Subjects 7 have unobserved holes.*up to 1.*instantaneous"),
        (1, 0, "overlap.*instantaneous"),
        (2, 1, "enter after time 0, by up to 1.*history before entry is unknown"),
    ],
)
def test_read_events_validates_start_times(first_start, second_start, message):
    with pytest.raises(gm.DataError, match=message):
        read_coded_rows([(7, first_start, 2, 1), (7, second_start, 5, 0)], ("id", "from", "t", "s"), start="from")


@pytest.mark.parametrize(
    ("ties", "expected"),
    [("terminal_only", [3, 4]), ("separate", [3, 10, 10, 10, 4]), ("recurrence_first", [3, 8, 9, 9.5, 4])],
)
def test_tie_window_applies_to_every_recurrence_within_it(ties, expected):
    events = gm.read_events(TIED_ROWS, **STATUS_OPTIONS, ties=ties, tie_window=2)
    assert get_recurrence_times(events) == expected
    assert events.summary().value[f"recurrences within 2 of death ({ties})"] == 3


def test_tie_window_requires_ties_option():
    with pytest.raises(gm.DataError, match=r"50 recurrences fall within 1 of death.*separate.*terminal_only"):
        load_dataset("readmission", tie_window=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tie_window_is_inclusive_in_any_unit(dtype):
    rows = load_dataset("readmission").to_frame()
    rows = rows.assign(t=(rows.stop / 365.25).astype(dtype), s=rows.event.map({"recurrence": 1, "death": 2}).fillna(0))
    assert gm.read_events(rows, **STATUS_OPTIONS, ties="terminal_only", tie_window=1 / 365.25).n_recurrences == 458 - 50


@pytest.mark.parametrize(("ties", "score_at_death"), [("terminal_only", 1), ("separate", 1), ("recurrence_first", 2)])
def test_covariate_change_at_tied_recurrence_follows_ties_option(ties, score_at_death):
    rows = pd.DataFrame({"id": 1, "t0": [0, 3, 9], "t": [3, 9, 10], "s": [1, 1, 2], "score": [0, 1, 2]})
    events = gm.read_events(rows, **STATUS_OPTIONS, start="t0", ties=ties, tie_window=1)
    assert events.to_frame().score.iloc[-1] == score_at_death
    assert (
        events.summary().value.get("subjects whose covariates are held from a tied recurrence", 0) == 2 - score_at_death
    )
