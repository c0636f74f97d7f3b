"""The posterior's ridge in the frailty's scale and loadings: its centre, and the shear that straightens it.

Dependence on the event count can substitute for part of the frailty, so with it the scale is far less well identified.
The other parameters then follow the frailty's parameters along a curve, which no normal approximation fits. The shear
adds a function of those *ridge* coordinates to the others. Its Jacobian is 1, so densities need no correction.

The normal approximation makes the others linear in the ridge coordinates. The shear replaces that line with a
polynomial in the ridge parameters, which are those coordinates after any softplus. So where the scale nears 0 and its
coordinate tends to minus infinity, the others stay bounded, as they do in the posterior.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import special

from gapmed_bayes.inference.compiled_log_posterior import SOFTPLUS_SHARPNESS, apply_softplus
from gapmed_bayes.inference.covariance import Covariance
from gapmed_bayes.inference.log_posterior import EvaluatedPositions, LogPosterior
from gapmed_bayes.inference.modes import Mode, compute_marginal_hessian, refine_for_optimization

_RIDGE_GROUPS = (
    "frailty_scale",
    "frailty_shape",
    "loading",
    "own_loading",
    "count_loading",
    "recurrent_loading",
    "episode_loading",
    "intercurrent_loading",
    "dropout_loading",
)
# If the scale is more of its posterior SDs above 0 than this, the ridge is straight as far as the draws reach.
_MAX_SCALE_IN_SDS = 20
_POINTS_PER_MONOMIAL, _NEWTON_STEP_COUNT = 5, 6
# The ridge is traced at normal draws that are widened by the first and cut off at the second, in SDs.
# In more than two dimensions they are narrower, so that their distance from the mode is the same.
_WIDENING, _MAX_DISTANCE = 1.3, 2.9
# Squared lengths in posterior SDs: of the longest Newton step, and of a last step that counts as converged.
_MAX_STEP_SQUARED, _CONVERGED_STEP_SQUARED = 25, 0.5

_MIN_CENTRING_SIZE = 80  # with fewer coordinates, the joint mode is within about an SD of the marginal one
_MAX_CENTRING_STEP_COUNT, _DIFFERENCE_STEP = 5, 0.05  # the latter in posterior SDs
# Squared lengths in posterior SDs: of the shortest step towards the marginal mode that is taken, and of the longest.
_MIN_CENTRING_STEP_SQUARED, _MAX_CENTRING_STEP_SQUARED = 0.75**2, 2**2


@dataclass(frozen=True, eq=False)
class RidgeBasis:
    """The monomials of the standardised ridge parameters."""

    is_positive: np.ndarray  # by ridge coordinate: whether it goes through the softplus
    center: np.ndarray  # by ridge parameter, as is the next
    sd: np.ndarray
    powers: np.ndarray  # (monomials, ridge coordinates)

    def evaluate_monomials(self, coordinates: np.ndarray) -> np.ndarray:
        standardized = (_to_ridge_parameters(coordinates, self.is_positive) - self.center) / self.sd
        return (standardized[..., None, :] ** self.powers).prod(axis=-1)

    def compute_slopes(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the derivative of each standardised parameter in its coordinate."""
        return np.where(self.is_positive, special.expit(SOFTPLUS_SHARPNESS * coordinates), 1) / self.sd


def _to_ridge_parameters(coordinates: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    return np.where(is_positive, apply_softplus(coordinates), coordinates)


@dataclass(frozen=True, eq=False)
class ShearedLogPosterior:
    """The log posterior in sheared coordinates.

    With the ridge coordinates r, original position = position − r @ tangents + monomials(r) @ coefficients.
    """

    original: LogPosterior
    ridge_indices: np.ndarray
    basis: RidgeBasis
    tangents: np.ndarray  # (ridge coordinates, size), 0 in the ridge coordinates' own columns
    coefficients: np.ndarray  # (monomials, size)
    derivatives: np.ndarray  # (ridge coordinates, monomials, size): the coefficients of the polynomial's derivatives

    @property
    def size(self) -> int:
        return self.original.size

    def to_original_positions(self, positions: np.ndarray) -> np.ndarray:
        return self._apply_shear(positions, self.basis.evaluate_monomials(positions[..., self.ridge_indices]))

    def fold_signs(self, positions: np.ndarray) -> np.ndarray:
        """Return the folded positions in the original coordinates."""
        return self.original.fold_signs(self.to_original_positions(positions))

    def evaluate_batch(self, positions: np.ndarray) -> EvaluatedPositions:
        """Return the log density and its gradient at each of the (count, size) `positions`."""
        coordinates = positions[:, self.ridge_indices]
        monomials = self.basis.evaluate_monomials(coordinates)
        _, log_densities, gradients = self.original.evaluate_batch(self._apply_shear(positions, monomials))
        along_polynomial = np.vecdot(monomials @ self.derivatives, gradients).T * self.basis.compute_slopes(coordinates)
        gradients[:, self.ridge_indices] += along_polynomial - gradients @ self.tangents.T
        return EvaluatedPositions(positions, log_densities, gradients)

    def _apply_shear(self, positions: np.ndarray, monomials: np.ndarray) -> np.ndarray:
        return positions - positions[..., self.ridge_indices] @ self.tangents + monomials @ self.coefficients


def measure_scale_in_sds(log_posterior: LogPosterior, mode: Mode) -> float:
    """Return how many of its posterior SDs the frailty's scale is above 0, or infinity if it is not estimated."""
    scale = log_posterior.get_group_indices("frailty_scale")
    if not len(scale):
        return np.inf
    one_sd_lower = mode.position.copy()
    one_sd_lower[scale] -= np.sqrt(mode.covariance[scale, scale])
    if (one_sd_lower[log_posterior.partition.signed_scale_indices] <= 0).any():
        return 0.0
    parameter_vectors = log_posterior.to_parameter_vectors(np.array([mode.position, one_sd_lower]))
    at_mode, lower = parameter_vectors[:, log_posterior.model.priors.free_indices[scale]]
    return (at_mode / np.abs(at_mode - lower)).item()


def fit_shear(log_posterior: LogPosterior, mode: Mode, rng: np.random.Generator) -> ShearedLogPosterior | None:
    """Return the sheared log posterior, or None if the model has no curved ridge or the ridge cannot be traced."""
    spec = log_posterior.model.design.spec
    if not spec.has_time_varying_terms or measure_scale_in_sds(log_posterior, mode) > _MAX_SCALE_IN_SDS:
        return None
    ridge_indices = log_posterior.get_group_indices(*_RIDGE_GROUPS)
    powers = _list_powers(len(ridge_indices))
    covariance = mode.covariance[np.ix_(ridge_indices, ridge_indices)]
    widening = _WIDENING * min(1, 2 / len(ridge_indices)) ** 0.5
    normals = widening * rng.normal(size=(_POINTS_PER_MONOMIAL * len(powers), len(ridge_indices)))
    offsets = normals.clip(-_MAX_DISTANCE, _MAX_DISTANCE) @ np.linalg.cholesky(covariance).T
    regression = mode.joint_covariance.extend_offsets(np.linalg.solve(covariance, mode.covariance[ridge_indices]))
    linear_modes = mode.position + offsets @ regression
    conditional_modes, is_converged = _maximize_given_ridge(log_posterior, mode, ridge_indices, linear_modes)
    if is_converged.sum() < 2 * len(powers):
        return None
    coordinates = linear_modes[:, ridge_indices]
    is_positive = log_posterior.partition.normal_priors.positive[ridge_indices]
    parameters = _to_ridge_parameters(coordinates, is_positive)
    basis = RidgeBasis(is_positive, parameters.mean(axis=0), parameters.std(axis=0), powers)
    tangents = regression.copy()
    tangents[:, ridge_indices] = 0
    shifts = conditional_modes - linear_modes + coordinates @ tangents
    coefficients = np.linalg.lstsq(basis.evaluate_monomials(coordinates[is_converged]), shifts[is_converged])[0]
    derivatives = _differentiate_monomials(powers) @ coefficients
    return ShearedLogPosterior(log_posterior, ridge_indices, basis, tangents, coefficients, derivatives)


def _maximize_given_ridge(
    log_posterior: LogPosterior, mode: Mode, ridge_indices: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the other coordinates' conditional modes, by Newton steps with the mode's Hessian, and which converged."""
    other_indices = np.setdiff1d(np.arange(log_posterior.shared_size), ridge_indices)
    others = np.ix_(other_indices, other_indices)
    conditional_covariance = np.zeros_like(mode.covariance)
    conditional_covariance[others] = np.linalg.inv(np.linalg.inv(mode.covariance)[others])
    covariance = Covariance(conditional_covariance, mode.sites)
    objective = log_posterior.with_smoothed_prior().with_site_average(mode.site_roots)
    positions = starts.copy()
    for _ in range(_NEWTON_STEP_COUNT):
        gradients = objective.evaluate_batch(positions).gradients
        is_finite = np.isfinite(gradients).all(axis=1)
        gradients[~is_finite] = 0
        steps = covariance.multiply(gradients)
        step_squared = np.vecdot(steps, gradients)
        positions += steps / np.sqrt(np.maximum(step_squared / _MAX_STEP_SQUARED, 1))[:, None]
    return positions, is_finite & (step_squared < _CONVERGED_STEP_SQUARED)


def _list_powers(dimension: int) -> np.ndarray:
    """Return the exponents of a cubic's monomials in up to two dimensions, and of a quadratic's in more."""
    degree = 3 if dimension <= 2 else 2
    identity = np.eye(dimension + 1, dimension, dtype=int)  # its last row is the constant
    return np.unique([sum(factors) for factors in product(identity, repeat=degree)], axis=0)


def _differentiate_monomials(powers: np.ndarray) -> np.ndarray:
    """Return (coordinates, monomials, monomials) matrices that take a polynomial's coefficients to its derivative's."""
    units = np.eye(powers.shape[1], dtype=int)
    return np.array([(powers[:, None] + unit == powers).all(axis=-1) * (powers @ unit) for unit in units])


def move_to_marginal_mode(log_posterior: LogPosterior, mode: Mode) -> Mode:
    """Return the normal approximation at the mode of the ridge coordinates' marginal posterior.

    A stronger frailty widens the posterior of every coefficient. With many coefficients, that volume moves the mass
    several SDs along the ridge from the joint mode. The marginal density is that of Laplace's method. With sites or
    with few coordinates, `mode` is returned unchanged.
    """
    ridge_indices = log_posterior.get_group_indices(*_RIDGE_GROUPS)
    if mode.sites or not len(ridge_indices) or log_posterior.size < _MIN_CENTRING_SIZE:
        return mode
    log_posterior = log_posterior.with_packed(refine_for_optimization(log_posterior.packed))
    for _ in range(_MAX_CENTRING_STEP_COUNT):
        root = np.linalg.cholesky(mode.covariance[np.ix_(ridge_indices, ridge_indices)])
        tangents = np.linalg.solve(root, mode.covariance[ridge_indices])  # each one SD long
        positions = [mode.position, *(mode.position + _DIFFERENCE_STEP * tangents)]
        at_mode, *nearby = (_compute_log_marginal(log_posterior, ridge_indices, each) for each in positions)
        step = (np.array(nearby) - at_mode) / _DIFFERENCE_STEP
        if not _MIN_CENTRING_STEP_SQUARED < step @ step < np.inf:
            break
        step /= max(step @ step / _MAX_CENTRING_STEP_SQUARED, 1) ** 0.5
        start = mode.position + step @ tangents
        (position,), (is_converged,) = _maximize_given_ridge(log_posterior, mode, ridge_indices, start[None])
        if not is_converged:
            break
        hessian, _ = compute_marginal_hessian(log_posterior, position)
        if np.linalg.eigvalsh(hessian).min() <= 0:
            break
        mode = replace(mode, position=position, hessian=hessian)
    return mode


def _compute_log_marginal(log_posterior: LogPosterior, ridge_indices: np.ndarray, position: np.ndarray) -> float:
    """Return the log density of the ridge coordinates, if the others at `position` are at their conditional mode."""
    other_indices = np.setdiff1d(np.arange(log_posterior.size), ridge_indices)
    hessian, _ = compute_marginal_hessian(log_posterior, position)
    log_density, _ = log_posterior.with_smoothed_prior()(position)
    return log_density - np.linalg.slogdet(hessian[np.ix_(other_indices, other_indices)]).logabsdet / 2
