"""Surrogate regression, time interpolation and adaptive path counts, compared with exact results."""

import numpy as np
import pytest

from gapmed_bayes.effects.data_support import prepare_request
from gapmed_bayes.effects.effect_draws import simulate_effects
from tests.effects.helpers import (
    ILLNESS_DEATH_SETTING,
    compute_illness_death_survival,
    sample_perturbed_draws,
    simulate_draw_effects,
)
from tests.helpers import fit_model


def test_effect_draws_are_within_reported_error(fit, effects):
    posterior, request = fit._posteriors[0], effects._effect_draws.request
    arms, rows = prepare_request(posterior.design, posterior.data, request)[1], np.arange(0, 1000, 41)
    exact = [
        simulate_effects(posterior.design, arms, request, posterior.parameter_vectors[0, row], None, [1], "truth").point
        for row in rows
    ]
    for name in ("NDE", "NIE"):
        errors = effects.draws[name].values[0, rows] - [result[name].values for result in exact]
        assert np.sqrt(np.mean((errors / effects.draws[name].std(["chain", "draw"]).values) ** 2)) < 0.1
    assert 0 < effects.draw_error <= 0.1


def test_mc_error_covers_sd_across_seeds(trial):
    fit = fit_model("z + x", trial, draws=100)
    tables = [fit.effects("z", 0, 1, times=[1], seed=seed).summary() for seed in range(8)]
    seed_sd = np.std([table.estimate for table in tables], axis=0, ddof=1)
    assert (seed_sd > 0).all()
    assert (seed_sd < 1.7 * np.mean([table.mc_error for table in tables], axis=0)).all()


@pytest.mark.parametrize(
    ("draw_count", "sd", "time_count"), [(2000, 0.3, 80), (2000, 0.01, 4), (1000, 1.0, 4), (100, 0.3, 4)]
)
def test_effect_draws_match_closed_form(draw_count, sd, time_count):
    draws, times = sample_perturbed_draws(ILLNESS_DEATH_SETTING, draw_count, sd), np.linspace(0, 3, time_count)
    result = simulate_draw_effects(ILLNESS_DEATH_SETTING, draws, times)
    survival = {
        pair: compute_illness_death_survival(ILLNESS_DEATH_SETTING.design, draws, *pair, times[1:])
        for pair in np.ndindex(2, 2)
    }
    for name, exact in {"NDE": survival[0, 1] - survival[0, 0], "NIE": survival[1, 1] - survival[0, 1]}.items():
        errors = result.draws[name].values[0, :, 1:] - exact
        assert (np.sqrt(np.mean(errors**2, axis=0)) < 0.1 * exact.std(axis=0)).all()
        assert (errors.std(axis=0) < 1.1 * result.draw_error * exact.std(axis=0)).all()
        assert (np.abs(errors.mean(axis=0)) < 4 * result.error[name].values[1:] + 0.005 * exact.std(axis=0)).all()
    assert 0 < result.draw_error <= 0.1
    curves = result.draws["survival"].values[0]
    assert (curves[:, 0] == 1).all()
    assert (np.diff(curves, axis=1) <= 0).all()
    assert curves.min() >= 0


@pytest.mark.parametrize(
    ("fixed", "effect"), [("recurrent_coef", "NIE"), ("mediator_coef", "NIE"), ("terminal_coef", "NDE")]
)
def test_null_effect_is_exactly_zero(fixed, effect):
    setting = ILLNESS_DEATH_SETTING.replace(values={fixed: 0})
    result = simulate_draw_effects(
        setting, sample_perturbed_draws(setting, 600, 0.2), np.linspace(0, 3, 12), scale="rmst"
    ).draws
    assert (result[effect] == 0).all()
    assert (result.TE == result.NDE + result.NIE).all()
