"""Default cut points, including those around an interval in which the hazard is absent."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.model.cuts import BaselineRiskIntervals, choose_default_cuts, find_empty_intervals
from gapmed_bayes.model.resolved_model import resolve_model
from tests.helpers import allow_fit_warning, fit_model, read_event_frame


def simulate_with_absent_deaths(start, stop, subject_count=600):
    """Deaths have a hazard of 0.5 outside the interval, and recurrences have one of 1."""
    rng = np.random.default_rng(0)
    death = rng.exponential(2, subject_count)
    death = np.where(death > start, death + stop - start, death)
    exit = np.minimum(death, 4)
    subject = np.repeat(np.arange(subject_count), rng.poisson(exit))
    recurrences = pd.DataFrame({"id": subject, "t": rng.uniform(0, exit[subject]), "status": 1})
    exits = pd.DataFrame({"id": np.arange(subject_count), "t": exit, "status": 2 * (death < 4)})
    rows = pd.concat([recurrences, exits]).assign(z=lambda rows: rows.id % 2)
    return gm.read_events(rows, id="id", time="t", status="status", recurrent=1, terminal=2)


@allow_fit_warning
@pytest.mark.parametrize("method", ["nuts", "ml"])
@pytest.mark.parametrize(("start", "stop"), [(0, 1.5), (1, 2.5), (2, 4)])
def test_survival_curve_is_flat_where_hazard_is_absent(start, stop, method):
    model = gm.JointModel("z", gm.Terminal("z", mediator="count"), frailty="none")
    fit = fit_model(model, simulate_with_absent_deaths(start, stop), method)
    survival = fit.effects("z", 0, 1, times=[start + 0.1, stop - 0.1]).curves().query("curve == 'S[0,0]'").estimate
    assert survival.iloc[0] - survival.iloc[1] < 0.005
    assert survival.iloc[1] == pytest.approx(np.exp(-0.5 * start), abs=0.06 if start else 0.005)


@allow_fit_warning
def test_default_model_fits_interval_with_absent_hazard():
    fit = fit_model("z", simulate_with_absent_deaths(0, 1.5), "nuts")
    assert fit.effects("z", 0, 1, times=[1.4]).curves().estimate.min() > 0.995


@pytest.mark.parametrize("resolution", [1e-9, 0.01, 0.25])
def test_find_empty_intervals_finds_none_under_a_constant_hazard(resolution):
    rng = np.random.default_rng(0)
    for size in (30, 300, 3000) * 10:
        event, censoring = rng.exponential(size=size), rng.uniform(0, 3, size)
        stop = np.ceil(np.minimum(event, censoring) / resolution) * resolution
        assert find_empty_intervals(BaselineRiskIntervals(np.zeros(size), stop, event < censoring)) == []


def test_prior_table_uses_jump_prior_only_for_default_cuts():
    events = simulate_with_absent_deaths(0, 1.5)
    default, explicit = (gm.JointModel("z").with_terminal(cuts=cuts).prior_table(events) for cuts in (None, [0.7, 1.5]))
    assert default.filter(like="terminal_jump", axis=0).prior.tolist() == ["Normal(mu=0, sigma=2.5)"]
    assert explicit.filter(like="terminal_step", axis=0).prior.tolist() == ["Normal(mu=0, sigma=1)"] * 2


@pytest.mark.parametrize(
    "times",
    [
        np.r_[np.full(900, 5.0), np.arange(100) / 30],
        np.repeat([0.0, 1, 2], 200),
        np.full(50, 3.0),
        np.array([0.1 + 0.2, 0.3] * 40),
        np.diff(np.float32(np.tile([1, 1, 2, 3], 50).cumsum() / 365.25).astype(float)) / 100 + 0.01,
    ],
)
def test_default_cuts_fall_between_distinct_times(times):
    cuts = np.array(choose_default_cuts(times))
    assert (np.diff(np.r_[0, cuts]) > 0).all()
    assert not np.isclose(cuts[:, None], times).any()
    assert len(np.unique(np.searchsorted(cuts, times))) == len(cuts) + 1


def test_default_cuts_limit_piece_count_with_many_strata(trial):
    events = read_event_frame(trial.to_frame().eval("site = id % 60"))
    resolved = resolve_model(gm.JointModel(gm.Recurrent("z + x", strata="site")), events._data).design.spec
    assert max(map(len, resolved.recurrent[""].cuts)) <= 2
