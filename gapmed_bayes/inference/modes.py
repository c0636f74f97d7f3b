"""The search for the posterior's modes. The likelihood has several, on real and on simulated data."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy import optimize

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.inference.covariance import Covariance, SiteRegression, multiply_blocks
from gapmed_bayes.inference.log_posterior import LogPosterior
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood
from gapmed_bayes.likelihood.packing import PackedLikelihoodData, with_frailty_quadrature

# (scale, loading, the first mediator's coefficient in prior SDs). The last two lie near the modes in which an extreme
# frailty imitates a short-lived rise in deaths after each recurrence.
_STARTS = np.array([(0.7, 1, 0), (0.7, -1, 0), (0.3, 0.3, 0), (0.1, -2.5, 0), (0.3, -6, 3)])
# A position is a mode if the next Newton step is shorter than a tenth of an SD.
_CONVERGED_STEP_SQUARED = 0.1**2
# L-BFGS needs a finite loss where the log density or its gradient is not finite.
_MAX_LOSS = 1e15
_FINITE_DIFFERENCE_STEP = 1e-5
# A site's coordinates have a conditional SD near 1, so a smaller curvature is an artefact of the position.
_MIN_SITE_CURVATURE = 0.01
_MAX_SDS_PER_HESSIAN = 1.0


@dataclass(frozen=True, eq=False)
class Mode:
    """A local maximum of the log posterior, with its normal approximation.

    With sites, `log_density`, `hessian` and `covariance` are those of the shared coordinates' marginal posterior.
    """

    position: np.ndarray
    log_density: float
    hessian: np.ndarray  # of minus the log density
    converged: bool = True  # whether the gradient vanishes there
    sites: SiteRegression | None = None

    @cached_property
    def covariance(self) -> np.ndarray:
        """The inverse Hessian, with a floor on the Hessian's eigenvalues.

        Free prior parameters have a prior SD near 1, so a flatter direction is an artefact of the mode.
        """
        return _invert_with_floor(self.hessian, min_eigenvalue=0.25)

    @cached_property
    def joint_covariance(self) -> Covariance:
        """The covariance of the whole position."""
        return Covariance(self.covariance, self.sites)

    @property
    def site_roots(self) -> np.ndarray | None:
        return self.sites.roots if self.sites else None

    @property
    def log_mass(self) -> float:
        """The Laplace approximation to the mode's log posterior mass, up to a constant."""
        return self.log_density + 0.5 * np.linalg.slogdet(self.covariance)[1]

    def compute_squared_distance(self, positions: np.ndarray) -> np.ndarray:
        """Return the squared Mahalanobis distance of each of `positions` from the mode, in the shared coordinates."""
        offsets = positions[..., : len(self.hessian)] - self.position[: len(self.hessian)]
        return (offsets @ np.linalg.inv(self.covariance) * offsets).sum(axis=-1)


def find_modes(log_posterior: LogPosterior) -> list[Mode]:
    """Return the distinct modes, in decreasing order of posterior mass."""
    log_posterior = log_posterior.with_smoothed_prior()
    starts = np.zeros((len(_STARTS), len(log_posterior.model.priors.free_indices)))
    scales, loadings, coefficients = np.hsplit(_STARTS, 3)
    starts[:, log_posterior.get_group_indices("frailty_scale", "recurrent_loading")] = scales
    starts[:, log_posterior.get_group_indices("loading")] = loadings
    starts[:, log_posterior.get_group_indices("mediator_coef")[:1]] = coefficients
    starts[:, log_posterior.get_group_indices("own_loading")] = 0.5
    starts[:, log_posterior.get_group_indices("marker_subject_sd")] = 0.3
    starts = np.array([log_posterior.make_initial_position(free) for free in starts])
    log_posterior = _adapt_site_average(log_posterior, starts[0])
    hessian, sites = compute_marginal_hessian(log_posterior, starts[0])
    preconditioner = Covariance(_invert_with_floor(hessian, min_eigenvalue=1.0), sites)
    if sites:  # the starts' results are comparable only under one average, which should be that of a mode
        _, position = maximize_lbfgs(log_posterior, starts[0], preconditioner)
        log_posterior = log_posterior.with_site_average(maximize_newton(log_posterior, position).site_roots)
    maximize = partial(maximize_lbfgs, log_posterior, preconditioner=preconditioner)
    candidates = log_posterior.map_evaluations(maximize, np.unique(starts, axis=0))
    if len(log_posterior.get_group_indices("marker_loading", "intercurrent_loading", "dropout_loading")):
        _, best = max(candidates, key=lambda candidate: candidate[0])
        candidates.append(maximize(_reflect_loadings(log_posterior, best, starts[0])))
    return _select_distinct_modes(log_posterior, candidates)


def _reflect_loadings(log_posterior: LogPosterior, position: np.ndarray, initial_position: np.ndarray) -> np.ndarray:
    """Return `position` with the opposite loadings, and with the frailty's scale of `initial_position`.

    Where the recurrences identify the frailty weakly, the other processes determine only the products of their
    loadings. Each mode then has a mirror image, and every start can lead to the lower of the two.
    """
    reflected = log_posterior.flip_signs(position)
    scale = log_posterior.get_group_indices("frailty_scale")
    reflected[scale] = initial_position[scale]
    return reflected


def refine_modes(log_posterior: LogPosterior, modes: list[Mode]) -> list[Mode]:
    """Return the modes of `log_posterior`, starting from the `modes` found with a coarser quadrature."""
    log_posterior = log_posterior.with_smoothed_prior().with_site_average(modes[0].site_roots)
    return _select_distinct_modes(log_posterior, [(log_posterior(mode.position)[0], mode.position) for mode in modes])


def _select_distinct_modes(log_posterior: LogPosterior, candidates: list[tuple[float, np.ndarray]]) -> list[Mode]:
    """Return the distinct modes from `candidates`: (log density, position) pairs, near a mode or unconverged."""
    modes: list[Mode] = []
    max_unconverged = -np.inf  # the highest log density at which an optimization failed to converge
    for log_density, position in sorted(candidates, key=lambda candidate: -candidate[0]):
        if not np.isfinite(log_density) or any(mode.compute_squared_distance(position) <= 0.5 for mode in modes):
            continue
        # A far lower local optimum has negligible mass, so it only needs to be distinguished from the best.
        is_negligible = modes and log_density < modes[0].log_density - 25
        if is_negligible:
            mode = replace(modes[0], position=position, log_density=log_density)
        else:
            mode = maximize_newton(log_posterior, position)
        if not _is_quadrature_accurate(log_posterior, mode.position):
            continue
        if not mode.converged:
            max_unconverged = max(max_unconverged, mode.log_density)
        elif all(other.compute_squared_distance(mode.position) > 0.5 for other in modes):
            modes.append(mode)
    if not modes or max_unconverged > max(mode.log_density for mode in modes) + 1:
        raise ModelError(
            "The optimizer found no mode at the highest log density. Check the priors, or simplify the model."
        )
    return sorted(modes, key=lambda mode: -mode.log_mass)


def _is_quadrature_accurate(log_posterior: LogPosterior, position: np.ndarray) -> bool:
    """Return whether the log density at `position` is accurate, and not an artefact of the frailty quadrature."""
    parameter_vector = log_posterior.to_parameter_vectors(position)
    coarser, finer = (
        compute_pointwise_log_likelihood(parameter_vector, with_frailty_quadrature(log_posterior.packed, level))
        for level in (2, 4)
    )
    return bool(np.abs(coarser - finer).max() < 0.05)


def refine_for_optimization(packed: PackedLikelihoodData) -> PackedLikelihoodData:
    """Return `packed` with a frailty quadrature of at least level 2: Hessians need more accuracy than sampling."""
    return max(packed, with_frailty_quadrature(packed, 2), key=lambda candidate: candidate.log_integrand_cutoff)


def maximize_newton(log_posterior: LogPosterior, start: np.ndarray, tolerance: float = 1e-8) -> Mode:
    """Return the local maximum nearest to `start`, found by damped Newton steps."""
    objective = log_posterior.with_packed(refine_for_optimization(log_posterior.packed)).with_smoothed_prior()
    position = start
    objective = _adapt_site_average(objective, start)
    log_density, gradient = objective(start)
    hessian, sites = compute_marginal_hessian(objective, start)
    max_step_in_sds = 3 * (objective.size / objective.shared_size) ** 0.5
    distance_from_hessian = 0.0  # an upper bound, in SDs
    for _ in range(100):
        step = _compute_newton_step(hessian, sites, gradient)
        decrement = step @ gradient
        if not decrement > tolerance:
            break
        step /= max(1.0, decrement**0.5 / max_step_in_sds, np.abs(step[: objective.shared_size]).max())
        for _ in range(20):
            new_log_density, new_gradient = objective(position + step)
            if new_log_density >= log_density - 1e-9 * abs(log_density):
                break
            step /= 2
        else:
            break
        position, log_density, gradient = position + step, new_log_density, new_gradient
        if decrement > max(1e-3, 100 * tolerance):
            if sites:
                objective = _adapt_site_average(objective, position)
                log_density, gradient = objective(position)
            # Alternating with the sites' average converges linearly, so short steps share one Hessian.
            distance_from_hessian += decrement**0.5
            if not sites or distance_from_hessian > _MAX_SDS_PER_HESSIAN:
                hessian, sites = compute_marginal_hessian(objective, position)
                distance_from_hessian = 0.0
    final_decrement = gradient @ _compute_newton_step(hessian, sites, gradient)
    converged = bool(np.isfinite(log_density) and final_decrement < _CONVERGED_STEP_SQUARED)
    folded = log_posterior.fold_signs(position)
    signs = np.where(folded == position, 1.0, -1.0)[: objective.shared_size]
    sites = sites and replace(sites, slopes=signs[:, None] * sites.slopes)
    return Mode(folded, log_density, hessian * np.outer(signs, signs), converged, sites)


def _compute_newton_step(hessian: np.ndarray, sites: SiteRegression | None, gradient: np.ndarray) -> np.ndarray:
    return Covariance(_invert_with_floor(hessian, min_eigenvalue=1e-4), sites).multiply(gradient)


def compute_marginal_hessian(
    log_posterior: LogPosterior, position: np.ndarray
) -> tuple[np.ndarray, SiteRegression | None]:
    """Return the shared coordinates' Hessian of minus the log density, and the regression of any sites on them.

    With sites, it is the Schur complement of their blocks in the whole Hessian.
    """
    shared_size = log_posterior.shared_size
    rows = _multiply_hessian(log_posterior, position, np.eye(shared_size, len(position)))
    corner, border = np.hsplit(rows, [shared_size])
    hessian = (corner + corner.T) / 2
    if log_posterior.model.design.sites is None:
        return hessian, None
    roots = _compute_site_roots(log_posterior, position)
    whitened_border = multiply_blocks(roots, border)
    slopes = -multiply_blocks(roots, whitened_border)
    return hessian - whitened_border @ whitened_border.T, SiteRegression(slopes, roots)


def marginalize_site_variances(log_posterior: LogPosterior, mode: Mode) -> Mode:
    """Return `mode` with a Hessian that lets the sites' conditional covariances follow the shared coordinates.

    `mode.hessian` holds them fixed, as one joint normal must. That overstates the curvature by ½·tr(∂B·∂B), where B is
    a site's whitened block. By Stein's lemma, B is a central difference of the gradient over the site's normal.
    """
    if mode.sites is None:
        return mode
    roots, shared_size = mode.sites.roots, log_posterior.shared_size
    hazard_count = len(roots)
    objective = log_posterior.with_packed(refine_for_optimization(log_posterior.packed))
    offsets, _ = objective.with_site_average(roots).site_cubature
    directions = mode.joint_covariance.extend_offsets(np.eye(shared_size))
    rows = [_multiply_hessian(objective, mode.position + offset, directions)[:, shared_size:] for offset in offsets]
    above, below = np.split(np.stack(rows, axis=1), 2, axis=1)
    derivatives = multiply_blocks(roots, above - below).reshape(shared_size, *roots.shape) / (2 * hazard_count**0.5)
    symmetric = (derivatives + derivatives.swapaxes(1, 2)).reshape(shared_size, -1) / 2
    return replace(mode, hessian=mode.hessian - symmetric @ symmetric.T / 2)


def _compute_site_roots(log_posterior: LogPosterior, position: np.ndarray) -> np.ndarray:
    """Return the inverse square roots of the sites' (hazards, hazards, sites) blocks of the Hessian.

    Sites share no subject, so one direction for each hazard perturbs all the sites at once.
    """
    assert log_posterior.model.design.sites is not None
    site_count, hazard_count = log_posterior.model.design.sites.indices.shape
    directions = np.zeros((hazard_count, len(position)))
    directions[:, log_posterior.shared_size :] = np.eye(hazard_count).repeat(site_count, axis=1)
    rows = _multiply_hessian(log_posterior, position, directions)[:, log_posterior.shared_size :]
    blocks = rows.reshape(hazard_count, hazard_count, site_count).T
    eigenvalues, eigenvectors = np.linalg.eigh((blocks + blocks.mT) / 2)
    root_eigenvalues = np.maximum(np.abs(eigenvalues), _MIN_SITE_CURVATURE) ** -0.5
    return np.ascontiguousarray(((eigenvectors * root_eigenvalues[:, None]) @ eigenvectors.mT).T)


def _adapt_site_average(log_posterior: LogPosterior, position: np.ndarray) -> LogPosterior:
    """Return `log_posterior` averaged over the sites' conditional normals at `position`, if it has sites.

    The best normal has the average of the curvature over itself, so this takes two fixed-point iterations.
    """
    for _ in range(2 if log_posterior.model.design.sites else 0):
        log_posterior = log_posterior.with_site_average(_compute_site_roots(log_posterior, position))
    return log_posterior


def _multiply_hessian(log_posterior: LogPosterior, position: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return `directions` @ the Hessian of minus the log density, with the smoothed prior, by forward differences."""
    positions = np.r_[[position], position + _FINITE_DIFFERENCE_STEP * directions]
    gradients = log_posterior.with_smoothed_prior().evaluate_batch(positions).gradients
    return np.nan_to_num((gradients[0] - gradients[1:]) / _FINITE_DIFFERENCE_STEP)


def _invert_with_floor(matrix: np.ndarray, min_eigenvalue: float) -> np.ndarray:
    """Invert a symmetric `matrix`, with its eigenvalues made positive and at least `min_eigenvalue`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return (eigenvectors / np.maximum(np.abs(eigenvalues), min_eigenvalue)) @ eigenvectors.T


def maximize_lbfgs(
    log_posterior: LogPosterior, start: np.ndarray, preconditioner: Covariance
) -> tuple[float, np.ndarray]:
    """Return the log density and folded position that L-BFGS reaches from `start`."""

    def compute_loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        log_density, gradient = log_posterior(start + preconditioner.scale_normals(x))
        if not np.isfinite(log_density + gradient.sum()):
            return _MAX_LOSS, np.zeros(len(x))
        return -log_density, -preconditioner.whiten_gradients(gradient)

    options = {"gtol": 0.02, "ftol": 1e-11, "maxcor": 30, "maxls": 12, "maxiter": 300}
    result = optimize.minimize(compute_loss, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options)
    position = log_posterior.fold_signs(start + preconditioner.scale_normals(result.x))
    return (-result.fun if result.fun < _MAX_LOSS else -np.inf), position
