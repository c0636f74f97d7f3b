"""The mediator's term in a terminal hazard: history terms of the recurrences, each times a coefficient."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gapmed_bayes.data.covariates import count_within_group, mark_group_starts
from gapmed_bayes.data.follow_up import Recurrences
from gapmed_bayes.model.parameters import ZERO
from gapmed_bayes.model.priors.joint_prior import PriorBuilder, compute_column_scale
from gapmed_bayes.model.risk_intervals import build_episode_intervals, build_gap_intervals, find_gap_class
from gapmed_bayes.model.terms.baseline import Baseline
from gapmed_bayes.model.terms.history import BEYOND, COUNT, HistoryTerm
from gapmed_bayes.model.terms.mediator_formula import BEND
from gapmed_bayes.model.terms.term import (
    NO_COLUMN,
    Breakpoints,
    Feature,
    HazardData,
    Points,
    Term,
    Variables,
    sum_features,
)


class Mediator(NamedTuple):
    """A history term of the recurrent hazard at index `source`, times a design column if it has one."""

    term: HistoryTerm
    source: int
    column: int
    parameter: int

    def get_column_offset(self, center: np.ndarray) -> float:
        """Return what is added to the centred design column before that multiplies the term."""
        return 0.0 if self.column == NO_COLUMN or self.term.is_centred else center[self.column]

    def is_product_of(self, other: Mediator) -> bool:
        """Return whether this is the term of `other`, however that is written, times a column."""
        first, second = ((each.term.code, each.term.constant, each.term.curve, each.source) for each in (self, other))
        return first == second and self.column != NO_COLUMN


class Source(NamedTuple):
    """A recurrent hazard whose events a mediator counts."""

    event_type: str
    baseline: Baseline


@dataclass(frozen=True, eq=False)
class MediatorEffects(Term):
    """The term η_m·f(history), summed over `mediators`."""

    mediators: tuple[Mediator, ...] = ()
    sources: tuple[Source, ...] = ()
    bend_sd_exponent: float = 0.0  # the prior SD of a bend after k recurrences is multiplied by k to this power

    def compute_log_hazard(self, points: Points, variables: Variables) -> Any:
        features = self.list_features(points.data.center)
        return sum_features(self.evaluate_features(points), features, points, variables.parameter_vector)

    def list_features(self, center: np.ndarray) -> list[Feature]:
        """Return one feature for each mediator.

        The cumulative intensity has one for each piece of the recurrent baseline: the time spent in it.
        """
        features = []
        for mediator in self.mediators:
            baseline = self.sources[mediator.source].baseline
            pieces = np.concatenate([baseline.get_piece_indices(0, k) for k in range(baseline.class_count)])
            log_rates = pieces if mediator.term.kind.depends_on_baseline else [ZERO]
            offset = mediator.get_column_offset(center)
            features += [Feature(mediator.parameter, log_rate, mediator.column, offset) for log_rate in log_rates]
        return features

    def evaluate_features(self, points: Points) -> np.ndarray:
        """Return the (points, features) values, without their design columns."""
        columns = [np.empty((len(points), 0))]
        for term, source, _, _ in self.mediators:
            event_type, baseline = self.sources[source]
            count, last_end = points.compute_history(event_type)
            if term.kind.depends_on_baseline:
                events = points.data.follow_up.select_recurrences(event_type)
                columns.append(_sum_time_by_piece(baseline, events, points.subject, points.time - last_end, count))
            else:
                columns.append(term.evaluate_at(points.time, count, last_end)[:, None])
        return np.hstack(columns)

    def approximate_mediators(self, points: Points) -> np.ndarray:
        """Return each mediator's approximate value at `points`, without parameters, to choose quadrature panels."""
        follow_up = points.data.follow_up
        columns = []
        for term, source, column, _ in self.mediators:
            event_type = self.sources[source].event_type
            if term.kind.depends_on_baseline:
                values = points.time * (len(follow_up.select_recurrences(event_type)) / follow_up.exit.sum())
            else:
                values = term.evaluate_at(points.time, *points.compute_history(event_type))
            if column != NO_COLUMN:
                values *= points.data.matrix[points.covariate_interval, column]
            columns.append(values)
        return np.column_stack(columns)

    def list_breakpoints(self, data: HazardData) -> list[Breakpoints]:
        if not self.mediators:
            return []
        follow_up = data.follow_up
        breakpoints = [Breakpoints(follow_up.recurrences.subject, follow_up.recurrences.time)]
        if follow_up.has_episodes:
            episodes = follow_up.recurrences.to_episodes()
            breakpoints.append(Breakpoints(episodes.subject, episodes.end))
        for term, source, _, _ in self.mediators:
            event_type, baseline = self.sources[source]
            breakpoints += data.broadcast_breakpoints(term.compute_knots(follow_up.exit.max()))
            if term.kind.is_window:
                events = follow_up.select_recurrences(event_type)
                breakpoints.append(Breakpoints(events.subject, events.resume_times + term.window))
            if term.kind.depends_on_baseline:
                breakpoints += baseline.find_cut_crossings(build_gap_intervals(follow_up, event_type))
        return breakpoints

    def set_prior(self, priors: PriorBuilder, data: HazardData) -> None:
        """Scale each plain coefficient's prior to its term, and give each learned curve its smoothing prior."""
        self._smooth_curves(priors, data)
        if all(mediator.term.curve for mediator in self.mediators):
            return
        points = _make_scaling_points(data)
        self._scale_plain_terms(priors, points)
        main_effects = [mediator for mediator in self.mediators if mediator.column == NO_COLUMN]
        for count, bend in product(main_effects, main_effects):
            if (count.term.code, bend.term.code) == (COUNT, BEYOND) and count.source == bend.source:
                # The count's prior is on its average slope.
                covariance = np.cov(self._evaluate_mediator(count, points), self._evaluate_mediator(bend, points))
                slope = covariance[0, 1] / covariance[0, 0]
                priors.contrast_matrix[count.parameter] += slope * priors.contrast_matrix[bend.parameter]

    def _evaluate_mediator(self, mediator: Mediator, points: Points) -> np.ndarray:
        history = points.compute_history(self.sources[mediator.source].event_type)
        values = mediator.term.evaluate_at(points.time, *history)
        if mediator.column != NO_COLUMN:
            column = points.data.matrix[points.covariate_interval, mediator.column]
            values *= column + mediator.get_column_offset(points.data.center)
        return values

    def _scale_plain_terms(self, priors: PriorBuilder, points: Points) -> None:
        products_last = sorted(self.mediators, key=lambda mediator: mediator.column != NO_COLUMN)
        plain = [mediator for mediator in products_last if not mediator.term.curve]
        columns = np.column_stack([self._evaluate_mediator(mediator, points) for mediator in plain])
        scales = [compute_column_scale(column) for column in columns.T]
        columns -= columns.mean(axis=0)
        parents = [[i for i in range(j) if mediator.is_product_of(plain[i])] for j, mediator in enumerate(plain)]
        indices = [np.array([mediator.parameter]) for mediator in plain]
        names = [priors.names[mediator.parameter].label for mediator in plain]
        uses_count_proxy = any(mediator.term.kind.depends_on_baseline for mediator in plain)
        priors.scale_to_columns(names, columns, scales, parents, indices, allow_collinear=uses_count_proxy)

    def _smooth_curves(self, priors: PriorBuilder, data: HazardData) -> None:
        """Set the random-walk priors of the learned curves.

        If a curve also has a product with a covariate, its own prior applies to the curve at that covariate's mean.
        """
        for term in dict.fromkeys(mediator.term for mediator in self.mediators if mediator.term.curve):
            assert term.smoothing_sd is not None
            members = [mediator for mediator in self.mediators if mediator.term == term]
            indices = np.array([mediator.parameter for mediator in members])
            step_sd = term.smoothing_sd * (term.constant**self.bend_sd_exponent if term.curve == BEND else 1)
            if term.multiplier is None:
                priors.set_random_walk(indices, step_sd)
                continue
            columns = [mediator.column for mediator in members]
            priors.set_random_walk(indices, step_sd, data.matrix[:, columns])
            for other in self.mediators:
                if other.column == NO_COLUMN and members[0].is_product_of(other):
                    means = data.matrix[:, columns].mean(axis=0) + data.center[columns]
                    priors.contrast_matrix[other.parameter, indices] = means


def _make_scaling_points(data: HazardData) -> Points:
    """Return the points that scale the priors: every recurrence and exit, and just after every recurrence's end."""
    follow_up, events = data.follow_up, data.follow_up.recurrences
    subjects = np.r_[events.subject, np.arange(len(follow_up)), events.subject]
    times = np.r_[events.time, follow_up.exit, np.nextafter(events.time, np.inf)]
    if follow_up.has_episodes:
        ends = build_episode_intervals(follow_up)
        subjects = np.r_[subjects, ends.subject, ends.subject[ends.has_event]]
        times = np.r_[times, ends.stop, np.nextafter(ends.stop[ends.has_event], np.inf)]
    return Points(data, subjects, times)  # a terminal hazard has one risk interval for each subject


def _sum_time_by_piece(
    baseline: Baseline, events: Recurrences, subjects: np.ndarray, open_gap: np.ndarray, count: np.ndarray
) -> np.ndarray:
    """Return each subject's time in each baseline piece, over the first `count` gaps and `open_gap`."""

    def split_gaps_by_piece(gap: np.ndarray, ordinal: np.ndarray) -> np.ndarray:
        gap_class = find_gap_class(ordinal, baseline.class_count)[:, None]
        by_class = []
        for k, cuts in enumerate(baseline.cuts):
            starts = np.r_[0, cuts]
            by_class.append(np.clip(gap[:, None] - starts, 0, np.diff(starts, append=np.inf)) * (gap_class == k))
        return np.hstack(by_class)

    ordinal = count_within_group(mark_group_starts(events.subject))
    cumulative_time = np.cumulative_sum(split_gaps_by_piece(events.gaps, ordinal), axis=0, include_initial=True)
    first_event = np.searchsorted(events.subject, subjects)
    return cumulative_time[first_event + count] - cumulative_time[first_event] + split_gaps_by_piece(open_gap, count)
