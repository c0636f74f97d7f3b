import re

import pytest

import gapmed_bayes as gm
from gapmed_bayes.diagnostics import model_expansion
from tests.cases import CASES, make_case, make_terminal
from tests.helpers import allow_fit_warning, fit_model

MODEL_I = CASES["model I"].model


def fit_model_one(case_name, model=MODEL_I):
    return fit_model(model, CASES[case_name].setting.simulate(2000, seed=1), draws=100)


@allow_fit_warning
def test_deaths_after_recurrence_check_detects_omitted_window():
    assert fit_model_one("recent").checks["deaths after a recurrence"].failed


@allow_fit_warning
def test_proportional_hazards_check_detects_effect_that_differs_by_period():
    assert fit_model_one("by period").check()["proportional hazards"].failed


def test_interactions_check_detects_omitted_exposure_interaction():
    assert model_expansion.check_interactions(fit_model_one("exposure interaction")._first_posterior, "z").failed


def test_interactions_check_detects_exposure_dependent_window_effect():
    truth = make_case(
        deaths=make_terminal(mediator="recent(0.2) + recent(0.2):z"), values={"mediator_coef": [0.3, 1.5]}
    )
    fit = fit_model(gm.JointModel("z + x", time_varying=False), truth.setting.simulate(1500, seed=1))
    check = model_expansion.check_interactions(fit._first_posterior, "z")
    assert re.fullmatch(r"Add recent\(.*\):z to the mediator.", check.advice)


@allow_fit_warning
@pytest.mark.parametrize(
    "priors",
    [
        {"mediator_coef": gm.Prior("Fixed", value=0)},
        {"terminal_coef[z]": gm.Prior(mu=0, sigma=2.5), "terminal_coef": gm.Prior(mu=0, sigma=0.01)},
    ],
)
def test_model_expansion_terms_ignore_user_priors(priors):
    fit = fit_model_one("by period", MODEL_I.replace(priors=priors))
    check = model_expansion.check_proportional_hazards(fit._first_posterior, "z")
    assert check.failed
    assert set(check.table.event) == {"recurrence", "death"}
    assert (fit.checks["deaths after a recurrence"].table.eval("upper / lower") > 1.2).all()


def test_proportional_hazards_check_is_skipped_when_one_hazard_cannot_be_tested():
    cumulative = CASES["cumulative"]
    fit = fit_model(cumulative.model, cumulative.setting.simulate(400, seed=1))
    check = model_expansion.check_proportional_hazards(fit._first_posterior, "z")
    assert check.verdict == "skipped"
    assert "could not test the hazard of recurrence" in check.sentence
    assert list(check.table.event) == ["death"]


def test_interactions_check_detects_omitted_interaction_in_setting_iv():
    fit = fit_model(gm.paper_setting("I").model, gm.paper_setting("IV").simulate(1000, seed=1))
    assert "association='interaction'" in model_expansion.check_interactions(fit._first_posterior, "z").sentence
