"""The compiled log-likelihood, its gradient, and the error of its quadrature.

For each block of subjects, the kernel sums the hazards at a frailty of 0, marginalizes over the frailty, and then makes
a second pass over the hazards for their gradient. The module `packing` defines blocks, rows, predictors and summands.
"""

from typing import Any, NamedTuple

import numpy as np

from gapmed_bayes.core import simd
from gapmed_bayes.core.jit import jit_allocating, jit_inline, jit_kernel
from gapmed_bayes.core.simd import WIDTH, add, broadcast, exp, load, store
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.likelihood.frailty_quadrature import (
    FrailtyWorkspace,
    SummandTotals,
    allocate_frailty_workspace,
    marginalize_frailty,
)
from gapmed_bayes.likelihood.marker_kernel import STORED_COUNT, MarkerBlock, differentiate_markers, sum_markers
from gapmed_bayes.likelihood.packing import (
    EVENTS,
    FEATURES,
    TIME,
    PackedLikelihoodData,
    pack_likelihood_data,
    with_frailty_quadrature,
)
from gapmed_bayes.model.resolved_model import ResolvedModel
from gapmed_bayes.model.terms.frailty import compute_components

_IMAGINARY_STEP = 1e-30

# The limit on the largest error in a subject's log-likelihood, averaged over the parameter vectors checked.
QUADRATURE_TOLERANCE = 5e-4
MAX_QUADRATURE_LEVEL = 3


class LikelihoodResult(NamedTuple):
    """The result of one likelihood evaluation.

    `total` and `gradient` are weighted. The other fields are unweighted and in SIMD layout: see `unpack_by_subject` and
    `sum_by_hazard`.
    """

    total: float
    gradient: np.ndarray
    subjects: np.ndarray  # each subject's log-likelihood
    frailty_mean: np.ndarray  # E[u] given the subject's events
    frailty_square: np.ndarray  # E[u²]
    totals: SummandTotals
    marker_precision: np.ndarray  # (blocks, markers, WIDTH), as is the next. `marker_kernel` defines both.
    marker_score: np.ndarray


class _Scratch(NamedTuple):
    """SIMD working arrays that are reused for every block."""

    group_effect: np.ndarray  # by hazard, as is its gradient
    group_effect_gradient: np.ndarray
    predictor: np.ndarray
    predictor_gradient: np.ndarray
    cumulative: np.ndarray  # by row: the cumulative hazard at u = 0
    multiplier: np.ndarray  # by summand: the posterior mean of exp(b·u)
    visits: np.ndarray
    gradient: np.ndarray  # by parameter, summed over the blocks, as are the next two
    feature_gradient: np.ndarray
    cell_gradient: np.ndarray  # (multipliers, cells), not in SIMD layout
    cell_effect: np.ndarray  # the same shape: what each cell adds to a log hazard, for each unit of the multiplier
    interval_values: np.ndarray  # (multipliers, tabulated rows): each interval's cell effect, and later its derivative


@jit_kernel
def evaluate_likelihood(parameter_vector: np.ndarray, packed: PackedLikelihoodData) -> LikelihoodResult:
    """Return the marginal log-likelihood at `parameter_vector`, its gradient, and each subject's terms."""
    block_count = len(packed.weights)
    summand_count = len(packed.summands)
    shape = np.empty(len(packed.shape), np.complex128)
    for i in range(len(shape)):
        shape[i] = parameter_vector[packed.shape[i]]
    scratch = _allocate_scratch(packed)
    workspace = allocate_frailty_workspace(
        compute_components(packed.family, shape),
        parameter_vector[packed.own_loading],
        packed.log_integrand_cutoff,
        len(scratch.multiplier),
    )
    feature_weights = np.empty(len(packed.features))
    for f in range(len(feature_weights)):
        feature = packed.features[f]
        feature_weights[f] = parameter_vector[feature.coefficient] * np.exp(parameter_vector[feature.log_rate])
    _set_cell_effects(parameter_vector, feature_weights, packed, scratch.cell_effect)

    total = 0.0
    gradient = np.zeros(len(parameter_vector))
    log_likelihoods = simd.allocate_zeros(block_count)
    means = simd.allocate_zeros(block_count)
    squares = simd.allocate_zeros(block_count)
    totals = SummandTotals(
        simd.allocate_zeros(summand_count), simd.allocate_zeros(summand_count), simd.allocate_zeros(summand_count)
    )
    marker_precision = np.zeros((block_count, len(packed.markers), WIDTH))
    marker_score = np.zeros((block_count, len(packed.markers), WIDTH))
    for block in range(block_count):
        visit_data = packed.visit_data[packed.starts[block].visit_data :]
        markers = MarkerBlock(
            packed.markers,
            packed.marker_coefficients,
            packed.visit_row_counts[block],
            visit_data,
            scratch.visits,
            marker_precision[block],
            marker_score[block],
        )
        total += _evaluate_block(
            parameter_vector,
            feature_weights,
            packed,
            block,
            markers,
            scratch,
            workspace,
            totals,
            log_likelihoods,
            means,
            squares,
        )
        _scatter_group_effect_gradient(packed, block, scratch, gradient)

    _differentiate_cells(packed, scratch)
    for i in range(packed.parameter_count):
        gradient[i] = simd.sum_row(scratch.gradient, i)
    for f in range(len(feature_weights)):
        feature = packed.features[f]
        weight_gradient = simd.sum_row(scratch.feature_gradient, f)
        gradient[feature.coefficient] += weight_gradient * np.exp(parameter_vector[feature.log_rate])
        gradient[feature.log_rate] += weight_gradient * feature_weights[f]
    for i in range(len(shape)):  # an imaginary step gives the components' exact derivatives
        shape[i] += _IMAGINARY_STEP * 1j
        stepped = compute_components(packed.family, shape)
        shape[i] = shape[i].real
        for component in range(len(stepped)):
            for entry in range(stepped.shape[1]):
                derivative = stepped[component, entry].imag / _IMAGINARY_STEP
                gradient[packed.shape[i]] += simd.sum_row(workspace.family_gradient[component], entry) * derivative
    return LikelihoodResult(total, gradient, log_likelihoods, means, squares, totals, marker_precision, marker_score)


@jit_allocating
def _allocate_scratch(packed: PackedLikelihoodData) -> _Scratch:
    """Allocate working arrays that fit the largest block."""
    row_count = predictor_count = summand_count = visit_row_count = 0
    for block in range(len(packed.weights)):
        start, stop = packed.starts[block], packed.starts[block + 1]
        row_count = max(row_count, stop.rows - start.rows)
        predictor_count = max(predictor_count, stop.predictors - start.predictors)
        summand_count = max(summand_count, stop.summands - start.summands)
        visit_row_count = max(visit_row_count, packed.visit_row_counts[block].sum())
    return _Scratch(
        simd.allocate_zeros(packed.hazard_count),
        simd.allocate_zeros(packed.hazard_count),
        simd.allocate_zeros(predictor_count),
        simd.allocate_zeros(predictor_count),
        simd.allocate_zeros(row_count),
        simd.allocate_zeros(summand_count),
        simd.allocate_zeros(visit_row_count * STORED_COUNT),
        simd.allocate_zeros(packed.parameter_count),
        simd.allocate_zeros(len(packed.features)),
        np.zeros((1 + len(packed.multiplier_columns), len(packed.cells))),
        np.empty((1 + len(packed.multiplier_columns), len(packed.cells))),
        np.empty((1 + len(packed.multiplier_columns), row_count, WIDTH)),
    )


@jit_allocating
def _set_cell_effects(
    parameter_vector: np.ndarray, feature_weights: np.ndarray, packed: PackedLikelihoodData, result: np.ndarray
) -> None:
    """Fill the (multipliers, cells) `result` with each cell's contribution to a log hazard."""
    weights = np.empty(len(feature_weights))
    pattern_effect = np.zeros(len(packed.patterns))
    for multiplier in range(len(result) if len(packed.cells) else 0):
        for f in range(len(weights)):
            weights[f] = feature_weights[f] * (packed.features[f].multiplier == multiplier)
        np.dot(packed.patterns, weights, pattern_effect)
        for c in range(len(packed.cells)):
            cell = packed.cells[c]
            log_rate = 0.0 if multiplier else parameter_vector[cell.piece]
            result[multiplier, c] = log_rate + pattern_effect[cell.mediator_pattern] + pattern_effect[cell.step_pattern]


@jit_allocating
def _differentiate_cells(packed: PackedLikelihoodData, scratch: _Scratch) -> None:
    """Add the cells' gradient to that of their pieces and features, in the first lane."""
    by_feature = np.zeros(len(packed.features))
    for multiplier in range(len(scratch.cell_gradient) if len(packed.cells) else 0):
        by_pattern = np.zeros(len(packed.patterns))
        for c in range(len(packed.cells)):
            cell, by_cell = packed.cells[c], scratch.cell_gradient[multiplier, c]
            by_pattern[cell.mediator_pattern] += by_cell
            by_pattern[cell.step_pattern] += by_cell
            if not multiplier:
                scratch.gradient[cell.piece, 0] += by_cell
        np.dot(by_pattern, packed.patterns, by_feature)
        for f in range(len(by_feature)):
            scratch.feature_gradient[f, 0] += by_feature[f] * (packed.features[f].multiplier == multiplier)


@jit_inline
def _evaluate_block(
    parameter_vector: np.ndarray,
    feature_weights: np.ndarray,
    packed: PackedLikelihoodData,
    block: int,
    markers: MarkerBlock,
    scratch: _Scratch,
    workspace: FrailtyWorkspace,
    all_totals: SummandTotals,
    log_likelihoods: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
) -> float:
    """Return one block's weighted log-likelihood, store its subjects' terms, and accumulate its gradient."""
    first, last = packed.starts[block].summands, packed.starts[block + 1].summands
    totals = SummandTotals(
        all_totals.events[first:last], all_totals.cumulative[first:last], all_totals.expected[first:last]
    )
    weight = load(packed.weights, block)
    _set_predictors(parameter_vector, packed, block, scratch)
    event_log_hazard = _sum_hazards(parameter_vector, feature_weights, packed, block, scratch, totals)
    marker_terms = sum_markers(parameter_vector, markers)
    log_marginal, mean, square = marginalize_frailty(
        parameter_vector, packed.summands[first:last], totals, marker_terms, workspace, weight, scratch.gradient
    )
    if packed.with_gradient:
        _differentiate_hazards(packed, block, scratch, totals, weight)
        differentiate_markers(parameter_vector, markers, mean, square, weight, scratch.gradient)
    store(log_likelihoods, block, event_log_hazard + log_marginal)
    store(means, block, mean)
    store(squares, block, square)
    total = 0.0
    for lane in range(WIDTH):
        total += packed.weights[block, lane] * log_likelihoods[block, lane]
    return total


@jit_inline
def _set_predictors(parameter_vector: np.ndarray, packed: PackedLikelihoodData, block: int, scratch: _Scratch) -> None:
    """Compute the block's linear predictors, with their group effects, and reset their gradients."""
    start, stop, width = packed.starts[block], packed.starts[block + 1], packed.coefficients.shape[1]
    for hazard in packed.group_effect_hazards:
        store(scratch.group_effect, hazard, 0.0)
    for k, hazard in enumerate(packed.group_effect_hazards):
        for lane in range(WIDTH):
            scratch.group_effect[hazard, lane] += parameter_vector[packed.group_effect_indices[block, k, lane]]
    for p in range(stop.predictors - start.predictors):
        predictor = packed.predictors[start.predictors + p]
        intercept = parameter_vector[packed.intercepts[predictor.coefficient_set]]
        linear = intercept + load(scratch.group_effect, predictor.hazard)
        for k in range(width):
            column = load(packed.columns, start.columns + predictor.interval_ordinal * width + k)
            linear += parameter_vector[packed.coefficients[predictor.coefficient_set, k]] * column
        store(scratch.predictor, p, linear)
        store(scratch.predictor_gradient, p, 0.0)


@jit_inline
def _sum_hazards(
    parameter_vector: np.ndarray,
    feature_weights: np.ndarray,
    packed: PackedLikelihoodData,
    block: int,
    scratch: _Scratch,
    totals: SummandTotals,
) -> Any:
    """Fill each summand's events and cumulative hazard, and return the sum of the events' log hazards at u = 0."""
    start, stop = packed.starts[block], packed.starts[block + 1]
    _gather_cell_effects(packed, block, scratch)
    event_log_hazard = broadcast(0.0)
    data_index, tabulated_row = start.row_data, 0
    for i in range(stop.rows - start.rows):
        packed_row = packed.rows[start.rows + i]
        log_hazard = parameter_vector[packed_row.piece] + load(scratch.predictor, packed_row.predictor)
        for f in range(packed_row.features):
            feature = load(packed.row_data, data_index + FEATURES + f)
            log_hazard += feature_weights[packed_row.first_feature + f] * feature
        if packed_row.tabulated:
            log_hazard += load(scratch.interval_values, (0, tabulated_row))
            for k in range(len(packed.multiplier_columns)):
                multiplier = _load_multiplier(packed, start, packed_row, k)
                log_hazard += load(scratch.interval_values, (1 + k, tabulated_row)) * multiplier
        cumulative = load(packed.row_data, data_index + TIME) * exp(log_hazard)
        events = load(packed.row_data, data_index + EVENTS)
        event_log_hazard += events * log_hazard
        store(scratch.cumulative, i, cumulative)
        add(totals.events, packed_row.summand, events)
        add(totals.cumulative, packed_row.summand, cumulative)
        data_index += FEATURES + packed_row.features
        tabulated_row += packed_row.tabulated
    return event_log_hazard


@jit_inline
def _gather_cell_effects(packed: PackedLikelihoodData, block: int, scratch: _Scratch) -> None:
    """Fill `scratch.interval_values` with the effect of each tabulated interval's cell."""
    cell_indices = packed.cell_indices[packed.starts[block].cell_indices : packed.starts[block + 1].cell_indices]
    for multiplier in range(len(scratch.cell_effect)):
        effects, interval_values = scratch.cell_effect[multiplier], scratch.interval_values[multiplier]
        for row in range(len(cell_indices)):
            for lane in range(WIDTH):
                interval_values[row, lane] = effects[cell_indices[row, lane]]


@jit_inline
def _scatter_cell_gradient(packed: PackedLikelihoodData, block: int, scratch: _Scratch) -> None:
    """Add each tabulated interval's derivative, from `scratch.interval_values`, to that of its cell."""
    cell_indices = packed.cell_indices[packed.starts[block].cell_indices : packed.starts[block + 1].cell_indices]
    for multiplier in range(len(scratch.cell_gradient)):
        gradient, interval_values = scratch.cell_gradient[multiplier], scratch.interval_values[multiplier]
        for lane in range(WIDTH):  # a row's lanes often share a cell, and consecutive updates of one cell are slow
            for row in range(len(cell_indices)):
                gradient[cell_indices[row, lane]] += interval_values[row, lane]


@jit_inline
def _load_multiplier(packed: PackedLikelihoodData, start: Any, packed_row: Any, index: int) -> Any:
    """Return the design column `packed.multiplier_columns[index]` in the row's covariate interval."""
    covariate_interval = packed.predictors[start.predictors + packed_row.predictor].interval_ordinal
    first_column = start.columns + covariate_interval * packed.coefficients.shape[1]
    return load(packed.columns, first_column + packed.multiplier_columns[index])


@jit_inline
def _differentiate_hazards(
    packed: PackedLikelihoodData, block: int, scratch: _Scratch, totals: SummandTotals, weight: Any
) -> None:
    """Accumulate the block's gradient. The derivative in a row's log hazard is observed minus expected events."""
    start, stop, width = packed.starts[block], packed.starts[block + 1], packed.coefficients.shape[1]
    for j in range(len(totals.events)):
        store(scratch.multiplier, j, load(totals.expected, j) / max(load(totals.cumulative, j), 1e-300))
    data_index, tabulated_row = start.row_data, 0
    for i in range(stop.rows - start.rows):
        packed_row = packed.rows[start.rows + i]
        expected = load(scratch.cumulative, i) * load(scratch.multiplier, packed_row.summand)
        residual = weight * (load(packed.row_data, data_index + EVENTS) - expected)
        add(scratch.gradient, packed_row.piece, residual)
        add(scratch.predictor_gradient, packed_row.predictor, residual)
        for f in range(packed_row.features):
            feature = load(packed.row_data, data_index + FEATURES + f)
            add(scratch.feature_gradient, packed_row.first_feature + f, residual * feature)
        if packed_row.tabulated:
            store(scratch.interval_values, (0, tabulated_row), residual)
            for k in range(len(packed.multiplier_columns)):
                multiplier = _load_multiplier(packed, start, packed_row, k)
                store(scratch.interval_values, (1 + k, tabulated_row), residual * multiplier)
        data_index += FEATURES + packed_row.features
        tabulated_row += packed_row.tabulated
    _scatter_cell_gradient(packed, block, scratch)
    for hazard in packed.group_effect_hazards:
        store(scratch.group_effect_gradient, hazard, 0.0)
    for p in range(stop.predictors - start.predictors):
        predictor = packed.predictors[start.predictors + p]
        residual = load(scratch.predictor_gradient, p)
        add(scratch.group_effect_gradient, predictor.hazard, residual)
        add(scratch.gradient, packed.intercepts[predictor.coefficient_set], residual)
        for k in range(width):
            column = load(packed.columns, start.columns + predictor.interval_ordinal * width + k)
            add(scratch.gradient, packed.coefficients[predictor.coefficient_set, k], residual * column)


@jit_inline
def _scatter_group_effect_gradient(
    packed: PackedLikelihoodData, block: int, scratch: _Scratch, gradient: np.ndarray
) -> None:
    for k, hazard in enumerate(packed.group_effect_hazards):
        for lane in range(WIDTH):
            gradient[packed.group_effect_indices[block, k, lane]] += scratch.group_effect_gradient[hazard, lane]


def unpack_by_subject(packed: PackedLikelihoodData, blocks: np.ndarray) -> np.ndarray:
    """Return the (blocks, WIDTH) array `blocks` as a vector in the subjects' original order."""
    result = np.empty(len(packed.order))
    result[packed.order] = blocks.ravel()[: len(packed.order)]
    return result


def sum_by_hazard(packed: PackedLikelihoodData, summands: np.ndarray, hazard: int) -> np.ndarray:
    """Return each subject's sum of the (summands, WIDTH) array `summands` over one hazard's summands."""
    block = np.repeat(np.arange(len(packed.weights)), np.diff(packed.starts["summands"]))
    sums = np.zeros(packed.weights.shape)
    is_in_hazard = packed.summands["hazard"] == hazard
    np.add.at(sums, block[is_in_hazard], summands[is_in_hazard])
    return unpack_by_subject(packed, sums)


def compute_pointwise_log_likelihood(parameter_vector: np.ndarray, packed: PackedLikelihoodData) -> np.ndarray:
    """Return each subject's log-likelihood."""
    return unpack_by_subject(packed, evaluate_likelihood(parameter_vector, packed._replace(with_gradient=0)).subjects)


@jit_kernel
def fill_pointwise_log_likelihood(draws: np.ndarray, packed: PackedLikelihoodData, result: np.ndarray) -> None:
    """Fill the (draws, subjects) `result` with each subject's log-likelihood at each draw."""
    log_likelihoods = simd.allocate_zeros(0)
    for row in range(len(draws)):
        if row == 0 or _are_different(draws[row], draws[row - 1]):  # a draw repeats after a rejected proposal
            log_likelihoods = evaluate_likelihood(draws[row], packed).subjects
        for index in range(len(packed.order)):
            result[row, packed.order[index]] = log_likelihoods[index // WIDTH, index % WIDTH]


@jit_inline
def _are_different(first: np.ndarray, second: np.ndarray) -> bool:
    difference_count = 0
    for i in range(len(first)):
        difference_count += first[i] != second[i]
    return difference_count > 0


def refine_quadrature(
    model: ResolvedModel, data: FollowUp, packed: PackedLikelihoodData, quadrature_level: int
) -> PackedLikelihoodData:
    """Return `packed` at `quadrature_level`. It is repacked only if a mediator varies between events."""
    if any(mediator.term.is_time_varying for mediator in model.design.mediators):
        return pack_likelihood_data(model, data, quadrature_level)
    return with_frailty_quadrature(packed, quadrature_level)


def estimate_quadrature_error(
    model: ResolvedModel,
    data: FollowUp,
    packed: PackedLikelihoodData,
    quadrature_level: int,
    parameter_vectors: np.ndarray,
) -> float:
    """Return the largest error in a subject's log-likelihood, averaged over `parameter_vectors`."""
    finer = refine_quadrature(model, data, packed, quadrature_level + 2)
    errors = [
        compute_pointwise_log_likelihood(vector, packed) - compute_pointwise_log_likelihood(vector, finer)
        for vector in parameter_vectors
    ]
    return float(np.abs(errors).max(axis=1).mean())
