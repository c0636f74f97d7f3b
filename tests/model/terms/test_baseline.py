"""Spline baselines."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gapmed_bayes as gm
from tests.helpers import fit_model, read_event_frame

SPLINE_MODEL = gm.JointModel(
    gm.Recurrent("z", classes=1, baseline="spline"), gm.Terminal("z", mediator=None, baseline="spline"), frailty="none"
)


@pytest.fixture(scope="module")
def weibull_rows():
    """Gaps with the hazard 2·g, and deaths with the hazard 0.15·√t, whatever z is."""
    rng, rows = np.random.default_rng(1), []
    for subject, death in enumerate(stats.weibull_min(1.5, scale=10 ** (2 / 3)).rvs(3000, rng)):
        times, end = rng.weibull(2, 20).cumsum(), min(death, 4)
        rows += [(subject, t, "recurrence") for t in times[times < end]]
        rows += [(subject, end, "death" if death < 4 else "censored")]
    return pd.DataFrame(rows, columns=["id", "stop", "event"]).assign(z=lambda frame: frame.id % 2)


@pytest.mark.parametrize("method", ["laplace", "ml"])
def test_spline_baseline_recovers_weibull_hazard(weibull_rows, method):
    table = fit_model(SPLINE_MODEL, read_event_frame(weibull_rows, start=None), method, draws=200).baselines().summary()
    midpoints = (table["from"] + table["to"]) / 2
    expected = np.where(table.event == "death", 0.15 * midpoints**0.5, 2 * midpoints)
    in_range = midpoints.between(0.3, np.where(table.event == "death", 3.5, 1.8))
    assert in_range.sum() > 25
    assert table.estimate[in_range].tolist() == pytest.approx(expected[in_range], rel=0.15)


def test_spline_baseline_has_seven_parameters_and_refits_identically(weibull_rows):
    events = read_event_frame(weibull_rows[weibull_rows.id < 400], start=None)
    fit = fit_model(SPLINE_MODEL, events, "ml")
    assert fit.aic + 2 * fit.max_log_likelihood == 2 * (7 + 1 + 7 + 1)
    pd.testing.assert_frame_equal(fit_model(fit.model, events, "ml").summary(), fit.summary())


def test_spline_baseline_with_periods_is_invariant_to_covariate_shift(weibull_rows):
    rows = weibull_rows[weibull_rows.id < 400]
    model = SPLINE_MODEL.with_terminal(by_period="z", periods=[1.3])
    fits = [fit_model(model, read_event_frame(rows.assign(z=rows.z + origin), start=None), "ml") for origin in (0, 100)]
    assert fits[0].max_log_likelihood == pytest.approx(fits[1].max_log_likelihood, abs=1e-5)
    assert "terminal_step[jump at 1.3]" in fits[0].priors.index
