"""The target population: subsets, assigned values, weights and covariate paths."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.data.covariates import CovariateIntervals, Covariates
from gapmed_bayes.effects.population import describe_exact_value_pairs
from gapmed_bayes.effects.request import Request
from tests.cases import CASES
from tests.effects.helpers import (
    TERMINAL_OPTIONS,
    VALID_COVARIATES,
    estimate_total_effect,
    estimate_with_at,
    fit_count_model,
)
from tests.helpers import allow_fit_warning, fit_model, read_event_frame
from tests.public_data import load_dataset

PATHS = pd.DataFrame({"id": range(4), "start": 0, "stop": 5, "w": [0.2, 0.2, 0.9, 0.9]})
SUBJECTS = pd.DataFrame({"id": [2, 3], "dose": 10})


@pytest.fixture(scope="module")
def time_varying_fit(coded_rows):
    """Fit a model whose covariate w equals x, plus 0.01 from time 0.3."""
    coded_rows = coded_rows.assign(w=coded_rows.x + 0.01 * (coded_rows.start >= 0.3))
    split = coded_rows[(coded_rows.start < 0.3) & (coded_rows.stop > 0.3)]
    halves = [split.assign(stop=0.3, event="censored"), split.assign(start=0.3, w=split.w + 0.01)]
    model = gm.JointModel("z + w + dose", gm.Terminal("z + w", **TERMINAL_OPTIONS))
    return fit_model(model, read_event_frame(pd.concat([coded_rows.drop(split.index), *halves])), draws=10)


def test_effects_average_over_weighted_population(rows):
    rows = rows.assign(w=np.where(rows.x > 0.5, 5.0, 1.0))
    fit, subjects = fit_count_model("z + x", rows, weights="w"), rows.groupby("id").first()

    def estimate_survival(**options):
        return fit.effects("z", 0, 1, times=[1], **options).curves().estimate

    expected, renamed = estimate_survival(), subjects.rename(columns={"w": "survey_weight"})
    assert estimate_survival(population=subjects).tolist() == pytest.approx(expected.tolist(), abs=1e-9)
    assert estimate_survival(population=renamed, population_weights="survey_weight").equals(expected)
    unweighted = fit.effects("z", 0, 1, times=[1], population=renamed)
    assert (unweighted.curves().estimate - expected).min() > 0.02
    assert "population_weights='survey_weight'" in " ".join(unweighted.warnings)


def test_effects_does_not_validate_unused_values(stratified_fit):
    population = pd.DataFrame([VALID_COVARIATES, VALID_COVARIATES | {"x": 999, "sex": "M"}]).assign(
        z=np.nan, dose="none"
    )
    assert estimate_total_effect(
        stratified_fit, population=population, subset={"sex": "F"}, at={"dose": 10}
    ) == pytest.approx(estimate_with_at(stratified_fit, VALID_COVARIATES))


def test_population_requires_one_row_per_subject(stratified_fit, coded_rows):
    with pytest.raises(gm.DataError, match="one row for each subject"):
        estimate_total_effect(stratified_fit, population=coded_rows)


def test_exposure_matches_formula_columns_case_insensitively(trial):
    same_case, mixed_case = (
        fit_model(gm.JointModel(formula, gm.Terminal("z", **TERMINAL_OPTIONS)), trial, "ml") for formula in ("z", "Z")
    )
    assert estimate_total_effect(mixed_case, 2) == pytest.approx(estimate_total_effect(same_case, 2), abs=5e-4)


@pytest.mark.parametrize(
    ("population", "paths"),
    [
        (SUBJECTS, PATHS),
        (SUBJECTS.set_index("id"), PATHS.set_index("id")),
        (SUBJECTS.rename(columns={"id": "ID"}), PATHS.astype({"id": str})),
        (SUBJECTS.rename(columns={"id": "pid"}).set_index("pid"), PATHS.astype({"id": float})),
        (SUBJECTS, pd.concat([PATHS.assign(start=5, stop=9, w=999), PATHS])),
    ],
)
def test_paths_are_matched_to_subjects_by_id(time_varying_fit, population, paths):
    expected = estimate_total_effect(time_varying_fit, 2, at={"w": 0.9, "dose": 10})
    assert estimate_total_effect(time_varying_fit, 2, population=population, paths=paths) == pytest.approx(
        expected, abs=5e-4
    )
    assert abs(estimate_total_effect(time_varying_fit, 2, at={"w": 0.2, "dose": 10}) - expected) > 5e-3


@pytest.mark.parametrize(
    ("population", "paths", "message"),
    [
        (SUBJECTS, PATHS.assign(w=999), "paths: w = 999 is outside"),
        (SUBJECTS, PATHS.assign(w=np.nan), "'w' is missing for subjects 2, 3"),
        (SUBJECTS, PATHS.assign(w="high"), "not a number"),
        (SUBJECTS, PATHS[:3], "do not for subjects 3"),
        (SUBJECTS, pd.concat([PATHS, PATHS]), "without holes"),
        (SUBJECTS, pd.concat([PATHS.assign(stop=1, dose=0), PATHS.assign(start=1, dose=10)]), "did not in the fit"),
        (SUBJECTS.rename(columns={"id": "pid"}), PATHS, "needs a column 'id'"),
        (SUBJECTS.assign(id=[2, None]), PATHS, "id is missing"),
    ],
)
def test_effects_rejects_invalid_paths(time_varying_fit, population, paths, message):
    with pytest.raises((gm.DataError, gm.ModelError), match=message):
        estimate_total_effect(time_varying_fit, 2, population=population, paths=paths)


def test_subset_at_and_population_give_consistent_effects(laplace_fit):
    def compute_estimates(**target):
        return laplace_fit.effects("z", 0, 1, times=[2], **target).summary().estimate.to_numpy()

    subjects = laplace_fit.events.to_frame().groupby("id").first()
    assert compute_estimates(subset={"old": True}) == pytest.approx(
        compute_estimates(population=subjects[subjects.old])
    )
    at_high_x = compute_estimates(at={"x": 0.9})
    assert at_high_x == pytest.approx(compute_estimates(population=pd.DataFrame({"x": [0.9]})))
    assert abs(at_high_x - compute_estimates(at={"x": 0.1}))[0] > 0.02


@allow_fit_warning
def test_effects_accepts_three_level_exposure_absent_from_population():
    fit = fit_model("chemo + dukes", load_dataset("readmission"))
    population = pd.DataFrame({"chemo": ["Treated"]})
    total = {
        comparison: fit.effects("dukes", "A-B", comparison, times=[730], population=population).summary().estimate[2]
        for comparison in "CD"
    }
    assert total["D"] < total["C"] < 0


def test_time_varying_covariates_require_paths_or_carry_forward():
    case = CASES["time-varying"]
    fit = fit_model(case.model, case.setting.simulate(500, seed=1), "ml")
    subjects = fit.events.to_frame().groupby("id").first().reset_index()
    before, after = (
        subjects.assign(start=0.0, stop=subjects.change, w=subjects.w0),
        subjects.assign(start=subjects.change, stop=2.5, w=subjects.w1),
    )
    with pytest.raises(gm.ModelError, match="carry_forward"):
        fit.effects("z", 0, 1, times=[2])
    with pytest.raises(gm.DataError, match="without holes"):
        fit.effects("z", 0, 1, times=[2], paths=before)
    with pytest.raises(gm.DataError, match="exposure 'w' changes within subjects"):
        fit.effects("w", 0.2, 0.8, times=[2])
    estimates, paths = fit.summary().estimate, pd.concat([after, before])
    values = {name: estimates.filter(like=name).tolist() for name in case.values}
    expected = gm.Setting(case.model, values, paths, 2.5).effects("z", 0, 1, times=[2]).summary().estimate
    actual = fit.effects("z", 0, 1, times=[2], paths=paths, extrapolate=True)  # some values of w came after exit
    assert actual.summary().estimate.tolist() == pytest.approx(expected.tolist(), abs=3e-4)


def test_two_values_of_a_measurement_get_a_note_that_they_are_no_range():
    table = pd.DataFrame({"age": np.repeat(np.arange(50, 90), 2), "stage": np.arange(80) % 4})
    sample = Covariates.from_intervals(CovariateIntervals.from_constant(table), has_start_times=False)

    def list_notes(**subset):
        return describe_exact_value_pairs(sample, Request(exposure="z", reference=0, comparison=1, subset=subset))

    (note,) = list_notes(age=[65, 80])
    assert "only the 4 subjects whose age is exactly 65 or 80" in note
    assert list_notes(age=[65, 66]) == list_notes(stage=[0, 3]) == list_notes(age={"at_least": 65, "at_most": 80}) == []
