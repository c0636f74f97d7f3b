import numpy as np
import pytest

import gapmed_bayes as gm
from gapmed_bayes.core.formatting import SCALES, format_probability, format_with_interval
from tests.cases import CASES
from tests.helpers import allow_fit_warning, fit_model


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((7.5912, -0.313, 15.84), "7.6 (-0.3 to 15.8)"),
        ((0.786, 0.0863, 1.62), "0.79 (0.09 to 1.62)"),
        ((2.86, -0.0196, 6.01), "2.9 (-0.02 to 6.0)"),
        ((-2.4, -5.2, 0.023), "-2.4 (-5.2 to 0.02)"),
        ((-2.4, -5.2, -0.0004), "-2.4 (-5.2 to -0.0004)"),
        ((-2.4, -5.2, 0.0), "-2.4 (-5.2 to 0.0)"),
        ((-2.4, -5.2, 1e-9), "-2.4 (-5.2 to 0.0)"),
        ((1234.5, 1001.2, 1490.9), "1234 (1001 to 1491)"),
        ((2.02e-5, 1.1e-5, 3.3e-5), "0.000020 (0.000011 to 0.000033)"),
        ((0.12345, 0.12345, 0.12345), "0.123"),
        ((2.0, 1.0, np.inf), "2 (1 to inf)"),
    ],
)
def test_estimate_format_takes_precision_from_interval_width(numbers, expected):
    assert format_with_interval(*numbers) == expected


def test_estimate_format_handles_units_ratios_and_probabilities():
    assert SCALES["survival"].format_estimate(0.0759, -0.00313, 0.158, "points") == "7.6 points (-0.3 to 15.8)"
    assert SCALES["survival"].format_estimate(1e-17, -1e-16, 1e-16) == "0"
    assert SCALES["risk_ratio"].format_estimate(1.52, 0.031, 40.2) == "1.5 (0.031 to 40)"
    assert SCALES["risk_ratio"].format_estimate(1.3, 1.003, 1.7) == "1.30 (1.003 to 1.70)"
    assert format_with_interval(4.18e-8, 6.13e-9, 2.2e-7, ratio=True) == "4.18e-08 (6.13e-09 to 2.20e-07)"
    assert [format_probability(p) for p in (0, 0.01, 0.975001, 0.996)] == ["under 1%", "1%", "98%", "over 99%"]


def test_effects_text_reports_true_effects():
    truth = gm.paper_setting("I").effects("z", 0, 1, times=[1])
    text, (_, indirect, total) = " ".join(str(truth).split()), 100 * truth.summary().estimate
    assert f"raises survival by {total:.3g} percentage points." in text
    reversed_truth = gm.paper_setting("I").effects("z", 1, 0, times=[1])
    expected = f"lowers survival by {total:.3g} percentage points, a total effect of {-total:.3g}."
    assert expected in " ".join(str(reversed_truth).split())
    assert f"(NIE) through recurrences is {indirect:.3g} percentage points" in text
    assert "robability" not in text
    competing = CASES["types and causes"].setting.effects("z", 0, 1, times=[1], scale="cumulative_incidence")
    assert "death from cardiac" in " ".join(str(competing).split())
    assert len(competing.plot().axes) == 6


@allow_fit_warning
def test_effects_text_describes_episodes():
    events = gm.Events(gm.load_dataset("prothr")._data.select_subjects(np.arange(0, 488, 3)))
    fit = fit_model(gm.JointModel("treat", gm.Terminal("treat", mediator="in_episode")), events, draws=10)
    survival, time_out = (
        fit.effects("treat", "Placebo", "Prednisone", times=[300], scale=scale)
        for scale in ("survival", "time_out_of_episode")
    )
    text = " ".join(survival.describe().split())
    assert "The lasting part of the effect through low-prothrombin episodes is 0 percentage points" in text
    assert "via duration" in text
    total = time_out.summary().query("effect == 'TE'").estimate.item()
    assert f"alive and out of episodes by {abs(total):.0f} days" in " ".join(str(time_out).split())
    assert time_out._persistent_draws is None
