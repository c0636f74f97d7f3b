from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight

import gapmed_bayes as gm
from gapmed_bayes.effects.request import Request
from gapmed_bayes.model_free.total_effect import make_problem
from tests.cases import CASES
from tests.helpers import allow_fit_warning, fit_model, read_event_frame

TIMES = [0.5, 1.5]
CONTRAST = {"exposure": "z", "reference": 0, "comparison": 1, "times": TIMES}


@pytest.fixture(scope="module")
def causes_fit():
    case = CASES["types and causes"]
    return fit_model(case.model, case.setting.simulate(200, seed=1), draws=10)


def get_exits(events):
    return events.to_frame().groupby("id").last()


def evaluate_step_function(curve_times, values, times):
    return values[np.searchsorted(curve_times, times, side="right") - 1]


@allow_fit_warning
def test_randomised_total_matches_kaplan_meier_with_greenwood_interval(trial):
    rows = trial.to_frame()
    is_exit = rows.event != "recurrence"
    rows.loc[is_exit, "stop"] = np.ceil(rows.stop[is_exit] * 20) / 20  # so that deaths are tied
    events = read_event_frame(rows, start=None)
    fit = fit_model(gm.paper_setting("I").model, events, draws=10)
    table = fit.effects(**CONTRAST).model_free_total(randomised=True)

    curves = [SurvfuncRight(arm.stop, arm.event == "death") for _, arm in get_exits(events).groupby("z")]
    control, treated = (evaluate_step_function(curve.surv_times, curve.surv_prob, TIMES) for curve in curves)
    error = np.hypot(*(evaluate_step_function(curve.surv_times, curve.surv_prob_se, TIMES) for curve in curves))
    assert list(table) == ["effect", "time", "estimate", "lower", "upper"]
    assert table.estimate.tolist() == pytest.approx(treated - control)
    assert (table.upper - table.estimate).tolist() == pytest.approx(1.959964 * error)
    assert "Kaplan-Meier" in table.attrs["description"]


def test_rmst_total_is_area_between_kaplan_meier_curves(fit):
    table = fit.effects(**CONTRAST, scale="rmst").model_free_total(randomised=True)
    exits = get_exits(fit.events)  # no one is censored before time 2
    expected = [np.minimum(exits.stop, time).groupby(exits.z).mean().diff().iloc[-1] for time in TIMES]
    assert table.estimate.tolist() == pytest.approx(expected)


def test_cumulative_incidence_total_matches_aalen_johansen(causes_fit):
    table = causes_fit.effects(**CONTRAST, scale="cumulative_incidence").model_free_total(randomised=True)
    exits = get_exits(causes_fit.events)
    exits["status"] = exits.event.astype(str).map({"censored": 0, "cardiac": 1, "rest": 2})
    curves = [CumIncidenceRight(arm.stop.to_numpy(), arm.status.to_numpy()) for _, arm in exits.groupby("z")]
    for index, cause in enumerate(["cardiac", "rest"]):
        control, treated = (evaluate_step_function(curve.times, curve.cinc[index], TIMES) for curve in curves)
        assert table.estimate[table.cause == cause].tolist() == pytest.approx(treated - control)


def test_default_total_standardises_cox_model_stratified_by_exposure(fit):
    exits = get_exits(fit.events)
    died = (exits.event == "death").to_numpy()
    (slope,) = PHReg(exits.stop, exits[["x"]], died, strata=exits.z, ties="efron").fit().params
    risk = np.exp(slope * exits.x)

    def compute_survival(arm, time):
        in_arm = exits.z == arm
        deaths = exits.stop[in_arm & died & (exits.stop <= time)]
        return np.exp(-risk * sum(1 / risk[in_arm & (exits.stop >= death)].sum() for death in deaths)).mean()

    expected = [compute_survival(1, time) - compute_survival(0, time) for time in TIMES]
    assert fit.effects(**CONTRAST).model_free_total().estimate.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": "survival"},
        {"scale": "rmst"},
        {"scale": "risk_ratio"},
        {"scale": "cumulative_incidence"},
        {"exposure": "x", "reference": 0.2, "comparison": 0.8},
    ],
    ids=str,
)
def test_influence_matches_derivative_in_log_weight(causes_fit, options):
    problem = make_problem(causes_fit._first_posterior, Request(**CONTRAST | options))
    rng = np.random.default_rng(0)
    weights, direction = rng.uniform(0.5, 2, len(problem.rows)), rng.normal(size=len(problem.rows))

    def estimate_perturbed_total(step):
        fitted = problem.fitted._replace(weights=weights * np.exp(step * direction))
        return list(replace(problem, fitted=fitted).iterate_estimates())[-1]

    expected = (estimate_perturbed_total(1e-3).values - estimate_perturbed_total(-1e-3).values) / 2e-3
    assert np.tensordot(direction, estimate_perturbed_total(0).influence, 1) == pytest.approx(
        expected, rel=0.02, abs=2e-4
    )


def test_standardisation_removes_confounding():
    rng = np.random.default_rng(0)
    x = rng.random(4000)
    covariates = pd.DataFrame({"x": x, "z": (rng.random(len(x)) < special.expit(4 * x - 2)).astype(int)})
    setting = gm.paper_setting("I").replace(covariates=covariates, values={"terminal_coef": {"z": -1, "x": 2}})
    fit = fit_model(setting.model, setting.simulate(3000, seed=1), draws=100)
    effects, expected = fit.effects("z", 0, 1, times=[0.5]), setting.effects("z", 0, 1, times=[0.5]).draws.TE.item()
    adjusted, crude = (effects.model_free_total(randomised=flag).iloc[0] for flag in (False, True))
    assert crude.upper < adjusted.lower < expected < adjusted.upper


def test_model_free_total_of_subset_uses_only_its_subjects(trial):
    rows = trial.to_frame()
    rows["old"] = (rows.x > 0.5).astype(int)
    model = gm.paper_setting("I").model
    full_fit, subset_fit = (
        fit_model(model, read_event_frame(table), draws=10) for table in (rows, rows[rows.old == 1])
    )
    pd.testing.assert_frame_equal(
        full_fit.effects(**CONTRAST, subset={"old": 1}).model_free_total(),
        subset_fit.effects(**CONTRAST).model_free_total(),
    )


def test_model_free_total_is_unchanged_by_identical_imputations(fit):
    pooled = fit_model(fit.model, [fit.events] * 2, draws=10)
    pd.testing.assert_frame_equal(*(candidate.effects(**CONTRAST).model_free_total() for candidate in (pooled, fit)))


@allow_fit_warning
def test_model_free_total_adjusts_for_confounding_by_site():
    rng = np.random.default_rng(0)
    site = np.arange(1500) % 20
    z = (rng.random(len(site)) < 0.1 + 0.8 * site / 19).astype(int)
    death = rng.exponential(np.exp(1.5 - 3 * site / 19))  # the exposure has no effect
    exits = pd.DataFrame({"id": range(len(site)), "t": np.minimum(death, 2), "status": 2 * (death < 2), "z": z})
    rows = pd.concat([exits, exits[::2].assign(t=exits.t * rng.random(len(site)), status=1)])
    events = gm.read_events(
        rows.assign(site=site[rows.id]), id="id", time="t", status="status", recurrent=1, terminal=2
    )
    model = gm.JointModel("z", gm.Terminal("z + (1 | site)", mediator="count"), frailty="none")
    effects = fit_model(model, events, draws=10).effects("z", 0, 1, times=[1])
    adjusted, crude = (effects.model_free_total(randomised=flag).iloc[0] for flag in (False, True))
    assert crude.upper < adjusted.lower < 0 < adjusted.upper
