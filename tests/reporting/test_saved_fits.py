"""Saved fits, including those of earlier releases, give the same results."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.helpers import allow_fit_warning, fit_model, read_event_frame

COUNT_MODEL = gm.JointModel("z + x", gm.Terminal("z + x", mediator="count"))


def read_expected(root, name):
    return json.loads((root / f"tests/reference/fit_v1_{name}.json").read_text())


def test_imputations_with_different_zero_weights_are_pooled_and_saved(trial, tmp_path):
    rows = trial.to_frame()
    imputations = [read_event_frame(rows.assign(w=1 * (rows.id % 5 != remainder)), weights="w") for remainder in (0, 1)]
    fit = fit_model(COUNT_MODEL, imputations)
    assert len(fit.frailties()) == 400
    assert fit.log_likelihood().isnull().mean(["draw", "subject"]).values.tolist() == [0.2, 0.2]
    fit.save(tmp_path / "fit.nc")
    tables = [each.effects("z", 0, 1, times=[1]).summary() for each in (fit, gm.load_fit(tmp_path / "fit.nc"))]
    pd.testing.assert_frame_equal(*tables)
    with pytest.raises(gm.DataError, match="same subjects"):
        fit_model(COUNT_MODEL, [imputations[0], read_event_frame(rows.query("id < 100").assign(w=1), weights="w")])


def test_load_fit_propagates_warning_raised_as_error(root):
    with warnings.catch_warnings(action="error"), pytest.raises(gm.FitWarning, match="keeps that meaning"):
        gm.load_fit(root / "tests/reference/fit_v1_levels.nc")


@allow_fit_warning
@pytest.mark.parametrize("name", ["scalings", "basis"])
def test_load_fit_reproduces_likelihood_of_misread_transforms(name, root, tmp_path):
    expected = read_expected(root, name)
    gm.load_fit(root / f"tests/reference/fit_v1_{name}.nc").save(tmp_path / "again.nc")
    fit = gm.load_fit(tmp_path / "again.nc")
    assert fit.summary().estimate.tolist() == pytest.approx(list(expected["parameters"].values()))
    assert fit.log_likelihood().sum("subject").values.ravel() == pytest.approx(expected["log_likelihood"], abs=1e-5)
    assert np.isfinite(fit.effects("z", 0, 1, times=[0.5]).summary().estimate).all()


@allow_fit_warning
def test_effects_rejects_setting_column_of_misread_basis(root):
    fit = gm.load_fit(root / "tests/reference/fit_v1_basis.nc")
    with pytest.raises(gm.ModelError, match="misread a basis of 'p q'"):
        fit.effects("z", 0, 1, times=[0.5], at={"p q": -1})


@allow_fit_warning
def test_load_fit_writes_shared_scale_into_formula(root):
    fit = gm.load_fit(root / "tests/reference/fit_v1_misread.nc")
    assert f"I((`p q` - {fit.events.covariates['p.q'].mean():.6f}"[:-1] in fit.model.recurrent[""].formula


def test_load_fit_without_design_keeps_draws_data_and_summary(root):
    with pytest.warns(gm.FitWarning, match="only its draws, data and summary"):
        fit = gm.load_fit(root / "tests/reference/fit_v1_partial.nc")
    expected = {
        name: value for name, value in read_expected(root, "partial")["parameters"].items() if "_sd" not in name
    }
    assert fit.summary().estimate.to_dict() == pytest.approx(expected)
    assert (fit.events.n_subjects, fit.idata["posterior"].sizes["draw"]) == (60, 10)
    with pytest.raises(gm.ModelError, match="refit"):
        fit.effects("z", 0, 1)
