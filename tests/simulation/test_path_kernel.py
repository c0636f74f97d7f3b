"""Simulated curves, compared with the oracle and with numerical solutions."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate

import gapmed_bayes as gm
from tests import oracle
from tests.cases import CASES
from tests.effects.helpers import ORACLE_COVARIATES, TIMES, assert_mean


def build_poisson_setting(mediator, coefficients):
    """Return a setting with recurrences at rate 2 · exp(−z), and death at rate 0.3 · exp(mediator)."""
    model = gm.JointModel(
        gm.Recurrent("z", classes=1, cuts=[]), gm.Terminal("1", cuts=[], mediator=mediator), frailty="none"
    )
    values = {"recurrent_rate": 2, "recurrent_coef": -1, "terminal_rate": 0.3, "mediator_coef": coefficients}
    return gm.Setting(model, values, pd.DataFrame({"z": [0, 1]}), 3)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("coarse_true_effects")
def test_curves_match_oracle_that_samples_deaths(name):
    case, rng = CASES[name], np.random.default_rng(1)
    type_count = len(case.law.gaps)
    survival_draws, rmst_draws = (
        case.setting.effects("z", 0, 1, times=TIMES, scale=scale).draws.isel(chain=0, draw=0)
        for scale in ("survival", "rmst")
    )
    assert survival_draws["survival"].values == pytest.approx(rmst_draws["survival"].values, abs=2e-4)
    for a, b in ((0, 0), (0, 1), (1, 1)):
        histories = oracle.simulate_histories(case.law, ORACLE_COVARIATES, [a] * type_count, b, TIMES[-1], rng)
        assert_mean(survival_draws["survival"][:, a, b], histories.death > TIMES[:, None])
        assert_mean(rmst_draws["rmst"][:, a, b], np.minimum(histories.death, TIMES[:, None]))
        if a == b:
            assert_mean(survival_draws["recurrences"][-1, a], histories.count)


@pytest.mark.parametrize(
    ("mediator", "coefficient", "term"),
    [
        ("count", 0.4, lambda n, t: n),
        ("rate(0.2)", 0.3, lambda n, t: n / max(t, 0.2)),
        ("cumulative", 0.5, lambda n, t: 2 * t + 0 * n),
    ],
)
def test_time_varying_mediators_match_forward_equations(mediator, coefficient, term):
    def compute_derivative(t, state):
        alive, hazard = state[:-1], 0.3 * np.exp(np.minimum(coefficient * term(np.arange(30), t), 12))
        return np.r_[2 * np.r_[0, alive[:-1]] - (2 + hazard) * alive, alive.sum()]

    states = integrate.solve_ivp(
        compute_derivative, (0, 2), np.eye(31)[0], "Radau", t_eval=TIMES, rtol=1e-8, atol=1e-10
    ).y
    draws = build_poisson_setting(mediator, coefficient).effects("z", 0, 1, times=TIMES, scale="rmst").draws
    assert draws["survival"].values[0, 0, :, 0, 0] == pytest.approx(states[:-1].sum(axis=0), abs=2e-4)
    assert draws["rmst"].values[0, 0, :, 0, 0] == pytest.approx(states[-1], abs=2e-4 * TIMES[-1])


def test_since_last_matches_renewal_equation():
    t, h = np.linspace(0, 2, 2001, retstep=True)
    before, after = np.exp(-2.3 * t), np.exp(-2 * t - 0.3 * np.exp(1.5) * (1 - np.exp(-3 * t)) / 3)
    alive = np.ones(len(t))
    for i in range(1, len(t)):
        alive[i] = (before[i] + 2 * h * (alive[:i] @ after[i:0:-1] - after[i] / 2)) / (1 - h)
    draws = build_poisson_setting("any + since_last", [1.5, -3]).effects("z", 0, 1, times=TIMES).draws
    assert draws["survival"].values[0, 0, :, 0, 0] == pytest.approx(alive[[700, 2000]], abs=2e-4)


def test_simulation_raises_when_recurrence_limit_is_exceeded():
    setting = build_poisson_setting("count", -0.1).replace(values={"recurrent_rate": 1e5})
    with pytest.raises(gm.ModelError, match="20,000 recurrences"):
        setting.effects("z", 0, 1, times=[1])
    with pytest.raises(gm.ModelError, match="limit on recurrences for one subject"):
        setting.simulate(5, seed=1)
