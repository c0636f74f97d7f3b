"""The schedule of a marker's simulated visits, against the visits in the data."""

from dataclasses import replace

import numpy as np
import pytest

import gapmed_bayes as gm
from benchmarks.marker_trials import MarkerProcess, read_trial, simulate_tables
from gapmed_bayes.model.resolved_model import resolve_model
from tests.helpers import allow_fit_warning, fit_model

ROWS, MEASUREMENTS = simulate_tables(MarkerProcess(), 200, seed=1)


def resolve_marker(rows, measurements):
    codes = {"status": "status", "recurrent": 1, "terminal": 2, "assume": "same_time_unit"}
    events = gm.read_events(
        rows, id="id", time="time", measurements=measurements, measurement_time="time", markers=["marker"], **codes
    )
    return resolve_model(gm.JointModel("z"), events._data).design.spec.markers["marker"]


@pytest.mark.parametrize("visits", [(3,), (12,), (3, 6, 9), (3, 6, 9, 12, 24, 36)])
def test_default_schedule_follows_visits_that_stop_or_become_sparser(visits):
    assert resolve_marker(ROWS, MEASUREMENTS[MEASUREMENTS.time.isin([0, *visits])]).visits == visits


@pytest.mark.parametrize("is_irregular", [False, True])
def test_default_schedule_is_the_median_spacing_if_visits_go_on(is_irregular):
    marker = resolve_marker(*simulate_tables(MarkerProcess(has_irregular_visits=is_irregular), 400, seed=2))
    assert marker.visits is None
    assert marker.spacing == pytest.approx(3, rel=0.06)


def test_marker_with_one_visit_stays_at_that_value():
    """Death depends on one normal change, which is measured at month 3 and holds until month 20."""
    model = gm.JointModel(
        gm.Recurrent("z", cuts=[]),
        gm.Terminal("z", cuts=[], mediator=None),
        frailty="none",
        markers={"cd4": gm.Marker("z", spacing=3, visits=[3])},
    )
    values = {"recurrent_rate": 0.1, "recurrent_coef": 0, "terminal_rate": 0.03, "terminal_coef": 0}
    values |= {"marker_effect_coef": [0, -0.01], "marker_coef": [0, 70], "marker_autocorrelation": 0.5}
    values |= {"marker_sd": 1e-3, "marker_subject_sd": 0}
    setting = gm.Setting(model, values, {"z": lambda u: (u < 0.5) * 1, "cd4_at_entry": 300}, 20)
    total = setting.effects("z", 0, 1, times=[20]).summary().query("effect == 'TE'").estimate.item()
    assert total == pytest.approx(np.exp(-0.03 * (3 + 17 * np.exp(-0.7))) - np.exp(-0.6), abs=1e-5)
    assert set(setting.simulate(50, seed=1)._data.markers["cd4"].time) == {0, 3}


@allow_fit_warning
def test_effects_warn_of_a_schedule_unlike_the_data_and_need_the_exposure_in_the_marker():
    terminal = gm.Terminal("z + x", mediator="count")
    model = gm.JointModel("z + x", terminal, markers={"marker": gm.Marker("z", spacing=12)})
    fit = fit_model(model, read_trial(ROWS, MEASUREMENTS), draws=10)
    (warning,) = (text for text in fit.effects("z", 0, 1, times=[6]).warnings if "schedule" in text)
    assert "measure 'marker' 3 times by time 42, and the data 14.0 times" in warning
    with pytest.raises(gm.ModelError, match="The formula of the marker 'marker' lacks the exposure 'x'"):
        fit.effects("x", 0, 1, times=[6], progress=False)

    data = fit.events._data
    history = data.select_subjects(np.flatnonzero(~data.died)[:1])
    measurements = history.markers["marker"]
    extreme = replace(
        history, markers={"marker": replace(measurements, value=measurements.value + 50 * measurements.time)}
    )
    with pytest.raises(gm.ModelError, match=r"marker = .* is outside the observed range"):
        fit.predict(gm.Events(extreme), times=[47])
