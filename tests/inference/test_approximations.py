"""The Laplace approximation and maximum likelihood."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.inference.approximations import _is_resampling_futile
from tests.helpers import allow_fit_warning, fit_model, read_event_frame
from tests.inference.helpers import DATASET_FORMULAS, fit_dataset
from tests.public_data import read_rows

DEFAULT_MODEL = gm.JointModel("z + x")
REFERENCE = Path(__file__).parents[1] / "reference"


def test_aic_uses_effective_parameter_count_under_penalty(trial):
    def count_effective_parameters(model):
        fit = fit_model(model, trial, "ml")
        return fit.aic / 2 + fit.max_log_likelihood

    def build_model(sigma):
        return DEFAULT_MODEL.with_terminal(mediator="count + aftermath(0.05, 0.2)").replace(
            priors={"aftermath_coef": gm.Prior(mu=0, sigma=sigma)}, time_varying=False
        )

    base_count = count_effective_parameters(DEFAULT_MODEL.with_terminal(mediator="count"))
    assert [count_effective_parameters(build_model(sigma)) - base_count for sigma in (1e-3, 100)] == pytest.approx(
        [0, 2], abs=0.02
    )
    assert 0.2 < count_effective_parameters(build_model(0.15)) - base_count < 1.8


@allow_fit_warning
@pytest.mark.parametrize("case", json.loads((REFERENCE / "fits.json").read_text()), ids=lambda case: case["name"])
def test_ml_matches_independent_fitter(case):
    path, expected = REFERENCE / Path(case["file"]).name, case["expected"]
    events = gm.read_events(path if path.exists() else read_rows(path.stem), **case["read"])
    model = gm.JointModel(
        gm.Recurrent(**case["recurrent"]),
        gm.Terminal(**{"mediator": "count"} | case["terminal"]),
        frailty=case["frailty"],
    )
    fit = model.fit(events, method="ml", seed=1, draws=50, progress=False)
    assert fit.max_log_likelihood == pytest.approx(expected["max_log_likelihood"], abs=0.01)
    assert fit.aic == pytest.approx(2 * expected["parameters"] - 2 * expected["max_log_likelihood"], abs=0.02)
    assert fit.bic - fit.aic == pytest.approx(expected["parameters"] * (np.log(events.n_subjects) - 2))

    estimates = {
        re.sub(r"\[T\.(.*?)\]", r"_\1", name).replace(", class 1", ""): value
        for name, value in fit.summary().estimate.items()
    }
    expected_estimates = {
        f"{group}[{term}]": value
        for group in ("recurrent_coef", "terminal_coef")
        for term, value in expected[group].items()
    }
    expected_estimates |= {name: expected[name] for name in ("frailty_variance", "delta1", "delta2")} | {
        "mediator_coef[count]": expected["eta_m"]
    }
    assert {name: estimates.get(name, 0) for name in expected_estimates} == pytest.approx(expected_estimates, abs=0.003)
    if "effects" in case:
        table = fit.effects(**case["effects"]).summary()
        for effect in ("NDE", "NIE"):
            assert table.estimate[table.effect == effect].tolist() == pytest.approx(expected[effect], abs=0.001)


@allow_fit_warning
def test_laplace_matches_nuts_or_fails_sampling_check(fit, trial):
    laplace_fit = fit_model(gm.paper_setting("I").model, trial, draws=1000)
    actual, expected = (result.summary().filter(like="_coef", axis=0) for result in (laplace_fit, fit))
    assert (abs(actual.estimate - expected.estimate) < 0.25 * expected.sd).all()
    assert actual.sd.to_numpy() == pytest.approx(expected.sd.to_numpy(), rel=0.1)
    assert laplace_fit.checks["sampling"].verdict == "pass"
    sparse = gm.paper_setting("CPCRA")
    wide_prior_model = sparse.model.replace(priors={"loading": gm.Prior(mu=0, sigma=3)})
    assert fit_model(wide_prior_model, sparse.simulate(150, seed=1)).checks["sampling"].verdict == "fail"


def test_laplace_resamples_when_importance_efficiency_is_low(hfaction):
    resampled, nuts_fit = fit_model(DATASET_FORMULAS["hfaction"], hfaction, draws=1000), fit_dataset("hfaction")
    assert resampled.checks["sampling"].table.importance_efficiency[0] < 0.5
    assert resampled.checks["sampling"].verdict == "pass"
    mean, sd = nuts_fit._first_posterior.draws.mean(axis=0)[1:], nuts_fit._first_posterior.draws.std(axis=0)[1:]
    assert np.abs((resampled._first_posterior.mode[1:] - mean) / sd).max() > 0.3
    assert np.abs((resampled._first_posterior.draws.mean(axis=0)[1:] - mean) / sd).max() < 0.15


def test_ml_raises_when_frailty_variance_is_zero():
    rng, rows = np.random.default_rng(3), []
    for subject in range(250):  # gaps less dispersed than exponential
        end, times = min(rng.exponential(5), 4), rng.gamma(3, 0.4, 30).cumsum()
        rows += [(subject, t, "recurrence") for t in times[times < end]]
        rows += [(subject, end, "death" if end < 4 else "censored")]
    events = read_event_frame(pd.DataFrame(rows, columns=["id", "stop", "event"]), start=None)
    with pytest.raises(gm.ModelError, match="frailty's variance at 0"):
        fit_model(gm.JointModel(gm.Recurrent("1", clock="total"), gm.Terminal("1", mediator="count")), events, "ml")


@allow_fit_warning
def test_empty_baseline_piece_is_finite_under_nuts_and_raises_under_ml(trial):
    model = gm.JointModel("z + x", gm.Terminal("z + x", cuts=[1, 50]))
    assert np.isfinite(fit_model(model, trial, "nuts").summary().estimate).all()
    with pytest.raises(gm.ModelError, match=r"terminal_log_rate\[after 50\]"):
        fit_model(model, trial, "ml")


@allow_fit_warning
def test_arm_without_deaths_is_finite_under_nuts_and_raises_under_ml(trial):
    rows = trial.to_frame()
    events = read_event_frame(rows.assign(event=rows.event.mask((rows.z == 1) & (rows.event == "death"), "censored")))
    fit = fit_model("z + x", events, "nuts")
    assert np.isfinite(fit.summary().estimate).all()
    assert "prior determines" in fit.checks["events in every level"].sentence
    with pytest.raises(gm.ModelError, match="cannot estimate"):
        fit_model("z + x", events, "ml")


@pytest.mark.parametrize(
    ("ess", "batch_count", "draw_count", "expected"),
    [(40, 1, 30, False), (60, 3, 30, True), (60, 3, 4000, False), (4, 1, 30, False), (4, 3, 30, True)],
)
def test_resampling_stops_only_if_it_cannot_pass_the_check_or_improve_the_draws(ess, batch_count, draw_count, expected):
    assert _is_resampling_futile(ess, batch_count, draw_count, has_sites=False) == expected
