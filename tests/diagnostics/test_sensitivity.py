import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.cases import CASES
from tests.helpers import fit_model


@pytest.fixture(scope="module")
def gamma_effects(gamma_fit):
    return gamma_fit.effects("z", 0, 1, times=[1, 2])


@pytest.fixture(scope="module")
def frailty_sensitivity(gamma_effects):
    return gamma_effects.sensitivity("frailty", progress=False)


def test_frailty_sensitivity_stacks_frailty_families(frailty_sensitivity):
    rows = frailty_sensitivity.summary().query("effect == 'NIE' and time == 2").set_index("frailty")
    assert list(rows.index) == ["normal", "gamma", "mixture", "none", "stacked"]
    assert rows.weight.sum() == pytest.approx(1)
    assert rows.estimate["stacked"] == pytest.approx(rows.estimate[:4] @ rows.weight[:4], rel=0.05)
    assert rows.estimate["none"] > rows.estimate["gamma"]  # without a frailty, confounding inflates the NIE


def test_tipping_point_is_where_interval_reaches_zero():
    setting = CASES["model I"].setting.replace(values={"mediator_coef": 0.1})
    effects = fit_model(setting.model, setting.simulate(600, seed=1), draws=500).effects("z", 0, 1, times=[2])
    result = effects.sensitivity("confounding", values=[0, 0.25, 0.5, 0.75, 1, 1.25], progress=False)
    assert result.summary().query("effect == 'NIE'").estimate.is_monotonic_decreasing
    at_tipping_point = effects.sensitivity("confounding", values=result.tipping_points[:1], progress=False).summary()
    assert at_tipping_point.lower[1] == pytest.approx(0, abs=0.004)
    assert "just reaches the null value" in result.sentence


def test_tipping_point_is_reported_per_sd_for_gamma_frailty():
    setting = CASES["gamma"].setting.replace(values={"mediator_coef": 0.1, "frailty_variance": 1})
    fit = fit_model(setting.model, setting.simulate(600, seed=1))
    result = fit.effects("z", 0, 1, times=[2]).sensitivity("confounding", values=[0.4, 0.8, 1.2, 1.6], progress=False)
    fixed_model = fit.model.replace(priors={"loading": gm.Prior("Fixed", value=result.tipping_points[0])})
    per_sd = fit_model(fixed_model, fit.events).summary().estimate["multiplier_per_sd[death]"]
    assert f"a hazard ratio of {per_sd:.1f} per SD" in result.sentence
    assert per_sd > np.exp(result.tipping_points[0]) + 0.1


def test_threaded_sensitivity_matches_serial_and_preserves_warning_filters(gamma_effects, frailty_sensitivity):
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        threaded = gamma_effects.sensitivity("frailty", executor=pool, progress=False)
    assert warnings.filters == filters
    pd.testing.assert_frame_equal(threaded.summary(), frailty_sensitivity.summary())


def test_sensitivity_compares_mediator_forms_and_cuts(hfaction):
    effects = fit_model(gm.JointModel("trt_ab + age60", time_varying=False), hfaction, "ml").effects(
        "trt_ab", 0, 1, times=[36]
    )
    forms = effects.sensitivity("mediator", values=["count", "any + aftermath", "count:agee"], progress=False)
    nie = forms.summary().query("effect == 'NIE'").set_index("mediator")
    assert nie.rejected.to_dict() == {"count": True, "any + aftermath": False, "count + bend(count) + aftermath": False}
    assert nie.elpd_diff["count"] < -40
    assert f"ranges from {100 * nie.estimate[~nie.rejected].min():.1f}" in forms.sentence
    assert "count:agee gave no result: Unknown column 'agee'" in forms.sentence
    cuts = effects.sensitivity("cuts", values=[1, 6], progress=False)
    assert cuts.summary().query("effect == 'NIE'").estimate.nunique() == 3
    assert len(forms.plot().axes) == len(cuts.plot().axes) == 2
