"""The effects with the frailty's loading held at 0."""

from dataclasses import replace

import pandas as pd
import pytest
import xarray as xr

import gapmed_bayes as gm
from gapmed_bayes.diagnostics import sensitivity
from gapmed_bayes.inference.posterior import CustomModelInfo
from tests.cases import CASES
from tests.helpers import allow_fit_warning, fit_model

pytestmark = allow_fit_warning

MODEL = gm.JointModel(gm.Recurrent("z + x", cuts=[]), gm.Terminal("z + x", cuts=[], mediator="count"))


def estimate_effects(model, events, **options):
    return fit_model(model, events, **options).effects("z", 0, 1, times=[2], progress=False)


def assert_similar_effects(table, expected):
    """Assert that the estimates and limits agree within a fifth of an interval's half-width."""
    tolerance = (expected.upper - expected.lower) / 10
    columns = ["estimate", "lower", "upper"]
    assert (table[columns] - expected[columns]).abs().lt(tolerance, axis=0).all(axis=None)


@pytest.fixture
def refit_methods(monkeypatch):
    """Return a list to which each refit appends its inference method."""
    methods, fit_imputations = [], sensitivity.fit_imputations

    def record_refit(spec, datasets, options):
        methods.append(options.method)
        return fit_imputations(spec, datasets, options)

    monkeypatch.setattr(sensitivity, "fit_imputations", record_refit)
    return methods


@pytest.fixture(scope="module")
def unshared_table(trial):
    """Return the effects of a model that has no loading, which is another way to state a loading of 0."""
    return estimate_effects(MODEL.with_terminal(association="none"), trial, draws=500).summary()


@pytest.mark.parametrize(
    ("association", "method", "imputation_count"),
    [("shared", "laplace", 1), ("shared", "laplace", 2), ("shared", "ml", 1), ("interaction", "laplace", 1)],
)
def test_zero_loading_matches_model_without_loading(trial, unshared_table, association, method, imputation_count):
    model = MODEL.with_terminal(association=association)
    effects = estimate_effects(model, [trial] * imputation_count, method=method, draws=250)
    assert_similar_effects(effects.zero_loading().summary(), unshared_table)
    with pytest.raises(AssertionError):
        assert_similar_effects(effects.summary(), unshared_table)


@pytest.mark.parametrize("is_sensitivity_first", [False, True])
def test_zero_loading_and_sensitivity_share_one_laplace_refit(fit, refit_methods, is_sensitivity_first):
    effects = fit.effects("z", 0, 1, times=[1], progress=False)
    if not is_sensitivity_first:
        effects.zero_loading()
    expected = effects.sensitivity("confounding", values=[0], progress=False).summary().drop(columns="confounding")
    pd.testing.assert_frame_equal(effects.zero_loading().summary(), expected)
    assert refit_methods == ["laplace"]


def test_zero_loading_uses_mcmc_if_laplace_fails(trial, refit_methods, monkeypatch):
    effects = estimate_effects(MODEL, trial, method="nuts", draws=10, chains=2)
    monkeypatch.setattr("gapmed_bayes.inference.posterior.MIN_IMPORTANCE_EFFICIENCY", 2)
    monkeypatch.setattr("gapmed_bayes.inference.posterior.MAX_PARETO_K", -9)
    refit = effects.zero_loading()
    assert refit_methods == ["laplace", "nuts"]
    assert "failed its sampling check" in refit.sentence  # 20 draws are too few
    assert not refit.summary().converged.any()


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (MODEL.replace(frailty="none"), "shares no frailty"),
        (MODEL.with_terminal(association="none"), "shares no frailty"),
        (MODEL.replace(priors={"loading": gm.Prior("Fixed", value=0)}), "shares no frailty"),
        (MODEL.with_terminal(mediator=None), "no loading changes the NIE"),
    ],
)
def test_zero_loading_needs_no_refit_if_nie_cannot_change(trial, refit_methods, model, expected):
    effects = estimate_effects(model, trial, draws=10)
    assert expected in effects.zero_loading().sentence
    assert refit_methods == []


def test_zero_loading_keeps_separate_frailty_of_correlated_model(trial):
    effects = estimate_effects(MODEL.with_terminal(association="correlated"), trial, draws=10)
    table = effects.zero_loading().summary()
    assert table.query("effect == 'NIE'").estimate.item() != effects.summary().query("effect == 'NIE'").estimate.item()
    assert "with the frailty loading held at 0, the NIE is" in effects.zero_loading().sentence


def test_zero_loading_describes_each_cause():
    events = CASES["types and causes"].setting.simulate(300, seed=1)
    causes = events._data.causes
    fit = fit_model(gm.JointModel("z", dict.fromkeys(causes, gm.Terminal("z", mediator="count"))), events, draws=10)
    refit = fit.effects("z", 0, 1, times=[1], scale="cumulative_incidence", progress=False).zero_loading()
    assert refit.sentence.count("in the main analysis") == len(causes)
    assert set(refit.summary().cause) == set(causes)
    assert "Main analysis" in str(refit)


def test_zero_loading_explains_that_custom_model_cannot_be_refitted(effects):
    posteriors = tuple(replace(each, custom_model=CustomModelInfo((), xr.Dataset())) for each in effects._posteriors)
    refit = replace(effects, _posteriors=posteriors).zero_loading()
    assert not refit.available
    assert "cannot be refitted" in refit.sentence
    with pytest.raises(gm.ModelError, match="association='none'"):
        refit.summary()
