"""Validation that the data support a request for effects.

Both arms need similar subjects, events and follow-up. A time-varying covariate must be external: if the exposure or the
recurrences affect it, holding it fixed would block a causal path.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import ModelError, format_truncated_list
from gapmed_bayes.data.conditions import format_condition, split_condition
from gapmed_bayes.data.covariates import CovariateIntervals, mark_changes
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.time_tolerance import FLOAT64_TOLERANCE
from gapmed_bayes.data.value_parsing import find_column, is_numeric
from gapmed_bayes.effects import population
from gapmed_bayes.effects.request import ALLOW_EXTRAPOLATION, Request, compute_horizon, make_round_grid
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.process_defaults import MAX_NUMERIC_ARM_COUNT

# A group's last exit and its extreme values fall short of the whole sample's by chance, so each has a margin.
FOLLOW_UP_MARGIN, RANGE_MARGIN_IN_SDS = 1.2, 0.5

LANDMARK_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
SIGNIFICANCE_LEVEL = 1e-3  # over all the landmarks and levels of one covariate
# Deaths select the subjects who are still followed, which makes small differences. This is a tenth of an SD each way.
MIN_EXPLAINED_VARIANCE = 0.0025
MAX_SUBJECT_COUNT, MIN_RESIDUAL_DEGREES = 20_000, 10

# A covariate's changes follow recurrences if they are this many times as frequent as by chance within a short window,
# and are this fraction of the changes or of the recurrences.
WINDOW_IN_MEAN_GAPS, MIN_CHANGE_RATIO, MIN_CHANGE_FRACTION = 0.05, 3, 0.05
PERIOD_COUNT = 10
# The count, the recent count, the count since the covariate's last change, and whether in an episode.
_HISTORY_FEATURE_COUNT = 4
_MIN_RELATIVE_RESIDUAL = 1e-6  # a smaller residual is rounding error
_JUST_BEFORE, _JUST_AFTER = 1 - FLOAT64_TOLERANCE, 1 + FLOAT64_TOLERANCE


def resolve_request(design: Design, data: FollowUp, request: Request) -> Request:
    """Return a user's request with its defaults filled in, or raise a `ModelError` if the data cannot support it."""
    if request.population is not None and not request.population_weights and data.weights_column:
        request = request.replace(population_weights=find_column(data.weights_column, map(str, request.population)))
    validate_against_recurrences(design, data, (*request.external, *(request.at or ())))
    times, _ = prepare_request(design, data, request)
    _validate_exposure_in_markers(design, request)
    validate_against_exposure(design, data, request)
    if not request.extrapolate:
        supported_time, arm = measure_supported_time(design, data, request)
        if request.times is None and 0 < supported_time < times[-1]:
            times = times[times <= supported_time] if times[0] <= supported_time else make_round_grid(supported_time)
        validate_time(times[-1], supported_time, arm)
    return request.replace(times=times)


def prepare_request(design: Design, data: FollowUp, request: Request) -> tuple[np.ndarray, list[CovariateIntervals]]:
    """Validate a request against the model and the data, and return its times and each arm's covariates."""
    _validate_separate_causes(design, data, request)
    target_population = population.select_population(design, data.covariates, data.ids, request, data.weights)
    horizon = compute_horizon(design, data, target_population.tables)
    times = _choose_default_times(data, horizon.time) if request.times is None else np.unique(request.times)
    horizon.validate_time(times[-1], request.extrapolate)
    return times, target_population.build_arms(times[-1])


def _validate_exposure_in_markers(design: Design, request: Request) -> None:
    """Raise a `ModelError` if a marker's formula lacks the exposure.

    The frailty would absorb the exposure's effect on that marker, and so distort every effect.
    """
    for marker in design.markers:
        if request.exposure.casefold() not in map(str.casefold, design.list_source_columns(marker)):
            raise ModelError(
                f"The formula of the marker {marker.name!r} lacks the exposure {request.exposure!r}, so its share "
                "would be 0 by assumption, and the other effects would be biased if it is not. Add it, and refit."
            )


def _validate_separate_causes(design: Design, data: FollowUp, request: Request) -> None:
    """Raise a `ModelError` if cumulative incidence is requested from a model that pools causes in one hazard.

    The risk of either of two competing exits, such as death and discharge, would be mistaken for the risk of death.
    """
    if request.scale == "cumulative_incidence" and len(design.terminal) < len(data.causes):
        causes = format_truncated_list(data.causes)
        raise ModelError(
            f"scale='cumulative_incidence' gives each cause's risk, but the model pools {causes} in one hazard. "
            "Give terminal a formula for each cause, or use scale='survival' for the first of any."
        )


def _choose_default_times(data: FollowUp, horizon: float) -> np.ndarray:
    """Return a grid up to the time when a tenth of the subjects are still followed, or to `horizon` if earlier."""
    ends = (np.quantile(data.exit, 0.9), horizon, data.exit.max())
    return make_round_grid(min(end for end in ends if end > 0))


def measure_supported_time(design: Design, data: FollowUp, request: Request) -> tuple[float, str]:
    """Return the last time that both arms support, and a description of the arm that sets it.

    Raise a `ModelError` if an arm has no such subjects, no recurrences or no deaths.
    """
    targets = population.select_population(design, data.covariates, data.ids, request, data.weights).tables[0]
    fitted = data.covariates.select_columns(design.columns).get_entry_values()
    is_similar, required = _mark_similar_subjects(design, data, request, fitted, targets)
    conditions = [_describe_condition(name, condition) for name, condition in sorted(required.items())]
    has_interaction = any(
        request.exposure in used and used & required.keys() for used in design.source_columns.values()
    )
    exposure, follow_ups = fitted[request.exposure], []
    has_arms = _is_discrete(design, exposure) or exposure.nunique() <= MAX_NUMERIC_ARM_COUNT
    for value in (request.reference, request.comparison):
        label = f"{request.exposure} = {value}"
        description = " and ".join([label, *conditions])
        in_arm = np.ones(len(data), bool)
        if has_arms and (exposure == value).any():
            in_arm = (exposure == value).to_numpy(bool)
            _validate_events(data, in_arm, label, request)
        in_group = in_arm & is_similar
        if not in_group.any() or not _is_near(exposure, in_group, pd.Series([value]), 0 if has_arms else None):
            raise ModelError(f"No subject has {description}, so no data support the effects. {ALLOW_EXTRAPOLATION}")
        if has_arms and has_interaction:
            _validate_events(data, in_group, description, request)
        for name in targets.columns.difference([request.exposure, *data.covariates.time_varying.table]):
            if not _is_discrete(design, fitted[name]) and not _is_near(fitted[name], in_group, targets[name]):
                raise ModelError(
                    f"No subject with {description} has {name} near the requested values, so no data support "
                    f"the effects. {ALLOW_EXTRAPOLATION}"
                )
        follow_ups.append((FOLLOW_UP_MARGIN * data.exit[in_group].max(), description))
    return min(follow_ups)


def _describe_condition(name: str, condition: tuple) -> str:
    levels, ranges = split_condition(condition)
    return format_condition(name, condition) if ranges else f"{name} = {format_truncated_list(levels)}"


def validate_time(time: float, supported_time: float, description: str) -> None:
    """Raise a `ModelError` if `time` exceeds `supported_time` for the subjects in `description`."""
    if time > supported_time:
        raise ModelError(
            f"Time {time:g} is far beyond the follow-up of the subjects with {description}, which ends at "
            f"{supported_time / FOLLOW_UP_MARGIN:g}. {ALLOW_EXTRAPOLATION}"
        )


def _mark_similar_subjects(
    design: Design, data: FollowUp, request: Request, fitted: pd.DataFrame, targets: pd.DataFrame
) -> tuple[np.ndarray, dict[str, tuple]]:
    """Mark the fitted subjects who are in the subset and have some target's levels. Also return the levels required."""
    # A subset may pick subjects by the exposure that they had. The effects among them rest on the other arm too.
    subset = (request.subset or {}) if request.population is None else {}
    required = {name: levels for name, levels in subset.items() if name.casefold() != request.exposure.casefold()}
    is_similar = population.mark_subset(data.covariates, required)
    assigned = set(request.at or ()) if request.population is None else set(targets)
    assigned -= {request.exposure, design.spec.site, *data.covariates.time_varying.table}
    levels = {name: set(targets[name].unique().tolist()) for name in sorted(assigned & set(fitted))}
    factors = [name for name in levels if _is_discrete(design, fitted[name]) and levels[name] <= set(fitted[name])]
    if factors:
        cells, target_cells = (pd.MultiIndex.from_frame(table[factors].astype(object)) for table in (fitted, targets))
        is_similar &= cells.isin(target_cells)
    return is_similar, required | {name: tuple(levels[name]) for name in factors}


def _validate_events(data: FollowUp, in_group: np.ndarray, description: str, request: Request) -> None:
    """Raise a `ModelError` if the group has no recurrences, or no terminal events of a required cause."""
    counts = {"terminal events": data.died, "recurrences": data.recurrence_counts}
    if request.scale == "cumulative_incidence":
        counts |= {f"terminal events of cause {cause}": data.mark_deaths(cause) for cause in data.causes}
    for events, count in counts.items():
        if not count[in_group].any():
            raise ModelError(
                f"The {in_group.sum():,} subjects with {description} have no {events}, so the prior would decide the "
                f"size of the effects. {ALLOW_EXTRAPOLATION} Then report them as bounds only."
            )


def _is_discrete(design: Design, column: pd.Series) -> bool:
    return column.name in design.factors or column.nunique() <= 2


def _is_near(column: pd.Series, in_group: np.ndarray, targets: pd.Series, margin: float | None = None) -> bool:
    """Return whether any target lies within `margin` of the group's range. A non-numeric column always passes."""
    if column.dtype.kind not in "iuf":
        return True
    margin = RANGE_MARGIN_IN_SDS * column.std() if margin is None else margin
    values = column[in_group]
    return bool(targets.astype(float).between(values.min() - margin, values.max() + margin).any())


def validate_against_recurrences(design: Design, data: FollowUp, external: Collection[str] = ()) -> None:
    """Raise a `ModelError` if the recurrences affect a time-varying covariate that is not `external`."""
    covariate_intervals = data.covariates.select_columns(design.columns)
    for name in sorted(set(covariate_intervals.varying_columns) - set(external)):
        changed = mark_changes(covariate_intervals.table[name], covariate_intervals.subject)
        subjects, times = covariate_intervals.subject[changed], covariate_intervals.start[changed]
        events = "recurrences or their ends" if data.has_episodes else "recurrences"
        if _mark_recent_events(data, subjects, times, 0).all():
            finding = f"changes only at {events}"
        elif _changes_after_events(data, subjects, times):
            finding = f"changes at or just after {events} far more often than by chance"
        elif _depends_on_history(design, data, covariate_intervals, name, times):
            finding = "changes differently after recurrences, given its own past and the other covariates"
        else:
            continue
        raise ModelError(f"Column {name!r} {finding}, so they probably affect it. {_format_advice(name, 'they')}")


def _format_advice(name: str, cause: str) -> str:
    return (
        f"Holding it fixed would leave that path out of every effect. If {cause} cannot affect it, pass "
        f"external={name!r}. Otherwise use its value at entry, or model it as a marker: "
        f"read_events(..., measurements=table, measurement_time='day', markers=[{name!r}])."
    )


def _mark_recent_events(data: FollowUp, subjects: np.ndarray, times: np.ndarray, window: float) -> np.ndarray:
    """Mark each (subject, time) with a recurrence that begins or ends in [time - window, time]."""
    count_before, gap_start_before = data.recurrences.compute_history(subjects, times * _JUST_BEFORE - window)
    count_after, gap_start_after = data.recurrences.compute_history(subjects, times * _JUST_AFTER)
    return (count_after > count_before) | (gap_start_after != gap_start_before)


def _changes_after_events(data: FollowUp, subjects: np.ndarray, times: np.ndarray) -> bool:
    """Return whether the changes at `times` follow their own subjects' recurrences far more often than other subjects'.

    The expected count is from all subjects followed at each time, so it allows for common visits and coarse times.
    """
    from scipy import special

    ends = data.recurrences.to_episodes().end if data.has_episodes else np.empty(0)
    event_times = np.sort(np.r_[data.recurrences.time, ends])
    followed_counts = np.maximum(data.count_followed(times), 1)
    mean_gap = data.exit.sum() / max(len(event_times), len(data))
    for window in (0, WINDOW_IN_MEAN_GAPS * mean_gap):
        first, last = np.searchsorted(event_times, [times * _JUST_BEFORE - window, times * _JUST_AFTER])
        expected = np.sum((last - first) / followed_counts)
        observed = _mark_recent_events(data, subjects, times, window).sum()
        is_large = observed > max(MIN_CHANGE_RATIO * expected, MIN_CHANGE_FRACTION * min(len(times), len(event_times)))
        if is_large and special.pdtrc(observed - 1, expected) < SIGNIFICANCE_LEVEL / 4:
            return True
    return False


def _depends_on_history(
    design: Design, data: FollowUp, intervals: CovariateIntervals, name: str, change_times: np.ndarray
) -> bool:
    """Return whether past recurrences predict the next change in column `name`, by a score test clustered by subject.

    Each period's regression adjusts for all covariates at its start and for the column's past values, which may have
    caused those recurrences. Recurrences within the period are not used, since its changes may have caused them.
    """
    from scipy import special

    values = _encode_column(intervals.table[name], name in design.factors)
    sample = np.random.default_rng(0).permutation(len(data))[:MAX_SUBJECT_COUNT]
    change_times = np.sort(change_times)
    starts = np.unique(np.quantile(change_times, np.arange(PERIOD_COUNT) / PERIOD_COUNT, method="lower"))
    ends = np.r_[change_times[np.searchsorted(change_times, starts[1:]) - 1], change_times[-1]]
    scores = np.zeros((len(data), _HISTORY_FEATURE_COUNT, values.shape[1]))
    sums_of_squares = np.zeros(_HISTORY_FEATURE_COUNT), np.zeros(values.shape[1])
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        subjects = sample[data.exit[sample] > end]
        *past_rows, rows, next_rows = (
            intervals.find_rows(subjects, np.full(len(subjects), time))
            for time in (0, *starts[:index], start, end * _JUST_AFTER)
        )
        if len(subjects) <= MIN_RESIDUAL_DEGREES:
            continue
        past_values = [values[each] for each in (*past_rows, rows)]
        predictors = np.column_stack(
            [np.ones(len(rows)), design.build_matrix(intervals.table.iloc[rows]), *past_values]
        )
        now = np.full(len(subjects), start * _JUST_AFTER)
        count, gap_start = data.recurrences.compute_history(subjects, now)
        recent_counts = [
            count - data.recurrences.compute_history(subjects, since * _JUST_AFTER)[0]
            for since in (np.maximum(now - (starts[-1] / len(starts)), 0), intervals.start[rows])
        ]
        history = np.column_stack([np.log1p([count, *recent_counts]).T, np.isinf(gap_start)])
        changes = values[next_rows] - values[rows]
        outcomes = np.column_stack([history, changes])
        coefficients, _, rank, _ = np.linalg.lstsq(predictors, outcomes)
        if len(subjects) - rank < MIN_RESIDUAL_DEGREES:
            continue
        residuals = outcomes - predictors @ coefficients
        residuals[:, residuals.std(axis=0) <= _MIN_RELATIVE_RESIDUAL * np.abs(outcomes).max(axis=0)] = 0
        history, residual_changes = np.hsplit(residuals, [_HISTORY_FEATURE_COUNT])
        scores[subjects] += history[:, :, None] * residual_changes[:, None, :]
        sums_of_squares = sums_of_squares[0] + (history**2).sum(axis=0), sums_of_squares[1] + (changes**2).sum(axis=0)
    totals = scores.sum(axis=0)
    is_large = totals**2 > MIN_EXPLAINED_VARIANCE * np.outer(*sums_of_squares)
    p_values = special.chdtrc(1, totals[is_large] ** 2 / (scores**2).sum(axis=0)[is_large])
    return bool((p_values < SIGNIFICANCE_LEVEL / 2 / totals.size).any())


def validate_against_exposure(design: Design, data: FollowUp, request: Request) -> None:
    """Raise a `ModelError` if a covariate's later values differ by the exposure, given all covariates at entry."""
    covariate_intervals = data.covariates.select_columns(design.columns)
    exempt = (*request.external, *(request.at or ()))
    names = [name for name in covariate_intervals.varying_columns if name not in exempt]
    if not names:
        return
    subjects = np.random.default_rng(0).permutation(len(data))[:MAX_SUBJECT_COUNT]
    at_entry = covariate_intervals.get_entry_values().iloc[subjects]
    adjustment = design.build_matrix(at_entry)[:, ~design.mark_columns_using(request.exposure)]
    exposure = _encode_column(at_entry[request.exposure], request.exposure in design.factors)
    for name in names:
        is_factor, column = name in design.factors, covariate_intervals.table[name]
        predictors = np.column_stack([np.ones(len(subjects)), adjustment, _encode_column(at_entry[name], is_factor)])
        for time in np.unique(np.quantile(data.exit, LANDMARK_QUANTILES)):
            is_followed = data.exit[subjects] >= time
            rows = covariate_intervals.find_rows(subjects[is_followed], np.full(is_followed.sum(), time))
            later = _encode_column(column.iloc[rows], is_factor)
            if _depends_on_exposure(later, predictors[is_followed], exposure[is_followed]):
                raise ModelError(
                    f"By time {time:.3g}, column {name!r} has changed differently under each {request.exposure!r}, so "
                    f"the exposure probably affects it. {_format_advice(name, 'the exposure')}"
                )


def _encode_column(column: pd.Series, is_factor: bool) -> np.ndarray:
    """Return a (rows, columns) matrix of the numeric values, or of an indicator for each level."""
    if is_numeric(column) and not is_factor:
        return column.to_numpy(float)[:, None]
    return pd.get_dummies(column.astype(object)).to_numpy(float)


def _depends_on_exposure(outcomes: np.ndarray, adjustment: np.ndarray, exposure: np.ndarray) -> bool:
    """Return whether the exposure improves any outcome's linear regression, by an F test and in explained variance."""
    from scipy import special

    sums_of_squares, ranks = [], []
    for predictors in (adjustment, np.column_stack([adjustment, exposure])):
        coefficients, _, rank, _ = np.linalg.lstsq(predictors, outcomes)
        sums_of_squares.append(((outcomes - predictors @ coefficients) ** 2).sum(axis=0))
        ranks.append(rank)
    (reduced, full), (reduced_rank, full_rank) = sums_of_squares, ranks
    added_degrees = full_rank - reduced_rank
    residual_degrees = len(outcomes) - full_rank
    if not added_degrees or residual_degrees < MIN_RESIDUAL_DEGREES:
        return False
    total = len(outcomes) * outcomes.var(axis=0)
    is_large = (reduced - full > MIN_EXPLAINED_VARIANCE * total) & (np.ptp(outcomes, axis=0) > 0)
    statistic = (reduced - full) / added_degrees / np.maximum(full / residual_degrees, np.finfo(float).tiny ** 0.5)
    p_values = special.fdtrc(added_degrees, residual_degrees, statistic[is_large])
    return bool((p_values < SIGNIFICANCE_LEVEL / len(LANDMARK_QUANTILES) / outcomes.shape[1]).any())
