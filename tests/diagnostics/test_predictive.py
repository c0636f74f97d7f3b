import numpy as np
import pytest

import gapmed_bayes as gm
from gapmed_bayes.diagnostics import suites
from gapmed_bayes.diagnostics.predictive import Statistic, check_statistic
from tests.cases import CASES, make_case, make_recurrent, make_terminal
from tests.helpers import allow_fit_warning, fit_model

MODEL_I = CASES["model I"].model


@allow_fit_warning
@pytest.mark.parametrize(
    ("truth", "model", "check_names"),
    [
        (make_case(values={"terminal_rate": [0.05, 0.8]}), MODEL_I.with_terminal(cuts=[]), ["predicted survival"]),
        (
            make_case(make_recurrent(clock="total"), values={"recurrent_rate": [4, 0.3]}),
            MODEL_I.replace(recurrent=make_recurrent(classes=1, cuts=[])),
            ["predicted recurrences", "predicted gap times"],
        ),
        (
            make_case(values={"frailty_variance": 1.5, "delta1": 0}),
            gm.JointModel(make_recurrent(classes=1), frailty="none", time_varying=False),
            ["predicted counts"],
        ),
        (
            make_case(deaths=make_terminal("z + I((x - 0.5)**2)"), values={"terminal_coef": [-0.5, 7]}),
            MODEL_I,
            ["residuals"],
        ),
    ],
    ids=["terminal baseline", "clock", "frailty", "covariate form"],
)
def test_replica_checks_fail_on_misspecified_model(truth, model, check_names):
    fit = fit_model(model, truth.setting.simulate(2000, seed=1), draws=100)
    verdicts = {result.name: result.verdict for result in suites.run_replica_checks(fit._first_posterior, "z")}
    assert [verdicts[name] for name in check_names] == ["fail"] * len(check_names)


@pytest.mark.parametrize("name", ["types and causes", "time-varying", "strata", "no frailty", "by period"])
def test_predictive_checks_pass_on_each_model_kind(name):
    checks = fit_model(CASES[name].model, CASES[name].setting.simulate(500, seed=1), "ml").check()
    assert [check.verdict for check in checks if check.name.startswith("predicted")] == ["pass"] * 6


def test_failed_statistic_describes_its_largest_discrepancy():
    times = np.array([63.8])
    statistic = Statistic("deaths", "Time since entry (days)", "Proportion of deaths", times, dict, "")
    replicas = [{"": [[0.1], [0.1]]}] * 200
    result = check_statistic(statistic, [{"": [[0.25], [0.1]]}, *replicas], ["z = 0", "z = 1"], "days")
    assert result.observation.endswith(
        "The largest discrepancy is in subjects with z = 0, where the time since entry is 63.8 days. "
        "There the data give 0.25 for the proportion of deaths. The model expects 0.1."
    )
