"""The simulator's sampling of subjects and paths."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.data.covariates import CovariateIntervals
from gapmed_bayes.diagnostics.suites import tabulate_residuals
from gapmed_bayes.effects import prediction
from gapmed_bayes.effects.effect_draws import compute_posterior_effects, make_request_simulator, simulate_effects
from gapmed_bayes.effects.request import Request
from tests.cases import CASES
from tests.effects.helpers import (
    ILLNESS_DEATH_MODEL,
    ILLNESS_DEATH_SETTING,
    ILLNESS_DEATH_VALUES,
    sample_perturbed_draws,
    simulate_draw_effects,
)
from tests.helpers import fit_model


def test_effect_draws_are_independent_of_thread_count(monkeypatch):
    setting, results = CASES["gamma"].setting, []
    for thread_count in (1, 3):
        monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", thread_count)
        results.append(
            simulate_draw_effects(setting, sample_perturbed_draws(setting, 600, 0.05), np.linspace(0.2, 2, 8)).draws
        )
    assert results[0].identical(results[1])


def test_subject_weight_is_independent_of_covariate_interval_count():
    """Nineteen subjects have x = 0. The last one's x alternates between 0 and 3, which averages the two hazards."""
    model = ILLNESS_DEATH_MODEL.with_terminal(formula="z + x", mediator=None)
    starts = np.arange(200) / 100
    table = pd.DataFrame({"z": np.arange(219) % 2, "x": np.r_[np.zeros(19), np.arange(200) % 2 * 3.0]})
    setting = gm.Setting(model, ILLNESS_DEATH_VALUES | {"terminal_coef": [-0.3, 1]}, table, 3)
    intervals = CovariateIntervals(table, np.minimum(np.arange(219), 19), np.r_[np.zeros(19), starts])
    request = Request(exposure="z", reference=0, comparison=1, times=[2])
    arms = [intervals.assign_columns({"z": z}) for z in (0, 1)]
    actual = simulate_effects(setting.design, arms, request, setting.vector, None, [1], "truth").point["survival"]
    assert actual.values[0, 0, 0] == pytest.approx(
        0.95 * np.exp(-0.4) + 0.05 * np.exp(-0.2 * (1 + np.exp(3))), abs=3e-4
    )


def test_progress_is_monotonic_and_ends_at_one():
    posterior = fit_model(ILLNESS_DEATH_MODEL, ILLNESS_DEATH_SETTING.simulate(100, seed=1))._first_posterior
    alive = posterior.data.select_subjects(np.flatnonzero(~posterior.data.died))
    request, forecast = Request(exposure="z", reference=0, comparison=1), prediction.Forecast(times=[3])
    for task in (
        lambda progress: compute_posterior_effects([posterior] * 2, request, progress=progress),
        lambda progress: prediction.predict_risks((posterior,), alive, forecast, progress),
        lambda progress: tabulate_residuals(posterior, progress),
    ):
        fractions = []
        task(lambda stage, fraction: fractions.append(fraction))  # noqa: B023 - called in this iteration
        assert fractions == sorted(fractions)
        assert 0 <= fractions[0] < fractions[-1] == 1


def test_simulator_is_finite_at_maximum_sobol_point():
    setting, request = CASES["gamma"].setting, Request(exposure="z", reference=0, comparison=1, times=[1e-3])
    for frailty in ("normal", "gamma"):
        setting = setting.replace(model=setting.model.replace(frailty=frailty))
        arms = [setting.population.assign_columns({"z": z}) for z in (0, 1)]
        simulator = make_request_simulator(setting.design, arms, request, setting.vector, [1], lag=0)
        randomizations = simulator.sobol.draw_randomizations(1)
        randomizations[0, 0] = simulator.sobol.generate_points(0, 16)[0, 0] ^ (2**30 - 1)  # maximises the first point
        zero_index = np.zeros(1, int)
        assert np.isfinite(
            simulator.run_jobs(setting.vector[None], zero_index, randomizations, zero_index, range(16))
        ).all()
