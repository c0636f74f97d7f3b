from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import gapmed_bayes as gm
from gapmed_bayes.likelihood.kernel import QUADRATURE_TOLERANCE, compute_pointwise_log_likelihood, evaluate_likelihood
from gapmed_bayes.likelihood.packing import pack_likelihood_data
from gapmed_bayes.model import parameter_transforms
from gapmed_bayes.model.resolved_model import resolve_model
from tests.helpers import fit_model, read_event_frame
from tests.likelihood.helpers import resolve_case

COUNTS, DIED = np.array([0, 0, 1, 3, 10, 40]), np.array([0, 1, 1, 0, 1, 0])


@cache
def resolve_unit_model(frailty, association):
    """Return a model with constant baselines, and its packed data: `COUNTS` recurrences in one unit of follow-up."""
    rows = [
        (subject_id, (k + 1) / (n + 1), 1 if k < n else 2 * DIED[subject_id])
        for subject_id, n in enumerate(COUNTS)
        for k in range(n + 1)
    ]
    frame = pd.DataFrame(rows, columns=["id", "t", "s"])
    data = gm.read_events(frame, id="id", time="t", status="s", recurrent=1, terminal=2)._data
    mediator = "count" if association == "interaction" else None
    terminal = gm.Terminal("1", mediator=mediator, cuts=[], association=association)
    model = resolve_model(gm.JointModel(gm.Recurrent("1", classes=1, cuts=[]), terminal, frailty=frailty), data)
    return model, pack_likelihood_data(model, data)


@settings(max_examples=150)
@given(
    frailty=st.sampled_from(["normal", "gamma"]),
    scale=st.floats(0.01, 3),
    loading=st.floats(-4, 4),
    count_loading=st.floats(-0.3, 0.3),
    log_rates=st.tuples(st.floats(-7, 5), st.floats(-7, 4)),
)
def test_frailty_integral_matches_dense_grid_over_wide_parameters(frailty, scale, loading, count_loading, log_rates):
    model, packed = resolve_unit_model(frailty, "interaction")
    named = {"frailty_scale": scale, "loading": loading, "count_loading": count_loading, "mediator_coef": [0]}
    parameter_vector = parameter_transforms.from_named_parameters(
        model.design, named | {"recurrent_log_rate": [log_rates[0]], "terminal_log_rate": [log_rates[1]]}
    )
    u, spacing = np.linspace(-80, 40, 24001, retstep=True)
    density = (
        stats.norm.logpdf(u)
        if frailty == "normal"
        else stats.loggamma.logpdf(scale * u - 2 * np.log(scale), scale**-2) + np.log(scale)
    )
    actual = compute_pointwise_log_likelihood(parameter_vector, packed)
    for subject_index, n in enumerate(COUNTS):
        gap, deaths = log_rates[0] + scale * u, log_rates[1] + np.outer(loading + count_loading * np.arange(n + 1), u)
        given_u = (
            n * gap - np.exp(gap) + DIED[subject_index] * deaths[-1] - np.exp(np.minimum(deaths, 600)).mean(axis=0)
        )
        assert actual[subject_index] == pytest.approx(
            special.logsumexp(density + given_u) + np.log(spacing), abs=QUADRATURE_TOLERANCE
        )


@settings(max_examples=25)
@given(
    scale=st.floats(0.01, 2),
    loading=st.floats(-3, 3),
    own_loading=st.floats(1e-6, 4),
    log_rates=st.tuples(st.floats(-5, 3), st.floats(-7, 3)),
)
def test_second_frailty_matches_a_dense_grid_over_wide_parameters(scale, loading, own_loading, log_rates):
    model, packed = resolve_unit_model("normal", "correlated")
    named = {"frailty_scale": scale, "loading": loading, "own_loading": own_loading}
    named |= {"recurrent_log_rate": [log_rates[0]], "terminal_log_rate": [log_rates[1]]}
    actual = compute_pointwise_log_likelihood(parameter_transforms.from_named_parameters(model.design, named), packed)
    grid, spacing = np.linspace(-16, 16, 641, retstep=True)
    u, v = np.meshgrid(grid, grid)
    gap, death = log_rates[0] + scale * u, log_rates[1] + loading * u + own_loading * v
    at_risk = -np.exp(gap) - np.exp(death) - (u**2 + v**2) / 2 + np.log(spacing**2 / (2 * np.pi))
    expected = [special.logsumexp(n * gap + d * death + at_risk) for n, d in zip(COUNTS, DIED, strict=True)]
    assert actual == pytest.approx(expected, abs=QUADRATURE_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("association", ["shared", "interaction"])
def test_fit_handles_subject_with_2000_events(trial, association):
    outlier = pd.DataFrame({"id": 999, "stop": np.linspace(0.001, 3, 2001), "event": "recurrence", "z": 1, "x": 0.5})
    events = read_event_frame(pd.concat([trial.to_frame(), outlier]), start=None)
    fit = fit_model(gm.JointModel("z + x", gm.Terminal("z + x", association=association), time_varying=False), events)
    assert fit.checks["integral"].verdict == "pass"
    assert fit.frailties()["mean"].idxmax() == 999


def test_gradient_is_finite_with_large_independent_frailty_loading():
    data, model, parameter_vector = resolve_case("correlated", 400)
    packed = pack_likelihood_data(model, data)
    for loading in np.linspace(-0.003, 0.003, 40):
        parameter_vector[model.design.find_parameter_indices("loading", "own_loading")] = loading, 3.5
        assert np.isfinite(evaluate_likelihood(parameter_vector, packed).gradient).all()
