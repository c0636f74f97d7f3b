"""Coordinate transforms under which the posterior is close to a standard normal.

With few events, the other parameters depend nonlinearly on the frailty's scale and loadings, the *ridge* coordinates.
`regression_coefficients` holds their regression on smooth functions of those, and the sampler moves the whitened
residuals.
"""

from typing import NamedTuple

import numpy as np

from gapmed_bayes.core.jit import jit_inline, jit_kernel

_FEATURE_COUNT = 8


class CoordinateTransform(NamedTuple):
    """The map from the sampler's coordinates x to an unconstrained position.

    position = affine + regression_coefficients @ features(affine[ridge_indices]), where affine = center + root @ x.
    """

    center: np.ndarray
    root: np.ndarray
    regression_coefficients: np.ndarray  # no rows if the transform is affine
    ridge_indices: np.ndarray


def make_affine_transform(center: np.ndarray, covariance: np.ndarray) -> CoordinateTransform:
    return CoordinateTransform(
        np.array(center), compute_covariance_root(covariance), np.empty((0, _FEATURE_COUNT)), np.zeros(2, int)
    )


def compute_covariance_root(covariance: np.ndarray) -> np.ndarray:
    """Return a square root of `covariance`, from the symmetric root of its correlation matrix.

    Unlike the Cholesky factor, it keeps each coordinate close to one parameter.
    """
    sd = np.sqrt(np.diag(covariance))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(sd, sd))
    return np.ascontiguousarray(sd[:, None] * (eigenvectors * np.sqrt(np.maximum(eigenvalues, 1e-12))) @ eigenvectors.T)


def fit_nonlinear_transform(
    positions: np.ndarray, reflected_positions: np.ndarray, ridge_indices: np.ndarray, initial_covariance: np.ndarray
) -> CoordinateTransform:
    """Fit a transform to draws. The covariance is shrunk towards `initial_covariance` when draws are few."""
    all_positions = np.r_[positions, reflected_positions]
    features = _compute_feature_matrix(all_positions, ridge_indices)
    centred = features - features.mean(axis=0)
    gram = centred.T @ centred
    coefficients = np.linalg.solve(gram + np.diag(1e-4 * np.diag(gram) + 1e-12), centred.T @ all_positions).T.copy()
    coefficients[ridge_indices] = 0
    residuals = all_positions - features @ coefficients.T
    other_indices = np.setdiff1d(np.arange(len(initial_covariance)), ridge_indices)
    conditional_covariance = np.linalg.inv(np.linalg.inv(initial_covariance)[np.ix_(other_indices, other_indices)])
    sample_weight = len(positions) / (len(positions) + 5 * len(initial_covariance))
    covariance = np.diag(positions.var(axis=0) + 1e-12)
    covariance[np.ix_(other_indices, other_indices)] = (
        sample_weight * np.cov(residuals[:, other_indices].T) + (1 - sample_weight) * conditional_covariance
    )
    center = residuals.mean(axis=0)
    center[ridge_indices] = positions[:, ridge_indices].mean(axis=0)
    return CoordinateTransform(center, compute_covariance_root(covariance), coefficients, ridge_indices)


@jit_inline
def _compute_features(position: np.ndarray, ridge_indices: np.ndarray) -> tuple:
    """Return the features, then their derivatives in the scale s, the loading b and the second frailty's loading o."""
    s = position[ridge_indices[0]]
    b = position[ridge_indices[1]]
    o = position[ridge_indices[2]] if len(ridge_indices) > 2 else 0.0
    r = np.sqrt(1 + b * b + o * o)
    return (
        (s, b, s * s, s * b, b * b, r, s * b / r, o * o),
        (1.0, 0.0, 2 * s, b, 0.0, 0.0, b / r, 0.0),
        (0.0, 1.0, 0.0, s, 2 * b, b / r, s * (1 + o * o) / r**3, 0.0),
        (0.0, 0.0, 0.0, 0.0, 0.0, o / r, -s * b * o / r**3, 2 * o),
    )


@jit_kernel
def _compute_feature_matrix(positions: np.ndarray, ridge_indices: np.ndarray) -> np.ndarray:
    result = np.empty((len(positions), _FEATURE_COUNT))
    for i in range(len(positions)):
        for k, feature in enumerate(_compute_features(positions[i], ridge_indices)[0]):
            result[i, k] = feature
    return result


@jit_kernel
def transform_position(transform: CoordinateTransform, x: np.ndarray) -> np.ndarray:
    """Return the position at the sampler's coordinates `x`. The Jacobian is constant, so needs no correction."""
    position = transform.root @ x
    for i in range(len(position)):
        position[i] += transform.center[i]
    features = _compute_features(position, transform.ridge_indices)[0]
    for i in range(len(transform.regression_coefficients)):
        for k in range(_FEATURE_COUNT):
            position[i] += transform.regression_coefficients[i, k] * features[k]
    return position


@jit_kernel
def transform_gradient(transform: CoordinateTransform, position: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Convert a gradient with respect to `position` to one with respect to x. This overwrites `gradient`."""
    derivatives = _compute_features(position, transform.ridge_indices)
    for j in range(len(transform.ridge_indices)):
        for i in range(len(transform.regression_coefficients)):  # the rows of the ridge coordinates are 0
            for k in range(_FEATURE_COUNT):
                coefficient = transform.regression_coefficients[i, k]
                gradient[transform.ridge_indices[j]] += gradient[i] * coefficient * derivatives[j + 1][k]
    return gradient @ transform.root
