import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.diagnostics import influence, influence_candidates
from tests.helpers import fit_model, read_event_frame


@pytest.mark.slow
def test_influence_check_detects_subject_with_50_recurrences(tmp_path):
    rows = gm.paper_setting("I").simulate(300, seed=1).to_frame()
    outlier = pd.DataFrame({"id": 987654, "stop": np.linspace(0.05, 3, 51), "event": "recurrence", "z": 1, "x": 0.5})
    outlier.loc[50, "event"] = "censored"
    events = read_event_frame(pd.concat([rows, outlier]), start=None)
    default = fit_model("z + x", events, draws=250).effects("z", 0, 1, times=[1])
    assert default.draws.NIE.mean() > 0.01

    count_model = gm.JointModel("z + x").with_terminal(mediator="count")
    fit = fit_model(count_model, events, draws=250)
    effects = fit.effects("z", 0, 1, times=[1])
    checks = fit.check(effects)
    check = checks["influence"]
    assert effects.draws.NIE.mean() < 0
    assert check.failed
    assert "By id: 987654. Add bend(count)" in check.sentence
    assert "987654" not in gm.Checks([check]).summary().to_csv()
    without_outlier = fit_model(count_model, read_event_frame(rows), draws=250).effects("z", 0, 1, times=[1])
    leave_out_nie = check.table.estimate[check.table.subjects == (987654,)].item()
    assert leave_out_nie == pytest.approx(without_outlier.draws.NIE.mean().item(), abs=0.015)
    fit.report(tmp_path / "report.html", effects, checks=checks)
    assert "987654" not in re.sub('src="[^"]*"', "", (tmp_path / "report.html").read_text("utf-8"))


@pytest.mark.parametrize(("shift", "needs_refit"), [(0.5, False), (1.5, False), (3.5, True)])
def test_leave_out_weights_recover_known_shift_or_ask_for_refit(shift, needs_refit):
    """Removing the log-likelihood −shift·x moves the mean of a standard normal by `shift`."""
    draws = np.random.default_rng(1).normal(size=4000)
    weights = influence._compute_leave_out_weights(-shift * draws)
    assert (weights is None) == needs_refit
    assert needs_refit or weights @ draws == pytest.approx(shift, abs=0.15)


def test_predicted_shift_agrees_with_importance_sampling(fit, effects, monkeypatch):
    """Importance sampling's own error is up to 0.04 SD."""
    posterior, effect_draws = fit._first_posterior, effects._effect_draws
    expected = influence.check_influence(posterior, effect_draws).table
    monkeypatch.setattr(influence, "_compute_leave_out_weights", lambda log_likelihood: None)
    monkeypatch.setattr(influence, "_MAX_PREDICTED_SHIFT", np.inf)
    actual = influence.check_influence(posterior, effect_draws).table
    assert expected.shift_in_sds.abs().max() > 0.3
    assert actual.shift_in_sds.to_numpy() == pytest.approx(expected.shift_in_sds.to_numpy(), rel=0.2, abs=0.1)


def test_predicted_shift_of_a_product_includes_its_curvature():
    draws = np.random.default_rng(1).normal(size=(20_000, 3)) * [1, 2, 3]
    mode_shift = np.array([2.0, 3.0, 0.0])
    optimizer = SimpleNamespace(posterior=SimpleNamespace(draws=draws), compute_mode_shift=lambda group: mode_shift)
    product = draws[:, 0] * draws[:, 1]
    assert influence._predict_shift(optimizer, product, (0,)) == pytest.approx(2 * 3, abs=0.4)
    mode_shift[0] = 12
    assert influence._predict_shift(optimizer, product, (0,)) == np.inf


def test_screening_keeps_the_subjects_whose_log_likelihoods_vary_most(fit, monkeypatch):
    monkeypatch.setattr(influence_candidates, "_SEARCH_SUBJECT_COUNT", 60)
    subjects = influence_candidates.CandidateSearch(fit._first_posterior).screened_subjects
    variances = fit.log_likelihood().var(["chain", "draw"]).values
    assert len(subjects) == 60
    assert set(np.argsort(variances)[-6:]) < set(subjects)
