import numpy as np
import pytest

import gapmed_bayes as gm
from gapmed_bayes.diagnostics import model_expansion, suites
from tests.cases import CASES, SUBJECT_COVARIATES
from tests.helpers import allow_fit_warning, fit_model

MODEL_I = CASES["model I"].model
COUNT_MODEL = gm.JointModel("z + x", gm.Terminal("z + x", mediator="count"))


def test_checks_all_pass_on_correct_model(fit, effects):
    checks = fit.check(effects)
    assert len(checks) == 22
    assert {check.verdict for check in checks} == {"pass"}
    for check in checks:
        assert len(check.table)
        assert check.plot().axes[0].get_xlabel()


@allow_fit_warning
@pytest.mark.slow
def test_next_step_advice_makes_count_model_pass_checks(hfaction):
    model = gm.JointModel("trt_ab + age60").with_terminal(mediator="count")
    with pytest.warns(gm.FitWarning, match="Next step: Add aftermath to the mediator"):
        fit = fit_model(model, hfaction)
    assert fit.checks["deaths after a recurrence"].table.ratio[0] == pytest.approx(8.8, rel=0.05)
    assert str(fit.effects("trt_ab", 0, 1, times=[12])).count("Next step") == 1
    checks = fit.check()
    assert {"predicted early deaths", "other windows"} < {check.name for check in checks.failed}
    assert checks.next_step.startswith("Add aftermath")
    assert not fit_model(model.with_terminal(mediator="count + aftermath"), hfaction).check().failed


@allow_fit_warning
def test_check_that_raises_is_skipped_without_aborting_fit(trial, monkeypatch):
    def raise_singular_matrix(*_):
        raise np.linalg.LinAlgError("Singular matrix")

    monkeypatch.setattr(model_expansion, "fit_expanded_model", raise_singular_matrix)
    check = fit_model("z", trial).checks["deaths after a recurrence"]
    assert (check.verdict, check.sentence) == ("skipped", "It could not run: Singular matrix")


def test_residuals_have_expected_sum_and_sd():
    table = fit_model(MODEL_I, CASES["model I"].setting.simulate(600, seed=1), "ml").residuals()
    assert table.filter(like="martingale").sum().tolist() == pytest.approx([0, 0], abs=0.02)
    assert table.filter(like="quantile").std().tolist() == pytest.approx([1, 1], abs=0.1)


def test_prior_predictive_fails_when_prior_conflicts_with_data():
    events = gm.Setting(MODEL_I, CASES["model I"].values, SUBJECT_COVARIATES, 2.5).simulate(200, seed=1)
    wide = MODEL_I.prior_predictive(events, seed=1, draws=100)
    assert {check.verdict for check in wide} == {"pass"}
    assert MODEL_I.prior_predictive(events, seed=1, draws=50)[0].verdict == "skipped"  # too few to fail
    assert np.ptp(wide[0].table[["lower", "upper"]].to_numpy()) > 0.9
    narrow = {
        name: gm.Prior(mu=mu, sigma=0.1) for name, mu in (("terminal_level", -6), ("terminal_coef", 0), ("loading", 0))
    }
    narrow_model = MODEL_I.replace(priors=narrow | {"mediator_coef": gm.Prior("Fixed", value=0)})
    assert narrow_model.prior_predictive(events, seed=1)[0].verdict == "fail"


@allow_fit_warning
def test_check_that_raises_emits_warning(trial, monkeypatch):
    def divide_by_zero(_):
        raise ZeroDivisionError("no events")

    monkeypatch.setitem(suites._CHECKS, "modes", divide_by_zero)
    monkeypatch.setattr(model_expansion, "check_other_windows", divide_by_zero)
    with pytest.warns(gm.FitWarning, match="Unchecked, modes: It could not run: no events"):
        fit = fit_model(COUNT_MODEL, trial)
    effects = fit.effects("z", 0, 1, times=[1])
    assert "Unchecked, modes" in " ".join(effects.warnings)
    with pytest.warns(gm.FitWarning, match="Unchecked, other windows"):
        fit.check(effects)
