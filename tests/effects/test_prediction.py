"""Predictions given a subject's history."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from tests import oracle
from tests.cases import CASES, SUBJECT_COVARIATES
from tests.effects.helpers import (
    ILLNESS_DEATH_MODEL,
    ILLNESS_DEATH_SETTING,
    VALID_COVARIATES,
    build_fit_at_true_values,
    compute_illness_death_survival,
    compute_rates,
)
from tests.helpers import allow_fit_warning, fit_model, read_event_frame


def condition_on_history(law, past):
    """Return `law` with the intensity accumulated over `past` folded into the death hazard.

    The oracle's cumulative intensity starts from 0, so it omits the past gaps.
    """
    factor = np.exp(0.6 * law.intensity(np.arange(len(past)), np.diff([0.0, *past])).sum())
    return replace(law, deaths=[lambda state: factor * law.deaths[0](state)])


def simulate_conditional_risks(law, future_law, subject, past, exit, time, path_count, rng):
    """Return the oracle's survival and probability of a next recurrence at `time`, given the history up to `exit`."""
    nu, independent_frailty, _ = oracle.make_frailty_grid(law)
    weights = oracle.compute_joint_density(law, subject, [past], exit, -1)
    indices = rng.choice(len(nu), path_count, p=weights / weights.sum())
    covariates = {key: np.full(path_count, value) for key, value in subject.items()}
    start = (exit, past, nu[indices], independent_frailty[indices])
    histories = oracle.simulate_histories(future_law, covariates, [1], 1, time, rng, start)
    return [(histories.death > time).mean(), (histories.first <= time).mean()]


@allow_fit_warning
@pytest.mark.parametrize("name", ["model II", "gamma", "correlated", "recent", "no frailty"])
def test_predict_matches_oracle(name):
    law, past, rng, n = CASES[name].law, [0.2, 0.5, 0.9], np.random.default_rng(1), 60_000
    subject = SUBJECT_COVARIATES.iloc[1].to_dict()
    rows = pd.DataFrame({"id": "new", "stop": [*past, 1.1], "event": ["recurrence"] * 3 + ["censored"], **subject})
    table = (
        build_fit_at_true_values(name)
        .predict(read_event_frame(rows, start=None), times=[1, 2])
        .set_index(["quantity", "time"])
        .estimate
    )
    survival, recurrence = simulate_conditional_risks(law, law, subject, past, 1.1, 2, n, rng)
    assert table["survival"].tolist() == pytest.approx([1, survival], abs=0.008)
    assert table["next_recurrence"].tolist() == pytest.approx([0, recurrence], abs=0.008)


def test_predict_rejects_dead_subjects(fit, trial):
    with pytest.raises(gm.DataError, match="have died"):
        fit.predict(trial, times=[1])


@allow_fit_warning
@pytest.mark.parametrize("n", [150, 5000])
def test_prediction_intervals_match_closed_form(n):
    fit, times = fit_model(ILLNESS_DEATH_MODEL, ILLNESS_DEATH_SETTING.simulate(n, seed=1)), np.array([1.05, 2.5])
    rows = pd.DataFrame({"id": ["new"], "stop": 1.0, "event": "censored", "z": 1})
    table = fit.predict(read_event_frame(rows, start=None), times=times).set_index("quantity")
    design, draws = fit._first_posterior.design, fit._first_posterior.thin_draws(400)
    onset, before, _ = compute_rates(design, draws, 1, 1)
    exact = {
        "survival": compute_illness_death_survival(design, draws, 1, 1, times - 1),
        "next_recurrence": onset / (onset + before) * -np.expm1(-(onset + before) * (times - 1)),
    }
    for quantity, probabilities in exact.items():
        expected = np.array([probabilities.mean(axis=0), *np.quantile(probabilities, [0.025, 0.975], axis=0)])
        errors = table.loc[quantity, ["estimate", "lower", "upper"]].to_numpy().T - expected
        assert (np.abs(errors) < 0.3 * probabilities.std(axis=0)).all()


@allow_fit_warning
@pytest.mark.parametrize("name", ["cumulative", "by class", "total clock", "by period", "mixture", "strata"])
def test_predictions_for_several_histories_match_oracle(name):
    law, rng, n = CASES[name].law, np.random.default_rng(1), 40_000
    histories = {0: [0.1, 0.3, 0.4, 0.8], 1: [], 2: [0.6]}
    subjects = {subject_id: SUBJECT_COVARIATES.iloc[subject_id].to_dict() | {"z": 1} for subject_id in histories}
    rows = pd.concat(
        pd.DataFrame(
            {
                "id": subject_id,
                "stop": [*past, 0.9],
                "event": ["recurrence"] * len(past) + ["censored"],
                **subjects[subject_id],
            }
        )
        for subject_id, past in histories.items()
    )
    table = (
        build_fit_at_true_values(name).predict(read_event_frame(rows, start=None), times=[1.8]).set_index("id").estimate
    )
    for subject_id, past in histories.items():
        future_law = condition_on_history(law, past) if name == "cumulative" else law
        expected = simulate_conditional_risks(law, future_law, subjects[subject_id], past, 0.9, 1.8, n, rng)
        assert table[subject_id].tolist() == pytest.approx(expected, abs=0.01)


def test_predict_requires_future_values_of_time_varying_covariates(stratified_fit):
    history = pd.DataFrame(
        {"id": 1, "start": [0, 0.1], "stop": [0.1, 0.2], "event": "censored", "z": 1, **VALID_COVARIATES}
    )
    with pytest.raises(gm.ModelError, match="future values of x"):
        stratified_fit.predict(read_event_frame(history.assign(x=[0.2, 0.8])), times=[0.4])
    with pytest.raises(gm.DataError, match="'site' changes within subjects"):
        stratified_fit.predict(read_event_frame(history.assign(site=[0, 1])), times=[0.4], carry_forward=True)
