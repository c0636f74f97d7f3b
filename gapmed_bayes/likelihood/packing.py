"""Packing of the intervals into the flat arrays that the likelihood kernel reads.

A *block* is `WIDTH` subjects, one in each SIMD lane. Within a block:

- A *predictor* is x·β for one set of coefficients, on each subject's k-th covariate interval.
- A *summand* is one c·exp(b·u) in the log-likelihood: all of one hazard's time with one loading b on the frailty u.
- A *row* holds at most one interval of each subject, all with the same baseline piece, predictor and summand.

The intervals of a *tabulated* row need not share a piece. Each has the index of a cell in a lookup table:

- A *pattern* is a unique feature row that many intervals share, such as "the third recurrence was within a month".
- A *cell* is a baseline piece with one pattern of the mediator's features and one of the step terms' features.
- A *multiplier* is a continuous design column. It would make every subject's patterns unique, so the kernel
  multiplies by it after the lookup. Multiplier 0 is the constant 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
import pandas as pd

from gapmed_bayes.core.jit import get_thread_count, map_in_threads
from gapmed_bayes.core.simd import WIDTH, make_scalar_dtype, pack_blocks
from gapmed_bayes.data.covariates import CovariateIntervals, count_within_group, mark_group_starts
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.likelihood.intervals import PiecewiseIntervals, build_piecewise_intervals
from gapmed_bayes.likelihood.marker_kernel import pack_marker_models, pack_visits
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.parameters import ZERO
from gapmed_bayes.model.resolved_model import ResolvedModel, build_covariate_intervals
from gapmed_bayes.model.terms.term import NO_COLUMN, Feature, multiply_by_columns

# A mediator with this many features keeps them as patterns, if each pattern then serves enough intervals.
MIN_TABULATED_FEATURES, MIN_INTERVALS_PER_PATTERN = 4, 8
# A design column with more distinct values is continuous.
MAX_DISCRETE_VALUES = 4


# Subjects are packed a batch at a time, so that working memory does not grow with the data.
_BATCH_SIZE = 256 * WIDTH


# Where a block begins in each array. A row's predictor and summand are relative to that.
START = make_scalar_dtype(
    rows=int, predictors=int, summands=int, columns=int, row_data=int, cell_indices=int, visit_data=int
)
# `piece`, `loading`, `count_loading`, `own_loading`, `coefficient` and `log_rate` index the parameter vector.
CELL = make_scalar_dtype(piece=np.int32, mediator_pattern=np.int32, step_pattern=np.int32)
ROW = make_scalar_dtype(
    summand=np.int32, predictor=np.int32, piece=np.int32, first_feature=np.int32, features=np.int32, tabulated=np.int32
)
PREDICTOR = make_scalar_dtype(hazard=int, coefficient_set=int, interval_ordinal=int)
SUMMAND = make_scalar_dtype(hazard=int, loading=int, count=int, count_loading=int, own_loading=int)
FEATURE = make_scalar_dtype(coefficient=int, log_rate=int, multiplier=int)
# A row's entries in `row_data`: its time at risk, its events, and its features.
TIME, EVENTS, FEATURES = range(3)


class PackedLikelihoodData(NamedTuple):
    """All that the likelihood kernel reads apart from the parameter vector."""

    starts: np.ndarray  # one for each block, and one for the end
    rows: np.ndarray
    predictors: np.ndarray
    summands: np.ndarray
    columns: np.ndarray  # (·, WIDTH): each covariate interval's design columns
    row_data: np.ndarray  # (·, WIDTH)
    cell_indices: np.ndarray  # (tabulated rows, WIDTH)
    cells: np.ndarray
    patterns: np.ndarray  # (·, the features of all hazards)
    multiplier_columns: np.ndarray  # see `FeatureLayout`
    markers: np.ndarray  # see `marker_kernel` for these four
    marker_coefficients: np.ndarray
    visit_row_counts: np.ndarray
    visit_data: np.ndarray
    weights: np.ndarray  # (blocks, WIDTH), 0 where the last block is padded
    order: np.ndarray  # the subject in each lane
    group_effect_indices: np.ndarray  # (blocks, hazards with group effects, WIDTH)
    group_effect_hazards: np.ndarray
    coefficients: np.ndarray
    intercepts: np.ndarray
    features: np.ndarray
    shape: np.ndarray
    parameter_count: int  # the entries of the parameter vector that are not group effects
    hazard_count: int
    family: int
    log_integrand_cutoff: float  # the integral ends where its log-integrand is this far below the maximum
    own_loading: int
    with_gradient: int = 1  # numba cannot read a bool through the pointer that nutpie passes


def pack_likelihood_data(model: ResolvedModel, data: FollowUp, quadrature_level: int = 0) -> PackedLikelihoodData:
    """Pack `data` for the likelihood kernel. Each increment of `quadrature_level` makes every quadrature finer."""
    design = model.design
    covariate_intervals = build_covariate_intervals(design, data)
    matrix = design.build_matrix(covariate_intervals.table)
    is_first_interval = mark_group_starts(covariate_intervals.subject)
    # Similar subjects fill their block's rows, and need similar numbers of nodes.
    strata = [
        hazard.baseline.find_stratum_indices(covariate_intervals.table)[is_first_interval] for hazard in design.hazards
    ]
    order = np.lexsort((data.exit, data.recurrence_counts, *strata))
    spans = model.priors.compute_panel_spans(quadrature_level)
    layout = make_feature_layout(design, matrix)

    def pack_subjects(batch: np.ndarray) -> _PackedBatch:
        batch_intervals = covariate_intervals.select_subjects(batch)
        first_rows = np.searchsorted(covariate_intervals.subject, batch)
        rows = first_rows[batch_intervals.subject] + count_within_group(mark_group_starts(batch_intervals.subject))
        return _pack_batch(design, data.select_subjects(batch), batch_intervals, matrix[rows], spans, layout)

    batches = np.split(order, np.arange(_BATCH_SIZE, len(order), _BATCH_SIZE))
    batch_groups = batched(batches, 8 * get_thread_count(), strict=False)
    arrays = _concatenate_batches(each for group in batch_groups for each in map_in_threads(pack_subjects, group))
    starts = np.cumulative_sum(arrays.sizes, axis=0, include_initial=True)
    features = [(each.coefficient, each.log_rate, layout.get_multiplier(each)) for each in layout.features]
    group_effect_indices = design.find_group_effect_indices(covariate_intervals.table)[is_first_interval]
    markers, marker_coefficients = pack_marker_models(design.markers)
    packed = PackedLikelihoodData(
        starts=starts.view(START).ravel(),
        rows=arrays.rows.view(ROW),
        predictors=arrays.predictors.view(PREDICTOR),
        summands=arrays.summands.view(SUMMAND),
        columns=arrays.columns,
        row_data=arrays.row_data,
        cell_indices=arrays.cell_indices,
        cells=arrays.cells,
        patterns=arrays.patterns,
        multiplier_columns=np.array(layout.multiplier_columns, int),
        markers=markers,
        marker_coefficients=marker_coefficients,
        visit_row_counts=arrays.visit_row_counts,
        visit_data=arrays.visit_data,
        weights=pack_blocks(data.relative_weights[order]),
        order=order,
        group_effect_indices=pack_blocks(group_effect_indices[order]).astype(int),
        group_effect_hazards=design.list_group_effect_hazards(),
        coefficients=design.coefficients,
        intercepts=design.intercepts,
        features=np.array(features, FEATURE),
        shape=design.frailty.parameter_indices,
        parameter_count=len(design.parameters),
        hazard_count=len(design.hazards),
        family=design.family.code,
        log_integrand_cutoff=0.0,
        own_loading=max(hazard.frailty.independent_loading for hazard in design.hazards),
    )
    return with_frailty_quadrature(packed, quadrature_level)


def with_frailty_quadrature(packed: PackedLikelihoodData, quadrature_level: int) -> PackedLikelihoodData:
    """Return `packed` with the frailty integral at `quadrature_level`."""
    return packed._replace(log_integrand_cutoff=11.0 + 4 * quadrature_level)


def with_weights(packed: PackedLikelihoodData, weights: np.ndarray) -> PackedLikelihoodData:
    """Return `packed` with these `weights`, which are in the subjects' original order."""
    return packed._replace(weights=pack_blocks(weights[packed.order]))


def drop_all_blocks(packed: PackedLikelihoodData) -> PackedLikelihoodData:
    """Return `packed` with no blocks, so that its log-likelihood is 0."""
    return packed._replace(weights=packed.weights[:0])


def count_events_by_piece(packed: PackedLikelihoodData) -> np.ndarray:
    """Return the number of events in each baseline piece, by index in the parameter vector."""
    rows, tabulated = packed.rows, packed.rows["tabulated"] > 0
    row_lengths = FEATURES + rows["features"]
    events = packed.row_data[row_lengths.cumsum() - row_lengths + EVENTS]
    pieces = np.repeat(rows["piece"][:, None], WIDTH, axis=1)
    pieces[tabulated] = packed.cells["piece"][packed.cell_indices]
    return np.bincount(pieces.ravel(), events.ravel(), packed.parameter_count)


@dataclass(frozen=True, eq=False)
class FeatureLayout:
    """The features of all hazards in one list. Each hazard has those of its states, its mediator and its step terms."""

    features: list[Feature]
    first_indices: np.ndarray  # by hazard
    multiplier_columns: list[int]  # the design column of each multiplier after the first

    def get_multiplier(self, feature: Feature) -> int:
        is_multiplied = feature.column in self.multiplier_columns and not feature.offset
        return 1 + self.multiplier_columns.index(feature.column) if is_multiplied else 0

    def omit_multipliers(self, features: list[Feature]) -> list[Feature]:
        """Return `features` without the columns that the kernel applies."""
        return [feature._replace(column=NO_COLUMN) if self.get_multiplier(feature) else feature for feature in features]


class StoredHazard(NamedTuple):
    """The feature data that one hazard's intervals store."""

    features: np.ndarray  # (intervals, ·): those that are in no pattern
    cell_indices: np.ndarray | None  # by interval, if the hazard is tabulated


def make_feature_layout(design: Design, matrix: np.ndarray) -> FeatureLayout:
    """Return the layout of all hazards' features, with the continuous columns of `matrix` as multipliers."""
    by_hazard = [
        [
            *hazard.states.list_features(),
            *hazard.mediator.list_features(design.center),
            *hazard.time_varying.list_features(),
        ]
        for hazard in design.hazards
    ]
    features = [feature for hazard_features in by_hazard for feature in hazard_features]
    first_indices = np.cumsum([0, *map(len, by_hazard[:-1])])
    columns = {feature.column for feature in features if not feature.offset} - {NO_COLUMN}
    continuous = [column for column in sorted(columns) if len(pd.unique(matrix[:, column])) > MAX_DISCRETE_VALUES]
    return FeatureLayout(features, first_indices, continuous)


def combine_keys(*keys: np.ndarray) -> np.ndarray:
    """Return one integer for each row of the non-negative integer `keys`, in their lexical order."""
    return np.ravel_multi_index(keys, [key.max(initial=0) + 1 for key in keys])


def tabulate_hazards(
    design: Design, by_hazard: list[PiecewiseIntervals], matrix: np.ndarray, layout: FeatureLayout
) -> tuple[list[StoredHazard], np.ndarray, np.ndarray]:
    """Return what each hazard's intervals store, the cells, and the (patterns, features of all hazards) values."""
    tables = _LookupTables(len(layout.features))
    stored = []
    for hazard, rows, first_index in zip(design.hazards, by_hazard, layout.first_indices, strict=True):
        first_index += len(hazard.states.state_terms)
        mediator_features = hazard.mediator.list_features(design.center)
        tabulated_features = layout.omit_multipliers(mediator_features)
        values = multiply_by_columns(rows.features, tabulated_features, matrix, rows.covariate_interval)
        mediator_pattern = step_pattern = np.zeros(len(values), int)
        dense = None
        if len(mediator_features) >= MIN_TABULATED_FEATURES:
            first_rows, inverse = _find_unique_rows(values)
            if len(first_rows) * MIN_INTERVALS_PER_PATTERN <= len(values):
                mediator_pattern = tables.add_patterns(values[first_rows], first_index) + inverse
                dense = values[:, :0]
        if dense is None:
            dense = multiply_by_columns(rows.features, mediator_features, matrix, rows.covariate_interval)

        if step_features := layout.omit_multipliers(hazard.time_varying.list_features()):
            columns = sorted({feature.column for feature in step_features} - {NO_COLUMN})
            _, exposure_level = _find_unique_rows(matrix[:, columns])
            keys = combine_keys(rows.step_state, exposure_level[rows.covariate_interval])
            _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
            bases = hazard.time_varying.tabulate_features()[rows.step_state[first_rows]]
            patterns = multiply_by_columns(bases, step_features, matrix, rows.covariate_interval[first_rows])
            step_pattern = tables.add_patterns(patterns, first_index + len(mediator_features)) + inverse

        is_tabulated = mediator_pattern.any() or step_pattern.any()
        cell_indices = tables.add_cells(rows.piece, mediator_pattern, step_pattern) if is_tabulated else None
        stored.append(StoredHazard(np.hstack([rows.states, dense]), cell_indices))
    return stored, tables.cells, tables.patterns


class _LookupTables:
    """The cells and patterns of one batch of subjects. The first pattern is all zeros."""

    def __init__(self, feature_count: int) -> None:
        self.cells = np.empty(0, CELL)
        self.patterns = np.zeros((1, feature_count))

    def add_patterns(self, patterns: np.ndarray, first_feature: int) -> int:
        """Append patterns of the features from `first_feature` on, and return the index of the first."""
        first_index = len(self.patterns)
        later_features = self.patterns.shape[1] - first_feature - patterns.shape[1]
        self.patterns = np.r_[self.patterns, np.pad(patterns, ((0, 0), (first_feature, later_features)))]
        return first_index

    def add_cells(self, *fields: np.ndarray) -> np.ndarray:
        """Append the distinct rows of the fields of `CELL`, and return each row's cell index."""
        _, first_rows, inverse = np.unique(combine_keys(*fields), return_index=True, return_inverse=True)
        first_index = len(self.cells)
        self.cells = np.r_[self.cells, np.rec.fromarrays([field[first_rows] for field in fields], CELL)].astype(CELL)
        return first_index + inverse


def _find_unique_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the first occurrence of each unique row, and each row's index among the unique rows."""
    inverse = np.zeros(len(values), int)
    if values.size:
        inverse = pd.DataFrame(values).groupby(list(range(values.shape[1])), sort=False).ngroup().to_numpy()
    return np.unique(inverse, return_index=True)[1], inverse


class _PackedBatch(NamedTuple):
    """The packed arrays of a batch of subjects."""

    sizes: np.ndarray  # (blocks, the fields of START)
    rows: np.ndarray
    predictors: np.ndarray
    summands: np.ndarray
    columns: np.ndarray
    row_data: np.ndarray
    cell_indices: np.ndarray
    cells: np.ndarray
    patterns: np.ndarray
    visit_row_counts: np.ndarray
    visit_data: np.ndarray


class _KeyIndex(NamedTuple):
    """The distinct keys within each block."""

    local_index: np.ndarray  # by row: its key's index within its block
    first_row: np.ndarray  # by key: a row that has it
    sizes: np.ndarray  # by block: how many keys it has
    global_index: np.ndarray  # by row: its key's index among all blocks


def _concatenate_batches(batches: Iterator[_PackedBatch]) -> _PackedBatch:
    """Concatenate `batches`. The arrays grow in place, so that the data are never in memory twice."""
    combined = _PackedBatch(*(array.copy() for array in next(batches)))
    for batch in batches:
        batch.cell_indices[:] += len(combined.cells)
        batch.cells["mediator_pattern"] += len(combined.patterns)
        batch.cells["step_pattern"] += len(combined.patterns)
        for array, batch_array in zip(combined, batch, strict=True):
            offset = len(array)
            array.resize((offset + len(batch_array), *batch_array.shape[1:]), refcheck=False)
            array[offset:] = batch_array
    return combined


def _pack_batch(
    design: Design,
    data: FollowUp,
    covariate_intervals: CovariateIntervals,
    matrix: np.ndarray,
    spans: np.ndarray,
    layout: FeatureLayout,
) -> _PackedBatch:
    """Pack one batch of subjects into blocks."""
    block_count = -(-len(data) // WIDTH)
    by_hazard = [
        build_piecewise_intervals(hazard, design.select_data(hazard, data, covariate_intervals, matrix), spans)
        for hazard in design.hazards
    ]
    hazard = np.repeat(np.arange(len(by_hazard)), [len(intervals.subject) for intervals in by_hazard])
    subject, covariate_interval, coefficient_set_index, piece, loading, count = (
        np.concatenate([getattr(intervals, name) for intervals in by_hazard])
        for name in ("subject", "covariate_interval", "coefficient_set", "piece", "loading", "count")
    )
    block = subject // WIDTH
    interval_ordinal = count_within_group(mark_group_starts(covariate_intervals.subject))[covariate_interval]
    summands = _index_keys(block_count, block, hazard, loading, count)
    predictors = _index_keys(block_count, block, coefficient_set_index, interval_ordinal)

    stored, cells, patterns = tabulate_hazards(design, by_hazard, matrix, layout)
    tabulated = np.array([each.cell_indices is not None for each in stored])
    widths = np.array([each.features.shape[1] for each in stored])

    # A subject's intervals with the same key each take a separate row.
    piece = np.where(tabulated[hazard], ZERO, piece)
    keys = (summands.local_index, predictors.local_index, piece)
    repeat = _count_preceding_duplicates(combine_keys(subject, *keys))
    packed_rows = _index_keys(block_count, block, *keys, repeat)

    row_lengths = FEATURES + widths[hazard[packed_rows.first_row]]
    is_tabulated_row = tabulated[hazard[packed_rows.first_row]]
    tabulated_row_counts = np.bincount(block[packed_rows.first_row[is_tabulated_row]], minlength=block_count)
    columns, column_sizes = _pack_design_columns(block_count, covariate_intervals, matrix)
    row_data_sizes = np.bincount(block[packed_rows.first_row], row_lengths, block_count).astype(int)
    marker_data = {marker: design.select_data(marker, data, covariate_intervals, matrix) for marker in design.markers}
    visits = pack_visits(block_count, marker_data)
    return _PackedBatch(
        sizes=np.column_stack(
            [
                packed_rows.sizes,
                predictors.sizes,
                summands.sizes,
                column_sizes,
                row_data_sizes,
                tabulated_row_counts,
                visits.sizes,
            ]
        ),
        rows=_make_records(
            ROW,
            packed_rows.first_row,
            summand=summands.local_index,
            predictor=predictors.local_index,
            piece=piece,
            first_feature=layout.first_indices[hazard],
            features=widths[hazard],
            tabulated=tabulated[hazard],
        ),
        predictors=_make_records(
            PREDICTOR,
            predictors.first_row,
            hazard=hazard,
            coefficient_set=coefficient_set_index,
            interval_ordinal=interval_ordinal,
        ),
        summands=_make_records(
            SUMMAND,
            summands.first_row,
            hazard=hazard,
            loading=loading,
            count=count,
            count_loading=np.array([each.frailty.count_loading for each in design.hazards])[hazard],
            own_loading=np.array([each.frailty.independent_loading for each in design.hazards])[hazard],
        ),
        columns=columns,
        row_data=_pack_row_data(by_hazard, stored, hazard, packed_rows.global_index, row_lengths),
        cell_indices=_pack_cell_indices(subject, stored, hazard, packed_rows.global_index, is_tabulated_row),
        cells=cells,
        patterns=patterns,
        visit_row_counts=visits.row_counts,
        visit_data=visits.row_data,
    )


def _make_records(dtype: np.dtype, rows: np.ndarray, **fields: np.ndarray) -> np.ndarray:
    """Return a record array of these `rows` of each of `fields`."""
    records = np.empty(len(rows), dtype)
    for name, field in fields.items():
        records[name] = field[rows]
    return records


def _pack_row_data(
    by_hazard: list[PiecewiseIntervals],
    stored: list[StoredHazard],
    hazard: np.ndarray,
    row_indices: np.ndarray,
    row_lengths: np.ndarray,
) -> np.ndarray:
    """Return each row's times at risk, event counts and stored features, with one subject in each SIMD lane."""
    row_data = np.zeros((row_lengths.sum(), WIDTH))
    first_index = (row_lengths.cumsum() - row_lengths)[row_indices]
    for index, intervals in enumerate(by_hazard):
        interval_data = np.column_stack([intervals.time, intervals.events, stored[index].features])
        entries = first_index[hazard == index, None] + np.arange(interval_data.shape[1])
        row_data[entries, intervals.subject[:, None] % WIDTH] = interval_data
    return row_data


def _pack_cell_indices(
    subject: np.ndarray,
    stored: list[StoredHazard],
    hazard: np.ndarray,
    row_indices: np.ndarray,
    is_tabulated_row: np.ndarray,
) -> np.ndarray:
    """Return the cell of each interval in the tabulated rows, with one subject in each SIMD lane."""
    by_row = np.zeros((len(is_tabulated_row), WIDTH), np.uint32)
    for index, each in enumerate(stored):
        if each.cell_indices is not None:
            by_row[row_indices[hazard == index], subject[hazard == index] % WIDTH] = each.cell_indices
    return by_row[is_tabulated_row]


def _pack_design_columns(
    block_count: int, covariate_intervals: CovariateIntervals, matrix: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each block's design columns, by its subjects' k-th covariate interval, and each block's row count."""
    block, lane = np.divmod(covariate_intervals.subject, WIDTH)
    slots = _index_keys(block_count, block, count_within_group(mark_group_starts(covariate_intervals.subject)))
    columns = np.zeros((slots.sizes.sum(), matrix.shape[1], WIDTH))
    columns[slots.global_index, :, lane] = matrix
    return columns.reshape(-1, WIDTH), slots.sizes * matrix.shape[1]


def _count_preceding_duplicates(keys: np.ndarray) -> np.ndarray:
    """Return, for each key, how many equal keys come before it."""
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), int)
    counts[order] = count_within_group(mark_group_starts(keys[order]))
    return counts


def _index_keys(block_count: int, block: np.ndarray, *keys: np.ndarray) -> _KeyIndex:
    """Index the distinct combinations of `keys` within each block."""
    _, first_row, global_index = np.unique(combine_keys(block, *keys), return_index=True, return_inverse=True)
    sizes = np.bincount(block[first_row], minlength=block_count)
    return _KeyIndex(global_index - (sizes.cumsum() - sizes)[block], first_row, sizes, global_index)
