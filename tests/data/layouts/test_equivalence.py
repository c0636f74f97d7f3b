"""All layouts of the same histories give the same events."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gapmed_bayes as gm
from tests.data.helpers import (
    LETTER_OPTIONS,
    STATE_OPTIONS,
    STATUS_OPTIONS,
    build_long_rows,
    build_state_layout,
    iterate_sojourns,
    list_episodes,
    simulate_episode_cohort,
)
from tests.helpers import fit_model, read_event_frame

SUBJECT_STRATEGY = st.lists(
    st.tuples(st.lists(st.integers(1, 90), min_size=1, max_size=5), st.booleans(), st.integers(0, 3)),
    min_size=1,
    max_size=6,
)


def build_two_table_layout(cohort):
    episodes = [(subject.id, *episode) for subject in cohort.itertuples() for episode in subject.episodes]
    events = pd.DataFrame(episodes, columns=["id", "t", "end"]).replace(np.inf, np.nan)
    subjects = cohort[["id", "exit", "died"]]
    return events, {"id": "id", "time": "t", "end": "end", "subjects": subjects, "exit": "exit", "terminal": "died"}


def build_long_layout(cohort):
    exits = pd.DataFrame({"id": cohort.id, "t": cohort.exit, "s": 2 * cohort.died})
    return pd.concat([build_two_table_layout(cohort)[0].assign(s=1), exits]), STATUS_OPTIONS | {"end": "end"}


def build_date_layout(cohort):
    rows, options = build_long_layout(cohort)
    rows["entry"] = pd.Timestamp("2020-02-20") + pd.to_timedelta(rows.id, "D")
    for name in ("t", "end"):
        rows[name] = (rows.entry + pd.to_timedelta(rows[name], "D")).dt.strftime("%d/%m/%Y")
    return rows, options | {"entry": "entry", "time_unit": "days"}


def build_wide_layout(cohort):
    events, _ = build_two_table_layout(cohort)
    wide = events.assign(k=events.groupby("id").cumcount()).pivot(index="id", columns="k")
    wide.columns = [f"{name}{k}" for name, k in wide]
    ends = {name: name.replace("t", "end") for name in wide if name.startswith("t")}
    options = {"id": "id", "exit": "exit", "terminal": "died", "recurrent": list(ends), "end": ends}
    return cohort[["id", "exit", "died"]].join(wide, on="id"), options


def build_at_risk_interval_layout(cohort):
    rows = []
    for id, start, stop, in_episode, is_last, died in iterate_sojourns(cohort):
        if is_last or not in_episode:
            rows.append((id, stop if in_episode else start, stop, 2 * died if is_last else 1))
    options = {"start": "t0", "holes": "episodes", "late_entry": "episode"}
    return pd.DataFrame(rows, columns=["id", "t0", "t", "s"]), STATUS_OPTIONS | options


def build_transition_layout(cohort):
    rows = [
        (id, start, stop, 1 + in_episode, 2 - in_episode if not is_last else 3 if died else "cens")
        for id, start, stop, in_episode, is_last, died in iterate_sojourns(cohort)
    ]
    return pd.DataFrame(rows, columns=["id", "t0", "t", "from", "to"]), STATE_OPTIONS | {"censored": "cens"}


def select_event_columns(events):
    return events.to_frame()[["id", "start", "stop", "event", "x"]]


def compute_effects(events, unit):
    """Return the estimates and intervals of the effects at 24 months, where a month is `unit` long."""
    model = gm.JointModel("trt_ab + age60", gm.Terminal("trt_ab + age60", mediator=f"count + recent({unit!r})"))
    effects = fit_model(model, events).effects("trt_ab", 0, 1, times=[24 * unit])
    return effects.summary()[["estimate", "lower", "upper"]].to_numpy()


@pytest.fixture(scope="module")
def reference_effects(hfaction):
    return compute_effects(hfaction, 1)


@pytest.mark.parametrize(
    "build_layout",
    [
        build_two_table_layout,
        build_long_layout,
        build_date_layout,
        build_wide_layout,
        build_at_risk_interval_layout,
        build_state_layout,
        build_transition_layout,
    ],
)
def test_layouts_recover_simulated_episodes(build_layout):
    cohort = simulate_episode_cohort()
    rows, options = build_layout(cohort)
    data = gm.read_events(rows.sample(frac=1, random_state=1), **options)._data
    entry_end = [subject.episodes[0][1] if subject.enters_in_episode else 0 for subject in cohort.itertuples()]
    assert list_episodes(data) == (
        entry_end,
        [episode for episodes in cohort.episodes for episode in episodes if episode[0] > 0],
    )
    assert (data.exit.tolist(), data.died.tolist()) == (cohort.exit.tolist(), cohort.died.tolist())
    assert data.covariates.constant.entered_in_episode.tolist() == cohort.enters_in_episode.tolist()


@settings(max_examples=30)
@given(
    SUBJECT_STRATEGY,
    st.integers(0, 99),
    st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%d.%m.%y", "%d%b%Y", "%B %d, %Y", "%Y%m%d", None]),
)
def test_layouts_give_same_events_in_any_row_order(subjects, seed, date_format):
    ordered_rows = build_long_rows(subjects)
    rows = ordered_rows.sample(frac=1, random_state=seed)
    recurrences, exits = rows[rows.status == "R"], rows[rows.status != "R"].eval("dead = status == 'D'")
    wide = exits.join(
        recurrences.pivot(index="id", columns="k", values="stop").reindex(columns=range(4)).add_prefix("oi"), on="id"
    )
    entry = pd.Timestamp("2019-12-25") + pd.to_timedelta(rows.id * 40, "D")
    dates = {"entered": entry, "when": entry + pd.to_timedelta(rows.stop, "D")}
    dated_rows = rows.assign(
        **{name: column.dt.strftime(date_format) if date_format else column for name, column in dates.items()}
    )
    reference = gm.read_events(ordered_rows, id="id", time="stop", **LETTER_OPTIONS)
    expected = select_event_columns(reference)
    for events in (
        gm.read_events(rows, id="id", start="start", time="stop", **LETTER_OPTIONS),
        gm.read_events(
            rows.assign(r=rows.status == "R", d=(rows.status == "D") * 1),
            id="id",
            time="stop",
            recurrent="r",
            terminal="d",
        ),
        gm.read_events(rows, id="id", gap="gap", order="k", **LETTER_OPTIONS),
        gm.read_events(ordered_rows, id="id", gap="gap", **LETTER_OPTIONS),
        gm.read_events(recurrences[["id", "stop"]], subjects=exits, id="id", time="stop", exit="stop", terminal="dead"),
        gm.read_events(rows, subjects=exits, id="id", time="stop", exit="stop", **LETTER_OPTIONS),
        gm.read_events(wide, id="id", exit="stop", recurrent=["oi0", "oi1", "oi2", "oi3"], terminal="dead"),
        gm.read_events(dated_rows, id="id", time="when", entry="entered", time_unit="days", **LETTER_OPTIONS),
        read_event_frame(reference.to_frame()),
    ):
        pd.testing.assert_frame_equal(select_event_columns(events), expected)


@settings(max_examples=6)
@given(
    st.sampled_from([1 / 12, 30.4375, 365.25, 86400]), st.sampled_from(["{}", "P-{:05d}", "0{}"]), st.integers(0, 99)
)
def test_effects_are_invariant_to_units_id_format_and_row_order(hfaction, reference_effects, factor, id_format, seed):
    rows = hfaction.to_frame().sample(frac=1, random_state=seed)
    changed = rows.assign(
        id=[id_format.format(code) for code in pd.factorize(rows.id)[0]],
        start=rows.start * factor,
        stop=rows.stop * factor,
    )
    assert compute_effects(read_event_frame(changed), factor) == pytest.approx(reference_effects, abs=2e-4)
