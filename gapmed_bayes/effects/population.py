"""The population that effects are averaged over, with its subjects' offsets."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, ModelError, format_truncated_list, format_unknown_name
from gapmed_bayes.data.conditions import split_condition
from gapmed_bayes.data.covariates import CovariateIntervals, Covariates, mark_changes
from gapmed_bayes.data.follow_up import ENTERED_IN_EPISODE
from gapmed_bayes.data.value_parsing import get_unreadable_reason, is_numeric
from gapmed_bayes.effects.request import (
    CovariateSupport,
    Request,
    read_covariate_paths,
    read_population,
    read_weights,
    validate_levels,
)
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.design import SUBJECT_ID, Design
from gapmed_bayes.model.resolved_model import add_id_column
from gapmed_bayes.simulation.inputs import WEIGHT_COLUMN

# The maximum probability of rejecting an unrelated offset: half for the test of its mean, half for those of its draws.
SIGNIFICANCE_LEVEL = 1e-3
MAX_BIN_COUNT, TESTED_DRAW_COUNT = 10, 20
# An offset is computed from a column that explains this fraction of the variance that the other columns leave.
MIN_PARTIAL_R_SQUARED, MIN_RESIDUAL_DEGREES = 0.5, 30
MAX_LEVEL_COUNT, _VARIANCE_TOLERANCE = 200, 1e-8
# A numeric column with this many distinct values is probably a measurement.
_MIN_CONTINUOUS_VALUES = 13


@dataclass(frozen=True, eq=False)
class Population:
    """The subjects of a request.

    `covariate_intervals` omits the columns that `assigned_values` or the request's paths supply.
    """

    request: Request
    support: CovariateSupport
    ids: np.ndarray
    weights: np.ndarray | None
    covariate_intervals: CovariateIntervals
    varying: list[str]  # the time-varying columns that need future values
    assigned_values: list[dict[str, object]]  # for all subjects, under the reference and under the comparison

    @property
    def tables(self) -> list[pd.DataFrame]:
        """Each arm's covariate table, without the columns that the request's paths supply."""
        return [self.covariate_intervals.assign_columns(values).table for values in self.assigned_values]

    def build_arms(self, last_time: float) -> list[CovariateIntervals]:
        """Return the covariate paths up to `last_time`, under the reference and under the comparison."""
        intervals, paths = self.covariate_intervals, self.request.paths
        if paths is not None:
            future = read_covariate_paths(paths, self.ids, self.varying, list(intervals.table), last_time)
            future = self.support.align_subjects(future, self.ids, "paths")
            constant = intervals.table.iloc[future.subject].reset_index(drop=True)
            intervals = replace(future, table=pd.concat([constant, future.table], axis=1))
        elif self.varying and not self.request.carry_forward:
            raise ModelError(
                f"Effects need each subject's {format_truncated_list(self.varying)} up to time {last_time:g}, past "
                "their exit. Give those paths with paths=, or keep each subject's last value with carry_forward=True."
            )
        intervals = add_id_column(self.support.design, intervals, self.ids)
        if self.weights is not None:
            table = intervals.table.assign(**{WEIGHT_COLUMN: self.weights[intervals.subject]})
            intervals = replace(intervals, table=table)
        return [intervals.assign_columns(values) for values in self.assigned_values]


def select_population(
    design: Design, sample: Covariates, ids: np.ndarray, request: Request, weights: np.ndarray | None = None
) -> Population:
    """Return the fitted `sample` or the request's own population, restricted to the request's subset."""
    fitted = sample.select_columns(design.columns)
    _validate_exposure(request.exposure, fitted, ids)
    _validate_request(design, request)
    for name in set(request.external) - set(fitted.varying_columns):
        raise ModelError(f"external: {format_unknown_name('time-varying column', name, fitted.varying_columns)}")
    support = CovariateSupport(design, fitted.table, request.extrapolate)
    # An offset's function may read columns that no formula has.
    at = {name: value for name, value in (request.at or {}).items() if name in design.columns or not design.offsets}
    assigned_values = [
        _resolve_assigned_values(support, at | {request.exposure: value})
        for value in (request.reference, request.comparison)
    ]
    needed = [name for name in design.columns if name not in assigned_values[0]]
    varying = [name for name in fitted.varying_columns if name in needed]
    if request.paths is not None:
        needed = [name for name in needed if name not in varying]
    if request.population is not None:
        ids, sample = read_population(request.population, request.paths)
        weights = read_weights(request.population, request.population_weights)
        if ENTERED_IN_EPISODE in needed and ENTERED_IN_EPISODE not in sample.columns:
            raise ModelError(
                "Some fitted subjects entered during an episode, so say how the population starts: give it a 0/1 "
                f"column {ENTERED_IN_EPISODE}, or pass at={{{ENTERED_IN_EPISODE!r}: 0}}."
            )
    is_chosen = mark_subset(sample, request.subset or {})
    if weights is not None:
        is_chosen &= weights > 0
    if not is_chosen.any():
        raise ModelError(f"No subject is in the subset {request.subset}. Choose other values for subset=.")
    if not is_chosen.all():
        chosen = np.flatnonzero(is_chosen)
        ids = ids[chosen]
        sample = sample.select_subjects(chosen)
        weights = None if weights is None else weights[chosen]
    covariate_intervals = sample.select_columns(needed)
    if request.population is not None:
        covariate_intervals = support.align_subjects(covariate_intervals, ids, "population")
    return Population(request, support, ids, weights, covariate_intervals, varying, assigned_values)


def _validate_request(design: Design, request: Request) -> None:
    """Raise a `ModelError` if the model does not support the request's scale, exposure or population."""
    if request.scale == "time_out_of_episode" and design.episode is None:
        raise ModelError("scale='time_out_of_episode' needs recurrences with a duration. Read the data with end=.")
    if request.exposure in (design.spec.site, ENTERED_IN_EPISODE):
        raise ModelError(
            f"{request.exposure!r} cannot be the exposure: it is a site or a state at entry. Choose a covariate."
        )
    if design.offsets and request.population is not None:
        raise ModelError(
            "Offsets are known only for the fitted subjects, so population= is not supported. Use subset=."
        )


def _validate_exposure(exposure: str, fitted: CovariateIntervals, ids: np.ndarray) -> None:
    """Raise a `ModelError` if the exposure is in no formula, or a `DataError` if it changes within a subject."""
    if exposure not in fitted.table:
        raise ModelError(
            f"The exposure is in no formula. {format_unknown_name('model column', exposure, fitted.table)}"
        )
    if exposure in fitted.varying_columns:
        changing_ids = format_truncated_list(ids[fitted.subject[mark_changes(fitted.table[exposure], fitted.subject)]])
        raise DataError(f"The exposure {exposure!r} changes within subjects {changing_ids}. Use its value at entry.")


def _resolve_assigned_values(support: CovariateSupport, values: dict[str, object]) -> dict[str, object]:
    """Return the validated values to assign to all subjects.

    Formulas may write one column as both Trt and trt, and both are then set.
    """
    assigned = {}
    for name, value in values.items():
        assigned[name] = support.validate_value(name, value)
        for other_name, column in support.fitted.items():
            is_alias = other_name != name and other_name.casefold() == name.casefold()
            if is_alias and column.equals(support.fitted[name]):
                assigned[other_name] = support.validate_value(other_name, value)
    return assigned


def mark_subset(sample: Covariates, subset: dict[str, tuple]) -> np.ndarray:
    """Mark the subjects who have one of the given levels, or a value in one of the given ranges, in each column."""
    is_chosen = np.ones(len(sample.constant), bool)
    for name, condition in subset.items():
        if sample.resolve_name(name) in sample.time_varying.table:
            raise ModelError(f"subset needs a column that is constant within subjects, and {name!r} is not.")
        column = sample.select_columns([name]).table[name]
        if reason := get_unreadable_reason(column):
            raise DataError(f"Column {name!r} {reason}")
        levels, ranges = split_condition(condition)
        if levels and (message := sample.merged_codes.get(sample.resolve_name(name))):
            raise DataError(message)
        validate_levels(name, levels, column, "subset: ")
        has_level = column.astype(object).isin(levels).to_numpy()
        is_chosen &= np.any([has_level, *(each.mark_values(column) for each in ranges)], axis=0)
    return is_chosen


def describe_exact_value_pairs(sample: Covariates, request: Request) -> list[str]:
    """Return a note for each pair of numbers in the request's subset that may have been meant as a range."""
    if request.population is not None:
        return []
    notes = []
    for name, condition in (request.subset or {}).items():
        levels, ranges = split_condition(condition)
        column = sample.select_columns([name]).table[name]
        if len(levels) != 2 or ranges or not is_numeric(column) or column.nunique() < _MIN_CONTINUOUS_VALUES:
            continue
        low, high = sorted(levels)
        if column.between(low, high, inclusive="neither").any():
            notes.append(
                f"subset keeps only the {column.isin(levels).sum():,} subjects whose {name} is exactly {low:g} or "
                f"{high:g}. For the range between them, give at_least and at_most."
            )
    return notes


def assign_offsets(
    posterior: Posterior, request: Request, arms: list[CovariateIntervals]
) -> tuple[Design, np.ndarray, list[CovariateIntervals]]:
    """Return the design, the (chains, draws, parameters) array and the arms, with separate offsets for each arm."""
    design, functions = posterior.design, posterior.offset_functions
    if design.offsets is None or functions is None:
        return design, posterior.parameter_vectors, arms
    observed = design.offsets.indices
    function_columns = [design.offsets.hazards.index(hazard) for hazard in functions.hazards]
    parameter_draws, by_arm, new_arms = posterior.parameter_vectors, [], []
    for index, (arm, exposure) in enumerate(zip(arms, (request.reference, request.comparison), strict=True)):
        indices = observed.copy()
        if (draws := functions.get_draws((request.at or {}) | {request.exposure: exposure})) is not None:
            appended = parameter_draws.shape[-1] + np.arange(draws[0, 0].size).reshape(len(functions.hazards), -1)
            indices[:, function_columns] = appended.T
            parameter_draws = np.concatenate([parameter_draws, draws.reshape(*parameter_draws.shape[:2], -1)], axis=-1)
        by_arm.append(indices)
        rows = design.offsets.levels.get_indexer(arm.table[SUBJECT_ID]) + index * len(observed)
        new_arms.append(replace(arm, table=arm.table.assign(**{SUBJECT_ID: rows})))
    offsets = replace(design.offsets, levels=pd.RangeIndex(2 * len(observed)), indices=np.concatenate(by_arm))
    return replace(design, offsets=offsets), parameter_draws, new_arms


def validate_offsets(posterior: Posterior, request: Request) -> None:
    """Raise a `ModelError` if the request sets a column that nothing reads, or one that an offset cannot follow."""
    offsets, functions = posterior.design.offsets, posterior.offset_functions
    if offsets is None:
        return
    covariates = posterior.data.get_entry_covariates()
    read_by_functions = covariates[list(functions.dependents if functions else ())]
    for name, value in (request.at or {}).items():
        if name not in posterior.design.columns:
            CovariateSupport(posterior.design, read_by_functions, request.extrapolate).validate_value(name, value)
    for name in (request.exposure, *(request.at or ())):
        _validate_no_recoding(covariates[posterior.data.covariates.resolve_name(name)], read_by_functions, request)
    for event, indices in _find_array_offsets(posterior).items():
        mean = posterior.mode[indices]
        # A term of the exposure may be small in the mean, and yet dominate some draws' deviations from it.
        deviations = (posterior.thin_draws(TESTED_DRAW_COUNT)[:, indices] - mean).round(12)
        for name in (request.exposure, *(request.at or ())):
            column = covariates[posterior.data.covariates.resolve_name(name)]
            draws_p_value = TESTED_DRAW_COUNT * min(_test_independence(deviation, column) for deviation in deviations)
            differs = 2 * min(_test_independence(mean, column), draws_p_value) < SIGNIFICANCE_LEVEL
            if differs or _is_computed_from(np.c_[mean, deviations.T], column, covariates):
                raise ModelError(
                    f"The offset of {event} differs by {name!r} beyond chance, and effects cannot change a plain "
                    f"array. Give it as a function, which they evaluate under each value: offsets={{{event!r}: lambda "
                    f"covariates: slope * covariates[{name!r}].to_numpy()}}. One that does not read {name!r} is kept "
                    "as it is."
                )


def describe_array_offsets(posterior: Posterior, request: Request) -> list[str]:
    """Return a warning for each offset that is a plain array, since no test can show that it ignores the exposure."""
    names = " or ".join(map(repr, (request.exposure, *(request.at or ()))))
    return [
        f"The offset of {event} is a plain array, which effects hold fixed. If it was computed from {names}, they "
        "leave that path out and can be far off. Give it as a function of the covariates."
        for event in _find_array_offsets(posterior)
    ]


def _find_array_offsets(posterior: Posterior) -> dict[str, np.ndarray]:
    """Return the parameter indices of the offsets that are not functions, by event."""
    offsets, functions = posterior.design.offsets, posterior.offset_functions
    pairs = zip(offsets.hazards, offsets.indices.T, strict=True) if offsets else ()
    return {
        posterior.design.hazards[hazard].event: indices
        for hazard, indices in pairs
        if not functions or hazard not in functions.hazards
    }


def _is_computed_from(offsets: np.ndarray, column: pd.Series, covariates: pd.DataFrame) -> bool:
    """Return whether `column` explains most of what the other `covariates` leave of any column of `offsets`.

    This finds a small term of `column` beside large terms of other covariates, which hide it from a marginal test.
    """
    level_counts = covariates.nunique()
    is_factor = level_counts.between(2, min(len(covariates) / 4, MAX_LEVEL_COUNT))
    numeric = covariates.select_dtypes("number").astype(float).replace([np.inf, -np.inf], np.nan)
    numeric = ((numeric - numeric.mean()) / numeric.std()).fillna(0)
    blocks = {
        name: pd.get_dummies(covariates[name], dtype=float) if is_factor[name] else numeric.filter([name])
        for name in covariates
    }
    own = blocks.pop(column.name).to_numpy()
    # A recoding of `column`, such as the arm's name, would leave it nothing to explain.
    others = [block for block in blocks.values() if _compute_residual_variance(block, own).sum() > _VARIANCE_TOLERANCE]
    adjustment = np.column_stack([np.ones(len(column)), *others])
    if len(column) - adjustment.shape[1] - own.shape[1] < max(MIN_RESIDUAL_DEGREES, 10 * own.shape[1]):
        return False
    reduced, full = (_compute_residual_variance(each, offsets) for each in (adjustment, np.c_[adjustment, own]))
    return bool((reduced - full > MIN_PARTIAL_R_SQUARED * reduced + _VARIANCE_TOLERANCE).any())


def _compute_residual_variance(predictors: np.ndarray | pd.DataFrame, outcomes: np.ndarray) -> np.ndarray:
    return (outcomes - np.asarray(predictors) @ np.linalg.lstsq(predictors, outcomes)[0]).var(axis=0)


def _validate_no_recoding(column: pd.Series, read_by_functions: pd.DataFrame, request: Request) -> None:
    """Raise a `ModelError` if a function reads another column that `column` determines, which effects would not set."""
    for name, other in read_by_functions.drop(columns=[column.name, *(request.at or ())], errors="ignore").items():
        if column.nunique() < len(column) / 4:
            is_determined = other.nunique() > 1 and (other.groupby(column, observed=True).nunique() == 1).all()
        else:
            is_determined = is_numeric(other) and is_numeric(column) and abs(other.rank().corr(column.rank())) > 0.9999
        if is_determined and name != request.exposure:
            raise ModelError(
                f"An offset's function reads {name!r}, which is a recoding of {column.name!r}. Effects set only "
                f"{column.name!r}, so make the function read that column. To hold {name!r} fixed, take it from "
                "events.covariates outside the function."
            )


def _test_independence(offset: np.ndarray, column: pd.Series) -> float:
    """Return the Bonferroni p-value of two tests: for a shift between the column's groups, and for any difference."""
    from scipy import stats

    has_few_values = not is_numeric(column) or column.nunique() <= MAX_BIN_COUNT
    groups = pd.factorize(column)[0] if has_few_values else _bin_by_quantile(column.to_numpy(float), 4)
    if not np.ptp(offset) or not np.ptp(groups):
        return 1.0
    is_grouped = len(np.unique(offset)) <= len(offset) / 4
    bins = offset if is_grouped else _bin_by_quantile(offset, MAX_BIN_COUNT)
    counts = stats.contingency.crosstab(bins, groups).count
    shift = stats.kruskal(*(offset[groups == group] for group in np.unique(groups)))
    return 2 * min(shift.pvalue, stats.chi2_contingency(counts).pvalue)


def _bin_by_quantile(values: np.ndarray, bin_count: int) -> np.ndarray:
    return np.searchsorted(np.nanquantile(values, np.arange(1, bin_count) / bin_count), values)
