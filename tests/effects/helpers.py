"""Settings and reference calculations that several test modules share."""

from functools import cache

import numpy as np
import pandas as pd

import gapmed_bayes as gm
from gapmed_bayes.effects.effect_draws import simulate_effects
from gapmed_bayes.effects.request import Request
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.resolved_model import ResolvedModel
from tests.cases import CASES, SUBJECT_COVARIATES
from tests.helpers import fit_model, read_event_frame

SUBJECT_COUNT = 60_000
TIMES = np.array([0.7, 2.0])
ORACLE_COVARIATES = {name: np.resize(column.to_numpy(), SUBJECT_COUNT) for name, column in SUBJECT_COVARIATES.items()}
ILLNESS_DEATH_MODEL = gm.JointModel(
    gm.Recurrent("z", classes=1, cuts=[]), gm.Terminal("z", cuts=[], mediator="any"), frailty="none"
)
ILLNESS_DEATH_VALUES = {"recurrent_rate": 0.8, "recurrent_coef": -0.5, "terminal_rate": 0.2, "terminal_coef": -0.3}
ILLNESS_DEATH_SETTING = gm.Setting(
    ILLNESS_DEATH_MODEL, ILLNESS_DEATH_VALUES | {"mediator_coef": 0.7}, pd.DataFrame({"z": [0, 1]}), 3
)
VALID_COVARIATES = {"x": 0.5, "sex": "F", "dose": 10, "site": 1}
TERMINAL_OPTIONS = {"mediator": "count"}


def fit_count_model(formula, rows, **options):
    model = gm.JointModel(formula, gm.Terminal(formula, mediator="count"), time_varying=False)
    return fit_model(model, read_event_frame(rows, **options))


@cache
def build_fit_at_true_values(name):
    """Return a fit whose draws all equal the true parameters, for comparison with the oracle."""
    setting = CASES[name].setting
    fit = fit_model(setting.model, setting.simulate(200, seed=1), draws=10)
    fitted = fit._first_posterior
    model = ResolvedModel(setting.model, setting.design, fitted.model.priors)
    draws = np.broadcast_to(setting.vector, fitted.parameter_vectors.shape).copy()
    return gm.Fit((Posterior(model, fitted.data, fitted.options, draws, setting.vector, {}, fitted.diagnostics),))


def assert_mean(expected, samples):
    """Assert that `expected` is within 4 standard errors of the mean of the oracle's `samples`."""
    assert (np.abs(np.asarray(expected) - samples.mean(axis=-1)) < 4 * samples.std(axis=-1) / SUBJECT_COUNT**0.5).all()


def sample_perturbed_draws(setting, count, sd):
    noise = np.random.default_rng(1).normal(0, sd, (count, len(setting.vector)))
    return setting.vector + noise * (setting.vector != 0)


def simulate_draw_effects(setting, draws, times, **options):
    request = Request(exposure="z", reference=0, comparison=1, times=times, **options)
    arms = [setting.population.assign_columns({"z": z}) for z in (0, 1)]
    return simulate_effects(setting.design, arms, request, draws.mean(axis=0), draws[None], [1], "nuts")


def compute_rates(design, draws, a, b):
    """Return the recurrence rate under exposure `a`, and the death rates under `b`.

    The death rates are those before and after the first recurrence. Each rate has shape (draws, 1).
    """

    def compute_rate(kind, z):
        log_rate, coefficient = (
            draws[:, design.find_parameter_indices(f"{kind}_{name}")] for name in ("log_rate", "coef")
        )
        return np.exp(log_rate + coefficient * (z - design.center[0]))

    return (
        compute_rate("recurrent", a),
        compute_rate("terminal", b),
        compute_rate("terminal", b) * np.exp(draws[:, design.find_parameter_indices("mediator_coef")]),
    )


def compute_illness_death_survival(design, draws, a, b, times):
    onset, before, after = compute_rates(design, draws, a, b)
    event_free = np.exp(-(onset + before) * times)
    return event_free + onset * (np.exp(-after * times) - event_free) / (onset + before - after)


def estimate_total_effect(fit, time=0.4, **options):
    return fit.effects("z", 0, 1, times=[time], **options).summary().estimate.iloc[-1]


def estimate_with_at(fit, values, time=0.4, **options):
    return estimate_total_effect(fit, time, at=values, **options)
