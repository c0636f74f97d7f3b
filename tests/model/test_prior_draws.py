import numpy as np
import pytest
from scipy import stats

import gapmed_bayes as gm
from gapmed_bayes.model import prior_draws
from gapmed_bayes.model.resolved_model import resolve_model


@pytest.mark.parametrize(
    ("name", "prior", "distribution"),
    [
        ("loading", gm.Prior("StudentT", nu=4, mu=1, sigma=2), stats.t(4, 1, 2)),
        ("frailty_scale", gm.Prior("Gamma", alpha=3, beta=2), stats.gamma(3, scale=0.5)),
        ("frailty_scale", gm.Prior("LogNormal", mu=1, sigma=0.5), stats.lognorm(0.5, scale=np.e)),
        ("frailty_scale", gm.Prior("HalfNormal", sigma=2), stats.halfnorm(0, 2)),
        ("mediator_coef", gm.Prior(mu=1, sigma=3), stats.norm(1, 3)),
    ],
)
def test_prior_draws_follow_their_family(trial, name, prior, distribution):
    model = resolve_model(gm.JointModel("z", priors={name: prior}), trial._data)
    draws = prior_draws.sample_prior(model, 3000, np.random.default_rng(0))
    index = model.design.find_parameter_indices(name)[0]
    assert stats.kstest(draws[:, index], distribution.cdf).pvalue > 0.001


def test_nested_prior_draws_share_their_hyperparameter(trial):
    model = gm.JointModel(
        "z + x",
        priors={
            "terminal_coef": gm.Prior(mu=0, sigma=gm.Prior("HalfNormal", sigma=gm.Prior("Gamma", alpha=8, beta=8)))
        },
    )
    resolved = resolve_model(model, trial._data)
    parameter_vector = prior_draws.sample_prior(resolved, 4000, np.random.default_rng(1))
    standardised = (
        parameter_vector[:, resolved.design.find_parameter_indices("terminal_coef")].T
        / resolved.extract_hyperparameters(parameter_vector)["terminal_coef_sigma"]
    )
    assert stats.kstest(standardised.ravel(), "norm").pvalue > 0.01
