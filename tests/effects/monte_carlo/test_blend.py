"""The measured error of a blend, and the regression's leverage, against known answers."""

import numpy as np
import pytest

from gapmed_bayes.effects.monte_carlo.blend import Blend
from gapmed_bayes.effects.monte_carlo.surrogate import Smoother, ValidationRuns, whiten_columns

DRAW_COUNT, VALIDATION_COUNT, REPLICATE_COUNT = 1000, 100, 200
NOISE_SD, MISFIT_SD, VALIDATION_SD = 0.2, 0.12, 0.15


def make_validation_runs(first, second):
    validation = ValidationRuns(None, None, None, None, np.full(len(first), 1 / len(first)))
    vars(validation)["_monitored_outputs"] = [first, second]
    return validation


@pytest.mark.parametrize("weight", [0, 0.25, 0.5, 0.9])
def test_squared_error_is_unbiased_and_has_stated_precision(weight):
    """Each output is an independent replicate, whose true values are 0."""
    rng = np.random.default_rng(1)
    short_run, leave_one_out = (rng.normal(0, sd, (DRAW_COUNT, REPLICATE_COUNT, 1, 1)) for sd in (NOISE_SD, MISFIT_SD))
    estimate = weight * short_run + (1 - weight) * leave_one_out
    validation = make_validation_runs(*rng.normal(0, VALIDATION_SD, (2, VALIDATION_COUNT, REPLICATE_COUNT, 1, 1)))
    blend = Blend(estimate, short_run, leave_one_out, np.zeros(DRAW_COUNT))
    mean_square, standard_error = blend.estimate_squared_error(validation, np.arange(VALIDATION_COUNT))
    expected = (weight * NOISE_SD) ** 2 + ((1 - weight) * MISFIT_SD) ** 2
    assert mean_square.mean() == pytest.approx(expected, abs=4 * mean_square.std() / REPLICATE_COUNT**0.5)
    assert weight != 0.5 or mean_square.std() < 0.06 * expected  # as if every draw were a validation draw
    assert standard_error.mean() == pytest.approx(mean_square.std(), rel=0.2)


def test_leverage_gives_leave_one_out_prediction():
    rng = np.random.default_rng(2)
    predictors = rng.normal(size=(50, 3))
    outputs = predictors @ [[1], [2], [3]] + rng.normal(size=(50, 1))
    regression = Smoother(whiten_columns(predictors), outputs, max_products=0).fit(outputs)
    matrix = np.c_[np.ones(50), predictors]
    expected = matrix[0] @ np.linalg.lstsq(matrix[1:], outputs[1:])[0]
    actual = outputs - (outputs - regression.fitted) / (1 - regression.leverage)
    assert actual[0] == pytest.approx(expected)
