from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.survfunc import SurvfuncRight

import gapmed_bayes as gm
from gapmed_bayes.data.follow_up import Recurrences
from gapmed_bayes.simulation.datasets import estimate_kaplan_meier
from tests.helpers import read_event_frame
from tests.public_data import read_rows


def test_summary_by_arm_matches_source_rows(hfaction):
    rows = read_rows("hfaction")
    table = hfaction.summary(by="trt_ab")
    assert table.shape[1] == 2
    for arm, (_, column) in enumerate(table.items()):
        arm_rows = rows[rows.trt_ab == arm]
        subjects = arm_rows.groupby("patid").agg(time=("time", "max"), age60=("age60", "first"))
        admissions, deaths = (arm_rows.status == 2).sum(), (arm_rows.status == 1).sum()
        expected = {
            "subjects": len(subjects),
            "recurrences": admissions,
            "terminal events": deaths,
            "person-time (months)": subjects.time.sum(),
            "recurrences per 100 person-months": 100 * admissions / subjects.time.sum(),
            "terminal events per 100 person-months": 100 * deaths / subjects.time.sum(),
            "age60 = 1, share": subjects.age60.mean(),
        }
        assert column[list(expected)].to_dict() == pytest.approx(expected)


def test_summary_by_numeric_column_splits_at_median_and_counts_missing():
    subjects = pd.DataFrame(
        {"id": range(21), "t": 1.0, "s": 2, "dose": [*range(20), None], "name": list("abcdefg" * 3)}
    )
    subjects = subjects.assign(name=subjects.name + subjects.id.astype(str), age=[None, *range(41, 61)])
    table = gm.read_events(subjects, id="id", time="t", status="s", recurrent=1, terminal=2).summary(by="dose")
    assert table.loc["subjects"].to_dict() == {"dose up to 9.5": 10, "dose above 9.5": 10, "dose missing": 1}
    assert table.iloc[:, 0][["age, mean", "age, SD", "age missing"]].tolist() == pytest.approx([45, 7.5**0.5, 1])
    assert not table.index.str.contains("name").any()


def test_summary_weights_rates_but_not_counts(trial):
    copy_counts = 1 + 3 * ~trial._data.died
    weighted = replace(trial._data, weights=copy_counts * 0.37)
    copies = trial._data.select_subjects(np.repeat(np.arange(len(copy_counts)), copy_counts))
    table, expected = gm.Events(weighted).summary(by="z"), gm.Events(copies).summary(by="z")
    for row in ("terminal events, share", "recurrences per 100 units of person-time", "x, mean"):
        assert table.loc[f"{row} (weighted)"].tolist() == pytest.approx(expected.loc[row].tolist())
    assert table.loc["subjects"].sum() == 400
    expected_curve = SurvfuncRight(copies.exit, copies.died)
    survival = estimate_kaplan_meier(weighted.exit, weighted.died, weighted.relative_weights, expected_curve.surv_times)
    assert survival == pytest.approx(expected_curve.surv_prob)
    assert gm.Events(weighted).to_frame().groupby("id", sort=False).weight.last().tolist() == weighted.weights.tolist()


def test_events_summarises_plots_and_exports_episodes():
    rows = [("a", 1, 1, 0), ("a", 6, 1, 0), ("a", 8, 2, 0), ("b", 4, 1, 1), ("b", 10, 0, 1)]
    frame = pd.DataFrame(rows, columns=["id", "t", "s", "z"])
    data = gm.read_events(frame, id="id", time="t", status="s", recurrent=1, terminal=2)._data
    # a dies during a second stay, and b enters during one.
    ends = {"end": np.array([2.5, np.inf, 5]), "entry_end": np.array([0, 3.0])}
    events = gm.Events(replace(data, recurrences=Recurrences(**vars(data.recurrences) | ends)))

    assert events.summary().value[["episodes", "time in episodes", "person-time at risk"]].tolist() == [4, 7.5, 10.5]
    rates = events.summary(by="z").loc["recurrences per 100 units of person-time at risk"]
    assert rates.tolist() == pytest.approx([200 / 4.5, 100 / 6])
    _, episode_lines = events.plot().axes[0].collections
    assert [tuple(line[:, 0]) for line in episode_lines.get_segments()] == [(1, 2.5), (6, 8), (0, 3), (4, 5)]
    assert events.to_frame().end.tolist() == pytest.approx([2.5, np.nan, np.nan, 3, 5, np.nan], nan_ok=True)


def test_to_frame_round_trips_episodes_and_weights():
    data = gm.load_dataset("prothr")._data
    data = replace(data, weights=1.0 + np.arange(len(data)) % 3)
    codes = {"recurrent": ["recurrence", "episode at entry"], "index_event": "drop", "ties": "recurrence_first"}
    reloaded = read_event_frame(gm.Events(data).to_frame(), end="end", weights="weight", **codes)._data
    assert reloaded.has_same_events(data)
    assert reloaded.weights.tolist() == data.weights.tolist()
