import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.model.resolved_model import choose_window_ends, compute_post_recurrence_durations, resolve_model
from tests.cases import CASES
from tests.helpers import fit_model, read_event_frame
from tests.public_data import load_dataset

DEFAULT_MODEL = gm.JointModel("z + x")


def test_fitted_model_has_explicit_knots_and_refits_identically(trial):
    fit = fit_model(DEFAULT_MODEL, trial)
    assert fit.model.terminal[""].mediator.startswith("count + bend(count, 1, 3, 8")
    pd.testing.assert_frame_equal(fit_model(fit.model, trial).summary(), fit.summary())


def test_default_windows_scale_with_time_unit_and_avoid_observed_times():
    events = load_dataset("readmission")
    rows, days = events.to_frame(), np.array(choose_window_ends(events._data, ""))
    assert days[0] == 1.5
    assert not np.isin(days, compute_post_recurrence_durations(events._data, "")[0]).any()
    years = read_event_frame(rows.assign(stop=np.float32(rows.stop / 365.25)), start=None)
    assert np.array(choose_window_ends(years._data, "")) * 365.25 == pytest.approx(days, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (gm.JointModel("z + xx"), "Did you mean 'x'"),
        (gm.JointModel(gm.Recurrent("z", by_class="z"), gm.Terminal("z", mediator="cumulative")), "with by_class"),
        (gm.JointModel("y ~ z"), "covariates only"),
        (gm.JointModel("z + bs(x, df=100000)"), "limit on design columns"),
        (gm.JointModel("(z + x + a + b)**40"), "limit on design columns"),
        (gm.JointModel("z + C(x)"), "limit on design columns"),
        (gm.JointModel("z", priors={"loadng": gm.Prior(mu=0, sigma=1)}), "Did you mean 'loading'"),
        (gm.JointModel("z", priors={"frailty_scale": gm.Prior(mu=0, sigma=1)}), "which must be positive"),
    ],
)
def test_prior_table_rejects_model_incompatible_with_data(trial, model, message):
    with pytest.raises(gm.ModelError, match=message):
        model.prior_table(trial)


@pytest.mark.parametrize(
    ("name", "parameter"), [("cumulative", "mediator_coef[cumulative]"), ("by period", "recurrent_coef[after 0.8]")]
)
def test_user_prior_applies_to_reported_coefficient(name, parameter):
    model = CASES[name].model.replace(priors={parameter: gm.Prior("Fixed", value=0.6)})
    row = fit_model(model, CASES[name].setting.simulate(200, seed=1)).summary().loc[parameter]
    assert [row.estimate, row.sd] == pytest.approx([0.6, 0], abs=1e-9)


def test_priors_scale_with_covariate_and_accept_overrides(trial):
    rows = trial.to_frame()
    original, rescaled = (
        resolve_model(gm.JointModel("z + x"), read_event_frame(rows.assign(x=rows.x * factor))._data).priors
        for factor in (1, 1000)
    )
    index = [str(name) for name in original.names].index("terminal_coef[x]")
    assert original.priors[index].arguments["sigma"] == pytest.approx(1000 * rescaled.priors[index].arguments["sigma"])
    model = gm.JointModel(
        "z * x", priors={"terminal_coef": gm.Prior(mu=0, sigma=9), "terminal_coef[z]": gm.Prior(mu=2, sigma=0.001)}
    )
    assert model.prior_table(trial).prior["terminal_coef[x]"] == "Normal(mu=0, sigma=9)"
    assert fit_model(model, trial).summary().estimate["terminal_coef[z]"] == pytest.approx(2, abs=0.003)
