"""Options, tables and functions that several test modules of `gapmed_bayes.data` share."""

import functools
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm

STATUS_OPTIONS = {"id": "id", "time": "t", "status": "s", "recurrent": 1, "terminal": 2}
HISTORY_OPTIONS = {"id": "id", "time": "t", "exit": "exit", "terminal": "died"}
ADSL = pd.DataFrame(
    {
        "USUBJID": ["a", "b", "c"],
        "TRTSDT": "2020-01-01",
        "EOSDT": ["2020-01-21", "2020-01-31", "2020-01-11"],
        "DTHDT": ["2020-01-21", None, "2020-03-01"],
        "outcome": [1, 2, 2],
    }
)
ADAE = pd.DataFrame(
    {
        "USUBJID": ["a", "a", "b", "b", "z"],
        "AEDECOD": ["Cardiac failure", "Rash", "Cardiac failure", "Cardiac failure", "Rash"],
        "ASTDT": ["2020-01-05", "2020-01", "2020-01-08", "2020-02-08", "2020-01-02"],
    }
)
CDISC_OPTIONS = {
    "subjects": ADSL,
    "id": "USUBJID",
    "time": "ASTDT",
    "entry": "TRTSDT",
    "exit": "EOSDT",
    "time_unit": "days",
    "status": "AEDECOD",
    "recurrent": "cardiac failure",
    "terminal": "DTHDT",
}

DROP_OPTIONS = {"other_events": "drop", "after_exit": "drop", "death_after_exit": "censor", "unknown_subjects": "drop"}
STATE_OPTIONS = {
    "id": "id",
    "start": "t0",
    "time": "t",
    "from_state": "from",
    "to_state": "to",
    "recurrent": 2,
    "terminal": 3,
}
FRAME = pd.DataFrame({
    "id": ["01", "01", "02", "03"], "t": [0.5, 1250.25, 2.0, 3.0], "status": ["Relapse", "Death", "Alive", "Death"],
    "town": ["Zürich", "Zürich", "Genève", "Bern"], "dose": [1.5, 1.5, None, 2.0],
})  # fmt: skip
FRAME_OPTIONS = {
    "id": "id",
    "time": "t",
    "status": "status",
    "recurrent": "relapse",
    "terminal": "death",
    "censored": "alive",
}
TWO_TABLE_OPTIONS = {"id": "id", "time": "day", "exit": "exit", "terminal": "died"}
LETTER_OPTIONS = {"status": "status", "recurrent": "R", "terminal": "D", "censored": "C"}
SUBJECTS = pd.DataFrame({"id": [1, 2, 3], "end": [9, 8, 7], "died": [1, 0, 0]})
EVENTS = pd.DataFrame({"id": [1, 1, 2], "day": [2, 5, 4], "type": ["HF", "MI", "HF"], "hf": [1, 0, 1]})
SUBJECT_OPTIONS = {"id": "id", "time": "day", "exit": "end", "terminal": "died"}
DATED_ROW_OPTIONS = {"id": "id", "time": "day", "entry": "entered", "status": "s", "recurrent": 1, "terminal": 2}
COHORT_OPTIONS = {"id": "id", "exit": "end", "recurrent": "relapse_day", "terminal": "died"}
EVENT_TABLE_OPTIONS = {"id": "id", "time": "relapse_day", "exit": "end", "terminal": "died"}
DATE_OPTIONS = {"entry": "entered", "time_unit": "days"}
WIDE_OPTIONS = {"id": "id", "exit": "end", "recurrent": "first", "terminal": "died"}
BASE_ROWS = pd.DataFrame({"id": [1, 2, 3], "s": [2, 0, 0], "t": [1.125, 2, 3.375]})


def list_episodes(data):
    return data.recurrences.entry_end.tolist(), list(zip(data.recurrences.time, data.recurrences.end, strict=True))


def simulate_episode_cohort():
    """Return subjects who enter at risk or in an episode, and alternate between the two states at integer days."""
    rng, cohort = np.random.default_rng(1), []
    for id in range(80):
        exit = int(rng.integers(30, 90))
        transition_times = np.sort(rng.choice(np.arange(1, exit), rng.integers(0, 7), replace=False)).tolist()
        enters_in_episode = bool(rng.random() < 0.3)
        boundaries = [-3] * enters_in_episode + transition_times
        boundaries += [np.inf] * (len(boundaries) % 2)
        episodes = list(zip(boundaries[::2], boundaries[1::2], strict=True))
        cohort.append(
            {
                "id": id,
                "exit": exit,
                "died": int(rng.random() < 0.5),
                "transition_times": transition_times,
                "episodes": episodes,
                "enters_in_episode": enters_in_episode,
            }
        )
    return pd.DataFrame(cohort)


def iterate_sojourns(cohort):
    for subject in cohort.itertuples():
        in_episode = subject.enters_in_episode
        for start, stop in pairwise([0, *subject.transition_times, subject.exit]):
            yield subject.id, start, stop, in_episode, stop == subject.exit, subject.died
            in_episode = not in_episode


def build_state_layout(cohort):
    rows = []
    for id, start, stop, in_episode, is_last, died in iterate_sojourns(cohort):
        rows.append((id, start, stop, 1 + in_episode, 2 - in_episode, not is_last))
        rows.append((id, start, stop, 1 + in_episode, 3, bool(is_last and died)))
    return pd.DataFrame(rows, columns=["id", "t0", "t", "from", "to", "observed"]), STATE_OPTIONS | {
        "happened": "observed"
    }


def read_lowercase_frame(source, **options):
    return gm.read_events(source, **FRAME_OPTIONS | options).to_frame().rename(columns=str.lower)


@functools.cache
def read_expected_frame():
    return read_lowercase_frame(FRAME)


def assert_matches_frame(source, **options):
    actual, expected = read_lowercase_frame(source, **options), read_expected_frame()
    pd.testing.assert_frame_equal(actual.astype({"town": "str"})[list(expected)], expected)


def build_long_rows(subjects):
    return pd.DataFrame(
        [
            {
                "id": subject_id,
                "k": k,
                "gap": gap,
                "start": stop - gap,
                "stop": stop,
                "x": x,
                "status": "R" if k < len(gaps) - 1 else "CD"[died],
            }
            for subject_id, (gaps, died, x) in enumerate(subjects)
            for k, (gap, stop) in enumerate(zip(gaps, np.cumsum(gaps), strict=True))
        ]
    )


def list_stops_and_events(events):
    return events.to_frame()[["stop", "event"]].values.tolist()


def simulate_tables(first_day, last_day):
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame({"id": range(100), "exit": rng.uniform(200, 240, 100), "died": rng.integers(2, size=100)})
    return subjects, pd.DataFrame({"id": rng.integers(100, size=80), "day": rng.uniform(first_day, last_day, 80)})


def list_events(events):
    return list(events.to_frame()[["id", "stop", "event"]].itertuples(index=False, name=None))


def simulate_cohort(relapse_fraction=0.5):
    """Return one row per subject, where `relapse_day` holds the exit time if `relapsed` is 0."""
    rng = np.random.default_rng(1)
    end, relapsed = rng.integers(200, 900, 200), rng.random(200) < relapse_fraction
    cohort = pd.DataFrame({"id": range(200), "end": end, "died": rng.integers(0, 2, 200), "relapsed": relapsed * 1})
    return cohort.assign(relapse_day=np.where(relapsed, end // 2, end))


def list_expected_events(cohort):
    return list_events(
        gm.read_events(cohort.assign(relapse_day=cohort.relapse_day.where(cohort.relapsed == 1)), **COHORT_OPTIONS)
    )


def read_coded_rows(rows, columns=("id", "t", "s"), **options):
    frame = pd.DataFrame(rows, columns=list(columns))
    return gm.read_events(frame, **{"id": "id", "time": "t", "status": "s", "recurrent": 1, "terminal": 2} | options)


def read_flagged_rows(rows, **options):
    return read_coded_rows(rows, ("id", "t", "r", "d"), status=None, recurrent="r", terminal="d", **options)


def read_stop_times(source, **options):
    return gm.read_events(source, **options).to_frame().stop.tolist()


def read_frame(source, **options):
    return gm.read_events(source, **STATUS_OPTIONS | options).to_frame()


def assert_rejected_only_if_used(source, column, message):
    events = gm.read_events(source, **STATUS_OPTIONS)
    assert events.n_subjects == 3
    with pytest.raises(gm.DataError, match=f"'{column}' cannot be read.*{message}"):
        events._data.covariates.select_validated([column], events._data.ids)
    with pytest.raises(gm.DataError, match=f"'{column}' cannot be read"):
        read_frame(source, id=column)
