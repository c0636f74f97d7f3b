"""The markers' part of the compiled log-likelihood, and the packing of their visits. `model.marker` has the model.

A visit's residual e is its change from entry, minus the autoregression and gain times the linear predictor at a frailty
of 0. It is normal with variance v and mean gain·m, where m = λ·u + b is the subject's effect. Let

    precision = Σ gain²/v,    score = Σ gain·e/v,    shrinkage = 1 / (1 + subject_sd²·precision)

Integrating over b leaves a quadratic in u, which joins the integrand of `frailty_quadrature`:

    constant + shrinkage·score·λ·u − shrinkage·precision·λ²·u²/2

The gradient is the posterior mean of the gradient given m.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gapmed_bayes.core import simd
from gapmed_bayes.core.jit import jit_inline
from gapmed_bayes.core.simd import WIDTH, add, broadcast, load, store
from gapmed_bayes.data.covariates import count_within_group, mark_group_starts
from gapmed_bayes.likelihood.frailty_quadrature import Quadratic
from gapmed_bayes.model.marker import MarkerModel, MarkerParameters, Transition, compute_transition
from gapmed_bayes.model.terms.term import HazardData

# Indices in the parameter vector, and then the marker's range of `PackedMarkers.coefficients`.
MARKER = simd.make_scalar_dtype(
    **dict.fromkeys((*MarkerParameters._fields, "loading", "first_coefficient", "coefficient_count"), int)
)
# The entries of a row, which holds the k-th visit of each of a block's subjects. Its design columns come last.
IS_OBSERVED, CHANGE, PREVIOUS_CHANGE, LOG_RELATIVE_SPACING, COLUMNS = range(5)
# What the forward pass stores for each row.
_LINEAR_PREDICTOR, _EXPONENT, _AUTOCORRELATION, _GAIN, _VARIANCE_RATIO, STORED_COUNT = range(6)


class PackedVisits(NamedTuple):
    """The visits of some blocks of subjects. A block has all the rows of each marker in turn."""

    row_counts: np.ndarray  # (blocks, markers)
    sizes: np.ndarray  # by block: its number of entries in `row_data`
    row_data: np.ndarray  # (·, WIDTH)


class MarkerBlock(NamedTuple):
    """One block's visits, with the arrays that the forward pass fills for the backward pass."""

    markers: np.ndarray
    coefficients: np.ndarray  # the parameter index of each design column of each marker
    row_counts: np.ndarray  # by marker
    row_data: np.ndarray
    stored: np.ndarray  # (rows × STORED_COUNT, WIDTH)
    precision: np.ndarray  # (markers, WIDTH), as is `score`
    score: np.ndarray


def pack_marker_models(markers: tuple[MarkerModel, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return a `MARKER` record for each marker, and the parameter indices of all their coefficients."""
    records = []
    coefficients: list[int] = []
    for marker in markers:
        marker_coefficients = marker.list_coefficients()
        records.append((*marker.parameters, marker.loading, len(coefficients), len(marker_coefficients)))
        coefficients += marker_coefficients.tolist()
    return np.array(records, MARKER), np.array(coefficients, int)


def pack_visits(block_count: int, markers: dict[MarkerModel, HazardData]) -> PackedVisits:
    """Pack each marker's visits, with one subject in each SIMD lane."""
    row_counts = np.zeros((block_count, len(markers)), int)
    tables = []
    for k, (marker, data) in enumerate(markers.items()):
        measurements, points = data.follow_up.markers[marker.name], marker.find_visits(data)
        change, visits = measurements.change, measurements.visits
        log_relative_spacing = np.log(measurements.spacings / marker.spacing)
        leading_entries = [np.ones(len(visits)), change[visits], change[visits - 1], log_relative_spacing]
        tables.append((points.subject, np.column_stack([*leading_entries, marker.build_matrix(points)])))
        row_counts[:, k] = simd.pack_blocks(np.bincount(points.subject, minlength=len(data.follow_up))).max(axis=1)
    sizes = row_counts * np.array([table.shape[1] for _, table in tables], int)
    starts = sizes.cumsum().reshape(sizes.shape) - sizes
    row_data = np.zeros((sizes.sum(), WIDTH))
    for k, (subject, table) in enumerate(tables):
        block, lane = np.divmod(subject, WIDTH)
        first_entry = starts[block, k] + count_within_group(mark_group_starts(subject)) * table.shape[1]
        row_data[first_entry[:, None] + np.arange(table.shape[1]), lane[:, None]] = table
    return PackedVisits(row_counts, sizes.sum(axis=1), row_data)


@jit_inline
def sum_markers(parameter_vector: np.ndarray, block: MarkerBlock) -> Quadratic:
    """Return the block's log-likelihood of all markers, as a function of u."""
    constant = linear = quadratic = broadcast(0.0)
    entry = slot = 0
    for k in range(len(block.markers)):
        marker = block.markers[k]
        decay, spacing_power = math.exp(parameter_vector[marker.log_decay]), parameter_vector[marker.spacing_power]
        log_variance = 2 * parameter_vector[marker.log_sd]
        inverse_variance = math.exp(-log_variance)
        precision = score = deviance = broadcast(0.0)
        for _ in range(block.row_counts[k]):
            linear_predictor = broadcast(0.0)
            for c in range(marker.coefficient_count):
                coefficient = parameter_vector[block.coefficients[marker.first_coefficient + c]]
                linear_predictor += coefficient * load(block.row_data, entry + COLUMNS + c)
            transition = compute_transition(decay, spacing_power, load(block.row_data, entry + LOG_RELATIVE_SPACING))
            _store_row(block.stored, slot, linear_predictor, transition)
            is_observed = load(block.row_data, entry + IS_OBSERVED)
            weight = is_observed * inverse_variance / transition.variance_ratio
            residual = _compute_residual(block.row_data, entry, linear_predictor, transition)
            precision += weight * transition.gain * transition.gain
            score += weight * transition.gain * residual
            deviance += weight * residual * residual
            deviance += is_observed * (simd.log(transition.variance_ratio) + (log_variance + math.log(2 * math.pi)))
            entry += COLUMNS + marker.coefficient_count
            slot += STORED_COUNT
        store(block.precision, k, precision)
        store(block.score, k, score)
        loading, subject_variance = parameter_vector[marker.loading], parameter_vector[marker.subject_sd] ** 2
        shrinkage = 1.0 / (1.0 + subject_variance * precision)
        constant += 0.5 * (simd.log(shrinkage) + subject_variance * shrinkage * score * score - deviance)
        linear += loading * shrinkage * score
        quadratic += loading**2 * shrinkage * precision
    return Quadratic(constant, linear, quadratic)


@jit_inline
def _store_row(stored: np.ndarray, slot: int, linear_predictor: Any, transition: Transition) -> None:
    store(stored, slot + _LINEAR_PREDICTOR, linear_predictor)
    store(stored, slot + _EXPONENT, transition.exponent)
    store(stored, slot + _AUTOCORRELATION, transition.autocorrelation)
    store(stored, slot + _GAIN, transition.gain)
    store(stored, slot + _VARIANCE_RATIO, transition.variance_ratio)


@jit_inline
def _load_transition(stored: np.ndarray, slot: int) -> Transition:
    return Transition(
        load(stored, slot + _EXPONENT),
        load(stored, slot + _AUTOCORRELATION),
        load(stored, slot + _GAIN),
        load(stored, slot + _VARIANCE_RATIO),
    )


@jit_inline
def _compute_residual(row_data: np.ndarray, entry: int, mean: Any, transition: Transition) -> Any:
    autoregression = transition.autocorrelation * load(row_data, entry + PREVIOUS_CHANGE)
    return load(row_data, entry + CHANGE) - autoregression - transition.gain * mean


@jit_inline
def differentiate_markers(
    parameter_vector: np.ndarray, block: MarkerBlock, mean: Any, square: Any, weight: Any, gradient: np.ndarray
) -> None:
    """Add the markers' derivatives, times `weight`, to `gradient`. `mean` and `square` are E[u] and E[u²]."""
    entry = slot = 0
    frailty_variance = square - mean * mean
    for k in range(len(block.markers)):
        marker = block.markers[k]
        loading, subject_sd = parameter_vector[marker.loading], parameter_vector[marker.subject_sd]
        precision, score = load(block.precision, k), load(block.score, k)
        shrinkage = 1.0 / (1.0 + subject_sd**2 * precision)
        add(gradient, marker.loading, weight * shrinkage * (score * mean - loading * precision * square))
        net_score = score - loading * precision * mean
        mean_square_score = net_score * net_score + loading**2 * precision * precision * frailty_variance
        add(gradient, marker.subject_sd, weight * subject_sd * shrinkage * (shrinkage * mean_square_score - precision))

        effect_mean = shrinkage * (loading * mean + subject_sd**2 * score)
        effect_variance = shrinkage * (subject_sd**2 + loading**2 * shrinkage * frailty_variance)
        for _ in range(block.row_counts[k]):
            _differentiate_row(
                parameter_vector, block, marker, entry, slot, effect_mean, effect_variance, weight, gradient
            )
            entry += COLUMNS + marker.coefficient_count
            slot += STORED_COUNT


@jit_inline
def _differentiate_row(
    parameter_vector: np.ndarray,
    block: MarkerBlock,
    marker: Any,
    entry: int,
    slot: int,
    effect_mean: Any,
    effect_variance: Any,
    weight: Any,
    gradient: np.ndarray,
) -> None:
    """Add one row's derivatives to `gradient`, given the posterior mean and variance of the subject's effect m."""
    transition = _load_transition(block.stored, slot)
    gain, autocorrelation = transition.gain, transition.autocorrelation
    weight = weight * load(block.row_data, entry + IS_OBSERVED)
    inverse_variance = weight * math.exp(-2 * parameter_vector[marker.log_sd]) / transition.variance_ratio
    mean = load(block.stored, slot + _LINEAR_PREDICTOR) + effect_mean
    residual = _compute_residual(block.row_data, entry, mean, transition)

    by_mean = inverse_variance * gain * residual
    for c in range(marker.coefficient_count):
        column = load(block.row_data, entry + COLUMNS + c)
        add(gradient, block.coefficients[marker.first_coefficient + c], by_mean * column)
    uncertainty = inverse_variance * gain * gain * effect_variance
    by_log_variance = 0.5 * (inverse_variance * residual * residual + uncertainty - weight)
    add(gradient, marker.log_sd, 2.0 * by_log_variance)

    # The gain and the variance depend on the decay through ρ(r) and ρ(1).
    by_log_gain = by_mean * mean - uncertainty + by_log_variance
    by_autocorrelation = inverse_variance * residual * load(block.row_data, entry + PREVIOUS_CHANGE)
    by_autocorrelation += by_log_variance / (1.0 + autocorrelation) - by_log_gain / (1.0 - autocorrelation)
    by_log_exponent = 0.0 - by_autocorrelation * autocorrelation * transition.exponent
    decay = max(math.exp(parameter_vector[marker.log_decay]), 1e-12)
    unit_autocorrelation = math.exp(-decay)
    by_unit_autocorrelation = by_log_gain / (1 - unit_autocorrelation) - by_log_variance / (1 + unit_autocorrelation)
    add(gradient, marker.log_decay, by_log_exponent - by_unit_autocorrelation * (decay * unit_autocorrelation))
    add(gradient, marker.spacing_power, by_log_exponent * load(block.row_data, entry + LOG_RELATIVE_SPACING))
