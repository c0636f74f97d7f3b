import re

import pytest

import gapmed_bayes as gm
from gapmed_bayes.diagnostics import information
from tests.cases import CASES, make_case
from tests.helpers import allow_fit_warning, fit_model, read_event_frame

MODEL_I = CASES["model I"].model


def test_identification_check_notes_weak_data_without_failing():
    events = make_case(values={"frailty_variance": 0.01}).setting.simulate(60, seed=1)
    checks = MODEL_I.fit(events, seed=1, draws=400, progress=False).check()
    assert "identification" in [check.name for check in checks.notes]
    assert not checks.failed
    assert checks.next_step is None


def test_prior_sensitivity_names_prior_and_predicts_refit_shift():
    events = CASES["model I"].setting.simulate(300, seed=1)

    def fit_with_prior_sd(sigma):
        fit = fit_model(MODEL_I.replace(priors={"mediator_coef": gm.Prior(mu=0, sigma=sigma)}), events, draws=1000)
        return fit, fit.effects("z", 0, 1, times=[2])

    fit, effects = fit_with_prior_sd(0.05)
    check = information.check_prior_sensitivity(fit._first_posterior, effects._effect_draws)
    assert check.verdict == "note"
    assert re.search(r"shifts the NIE [^()]+ \([^()]+; prior on the mediator coefficient\)", check.sentence)
    upweighted, downweighted = (fit_with_prior_sd(0.05 / weight**0.5)[1].draws.NIE.mean().item() for weight in (2, 0.5))
    shift = check.table.query("effect == 'NIE' and prior == 'mediator_coef'")["shift"].item()
    assert shift == pytest.approx((upweighted - downweighted) / 2, rel=0.2)


@allow_fit_warning
def test_level_check_fails_when_numeric_factor_level_has_no_deaths(trial):
    rows = trial.to_frame().eval("arm = id % 3")
    events = read_event_frame(rows.assign(event=rows.event.mask((rows.arm == 2) & (rows.event == "death"), "censored")))
    assert fit_model("C(arm)", events).checks["events in every level"].failed
