"""`build` gives an ordinary PyMC model of the same posterior. These tests compile nothing."""

import numpy as np
import pymc as pm
import pytest
from scipy import special

import gapmed_bayes as gm
from gapmed_bayes.inference.log_posterior import build_log_posterior
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood, evaluate_likelihood
from gapmed_bayes.likelihood.packing import pack_likelihood_data, with_weights
from gapmed_bayes.model import parameter_transforms
from gapmed_bayes.model.priors.distributions import UNCOMPILED_MODE
from gapmed_bayes.model.resolved_model import resolve_model
from tests.cases import CASES
from tests.helpers import read_event_frame
from tests.pymc_model.helpers import compute_parameter_vector, evaluate_outputs, jitter_initial_point

CUSTOM_PRIORS = {
    "terminal_coef[z]": gm.Prior("StudentT", nu=3, mu=-1, sigma=0.5),
    "recurrent_coef[x]": gm.Prior("Fixed", value=0.5),
}
MODELS = {
    name: (CASES[name].model, name) for name in ("mixture", "by period", "learned curves", "cumulative", "spline")
}
MODELS["interactions"] = gm.JointModel("z * x + site", gm.Terminal("z + x", mediator="count + count:z")), "model I"
MODELS["types and causes"] = CASES["types and causes"].model, "types and causes"


@pytest.mark.parametrize("name", MODELS)
def test_pymc_density_matches_compiled_log_posterior(name):
    model, case = MODELS[name]
    events = CASES[case].setting.simulate(80, seed=1)
    pymc_model, resolved = model.build(events), resolve_model(model, events._data)
    log_posterior, differences = build_log_posterior(resolved, pack_likelihood_data(resolved, events._data, 1)), []
    log_factors = parameter_transforms.compute_centring_matrices(resolved.design)[1]
    for seed in range(3):
        point = jitter_initial_point(pymc_model, seed)
        parameter_vector = compute_parameter_vector(pymc_model, resolved.design, point)
        position = log_posterior.to_position(parameter_vector)
        jacobian = (
            np.log(special.expit(5 * position[log_posterior.partition.normal_priors.positive])).sum()
            + (log_factors @ parameter_vector).sum()
        )
        pymc_log_density = pymc_model.compile_logp(jacobian=False, mode=UNCOMPILED_MODE)(point)
        differences.append(pymc_log_density - log_posterior(position)[0] + jacobian)
    assert np.ptp(differences) < 1e-6


def test_build_gives_pointwise_log_likelihood_and_weighted_gradient():
    case = CASES["model II"]
    events = case.setting.simulate(50, seed=1)
    model = case.model.replace(priors=CUSTOM_PRIORS | {"terminal_coef[z]": gm.Prior(mu=-1)})
    resolved, weights = resolve_model(model, events._data), np.linspace(0, 2, 50)
    with pm.Model() as pymc_model:
        slope = pm.Normal("slope")
        model.build(events, priors={"mediator_coef": slope})
    (by_subject,), point = pymc_model.logp(pymc_model["events"], sum=False), jitter_initial_point(pymc_model, 0)
    gradient = pm.pytensorf.gradient((weights * by_subject).sum(), [pymc_model.rvs_to_values[slope]])
    actual, (by_slope,) = evaluate_outputs(pymc_model, [by_subject, gradient], point)
    parameter_vector, table = (
        compute_parameter_vector(pymc_model, resolved.design, point),
        pack_likelihood_data(resolved, events._data, 1),
    )
    assert parameter_vector[resolved.design.find_parameter_indices("mediator_coef")] == point["slope"]
    assert actual == pytest.approx(compute_pointwise_log_likelihood(parameter_vector, table))
    expected = evaluate_likelihood(parameter_vector, with_weights(table, weights)).gradient[
        resolved.design.find_parameter_indices("mediator_coef")
    ]
    assert [by_slope] == pytest.approx(expected)


def test_build_rejects_invalid_offsets_and_priors(trial):
    model = gm.JointModel("z", gm.Terminal("z", mediator="count"))
    with pytest.raises(gm.ModelError, match="terminal"):
        model.build(trial, offsets={"terminl": np.zeros(400)})
    with pytest.raises(gm.ModelError, match="each of the 400 subjects"):
        model.build(trial, offsets={"terminal": np.zeros(399)})
    with pytest.raises(gm.ModelError, match="loading"):
        model.build(trial, priors={"loadings": 0.5})
    with pytest.raises(gm.ModelError, match="weights"):
        model.build(read_event_frame(trial.to_frame().assign(w=lambda rows: 1 + rows.z), weights="w"))
    with pm.Model(), pytest.raises(ValueError, match="loading already exists"):
        model.build(trial, priors={"loading": 2 * pm.Normal("loading")})
