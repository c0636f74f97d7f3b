"""The defaults of markers, intercurrent events and dropout, and the models of them that are refused."""

import numpy as np
import pytest

import gapmed_bayes as gm
from benchmarks.marker_trials import DROPOUT, RECURRENCE, SWITCH, MarkerProcess, read_trial, simulate_tables
from gapmed_bayes.likelihood.intervals import build_nodes
from gapmed_bayes.model.resolved_model import build_covariate_intervals, resolve_model

PROCESS = MarkerProcess(switch_probability=0.5, dropout_hazard=lambda z, frailty: 0.01 + 0 * z)
ROWS, MEASUREMENTS = simulate_tables(PROCESS, 120, seed=1)


def build_design(model, rows=ROWS, measurements=MEASUREMENTS):
    data = read_trial(rows, measurements, switch=True, dropout=True)._data
    return resolve_model(model, data).design, data


def select_data(design, process, data):
    intervals = build_covariate_intervals(design, data)
    return design.select_data(process, data, intervals, design.build_matrix(intervals.table))


def test_every_process_has_all_covariates_and_the_value_at_entry():
    design, _ = build_design(gm.JointModel("z", "z + x"))
    assert design.list_source_columns(design.recurrent[0]) == ["z", "marker_at_entry"]
    for process in (*design.markers, design.dropout):
        assert design.list_source_columns(process) == ["z", "x", "marker_at_entry"]
    assert design.markers[0].spacing == 3


def test_default_formula_has_one_function_of_each_column():
    rows = ROWS.assign(region=ROWS.id % 3)
    design, _ = build_design(gm.JointModel(gm.Recurrent("C(z) + x", strata="region"), "z + bs(x, df=4)"), rows)
    assert design.spec.markers["marker"].formula == "z + bs(x, df=4) + C(region) + marker_at_entry"


def test_equal_baseline_column_replaces_the_value_at_entry():
    at_entry = MEASUREMENTS[MEASUREMENTS.time == 0].marker.to_numpy()
    model = gm.JointModel("z + baseline", markers={"marker": "z"})
    design, _ = build_design(model, ROWS.assign(baseline=3 + at_entry[ROWS.id] / 100))
    assert design.columns == ("baseline", "z")
    assert design.list_source_columns(design.markers[0]) == ["z", "baseline"]


def test_resolving_twice_changes_nothing():
    design, data = build_design(gm.JointModel("z + x"))
    assert resolve_model(design.spec, data).design.spec == design.spec


@pytest.mark.parametrize("time_varying", [True, False])
def test_arm_without_the_event_is_not_at_risk(time_varying):
    design, data = build_design(gm.JointModel("z + x", time_varying=time_varying))
    switch, dropout = design.intercurrent
    assert set(switch.build_risk_intervals(data).subject) == set(ROWS.id[ROWS.z == 0])
    assert design.list_source_columns(switch) == ["x", "marker_at_entry"]
    assert dropout.arms is None
    labels = [design.parameters[index].label for index in design.find_parameter_indices("intercurrent_effect_coef")]
    assert labels == [f"{process}, switch, z = 0" for process in ("recurrence", "death", "dropout", "marker")]


def test_event_in_both_arms_has_a_coefficient_for_each():
    rows = ROWS.assign(z=ROWS.id // 2 % 2)
    design, _ = build_design(gm.JointModel("z"), rows)
    assert [term.arm.levels for term in design.terminal[0].states.state_terms if term.arm] == [(0,), (1,)]


def test_continuous_exposure_has_no_arms():
    design, _ = build_design(gm.JointModel("x + z"))
    assert [hazard.arms for hazard in design.intercurrent] == [None, None]


def test_switch_at_the_time_of_a_recurrence_follows_it():
    design, data = build_design(gm.JointModel("z"))
    switch, recurrence = design.intercurrent[0], design.recurrent[0]
    spans = np.ones(len(design.parameters))
    points, _, events = build_nodes(switch, select_data(design, switch, data), spans)
    count, _ = points.compute_history("")
    assert (count[events > 0] > 0).all()
    points, _, events = build_nodes(recurrence, select_data(design, recurrence, data), spans)
    is_at_switch = (events > 0) & (points.time == data.intercurrent["switch"][points.subject])
    assert is_at_switch.sum() == (ROWS.status == SWITCH).sum()
    assert not recurrence.states.evaluate_features(points)[is_at_switch, 1].any()


def test_recurrence_at_a_visit_precedes_that_measurement_only():
    rows = ROWS.assign(time=ROWS.time.where(ROWS.status != RECURRENCE, 3.0)).drop_duplicates(["id", "time"])
    rows = rows[(rows.status != RECURRENCE) | (rows.groupby("id").time.transform("max") > 3)]
    rows = rows[(rows.status != RECURRENCE) | rows.id.isin(MEASUREMENTS.id[MEASUREMENTS.time == 3])]
    design, data = build_design(gm.JointModel("z"), rows)
    (marker,) = design.markers
    points = marker.find_visits(select_data(design, marker, data))
    count, is_recent = marker.mediator.evaluate_features(points).T
    assert np.array_equal(count, data.recurrence_counts[points.subject])
    assert np.array_equal(is_recent, count * np.isclose(points.time, 3))


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: gm.JointModel("z", markers={"markr": "z"}), "Unknown marker 'markr'. Did you mean 'marker'"),
        (lambda: gm.JointModel("z", intercurrent={"rescue": "z"}), "Unknown intercurrent event 'rescue'"),
        (lambda: gm.JointModel("z", intercurrent={"switch": gm.Intercurrent("z", arms=[1])}), "omits z = 0"),
        (lambda: gm.JointModel("z", intercurrent={"switch": gm.Intercurrent("z", arms=[0, 2])}), "Unknown level of z"),
        (lambda: gm.Marker("z", visits=[3, 3]), "positive and increasing"),
        (lambda: gm.JointModel("z", dropout=gm.Dropout("z", history="in_episode")), "in_episode needs"),
        (lambda: gm.Marker("z", history="aftermath"), "'aftermath' in Marker.history is not supported"),
        (lambda: gm.Dropout("z", history="rate(1)"), r"'rate\(1\)' in Dropout.history is not supported"),
        (lambda: gm.Marker("z + (1 | site)"), "in a Marker is not supported"),
        (lambda: gm.JointModel("z", markers={"marker": gm.Marker("z", spacing=0.001)}), "more than 2,000 visits"),
    ],
)
def test_invalid_model_is_refused(make_model, message):
    with pytest.raises(gm.ModelError, match=message):
        build_design(make_model())


def test_dropout_model_needs_declared_dropout():
    with pytest.raises(gm.ModelError, match="the data declare no dropout"):
        gm.JointModel("z", dropout="z").prior_table(read_trial(ROWS))


@pytest.mark.parametrize(
    ("rows", "measurements", "message"),
    [
        (ROWS[ROWS.status != SWITCH], MEASUREMENTS, "No subject has the intercurrent event 'switch'"),
        (ROWS.replace({"status": {DROPOUT: 0}}), MEASUREMENTS, "No subject drops out"),
        (ROWS, MEASUREMENTS[MEASUREMENTS.time == 0], "never differs from its value at entry"),
    ],
)
def test_process_without_information_is_refused(rows, measurements, message):
    with pytest.raises(gm.DataError, match=message):
        build_design(gm.JointModel("z"), rows, measurements)
