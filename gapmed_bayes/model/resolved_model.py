"""A specification resolved on data: its default cuts, knots and exposure, its design and its priors."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gapmed_bayes.core.errors import DataError, ModelError, format_truncated_list, format_unknown_name
from gapmed_bayes.core.jit import with_one_blas_thread
from gapmed_bayes.data.covariates import CovariateIntervals
from gapmed_bayes.data.follow_up import ENTERED_IN_EPISODE, FollowUp
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.model.cuts import (
    MAX_PIECE_COUNT,
    add_cuts_around_empty_intervals,
    choose_default_cuts,
    shift_to_midpoints,
    split_by_class,
)
from gapmed_bayes.model.design import SUBJECT_ID, Design
from gapmed_bayes.model.design_builder import list_declared_factors, list_model_columns, make_design
from gapmed_bayes.model.formulas import design_matrix
from gapmed_bayes.model.parameter_transforms import compute_centring_matrices
from gapmed_bayes.model.parameters import ALWAYS_ZERO, Parameter
from gapmed_bayes.model.priors.joint_prior import PriorBuilder, Priors, validate_prior_support
from gapmed_bayes.model.process_defaults import add_declared_processes, resolve_processes, validate_process_data
from gapmed_bayes.model.process_specs import Episode, HazardSpec, Intercurrent, Marker, Recurrent, Terminal
from gapmed_bayes.model.risk_intervals import Role, build_episode_intervals, build_gap_intervals, build_risk_intervals
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.model.terms import mediator_formula
from gapmed_bayes.model.terms.history import HistoryTerm
from gapmed_bayes.model.terms.mediator_formula import BEND, LearnedCurve, expand_curves
from gapmed_bayes.model.terms.time_varying import SHRINKAGE_GROUPS

_MAX_SPLINE_KNOT_COUNT = 3
_BEND_KNOTS = (1, 3, 8, 20, 50, 150, 500, 2000)
# The first window contains this fraction of the deaths that follow a recurrence.
_FIRST_WINDOW_DEATH_FRACTION = 0.05
# This fraction of the time after recurrences lies beyond the last window. It identifies the persistent effect.
_TAIL_TIME_FRACTION = 0.2
_MAX_WINDOW_RATIO, _MAX_WINDOW_COUNT = 3, 8

MIN_TIME_KNOTS, MAX_TIME_KNOTS = 3, 9
COUNT_KNOTS = (1, 3, 8)
# A factor with more levels, such as a site, is never the default exposure.
MAX_DEFAULT_EXPOSURE_LEVELS = 12
# The exposure's effect on a hazard steps at the cube root of that hazard's number of events, up to these limits. Its
# design columns share `MAX_EXPOSURE_STEPS` in each hazard, so a factor with many levels gets fewer knots.
MAX_EXPOSURE_KNOTS = {Role.MEDIATOR: 4, Role.TERMINAL: 8}
MAX_EXPOSURE_STEPS = 24


@dataclass(frozen=True, eq=False)
class ResolvedModel:
    """A specification with its design and priors on one data set.

    `user_spec` is the specification as the user gave it, plus the default for each other process in the data.
    `design.spec` also has explicit cut points and knots.
    """

    user_spec: Spec
    design: Design
    priors: Priors

    @cached_property
    def names(self) -> list[Parameter]:
        """The parameter vector's names: the parameters, the group effects, then any hyperparameters."""
        design = self.design
        names = list(design.parameters)
        for group, group_effects in (("site_effect", design.sites), ("offset", design.offsets)):
            if group_effects is not None:
                events = design.list_events(group_effects)
                names += [Parameter(group, f"{event}, {level}") for event in events for level in group_effects.levels]
        return names + [Parameter(name, "") for name in self.priors.hyperpriors]

    def extract_hyperparameters(self, parameter_vector: np.ndarray) -> dict[str, np.ndarray]:
        """Return the hyperparameters of nested priors in `parameter_vector`, by name."""
        return {name: parameter_vector[..., self.design.size + k] for k, name in enumerate(self.priors.hyperpriors)}


@with_one_blas_thread
def resolve_model(user_spec: Spec, data: FollowUp) -> ResolvedModel:
    """Validate `user_spec` against `data`, resolve its defaults, and build its design and priors."""
    spec = add_declared_processes(resolve_episode_spec(user_spec, data), data)
    validate_mediator_terms(spec)
    _validate_events(spec, data)
    validate_process_data(data)
    available = data.covariates.columns
    columns, factors = list_model_columns(spec, available), list_declared_factors(spec, available)
    intervals = data.covariates.select_validated(columns, data.ids, factors)
    validate_grouping_columns(spec, intervals)
    if spec.site and data.weights is not None:
        raise ModelError(
            f"(1 | {spec.site}) with weights is not supported. Use strata={spec.site!r} or C({spec.site})."
        )
    resolved = resolve_time_varying(resolve_knots(resolve_cuts(spec, data), data), data, intervals)
    design = make_design(resolve_processes(resolved, data, intervals), intervals.table)
    return ResolvedModel(spec, design, make_priors(design, data, intervals))


def make_priors(design: Design, data: FollowUp, intervals: CovariateIntervals) -> Priors:
    """Return the model's priors: each term's default on these data, overridden by the user's."""
    builder = PriorBuilder(design.parameters)
    matrix = design.build_matrix(intervals.table)
    design.frailty.set_prior(builder)
    for hazard in design.hazards:
        hazard_data = design.select_data(hazard, data, intervals, matrix)
        for term in design.list_terms(hazard):
            term.set_prior(builder, hazard_data)
    for marker in design.markers:
        marker.set_prior(builder, design.select_data(marker, data, intervals, matrix))

    centring_offsets, _ = compute_centring_matrices(design)
    uncentring_matrix = np.eye(len(design.parameters)) - centring_offsets
    for index, prior in resolve_user_priors(design.spec.priors, builder.names).items():
        validate_prior_support(builder.names[index], prior)
        builder.distributions[index] = prior
        if builder.names[index].group.endswith("_coef"):
            builder.contrast_matrix[index] = uncentring_matrix[index]
    return builder.build_priors()


def find_prior_indices(key: str, names: Sequence[Parameter]) -> list[int]:
    """Return the indices in `names` that `key` selects. A key names a group or one parameter."""
    known_names = [name for name in names if name != ALWAYS_ZERO]
    indices = [index for index, name in enumerate(names) if name != ALWAYS_ZERO and key in (name.group, str(name))]
    if not indices and key not in SHRINKAGE_GROUPS:  # the data may leave a curve without knots
        valid_keys = [*(name.group for name in known_names), *map(str, known_names)]
        raise ModelError(format_unknown_name("prior", key, valid_keys))
    return indices


def resolve_user_priors[P](user_priors: dict[str, P], names: Sequence[Parameter]) -> dict[int, P]:
    """Return the user's priors by parameter index. A parameter's own prior overrides its group's."""
    groups_first = sorted(user_priors, key=lambda key: "[" in key)
    return {index: user_priors[key] for key in groups_first for index in find_prior_indices(key, names)}


def resolve_episode_spec(spec: Spec, data: FollowUp) -> Spec:
    """Return `spec` with a hazard for an episode's end if the recurrences have a length.

    By default that hazard has the recurrent formula. Raise a `ModelError` if `spec` has one and `data` has no episodes.
    """
    if data.has_episodes and spec.episode is None:
        return spec.replace(episode=next(iter(spec.recurrent.values())).formula)
    if spec.episode and not data.has_episodes:
        raise ModelError("JointModel.episode is set, but no recurrence has a length. Pass end= to read_events.")
    return spec


def build_covariate_intervals(design: Design, data: FollowUp) -> CovariateIntervals:
    """Return the covariate intervals of `data` for the design's columns, with subject ids if it has offsets."""
    return add_id_column(design, data.covariates.select_validated(design.columns, data.ids, design.factors), data.ids)


def average_columns(design: Design, data: FollowUp) -> np.ndarray:
    """Return the mean of each centred design column, weighted by the subjects' weights."""
    intervals = build_covariate_intervals(design, data)
    return np.average(design.build_matrix(intervals.table), axis=0, weights=data.relative_weights[intervals.subject])


def add_id_column(design: Design, intervals: CovariateIntervals, ids: np.ndarray) -> CovariateIntervals:
    """Return `intervals` with a column of subject ids if the design has offsets, which are looked up by id."""
    if design.offsets is None:
        return intervals
    return replace(intervals, table=intervals.table.assign(**{SUBJECT_ID: ids[intervals.subject]}))


def resolve_cuts(spec: Spec, data: FollowUp, *, quantiles_only: bool = False) -> Spec:
    """Return `spec` with explicit cut points, spline boundaries and any `zero_length`.

    With `quantiles_only`, default cuts give no separate piece to an interval without events.
    """

    def resolve_hazard_spec(name: str, hazard_spec: HazardSpec) -> HazardSpec:
        all_intervals = build_risk_intervals(hazard_spec.role, name, data)
        by_class = split_by_class(all_intervals, hazard_spec.clock_restarts, getattr(hazard_spec, "classes", 1))
        times = [intervals.event_times for intervals in by_class]
        if not isinstance(hazard_spec.cuts, tuple):
            strata = hazard_spec.strata
            stratum_count = data.covariates.select_columns([strata]).table[strata].nunique() if strata else 1
            max_piece_count = _MAX_SPLINE_KNOT_COUNT + 1 if hazard_spec.baseline == "spline" else MAX_PIECE_COUNT
            cuts = [choose_default_cuts(each, hazard_spec.cuts, stratum_count, max_piece_count) for each in times]
            if hazard_spec.cuts is None and not quantiles_only:
                cuts = list(map(add_cuts_around_empty_intervals, cuts, by_class, strict=True))
            hazard_spec = hazard_spec.replace(cuts=cuts)
        if hazard_spec.baseline == "spline" and not hazard_spec.boundary:
            boundaries = [class_times.max(initial=0) or data.exit.max() for class_times in times]
            hazard_spec = hazard_spec.replace(boundary=boundaries)
        if isinstance(hazard_spec, Episode) and hazard_spec.zero_length is None and not times[0].all():
            hazard_spec = hazard_spec.replace(zero_length=_find_min_episode_length(data) / 4)
        return hazard_spec

    return spec.map_hazard_specs(resolve_hazard_spec)


def _find_min_episode_length(data: FollowUp) -> float:
    """Return the minimum positive episode length. Censored episodes count only if no complete one has a length."""
    episodes = build_episode_intervals(data)
    has_length = episodes.length > 0
    is_complete = has_length & episodes.has_event
    return episodes.length[is_complete if is_complete.any() else has_length].min(initial=data.exit.max())


def resolve_knots(spec: Spec, data: FollowUp) -> Spec:
    """Return `spec` with explicit knots for every learned curve."""

    def resolve_term(term: HistoryTerm | LearnedCurve) -> HistoryTerm | LearnedCurve:
        if isinstance(term, HistoryTerm) or term.knots:
            return term
        name = list(spec.recurrent)[spec.find_source_index(term)]
        choose_knots = choose_bend_knots if term.kind == BEND else choose_window_ends
        return replace(term, knots=choose_knots(data, name))

    def resolve_terminal(hazard_spec: Terminal) -> Terminal:
        terms = spec.resolve_mediator_terms(hazard_spec)
        if not any(isinstance(term, LearnedCurve) for term in terms):
            return hazard_spec
        return hazard_spec.replace(mediator=mediator_formula.format_mediator(map(resolve_term, terms)))

    return spec.replace(terminal={name: resolve_terminal(hazard_spec) for name, hazard_spec in spec.terminal.items()})


def choose_bend_knots(data: FollowUp, event_type: str) -> tuple[float, ...]:
    """Return the default knots of `bend` that some subject's count exceeds."""
    max_count = np.bincount(data.select_recurrences(event_type).subject).max()
    return tuple(float(count) for count in _BEND_KNOTS if count < max_count)


def choose_window_ends(data: FollowUp, event_type: str) -> tuple[float, ...]:
    """Return the default window ends of `aftermath`, each between two distinct times.

    They are evenly spaced in log time, from the earliest deaths to a lag that covers most of the time at risk.
    """
    durations, ends_in_death = compute_post_recurrence_durations(data, event_type)
    ends_in_death, durations = ends_in_death[durations > 0], durations[durations > 0]
    if len(np.unique(durations)) < 2:
        return ()
    last = _find_tail_lag(durations, _TAIL_TIME_FRACTION)
    death_durations = durations[ends_in_death] if ends_in_death.any() else durations
    first = min(np.quantile(death_durations, _FIRST_WINDOW_DEATH_FRACTION), last)
    count_from_range = 1 + math.ceil(math.log(last / first, _MAX_WINDOW_RATIO))
    count_from_deaths = round(ends_in_death.sum() ** (1 / 4))
    ends = np.geomspace(first, last, min(max(count_from_range, count_from_deaths), _MAX_WINDOW_COUNT))
    return tuple(sorted({float(f"{end:.6g}") for end in shift_to_midpoints(ends, durations)}))


def compute_post_recurrence_durations(data: FollowUp, event_type: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the time from each recurrence's end to the subject's next one or exit, and whether it ended in death."""
    gaps = build_gap_intervals(data, event_type)
    follows_recurrence = gaps.ordinal > 0
    return gaps.length[follows_recurrence], (~gaps.has_event & data.died[gaps.subject])[follows_recurrence]


def _find_tail_lag(durations: np.ndarray, fraction: float) -> float:
    """Return the lag beyond which `fraction` of the total time in `durations` lies."""
    lags = np.r_[0, np.sort(durations)]
    at_risk_counts = np.arange(len(durations), 0, -1)
    time_within = np.r_[0, np.cumsum(at_risk_counts * np.diff(lags))]
    return float(np.interp((1 - fraction) * durations.sum(), time_within, lags))


def resolve_time_varying(spec: Spec, data: FollowUp, intervals: CovariateIntervals) -> Spec:
    """Return `spec` with an explicit exposure and explicit knots for its time-varying terms."""
    if spec.exposure is not None:
        validate_exposure(spec.exposure, intervals)
    if not spec.depends_on_exposure:
        return spec
    exposure = spec.exposure or find_default_exposure(spec, intervals)
    if not spec.has_time_varying_terms:
        return spec.replace(exposure=exposure)
    time_knots = choose_time_knots(data)

    def choose_exposure_knots(name: str, hazard_spec: HazardSpec) -> tuple[float, ...]:
        if exposure is None:
            return ()
        event_count = build_risk_intervals(hazard_spec.role, name, data).has_event.sum()
        steps_per_column = MAX_EXPOSURE_STEPS // count_contrasts(spec, exposure, intervals)
        max_count = min(round(event_count ** (1 / 3)), MAX_EXPOSURE_KNOTS[hazard_spec.role], steps_per_column)
        return thin_knots(time_knots, max_count)

    def resolve_hazard_spec(name: str, hazard_spec: HazardSpec) -> HazardSpec:
        if not isinstance(hazard_spec, Recurrent | Terminal):
            return hazard_spec
        defaults: dict[str, Any] = {"exposure_knots": choose_exposure_knots(name, hazard_spec)}
        if isinstance(hazard_spec, Recurrent):
            defaults |= choose_recurrence_knots(hazard_spec, time_knots, choose_count_knots(data, name))
        unset = {option: knots for option, knots in defaults.items() if getattr(hazard_spec, option) is None}
        return hazard_spec.replace(**unset)

    return spec.map_hazard_specs(resolve_hazard_spec).replace(exposure=exposure)


def validate_exposure(exposure: str, intervals: CovariateIntervals) -> None:
    if exposure not in intervals.table:
        suggestion = format_unknown_name("model column", exposure, intervals.table)
        raise ModelError(f"The exposure is in no formula. {suggestion}")
    if exposure in intervals.varying_columns:
        raise DataError(f"The exposure {exposure!r} changes within subjects. Use a column that is fixed at entry.")


def find_default_exposure(spec: Spec, intervals: CovariateIntervals) -> str | None:
    """Return the first column in the formulas that could be an exposure, starting with the recurrent formula."""
    excluded = {*intervals.varying_columns, spec.site, ENTERED_IN_EPISODE}
    for _, hazard_spec in spec.hazard_specs:
        for columns in design_matrix.parse_formula(hazard_spec.covariates, list(intervals.table)).values():
            for column in sorted(columns - excluded):
                if count_contrasts(spec, column, intervals) < MAX_DEFAULT_EXPOSURE_LEVELS:
                    return column
    return None


def count_contrasts(spec: Spec, column: str, intervals: CovariateIntervals) -> int:
    """Return a factor's number of levels minus one, or 1 for a numeric column. A column within C() is a factor."""
    values = intervals.table[column]
    terms = [
        term
        for _, hazard_spec in spec.hazard_specs
        for term in design_matrix.parse_formula(hazard_spec.covariates, list(intervals.table)).items()
    ]
    variables = [variable for variables, columns in terms if columns == {column} for variable in variables]
    is_factor = not is_numeric(values) or any(variable.startswith("C(") for variable in variables)
    return max(values.nunique() - 1, 1) if is_factor else 1


def choose_time_knots(data: FollowUp) -> tuple[float, ...]:
    """Return knots that span the follow-up, lie between distinct times, and are closer where recurrences are many.

    They are quantiles of an equal mixture: of the recurrences' times, and of a density that falls as 1/√t.
    """
    times = np.sort(data.recurrences.time)
    knot_count = int(np.clip(round(len(times) ** 0.25), MIN_TIME_KNOTS, MAX_TIME_KNOTS))
    root_grid = np.linspace(0, 1, 513)
    grid = root_grid**2 * np.quantile(data.exit[data.exit > 0], 0.99)
    distribution = (root_grid + np.searchsorted(times, grid) / len(times)) / 2
    quantiles = np.interp(np.arange(1, knot_count + 1) / (knot_count + 1), distribution, grid)
    knots = shift_to_midpoints(quantiles, np.r_[times, data.exit])
    return tuple(sorted({float(f"{knot:.6g}") for knot in knots}))


def thin_knots(knots: tuple[float, ...], max_count: int) -> tuple[float, ...]:
    """Return an evenly spaced subset of `knots`, with at least one of them."""
    knot_count = min(len(knots), max(max_count, 1))
    indices = np.rint(np.arange(1, knot_count + 1) * (len(knots) + 1) / (knot_count + 1)).astype(int) - 1
    return tuple(knots[index] for index in indices)


def choose_recurrence_knots(
    hazard_spec: Recurrent, time_knots: tuple[float, ...], count_knots: tuple[int, ...]
) -> dict[str, Any]:
    """Return the hazard's `trend_knots` and `count_knots`.

    On the total clock, or where no subject has a second recurrence, the baseline is itself the trend.
    """
    return {"trend_knots": time_knots if hazard_spec.clock_restarts and count_knots else (), "count_knots": count_knots}


def choose_count_knots(data: FollowUp, event_type: str) -> tuple[int, ...]:
    """Return the default knots, capped at the maximum count. There are none if no subject has a second recurrence."""
    max_count = int(np.bincount(data.select_recurrences(event_type).subject).max(initial=0))
    if max_count < 2:
        return ()
    return tuple(sorted({min(knot, max_count) for knot in COUNT_KNOTS}))


def validate_grouping_columns(spec: Spec, intervals: CovariateIntervals) -> None:
    """Raise a `DataError` if a strata or site column changes within subjects."""
    for _, hazard_spec in spec.hazard_specs:
        for role, column in (("strata", hazard_spec.strata), ("site", hazard_spec.site)):
            if column in intervals.varying_columns:
                raise DataError(f"The {role} column {column!r} changes within subjects. Use its value at entry.")


def validate_mediator_terms(spec: Spec) -> None:
    """Raise a `ModelError` for `in_episode` without episodes, or for `cumulative` with `by_class`."""
    terms = expand_curves(term for each in spec.terminal.values() for term in spec.resolve_mediator_terms(each))
    terms += expand_curves(
        term for each in spec.process_specs if isinstance(each, Intercurrent | Marker) for term in each.terms
    )
    if spec.episode is None and any(term.kind.argument == "episode" for term in terms):
        raise ModelError("in_episode needs recurrences that have a length. Pass end= to read_events.")
    if any(hazard_spec.by_class for hazard_spec in spec.list_cumulative_sources()):
        raise ModelError(
            "The cumulative mediator with by_class is not supported: the class baselines, and so the effects, would "
            "depend on the encoding of the by_class terms. Remove by_class, or use mediator='count'."
        )


def validate_event_names(model_names: Collection[str], data_names: Collection[str], description: str) -> None:
    """Raise a `ModelError` unless the model and the data name the same events.

    A single hazard with the name "" pools all the events, so it always passes.
    """
    if list(model_names) == [""]:
        return
    for name in model_names:
        if name not in data_names:
            raise ModelError(format_unknown_name(description, name, data_names))
    if missing_names := [name for name in data_names if name not in model_names]:
        raise ModelError(
            f"The model has no hazard for the {description} {format_truncated_list(missing_names)}. Add one."
        )


def _validate_events(spec: Spec, data: FollowUp) -> None:
    """Raise an error if the event names differ, a hazard has no events, or there is no follow-up time."""
    validate_event_names(spec.recurrent, data.types, "event type")
    validate_event_names(spec.terminal, data.causes, "cause")
    missing = [
        *(f"recurrences{name and f' of type {name}'}" for name in spec.recurrent if not data.select_recurrences(name)),
        *(f"deaths{name and f' of cause {name}'}" for name in spec.terminal if not data.mark_deaths(name).any()),
        *(["episodes that end"] if spec.episode and not np.isfinite(data.recurrences.to_episodes().end).any() else []),
        *([] if np.any(data.exit > 0) else ["follow-up time"]),
    ]
    if missing:
        raise DataError(f"The data have no {' and no '.join(missing)}, so the model cannot be fitted.")
