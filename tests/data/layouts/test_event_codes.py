"""Status codes, event flags and dates of death."""

import pandas as pd
import pyreadstat
import pytest

import gapmed_bayes as gm
from tests.data.helpers import (
    ADAE,
    CDISC_OPTIONS,
    COHORT_OPTIONS,
    DROP_OPTIONS,
    FRAME,
    TWO_TABLE_OPTIONS,
    assert_matches_frame,
    list_events,
    list_expected_events,
    simulate_cohort,
    simulate_tables,
)


def test_other_events_drop_still_rejects_misspelt_code():
    with pytest.raises(gm.DataError, match="Did you mean 'Cardiac failure'"):
        gm.read_events(ADAE, **CDISC_OPTIONS | {"recurrent": "Cardiac falure"}, **DROP_OPTIONS)


@pytest.mark.parametrize(("suffix", "write"), [(".dta", pyreadstat.write_dta), (".sav", pyreadstat.write_sav)])
def test_status_matches_value_labels_or_codes(tmp_path, suffix, write):
    labels = {"status": {0: "Alive", 1: "Relapse", 2: "Death"}, "town": {1: "Zürich", 2: "Genève", 3: "Bern"}}
    write(
        FRAME.assign(status=[1, 2, 0, 2], town=[1, 1, 2, 3]),
        path := str(tmp_path / f"trial{suffix}"),
        variable_value_labels=labels,
    )
    assert_matches_frame(path)
    assert_matches_frame(path, recurrent=1, terminal=2, censored=0)


def test_codes_sharing_label_stay_distinct_except_as_status(tmp_path):
    frame = pd.DataFrame({"id": [1, 2, 3], "day": 5, "status": [2, 3, 0], "site": [1, 2, 3], "dose": [1, 2, 5]})
    labels = {
        "status": {0: "alive", 2: "dead", 3: "dead"},
        "site": {1: "City", 2: "city", 3: "Royal"},
        "dose": {1: "2"},
    }
    pyreadstat.write_dta(frame, tmp_path / "a.dta", variable_value_labels=labels)
    events = gm.read_events(tmp_path / "a.dta", id="id", time="day", status="status", recurrent=1, terminal="dead")
    assert events.covariates.site.tolist() == ["City (1)", "city (2)", "Royal"]
    assert events.n_terminal == 2
    assert events.summary(by="dose").loc["subjects"].tolist() == [1, 1, 1]


def test_flag_heuristic_error_names_its_override():
    subjects, events = simulate_tables(0, 200)

    def count_deaths(name, **options):
        table = subjects.rename(columns={"died": name})
        return gm.read_events(events, subjects=table, **TWO_TABLE_OPTIONS | {"terminal": name}, **options).n_terminal

    assert count_deaths("death_censored_graft_loss") == subjects.died.sum()
    for name in ("no_longer_alive", "death_censored"):
        with pytest.raises(gm.DataError, match="assume='flags_as_declared'"):
            count_deaths(name)
        assert count_deaths(name, assume="flags_as_declared") == subjects.died.sum()


def test_happened_maps_each_time_column_to_its_flag():
    cohort = pd.DataFrame({"id": [1, 2], "end": 9, "died": 0, "a": [2, 99], "fa": [1, 0], "b": [4, None]})
    cohort["fb"] = [0, None]
    options = COHORT_OPTIONS | {"recurrent": ["a", "b"]}
    assert gm.read_events(cohort, **options, happened={"a": "fa", "b": "fb"}).to_frame().stop.tolist() == [2, 9, 9]
    with pytest.raises(gm.ModelError, match="map each time column to its flag"):
        gm.read_events(cohort, **options, happened="fa")
    with pytest.raises(gm.ModelError, match="Unknown column of event times 'fa'"):
        gm.read_events(cohort, **options, happened={"fa": "a"})
    with pytest.raises(gm.DataError, match="'b' is missing in rows 1"):
        gm.read_events(cohort.assign(fb=1), **options, happened={"a": "fa", "b": "fb"})


@pytest.mark.parametrize("name", ["CNSR", "OSCNSR", "os_censored", "Alive", "isAlive", "living"])
def test_read_events_rejects_censoring_flag_as_terminal(name):
    cohort = simulate_cohort()
    cohort = cohort.assign(**{name: 1 - cohort.died})
    options = COHORT_OPTIONS | {"happened": "relapsed"}
    with pytest.raises(gm.DataError, match=r"marks censoring.*terminal=0, censored=1"):
        gm.read_events(cohort, **options | {"terminal": name})
    assert list_events(
        gm.read_events(cohort, **options | {"status": name, "terminal": 0, "censored": 1})
    ) == list_expected_events(cohort)


@pytest.mark.parametrize("name", ["CNSR", "OS_CNSR"])
def test_read_events_rejects_inverted_cdisc_codes(name):
    with pytest.raises(gm.DataError, match="0 marks the event"):
        gm.read_events(simulate_cohort().eval(f"{name} = 1 - died"), **COHORT_OPTIONS | {"status": name, "terminal": 1})


@pytest.mark.parametrize("placeholder", ["9999-12-31", "31/12/2999", "31DEC9999", "99991231"])
def test_read_events_rejects_placeholder_death_date(placeholder):
    cohort = pd.DataFrame(
        {"id": [1, 2], "end": [8, 5], "first": [3, None], "died": ["2021-03-30 23:30:00", placeholder]}
    )
    with pytest.raises(gm.DataError, match=f"a date of death or a blank; got {placeholder} in"):
        gm.read_events(cohort, id="id", exit="end", recurrent=["first"], terminal="died")
