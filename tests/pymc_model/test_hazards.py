"""Both compiled kernels and the latent form, against the PyMC definition of the model."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special

import gapmed_bayes as gm
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood
from gapmed_bayes.likelihood.packing import pack_likelihood_data
from gapmed_bayes.model.priors.distributions import UNCOMPILED_MODE
from gapmed_bayes.model.resolved_model import ResolvedModel, build_covariate_intervals, make_priors
from gapmed_bayes.model.terms.frailty import compute_densities
from gapmed_bayes.model.terms.term import Variables
from gapmed_bayes.pymc_model.hazards import build_log_likelihoods
from gapmed_bayes.simulation import datasets
from tests.cases import CASES
from tests.helpers import read_event_frame
from tests.pymc_model.helpers import evaluate_outputs, jitter_initial_point


def integrate_latent_form(latent, point, subject_count):
    """Return each subject's log-likelihood at `point`, with any frailty of the latent form integrated on a grid."""
    variables = [latent[name] for name in ("events", "standardised_frailty") if name in latent.named_vars]
    compute_joint = latent.compile_fn(
        sum(latent.logp(variables, sum=False)), inputs=latent.value_vars, mode=UNCOMPILED_MODE, on_unused_input="ignore"
    )
    if "standardised_frailty" not in latent.named_vars:
        return compute_joint(point)
    grid, step = np.linspace(-14, 7, 106, retstep=True)
    log_densities = [compute_joint(point | {"standardised_frailty": np.full(subject_count, u)}) for u in grid]
    return special.logsumexp(log_densities, axis=0) + np.log(step)


@pytest.mark.parametrize("name", ["model II", "gamma", "mixture", "by class", "cumulative", "no frailty"])
def test_latent_form_integrates_to_marginal_likelihood(name):
    model, events = CASES[name].model, CASES[name].setting.simulate(12, seed=4)
    offsets = {"terminal": np.linspace(-1, 1, 12)}
    marginal, latent = (model.build(events, latent=is_latent, offsets=offsets) for is_latent in (False, True))
    point = marginal.initial_point()
    (expected,) = evaluate_outputs(marginal, marginal.logp(marginal["events"], sum=False), point)
    tolerance = {} if name == "no frailty" else {"abs": 2e-3}
    assert integrate_latent_form(latent, point, 12) == pytest.approx(expected, **tolerance)


def test_latent_form_integrates_to_marginal_likelihood_with_sites_and_episodes():
    rows = CASES["model I"].setting.simulate(40, seed=4).to_frame()
    end = rows.stop + 0.3 * (rows.groupby("id").stop.shift(-1) - rows.stop)
    rows = rows.drop(columns="start").assign(end=end.where(rows.event == "recurrence"), clinic=rows.id % 4)
    events = read_event_frame(rows, start=None, end="end")
    model = gm.JointModel("z + (1 | clinic)", "z + x + (1 | clinic)", episode="1")
    offsets = {"recurrent": np.linspace(-1, 1, 40), "episode": np.linspace(0.5, -0.5, 40)}
    marginal, latent = (model.build(events, latent=is_latent, offsets=offsets) for is_latent in (False, True))
    point = jitter_initial_point(marginal, 0)
    (expected,) = evaluate_outputs(marginal, marginal.logp(marginal["events"], sum=False), point)
    assert integrate_latent_form(latent, point, 40) == pytest.approx(expected, abs=2e-3)


def compile_definition(setting, data):
    """Return the setting's model on `data`, and its log-likelihoods as a function of the fields of `Variables`."""
    design = setting.design
    model = ResolvedModel(setting.model, design, make_priors(design, data, build_covariate_intervals(design, data)))
    variables = Variables(pt.dvector(), pt.dvector(), pt.dvector())
    log_likelihoods = build_log_likelihoods(model, data, variables)
    return model, pytensor.function(
        list(variables[:3]), log_likelihoods, mode=UNCOMPILED_MODE, on_unused_input="ignore"
    )


@pytest.mark.parametrize("name", CASES)
def test_likelihood_kernel_matches_integral_of_definition(name):
    setting, subject_count = CASES[name].setting, 40
    design, data = setting.design, setting.simulate(subject_count, seed=4)._data
    model, compute_log_likelihoods = compile_definition(setting, data)
    grid, spacing = np.linspace(-14, 7, 85, retstep=True)
    weights = spacing * compute_densities(design.family.code, design.extract_frailty_parameters(setting.vector), grid)
    if design.spec.frailty == "none":
        grid, weights = [0.0], [1.0]
    has_second_frailty = len(design.find_parameter_indices("own_loading"))
    second_grid, second_weights = np.polynomial.hermite_e.hermegauss(13 if has_second_frailty else 1)

    conditional = [
        compute_log_likelihoods(setting.vector, np.full(subject_count, first), np.full(subject_count, second))
        for first in grid
        for second in second_grid
    ]
    joint_weights = np.outer(weights, second_weights / second_weights.sum()).reshape(-1, 1)
    expected = special.logsumexp(conditional, b=joint_weights, axis=0)

    actual = compute_pointwise_log_likelihood(setting.vector, pack_likelihood_data(model, data))
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_path_kernel_simulates_data_with_zero_score_under_definition(name, monkeypatch):
    """Given the true frailties, each parameter's score at its true value has mean 0."""
    setting, subject_count = CASES[name].setting, 3000
    frailties = datasets.draw_frailties(setting.design, setting.vector, subject_count, np.random.default_rng(5))
    monkeypatch.setattr(datasets, "draw_frailties", lambda *_: frailties)
    _, compute_log_likelihoods = compile_definition(setting, setting.simulate(subject_count, seed=6)._data)

    at_truth = compute_log_likelihoods(setting.vector, *frailties)
    steps = 1e-6 * np.eye(len(setting.vector))[1:]
    scores = np.array([compute_log_likelihoods(setting.vector + step, *frailties) - at_truth for step in steps])
    scores = scores[scores.any(axis=1)]  # the frailty's shapes do not enter the conditional likelihood
    z_statistics = scores.sum(axis=1) / np.linalg.norm(scores, axis=1)
    assert np.abs(z_statistics).max() < 4
