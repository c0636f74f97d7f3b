"""Simulated data sets and the Kaplan-Meier estimator."""

import numpy as np
import pytest

from gapmed_bayes.simulation.datasets import estimate_kaplan_meier
from tests import oracle
from tests.cases import CASES
from tests.effects.helpers import ORACLE_COVARIATES, SUBJECT_COUNT


@pytest.mark.parametrize("name", CASES)
def test_simulated_data_match_oracle(name):
    case = CASES[name]
    table = case.setting.covariates
    setting = case.setting.replace(covariates=table.assign(z=np.where(table.x > 0.99, 0, 1)))
    data = setting.simulate(SUBJECT_COUNT, seed=1)._data
    treated = data.covariates.constant.z == 1
    covariates = {key: values[ORACLE_COVARIATES["x"] <= 0.99] for key, values in ORACLE_COVARIATES.items()}
    assignment = [1] * len(case.law.gaps)
    histories = oracle.simulate_histories(case.law, covariates, assignment, 1, 2.5, np.random.default_rng(2))
    for actual, expected in (
        (data.exit, np.minimum(histories.death, 2.5)),
        (data.cause, histories.cause),
        (data.recurrence_counts, histories.count.sum(0)),
    ):
        assert actual[treated].mean() == pytest.approx(
            expected.mean(), abs=4 * expected.std() * (2 / SUBJECT_COUNT) ** 0.5
        )


def test_kaplan_meier_handles_ties_and_weights():
    time, event = np.array([1.0, 1, 1, 2, 2, 3]), np.array([False, True, True, False, True, True])
    actual = estimate_kaplan_meier(time, event, np.array([1.0, 2, 1, 1, 3, 2]), np.array([0.5, 1, 2, 3]))
    assert actual == pytest.approx([1, 0.7, 0.35, 0])
