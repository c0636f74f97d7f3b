from itertools import islice

import arviz as az
import numpy as np
import pytest
from scipy import stats

import gapmed_bayes as gm
from gapmed_bayes.inference import sampling, split_hmc
from gapmed_bayes.inference.covariance import Covariance
from gapmed_bayes.inference.log_posterior import EvaluatedPositions, build_log_posterior
from gapmed_bayes.inference.modes import Mode, find_modes
from gapmed_bayes.inference.ridge import fit_shear, move_to_marginal_mode
from gapmed_bayes.inference.scale_jump import make_scale_jump
from gapmed_bayes.likelihood.packing import pack_likelihood_data
from gapmed_bayes.model.resolved_model import resolve_model
from tests.cases import CASES
from tests.helpers import allow_fit_warning, assert_same_effects


@pytest.mark.parametrize("name", ["model I", "gamma"])
def test_split_hmc_and_nuts_agree_in_mean_and_sd(name, monkeypatch):
    model, events = CASES[name].model, CASES[name].setting.simulate(500, seed=2)
    split = model.fit(events, seed=1, draws=2500, progress=False)
    monkeypatch.setattr(sampling, "_sample_split_hmc", lambda *arguments: None)
    nuts = model.fit(events, seed=1, draws=2500, progress=False)
    assert [str(result).partition(" (")[0] for result in (split, nuts)] == ["Fit by split HMC", "Fit by NUTS"]
    split_summary, nuts_summary = (az.summary(result.idata, round_to="none") for result in (split, nuts))
    for statistic in ("mean", "sd"):
        assert (
            abs(split_summary[statistic] - nuts_summary[statistic])
            < 4 * np.hypot(split_summary[f"mcse_{statistic}"], nuts_summary[f"mcse_{statistic}"])
        ).all()


class LogGamma:
    """A skewed log posterior whose quantiles are known."""

    size = 3

    def evaluate_batch(self, positions):
        return EvaluatedPositions(positions, np.sum(6 * positions - np.exp(positions), axis=1), 6 - np.exp(positions))

    def fold_signs(self, positions):
        return positions


def test_split_hmc_recovers_quantiles_of_skewed_density():
    mode = Mode(np.full(3, np.log(6)), 0.0, 6 * np.eye(3))
    runs = split_hmc.iter_runs(LogGamma(), mode, 4, 4000, np.random.default_rng(1), lambda fraction: None)
    levels = [0.01, 0.1, 0.5, 0.9, 0.99]
    assert np.quantile(next(runs).positions, levels) == pytest.approx(stats.loggamma(6).ppf(levels), abs=0.03)


def test_longer_run_thins_the_earlier_draws_and_adds_new_ones():
    mode = Mode(np.full(3, np.log(6)), 0.0, 6 * np.eye(3))
    runs = split_hmc.iter_runs(LogGamma(), mode, 2, 30, np.random.default_rng(1), lambda fraction: None)
    first, _, third = islice(runs, 3)
    assert third.thinning_interval == 3
    assert third.positions.shape == first.positions.shape == (2, 30, 3)
    assert np.array_equal(third.positions[:, :10], first.positions[:, ::3])
    log_densities = LogGamma().evaluate_batch(third.positions.reshape(-1, 3)).log_densities
    assert third.stats["lp"].ravel() == pytest.approx(log_densities)


def test_scale_jump_keeps_the_density_under_a_wrong_normal_approximation():
    rng = np.random.default_rng(1)
    jump = make_scale_jump(Mode(np.full(3, 2.3), 0.0, 12 * np.eye(3) - 2), 1)
    state = start = LogGamma().evaluate_batch(stats.loggamma(6).rvs((20_000, 3), random_state=rng))
    for _ in range(20):
        state = jump.move_chains(LogGamma(), state, rng)
    assert (state.positions != start.positions).mean() > 0.95
    for draws in state.positions.T:
        assert stats.kstest(draws, stats.loggamma(6).cdf).pvalue > 0.005


@allow_fit_warning
@pytest.mark.parametrize(
    ("model", "name"),
    [
        (gm.JointModel("treatment"), "frailty_scale"),
        (gm.JointModel("treatment").with_terminal(association="correlated"), "own_loading"),
        (gm.JointModel("treatment", frailty="mixture"), "frailty_shape"),
    ],
    ids=["scale", "correlated", "mixture"],
)
def test_split_hmc_matches_the_tails_of_nuts_for_weakly_identified_parameters(model, name, monkeypatch):
    events = gm.load_dataset("bladder1")
    fits = [model.fit(events, seed=1, draws=390, progress=False)]
    monkeypatch.setattr(sampling, "_sample_split_hmc", lambda *_: None)
    fits.append(model.fit(events, seed=1, draws=390, progress=False))
    assert [fit.sampler for fit in fits] == ["split_hmc", "nuts"]
    indices = fits[0]._first_posterior.design.find_parameter_indices(name)
    split_draws, nuts_draws = (fit._first_posterior.draws[:, indices] for fit in fits)
    for level in (0.1, 0.9):
        fractions = np.mean(split_draws < np.quantile(nuts_draws, level, axis=0), axis=0)
        assert fractions == pytest.approx(level, abs=0.055)


def test_delayed_rejection_keeps_the_density_where_retries_are_frequent():
    too_wide = split_hmc._NormalApproximation(np.full(3, np.log(6)), Covariance(np.eye(3)))
    rng = np.random.default_rng(1)
    start = LogGamma().evaluate_batch(stats.loggamma(6).rvs((20_000, 3), random_state=rng))
    _, run = split_hmc._run_transitions(LogGamma(), too_wide, start, 2, 20, rng)
    has_moved = (np.diff(run["positions"], axis=1) != 0).any(axis=-1)
    assert (has_moved & (run["n_steps"][:, 1:] > 2)).mean() > 0.1
    assert stats.kstest(run["positions"][:, -1].ravel(), stats.loggamma(6).cdf).pvalue > 0.01


@pytest.mark.parametrize("name", ["model I", "types and causes"])
def test_sheared_log_posterior_has_an_exact_gradient_and_a_unit_jacobian(name):
    data, rng = CASES[name].setting.simulate(300, seed=1)._data, np.random.default_rng(0)
    model = resolve_model(CASES[name].model.replace(time_varying=True), data)
    log_posterior = build_log_posterior(model, pack_likelihood_data(model, data, quadrature_level=3))
    mode = find_modes(log_posterior)[0]
    sheared = fit_shear(log_posterior, mode, rng)
    position, steps = rng.multivariate_normal(mode.position, mode.covariance), 1e-5 * np.eye(log_posterior.size)

    above, below = (sheared.evaluate_batch(position + sign * steps).log_densities for sign in (1, -1))
    assert sheared.evaluate_batch(position[None]).gradients[0] == pytest.approx(
        (above - below) / 2e-5, rel=1e-3, abs=5e-3
    )
    jacobian = (
        sheared.to_original_positions(position + steps) - sheared.to_original_positions(position - steps)
    ) / 2e-5
    assert np.abs(jacobian - np.eye(log_posterior.size)).max() > 0.01
    assert np.linalg.det(jacobian) == pytest.approx(1)


@allow_fit_warning
def test_sheared_split_hmc_agrees_with_nuts(monkeypatch):
    events, model = gm.paper_setting("I").simulate(300, seed=1), gm.JointModel("z + x")
    fits = [model.fit(events, seed=1, draws=300, progress=False)]
    monkeypatch.setattr(sampling, "_sample_split_hmc", lambda *_: None)
    fits.append(model.fit(events, seed=1, draws=300, progress=False))
    assert [fit._first_posterior.diagnostics.convergence.sampler for fit in fits] == ["split HMC", "NUTS"]
    assert_same_effects(*(fit.effects("z", 0, 1, times=[2]) for fit in fits))


@allow_fit_warning
def test_many_covariates_move_the_posterior_from_the_joint_to_the_marginal_mode():
    setting = gm.paper_setting("I")
    covariates = setting.covariates | {f"w{k}": stats.norm() for k in range(18)}
    events = setting.replace(covariates=covariates).simulate(400, seed=1)
    posterior = gm.JointModel(" + ".join(covariates)).fit(events, seed=1, draws=150, progress=False)._first_posterior
    log_posterior = build_log_posterior(posterior.model, posterior.packed)
    joint_mode = find_modes(log_posterior)[0]
    marginal_mode = move_to_marginal_mode(log_posterior, joint_mode)
    (index,) = posterior.design.find_parameter_indices("frailty_scale")
    scales = log_posterior.to_parameter_vectors(np.array([joint_mode.position, marginal_mode.position]))[:, index]
    joint_distance, marginal_distance = np.abs(scales - posterior.draws[:, index].mean())
    assert marginal_distance < 0.75 * posterior.draws[:, index].std() < joint_distance
