import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.inference import fitting
from gapmed_bayes.inference.log_posterior import build_log_posterior
from gapmed_bayes.likelihood import kernel
from tests.cases import CASES
from tests.helpers import allow_fit_warning, fit_model, read_event_frame


@pytest.mark.parametrize("frailty", ["gamma", "mixture"])
def test_likelihood_is_bounded_with_death_at_entry(frailty):
    rows = CASES["model I"].setting.simulate(60, seed=1).to_frame()
    at_entry = pd.DataFrame({"id": [999], "start": 0, "stop": 0, "event": "death", "z": 1, "x": 0.5})
    model = CASES["model I"].model.replace(frailty=frailty, priors={"loading": gm.Prior(mu=0, sigma=1)})
    fit = model.fit(read_event_frame(pd.concat([rows, at_entry])), seed=1, progress=False)
    assert [fit.checks[name].verdict for name in ("sampling", "integral")] == ["pass", "pass"]
    assert fit.log_likelihood().sel(subject=999).max() < 6


@allow_fit_warning
def test_quadrature_is_refined_or_fails_integral_check(monkeypatch):
    model = CASES["since last"].model.replace(priors={"mediator_coef[since_last]": gm.Prior("Fixed", value=-25)})
    events = CASES["since last"].setting.simulate(100, seed=1)
    fit = fit_model(model, events)
    table, posterior = fit.checks["integral"].table, fit._first_posterior
    log_posterior = build_log_posterior(posterior.model, posterior.packed)
    assert (
        np.abs(log_posterior(log_posterior.to_position(posterior.mode))[1]).max() < 0.01
    )  # stationary after refinement
    assert table.refinements[0] > 0
    assert table.error[0] <= kernel.QUADRATURE_TOLERANCE
    monkeypatch.setattr(fitting, "MAX_QUADRATURE_LEVEL", 0)
    assert fit_model(model, events).checks["integral"].verdict == "fail"


@pytest.mark.slow
def test_seeded_fit_is_independent_of_thread_count():
    script = (
        "import gapmed_bayes as gm; s = gm.paper_setting('I');"
        "f = s.model.fit(s.simulate(200, seed=1), seed=5, draws=100, progress=False);"
        "print(f.summary().to_csv(), f.effects('z', 0, 1, times=[1]).summary().to_csv())"
    )
    single_threaded, multithreaded = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"NUMBA_NUM_THREADS": n, "OPENBLAS_NUM_THREADS": n}
        )
        for n in "13"
    )
    assert b"NIE" in single_threaded
    assert single_threaded == multithreaded
