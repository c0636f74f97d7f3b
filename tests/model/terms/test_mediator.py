"""The learned curves of the default mediator."""

import numpy as np
import pytest

import gapmed_bayes as gm
from tests.cases import CASES, VALUES, make_recurrent
from tests.helpers import allow_fit_warning, fit_model

DEFAULT_MODEL = gm.JointModel("z + x")


def test_mediator_curves_recover_true_curves():
    fit = fit_model(CASES["learned curves"].model, CASES["learned curves"].setting.simulate(6000, seed=1))
    table = fit.mediator_curves(level=0.99).summary()
    by_count, by_time = (table[table.curve == curve] for curve in ("count", "time since a recurrence"))
    for rows, expected in ((by_count[:5], np.exp([0, 0.5, 0.8, 1.1, 1.15])), (by_time, np.exp([1.0, 0.4, 0]))):
        assert ((rows.lower <= expected) & (expected <= rows.upper)).all()
        assert (rows.upper < 2.2 * rows.lower).all()
    assert by_time["from"].tolist() == [0, 0.3, 0.8]
    assert list(fit.mediator_curves().plot().axes[0].lines[0].get_ydata()) == by_count.estimate.tolist()


def test_mediator_curves_evaluate_parametric_terms(trial):
    fit = fit_model(DEFAULT_MODEL.with_terminal(mediator="count + recent(0.2) + count:x"), trial, "ml")
    table, estimate = fit.mediator_curves().summary(), fit.summary().estimate
    slope = (
        estimate["mediator_coef[count]"] + estimate["mediator_coef[count:x]"] * trial._data.covariates.constant.x.mean()
    )
    assert table.estimate[3] == pytest.approx(np.exp(3 * slope))
    assert table.estimate.iloc[-2] == pytest.approx(np.exp(estimate["mediator_coef[recent(0.2)]"]))
    with pytest.raises(gm.ModelError, match="no term in the count"):
        fit_model(DEFAULT_MODEL.with_terminal(mediator=None), trial).mediator_curves()


@allow_fit_warning
def test_default_mediator_has_higher_elpd_than_count_on_hfaction(hfaction):
    model = gm.JointModel("trt_ab + age60")
    fits = {
        "default": model,
        "constant": model.replace(time_varying=False),
        "count": model.with_terminal(mediator="count"),
    }
    fits = {name: candidate.fit(hfaction, seed=1, draws=500, progress=False) for name, candidate in fits.items()}
    assert not fits["default"].checks.failed
    elpd = gm.compare(fits, progress=False).elpd_diff
    assert elpd["count"] - elpd["constant"] < -45
    assert elpd["default"] - elpd["constant"] > -4


def test_setting_defaults_curve_coefficients_to_zero():
    count_setting = CASES["model I"].setting
    for mediator in ("count + bend(count) + aftermath", "count + bend(count, 2) + aftermath(0.5)"):
        setting = count_setting.replace(model=count_setting.model.with_terminal(mediator=mediator))
        actual, expected = (
            source.effects("z", 0, 1, times=[2]).summary().estimate.tolist() for source in (setting, count_setting)
        )
        assert actual == pytest.approx(expected, abs=2e-4)


def test_mediator_curves_are_separate_for_each_event_type():
    events = CASES["types and causes"].setting.simulate(400, seed=1)
    fit = fit_model(gm.JointModel({"hf": "z", "other": "z"}, {"cardiac": "z", "rest": "z"}), events)
    assert fit.mediator_curves().summary().groupby(["cause", "type", "curve"]).ngroups == 8
    assert {"mediator_coef[rest, count(hf)]", "bend_coef[cardiac, other, after 1]"} < set(fit.summary().index)


@allow_fit_warning
@pytest.mark.parametrize("method", ["nuts", "laplace", "ml"])
def test_fit_omits_bend_terms_with_at_most_one_recurrence(method):
    values = VALUES | {"recurrent_rate": [1, 0.7, 1e-9, 1e-9], "mediator_coef": 1}
    events = CASES["model I"].setting.replace(values=values).simulate(500, seed=1)
    fit = fit_model(
        gm.JointModel(make_recurrent(), frailty="none", priors={"bend_coef": gm.Prior(mu=0, sigma=1)}),
        events,
        method,
        draws=100,
    )
    assert not fit.summary().index.str.startswith("bend").any()
    assert fit.mediator_curves().summary().estimate[1] == pytest.approx(np.e, rel=0.6)
    assert fit.effects("z", 0, 1, times=[2]).summary().lower[1] > 0
