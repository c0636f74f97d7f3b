from dataclasses import replace

import numpy as np

import gapmed_bayes as gm
from gapmed_bayes.diagnostics import computation
from tests.helpers import allow_fit_warning, fit_model
from tests.public_data import load_dataset


@allow_fit_warning
def test_modes_check_passes_when_prior_resolves_loading_sign():
    """Without its spike, readmission fits a loading of either sign, unless the model has a trend."""
    events = load_dataset("readmission", tie_window=1, ties="terminal_only")

    def run_checks(**priors):
        return fit_model(gm.JointModel("chemo + sex + dukes", priors=priors, time_varying=False), events).checks

    checks = run_checks()
    assert "prior" in checks["modes"].advice
    assert "time_varying=True" in checks.next_step
    assert "shallow second mode" in run_checks(loading=gm.Prior(mu=0.6, sigma=0.6))["modes"].sentence
    assert run_checks(loading=gm.Prior(mu=0.8, sigma=0.4))["modes"].verdict == "pass"
    assert {check.verdict for check in fit_model("chemo + sex + dukes", events).checks} == {"pass"}


def test_modes_check_fails_when_loading_is_bimodal_in_sign(fit):
    posterior, index = fit._first_posterior, fit._first_posterior.design.find_parameter_indices("loading")
    draws = posterior.parameter_vectors.copy()
    draws[:, ::2, index] *= -1
    assert "each side of 0" in computation.check_modes(replace(posterior, parameter_vectors=draws)).sentence
    draws[..., index] = np.random.default_rng(0).normal(0, 2, (*draws.shape[:2], 1))
    assert computation.check_modes(replace(posterior, parameter_vectors=draws)).verdict == "pass"


@allow_fit_warning
def test_modes_check_detects_frailty_confounded_with_mediator():
    events = load_dataset("readmission")
    model = gm.JointModel("chemo + sex + dukes", time_varying=False).with_terminal(association="interaction")
    misspecified = model.with_terminal(mediator="count").replace(priors={"loading": gm.Prior(mu=0, sigma=1)})
    assert "Do not report" in fit_model(misspecified, events).checks["modes"].sentence
    assert fit_model(model, events).checks["modes"].verdict == "pass"
