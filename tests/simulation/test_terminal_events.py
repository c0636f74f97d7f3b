"""Effects with a lag, which attribute the rise in deaths after a recurrence to an acute decline."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.effects.effect_draws import simulate_effects
from gapmed_bayes.effects.request import Request
from tests.cases import CASES
from tests.helpers import fit_model

HORIZON, PATH_COUNT = 2.0, 40_000
MODEL = gm.JointModel(
    gm.Recurrent("z", classes=1, cuts=[]),
    {
        "heart": gm.Terminal("z", cuts=[], mediator="count + aftermath(0.1, 0.5) + recent(0.3):z"),
        "other": gm.Terminal("1", cuts=[], mediator=None, association="none"),
    },
)
VALUES = {
    "recurrent_rate": 1.5,
    "recurrent_coef": -0.9,
    "terminal_rate": [0.08, 0.1],
    "terminal_coef": -0.3,
    "mediator_coef": [0.15, -0.4],
    "aftermath_coef": [1.2, 1.0],
    "frailty_variance": 0.25,
    "delta1": 0.8,
}


def compute_reference_curves(lag, a, b):
    """Return each path's survival, time alive and cumulative incidence of heart death, on a fine time grid."""
    rng = np.random.default_rng(1)
    nu, arrival_times = rng.normal(0, 0.5, (PATH_COUNT, 1)), rng.exponential(size=(PATH_COUNT, 45)).cumsum(axis=1)
    recurrences = [np.c_[np.full(PATH_COUNT, -np.inf), arrival_times / (1.5 * np.exp(nu - 0.9 * z))] for z in (0, 1)]

    def compute_heart_hazard(z, t, min_gap):
        count = (recurrences[z] < t).sum(axis=1) - 1
        gap = np.maximum(t - recurrences[z][np.arange(PATH_COUNT), count], min_gap)
        transient = 1.2 * (gap <= 0.1) + 1.0 * (gap <= 0.5) - 0.4 * b * (gap <= 0.3)
        return 0.08 * np.exp(-0.3 * b + 0.8 * nu[:, 0] + 0.15 * count + transient)

    alive, time_alive, deaths, step = np.ones(PATH_COUNT), 0, 0, HORIZON / 100
    for t in np.arange(step / 2, HORIZON, step):
        hazard = compute_heart_hazard(a, t, lag) + compute_heart_hazard(b, t, 0) - compute_heart_hazard(b, t, lag)
        halfway = alive * np.exp(-(hazard + 0.1) * step / 2)
        alive = alive * np.exp(-(hazard + 0.1) * step)
        time_alive, deaths = time_alive + halfway * step, deaths + halfway * hazard * step
    return {"survival": alive, "rmst": time_alive, "cumulative_incidence": deaths}


@pytest.mark.parametrize("lag", [0.2, np.inf])
def test_acute_nie_matches_reference_calculation(lag):
    setting = gm.Setting(MODEL, VALUES, pd.DataFrame({"z": [0, 1]}), 3)
    arms = [setting.population.assign_columns({"z": z}) for z in (0, 1)]
    natural, crossed = compute_reference_curves(lag, 1, 1), compute_reference_curves(lag, 0, 1)
    for scale in natural:
        request = Request(exposure="z", reference=0, comparison=1, times=[HORIZON], scale=scale)
        actual = simulate_effects(setting.design, arms, request, setting.vector, None, [1], "truth", lag).point.NIE
        by_path = natural[scale] - crossed[scale]
        assert actual.values.flat[0] == pytest.approx(by_path.mean(), abs=4 * by_path.std() / PATH_COUNT**0.5)


@pytest.mark.parametrize(("scale", "method"), [("survival", "laplace"), ("risk_ratio", "ml"), ("rmst", "laplace")])
def test_acute_sensitivity_keeps_nie_at_lag_0_and_total_at_any_lag(scale, method):
    case = CASES["learned curves"]
    effects = fit_model(case.model, case.setting.simulate(600, seed=1), method).effects(
        "z", 0, 1, times=[1, 2], scale=scale
    )
    result = effects.sensitivity("acute", progress=False)
    by_lag = {lag: rows[effects.summary().columns] for lag, rows in result.summary().groupby("acute")}
    assert list(by_lag) == [0, 0.3, np.inf]
    pd.testing.assert_frame_equal(by_lag[0], effects.summary())
    for rows in by_lag.values():
        assert rows.query("effect == 'TE'").values.tolist() == by_lag[0].query("effect == 'TE'").values.tolist()
        nde, nie, te = rows.query("time == 2").estimate
        assert (nde * nie if scale == "risk_ratio" else nde + nie) == pytest.approx(te)
    assert len(result.plot().axes) == 2


def test_lasting_nie_interval_covers_zero_without_lasting_effect():
    setting = CASES["learned curves"].setting.replace(
        values={"mediator_coef": 0, "bend_coef": 0, "aftermath_coef": [2, 0]}
    )
    model = gm.JointModel("z + x", time_varying=False)  # benchmarks/mediator.py has the default's coverage
    effects = fit_model(model, setting.simulate(1500, seed=1)).effects("z", 0, 1, times=[2])
    standard, lasting = (
        effects.sensitivity("acute", values=[0, np.inf], progress=False).summary().iloc[[1, 4]].itertuples()
    )
    assert lasting.lower < 0 < lasting.upper < standard.lower


def test_acute_sensitivity_is_uninformative_without_window_term(effects):
    assert "says nothing about acute declines" in effects.sensitivity("acute", progress=False).sentence


def test_lasting_nie_is_stable_at_extreme_cumulative_hazard():
    """In Setting I, the highest frailties give cumulative hazards above 1e6, so a 1% decrease is very large."""
    setting = gm.paper_setting("I")
    setting = setting.replace(
        model=setting.model.with_terminal(mediator="count + aftermath(0.1)"), values={"aftermath_coef": -0.01}
    )
    request = Request(exposure="z", reference=1, comparison=0, times=[2])
    arms = [setting.population.assign_columns({"z": z}) for z in (1, 0)]
    standard, lasting = (
        simulate_effects(setting.design, arms, request, setting.vector, None, [1], "truth", lag).point.NIE.item()
        for lag in (0, np.inf)
    )
    assert lasting == pytest.approx(standard, abs=1e-3)
