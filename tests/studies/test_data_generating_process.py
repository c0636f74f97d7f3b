"""Settings: their values, true effects and simulated trials."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.studies import data_generating_process
from tests.cases import CASES, SUBJECT_COVARIATES
from tests.settings import FULL_EPISODE_SETTING
from tests.studies.helpers import compute_effect_estimates


def build_setting_with_sites(**values):
    recurrent, terminal = (
        hazard.replace(formula="z + x + (1 | site)") for _, hazard in CASES["model I"].model.hazard_specs
    )
    values |= CASES["no frailty"].values
    return gm.Setting(gm.JointModel(recurrent, terminal, frailty="none"), values, SUBJECT_COVARIATES, censoring=2.5)


@pytest.mark.parametrize("name", [*CASES, "episodes"])
def test_setting_values_round_trip_through_vector(name):
    setting = FULL_EPISODE_SETTING if name == "episodes" else CASES[name].setting
    named_values = data_generating_process.from_vector(setting.design, setting.vector)
    np.testing.assert_allclose(
        data_generating_process.to_vector(setting.design, named_values), setting.vector, atol=1e-12
    )


def test_true_effects_average_over_correlated_site_effects():
    """Given its site, a subject's recurrences are Poisson, and the first one raises the hazard of death."""
    formula, sds, correlation, time = "z + (1 | site)", [0.7, 0.5], 0.6, 0.5
    model = gm.JointModel(
        gm.Recurrent(formula, classes=1, cuts=[]), gm.Terminal(formula, cuts=[], mediator="any"), frailty="none"
    )
    values = {"recurrent_rate": 1.5, "recurrent_coef": -0.6, "terminal_rate": 0.2, "terminal_coef": -0.5}
    values |= {"mediator_coef": 0.7, "site_sd": sds, "site_correlation": correlation}
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    first, second = np.meshgrid(nodes, nodes)

    def compute_survival(recurrent_z, terminal_z):
        onset = 1.5 * np.exp(-0.6 * recurrent_z + sds[0] * first)
        site = sds[1] * (correlation * first + (1 - correlation**2) ** 0.5 * second)
        before = 0.2 * np.exp(-0.5 * terminal_z + site)
        after, event_free = before * np.exp(0.7), np.exp(-(onset + before) * time)
        alive = event_free + onset * (np.exp(-after * time) - event_free) / (onset + before - after)
        return np.average(alive, weights=np.outer(weights, weights))

    direct, indirect, _ = compute_effect_estimates(
        gm.Setting(model, values, SUBJECT_COVARIATES, censoring=1), times=[time]
    )
    assert direct == pytest.approx(compute_survival(0, 1) - compute_survival(0, 0), abs=1.5e-4)
    assert indirect == pytest.approx(compute_survival(1, 1) - compute_survival(0, 1), abs=1.5e-4)


def test_simulate_draws_new_site_effects_for_each_trial():
    setting = build_setting_with_sites(site_sd=[0.5, 0], site_correlation=0).replace(
        values={"terminal_rate": 1e-9}, censoring=0.3
    )
    contrasts = []
    for seed in range(40):
        trial = setting.simulate(3000, seed=seed)._data
        event_free = pd.Series(trial.recurrence_counts == 0).groupby(trial.covariates.constant.site).mean()
        contrasts.append(np.log(np.log(event_free["north"]) / np.log(event_free["south"])))
    assert np.std(contrasts) == pytest.approx(0.5 * 2**0.5, rel=0.3)
