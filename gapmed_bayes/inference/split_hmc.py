"""Split Hamiltonian Monte Carlo.

In coordinates x where the posterior is about N(0, I), the normal part of the dynamics is an exact rotation of position
and momentum. Only the small residual force is integrated in steps (Shahbaba, Lan, Johnson and Neal 2014, Statistics and
Computing 24:339). A rotation by π/2 gives an independent draw, so a few gradients do the work of NUTS's 7 to 30.
The Metropolis test makes the draws exact, whatever the accuracy of the normal approximation. A trajectory with a large
energy error is repeated with shorter steps, by delayed rejection, so one hard region does not shorten every step.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gapmed_bayes.inference.covariance import Covariance
from gapmed_bayes.inference.log_posterior import EvaluatedPositions, LogPosterior
from gapmed_bayes.inference.modes import Mode
from gapmed_bayes.inference.ridge import ShearedLogPosterior
from gapmed_bayes.inference.scale_jump import ScaleJump

_MIN_ACCEPTANCE_RATE, _MIN_WARM_UP_ACCEPTANCE_RATE = 0.8, 0.6
# Over all chains: the draws that test a step count, and those that a better normal is fitted to.
_TRIAL_DRAW_COUNT, _WARM_UP_DRAWS_PER_COORDINATE = 80, 3
_MAX_THINNING_INTERVAL, _DRAWS_PER_JUMP = 8, 2
_STEP_COUNTS = (1, 2, 3, 4, 6, 8, 12)  # the steps per trajectory to try
# A little over π/2 on average, which compensates for the rejections.
_ROTATION_ANGLE_RANGE = (1.5, 2.0)
# An error in the energy that is this large means that the posterior has a region that is far from normal.
_MAX_ENERGY_ERROR = 30.0
# A rejected trajectory with an energy error above the first is repeated, with each step divided by the second.
_RETRY_ENERGY_ERROR, _RETRY_STEP_DIVISOR = 5.0, 4


class _NormalApproximation(NamedTuple):
    """A normal approximation to the posterior. Its whitened coordinates x are standard normal."""

    center: np.ndarray
    covariance: Covariance

    def to_positions(self, x: np.ndarray) -> np.ndarray:
        return self.center + self.covariance.scale_normals(x)

    def whiten_positions(self, positions: np.ndarray) -> np.ndarray:
        return self.covariance.whiten_offsets(positions - self.center)

    def compute_force(self, x: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Return the part of the posterior's `gradients` that the normal does not account for, in x."""
        return self.covariance.whiten_gradients(gradients) + x


class Run(NamedTuple):
    """Every `thinning_interval`-th draw of the chains."""

    positions: np.ndarray  # (chains, draws, size), folded
    stats: dict[str, np.ndarray]  # under ArviZ's names
    thinning_interval: int


def iter_runs(
    log_posterior: LogPosterior | ShearedLogPosterior,
    mode: Mode,
    chains: int,
    draws: int,
    rng: np.random.Generator,
    progress: Callable[[float], None],
    min_step_count: int = 1,
    jump: ScaleJump | None = None,
) -> Iterator[Run]:
    """Yield ever longer runs of the same chains, each thinned to `draws`.

    After a divergence, the draws so far are discarded, and trajectories take more steps. It yields nothing if the
    posterior is too far from normal.
    """
    step_counts = [count for count in _STEP_COUNTS if count >= min_step_count]
    normal = _NormalApproximation(mode.position, mode.joint_covariance)
    state = log_posterior.evaluate_batch(normal.to_positions(rng.normal(size=(chains, log_posterior.size))))
    if (warm_up := _warm_up_chains(log_posterior, normal, state, step_counts[1:], rng)) is None:
        return
    state, normal = warm_up
    for step_count in step_counts:
        state, acceptance_rate = _measure_acceptance_rate(log_posterior, normal, state, step_count, rng)
        if acceptance_rate < _MIN_ACCEPTANCE_RATE:
            continue
        segments = []
        for thinning_interval in range(1, _MAX_THINNING_INTERVAL + 1):
            state, segment = _run_transitions(log_posterior, normal, state, step_count, draws, rng, progress, jump)
            if segment["diverging"].any():
                break
            del segment["gradients"]
            segments.append(segment)
            stats = {name: np.hstack([each[name] for each in segments])[:, ::thinning_interval] for name in segment}
            yield Run(log_posterior.fold_signs(stats.pop("positions")), stats, thinning_interval)
        else:
            return


def _warm_up_chains(
    log_posterior: LogPosterior | ShearedLogPosterior,
    normal: _NormalApproximation,
    state: EvaluatedPositions,
    step_counts: list[int],
    rng: np.random.Generator,
) -> tuple[EvaluatedPositions, _NormalApproximation] | None:
    """Return the chains' state and a better normal, or None if none of `step_counts` is accepted often enough."""
    draws = math.ceil(_WARM_UP_DRAWS_PER_COORDINATE * len(normal.covariance.shared) / len(state.positions))
    for step_count in step_counts:
        state, acceptance_rate = _measure_acceptance_rate(log_posterior, normal, state, step_count, rng)
        if acceptance_rate >= _MIN_WARM_UP_ACCEPTANCE_RATE:
            state, run = _run_transitions(log_posterior, normal, state, step_count, draws, rng)
            return state, _refit_normal(normal, run["positions"], run["gradients"])
    return None


def _measure_acceptance_rate(
    log_posterior: LogPosterior | ShearedLogPosterior,
    normal: _NormalApproximation,
    state: EvaluatedPositions,
    step_count: int,
    rng: np.random.Generator,
) -> tuple[EvaluatedPositions, float]:
    """Return the chains' state after a short trial with `step_count`, and its mean acceptance rate."""
    draws = math.ceil(_TRIAL_DRAW_COUNT / len(state.positions))
    state, trial = _run_transitions(log_posterior, normal, state, step_count, draws, rng)
    return state, trial["acceptance_rate"].mean()


def _run_transitions(
    log_posterior: LogPosterior | ShearedLogPosterior,
    normal: _NormalApproximation,
    state: EvaluatedPositions,
    step_count: int,
    draws: int,
    rng: np.random.Generator,
    progress: Callable[[float], None] | None = None,
    jump: ScaleJump | None = None,
) -> tuple[EvaluatedPositions, dict[str, np.ndarray]]:
    """Advance the chains by `draws` transitions, and return the last state and (chains, draws, ...) arrays.

    A run with `progress` produces the final draws. It stops at a divergence, since they would be discarded.
    """
    chains, size = state.positions.shape
    step_sizes = rng.uniform(*_ROTATION_ANGLE_RANGE, draws) / step_count
    momenta = rng.normal(size=(draws, chains, size))
    kinetic = 0.5 * (momenta**2).sum(axis=-1)
    thresholds = rng.exponential(size=(draws, chains))
    integrate = partial(_integrate_trajectory, log_posterior, normal)
    states, energies, errors, step_totals = [], [], [], np.full((draws, chains), step_count, np.uint64)
    for draw in range(draws):
        proposal, _, error = integrate(state, momenta[draw], step_sizes[draw], step_count)
        is_accepted = error < thresholds[draw]
        if (is_retried := ~is_accepted & (error > _RETRY_ENERGY_ERROR)).any():
            start = EvaluatedPositions(*(field[is_retried] for field in state))
            retry = _retry_trajectory(
                integrate, start, momenta[draw, is_retried], error[is_retried], step_sizes[draw], step_count
            )
            for field, retried in zip(proposal, retry.proposal, strict=True):
                field[is_retried] = retried
            error[is_retried] = retry.energy_error
            is_accepted[is_retried] = -retry.log_acceptance_ratio < rng.exponential(size=is_retried.sum())
            step_totals[draw, is_retried] *= _RETRY_STEP_DIVISOR + 2
        energies.append(kinetic[draw] - state.log_densities + np.where(is_accepted, error, 0))
        state = proposal.restore_rows(state, ~is_accepted)
        if jump and draw % _DRAWS_PER_JUMP == 0:
            state = jump.move_chains(log_posterior, state, rng)
        states.append(state)
        errors.append(error)
        if progress and error.max() > _MAX_ENERGY_ERROR:
            break
        if progress and draw % 20 == 0:
            progress(draw / draws)

    positions, log_densities, gradients = (np.stack(field, axis=1) for field in zip(*states, strict=True))
    error, n_steps = np.transpose(errors), step_totals[: len(states)].T
    return state, {
        "positions": positions,
        "gradients": gradients,
        "diverging": error > _MAX_ENERGY_ERROR,
        "energy": np.transpose(energies),
        "lp": log_densities,
        "tree_depth": np.zeros(error.shape, np.uint64),
        "n_steps": n_steps,
        "step_size": np.tile(step_sizes[: len(states)], (chains, 1)),
        "acceptance_rate": np.where(n_steps == step_count, np.exp(-np.maximum(error, 0)), 0),  # of the first attempt
    }


class _Trajectory(NamedTuple):
    """The end of each chain's trajectory. The energy error is infinite if the density could not be evaluated."""

    state: EvaluatedPositions
    momentum: np.ndarray
    energy_error: np.ndarray


class _Retry(NamedTuple):
    """The second proposals of the chains whose first had a large energy error."""

    proposal: EvaluatedPositions
    energy_error: np.ndarray
    log_acceptance_ratio: np.ndarray


def _retry_trajectory(
    integrate: Callable[..., _Trajectory],
    start: EvaluatedPositions,
    momentum: np.ndarray,
    first_error: np.ndarray,
    step_size: float,
    step_count: int,
) -> _Retry:
    """Repeat rejected trajectories with shorter steps.

    Detailed balance needs the chance that the reverse move would also have been rejected and then retried.
    """
    fine = integrate(start, momentum, step_size / _RETRY_STEP_DIVISOR, step_count * _RETRY_STEP_DIVISOR)
    reverse = integrate(fine.state, -fine.momentum, step_size, step_count)
    log_retry_ratio = _compute_log_retry_probability(reverse.energy_error) - _compute_log_retry_probability(first_error)
    return _Retry(fine.state, fine.energy_error, log_retry_ratio - fine.energy_error)


def _compute_log_retry_probability(energy_error: np.ndarray) -> np.ndarray:
    log_rejection_probability = np.log1p(-np.exp(-np.maximum(energy_error, _RETRY_ENERGY_ERROR)))
    return np.where(energy_error > _RETRY_ENERGY_ERROR, log_rejection_probability, -np.inf)


@np.errstate(over="ignore", invalid="ignore")  # a trajectory that diverges is rejected
def _integrate_trajectory(
    log_posterior: LogPosterior | ShearedLogPosterior,
    normal: _NormalApproximation,
    state: EvaluatedPositions,
    momentum: np.ndarray,
    step_size: float,
    step_count: int,
) -> _Trajectory:
    """Take `step_count` steps of the split integrator."""
    initial_energy = 0.5 * np.vecdot(momentum, momentum) - state.log_densities
    x = normal.whiten_positions(state.positions)
    cos = np.cos(step_size)
    sin = np.sin(step_size)
    force = normal.compute_force(x, state.gradients)
    for _ in range(step_count):
        momentum = momentum + step_size / 2 * force
        x, momentum = cos * x + sin * momentum, cos * momentum - sin * x
        state = log_posterior.evaluate_batch(normal.to_positions(x))
        force = normal.compute_force(x, state.gradients)
        momentum = momentum + step_size / 2 * force
    error = 0.5 * np.vecdot(momentum, momentum) - state.log_densities - initial_energy
    return _Trajectory(state, momentum, np.where(np.isnan(error), np.inf, error))


def _refit_normal(normal: _NormalApproximation, positions: np.ndarray, gradients: np.ndarray) -> _NormalApproximation:
    """Return the normal whose gradients best match the posterior's. Under skew, its mean differs from the mode.

    Only the shared coordinates are refitted. The sites keep their regression on those.
    """
    size, root = len(normal.covariance.shared), normal.covariance.shared_root
    x = normal.whiten_positions(positions.reshape(-1, len(normal.center)))
    force = normal.compute_force(x, gradients.reshape(x.shape))
    x, force = x[:, :size], force[:, :size]
    deviations = x - x.mean(axis=0)
    # A ridge regression, which shrinks the fit towards `normal`.
    slopes = np.linalg.solve(deviations.T @ deviations + size * np.eye(size), deviations.T @ force)
    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(size) - (slopes + slopes.T) / 2)
    covariance = (eigenvectors / np.maximum(eigenvalues, 0.25)) @ eigenvectors.T
    center = x.mean(axis=0) + covariance @ (force - x).mean(axis=0)
    shift = normal.covariance.extend_offsets(root @ center)
    return _NormalApproximation(normal.center + shift, Covariance(root @ covariance @ root.T, normal.covariance.sites))
