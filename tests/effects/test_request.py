"""Validation of a request's exposure, times and covariate values."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.effects.helpers import VALID_COVARIATES, estimate_total_effect, estimate_with_at
from tests.helpers import fit_model, read_event_frame


def estimate_with_population(fit, values, time=0.4, **options):
    return estimate_total_effect(fit, time, population=pd.DataFrame([values]), **options)


def predict_from_history(fit, values, time=0.4, **options):
    history = pd.DataFrame([{"id": 1, "stop": 0.1, "event": "censored", "z": 1, **values}])
    return fit.predict(read_event_frame(history, start=None), times=[time], **options).estimate[0]


@pytest.mark.parametrize("estimate", [estimate_with_at, estimate_with_population, predict_from_history])
class TestCovariateValidation:
    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"x": 999}, "x = 999 is outside the observed range"),
            ({"x": -1}, "x = -1 is outside the observed range"),
            ({"x": "high"}, "'high' is not a number"),
            ({"sex": "X"}, "Unknown level 'X'"),
            ({"dose": 15}, "Unknown level 15"),
            ({"site": 2}, "Unknown level 2"),
        ],
    )
    def test_rejects_values_outside_fitted_data(self, stratified_fit, estimate, change, message):
        with pytest.raises(gm.ModelError, match=message):
            estimate(stratified_fit, VALID_COVARIATES | change)

    @pytest.mark.parametrize("change", [{"x": np.nan}, {"x": np.inf}, {"sex": None}, {"dose": 15}])
    def test_extrapolate_skips_only_range_validation(self, stratified_fit, estimate, change):
        with pytest.raises((gm.DataError, gm.ModelError), match=r"missing|finite|level|^at"):
            estimate(stratified_fit, VALID_COVARIATES | change, extrapolate=True)

    def test_rejects_time_beyond_follow_up_of_requested_stratum(self, stratified_fit, estimate):
        with pytest.raises(gm.ModelError, match=r"stratum site = 0, which runs from 0 to 0\.5"):
            estimate(stratified_fit, VALID_COVARIATES | {"site": 0}, 2)
        assert np.isfinite(estimate(stratified_fit, VALID_COVARIATES, 2))
        assert np.isfinite(estimate(stratified_fit, VALID_COVARIATES | {"site": 0, "x": 1.1}, 2, extrapolate=True))


def test_default_times_stay_within_stratum_follow_up(stratified_fit):
    assert stratified_fit.effects("z", 0, 1).draws.time.max() == 0.5
    assert stratified_fit.effects("z", 0, 1, subset={"site": 1}).draws.time.max() > 1
    with pytest.raises(gm.ModelError, match="stratum site = 0"):
        stratified_fit.effects("site", True, False, times=[2], subset={"site": 1})


def test_effects_accepts_zero_unsorted_and_cut_point_times(fit):
    table = fit.effects("z", 0, 1, times=[2, 0, 1]).summary()
    assert table.time[:3].tolist() == [0, 1, 2]
    assert (table.query("time == 0")[["estimate", "lower", "upper"]].abs() < 1e-12).all(axis=None)


@pytest.mark.parametrize(("formula", "contrast"), [("C(z) + x", ("z", 0, 0.5)), ("arm + x", ("arm", "a", "c"))])
def test_effects_rejects_unseen_exposure_level(trial, formula, contrast):
    rows = trial.to_frame()
    model = gm.JointModel(formula, time_varying=False)
    fit = fit_model(model, read_event_frame(rows.assign(arm=np.where(rows.z, "b", "a"))))
    with pytest.raises(gm.ModelError, match="level"):
        fit.effects(*contrast, times=[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"exposure": "old"}, "in no formula"),
        ({"times": [9]}, "beyond the follow-up, which runs from 0 to 3"),
        ({"comparison": 2}, "observed range, 0 to 1"),
        ({"comparison": "yes"}, "not a number"),
        ({"times": [-1]}, "none below 0"),
        ({"times": np.arange(2000) / 1000}, "limit on requested times"),
        ({"scale": "rsmt"}, "Did you mean 'rmst'"),
        ({"decompositon": "average"}, "Did you mean 'decomposition'"),
        ({"at": {"z": 1}}, "cannot set the exposure"),
        ({"subset": {"olde": True}}, "Did you mean 'old'"),
        ({"population": pd.DataFrame({"y": [1]})}, "Unknown column 'x'"),
        ({"level": 95}, "level"),
    ],
)
def test_effects_rejects_invalid_requests(laplace_fit, arguments, message):
    with pytest.raises(gm.ModelError, match=message):
        laplace_fit.effects(**{"exposure": "z", "reference": 0, "comparison": 1, "times": [1]} | arguments)


def test_extrapolate_allows_out_of_range_time_and_exposure(laplace_fit):
    assert laplace_fit.effects("z", 0, 2, times=[5], extrapolate=True).summary().estimate[0] > 0
