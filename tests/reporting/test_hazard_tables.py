import numpy as np
import pytest

import gapmed_bayes as gm
from gapmed_bayes.model.terms import time_varying
from tests.helpers import allow_fit_warning, fit_model


@allow_fit_warning
def test_recurrence_curves_sum_all_step_curves_of_the_count(trial, monkeypatch):
    jump = time_varying.StepCurve(
        "dependence_coef", "count", np.array([2.5]), np.array([[0.0], [1.0]]), ["jump"], np.array([0.5]), "a jump"
    )
    monkeypatch.setattr(
        time_varying,
        "list_curves",
        lambda options: [time_varying.make_count_dependence([1]), jump] if options.has_knots else [],
    )
    model = gm.JointModel(
        gm.Recurrent("z", count_knots=[1], trend_knots=[], exposure_knots=[]),
        gm.Terminal("z", mediator="count", exposure_knots=[]),
    )
    fit = fit_model(model, trial, "ml")

    slope, step = fit.summary().estimate[["dependence_coef[slope]", "dependence_coef[jump]"]]
    table = fit.recurrence_curves().summary()
    assert table["from"].tolist() == [0, 1, 2, 3]
    assert np.log(table.estimate).tolist() == pytest.approx([0, slope, slope, slope + step])
