"""The log prior of site effects under their default families, in cached kernels, so that a fit compiles no graph.

Its coordinates are those of `PyMCLogPrior`. With L the Cholesky factor of a site's covariance, its effects are L @ e,
where e is standard normal. Each entry of e is its coordinate times a width, which partly centres it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gapmed_bayes.core.jit import jit_inline, jit_kernel
from gapmed_bayes.inference.compiled_log_posterior import SOFTPLUS_SHARPNESS, apply_scalar_softplus, invert_softplus
from gapmed_bayes.inference.likelihood_standard_errors import TYPICAL_SCALES
from gapmed_bayes.inference.log_prior import KernelResult, UnpackedPositions
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.terms.group_effects import factorize_site_covariance


class SiteLayout(NamedTuple):
    """The indices of the sites' variables in a position, and the scales of their coordinates."""

    sd_indices: np.ndarray
    correlation_indices: np.ndarray
    shared_size: int
    information: np.ndarray  # (hazards, sites): the inverse square of each effect's likelihood standard error


@dataclass(frozen=True, eq=False)
class SiteLogPrior:
    """The `LogPrior` of a model whose sites have half-normal SDs and uniform correlations.

    The likelihood's kernel evaluates the SDs' priors. A correlation is tanh(coordinate / 2). Both have an origin of 0
    and a unit of 1, so each equals its free prior parameter.
    """

    design: Design
    layout: SiteLayout

    @property
    def size(self) -> int:
        return self.layout.shared_size + self.layout.information.size

    def unpack_positions(self, positions: np.ndarray) -> UnpackedPositions:
        variables = np.array(positions, order="C")
        _convert_to_variables(variables.reshape(-1, self.size), self.layout)
        shared_size = self.layout.shared_size
        return UnpackedPositions(variables[..., :shared_size], variables[..., shared_size:], variables[..., :0])

    def complete_density(self, position: np.ndarray, result: KernelResult, smooth: bool) -> tuple[float, np.ndarray]:
        site_gradient = result.group_effect_gradient[: self.layout.information.size]  # any offsets follow
        gradient = np.concatenate([result.free_gradient, site_gradient])
        log_prior = _apply_site_prior(np.ascontiguousarray(position), self.layout, gradient)
        return result.log_density + log_prior, gradient

    def to_position(self, free: np.ndarray, parameter_vector: np.ndarray) -> np.ndarray:
        layout = self.layout
        position = np.r_[free, np.zeros(layout.information.size)]
        position[layout.correlation_indices] = 2 * np.arctanh(free[layout.correlation_indices])
        factor, widths = _compute_factor_and_widths(position, layout)
        normals = np.linalg.solve(factor, self.design.extract_site_effects(parameter_vector).reshape(widths.shape))
        position[layout.shared_size :] = (normals / widths).ravel()
        return position

    def make_initial_position(self, free: np.ndarray) -> np.ndarray:
        position = np.r_[free, np.zeros(self.layout.information.size)]
        position[self.layout.sd_indices] = invert_softplus(np.array(TYPICAL_SCALES["site_sd"]))
        return position


@jit_inline
def _to_correlation(coordinate: float) -> float:
    return math.tanh(coordinate / 2)


@jit_kernel
def _compute_factor_and_widths(position: np.ndarray, layout: SiteLayout) -> tuple:
    """Return the Cholesky factor at `position`, and the (hazards, sites) widths."""
    sds = np.array([apply_scalar_softplus(position[index]) for index in layout.sd_indices])
    correlations = np.array([_to_correlation(position[index]) for index in layout.correlation_indices])
    factor = factorize_site_covariance(sds, correlations)
    widths = np.empty(layout.information.shape)
    for hazard in range(len(widths)):
        for site in range(widths.shape[1]):
            widths[hazard, site] = 1 / math.sqrt(1 + factor[hazard, hazard] ** 2 * layout.information[hazard, site])
    return factor, widths


@jit_kernel
def _convert_to_variables(positions: np.ndarray, layout: SiteLayout) -> None:
    """Overwrite the coordinates of the correlations and site effects in each row of `positions` with their values."""
    for row in range(len(positions)):
        position = positions[row]
        factor, widths = _compute_factor_and_widths(position, layout)
        sites = position[layout.shared_size :].reshape(widths.shape)
        for hazard in range(len(sites) - 1, -1, -1):  # each reads the earlier hazards' coordinates
            for site in range(sites.shape[1]):
                effect = 0.0
                for earlier in range(hazard + 1):
                    effect += factor[hazard, earlier] * widths[earlier, site] * sites[earlier, site]
                sites[hazard, site] = effect
        for index in layout.correlation_indices:
            position[index] = _to_correlation(position[index])


@jit_kernel
def _apply_site_prior(position: np.ndarray, layout: SiteLayout, gradient: np.ndarray) -> float:
    """Return the log prior of the site effects and correlations, with its Jacobian, and update `gradient` in place.

    The sites' entries enter as the likelihood's gradient in the effects, and leave as the posterior's in `position`.
    """
    factor, widths = _compute_factor_and_widths(position, layout)
    coordinates = position[layout.shared_size :].reshape(widths.shape)
    site_gradient = gradient[layout.shared_size :].reshape(widths.shape)
    factor_gradient = np.zeros(factor.shape)
    total = 0.0
    for hazard in range(len(widths)):  # each reads the later hazards' gradients in their effects
        for site in range(widths.shape[1]):
            width = widths[hazard, site]
            normal = width * coordinates[hazard, site]
            total += math.log(width) - normal**2 / 2
            normal_gradient = -normal
            for later in range(hazard, len(widths)):
                normal_gradient += factor[later, hazard] * site_gradient[later, site]
                factor_gradient[later, hazard] += normal * site_gradient[later, site]
            log_width_slope = -factor[hazard, hazard] * layout.information[hazard, site] * width**2
            factor_gradient[hazard, hazard] += (normal_gradient * normal + 1) * log_width_slope
            site_gradient[hazard, site] = normal_gradient * width
    return total + _apply_factor_gradient(position, layout, factor, factor_gradient, gradient)


@jit_inline
def _apply_factor_gradient(
    position: np.ndarray, layout: SiteLayout, factor: np.ndarray, factor_gradient: np.ndarray, gradient: np.ndarray
) -> float:
    """Add `factor_gradient` to the SDs' and correlations' `gradient`, and return the correlations' log prior."""
    total = 0.0
    pair = 0
    for later, sd_index in enumerate(layout.sd_indices):
        remainder = 0.0  # the derivative in the log of a scale on the rest of this row of the factor
        for earlier in range(later + 1):
            remainder += factor_gradient[later, earlier] * factor[later, earlier]
        residual_sd = apply_scalar_softplus(position[sd_index])
        softplus_slope = 1 / (1 + math.exp(-SOFTPLUS_SHARPNESS * position[sd_index]))
        gradient[sd_index] += remainder * softplus_slope / residual_sd
        for earlier in range(later):
            index = layout.correlation_indices[pair]
            correlation = _to_correlation(position[index])
            complement = 1 - correlation**2
            remainder -= factor_gradient[later, earlier] * factor[later, earlier]
            direct = factor_gradient[later, earlier] * residual_sd * complement
            gradient[index] = (direct - remainder * correlation) / 2 - correlation
            total += np.log(complement)
            residual_sd *= math.sqrt(complement)
            pair += 1
    return total
