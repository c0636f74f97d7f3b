"""Fits record their method and their sampler."""

import arviz as az
import pytest

import gapmed_bayes as gm
from tests.helpers import allow_fit_warning, fit_model

COUNT_MODEL = gm.JointModel("z + x", gm.Terminal("z + x", mediator="count"))


@pytest.mark.parametrize("method", ["laplace", "ml"])
def test_approximate_draws_have_no_sampler_or_r_hat(trial, method):
    fit = fit_model(COUNT_MODEL, trial, method)
    assert fit.sampler is None
    assert fit.idata["posterior"].attrs["method"] == method
    assert az.summary(fit.idata, var_names=["loading"], round_to="none").r_hat.isna().all()


@allow_fit_warning
def test_fit_records_sampler_name(fit):
    assert fit.sampler == fit.idata["posterior"].attrs["sampler"] == "split_hmc"
    assert "transitions diverged" not in fit.checks["sampling"].sentence
    nuts_fit = fit_model(gm.JointModel("treatment", time_varying=False), gm.load_dataset("bladder1"), "nuts")
    assert nuts_fit.sampler == "nuts"
    assert "diverged" in nuts_fit.checks["sampling"].sentence


def test_ml_raises_when_estimate_is_outside_prior_bounds(trial):
    negative = gm.Prior("TruncatedNormal", mu=0, sigma=1, upper=0)
    with pytest.raises(gm.ModelError, match=r"terminal_coef\[x\].*outside its prior's bounds"):
        fit_model(COUNT_MODEL.replace(priors={"terminal_coef[x]": negative}), trial, "ml")
