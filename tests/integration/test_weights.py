"""Tests of subject weights."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.simulation.datasets import estimate_kaplan_meier
from tests.helpers import allow_fit_warning, fit_model, read_event_frame
from tests.settings import RARE_DEATH_SETTING, simulate_case_cohort


def test_fit_with_integer_weights_matches_duplicated_subjects():
    rows = RARE_DEATH_SETTING.simulate(300, seed=1).to_frame()
    rows["w"] = 1 + 2 * (rows.x > 0.5)
    duplicated_rows = pd.concat([rows.assign(id=rows.id + 1000 * copy)[rows.w > copy] for copy in range(3)])
    weighted = fit_model(RARE_DEATH_SETTING.model, read_event_frame(rows, weights="w"), "ml")
    unweighted = fit_model(RARE_DEATH_SETTING.model, read_event_frame(duplicated_rows), "ml")
    assert weighted.summary().estimate.tolist() == pytest.approx(unweighted.summary().estimate.tolist(), rel=1e-3)
    for options in ({}, {"subset": {"site": "north"}}):
        actual, expected = (
            fit.effects("z", 0, 1, times=[2], **options).curves().estimate for fit in (weighted, unweighted)
        )
        assert actual.tolist() == pytest.approx(expected.tolist(), abs=5e-4)


def test_fit_is_invariant_to_scaling_of_weights(trial):
    rows = simulate_case_cohort(600, 1)
    unscaled, scaled = (
        fit_model(RARE_DEATH_SETTING.model, read_event_frame(rows.assign(w=rows.w * factor), weights="w"))
        for factor in (1, 1024)
    )
    pd.testing.assert_frame_equal(unscaled.summary(), scaled.summary())
    equally_weighted = read_event_frame(trial.to_frame().assign(w=4), weights="w")
    pd.testing.assert_frame_equal(fit_model("z", equally_weighted).summary(), fit_model("z", trial).summary())


@pytest.mark.slow
def test_weighted_fit_sd_matches_sampling_sd(monkeypatch):
    monkeypatch.setattr(gm.Fit, "_warn_failed_checks", lambda fit: fit)  # no assertion uses the default checks
    names = ["recurrent_coef[z]", "terminal_coef[z]", "mediator_coef[count]", "frailty_scale"]
    samples = [read_event_frame(simulate_case_cohort(1500, seed), weights="w") for seed in range(60)]
    tables = [fit_model(RARE_DEATH_SETTING.model, events, "ml", draws=100).summary().loc[names] for events in samples]
    empirical_sd = np.std([table.estimate for table in tables], axis=0)
    estimated_sd = np.mean([table.sd for table in tables], axis=0)
    assert estimated_sd == pytest.approx(empirical_sd, rel=0.25)
    for method in ("nuts", "laplace"):
        sds = fit_model(RARE_DEATH_SETTING.model, samples[0], method, draws=1000).summary().sd[names]
        assert sds.tolist() == pytest.approx(tables[0].sd.tolist(), rel=0.2)


@allow_fit_warning
@pytest.mark.slow
def test_checks_and_compare_use_weights(tmp_path):
    rows = simulate_case_cohort(1500, 1)
    events = read_event_frame(rows, weights="w")
    fit = fit_model(RARE_DEATH_SETTING.model, events, draws=200)
    effects = fit.effects("z", 0, 1, times=[2])
    checks = fit.check(effects)
    assert [check.name for check in checks if check.verdict in ("fail", "skipped")] == []
    true_survival = RARE_DEATH_SETTING.effects("z", 0, 1, times=[2.5]).curves().estimate
    observed = checks["predicted survival"].table.groupby("arm")["observed"].last()
    assert observed.tolist() == pytest.approx(true_survival.iloc[[0, -1]].tolist(), abs=0.06)
    fit_without_frailty = fit_model(RARE_DEATH_SETTING.model.replace(frailty="none"), events)
    table = gm.compare({"true model": fit, "no frailty": fit_without_frailty}, folds=3, progress=False)
    assert table.index[0] == "true model"
    weights = events._data.relative_weights
    assert table.elpd["true model"] == pytest.approx(
        fit.log_likelihood().mean(["chain", "draw"]).values @ weights, rel=0.02
    )
    with pytest.raises(gm.ModelError, match="same weights"):
        gm.compare([fit, fit_model(RARE_DEATH_SETTING.model, read_event_frame(rows))])
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(
        gm.load_fit(tmp_path / "fit.nc").effects("z", 0, 1, times=[2]).summary(), effects.summary()
    )


def test_kaplan_meier_applies_weights():
    time, died, weights = np.array([1, 2, 2, 3.0]), np.array([True, True, False, True]), np.array([1, 2, 3, 4.0])
    assert estimate_kaplan_meier(time, died, weights, np.array([0.5, 1, 2.5, 3])) == pytest.approx([1, 0.9, 0.7, 0])
