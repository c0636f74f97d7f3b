import arviz as az
import numpy as np
import pytest

import gapmed_bayes as gm
from gapmed_bayes.diagnostics import comparison, sensitivity
from tests.cases import CASES
from tests.helpers import allow_fit_warning, fit_model


@allow_fit_warning
def test_compare_matches_arviz(fit, trial):
    other = fit.model.replace(frailty="none").fit(trial, seed=1, progress=False)
    fits = {"frailty": fit, "none": other}
    actual, expected = (
        gm.compare(fits, progress=False),
        az.compare({name: candidate.idata for name, candidate in fits.items()}, round_to="none"),
    )
    assert list(actual.index) == list(expected.index)
    assert actual.elpd.tolist() == pytest.approx(expected.elpd.tolist(), abs=1)
    assert actual.weight.tolist() == pytest.approx(expected.weight.tolist(), abs=0.02)
    assert fit.idata.log_likelihood["events"].sizes["subject"] == 400
    assert len(az.plot_trace(fit.idata, var_names=["terminal_coef"]).viz["figure"].item().axes) >= 2


def test_kfold_elpd_matches_importance_sampling(gamma_fit, monkeypatch):
    posterior = gamma_fit._posteriors[0]
    psis_scores, kfold_scores = (
        comparison.compute_psis_scores(posterior),
        comparison.compute_loo_scores(posterior, 10, None),
    )
    assert kfold_scores.refitted == 600
    assert kfold_scores.elpd.sum() == pytest.approx(psis_scores.elpd.sum(), abs=8)
    assert kfold_scores.elpd.sum() < psis_scores.in_sample
    monkeypatch.setattr(comparison, "MAX_PARETO_K", 0.35)
    assert 0 < comparison.compute_loo_scores(posterior, None, None).refitted < 600


def test_stacking_weights_recover_known_mixture():
    is_from_first_model = np.arange(1000) < 300
    assert comparison.compute_model_weights(
        np.log(np.column_stack([is_from_first_model, ~is_from_first_model]) + 1e-12)
    ) == pytest.approx([0.3, 0.7], abs=1e-4)


def test_compare_rejects_fits_of_different_events(fit, gamma_fit):
    with pytest.raises(gm.ModelError, match="same subjects and events"):
        gm.compare([fit, gamma_fit])


def test_compare_mechanisms_selects_true_mechanism():
    setting = CASES["no association"].setting
    table = fit_model(
        setting.model.with_terminal(association="shared"), setting.simulate(1500, seed=1), "ml"
    ).compare_mechanisms(progress=False)
    assert table.bic.idxmin() == "causal only"
    assert table.index[-1] == "confounding only"


def test_compare_mechanisms_warns_when_refit_fails(gamma_fit, monkeypatch):
    def refit(posteriors, spec):
        if spec.terminal[""].association == "none":
            raise gm.ModelError("No maximum.")
        return posteriors

    monkeypatch.setattr(sensitivity, "refit_posteriors", refit)
    with pytest.warns(gm.FitWarning, match="causal only gave no result: No maximum"):
        assert len(gamma_fit.compare_mechanisms(progress=False)) == 3


def test_held_out_scores_by_laplace_match_importance_sampling(fit, monkeypatch):
    monkeypatch.setattr(comparison, "_MIN_LAPLACE_SUBJECT_COUNT", 100)
    posterior = fit._first_posterior
    subjects = np.argsort(posterior.data.recurrence_counts)[-1:]
    assert comparison._refit_for_scoring(posterior, posterior.data).options.method == "laplace"
    expected = comparison.compute_psis_scores(posterior).elpd[subjects]
    assert comparison._score_held_out(posterior, subjects) == pytest.approx(expected, abs=0.1)
