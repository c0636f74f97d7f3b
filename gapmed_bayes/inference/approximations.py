"""Normal approximations: Laplace, maximum likelihood, and the sandwich for weighted data.

The Laplace approximation is checked by importance sampling, and resampled if it is inaccurate. Maximum likelihood
keeps the smoothing priors of the learned curves and time-varying terms, as a penalty.

With weights, the sandwich covariance is C·(J + P)·C, where C is the weighted posterior's covariance, J that of the
subjects' weighted scores and P the prior's precision (Williams and Savitsky 2021, Int. Statistical Review 89:72).
"""

from dataclasses import replace

import numpy as np
from scipy import linalg, special

from gapmed_bayes.core.draw_statistics import array_stats
from gapmed_bayes.core.errors import ModelError, format_truncated_list
from gapmed_bayes.inference.covariance import Covariance
from gapmed_bayes.inference.log_posterior import LogPosterior, build_log_posterior
from gapmed_bayes.inference.modes import (
    Mode,
    compute_marginal_hessian,
    marginalize_site_variances,
    maximize_newton,
    refine_for_optimization,
)
from gapmed_bayes.inference.posterior import MAX_PARETO_K, MIN_ESS, MIN_IMPORTANCE_EFFICIENCY
from gapmed_bayes.inference.ridge import ShearedLogPosterior, fit_shear
from gapmed_bayes.inference.sampling import MIN_MODE_WEIGHT, assign_modes
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood, evaluate_likelihood, unpack_by_subject
from gapmed_bayes.likelihood.packing import PackedLikelihoodData, count_events_by_piece, drop_all_blocks
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.priors.joint_prior import Priors
from gapmed_bayes.model.terms.time_varying import SHRINKAGE_GROUPS

# Resampling draws batches from a wider normal, until their effective sample size reaches the target.
_TARGET_ESS, _MAX_BATCH_COUNT, _PROPOSAL_SD_FACTOR = 1.5 * MIN_ESS, 12, 1.07
_MIN_RESAMPLING_ESS, _MIN_PROJECTION_BATCH_COUNT = 50, 3
# Importance weights have a Pareto k of at least 1 - 1 / (the posterior's variance over the proposal's), here 0.6.
_MAX_VARIANCE_RATIO = 2.5

_FINITE_DIFFERENCE_STEP = 1e-5


def draw_antithetic_normal(
    center: np.ndarray, covariance: Covariance, draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return normal draws in antithetic pairs, so that their mean has no Monte Carlo error."""
    half = covariance.scale_normals(rng.normal(size=(-(-draw_count // 2), len(center))))
    return center + rng.permutation(np.r_[half, -half][:draw_count])


def draw_normal_mixture(
    modes: list[Mode], mode_weights: np.ndarray, draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return draws from the mixture of the modes' normal approximations."""
    counts = rng.multinomial(draw_count, mode_weights)
    draws = [
        draw_antithetic_normal(mode.position, mode.joint_covariance, n, rng)
        for mode, n in zip(modes, counts, strict=True)
    ]
    return rng.permutation(np.concatenate(draws))


def draw_laplace(
    log_posterior: LogPosterior, modes: list[Mode], mode_weights: np.ndarray, draw_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, dict[str, float]]:
    """Return approximate posterior positions, and the diagnostics of the approximation's accuracy."""
    batch_size = int(np.clip(1e7 / len(log_posterior.packed.order), 200, 2000))
    main_mode = modes[mode_weights.argmax()]
    density_only = log_posterior.without_gradient()
    marginal_mode = marginalize_site_variances(log_posterior, main_mode)
    if linalg.eigvalsh(marginal_mode.covariance, main_mode.covariance).max() > _MAX_VARIANCE_RATIO:
        # Resampling would miss the tails of the sites' SDs, and a sample's Pareto k need not show that.
        modes = [marginal_mode if mode is main_mode else mode for mode in modes]
        _, _, diagnostics = _check_normal_mixture(density_only, modes, mode_weights, batch_size, rng)
        return draw_normal_mixture(modes, mode_weights, draw_count, rng), diagnostics
    has_one_mode = mode_weights.max() > 1 - MIN_MODE_WEIGHT
    if has_one_mode and (sheared := fit_shear(log_posterior, main_mode, rng)):
        sheared = replace(sheared, original=density_only)
        positions, diagnostics = _draw_positions(sheared, [main_mode], np.ones(1), draw_count, batch_size, rng)
        return sheared.to_original_positions(positions), diagnostics
    return _draw_positions(density_only, modes, mode_weights, draw_count, batch_size, rng)


def _check_normal_mixture(
    log_posterior: LogPosterior | ShearedLogPosterior,
    modes: list[Mode],
    mode_weights: np.ndarray,
    draw_count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """Return draws from the modes' normal mixture, their smoothed importance weights, and the weights' diagnostics."""
    positions, log_ratio = _draw_proposals(log_posterior, modes, mode_weights, draw_count, rng)
    weights, k = smooth_importance_weights(log_ratio)
    efficiency = compute_importance_ess(special.softmax(log_ratio)) / draw_count
    return positions, weights, {"pareto_k": k, "importance_efficiency": efficiency}


def _draw_positions(
    log_posterior: LogPosterior | ShearedLogPosterior,
    modes: list[Mode],
    mode_weights: np.ndarray,
    draw_count: int,
    batch_size: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, dict[str, float]]:
    """Return draws in `log_posterior`'s coordinates, and their diagnostics. `batch_size` counts proposals."""
    positions, weights, diagnostics = _check_normal_mixture(log_posterior, modes, mode_weights, batch_size, rng)
    if diagnostics["importance_efficiency"] >= MIN_IMPORTANCE_EFFICIENCY:
        return draw_normal_mixture(modes, mode_weights, draw_count, rng), diagnostics

    proposal = _adapt_proposal(modes, mode_weights, positions, weights)
    positions, log_ratio = positions[:0], np.empty(0)
    for batch_count in range(1, _MAX_BATCH_COUNT + 1):
        batch_positions, batch_log_ratios = _draw_proposals(log_posterior, proposal, mode_weights, batch_size, rng)
        positions, log_ratio = np.r_[positions, batch_positions], np.r_[log_ratio, batch_log_ratios]
        weights, k = smooth_importance_weights(log_ratio)
        ess = compute_importance_ess(weights)
        if ess >= _TARGET_ESS and k <= MAX_PARETO_K:
            break
        if _is_resampling_futile(ess, batch_count, draw_count, has_sites=modes[0].sites is not None):
            break
    diagnostics["pareto_k"] = k
    if ess < _MIN_RESAMPLING_ESS:  # so few distinct draws would be worse than the approximation
        return draw_normal_mixture(modes, mode_weights, draw_count, rng), diagnostics
    diagnostics["resampled_ess"] = ess
    return _resample_positions(positions, weights, draw_count, rng), diagnostics


def _is_resampling_futile(ess: float, batch_count: int, draw_count: int, *, has_sites: bool) -> bool:
    """Return whether the remaining batches could neither pass the sampling check, nor much improve the draws.

    With sites, only the check counts: each site adds variance to the log ratios, so the ESS grows slowly.
    """
    projected_ess = ess * _MAX_BATCH_COUNT / batch_count
    if projected_ess >= MIN_ESS:
        return False
    # More batches dilute one dominant weight, so an early projection can be too low.
    is_degenerate = batch_count >= _MIN_PROJECTION_BATCH_COUNT and projected_ess < _MIN_RESAMPLING_ESS
    return has_sites or is_degenerate or ess >= max(draw_count, _MIN_RESAMPLING_ESS)


def _resample_positions(
    positions: np.ndarray, weights: np.ndarray, draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Resample systematically, and recentre on the weighted mean so that resampling adds no noise to it."""
    indices = np.searchsorted(weights.cumsum(), (rng.random() + np.arange(draw_count)) / draw_count)
    chosen = positions[indices.clip(max=len(positions) - 1)]
    return rng.permutation(chosen - chosen.mean(axis=0) + weights @ positions)


def _draw_proposals(
    log_posterior: LogPosterior | ShearedLogPosterior,
    modes: list[Mode],
    mode_weights: np.ndarray,
    draw_count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return draws from the modes' normal mixture, and their log importance ratios."""
    positions = draw_normal_mixture(modes, mode_weights, draw_count, rng)
    log_densities = np.nan_to_num(log_posterior.evaluate_batch(positions).log_densities, nan=-1e300)
    by_mode = [mode.joint_covariance.compute_log_density(positions - mode.position) for mode in modes]
    return positions, log_densities - special.logsumexp(by_mode, axis=0, b=mode_weights[:, None])


def _adapt_proposal(
    modes: list[Mode], mode_weights: np.ndarray, positions: np.ndarray, weights: np.ndarray
) -> list[Mode]:
    """Return wider normals, with the main one at its weighted mean, which under skew differs from its mode."""
    main_index = int(mode_weights.argmax())
    main_weights = weights * (assign_modes(modes, positions) == main_index)
    centres = [mode.position for mode in modes]
    if main_weights.any() and compute_importance_ess(main_weights / main_weights.sum()) >= _MIN_RESAMPLING_ESS:
        main_mode = modes[main_index]
        shift = np.average(positions, axis=0, weights=main_weights) - main_mode.position
        # The sites follow their regression, since the noise in their many weighted means would add up.
        centres[main_index] = main_mode.position + main_mode.joint_covariance.extend_offsets(
            shift[: len(main_mode.hessian)]
        )
    return [
        replace(original, position=centre, hessian=original.hessian / _PROPOSAL_SD_FACTOR**2)
        for centre, original in zip(centres, modes, strict=True)
    ]


def smooth_importance_weights(log_ratio: np.ndarray) -> tuple[np.ndarray, float]:
    """Return Pareto-smoothed importance weights that sum to 1, and their Pareto k."""
    with np.errstate(all="ignore"):
        log_weights, k = array_stats.psislw(-log_ratio)  # ArviZ takes the ratio's reciprocal
    return special.softmax(log_weights), float(k)


def compute_importance_ess(weights: np.ndarray) -> float:
    return float(1 / np.sum(weights**2))


def is_weighted(log_posterior: LogPosterior) -> bool:
    """Return whether the subjects' weights differ. Equal weights are equivalent to none."""
    return bool(np.ptp(unpack_by_subject(log_posterior.packed, log_posterior.packed.weights)) > 0)


def compute_score_covariance(log_posterior: LogPosterior, position: np.ndarray) -> np.ndarray:
    """Return J, the sum of the outer products of the subjects' weighted scores at `position`."""
    packed = log_posterior.packed
    positions = np.r_[[position], position + _FINITE_DIFFERENCE_STEP * np.eye(len(position))]
    at_position, *stepped = log_posterior.map_evaluations(
        lambda vector: compute_pointwise_log_likelihood(vector, packed), log_posterior.to_parameter_vectors(positions)
    )
    scores = np.array(stepped)
    scores -= at_position
    scores *= unpack_by_subject(packed, packed.weights) / _FINITE_DIFFERENCE_STEP
    return scores @ scores.T


def compute_sandwich_covariance(
    log_posterior: LogPosterior, position: np.ndarray, unadjusted: np.ndarray
) -> np.ndarray:
    """Return the sandwich covariance at the mode `position`, or `unadjusted` for data without weights."""
    if not is_weighted(log_posterior):
        return unadjusted
    log_prior = log_posterior.with_packed(drop_all_blocks(log_posterior.packed))
    prior_hessian, _ = compute_marginal_hessian(log_prior, position)
    eigenvalues, eigenvectors = np.linalg.eigh(prior_hessian)
    prior_precision = (eigenvectors * np.maximum(eigenvalues, 0)) @ eigenvectors.T
    return unadjusted @ (compute_score_covariance(log_posterior, position) + prior_precision) @ unadjusted


def undo_rescaling(log_posterior: LogPosterior, mode_vector: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """Return `covariances`, of the parameter vector with a function of it, as they were before `rescale_draws`."""
    mode = maximize_newton(log_posterior, log_posterior.to_position(mode_vector), tolerance=1e-3)
    jacobian = log_posterior.compute_jacobian(mode.position, _FINITE_DIFFERENCE_STEP)
    position_covariances, *_ = np.linalg.lstsq(jacobian.T, covariances)
    sandwich = compute_sandwich_covariance(log_posterior, mode.position, mode.covariance)
    return mode.covariance @ np.linalg.solve(sandwich, position_covariances) @ jacobian


def rescale_draws(log_posterior: LogPosterior, modes: list[Mode], positions: np.ndarray) -> np.ndarray:
    """Rescale each mode's draws about their mean, by the smallest linear map that gives the sandwich covariance."""
    if not is_weighted(log_posterior):
        return positions
    positions = log_posterior.fold_signs(positions)
    mode_indices = assign_modes(modes, positions)
    for index in np.unique(mode_indices):
        mode, mode_draws = modes[index], positions[mode_indices == index]
        root = np.linalg.cholesky(mode.covariance)
        inverse_root = np.linalg.inv(root)
        sandwich = compute_sandwich_covariance(log_posterior, mode.position, mode.covariance)
        eigenvalues, eigenvectors = np.linalg.eigh(inverse_root @ sandwich @ inverse_root.T)
        scaling_matrix = root @ (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))) @ eigenvectors.T @ inverse_root
        mean = mode_draws.mean(axis=0)
        positions[mode_indices == index] = mean + (mode_draws - mean) @ scaling_matrix.T
    return positions


def draw_asymptotic_normal(
    log_posterior: LogPosterior, start: np.ndarray, draw_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """Maximize the likelihood from `start`, and draw from the estimator's asymptotic normal distribution.

    Return the draws of the parameter vector, the maximizer, which must be regular, and diagnostics that include its
    log-likelihood.
    """
    model, packed = log_posterior.model, log_posterior.packed
    jumps = np.flatnonzero([name.group.endswith("_jump") for name in model.priors.names])
    unreached = _find_unreached_pieces(model.design, packed, jumps)
    penalized_indices = np.r_[model.design.find_parameter_indices(*SHRINKAGE_GROUPS), jumps, unreached]
    objective = build_log_posterior(
        model, packed, penalized_indices=penalized_indices, force_pymc=log_posterior.partition.force_pymc
    )
    maximum = maximize_newton(objective, objective.to_position(start))
    maximum = maximize_newton(objective, maximum.position)  # this call computes the Hessian at the maximum
    _validate_regular_maximum(objective, maximum)
    objective = objective.with_packed(refine_for_optimization(packed))
    covariance = np.linalg.inv(maximum.hessian)
    estimate = objective.to_parameter_vectors(maximum.position)
    _validate_bounds(model.priors, estimate)
    diagnostics = {"max_log_likelihood": evaluate_likelihood(estimate, objective.packed).total}
    if is_weighted(objective):
        score_covariance = compute_score_covariance(objective, maximum.position)
        diagnostics["effective_parameters"] = np.trace(covariance @ score_covariance)
    elif len(penalized_indices):
        penalty, _ = compute_marginal_hessian(objective.with_packed(drop_all_blocks(packed)), maximum.position)
        diagnostics["effective_parameters"] = np.trace(covariance @ (maximum.hessian - penalty))
    sandwich = compute_sandwich_covariance(objective, maximum.position, covariance)
    draws = draw_antithetic_normal(maximum.position, Covariance(sandwich), draw_count, rng)
    return objective.to_parameter_vectors(draws), estimate, diagnostics


def _find_unreached_pieces(design: Design, packed: PackedLikelihoodData, jumps: np.ndarray) -> np.ndarray:
    """Return the pieces of gap classes with no event, as when no subject has a second recurrence.

    Raise a `ModelError` for any other empty piece, unless the prior on an adjacent jump keeps its rate finite.
    """
    events = count_events_by_piece(packed)
    adjacent_to_jump = {*jumps, *(jumps - 1)}
    unreached, empty = [], []
    for hazard in design.hazards:
        baseline = hazard.baseline
        for gap_class in range(baseline.class_count):
            pieces = np.concatenate([baseline.get_piece_indices(s, gap_class) for s in range(len(baseline.strata))])
            if not events[pieces].any():
                unreached += pieces.tolist()
            elif hazard.spec.baseline == "piecewise":
                empty += [design.parameters[i] for i in pieces if not events[i] and i not in adjacent_to_jump]
    if empty:
        raise ModelError(
            f"method='ml' cannot estimate {format_truncated_list(empty)}: those pieces contain no events. "
            "Change cuts, or use method='nuts'."
        )
    return np.array(unreached, int)


def _validate_bounds(priors: Priors, parameter_vector: np.ndarray) -> None:
    """Raise a `ModelError` if the maximum lies outside the support of a user's prior."""
    prior_parameters = priors.to_prior_parameters(parameter_vector)
    for index in priors.free_indices:
        name = priors.names[index]
        lower, upper = priors.priors[index].get_support()
        if not lower <= prior_parameters[index] <= upper:
            raise ModelError(
                f"method='ml' ignores priors, and estimates {name} as {prior_parameters[index]:.3g}, outside its "
                f"prior's bounds of {lower:g} to {upper:g}. Use 'nuts' or 'laplace', or fix it with Prior('Fixed')."
            )


def _validate_regular_maximum(log_posterior: LogPosterior, maximum: Mode) -> None:
    """Raise a `ModelError` if `maximum` has not converged, is flat in a direction, or has a frailty scale near 0."""
    eigenvalues, eigenvectors = np.linalg.eigh(maximum.hessian)
    priors = log_posterior.model.priors
    min_curvature, flattest_direction = eigenvalues[0], eigenvectors[:, 0]
    if not maximum.converged or not min_curvature > 1e-2:
        name = priors.names[priors.free_indices[np.abs(flattest_direction).argmax()]]
        raise ModelError(f"method='ml' cannot estimate {name}: the likelihood has no maximum in it. Use method='nuts'.")
    for scale_index in log_posterior.partition.signed_scale_indices:
        if maximum.position[scale_index] < 0.1 * np.sqrt(maximum.covariance[scale_index, scale_index]):
            raise ModelError(
                "method='ml' puts the frailty's variance at 0, where the loadings are not identified and normal "
                "intervals are invalid. Use method='nuts', or frailty='none'."
            )
