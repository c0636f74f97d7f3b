"""The compiled log posterior, for normal priors and for half-normal ones, which a softplus keeps positive."""

import math
from typing import NamedTuple

import numpy as np

from gapmed_bayes.core.jit import jit_inline, jit_kernel
from gapmed_bayes.inference.coordinates import CoordinateTransform, transform_gradient, transform_position
from gapmed_bayes.likelihood.kernel import evaluate_likelihood
from gapmed_bayes.likelihood.packing import PackedLikelihoodData

SOFTPLUS_SHARPNESS = 5.0


class NormalPriors(NamedTuple):
    """The priors of the free prior parameters, and the affine map from those to the parameter vector."""

    mean: np.ndarray
    precision: np.ndarray  # 0 where the prior is left out, or PyMC evaluates it
    positive: np.ndarray  # whether it goes through the softplus
    matrix: np.ndarray  # parameter vector = matrix @ free + offset
    offset: np.ndarray


def apply_softplus(position: np.ndarray) -> np.ndarray:
    return np.logaddexp(0.0, SOFTPLUS_SHARPNESS * position) / SOFTPLUS_SHARPNESS


apply_scalar_softplus = jit_inline(apply_softplus)  # for kernels


def invert_softplus(free: np.ndarray) -> np.ndarray:
    return free + np.log(-np.expm1(-SOFTPLUS_SHARPNESS * free)) / SOFTPLUS_SHARPNESS


@jit_kernel
def compute_log_densities(
    positions: np.ndarray, group_effects: np.ndarray, priors: NormalPriors, packed: PackedLikelihoodData
) -> tuple:
    """Return each position's unnormalized log density, and its gradients in the position and in `group_effects`.

    The overhead of a call from Python equals the cost of 150 subjects, so it is faster to pass several positions.
    """
    log_densities = np.empty(len(positions))
    gradients = np.empty(positions.shape)
    group_effect_gradients = np.empty((len(positions), len(group_effects)))
    for row in range(len(positions)):
        position = positions[row]
        gradient = gradients[row]
        free = positions[row].copy()
        for i in range(len(position)):
            if priors.positive[i]:
                free[i] = apply_scalar_softplus(position[i])
        parameters = priors.matrix @ free
        parameter_vector = np.empty(packed.parameter_count + len(group_effects))
        for i in range(packed.parameter_count):
            parameter_vector[i] = parameters[i] + priors.offset[i]
        for k in range(len(group_effects)):
            parameter_vector[packed.parameter_count + k] = group_effects[k]
        result = evaluate_likelihood(parameter_vector, packed)

        np.dot(result.gradient[: packed.parameter_count], priors.matrix, gradient)
        log_densities[row] = result.total + _apply_log_prior(position, free, priors, gradient)
        for k in range(len(group_effects)):
            group_effect_gradients[row, k] = result.gradient[packed.parameter_count + k]
    return log_densities, gradients, group_effect_gradients


@jit_inline
def _apply_log_prior(position: np.ndarray, free: np.ndarray, priors: NormalPriors, gradient: np.ndarray) -> float:
    """Return the log prior, and update `gradient` in place.

    It enters as the likelihood's gradient in `free`, and leaves as the posterior's in `position`.
    """
    total = 0.0
    for i in range(len(position)):
        total -= 0.5 * priors.precision[i] * (free[i] - priors.mean[i]) ** 2
        gradient[i] -= priors.precision[i] * (free[i] - priors.mean[i])
        if priors.positive[i]:
            slope = 1 / (1 + math.exp(-SOFTPLUS_SHARPNESS * position[i]))
            gradient[i] *= slope
            if priors.precision[i]:  # the Jacobian belongs to the prior
                total += math.log(slope)
                gradient[i] += SOFTPLUS_SHARPNESS * (1 - slope)
    return total


@jit_kernel
def compute_whitened_log_density(
    x: np.ndarray, transform: CoordinateTransform, priors: NormalPriors, packed: PackedLikelihoodData
) -> tuple:
    """Return the log density and its gradient in the sampler's coordinates, for a model without group effects."""
    position = transform_position(transform, x)
    log_densities, gradients, _ = compute_log_densities(position.reshape(1, -1), np.empty(0), priors, packed)
    return log_densities[0], transform_gradient(transform, position, gradients[0])
