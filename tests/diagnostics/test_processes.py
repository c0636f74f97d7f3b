"""Checks, comparison, refits and studies of a model with a marker, an intercurrent event and dropout."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import gapmed_bayes as gm
from gapmed_bayes.data.measurements import Measurements
from gapmed_bayes.diagnostics import comparison, sensitivity, suites, total_effect
from gapmed_bayes.diagnostics.marker_course import MarkerCourse
from gapmed_bayes.model.resolved_model import resolve_model
from tests.diagnostics.helpers import PROCESS_MODEL, PROCESS_SETTING
from tests.helpers import allow_fit_warning, fit_model

pytestmark = allow_fit_warning

PROCESS_CHECKS = {"predicted course of w", "predicted incidence of switch", "predicted incidence of dropout"}


@pytest.fixture(scope="module")
def process_fit():
    return fit_model(PROCESS_MODEL, PROCESS_SETTING.simulate(300, seed=1), draws=25)


@pytest.fixture(scope="module")
def posterior(process_fit):
    return process_fit._first_posterior


@pytest.fixture
def list_failures(monkeypatch):
    monkeypatch.setattr(suites, "_REPLICA_COUNT", 99)

    def list_failed_checks(posterior):
        results = [each for each in suites.run_replica_checks(posterior, "z") if each.name in PROCESS_CHECKS]
        assert len(results) == len(PROCESS_CHECKS)
        return {each.name for each in results if each.verdict != "pass"}

    return list_failed_checks


def shift_parameters(posterior, shifts):
    offset = [shifts.get(str(name), 0) for name in posterior.model.names]
    assert np.count_nonzero(offset) == len(shifts)
    return replace(posterior, parameter_vectors=posterior.parameter_vectors + offset)


def test_checks_pass_with_missed_visits(posterior, list_failures):
    complete = posterior.data.markers["w"]
    is_kept = complete.is_entry | (np.random.default_rng(0).random(len(complete.time)) < 0.4)
    incomplete = Measurements(complete.subject[is_kept], complete.time[is_kept], complete.value[is_kept])
    assert not list_failures(replace(posterior, data=replace(posterior.data, markers={"w": incomplete})))


@pytest.mark.parametrize(
    ("shifts", "expected"),
    [
        ({"marker_coef[w, z]": 0.4, "dropout_coef[z]": -2.5}, {"course of w", "incidence of dropout"}),
        ({"marker_log_sd[w]": -0.4, "history_coef[switch, any]": -3}, {"course of w", "incidence of switch"}),
    ],
)
def test_checks_fail_on_a_misfit(posterior, list_failures, shifts, expected):
    assert list_failures(shift_parameters(posterior, shifts)) >= {f"predicted {name}" for name in expected}


def test_replicas_are_interpolated_to_irregular_visits(posterior):
    """If the change from entry equals the time, so must the mean of the data and that of a replica."""
    subject_count, rng = len(posterior.data), np.random.default_rng(0)

    def make_trial(times):
        subjects, times = np.repeat(np.arange(subject_count), len(times)), np.tile(times, subject_count)
        return replace(posterior.data, markers={"w": Measurements(subjects, times, times)})

    data, replica = make_trial([0.0, 4, 8, 13]), make_trial(np.arange(0.0, 18, 3))
    course = MarkerCourse(posterior.design.markers[0], data, [np.ones(subject_count, bool)], rng)
    for trial in (data, replica):
        assert course.compute_moments(trial)[0, 0] == pytest.approx([4, 8, 13])


def test_marker_curves_match_the_data(process_fit, posterior):
    curves = process_fit.marker_curves(progress=False)
    table = curves.summary()
    measurements = posterior.data.markers["w"]
    is_treated = posterior.data.get_entry_covariates().z.to_numpy()[measurements.subject] == 1
    expected = measurements.change[is_treated & (measurements.time == 6)]
    row = table.query("arm == 'z = 1' and time == 6").iloc[0]
    assert (row.visits, row.observed) == (len(expected), pytest.approx(expected.mean()))
    assert table.observed.between(table.lower, table.upper).mean() > 0.85
    assert table.estimate.iloc[-1] in [line.get_ydata()[-1] for line in curves.plot().axes[0].lines]


def test_marker_curves_need_markers(fit):
    with pytest.raises(gm.ModelError, match="no markers"):
        fit.marker_curves()


def test_model_free_effect_says_that_its_estimand_differs(process_fit, posterior):
    effects = process_fit.effects("z", 0, 1, times=[12], progress=False)
    assert total_effect.check_total_effect(posterior, effects._effect_draws).verdict == "skipped"
    with pytest.warns(gm.FitWarning, match=r"switch \(treatment policy\).*dropout as independent censoring"):
        effects.model_free_total()


def test_fits_with_other_processes_are_not_compared(posterior):
    other = replace(posterior, data=replace(posterior.data, intercurrent={}))
    with pytest.raises(gm.ModelError, match=r"Only one has a likelihood for '?switch"):
        comparison.compare_posteriors({"first": posterior, "second": other}, None, None, print)


def test_variants_drop_the_priors_that_they_lack(posterior):
    prior = gm.Prior("Normal", mu=0, sigma=1)
    spec = PROCESS_MODEL.replace(priors={f"{name}_loading": prior for name in ("marker", "intercurrent", "dropout")})
    (variant,) = sensitivity.build_variants(
        spec, sensitivity.SensitivityRequest(to="frailty", values=["none"])
    ).values()
    assert not resolve_model(variant, posterior.data).design.spec.priors


def test_another_exposure_gets_its_own_arms(process_fit):
    effects = process_fit.effects("w_at_entry", 0, 1, times=[6], progress=False)
    design = effects._posteriors[0].design
    switch = design.intercurrent[0]
    assert (design.spec.exposure, switch.arms) == ("w_at_entry", None)
    assert "z" in design.list_source_columns(switch)


def test_study_covers_each_share_and_resumes(process_fit, tmp_path):
    setting = process_fit.to_setting().replace(values={"marker_coef": {"w, z": 0}})
    request = {"exposure": "z", "reference": 0, "comparison": 1, "times": [6]}
    study = gm.Study(setting, n=300, replicates=1, effects=request, fit={"method": "ml", "draws": 10})
    with ThreadPoolExecutor(1) as executor:
        result = study.run(tmp_path, executor=executor, progress=False)
        resumed = study.run(tmp_path, executor=executor, progress=False)
    shares = result.summary().query("effect == 'NIE'").set_index("via")
    assert list(shares.index) == ["all", "recurrence", "w"]
    assert shares.coverage.notna().all()
    assert shares.true.w == pytest.approx(0, abs=1e-9)
    assert resumed.estimates().equals(result.estimates())
