"""Shared functions to read events, fit models and compare results in tests."""

import arviz as az
import numpy as np
import pytest

import gapmed_bayes as gm
from gapmed_bayes.likelihood.kernel import evaluate_likelihood

# For a test whose fit fails a check by design, as with few draws or a misspecified model.
allow_fit_warning = pytest.mark.filterwarnings("ignore::gapmed_bayes.FitWarning")

READ_OPTIONS = {
    "id": "id",
    "time": "stop",
    "status": "event",
    "recurrent": "recurrence",
    "terminal": "death",
    "censored": "censored",
}


def read_event_frame(frame, **options):
    """Read events from rows in the format of `Events.to_frame`."""
    return gm.read_events(frame, **READ_OPTIONS | {"start": "start"} | options)


def fit_model(model, events, method="laplace", **options):
    """Fit a model or formula, by default with the Laplace approximation and 50 draws per chain."""
    model = gm.JointModel(model) if isinstance(model, str) else model
    return model.fit(events, **{"method": method, "seed": 1, "draws": 50, "progress": False} | options)


def compute_numerical_gradient(parameter_vector, table):
    """Return central differences of the log-likelihood, for every element of `parameter_vector` but the first."""
    step_size = 1e-5
    differences = [
        evaluate_likelihood(parameter_vector + step, table).total
        - evaluate_likelihood(parameter_vector - step, table).total
        for step in step_size * np.eye(len(parameter_vector))[1:]
    ]
    return np.array(differences) / (2 * step_size)


def assert_same_effects(first, second):
    """Assert that the means and SDs agree within four Monte Carlo errors, including the simulator's error."""
    first_summary = az.summary(first.draws[["NDE", "NIE"]], round_to="none")
    second_summary = az.summary(second.draws[["NDE", "NIE"]], round_to="none")
    for statistic in ("mean", "sd"):
        error = np.sqrt(
            first_summary[f"mcse_{statistic}"] ** 2
            + second_summary[f"mcse_{statistic}"] ** 2
            + 2 * (0.02 * first_summary.sd) ** 2
        )
        assert (abs(first_summary[statistic] - second_summary[statistic]) < 4 * error).all()
