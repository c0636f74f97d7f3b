from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, special

import gapmed_bayes as gm
from gapmed_bayes.effects.request import Request
from gapmed_bayes.model_free.total_effect import estimate_cox_overlay
from tests.helpers import fit_model, read_event_frame

TIMES = [0.5, 1.5]


@pytest.fixture(scope="module")
def rows(trial):
    rows = trial.to_frame().astype({"id": int})
    return rows.assign(site=(rows.x > 0.5) ^ (rows.id % 5 == 0), sex=rows.id % 2)


def compute_overlay(rows, recurrent, terminal, **options):
    fit = fit_model(gm.JointModel(recurrent, terminal.replace(mediator="count")), read_event_frame(rows), draws=10)
    request = Request(**{"exposure": "z", "reference": 0, "comparison": 1, "times": TIMES} | options)
    return estimate_cox_overlay(fit._posteriors[0], request).values


def compute_expected_overlay(rows, columns, strata):
    """Return the total effect from the partial likelihood and Breslow's estimator, assuming no tied deaths."""
    subjects = rows.groupby("id").last()
    covariates, exit = subjects[columns].to_numpy(float), subjects.stop.to_numpy()
    deaths = np.flatnonzero(subjects.event == "death")

    def mark_death_strata(table):
        return (table[strata].to_numpy(float) == subjects[strata].to_numpy(float)[deaths, None]).all(axis=2)

    at_risk = mark_death_strata(subjects) & (exit >= exit[deaths, None])

    def compute_log_risk_sums(beta):
        return special.logsumexp(np.where(at_risk, covariates @ beta, -np.inf), axis=1)

    beta = optimize.minimize(
        lambda b: np.sum(compute_log_risk_sums(b) - covariates[deaths] @ b), np.zeros(len(columns))
    ).x

    def compute_survival(table, time):
        steps = np.exp(-compute_log_risk_sums(beta)) * (exit[deaths] <= time)
        return np.exp(-(steps @ mark_death_strata(table)) * np.exp(table[columns].to_numpy(float) @ beta)).mean()

    return [
        compute_survival(subjects.assign(z=1), time) - compute_survival(subjects.assign(z=0), time) for time in TIMES
    ]


def test_cox_overlay_treats_weights_of_censored_subjects_as_copies(fit):
    posterior = fit._posteriors[0]
    request = Request(exposure="x", reference=0.2, comparison=0.8, times=[1, 2], subset={"z": 1})
    copy_counts = 1 + 3 * ~posterior.data.died
    weighted_data = replace(posterior.data, weights=copy_counts * 0.37)
    copied_data = posterior.data.select_subjects(np.repeat(np.arange(len(copy_counts)), copy_counts))
    weighted, copies = (
        estimate_cox_overlay(replace(posterior, data=data), request).values for data in (weighted_data, copied_data)
    )
    assert weighted == pytest.approx(copies)
    assert weighted != pytest.approx(estimate_cox_overlay(posterior, request).values, abs=0.005)


@pytest.mark.parametrize(
    ("recurrent", "terminal", "columns", "strata"),
    [
        ("z + x", gm.Terminal("C(z) + scale(x)"), ["z", "x"], []),
        (gm.Recurrent("z + x", strata="site"), gm.Terminal("z"), ["z", "x"], ["site"]),
        ("z + site + x", gm.Terminal("z", strata="site"), ["z", "x"], ["site"]),
        (gm.Recurrent("z", strata="sex"), gm.Terminal("z + x", strata="site"), ["z", "x"], ["site", "sex"]),
        ("z + x", gm.Terminal("x", strata="z"), ["x"], ["z"]),
    ],
)
def test_cox_overlay_matches_stratified_cox_model(rows, recurrent, terminal, columns, strata):
    assert compute_overlay(rows, recurrent, terminal) == pytest.approx(
        compute_expected_overlay(rows, columns, strata), abs=1e-5
    )


def test_cox_overlay_is_equal_for_equivalent_designs(rows):
    expected = compute_overlay(rows, "z * x", gm.Terminal("z * x"))
    assert compute_overlay(rows.assign(x=rows.x + 1e4), "z * x", gm.Terminal("center(x) * z")) == pytest.approx(
        expected
    )


def test_cox_overlay_is_nan_beyond_follow_up(rows):
    inside, beyond = compute_overlay(rows, "z", gm.Terminal("1", strata="z"), times=[1, 50], extrapolate=True)
    assert inside > 0
    assert np.isnan(beyond)
