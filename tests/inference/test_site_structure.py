"""The sparse calculations for site effects, against dense ones and against PyMC's prior."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gapmed_bayes as gm
from gapmed_bayes.inference import approximations, modes, nutpie_adapter
from gapmed_bayes.inference.approximations import draw_antithetic_normal
from gapmed_bayes.inference.coordinates import make_affine_transform
from gapmed_bayes.inference.covariance import Covariance
from gapmed_bayes.inference.log_posterior import build_log_posterior
from gapmed_bayes.inference.site_log_prior import SiteLogPrior
from gapmed_bayes.likelihood.packing import pack_likelihood_data
from gapmed_bayes.model.parameter_transforms import to_named_parameters
from gapmed_bayes.model.resolved_model import resolve_model
from gapmed_bayes.model.terms.group_effects import factorize_site_covariance
from tests.cases import CASES
from tests.helpers import allow_fit_warning, read_event_frame

BASE_SETTING = CASES["model I"].setting
MODEL = BASE_SETTING.model.map_hazard_specs(lambda _, spec: spec.replace(formula="z + x + (1 | site)"))


def simulate_sites(site_count, subject_count):
    """Simulate site effects with an SD of 0.5 in both hazards, and a correlation of 0.5."""
    rng = np.random.default_rng(0)
    size = 4 * subject_count
    subjects = pd.DataFrame({"site": np.arange(size) % site_count, "z": rng.integers(2, size=size)})
    values = {"site_sd": 0.5, "site_correlation": 0.5}
    setting = BASE_SETTING.replace(model=MODEL, covariates=subjects.assign(x=rng.random(size)), values=values)
    return setting.simulate(subject_count, seed=1)


def make_log_posterior(spec, events, quadrature_level=3, **options):
    model = resolve_model(spec, events._data)
    return build_log_posterior(model, pack_likelihood_data(model, events._data, quadrature_level), **options)


def differentiate(function, position, step=1e-5):
    steps = step * np.eye(len(position))
    return np.array([function(position + offset) - function(position - offset) for offset in steps]) / (2 * step)


@pytest.fixture(scope="module")
def events():
    return simulate_sites(12, 200)


@pytest.fixture(scope="module")
def log_posterior(events):
    return make_log_posterior(MODEL, events)


@pytest.fixture(scope="module")
def mode(log_posterior):
    return modes.find_modes(log_posterior)[0]


def test_sparse_covariance_equals_inverse_of_dense_hessian(log_posterior, mode):
    averaged = log_posterior.with_site_average(mode.site_roots)
    dense_hessian = -differentiate(lambda position: averaged(position)[1], mode.position)
    expected = np.linalg.inv((dense_hessian + dense_hessian.T) / 2)
    hessian, sites = modes.compute_marginal_hessian(averaged, mode.position)
    covariance = Covariance(np.linalg.inv(hessian), sites)
    identity = np.eye(log_posterior.size)
    transposed_root = covariance.scale_normals(identity)
    assert covariance.multiply(identity) == pytest.approx(expected, abs=1e-3)
    assert transposed_root.T @ transposed_root == pytest.approx(expected, abs=1e-3)
    assert covariance.whiten_offsets(transposed_root) == pytest.approx(identity, abs=1e-9)
    assert covariance.whiten_gradients(identity) == pytest.approx(transposed_root.T)
    expected_log_density = stats.multivariate_normal(cov=expected).logpdf(transposed_root)
    constant = log_posterior.size / 2 * np.log(2 * np.pi)
    assert covariance.compute_log_density(transposed_root) == pytest.approx(expected_log_density + constant, abs=0.01)


def test_site_prior_equals_pymc_prior(events):
    spec = MODEL.replace(priors={"site_sd": gm.Prior("HalfNormal", sigma=0.4)})
    actual, expected = make_log_posterior(spec, events), make_log_posterior(spec, events, force_pymc=True)
    assert isinstance(actual.prior, SiteLogPrior)
    differences = []
    for position in np.random.default_rng(0).uniform(-0.6, 0.6, (3, actual.size)):
        parameter_vector = actual.to_parameter_vectors(position)
        assert expected.to_parameter_vectors(position) == pytest.approx(parameter_vector)
        assert actual.to_position(parameter_vector) == pytest.approx(position)
        assert actual(position)[1] == pytest.approx(expected(position)[1], abs=1e-6)
        differences.append(actual(position)[0] - expected(position)[0])
    assert np.ptp(differences) < 1e-6


def test_cholesky_factor_has_partial_correlations():
    sds, correlations = np.array([0.5, 1.0, 2.0]), np.array([0.3, -0.6, 0.5])
    factor = factorize_site_covariance(sds, correlations)
    covariance = factor @ factor.T
    precision = np.linalg.inv(covariance)
    assert np.diag(covariance) == pytest.approx(sds**2)
    assert covariance[0, 1:] / sds[0] / sds[1:] == pytest.approx(correlations[:2])
    assert -precision[1, 2] / np.sqrt(precision[1, 1] * precision[2, 2]) == pytest.approx(correlations[2])


@pytest.mark.parametrize("site_hazard_count", [1, 3])
def test_site_prior_gradient_matches_finite_differences(site_hazard_count):
    formulas = ["z + (1 | site)"] * site_hazard_count + ["z"] * (3 - site_hazard_count)
    rows = simulate_sites(4, 80).to_frame()
    rows.loc[(rows.event == "death") & (rows.x > 0.5), "event"] = "transplant"
    recurrent, death, transplant = formulas
    terminal = {"death": gm.Terminal(death), "transplant": gm.Terminal(transplant)}
    events = read_event_frame(rows, terminal={cause: cause for cause in terminal})
    log_posterior = make_log_posterior(gm.JointModel(recurrent, terminal, time_varying=False), events)
    position = np.random.default_rng(0).uniform(-0.5, 0.5, log_posterior.size)
    expected = differentiate(lambda point: log_posterior(point)[0], position)
    assert log_posterior(position)[1] == pytest.approx(expected, rel=1e-3, abs=1e-3)
    vector = log_posterior.to_parameter_vectors(position)
    assert log_posterior.to_parameter_vectors(log_posterior.to_position(vector)) == pytest.approx(vector)


def test_nuts_with_site_regression_is_centred_on_the_mode(log_posterior, mode):
    rng, shared_size = np.random.default_rng(0), log_posterior.shared_size
    transform = make_affine_transform(mode.position[:shared_size], mode.covariance)
    positions, statistics = nutpie_adapter.run_chains(log_posterior, mode, transform, 1, 300, 0.8, rng, lambda _: None)
    assert statistics["n_steps"].mean() < 40  # a wrong gradient needs hundreds
    draws = positions[0]
    assert (np.abs(draws.mean(axis=0) - mode.position) < 0.75 * draws.std(axis=0)).all()


def test_mode_of_many_small_sites_is_unbiased_in_linear_memory():
    """A joint mode of the site effects puts the frailty's variance near 0."""
    log_posterior = make_log_posterior(MODEL, simulate_sites(1500, 3000), quadrature_level=0)
    start = log_posterior.make_initial_position(np.full(log_posterior.shared_size, 0.3))
    tracemalloc.start()
    mode = modes.maximize_newton(log_posterior, start, tolerance=1e-3)
    marginal_mode = modes.marginalize_site_variances(log_posterior, mode)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    dense_hessian_bytes = 8 * log_posterior.size**2
    assert peak_bytes < dense_hessian_bytes / 4

    assert (np.diag(marginal_mode.covariance) >= np.diag(mode.covariance)).all()
    draws = draw_antithetic_normal(mode.position, marginal_mode.joint_covariance, 200, np.random.default_rng(0))
    named = to_named_parameters(log_posterior.model.design, log_posterior.to_parameter_vectors(draws))
    estimates = np.c_[named["site_sd"], named["frailty_variance"]]
    assert (np.abs(estimates.mean(axis=0) - 0.5) < 3 * estimates.std(axis=0)).all()
    assert (estimates.std(axis=0) < 0.1).all()


@allow_fit_warning
def test_laplace_fails_its_check_when_resampling_cannot_reach_the_tails(events, monkeypatch):
    monkeypatch.setattr(approximations, "_MAX_VARIANCE_RATIO", 1.05)
    check = MODEL.fit(events, method="laplace", seed=1, progress=False).checks["sampling"]
    assert check.verdict == "fail"
    assert "method='nuts'" in str(check)


def test_default_site_priors_do_not_import_pytensor():
    script = (
        "import sys; from tests.inference.test_site_structure import MODEL, simulate_sites;"
        "MODEL.fit(simulate_sites(4, 200), method='laplace', progress=False); print('pytensor' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], text=True) == "False\n"
